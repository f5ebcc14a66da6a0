/*-------------------------------------------------------------------------
 * adopt.c
 *	  tandem.adopt_stream(): let a copy of a stream's database take the stream over.
 *
 * A standby that was promoted in a failover cannot be told from one that was
 * promoted to try things on, and both have the nodes' passwords.  So only its owner
 * can say that a stream has moved.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/store.h"
#include "job/process.h"
#include "stream/stream.h"

PG_FUNCTION_INFO_V1(tandem_adopt_stream);

PGDLLEXPORT void tandem_errand_adopt(List *options);

Datum
tandem_adopt_stream(PG_FUNCTION_ARGS)
{
	errand_run("tandem_errand_adopt", options_add(NIL, "stream", stream_find(arg_text(fcinfo, 0, "stream"), false)->name));
	PG_RETURN_VOID();
}

/* A target that is away must not keep the others from going on. */
static Remote *
connect_if_there(const char *node)
{
	MemoryContext context = CurrentMemoryContext;
	Remote *volatile remote = NULL;

	PG_TRY();
	{
		remote = remote_connect(node_lookup_now(node));
	}
	PG_CATCH();
	{
		ErrorData *error = process_catch(context);

		if (!sqlstate_is_transient(error->sqlerrcode))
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

void
tandem_errand_adopt(List *options)
{
	Stream *stream = stream_find(option_value(options, "stream"), false);
	StoreRows *targets = store_query("SELECT target FROM tandem.destination WHERE stream_id = $1::bigint", 1, stream->id);

	if (!stream->at_home)
	{
		refuse_if_served(stream, remote_connect(node_lookup_now(stream->source)));
		for (int row = 0; row < targets->count; row++)
		{
			Remote *target = connect_if_there(targets->values[row][0]);

			if (target != NULL)
				refuse_if_served(stream, target);
		}
		(void) store_query("UPDATE tandem.stream SET home = (TABLE tandem.home) WHERE stream_id = $1::bigint", 1, stream->id);
	}
	stream_start_surely(stream_find(stream->name, true));
}
