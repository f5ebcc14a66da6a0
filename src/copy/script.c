/*-------------------------------------------------------------------------
 * script.c
 *	  Cut a script of pg_restore --verbose into its entries and statements.
 *
 * A heading counts only outside quotes, so nothing in a name, a literal or a
 * function body can pass for one.  A body in BEGIN ATOMIC is cut at its inner
 * semicolons, which does no harm as its pieces stay together and in order.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "parser/scansup.h"

#include "base/text.h"
#include "copy/dump.h"

#define SET_TABLESPACE "SET default_tablespace = "
#define SET_ACCESS_METHOD "SET default_table_access_method = "

typedef struct Parser
{
	List *entries;
	DumpEntry *entry; /* NULL in the script's preamble */
	bool after_data;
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
			refuse(psprintf("This heading has an unknown form: %s", valid_text(line)));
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

/* The two settings come before the heading of the entry that first needs them. */
static void
read_statement(Parser *parser, char *statement)
{
	if (after(statement, SET_TABLESPACE))
		parser->tablespace = statement + strlen(SET_TABLESPACE);
	else if (after(statement, SET_ACCESS_METHOD))
		parser->access_method = statement + strlen(SET_ACCESS_METHOD);
	else if (parser->entry != NULL)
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

bool
entry_starts_with(const DumpEntry *entry, const char *words)
{
	return entry->statements != NIL && after(linitial(entry->statements), words) != NULL;
}

/* The role of the entry's "ALTER ... OWNER TO", quoted as it is there; NULL if it has none. */
char *
entry_owner_role(const DumpEntry *entry)
{
	const char *c = entry->statements != NIL ? after(llast(entry->statements), "ALTER") : NULL;

	for (; c != NULL && *c != '\0'; c = skip_token(c))
		if (after(c, " OWNER TO "))
			return pstrdup(after(c, " OWNER TO "));
	return NULL;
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
