/*-------------------------------------------------------------------------
 * section.c
 *	  A compare's outcome in words, and what it adds to its HTML report.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "compare/compare.h"
#include "job/job.h"

static const ReportColumn table_columns[] = {
	{"Table", COLUMN_NAME}, {"Missing", COLUMN_COUNT}, {"Extra", COLUMN_COUNT}, {"Changed", COLUMN_COUNT}, {"Unsettled", COLUMN_COUNT}};

static const ReportColumn row_columns[] = {
	{"Table", COLUMN_NAME}, {"Kind", COLUMN_TEXT}, {"Key", COLUMN_TEXT}, {"On the source", COLUMN_TEXT}, {"On the target", COLUMN_TEXT}};

/* The tables take turns at the hundred places.  Of a changed row, only the columns that differ are shown. */
static const char differences_sql[] =
	"SELECT table_name, kind, left(key::text, 300),"
	"  left(coalesce((SELECT jsonb_object_agg(c, source_row -> c) FROM unnest(columns) c), source_row)::text, 300),"
	"  left(coalesce((SELECT jsonb_object_agg(c, target_row -> c) FROM unnest(columns) c), target_row)::text, 300), total"
	" FROM (SELECT *, count(*) OVER () AS total FROM tandem.difference WHERE job_id = $1::bigint"
	"  ORDER BY row_number() OVER (PARTITION BY table_no ORDER BY key), table_no LIMIT 100) d"
	" JOIN tandem.job_table USING (job_id, table_no) ORDER BY table_no, key";

/* A sentence for each of: the rows that differ, those that are unsettled, and failed tables. */
char *
compare_summary(const char *job_id)
{
	CatalogResult *rows = catalog_query(
		"SELECT concat_ws(' ',"
		"  CASE WHEN differing > 0 THEN format('Rows missing: %s, extra: %s, changed: %s, in %s of %s.',"
		"   missing, extra, changed, differing, tables) END,"
		"  CASE WHEN restless > 0 THEN format('Rows unsettled: %s, in %s of %s.',"
		"   unsettled, restless, tables) END,"
		"  CASE WHEN failed > 0 THEN format('Tables that could not be compared: %s (%s).',"
		"   failed, error) END)"
		" FROM (SELECT sum(missing) AS missing, sum(extra) AS extra, sum(changed) AS changed,"
		"   sum(unsettled) AS unsettled, count(error) AS failed, min(error) AS error,"
		"   count(*) FILTER (WHERE missing + extra + changed > 0) AS differing,"
		"   count(*) FILTER (WHERE unsettled > 0) AS restless,"
		"   count(*) || CASE count(*) WHEN 1 THEN ' table' ELSE ' tables' END AS tables"
		"  FROM tandem.job_table WHERE job_id = $1::bigint) t",
		1, job_id);

	return rows->values[0][0];
}

void
compare_report_section(StringInfo page, const char *job_id)
{
	appendStringInfoString(page, "<section>\n");
	html_element(page, "h2", NULL,
				 store_row(catalog_query("SELECT CASE WHEN equal THEN 'The nodes are equal' WHEN NOT equal THEN 'The nodes differ'"
										 " WHEN state = 'done' THEN 'There is no verdict: some rows differ, but may be on their way' ELSE 'There is no verdict' END"
										 " FROM tandem.comparisons WHERE job_id = $1::bigint",
										 1, job_id),
						   "job")[0]);
	html_element(page, "p", NULL, compare_summary(job_id));
	appendStringInfoString(page, "</section>\n");
	html_table(page, "Tables that differ", table_columns, lengthof(table_columns),
			   catalog_query("SELECT table_name, missing, extra, changed, unsettled, count(*) OVER () FROM tandem.job_table"
							 " WHERE job_id = $1::bigint AND missing + extra + changed + unsettled > 0"
							 " ORDER BY missing + extra + changed DESC, table_no LIMIT 50",
							 1, job_id),
			   "tandem.job_tables");
	html_table(page, "Differences", row_columns, lengthof(row_columns), catalog_query(differences_sql, 1, job_id),
			   "tandem.differences");
}
