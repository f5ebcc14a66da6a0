/*-------------------------------------------------------------------------
 * drop.c
 *	  Drop destinations and streams, with all that they keep on their nodes.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "copy/copy.h"
#include "job/job.h"
#include "stream/common/common.h"

PG_FUNCTION_INFO_V1(tandem_drop_stream);
PG_FUNCTION_INFO_V1(tandem_drop_destination);

PGDLLEXPORT void tandem_errand_drop(List *options);
PGDLLEXPORT void tandem_errand_drop_destination(List *options);

#define POLL_MS 20

static void
clear_source(const Stream *stream)
{
	Remote *source = remote_connect(node_lookup_in_xact(stream->source));
	PGresult *slots = remote_query(source, "SELECT slot_name FROM pg_replication_slots WHERE starts_with(slot_name, $1)", 1, stream->publication);

	for (int row = 0; row < PQntuples(slots); row++)
		slot_drop(source, PQgetvalue(slots, row, 0));
	publication_drop(source, stream);
}

/* For a source that may be gone for good. */
static void
try_to_clear_source(const Stream *stream)
{
	MemoryContext context = CurrentMemoryContext;

	PG_TRY();
	{
		clear_source(stream);
	}
	PG_CATCH();
	{
		ErrorData *error = bgworker_catch_error(context);

		if (error->sqlerrcode == ERRCODE_QUERY_CANCELED)
			ReThrowError(error);
		ereport(WARNING,
				(errmsg("the slots and the publication of stream \"%s\" may stay on node \"%s\": %s",
						stream->name, stream->source, error->message),
				 errhint("Their names start with %s. A slot that is not dropped fills the source's disk.",
						 stream->publication)));
	}
	PG_END_TRY();
}

static void
forget_stream(const Stream *stream)
{
	(void) catalog_query("WITH d AS (DELETE FROM tandem.destination WHERE stream_id = $1::bigint) DELETE FROM tandem.stream WHERE stream_id = $1::bigint",
						 1, int_text(stream->id));
}

/* Cancel the jobs that load or hold a destination, and wait for them to end. */
static void
cancel_jobs(const Stream *stream, const char *target, const char *gate_job)
{
	CatalogResult *jobs = catalog_query("SELECT job_id, pid FROM tandem.job WHERE state = 'running'"
										" AND (job_id = $3::bigint OR (options ->> 'stream' = $1 AND target = $2))",
										3, int_text(stream->id), target, gate_job);

	for (int row = 0; row < jobs->count; row++)
	{
		if (job_is_alive(text_to_int(jobs->values[row][0])))
			(void) kill(text_to_int(jobs->values[row][1]), SIGINT);
		while (job_is_alive(text_to_int(jobs->values[row][0])))
			sleep_interruptibly(POLL_MS);
	}
}

/* The loads that were cut short can never go on, so what they kept on the target for that goes. */
static void
clear_unfinished_loads(const Stream *stream, Remote *target)
{
	CatalogResult *jobs = catalog_query("SELECT job_id FROM tandem.job WHERE state <> 'done' AND planned AND options ->> 'stream' = $1 AND target = $2",
										2, int_text(stream->id), target->node->name);
	Preflight *preflight = palloc0(sizeof(Preflight));

	preflight->target = target;
	for (int row = 0; row < jobs->count; row++)
	{
		Job *job = job_load(text_to_int(jobs->values[row][0]));

		job->preflight = preflight;
		copy_markers_drop(job);
	}
}

/* A node that is gone for good must not keep us from dropping it. */
void
destination_clear_target(const Stream *stream, const char *target, const char *token)
{
	MemoryContext context = CurrentMemoryContext;

	PG_TRY();
	{
		Remote *remote = remote_connect_writer(node_lookup_in_xact(target));

		apply_progress_drop(remote, token);
		clear_unfinished_loads(stream, remote);
		remote_close(remote);
	}
	PG_CATCH();
	{
		ErrorData *error = bgworker_catch_error(context);

		if (error->sqlerrcode == ERRCODE_QUERY_CANCELED)
			ReThrowError(error);
		ereport(WARNING,
				(errmsg("the stream's tables in tandem_meta stay on node \"%s\": %s", target, error->message),
				 errhint("Drop the tables there whose names start with %s.stream_%s. Until then, nothing else can be copied or streamed to its tables.", META_SCHEMA, token)));
	}
	PG_END_TRY();
}

/* One destination, or all.  The rows go first, so that no job can be started for them any more. */
static void
remove_destinations(const Stream *stream, const char *target)
{
	CatalogResult *dropped = catalog_query("DELETE FROM tandem.destination WHERE stream_id = $1::bigint AND coalesce(target = $2, true)"
										   " RETURNING target, token, gate_job",
										   2, int_text(stream->id), target);

	for (int row = 0; row < dropped->count; row++)
		cancel_jobs(stream, dropped->values[row][0], dropped->values[row][2]);
	stream_wake_worker_and_wait(stream->id);
	for (int row = 0; row < dropped->count; row++)
		destination_clear_target(stream, dropped->values[row][0], dropped->values[row][1]);
}

/* Remove a stream whose worker has stopped, with all that it keeps on its nodes. */
void
stream_remove(const Stream *stream)
{
	clear_source(stream);
	remove_destinations(stream, NULL);
	forget_stream(stream);
}

void
destination_drop(const Stream *stream, const char *target)
{
	autonomous_run("tandem_errand_drop_destination", options_add(options_add(NIL, "stream", stream->name), "target", target));
}

Datum
tandem_drop_destination(PG_FUNCTION_ARGS)
{
	destination_drop(stream_lookup(arg_text(fcinfo, 0, "stream"), true), arg_text(fcinfo, 1, "target"));
	PG_RETURN_VOID();
}

void
tandem_errand_drop_destination(List *options)
{
	Stream *stream = stream_lookup(option_value(options, "stream"), true);
	const char *target = option_value(options, "target");

	(void) destination_lookup_id(stream, target);
	if (stream_disable_if_running_elsewhere(stream))
		(void) stream_lookup(stream->name, true);
	remove_destinations(stream, target);
	stream_wait_for_clone_cleanup(stream);
}

Datum
tandem_drop_stream(PG_FUNCTION_ARGS)
{
	List *options = options_add(NIL, "stream", stream_lookup(arg_text(fcinfo, 0, "stream"), false)->name);

	autonomous_run("tandem_errand_drop", options_add(options, "force", bool_text(arg_bool(fcinfo, 1, "force"))));
	PG_RETURN_VOID();
}

static void
suggest_force(void *arg)
{
	errcontext("dropping the stream's slot and publication; if its source is gone for good, pass force => true");
}

void
tandem_errand_drop(List *options)
{
	Stream *stream = stream_lookup(option_value(options, "stream"), false);
	ErrorContextCallback context = {error_context_stack, suggest_force, NULL};

	stream_lock_for_command(stream->id);
	if (!stream->belongs_here || stream_disable_if_running_elsewhere(stream))
	{
		ereport(WARNING,
				(errmsg("stream \"%s\" is only forgotten here", stream->name),
				 errdetail("Its slots, its publication and its targets belong to the database that this one is a copy of."),
				 errhint("If that is gone, drop the slots on node \"%s\" whose names start with %s, or they fill its disk.",
						 stream->source, stream->publication)));
		forget_stream(stream);
		return;
	}

	/* Find out that the source cannot be reached while the stream is still whole. */
	error_context_stack = &context;
	if (!option_bool(options, "force"))
		remote_close(remote_connect(node_lookup_in_xact(stream->source)));
	error_context_stack = context.previous;

	stream_stop(stream->id);
	if (option_bool(options, "force"))
		try_to_clear_source(stream);
	else
		clear_source(stream);
	remove_destinations(stream, NULL);
	forget_stream(stream);
}
