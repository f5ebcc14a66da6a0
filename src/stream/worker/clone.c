/*-------------------------------------------------------------------------
 * clone.c
 *	  Move destinations between a stream's first capture and its clones.
 *
 * A clone is a capture of a copy of the slot.  A destination may follow any slot
 * that is confirmed at or before its position.  So a move is one update of its row,
 * flushed before the slot that it leaves may be advanced, and no crash can find it
 * half done.  A clone's row is inserted before its slot is created and deleted after
 * that is dropped, so no slot is ever lost track of.
 *
 * During any wait the other fibers can drop a destination, so it is looked up again
 * by its id after each one.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/worker/clone.h"

/* This many slots are left free.  A load or a compare takes one for a moment, as may a backup. */
#define SPARE_SLOTS 2

/* The source is asked for the stream's slots at least this often. */
#define SLOT_CHECK_MS 5000

/* A standby looks for new failover slots at least every 30 seconds.  This leaves a margin. */
#define STANDBY_SYNC_MS 45000

/*
 * Have a destination follow another capture, and record that as a split or a merge unless "reason"
 * is NULL.  Returns false if a command has just changed the destination.  This does not wait, but
 * it refreshes the runtime's lists, so the destination may be gone afterwards.
 */
static bool
move_destination(Destination *destination, int64 capture_id, const char *slot,
				 const MoveReason *reason)
{
	XLogRecPtr oldest_needed = destination_oldest_needed_lsn(destination);
	bool is_split = reason != NULL && capture_id != runtime_first_capture()->id;
	int64 id = destination->id;
	StateWatch *watch = state_watch_begin(0, id);
	Capture *capture;
	bool moved;

	destination_report_progress(destination);
	moved = record_destination_capture(destination, capture_id, is_split && !reason->automatic);
	if (moved && reason != NULL)
		record_move(destination, is_split ? MOVE_SPLIT : MOVE_MERGE,
					is_split ? slot : destination->capture->slot, reason, MOVE_DONE, NULL);
	state_watch_commit(watch);
	catalog_flush();

	runtime_refresh();
	if (!moved || (destination = runtime_find_destination(id)) == NULL)
		return moved;
	capture = destination->capture;
	ereport(DEBUG1,
			(errmsg_internal("pg_tandem %s now follows slot %s", destination_log_name(destination),
							 capture->slot)));

	/* The control fiber may have allowed that slot to be advanced past this destination. */
	if (!state_needs_resync(destination->cached.state))
		capture->may_confirm = Max(Min(capture->may_confirm, oldest_needed),
								   capture->confirmed_flush);
	return true;
}

static bool
capture_has_sessions(const Capture *capture)
{
	ListCell *cell;

	foreach(cell, runtime_destinations_of(capture))
		if (destination_has_session(lfirst(cell)))
			return true;
	return false;
}

/*
 * Return the furthest clone that a destination could follow besides its own, or NULL.  With
 * "idle_only", it must be one that no destination is reading.
 */
static Capture *
find_clone_to_share(const Destination *destination, bool idle_only)
{
	Capture *best = NULL;
	ListCell *cell;

	foreach(cell, runtime.captures)
	{
		Capture *clone = lfirst(cell);

		if (!clone->is_clone || clone == destination->capture ||
			XLogRecPtrIsInvalid(clone->confirmed_flush) ||
			clone->confirmed_flush > destination_oldest_needed_lsn(destination) ||
			(idle_only && capture_has_sessions(clone)))
			continue;
		if (best == NULL || clone->confirmed_flush > best->confirmed_flush)
			best = clone;
	}
	return best;
}

/* Has the source a replication slot and a WAL sender for us, beyond the spare ones? */
static bool
source_has_free_slot(void)
{
	PGresult *result = remote_query(
		shared_remote_acquire(runtime.source),
		"SELECT least(current_setting('max_replication_slots')::int"
		"   - (SELECT count(*) FROM pg_replication_slots),"
		"  current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication))"
		" > $1::int",
		1, int_text(SPARE_SLOTS));

	shared_remote_release(runtime.source);
	return remote_bool(result, 0, 0);
}

/*
 * Keep a capture's slot from being advanced until the source's standbys have its new clone.
 *
 * A standby can synchronize a slot only if it still keeps the catalog rows that the slot needs.
 * For a clone, it is the standby's copy of the original that keeps them.  Once that has moved on,
 * the clone would have to catch up first, and that of a halted destination never would.  This
 * retains no WAL that the clone does not.  standby_watcher.c ends the hold early if it can.
 */
static void
hold_for_standbys(int64 capture_id, const CaptureRow *clone, Remote *source)
{
	Capture *capture;

	if (source_list_standby_slots(source, false) == NIL ||
		(capture = runtime_find_capture(capture_id)) == NULL)
		return;
	capture->held_for_clone = clone->id;
	capture->held_until = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), STANDBY_SYNC_MS);
	capture->may_confirm = capture->confirmed_flush;
}

/*
 * Copy a destination's slot, and move the destination to the copy.  Returns whether it was moved.
 * It keeps its slot from being advanced meanwhile, so the copy is at or before its position.
 */
static bool
split_to_new_clone(Destination *destination, const MoveReason *reason)
{
	int64 id = destination->id;
	int64 generation = destination->cached.generation;
	int64 original_id = destination->capture->id;
	char *original_slot = pstrdup(destination->capture->slot);
	CaptureRow *clone = insert_clone(destination->capture);
	Remote *source;
	PGresult *copied;

	catalog_flush();
	source = shared_remote_acquire(runtime.source);
	hold_for_standbys(original_id, clone, source);

	/* The clone's capture makes the copy a failover slot; see capture_slot_prepare(). */
	copied = remote_query(source, "SELECT lsn FROM pg_copy_logical_replication_slot($1, $2)", 2,
						  original_slot, clone->slot);
	shared_remote_release(runtime.source);

	/* If we give up here, clones_drop_unused() drops the copy. */
	destination = runtime_find_destination(id);
	if (destination == NULL || destination->cached.generation != generation ||
		state_needs_resync(destination->cached.state) ||
		!move_destination(destination, clone->id, clone->slot, reason))
		return false;

	/* Once its LSN is known, the next destination that is split off can share the clone. */
	if ((destination = runtime_find_destination(id)) != NULL)
		destination->capture->confirmed_flush = destination->capture->may_confirm =
			text_to_lsn(remote_text(copied, 0, 0));
	return true;
}

/*
 * Split a destination off, and return whether it was moved.  It gets a clone of its own, with two
 * exceptions if the split is automatic: destinations that read nothing share a clone, and any do
 * when the source has no free slot.  If it cannot be moved for lack of a slot, that is recorded.
 */
bool
clone_split(int64 destination_id, const MoveReason *reason)
{
	bool has_free_slot = source_has_free_slot();
	Destination *destination = runtime_find_destination(destination_id);
	Capture *shared = NULL;

	if (destination == NULL || state_needs_resync(destination->cached.state))
		return false;
	if (reason->automatic && (!has_free_slot || !destination_has_session(destination)))
		shared = find_clone_to_share(destination, true);
	if (reason->automatic && !has_free_slot && shared == NULL)
		shared = find_clone_to_share(destination, false);

	if (shared != NULL)
		return move_destination(destination, shared->id, shared->slot, reason);
	if (has_free_slot)
		return split_to_new_clone(destination, reason);
	record_move(destination, MOVE_SPLIT, NULL, reason,
				reason->automatic ? MOVE_WAITING : MOVE_FAILED,
				psprintf("It %s a replication slot and a WAL sender on node \"%s\" to be split off;"
						 " %d of each are kept spare."
						 " Raise max_replication_slots and max_wal_senders.",
						 reason->automatic ? "is waiting for" : "needs", runtime.source->node_name,
						 SPARE_SLOTS));
	return false;
}

/* Move a destination back to the first capture.  Returns false if that slot is ahead of it. */
bool
clone_merge(Destination *destination, const MoveReason *reason)
{
	Capture *first = runtime_first_capture();

	if (XLogRecPtrIsInvalid(first->confirmed_flush) ||
		first->confirmed_flush > destination_oldest_needed_lsn(destination))
		return false;
	return move_destination(destination, first->id, NULL, reason);
}

/*
 * Ask the source for the stream's slots.  That tells where those are that no capture has read since
 * the worker started.  Drop any slot that has no row, as the source may finish creating one after
 * we have given up on it.
 */
static void
check_source_slots(Remote *source)
{
	PGresult *slots = remote_query(source,
								   "SELECT slot_name, confirmed_flush_lsn FROM pg_replication_slots"
								   " WHERE starts_with(slot_name, $1)",
								   1, runtime.stream->publication);
	List *orphans = NIL;
	ListCell *cell;

	for (int row = 0; row < PQntuples(slots); row++)
	{
		char *slot = remote_text(slots, row, 0);
		XLogRecPtr confirmed_flush = text_to_lsn(remote_text(slots, row, 1));

		foreach(cell, runtime.captures)
		{
			Capture *capture = lfirst(cell);

			if (strcmp(capture->slot, slot) == 0)
				capture->confirmed_flush = Max(capture->confirmed_flush, confirmed_flush);
		}
		if (!stream_has_slot(slot))
			orphans = lappend(orphans, slot);
	}
	foreach(cell, orphans)
		slot_drop(source, lfirst(cell));
}

/* Drop the clones that no destination needs.  The balancer calls this at every turn. */
void
clones_drop_unused(void)
{
	static TimestampTz checked_at = 0;
	bool any_lsn_unknown = false;
	List *unused;
	Remote *source;
	ListCell *cell;

	/* A destination that needs a resync needs no WAL.  A move can change the list. */
	for (int i = 0; i < list_length(runtime.destinations); i++)
	{
		Destination *destination = list_nth(runtime.destinations, i);

		if (state_needs_resync(destination->cached.state) && destination->capture->is_clone)
			(void) move_destination(destination, runtime_first_capture()->id, NULL, NULL);
	}
	foreach(cell, runtime.captures)
		any_lsn_unknown |= XLogRecPtrIsInvalid(((Capture *) lfirst(cell))->confirmed_flush);

	unused = fetch_captures(false);
	if (unused == NIL && !any_lsn_unknown &&
		!TimestampDifferenceExceeds(checked_at, GetCurrentTimestamp(), SLOT_CHECK_MS))
		return;

	/* This ends the fibers of the unused clones, which would create their slots again. */
	runtime_refresh();

	source = shared_remote_acquire(runtime.source);
	check_source_slots(source);
	checked_at = GetCurrentTimestamp();
	foreach(cell, unused)
	{
		const CaptureRow *clone = lfirst(cell);

		slot_drop(source, clone->slot);
		delete_clone(clone->id);
	}
	shared_remote_release(runtime.source);
}
