/*-------------------------------------------------------------------------
 * routing.c
 *	  Work out what a node's routers and mappings mean for a table.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"

#include "base/sorted.h"
#include "base/text.h"
#include "route/withheld.h"

/* That the row r refers to a row of the route's input table for which a condition on its own "r" holds. */
char *
route_link(const Route *route, const char *input_condition)
{
	List *columns = NIL;
	List *equalities = NIL;

	for (int i = 0; i < list_length(route->own_columns); i++)
	{
		columns = lappend(columns, psprintf("r.%s AS k%d", sql_name(list_nth(route->input_columns, i)), i));
		equalities = lappend(equalities, psprintf("parent.k%d %s r.%s", i, (char *) list_nth(route->operators, i), sql_name(list_nth(route->own_columns, i))));
	}
	return psprintf("EXISTS (SELECT FROM (SELECT %s FROM %s r WHERE %s) parent WHERE %s)", join_text(columns, ", "), route->input_table,
					input_condition, join_text(equalities, " AND "));
}

static TableRouting *resolve(const Routing *routing, List *family, int depth);

static TableRouting *
resolve_parent(const Routing *routing, const Route *route, int depth)
{
	const Route *below = routing_route_below(routing, route);

	if (depth > list_length(routing->routes))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_RECURSION),
				 errmsg("table %s would be routed by its own descendants", route->table_name),
				 errhint("A chain of parents must end at a table that has another kind of router.")));
	if (below != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("table %s follows table %s, a part of which has a router of its own", route->table_name, route->input_table),
				 errhint("Route %s as a whole, and not %s alone.", route->input_table, below->table_name)));
	return resolve(routing, routing_table_and_ancestors(routing, route->input_table), depth + 1);
}

/* A leaf's own mapping may rename it, but must not lift what its ancestors hide. */
Mapping *
routing_merge_mappings(const Routing *routing, List *family)
{
	Mapping *merged = NULL;
	ListCell *name;
	ListCell *cell;

	foreach(name, family)
	{
		List *mappings = routing_mappings(routing, lfirst(name));
		Mapping *mapping = mappings != NIL ? linitial(mappings) : NULL;
		List *sent = NIL;

		if (mapping == NULL)
			continue;
		if (merged == NULL)
		{
			merged = memcpy(palloc(sizeof(Mapping)), mapping, sizeof(Mapping));
			if (foreach_current_index(name) > 0)
				merged->target_name = merged->target_schema = NULL;
			continue;
		}
		foreach(cell, mapping->sent_columns)
			if (!merged->limits_columns || list_has_text(merged->sent_columns, lfirst(cell)))
				sent = lappend(sent, lfirst(cell));
		merged->sent_columns = mapping->limits_columns ? sent : merged->sent_columns;
		merged->limits_columns |= mapping->limits_columns;
		merged->masks = list_concat_copy(merged->masks, mapping->masks);
		merged->excluded = list_concat_copy(merged->excluded, mapping->excluded);
		merged->key_columns = merged->key_columns != NIL ? merged->key_columns : mapping->key_columns;
	}
	return merged;
}

static TableRouting *
resolve(const Routing *routing, List *family, int depth)
{
	TableRouting *table = palloc0(sizeof(TableRouting));
	List *conditions = NIL;
	List *source_conditions = NIL;
	ListCell *cell;

	check_stack_depth();
	table->mapping = routing_merge_mappings(routing, family);
	table->row_only = true;
	foreach(cell, routing_routes(routing, family))
	{
		Route *route = lfirst(cell);

		table->routes = lappend(table->routes, route);
		table->reads = list_concat(table->reads, route->reads);
		table->row_only &= route->row_only;
		if (routing->node != NULL && route->condition != NULL)
		{
			conditions = lappend(conditions, route->condition);
			source_conditions = lappend(source_conditions, route->source_condition);
		}
		else if (routing->node != NULL)
		{
			TableRouting *parent = resolve_parent(routing, route, depth);
			bool is_routed = parent->condition != NULL;

			conditions = lappend(conditions, route_link(route,
														is_routed ? parent->condition : "true"));
			source_conditions = lappend(source_conditions,
										route_link(route,
												   is_routed ? parent->source_condition : "true"));
		}
	}
	if (conditions != NIL)
	{
		table->condition = psprintf("(%s)", join_text(conditions, " OR "));
		table->source_condition = psprintf("(%s)", join_text(source_conditions, " OR "));
	}
	return table;
}

/*
 * Return a mapping like the given one, which may be NULL, that does not send a table's withheld
 * columns.  A generated column may be made from them, so it stays out unless it is in the key.
 */
static Mapping *
leave_out_withheld(const Mapping *mapping, const Admission *admission)
{
	const CatalogTable *table = admission->table;
	Mapping *narrowed = palloc0(sizeof(Mapping));
	List *sent = NIL;
	ListCell *cell;

	if (mapping != NULL)
		*narrowed = *mapping;
	foreach(cell, narrowed->limits_columns ? narrowed->sent_columns : table->columns)
	{
		char *name = lfirst(cell);

		if (name != NULL && !list_has_text(admission->withheld_columns, name) &&
			(!list_has_text(table->generated, name) ||
			 list_has_text(narrowed->key_columns != NIL ? narrowed->key_columns : table->key,
						   name)))
			sent = lappend(sent, name);
	}
	narrowed->limits_columns = true;
	narrowed->sent_columns = sent;
	return narrowed;
}

/* Work out what the node gets of a table, less whatever is withheld from it. */
TableRouting *
routing_for_table(const Routing *routing, const char *table)
{
	TableRouting *routed = resolve(routing, routing_table_and_ancestors(routing, table), 0);
	Admission *admission = admission_named(routing, table);

	/* The caller has seen a table that our catalog is too old or too new to have. */
	if (admission == NULL && routing->sent)
		routed->withheld_reason = "it has just been created or renamed";
	if (admission != NULL)
	{
		routed->withheld_reason = admission->reason;
		routed->withheld_columns = admission->withheld_columns;
		if (routed->withheld_columns != NIL)
			routed->mapping = leave_out_withheld(routed->mapping, admission);
	}
	if (routed->withheld_reason != NULL)
		routed->source_condition = "false";
	return routed;
}

/* Does a mapping, which may be NULL, mask or exclude any column? */
bool
mapping_hides(const Mapping *mapping)
{
	return mapping != NULL && (mapping->masks != NIL || mapping->excluded != NIL);
}

const Mask *
mapping_find_mask(const Mapping *mapping, const char *column)
{
	ListCell *cell;

	foreach(cell, mapping != NULL ? mapping->masks : NIL)
		if (strcmp(((Mask *) lfirst(cell))->column, column) == 0)
			return lfirst(cell);
	return NULL;
}

/*
 * A number that changes with what the node gets of a table; zero for all of it.  The routing may
 * be NULL.  A column that is withheld does not count until it is approved.
 *
 * Targets keep these numbers, and a table whose number changes is resynced.  So the text that is
 * hashed, which includes that of route_link(), must stay what version 0.1 made it.
 */
Oid
routing_signature(const Routing *routing, const char *table)
{
	TableRouting *routed = routing != NULL ? resolve(routing, routing_table_and_ancestors(routing, table),
													 0)
										   : NULL;
	Admission *admission = routing != NULL ? admission_named(routing, table) : NULL;
	int revision = admission != NULL &&
						   admission->approval != NULL
					   ? admission->approval->revision
					   : 0;
	int shifts = admission != NULL ? bindings_count_shifts(routing, admission) : 0;
	Mapping *mapping = routed != NULL ? routed->mapping : NULL;
	List *parts = list_make1(routed != NULL ? routed->condition : NULL);
	char *text;
	ListCell *cell;

	if (admission != NULL && admission->reason != NULL)
		return WITHHELD_SIGNATURE;
	if (mapping == NULL && linitial(parts) == NULL && revision == 0)
		return InvalidOid;
	if (mapping != NULL)
		parts = list_concat(parts, list_make4(mapping->target_schema, mapping->target_name, array_of_texts(mapping->key_columns), array_of_texts(mapping->sent_columns)));
	foreach(cell, mapping != NULL ? mapping->masks : NIL)
		parts = lappend(lappend(parts, ((Mask *) lfirst(cell))->column), ((Mask *) lfirst(cell))->sql);
	if (revision > 0 || shifts > 0)
		parts = lappend(lappend(parts, int_text(revision)), int_text(shifts));
	text = array_of_texts(parts);
	return hash_bytes((unsigned char *) text, (int) strlen(text)) | 1;
}

/* May a destination go on following a table that it loaded under this signature? */
bool
routing_signature_is_current(const Routing *routing, const char *table, Oid signature)
{
	return signature != WITHHELD_SIGNATURE && signature == routing_signature(routing, table);
}

/* The names of the parent and lookup tables that decide, however remotely, where rows of some tables go. */
static List *
input_names(const Routing *routing, List *tables)
{
	List *names = NIL;
	List *inputs = NIL;
	ListCell *cell;

	foreach(cell, tables)
		names = lappend(names, ((TableInfo *) lfirst(cell))->name);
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

/* Their leaves. */
List *
routing_input_tables(const Routing *routing, Remote *source, List *tables)
{
	List *inputs = input_names(routing, tables);

	return inputs != NIL ? tables_select_missing_ok(source, inputs, NIL)->tables : NIL;
}

/* Those of some tables whose rows one of some leaves can move. */
List *
routing_dependent_tables(const Routing *routing, List *tables, List *leaves)
{
	List *names = NIL;
	List *dependents = NIL;
	ListCell *cell;
	ListCell *input;

	foreach(cell, leaves)
		names = list_concat(names, routing_table_and_ancestors(routing, ((TableInfo *) lfirst(cell))->name));
	names = sorted_texts(names);
	foreach(cell, leaves != NIL ? tables : NIL)
		foreach(input, input_names(routing, list_make1(lfirst(cell))))
			if (sorted_has_text(names, lfirst(input)))
			{
				dependents = lappend(dependents, lfirst(cell));
				break;
			}
	return dependents;
}

/* Return the node that a routing was loaded for, or NULL if it is that of every group. */
const NodeInfo *
routing_node(const Routing *routing)
{
	return routing->node;
}
