/*-------------------------------------------------------------------------
 * load_catalog.c
 *	  Record which job is loading a destination.
 *
 * A caller that changes a destination here also reports the matching event to
 * destination_transition(), in the same transaction.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/job/internal.h"

/*
 * Make a job the one that loads a destination.  If all tables are loaded, the destination loses its
 * position, and its slot then stays where it is until the load has given it a new one.
 */
void
destination_begin_load(int64 id, int64 job_id, bool whole)
{
	(void) catalog_query(
		"UPDATE tandem.destination SET job_id = $2::bigint, resyncs_itself = false,"
		"  position = CASE WHEN NOT $3::bool THEN position END"
		" WHERE destination_id = $1::bigint",
		3, int_text(id), int_text(job_id), bool_text(whole));
}

/*
 * Record that a job has loaded a destination as of "position", and release the destination.
 * Returns false if the destination is no longer being loaded by that job.
 */
bool
destination_end_load(int64 id, int64 job_id, XLogRecPtr position)
{
	CatalogResult *result = catalog_query(
		"UPDATE tandem.destination"
		" SET job_id = NULL, gate_job = NULL, gate = NULL, position = $3::pg_lsn"
		" WHERE destination_id = $1::bigint AND job_id = $2::bigint"
		"  AND state IN ('copying', 'resyncing')",
		3, int_text(id), int_text(job_id), lsn_text(position));

	return result->processed > 0;
}

/* Detach a failed load from its destination, so that the worker does not resume that job. */
void
destination_forget_load(int64 id)
{
	(void) catalog_query(
		"UPDATE tandem.destination SET job_id = NULL WHERE destination_id = $1::bigint",
		1, int_text(id));
}

/* Read the capture that a destination follows.  Returns NULL if the destination was dropped. */
CaptureRow *
destination_read_capture(int64 id)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT slot, history, c.error"
		" FROM tandem.destination JOIN tandem.capture c USING (capture_id)"
		" WHERE destination_id = $1::bigint",
		1, int_text(id)));
	CaptureRow *capture;

	if (row == NULL)
		return NULL;
	capture = palloc(sizeof(CaptureRow));
	capture->slot = row_text(row, "slot");
	capture->history = row_text(row, "history");
	capture->error = row_text(row, "error");
	return capture;
}

/*
 * Find the destination that a job was loading.  Returns NULL if the job is no load, or if its
 * destination has since been dropped, been given to another job, or lost its slot.
 */
EndedLoad *
ended_load_find(int64 job_id)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT destination_id, position, planned,"
		"  options ->> 'purpose' = 'add' AND options ->> '" OPTION_REPLANNED "' IS NULL AS adds"
		" FROM tandem.destination d JOIN tandem.job USING (job_id)"
		" WHERE job_id = $1::bigint AND d.state IN ('copying', 'resyncing', 'stopped')",
		1, int_text(job_id)));
	EndedLoad *load;

	if (row == NULL)
		return NULL;
	load = palloc(sizeof(EndedLoad));
	load->destination_id = row_int64(row, "destination_id");
	load->has_position = !row_is_null(row, "position");
	load->planned = row_bool(row, "planned");
	load->adds = row_bool(row, "adds");
	return load;
}
