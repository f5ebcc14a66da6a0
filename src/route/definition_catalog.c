/*-------------------------------------------------------------------------
 * definition_catalog.c
 *	  Read and write routers, mappings and the tables that they cover.
 *
 * See route_catalog.h for the conventions, and route.sql for the tables.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "lib/stringinfo.h"
#include "utils/json.h"

#include "base/catalog.h"
#include "base/text.h"
#include "route/route_catalog.h"

/*
 * This follows a stored condition or mask, and tests whether it uses a function or an operator that
 * is not built in.  The source has printed those with their schema.
 */
#define CALLS_FUNCTIONS "~ '\\.(\"[^\"]*\"|\\w+)\\(|OPERATOR\\('"

/*
 * The routed and mapped names of the local node.  After pg_upgrade a role can be dropped while it
 * still has routers, which must not make anybody's DDL fail.
 */
#define LOCAL_NAMES \
	"tandem.routed_name WHERE source = 'local' AND owner::oid IN (SELECT oid FROM pg_roles)"
#define LOCAL_TREES TREES_OF("ARRAY(SELECT table_name FROM " LOCAL_NAMES ")")

/*
 * Return the Routes of a group, or of every group if that is NULL, in the order of their routers.
 * source_condition and plain_values are left for the caller to set.
 */
List *
router_catalog_read_routes(const char *source, const char *group)
{
	CatalogResult *result = catalog_query(
		"SELECT router_id, kind, table_name, condition, reads, row_only, ignores_settings,"
		"  condition " CALLS_FUNCTIONS " AS calls_functions, plain_column,"
		"  definition ->> 'matches' AS matches, definition ->> 'all_value' AS all_value,"
		"  input_table, own_columns, input_columns, operators, enforced,"
		"  definition ->> 'lookup_node' AS lookup_node"
		" FROM tandem.router JOIN tandem.router_table USING (router_id)"
		" WHERE owner = $1::oid AND source = $2 AND coalesce(node_group = $3, true)"
		" ORDER BY router_id",
		3, catalog_owner(), source, group);
	List *routes = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		const CatalogRow *row = lfirst(cell);
		Route *route = palloc(sizeof(Route));

		*route = (Route) {
			.router_id = row_int64(row, "router_id"),
			.kind = router_kind_by_name(row_text(row, "kind")),
			.table_name = row_text(row, "table_name"),
			.condition = row_text(row, "condition"),
			.reads = row_text_list(row, "reads"),
			.row_only = row_bool(row, "row_only"),
			.ignores_settings = row_bool(row, "ignores_settings"),
			.calls_functions = row_bool(row, "calls_functions"),
			.plain_column = row_text(row, "plain_column"),
			.matches = row_text(row, "matches"),
			.all_value = row_text(row, "all_value"),
			.input_table = row_text(row, "input_table"),
			.own_columns = row_text_list(row, "own_columns"),
			.input_columns = row_text_list(row, "input_columns"),
			.operators = row_text_list(row, "operators"),
			.enforced = row_bool(row, "enforced"),
			.lookup_node = row_text(row, "lookup_node"),
		};
		routes = lappend(routes, route);
	}
	return routes;
}

/* Insert a router, and return its id.  "arguments" has names and values, alternating. */
int64
router_catalog_insert(const char *source, const char *group, RouterKind kind, List *arguments)
{
	CatalogResult *result = catalog_query(
		"INSERT INTO tandem.router (owner, source, node_group, kind, definition)"
		" VALUES ($1::oid, $2, $3, $4, jsonb_object($5::text[])) RETURNING router_id",
		5, catalog_owner(), source, group, router_kinds[kind].name, array_of_texts(arguments));

	return row_int64(catalog_first_row(result), "router_id");
}

/* Insert one of a router's routes.  "ignores_settings" is given for the router as a whole. */
void
router_catalog_insert_route(int64 router_id, const Route *route, bool ignores_settings)
{
	(void) catalog_query(
		"INSERT INTO tandem.router_table (router_id, table_name, condition, reads, row_only,"
		"  plain_column, input_table, own_columns, input_columns, enforced, operators,"
		"  ignores_settings)"
		" VALUES ($1::bigint, $2, $3, $4::text[], $5::bool, $6, $7, $8::text[], $9::text[],"
		"  $10::bool, $11::text[], $12::bool)",
		12, int_text(router_id), route->table_name, route->condition, array_of_texts(route->reads),
		bool_text(route->row_only), route->plain_column, route->input_table,
		array_of_texts(route->own_columns), array_of_texts(route->input_columns),
		bool_text(route->enforced), array_of_texts(route->operators), bool_text(ignores_settings));
}

/* Return the source of a router, or NULL if the current role has no router with this id. */
char *
router_catalog_source(int64 router_id)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT source FROM tandem.router WHERE router_id = $1::bigint AND owner = $2::oid",
		2, int_text(router_id), catalog_owner()));

	return row != NULL ? row_text(row, "source") : NULL;
}

/* Delete a router, and with it its routes. */
void
router_catalog_delete(int64 router_id)
{
	(void) catalog_query("DELETE FROM tandem.router WHERE router_id = $1::bigint",
						 1, int_text(router_id));
}

/*
 * Return the Mappings of a group, or of every group if that is NULL.  Each has its masks in the
 * order of their columns' names, on which signatures depend.  Their source_sql is left for the
 * caller to set.
 */
List *
mapping_catalog_read(const char *source, const char *group)
{
	CatalogResult *result = catalog_query(
		"SELECT mapping_id, table_name, target_schema, target_name, key_columns, sent_columns,"
		"  exclude_columns, key AS mask_column, value ->> 'sql' AS mask_sql,"
		"  ARRAY(SELECT jsonb_array_elements_text(value -> 'reads')) AS reads,"
		"  (value -> 'ignores_settings') IS NOT DISTINCT FROM 'true' AS ignores_settings,"
		"  value ->> 'sql' " CALLS_FUNCTIONS " AS calls_functions"
		" FROM tandem.mapping LEFT JOIN jsonb_each(masks) ON true"
		" WHERE owner = $1::oid AND source = $2 AND coalesce(node_group = $3, true)"
		" ORDER BY mapping_id, key",
		3, catalog_owner(), source, group);
	List *mappings = NIL;
	Mapping *mapping = NULL;
	ListCell *cell;

	/* There is a row for each mask, and one for a mapping that has none. */
	foreach(cell, result->rows)
	{
		const CatalogRow *row = lfirst(cell);

		if (mapping == NULL || mapping->mapping_id != row_int64(row, "mapping_id"))
		{
			mapping = palloc(sizeof(Mapping));
			*mapping = (Mapping) {
				.mapping_id = row_int64(row, "mapping_id"),
				.table_name = row_text(row, "table_name"),
				.target_schema = row_text(row, "target_schema"),
				.target_name = row_text(row, "target_name"),
				.key_columns = row_text_list(row, "key_columns"),
				.limits_columns = !row_is_null(row, "sent_columns"),
				.sent_columns = row_text_list(row, "sent_columns"),
				.excluded = row_text_list(row, "exclude_columns"),
			};
			mappings = lappend(mappings, mapping);
		}
		if (!row_is_null(row, "mask_column"))
		{
			Mask *mask = palloc(sizeof(Mask));

			*mask = (Mask) {
				.column = row_text(row, "mask_column"),
				.sql = row_text(row, "mask_sql"),
				.reads = row_text_list(row, "reads"),
				.ignores_settings = row_bool(row, "ignores_settings"),
				.calls_functions = row_bool(row, "calls_functions"),
			};
			mapping->masks = lappend(mapping->masks, mask);
		}
	}
	return mappings;
}

/*
 * Split the JSON object "expressions" of tandem.map_table(), which may be NULL, into Masks.  Each
 * has only its column and the user's unchecked SQL, which is "NULL" for a JSON null.
 */
List *
mapping_catalog_parse_masks(const char *expressions)
{
	CatalogResult *result = catalog_query(
		"SELECT key, coalesce(value, 'NULL') AS sql FROM jsonb_each_text($1::jsonb)",
		1, expressions);
	List *masks = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		Mask *mask = palloc0(sizeof(Mask));

		mask->column = row_text(lfirst(cell), "key");
		mask->sql = row_text(lfirst(cell), "sql");
		masks = lappend(masks, mask);
	}
	return masks;
}

/* Return the JSON text that the column tandem.mapping.masks stores for a list of Masks. */
static char *
masks_to_json(List *masks)
{
	StringInfoData json;
	ListCell *cell;
	ListCell *name;

	initStringInfo(&json);
	appendStringInfoChar(&json, '{');
	foreach(cell, masks)
	{
		const Mask *mask = lfirst(cell);

		if (foreach_current_index(cell) > 0)
			appendStringInfoString(&json, ", ");
		escape_json(&json, mask->column);
		appendStringInfoString(&json, ": {\"sql\": ");
		escape_json(&json, mask->sql);
		appendStringInfoString(&json, ", \"reads\": [");
		foreach(name, mask->reads)
		{
			if (foreach_current_index(name) > 0)
				appendStringInfoString(&json, ", ");
			escape_json(&json, lfirst(name));
		}
		appendStringInfo(&json, "], \"ignores_settings\": %s}", bool_text(mask->ignores_settings));
	}
	appendStringInfoChar(&json, '}');
	return json.data;
}

/*
 * Insert a mapping, and return its id.  "expressions" has the masks as the user gave them, for the
 * view, and may be NULL.
 */
int64
mapping_catalog_insert(const char *source, const char *group, const Mapping *mapping,
					   const char *expressions)
{
	CatalogResult *result = catalog_query(
		"INSERT INTO tandem.mapping (owner, source, node_group, table_name, target_schema,"
		"  target_name, key_columns, exclude_columns, expressions, sent_columns, masks)"
		" VALUES ($1::oid, $2, $3, $4, $5, $6, nullif($7::text[], '{}'),"
		"  nullif($8::text[], '{}'), $9::jsonb, $10::text[], $11::jsonb) RETURNING mapping_id",
		11, catalog_owner(), source, group, mapping->table_name, mapping->target_schema,
		mapping->target_name, array_of_texts(mapping->key_columns),
		array_of_texts(mapping->excluded), expressions,
		mapping->limits_columns ? array_of_texts(mapping->sent_columns) : NULL,
		masks_to_json(mapping->masks));

	return row_int64(catalog_first_row(result), "mapping_id");
}

/* Have the mappings of some tables send more columns.  One that sends all is left alone. */
void
mapping_catalog_add_columns(const char *source, const char *group, List *table_names,
							List *columns)
{
	(void) catalog_query(
		"UPDATE tandem.mapping SET sent_columns = sent_columns ||"
		"  ARRAY(SELECT c FROM unnest($5::text[]) c WHERE c <> ALL (sent_columns))"
		" WHERE (owner, source, node_group) = ($1::oid, $2, $3) AND table_name = ANY ($4::text[])"
		"  AND NOT sent_columns @> $5::text[]",
		5, catalog_owner(), source, group, array_of_texts(table_names), array_of_texts(columns));
}

/* Delete a group's mapping of a table, and return whether there was one. */
bool
mapping_catalog_delete(const char *source, const char *group, const char *table_name)
{
	CatalogResult *result = catalog_query(
		"DELETE FROM tandem.mapping"
		" WHERE (owner, source, node_group, table_name) = ($1::oid, $2, $3, $4)",
		4, catalog_owner(), source, group, table_name);

	return result->processed > 0;
}

/* Return the CoveredTables of a source, ordered by the covering name. */
List *
covered_catalog_read(const char *source)
{
	CatalogResult *result = catalog_query(
		"SELECT relid, table_name FROM tandem.routed_relation"
		" WHERE owner = $1::oid AND source = $2 ORDER BY table_name COLLATE \"C\"",
		2, catalog_owner(), source);
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		CoveredTable *table = palloc(sizeof(CoveredTable));

		table->oid = row_oid(lfirst(cell), "relid");
		table->covering_name = row_text(lfirst(cell), "table_name");
		tables = lappend(tables, table);
	}
	return tables;
}

/* Return the names of a source's tables that have a router or a mapping for any group. */
List *
covered_catalog_defined_names(const char *source)
{
	CatalogResult *result = catalog_query(
		"SELECT array_agg(table_name) AS names FROM tandem.routed_name"
		" WHERE owner = $1::oid AND source = $2",
		2, catalog_owner(), source);

	return row_text_list(catalog_first_row(result), "names");
}

/* Record that each of some OIDs is covered by the corresponding name, unless that is known. */
void
covered_catalog_add(const char *source, List *names, List *oids)
{
	(void) catalog_query(
		"INSERT INTO tandem.routed_relation"
		" SELECT $1::oid::regrole, $2, * FROM unnest($3::text[], $4::oid[]) seen"
		" EXCEPT TABLE tandem.routed_relation",
		4, catalog_owner(), source, array_of_texts(names), array_of_oids(oids));
}

/*
 * Record the covered tables of the local node, for every role.  This works on the tables of any
 * version of the extension.
 */
void
covered_catalog_add_local(void)
{
	(void) catalog_query_any_version(
		LOCAL_TREES
		" INSERT INTO tandem.routed_relation SELECT owner, source, name, oid"
		" FROM tree, " LOCAL_NAMES " AND table_name = name EXCEPT TABLE tandem.routed_relation",
		0);
}

/* Forget the tables under those of the current role's names that have no definition left. */
void
covered_catalog_delete_undefined(void)
{
	(void) catalog_query("DELETE FROM tandem.routed_relation WHERE owner = $1::oid"
						 " AND (owner, source, table_name) NOT IN (TABLE tandem.routed_name)",
						 1, catalog_owner());
}

/* Forget all covered tables of a source, because its OIDs have changed. */
void
covered_catalog_delete_source(const char *source)
{
	(void) catalog_query("DELETE FROM tandem.routed_relation WHERE owner = $1::oid AND source = $2",
						 2, catalog_owner(), source);
}
