/*-------------------------------------------------------------------------
 * column_map.c
 *	  Translate the changes that were made under an older shape than the target's.
 *
 * A Relation message lists a table's columns in the order of their attnums, but does not have
 * those.  Nor can its names be trusted: two columns may have traded them, and traded them back.
 * What we know is which columns have been added, dropped or altered in the table's window.  So we
 * try all ways in which the message can be laid over the attnums, and translate only if they agree.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/follow/internal.h"

/* The place of a column whose values are not wanted, since it has been dropped. */
#define DISCARDED (-1)
#define UNPLACED (-2)

/* Has a table's Relation message exactly the columns of a shape? */
bool
shape_fits_exactly(const Shape *shape, const ChangeTable *table)
{
	int next = 0;

	for (int i = 0; i < shape->ncolumns; i++)
	{
		const ShapeColumn *column = &shape->columns[i];

		if (!column->is_sent)
			continue;
		if (next == table->ncolumns || strcmp(column->name, table->columns[next]) != 0 ||
			column->type != table->types[next] || column->modifier != table->modifiers[next])
			return false;
		next++;
	}
	return next == table->ncolumns;
}

/* Has the source both dropped and added columns since a shape, so that its names prove nothing? */
bool
shape_may_be_mistaken(const Shape *shape, const ChangeTable *table)
{
	if ((int) strlen(table->live_columns) <= shape->ncolumns)
		return false;
	for (int i = 0; i < shape->ncolumns; i++)
		if (shape->columns[i].name != NULL && table->live_columns[i] == 'f')
			return true;
	return false;
}

/* Can a message's column with this name be a shape's column? */
static bool
can_be(const ShapeColumn *column, const char *name)
{
	if (column->history == COLUMN_UNCHANGED)
		return column->is_sent && strcmp(column->name, name) == 0;
	return column->is_sent || column->history == COLUMN_DROPPED;
}

/*
 * Can a message lack a shape's column?  Columns are only ever added at the end, so if one is yet to
 * be added, the message must have no more.
 */
static bool
can_lack(const ShapeColumn *column, bool at_end_of_message)
{
	return !column->is_sent || (column->history == COLUMN_ADDED && at_end_of_message);
}

/*
 * Return, for each column of a message, its position in a shape or DISCARDED.  Returns NULL unless
 * all ways of laying the one over the other agree on that.
 */
static int *
find_places(const Shape *shape, const ChangeTable *table)
{
	int width = table->ncolumns + 1;
	int *places = palloc(width * sizeof(int));

	/* Element [s * width + m] is for the shape's columns from s on, and the message's from m. */
	bool *fits = palloc0((Size) (shape->ncolumns + 1) * width);
	bool *reached = palloc0((Size) (shape->ncolumns + 1) * width);
	bool agree;

	fits[shape->ncolumns * width + table->ncolumns] = true;
	for (int s = shape->ncolumns - 1; s >= 0; s--)
		for (int m = 0; m < width; m++)
			fits[s * width + m] =
				(fits[(s + 1) * width + m] && can_lack(&shape->columns[s], m == table->ncolumns)) ||
				(m < table->ncolumns && fits[(s + 1) * width + m + 1] &&
				 can_be(&shape->columns[s], table->columns[m]));

	for (int m = 0; m < width; m++)
		places[m] = UNPLACED;
	agree = reached[0] = fits[0];
	for (int s = 0; s < shape->ncolumns; s++)
		for (int m = 0; m < table->ncolumns; m++)
		{
			const ShapeColumn *column = &shape->columns[s];
			int place = column->is_sent ? s : DISCARDED;

			if (!reached[s * width + m])
				continue;
			reached[(s + 1) * width + m] |= fits[(s + 1) * width + m] && can_lack(column, false);
			if (!fits[(s + 1) * width + m + 1] || !can_be(column, table->columns[m]))
				continue;
			reached[(s + 1) * width + m + 1] = true;
			agree &= places[m] == UNPLACED || places[m] == place;
			places[m] = place;
		}
	pfree(fits);
	pfree(reached);
	return agree ? places : NULL;
}

/* Make a map from the places of a message's columns. */
static ColumnMap *
make_map(const Shape *shape, const ChangeTable *table, const int *places)
{
	ColumnMap *map = palloc(sizeof(ColumnMap));
	ChangeTable *to = palloc(sizeof(ChangeTable));

	*to = *table;
	to->schema = shape->schema;
	to->relname = shape->relname;
	to->name = shape_name(shape);
	to->self_and_ancestors = lcons(to->name, list_copy(table->self_and_ancestors));
	to->ncolumns = 0;
	to->columns = palloc(shape->ncolumns * sizeof(char *));
	to->in_identity = palloc(shape->ncolumns * sizeof(bool));
	to->types = NULL;
	to->modifiers = NULL;
	map->table = to;
	map->positions = palloc(shape->ncolumns * sizeof(int));
	map->missing = palloc(shape->ncolumns * sizeof(RowValue));

	for (int s = 0, m = 0; s < shape->ncolumns; s++)
	{
		const char *value = shape->columns[s].missing_value;
		int n = to->ncolumns;

		if (!shape->columns[s].is_sent)
			continue;
		while (m < table->ncolumns && places[m] < s)
			m++;
		to->columns[n] = shape->columns[s].name;
		map->positions[n] = m < table->ncolumns ? m : NOT_SENT;
		to->in_identity[n] = m < table->ncolumns ? table->in_identity[m] : table->full_identity;
		map->missing[n] = (RowValue) {value, value != NULL ? (int) strlen(value) : VALUE_NULL};
		to->ncolumns++;
	}
	return map;
}

/*
 * Return how a table's changes are translated to a shape, or NULL if that cannot be told.  The
 * shape must not be older than they are.  The map's table is the given one if they need no
 * translation.
 */
ColumnMap *
column_map_create(const Shape *shape, const ChangeTable *table, bool in_window)
{
	bool is_exact = shape_fits_exactly(shape, table);
	int *places = in_window ? find_places(shape, table) : NULL;
	ColumnMap *map;

	if (in_window ? places == NULL : !is_exact)
		return NULL;
	for (int m = 0; in_window && m < table->ncolumns; m++)
	{
		/* Rows that differ only in a dropped column are now alike, so any of them will do. */
		if (places[m] == DISCARDED && table->in_identity[m] && !table->full_identity)
			return NULL;
		is_exact &= places[m] != DISCARDED;
	}
	if (!is_exact)
		return make_map(shape, table, places);

	map = palloc0(sizeof(ColumnMap));
	map->table = table;
	return map;
}

/*
 * Likewise for a table that has been dropped, so that nothing tells any more what became of its
 * columns.  The changes must begin with the shape's columns, and the values of any others are lost.
 */
ColumnMap *
column_map_create_by_name(const Shape *shape, const ChangeTable *table)
{
	int *places = palloc(table->ncolumns * sizeof(int));
	int m = 0;

	for (int s = 0; s < shape->ncolumns; s++)
	{
		if (!shape->columns[s].is_sent)
			continue;
		if (m == table->ncolumns || strcmp(shape->columns[s].name, table->columns[m]) != 0)
			return NULL;
		places[m++] = s;
	}
	for (; m < table->ncolumns; m++)
	{
		if (table->in_identity[m] && !table->full_identity)
			return NULL;
		places[m] = DISCARDED;
	}
	return make_map(shape, table, places);
}

static RowValue *
translate_row(const ColumnMap *map, const RowValue *row)
{
	RowValue *values = palloc(map->table->ncolumns * sizeof(RowValue));

	for (int i = 0; i < map->table->ncolumns; i++)
		values[i] = map->positions[i] != NOT_SENT ? row[map->positions[i]] : map->missing[i];
	return values;
}

/* Translate an insert, an update or a delete.  The result points into the original. */
const Change *
column_map_translate(const ColumnMap *map, const Change *change)
{
	RowValue *new_row;
	RowValue *old_row;

	if (map->positions == NULL)
		return change;
	new_row = change->new_row != NULL ? translate_row(map, change->new_row) : NULL;
	if (change->old_row == NULL || change->old_row == change->new_row)
		old_row = change->old_row != NULL ? new_row : NULL;
	else
		old_row = translate_row(map, change->old_row);
	return change_make(change->kind, &unconstify(ColumnMap *, map)->table, old_row, new_row,
					   change->lsn);
}
