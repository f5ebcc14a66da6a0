/*-------------------------------------------------------------------------
 * routing.c
 *	  Work out what a node's routers and mappings mean for one table.
 *
 * A table's condition is the OR of the conditions of its own routes and its ancestors'. A route
 * that follows a parent contributes an EXISTS subquery with the parent's condition inside, so
 * resolving a table recurses through its chain of parents.
 *
 * The text of the condition is hashed into the table's signature, which targets store.  Changing
 * even its white space would have every routed table resynced after an upgrade.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"

#include "base/sorted.h"
#include "base/text.h"
#include "route/withheld.h"

static TableRouting *resolve_table(const Routing *routing, const char *name, int depth);

/* Return the node that a routing was loaded for, or NULL if it is that of every group. */
const NodeInfo *
routing_node(const Routing *routing)
{
	return routing->node;
}

/*
 * Return the condition that the row "r" refers to a row of the route's input table for which
 * "input_condition" holds.  That condition calls its own row "r" too, so it stands in a subquery
 * that hides ours.
 */
char *
route_link_sql(const Route *route, const char *input_condition)
{
	List *columns = NIL;
	List *equalities = NIL;

	for (int i = 0; i < list_length(route->own_columns); i++)
	{
		char *input_column = sql_name(list_nth(route->input_columns, i));
		char *own_column = sql_name(list_nth(route->own_columns, i));
		char *equals = list_nth(route->operators, i);

		columns = lappend(columns, psprintf("r.%s AS k%d", input_column, i));
		equalities = lappend(equalities, psprintf("parent.k%d %s r.%s", i, equals, own_column));
	}
	return psprintf("EXISTS (SELECT FROM (SELECT %s FROM %s r WHERE %s) parent WHERE %s)",
					join_text(columns, ", "), route->input_table, input_condition,
					join_text(equalities, " AND "));
}

/*
 * Resolve the parent table that a route follows.  Raises an error if the chain of parents is a
 * cycle, or if a descendant of the parent has a router of its own, because then no one condition
 * holds for all of the parent's rows.
 */
static TableRouting *
resolve_parent(const Routing *routing, const Route *route, int depth)
{
	const Route *below = routing_route_below(routing, route);

	if (depth > list_length(routing->routes))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_RECURSION),
				 errmsg("table %s would be routed by its own descendants", route->table_name),
				 errhint("A chain of parents must end at a table that has another kind of "
						 "router.")));
	if (below != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("table %s follows table %s, a part of which has a router of its own",
						route->table_name, route->input_table),
				 errhint("Route %s as a whole, and not %s alone.",
						 route->input_table, below->table_name)));
	return resolve_table(routing, route->input_table, depth + 1);
}

/*
 * Combine the routes and mappings that hold for a table, without regard to what is withheld.
 * "depth" counts the parent routes that have led here.
 */
static TableRouting *
resolve_table(const Routing *routing, const char *name, int depth)
{
	TableRouting *table = palloc0(sizeof(TableRouting));
	List *ancestors = routing_table_and_ancestors(routing, name);
	List *conditions = NIL;
	List *source_conditions = NIL;
	ListCell *cell;

	check_stack_depth();
	table->mapping = mapping_merge_inherited(routing, ancestors);
	table->row_only = true;
	foreach(cell, routing_routes_of_tables(routing, ancestors))
	{
		Route *route = lfirst(cell);
		char *condition = route->condition;
		char *source_condition = route->source_condition;

		table->routes = lappend(table->routes, route);
		table->reads = list_concat(table->reads, route->reads);
		table->row_only &= route->row_only;

		/* The routing of every group has no conditions. */
		if (routing->node == NULL)
			continue;
		if (route_follows_parent(route))
		{
			TableRouting *parent = resolve_parent(routing, route, depth);
			bool is_routed = parent->condition != NULL;

			condition = route_link_sql(route, is_routed ? parent->condition : "true");
			source_condition = route_link_sql(route, is_routed ? parent->source_condition : "true");
		}
		conditions = lappend(conditions, condition);
		source_conditions = lappend(source_conditions, source_condition);
	}
	if (conditions != NIL)
	{
		table->condition = psprintf("(%s)", join_text(conditions, " OR "));
		table->source_condition = psprintf("(%s)", join_text(source_conditions, " OR "));
	}
	return table;
}

/*
 * Return a copy of a mapping, which may be NULL, that does not send a table's withheld columns.  A
 * generated column may be computed from them, so it is left out too unless it is in the key.
 */
static Mapping *
leave_out_withheld(const Mapping *mapping, const TableDecision *decision)
{
	const SourceTable *table = decision->table;
	Mapping *restricted = palloc0(sizeof(Mapping));
	List *sent = NIL;
	List *key;
	ListCell *cell;

	if (mapping != NULL)
		*restricted = *mapping;
	key = restricted->key_columns != NIL ? restricted->key_columns : table->key;
	foreach(cell, restricted->limits_columns ? restricted->sent_columns : table->columns)
	{
		char *name = lfirst(cell);

		if (name != NULL && !list_has_text(decision->withheld_columns, name) &&
			(!list_has_text(table->generated, name) || list_has_text(key, name)))
			sent = lappend(sent, name);
	}
	restricted->limits_columns = true;
	restricted->sent_columns = sent;
	return restricted;
}

/*
 * Return what the node gets of a table, less whatever is withheld from it.  The result is never
 * NULL, and is allocated anew in the current memory context.  No server is asked.
 */
TableRouting *
routing_for_table(const Routing *routing, const char *table)
{
	TableRouting *routed = resolve_table(routing, table, 0);
	TableDecision *decision = decision_by_name(routing, table);

	/* The caller has seen a table that our schema is too old or too new to have. */
	if (decision == NULL && routing->group.sent)
		routed->withheld_reason = "it has just been created or renamed";
	if (decision != NULL)
	{
		routed->withheld_reason = decision->reason;
		routed->withheld_columns = decision->withheld_columns;
		if (decision->renamed_columns != NIL)
			routed->mapping->sent_columns =
				list_concat_copy(routed->mapping->sent_columns, decision->renamed_columns);
		if (routed->withheld_columns != NIL)
			routed->mapping = leave_out_withheld(routed->mapping, decision);
	}
	if (routed->withheld_reason != NULL)
		routed->source_condition = "false";
	return routed;
}

/*
 * Return a number that changes whenever what the node gets of a table does.  It is zero if the node
 * gets all of it, as it does if the routing is NULL.  A withheld column does not count until it is
 * approved.
 *
 * Targets store these numbers, and a table whose number changes is resynced.  So the text that is
 * hashed, which includes that of route_link_sql(), must stay exactly as version 0.1 made it.
 */
Oid
routing_signature(const Routing *routing, const char *table)
{
	TableRouting *routed;
	TableDecision *decision;
	Mapping *mapping;
	int revision = 0;
	int shifts = 0;
	List *parts;
	char *text;
	ListCell *cell;

	if (routing == NULL)
		return InvalidOid;
	routed = resolve_table(routing, table, 0);
	mapping = routed->mapping;
	decision = decision_by_name(routing, table);
	if (decision != NULL)
	{
		if (decision->reason != NULL)
			return WITHHELD_SIGNATURE;
		if (decision->approval != NULL)
			revision = decision->approval->revision;
		shifts = bindings_count_shifts(routing, decision);
	}
	if (mapping == NULL && routed->condition == NULL && revision == 0)
		return InvalidOid;

	parts = list_make1(routed->condition);
	if (mapping != NULL)
	{
		parts = list_concat(parts, list_make4(mapping->target_schema, mapping->target_name,
											  array_of_texts(mapping->key_columns),
											  array_of_texts(mapping->sent_columns)));
		foreach(cell, mapping->masks)
		{
			Mask *mask = lfirst(cell);

			parts = lappend(lappend(parts, mask->column), mask->sql);
		}
	}

	/* Version 0.1 had neither number, so they are hashed only if one is not zero. */
	if (revision > 0 || shifts > 0)
		parts = lappend(lappend(parts, int_text(revision)), int_text(shifts));

	/* The low bit keeps the result apart from zero and from WITHHELD_SIGNATURE. */
	text = array_of_texts(parts);
	return hash_bytes((unsigned char *) text, (int) strlen(text)) | 1;
}

/*
 * Return whether a destination may go on following a table that it loaded under this signature.
 * The routing may be NULL.
 */
bool
routing_signature_is_current(const Routing *routing, const char *table, Oid signature)
{
	return signature != WITHHELD_SIGNATURE && signature == routing_signature(routing, table);
}

/*
 * Return the names of the parent and lookup tables of some TableInfos, then those of these tables'
 * own parent and lookup tables, and so on.
 */
static List *
input_names(const Routing *routing, List *tables)
{
	List *names = tables_names(tables);
	List *inputs = NIL;
	ListCell *cell;

	for (int i = 0; i < list_length(names); i++)
		foreach(cell, routing_for_table(routing, list_nth(names, i))->routes)
		{
			Route *route = lfirst(cell);

			if (route->input_table == NULL || list_has_text(inputs, route->input_table))
				continue;
			inputs = lappend(inputs, route->input_table);
			names = lappend(names, route->input_table);
		}
	return inputs;
}

/*
 * Return a TableInfo for each leaf of the parent and lookup tables that decide, directly or not,
 * where the rows of some tables go.  "tables" is a list of TableInfo.  This asks the source.
 */
List *
routing_input_tables(const Routing *routing, Remote *source, List *tables)
{
	List *inputs = input_names(routing, tables);

	return inputs != NIL ? tables_select_missing_ok(source, inputs, NIL)->tables : NIL;
}

/*
 * Return those of "tables" whose rows can be moved by a change to one of "leaves".  All three lists
 * hold TableInfos.
 */
List *
routing_dependent_tables(const Routing *routing, List *tables, List *leaves)
{
	List *names = NIL;
	List *dependents = NIL;
	ListCell *cell;
	ListCell *input;

	if (leaves == NIL)
		return NIL;
	foreach(cell, leaves)
	{
		TableInfo *leaf = lfirst(cell);

		names = list_concat(names, routing_table_and_ancestors(routing, leaf->name));
	}
	names = sorted_texts(names);
	foreach(cell, tables)
		foreach(input, input_names(routing, list_make1(lfirst(cell))))
			if (sorted_has_text(names, lfirst(input)))
			{
				dependents = lappend(dependents, lfirst(cell));
				break;
			}
	return dependents;
}
