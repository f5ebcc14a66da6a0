/*-------------------------------------------------------------------------
 * shared_tables_catalog.c
 *	  The statements on tandem.shared_table.
 *
 * A row identifies its table in two ways, and a match by either counts.  The names of the node and
 * the table still hold after the target has been restored from a dump.  The database's identity and
 * the table's OID still hold after the table has been renamed, and under another node's name.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "job/catalog.h"

/* Is any table of any node shared?  If not, callers can skip their round trips to the target. */
bool
shared_tables_exist(void)
{
	return catalog_query("SELECT FROM tandem.shared_table LIMIT 1", 0)->rows != NIL;
}

/* Record tables of a node as shared.  Their names and OIDs must be in the same order. */
void
shared_tables_insert(const char *node, const SharedTableSet *tables)
{
	(void) catalog_query(
		"INSERT INTO tandem.shared_table (target, database, table_name, relid)"
		" SELECT DISTINCT $1, $4, * FROM unnest($2::text[], $3::oid[]) t"
		" ON CONFLICT (target, table_name) DO UPDATE"
		" SET (database, relid) = (excluded.database, excluded.relid)",
		4, node, array_of_texts(tables->names), array_of_oids(tables->oids), tables->database);
}

/*
 * Delete the rows of some tables that were recorded under this node, or under one that has been
 * dropped.  Another node's rows stay, since it may be a physical copy that still has the other
 * rows.
 */
void
shared_tables_delete(const char *node, const SharedTableSet *tables)
{
	(void) catalog_query(
		"DELETE FROM tandem.shared_table WHERE coalesce(target, $1) = $1"
		" AND (target = $1 AND table_name IN (SELECT unnest($2::text[]))"
		"  OR database = $4 AND relid IN (SELECT unnest($3::oid[])))",
		4, node, array_of_texts(tables->names), array_of_oids(tables->oids), tables->database);
}

/*
 * Return the names that are recorded for a node, and the OIDs that are recorded for the database
 * which it now leads to.  The two lists need not be of the same tables.
 */
SharedTableSet
shared_tables_read(const char *node, char *database)
{
	const CatalogRow *row = catalog_first_row(
		catalog_query("SELECT array_agg(table_name) FILTER (WHERE target = $1) AS names,"
					  "  array_agg(relid) FILTER (WHERE database = $2) AS oids"
					  " FROM tandem.shared_table WHERE target = $1 OR database = $2",
					  2, node, database));
	SharedTableSet tables = {.database = database, .names = row_text_list(row, "names")};
	List *oids = row_text_list(row, "oids");
	ListCell *cell;

	foreach(cell, oids)
		tables.oids = lappend_oid(tables.oids, (Oid) text_to_int(lfirst(cell)));
	return tables;
}

/*
 * Unlink the rows of a node that is being dropped from its name, which may come to mean another
 * database.  The rows stay, because their database may come back under another name.  Those from
 * version 0.1 do not say which database that is, and are deleted.
 */
void
shared_tables_forget_node(const char *node)
{
	(void) catalog_query("WITH unknown AS (DELETE FROM tandem.shared_table"
						 "  WHERE target = $1 AND database IS NULL)"
						 " UPDATE tandem.shared_table SET target = NULL"
						 " WHERE target = $1 AND database IS NOT NULL",
						 1, node);
}

/* Has a compare found rows on the target only, in the table with this name on the source? */
bool
job_table_has_extra_rows(int64 job_id, const char *table_name)
{
	CatalogResult *result = catalog_query(
		"SELECT FROM tandem.job_table WHERE job_id = $1::bigint AND table_name = $2 AND extra > 0",
		2, int_text(job_id), table_name);

	return result->rows != NIL;
}
