/*-------------------------------------------------------------------------
 * plan_column.c
 *	  Write the definition of a column, its identity and its NOT NULL.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_constraint.h"

#include "base/text.h"
#include "schema/plan.h"
#include "schema/sql_text.h"

#define PLAIN_NOT_NULL "NOT NULL"

/* The state of a NOT NULL that a statement on a parent may or may not have dropped. */
#define UNKNOWN_NOT_NULL "?"

/* Return the Work of a column's default or identity, if it will have one. */
static Work *
column_part(const Work *column, SchemaKind kind)
{
	List *parts = work_parts(column, kind);

	return parts != NIL ? linitial(parts) : NULL;
}

/* Return the NOT NULL that a column is to have, as far as the target's version can express it. */
static const char *
wanted_not_null(const Planner *planner, const Work *column)
{
	const char *not_null = object_get(column->wanted, PROP_NOT_NULL);

	if (not_null == NULL || planner->version >= 180000)
		return not_null;
	return strstr(not_null, "NOT VALID") == NULL ? PLAIN_NOT_NULL : NULL;
}

/* Return "CONSTRAINT name " for a column's NOT NULL, or an empty string if any name will do. */
static char *
not_null_name_sql(const Planner *planner, const Work *column)
{
	const char *name = object_get(column->wanted, PROP_NOT_NULL_NAME);

	if (planner->version < 180000 || name == NULL)
		return "";
	return psprintf("CONSTRAINT %s ", sql_quote_name(name));
}

/* Return the clause that makes a column an identity, and note that its sequence then exists. */
static char *
identity_sql(Planner *planner, Work *column, Work *sequence)
{
	const Work *table = column->wanted->parent->work;

	work_mark_created(planner, sequence);
	sequence->maker = property_get(&table->state, PROP_OWNER);
	property_set(&sequence->state, PROP_UNLOGGED, object_get(table->wanted, PROP_UNLOGGED));
	work_mark_done(column, PROP_IDENTITY);
	return psprintf("%s (SEQUENCE NAME %s %s)",
					property_clause(PROP_IDENTITY, object_get(column->wanted, PROP_IDENTITY)),
					object_sql(sequence->wanted), object_get(sequence->wanted, PROP_DEFINITION));
}

/* Is all that an object needs there? */
static bool
dependencies_exist(const SchemaObject *object)
{
	ListCell *cell;

	foreach(cell, object->dependencies)
		if (!((SchemaObject *) lfirst(cell))->work->exists)
			return false;
	return true;
}

/* Is a new column's default, which may be NULL, plainly the value that its old rows are to have? */
static bool
gives_initial_value(const Work *default_value)
{
	const SchemaObject *column;
	const char *sql;
	const char *value;

	if (default_value == NULL)
		return false;
	column = default_value->wanted->parent;
	sql = object_get(default_value->wanted, PROP_DEFINITION);
	value = column->initial_value;
	if (strcmp(object_get(column, PROP_PLAIN_TYPE), "boolean") == 0)
		return texts_equal(sql, *value == 't' ? "true" : "false");
	return (texts_equal(sql, value) && value[strspn(value, "0123456789.")] == '\0') ||
		   texts_equal(sql,
					   psprintf("%s::%s", sql_literal(value), object_get(column, PROP_PLAIN_TYPE)));
}

/*
 * Return a column as CREATE TABLE and ADD COLUMN take it, and note that it then exists.  What is
 * left out is added by plan_column_constraints(), or when the default is visited.
 */
char *
column_definition_sql(Planner *planner, Work *column, bool with_identity)
{
	const SchemaObject *object = column->wanted;
	const char *not_null = wanted_not_null(planner, column);
	Work *default_value = column_part(column, KIND_DEFAULT);
	Work *sequence = column_part(column, KIND_SEQUENCE);
	List *clauses = list_make2(sql_quote_name(object->name), typed_sql(object));

	work_mark_created(planner, column);
	if (object_has(object, PROP_GENERATED))
		clauses = lappend(clauses, psprintf("GENERATED ALWAYS AS (%s) %s",
											exact_sql(object, PROP_GENERATED),
											object_get(object, PROP_GENERATION)));
	if (object->starts_null ||
		(object->initial_value != NULL && !gives_initial_value(default_value)))
	{
		column->inherited_default =
			object->starts_null ? "NULL" : sql_literal(object->initial_value);
		clauses = lappend(clauses, psprintf("DEFAULT %s", column->inherited_default));
	}
	else if (default_value != NULL && dependencies_exist(default_value->wanted))
	{
		clauses = lappend(
			clauses, psprintf("DEFAULT %s", exact_sql(default_value->wanted, PROP_DEFINITION)));
		work_mark_created(planner, default_value);
	}
	if (sequence != NULL && with_identity)
		clauses = lappend(clauses, identity_sql(planner, column, sequence));
	if (texts_equal(not_null, PLAIN_NOT_NULL))
	{
		clauses = lappend(clauses, psprintf("%sNOT NULL", not_null_name_sql(planner, column)));
		work_mark_done(column, PROP_NOT_NULL_NAME);
		property_set(&column->state, PROP_NOT_NULL, not_null);
	}
	return join_text(clauses, " ");
}

/* Return the default that a column has at this point, or NULL. */
static const char *
present_default(const Work *column)
{
	const Work *default_value = column_part(column, KIND_DEFAULT);

	if (default_value != NULL && default_value->exists)
		return object_get(default_value->wanted, PROP_DEFINITION);
	return column->inherited_default;
}

/* Note that a child's column has been created by, or merged with, a parent's. */
void
column_mark_inherited(Planner *planner, Work *column, const Work *origin)
{
	Work *default_value = column_part(column, KIND_DEFAULT);

	if (!column->exists)
		work_mark_created(planner, column);
	if (texts_equal(property_get(&origin->state, PROP_NOT_NULL), PLAIN_NOT_NULL))
		property_set(&column->state, PROP_NOT_NULL, PLAIN_NOT_NULL);
	property_set(&column->state, PROP_STORAGE, property_get(&origin->state, PROP_STORAGE));
	property_set(&column->state, PROP_TYPE_STORAGE,
				 property_get(&origin->state, PROP_TYPE_STORAGE));
	property_set(&column->state, PROP_COMPRESSION, property_get(&origin->state, PROP_COMPRESSION));

	column->inherited_default = present_default(origin);
	if (default_value != NULL && !default_value->exists &&
		texts_equal(object_get(default_value->wanted, PROP_DEFINITION), column->inherited_default))
		work_mark_created(planner, default_value);
}

/* Note what a statement on a column's NOT NULL has done to those of its table's descendants. */
static void
pass_on_not_null(const Planner *planner, const SchemaObject *column, const char *not_null)
{
	ListCell *cell;

	foreach(cell, column->heirs)
	{
		const SchemaObject *heir = lfirst(cell);

		/* From 18 on, an inheritance child keeps one that it has declared itself. */
		bool may_keep = planner->version >= 180000 && !object_has(heir->parent, PROP_BOUND);

		if (!heir->parent->work->linked || !heir->work->exists)
			continue;
		property_set(&heir->work->state, PROP_NOT_NULL,
					 not_null == NULL && may_keep ? UNKNOWN_NOT_NULL : not_null);
		pass_on_not_null(planner, heir, not_null);
	}
}

/* Is a column in a primary key that only the target has, and that stays? */
static bool
is_in_kept_key(const Work *column)
{
	ListCell *cell;

	foreach(cell, column->before != NULL ? column->before->dependents : NIL)
	{
		const SchemaObject *key = lfirst(cell);

		if (object_is_constraint(key, CONSTRAINT_PRIMARY) && key->work->wanted == key)
			return true;
	}
	return false;
}

/* Give a temporary name to each NOT NULL of a table whose name another column's is to have. */
void
plan_free_not_null_names(Planner *planner, List *columns)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, columns)
	{
		const Work *column = lfirst(cell);
		const char *name = object_get(column->wanted, PROP_NOT_NULL_NAME);

		if (name != NULL && (column->before == NULL ||
							 !texts_equal(name, object_get(column->before, PROP_NOT_NULL_NAME))))
			names = lappend(names, unconstify(char *, name));
	}
	foreach(cell, names != NIL ? columns : NIL)
	{
		Work *column = lfirst(cell);
		const char *name = property_get(&column->state, PROP_NOT_NULL_NAME);

		if (name == NULL || !list_has_text(names, name) || column->wanted->parent->work->linked)
			continue;
		property_set(&column->state, PROP_NOT_NULL_NAME, plan_temporary_name(planner));
		plan_add(planner, column, "ALTER TABLE %s RENAME CONSTRAINT %s TO %s",
				 object_sql(column->wanted->parent), sql_quote_name(name),
				 property_get(&column->state, PROP_NOT_NULL_NAME));
	}
}

/* Give a column the NOT NULL that it is to have, or none. */
static void
alter_not_null(Planner *planner, Work *column, const char *alter, const char *name)
{
	const char *present = property_get(&column->state, PROP_NOT_NULL);
	const char *wanted = wanted_not_null(planner, column);
	const char *present_name = property_get(&column->state, PROP_NOT_NULL_NAME);
	const char *wanted_name = object_get(column->wanted, PROP_NOT_NULL_NAME);

	if (texts_equal(present, wanted))
	{
		if (!not_null_names_agree(column->wanted, present_name, wanted_name))
			plan_add(planner, column, "%s RENAME CONSTRAINT %s TO %s", alter,
					 sql_quote_name(present_name), sql_quote_name(wanted_name));
		return;
	}
	if (wanted == NULL && is_in_kept_key(column))
		return;
	if (present != NULL && (wanted == NULL || strcmp(present, UNKNOWN_NOT_NULL) != 0))
	{
		plan_add(planner, column, "%s ALTER COLUMN %s DROP NOT NULL", alter, name);
		pass_on_not_null(planner, column->wanted, NULL);
	}
	property_set(&column->state, PROP_NOT_NULL, wanted);
	if (wanted == NULL)
		return;
	if (strcmp(wanted, PLAIN_NOT_NULL) == 0 && *not_null_name_sql(planner, column) == '\0')
		plan_add(planner, column, "%s ALTER COLUMN %s SET NOT NULL", alter, name);
	else
		plan_add(planner, column, "%s ADD %sNOT NULL %s%s", alter,
				 not_null_name_sql(planner, column), name, wanted + strlen(PLAIN_NOT_NULL));
	if (strstr(wanted, "NO INHERIT") == NULL)
		pass_on_not_null(planner, column->wanted, wanted);
}

/*
 * Give a column that exists its NOT NULL and its identity, and take away a default it is not to
 * have.
 */
void
plan_column_constraints(Planner *planner, Work *column)
{
	const SchemaObject *object = column->wanted;
	const char *identity = object_get(object, PROP_IDENTITY);
	Work *sequence = column_part(column, KIND_SEQUENCE);
	char *alter = psprintf("ALTER TABLE %s", object_sql(object->parent));
	char *name = sql_quote_name(object->name);

	if (column->inherited_default != NULL && column_part(column, KIND_DEFAULT) == NULL)
		plan_add(planner, column, "%s DROP DEFAULT", alter_sql(object));
	alter_not_null(planner, column, alter, name);
	if (sequence == NULL)
		return;
	if (!sequence->exists)
		plan_add(planner, column, "%s ALTER COLUMN %s ADD %s", alter, name,
				 identity_sql(planner, column, sequence));
	else if (!texts_equal(property_get(&column->state, PROP_IDENTITY), identity))
		plan_add(planner, column, "%s ALTER COLUMN %s SET GENERATED %s", alter, name, identity);
	plan_restore_position(planner, sequence);
}
