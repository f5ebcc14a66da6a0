/*-------------------------------------------------------------------------
 * catalog.c
 *	  The statements with which the guards look for streams, jobs and rows of any role.
 *
 * The guards must also work after the library has been upgraded and before ALTER EXTENSION UPDATE.
 * All statements but the one that deletes therefore use only what every released version has.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "guard/internal.h"

/* Is a stream in the server, timeline and database that created it? */
#define CREATED_HERE_SQL "home = (TABLE tandem.home)"

#define STREAMS_SQL                                                               \
	"SELECT name, pg_get_userbyid(owner) AS owner_name, owner, source,"           \
	" 'pg_tandem_' || token AS slot_prefix, " CREATED_HERE_SQL " AS created_here" \
	" FROM tandem.stream s"

/* Convert a row of STREAMS_SQL.  NULL gives NULL. */
static GuardedStream *
stream_from_row(const CatalogRow *row)
{
	GuardedStream *stream;

	if (row == NULL)
		return NULL;
	stream = palloc(sizeof(GuardedStream));
	stream->name = row_text(row, "name");
	stream->owner_name = row_text(row, "owner_name");
	stream->owner_sql = row_text(row, "owner");
	stream->source = row_text(row, "source");
	stream->slot_prefix = row_text(row, "slot_prefix");
	stream->created_here = row_bool(row, "created_here");
	return stream;
}

/* Return the role that owns the extension. */
Oid
guard_read_extension_owner(void)
{
	CatalogResult *result = catalog_query_any_version(
		"SELECT extowner FROM pg_extension WHERE extname = 'pg_tandem'", 0);

	return row_oid(catalog_require_row(result, "extension"), "extowner");
}

/* Return a GuardedStream for each stream, starting with those that were created here. */
List *
guard_list_streams(void)
{
	CatalogResult *result =
		catalog_query_any_version(STREAMS_SQL " ORDER BY created_here DESC, name", 0);
	List *streams = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
		streams = lappend(streams, stream_from_row(lfirst(cell)));
	return streams;
}

/* Return the first by name of the streams that were created here, or NULL if there is none. */
GuardedStream *
guard_find_any_stream(void)
{
	static const char sql[] = STREAMS_SQL " WHERE " CREATED_HERE_SQL " ORDER BY name LIMIT 1";

	return stream_from_row(catalog_first_row(catalog_query_any_version(sql, 0)));
}

/*
 * Likewise, among those that have a node as their source or as a destination.  The node "local"
 * never counts, as it exists without a foreign server.
 */
GuardedStream *
guard_find_stream_using_node(const char *node)
{
	static const char sql[] =
		STREAMS_SQL
		" WHERE " CREATED_HERE_SQL " AND $1 <> 'local'"
		" AND (source = $1 OR $1 IN (SELECT target FROM tandem.destination d"
		"  WHERE d.stream_id = s.stream_id)) ORDER BY name LIMIT 1";

	return stream_from_row(catalog_first_row(catalog_query_any_version(sql, 1, node)));
}

/* Likewise, among those that a role owns. */
GuardedStream *
guard_find_stream_of_role(Oid role)
{
	static const char sql[] =
		STREAMS_SQL " WHERE owner = $1::oid AND " CREATED_HERE_SQL " ORDER BY name LIMIT 1";

	return stream_from_row(catalog_first_row(catalog_query_any_version(sql, 1, int_text(role))));
}

/* Return the id of a running job that a role owns, or zero if it has none. */
int64
guard_find_running_job_of_role(Oid role)
{
	const CatalogRow *row = catalog_first_row(
		catalog_query_any_version("SELECT job_id FROM tandem.job WHERE owner = $1::oid"
								  " AND tandem.job_state(job_id, state) = 'running' LIMIT 1",
								  1, int_text(role)));

	return row != NULL ? row_int64(row, "job_id") : 0;
}

/* In a sql_drop event trigger, return the names of the foreign servers that were dropped. */
List *
guard_list_dropped_servers(void)
{
	CatalogResult *result = catalog_query_any_version(
		"SELECT object_name FROM pg_event_trigger_dropped_objects() WHERE object_type = 'server'",
		0);
	List *names = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
		names = lappend(names, row_text(lfirst(cell), "object_name"));
	return names;
}

/* Return an OwnerColumn for each of the extension's tables that has the trigger note_owner. */
List *
guard_list_owner_columns(void)
{
	CatalogResult *result = catalog_query_any_version(
		"SELECT attrelid, attnum FROM pg_trigger JOIN pg_attribute"
		"  ON (attrelid, attname) = (tgrelid, 'owner') JOIN pg_class c ON c.oid = tgrelid"
		" WHERE relnamespace = 'tandem'::regnamespace AND tgname = 'note_owner'",
		0);
	List *columns = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		OwnerColumn *column = palloc(sizeof(OwnerColumn));

		column->table = row_oid(lfirst(cell), "attrelid");
		column->attnum = (int) row_int64(lfirst(cell), "attnum");
		columns = lappend(columns, column);
	}
	return columns;
}

/* Delete all rows that a role owns.  Any new table with an "owner" column must be added here. */
void
guard_delete_rows_of_role(Oid role)
{
	(void) catalog_query(
		"WITH destinations AS (DELETE FROM tandem.destination d USING tandem.stream s"
		"   WHERE d.stream_id = s.stream_id AND owner = $1::oid),"
		" jobs AS (DELETE FROM tandem.job WHERE owner = $1::oid),"
		" routers AS (DELETE FROM tandem.router WHERE owner = $1::oid),"
		" mappings AS (DELETE FROM tandem.mapping WHERE owner = $1::oid),"
		" relations AS (DELETE FROM tandem.routed_relation WHERE owner = $1::oid),"
		" groups AS (DELETE FROM tandem.route_group WHERE owner = $1::oid),"
		" boundaries AS (DELETE FROM tandem.boundary_sets WHERE owner = $1::oid),"
		" fences AS (DELETE FROM tandem.fence WHERE owner = $1::oid),"
		" durations AS (DELETE FROM tandem.durations WHERE owner = $1::oid)"
		" DELETE FROM tandem.stream WHERE owner = $1::oid",
		1, int_text(role));
}
