/*-------------------------------------------------------------------------
 * queries_types.c
 *	  The queries for schemas, extensions, types and routines.  See queries.h.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_attrdef.h"
#include "catalog/pg_enum.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"

#include "schema/queries.h"

/* clang-format off */

#define TYPE_COLUMNS \
	"SELECT x.oid, nspname AS schema, typname AS name, " \
	OWNER_AND_ACL_COLUMNS("typowner", "typacl", "T")

/* Most types are tables' row types and their arrays, so IS_STANDALONE() would read far more. */
#define FROM_TYPES \
	" FROM pg_type x" JOIN_SCHEMA("typnamespace") " WHERE x.oid >= 16384" \
	" AND (typarray <> 0 OR typelem = 0) AND typrelid" IS_IN_SUBSET \
	" AND (SELECT 1 FROM pg_depend WHERE (classid, objid) = (x.tableoid, x.oid)" \
	"  AND deptype IN ('e', 'i') LIMIT 1) IS NULL"

/* The name of a collation, or null if it is that of the given type. */
#define OWN_COLLATION(collation, type) \
	COLLATION_NAME_SQL("nullif(" collation "," \
					   " (SELECT b.typcollation FROM pg_type b WHERE b.oid = " type "))")

static const char schemas_sql[] =
	"SELECT oid, nspname AS name, " OWNER_AND_ACL_COLUMNS("nspowner", "nspacl", "n") ","
	" nspowner IN (10, coalesce(to_regrole('pg_database_owner')::oid, 10)) AS initial_owner"
	" FROM pg_namespace x WHERE " IS_USER_SCHEMA " AND " IS_NO_MEMBER("pg_namespace");

/* The owner does not count, since a dump does not carry it. */
static const char extensions_sql[] =
	"SELECT oid, extname AS name, extnamespace::regnamespace AS extension_schema,"
	" extversion AS extension_version, default_version, a.comment AS default_comment"
	" FROM pg_extension x LEFT JOIN pg_available_extensions() a ON a.name = extname";

/* The objects of extensions whose privileges are no longer those that the extension gave them. */
static const char members_sql[] =
	"SELECT classid AS catalog, objid AS oid, keyword,"
	" (pg_identify_object(classid, objid, 0)).identity AS arguments, " OWNER_COLUMN("owner") ","
	" acl, coalesce(initprivs, acldefault(type, owner)) AS initial_acl"
	" FROM (SELECT tableoid, oid, nspowner, nspacl, 'n'::\"char\", 'SCHEMA' FROM pg_namespace"
	"  UNION ALL SELECT tableoid, oid, relowner, relacl,"
	"   CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::\"char\","
	"   CASE relkind WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END FROM pg_class"
	"  UNION ALL SELECT tableoid, oid, proowner, proacl, 'f', 'ROUTINE' FROM pg_proc"
	"  UNION ALL SELECT tableoid, oid, typowner, typacl, 'T', 'TYPE' FROM pg_type"
	"  UNION ALL SELECT tableoid, oid, lanowner, lanacl, 'l', 'LANGUAGE' FROM pg_language"
	"  UNION ALL SELECT tableoid, oid, fdwowner, fdwacl, 'F', 'FOREIGN DATA WRAPPER'"
	"   FROM pg_foreign_data_wrapper"
	" ) x(classid, objid, owner, acl, type, keyword)"
	" JOIN pg_depend d USING (classid, objid) JOIN pg_extension e ON e.oid = refobjid"
	" LEFT JOIN pg_init_privs p ON (classoid, objoid, p.objsubid) = (classid, objid, 0)"
	" WHERE objid >= 16384 AND deptype = 'e' AND extname NOT IN ('pg_tandem', 'pg_cron')"
	"  AND acl <> coalesce(initprivs, acldefault(type, owner))";

static const char enums_sql[] = TYPE_COLUMNS FROM_TYPES " AND typtype = 'e'";

static const char enum_labels_sql[] =
	"SELECT oid, enumtypid AS parent, enumlabel AS name,"
	" row_number() OVER (PARTITION BY enumtypid ORDER BY enumsortorder) AS position, "
	VERSION_COLUMN("xmin")
	" FROM pg_enum x";

static const char domains_sql[] =
	TYPE_COLUMNS ", format_type(typbasetype, typtypmod) AS type,"
	OWN_COLLATION("x.typcollation", "x.typbasetype") " AS collation,"
	" CASE WHEN typnotnull THEN 'NOT NULL' END AS not_null, "
	VERSION_COLUMN("typbasetype, typtypmod, typcollation")
	FROM_TYPES " AND typtype = 'd'";

/* A domain's default has no row of its own, so it borrows the domain's OID. */
static const char domain_defaults_sql[] =
	"SELECT oid, -1 AS subid, oid AS parent, pg_get_expr(typdefaultbin, 0) AS definition, "
	VERSION_COLUMN("typdefaultbin")
	" FROM pg_type x WHERE oid >= 16384 AND typtype = 'd' AND typdefaultbin IS NOT NULL";

static const char composites_sql[] = TYPE_COLUMNS FROM_TYPES " AND typtype = 'c'";

/*
 * A canonical function needs a shell type first, and is written in C.  implied.c needs
 * the name of the multirange to come last.
 */
static const char ranges_sql[] =
	TYPE_COLUMNS ", (SELECT format('CREATE TYPE %I.%I AS RANGE (%s)', nspname, typname,"
	"  concat_ws(', ', 'SUBTYPE = ' || format_type(rngsubtype, NULL),"
	"   'SUBTYPE_OPCLASS = ' || " NAME_OF("pg_opclass", "opc", "rngsubopc AND NOT opcdefault") ","
	"   'COLLATION = ' || " OWN_COLLATION("rngcollation", "rngsubtype") ","
	"   'CANONICAL = ' || " FUNCTION_NAME("rngcanonical") ","
	"   'SUBTYPE_DIFF = ' || " FUNCTION_NAME("rngsubdiff") ","
	"   'MULTIRANGE_TYPE_NAME = ' ||"
	"    format_type(" NEWER_COLUMN("r", "rngmultitypid", "NULL::oid") ", NULL)))"
	"  FROM pg_range r WHERE rngtypid = x.oid) AS definition,"
	" (SELECT rngcanonical::oid <> 0 FROM pg_range WHERE rngtypid = x.oid) AS manual, "
	VERSION_COLUMN("x.oid")
	FROM_TYPES " AND typtype = 'r'";

static const char base_types_sql[] =
	TYPE_COLUMNS ", typisdefined AS manual,"
	" CASE WHEN typisdefined THEN concat_ws(', ', 'INPUT = ' || " FUNCTION_NAME("typinput") ","
	"  'OUTPUT = ' || " FUNCTION_NAME("typoutput") ","
	"  'RECEIVE = ' || " FUNCTION_NAME("typreceive") ", 'SEND = ' || " FUNCTION_NAME("typsend") ","
	"  'TYPMOD_IN = ' || " FUNCTION_NAME("typmodin") ","
	"  'TYPMOD_OUT = ' || " FUNCTION_NAME("typmodout") ","
	"  'ANALYZE = ' || " FUNCTION_NAME("typanalyze") ","
	"  'SUBSCRIPT = ' || " FUNCTION_NAME(NEWER_COLUMN("x", "typsubscript", "0::oid")) ","
	"  format('INTERNALLENGTH = %s, ALIGNMENT = %s, STORAGE = %s, CATEGORY = %L, DELIMITER = %L',"
	"   typlen, typalign, typstorage, typcategory, typdelim),"
	"  CASE WHEN typbyval THEN 'PASSEDBYVALUE' END, CASE WHEN typispreferred THEN 'PREFERRED' END,"
	"  'ELEMENT = ' || nullif(typelem, 0)::regtype,"
	"  CASE WHEN typcollation <> 0 THEN 'COLLATABLE' END,"
	"  'DEFAULT = ' || quote_literal(typdefault))"
	"  ELSE format('CREATE TYPE %I.%I', nspname, typname) END AS definition"
	FROM_TYPES " AND typtype IN ('b', 'p')";

/* An option of CREATE AGGREGATE that says what a final function does to its state. */
#define MODIFY_OPTION(name, function, column) \
	"CASE WHEN " function "::oid <> 0 THEN '" name " = ' || CASE " column \
	" WHEN 'r' THEN 'READ_ONLY' WHEN 's' THEN 'SHAREABLE' ELSE 'READ_WRITE' END END"

#define AGGREGATE_DEFINITION \
	"(SELECT format('CREATE AGGREGATE %I.%I(%s) (%s)', nspname, x.proname," \
	" coalesce(nullif(pg_get_function_arguments(x.oid), ''), '*'), concat_ws(', '," \
	" 'SFUNC = ' || " FUNCTION_NAME("aggtransfn") "," \
	" 'STYPE = ' || format_type(aggtranstype, NULL), 'SSPACE = ' || nullif(aggtransspace, 0)," \
	" 'INITCOND = ' || quote_literal(agginitval)," \
	" 'FINALFUNC = ' || " FUNCTION_NAME("aggfinalfn") "," \
	" CASE WHEN aggfinalextra THEN 'FINALFUNC_EXTRA' END, " \
	MODIFY_OPTION("FINALFUNC_MODIFY", "aggfinalfn", "aggfinalmodify") "," \
	" 'COMBINEFUNC = ' || " FUNCTION_NAME("aggcombinefn") "," \
	" 'SERIALFUNC = ' || " FUNCTION_NAME("aggserialfn") "," \
	" 'DESERIALFUNC = ' || " FUNCTION_NAME("aggdeserialfn") "," \
	" 'MSFUNC = ' || " FUNCTION_NAME("aggmtransfn") "," \
	" 'MINVFUNC = ' || " FUNCTION_NAME("aggminvtransfn") "," \
	" 'MSTYPE = ' || format_type(nullif(aggmtranstype, 0), NULL)," \
	" 'MSSPACE = ' || nullif(aggmtransspace, 0), 'MINITCOND = ' || quote_literal(aggminitval)," \
	" 'MFINALFUNC = ' || " FUNCTION_NAME("aggmfinalfn") "," \
	" CASE WHEN aggmfinalextra THEN 'MFINALFUNC_EXTRA' END, " \
	MODIFY_OPTION("MFINALFUNC_MODIFY", "aggmfinalfn", "aggmfinalmodify") "," \
	" 'SORTOP = ' || " OPERATOR_NAME("aggsortop") "," \
	" CASE aggkind WHEN 'h' THEN 'HYPOTHETICAL' END," \
	" CASE x.proparallel WHEN 's' THEN 'PARALLEL = SAFE' WHEN 'r' THEN 'PARALLEL = RESTRICTED'" \
	" END)) FROM pg_aggregate WHERE aggfnoid = x.oid)"

static const char routines_sql[] =
	"SELECT x.oid, nspname AS schema, proname AS name,"
	" '(' || oidvectortypes(proargtypes) || ')' AS arguments,"
	" CASE prokind WHEN 'p' THEN 'PROCEDURE' WHEN 'a' THEN 'AGGREGATE' ELSE 'FUNCTION' END"
	"  AS keyword, " OWNER_AND_ACL_COLUMNS("proowner", "proacl", "f") ","
	" CASE prokind WHEN 'a' THEN " AGGREGATE_DEFINITION
	"  ELSE " PRINTED("x.oid", "rtrim(pg_get_functiondef(x.oid), chr(10))") " END AS definition,"
	" concat_ws(' ', prokind, pronargdefaults, pg_get_function_identity_arguments(x.oid),"
	"  pg_get_function_result(x.oid)) AS signature, " VERSION_COLUMN("x.xmin")
	" FROM pg_proc x" JOIN_SCHEMA("pronamespace")
	" WHERE x.oid >= 16384 AND " IS_STANDALONE("pg_proc");

/* clang-format on */

const ObjectQuery type_queries[] = {
	{KIND_SCHEMA, NamespaceRelationId, InvalidOid, "SCHEMA", false, schemas_sql},
	{KIND_EXTENSION, ExtensionRelationId, InvalidOid, "EXTENSION", false, extensions_sql},
	{KIND_MEMBER, InvalidOid, InvalidOid, NULL, false, members_sql},
	{KIND_ENUM, TypeRelationId, InvalidOid, "TYPE", false, enums_sql},
	{KIND_ENUM_LABEL, EnumRelationId, TypeRelationId, "VALUE", false, enum_labels_sql},
	{KIND_DOMAIN, TypeRelationId, InvalidOid, "DOMAIN", false, domains_sql},
	{KIND_DEFAULT, AttrDefaultRelationId, TypeRelationId, "DEFAULT", false, domain_defaults_sql},
	{KIND_COMPOSITE, TypeRelationId, InvalidOid, "TYPE", false, composites_sql},
	{KIND_TYPE, TypeRelationId, InvalidOid, "TYPE", false, ranges_sql},
	{KIND_TYPE, TypeRelationId, InvalidOid, "TYPE", false, base_types_sql},
	{KIND_ROUTINE, ProcedureRelationId, InvalidOid, NULL, true, routines_sql},
	{.sql = NULL}};
