/*-------------------------------------------------------------------------
 * run_job.c
 *	  Lead a copy job through its stages.
 *
 * This runs in the job's coordinator, which holds the source's snapshot.  The first run of a job
 * plans its tasks, and a later one finds out which are left (run_resume.c).  Both then take the
 * same course: schema, rows, resync, sequences, constraints and statistics.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "nodes/bitmapset.h"

#include "base/catalog.h"
#include "base/sorted.h"
#include "base/text.h"
#include "compare/compare.h"
#include "copy/check.h"
#include "copy/foreign_keys.h"
#include "copy/markers.h"
#include "copy/options.h"
#include "copy/run.h"
#include "copy/stages.h"
#include "plan/plan.h"

/* With more tables than this, a copy locks the names of their schemas instead. */
#define MAX_TABLE_LOCKS 100

#define LOCK_ATTEMPTS 20
#define LOCK_RETRY_MS 100

/* Try for advisory locks on the names $1 in exclusive mode, and on the names $2 in shared mode. */
static const char lock_names_sql[] =
	"SELECT coalesce(bool_and(CASE WHEN shared"
	"  THEN pg_try_advisory_lock_shared(hashtext('pg_tandem copy'), hashtext(name))"
	"  ELSE pg_try_advisory_lock(hashtext('pg_tandem copy'), hashtext(name)) END), true)"
	" FROM (SELECT unnest($1::text[]), false UNION SELECT unnest($2::text[]), true)"
	" c(name, shared)";

/*
 * Take session advisory locks on the target for the job's tables, or raise an error if another copy
 * has them.  Two copies into one empty table would both pass preflight, and double its rows.
 *
 * A copy of few tables also locks their schemas in shared mode, so that it conflicts with a copy of
 * many.
 */
static void
lock_target_tables(Job *job)
{
	List *pairs = job->preflight->pairs;
	bool few = list_length(pairs) <= MAX_TABLE_LOCKS;
	List *schemas = NIL;
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, pairs)
	{
		schemas = lappend(schemas, ((TablePair *) lfirst(cell))->source->schema);
		tables = lappend(tables, ((TablePair *) lfirst(cell))->source->sql);
	}

	/* The session of a run that has just ended may take a moment to go. */
	for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++)
	{
		PGresult *locked = remote_query(job->preflight->target, lock_names_sql, 2,
										array_of_texts(few ? tables : schemas),
										array_of_texts(few ? schemas : NIL));

		if (remote_bool(locked, 0, 0))
			return;
		(void) remote_exec(job->preflight->target, "SELECT pg_advisory_unlock_all()");
		sleep_interruptibly(LOCK_RETRY_MS);
	}
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_IN_USE),
			 errmsg("another copy is loading the same tables on node \"%s\"", job->target->name),
			 errhint("Wait for it to end.")));
}

/*
 * Mark the pairs that are to be resynced and not loaded.  A stream's job names them in its options;
 * they hold older rows of the source's, so it is enough to compare and repair them.
 */
static void
mark_tables_to_resync(Job *job)
{
	List *names = sorted_texts(array_parse(option_value(job->options, OPTION_RESYNC)));
	ListCell *cell;

	foreach(cell, names != NIL ? job->preflight->pairs : NIL)
	{
		TablePair *pair = lfirst(cell);

		pair->resync = pair->target != NULL && sorted_has_text(names, pair->source->name);
		if (pair->resync && !option_bool(job->options, OPTION_MIXED))
			job_set_option(job, OPTION_MIXED, "true");
	}
}

/*
 * Return the numbers of the tables that have nothing left to load.  Their rows are not from this
 * run's snapshot.
 */
static List *
stale_tables(Job *job)
{
	Bitmapset *unfinished = NULL;
	List *numbers = NIL;
	ListCell *cell;

	foreach(cell, job_list_table_progress(job->id, PHASE_ROWS))
	{
		const JobTableProgress *table = lfirst(cell);

		if (!table->all_done)
			unfinished = bms_add_member(unfinished, table->table_no);
	}
	foreach(cell, job_list_tables(job->id, JOB_TABLES_ALL))
	{
		const JobTable *table = lfirst(cell);

		if (!bms_is_member(table->table_no, unfinished))
			numbers = lappend_int(numbers, table->table_no);
	}
	return numbers;
}

/* Run the preflight of a new job and store its tasks, or raise the error that preflight found. */
static void
plan_job(Job *job)
{
	CopyPlan *plan;

	mark_tables_to_resync(job);
	plan = copy_check(job->preflight, job->options);
	preflight_raise_if_errors(job->preflight);
	copy_record_shared_tables(job);
	copy_store_tasks(job, plan);
	if (plan->left_out_self)
		job_add_message(job, NOTICE, "extension pg_tandem and its nodes are left out", NULL);
	if (job->preflight->selection->whole)
		copy_report_database_settings(job, plan->owners);
}

/* Record the warnings among the preflight's findings as messages of the job, and clear the list. */
static void
report_new_warnings(Job *job)
{
	job_add_preflight_warnings(job, job->preflight);
	job->preflight->findings = NIL;
}

/*
 * Create the marker table and run the stages before the rows.  Then describe the target's tables
 * again, and raise an error if they do not fit the source's.
 */
static void
create_schema(Job *job)
{
	Preflight *preflight = job->preflight;
	bool has_unlogged = false;
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		has_unlogged |= pair->target != NULL ? pair->target->unlogged : pair->source->unlogged;
	}
	job_set_phase(job, "schema");
	markers_create(job, has_unlogged);
	job_run_tasks(job, STAGE_HEAD, true);
	job_run_tasks(job, STAGE_TABLES, false);
	job_run_tasks(job, STAGE_SCHEMA, true);

	/* Only errors matter here.  Any warning was given when the job was planned. */
	(void) job_target_connection(job);
	preflight_pair_tables(preflight);
	copy_check_pairs(preflight, preflight->pairs);
	if (option_value(job->options, "stream") != NULL)
		copy_check_generated_columns(preflight);
	copy_check_created_tables(job);
	preflight_raise_if_errors(preflight);
	preflight->findings = NIL;
}

/*
 * Record how long each table took, so that later plans can balance the work better.  The times of a
 * job that has had a max_rate say nothing of the work.
 */
static void
save_durations(Job *job)
{
	List *durations;
	ListCell *cell;

	if (job_read_option(job->id, OPTION_MAX_RATE) != NULL)
		return;
	durations = job_list_table_durations(job->id, STAGE_ROWS);
	catalog_begin();
	foreach(cell, durations)
	{
		const JobTableDuration *duration = lfirst(cell);

		durations_save(job->source->name, duration->name, duration->seconds);
	}
	catalog_commit();
}

/*
 * Copy the sequences' positions, and then release the source's snapshot and locks.  The order
 * matters: a TRUNCATE that waits for our locks could restart a sequence.
 */
static void
finish_with_source(Job *job)
{
	job->after_first_steps = NULL;
	job_set_phase(job, "sequences");
	copy_sequences(job->preflight, sequences_list(job->preflight, markers_created_sequences(job)),
				   copy_appends(job->options) ? TARGET_ROWS_APPENDED : TARGET_ROWS_EQUAL);

	/* A stream that follows DDL creates a new table's sequences later.  A cutover sets them. */
	if (option_bool(job->options, OPTION_FOLLOWS_DDL))
		job->preflight->findings = NIL;
	report_new_warnings(job);
	job_release_snapshot(job);
	ereport(DEBUG1, (errmsg_internal("pg_tandem job %s has released its snapshot", job->id_text)));
}

/* Run all tasks that are not done yet.  "resumed" says that an earlier run planned the job. */
static void
run_stages(Job *job, bool resumed)
{
	List *stale = stale_tables(job);
	Preflight *preflight = job->preflight;
	List *keys_at_risk;

	job->pairs = preflight->pairs;
	create_schema(job);
	copy_record_unshared_tables(job);
	keys_at_risk = foreign_keys_at_risk(preflight, resumed || copy_may_delete(job->options));

	ereport(DEBUG1, (errmsg_internal("pg_tandem job %s is loading rows", job->id_text)));
	job_set_phase(job, PHASE_ROWS);

	/*
	 * Unless tables must be resynced, the source is released as soon as the last row is in, while
	 * indexes are still being built.
	 */
	if (!option_bool(job->options, OPTION_MIXED))
		job->after_first_steps = finish_with_source;
	job_run_tasks(job, STAGE_ROWS, false);
	markers_require_complete(job);
	if (option_bool(job->options, OPTION_MIXED))
	{
		compare_resync_tables(job, stale);
		job_set_option(job, OPTION_MIXED, "false");
	}
	if (job->snapshot != NULL)
		finish_with_source(job);

	ereport(DEBUG1, (errmsg_internal("pg_tandem job %s is finishing the schema", job->id_text)));
	job_set_phase(job, "constraints");
	copy_verify_foreign_keys(job, keys_at_risk);

	/* This runs all the stages that are left. */
	job_run_tasks(job, STAGE_STATISTICS, false);
	markers_require_complete(job);
	if (markers_show_crash(job))
		ereport(ERROR,
				(errcode(ERRCODE_CRASH_SHUTDOWN),
				 errmsg("node \"%s\" crashed during the copy, which emptied its unlogged tables",
						job->target->name)));
}

/*
 * Run a copy job to its end, whether it is new or resumed.  This is copy_kind's "run".
 *
 * OPTION_COMPLETE is set before the markers are dropped, so that a job which fails at that last
 * step can be resumed without them.
 */
void
copy_run_job(Job *job)
{
	/*
	 * The destination that a complete job has loaded is streaming by now.  Clear the purpose, so
	 * that job_begin_preflight() does not treat the job as that destination's load again.
	 */
	if (option_bool(job->options, OPTION_COMPLETE))
		job->options = options_add(job->options, "purpose", "");
	(void) job_begin_preflight(job);
	if (!option_bool(job->options, OPTION_COMPLETE))
	{
		bool resumed = job->planned;

		if (!copy_appends(job->options))
		{
			lock_target_tables(job);
			job->relock_target = lock_target_tables;
		}
		job_stream_hooks->check_fed_tables(job);
		if (job->planned)
			copy_prepare_resume(job);
		else
			plan_job(job);
		if (job->alignment != NULL)
			job_stream_hooks->begin_load(job);
		report_new_warnings(job);
		job_report_started();

		run_stages(job, resumed);
		save_durations(job);
		if (job->alignment != NULL)
			job_stream_hooks->finish_load(job);
		job_set_option(job, OPTION_COMPLETE, "true");
	}
	copy_markers_drop(job);
}
