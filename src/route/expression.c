/*-------------------------------------------------------------------------
 * expression.c
 *	  Check a user's SQL on the source, and get it back in a form that can be stored.
 *
 * The expression is made the one column of a temporary view, in a transaction that is rolled back.
 * The view's definition then has every name qualified, and its dependencies say which columns it
 * reads.  It is parsed under the source's own settings and printed under ours, so a literal such as
 * '2024-01-02' keeps the meaning that it has there.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/transam.h"
#include "mb/pg_wchar.h"

#include "base/text.h"
#include "node/default_settings.h"
#include "node/dialect.h"
#include "node/preflight.h"
#include "route/expression.h"
#include "route/placeholders.h"

#define VALUE_ALIAS " AS pg_tandem_value"

/*
 * This describes the view, whose table is $1. pg_depend omits built-in functions, so their
 * volatility can only be found through the view's stored tree. current_setting() is ignored because
 * it stands for a placeholder.
 */
static const char facts_sql[] =
	"SELECT pg_get_viewdef(ev_class),"
	"  ARRAY(SELECT attname FROM pg_depend"
	"   JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)"
	"   WHERE (classid, objid, refclassid, refobjid)"
	"    = (w.tableoid, w.oid, 'pg_class'::regclass, $1::oid) ORDER BY attnum),"
	"  ev_action::text ~ '\\{(SUBLINK|SQLVALUEFUNCTION) ' OR f.volatility > 'i',"
	"  f.volatility = 'v',"
	"  ev_action::text ~ ':varattno 0 '"
	" FROM pg_rewrite w, LATERAL (SELECT coalesce(max(provolatile::text), 'i') AS volatility"
	"   FROM regexp_matches(ev_action::text, ':(?:op)?funcid (\\d+)', 'g') m"
	"   JOIN pg_proc p ON p.oid = m[1]::oid"
	"   WHERE p.oid <> 'current_setting(text)'::regprocedure) f"
	" WHERE ev_class = 'pg_temp.pg_tandem_check'::regclass";

/* The columns of facts_sql. */
enum
{
	FACT_DEFINITION,
	FACT_READS,
	FACT_READS_BEYOND_ROW, /* it has a subquery, or something that is not immutable */
	FACT_IS_VOLATILE,
	FACT_HAS_WHOLE_ROW_VAR
};

/* Two CTEs: "w" is the view's rule, and "d" has what that depends on, apart from table $1. */
#define DEPENDENCIES_SQL                                                                         \
	"WITH w AS (SELECT * FROM pg_rewrite WHERE ev_class = 'pg_temp.pg_tandem_check'::regclass)," \
	" d AS (SELECT refclassid, refobjid, refobjsubid FROM pg_depend, w"                          \
	"  WHERE (classid, objid) = ('pg_rewrite'::regclass, w.oid) AND refobjid <> ev_class"        \
	"   AND (refclassid, refobjid) <> ('pg_class'::regclass, $1::oid))"

/* This lists the other tables that the view reads, each with the columns that it reads there. */
static const char inputs_sql[] = DEPENDENCIES_SQL
	" SELECT nspname, relname, array_agg(attname) FROM d JOIN pg_attribute"
	"  ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)"
	" JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace"
	" WHERE attnum > 0 AND relkind IN ('r', 'p') GROUP BY 1, 2";

/* clang-format off */

/*
 * This has a row for each user-defined function in LANGUAGE sql whose body the planner would parse
 * in order to inline it, or one row of nulls if there is none. $3 is the first OID that is not
 * built in.
 *
 * The first column of every row says whether the view ignores settings.  It does if it has nothing
 * but tables, built-in immutable functions, and at most $2 casts through text.
 */
static const char settings_sql[] = DEPENDENCIES_SQL
	", called AS (SELECT DISTINCT p.oid, provolatile, proargtypes, pronargs,"
	"   prolang = (SELECT oid FROM pg_language WHERE lanname = 'sql')"
	"    AND " NEWER_COLUMN("p", "prosqlbody", "NULL") " IS NULL"
	"    AND proconfig IS NULL AND NOT prosecdef AS inlined"
	"  FROM w, regexp_matches(ev_action::text, ':(?:op)?funcid (\\d+)', 'g') m"
	"  JOIN pg_proc p ON p.oid = m[1]::oid"
	"  WHERE p.oid <> 'current_setting(text)'::regprocedure)"
	" SELECT NOT EXISTS (SELECT FROM called WHERE provolatile <> 'i' OR oid >= $3::oid)"
	"   AND NOT EXISTS (SELECT FROM d"
	"    JOIN pg_class c ON (refclassid, refobjid) = (c.tableoid, c.oid) WHERE relkind = 'v')"
	"   AND ev_action::text !~ '\\{(SQLVALUEFUNCTION|ROWCOMPARE|XMLEXPR|JSON|AGGREF)'"
	"   AND (SELECT count(*) FROM regexp_matches(ev_action::text, '\\{COERCEVIAIO ', 'g'))"
	"    <= $2::int,"
	"  called.oid::regprocedure, called.oid::regproc, oidvectortypes(proargtypes), pronargs"
	" FROM w LEFT JOIN called ON inlined AND called.oid >= $3::oid";

/* clang-format on */

/* The columns of settings_sql. */
enum
{
	SETTINGS_ARE_IGNORED,
	INLINED_SIGNATURE,
	INLINED_NAME,
	INLINED_ARGUMENT_TYPES,
	INLINED_ARGUMENT_COUNT
};

/*
 * Join the parts from placeholders_split(), with each placeholder in its stored form, cast to the
 * corresponding one of "types".
 */
static char *
with_typed_values(List *parts, List *types)
{
	List *pieces = list_copy(parts);

	for (int i = 1; i < list_length(parts); i += 2)
	{
		char *name = list_nth(parts, i);
		char *type = list_nth(types, i / 2);

		lfirst(list_nth_cell(pieces, i)) =
			psprintf("(pg_catalog." PLACEHOLDER("%s") "::%s)", name, type);
	}
	return join_text(pieces, "");
}

/*
 * Run the statement that consists of "before", the user's "text" and "after".  The extended
 * protocol refuses a second statement, and a newline ends any comment that the text ends with.
 *
 * If it fails, raise an error that calls the text "what".  The error's position points into
 * "shown", which must have the same layout as "text", or be empty.
 */
static void
run_user_statement(Remote *source, const TableInfo *table, const char *what, const char *before,
				   const char *text, const char *after, const char *shown)
{
	PGresult *result;
	const char *message;
	const char *hint;
	int position;

	remote_send_query(source, psprintf("%s%s\n%s", before, text, after), 0, NULL);
	result = remote_try_finish(source);
	if (!remote_failed(result))
		return;

	/* An error without a message came from libpq, and is not the text's fault. */
	message = PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY);
	if (message == NULL)
		remote_raise(source, result);

	hint = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_HINT));
	if (hint == NULL)
		hint = "The row is \"r\". Names resolve by the source's search path.";
	position = (int) text_to_int(PQresultErrorField(result, PG_DIAG_STATEMENT_POSITION));
	position -= pg_mbstrlen(before);
	ereport(ERROR,
			(errcode(remote_sqlstate(result)),
			 errmsg("invalid %s for table %s: %s", what, table->name, sanitize_text(message)),
			 errhint("%s", hint),
			 position > 0 && position <= pg_mbstrlen(shown)
				 ? (internalerrquery(shown), internalerrposition(position))
				 : 0));
}

/* Count the placeholders whose cast from text no setting affects, given their types. */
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

/*
 * Return whether the function in a row of settings_sql is inlined differently under the source's
 * own settings than under ours.  We plan a call under each, and compare what EXPLAIN prints.
 */
static bool
plans_differ(Remote *source, const PGresult *functions, int row)
{
	List *parameters = NIL;
	List *nulls = NIL;
	char *plans[2] = {NULL, NULL};
	char *prepare;
	char *explain;

	for (int i = 0; i < remote_int(functions, row, INLINED_ARGUMENT_COUNT); i++)
	{
		parameters = lappend(parameters, psprintf("$%d", i + 1));
		nulls = lappend(nulls, "NULL");
	}

	/* One more parameter keeps the lists from being empty. */
	prepare = psprintf("PREPARE pg_tandem_call(%s%s boolean) AS SELECT %s(%s)",
					   PQgetvalue(functions, row, INLINED_ARGUMENT_TYPES),
					   parameters != NIL ? "," : "", PQgetvalue(functions, row, INLINED_NAME),
					   join_text(parameters, ", "));
	explain = psprintf("EXPLAIN (VERBOSE, COSTS OFF) EXECUTE pg_tandem_call(%s)",
					   join_text(lappend(nulls, "NULL"), ", "));
	for (int own = 0; own <= 1; own++)
	{
		const char *settings = own ? default_settings_sql(source, KEEP_INPUT | KEEP_NAMES) : "";
		char *sql;
		PGresult *plan;

		/* The first EXPLAIN makes the plan, and the second prints it under our settings. */
		sql = psprintf("SAVEPOINT call; SET LOCAL plan_cache_mode = force_generic_plan;"
					   " %s; %s; %s; %s; %s",
					   prepare, settings, explain, pinned_settings_sql(source), explain);
		plan = remote_try(source, sql);
		(void) remote_exec(source, "ROLLBACK TO call; DEALLOCATE ALL");
		plans[own] = "";
		for (int line = 0; line < PQntuples(plan); line++)
			plans[own] = psprintf("%s%s", plans[own], PQgetvalue(plan, line, 0));
	}
	return strcmp(plans[0], plans[1]) != 0;
}

/*
 * Raise an error if a function from settings_sql has a body that fails, or means something else,
 * under our settings.  We switch to the source's own only as an expression is evaluated, which is
 * too late for a body that the planner parses.
 */
static void
check_inlined_functions(Remote *source, const TableInfo *table, const char *what,
						const PGresult *functions)
{
	for (int row = 0; row < PQntuples(functions); row++)
	{
		const char *name;
		char *validate;

		if (PQgetisnull(functions, row, INLINED_SIGNATURE))
			break;
		name = PQgetvalue(functions, row, INLINED_SIGNATURE);
		validate = psprintf("SET LOCAL check_function_bodies = on;"
							" SELECT fmgr_sql_validator(%s::regprocedure)",
							sql_literal(name));
		if (remote_failed(remote_try(source, validate)) || plans_differ(source, functions, row))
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

/* Return an ExpressionInput for each other table that the view reads. */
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

/* Append an expression's inputs to a list of ExpressionInput, except those that it has already. */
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

/* Return the expression of the view's one column, in parentheses, given the view's definition. */
static char *
extract_expression(const char *view_definition)
{
	char *definition = pstrdup(view_definition);
	char *end = strstr(definition, VALUE_ALIAS);
	char *start;

	/* The user's text may contain the alias too, so take the last. */
	for (char *later = end; later != NULL; later = strstr(later + 1, VALUE_ALIAS))
		end = later;
	if (end == NULL || strncmp(definition, " SELECT", strlen(" SELECT")) != 0)
		elog(ERROR, "unexpected definition of a view: %s", definition);
	*end = '\0';
	start = definition + strlen(" SELECT");
	return psprintf("(%s)", start + strspn(start, " \n"));
}

/*
 * Create the view pg_tandem_check for an expression, given as for expression_check().  "parts" is
 * its text, split at the placeholders.  Returns the type of each placeholder.
 */
static List *
create_view(Remote *source, const TableInfo *table, const char *what, const char *before,
			const char *text, List *parts, const char *after)
{
	char *from = psprintf("%s" VALUE_ALIAS " FROM %s r", after, table->sql);
	List *types = NIL;
	const char *shown;
	char *typed;

	/* Have the source infer the types, by preparing the query with parameters in their place. */
	if (list_length(parts) > 1)
	{
		PGresult *prepared;

		run_user_statement(source, table, what,
						   psprintf("PREPARE pg_tandem_check AS SELECT %s", before),
						   placeholders_as_parameters(parts), from, text);
		prepared = remote_exec(source,
							   "SELECT parameter_types FROM pg_catalog.pg_prepared_statements");
		types = array_parse(PQgetvalue(prepared, 0, 0));
		(void) remote_exec(source, "DEALLOCATE pg_tandem_check");
	}
	typed = with_typed_values(parts, types);
	shown = types == NIL ? text : "";
	run_user_statement(source, table, what,
					   psprintf("CREATE TEMPORARY VIEW pg_tandem_check AS SELECT %s", before),
					   typed, from, shown);

	/*
	 * A select list allows aggregates and set-returning functions, but the places where the
	 * expression will stand do not.  So try it in a WHERE clause too.
	 */
	run_user_statement(source, table, what,
					   psprintf("CREATE TEMPORARY VIEW pg_tandem_scalar AS"
								" SELECT FROM %s r WHERE (%s",
								table->sql, before),
					   typed, psprintf("%s) IS NULL", after), shown);
	return types;
}

/*
 * Have the source check an expression of a table's row "r", and return what it has found.
 *
 * The expression consists of "before", the user's "text", and "after".  Only the text may have
 * placeholders of the form :name, and each takes the type that its place calls for.  If the
 * expression is invalid, this raises an error that calls it "what", such as "condition".  The
 * connection must not be in a transaction.
 */
Expression *
expression_check(Remote *source, const TableInfo *table, const char *what, const char *before,
				 const char *text, const char *after)
{
	List *parts = placeholders_split(what, text);
	Expression *expression = palloc0(sizeof(Expression));
	List *types;
	PGresult *facts;
	PGresult *settings;

	preflight_require_temporary(source, "check a router or a mask");
	(void) remote_exec(source,
					   psprintf("BEGIN READ WRITE; %s",
								default_settings_sql(source, KEEP_INPUT | KEEP_ROW_SECURITY)));
	types = create_view(source, table, what, before, text, parts, after);

	(void) remote_exec(source, pinned_settings_sql(source));
	facts = remote_query(source, facts_sql, 1, int_text(table->oid));
	settings = remote_query(source, settings_sql, 3, int_text(table->oid),
							int_text(count_plain_casts(types)), int_text(FirstNormalObjectId));
	expression->ignores_settings = remote_bool(settings, 0, SETTINGS_ARE_IGNORED);
	expression->inputs = read_inputs(source, table);
	check_inlined_functions(source, table, what, settings);
	(void) remote_exec(source, "ROLLBACK");

	expression->sql = extract_expression(PQgetvalue(facts, 0, FACT_DEFINITION));
	expression->reads = array_parse(PQgetvalue(facts, 0, FACT_READS));
	expression->row_only = !remote_bool(facts, 0, FACT_READS_BEYOND_ROW);
	expression->is_volatile = remote_bool(facts, 0, FACT_IS_VOLATILE);
	expression->whole_row = remote_bool(facts, 0, FACT_HAS_WHOLE_ROW_VAR) &&
							strstr(expression->sql, "r.*") != NULL;

	/* pg_depend lists no columns for a whole row, which only the table itself can supply. */
	if (expression->whole_row)
	{
		expression->row_only = false;
		expression->reads = NIL;
		for (int i = 0; i < table->ncolumns; i++)
			expression->reads = lappend(expression->reads, table->columns[i].name);
	}
	return expression;
}
