/*-------------------------------------------------------------------------
 * report_section.c
 *	  What a compare adds to the HTML report of its job.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "compare/catalog.h"

/* The columns of compare_report_tables(). */
static const ReportColumn table_columns[] = {
	{"Table", COLUMN_NAME},
	{"Missing", COLUMN_COUNT},
	{"Extra", COLUMN_COUNT},
	{"Changed", COLUMN_COUNT},
	{"Unsettled", COLUMN_COUNT}};

/* The columns of compare_report_differences(). */
static const ReportColumn difference_columns[] = {
	{"Table", COLUMN_NAME},
	{"Kind", COLUMN_TEXT},
	{"Key", COLUMN_TEXT},
	{"On the source", COLUMN_TEXT},
	{"On the target", COLUMN_TEXT}};

/* The columns of compare_report_definitions(). */
static const ReportColumn definition_columns[] = {
	{"Object", COLUMN_NAME},
	{"Type", COLUMN_TEXT},
	{"Kind", COLUMN_TEXT},
	{"On the source", COLUMN_TEXT},
	{"On the target", COLUMN_TEXT}};

/* Return the verdict of a compare as a heading. */
static const char *
verdict_heading(int64 job_id)
{
	CompareResult result = compare_get_result(job_id);

	if (result.equality == EQUALITY_EQUAL)
		return "The nodes are equal";
	if (result.equality == EQUALITY_DIFFERENT)
		return "The nodes differ";
	if (result.done)
		return "There is no verdict: some rows differ, but may be on their way";
	return "There is no verdict";
}

/*
 * Append a compare's verdict to its report, with some of the tables, rows and definitions that
 * differ.  The caller has checked that the job belongs to the calling role.
 */
void
compare_report_section(StringInfo page, int64 job_id)
{
	ReportTable table;

	appendStringInfoString(page, "<section>\n");
	html_element(page, "h2", NULL, verdict_heading(job_id));
	html_element(page, "p", NULL, compare_get_summary(job_id));
	appendStringInfoString(page, "</section>\n");

	table = compare_report_tables(job_id);
	report_add_table(page, "Tables that differ", table_columns, lengthof(table_columns), &table,
					 "tandem.job_tables");
	table = compare_report_differences(job_id);
	report_add_table(page, "Differences", difference_columns, lengthof(difference_columns), &table,
					 "tandem.differences");
	table = compare_report_definitions(job_id);
	report_add_table(page, "Definitions that differ", definition_columns,
					 lengthof(definition_columns), &table, "tandem.definition_differences");
}
