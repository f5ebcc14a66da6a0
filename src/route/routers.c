/*-------------------------------------------------------------------------
 * routers.c
 *	  Make and drop routers.  Each is checked against its source as it is made.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "base/call.h"
#include "base/published_catalog.h"
#include "base/catalog.h"
#include "base/text.h"
#include "node/pattern.h"
#include "route/withheld.h"

PG_FUNCTION_INFO_V1(tandem_route_by_column);
PG_FUNCTION_INFO_V1(tandem_route_by_filter);
PG_FUNCTION_INFO_V1(tandem_route_by_lookup);
PG_FUNCTION_INFO_V1(tandem_route_by_parent);
PG_FUNCTION_INFO_V1(tandem_route_by_query);
PG_FUNCTION_INFO_V1(tandem_route_by_function);
PG_FUNCTION_INFO_V1(tandem_drop_router);

/* A router in the making. */
typedef struct Draft
{
	Remote *source;
	char *node_group;
	List *tables;	  /* the topmost that its patterns select */
	List *definition; /* names and values */
	List *routes;
	List *inputs; /* ExpressionInput */
	bool ignores_settings;
} Draft;

/* The connection lasts as long as the call's memory. */
Remote *
route_connect(FunctionCallInfo fcinfo, int source_argument)
{
	if (*arg_text(fcinfo, 0, "node_group") == '\0' || strcmp(arg_text(fcinfo, 0, "node_group"), EVERYTHING_GROUP) == 0)
		ereport(ERROR,
				(errcode(ERRCODE_RESERVED_NAME),
				 errmsg("node group \"%s\" cannot have routers or mappings", arg_text(fcinfo, 0, "node_group")),
				 errhint("Choose another name. The nodes of group \"%s\" get all rows.", EVERYTHING_GROUP)));
	catalog_refuse_published();
	return remote_connect(node_lookup(arg_text(fcinfo, source_argument, "source")));
}

const TableColumn *
route_column(const TableInfo *table, const char *name)
{
	const TableColumn *column = table_column(table, name);

	if (column == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_COLUMN),
				 errmsg("column \"%s\" of table %s does not exist", name, table->name),
				 errhint("Write the name as it is stored, without SQL quoting.")));
	return column;
}

static Draft *
begin_draft(FunctionCallInfo fcinfo, int source_argument)
{
	Draft *draft = palloc0(sizeof(Draft));
	List *patterns = arg_tables(fcinfo, 1);
	Selection *selection;
	PGresult *topmost;
	List *oids = NIL;

	draft->ignores_settings = true;
	draft->node_group = arg_text(fcinfo, 0, "node_group");
	draft->source = route_connect(fcinfo, source_argument);
	selection = tables_select(draft->source, patterns, NIL);
	topmost = remote_query(draft->source,
						   "WITH chosen AS (SELECT unnest($1::oid[] || $2::oid[]) AS oid)"
						   " SELECT oid FROM chosen WHERE oid NOT IN (SELECT inhrelid FROM pg_inherits WHERE inhparent IN (TABLE chosen))",
						   2, tables_oid_array(selection->tables), array_of_oids(selection->parents));
	for (int row = 0; row < PQntuples(topmost); row++)
		oids = lappend_oid(oids, remote_int(topmost, row, 0));
	draft->tables = tables_describe(draft->source, oids);
	return draft;
}

/* Note an argument for the view, and return it. */
static char *
define(Draft *draft, const char *name, char *value)
{
	if (value != NULL)
		draft->definition = lappend(lappend(draft->definition, pstrdup(name)), value);
	return value;
}

static Route *
add_route(Draft *draft, const TableInfo *table, const Expression *expression)
{
	Route *route = palloc0(sizeof(Route));

	route->table_name = table->name;
	if (expression != NULL)
	{
		route->condition = expression->sql;
		route->reads = expression->reads;
		route->row_only = expression->row_only;
		draft->ignores_settings &= expression->ignores_settings;
		draft->inputs = expression_add_inputs(draft->inputs, expression);
	}
	draft->routes = lappend(draft->routes, route);
	return route;
}

static Datum
save_draft(const Draft *draft, const char *kind)
{
	Routing *routing = group_begin_change(draft->source, draft->node_group);
	char *id = catalog_query("INSERT INTO tandem.router (owner, source, node_group, kind, definition)"
							 " VALUES ($1::oid, $2, $3, $4, jsonb_object($5::text[])) RETURNING router_id",
							 5, catalog_owner(), draft->source->node->name, draft->node_group, kind, array_of_texts(draft->definition))
				   ->values[0][0];
	ListCell *cell;

	foreach(cell, draft->routes)
	{
		Route *route = lfirst(cell);

		(void) catalog_query("INSERT INTO tandem.router_table VALUES ($1::bigint, $2, $3,"
							 " $4::text[], $5::bool, $6, $7, $8::text[], $9::text[], $10::bool,"
							 " $11::text[], $12::bool)",
							 12, id, route->table_name, route->condition, array_of_texts(route->reads),
							 bool_text(route->row_only),
							 route->plain_column, route->input_table, array_of_texts(route->own_columns), array_of_texts(route->input_columns),
							 bool_text(route->enforced), array_of_texts(route->operators),
							 bool_text(draft->ignores_settings));
	}

	group_note_inputs(routing, text_to_int(id), draft->inputs);
	routing = group_reread(routing);

	/* This refuses parents that go round in a circle, or that are routed only in part. */
	foreach(cell, routing->routes)
		(void) routing_for_table(routing, ((Route *) lfirst(cell))->table_name);
	group_end_change(routing);
	routing_record_covered_tables(draft->source);
	remote_close(draft->source);
	return Int64GetDatum(text_to_int(id));
}

/* That a value's text is a property of the node, or the value that stands for all. */
static char *
names_node(const char *value, const char *property, const char *all_value)
{
	char *id = psprintf("pg_catalog." PLACEHOLDER("%s"), property);

	/* A stream compares the texts itself, so no operator on the source's search path may get a say. */
	return psprintf("%s::pg_catalog.text COLLATE pg_catalog.\"C\" OPERATOR(pg_catalog.=) %s", value,
					all_value != NULL ? psprintf("ANY (ARRAY[%s, %s])", id, sql_literal(all_value)) : id);
}

Datum
tandem_route_by_column(PG_FUNCTION_ARGS)
{
	static const char *const properties[] = {"external_id", "name", "node_group", NULL};
	char *matches = pstrdup(properties[arg_word(fcinfo, 3, "matches", properties)]);
	char *name = arg_text(fcinfo, 2, "column_name");
	Draft *draft = begin_draft(fcinfo, 5);
	char *all_value = define(draft, "all_value", arg_text_or_null(fcinfo, 4));
	ListCell *cell;

	(void) define(draft, "column_name", name);
	(void) define(draft, "matches", matches);
	foreach(cell, draft->tables)
	{
		const TableColumn *column = route_column(lfirst(cell), name);
		Oid type = column->base_type;
		Route *route = add_route(draft, lfirst(cell),
								 expression_check(draft->source, lfirst(cell), "column", names_node(psprintf("r.%s", column->sql), matches, all_value), "", ""));

		/* For these, the cast to text gives what the stream carries. */
		if (type == INT2OID || type == INT4OID || type == INT8OID || type == TEXTOID || type == VARCHAROID || type == UUIDOID ||
			(column->binary != NULL && strcmp(column->binary, "enum") == 0))
			route->plain_column = name;
	}
	return save_draft(draft, "column");
}

Datum
tandem_route_by_filter(PG_FUNCTION_ARGS)
{
	char *condition = arg_text(fcinfo, 2, "condition");
	Draft *draft = begin_draft(fcinfo, 3);
	ListCell *cell;

	(void) define(draft, "condition", condition);
	foreach(cell, draft->tables)
		(void) add_route(draft, lfirst(cell), expression_check(draft->source, lfirst(cell), "condition", "(", condition, ") IS TRUE"));
	return save_draft(draft, "filter");
}

Datum
tandem_route_by_lookup(PG_FUNCTION_ARGS)
{
	Draft *draft = begin_draft(fcinfo, 7);
	char *name = define(draft, "column_name", arg_text(fcinfo, 2, "column_name"));
	TableInfo *lookup = table_find(draft->source, arg_text(fcinfo, 3, "lookup_table"));
	const TableColumn *key = route_column(lookup, define(draft, "lookup_key", arg_text(fcinfo, 4, "lookup_key")));
	const TableColumn *node = route_column(lookup, define(draft, "lookup_node", arg_text(fcinfo, 5, "lookup_node")));
	char *all_value = define(draft, "all_value", arg_text_or_null(fcinfo, 6));
	ListCell *cell;

	(void) define(draft, "lookup_table", lookup->name);
	foreach(cell, draft->tables)
	{
		const TableColumn *column = route_column(lfirst(cell), name);
		char *equals = equality_operator(draft->source, key, column);
		char *condition = psprintf("EXISTS (SELECT FROM %s l WHERE l.%s %s r.%s AND %s)", lookup->sql, key->sql, equals,
								   column->sql, names_node(psprintf("l.%s", node->sql), "external_id", all_value));
		Route *route = add_route(draft, lfirst(cell), expression_check(draft->source, lfirst(cell), "lookup", condition, "", ""));

		route->input_table = lookup->name;
		route->own_columns = list_make1(name);
		route->input_columns = list_make1(key->name);
		route->operators = list_make1(equals);
	}
	return save_draft(draft, "lookup");
}

Datum
tandem_route_by_parent(PG_FUNCTION_ARGS)
{
	List *columns = arg_text_list(fcinfo, 3, "columns");
	Draft *draft = begin_draft(fcinfo, 4);
	TableInfo *parent = table_find(draft->source, arg_text(fcinfo, 2, "parent"));
	ListCell *cell;

	(void) define(draft, "parent", parent->name);
	(void) define(draft, "columns", columns != NIL ? array_of_texts(columns) : NULL);
	foreach(cell, draft->tables)
	{
		Route *route = add_route(draft, lfirst(cell), NULL);

		route_link_to_parent(draft->source, route, lfirst(cell), parent, columns);
		(void) expression_check(draft->source, lfirst(cell), "reference to the parent", route_link(route, "true"), "", "");
	}
	return save_draft(draft, "parent");
}

/* A stream reads the rows of such a router afresh in any case, so "reload" only says what the user relies on. */
Datum
tandem_route_by_query(PG_FUNCTION_ARGS)
{
	char *query = arg_text(fcinfo, 2, "query");
	bool reload = arg_bool(fcinfo, 3, "reload");
	Draft *draft = begin_draft(fcinfo, 4);
	char *after = psprintf(") pg_tandem_ids(id) WHERE %s)", names_node("pg_tandem_ids.id", "external_id", NULL));
	ListCell *cell;

	(void) define(draft, "query", query);
	(void) define(draft, "reload", bool_text(reload));
	foreach(cell, draft->tables)
		(void) add_route(draft, lfirst(cell), expression_check(draft->source, lfirst(cell), "query", "EXISTS (SELECT FROM (", query, after));
	return save_draft(draft, "query");
}

Datum
tandem_route_by_function(PG_FUNCTION_ARGS)
{
	Pattern *name = pattern_parse(arg_text(fcinfo, 2, "function_name"), false);
	char *function = name->qualified ? sql_qualified_name(name->schema.literal, name->name.literal) : sql_name(name->name.literal);
	Draft *draft = begin_draft(fcinfo, 3);
	ListCell *cell;

	(void) define(draft, "function_name", arg_text(fcinfo, 2, "function_name"));
	foreach(cell, draft->tables)
		(void) add_route(draft, lfirst(cell),
						 expression_check(draft->source, lfirst(cell), "function", "(pg_catalog." PLACEHOLDER("external_id") " OPERATOR(pg_catalog.=) ANY (",
										  psprintf("%s(r.*)", function), ")) IS TRUE"));
	return save_draft(draft, "function");
}

Datum
tandem_drop_router(PG_FUNCTION_ARGS)
{
	CatalogResult *found;
	char *id;

	arg_require(fcinfo, 0, "router_id");
	id = int_text(PG_GETARG_INT64(0));
	found = catalog_query("SELECT source FROM tandem.router WHERE router_id = $1::bigint AND owner"
						  " = $2::oid",
						  2, id, catalog_owner());
	if (found->count == 0)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("router %s does not exist", id),
				 errhint("The view tandem.routers lists the routers.")));
	groups_keep_definitions(found->values[0][0]);
	(void) catalog_query("DELETE FROM tandem.router WHERE router_id = $1::bigint", 1, id);
	routing_drop_relations();
	PG_RETURN_VOID();
}
