/*-------------------------------------------------------------------------
 * plan_drop.c
 *	  Write the statements that drop objects and cut their ties, dependents first.
 *
 * These statements use the names that the target has at the start.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_constraint.h"
#include "miscadmin.h"

#include "schema/plan.h"
#include "schema/sql_text.h"

static void drop_object(Planner *planner, Work *work);

/* Does a statement on an object's origin reach the object too, at this point? */
static bool
is_tied(const SchemaObject *object)
{
	return object->origins != NIL && object_root(object)->work->linked;
}

/* Is an heir dropped by the statement that drops its origin? */
static bool
goes_with_origin(const SchemaObject *heir)
{
	if (heir->kind == KIND_TABLE || !is_tied(heir))
		return false;
	if (heir->kind == KIND_COLUMN)
		return object_has(heir->parent, PROP_BOUND);
	return !object_has(heir, PROP_ALSO_LOCAL) && list_length(heir->origins) == 1;
}

/* Note that an object is gone, with its parts and the heirs that go with it. */
static void
mark_gone(Work *work)
{
	ListCell *cell;

	work->exists = work->linked = false;
	work->dropping = VISIT_DONE;
	foreach(cell, work->before->heirs)
		if (goes_with_origin(lfirst(cell)))
			mark_gone(((SchemaObject *) lfirst(cell))->work);
	foreach(cell, work->before->parts)
		mark_gone(((SchemaObject *) lfirst(cell))->work);
}

/* Is an object another, or one of its parts at any depth? */
static bool
is_within(const SchemaObject *object, const SchemaObject *whole)
{
	while (object != NULL && object != whole)
		object = object->parent;
	return object != NULL;
}

/* Drop what depends on an object that is within "whole", or on one of its heirs that go with it. */
static void
drop_dependents(Planner *planner, const SchemaObject *object, const SchemaObject *whole)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, object->dependents)
		if (!is_within(lfirst(cell), whole))
			drop_object(planner, ((SchemaObject *) lfirst(cell))->work);
	foreach(cell, object->parts)
		drop_dependents(planner, lfirst(cell), whole);
	foreach(cell, object->heirs)
	{
		const SchemaObject *heir = lfirst(cell);

		if (heir->kind == KIND_TABLE && heir->work->linked)
			drop_object(planner, heir->work);
		else if (object == whole && goes_with_origin(heir))
			drop_dependents(planner, heir, heir);
	}
}

/* Return the statement that drops an object. */
static char *
drop_sql(const SchemaObject *object)
{
	const SchemaObject *parent = object->parent;

	if (parent == NULL)
		return psprintf("DROP %s", object_designation(object));
	switch (object->kind)
	{
		case KIND_COLUMN:
			/* The children of a plain table keep the column, until their own turn comes. */
			return psprintf("ALTER TABLE %s%s DROP COLUMN %s",
							parent->heirs != NIL && !table_is_partitioned(parent) ? "ONLY " : "",
							object_sql(parent), sql_quote_name(object->name));
		case KIND_ATTRIBUTE:
			return psprintf("%s DROP ATTRIBUTE %s", alter_sql(parent),
							sql_quote_name(object->name));
		case KIND_DEFAULT:
			return psprintf("%s DROP DEFAULT", alter_sql(parent));
		case KIND_CONSTRAINT:
			return psprintf("ALTER %s %s DROP CONSTRAINT %s",
							parent->kind == KIND_DOMAIN ? "DOMAIN" : "TABLE", object_sql(parent),
							sql_quote_name(object->name));
		case KIND_SECURITY_LABEL:
			return psprintf("SECURITY LABEL FOR %s ON %s IS NULL", sql_quote_name(object->name),
							object_designation(parent));
		default:
			if (object->kind == KIND_SEQUENCE)
				return psprintf("ALTER TABLE %s ALTER COLUMN %s DROP IDENTITY",
								object_sql(parent->parent), sql_quote_name(parent->name));
			return psprintf("DROP %s", object_designation(object));
	}
}

/*
 * Drop what stands in the way of changing a column, in its table and in those that are tied to it.
 */
static void
clear_column(Planner *planner, Work *column)
{
	ListCell *cell;

	column->dropping = VISIT_UNDER_WAY;
	foreach(cell, list_concat_copy(column->before->dependents, column->before->parts))
		drop_object(planner, ((SchemaObject *) lfirst(cell))->work);
	foreach(cell, column->before->heirs)
		if (is_tied(lfirst(cell)))
			clear_column(planner, ((SchemaObject *) lfirst(cell))->work);
	column->dropping = VISIT_DONE;
}

/* Free a column that keeps its values from all that is to be dropped, and from its name. */
static void
set_column_aside(Planner *planner, Work *column)
{
	const SchemaObject *object = column->before;
	char *alter = psprintf("ALTER TABLE %s", object_sql(object->parent));
	char *name = sql_quote_name(object->name);

	clear_column(planner, column);
	if (column->drop_expression)
		plan_add(planner, column, "%s ALTER COLUMN %s DROP EXPRESSION", alter, name);
	if (column->conversion == CONVERT_THROUGH_TEXT)
		plan_add(planner, column, "%s ALTER COLUMN %s TYPE text USING %s", alter, name,
				 type_to_text_sql(planner, column));
	if (column->drop)
	{
		column->old_name = plan_temporary_name(planner);
		column->exists = false;
		plan_add(planner, column, "%s RENAME COLUMN %s TO %s", alter, name, column->old_name);
	}
}

/* Does a column have values that the plan keeps, or at least checks against the new ones? */
static bool
keeps_values(const Work *column)
{
	return column->wanted != NULL && !(column->drop && object_has(column->before, PROP_GENERATED) &&
									   object_has(column->wanted, PROP_GENERATED));
}

/* Does this phase have anything to do for an object? */
static bool
is_due(const Work *work)
{
	return work->dropping == VISIT_NOT_BEGUN && !work->drop_last &&
		   (work->drop || work->drop_expression || work->conversion == CONVERT_THROUGH_TEXT);
}

/* Write the statements that drop an object, after those for its dependents. */
static void
drop_object(Planner *planner, Work *work)
{
	const SchemaObject *object = work->before;
	ListCell *cell;

	check_stack_depth();
	if (!is_due(work) || (object_is_implicit(object) && object->parent->kind != KIND_COMPOSITE))
		return;

	/* A column goes with its table if that is dropped, and so does what it has from a parent. */
	if (object->parent != NULL && (object->kind == KIND_COLUMN || is_tied(object)) &&
		object_root(object)->work->drop)
	{
		drop_object(planner, object_root(object)->work);
		return;
	}
	foreach(cell, object->kind != KIND_TABLE && is_tied(object) ? object->origins : NIL)
		drop_object(planner, ((SchemaObject *) lfirst(cell))->work);
	if (!is_due(work))
		return;

	if (object->kind == KIND_COLUMN && keeps_values(work))
	{
		set_column_aside(planner, work);
		return;
	}
	work->dropping = VISIT_UNDER_WAY;
	drop_dependents(planner, object, object);
	if (!work->exists)
		return;
	if (planner->options.drop_table_sql != NULL && table_holds_rows(object))
		plan_add(planner, work, "%s",
				 planner->options.drop_table_sql(object, planner->options.keep_for));
	else
		plan_add(planner, work, "%s", drop_sql(object));
	mark_gone(work);
}

/* Write the statements that cut a table off from its parents. */
static void
unlink_table(Planner *planner, Work *table)
{
	const SchemaObject *object = table->before;
	ListCell *cell;

	foreach(cell, object->origins)
	{
		if (object_has(object, PROP_BOUND))
			plan_add(planner, table, "ALTER TABLE %s DETACH PARTITION %s", object_sql(lfirst(cell)),
					 object_sql(object));
		else
			plan_add(planner, table, "ALTER TABLE %s NO INHERIT %s", object_sql(object),
					 object_sql(lfirst(cell)));
	}
	table->linked = false;
	foreach(cell, object->parts)
	{
		const SchemaObject *part = lfirst(cell);
		const SchemaObject *index = object_part(part, KIND_INDEX);

		if (part->kind == KIND_TRIGGER && part->origins != NIL)
			mark_gone(part->work);
		(index != NULL ? index : part)->work->linked = false;
	}
}

/* Write the statements that cut an object's ties, as far as that has been decided. */
static void
cut_ties(Planner *planner, Work *work)
{
	const SchemaObject *object = work->before;

	if (object->kind == KIND_SEQUENCE && work->unlink && work->linked)
	{
		plan_add(planner, work, "%s OWNED BY NONE", alter_sql(object));
		work->linked = false;
	}

	/* The columns of a replica identity index cannot lose their NOT NULL. */
	if (work_differs(work, PROP_IS_REPLICA_IDENTITY) &&
		object_has(object, PROP_IS_REPLICA_IDENTITY))
	{
		Work *table = object_root(object)->work;

		plan_add(planner, table, "%s REPLICA IDENTITY DEFAULT", alter_sql(table->before));
		property_set(&table->state, PROP_REPLICA_IDENTITY, NULL);
	}
	if (object->kind != KIND_TABLE)
		return;
	if (work->unlink)
		unlink_table(planner, work);
	if (work->untype && object_has(object, PROP_OF_TYPE))
	{
		plan_add(planner, work, "%s NOT OF", alter_sql(object));
		property_set(&work->state, PROP_OF_TYPE, NULL);
	}
}

/* Is an object dropped by the statement that drops its parent? */
static bool
goes_with_parent(const SchemaObject *object)
{
	return object->parent != NULL && object->parent->work->drop;
}

/* Write the statements of the first phase. */
void
plan_drops(Planner *planner)
{
	List *objects = planner->diff->target->objects;
	ListCell *cell;

	foreach(cell, planner->works)
		if (work_object(lfirst(cell))->kind == KIND_SEQUENCE)
			plan_save_position(planner, lfirst(cell));

	/* Event triggers would fire for all that follows, and foreign keys hold on to partitions. */
	foreach(cell, objects)
	{
		const SchemaObject *object = lfirst(cell);

		if (object->kind == KIND_EVENT_TRIGGER ||
			(object_is_constraint(object, CONSTRAINT_FOREIGN) && object->origins == NIL))
			drop_object(planner, object->work);
	}
	foreach(cell, objects)
		cut_ties(planner, ((SchemaObject *) lfirst(cell))->work);
	foreach(cell, objects)
		if (!goes_with_parent(lfirst(cell)))
			drop_object(planner, ((SchemaObject *) lfirst(cell))->work);
}

/* Write the statements that drop what has been left until all else is done. */
void
plan_last_drops(Planner *planner)
{
	List *works = NIL;
	ListCell *cell;

	foreach(cell, planner->works)
	{
		Work *work = lfirst(cell);

		if (work->drop_last && work->before->parent == NULL)
			works = lappend(works, work);
		work->drop_last = false;
	}
	foreach(cell, works)
		drop_object(planner, lfirst(cell));
}
