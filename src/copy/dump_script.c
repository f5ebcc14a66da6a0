/*-------------------------------------------------------------------------
 * dump_script.c
 *	  Parse a script of pg_restore --verbose into entries, and answer questions about an entry.
 *
 * A heading counts only outside quotes, so nothing in a name, a literal or a function body can be
 * mistaken for one.  A body in BEGIN ATOMIC is cut at its inner semicolons, which does no harm
 * because its pieces stay together and in order.  Statements that the target could not run as they
 * were printed are adapted on the way.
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

/* The state of script_parse(). */
typedef struct Parser
{
	List *entries;
	DumpEntry *entry;	 /* the one being read; NULL in the script's preamble */
	bool after_data;	 /* is this the post-data section? */
	bool escapes;		 /* was it dumped with standard_conforming_strings off? */
	char *tablespace;	 /* the script's latest default_tablespace, as SQL */
	char *access_method; /* likewise its default_table_access_method, or NULL */
} Parser;

static void
raise_parse_error(const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_EXTERNAL_ROUTINE_EXCEPTION),
			 errmsg("could not read the output of pg_restore"),
			 errdetail_internal("%s", detail),
			 errhint("Check \"tandem.bindir\", or create the tables on the target and name them "
					 "in \"tables\".")));
}

/* If the text starts with the prefix, return what follows it; else NULL. */
static const char *
skip_prefix(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static bool
is_name_letter(char c)
{
	return isalnum((unsigned char) c) || c == '_' || IS_HIGHBIT_SET(c);
}

/*
 * Return the end of the token that starts at "c": a quoted text, a word, a comment or a single
 * character.  A doubled quote ends one token and starts the next.
 */
static const char *
skip_token(const char *c)
{
	const char *end = c + 1;

	if (*c == '\'' || *c == '"')
		end = (end = strchr(end, *c)) != NULL ? end + 1 : NULL;
	else if (skip_prefix(c, "--"))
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
		raise_parse_error("A quote is not closed.");
	return end;
}

/*
 * Interpret a comment line.  Three kinds make up a heading, the first of which starts a new entry.
 * Any other line is ignored.
 */
static void
read_comment(Parser *parser, const char *line)
{
	const char *rest;
	char *end;

	if ((rest = skip_prefix(line, "-- TOC entry ")) != NULL)
	{
		DumpEntry *entry = palloc0(sizeof(DumpEntry));

		entry->id = strtol(rest, &end, 10);
		if ((rest = skip_prefix(end, " (class ")) != NULL)
			entry->catalog = strtoul(rest, &end, 10);
		if (rest == NULL || (rest = skip_prefix(end, " OID ")) == NULL)
			raise_parse_error(psprintf("This heading has an unknown form: %s",
									   sanitize_text(line)));
		entry->oid = strtoul(rest, NULL, 10);
		entry->heading = "";
		entry->after_data = parser->after_data;
		entry->tablespace = parser->tablespace;
		entry->access_method = parser->access_method;
		parser->entry = entry;
		parser->entries = lappend(parser->entries, entry);
	}
	else if (parser->entry != NULL && (rest = skip_prefix(line, "-- Dependencies:")) != NULL)
	{
		for (int id; (id = strtol(rest, &end, 10)) > 0; rest = end)
			parser->entry->dependency_ids = list_append_unique_int(parser->entry->dependency_ids,
																   id);
	}
	else if (parser->entry != NULL && skip_prefix(line, "-- Name: "))
		parser->entry->heading = pstrdup(line + strlen("-- "));
}

/*
 * Rewrite a statement that was printed with standard_conforming_strings off, so that it means the
 * same with it on: each literal that has a backslash becomes an E'' string.
 */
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

/* Return the first token of a statement at which some text begins, or NULL. */
static const char *
find_token(const char *statement, const char *text)
{
	for (const char *c = statement; *c != '\0'; c = skip_token(c))
		if (skip_prefix(c, text))
			return c;
	return NULL;
}

/*
 * Return an ALTER TABLE without INTERNAL_OPTION in its list of options, or NULL if it sets no
 * other.  A statement that lacks the option is returned as it is.
 */
static char *
without_internal_option(char *statement)
{
	const char *start = find_token(statement, INTERNAL_OPTION);
	const char *end;

	if (start == NULL)
		return statement;
	end = start + strcspn(start, ",)");
	if (skip_prefix(end, ", "))
		end += strlen(", ");
	else if (start[-1] == '(')
		return NULL;
	else
		start -= strlen(", ");
	return psprintf("%.*s%s", (int) (start - statement), statement, end);
}

/*
 * Put quotes around the name system_user.  pg_restore writes OWNER TO by itself, and quotes only
 * the keywords of its own version.  Of those that came later, this is the only one that cannot be
 * the name of a schema or a role.
 */
static char *
with_newer_keyword_quoted(const char *statement)
{
	StringInfoData sql;

	initStringInfo(&sql);
	for (const char *c = statement, *end; *c != '\0'; c = end)
	{
		end = skip_token(c);
		if (end - c == (int) strlen("system_user") && skip_prefix(c, "system_user"))
			appendStringInfoString(&sql, "\"system_user\"");
		else
			appendBinaryStringInfo(&sql, c, end - c);
	}
	return sql.data;
}

/* Return a statement in a form that the target can run, or NULL if nothing is left of it. */
static char *
adapt_statement(const Parser *parser, char *statement)
{
	/* Only a superuser may change the session's user, and a grant is by the current role anyway. */
	if (skip_prefix(statement, SET_AUTHORIZATION))
		return psprintf(SET_GRANTOR "%s", skip_prefix(statement, SET_AUTHORIZATION));
	if (skip_prefix(statement, "RESET SESSION AUTHORIZATION"))
		return pstrdup("RESET ROLE");
	if (parser->escapes)
		statement = with_escape_strings(statement);
	if (!skip_prefix(statement, "ALTER "))
		return statement;
	if (find_token(statement, " OWNER TO ") != NULL)
		return with_newer_keyword_quoted(statement);
	return without_internal_option(statement);
}

/*
 * Add a statement to the current entry, or note the setting that it makes.  A change of tablespace
 * or access method comes before the heading of the first entry that needs it.
 */
static void
read_statement(Parser *parser, char *statement)
{
	if (skip_prefix(statement, SET_TABLESPACE))
		parser->tablespace = statement + strlen(SET_TABLESPACE);
	else if (skip_prefix(statement, SET_ACCESS_METHOD))
		parser->access_method = statement + strlen(SET_ACCESS_METHOD);
	else if (parser->entry == NULL)
		parser->escapes |= skip_prefix(statement, "SET standard_conforming_strings = off") != NULL;
	else if ((statement = adapt_statement(parser, statement)) != NULL)
		parser->entry->statements = lappend(parser->entry->statements, statement);
}

/*
 * Return a DumpEntry for each entry of a script, with the fields that the script tells.
 * "after_data" says which section the script is of.  A malformed script raises an error.
 */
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
		else if (skip_prefix(c, "--") || *c == '\\') /* psql's \restrict is not for us */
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

/*
 * Return SQL in which the names have only the quotes that they need on this server, which is how
 * messages show them.  NULL gives NULL.
 */
char *
strip_needless_quotes(const char *sql)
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

	/* A StringInfo takes at least a kilobyte, and there can be many entries. */
	copy = pstrdup(shown.data);
	pfree(shown.data);
	return copy;
}

/* Is it a plain or a partitioned table? */
bool
entry_is_table(const DumpEntry *entry)
{
	return entry->catalog == RelationRelationId &&
		   (entry->kind == RELKIND_RELATION || entry->kind == RELKIND_PARTITIONED_TABLE);
}

bool
entry_is_foreign_key(const DumpEntry *entry)
{
	return entry->catalog == ConstraintRelationId && entry->kind == CONSTRAINT_FOREIGN;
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

/* Is it an ALTER TABLE ... ATTACH PARTITION? */
bool
entry_attaches_partition(const DumpEntry *entry)
{
	return strstr(entry->heading, "; Type: TABLE ATTACH; ") != NULL;
}

/*
 * Does the entry depend on a post-data entry other than an index?  If so, it cannot be created
 * right after its table's rows.
 */
bool
entry_needs_post_data(const DumpEntry *entry)
{
	ListCell *cell;

	foreach(cell, entry->dependencies)
		if (((DumpEntry *) lfirst(cell))->after_data && !entry_is_index(lfirst(cell)))
			return true;
	return false;
}

/* Append some statements of an entry to "sql", after the SET LOCAL commands that they expect. */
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

/* As entry_append_sql(), and mark the entry as being part of a task. */
void
entry_schedule(StringInfo sql, DumpEntry *entry, List *statements)
{
	entry->scheduled = true;
	entry_append_sql(sql, entry, statements);
}

/* Return the roles that the entry's statements act as, in order to pass a grant on. */
List *
entry_grantors(const DumpEntry *entry)
{
	List *roles = NIL;
	ListCell *cell;

	foreach(cell, entry->statements)
		if (skip_prefix(lfirst(cell), SET_GRANTOR))
			roles = lappend(roles, strip_needless_quotes(skip_prefix(lfirst(cell), SET_GRANTOR)));
	return roles;
}

/* Does the entry's first statement start with these words? */
bool
entry_starts_with(const DumpEntry *entry, const char *words)
{
	return entry->statements != NIL && skip_prefix(linitial(entry->statements), words) != NULL;
}

/* Return the role in the entry's ALTER ... OWNER TO, quoted if need be, or NULL if it has none. */
char *
entry_owner_role(const DumpEntry *entry)
{
	const char *c = entry->statements != NIL ? skip_prefix(llast(entry->statements), "ALTER")
											 : NULL;

	if (c == NULL || (c = find_token(c, " OWNER TO ")) == NULL)
		return NULL;
	return strip_needless_quotes(skip_prefix(c, " OWNER TO "));
}

/* Return a name for the entry in messages, such as "view public.sales". */
char *
entry_label(const DumpEntry *entry)
{
	const char *name = skip_prefix(entry->heading, "Name: ");
	const char *type = strstr(entry->heading, "; Type: ");
	char *words;

	if (name == NULL || type == NULL)
		return psprintf("entry %d", entry->id);
	words = pnstrdup(skip_prefix(type, "; Type: "), strcspn(skip_prefix(type, "; Type: "), ";"));
	for (char *c = words; *c; c++)
		*c = (char) pg_ascii_tolower((unsigned char) *c);
	return psprintf("%s %s", strcmp(words, "fk constraint") == 0 ? "foreign key" : words,
					entry->identity ? entry->identity : pnstrdup(name, type - name));
}
