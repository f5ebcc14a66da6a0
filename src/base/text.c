/*-------------------------------------------------------------------------
 * text.c
 *	  Write and read the text forms of names, numbers and arrays.
 *
 * Nothing here reads the catalogs, so workers may call it between transactions.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "utils/builtins.h"

#include "base/text.h"

/* Texts are kept by the thousand, so give back the buffer's slack. */
static char *
without_slack(char *text)
{
	char *exact = pstrdup(text);

	pfree(text);
	return exact;
}

/*
 * A name for use in another server's SQL.  It is always quoted, because that
 * server may know keywords that this one does not.
 */
char *
sql_name(const char *name)
{
	StringInfoData quoted;

	initStringInfo(&quoted);
	appendStringInfoChar(&quoted, '"');
	for (const char *c = name; *c; c++)
	{
		if (*c == '"')
			appendStringInfoChar(&quoted, '"');
		appendStringInfoChar(&quoted, *c);
	}
	appendStringInfoChar(&quoted, '"');

	return without_slack(quoted.data);
}

char *
sql_qualified_name(const char *schema, const char *name)
{
	return psprintf("%s.%s", sql_name(schema), sql_name(name));
}

/*
 * The name by which a table is shown, stored and matched, quoted only where it
 * must be.  It has to be the same in every session, whatever that has set.
 */
char *
canonical_name(const char *schema, const char *name)
{
	bool setting = quote_all_identifiers;
	char *quoted;

	quote_all_identifiers = false;
	quoted = quote_qualified_identifier(schema, name);
	quote_all_identifiers = setting;
	return quoted;
}

char *
sql_literal(const char *value)
{
	return value == NULL ? pstrdup("NULL") : quote_literal_cstr(value);
}

char *
int_text(int64 value)
{
	char digits[MAXINT8LEN + 1];

	pg_lltoa(value, digits);
	return pstrdup(digits);
}

/* An integer that a server printed.  Null counts as zero. */
int64
text_to_int(const char *text)
{
	return text == NULL ? 0 : strtoll(text, NULL, 10);
}

char *
lsn_text(uint64 lsn)
{
	return psprintf("%X/%X", (uint32) (lsn >> 32), (uint32) lsn);
}

/* A position that a server printed.  Null gives the invalid one. */
uint64
text_to_lsn(const char *text)
{
	char *slash;
	uint64 high = text == NULL ? 0 : strtoul(text, &slash, 16);

	return text == NULL || *slash != '/' ? 0 : high << 32 | strtoul(slash + 1, NULL, 16);
}

char *
size_text(int64 bytes)
{
	return TextDatumGetCString(DirectFunctionCall1(pg_size_pretty, Int64GetDatum(bytes)));
}

char *
hex_text(const void *bytes, Size size)
{
	char *text = palloc(2 * size + 1);

	text[hex_encode(bytes, size, text)] = '\0';
	return text;
}

/* The text may start with the "\x" of a bytea. */
void *
hex_to_bytes(const char *text, Size *size)
{
	const char *digits = *text == '\\' ? text + 2 : text;
	Size length = strlen(digits);
	char *bytes = palloc(length / 2);

	*size = hex_decode(digits, length, bytes);
	return bytes;
}

char *
join_text(const List *strings, const char *separator)
{
	StringInfoData joined;
	ListCell *cell;

	initStringInfo(&joined);
	foreach(cell, strings)
	{
		if (foreach_current_index(cell) > 0)
			appendStringInfoString(&joined, separator);
		appendStringInfoString(&joined, lfirst(cell));
	}
	return without_slack(joined.data);
}

bool
list_has_text(const List *strings, const char *string)
{
	ListCell *cell;

	foreach(cell, strings)
		if (strcmp(lfirst(cell), string) == 0)
			return true;
	return false;
}

bool
text_lists_equal(const List *a, const List *b)
{
	for (int i = 0; i < list_length(a) && list_length(a) == list_length(b); i++)
		if (strcmp(list_nth(a, i), list_nth(b, i)) != 0)
			return false;
	return list_length(a) == list_length(b);
}

/* A copy of foreign text, with "?" for each byte that this database cannot hold. */
char *
sanitize_text(const char *text)
{
	char *copy;
	int length;

	if (text == NULL)
		return NULL;
	copy = pstrdup(text);
	length = strlen(copy);
	for (int at = 0; at < length; at++)
	{
		at += pg_encoding_verifymbstr(GetDatabaseEncoding(), copy + at, length - at);
		if (at < length)
			copy[at] = '?';
	}
	return copy;
}

/* Add an element, or NULL, to an array literal.  The buffer starts empty. */
void
array_append_text(StringInfo array, const char *element)
{
	appendStringInfoChar(array, array->len == 0 ? '{' : ',');
	if (element == NULL)
	{
		appendStringInfoString(array, "NULL");
		return;
	}
	appendStringInfoChar(array, '"');
	for (;;)
	{
		size_t plain = strcspn(element, "\"\\");

		appendBinaryStringInfo(array, element, plain);
		element += plain;
		if (*element == '\0')
			break;
		appendStringInfoChar(array, '\\');
		appendStringInfoChar(array, *element++);
	}
	appendStringInfoChar(array, '"');
}

char *
array_finish(StringInfo array)
{
	appendStringInfoString(array, array->len == 0 ? "{}" : "}");
	return array->data;
}

char *
array_of_texts(const List *strings)
{
	StringInfoData array;
	ListCell *cell;

	initStringInfo(&array);
	foreach(cell, strings)
		array_append_text(&array, lfirst(cell));
	return array_finish(&array);
}

char *
array_of_oids(const List *oids)
{
	StringInfoData array;
	ListCell *cell;

	initStringInfo(&array);
	foreach(cell, oids)
		array_append_text(&array, int_text(lfirst_oid(cell)));
	return array_finish(&array);
}

/* The elements of a one-dimensional array as a server prints it; null gives NIL. */
List *
array_parse(const char *array)
{
	List *elements = NIL;
	StringInfoData element;
	const char *c = array == NULL ? NULL : strchr(array, '{');

	if (c == NULL || c[1] == '}')
		return NIL;

	initStringInfo(&element);
	while (*c == '{' || *c == ',')
	{
		bool quoted = *++c == '"';

		resetStringInfo(&element);
		c += quoted;
		while (*c != '\0' && (quoted ? *c != '"' : *c != ',' && *c != '}'))
		{
			if (*c == '\\' && c[1] != '\0')
				c++;
			appendStringInfoChar(&element, *c++);
		}
		c += *c == '"';
		elements = lappend(elements,
						   !quoted && strcmp(element.data, "NULL") == 0 ? NULL : pstrdup(element.data));
	}
	pfree(element.data);
	return elements;
}

/* Return the five characters of an SQLSTATE, or NULL for zero. */
char *
sqlstate_text(int sqlstate)
{
	return sqlstate != 0 ? pstrdup(unpack_sql_state(sqlstate)) : NULL;
}
