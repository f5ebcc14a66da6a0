/*-------------------------------------------------------------------------
 * server_copy.c
 *	  Notice that this server is a copy of one that is still running a stream.
 *
 * A stream records the system identifier, the database and the timeline in which
 * it was created (the view tandem.home), and does not run where those differ.
 * That covers a restored dump and a promoted standby.  But a copy of the server's
 * files that is started without promotion looks like the original after a restart.
 * The only sign of it is that the original's worker is active on the nodes.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/common/internal.h"

/*
 * The sessions of a worker that has died may linger, and finish the statements that they were sent,
 * so we ignore what starts in the first LINGER_MS.  The sessions of a live worker start a statement
 * every few seconds, so we need not watch for longer than WATCH_MS.
 */
#define LINGER_MS 2000
#define WATCH_MS 9000
#define WATCH_POLL_MS 100

/*
 * Connect to the stream's source or to one of its targets.  Returns NULL if that fails, because a
 * node that is down must not keep the others from going on.  Only a cancel is raised.  The caller
 * must be a background process outside any transaction.
 */
Remote *
stream_try_connect(const Stream *stream, const char *node)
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
		log_caught_error(error, "stream \"%s\" does not look for another worker on node \"%s\"",
						 stream->name, node);
	}
	PG_END_TRY();
	return remote;
}

/*
 * Is another worker of the stream active on this node?  The answer comes at once if the node has no
 * session with the worker's application_name.  Otherwise it takes some seconds.
 */
static bool
has_active_worker(const Stream *stream, Remote *remote)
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
 * does not belong here and return true.  A background process calls this before it touches the
 * stream's nodes, from outside any transaction.
 */
bool
stream_disable_if_running_elsewhere(const Stream *stream)
{
	Remote *remote = NULL;
	bool active;
	ListCell *cell;

	/* One node that answers is enough.  We try only two, as each may take long to time out. */
	foreach(cell, stream_list_nodes_to_probe(stream->id))
		if ((remote = stream_try_connect(stream, lfirst(cell))) != NULL)
			break;
	if (remote == NULL)
		return false;
	active = has_active_worker(stream, remote);
	remote_close(remote);

	/* What we saw may have been a worker of this server that has started meanwhile. */
	if (!active || stream_is_running(stream->id))
		return false;
	stream_mark_as_copy(stream->id);
	ereport(LOG,
			(errmsg("pg_tandem stream \"%s\" is running elsewhere, so this server is a copy",
					stream->name)));
	return true;
}
