/*-------------------------------------------------------------------------
 * placeholders.c
 *	  Find :external_id, :name and :node_group in a user's SQL.
 *
 * The text will stand between parentheses in a statement of ours, and must not be able to break out
 * of them.  The server's own scanner tells what is quoted or a comment.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "lib/stringinfo.h"
#include "parser/scanner.h"

#include "base/call.h"
#include "route/placeholders.h"

#define MAX_TEXT_BYTES 65536
#define MAX_PLACEHOLDERS 100

const char *const placeholder_names[] = {"external_id", "name", "node_group", NULL};

/* Raise a syntax error about the user's text.  "what" names it, such as "condition". */
static void
refuse(const char *what, const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_SYNTAX_ERROR),
			 errmsg("invalid %s", what),
			 errdetail_internal("%s", detail),
			 errhint("Write one SQL expression or query. It may use :external_id, :name and "
					 ":node_group.")));
}

/* Return the offset of each token, scanning under the settings that our connections pin. */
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

/*
 * scan_tokens(), with the scanner's syntax errors reworded.  The scanner holds nothing but memory,
 * so its errors can be caught without a subtransaction.
 */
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

/* Return the name of the placeholder that starts at a token, or NULL if none does. */
static const char *
placeholder_at(const char *token)
{
	const char *end = token + 1;
	int word;

	if (*token != ':')
		return NULL;
	while (isalnum((unsigned char) *end) || *end == '_' || *end == '$' || IS_HIGHBIT_SET(*end))
		end++;
	word = word_index(pnstrdup(token + 1, end - token - 1), placeholder_names);
	return word >= 0 ? placeholder_names[word] : NULL;
}

/*
 * Split a user's SQL at its placeholders.  The list has the pieces of text at even positions and
 * the names of the placeholders between them, so its length is odd.  A final semicolon is dropped.
 *
 * Raises an error, which calls the text "what", if it has several statements, unbalanced
 * parentheses or a numbered parameter, or is too large.
 */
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
 * Join the parts from placeholders_split(), with $1, $2 and so on for the placeholders.  Each is
 * padded to the width of its placeholder, so that an error's position holds for the user's text
 * too.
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
