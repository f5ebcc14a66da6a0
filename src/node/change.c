/*-------------------------------------------------------------------------
 * change.c
 *	  Make changes, and find columns in them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "node/change.h"

int
change_column_position(const ChangeTable *table, const char *column)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (strcmp(table->columns[i], column) == 0)
			return i;
	return NOT_SENT;
}

bool
change_identity_covers(const ChangeTable *table, List *columns)
{
	ListCell *cell;

	foreach(cell, columns)
		if (change_column_position(table, lfirst(cell)) == NOT_SENT || !table->in_identity[change_column_position(table, lfirst(cell))])
			return false;
	return true;
}

Change *
change_make(ChangeKind kind, const ChangeTable **table, RowValue *old_row, RowValue *new_row, XLogRecPtr lsn)
{
	Change *change = palloc(sizeof(Change));

	*change = (Change) {.kind = kind, .ntables = 1, .tables = table, .old_row = old_row, .new_row = new_row, .lsn = lsn};
	return change;
}

RowValue
row_value_at(const PGresult *result, int row, int column)
{
	if (PQgetisnull(result, row, column))
		return (RowValue) {NULL, VALUE_NULL};
	return (RowValue) {PQgetvalue(result, row, column), PQgetlength(result, row, column)};
}
