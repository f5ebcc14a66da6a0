/*-------------------------------------------------------------------------
 * describe.c
 *	  Work out how the changes of a source table are routed to one node.
 *
 * A table is described twice: as it is now, which says how its rows are read, and
 * as a change has it, which says by what method that change is routed.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "route/router.h"

/* The columns of each unique index that goes by their plain equality. */
static const char uniques_sql[] =
	"SELECT array_agg(attname) FROM pg_index, unnest(indkey::int2[], indclass::oid[], indcollation::oid[]) k(attnum, class, coll)"
	" JOIN pg_opclass o ON o.oid = class LEFT JOIN pg_attribute a ON (attrelid, a.attnum) = ($1::oid, k.attnum)"
	" WHERE indrelid = $1::oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL"
	" GROUP BY indexrelid HAVING bool_and(opcdefault AND coll = attcollation AND (opcintype = atttypid OR atttypid = 'varchar'::regtype))";

/* A mask can make values collide that do not at the source, so those count for nothing. */
static void
describe_uniques(Remote *source, PresentTable *table)
{
	PGresult *indexes = remote_query(source, uniques_sql, 1, int_text(table->oid));

	for (int row = 0; row < PQntuples(indexes); row++)
	{
		List *names = array_parse(PQgetvalue(indexes, row, 0));
		ChangeTable *variant = memcpy(palloc(sizeof(ChangeTable)), table->outgoing, sizeof(ChangeTable));
		int usable = 0;
		bool covers_key = true;

		variant->in_identity = palloc(variant->ncolumns * sizeof(bool));
		for (int i = 0; i < variant->ncolumns; i++)
		{
			variant->in_identity[i] = list_has_text(names, variant->columns[i]);
			usable += variant->in_identity[i] && mapping_find_mask(table->routing->mapping, variant->columns[i]) == NULL;
			covers_key &= variant->in_identity[i] || !table->outgoing->in_identity[i];
		}
		if (usable == list_length(names) && !covers_key)
			table->by_unique = lappend(table->by_unique, variant);
	}
}

static void
describe_present(ChangeRouter *router, PresentTable *table)
{
	Remote *source = router_source(router);
	const TableInfo *info = table->info;
	ChangeTable *outgoing = palloc0(sizeof(ChangeTable));
	const Mapping *mapping;
	PGresult *facts;
	List *written = NIL;
	bool is_sent;
	ListCell *cell;

	table->routing = routing_for_table(router->routing, info->name);
	is_sent = table->routing->withheld_reason == NULL && shape_is_current(router, info);
	table->signature = is_sent ? routing_signature(router->routing, info->name) : WITHHELD_SIGNATURE;
	table->key = routed_key(table->routing, info);
	facts = remote_query(source, "SELECT EXISTS (SELECT FROM pg_class WHERE oid = $1::oid AND reltoastrelid <> 0), " TABLE_CHECKS_SQL,
						 1, int_text(info->oid));
	table->can_toast = remote_bool(facts, 0, 0);
	foreach(cell, is_sent ? routing_sent_columns(table->routing, info) : NIL)
		if (!((TableColumn *) lfirst(cell))->generated || list_has_text(table->key, ((TableColumn *) lfirst(cell))->name))
			written = lappend(written, lfirst(cell));
	table->sent = written;

	mapping = table->routing->mapping;
	outgoing->oid = info->oid;
	outgoing->name = info->name;
	outgoing->schema = mapping != NULL && mapping->target_name != NULL ? mapping->target_schema : info->schema;
	outgoing->relname = mapping != NULL && mapping->target_name != NULL ? mapping->target_name : info->relname;
	outgoing->self_and_ancestors = routing_table_and_ancestors(router->routing, info->name);
	outgoing->checks = array_parse(PQgetvalue(facts, 0, 1));
	outgoing->columns = palloc(list_length(written) * sizeof(char *));
	outgoing->in_identity = palloc(list_length(written) * sizeof(bool));
	foreach(cell, written)
	{
		outgoing->columns[outgoing->ncolumns] = ((TableColumn *) lfirst(cell))->name;
		outgoing->in_identity[outgoing->ncolumns++] = list_has_text(table->key, ((TableColumn *) lfirst(cell))->name);
	}
	table->outgoing = outgoing;
	table->by_unique = NIL;
	if (!table->routing->row_only && written != NIL)
		describe_uniques(source, table);
}

static PresentTable *
present_table(ChangeRouter *router, Oid oid)
{
	bool known;
	PresentTable *table = hash_search(router->present_tables, &oid, HASH_ENTER, &known);
	MemoryContext caller = MemoryContextSwitchTo(router->tables_context);

	if (!known)
	{
		*table = (PresentTable) {.oid = oid};
		if ((table->info = linitial(tables_describe(router_source(router), list_make1_oid(oid)))) != NULL)
			describe_present(router, table);
	}
	MemoryContextSwitchTo(caller);
	return table;
}

static List *
followed_leaves(ChangeRouter *router, const char *tree)
{
	List *leaves = NIL;
	ListCell *cell;

	foreach(cell, tables_select_missing_ok(router_source(router), lappend(list_copy(routing_strays(router->routing, tree)), pstrdup(tree)), NIL)->tables)
	{
		PresentTable *leaf = present_table(router, ((TableInfo *) lfirst(cell))->oid);

		if (leaf->info != NULL && router->calls.follows(router->calls.arg, leaf->outgoing,
														leaf->signature))
			leaves = lappend(leaves, leaf);
	}
	return leaves;
}

static void
add_dependences(ChangeRouter *router, List *family, List *above, List **dependences)
{
	ListCell *cell;

	foreach(cell, routing_routes_with_input(router->routing, family))
	{
		Route *route = lfirst(cell);
		Dependence *dependence;

		/* A row that moves takes its children along, but does not change what it says as a lookup row. */
		if (list_member_ptr(above, route) || (above != NIL && route->condition != NULL))
			continue;
		dependence = palloc(sizeof(Dependence));
		dependence->chain = lappend(list_copy(above), route);
		dependence->enforced = false;
		dependence->leaves = followed_leaves(router, route->table_name);
		if (dependence->leaves != NIL)
			*dependences = lappend(*dependences, dependence);
		add_dependences(router, list_concat(routing_tree(router->routing, route->table_name), routing_table_and_ancestors(router->routing, route->table_name)),
						dependence->chain, dependences);
	}
}

/* The ways in which a change to a table, given with its ancestors, can move rows that the node follows. */
static List *
find_dependences(ChangeRouter *router, List *family)
{
	List *dependences = NIL;

	add_dependences(router, family, NIL, &dependences);
	return dependences;
}

/* This version of the table, less what is not sent, under the node's name for it. */
static void
make_outgoing(RoutedTable *table)
{
	const ChangeTable *source = table->source;
	const Mapping *mapping = table->present->routing->mapping;
	ChangeTable *outgoing = memcpy(palloc(sizeof(ChangeTable)), source, sizeof(ChangeTable));
	List *named_key = mapping != NULL ? mapping->key_columns : NIL;

	/* An index that serves as the replica identity may be on what is hidden; the key was checked with the mapping. */
	if (mapping_hides(mapping) && !source->full_identity)
		named_key = table->present->key;

	outgoing->name = table->present->outgoing->name;
	outgoing->schema = table->present->outgoing->schema;
	outgoing->relname = table->present->outgoing->relname;
	outgoing->full_identity &= named_key == NIL;
	outgoing->ncolumns = 0;
	outgoing->columns = palloc(source->ncolumns * sizeof(char *));
	outgoing->in_identity = palloc(source->ncolumns * sizeof(bool));
	table->origins = palloc(source->ncolumns * sizeof(int));
	for (int i = 0; i < source->ncolumns; i++)
	{
		if (mapping != NULL && mapping->limits_columns && !list_has_text(mapping->sent_columns, source->columns[i]))
			continue;
		table->origins[outgoing->ncolumns] = i;
		outgoing->columns[outgoing->ncolumns] = source->columns[i];
		outgoing->in_identity[outgoing->ncolumns++] = named_key != NIL ? list_has_text(named_key, source->columns[i]) : source->in_identity[i];
	}
	table->outgoing = outgoing;
}

static Method
choose_method(RoutedTable *table)
{
	const ChangeTable *source = table->source;
	const TableRouting *routing = table->present->routing;
	const Mapping *mapping = routing->mapping;
	bool plain = mapping == NULL || mapping->masks == NIL;
	List *reads = list_copy(routing->reads);
	ListCell *cell;

	if (!routing->row_only || !change_identity_covers(source, routing->reads))
		return METHOD_CONVERGE;
	for (int i = 0; i < table->outgoing->ncolumns; i++)
		if (table->outgoing->in_identity[i] && !source->in_identity[table->origins[i]])
			return METHOD_CONVERGE;
	foreach(cell, routing->routes)
		plain &= ((Route *) lfirst(cell))->plain_column != NULL;
	if (plain)
		return METHOD_MEMORY;

	foreach(cell, mapping != NULL ? mapping->masks : NIL)
	{
		Mask *mask = lfirst(cell);

		/* The old row must be enough to work out what the node knows it by. */
		if (change_identity_covers(table->outgoing, list_make1(mask->column)) && !change_identity_covers(source, mask->reads))
			return METHOD_CONVERGE;
		reads = list_concat(reads, mask->reads);
	}
	foreach(cell, reads)
	{
		if (change_column_position(source, lfirst(cell)) == NOT_SENT)
			return METHOD_CONVERGE;
		if (!list_has_text(table->reads, lfirst(cell)))
			table->reads = lappend(table->reads, lfirst(cell));
	}
	return METHOD_QUERY;
}

/* Have a table resynced, and those whose rows it moves, instead of guessing what its changes say. */
static void
give_up(ChangeRouter *router, RoutedTable *table)
{
	List *oids = list_make1_oid(table->source->oid);
	ListCell *cell;
	ListCell *leaf;

	foreach(cell, table->dependences)
		foreach(leaf, ((Dependence *) lfirst(cell))->leaves)
			oids = lappend_oid(oids, ((PresentTable *) lfirst(leaf))->oid);
	router->calls.give_up(router->calls.arg, oids);
}

static void
describe_routed(ChangeRouter *router, RoutedTable *table)
{
	const ChangeTable *source = table->source;
	const TableRouting *routing;

	table->present = present_table(router, source->oid);
	table->outgoing = source;

	/* Of a table that is gone there is no telling what the node may see. */
	if (table->present->info == NULL ||
		catalog_table(router->routing->catalog, source->oid) == NULL)
		return;
	if (!shape_is_current(router, table->present->info))
		router->calls.start_over(router->calls.arg);

	routing = table->present->routing;
	table->dependences = find_dependences(router, routing_table_and_ancestors(router->routing, table->present->info->name));
	if (shape_is_ambiguous(router, table))
	{
		give_up(router, table);
		return;
	}
	if (routing->withheld_reason != NULL)
		return;
	if (routing->condition != NULL || routing->mapping != NULL)
	{
		make_outgoing(table);
		table->method = choose_method(table);
		table->tolerant = !source->full_identity && table->present->can_toast && (routing->condition != NULL || table->method == METHOD_QUERY);
	}
	table->followed = router->calls.follows(router->calls.arg,
											table->method == METHOD_CONVERGE ? table->present->outgoing : table->outgoing,
											table->present->signature);
}

/* Dropping a foreign key has the source describe the table that it referred to again. */
static void
check_foreign_keys(ChangeRouter *router, RoutedTable *table)
{
	MemoryContext scratch = AllocSetContextCreate(router->context, "pg_tandem keys",
												  ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	ListCell *cell;

	foreach(cell, table->dependences)
	{
		Dependence *dependence = lfirst(cell);

		dependence->enforced = route_is_enforced(router_source(router), router->routing,
												 linitial(dependence->chain));
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

RoutedTable *
routed_table(ChangeRouter *router, const ChangeTable *source)
{
	RoutedTable *table = router->last_table;
	bool known;
	bool is_due;

	if (table != NULL && table->source == source && table->checked_in == source->described_in)
		return table;
	table = hash_search(router->routed_tables, &source, HASH_ENTER, &known);
	if (!known)
		*table = (RoutedTable) {.source = source};

	/* If the source describes it again while we wait, the next change has us look again. */
	is_due = !known || table->checked_in != source->described_in;
	if (is_due)
	{
		table->checked_in = source->described_in;
		shapes_check(router, source);
	}
	if (!known)
	{
		MemoryContext caller = MemoryContextSwitchTo(router->tables_context);

		describe_routed(router, table);
		MemoryContextSwitchTo(caller);
	}
	if (is_due)
		check_foreign_keys(router, table);
	return router->last_table = table;
}
