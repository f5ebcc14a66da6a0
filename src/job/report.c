/*-------------------------------------------------------------------------
 * report.c
 *	  tandem.report(): a job as one HTML page that needs no other file.
 *
 * Every list on the page has a limit, so its size does not grow with the job.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "job/report.h"

PG_FUNCTION_INFO_V1(tandem_report);

/* A section that is added to the reports of one kind of job. */
typedef struct KindSection
{
	const char *kind;
	ReportSection section;
} KindSection;

static List *kind_sections = NIL;

/* The page's style sheet, with a dark variant and one for narrow screens. */
static const char style[] =
	":root{color-scheme:light dark;--page:#f4f5f7;--card:#fff;--ink:#1d2430;--dim:#5d6878;"
	"--rule:#e0e4ea;--bad:#c62f3e}\n"
	"@media(prefers-color-scheme:dark){:root{--page:#14171c;--card:#1e232b;--ink:#e4e8ee;"
	"--dim:#9aa5b4;--rule:#343c48;--bad:#f0616d}}\n"
	"body{max-width:1080px;margin:0 auto;padding:24px 16px;background:var(--page);"
	"color:var(--ink);font:15px/1.45 system-ui,sans-serif;overflow-wrap:anywhere}\n"
	"h1{margin:0;font-size:24px}h2{margin:0 0 12px;font-size:16px}"
	"p{margin:4px 0 0;white-space:pre-wrap}\n"
	"section,dl div{background:var(--card);border:1px solid var(--rule);border-radius:8px}\n"
	"section{margin-top:12px;padding:16px}\n"
	"dl{display:grid;grid-template-columns:repeat(auto-fit,minmax(150px,1fr));gap:12px;"
	"margin:16px 0 0}\n"
	"dl div{padding:10px 16px}"
	"dt,th,small,.note{color:var(--dim);font-size:13px;font-weight:400}\n"
	"dd{margin:0;font-size:19px;font-weight:600}section .note{margin-top:10px}\n"
	".state{padding:3px 10px;border-radius:12px;background:#96600a;color:#fff;font-size:14px;"
	"vertical-align:3px;white-space:nowrap}\n"
	".state.done{background:#1f7a52}.state.running{background:#2f66b8}"
	".state.failed,.state.differs{background:#c62f3e}\n"
	".error{border-color:var(--bad)}.error h2{color:var(--bad)}\n"
	".chart{padding:6px 12px 0 76px}svg{display:block;overflow:visible}line{stroke:var(--rule)}\n"
	"text{fill:var(--dim);font-size:12px}.x{text-anchor:middle}.y{text-anchor:end}\n"
	"rect{shape-rendering:crispEdges}rect:hover{opacity:.7}"
	"rect.task{clip-path:inset(0 1px 0 0)}\n"
	"rect.failed{fill:var(--bad);stroke:var(--bad);stroke-width:2}rect.rate{fill:#3874cb}\n"
	".legend{display:flex;flex-wrap:wrap;gap:4px 18px;margin:12px 0 0;padding:0;"
	"list-style:none;font-size:13px}\n"
	".legend i{display:inline-block;width:10px;height:10px;margin-right:6px;border-radius:2px}"
	"small{margin-left:6px}\n"
	".scroll{overflow-x:auto}table{width:100%;border-collapse:collapse;font-size:14px}\n"
	"th,td{padding:5px 16px 5px 0;text-align:left;vertical-align:baseline}"
	"th{overflow-wrap:normal}\n"
	"td{border-top:1px solid var(--rule);white-space:pre-wrap;min-width:5em}"
	"tr :last-child{padding-right:0}\n"
	"td.name{font:13px ui-monospace,monospace;min-width:11em}\n"
	".number{text-align:right}"
	"td.number{white-space:nowrap;min-width:0;font-variant-numeric:tabular-nums}\n"
	"@media(max-width:520px){body{padding:16px 8px}section{padding:12px}dl{gap:8px}"
	"table,td.name{font-size:12px}th,td{padding-right:8px}"
	"text.x:nth-of-type(even){display:none}}\n";

/*
 * Add a section to the reports of a kind of job.  Call this from _PG_init(), with a constant string
 * for the kind.
 */
void
report_register_section(const char *kind, ReportSection section)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	KindSection *entry = palloc(sizeof(KindSection));

	entry->kind = kind;
	entry->section = section;
	kind_sections = lappend(kind_sections, entry);
	MemoryContextSwitchTo(caller);
}

/* Begin the page.  Its content security policy forbids scripts and any external resource. */
static void
add_head(StringInfo page, const char *title)
{
	appendStringInfoString(page,
						   "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n"
						   "<meta charset=\"utf-8\"/>\n"
						   "<meta name=\"viewport\" "
						   "content=\"width=device-width, initial-scale=1\"/>\n"
						   "<meta http-equiv=\"Content-Security-Policy\" "
						   "content=\"default-src 'none'; style-src 'unsafe-inline'\"/>\n");
	html_element(page, "title", NULL, psprintf("pg_tandem: %s", title));
	appendStringInfo(page, "\n<style>\n%s</style>\n</head>\n", style);
}

/* Add one of the boxes at the top of the page, each of which shows a number. */
static void
add_figure(StringInfo page, const char *name, const char *value)
{
	appendStringInfoString(page, "<div>");
	html_element(page, "dt", NULL, name);
	html_element(page, "dd", NULL, value);
	appendStringInfoString(page, "</div>\n");
}

/*
 * Add the badge that shows the job's state.  It says "done", in green, only if no table needs the
 * user's attention.  The missing, extra and changed rows of a job that writes have been repaired by
 * it, so they do not count as differences.
 */
static void
add_badge(StringInfo page, const JobSummary *job)
{
	const JobKind *kind = job_find_kind(job->kind);
	bool only_reads = kind != NULL && !kind->writes;
	JobTableTotals tables = report_read_table_totals(job->id);
	const char *class = job_state_names[job->state];
	const char *words = class;

	if (job->state == JOB_DONE &&
		(tables.any_failed || tables.any_definitions || (tables.any_differences && only_reads)))
	{
		class = "differs";
		words = "not equal";
	}
	else if (job->state == JOB_DONE && tables.any_unsettled)
		class = words = "unsettled";
	html_element(page, "span", psprintf("state %s", class), words);
}

/* Add the heading, a note on the job's history, and its main figures. */
static void
add_summary(StringInfo page, const JobSummary *job, const char *title)
{
	appendStringInfoString(page, "<h1>");
	html_text(page, title);
	appendStringInfoChar(page, ' ');
	add_badge(page, job);
	appendStringInfoString(page, "</h1>\n<p>From ");
	html_element(page, "b", NULL, job->source);
	appendStringInfoString(page, " to ");
	html_element(page, "b", NULL, job->target);

	appendStringInfoString(page, "</p>\n<p class=\"note\">");
	html_text(page, psprintf("Started %s UTC.", job->started_at));
	if (job->was_resumed)
		html_text(page, psprintf(" Resumed; the time between its runs (%s) is not counted.",
								 seconds_text(job->paused)));
	if (job->state != JOB_DONE && job->phase != NULL)
		html_text(page, psprintf(" Last phase: %s.", job->phase));
	if (job->has_eta)
		html_text(page, psprintf(" About %s to go.", seconds_text(job->eta)));
	if (job->state == JOB_CANCELLED || job->state == JOB_INTERRUPTED)
		html_text(page, psprintf(" tandem.resume(%s) goes on with the job.", int_text(job->id)));

	appendStringInfoString(page, "</p>\n<dl>\n");
	add_figure(page, "Progress", psprintf("%g%%", job->percent));
	add_figure(page, "Tables", count_text(job->ntables));
	add_figure(page, "Rows", count_text(job->rows));
	add_figure(page, "Size", size_text(job->bytes));
	add_figure(page, "Elapsed", seconds_text(job->elapsed));
	add_figure(page, "Rate", psprintf("%s/s", size_text(job->bytes_per_second)));
	appendStringInfoString(page, "</dl>\n");
}

/* Add a section with the job's error, if it has one. */
static void
add_error(StringInfo page, const JobSummary *job)
{
	if (job->error == NULL)
		return;
	appendStringInfoString(page, "<section class=\"error\">\n");
	html_element(page, "h2", NULL,
				 job->error_code != NULL ? psprintf("Error %s", job->error_code) : "Error");
	html_element(page, "p", NULL, job->error);
	if (job->error_detail != NULL)
		html_element(page, "p", NULL, psprintf("Detail: %s", job->error_detail));
	if (job->error_hint != NULL)
		html_element(page, "p", NULL, psprintf("Hint: %s", job->error_hint));
	appendStringInfoString(page, "</section>\n");
}

static void
add_failed_tables(StringInfo page, const JobSummary *job)
{
	static const ReportColumn columns[] = {{"Table", COLUMN_NAME}, {"Error", COLUMN_TEXT}};
	ReportTable table = report_read_failed_tables(job->id);

	report_add_table(page, "Failed tables", columns, lengthof(columns), &table,
					 "tandem.job_tables");
}

/* Add the sections that were registered for the job's kind. */
static void
add_kind_sections(StringInfo page, const JobSummary *job)
{
	ListCell *cell;

	foreach(cell, kind_sections)
	{
		const KindSection *entry = lfirst(cell);

		if (strcmp(entry->kind, job->kind) == 0)
			entry->section(page, job->id);
	}
}

static void
add_messages(StringInfo page, const JobSummary *job)
{
	static const ReportColumn columns[] = {{"Level", COLUMN_TEXT}, {"Message", COLUMN_TEXT}};
	ReportTable table = report_read_messages(job->id);

	report_add_table(page, "Messages", columns, lengthof(columns), &table, "tandem.job_messages");
}

static void
add_slowest_tables(StringInfo page, const JobSummary *job)
{
	static const ReportColumn columns[] = {
		{"Table", COLUMN_NAME},
		{"Rows", COLUMN_COUNT},
		{"Size", COLUMN_BYTES},
		{"Worker time", COLUMN_SECONDS}};
	ReportTable table = report_read_slowest_tables(job->id, job->elapsed);

	report_add_table(page, "Slowest tables", columns, lengthof(columns), &table,
					 "tandem.job_tables");
}

/* tandem.report(job_id): return the page.  The job may be in any state, even running. */
Datum
tandem_report(PG_FUNCTION_ARGS)
{
	JobSummary *job = report_read_summary(arg_job_id(fcinfo, 0));
	char *title = psprintf("%s job %s", job->kind, int_text(job->id));
	StringInfoData page;

	title[0] = (char) pg_ascii_toupper((unsigned char) title[0]);
	initStringInfo(&page);
	add_head(&page, title);
	appendStringInfoString(&page, "<body>\n");
	add_summary(&page, job, title);
	add_error(&page, job);
	add_failed_tables(&page, job);
	add_kind_sections(&page, job);
	add_messages(&page, job);
	report_add_charts(&page, job->id, job->elapsed);
	add_slowest_tables(&page, job);
	appendStringInfoString(&page, "</body>\n</html>");

	PG_RETURN_TEXT_P(cstring_to_text_with_len(page.data, page.len));
}
