/*-------------------------------------------------------------------------
 * report.h
 *	  Declarations that are private to the files of tandem.report().
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_JOB_REPORT_H
#define TANDEM_JOB_REPORT_H

#include "job/catalog.h"

/* What the top of the page says about a job.  Times are in seconds. */
typedef struct JobSummary
{
	int64 id;
	char *kind;
	char *source;
	char *target;
	JobState state;
	char *phase; /* may be NULL */
	double percent;
	int64 ntables;
	int64 rows;
	int64 bytes;
	int64 bytes_per_second;
	char *started_at; /* in UTC, to the second */
	double elapsed;	  /* without the time between its runs */
	bool was_resumed;
	double paused; /* the time between its runs */
	bool has_eta;
	double eta;
	char *error; /* each of these four may be NULL */
	char *error_code;
	char *error_detail;
	char *error_hint;
} JobSummary;

/* What the tables of a job add up to. */
typedef struct JobTableTotals
{
	bool any_failed;
	bool any_definitions; /* has a compare found definitions that differ? */
	bool any_differences; /* are any rows counted as missing, extra or changed? */
	bool any_unsettled;	  /* does any table lack a verdict, or have rows that kept changing? */
} JobTableTotals;

/* A task that was started.  Times are seconds of the job's elapsed time. */
typedef struct TaskTiming
{
	int worker;
	double start;
	double duration;
	char *phase;
	const char *table_name; /* may be NULL */
	TaskState state;
	int64 rows;
	int64 bytes;
} TaskTiming;

/* report_catalog.c */
extern JobSummary *report_read_summary(int64 job_id);
extern JobTableTotals report_read_table_totals(int64 job_id);
extern ReportTable report_read_failed_tables(int64 job_id);
extern ReportTable report_read_slowest_tables(int64 job_id, double elapsed);
extern ReportTable report_read_messages(int64 job_id);
extern List *report_read_task_timings(int64 job_id, double elapsed);

/* report_chart.c */
extern void report_add_charts(StringInfo page, int64 job_id, double elapsed);

/* report_html.c */
extern void html_text(StringInfo page, const char *text);
extern char *count_text(int64 count);
extern char *seconds_text(double seconds);

#endif /* TANDEM_JOB_REPORT_H */
