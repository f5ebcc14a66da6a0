/*-------------------------------------------------------------------------
 * repair_catalog.c
 *	  The progress and the failures of a repair, in the extension's catalog.
 *
 * A repair job has a row in tandem.job_table for each table that its compare found to differ,
 * under the same number.  The counts there are null until the table is repaired, which is how a
 * task that is tried again, or a job that is resumed, knows what is left to do.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/catalog.h"

/* The job option that holds the error of the table that failed last, as an array of texts. */
#define OPTION_FAILURE "failure"

/* The elements of that array. */
enum
{
	FAILURE_TABLE_NO,
	FAILURE_SQLSTATE,
	FAILURE_MESSAGE,
	FAILURE_DETAIL,
	FAILURE_HINT
};

/* Describe the job that a user wants to repair from.  It is an error if it has been removed. */
RepairInput
repair_get_input(int64 job_id)
{
	CatalogResult *result = catalog_query(
		"SELECT kind, tandem.job_state(job_id, state) AS state, options ->> 'mode' AS mode"
		" FROM tandem.job WHERE job_id = $1::bigint",
		1, int_text(job_id));
	const CatalogRow *row = catalog_require_row(result, "job");

	return (RepairInput) {.kind = row_text(row, "kind"),
						  .state = row_text(row, "state"),
						  .mode = row_text(row, "mode")};
}

/* Delete the tasks that an earlier run of the job did not finish. */
void
repair_delete_unfinished_tasks(int64 job_id)
{
	(void) catalog_query("DELETE FROM tandem.job_task"
						 " WHERE job_id = $1::bigint AND state <> 'done'",
						 1, int_text(job_id));
}

/* Return, in order, the numbers of the job's tables that are not repaired yet. */
List *
repair_tables_not_repaired(int64 job_id)
{
	CatalogResult *result = catalog_query(
		"SELECT ARRAY(SELECT table_no FROM tandem.job_table"
		" WHERE job_id = $1::bigint AND missing IS NULL ORDER BY 1) AS numbers",
		1, int_text(job_id));

	return table_numbers_parse(row_text(catalog_first_row(result), "numbers"));
}

/* Return, in order, those of some table numbers that are neither repaired nor have failed. */
List *
repair_tables_to_try(int64 job_id, List *table_numbers)
{
	CatalogResult *result = catalog_query(
		"SELECT ARRAY(SELECT table_no FROM tandem.job_table WHERE job_id = $1::bigint"
		" AND table_no = ANY ($2::int[]) AND missing IS NULL AND error IS NULL"
		" ORDER BY 1) AS numbers",
		2, int_text(job_id), table_numbers_array(table_numbers));

	return table_numbers_parse(row_text(catalog_first_row(result), "numbers"));
}

/* Return an integer List as an array literal, the form in which a repair task stores its tables. */
char *
table_numbers_array(List *table_numbers)
{
	List *texts = NIL;
	ListCell *cell;

	foreach(cell, table_numbers)
		texts = lappend(texts, int_text(lfirst_int(cell)));
	return array_of_texts(texts);
}

/* Return the integer List that an array literal stands for. */
List *
table_numbers_parse(const char *array)
{
	List *numbers = NIL;
	ListCell *cell;

	foreach(cell, array_parse(array))
		numbers = lappend_int(numbers, text_to_int(lfirst(cell)));
	return numbers;
}

/* Record that a table is repaired, with the counts of the differences that were dealt with. */
void
repair_save_counts(int64 job_id, int table_no, const DifferenceCounts *counts)
{
	(void) catalog_query("UPDATE tandem.job_table SET missing = $3::bigint, changed = $4::bigint,"
						 " extra = $5::bigint, unsettled = $6::bigint"
						 " WHERE job_id = $1::bigint AND table_no = $2::int",
						 6, int_text(job_id), int_text(table_no), int_text(counts->missing),
						 int_text(counts->changed), int_text(counts->extra),
						 int_text(counts->unsettled));
}

/*
 * Record why a table is not repaired, in one transaction.  The table's row gets the message.  The
 * job keeps the whole error, in place of any earlier one, to raise it when it ends.
 */
void
repair_save_failure(Job *job, int table_no, const ErrorData *error)
{
	catalog_begin();
	job_fail_table(job, table_no, error->message);
	job_set_option(job, OPTION_FAILURE,
				   array_of_texts(list_make5(int_text(table_no), int_text(error->sqlerrcode),
											 error->message, error->detail, error->hint)));
	catalog_commit();
}

/* Return what repair_save_failure() has recorded for the job, or NULL if no table has failed. */
RepairFailure *
repair_get_failure(int64 job_id)
{
	CatalogResult *result = catalog_query(
		"SELECT table_name, count(*) OVER () AS total, failure"
		" FROM tandem.job_table JOIN tandem.job j USING (job_id),"
		" LATERAL (SELECT (options ->> $2)::text[]) o(failure)"
		" WHERE job_id = $1::bigint AND job_table.error IS NOT NULL"
		" ORDER BY table_no <> failure[1]::int, table_no LIMIT 10",
		2, int_text(job_id), OPTION_FAILURE);
	const CatalogRow *first = catalog_first_row(result);
	RepairFailure *failure;
	List *fields;
	ListCell *cell;

	if (first == NULL)
		return NULL;
	fields = row_text_list(first, "failure");
	failure = palloc0(sizeof(RepairFailure));
	failure->ntables = row_int64(first, "total");
	failure->error.sqlerrcode = text_to_int(list_nth(fields, FAILURE_SQLSTATE));
	failure->error.message = list_nth(fields, FAILURE_MESSAGE);
	failure->error.detail = list_nth(fields, FAILURE_DETAIL);
	failure->error.hint = list_nth(fields, FAILURE_HINT);
	foreach(cell, result->rows)
		failure->names = lappend(failure->names, row_text(lfirst(cell), "table_name"));
	return failure;
}
