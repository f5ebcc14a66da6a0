/*-------------------------------------------------------------------------
 * apply_loop.c
 *	  Feed a destination from its capture's log, a batch to a target transaction.
 *
 * A batch takes whatever whole transactions have arrived, so it grows only under
 * load.  It is written in chunks, so its size costs no memory.  When it fails it is
 * rolled back and read again, at the pace that retry.c sets.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "apply/apply.h"
#include "base/catalog.h"
#include "base/text.h"
#include "stream/worker/apply_loop.h"

#define CHUNK_BYTES (2 * 1024 * 1024)
#define WAIT_MS 250

/* A position that only passes other people's WAL is written this often, and more rarely if that is little. */
#define IDLE_WRITE_MS 1000
#define QUIET_WRITE_MS 5000
#define QUIET_BYTES 4096

/* What the target's tables are like is found out again this often, and sooner after a failure. */
#define DESCRIBE_INTERVAL_MS 30000
#define TABLES_PER_DESCRIBE_INTERVAL 500
#define DESCRIBE_AFTER_FAILURE_MS 1000

static void
keep_skipped(void *arg, const Change *change, const char *table_name, const TableInfo *target, const ApplyFailure *why)
{
	Feed *feed = arg;

	exception_save(feed->destination->id, feed->place.transaction.commit_lsn, feed->place.ordinal, change, table_name, target, why);
	feed->skipped = true;
}

static void
describe_again(Feed *feed)
{
	applier_forget_tables(feed->applier);
	if (feed->router != NULL)
		change_router_reset_tables(feed->router);
	feed->described_at = GetCurrentTimestamp();
}

/* Put the cursor into a log that has the batch's start, having the slot read again if need be.  Returns from where it is needed. */
static XLogRecPtr
await_log(Feed *feed)
{
	Destination *destination = feed->destination;
	Capture *capture = destination->capture;
	const ApplyPosition *start = &feed->start.position;
	XLogRecPtr from;

	if (feed->cursor->log != NULL && feed->cursor->log != capture->log)
		cursor_detach(feed->cursor);
	feed->cursor->parked = true;

	destination->wanted = start->lsn;
	for (;;)
	{
		from = witness_needs_from(destination, start);
		if (capture->log != NULL && capture->log->floor <= from)
			break;
		if (capture->log != NULL && capture->confirmed > start->lsn)
			destination_raise_lost(destination, psprintf("The target is at %s, but its slot has moved on to %s",
														 lsn_text(start->lsn), lsn_text(capture->confirmed)));
		capture->restart |= capture->log != NULL;
		fiber_wake(capture->fiber);
		(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS);
	}
	destination->wanted = InvalidXLogRecPtr;
	cursor_attach(feed->cursor, capture->log);
	feed->cursor->parked = feed->cursor->displaced = false;
	return from;
}

/* Go to the batch's start. */
static void
attach(Feed *feed)
{
	/* The descriptions point into the old log. */
	describe_again(feed);
	while (!witness_hear(feed->destination, &feed->start.position, await_log(feed)))
		continue;
	feed->start.inside = false;
	feed->place = feed->start;
}

/* Write some of the target's changes, at the pace that their transaction has. */
static ApplyFailure *
write_changes(Feed *feed, List *changes, bool commit_follows)
{
	Pacing *pacing = feed->pacing;
	XLogRecPtr commit = feed->place.transaction.commit_lsn;
	ApplyFailure *failure = NULL;
	ListCell *cell;

	if (applier_leave_truncated(feed->applier, changes, feed->destination->token))
	{
		destination_restart(feed->destination);
		ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg("a hash partition was truncated")));
	}
	if (commit != pacing->skipped_commit && commit != pacing->careful_commit)
		return apply_fast(feed->applier, changes, commit_follows);
	foreach(cell, changes)
	{
		if (commit == pacing->skipped_commit)
			apply_skip(feed->applier, lfirst(cell), &(ApplyFailure) {.sqlstate = pacing->skipped_sqlstate, .message = pacing->skipped_message});
		else if ((failure = apply_carefully(feed->applier, lfirst(cell), feed->destination->split_transactions && feed->changes > 1)) != NULL)
			break;
	}
	return failure;
}

/* One change of a parent can move any number of rows, so a router gives them a part at a time. */
static ApplyFailure *
write_routed(Feed *feed, List *changes, bool commit_follows)
{
	const Destination *destination = feed->destination;
	bool before_gate = destination->gated && feed->place.transaction.commit_lsn < destination->gate;
	bool make_room = feed->as_replica && feed->place.transaction.commit_lsn == feed->pacing->careful_commit;
	ApplyFailure *failure = NULL;

	for (changes = change_router_begin(feed->router, changes, make_room, before_gate ? destination->gate_snapshot : NULL); changes != NIL; changes = change_router_next(feed->router))
	{
		bool is_last = !change_router_has_more(feed->router);

		if ((failure = write_changes(feed, changes, commit_follows && is_last)) != NULL || is_last)
			break;
		MemoryContextReset(feed->chunk_context);
	}
	change_router_end(feed->router);
	return failure;
}

/*
 * The control fiber notices a new router or mask only at its next turn, and changes that were
 * committed after it may have arrived by then.  So a node in a group looks before each write.
 */
static void
require_current_routing(Feed *feed)
{
	Destination *destination = feed->destination;

	if (feed->target->node->node_group == NULL ||
		catalog_query("SELECT FROM tandem.destination_routing"
					  " WHERE destination_id = $1::bigint AND version <> $2",
					  2, destination->id, destination->routing_version)
				->count == 0)
		return;
	follow_destinations();
	destination_restart(destination);
	ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg("the routing has changed")));
}

static ApplyFailure *
flush_chunk(Feed *feed, bool commit_follows)
{
	MemoryContext caller = MemoryContextSwitchTo(feed->chunk_context);
	ApplyFailure *failure = NULL;

	if (feed->chunk != NIL)
	{
		require_current_routing(feed);
		failure = (feed->router != NULL ? write_routed : write_changes)(feed, feed->chunk, commit_follows);
	}
	MemoryContextSwitchTo(caller);
	feed->chunk = NIL;
	feed->chunk_offset = feed->cursor->last->offset;
	if (failure == NULL && !commit_follows)
		MemoryContextReset(feed->chunk_context);
	return failure;
}

static bool
follows(Feed *feed, const ChangeTable *table)
{
	if (applier_leave_former_name(feed->applier, table, feed->destination->token))
	{
		destination_restart(feed->destination);
		ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg("table %s has been renamed", table->name)));
	}
	return applier_follows(feed->applier, table);
}

/* A table whose signature has changed holds the wrong rows, which a new session will see to. */
static bool
target_follows(void *arg, const ChangeTable *table, Oid signature)
{
	Feed *feed = arg;

	if (!follows(feed, table))
		return false;
	if (applier_routing(feed->applier, table) != signature)
	{
		destination_restart(feed->destination);
		ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg("the routing of table %s has changed", table->name)));
	}
	return true;
}

/* A new session loads the routing afresh. */
static void
start_over(void *arg)
{
	destination_restart(((Feed *) arg)->destination);
	ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg("a source table has been altered")));
}

/* Stop following some of the source's tables, so that the loader has them resynced. */
static void
give_up_tables(void *arg, List *oids)
{
	Feed *feed = arg;
	List *members = NIL;
	ListCell *cell;

	foreach(cell, feed->destination->ledger->tables)
	{
		TableState *member = lfirst(cell);

		if (member->followed && list_member_oid(oids, member->source_oid))
			members = lappend(members, member);
	}
	if (members == NIL)
		return;
	applier_rollback(feed->applier);
	apply_progress_set_tables(feed->target, feed->destination->token, members, false);
	start_over(feed);
}

static bool
concerns_target(Feed *feed, const Change *change)
{
	if (feed->router != NULL)
		return change_router_needs_change(feed->router, change);
	for (int i = 0; i < change->ntables; i++)
		if (follows(feed, change->tables[i]))
			return true;
	return false;
}

static void
note_table(Feed *feed, Oid table)
{
	for (int i = 0; i < feed->ntables; i++)
		if (feed->tables[i] == table)
			return;
	feed->tables[feed->ntables++] = table;
}

static ApplyFailure *
take_change(Feed *feed, const Change *change)
{
	Place *place = &feed->place;
	XLogRecPtr commit = place->transaction.commit_lsn;
	MemoryContext caller;

	if (++place->ordinal <= place->position.partial_changes && commit == place->position.partial_commit)
		return NULL;
	if (!concerns_target(feed, change))
		return NULL;

	feed->changes++;
	for (int i = 0; i < change->ntables && feed->ntables < BATCH_TABLES; i++)
		note_table(feed, change->tables[i]->oid);
	feed->wrote = true;
	if (feed->router != NULL)
		change_router_note_transaction(feed->router, place->transaction.xid);
	caller = MemoryContextSwitchTo(feed->chunk_context);
	feed->chunk = lappend(feed->chunk, unconstify(Change *, change));
	MemoryContextSwitchTo(caller);

	/* A skipped change is recorded under its own number.  A batch that is just full stays one chunk, to go with its commit. */
	if (commit == feed->pacing->skipped_commit || commit == feed->pacing->careful_commit ||
		list_length(feed->chunk) > feed->destination->max_changes || feed->cursor->last->offset - feed->chunk_offset >= CHUNK_BYTES)
		return flush_chunk(feed, false);
	return NULL;
}

/* May this transaction be the next of the batch? */
static bool
joins_batch(const Feed *feed, const Transaction *next)
{
	const Pacing *pacing = feed->pacing;

	if (!feed->wrote)
		return true;
	return next->changes > 0 && feed->ntables < BATCH_TABLES && next->commit_lsn != pacing->careful_commit && next->commit_lsn != pacing->skipped_commit &&
		   pacing->last_commit > pacing->single_through && pacing->last_commit != pacing->careful_commit &&
		   pacing->last_commit != pacing->skipped_commit && feed->changes + next->changes <= pace_batch_limit(feed) &&
		   next->end_offset - feed->first_offset <= (uint64) feed->destination->max_bytes;
}

/* Until something is written, the batch has not begun. */
static void
move_start(Feed *feed)
{
	feed->start = feed->place;
	feed->changes = feed->ntables = 0;
	feed->pacing->transactions = feed->place.inside;
	feed->first_offset = feed->chunk_offset = feed->cursor->last->offset;
	feed->wrote = feed->skipped = false;
	feed->rewindable = true;
	cursor_move_anchor(feed->cursor);
}

/* Go on to the next transaction of the batch.  Returns false if it has no more. */
static bool
enter_transaction(Feed *feed)
{
	const Destination *destination = feed->destination;
	XLogRecPtr bound = destination->gated ? destination->gate : PG_UINT64_MAX;
	Cursor *cursor = feed->cursor;
	Place *place = &feed->place;
	Entry *next;

	while ((next = cursor->last->next) != NULL && (next->kind != ENTRY_BEGIN || next->begin.commit_lsn < place->position.lsn))
		cursor->last = next;
	if (next == NULL || next->begin.commit_lsn >= bound)
		place->position.lsn = Max(place->position.lsn, next != NULL ? bound : Min(bound, cursor->log->received));
	if (!feed->wrote)
		move_start(feed);
	if (next == NULL || next->begin.commit_lsn >= bound || !joins_batch(feed, &next->begin))
		return false;

	cursor->last = next;
	place->inside = true;
	place->transaction = next->begin;
	place->ordinal = 0;
	feed->pacing->transactions++;
	feed->pacing->last_commit = next->begin.commit_lsn;
	return true;
}

static bool
must_split(const Feed *feed)
{
	return feed->destination->split_transactions && feed->wrote && feed->cursor->last->next->kind == ENTRY_CHANGE &&
		   (feed->changes >= pace_batch_limit(feed) || feed->ntables == BATCH_TABLES ||
			feed->cursor->last->offset - feed->first_offset >= (uint64) feed->destination->max_bytes);
}

/* Wait for more of a transaction.  If it does not fit in the log, its start must go. */
static ApplyFailure *
await_more(Feed *feed)
{
	ApplyFailure *failure;

	if (!log_is_full(feed->cursor->log) || feed->cursor->anchor == feed->cursor->last)
	{
		(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS);
		return NULL;
	}
	if (feed->cursor->anchor->offset > feed->cursor->log->head->offset)
	{
		/* It is somebody else who keeps the log full. */
		(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS / 10);
		return NULL;
	}
	if ((failure = flush_chunk(feed, false)) != NULL)
		return failure;
	feed->rewindable = false;
	cursor_move_anchor(feed->cursor);
	return NULL;
}

/* Read and write one batch, up to its commit.  *cut_off is set if the log ends inside it. */
static ApplyFailure *
write_batch(Feed *feed, bool *cut_off)
{
	Cursor *cursor = feed->cursor;
	Place *place = &feed->place;
	ApplyFailure *failure = NULL;

	while (failure == NULL && (place->inside || enter_transaction(feed)))
	{
		Entry *next = cursor->last->next;

		if (next == NULL && (*cut_off = cursor->log->closed))
			return NULL;
		if (next == NULL)
			failure = await_more(feed);
		else if (must_split(feed))
		{
			place->position.partial_commit = place->position.last_commit = place->transaction.commit_lsn;
			place->position.last_commit_time = place->transaction.committed_at;
			place->position.partial_changes = place->ordinal;
			break;
		}
		else if ((cursor->last = next)->kind == ENTRY_CHANGE)
			failure = take_change(feed, &next->change);
		else
		{
			place->position = (ApplyPosition) {.lsn = next->end_lsn, .last_commit = place->transaction.commit_lsn, .last_commit_time = place->transaction.committed_at};
			place->inside = false;
		}
	}
	return failure != NULL ? failure : flush_chunk(feed, feed->wrote);
}

static ApplyFailure *
commit(Feed *feed)
{
	Destination *destination = feed->destination;
	MemoryContext caller = MemoryContextSwitchTo(feed->chunk_context);
	ApplyFailure *failure;

	/* What was skipped must be on record before it is lost. */
	if (feed->skipped)
		catalog_flush();
	failure = applier_commit(feed->applier, feed->place.position);
	MemoryContextSwitchTo(caller);
	if (failure != NULL)
		return failure;

	MemoryContextReset(feed->chunk_context);
	destination->position = feed->place.position.lsn;
	destination->has_news = true; /* a piece of a transaction leaves the position where it is */
	feed->written_at = GetCurrentTimestamp();
	if (feed->written_at < runtime.hurry_until)
		fiber_wake(runtime.control);
	return NULL;
}

/* Roll back, and go back to the batch's start. */
static void
undo_batch(Feed *feed, const ApplyFailure *failure)
{
	applier_rollback(feed->applier);
	if (feed->skipped)
		exceptions_forget_uncommitted(feed->destination->id, feed->start.position);
	feed->chunk = NIL;
	if (failure != NULL)
	{
		pace_after_failure(feed, failure);
		if (ERRCODE_TO_CATEGORY(failure->sqlstate) == ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION ||
			TimestampDifferenceExceeds(feed->described_at, GetCurrentTimestamp(), DESCRIBE_AFTER_FAILURE_MS))
			describe_again(feed);
	}
	MemoryContextReset(feed->chunk_context);

	feed->place = feed->start;
	feed->cursor->last = feed->cursor->anchor;
	if (!feed->rewindable || failure == NULL || feed->cursor->displaced)
		attach(feed);
}

/* Is it time to write a position that no change has moved? */
static bool
position_is_due(const Feed *feed)
{
	const Destination *destination = feed->destination;
	XLogRecPtr lsn = feed->place.position.lsn;
	TimestampTz now = GetCurrentTimestamp();

	return lsn > destination->position &&
		   ((destination->gated && lsn == destination->gate) || destination->position_wanted ||
			TimestampDifferenceExceeds(feed->written_at, now, lsn - destination->position < QUIET_BYTES ? QUIET_WRITE_MS : IDLE_WRITE_MS));
}

/* Nothing to apply: the log has no more, or the gate is shut. */
static void
idle(Feed *feed)
{
	Cursor *cursor = feed->cursor;
	ApplyFailure *failure;

	if (position_is_due(feed))
	{
		feed->destination->position_wanted = false;
		if ((failure = commit(feed)) != NULL)
			pace_raise_failure(feed, failure, NULL);
		return;
	}
	if (cursor->log->closed)
	{
		attach(feed);
		return;
	}
	if (cursor->last->next == NULL)
		feed->destination->behind_since = 0;

	if (feed->router != NULL)
		change_router_idle(feed->router);

	/* Behind a gate it must not hold up the others. */
	cursor->parked = cursor->last->next != NULL;
	(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS);
	while (cursor->displaced && feed->destination->gated && feed->place.position.lsn >= feed->destination->gate)
		(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS);
	if (cursor->displaced)
		attach(feed);
	cursor->parked = false;
}

/* Note when the oldest transaction that is not applied was committed. */
static void
note_lag(Feed *feed)
{
	Entry *next = feed->cursor->last->next;

	if (next != NULL && next->kind == ENTRY_BEGIN && next->begin.commit_lsn >= feed->place.position.lsn)
		feed->destination->behind_since = next->begin.committed_at;
}

/* It grows with the tables in use, or a stream of thousands would do nothing else. */
static int
describe_interval(const Feed *feed)
{
	return DESCRIBE_INTERVAL_MS * (1 + applier_tables_described(feed->applier) / TABLES_PER_DESCRIBE_INTERVAL);
}

/* Apply changes until an error or an interrupt ends the session. */
void
feed_destination(Destination *destination, Remote *target, Routing *routing)
{
	Feed feed = {.destination = destination, .cursor = &destination->cursor, .pacing = &destination->pacing};
	MemoryContext turn = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem turn", ALLOCSET_SMALL_SIZES);

	feed.target = target;
	feed.as_replica = target->replica_role;
	feed.rules = pace_load_rules(destination);
	feed.chunk_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem chunk", ALLOCSET_DEFAULT_SIZES);
	feed.applier = applier_open(target, destination->ledger,
								&(ApplyOptions) {destination->use_sets, feed.rules, runtime.source, keep_skipped, &feed});
	if (routing != NULL)
		feed.router = change_router_create(routing, node_lookup_in_xact(runtime.source->node_name),
										   &(ChangeRouterCallbacks) {target_follows, start_over, give_up_tables,
																	 &feed});
	feed.start.position = destination->ledger->position;
	if (destination->reached_from == destination->position && destination->reached.lsn > destination->position)
		feed.start.position = destination->reached;
	if (state_is_retrying(destination->cached.state) && !destination->failed_to_apply)
		destination_note_event(destination, DEST_EVENT_RECOVERED, NULL);
	attach(&feed);

	for (MemoryContextSwitchTo(turn);; MemoryContextReset(turn))
	{
		bool cut_off = false;
		ApplyFailure *failure;

		if (TimestampDifferenceExceeds(feed.described_at, GetCurrentTimestamp(), describe_interval(&feed)))
			describe_again(&feed);
		move_start(&feed);
		note_lag(&feed);

		failure = write_batch(&feed, &cut_off);
		if (failure == NULL && !cut_off && feed.wrote)
			failure = commit(&feed);

		if (failure != NULL || cut_off)
			undo_batch(&feed, failure);
		else if (feed.wrote)
			pace_after_success(&feed);
		else
		{
			destination->reached = feed.place.position;
			destination->reached_from = destination->position;
			idle(&feed);
		}
	}
}
