/*-------------------------------------------------------------------------
 * queries_other.c
 *	  The queries for the kinds of object that applications seldom have.  See queries.h.
 *
 * The definition of each is the statement that creates it, unless it is marked as "manual".
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_am.h"
#include "catalog/pg_cast.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_conversion.h"
#include "catalog/pg_default_acl.h"
#include "catalog/pg_event_trigger.h"
#include "catalog/pg_foreign_data_wrapper.h"
#include "catalog/pg_foreign_server.h"
#include "catalog/pg_language.h"
#include "catalog/pg_opclass.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_opfamily.h"
#include "catalog/pg_transform.h"
#include "catalog/pg_ts_config.h"
#include "catalog/pg_ts_dict.h"
#include "catalog/pg_ts_parser.h"
#include "catalog/pg_ts_template.h"

#include "node/fence_objects.h"
#include "schema/queries.h"

/* clang-format off */

/* These begin and end a query on a catalog whose objects are in schemas, or are not. */
#define SELECT_NAMED(prefix) "SELECT x.oid, nspname AS schema, " prefix "name AS name, "
#define FROM_SCHEMAS(catalog, prefix) \
	" FROM " catalog " x" JOIN_SCHEMA(prefix "namespace") \
	" WHERE x.oid >= 16384 AND " IS_STANDALONE(catalog)
#define FROM_DATABASE(catalog) \
	" FROM " catalog " x WHERE x.oid >= 16384 AND " IS_STANDALONE(catalog)

#define METHOD_ARGUMENT(oid) \
	"(SELECT format(' USING %I', amname) FROM pg_am o WHERE o.oid = " oid ") AS arguments, "

/* The column that has the locale was renamed twice. */
static const char collations_sql[] =
	SELECT_NAMED("coll") OWNER_COLUMN("collowner") ","
	" format('CREATE COLLATION %I.%I (%s)', nspname, collname, concat_ws(', ',"
	"  CASE collprovider WHEN 'i' THEN 'PROVIDER = icu' WHEN 'b' THEN 'PROVIDER = builtin' END,"
	"  CASE WHEN collprovider IN ('i', 'b') THEN 'LOCALE = ' || quote_literal(coalesce("
	"    to_jsonb(x) ->> 'colllocale', to_jsonb(x) ->> 'colliculocale', collcollate::text))"
	"   ELSE format('LC_COLLATE = %L, LC_CTYPE = %L', collcollate, collctype) END,"
	"  CASE WHEN NOT collisdeterministic THEN 'DETERMINISTIC = false' END,"
	"  'RULES = ' || quote_literal(to_jsonb(x) ->> 'collicurules'))) AS definition"
	FROM_SCHEMAS("pg_collation", "coll");

static const char conversions_sql[] =
	SELECT_NAMED("con") OWNER_COLUMN("conowner") ","
	" format('CREATE %sCONVERSION %I.%I FOR %L TO %L FROM %s',"
	"  CASE WHEN condefault THEN 'DEFAULT ' END, nspname, conname,"
	"  pg_encoding_to_char(conforencoding), pg_encoding_to_char(contoencoding), "
	FUNCTION_NAME("conproc") ") AS definition"
	FROM_SCHEMAS("pg_conversion", "con");

static const char casts_sql[] =
	"SELECT oid, arguments, format('CREATE CAST %s %s%s', arguments,"
	"  CASE castmethod WHEN 'f' THEN 'WITH FUNCTION ' || castfunc::regprocedure"
	"   WHEN 'i' THEN 'WITH INOUT' ELSE 'WITHOUT FUNCTION' END,"
	"  CASE castcontext WHEN 'a' THEN ' AS ASSIGNMENT' WHEN 'i' THEN ' AS IMPLICIT' END)"
	"  AS definition"
	" FROM (SELECT *, format('(%s AS %s)', castsource::regtype, casttarget::regtype) AS arguments"
	FROM_DATABASE("pg_cast") ") x";

/* The name of an operator is not an identifier, so it counts among the arguments. */
static const char operators_sql[] =
	"SELECT x.oid, nspname AS schema, " OWNER_COLUMN("oprowner") ","
	" format('%s(%s, %s)', oprname, coalesce(format_type(nullif(oprleft, 0), NULL), 'NONE'),"
	"  coalesce(format_type(nullif(oprright, 0), NULL), 'NONE')) AS arguments,"
	" format('CREATE OPERATOR %I.%s (%s)', nspname, oprname, concat_ws(', ',"
	"  'FUNCTION = ' || " FUNCTION_NAME("x.oprcode") ","
	"  'LEFTARG = ' || nullif(oprleft, 0)::regtype,"
	"  'RIGHTARG = ' || nullif(oprright, 0)::regtype,"
	"  'COMMUTATOR = ' || " OPERATOR_NAME("x.oprcom") ","
	"  'NEGATOR = ' || " OPERATOR_NAME("x.oprnegate") ","
	"  'RESTRICT = ' || " FUNCTION_NAME("x.oprrest") ","
	"  'JOIN = ' || " FUNCTION_NAME("x.oprjoin") ","
	"  CASE WHEN oprcanhash THEN 'HASHES' END, CASE WHEN oprcanmerge THEN 'MERGES' END))"
	"  AS definition"
	FROM_SCHEMAS("pg_operator", "opr") " AND oprcode::oid <> 0";

/* The operators and functions of a class are described with its family. */
static const char operator_classes_sql[] =
	SELECT_NAMED("opc") METHOD_ARGUMENT("opcmethod") OWNER_COLUMN("opcowner") ", true AS manual,"
	" concat_ws(' ', CASE WHEN opcdefault THEN 'DEFAULT' END, 'FOR TYPE', opcintype::regtype,"
	"  'FAMILY', " NAME_OF("pg_opfamily", "opf", "opcfamily") ","
	"  'STORAGE ' || nullif(opckeytype, 0)::regtype) AS definition"
	FROM_SCHEMAS("pg_opclass", "opc");

static const char operator_families_sql[] =
	SELECT_NAMED("opf") METHOD_ARGUMENT("opfmethod") OWNER_COLUMN("opfowner") ", true AS manual,"
	" (SELECT coalesce(string_agg(member, ', ' ORDER BY member COLLATE \"C\"), 'no members')"
	"  FROM (SELECT format('OPERATOR %s %s%s', amopstrategy, amopopr::regoperator,"
	"     ' FOR ORDER BY ' || " NAME_OF("pg_opfamily", "opf", "amopsortfamily") ")"
	"    FROM pg_amop WHERE amopfamily = x.oid"
	"   UNION ALL SELECT format('FUNCTION %s (%s, %s) %s', amprocnum, amproclefttype::regtype,"
	"     amprocrighttype::regtype, amproc::regprocedure)"
	"    FROM pg_amproc WHERE amprocfamily = x.oid) m(member)) AS definition"
	FROM_SCHEMAS("pg_opfamily", "opf");

static const char access_methods_sql[] =
	"SELECT oid, amname AS name, format('CREATE ACCESS METHOD %I TYPE %s HANDLER %s', amname,"
	" CASE amtype WHEN 'i' THEN 'INDEX' ELSE 'TABLE' END, " FUNCTION_NAME("amhandler") ")"
	" AS definition"
	FROM_DATABASE("pg_am");

static const char languages_sql[] =
	"SELECT oid, lanname AS name, " OWNER_AND_ACL_COLUMNS("lanowner", "lanacl", "l") ","
	" concat_ws(' ', 'CREATE', CASE WHEN lanpltrusted THEN 'TRUSTED' END, 'LANGUAGE',"
	"  quote_ident(lanname), 'HANDLER', " FUNCTION_NAME("lanplcallfoid") ","
	"  'INLINE ' || " FUNCTION_NAME("laninline") ","
	"  'VALIDATOR ' || " FUNCTION_NAME("lanvalidator") ") AS definition"
	FROM_DATABASE("pg_language");

static const char transforms_sql[] =
	"SELECT oid, arguments, format('CREATE TRANSFORM %s (%s)', arguments, concat_ws(', ',"
	"  'FROM SQL WITH FUNCTION ' || nullif(trffromsql::oid, 0)::regprocedure,"
	"  'TO SQL WITH FUNCTION ' || nullif(trftosql::oid, 0)::regprocedure)) AS definition"
	" FROM (SELECT *, (SELECT format('FOR %s LANGUAGE %I', trftype::regtype, lanname)"
	"  FROM pg_language l WHERE l.oid = trflang) AS arguments" FROM_DATABASE("pg_transform") ") x";

static const char parsers_sql[] =
	SELECT_NAMED("prs")
	"format('CREATE TEXT SEARCH PARSER %I.%I (%s)', nspname, prsname, concat_ws(', ',"
	" 'START = ' || " FUNCTION_NAME("prsstart") ", 'GETTOKEN = ' || " FUNCTION_NAME("prstoken") ","
	" 'END = ' || " FUNCTION_NAME("prsend") ", 'LEXTYPES = ' || " FUNCTION_NAME("prslextype") ","
	" 'HEADLINE = ' || " FUNCTION_NAME("prsheadline") ")) AS definition"
	FROM_SCHEMAS("pg_ts_parser", "prs");

static const char templates_sql[] =
	SELECT_NAMED("tmpl")
	"format('CREATE TEXT SEARCH TEMPLATE %I.%I (%s)', nspname, tmplname, concat_ws(', ',"
	" 'INIT = ' || " FUNCTION_NAME("tmplinit") ", 'LEXIZE = ' || " FUNCTION_NAME("tmpllexize") "))"
	" AS definition"
	FROM_SCHEMAS("pg_ts_template", "tmpl");

static const char dictionaries_sql[] =
	SELECT_NAMED("dict") OWNER_COLUMN("dictowner") ","
	" format('CREATE TEXT SEARCH DICTIONARY %I.%I (TEMPLATE = %s%s)', nspname, dictname, "
	NAME_OF("pg_ts_template", "tmpl", "dicttemplate") ", ', ' || dictinitoption) AS definition"
	FROM_SCHEMAS("pg_ts_dict", "dict");

static const char configurations_sql[] =
	SELECT_NAMED("cfg") OWNER_COLUMN("cfgowner") ","
	" format('CREATE TEXT SEARCH CONFIGURATION %I.%I (PARSER = %s)', nspname, cfgname, "
	NAME_OF("pg_ts_parser", "prs", "cfgparser") ") AS definition,"
	" ARRAY(SELECT format('ADD MAPPING FOR %I WITH %s', alias,"
	"   string_agg(" NAME_OF("pg_ts_dict", "dict", "mapdict") ", ', ' ORDER BY mapseqno))"
	"  FROM pg_ts_config_map JOIN ts_token_type(cfgparser) ON tokid = maptokentype"
	"  WHERE mapcfg = x.oid GROUP BY alias ORDER BY alias) AS clauses"
	FROM_SCHEMAS("pg_ts_config", "cfg");

static const char wrappers_sql[] =
	"SELECT oid, fdwname AS name, " OWNER_AND_ACL_COLUMNS("fdwowner", "fdwacl", "F") ","
	" fdwoptions AS fdw_options, concat_ws(' ', 'CREATE FOREIGN DATA WRAPPER',"
	"  quote_ident(fdwname), 'HANDLER ' || " FUNCTION_NAME("fdwhandler") ","
	"  'VALIDATOR ' || " FUNCTION_NAME("fdwvalidator") ") AS definition"
	FROM_DATABASE("pg_foreign_data_wrapper");

/* The servers of our own wrapper are nodes, which are never copied. */
static const char servers_sql[] =
	"SELECT x.oid, srvname AS name, " OWNER_AND_ACL_COLUMNS("srvowner", "srvacl", "S") ","
	" srvoptions AS fdw_options, concat_ws(' ', 'CREATE SERVER', quote_ident(srvname),"
	"  'TYPE ' || quote_literal(srvtype), 'VERSION ' || quote_literal(srvversion),"
	"  'FOREIGN DATA WRAPPER', quote_ident(fdwname)) AS definition"
	" FROM pg_foreign_server x JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw"
	" WHERE fdwname <> '" WRAPPER_NAME "' AND " IS_STANDALONE("pg_foreign_server");

static const char event_triggers_sql[] =
	"SELECT oid, evtname AS name, " OWNER_COLUMN("evtowner") ", " ENABLED_COLUMN("evtenabled") ","
	" format('CREATE EVENT TRIGGER %I ON %I%s EXECUTE FUNCTION %s()', evtname, evtevent,"
	"  (SELECT ' WHEN TAG IN (' || string_agg(quote_literal(tag), ', ') || ')'"
	"   FROM unnest(evttags) tag), " FUNCTION_NAME("evtfoid") ") AS definition"
	FROM_DATABASE("pg_event_trigger") " AND NOT " IS_FENCE_EVENT_TRIGGER_SQL;

/* Those for a schema are added to the role's general ones, which replace the built-in ones. */
static const char default_privileges_sql[] =
	"SELECT x.oid, nspname AS schema, pg_get_userbyid(defaclrole) AS name,"
	" CASE defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'FUNCTIONS'"
	"  WHEN 'T' THEN 'TYPES' WHEN 'n' THEN 'SCHEMAS' ELSE 'LARGE OBJECTS' END AS arguments, "
	OWNER_COLUMN("defaclrole") ", defaclacl AS acl, CASE WHEN defaclnamespace = 0"
	"  THEN acldefault(translate(defaclobjtype::text, 'S', 's')::\"char\", defaclrole)"
	"  ELSE '{}' END AS initial_acl"
	" FROM pg_default_acl x LEFT JOIN pg_namespace n ON n.oid = defaclnamespace"
	" WHERE defaclnamespace = 0 OR " IS_USER_SCHEMA;

#define OTHER(catalog, keyword, sql) {KIND_OTHER, catalog, InvalidOid, keyword, false, sql}

/* clang-format on */

const ObjectQuery other_queries[] = {
	OTHER(CollationRelationId, "COLLATION", collations_sql),
	OTHER(ConversionRelationId, "CONVERSION", conversions_sql),
	OTHER(CastRelationId, "CAST", casts_sql),
	OTHER(OperatorRelationId, "OPERATOR", operators_sql),
	OTHER(OperatorClassRelationId, "OPERATOR CLASS", operator_classes_sql),
	OTHER(OperatorFamilyRelationId, "OPERATOR FAMILY", operator_families_sql),
	OTHER(AccessMethodRelationId, "ACCESS METHOD", access_methods_sql),
	OTHER(LanguageRelationId, "LANGUAGE", languages_sql),
	OTHER(TransformRelationId, "TRANSFORM", transforms_sql),
	OTHER(TSParserRelationId, "TEXT SEARCH PARSER", parsers_sql),
	OTHER(TSTemplateRelationId, "TEXT SEARCH TEMPLATE", templates_sql),
	OTHER(TSDictionaryRelationId, "TEXT SEARCH DICTIONARY", dictionaries_sql),
	OTHER(TSConfigRelationId, "TEXT SEARCH CONFIGURATION", configurations_sql),
	OTHER(ForeignDataWrapperRelationId, "FOREIGN DATA WRAPPER", wrappers_sql),
	OTHER(ForeignServerRelationId, "SERVER", servers_sql),
	{KIND_EVENT_TRIGGER, EventTriggerRelationId, InvalidOid, "EVENT TRIGGER", false,
	 event_triggers_sql},
	{KIND_DEFAULT_PRIVILEGES, DefaultAclRelationId, InvalidOid, "DEFAULT PRIVILEGES", false,
	 default_privileges_sql},
	{.sql = NULL}};
