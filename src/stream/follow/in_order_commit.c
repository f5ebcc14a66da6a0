/*-------------------------------------------------------------------------
 * in_order_commit.c
 *	  Record what an in-order pass has given the target.
 *
 * The statements commit together with the new shapes, the tables' new names in the destination's
 * other records, and the note that a table is no longer followed if its rows need a resync.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "stream/follow/in_order.h"

/* What the pass writes into the records, together with its statements. */
typedef struct Outcome
{
	List *shapes;
	List *removed;	  /* the OIDs of shapes */
	List *renames;	  /* TableRename */
	List *unfollowed; /* TableState */
} Outcome;

/* Return the shape that is to be recorded for a table that the target has not been given. */
static Shape *
unapplied_shape(const InOrder *state, Oid table)
{
	const Shape *old = state->knows_oids ? shape_find(state->old_shapes, table) : NULL;
	Shape *shape = palloc0(sizeof(Shape));

	if (old != NULL)
		*shape = *old;
	shape->oid = table;
	shape->version = look_version(state->look, table);
	shape->is_held = false;
	return shape;
}

/* Return the shape that is to be recorded for a table of the plan, or NULL to leave the record. */
static Shape *
decide_shape(const InOrder *state, const CarryPlan *carry, const CarriedTable *table)
{
	const Shape *old = applied_shape(state, table->oid);
	Shape *shape = shape_find(state->new_shapes, table->oid);
	bool is_loosened = sorted_has_oid(carry->loosened, table->oid);

	/* A table that is newer than all that we have passed may be gone before its turn comes. */
	if (table->outcome == TABLE_HELD && old == NULL && !is_settled(state, table->oid) &&
		(state->pass->passed == NULL || look_find(state->pass->passed, table->oid) == NULL))
		return NULL;
	if (table->outcome == TABLE_HELD || table->outcome == TABLE_LEFT_OUT)
	{
		const Shape *present = shape;

		shape = unapplied_shape(state, table->oid);
		if (table->takes_name && old != NULL && present != NULL)
		{
			/* It has no version now.  The old one may come back with the old name. */
			shape->applied = ~shape->version;
			shape->schema = present->schema;
			shape->relname = present->relname;
		}
		shape->is_held = table->outcome == TABLE_HELD;
		if (!shape->is_held)
			shape->owed_since = InvalidXLogRecPtr;
		else if (XLogRecPtrIsInvalid(shape->owed_since) && !state->options.shapes_only)
			shape->owed_since = state->pass->carried_lsn;
		return shape;
	}

	if (shape != NULL)
	{
		shape->owed_since = unapplied_shape(state, table->oid)->owed_since;
		if (old != NULL)
			shape->until = is_settled(state, table->oid) ? old->until : state->seen_lsn;
	}
	else
	{
		shape = unapplied_shape(state, table->oid);
		if (is_loosened && !is_settled(state, InvalidOid))
		{
			if (shape->until <= state->pass->position)
				(void) shape_advance(shape, old, state->pass->position);
			shape->until = state->seen_lsn;
		}
	}
	shape->was_loosened |= is_loosened;
	return shape;
}

/* Add a shape to the outcome, unless the target has recorded just that. */
static void
note_shape(const InOrder *state, const CarryPlan *carry, Outcome *outcome, Shape *shape)
{
	const Shape *old = state->knows_oids ? shape_find(state->old_shapes, shape->oid) : NULL;
	ListCell *cell;

	foreach(cell, state->pass->failures)
		shape->is_held |= ((SchemaChange *) lfirst(cell))->table == shape->oid;
	if (XLogRecPtrIsInvalid(shape->owed_since) && shape->applied == shape->version &&
		!state->options.shapes_only && sorted_has_oid(carry->unfinished, shape->oid))
		shape->owed_since = state->pass->carried_lsn;
	if (old == NULL || !OidIsValid(shape->oid) || shape->version != old->version ||
		shape->applied != old->applied || shape->is_held != old->is_held ||
		shape->owed_since != old->owed_since || shape->until != old->until)
		outcome->shapes = lappend(outcome->shapes, shape);
}

/* Add to the outcome a table's new name, which is NULL if the table is gone. */
static void
note_rename(Outcome *outcome, const Shape *old, const Shape *shape, bool is_mapped)
{
	TableRename *rename = palloc(sizeof(TableRename));

	*rename = (TableRename) {shape_name(old), shape != NULL ? shape_name(shape) : NULL, is_mapped,
							 old->oid};
	if (shape == NULL || strcmp(rename->old_name, rename->new_name) != 0)
		outcome->renames = lappend(outcome->renames, rename);
}

/* Does a plan take a table off the target?  The source may still have it, outside the stream. */
static bool
is_dropped(const InOrder *state, const CarryPlan *carry, Oid table)
{
	return state->knows_oids && sorted_has_oid(carry->dropped, table);
}

/* Add to the outcome all that concerns one of the source's tables. */
static void
note_table(const InOrder *state, const CarryPlan *carry, Outcome *outcome,
		   const CarriedTable *table, List *rewritten)
{
	const Shape *old = applied_shape(state, table->oid);
	Shape *shape = decide_shape(state, carry, table);
	TableState *followed = apply_progress_followed_table(state->progress, table->oid);
	ListCell *cell;

	if (shape == NULL || is_dropped(state, carry, table->oid))
		return;

	/* The shape is stored on the target, and a missing value is that of many rows. */
	foreach(cell, table->hidden_columns)
		if (lfirst_int(cell) <= shape->ncolumns)
			shape->columns[lfirst_int(cell) - 1].missing_value = NULL;
	note_shape(state, carry, outcome, shape);
	if (old != NULL)
		note_rename(outcome, old, shape, table->is_mapped);

	/* One that is held goes on under its old shape, and its turn comes with the next pass. */
	if (followed != NULL && state->knows_oids && table->outcome != TABLE_LEFT_OUT &&
		(table->outcome == TABLE_CREATED || sorted_has_oid(rewritten, table->oid) ||
		 (table->outcome == TABLE_CARRIED && sorted_has_oid(state->rewritten, table->oid))))
		outcome->unfollowed = lappend(outcome->unfollowed, followed);
}

/* Work out what is to be recorded, once the plan has run. */
static Outcome
decide_outcome(const InOrder *state, const CarryPlan *carry)
{
	Shape *rest = unapplied_shape(state, InvalidOid);
	List *rewritten = list_copy(carry->rewritten);
	List *planned = NIL;
	Outcome outcome = {NIL};
	ListCell *cell;

	foreach(cell, carry->value_checks)
	{
		const ValueCheck *check = lfirst(cell);

		if (apply_progress_followed_table(state->progress, check->table) != NULL &&
			PQntuples(remote_exec(state->follower->target, check->sql)) > 0)
			rewritten = sorted_oids(lappend_oid(rewritten, check->table));
	}
	foreach(cell, carry->tables)
	{
		planned = lappend_oid(planned, ((CarriedTable *) lfirst(cell))->oid);
		note_table(state, carry, &outcome, lfirst(cell), rewritten);
	}

	/* The plan knows nothing of an extension's tables. */
	planned = sorted_oids(planned);
	foreach(cell, state->new_shapes)
		if (!sorted_has_oid(planned, ((Shape *) lfirst(cell))->oid))
			note_shape(state, carry, &outcome,
					   unapplied_shape(state, ((Shape *) lfirst(cell))->oid));

	foreach(cell, state->old_shapes)
	{
		const Shape *old = lfirst(cell);

		if (state->knows_oids &&
			(look_find(state->look, old->oid) != NULL || !is_settled(state, old->oid)) &&
			!sorted_has_oid(carry->dropped, old->oid))
			continue;
		if (state->knows_oids && sorted_has_oid(carry->undropped, old->oid))
			continue;
		outcome.removed = lappend_oid(outcome.removed, old->oid);
		if (is_dropped(state, carry, old->oid) && old->applied != 0)
			note_rename(&outcome, old, NULL, false);
	}

	if (rest->applied != rest->version && !is_settled(state, InvalidOid))
		rest->until = state->seen_lsn;
	rest->applied = rest->version;
	rest->schema = state->follower->lineage;
	rest->relname = state->follower->settings;
	note_shape(state, carry, &outcome, rest);
	return outcome;
}

/* Return the rows of tandem.schema_changes for a plan that has run. */
static List *
list_changes(const InOrder *state, const CarryPlan *carry, const Outcome *outcome)
{
	List *changes = NIL;
	ListCell *cell;

	foreach(cell, list_concat_copy(carry->plan->label_steps, carry->plan->steps))
	{
		const SchemaStep *step = lfirst(cell);

		changes =
			lappend(changes, change_from_step(step, sorted_has_oid(state->rewritten, step->table)
														? METHOD_RESYNC
														: METHOD_IN_ORDER));
	}
	foreach(cell, outcome->unfollowed)
	{
		const TableState *table = lfirst(cell);
		const Shape *shape = shape_find(state->new_shapes, table->source_oid);

		changes = lappend(
			changes,
			change_for_resync(table->source_oid, shape != NULL ? shape_name(shape) : table->name));
	}
	return changes;
}

/* Write the records into the transaction of a plan that has run, and commit. */
void
in_order_commit(InOrder *state, const SchemaDiff *diff, const CarryPlan *carry)
{
	Follower *follower = state->follower;
	Remote *target = follower->target;
	Outcome outcome = decide_outcome(state, carry);

	record_write_past(target, state->token, schema_past_changes(diff));
	record_write_shapes(target, state->token, outcome.shapes, outcome.removed);
	if (outcome.unfollowed != NIL)
		apply_progress_set_tables(target, state->token, outcome.unfollowed, false);
	apply_progress_rename_tables(target, state->token, outcome.renames);
	rules_follow_renames(follower->stream->id, outcome.renames, state->knows_oids);
	(void) remote_exec(target, "COMMIT");

	state->pass->has_altered |= carry->plan->steps != NIL || carry->plan->label_steps != NIL ||
								outcome.unfollowed != NIL || outcome.renames != NIL;
	schema_changes_add(follower->destination->id, list_changes(state, carry, &outcome));
	schema_changes_finish_resyncs(follower->destination->id, outcome.removed);
	destination_rename_tables(follower->destination->id, outcome.renames);
}
