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
#include "node/dialect.h"
#include "node/fence_objects.h"
#include "stream/follow/internal.h"

/* clang-format off */
#define IS_WATCHED_SCHEMA \
	"nspname !~ '^(pg_|(information_schema|" META_SCHEMA "|" DROPPED_SCHEMA ")$)'"

/* A role can be renamed without a change of the rows that refer to it. */
#define XMIN_HASH "hashint8(xmin::text::bigint + hashoid(tableoid))::bigint"
#define OWNED_HASH(owner, acl) "hashtext(concat_ws(' ', xmin, " owner "::regrole, " acl "))"

/* The hashes of a catalog's rows, for the relation in one of its columns or else for zero. */
#define ROWS(relation, hash, catalog, condition) \
	" UNION ALL SELECT " relation ", " hash ", NULL, NULL, NULL FROM " catalog " WHERE " condition
#define ROWS_OF_RELATION(catalog, column) ROWS(column, XMIN_HASH, catalog, column " >= 16384")
#define OTHER_ROWS(catalog, condition) ROWS("0", XMIN_HASH, catalog, condition)
#define USER_ROWS(catalog) OTHER_ROWS(catalog, "oid >= 16384")

/* The name of a schema, or null unless it is watched. */
#define SCHEMA_NAME(oid) "((TABLE schemas) ->> " oid "::text)"

/* The relation that owns the sequence or the TOAST table "c". */
#define OWNING_RELATION \
	"(SELECT refobjid FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid" \
	" AND refclassid = classid AND deptype IN ('a', 'i') LIMIT 1)"

/*
 * The hashes are added up for each relation, then for each table with its indexes and sequences,
 * and then for all the rest.  There is no join, because one could take quadratic time if the
 * statistics of the catalogs are stale, as they are after thousands of tables have been created.
 */
static const char versions_sql[] =
	"WITH schemas AS (SELECT jsonb_object_agg(oid, nspname) FROM pg_namespace"
	"  WHERE " IS_WATCHED_SCHEMA "),"
	" hashes(oid, hash, kind, filenode, owner) AS (SELECT oid,"
	"   hashtext(concat_ws(' ', oid, " SCHEMA_NAME("relnamespace") ", relname, relowner::regrole,"
	"    relacl, reloptions, relpersistence, relrowsecurity, relforcerowsecurity, relreplident,"
	"    relam, reloftype, relispopulated)),"
	"   ascii(relkind::text), CASE relkind WHEN 'r' THEN relfilenode END,"
	"   CASE relkind WHEN 'S' THEN " OWNING_RELATION " END"
	"  FROM pg_class c WHERE " SCHEMA_NAME("relnamespace") " IS NOT NULL"
	" UNION ALL SELECT indexrelid, " XMIN_HASH ", NULL, NULL, indrelid FROM pg_index"
	"  WHERE indrelid >= 16384"
	ROWS(OWNING_RELATION, "hashtext(reloptions::text)", "pg_class c",
		 "relkind = 't' AND reloptions IS NOT NULL")
	ROWS("attrelid", "sum(" XMIN_HASH ")", "pg_attribute", "attrelid >= 16384 AND attnum > 0")
	"  GROUP BY 1"
	ROWS_OF_RELATION("pg_attrdef", "adrelid")
	ROWS_OF_RELATION("pg_inherits", "inhrelid")
	ROWS_OF_RELATION("pg_trigger", "tgrelid") " AND (NOT tgisinternal OR tgconstraint = 0)"
	"  AND NOT " IS_FENCE_TRIGGER_SQL
	ROWS_OF_RELATION("pg_rewrite", "ev_class")
	ROWS_OF_RELATION("pg_policy", "polrelid")
	ROWS_OF_RELATION("pg_statistic_ext", "stxrelid")
	ROWS_OF_RELATION("pg_sequence", "seqrelid")
	ROWS_OF_RELATION("pg_foreign_table", "ftrelid")
	ROWS("conrelid", XMIN_HASH, "pg_constraint", "oid >= 16384")
	ROWS("CASE WHEN classoid = 'pg_class'::regclass THEN objoid ELSE 0 END", XMIN_HASH,
		 "pg_description", "(objoid >= 16384 OR objoid = 2200) AND classoid <> ALL"
		 " ('{pg_largeobject, pg_publication, pg_subscription}'::regclass[]::oid[])")
	ROWS("0", OWNED_HASH("nspowner", "nspacl"), "pg_namespace", IS_WATCHED_SCHEMA)
	ROWS("0", OWNED_HASH("proowner", "proacl"), "pg_proc",
		 "oid >= 16384 AND " SCHEMA_NAME("pronamespace") " IS NOT NULL")

	/* This leaves out the arrays, and gives a row type to its relation, by its privileges alone. */
	ROWS("typrelid", "CASE typrelid WHEN 0 THEN " OWNED_HASH("typowner", "typacl")
		 " ELSE hashtext(typacl::text) END", "pg_type",
		 "oid >= 16384 AND (typarray <> 0 OR NOT typisdefined)"
		 " AND (typrelid = 0 OR typacl IS NOT NULL)"
		 " AND " SCHEMA_NAME("typnamespace") " IS NOT NULL")
	USER_ROWS("pg_enum") USER_ROWS("pg_extension") USER_ROWS("pg_default_acl")
	USER_ROWS("pg_collation") USER_ROWS("pg_cast") USER_ROWS("pg_operator")
	USER_ROWS("pg_opclass") USER_ROWS("pg_opfamily") USER_ROWS("pg_amop") USER_ROWS("pg_amproc")
	USER_ROWS("pg_event_trigger") " AND NOT " IS_FENCE_EVENT_TRIGGER_SQL
	USER_ROWS("pg_foreign_data_wrapper") USER_ROWS("pg_language")
	USER_ROWS("pg_ts_config") USER_ROWS("pg_ts_dict") USER_ROWS("pg_ts_parser")
	USER_ROWS("pg_ts_template") USER_ROWS("pg_conversion") USER_ROWS("pg_am")
	USER_ROWS("pg_transform")
	OTHER_ROWS("pg_depend", "refclassid = 'pg_extension'::regclass AND refobjid > 0")
	OTHER_ROWS("pg_foreign_server", "srvfdw NOT IN"
			   " (SELECT oid FROM pg_foreign_data_wrapper WHERE fdwname = '" WRAPPER_NAME "')")
	OTHER_ROWS("pg_ts_config_map", "mapcfg >= 16384")
	OTHER_ROWS("pg_seclabel", "classoid <> 'pg_largeobject'::regclass") "),"
	" relations AS (SELECT coalesce(max(owner), oid) AS oid, sum(hash)::bigint AS hash,"
	"   CASE WHEN max(owner) IS NULL THEN max(kind) END AS kind, max(filenode) AS filenode"
	"  FROM hashes GROUP BY hashes.oid HAVING max(kind) IS NOT NULL OR oid = 0),"
	" wholes AS (SELECT CASE WHEN chr(max(kind)) IN ('r', 'p') THEN oid ELSE 0 END AS oid,"
	"   max(filenode) AS filenode, sum(hash)::bigint AS hash"
	"  FROM relations GROUP BY relations.oid)"
	" SELECT oid, coalesce(max(filenode), 0), coalesce(sum(hash), 0)::bigint * 2 + 1"
	" FROM (TABLE wholes UNION ALL SELECT 0, 0, 0) v GROUP BY 1 ORDER BY 1";

/*
 * This comes before the versions, so that those show at least as much as it says.  It also keeps
 * their query from writing temporary files.
 */
static const char moment_sql[] =
	"SELECT pg_current_wal_flush_lsn(), s.xmax, s.xip, set_config('work_mem', '32MB', true)"
	" FROM " SNAPSHOT_SQL;

static const char *const hint_sql[NUM_LOOK_HINTS] = {
	[HINT_COMMITS] = "SELECT hashtextextended(txid_current_snapshot()::text, 0)",
	[HINT_TABLES] =
		"SELECT sum(hashint8(xmin::text::bigint)) FROM pg_class"
		" WHERE relkind IN ('r', 'p') AND relpersistence <> 't'",
	[HINT_ACTIVITY] =
		"SELECT sum(pg_stat_get_tuples_inserted(c) + pg_stat_get_tuples_updated(c)"
		"  + pg_stat_get_tuples_deleted(c))"
		" FROM unnest('{pg_class, pg_attribute, pg_depend, pg_shdepend, pg_constraint, pg_index,"
		"  pg_type, pg_enum, pg_proc, pg_namespace, pg_trigger, pg_rewrite, pg_policy,"
		"  pg_description, pg_sequence}'::regclass[]) c"};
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
		look->tables[row] = (TableVersion) {.oid = remote_int(versions, row, 0),
											.filenode = remote_int(versions, row, 1),
											.version = remote_int(versions, row, 2)};
	for (int i = 0; i < look->nrunning; i++)
		running_xids(look)[i] = text_to_int(list_nth(running, i));
	return look;
}

/* Return a number that changes as the hint says.  It costs far less than a look. */
int64
look_hint(Remote *source, LookHint hint)
{
	return remote_int(remote_exec(source, hint_sql[hint]), 0, 0);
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
