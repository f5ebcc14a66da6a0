/*-------------------------------------------------------------------------
 * text.c
 *	  Write and read the text forms of names, numbers and arrays.
 *
 * Nothing here reads the system catalogs, so workers may call it between transactions.  Results
 * are allocated in the current memory context.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "utils/builtins.h"

#include "base/text.h"

/*
 * Move a string out of a StringInfo's buffer, which has at least a kilobyte.  Names are kept by
 * the thousand, so that would add up.
 */
static char *
shrink_to_fit(char *text)
{
	char *exact = pstrdup(text);

	pfree(text);
	return exact;
}

/*
 * Quote a name for use in another server's SQL.  Unlike quote_identifier(), this always quotes,
 * because that server may know keywords that this one does not.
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

	return shrink_to_fit(quoted.data);
}

/* Like sql_name(), for a name with its schema. */
char *
sql_qualified_name(const char *schema, const char *name)
{
	return psprintf("%s.%s", sql_name(schema), sql_name(name));
}

/*
 * Return the name by which a table is shown, stored and matched, which is quoted only where it
 * must be.  It has to be the same in every session, whatever quote_all_identifiers says.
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

/* Quote a value as an SQL literal.  NULL gives the keyword NULL. */
char *
sql_literal(const char *value)
{
	return value == NULL ? pstrdup("NULL") : quote_literal_cstr(value);
}

/* Return the decimal digits of an integer. */
char *
int_text(int64 value)
{
	char digits[MAXINT8LEN + 1];

	pg_lltoa(value, digits);
	return pstrdup(digits);
}

/* Read an integer that a server printed, without checking it.  NULL counts as zero. */
int64
text_to_int(const char *text)
{
	return text == NULL ? 0 : strtoll(text, NULL, 10);
}

/* Return an LSN in the form that the type pg_lsn takes. */
char *
lsn_text(uint64 lsn)
{
	return psprintf("%X/%X", (uint32) (lsn >> 32), (uint32) lsn);
}

/* Read an LSN that a server printed.  NULL, or a text without a slash, gives InvalidXLogRecPtr. */
uint64
text_to_lsn(const char *text)
{
	char *slash;
	uint64 high = text == NULL ? 0 : strtoul(text, &slash, 16);

	return text == NULL || *slash != '/' ? 0 : high << 32 | strtoul(slash + 1, NULL, 16);
}

/* Return a size for a message, as pg_size_pretty() writes it. */
char *
size_text(int64 bytes)
{
	return TextDatumGetCString(DirectFunctionCall1(pg_size_pretty, Int64GetDatum(bytes)));
}

/* Return two hexadecimal digits for each byte, without a prefix. */
char *
hex_text(const void *bytes, Size size)
{
	char *text = palloc(2 * size + 1);

	text[hex_encode(bytes, size, text)] = '\0';
	return text;
}

/*
 * Undo hex_text(), and set *size to the number of bytes.  The text may start with a bytea's
 * "\x".
 */
void *
hex_to_bytes(const char *text, Size *size)
{
	const char *digits = *text == '\\' ? text + 2 : text;
	Size length = strlen(digits);
	char *bytes = palloc(length / 2);

	*size = hex_decode(digits, length, bytes);
	return bytes;
}

/* Join a list of strings, with a separator between each two. */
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
	return shrink_to_fit(joined.data);
}

/* Is the string in the list?  For long lists, see sorted.h. */
bool
list_has_text(const List *strings, const char *string)
{
	ListCell *cell;

	foreach(cell, strings)
		if (strcmp(lfirst(cell), string) == 0)
			return true;
	return false;
}

/* Do two lists have the same strings in the same order? */
bool
text_lists_equal(const List *a, const List *b)
{
	if (list_length(a) != list_length(b))
		return false;
	for (int i = 0; i < list_length(a); i++)
		if (strcmp(list_nth(a, i), list_nth(b, i)) != 0)
			return false;
	return true;
}

/*
 * Return a copy of text from outside, with "?" for each byte that is not valid in this
 * database's encoding, so that it can be stored or sent to a client.  NULL gives NULL.
 */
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

/*
 * Append an element, or NULL for a null, to an array literal.  The buffer must be empty before
 * the first element, and array_finish() must follow the last.
 */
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

/* Close an array literal, which may have no elements, and return it. */
char *
array_finish(StringInfo array)
{
	appendStringInfoString(array, array->len == 0 ? "{}" : "}");
	return array->data;
}

/* Return the array literal for a list of strings, in which NULL stands for a null. */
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

/* Return the array literal for a list of OIDs. */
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

/*
 * Return the elements of a one-dimensional array, as a server or array_finish() wrote it.  A
 * null element gives NULL, and a NULL array gives NIL.  This does not check the syntax.
 */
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
		if (!quoted && strcmp(element.data, "NULL") == 0)
			elements = lappend(elements, NULL);
		else
			elements = lappend(elements, pstrdup(element.data));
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
