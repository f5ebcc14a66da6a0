/*-------------------------------------------------------------------------
 * shape.c
 *	  Read the shapes of the source's tables, and say what a new shape does to a table's rows.
 *
 * A shape is written as an array of texts: NUM_TABLE_FIELDS of the table, and then
 * NUM_COLUMN_FIELDS of each column.  The source's query returns that form, and targets store it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "base/sorted.h"
#include "base/text.h"
#include "stream/follow/internal.h"

enum
{
	FIELD_SCHEMA,
	FIELD_RELNAME,
	FIELD_UNLOGGED,
	FIELD_LINKS,
	NUM_TABLE_FIELDS
};

enum
{
	FIELD_NAME,
	FIELD_IS_SENT,
	FIELD_GENERATION,
	FIELD_XMIN,
	FIELD_TYPE,
	FIELD_MODIFIER,
	FIELD_BASE_TYPE,
	FIELD_DEFAULT,
	FIELD_MISSING_VALUE,
	FIELD_HISTORY,
	NUM_COLUMN_FIELDS
};

/* From 18 on, our publications have the stored generated columns. */
static const char shapes_sql[] =
	"SELECT c.oid, ARRAY[nspname::text, relname::text, (relpersistence = 'u')::text,"
	"  (SELECT sum(xmin::text::bigint)::text FROM pg_inherits WHERE inhrelid = c.oid)] || ARRAY("
	"  SELECT unnest(ARRAY[CASE WHEN NOT attisdropped THEN attname::text END,"
	"    (NOT attisdropped AND (attgenerated = '' OR attgenerated = 's'"
	"     AND current_setting('server_version_num')::int >= 180000))::text,"
	"    attgenerated::text, a.xmin::text, atttypid::text, atttypmod::text,"
	"    (SELECT coalesce(nullif(typbasetype, 0), oid)::text FROM pg_type WHERE oid = atttypid),"
	"    (SELECT oid::text FROM pg_attrdef WHERE (adrelid, adnum) = (attrelid, attnum)),"
	"    CASE WHEN atthasmissing THEN array_to_string(attmissingval, '') END, 'u'])"
	"  FROM (SELECT xmin, * FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0"
	"   ORDER BY attnum OFFSET 0) a)"
	" FROM unnest($1::oid[]) w(oid) JOIN pg_class c USING (oid)"
	"  JOIN pg_namespace n ON n.oid = relnamespace ORDER BY 1";

static bool
is_true(const char *text)
{
	return text != NULL && *text == 't';
}

static ShapeColumn
parse_column(List *fields, int first)
{
	const char *generation = list_nth(fields, first + FIELD_GENERATION);
	const char *history = list_nth(fields, first + FIELD_HISTORY);

	return (ShapeColumn) {
		.name = list_nth(fields, first + FIELD_NAME),
		.is_sent = is_true(list_nth(fields, first + FIELD_IS_SENT)),
		.generation = (char) (generation != NULL && *generation != '\0' ? *generation : ' '),
		.xmin = text_to_int(list_nth(fields, first + FIELD_XMIN)),
		.type = text_to_int(list_nth(fields, first + FIELD_TYPE)),
		.modifier = (int32) text_to_int(list_nth(fields, first + FIELD_MODIFIER)),
		.base_type = text_to_int(list_nth(fields, first + FIELD_BASE_TYPE)),
		.default_oid = text_to_int(list_nth(fields, first + FIELD_DEFAULT)),
		.missing_value = list_nth(fields, first + FIELD_MISSING_VALUE),
		.history = history != NULL ? (ColumnHistory) *history : COLUMN_UNCHANGED};
}

/* Fill in the part of a shape that shape_text() has written.  "text" may be NULL. */
void
shape_parse(Shape *shape, const char *text)
{
	List *fields = array_parse(text);

	if (list_length(fields) < NUM_TABLE_FIELDS)
		return;
	shape->schema = list_nth(fields, FIELD_SCHEMA);
	shape->relname = list_nth(fields, FIELD_RELNAME);
	shape->unlogged = is_true(list_nth(fields, FIELD_UNLOGGED));
	shape->links = text_to_int(list_nth(fields, FIELD_LINKS));
	shape->ncolumns = (list_length(fields) - NUM_TABLE_FIELDS) / NUM_COLUMN_FIELDS;
	shape->columns = palloc(shape->ncolumns * sizeof(ShapeColumn));
	for (int i = 0; i < shape->ncolumns; i++)
		shape->columns[i] = parse_column(fields, NUM_TABLE_FIELDS + i * NUM_COLUMN_FIELDS);
	list_free(fields);
}

/* Return a shape's name and columns as an array, or NULL if it has none. */
char *
shape_text(const Shape *shape)
{
	StringInfoData text;

	if (shape->relname == NULL)
		return NULL;
	initStringInfo(&text);
	array_append_text(&text, shape->schema);
	array_append_text(&text, shape->relname);
	array_append_text(&text, bool_text(shape->unlogged));
	array_append_text(&text, int_text(shape->links));
	for (int i = 0; i < shape->ncolumns; i++)
	{
		const ShapeColumn *column = &shape->columns[i];
		const char *fields[NUM_COLUMN_FIELDS] = {
			[FIELD_NAME] = column->name,
			[FIELD_IS_SENT] = bool_text(column->is_sent),
			[FIELD_GENERATION] = psprintf("%c", column->generation),
			[FIELD_XMIN] = int_text(column->xmin),
			[FIELD_TYPE] = int_text(column->type),
			[FIELD_MODIFIER] = int_text(column->modifier),
			[FIELD_BASE_TYPE] = int_text(column->base_type),
			[FIELD_DEFAULT] = int_text(column->default_oid),
			[FIELD_MISSING_VALUE] = column->history == COLUMN_ADDED ? column->missing_value : NULL,
			[FIELD_HISTORY] = psprintf("%c", column->history)};

		for (int field = 0; field < NUM_COLUMN_FIELDS; field++)
			array_append_text(&text, fields[field]);
	}
	return array_finish(&text);
}

/* Read the shapes of some tables, under the snapshot of a look, as if the target had them. */
List *
shapes_read(Remote *source, const Look *look, List *oids)
{
	PGresult *result = remote_query(source, shapes_sql, 1, array_of_oids(oids));
	List *shapes = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		const TableVersion *table = look_find(look, remote_int(result, row, 0));
		Shape *shape;

		if (table == NULL)
			continue;
		shape = palloc0(sizeof(Shape));
		shape->oid = table->oid;
		shape->version = shape->applied = table->version;
		shape->filenode = table->filenode;
		shape_parse(shape, PQgetvalue(result, row, 1));
		shapes = lappend(shapes, shape);
	}
	return shapes;
}

static int
compare_oids(const ListCell *a, const ListCell *b)
{
	Oid left = ((Shape *) lfirst(a))->oid;
	Oid right = ((Shape *) lfirst(b))->oid;

	return (left > right) - (left < right);
}

/* Returns NULL if the list has no shape for the table. */
Shape *
shape_find(List *shapes, Oid table)
{
	ListCell key = {.ptr_value = &(Shape) {.oid = table}};
	int at = sorted_position(shapes, &key, compare_oids);

	return at < list_length(shapes) && ((Shape *) list_nth(shapes, at))->oid == table
			   ? list_nth(shapes, at)
			   : NULL;
}

/* Return the name of a table whose shape has been applied, as a TableState has it. */
char *
shape_name(const Shape *shape)
{
	return canonical_name(shape->schema, shape->relname);
}

/* Return what ChangeTable.columns_version is while the source's table has this shape. */
int64
shape_columns_version(const Shape *shape)
{
	int64 sum = 0;

	for (int i = 0; i < shape->ncolumns; i++)
		sum += shape->columns[i].xmin * (i + 1);
	return sum;
}

static bool
is_string_type(Oid type)
{
	return type == TEXTOID || type == VARCHAROID;
}

/*
 * May a column that both shapes have hold other values now, or print them differently?
 *
 * A conversion that leaves the type as it was shows only in a new filenode, together with a new row
 * in pg_attribute.  A rename and a VACUUM FULL look the same.  One without a rewrite can still
 * change the values' text, as that of timestamp to timestamptz does.
 */
static bool
values_may_differ(const ShapeColumn *column, const ShapeColumn *old, bool is_rewritten)
{
	bool keeps_default = OidIsValid(old->default_oid) && column->default_oid == old->default_oid;

	if (column->generation != old->generation || (column->generation != ' ' && !keeps_default))
		return true;
	if (column->base_type != old->base_type &&
		!(is_string_type(column->base_type) && is_string_type(old->base_type)))
		return true;
	return is_rewritten && column->xmin != old->xmin && !keeps_default;
}

/* Return what has happened to a column since the start of a window.  "old" is NULL if it is new. */
static ColumnHistory
next_history(const ShapeColumn *column, const ShapeColumn *old, bool is_in_window)
{
	ColumnHistory history = old != NULL && is_in_window ? old->history : COLUMN_UNCHANGED;

	if (old == NULL)
		return column->name != NULL ? COLUMN_ADDED : COLUMN_DROPPED;
	if (column->name == NULL && old->name != NULL)
		return COLUMN_DROPPED;
	if (column->name != NULL && column->xmin != old->xmin && history == COLUMN_UNCHANGED)
		return COLUMN_ALTERED;
	return history;
}

/*
 * Make a shape the successor of the one that the target has, for a destination at "position".  This
 * sets its columns' histories and was_loosened.  Returns false if the target's rows cannot be made
 * the source's by DDL alone.
 */
bool
shape_advance(Shape *shape, const Shape *old, XLogRecPtr position)
{
	bool is_in_window = position < old->until;
	bool is_rewritten = shape->filenode != old->filenode;
	bool keeps_values = true;

	shape->was_loosened = (is_in_window && old->was_loosened) || shape->links != old->links;
	for (int i = 0; i < shape->ncolumns; i++)
	{
		ShapeColumn *column = &shape->columns[i];
		const ShapeColumn *before = i < old->ncolumns ? &old->columns[i] : NULL;

		column->history = next_history(column, before, is_in_window);
		if (column->name == NULL)
			continue;

		/* A rewrite gives each row a value of its own, and forgets the missing one. */
		if (before == NULL)
			keeps_values &= !is_rewritten;
		else
		{
			keeps_values &= !values_may_differ(column, before, is_rewritten);
			shape->was_loosened |= column->xmin != before->xmin;
			if (column->history == COLUMN_ADDED)
				column->missing_value = before->missing_value;
		}
	}
	return keeps_values;
}
