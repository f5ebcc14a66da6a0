/*-------------------------------------------------------------------------
 * catalog.c
 *	  Read and write the planner's tables, tandem.durations and tandem.boundary_sets.
 *
 * Their contents only make plans better, so they are never worth a wait.  The transaction in the
 * way might even be that of the job's own caller.  The tables therefore have no unique index.  A
 * writer deletes those old rows that nobody has locked and adds its own, and readers take the
 * newest row.  If a whole table is locked, we do without it.
 *
 * Each role has rows of its own.  In a background worker, each function commits on its own.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "common/shortest_dec.h"
#include "storage/lmgr.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"

#include "base/catalog.h"
#include "base/text.h"
#include "plan/internal.h"

/* The limit in the constraint of tandem.durations. */
#define MAX_SECONDS 1e9

/*
 * Call catalog_begin(), and lock a table in schema tandem.  If that would mean waiting, undo the
 * call and return false.  Otherwise the caller must end with catalog_commit().
 */
static bool
try_begin(const char *table, LOCKMODE mode)
{
	bool own_transaction = !IsTransactionState();
	Oid relid;

	catalog_begin();
	if (own_transaction)
	{
		/* A concurrent change must not cause a serialization failure. */
		XactIsoLevel = XACT_READ_COMMITTED;

		/* A job may commit here once for each table, and losing those rows would do no harm. */
		(void) set_config_option("synchronous_commit", "off", PGC_USERSET, PGC_S_SESSION,
								 GUC_ACTION_LOCAL, true, 0, false);
	}
	relid = get_relname_relid(table, get_namespace_oid("tandem", false));
	if (ConditionalLockRelationOid(relid, mode))
		return true;
	catalog_commit();
	return false;
}

/*
 * Remember how long a table took to copy, for the current role's later plans.  "seconds" is the sum
 * of the time that all workers spent on its rows and indexes.
 */
void
durations_save(const char *node, const char *table_name, double seconds)
{
	/* A step of the clock can make nonsense of a measurement. */
	if (!(seconds >= 0 && seconds <= MAX_SECONDS) || !try_begin("durations", RowExclusiveLock))
		return;

	(void) catalog_query(
		"WITH replaced AS ("
		"  DELETE FROM tandem.durations WHERE ctid = ANY (ARRAY("
		"    SELECT ctid FROM tandem.durations"
		"    WHERE source = $1 AND table_name = $2 AND owner = $4::oid"
		"    FOR UPDATE SKIP LOCKED))) "
		"INSERT INTO tandem.durations (source, table_name, seconds, owner) "
		"VALUES ($1, $2, $3::float8, $4::oid)",
		4, node, table_name, double_to_shortest_decimal(seconds), catalog_owner());
	catalog_commit();
}

/* A bsearch() comparator for a table's name and a ListCell that holds a CatalogRow. */
static int
compare_name_to_row(const void *name, const void *cell)
{
	return strcmp(name, row_text(lfirst((const ListCell *) cell), "table_name"));
}

/* Return an array with the seconds for each TableInfo of a list, or -1 where none are known. */
double *
durations_load(const char *node, List *tables)
{
	double *seconds = palloc(list_length(tables) * sizeof(double));
	List *rows = NIL;
	ListCell *cell;

	if (try_begin("durations", AccessShareLock))
	{
		/* The column's collation is "C", so this is the order of strcmp(). */
		CatalogResult *result = catalog_query(
			"SELECT DISTINCT ON (table_name) table_name, seconds FROM tandem.durations "
			"WHERE source = $1 AND owner = $2::oid "
			"ORDER BY table_name, recorded_at DESC",
			2, node, catalog_owner());

		rows = result->rows;
		catalog_commit();
	}

	foreach(cell, tables)
	{
		const TableInfo *table = lfirst(cell);
		const ListCell *found = NULL;

		if (rows != NIL)
			found = bsearch(table->name, list_head(rows), list_length(rows), sizeof(ListCell),
							compare_name_to_row);
		seconds[foreach_current_index(cell)] = found ? row_double(lfirst(found), "seconds") : -1;
	}
	return seconds;
}

/*
 * Replace the current role's boundary keys for a node and table.  "wanted" is how many keys were
 * asked for, which may be more than were found.  Returns false, having stored nothing, if another
 * transaction has locked tandem.boundary_sets.
 */
bool
boundaries_save(const char *node, const KeyOrder *order, List *keys, int wanted)
{
	List *texts = NIL;
	ListCell *cell;

	foreach(cell, keys)
		texts = lappend(texts, key_array_text(order, lfirst(cell)));

	if (!try_begin("boundary_sets", RowExclusiveLock))
		return false;
	(void) catalog_query(
		"WITH replaced AS ("
		"  DELETE FROM tandem.boundary_sets WHERE ctid = ANY (ARRAY("
		"    SELECT ctid FROM tandem.boundary_sets"
		"    WHERE source = $1 AND table_name = $2 AND owner = $3::oid"
		"    FOR UPDATE SKIP LOCKED))) "
		"INSERT INTO tandem.boundary_sets (source, table_name, owner, key_columns, keys, wanted) "
		"SELECT $1, $2, $3::oid, $4::text[],"
		"  coalesce(jsonb_agg(key::text[] ORDER BY n), '[]'), $6::int "
		"FROM unnest($5::text[]) WITH ORDINALITY given (key, n)",
		6, node, order->table->name, catalog_owner(), key_order_names_text(order),
		array_of_texts(texts), int_text(wanted));
	catalog_commit();
	return true;
}

/*
 * Return the names of the columns that a table's stored keys are on, and set *wanted to how many
 * keys were asked for.  If there are no keys, return NIL and leave *wanted alone.
 */
List *
boundaries_read_columns(const char *node, const TableInfo *table, int *wanted)
{
	const CatalogRow *row;

	if (!try_begin("boundary_sets", AccessShareLock))
		return NIL;
	row = catalog_first_row(
		catalog_query("SELECT key_columns, wanted FROM tandem.boundary_sets "
					  "WHERE source = $1 AND table_name = $2 AND owner = $3::oid "
					  "ORDER BY sampled_at DESC LIMIT 1",
					  3, node, table->name, catalog_owner()));
	catalog_commit();
	if (row == NULL)
		return NIL;
	*wanted = (int) row_int64(row, "wanted");
	return row_text_list(row, "key_columns");
}

/* Return a table's stored keys, or NIL if it has none that are on the columns of this order. */
List *
boundaries_read_keys(const char *node, const KeyOrder *order)
{
	CatalogResult *result;
	List *keys = NIL;
	ListCell *cell;

	if (!try_begin("boundary_sets", AccessShareLock))
		return NIL;
	result = catalog_query("SELECT ARRAY(SELECT jsonb_array_elements_text(key)) AS key_values "
						   "FROM (SELECT key_columns, keys FROM tandem.boundary_sets"
						   "      WHERE source = $1 AND table_name = $2 AND owner = $3::oid"
						   "      ORDER BY sampled_at DESC LIMIT 1) newest,"
						   "  jsonb_array_elements(keys) WITH ORDINALITY stored (key, n) "
						   "WHERE key_columns = $4::text[] ORDER BY n",
						   4, node, order->table->name, catalog_owner(),
						   key_order_names_text(order));
	catalog_commit();

	foreach(cell, result->rows)
	{
		List *values = row_text_list(lfirst(cell), "key_values");
		char **key = palloc(order->ncolumns * sizeof(char *));

		if (list_length(values) != order->ncolumns)
			return NIL;
		for (int i = 0; i < order->ncolumns; i++)
			key[i] = list_nth(values, i);
		keys = lappend(keys, key);
	}
	return keys;
}
