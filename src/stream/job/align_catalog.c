/*-------------------------------------------------------------------------
 * align_catalog.c
 *	  Hold a destination at a stop LSN, watch it get there, and note a compare's verdict.
 *
 * In tandem.destination, gate_job is the job that holds the destination and gate
 * is the stop LSN.  The worker obeys them only while that job is alive, so a job
 * that crashes cannot leave a destination held.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/job/internal.h"

/*
 * Read the status of a destination for a job that is waiting for it.  Returns false if the
 * destination has been dropped.  If its stream cannot run, it counts as stopped in any phase.
 *
 * This also copies to the job's row the PIDs of the local sessions that block the destination.  The
 * session that waits for the job looks there, to see whether it is itself in the way.
 */
bool
destination_poll_status(int64 id, int64 job_id, DestinationStatus *status)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"WITH blocked AS (UPDATE tandem.job j"
		"  SET blocker_pids = d.blocker_pids, blocked_at = d.blocked_at FROM tandem.destination d"
		"  WHERE destination_id = $1::bigint AND j.job_id = $2::bigint"
		"   AND d.blocked_at > coalesce(j.blocked_at, j.started_at))"
		" SELECT t.state, t.error, position, job_id, gate_job,"
		"  (SELECT halt FROM tandem.stream_status s WHERE s.stream_id = d.stream_id) AS halt"
		" FROM tandem.destination d JOIN tandem.destination_status t USING (destination_id)"
		" WHERE destination_id = $1::bigint",
		2, int_text(id), int_text(job_id)));

	if (row == NULL)
		return false;
	status->state = destination_state_parse(
		row_is_null(row, "halt") ? row_text(row, "state") : "stopped",
		!row_is_null(row, "job_id"), !row_is_null(row, "position"));
	status->error = row_text(row, "error");
	status->position = row_lsn(row, "position");
	status->stop_job_id = row_int64(row, "gate_job");
	return true;
}

/*
 * Make a job the one that holds a destination, with no stop LSN yet, so that the destination
 * applies nothing.  Returns false if the present holder is not "previous_job_id", which is zero for
 * none.
 */
bool
destination_try_hold(int64 id, int64 job_id, int64 previous_job_id)
{
	CatalogResult *result = catalog_query(
		"UPDATE tandem.destination SET gate_job = $2::bigint, gate = NULL"
		" WHERE destination_id = $1::bigint AND coalesce(gate_job, 0) = $3::bigint",
		3, int_text(id), int_text(job_id), int_text(previous_job_id));

	return result->processed > 0;
}

/*
 * Let a destination go on up to "lsn".  "snapshot" names the exported snapshot of the source at
 * that LSN, under which its routers then read.  This does nothing unless the job holds the
 * destination.
 */
void
destination_set_stop_lsn(int64 id, int64 job_id, XLogRecPtr lsn, const char *snapshot)
{
	(void) catalog_query("UPDATE tandem.destination SET gate = $2::pg_lsn, gate_snapshot = $4"
						 " WHERE destination_id = $1::bigint AND gate_job = $3::bigint",
						 4, int_text(id), lsn_text(lsn), int_text(job_id), snapshot);
}

/* Release every destination that a job holds. */
void
destinations_release(int64 job_id)
{
	(void) catalog_query(
		"UPDATE tandem.destination SET gate_job = NULL, gate = NULL WHERE gate_job = $1::bigint",
		1, int_text(job_id));
}

/*
 * If a job that has just ended is a compare that found all rows equal, note that for each of its
 * owner's destinations between its nodes whose tables it covered.  It did if its patterns select at
 * least what the stream's do, or if it has every table that the destination follows.
 *
 * The time is that of the job's start, since no part of the verdict is older.
 */
void
destinations_note_verified(int64 job_id)
{
	(void) catalog_query(
		"UPDATE tandem.destination d SET verified_at = greatest(verified_at, j.started_at)"
		" FROM tandem.job j JOIN tandem.stream s USING (owner, source)"
		" WHERE j.job_id = $1::bigint AND j.kind = 'compare' AND j.options ->> 'mode' = 'rows'"
		"  AND d.stream_id = s.stream_id AND d.target = j.target AND s.home = (TABLE tandem.home)"
		"  AND (SELECT equal FROM tandem.comparisons WHERE job_id = $1::bigint)"
		"  AND ((j.options ->> 'tables' IS NULL OR (j.options ->> 'tables')::text[] @> s.tables)"
		"    AND coalesce(j.options ->> 'exclude', '{}')::text[] <@ coalesce(s.exclude, '{}')"
		"   OR d.job_id IS NULL AND d.position IS NOT NULL AND NOT EXISTS ("
		"    SELECT table_name FROM tandem.destination_table"
		"    WHERE destination_id = d.destination_id AND joined"
		"    EXCEPT SELECT table_name FROM tandem.job_table WHERE job_id = $1::bigint))",
		1, int_text(job_id));
}
