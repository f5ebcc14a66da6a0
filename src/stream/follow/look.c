/*-------------------------------------------------------------------------
 * look.c
 *	  Read the versions of the source's tables, to find out which definitions have changed.
 *
 * A version is a sum of hashes, one for each row of a system catalog that belongs to the table.  It
 * is mostly the row's xmin that is hashed, so a change that has been undone still shows.  A row of
 * pg_class is also replaced by TRUNCATE and VACUUM FULL, so there we hash the contents.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/transam.h"

#include "base/text.h"
#include "stream/follow/internal.h"

/* clang-format off */
#define IS_WATCHED_SCHEMA \
	"nspname !~ '^(pg_|(information_schema|" META_SCHEMA "|" DROPPED_SCHEMA ")$)'"

/* The rows of a catalog that belong to the relation in one of its columns. */
#define ROWS_OF_RELATION(catalog, column) \
	" UNION ALL SELECT " column ", hashint8(xmin::text::bigint + hashoid(tableoid))" \
	" FROM " catalog " WHERE " column " >= 16384"

/* The rows of a catalog that belong to no table. */
#define OTHER_ROWS(catalog, condition) \
	" UNION ALL SELECT 0, hashint8(xmin::text::bigint + hashoid(tableoid))" \
	" FROM " catalog " WHERE " condition
#define USER_ROWS(catalog) OTHER_ROWS(catalog, "oid >= 16384")
#define ROWS_IN_SCHEMAS(catalog, column) \
	OTHER_ROWS(catalog, "oid >= 16384 AND " column " IN (SELECT oid FROM schemas)")

/* An index belongs to its table, and so does a sequence that a column owns. */
static const char versions_sql[] =
	"WITH schemas AS (SELECT oid, nspname FROM pg_namespace WHERE " IS_WATCHED_SCHEMA "),"
	" relations AS (SELECT c.oid, relkind, relfilenode, hashtext(concat_ws(' ', nspname, relname,"
	"   relowner, relacl, reloptions, relpersistence, relrowsecurity, relforcerowsecurity,"
	"   relreplident, relam, reloftype, relispopulated)) AS hash"
	"  FROM pg_class c JOIN schemas n ON n.oid = relnamespace),"
	" owned AS (SELECT indexrelid AS oid, indrelid AS owner FROM pg_index WHERE indrelid >= 16384"
	"  UNION ALL SELECT oid, (SELECT min(refobjid) FROM pg_depend WHERE objid = r.oid"
	"    AND classid = 'pg_class'::regclass AND refclassid = classid AND deptype IN ('a', 'i'))"
	"   FROM relations r WHERE relkind = 'S'),"
	" hashes(oid, hash) AS (SELECT oid, hash FROM relations"
	ROWS_OF_RELATION("pg_attribute", "attrelid") " AND attnum > 0"
	ROWS_OF_RELATION("pg_attrdef", "adrelid")
	ROWS_OF_RELATION("pg_constraint", "conrelid")
	ROWS_OF_RELATION("pg_index", "indrelid")
	ROWS_OF_RELATION("pg_inherits", "inhrelid")
	ROWS_OF_RELATION("pg_trigger", "tgrelid") " AND (NOT tgisinternal OR tgconstraint = 0)"
	ROWS_OF_RELATION("pg_rewrite", "ev_class")
	ROWS_OF_RELATION("pg_policy", "polrelid")
	ROWS_OF_RELATION("pg_statistic_ext", "stxrelid")
	ROWS_OF_RELATION("pg_sequence", "seqrelid")
	ROWS_OF_RELATION("pg_foreign_table", "ftrelid")
	ROWS_OF_RELATION("pg_description", "objoid") " AND classoid = 'pg_class'::regclass"
	OTHER_ROWS("pg_description", "(objoid >= 16384 OR classoid = 'pg_namespace'::regclass)"
			   " AND classoid NOT IN ('pg_class'::regclass, 'pg_publication'::regclass)"
			   " AND objoid >= 2200")
	OTHER_ROWS("pg_namespace", IS_WATCHED_SCHEMA)
	OTHER_ROWS("pg_constraint", "contypid >= 16384")
	ROWS_IN_SCHEMAS("pg_type", "typnamespace") " AND typcategory <> 'A' AND (typrelid = 0"
	" OR typrelid IN (SELECT oid FROM relations WHERE relkind = 'c'))"
	ROWS_IN_SCHEMAS("pg_type", "typnamespace") " AND typcategory = 'A' AND typtype = 'd'"
	ROWS_IN_SCHEMAS("pg_proc", "pronamespace")
	USER_ROWS("pg_enum") USER_ROWS("pg_extension") USER_ROWS("pg_default_acl")
	USER_ROWS("pg_collation") USER_ROWS("pg_cast") USER_ROWS("pg_operator")
	USER_ROWS("pg_opclass") USER_ROWS("pg_opfamily") USER_ROWS("pg_amop") USER_ROWS("pg_amproc")
	USER_ROWS("pg_event_trigger") USER_ROWS("pg_foreign_data_wrapper") USER_ROWS("pg_language")
	USER_ROWS("pg_ts_config") USER_ROWS("pg_ts_dict") USER_ROWS("pg_conversion")
	OTHER_ROWS("pg_foreign_server", "srvfdw NOT IN"
			   " (SELECT oid FROM pg_foreign_data_wrapper WHERE fdwname = 'tandem')")
	OTHER_ROWS("pg_ts_config_map", "mapcfg >= 16384") OTHER_ROWS("pg_seclabel", "true") "),"
	" sums AS (SELECT coalesce(owner, oid) AS oid, sum(hash) AS hash"
	"  FROM (SELECT oid, sum(hash)::bigint AS hash FROM hashes GROUP BY 1) h"
	"   LEFT JOIN owned USING (oid) GROUP BY 1)"
	" SELECT CASE WHEN relkind IN ('r', 'p') THEN oid ELSE 0 END,"
	"  max(CASE relkind WHEN 'r' THEN relfilenode ELSE 0 END), sum(s.hash)::bigint * 2 + 1"
	" FROM sums s LEFT JOIN relations USING (oid) WHERE relkind IS NOT NULL OR oid = 0"
	" GROUP BY 1 ORDER BY 1";

/* This comes before the versions, so that those show at least as much as it says. */
static const char moment_sql[] =
	"SELECT pg_current_wal_flush_lsn(), pg_snapshot_xmax(s)::xid,"
	" ARRAY(SELECT pg_snapshot_xip(s)::xid) FROM pg_current_snapshot() s";

/* The statistics lag, by up to ten seconds, so pg_class is read too. */
static const char hint_sql[] =
	"SELECT concat((SELECT sum(hashint8(xmin::text::bigint)) FROM pg_class"
	"  WHERE relpersistence <> 't' AND relkind NOT IN ('t', 'i')), ' ',"
	" sum(pg_stat_get_tuples_inserted(c) + pg_stat_get_tuples_updated(c)"
	"  + pg_stat_get_tuples_deleted(c)))"
	" FROM unnest('{pg_attribute, pg_depend, pg_shdepend, pg_constraint, pg_index, pg_type, pg_enum,"
	"  pg_proc, pg_namespace, pg_trigger, pg_rewrite, pg_policy, pg_description,"
	"  pg_sequence}'::regclass[]) c";
/* clang-format on */

static TransactionId *
running_xids(const Look *look)
{
	return (TransactionId *) unconstify(TableVersion *, &look->tables[look->ntables]);
}

/* Take a look, under the connection's snapshot if it has one.  This takes no lock on any table. */
Look *
look_take(Remote *source)
{
	PGresult *moment;
	PGresult *versions;
	List *results;
	List *running;
	Look *look;
	Size size;

	remote_send(source, psprintf("%s; %s", moment_sql, versions_sql));
	results = remote_finish_all(source);
	moment = linitial(results);
	versions = lsecond(results);
	running = array_parse(PQgetvalue(moment, 0, 2));

	size = offsetof(Look, tables) + PQntuples(versions) * sizeof(TableVersion) +
		   list_length(running) * sizeof(TransactionId);
	look = palloc0(size);
	look->size = size;
	look->lsn = text_to_lsn(PQgetvalue(moment, 0, 0));
	look->xmax = remote_int(moment, 0, 1);
	look->nrunning = list_length(running);
	look->ntables = PQntuples(versions);
	for (int row = 0; row < look->ntables; row++)
		look->tables[row] = (TableVersion) {
			remote_int(versions, row, 0), remote_int(versions, row, 1), remote_int(versions, row, 2)};
	for (int i = 0; i < look->nrunning; i++)
		running_xids(look)[i] = text_to_int(list_nth(running, i));
	return look;
}

/* Return a text that most DDL changes soon.  It costs far less than a look. */
char *
look_hint(Remote *source)
{
	return remote_text(remote_exec(source, hint_sql), 0, 0);
}

Look *
look_copy(const Look *look, MemoryContext context)
{
	return memcpy(MemoryContextAlloc(context, look->size), look, look->size);
}

static int
compare_oids(const void *a, const void *b)
{
	Oid left = ((const TableVersion *) a)->oid;
	Oid right = ((const TableVersion *) b)->oid;

	return (left > right) - (left < right);
}

/* Returns NULL if the source did not have the table. */
const TableVersion *
look_find(const Look *look, Oid table)
{
	return bsearch(&(TableVersion) {.oid = table}, look->tables, look->ntables,
				   sizeof(TableVersion), compare_oids);
}

/* Returns zero if the source did not have the table. */
int64
look_version(const Look *look, Oid table)
{
	const TableVersion *found = look_find(look, table);

	return found != NULL ? found->version : 0;
}

/* Does a look show all DDL up to a committed transaction?  A commit can be decoded before that. */
bool
look_shows(const Look *look, TransactionId xid)
{
	for (int i = 0; i < look->nrunning; i++)
		if (running_xids(look)[i] == xid)
			return false;
	return TransactionIdPrecedes(xid, look->xmax);
}

/* Do two looks have the same tables, with the same versions and filenodes? */
bool
looks_are_equal(const Look *a, const Look *b)
{
	return a->ntables == b->ntables &&
		   memcmp(a->tables, b->tables, a->ntables * sizeof(TableVersion)) == 0;
}
