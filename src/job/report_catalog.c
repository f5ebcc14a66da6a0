/*-------------------------------------------------------------------------
 * report_catalog.c
 *	  Read what tandem.report() shows of a job.
 *
 * The caller must have checked that the current role may see the job.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/shortest_dec.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/report.h"

/* Read the figures of a job.  Raises an error if the job has been purged. */
JobSummary *
report_read_summary(int64 job_id)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT v.kind, v.source, v.target, v.state, v.phase, v.percent,"
		"  (SELECT count(*) FROM tandem.job_table WHERE job_id = $1::bigint) AS ntables,"
		"  v.rows, v.bytes, v.bytes_per_second,"
		"  extract(epoch FROM v.elapsed) AS elapsed, extract(epoch FROM v.eta) AS eta,"
		"  extract(epoch FROM nullif(j.paused, '0')) AS paused,"
		"  to_char(j.started_at AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS') AS started_at,"
		"  j.error, j.error_code, j.error_detail, j.error_hint"
		" FROM tandem.jobs v JOIN tandem.job j USING (job_id) WHERE job_id = $1::bigint",
		1, int_text(job_id)));
	JobSummary *job = palloc(sizeof(JobSummary));

	if (row == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("job %s does not exist", int_text(job_id)),
				 errdetail("It was just purged.")));
	job->id = job_id;
	job->kind = row_text(row, "kind");
	job->source = row_text(row, "source");
	job->target = row_text(row, "target");
	job->state = word_index(row_text(row, "state"), job_state_names);
	job->phase = row_text(row, "phase");
	job->percent = row_double(row, "percent");
	job->ntables = row_int64(row, "ntables");
	job->rows = row_int64(row, "rows");
	job->bytes = row_int64(row, "bytes");
	job->bytes_per_second = row_int64(row, "bytes_per_second");
	job->started_at = row_text(row, "started_at");
	job->elapsed = row_double(row, "elapsed");
	job->was_resumed = !row_is_null(row, "paused");
	job->paused = row_double(row, "paused");
	job->has_eta = !row_is_null(row, "eta");
	job->eta = row_double(row, "eta");
	job->error = row_text(row, "error");
	job->error_code = row_text(row, "error_code");
	job->error_detail = row_text(row, "error_detail");
	job->error_hint = row_text(row, "error_hint");
	return job;
}

/* Find out whether any of a job's tables needs the user's attention. */
JobTableTotals
report_read_table_totals(int64 job_id)
{
	const CatalogRow *row = catalog_first_row(
		catalog_query("SELECT count(error) > 0 AS failed,"
					  "  sum(missing + extra + changed) > 0 AS differences,"
					  "  bool_or(open OR unsettled > 0) AS unsettled,"
					  "  (SELECT differing_definitions > 0 FROM tandem.job"
					  "   WHERE job_id = $1::bigint) AS definitions"
					  " FROM tandem.job_table WHERE job_id = $1::bigint",
					  1, int_text(job_id)));
	JobTableTotals totals;

	totals.any_failed = row_bool(row, "failed");
	totals.any_definitions = row_bool(row, "definitions");
	totals.any_differences = row_bool(row, "differences");
	totals.any_unsettled = row_bool(row, "unsettled");
	return totals;
}

/*
 * Make a ReportTable of the named columns of a result.  The result must also have a column "total",
 * with the number of rows before its LIMIT.
 */
static ReportTable
table_of_result(const CatalogResult *result, const char *const *columns, int ncolumns)
{
	ReportTable table = {0};
	ListCell *cell;

	foreach(cell, result->rows)
	{
		char **cells = palloc(ncolumns * sizeof(char *));

		for (int i = 0; i < ncolumns; i++)
			cells[i] = row_text(lfirst(cell), columns[i]);
		table.rows = lappend(table.rows, cells);
		table.total = row_int64(lfirst(cell), "total");
	}
	return table;
}

/* Return the name and the error of the first 100 tables that have failed. */
ReportTable
report_read_failed_tables(int64 job_id)
{
	static const char *const columns[] = {"table_name", "error"};
	CatalogResult *result = catalog_query(
		"SELECT table_name, error, count(*) OVER () AS total FROM tandem.job_table"
		" WHERE job_id = $1::bigint AND error IS NOT NULL ORDER BY table_no LIMIT 100",
		1, int_text(job_id));

	return table_of_result(result, columns, lengthof(columns));
}

/*
 * Return the name, rows, bytes and seconds of the 15 slowest tables.  A table's seconds are the sum
 * over its tasks, which may have run side by side.  An unfinished task counts until "elapsed".
 */
ReportTable
report_read_slowest_tables(int64 job_id, double elapsed)
{
	static const char *const columns[] = {"table_name", "rows", "bytes", "seconds"};
	CatalogResult *result = catalog_query(
		"SELECT (SELECT table_name FROM tandem.job_table"
		"   WHERE job_id = $1::bigint AND table_no = s.table_no) AS table_name,"
		"  rows, bytes, seconds, total FROM ("
		"  SELECT table_no, sum(rows) AS rows, sum(bytes) AS bytes, count(*) OVER () AS total,"
		"   sum(greatest(date_part('epoch', coalesce(k.finished_at,"
		"    j.started_at + j.paused + make_interval(secs => $2::float8)) - k.started_at), 0))"
		"    AS seconds"
		"  FROM tandem.job j JOIN tandem.job_task k USING (job_id)"
		"  WHERE job_id = $1::bigint AND k.state <> 'pending' AND table_no IS NOT NULL"
		"  GROUP BY table_no ORDER BY seconds DESC, table_no LIMIT 15) s"
		" ORDER BY seconds DESC, table_no",
		2, int_text(job_id), double_to_shortest_decimal(elapsed));

	return table_of_result(result, columns, lengthof(columns));
}

/*
 * Return the level and the text of 100 of the job's messages.  Warnings come first, so that no
 * number of notices can crowd one out.
 */
ReportTable
report_read_messages(int64 job_id)
{
	static const char *const columns[] = {"level", "message"};
	CatalogResult *result = catalog_query(
		"SELECT level, concat(message, E'\\nHint: ' || hint) AS message, count(*) OVER () AS total"
		" FROM tandem.job_message"
		" WHERE job_id = $1::bigint ORDER BY level <> 'warning', message_no LIMIT 100",
		1, int_text(job_id));

	return table_of_result(result, columns, lengthof(columns));
}

/*
 * When each task of job $1 ran, on a time axis of $2 seconds that leaves out the job's pauses.
 *
 * A job that was resumed may have stood still for days.  Only the sum of its pauses is recorded, so
 * that much time is cut out of the longest gaps in which no task ran.
 *
 * A task that was running when the job ended is pending again, and keeps its start.  It is shown as
 * running until the end, unless the job has been resumed since.
 */
static const char task_timings_sql[] =
	"WITH job AS MATERIALIZED ("
	"  SELECT started_at, state, extract(epoch FROM paused)::float8 AS paused"
	"  FROM tandem.job WHERE job_id = $1::bigint),"
	" task AS (SELECT k.task_no, k.worker, k.phase, k.table_no, k.state, k.rows, k.bytes,"
	"   date_part('epoch', k.started_at - j.started_at) AS start,"
	"   coalesce(date_part('epoch', k.finished_at - j.started_at), $2::float8 + j.paused) AS stop"
	"  FROM tandem.job_task k, job j WHERE k.job_id = $1::bigint AND k.started_at IS NOT NULL"
	"   AND (k.state <> 'pending' OR (j.state <> 'running' AND j.paused = 0))),"
	" gaps AS (SELECT *, greatest(start - coalesce(max(stop) OVER earlier, 0), 0) AS gap FROM task"
	"  WINDOW earlier AS"
	"   (ORDER BY start, task_no ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)),"
	" cuts AS (SELECT gaps.*, least(gap, greatest(paused + gap - sum(gap) OVER longer, 0)) AS cut"
	"  FROM gaps, job WINDOW longer AS (ORDER BY gap DESC, task_no))"
	" SELECT worker, start - sum(cut) OVER (ORDER BY start) AS shown_start,"
	"  stop - start AS duration, phase, table_no, state, rows, bytes"
	" FROM cuts ORDER BY worker, start, task_no";

/*
 * Return a TaskTiming for each task that was started, ordered by worker and then by start.
 * "elapsed" is the job's elapsed time, at which its unfinished tasks end.
 */
List *
report_read_task_timings(int64 job_id, double elapsed)
{
	CatalogResult *result =
		catalog_query(task_timings_sql, 2, int_text(job_id), psprintf("%.6f", elapsed));
	List *tables = job_list_tables(job_id, JOB_TABLES_ALL);
	int last_table_no = tables != NIL ? Max(((JobTable *) llast(tables))->table_no, 0) : 0;
	const char **names = palloc0((last_table_no + 1) * sizeof(char *));
	List *timings = NIL;
	ListCell *cell;

	/*
	 * Look the names up here.  A join would take quadratic time under the plan that it gets while
	 * the statistics know nothing of this job.
	 */
	foreach(cell, tables)
	{
		const JobTable *table = lfirst(cell);

		if (table->table_no > 0)
			names[table->table_no] = table->name;
	}

	foreach(cell, result->rows)
	{
		const CatalogRow *row = lfirst(cell);
		TaskTiming *timing = palloc(sizeof(TaskTiming));
		int64 table_no = row_int64(row, "table_no");

		timing->worker = (int) row_int64(row, "worker");
		timing->start = row_double(row, "shown_start");
		timing->duration = row_double(row, "duration");
		timing->phase = row_text(row, "phase");
		timing->table_name = table_no <= last_table_no ? names[table_no] : NULL;
		timing->state = word_index(row_text(row, "state"), task_state_names);
		timing->rows = row_int64(row, "rows");
		timing->bytes = row_int64(row, "bytes");
		timings = lappend(timings, timing);
	}
	return timings;
}
