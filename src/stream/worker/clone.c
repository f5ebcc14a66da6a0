/*-------------------------------------------------------------------------
 * clone.c
 *	  Move destinations between a stream's first capture and its clones.
 *
 * A destination may follow any slot that is confirmed at or before its position.
 * So a move is one row in the store, flushed before the slot that it leaves may go
 * on, and no crash can find it halfway.  A clone is recorded before its slot is
 * made and forgotten after that is dropped, so none is ever lost track of.
 *
 * Any wait lets the other fibers drop a destination, so across one it is known by
 * its id only.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/worker/clone.h"

/* A load or a compare takes a slot for a moment, and so may a backup. */
#define SPARE_SLOTS 2

#define SURVEY_MS 5000

#define KEPT_EVENTS "1000"

Capture *
first_capture(void)
{
	ListCell *cell;

	foreach(cell, runtime.captures)
		if (!((Capture *) lfirst(cell))->is_clone)
			return lfirst(cell);
	return NULL;
}

Destination *
destination_by_id(const char *id)
{
	ListCell *cell;

	foreach(cell, runtime.destinations)
		if (strcmp(((Destination *) lfirst(cell))->id, id) == 0)
			return lfirst(cell);
	return NULL;
}

/* Is it connected and applying, or trying to? */
bool
destination_is_live(const Destination *destination)
{
	return destination->ledger != NULL && !destination->restarts;
}

/* Add to the history, unless that only repeats its last word on the destination.  It also answers a call's request. */
void
clone_record(Destination *destination, const char *action, const char *clone, const Reason *reason, const char *status, const char *error)
{
	catalog_begin();
	(void) catalog_query("WITH added AS (INSERT INTO tandem.split_event (stream_id, target, action, automatic, original_capture, cloned_capture,"
						 "   lag, threshold, status, error)"
						 "  SELECT $1::bigint, $2, $3, $4::bool, $5, $6, $7::bigint * interval '1 ms', nullif($8::bigint, 0) * interval '1 ms', $9, $10"
						 "  WHERE $9 = 'done' OR NOT $4::bool OR ARRAY[$3, $9, $10] IS DISTINCT FROM (SELECT ARRAY[action, status, error]"
						 "   FROM tandem.split_event WHERE stream_id = $1::bigint AND target = $2 ORDER BY event_id DESC LIMIT 1) RETURNING 1),"
						 " old AS (DELETE FROM tandem.split_event WHERE event_id IN (SELECT event_id FROM tandem.split_event"
						 "   WHERE stream_id = $1::bigint AND target = $2 ORDER BY event_id DESC OFFSET " KEPT_EVENTS "))"
						 " SELECT pg_notify('tandem', json_build_object('stream', $11, 'target', $2, 'action', $3, 'status', $9)::text) FROM added",
						 11, runtime.stream_id, destination->target, action, bool_text(reason->automatic), first_capture()->slot, clone,
						 int_text(reason->lag_ms), int_text(reason->threshold_ms), status, error, runtime.stream->name);
	(void) catalog_query("UPDATE tandem.destination SET waiting = $3, request = CASE WHEN $2::bool THEN request END WHERE destination_id = $1::bigint",
						 3, destination->id, bool_text(reason->automatic), strcmp(status, "waiting") == 0 ? error : NULL);
	catalog_commit();
	if (!reason->automatic)
		destination->request = MOVE_NONE;
}

/* Returns false if a call has just changed the destination.  It does not wait, and "reason" may be NULL. */
static bool
move_destination(Destination *destination, const char *capture_id, const char *slot, const Reason *reason)
{
	XLogRecPtr claim = destination_claim(destination);
	bool splits = reason != NULL && strcmp(capture_id, first_capture()->id) != 0;
	char *id = pstrdup(destination->id);
	StateWatch *before = state_watch_begin(0, text_to_int(id));
	bool moved;

	destination_report(destination);
	moved = catalog_query("UPDATE tandem.destination SET capture_id = $3::bigint, generation = generation + 1,"
						  "  merge_within = CASE WHEN $4::bool THEN merge_within END WHERE destination_id = $1::bigint AND generation = $2::bigint",
						  4, id, int_text(destination->cached.generation), capture_id, bool_text(splits && !reason->automatic))
				->processed > 0;
	if (moved && reason != NULL)
		clone_record(destination, splits ? "split" : "merge", splits ? slot : destination->capture->slot, reason, "done", NULL);
	state_watch_commit(before);
	catalog_flush();

	follow_destinations();
	if (moved && (destination = destination_by_id(id)) != NULL && !state_needs_resync(destination->cached.state))
		destination->capture->confirm = Max(Min(destination->capture->confirm, claim), destination->capture->confirmed);
	return moved;
}

/* A clone that the destination can follow; if "idle_only", one that nobody is reading. */
static Capture *
clone_to_share(const Destination *destination, bool idle_only)
{
	Capture *best = NULL;
	ListCell *cell;
	ListCell *other;

	foreach(cell, runtime.captures)
	{
		Capture *clone = lfirst(cell);
		bool busy = false;

		foreach(other, runtime.destinations)
			busy |= ((Destination *) lfirst(other))->capture == clone && destination_is_live(lfirst(other));
		if (clone->is_clone && clone != destination->capture && !XLogRecPtrIsInvalid(clone->confirmed) &&
			clone->confirmed <= destination_claim(destination) && !(busy && idle_only) && (best == NULL || clone->confirmed > best->confirmed))
			best = clone;
	}
	return best;
}

static bool
slot_is_to_spare(void)
{
	bool spare = remote_bool(remote_query(shared_remote_acquire(runtime.source),
										  "SELECT least(current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),"
										  " current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication)) > $1::int",
										  1, int_text(SPARE_SLOTS)),
							 0, 0);

	shared_remote_release(runtime.source);
	return spare;
}

/* The destination holds its slot meanwhile, so the copy is at or before its position. */
static bool
split_to_new_clone(Destination *destination, const Reason *reason)
{
	char *id = pstrdup(destination->id);
	char *original = pstrdup(destination->capture->slot);
	int64 generation = destination->cached.generation;
	char **clone = catalog_query("INSERT INTO tandem.capture (capture_id, stream_id, slot, is_clone, history)"
								 " SELECT id, stream_id, $2 || '_' || id, true, history FROM tandem.capture, nextval('tandem.capture_capture_id_seq') id"
								 " WHERE capture_id = $1::bigint RETURNING capture_id, slot",
								 2, destination->capture->id, first_capture()->slot)
					   ->values[0];
	PGresult *copied;

	catalog_flush();
	copied = remote_query(shared_remote_acquire(runtime.source), "SELECT lsn FROM pg_copy_logical_replication_slot($1, $2)", 2, original, clone[1]);
	shared_remote_release(runtime.source);
	if ((destination = destination_by_id(id)) == NULL || destination->cached.generation != generation || state_needs_resync(destination->cached.state) ||
		!move_destination(destination, clone[0], clone[1], reason))
		return false;

	/* The next one that is split off may share it at once. */
	if ((destination = destination_by_id(id)) != NULL)
		destination->capture->confirmed = destination->capture->confirm = text_to_lsn(remote_text(copied, 0, 0));
	return true;
}

/* Those that read nothing share a clone, and so does any when slots run short.  Returns whether it was moved. */
bool
clone_split(const char *destination_id, const Reason *reason)
{
	bool spare = slot_is_to_spare();
	Destination *destination = destination_by_id(destination_id);
	Capture *shared = NULL;

	if (destination == NULL || state_needs_resync(destination->cached.state))
		return false;
	if (reason->automatic && (!spare || !destination_is_live(destination)))
		shared = clone_to_share(destination, true);
	if (reason->automatic && !spare && shared == NULL)
		shared = clone_to_share(destination, false);

	if (shared != NULL)
		return move_destination(destination, pstrdup(shared->id), pstrdup(shared->slot), reason);
	if (spare)
		return split_to_new_clone(destination, reason);
	clone_record(destination, "split", NULL, reason, reason->automatic ? "waiting" : "failed",
				 psprintf("It %s a replication slot and a WAL sender on node \"%s\" to be split off; %d of each are kept spare."
						  " Raise max_replication_slots and max_wal_senders.",
						  reason->automatic ? "is waiting for" : "needs", runtime.source->node_name, SPARE_SLOTS));
	return false;
}

/* Returns false if the first capture's slot is still ahead of the destination. */
bool
clone_merge(Destination *destination, const Reason *reason)
{
	Capture *first = first_capture();

	if (XLogRecPtrIsInvalid(first->confirmed) || first->confirmed > destination_claim(destination))
		return false;
	return move_destination(destination, pstrdup(first->id), NULL, reason);
}

/*
 * Learn where the slots are that nobody has read since the worker started.  Drop any
 * that is not on record: the source may finish making one after we have given it up.
 */
static void
survey_slots(Remote *source)
{
	PGresult *slots = remote_query(source, "SELECT slot_name, confirmed_flush_lsn FROM pg_replication_slots WHERE starts_with(slot_name, $1)",
								   1, runtime.stream->publication);
	List *strays = NIL;
	ListCell *cell;

	for (int row = 0; row < PQntuples(slots); row++)
		foreach(cell, runtime.captures)
		{
			Capture *capture = lfirst(cell);

			if (strcmp(capture->slot, PQgetvalue(slots, row, 0)) == 0)
				capture->confirmed = Max(capture->confirmed, text_to_lsn(remote_text(slots, row, 1)));
		}
	for (int row = 0; row < PQntuples(slots); row++)
		if (catalog_query("SELECT FROM tandem.capture WHERE stream_id = $1::bigint AND slot = $2", 2, runtime.stream_id, PQgetvalue(slots, row, 0))->count == 0)
			strays = lappend(strays, pstrdup(PQgetvalue(slots, row, 0)));
	foreach(cell, strays)
		slot_drop(source, lfirst(cell));
}

/* Drop the clones that no destination needs. */
void
clones_tend(void)
{
	static TimestampTz surveyed_at = 0;
	bool unlocated = false;
	CatalogResult *empty;
	Remote *source;
	ListCell *cell;

	/* One that must be levelled anyway needs no WAL.  A move changes the list. */
	for (int i = 0; i < list_length(runtime.destinations); i++)
	{
		Destination *destination = list_nth(runtime.destinations, i);

		if (state_needs_resync(destination->cached.state) && destination->capture->is_clone)
			(void) move_destination(destination, pstrdup(first_capture()->id), NULL, NULL);
	}
	foreach(cell, runtime.captures)
		unlocated |= XLogRecPtrIsInvalid(((Capture *) lfirst(cell))->confirmed);

	empty = catalog_query("SELECT capture_id, slot FROM tandem.capture c WHERE stream_id = $1::bigint AND is_clone"
						  " AND NOT EXISTS (SELECT FROM tandem.destination d WHERE d.capture_id = c.capture_id)",
						  1, runtime.stream_id);
	if (empty->count == 0 && !unlocated && !TimestampDifferenceExceeds(surveyed_at, GetCurrentTimestamp(), SURVEY_MS))
		return;
	follow_destinations();

	source = shared_remote_acquire(runtime.source);
	survey_slots(source);
	surveyed_at = GetCurrentTimestamp();
	for (int row = 0; row < empty->count; row++)
	{
		slot_drop(source, empty->values[row][1]);
		(void) catalog_query("DELETE FROM tandem.capture WHERE capture_id = $1::bigint", 1, empty->values[row][0]);
	}
	shared_remote_release(runtime.source);
}
