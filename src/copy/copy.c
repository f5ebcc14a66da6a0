/*-------------------------------------------------------------------------
 * copy.c
 *	  tandem.copy(), and the course of a copy job.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/call.h"
#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "compare/compare.h"
#include "copy/append.h"
#include "copy/copy.h"
#include "plan/plan.h"
#include "route/route.h"

PG_FUNCTION_INFO_V1(tandem_copy);

/* With more tables than this, a copy claims their schemas instead. */
#define MAX_TABLE_CLAIMS 100
#define CLAIM_ATTEMPTS 20
#define CLAIM_RETRY_MS 100

Datum
tandem_copy(PG_FUNCTION_ARGS)
{
	char *target = arg_text(fcinfo, 0, "target");
	char *source = arg_text(fcinfo, 2, "source");
	List *options = options_add_list(NIL, "tables", arg_tables(fcinfo, 1));
	int64 id;

	options = options_add_list(options, OPTION_APPROVE, arg_tables(fcinfo, 1));
	options = options_add_list(options, "exclude", arg_text_list(fcinfo, 3, "exclude"));
	options = options_add(options, "workers", int_text(arg_workers(fcinfo, 4)));
	options = options_add(options, "if_exists", if_exists_words[arg_word(fcinfo, 5, "if_exists", if_exists_words)]);
	options = options_add(options, "owners", bool_text(arg_bool(fcinfo, 6, "owners")));
	id = job_start(copy_kind.name, source, target, options, arg_bool(fcinfo, 7, "wait"));

	srf_begin(fcinfo);
	srf_add_row(fcinfo, store_row(catalog_query("SELECT job_id, state, (SELECT count(*) FROM tandem.job_table t WHERE t.job_id = j.job_id),"
												" rows, bytes, elapsed FROM tandem.jobs j WHERE job_id = $1::bigint",
												1, int_text(id)),
								  "job"));
	return (Datum) 0;
}

/* Two copies into one empty table would both pass preflight, and double its rows. */
static void
claim_target_tables(Job *job)
{
	List *pairs = job->preflight->pairs;
	bool few = list_length(pairs) <= MAX_TABLE_CLAIMS;
	List *schemas = NIL;
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, pairs)
	{
		schemas = lappend(schemas, ((TablePair *) lfirst(cell))->source->schema);
		tables = lappend(tables, ((TablePair *) lfirst(cell))->source->sql);
	}

	/* The session of a run that has just ended may take a moment to go. */
	for (int attempt = 0; attempt < CLAIM_ATTEMPTS; attempt++)
	{
		if (remote_bool(remote_query(job->preflight->target,
									 "SELECT coalesce(bool_and(CASE WHEN shared"
									 "  THEN pg_try_advisory_lock_shared(hashtext('pg_tandem copy'), hashtext(name))"
									 "  ELSE pg_try_advisory_lock(hashtext('pg_tandem copy'), hashtext(name)) END), true)"
									 " FROM (SELECT unnest($1::text[]), false UNION SELECT unnest($2::text[]), true) c(name, shared)",
									 2, array_of_texts(few ? tables : schemas), array_of_texts(few ? schemas : NIL)),
						0, 0))
			return;
		(void) remote_exec(job->preflight->target, "SELECT pg_advisory_unlock_all()");
		sleep_interruptibly(CLAIM_RETRY_MS);
	}
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_IN_USE),
			 errmsg("another copy is loading the same tables on node \"%s\"", job->target->name),
			 errhint("Wait for it to end.")));
}

/* A stream's job may name tables that hold older rows of the source's, and only need levelling. */
static void
mark_levelled_tables(Job *job)
{
	List *names = sorted_texts(array_parse(option_value(job->options, "level")));
	ListCell *cell;

	foreach(cell, names != NIL ? job->preflight->pairs : NIL)
	{
		TablePair *pair = lfirst(cell);

		pair->resync = pair->target != NULL && sorted_has_text(names, pair->source->name);
		if (pair->resync && !option_bool(job->options, OPTION_MIXED))
			job_set_option(job, OPTION_MIXED, "true");
	}
}

/* The tables that have nothing left to load, so that their rows are not from this run's snapshot. */
static List *
stale_tables(Job *job)
{
	CatalogResult *tables = catalog_query("SELECT table_no FROM tandem.job_table WHERE job_id = $1::bigint EXCEPT SELECT table_no FROM tandem.job_task"
										  " WHERE job_id = $1::bigint AND phase = '" PHASE_ROWS "' AND state <> 'done' ORDER BY 1",
										  1, job->id_text);
	List *numbers = NIL;

	for (int row = 0; row < tables->count; row++)
		numbers = lappend_int(numbers, text_to_int(tables->values[row][0]));
	return numbers;
}

static void
plan_job(Job *job)
{
	CopyPlan *plan;

	mark_levelled_tables(job);
	plan = copy_check(job->preflight, job->options);
	preflight_raise_if_errors(job->preflight);
	append_note_shared(job);
	copy_store_tasks(job, plan);
	if (plan->left_out_ours)
		job_add_message(job, NOTICE, "extension pg_tandem and its nodes are left out", NULL);
	if (job->preflight->selection->whole)
		database_report(job, plan->owners);
}

static void
say_new_warnings(Job *job)
{
	job_add_preflight_warnings(job, job->preflight);
	job->preflight->findings = NIL;
}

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

	/* What is worth a warning here has had one. */
	(void) job_target_connection(job);
	preflight_pair_tables(preflight);
	copy_check_pairs(preflight, preflight->pairs);
	copy_check_created_tables(job);
	preflight_raise_if_errors(preflight);
	preflight->findings = NIL;
}

static void
save_durations(Job *job)
{
	CatalogResult *tables = catalog_query("SELECT table_name, extract(epoch FROM sum(finished_at - started_at))"
										  " FROM tandem.job_task JOIN tandem.job_table USING (job_id, table_no)"
										  " WHERE job_id = $1::bigint AND stage = $2::int GROUP BY table_name"
										  " HAVING bool_and(coalesce(finished_at >= started_at, false))",
										  2, job->id_text, int_text(STAGE_ROWS));

	catalog_begin();
	for (int row = 0; row < tables->count; row++)
		durations_save(job->source->name, tables->values[row][0], strtod(tables->values[row][1], NULL));
	catalog_commit();
}

/* The sequences are read before the locks go, lest a TRUNCATE that waits for them restart one. */
static void
leave_source(Job *job)
{
	job->after_first_steps = NULL;
	job_set_phase(job, "sequences");
	copy_sequences(job->preflight, job_appends(job) ? TARGET_ROWS_APPENDED : TARGET_ROWS_EQUAL,
				   markers_created_sequences(job));
	say_new_warnings(job);
	job_release_snapshot(job);
}

static void
do_tasks(Job *job, bool resumed)
{
	List *stale = stale_tables(job);
	Preflight *preflight = job->preflight;
	List *doubtful_keys;

	job->pairs = preflight->pairs;
	create_schema(job);
	append_note_emptied(job);
	doubtful_keys = keys_in_doubt(preflight, resumed || copy_may_delete(job->options));

	job_set_phase(job, PHASE_ROWS);
	if (!option_bool(job->options, OPTION_MIXED))
		job->after_first_steps = leave_source;
	job_run_tasks(job, STAGE_ROWS, false);
	markers_check_kept(job);
	if (option_bool(job->options, OPTION_MIXED))
	{
		compare_resync_tables(job, stale);
		job_set_option(job, OPTION_MIXED, "false");
	}
	if (job->snapshot != NULL)
		leave_source(job);

	job_set_phase(job, "constraints");
	keys_verify(job, doubtful_keys);
	job_run_tasks(job, STAGE_STATISTICS, false);
	markers_check_kept(job);
	if (markers_show_crash(job))
		ereport(ERROR,
				(errcode(ERRCODE_CRASH_SHUTDOWN),
				 errmsg("node \"%s\" crashed during the copy, which emptied its unlogged tables", job->target->name)));
}

static void
run_copy(Job *job)
{
	/* Its destination is streaming by now, and no longer the job's. */
	if (option_bool(job->options, OPTION_COMPLETE))
		job->options = options_add(job->options, "purpose", "");
	(void) job_begin_preflight(job);
	if (!option_bool(job->options, OPTION_COMPLETE))
	{
		bool resumed = job->planned;

		if (!job_appends(job))
		{
			claim_target_tables(job);
			job->relock_target = claim_target_tables;
		}
		job_stream_hooks->check_feeders(job);
		if (job->planned)
			copy_resume(job);
		else
			plan_job(job);
		if (job->alignment != NULL)
			job_stream_hooks->begin_load(job);
		say_new_warnings(job);
		job_report_started();

		do_tasks(job, resumed);
		save_durations(job);
		if (job->alignment != NULL)
			job_stream_hooks->finish_load(job);
		job_set_option(job, OPTION_COMPLETE, "true");
	}
	copy_markers_drop(job);
}

/*
 * May a statement that is allowed to fail do so for this reason?  One that reads a foreign table
 * may find that its server or file is out of the target's reach.
 */
static bool
is_forgivable(int sqlstate)
{
	int category = ERRCODE_TO_CATEGORY(sqlstate);

	if (sqlstate == ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION ||
		sqlstate == ERRCODE_UNDEFINED_FILE)
		return true;
	return !sqlstate_is_transient(sqlstate) && sqlstate != ERRCODE_UNIQUE_VIOLATION &&
		   category != ERRCODE_INSUFFICIENT_RESOURCES && category != ERRCODE_OPERATOR_INTERVENTION &&
		   category != ERRCODE_SYSTEM_ERROR && category != ERRCODE_INTERNAL_ERROR;
}

static void
run_statements(Worker *worker, Task *task)
{
	int keep = strcmp(task->phase, PHASE_VIEWS) == 0 ? KEEP_NOTHING : KEEP_FOR_DUMP;
	PGresult *result;

	marker_begin(
		worker, task,
		psprintf("%s;\n%s;\nCOMMIT", default_settings_sql(worker_target(worker), keep), task->sql));
	result = remote_try_finish(worker->target);
	if (task->label != NULL && remote_failed(result) && is_forgivable(remote_sqlstate(result)))
	{
		job_add_message(worker->job, WARNING,
						psprintf("%s is left out: %s", task->label, sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY))),
						NULL);
		(void) remote_exec(worker->target, "ROLLBACK");
		marker_begin(worker, task, "COMMIT");
		result = remote_try_finish(worker->target);
	}
	(void) marker_is_new(worker, task, result);
}

static void
run_copy_task(Worker *worker, Task *task)
{
	if (task->stage == STAGE_COMPARE)
		repair_run_task(worker, task);
	else if (strcmp(task->phase, PHASE_ROWS) == 0)
		copy_rows(worker, task);
	else if (strcmp(task->phase, PHASE_LARGE_OBJECTS) == 0)
		copy_large_objects(worker, task);
	else
		run_statements(worker, task);
}

static void
preflight_copy(Preflight *preflight, List *options)
{
	(void) copy_check(preflight, options);
	fed_tables_check_unclaimed(preflight, NIL);
}

const JobKind copy_kind = {
	.name = "copy",
	.writes = true,
	.preflight = preflight_copy,
	.run = run_copy,
	.run_task = run_copy_task,
	.abandon = markers_abandon};
