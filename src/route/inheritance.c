/*-------------------------------------------------------------------------
 * inheritance.c
 *	  Look up a table's ancestors, descendants, routes and mappings by its name.
 *
 * A definition holds for its table and all descendants, so most questions about a table start with
 * its ancestors.  A hash table, built when the routing is loaded, answers them.
 *
 * A table that was detached from a routed parent, or renamed from a routed name, keeps the
 * definitions that it had (see covered_tables.c).  Both are called detached tables here.  The
 * former name counts as an ancestor of such a table, but the table is not among its descendants.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/hsearch.h"

#include "base/text.h"
#include "route/route_catalog.h"

/* The longest name: two quoted identifiers that consist of doubled quotes, and a dot. */
#define TABLE_NAME_BYTES (4 * NAMEDATALEN + 4)

/* An entry of a routing's name_index.  The source need not have a table of this name. */
typedef struct NameEntry
{
	char name[TABLE_NAME_BYTES]; /* hash key */
	List *parents;				 /* names, including the former ones of a detached table */
	List *children;				 /* names */
	List *detached;				 /* names of the tables that were once under this name */
	int ncovered;				 /* how many tables have been under it, dropped ones too */
	List *routes;				 /* its routes, as positions in the routing's list */
	List *input_of;				 /* likewise, the routes whose input_table it is */
	List *mappings;				 /* Mapping */
	bool no_route_below;		 /* cache: true if no descendant has a route */
} NameEntry;

/* Find the entry for a name, or make an empty one. */
static NameEntry *
enter_name(Routing *routing, const char *name)
{
	bool known;
	NameEntry *entry = hash_search(routing->name_index, name, HASH_ENTER, &known);

	if (!known)
		memset(&entry->parents, 0, sizeof(NameEntry) - offsetof(NameEntry, parents));
	return entry;
}

/* Link each table that was once under a routed or mapped name, and no longer is, to that name. */
static void
index_detached_tables(Routing *routing)
{
	ListCell *cell;

	foreach(cell, covered_catalog_read(routing->source))
	{
		CoveredTable *covered = lfirst(cell);
		SourceTable *found = source_table_by_oid(routing->schema, covered->oid);
		NameEntry *former = enter_name(routing, covered->covering_name);
		NameEntry *table;

		former->ncovered++;
		if (found == NULL)
			continue;
		table = enter_name(routing, found->name);
		if (list_has_text(routing_table_and_ancestors(routing, table->name), former->name))
			continue;
		table->parents = lappend(table->parents, former->name);
		former->detached = lappend(former->detached, table->name);
	}
}

/* Enter each route under its table and its input table, and each mapping under its table. */
static void
index_definitions(Routing *routing)
{
	ListCell *cell;

	foreach(cell, routing->routes)
	{
		Route *route = lfirst(cell);
		NameEntry *entry = enter_name(routing, route->table_name);

		entry->routes = lappend_int(entry->routes, foreach_current_index(cell));
		if (route->input_table == NULL)
			continue;
		entry = enter_name(routing, route->input_table);
		entry->input_of = lappend_int(entry->input_of, foreach_current_index(cell));
	}
	foreach(cell, routing->mappings)
	{
		NameEntry *entry = enter_name(routing, ((Mapping *) lfirst(cell))->table_name);

		entry->mappings = lappend(entry->mappings, lfirst(cell));
	}
}

/*
 * Build a routing's name_index, in the current memory context.  Its schema, definitions and records
 * must have been loaded.
 */
void
routing_build_index(Routing *routing)
{
	HASHCTL control = {
		.keysize = TABLE_NAME_BYTES,
		.entrysize = sizeof(NameEntry),
		.hcxt = CurrentMemoryContext,
	};
	ListCell *table;
	ListCell *cell;

	routing->name_index = hash_create("pg_tandem routed names", 64, &control,
									  HASH_ELEM | HASH_STRINGS | HASH_CONTEXT);
	foreach(table, routing->schema->tables)
		foreach(cell, ((SourceTable *) lfirst(table))->parents)
		{
			SourceTable *found = source_table_by_oid(routing->schema, lfirst_oid(cell));
			NameEntry *child;
			NameEntry *parent;

			if (found == NULL)
				continue;
			child = enter_name(routing, ((SourceTable *) lfirst(table))->name);
			parent = enter_name(routing, found->name);
			child->parents = lappend(child->parents, parent->name);
			parent->children = lappend(parent->children, child->name);
		}

	/* After a restore, the recorded OIDs may belong to unrelated tables. */
	if (!routing->was_restored)
		index_detached_tables(routing);
	index_definitions(routing);
}

/* Return a table's name, followed by those of its ancestors or descendants, breadth first. */
static List *
walk_inheritance(const Routing *routing, const char *table, bool up)
{
	List *names = list_make1(pstrdup(table));

	for (int i = 0; i < list_length(names); i++)
	{
		NameEntry *entry = hash_search(routing->name_index, list_nth(names, i), HASH_FIND, NULL);
		ListCell *cell;

		if (entry == NULL)
			continue;

		/* Two tables that have swapped names are each other's parent, so beware of cycles. */
		foreach(cell, up ? entry->parents : entry->children)
			if (!up || !list_has_text(names, lfirst(cell)))
				names = lappend(names, lfirst(cell));
	}
	return names;
}

/*
 * Return a table's name and those of its ancestors, nearest first.  These are all the names whose
 * definitions hold for it.
 */
List *
routing_table_and_ancestors(const Routing *routing, const char *table)
{
	return walk_inheritance(routing, table, true);
}

/* Return a table's name and those of its descendants. */
List *
routing_table_and_descendants(const Routing *routing, const char *table)
{
	return walk_inheritance(routing, table, false);
}

/*
 * Return the names of the tables that have left a name, but keep its definitions.  The caller must
 * not modify the list.
 */
List *
routing_detached_tables(const Routing *routing, const char *table)
{
	NameEntry *entry = hash_search(routing->name_index, table, HASH_FIND, NULL);

	return entry != NULL ? entry->detached : NIL;
}

/* Has a table left a name, or a parent of that name, whose definitions it keeps? */
bool
routing_table_has_left(const Routing *routing, const char *table, const char *name)
{
	return list_has_text(routing_detached_tables(routing, name), table);
}

/* Is a table the only one that has ever been under a name, which it has left? */
bool
routing_table_was_renamed_from(const Routing *routing, const char *table, const char *name)
{
	NameEntry *entry = hash_search(routing->name_index, name, HASH_FIND, NULL);

	return routing_table_has_left(routing, table, name) && entry->ncovered == 1 &&
		   source_table_by_name(routing->schema, name) == NULL;
}

/*
 * Return the routes of some named tables or, with "as_input", the routes whose input they are.
 * Each comes once, and in the routing's order, on which signatures depend.
 */
static List *
find_routes(const Routing *routing, List *tables, bool as_input)
{
	List *positions = NIL;
	List *routes = NIL;
	ListCell *cell;

	foreach(cell, tables)
	{
		NameEntry *entry = hash_search(routing->name_index, lfirst(cell), HASH_FIND, NULL);

		if (entry != NULL)
			positions = list_concat(positions, as_input ? entry->input_of : entry->routes);
	}
	list_sort(positions, list_int_cmp);
	foreach(cell, positions)
	{
		Route *route = list_nth(routing->routes, lfirst_int(cell));

		if (routes == NIL || llast(routes) != route)
			routes = lappend(routes, route);
	}
	return routes;
}

/* Return the routes that were made for any of some named tables. */
List *
routing_routes_of_tables(const Routing *routing, List *tables)
{
	return find_routes(routing, tables, false);
}

/* Return the routes that have any of some named tables as their parent or lookup table. */
List *
routing_routes_with_input(const Routing *routing, List *tables)
{
	return find_routes(routing, tables, true);
}

/*
 * Return a route that was made for a descendant of this route's input table, or NULL if there is
 * none.  That answer is cached, because it is the usual one and the tree may be large.
 */
const Route *
routing_route_below(const Routing *routing, const Route *route)
{
	NameEntry *input = hash_search(routing->name_index, route->input_table, HASH_FIND, NULL);
	List *descendants;
	List *below;

	if (input->no_route_below)
		return NULL;
	descendants = list_delete_first(routing_table_and_descendants(routing, input->name));
	below = routing_routes_of_tables(routing, descendants);
	input->no_route_below = below == NIL;
	return below != NIL ? linitial(below) : NULL;
}

/*
 * Return the mappings that were made for exactly this name.  There is at most one, unless the
 * routing is that of every group.
 */
List *
routing_own_mappings(const Routing *routing, const char *table)
{
	NameEntry *entry = hash_search(routing->name_index, table, HASH_FIND, NULL);

	return entry != NULL ? entry->mappings : NIL;
}
