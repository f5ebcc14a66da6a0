/*-------------------------------------------------------------------------
 * adopt.c
 *	  tandem.adopt_stream(), which lets a copy of a stream's database take it over.
 *
 * A standby that was promoted in a failover cannot be told from one that was
 * promoted for a test, and both have the nodes' passwords.  So a stream does not
 * run in a copy of its database until its owner says that it has moved.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "stream/commands/internal.h"
#include "stream/launcher/launcher.h"

PG_FUNCTION_INFO_V1(tandem_adopt_stream);

PGDLLEXPORT void tandem_autonomous_adopt_stream(List *options);

/* tandem.adopt_stream(stream) */
Datum
tandem_adopt_stream(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), false);

	autonomous_run("tandem_autonomous_adopt_stream", options_add(NIL, "stream", stream->name));
	PG_RETURN_VOID();
}

/* Raise an error if a worker of the stream is connected to a node.  This closes the connection. */
static void
check_no_worker(const Stream *stream, Remote *remote)
{
	PGresult *sessions = remote_query(
		remote, "SELECT pid FROM pg_stat_activity WHERE application_name = $1 LIMIT 1",
		1, stream_application_name(stream));

	if (PQntuples(sessions) > 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("stream \"%s\" is still running elsewhere", stream->name),
				 errdetail("Its worker is connected to node \"%s\", by process %s there.",
						   remote->node->name, PQgetvalue(sessions, 0, 0)),
				 errhint("Stop the server that it runs on. "
						 "If that is gone, end the process or wait until the node has noticed.")));
	remote_close(remote);
}

/*
 * The second half of adopt_stream().  The source must be reachable, but a target that is down is
 * skipped.  For a stream that belongs here already, this only starts the worker.
 */
void
tandem_autonomous_adopt_stream(List *options)
{
	Stream *stream = stream_lookup(option_value(options, "stream"), false);
	ListCell *cell;

	if (!stream->belongs_here)
	{
		check_no_worker(stream, remote_connect(node_lookup_in_xact(stream->source)));
		foreach(cell, destination_list(stream->id, NULL))
		{
			Remote *target = stream_try_connect(stream, ((DestinationRow *) lfirst(cell))->target);

			if (target != NULL)
				check_no_worker(stream, target);
		}
		stream_mark_as_adopted(stream->id);
		database_found_hook();
	}
	stream_start_worker_or_error(stream_lookup(stream->name, true));
}
