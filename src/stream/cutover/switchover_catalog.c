/*-------------------------------------------------------------------------
 * switchover_catalog.c
 *	  Read and write the record of a switchover.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/text.h"
#include "stream/cutover/switchover.h"

/* In the order of SwitchoverStep. */
static const char *const step_names[] = {"preparing", "pausing", "closing", "draining",
										 "reloading", "opening", "resuming", "finishing",
										 "undoing", "removing", NULL};

/* Store a new record at its first step, and give it the token for the source's fence. */
void
switchover_insert(SwitchoverRecord *record)
{
	CatalogResult *result = catalog_query(
		"INSERT INTO tandem.switchover_state"
		" (stream_id, target, target_token, pooler, pooler_database, step)"
		" VALUES ($1::bigint, $2, $3, $4, $5, $6) RETURNING source_token",
		6, int_text(record->stream->id), record->target, record->target_token, record->pooler,
		record->pooler_database, step_names[STEP_PREPARING]);

	record->step = STEP_PREPARING;
	record->source_token = row_text(catalog_first_row(result), "source_token");
}

/* Read the record of a stream's switchover.  If it has none, return false and change nothing. */
bool
switchover_read(const Stream *stream, SwitchoverRecord *record)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT * FROM tandem.switchover_state WHERE stream_id = $1::bigint",
		1, int_text(stream->id)));

	if (row == NULL)
		return false;
	*record = (SwitchoverRecord) {.stream = stream,
								  .target = row_text(row, "target"),
								  .target_token = row_text(row, "target_token"),
								  .source_token = row_text(row, "source_token"),
								  .pooler = row_text(row, "pooler"),
								  .pooler_database = row_text(row, "pooler_database"),
								  .step = word_index(row_text(row, "step"), step_names),
								  .reverse_id = row_int64(row, "reverse_id"),
								  .reverse_lsn = row_lsn(row, "reverse_lsn")};
	return true;
}

/* Store a step, along with reverse_lsn.  Returns false if the stream has been dropped by force. */
bool
switchover_begin_step(SwitchoverRecord *record, SwitchoverStep step)
{
	CatalogResult *result = catalog_query(
		"UPDATE tandem.switchover_state SET step = $2, step_since = clock_timestamp(),"
		" error = NULL, reverse_lsn = nullif($3::pg_lsn, '0/0') WHERE stream_id = $1::bigint",
		3, int_text(record->stream->id), step_names[step], lsn_text(record->reverse_lsn));

	elog(DEBUG1, "pg_tandem switchover of stream \"%s\" is %s", record->stream->name,
		 step_names[step]);
	record->step = step;
	return result->processed > 0;
}

void
switchover_set_reverse_id(SwitchoverRecord *record, int64 id)
{
	record->reverse_id = id;
	(void) catalog_query(
		"UPDATE tandem.switchover_state SET reverse_id = $2::bigint WHERE stream_id = $1::bigint",
		2, int_text(record->stream->id), int_text(id));
}

/* Show why the present step has failed. */
void
switchover_set_error(const SwitchoverRecord *record, const ErrorData *error)
{
	(void) catalog_query(
		"UPDATE tandem.switchover_state SET error = $2"
		" WHERE stream_id = $1::bigint AND error IS DISTINCT FROM $2",
		2, int_text(record->stream->id), error_sentence(error->message, error->detail, NULL));
}

void
switchover_delete(const SwitchoverRecord *record)
{
	(void) catalog_query("DELETE FROM tandem.switchover_state WHERE stream_id = $1::bigint",
						 1, int_text(record->stream->id));
}

/* Return how many skipped changes a destination has that have not been replayed. */
int64
destination_count_exceptions(int64 destination_id)
{
	CatalogResult *result = catalog_query(
		"SELECT count(*) FROM tandem.exception WHERE destination_id = $1::bigint",
		1, int_text(destination_id));

	return row_int64(catalog_first_row(result), "count");
}
