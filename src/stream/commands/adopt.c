/*-------------------------------------------------------------------------
 * adopt.c
 *	  tandem.adopt_stream(): let a copy of a stream's database take the stream over.
 *
 * A standby that was promoted in a failover cannot be told from one that was
 * promoted to try things on, and both have the nodes' passwords.  So only its owner
 * can say that a stream has moved.
 *
 * A copy of the server's files that is started without promotion looks like the
 * original after a restart.  It shows only by the original's being at work on the nodes.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/job.h"
#include "stream/common/common.h"

PG_FUNCTION_INFO_V1(tandem_adopt_stream);

PGDLLEXPORT void tandem_errand_adopt(List *options);

/*
 * The sessions of a worker that has died may linger, and finish what they were sent.  Those of a
 * live one send a statement every few seconds.
 */
#define LINGER_MS 2000
#define WATCH_MS 9000
#define WATCH_POLL_MS 100

Datum
tandem_adopt_stream(PG_FUNCTION_ARGS)
{
	autonomous_run("tandem_errand_adopt", options_add(NIL, "stream", stream_lookup(arg_text(fcinfo, 0, "stream"), false)->name));
	PG_RETURN_VOID();
}

/* A node that is away must not keep the others from going on. */
static Remote *
connect_if_there(const Stream *stream, const char *node)
{
	MemoryContext context = CurrentMemoryContext;
	Remote *volatile remote = NULL;

	PG_TRY();
	{
		NodeInfo *info = node_lookup_in_xact(node);

		remote = strcmp(node, stream->source) == 0 ? remote_connect(info)
												   : remote_connect_target(info);
	}
	PG_CATCH();
	{
		ErrorData *error = bgworker_catch_error(context);

		if (error->sqlerrcode == ERRCODE_QUERY_CANCELED)
			ReThrowError(error);
	}
	PG_END_TRY();
	return remote;
}

static void
refuse_if_served(const Stream *stream, Remote *remote)
{
	PGresult *sessions = remote_query(remote, "SELECT pid FROM pg_stat_activity WHERE application_name = $1 LIMIT 1",
									  1, stream_application_name(stream));

	if (PQntuples(sessions) > 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("stream \"%s\" is still running elsewhere", stream->name),
				 errdetail("Its worker is connected to node \"%s\", by process %s there.", remote->node->name, PQgetvalue(sessions, 0, 0)),
				 errhint("Stop the server that it runs on. If that is gone, end the process or wait until the node has noticed.")));
	remote_close(remote);
}

/* Is another worker of the stream at work on a node?  It takes no time if none is connected. */
static bool
is_served(const Stream *stream, Remote *remote)
{
	char *since = remote_text(remote_exec(remote, "SELECT clock_timestamp()"), 0, 0);

	for (int waited = 0; waited < WATCH_MS; waited += WATCH_POLL_MS)
	{
		PGresult *active = remote_query(
			remote,
			"SELECT bool_or(greatest(backend_start, query_start)"
			"  > $2::timestamptz + $3::int * interval '1 ms')"
			" FROM pg_stat_activity WHERE application_name = $1 HAVING count(*) > 0",
			3, stream_application_name(stream), since, int_text(LINGER_MS));

		if (PQntuples(active) == 0)
			return false;
		if (remote_bool(active, 0, 0))
			return true;
		sleep_interruptibly(WATCH_POLL_MS);
	}
	return false;
}

/*
 * If the stream has not run since this server started, and is running elsewhere, record that it
 * does not belong here, and return true.  The caller is a background process that is about to
 * touch the stream's nodes.
 */
bool
stream_disable_if_running_elsewhere(const Stream *stream)
{
	CatalogResult *nodes = catalog_query(
		"SELECT node FROM tandem.stream s, LATERAL (SELECT source, 0 WHERE source <> 'local'"
		"  UNION ALL SELECT target, 1 + (state <> 'streaming')::int FROM tandem.destination d"
		"  WHERE d.stream_id = s.stream_id AND target <> 'local') n(node, rank)"
		" WHERE stream_id = $1::bigint AND started_at < pg_postmaster_start_time()"
		" ORDER BY rank, node LIMIT 2",
		1, int_text(stream->id));
	Remote *remote = NULL;
	bool served;

	/* One node that answers is enough, and silent ones must not hold up the start for long. */
	for (int row = 0; row < nodes->count && remote == NULL; row++)
		remote = connect_if_there(stream, nodes->values[row][0]);
	if (remote == NULL)
		return false;
	served = is_served(stream, remote);
	remote_close(remote);

	/* A worker of this server may have started meanwhile. */
	if (!served || stream_is_running(stream->id))
		return false;
	(void) catalog_query("UPDATE tandem.stream SET home = 'copy of ' || home"
						 " WHERE stream_id = $1::bigint",
						 1, int_text(stream->id));
	ereport(LOG,
			(errmsg("pg_tandem stream \"%s\" is running elsewhere, so this server is a copy",
					stream->name)));
	return true;
}

void
tandem_errand_adopt(List *options)
{
	Stream *stream = stream_lookup(option_value(options, "stream"), false);
	CatalogResult *targets = catalog_query("SELECT target FROM tandem.destination WHERE stream_id = $1::bigint", 1, int_text(stream->id));

	if (!stream->belongs_here)
	{
		refuse_if_served(stream, remote_connect(node_lookup_in_xact(stream->source)));
		for (int row = 0; row < targets->count; row++)
		{
			Remote *target = connect_if_there(stream, targets->values[row][0]);

			if (target != NULL)
				refuse_if_served(stream, target);
		}
		(void) catalog_query("UPDATE tandem.stream SET home = (TABLE tandem.home) WHERE stream_id = $1::bigint", 1, int_text(stream->id));
		database_found_hook();
	}
	stream_start_worker_or_error(stream_lookup(stream->name, true));
}
