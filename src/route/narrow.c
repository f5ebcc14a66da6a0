/*-------------------------------------------------------------------------
 * narrow.c
 *	  Narrow a job's tables to what its target gets, and say what that breaks.
 *
 * A narrowed table is read through a subquery that has its condition and its masks,
 * so no statement can read a value without them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "base/call.h"
#include "base/text.h"
#include "node/snapshot.h"
#include "route/route.h"

PG_FUNCTION_INFO_V1(tandem_explain_route);

#define NAME_OF(oid) "(SELECT ARRAY[nspname, relname] FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = " oid ")"
#define COLUMNS_OF(oid, numbers) \
	"ARRAY(SELECT attname FROM unnest(" numbers ") WITH ORDINALITY a(attnum, n) JOIN pg_attribute USING (attnum) WHERE attrelid = " oid " ORDER BY n)"

/* The foreign keys of some tables, each with the statements that add it NOT VALID to the leaves. */
static const char foreign_keys_sql[] =
	"SELECT k.oid, quote_ident(conname), " NAME_OF("conrelid") ", " NAME_OF("confrelid") ", " COLUMNS_OF("conrelid", "conkey") ", " COLUMNS_OF("confrelid", "confkey") ","
																																									   "  (SELECT string_agg(format('ALTER TABLE ONLY %s ADD CONSTRAINT %I %s NOT VALID', c.oid::regclass, conname, pg_get_constraintdef(k.oid)), ';')"
																																									   "   FROM pg_class c WHERE relkind = 'r' AND c.oid IN (SELECT conrelid UNION SELECT relid FROM pg_partition_tree(conrelid)))"
																																									   " FROM pg_constraint k WHERE contype = 'f' AND convalidated AND conparentid = 0 AND conrelid IN (SELECT unnest($1::oid[] || $2::oid[]))";

/* The TableColumn of each column that is sent. */
List *
routed_columns(const TableRouting *routing, const TableInfo *table)
{
	const Mapping *mapping = routing->mapping;
	List *columns = NIL;

	for (int i = 0; i < table->ncolumns; i++)
		if (mapping == NULL || !mapping->limits_columns || list_has_text(mapping->sent_columns, table->columns[i].name))
			columns = lappend(columns, &table->columns[i]);
	return columns;
}

/* A select list over the row r. */
char *
routed_values(const TableRouting *routing, List *columns)
{
	List *values = NIL;
	ListCell *cell;

	foreach(cell, columns)
	{
		TableColumn *column = lfirst(cell);
		const Mask *mask = mapping_mask(routing->mapping, column->name);

		values = lappend(values, mask != NULL ? psprintf("%s AS %s", mask->sql, column->sql) : psprintf("r.%s", column->sql));
	}
	return join_text(values, ", ");
}

/* The names of the key's columns. */
List *
routed_key(const TableRouting *routing, const TableInfo *table)
{
	if (routing->mapping != NULL && routing->mapping->key_columns != NIL)
		return routing->mapping->key_columns;
	return table_key_names(table);
}

static char *
routed_select(const TableRouting *routing, const TableInfo *table, const char *first_columns)
{
	List *columns = routed_columns(routing, table);

	return psprintf("SELECT %s%s%s FROM %s r%s%s", first_columns, *first_columns && columns != NIL ? ", " : "", routed_values(routing, columns),
					table->only, routing->condition != NULL ? " WHERE " : "", routing->condition != NULL ? routing->condition : "");
}

static void
narrow_pair(TablePair *pair, const TableRouting *routing)
{
	const Mapping *mapping = routing->mapping;
	TableInfo *table = pair->source;
	List *sent = column_names(routed_columns(routing, table));

	if (routing->condition == NULL && mapping == NULL)
		return;
	table->subset = psprintf("(%s) routed", routed_select(routing, table, "r.tableoid, r.ctid, r.xmin"));
	if (mapping == NULL)
		return;

	pair->target_schema = mapping->target_schema;
	pair->target_name = mapping->target_name;
	pair->named_key = mapping->key_columns;
	for (int i = 0; i < table->ncolumns; i++)
	{
		const TableColumn *column = &table->columns[i];

		if (list_has_text(sent, column->name))
			continue;
		pair->left_out = lappend(pair->left_out, column->name);
		if (column->not_null && !column->generated && !column->identity_always)
			pair->to_relax = lappend(pair->to_relax, column->sql);
	}
	table_reshape(table, pair->left_out, pair->named_key);
}

static bool
alters_any(const Mapping *mapping, List *columns)
{
	ListCell *cell;

	foreach(cell, mapping != NULL ? columns : NIL)
		if (mapping_mask(mapping, lfirst(cell)) != NULL || (mapping->limits_columns && !list_has_text(mapping->sent_columns, lfirst(cell))))
			return true;
	return false;
}

/* Does this router of a table send no row where the row that it refers to does not go? */
static bool
keeps_with_parent(const Route *route, const char *parent_name, const TableRouting *parent, List *own, List *theirs)
{
	ListCell *cell;

	if (route->condition == NULL)
		return strcmp(route->input_table, parent_name) == 0 && same_texts(route->own_columns, own) && same_texts(route->input_columns, theirs);
	foreach(cell, route->plain_column != NULL ? parent->routes : NIL)
	{
		const Route *other = lfirst(cell);

		for (int i = 0; i < list_length(own) && other->plain_column != NULL; i++)
			if (strcmp(list_nth(own, i), route->plain_column) == 0 && strcmp(list_nth(theirs, i), other->plain_column) == 0 &&
				same_texts(route->plain_values, other->plain_values))
				return true;
	}
	return false;
}

static bool
subset_breaks_key(const Routing *routing, const char *child_name, const char *parent_name, List *own, List *theirs)
{
	TableRouting *child = routing_for(routing, child_name);
	TableRouting *parent = routing_for(routing, parent_name);
	ListCell *cell;

	if (alters_any(child->mapping, own) || alters_any(parent->mapping, theirs))
		return true;
	foreach(cell, routing_tree(routing, parent_name))
		if (list_length(routing_for(routing, lfirst(cell))->routes) != list_length(parent->routes))
			return true;
	if (parent->routes == NIL)
		return false;
	foreach(cell, routing_tree(routing, child_name))
		if (list_length(routing_for(routing, lfirst(cell))->routes) != list_length(child->routes))
			return true;
	foreach(cell, child->routes)
		if (!keeps_with_parent(lfirst(cell), parent_name, parent, own, theirs))
			return true;
	return child->routes == NIL;
}

static char *
table_name_at(const PGresult *result, int row, int column)
{
	List *parts = array_parse(PQgetvalue(result, row, column));

	return canonical_name(linitial(parts), lsecond(parts));
}

static void
find_broken_keys(Preflight *preflight, const Routing *routing)
{
	PGresult *keys = remote_query(preflight->source, foreign_keys_sql, 2, tables_oid_array(preflight->selection->tables),
								  array_of_oids(preflight->selection->parents));

	for (int row = 0; row < PQntuples(keys); row++)
	{
		char *child = table_name_at(keys, row, 2);
		char *parent = table_name_at(keys, row, 3);
		BrokenKey *broken;

		if (!subset_breaks_key(routing, child, parent, array_parse(PQgetvalue(keys, row, 4)), array_parse(PQgetvalue(keys, row, 5))))
			continue;
		broken = palloc(sizeof(BrokenKey));
		*broken = (BrokenKey) {remote_int(keys, row, 0), remote_text(keys, row, 6), child,
							   psprintf("foreign key %s of table %s may not hold on node \"%s\", which gets only a part of table %s",
										PQgetvalue(keys, row, 1), child, routing->node->name, parent)};
		preflight->broken_keys = lappend(preflight->broken_keys, broken);
	}
}

/* The hook of preflight_begin(). */
void
route_narrow(Preflight *preflight)
{
	Routing *routing = routing_load(preflight->source, preflight->target->node);
	ListCell *cell;

	if ((preflight->routing = routing) == NULL)
		return;

	/* Under the snapshot, a lookup table that is truncated would read as empty. */
	snapshot_lock_tables(preflight->source, routing_input_tables(routing, preflight->source, preflight->selection->tables));
	foreach(cell, preflight->pairs)
		narrow_pair(lfirst(cell), routing_for(routing, ((TablePair *) lfirst(cell))->source->name));
	if (preflight->writes)
		find_broken_keys(preflight, routing);
}

Datum
tandem_explain_route(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 0, "table_name");
	NodeInfo *target = node_lookup(arg_text(fcinfo, 1, "target"));
	Remote *source = remote_connect(node_lookup(arg_text(fcinfo, 2, "source")));
	TableInfo *table = table_find(source, name);
	Routing *routing = routing_load(source, target);
	TableRouting whole = {0};

	remote_close(source);
	PG_RETURN_TEXT_P(cstring_to_text(routed_select(routing != NULL ? routing_for(routing, table->name) : &whole, table, "")));
}
