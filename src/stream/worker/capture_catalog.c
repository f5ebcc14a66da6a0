/*-------------------------------------------------------------------------
 * capture_catalog.c
 *	  The worker's statements on tandem.capture and tandem.split_event.
 *
 * A capture's "history" is the system identifier and timeline that its slot was
 * made on, or that it has failed over to (see source_wal_history()).
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/worker/worker_catalog.h"

/* How many rows tandem.split_event keeps for each destination. */
#define KEPT_EVENTS "1000"

static const char *const move_names[] = {[MOVE_SPLIT] = "split", [MOVE_MERGE] = "merge"};
static const char *const status_names[] = {[MOVE_DONE] = "done",
										   [MOVE_WAITING] = "waiting",
										   [MOVE_FAILED] = "failed"};

static CaptureRow *
capture_from_row(const CatalogRow *row)
{
	CaptureRow *capture = palloc(sizeof(CaptureRow));

	capture->id = row_int64(row, "capture_id");
	capture->slot = row_text(row, "slot");
	capture->is_clone = row_bool(row, "is_clone");
	return capture;
}

/*
 * Return a CaptureRow for each of the stream's captures that are in use, or for each that is not.
 * The first capture always is, and a clone is while a destination follows it.
 */
List *
fetch_captures(bool in_use)
{
	CatalogResult *result = catalog_query(
		"SELECT capture_id, slot, is_clone FROM tandem.capture c WHERE stream_id = $1::bigint"
		" AND $2::bool = (NOT is_clone"
		"  OR EXISTS (SELECT FROM tandem.destination d WHERE d.capture_id = c.capture_id))"
		" ORDER BY 1",
		2, int_text(runtime.stream_id), bool_text(in_use));
	List *captures = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
		captures = lappend(captures, capture_from_row(lfirst(cell)));
	return captures;
}

/* Return a capture's history, or an empty string if it has none. */
char *
fetch_capture_history(const Capture *capture)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT history FROM tandem.capture WHERE capture_id = $1::bigint AND history IS NOT NULL",
		1, int_text(capture->id)));

	return row != NULL ? row_text(row, "history") : "";
}

/* Does a slot belong to one of the stream's captures, whether or not that is in use? */
bool
stream_has_slot(const char *slot)
{
	CatalogResult *result = catalog_query("SELECT FROM tandem.capture"
										  " WHERE stream_id = $1::bigint AND slot = $2",
										  2, int_text(runtime.stream_id), slot);

	return result->rows != NIL;
}

void
record_capture_history(const Capture *capture, const char *history)
{
	(void) catalog_query("UPDATE tandem.capture SET history = $2 WHERE capture_id = $1::bigint",
						 2, int_text(capture->id), history);
}

/* Mark the slot of a capture as unusable, or with "whole_stream" those of all captures. */
void
clear_capture_history(const Capture *capture, bool whole_stream)
{
	(void) catalog_query("UPDATE tandem.capture SET history = NULL"
						 " WHERE stream_id = $1::bigint AND (capture_id = $2::bigint OR $3::bool)",
						 3, int_text(runtime.stream_id), int_text(capture->id),
						 bool_text(whole_stream));
}

/*
 * Record why a capture cannot read, which makes its destinations show as retrying.  A NULL text
 * clears the error.  An idle capture does that every second, so we lock nothing without a change.
 */
void
record_capture_error(const Capture *capture, const StateCause *cause)
{
	CatalogResult *differs = catalog_query(
		"SELECT FROM tandem.capture WHERE capture_id = $1::bigint AND error IS DISTINCT FROM $2",
		2, int_text(capture->id), cause->text);
	StateWatch *watch;

	if (differs->rows == NIL)
		return;
	watch = state_watch_begin(runtime.stream_id, 0);
	(void) catalog_query("UPDATE tandem.capture"
						 " SET error = $2, error_code = $3, error_at = clock_timestamp()"
						 " WHERE capture_id = $1::bigint",
						 3, int_text(capture->id), cause->text, sqlstate_text(cause->sqlstate));
	state_watch_commit(watch);
}

/*
 * Record which of the stream's slots would survive a failover.  The others would not if
 * "rest_is_known", and otherwise that is unknown.
 */
void
record_failover_ready(List *ready_slots, bool rest_is_known)
{
	(void) catalog_query("UPDATE tandem.capture c SET failover_ready = n.ready"
						 " FROM (SELECT capture_id, CASE WHEN slot = ANY ($2::text[]) THEN true"
						 "   WHEN $3::bool THEN false END AS ready"
						 "  FROM tandem.capture WHERE stream_id = $1::bigint) n"
						 " WHERE c.capture_id = n.capture_id"
						 "  AND c.failover_ready IS DISTINCT FROM n.ready",
						 3, int_text(runtime.stream_id), array_of_texts(ready_slots),
						 bool_text(rest_is_known));
}

/* Add a row for a clone of a capture.  Its slot is named after the first capture's and its id. */
CaptureRow *
insert_clone(const Capture *original)
{
	CatalogResult *result = catalog_query(
		"INSERT INTO tandem.capture (capture_id, stream_id, slot, is_clone, history)"
		" SELECT id, stream_id, $2 || '_' || id, true, history"
		" FROM tandem.capture, nextval('tandem.capture_capture_id_seq') id"
		" WHERE capture_id = $1::bigint RETURNING capture_id, slot, is_clone",
		2, int_text(original->id), runtime_first_capture()->slot);

	return capture_from_row(catalog_require_row(result, "stream"));
}

void
delete_clone(int64 capture_id)
{
	(void) catalog_query("DELETE FROM tandem.capture WHERE capture_id = $1::bigint", 1,
						 int_text(capture_id));
}

/*
 * Have a destination follow another capture, and raise its generation.  Returns false if another
 * process has raised that first.  The merge_within that tandem.split() has set is for one split.
 */
bool
record_destination_capture(const Destination *destination, int64 capture_id,
						   bool keep_merge_within)
{
	CatalogResult *result = catalog_query(
		"UPDATE tandem.destination SET capture_id = $3::bigint, generation = generation + 1,"
		"  merge_within = CASE WHEN $4::bool THEN merge_within END"
		" WHERE destination_id = $1::bigint AND generation = $2::bigint",
		4, int_text(destination->id), int_text(destination->cached.generation),
		int_text(capture_id), bool_text(keep_merge_within));

	return result->processed > 0;
}

/*
 * Add a split or a merge to tandem.split_event, and send a NOTIFY.  An automatic attempt that fails
 * just as the last one did is left out.  If a command asked for the move, this clears its request,
 * which ends the command's wait.  "clone_slot" and "error" may be NULL.
 */
void
record_move(Destination *destination, MoveRequest move, const char *clone_slot,
			const MoveReason *reason, MoveStatus status, const char *error)
{
	catalog_begin();
	(void) catalog_query(
		"WITH added AS (INSERT INTO tandem.split_event (stream_id, target, action, automatic,"
		"   original_capture, cloned_capture, lag, threshold, status, error)"
		"  SELECT $1::bigint, $2, $3, $4::bool, $5, $6, $7::bigint * interval '1 ms',"
		"   nullif($8::bigint, 0) * interval '1 ms', $9, $10"
		"  WHERE $9 = 'done' OR NOT $4::bool OR ARRAY[$3, $9, $10] IS DISTINCT FROM"
		"   (SELECT ARRAY[action, status, error] FROM tandem.split_event"
		"    WHERE stream_id = $1::bigint AND target = $2 ORDER BY event_id DESC LIMIT 1)"
		"  RETURNING 1),"
		" old AS (DELETE FROM tandem.split_event WHERE event_id IN"
		"  (SELECT event_id FROM tandem.split_event WHERE stream_id = $1::bigint AND target = $2"
		"   ORDER BY event_id DESC OFFSET " KEPT_EVENTS "))"
		" SELECT pg_notify('tandem',"
		"  json_build_object('stream', $11, 'target', $2, 'action', $3, 'status', $9)::text)"
		" FROM added",
		11, int_text(runtime.stream_id), destination->target, move_names[move],
		bool_text(reason->automatic), runtime_first_capture()->slot, clone_slot,
		int_text(reason->lag_ms), int_text(reason->threshold_ms), status_names[status], error,
		runtime.stream->name);
	(void) catalog_query("UPDATE tandem.destination"
						 " SET waiting = $3, request = CASE WHEN $2::bool THEN request END"
						 " WHERE destination_id = $1::bigint",
						 3, int_text(destination->id), bool_text(reason->automatic),
						 status == MOVE_WAITING ? error : NULL);
	catalog_commit();
	if (!reason->automatic)
		destination->request = MOVE_NONE;
}

/* Clear the note that a destination is waiting to be split off, and any request to merge it. */
void
clear_move_wait(const Destination *destination)
{
	(void) catalog_query("UPDATE tandem.destination"
						 " SET waiting = NULL, request = nullif(request, 'merge')"
						 " WHERE destination_id = $1::bigint",
						 1, int_text(destination->id));
}
