/*-------------------------------------------------------------------------
 * record.c
 *	  Store on a target what a destination has been given of the source's definitions.
 *
 * The records are in tandem_meta, and are committed together with the statements that they tell of.
 * So they are right after any crash.  Whoever writes them holds record_lock().
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/follow/internal.h"

#define SHAPE_COLUMNS \
	"source_oid, version, applied, is_held, owed_since, until, was_loosened, filenode, shape"
#define NUM_SHAPE_COLUMNS 9

#define SELECT_PAST "SELECT catalog, source_oid, objects, name FROM " PAST_TABLE

/* Wait until no other session is changing the target's definitions, and keep all others from it. */
void
record_lock(Remote *target)
{
	(void) remote_exec(target, "SELECT pg_advisory_lock(" DEFINITIONS_LOCK_KEY ")");
}

void
record_unlock(Remote *target)
{
	(void) remote_exec(target, "SELECT pg_advisory_unlock(" DEFINITIONS_LOCK_KEY ")");
}

/* Create a destination's tables for the records, unless they exist, and commit. */
void
record_create(Remote *target, const char *token)
{
	meta_begin(target);
	(void) remote_exec(
		target,
		psprintf("CREATE TABLE IF NOT EXISTS " SHAPES_TABLE " (source_oid oid PRIMARY KEY,"
				 " version bigint NOT NULL, applied bigint NOT NULL, is_held boolean NOT NULL,"
				 " owed_since pg_lsn NOT NULL, until pg_lsn NOT NULL,"
				 " was_loosened boolean NOT NULL, filenode oid NOT NULL, shape text[]);"
				 "CREATE TABLE IF NOT EXISTS " PAST_TABLE " (catalog oid, source_oid oid,"
				 " name text, objects text NOT NULL, PRIMARY KEY (source_oid, catalog));"
				 "COMMIT",
				 token, token));
}

/* Return a destination's shapes, or NIL if it has no records yet. */
List *
record_read_shapes(Remote *target, const char *token)
{
	char *table = psprintf(SHAPES_TABLE, token);
	List *shapes = NIL;
	PGresult *result;

	if (!remote_bool(remote_query(target, "SELECT to_regclass($1) IS NOT NULL", 1, table), 0, 0))
		return NIL;
	result = remote_exec(target, psprintf("SELECT " SHAPE_COLUMNS " FROM %s ORDER BY 1", table));
	for (int row = 0; row < PQntuples(result); row++)
	{
		Shape *shape = palloc(sizeof(Shape));

		*shape = (Shape) {.oid = remote_int(result, row, 0),
						  .version = remote_int(result, row, 1),
						  .applied = remote_int(result, row, 2),
						  .is_held = remote_bool(result, row, 3),
						  .owed_since = text_to_lsn(PQgetvalue(result, row, 4)),
						  .until = text_to_lsn(PQgetvalue(result, row, 5)),
						  .was_loosened = remote_bool(result, row, 6),
						  .filenode = remote_int(result, row, 7)};
		shape_parse(shape, PQgetvalue(result, row, 8));
		shapes = lappend(shapes, shape);
	}
	return shapes;
}

/* Store some shapes, and remove those of the tables with the "removed" OIDs. */
void
record_write_shapes(Remote *target, const char *token, List *shapes, List *removed)
{
	List *columns[NUM_SHAPE_COLUMNS] = {NIL};
	const char *params[NUM_SHAPE_COLUMNS];
	ListCell *cell;

	removed = list_copy(removed);
	foreach(cell, shapes)
	{
		const Shape *shape = lfirst(cell);
		const char *values[NUM_SHAPE_COLUMNS] = {
			int_text(shape->oid), int_text(shape->version), int_text(shape->applied),
			bool_text(shape->is_held), lsn_text(shape->owed_since), lsn_text(shape->until),
			bool_text(shape->was_loosened), int_text(shape->filenode), shape_text(shape)};

		for (int i = 0; i < NUM_SHAPE_COLUMNS; i++)
			columns[i] = lappend(columns[i], unconstify(char *, values[i]));
		removed = lappend_oid(removed, shape->oid);
	}
	if (removed == NIL)
		return;
	for (int i = 0; i < NUM_SHAPE_COLUMNS; i++)
		params[i] = array_of_texts(columns[i]);
	(void) remote_query(
		target, psprintf("DELETE FROM " SHAPES_TABLE " WHERE source_oid = ANY ($1::oid[])", token),
		1, array_of_oids(removed));
	(void) remote_query_array(
		target,
		psprintf("INSERT INTO " SHAPES_TABLE " SELECT unnest($1::oid[]), unnest($2::bigint[]),"
				 " unnest($3::bigint[]), unnest($4::bool[]), unnest($5::pg_lsn[]),"
				 " unnest($6::pg_lsn[]), unnest($7::bool[]), unnest($8::oid[]),"
				 " unnest($9::text[])::text[]",
				 token),
		NUM_SHAPE_COLUMNS, params);
}

/* Store the filenodes of some shapes, unless a pass has moved on.  This needs no lock. */
void
record_filenodes(Remote *target, const char *token, List *shapes)
{
	List *oids = NIL;
	List *versions = NIL;
	List *filenodes = NIL;
	ListCell *cell;

	foreach(cell, shapes)
	{
		const Shape *shape = lfirst(cell);

		oids = lappend_oid(oids, shape->oid);
		versions = lappend(versions, int_text(shape->applied));
		filenodes = lappend_oid(filenodes, shape->filenode);
	}
	(void) remote_query(target,
						psprintf("UPDATE " SHAPES_TABLE " s SET filenode = w.filenode"
								 " FROM unnest($1::oid[], $2::bigint[], $3::oid[])"
								 "  w(oid, applied, filenode)"
								 " WHERE (source_oid, s.applied) = (w.oid, w.applied)",
								 token),
						3, array_of_oids(oids), array_of_texts(versions), array_of_oids(filenodes));
}

/* Is the applied version of a shape still the one that the target has? */
bool
record_has_version(Remote *target, const char *token, const Shape *shape)
{
	PGresult *found = remote_query(
		target,
		psprintf("SELECT FROM " SHAPES_TABLE " WHERE source_oid = $1::oid AND applied = $2::bigint",
				 token),
		2, int_text(shape->oid), int_text(shape->applied));

	return PQntuples(found) > 0;
}

static List *
parse_past(const PGresult *result)
{
	List *records = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		PastRecord *record = palloc(sizeof(PastRecord));

		*record = (PastRecord) {remote_int(result, row, 0), remote_int(result, row, 1),
								PQgetvalue(result, row, 2), remote_text(result, row, 3)};
		records = lappend(records, record);
	}
	return records;
}

/* Return a destination's PastRecords. */
List *
record_read_past(Remote *target, const char *token)
{
	return parse_past(remote_exec(target, psprintf(SELECT_PAST, token)));
}

/* Likewise, but of the relations only those that have one of some OIDs or names. */
List *
record_read_some_past(Remote *target, const char *token, List *oids, List *names)
{
	return parse_past(remote_query(
		target,
		psprintf(SELECT_PAST " WHERE name IS NULL OR source_oid = ANY ($1::oid[])"
							 " OR name = ANY ($2::text[])",
				 token),
		2, array_of_oids(oids), array_of_texts(names)));
}

/* Store or remove some PastRecords. */
void
record_write_past(Remote *target, const char *token, List *records)
{
	List *catalogs = NIL;
	List *oids = NIL;
	List *names = NIL;
	List *texts = NIL;
	ListCell *cell;

	if (records == NIL)
		return;
	foreach(cell, records)
	{
		const PastRecord *record = lfirst(cell);

		catalogs = lappend_oid(catalogs, record->catalog);
		oids = lappend_oid(oids, record->oid);
		names = lappend(names, record->name);
		texts = lappend(texts, record->objects);
	}
	(void) remote_query(target,
						psprintf("DELETE FROM " PAST_TABLE " WHERE (catalog, source_oid) IN"
								 " (SELECT * FROM unnest($1::oid[], $2::oid[]))",
								 token),
						2, array_of_oids(catalogs), array_of_oids(oids));

	/* A name is stored as a server prints an array, since it is compared with such texts. */
	(void) remote_query(
		target,
		psprintf("INSERT INTO " PAST_TABLE " SELECT a, b, name::text[]::text, objects"
				 " FROM unnest($1::oid[], $2::oid[], $3::text[], $4::text[]) w(a, b, name, objects)"
				 " WHERE objects IS NOT NULL ON CONFLICT DO NOTHING",
				 token),
		4, array_of_oids(catalogs), array_of_oids(oids), array_of_texts(names),
		array_of_texts(texts));
}
