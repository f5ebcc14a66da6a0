/*-------------------------------------------------------------------------
 * router_commands.c
 *	  The SQL functions that make and drop routers, one for each RouterKind.
 *
 * Each tandem_route_by_*() goes through the same steps: begin_draft() finds the tables,
 * note_argument() keeps the arguments for the view tandem.routers, a route is added for each table,
 * and save_draft() stores it all.  The source checks every condition as the router is made. route.h
 * has the steps for adding a kind.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "base/call.h"
#include "base/text.h"
#include "node/pattern.h"
#include "route/expression.h"
#include "route/placeholders.h"
#include "route/route_catalog.h"

PG_FUNCTION_INFO_V1(tandem_route_by_column);
PG_FUNCTION_INFO_V1(tandem_route_by_filter);
PG_FUNCTION_INFO_V1(tandem_route_by_lookup);
PG_FUNCTION_INFO_V1(tandem_route_by_parent);
PG_FUNCTION_INFO_V1(tandem_route_by_query);
PG_FUNCTION_INFO_V1(tandem_route_by_function);
PG_FUNCTION_INFO_V1(tandem_drop_router);

/* A router that is being made. */
typedef struct RouterDraft
{
	RouterKind kind;
	Remote *source;
	char *node_group;
	List *tables;		   /* TableInfo of the topmost tables that its patterns select */
	List *arguments;	   /* names and values, alternating */
	List *routes;		   /* Route, one for each table */
	List *inputs;		   /* ExpressionInput, of all of its conditions */
	bool ignores_settings; /* do all of its conditions? */
} RouterDraft;

/*
 * Begin a router: connect to the source, and find the tables.  The SQL function's first two
 * arguments must be node_group and tables.  A table whose parent is selected too needs no route of
 * its own, and is left out.
 */
static RouterDraft *
begin_draft(FunctionCallInfo fcinfo, RouterKind kind, int source_argument)
{
	RouterDraft *draft = palloc0(sizeof(RouterDraft));
	List *patterns = arg_tables(fcinfo, 1);
	Selection *selection;
	PGresult *topmost;
	List *oids = NIL;

	draft->kind = kind;
	draft->ignores_settings = true;
	draft->node_group = arg_text(fcinfo, 0, "node_group");
	draft->source = group_connect_source(fcinfo, source_argument);
	selection = tables_select(draft->source, patterns, NIL);
	topmost = remote_query(draft->source,
						   "WITH chosen AS (SELECT unnest($1::oid[] || $2::oid[]) AS oid)"
						   " SELECT oid FROM chosen WHERE oid NOT IN"
						   " (SELECT inhrelid FROM pg_inherits WHERE inhparent IN (TABLE chosen))",
						   2, tables_oid_array(selection->tables),
						   array_of_oids(selection->parents));
	for (int row = 0; row < PQntuples(topmost); row++)
		oids = lappend_oid(oids, remote_int(topmost, row, 0));
	draft->tables = tables_describe(draft->source, oids);
	return draft;
}

/*
 * Keep an argument for the router's "definition" column, unless it is NULL.  That is mainly for
 * display, but "matches", "all_value" and "lookup_node" are read back into each Route.
 */
static void
note_argument(RouterDraft *draft, const char *name, char *value)
{
	if (value != NULL)
		draft->arguments = lappend(lappend(draft->arguments, pstrdup(name)), value);
}

/* Add a route for a table that has no condition yet, and return it. */
static Route *
add_route(RouterDraft *draft, const TableInfo *table)
{
	Route *route = palloc0(sizeof(Route));

	route->kind = draft->kind;
	route->table_name = table->name;
	draft->routes = lappend(draft->routes, route);
	return route;
}

/*
 * Have the source check a condition, add a route with it for a table, and return the route.  The
 * last four arguments are those of expression_check().
 */
static Route *
add_checked_route(RouterDraft *draft, const TableInfo *table, const char *what,
				  const char *before, const char *text, const char *after)
{
	Expression *expression = expression_check(draft->source, table, what, before, text, after);
	Route *route = add_route(draft, table);

	route->condition = expression->sql;
	route->reads = expression->reads;
	route->row_only = expression->row_only;
	draft->ignores_settings &= expression->ignores_settings;
	draft->inputs = expression_add_inputs(draft->inputs, expression);
	return route;
}

/* Store a router and its routes, close its connection, and return its id. */
static int64
save_draft(const RouterDraft *draft)
{
	Routing *routing = group_begin_change(draft->source, draft->node_group);
	int64 router_id = router_catalog_insert(draft->source->node->name, draft->node_group,
											draft->kind, draft->arguments);
	ListCell *cell;

	foreach(cell, draft->routes)
		router_catalog_insert_route(router_id, lfirst(cell), draft->ignores_settings);
	group_record_inputs(routing, router_id, draft->inputs);
	routing = group_reload(routing);

	/* This raises an error if parents now form a cycle, or one is routed only in part. */
	foreach(cell, routing->routes)
		(void) routing_for_table(routing, ((Route *) lfirst(cell))->table_name);

	group_end_change(routing);
	routing_record_covered_tables(draft->source);
	remote_close(draft->source);
	return router_id;
}

/*
 * Return the condition that the text of the expression "value" equals a property of the node, or
 * equals "all_value" if that is not NULL.
 *
 * A stream may compare the texts itself, and must get the same answer as the source.  So the
 * operator and the collation are pinned, whatever the source's search path has.
 */
static char *
names_node_sql(const char *value, const char *property, const char *all_value)
{
	char *wanted = psprintf("pg_catalog." PLACEHOLDER("%s"), property);

	if (all_value != NULL)
		wanted = psprintf("ANY (ARRAY[%s, %s])", wanted, sql_literal(all_value));
	return psprintf("%s::pg_catalog.text COLLATE pg_catalog.\"C\" OPERATOR(pg_catalog.=) %s",
					value, wanted);
}

/* Return whether a column's cast to text gives the same text that a stream's changes carry. */
static bool
has_plain_text(const TableColumn *column)
{
	Oid type = column->base_type;

	return type == INT2OID || type == INT4OID || type == INT8OID || type == TEXTOID ||
		   type == VARCHAROID || type == UUIDOID ||
		   (column->binary != NULL && strcmp(column->binary, "enum") == 0);
}

/*
 * tandem.route_by_column(node_group, tables, column_name, matches, all_value, source)
 *
 * A row goes to the node whose property "matches" equals the text of the column.
 */
Datum
tandem_route_by_column(PG_FUNCTION_ARGS)
{
	char *matches = pstrdup(placeholder_names[arg_word(fcinfo, 3, "matches", placeholder_names)]);
	char *name = arg_text(fcinfo, 2, "column_name");
	RouterDraft *draft = begin_draft(fcinfo, ROUTER_COLUMN, 5);
	char *all_value = arg_text_or_null(fcinfo, 4);
	ListCell *cell;

	note_argument(draft, "all_value", all_value);
	note_argument(draft, "column_name", name);
	note_argument(draft, "matches", matches);
	foreach(cell, draft->tables)
	{
		const TableInfo *table = lfirst(cell);
		const TableColumn *column = source_column_or_error(table, name);
		char *condition = names_node_sql(psprintf("r.%s", column->sql), matches, all_value);
		Route *route = add_checked_route(draft, table, "column", condition, "", "");

		if (has_plain_text(column))
			route->plain_column = name;
	}
	PG_RETURN_INT64(save_draft(draft));
}

/*
 * tandem.route_by_filter(node_group, tables, condition, source)
 *
 * A row goes to every node for which the condition is true.
 */
Datum
tandem_route_by_filter(PG_FUNCTION_ARGS)
{
	char *condition = arg_text(fcinfo, 2, "condition");
	RouterDraft *draft = begin_draft(fcinfo, ROUTER_FILTER, 3);
	ListCell *cell;

	note_argument(draft, "condition", condition);
	foreach(cell, draft->tables)
		(void) add_checked_route(draft, lfirst(cell), "condition", "(", condition, ") IS TRUE");
	PG_RETURN_INT64(save_draft(draft));
}

/*
 * tandem.route_by_lookup(node_group, tables, column_name, lookup_table, lookup_key, lookup_node,
 *                        all_value, source)
 *
 * A row goes to the nodes that are named by the lookup rows whose key equals its column.
 */
Datum
tandem_route_by_lookup(PG_FUNCTION_ARGS)
{
	RouterDraft *draft = begin_draft(fcinfo, ROUTER_LOOKUP, 7);
	char *name = arg_text(fcinfo, 2, "column_name");
	TableInfo *lookup = table_find(draft->source, arg_text(fcinfo, 3, "lookup_table"));
	char *key_name = arg_text(fcinfo, 4, "lookup_key");
	const TableColumn *key = source_column_or_error(lookup, key_name);
	char *node_name = arg_text(fcinfo, 5, "lookup_node");
	const TableColumn *node = source_column_or_error(lookup, node_name);
	char *all_value = arg_text_or_null(fcinfo, 6);
	char *names_node = names_node_sql(psprintf("l.%s", node->sql), "external_id", all_value);
	ListCell *cell;

	note_argument(draft, "column_name", name);
	note_argument(draft, "lookup_key", key_name);
	note_argument(draft, "lookup_node", node_name);
	note_argument(draft, "all_value", all_value);
	note_argument(draft, "lookup_table", lookup->name);
	foreach(cell, draft->tables)
	{
		const TableInfo *table = lfirst(cell);
		const TableColumn *column = source_column_or_error(table, name);
		char *equals = route_equality_operator(draft->source, key, column);
		char *condition = psprintf("EXISTS (SELECT FROM %s l WHERE l.%s %s r.%s AND %s)",
								   lookup->sql, key->sql, equals, column->sql, names_node);
		Route *route = add_checked_route(draft, table, "lookup", condition, "", "");

		/* With these, a stream can find the rows that a change to a lookup row moves. */
		route->input_table = lookup->name;
		route->own_columns = list_make1(name);
		route->input_columns = list_make1(key->name);
		route->operators = list_make1(equals);
	}
	PG_RETURN_INT64(save_draft(draft));
}

/*
 * tandem.route_by_parent(node_group, tables, parent, columns, source)
 *
 * A row goes wherever its parent row goes.  Only the join is stored, so the router follows any
 * later change to the parent's routers.
 */
Datum
tandem_route_by_parent(PG_FUNCTION_ARGS)
{
	List *columns = arg_text_list(fcinfo, 3, "columns");
	RouterDraft *draft = begin_draft(fcinfo, ROUTER_PARENT, 4);
	TableInfo *parent = table_find(draft->source, arg_text(fcinfo, 2, "parent"));
	ListCell *cell;

	note_argument(draft, "parent", parent->name);
	note_argument(draft, "columns", columns != NIL ? array_of_texts(columns) : NULL);
	foreach(cell, draft->tables)
	{
		const TableInfo *table = lfirst(cell);
		Route *route = add_route(draft, table);

		route_link_to_parent(draft->source, route, table, parent, columns);
		(void) expression_check(draft->source, table, "reference to the parent",
								route_link_sql(route, "true"), "", "");
	}
	PG_RETURN_INT64(save_draft(draft));
}

/*
 * tandem.route_by_query(node_group, tables, query, reload, source)
 *
 * A row goes to the nodes whose external ids the query returns.  A stream reads such a router's
 * rows again in any case, so "reload" only documents what the user relies on.
 */
Datum
tandem_route_by_query(PG_FUNCTION_ARGS)
{
	char *query = arg_text(fcinfo, 2, "query");
	bool reload = arg_bool(fcinfo, 3, "reload");
	RouterDraft *draft = begin_draft(fcinfo, ROUTER_QUERY, 4);
	const char *before = "EXISTS (SELECT FROM (";
	const char *after = psprintf(") pg_tandem_ids(id) WHERE %s)",
								 names_node_sql("pg_tandem_ids.id", "external_id", NULL));
	ListCell *cell;

	note_argument(draft, "query", query);
	note_argument(draft, "reload", bool_text(reload));
	foreach(cell, draft->tables)
		(void) add_checked_route(draft, lfirst(cell), "query", before, query, after);
	PG_RETURN_INT64(save_draft(draft));
}

/*
 * tandem.route_by_function(node_group, tables, function_name, source)
 *
 * A row goes to the nodes whose external ids are in the array that the function returns for it.
 */
Datum
tandem_route_by_function(PG_FUNCTION_ARGS)
{
	char *given_name = arg_text(fcinfo, 2, "function_name");
	Pattern *name = pattern_parse(given_name, false);
	char *function = name->qualified ? sql_qualified_name(name->schema.literal, name->name.literal)
									 : sql_name(name->name.literal);
	RouterDraft *draft = begin_draft(fcinfo, ROUTER_FUNCTION, 3);
	const char *before = "(pg_catalog." PLACEHOLDER("external_id") " OPERATOR(pg_catalog.=) ANY (";
	const char *call = psprintf("%s(r.*)", function);
	ListCell *cell;

	note_argument(draft, "function_name", given_name);
	foreach(cell, draft->tables)
		(void) add_checked_route(draft, lfirst(cell), "function", before, call, ")) IS TRUE");
	PG_RETURN_INT64(save_draft(draft));
}

/*
 * tandem.drop_router(router_id)
 *
 * Remove a router of the current role.  The source need not be reachable.  A table that loses its
 * last router is withheld.
 */
Datum
tandem_drop_router(PG_FUNCTION_ARGS)
{
	int64 router_id;
	char *source;

	arg_require(fcinfo, 0, "router_id");
	router_id = PG_GETARG_INT64(0);
	source = router_catalog_source(router_id);
	if (source == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("router %s does not exist", int_text(router_id)),
				 errhint("The view tandem.routers lists the routers.")));
	groups_prepare_removal(source);
	router_catalog_delete(router_id);
	covered_catalog_delete_undefined();
	PG_RETURN_VOID();
}
