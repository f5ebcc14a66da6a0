/*-------------------------------------------------------------------------
 * change_tables.c
 *	  Work out how the changes of each source table are routed to one node.
 *
 * A table is described twice.  A CurrentTable has it as it is now, and says how its rows are read.
 * A RoutedTable has it as some changes have it, and says by what method they are routed.  Both are
 * made when first needed, and are kept until change_router_reset_tables().
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "route/change_router.h"

/* The names of the methods, for the log. */
static const char *const method_names[] = {
	[ROUTE_PASS] = "pass",
	[ROUTE_MEMORY] = "memory",
	[ROUTE_QUERY] = "query",
	[ROUTE_CONVERGE] = "converge",
};

/* This gives the columns of each unique index of table $1 that uses their default equality. */
static const char uniques_sql[] =
	"SELECT array_agg(attname)"
	" FROM pg_index, unnest(indkey::int2[], indclass::oid[], indcollation::oid[])"
	"   k(attnum, class, coll)"
	"  JOIN pg_opclass o ON o.oid = class"
	"  LEFT JOIN pg_attribute a ON (attrelid, a.attnum) = ($1::oid, k.attnum)"
	" WHERE indrelid = $1::oid AND indisunique AND indisvalid"
	"  AND indpred IS NULL AND indexprs IS NULL"
	" GROUP BY indexrelid HAVING bool_and(opcdefault AND coll = attcollation"
	"  AND (opcintype = atttypid OR atttypid = 'varchar'::regtype))";

/*
 * Fill in a table's by_unique.  An index that includes the key is of no use there.  Nor is one on a
 * masked column, since a mask can make values collide that do not at the source.
 */
static void
describe_uniques(Remote *source, CurrentTable *table)
{
	PGresult *indexes = remote_query(source, uniques_sql, 1, int_text(table->oid));

	for (int row = 0; row < PQntuples(indexes); row++)
	{
		List *names = array_parse(PQgetvalue(indexes, row, 0));
		ChangeTable *variant = palloc(sizeof(ChangeTable));
		int usable = 0;
		bool covers_key = true;

		*variant = *table->outgoing;
		variant->in_identity = palloc(variant->ncolumns * sizeof(bool));
		for (int i = 0; i < variant->ncolumns; i++)
		{
			variant->in_identity[i] = list_has_text(names, variant->columns[i]);
			usable += variant->in_identity[i] &&
					  mapping_find_mask(table->routing->mapping, variant->columns[i]) == NULL;
			covers_key &= variant->in_identity[i] || !table->outgoing->in_identity[i];
		}
		if (usable == list_length(names) && !covers_key)
			table->by_unique = lappend(table->by_unique, variant);
	}
}

/*
 * Return the description of the changes that are made from a table's rows as they are read: its
 * sent columns under the node's name for it, with its key as their identity.
 */
static ChangeTable *
make_current_outgoing(const ChangeRouter *router, const CurrentTable *table, List *checks)
{
	const TableInfo *info = table->info;
	const Mapping *mapping = table->routing->mapping;
	bool is_renamed = mapping != NULL && mapping->target_name != NULL;
	ChangeTable *outgoing = palloc0(sizeof(ChangeTable));
	ListCell *cell;

	outgoing->oid = info->oid;
	outgoing->name = info->name;
	outgoing->schema = is_renamed ? mapping->target_schema : info->schema;
	outgoing->relname = is_renamed ? mapping->target_name : info->relname;
	outgoing->self_and_ancestors = routing_table_and_ancestors(router->routing, info->name);
	outgoing->checks = checks;
	outgoing->columns = palloc(list_length(table->sent) * sizeof(char *));
	outgoing->in_identity = palloc(list_length(table->sent) * sizeof(bool));
	foreach(cell, table->sent)
	{
		TableColumn *column = lfirst(cell);

		outgoing->columns[outgoing->ncolumns] = column->name;
		outgoing->in_identity[outgoing->ncolumns++] = list_has_text(table->key, column->name);
	}
	return outgoing;
}

/*
 * Fill in a CurrentTable that has only its "info".  A table that no longer matches the routing's
 * schema is treated as withheld, and so sends no columns.
 */
static void
describe_current_table(ChangeRouter *router, CurrentTable *table)
{
	Remote *source = change_source_connection(router);
	const TableInfo *info = table->info;
	List *columns = NIL;
	PGresult *facts;
	ListCell *cell;

	table->routing = routing_for_table(router->routing, info->name);
	table->signature = WITHHELD_SIGNATURE;
	if (table->routing->withheld_reason == NULL && change_schema_matches(router, info))
	{
		table->signature = routing_signature(router->routing, info->name);
		columns = routing_sent_columns(table->routing, info);
	}
	table->key = routing_key_columns(table->routing, info);

	/* The node computes generated columns itself, but needs those that identify a row. */
	foreach(cell, columns)
	{
		TableColumn *column = lfirst(cell);

		if (!column->generated || list_has_text(table->key, column->name))
			table->sent = lappend(table->sent, column);
	}

	facts = remote_query(source,
						 "SELECT EXISTS (SELECT FROM pg_class"
						 " WHERE oid = $1::oid AND reltoastrelid <> 0), " TABLE_CHECKS_SQL,
						 1, int_text(info->oid));
	table->can_toast = remote_bool(facts, 0, 0);
	table->outgoing = make_current_outgoing(router, table, array_parse(PQgetvalue(facts, 0, 1)));
	if (!table->routing->row_only && table->sent != NIL)
		describe_uniques(source, table);
}

/* Return the CurrentTable with an OID, asking the source for it the first time. */
static CurrentTable *
current_table(ChangeRouter *router, Oid oid)
{
	bool known;
	CurrentTable *table = hash_search(router->current_tables, &oid, HASH_ENTER, &known);
	MemoryContext caller = MemoryContextSwitchTo(router->tables_context);

	if (!known)
	{
		*table = (CurrentTable) {.oid = oid};
		table->info = linitial(tables_describe(change_source_connection(router),
											   list_make1_oid(oid)));
		if (table->info != NULL)
			describe_current_table(router, table);
	}
	MemoryContextSwitchTo(caller);
	return table;
}

/*
 * Return the CurrentTable of each leaf that the node follows under a name, including the tables
 * that were detached from it.
 */
static List *
followed_leaves(ChangeRouter *router, const char *name)
{
	const ChangeRouterCallbacks *callbacks = &router->callbacks;
	List *names = lappend(list_copy(routing_detached_tables(router->routing, name)), pstrdup(name));
	Selection *selection = tables_select_missing_ok(change_source_connection(router), names, NIL);
	List *leaves = NIL;
	ListCell *cell;

	foreach(cell, selection->tables)
	{
		CurrentTable *leaf = current_table(router, ((TableInfo *) lfirst(cell))->oid);

		if (leaf->info != NULL &&
			callbacks->follows(callbacks->arg, leaf->outgoing, leaf->signature))
			leaves = lappend(leaves, leaf);
	}
	return leaves;
}

/*
 * Add a Dependency to *dependencies for each route that has one of the named tables as its input,
 * and recurse to the routes that follow that route's table.  "above" is the chain of routes that
 * has led here.  A Dependency that moves no rows which the node follows is left out.
 */
static void
add_dependencies(ChangeRouter *router, List *names, List *above, List **dependencies)
{
	const Routing *routing = router->routing;
	ListCell *cell;

	foreach(cell, routing_routes_with_input(routing, names))
	{
		Route *route = lfirst(cell);
		Dependency *dependency;
		List *relatives;

		/*
		 * A row that moves takes its children along.  But it has not itself changed, so it says the
		 * same as before to a route that uses it as a lookup row.
		 */
		if (list_member_ptr(above, route) || (above != NIL && !route_follows_parent(route)))
			continue;
		dependency = palloc(sizeof(Dependency));
		dependency->chain = lappend(list_copy(above), route);
		dependency->enforced = false;
		dependency->leaves = followed_leaves(router, route->table_name);
		if (dependency->leaves != NIL)
			*dependencies = lappend(*dependencies, dependency);

		relatives = list_concat(routing_table_and_descendants(routing, route->table_name),
								routing_table_and_ancestors(routing, route->table_name));
		add_dependencies(router, relatives, dependency->chain, dependencies);
	}
}

/* Return a Dependency for each way in which a change to a table can move the node's rows. */
static List *
find_dependencies(ChangeRouter *router, const char *name)
{
	List *ancestors = routing_table_and_ancestors(router->routing, name);
	List *dependencies = NIL;

	add_dependencies(router, ancestors, NIL, &dependencies);
	return dependencies;
}

/*
 * Set a RoutedTable's "outgoing" and "origins".  The outgoing table is this version of the table,
 * without the columns that are not sent, and under the node's name for it.
 */
static void
make_outgoing(RoutedTable *table)
{
	const ChangeTable *source = table->source;
	const Mapping *mapping = table->current->routing->mapping;
	ChangeTable *outgoing = palloc(sizeof(ChangeTable));
	List *named_key = mapping != NULL ? mapping->key_columns : NIL;

	/*
	 * An index that serves as the replica identity may be on a hidden column.  So identify rows by
	 * the key, which was checked when the mapping was made.
	 */
	if (mapping_hides_columns(mapping) && !source->full_identity)
		named_key = table->current->key;

	*outgoing = *source;
	outgoing->name = table->current->outgoing->name;
	outgoing->schema = table->current->outgoing->schema;
	outgoing->relname = table->current->outgoing->relname;
	outgoing->full_identity &= named_key == NIL;
	outgoing->ncolumns = 0;
	outgoing->columns = palloc(source->ncolumns * sizeof(char *));
	outgoing->in_identity = palloc(source->ncolumns * sizeof(bool));
	table->origins = palloc(source->ncolumns * sizeof(int));
	for (int i = 0; i < source->ncolumns; i++)
	{
		if (!mapping_sends_column(mapping, source->columns[i]))
			continue;
		table->origins[outgoing->ncolumns] = i;
		outgoing->columns[outgoing->ncolumns] = source->columns[i];
		outgoing->in_identity[outgoing->ncolumns++] =
			named_key != NIL ? list_has_text(named_key, source->columns[i])
							 : source->in_identity[i];
	}
	table->outgoing = outgoing;
}

/*
 * Return the cheapest method that can route this version of a table, which has a router or a
 * mapping.  For ROUTE_QUERY, this also sets the table's "reads".
 */
static RoutingMethod
choose_method(RoutedTable *table)
{
	const ChangeTable *source = table->source;
	const TableRouting *routing = table->current->routing;
	const Mapping *mapping = routing->mapping;
	List *masks = mapping != NULL ? mapping->masks : NIL;
	bool plain = masks == NIL;
	List *reads = list_copy(routing->reads);
	ListCell *cell;

	/* To be replayed, a change must have the old values that decide where its row was ... */
	if (!routing->row_only || !change_identity_covers(source, routing->reads))
		return ROUTE_CONVERGE;

	/* ... and those that identify the row on the node. */
	for (int i = 0; i < table->outgoing->ncolumns; i++)
		if (table->outgoing->in_identity[i] && !source->in_identity[table->origins[i]])
			return ROUTE_CONVERGE;

	foreach(cell, routing->routes)
		plain &= ((Route *) lfirst(cell))->plain_column != NULL;
	if (plain)
		return ROUTE_MEMORY;

	foreach(cell, masks)
	{
		Mask *mask = lfirst(cell);

		/* The old row must also be enough to compute the masks of the identity. */
		if (change_identity_covers(table->outgoing, list_make1(mask->column)) &&
			!change_identity_covers(source, mask->reads))
			return ROUTE_CONVERGE;
		reads = list_concat(reads, mask->reads);
	}

	/* The query gets its values from the change, which may lack a generated column. */
	foreach(cell, reads)
	{
		if (change_column_position(source, lfirst(cell)) == NOT_SENT)
			return ROUTE_CONVERGE;
		if (!list_has_text(table->reads, lfirst(cell)))
			table->reads = lappend(table->reads, lfirst(cell));
	}
	return ROUTE_QUERY;
}

/*
 * Have a table resynced, with the tables whose rows it moves, rather than guess what its changes
 * mean.  This returns only if the node follows none of them.
 */
static void
request_resync(ChangeRouter *router, RoutedTable *table)
{
	List *oids = list_make1_oid(table->source->oid);
	ListCell *cell;
	ListCell *leaf;

	foreach(cell, table->dependencies)
		foreach(leaf, ((Dependency *) lfirst(cell))->leaves)
			oids = lappend_oid(oids, ((CurrentTable *) lfirst(leaf))->oid);
	router->callbacks.resync_tables(router->callbacks.arg, oids);
}

/*
 * Fill in a new RoutedTable.  It stays unfollowed if the table is gone, ambiguous or withheld.  A
 * withheld table can still move the rows of others.
 */
static void
describe_routed_table(ChangeRouter *router, RoutedTable *table)
{
	const ChangeRouterCallbacks *callbacks = &router->callbacks;
	const ChangeTable *source = table->source;
	CurrentTable *current = current_table(router, source->oid);
	const TableRouting *routing = current->routing;
	const ChangeTable *written;

	table->current = current;
	table->outgoing = source;

	/* There is no telling what the node may see of a table that is gone. */
	if (current->info == NULL || source_table_by_oid(router->routing->schema, source->oid) == NULL)
		return;
	if (!change_schema_matches(router, current->info))
		callbacks->restart_session(callbacks->arg);

	table->dependencies = find_dependencies(router, current->info->name);
	if (change_schema_is_ambiguous(router, table))
	{
		request_resync(router, table);
		return;
	}
	if (routing->withheld_reason != NULL)
		return;
	if (routing->condition != NULL || routing->mapping != NULL)
	{
		make_outgoing(table);
		table->method = choose_method(table);
		table->may_omit_toast = !source->full_identity && current->can_toast &&
								(routing->condition != NULL || table->method == ROUTE_QUERY);
	}
	written = table->method == ROUTE_CONVERGE ? current->outgoing : table->outgoing;
	table->followed = callbacks->follows(callbacks->arg, written, current->signature);

	if (table->followed)
		ereport(DEBUG1,
				(errmsg_internal("routing changes of table %s to node \"%s\" by method \"%s\"",
								 current->info->name, router->routing->node->name,
								 method_names[table->method])));
}

/*
 * Ask the source which of a table's dependencies still have their foreign keys.  Doing so whenever
 * the table is described is enough, because dropping a foreign key makes the source describe the
 * referenced table again.
 */
static void
check_foreign_keys(ChangeRouter *router, RoutedTable *table)
{
	MemoryContext scratch = AllocSetContextCreate(router->context, "pg_tandem keys",
												  ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	ListCell *cell;

	foreach(cell, table->dependencies)
	{
		Dependency *dependency = lfirst(cell);

		dependency->enforced = route_is_enforced(change_source_connection(router), router->routing,
												 linitial(dependency->chain));
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/*
 * Return how the changes of one version of a table are routed.
 *
 * This is called for every change, and is usually answered from memory.  It asks the source if the
 * version is new, or if the stream has described the table again since the last call.  It may then
 * restart the session, and not return.
 */
RoutedTable *
change_table_lookup(ChangeRouter *router, const ChangeTable *source)
{
	RoutedTable *table = router->last_table;
	bool known;
	bool is_due;

	if (table != NULL && table->source == source && table->checked_in == source->described_in)
		return table;
	table = hash_search(router->routed_tables, &source, HASH_ENTER, &known);
	if (!known)
		*table = (RoutedTable) {.source = source};

	/*
	 * Note described_in before we wait for the source.  If the table is described again meanwhile,
	 * the next change then has us check again.
	 */
	is_due = !known || table->checked_in != source->described_in;
	if (is_due)
	{
		table->checked_in = source->described_in;
		change_schema_recheck(router, source);
	}
	if (!known)
	{
		MemoryContext caller = MemoryContextSwitchTo(router->tables_context);

		describe_routed_table(router, table);
		MemoryContextSwitchTo(caller);
	}
	if (is_due)
		check_foreign_keys(router, table);
	return router->last_table = table;
}
