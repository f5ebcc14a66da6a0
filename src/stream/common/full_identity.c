/*-------------------------------------------------------------------------
 * full_identity.c
 *	  Give a table REPLICA IDENTITY FULL, unless that conflicts with another publication.
 *
 * PostgreSQL refuses updates and deletes on a table if one of its publications
 * leaves out a column of its replica identity.  With a full identity, any column
 * list counts as that, and from version 18 so does a generated column that is not
 * published.  If such a publication is created later, we make a key the table's
 * identity again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/ddl.h"
#include "stream/common/internal.h"

/* The OIDs of the table "c" and of the partitioned tables above it. */
#define SELF_AND_ANCESTORS_SQL \
	"(SELECT c.oid UNION SELECT relid FROM pg_partition_ancestors(c.oid))"

/* The condition that publication "p" includes table "c" but not its stored generated columns. */
#define OMITS_GENERATED_COLUMNS_SQL                                                               \
	"pubgencols <> 's' AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid"               \
	"  AND attgenerated = 's' AND NOT attisdropped)"                                              \
	" AND (puballtables OR EXISTS (SELECT FROM pg_class a WHERE a.oid IN " SELF_AND_ANCESTORS_SQL \
	"  AND (p.oid IN (SELECT prpubid FROM pg_publication_rel WHERE prrelid = a.oid)"              \
	"   OR p.oid IN (SELECT pnpubid FROM pg_publication_namespace"                                \
	"    WHERE pnnspid = a.relnamespace))))"

/*
 * Return an SQL expression of the pg_class row "c", for a server of this version.  Its value is the
 * name of a publication, not a stream's, that conflicts with a full identity of the table, or null
 * if there is none.  Column lists, and so conflicts, are new in version 15.
 */
char *
full_identity_obstacle_sql(int version)
{
	if (version < 150000)
		return "NULL::name";
	return psprintf(
		"(SELECT pubname FROM pg_publication p"
		" WHERE (pubupdate OR pubdelete) AND NOT " IS_OUR_PUBLICATION_SQL
		"  AND (EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid"
		"   AND prattrs IS NOT NULL AND prrelid IN " SELF_AND_ANCESTORS_SQL
		"   AND (prrelid = c.oid OR pubviaroot))%s)"
		" ORDER BY 1 LIMIT 1)",
		version >= 180000 ? " OR " OMITS_GENERATED_COLUMNS_SQL : "");
}

/*
 * Return a query for the tables "c" that meet a condition, whose full identity makes their updates
 * fail, and that have a key with which they would not.  The server must be of version 15 or later.
 *
 * The columns are oid, table_name, publication (the one that conflicts) and revert_sql, which is
 * the statement that makes the key the table's identity.
 */
char *
full_identity_conflicts_sql(int version, const char *condition)
{
	return psprintf(
		"SELECT c.oid, c.oid::regclass AS table_name, theirs AS publication,"
		"  format('ALTER TABLE ONLY %%s REPLICA IDENTITY %%s', c.oid::regclass, identity)"
		"  AS revert_sql"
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
 * Give a table REPLICA IDENTITY FULL, in a transaction of its own.  The caller checked the table
 * before it was locked, so we check it again.  If it fails now, we roll back without an error, and
 * the caller's next check reports it.
 */
void
full_identity_set(Remote *source, const TableInfo *table)
{
	PGresult *fit;

	elog(DEBUG1, "pg_tandem is setting REPLICA IDENTITY FULL on table %s of node \"%s\"",
		 table->name, source->node->name);
	ddl_begin_exclusive(source,
						psprintf("ALTER TABLE %s REPLICA IDENTITY FULL", table->only),
						table->oid, psprintf("give table %s a full identity", table->name));
	fit = remote_query(source,
					   psprintf("SELECT FROM pg_class c WHERE oid = $1::oid AND relreplident = 'f'"
								" AND NOT " HAS_VIRTUAL_COLUMN_SQL " AND %s IS NULL",
								full_identity_obstacle_sql(source->version)),
					   1, int_text(table->oid));
	(void) remote_exec(source, PQntuples(fit) > 0 ? "COMMIT" : "ROLLBACK");
}

/*
 * Make a key the identity of each table in a stream's publications whose full identity conflicts
 * with another publication.  If there is such a table, this first rolls back the connection's open
 * transaction, and returns true.
 */
bool
full_identity_revert(Remote *source, const char *publication)
{
	PGresult *conflicts;

	if (source->version < 150000)
		return false;
	conflicts = remote_query(
		source,
		full_identity_conflicts_sql(
			source->version,
			"c.oid IN (SELECT prrelid FROM pg_publication_rel, pg_publication p"
			" WHERE p.oid = prpubid AND starts_with(pubname, $1))"),
		1, publication);
	if (PQntuples(conflicts) == 0)
		return false;

	(void) remote_exec(source, "ROLLBACK");
	for (int row = 0; row < PQntuples(conflicts); row++)
	{
		Oid table = remote_int(conflicts, row, 0);
		const char *name = PQgetvalue(conflicts, row, 1);
		const char *revert_sql = PQgetvalue(conflicts, row, 3);

		ddl_begin_exclusive(source, revert_sql, table,
							psprintf("take the full identity from table %s", name));
		(void) remote_exec(source, "COMMIT");
	}
	return true;
}
