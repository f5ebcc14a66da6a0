/*-------------------------------------------------------------------------
 * explain.c
 *	  Describe a schedule as text, for tandem.explain_plan().
 *
 * The text has a summary, a timeline with a bar of characters for each worker, and a legend.  Each
 * character of a bar is a cell, and stands for the same length of time.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "base/text.h"
#include "plan/internal.h"

#define BAR_WIDTH 60

/* The tables with the largest loads get a letter each, provided that they fill a cell. */
static const char letters[] = "ABCDEFGHIJKL";

#define MAX_LETTERS ((int) sizeof(letters) - 1)

/* The other symbols in a bar. */
#define OTHER_TABLES '='
#define INDEXES '+'
#define IDLE '.'

typedef struct Timeline
{
	const Schedule *schedule;
	double cell_work;		   /* the time that one cell stands for */
	int lettered[MAX_LETTERS]; /* indexes of tables, by descending load */
	int nlettered;
	char *cells;  /* BAR_WIDTH symbols for each worker */
	double *busy; /* the working time of each worker */
} Timeline;

/* Find the tables that get a letter, by an insertion sort that keeps only the largest. */
static void
choose_letters(Timeline *timeline)
{
	const Workload *tables = timeline->schedule->tables;

	for (int table = 0; table < timeline->schedule->ntables; table++)
	{
		int at = timeline->nlettered;

		if (tables[table].load < timeline->cell_work)
			continue;
		for (; at > 0 && tables[timeline->lettered[at - 1]].load < tables[table].load; at--)
			if (at < MAX_LETTERS)
				timeline->lettered[at] = timeline->lettered[at - 1];
		if (at < MAX_LETTERS)
			timeline->lettered[at] = table;
		timeline->nlettered = Min(timeline->nlettered + 1, MAX_LETTERS);
	}
}

/*
 * Return the symbol for a piece, given that of the cell before it.  Adjacent segments of one table
 * alternate between upper and lower case.
 */
static char
piece_symbol(const Timeline *timeline, const Piece *piece, char previous)
{
	for (int i = 0; i < timeline->nlettered; i++)
		if (timeline->lettered[i] == piece->table)
			return previous == letters[i] ? (char) pg_ascii_tolower(letters[i]) : letters[i];
	return OTHER_TABLES;
}

/*
 * Return the first cell whose middle is after a moment.  A cell shows what goes on at its middle.
 */
static int
cell_after(const Timeline *timeline, double moment)
{
	return Min((int) floor(moment / timeline->cell_work + 0.5), BAR_WIDTH);
}

/* Fill the cells of a placement with a symbol, and add its time to the worker's total. */
static void
paint(Timeline *timeline, const Placement *run, char symbol)
{
	int first = cell_after(timeline, run->starts_at);

	memset(&timeline->cells[run->slot * BAR_WIDTH + first], symbol,
		   cell_after(timeline, run->ends_at) - first);
	timeline->busy[run->slot] += run->ends_at - run->starts_at;
}

/* Draw the bars for a schedule that has been simulated. */
static Timeline *
timeline_make(const Schedule *schedule)
{
	Timeline *timeline = palloc0(sizeof(Timeline));

	timeline->schedule = schedule;
	timeline->cell_work = schedule->ends_at / BAR_WIDTH;
	timeline->busy = palloc0(schedule->workers * sizeof(double));
	timeline->cells = palloc(schedule->workers * BAR_WIDTH);
	memset(timeline->cells, IDLE, schedule->workers * BAR_WIDTH);
	choose_letters(timeline);

	for (int i = 0; i < schedule->npieces; i++)
	{
		const Piece *piece = &schedule->pieces[i];
		int first = cell_after(timeline, piece->run.starts_at);
		char previous = first == 0 ? IDLE
								   : timeline->cells[piece->run.slot * BAR_WIDTH + first - 1];

		paint(timeline, &piece->run, piece_symbol(timeline, piece, previous));
	}
	for (int table = 0; table < schedule->ntables; table++)
		paint(timeline, &schedule->index_runs[table], INDEXES);
	return timeline;
}

/* Write a number and its noun, in the plural if need be. */
static char *
counted(int count, const char *noun)
{
	return psprintf("%d %s%s", count, noun, count == 1 ? "" : "s");
}

/* Return the lines above the timeline. */
static List *
summary_lines(const Timeline *timeline, List *tables, int with_history)
{
	const Schedule *schedule = timeline->schedule;
	int64 row_bytes = 0;
	int64 index_bytes = 0;
	int split = 0;
	double busy = 0;
	List *lines = NIL;
	ListCell *cell;

	foreach(cell, tables)
	{
		const TableInfo *table = lfirst(cell);

		row_bytes += table->heap_bytes + table->toast_bytes;
		index_bytes += table->index_bytes;
	}
	for (int i = 0; i < schedule->npieces; i++)
		split += schedule->pieces[i].segment == 2;
	for (int slot = 0; slot < schedule->workers; slot++)
		busy += timeline->busy[slot];

	lines = lappend(lines, psprintf("Total size: %s in %s, and %s of indexes", size_text(row_bytes),
									counted(schedule->ntables, "table"), size_text(index_bytes)));
	if (with_history > 0)
		lines = lappend(
			lines, psprintf("Measured durations: used for %s", counted(with_history, "table")));
	lines = lappend(lines, psprintf("Bucket size: %s", size_text((int64) schedule->bucket_size)));
	lines = lappend(lines, psprintf("Tables split: %d, by %s", split,
									counted(schedule->npieces - schedule->ntables, "cut")));
	lines = lappend(lines, psprintf("Buckets: %d", schedule->nbuckets));
	lines = lappend(lines, psprintf("Tail: starts at %.0f%% of the run",
									100 * schedule->tail_starts_at / schedule->ends_at));
	lines = lappend(lines, psprintf("Use of %s: %.0f%%", counted(schedule->workers, "worker"),
									100 * busy / (schedule->ends_at * schedule->workers)));
	return lines;
}

/* Return a line for each worker, with its bar and the share of the time that it is busy. */
static List *
bar_lines(const Timeline *timeline)
{
	const Schedule *schedule = timeline->schedule;
	int digits = strlen(int_text(schedule->workers));
	List *lines = NIL;

	for (int slot = 0; slot < schedule->workers; slot++)
		lines = lappend(lines, psprintf("worker %*d |%.*s| %3.0f%%", digits, slot + 1,
										BAR_WIDTH, &timeline->cells[slot * BAR_WIDTH],
										100 * timeline->busy[slot] / schedule->ends_at));
	return lines;
}

/* Return the lines that explain the symbols. */
static List *
legend_lines(const Timeline *timeline, List *tables)
{
	const Schedule *schedule = timeline->schedule;
	List *lines = NIL;

	for (int i = 0; i < timeline->nlettered; i++)
	{
		const TableInfo *table = list_nth(tables, timeline->lettered[i]);
		const Piece *piece = schedule->pieces;

		while (piece->table != timeline->lettered[i])
			piece++;
		lines = lappend(
			lines,
			psprintf("%c  %s: %s%s", letters[i], table->name,
					 size_text(table->heap_bytes + table->toast_bytes),
					 piece->segments > 1 ? psprintf(" in %d segments", piece->segments) : ""));
	}
	return lappend(
		lines, psprintf("%c  other tables   %c  indexes   %c  idle", OTHER_TABLES, INDEXES, IDLE));
}

/*
 * Return a list of lines that describe a schedule.  The arguments are the result of
 * plan_schedule(), the tables that it was given, and the count that it set.
 */
List *
explain_schedule(const Schedule *schedule, List *tables, int with_history)
{
	Timeline *timeline;
	List *lines;

	if (schedule->ntables == 0)
		return list_make1(pstrdup("There are no tables to plan."));

	timeline = timeline_make(schedule);
	lines = summary_lines(timeline, tables, with_history);
	lines = list_concat(lappend(lines, pstrdup("")), bar_lines(timeline));
	return list_concat(lappend(lines, pstrdup("")), legend_lines(timeline, tables));
}
