/*-------------------------------------------------------------------------
 * large_objects.c
 *	  Transfer large objects from the source to the target, under their own OIDs.
 *
 * A copy's tasks and a cutover both use these steps: open a set of objects on the source, create
 * them empty on the target, copy their contents in chunks, and run the statements that give them
 * their comments, owners and grants.
 *
 * The macros with a doubled % are used as format strings.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/dump.h"
#include "copy/large_objects.h"

#define CHUNK_BYTES "65536"
#define CHUNKS_PER_FETCH "32"

/* A role's name, always quoted, because the target may have more keywords. */
#define QUOTED_ROLE(oid)                \
	"CASE " oid " WHEN 0 THEN 'PUBLIC'" \
	" ELSE '\"' || replace(pg_get_userbyid(" oid "), '\"', '\"\"') || '\"' END"
#define OWNER QUOTED_ROLE("lomowner")
#define GRANTOR QUOTED_ROLE("grantor")
#define GRANTEE QUOTED_ROLE("grantee")

/*
 * The statement for a row of aclexplode() of the object "m", run as the role that made the grant.
 */
#define GRANT_STATEMENT                                                                       \
	"format(CASE grantor WHEN lomowner THEN '%%2$s'"                                          \
	"  ELSE '" SET_GRANTOR "%%s; %%s RESET ROLE;' END, " GRANTOR ","                          \
	" format('GRANT %%s ON LARGE OBJECT %%s TO %%s%%s;', privilege_type, m.oid, " GRANTEE "," \
	"  CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END))"

/* The statements that give the object "m" its comment and, if $1, its owner and grants. */
#define ATTRIBUTES                                                                            \
	"concat("                                                                                 \
	"  (SELECT format('COMMENT ON LARGE OBJECT %%s IS %%L;', m.oid, description)"             \
	"   FROM pg_description WHERE classoid = 'pg_largeobject'::regclass AND objoid = m.oid)," \
	"  CASE WHEN $1 THEN format('ALTER LARGE OBJECT %%s OWNER TO %%s;', oid, " OWNER ") END," \
	"  CASE WHEN $1 AND lomacl <> acldefault('L', lomowner) THEN concat("                     \
	"   format('REVOKE ALL ON LARGE OBJECT %%s FROM %%s;', oid, " OWNER "),"                  \
	"   (SELECT string_agg(" GRANT_STATEMENT ", '' ORDER BY grantor <> lomowner, ordinality)" \
	"    FROM aclexplode(lomacl) WITH ORDINALITY)) END)"

/* The OIDs of the objects that meet the condition %s, and all their ATTRIBUTES. */
#define ATTRIBUTES_SQL                                                    \
	"SELECT array_agg(oid), coalesce(string_agg(" ATTRIBUTES ", ''), '')" \
	" FROM pg_largeobject_metadata m WHERE %s"

/*
 * A cursor for the contents of the objects that meet the condition %s.  262144 is INV_READ, and 2
 * is SEEK_END.
 */
#define CHUNKS_SQL                                                                               \
	"DECLARE chunks NO SCROLL CURSOR FOR SELECT oid, start, lo_get(oid, start, " CHUNK_BYTES ")" \
	" FROM (SELECT oid,"                                                                         \
	"   generate_series(0, lo_lseek64(lo_open(oid, 262144), 0, 2) - 1, " CHUNK_BYTES ")"         \
	"  FROM pg_largeobject_metadata WHERE %s) c(oid, start)"

/* See large_objects_digest_sql(). */
#define DIGESTS_SQL                                                                          \
	"SELECT oid, sha256(convert_to(" ATTRIBUTES ", 'UTF8') || coalesce(("                    \
	"  SELECT string_agg(sha256(lo_get(oid, start, " CHUNK_BYTES ")), '' ORDER BY start)"    \
	"  FROM generate_series(0, lo_lseek64(lo_open(oid, 262144), 0, 2) - 1, " CHUNK_BYTES ")" \
	"   start), ''))"                                                                        \
	" FROM pg_largeobject_metadata m WHERE oid = ANY ($2::oid[]) ORDER BY oid"

/* The statements that take from the new objects $1 whatever default privileges gave them. */
static const char undo_defaults_sql[] =
	"SELECT format('REVOKE ALL ON LARGE OBJECT %s FROM %s;"
	" GRANT ALL ON LARGE OBJECT %1$s TO CURRENT_USER',"
	"  string_agg(DISTINCT oid::text, ', '), string_agg(DISTINCT " GRANTEE ", ', '))"
	" FROM pg_largeobject_metadata, aclexplode(lomacl) WHERE oid = ANY ($1::oid[])"
	" HAVING count(*) > 0";

/* Return one column of a result as an array literal. */
static char *
column_as_array(const PGresult *result, int column)
{
	StringInfoData array;

	initStringInfo(&array);
	for (int row = 0; row < PQntuples(result); row++)
		array_append_text(&array, PQgetvalue(result, row, column));
	return array_finish(&array);
}

/* Add the warning that the target keeps "count" large objects which the source lacks. */
void
large_objects_warn_of_extra(Preflight *preflight, int64 count)
{
	preflight_add_warning(
		preflight, "large objects",
		psprintf("node \"%s\" keeps the large objects that only it has: " INT64_FORMAT,
				 preflight->target->node->name, count),
		"Remove them with lo_unlink() or vacuumlo, if they are not wanted.");
}

/*
 * Return a query for the OIDs of the objects $2, in order, each with a digest of its content and
 * comment and, if $1, of its owner and grants.
 */
char *
large_objects_digest_sql(void)
{
	return psprintf(DIGESTS_SQL);
}

/*
 * Begin to read the objects that meet a condition on "oid".  The source must be in a transaction,
 * which can do this only once.
 *
 * The result has one row: the array of the objects' OIDs, and the statements that give them their
 * comments and, if "owners" is set, their owners and grants.
 */
PGresult *
large_objects_open(Remote *source, const char *predicate, bool owners)
{
	(void) remote_exec(source, psprintf(CHUNKS_SQL, predicate));
	return remote_query(source, psprintf(ATTRIBUTES_SQL, predicate), 1, bool_text(owners));
}

/*
 * Create empty objects with the OIDs in an array literal.  If they are to get the source's grants,
 * revoke those that default privileges add from 18 on.
 */
void
large_objects_create(Remote *target, const char *oids, bool owners)
{
	PGresult *undo;

	(void) remote_query(target, "SELECT count(lo_create(oid)) FROM unnest($1::oid[]) oid", 1, oids);
	if (!owners || target->version < 180000)
		return;
	undo = remote_query(target, undo_defaults_sql, 1, oids);
	if (PQntuples(undo) > 0)
		(void) remote_exec(target, PQgetvalue(undo, 0, 0));
}

/*
 * Copy the next chunks of the objects that large_objects_open() began to read.  Return the number
 * of bytes, which is zero after the last chunk.  The caller should reset its memory context between
 * calls.
 */
int64
large_objects_copy_chunks(Remote *source, Remote *target)
{
	PGresult *chunks = remote_exec(source, "FETCH " CHUNKS_PER_FETCH " FROM chunks");

	if (PQntuples(chunks) == 0)
		return 0;
	return remote_int(remote_query(target,
								   "SELECT sum(length(data)), count(lo_put(oid, start, data))"
								   " FROM unnest($1::oid[], $2::bigint[], $3::bytea[])"
								   "  c(oid, start, data)",
								   3, column_as_array(chunks, 0), column_as_array(chunks, 1),
								   column_as_array(chunks, 2)),
					  0, 0);
}
