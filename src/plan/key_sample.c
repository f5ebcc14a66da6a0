/*-------------------------------------------------------------------------
 * key_sample.c
 *	  Find keys that cut a table into equal runs, without sorting all of it.
 *
 * The node sorts a sample of bounded size, and returns only the keys.  The sample is the whole
 * table if that is small.  Otherwise it consists of single rows that are fetched by ctid or, where
 * that would not work well, of rows from TABLESAMPLE SYSTEM.
 *
 * The planner's statistics play no part.  They may be stale or absent, and know nothing of the
 * table's predicate.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_class.h"

#include "base/text.h"
#include "plan/plan.h"

/* About how many rows are sorted.  A table that has no more is read in full. */
#define SAMPLE_ROWS 100000.0

/*
 * From how many pages those rows come.  Where neighbouring rows have similar keys, this number
 * decides how even the runs are.
 */
#define SAMPLE_PAGES 30000.0

/* A sample by ctid aims at this many rows, or at this many for each key if that is more. */
#define FETCHED_ROWS 12000
#define FETCHED_ROWS_PER_KEY 100

/* Before that, this many pages are read to find the highest offset number in use. */
#define OFFSET_SURVEY_PAGES 200.0

/*
 * To estimate a table's rows, they are counted on this many pages, or on more until this many have
 * been seen.
 */
#define ESTIMATE_PAGES 500.0
#define ESTIMATE_ROWS 1000

/* Return the present number of pages of a table and its partitions, but at least 1. */
static double
count_pages(Remote *remote, const TableInfo *table)
{
	PGresult *result = remote_query(
		remote,
		"SELECT sum(pg_relation_size(relid)) / current_setting('block_size')::int "
		"FROM (SELECT relid FROM pg_partition_tree($1::oid) UNION SELECT $1::oid) tree",
		1, int_text(table->oid));

	return (double) Max(remote_int(result, 0, 0), 1);
}

/*
 * Write the FROM and WHERE clauses for a fraction of the pages, and a fraction of the rows on them.
 */
static char *
sample_clauses(const TableInfo *table, double of_pages, double of_rows)
{
	return psprintf(
		"FROM %s%s%s", table->only,
		of_pages < 1 ? psprintf(" TABLESAMPLE SYSTEM (%g)", 100 * of_pages) : "",
		table_where_sql(table, of_rows < 1 ? psprintf("random() < %g", of_rows) : NULL));
}

/* Estimate how many rows satisfy the table's predicate, from ever larger samples of its pages. */
static double
estimate_rows(Remote *remote, const TableInfo *table, double pages)
{
	double fraction = ESTIMATE_PAGES / pages;

	for (;;)
	{
		char *sql = psprintf("SELECT count(*) %s", sample_clauses(table, fraction, 1));
		int64 seen = remote_int(remote_exec(remote, sql), 0, 0);

		if (fraction >= 1 || seen >= ESTIMATE_ROWS)
			return (double) seen / Min(fraction, 1);
		fraction *= 10;
	}
}

/*
 * Write the FROM and WHERE clauses for a sample of single rows, which is far cheaper than reading
 * all rows of the sampled pages.  It fetches a random offset on each of many evenly spread pages.
 * Returns NULL for a table that is so sparse that too many fetches would find no row.
 */
static char *
ctid_sample_clauses(Remote *remote, const TableInfo *table, double pages, double rows, int count)
{
	/* The last two bytes of a ctid's binary form are its offset number. */
	char *sql = psprintf("SELECT (ctid::text::point)[1] FROM %s TABLESAMPLE SYSTEM (%g) "
						 "ORDER BY substr(tidsend(ctid), 5) DESC LIMIT 1",
						 table->only, Min(100 * OFFSET_SURVEY_PAGES / pages, 100));
	PGresult *highest = remote_exec(remote, sql);
	double max_offset = PQntuples(highest) > 0 ? (double) remote_int(highest, 0, 0) : 0;
	double fetches = Max(FETCHED_ROWS, FETCHED_ROWS_PER_KEY * count) * max_offset * pages / rows;
	char *condition;

	if (max_offset == 0 || fetches > SAMPLE_ROWS)
		return NULL;
	condition = psprintf("ctid = ANY (ARRAY(SELECT format('(%%s,%%s)',"
						 " ((i + random()) * %g - 0.5)::bigint,"
						 " (random() * %.0f + 0.5)::int)::tid FROM generate_series(0, %.0f) i))",
						 pages / fetches, max_offset, fetches - 1);
	return psprintf("FROM %s%s", table->only, table_where_sql(table, condition));
}

/* Choose how to sample a table for "count" keys, and return the FROM and WHERE clauses. */
static char *
choose_sample(Remote *remote, const TableInfo *table, int count)
{
	double pages = count_pages(remote, table);
	double rows = estimate_rows(remote, table, pages);
	double of_pages;
	char *clauses;

	if (rows <= SAMPLE_ROWS)
		return sample_clauses(table, 1, 1);
	if (table->relkind == RELKIND_RELATION &&
		(clauses = ctid_sample_clauses(remote, table, pages, rows, count)) != NULL)
		return clauses;
	of_pages = Min(Max(SAMPLE_PAGES / pages, SAMPLE_ROWS / rows), 1);
	return sample_clauses(table, of_pages, SAMPLE_ROWS / (rows * of_pages));
}

/*
 * Write the query that sorts a sample and returns the keys between "runs" equal runs.
 *
 * Key i is the row that has floor(i * total / runs) rows before it.  So a row is a key if that
 * holds for the least i that reaches it.  After the key's values comes its rank, which is the same
 * for keys that the order takes as equal.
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
					"  SELECT *, rank() OVER w, row_number() OVER w - 1 AS earlier,"
					"    count(*) OVER () AS total"
					"  FROM (SELECT %s %s) sample (%s) WINDOW w AS (ORDER BY %s)) ranked "
					"WHERE greatest((earlier * %d + total - 1) / total, 1) * total / %d = earlier "
					"ORDER BY earlier",
					key, join_text(columns, ", "), sample, key, key, runs, runs);
}

/*
 * Return up to "count" keys that cut the rows which the table's predicate selects into equal runs.
 * There are fewer if the table has too few distinct keys.  The caller must have begun a transaction
 * on the connection, and locked the table.
 */
List *
boundaries_sample(Remote *remote, const KeyOrder *order, int count)
{
	char *sample = choose_sample(remote, order->table, count);

	return boundaries_from_result(order, remote_exec(remote, keys_query(order, sample, count + 1)));
}

/*
 * Is a table, which must have been measured, certain to be small enough for boundaries_exact_sql()?
 */
bool
boundaries_table_is_small(const TableInfo *table)
{
	return (double) table->pages * MaxHeapTuplesPerPage <= SAMPLE_ROWS;
}

/*
 * Write a query that sorts a whole table to find "count" keys.  The caller runs it, so it can share
 * a round trip with other statements, and passes the result to boundaries_from_result().
 */
char *
boundaries_exact_sql(const KeyOrder *order, int count)
{
	return keys_query(order, sample_clauses(order->table, 1, 1), count + 1);
}

/*
 * Return the keys in the result of a query for boundary keys, leaving out each that equals the one
 * before it.
 */
List *
boundaries_from_result(const KeyOrder *order, const PGresult *result)
{
	List *keys = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		char **key;

		if (row > 0 && remote_int(result, row, order->ncolumns) ==
						   remote_int(result, row - 1, order->ncolumns))
			continue;
		key = palloc(order->ncolumns * sizeof(char *));
		for (int i = 0; i < order->ncolumns; i++)
			key[i] = remote_text(result, row, i);
		keys = lappend(keys, key);
	}
	return keys;
}
