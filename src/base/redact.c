/*-------------------------------------------------------------------------
 * redact.c
 *	  Make a statement safe to log, by taking out its constants.
 *
 * Our statements may hold the values of rows, the secrets in a mask's expression, or a password
 * in a definition that is being copied.  All of those are constants, so we show only keywords,
 * names, operators and parameters, as pg_stat_statements does.  The body of a function or of a
 * DO block is a string, and is taken out too.
 *
 * The server's lexer is not used, because it raises errors that quote the text, and we are
 * usually called to report another error, with a statement that may be cut off or malformed.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "lib/stringinfo.h"
#include "parser/scansup.h"

#include "base/redact.h"
#include "base/text.h"

static bool
is_digit(char c)
{
	return c >= '0' && c <= '9';
}

/* Can the character be part of a name without quotes?  A dollar sign can too, but not first. */
static bool
is_name_char(char c)
{
	return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || is_digit(c) ||
		   IS_HIGHBIT_SET(c);
}

/*
 * Each of the skip functions takes the start of a token, and returns what follows the token, or
 * NULL if its end cannot be found for certain.
 *
 * Whether a backslash in a string hides the next quote depends on the string's prefix and on the
 * node's standard_conforming_strings.  We give up if the two readings could differ.
 */
static const char *
skip_string(const char *c)
{
	for (c++; *c != '\0'; c++)
	{
		if (*c == '\\' && c[1] == '\'')
			return NULL;
		if ((*c == '\\' || *c == '\'') && c[1] == *c)
			c++;
		else if (*c == '\'')
			return c + 1;
	}
	return NULL;
}

/* Skip a string such as $tag$...$tag$. */
static const char *
skip_dollar_string(const char *c)
{
	size_t length = 1;

	while (is_name_char(c[length]))
		length++;
	if (c[length++] != '$')
		return NULL;
	for (const char *end = c + length; *end != '\0'; end++)
		if (strncmp(end, c, length) == 0)
			return end + length;
	return NULL;
}

/* Skip a number, in any base and with any exponent. */
static const char *
skip_number(const char *c)
{
	for (c++; is_name_char(*c) || *c == '.'; c++)
		if ((*c == 'e' || *c == 'E') && (c[1] == '+' || c[1] == '-') && is_digit(c[2]))
			c++;
	return c;
}

/* Skip a comment between slashes and asterisks.  Those nest. */
static const char *
skip_block_comment(const char *c)
{
	int depth = 0;

	do
	{
		if (*c == '\0')
			return NULL;
		if (c[0] == '/' && c[1] == '*')
		{
			depth++;
			c++;
		}
		else if (c[0] == '*' && c[1] == '/')
		{
			depth--;
			c++;
		}
		c++;
	} while (depth > 0);
	return c;
}

/* Skip a keyword, a name, a parameter such as $1, or one character of anything else. */
static const char *
skip_harmless_token(const char *c)
{
	if (*c == '"')
		return (c = strchr(c + 1, '"')) != NULL ? c + 1 : NULL;
	if (*c == '$')
		return c + 1 + strspn(c + 1, "0123456789");
	if (!is_name_char(*c))
		return c + 1;
	while (is_name_char(*c) || *c == '$')
		c++;
	return c;
}

/* Append what may be shown of the token at "c", and return what follows it, or NULL. */
static const char *
redact_token(StringInfo out, const char *c)
{
	const char *end;

	if (*c == '\'' || (*c == '$' && !is_digit(c[1])))
	{
		appendStringInfoString(out, "'?'");
		return *c == '$' ? skip_dollar_string(c) : skip_string(c);
	}
	if (is_digit(*c))
	{
		appendStringInfoChar(out, '?');
		return skip_number(c);
	}

	if (c[0] == '-' && c[1] == '-')
		end = c + strcspn(c, "\r\n");
	else if (c[0] == '/' && c[1] == '*')
		end = skip_block_comment(c);
	else if (scanner_isspace(*c))
		end = c + 1;
	else
	{
		/* Even a quoted name must not break the line. */
		for (end = skip_harmless_token(c); end != NULL && c < end; c++)
			appendStringInfoChar(out, scanner_isspace(*c) ? ' ' : *c);
		return end;
	}

	/* A run of comments and white space becomes one space. */
	if (out->len > 0 && out->data[out->len - 1] != ' ')
		appendStringInfoChar(out, ' ');
	return end;
}

/*
 * Return one or more statements on one line, with '?' for each string, ? for each number, and
 * no comments.  If the text is too long or cannot be scanned to its end, the result has only its
 * beginning, followed by "...".  The text may be in any server encoding, and may itself be cut
 * off anywhere.
 */
char *
sql_redact(const char *sql)
{
	char *prefix = pnstrdup(sql, REDACT_MAX_BYTES);
	const char *c = prefix;
	StringInfoData out;
	char *redacted;

	initStringInfo(&out);
	while (c != NULL && *c != '\0')
		c = redact_token(&out, c);
	if (c == NULL || sql[c - prefix] != '\0')
		appendStringInfoString(&out, "...");

	redacted = sanitize_text(out.data);
	pfree(out.data);
	pfree(prefix);
	return redacted;
}
