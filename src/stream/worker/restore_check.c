/*-------------------------------------------------------------------------
 * restore_check.c
 *	  Tell a source that has restarted from one that was restored from a backup.
 *
 * A backup of the data directory has the same slot and the same timeline.  That
 * its slot is behind tells nothing either, as a slot is after any crash.  But the
 * restored source writes other transactions at LSNs that a destination has already
 * passed, and the destination would skip those.
 *
 * So a position also names the last transaction before it, by commit LSN and time.
 * After the source has restarted, a destination goes on only if the slot sends that
 * transaction again, and no other between it and the position.  The position is
 * then "verified".  What lies before the slot needs no check, because the slot is
 * not advanced for a destination until its position is verified.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "stream/worker/restore_check.h"

#define WAIT_MS 250

/*
 * Make sure that a position will soon have a last commit.  After a load it has none, and the source
 * might not commit a change for long.  So have it commit a logical message, which serves as well.
 * Each session calls this with the position that it begins at.
 */
void
restore_check_provide_commit(const ApplyPosition *position)
{
	Remote *source;

	if (position->last_commit_time != 0)
		return;
	source = shared_remote_acquire(runtime.source);
	(void) source_emit_empty_transaction(source, runtime.stream->publication);
	shared_remote_release(runtime.source);
}

/* Have a destination write its position without delay, for as long as that has no last commit. */
void
restore_check_flush_first_commit(Destination *destination)
{
	if (destination->progress != NULL && destination->progress->position.last_commit_time == 0)
		destination->flush_position = true;
}

/*
 * Return the LSN from which a destination needs the queue, in order to go on from a position.
 * Unless it is verified for the capture's connection, it must read its last commit again too.
 */
XLogRecPtr
restore_check_start_lsn(const Destination *destination, const ApplyPosition *position)
{
	const Capture *capture = destination->capture;

	if (capture->queue != NULL &&
		capture->queue->source_start_time == destination->verified_start_time)
		return position->lsn;
	return Min(position->lsn, Max(position->last_commit, capture->confirmed_flush));
}

/*
 * Verify a position, if need be, by reading the destination's queue from "from" up to it.  If the
 * transactions there are not the expected ones, the destination needs a resync, and this raises an
 * error.  Returns false if the queue was closed too early; the caller then attaches to the next.
 * The cursor is left before the first transaction to apply.
 */
bool
restore_check_verify(Destination *destination, const ApplyPosition *position, XLogRecPtr from)
{
	QueueCursor *cursor = &destination->cursor;
	ChangeQueue *queue = cursor->queue;
	bool has_last_commit = position->last_commit_time != 0;

	/* If the last transaction is only partly applied, it commits beyond position->lsn. */
	XLogRecPtr until =
		has_last_commit ? Max(position->lsn, position->last_commit + 1) : position->lsn;
	bool is_missing = has_last_commit && position->last_commit >= from;
	bool saw_other = false;

	if (queue->source_start_time == destination->verified_start_time)
		return true;
	while (from < until)
	{
		QueueEntry *next = cursor->last_read->next;

		if (next == NULL)
		{
			if (queue->received_lsn >= until)
				break;
			if (queue->closed)
				return false;
			cursor_release(cursor);
			(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS);
			continue;
		}
		if (next->kind == ENTRY_BEGIN && next->begin.commit_lsn >= from)
		{
			if (next->begin.commit_lsn >= until)
				break;
			saw_other = next->begin.commit_lsn != position->last_commit ||
						next->begin.commit_time != position->last_commit_time;
			is_missing = false;

			/* Do not read past a transaction of which a part is still to be applied. */
			if (saw_other || next->begin.commit_lsn >= position->lsn)
				break;
		}
		cursor->last_read = next;
	}
	if (saw_other || is_missing)
		destination_raise_position_lost(destination, SOURCE_WAS_RESTORED);

	cursor_release(cursor);
	destination->verified_start_time = queue->source_start_time;
	return true;
}
