/*-------------------------------------------------------------------------
 * pattern.c
 *	  Parse and match table patterns, as psql's \dt takes them.
 *
 * Outside double quotes, letters fold to lower case, "*" and "?" are wildcards, a dot ends the
 * schema, and the other notations of regular expressions keep their meaning, except for "$".
 * Spaces around a name are ignored.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_collation.h"
#include "lib/stringinfo.h"
#include "mb/pg_wchar.h"
#include "parser/scansup.h"
#include "regex/regex.h"
#include "utils/builtins.h"

#include "base/compat.h"
#include "node/pattern.h"

#define MAX_PATTERN_BYTES 1024
#define REGEX_NOTATION "|*+?()[]{}.^$\\"

static void
raise_invalid_pattern(const char *pattern, const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_INVALID_NAME),
			 errmsg("invalid table name or pattern \"%.*s\"",
					pg_mbcliplen(pattern, strlen(pattern), 200), pattern),
			 errdetail_internal("%s", detail),
			 errhint("Write names such as orders, sales.orders, sales.* or \"Odd Name\".")));
}

/* Is there nothing but white space from here to the next dot or the end? */
static bool
only_spaces_remain(const char *c)
{
	while (scanner_isspace(*c))
		c++;
	return *c == '\0' || *c == '.';
}

/*
 * Parse the part of "pattern" that starts at "c", and return the dot or the end that follows
 * it.  Both forms of the part are built at once, since a wildcard may turn up anywhere.
 */
static const char *
parse_part(const char *pattern, const char *c, bool wildcards, PatternPart *part)
{
	StringInfoData literal;
	StringInfoData regex;
	bool quoted = false;
	bool is_literal = true;

	initStringInfo(&literal);
	initStringInfo(&regex);
	appendStringInfoString(&regex, "^(");
	while (scanner_isspace(*c))
		c++;
	for (; *c != '\0' && (quoted || *c != '.'); c++)
	{
		char letter = quoted ? *c : (char) pg_ascii_tolower((unsigned char) *c);

		if (*c == '"' && !(quoted && c[1] == '"'))
			quoted = !quoted;
		else if (!quoted && only_spaces_remain(c))
			continue;
		else if (!quoted && wildcards && *c != '$' && strchr(REGEX_NOTATION, *c) != NULL)
		{
			is_literal = false;
			if (*c == '*' || *c == '?')
				appendStringInfoChar(&regex, '.');
			if (*c != '?')
				appendStringInfoChar(&regex, *c);
		}
		else
		{
			/* Within quotes, two double quotes stand for one. */
			c += *c == '"';
			if (strchr(REGEX_NOTATION, letter) != NULL)
				appendStringInfoChar(&regex, '\\');
			appendStringInfoChar(&regex, letter);
			appendStringInfoChar(&literal, letter);
		}
	}
	if (quoted)
		raise_invalid_pattern(pattern, "A double quote is not closed.");
	if (is_literal && literal.len == 0)
		raise_invalid_pattern(pattern, "A name is missing.");

	appendStringInfoString(&regex, ")$");
	if (is_literal)
		truncate_identifier(literal.data, literal.len, false);
	part->literal = is_literal ? pstrdup(literal.data) : NULL;
	part->regex = is_literal ? NULL : cstring_to_text(regex.data);
	pfree(literal.data);
	pfree(regex.data);
	return c;
}

/*
 * Parse a pattern, or raise an error if it is malformed.  Without "wildcards" it is a plain
 * name, and both parts of the result are literals.
 */
Pattern *
pattern_parse(const char *text, bool wildcards)
{
	Pattern *pattern = palloc0(sizeof(Pattern));
	const char *end;

	if (strlen(text) > MAX_PATTERN_BYTES)
		raise_invalid_pattern(text, psprintf("It is longer than %d bytes.", MAX_PATTERN_BYTES));
	end = parse_part(text, text, wildcards, &pattern->name);
	if (*end == '.')
	{
		pattern->qualified = true;
		pattern->schema = pattern->name;
		if (*parse_part(text, end + 1, wildcards, &pattern->name) == '.')
			raise_invalid_pattern(text, "It has more than two dotted parts.");
	}
	return pattern;
}

/* Does the name match?  This raises an error if the part's regular expression is invalid. */
bool
pattern_part_matches(const PatternPart *part, const char *name)
{
	if (part->literal != NULL)
		return strcmp(part->literal, name) == 0;
	return RE_compile_and_execute(part->regex, unconstify(char *, name), strlen(name),
								  REG_ADVANCED, C_COLLATION_OID, 0, NULL);
}
