/*-------------------------------------------------------------------------
 * expression.c
 *	  Check a user's SQL on the source, and get it back in a form that can be stored.
 *
 * It is made the one column of a temporary view, in a transaction that is rolled
 * back.  The view's definition then has every name qualified, and its dependencies
 * say which columns it reads.  It is parsed under the source's own settings and printed
 * under ours, so a literal such as '2024-01-02' keeps the meaning that it has there.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/transam.h"
#include "mb/pg_wchar.h"

#include "base/text.h"
#include "node/default_settings.h"
#include "route/placeholders.h"
#include "route/route.h"

#define VALUE_ALIAS " AS pg_tandem_value"

/* The stored tree of the view names its functions; nothing else tells whether they are immutable. */
static const char facts_sql[] =
	"SELECT pg_get_viewdef(ev_class), ARRAY(SELECT attname FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)"
	"   WHERE (classid, objid, refclassid, refobjid) = (w.tableoid, w.oid, 'pg_class'::regclass, $1::oid) ORDER BY attnum),"
	"  ev_action::text ~ '\\{(SUBLINK|SQLVALUEFUNCTION) ' OR f.volatility > 'i', f.volatility = 'v', ev_action::text ~ ':varattno 0 '"
	" FROM pg_rewrite w, LATERAL (SELECT coalesce(max(provolatile::text), 'i') AS volatility"
	"   FROM regexp_matches(ev_action::text, ':(?:op)?funcid (\\d+)', 'g') m JOIN pg_proc p ON p.oid = m[1]::oid"
	"   WHERE p.oid <> 'current_setting(text)'::regprocedure) f"
	" WHERE ev_class = 'pg_temp.pg_tandem_check'::regclass";

/* What the view depends on, apart from table $1. */
#define DEPENDENCIES_SQL                                                                         \
	"WITH w AS (SELECT * FROM pg_rewrite WHERE ev_class = 'pg_temp.pg_tandem_check'::regclass)," \
	" d AS (SELECT refclassid, refobjid, refobjsubid FROM pg_depend, w"                          \
	"  WHERE (classid, objid) = ('pg_rewrite'::regclass, w.oid) AND refobjid <> ev_class"        \
	"   AND (refclassid, refobjid) <> ('pg_class'::regclass, $1::oid))"

static const char inputs_sql[] = DEPENDENCIES_SQL
	" SELECT nspname, relname, array_agg(attname) FROM d JOIN pg_attribute"
	"  ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)"
	" JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace"
	" WHERE attnum > 0 AND relkind IN ('r', 'p') GROUP BY 1, 2";

/*
 * Whether the view has nothing but tables, built-in immutable functions, and at most $2 casts
 * through text.  And the functions in LANGUAGE sql whose bodies the planner parses to inline them.
 */
static const char settings_sql[] = DEPENDENCIES_SQL
	", called AS (SELECT DISTINCT p.oid, provolatile, proargtypes, pronargs, prolang = (SELECT oid"
	" FROM pg_language WHERE lanname = 'sql') AND prosqlbody IS NULL AND proconfig IS NULL"
	" AND NOT prosecdef AS inlined FROM w, regexp_matches(ev_action::text,"
	" ':(?:op)?funcid (\\d+)', 'g') m JOIN pg_proc p ON p.oid = m[1]::oid"
	" WHERE p.oid <> 'current_setting(text)'::regprocedure) SELECT NOT EXISTS (SELECT FROM called"
	" WHERE provolatile <> 'i' OR oid >= $3::oid) AND NOT EXISTS (SELECT FROM d"
	" JOIN pg_class c ON (refclassid, refobjid) = (c.tableoid, c.oid) WHERE relkind = 'v')"
	" AND ev_action::text !~ '\\{(SQLVALUEFUNCTION|ROWCOMPARE|XMLEXPR|JSON|AGGREF)'"
	" AND (SELECT count(*) FROM regexp_matches(ev_action::text, '\\{COERCEVIAIO ',"
	" 'g')) <= $2::int, called.oid::regprocedure, called.oid::regproc,"
	" oidvectortypes(proargtypes), pronargs FROM w LEFT JOIN called ON inlined"
	" AND called.oid >= $3::oid";

/* The text with a value of the given type for each placeholder. */
static char *
with_typed_values(List *parts, List *types)
{
	List *pieces = list_copy(parts);

	for (int i = 1; i < list_length(parts); i += 2)
		lfirst(list_nth_cell(pieces, i)) = psprintf("(pg_catalog." PLACEHOLDER("%s") "::%s)", (char *) list_nth(parts, i), (char *) list_nth(types, i / 2));
	return join_text(pieces, "");
}

/* Run one statement that holds the user's text.  Its error points into "shown", which has the same layout. */
static PGresult *
try_statement(Remote *source, const TableInfo *table, const char *what, const char *before, const char *text, const char *after,
			  const char *shown)
{
	PGresult *result;
	const char *hint;
	int position;

	remote_send_query(source, psprintf("%s%s\n%s", before, text, after), 0, NULL);
	if (!remote_failed(result = remote_try_finish(source)))
		return result;
	if (PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY) == NULL)
		remote_raise(source, result);

	hint = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_HINT));
	position = (int) text_to_int(PQresultErrorField(result, PG_DIAG_STATEMENT_POSITION)) - pg_mbstrlen(before);
	ereport(ERROR,
			(errcode(remote_sqlstate(result)),
			 errmsg("invalid %s for table %s: %s", what, table->name, sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY))),
			 errhint("%s", hint != NULL ? hint : "The row is \"r\". Names resolve by the source's search path."),
			 position > 0 && position <= pg_mbstrlen(shown) ? (internalerrquery(shown), internalerrposition(position)) : 0));
	pg_unreachable();
}

/* The number of placeholders whose cast from text no setting affects. */
static int
count_plain_casts(List *types)
{
	List *plain = list_make5("smallint", "integer", "bigint", "numeric", "uuid");
	int count = 0;
	ListCell *cell;

	foreach(cell, types)
		count += list_has_text(plain, lfirst(cell));
	return count;
}

/* Does a function, once inlined, differ by the settings that it was planned under? */
static bool
plans_differ(Remote *source, const PGresult *functions, int row)
{
	List *parameters = NIL;
	List *nulls = NIL;
	char *plans[2] = {NULL, NULL};
	char *explain;

	for (int i = 0; i < remote_int(functions, row, 4); i++)
	{
		parameters = lappend(parameters, psprintf("$%d", i + 1));
		nulls = lappend(nulls, "NULL");
	}

	/* One more parameter keeps the lists from being empty. */
	explain = psprintf("EXPLAIN (VERBOSE, COSTS OFF) EXECUTE pg_tandem_call(%s)",
					   join_text(lappend(nulls, "NULL"), ", "));
	for (int own = 0; own <= 1; own++)
	{
		PGresult *plan = remote_try(
			source, psprintf("SAVEPOINT call; SET LOCAL plan_cache_mode = force_generic_plan;"
							 " PREPARE pg_tandem_call(%s%s boolean) AS"
							 " SELECT %s(%s); %s; %s; %s; %s",
							 PQgetvalue(functions, row, 3), parameters != NIL ? "," : "",
							 PQgetvalue(functions, row, 2), join_text(parameters, ", "),
							 own ? default_settings_sql(source, KEEP_INPUT | KEEP_NAMES) : "", explain,
							 pinned_settings_sql(source), explain));

		(void) remote_exec(source, "ROLLBACK TO call; DEALLOCATE ALL");
		plans[own] = "";
		for (int line = 0; line < PQntuples(plan); line++)
			plans[own] = psprintf("%s%s", plans[own], PQgetvalue(plan, line, 0));
	}
	return strcmp(plans[0], plans[1]) != 0;
}

/*
 * Settings are switched as an expression is evaluated, which is too late for a body that the
 * planner parses.  Refuse a function whose body would then fail, or mean something else.
 */
static void
check_inlined_functions(Remote *source, const TableInfo *table, const char *what,
						const PGresult *functions)
{
	for (int row = 0; row < PQntuples(functions) && !PQgetisnull(functions, row, 1); row++)
	{
		const char *name = PQgetvalue(functions, row, 1);

		if (remote_failed(remote_try(source, psprintf("SET LOCAL check_function_bodies = on;"
													  " SELECT fmgr_sql_validator(%s::regprocedure)",
													  sql_literal(name)))) ||
			plans_differ(source, functions, row))
			ereport(ERROR,
					(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					 errmsg("invalid %s for table %s: the body of function %s depends on settings",
							what, table->name, name),
					 errdetail("The planner would read its names and dates under the settings of "
							   "pg_tandem's sessions."),
					 errhint("Run ALTER FUNCTION %s SET search_path FROM CURRENT on the source, or "
							 "write its body with BEGIN ATOMIC.",
							 name)));
	}
}

static List *
read_inputs(Remote *source, const TableInfo *table)
{
	PGresult *result = remote_query(source, inputs_sql, 1, int_text(table->oid));
	List *inputs = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		ExpressionInput *input = palloc(sizeof(ExpressionInput));

		input->table_name = canonical_name(PQgetvalue(result, row, 0), PQgetvalue(result, row, 1));
		input->columns = array_parse(PQgetvalue(result, row, 2));
		inputs = lappend(inputs, input);
	}
	return inputs;
}

/* Add an expression's inputs to a list of ExpressionInput, unless it has the same ones. */
List *
expression_add_inputs(List *inputs, const Expression *expression)
{
	ListCell *cell;
	ListCell *other;

	foreach(cell, expression->inputs)
	{
		ExpressionInput *input = lfirst(cell);
		bool is_listed = false;

		foreach(other, inputs)
		{
			ExpressionInput *listed = lfirst(other);

			is_listed |= strcmp(listed->table_name, input->table_name) == 0 &&
						 text_lists_equal(listed->columns, input->columns);
		}
		if (!is_listed)
			inputs = lappend(inputs, input);
	}
	return inputs;
}

/*
 * The expression is "before", the user's text, and "after"; only the text may
 * have placeholders, each of which takes the type that its place calls for.
 */
Expression *
expression_check(Remote *source, const TableInfo *table, const char *what, const char *before, const char *text, const char *after)
{
	List *parts = placeholders_split(what, text);
	char *from = psprintf("%s" VALUE_ALIAS " FROM %s r", after, table->sql);
	Expression *expression = palloc0(sizeof(Expression));
	List *types = NIL;
	PGresult *facts;
	PGresult *settings;
	const char *shown;
	char *typed;
	char *definition;
	char *end;

	preflight_require_temporary(source, "check a router or a mask");
	(void) remote_exec(source, psprintf("BEGIN READ WRITE; %s",
										default_settings_sql(source, KEEP_INPUT | KEEP_ROW_SECURITY)));
	if (list_length(parts) > 1)
	{
		(void) try_statement(source, table, what, psprintf("PREPARE pg_tandem_check AS SELECT %s", before), placeholders_as_parameters(parts), from, text);
		types = array_parse(PQgetvalue(remote_exec(source, "SELECT parameter_types FROM pg_catalog.pg_prepared_statements"), 0, 0));
		(void) remote_exec(source, "DEALLOCATE pg_tandem_check");
	}
	typed = with_typed_values(parts, types);
	shown = types == NIL ? text : "";
	(void) try_statement(source, table, what, psprintf("CREATE TEMPORARY VIEW pg_tandem_check AS SELECT %s", before), typed, from, shown);

	/* A select list allows aggregates and sets, and the places where it will stand do not. */
	(void) try_statement(source, table, what, psprintf("CREATE TEMPORARY VIEW pg_tandem_scalar AS SELECT FROM %s r WHERE (%s", table->sql, before),
						 typed, psprintf("%s) IS NULL", after), shown);
	(void) remote_exec(source, pinned_settings_sql(source));
	facts = remote_query(source, facts_sql, 1, int_text(table->oid));
	settings = remote_query(source, settings_sql, 3, int_text(table->oid),
							int_text(count_plain_casts(types)), int_text(FirstNormalObjectId));
	expression->ignores_settings = remote_bool(settings, 0, 0);
	expression->inputs = read_inputs(source, table);
	check_inlined_functions(source, table, what, settings);
	(void) remote_exec(source, "ROLLBACK");

	definition = pstrdup(PQgetvalue(facts, 0, 0));
	end = strstr(definition, VALUE_ALIAS);
	for (char *later = end; later != NULL; later = strstr(later + 1, VALUE_ALIAS))
		end = later;
	if (end == NULL || strncmp(definition, " SELECT", strlen(" SELECT")) != 0)
		elog(ERROR, "unexpected definition of a view: %s", definition);
	*end = '\0';

	expression->sql = psprintf("(%s)", definition + strlen(" SELECT") + strspn(definition + strlen(" SELECT"), " \n"));
	expression->reads = array_parse(PQgetvalue(facts, 0, 1));
	expression->row_only = !remote_bool(facts, 0, 2);
	expression->is_volatile = remote_bool(facts, 0, 3);
	expression->whole_row = remote_bool(facts, 0, 4) && strstr(expression->sql, "r.*") != NULL;
	if (expression->whole_row)
	{
		expression->row_only = false;
		expression->reads = NIL;
		for (int i = 0; i < table->ncolumns; i++)
			expression->reads = lappend(expression->reads, table->columns[i].name);
	}
	return expression;
}
