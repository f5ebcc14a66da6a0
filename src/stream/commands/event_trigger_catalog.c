/*-------------------------------------------------------------------------
 * event_trigger_catalog.c
 *	  The queries of the event triggers of streams.
 *
 * These read the system catalogs of the database in which the user's DDL runs.  A
 * stream's publications are recognized by their names, so the queries also find
 * those of a stream that another database runs.  The user's DDL must not fail for
 * want of ALTER EXTENSION UPDATE, so they work with any version of our catalog.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/commands/event_trigger_catalog.h"
#include "stream/common/common.h"

#define OUR_PUBLICATIONS_SQL "SELECT oid FROM pg_publication WHERE " IS_OUR_PUBLICATION_SQL

/* An array of the OIDs of table $1 and of all its partitions and inheritance children. */
#define TREE_OF_TABLE_SQL                               \
	"ARRAY(WITH RECURSIVE tree(oid) AS (SELECT $1::oid" \
	" UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = oid) TABLE tree)"

/*
 * Has an index been named in REPLICA IDENTITY USING INDEX for a table that a stream has?  If so,
 * return the names of both.
 */
bool
published_table_uses_index(Oid index, char **index_name, char **table_name)
{
	const CatalogRow *row = catalog_first_row(catalog_query_any_version(
		"SELECT indexrelid::regclass AS index_name, indrelid::regclass AS table_name"
		" FROM pg_index JOIN pg_class c ON c.oid = indrelid"
		"  JOIN pg_publication_rel ON prrelid = indrelid"
		" WHERE indexrelid = $1::oid AND indisreplident AND relreplident = 'i'"
		"  AND prpubid IN (" OUR_PUBLICATIONS_SQL ")",
		1, int_text(index)));

	if (row == NULL)
		return false;
	*index_name = row_text(row, "index_name");
	*table_name = row_text(row, "table_name");
	return true;
}

/* Convert the columns "oid" and "table_name" of a row. */
static PublishedTable *
published_table_from_row(const CatalogRow *row)
{
	PublishedTable *table = palloc0(sizeof(PublishedTable));

	table->oid = row_oid(row, "oid");
	table->name = row_text(row, "table_name");
	return table;
}

/*
 * Return a PublishedTable for each table that a stream has and that lacks a usable replica
 * identity.  We look only at "root" and the tables below it.  If that is InvalidOid, we look at all
 * tables that this transaction has locked for DDL, which is slow in a long migration.
 */
List *
published_tables_without_identity(Oid root)
{
	CatalogResult *result = catalog_query_any_version(
		"SELECT c.oid, c.oid::regclass AS table_name"
		" FROM pg_publication_rel r JOIN pg_class c ON c.oid = prrelid"
		" WHERE EXISTS (" OUR_PUBLICATIONS_SQL ") AND prpubid IN (" OUR_PUBLICATIONS_SQL ")"
		"  AND prrelid = ANY (CASE WHEN $1::oid <> 0 THEN " TREE_OF_TABLE_SQL
		"   ELSE ARRAY(SELECT relation FROM pg_locks WHERE pid = pg_backend_pid()"
		"    AND mode ~ 'Exclusive' AND mode !~ '^Row') END)"
		"  AND NOT " HAS_IDENTITY_SQL " GROUP BY c.oid ORDER BY c.oid",
		1, int_text(root));
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
		tables = lappend(tables, published_table_from_row(lfirst(cell)));
	return tables;
}

/*
 * Return a PublishedTable for each table that a stream has, whose full identity conflicts with
 * another publication, and that has a key to use instead.  We look only at "root" and the tables
 * below it, or at all if that is InvalidOid.
 *
 * A stream of this database that was created without full_identity does not count.  It has not set
 * the identity, so that is the user's own.
 */
List *
published_tables_with_identity_conflict(Oid root)
{
	/* The plan is kept under the statement's address, so we build that only once. */
	static char *sql = NULL;
	List *tables = NIL;
	ListCell *cell;

	if (PG_VERSION_NUM < 150000)
		return NIL;
	if (sql == NULL)
		sql = MemoryContextStrdup(
			TopMemoryContext,
			full_identity_conflicts_sql(
				PG_VERSION_NUM,
				"c.oid = ANY (CASE WHEN $1::oid <> 0 THEN " TREE_OF_TABLE_SQL
				"  ELSE ARRAY(SELECT prrelid FROM pg_publication_rel) END)"
				" AND EXISTS (SELECT FROM pg_publication_rel, pg_publication p"
				"  WHERE p.oid = prpubid AND prrelid = c.oid"
				"  AND " IS_OUR_PUBLICATION_SQL " AND NOT EXISTS (SELECT"
				"   FROM tandem.stream WHERE starts_with(pubname, 'pg_tandem_' || token)"
				"    AND NOT full_identity))"));
	foreach(cell, catalog_query_any_version(sql, 1, int_text(root))->rows)
	{
		const CatalogRow *row = lfirst(cell);
		PublishedTable *table = published_table_from_row(row);

		table->other_publication = row_text(row, "publication");
		table->revert_sql = row_text(row, "revert_sql");
		tables = lappend(tables, table);
	}
	return tables;
}

/* Return the OIDs of a table's entries in the publications of all streams. */
List *
published_table_entries(Oid table)
{
	CatalogResult *result = catalog_query_any_version(
		"SELECT oid FROM pg_publication_rel"
		" WHERE prrelid = $1::oid AND prpubid IN (" OUR_PUBLICATIONS_SQL ")",
		1, int_text(table));
	List *entries = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
		entries = lappend_oid(entries, row_oid(lfirst(cell), "oid"));
	return entries;
}

/* Does the START_REPLICATION command of some walsender of this database name this publication? */
bool
publication_has_walsender(const char *name)
{
	CatalogResult *result = catalog_query_any_version(
		"SELECT FROM pg_stat_activity WHERE backend_type = 'walsender'"
		" AND datname = current_database() AND strpos(query, '\"' || $1 || '\"') > 0",
		1, name);

	return result->count > 0;
}

/*
 * Return the name of a stream's publication that leaves out stored generated columns, or NULL if
 * there is none.  This needs version 18.
 */
char *
publication_find_without_generated_columns(void)
{
	const CatalogRow *row = catalog_first_row(catalog_query_any_version(
		"SELECT pubname FROM pg_publication WHERE pubgencols <> 's' AND " IS_OUR_PUBLICATION_SQL,
		0));

	return row != NULL ? row_text(row, "pubname") : NULL;
}
