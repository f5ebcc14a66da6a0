/*-------------------------------------------------------------------------
 * key_cuts.c
 *	  Cut the tables of a node that cannot read a range of pages.
 *
 * There, each range of ctids would scan the whole table.  So a table is cut by ranges of its key,
 * which are read through the key's index.  That pays only if the heap is in the order of the key.
 * Any other table stays whole.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_class.h"

#include "node/dialect.h"
#include "plan/internal.h"

/* So many keys are sampled for each range that is expected, so that segments can differ in size. */
#define KEYS_PER_RANGE 32

/*
 * May we rely on the index of a table's key to find all rows?  A new version of a locale leaves an
 * index of text out of order, and old servers have seen many.  That could lose rows in silence.
 */
static bool
key_index_is_reliable(const TableInfo *table)
{
	if (table->nkeys == 0 || table->relkind != RELKIND_RELATION || table->subset != NULL)
		return false;
	for (int i = 0; i < table->nkeys; i++)
	{
		const TableColumn *column = &table->columns[table->keys[i]];

		if (!OidIsValid(column->base_type) ||
			(column->collation != NULL && strcmp(column->collation, "pg_catalog.\"C\"") != 0))
			return false;
	}
	return true;
}

static bool
should_cut(Remote *remote, const TableInfo *table)
{
	return table->heap_bytes + table->toast_bytes >= 2 * MIN_SEGMENT &&
		   key_index_is_reliable(table) &&
		   PQntuples(remote_query(remote,
								  "SELECT FROM pg_stats WHERE NOT inherited"
								  " AND (schemaname, tablename, attname) = ($1, $2, $3)"
								  " AND correlation > " MIN_CORRELATION,
								  3, table->schema, table->relname,
								  table->columns[table->keys[0]].name)) > 0;
}

/*
 * Find where to cut a table into about so many ranges, or return NULL if the node can read ranges
 * of pages.  The table must have been measured, and the connection must hold its lock.
 */
KeyCuts *
key_cuts_find(Remote *remote, const TableInfo *table, int ranges)
{
	KeyCuts *cuts;

	if (remote_scans_page_ranges(remote))
		return NULL;
	cuts = palloc0(sizeof(KeyCuts));
	if (ranges > 1 && should_cut(remote, table))
	{
		cuts->order = key_order_make(remote, table, NIL, KEYS_PORTABLE);
		cuts->keys =
			boundaries_sample(remote, cuts->order, Min(ranges * KEYS_PER_RANGE, MAX_BOUNDARY_KEYS));
	}
	return cuts;
}

/* The same for each of some tables, as PlanOptions wants it.  For one worker, no table is cut. */
List *
key_cuts_choose(Remote *remote, List *tables, int workers)
{
	List *all = NIL;
	ListCell *cell;

	if (remote_scans_page_ranges(remote))
		return NIL;
	foreach(cell, tables)
		all = lappend(all, key_cuts_find(remote, lfirst(cell), workers));
	return all;
}

/* Return the key that has about a given fraction of the table before it. */
static char **
key_at(const KeyCuts *cuts, double fraction)
{
	int nkeys = list_length(cuts->keys);
	int runs = (int) rint(fraction * (nkeys + 1));

	return list_nth(cuts->keys, Min(Max(runs, 1), nkeys) - 1);
}

/*
 * Write the condition for the rows between two fractions of a table.  The ranges that begin at 0 or
 * end at 1 are open-ended.  If there are no keys, the first range has all rows.
 */
char *
key_cuts_predicate(const KeyCuts *cuts, double from, double to)
{
	char **low;
	char **high;

	if (cuts->keys == NIL)
		return from == 0 ? "true" : "false";
	low = from > 0 ? key_at(cuts, from) : NULL;
	high = to < 1 ? key_at(cuts, to) : NULL;
	return low != NULL && low == high ? "false" : key_range_predicate(cuts->order, low, high);
}

/*
 * Return the statement, if any, that must precede one that reads a range of a table, in the same
 * transaction.  Without it, the node might scan the whole table for each range of keys.  "range" is
 * a condition, and is "true" or NULL for all rows.
 */
const char *
range_settings_sql(const Remote *remote, const char *range)
{
	if (remote_scans_page_ranges(remote) || range == NULL || strcmp(range, "true") == 0)
		return "";
	return "SET LOCAL enable_seqscan = off;";
}
