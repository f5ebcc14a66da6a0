/*-------------------------------------------------------------------------
 * shape_keeper.c
 *	  Decide when a destination makes an in-order pass.
 *
 * stream/follow/follow.h defines the terms.  A pass is made at one of three moments:
 *
 *	1. A look has shown a change, and the destination has applied all that came before that look.
 *	2. A change does not have the shape that the target has.
 *	3. The target has refused a batch, and a look shows that the source has changed.
 *
 * Until then the target keeps its shape, so most changes never need to be translated.  A routed
 * destination does not wait for the first moment, because its routers see the source as it is now.
 *
 * A pass that has altered anything ends the session.  The next one starts from the new records.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "stream/worker/shape_keeper.h"

#define BACKGROUND_POLL_MS 10

/* Read the target's shapes, under record_lock(), and let the other fibers know. */
static void
read_shapes(ShapeKeeper *keeper)
{
	FollowState *follow = &keeper->destination->follow;
	MemoryContext caller = MemoryContextSwitchTo(keeper->shapes_context);

	follow->shapes = NIL;
	MemoryContextReset(keeper->shapes_context);
	keeper->shapes = record_read_shapes(keeper->target, keeper->destination->token);
	MemoryContextSwitchTo(caller);

	keeper->shapes_look = runtime.look_number;
	keeper->checked_look = keeper->checked_changes = -1;
	follow->shapes = keeper->shapes;
	follow->owed_since = shapes_oldest_owed(keeper->shapes);
	destination_hurry_background(keeper->destination);
	fiber_wake(runtime.loader);
}

/* Is a slow change at work on one of some tables, or does it read one, as a refresh does? */
static bool
slow_change_locks(const FollowState *follow, Remote *target, List *tables)
{
	return list_member_oid(tables, follow->slow_relation) ||
		   PQntuples(remote_query(
			   target, "SELECT FROM pg_locks WHERE pid = $1::int AND relation = ANY ($2::oid[])", 2,
			   int_text(follow->slow_pid), array_of_oids(tables))) > 0;
}

/* The Follower's before_locking.  The background starts its slow change again later. */
static void
end_slow_change(Follower *follower, List *tables)
{
	FollowState *follow = &((Destination *) fiber_arg(fiber_current()))->follow;

	if (!OidIsValid(follow->slow_relation) || !slow_change_locks(follow, follower->target, tables))
		return;
	if (OidIsValid(follow->slow_relation))
		fiber_interrupt(follow->background);

	/* Its next fiber may start at once and wait for our record_lock(), so do not wait for that. */
	while (OidIsValid(follow->slow_relation))
		sleep_interruptibly(BACKGROUND_POLL_MS);
}

/* Return a follower with a connection of its own to the source, in the current memory context. */
static Follower *
create_follower(const ShapeKeeper *keeper)
{
	Follower *follower = follower_create(
		keeper->destination->id, remote_connect(node_lookup_in_xact(runtime.source->node_name)),
		keeper->target);

	/* A pass would record the new history, and so keep failover_check() from ever seeing it. */
	if (keeper->shapes != NIL &&
		strcmp(shapes_history(keeper->shapes), source_wal_history(follower->source)) != 0)
	{
		keeper->destination->capture->must_reconnect = true;
		ereport(ERROR,
				(errcode(ERRCODE_CONNECTION_FAILURE),
				 errmsg("node \"%s\" leads to another server now", runtime.source->node_name)));
	}
	follower->before_locking = end_slow_change;
	return follower;
}

/*
 * Give a destination of version 0.1 its first records.  That version left a table under its old
 * name when it was renamed, so such a table has to be loaded.
 */
static void
record_for_first_time(ShapeKeeper *keeper)
{
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem pass", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	List *renamed = NIL;
	ListCell *cell;

	follower_record_tables(create_follower(keeper), NIL);
	read_shapes(keeper);
	foreach(cell, keeper->progress->tables)
	{
		TableState *state = lfirst(cell);
		const Shape *shape = shape_find(keeper->shapes, state->source_oid);

		if (state->followed && shape != NULL && shape->applied != 0 &&
			strcmp(shape_name(shape), state->name) != 0)
		{
			state->followed = false;
			renamed = lappend(renamed, state);
		}
	}
	apply_progress_set_tables(keeper->target, keeper->destination->token, renamed, false);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}

/* Start to keep a target's shapes.  The caller has read "progress" under its record_lock(). */
ShapeKeeper *
shape_keeper_create(Destination *destination, Remote *target, ApplyProgress *progress)
{
	ShapeKeeper *keeper = palloc0(sizeof(ShapeKeeper));

	keeper->destination = destination;
	keeper->target = target;
	keeper->progress = progress;
	keeper->tables_context =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem maps", ALLOCSET_DEFAULT_SIZES);

	/* The loader reads the shapes until the destination's fiber cleans up after the session. */
	keeper->shapes_context = AllocSetContextCreate(destination->fiber_context, "pg_tandem shapes",
												   ALLOCSET_DEFAULT_SIZES);
	read_shapes(keeper);
	if (keeper->shapes == NIL)
		record_for_first_time(keeper);

	/* A load may have taken us past the message by which somebody has asked for a look. */
	if (runtime.look == NULL || runtime.look->lsn < progress->position.lsn)
		runtime_request_look();
	return keeper;
}

/* Is a failure one for which the rows of a table, or of any of a batch's, have to wait? */
static bool
failure_concerns(const SchemaChange *failure, Oid table, const Batch *batch)
{
	if (batch == NULL)
		return failure->table == table;
	for (int i = 0; i < batch->nsource_tables; i++)
		if (batch->source_tables[i] == failure->table)
			return true;
	return !OidIsValid(failure->table);
}

/*
 * Make a pass.  This ends the session if it has altered anything, and else reads the shapes again.
 * The failures are left in the current memory context.
 */
static void
run_pass(ShapeKeeper *keeper, InOrderPass *pass)
{
	Destination *destination = keeper->destination;
	FollowState *follow = &destination->follow;
	Follower *follower = create_follower(keeper);

	pass->position = keeper->progress->position.lsn;
	pass->carried_lsn = follow->shapes_lsn;

	/* Somebody may ask for another attempt while this one is under way. */
	if (pass->passed != NULL)
		follow->retry_at = DT_NOEND;
	record_lock(keeper->target);
	follow_in_order(follower, pass);
	remote_close(follower->source);

	/* Until the shapes are read again, we must assume that it has left something. */
	if (XLogRecPtrIsInvalid(follow->owed_since))
		follow->owed_since = pass->carried_lsn;
	if (pass->passed != NULL)
	{
		follow->pending_is_passed = true;
		follow->retry_delay = pass->failures != NIL ? next_schema_retry_delay(follow->retry_delay)
													: 0;
		if (follow->retry_at == DT_NOEND)
			follow->retry_at = TimestampTzPlusMilliseconds(
				GetCurrentTimestamp(), Max(follow->retry_delay, next_schema_retry_delay(0)));
		if (pass->failures == NIL)
			follow->shapes_lsn = Max(follow->shapes_lsn, pass->passed->lsn);
	}
	if (pass->has_altered)
		destination_end_session(destination, "the target's tables have been altered");
	read_shapes(keeper);
	record_unlock(keeper->target);
}

/*
 * Make a pass before the destination has got to the change.  Raise an error if the rows of a table,
 * or of a batch that was refused, need something that the pass could not do.
 */
static void
pass_for_rows(ShapeKeeper *keeper, Oid table, const Batch *refused)
{
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem pass", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	InOrderPass pass = {.after_refusal = refused != NULL};
	const Shape *shape;
	ListCell *cell;

	run_pass(keeper, &pass);
	shape = refused == NULL ? shape_find(keeper->shapes, table) : NULL;
	foreach(cell, pass.failures)
	{
		const SchemaChange *failure = lfirst(cell);

		/* A table may be held for the sake of its parent, or of a type. */
		if (failure_concerns(failure, table, refused) ||
			(shape != NULL && shape->applied != shape->version))
		{
			keeper->destination->failed_to_apply = true;
			follow_raise_failure(failure);
		}
	}
	if (shape != NULL && shape->is_held && shape->applied != shape->version)
		follow_raise_failure(&(SchemaChange) {
			.object = psprintf("table %s", shape_name(shape)),
			.error = "It needs a change of another table that the destination has not reached."});
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}

/* Create the index that a table's changes are waiting for; see stream/follow/lookup_index.c. */
static void
create_wanted_index(ShapeKeeper *keeper, Oid table)
{
	FollowState *follow = &keeper->destination->follow;
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem pass", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	Follower *follower = create_follower(keeper);

	keeper->tried_index = keeper->wanted_index;
	keeper->wanted_index = NULL;
	record_lock(keeper->target);
	end_slow_change(follower, list_make1_oid(follow->slow_relation));
	lookup_index_create(follower, table, keeper->tried_index, follow->shapes_lsn);
	read_shapes(keeper);
	record_unlock(keeper->target);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}

/* Make the pass that a change of a table needs.  The caller must then reset its tables. */
void
shape_keeper_pass_early(ShapeKeeper *keeper, Oid table)
{
	if (keeper->wanted_index != NULL)
		create_wanted_index(keeper, table);
	else
		pass_for_rows(keeper, table, NULL);
}

/* Has a table changed since the last pass, or has that pass failed for it? */
bool
shape_keeper_needs_pass(const ShapeKeeper *keeper, Oid table)
{
	const Shape *shape = shape_find(keeper->shapes, table);

	return shape != NULL && (shape->is_held || shape->version != look_version(runtime.look, table));
}

/* Return a followed table whose present shape the target lacks, or InvalidOid. */
Oid
shape_keeper_find_outdated(const ShapeKeeper *keeper)
{
	ListCell *cell;

	foreach(cell, keeper->progress->tables)
	{
		const TableState *state = lfirst(cell);
		const Shape *shape = shape_find(keeper->shapes, state->source_oid);
		int64 version = look_version(runtime.look, state->source_oid);

		if (state->followed && shape != NULL && version != 0 && shape->applied != version &&
			shape_keeper_needs_pass(keeper, shape->oid))
			return shape->oid;
	}
	return InvalidOid;
}

/* Has the source run without a restart since the destination's position was verified? */
static bool
source_is_as_verified(const Destination *destination)
{
	TimestampTz start_time = source_start_time(shared_remote_acquire(runtime.source));

	shared_remote_release(runtime.source);
	return start_time == destination->verified_start_time;
}

/*
 * Have a routed destination always be in the source's present shapes.  Call this after its routing
 * has been loaded.  If the source changes after that, the router ends the session.
 */
void
shape_keeper_keep_current(ShapeKeeper *keeper)
{
	Oid table;

	keeper->is_routed = true;

	/*
	 * A job that holds the destination relies on the target as it is, until a change is due.  And a
	 * source that was restored must not take the target's columns back with it.
	 */
	if (keeper->destination->has_stop_lsn || !source_is_as_verified(keeper->destination))
		return;
	runtime_take_look();
	if (OidIsValid(table = shape_keeper_find_outdated(keeper)))
		pass_for_rows(keeper, table, NULL);
	keeper->is_current = true;
}

/* Could a target refuse a change in this way because its definitions are older than the change? */
static bool
may_be_caused_by_definitions(const ApplyFailure *failure)
{
	return !sqlstate_is_retryable(failure->sqlstate) && !sqlstate_is_size_limit(failure->sqlstate);
}

/*
 * The target has refused a batch, whose last transaction is "xid".  Make a pass if the source's
 * definitions have changed, before any rule blames a row.
 */
bool
shape_keeper_after_refusal(ShapeKeeper *keeper, const Batch *batch, TransactionId xid,
						   const ApplyFailure *failure)
{
	bool has_changed;

	if (!may_be_caused_by_definitions(failure))
		return false;
	runtime_await_look(xid);
	if (runtime.look_number <= keeper->shapes_look)
		runtime_take_look();

	has_changed = shape_keeper_needs_pass(keeper, InvalidOid) ||
				  batch->nsource_tables == BATCH_MAX_TABLES;
	for (int i = 0; i < batch->nsource_tables; i++)
		has_changed |= shape_keeper_needs_pass(keeper, batch->source_tables[i]);
	if (has_changed)
		pass_for_rows(keeper, InvalidOid, batch);
	return has_changed;
}

/*
 * The target has refused a transaction although it has the source's definitions.  Return the states
 * of those of its tables that may have had others for a while, which took its rows.
 */
List *
shape_keeper_loosened_tables(const ShapeKeeper *keeper, const Batch *batch,
							 const ApplyFailure *failure)
{
	List *states = NIL;

	if (batch->ntransactions > 1 || !may_be_caused_by_definitions(failure))
		return NIL;
	for (int i = 0; i < batch->nsource_tables; i++)
	{
		const Shape *shape = shape_find(keeper->shapes, batch->source_tables[i]);
		TableState *state =
			apply_progress_followed_table(keeper->progress, batch->source_tables[i]);

		if (shape == NULL || state == NULL || state->shared)
			continue;

		/* Nothing tells any more what definitions a table has had before it was dropped. */
		if ((shape->was_loosened && batch->last_commit < shape->until) ||
			look_version(runtime.look, shape->oid) == 0)
			states = lappend(states, state);
	}
	return states;
}

/*
 * Does the latest look show anything that calls for a pass?  If it does not, record the new
 * filenodes of the tables that have been truncated or vacuumed, so that those are not taken for a
 * conversion.
 */
static bool
look_calls_for_pass(ShapeKeeper *keeper)
{
	const Shape *rest = shape_find(keeper->shapes, InvalidOid);
	bool differs = list_length(keeper->shapes) != runtime.look->ntables ||
				   strcmp(rest->relname, follow_read_settings(keeper->destination->id)) != 0;
	List *moved = NIL;
	ListCell *cell;

	foreach(cell, keeper->shapes)
	{
		Shape *shape = lfirst(cell);
		const TableVersion *table = look_find(runtime.look, shape->oid);

		if (table == NULL || shape->is_held || shape->version != table->version)
			differs = true;
		else if (shape->applied == table->version && shape->filenode != table->filenode)
		{
			shape->filenode = table->filenode;
			moved = lappend(moved, shape);
		}
	}
	if (moved != NIL)
		record_filenodes(keeper->target, keeper->destination->token, moved);
	return differs;
}

/* Keep the latest look, and find the LSN from which the destination will have passed it. */
static void
make_look_pending(Destination *destination)
{
	FollowState *follow = &destination->follow;
	Look *look = look_copy(runtime.look, GetMemoryChunkContext(destination));
	Remote *source;

	if (follow->pending != NULL)
		pfree(follow->pending);
	follow->pending = look;

	/* It counts only once it has its LSN. */
	follow->pending_is_passed = true;
	follow->retry_at = 0;
	source = shared_remote_acquire(runtime.source);
	follow->pending_lsn = source_emit_empty_transaction(source, runtime.stream->publication);
	shared_remote_release(runtime.source);
	follow->pending_is_passed = false;
}

/* Compare the shapes with the latest look, unless that has been done. */
static void
check_latest_look(ShapeKeeper *keeper)
{
	FollowState *follow = &keeper->destination->follow;
	int64 changes = runtime.look_changes;
	XLogRecPtr lsn = runtime.look->lsn;

	if (keeper->checked_look == runtime.look_number)
		return;
	keeper->checked_look = runtime.look_number;
	if (keeper->checked_changes == changes || !look_calls_for_pass(keeper))
	{
		keeper->checked_changes = changes;
		follow->shapes_lsn = Max(follow->shapes_lsn, lsn);
	}
	else if (runtime.look_number <= keeper->shapes_look)
		runtime_request_look();
	else if (follow->pending == NULL || !looks_are_equal(follow->pending, runtime.look) ||
			 GetCurrentTimestamp() >= follow->retry_at)
		make_look_pending(keeper->destination);
}

/* Make a pass if the destination has passed a look that calls for one. */
bool
shape_keeper_between_batches(ShapeKeeper *keeper)
{
	Destination *destination = keeper->destination;
	FollowState *follow = &destination->follow;
	MemoryContext work;
	MemoryContext caller;

	if (follow->retry_delay > 0 && follow->retry_at != 0 &&
		GetCurrentTimestamp() >= follow->retry_at)
	{
		follow->retry_at = 0;
		runtime_request_look();
	}
	if (runtime.look != NULL && (follow->pending == NULL || follow->pending_is_passed))
		check_latest_look(keeper);
	if (follow->pending == NULL || follow->pending_is_passed || destination->has_stop_lsn)
		return false;
	if (destination->position < follow->pending_lsn)
	{
		destination->flush_position = true;
		return false;
	}

	work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem pass", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(work);
	run_pass(keeper, &(InOrderPass) {.passed = follow->pending});
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
	return true;
}
