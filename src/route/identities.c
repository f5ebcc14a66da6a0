/*-------------------------------------------------------------------------
 * identities.c
 *	  Check that replica identities carry the old values that routing needs.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "route/route.h"

/* The columns whose old values a stream needs: to see a row move, or to find the rows that move with it. */
static List *
columns_to_identify(const Routing *routing, const TableInfo *table)
{
	List *family = routing_table_and_ancestors(routing, table->name);
	List *columns = NIL;
	bool is_parent = false;
	bool needs_key = !routing_for_table(routing, table->name)->row_only;
	ListCell *name;
	ListCell *cell;

	foreach(cell, routing_routes_with_input(routing, family))
	{
		Route *route = lfirst(cell);

		columns = list_concat(columns, route->input_columns);
		is_parent |= route->condition == NULL;
	}
	foreach(cell, routing_for_table(routing, table->name)->routes)
		if (((Route *) lfirst(cell))->row_only || is_parent)
			columns = list_concat(columns, ((Route *) lfirst(cell))->reads);
	foreach(name, family)
		foreach(cell, routing_mappings(routing, lfirst(name)))
		{
			Mapping *mapping = lfirst(cell);

			columns = list_concat(columns, mapping->key_columns);
			needs_key |= mapping->limits_columns;
		}
	return needs_key ? list_concat(columns, table_key_names(table)) : columns;
}

static void
require_key(Preflight *preflight, const Routing *routing, const TableInfo *table)
{
	TableRouting *routed = routing_for_table(routing, table->name);

	if (!routed->row_only && routed_key(routed, table) == NIL)
		preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table->name,
							psprintf("table %s has no key, which a stream needs for a router that reads more than the row", table->name),
							"Give it a primary key, or name its key with tandem.map_table().");
}

/* Does some group get the table's changes one by one, through a router or a mask? */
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
 * For a stream of some tables: return those whose replica identity is too narrow
 * for the routers.  Unless "full_identity" allows widening them, each is a finding.
 *
 * Short of a full identity, a change leaves out the large values that it keeps, so a
 * row that moves must be read from the present.  There it may have a unique value
 * that another row has yet to give up.
 */
List *
routing_check_replica_identities(Preflight *preflight, const Routing *routing, List *tables, bool full_identity)
{
	PGresult *identities = remote_query(preflight->source,
										"SELECT relreplident = 'f', ARRAY(SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid"
										"  AND attnum = ANY (indkey[0:indnkeyatts - 1])"
										"  WHERE indrelid = c.oid AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END),"
										" reltoastrelid <> 0 AND EXISTS (SELECT FROM pg_index k JOIN pg_index other USING (indrelid) WHERE indrelid = c.oid"
										"  AND CASE relreplident WHEN 'd' THEN k.indisprimary WHEN 'i' THEN k.indisreplident END"
										"  AND (other.indisunique OR other.indisexclusion) AND other.indexrelid <> k.indexrelid"
										"  AND NOT (other.indisprimary AND k.indkey::int2[] @> other.indkey::int2[]))"
										" FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position) LEFT JOIN pg_class c USING (oid) ORDER BY position",
										1, tables_oid_array(tables));
	const char *hint = "Pass full_identity => true to tandem.create_stream() or tandem.alter_stream(), or set REPLICA IDENTITY FULL.";
	List *narrow = NIL;
	ListCell *cell;

	foreach(cell, tables)
	{
		TableInfo *table = lfirst(cell);
		int row = foreach_current_index(cell);
		char *column;

		require_key(preflight, routing, table);
		if (remote_bool(identities, row, 0))
			continue;
		column = column_outside(array_parse(PQgetvalue(identities, row, 1)), columns_to_identify(routing, table));
		if (column == NULL && !(remote_bool(identities, row, 2) && is_replayed(routing, table)))
			continue;
		if (full_identity)
			narrow = lappend(narrow, table);
		else if (column != NULL)
			preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table->name,
								psprintf("the replica identity of table %s is too narrow: routing needs the old value of column %s", table->name, sql_name(column)),
								hint);
		else
			preflight_add_warning(preflight, table->name,
								  psprintf("a row of table %s with a large value may be read ahead of its time, clash on a unique index, and stop its destination",
										   table->name),
								  hint);
	}
	return narrow;
}
