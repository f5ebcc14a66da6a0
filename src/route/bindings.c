/*-------------------------------------------------------------------------
 * bindings.c
 *	  Check that the names in routers and mappings still mean the same columns.
 *
 * A definition is stored as SQL, which names columns.  If two columns traded names, a mask would
 * hide the wrong one, and a router would read the wrong one.  So each definition has a binding for
 * every table that it is for or reads: a record of that table's columns by attnum.  While a binding
 * disagrees with the source's schema, it is broken, and the definition's tables are withheld.
 *
 * A table that has replaced another, as in a restore, can only be matched by the names of its
 * columns.  Those must then at least stand in the same order.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "route/withheld.h"

/* A router or a mapping, reduced to the column names that it uses. */
typedef struct Definition
{
	int64 id; /* as "definition" in KnownTable */
	const char *table_name;
	List *read;	  /* columns that it reads: they must not be renamed, dropped or replaced */
	List *hidden; /* columns that it masks or excludes: renaming them is not safe */
} Definition;

/* A definition whose binding for an input table is broken. */
typedef struct BrokenInput
{
	int64 definition;
	const char *reason;
} BrokenInput;

/* Return whether the names that two lists of columns share stand in the same order in both. */
static bool
keeps_order(List *earlier, List *present)
{
	int last = 0;
	ListCell *cell;

	foreach(cell, earlier)
	{
		int number = lfirst(cell) != NULL ? source_column_number(present, lfirst(cell)) : 0;

		if (number != 0 && number < last)
			return false;
		last = Max(last, number);
	}
	return true;
}

/*
 * Return whether a column name that a definition uses has changed its meaning since the record was
 * made.  "is_read" says that the definition reads the column, and does not just hide it.
 */
static bool
binding_is_broken(const KnownTable *record, const SourceTable *table, const char *name,
				  bool is_read)
{
	int earlier = source_column_number(record->columns, name);
	int present = source_column_number(table->columns, name);

	if (earlier == 0)
		return false;

	/* The table has been replaced, so attnums tell nothing. */
	if (record->oid != table->oid)
		return present == 0 || !keeps_order(record->columns, table->columns);

	/* Unless the column has been dropped, it must still have this name. */
	if (earlier > list_length(table->columns) || list_nth(table->columns, earlier - 1) != NULL)
		return present != earlier;

	/* A new column that takes the name can be hidden, but an older one has been sent as it is. */
	return is_read || (present != 0 && present <= list_length(record->columns));
}

/* Return what a reason for withholding calls a definition. */
static const char *
definition_label(int64 id)
{
	return id > 0 ? psprintf("router " INT64_FORMAT, id) : "its mapping";
}

/* Return why a definition no longer fits a table, or NULL if it does or there is no record. */
static const char *
check_record(const KnownTable *record, const SourceTable *table, const Definition *definition)
{
	ListCell *cell;

	if (record == NULL)
		return NULL;
	foreach(cell, list_concat_copy(definition->read, definition->hidden))
	{
		bool is_read = foreach_current_index(cell) < list_length(definition->read);

		if (binding_is_broken(record, table, lfirst(cell), is_read))
			return psprintf("column %s of table %s has been renamed or replaced since %s was made",
							sql_name(lfirst(cell)), table->name, definition_label(definition->id));
	}
	return NULL;
}

/* Return the Definition of a route, which reads columns and hides none. */
static Definition *
route_definition(const Route *route)
{
	Definition *definition = palloc(sizeof(Definition));

	*definition = (Definition) {
		.id = route->router_id,
		.table_name = route->table_name,
		.read = list_concat_copy(route->reads, route->own_columns),
	};
	return definition;
}

/*
 * Return the Definition of a mapping.  That a mask reads its own column does not count as a read: a
 * column that takes a masked one's name is either new, and so withheld, or is masked too.
 */
static Definition *
mapping_definition(const Mapping *mapping)
{
	Definition *definition = palloc(sizeof(Definition));
	ListCell *cell;
	ListCell *name;

	*definition = (Definition) {
		.id = -mapping->mapping_id,
		.table_name = mapping->table_name,
		.read = list_copy(mapping->key_columns),
		.hidden = list_copy(mapping->excluded),
	};
	foreach(cell, mapping->masks)
	{
		Mask *mask = lfirst(cell);

		definition->hidden = lappend(definition->hidden, mask->column);
		foreach(name, mask->reads)
			if (strcmp(lfirst(name), mask->column) != 0)
				definition->read = lappend(definition->read, lfirst(name));
	}
	return definition;
}

/* Return a Definition for each route and mapping that holds for a table. */
static List *
definitions_of(const Routing *routing, const SourceTable *table)
{
	List *ancestors = routing_table_and_ancestors(routing, table->name);
	List *definitions = NIL;
	ListCell *name;
	ListCell *cell;

	foreach(cell, routing_routes_of_tables(routing, ancestors))
		definitions = lappend(definitions, route_definition(lfirst(cell)));
	foreach(name, ancestors)
		foreach(cell, routing_own_mappings(routing, lfirst(name)))
			definitions = lappend(definitions, mapping_definition(lfirst(cell)));
	return definitions;
}

/*
 * Return the binding that a table is to be checked against, or NULL.
 *
 * A descendant of the definition's table needs none of its own, since its columns can only be
 * renamed together with its parent's.  A detached table without one is checked against that of the
 * name it has left.
 */
static KnownTable *
record_for(const Routing *routing, const TableDecision *decision, const Definition *definition)
{
	KnownTable *record = known_table_find(decision->own_records, definition->id);
	TableDecision *top = decision_by_name(routing, definition->table_name);

	if (record == NULL)
		record = known_table_find(decision->named_records, definition->id);
	if (record != NULL || top == NULL ||
		list_member_ptr(source_table_ancestry(routing->schema, decision->table), top->table))
		return record;
	return known_table_find(list_concat_copy(top->named_records, top->own_records), definition->id);
}

/*
 * Return why one of a table's definitions no longer fits its columns, or those of an input table.
 * Returns NULL if all fit. bindings_check_inputs() must have been called.
 */
const char *
bindings_check(const Routing *routing, const TableDecision *decision)
{
	ListCell *cell;
	ListCell *input;

	foreach(cell, definitions_of(routing, decision->table))
	{
		Definition *definition = lfirst(cell);
		const char *reason = check_record(record_for(routing, decision, definition),
										  decision->table, definition);

		if (reason != NULL)
			return reason;
		foreach(input, routing->broken_inputs)
			if (((BrokenInput *) lfirst(input))->definition == definition->id)
				return ((BrokenInput *) lfirst(input))->reason;
	}
	return NULL;
}

/*
 * Return whether each mapping of a table sends one of its columns, under its present name or under
 * the one that it had when the mapping was made.
 */
bool
bindings_send_column(const Routing *routing, const TableDecision *decision, const char *column)
{
	int at = source_column_number(decision->table->columns, column) - 1;
	ListCell *name;
	ListCell *cell;

	foreach(name, routing_table_and_ancestors(routing, decision->table->name))
		foreach(cell, routing_own_mappings(routing, lfirst(name)))
		{
			const Mapping *mapping = lfirst(cell);
			KnownTable *record = known_table_find(decision->own_records, -mapping->mapping_id);
			const char *earlier = NULL;

			if (record != NULL && at < list_length(record->columns))
				earlier = list_nth(record->columns, at);
			if (!mapping_sends_column(mapping, column) &&
				(earlier == NULL || !mapping_sends_column(mapping, earlier) ||
				 list_has_text(mapping_definition(mapping)->hidden, earlier)))
				return false;
		}
	return true;
}

/*
 * Count the columns that were dropped ahead of one that a router reads, in a table that has also
 * gained columns.
 *
 * After one column is dropped and another added, an old change can carry exactly the names that the
 * table has now, each for its neighbour's value, so change_schema.c cannot notice.  This count is
 * part of the table's signature, and the resync that follows a new count skips such changes.
 */
int
bindings_count_shifts(const Routing *routing, const TableDecision *decision)
{
	List *ancestors = routing_table_and_ancestors(routing, decision->table->name);
	List *present = decision->table->columns;
	int shifts = 0;
	ListCell *cell;
	ListCell *name;

	foreach(cell, routing_routes_of_tables(routing, ancestors))
	{
		Route *route = lfirst(cell);
		KnownTable *record = known_table_find(decision->own_records, route->router_id);
		int last = 0;

		if (record == NULL || !route->row_only ||
			list_length(present) <= list_length(record->columns))
			continue;
		foreach(name, route->reads)
			last = Max(last, source_column_number(record->columns, lfirst(name)));
		for (int i = 0; i < last; i++)
			shifts += list_nth(record->columns, i) != NULL && list_nth(present, i) == NULL;
	}
	return shifts;
}

/*
 * check_record() for an input record.  The definition's SQL names its input table, so callers pass
 * whichever table has the record's name now, or NULL.
 */
static const char *
check_input(const KnownTable *record, const SourceTable *table)
{
	/* A record that has never had columns is of a relation that the schema leaves out. */
	if (table == NULL)
		return record->columns == NIL
				   ? NULL
				   : psprintf("table %s has been renamed or dropped since %s was made",
							  record->name, definition_label(record->definition));
	return check_record(record, table,
						&(Definition) {.id = record->definition, .read = record->inputs});
}

/* Check the input tables of all definitions, and set the routing's broken_inputs and input_oids. */
void
bindings_check_inputs(Routing *routing)
{
	ListCell *cell;

	routing->broken_inputs = routing->input_oids = NIL;
	foreach(cell, routing->records)
	{
		KnownTable *record = lfirst(cell);
		SourceTable *table = source_table_by_name(routing->schema, record->name);
		const char *reason;

		if (record->inputs == NIL || record->removed)
			continue;
		if (table != NULL)
			routing->input_oids = list_append_unique_oid(routing->input_oids, table->oid);
		reason = check_input(record, table);
		if (reason != NULL)
		{
			BrokenInput *broken = palloc(sizeof(BrokenInput));

			broken->definition = record->definition;
			broken->reason = reason;
			routing->broken_inputs = lappend(routing->broken_inputs, broken);
		}
	}
}

/*
 * Add an input record for each parent or lookup router that has none.  Version 0.1 made no such
 * records, but these routes name their input table and its columns themselves.
 */
static void
add_declared_inputs(Routing *routing)
{
	List *inputs = NIL;
	ListCell *cell;

	foreach(cell, routing->records)
		if (((KnownTable *) lfirst(cell))->inputs != NIL)
			inputs = lappend(inputs, lfirst(cell));
	foreach(cell, routing->routes)
	{
		Route *route = lfirst(cell);
		SourceTable *table;
		KnownTable *record;

		if (route->input_table == NULL || known_table_find(inputs, route->router_id) != NULL ||
			(table = source_table_by_name(routing->schema, route->input_table)) == NULL)
			continue;
		record = known_table_add(routing, route->router_id, table);
		record->inputs = list_copy(route->input_columns);
		if (route->lookup_node != NULL)
			record->inputs = lappend(record->inputs, route->lookup_node);
		inputs = lappend(inputs, record);
	}
}

/*
 * Bring the bindings up to date in memory, before they are saved.  Each definition gets a binding
 * for every table that it still fits and has none for.  A broken binding is left as it is.
 */
void
bindings_update(Routing *routing)
{
	ListCell *cell;
	ListCell *each;

	add_declared_inputs(routing);

	/* Attach an input record to the table that has its name, if that is another and it fits. */
	foreach(cell, routing->records)
	{
		KnownTable *record = lfirst(cell);
		SourceTable *table = source_table_by_name(routing->schema, record->name);

		if (record->inputs == NIL || table == NULL || record->oid == table->oid ||
			check_input(record, table) != NULL)
			continue;
		record->oid = table->oid;
		record->columns = table->columns;
		record->changed = true;
	}
	foreach(cell, routing->schema->tables)
	{
		SourceTable *table = lfirst(cell);
		TableDecision *decision = decision_by_oid(routing, table->oid);

		if (decision->broken_binding != NULL)
			continue;
		foreach(each, definitions_of(routing, table))
		{
			int64 id = ((Definition *) lfirst(each))->id;
			KnownTable *same_name = known_table_find(decision->named_records, id);

			if (known_table_find(decision->own_records, id) != NULL)
				continue;
			decision->own_records = lappend(decision->own_records,
											known_table_add(routing, id, table));

			/* The new binding replaces one that went by name alone. */
			if (same_name != NULL && !OidIsValid(same_name->oid))
				same_name->removed = true;
		}
	}
}
