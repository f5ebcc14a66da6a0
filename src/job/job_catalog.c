/*-------------------------------------------------------------------------
 * job_catalog.c
 *	  Load a job, and store its plan, its options and its messages.
 *
 * In a background worker each function commits on its own, unless the caller has opened a
 * transaction with catalog_begin().  None checks who owns the job.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "base/version.h"
#include "job/catalog.h"

/* Read a job's options into a list of DefElem. */
static List *
read_options(const Job *job)
{
	CatalogResult *result = catalog_query(
		"SELECT key, value FROM tandem.job, jsonb_each_text(options) WHERE job_id = $1::bigint",
		1, job->id_text);
	List *options = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		const CatalogRow *row = lfirst(cell);

		options = options_add(options, row_text(row, "key"), row_text(row, "value"));
	}
	return options;
}

/*
 * Read a job into the current memory context, and look up its nodes as the current role.  Raises
 * an error if the job or a node is gone, or if a later version of the extension stored the job.
 */
Job *
job_load(int64 id)
{
	Job *job = palloc0(sizeof(Job));
	const CatalogRow *row;

	job->id = id;
	job->id_text = int_text(id);

	catalog_begin();
	row = catalog_first_row(catalog_query(
		"SELECT kind, source, target, token, planned,"
		"  (SELECT max(task_no) FROM tandem.job_task k WHERE k.job_id = j.job_id) AS ntasks,"
		"  options ->> '" OPTION_FORMAT "' AS format"
		" FROM tandem.job j WHERE job_id = $1::bigint",
		1, job->id_text));
	if (row == NULL)
		elog(ERROR, "job %s has vanished", job->id_text);
	version_require_format(row_int64(row, "format"), JOB_FORMAT, psprintf("job %s", job->id_text));

	job->kind = job_find_kind(row_text(row, "kind"));
	if (job->kind == NULL)
		elog(ERROR, "unknown kind of job \"%s\"", row_text(row, "kind"));
	job->source = node_lookup(row_text(row, "source"));
	job->target = node_lookup(row_text(row, "target"));
	job->token = row_text(row, "token");
	job->planned = row_bool(row, "planned");
	job->ntasks = (int) row_int64(row, "ntasks");
	job->options = read_options(job);
	catalog_commit();
	return job;
}

/*
 * Convert a job of an earlier format to JOB_FORMAT.  The coordinator calls this before it runs the
 * job.  All that format 1 stores means the same in format 2, so only the number changes.
 */
void
job_upgrade(Job *job)
{
	if (text_to_int(option_value(job->options, OPTION_FORMAT)) < JOB_FORMAT)
		job_set_option(job, OPTION_FORMAT, int_text(JOB_FORMAT));
}

/*
 * Store a table of the job, under its name on the source.  "created" says that the job creates it
 * on the target.  "open" says that more tasks may follow, so the table does not count as done
 * merely because its present tasks are.
 *
 * Store a whole plan in one catalog_begin() block that ends with job_set_planned(), so that a job
 * which is resumed has either all of it or none.
 */
void
job_add_table(Job *job, int table_no, const char *name, bool created, bool open)
{
	(void) catalog_query(
		"INSERT INTO tandem.job_table (job_id, table_no, table_name, created, open)"
		" VALUES ($1::bigint, $2::int, $3, $4::bool, $5::bool)",
		5, job->id_text, int_text(table_no), name, bool_text(created), bool_text(open));
}

/* Store a pending task, and set its number.  Only the coordinator may add tasks. */
void
job_add_task(Job *job, Task *task)
{
	Assert(task->step < MAX_TASK_STEPS && (task->step == 0 || task->table_no > 0));
	task->number = ++job->ntasks;
	(void) catalog_query(
		"INSERT INTO tandem.job_task (job_id, task_no, stage, step, chained, phase,"
		"  bucket, table_no, predicate, sql, label, flag, work, expected_bytes)"
		" VALUES ($1::bigint, $2::int, $3::int, $4::int, $5::bool, $6,"
		"  nullif($7::int, 0), nullif($8::int, 0), $9, $10, $11, $12::bool,"
		"  $13::bigint, $14::bigint)",
		14, job->id_text, int_text(task->number), int_text(task->stage), int_text(task->step),
		bool_text(task->chained), task->phase, int_text(task->bucket), int_text(task->table_no),
		task->predicate, task->sql, task->label, bool_text(task->flag), int_text(task->work),
		int_text(task->expected_bytes));
}

/*
 * Record that the job's plan is stored.  Job.planned stays as it is, because it tells the present
 * run whether it is resuming.
 */
void
job_set_planned(Job *job)
{
	(void) catalog_query("UPDATE tandem.job SET planned = true WHERE job_id = $1::bigint",
						 1, job->id_text);
}

/* Delete all of a job's tasks. */
void
job_delete_tasks(Job *job)
{
	(void) catalog_query("DELETE FROM tandem.job_task WHERE job_id = $1::bigint", 1, job->id_text);
	job->ntasks = 0;
}

/* Delete the tables of a job that has no tasks, so that this run and any later one plans anew. */
void
job_set_unplanned(Job *job)
{
	(void) catalog_query("WITH gone AS (DELETE FROM tandem.job_table WHERE job_id = $1::bigint)"
						 " UPDATE tandem.job SET planned = false, phase = 'preflight'"
						 " WHERE job_id = $1::bigint",
						 1, job->id_text);
	job->planned = false;
	job->pairs = NIL;
}

/*
 * Match TablePairs to a job's stored tables by their names on the source.  Returns a list that is
 * indexed by table_no - 1, with NULL for each table that has no pair.  Pairs of tables that the job
 * does not have are left out.
 */
List *
job_order_pairs(int64 job_id, List *pairs)
{
	List *names = NIL;
	List *ordered = NIL;
	CatalogResult *result;
	ListCell *cell;

	foreach(cell, pairs)
		names = lappend(names, ((TablePair *) lfirst(cell))->source->name);
	result = catalog_query(
		"SELECT table_no, position FROM tandem.job_table"
		" LEFT JOIN unnest($2::text[]) WITH ORDINALITY p(table_name, position) USING (table_name)"
		" WHERE job_id = $1::bigint ORDER BY table_no",
		2, int_text(job_id), array_of_texts(names));

	foreach(cell, result->rows)
	{
		int table_no = (int) row_int64(lfirst(cell), "table_no");
		int position = (int) row_int64(lfirst(cell), "position");

		/* The numbers may have gaps. */
		while (list_length(ordered) < table_no - 1)
			ordered = lappend(ordered, NULL);
		ordered = lappend(ordered, position > 0 ? list_nth(pairs, position - 1) : NULL);
	}
	return ordered;
}

/*
 * Set an option, in the Job and in the catalog.  This is how one run of a job leaves a fact for
 * the next.  Workers that are already running do not see it.
 */
void
job_set_option(Job *job, const char *name, const char *value)
{
	job->options = options_add(job->options, name, value);
	(void) catalog_query("UPDATE tandem.job SET options = options || jsonb_build_object($2, $3)"
						 " WHERE job_id = $1::bigint",
						 3, job->id_text, name, value);
}

/* Set the phase that tandem.jobs shows.  While workers run, it follows their tasks instead. */
void
job_set_phase(Job *job, const char *phase)
{
	(void) catalog_query("UPDATE tandem.job SET phase = $2 WHERE job_id = $1::bigint",
						 2, job->id_text, phase);
}

/* Record why a table has failed, unless it has an error already.  This does not log the error. */
void
job_fail_table(Job *job, int table_no, const char *error)
{
	(void) catalog_query("UPDATE tandem.job_table SET error = $3"
						 " WHERE job_id = $1::bigint AND table_no = $2::int AND error IS NULL",
						 3, job->id_text, int_text(table_no), error);
}

/*
 * Record a NOTICE or a WARNING, which any session that waits for the job will print.  "hint" may be
 * NULL.  A message that repeats one of the last 20 is dropped, so this may be called in a loop.
 */
void
job_add_message(Job *job, int level, const char *message, const char *hint)
{
	(void) catalog_query(
		"INSERT INTO tandem.job_message (job_id, level, message, hint)"
		" SELECT $1::bigint, $2, $3, $4"
		" WHERE $3 NOT IN (SELECT message FROM tandem.job_message WHERE job_id = $1::bigint"
		"  ORDER BY message_no DESC LIMIT 20)",
		4, job->id_text, level == WARNING ? "warning" : "notice", message, hint);
}

/* Record each finding of a preflight that is not an error as a WARNING of the job. */
void
job_add_preflight_warnings(Job *job, const Preflight *preflight)
{
	ListCell *cell;

	catalog_begin();
	foreach(cell, preflight->findings)
	{
		const Finding *finding = lfirst(cell);

		if (!finding->is_error)
			job_add_message(job, WARNING, finding->problem, finding->hint);
	}
	catalog_commit();
}
