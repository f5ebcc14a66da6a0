/*-------------------------------------------------------------------------
 * carry.c
 *	  Make the plan that gives a target the source's changes.  See carry.h.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "schema/carry.h"

/* These change the meaning of a table's rows, or where they are. */
#define SHAPE_PROPERTIES                                                                \
	(PROPERTY_BIT(PROP_NAME) | PROPERTY_BIT(PROP_TYPE) | PROPERTY_BIT(PROP_GENERATED) | \
	 PROPERTY_BIT(PROP_ORIGINS) | PROPERTY_BIT(PROP_BOUND))

/* Hold the objects whose statements have failed. */
static void
hold_blocked(const Carrier *carrier)
{
	const SchemaDiff *diff = carrier->diff;
	ListCell *cell;

	foreach(cell, carrier->options->blocked)
	{
		const ObjectAddress *address = lfirst(cell);
		SchemaObject *source =
			object_find(diff->source, address->classId, address->objectId, address->objectSubId);
		const SchemaObject *past =
			object_find(diff->past, address->classId, address->objectId, address->objectSubId);

		if (source != NULL)
			carry_hold(source);
		if (past != NULL && past->past != NULL)
			carry_hold(past->past);
	}
	foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
		if (((SchemaObject *) lfirst(cell))->parent == NULL &&
			sorted_has_oid(carrier->options->untouched, object_source_table(lfirst(cell))))
			carry_hold(lfirst(cell));
}

/* A shared table has other writers, which rely on what it has.  So it only gains things. */
static void
protect_shared_tables(const Carrier *carrier)
{
	ListCell *cell;

	foreach(cell, carrier->options->shared != NIL ? carrier->diff->source->objects : NIL)
	{
		SchemaObject *source = lfirst(cell);

		if (source->match == NULL || source->ignored ||
			!sorted_has_oid(carrier->options->shared, object_source_table(source)))
			continue;
		if ((source->kind == KIND_TABLE || source->kind == KIND_COLUMN) &&
			(source->differing & SHAPE_PROPERTIES) != 0)
			diff_refuse(carrier->diff, source, ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
						"Its table also holds rows that are not the stream's, so it follows only "
						"changes that add.",
						"Make the same change on the target.");
		source->changed = 0;
		source->pending = false;
		carry_undo(source, ALL_PROPERTIES);
	}
}

/* The statement that creates a materialized view leaves it empty.  A later plan fills it. */
static void
put_off_refreshes(const Carrier *carrier)
{
	ListCell *cell;

	foreach(cell, carrier->diff->source->objects)
	{
		SchemaObject *view = lfirst(cell);

		if (!object_has(view, PROP_POPULATED))
			continue;
		property_set(&view->properties, PROP_POPULATED, NULL);
		property_set(&view->seen->properties, PROP_POPULATED, "t");
	}
}

static void
make_plan(Carrier *carrier)
{
	const CarryOptions *options = carrier->options;
	PlanSchemaOptions plan_options = {.drop = DROP_ALL_EXTRAS,
									  .drop_table_sql =
										  options->keep_for != NULL ? carry_keep_dropped_sql : NULL,
									  .keep_for = options->keep_for};

	if (options->in_order)
		carry_find_affected_tables(carrier);
	if (options->in_order && !options->shapes_only)
		carry_displace_leftovers(carrier);
	carry_find_pending(carrier);
	if (!options->in_order)
		carry_hold_unready(carrier);
	hold_blocked(carrier);
	protect_shared_tables(carrier);
	if (options->in_order)
	{
		carry_prepare_values(carrier);
		carry_narrow_to_rows(carrier);
	}
	else
		carry_take_out_slow_steps(carrier);
	put_off_refreshes(carrier);

	carrier->result->plan = schema_plan(carrier->diff, &plan_options);
	if (!options->shapes_only)
		carry_require_trust(carrier);
	if (options->in_order)
		carry_check_new_columns(carrier);
}

/* Does an object still have a change to be carried once the plan has run? */
static bool
is_left(const SchemaObject *object)
{
	const Work *work = object->work;

	if (!object->is_source)
		return object->pending && work->exists;
	if (work->is_new && object->seen != NULL && object_has(object->seen, PROP_POPULATED))
		return true;
	if (work->exists && object->owed != 0)
		return true;
	return object->pending && (object->held || object->unreadable || !work->exists);
}

/* Say what becomes of one of the source's tables. */
static CarriedTable *
describe_table(const SchemaObject *source)
{
	CarriedTable *table = palloc0(sizeof(CarriedTable));
	ListCell *cell;

	table->oid = source->address.objectId;
	table->is_mapped = source->mapped;
	if (source->held)
		table->outcome = TABLE_HELD;
	else if (source->ignored || source->withheld || !source->work->exists)
		table->outcome = TABLE_LEFT_OUT;
	else
		table->outcome = source->match != NULL ? TABLE_CARRIED : TABLE_CREATED;
	if (source->match != NULL)
		table->target_oid = source->match->address.objectId;
	table->takes_name = source->withheld && !source->ignored;
	foreach(cell, source->routing != NULL ? object_parts(source, KIND_COLUMN) : NIL)
	{
		const SchemaObject *column = lfirst(cell);

		if (!column_is_sent_as_it_is(column))
			table->hidden_columns = lappend_int(table->hidden_columns, column->address.objectSubId);
	}
	return table;
}

/* Is a table that the target loses the old copy of one that the plan creates? */
static bool
is_made_again(const SchemaDiff *diff, const SchemaObject *gone)
{
	const SchemaObject *source =
		object_find(diff->source, gone->address.classId, object_source_table(gone), 0);

	return source != NULL && source->work->is_new;
}

/* Fill in the rest of the result, from the planner's decisions. */
static void
describe_outcome(const Carrier *carrier)
{
	const SchemaDiff *diff = carrier->diff;
	CarryPlan *result = carrier->result;
	ListCell *cell;

	foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
	{
		const SchemaObject *object = lfirst(cell);

		if (is_left(object))
		{
			result->unfinished = lappend_oid(result->unfinished, object_source_table(object));
			result->has_more |= object->work->is_new && object->kind == KIND_VIEW;
		}
		if (!object_is_streamed_table(object))
			continue;
		if (object->is_source)
			result->tables = lappend(result->tables, describe_table(object));
		else if (object_is_gone(object) && object->held)
			result->undropped = lappend_oid(result->undropped, object_source_table(object));
		else if (object_is_gone(object) && !object->work->exists && !is_made_again(diff, object))
			result->dropped = lappend_oid(result->dropped, object_source_table(object));
	}
	result->dropped = sorted_oids(result->dropped);
	result->unfinished = sorted_oids(result->unfinished);
	result->undropped = sorted_oids(result->undropped);
	result->rewritten = sorted_oids(result->rewritten);
	result->loosened = sorted_oids(result->loosened);
}

/*
 * Plan the changes that a comparison with a past has found.  The comparison can afterwards be used
 * only for schema_past_changes().  If one of the changes cannot be made, the result has nothing but
 * a refusal, and the caller may try again with that object among the blocked ones.
 */
CarryPlan *
schema_carry(SchemaDiff *diff, const CarryOptions *options)
{
	MemoryContext context = CurrentMemoryContext;
	CarryPlan *result = palloc0(sizeof(CarryPlan));
	Carrier carrier = {diff, options, result};

	PG_TRY();
	{
		make_plan(&carrier);
		describe_outcome(&carrier);
	}
	PG_CATCH();
	{
		ErrorData *error;

		if (diff->refused == NULL)
			PG_RE_THROW();
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();

		result->refusal = palloc0(sizeof(StepFailure));
		result->refusal->step = plan_step_for(diff->refused, NULL);
		result->refusal->sqlstate = error->sqlerrcode;
		result->refusal->message = pnstrdup(error->detail, strlen(error->detail) - strlen("."));
		result->refusal->needs_consent = error->sqlerrcode == ERRCODE_INSUFFICIENT_PRIVILEGE;
		result->refusal->hint = error->hint;
	}
	PG_END_TRY();
	return result;
}
