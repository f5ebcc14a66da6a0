/*-------------------------------------------------------------------------
 * result_catalog.c
 *	  Read the outcome of a job: a compare's verdict, summary and report, or a repair's counts.
 *
 * The verdict itself is worked out in one place, the view tandem.comparisons in compare.sql.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/catalog.h"

/* Return the named columns of a row as an array of texts, with NULL for a null value. */
static char **
read_texts(const CatalogRow *row, const char *const *names, int count)
{
	char **texts = palloc(count * sizeof(char *));

	for (int i = 0; i < count; i++)
		texts[i] = row_text(row, names[i]);
	return texts;
}

/* Return a compare's row of tandem.comparisons.  It is an error if the job has been removed. */
CompareResult
compare_get_result(int64 job_id)
{
	static const char *const view_columns[] = {
		"job_id", "state", "equal", "tables", "rows",
		"missing", "extra", "changed", "unsettled", "elapsed", "differing_definitions"};
	const CatalogRow *row = catalog_require_row(
		catalog_query("SELECT * FROM tandem.comparisons WHERE job_id = $1::bigint",
					  1, int_text(job_id)),
		"job");
	CompareResult result;

	if (row_is_null(row, "equal"))
		result.equality = EQUALITY_UNKNOWN;
	else
		result.equality = row_bool(row, "equal") ? EQUALITY_EQUAL : EQUALITY_DIFFERENT;
	result.done = strcmp(row_text(row, "state"), "done") == 0;
	result.columns = read_texts(row, view_columns, lengthof(view_columns));
	return result;
}

/*
 * Return the verdict of a compare that was meant to cover "ntables" tables.  If it selected
 * fewer on the source, it does not count as equal.  It is an error if the job has been removed.
 */
CompareVerdict
compare_get_verdict(int64 job_id, int ntables)
{
	CatalogResult *result = catalog_query(
		"SELECT coalesce(equal AND (j.options ->> '" OPTION_SELECTED_TABLES "')::int >= $2::int,"
		"   false) AS all_equal,"
		"  equal IS FALSE AND (differing > 0 OR unfinished = 0) AS differs,"
		"  CASE WHEN c.state <> 'done'"
		"  THEN format('Compare job %s ended as \"%s\"%s.', job_id, c.state, ': ' || j.error)"
		"  ELSE format('Compare job %s found %s rows missing, %s extra and %s changed"
		" in %s of %s tables%s.', job_id, missing, extra, changed, differing, $2, '; ' || failure)"
		"  END AS description"
		" FROM tandem.comparisons c JOIN tandem.job j USING (job_id), LATERAL ("
		"  SELECT count(*) FILTER (WHERE t.missing + t.extra + t.changed > 0), min(t.error),"
		"   count(t.error) FILTER (WHERE t.open)"
		"  FROM tandem.job_table t WHERE t.job_id = c.job_id) t(differing, failure, unfinished)"
		" WHERE job_id = $1::bigint",
		2, int_text(job_id), int_text(ntables));
	const CatalogRow *row = catalog_require_row(result, "job");

	return (CompareVerdict) {.equal = row_bool(row, "all_equal"),
							 .differs = row_bool(row, "differs"),
							 .description = row_text(row, "description")};
}

/* Return the names of the tables in which a compare found rows that only the target has. */
List *
compare_tables_with_extra_rows(int64 job_id)
{
	CatalogResult *result = catalog_query("SELECT ARRAY(SELECT table_name FROM tandem.job_table"
										  " WHERE job_id = $1::bigint AND extra > 0) AS names",
										  1, int_text(job_id));

	return row_text_list(catalog_first_row(result), "names");
}

/* Return the names of the tables that a compare could not compare. */
List *
compare_failed_tables(int64 job_id)
{
	CatalogResult *result = catalog_query(
		"SELECT ARRAY(SELECT table_name FROM tandem.job_table"
		" WHERE job_id = $1::bigint AND error IS NOT NULL) AS names",
		1, int_text(job_id));

	return row_text_list(catalog_first_row(result), "names");
}

/* Return the kinds of difference that a compare has found.  It is an error if it is removed. */
CompareFindings
compare_get_findings(int64 job_id)
{
	CatalogResult *result = catalog_query(
		"SELECT t.*, differing_definitions, EXISTS (SELECT FROM tandem.definition_difference d"
		"   WHERE d.job_id = j.job_id AND d.kind = 'extra') AS has_extra"
		" FROM tandem.job j, LATERAL (SELECT sum(missing + extra + changed) > 0 AS rows_differ,"
		"   count(error) FILTER (WHERE open) AS failed,"
		"   count(error) FILTER (WHERE NOT open) AS other_parents"
		"  FROM tandem.job_table WHERE job_id = j.job_id) t"
		" WHERE job_id = $1::bigint",
		1, int_text(job_id));
	const CatalogRow *row = catalog_require_row(result, "job");

	return (CompareFindings) {.rows_differ = row_bool(row, "rows_differ"),
							  .nfailed_tables = row_int64(row, "failed"),
							  .nother_parents = row_int64(row, "other_parents"),
							  .ndefinitions = row_int64(row, "differing_definitions"),
							  .has_extra_objects = row_bool(row, "has_extra")};
}

/*
 * Describe a compare's outcome, with a sentence each on the rows that differ, on those that are
 * unsettled, on the tables that failed or have other parents, and on the definitions.  The text is
 * empty if there is nothing to say.
 */
char *
compare_get_summary(int64 job_id)
{
	CatalogResult *result = catalog_query(
		"SELECT concat_ws(' ',"
		"  CASE WHEN differing > 0"
		"   THEN format('Rows missing: %s, extra: %s, changed: %s, in %s of %s.',"
		"   missing, extra, changed, differing, tables) END,"
		"  CASE WHEN unsettled_tables > 0 THEN format('Rows unsettled: %s, in %s of %s.',"
		"   unsettled, unsettled_tables, tables) END,"
		"  CASE WHEN failed > 0 THEN format('Tables that could not be compared: %s (%s).',"
		"   failed, error) END,"
		"  CASE WHEN moved > 0 THEN format('Tables with other parents or bounds: %s (%s).',"
		"   moved, moved_error) END,"
		"  (SELECT CASE WHEN differing_definitions = 0 THEN 'The definitions are equal.'"
		"   ELSE 'Definitions that differ: ' || differing_definitions"
		"    || format(' (%s %s %s%s).', d.kind, object_type, object,"
		"     CASE WHEN differing_definitions > 1 THEN ', and more' END) END"
		"   FROM tandem.job j LEFT JOIN tandem.definition_difference d"
		"    ON d.job_id = j.job_id AND difference_no = 1 WHERE j.job_id = $1::bigint)) AS summary"
		" FROM (SELECT sum(missing) AS missing, sum(extra) AS extra, sum(changed) AS changed,"
		"   sum(unsettled) AS unsettled, count(error) FILTER (WHERE open) AS failed,"
		"   min(error) FILTER (WHERE open) AS error, count(error) FILTER (WHERE NOT open) AS moved,"
		"   min(error) FILTER (WHERE NOT open) AS moved_error,"
		"   count(*) FILTER (WHERE missing + extra + changed > 0) AS differing,"
		"   count(*) FILTER (WHERE unsettled > 0) AS unsettled_tables,"
		"   count(*) || CASE count(*) WHEN 1 THEN ' table' ELSE ' tables' END AS tables"
		"  FROM tandem.job_table WHERE job_id = $1::bigint) t",
		1, int_text(job_id));

	return row_text(catalog_first_row(result), "summary");
}

/* Make a table for the report out of the named columns of a result, and its column "total". */
static ReportTable
read_report_table(const CatalogResult *result, const char *const *names, int count)
{
	ReportTable table = {0};
	ListCell *cell;

	foreach(cell, result->rows)
	{
		table.rows = lappend(table.rows, read_texts(lfirst(cell), names, count));
		table.total = row_int64(lfirst(cell), "total");
	}
	return table;
}

/* Return the name and the four counts of the fifty tables that differ most. */
ReportTable
compare_report_tables(int64 job_id)
{
	static const char *const names[] = {"table_name", "missing", "extra", "changed", "unsettled"};
	CatalogResult *result = catalog_query(
		"SELECT table_name, missing, extra, changed, unsettled, count(*) OVER () AS total"
		" FROM tandem.job_table"
		" WHERE job_id = $1::bigint AND missing + extra + changed + unsettled > 0"
		" ORDER BY missing + extra + changed DESC, table_no LIMIT 50",
		1, int_text(job_id));

	return read_report_table(result, names, lengthof(names));
}

/*
 * Return the table, the kind, the key and both nodes' values of a hundred differences.  They are
 * taken from each table in turn, so that one table cannot crowd out the others.  Of a changed
 * row, only the columns that differ are given.
 */
ReportTable
compare_report_differences(int64 job_id)
{
	static const char *const names[] = {
		"table_name", "kind", "key_text", "source_text", "target_text"};
	CatalogResult *result = catalog_query(
		"SELECT table_name, kind, left(key::text, 300) AS key_text,"
		"  left(coalesce((SELECT jsonb_object_agg(c, source_row -> c) FROM unnest(columns) c),"
		"   source_row)::text, 300) AS source_text,"
		"  left(coalesce((SELECT jsonb_object_agg(c, target_row -> c) FROM unnest(columns) c),"
		"   target_row)::text, 300) AS target_text, total"
		" FROM (SELECT *, count(*) OVER () AS total FROM tandem.difference"
		"  WHERE job_id = $1::bigint"
		"  ORDER BY row_number() OVER (PARTITION BY table_no ORDER BY key), table_no LIMIT 100) d"
		" JOIN tandem.job_table USING (job_id, table_no) ORDER BY table_no, key",
		1, int_text(job_id));

	return read_report_table(result, names, lengthof(names));
}

/* Return the first hundred definitions that differ, as in tandem.definition_differences. */
ReportTable
compare_report_definitions(int64 job_id)
{
	static const char *const names[] = {
		"object", "object_type", "kind", "source_text", "target_text"};
	CatalogResult *result = catalog_query(
		"SELECT object, object_type, d.kind, differing_definitions AS total,"
		"  left(source_definition, 1000)"
		"   || CASE WHEN length(source_definition) > 1000 THEN '...' ELSE '' END AS source_text,"
		"  left(target_definition, 1000)"
		"   || CASE WHEN length(target_definition) > 1000 THEN '...' ELSE '' END AS target_text"
		" FROM tandem.definition_difference d JOIN tandem.job USING (job_id)"
		" WHERE job_id = $1::bigint ORDER BY difference_no LIMIT 100",
		1, int_text(job_id));

	return read_report_table(result, names, lengthof(names));
}

/*
 * Return a repair's row of the view tandem.repairs as texts, for tandem.repair() to return.  It
 * is an error if the job has been removed.
 */
char **
repair_get_result(int64 job_id)
{
	static const char *const view_columns[] = {
		"job_id", "state", "inserted", "updated", "deleted", "elapsed"};
	const CatalogRow *row = catalog_require_row(
		catalog_query("SELECT * FROM tandem.repairs WHERE job_id = $1::bigint",
					  1, int_text(job_id)),
		"job");

	return read_texts(row, view_columns, lengthof(view_columns));
}
