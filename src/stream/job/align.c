/*-------------------------------------------------------------------------
 * align.c
 *	  Line up a job's snapshot of the source with the streams to its target.
 *
 * Creating a temporary replication slot gives us a snapshot together with its
 * position in the WAL.  A destination is then either held at exactly that LSN, or
 * loaded as of it (load.c).  Either way the source and the target show the same
 * moment, whatever the application is writing.
 *
 * Holding takes three steps.  We first make the destination apply nothing, so that
 * it cannot pass a snapshot that does not exist yet.  Then we take the snapshot.
 * Last, we set the stop LSN to the snapshot's, and wait for the destination to get
 * there.
 *
 * The job framework knows nothing of streams.  It calls this file through the
 * hooks at the end.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "copy/copy.h"
#include "node/snapshot.h"
#include "stream/job/internal.h"

#define POSITION_POLL_MS 10
#define HOLD_POLL_MS 100

/*
 * Export a snapshot of the source and return its name.  *lsn gets its position: it sees exactly the
 * transactions that committed before that.  This waits for the transactions that are writing on the
 * source.  The snapshot and its slot last until the current memory context is reset.
 */
static char *
take_snapshot(Job *job, XLogRecPtr *lsn)
{
	Remote *walsender = remote_connect_walsender(job->source);
	PGresult *slot;

	(void) remote_exec(walsender, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY");
	slot = remote_exec(walsender, psprintf("CREATE_REPLICATION_SLOT pg_tandem_align_%d"
										   " TEMPORARY LOGICAL pgoutput USE_SNAPSHOT",
										   walsender->pid));
	*lsn = text_to_lsn(PQgetvalue(slot, 0, 1));
	return snapshot_export(walsender);
}

/* Read a destination's status.  Raises an error if it has been dropped. */
static DestinationStatus
poll_status(const Job *job, const DestinationRow *destination)
{
	DestinationStatus status;

	if (!destination_poll_status(destination->id, job->id, &status))
		raise_destination_dropped(job);
	return status;
}

/*
 * Raise an error if a destination is not going to advance by itself, because it is halted or has
 * been retrying for too long.  *retrying_since keeps track of that between calls, and starts as
 * zero.
 */
static void
require_advancing(const Job *job, const DestinationStatus *status, TimestampTz *retrying_since)
{
	if (!state_is_retrying(status->state) || *retrying_since == 0)
		*retrying_since = GetCurrentTimestamp();
	if (state_is_halted(status->state) ||
		TimestampDifferenceExceeds(*retrying_since, GetCurrentTimestamp(), STREAM_WAIT_TIMEOUT_MS))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("node \"%s\" is the destination of a stream, and its state is \"%s\"",
						job->target->name, destination_state_name(status->state)),
				 status->error ? errdetail_internal("%s", status->error) : 0,
				 errhint("Its lag could not be told from drift. "
						 "Use tandem.resume_stream(), or tandem.resync() to repair it.")));
}

/* Make a destination apply nothing.  If another live job holds it, wait for that one first. */
static void
take_hold(const Job *job, const DestinationRow *destination)
{
	for (;; sleep_interruptibly(HOLD_POLL_MS))
	{
		int64 holder = poll_status(job, destination).stop_job_id;

		if ((holder == 0 || holder == job->id || !job_is_alive(holder)) &&
			destination_try_hold(destination->id, job->id, holder))
			return;
	}
}

/*
 * Let a held destination go on up to "lsn", and wait until it is there.  Returns false if it turns
 * out to be beyond that, or if we no longer hold it.
 */
static bool
advance_to(const Job *job, const DestinationRow *destination, XLogRecPtr lsn, const char *snapshot)
{
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem align", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	TimestampTz retrying_since = 0;
	DestinationStatus status;

	destination_set_stop_lsn(destination->id, job->id, lsn, snapshot);
	for (;; MemoryContextReset(scratch))
	{
		status = poll_status(job, destination);
		if (status.position >= lsn || status.stop_job_id != job->id)
			break;
		require_advancing(job, &status, &retrying_since);
		stream_wake_worker(destination->stream_id);
		sleep_interruptibly(POSITION_POLL_MS);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return status.stop_job_id == job->id && status.position == lsn;
}

/*
 * Take a snapshot of the source, and return its name once all of alignment->held are held at it.
 * If one of them does not end up exactly there, we start again with a new snapshot.
 */
static char *
hold_destinations(Job *job, Alignment *alignment)
{
	MemoryContext caller = MemoryContextSwitchTo(alignment->slot_context);
	bool aligned = alignment->held == NIL;
	char *snapshot;
	ListCell *cell;

	/*
	 * A batch that is under way when we first take hold may have had its routers read rows that are
	 * later than our snapshot.  A job that only reads would report those as differences, so it goes
	 * through a second round, by which time no such batch is left.
	 */
	bool needs_another_round = !job->kind->writes && routing_exists_for_source(job->source->name);

	/*
	 * If there are destinations to hold, this first snapshot is thrown away.  Taking it waits out
	 * the source's long transactions while the destinations are still running.
	 */
	snapshot = take_snapshot(job, &alignment->lsn);
	while (!aligned)
	{
		MemoryContextReset(alignment->slot_context);
		foreach(cell, alignment->held)
			take_hold(job, lfirst(cell));
		foreach(cell, alignment->held)
			stream_wake_worker_and_wait(((DestinationRow *) lfirst(cell))->stream_id);

		snapshot = take_snapshot(job, &alignment->lsn);

		aligned = !needs_another_round;
		foreach(cell, alignment->held)
			aligned &= advance_to(job, lfirst(cell), alignment->lsn, snapshot);
		needs_another_round = false;
	}
	MemoryContextSwitchTo(caller);
	elog(DEBUG1, "pg_tandem job " INT64_FORMAT " has its snapshot at %s and holds %d destinations",
		 job->id, lsn_text(alignment->lsn), list_length(alignment->held));
	return pstrdup(snapshot);
}

/*
 * Make sure that the source will send all changes that follow a load's snapshot.  An earlier
 * snapshot serves to wait out the transactions that were writing when the tables were published.
 */
static void
ensure_tables_are_sent(Job *job, const Alignment *alignment)
{
	MemoryContext caller = MemoryContextSwitchTo(alignment->slot_context);
	XLogRecPtr lsn;

	(void) take_snapshot(job, &lsn);
	publication_ensure_noticed(remote_connect(job->source), alignment->stream);
	MemoryContextSwitchTo(caller);
}

/*
 * Return the destinations with which a job of the calling role between two nodes must be aligned.
 * One that needs a resync applies nothing, and so is left out.
 */
static List *
destinations_to_hold(const char *source, const char *target)
{
	List *destinations = destination_list_between(source, target, true);
	ListCell *cell;

	foreach(cell, destinations)
		if (state_needs_resync(((DestinationRow *) lfirst(cell))->state))
			destinations = foreach_delete_current(destinations, cell);
	return destinations;
}

/* Does a stream of the calling role feed one node from the other? */
static bool
is_destination(const char *source, const char *target)
{
	return destinations_to_hold(source, target) != NIL;
}

/* Return the tokens of the calling role's destinations between two nodes. */
static List *
destination_tokens(const char *source, const char *target)
{
	List *tokens = NIL;
	ListCell *cell;

	foreach(cell, destination_list_between(source, target, false))
		tokens = lappend(tokens, ((DestinationRow *) lfirst(cell))->token);
	return tokens;
}

/*
 * Align a job that is starting, and return the name of the snapshot that it must use.  Returns NULL
 * if it needs no alignment, because it is a plain copy or no stream connects its nodes.
 */
static char *
begin_alignment(Job *job)
{
	Alignment *alignment = palloc0(sizeof(Alignment));
	char *snapshot;
	ListCell *cell;

	if (job_is_load(job))
		load_prepare(job, alignment);
	else
	{
		if (job->kind != &copy_kind)
			alignment->held = destinations_to_hold(job->source->name, job->target->name);
		if (alignment->held == NIL)
			return NULL;
	}

	/* Fail now if we must, and not after waiting for a snapshot. */
	foreach(cell, alignment->held)
	{
		DestinationStatus status = poll_status(job, lfirst(cell));
		TimestampTz retrying_since = 0;

		require_advancing(job, &status, &retrying_since);
	}
	job->alignment = alignment;
	alignment->slot_context =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem slot", ALLOCSET_SMALL_SIZES);
	if (alignment->may_be_overlooked)
		ensure_tables_are_sent(job, alignment);
	do
	{
		MemoryContextReset(alignment->slot_context);
		snapshot = hold_destinations(job, alignment);
	} while (!align_shapes(job, snapshot));
	return snapshot;
}

/* Let the destinations that a job holds go on. */
static void
release_destinations(Job *job)
{
	ListCell *cell;

	destinations_release(job->id);
	foreach(cell, ((Alignment *) job->alignment)->held)
		stream_wake_worker(((DestinationRow *) lfirst(cell))->stream_id);
}

/*
 * The job has imported our snapshot, so the temporary slot can go.  A job that only reads has a
 * snapshot of the target too, so its destinations can go on.  Any other holds them until it ends.
 */
static void
snapshots_taken(Job *job)
{
	Alignment *alignment = job->alignment;

	MemoryContextDelete(alignment->slot_context);
	if (alignment->loaded != NULL)
		load_tune(job);
	if (!job->kind->writes)
		release_destinations(job);
}

/*
 * Return the tokens of the calling role's destinations between a job's nodes.  Their records on the
 * target are upgraded first, so that the job knows which of their tables are shared.
 */
static List *
open_destinations(Job *job)
{
	Preflight *preflight = job->preflight;
	List *tokens = NIL;
	ListCell *cell;

	foreach(cell, destination_list_between(job->source->name, job->target->name, false))
	{
		DestinationRow *destination = lfirst(cell);
		ApplyProgress *progress = apply_progress_read(preflight->target, destination->token);

		destination_upgrade_format(preflight->target, destination->id, progress,
								   preflight->routing);
		tokens = lappend(tokens, destination->token);
	}
	return tokens;
}

/*
 * Raise an error if a job would write tables that it may not.  A load may write those of its own
 * destination, and a repair those of any destination between its nodes.  A plain copy may write no
 * table that a stream feeds.  Neither a load nor a resumed copy may delete rows that did not come
 * from the source.
 */
static void
check_fed_tables(Job *job)
{
	const Alignment *alignment = job->alignment;

	if (alignment != NULL && alignment->loaded != NULL)
	{
		fed_tables_check_loop(job->preflight);
		fed_tables_check_unclaimed(job->preflight, list_make1(alignment->loaded->token));
		load_check_rows(job);
	}
	else
		fed_tables_check_unclaimed(job->preflight,
								   job->kind != &copy_kind ? open_destinations(job) : NIL);
	if (job->kind == &copy_kind && job->planned && alignment == NULL)
		copy_check_not_appended_to(job);
	preflight_raise_if_errors(job->preflight);
}

/* This is called for every job, in the transaction that records its end.  "error" may be NULL. */
static void
job_ended(int64 job_id, const ErrorData *error, bool cancelled)
{
	destinations_release(job_id);
	if (error != NULL)
		load_handle_failure(job_id, error, cancelled);
	else
		destinations_note_verified(job_id);
}

/* An aligned job has failed.  Return whether it is a load that DDL may have made fail. */
static bool
was_overtaken(Job *job, const ErrorData *error)
{
	const Alignment *alignment = job->alignment;

	if (alignment->loaded == NULL)
		return false;
	if (error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE)
		return load_holds_up_source(job);

	/* After any other error that may go away, the job keeps its plan until it is resumed. */
	return (!sqlstate_is_retryable(error->sqlerrcode) ||
			error->sqlerrcode == ERRCODE_T_R_SERIALIZATION_FAILURE) &&
		   load_was_overtaken(job);
}

const JobStreamHooks stream_job_hooks = {
	.begin = begin_alignment,
	.check_fed_tables = check_fed_tables,
	.snapshots_taken = snapshots_taken,
	.begin_load = load_begin,
	.finish_load = load_finish,
	.was_overtaken = was_overtaken,
	.release = release_destinations,
	.job_ended = job_ended,
	.is_destination = is_destination,
	.destination_tokens = destination_tokens};
