/*-------------------------------------------------------------------------
 * change.c
 *	  Make changes, and find columns in them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "node/change.h"

/* Return the position of a column in the table's changes, or NOT_SENT. */
int
change_column_position(const ChangeTable *table, const char *column)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (strcmp(table->columns[i], column) == 0)
			return i;
	return NOT_SENT;
}

/*
 * Are all of these column names in the table's replica identity?  If so, every update and
 * delete gives their old values.
 */
bool
change_identity_covers(const ChangeTable *table, List *columns)
{
	ListCell *cell;

	foreach(cell, columns)
	{
		int position = change_column_position(table, lfirst(cell));

		if (position == NOT_SENT || !table->in_identity[position])
			return false;
	}
	return true;
}

/*
 * Make a change to one table.  Nothing is copied, so "table" must point to a variable that
 * lasts as long as the change.
 */
Change *
change_make(ChangeKind kind, const ChangeTable **table, RowValue *old_row, RowValue *new_row,
			XLogRecPtr lsn)
{
	Change *change = palloc(sizeof(Change));

	*change = (Change) {.kind = kind,
						.ntables = 1,
						.tables = table,
						.old_row = old_row,
						.new_row = new_row,
						.lsn = lsn};
	return change;
}

/* Return a field of a result as a RowValue, which points into the result. */
RowValue
row_value_at(const PGresult *result, int row, int column)
{
	if (PQgetisnull(result, row, column))
		return (RowValue) {NULL, VALUE_NULL};
	return (RowValue) {PQgetvalue(result, row, column), PQgetlength(result, row, column)};
}
