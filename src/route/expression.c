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

#include "base/call.h"
#include "base/text.h"
#include "route/route.h"

#define MAX_TEXT_BYTES 65536
#define MAX_PLACEHOLDERS 100

#define VALUE_ALIAS " AS pg_tandem_value"

static const char *const placeholder_words[] = {"external_id", "name", "node_group", NULL};

/* The stored tree of the view names its functions; nothing else tells whether they are immutable. */
static const char facts_sql[] =
	"SELECT pg_get_viewdef(ev_class), ARRAY(SELECT attname FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)"
	"   WHERE (classid, objid, refclassid, refobjid) = (w.tableoid, w.oid, 'pg_class'::regclass, $1::oid) ORDER BY attnum),"
	"  ev_action::text ~ '\\{(SUBLINK|SQLVALUEFUNCTION) ' OR f.volatility > 'i', f.volatility = 'v', ev_action::text ~ ':varattno 0 '"
	" FROM pg_rewrite w, LATERAL (SELECT coalesce(max(provolatile::text), 'i') AS volatility"
	"   FROM regexp_matches(ev_action::text, ':(?:op)?funcid (\\d+)', 'g') m JOIN pg_proc p ON p.oid = m[1]::oid"
	"   WHERE p.oid <> 'current_setting(text)'::regprocedure) f"
	" WHERE ev_class = 'pg_temp.pg_tandem_check'::regclass";

static void
refuse(const char *what, const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_SYNTAX_ERROR),
			 errmsg("invalid %s", what),
			 errdetail_internal("%s", detail),
			 errhint("Write one SQL expression or query. It may use :external_id, :name and :node_group.")));
}

static bool
is_word_letter(char c)
{
	return isalnum((unsigned char) c) || c == '_' || IS_HIGHBIT_SET(c);
}

static const char *
skip_quoted(const char *c, bool backslashes)
{
	char quote = *c++;

	for (; *c != '\0'; c++)
	{
		if ((*c == '\\' && backslashes && c[1] != '\0') || (*c == quote && c[1] == quote))
			c++;
		else if (*c == quote)
			return c + 1;
	}
	return NULL;
}

static const char *
skip_block_comment(const char *c)
{
	for (int depth = 0; *c != '\0'; c++)
	{
		if (c[0] == '/' && c[1] == '*')
		{
			depth++;
			c++;
		}
		else if (c[0] == '*' && c[1] == '/')
		{
			c++;
			if (--depth == 0)
				return c + 1;
		}
	}
	return NULL;
}

/* The end of the token that starts at "c"; NULL if it has none. */
static const char *
skip_token(const char *c)
{
	const char *end = c + 1;

	if (*c == '\'' || *c == '"')
		return skip_quoted(c, false);
	if ((*c == 'e' || *c == 'E') && *end == '\'')
		return skip_quoted(end, true);
	if (*c == '-' && *end == '-')
		return c + strcspn(c, "\r\n");
	if (*c == '/' && *end == '*')
		return skip_block_comment(c);
	if (*c == ':' && *end == ':')
		return end + 1;
	while ((is_word_letter(*c) && (is_word_letter(*end) || *end == '$')) || ((*c == ':' || *c == '$') && is_word_letter(*end)))
		end++;
	if (*c == '$' && *end == '$')
	{
		char *tag = pnstrdup(c, ++end - c);

		return (end = strstr(end, tag)) != NULL ? end + strlen(tag) : NULL;
	}
	return end;
}

/* Cut a text at its placeholders: its pieces, with the name of a placeholder between each two. */
static List *
split_at_placeholders(const char *what, const char *text)
{
	List *parts = NIL;
	const char *piece = text;
	const char *c = text;
	int depth = 0;

	if (strlen(text) > MAX_TEXT_BYTES)
		refuse(what, psprintf("It is longer than %d bytes.", MAX_TEXT_BYTES));
	for (const char *end; *c != '\0' && !(*c == ';' && c[1 + strspn(c + 1, " \t\r\n")] == '\0'); c = end)
	{
		int word;

		if ((end = skip_token(c)) == NULL)
			refuse(what, "A quote or a comment is not closed.");
		depth += (*c == '(') - (*c == ')');
		if (depth < 0 || *c == ';')
			refuse(what, *c == ';' ? "It has more than one statement." : "A parenthesis is closed that was not opened.");
		if (*c == '$' && isdigit((unsigned char) c[1]))
			refuse(what, "It has a numbered parameter.");
		if (*c == ':' && (word = word_index(pnstrdup(c + 1, end - c - 1), placeholder_words)) >= 0)
		{
			parts = lappend(lappend(parts, pnstrdup(piece, c - piece)), pstrdup(placeholder_words[word]));
			piece = end;
		}
	}
	if (list_length(parts) > 2 * MAX_PLACEHOLDERS)
		refuse(what, psprintf("It has more than %d placeholders.", MAX_PLACEHOLDERS));
	return lappend(parts, pnstrdup(piece, c - piece));
}

/* With "types" NIL, the placeholders become parameters. */
static char *
join_parts(List *parts, List *types)
{
	StringInfoData sql;

	initStringInfo(&sql);
	for (int i = 0; i < list_length(parts); i++)
	{
		if (i % 2 == 0)
			appendStringInfoString(&sql, list_nth(parts, i));
		else if (types == NIL)
			appendStringInfo(&sql, "$%d", i / 2 + 1);
		else
			appendStringInfo(&sql, "(pg_catalog." PLACEHOLDER("%s") "::%s)", (char *) list_nth(parts, i), (char *) list_nth(types, i / 2));
	}
	return sql.data;
}

/* Run one statement that holds the user's text, and have its error point into that. */
static PGresult *
try_statement(Remote *source, const TableInfo *table, const char *what, const char *before, const char *text, const char *after)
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
			 position > 0 && position <= pg_mbstrlen(text) ? (internalerrquery(text), internalerrposition(position)) : 0));
	pg_unreachable();
}

/*
 * The expression is "before", the user's text, and "after"; only the text may
 * have placeholders, each of which takes the type that its place calls for.
 */
Expression *
expression_check(Remote *source, const TableInfo *table, const char *what, const char *before, const char *text, const char *after)
{
	List *parts = split_at_placeholders(what, text);
	char *from = psprintf("%s" VALUE_ALIAS " FROM %s r", after, table->sql);
	Expression *expression = palloc0(sizeof(Expression));
	List *types = NIL;
	PGresult *facts;
	char *definition;
	char *end;

	(void) remote_exec(source, "BEGIN READ WRITE; SET LOCAL search_path TO DEFAULT");
	if (list_length(parts) > 1)
	{
		(void) try_statement(source, table, what, psprintf("PREPARE pg_tandem_check AS SELECT %s", before), join_parts(parts, NIL), from);
		types = array_parse(PQgetvalue(remote_exec(source, "SELECT parameter_types FROM pg_catalog.pg_prepared_statements"), 0, 0));
		(void) remote_exec(source, "DEALLOCATE pg_tandem_check");
	}
	(void) try_statement(source, table, what, psprintf("CREATE TEMPORARY VIEW pg_tandem_check AS SELECT %s", before), join_parts(parts, types), from);

	/* A select list allows aggregates and sets, and the places where it will stand do not. */
	(void) try_statement(source, table, what, psprintf("CREATE TEMPORARY VIEW pg_tandem_scalar AS SELECT FROM %s r WHERE (%s", table->sql, before),
						 join_parts(parts, types), psprintf("%s) IS NULL", after));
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
