/*-------------------------------------------------------------------------
 * restore_check.c
 *	  Tell a source that has restarted from one that was put back to a backup.
 *
 * A backup of the files has the slot and the timeline, and after a crash a slot is
 * behind too.  But the restored source writes other transactions at the positions
 * that a destination has passed, and those would be skipped.
 *
 * So a position names the last transaction before it, its witness.  After the source
 * has started anew, a destination goes on only if the slot gives that transaction
 * again, and no other between it and the position.  What lies before the slot needs
 * no proof, as the slot is not moved on for a destination until then.
 *
 * After a load, a position has no witness until the source commits a change.  So the
 * worker has it commit a message, which serves as well.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "stream/worker/runtime.h"

#define WAIT_MS 250

/* Is its position known to be one in the WAL that the source has now? */
bool
witness_is_heard(const Destination *destination)
{
	return destination->source_started != 0 && destination->source_started == runtime.source_started;
}

/* From where a destination needs the log, to go on from a position. */
XLogRecPtr
witness_needs_from(const Destination *destination, const ApplyPosition *position)
{
	const Capture *capture = destination->capture;

	if (capture->log != NULL && capture->log->source_started == destination->source_started)
		return position->lsn;
	return Min(position->lsn, Max(position->last_commit, capture->confirmed));
}

/* A session that begins at a position without a witness calls this. */
void
witness_provide(const ApplyPosition *position)
{
	Remote *source;

	if (position->last_commit_time != 0)
		return;
	source = shared_remote_acquire(runtime.source);
	source_emit_empty_transaction(source, runtime.stream->publication);
	shared_remote_release(runtime.source);
}

/* The first witness is written to the target as soon as it is read. */
void
witness_tend(Destination *destination)
{
	if (destination->ledger != NULL && destination->ledger->position.last_commit_time == 0)
		destination->position_wanted = true;
}

/*
 * Read the destination's log from "from" up to the position, and raise an error if that is not as it was.
 * Returns false if the log ends before.  The cursor stays ahead of the first transaction to apply.
 */
bool
witness_hear(Destination *destination, const ApplyPosition *position, XLogRecPtr from)
{
	Cursor *cursor = &destination->cursor;
	Log *log = cursor->log;
	XLogRecPtr until = position->last_commit_time != 0 ? Max(position->lsn, position->last_commit + 1) : position->lsn;
	bool missing = position->last_commit_time != 0 && position->last_commit >= from;
	bool foreign = false;

	if (log->source_started == destination->source_started)
		return true;
	while (from < until)
	{
		Entry *next = cursor->last->next;

		if (next == NULL)
		{
			if (log->received >= until)
				break;
			if (log->closed)
				return false;
			cursor_move_anchor(cursor);
			(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS);
			continue;
		}
		if (next->kind == ENTRY_BEGIN && next->begin.commit_lsn >= from)
		{
			if (next->begin.commit_lsn >= until)
				break;
			foreign = next->begin.commit_lsn != position->last_commit || next->begin.committed_at != position->last_commit_time;
			missing = false;

			/* The witness may be a transaction of which only a part is applied. */
			if (foreign || next->begin.commit_lsn >= position->lsn)
				break;
		}
		cursor->last = next;
	}
	if (foreign || missing)
		destination_raise_lost(destination, SOURCE_PUT_BACK);

	cursor_move_anchor(cursor);
	destination->source_started = log->source_started;
	return true;
}
