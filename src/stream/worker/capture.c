/*-------------------------------------------------------------------------
 * capture.c
 *	  The fiber that reads one replication slot into a log.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/xlog.h"
#include "libpq/pqformat.h"
#include "storage/latch.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/catalog.h"
#include "base/text.h"
#include "node/silence.h"
#include "stream/worker/pgoutput.h"
#include "stream/worker/runtime.h"

/* A walsender ends when it has not heard of us for the node's limit of silence, or else for this long. */
#define SENDER_TIMEOUT_S 60
#define STATUSES_PER_TIMEOUT 12

#define IDLE_WAIT_MS 500
#define IDLE_CHECK_MS 1000

/* After an error in what it read, a capture counts as working once it has read for this long. */
#define DOUBT_MS 3000

#define MIN_LOG_BYTES (4 * 1024 * 1024)

/* Reading this much, the fiber lets the others have a turn. */
#define TURN_BYTES (256 * 1024)

/*
 * Much of a walsender's time goes to waking its client for each message.  So once
 * this many have come in a row, the reader lets the next ones gather.  The nap is
 * short, as a Unix socket holds only a few hundred.
 */
#define BURST_MESSAGES 64
#define BURST_GAP_US 1000
#define NAP_US 200

typedef struct Reader
{
	Capture *capture;
	Remote *walsender;
	Decoder *decoder;
	XLogRecPtr written; /* the furthest that the source has spoken of */
	int timeout_ms;
	Silence silence;
	TimestampTz status_at;
	bool status_due;
	TimestampTz message_at; /* when the last ones were taken */
	int64 burst;			/* how many have come without a gap */
} Reader;

/* An error makes the capture's destinations show as retrying.  NULL clears it. */
static void
set_error(Capture *capture, const ErrorData *error)
{
	char *text = error != NULL ? error_sentence(error->message, error->detail, error->hint) : NULL;
	StateWatch *before;

	capture->in_doubt &= error != NULL;
	if (catalog_query("SELECT FROM tandem.capture WHERE capture_id = $1::bigint"
					  " AND error IS DISTINCT FROM $2",
					  2, capture->id, text)
			->count == 0)
		return;
	before = state_watch_begin(text_to_int(runtime.stream_id), 0);
	(void) catalog_query("UPDATE tandem.capture SET error = $2, error_code = $3"
						 " WHERE capture_id = $1::bigint",
						 3, capture->id, text, sqlstate_text(error != NULL ? error->sqlerrcode : 0));
	state_watch_commit(before);
}

static List *
followers(const Capture *capture)
{
	List *list = NIL;
	ListCell *cell;

	foreach(cell, runtime.destinations)
		if (((Destination *) lfirst(cell))->capture == capture)
			list = lappend(list, lfirst(cell));
	return list;
}

/* Is there any point in reading?  With nobody to hold the slot, it is to move the slot on. */
static bool
is_needed(const Capture *capture)
{
	bool held = false;
	ListCell *cell;

	foreach(cell, runtime.destinations)
	{
		Destination *destination = lfirst(cell);

		if (destination->capture != capture)
			continue;
		if (destination->ledger != NULL)
			return true;
		held |= !state_needs_resync(destination->cached.state);
	}
	return !held || capture->confirm > capture->confirmed;
}

static void
describe_table(void *arg, ChangeTable *table)
{
	Remote *source = shared_remote_acquire(runtime.source);
	PGresult *result = remote_query(source,
									"WITH RECURSIVE a(oid) AS (SELECT $1::oid UNION SELECT inhparent FROM pg_inherits, a WHERE inhrelid = a.oid)"
									" SELECT nspname, relname, " TABLE_CHECKS_SQL
									" FROM a LEFT JOIN (pg_class c JOIN pg_namespace n ON n.oid = relnamespace) ON c.oid = a.oid",
									1, int_text(table->oid));

	table->self_and_ancestors = list_make1(table->name);
	for (int row = 0; row < PQntuples(result); row++)
		if (!PQgetisnull(result, row, 0))
			table->self_and_ancestors = lappend(table->self_and_ancestors, canonical_name(PQgetvalue(result, row, 0), PQgetvalue(result, row, 1)));
	table->checks = array_parse(PQgetvalue(result, 0, 2));
	destinations_note_epoch(table, publication_find_entry(source, runtime.stream, table));
	shared_remote_release(runtime.source);
}

static void
send_status(Reader *reader, XLogRecPtr flushed, bool wants_reply)
{
	StringInfoData message;

	initStringInfo(&message);
	pq_sendbyte(&message, 'r');
	pq_sendint64(&message, reader->written);
	pq_sendint64(&message, flushed);
	pq_sendint64(&message, flushed);
	pq_sendint64(&message, GetCurrentTimestamp());
	pq_sendbyte(&message, wants_reply);
	remote_copy_write(reader->walsender, message.data, message.len);
}

/*
 * A source that shuts down waits until its client has flushed all that it sent,
 * which a paused destination would never allow.  If the client names no flushed
 * position, it only waits for it to have been received.  So ours is taken back
 * as soon as it has moved the slot.
 */
static void
tend_status(Reader *reader)
{
	Capture *capture = reader->capture;
	bool periodic = TimestampDifferenceExceeds(reader->status_at, GetCurrentTimestamp(), reader->timeout_ms / STATUSES_PER_TIMEOUT);

	if (capture->confirm > capture->confirmed)
	{
		capture->confirmed = capture->confirm;
		send_status(reader, capture->confirmed, false);
	}
	else if (!reader->status_due && !periodic)
		return;
	send_status(reader, InvalidXLogRecPtr, periodic);
	reader->status_at = GetCurrentTimestamp();
	reader->status_due = false;

	/* One that decodes a large transaction may not reply for long, and is given time. */
	if (periodic && silence_check_timeout(reader->walsender, &reader->silence, WL_SOCKET_READABLE))
		remote_raise_lost(reader->walsender);
}

static void
take_message(Reader *reader, char *data, int length)
{
	StringInfoData in = {.data = data, .len = length};
	int kind = pq_getmsgbyte(&in);
	XLogRecPtr lsn = pq_getmsgint64(&in);
	Log *log = reader->capture->log;

	reader->written = Max(reader->written, lsn);
	if (kind == 'w')
	{
		(void) pq_getmsgbytes(&in, 2 * sizeof(int64));
		decoder_take(reader->decoder, lsn, data + in.cursor, length - in.cursor);
		return;
	}

	/* A keepalive: everything that commits before its position has been sent. */
	(void) pq_getmsgint64(&in);
	reader->status_due |= pq_getmsgbyte(&in);
	if (!decoder_in_transaction(reader->decoder))
		log->received = Max(log->received, lsn);
}

static void
let_messages_gather(Reader *reader)
{
	if (GetCurrentTimestamp() - reader->message_at > BURST_GAP_US)
		reader->burst = 0;
	else if (reader->burst >= BURST_MESSAGES)
		pg_usleep(NAP_US);
}

/* Take what has arrived, up to a turn's worth.  Returns false if that was all. */
static bool
take_messages(Reader *reader)
{
	Remote *walsender = reader->walsender;
	Size taken = 0;
	char *data;
	int length;

	while (taken < TURN_BYTES && (length = remote_copy_poll(walsender, &data)) != 0)
	{
		if (length < 0)
		{
			(void) remote_finish(walsender);
			ereport(ERROR, (errcode(ERRCODE_ADMIN_SHUTDOWN), errmsg("node \"%s\" has stopped sending changes", walsender->node->name)));
		}
		take_message(reader, data, length);
		taken += length;
		reader->burst++;
	}
	if (taken > 0)
	{
		reader->message_at = GetCurrentTimestamp();
		silence_reset(&reader->silence);
		log_announce(reader->capture->log);
	}
	return taken >= TURN_BYTES;
}

static void
read_slot(Reader *reader)
{
	Capture *capture = reader->capture;
	MemoryContext turn = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem turn", ALLOCSET_DEFAULT_SIZES);
	TimestampTz began = GetCurrentTimestamp();
	ListCell *cell;

	for (MemoryContextSwitchTo(turn); !capture->restart && is_needed(capture); MemoryContextReset(turn))
	{
		Log *log = capture->log;
		bool full;
		bool more;

		log->limit = MIN_LOG_BYTES;
		foreach(cell, followers(capture))
			log->limit = Max(log->limit, (Size) ((Destination *) lfirst(cell))->max_bytes);

		full = log_is_full(log);
		more = !full && take_messages(reader);
		if (full)
			silence_reset(&reader->silence);
		tend_status(reader);
		if (capture->in_doubt && TimestampDifferenceExceeds(began, GetCurrentTimestamp(), DOUBT_MS))
			set_error(capture, NULL);
		if (full)
		{
			/* A source that is shutting down ends its sessions, and then waits for us to read on. */
			if (runtime.source->owner == NULL && !remote_is_usable(runtime.source->remote))
			{
				(void) shared_remote_acquire(runtime.source);
				shared_remote_release(runtime.source);
			}
			(void) wait_for_event(PGINVALID_SOCKET, 0, IDLE_WAIT_MS);
		}
		else
			(void) wait_for_event(PQsocket(reader->walsender->conn), WL_SOCKET_READABLE, more ? 0 : IDLE_WAIT_MS);
		if (!full && !more)
			let_messages_gather(reader);
	}
}

/* Why the slot cannot serve its destinations; NULL if it can. */
static const char *
slot_fault(const Capture *capture, Remote *source)
{
	XLogRecPtr furthest = InvalidXLogRecPtr;
	char *history = source_wal_history(source);
	const char *fault;
	ListCell *cell;

	if (catalog_query("SELECT FROM tandem.capture WHERE capture_id = $1::bigint AND history = $2", 2, capture->id, history)->count == 0)
		return psprintf("The source is another cluster now, or on another timeline; "
						"if the former one still runs, drop slot %s there",
						capture->slot);
	if (!slot_get_state(source, capture->slot).usable)
		return psprintf("Slot %s was dropped or has lost its WAL", capture->slot);
	if ((fault = publication_find_problem(source, runtime.stream)) != NULL)
		return fault;

	foreach(cell, followers(capture))
		if (!state_needs_resync(((Destination *) lfirst(cell))->cached.state))
			furthest = Max(furthest, ((Destination *) lfirst(cell))->position);
	if (furthest > source_wal_end(source))
		return SOURCE_PUT_BACK;
	return NULL;
}

/* Give up on a slot that cannot serve, and make a new one.  No destination may go on across the gap. */
static void
replace_slot(Capture *capture, Remote *source, const char *why)
{
	bool unpublished = publication_find_problem(source, runtime.stream) != NULL;
	ListCell *cell;

	/* That is a gap in every slot of the stream, and the first capture deals with it for all. */
	if (unpublished && capture->is_clone)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("the stream's publication was dropped or altered")));

	/* Without a history, no job takes the old slot for the new one. */
	catalog_begin();
	(void) catalog_query("UPDATE tandem.capture SET history = NULL WHERE stream_id = $1::bigint AND (capture_id = $2::bigint OR $3::bool)",
						 3, runtime.stream_id, capture->id, bool_text(unpublished));
	foreach(cell, unpublished ? runtime.destinations : followers(capture))
		if (!XLogRecPtrIsInvalid(((Destination *) lfirst(cell))->position) && !state_needs_resync(((Destination *) lfirst(cell))->cached.state))
			destination_lose_place(lfirst(cell), why);
	catalog_commit();
	catalog_flush();
	capture->confirmed = capture->confirm = InvalidXLogRecPtr;
	slot_drop(source, capture->slot);

	/* The lookout fills it. */
	if (unpublished)
	{
		publication_drop(source, runtime.stream);
		publication_create(source, runtime.stream);
	}
	slot_create(source, capture->slot);
	(void) catalog_query("UPDATE tandem.capture SET history = $2 WHERE capture_id = $1::bigint", 2, capture->id, source_wal_history(source));
}

/* Make sure that the slot is there and is ours, and note where it is. */
static void
check_slot(Capture *capture, Remote *source)
{
	const char *fault = slot_fault(capture, source);

	if (fault != NULL)
		replace_slot(capture, source, fault);
	else
		publication_record_version(source, runtime.stream);
	capture->confirmed = capture->confirm = slot_get_state(source, capture->slot).confirmed;
}

/* Wait until there is something to read for, or until the slot is lost meanwhile. */
static void
await_need(Capture *capture)
{
	MemoryContext turn = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem turn", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(turn);
	TimestampTz checked_at = GetCurrentTimestamp();
	bool lost = false;

	for (; !lost && !is_needed(capture); MemoryContextReset(turn))
	{
		(void) wait_for_event(PGINVALID_SOCKET, 0, IDLE_WAIT_MS);
		if (!TimestampDifferenceExceeds(checked_at, GetCurrentTimestamp(), IDLE_CHECK_MS))
			continue;
		lost = slot_fault(capture, shared_remote_acquire(runtime.source)) != NULL;
		shared_remote_release(runtime.source);
		checked_at = GetCurrentTimestamp();
		set_error(capture, NULL);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(turn);
}

/* The earliest position that a destination is waiting to go on from, or is likely to. */
static XLogRecPtr
choose_start(const Capture *capture)
{
	XLogRecPtr start = PG_UINT64_MAX;
	ListCell *cell;

	foreach(cell, followers(capture))
	{
		Destination *destination = lfirst(cell);

		if (!XLogRecPtrIsInvalid(destination->wanted) && witness_is_heard(destination))
			start = Min(start, destination->wanted);
		else if (destination_may_apply(destination) && (destination->ledger != NULL || !state_is_retrying(destination->cached.state)))
			start = Min(start, destination_claim(destination));
	}
	return start == PG_UINT64_MAX ? capture->confirmed : Max(start, capture->confirmed);
}

/* Returns the log, which is empty. */
static Log *
start_replication(Reader *reader)
{
	Capture *capture = reader->capture;
	MemoryContext caller = CurrentMemoryContext;
	NodeInfo *node = node_lookup_in_xact(runtime.source->node_name);
	Remote *source;
	XLogRecPtr start;
	TimestampTz source_started;
	Log *log;

	/* Making a slot can take long, so the shared connection is not used. */
	MemoryContextSwitchTo(AllocSetContextCreate(caller, "pg_tandem start", ALLOCSET_SMALL_SIZES));
	source = remote_connect(node);
	source_reject_synchronous_standby(source);
	runtime.source_started = source_started = source_start_time(source);

	/* Until it is gone, the last walsender may still move the slot on. */
	slot_terminate_holder(source, capture->slot);
	check_slot(capture, source);

	{
		MemoryContext scratch = MemoryContextSwitchTo(caller);

		reader->walsender = remote_connect_walsender(node);
		capture->restart = false;
		start = choose_start(capture);
		reader->timeout_ms = (int) (silence_timeout_s(node) > 0 ? silence_timeout_s(node) : SENDER_TIMEOUT_S) * 1000;
		(void) remote_exec(reader->walsender, psprintf("SET wal_sender_timeout = %d", reader->timeout_ms));
		(void) remote_exec(reader->walsender,
						   psprintf("START_REPLICATION SLOT %s LOGICAL %s (proto_version '1', messages 'true',"
									" publication_names '%s,%s" INPUTS_PUBLICATION_SUFFIX "')",
									capture->slot, lsn_text(start), runtime.stream->publication, runtime.stream->publication));
		reader->walsender->is_streaming = true;
		silence_reset(&reader->silence);

		/* The server quietly starts later if the slot was moved on, so ask once it is ours. */
		capture->confirmed = Max(capture->confirmed, slot_get_state(source, capture->slot).confirmed);
		MemoryContextDelete(scratch);
	}
	log = log_create(Max(start, capture->confirmed));
	log->source_started = source_started;
	return log;
}

static void
run_capture(void *arg)
{
	Reader reader = {.capture = arg};
	Capture *capture = arg;
	ListCell *cell;

	await_need(capture);
	capture->log = start_replication(&reader);
	reader.decoder = decoder_create(capture->log, describe_table, NULL);
	decoder_keep_messages(reader.decoder, runtime.stream->publication);
	if (!capture->in_doubt)
		set_error(capture, NULL);

	/* Keep the start of the log for those who are on their way. */
	foreach(cell, followers(capture))
	{
		Destination *destination = lfirst(cell);

		if (destination->cursor.log == NULL && destination_may_apply(destination))
		{
			cursor_attach(&destination->cursor, capture->log);
			destination->cursor.parked = true;
		}
		fiber_wake(destination->fiber);
	}
	read_slot(&reader);
}

void
capture_main(void *arg)
{
	Capture *capture = arg;
	long delay = 0;

	while (!capture->retired)
	{
		bool interrupted;
		ErrorData *error = run_guarded(run_capture, capture, &interrupted);

		if (capture->log != NULL)
		{
			log_close(capture->log);
			if (!capture->in_doubt)
				delay = 0;
			capture->in_doubt |= error != NULL && !sqlstate_is_retryable(error->sqlerrcode);
		}
		capture->log = NULL;
		if (error != NULL && !interrupted)
		{
			set_error(capture, error);
			rest(delay = next_delay(delay));
		}
		MemoryContextReset(CurrentMemoryContext);
	}
	MemoryContextDelete(GetMemoryChunkContext(capture));
}
