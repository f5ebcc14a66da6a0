/*-------------------------------------------------------------------------
 * boundaries.c
 *	  Store boundary keys, and load those that still hold.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "plan/boundaries.h"
#include "plan/notebook.h"

/* Returns false, having stored nothing, if another transaction has locked the store. */
bool
boundaries_save(const char *node, const KeyOrder *order, List *keys, int wanted)
{
	List *texts = NIL;
	ListCell *cell;

	foreach(cell, keys)
		texts = lappend(texts, key_array_text(order, lfirst(cell)));

	if (!notebook_open("boundary_sets", RowExclusiveLock))
		return false;
	catalog_query("WITH replaced AS ("
				  "  DELETE FROM tandem.boundary_sets WHERE ctid = ANY (ARRAY("
				  "    SELECT ctid FROM tandem.boundary_sets"
				  "    WHERE source = $1 AND table_name = $2 AND owner = $3::oid"
				  "    FOR UPDATE SKIP LOCKED))) "
				  "INSERT INTO tandem.boundary_sets (source, table_name, owner, key_columns, keys, wanted) "
				  "SELECT $1, $2, $3::oid, $4::text[], coalesce(jsonb_agg(key::text[] ORDER BY n), '[]'), $6::int "
				  "FROM unnest($5::text[]) WITH ORDINALITY given (key, n)",
				  6, node, order->table->name, catalog_owner(), key_order_names_text(order), array_of_texts(texts), int_text(wanted));
	catalog_commit();
	return true;
}

/*
 * The names of the columns that the stored keys are on, and how many keys were
 * asked for.  NIL and DEFAULT_BOUNDARY_KEYS if there are none, or a column is gone.
 */
List *
boundaries_stored_columns(const char *node, const TableInfo *table, int *wanted)
{
	CatalogResult *rows;
	List *columns;
	ListCell *cell;

	*wanted = DEFAULT_BOUNDARY_KEYS;
	if (!notebook_open("boundary_sets", AccessShareLock))
		return NIL;
	rows = catalog_query("SELECT key_columns, wanted FROM tandem.boundary_sets "
						 "WHERE source = $1 AND table_name = $2 AND owner = $3::oid "
						 "ORDER BY sampled_at DESC LIMIT 1",
						 3, node, table->name, catalog_owner());
	catalog_commit();
	if (rows->count == 0)
		return NIL;
	columns = array_parse(rows->values[0][0]);
	foreach(cell, columns)
		if (table_column(table, lfirst(cell)) == NULL)
			return NIL;
	*wanted = text_to_int(rows->values[0][1]);
	return columns;
}

static List *
read_keys(const char *node, const KeyOrder *order)
{
	CatalogResult *rows;
	List *keys = NIL;

	if (!notebook_open("boundary_sets", AccessShareLock))
		return NIL;
	rows = catalog_query("SELECT ARRAY(SELECT jsonb_array_elements_text(key)) "
						 "FROM (SELECT key_columns, keys FROM tandem.boundary_sets"
						 "      WHERE source = $1 AND table_name = $2 AND owner = $3::oid"
						 "      ORDER BY sampled_at DESC LIMIT 1) newest,"
						 "  jsonb_array_elements(keys) WITH ORDINALITY stored (key, n) "
						 "WHERE key_columns = $4::text[] ORDER BY n",
						 4, node, order->table->name, catalog_owner(), key_order_names_text(order));
	catalog_commit();

	for (int row = 0; row < rows->count; row++)
	{
		List *values = array_parse(rows->values[row][0]);
		char **key = palloc(order->ncolumns * sizeof(char *));

		if (list_length(values) != order->ncolumns)
			return NIL;
		for (int i = 0; i < order->ncolumns; i++)
			key[i] = list_nth(values, i);
		keys = lappend(keys, key);
	}
	return keys;
}

/* Asks whether each key's rank among them is its position. */
static char *
ascending_query(const KeyOrder *order, List *keys)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	appendStringInfoString(&sql, "SELECT bool_and(rank = column1) FROM (SELECT column1, rank() OVER (ORDER BY ");
	for (int i = 0; i < order->ncolumns; i++)
		appendStringInfo(&sql, "%scolumn%d", i > 0 ? ", " : "", i + 2);
	appendStringInfoString(&sql, ") FROM (VALUES ");
	foreach(cell, keys)
	{
		char **key = lfirst(cell);
		int position = foreach_current_index(cell) + 1;

		appendStringInfo(&sql, "%s(%d", position > 1 ? ", " : "", position);
		for (int i = 0; i < order->ncolumns; i++)
			appendStringInfo(&sql, ", %s", key_value_sql(&order->columns[i], key[i]));
		appendStringInfoChar(&sql, ')');
	}
	appendStringInfoString(&sql, ") keys) ranked");
	return sql.data;
}

/*
 * Since the keys were stored, a column may have got another type or collation,
 * or the node's name another database.  Ranges between keys that are out of
 * order would overlap.
 */
static bool
keys_still_hold(Remote *remote, const KeyOrder *order, List *keys)
{
	PGresult *result;

	remote_exec(remote, "SAVEPOINT stored_keys");
	result = remote_try(remote, ascending_query(order, keys));
	if (remote_failed(result))
	{
		int category = ERRCODE_TO_CATEGORY(remote_sqlstate(result));

		/* These are what a type's input raises for a value that is not its own. */
		if (category != ERRCODE_DATA_EXCEPTION &&
			category != ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION &&
			category != ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION)
			remote_raise(remote, result);
	}
	remote_exec(remote, "ROLLBACK TO stored_keys; RELEASE stored_keys");
	return !remote_failed(result) && remote_bool(result, 0, 0);
}

List *
boundaries_load(Remote *remote, const KeyOrder *order)
{
	List *keys = read_keys(remote->node->name, order);

	return keys != NIL && keys_still_hold(remote, order, keys) ? keys : NIL;
}
