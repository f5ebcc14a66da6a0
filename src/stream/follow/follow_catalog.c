/*-------------------------------------------------------------------------
 * follow_catalog.c
 *	  Read what decides a destination's definitions, and write the rows of tandem.schema_changes.
 *
 * Those rows only show what happens.  The records on the target say what has been done.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/follow/internal.h"

/* So many of a destination's changes that are done are kept. */
#define KEPT_CHANGES "10000"

/* Return a text that changes with all settings that decide what a destination is to be given. */
char *
follow_read_settings(int64 destination_id)
{
	CatalogResult *result = catalog_query(
		"SELECT md5(ROW(tables, exclude, ddl, trust_owners, r.version)::text) AS settings"
		" FROM tandem.destination JOIN tandem.stream USING (stream_id)"
		"  JOIN tandem.destination_routing r USING (destination_id)"
		" WHERE destination_id = $1::bigint",
		1, int_text(destination_id));

	return row_text(catalog_require_row(result, "destination"), "settings");
}

/* Return the LSN before which a destination is known to have all shapes, or an invalid one. */
XLogRecPtr
follow_read_carried_lsn(int64 destination_id)
{
	CatalogResult *result = catalog_query(
		"SELECT shapes_lsn FROM tandem.destination WHERE destination_id = $1::bigint", 1,
		int_text(destination_id));

	return row_lsn(catalog_require_row(result, "destination"), "shapes_lsn");
}

/*
 * Return a text that changes whenever a destination finds that its source was restored.  Such a
 * source may be on the same timeline, but gives the OIDs that it has lost to other objects.
 */
char *
follow_read_last_restore(int64 destination_id)
{
	CatalogResult *result = catalog_query(
		"SELECT coalesce(extract(epoch FROM restored_at), 0) AS restore FROM tandem.destination"
		" WHERE destination_id = $1::bigint",
		1, int_text(destination_id));

	return row_text(catalog_require_row(result, "destination"), "restore");
}

/* Add some SchemaChanges to a destination's.  What fails in both kinds of pass is shown once. */
void
schema_changes_add(int64 destination_id, List *changes)
{
	ListCell *cell;

	if (changes == NIL)
		return;
	catalog_begin();
	foreach(cell, changes)
	{
		const SchemaChange *change = lfirst(cell);

		(void) catalog_query(
			"INSERT INTO tandem.schema_change (destination_id, object, statement, method, status,"
			"  error, error_code, source_oid, happened_at)"
			" SELECT destination_id, $2, $3, $4, $5, $6, $7, $8::oid, coalesce(timestamptz"
			"  '2000-01-01 UTC' + nullif($9::bigint, 0) * interval '1 us', clock_timestamp())"
			" FROM tandem.destination d WHERE destination_id = $1::bigint"
			"  AND NOT ($4 = 'background' AND $5 <> 'done' AND EXISTS ("
			"   SELECT FROM tandem.schema_change"
			"   WHERE destination_id = d.destination_id AND status <> 'done'"
			"    AND method = 'in_order'"
			"    AND object = $2)) FOR KEY SHARE",
			9, int_text(destination_id), change->object, change->statement, change->method,
			change->status, change->error,
			change->sqlstate != 0 ? sqlstate_text(change->sqlstate) : NULL, int_text(change->table),
			int_text(change->tried_at));
	}
	(void) catalog_query(
		"DELETE FROM tandem.schema_change WHERE destination_id = $1::bigint AND status = 'done'"
		" AND change_id <= (SELECT change_id FROM tandem.schema_change"
		"  WHERE destination_id = $1::bigint ORDER BY 1 DESC OFFSET " KEPT_CHANGES " LIMIT 1)",
		1, int_text(destination_id));
	catalog_commit();
}

/* Replace those of a destination's changes that one kind of pass has yet to make. */
void
schema_changes_replace_open(int64 destination_id, bool in_background, List *changes)
{
	catalog_begin();
	(void) catalog_query("DELETE FROM tandem.schema_change"
						 " WHERE destination_id = $1::bigint AND status <> 'done' AND method = $2",
						 2, int_text(destination_id),
						 in_background ? METHOD_BACKGROUND : METHOD_IN_ORDER);
	schema_changes_add(destination_id, changes);
	catalog_commit();
}

/* Return the row that shows a table's resync while that is to come. */
SchemaChange *
change_for_resync(Oid table, const char *name)
{
	SchemaChange *change = palloc0(sizeof(SchemaChange));

	change->object = psprintf("table %s", name);
	change->method = METHOD_RESYNC;
	change->status = STATUS_WAITING;
	change->table = table;
	return change;
}

/* Show that a table is waiting for a resync. */
void
schema_changes_add_resync(int64 destination_id, const TableState *table)
{
	schema_changes_add(destination_id,
					   list_make1(change_for_resync(table->source_oid, table->name)));
}

/* Show that the source's tables with some OIDs need no resync any more. */
void
schema_changes_finish_resyncs(int64 destination_id, List *oids)
{
	(void) catalog_query("UPDATE tandem.schema_change"
						 " SET status = 'done', happened_at = clock_timestamp()"
						 " WHERE destination_id = $1::bigint AND status = 'waiting'"
						 "  AND method = 'resync' AND source_oid IN (SELECT unnest($2::oid[]))",
						 2, int_text(destination_id), array_of_oids(oids));
}

/*
 * Return a change that has failed since a moment, on one of a stream's destinations or on any, and
 * that will go on failing unless somebody acts.  Returns NULL if there is none.
 */
SchemaChange *
schema_changes_find_failure(int64 stream_id, const char *target, bool in_background,
							TimestampTz since, char **failed_target)
{
	CatalogResult *result = catalog_query(
		"SELECT target, object, c.error, c.error_code"
		" FROM tandem.schema_change c JOIN tandem.destination USING (destination_id)"
		" WHERE stream_id = $1::bigint AND coalesce(target = $2, true) AND status <> 'done'"
		"  AND c.error_code IS NOT NULL AND ($3::bool OR method <> 'background')"
		"  AND happened_at > timestamptz '2000-01-01 UTC' + $4::bigint * interval '1 us'"
		" ORDER BY change_id",
		4, int_text(stream_id), target, bool_text(in_background), int_text(since));
	ListCell *cell;

	foreach(cell, result->rows)
	{
		const char *code = row_text(lfirst(cell), "error_code");
		SchemaChange *change = palloc0(sizeof(SchemaChange));

		change->sqlstate = MAKE_SQLSTATE(code[0], code[1], code[2], code[3], code[4]);
		change->object = row_text(lfirst(cell), "object");
		change->error = row_text(lfirst(cell), "error");
		*failed_target = row_text(lfirst(cell), "target");
		if (!sqlstate_is_retryable(change->sqlstate))
			return change;
	}
	return NULL;
}

/* Follow some TableRenames in the copy of a destination's table states, and in its exceptions. */
void
destination_rename_tables(int64 destination_id, List *renames)
{
	List *names = NIL;
	List *new_names = NIL;
	ListCell *cell;

	foreach(cell, renames)
	{
		names = lappend(names, ((TableRename *) lfirst(cell))->old_name);
		new_names = lappend(new_names, ((TableRename *) lfirst(cell))->new_name);
	}
	if (names != NIL)
		(void) catalog_query(
			"WITH renamed AS (UPDATE tandem.exception SET table_name = new_name"
			"  FROM unnest($2::text[], $3::text[]) r(old_name, new_name)"
			"  WHERE destination_id = $1::bigint AND table_name = old_name"
			"   AND new_name IS NOT NULL)"
			" DELETE FROM tandem.destination_table"
			" WHERE destination_id = $1::bigint AND table_name = ANY ($2::text[])",
			3, int_text(destination_id), array_of_texts(names), array_of_texts(new_names));
}

/*
 * Follow some TableRenames in a stream's rules.  Each destination comes here in its turn, and after
 * a crash again, so a rule goes by its table's OID.  That of a dropped table stays with the name.
 */
void
rules_follow_renames(int64 stream_id, List *renames, bool knows_oids)
{
	List *oids = NIL;
	List *old_names = NIL;
	List *new_names = NIL;
	ListCell *cell;

	foreach(cell, renames)
	{
		TableRename *rename = lfirst(cell);

		oids = lappend_oid(oids, rename->source_oid);
		old_names = lappend(old_names, rename->old_name);
		new_names = lappend(new_names, rename->new_name != NULL ? rename->new_name : "");
	}
	if (!knows_oids)
		(void) catalog_query(
			"UPDATE tandem.stream_rule SET source_oid = NULL WHERE stream_id = $1::bigint", 1,
			int_text(stream_id));
	if (renames != NIL)
		(void) catalog_query(
			"UPDATE tandem.stream_rule SET table_name = coalesce(nullif(new_name, ''), table_name),"
			"  source_oid = CASE WHEN new_name <> '' THEN r.oid END"
			" FROM unnest($2::oid[], $3::text[], $4::text[]) r(oid, old_name, new_name)"
			" WHERE stream_id = $1::bigint AND coalesce(source_oid = r.oid, table_name = old_name)",
			4, int_text(stream_id), array_of_oids(oids), array_of_texts(old_names),
			array_of_texts(new_names));
}
