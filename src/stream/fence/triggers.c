/*-------------------------------------------------------------------------
 * triggers.c
 *	  Work out which tables of a node need which triggers of a fence.
 *
 * A fence covers the tables that are made later, so the node itself must be able to apply its
 * patterns.  They are kept there as "rules", in a JSON object with an array for each of some
 * tokens.  The fence has the tables that the array of its own token selects, and no other array
 * does.  The others tell what has been taken out of it.
 *
 * A statement trigger is the cheapest kind, but fires only on the table that a statement names.  So
 * each ancestor of a table has one too.  That will not do if the ancestor has tables below it that
 * must stay writable.  Then the fence's tables below it have a row trigger as well.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/json.h"

#include "base/text.h"
#include "node/pattern.h"
#include "stream/fence/internal.h"

/* clang-format off */

/*
 * A format for the common table expressions "tables" and "selected".  Its arguments are the rules,
 * the scope twice, and the token.  This must select what node/selection.c does.
 */
#define SELECTION_SQL \
	"WITH RECURSIVE rules AS (SELECT key AS fence, r.* FROM jsonb_each(%s)," \
	"  jsonb_to_recordset(value)" \
	"   r(excludes bool, schemas name[], schema_regex text, name name, name_regex text))," \
	" links(oid, relative) AS MATERIALIZED (SELECT inhrelid, inhparent FROM pg_inherits" \
	"  UNION ALL SELECT inhparent, inhrelid FROM pg_inherits)," \
	" family(oid) AS (SELECT unnest(%s)" \
	"  UNION SELECT relative FROM family JOIN links USING (oid))," \
	" tables AS (SELECT c.oid, nspname, relname, relkind, relpersistence, relowner, relnamespace" \
	"  FROM (SELECT * FROM pg_class WHERE %s IS NULL" \
	"   UNION ALL SELECT * FROM pg_class WHERE oid = ANY (ARRAY(TABLE family))) c" \
	"   JOIN pg_namespace n ON n.oid = relnamespace" \
	"  WHERE relkind IN ('r', 'p')" \
	"   AND nspname !~ '^(pg_|information_schema$|tandem_meta$|tandem_dropped$)'" \
	"   AND (c.oid NOT IN (SELECT objid FROM pg_depend WHERE deptype = 'e'" \
	"     AND refclassid = 'pg_extension'::regclass AND classid = 'pg_class'::regclass)" \
	"    OR c.oid IN (SELECT unnest(extconfig) FROM pg_extension" \
	"     WHERE extname NOT IN ('pg_tandem', 'pg_cron')) AND " MAY_ALTER_SQL "))," \
	" marks(oid, fence, excludes) AS (SELECT oid, fence, excludes FROM (" \
	"   SELECT * FROM rules JOIN tables ON relname = name" \
	"   UNION ALL SELECT * FROM rules, LATERAL (SELECT * FROM tables" \
	"    WHERE name_regex = '' OR relname ~ name_regex OFFSET 0) t WHERE name IS NULL) m" \
	"  WHERE CASE WHEN schemas IS NULL THEN schema_regex = '' OR nspname ~ schema_regex" \
	"   WHEN nspname = schemas[1] THEN true" \
	"   WHEN nspname = ANY (schemas) THEN NOT EXISTS (SELECT FROM pg_class c" \
	"    JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.relname = m.relname" \
	"     AND array_position(schemas, n.nspname) < array_position(schemas, m.nspname)) END" \
	"  UNION SELECT inhrelid, fence, excludes FROM marks JOIN pg_inherits ON inhparent = oid)," \
	" selected AS (SELECT oid FROM (SELECT oid, fence FROM marks GROUP BY 1, 2" \
	"  HAVING NOT bool_or(excludes)) m GROUP BY 1 HAVING bool_and(fence = '%s'))"

/*
 * A format for what follows that, given the token.  A table is "mixed" if it or one below it is not
 * selected, "guarded" if it has the statement trigger, and "exposed" if a statement on one that has
 * none can reach its rows.  The row trigger fires after the row, because one that fires before it
 * would lock each row, and keep COPY from inserting many at once.
 *
 * DISTINCT lowers the estimate for a recursive query, or the planner might not hash its rows.
 */
#define MISSING_SQL \
	", mixed(oid) AS (SELECT oid FROM tables WHERE oid NOT IN (TABLE selected)" \
	"  UNION SELECT inhparent FROM mixed JOIN pg_inherits ON inhrelid = oid)," \
	" fenced AS (SELECT *, oid NOT IN (SELECT DISTINCT oid FROM mixed) AS is_guarded FROM tables" \
	"  WHERE oid IN (TABLE selected) IS TRUE AND (relkind = 'p' OR relpersistence = 'p'))," \
	" exposed(oid) AS (SELECT inhrelid FROM pg_inherits" \
	"   WHERE inhparent NOT IN (SELECT oid FROM fenced WHERE is_guarded)" \
	"  UNION SELECT inhrelid FROM exposed JOIN pg_inherits ON inhparent = oid)," \
	" wanted AS (SELECT *, '' AS suffix," \
	"    'BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE' AS event, 'STATEMENT' AS level" \
	"   FROM fenced WHERE is_guarded" \
	"  UNION ALL SELECT *, '_truncate', 'BEFORE TRUNCATE', 'STATEMENT' FROM fenced" \
	"   WHERE relkind = 'r' AND NOT is_guarded" \
	"  UNION ALL SELECT *, '_rows', 'AFTER INSERT OR UPDATE OR DELETE', 'ROW' FROM fenced" \
	"   WHERE relkind = 'r' AND (NOT is_guarded OR oid IN (SELECT DISTINCT oid FROM exposed)))," \
	" found AS MATERIALIZED (SELECT w.*, fence, (SELECT tgenabled FROM pg_trigger" \
	"   WHERE tgrelid = w.oid AND tgname = (fence || suffix)::name) AS enabled" \
	"  FROM wanted w, CAST('" FENCE_PREFIX "%s' AS text) fence)" \
	" SELECT oid, format('%%I.%%I', nspname, relname) AS name, " MAY_ALTER_SQL " AS may_alter," \
	"  CASE WHEN enabled IS NULL THEN format('CREATE TRIGGER %%I %%s ON %%I.%%I FOR EACH %%s'" \
	"   || ' WHEN (coalesce(pg_sequence_last_value(''" META_SCHEMA ".%%6$s''), %d) = %d)'" \
	"   || ' EXECUTE FUNCTION " META_SCHEMA ".%%6$s();'," \
	"   fence || suffix, event, nspname, relname, level, fence) END AS creation," \
	"  format('ALTER TABLE ONLY %%I.%%I ENABLE ALWAYS TRIGGER %%I;'," \
	"   nspname, relname, fence || suffix) AS enabling" \
	" FROM found WHERE enabled IS DISTINCT FROM 'A'"

/* clang-format on */

static char *
json_string(const char *text)
{
	StringInfoData json;

	initStringInfo(&json);
	escape_json(&json, text);
	return json.data;
}

/* Return the rule for one pattern. */
static char *
rule_for_pattern(const Remote *node, const char *text, bool excludes)
{
	Pattern *pattern = pattern_parse(text, true);
	const char *schemas = node->default_schemas;
	char *name;
	char *schema;

	if (pattern->name.literal != NULL)
		name = psprintf("\"name\": %s", json_string(pattern->name.literal));
	else
		name = psprintf("\"name_regex\": %s", json_string(text_to_cstring(pattern->name.regex)));

	if (pattern->qualified && pattern->schema.literal != NULL)
		schemas = array_of_texts(list_make1(pattern->schema.literal));
	if (pattern->qualified && pattern->schema.literal == NULL)
		schema =
			psprintf("\"schema_regex\": %s", json_string(text_to_cstring(pattern->schema.regex)));
	else
		schema = psprintf("\"schemas\": %s", json_string(schemas));
	return psprintf("{\"excludes\": %s, %s, %s}", bool_text(excludes), schema, name);
}

/* Return an SQL expression for the rules of a fence that has these patterns. */
char *
fence_rules(const Remote *node, const char *token, List *tables, List *exclude)
{
	List *rules = NIL;
	ListCell *cell;

	if (tables == NIL)
		rules = list_make1("{\"excludes\": false, \"schema_regex\": \"\", \"name_regex\": \"\"}");
	foreach(cell, tables)
		rules = lappend(rules, rule_for_pattern(node, lfirst(cell), false));
	foreach(cell, exclude)
		rules = lappend(rules, rule_for_pattern(node, lfirst(cell), true));
	return psprintf("%s::jsonb",
					sql_literal(psprintf("{\"%s\": [%s]}", token, join_text(rules, ", "))));
}

/*
 * Return a WITH clause in which "selected" has the OIDs of a fence's tables.  "rules" is an
 * expression.  So is "scope", unless it is NULL: then only the tables in that array of OIDs count,
 * with their relatives.
 */
char *
fence_selection_sql(const char *token, const char *rules, const char *scope)
{
	if (scope == NULL)
		scope = "NULL::oid[]";
	return psprintf(SELECTION_SQL, rules, scope, scope, token);
}

/*
 * Return a query for the triggers that a fence lacks, or that would not always fire.  The arguments
 * are as above.  Each row has the table's "oid" and "name", whether the role "may_alter" it, and
 * the statements "creation" and "enabling".  The first of those is null if the trigger exists.
 *
 * A trigger calls its function only if the flag says CLOSED, or if the writer cannot read it.
 */
char *
fence_missing_triggers_sql(const char *token, const char *rules, const char *scope)
{
	return psprintf("%s" MISSING_SQL, fence_selection_sql(token, rules, scope), token,
					FENCE_CLOSED, FENCE_CLOSED);
}
