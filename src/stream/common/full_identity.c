/*-------------------------------------------------------------------------
 * full_identity.c
 *	  Give a table REPLICA IDENTITY FULL, unless another publication cannot bear that.
 *
 * PostgreSQL refuses updates and deletes on a table if one of its publications leaves
 * out a column of its identity.  With a full identity, any column list counts as that,
 * and from version 18 so does a generated column that is not published.  If such a
 * publication comes later, the table gets a key as its identity again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/common/identity.h"
#include "stream/common/source_ddl.h"

#define LINEAGE_SQL "(SELECT c.oid UNION SELECT relid FROM pg_partition_ancestors(c.oid))"

/*
 * Return an expression of the pg_class row "c", for a server of this version: the name of
 * somebody else's publication that cannot bear a full identity of the table, or null.
 */
char *
full_identity_obstacle_sql(int version)
{
	if (version < 150000)
		return "NULL::name";
	return psprintf(
		"(SELECT pubname FROM pg_publication p"
		" WHERE (pubupdate OR pubdelete) AND NOT " IS_OUR_PUBLICATION_SQL
		"  AND (EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prattrs IS NOT NULL"
		"   AND prrelid IN " LINEAGE_SQL " AND (prrelid = c.oid OR pubviaroot))%s)"
		" ORDER BY 1 LIMIT 1)",
		version < 180000
			? ""
			: " OR pubgencols <> 's' AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid"
			  "  AND attgenerated = 's' AND NOT attisdropped)"
			  " AND (puballtables OR EXISTS (SELECT FROM pg_class a WHERE a.oid IN " LINEAGE_SQL
			  "  AND (p.oid IN (SELECT prpubid FROM pg_publication_rel WHERE prrelid = a.oid)"
			  "   OR p.oid IN (SELECT pnpubid FROM pg_publication_namespace"
			  "    WHERE pnnspid = a.relnamespace))))");
}

/*
 * Return a query for the tables "c" that meet a condition, and whose full identity makes their
 * updates fail where a key would not.  Its columns are the table's OID and name, the other
 * publication, and the statement that makes the key its identity.  It needs version 15.
 */
char *
full_identity_harm_sql(int version, const char *condition)
{
	return psprintf(
		"SELECT c.oid, c.oid::regclass, theirs, format('ALTER TABLE ONLY %%s REPLICA IDENTITY %%s',"
		"  c.oid::regclass, identity)"
		" FROM pg_class c, LATERAL (SELECT %s OFFSET 0) o(theirs), LATERAL ("
		"  SELECT CASE WHEN indisprimary THEN 'DEFAULT' ELSE format('USING INDEX %%I', relname) END"
		"  FROM pg_index JOIN pg_class i ON i.oid = indexrelid"
		"  WHERE indrelid = c.oid AND indisunique AND indisvalid AND indimmediate"
		"   AND indpred IS NULL AND indexprs IS NULL"
		"   AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid"
		"    AND attnum = ANY (indkey[0:indnkeyatts - 1])"
		"    AND (NOT attnotnull OR attgenerated <> ''))"
		"   AND NOT EXISTS (SELECT FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid"
		"    WHERE prrelid = c.oid AND (pubupdate OR pubdelete)"
		"     AND NOT prattrs::int2[] @> indkey[0:indnkeyatts - 1])"
		"  ORDER BY indisprimary DESC, indexrelid LIMIT 1) k(identity)"
		" WHERE EXISTS (SELECT FROM pg_publication WHERE NOT " IS_OUR_PUBLICATION_SQL ")"
		"  AND c.relreplident = 'f' AND theirs IS NOT NULL AND %s ORDER BY 1",
		full_identity_obstacle_sql(version), condition);
}

/*
 * Set a full identity, in a transaction of its own.  The table was checked before it was
 * locked, so it is checked again; if it fails now, it is left for the caller's next look.
 */
void
full_identity_set(Remote *source, const TableInfo *table)
{
	PGresult *fit;

	source_ddl_begin_exclusive(source, psprintf("ALTER TABLE %s REPLICA IDENTITY FULL", table->only),
							   table->oid, psprintf("give table %s a full identity", table->name));
	fit = remote_query(source,
					   psprintf("SELECT FROM pg_class c WHERE oid = $1::oid AND relreplident = 'f'"
								" AND NOT " HAS_VIRTUAL_COLUMN_SQL " AND %s IS NULL",
								full_identity_obstacle_sql(source->version)),
					   1, int_text(table->oid));
	(void) remote_exec(source, PQntuples(fit) > 0 ? "COMMIT" : "ROLLBACK");
}

/*
 * Take the full identity from those tables of a stream's publications that another publication
 * has come to need without it.  If there are any, this rolls back the caller's transaction
 * first, and returns true.
 */
bool
full_identity_revert(Remote *source, const char *publication)
{
	PGresult *harmed;

	if (source->version < 150000)
		return false;
	harmed = remote_query(
		source,
		full_identity_harm_sql(source->version,
							   "c.oid IN (SELECT prrelid FROM pg_publication_rel, pg_publication p"
							   " WHERE p.oid = prpubid AND starts_with(pubname, $1))"),
		1, publication);
	if (PQntuples(harmed) == 0)
		return false;

	(void) remote_exec(source, "ROLLBACK");
	for (int row = 0; row < PQntuples(harmed); row++)
	{
		source_ddl_begin_exclusive(source, PQgetvalue(harmed, row, 3), remote_int(harmed, row, 0),
								   psprintf("take the full identity from table %s",
											PQgetvalue(harmed, row, 1)));
		(void) remote_exec(source, "COMMIT");
	}
	return true;
}
