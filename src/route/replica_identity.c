/*-------------------------------------------------------------------------
 * replica_identity.c
 *	  Check that replica identities carry the old values that a stream's routing needs.
 *
 * To see that a row has moved between nodes, a stream must test its old version too.  A change has
 * the old values of only the columns in the table's replica identity.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "route/routing.h"

/* This has a row for each table of the array $1, in that order. */
static const char identities_sql[] =
	"SELECT relreplident = 'f',"
	"  ARRAY(SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid"
	"    AND attnum = ANY (indkey[0:indnkeyatts - 1])"
	"   WHERE indrelid = c.oid"
	"    AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END),"
	"  reltoastrelid <> 0 AND EXISTS (SELECT FROM pg_index k JOIN pg_index other USING (indrelid)"
	"   WHERE indrelid = c.oid"
	"    AND CASE relreplident WHEN 'd' THEN k.indisprimary WHEN 'i' THEN k.indisreplident END"
	"    AND (other.indisunique OR other.indisexclusion) AND other.indexrelid <> k.indexrelid"
	"    AND NOT (other.indisprimary AND k.indkey::int2[] @> other.indkey::int2[]))"
	" FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position) LEFT JOIN pg_class c USING (oid)"
	" ORDER BY position";

/* The columns of identities_sql. */
enum
{
	FIELD_IS_FULL,	/* has it REPLICA IDENTITY FULL? */
	FIELD_COLUMNS,	/* the columns of its identity index */
	FIELD_MAY_CLASH /* has it a TOAST table, and a second unique or exclusion index? */
};

/*
 * Return the names of a table's columns whose old values a stream needs: to see one of its rows
 * move, to find the rows that move with it, or to find the row on the node.
 */
static List *
columns_to_identify(const Routing *routing, const TableInfo *table)
{
	List *ancestors = routing_table_and_ancestors(routing, table->name);
	List *columns = NIL;
	bool is_parent = false;
	bool needs_key = !routing_for_table(routing, table->name)->row_only;
	ListCell *name;
	ListCell *cell;

	/* Take the columns that other tables are joined to. */
	foreach(cell, routing_routes_with_input(routing, ancestors))
	{
		Route *route = lfirst(cell);

		columns = list_concat(columns, route->input_columns);
		is_parent |= route_follows_parent(route);
	}

	/* Add those that its own routes read, if changes are tested or children must move along. */
	foreach(cell, routing_for_table(routing, table->name)->routes)
		if (((Route *) lfirst(cell))->row_only || is_parent)
			columns = list_concat(columns, ((Route *) lfirst(cell))->reads);

	/* Add the key by which the node knows a row. */
	foreach(name, ancestors)
		foreach(cell, routing_own_mappings(routing, lfirst(name)))
		{
			Mapping *mapping = lfirst(cell);

			columns = list_concat(columns, mapping->key_columns);
			needs_key |= mapping->limits_columns;
		}
	return needs_key ? list_concat(columns, table_key_names(table)) : columns;
}

/* Add an error if a table's rows must be read again by key, and it has none. */
static void
require_key(Preflight *preflight, const Routing *routing, const TableInfo *table)
{
	TableRouting *routed = routing_for_table(routing, table->name);

	if (!routed->row_only && routing_key_columns(routed, table) == NIL)
		preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table->name,
							psprintf("table %s has no key, which a stream needs for a router"
									 " that reads more than the row",
									 table->name),
							"Give it a primary key, or name its key with tandem.map_table().");
}

/* Return whether some group gets the table's changes one by one, through a router or a mask. */
static bool
is_replayed(const Routing *routing, const TableInfo *table)
{
	TableRouting *routed = routing_for_table(routing, table->name);
	ListCell *cell;

	foreach(cell, routed->routes)
		if (((Route *) lfirst(cell))->row_only)
			return true;
	return routed->routes == NIL && routed->mapping != NULL && routed->mapping->masks != NIL;
}

/* Return the first of some columns that is not in an identity, or NULL. */
static char *
column_outside(List *identity, List *columns)
{
	ListCell *cell;

	foreach(cell, columns)
		if (!list_has_text(identity, lfirst(cell)))
			return lfirst(cell);
	return NULL;
}

/*
 * Check the replica identities of a stream's tables, a list of TableInfo.  If "full_identity" is
 * set, return those that need REPLICA IDENTITY FULL.  Otherwise add a finding for each, and return
 * NIL.
 *
 * A table needs it if its identity lacks a column that routing reads.  It also does, though that is
 * only a warning, if it has TOASTed values and a second unique index.  Its changes leave out
 * unchanged TOASTed values, so a row that moves must be read from the source as it is now.  There
 * it may have a unique value that another row on the node has yet to give up.
 */
List *
routing_check_replica_identities(Preflight *preflight, const Routing *routing, List *tables,
								 bool full_identity)
{
	PGresult *identities = remote_query(preflight->source, identities_sql, 1,
										tables_oid_array(tables));
	const char *hint = "Pass full_identity => true to tandem.create_stream() or "
					   "tandem.alter_stream(), or set REPLICA IDENTITY FULL.";
	List *need_full = NIL;
	ListCell *cell;

	foreach(cell, tables)
	{
		TableInfo *table = lfirst(cell);
		int row = foreach_current_index(cell);
		char *missing;

		require_key(preflight, routing, table);
		if (remote_bool(identities, row, FIELD_IS_FULL))
			continue;
		missing = column_outside(array_parse(PQgetvalue(identities, row, FIELD_COLUMNS)),
								 columns_to_identify(routing, table));
		if (missing == NULL &&
			!(remote_bool(identities, row, FIELD_MAY_CLASH) && is_replayed(routing, table)))
			continue;

		if (full_identity)
			need_full = lappend(need_full, table);
		else if (missing != NULL)
			preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table->name,
								psprintf("the replica identity of table %s is too narrow:"
										 " routing needs the old value of column %s",
										 table->name, sql_name(missing)),
								hint);
		else
			preflight_add_warning(preflight, table->name,
								  psprintf("a row of table %s with a large value may be read ahead"
										   " of its time, clash on a unique index, and stop its"
										   " destination",
										   table->name),
								  hint);
	}
	return need_full;
}
