/*-------------------------------------------------------------------------
 * table_catalog.c
 *	  The state of each table of a compare, in tandem.job_table.
 *
 * A table is open until it has a verdict, and a job with an open table is never reported as
 * equal.  Closing a table stores its counts of missing, extra, changed and unsettled rows.  A
 * table that fails gets an error, and stays open so that a resumed job tries it again.  A table
 * that has other parents on the two nodes is closed as usual, and then gets an error as well.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/catalog.h"

/* Return the column "table_no" of a result, as an integer List. */
static List *
read_table_numbers(const CatalogResult *result)
{
	List *numbers = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
		numbers = lappend_int(numbers, row_int64(lfirst(cell), "table_no"));
	return numbers;
}

/* Run a query whose parameter is a job, and return a TablePart for each "table_no" and "part". */
List *
compare_tables_parts(int64 job_id, const char *sql)
{
	CatalogResult *result = catalog_query(sql, 1, int_text(job_id));
	List *parts = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		TablePart *part = palloc(sizeof(TablePart));

		part->table_no = row_int64(lfirst(cell), "table_no");
		part->part = row_int64(lfirst(cell), "part");
		parts = lappend(parts, part);
	}
	return parts;
}

static FailedTable *
read_failed_table(const CatalogRow *row)
{
	FailedTable *table = palloc(sizeof(FailedTable));

	table->name = row_text(row, "table_name");
	table->error = row_text(row, "error");
	table->open = row_bool(row, "open");
	return table;
}

/* Return the number of the job's table of this name, and set *open; or return 0 if it has none. */
int
compare_table_lookup(int64 job_id, const char *name, bool *open)
{
	const CatalogRow *row = catalog_first_row(
		catalog_query("SELECT table_no, open FROM tandem.job_table"
					  " WHERE job_id = $1::bigint AND table_name = $2",
					  2, int_text(job_id), name));

	if (row == NULL)
		return 0;
	*open = row_bool(row, "open");
	return row_int64(row, "table_no");
}

/* Set a table's error, or clear it with NULL.  Unlike job_fail_table(), this replaces one. */
void
compare_table_set_error(int64 job_id, int table_no, const char *error)
{
	(void) catalog_query("UPDATE tandem.job_table SET error = $3"
						 " WHERE job_id = $1::bigint AND table_no = $2::int"
						 " AND error IS DISTINCT FROM $3",
						 3, int_text(job_id), int_text(table_no), error);
}

/* Open a table of a job that is about to resync it. */
void
compare_table_reopen(int64 job_id, int table_no)
{
	(void) catalog_query("UPDATE tandem.job_table SET open = true"
						 " WHERE job_id = $1::bigint AND table_no = $2::int",
						 2, int_text(job_id), int_text(table_no));
}

/* Close a table with counts of zero. */
void
compare_table_close_as_equal(int64 job_id, int table_no)
{
	(void) catalog_query("UPDATE tandem.job_table"
						 " SET open = false, missing = 0, extra = 0, changed = 0, unsettled = 0"
						 " WHERE job_id = $1::bigint AND table_no = $2::int",
						 2, int_text(job_id), int_text(table_no));
}

/* Return the numbers of the tables that are open and have not failed. */
List *
compare_tables_open(int64 job_id)
{
	return read_table_numbers(
		catalog_query("SELECT table_no FROM tandem.job_table"
					  " WHERE job_id = $1::bigint AND open AND error IS NULL",
					  1, int_text(job_id)));
}

/* Return, in order, those of compare_tables_open() whose digest tasks are all done. */
List *
compare_tables_digested(int64 job_id)
{
	return read_table_numbers(
		catalog_query("SELECT table_no FROM tandem.job_table"
					  " JOIN tandem.job_task USING (job_id, table_no)"
					  " WHERE job_id = $1::bigint AND open AND error IS NULL"
					  " AND phase = '" PHASE_DIGEST "'"
					  " GROUP BY table_no HAVING bool_and(state = 'done') ORDER BY table_no",
					  1, int_text(job_id)));
}

/*
 * Return, in order, the numbers of the tables that were found to differ.  Unless "names" is
 * NULL, it gets their names, which are quoted so that they can serve as table patterns.
 */
List *
compare_tables_differing(int64 job_id, List **names)
{
	CatalogResult *result = catalog_query("SELECT table_no, table_name FROM tandem.job_table"
										  " WHERE job_id = $1::bigint AND NOT open"
										  " AND missing + extra + changed > 0 ORDER BY table_no",
										  1, int_text(job_id));
	ListCell *cell;

	if (names != NULL)
	{
		*names = NIL;
		foreach(cell, result->rows)
			*names = lappend(*names, row_text(lfirst(cell), "table_name"));
	}
	return read_table_numbers(result);
}

/* Return a FailedTable for each of the first "limit" that failed, and count all in *total. */
List *
compare_tables_first_failed(int64 job_id, int limit, int64 *total)
{
	CatalogResult *result = catalog_query("SELECT table_name, error, open,"
										  " count(*) OVER () AS total FROM tandem.job_table"
										  " WHERE job_id = $1::bigint AND error IS NOT NULL"
										  " ORDER BY table_no LIMIT $2::int",
										  2, int_text(job_id), int_text(limit));
	List *tables = NIL;
	ListCell *cell;

	*total = result->rows != NIL ? row_int64(linitial(result->rows), "total") : 0;
	foreach(cell, result->rows)
		tables = lappend(tables, read_failed_table(lfirst(cell)));
	return tables;
}

/* Return any one open table that has failed, or NULL if there is none. */
FailedTable *
compare_tables_find_open_failed(int64 job_id)
{
	const CatalogRow *row = catalog_first_row(
		catalog_query("SELECT table_name, error, open FROM tandem.job_table"
					  " WHERE job_id = $1::bigint AND open AND error IS NOT NULL",
					  1, int_text(job_id)));

	return row != NULL ? read_failed_table(row) : NULL;
}

/* Remove from the job those of the named tables that are open, with their tasks. */
void
compare_tables_delete_open(int64 job_id, List *names)
{
	(void) catalog_query("WITH gone AS (DELETE FROM tandem.job_table WHERE job_id = $1::bigint"
						 "  AND table_name = ANY ($2::text[]) AND open RETURNING table_no)"
						 " DELETE FROM tandem.job_task"
						 " WHERE job_id = $1::bigint AND table_no IN (TABLE gone)",
						 2, int_text(job_id), array_of_texts(names));
}

/* Give the table that each Finding is about that problem as its error, unless it has one. */
void
compare_tables_add_errors(int64 job_id, List *findings)
{
	List *names = NIL;
	List *problems = NIL;
	ListCell *cell;

	if (findings == NIL)
		return;
	foreach(cell, findings)
	{
		const Finding *finding = lfirst(cell);

		names = lappend(names, unconstify(char *, finding->object));
		problems = lappend(problems, unconstify(char *, finding->problem));
	}
	(void) catalog_query("UPDATE tandem.job_table SET error = problem"
						 " FROM unnest($2::text[], $3::text[]) f(name, problem)"
						 " WHERE job_id = $1::bigint AND table_name = name AND error IS NULL",
						 3, int_text(job_id), array_of_texts(names), array_of_texts(problems));
}

/* Give every open table the error that it no longer exists. */
void
compare_tables_mark_open_as_dropped(int64 job_id)
{
	(void) catalog_query("UPDATE tandem.job_table"
						 " SET error = format('table %s no longer exists', table_name)"
						 " WHERE job_id = $1::bigint AND open",
						 1, int_text(job_id));
}

/* Clear the counts of all tables, so that compare_tables_differing() returns none of them. */
void
compare_tables_clear_counts(int64 job_id)
{
	(void) catalog_query("UPDATE tandem.job_table SET missing = NULL, extra = NULL, changed = NULL"
						 " WHERE job_id = $1::bigint",
						 1, int_text(job_id));
}

/*
 * Make the open tables start over: delete their candidates, differences and tasks.  All scratch
 * data of the job, and any other unfinished task of the compare, is deleted too.
 */
void
compare_tables_reset_open(int64 job_id)
{
	(void) catalog_query("DELETE FROM tandem.compare_scratch WHERE job_id = $1::bigint",
						 1, int_text(job_id));
	(void) catalog_query("WITH open AS (SELECT table_no FROM tandem.job_table"
						 "  WHERE job_id = $1::bigint AND open),"
						 " batches AS (DELETE FROM tandem.suspect_batch"
						 "  WHERE job_id = $1::bigint AND table_no IN (TABLE open)),"
						 " differences AS (DELETE FROM tandem.difference"
						 "  WHERE job_id = $1::bigint AND table_no IN (TABLE open))"
						 " DELETE FROM tandem.job_task"
						 " WHERE job_id = $1::bigint AND stage = $2::int"
						 "  AND (table_no IN (TABLE open) OR state <> 'done')",
						 2, int_text(job_id), int_text(STAGE_COMPARE));
}

/*
 * Close every open table that has not failed, with the sums of its batches' counts.
 *
 * A failed table loses its candidates and differences, which may be incomplete.  It keeps its
 * scratch data, because a table whose digest tasks are done and that has none counts as equal.
 */
void
compare_tables_close(int64 job_id)
{
	(void) catalog_query("WITH failed AS (SELECT table_no FROM tandem.job_table"
						 "  WHERE job_id = $1::bigint AND error IS NOT NULL),"
						 " scratch AS (DELETE FROM tandem.compare_scratch"
						 "  WHERE job_id = $1::bigint AND table_no NOT IN (TABLE failed)),"
						 " batches AS (DELETE FROM tandem.suspect_batch"
						 "  WHERE job_id = $1::bigint AND table_no IN (TABLE failed))"
						 " DELETE FROM tandem.difference"
						 " WHERE job_id = $1::bigint AND table_no IN (TABLE failed)",
						 1, int_text(job_id));
	(void) catalog_query("UPDATE tandem.job_table t"
						 " SET open = false, (missing, extra, changed, unsettled) = ("
						 "  SELECT coalesce(sum(missing), 0), coalesce(sum(extra), 0),"
						 "   coalesce(sum(changed), 0), coalesce(sum(unsettled), 0)"
						 "  FROM tandem.suspect_batch b"
						 "  WHERE (b.job_id, b.table_no) = (t.job_id, t.table_no))"
						 " WHERE job_id = $1::bigint AND open AND error IS NULL",
						 1, int_text(job_id));
}

/* Delete the scratch data, candidates and tasks of a resync, and close the job's tables. */
void
compare_tables_discard_resync(int64 job_id)
{
	(void) catalog_query("WITH scratch AS (DELETE FROM tandem.compare_scratch"
						 "  WHERE job_id = $1::bigint),"
						 " batches AS (DELETE FROM tandem.suspect_batch WHERE job_id = $1::bigint),"
						 " tables AS (UPDATE tandem.job_table SET open = false"
						 "  WHERE job_id = $1::bigint AND open)"
						 " DELETE FROM tandem.job_task"
						 " WHERE job_id = $1::bigint AND stage = $2::int",
						 2, int_text(job_id), int_text(STAGE_COMPARE));
}
