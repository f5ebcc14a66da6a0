/*-------------------------------------------------------------------------
 * sql_text.c
 *	  Work on SQL that a server has printed.
 *
 * Such SQL is regular enough to be handled token by token: keywords are in upper case, there are no
 * comments, and every operator has parentheses around it.
 *
 * Two common expressions do not print the same after they have been printed and parsed again, as
 * they are by any copy:
 *
 *	  written as                  prints as                       and after a copy as
 *	  v IN ('a')  for a varchar   (ARRAY['a'::varchar])::text[]   ARRAY[('a'::varchar)::text]
 *	  x BETWEEN 1 AND 2 AND y     ((a AND b) AND y)               (a AND b AND y)
 *
 * The "normal form" of a text has the last column's spelling, and is for comparing.  Its "exact
 * form" has casts that do nothing but keep the parser from making that change, and is for
 * statements.  Rarer changes are left to reparse.c.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "parser/scansup.h"
#include "utils/builtins.h"

#include "base/text.h"
#include "node/table.h"
#include "schema/sql_text.h"

#define OPERATOR_CHARACTERS "+-*/<>=~!@#%^&|`?:"

typedef struct Token
{
	const char *start;
	int length;
	int last; /* for an opening bracket, the position of the closing one; else its own */

	/* The edits that are made when the tokens are joined again */
	bool omitted;
	const char *before;
	const char *after;
} Token;

/* The array has an empty token after the last, so it is safe to look one ahead. */
typedef struct Tokens
{
	Token *at;
	int count;
} Tokens;

/* Can a character be in a keyword, a number or a name without quotes? */
static bool
is_word_character(char c)
{
	return isalnum((unsigned char) c) || c == '_' || IS_HIGHBIT_SET(c);
}

/* Return the end of the token that starts at "c".  White space is a token for each character. */
static const char *
token_end(const char *c)
{
	const char *end = c + 1;

	if (*c == '\'' || *c == '"')
	{
		for (; *end != '\0' && (*end != *c || end[1] == *c); end++)
			end += *end == *c;
		return end + (*end != '\0');
	}
	if (strchr(OPERATOR_CHARACTERS, *c) != NULL)
		return c + strspn(c, OPERATOR_CHARACTERS);
	if (*c != '$' && !is_word_character(*c))
		return end;
	while (is_word_character(*end))
		end++;

	/* The body of a function is in dollar quotes. */
	if (*c == '$' && *end == '$' && !isdigit((unsigned char) c[1]))
	{
		char *quote = pnstrdup(c, ++end - c);
		const char *closing = strstr(end, quote);

		end = closing != NULL ? closing + strlen(quote) : end + strlen(end);
		pfree(quote);
	}
	return end;
}

/* Can a name do without quotes on every version that we support? */
static bool
is_plain_name(const char *name)
{
	size_t length = strlen(name);
	bool setting = quote_all_identifiers;
	const char *quoted;

	quote_all_identifiers = false;
	quoted = quote_identifier(name);
	quote_all_identifiers = setting;
	if (quoted != name)
	{
		pfree(unconstify(char *, quoted));
		return false;
	}
	for (const char *word = NEWER_KEYWORDS; word != NULL; word = strchr(word + 1, '|'))
		if (strcspn(word + 1, "|)") == length && strncmp(word + 1, name, length) == 0)
			return false;
	return true;
}

/* Return a name with quotes if any version needs them. */
char *
sql_quote_name(const char *name)
{
	return is_plain_name(name) ? pstrdup(name) : sql_name(name);
}

/* Given what follows a literal, is that the name of an object, as in 'public.t'::regclass? */
static bool
is_cast_to_oid_alias(const char *c)
{
	const char *end;

	if (strncmp(c, "::\"reg", 6) != 0)
		return false;

	/* Any type but a built-in one has a schema.  The elements of an array have escapes. */
	end = token_end(c + 2);
	return *end != '.' && *end != '[';
}

/*
 * Given SQL that was printed under quote_all_identifiers, remove the quotes that no version needs.
 * The outcome does not depend on the version that did the printing.
 */
char *
sql_reduce_quotes(const char *sql)
{
	char *reduced = palloc(strlen(sql) + 1);
	char *out = reduced;

	for (const char *c = sql, *end; *c != '\0'; c = end)
	{
		size_t length = (end = token_end(c)) - c;

		if (*c == '\'' && is_cast_to_oid_alias(end))
		{
			out += sprintf(out, "'%s'", sql_reduce_quotes(pnstrdup(c + 1, length - 2)));
			continue;
		}
		if (*c == '"' && length > 2)
		{
			strlcpy(out, c + 1, length - 1);

			/* From 17 on the type json is printed without quotes, as the keyword that it is. */
			if (is_plain_name(out) || (strcmp(out, "json") == 0 && *end != '(' && *end != '.'))
			{
				out += length - 2;
				continue;
			}
		}
		memcpy(out, c, length);
		out += length;
	}
	*out = '\0';
	return reduced;
}

/* Return where a keyword first occurs, other than in quotes; or NULL. */
const char *
sql_find_keyword(const char *sql, const char *keyword)
{
	size_t length = strlen(keyword);

	for (const char *c = sql; *c != '\0'; c = token_end(c))
		if (token_end(c) == c + length && strncmp(c, keyword, length) == 0)
			return c;
	return NULL;
}

/* Replace a series of whole tokens, such as a qualified name, wherever it occurs or only once. */
char *
sql_replace(const char *sql, const char *old, const char *new, bool only_first)
{
	size_t length = strlen(old);
	StringInfoData replaced;
	bool done = false;

	initStringInfo(&replaced);
	for (const char *c = sql, *end; *c != '\0'; c = end)
	{
		end = token_end(c);
		if (!done && strncmp(c, old, length) == 0 && (c == sql || c[-1] != '.'))
		{
			const char *old_end = end;

			while (old_end < c + length)
				old_end = token_end(old_end);
			if (old_end == c + length)
			{
				appendStringInfoString(&replaced, new);
				end = old_end;
				done = only_first;
				continue;
			}
		}
		appendBinaryStringInfo(&replaced, c, end - c);
	}
	return replaced.data;
}

/* Split a text into its tokens, without the white space, and pair the brackets. */
static Tokens
tokenize(const char *sql)
{
	Tokens tokens = {0};
	List *open = NIL;
	int count = 0;

	for (const char *c = sql; *c != '\0'; c = token_end(c))
		count += !scanner_isspace(*c);
	tokens.at = palloc((count + 1) * sizeof(Token));
	for (const char *c = sql, *end; *c != '\0'; c = end)
	{
		end = token_end(c);
		if (scanner_isspace(*c))
			continue;
		tokens.at[tokens.count] = (Token) {.start = c, .length = end - c, .last = tokens.count};
		if (*c == '(' || *c == '[')
			open = lappend_int(open, tokens.count);
		else if ((*c == ')' || *c == ']') && open != NIL)
		{
			tokens.at[llast_int(open)].last = tokens.count;
			open = list_delete_last(open);
		}
		tokens.count++;
	}
	tokens.at[tokens.count] = (Token) {.start = sql + strlen(sql), .last = tokens.count};
	return tokens;
}

/* Is there a token at a position, and does it have this text? */
static bool
token_is(const Tokens *tokens, int i, const char *text)
{
	return i >= 0 && i < tokens->count && tokens->at[i].length == (int) strlen(text) &&
		   strncmp(tokens->at[i].start, text, tokens->at[i].length) == 0;
}

/* Return the text from one token to another, both included. */
static char *
text_of_tokens(const Tokens *tokens, int first, int last)
{
	const Token *end = &tokens->at[last];

	return pnstrdup(tokens->at[first].start, end->start + end->length - tokens->at[first].start);
}

/* Join the tokens with their edits, keep the white space between them, and free them. */
static char *
join_tokens(Tokens *tokens)
{
	StringInfoData sql;
	char *joined;

	initStringInfo(&sql);
	for (const Token *token = tokens->at; token < tokens->at + tokens->count; token++)
	{
		const char *end = token->start + token->length;

		if (token->before != NULL)
			appendStringInfoString(&sql, token->before);
		if (!token->omitted)
			appendBinaryStringInfo(&sql, token->start, token->length);
		if (token->after != NULL)
			appendStringInfoString(&sql, token->after);
		appendBinaryStringInfo(&sql, end, token[1].start - end);
	}
	joined = pstrdup(sql.data);
	pfree(sql.data);
	pfree(tokens->at);
	return joined;
}

/* Is "(ARRAY[...])::type[]" at this position?  If so, return that of its last token; else -1. */
static int
find_array_cast(const Tokens *tokens, int i)
{
	int close = tokens->at[i].last;
	int end = close + 2;

	if (!token_is(tokens, i, "(") || !token_is(tokens, i + 1, "ARRAY") ||
		!token_is(tokens, i + 2, "[") || tokens->at[i + 2].last != close - 1 ||
		!token_is(tokens, close + 1, "::"))
		return -1;

	/* The name of a type has words in lower case, quoted names, a dot and a modifier. */
	while (end < tokens->count &&
		   (islower((unsigned char) *tokens->at[end].start) ||
			strchr("_\".(", *tokens->at[end].start) != NULL))
		end = tokens->at[end].last + 1;
	return token_is(tokens, end, "[") && token_is(tokens, end + 1, "]") ? end + 1 : -1;
}

/* Does a parenthesis hold an AND or an OR, which is the first operand of another like it? */
static bool
is_nested_boolean(const Tokens *tokens, int i)
{
	int close = tokens->at[i].last;
	const char *keyword = token_is(tokens, close + 1, "AND") ? "AND" : "OR";

	if (!token_is(tokens, i, "(") || !token_is(tokens, i - 1, "(") ||
		!token_is(tokens, close + 1, keyword) || token_is(tokens, i + 1, "SELECT") ||
		token_is(tokens, i + 1, "WITH"))
		return false;
	for (int inner = i + 1; inner < close; inner = tokens->at[inner].last + 1)
		if (token_is(tokens, inner, keyword))
			return true;
	return false;
}

/* Move the cast that find_array_cast() has found, from "i" to "end", to the array's elements. */
static void
cast_elements(Tokens *tokens, int i, int end)
{
	Token *at = tokens->at;
	int close = at[i].last;
	char *cast = psprintf(")::%s", text_of_tokens(tokens, close + 2, end - 2));

	at[i].omitted = true;
	for (int omitted = close; omitted <= end; omitted++)
		at[omitted].omitted = true;
	at[i + 2].after = "(";
	at[close - 1].before = cast;
	for (int inner = i + 3; inner < close - 1; inner = at[inner].last + 1)
		if (token_is(tokens, inner, ","))
		{
			at[inner].before = cast;
			at[inner].after = "(";
		}
}

/* Return a text's tokens with one space after each. */
static char *
space_evenly(const char *sql)
{
	char *spaced = palloc(2 * strlen(sql) + 1);
	char *out = spaced;

	for (const char *c = sql, *end; *c != '\0'; c = end)
	{
		end = token_end(c);
		if (scanner_isspace(*c))
			continue;
		memcpy(out, c, end - c);
		out += end - c;
		*out++ = ' ';
	}
	*out = '\0';
	return spaced;
}

/* Return the normal form of a text.  Two texts with the same normal form mean the same. */
char *
sql_normal_form(const char *sql)
{
	Tokens tokens = tokenize(sql);

	for (int i = 0; i < tokens.count; i++)
	{
		int end = find_array_cast(&tokens, i);

		if (end >= 0)
			cast_elements(&tokens, i, end);
		else if (is_nested_boolean(&tokens, i))
			tokens.at[i].omitted = tokens.at[tokens.at[i].last].omitted = true;
	}
	return space_evenly(join_tokens(&tokens));
}

/* Return the exact form of a text.  What is created from it prints as the text again. */
char *
sql_exact_form(const char *sql)
{
	Tokens tokens = tokenize(sql);

	for (int i = 0; i < tokens.count; i++)
	{
		int close = tokens.at[i].last;

		if (find_array_cast(&tokens, i) >= 0 && token_is(&tokens, close - 2, "varying") &&
			token_is(&tokens, close - 4, "::"))
			tokens.at[close - 1].after = "::character varying[]";
		else if (is_nested_boolean(&tokens, i))
			tokens.at[close].after = "::boolean";
	}
	return join_tokens(&tokens);
}

/* Add what is inside a parenthesis to a list, and have it omitted from the text. */
static List *
extract_group(Tokens *tokens, int i, List *expressions)
{
	int close = tokens->at[i].last;

	if (close <= i + 1)
		return expressions;
	for (int inner = i + 1; inner < close; inner++)
		tokens->at[inner].omitted = true;
	return lappend(expressions, text_of_tokens(tokens, i + 1, close - 1));
}

/*
 * Take the expressions out of the definition of a constraint, an index, a trigger or the like, and
 * return what is left of it.  They are in the parentheses after CHECK, WHEN and WHERE, and in those
 * that are within any other, such as a list of keys.  One may be a list of arguments.
 */
char *
sql_extract_expressions(const char *sql, List **expressions)
{
	Tokens tokens = tokenize(sql);

	*expressions = NIL;
	for (int i = 0; i < tokens.count; i = tokens.at[i].last + 1)
	{
		if (token_is(&tokens, i - 1, "CHECK") || token_is(&tokens, i - 1, "WHEN") ||
			token_is(&tokens, i - 1, "WHERE"))
			*expressions = extract_group(&tokens, i, *expressions);
		else
			for (int inner = i + 1; inner < tokens.at[i].last; inner = tokens.at[inner].last + 1)
				*expressions = extract_group(&tokens, inner, *expressions);
	}
	return space_evenly(join_tokens(&tokens));
}
