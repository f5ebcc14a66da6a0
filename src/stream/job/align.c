/*-------------------------------------------------------------------------
 * align.c
 *	  Line up a job's snapshot of the source with the streams to its target.
 *
 * A temporary slot gives a snapshot together with its position in the WAL.  A
 * destination is then held at exactly that position, by a gate that lasts as long
 * as the job, or is loaded as of it (load.c). Either way source and target show
 * the same moment, whatever is being written.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "apply/apply.h"
#include "base/catalog.h"
#include "base/text.h"
#include "copy/copy.h"
#include "node/snapshot.h"
#include "route/route.h"
#include "stream/job/align.h"
#include "stream/common/common.h"

#define POLL_MS 10

static void
tell_streams(List *destinations, bool wait)
{
	ListCell *cell;

	foreach(cell, destinations)
	{
		CatalogResult *rows = catalog_query("SELECT stream_id FROM tandem.destination WHERE destination_id = $1::bigint", 1, (char *) lfirst(cell));

		if (rows->count > 0)
			(wait ? stream_wake_worker_and_wait : stream_wake_worker)(text_to_int(rows->values[0][0]));
	}
}

/* The snapshot lasts until the current memory context is reset.  It waits for the transactions that are writing. */
static char *
take_snapshot(Job *job, XLogRecPtr *lsn)
{
	Remote *walsender = remote_connect_walsender(job->source);

	(void) remote_exec(walsender, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY");
	*lsn = text_to_lsn(PQgetvalue(remote_exec(walsender, psprintf("CREATE_REPLICATION_SLOT pg_tandem_align_%d TEMPORARY LOGICAL pgoutput USE_SNAPSHOT",
																  walsender->pid)),
								  0, 1));
	return snapshot_export(walsender);
}

/* Raise an error if the destination is not going to move by itself. */
static void
require_moving(const Job *job, const char *state, const char *error, TimestampTz *trouble_since)
{
	if (strcmp(state, "retrying") != 0 || *trouble_since == 0)
		*trouble_since = GetCurrentTimestamp();
	if (strcmp(state, "paused") == 0 || strcmp(state, "stopped") == 0 || strcmp(state, "needs_resync") == 0 ||
		TimestampDifferenceExceeds(*trouble_since, GetCurrentTimestamp(), PATIENCE_MS))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("node \"%s\" is the destination of a stream, and its state is \"%s\"", job->target->name, state),
				 error ? errdetail_internal("%s", error) : 0,
				 errhint("Its lag could not be told from drift. Use tandem.resume_stream(), or tandem.resync() to level it.")));
}

/* A destination can be dropped at any moment of a job. */
char **
destination_row(const Job *job, const CatalogResult *rows)
{
	if (rows->count == 0)
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("node \"%s\" was dropped from its stream", job->target->name)));
	return rows->values[0];
}

/* Its state, its error, its position, and the job that has its gate. */
static char **
destination_now(const Job *job, const char *id)
{
	CatalogResult *rows = catalog_query("WITH blocked AS (UPDATE tandem.job j SET blocker_pids = d.blocker_pids, blocked_at = d.blocked_at"
										"  FROM tandem.destination d WHERE destination_id = $1::bigint AND j.job_id = $2::bigint"
										"   AND d.blocked_at > coalesce(j.blocked_at, j.started_at))"
										" SELECT t.state, t.error, position, gate_job, (SELECT halt FROM tandem.stream_status s WHERE s.stream_id = d.stream_id)"
										" FROM tandem.destination d JOIN tandem.destination_status t USING (destination_id)"
										" WHERE destination_id = $1::bigint",
										2, id, job->id_text);
	char **row = destination_row(job, rows);

	if (row[4] != NULL)
		row[0] = "stopped";
	return row;
}

/* Take a destination's gate, and shut it.  Another job may have it first. */
static void
shut_gate(const Job *job, const char *id)
{
	for (;; sleep_interruptibly(POLL_MS * 10L))
	{
		char *holder = destination_now(job, id)[3];

		if ((holder == NULL || text_to_int(holder) == job->id || !job_is_alive(text_to_int(holder))) &&
			catalog_query("UPDATE tandem.destination SET gate_job = $2::bigint, gate = NULL"
						  " WHERE destination_id = $1::bigint AND gate_job IS NOT DISTINCT FROM $3::bigint",
						  3, id, job->id_text, holder)
					->processed > 0)
			return;
	}
}

/* Let a destination go up to a position, and wait for it.  Returns false if it was beyond, or is not held. */
static bool
bring_to(const Job *job, const char *id, XLogRecPtr lsn, const char *snapshot)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem align", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	TimestampTz trouble_since = 0;
	XLogRecPtr position;
	bool held;

	(void) catalog_query("UPDATE tandem.destination SET gate = $2::pg_lsn, gate_snapshot = $4 WHERE destination_id = $1::bigint AND gate_job = $3::bigint",
						 4, id, lsn_text(lsn), job->id_text, snapshot);
	for (;; MemoryContextReset(scratch))
	{
		char **now = destination_now(job, id);

		held = text_to_int(now[3]) == job->id;
		if ((position = text_to_lsn(now[2])) >= lsn || !held)
			break;
		require_moving(job, now[0], now[1], &trouble_since);
		tell_streams(list_make1(pstrdup(id)), false);
		sleep_interruptibly(POLL_MS);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return held && position == lsn;
}

/* Returns a snapshot that the alignment's destinations are held at. */
static char *
hold_destinations(Job *job, Alignment *alignment)
{
	MemoryContext caller = MemoryContextSwitchTo(alignment->slot_context);
	char *snapshot;
	bool level;
	bool may_be_ahead = !job->kind->writes && routing_exists_for_source(job->source->name);
	ListCell *cell;

	/* The first slot waits out the source's long transactions while the gates are still open. */
	snapshot = take_snapshot(job, &alignment->lsn);
	for (level = alignment->destinations == NIL; !level; may_be_ahead = false)
	{
		MemoryContextReset(alignment->slot_context);
		foreach(cell, alignment->destinations)
			shut_gate(job, lfirst(cell));
		tell_streams(alignment->destinations, true);

		snapshot = take_snapshot(job, &alignment->lsn);

		/* A batch that was under way at the first shutting may have had its routers read later rows. */
		level = !may_be_ahead;
		foreach(cell, alignment->destinations)
			level &= bring_to(job, lfirst(cell), alignment->lsn, snapshot);
	}
	MemoryContextSwitchTo(caller);
	return pstrdup(snapshot);
}

/* The destinations through which the calling role feeds one node from another. */
static List *
destinations_between(const char *source, const char *target)
{
	CatalogResult *rows = catalog_query("SELECT destination_id FROM tandem.stream s JOIN tandem.destination d USING (stream_id)"
										" WHERE owner = $1::oid AND source = $2 AND target = $3 AND ready AND home = (TABLE tandem.home)"
										"  AND state <> 'needs_resync' ORDER BY 1",
										3, catalog_owner(), source, target);
	List *ids = NIL;

	for (int row = 0; row < rows->count; row++)
		ids = lappend(ids, rows->values[row][0]);
	return ids;
}

static bool
is_destination(const char *source, const char *target)
{
	return destinations_between(source, target) != NIL;
}

static char *
begin_alignment(Job *job)
{
	Alignment *alignment = palloc0(sizeof(Alignment));
	ListCell *cell;

	if (job_is_load(job))
		load_prepare(job, alignment);
	else if (job->kind == &copy_kind ||
			 (alignment->destinations = destinations_between(job->source->name, job->target->name)) == NIL)
		return NULL;

	foreach(cell, alignment->destinations)
	{
		char **now = destination_now(job, lfirst(cell));
		TimestampTz trouble_since = 0;

		require_moving(job, now[0], now[1], &trouble_since);
	}
	job->alignment = alignment;
	alignment->slot_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem slot", ALLOCSET_SMALL_SIZES);
	return hold_destinations(job, alignment);
}

static void
open_gates(const char *job_id)
{
	(void) catalog_query("UPDATE tandem.destination SET gate_job = NULL, gate = NULL WHERE gate_job = $1::bigint", 1, job_id);
}

/* A job that only reads has its snapshot of the target too, so the stream can go on. */
static void
snapshots_taken(Job *job)
{
	Alignment *alignment = job->alignment;

	MemoryContextDelete(alignment->slot_context);
	if (job->kind->writes)
		return;
	open_gates(job->id_text);
	tell_streams(alignment->destinations, false);
}

/* The tokens of the destinations between a job's nodes, whose records are brought up to date. */
static List *
open_destinations(Job *job)
{
	Preflight *preflight = job->preflight;
	CatalogResult *rows = catalog_query("SELECT d.token, destination_id FROM tandem.stream JOIN tandem.destination d USING (stream_id)"
										" WHERE owner = $1::oid AND source = $2 AND target = $3 AND home = (TABLE tandem.home)",
										3, catalog_owner(), job->source->name, job->target->name);
	List *tokens = NIL;

	for (int row = 0; row < rows->count; row++)
	{
		tokens = lappend(tokens, rows->values[row][0]);
		destination_upgrade_format(preflight->target, rows->values[row][1],
								   apply_progress_read(preflight->target, rows->values[row][0]), preflight->routing);
	}
	return tokens;
}

/*
 * A load may write the tables of its own destination, and a repair those of any between its nodes.
 * A plain copy has none.  No load or resumed copy may delete rows that are not the source's.
 */
static void
check_feeders(Job *job)
{
	const Alignment *alignment = job->alignment;

	if (alignment != NULL && alignment->loaded != NULL)
	{
		fed_tables_check_loop(job->preflight);
		fed_tables_check_unclaimed(job->preflight, list_make1(alignment->token));
		load_check_rows(job);
	}
	else
		fed_tables_check_unclaimed(job->preflight, job->kind != &copy_kind ? open_destinations(job) : NIL);
	if (job->kind == &copy_kind && job->planned && alignment == NULL)
		copy_check_not_appended_to(job);
	preflight_raise_if_errors(job->preflight);
}

static void
job_ended(const char *job_id, const ErrorData *error, bool cancelled)
{
	open_gates(job_id);
	load_ended(job_id, error, cancelled);
}

const JobStreamHooks stream_aligner = {
	.begin = begin_alignment,
	.check_feeders = check_feeders,
	.snapshots_taken = snapshots_taken,
	.begin_load = load_begin,
	.finish_load = load_finish,
	.job_ended = job_ended,
	.is_destination = is_destination};
