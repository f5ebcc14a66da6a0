/*-------------------------------------------------------------------------
 * load.c
 *	  Load a node's routers and mappings from the store.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/store.h"
#include "base/text.h"
#include "route/route.h"

/* The node's property that a placeholder or "matches" names, by its first letters. */
static const char *
property(const NodeInfo *node, const char *name)
{
	if (strncmp(name, "external_id", strlen("external_id")) == 0)
		return node->external_id;
	return strncmp(name, "name", strlen("name")) == 0 ? node->name : node->node_group;
}

/* In one pass, so that the values stay data. */
static char *
fill_placeholders(const char *sql, const NodeInfo *node)
{
	StringInfoData filled;
	const char *start;
	const char *end;

	initStringInfo(&filled);
	for (; (start = strstr(sql, PLACEHOLDER_START)) != NULL && (end = strstr(start, PLACEHOLDER_END)) != NULL; sql = end + strlen(PLACEHOLDER_END))
	{
		appendBinaryStringInfo(&filled, sql, (int) (start - sql));
		appendStringInfo(&filled, "%s::text", sql_literal(property(node, start + strlen(PLACEHOLDER_START))));
	}
	appendStringInfoString(&filled, sql);
	return filled.data;
}

static void
load_routes(Routing *routing, const char *source, const char *group)
{
	StoreRows *rows = store_query("SELECT table_name, condition, reads, row_only, plain_column, input_table, own_columns, input_columns, enforced,"
								  "  definition ->> 'matches', definition ->> 'all_value', operators FROM tandem.router JOIN tandem.router_table USING (router_id)"
								  " WHERE owner = $1::oid AND source = $2 AND coalesce(node_group = $3, true) ORDER BY router_id",
								  3, store_owner(), source, group);

	for (int i = 0; i < rows->count; i++)
	{
		char **row = rows->values[i];
		Route *route = palloc(sizeof(Route));

		*route = (Route) {row[0], row[1], array_parse(row[2]), *row[3] == 't', row[4], NIL, row[5], array_parse(row[6]), array_parse(row[7]),
						  array_parse(row[11]), *row[8] == 't'};
		if (routing->node != NULL && route->condition != NULL)
			route->condition = fill_placeholders(route->condition, routing->node);
		if (routing->node != NULL && route->plain_column != NULL)
			route->plain_values = list_make1(pstrdup(property(routing->node, row[9])));
		if (route->plain_column != NULL && row[10] != NULL)
			route->plain_values = lappend(route->plain_values, row[10]);
		routing->routes = lappend(routing->routes, route);
	}
}

static void
load_mappings(Routing *routing, const char *source, const char *group)
{
	StoreRows *rows = store_query("SELECT table_name, target_schema, target_name, key_columns, sent_columns, mapping_id, key, value ->> 'sql',"
								  "  ARRAY(SELECT jsonb_array_elements_text(value -> 'reads'))"
								  " FROM tandem.mapping LEFT JOIN jsonb_each(masks) ON true"
								  " WHERE owner = $1::oid AND source = $2 AND coalesce(node_group = $3, true) ORDER BY mapping_id, key",
								  3, store_owner(), source, group);
	Mapping *mapping = NULL;

	for (int i = 0; i < rows->count; i++)
	{
		char **row = rows->values[i];
		Mask *mask = palloc(sizeof(Mask));

		if (mapping == NULL || strcmp(row[5], rows->values[i - 1][5]) != 0)
		{
			mapping = palloc(sizeof(Mapping));
			*mapping = (Mapping) {row[0], row[1], row[2], array_parse(row[3]), row[4] != NULL, array_parse(row[4]), NIL};
			routing->mappings = lappend(routing->mappings, mapping);
		}
		*mask = (Mask) {row[6], row[7], array_parse(row[8])};
		if (mask->column != NULL)
			mapping->masks = lappend(mapping->masks, mask);
	}
}

/* A table that was renamed would go out whole, with nothing masked. */
void
routing_require_tables(const Routing *routing, Remote *source)
{
	List *names = NIL;
	PGresult *gone;
	ListCell *cell;

	foreach(cell, routing->routes)
		names = lappend(names, ((Route *) lfirst(cell))->table_name);
	foreach(cell, routing->mappings)
		names = lappend(names, ((Mapping *) lfirst(cell))->table_name);
	gone = remote_query(source,
						"SELECT name FROM unnest($1::text[]) name, parse_ident(name) part WHERE NOT EXISTS (SELECT FROM pg_class"
						" JOIN pg_namespace n ON n.oid = relnamespace WHERE (nspname, relname) = (part[1], part[2])) LIMIT 1",
						1, array_text(names));
	if (PQntuples(gone) > 0)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE),
				 errmsg("table %s has a router or a mapping, but no longer exists on node \"%s\"", PQgetvalue(gone, 0, 0), source->node->name),
				 errhint("If it was renamed, make them for its new name. Then use tandem.drop_router() or tandem.unmap_table().")));
}

/* What routing_load() gives, without its checks. */
Routing *
routing_read(Remote *source, const NodeInfo *node)
{
	Routing *routing = palloc0(sizeof(Routing));
	StoreRows *kept;

	routing->node = node;
	if (node == NULL || node->node_group != NULL)
	{
		load_routes(routing, source->node->name, node != NULL ? node->node_group : NULL);
		load_mappings(routing, source->node->name, node != NULL ? node->node_group : NULL);
	}
	if (routing->routes == NIL && routing->mappings == NIL)
		return NULL;
	kept = store_query("SELECT array_agg(relid), array_agg(table_name) FROM tandem.routed_relation WHERE owner = $1::oid AND source = $2",
					   2, store_owner(), source->node->name);
	routing->kept_oids = kept->values[0][0];
	routing->kept_names = kept->values[0][1];
	routing_read_kin(routing, source);
	return routing;
}

bool
source_is_routed(const char *source)
{
	return store_query("SELECT FROM tandem.routing_version WHERE owner = $1::oid AND source = $2", 2, store_owner(), source)->count > 0;
}

Routing *
routing_load(Remote *source, const NodeInfo *node)
{
	Routing *routing;

	if (!source_is_routed(source->node->name) || (node->node_group != NULL && strcmp(node->node_group, EVERYTHING_GROUP) == 0))
		return NULL;

	/* A node that was given no group, or a misspelt one, must not get it all. */
	if ((routing = routing_read(source, node)) == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("node \"%s\" is in no group that has routers or mappings", node->name),
				 errdetail("Source \"%s\" has some, so it sends nothing to other nodes.", source->node->name),
				 errhint("Use tandem.alter_node() to put it in such a group, or in the group \"%s\".", EVERYTHING_GROUP)));
	routing_require_tables(routing, source);
	return routing;
}

/* Has the current transaction changed a router or a mapping? */
bool
routing_is_uncommitted(void)
{
	return store_query("SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock'"
					   " AND relation IN ('tandem.router'::regclass, 'tandem.mapping'::regclass)",
					   0)
			   ->count > 0;
}
