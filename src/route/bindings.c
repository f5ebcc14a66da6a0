/*-------------------------------------------------------------------------
 * bindings.c
 *	  Check that the names in routers and mappings still mean the same columns.
 *
 * A definition is stored as SQL, which names columns.  If two columns trade names, a mask
 * would hide the wrong one, and a router would read the wrong one.  So each definition has
 * a record of the attnums of every table that it is for or reads.  While they disagree with
 * the catalog, its tables are withheld.
 *
 * A table that has replaced another, as in a restore, can only be matched by the names of
 * its columns.  Those must then at least stand in the same order.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "route/withheld.h"

/* A router or a mapping of some table, and the names in it. */
typedef struct Definition
{
	int64 id; /* as in KnownTable */
	const char *table_name;
	List *read;	  /* these must not come to mean another column */
	List *hidden; /* these columns must not come to have another name; nor must those above */
} Definition;

/* A definition that reads another table, in which a column has changed. */
typedef struct MovedInput
{
	int64 definition;
	const char *reason;
} MovedInput;

static bool
keeps_order(List *earlier, List *present)
{
	int last = 0;
	ListCell *cell;

	foreach(cell, earlier)
	{
		int number = lfirst(cell) != NULL ? column_number(present, lfirst(cell)) : 0;

		if (number != 0 && number < last)
			return false;
		last = Max(last, number);
	}
	return true;
}

/* Does a name of the record mean another column by now, or its column have another name? */
static bool
has_moved(const KnownTable *record, const CatalogTable *table, const char *name, bool is_read)
{
	int earlier = column_number(record->columns, name);
	int present = column_number(table->columns, name);

	if (earlier == 0)
		return false;
	if (record->oid != table->oid)
		return present == 0 || !keeps_order(record->columns, table->columns);
	if (earlier > list_length(table->columns) || list_nth(table->columns, earlier - 1) != NULL)
		return present != earlier;
	return is_read && present != 0;
}

/* Return why a definition does not fit a table any more, or NULL. */
static const char *
check_record(const KnownTable *record, const CatalogTable *table, const Definition *definition)
{
	ListCell *cell;

	foreach(cell, record != NULL ? list_concat_copy(definition->read, definition->hidden) : NIL)
		if (has_moved(record, table, lfirst(cell),
					  foreach_current_index(cell) < list_length(definition->read)))
			return psprintf("column %s of table %s has been renamed or replaced since %s was made",
							sql_name(lfirst(cell)), table->name,
							definition->id > 0 ? psprintf("router " INT64_FORMAT, definition->id)
											   : "its mapping");
	return NULL;
}

static Definition *
route_definition(const Route *route)
{
	Definition *definition = palloc(sizeof(Definition));

	*definition = (Definition) {route->router_id, route->table_name,
								list_concat_copy(route->reads, route->own_columns), NIL};
	return definition;
}

/* A column that takes the name of a masked one is new, or else is masked too, so it is safe. */
static Definition *
mapping_definition(const Mapping *mapping)
{
	Definition *definition = palloc(sizeof(Definition));
	ListCell *cell;
	ListCell *name;

	*definition = (Definition) {-mapping->mapping_id, mapping->table_name,
								list_copy(mapping->key_columns), list_copy(mapping->excluded)};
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

/* The definitions that hold for a table. */
static List *
definitions_of(const Routing *routing, const CatalogTable *table)
{
	List *family = routing_table_and_ancestors(routing, table->name);
	List *definitions = NIL;
	ListCell *name;
	ListCell *cell;

	foreach(cell, routing_routes(routing, family))
		definitions = lappend(definitions, route_definition(lfirst(cell)));
	foreach(name, family)
		foreach(cell, routing_mappings(routing, lfirst(name)))
			definitions = lappend(definitions, mapping_definition(lfirst(cell)));
	return definitions;
}

/*
 * Return the record that a table is to be checked against, or NULL.  A partition needs none,
 * since its columns can only be renamed together with its parent's.
 */
static KnownTable *
record_for(const Routing *routing, const Admission *admission, const Definition *definition)
{
	KnownTable *record = known_find(admission->own_records, definition->id);
	Admission *top = admission_named(routing, definition->table_name);

	if (record == NULL)
		record = known_find(admission->named_records, definition->id);
	if (record != NULL || top == NULL ||
		list_member_ptr(catalog_ancestry(routing->catalog, admission->table), top->table))
		return record;
	return known_find(list_concat_copy(top->named_records, top->own_records), definition->id);
}

/* Return why one of a table's definitions has lost its columns, or NULL. */
const char *
bindings_check(const Routing *routing, const Admission *admission)
{
	ListCell *cell;
	ListCell *moved;

	foreach(cell, definitions_of(routing, admission->table))
	{
		Definition *definition = lfirst(cell);
		const char *reason = check_record(record_for(routing, admission, definition),
										  admission->table, definition);

		if (reason != NULL)
			return reason;
		foreach(moved, routing->moved_inputs)
			if (((MovedInput *) lfirst(moved))->definition == definition->id)
				return ((MovedInput *) lfirst(moved))->reason;
	}
	return NULL;
}

/*
 * Once a column has been dropped and another added, an old change can have the names that the table
 * has now, each for its neighbour's values.  So count the columns before a router's that were
 * dropped from a table that has also grown.  The count is part of the table's signature, and the
 * resync that follows a new count passes over such changes.
 */
int
bindings_count_shifts(const Routing *routing, const Admission *admission)
{
	List *present = admission->table->columns;
	int shifts = 0;
	ListCell *cell;
	ListCell *name;

	foreach(cell, routing_routes(routing, routing_table_and_ancestors(routing, admission->table->name)))
	{
		Route *route = lfirst(cell);
		KnownTable *record = known_find(admission->own_records, route->router_id);
		int last = 0;

		if (record == NULL || !route->row_only ||
			list_length(present) <= list_length(record->columns))
			continue;
		foreach(name, route->reads)
			last = Max(last, column_number(record->columns, lfirst(name)));
		for (int i = 0; i < last; i++)
			shifts += list_nth(record->columns, i) != NULL && list_nth(present, i) == NULL;
	}
	return shifts;
}

/* The SQL names an input table, so its record is for whichever table has that name. */
static const char *
check_input(const KnownTable *record, const CatalogTable *table)
{
	return check_record(record, table,
						&(Definition) {.id = record->definition, .read = record->inputs});
}

/* Check the other tables that definitions read, for bindings_check(), and list their OIDs. */
void
bindings_check_inputs(Routing *routing)
{
	ListCell *cell;

	routing->moved_inputs = routing->input_oids = NIL;
	foreach(cell, routing->records)
	{
		KnownTable *record = lfirst(cell);
		CatalogTable *table = catalog_table_named(routing->catalog, record->name);
		MovedInput moved = {.definition = record->definition};

		if (record->inputs == NIL || record->removed || table == NULL)
			continue;
		routing->input_oids = list_append_unique_oid(routing->input_oids, table->oid);
		if ((moved.reason = check_input(record, table)) != NULL)
			routing->moved_inputs = lappend(routing->moved_inputs,
											memcpy(palloc(sizeof(moved)), &moved, sizeof(moved)));
	}
}

/* Version 0.1 noted no inputs, but its parent and lookup routers tell theirs. */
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
		CatalogTable *table;
		KnownTable *record;

		if (route->input_table == NULL || known_find(inputs, route->router_id) != NULL ||
			(table = catalog_table_named(routing->catalog, route->input_table)) == NULL)
			continue;
		record = known_add(routing, route->router_id, table);
		record->inputs = list_copy(route->input_columns);
		if (route->lookup_node != NULL)
			record->inputs = lappend(record->inputs, route->lookup_node);
		inputs = lappend(inputs, record);
	}
}

/* Give each definition a record of the tables that it fits and has none of. */
void
bindings_update(Routing *routing)
{
	ListCell *cell;
	ListCell *each;

	add_declared_inputs(routing);
	foreach(cell, routing->records)
	{
		KnownTable *record = lfirst(cell);
		CatalogTable *table = catalog_table_named(routing->catalog, record->name);

		if (record->inputs == NIL || table == NULL || record->oid == table->oid ||
			check_input(record, table) != NULL)
			continue;
		record->oid = table->oid;
		record->columns = table->columns;
		record->changed = true;
	}
	foreach(cell, routing->catalog->tables)
	{
		CatalogTable *table = lfirst(cell);
		Admission *admission = admission_of(routing, table->oid);

		foreach(each, admission->moved == NULL ? definitions_of(routing, table) : NIL)
		{
			int64 id = ((Definition *) lfirst(each))->id;
			KnownTable *namesake = known_find(admission->named_records, id);

			if (known_find(admission->own_records, id) != NULL)
				continue;
			admission->own_records = lappend(admission->own_records, known_add(routing, id, table));
			if (namesake != NULL && !OidIsValid(namesake->oid))
				namesake->removed = true;
		}
	}
}
