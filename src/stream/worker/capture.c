/*-------------------------------------------------------------------------
 * capture.c
 *	  The fiber that reads one replication slot into a queue.
 *
 * Each connection to the source gets a new queue.  The capture connects only while
 * that is of use, and connects again when a destination needs changes that the
 * queue no longer has.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "node/dialect.h"
#include "stream/worker/fibers.h"
#include "stream/worker/walsender.h"
#include "stream/worker/worker_catalog.h"

#define IDLE_WAIT_MS 500

/* While it is not reading, it looks this often whether its slot is still there. */
#define SLOT_CHECK_MS 1000

/* After an error in what it read, a capture counts as working once it has read for this long. */
#define RECOVERY_MS 3000

#define VISIBILITY_POLL_MS 10
#define MIN_QUEUE_BYTES (4 * 1024 * 1024)

static void
clear_error(Capture *capture)
{
	capture->failed_while_reading = false;
	record_capture_error(capture, &(StateCause) {0});
}

/*
 * Is there a reason to read the slot?  There is if a destination has a session or is only between
 * two, or if the slot can be advanced, which takes a connection.  It always can if no destination
 * needs its WAL.
 */
static bool
should_read(const Capture *capture)
{
	bool wal_is_needed = false;
	ListCell *cell;

	foreach(cell, runtime.destinations)
	{
		const Destination *destination = lfirst(cell);

		if (destination->capture != capture)
			continue;
		if (destination->progress != NULL ||
			(destination->was_restarted && destination_may_apply(destination)))
			return true;
		wal_is_needed |= !state_needs_resync(destination->cached.state);
	}
	return !wal_is_needed || capture->may_confirm > capture->confirmed_flush;
}

/* Wait until there is a reason to read the slot, or until the slot must be seen to. */
static void
wait_until_needed(Capture *capture)
{
	MemoryContext turn = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem turn",
											   ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(turn);
	TimestampTz checked_at = GetCurrentTimestamp();
	bool must_prepare = false;

	while (!must_prepare && !should_read(capture))
	{
		(void) wait_for_event(PGINVALID_SOCKET, 0, IDLE_WAIT_MS);
		if (!TimestampDifferenceExceeds(checked_at, GetCurrentTimestamp(), SLOT_CHECK_MS))
			continue;
		must_prepare = capture_slot_needs_preparing(capture, shared_remote_acquire(runtime.source));
		shared_remote_release(runtime.source);
		checked_at = GetCurrentTimestamp();
		clear_error(capture);
		MemoryContextReset(turn);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(turn);
}

/*
 * Return the LSN to read from: the earliest that a destination is waiting for, or soon will be.  A
 * destination whose target is away does not count, or the others would wait for its backlog.
 */
static XLogRecPtr
choose_start_lsn(const Capture *capture)
{
	XLogRecPtr start = PG_UINT64_MAX;
	ListCell *cell;

	foreach(cell, runtime_destinations_of(capture))
	{
		const Destination *destination = lfirst(cell);
		bool is_away =
			destination->progress == NULL && state_is_retrying(destination->cached.state);

		if (!XLogRecPtrIsInvalid(destination->awaited_lsn) && destination_is_verified(destination))
			start = Min(start, destination->awaited_lsn);
		else if (destination_may_apply(destination) && !is_away)
			start = Min(start, destination_oldest_needed_lsn(destination));
	}
	return start == PG_UINT64_MAX ? capture->confirmed_flush : Max(start, capture->confirmed_flush);
}

/* Check the slot, connect to a walsender, and give the capture an empty queue. */
static void
connect_to_slot(Capture *capture, WalSender *sender)
{
	NodeInfo *node = node_lookup_in_xact(runtime.source->node_name);
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem start",
												  ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	Remote *source = remote_connect(node);
	TimestampTz start_time;
	char *history;
	XLogRecPtr start_lsn;
	XLogRecPtr confirmed;

	source_reject_synchronous_standby(source);
	start_time = source_start_time(source);

	/* After a restore or a failover, the last look is of another history. */
	if (runtime.source_start_time != 0 && runtime.source_start_time != start_time)
		runtime_request_look();
	runtime.source_start_time = start_time;
	capture_slot_prepare(capture, source);
	history = MemoryContextStrdup(caller, source_wal_history(source));
	MemoryContextSwitchTo(caller);

	sender->remote = remote_connect_walsender(node);
	capture->must_reconnect = false;
	start_lsn = choose_start_lsn(capture);
	walsender_start_replication(sender, start_lsn);

	/* The server silently starts later if the slot was advanced, so ask once the slot is ours. */
	confirmed = slot_get_state(source, capture->slot).confirmed;
	capture->confirmed_flush = Max(capture->confirmed_flush, confirmed);
	MemoryContextDelete(scratch);

	capture->queue = change_queue_create(Max(start_lsn, capture->confirmed_flush));
	capture->queue->source_start_time = start_time;
	strlcpy(capture->queue->source_history, history, NAMEDATALEN);
	ereport(DEBUG1,
			(errmsg_internal("pg_tandem stream \"%s\" reads slot %s from %s", runtime.stream->name,
							 capture->slot, lsn_text(capture->queue->start_lsn))));
}

/*
 * Changes of a table are about to be queued.  If the table has been published anew since a session
 * began to follow it, that session must not apply them, as it has missed others.
 */
static void
restart_sessions_with_gap(const ChangeTable *table, Oid publication_entry)
{
	ListCell *cell;

	foreach(cell, runtime.destinations)
	{
		Destination *destination = lfirst(cell);
		TableState *state = destination->progress == NULL
								? NULL
								: apply_progress_followed_table(destination->progress, table->oid);

		if (state != NULL && OidIsValid(publication_entry) &&
			state->publication_entry != publication_entry)
			destination_restart(destination);
	}
}

/*
 * Note what has become of a table's columns.  The DDL may be in the very transaction that describes
 * the table, and a commit can be decoded before it is visible, so this waits for that.
 */
static void
describe_present_columns(ChangeTable *table)
{
	MemoryContext poll =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem poll", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(poll);
	PGresult *result;

	for (;; MemoryContextReset(poll))
	{
		result = remote_query(
			shared_remote_acquire(runtime.source),
			"SELECT coalesce(string_agg(left((NOT attisdropped)::text, 1), ''"
			"  ORDER BY attnum), ''), sum(xmin::text::bigint * attnum),"
			" (SELECT age($2::xid) <= age(s.xmax) OR $2::xid = ANY (s.xip) FROM " SNAPSHOT_SQL ")"
			" FROM pg_attribute WHERE attrelid = $1::oid AND attnum > 0",
			2, int_text(table->oid), int_text(table->described_in));
		shared_remote_release(runtime.source);
		if (!remote_bool(result, 0, 2))
			break;
		sleep_interruptibly(VISIBILITY_POLL_MS);
	}
	MemoryContextSwitchTo(caller);
	table->live_columns = remote_text(result, 0, 0);
	table->columns_version = remote_int(result, 0, 1);
	MemoryContextDelete(poll);
}

/* The decoder's callback: ask the source for what a Relation message does not say of a table. */
static void
describe_source_table(ChangeTable *table)
{
	Remote *source = shared_remote_acquire(runtime.source);
	PGresult *result = remote_query(
		source,
		"WITH RECURSIVE a(oid) AS (SELECT $1::oid"
		"  UNION SELECT inhparent FROM pg_inherits, a WHERE inhrelid = a.oid)"
		" SELECT nspname, relname, " TABLE_CHECKS_SQL ", a.oid"
		" FROM a LEFT JOIN (pg_class c JOIN pg_namespace n ON n.oid = relnamespace)"
		"  ON c.oid = a.oid",
		1, int_text(table->oid));

	/* The names are null for a table that has been dropped since. */
	table->self_and_ancestors = list_make1(table->name);
	for (int row = 0; row < PQntuples(result); row++)
		if (!PQgetisnull(result, row, 0))
			table->self_and_ancestors =
				lappend(table->self_and_ancestors,
						canonical_name(PQgetvalue(result, row, 0), PQgetvalue(result, row, 1)));
	table->tree_oids = NIL;
	for (int row = 0; row < PQntuples(result); row++)
		table->tree_oids = lappend_oid(table->tree_oids, remote_int(result, row, 3));
	table->checks = array_parse(PQgetvalue(result, 0, 2));
	restart_sessions_with_gap(table, publication_find_entry(source, runtime.stream, table->oid));
	shared_remote_release(runtime.source);
	describe_present_columns(table);
}

/*
 * Wait while the queue is full.  A source that is shutting down ends its other sessions, and then
 * waits for us to read on.  So if the shared connection has ended, try to connect.  That fails, and
 * the error closes the replication connection too.
 */
static void
wait_for_room(void)
{
	if (runtime.source->owner == NULL && !remote_is_usable(runtime.source->remote))
	{
		(void) shared_remote_acquire(runtime.source);
		shared_remote_release(runtime.source);
	}
	(void) wait_for_event(PGINVALID_SOCKET, 0, IDLE_WAIT_MS);
}

/* Fill the queue, until the capture must reconnect or has no reason to read. */
static void
read_slot(Capture *capture, WalSender *sender)
{
	MemoryContext turn = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem turn",
											   ALLOCSET_DEFAULT_SIZES);
	TimestampTz began = GetCurrentTimestamp();
	ChangeQueue *queue = capture->queue;
	ListCell *cell;

	MemoryContextSwitchTo(turn);
	while (!capture->must_reconnect && should_read(capture))
	{
		bool is_full;
		bool has_more = false;

		/* The queue must have room for the largest batch of any destination. */
		queue->max_bytes = MIN_QUEUE_BYTES;
		foreach(cell, runtime_destinations_of(capture))
			queue->max_bytes = Max(queue->max_bytes,
								   (Size) ((Destination *) lfirst(cell))->max_bytes);

		/* While we do not read, the source is not to blame for the silence. */
		is_full = change_queue_is_full(queue);
		if (is_full)
			silence_reset(&sender->silence);
		else
			has_more = walsender_receive(sender);
		walsender_send_feedback(sender);
		if (decoder_take_marker(sender->decoder))
			runtime_hurry_schema_changes();
		if (capture->failed_while_reading &&
			TimestampDifferenceExceeds(began, GetCurrentTimestamp(), RECOVERY_MS))
			clear_error(capture);

		if (is_full)
			wait_for_room();
		else
			walsender_wait(sender, has_more ? 0 : IDLE_WAIT_MS);
		MemoryContextReset(turn);
	}
}

/* Run one connection to the slot, under run_guarded(). */
static void
run_capture(void *arg)
{
	Capture *capture = arg;
	WalSender sender = {.capture = capture};
	ListCell *cell;

	wait_until_needed(capture);
	connect_to_slot(capture, &sender);
	sender.decoder = decoder_create(capture->queue, describe_source_table,
									runtime.stream->publication);
	if (!remote_sends_messages(sender.remote))
		decoder_expect_no_messages(sender.decoder, stream_marker_is_announced);
	if (!capture->failed_while_reading)
		clear_error(capture);

	/* Keep the start of the queue for the destinations that are still connecting. */
	foreach(cell, runtime_destinations_of(capture))
	{
		Destination *destination = lfirst(cell);

		if (destination->cursor.queue == NULL && destination_may_apply(destination))
		{
			cursor_attach(&destination->cursor, capture->queue);
			destination->cursor.evictable = true;
		}
		fiber_wake(destination->fiber);
	}
	read_slot(capture, &sender);
}

/* The main function of a capture's fiber.  It frees the capture once that is dropped. */
void
capture_main(void *arg)
{
	Capture *capture = arg;
	long delay = 0;

	while (!capture->dropped)
	{
		bool interrupted;
		ErrorData *error = run_guarded(run_capture, capture, &interrupted);

		if (capture->queue != NULL)
		{
			change_queue_close(capture->queue);

			/* An error in what it read recurs on each new connection, so keep backing off. */
			if (!capture->failed_while_reading)
				delay = 0;
			if (error != NULL && !sqlstate_is_retryable(error->sqlerrcode))
				capture->failed_while_reading = true;
		}
		capture->queue = NULL;
		if (error != NULL && !interrupted)
		{
			StateCause cause = cause_from_error(error);

			log_recurring_error(error,
								psprintf("stream \"%s\" could not read slot %s, and will retry",
										 runtime.stream->name, capture->slot));
			record_capture_error(capture, &cause);
			delay = next_retry_delay(delay);
			sleep_guarded(delay);
		}
		MemoryContextReset(CurrentMemoryContext);
	}
	MemoryContextDelete(GetMemoryChunkContext(capture));
}
