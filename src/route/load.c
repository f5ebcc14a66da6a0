/*-------------------------------------------------------------------------
 * load.c
 *	  Load a node's routers and mappings from the store.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "node/default_settings.h"
#include "route/withheld.h"

/* Stored SQL gives a schema to all that is not built in. */
#define CALLS_FUNCTIONS "~ '\\.(\"[^\"]*\"|\\w+)\\(|OPERATOR\\('"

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

/*
 * Our sessions have pinned settings, so the user's SQL must switch to the source's own.  That is
 * kept out of the text that is stored, shown and hashed.  A routing that is only judged has no
 * connection.
 */
static char *
under_own_settings(const Remote *source, char *sql, const char *is_needed,
				   const char *calls_functions)
{
	if (source == NULL || sql == NULL || *is_needed != 't')
		return sql;
	return default_settings_expression(source, sql, *calls_functions == 't');
}

static void
load_routes(Routing *routing, const Remote *source, const char *group)
{
	CatalogResult *rows = catalog_query("SELECT table_name, condition, reads, row_only, plain_column,"
										" input_table, own_columns, input_columns, enforced,"
										" definition ->> 'matches', definition ->> 'all_value',"
										" operators, definition ->> 'lookup_node', router_id,"
										" kind NOT IN ('column', 'lookup') AND NOT ignores_settings,"
										" condition " CALLS_FUNCTIONS
										" FROM tandem.router JOIN tandem.router_table USING (router_id)"
										" WHERE owner = $1::oid AND source = $2 AND coalesce(node_group = $3, true) ORDER BY router_id",
										3, catalog_owner(), routing->source, group);

	for (int i = 0; i < rows->count; i++)
	{
		char **row = rows->values[i];
		Route *route = palloc(sizeof(Route));

		*route = (Route) {row[0], row[1], array_parse(row[2]), *row[3] == 't', row[4], NIL, row[5], array_parse(row[6]), array_parse(row[7]),
						  array_parse(row[11]), *row[8] == 't', row[12], text_to_int(row[13]), NULL};
		if (routing->node != NULL && route->condition != NULL)
			route->condition = fill_placeholders(route->condition, routing->node);
		route->source_condition = under_own_settings(source, route->condition, row[14], row[15]);
		if (routing->node != NULL && route->plain_column != NULL)
			route->plain_values = list_make1(pstrdup(property(routing->node, row[9])));
		if (route->plain_column != NULL && row[10] != NULL)
			route->plain_values = lappend(route->plain_values, row[10]);
		routing->routes = lappend(routing->routes, route);
	}
}

static void
load_mappings(Routing *routing, const Remote *source, const char *group)
{
	CatalogResult *rows = catalog_query("SELECT table_name, target_schema, target_name, key_columns,"
										" sent_columns, mapping_id, key, value ->> 'sql',"
										" ARRAY(SELECT jsonb_array_elements_text(value -> 'reads')),"
										" exclude_columns, (value -> 'ignores_settings') IS DISTINCT"
										" FROM 'true',"
										" value ->> 'sql' " CALLS_FUNCTIONS
										" FROM tandem.mapping LEFT JOIN jsonb_each(masks) ON true"
										" WHERE owner = $1::oid AND source = $2 AND coalesce(node_group = $3, true) ORDER BY mapping_id, key",
										3, catalog_owner(), routing->source, group);
	Mapping *mapping = NULL;

	for (int i = 0; i < rows->count; i++)
	{
		char **row = rows->values[i];
		Mask *mask = palloc(sizeof(Mask));

		if (mapping == NULL || strcmp(row[5], rows->values[i - 1][5]) != 0)
		{
			mapping = palloc(sizeof(Mapping));
			*mapping = (Mapping) {row[0], row[1], row[2], array_parse(row[3]), row[4] != NULL,
								  array_parse(row[4]), NIL, array_parse(row[9]), text_to_int(row[5])};
			routing->mappings = lappend(routing->mappings, mapping);
		}
		*mask = (Mask) {row[6], row[7], array_parse(row[8]), under_own_settings(source, row[7], row[10], row[11])};
		if (mask->column != NULL)
			mapping->masks = lappend(mapping->masks, mask);
	}
}

/* Returns the group's version, or zero if it has no row. */
static int64
load_group(Routing *routing)
{
	CatalogResult *rows = catalog_query("SELECT group_id, lineage, sent, guards_columns,"
										" new_tables = 'send', version FROM tandem.route_group"
										" WHERE (owner, source, node_group) = ($1::oid, $2, $3)",
										3, catalog_owner(), routing->source, routing->node->node_group);

	if (rows->count == 0)
		return 0;
	routing->group_id = rows->values[0][0];
	routing->lineage = rows->values[0][1];
	routing->sent = *rows->values[0][2] == 't';
	routing->guards_columns = *rows->values[0][3] == 't';
	routing->sends_new_tables = *rows->values[0][4] == 't';
	return text_to_int(rows->values[0][5]);
}

/* Each statement has a snapshot of its own, so start over if a change commits among them. */
static Routing *
load_routing(const char *source_name, const Remote *source, const NodeInfo *node, Catalog *catalog)
{
	const char *group = node != NULL ? node->node_group : NULL;
	Routing *routing = palloc(sizeof(Routing));
	int64 version;

	do
	{
		*routing = (Routing) {.node = node, .source = pstrdup(source_name), .catalog = catalog};
		version = node != NULL ? load_group(routing) : 0;
		load_routes(routing, source, group);
		load_mappings(routing, source, group);
		if (version != 0 || (node != NULL && (routing->routes != NIL || routing->mappings != NIL)))
			known_load(routing);
		routing_find_kin(routing);
	} while (node != NULL &&
			 load_group(&(Routing) {.node = node, .source = source_name}) != version);
	if (node != NULL)
		admissions_judge(routing);
	return routing;
}

/* A group's routing, to judge by but not to read rows with.  It does not wait for any node. */
Routing *
routing_of_group(const char *source, const char *group, Catalog *catalog)
{
	NodeInfo *sample = palloc(sizeof(NodeInfo));

	*sample = (NodeInfo) {.name = "", .external_id = "", .node_group = pstrdup(group)};
	return load_routing(source, NULL, sample, catalog);
}

/* What routing_load() gives, without its checks. */
Routing *
routing_load_unchecked(Remote *source, const NodeInfo *node)
{
	if ((node != NULL && node->node_group == NULL) ||
		catalog_query("SELECT FROM tandem.routed_group WHERE owner = $1::oid AND source = $2"
					  " AND coalesce(node_group = $3, has_definitions) LIMIT 1",
					  3, catalog_owner(), source->node->name, node != NULL ? node->node_group : NULL)
				->count == 0)
		return NULL;
	return load_routing(source->node->name, source, node, catalog_read(source));
}

static void
require_table(const Routing *routing, const char *name)
{
	if (catalog_table_named(routing->catalog, name) == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE),
				 errmsg("table %s has a router or a mapping, but no longer exists on node \"%s\"", name, routing->source),
				 errhint("If it was renamed, make them for its new name. Then use tandem.drop_router() or tandem.unmap_table().")));
}

bool
routing_exists_for_source(const char *source)
{
	return catalog_query("SELECT FROM tandem.routing_version WHERE owner = $1::oid AND source = $2", 2, catalog_owner(), source)->count > 0;
}

/*
 * The calling role has nothing for the node's group under this source name.  The node must not
 * get it all merely because its group is misspelt, or because the call is made by another role or
 * names the source by another node.  Definitions that were removed count until that is approved.
 */
static void
refuse_unrouted(const char *source, const NodeInfo *node)
{
	CatalogResult *rows = catalog_query(
		"SELECT owner = $1::oid, source, node_group = $3 FROM tandem.routed_group g"
		" WHERE ((owner, source) = ($1::oid, $2) OR node_group = $3)"
		" AND (has_definitions OR EXISTS ( SELECT FROM tandem.route_group r"
		" JOIN tandem.known_table USING (group_id)"
		" WHERE (r.owner, r.source, r.node_group) = (g.owner, g.source, g.node_group)"
		" AND (had_router OR had_mask) AND gone_at IS NULL))"
		" ORDER BY (node_group = $3) IS TRUE DESC, 1 DESC, 2 LIMIT 1",
		3, catalog_owner(), source, node->node_group);
	char **row = rows->count > 0 ? rows->values[0] : NULL;

	if (row != NULL && row[2] != NULL && *row[2] == 't')
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("group \"%s\" of node \"%s\" has no routers or mappings for this role"
						" and source \"%s\"",
						node->node_group, node->name, source),
				 *row[0] == 't' ? errdetail("It has some for source \"%s\", which would not hold"
											" here.",
											row[1])
								: errdetail("It has some of another role, which would not hold"
											" here."),
				 errhint("Call as the role and with the source that they were made for, or make"
						 " them for this role and source too.")));
	if (row != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("node \"%s\" is in no group that has routers or mappings", node->name),
				 errdetail("Source \"%s\" has some, so it sends nothing to other nodes.", source),
				 errhint("Use tandem.alter_node() to put it in such a group, or in the group \"%s\".", EVERYTHING_GROUP)));
}

Routing *
routing_load(Remote *source, const NodeInfo *node)
{
	Routing *routing;
	ListCell *cell;

	if (node->node_group != NULL && strcmp(node->node_group, EVERYTHING_GROUP) == 0)
		return NULL;
	if ((routing = routing_load_unchecked(source, node)) == NULL)
	{
		refuse_unrouted(source->node->name, node);
		return NULL;
	}
	foreach(cell, routing->routes)
		require_table(routing, ((Route *) lfirst(cell))->table_name);
	foreach(cell, routing->mappings)
		require_table(routing, ((Mapping *) lfirst(cell))->table_name);
	return routing;
}

/* The same for a destination that is about to be sent changes. */
Routing *
routing_load_for_sending(Remote *source, const NodeInfo *node)
{
	Routing *routing = routing_load(source, node);

	if (routing == NULL || (routing->sent && routing->lineage != NULL))
		return routing;
	group_note_sent(routing);
	return routing_load(source, node);
}

/* Has the current transaction changed a router or a mapping, or approved anything? */
bool
routing_has_uncommitted_changes(void)
{
	return catalog_query("SELECT FROM pg_locks WHERE pid = pg_backend_pid()"
						 " AND mode = 'RowExclusiveLock' AND relation IN ('tandem.router'::regclass,"
						 " 'tandem.mapping'::regclass, 'tandem.route_group'::regclass)",
						 0)
			   ->count > 0;
}
