/*-------------------------------------------------------------------------
 * run_catalog.c
 *	  Record the state of a job and of its tasks, for its coordinator and workers.
 *
 * The recorded state of a job changes only here:
 *
 *	(new) -> running								  job_record_new()
 *	running -> done, failed or cancelled			  job_record_end()
 *	running, failed or cancelled -> running			  job_record_resumed()
 *
 * A job whose coordinator has died stays "running", and the views show it as "interrupted".
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "job/catalog.h"

/* The states as they are stored, by TaskState. */
const char *const task_state_names[] = {"pending", "running", "done", "failed", NULL};

/*
 * Insert a running job that is owned by the current role and coordinated by this process, and
 * return its id.  "options" is the result of options_text().  The caller must lock the job before
 * it commits, or the job would appear to be interrupted.
 */
int64
job_record_new(const char *kind, const char *source, const char *target, const char *options)
{
	CatalogResult *result = catalog_query(
		"INSERT INTO tandem.job (owner, kind, source, target, options, pid, phase)"
		" VALUES ($1::oid, $2, $3, $4, jsonb_object($5::text[]), pg_backend_pid(), 'preflight')"
		" RETURNING job_id",
		5, catalog_owner(), kind, source, target, options);

	return row_int64(catalog_first_row(result), "job_id");
}

/*
 * Record that this process has resumed a job.  Its errors are cleared, and the tasks that had
 * failed or were running become pending.  Returns false if the job is done or gone.  The caller
 * must have locked the job, and be in a catalog_begin() block.
 */
bool
job_record_resumed(int64 job_id)
{
	char *id = int_text(job_id);
	CatalogResult *result;

	/* Set "paused" so that the job's elapsed time goes on from where it stopped. */
	result = catalog_query(
		"UPDATE tandem.job j SET state = 'running', pid = pg_backend_pid(), finished_at = NULL,"
		"  paused = clock_timestamp() - started_at"
		"   - (SELECT elapsed FROM tandem.jobs v WHERE v.job_id = j.job_id),"
		"  altered_after = DEFAULT, altered_share = DEFAULT,"
		"  error = NULL, error_code = NULL, error_detail = NULL, error_hint = NULL"
		" WHERE job_id = $1::bigint AND state <> 'done'",
		1, id);
	if (result->processed == 0)
		return false;

	(void) catalog_query("UPDATE tandem.job_table SET error = NULL WHERE job_id = $1::bigint",
						 1, id);
	(void) catalog_query(
		"UPDATE tandem.job_task SET state = 'pending', rows = 0, bytes = 0, finished_at = NULL"
		" WHERE job_id = $1::bigint AND state IN ('running', 'failed')",
		1, id);
	return true;
}

/*
 * Record that a job is done, has failed or was cancelled, and notify the channel "tandem".  Tasks
 * that were running become pending.  "error" is stored only for JOB_FAILED.  The caller must be in
 * a catalog_begin() block.
 */
void
job_record_end(int64 job_id, JobState state, const ErrorData *error)
{
	char *id = int_text(job_id);
	bool failed = state == JOB_FAILED;

	Assert(state == JOB_DONE || state == JOB_FAILED || state == JOB_CANCELLED);
	(void) catalog_query("UPDATE tandem.job_task SET state = 'pending', rows = 0, bytes = 0"
						 " WHERE job_id = $1::bigint AND state = 'running'",
						 1, id);
	(void) catalog_query(
		"WITH ended AS (UPDATE tandem.job SET state = $2, finished_at = clock_timestamp(),"
		"  phase = CASE WHEN $2 <> 'done' THEN phase END,"
		"  error = $3, error_code = $4, error_detail = $5, error_hint = $6"
		"  WHERE job_id = $1::bigint RETURNING job_id, kind, state)"
		" SELECT pg_notify('tandem', to_jsonb(ended)::text) FROM ended",
		6, id, job_state_names[state],
		failed ? error->message : NULL, failed ? unpack_sql_state(error->sqlerrcode) : NULL,
		failed ? error->detail : NULL, failed ? error->hint : NULL);
}

/*
 * Record the processes of this server, given as an integer list, that one of the job's connections
 * is waiting for.  See job_is_blocked_by_session().
 */
void
job_record_blockers(int64 job_id, const List *pids)
{
	(void) catalog_query(
		"UPDATE tandem.job SET blocker_pids = $2::int[], blocked_at = clock_timestamp()"
		" WHERE job_id = $1::bigint",
		2, int_text(job_id), job_int_array_text(pids));
}

/* Set the job's phase to that of the largest running task of the earliest stage and step. */
void
job_record_current_phase(int64 job_id)
{
	(void) catalog_query(
		"UPDATE tandem.job j SET phase = k.phase"
		" FROM (SELECT phase FROM tandem.job_task WHERE job_id = $1::bigint AND state = 'running'"
		"  ORDER BY stage, step, work DESC LIMIT 1) k"
		" WHERE job_id = $1::bigint AND j.phase <> k.phase",
		1, int_text(job_id));
}

/*
 * Refresh the planner's statistics of the jobs' tables and tasks, unless that would have to wait.
 */
void
job_analyze_catalog(void)
{
	(void) catalog_query("ANALYZE (SKIP_LOCKED) tandem.job_table (job_id, table_no, open, error),"
						 " tandem.job_task (job_id, table_no, stage, phase, state)",
						 0);
}

/*
 * Return a PendingTask for each pending task up to a stage, in the order of the queue; see queue.c.
 * The chains are numbered over all tasks, so a chain stays one even if its first task is done.
 */
List *
job_list_pending_tasks(int64 job_id, int last_stage)
{
	CatalogResult *result = catalog_query(
		"SELECT task_no, stage, step, table_no, chain FROM ("
		"  SELECT *, count(*) FILTER (WHERE NOT chained) OVER (ORDER BY task_no) AS chain"
		"  FROM tandem.job_task WHERE job_id = $1::bigint AND stage <= $2::int) t"
		" WHERE state = 'pending' ORDER BY stage, step = 0, task_no",
		2, int_text(job_id), int_text(last_stage));
	List *tasks = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		const CatalogRow *row = lfirst(cell);
		PendingTask *task = palloc(sizeof(PendingTask));

		task->number = (int) row_int64(row, "task_no");
		task->stage = (int) row_int64(row, "stage");
		task->step = (int) row_int64(row, "step");
		task->table_no = (int) row_int64(row, "table_no");
		task->chain = (int) row_int64(row, "chain");
		tasks = lappend(tasks, task);
	}
	return tasks;
}

/*
 * Record that a worker has taken a task, and return the task.  The fields that only serve planning
 * (chained, bucket and work) are left zero.
 */
Task *
task_record_start(int64 job_id, int number, int worker)
{
	CatalogResult *result = catalog_query(
		"UPDATE tandem.job_task SET state = 'running', worker = $3::int,"
		"  started_at = clock_timestamp(), finished_at = NULL, rows = 0, bytes = 0, share = 0"
		" WHERE job_id = $1::bigint AND task_no = $2::int"
		" RETURNING stage, step, phase, table_no, predicate, sql, label, flag, expected_bytes",
		3, int_text(job_id), int_text(number), int_text(worker));
	const CatalogRow *row = catalog_require_row(result, "task");
	Task *task = palloc0(sizeof(Task));

	task->number = number;
	task->stage = (int) row_int64(row, "stage");
	task->step = (int) row_int64(row, "step");
	task->phase = row_text(row, "phase");
	task->table_no = (int) row_int64(row, "table_no");
	task->predicate = row_text(row, "predicate");
	task->sql = row_text(row, "sql");
	task->label = row_text(row, "label");
	task->flag = row_bool(row, "flag");
	task->expected_bytes = row_int64(row, "expected_bytes");
	return task;
}

/* Record a task's state with its progress.  Any state but TASK_RUNNING ends the task. */
void
task_record_state(int64 job_id, const Task *task, TaskState state)
{
	(void) catalog_query(
		"UPDATE tandem.job_task SET state = $3, rows = $4::bigint, bytes = $5::bigint,"
		"  share = $6::numeric, finished_at = CASE WHEN $3 <> 'running' THEN clock_timestamp() END"
		" WHERE job_id = $1::bigint AND task_no = $2::int",
		6, int_text(job_id), int_text(task->number), task_state_names[state],
		int_text(task->rows), int_text(task->bytes), psprintf("%.6f", task->share));
}
