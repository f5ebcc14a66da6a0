/*-------------------------------------------------------------------------
 * plan.c
 *	  Turn tables into workloads, and the pieces of a schedule into ctid ranges.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"

#include "plan/internal.h"

/*
 * A measured duration is converted to bytes at the average speed of all tables that have one.  An
 * imaginary table of this size and duration is counted with them.  Otherwise the duration of a
 * single table would only ever convert back to that table's size.
 */
#define ORDINARY_BYTES (256.0 * 1024 * 1024)
#define ORDINARY_SECONDS 5.0

/* A table with fewer pages than this may be cut within a page, as its bulk may be in TOAST. */
#define FEW_PAGES 1024

/*
 * How many rows a page is taken to have if there is no estimate.  Rows are short where TOAST holds
 * the bulk.
 */
#define GUESSED_ROWS_PER_PAGE 100

/* Return at how many points a table's page may be cut, including its start. */
static int64
cut_points_per_page(const TableInfo *table)
{
	if (table->pages == 0 || table->pages >= FEW_PAGES)
		return 1;
	if (table->tuples <= 0)
		return GUESSED_ROWS_PER_PAGE;
	return (int64) Min(ceil(table->tuples / table->pages), MaxHeapTuplesPerPage);
}

/* Write the ctid that has a given fraction of the table before it, as a SQL literal. */
static char *
ctid_at(const TableInfo *table, double fraction)
{
	int64 per_page = cut_points_per_page(table);
	int64 cut_point = (int64) rint(fraction * (double) (table->pages * per_page));
	int64 within = cut_point % per_page;

	return psprintf("'(" INT64_FORMAT "," INT64_FORMAT ")'::tid",
					cut_point / per_page, within == 0 ? 0 : within + 1);
}

/*
 * Write the condition that selects a piece's rows, or return NULL if it is the whole table.  The
 * first and the last range are open-ended, so a wrong estimate of the size cannot lose a row.
 */
char *
piece_predicate(const Piece *piece, const TableInfo *table, const PlanOptions *options)
{
	if (piece->segments == 1)
		return NULL;
	if (options->key_cuts != NIL)
		return key_cuts_predicate(list_nth(options->key_cuts, piece->table), piece->from,
								  piece->to);
	if (piece->segment == 1)
		return psprintf("ctid < %s", ctid_at(table, piece->to));
	if (piece->segment == piece->segments)
		return psprintf("ctid >= %s", ctid_at(table, piece->from));
	return psprintf("ctid >= %s AND ctid < %s", ctid_at(table, piece->from),
					ctid_at(table, piece->to));
}

/*
 * Replace the workloads of the tables that have a measured duration by that duration in bytes,
 * keeping the proportion between load and indexes.  "seconds" is negative for the other tables.
 * Returns how many were replaced.
 */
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

/*
 * Make a schedule for a list of TableInfo, which must have been through tables_measure().  Sets
 * *with_history to the number of tables for which a measured duration was used.
 */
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
	{
		double *seconds = durations_load(options->history_node, tables);

		*with_history = apply_history(workloads, count, seconds);
	}

	for (int i = 0; i < count; i++)
	{
		const TableInfo *table = list_nth(tables, i);
		double cut_points = (double) Max(table->pages * cut_points_per_page(table), 1);
		double bytes = (double) Max(table->heap_bytes + table->toast_bytes, 1);

		if (options->key_cuts != NIL)
			cut_points = list_length(((KeyCuts *) list_nth(options->key_cuts, i))->keys) + 1;

		/*
		 * A duration can make a small table a lot of work, but its segments must still have
		 * MIN_SEGMENT real bytes.
		 */
		workloads[i].grain = ceil(workloads[i].load * Max(1 / cut_points, MIN_SEGMENT / bytes));
		if (!options->build_indexes)
			workloads[i].indexes = 0;
	}
	return schedule_make(workloads, count, options->workers);
}

/*
 * Plan the work on a list of TableInfo, which must have been through tables_measure().  Returns a
 * list of TablePiece in bucket order.  The predicates of a table's pieces are disjoint, and
 * together cover every possible row.
 */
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
		piece->from = planned->from;
		piece->to = planned->to;
		piece->predicate = piece_predicate(planned, list_nth(tables, planned->table), options);
		pieces = lappend(pieces, piece);
	}
	return pieces;
}
