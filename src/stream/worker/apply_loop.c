/*-------------------------------------------------------------------------
 * apply_loop.c
 *	  Apply a destination's changes, one batch after another.
 *
 * Each turn of the loop creates a Batch and ends it.  The reader says which
 * changes the batch takes.  They are written a chunk at a time, through the
 * destination's routers if it has any.  Then the batch is committed, or it is
 * rolled back and retry.c says how to go on.
 *
 * The loop ends only by an error, which ends the session (session.c).
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/worker/batch_reader.h"
#include "stream/worker/failover_check.h"
#include "stream/worker/fibers.h"
#include "stream/worker/retry.h"
#include "stream/worker/worker_catalog.h"

/*
 * A position that has only passed the WAL of other tables is written this often, and more rarely if
 * it has passed little.  It must be written at all, or the slot could not be advanced.
 */
#define IDLE_WRITE_MS 1000
#define QUIET_WRITE_MS 5000
#define QUIET_BYTES 4096

/*
 * The target's tables are described again this often, and sooner after a failure.  The interval
 * grows with their number, or a stream of thousands of tables would do nothing else.
 */
#define DESCRIBE_INTERVAL_MS 30000
#define TABLES_PER_DESCRIBE_INTERVAL 500
#define DESCRIBE_AFTER_FAILURE_MS 1000

typedef struct ApplyLoop
{
	Destination *destination;
	Remote *target;
	List *rules;
	BatchReader reader;
	ShapeKeeper *keeper;
	Oid awaited_table;	  /* a change of this table has ended the batch, as it needs a pass */
	ChangeRouter *router; /* NULL if the target gets every row as it is */
	Applier *applier;
	TimestampTz described_at; /* when the cached tables were last thrown away */
	TimestampTz committed_at; /* when the last batch was committed */
} ApplyLoop;

/* Have each table described again when it is next needed.  No batch may have written anything. */
static void
reset_tables(ApplyLoop *loop)
{
	applier_reset_tables(loop->applier);
	if (loop->router != NULL)
		change_router_reset_tables(loop->router);
	shape_keeper_reset_tables(loop->keeper);
	loop->destination->follow.target_was_altered = false;
	loop->described_at = GetCurrentTimestamp();
}

/* Attach the reader to a queue.  The cached tables point into the former one, so they go first. */
static void
attach_reader(ApplyLoop *loop)
{
	reset_tables(loop);
	batch_reader_attach(&loop->reader);
	failover_check(loop->destination, loop->target);
}

/*
 * Record on the target that some tables are no longer followed, and end the session.  The next one
 * ignores their changes, and the loader has them resynced.  "tables" is a list of TableState.
 */
static void
stop_following(ApplyLoop *loop, List *tables, const char *reason)
{
	Destination *destination = loop->destination;

	if (destination->batch->state == BATCH_OPEN)
		applier_rollback(loop->applier, destination->batch);
	apply_progress_set_tables(loop->target, destination->token, tables, false);
	destination_end_session(destination, reason);
}

/* Likewise, when a schema change is why their changes cannot be applied. */
static void
resync_for_schema_change(ApplyLoop *loop, List *tables, const char *reason)
{
	ListCell *cell;

	foreach(cell, tables)
		if (look_find(runtime.look, ((TableState *) lfirst(cell))->source_oid) != NULL)
			schema_changes_add_resync(loop->destination->id, lfirst(cell));
	stop_following(loop, tables, reason);
}

/* A table that was loaded under another routing holds the wrong rows.  A new session sees to it. */
static bool
router_follows_callback(void *arg, const ChangeTable *table, Oid signature)
{
	ApplyLoop *loop = arg;
	TableState *state = applier_followed_table(loop->applier, table);

	if (state != NULL && state->routing != signature)
		destination_end_session(loop->destination,
								psprintf("the routing of table %s has changed", table->name));
	return state != NULL;
}

/* A new session loads the routing again. */
static void
router_restart_callback(void *arg)
{
	destination_end_session(((ApplyLoop *) arg)->destination, "a source table has been altered");
}

/* The router can no longer tell which rows of some source tables the target is to have. */
static void
router_resync_callback(void *arg, List *oids)
{
	ApplyLoop *loop = arg;
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, loop->destination->progress->tables)
	{
		TableState *state = lfirst(cell);

		if (state->followed && list_member_oid(oids, state->source_oid))
			tables = lappend(tables, state);
	}
	if (tables != NIL)
		stop_following(loop, tables, "a routed table needs a resync");
}

/*
 * A table's changes have a column that both nodes have dropped, or the table itself is gone.  A
 * resync takes the place of those changes, except in a shared table, which cannot have one.
 */
static void
outdated_table_callback(void *arg, TableState *table, TableInfo *on_target)
{
	ApplyLoop *loop = arg;
	TablePair pair = {.target = on_target};

	if (on_target == NULL || shared_tables_filter_pairs(loop->target, list_make1(&pair)) == NIL)
		stop_following(loop, list_make1(table),
					   psprintf("table %s has been altered or dropped on both nodes", table->name));
}

/* Return the method for the transaction that the reader is in, or has just left. */
static ApplyMethod
current_method(const ApplyLoop *loop)
{
	return retry_method_for(loop->destination, loop->reader.place.transaction.commit_lsn);
}

/*
 * Apply or skip changes one by one.  They all stem from the source's change that was read last, so
 * those that are skipped are recorded under its number.
 */
static ApplyFailure *
write_one_by_one(ApplyLoop *loop, Batch *batch, List *changes)
{
	Destination *destination = loop->destination;
	const ReadPlace *place = &loop->reader.place;
	ApplyFailure skip_reason = {.sqlstate = destination->retry.skip_sqlstate,
								.message = destination->retry.skip_message};
	bool can_shrink = destination->split_transactions && batch->nchanges > 1;
	ApplyFailure *failure;
	ListCell *cell;

	foreach(cell, changes)
	{
		if (current_method(loop) == APPLY_SKIP)
			apply_skip_change(loop->applier, batch, lfirst(cell), &skip_reason);
		else if ((failure = apply_change_by_row(loop->applier, batch, lfirst(cell), can_shrink)))
			return failure;
	}
	foreach(cell, batch->skipped)
		record_exception(destination, place->transaction.commit_lsn, place->ordinal, lfirst(cell));
	batch->skipped = NIL;
	return NULL;
}

/* Write changes as the target is to get them, by the method that their transaction has. */
static ApplyFailure *
write_changes(ApplyLoop *loop, Batch *batch, List *changes, bool commit_follows)
{
	List *truncated = applier_partly_truncated(loop->applier, changes);

	if (truncated != NIL)
		stop_following(loop, truncated, "a hash partition was truncated");
	if (current_method(loop) == APPLY_IN_BATCH)
		return apply_changes_in_batch(loop->applier, batch, changes, commit_follows);
	return write_one_by_one(loop, batch, changes);
}

/*
 * Route the chunk, and write what comes of it.  One change of a parent table can move any number of
 * rows, so the router returns them a part at a time.
 */
static ApplyFailure *
write_routed_chunk(ApplyLoop *loop, Batch *batch, bool commit_follows)
{
	const Destination *destination = loop->destination;
	XLogRecPtr commit_lsn = loop->reader.place.transaction.commit_lsn;
	bool before_stop_lsn = destination->has_stop_lsn && commit_lsn < destination->stop_lsn;

	/* Deleting an outdated row to free its unique value is safe only if no foreign key acts. */
	bool make_room = loop->target->replica_role && current_method(loop) == APPLY_BY_ROW;
	List *changes = change_router_begin(loop->router, batch->chunk, make_room,
										before_stop_lsn ? destination->stop_snapshot : NULL);
	ApplyFailure *failure = NULL;

	while (changes != NIL)
	{
		bool is_last = !change_router_has_more(loop->router);

		failure = write_changes(loop, batch, changes, commit_follows && is_last);
		if (failure != NULL || is_last)
			break;
		batch_clear_chunk(batch);
		changes = change_router_next(loop->router);
	}
	change_router_end(loop->router);
	return failure;
}

/*
 * End the session if the destination's routing is out of date.  The control fiber notices a new
 * router or mask only at its next turn, and changes that were committed after it may have arrived
 * by then.  So a node that is in a group looks before each write.
 */
static void
require_current_routing(ApplyLoop *loop)
{
	if (loop->target->node->node_group == NULL ||
		!destination_routing_has_changed(loop->destination))
		return;
	runtime_refresh();
	destination_end_session(loop->destination, "the routing has changed");
}

/*
 * Write the batch's chunk, if it has any change.  With "commit_follows", its statements may be left
 * in the pipeline, so its memory is kept.  It is also kept after a failure, which is stored in it.
 */
static ApplyFailure *
write_chunk(ApplyLoop *loop, Batch *batch, bool commit_follows)
{
	MemoryContext caller = MemoryContextSwitchTo(batch->chunk_context);
	ApplyFailure *failure = NULL;

	if (batch->chunk != NIL)
	{
		require_current_routing(loop);
		if (loop->router != NULL)
			failure = write_routed_chunk(loop, batch, commit_follows);
		else
			failure = write_changes(loop, batch, batch->chunk, commit_follows);
	}
	MemoryContextSwitchTo(caller);

	batch_reader_begin_chunk(&loop->reader);
	if (failure == NULL && !commit_follows)
		batch_clear_chunk(batch);
	return failure;
}

/* Can a change of the source have any effect on the target? */
static bool
change_concerns_target(ApplyLoop *loop, const Change *change)
{
	if (loop->router != NULL)
		return change_router_needs_change(loop->router, change);
	for (int i = 0; i < change->ntables; i++)
		if (applier_followed_table(loop->applier, change->tables[i]) != NULL)
			return true;
	return false;
}

/* Return a change in the shape that the target has, or NULL if the target needs another first. */
static const Change *
translate_change(ApplyLoop *loop, Batch *batch, const Change *change)
{
	MemoryContext caller = MemoryContextSwitchTo(batch->chunk_context);
	Oid table;
	ShapeVerdict verdict = shape_keeper_translate(
		loop->keeper, &change, loop->reader.place.transaction.commit_lsn, &table);

	MemoryContextSwitchTo(caller);

	/* If the table has been dropped, its copy is to keep the changes of earlier transactions. */
	if (verdict == SHAPE_IS_LOST && batch->ntransactions <= 1)
		resync_for_schema_change(
			loop, list_make1(apply_progress_followed_table(loop->destination->progress, table)),
			"the columns of a change cannot be told");
	if (verdict == SHAPE_FITS)
		return change;
	loop->awaited_table = table;
	return NULL;
}

/* Add a change to the batch if it concerns the target, and write the chunk if that is due. */
static ApplyFailure *
add_change(ApplyLoop *loop, Batch *batch, const Change *change)
{
	if (!change_concerns_target(loop, change))
		return NULL;
	batch_add_change(batch, change);
	if (loop->router != NULL)
		change_router_note_transaction(loop->router, loop->reader.place.transaction.xid);

	if (current_method(loop) != APPLY_IN_BATCH ||
		batch_reader_chunk_is_full(&loop->reader, batch))
		return write_chunk(loop, batch, false);
	return NULL;
}

/*
 * Read and write a batch, up to its commit.  Returns the first failure, or NULL.  *cut_off is set
 * if the source's connection has ended in the middle of the batch, or if a change needs a pass.
 */
static ApplyFailure *
write_batch(ApplyLoop *loop, Batch *batch, bool *cut_off)
{
	ApplyFailure *failure = NULL;
	const Change *change;

	*cut_off = false;
	batch_reader_begin_batch(&loop->reader, batch);
	while (failure == NULL)
	{
		switch (batch_reader_next(&loop->reader, batch, &change))
		{
			case READ_CHANGE:
				if ((change = translate_change(loop, batch, change)) == NULL)
				{
					*cut_off = true;
					return NULL;
				}
				failure = add_change(loop, batch, change);
				break;
			case READ_QUEUE_FULL:
				if ((failure = write_chunk(loop, batch, false)) == NULL)
					batch_reader_release_chunk(&loop->reader);
				break;
			case READ_QUEUE_CLOSED:
				*cut_off = true;
				return NULL;
			case READ_END_OF_BATCH:
				return write_chunk(loop, batch, batch->nchanges > 0);
		}
	}
	return failure;
}

/* Commit a batch on the target, and move the destination's position. */
static ApplyFailure *
commit_batch(ApplyLoop *loop, Batch *batch)
{
	Destination *destination = loop->destination;
	MemoryContext caller = MemoryContextSwitchTo(batch->chunk_context);
	ApplyFailure *failure;

	/* Once the target has committed, tandem.exception has the only copy of a skipped change. */
	if (batch->has_skipped)
		catalog_flush();
	failure = applier_commit(loop->applier, batch);
	MemoryContextSwitchTo(caller);
	if (failure != NULL)
		return failure;

	ereport(DEBUG2,
			(errmsg_internal("pg_tandem %s committed " INT64_FORMAT " changes, up to %s",
							 destination_log_name(destination), batch->nchanges,
							 lsn_text(batch->end.lsn))));
	destination->position = batch->end.lsn;

	/* A part of a transaction changes the counters, but not that LSN. */
	destination->must_report = true;
	loop->committed_at = GetCurrentTimestamp();
	if (loop->committed_at < runtime.hurry_until)
		fiber_wake(runtime.control);
	return NULL;
}

/* A batch was cut off by a change that needs a pass.  The earlier transactions come first. */
static void
make_awaited_pass(ApplyLoop *loop, const Batch *batch)
{
	Oid table = loop->awaited_table;

	loop->awaited_table = InvalidOid;
	if (batch->ntransactions > 1)
		loop->destination->retry.end_before = batch->last_commit;
	else
		shape_keeper_pass_early(loop->keeper, table);
	reset_tables(loop);
}

/* The target has refused a batch.  See if a schema change explains that, before a rule does. */
static void
consider_schema_changes(ApplyLoop *loop, const Batch *batch, const ApplyFailure *failure)
{
	List *loosened;

	if (shape_keeper_after_refusal(loop->keeper, batch, loop->reader.place.transaction.xid,
								   failure))
		loop->described_at = 0;
	if ((loosened = shape_keeper_loosened_tables(loop->keeper, batch, failure)) != NIL)
		resync_for_schema_change(loop, loosened, "a table has had other constraints for a while");
}

/* Roll a batch back, and get ready to read it again.  "failure" is NULL if it was cut off. */
static void
abort_batch(ApplyLoop *loop, Batch *batch, const ApplyFailure *failure)
{
	bool needs_pass = OidIsValid(loop->awaited_table);

	applier_rollback(loop->applier, batch);
	if (batch->has_skipped)
		delete_uncommitted_exceptions(loop->destination, loop->reader.start.position);
	if (needs_pass)
		make_awaited_pass(loop, batch);
	if (failure != NULL)
	{
		int category = ERRCODE_TO_CATEGORY(failure->sqlstate);

		consider_schema_changes(loop, batch, failure);
		retry_after_failure(loop->destination, batch, loop->rules, failure);

		/*
		 * The cause may be that a table of the target is no longer as we described it.  If a column
		 * has been widened, a value fails the cast to its former type.
		 */
		if (category == ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION ||
			category == ERRCODE_DATA_EXCEPTION ||
			TimestampDifferenceExceeds(loop->described_at, GetCurrentTimestamp(),
									   DESCRIBE_AFTER_FAILURE_MS))
			reset_tables(loop);
	}
	if (!batch_reader_rewind(&loop->reader) || (failure == NULL && !needs_pass))
		attach_reader(loop);
}

/* Is it time to commit an empty batch, only to move the position? */
static bool
position_is_due(const ApplyLoop *loop, const Batch *batch)
{
	const Destination *destination = loop->destination;
	XLogRecPtr lsn = batch->end.lsn;

	if (lsn <= destination->position)
		return false;
	if (destination->flush_position || (destination->has_stop_lsn && lsn == destination->stop_lsn))
		return true;
	return TimestampDifferenceExceeds(loop->committed_at, GetCurrentTimestamp(),
									  lsn - destination->position < QUIET_BYTES ? QUIET_WRITE_MS
																				: IDLE_WRITE_MS);
}

/* The batch has no change, so write its position if that is due, or else wait for more. */
static void
finish_empty_batch(ApplyLoop *loop, Batch *batch)
{
	Destination *destination = loop->destination;
	ApplyFailure *failure;

	destination->read_position = batch->end;
	destination->read_position_base = destination->position;
	if (position_is_due(loop, batch))
	{
		destination->flush_position = false;
		if ((failure = commit_batch(loop, batch)) != NULL)
			retry_raise_failure(destination, batch, failure, NULL);
	}
	else if (destination->cursor.queue->closed)
		attach_reader(loop);
	else
	{
		if (loop->router != NULL)
			change_router_idle(loop->router);
		if (!batch_reader_wait(&loop->reader))
			attach_reader(loop);
	}
}

/* Take a new batch to its end. */
static void
run_batch(ApplyLoop *loop, Batch *batch)
{
	int intervals = 1 + applier_cached_tables(loop->applier) / TABLES_PER_DESCRIBE_INTERVAL;
	ApplyFailure *failure;
	bool cut_off;

	if (shape_keeper_between_batches(loop->keeper) ||
		loop->destination->follow.target_was_altered ||
		TimestampDifferenceExceeds(loop->described_at, GetCurrentTimestamp(),
								   intervals * DESCRIBE_INTERVAL_MS))
		reset_tables(loop);

	failure = write_batch(loop, batch, &cut_off);
	if (failure == NULL && !cut_off && batch->nchanges > 0)
		failure = commit_batch(loop, batch);

	if (failure != NULL || cut_off)
		abort_batch(loop, batch, failure);
	else if (batch->nchanges == 0)
		finish_empty_batch(loop, batch);
	else
		retry_after_success(loop->destination);
}

/*
 * Apply changes until an error or an interrupt ends the session.  destination->progress must have
 * been read over "target".  "routing" is NULL if the target gets every row as it is.
 *
 * The destination owns each batch.  If an error ends the session, the batch is left there, for
 * retry_after_error() to look at and for session.c to free.
 */
void
apply_loop_run(Destination *destination, Remote *target, Routing *routing, ShapeKeeper *keeper)
{
	ApplyLoop loop = {.destination = destination, .target = target, .keeper = keeper};
	MemoryContext session_context = CurrentMemoryContext;

	loop.rules = fetch_rules(destination);
	loop.applier = applier_create(target, destination->progress,
								  &(ApplyOptions) {destination->use_sets, loop.rules,
												   runtime.source, outdated_table_callback, &loop});
	if (routing != NULL)
		loop.router = change_router_create(
			routing, node_lookup_in_xact(runtime.source->node_name),
			&(ChangeRouterCallbacks) {router_follows_callback, router_restart_callback,
									  router_resync_callback, &loop});
	batch_reader_init(&loop.reader, destination);
	if (state_is_retrying(destination->cached.state) && !destination->failed_to_apply)
		destination_report_event(destination, DEST_EVENT_RECOVERED, NULL);
	attach_reader(&loop);

	for (;;)
	{
		destination->batch = batch_create(destination->fiber_context,
										  destination->progress->position);
		MemoryContextSwitchTo(destination->batch->context);
		run_batch(&loop, destination->batch);
		MemoryContextSwitchTo(session_context);
		batch_free(destination->batch);
		destination->batch = NULL;
	}
}
