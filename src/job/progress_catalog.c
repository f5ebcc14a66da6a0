/*-------------------------------------------------------------------------
 * progress_catalog.c
 *	  Find out how far a job has got, and correct that record before it is resumed.
 *
 * These are the statements on tandem.job, tandem.job_table and tandem.job_task that other folders
 * need.  None of them checks who owns the job; see arg_job_id() for that.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/catalog.h"

#define TASK_COUNTS_SQL                                       \
	"SELECT count(*) AS total, count(started_at) AS started," \
	" count(*) FILTER (WHERE state = 'done') AS done"         \
	" FROM tandem.job_task WHERE job_id = $1::bigint"

#define JOB_REFERENCES_SQL                                                                 \
	"SELECT job_id, token, pid, tandem.job_state(job_id, state) = 'running' AS is_running" \
	" FROM tandem.job"

const char *const job_state_names[] = {
	"running", "done", "failed", "cancelled", "interrupted", NULL};

/* Write a list of integers as an array literal. */
char *
job_int_array_text(const List *numbers)
{
	StringInfoData array;
	ListCell *cell;

	initStringInfo(&array);
	foreach(cell, numbers)
		array_append_text(&array, int_text(lfirst_int(cell)));
	return array_finish(&array);
}

/* Read a column that holds an array of integers.  A null gives NIL. */
static List *
row_int_list(const CatalogRow *row, const char *column)
{
	List *numbers = NIL;
	ListCell *cell;

	foreach(cell, row_text_list(row, column))
		numbers = lappend_int(numbers, (int) text_to_int(lfirst(cell)));
	return numbers;
}

/*
 * Return a job's state and totals as the view tandem.jobs shows them.  Raises an error if the job
 * has been purged.
 */
JobStatus *
job_read_status(int64 job_id)
{
	const CatalogRow *row = catalog_require_row(
		catalog_query("SELECT state, error, rows, bytes, elapsed,"
					  " (SELECT count(*) FROM tandem.job_table t WHERE t.job_id = j.job_id)"
					  "  AS ntables"
					  " FROM tandem.jobs j WHERE job_id = $1::bigint",
					  1, int_text(job_id)),
		"job");
	JobStatus *status = palloc(sizeof(JobStatus));

	status->state = word_index(row_text(row, "state"), job_state_names);
	status->error = row_text(row, "error");
	status->ntables = row_int64(row, "ntables");
	status->rows = row_int64(row, "rows");
	status->bytes = row_int64(row, "bytes");
	status->elapsed = row_text(row, "elapsed");
	return status;
}

/*
 * Return the stored value of one of a job's options, or NULL if it has no such option.  Raises an
 * error if the job has been purged.
 */
char *
job_read_option(int64 job_id, const char *name)
{
	CatalogResult *result = catalog_query(
		"SELECT options ->> $2 AS value FROM tandem.job WHERE job_id = $1::bigint",
		2, int_text(job_id), name);

	return row_text(catalog_require_row(result, "job"), "value");
}

/*
 * Return the PID of the job's latest coordinator.  That process may have exited, so check
 * job_is_alive() before signalling it.  Raises an error if the job has been purged.
 */
int
job_read_pid(int64 job_id)
{
	CatalogResult *result = catalog_query("SELECT pid FROM tandem.job WHERE job_id = $1::bigint",
										  1, int_text(job_id));

	return (int) row_int64(catalog_require_row(result, "job"), "pid");
}

/* Turn the result of JOB_REFERENCES_SQL into a list of JobReference. */
static List *
job_references(const CatalogResult *result)
{
	List *jobs = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		JobReference *job = palloc(sizeof(JobReference));

		job->id = row_int64(lfirst(cell), "job_id");
		job->token = row_text(lfirst(cell), "token");
		job->pid = (int) row_int64(lfirst(cell), "pid");
		job->is_running = row_bool(lfirst(cell), "is_running");
		jobs = lappend(jobs, job);
	}
	return jobs;
}

/*
 * Return a JobReference for each job of the calling role, of one kind and between two nodes, that
 * has stored its plan and is not done.  The oldest comes first.
 */
List *
job_list_unfinished(const char *kind, const char *source, const char *target)
{
	static const char sql[] =
		JOB_REFERENCES_SQL
		" WHERE owner = $1::oid AND source = $2 AND target = $3"
		"  AND kind = $4 AND planned AND state <> 'done' ORDER BY job_id";

	return job_references(catalog_query(sql, 4, catalog_owner(), source, target, kind));
}

/*
 * Return a JobReference for each job of any role that was started for a stream and a target, has
 * stored its plan and is not done.
 */
List *
job_list_unfinished_for_stream(int64 stream_id, const char *target)
{
	static const char sql[] =
		JOB_REFERENCES_SQL
		" WHERE state <> 'done' AND planned AND options ->> 'stream' = $1 AND target = $2";

	return job_references(catalog_query(sql, 2, int_text(stream_id), target));
}

/*
 * Return a JobReference for each job that is recorded as running, and either was started for a
 * stream and a target or has the id "other_job_id", which may be zero.
 */
List *
job_list_running_for_stream(int64 stream_id, const char *target, int64 other_job_id)
{
	static const char sql[] =
		JOB_REFERENCES_SQL
		" WHERE state = 'running'"
		"  AND (job_id = $3::bigint OR (options ->> 'stream' = $1 AND target = $2))";

	return job_references(
		catalog_query(sql, 3, int_text(stream_id), target, int_text(other_job_id)));
}

/* Return a job's tables as a list of JobTable, ordered by their numbers. */
List *
job_list_tables(int64 job_id, JobTableFilter filter)
{
	CatalogResult *result = catalog_query(
		"SELECT table_no, table_name, created, extra > 0 AS has_extra_rows,"
		"  error IS NOT NULL AS failed"
		" FROM tandem.job_table WHERE job_id = $1::bigint ORDER BY table_no",
		1, int_text(job_id));
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		const CatalogRow *row = lfirst(cell);
		JobTable *table;

		if ((filter == JOB_TABLES_CREATED && !row_bool(row, "created")) ||
			(filter == JOB_TABLES_WITH_EXTRA_ROWS && !row_bool(row, "has_extra_rows")) ||
			(filter == JOB_TABLES_FAILED && !row_bool(row, "failed")))
			continue;
		table = palloc(sizeof(JobTable));
		table->table_no = (int) row_int64(row, "table_no");
		table->name = row_text(row, "table_name");
		table->created = row_bool(row, "created");
		tables = lappend(tables, table);
	}
	return tables;
}

/* Return only the names of the tables that job_list_tables() returns. */
List *
job_list_table_names(int64 job_id, JobTableFilter filter)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, job_list_tables(job_id, filter))
		names = lappend(names, ((JobTable *) lfirst(cell))->name);
	return names;
}

/* Return the names of the tables of all running jobs of one kind and target, of any role. */
List *
job_list_tables_in_progress(const char *kind, const char *target)
{
	CatalogResult *result = catalog_query(
		"SELECT ARRAY(SELECT table_name FROM tandem.job JOIN tandem.job_table USING (job_id)"
		" WHERE target = $1 AND kind = $2 AND tandem.job_state(job_id, state) = 'running')"
		" AS names",
		2, target, kind);

	return row_text_list(catalog_first_row(result), "names");
}

/* Return the names of the tables that some tasks belong to, once for each task. */
List *
job_list_tables_of_tasks(int64 job_id, const List *task_numbers)
{
	CatalogResult *result = catalog_query(
		"SELECT ARRAY(SELECT table_name FROM tandem.job_task JOIN tandem.job_table"
		" USING (job_id, table_no)"
		" WHERE job_id = $1::bigint AND task_no IN (SELECT unnest($2::int[]))) AS names",
		2, int_text(job_id), job_int_array_text(task_numbers));

	return row_text_list(catalog_first_row(result), "names");
}

/* Delete a job's tables, so that job_add_table() can store others.  Its tasks stay. */
void
job_delete_tables(int64 job_id)
{
	(void) catalog_query("DELETE FROM tandem.job_table WHERE job_id = $1::bigint",
						 1, int_text(job_id));
}

/*
 * Return a JobTableProgress for each table that has tasks in a phase, ordered by the tables'
 * numbers.  A NULL phase stands for all phases.
 */
List *
job_list_table_progress(int64 job_id, const char *phase)
{
	/*
	 * The planner may know nothing yet of this job's rows, and then a join would take quadratic
	 * time.  OFFSET 0 forces a look-up by primary key for each table.
	 */
	CatalogResult *result = catalog_query(
		"SELECT * FROM (SELECT table_no, bool_and(state = 'done') AS all_done,"
		"   array_agg(task_no ORDER BY task_no) FILTER (WHERE state = 'done') AS done_tasks"
		"  FROM tandem.job_task WHERE job_id = $1::bigint AND phase = coalesce($2, phase)"
		"  GROUP BY table_no) k,"
		" LATERAL (SELECT table_name, created FROM tandem.job_table t"
		"  WHERE job_id = $1::bigint AND t.table_no = k.table_no OFFSET 0) t"
		" ORDER BY table_no",
		2, int_text(job_id), phase);
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		const CatalogRow *row = lfirst(cell);
		JobTableProgress *table = palloc(sizeof(JobTableProgress));

		table->table_no = (int) row_int64(row, "table_no");
		table->name = row_text(row, "table_name");
		table->created = row_bool(row, "created");
		table->all_done = row_bool(row, "all_done");
		table->done_tasks = row_int_list(row, "done_tasks");
		tables = lappend(tables, table);
	}
	return tables;
}

/*
 * Return a JobTableDuration for each table, which adds up its tasks in one stage.  A table is left
 * out if one of those has not finished, or seems to have finished before it started.
 */
List *
job_list_table_durations(int64 job_id, int stage)
{
	CatalogResult *result = catalog_query(
		"SELECT table_name, extract(epoch FROM sum(finished_at - started_at)) AS seconds"
		" FROM tandem.job_task JOIN tandem.job_table USING (job_id, table_no)"
		" WHERE job_id = $1::bigint AND stage = $2::int GROUP BY table_name"
		" HAVING bool_and(coalesce(finished_at >= started_at, false))",
		2, int_text(job_id), int_text(stage));
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		JobTableDuration *table = palloc(sizeof(JobTableDuration));

		table->name = row_text(lfirst(cell), "table_name");
		table->seconds = row_double(lfirst(cell), "seconds");
		tables = lappend(tables, table);
	}
	return tables;
}

/* Read the result of TASK_COUNTS_SQL. */
static TaskCounts
task_counts(const CatalogResult *result)
{
	const CatalogRow *row = catalog_first_row(result);
	TaskCounts counts;

	counts.total = row_int64(row, "total");
	counts.started = row_int64(row, "started");
	counts.done = row_int64(row, "done");
	counts.not_done = counts.total - counts.done;
	return counts;
}

/* Count a job's tasks in one phase.  A NULL phase stands for all phases. */
TaskCounts
job_count_tasks(int64 job_id, const char *phase)
{
	return task_counts(catalog_query(TASK_COUNTS_SQL " AND phase = coalesce($2, phase)",
									 2, int_text(job_id), phase));
}

/* Count a job's tasks in a range of stages, including both ends. */
TaskCounts
job_count_tasks_in_stages(int64 job_id, int first_stage, int last_stage)
{
	return task_counts(
		catalog_query(TASK_COUNTS_SQL " AND stage BETWEEN $2::int AND $3::int",
					  3, int_text(job_id), int_text(first_stage), int_text(last_stage)));
}

/* Return the numbers of the tasks of one phase that are done, as an ascending integer list. */
List *
job_list_done_tasks(int64 job_id, const char *phase)
{
	CatalogResult *result = catalog_query(
		"SELECT ARRAY(SELECT task_no FROM tandem.job_task"
		" WHERE job_id = $1::bigint AND phase = $2 AND state = 'done' ORDER BY task_no) AS tasks",
		2, int_text(job_id), phase);

	return row_int_list(catalog_first_row(result), "tasks");
}

/*
 * Make the tasks in a list of TaskResult the only ones that count as done.  A task that was done
 * and is not in the list becomes pending.  This is for a kind of job that keeps the true record on
 * the target, because the rows here are committed later than the work, and may be lost in a crash.
 */
void
job_set_done_tasks(int64 job_id, const List *results)
{
	List *numbers = NIL;
	List *rows = NIL;
	List *bytes = NIL;
	ListCell *cell;

	foreach(cell, results)
	{
		const TaskResult *result = lfirst(cell);

		numbers = lappend_int(numbers, result->number);
		rows = lappend(rows, int_text(result->rows));
		bytes = lappend(bytes, int_text(result->bytes));
	}
	(void) catalog_query(
		"UPDATE tandem.job_task k"
		" SET state = CASE WHEN m.task_no IS NULL THEN 'pending' ELSE 'done' END,"
		"  rows = coalesce(m.rows, 0), bytes = coalesce(m.bytes, 0)"
		" FROM tandem.job_task t"
		"  LEFT JOIN unnest($2::int[], $3::bigint[], $4::bigint[]) m(task_no, rows, bytes)"
		"  USING (task_no)"
		" WHERE t.job_id = $1::bigint AND (k.job_id, k.task_no) = (t.job_id, t.task_no)"
		"  AND (k.state = 'done') = (m.task_no IS NULL)",
		4, int_text(job_id), job_int_array_text(numbers), array_of_texts(rows),
		array_of_texts(bytes));
}

/* Make some tasks pending again.  The caller must have undone their work on the target. */
void
job_reset_tasks(int64 job_id, const List *task_numbers)
{
	(void) catalog_query(
		"UPDATE tandem.job_task SET state = 'pending', rows = 0, bytes = 0, finished_at = NULL"
		" WHERE job_id = $1::bigint AND task_no = ANY ($2::int[])",
		2, int_text(job_id), job_int_array_text(task_numbers));
}

/* Set Task.sql of some tasks to the empty string, and clear their Task.flag. */
void
job_clear_task_sql_and_flag(int64 job_id, const List *task_numbers)
{
	(void) catalog_query("UPDATE tandem.job_task SET sql = '', flag = false"
						 " WHERE job_id = $1::bigint AND task_no = ANY ($2::int[])",
						 2, int_text(job_id), job_int_array_text(task_numbers));
}

/* Clear Task.flag of all of a job's tasks. */
void
job_clear_task_flags(int64 job_id)
{
	(void) catalog_query(
		"UPDATE tandem.job_task SET flag = false WHERE job_id = $1::bigint AND flag",
		1, int_text(job_id));
}

/* Give the tasks of a phase that are not done another phase, with or without their "sql". */
void
job_convert_tasks(int64 job_id, const char *phase, const char *into, bool keep_sql)
{
	(void) catalog_query("UPDATE tandem.job_task SET phase = $3,"
						 "  sql = coalesce(CASE WHEN $4::bool THEN sql END, '')"
						 " WHERE job_id = $1::bigint AND phase = $2 AND state <> 'done'",
						 4, int_text(job_id), phase, into, bool_text(keep_sql));
}
