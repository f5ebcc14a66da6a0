/*-------------------------------------------------------------------------
 * change_schema.c
 *	  Make sure that the columns of a change are those that the routing takes them for.
 *
 * A routing was checked against the source's schema as it was when the destination's session began.
 * A change has the names that its table's columns had when it was made, and no attnums.  So
 * whenever the source describes a table in the stream, which it does after any DDL, we check that
 * the schema is still the same, and that the change has its names where the schema has them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/text.h"
#include "route/change_router.h"

/*
 * Return the OIDs of the tables whose columns decide what a query for a table's rows gives: the
 * table, its ancestors, and every input table of the routing.
 */
List *
change_schema_relevant_tables(const ChangeRouter *router, Oid table)
{
	const Routing *routing = router->routing;
	const SourceTable *known = source_table_by_oid(routing->schema, table);
	List *oids = list_append_unique_oid(list_copy(routing->input_oids), table);
	ListCell *cell;

	if (known == NULL)
		return oids;
	foreach(cell, source_table_ancestry(routing->schema, known))
		oids = list_append_unique_oid(oids, ((SourceTable *) lfirst(cell))->oid);
	return oids;
}

/*
 * Ask the source whether the routing's schema still holds for a table that has changes.  If it does
 * not, restart the session, which does not return.
 */
void
change_schema_recheck(ChangeRouter *router, const ChangeTable *source)
{
	MemoryContext scratch = AllocSetContextCreate(router->context, "pg_tandem recheck",
												  ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	List *oids = change_schema_relevant_tables(router, source->oid);

	/* The DDL may be in the very transaction that has the change. */
	change_source_wait_visible(router, list_make1_oid(source->described_in));
	if (!source_schema_is_unchanged(
			router->routing->schema, oids,
			remote_exec(change_source_connection(router), source_schema_recheck_sql(oids))))
		router->callbacks.restart_session(router->callbacks.arg);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/* Return whether a description of a table has the name and columns that the routing knows. */
bool
change_schema_matches(const ChangeRouter *router, const TableInfo *table)
{
	const SourceTable *known = source_table_by_oid(router->routing->schema, table->oid);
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
	List *names = list_copy(table->current->routing->reads);
	ListCell *cell;

	foreach(cell, table->dependencies)
	{
		const Route *route = linitial(((Dependency *) lfirst(cell))->chain);

		names = list_concat(names, route->input_columns);
	}
	return names;
}

/*
 * Return whether a name in this version of a table may have meant another column than it does now.
 *
 * It cannot have if the version has the table's first columns, in order, since columns are only
 * ever added at the end.  Where any values are hidden, that must hold for all of its columns.
 * Otherwise it need only hold up to the last one that routing reads, unless one before that has
 * been dropped. bindings_count_shifts() covers the case that this cannot see.
 */
bool
change_schema_is_ambiguous(const ChangeRouter *router, const RoutedTable *table)
{
	const ChangeTable *source = table->source;
	const TableInfo *info = table->current->info;
	const SourceTable *known = source_table_by_oid(router->routing->schema, info->oid);
	const Mapping *mapping = table->current->routing->mapping;
	bool hides = router->routing->group.guards_columns ||
				 (mapping != NULL && mapping->limits_columns);
	int checked = hides ? source->ncolumns : 0;
	int next = 0;
	List *leading;
	ListCell *cell;

	/* Work out how many of the version's columns must be checked. */
	foreach(cell, routing_columns(table))
		checked = Max(checked, change_column_position(source, lfirst(cell)) + 1);
	leading = list_truncate(list_copy(known->columns), checked + list_length(known->generated));
	if (checked > 0 && list_member_ptr(leading, NULL))
		checked = source->ncolumns;
	for (int i = 0; i < checked; i++, next++)
	{
		/* Whether generated columns are published depends on the server's version. */
		while (next < info->ncolumns && info->columns[next].generated &&
			   strcmp(info->columns[next].name, source->columns[i]) != 0)
			next++;
		if (next == info->ncolumns || strcmp(info->columns[next].name, source->columns[i]) != 0)
			return true;
	}
	return false;
}
