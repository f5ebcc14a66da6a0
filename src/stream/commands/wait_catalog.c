/*-------------------------------------------------------------------------
 * wait_catalog.c
 *	  The statements with which a command asks the stream's worker for something,
 *	  and watches other processes until that is done.
 *
 * A command that waits for a process which is waiting for a lock of the caller's
 * transaction would wait for ever, and the server cannot see that deadlock.  So
 * the worker and the jobs record who blocks them, and the polls here check that.
 * Such a record is not cleared, so it counts only if it is newer than the wait.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/commands/internal.h"

/* A FROM item with the column "since", from a first parameter that is int_text(a TimestampTz). */
#define SINCE_SQL "(SELECT timestamptz '2000-01-01 UTC' + $1::bigint * interval '1 us') w(since)"

/*
 * Find a destination of a stream that has not caught up, or return NULL if all have.  If "target"
 * is not NULL, only that one is considered.  "since" is when the wait began.
 *
 * To have caught up, a destination must be streaming, be at the goal's LSN or beyond, follow the
 * goal's tables and its schema changes, and have been checked against the present routers.  Of
 * several that have not, one that would end the wait with an error is returned first.
 */
LaggingDestination *
destination_find_lagging(int64 stream_id, const char *target, const CatchUpGoal *goal,
						 TimestampTz since)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT * FROM (SELECT d.target, t.state, t.error, $3::pg_lsn - position AS to_go,"
		"   (SELECT min(name) FROM (SELECT * FROM unnest($4::oid[], $5::text[])"
		"     EXCEPT SELECT epoch, table_name FROM tandem.destination_table m"
		"      WHERE m.destination_id = d.destination_id AND joined) p(epoch, name)"
		"    WHERE (d.target, name) NOT IN (SELECT * FROM unnest($7::text[], $8::text[])))"
		"    AS missing_table,"
		"   (pg_backend_pid() = ANY (d.blocker_pids) AND d.blocked_at > since)"
		"    OR (pg_backend_pid() = ANY (j.blocker_pids) AND j.blocked_at > since)"
		"    AS blocked_by_us,"
		"   coalesce(CASE WHEN $9::bool THEN definitions_lsn ELSE shapes_lsn END"
		"    < $3::pg_lsn, true)"
		"    AS lacks_changes,"
		"   t.state IN ('paused', 'stopped', 'needs_resync') AS halted,"
		"   d.routing_version <> (SELECT version FROM tandem.destination_routing r"
		"    WHERE r.destination_id = d.destination_id) AS rerouted"
		"  FROM tandem.destination d JOIN tandem.destination_status t USING (destination_id)"
		"   LEFT JOIN tandem.job j USING (job_id), " SINCE_SQL
		"  WHERE stream_id = $6::bigint AND coalesce(d.target = $2, true)) s"
		" WHERE state <> 'streaming' OR to_go > 0 OR missing_table IS NOT NULL OR rerouted"
		"  OR lacks_changes"
		" ORDER BY halted DESC, blocked_by_us DESC NULLS LAST, target LIMIT 1",
		9, int_text(since), target, lsn_text(goal->lsn), array_of_oids(goal->entries),
		array_of_texts(goal->names), int_text(stream_id), array_of_texts(goal->withheld_targets),
		array_of_texts(goal->withheld_names), bool_text(goal->definitions)));
	LaggingDestination *lagging;

	if (row == NULL)
		return NULL;
	lagging = palloc(sizeof(LaggingDestination));
	lagging->target = row_text(row, "target");
	lagging->state = row_text(row, "state");
	lagging->error = row_text(row, "error");
	lagging->bytes_to_go = row_int64(row, "to_go");
	lagging->missing_table = row_text(row, "missing_table");
	lagging->blocked_by_us = row_bool(row, "blocked_by_us");
	lagging->halted = row_bool(row, "halted");
	return lagging;
}

/* Read which slot a destination follows.  Raises an error if the destination has been dropped. */
DestinationSlot
destination_read_slot(int64 id)
{
	CatalogResult *result = catalog_query(
		"SELECT c.slot, c.is_clone, f.slot AS first_slot, d.state = 'needs_resync' AS needs_resync,"
		"  EXISTS (SELECT FROM tandem.destination o WHERE o.capture_id = d.capture_id"
		"   AND o.destination_id <> d.destination_id) AS has_others"
		" FROM tandem.destination d JOIN tandem.capture c USING (capture_id)"
		"  JOIN tandem.capture f ON f.stream_id = d.stream_id AND NOT f.is_clone"
		" WHERE destination_id = $1::bigint",
		1, int_text(id));
	const CatalogRow *row = catalog_require_row(result, "destination");

	return (DestinationSlot) {.slot = row_text(row, "slot"),
							  .is_clone = row_bool(row, "is_clone"),
							  .has_others = row_bool(row, "has_others"),
							  .first_slot = row_text(row, "first_slot"),
							  .needs_resync = row_bool(row, "needs_resync")};
}

/*
 * Ask the worker to "split" or to "merge" a destination.  A split also sets how near the
 * destination must come to be merged again; NOT_GIVEN means the stream's setting.
 */
void
move_request_submit(int64 destination_id, const char *action, int64 merge_within_ms)
{
	(void) catalog_query(
		"UPDATE tandem.destination SET request = $2, merge_within ="
		"  CASE $2 WHEN 'split' THEN $3::bigint * interval '1 ms' ELSE merge_within END"
		" WHERE destination_id = $1::bigint",
		3, int_text(destination_id), action,
		merge_within_ms != NOT_GIVEN ? int_text(merge_within_ms) : NULL);
}

/* Take back a request for a split or a merge.  Returns false if the worker has dealt with it. */
bool
move_request_withdraw(int64 destination_id)
{
	CatalogResult *result = catalog_query(
		"UPDATE tandem.destination SET request = NULL"
		" WHERE destination_id = $1::bigint AND request IS NOT NULL",
		1, int_text(destination_id));

	return result->processed > 0;
}

/*
 * Check on a request for a split or a merge.  Returns NULL if the worker has dealt with it, or if
 * the destination has been dropped.  "since" is when the wait began.
 */
PendingMove *
move_request_poll(int64 destination_id, int caller_pid, TimestampTz since)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT state = 'retrying' AS retrying, error,"
		"  $2::int = ANY (blocker_pids) AND blocked_at > since AS blocked"
		" FROM tandem.destination, " SINCE_SQL
		" WHERE destination_id = $3::bigint AND request IS NOT NULL",
		3, int_text(since), int_text(caller_pid), int_text(destination_id)));
	PendingMove *move;

	if (row == NULL)
		return NULL;
	move = palloc(sizeof(PendingMove));
	move->retrying = row_bool(row, "retrying");
	move->error = row_text(row, "error");
	move->blocked_by_caller = row_bool(row, "blocked");
	return move;
}

/* Return the id of the latest split or merge of any stream, or zero if there has been none. */
int64
split_event_last_id(void)
{
	CatalogResult *result = catalog_query("SELECT max(event_id) AS id FROM tandem.split_event", 0);

	return row_int64(catalog_first_row(result), "id");
}

/*
 * Look at the latest split or merge of a destination that a command asked for after the event
 * "after_id".  Returns why it was not carried out, or NULL if it was or if there is no such event.
 */
char *
split_event_find_failure(int64 stream_id, const char *target, int64 after_id)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT status = 'done' AS done, coalesce(error, '') AS error FROM tandem.split_event"
		" WHERE stream_id = $1::bigint AND target = $2 AND event_id > $3::bigint AND NOT automatic"
		" ORDER BY event_id DESC LIMIT 1",
		3, int_text(stream_id), target, int_text(after_id)));

	return row != NULL && !row_bool(row, "done") ? row_text(row, "error") : NULL;
}

/*
 * Does the stream have a cloned slot that no destination follows, and that its worker is about to
 * drop?  A stream that reports a problem may be unable to reach its source, and so gives false.
 */
bool
stream_has_unused_clone(int64 id)
{
	CatalogResult *result = catalog_query(
		"SELECT FROM tandem.capture c JOIN tandem.stream USING (stream_id)"
		" WHERE stream_id = $1::bigint AND is_clone AND problem IS NULL"
		"  AND NOT EXISTS (SELECT FROM tandem.destination d WHERE d.capture_id = c.capture_id)",
		1, int_text(id));

	return result->count > 0;
}
