/*-------------------------------------------------------------------------
 * batch_reader.c
 *	  Read a destination's changes from its capture's queue, a batch at a time.
 *
 * A batch takes whatever whole transactions have arrived, up to the destination's
 * limits.  It never waits for another, so it grows only under load.  A transaction
 * is divided between batches only if split_transactions allows that.
 *
 * The batch's entries stay in the queue until it commits, so that it can be read
 * again after a failure.  A transaction that is larger than the queue is released
 * as it is written.  To repeat that one, the capture reads its slot again.
 *
 * Nothing here touches the target.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/worker/batch_reader.h"
#include "stream/worker/restore_check.h"
#include "stream/worker/retry.h"

#define CHUNK_BYTES (2 * 1024 * 1024)

/* The capture wakes us when there is more, so this is only an upper bound. */
#define WAIT_MS 250

/*
 * Set a reader to the position that the target has.  An earlier session may have read further
 * without finding a change to apply, and that need not be read again.
 */
void
batch_reader_init(BatchReader *reader, Destination *destination)
{
	*reader = (BatchReader) {.destination = destination, .cursor = &destination->cursor};
	reader->start.position = destination->progress->position;
	if (destination->read_position_base == destination->position &&
		destination->read_position.lsn > destination->position)
		reader->start.position = destination->read_position;
}

/*
 * Attach the cursor to a queue that has everything from the reader's start, and return the LSN that
 * it is needed from.  If the capture's queue has moved on, have the capture read its slot again.
 */
static XLogRecPtr
wait_for_queue(BatchReader *reader)
{
	Destination *destination = reader->destination;
	Capture *capture = destination->capture;
	const ApplyPosition *start = &reader->start.position;
	XLogRecPtr from;

	if (reader->cursor->queue != NULL && reader->cursor->queue != capture->queue)
		cursor_detach(reader->cursor);
	reader->cursor->evictable = true;

	destination->awaited_lsn = start->lsn;
	for (;;)
	{
		from = restore_check_start_lsn(destination, start);
		if (capture->queue != NULL && capture->queue->start_lsn <= from)
			break;
		if (capture->queue != NULL && capture->confirmed_flush > start->lsn)
			destination_raise_position_lost(
				destination, psprintf("The target is at %s, but its slot has moved on to %s",
									  lsn_text(start->lsn), lsn_text(capture->confirmed_flush)));
		capture->must_reconnect |= capture->queue != NULL;
		fiber_wake(capture->fiber);
		(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS);
	}
	destination->awaited_lsn = InvalidXLogRecPtr;
	cursor_attach(reader->cursor, capture->queue);
	reader->cursor->evictable = reader->cursor->evicted = false;
	return from;
}

/*
 * Put the cursor at the reader's start, in the capture's present queue or a new one.  The old queue
 * may be freed, with its ChangeTables, so the caller must first drop all pointers to those.
 */
void
batch_reader_attach(BatchReader *reader)
{
	while (!restore_check_verify(reader->destination, &reader->start.position,
								 wait_for_queue(reader)))
		continue;

	/* Of a transaction that is partly applied, the first changes are read again and passed over. */
	reader->start.in_transaction = false;
	reader->place = reader->start;
}

/*
 * Make the cursor's place the start of a batch that has no change yet, and release all before it.
 * This is repeated for as long as the transactions that are read do not concern the destination.
 */
static void
set_batch_start(BatchReader *reader, Batch *batch)
{
	Assert(batch->nchanges == 0);
	reader->start = reader->place;
	reader->start_is_queued = true;
	reader->batch_offset = reader->chunk_offset = reader->cursor->last_read->offset;
	batch->ntransactions = reader->place.in_transaction ? 1 : 0;
	batch->last_commit = reader->place.transaction.commit_lsn;
	cursor_release(reader->cursor);
}

/* Start to read a new batch.  The time of its first commit tells how far the destination lags. */
void
batch_reader_begin_batch(BatchReader *reader, Batch *batch)
{
	QueueEntry *next;

	set_batch_start(reader, batch);
	next = reader->cursor->last_read->next;
	if (next != NULL && next->kind == ENTRY_BEGIN &&
		next->begin.commit_lsn >= reader->place.position.lsn)
		reader->destination->behind_since = next->begin.commit_time;
}

/* May a transaction be added to a batch?  Unless it is the first, it must be queued as a whole. */
static bool
transaction_fits(const BatchReader *reader, const Batch *batch, const SourceTransaction *next)
{
	const Destination *destination = reader->destination;

	if (batch->nchanges == 0)
		return true;
	return next->end_offset > 0 && batch->nsource_tables < BATCH_MAX_TABLES &&
		   retry_may_share_batch(destination, batch->last_commit, next->commit_lsn) &&
		   batch->nchanges + next->nchanges <= retry_max_changes(destination) &&
		   next->end_offset - reader->batch_offset <= (uint64) destination->max_bytes;
}

/* Move the cursor into the batch's next transaction.  Returns false if the batch has no more. */
static bool
enter_transaction(BatchReader *reader, Batch *batch)
{
	const Destination *destination = reader->destination;
	XLogRecPtr stop_lsn = destination->has_stop_lsn ? destination->stop_lsn : PG_UINT64_MAX;
	QueueCursor *cursor = reader->cursor;
	ReadPlace *place = &reader->place;
	QueueEntry *next;
	bool has_next;

	/* The queue is shared, so it may begin with transactions that this target has already. */
	while ((next = cursor->last_read->next) != NULL &&
		   (next->kind != ENTRY_BEGIN || next->begin.commit_lsn < place->position.lsn))
		cursor->last_read = next;
	has_next = next != NULL && next->begin.commit_lsn < stop_lsn;

	/* With nothing more to apply, the position can pass the WAL of other tables and databases. */
	if (!has_next)
		place->position.lsn =
			Max(place->position.lsn,
				next != NULL ? stop_lsn : Min(stop_lsn, cursor->queue->received_lsn));
	if (batch->nchanges == 0)
		set_batch_start(reader, batch);
	if (!has_next || !transaction_fits(reader, batch, &next->begin))
		return false;

	cursor->last_read = next;
	place->in_transaction = true;
	place->transaction = next->begin;
	place->ordinal = 0;
	batch->ntransactions++;
	batch->last_commit = next->begin.commit_lsn;
	return true;
}

/* Must the batch end before the given entry, in the middle of its transaction? */
static bool
must_split_transaction(const BatchReader *reader, const Batch *batch, const QueueEntry *next)
{
	const Destination *destination = reader->destination;
	uint64 bytes = reader->cursor->last_read->offset - reader->batch_offset;

	return destination->split_transactions && batch->nchanges > 0 && next->kind == ENTRY_CHANGE &&
		   (batch->nchanges >= retry_max_changes(destination) ||
			batch->nsource_tables == BATCH_MAX_TABLES || bytes >= (uint64) destination->max_bytes);
}

/*
 * Wait for more of a transaction.  Returns false at once if none can come, because the queue is
 * full of entries that this cursor has read and not released.
 */
static bool
wait_for_more_changes(QueueCursor *cursor)
{
	if (!change_queue_is_full(cursor->queue) || cursor->last_released == cursor->last_read)
		(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS);
	else if (cursor->last_released->offset > cursor->queue->head->offset)
	{
		/* Another cursor keeps it full.  Nobody wakes us when that ends, so look again soon. */
		(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS / 10);
	}
	else
		return false;
	return true;
}

/*
 * Read on to the batch's next change, or to its end; see ReadResult.  This waits only inside a
 * transaction.  *change is set for READ_CHANGE, and points into the queue.
 */
ReadResult
batch_reader_next(BatchReader *reader, Batch *batch, const Change **change)
{
	QueueCursor *cursor = reader->cursor;
	ReadPlace *place = &reader->place;

	while (place->in_transaction || enter_transaction(reader, batch))
	{
		QueueEntry *next = cursor->last_read->next;
		XLogRecPtr commit_lsn = place->transaction.commit_lsn;

		if (next == NULL)
		{
			if (cursor->queue->closed)
				return READ_QUEUE_CLOSED;
			if (!wait_for_more_changes(cursor))
				return READ_QUEUE_FULL;
			continue;
		}
		if (must_split_transaction(reader, batch, next))
		{
			place->position.partial_commit = place->position.last_commit = commit_lsn;
			place->position.last_commit_time = place->transaction.commit_time;
			place->position.partial_changes = place->ordinal;
			break;
		}

		cursor->last_read = next;
		if (next->kind == ENTRY_COMMIT)
		{
			place->position = (ApplyPosition) {.lsn = next->end_lsn,
											   .last_commit = commit_lsn,
											   .last_commit_time = place->transaction.commit_time};
			place->in_transaction = false;
			continue;
		}

		/* An earlier batch may have committed the first changes of this transaction. */
		place->ordinal++;
		if (commit_lsn != place->position.partial_commit ||
			place->ordinal > place->position.partial_changes)
		{
			*change = &next->change;
			return READ_CHANGE;
		}
	}
	batch->end = place->position;
	return READ_END_OF_BATCH;
}

/*
 * Should the batch's chunk be written before more is read?  A batch of exactly max_changes is still
 * one chunk, so that it shares a round trip with its commit.
 */
bool
batch_reader_chunk_is_full(const BatchReader *reader, const Batch *batch)
{
	return list_length(batch->chunk) > reader->destination->max_changes ||
		   reader->cursor->last_read->offset - reader->chunk_offset >= CHUNK_BYTES;
}

/* All changes that were read have been written, so the next chunk begins here. */
void
batch_reader_begin_chunk(BatchReader *reader)
{
	reader->chunk_offset = reader->cursor->last_read->offset;
}

/* Let the queue free all that was read and written, although the batch is not committed yet. */
void
batch_reader_release_chunk(BatchReader *reader)
{
	reader->start_is_queued = false;
	cursor_release(reader->cursor);
}

/*
 * Go back to the start of a batch that was rolled back.  Returns false if the queue no longer has
 * that, and the caller must then call batch_reader_attach().
 */
bool
batch_reader_rewind(BatchReader *reader)
{
	reader->place = reader->start;
	reader->cursor->last_read = reader->cursor->last_released;
	return reader->start_is_queued && !reader->cursor->evicted;
}

/*
 * Wait for a while after an empty batch.  Either the queue has no more, or the destination is at
 * its stop LSN.  Returns false if the cursor was evicted, and the caller must then call
 * batch_reader_attach().
 */
bool
batch_reader_wait(BatchReader *reader)
{
	Destination *destination = reader->destination;
	QueueCursor *cursor = reader->cursor;
	bool is_held = cursor->last_read->next != NULL;

	if (!is_held)
		destination->behind_since = 0;

	/* At a stop LSN it must not hold up the others, nor have the slot read again for nothing. */
	cursor->evictable = is_held;
	(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS);
	while (cursor->evicted && destination->has_stop_lsn &&
		   reader->place.position.lsn >= destination->stop_lsn)
		(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS);
	if (cursor->evicted)
		return false;
	cursor->evictable = false;
	return true;
}
