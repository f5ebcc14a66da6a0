/*-------------------------------------------------------------------------
 * announce.c
 *	  Send a NOTIFY for each change of the state that the view "destinations" shows.
 *
 * That state depends on the destination's row, on its capture's, and on whether the
 * worker runs.  So whoever changes one of those reads the view before and after.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/store.h"
#include "stream/stream.h"

#define NOTIFY_SQL                                                                       \
	"SELECT pg_notify('tandem',"                                                         \
	"  json_build_object('stream', s.name, 'target', d.target, 'state', t.state)::text)" \
	" FROM tandem.stream s JOIN tandem.destination d USING (stream_id)"                  \
	"  JOIN tandem.destination_status t USING (destination_id)"

/*
 * Begin a transaction that may change the state of a stream's destinations, or of one
 * destination; the other argument is NULL.  The caller passes the result to announce_commit().
 */
StoreRows *
announce_begin(const char *stream_id, const char *destination_id)
{
	StoreRows *locked;

	store_begin();
	locked = store_query("SELECT ARRAY(SELECT destination_id FROM tandem.destination"
						 " WHERE stream_id = $1::bigint OR destination_id = $2::bigint"
						 " ORDER BY 1 FOR NO KEY UPDATE)",
						 2, stream_id, destination_id);
	return store_query("SELECT array_agg(destination_id), array_agg(state)"
					   " FROM tandem.destination_status WHERE destination_id = ANY ($1::bigint[])",
					   1, locked->values[0][0]);
}

void
announce_commit(const StoreRows *before)
{
	(void) store_query(NOTIFY_SQL " JOIN unnest($1::bigint[], $2::text[]) was(destination_id, state)"
								  "  USING (destination_id) WHERE t.state <> was.state",
					   2, before->values[0][0], before->values[0][1]);
	store_commit();
}

/* A worker that has died could not say so.  Its successor does, before it claims the stream. */
void
announce_worker_lost(const char *stream_id)
{
	(void) store_query(NOTIFY_SQL " JOIN tandem.capture c USING (capture_id)"
								  " WHERE s.stream_id = $1::bigint AND t.state <> d.state"
								  "  AND s.started_at > pg_postmaster_start_time()"
								  "  AND (t.state = 'stopped' OR c.error IS NULL)",
					   1, stream_id);
}
