/*-------------------------------------------------------------------------
 * key_sample.c
 *	  Find keys that cut a table into equal runs, without sorting all of it.
 *
 * The node sorts a bounded number of rows and returns only the keys.  The
 * planner's statistics play no part: they may be stale or absent, and know
 * nothing of the table's predicate.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_class.h"

#include "base/text.h"
#include "plan/boundaries.h"

/* About how many rows are sorted.  A table with no more is read exactly. */
#define SAMPLE_ROWS 100000.0

/*
 * From how many pages they come.  Where neighbours have similar keys, it is
 * this number that decides how even the runs are.
 */
#define SAMPLE_PAGES 30000.0

/* About how many rows are looked up one by one, and on how many pages lines are counted first. */
#define PROBED_ROWS 12000
#define PROBED_ROWS_PER_KEY 100
#define LINE_PAGES 200.0

/* Rows are counted on this many pages, or on more until this many are seen. */
#define PROBE_PAGES 500.0
#define PROBE_ROWS 1000

static double
count_pages(Remote *remote, const TableInfo *table)
{
	PGresult *result = remote_query(remote,
									"SELECT sum(pg_relation_size(relid)) / current_setting('block_size')::int "
									"FROM (SELECT relid FROM pg_partition_tree($1::oid) UNION SELECT $1::oid) tree",
									1, int_text(table->oid));

	return (double) Max(remote_int(result, 0, 0), 1);
}

/* FROM and WHERE for a fraction of the pages, and a fraction of the rows on them. */
static char *
sample_clauses(const TableInfo *table, double of_pages, double of_rows)
{
	return psprintf("FROM %s%s%s",
					table->only,
					of_pages < 1 ? psprintf(" TABLESAMPLE SYSTEM (%g)", 100 * of_pages) : "",
					table_where_sql(table, of_rows < 1 ? psprintf("random() < %g", of_rows) : NULL));
}

static double
estimate_rows(Remote *remote, const TableInfo *table, double pages)
{
	double fraction = PROBE_PAGES / pages;

	for (;;)
	{
		char *sql = psprintf("SELECT count(*) %s", sample_clauses(table, fraction, 1));
		int64 seen = remote_int(remote_exec(remote, sql), 0, 0);

		if (fraction >= 1 || seen >= PROBE_ROWS)
			return (double) seen / Min(fraction, 1);
		fraction *= 10;
	}
}

/*
 * Far cheaper than reading whole pages is to look up single rows: a line at
 * random on each of many evenly spread pages.  Returns NULL for a table so
 * sparse that most would miss.
 */
static char *
probing_clauses(Remote *remote, const TableInfo *table, double pages, double rows, int count)
{
	char *sql = psprintf("SELECT (ctid::text::point)[1] FROM %s TABLESAMPLE SYSTEM (%g) ORDER BY substr(tidsend(ctid), 5) DESC LIMIT 1",
						 table->only, Min(100 * LINE_PAGES / pages, 100));
	PGresult *highest = remote_exec(remote, sql);
	double lines = PQntuples(highest) > 0 ? (double) remote_int(highest, 0, 0) : 0;
	double probes = Max(PROBED_ROWS, PROBED_ROWS_PER_KEY * count) * lines * pages / rows;

	if (lines == 0 || probes > SAMPLE_ROWS)
		return NULL;
	return psprintf("FROM %s%s", table->only,
					table_where_sql(table, psprintf("ctid = ANY (ARRAY(SELECT format('(%%s,%%s)', ((i + random()) * %g - 0.5)::bigint,"
													" (random() * %.0f + 0.5)::int)::tid FROM generate_series(0, %.0f) i))",
													pages / probes, lines, probes - 1)));
}

static char *
choose_sample(Remote *remote, const TableInfo *table, int count)
{
	double pages = count_pages(remote, table);
	double rows = estimate_rows(remote, table, pages);
	double of_pages;
	char *clauses;

	if (rows <= SAMPLE_ROWS)
		return sample_clauses(table, 1, 1);
	if (table->relkind == RELKIND_RELATION && (clauses = probing_clauses(remote, table, pages, rows, count)) != NULL)
		return clauses;
	of_pages = Min(Max(SAMPLE_PAGES / pages, SAMPLE_ROWS / rows), 1);
	return sample_clauses(table, of_pages, SAMPLE_ROWS / (rows * of_pages));
}

/*
 * Key i is the row that has floor(i * total / runs) rows before it, so a row is
 * a key if that holds for the least i that reaches it.  After the key's values
 * comes its rank, which is the same for keys that the order takes as equal.
 */
static char *
keys_query(const KeyOrder *order, const char *sample, int runs)
{
	List *columns = NIL;
	List *aliases = NIL;
	char *key;

	for (int i = 0; i < order->ncolumns; i++)
	{
		columns = lappend(columns, order->columns[i].sql);
		aliases = lappend(aliases, psprintf("c%d", i));
	}
	key = join_text(aliases, ", ");

	return psprintf("SELECT %s, rank FROM ("
					"  SELECT *, rank() OVER w, row_number() OVER w - 1 AS earlier, count(*) OVER () AS total"
					"  FROM (SELECT %s %s) sample (%s) WINDOW w AS (ORDER BY %s)) ranked "
					"WHERE greatest((earlier * %d + total - 1) / total, 1) * total / %d = earlier "
					"ORDER BY earlier",
					key, join_text(columns, ", "), sample, key, key, runs, runs);
}

List *
boundaries_sample(Remote *remote, const KeyOrder *order, int count)
{
	return boundaries_from_result(order, remote_exec(remote, keys_query(order, choose_sample(remote, order->table, count), count + 1)));
}

bool
boundaries_table_is_small(const TableInfo *table)
{
	return (double) table->pages * MaxHeapTuplesPerPage <= SAMPLE_ROWS;
}

char *
boundaries_exact_sql(const KeyOrder *order, int count)
{
	return keys_query(order, sample_clauses(order->table, 1, 1), count + 1);
}

List *
boundaries_from_result(const KeyOrder *order, const PGresult *result)
{
	List *keys = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		char **key;

		if (row > 0 && remote_int(result, row, order->ncolumns) == remote_int(result, row - 1, order->ncolumns))
			continue;
		key = palloc(order->ncolumns * sizeof(char *));
		for (int i = 0; i < order->ncolumns; i++)
			key[i] = remote_text(result, row, i);
		keys = lappend(keys, key);
	}
	return keys;
}
