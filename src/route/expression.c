/*-------------------------------------------------------------------------
 * expression.c
 *	  Check a user's SQL on the source, and get it back in a form that can be stored.
 *
 * It is made the one column of a temporary view, in a transaction that is rolled
 * back.  The view's definition then has every name qualified, and its dependencies
 * say which columns it reads.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "base/text.h"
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

	hint = valid_text(PQresultErrorField(result, PG_DIAG_MESSAGE_HINT));
	position = (int) text_int(PQresultErrorField(result, PG_DIAG_STATEMENT_POSITION)) - pg_mbstrlen(before);
	ereport(ERROR,
			(errcode(remote_sqlstate(result)),
			 errmsg("invalid %s for table %s: %s", what, table->name, valid_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY))),
			 errhint("%s", hint != NULL ? hint : "The row is \"r\". Names resolve by the source's search path."),
			 position > 0 && position <= pg_mbstrlen(shown) ? (internalerrquery(shown), internalerrposition(position)) : 0));
	pg_unreachable();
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
	const char *shown;
	char *typed;
	char *definition;
	char *end;

	preflight_require_temporary(source, "check a router or a mask");
	(void) remote_exec(source, "BEGIN READ WRITE; SET LOCAL search_path TO DEFAULT");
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
	(void) remote_exec(source, "SET LOCAL search_path = pg_catalog, pg_temp");
	facts = remote_query(source, facts_sql, 1, int_text(table->oid));
	(void) remote_exec(source, "ROLLBACK");

	definition = remote_text(facts, 0, 0);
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
