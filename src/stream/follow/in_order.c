/*-------------------------------------------------------------------------
 * in_order.c
 *	  Give the target the present shapes of the source's tables, between two batches.
 *
 * The statements commit together with the new shapes, the tables' new names in the destination's
 * other records, and the note that a table is no longer followed if its rows need a resync.
 *
 * If the target refuses a statement, we plan again with more leeway or, failing that, without its
 * object.  So one change that cannot be made does not keep the others from being made.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/sorted.h"
#include "base/text.h"
#include "node/snapshot.h"
#include "stream/follow/internal.h"

/* The state of one pass. */
typedef struct InOrder
{
	Follower *follower;
	InOrderPass *pass;
	const char *token;
	TimestampTz began;

	/* The destination's records when the pass began. */
	ApplyProgress *progress;
	List *old_shapes;
	bool knows_oids; /* if not, old_shapes is of no use, and objects are matched by name */

	/* The source, under one snapshot. */
	Look *look;
	List *new_shapes;	 /* of the tables that are read and whose versions are not applied */
	XLogRecPtr seen_lsn; /* all that the snapshot shows was committed before this */

	const Subset *subset; /* NULL if all definitions are read */
	bool reads_all;		  /* has one turned out to be too small? */

	CarryOptions options;
	List *rewritten; /* the sorted OIDs of the tables whose shapes show that they need a resync */
} InOrder;

/* What the pass writes into the records, together with its statements. */
typedef struct Outcome
{
	List *shapes;
	List *removed;	  /* the OIDs of shapes */
	List *renames;	  /* TableRename */
	List *unfollowed; /* TableState */
} Outcome;

/* Return the shape that the target has of a table, or NULL. */
static const Shape *
applied_shape(const InOrder *state, Oid table)
{
	const Shape *shape = state->knows_oids ? shape_find(state->old_shapes, table) : NULL;

	return shape != NULL && shape->applied != 0 ? shape : NULL;
}

/* Has the destination passed the last change of a table, or its drop? */
static bool
is_settled(const InOrder *state, Oid table)
{
	const Look *passed = state->pass->passed;

	return state->pass->snapshot != NULL ||
		   (passed != NULL && look_version(passed, table) == look_version(state->look, table));
}

static List *
add_oid(List *sorted, Oid oid)
{
	return sorted_oids(lappend_oid(sorted, oid));
}

/* Do the records tell of WAL that the source does not have?  Then it has been restored. */
static bool
records_are_of_lost_wal(const InOrder *state)
{
	ListCell *cell;

	foreach(cell, state->old_shapes)
		if (((Shape *) lfirst(cell))->until > state->seen_lsn)
			return true;
	return false;
}

/* Would a pass under a job's snapshot undo what an earlier one has done? */
static bool
snapshot_is_outdated(const InOrder *state)
{
	ListCell *cell;

	foreach(cell, state->knows_oids ? state->old_shapes : NIL)
	{
		const Shape *shape = lfirst(cell);

		if (shape->until > state->pass->position &&
			shape->applied != look_version(state->look, shape->oid))
			return true;
	}
	return false;
}

/* Read the shapes that have changed, and work out what the plan must know of the tables. */
static void
read_new_shapes(InOrder *state)
{
	const Look *look = state->look;
	CarryOptions *options = &state->options;
	List *changed = NIL;
	ListCell *cell;

	*options = follower_carry_options(state->follower, state->progress, state->old_shapes);
	options->in_order = true;
	state->subset = state->reads_all ? NULL
									 : subset_choose(state->follower, state->old_shapes, look,
													 options, state->pass->position);
	for (int i = 0; i < look->ntables; i++)
	{
		Oid table = look->tables[i].oid;
		const Shape *old = applied_shape(state, table);

		if (OidIsValid(table) && (old == NULL || old->applied != look->tables[i].version) &&
			(state->subset == NULL || sorted_has_oid(state->subset->nodes.source.relations, table)))
			changed = lappend_oid(changed, table);
		if (is_settled(state, table))
			options->settled = lappend_oid(options->settled, table);
	}
	foreach(cell, state->old_shapes)
		if (look_find(look, ((Shape *) lfirst(cell))->oid) == NULL &&
			is_settled(state, ((Shape *) lfirst(cell))->oid))
			options->settled = lappend_oid(options->settled, ((Shape *) lfirst(cell))->oid);
	options->settled = sorted_oids(options->settled);
	options->drops_early = !state->knows_oids;

	state->new_shapes = shapes_read(state->follower->source, look, changed);
	state->rewritten = NIL;
	foreach(cell, state->new_shapes)
	{
		Shape *shape = lfirst(cell);
		const Shape *old = applied_shape(state, shape->oid);

		if (old != NULL && !shape_advance(shape, old, state->pass->position))
			state->rewritten = lappend_oid(state->rewritten, shape->oid);
		else if (!OidIsValid(shape->filenode) ||
				 apply_progress_followed_table(state->progress, shape->oid) != NULL)
			continue;
		options->resynced = lappend_oid(options->resynced, shape->oid);
		options->filled = list_delete_oid(options->filled, shape->oid);
	}
}

/* Return the sorted OIDs of a table of the source and of its descendants. */
static List *
read_tree(const InOrder *state, Oid table)
{
	PGresult *result = remote_query(
		state->follower->source,
		"WITH RECURSIVE tree(oid) AS (SELECT $1::oid"
		" UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = oid)"
		" TABLE tree ORDER BY 1",
		1, int_text(table));
	List *oids = NIL;

	for (int row = 0; row < PQntuples(result); row++)
		oids = lappend_oid(oids, remote_int(result, row, 0));
	return oids;
}

/*
 * The target's rows do not fit a table's new shape.  If they are to be resynced anyway, give up the
 * converted values and, next time, the rows.  Returns false if there is no more to give up.
 */
static bool
give_up_values(InOrder *state, const CarryPlan *carry, Oid table)
{
	CarryOptions *options = &state->options;
	List *tree = read_tree(state, table);
	List *resynced = list_concat_copy(options->resynced, carry->rewritten);
	List **level = sorted_has_oid(options->nulled, table) ? &options->emptied : &options->nulled;

	if (list_length(list_difference_oid(tree, resynced)) == list_length(tree) ||
		list_length(list_difference_oid(tree, options->shared)) < list_length(tree) ||
		sorted_has_oid(options->emptied, table))
		return false;
	*level = sorted_oids(list_concat(*level, tree));
	options->resynced = sorted_oids(list_concat(options->resynced, tree));
	state->rewritten = sorted_oids(list_concat(state->rewritten, tree));
	return true;
}

/* Could a failure come from the values in the rows, or from the lack of a cast for them? */
static bool
is_caused_by_rows(int sqlstate)
{
	return ERRCODE_TO_CATEGORY(sqlstate) == ERRCODE_DATA_EXCEPTION ||
		   ERRCODE_TO_CATEGORY(sqlstate) == ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION ||
		   sqlstate == ERRCODE_CANNOT_COERCE || sqlstate == ERRCODE_DATATYPE_MISMATCH;
}

/* Try to find a way around a failure.  Returns true if the next plan has a better chance. */
static bool
find_leeway(InOrder *state, const CarryPlan *carry, const StepFailure *failure)
{
	CarryOptions *options = &state->options;
	int sqlstate = failure->sqlstate;
	Oid table = failure->step->table;

	if (dropped_tables_make_way(state->follower->target, failure))
		return true;
	if (!options->drops_early &&
		(sqlstate == ERRCODE_DUPLICATE_TABLE || sqlstate == ERRCODE_DUPLICATE_OBJECT ||
		 sqlstate == ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST))
		return options->drops_early = true;
	if (!OidIsValid(table) || !is_caused_by_rows(sqlstate))
		return false;

	/* Perhaps they are the rows of a table that is only waiting to be dropped. */
	if (!options->drops_early && carry->undropped != NIL)
		return options->drops_early = true;

	/* Perhaps it is not ready to be attached. */
	if (sorted_has_oid(options->filled, table))
	{
		options->filled = list_delete_oid(options->filled, table);
		return true;
	}
	return give_up_values(state, carry, table);
}

/* Return the target's OIDs of the tables on which an index build would be in the way. */
static List *
tables_in_the_way(const InOrder *state, const CarryPlan *carry)
{
	List *oids = list_copy(carry->plan->locked_tables);
	ListCell *cell;

	foreach(cell, carry->tables)
	{
		const CarriedTable *table = lfirst(cell);

		if (OidIsValid(table->target_oid) &&
			(sorted_has_oid(state->rewritten, table->oid) ||
			 sorted_has_oid(carry->rewritten, table->oid) ||
			 (state->pass->after_refusal && shape_find(state->new_shapes, table->oid) != NULL)))
			oids = lappend_oid(oids, table->target_oid);
	}
	return oids;
}

/* Run a plan, and leave the target's transaction open unless that fails. */
static StepFailure *
run_plan(InOrder *state, const CarryPlan *carry)
{
	Follower *follower = state->follower;
	const SchemaPlan *plan = carry->plan;
	List *tables = tables_in_the_way(state, carry);
	StepFailure *failure;

	if (tables != NIL)
	{
		if (follower->before_locking != NULL)
			follower->before_locking(follower, tables);
		state->pass->has_altered |= follower_drop_unfinished_builds(follower, tables);
	}
	if (plan->label_steps != NIL)
	{
		if ((failure = follower_run_steps(follower, plan->label_steps, NIL)) != NULL)
			return failure;
		(void) remote_exec(follower->target, "COMMIT");
	}
	return follower_run_steps(follower, plan->steps, plan->locked_tables);
}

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
			rewritten = add_oid(rewritten, check->table);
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
static void
commit_plan(InOrder *state, const SchemaDiff *diff, const CarryPlan *carry)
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

/* With ddl => 'stop', show the statements that the target lacks, and raise the error for them. */
static void
raise_lacking_shape(const InOrder *state, List *steps)
{
	const Follower *follower = state->follower;
	const SchemaStep *first = linitial(steps);
	List *changes = NIL;
	ListCell *cell;

	foreach(cell, steps)
	{
		SchemaChange *change = change_from_step(lfirst(cell), METHOD_IN_ORDER);

		change->status = STATUS_WAITING;
		change->error = "The stream has ddl => 'stop'.";
		changes = lappend(changes, change);
	}
	schema_changes_replace_open(follower->destination->id, false, changes);
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("node \"%s\" lacks a schema change of node \"%s\", for %s",
					follower->target->node->name, follower->source->node->name, first->object),
			 errdetail("The stream has ddl => 'stop'. The view tandem.schema_changes has the "
					   "statements that the target lacks."),
			 errhint("Make the change there, or call tandem.alter_stream(ddl => 'follow'). Then "
					 "call tandem.resume_stream().")));
}

/* Run a plan.  Returns NULL once it has committed. */
static StepFailure *
attempt_plan(InOrder *state, const SchemaDiff *diff, const CarryPlan *carry)
{
	StepFailure *failure;

	if (state->options.shapes_only)
	{
		List *steps = carry->refusal != NULL
						  ? list_make1(unconstify(SchemaStep *, carry->refusal->step))
						  : list_concat_copy(carry->plan->label_steps, carry->plan->steps);

		if (steps != NIL &&
			(carry->refusal == NULL || !sqlstate_is_retryable(carry->refusal->sqlstate)))
			raise_lacking_shape(state, steps);
	}
	if (carry->refusal != NULL)
		return carry->refusal;
	if ((failure = run_plan(state, carry)) == NULL)
		commit_plan(state, diff, carry);
	return failure;
}

/* Plan and run the pass until that commits.  Returns false if the source is to be read again. */
static bool
carry_shapes(InOrder *state)
{
	MemoryContext context = CurrentMemoryContext;
	MemoryContext attempt =
		AllocSetContextCreate(context, "pg_tandem plan", ALLOCSET_DEFAULT_SIZES);
	const Subset *subset = state->subset;

	state->pass->failures = NIL;
	for (;; MemoryContextReset(attempt))
	{
		SchemaDiff *diff;
		CarryPlan *carry = NULL;
		StepFailure *failure = NULL;
		SchemaChange *change;
		bool suffices = true;

		MemoryContextSwitchTo(attempt);
		if ((diff = follower_compare(state->follower, NIL, state->knows_oids, subset)) != NULL)
		{
			carry = schema_carry(diff, &state->options);
			if ((suffices = schema_subset_suffices(diff, carry)))
				failure = attempt_plan(state, diff, carry);
		}
		MemoryContextSwitchTo(context);
		if (!suffices || subset_may_be_at_fault(subset, failure))
		{
			MemoryContextDelete(attempt);
			state->reads_all = true;
			return false;
		}
		if (failure == NULL)
		{
			MemoryContextDelete(attempt);
			return diff != NULL;
		}

		elog(DEBUG1, "pg_tandem could not follow a change of %s: %s", failure->step->object,
			 failure->message);
		if (find_leeway(state, carry, failure))
			continue;
		change = change_from_failure(failure, METHOD_IN_ORDER);
		change->tried_at = state->began;
		state->pass->failures = lappend(state->pass->failures, change);
		if (!follower_block(&state->options, failure))
		{
			schema_changes_replace_open(state->follower->destination->id, false,
										state->pass->failures);
			follow_raise_failure(change);
		}
	}
}

/* Make the pass under one snapshot of the source.  Returns false if another is needed. */
static bool
pass_under_snapshot(InOrder *state)
{
	Follower *follower = state->follower;
	InOrderPass *pass = state->pass;
	bool done = true;

	if (pass->snapshot != NULL)
		snapshot_begin_read(follower->source, pass->snapshot, NULL);
	else
		snapshot_begin(follower->source);
	state->look = look_take(follower->source);
	state->seen_lsn = source_wal_end(follower->source);
	if (pass->snapshot != NULL && records_are_of_lost_wal(state))
		state->knows_oids = false;
	pass->is_outdated = pass->snapshot != NULL && snapshot_is_outdated(state);
	if (!pass->is_outdated &&
		(!state->knows_oids || follower_lacks_changes(follower, state->old_shapes, state->look)))
	{
		read_new_shapes(state);
		done = carry_shapes(state);
	}
	(void) remote_exec(follower->source, "COMMIT");
	return done;
}

/*
 * Make an in-order pass, unless the destination has no records yet.  Neither connection may be in a
 * transaction.  The caller must hold record_lock(), and no batch may be under way.
 *
 * With ddl => 'stop', this raises an error instead if the target lacks one of the shapes.
 */
void
follow_in_order(Follower *follower, InOrderPass *pass)
{
	int64 id = follower->destination->id;
	InOrder state = {.follower = follower, .pass = pass, .token = follower->destination->token};

	if ((state.old_shapes = record_read_shapes(follower->target, state.token)) == NIL)
		return;
	state.began = GetCurrentTimestamp();
	state.progress = apply_progress_read(follower->target, state.token);
	state.knows_oids = follower_knows_oids(follower, state.old_shapes);
	pass->carried_lsn = Max(Max(pass->carried_lsn, follow_read_carried_lsn(id)), 1);

	for (int failures = 1; !pass_under_snapshot(&state); failures++)
		follower_pause_before_reading(follower, failures);
	if (pass->is_outdated)
		return;

	/* The windows end at WAL that may not be flushed yet, and so would not be sent. */
	if (pass->snapshot == NULL)
		(void) source_emit_empty_transaction(follower->source, follower->stream->publication);
	changes_excuse_overtaken(follower, pass->failures, state.look);
	schema_changes_replace_open(id, false, pass->failures);
	if (!follower->stream->follows_ddl)
		schema_changes_replace_open(id, true, NIL);
}
