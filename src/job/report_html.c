/*-------------------------------------------------------------------------
 * report_html.c
 *	  Write text, numbers and tables as HTML.
 *
 * The output is pure ASCII.  Any other character is written as a numeric character reference.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "catalog/namespace.h"
#include "mb/pg_wchar.h"

#include "base/text.h"
#include "job/report.h"

/* Longer values are cut short.  The detail of an error is about this long at most. */
#define MAX_VALUE_CHARACTERS 4096

/* Unicode has a visible symbol for each ASCII control character, at this offset. */
#define CONTROL_PICTURES 0x2400
#define REPLACEMENT_CHARACTER 0xFFFD

/* Append a Unicode character, as a reference if it is beyond ASCII or has a meaning in HTML. */
static void
append_code_point(StringInfo page, pg_wchar code)
{
	/* HTML has no way to write a control character. */
	if (code < ' ' && code != '\n' && code != '\t')
		code += CONTROL_PICTURES;
	else if (code >= 0x7F && code < 0xA0)
		code = REPLACEMENT_CHARACTER;

	if (code > 0x7F || strchr("<>&\"'", (int) code) != NULL)
		appendStringInfo(page, "&#%u;", code);
	else
		appendStringInfoChar(page, (char) code);
}

/*
 * Append the character at c, which is beyond ASCII and in the database's encoding, and return its
 * length in bytes.  One that cannot be converted to Unicode is replaced, because an error would
 * cost the user the whole page.  The bytes of a SQL_ASCII database are read as UTF-8 where they can
 * be.
 */
static int
append_wide_character(StringInfo page, const char *c)
{
	int encoding = GetDatabaseEncoding() == PG_SQL_ASCII ? PG_UTF8 : GetDatabaseEncoding();
	int length = pg_encoding_verifymbchar(encoding, c, (int) strnlen(c, MAX_MULTIBYTE_CHAR_LEN));
	unsigned char utf8[MAX_MULTIBYTE_CHAR_LEN * MAX_CONVERSION_GROWTH + 1] = {0};

	if (length > 0 && encoding == PG_UTF8)
		memcpy(utf8, c, length);
	else if (length > 0)
	{
		Oid conversion = FindDefaultConversionProc(encoding, PG_UTF8);

		if (OidIsValid(conversion))
			(void) pg_do_encoding_conversion_buf(conversion, encoding, PG_UTF8, (unsigned char *) c,
												 length, utf8, sizeof(utf8), true);
	}

	if (utf8[0] == '\0')
		append_code_point(page, REPLACEMENT_CHARACTER);
	for (const unsigned char *u = utf8; *u != '\0'; u += pg_utf_mblen(u))
		append_code_point(page, utf8_to_unicode(u));
	return Max(length, 1);
}

/*
 * Append a value, escaped so that it can be content or a quoted attribute.  NULL appends nothing.
 */
void
html_text(StringInfo page, const char *text)
{
	for (int count = 0; text != NULL && *text != '\0'; count++)
	{
		if (count == MAX_VALUE_CHARACTERS)
		{
			appendStringInfoString(page, "&#8230;");
			break;
		}
		if (IS_HIGHBIT_SET(*text))
			text += append_wide_character(page, text);
		else
			append_code_point(page, *text++);
	}
}

/*
 * Append an element with a value as its content.  The tag and the class are not escaped, so they
 * must not come from a user.  The class may be NULL.
 */
void
html_element(StringInfo page, const char *tag, const char *class, const char *text)
{
	if (class == NULL)
		appendStringInfo(page, "<%s>", tag);
	else
		appendStringInfo(page, "<%s class=\"%s\">", tag, class);
	html_text(page, text);
	appendStringInfo(page, "</%s>", tag);
}

/* Write a number with a comma between each group of three digits. */
char *
count_text(int64 count)
{
	if (count > -1000 && count < 1000)
		return int_text(count);
	return psprintf("%s,%03d", count_text(count / 1000), abs((int) (count % 1000)));
}

/* Write a duration in the units that suit its length, such as "40 ms" or "2 min 5 s". */
char *
seconds_text(double seconds)
{
	int64 whole = llround(seconds);

	if (seconds < 0.9995)
		return psprintf("%.0f ms", seconds * 1000);
	if (seconds < 59.95)
		return psprintf("%.1f s", seconds);
	if (whole < 3600)
		return psprintf("%d min %d s", (int) (whole / 60), (int) (whole % 60));
	return psprintf(INT64_FORMAT " h %d min", whole / 3600, (int) (whole / 60 % 60));
}

/* Return what a cell shows for a value, in its column's style.  NULL stays NULL. */
static const char *
cell_text(const char *value, ColumnStyle style)
{
	if (value == NULL)
		return NULL;
	switch (style)
	{
		case COLUMN_COUNT:
			return count_text(text_to_int(value));
		case COLUMN_BYTES:
			return size_text(text_to_int(value));
		case COLUMN_SECONDS:
			return seconds_text(strtod(value, NULL));
		default:
			return value;
	}
}

/* Return the CSS class of a column's cells, or NULL if they have none. */
static const char *
cell_class(ColumnStyle style)
{
	if (style == COLUMN_TEXT)
		return NULL;
	return style == COLUMN_NAME ? "name" : "number";
}

/*
 * Append a section with a heading and a table, or nothing if the table has no rows.  If some rows
 * are left out, a note sends the reader to "view" for the rest.
 */
void
report_add_table(StringInfo page, const char *heading, const ReportColumn *columns, int ncolumns,
				 const ReportTable *table, const char *view)
{
	ListCell *cell;

	if (table->rows == NIL)
		return;

	appendStringInfoString(page, "<section>\n");
	html_element(page, "h2", NULL, heading);
	appendStringInfoString(page, "\n<div class=\"scroll\"><table>\n<tr>");
	for (int column = 0; column < ncolumns; column++)
		html_element(page, "th", cell_class(columns[column].style), columns[column].title);
	foreach(cell, table->rows)
	{
		char **values = lfirst(cell);

		appendStringInfoString(page, "</tr>\n<tr>");
		for (int column = 0; column < ncolumns; column++)
			html_element(page, "td", cell_class(columns[column].style),
						 cell_text(values[column], columns[column].style));
	}
	appendStringInfoString(page, "</tr>\n</table></div>\n");
	if (table->total > list_length(table->rows))
		html_element(page, "p", "note",
					 psprintf("%s of %s are shown. The view %s has all.",
							  count_text(list_length(table->rows)), count_text(table->total),
							  view));
	appendStringInfoString(page, "</section>\n");
}
