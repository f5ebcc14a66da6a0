/*-------------------------------------------------------------------------
 * shapes.c
 *	  Make sure that the columns of a change are those that a routing takes them for.
 *
 * A routing is judged by the catalog as it was when the destination's session began.  A
 * change has the names that its table's columns had when it was made, and no attnums.  So
 * whenever the source describes a table, which it does after any DDL, we check that the
 * catalog is still the same, and that the names stand where the catalog has them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/text.h"
#include "route/router.h"

/* Return the OIDs of the tables whose definitions decide what a query for a table's rows gives. */
List *
shapes_to_check(const ChangeRouter *router, Oid table)
{
	const Routing *routing = router->routing;
	const CatalogTable *known = catalog_table(routing->catalog, table);
	List *oids = list_append_unique_oid(list_copy(routing->input_oids), table);
	ListCell *cell;

	foreach(cell, known != NULL ? catalog_ancestry(routing->catalog, known) : NIL)
		oids = list_append_unique_oid(oids, ((CatalogTable *) lfirst(cell))->oid);
	return oids;
}

/* Have the session start over unless the catalog still holds for a table that has changes. */
void
shapes_check(ChangeRouter *router, const ChangeTable *source)
{
	MemoryContext scratch = AllocSetContextCreate(router->context, "pg_tandem shapes",
												  ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	List *oids = shapes_to_check(router, source->oid);

	/* The DDL may be in the very transaction that has the change. */
	router_await_visibility(router, list_make1_oid(source->described_in));
	if (!catalog_still_holds(router->routing->catalog, oids,
							 remote_exec(router_source(router), catalog_recheck_sql(oids))))
		router->calls.start_over(router->calls.arg);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/* Does a description of a table have the name and the columns that the routing's catalog has? */
bool
shape_is_current(const ChangeRouter *router, const TableInfo *table)
{
	const CatalogTable *known = catalog_table(router->routing->catalog, table->oid);
	List *names = NIL;
	ListCell *cell;

	if (known == NULL || strcmp(known->name, table->name) != 0)
		return false;
	foreach(cell, known->columns)
		if (lfirst(cell) != NULL)
			names = lappend(names, lfirst(cell));
	return text_lists_equal(names, column_names(table_all_columns(table)));
}

/* Return the names of the columns by which a table's changes are routed, or move other rows. */
static List *
routing_columns(const RoutedTable *table)
{
	List *names = list_copy(table->present->routing->reads);
	ListCell *cell;

	foreach(cell, table->dependences)
	{
		const Route *route = linitial(((Dependence *) lfirst(cell))->chain);

		names = list_concat(names, route->input_columns);
	}
	return names;
}

/*
 * Might a name in these changes have meant another column than it does now?  Not if they have the
 * table's first columns, in order: columns are only ever added at the end.  Where values are
 * hidden that must hold for all of them.  Otherwise it need only hold as far as the last one that
 * routing reads, unless one before that was dropped.  See also bindings_count_shifts().
 */
bool
shape_is_ambiguous(const ChangeRouter *router, const RoutedTable *table)
{
	const ChangeTable *source = table->source;
	const TableInfo *info = table->present->info;
	const CatalogTable *known = catalog_table(router->routing->catalog, info->oid);
	const Mapping *mapping = table->present->routing->mapping;
	bool hides = router->routing->guards_columns || (mapping != NULL && mapping->limits_columns);
	int checked = hides ? source->ncolumns : 0;
	int next = 0;
	List *leading;
	ListCell *cell;

	foreach(cell, routing_columns(table))
		checked = Max(checked, change_column_position(source, lfirst(cell)) + 1);
	leading = list_truncate(list_copy(known->columns), checked + list_length(known->generated));
	if (checked > 0 && list_member_ptr(leading, NULL))
		checked = source->ncolumns;
	for (int i = 0; i < checked; i++, next++)
	{
		/* Whether generated columns are published depends on the version. */
		while (next < info->ncolumns && info->columns[next].generated &&
			   strcmp(info->columns[next].name, source->columns[i]) != 0)
			next++;
		if (next == info->ncolumns || strcmp(info->columns[next].name, source->columns[i]) != 0)
			return true;
	}
	return false;
}
