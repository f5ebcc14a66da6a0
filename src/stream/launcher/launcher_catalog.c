/*-------------------------------------------------------------------------
 * launcher_catalog.c
 *	  Find the databases and the streams that the launcher must start.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_database.h"

#include "base/catalog.h"
#include "stream/launcher/launcher_catalog.h"

/*
 * Return the OIDs of the databases that allow connections and are not templates.  The launcher is
 * connected to no database, and so cannot use SQL for this.
 */
List *
launcher_list_databases(void)
{
	List *databases = NIL;
	Relation pg_database;
	SysScanDesc scan;
	HeapTuple tuple;

	catalog_begin();
	pg_database = table_open(DatabaseRelationId, AccessShareLock);
	scan = systable_beginscan(pg_database, InvalidOid, false, NULL, 0, NULL);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_database database = (Form_pg_database) GETSTRUCT(tuple);

		if (database->datallowconn && !database->datistemplate)
			databases = lappend_oid(databases, database->oid);
	}
	systable_endscan(scan);
	table_close(pg_database, AccessShareLock);
	catalog_commit();
	return databases;
}

/*
 * Return a StreamToLaunch for each stream, of any role, that belongs to the current database.  This
 * works before ALTER EXTENSION UPDATE too, for which the workers then wait.
 */
List *
launcher_list_streams(void)
{
	CatalogResult *result = catalog_query_any_version(
		"SELECT stream_id, owner::oid, name FROM tandem.stream WHERE home = (TABLE tandem.home)",
		0);
	List *streams = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		const CatalogRow *row = lfirst(cell);
		StreamToLaunch *stream = palloc(sizeof(StreamToLaunch));

		stream->id = row_int64(row, "stream_id");
		stream->owner = row_oid(row, "owner");
		stream->name = row_text(row, "name");
		streams = lappend(streams, stream);
	}
	return streams;
}
