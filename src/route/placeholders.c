/*-------------------------------------------------------------------------
 * placeholders.c
 *	  Find :external_id, :name and :node_group in a user's SQL.
 *
 * The text goes between parentheses in a statement of ours, and must stay there.
 * The server's own scanner says what is a quote or a comment.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "lib/stringinfo.h"
#include "parser/scanner.h"

#include "base/call.h"
#include "route/placeholders.h"

#define MAX_TEXT_BYTES 65536
#define MAX_PLACEHOLDERS 100

static const char *const placeholder_words[] = {"external_id", "name", "node_group", NULL};

static void
refuse(const char *what, const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_SYNTAX_ERROR),
			 errmsg("invalid %s", what),
			 errdetail_internal("%s", detail),
			 errhint("Write one SQL expression or query. It may use :external_id, :name and :node_group.")));
}

/* Where each token starts, under the settings that our connections pin. */
static List *
scan_tokens(const char *text)
{
	core_yy_extra_type settings;
	core_yyscan_t scanner = scanner_init(text, &settings, &ScanKeywords, ScanKeywordTokens);
	core_YYSTYPE value;
	YYLTYPE start;
	List *starts = NIL;

	settings.standard_conforming_strings = true;
	settings.escape_string_warning = false;
	while (core_yylex(&value, &start, scanner) != 0)
		starts = lappend_int(starts, start);
	scanner_finish(scanner);
	return starts;
}

/* The scanner holds nothing but memory, so its errors can be caught and reworded. */
static List *
token_starts(const char *what, const char *text)
{
	MemoryContext caller = CurrentMemoryContext;
	List *starts;

	PG_TRY();
	{
		starts = scan_tokens(text);
	}
	PG_CATCH();
	{
		char *message;

		if (geterrcode() != ERRCODE_SYNTAX_ERROR)
			PG_RE_THROW();
		MemoryContextSwitchTo(caller);
		message = CopyErrorData()->message;
		FlushErrorState();
		refuse(what, psprintf("It cannot be read: %s.", message));
	}
	PG_END_TRY();
	return starts;
}

/* The placeholder that this token starts, or NULL. */
static const char *
placeholder_at(const char *token)
{
	const char *end = token + 1;
	int word;

	if (*token != ':')
		return NULL;
	while (isalnum((unsigned char) *end) || *end == '_' || *end == '$' || IS_HIGHBIT_SET(*end))
		end++;
	word = word_index(pnstrdup(token + 1, end - token - 1), placeholder_words);
	return word >= 0 ? placeholder_words[word] : NULL;
}

/* Cut a text at its placeholders: its pieces, with the name of a placeholder between each two. */
List *
placeholders_split(const char *what, const char *text)
{
	const char *piece = text;
	const char *end = text + strlen(text);
	List *parts = NIL;
	List *starts;
	ListCell *cell;
	int depth = 0;

	if (end - text > MAX_TEXT_BYTES)
		refuse(what, psprintf("It is longer than %d bytes.", MAX_TEXT_BYTES));
	starts = token_starts(what, text);
	foreach(cell, starts)
	{
		const char *token = text + lfirst_int(cell);
		const char *word = placeholder_at(token);

		if (*token == ';' && lnext(starts, cell) != NULL)
			refuse(what, "It has more than one statement.");
		if (*token == ';')
			end = token;
		if ((depth += (*token == '(') - (*token == ')')) < 0)
			refuse(what, "A parenthesis is closed that was not opened.");
		if (*token == '$' && isdigit((unsigned char) token[1]))
			refuse(what, "It has a numbered parameter.");
		if (word != NULL)
		{
			parts = lappend(lappend(parts, pnstrdup(piece, token - piece)), pstrdup(word));
			piece = token + 1 + strlen(word);
		}
	}
	if (depth > 0)
		refuse(what, "A parenthesis is not closed.");
	if (list_length(parts) > 2 * MAX_PLACEHOLDERS)
		refuse(what, psprintf("It has more than %d placeholders.", MAX_PLACEHOLDERS));
	return lappend(parts, pnstrdup(piece, end - piece));
}

/*
 * The text with $1, $2 and so on.  Each takes the room of its placeholder, so that
 * the position of an error holds for the user's text too.
 */
char *
placeholders_as_parameters(List *parts)
{
	StringInfoData sql;

	initStringInfo(&sql);
	for (int i = 0; i < list_length(parts); i++)
	{
		if (i % 2 == 0)
			appendStringInfoString(&sql, list_nth(parts, i));
		else
			appendStringInfo(&sql, " $%-*d", (int) strlen(list_nth(parts, i)) - 1, i / 2 + 1);
	}
	return sql.data;
}
