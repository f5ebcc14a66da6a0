/*-------------------------------------------------------------------------
 * background.c
 *	  Give the target the changes that no row needs, while rows are being applied.
 *
 * A pass is made of rounds.  A round commits one plan, and then makes that plan's slow changes one
 * by one.  It holds record_lock() only for the former, so an in-order pass never waits for a build.
 *
 * A round deals only with the tables whose present version an in-order pass has applied, and whose
 * window has ended.  No row that the target still has to apply can then be refused by what it adds,
 * unless the source has changed again.  The destination notices that when it happens.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/sorted.h"
#include "base/text.h"
#include "stream/follow/internal.h"

/* The state of one pass. */
typedef struct Background
{
	Follower *follower;
	const char *token;
	TimestampTz began;
	MemoryContext context; /* outlasts the rounds */
	List *blocked;		   /* these two are as in CarryOptions */
	List *untouched;
	List *failures; /* SchemaChange */
	bool reads_all; /* has a Subset turned out to be too small? */
} Background;

/* Note a failure, and keep the later rounds from its object. */
static void
note_failure(Background *state, const StepFailure *failure, const Look *look)
{
	MemoryContext caller = MemoryContextSwitchTo(state->context);
	CarryOptions options = {.blocked = state->blocked, .untouched = state->untouched};
	SchemaChange *change = change_from_failure(failure, METHOD_BACKGROUND);
	bool is_blocked = follower_block(&options, failure);

	change->tried_at = state->began;
	state->blocked = options.blocked;
	state->untouched = options.untouched;
	state->failures = lappend(state->failures, change);
	MemoryContextSwitchTo(caller);

	changes_excuse_overtaken(state->follower, list_make1(change), look);
	if (is_blocked)
		return;
	schema_changes_replace_open(state->follower->destination->id, true, state->failures);
	follow_raise_failure(change);
}

/* Return the sorted OIDs of the tables that the background may change. */
static List *
list_settled(List *shapes, const Look *look, XLogRecPtr position)
{
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, shapes)
	{
		const Shape *shape = lfirst(cell);

		if (shape->applied == look_version(look, shape->oid) && shape->until <= position)
			oids = lappend_oid(oids, shape->oid);
	}
	return oids;
}

/* Is anything owed that could be done now? */
static bool
has_work(List *shapes, const CarryOptions *options, XLogRecPtr position)
{
	ListCell *cell;

	foreach(cell, shapes)
	{
		const Shape *shape = lfirst(cell);

		if (!XLogRecPtrIsInvalid(shape->owed_since) && shape->until <= position &&
			sorted_has_oid(options->filled, shape->oid))
			return true;
	}
	return false;
}

/* Return the shapes whose owed_since a plan changes, after changing it. */
static List *
update_owed(List *shapes, const CarryOptions *options, const CarryPlan *carry)
{
	XLogRecPtr oldest = shapes_oldest_owed(shapes);
	List *changed = NIL;
	ListCell *cell;

	foreach(cell, shapes)
	{
		Shape *shape = lfirst(cell);
		bool is_owed = sorted_has_oid(carry->unfinished, shape->oid) ||
					   sorted_has_oid(options->untouched, shape->oid);

		if (!sorted_has_oid(options->settled, shape->oid) ||
			is_owed != XLogRecPtrIsInvalid(shape->owed_since))
			continue;
		shape->owed_since = is_owed ? oldest : InvalidXLogRecPtr;
		changed = lappend(changed, shape);
	}
	return changed;
}

/* Return the sorted OIDs of the tables that will still be owed something after a plan. */
static List *
list_unfinished(List *shapes, const CarryOptions *options, const CarryPlan *carry)
{
	List *oids = list_concat_copy(carry->unfinished, options->untouched);
	ListCell *cell;

	foreach(cell, shapes)
	{
		const Shape *shape = lfirst(cell);

		if (!XLogRecPtrIsInvalid(shape->owed_since) &&
			!sorted_has_oid(options->settled, shape->oid))
			oids = lappend_oid(oids, shape->oid);
	}
	return sorted_oids(oids);
}

/* Run a plan and commit it with the records, or return its failure. */
static StepFailure *
run_plan(Background *state, const SchemaDiff *diff, const CarryPlan *carry, List *shapes,
		 const CarryOptions *options)
{
	Follower *follower = state->follower;
	List *steps = list_concat_copy(carry->plan->label_steps, carry->plan->steps);
	StepFailure *failure;
	List *changes = NIL;
	ListCell *cell;

	steps = list_concat(lookup_index_drop_steps(follower, list_unfinished(shapes, options, carry)),
						steps);
	if ((failure = follower_run_steps(follower, steps, carry->plan->locked_tables)) != NULL)
		return failure;
	record_write_past(follower->target, state->token, schema_past_changes(diff));
	record_write_shapes(follower->target, state->token, update_owed(shapes, options, carry), NIL);
	(void) remote_exec(follower->target, "COMMIT");

	foreach(cell, steps)
		changes = lappend(changes, change_from_step(lfirst(cell), METHOD_BACKGROUND));
	schema_changes_add(follower->destination->id, changes);
	return NULL;
}

/* Build an index concurrently.  A user's function in it needs the node's own search path. */
static StepFailure *
build_index(Follower *follower, const SlowChange *change)
{
	Remote *target = follower->target;
	PGresult *result;

	if (change->step.calls_functions)
		(void) remote_query(target, "SELECT set_config('search_path', $1, false)", 1,
							target->default_search_path);
	result = remote_try(target, change->build_sql);
	if (remote_failed(result) && sqlstate_is_transient(remote_sqlstate(result)))
		remote_raise(target, result);
	if (change->step.calls_functions)
		(void) remote_exec(target, "SET search_path = pg_catalog, pg_temp");
	return remote_failed(result) ? schema_step_failure(target, &change->step, result) : NULL;
}

/* Return the row of tandem.schema_changes for a slow change. */
static SchemaChange *
describe_slow_change(const SlowChange *slow, const char *status)
{
	SchemaChange *change = change_from_step(&slow->step, METHOD_BACKGROUND);

	change->statement = slow->shown_sql;
	change->status = status;
	return change;
}

/* Make a slow change, unless an in-order pass has come in since it was planned. */
static void
make_slow_change(Background *state, SlowChange *change, List *shapes, const Look *look)
{
	Follower *follower = state->follower;
	StepFailure *failure = NULL;
	bool is_current;

	record_lock(follower->target);
	is_current =
		record_has_version(follower->target, state->token, shape_find(shapes, change->step.table));
	if (is_current)
		follower->on_slow_change(follower, change->relation);
	record_unlock(follower->target);
	if (!is_current)
		return;

	if (change->build_sql != NULL)
		failure = build_index(follower, change);
	if (failure == NULL)
		failure = follower_run_steps(follower, list_make1(&change->step),
									 list_make1_oid(change->relation));
	if (failure == NULL)
	{
		(void) remote_exec(follower->target, "COMMIT");
		schema_changes_add(follower->destination->id,
						   list_make1(describe_slow_change(change, STATUS_DONE)));
	}
	else
	{
		(void) follower_drop_unfinished_builds(follower, NIL);
		change->step.sql = change->shown_sql;
		note_failure(state, failure, look);
	}
	follower->on_slow_change(follower, InvalidOid);
}

/* Make some slow changes.  Meanwhile tandem.schema_changes shows those that are left as waiting. */
static void
make_slow_changes(Background *state, List *changes, List *shapes, const Look *look)
{
	List *waiting = NIL;
	ListCell *cell;

	foreach(cell, changes)
		waiting = lappend(waiting, describe_slow_change(lfirst(cell), STATUS_WAITING));
	foreach(cell, changes)
	{
		schema_changes_replace_open(state->follower->destination->id, true,
									list_concat_copy(state->failures, waiting));
		make_slow_change(state, lfirst(cell), shapes, look);
		waiting = list_delete_first(waiting);
	}
}

/* Make one round.  Returns true if another is needed. */
static bool
make_round(Background *state, int *failed_reads)
{
	Follower *follower = state->follower;
	List *shapes;
	ApplyProgress *progress;
	CarryOptions options;
	const Subset *subset = NULL;
	SchemaDiff *diff;
	CarryPlan *carry;
	StepFailure *failure;
	Look *look;

	record_lock(follower->target);
	shapes = record_read_shapes(follower->target, state->token);
	progress = apply_progress_read(follower->target, state->token);
	options = follower_carry_options(follower, progress, shapes);
	options.blocked = state->blocked;
	options.untouched = state->untouched;
	if (!follower_knows_oids(follower, shapes) ||
		!has_work(shapes, &options, progress->position.lsn))
	{
		follower->on_owed(follower, shapes_oldest_owed(shapes));
		record_unlock(follower->target);
		return false;
	}

	if (!state->reads_all)
		subset = subset_choose(follower, shapes, look_take(follower->source), &options,
							   progress->position.lsn);

	/* Definitions are printed as they are now, so it is a look after that which must agree. */
	if ((diff = follower_compare(follower, NIL, true, subset)) == NULL)
	{
		record_unlock(follower->target);
		follower_pause_before_reading(follower, ++*failed_reads);
		return true;
	}
	look = look_take(follower->source);
	options.settled = list_settled(shapes, look, progress->position.lsn);

	carry = schema_carry(diff, &options);
	if (!schema_subset_suffices(diff, carry))
	{
		record_unlock(follower->target);
		return state->reads_all = true;
	}
	failure = carry->refusal != NULL ? carry->refusal
									 : run_plan(state, diff, carry, shapes, &options);
	follower->on_owed(follower, shapes_oldest_owed(shapes));
	record_unlock(follower->target);

	if (subset_may_be_at_fault(subset, failure))
		return state->reads_all = true;
	if (failure != NULL && !dropped_tables_make_way(follower->target, failure))
		note_failure(state, failure, look);
	if (failure != NULL)
		return true;
	make_slow_changes(state, carry->slow_changes, shapes, look);
	return carry->has_more;
}

/*
 * Make a background pass.  What it has to leave stays owed, so the caller must call again: when a
 * load has ended, when the destination has passed a window, and after a while.  The follower must
 * have on_slow_change and on_owed, and neither connection may be in a transaction.
 */
void
follow_in_background(Follower *follower)
{
	Background state = {.follower = follower,
						.token = follower->destination->token,
						.began = GetCurrentTimestamp(),
						.context = CurrentMemoryContext};
	MemoryContext round =
		AllocSetContextCreate(state.context, "pg_tandem plan", ALLOCSET_DEFAULT_SIZES);
	int failed_reads = 0;

	(void) follower_drop_unfinished_builds(follower, NIL);
	MemoryContextSwitchTo(round);
	while (make_round(&state, &failed_reads))
		MemoryContextReset(round);
	MemoryContextSwitchTo(state.context);
	MemoryContextDelete(round);
	schema_changes_replace_open(follower->destination->id, true, state.failures);
	changes_require_parsed(follower, state.failures);
}
