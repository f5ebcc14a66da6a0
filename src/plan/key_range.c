/*-------------------------------------------------------------------------
 * key_range.c
 *	  Write the condition that selects the rows between two keys.
 *
 * For any key, each possible row satisfies exactly one of at_or_after_key() and before_key(), even
 * if it has nulls.  The ranges between ascending keys are therefore disjoint, and cover the table.
 * Within that rule, the conditions are written so that an index on the key can serve them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "plan/plan.h"

/* Is this only digits, with an optional minus sign?  Then it is safe in SQL without quotes. */
static bool
is_plain_integer(const char *value)
{
	const char *digits = value + (value[0] == '-');

	return digits[0] != '\0' && digits[strspn(digits, "0123456789")] == '\0';
}

/*
 * Write a value of a column with its type and collation, so that it means the same whatever it is
 * compared with.  The value may be NULL.
 */
char *
key_value_sql(const OrderColumn *column, const char *value)
{
	char *typed = psprintf("%s::%s", sql_literal(value), column->type);

	return column->collation == NULL ? typed : psprintf("%s COLLATE %s", typed, column->collation);
}

/* Write a value that is to be compared with its column.  An integer needs no decoration there. */
static const char *
operand_sql(const OrderColumn *column, const char *value)
{
	return column->is_integer && is_plain_integer(value) ? value : key_value_sql(column, value);
}

/* Write a comparison of a column with a value that is not NULL. */
static char *
comparison_sql(const OrderColumn *column, KeyComparison how, const char *value)
{
	return psprintf("%s %s %s", column->sql, column->operators[how], operand_sql(column, value));
}

/* Write a test for a null.  On a composite value, IS NULL would test its fields instead. */
static char *
is_null_sql(const OrderColumn *column)
{
	return psprintf(column->is_composite ? "%s IS NOT DISTINCT FROM NULL" : "%s IS NULL",
					column->sql);
}

static char *
is_not_null_sql(const OrderColumn *column)
{
	return psprintf(column->is_composite ? "%s IS DISTINCT FROM NULL" : "%s IS NOT NULL",
					column->sql);
}

/*
 * Write a comparison of all columns with a key, as in (a, b) >= (1, 2).  This lets an index scan
 * start exactly at the key.  But it uses one operator name for all columns and cannot order nulls,
 * so this returns NULL where either is a problem, and for a single column.
 */
static char *
row_comparison_sql(const KeyOrder *order, KeyComparison how, char *const *key)
{
	const char *name = order->columns[0].operators[how];
	List *columns = NIL;
	List *values = NIL;

	if (order->ncolumns == 1)
		return NULL;
	for (int i = 0; i < order->ncolumns; i++)
	{
		const OrderColumn *column = &order->columns[i];

		if (!column->not_null || key[i] == NULL || strcmp(column->operators[how], name) != 0)
			return NULL;
		columns = lappend(columns, column->sql);
		values = lappend(values, unconstify(char *, operand_sql(column, key[i])));
	}
	return psprintf("(%s) %s (%s)", join_text(columns, ", "), name, join_text(values, ", "));
}

/*
 * Write "at or after the key" column by column, from column n on, for rows that equal the key in
 * the earlier columns.  Nulls sort last.  "no_nulls" says that another condition already rules out
 * a null in column n.
 */
static char *
columns_at_or_after(const KeyOrder *order, char *const *key, int n, bool no_nulls)
{
	const OrderColumn *column = &order->columns[n];
	char *rest = n + 1 < order->ncolumns ? columns_at_or_after(order, key, n + 1, false) : NULL;
	char *condition;

	if (key[n] == NULL)
		return rest == NULL ? is_null_sql(column)
							: psprintf("%s AND %s", is_null_sql(column), rest);

	condition = comparison_sql(column, KEY_GREATER_EQUAL, key[n]);
	if (rest != NULL)
		condition = psprintf("%s AND (%s OR %s)", condition,
							 comparison_sql(column, KEY_GREATER, key[n]), rest);
	if (column->not_null || no_nulls)
		return condition;
	return psprintf("(%s OR %s)", condition, is_null_sql(column));
}

/* Likewise write "before the key", from column n on. */
static char *
columns_before(const KeyOrder *order, char *const *key, int n)
{
	const OrderColumn *column = &order->columns[n];
	char *less = key[n] == NULL ? is_not_null_sql(column)
								: comparison_sql(column, KEY_LESS, key[n]);
	char *condition;

	if (n + 1 == order->ncolumns)
		return less;
	condition = psprintf("(%s OR %s)", less, columns_before(order, key, n + 1));
	if (key[n] == NULL)
		return condition;
	return psprintf("%s AND %s", comparison_sql(column, KEY_LESS_EQUAL, key[n]), condition);
}

/* Write the condition for row >= key.  "no_nulls" is about the first column. */
static char *
at_or_after_key(const KeyOrder *order, char *const *key, bool no_nulls)
{
	char *condition = row_comparison_sql(order, KEY_GREATER_EQUAL, key);

	return condition != NULL ? condition : columns_at_or_after(order, key, 0, no_nulls);
}

/* Write the condition for row < key. */
static char *
before_key(const KeyOrder *order, char *const *key)
{
	char *condition = row_comparison_sql(order, KEY_LESS, key);

	return condition != NULL ? condition : columns_before(order, key, 0);
}

/* Do two values have the same text?  Two nulls do. */
static bool
same_value(const char *a, const char *b)
{
	return a == NULL || b == NULL ? a == b : strcmp(a, b) == 0;
}

/*
 * Write the range between two keys that have the same first value, as an equality and a range on
 * the other columns.  An index scan stops by the first column that has no equality condition, so
 * without that it would read past the range.
 */
static char *
within_first_value(const KeyOrder *order, char *const *low, char *const *high)
{
	const OrderColumn *first = &order->columns[0];
	KeyOrder rest = {.table = order->table, .ncolumns = order->ncolumns - 1};

	memcpy(rest.columns, first + 1, rest.ncolumns * sizeof(OrderColumn));
	return psprintf("%s AND %s",
					low[0] == NULL ? is_null_sql(first) : comparison_sql(first, KEY_EQUAL, low[0]),
					key_range_predicate(&rest, low + 1, high + 1));
}

/*
 * Write the condition for low <= row < high.  A NULL key leaves that end open.  The result needs no
 * parentheses to be joined to other conditions by AND.
 */
char *
key_range_predicate(const KeyOrder *order, char *const *low, char *const *high)
{
	if (low == NULL)
		return high == NULL ? pstrdup("true") : before_key(order, high);
	if (high == NULL)
		return at_or_after_key(order, low, false);
	if (order->ncolumns > 1 && same_value(low[0], high[0]))
		return within_first_value(order, low, high);
	return psprintf("%s AND %s", at_or_after_key(order, low, high[0] != NULL),
					before_key(order, high));
}
