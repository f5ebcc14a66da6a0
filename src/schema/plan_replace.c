/*-------------------------------------------------------------------------
 * plan_replace.c
 *	  Work out what else must be dropped, cut off or converted, for an object to be dropped.
 *
 * This follows the dependencies among the target's objects.  To "take down" an object is to decide
 * that it is dropped, and that it is created again unless it is no longer wanted.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_constraint.h"
#include "miscadmin.h"

#include "schema/plan.h"

#define COPY_HINT                                                                          \
	"Use tandem.copy() with if_exists => 'replace', which loads its rows anew, or change " \
	"it by hand."

/* Is a part of a child table there only because a parent has it? */
static bool
is_only_inherited(const SchemaObject *heir)
{
	return heir->kind != KIND_TABLE && heir->match == NULL && !object_has(heir, PROP_ALSO_LOCAL) &&
		   list_length(heir->origins) == 1;
}

/*
 * Decide that an object of the target is not wanted, nor its parts, nor their copies in children.
 */
void
work_remove(Work *work)
{
	ListCell *cell;

	if (work->wanted == NULL)
		return;
	work->wanted = NULL;

	/* If it has been taken down already, its dependents must be looked at again. */
	work->drop = work->create = false;
	foreach(cell, work->before->parts)
		work_remove(((SchemaObject *) lfirst(cell))->work);
	foreach(cell, work->before->heirs)
		if (is_only_inherited(lfirst(cell)))
			work_remove(((SchemaObject *) lfirst(cell))->work);
}

/* Have an ignored object come back as the source has it. */
static void
prefer_source(Work *work)
{
	ListCell *cell;

	work->wanted = work->before->match;
	foreach(cell, work->before->parts)
	{
		SchemaObject *part = lfirst(cell);

		if (part->match != NULL)
			prefer_source(part->work);
		else if (object_is_implicit(part))
			work_remove(part->work);
	}
}

/* An object that was to stay as it is depends on one that is dropped for good.  Decide its fate. */
static void
give_up_definition(Planner *planner, Work *work, const SchemaObject *gone)
{
	const SchemaObject *object = work->before;

	if (object->match != NULL)
		prefer_source(work);
	else if (object_root(object) == object_root(gone) ||
			 (planner->options.drop == DROP_EXTRA_PARTS && !object->ignored &&
			  object_root(object)->match != NULL && object->kind != KIND_COLUMN))
		work_remove(work);
	else
		plan_refuse(planner, gone, ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
					psprintf("It has to be dropped, but the target's own %s depends on it.",
							 object_label(object)),
					"Drop or change that on the target first. tandem.repair_schema() drops all "
					"that is extra with drop_extra => true.");
}

/* Raise an error if replacing a table would lose rows. */
static void
require_replaceable(const Planner *planner, const Work *table)
{
	bool loses_rows = table_holds_rows(table->before) ||
					  (table_is_partitioned(table->before) && !table_is_partitioned(table->wanted));

	if (loses_rows && !(planner->options.for_copy && work_is_repaired(table)))
		plan_refuse(planner, table->before, ERRCODE_FEATURE_NOT_SUPPORTED,
					table_is_partitioned(table->before) != table_is_partitioned(table->wanted)
						? "It is partitioned on only one node, and would have to be created anew."
						: "It would have to be created anew, and would lose its rows.",
					COPY_HINT);
}

/* Let a column stop depending on an object that is taken down. */
static void
release_column(Planner *planner, Work *column, const SchemaObject *cause)
{
	bool is_its_type = object_is_type(cause) || cause->kind == KIND_EXTENSION ||
					   cause->kind == KIND_TABLE || cause->kind == KIND_VIEW ||
					   object_is(cause, "COLLATION");

	if (column->wanted != NULL && is_its_type)
		plan_convert(planner, column, CONVERT_THROUGH_TEXT);
	if (column->wanted == NULL || (!is_its_type && !column->drop_expression))
		plan_take_down(planner, column);
}

/* Let an object stop depending on another, which is taken down or gets another type. */
static void
release_dependent(Planner *planner, const SchemaObject *dependent, const SchemaObject *cause)
{
	Work *work = dependent->work;

	if (dependent->postponed && !dependent->ignored)
		work_remove(work);

	if (dependent->kind == KIND_SEQUENCE && cause->kind == KIND_COLUMN && work->wanted != NULL)
	{
		work->unlink = true;
		return;
	}
	if (dependent->kind == KIND_TABLE && cause->kind == KIND_COMPOSITE && work->wanted != NULL)
	{
		work->untype = true;
		return;
	}
	if (object_is_only_privileges(dependent))
		return;
	if (work->wanted == dependent && cause->work->wanted == NULL && cause->work->successor == NULL)
		give_up_definition(planner, work, cause);
	if (dependent->kind == KIND_COLUMN)
		release_column(planner, work, cause);
	else
		plan_take_down(planner, work);
}

/* Take down the foreign keys that refer to a table and, if "own", those of the table too. */
void
plan_replace_foreign_keys(Planner *planner, const SchemaObject *table, bool own)
{
	ListCell *cell;
	ListCell *dependent;

	foreach(cell, table->parts)
	{
		const SchemaObject *part = lfirst(cell);

		if (own && object_is_constraint(part, CONSTRAINT_FOREIGN))
			plan_take_down(planner, part->work);
		foreach(dependent, part->kind != KIND_COLUMN ? part->dependents : NIL)
			if (object_is_constraint(lfirst(dependent), CONSTRAINT_FOREIGN))
				plan_take_down(planner, ((SchemaObject *) lfirst(dependent))->work);
	}
}

/* A partition cannot leave while foreign keys refer to the tables above it. */
static void
release_partition(Planner *planner, const SchemaObject *table)
{
	while (object_has(table, PROP_BOUND) && table->origins != NIL)
	{
		table = linitial(table->origins);
		plan_replace_foreign_keys(planner, table, false);
	}
}

/* Decide to cut a table off from its parents.  It is tied to the wanted ones at the end. */
void
plan_unlink(Planner *planner, Work *table)
{
	ListCell *cell;

	if (table->unlink)
		return;
	table->unlink = true;
	release_partition(planner, table->before);

	/* A partition loses its copies of the parent's triggers. */
	foreach(cell, object_parts(table->before, KIND_TRIGGER))
	{
		Work *trigger = ((SchemaObject *) lfirst(cell))->work;

		if (trigger->before->origins == NIL)
			continue;
		if (trigger->before->match == NULL)
			work_remove(trigger);
		plan_take_down(planner, trigger);
	}
}

/* Decide to cut a table off from its parents, its children and its type. */
void
plan_isolate(Planner *planner, Work *table)
{
	ListCell *cell;

	table->untype = true;
	if (table->before->origins != NIL)
		plan_unlink(planner, table);
	foreach(cell, table->before->heirs)
		plan_unlink(planner, ((SchemaObject *) lfirst(cell))->work);
}

/* Is it a column that can be dropped or converted only together with its table? */
static bool
goes_with_table(const Work *column)
{
	const SchemaObject *table = column->before->parent;

	return !table->work->drop && (column->before->in_partition_key ||
								  (column->wanted != NULL && object_is(table, "FOREIGN TABLE")));
}

/* Take down what an object inherits from, and what inherits from it, as far as they are tied. */
static void
take_down_relatives(Planner *planner, const SchemaObject *object)
{
	ListCell *cell;

	foreach(cell, work_link_is_kept(object) ? object->origins : NIL)
		if (object->kind != KIND_COLUMN)
			plan_take_down(planner, ((SchemaObject *) lfirst(cell))->work);
	foreach(cell, object->heirs)
	{
		const SchemaObject *heir = lfirst(cell);

		if (heir->kind == KIND_TABLE && heir->work->wanted != NULL)
			plan_unlink(planner, heir->work);
		else if (heir->kind == KIND_TABLE || heir->kind == KIND_COLUMN)
		{
			if (heir->work->wanted == NULL)
				plan_take_down(planner, heir->work);
		}

		/* Foreign keys are dropped before any table is cut off. */
		else if (work_link_is_kept(heir) || object_is_constraint(heir, CONSTRAINT_FOREIGN))
			plan_take_down(planner, heir->work);
	}
}

/* Decide that an object of the target is dropped, with all that this entails. */
void
plan_take_down(Planner *planner, Work *work)
{
	const SchemaObject *object = work->before;
	ListCell *cell;

	check_stack_depth();
	if (work->drop)
		return;
	if (object->postponed && !object->ignored)
		work_remove(work);
	if (object->kind == KIND_TABLE && work->wanted != NULL)
		require_replaceable(planner, work);
	if (object->published && work->wanted != NULL)
		plan_refuse(planner, object, ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
					"It would have to be created anew, and would drop out of a publication.",
					"Take it out of the target's publication first, and add it again afterwards.");
	work->drop = true;
	work->create = work->wanted != NULL;

	if (object->kind == KIND_TABLE)
		release_partition(planner, object);
	else if ((object->kind == KIND_INDEX && object_is_implicit(object)) ||
			 (object->kind == KIND_COLUMN && goes_with_table(work)))
		plan_take_down(planner, object->parent->work);
	else if (object->kind == KIND_COLUMN && work->wanted != NULL && !object->parent->work->drop)
		plan_isolate(planner, object->parent->work);

	foreach(cell, object->parts)
		plan_take_down(planner, ((SchemaObject *) lfirst(cell))->work);
	take_down_relatives(planner, object);
	foreach(cell, object->dependents)
		release_dependent(planner, lfirst(cell), object);
}

/* Does ALTER TYPE rebuild a dependent of the column by itself, and leave it as it was? */
static bool
survives_conversion(const Work *column, const SchemaObject *dependent)
{
	const SchemaObject *table = object_root(dependent);

	if (dependent->kind == KIND_SEQUENCE)
		return true;

	/* The indexes of partitions would get new names. */
	if (column->conversion != CONVERT_DIRECTLY || table_is_partitioned(table) ||
		object_has(table, PROP_BOUND))
		return false;

	/* The two ends of a foreign key are converted one after the other. */
	if (object_is_constraint(dependent, CONSTRAINT_FOREIGN))
		return column_converts_directly(column) && !work_differs(column, PROP_COLLATION);
	return dependent->kind == KIND_INDEX || dependent->kind == KIND_CONSTRAINT;
}

/* Decide that a column of the target gets another type, with all that this entails. */
void
plan_convert(Planner *planner, Work *column, Conversion conversion)
{
	const SchemaObject *object = column->before;
	const SchemaObject *default_value = object_part(object, KIND_DEFAULT);
	ListCell *cell;

	check_stack_depth();
	if (column->conversion >= conversion || column->wanted == NULL)
		return;
	column->conversion = conversion;
	if (goes_with_table(column))
		plan_take_down(planner, object->parent->work);
	else if (object_has(object, PROP_GENERATED) && !column->drop_expression)
		plan_take_down(planner, column);
	if (default_value != NULL)
		plan_take_down(planner, default_value->work);

	foreach(cell, work_link_is_kept(object) ? object->origins : NIL)
		plan_convert(planner, ((SchemaObject *) lfirst(cell))->work, conversion);
	foreach(cell, object->heirs)
		if (work_link_is_kept(lfirst(cell)))
			plan_convert(planner, ((SchemaObject *) lfirst(cell))->work, conversion);
	foreach(cell, object->dependents)
		if (!survives_conversion(column, lfirst(cell)))
			release_dependent(planner, lfirst(cell), object);
}
