/*-------------------------------------------------------------------------
 * group_catalog.c
 *	  Read and write the state of each group, and its records of the source's tables.
 *
 * See route_catalog.h for the conventions, and route.sql for the tables.  Whoever writes here must
 * hold the lock that groups.c describes, except the update script.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "route/route_catalog.h"

/*
 * Return whether the current role has routers or mappings for a source, or has a group that was
 * sent rows under some.
 */
bool
routing_exists_for_source(const char *source)
{
	CatalogResult *result = catalog_query(
		"SELECT FROM tandem.routing_version WHERE owner = $1::oid AND source = $2",
		2, catalog_owner(), source);

	return result->count > 0;
}

/*
 * Return whether the current transaction has changed a router or a mapping, or approved anything.
 * Background processes would not see that yet.  The transaction's table locks tell.
 */
bool
routing_has_uncommitted_changes(void)
{
	CatalogResult *result = catalog_query(
		"SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock'"
		" AND relation IN ('tandem.router'::regclass, 'tandem.mapping'::regclass,"
		"  'tandem.route_group'::regclass)",
		0);

	return result->count > 0;
}

/* Return a group's state, which is all zero if it has no row. */
GroupState
group_catalog_read(const char *source, const char *group)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT group_id, version, lineage, sent, guards_columns,"
		"  new_tables = 'send' AS sends_new_tables"
		" FROM tandem.route_group WHERE (owner, source, node_group) = ($1::oid, $2, $3)",
		3, catalog_owner(), source, group));

	if (row == NULL)
		return (GroupState) {0};
	return (GroupState) {
		.id = row_int64(row, "group_id"),
		.version = row_int64(row, "version"),
		.lineage = row_text(row, "lineage"),
		.sent = row_bool(row, "sent"),
		.guards_columns = row_bool(row, "guards_columns"),
		.sends_new_tables = row_bool(row, "sends_new_tables"),
	};
}

/*
 * Return whether a group has definitions for a source, or has been sent rows under some.  If
 * "group" is NULL, return whether any group has definitions for it.
 */
bool
group_catalog_is_routed(const char *source, const char *group)
{
	CatalogResult *result = catalog_query(
		"SELECT FROM tandem.routed_group WHERE owner = $1::oid AND source = $2"
		" AND coalesce(node_group = $3, has_definitions) LIMIT 1",
		3, catalog_owner(), source, group);

	return result->count > 0;
}

/* Return whether a group is routed from a source, or any node is in it. */
bool
group_catalog_exists(const char *source, const char *group)
{
	CatalogResult *result = catalog_query(
		"SELECT FROM tandem.routed_group WHERE (owner, source, node_group) = ($1::oid, $2, $3)"
		" UNION ALL SELECT FROM pg_foreign_server WHERE 'node_group=' || $3 = ANY (srvoptions)",
		3, catalog_owner(), source, group);

	return result->count > 0;
}

/* Return a RoutedGroup for each row of a result with the columns owner, source and node_group. */
static List *
groups_of_result(const CatalogResult *result)
{
	List *groups = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		RoutedGroup *group = palloc(sizeof(RoutedGroup));

		group->owner = row_oid(lfirst(cell), "owner");
		group->source = row_text(lfirst(cell), "source");
		group->name = row_text(lfirst(cell), "node_group");
		groups = lappend(groups, group);
	}
	return groups;
}

/* Return the RoutedGroups of one source. */
List *
group_catalog_list_of_source(const char *source)
{
	return groups_of_result(catalog_query(
		"SELECT owner::oid, source, node_group FROM tandem.routed_group"
		" WHERE owner = $1::oid AND source = $2",
		2, catalog_owner(), source));
}

/* Return the current role's RoutedGroups whose source node still exists. */
List *
group_catalog_list_of_role(void)
{
	return groups_of_result(catalog_query(
		"SELECT owner::oid, source, node_group FROM tandem.routed_group WHERE owner = $1::oid"
		" AND (source = 'local' OR source IN (SELECT srvname FROM pg_foreign_server))"
		" ORDER BY source, node_group",
		1, catalog_owner()));
}

/* Return the RoutedGroups of every role that still exists. */
List *
group_catalog_list_all(void)
{
	return groups_of_result(catalog_query(
		"SELECT owner::oid, source, node_group FROM tandem.routed_group"
		" WHERE owner::oid IN (SELECT oid FROM pg_roles) ORDER BY 1, 2, 3",
		0));
}

/*
 * Find a group that either has this name, under any role and source, or is one of the current
 * role's for this source.  It must have definitions, or have lost some without that being approved.
 * Returns NULL if there is none.  "group" may be NULL.
 *
 * A group with this name is preferred, and then one of the current role.
 */
RoutedGroup *
group_catalog_find_related(const char *source, const char *group)
{
	List *found = groups_of_result(catalog_query(
		"SELECT owner::oid, source, node_group FROM tandem.routed_group g"
		" WHERE ((owner, source) = ($1::oid, $2) OR node_group = $3)"
		"  AND (has_definitions OR EXISTS ("
		"   SELECT FROM tandem.route_group r JOIN tandem.known_table USING (group_id)"
		"   WHERE (r.owner, r.source, r.node_group) = (g.owner, g.source, g.node_group)"
		"    AND (had_router OR had_mask) AND gone_at IS NULL))"
		" ORDER BY (node_group = $3) IS TRUE DESC, owner = $1::oid DESC, source LIMIT 1",
		3, catalog_owner(), source, group));

	return found != NIL ? linitial(found) : NULL;
}

/* Insert a group's row, and return its id. */
int64
group_catalog_insert(const char *source, const char *group)
{
	CatalogResult *result = catalog_query(
		"INSERT INTO tandem.route_group (owner, source, node_group)"
		" VALUES ($1::oid, $2, $3) RETURNING group_id",
		3, catalog_owner(), source, group);

	return row_int64(catalog_first_row(result), "group_id");
}

/*
 * Insert a row for each group that has definitions for a source but no row, as after version 0.1.
 * It is marked as sent, and gets an approval by name for each table that has a definition, which
 * says whether that was a router or a mask.
 */
void
group_catalog_insert_missing(const char *source)
{
	(void) catalog_query(
		"WITH defined AS ("
		"  SELECT node_group, table_name, true AS routed, false AS masked"
		"  FROM tandem.router JOIN tandem.router_table USING (router_id)"
		"  WHERE owner = $1::oid AND source = $2"
		"  UNION ALL"
		"  SELECT node_group, table_name, false, exclude_columns IS NOT NULL OR masks <> '{}'"
		"  FROM tandem.mapping WHERE owner = $1::oid AND source = $2),"
		" groups AS ("
		"  INSERT INTO tandem.route_group (owner, source, node_group, sent, guards_columns)"
		"  SELECT $1::oid, $2, node_group, true, bool_or(masked) FROM defined GROUP BY node_group"
		"  ON CONFLICT DO NOTHING RETURNING group_id, node_group)"
		" INSERT INTO tandem.known_table (group_id, table_name, had_router, had_mask)"
		" SELECT group_id, table_name, bool_or(routed), bool_or(masked)"
		" FROM defined JOIN groups USING (node_group) GROUP BY group_id, table_name",
		2, catalog_owner(), source);
}

/* Write a group's lineage, sent and guards_columns, if any of them has changed. */
void
group_catalog_update(const GroupState *group)
{
	(void) catalog_query(
		"UPDATE tandem.route_group SET (lineage, sent, guards_columns) = ($2, $3::bool, $4::bool)"
		" WHERE group_id = $1::bigint"
		"  AND (lineage, sent, guards_columns) IS DISTINCT FROM ($2, $3::bool, $4::bool)",
		4, int_text(group->id), group->lineage, bool_text(group->sent),
		bool_text(group->guards_columns));
}

/* Set what happens to a group's new tables: "withhold" or "send". */
void
group_catalog_set_new_tables(int64 group_id, const char *new_tables)
{
	(void) catalog_query("UPDATE tandem.route_group SET new_tables = $2"
						 " WHERE group_id = $1::bigint",
						 2, int_text(group_id), new_tables);
}

/* Raise a group's version, which tells streams to load its routing again. */
void
group_catalog_raise_version(int64 group_id)
{
	(void) catalog_query("UPDATE tandem.route_group SET version = version + 1"
						 " WHERE group_id = $1::bigint",
						 1, int_text(group_id));
}

/* Return a group's KnownTables, oldest first.  A group_id of zero has none. */
List *
known_catalog_read(int64 group_id)
{
	CatalogResult *result = catalog_query(
		"SELECT known_id, definition, relid, table_name, columns, inputs, had_router, had_mask,"
		"  revision, gone_at IS NOT NULL AS is_gone,"
		"  coalesce(gone_at < now() - interval '7 days', false) AS has_expired"
		" FROM tandem.known_table WHERE group_id = $1::bigint ORDER BY known_id",
		1, int_text(group_id));
	List *records = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		const CatalogRow *row = lfirst(cell);
		KnownTable *record = palloc(sizeof(KnownTable));

		*record = (KnownTable) {
			.id = row_int64(row, "known_id"),
			.definition = row_int64(row, "definition"),
			.oid = row_oid(row, "relid"),
			.name = row_text(row, "table_name"),
			.columns = row_text_list(row, "columns"),
			.inputs = row_text_list(row, "inputs"),
			.had_router = row_bool(row, "had_router"),
			.had_mask = row_bool(row, "had_mask"),
			.revision = (int) row_int64(row, "revision"),
			.is_gone = row_bool(row, "is_gone"),
			.has_expired = row_bool(row, "has_expired"),
		};
		records = lappend(records, record);
	}
	return records;
}

/* Insert a record, or update it if it has an id, and return the id. */
int64
known_catalog_save(int64 group_id, const KnownTable *record)
{
	CatalogResult *result = catalog_query(
		"INSERT INTO tandem.known_table (known_id, group_id, definition, relid, table_name,"
		"  columns, inputs, had_router, had_mask, revision, gone_at)"
		" VALUES (coalesce($1::bigint, nextval('tandem.known_table_known_id_seq')), $2::bigint,"
		"  $3::bigint, $4::oid, $5, $6::text[], $7::text[], $8::bool, $9::bool, $10::int,"
		"  CASE WHEN $11::bool THEN now() END)"
		" ON CONFLICT (known_id) DO UPDATE"
		" SET (relid, table_name, columns, had_router, had_mask, revision, gone_at)"
		"  = (excluded.relid, excluded.table_name, excluded.columns, excluded.had_router,"
		"   excluded.had_mask, excluded.revision, excluded.gone_at)"
		" RETURNING known_id",
		11, record->id != 0 ? int_text(record->id) : NULL, int_text(group_id),
		int_text(record->definition), int_text(record->oid), record->name,
		array_of_texts(record->columns), array_of_texts(record->inputs),
		bool_text(record->had_router), bool_text(record->had_mask), int_text(record->revision),
		bool_text(record->is_gone));

	return row_int64(catalog_first_row(result), "known_id");
}

/* Insert an input record that has only the table's name and the columns that are read. */
void
known_catalog_insert_input(int64 group_id, int64 definition, const char *table_name, List *columns)
{
	(void) catalog_query(
		"INSERT INTO tandem.known_table (group_id, definition, table_name, inputs)"
		" VALUES ($1::bigint, $2::bigint, $3, $4::text[])",
		4, int_text(group_id), int_text(definition), table_name, array_of_texts(columns));
}

/* Delete a record.  An id of zero, which an unsaved one has, deletes nothing. */
void
known_catalog_delete(int64 known_id)
{
	(void) catalog_query("DELETE FROM tandem.known_table WHERE known_id = $1::bigint",
						 1, int_text(known_id));
}

/* Delete a group's records for routers and mappings that no longer exist. */
void
known_catalog_delete_orphans(int64 group_id)
{
	(void) catalog_query(
		"DELETE FROM tandem.known_table WHERE group_id = $1::bigint AND definition <> 0"
		" AND definition NOT IN (SELECT router_id FROM tandem.router"
		"  UNION ALL SELECT -mapping_id FROM tandem.mapping)",
		1, int_text(group_id));
}
