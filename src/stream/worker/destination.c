/*-------------------------------------------------------------------------
 * destination.c
 *	  The fiber of one destination: its sessions on the target, and its state.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/common/common.h"
#include "stream/worker/runtime.h"

#define IDLE_WAIT_MS 1000

/* One that is being loaded as a whole has no position yet.  For some tables, it runs up to the gate. */
bool
destination_may_apply(const Destination *destination)
{
	return !XLogRecPtrIsInvalid(destination->position) && !state_is_halted(destination->cached.state);
}

/* It needs the WAL from here on.  Its slot was never moved past that, whatever we know of its position. */
XLogRecPtr
destination_claim(const Destination *destination)
{
	return Max(witness_is_heard(destination) ? destination->position : InvalidXLogRecPtr, destination->capture->confirmed);
}

void
destination_note_event(Destination *destination, DestinationEvent event, const StateCause *cause)
{
	destination->was_blocked = false;
	catalog_begin();
	destination_report(destination);
	(void) destination_transition(text_to_int(destination->id), event, cause, &destination->cached);
	catalog_commit();
}

/* End its session, whatever it is doing.  The target's ledger says how far it got. */
void
destination_restart(Destination *destination)
{
	destination->restarts = true;
	if (destination->fiber != fiber_current())
		fiber_interrupt(destination->fiber);
}

/* It cannot go on from where it is.  From now on it holds no WAL. */
void
destination_lose_place(Destination *destination, const char *why)
{
	destination_note_event(destination, DEST_EVENT_POSITION_LOST,
						   &(StateCause) {0, error_sentence(why, NULL, "Changes are missing there: call tandem.resync().")});
	destination_restart(destination);
}

/* The same from its own session, which ends. */
void
destination_raise_lost(Destination *destination, const char *why)
{
	destination_lose_place(destination, why);
	ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg("the destination needs a resync")));
	pg_unreachable();
}

/* Copy its position and its counters to the store, together. */
void
destination_report(Destination *destination)
{
	if (destination->position == destination->reported_position && destination->behind_since == destination->reported_behind_since &&
		!destination->has_news)
		return;
	catalog_begin();
	if (catalog_query("UPDATE tandem.destination SET position = nullif($3::pg_lsn, '0/0'),"
					  "  behind_since = timestamptz '2000-01-01 UTC' + nullif($4::bigint, 0) * interval '1 microsecond'"
					  " WHERE destination_id = $1::bigint AND generation = $2::bigint",
					  4, destination->id, int_text(destination->cached.generation), lsn_text(destination->position), int_text(destination->behind_since))
				->processed > 0 &&
		destination->ledger != NULL)
		destination_save_table_states(text_to_int(destination->id), destination->ledger->tables);
	catalog_commit();
	destination->reported_position = destination->position;
	destination->reported_behind_since = destination->behind_since;
	destination->has_news = false;
}

/* The BlockersHook of the worker. */
void
destination_note_blockers(const Remote *remote, const char *who, List *local_pids)
{
	Destination *destination = fiber_arg(fiber_current());
	List *pids = NIL;
	ListCell *cell;

	if (!list_member_ptr(runtime.destinations, destination))
		return;
	foreach(cell, local_pids)
		pids = lappend(pids, int_text(lfirst_int(cell)));
	(void) catalog_query("UPDATE tandem.destination SET error = $3, error_code = '55P03',"
						 "  blocker_pids = $4::int[], blocked_at = clock_timestamp()"
						 " WHERE destination_id = $1::bigint AND generation = $2::bigint",
						 4, destination->id, int_text(destination->cached.generation),
						 psprintf("It is waiting on node \"%s\" for %s.", remote->node->name, who), array_of_texts(pids));
	destination->was_blocked = true;
}

/*
 * A table that was out of the publication for a while has a gap.  Its changes are
 * passed over until the loader has had it levelled.
 */
static void
leave_tables_with_gaps(ApplyProgress *ledger)
{
	Remote *source = shared_remote_acquire(runtime.source);
	List *published = publication_list_tables(source, runtime.stream);
	ListCell *cell;

	shared_remote_release(runtime.source);
	foreach(cell, published)
	{
		TableState *member = apply_progress_find_table(ledger, ((TableState *) lfirst(cell))->name);

		if (member != NULL && member->publication_entry != ((TableState *) lfirst(cell))->publication_entry)
			member->followed = false;
	}
}

/* Changes of a table are about to be read: a session that follows it from before a gap must begin afresh. */
void
destinations_note_epoch(const ChangeTable *table, Oid epoch)
{
	ListCell *cell;

	foreach(cell, runtime.destinations)
	{
		Destination *destination = lfirst(cell);
		TableState *member = destination->ledger != NULL ? apply_progress_find_table(destination->ledger, table->name) : NULL;

		if (member != NULL && member->followed && OidIsValid(epoch) && member->publication_entry != epoch)
			destination_restart(destination);
	}
}

/* The ledger outlasts the session's memory, so that its last counts can be reported however that ends. */
static ApplyProgress *
read_ledger(const Destination *destination, Remote *target)
{
	MemoryContext session = MemoryContextSwitchTo(destination->ledger_context);
	ApplyProgress *ledger = apply_progress_read(target, destination->token);

	MemoryContextSwitchTo(session);
	return ledger;
}

static void
let_go_of_ledger(Destination *destination)
{
	destination->has_news |= destination->ledger != NULL;
	destination_report(destination);
	destination->ledger = NULL;
}

/* Load the target's routers, and stop following the tables that were loaded by others.  The loader levels them. */
static Routing *
follow_routing(Destination *destination, Remote *target, ApplyProgress *ledger)
{
	Routing *routing = routing_load_for_sending(shared_remote_acquire(runtime.source), target->node);
	List *stale = NIL;
	ListCell *cell;

	shared_remote_release(runtime.source);
	foreach(cell, ledger->tables)
	{
		TableState *member = lfirst(cell);

		if (member->followed && !routing_signature_is_current(routing, member->name, member->routing))
		{
			member->followed = false;
			stale = lappend(stale, member);
		}
	}
	if (stale != NIL)
		apply_progress_set_tables(target, destination->token, stale, false);
	return routing;
}

static void
knock(void *arg)
{
	Destination *destination = arg;

	(void) remote_connect_writer(node_lookup_in_xact(destination->target));
}

/*
 * While it may not apply.  One that resyncs itself finds out when its target is back,
 * for the loader; one whose load holds too much WAL, whether it is there at all.
 */
static void
stand_by(Destination *destination)
{
	bool awaited = state_needs_resync(destination->cached.state) && destination->resyncs_itself;
	bool doubted = !state_needs_resync(destination->cached.state) && destination->job_id != 0 && destination->balance.over_limit;
	bool interrupted = false;
	bool answers;
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem turn", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);

	cursor_detach(&destination->cursor);
	answers = (awaited || doubted) && run_guarded(knock, destination, &interrupted) == NULL;
	destination->is_back = awaited && answers;
	destination->is_away = doubted && !answers && !interrupted;
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	if (interrupted)
		fiber_interrupt(destination->fiber);
	(void) wait_for_event(PGINVALID_SOCKET, 0, IDLE_WAIT_MS);
}

/* The target's position is not what we last knew: a commit was in flight, or one of the nodes was restored. */
static void
check_other_position(Destination *destination, Remote *target, XLogRecPtr position)
{
	XLogRecPtr wal_end = source_wal_end(shared_remote_acquire(runtime.source));

	shared_remote_release(runtime.source);
	if (position > wal_end)
		destination_raise_lost(destination, SOURCE_PUT_BACK);
	apply_progress_await_standby(target, destination->token);
	destination->source_started = 0;
	destination->failed_to_apply = false;
}

static void
run_session(void *arg)
{
	Destination *destination = arg;
	Remote *target;
	ApplyProgress *ledger;
	Routing *routing;

	while (!destination_may_apply(destination))
		stand_by(destination);

	target = remote_connect_writer(node_lookup_in_xact(destination->target));
	apply_progress_lock(target, destination->token);
	ledger = read_ledger(destination, target);
	if (XLogRecPtrIsInvalid(ledger->position.lsn))
		destination_raise_lost(destination, "The target has no position in tandem_meta");
	if (ledger->position.lsn != destination->position)
		check_other_position(destination, target, ledger->position.lsn);
	else if (state_is_retrying(destination->cached.state) && !destination->failed_to_apply)
		apply_progress_await_standby(target, destination->token); /* it is not back until it takes a write */
	exceptions_forget_uncommitted(destination->id, ledger->position);
	routing = follow_routing(destination, target, ledger);
	leave_tables_with_gaps(ledger);
	ownership_mark_shared_tables(target, text_to_int(destination->id), ledger, routing);
	witness_provide(&ledger->position);

	destination->ledger = ledger;
	destination->position = ledger->position.lsn;
	destination->has_news = true;
	destination_report(destination);
	(void) catalog_query("UPDATE tandem.destination SET routing_version = $2 WHERE destination_id = $1::bigint AND routing_version <> $2",
						 2, destination->id, destination->routing_version);
	fiber_wake(runtime.loader);
	feed_destination(destination, target, routing);
}

/* Returns whether to try again only after a while. */
static bool
deal_with_error(Destination *destination, const ErrorData *error)
{
	Pacing *pacing = &destination->pacing;
	char *text = error_sentence(error->message, error->detail, error->hint);

	/* After a failover the node may be read-only for a moment. */
	if (sqlstate_is_retryable(error->sqlerrcode) || error->sqlerrcode == ERRCODE_READ_ONLY_SQL_TRANSACTION)
	{
		destination_note_event(destination, DEST_EVENT_RETRYABLE_ERROR,
							   &(StateCause) {error->sqlerrcode, text});
		destination->was_blocked = true;
		return true;
	}

	/* The transactions before the one at fault still go in. */
	if (pacing->transactions > 1)
		pacing->single_through = pacing->last_commit;
	else
		destination_note_event(destination, DEST_EVENT_PERMANENT_ERROR, &(StateCause) {error->sqlerrcode, text});
	return false;
}

void
destination_main(void *arg)
{
	Destination *destination = arg;
	long delay = 0;

	while (!destination->retired)
	{
		XLogRecPtr before = destination->position;
		bool interrupted;
		ErrorData *error;

		if (destination->restarts)
			memset(&destination->pacing, 0, sizeof(Pacing));
		destination->restarts = false;
		destination->pacing.transactions = 0;
		destination->ledger_context = CurrentMemoryContext;
		error = run_guarded(run_session, destination, &interrupted);
		let_go_of_ledger(destination);

		destination->wanted = InvalidXLogRecPtr;
		destination->cursor.parked = true;
		if (destination->cursor.log != NULL && destination->cursor.log->closed)
			cursor_detach(&destination->cursor);
		if (destination->behind_since == 0)
			destination->behind_since = GetCurrentTimestamp();
		fiber_wake(runtime.control);

		if (error != NULL && !destination->restarts && deal_with_error(destination, error))
			rest(delay = next_delay(destination->position > before ? 0 : delay));
		MemoryContextReset(CurrentMemoryContext);
	}
	cursor_detach(&destination->cursor);
	runtime.retiring--;
	MemoryContextDelete(GetMemoryChunkContext(destination));
}
