/*-------------------------------------------------------------------------
 * plan_sequence.c
 *	  Write the statements that create and alter sequences, and that move them forward.
 *
 * No sequence is moved back.  The target's application may have drawn values beyond the source's
 * position, so a sequence that takes the place of another starts where that one stood.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "schema/plan.h"

#define SAVED_SETTING "pg_tandem_script.position_%d"

/* Return the target's sequence whose place a new one takes, or NULL. */
static const SchemaObject *
find_forerunner(const Work *sequence)
{
	const SchemaObject *object = sequence->wanted;
	const SchemaObject *column = object->parent ? object->parent : sequence_owning_column(object);

	if (sequence->before != NULL)
		return sequence->before;
	if (sequence->predecessor != NULL && sequence->predecessor->before->kind == KIND_SEQUENCE)
		return sequence->predecessor->before;
	return column != NULL && column->match != NULL ? column_owned_sequence(column->match) : NULL;
}

/*
 * If a sequence is to take the place of another, save that one's position in a setting.  The ALTER
 * changes nothing, but keeps others from drawing values until we commit.
 */
void
plan_save_position(Planner *planner, Work *sequence)
{
	const SchemaObject *forerunner = sequence->create ? find_forerunner(sequence) : NULL;

	if (forerunner == NULL)
		return;
	sequence->saved = ++planner->names;
	plan_add(planner, forerunner->work, "%s CACHE " INT64_FORMAT, alter_sql(forerunner),
			 sequence_parameter(forerunner, "CACHE"));
	plan_add(planner, forerunner->work,
			 "SELECT set_config('" SAVED_SETTING "', ARRAY[last_value, is_called::int]::text, true)"
			 " FROM %s",
			 sequence->saved, object_sql(forerunner));
}

/* Give a sequence that has just been created the position that was saved for it, if any. */
void
plan_restore_position(Planner *planner, Work *sequence)
{
	const SchemaObject *object = sequence->wanted;

	if (sequence->saved == 0)
		return;
	plan_add(planner, sequence,
			 "SELECT setval(%s, p[1], p[2] = 1)"
			 " FROM CAST(current_setting('" SAVED_SETTING "') AS bigint[]) p"
			 " WHERE p[1] BETWEEN " INT64_FORMAT " AND " INT64_FORMAT,
			 sql_literal(object_sql(object)), sequence->saved,
			 sequence_parameter(object, "MINVALUE"), sequence_parameter(object, "MAXVALUE"));
}

/* Create a sequence that is not an identity column's. */
void
plan_create_sequence(Planner *planner, Work *sequence)
{
	const SchemaObject *object = sequence->wanted;

	plan_add(planner, sequence, "CREATE SEQUENCE %s AS %s %s", object_sql(object),
			 object_get(object, PROP_TYPE), object_get(object, PROP_DEFINITION));
	work_mark_created(planner, sequence);
	plan_restore_position(planner, sequence);
}

/*
 * Return a RESTART clause if a sequence stands before its wanted bounds, and else an empty string.
 */
static char *
restart_sql(const Work *sequence)
{
	const char *position = object_get(sequence->before, PROP_LAST_VALUE);
	bool ascends = sequence_parameter(sequence->wanted, "BY") > 0;
	int64 first = sequence_parameter(sequence->wanted, ascends ? "MINVALUE" : "MAXVALUE");

	if (position == NULL ||
		(ascends ? text_to_int(position) >= first : text_to_int(position) <= first))
		return "";
	return psprintf(" RESTART WITH " INT64_FORMAT, first);
}

/* Give a sequence that the target has its wanted type and options. */
void
plan_alter_sequence(Planner *planner, Work *sequence)
{
	const SchemaObject *object = sequence->wanted;
	const char *type = object_get(object, PROP_TYPE);

	/* Converting an identity column changes the bounds of its sequence too. */
	if (sequence->is_new ||
		!(work_differs(sequence, PROP_DEFINITION) || work_differs(sequence, PROP_TYPE) ||
		  (object->parent != NULL && object->parent->work->conversion != CONVERT_NOT)))
		return;
	plan_add(planner, sequence, "%s %s%s%s%s%s", alter_sql(object), type ? "AS " : "",
			 type ? type : "", type ? " " : "", object_get(object, PROP_DEFINITION),
			 restart_sql(sequence));
}

/* Add a position step for a sequence that is new or behind, or say why there can be none. */
void
plan_position(Planner *planner, Work *sequence)
{
	const SchemaObject *object = sequence->wanted;
	const char *hint = "Grant the nodes' users SELECT on the sequence.";
	SchemaStep *step;
	bool ascends;
	bool called;

	if (!work_is_repaired(sequence) || !sequence->exists || planner->options.for_copy ||
		planner->diff->options.without_positions)
		return;
	if (!object_has(object, PROP_MAY_READ_POSITION) && sequence->before == NULL)
		plan_refuse(planner, object, ERRCODE_INSUFFICIENT_PRIVILEGE,
					"The source's user may not read its position.", hint);
	if (sequence->before != NULL && !planner->diff->streaming &&
		!(object_has(object, PROP_MAY_READ_POSITION) &&
		  object_has(sequence->before, PROP_MAY_READ_POSITION)))
		plan_warn(planner, object, "its position cannot be read on both nodes", hint);
	if (!object_has(object, PROP_LAST_VALUE) ||
		(sequence->before != NULL && !object_differs(object, PROP_BEHIND)))
		return;

	ascends = sequence_parameter(object, "BY") > 0;
	called = object_has(object, PROP_IS_CALLED);
	if (!called && sequence->before == NULL && sequence->saved == 0 &&
		text_to_int(object_get(object, PROP_LAST_VALUE)) == sequence_parameter(object, "WITH"))
		return;
	step = plan_add(planner, sequence,
					"SELECT setval(%s, %s, %s) FROM %s WHERE (last_value, %sis_called) %s (%s, %s)",
					sql_literal(object_sql(object)), object_get(object, PROP_LAST_VALUE),
					bool_text(called), object_sql(object), ascends ? "" : "NOT ",
					ascends ? "<" : ">", object_get(object, PROP_LAST_VALUE),
					bool_text(called == ascends));
	planner->plan->steps = list_delete_last(planner->plan->steps);
	planner->plan->position_steps = lappend(planner->plan->position_steps, step);
}
