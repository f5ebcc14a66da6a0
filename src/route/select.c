/*-------------------------------------------------------------------------
 * select.c
 *	  Write the query that gives a node's rows of a table, with their masks.
 *
 * Jobs read a routed table through this query, and tandem.explain_route() shows it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "base/call.h"
#include "base/text.h"
#include "route/routing.h"

PG_FUNCTION_INFO_V1(tandem_explain_route);

/* Return the TableColumn of each column that is sent, masked or not, in the table's order. */
List *
routing_sent_columns(const TableRouting *routing, const TableInfo *table)
{
	List *columns = NIL;

	for (int i = 0; i < table->ncolumns; i++)
		if (mapping_sends_column(routing->mapping, table->columns[i].name))
			columns = lappend(columns, &table->columns[i]);
	return columns;
}

/* Return the names of the key's columns: those that the mapping names, or else the table's. */
List *
routing_key_columns(const TableRouting *routing, const TableInfo *table)
{
	if (routing->mapping != NULL && routing->mapping->key_columns != NIL)
		return routing->mapping->key_columns;
	return table_key_names(table);
}

/*
 * Return a select list of some TableColumns of the row "r", with each masked column replaced by its
 * mask.  "for_user" is as for select_sql().
 */
static char *
select_list(const TableRouting *routing, List *columns, bool for_user)
{
	List *values = NIL;
	ListCell *cell;

	foreach(cell, columns)
	{
		TableColumn *column = lfirst(cell);
		const Mask *mask = mapping_find_mask(routing->mapping, column->name);

		if (mask == NULL)
			values = lappend(values, psprintf("r.%s", column->sql));
		else
			values = lappend(values, psprintf("%s AS %s", for_user ? mask->sql : mask->source_sql,
											  column->sql));
	}
	return join_text(values, ", ");
}

/* Return such a select list, for a query that one of our own sessions runs. */
char *
routing_select_list(const TableRouting *routing, List *columns)
{
	return select_list(routing, columns, false);
}

/*
 * Return the query for the rows and columns that the node gets of a table, which gives no rows if
 * the table is withheld.
 *
 * Our own sessions need the system columns, and must switch to the source's settings for the user's
 * SQL.  A query "for_user" has neither, since the user's session has those settings already.
 */
static char *
select_sql(const TableRouting *routing, const TableInfo *table, bool for_user)
{
	List *columns = routing_sent_columns(routing, table);
	const char *condition = routing->source_condition;
	char *values = select_list(routing, columns, for_user);

	if (for_user && routing->withheld_reason == NULL)
		condition = routing->condition;
	if (!for_user)
		values = psprintf("r.tableoid, r.ctid, r.xmin%s%s", columns != NIL ? ", " : "", values);
	if (condition == NULL)
		return psprintf("SELECT %s FROM %s r", values, table->only);
	return psprintf("SELECT %s FROM %s r WHERE %s", values, table->only, condition);
}

/* Return that query, for one of our own sessions. */
char *
routing_select_sql(const TableRouting *routing, const TableInfo *table)
{
	return select_sql(routing, table, false);
}

/*
 * tandem.explain_route(table_name, target, source)
 *
 * Return the query for a node's rows of a table, and warn of what is withheld from it.
 */
Datum
tandem_explain_route(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 0, "table_name");
	NodeInfo *target = node_lookup(arg_text(fcinfo, 1, "target"));
	Remote *source = remote_connect(node_lookup(arg_text(fcinfo, 2, "source")));
	TableInfo *table = table_find(source, name);
	Routing *routing = routing_load(source, target);
	TableRouting whole = {0};
	TableRouting *routed;

	remote_close(source);
	withheld_warn(routing, withheld_list(routing, list_make1(table->name)));
	routed = routing != NULL ? routing_for_table(routing, table->name) : &whole;
	PG_RETURN_TEXT_P(cstring_to_text(select_sql(routed, table, true)));
}
