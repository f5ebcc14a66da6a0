/*-------------------------------------------------------------------------
 * in_order.c
 *	  Give the target the present shapes of the source's tables, between two batches.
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
#include "stream/follow/in_order.h"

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
		in_order_commit(state, diff, carry);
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
			changes_require_parsed(state->follower, state->pass->failures);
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
	changes_require_parsed(follower, pass->failures);
}
