/*-------------------------------------------------------------------------
 * withheld.c
 *	  Decide which of a source's tables and columns are withheld from a group, and report them.
 *
 * Nothing here reads or writes the catalog or asks a node.  The decisions follow from a routing's
 * definitions, records and schema. decide_table() has the reasons for withholding a table.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/text.h"
#include "route/withheld.h"

/* A call warns of at most this many withheld items, and leaves the rest to the view. */
#define MAX_WARNINGS 10

#define APPROVE_HINT "let it go as it is with tandem.approve()."

static TableDecision *decide_table(const Routing *routing, TableDecision *decision);

/* Return a table's list of columns, with NULL in place of each whose name is not in "names". */
static List *
columns_by_name(const SourceTable *table, List *names)
{
	List *columns = list_copy(table->columns);
	ListCell *cell;

	foreach(cell, columns)
		if (lfirst(cell) != NULL && source_column_number(names, lfirst(cell)) == 0)
			lfirst(cell) = NULL;
	return columns;
}

/*
 * Return a table's list of columns, with NULL in place of each that a record does not approve.
 *
 * The table's own record is matched by attnum.  One with another OID is matched by name, and
 * approves every column if it lists none.
 */
static List *
approved_columns(const SourceTable *table, const KnownTable *record)
{
	List *columns = list_copy(table->columns);

	if (record->columns == NIL && record->oid != table->oid)
		return columns;
	if (record->oid != table->oid)
		return columns_by_name(table, record->columns);
	for (int i = 0; i < list_length(columns); i++)
		if (i >= list_length(record->columns) || list_nth(record->columns, i) == NULL)
			lfirst(list_nth_cell(columns, i)) = NULL;
	return columns;
}

/*
 * Return whether other tables of a partition's tree have routers or masks, while it has none.  The
 * user is then deciding partition by partition, so a known parent is not enough to release a new
 * one.
 */
static bool
lacks_what_siblings_have(const Routing *routing, const TableDecision *decision, List *ancestry)
{
	const SourceTable *root = llast(ancestry);
	List *tree = routing_table_and_descendants(routing, root->name);
	ListCell *name;
	ListCell *cell;

	if (!decision->has_mask)
		foreach(name, tree)
			foreach(cell, routing_own_mappings(routing, lfirst(name)))
				if (mapping_hides_columns(lfirst(cell)))
					return true;
	return !decision->has_router && routing_routes_of_tables(routing, tree) != NIL;
}

/*
 * Work out whether a table is known to the group, which of its columns are approved, and whether it
 * has had routers or masks.  "is_defined" says that a router or a mapping holds for it.
 *
 * The table's own approval counts first.  A table without one takes after its known ancestors.
 * Failing that, it takes after the last table that had its name, if it has a definition or that one
 * had a router or a mask.
 */
static void
find_approval(const Routing *routing, TableDecision *decision, List *ancestors, bool is_defined)
{
	const SourceTable *table = decision->table;
	KnownTable *same_name = known_table_find(decision->named_records, APPROVAL_RECORD);
	KnownTable *model;
	List *ancestry = source_table_ancestry(routing->schema, table);
	List *inherited = NIL;
	ListCell *cell;

	/* A record without an OID belongs to whichever table has its name. */
	decision->approval = known_table_find(decision->own_records, APPROVAL_RECORD);
	if (decision->approval == NULL && same_name != NULL && !OidIsValid(same_name->oid))
		decision->approval = same_name;

	for_each_from(cell, ancestors, 1)
	{
		TableDecision *ancestor = decide_table(routing, decision_by_name(routing, lfirst(cell)));

		/* A table with its own approval inherits nothing from a name that it has left. */
		if (ancestor == NULL || !ancestor->is_known ||
			(decision->approval != NULL && !list_member_ptr(ancestry, ancestor->table)))
			continue;
		inherited = list_concat(inherited, ancestor->columns);
		decision->had_router |= ancestor->had_router;
		decision->had_mask |= ancestor->had_mask;
		decision->is_known |= table->is_partition || is_defined || routing->group.sends_new_tables;
	}

	/* Choose the record, if any, that says which columns are approved. */
	model = decision->approval;
	if (model == NULL && !decision->is_known && same_name != NULL &&
		(is_defined || same_name->had_router || same_name->had_mask))
		model = same_name;
	if (model != NULL)
	{
		decision->columns = approved_columns(table, model);
		decision->had_router |= model->had_router;
		decision->had_mask |= model->had_mask;
	}
	else if (decision->is_known && (table->is_partition || is_defined))
		decision->columns = columns_by_name(table, inherited);
	else
		decision->columns = table->columns;
	decision->is_known |= decision->approval != NULL || is_defined ||
						  routing->group.sends_new_tables;
	if (decision->approval == NULL && table->is_partition && !routing->group.sends_new_tables &&
		lacks_what_siblings_have(routing, decision, ancestry))
		decision->is_known = false;
}

/* Has a table's column another name than a mapping that sends it knows, here or in a parent? */
static bool
was_renamed(const Routing *routing, const TableDecision *decision, const char *column)
{
	ListCell *cell;

	if (!routing->group.guards_columns)
		return false;
	if (bindings_send_column(routing, decision, column))
		return true;
	foreach(cell, decision->table->parents)
	{
		TableDecision *parent = decide_table(routing, decision_by_oid(routing, lfirst_oid(cell)));

		if (parent != NULL && list_has_text(parent->renamed_columns, column) &&
			routing_own_mappings(routing, decision->table->name) == NIL)
			return true;
	}
	return false;
}

/*
 * List the columns that are not approved, or that are missing from a mapping's sent_columns.  A
 * column that the user has excluded needs no decision, and so is not withheld.
 */
static void
find_withheld_columns(const Routing *routing, TableDecision *decision, const Mapping *mapping)
{
	const SourceTable *table = decision->table;
	ListCell *cell;

	foreach(cell, table->columns)
	{
		char *name = lfirst(cell);
		bool is_approved = list_nth(decision->columns, foreach_current_index(cell)) != NULL;

		if (name == NULL || (mapping != NULL && list_has_text(mapping->excluded, name)))
			continue;
		if (is_approved &&
			(mapping_sends_column(mapping, name) || list_has_text(table->generated, name)))
			continue;
		if (is_approved && was_renamed(routing, decision, name))
			decision->renamed_columns = lappend(decision->renamed_columns, name);
		else
			decision->withheld_columns = lappend(decision->withheld_columns, name);
	}
}

/* Withhold a whole table.  If there are several reasons, the first is the one that is shown. */
static void
withhold(TableDecision *decision, const char *reason, const char *hint, bool rows_undecided)
{
	decision->rows_undecided |= rows_undecided;
	if (decision->reason != NULL)
		return;
	decision->reason = reason;
	decision->hint = hint;
}

/* Withhold a table whose rows could not be identified or stored without a withheld column. */
static void
withhold_for_columns(TableDecision *decision, const Mapping *mapping)
{
	const SourceTable *table = decision->table;
	List *key = mapping != NULL && mapping->key_columns != NIL ? mapping->key_columns : table->key;
	ListCell *cell;

	foreach(cell, decision->withheld_columns)
		if (list_has_text(key, lfirst(cell)) || list_has_text(table->required, lfirst(cell)))
			withhold(decision,
					 psprintf("its new column %s is part of its key or cannot be null",
							  sql_name(lfirst(cell))),
					 "Mask the column with tandem.map_table(), or " APPROVE_HINT, false);
}

/*
 * Withhold a table if it follows a parent whose rows are undecided.  A parent without a router
 * counts as sending all of its rows, so we would otherwise send all of ours.
 */
static void
withhold_for_parents(const Routing *routing, TableDecision *decision, List *routes)
{
	ListCell *cell;

	foreach(cell, routes)
	{
		Route *route = lfirst(cell);
		TableDecision *parent;

		if (!route_follows_parent(route))
			continue;
		parent = decide_table(routing, decision_by_name(routing, route->input_table));
		if (parent != NULL && parent->rows_undecided)
			withhold(decision,
					 psprintf("it is routed by table %s, which is withheld", route->input_table),
					 "It goes again when that table does. See the view tandem.withheld.", true);
	}
}

/*
 * Fill in the decision on one table, and return it.  NULL is passed through.
 *
 * This recurses to the table's ancestors and to the parents that it is routed by.  Those can form a
 * cycle, so a decision that has been begun is returned as it stands.
 */
static TableDecision *
decide_table(const Routing *routing, TableDecision *decision)
{
	List *ancestors;
	List *routes;
	Mapping *mapping;
	ListCell *cell;

	if (decision == NULL || decision->visited)
		return decision;
	check_stack_depth();
	decision->visited = true;
	decision->columns = decision->table->columns;
	ancestors = routing_table_and_ancestors(routing, decision->table->name);
	routes = routing_routes_of_tables(routing, ancestors);
	mapping = mapping_merge_inherited(routing, ancestors);
	decision->had_router = decision->has_router = routes != NIL;
	decision->had_mask = decision->has_mask = mapping_hides_columns(mapping);

	/* Nothing is new to a group until it has been sent something. */
	if (routing->group.sent)
		find_approval(routing, decision, ancestors, routes != NIL || mapping != NULL);
	else
		decision->is_known = true;
	if (!routing->group.guards_columns)
		decision->columns = decision->table->columns;
	find_withheld_columns(routing, decision, mapping);

	/* A broken binding of a table holds for its descendants too. */
	decision->broken_binding = bindings_check(routing, decision);
	foreach(cell, decision->table->parents)
	{
		TableDecision *parent = decide_table(routing, decision_by_oid(routing, lfirst_oid(cell)));

		if (decision->broken_binding == NULL && parent != NULL)
			decision->broken_binding = parent->broken_binding;
	}

	if (!decision->is_known)
		withhold(decision, "it is new", "Give it a router or a mapping, or " APPROVE_HINT, true);
	if (decision->had_router && !decision->has_router)
		withhold(decision, "its last router was removed", "Give it a router, or " APPROVE_HINT,
				 true);
	if (decision->had_mask && !decision->has_mask)
		withhold(decision, "its last mask was removed",
				 "Mask it with tandem.map_table(), or " APPROVE_HINT, false);
	if (decision->broken_binding != NULL)
		withhold(decision, decision->broken_binding,
				 "Give it its name back, or replace that router or mapping by one for the tables "
				 "and columns as they are now.",
				 true);
	withhold_for_columns(decision, mapping);
	withhold_for_parents(routing, decision, routes);
	return decision;
}

/*
 * Decide on every table of the routing's schema.  Call it again after changing the records; it
 * makes new TableDecisions, in the current memory context.
 */
void
withheld_decide_all(Routing *routing)
{
	HASHCTL control = {
		.keysize = sizeof(Oid),
		.entrysize = sizeof(TableDecision),
		.hcxt = CurrentMemoryContext,
	};
	ListCell *cell;

	routing->decisions = hash_create("pg_tandem table decisions", 64, &control,
									 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	foreach(cell, routing->schema->tables)
	{
		SourceTable *table = lfirst(cell);
		TableDecision *decision = hash_search(routing->decisions, &table->oid, HASH_ENTER, NULL);

		*decision = (TableDecision) {.oid = table->oid, .table = table};
	}

	/* Give each table the approvals and bindings that have its OID or its name. */
	foreach(cell, routing->records)
	{
		KnownTable *record = lfirst(cell);
		TableDecision *own = decision_by_oid(routing, record->oid);
		TableDecision *named = decision_by_name(routing, record->name);

		if (record->removed || record->inputs != NIL)
			continue;
		if (own != NULL)
			own->own_records = lappend(own->own_records, record);
		if (named != NULL && named != own)
			named->named_records = lappend(named->named_records, record);
	}

	/* Once a group has any mask or excluded column, new columns of all tables are withheld. */
	foreach(cell, routing->mappings)
		routing->group.guards_columns |= routing->group.sent && mapping_hides_columns(lfirst(cell));

	bindings_check_inputs(routing);
	foreach(cell, routing->schema->tables)
		(void) decide_table(routing, decision_by_oid(routing, ((SourceTable *) lfirst(cell))->oid));
}

/*
 * Return the OIDs of those of the named tables that have had withheld columns approved, which a
 * node's copy of them may lack.  The routing may be NULL.
 */
List *
routing_tables_with_approved_columns(const Routing *routing, List *names)
{
	List *oids = NIL;
	ListCell *cell;

	if (routing == NULL)
		return NIL;
	foreach(cell, names)
	{
		TableDecision *decision = decision_by_name(routing, lfirst(cell));

		if (decision != NULL && decision->approval != NULL && decision->approval->revision > 0)
			oids = lappend_oid(oids, decision->oid);
	}
	return oids;
}

/* Append a WithheldItem for a table, or for one of its columns, to a list. */
static List *
append_withheld(List *list, const TableDecision *decision, const char *column, const char *reason,
				const char *hint)
{
	WithheldItem *withheld = palloc(sizeof(WithheldItem));

	*withheld = (WithheldItem) {decision->table->name, column, reason, hint};
	return lappend(list, withheld);
}

/*
 * Return a WithheldItem for each of the named tables that is withheld, and for each of their
 * withheld columns.  The columns of a new table are not listed.  The routing may be NULL.
 */
List *
withheld_list(const Routing *routing, List *names)
{
	List *list = NIL;
	ListCell *name;
	ListCell *cell;

	if (routing == NULL)
		return NIL;
	foreach(name, names)
	{
		TableDecision *decision = decision_by_name(routing, lfirst(name));

		if (decision == NULL)
			continue;
		if (decision->reason != NULL)
			list = append_withheld(list, decision, NULL, decision->reason, decision->hint);
		if (!decision->is_known)
			continue;
		foreach(cell, decision->withheld_columns)
			list = append_withheld(list, decision, lfirst(cell), "it is new",
								   "Mask or exclude it with tandem.map_table(), or " APPROVE_HINT);
	}
	return list;
}

/* Return a primary message that says what is withheld from the routing's group, and why. */
char *
withheld_message(const Routing *routing, const WithheldItem *withheld)
{
	const char *column = "";

	if (withheld->column != NULL)
		column = psprintf("column %s of ", sql_name(withheld->column));
	return psprintf("%stable %s is withheld from group \"%s\": %s",
					column, withheld->table_name, routing->node->node_group, withheld->reason);
}

/* Emit a WARNING for each of a list of WithheldItems, up to MAX_WARNINGS. */
void
withheld_warn(const Routing *routing, List *withheld)
{
	for (int i = 0; i < Min(list_length(withheld), MAX_WARNINGS); i++)
		ereport(WARNING,
				(errmsg_internal("%s", withheld_message(routing, list_nth(withheld, i))),
				 i == MAX_WARNINGS - 1
					 ? errdetail("The view tandem.withheld lists all %d.", list_length(withheld))
					 : 0,
				 errhint("%s", ((WithheldItem *) list_nth(withheld, i))->hint)));
}
