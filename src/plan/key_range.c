/*-------------------------------------------------------------------------
 * key_range.c
 *	  Write the condition that selects the rows between two keys.
 *
 * For any key, each possible row meets exactly one of at_or_after() and
 * before(), so ranges between ascending keys are disjoint and cover the table.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "plan/boundaries.h"

static bool
is_plain_integer(const char *value)
{
	const char *digits = value + (value[0] == '-');

	return digits[0] != '\0' && digits[strspn(digits, "0123456789")] == '\0';
}

/* A value with its type and collation, whatever it is compared with. */
char *
key_value_sql(const OrderColumn *column, const char *value)
{
	char *typed = psprintf("%s::%s", sql_literal(value), column->type);

	return column->collation == NULL ? typed : psprintf("%s COLLATE %s", typed, column->collation);
}

/* The same, to be compared with its column. */
static const char *
operand(const OrderColumn *column, const char *value)
{
	return column->is_integer && is_plain_integer(value) ? value : key_value_sql(column, value);
}

static char *
comparison(const OrderColumn *column, KeyComparison how, const char *value)
{
	return psprintf("%s %s %s", column->sql, column->operators[how], operand(column, value));
}

/* On a composite value, IS NULL would ask about its fields. */
static char *
is_null(const OrderColumn *column)
{
	return psprintf(column->is_composite ? "%s IS NOT DISTINCT FROM NULL" : "%s IS NULL", column->sql);
}

static char *
is_not_null(const OrderColumn *column)
{
	return psprintf(column->is_composite ? "%s IS DISTINCT FROM NULL" : "%s IS NOT NULL", column->sql);
}

/*
 * A row comparison lets an index start at the very key, but it takes a single
 * operator name and has no place for nulls.  Returns NULL if it cannot serve.
 */
static char *
row_comparison(const KeyOrder *order, KeyComparison how, char *const *key)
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
		values = lappend(values, unconstify(char *, operand(column, key[i])));
	}
	return psprintf("(%s) %s (%s)", join_text(columns, ", "), name, join_text(values, ", "));
}

/*
 * Column by column from number "n", for rows that equal the key before that.
 * "no_nulls" says that another condition rules out nulls in this column.
 */
static char *
columns_at_or_after(const KeyOrder *order, char *const *key, int n, bool no_nulls)
{
	const OrderColumn *column = &order->columns[n];
	char *rest = n + 1 < order->ncolumns ? columns_at_or_after(order, key, n + 1, false) : NULL;
	char *condition;

	if (key[n] == NULL)
		return rest == NULL ? is_null(column) : psprintf("%s AND %s", is_null(column), rest);

	condition = comparison(column, KEY_GREATER_EQUAL, key[n]);
	if (rest != NULL)
		condition = psprintf("%s AND (%s OR %s)", condition, comparison(column, KEY_GREATER, key[n]), rest);
	if (column->not_null || no_nulls)
		return condition;
	return psprintf("(%s OR %s)", condition, is_null(column));
}

static char *
columns_before(const KeyOrder *order, char *const *key, int n)
{
	const OrderColumn *column = &order->columns[n];
	char *less = key[n] == NULL ? is_not_null(column) : comparison(column, KEY_LESS, key[n]);
	char *condition;

	if (n + 1 == order->ncolumns)
		return less;
	condition = psprintf("(%s OR %s)", less, columns_before(order, key, n + 1));
	if (key[n] == NULL)
		return condition;
	return psprintf("%s AND %s", comparison(column, KEY_LESS_EQUAL, key[n]), condition);
}

static char *
at_or_after(const KeyOrder *order, char *const *key, bool no_nulls)
{
	char *condition = row_comparison(order, KEY_GREATER_EQUAL, key);

	return condition != NULL ? condition : columns_at_or_after(order, key, 0, no_nulls);
}

static char *
before(const KeyOrder *order, char *const *key)
{
	char *condition = row_comparison(order, KEY_LESS, key);

	return condition != NULL ? condition : columns_before(order, key, 0);
}

static bool
same_value(const char *a, const char *b)
{
	return a == NULL || b == NULL ? a == b : strcmp(a, b) == 0;
}

/*
 * For keys that begin alike.  An index scan ends by the first column that is
 * not held equal, so without the equality it would read past the range.
 */
static char *
within_first_value(const KeyOrder *order, char *const *low, char *const *high)
{
	const OrderColumn *first = &order->columns[0];
	KeyOrder rest = {.table = order->table, .ncolumns = order->ncolumns - 1};

	memcpy(rest.columns, first + 1, rest.ncolumns * sizeof(OrderColumn));
	return psprintf("%s AND %s", low[0] == NULL ? is_null(first) : comparison(first, KEY_EQUAL, low[0]),
					key_range_predicate(&rest, low + 1, high + 1));
}

char *
key_range_predicate(const KeyOrder *order, char *const *low, char *const *high)
{
	if (low == NULL)
		return high == NULL ? pstrdup("true") : before(order, high);
	if (high == NULL)
		return at_or_after(order, low, false);
	if (order->ncolumns > 1 && same_value(low[0], high[0]))
		return within_first_value(order, low, high);
	return psprintf("%s AND %s", at_or_after(order, low, high[0] != NULL), before(order, high));
}
