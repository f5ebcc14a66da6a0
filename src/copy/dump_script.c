/*-------------------------------------------------------------------------
 * dump_script.c
 *	  Cut a script of pg_restore --verbose into its entries and statements.
 *
 * A heading counts only outside quotes, so nothing in a name, a literal or a
 * function body can pass for one.  A body in BEGIN ATOMIC is cut at its inner
 * semicolons, which does no harm as its pieces stay together and in order.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"
#include "parser/scansup.h"
#include "utils/builtins.h"

#include "base/text.h"
#include "copy/dump.h"

#define SET_TABLESPACE "SET default_tablespace = "
#define SET_ACCESS_METHOD "SET default_table_access_method = "
#define SET_AUTHORIZATION "SET SESSION AUTHORIZATION "

/* Some minor releases keep this among a column's options, and an older pg_dump prints it. */
#define INTERNAL_OPTION "pg_attver="

typedef struct Parser
{
	List *entries;
	DumpEntry *entry; /* NULL in the script's preamble */
	bool after_data;
	bool escapes; /* was it dumped with standard_conforming_strings off? */
	char *tablespace;
	char *access_method;
} Parser;

static void
refuse(const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_EXTERNAL_ROUTINE_EXCEPTION),
			 errmsg("could not read the output of pg_restore"),
			 errdetail_internal("%s", detail),
			 errhint("Check \"tandem.bindir\", or create the tables on the target and name them in \"tables\".")));
}

/* The text after a prefix, or NULL if it has another. */
static const char *
after(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static bool
is_name_letter(char c)
{
	return isalnum((unsigned char) c) || c == '_' || IS_HIGHBIT_SET(c);
}

/* Skip one token that starts at "c": a quoted text, a word, a comment or a character. */
static const char *
skip_token(const char *c)
{
	const char *end = c + 1;

	if (*c == '\'' || *c == '"')
		end = (end = strchr(end, *c)) != NULL ? end + 1 : NULL;
	else if (after(c, "--"))
		end = c + strcspn(c, "\n");
	else if (is_name_letter(*c))
		while (is_name_letter(*end) || *end == '$')
			end++;
	else if (*c == '$' && !isdigit((unsigned char) *end))
	{
		while (is_name_letter(*end))
			end++;
		if (*end == '$')
		{
			char *tag = pnstrdup(c, ++end - c);

			end = (end = strstr(end, tag)) != NULL ? end + strlen(tag) : NULL;
		}
	}
	if (end == NULL)
		refuse("A quote is not closed.");
	return end;
}

static void
read_comment(Parser *parser, const char *line)
{
	const char *rest;
	char *end;

	if ((rest = after(line, "-- TOC entry ")) != NULL)
	{
		DumpEntry *entry = palloc0(sizeof(DumpEntry));

		entry->id = strtol(rest, &end, 10);
		if ((rest = after(end, " (class ")) != NULL)
			entry->catalog = strtoul(rest, &end, 10);
		if (rest == NULL || (rest = after(end, " OID ")) == NULL)
			refuse(psprintf("This heading has an unknown form: %s", sanitize_text(line)));
		entry->oid = strtoul(rest, NULL, 10);
		entry->heading = "";
		entry->after_data = parser->after_data;
		entry->tablespace = parser->tablespace;
		entry->access_method = parser->access_method;
		parser->entry = entry;
		parser->entries = lappend(parser->entries, entry);
	}
	else if (parser->entry != NULL && (rest = after(line, "-- Dependencies:")) != NULL)
	{
		for (int id; (id = strtol(rest, &end, 10)) > 0; rest = end)
			parser->entry->dependency_ids = list_append_unique_int(parser->entry->dependency_ids, id);
	}
	else if (parser->entry != NULL && after(line, "-- Name: "))
		parser->entry->heading = pstrdup(line + strlen("-- "));
}

/* Make a statement that was printed with standard_conforming_strings off read alike with it on. */
static char *
with_escape_strings(const char *statement)
{
	StringInfoData sql;

	initStringInfo(&sql);
	for (const char *c = statement, *end; *c != '\0'; c = end)
	{
		/* A doubled quote does not end the literal. */
		for (end = skip_token(c); *c == '\'' && *end == '\'';)
			end = skip_token(end);
		if (*c == '\'' && memchr(c, '\\', end - c) != NULL && c > statement &&
			!is_name_letter(c[-1]))
			appendStringInfoChar(&sql, 'E');
		appendBinaryStringInfo(&sql, c, end - c);
	}
	return sql.data;
}

/* The first token of a statement at which some text begins, or NULL. */
static const char *
find_token(const char *statement, const char *text)
{
	for (const char *c = statement; *c != '\0'; c = skip_token(c))
		if (after(c, text))
			return c;
	return NULL;
}

/* An ALTER TABLE without INTERNAL_OPTION in its list of options, or NULL if it sets no other. */
static char *
without_internal_option(char *statement)
{
	const char *start = find_token(statement, INTERNAL_OPTION);
	const char *end;

	if (start == NULL)
		return statement;
	end = start + strcspn(start, ",)");
	if (after(end, ", "))
		end += strlen(", ");
	else if (start[-1] == '(')
		return NULL;
	else
		start -= strlen(", ");
	return psprintf("%.*s%s", (int) (start - statement), statement, end);
}

/*
 * pg_restore writes OWNER TO by itself, and quotes only the keywords of its own version.  Of those
 * that came later, this is the only one that cannot be the name of a schema or a role.
 */
static char *
with_newer_keyword_quoted(const char *statement)
{
	StringInfoData sql;

	initStringInfo(&sql);
	for (const char *c = statement, *end; *c != '\0'; c = end)
	{
		end = skip_token(c);
		if (end - c == (int) strlen("system_user") && after(c, "system_user"))
			appendStringInfoString(&sql, "\"system_user\"");
		else
			appendBinaryStringInfo(&sql, c, end - c);
	}
	return sql.data;
}

/* One of an entry's statements as the target can take it, or NULL if nothing is left of it. */
static char *
adapt_statement(const Parser *parser, char *statement)
{
	/* Only a superuser may change the session's user, and a grant is by the current role anyway. */
	if (after(statement, SET_AUTHORIZATION))
		return psprintf(SET_GRANTOR "%s", after(statement, SET_AUTHORIZATION));
	if (after(statement, "RESET SESSION AUTHORIZATION"))
		return pstrdup("RESET ROLE");
	if (parser->escapes)
		statement = with_escape_strings(statement);
	if (!after(statement, "ALTER "))
		return statement;
	if (find_token(statement, " OWNER TO ") != NULL)
		return with_newer_keyword_quoted(statement);
	return without_internal_option(statement);
}

/* The two settings come before the heading of the entry that first needs them. */
static void
read_statement(Parser *parser, char *statement)
{
	if (after(statement, SET_TABLESPACE))
		parser->tablespace = statement + strlen(SET_TABLESPACE);
	else if (after(statement, SET_ACCESS_METHOD))
		parser->access_method = statement + strlen(SET_ACCESS_METHOD);
	else if (parser->entry == NULL)
		parser->escapes |= after(statement, "SET standard_conforming_strings = off") != NULL;
	else if ((statement = adapt_statement(parser, statement)) != NULL)
		parser->entry->statements = lappend(parser->entry->statements, statement);
}

List *
script_parse(const char *script, bool after_data)
{
	Parser parser = {.after_data = after_data, .tablespace = "''"};
	const char *c = script;

	while (*c != '\0')
	{
		const char *start = c;

		if (scanner_isspace(*c))
			c++;
		else if (after(c, "--") || *c == '\\') /* psql's \restrict is not for us */
		{
			c += strcspn(c, "\n");
			read_comment(&parser, pnstrdup(start, c - start));
		}
		else
		{
			while (*c != '\0' && *c != ';')
				c = skip_token(c);
			read_statement(&parser, pnstrdup(start, c - start));
			c += *c == ';';
		}
	}
	return parser.entries;
}

/* SQL in which the names have only the quotes that they need on this server; NULL for NULL. */
char *
names_for_show(const char *sql)
{
	StringInfoData shown;
	char *copy;

	if (sql == NULL)
		return NULL;
	initStringInfo(&shown);
	for (const char *c = sql, *end; *c != '\0'; c = end)
	{
		for (end = skip_token(c); *c == '"' && *end == '"';)
			end = skip_token(end);
		if (*c == '"' && memchr(c + 1, '"', end - c - 2) == NULL)
			appendStringInfoString(&shown, quote_identifier(pnstrdup(c + 1, end - c - 2)));
		else
			appendBinaryStringInfo(&shown, c, end - c);
	}

	/* That buffer has a kilobyte, and the entries can be many. */
	copy = pstrdup(shown.data);
	pfree(shown.data);
	return copy;
}

/* Is it an index, or a constraint that has one? */
bool
entry_is_index(const DumpEntry *entry)
{
	if (entry->catalog == ConstraintRelationId)
		return entry->kind == CONSTRAINT_PRIMARY || entry->kind == CONSTRAINT_UNIQUE ||
			   entry->kind == CONSTRAINT_EXCLUSION;
	return entry->catalog == RelationRelationId &&
		   (entry->kind == RELKIND_INDEX || entry->kind == RELKIND_PARTITIONED_INDEX);
}

/* Append some statements of an entry, under the settings that they expect. */
void
entry_append_sql(StringInfo sql, const DumpEntry *entry, List *statements)
{
	if (statements == NIL)
		return;
	if (entry->catalog == RelationRelationId || entry_is_index(entry))
		appendStringInfo(sql, "SET LOCAL default_tablespace = %s;\n", entry->tablespace);
	if (entry->catalog == RelationRelationId && entry->access_method != NULL &&
		!entry_is_index(entry))
		appendStringInfo(sql, "SET LOCAL default_table_access_method = %s;\n",
						 entry->access_method);
	appendStringInfo(sql, "%s;\n", join_text(statements, ";\n"));
}

/* The roles that the entry's statements act as, to pass a grant on. */
List *
entry_grantors(const DumpEntry *entry)
{
	List *roles = NIL;
	ListCell *cell;

	foreach(cell, entry->statements)
		if (after(lfirst(cell), SET_GRANTOR))
			roles = lappend(roles, names_for_show(after(lfirst(cell), SET_GRANTOR)));
	return roles;
}

bool
entry_starts_with(const DumpEntry *entry, const char *words)
{
	return entry->statements != NIL && after(linitial(entry->statements), words) != NULL;
}

/* The role of the entry's "ALTER ... OWNER TO", quoted if need be; NULL if it has none. */
char *
entry_owner_role(const DumpEntry *entry)
{
	const char *c = entry->statements != NIL ? after(llast(entry->statements), "ALTER") : NULL;

	if (c == NULL || (c = find_token(c, " OWNER TO ")) == NULL)
		return NULL;
	return names_for_show(after(c, " OWNER TO "));
}

/* A name for messages, such as "view public.sales". */
char *
entry_label(const DumpEntry *entry)
{
	const char *name = after(entry->heading, "Name: ");
	const char *type = strstr(entry->heading, "; Type: ");
	char *words;

	if (name == NULL || type == NULL)
		return psprintf("entry %d", entry->id);
	words = pnstrdup(after(type, "; Type: "), strcspn(after(type, "; Type: "), ";"));
	for (char *c = words; *c; c++)
		*c = (char) pg_ascii_tolower((unsigned char) *c);
	return psprintf("%s %s", strcmp(words, "fk constraint") == 0 ? "foreign key" : words,
					entry->identity ? entry->identity : pnstrdup(name, type - name));
}
