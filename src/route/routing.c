/*-------------------------------------------------------------------------
 * routing.c
 *	  Load a node's routers and mappings, and work out what they mean for a table.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/hsearch.h"

#include "base/sorted.h"
#include "base/store.h"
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
read_strays(Routing *routing, Remote *source)
{
	PGresult *result = remote_query(source,
									"SELECT nspname, relname, name FROM unnest($1::oid[], $2::text[]) kept(oid, name)"
									" JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace ORDER BY 1, 2, 3",
									2, routing->kept_oids, routing->kept_names);

	for (int row = 0; row < PQntuples(result); row++)
	{
		Kin *table = enter_kin(routing, canonical_name(PQgetvalue(result, row, 0), PQgetvalue(result, row, 1)));
		Kin *former = enter_kin(routing, PQgetvalue(result, row, 2));

		if (list_has_text(routing_family(routing, table->name), former->name))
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

/* Read which tables are partitions or children of which, as of now. */
void
routing_read_kin(Routing *routing, Remote *source)
{
	HASHCTL control = {.keysize = TABLE_NAME_BYTES, .entrysize = sizeof(Kin), .hcxt = CurrentMemoryContext};
	PGresult *result = remote_exec(source, "SELECT cn.nspname, c.relname, pn.nspname, p.relname FROM pg_inherits"
										   " JOIN pg_class c ON c.oid = inhrelid JOIN pg_namespace cn ON cn.oid = c.relnamespace"
										   " JOIN pg_class p ON p.oid = inhparent JOIN pg_namespace pn ON pn.oid = p.relnamespace"
										   " WHERE c.relkind IN ('r', 'p') ORDER BY 1, 2, inhseqno");

	routing->kin = hash_create("pg_tandem kin", 64, &control, HASH_ELEM | HASH_STRINGS | HASH_CONTEXT);
	for (int row = 0; row < PQntuples(result); row++)
	{
		Kin *child = enter_kin(routing, canonical_name(PQgetvalue(result, row, 0), PQgetvalue(result, row, 1)));
		Kin *parent = enter_kin(routing, canonical_name(PQgetvalue(result, row, 2), PQgetvalue(result, row, 3)));

		child->parents = lappend(child->parents, parent->name);
		parent->children = lappend(parent->children, child->name);
	}
	read_strays(routing, source);
	index_definitions(routing);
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
routing_family(const Routing *routing, const char *table)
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

/* The routes that have one of some tables as their parent or lookup table. */
List *
routing_readers(const Routing *routing, List *tables)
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

/* That the row r refers to a row of the route's input table for which a condition on its own "r" holds. */
char *
route_link(const Route *route, const char *input_condition)
{
	List *columns = NIL;
	List *equalities = NIL;

	for (int i = 0; i < list_length(route->own_columns); i++)
	{
		columns = lappend(columns, psprintf("r.%s AS k%d", sql_name(list_nth(route->input_columns, i)), i));
		equalities = lappend(equalities, psprintf("parent.k%d %s r.%s", i, (char *) list_nth(route->operators, i), sql_name(list_nth(route->own_columns, i))));
	}
	return psprintf("EXISTS (SELECT FROM (SELECT %s FROM %s r WHERE %s) parent WHERE %s)", join_text(columns, ", "), route->input_table,
					input_condition, join_text(equalities, " AND "));
}

static TableRouting *resolve(const Routing *routing, List *family, int depth);

static char *
parent_condition(const Routing *routing, const Route *route, int depth)
{
	Kin *input = hash_search(routing->kin, route->input_table, HASH_FIND, NULL);
	List *below = input->routed_whole ? NIL : find_routes(routing, list_delete_first(routing_tree(routing, input->name)), false);
	TableRouting *parent;

	if (depth > list_length(routing->routes))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_RECURSION),
				 errmsg("table %s would be routed by its own descendants", route->table_name),
				 errhint("A chain of parents must end at a table that has another kind of router.")));
	if (below != NIL)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("table %s follows table %s, a part of which has a router of its own", route->table_name, route->input_table),
				 errhint("Route %s as a whole, and not %s alone.", route->input_table, ((Route *) linitial(below))->table_name)));
	input->routed_whole = true;
	parent = resolve(routing, routing_family(routing, route->input_table), depth + 1);
	return route_link(route, parent->condition != NULL ? parent->condition : "true");
}

/* A leaf's own mapping may rename it, but must not lift what its ancestors hide. */
static Mapping *
merge_mappings(const Routing *routing, List *family)
{
	Mapping *merged = NULL;
	ListCell *name;
	ListCell *cell;

	foreach(name, family)
	{
		List *mappings = routing_mappings(routing, lfirst(name));
		Mapping *mapping = mappings != NIL ? linitial(mappings) : NULL;
		List *sent = NIL;

		if (mapping == NULL)
			continue;
		if (merged == NULL)
		{
			merged = memcpy(palloc(sizeof(Mapping)), mapping, sizeof(Mapping));
			if (foreach_current_index(name) > 0)
				merged->target_name = merged->target_schema = NULL;
			continue;
		}
		foreach(cell, mapping->sent_columns)
			if (!merged->limits_columns || list_has_text(merged->sent_columns, lfirst(cell)))
				sent = lappend(sent, lfirst(cell));
		merged->sent_columns = mapping->limits_columns ? sent : merged->sent_columns;
		merged->limits_columns |= mapping->limits_columns;
		merged->masks = list_concat_copy(merged->masks, mapping->masks);
		merged->key_columns = merged->key_columns != NIL ? merged->key_columns : mapping->key_columns;
	}
	return merged;
}

static TableRouting *
resolve(const Routing *routing, List *family, int depth)
{
	TableRouting *table = palloc0(sizeof(TableRouting));
	List *conditions = NIL;
	ListCell *cell;

	check_stack_depth();
	table->mapping = merge_mappings(routing, family);
	table->row_only = true;
	foreach(cell, find_routes(routing, family, false))
	{
		Route *route = lfirst(cell);

		table->routes = lappend(table->routes, route);
		table->reads = list_concat(table->reads, route->reads);
		table->row_only &= route->row_only;
		if (routing->node != NULL)
			conditions = lappend(conditions, route->condition != NULL ? route->condition : parent_condition(routing, route, depth));
	}
	if (conditions != NIL)
		table->condition = psprintf("(%s)", join_text(conditions, " OR "));
	return table;
}

TableRouting *
routing_for(const Routing *routing, const char *table)
{
	return resolve(routing, routing_family(routing, table), 0);
}

const Mask *
mapping_mask(const Mapping *mapping, const char *column)
{
	ListCell *cell;

	foreach(cell, mapping != NULL ? mapping->masks : NIL)
		if (strcmp(((Mask *) lfirst(cell))->column, column) == 0)
			return lfirst(cell);
	return NULL;
}

/* A number that changes with what the node gets of a table; zero for all of it.  The routing may be NULL. */
Oid
routing_signature(const Routing *routing, const char *table)
{
	TableRouting *routed = routing != NULL ? routing_for(routing, table) : NULL;
	Mapping *mapping = routed != NULL ? routed->mapping : NULL;
	List *parts = list_make1(routed != NULL ? routed->condition : NULL);
	char *text;
	ListCell *cell;

	if (mapping == NULL && linitial(parts) == NULL)
		return InvalidOid;
	if (mapping != NULL)
		parts = list_concat(parts, list_make4(mapping->target_schema, mapping->target_name, array_text(mapping->key_columns), array_text(mapping->sent_columns)));
	foreach(cell, mapping != NULL ? mapping->masks : NIL)
		parts = lappend(lappend(parts, ((Mask *) lfirst(cell))->column), ((Mask *) lfirst(cell))->sql);
	text = array_text(parts);
	return hash_bytes((unsigned char *) text, (int) strlen(text)) | 1;
}

/* The names of the parent and lookup tables that decide, however remotely, where rows of some tables go. */
static List *
input_names(const Routing *routing, List *tables)
{
	List *names = NIL;
	List *inputs = NIL;
	ListCell *cell;

	foreach(cell, tables)
		names = lappend(names, ((TableInfo *) lfirst(cell))->name);
	for (int i = 0; i < list_length(names); i++)
		foreach(cell, routing_for(routing, list_nth(names, i))->routes)
		{
			Route *route = lfirst(cell);

			if (route->input_table == NULL || list_has_text(inputs, route->input_table))
				continue;
			inputs = lappend(inputs, route->input_table);
			names = lappend(names, route->input_table);
		}
	return inputs;
}

/* Their leaves. */
List *
routing_input_tables(const Routing *routing, Remote *source, List *tables)
{
	List *inputs = input_names(routing, tables);

	return inputs != NIL ? tables_select_leniently(source, inputs, NIL)->tables : NIL;
}

/* Those of some tables whose rows one of some leaves can move. */
List *
routing_dependents(const Routing *routing, List *tables, List *leaves)
{
	List *names = NIL;
	List *dependents = NIL;
	ListCell *cell;
	ListCell *input;

	foreach(cell, leaves)
		names = list_concat(names, routing_family(routing, ((TableInfo *) lfirst(cell))->name));
	names = sorted_texts(names);
	foreach(cell, leaves != NIL ? tables : NIL)
		foreach(input, input_names(routing, list_make1(lfirst(cell))))
			if (sorted_has_text(names, lfirst(input)))
			{
				dependents = lappend(dependents, lfirst(cell));
				break;
			}
	return dependents;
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
