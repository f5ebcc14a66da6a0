/*-------------------------------------------------------------------------
 * report_html.c
 *	  Write text, figures and tables as HTML.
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

#define CONTROL_PICTURES 0x2400
#define REPLACEMENT_CHARACTER 0xFFFD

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
 * Append a character beyond ASCII, and return how many bytes it took.  One that
 * Unicode lacks must not cost the user the page, so it is replaced.  The bytes of
 * a SQL_ASCII database are read as UTF-8 where they can be.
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
			(void) pg_do_encoding_conversion_buf(conversion, encoding, PG_UTF8, (unsigned char *) c, length,
												 utf8, sizeof(utf8), true);
	}

	if (utf8[0] == '\0')
		append_code_point(page, REPLACEMENT_CHARACTER);
	for (const unsigned char *u = utf8; *u != '\0'; u += pg_utf_mblen(u))
		append_code_point(page, utf8_to_unicode(u));
	return Max(length, 1);
}

/* Append a value, which may be NULL, as content or as a quoted attribute. */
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

/* The tag and the class are constants; the class may be NULL. */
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

char *
count_text(int64 count)
{
	if (count > -1000 && count < 1000)
		return int_text(count);
	return psprintf("%s,%03d", count_text(count / 1000), abs((int) (count % 1000)));
}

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

static const char *
cell_class(ColumnStyle style)
{
	if (style == COLUMN_TEXT)
		return NULL;
	return style == COLUMN_NAME ? "name" : "number";
}

/*
 * A section with a table, or nothing if there are no rows.  After those that are
 * shown, the rows have one more column: count(*) OVER (), from before their LIMIT.
 * The reader is sent to the view for the rest.
 */
void
html_table(StringInfo page, const char *heading, const ReportColumn *columns, int ncolumns,
		   const CatalogResult *rows, const char *view)
{
	ReportTable table = {0};

	for (int row = 0; row < rows->count; row++)
	{
		table.rows = lappend(table.rows, rows->values[row]);
		table.total = text_to_int(rows->values[row][ncolumns]);
	}
	report_add_table(page, heading, columns, ncolumns, &table, view);
}

void
report_add_table(StringInfo page, const char *heading, const ReportColumn *columns, int ncolumns,
				 const ReportTable *table, const char *view)
{
	if (table->rows == NIL)
		return;

	appendStringInfoString(page, "<section>\n");
	html_element(page, "h2", NULL, heading);
	appendStringInfoString(page, "\n<div class=\"scroll\"><table>\n<tr>");
	for (int column = 0; column < ncolumns; column++)
		html_element(page, "th", cell_class(columns[column].style), columns[column].title);
	for (int row = 0; row < list_length(table->rows); row++)
	{
		appendStringInfoString(page, "</tr>\n<tr>");
		for (int column = 0; column < ncolumns; column++)
			html_element(page, "td", cell_class(columns[column].style),
						 cell_text(((char **) list_nth(table->rows, row))[column], columns[column].style));
	}
	appendStringInfoString(page, "</tr>\n</table></div>\n");
	if (table->total > list_length(table->rows))
		html_element(page, "p", "note",
					 psprintf("%s of %s are shown. The view %s has all.", count_text(list_length(table->rows)), count_text(table->total), view));
	appendStringInfoString(page, "</section>\n");
}
