/*-------------------------------------------------------------------------
 * removal.c
 *	  Remove destinations and streams, with all that they keep on their nodes.
 *
 * The drop commands use this, and so does a worker that finds its stream half
 * created or half dropped.  The caller of each function must be a background
 * process outside any transaction, so that every step commits on its own.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "copy/copy.h"
#include "stream/common/internal.h"

#define POLL_MS 20

/* Drop the stream's slots, including any clones, and its publications.  Its worker has stopped. */
void
stream_clear_source(const Stream *stream)
{
	Remote *source = remote_connect(node_lookup_in_xact(stream->source));
	PGresult *slots = remote_query(
		source, "SELECT slot_name FROM pg_replication_slots WHERE starts_with(slot_name, $1)",
		1, stream->publication);

	for (int row = 0; row < PQntuples(slots); row++)
		slot_drop(source, PQgetvalue(slots, row, 0));
	publication_drop(source, stream);
}

/* Cancel the jobs that load or hold a destination, and wait for them to end. */
static void
cancel_jobs(const DestinationRow *destination)
{
	List *jobs = job_list_running_for_stream(destination->stream_id, destination->target,
											 destination->stop_job_id);
	ListCell *cell;

	foreach(cell, jobs)
	{
		JobReference *job = lfirst(cell);

		if (job_is_alive(job->id))
			(void) kill(job->pid, SIGINT);
		while (job_is_alive(job->id))
			sleep_interruptibly(POLL_MS);
	}
}

/* Drop the markers that unfinished loads keep on the target.  They can no longer be resumed. */
static void
clear_unfinished_loads(const Stream *stream, Remote *target)
{
	Preflight *preflight = palloc0(sizeof(Preflight));
	ListCell *cell;

	preflight->target = target;
	foreach(cell, job_list_unfinished_for_stream(stream->id, target->node->name))
	{
		Job *job = job_load(((JobReference *) lfirst(cell))->id);

		job->preflight = preflight;
		copy_markers_drop(job);
	}
}

/*
 * Drop what a destination with this token keeps in the target's schema tandem_meta.  Any failure
 * other than a cancel is only a warning, because it must be possible to drop a destination whose
 * node is gone for good.
 */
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
		log_caught_error(error, "stream \"%s\" drops destination \"%s\" without clearing its node",
						 stream->name, target);
		ereport(WARNING,
				(errmsg("the stream's tables in tandem_meta stay on node \"%s\": %s",
						target, error->message),
				 errhint("Drop the tables there whose names start with %s.stream_%s. "
						 "Until then, nothing else can be copied or streamed to its tables.",
						 META_SCHEMA, token)));
	}
	PG_END_TRY();
}

/*
 * Remove the stream's destination on one target, or all of its destinations if "target" is NULL.
 *
 * The catalog rows are deleted first, so that no new job can be started for them.  The targets are
 * cleared last, when neither a job nor the worker can be writing to them any more.
 */
void
stream_remove_destinations(const Stream *stream, const char *target)
{
	List *removed = destination_delete_returning(stream->id, target);
	ListCell *cell;

	foreach(cell, removed)
		cancel_jobs(lfirst(cell));
	stream_wake_worker_and_wait(stream->id);
	foreach(cell, removed)
	{
		DestinationRow *destination = lfirst(cell);

		elog(DEBUG1, "pg_tandem stream \"%s\" is clearing the node of dropped destination \"%s\"",
			 stream->name, destination->target);
		destination_clear_target(stream, destination->target, destination->token);
	}
}

/*
 * Remove a stream whose worker has stopped.  Its row is deleted last, so that this can be repeated
 * if the source cannot be reached.
 */
void
stream_remove(const Stream *stream)
{
	stream_clear_source(stream);
	stream_remove_destinations(stream, NULL);
	stream_delete(stream->id);
}
