/*-------------------------------------------------------------------------
 * statement.c
 *	  Build the statements that write one row or a set of rows, and send them.
 *
 * They run under the target's search path.  So each function has its schema, and an
 * operator goes without one only where pg_catalog has it for exactly those types.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "libpq/pqformat.h"

#include "apply/applier.h"
#include "base/text.h"
#include "node/preflight.h"

/*
 * A statement that checks its own count lets COMMIT follow it without a round trip.
 * For single rows the check adds to each one's cost, and a second form to each statement
 * that is prepared.  So they have it only while there are few of both.
 */
#define FEW_IN_PIPELINE 100
#define FEW_PREPARED 500

/* Money that was printed in the C locale, under any other: its digits count the smallest unit. */
#define MONEY_SQL                                                                          \
	"(pg_catalog.int8in(pg_catalog.textout(pg_catalog.translate(%s, '$,.', '')))::numeric" \
	" * pg_catalog.power(0.1, pg_catalog.scale(0::money::numeric)::numeric))::money"

/* A statement in the making.  The target's row is t, and a row of the set is s. */
typedef struct Builder
{
	const ApplyTable *table;
	Statement *statement;
	List *arrays; /* the select list that turns the parameters into the set */
	bool only_reads;
} Builder;

/* The next parameter, as a value for a column. */
static char *
next_value(Builder *builder, int column)
{
	int n = ++builder->statement->nparams;
	bool is_money = builder->table->converts_money &&
					builder->table->columns[column]->base_type == MONEYOID;

	if (!builder->statement->is_set)
		return is_money ? psprintf(MONEY_SQL, psprintf("$%d::text", n))
						: psprintf("$%d::%s", n, builder->table->types[column]);
	builder->arrays = lappend(builder->arrays,
							  psprintf("pg_catalog.unnest($%d::text[]) AS v%d", n, n));
	if (is_money)
		return psprintf(MONEY_SQL, psprintf("s.v%d", n));
	return psprintf("s.v%d::%s::%s", n, builder->table->carriers[column],
					builder->table->types[column]);
}

/* The set, after a keyword; nothing for a single row.  Call it once all values are made. */
static char *
set_clause(const Builder *builder, const char *keyword)
{
	return builder->statement->is_set ? psprintf(" %s (SELECT %s) s", keyword, join_text(builder->arrays, ", ")) : "";
}

static char *
select_sql(Builder *builder, const char *where)
{
	builder->only_reads = true;
	return psprintf("SELECT FROM %s t%s WHERE %s", builder->table->target->only, set_clause(builder, ","), where);
}

static char *
printed(const char *value)
{
	return psprintf("CASE pg_catalog.num_nulls(%s) WHEN 0 THEN pg_catalog.concat(%s) END COLLATE \"C\"",
					value, value);
}

/* A KeyOrder leaves pg_catalog's operators bare, which a user's for that very type would hide. */
static const char *
equality(const OrderColumn *column)
{
	const char *name = column->operators[KEY_EQUAL];

	return strchr(name, '(') != NULL ? name : psprintf("OPERATOR(pg_catalog.%s)", name);
}

/* Without a key, a change is to one row of however many are alike. */
static char *
match_condition(Builder *builder)
{
	const Match *match = builder->statement->match;
	const ApplyTable *table = builder->table;
	List *conditions = NIL;

	if (match == NULL)
		elog(ERROR, "a statement for table %s has no way to find its row", table->source->name);
	for (int n = 0; n < match->ncolumns; n++)
	{
		char *value = next_value(builder, match->columns[n]);
		const OrderColumn *ordered = match->order != NULL ? &match->order->columns[n] : NULL;

		if (ordered != NULL)
			conditions = lappend(conditions,
								 psprintf("t.%s %s %s", ordered->sql, equality(ordered), value));
		else
			conditions = lappend(conditions, psprintf("%s IS NOT DISTINCT FROM %s",
													  printed(psprintf("t.%s", table->columns[match->columns[n]]->sql)), printed(value)));
	}
	if (match->unique)
		return join_text(conditions, " AND ");
	return psprintf("(t.tableoid, t.ctid) = (SELECT t.tableoid, t.ctid FROM %s t WHERE %s LIMIT 1)", table->target->only,
					conditions != NIL ? join_text(conditions, " AND ") : "true");
}

static char *
insert_sql(Builder *builder)
{
	const ApplyTable *table = builder->table;
	List *names = NIL;
	List *values = NIL;
	List *assignments = NIL;
	char *sql;

	for (int i = 0; i < table->source->ncolumns; i++)
	{
		const char *name = table->columns[i]->sql;

		if (!builder->statement->mask[i])
			continue;
		names = lappend(names, unconstify(char *, name));
		values = lappend(values, next_value(builder, i));
		if (!table->columns[i]->identity_always)
			assignments = lappend(assignments, psprintf("%s = excluded.%s", name, name));
	}
	if (names == NIL)
		return psprintf("INSERT INTO %s DEFAULT VALUES", table->target->sql);
	sql = psprintf("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT %s%s", table->target->sql, join_text(names, ", "),
				   join_text(values, ", "), set_clause(builder, "FROM"));
	if (builder->statement->kind == STATEMENT_INSERT)
		return sql;
	return psprintf("%s ON CONFLICT (%s) DO %s", sql, column_list_sql(table_key_columns(table->target)),
					assignments != NIL ? psprintf("UPDATE SET %s", join_text(assignments, ", ")) : "NOTHING");
}

/* An identity column cannot be set, so the row is only found if it has the value already. */
static char *
update_sql(Builder *builder)
{
	const ApplyTable *table = builder->table;
	List *assignments = NIL;
	List *conditions = NIL;
	char *where;

	for (int i = 0; i < table->source->ncolumns; i++)
	{
		const TableColumn *column = table->columns[i];

		if (builder->statement->mask[i] && column->identity_always)
			conditions = lappend(conditions, psprintf("t.%s = %s", column->sql, next_value(builder, i)));
		else if (builder->statement->mask[i])
			assignments = lappend(assignments, psprintf("%s = %s", column->sql, next_value(builder, i)));
	}
	where = join_text(lappend(conditions, match_condition(builder)), " AND ");
	if (assignments == NIL)
		return select_sql(builder, where);
	return psprintf("UPDATE %s t SET %s%s WHERE %s", table->target->only, join_text(assignments, ", "), set_clause(builder, "FROM"), where);
}

/* Columns that the change does not bring keep their values. */
static char *
replace_sql(Builder *builder)
{
	const ApplyTable *table = builder->table;
	char **given = palloc0(table->target->ncolumns * sizeof(char *));
	List *names = NIL;
	List *values = NIL;

	for (int i = 0; i < table->source->ncolumns; i++)
		if (builder->statement->mask[i])
			given[table->columns[i] - table->target->columns] = next_value(builder, i);
	for (int i = 0; i < table->target->ncolumns; i++)
	{
		const TableColumn *column = &table->target->columns[i];

		if (column->generated)
			continue;
		names = lappend(names, column->sql);
		values = lappend(values, given[i] != NULL ? given[i] : psprintf("was.%s", column->sql));
	}
	return psprintf("WITH was AS (DELETE FROM %s t WHERE %s RETURNING t.*) INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT %s FROM was",
					table->target->only, match_condition(builder), table->target->sql, join_text(names, ", "), join_text(values, ", "));
}

static char *
plain_sql(Builder *builder)
{
	char *where;

	switch (builder->statement->kind)
	{
		case STATEMENT_INSERT:
		case STATEMENT_UPSERT:
			return insert_sql(builder);
		case STATEMENT_UPDATE:
			return update_sql(builder);
		case STATEMENT_REPLACE:
			return replace_sql(builder);
		case STATEMENT_DELETE:
			where = match_condition(builder);
			return psprintf("DELETE FROM %s t%s WHERE %s", builder->table->target->only, set_clause(builder, "USING"), where);
		case STATEMENT_FIND:
			return select_sql(builder, match_condition(builder));
	}
	pg_unreachable();
}

/* One that insists fails with a division by zero. */
static char *
build_sql(ApplyTable *table, Statement *statement)
{
	Builder builder = {.table = table, .statement = statement};
	char *sql = plain_sql(&builder);

	if (table->deferrable_keys != NIL && !table->has_rules &&
		statement_writes(statement->kind) && !builder.only_reads)
	{
		statement->places_of = table;
		return psprintf("%s RETURNING tableoid, ctid", sql);
	}
	if (!statement->insists)
		return sql;
	return psprintf("WITH expected_rows AS (%s%s)"
					" SELECT 1 / (pg_catalog.count(*) = %s)::int FROM expected_rows",
					sql,
					builder.only_reads ? "" : " RETURNING 1",
					statement->kind == STATEMENT_FIND ? "0"
													  : (statement->is_set ? "pg_catalog.cardinality($1::text[])" : "1"));
}

static bool
should_insist(const Applier *applier, const ApplyTable *table, bool is_set)
{
	/* Rules cannot rewrite a statement inside WITH, and deferrable keys need its result. */
	if (table->has_rules || table->deferrable_keys != NIL)
		return false;
	return is_set || (!applier->must_count && list_length(applier->expected) < FEW_IN_PIPELINE && applier->statements_prepared < FEW_PREPARED);
}

/* The statement that writes what "row" has; "row" and "match" are NULL where the kind needs none. */
static Statement *
statement_for(Applier *applier, ApplyTable *table, StatementKind kind, bool is_set, const Match *match, const RowValue *row, bool key_changes,
			  int64 expected)
{
	bool insists = expected != ANY_COUNT && should_insist(applier, table, is_set);
	int ncolumns = table->source->ncolumns;
	bool mask[MaxHeapAttributeNumber];
	MemoryContext caller;
	Statement *statement;
	char *sql;
	ListCell *cell;

	for (int i = 0; i < ncolumns; i++)
		mask[i] = row != NULL && value_is_known(row[i]) && !table->columns[i]->generated;

	/* A key that stays is left alone, unless the table has nothing else for triggers to see updated. */
	if (kind == STATEMENT_UPDATE && match != NULL && match->unique && !key_changes && match->ncolumns < ncolumns)
		for (int n = 0; n < match->ncolumns; n++)
			mask[match->columns[n]] = false;

	foreach(cell, table->statements)
	{
		statement = lfirst(cell);
		if (statement->kind == kind && statement->is_set == is_set && statement->insists == insists && statement->match == match &&
			memcmp(statement->mask, mask, ncolumns) == 0)
			return statement;
	}

	statement = MemoryContextAllocZero(applier->tables_context, sizeof(Statement));
	*statement = (Statement) {.kind = kind, .is_set = is_set, .insists = insists, .match = match, .mask = mask};
	sql = build_sql(table, statement);
	snprintf(statement->name, sizeof(statement->name), "s%d", ++applier->statements_made);

	caller = MemoryContextSwitchTo(applier->tables_context);
	statement->sql = pstrdup(sql);
	statement->mask = memcpy(palloc(ncolumns), mask, ncolumns);
	table->statements = lappend(table->statements, statement);
	MemoryContextSwitchTo(caller);
	return statement;
}

bool
match_differs(const Match *match, const RowValue *a, const RowValue *b)
{
	for (int n = 0; n < match->ncolumns && a != b; n++)
		if (!values_are_equal(a[match->columns[n]], b[match->columns[n]]))
			return true;
	return false;
}

static void
require_identity(const Applier *applier, const ApplyTable *table, const Match *match, const RowValue *row)
{
	bool usable = match->ncolumns > 0 || table->source->full_identity;

	for (int n = 0; n < match->ncolumns; n++)
		usable &= value_is_known(row[match->columns[n]]);
	if (!usable)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("a change to table %s does not say which row it is for", table->source->name),
				 errhint("Give the table a replica identity on the source, and call tandem.resync() for it.")));
}

/* "expected" is ANY_COUNT, or else 1 but for STATEMENT_FIND, which then expects no row. */
void
send_row(Applier *applier, ApplyTable *table, StatementKind kind, const Match *match, const RowValue *old_row, const RowValue *new_row, int64 expected)
{
	bool key_changes = match != NULL && new_row != NULL && match_differs(match, old_row, new_row);
	Statement *statement;
	const char **values;
	int n = 0;

	if (match != NULL)
		require_identity(applier, table, match, old_row);
	statement = statement_for(applier, table, kind, false, match, new_row, key_changes, expected);
	values = palloc(statement->nparams * sizeof(char *));
	for (int i = 0; new_row != NULL && i < table->source->ncolumns; i++)
		if (statement->mask[i])
			values[n++] = new_row[i].text;
	for (int i = 0; match != NULL && i < match->ncolumns; i++)
		values[n++] = old_row[match->columns[i]].text;
	applier_begin_writing(applier, table);
	pipeline_send(applier, statement, values, NULL, expected);
	pfree(values);
}

/* One column of some rows as a text[] in binary form, which needs no quoting. */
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
 * The rows are arrays of RowValue, each with its own key, and "expected" holds for each.
 * Returns false, having sent nothing, if they have no value to make an array of.
 */
bool
send_set(Applier *applier, ApplyTable *table, StatementKind kind, const Match *match, List *rows, int64 expected)
{
	Statement *statement = statement_for(applier, table, kind, true, match, statement_writes(kind) ? linitial(rows) : NULL, false, expected);
	const char **values = palloc(statement->nparams * sizeof(char *));
	int *lengths = palloc(statement->nparams * sizeof(int));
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
	applier_begin_writing(applier, table);
	pipeline_send(applier, statement, values, lengths, expected == 1 ? list_length(rows) : expected);
	while (n > 0)
		pfree(unconstify(char *, values[--n]));
	return true;
}
