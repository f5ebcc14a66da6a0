/*-------------------------------------------------------------------------
 * record.c
 *	  A job's rows in the extension's tables.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/text.h"
#include "base/version.h"
#include "job/format.h"

const char *const if_exists_words[] = {"error", "truncate", "append", NULL};

static List *kinds = NIL;

void
job_register_kind(const JobKind *kind)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	kinds = lappend(kinds, unconstify(JobKind *, kind));
	MemoryContextSwitchTo(caller);
}

List *
job_kinds(void)
{
	return kinds;
}

static const JobKind *
find_kind(const char *name)
{
	ListCell *cell;

	foreach(cell, kinds)
		if (strcmp(((JobKind *) lfirst(cell))->name, name) == 0)
			return lfirst(cell);
	elog(ERROR, "unknown kind of job \"%s\"", name);
}

Job *
job_load(int64 id)
{
	Job *job = palloc0(sizeof(Job));
	CatalogResult *rows;
	CatalogResult *options;

	job->id = id;
	job->id_text = int_text(id);
	catalog_begin();
	rows = catalog_query("SELECT kind, source, target, token, planned,"
						 "  (SELECT max(task_no) FROM tandem.job_task k WHERE k.job_id = j.job_id),"
						 "  options ->> '" OPTION_FORMAT "'"
						 " FROM tandem.job j WHERE job_id = $1::bigint",
						 1, job->id_text);
	if (rows->count == 0)
		elog(ERROR, "job %s has vanished", job->id_text);
	version_require_format(text_to_int(rows->values[0][6]), JOB_FORMAT, psprintf("job %s", job->id_text));
	job->kind = find_kind(rows->values[0][0]);
	job->source = node_lookup(rows->values[0][1]);
	job->target = node_lookup(rows->values[0][2]);
	job->token = rows->values[0][3];
	job->planned = *rows->values[0][4] == 't';
	job->ntasks = text_to_int(rows->values[0][5]);

	options = catalog_query("SELECT key, value FROM tandem.job, jsonb_each_text(options) WHERE job_id = $1::bigint",
							1, job->id_text);
	for (int row = 0; row < options->count; row++)
		job->options = options_add(job->options, options->values[row][0], options->values[row][1]);
	catalog_commit();
	return job;
}

/*
 * For a coordinator: bring a job of an earlier format up to ours before it goes on.  All
 * that format 1 stores means the same in format 2, so only the number changes.
 */
void
job_upgrade(Job *job)
{
	if (text_to_int(option_value(job->options, OPTION_FORMAT)) < JOB_FORMAT)
		job_set_option(job, OPTION_FORMAT, int_text(JOB_FORMAT));
}

/* A plan is stored in one catalog_begin() block that ends with job_set_planned(). */
void
job_add_table(Job *job, int table_no, const char *name, bool created, bool open)
{
	(void) catalog_query("INSERT INTO tandem.job_table (job_id, table_no, table_name, created, open)"
						 " VALUES ($1::bigint, $2::int, $3, $4::bool, $5::bool)",
						 5, job->id_text, int_text(table_no), name, bool_text(created), bool_text(open));
}

/* Put pairs in the order of a job's table numbers, with NULL for each table that none is. */
List *
job_match_pairs(const char *job_id, List *pairs)
{
	List *names = NIL;
	List *matched = NIL;
	CatalogResult *rows;
	ListCell *cell;

	foreach(cell, pairs)
		names = lappend(names, ((TablePair *) lfirst(cell))->source->name);
	rows = catalog_query("SELECT table_no, position FROM tandem.job_table"
						 " LEFT JOIN unnest($2::text[]) WITH ORDINALITY p(table_name, position) USING (table_name)"
						 " WHERE job_id = $1::bigint ORDER BY table_no",
						 2, job_id, array_of_texts(names));
	for (int row = 0; row < rows->count; row++)
	{
		while (list_length(matched) < text_to_int(rows->values[row][0]) - 1)
			matched = lappend(matched, NULL);
		matched = lappend(matched, rows->values[row][1] != NULL ? list_nth(pairs, text_to_int(rows->values[row][1]) - 1) : NULL);
	}
	return matched;
}

void
job_add_task(Job *job, Task *task)
{
	Assert(task->step < MAX_TASK_STEPS && (task->step == 0 || task->table_no > 0));
	task->number = ++job->ntasks;
	(void) catalog_query("INSERT INTO tandem.job_task VALUES ($1::bigint, $2::int, $3::int, $4::int, $5::bool, $6,"
						 " nullif($7::int, 0), nullif($8::int, 0), $9, $10, $11, $12::bool, $13::bigint, $14::bigint)",
						 14, job->id_text, int_text(task->number), int_text(task->stage), int_text(task->step),
						 bool_text(task->chained), task->phase, int_text(task->bucket), int_text(task->table_no),
						 task->predicate, task->sql, task->label, bool_text(task->flag), int_text(task->work),
						 int_text(task->expected_bytes));
}

void
job_set_planned(Job *job)
{
	(void) catalog_query("UPDATE tandem.job SET planned = true WHERE job_id = $1::bigint", 1, job->id_text);
}

/* Options also carry what one run of a job must leave for the next. */
void
job_set_option(Job *job, const char *name, const char *value)
{
	job->options = options_add(job->options, name, value);
	(void) catalog_query("UPDATE tandem.job SET options = options || jsonb_build_object($2, $3) WHERE job_id = $1::bigint",
						 3, job->id_text, name, value);
}

void
job_set_phase(Job *job, const char *phase)
{
	(void) catalog_query("UPDATE tandem.job SET phase = $2 WHERE job_id = $1::bigint", 2, job->id_text, phase);
}

/* A table keeps its first error. */
void
job_fail_table(Job *job, int table_no, const char *error)
{
	(void) catalog_query("UPDATE tandem.job_table SET error = $3"
						 " WHERE job_id = $1::bigint AND table_no = $2::int AND error IS NULL",
						 3, job->id_text, int_text(table_no), error);
}

/* Record a NOTICE or a WARNING, once, and have a waiting caller print it. */
void
job_add_message(Job *job, int level, const char *message, const char *hint)
{
	(void) catalog_query("INSERT INTO tandem.job_message (job_id, level, message, hint) SELECT $1::bigint, $2, $3, $4"
						 " WHERE $3 NOT IN (SELECT message FROM tandem.job_message WHERE job_id = $1::bigint"
						 "  ORDER BY message_no DESC LIMIT 20)",
						 4, job->id_text, level == WARNING ? "warning" : "notice", message, hint);
}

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
