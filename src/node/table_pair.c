/*-------------------------------------------------------------------------
 * table_pair.c
 *	  Answer questions about a source table and its counterpart on the target.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "node/preflight.h"

/* Return the source's or the target's TableInfo of each pair.  A missing target gives NULL. */
List *
pairs_tables(List *pairs, bool target)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, pairs)
	{
		TablePair *pair = lfirst(cell);

		tables = lappend(tables, target ? pair->target : pair->source);
	}
	return tables;
}

/*
 * Return the source's TableColumn for each column that the target does not generate.  The
 * target must have all of the source's columns.
 */
List *
pair_written_columns(const TablePair *pair)
{
	List *columns = NIL;

	for (int i = 0; i < pair->source->ncolumns; i++)
		if (!table_column(pair->target, pair->source->columns[i].name)->generated)
			columns = lappend(columns, &pair->source->columns[i]);
	return columns;
}

/* Do both tables have a key, on the same columns in any order? */
bool
pair_shares_key(const TablePair *pair)
{
	ListCell *cell;

	if (pair->source->nkeys == 0 || pair->source->nkeys != pair->target->nkeys)
		return false;
	foreach(cell, table_key_columns(pair->source))
		if (!list_member_ptr(table_key_columns(pair->target),
							 table_column(pair->target, ((TableColumn *) lfirst(cell))->name)))
			return false;
	return true;
}

/*
 * Can the rows be copied in binary form?  Each written column must have the same portable form
 * on both nodes.
 */
bool
pair_allows_binary(const TablePair *pair)
{
	ListCell *cell;

	foreach(cell, pair_written_columns(pair))
	{
		const TableColumn *ours = lfirst(cell);
		const TableColumn *theirs = table_column(pair->target, ours->name);

		if (ours->binary == NULL || theirs->binary == NULL ||
			strcmp(ours->binary, theirs->binary) != 0)
			return false;
	}
	return true;
}
