/*-------------------------------------------------------------------------
 * state_catalog.c
 *	  Store a destination's state.  When the state that users see changes, note the
 *	  time and send a NOTIFY.
 *
 * What users see depends on the destination's row, on its capture's, and on
 * whether the worker runs.  So whoever changes one of those reads the view
 * tandem.destination_status before and after, and notifies of the differences.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/common/state_catalog.h"

#define NOTIFY_SQL                                                                       \
	"SELECT pg_notify('tandem',"                                                         \
	"  json_build_object('stream', s.name, 'target', d.target, 'state', t.state)::text)" \
	" FROM tandem.stream s JOIN tandem.destination d USING (stream_id)"                  \
	"  JOIN tandem.destination_status t USING (destination_id)"

/* The states that some destinations showed, and since when, as array literals. */
struct StateWatch
{
	char *destination_ids;
	char *states;
	char *times;
};

/* Returns false if the destination has been dropped.  The caller has locked its row. */
bool
stored_state_read(int64 destination_id, StoredState *stored)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT name, target, state, job_id, position"
		" FROM tandem.destination JOIN tandem.stream USING (stream_id)"
		" WHERE destination_id = $1::bigint",
		1, int_text(destination_id)));

	if (row == NULL)
		return false;
	stored->stream = row_text(row, "name");
	stored->target = row_text(row, "target");
	stored->name = row_text(row, "state");
	stored->has_job = !row_is_null(row, "job_id");
	stored->has_position = !row_is_null(row, "position");
	return true;
}

/*
 * Store a state and its cause, and return whether the row was written.  With "cached", it is not
 * if the generation has moved on or nothing would change.  Without, the generation is raised.
 */
bool
stored_state_write(int64 destination_id, const char *name, const StateCause *cause,
				   const CachedState *cached)
{
	CatalogResult *result = catalog_query(
		"UPDATE tandem.destination SET state = $3, error = $4, error_code = $5,"
		"  generation = generation + ($2 IS NULL)::int"
		" WHERE destination_id = $1::bigint AND ($2 IS NULL"
		"  OR generation = $2::bigint AND (state, error) IS DISTINCT FROM ($3, $4))",
		5, int_text(destination_id), cached != NULL ? int_text(cached->generation) : NULL, name,
		cause != NULL ? cause->text : NULL, sqlstate_text(cause != NULL ? cause->sqlstate : 0));

	return result->processed > 0;
}

/*
 * Begin a transaction that may change the state shown for all of a stream's destinations, or for
 * one destination; the other id is zero.  Their rows are locked, so that no other process notifies
 * of the same change.  The caller passes the result to state_watch_commit().
 */
StateWatch *
state_watch_begin(int64 stream_id, int64 destination_id)
{
	StateWatch *watch = palloc(sizeof(StateWatch));
	const CatalogRow *row;

	catalog_begin();
	row = catalog_first_row(catalog_query(
		"SELECT ARRAY(SELECT destination_id FROM tandem.destination"
		" WHERE stream_id = $1::bigint OR destination_id = $2::bigint"
		" ORDER BY 1 FOR NO KEY UPDATE) AS locked",
		2, int_text(stream_id), int_text(destination_id)));
	row = catalog_first_row(catalog_query(
		"SELECT array_agg(destination_id) AS ids, array_agg(state) AS states,"
		"  array_agg(state_since) AS times"
		" FROM tandem.destination_status WHERE destination_id = ANY ($1::bigint[])",
		1, row_text(row, "locked")));
	watch->destination_ids = row_text(row, "ids");
	watch->states = row_text(row, "states");
	watch->times = row_text(row, "times");
	return watch;
}

/*
 * Notify of each watched destination that now shows another state, and commit.  One that shows the
 * same state for another reason keeps its time, which the view may only have worked out so far.
 */
void
state_watch_commit(const StateWatch *watch)
{
	(void) catalog_query(
		"UPDATE tandem.destination d"
		" SET state_since = CASE WHEN t.state = was.state THEN was.since ELSE clock_timestamp() END"
		" FROM unnest($1::bigint[], $2::text[], $3::timestamptz[]) was(id, state, since)"
		"  JOIN tandem.destination_status t ON t.destination_id = was.id"
		" WHERE d.destination_id = was.id AND (t.state, t.state_since) <> (was.state, was.since)",
		3, watch->destination_ids, watch->states, watch->times);
	(void) catalog_query(NOTIFY_SQL
						 " JOIN unnest($1::bigint[], $2::text[]) was(destination_id, state)"
						 "  USING (destination_id) WHERE t.state <> was.state",
						 2, watch->destination_ids, watch->states);
	catalog_commit();
}

/*
 * Notify of the destinations that show another state because their worker has died.  The worker
 * could not do that itself, so its successor calls this before it claims the stream.
 */
void
state_notify_worker_lost(int64 stream_id)
{
	(void) catalog_query(NOTIFY_SQL
						 " JOIN tandem.capture c USING (capture_id)"
						 " WHERE s.stream_id = $1::bigint AND t.state <> d.state"
						 "  AND s.started_at > pg_postmaster_start_time()"
						 "  AND (t.state = 'stopped' OR c.error IS NULL)",
						 1, int_text(stream_id));
}
