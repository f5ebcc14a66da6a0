/*-------------------------------------------------------------------------
 * statement_sql.c
 *	  Build the text of a statement that writes one row or a set of rows.
 *
 * In each statement the target's table is "t".  A set is a subquery "s" that
 * unnests the parameters, which are arrays of text.
 *
 * The statements run under the target's own search path.  So each function is
 * qualified, and an operator goes unqualified only where pg_catalog has it for
 * exactly those types.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "apply/apply_internal.h"
#include "base/text.h"

/* Reads money that was printed in the C locale under any other.  Its digits are the stored int8. */
#define MONEY_SQL                                                                          \
	"(pg_catalog.int8in(pg_catalog.textout(pg_catalog.translate(%s, '$,.', '')))::numeric" \
	" * pg_catalog.power(0.1, pg_catalog.scale(0::money::numeric)::numeric))::money"

typedef struct SqlBuilder
{
	const ApplyTable *table;
	Statement *statement;
	List *set_columns; /* the select list of "s" */
	bool is_select;	   /* did the statement turn out to be a SELECT? */
} SqlBuilder;

/* Add a parameter, and return an expression for it as a value of one of the change's columns. */
static char *
add_parameter(SqlBuilder *builder, int column)
{
	const ApplyTable *table = builder->table;
	int n = ++builder->statement->nparams;
	bool is_money = table->converts_money && table->columns[column]->base_type == MONEYOID;

	if (!builder->statement->is_set)
		return is_money ? psprintf(MONEY_SQL, psprintf("$%d::text", n))
						: psprintf("$%d::%s", n, table->types[column]);
	builder->set_columns = lappend(builder->set_columns,
								   psprintf("pg_catalog.unnest($%d::text[]) AS v%d", n, n));
	if (is_money)
		return psprintf(MONEY_SQL, psprintf("s.v%d", n));
	return psprintf("s.v%d::%s::%s", n, table->string_types[column], table->types[column]);
}

/* Return the subquery "s" after a keyword, or nothing for one row.  Add all parameters first. */
static char *
set_clause(const SqlBuilder *builder, const char *keyword)
{
	if (!builder->statement->is_set)
		return "";
	return psprintf(" %s (SELECT %s) s", keyword, join_text(builder->set_columns, ", "));
}

static char *
select_sql(SqlBuilder *builder, const char *where)
{
	builder->is_select = true;
	return psprintf("SELECT FROM %s t%s WHERE %s", builder->table->target->only,
					set_clause(builder, ","), where);
}

/* Return an expression for what a value's output function prints, or null for a null. */
static char *
output_text_sql(const char *value)
{
	return psprintf("CASE pg_catalog.num_nulls(%s) WHEN 0 THEN pg_catalog.concat(%s) END"
					" COLLATE \"C\"",
					value, value);
}

/* A KeyOrder leaves pg_catalog's operators unqualified, and a user's operator could hide those. */
static const char *
equality_operator(const OrderColumn *column)
{
	const char *name = column->operators[KEY_EQUAL];

	return strchr(name, '(') != NULL ? name : psprintf("OPERATOR(pg_catalog.%s)", name);
}

/* Return the condition that finds the row.  If several rows can match, it picks one of them. */
static char *
match_condition(SqlBuilder *builder)
{
	const RowMatch *match = builder->statement->match;
	const ApplyTable *table = builder->table;
	List *conditions = NIL;

	if (match == NULL)
		elog(ERROR, "a statement for table %s has no way to find its row", table->source->name);
	for (int n = 0; n < match->ncolumns; n++)
	{
		char *value = add_parameter(builder, match->columns[n]);
		char *condition;

		if (match->order != NULL)
			condition = psprintf("t.%s %s %s", match->order->columns[n].sql,
								 equality_operator(&match->order->columns[n]), value);
		else
		{
			char *column = psprintf("t.%s", table->columns[match->columns[n]]->sql);

			condition = psprintf("%s IS NOT DISTINCT FROM %s", output_text_sql(column),
								 output_text_sql(value));
		}
		conditions = lappend(conditions, condition);
	}
	if (match->unique)
		return join_text(conditions, " AND ");
	return psprintf("(t.tableoid, t.ctid) = (SELECT t.tableoid, t.ctid FROM %s t WHERE %s LIMIT 1)",
					table->target->only,
					conditions != NIL ? join_text(conditions, " AND ") : "true");
}

/* Build an insert or an upsert. */
static char *
insert_sql(SqlBuilder *builder)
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
		values = lappend(values, add_parameter(builder, i));
		if (!table->columns[i]->identity_always)
			assignments = lappend(assignments, psprintf("%s = excluded.%s", name, name));
	}
	if (names == NIL)
		return psprintf("INSERT INTO %s DEFAULT VALUES", table->target->sql);
	sql = psprintf("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT %s%s", table->target->sql,
				   join_text(names, ", "), join_text(values, ", "), set_clause(builder, "FROM"));
	if (builder->statement->kind == STATEMENT_INSERT)
		return sql;
	return psprintf("%s ON CONFLICT (%s) DO %s", sql,
					column_list_sql(table_key_columns(table->target)),
					assignments != NIL ? psprintf("UPDATE SET %s", join_text(assignments, ", "))
									   : "NOTHING");
}

/*
 * Build an update.  It cannot set an identity column, so it finds the row only if that column has
 * the new value already.  With nothing to set, it only looks whether the row is there.
 */
static char *
update_sql(SqlBuilder *builder)
{
	const ApplyTable *table = builder->table;
	List *assignments = NIL;
	List *conditions = NIL;
	char *where;

	for (int i = 0; i < table->source->ncolumns; i++)
	{
		const TableColumn *column = table->columns[i];
		char *value;

		if (!builder->statement->mask[i])
			continue;
		value = add_parameter(builder, i);
		if (column->identity_always)
			conditions = lappend(conditions, psprintf("t.%s = %s", column->sql, value));
		else
			assignments = lappend(assignments, psprintf("%s = %s", column->sql, value));
	}
	where = join_text(lappend(conditions, match_condition(builder)), " AND ");
	if (assignments == NIL)
		return select_sql(builder, where);
	return psprintf("UPDATE %s t SET %s%s WHERE %s", table->target->only,
					join_text(assignments, ", "), set_clause(builder, "FROM"), where);
}

/* Build an update by delete and insert.  Columns that the change lacks keep their values. */
static char *
replace_sql(SqlBuilder *builder)
{
	const ApplyTable *table = builder->table;
	char **given = palloc0(table->target->ncolumns * sizeof(char *));
	List *names = NIL;
	List *values = NIL;

	for (int i = 0; i < table->source->ncolumns; i++)
		if (builder->statement->mask[i])
			given[table->columns[i] - table->target->columns] = add_parameter(builder, i);
	for (int i = 0; i < table->target->ncolumns; i++)
	{
		const TableColumn *column = &table->target->columns[i];

		if (column->generated)
			continue;
		names = lappend(names, column->sql);
		values = lappend(values, given[i] != NULL ? given[i] : psprintf("was.%s", column->sql));
	}
	return psprintf("WITH was AS (DELETE FROM %s t WHERE %s RETURNING t.*)"
					" INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT %s FROM was",
					table->target->only, match_condition(builder), table->target->sql,
					join_text(names, ", "), join_text(values, ", "));
}

/* Build the statement itself, without a check of its count or a RETURNING clause. */
static char *
plain_sql(SqlBuilder *builder)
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
			return psprintf("DELETE FROM %s t%s WHERE %s", builder->table->target->only,
							set_clause(builder, "USING"), where);
		case STATEMENT_FIND:
			return select_sql(builder, match_condition(builder));
	}
	pg_unreachable();
}

/*
 * Return the text of a statement whose kind, is_set, checks_count, match and mask are filled in,
 * and set its nparams and returns_ctids.  A statement that checks its own count fails with a
 * division by zero, since plain SQL has no other way to raise an error.
 */
char *
statement_build_sql(const ApplyTable *table, Statement *statement)
{
	SqlBuilder builder = {.table = table, .statement = statement};
	char *sql = plain_sql(&builder);
	const char *expected = statement->is_set ? "pg_catalog.cardinality($1::text[])" : "1";

	if (table->deferrable_keys != NIL && !table->has_rules &&
		statement_writes(statement->kind) && !builder.is_select)
	{
		statement->returns_ctids = true;
		return psprintf("%s RETURNING tableoid, ctid", sql);
	}
	if (!statement->checks_count)
		return sql;
	return psprintf("WITH expected_rows AS (%s%s)"
					" SELECT 1 / (pg_catalog.count(*) = %s)::int FROM expected_rows",
					sql, builder.is_select ? "" : " RETURNING 1",
					statement->kind == STATEMENT_FIND ? "0" : expected);
}
