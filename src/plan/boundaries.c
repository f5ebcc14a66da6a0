/*-------------------------------------------------------------------------
 * boundaries.c
 *	  Load stored boundary keys, if they are still valid.
 *
 * Keys may have been stored long ago, so they are checked against the table as it is now.  They
 * need not be balanced any more to be correct, but they must still be in ascending order.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "plan/internal.h"

/*
 * Return the names of the columns that the current role's stored keys for a table are on, and set
 * *wanted to how many keys were asked for.  If there are no keys, or one of their columns is gone,
 * the results are NIL and DEFAULT_BOUNDARY_KEYS.
 */
List *
boundaries_stored_columns(const char *node, const TableInfo *table, int *wanted)
{
	int stored_wanted = DEFAULT_BOUNDARY_KEYS;
	List *columns = boundaries_read_columns(node, table, &stored_wanted);
	ListCell *cell;

	*wanted = DEFAULT_BOUNDARY_KEYS;
	foreach(cell, columns)
		if (table_column(table, lfirst(cell)) == NULL)
			return NIL;
	*wanted = stored_wanted;
	return columns;
}

/*
 * Write a query that tells whether keys are strictly ascending.  It checks that each key's rank
 * among them is its position in the list.
 */
static char *
keys_ascending_sql(const KeyOrder *order, List *keys)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	appendStringInfoString(&sql, "SELECT bool_and(rank = column1) "
								 "FROM (SELECT column1, rank() OVER (ORDER BY ");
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
 * Are the keys values of their columns' present types, and in ascending order on this node?  Since
 * they were stored, a column may have got another type or collation, or the node's name may lead to
 * another database.  Ranges between keys that are out of order would overlap.
 */
static bool
keys_are_valid(Remote *remote, const KeyOrder *order, List *keys)
{
	PGresult *result;

	remote_exec(remote, "SAVEPOINT stored_keys");
	result = remote_try(remote, keys_ascending_sql(order, keys));
	if (remote_failed(result))
	{
		int category = ERRCODE_TO_CATEGORY(remote_sqlstate(result));

		/*
		 * A type's input function raises these for a bad value, which only makes the keys invalid.
		 */
		if (category != ERRCODE_DATA_EXCEPTION &&
			category != ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION &&
			category != ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION)
			remote_raise(remote, result);
	}
	remote_exec(remote, "ROLLBACK TO stored_keys; RELEASE stored_keys");
	return !remote_failed(result) && remote_bool(result, 0, 0);
}

/*
 * Return the current role's stored keys for the order's table on this node.  Returns NIL unless
 * they are on the same columns and still valid.  The connection must be in a transaction.
 */
List *
boundaries_load(Remote *remote, const KeyOrder *order)
{
	List *keys = boundaries_read_keys(remote->node->name, order);

	return keys != NIL && keys_are_valid(remote, order, keys) ? keys : NIL;
}
