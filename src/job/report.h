/*-------------------------------------------------------------------------
 * report.h
 *	  Add a section to the HTML report of a kind of job.
 *
 * A page is pure ASCII, so that no client encoding can spoil it.  Whatever is not
 * a constant goes through html_text(); these functions all see to that.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_REPORT_H
#define TANDEM_REPORT_H

#include "base/catalog.h"
#include "lib/stringinfo.h"

/* Called after the summary, once the job's owner is checked.  It must limit its rows. */
typedef void (*ReportSection)(StringInfo page, const char *job_id);

typedef enum ColumnStyle
{
	COLUMN_TEXT,
	COLUMN_NAME,
	COLUMN_COUNT,
	COLUMN_BYTES,
	COLUMN_SECONDS
} ColumnStyle;

typedef struct ReportColumn
{
	const char *title;
	ColumnStyle style;
} ReportColumn;

/* The rows of a table in a report. */
typedef struct ReportTable
{
	List *rows;	 /* each a char **, with a text or NULL for each column */
	int64 total; /* how many rows there would be without the list's limit */
} ReportTable;

/* report.c */
extern void report_register_section(const char *kind, ReportSection section);

/* report_html.c */
extern void html_text(StringInfo page, const char *text);
extern void html_element(StringInfo page, const char *tag, const char *class, const char *text);
extern void html_table(StringInfo page, const char *heading, const ReportColumn *columns, int ncolumns,
					   const CatalogResult *rows, const char *view);
extern void report_add_table(StringInfo page, const char *heading, const ReportColumn *columns,
							 int ncolumns, const ReportTable *table, const char *view);
extern char *count_text(int64 count);
extern char *seconds_text(double seconds);

#endif /* TANDEM_REPORT_H */
