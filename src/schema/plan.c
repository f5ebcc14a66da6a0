/*-------------------------------------------------------------------------
 * plan.c
 *	  Make the plan that gives a target the source's definitions.  See plan.h.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "schema/plan.h"

/* Give an object, and its match, a Work under which nothing happens to it yet. */
static void
add_work(Planner *planner, SchemaObject *object)
{
	Work *work = palloc0(sizeof(Work));

	object->work = work;
	if (object->match != NULL)
		object->match->work = work;
	work->before = object->is_source ? object->match : object;
	work->wanted = object->ignored && work->before != NULL ? work->before : object;
	if (work->before != NULL)
	{
		work->exists = true;
		work->state = properties_copy(&work->before->properties);
		work->linked = work->before->origins != NIL || sequence_owning_column(work->before) != NULL;
	}

	/* No change on the source reorders columns, so another order is the user's. */
	work->keeps_order = planner->diff->past != NULL && object_differs(object, PROP_COLUMN_ORDER);
	if (object->kind == KIND_DEFAULT_PRIVILEGES)
		planner->default_privileges = lappend(planner->default_privileges, work->before);
	planner->works = lappend(planner->works, work);
}

/* Might a statement use an enum label that one of the plan's first statements adds? */
static bool
may_use_new_label(const Planner *planner, const SchemaStep *step)
{
	ListCell *cell;

	if (step->is_refresh)
		return true;
	foreach(cell, planner->new_labels)
	{
		const SchemaObject *label = lfirst(cell);

		/* A value may also reach the type by a conversion from text. */
		if (strstr(step->sql, sql_literal(label->name)) != NULL ||
			(strstr(step->sql, " USING ") != NULL &&
			 strstr(step->sql, object_sql(label->parent)) != NULL))
			return true;
	}
	return false;
}

/*
 * PostgreSQL does not let a transaction use a label that it has added.  If this one might, move the
 * first "count" steps, which add the labels, to a list of their own.
 */
static void
separate_label_steps(Planner *planner, int count)
{
	SchemaPlan *plan = planner->plan;

	for (int i = count; i < list_length(plan->steps) && count > 0; i++)
		if (may_use_new_label(planner, list_nth(plan->steps, i)))
		{
			plan->label_steps = list_truncate(list_copy(plan->steps), count);
			plan->steps = list_copy_tail(plan->steps, count);
			return;
		}
}

/* Fill in the plan's dropped_tables. */
static void
list_dropped_tables(Planner *planner)
{
	SchemaPlan *plan = planner->plan;
	ListCell *cell;

	foreach(cell, planner->works)
	{
		Work *work = lfirst(cell);
		TableInfo *table;

		if (work->wanted != NULL || work->before->kind != KIND_TABLE)
			continue;
		table = palloc0(sizeof(TableInfo));
		table->oid = work->before->address.objectId;
		table->schema = pstrdup(work->before->schema);
		table->relname = pstrdup(work->before->name);
		table->name = canonical_name(table->schema, table->relname);
		plan->dropped_tables = lappend(plan->dropped_tables, table);
	}
}

/*
 * Return the plan that removes the differences of a comparison, which cannot be used afterwards.
 * Raises an error if there is one that no statement can remove.  No node is asked.
 */
SchemaPlan *
schema_plan(SchemaDiff *diff, const PlanSchemaOptions *options)
{
	Planner planner = {.diff = diff,
					   .options = *options,
					   .version = diff->target->remote->version,
					   .plan = palloc0(sizeof(SchemaPlan))};
	int label_steps;
	ListCell *cell;

	foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
		if (((SchemaObject *) lfirst(cell))->work == NULL)
			add_work(&planner, lfirst(cell));
	diff->is_planned = true;
	plan_decide(&planner);
	list_dropped_tables(&planner);

	plan_new_labels(&planner);
	label_steps = list_length(planner.plan->steps);
	plan_check_renamed_labels(&planner);
	plan_drops(&planner);

	/* An object may move to a schema that is new. */
	plan_renames(&planner, true);
	plan_creations(&planner, true);
	plan_renames(&planner, false);
	plan_new_labels(&planner);
	plan_creations(&planner, false);

	plan_alterations(&planner);
	plan_last_drops(&planner);

	/* Autovacuum would not notice that a converted column has no statistics. */
	foreach(cell, options->for_copy ? NIL : planner.converted)
		plan_add(&planner, lfirst(cell), "ANALYZE %s", object_sql(((Work *) lfirst(cell))->wanted));

	/* A view's query runs as its owner, who needs the grants. */
	foreach(cell, planner.refreshes)
		plan_add(&planner, lfirst(cell), "REFRESH MATERIALIZED VIEW %s",
				 object_sql(((Work *) lfirst(cell))->wanted))
			->is_refresh = true;
	separate_label_steps(&planner, label_steps);

	foreach(cell, planner.works)
		if (work_object(lfirst(cell))->kind == KIND_SEQUENCE)
			plan_position(&planner, lfirst(cell));
	return planner.plan;
}
