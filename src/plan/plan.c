/*-------------------------------------------------------------------------
 * plan.c
 *	  Turn tables into workloads, and the pieces of a schedule into ctid ranges.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"

#include "plan/plan.h"

/*
 * Seconds become bytes at the rate of the tables that have both.  An imaginary
 * table of ordinary speed is counted with them, or else a duration that stands
 * alone would only ever turn back into its table's size.
 */
#define ORDINARY_BYTES (256.0 * 1024 * 1024)
#define ORDINARY_SECONDS 5.0

/* A table of fewer pages than this is cut between rows, not between pages. */
#define FEW_PAGES 1024

/* Rows on a page, failing an estimate.  They are short where TOAST has the bulk. */
#define GUESSED_ROWS_PER_PAGE 100

/* At how many places a page may be cut, its start included. */
static int64
places_per_page(const TableInfo *table)
{
	if (table->pages == 0 || table->pages >= FEW_PAGES)
		return 1;
	if (table->tuples <= 0)
		return GUESSED_ROWS_PER_PAGE;
	return (int64) Min(ceil(table->tuples / table->pages), MaxHeapTuplesPerPage);
}

/* The ctid that has a given fraction of the table before it. */
static char *
ctid_at(const TableInfo *table, double fraction)
{
	int64 per_page = places_per_page(table);
	int64 place = (int64) rint(fraction * (double) (table->pages * per_page));
	int64 within = place % per_page;

	return psprintf("'(" INT64_FORMAT "," INT64_FORMAT ")'::tid",
					place / per_page, within == 0 ? 0 : within + 1);
}

/* The first and last range are open, so no estimate can lose a row. */
char *
piece_predicate(const Piece *piece, const TableInfo *table)
{
	if (piece->segments == 1)
		return NULL;
	if (piece->segment == 1)
		return psprintf("ctid < %s", ctid_at(table, piece->to));
	if (piece->segment == piece->segments)
		return psprintf("ctid >= %s", ctid_at(table, piece->from));
	return psprintf("ctid >= %s AND ctid < %s", ctid_at(table, piece->from), ctid_at(table, piece->to));
}

/* Replace sizes by measured durations.  Returns for how many tables. */
static int
apply_history(Workload *workloads, int count, const double *seconds)
{
	double all_bytes = ORDINARY_BYTES;
	double all_seconds = ORDINARY_SECONDS;
	int known = 0;

	for (int i = 0; i < count; i++)
	{
		if (seconds[i] < 0)
			continue;
		all_bytes += PIECE_OVERHEAD + workloads[i].load + workloads[i].indexes;
		all_seconds += seconds[i];
		known++;
	}
	for (int i = 0; i < count; i++)
	{
		Workload *table = &workloads[i];
		double work;

		if (seconds[i] < 0)
			continue;
		work = Max(all_bytes * (seconds[i] / all_seconds) - PIECE_OVERHEAD, 0);
		if (table->indexes > 0)
			table->indexes = work * (table->indexes / (table->load + table->indexes));
		table->load = work - table->indexes;
	}
	return known;
}

Schedule *
plan_schedule(List *tables, const PlanOptions *options, int *with_history)
{
	int count = list_length(tables);
	Workload *workloads = palloc(count * sizeof(Workload));

	for (int i = 0; i < count; i++)
	{
		const TableInfo *table = list_nth(tables, i);

		workloads[i].load = (double) (table->heap_bytes + table->toast_bytes);
		workloads[i].indexes = (double) table->index_bytes;
	}

	*with_history = 0;
	if (options->history_node != NULL)
		*with_history = apply_history(workloads, count, durations_load(options->history_node, tables));

	for (int i = 0; i < count; i++)
	{
		const TableInfo *table = list_nth(tables, i);
		double places = (double) Max(table->pages * places_per_page(table), 1);
		double bytes = (double) Max(table->heap_bytes + table->toast_bytes, 1);

		/* A duration can make a small table much work, but not worth cutting finer. */
		workloads[i].grain = ceil(workloads[i].load * Max(1 / places, MIN_SEGMENT / bytes));
		if (!options->build_indexes)
			workloads[i].indexes = 0;
	}
	return schedule_make(workloads, count, options->workers);
}

List *
plan_tables(List *tables, const PlanOptions *options)
{
	int with_history;
	Schedule *schedule = plan_schedule(tables, options, &with_history);
	List *pieces = NIL;

	for (int i = 0; i < schedule->npieces; i++)
	{
		const Piece *planned = &schedule->pieces[i];
		TablePiece *piece = palloc(sizeof(TablePiece));

		piece->table = planned->table;
		piece->bucket = planned->bucket;
		piece->segment = planned->segment;
		piece->segments = planned->segments;
		piece->share = planned->to - planned->from;
		piece->predicate = piece_predicate(planned, list_nth(tables, planned->table));
		pieces = lappend(pieces, piece);
	}
	return pieces;
}
