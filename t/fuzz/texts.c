/*-------------------------------------------------------------------------
 * texts.c
 *	  Fuzz the parsers of text: patterns, placeholders, arrays and pg_restore's scripts.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "parser/scanner.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"

#include "base/text.h"
#include "copy/dump.h"
#include "fuzz.h"
#include "node/pattern.h"
#include "route/placeholders.h"

/* Any name, once quoted, stands for itself and for nothing else, also beside a wildcard. */
void
fuzz_pattern(const char *input, int size)
{
	Pattern *pattern;

	if (size > 0 && size < NAMEDATALEN)
	{
		char *longer = psprintf("%sx", input);

		pattern = pattern_parse(psprintf("%s.%s?", sql_name(input), sql_name(input)), true);
		require(pattern->qualified && strcmp(pattern->schema.literal, input) == 0);
		require(pattern_part_matches(&pattern->name, longer) &&
				!pattern_part_matches(&pattern->name, input));
		require(!pattern_part_matches(&pattern->name, psprintf("x%s", longer)));
	}
	pattern = pattern_parse(input, false);
	require(strlen(pattern->name.literal) < NAMEDATALEN);

	pattern = pattern_parse(input, true);
	(void) pattern_part_matches(&pattern->name, "orders");
	if (pattern->qualified)
		(void) pattern_part_matches(&pattern->schema, "public");
}

/* What is accepted stays inside the parentheses that we put around it, with no new parameter. */
void
fuzz_placeholders(const char *input, int size)
{
	List *parts = placeholders_split("condition", input);
	char *sql = psprintf("(%s\n)", placeholders_as_parameters(parts));
	core_yy_extra_type settings;
	core_yyscan_t scanner = scanner_init(sql, &settings, &ScanKeywords, ScanKeywordTokens);
	core_YYSTYPE value;
	YYLTYPE start;
	int parameters = 0;
	int depth = 0;

	PG_TRY();
	{
		while (core_yylex(&value, &start, scanner) != 0)
		{
			depth += (sql[start] == '(') - (sql[start] == ')');
			require(sql[start] != ';' && (depth > 0 || sql[start + 1] == '\0'));
			if (sql[start] == '$' && isdigit((unsigned char) sql[start + 1]))
				require(value.ival == ++parameters);
		}
	}
	PG_CATCH();
	{
		fuzz_fail("the result can be scanned");
	}
	PG_END_TRY();
	require(depth == 0 && parameters == list_length(parts) / 2);
}

/* Each line is an element, which must come back from the server's own array_out(). */
void
fuzz_array(const char *input, int size)
{
	List *lines = NIL;
	List *parsed;
	Datum array;

	(void) array_parse(input);
	for (const char *line = input; line < input + size; line += strcspn(line, "\n") + 1)
		lines = lappend(lines, *line == '\n' ? NULL : pnstrdup(line, strcspn(line, "\n")));
	array = OidInputFunctionCall(F_ARRAY_IN, array_of_texts(lines), TEXTOID, -1);
	parsed = array_parse(OidOutputFunctionCall(F_ARRAY_OUT, array));
	require(list_length(parsed) == list_length(lines));
	for (int i = 0; i < list_length(lines); i++)
		require(strcmp(sql_literal(list_nth(lines, i)), sql_literal(list_nth(parsed, i))) == 0);
}

/* No text in a name can pass for a heading or end its statement. */
void
fuzz_script(const char *input, int size)
{
	char *statement = psprintf("CREATE TABLE %s ()", sql_name(input));
	List *entries = script_parse(psprintf("-- TOC entry 1 (class 1259 OID 2)\n%s;\n", statement),
								 false);
	ListCell *cell;

	require(list_length(entries) == 1);
	require(strcmp(join_text(((DumpEntry *) linitial(entries))->statements, "|"), statement) == 0);

	entries = script_parse(input, false);
	foreach(cell, entries)
	{
		(void) entry_label(lfirst(cell));
		(void) entry_owner_role(lfirst(cell));
	}
}
