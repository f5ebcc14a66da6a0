/*-------------------------------------------------------------------------
 * report.c
 *	  tandem.report(): a job as one HTML page that needs nothing else.
 *
 * Every list on the page has a limit, so its size does not grow with the job.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "job/job.h"
#include "job/report.h"
#include "job/report_chart.h"

PG_FUNCTION_INFO_V1(tandem_report);

typedef struct KindSection
{
	const char *kind;
	ReportSection section;
} KindSection;

/* The columns of load_summary(). */
enum
{
	JOB_KIND,
	JOB_SOURCE,
	JOB_TARGET,
	JOB_STATE,
	JOB_PHASE,
	JOB_PERCENT,
	JOB_TABLES,
	JOB_ROWS,
	JOB_BYTES,
	JOB_RATE,
	JOB_ELAPSED,
	JOB_ETA,
	JOB_PAUSED,
	JOB_STARTED,
	JOB_ERROR,
	JOB_ERROR_CODE,
	JOB_ERROR_DETAIL,
	JOB_ERROR_HINT
};

static List *kind_sections = NIL;

static const char style[] =
	":root{color-scheme:light dark;--page:#f4f5f7;--card:#fff;--ink:#1d2430;--dim:#5d6878;--rule:#e0e4ea;--bad:#c62f3e}\n"
	"@media(prefers-color-scheme:dark){:root{--page:#14171c;--card:#1e232b;--ink:#e4e8ee;--dim:#9aa5b4;--rule:#343c48;--bad:#f0616d}}\n"
	"body{max-width:1080px;margin:0 auto;padding:24px 16px;background:var(--page);color:var(--ink);"
	"font:15px/1.45 system-ui,sans-serif;overflow-wrap:anywhere}\n"
	"h1{margin:0;font-size:24px}h2{margin:0 0 12px;font-size:16px}p{margin:4px 0 0;white-space:pre-wrap}\n"
	"section,dl div{background:var(--card);border:1px solid var(--rule);border-radius:8px}\n"
	"section{margin-top:12px;padding:16px}\n"
	"dl{display:grid;grid-template-columns:repeat(auto-fit,minmax(150px,1fr));gap:12px;margin:16px 0 0}\n"
	"dl div{padding:10px 16px}dt,th,small,.note{color:var(--dim);font-size:13px;font-weight:400}\n"
	"dd{margin:0;font-size:19px;font-weight:600}section .note{margin-top:10px}\n"
	".state{padding:3px 10px;border-radius:12px;background:#96600a;color:#fff;font-size:14px;vertical-align:3px;white-space:nowrap}\n"
	".state.done{background:#1f7a52}.state.running{background:#2f66b8}.state.failed,.state.differs{background:#c62f3e}\n"
	".error{border-color:var(--bad)}.error h2{color:var(--bad)}\n"
	".chart{padding:6px 12px 0 76px}svg{display:block;overflow:visible}line{stroke:var(--rule)}\n"
	"text{fill:var(--dim);font-size:12px}.x{text-anchor:middle}.y{text-anchor:end}\n"
	"rect{shape-rendering:crispEdges}rect:hover{opacity:.7}rect.task{clip-path:inset(0 1px 0 0)}\n"
	"rect.failed{fill:var(--bad);stroke:var(--bad);stroke-width:2}rect.rate{fill:#3874cb}\n"
	".legend{display:flex;flex-wrap:wrap;gap:4px 18px;margin:12px 0 0;padding:0;list-style:none;font-size:13px}\n"
	".legend i{display:inline-block;width:10px;height:10px;margin-right:6px;border-radius:2px}small{margin-left:6px}\n"
	".scroll{overflow-x:auto}table{width:100%;border-collapse:collapse;font-size:14px}\n"
	"th,td{padding:5px 16px 5px 0;text-align:left;vertical-align:baseline}th{overflow-wrap:normal}\n"
	"td{border-top:1px solid var(--rule);white-space:pre-wrap;min-width:5em}tr :last-child{padding-right:0}\n"
	"td.name{font:13px ui-monospace,monospace;min-width:11em}\n"
	".number{text-align:right}td.number{white-space:nowrap;min-width:0;font-variant-numeric:tabular-nums}\n"
	"@media(max-width:520px){body{padding:16px 8px}section{padding:12px}dl{gap:8px}"
	"table,td.name{font-size:12px}th,td{padding-right:8px}text.x:nth-of-type(even){display:none}}\n";

/* Call from _PG_init(), with a constant for the kind. */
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

static char **
load_summary(const char *id)
{
	CatalogResult *rows = catalog_query(
		"SELECT v.kind, v.source, v.target, v.state, v.phase, v.percent,"
		"  (SELECT count(*) FROM tandem.job_table WHERE job_id = $1::bigint), v.rows, v.bytes, v.bytes_per_second,"
		"  extract(epoch FROM v.elapsed), extract(epoch FROM v.eta), extract(epoch FROM nullif(j.paused, '0')),"
		"  to_char(j.started_at AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS'),"
		"  j.error, j.error_code, j.error_detail, j.error_hint"
		" FROM tandem.jobs v JOIN tandem.job j USING (job_id) WHERE job_id = $1::bigint",
		1, id);

	if (rows->count == 0)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("job %s does not exist", id),
				 errdetail("It was just purged.")));
	return rows->values[0];
}

static void
add_head(StringInfo page, const char *title)
{
	appendStringInfoString(page,
						   "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\"/>\n"
						   "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\"/>\n"
						   "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\"/>\n");
	html_element(page, "title", NULL, psprintf("pg_tandem: %s", title));
	appendStringInfo(page, "\n<style>\n%s</style>\n</head>\n", style);
}

static void
add_figure(StringInfo page, const char *name, const char *value)
{
	appendStringInfoString(page, "<div>");
	html_element(page, "dt", NULL, name);
	html_element(page, "dd", NULL, value);
	appendStringInfoString(page, "</div>\n");
}

static bool
kind_writes(const char *name)
{
	ListCell *cell;

	foreach(cell, job_kinds())
		if (strcmp(((JobKind *) lfirst(cell))->name, name) == 0)
			return ((JobKind *) lfirst(cell))->writes;
	return true;
}

/*
 * The job's state, which is green only if it is done and has left nothing to see to.  The rows
 * that a job counts are differences, unless it is one that writes, and so has mended them.
 */
static void
add_badge(StringInfo page, const char *id, char **job)
{
	const char *class = job[JOB_STATE];
	const char *words = job[JOB_STATE];
	char **found = catalog_query("SELECT count(error) > 0 OR (sum(missing + extra + changed) > 0"
								 "  AND NOT $2::bool) IS TRUE, bool_or(open OR unsettled > 0) IS TRUE"
								 " FROM tandem.job_table WHERE job_id = $1::bigint",
								 2, id, bool_text(kind_writes(job[JOB_KIND])))
					   ->values[0];

	if (strcmp(job[JOB_STATE], "done") == 0 && *found[0] == 't')
	{
		class = "differs";
		words = "not equal";
	}
	else if (strcmp(job[JOB_STATE], "done") == 0 && *found[1] == 't')
		class = words = "unsettled";
	html_element(page, "span", psprintf("state %s", class), words);
}

static void
add_summary(StringInfo page, const char *id, const char *title, char **job)
{
	bool done = strcmp(job[JOB_STATE], "done") == 0;

	appendStringInfoString(page, "<h1>");
	html_text(page, title);
	appendStringInfoChar(page, ' ');
	add_badge(page, id, job);
	appendStringInfoString(page, "</h1>\n<p>From ");
	html_element(page, "b", NULL, job[JOB_SOURCE]);
	appendStringInfoString(page, " to ");
	html_element(page, "b", NULL, job[JOB_TARGET]);
	appendStringInfoString(page, "</p>\n<p class=\"note\">");
	html_text(page, psprintf("Started %s UTC.", job[JOB_STARTED]));
	if (job[JOB_PAUSED] != NULL)
		html_text(page, psprintf(" Resumed; the time between its runs (%s) is not counted.",
								 seconds_text(strtod(job[JOB_PAUSED], NULL))));
	if (!done && job[JOB_PHASE] != NULL)
		html_text(page, psprintf(" Last phase: %s.", job[JOB_PHASE]));
	if (job[JOB_ETA] != NULL)
		html_text(page, psprintf(" About %s to go.", seconds_text(strtod(job[JOB_ETA], NULL))));
	if (strcmp(job[JOB_STATE], "cancelled") == 0 || strcmp(job[JOB_STATE], "interrupted") == 0)
		html_text(page, psprintf(" tandem.resume(%s) goes on with the job.", id));

	appendStringInfoString(page, "</p>\n<dl>\n");
	add_figure(page, "Progress", psprintf("%g%%", strtod(job[JOB_PERCENT], NULL)));
	add_figure(page, "Tables", count_text(text_to_int(job[JOB_TABLES])));
	add_figure(page, "Rows", count_text(text_to_int(job[JOB_ROWS])));
	add_figure(page, "Size", size_text(text_to_int(job[JOB_BYTES])));
	add_figure(page, "Elapsed", seconds_text(strtod(job[JOB_ELAPSED], NULL)));
	add_figure(page, "Rate", psprintf("%s/s", size_text(text_to_int(job[JOB_RATE]))));
	appendStringInfoString(page, "</dl>\n");
}

static void
add_error(StringInfo page, char **job)
{
	if (job[JOB_ERROR] == NULL)
		return;
	appendStringInfoString(page, "<section class=\"error\">\n");
	html_element(page, "h2", NULL, job[JOB_ERROR_CODE] ? psprintf("Error %s", job[JOB_ERROR_CODE]) : "Error");
	html_element(page, "p", NULL, job[JOB_ERROR]);
	if (job[JOB_ERROR_DETAIL] != NULL)
		html_element(page, "p", NULL, psprintf("Detail: %s", job[JOB_ERROR_DETAIL]));
	if (job[JOB_ERROR_HINT] != NULL)
		html_element(page, "p", NULL, psprintf("Hint: %s", job[JOB_ERROR_HINT]));
	appendStringInfoString(page, "</section>\n");
}

static void
add_failed_tables(StringInfo page, const char *id)
{
	static const ReportColumn columns[] = {{"Table", COLUMN_NAME}, {"Error", COLUMN_TEXT}};

	html_table(page, "Failed tables", columns, lengthof(columns),
			   catalog_query("SELECT table_name, error, count(*) OVER () FROM tandem.job_table"
							 " WHERE job_id = $1::bigint AND error IS NOT NULL ORDER BY table_no LIMIT 100",
							 1, id),
			   "tandem.job_tables");
}

/* By the time of all their tasks, which may have run side by side. */
static void
add_slowest_tables(StringInfo page, const char *id, const char *elapsed)
{
	static const ReportColumn columns[] = {
		{"Table", COLUMN_NAME}, {"Rows", COLUMN_COUNT}, {"Size", COLUMN_BYTES}, {"Worker time", COLUMN_SECONDS}};

	html_table(page, "Slowest tables", columns, lengthof(columns),
			   catalog_query("SELECT (SELECT table_name FROM tandem.job_table WHERE job_id = $1::bigint AND table_no = s.table_no),"
							 "  rows, bytes, seconds, total FROM ("
							 "  SELECT table_no, sum(rows) AS rows, sum(bytes) AS bytes, count(*) OVER () AS total,"
							 "   sum(greatest(date_part('epoch', coalesce(k.finished_at,"
							 "    j.started_at + j.paused + make_interval(secs => $2::float8)) - k.started_at), 0)) AS seconds"
							 "  FROM tandem.job j JOIN tandem.job_task k USING (job_id)"
							 "  WHERE job_id = $1::bigint AND k.state <> 'pending' AND table_no IS NOT NULL"
							 "  GROUP BY table_no ORDER BY seconds DESC, table_no LIMIT 15) s"
							 " ORDER BY seconds DESC, table_no",
							 2, id, elapsed),
			   "tandem.job_tables");
}

/* Warnings come first, so that no number of notices can crowd one out. */
static void
add_messages(StringInfo page, const char *id)
{
	static const ReportColumn columns[] = {{"Level", COLUMN_TEXT}, {"Message", COLUMN_TEXT}};

	html_table(page, "Messages", columns, lengthof(columns),
			   catalog_query("SELECT level, concat(message, E'\\nHint: ' || hint), count(*) OVER () FROM tandem.job_message"
							 " WHERE job_id = $1::bigint ORDER BY level <> 'warning', message_no LIMIT 100",
							 1, id),
			   "tandem.job_messages");
}

Datum
tandem_report(PG_FUNCTION_ARGS)
{
	char *id = arg_job(fcinfo, 0);
	char **job = load_summary(id);
	char *title = psprintf("%s job %s", job[JOB_KIND], id);
	StringInfoData page;
	ListCell *cell;

	title[0] = (char) pg_ascii_toupper((unsigned char) title[0]);
	initStringInfo(&page);
	add_head(&page, title);
	appendStringInfoString(&page, "<body>\n");
	add_summary(&page, id, title, job);
	add_error(&page, job);
	add_failed_tables(&page, id);
	foreach(cell, kind_sections)
	{
		const KindSection *entry = lfirst(cell);

		if (strcmp(entry->kind, job[JOB_KIND]) == 0)
			entry->section(&page, id);
	}
	add_messages(&page, id);
	report_add_charts(&page, id, strtod(job[JOB_ELAPSED], NULL));
	add_slowest_tables(&page, id, job[JOB_ELAPSED]);
	appendStringInfoString(&page, "</body>\n</html>");

	PG_RETURN_TEXT_P(cstring_to_text_with_len(page.data, page.len));
}
