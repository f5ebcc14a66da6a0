/*-------------------------------------------------------------------------
 * plan_convert.c
 *	  Write a column's conversion to another type, and the check that it keeps the values.
 *
 * A conversion is an assignment, so a value that is too long or too large is an error.  One that
 * would merely be rounded or cut is not, so we check for that first, unless the user lets extras be
 * dropped.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "base/text.h"
#include "schema/plan.h"

/* Within each of these categories of type there are casts.  Values of the second lose precision. */
#define CASTING_CATEGORIES "NDTVI"
#define ROUNDING_CATEGORIES "NDTI"

/* Arrays, composite types and ranges can have such values inside. */
#define CONTAINING_CATEGORIES "ACR"

/* A type that reads only a part of some texts, and one that reads all of them. */
typedef struct NarrowType
{
	const char *name;
	const char *wider;
} NarrowType;

static const NarrowType narrow_types[] = {
	{"real", "numeric"},
	{"double precision", "numeric"},
	{"date", "timestamp"},
	{"name", "text"},
	{"\"char\"", "text"}};

/*
 * Have the target check a condition on every row of a column's table, unless values may be lost.  A
 * constraint does that even where a policy would hide rows from a query.
 */
void
plan_check_rows(Planner *planner, Work *column, const char *condition, const char *failure)
{
	char *table = object_sql(column->wanted->parent);

	if (work_is_repaired(column->wanted->parent->work) &&
		(planner->options.drop == DROP_ALL_EXTRAS || planner->options.for_copy))
		return;
	plan_add(planner, column, "ALTER TABLE %s ADD CONSTRAINT pg_tandem_keeps_values CHECK (%s)",
			 table, condition)
		->failure = failure;
	plan_add(planner, column, "ALTER TABLE %s DROP CONSTRAINT pg_tandem_keeps_values", table);
}

/* Do a column's present and wanted types differ in no more than a modifier or a domain? */
static bool
keeps_plain_type(const Work *column)
{
	return strcmp(object_get(column->before, PROP_PLAIN_TYPE),
				  object_get(column->wanted, PROP_PLAIN_TYPE)) == 0;
}

/* Are the two types of a column so alike that there are casts between them? */
bool
column_converts_directly(const Work *column)
{
	const char *category = object_get(column->wanted, PROP_TYPE_CATEGORY);

	return strcmp(category, object_get(column->before, PROP_TYPE_CATEGORY)) == 0 &&
		   strchr(CASTING_CATEGORIES, *category) != NULL;
}

static bool
is_integer_type(const char *type)
{
	return strcmp(type, "smallint") == 0 || strcmp(type, "integer") == 0 ||
		   strcmp(type, "bigint") == 0;
}

/* Return the scale of a numeric type that has one, and else -1. */
static int64
numeric_scale(const char *type)
{
	return strncmp(type, "numeric(", 8) == 0 ? text_to_int(strchr(type, ',') + 1) : -1;
}

/* Could a column's conversion round a value without an error? */
static bool
may_round(const Work *column)
{
	const char *from = object_get(column->before, PROP_TYPE);
	const char *to = object_get(column->wanted, PROP_TYPE);
	const char *plain = object_get(column->wanted, PROP_PLAIN_TYPE);

	if (strchr(ROUNDING_CATEGORIES, *object_get(column->wanted, PROP_TYPE_CATEGORY)) == NULL ||
		(is_integer_type(from) && is_integer_type(plain)) ||
		(numeric_scale(from) >= 0 && numeric_scale(to) >= numeric_scale(from)))
		return false;
	return strcmp(to, plain) != 0 ||
		   (column_converts_directly(column) && !keeps_plain_type(column));
}

/* Return an expression for a value's text, without the zeros that end a fraction in it. */
static char *
trimmed_text_sql(const char *value)
{
	return psprintf(
		"regexp_replace(%s::text, '[.]0+(?![0-9])|([.][0-9]*[1-9])0+(?![0-9])', %s, 'g')", value,
		sql_literal("\\1"));
}

/* Are a column's values parsed as it is converted, so that their spelling may change? */
static bool
holds_texts(const SchemaObject *column)
{
	const char *type = object_get(column, PROP_PLAIN_TYPE);

	return *object_get(column, PROP_TYPE_CATEGORY) == TYPCATEGORY_STRING ||
		   strcmp(type, "text[]") == 0 || strcmp(type, "character varying[]") == 0 ||
		   strcmp(type, "json[]") == 0;
}

/* Return a condition that holds if all that is inside a value survives the column's conversion. */
static char *
keeps_contents_sql(const Work *column, const char *value)
{
	const char *from = object_get(column->before, PROP_PLAIN_TYPE);
	char *plain = psprintf("%s::%s", value, object_get(column->wanted, PROP_PLAIN_TYPE));
	char *converted = psprintf("%s::%s", value, object_get(column->wanted, PROP_TYPE));
	char *same = psprintf("%s = %s", trimmed_text_sql(converted),
						  trimmed_text_sql(holds_texts(column->before) ? plain : value));

	/* Otherwise it must be possible to convert it back, if the present type is still there. */
	if (column->conversion == CONVERT_THROUGH_TEXT || holds_texts(column->before))
		return same;
	return psprintf("CASE WHEN %s THEN true ELSE %s::text::%s::text = %s::text END", same,
					converted, from, value);
}

/* Return a condition that holds if the conversion keeps a value, or NULL if it keeps them all. */
static char *
keeps_value_sql(const Work *column, const char *value)
{
	const char *type = object_get(column->wanted, PROP_TYPE);
	const char *from = object_get(column->before, PROP_PLAIN_TYPE);
	const char *to = object_get(column->wanted, PROP_PLAIN_TYPE);
	bool direct = column_converts_directly(column);

	if (column->conversion == CONVERT_NOT)
		return NULL;
	if (strchr(CONTAINING_CATEGORIES, *object_get(column->wanted, PROP_TYPE_CATEGORY)) != NULL)
		return keeps_contents_sql(column, value);
	for (int i = 0; i < (int) lengthof(narrow_types) && !direct && !keeps_plain_type(column); i++)
		if (strcmp(to, narrow_types[i].name) == 0)
			return psprintf("%s::%s::text::%s = %s::%s", value, type, narrow_types[i].wider, value,
							narrow_types[i].wider);
	if (!may_round(column))
		return NULL;
	return direct ? psprintf("%s::%s::%s = %s", value, type, from, value)
				  : psprintf("%s::%s = %s::%s", value, type, value, to);
}

/*
 * Return the USING clause that gives a column the values of the one with the quoted name, or an
 * empty string if it needs none.  If they could be rounded, this first adds a check to the plan.
 */
char *
column_conversion_sql(Planner *planner, Work *column, const char *name)
{
	const char *from = object_get(column->before, PROP_PLAIN_TYPE);
	const char *to = object_get(column->wanted, PROP_PLAIN_TYPE);
	bool is_text = column->conversion == CONVERT_THROUGH_TEXT;
	bool direct = column_converts_directly(column);
	const char *value = name;
	char *condition;

	if (column->wanted->discards_values)
	{
		if (!object_has(column->wanted, PROP_NOT_NULL))
			plan_add(planner, column, "ALTER TABLE %s ALTER COLUMN %s DROP NOT NULL",
					 object_sql(column->wanted->parent), name);
		return " USING NULL";
	}
	if (strcmp(from, "boolean") == 0 && is_integer_type(to))
		value = psprintf("%s::boolean::integer", name);
	else if (direct ? is_text : !keeps_plain_type(column))
		value = psprintf("%s::%s", name, direct ? from : "text");
	if ((condition = keeps_value_sql(column, value)) != NULL)
		plan_check_rows(planner, column, condition,
						psprintf("Some of its values would be rounded or cut as %s.",
								 object_get(column->wanted, PROP_TYPE)));

	if (keeps_plain_type(column) && !is_text)
		return column->old_name != NULL ? psprintf(" USING %s", name) : "";
	return planner->options.for_copy && work_is_repaired(column)
			   ? " USING NULL"
			   : psprintf(" USING %s::%s", value, to);
}
