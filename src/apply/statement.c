/*-------------------------------------------------------------------------
 * statement.c
 *	  Choose the statement for a row or a set of rows, and send it with its parameters.
 *
 * A table's statements are built when they are first needed (statement_sql.c),
 * and kept with its ApplyTable.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "libpq/pqformat.h"

#include "apply/apply_internal.h"

/*
 * A statement that checks its own count lets COMMIT follow it without a round trip.  But the check
 * adds to the cost of each execution, and makes a second form of the statement to be prepared.  So
 * single rows have it only while the pipeline is short and the session has few statements.
 */
#define FEW_IN_PIPELINE 100
#define FEW_PREPARED 500

/* Should the target check a statement's row count, rather than we? */
static bool
should_check_count(const Pipeline *pipeline, const ApplyTable *table, bool is_set)
{
	/* A rewrite rule cannot apply inside WITH, and deferrable keys need the result. */
	if (table->has_rules || table->deferrable_keys != NIL)
		return false;
	return is_set || (!pipeline->must_count && list_length(pipeline->pending) < FEW_IN_PIPELINE &&
					  pipeline->nprepared < FEW_PREPARED);
}

/*
 * Find or build the statement that is like "wanted" and writes the values that "row" has.  "row" is
 * NULL for a statement that writes nothing.
 */
static Statement *
find_statement(Applier *applier, ApplyTable *table, Statement wanted, const RowValue *row,
			   bool changes_key, int64 expected)
{
	const RowMatch *match = wanted.match;
	int ncolumns = table->source->ncolumns;
	bool mask[MaxHeapAttributeNumber];
	MemoryContext caller;
	Statement *statement;
	char *sql;
	ListCell *cell;

	wanted.checks_count =
		expected != ANY_COUNT && should_check_count(&applier->pipeline, table, wanted.is_set);
	wanted.mask = mask;
	for (int i = 0; i < ncolumns; i++)
		mask[i] = row != NULL && value_is_known(row[i]) && !table->columns[i]->generated;

	/* Leave an unchanged key alone, unless it is all that there is for triggers to see updated. */
	if (wanted.kind == STATEMENT_UPDATE && match != NULL && match->unique && !changes_key &&
		match->ncolumns < ncolumns)
		for (int n = 0; n < match->ncolumns; n++)
			mask[match->columns[n]] = false;

	foreach(cell, table->statements)
	{
		statement = lfirst(cell);
		if (statement->kind == wanted.kind && statement->is_set == wanted.is_set &&
			statement->checks_count == wanted.checks_count && statement->match == match &&
			memcmp(statement->mask, mask, ncolumns) == 0)
			return statement;
	}

	sql = statement_build_sql(table, &wanted);
	caller = MemoryContextSwitchTo(applier->tables_context);
	statement = palloc(sizeof(Statement));
	*statement = wanted;
	snprintf(statement->name, sizeof(statement->name), "s%d", ++applier->nstatements);
	statement->sql = pstrdup(sql);
	statement->mask = memcpy(palloc(ncolumns), mask, ncolumns);
	table->statements = lappend(table->statements, statement);
	MemoryContextSwitchTo(caller);
	return statement;
}

/* Do two rows differ in the text of any column of a match? */
bool
row_match_differs(const RowMatch *match, const RowValue *a, const RowValue *b)
{
	for (int n = 0; n < match->ncolumns && a != b; n++)
		if (!values_are_equal(a[match->columns[n]], b[match->columns[n]]))
			return true;
	return false;
}

/* Raise an error unless a row has the values to find it by.  A table may have no columns at all. */
static void
require_identity(const ApplyTable *table, const RowMatch *match, const RowValue *row)
{
	bool usable = match->ncolumns > 0 || table->source->full_identity;

	for (int n = 0; n < match->ncolumns; n++)
		usable &= value_is_known(row[match->columns[n]]);
	if (!usable)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("a change to table %s does not say which row it is for",
						table->source->name),
				 errhint("Give the table a replica identity on the source, and call "
						 "tandem.resync() for it.")));
}

/*
 * Put a statement for one row into the pipeline.  It finds the row by the "match" columns of
 * "old_row", and writes "new_row"; each is NULL where the kind does not need it.  "expected" is the
 * number of rows that it should find: ANY_COUNT, 0 for STATEMENT_FIND, or else 1.
 */
void
statement_send_row(TargetTransaction *xact, ApplyTable *table, StatementKind kind,
				   const RowMatch *match, const RowValue *old_row, const RowValue *new_row,
				   int64 expected)
{
	int ncolumns = table->source->ncolumns;
	bool changes_key =
		match != NULL && new_row != NULL && row_match_differs(match, old_row, new_row);
	Statement *statement;
	WrittenTable *written;
	const char **values;
	int n = 0;

	if (match != NULL)
		require_identity(table, match, old_row);
	statement = find_statement(xact->applier, table, (Statement) {.kind = kind, .match = match},
							   new_row, changes_key, expected);
	values = palloc(statement->nparams * sizeof(char *));
	for (int i = 0; new_row != NULL && i < ncolumns; i++)
		if (statement->mask[i])
			values[n++] = new_row[i].text;
	for (int i = 0; match != NULL && i < match->ncolumns; i++)
		values[n++] = old_row[match->columns[i]].text;

	written = transaction_prepare_write(xact, table);
	pipeline_send_write(&xact->applier->pipeline, statement, values, NULL, expected, written);
	pfree(values);
}

/* Put one change into the pipeline.  Unless Change.lenient is set, it must affect one row. */
void
statement_send_change(TargetTransaction *xact, ApplyTable *table, const Change *change)
{
	const RowMatch *identity = &table->identity;
	int64 expected = change->lenient ? ANY_COUNT : 1;

	if (change->kind == CHANGE_INSERT && change->lenient && !identity->unique)
	{
		/* There is no index for ON CONFLICT to use. */
		statement_send_row(xact, table, STATEMENT_DELETE, identity, change->new_row, NULL,
						   ANY_COUNT);
		statement_send_row(xact, table, STATEMENT_INSERT, NULL, NULL, change->new_row, ANY_COUNT);
	}
	else if (change->kind == CHANGE_INSERT)
		statement_send_row(xact, table, change->lenient ? STATEMENT_UPSERT : STATEMENT_INSERT,
						   NULL, NULL, change->new_row, expected);
	else if (change->kind == CHANGE_UPDATE)
		statement_send_row(xact, table, STATEMENT_UPDATE, identity, change->old_row,
						   change->new_row, expected);
	else
		statement_send_row(xact, table, STATEMENT_DELETE, identity, change->old_row, NULL,
						   expected);
}

/* Return one column of some rows as a text[] in binary form, which needs no quoting. */
static char *
column_array(List *rows, int column, int *length)
{
	StringInfoData array;
	Size size = 5 * sizeof(int32);
	ListCell *cell;

	foreach(cell, rows)
		size += sizeof(int32) + Max(((RowValue *) lfirst(cell))[column].length, 0);
	array = (StringInfoData) {.data = palloc(size), .maxlen = size};
	pq_writeint32(&array, 1); /* dimensions */
	pq_writeint32(&array, 1); /* may have nulls */
	pq_writeint32(&array, TEXTOID);
	pq_writeint32(&array, list_length(rows));
	pq_writeint32(&array, 1); /* lower bound */
	foreach(cell, rows)
	{
		const RowValue *value = &((RowValue *) lfirst(cell))[column];

		pq_writeint32(&array, Max(value->length, VALUE_NULL));
		if (value->length > 0)
			memcpy(array.data + array.len, value->text, value->length);
		array.len += Max(value->length, 0);
	}
	*length = array.len;
	return array.data;
}

/*
 * Put one statement for many rows into the pipeline.  Each row is an array of RowValue.  All must
 * have the same columns known, and only in a plain insert may two have the same key.  "expected"
 * holds for each row.  Returns false, having sent nothing, if the rows have no value to make an
 * array of.
 */
bool
statement_send_set(TargetTransaction *xact, ApplyTable *table, StatementKind kind,
				   const RowMatch *match, List *rows, int64 expected)
{
	Statement *statement =
		find_statement(xact->applier, table,
					   (Statement) {.kind = kind, .is_set = true, .match = match},
					   statement_writes(kind) ? linitial(rows) : NULL, false, expected);
	const char **values = palloc(statement->nparams * sizeof(char *));
	int *lengths = palloc(statement->nparams * sizeof(int));
	WrittenTable *written;
	int n = 0;

	if (statement->nparams == 0)
		return false;
	for (int i = 0; i < table->source->ncolumns; i++)
		if (statement->mask[i])
		{
			values[n] = column_array(rows, i, &lengths[n]);
			n++;
		}
	for (int i = 0; match != NULL && i < match->ncolumns; i++, n++)
		values[n] = column_array(rows, match->columns[i], &lengths[n]);

	written = transaction_prepare_write(xact, table);
	pipeline_send_write(&xact->applier->pipeline, statement, values, lengths,
						expected == 1 ? list_length(rows) : expected, written);

	/* libpq has copied them. */
	while (n > 0)
		pfree(unconstify(char *, values[--n]));
	return true;
}
