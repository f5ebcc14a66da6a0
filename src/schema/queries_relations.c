/*-------------------------------------------------------------------------
 * queries_relations.c
 *	  The queries for tables, views and sequences, and for their parts.  See queries.h.
 *
 * Tablespaces are not read.  They belong to a server, and a copy does without those that the target
 * lacks.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_attrdef.h"
#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_policy.h"
#include "catalog/pg_rewrite.h"
#include "catalog/pg_statistic_ext.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"

#include "node/fence_objects.h"
#include "schema/queries.h"

/* clang-format off */

#define FROM_RELATIONS \
	" FROM pg_class x" JOIN_SCHEMA("relnamespace") " WHERE x.oid" IS_IN_SUBSET \
	" AND x.oid NOT IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass" \
	"  AND deptype = 'e' AND objid" IS_IN_SUBSET ")"

/*
 * A condition: is a relation one of those that are read?  "IS TRUE" makes it a hashed subplan.  As
 * a join it could take quadratic time, since the statistics of a catalog are often stale.
 */
#define IS_USER_RELATION(oid) \
	oid IS_IN_SUBSET " AND (" oid " IN (SELECT x.oid" FROM_RELATIONS ")) IS TRUE"

/*
 * Some functions read their object under the snapshot, and fail if a relation that it names has
 * been dropped since.  This makes the call only if those still exist.  It ignores a zero.
 */
#define IF_PRESENT(oids, call) \
	"CASE WHEN NOT EXISTS (SELECT FROM unnest(ARRAY[" oids "]) r" \
	" WHERE r <> 0 AND pg_table_is_visible(r) IS NULL) THEN " call " END"

#define STORAGE_COLUMNS \
	"(SELECT quote_ident(amname) FROM pg_am a WHERE a.oid = relam AND amname <> 'heap')" \
	"  AS access_method," \
	" reloptions || ARRAY(SELECT 'toast.' || unnest(t.reloptions) FROM pg_class t" \
	"  WHERE t.oid = x.reltoastrelid) AS options"

#define PARENTS_OF(oid) \
	"ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = " oid " ORDER BY inhseqno)"

/* A table whose replica identity index was dropped is dumped like one with the default. */
static const char tables_sql[] =
	"SELECT x.oid, nspname AS schema, relname AS name,"
	" CASE relkind WHEN 'f' THEN 'FOREIGN TABLE' ELSE 'TABLE' END AS keyword, "
	OWNER_AND_ACL_COLUMNS("relowner", "relacl", "r") ", " STORAGE_COLUMNS ", "
	PARENTS_OF("x.oid") " AS origins, pg_get_expr(relpartbound, 0) AS bound,"
	" CASE relkind WHEN 'p' THEN " PRINTED("x.oid", "pg_get_partkeydef(x.oid)") " END"
	"  AS partition_key,"
	" nullif(reloftype, 0)::regtype AS of_type, relkind = 'r' AND relpersistence = 'u' AS unlogged,"
	" relrowsecurity AS row_security, relforcerowsecurity AS force_row_security,"
	" CASE WHEN relkind = 'f' THEN NULL WHEN relreplident = 'f' THEN 'FULL'"
	"  WHEN relreplident = 'n' THEN 'NOTHING' WHEN relreplident = 'i' THEN"
	"   (SELECT 'USING INDEX' FROM pg_index WHERE indrelid = x.oid AND indisreplident LIMIT 1)"
	"  END AS replica_identity,"
	" CASE relkind WHEN 'f' THEN (SELECT format('SERVER %I', srvname) FROM pg_foreign_table"
	"  JOIN pg_foreign_server s ON s.oid = ftserver WHERE ftrelid = x.oid) END AS definition,"
	" CASE relkind WHEN 'f' THEN (SELECT ftoptions FROM pg_foreign_table WHERE ftrelid = x.oid) END"
	"  AS fdw_options, " VERSION_COLUMN("relpartbound, reloftype, relam")
	FROM_RELATIONS " AND relkind IN ('r', 'p', 'f')";

static const char views_sql[] =
	"SELECT x.oid, nspname AS schema, relname AS name,"
	" CASE relkind WHEN 'm' THEN 'MATERIALIZED VIEW' ELSE 'VIEW' END AS keyword, "
	OWNER_AND_ACL_COLUMNS("relowner", "relacl", "r") ", " STORAGE_COLUMNS ","
	" relkind = 'm' AND relispopulated AS populated,"
	" (SELECT " PRINTED("r.oid", "btrim(pg_get_viewdef(x.oid), ' ;')") " FROM pg_rewrite r"
	"  WHERE ev_class = x.oid AND ev_type = '1') AS definition, "
	VERSION_COLUMN("relam, (SELECT xmin FROM pg_rewrite WHERE ev_class = x.oid AND ev_type = '1')")
	FROM_RELATIONS " AND relkind IN ('v', 'm')";

#define STORAGE_WORD(column) \
	"CASE WHEN attstorage <> typstorage THEN CASE " column " WHEN 'p' THEN 'PLAIN'" \
	" WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' ELSE 'EXTENDED' END END"

/*
 * What the columns of tables have in common with those of views and composite types.  Some releases
 * keep an internal option pg_attver on every column.
 */
#define COLUMN_COLUMNS \
	"SELECT attrelid AS oid, attnum AS subid, attname AS name, attnum AS position," \
	" format_type(atttypid, atttypmod) AS type," \
	" CASE WHEN attcollation <> typcollation THEN " COLLATION_NAME_SQL("attcollation") " END" \
	"  AS collation," \
	" CASE WHEN attoptions IS NOT NULL THEN ARRAY(SELECT o FROM unnest(attoptions) o" \
	"  WHERE NOT starts_with(o, 'pg_attver=')) END AS options," \
	" attacl AS acl, nullif(attstattarget, -1) AS statistics, " \
	STORAGE_WORD("attstorage") " AS storage, " STORAGE_WORD("typstorage") " AS type_storage," \
	" CASE " NEWER_COLUMN("x", "attcompression", "NULL") \
	"  WHEN 'p' THEN 'pglz' WHEN 'l' THEN 'lz4' END AS compression, "
#define FROM_COLUMNS \
	" FROM pg_attribute x JOIN pg_class c ON c.oid = attrelid JOIN pg_type t ON t.oid = atttypid"
#define WHERE_COLUMNS(relkinds) \
	" WHERE attrelid >= 16384 AND attnum > 0 AND relkind IN (" relkinds ") AND " \
	IS_USER_RELATION("attrelid")

#define GENERATION_OF(value) \
	"CASE WHEN attgenerated <> '' THEN (SELECT " value " FROM pg_attrdef d" \
	" WHERE (adrelid, adnum) = (attrelid, attnum)) END"

/* From 18 on, a NOT NULL is a constraint with a name and attributes. */
#define NOT_NULL_OF(value) \
	"CASE WHEN attnotnull AND current_setting('server_version_num')::int >= 180000" \
	" THEN (SELECT " value " FROM pg_constraint" \
	"  WHERE conrelid = attrelid AND contype = 'n' AND conkey[1] = attnum) END"

/* From 17 on, a partition's column is marked as an identity if its parent's is one. */
static const char columns_sql[] =
	COLUMN_COLUMNS "attrelid AS parent, attfdwoptions AS fdw_options, typcategory AS type_category,"
	" format_type(CASE WHEN typtype <> 'd' THEN atttypid ELSE (WITH RECURSIVE b(oid, depth) AS ("
	"   SELECT t.typbasetype, 1 UNION ALL"
	"   SELECT (SELECT u.typbasetype FROM pg_type u WHERE u.oid = b.oid), depth + 1"
	"   FROM b WHERE b.oid <> 0)"
	"  SELECT b.oid FROM b WHERE b.oid <> 0 ORDER BY depth DESC LIMIT 1) END, -1) AS plain_type,"
	" CASE WHEN attnotnull THEN concat('NOT NULL', "
	NOT_NULL_OF("concat(CASE WHEN connoinherit THEN ' NO INHERIT' END,"
				" CASE WHEN NOT convalidated THEN ' NOT VALID' END)") ") END AS not_null, "
	NOT_NULL_OF("conname") " AS not_null_name, "
	NOT_NULL_OF("conislocal") " AS not_null_is_local, "
	GENERATION_OF(PRINTED("attrelid", "pg_get_expr(adbin, adrelid)")) " AS generated,"
	" CASE attgenerated WHEN 's' THEN 'STORED' WHEN 'v' THEN 'VIRTUAL' END AS generation,"
	" CASE WHEN relispartition AND current_setting('server_version_num')::int >= 170000 THEN NULL"
	"  WHEN attidentity = 'a' THEN 'ALWAYS' WHEN attidentity = 'd' THEN 'BY DEFAULT' END"
	"  AS identity,"
	" CASE WHEN atthasmissing THEN array_to_string(attmissingval, '') END AS missing_value,"
	" attinhcount > 0 AS inherited, attinhcount > 0 AND attislocal AS also_local, "
	VERSION_COLUMN("atttypid, atttypmod, attcollation, " GENERATION_OF("d.oid"))
	FROM_COLUMNS WHERE_COLUMNS("'r', 'p', 'f'");

static const char attributes_sql[] =
	COLUMN_COLUMNS "CASE relkind WHEN 'c' THEN t.tableoid ELSE c.tableoid END AS parent_catalog,"
	" CASE relkind WHEN 'c' THEN reltype ELSE attrelid END AS parent, "
	VERSION_COLUMN("atttypid, atttypmod, attcollation")
	FROM_COLUMNS WHERE_COLUMNS("'v', 'm', 'c'");

/* A default has no variables, so it can be printed without its table and the lock on that. */
static const char defaults_sql[] =
	"SELECT oid, adrelid AS parent, adnum AS parent_subid,"
	" coalesce(pg_get_expr(adbin, 0), '') AS definition, " VERSION_COLUMN("oid")
	" FROM pg_attrdef x WHERE " IS_USER_RELATION("adrelid") " AND (SELECT attgenerated"
	"  FROM pg_attribute WHERE (attrelid, attnum) = (adrelid, adnum)) = ''";

/* A value from the row of pg_depend that makes "x" an internal part of something else. */
#define INTERNAL_TO(column, oid) \
	"(SELECT " column " FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = " oid \
	" AND objsubid = 0 AND deptype = 'i' LIMIT 1)"

/* The type of an identity column's sequence is the column's. */
static const char sequences_sql[] =
	"SELECT oid, CASE WHEN parent IS NULL THEN nspname END AS schema, relname AS name, parent, "
	INTERNAL_TO("refobjsubid", "x.oid") " AS parent_subid, "
	OWNER_AND_ACL_COLUMNS("relowner", "relacl", "s") ", relpersistence = 'u' AS unlogged,"
	" CASE WHEN parent IS NULL THEN (SELECT seqtypid::regtype FROM pg_sequence"
	"  WHERE seqrelid = x.oid) END AS type, "
	PRINTED("x.oid", "(SELECT format('INCREMENT BY %s MINVALUE %s MAXVALUE %s START WITH %s"
			" CACHE %s %sCYCLE', seqincrement, seqmin, seqmax, seqstart, seqcache,"
			" CASE WHEN NOT seqcycle THEN 'NO ' END) FROM pg_sequence WHERE seqrelid = x.oid)")
	" AS definition, relpersistence = 'u' AND pg_is_in_recovery() AS has_no_position,"
	" has_schema_privilege(relnamespace, 'USAGE')"
	"  AND has_table_privilege(oid, 'SELECT') IS NOT false AS may_read_position,"
	" format('%I.%I', nspname, relname) AS own_name"
	" FROM (SELECT x.*, nspname, " INTERNAL_TO("refobjid", "x.oid") " AS parent"
	FROM_RELATIONS " AND relkind = 'S' OFFSET 0) x";

/*
 * A foreign key to a partitioned table has a further row for each partition of that, whose name
 * depends on the version.  Those rows are left out.  Printing a foreign key takes no lock.
 */
static const char constraints_sql[] =
	"SELECT oid, conname AS name, contype AS constraint_type,"
	" CASE conrelid WHEN 0 THEN 'pg_type' ELSE 'pg_class' END::regclass::oid AS parent_catalog,"
	" CASE conrelid WHEN 0 THEN contypid ELSE conrelid END AS parent,"
	" regexp_replace(" PRINTED("CASE contype WHEN 'f' THEN 0 ELSE oid END",
							   IF_PRESENT("conrelid, conindid, confrelid",
										  "pg_get_constraintdef(oid)"))
	", ' NOT VALID$', '') AS definition,"
	" NOT convalidated AS invalid, array_remove(ARRAY[conparentid], 0::oid) AS origins,"
	" contype = 'c' AND coninhcount > 0 AS inherited,"
	" contype = 'c' AND coninhcount > 0 AND conislocal AS also_local,"
	" CASE contype WHEN 'f' THEN (SELECT 'DISABLE TRIGGER ALL' FROM pg_trigger"
	"  WHERE tgconstraint = x.oid AND tgenabled = 'D' LIMIT 1) END AS enabled, "
	VERSION_COLUMN("condeferrable, condeferred, CASE contype WHEN 'f' THEN"
				   " to_jsonb(x) ->> 'conenforced' END")
	" FROM pg_constraint x WHERE oid >= 16384 AND contype IN ('c', 'p', 'u', 'x', 'f')"
	"  AND conrelid" IS_IN_SUBSET " AND (conrelid = 0 OR " IS_USER_RELATION("conrelid") ")"
	"  AND (conparentid = 0"
	"   OR confrelid = (SELECT p.confrelid FROM pg_constraint p WHERE p.oid = x.conparentid))";

/*
 * The definition of a constraint says all about its index, except for the options of a key.  That
 * of any other index is cut by read.c to what follows the names.
 */
static const char indexes_sql[] =
	"SELECT oid, CASE WHEN con IS NULL THEN relname END AS name,"
	" CASE WHEN con IS NULL THEN 'pg_class' ELSE 'pg_constraint' END::regclass::oid"
	"  AS parent_catalog, coalesce(con, indrelid) AS parent, " PARENTS_OF("x.oid") " AS origins,"
	" indisunique AND con IS NULL AS is_unique, NOT indisvalid AS invalid,"
	" indisclustered AS clustered, indisreplident AS is_replica_identity,"
	" CASE WHEN con IS NULL THEN " PRINTED("oid", "pg_get_indexdef(oid)") " END AS definition,"
	" CASE WHEN con IS NOT NULL AND indisunique THEN reloptions END AS options,"
	" CASE WHEN indexprs IS NOT NULL THEN ARRAY("
	"  SELECT format('ALTER COLUMN %s SET STATISTICS %s', attnum, attstattarget)"
	"  FROM pg_attribute WHERE attrelid = x.oid AND attstattarget >= 0) END AS clauses, "
	VERSION_COLUMN("oid, reloptions")
	" FROM (SELECT i.*, c.oid, relname, reloptions, " INTERNAL_TO("refobjid", "c.oid") " AS con"
	"  FROM pg_index i JOIN pg_class c ON c.oid = indexrelid"
	"  WHERE indrelid >= 16384 AND " IS_USER_RELATION("indrelid") " OFFSET 0) x";

static const char statistics_sql[] =
	"SELECT x.oid, stxrelid AS parent, nspname AS schema, stxname AS name, "
	OWNER_COLUMN("stxowner") ","
	" nullif(" NEWER_COLUMN("x", "stxstattarget", "-1") ", -1) AS statistics, "
	PRINTED("x.oid", "pg_get_statisticsobjdef(x.oid)") " AS definition, " VERSION_COLUMN("x.oid")
	" FROM pg_statistic_ext x" JOIN_SCHEMA("stxnamespace") " WHERE " IS_USER_RELATION("stxrelid");

/* The trigger of which a partition's is a copy.  Version 12 has no column tgparentid. */
#define PARENT_TRIGGER \
	"SELECT refobjid FROM pg_depend WHERE (classid, objid) = (x.tableoid, x.oid) AND deptype = 'P'"

static const char triggers_sql[] =
	"SELECT oid, tgrelid AS parent, tgname AS name, " ENABLED_COLUMN("tgenabled") ","
	" ARRAY(" PARENT_TRIGGER ") AS origins, "
	PRINTED("oid", IF_PRESENT("tgrelid, tgconstrrelid", "pg_get_triggerdef(oid)"))
	" AS definition, "
	VERSION_COLUMN("tgfoid, tgtype, tgattr, tgargs, tgqual, tgoldtable, tgnewtable")
	" FROM pg_trigger x WHERE " IS_USER_RELATION("tgrelid") " AND NOT " IS_FENCE_TRIGGER_SQL
	/* Before 15, a partition's copy of its parent's trigger is marked as internal. */
	"  AND (NOT tgisinternal OR (tgconstrindid = 0 AND EXISTS (" PARENT_TRIGGER ")))";

static const char rules_sql[] =
	"SELECT oid, ev_class AS parent, rulename AS name, " ENABLED_COLUMN("ev_enabled") ", "
	PRINTED("oid", IF_PRESENT("ev_class", "rtrim(pg_get_ruledef(oid), ';')"))
	" AS definition, " VERSION_COLUMN("xmin")
	" FROM pg_rewrite x WHERE ev_type <> '1' AND " IS_USER_RELATION("ev_class");

#define POLICY_EXPRESSION(column) \
	"CASE WHEN " column " IS NOT NULL THEN " PRINTED("oid", "pg_get_expr(" column ", polrelid)") \
	" END"

static const char policies_sql[] =
	"SELECT oid, polrelid AS parent, polname AS name, format('AS %s FOR %s TO %s',"
	"  CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,"
	"  CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE'"
	"   WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,"
	"  (SELECT coalesce(string_agg(quote_ident(rolname), ', ' ORDER BY rolname), 'PUBLIC')"
	"   FROM pg_roles r WHERE r.oid = ANY (polroles))) AS definition, "
	POLICY_EXPRESSION("polqual") " AS using, " POLICY_EXPRESSION("polwithcheck") " AS with_check, "
	VERSION_COLUMN("xmin")
	" FROM pg_policy x WHERE " IS_USER_RELATION("polrelid");

/* A label has no OID, and needs none, because nothing refers to it. */
static const char security_labels_sql[] =
	"SELECT 0 AS oid, classoid AS parent_catalog, objoid AS parent, objsubid AS parent_subid,"
	" provider AS name, format('FOR %I IS %L', provider, label) AS definition FROM pg_seclabel x";

/* clang-format on */

const ObjectQuery relation_queries[] = {
	{KIND_TABLE, RelationRelationId, InvalidOid, NULL, false, tables_sql},
	{KIND_VIEW, RelationRelationId, InvalidOid, NULL, true, views_sql},
	{KIND_COLUMN, RelationRelationId, RelationRelationId, "COLUMN", false, columns_sql},
	{KIND_ATTRIBUTE, RelationRelationId, InvalidOid, "COLUMN", false, attributes_sql},
	{KIND_SEQUENCE, RelationRelationId, RelationRelationId, "SEQUENCE", false, sequences_sql},
	{KIND_DEFAULT, AttrDefaultRelationId, RelationRelationId, "DEFAULT", false, defaults_sql},
	{KIND_CONSTRAINT, ConstraintRelationId, InvalidOid, "CONSTRAINT", false, constraints_sql},
	{KIND_INDEX, RelationRelationId, InvalidOid, "INDEX", false, indexes_sql},
	{KIND_STATISTICS, StatisticExtRelationId, RelationRelationId, "STATISTICS", false,
	 statistics_sql},
	{KIND_TRIGGER, TriggerRelationId, RelationRelationId, "TRIGGER", false, triggers_sql},
	{KIND_RULE, RewriteRelationId, RelationRelationId, "RULE", true, rules_sql},
	{KIND_POLICY, PolicyRelationId, RelationRelationId, "POLICY", true, policies_sql},
	{KIND_SECURITY_LABEL, InvalidOid, InvalidOid, "SECURITY LABEL", false, security_labels_sql},
	{.sql = NULL}};
