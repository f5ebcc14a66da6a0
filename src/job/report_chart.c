/*-------------------------------------------------------------------------
 * report_chart.c
 *	  Draw the timeline of a job's workers, and its rate, as inline SVG.
 *
 * The timeline has a lane for each worker, and a bar for each task.  Horizontal positions are
 * percentages and there is no viewBox, so a chart follows the width of the page while its text
 * keeps its size.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "base/text.h"
#include "job/report.h"

/*
 * Each lane is divided into cells of time, and has about two bars in a cell at most.  All lanes
 * together have TIMELINE_CELLS, which limits the size of the page however many tasks there are.
 */
#define TIMELINE_CELLS 4096
#define MAX_LANE_CELLS 400

/* Heights are in pixels. */
#define TIMELINE_HEIGHT 640
#define MIN_LANE_HEIGHT 3
#define MAX_LANE_HEIGHT 26
#define LABEL_HEIGHT 16
#define AXIS_HEIGHT 22
#define MAX_TICKS 6

/* The chart of the rate has a bar for each of this many equal slices of time. */
#define RATE_SLICES 100
#define RATE_HEIGHT 140

static const char *const colours[] = {"#3874cb", "#e8912d", "#2f9e78", "#9467c4", "#45b5d1",
									  "#c9b22e", "#d874a8", "#8a6a4f", "#84b547", "#7c8797"};

/* A value of Task.phase that occurs in the job. */
typedef struct Phase
{
	const char *name;
	double seconds; /* of all its tasks */
	double in_bar;	/* of its tasks in the bar being drawn */
	const char *colour;
} Phase;

/* A task that was started.  Times are seconds of the job's elapsed time. */
typedef struct Span
{
	int worker;
	double start;
	double end;
	Phase *phase;
	const char *table; /* may be NULL */
	TaskState state;
	int64 rows;
	int64 bytes;
} Span;

/* What both charts are drawn from. */
typedef struct Chart
{
	StringInfo page;
	Span *spans; /* by worker, then by start */
	int nspans;
	int nlanes;		/* how many workers have a span */
	List *phases;	/* the longest first */
	double seconds; /* the length of the time axis */
} Chart;

/* Return the chart's phase of a given name, adding it if it is new. */
static Phase *
find_phase(Chart *chart, const char *name)
{
	ListCell *cell;
	Phase *phase;

	foreach(cell, chart->phases)
		if (strcmp(((Phase *) lfirst(cell))->name, name) == 0)
			return lfirst(cell);
	phase = palloc0(sizeof(Phase));
	phase->name = name;
	chart->phases = lappend(chart->phases, phase);
	return phase;
}

/* A list_sort() comparator for phases. */
static int
compare_phases_longest_first(const ListCell *a, const ListCell *b)
{
	const Phase *first = lfirst(a);
	const Phase *second = lfirst(b);

	if (first->seconds != second->seconds)
		return first->seconds > second->seconds ? -1 : 1;
	return strcmp(first->name, second->name);
}

/* Read the job's tasks into the chart, and give each phase a colour. */
static void
load_spans(Chart *chart, int64 job_id, double elapsed)
{
	List *timings = report_read_task_timings(job_id, elapsed);
	ListCell *cell;

	chart->nspans = list_length(timings);
	chart->spans = palloc(chart->nspans * sizeof(Span));
	chart->seconds = Max(elapsed, 0.001);
	for (int i = 0; i < chart->nspans; i++)
	{
		const TaskTiming *task = list_nth(timings, i);
		Span *span = &chart->spans[i];

		/* A time can be negative if the clock was set back during the job. */
		span->worker = task->worker;
		span->start = fmax(task->start, 0);
		span->end = span->start + fmax(task->duration, 0);
		span->phase = find_phase(chart, task->phase);
		span->table = task->table_name;
		span->state = task->state;
		span->rows = task->rows;
		span->bytes = task->bytes;

		span->phase->seconds += span->end - span->start;
		chart->seconds = Max(chart->seconds, span->end);
		if (i == 0 || span->worker != span[-1].worker)
			chart->nlanes++;
	}

	list_sort(chart->phases, compare_phases_longest_first);
	foreach(cell, chart->phases)
		((Phase *) lfirst(cell))->colour = colours[foreach_current_index(cell) % lengthof(colours)];
}

/* Convert seconds to a percentage of the chart's width. */
static double
percent_of(const Chart *chart, double seconds)
{
	return 100 * seconds / chart->seconds;
}

/* Round a value up to 1, 2 or 5 times a power of ten times a unit, to make the step of an axis. */
static double
round_up(double value, double unit)
{
	double power = unit * pow(10, floor(log10(value / unit)));

	if (value <= power)
		return power;
	if (value <= 2 * power)
		return 2 * power;
	return value <= 5 * power ? 5 * power : 10 * power;
}

/*
 * Open a chart, and draw its time axis below an area of the given height.  The label is not
 * escaped.
 */
static void
begin_svg(const Chart *chart, const char *label, int height)
{
	double least_step = chart->seconds / MAX_TICKS;
	int unit = least_step > 1800 ? 3600 : (least_step > 30 ? 60 : 1);
	const char *unit_name = unit == 3600 ? "h" : (unit == 60 ? "min" : "s");
	double step = round_up(least_step, unit);

	appendStringInfo(chart->page, "<div class=\"chart\"><svg width=\"100%%\" height=\"%d\" "
								  "role=\"img\" aria-label=\"%s\">\n",
					 height + AXIS_HEIGHT, label);
	for (int tick = 0; tick * step <= chart->seconds; tick++)
	{
		double x = percent_of(chart, tick * step);

		appendStringInfo(chart->page,
						 "<line x1=\"%.2f%%\" x2=\"%.2f%%\" y2=\"%d\"/>"
						 "<text class=\"x\" x=\"%.2f%%\" y=\"%d\">%g %s</text>\n",
						 x, x, height + 4, x, height + AXIS_HEIGHT - 4, tick * step / unit,
						 unit_name);
	}
}

/* Write rows and bytes for the end of a tooltip, leaving out either if it is zero. */
static char *
amount_text(int64 rows, int64 bytes)
{
	return psprintf("%s%s", rows > 0 ? psprintf(", %s rows", count_text(rows)) : "",
					bytes > 0 ? psprintf(", %s", size_text(bytes)) : "");
}

/* Describe a single task. */
static char *
span_tooltip(const Span *span)
{
	const char *outcome = " (unfinished)";

	if (span->state == TASK_DONE)
		outcome = "";
	else if (span->state == TASK_FAILED)
		outcome = " (failed)";
	return psprintf("%s%s%s: %s%s%s",
					span->phase->name, span->table ? " " : "", span->table ? span->table : "",
					seconds_text(span->end - span->start), amount_text(span->rows, span->bytes),
					outcome);
}

/*
 * Draw one bar for "count" neighbouring tasks, in the colour of the phase that took longest among
 * them.  The bar is paler the more idle time it covers, and also if none of its tasks has ended.
 */
static void
draw_bar(const Chart *chart, const Span *spans, int count, int y, int height)
{
	Phase *longest = spans[0].phase;
	double length = 0;
	double busy = 0;
	double opacity;
	int64 rows = 0;
	int64 bytes = 0;
	int done = 0;
	int failed = 0;

	for (int i = 0; i < count; i++)
		spans[i].phase->in_bar = 0;
	for (const Span *span = spans; span < spans + count; span++)
	{
		span->phase->in_bar += span->end - span->start;
		if (span->phase->in_bar > longest->in_bar)
			longest = span->phase;
		length = Max(length, span->end - spans[0].start);
		busy += span->end - span->start;
		rows += span->rows;
		bytes += span->bytes;
		done += span->state == TASK_DONE;
		failed += span->state == TASK_FAILED;
	}
	opacity = done + failed == 0 ? 0.5 : (busy < length ? Max(busy / length, 0.3) : 1);

	appendStringInfo(chart->page,
					 "<rect x=\"%.2f%%\" y=\"%d\" width=\"%.2f%%\" height=\"%d\" fill=\"%s\"",
					 percent_of(chart, spans[0].start), y, fmax(percent_of(chart, length), 0.1),
					 height, longest->colour);
	if (failed > 0)
		appendStringInfoString(chart->page, " class=\"failed\"");
	else if (opacity < 0.95)
		appendStringInfo(chart->page, " opacity=\"%.1f\"", opacity);
	else if (count == 1 && percent_of(chart, length) > 1 && height >= LABEL_HEIGHT / 2)
		appendStringInfoString(chart->page, " class=\"task\"");
	appendStringInfoChar(chart->page, '>');
	html_element(chart->page, "title", NULL,
				 count == 1 ? span_tooltip(spans)
							: psprintf("%d tasks, mostly %s: %s%s%s", count, longest->name,
									   seconds_text(busy), amount_text(rows, bytes),
									   failed > 0 ? psprintf(" (%d failed)", failed) : ""));
	appendStringInfoString(chart->page, "</rect>\n");
}

/*
 * Draw the tasks of one worker.  If it has more tasks than the lane has cells, those that are
 * shorter than a cell and start in the same one share a bar.
 */
static void
draw_lane(const Chart *chart, const Span *spans, int count, int y, int height)
{
	int cells = Min(Max(TIMELINE_CELLS / chart->nlanes, 1), MAX_LANE_CELLS);
	double cell = chart->seconds / cells;
	int next;

	for (int first = 0; first < count; first = next)
	{
		double cell_end = (floor(spans[first].start / cell) + 1) * cell;

		CHECK_FOR_INTERRUPTS();
		next = first + 1;
		while (count > cells && next < count && spans[next].start < cell_end &&
			   spans[next].end - spans[next].start < cell)
			next++;
		draw_bar(chart, spans + first, next - first, y, height);
	}
}

/* List the phases, each with its colour and its total time. */
static void
draw_legend(const Chart *chart)
{
	ListCell *cell;

	appendStringInfoString(chart->page, "<ul class=\"legend\">\n");
	foreach(cell, chart->phases)
	{
		const Phase *phase = lfirst(cell);

		appendStringInfo(chart->page, "<li><i style=\"background:%s\"></i>", phase->colour);
		html_text(chart->page, phase->name);
		html_element(chart->page, "small", NULL, seconds_text(phase->seconds));
		appendStringInfoString(chart->page, "</li>\n");
	}
	appendStringInfoString(chart->page, "</ul>\n");
}

/* Draw a lane for each worker.  Where the lanes are lower than a label, only some get one. */
static void
draw_timeline(const Chart *chart)
{
	int height = Min(Max(TIMELINE_HEIGHT / chart->nlanes, MIN_LANE_HEIGHT), MAX_LANE_HEIGHT);
	int lanes_per_label = (LABEL_HEIGHT + height - 1) / height;
	const Span *end = chart->spans + chart->nspans;
	const Span *first = chart->spans;

	begin_svg(chart, "What each worker did, over time", chart->nlanes * height);
	for (int lane = 0; lane < chart->nlanes; lane++)
	{
		int count = 1;

		while (first + count < end && first[count].worker == first->worker)
			count++;
		if (lane % lanes_per_label == 0)
			appendStringInfo(chart->page, "<text class=\"y\" x=\"-8\" y=\"%d\">%s</text>\n",
							 lane * height + height / 2 + 2,
							 first->worker == 0 ? "coordinator"
												: psprintf("worker %d", first->worker));
		draw_lane(chart, first, count, lane * height, height - Max(height / 5, 1));
		first += count;
	}
	appendStringInfoString(chart->page, "</svg></div>\n");
	draw_legend(chart);
}

/*
 * Fill in the bytes or rows per second of each slice of time, and return the highest.  Only a
 * task's totals are known, so they are spread evenly over the time that it ran.
 */
static double
measure_rates(const Chart *chart, bool in_bytes, double *rates)
{
	double width = chart->seconds / RATE_SLICES;
	double peak = 0;

	memset(rates, 0, RATE_SLICES * sizeof(double));
	for (const Span *span = chart->spans; span < chart->spans + chart->nspans; span++)
	{
		double amount = (double) (in_bytes ? span->bytes : span->rows);
		int first = Min((int) (span->start / width), RATE_SLICES - 1);
		int last = Min((int) (span->end / width), RATE_SLICES - 1);

		for (int slice = first; slice <= last; slice++)
		{
			double overlap = Min(span->end, (slice + 1) * width) - Max(span->start, slice * width);

			rates[slice] += amount * (first == last ? 1 : overlap / (span->end - span->start)) /
							width;
			peak = Max(peak, rates[slice]);
		}
	}
	return peak;
}

static char *
rate_text(double rate, bool in_bytes)
{
	return psprintf("%s/s", in_bytes ? size_text(llround(rate)) : count_text(llround(rate)));
}

/*
 * Add the section that shows the bytes per second.  A job that has moved no bytes shows its rows
 * instead, and one that has neither gets no section.
 */
static void
draw_rate(const Chart *chart)
{
	double rates[RATE_SLICES];
	double peak = measure_rates(chart, true, rates);
	bool in_bytes = peak > 0;
	double step;
	int steps;

	if (!in_bytes)
		peak = measure_rates(chart, false, rates);
	if (peak <= 0)
		return;
	step = fmax(peak / 4, 1);
	step = round_up(step, in_bytes ? pow(1024, floor(log2(step) / 10)) : 1);
	steps = (int) ceil(peak / step);

	appendStringInfo(chart->page, "<section>\n<h2>%s a second</h2>\n", in_bytes ? "Bytes" : "Rows");
	begin_svg(chart, "The rate over time", RATE_HEIGHT);
	for (int i = 0; i <= steps; i++)
	{
		int y = RATE_HEIGHT - RATE_HEIGHT * i / steps;

		appendStringInfo(chart->page, "<line x2=\"100%%\" y1=\"%d\" y2=\"%d\"/>"
									  "<text class=\"y\" x=\"-8\" y=\"%d\">%s</text>\n",
						 y, y, y + 4, i == 0 ? "0" : rate_text(i * step, in_bytes));
	}
	for (int slice = 0; slice < RATE_SLICES; slice++)
	{
		double height = RATE_HEIGHT * rates[slice] / (steps * step);

		if (height < 0.05)
			continue;
		appendStringInfo(
			chart->page,
			"<rect class=\"rate\" x=\"%g%%\" y=\"%.1f\" width=\"%g%%\" height=\"%.1f\">"
			"<title>%s at %s</title></rect>\n",
			100.0 * slice / RATE_SLICES, RATE_HEIGHT - height, 100.0 / RATE_SLICES, height,
			rate_text(rates[slice], in_bytes), seconds_text(chart->seconds * slice / RATE_SLICES));
	}
	appendStringInfoString(chart->page, "</svg></div>\n"
										"<p class=\"note\">Each task counts evenly over the time "
										"that it ran.</p></section>\n");
}

/*
 * Append both charts to a page.  "elapsed" is the job's elapsed time in seconds, at which its
 * unfinished tasks end.
 */
void
report_add_charts(StringInfo page, int64 job_id, double elapsed)
{
	Chart chart = {.page = page};

	load_spans(&chart, job_id, elapsed);
	appendStringInfoString(page, "<section>\n<h2>Workers</h2>\n");
	if (chart.nlanes == 0)
		html_element(page, "p", "note", "No task has run.");
	else
		draw_timeline(&chart);
	appendStringInfoString(page, "</section>\n");
	draw_rate(&chart);
}
