/*-------------------------------------------------------------------------
 * kin.c
 *	  Look up a table's ancestors, descendants, routes and mappings by its name.
 *
 * A table that has left a routed tree, or its routed name, still counts as a child
 * of that name (see relations.c).
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/hsearch.h"

#include "base/catalog.h"
#include "base/text.h"
#include "route/route.h"

/* Two quoted names, every letter of which is a quote, with a dot. */
#define TABLE_NAME_BYTES (4 * NAMEDATALEN + 4)

typedef struct Kin
{
	char name[TABLE_NAME_BYTES];
	List *parents;
	List *children;
	List *strays;  /* once it, or a part of it, but since renamed or detached */
	List *routes;  /* positions in the routing's list */
	List *readers; /* likewise: the routes whose input it is */
	List *mappings;
	bool routed_whole; /* is it known that no part of it has a route? */
} Kin;

static Kin *
enter_kin(Routing *routing, const char *name)
{
	bool known;
	Kin *kin = hash_search(routing->kin, name, HASH_ENTER, &known);

	if (!known)
		memset(&kin->parents, 0, sizeof(Kin) - offsetof(Kin, parents));
	return kin;
}

static void
add_strays(Routing *routing)
{
	CatalogResult *kept = catalog_query("SELECT relid, table_name FROM tandem.routed_relation"
										" WHERE owner = $1::oid AND source = $2"
										" ORDER BY table_name COLLATE \"C\"",
										2, catalog_owner(), routing->source);

	for (int row = 0; row < kept->count; row++)
	{
		CatalogTable *found = catalog_table(routing->catalog, text_to_int(kept->values[row][0]));
		Kin *table;
		Kin *former;

		if (found == NULL)
			continue;
		table = enter_kin(routing, found->name);
		former = enter_kin(routing, kept->values[row][1]);
		if (list_has_text(routing_table_and_ancestors(routing, table->name), former->name))
			continue;
		table->parents = lappend(table->parents, former->name);
		former->strays = lappend(former->strays, table->name);
	}
}

static void
index_definitions(Routing *routing)
{
	ListCell *cell;

	foreach(cell, routing->routes)
	{
		Route *route = lfirst(cell);
		Kin *kin = enter_kin(routing, route->table_name);

		kin->routes = lappend_int(kin->routes, foreach_current_index(cell));
		if (route->input_table == NULL)
			continue;
		kin = enter_kin(routing, route->input_table);
		kin->readers = lappend_int(kin->readers, foreach_current_index(cell));
	}
	foreach(cell, routing->mappings)
	{
		Kin *kin = enter_kin(routing, ((Mapping *) lfirst(cell))->table_name);

		kin->mappings = lappend(kin->mappings, lfirst(cell));
	}
}

/* Work out which tables of the routing's catalog are partitions or children of which. */
void
routing_find_kin(Routing *routing)
{
	HASHCTL control = {.keysize = TABLE_NAME_BYTES, .entrysize = sizeof(Kin), .hcxt = CurrentMemoryContext};
	ListCell *table;
	ListCell *cell;

	routing->kin = hash_create("pg_tandem kin", 64, &control, HASH_ELEM | HASH_STRINGS | HASH_CONTEXT);
	foreach(table, routing->catalog->tables)
		foreach(cell, ((CatalogTable *) lfirst(table))->parents)
		{
			CatalogTable *found = catalog_table(routing->catalog, lfirst_oid(cell));
			Kin *child;
			Kin *parent;

			if (found == NULL)
				continue;
			child = enter_kin(routing, ((CatalogTable *) lfirst(table))->name);
			parent = enter_kin(routing, found->name);
			child->parents = lappend(child->parents, parent->name);
			parent->children = lappend(parent->children, child->name);
		}
	if (!routing->was_restored)
		add_strays(routing);
	index_definitions(routing);
}

static List *
walk_kin(const Routing *routing, const char *table, bool up)
{
	List *names = list_make1(pstrdup(table));

	for (int i = 0; i < list_length(names); i++)
	{
		Kin *kin = hash_search(routing->kin, list_nth(names, i), HASH_FIND, NULL);
		ListCell *cell;

		/* Two tables that have swapped names are each other's parent. */
		foreach(cell, kin == NULL ? NIL : (up ? kin->parents : kin->children))
			if (!up || !list_has_text(names, lfirst(cell)))
				names = lappend(names, lfirst(cell));
	}
	return names;
}

/* A table's name and those of its ancestors, nearest first. */
List *
routing_table_and_ancestors(const Routing *routing, const char *table)
{
	return walk_kin(routing, table, true);
}

/* A table's name and those of its descendants. */
List *
routing_tree(const Routing *routing, const char *table)
{
	return walk_kin(routing, table, false);
}

/* The names of the tables that keep a table's routers, though they have left its tree. */
List *
routing_strays(const Routing *routing, const char *table)
{
	Kin *kin = hash_search(routing->kin, table, HASH_FIND, NULL);

	return kin != NULL ? kin->strays : NIL;
}

/* The routes of some tables, or those whose input they are; each once, and in the routing's order. */
static List *
find_routes(const Routing *routing, List *tables, bool readers)
{
	List *positions = NIL;
	List *routes = NIL;
	ListCell *cell;

	foreach(cell, tables)
	{
		Kin *kin = hash_search(routing->kin, lfirst(cell), HASH_FIND, NULL);

		if (kin != NULL)
			positions = list_concat(positions, readers ? kin->readers : kin->routes);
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

/* The routes of some tables. */
List *
routing_routes(const Routing *routing, List *tables)
{
	return find_routes(routing, tables, false);
}

/* A route of one of the descendants of a route's input table; NULL if they have none. */
const Route *
routing_route_below(const Routing *routing, const Route *route)
{
	Kin *input = hash_search(routing->kin, route->input_table, HASH_FIND, NULL);
	List *below = input->routed_whole ? NIL : routing_routes(routing, list_delete_first(routing_tree(routing, input->name)));

	input->routed_whole = below == NIL;
	return below != NIL ? linitial(below) : NULL;
}

/* The routes that have one of some tables as their parent or lookup table. */
List *
routing_routes_with_input(const Routing *routing, List *tables)
{
	return find_routes(routing, tables, true);
}

/* A table's own mappings, one for each group. */
List *
routing_mappings(const Routing *routing, const char *table)
{
	Kin *kin = hash_search(routing->kin, table, HASH_FIND, NULL);

	return kin != NULL ? kin->mappings : NIL;
}
