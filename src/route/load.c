/*-------------------------------------------------------------------------
 * load.c
 *	  Load the routing from a source to a node.
 *
 * A routing is built in the current memory context, from the extension's catalog and one reading of
 * the source's schema.  It is never refreshed; whoever needs a newer one loads it again.  Only the
 * current role's definitions count.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/text.h"
#include "node/default_settings.h"
#include "route/placeholders.h"
#include "route/route_catalog.h"

/* Return the node's property that a placeholder names.  Other text may follow the name. */
static const char *
node_property(const NodeInfo *node, const char *name)
{
	if (strncmp(name, "external_id", strlen("external_id")) == 0)
		return node->external_id;
	return strncmp(name, "name", strlen("name")) == 0 ? node->name : node->node_group;
}

/*
 * Replace each placeholder of a stored condition by the node's property, as a literal.  One pass
 * does them all, so a value that looks like a placeholder is not itself replaced.
 */
static char *
fill_placeholders(const char *sql, const NodeInfo *node)
{
	StringInfoData filled;
	const char *start;
	const char *end;

	initStringInfo(&filled);
	while ((start = strstr(sql, PLACEHOLDER_START)) != NULL &&
		   (end = strstr(start, PLACEHOLDER_END)) != NULL)
	{
		const char *value = node_property(node, start + strlen(PLACEHOLDER_START));

		appendBinaryStringInfo(&filled, sql, (int) (start - sql));
		appendStringInfo(&filled, "%s::text", sql_literal(value));
		sql = end + strlen(PLACEHOLDER_END);
	}
	appendStringInfoString(&filled, sql);
	return filled.data;
}

/*
 * Return a condition or a mask as our sessions must run it.
 *
 * Our sessions pin settings such as TimeZone, but the user's SQL must see the source's own, so it
 * is wrapped in calls that switch them.  The wrapping is kept out of the text that is stored, shown
 * and hashed.  "source" is NULL for a routing that no rows will be read with.
 */
static char *
under_own_settings(const Remote *source, char *sql, bool is_needed, bool calls_functions)
{
	if (source == NULL || sql == NULL || !is_needed)
		return sql;
	return default_settings_expression(source, sql, calls_functions);
}

/* Load the routes of a group, or of all groups if that is NULL, and fit them to the node. */
static void
load_routes(Routing *routing, const Remote *source, const char *group)
{
	const NodeInfo *node = routing->node;
	ListCell *cell;

	routing->routes = router_catalog_read_routes(routing->source, group);
	foreach(cell, routing->routes)
	{
		Route *route = lfirst(cell);
		bool needs_settings = router_kinds[route->kind].has_user_sql && !route->ignores_settings;

		if (node != NULL && route->condition != NULL)
			route->condition = fill_placeholders(route->condition, node);
		route->source_condition = under_own_settings(source, route->condition, needs_settings,
													 route->calls_functions);
		if (node != NULL && route->plain_column != NULL)
			route->plain_values = list_make1(pstrdup(node_property(node, route->matches)));
		if (route->plain_column != NULL && route->all_value != NULL)
			route->plain_values = lappend(route->plain_values, route->all_value);
	}
}

/* Load the mappings of a group, or of all groups if that is NULL. */
static void
load_mappings(Routing *routing, const Remote *source, const char *group)
{
	ListCell *cell;
	ListCell *mask_cell;

	routing->mappings = mapping_catalog_read(routing->source, group);
	foreach(cell, routing->mappings)
		foreach(mask_cell, ((Mapping *) lfirst(cell))->masks)
		{
			Mask *mask = lfirst(mask_cell);

			mask->source_sql = under_own_settings(source, mask->sql, !mask->ignores_settings,
												  mask->calls_functions);
		}
}

/*
 * Load the routing for a node, or for every group if "node" is NULL, and decide what is withheld.
 *
 * Each catalog query has a snapshot of its own, so a change could commit between two of them.  The
 * group's version shows that, and we then start again.
 */
static Routing *
load_routing(const char *source_name, const Remote *source, const NodeInfo *node,
			 SourceSchema *schema)
{
	const char *group = node != NULL ? node->node_group : NULL;
	Routing *routing = palloc(sizeof(Routing));

	do
	{
		*routing = (Routing) {.node = node, .source = pstrdup(source_name), .schema = schema};
		if (node != NULL)
			routing->group = group_catalog_read(source_name, group);
		load_routes(routing, source, group);
		load_mappings(routing, source, group);
		if (node != NULL &&
			(routing->group.version != 0 || routing->routes != NIL || routing->mappings != NIL))
			known_tables_load(routing);
		routing_build_index(routing);
	} while (node != NULL &&
			 group_catalog_read(source_name, group).version != routing->group.version);

	if (node != NULL)
		withheld_decide_all(routing);
	return routing;
}

/*
 * Load a group's routing, to decide or record what is withheld from it.  No node is asked.  The
 * result is never NULL.  Its conditions are for a node with an empty name and id, so no rows must
 * be read with it.
 */
Routing *
routing_load_group(const char *source, const char *group, SourceSchema *schema)
{
	NodeInfo *sample = palloc(sizeof(NodeInfo));

	*sample = (NodeInfo) {.name = "", .external_id = "", .node_group = pstrdup(group)};
	return load_routing(source, NULL, sample, schema);
}

/*
 * Load a node's routing without the checks of routing_load().  With a NULL node, load the
 * definitions of every group together.
 *
 * Returns NULL if the node has no group, or its group has never had definitions.  That does not
 * mean that the node may be sent everything: only routing_load() says so.
 */
Routing *
routing_load_unchecked(Remote *source, const NodeInfo *node)
{
	const char *group = node != NULL ? node->node_group : NULL;

	if ((node != NULL && group == NULL) || !group_catalog_is_routed(source->node->name, group))
		return NULL;
	return load_routing(source->node->name, source, node, source_schema_read(source));
}

/*
 * Raise an error if the table that a definition names is gone, and its rows could go out unrouted
 * under another name.  They cannot once the group's records tell which tables are new: a renamed
 * table keeps its definitions, and any other is withheld or is sent by the user's choice.
 */
static void
require_table(const Routing *routing, const char *name)
{
	const GroupState *group = &routing->group;

	if (group->sent && !(routing->was_restored && group->sends_new_tables))
		return;
	if (source_table_by_name(routing->schema, name) == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE),
				 errmsg("table %s has a router or a mapping, but no longer exists on node \"%s\"",
						name, routing->source),
				 errhint("If it was renamed, make them for its new name. Then use "
						 "tandem.drop_router() or tandem.unmap_table().")));
}

/*
 * The current role has no definitions for this node's group and this source.  Raise an error if the
 * source or the group has any others.
 *
 * A node must not get everything merely because its group is misspelt, or because the call is made
 * by another role, or names the source by another node.  Definitions that were removed still count
 * until their removal is approved.
 */
static void
refuse_unrouted(const char *source, const NodeInfo *node)
{
	RoutedGroup *related = group_catalog_find_related(source, node->node_group);

	if (related == NULL)
		return;
	if (node->node_group != NULL && strcmp(related->name, node->node_group) == 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("group \"%s\" of node \"%s\" has no routers or mappings for this role"
						" and source \"%s\"",
						node->node_group, node->name, source),
				 related->owner == GetUserId()
					 ? errdetail("It has some for source \"%s\", which would not hold here.",
								 related->source)
					 : errdetail("It has some of another role, which would not hold here."),
				 errhint("Call as the role and with the source that they were made for, or make"
						 " them for this role and source too.")));
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("node \"%s\" is in no group that has routers or mappings", node->name),
			 errdetail("Source \"%s\" has some, so it sends nothing to other nodes.", source),
			 errhint("Use tandem.alter_node() to put it in such a group, or in the group \"%s\".",
					 EVERYTHING_GROUP)));
}

/*
 * Load the routing from a source to a node.  Returns NULL if the node is to get everything.
 *
 * Raises an error if the node has no routing but looks as if it should, or if a definition may have
 * lost track of its table.  Whoever sends or compares rows must use this function.
 */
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

	ereport(DEBUG1,
			(errmsg_internal("loaded %d routes and %d mappings from node \"%s\" to node \"%s\"",
							 list_length(routing->routes), list_length(routing->mappings),
							 routing->source, node->name)));
	return routing;
}
