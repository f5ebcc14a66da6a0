/*-------------------------------------------------------------------------
 * slices.c
 *	  Cut a task's range into slices, each of which the source reads in one statement.
 *
 * A node reads as fast as it can until it has something to send, and for a compare or a narrow
 * router that is next to nothing.  Such a scan can be paced only between statements.  The slices
 * are chosen as the task goes, and not by the planner, so that they follow a change of max_rate.
 *
 * The first and the last slice are open-ended, so a wrong estimate of the size cannot lose a row.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"
#include "catalog/pg_class.h"

#include "base/text.h"
#include "job/job.h"
#include "node/dialect.h"
#include "node/snapshot.h"

/* A slice has what the job may read in this time, but no more than the limit. */
#define SLICE_SECONDS 0.5
#define MAX_SLICE_BYTES (256.0 * 1024 * 1024)

/* The slices of a filtered range may together cost the node this many times the whole. */
#define MAX_COST_OF_CUTTING 3

/* A slice that lists its ctids has no more pages than this. */
#define MAX_LISTED_PAGES 1024

/* All the ctids that the pages from %.0f to %s could have.  A row takes at least 28 bytes. */
#define LISTED_CTIDS_SQL                                                \
	"ctid = ANY (ARRAY(SELECT ('(' || page || ',' || item || ')')::tid" \
	" FROM generate_series(%.0f::bigint, %s) page,"                     \
	" generate_series(1, current_setting('block_size')::int / 28) item))"
#define LAST_PAGE_SQL "pg_relation_size(%u::oid) / current_setting('block_size')::int - 1"

/* Does the node read the table through a router, a mask or a condition? */
static bool
is_filtered(const TableInfo *table)
{
	return table->subset != NULL || table->predicate != NULL;
}

/* Return about how many rows a page of the table has. */
static double
rows_per_page(const TableInfo *table)
{
	if (table->tuples <= 0 || table->pages == 0)
		return MaxHeapTuplesPerPage;
	return Min(ceil(table->tuples / (double) table->pages), MaxHeapTuplesPerPage);
}

/* Return the position of the ctid that follows "prefix" in a range, or else "otherwise". */
static double
range_bound(const Slicer *slicer, const char *prefix, double otherwise)
{
	const char *found = strstr(slicer->range, prefix);
	double position;
	char *comma;

	if (found == NULL)
		return otherwise;
	position = strtod(found + strlen(prefix), &comma);
	position += Min(strtod(comma + 1, NULL) / rows_per_page(slicer->table), 1);
	return Min(position, (double) slicer->table->pages);
}

/*
 * Return a Slicer for a range of one of the source's tables, which is a condition or NULL for all
 * rows.  "range_bytes" is the planner's size for it, and is used only if the node has no ranges of
 * pages.  "reads_toast" says that the table's TOAST counts towards a slice's bytes.
 */
Slicer *
slicer_create(Remote *source, const TableInfo *table, const char *range, int64 range_bytes,
			  bool reads_toast)
{
	Slicer *slicer = palloc0(sizeof(Slicer));
	int64 bytes = table->heap_bytes + (reads_toast ? table->toast_bytes : 0);

	slicer->source = source;
	slicer->table = table;
	slicer->range = range != NULL && strcmp(range, "true") != 0 ? range : NULL;
	slicer->page_bytes = (double) Max(bytes, 1) / (double) Max(table->pages, 1);
	slicer->cuts_pages = reads_toast && table->toast_bytes > table->heap_bytes;
	slicer->end = (double) table->pages;
	if (slicer->range != NULL && remote_scans_page_ranges(source))
	{
		slicer->start = slicer->position = range_bound(slicer, "ctid >= '(", 0);
		slicer->end = Max(range_bound(slicer, "ctid < '(", slicer->end), slicer->start);
	}
	else if (slicer->range != NULL && strcmp(range, "false") == 0)
		slicer->end = 0;
	else if (slicer->range != NULL)
		slicer->end *=
			Min((double) range_bytes / (double) Max(table->heap_bytes + table->toast_bytes, 1), 1);
	return slicer;
}

/* Write the ctid at a position as a SQL literal. */
static char *
ctid_at(const Slicer *slicer, double position)
{
	double page = floor(position);

	return psprintf("'(%.0f,%.0f)'::tid", page,
					floor((position - page) * rows_per_page(slicer->table)));
}

/* Return the condition for the part of the range from the present position up to "to". */
static const char *
slice_condition(const Slicer *slicer, double to)
{
	List *conditions = NIL;

	if (slicer->range != NULL)
		conditions = lappend(conditions, psprintf("(%s)", slicer->range));
	if (slicer->count > 0)
		conditions = lappend(conditions, psprintf("ctid >= %s", ctid_at(slicer, slicer->position)));
	if (to < slicer->end)
		conditions = lappend(conditions, psprintf("ctid < %s", ctid_at(slicer, to)));
	return conditions != NIL ? join_text(conditions, " AND ") : NULL;
}

/*
 * The same for a node before 14, which would read the whole table for each range of ctids, but can
 * fetch a list of them.  The range must be the whole table.
 */
static const char *
listed_slice_condition(const Slicer *slicer, double to)
{
	return psprintf(LISTED_CTIDS_SQL, slicer->position,
					to < slicer->end ? psprintf("%.0f", to - 1)
									 : psprintf(LAST_PAGE_SQL, slicer->table->oid));
}

/* Return the node's estimate of the cost of a slice up to "to".  A page costs about 1. */
static double
estimate_cost(const Slicer *slicer, double to)
{
	static const char label[] = "\"Total Cost\": ";
	const TableInfo *table = slicer->table;
	char *sql = psprintf("EXPLAIN (FORMAT json) SELECT ctid FROM %s%s", table_from_sql(table),
						 table_where_sql(table, slice_condition(slicer, to)));
	const char *cost = strstr(PQgetvalue(remote_exec(slicer->source, sql), 0, 0), label);

	if (cost == NULL)
		elog(ERROR, "a plan of node \"%s\" has no cost", slicer->source->node->name);
	return strtod(cost + strlen(label), NULL);
}

/*
 * Set slicer->step for a filtered table, to "wanted" pages or more.  The node may find the rows by
 * an index, or have to read another table first, and would do that again for each slice.  So its
 * planner is asked what slices would cost.
 */
static void
choose_filtered_step(Slicer *slicer, double wanted)
{
	bool is_idle = PQtransactionStatus(slicer->source->conn) == PQTRANS_IDLE;
	double left = slicer->end - slicer->position;
	double step = remote_scans_page_ranges(slicer->source) ? wanted : left;

	/* EXPLAIN must not be the one to take the lock, as it would wait for it. */
	if (is_idle)
		snapshot_begin_read(slicer->source, NULL, slicer->table);
	slicer->cost = estimate_cost(slicer, slicer->end);
	while (step < left && estimate_cost(slicer, slicer->position + step) * (left / step) >
							  slicer->cost * MAX_COST_OF_CUTTING)
		step *= 4;
	if (is_idle)
		snapshot_end_read(slicer->source);
	slicer->wanted_step = wanted;
	slicer->step = step;
}

/*
 * Choose the next slice, without moving on to it, and return where it ends.  "is_silent" says that
 * the statement sends next to nothing, so that it cannot be slowed by reading its results slowly.
 */
static double
choose_slice(Slicer *slicer, bool is_silent)
{
	const TableInfo *table = slicer->table;
	int64 rate = throttle_rate();
	double bytes = rate != 0 ? (double) rate * SLICE_SECONDS : MAX_SLICE_BYTES;
	double step = Min(Max(bytes, (double) slicer->min_bytes), MAX_SLICE_BYTES) / slicer->page_bytes;
	double left = slicer->end - slicer->position;
	bool is_listed = false;
	double to;

	step = slicer->cuts_pages ? Max(step, 1 / rows_per_page(table)) : ceil(step);
	if (is_filtered(table))
	{
		if (step < left && step != slicer->wanted_step)
			choose_filtered_step(slicer, step);
		if (step < left)
			step = slicer->step;
	}
	else if (!remote_scans_page_ranges(slicer->source))
	{
		is_listed = rate != 0 && is_silent && (slicer->count > 0 || step < left) &&
					table->relkind == RELKIND_RELATION && slicer->range == NULL;
		step = is_listed ? Min(ceil(step), MAX_LISTED_PAGES) : left;
	}
	else if (rate == 0 && !is_silent)
		step = left;

	to = step < left ? slicer->position + step : slicer->end;
	slicer->condition =
		is_listed ? listed_slice_condition(slicer, to) : slice_condition(slicer, to);
	slicer->bytes = (int64) ((to - slicer->position) * slicer->page_bytes);

	/* The node has a cheaper way to the rows than to read all these pages. */
	if (slicer->wanted_step != 0 && slicer->cost < to - slicer->position)
		slicer->bytes = (int64) (slicer->cost * slicer->page_bytes);
	return to;
}

/* Move on to the slice that choose_slice() has chosen, and return its condition. */
static const char *
take_slice(Slicer *slicer, double to)
{
	slicer->count++;
	slicer->position = to;
	slicer->is_last = to >= slicer->end;
	slicer->share = slicer->is_last ? 1 : (to - slicer->start) / (slicer->end - slicer->start);
	return slicer->condition;
}

/*
 * Move on to the next slice, and return its condition, which is NULL for a whole table.  This is
 * for a caller that receives the rows, and calls throttle_wait() as they arrive.
 *
 * All slices must be read in one transaction that has locked the table.  The source must not be
 * busy with a statement during this call.
 */
const char *
slicer_next(Slicer *slicer)
{
	return take_slice(slicer, choose_slice(slicer, false));
}

/* Likewise for any other caller.  This waits until the job may read the whole slice. */
const char *
slicer_await_next(Slicer *slicer)
{
	double to;

	do
		to = choose_slice(slicer, true);
	while (!throttle_wait(slicer->bytes));
	return take_slice(slicer, to);
}
