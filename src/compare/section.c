/*-------------------------------------------------------------------------
 * section.c
 *	  What a compare adds to its HTML report.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "compare/compare.h"
#include "job/report.h"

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

void
compare_report_section(StringInfo page, const char *job_id)
{
	html_element(page, "h2", NULL,
				 store_row(store_query("SELECT CASE WHEN equal THEN 'The nodes are equal' WHEN NOT equal THEN 'The nodes differ'"
									   " WHEN state = 'done' THEN 'No drift was found, but some rows kept changing' ELSE 'There is no verdict' END"
									   " FROM tandem.comparisons WHERE job_id = $1::bigint",
									   1, job_id),
						   "job")[0]);
	html_table(page, "Tables that differ", table_columns, lengthof(table_columns),
			   store_query("SELECT table_name, missing, extra, changed, unsettled, count(*) OVER () FROM tandem.job_table"
						   " WHERE job_id = $1::bigint AND missing + extra + changed + unsettled > 0"
						   " ORDER BY missing + extra + changed DESC, table_no LIMIT 50",
						   1, job_id),
			   "job_tables");
	html_table(page, "Differences", row_columns, lengthof(row_columns), store_query(differences_sql, 1, job_id), "differences");
}
