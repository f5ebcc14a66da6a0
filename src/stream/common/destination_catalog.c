/*-------------------------------------------------------------------------
 * destination_catalog.c
 *	  Read and write tandem.destination and tandem.destination_table, for the
 *	  statements that several kinds of process need.
 *
 * Nothing here changes a destination's state; destination_transition() does that.
 * A function that takes an id does not check who owns the stream.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/sorted.h"
#include "base/text.h"
#include "stream/common/internal.h"

/* The columns of tandem.destination "d" that make a DestinationRow. */
#define DESTINATION_COLUMNS                                                                    \
	"d.destination_id, d.stream_id, d.target, d.token, d.owners, d.workers, d.state, d.error," \
	" d.position, d.job_id, d.gate_job, d.gate"

#define SELECT_DESTINATION_SQL "SELECT " DESTINATION_COLUMNS " FROM tandem.destination d"

/* Convert a row that has DESTINATION_COLUMNS.  NULL gives NULL. */
static DestinationRow *
destination_from_row(const CatalogRow *row)
{
	DestinationRow *destination;

	if (row == NULL)
		return NULL;
	destination = palloc(sizeof(DestinationRow));
	destination->id = row_int64(row, "destination_id");
	destination->stream_id = row_int64(row, "stream_id");
	destination->target = row_text(row, "target");
	destination->token = row_text(row, "token");
	destination->owners = row_bool(row, "owners");
	destination->workers = (int) row_int64(row, "workers");
	destination->error = row_text(row, "error");
	destination->has_position = !row_is_null(row, "position");
	destination->position = row_lsn(row, "position");
	destination->job_id = row_int64(row, "job_id");
	destination->stop_job_id = row_int64(row, "gate_job");
	destination->stop_lsn = row_lsn(row, "gate");
	destination->state = destination_state_parse(row_text(row, "state"), destination->job_id != 0,
												 destination->has_position);
	return destination;
}

static List *
destinations_from_result(const CatalogResult *result)
{
	List *destinations = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
		destinations = lappend(destinations, destination_from_row(lfirst(cell)));
	return destinations;
}

static CatalogResult *
select_destination(int64 id)
{
	return catalog_query(SELECT_DESTINATION_SQL " WHERE destination_id = $1::bigint",
						 1, int_text(id));
}

/* Read a destination into the current memory context.  Returns NULL if it has been dropped. */
DestinationRow *
destination_read(int64 id)
{
	return destination_from_row(catalog_first_row(select_destination(id)));
}

/* Read a destination that was looked up a moment ago.  Raises an error if it has been dropped. */
DestinationRow *
destination_read_or_error(int64 id)
{
	return destination_from_row(catalog_require_row(select_destination(id), "destination"));
}

/*
 * Return a DestinationRow for each of a stream's destinations, in the order of their targets'
 * names.  If "target" is not NULL, return only the one on that node, if there is one.
 */
List *
destination_list(int64 stream_id, const char *target)
{
	return destinations_from_result(catalog_query(
		SELECT_DESTINATION_SQL
		" WHERE stream_id = $1::bigint AND coalesce(target = $2, true) ORDER BY target",
		2, int_text(stream_id), target));
}

/*
 * Return a DestinationRow for each destination through which the calling role feeds one node from
 * another, in the order of their ids.  Streams that belong to another database are left out.  With
 * "only_ready", so are those that are being created or dropped.
 */
List *
destination_list_between(const char *source, const char *target, bool only_ready)
{
	return destinations_from_result(catalog_query(
		SELECT_DESTINATION_SQL
		" JOIN tandem.stream USING (stream_id)"
		" WHERE owner = $1::oid AND source = $2 AND target = $3 AND home = (TABLE tandem.home)"
		"  AND (ready OR NOT $4::bool) ORDER BY destination_id",
		4, catalog_owner(), source, target, bool_text(only_ready)));
}

/*
 * Lock one destination of a stream, or all of them if "id" is zero, and return a DestinationRow for
 * each.  The caller must be in a transaction.  Rows are locked in the order of their ids, so that
 * two callers cannot deadlock.
 */
List *
destination_list_for_update(int64 stream_id, int64 id)
{
	return destinations_from_result(catalog_query(
		SELECT_DESTINATION_SQL
		" WHERE stream_id = $1::bigint AND $2::bigint IN (destination_id, 0)"
		" ORDER BY destination_id FOR NO KEY UPDATE",
		2, int_text(stream_id), int_text(id)));
}

/*
 * Add a destination that follows the stream's first slot, and return its row.  Of "values", only
 * stream_id, target, owners, workers, state, error and job_id are used.  Returns NULL if the stream
 * already has a destination on that target, or has been dropped.
 */
DestinationRow *
destination_insert(const DestinationRow *values)
{
	return destination_from_row(catalog_first_row(catalog_query(
		"INSERT INTO tandem.destination AS d"
		"  (stream_id, target, capture_id, owners, workers, state, error, job_id, token)"
		" SELECT stream_id, $2, capture_id, $3::bool, $4::int, $5, $6, nullif($7::bigint, 0),"
		"  coalesce($8, replace(gen_random_uuid()::text, '-', ''))"
		" FROM tandem.capture WHERE stream_id = $1::bigint AND NOT is_clone"
		" ON CONFLICT DO NOTHING RETURNING " DESTINATION_COLUMNS,
		8, int_text(values->stream_id), values->target, bool_text(values->owners),
		int_text(values->workers), destination_state_name(values->state), values->error,
		int_text(values->job_id), values->token)));
}

/* Delete a destination from the extension's catalog.  This does not touch its target. */
void
destination_delete(int64 id)
{
	(void) catalog_query("DELETE FROM tandem.destination WHERE destination_id = $1::bigint",
						 1, int_text(id));
}

/*
 * Delete a stream's destination on one target, or all of its destinations if "target" is NULL.
 * Returns a DestinationRow for each that was deleted.
 */
List *
destination_delete_returning(int64 stream_id, const char *target)
{
	return destinations_from_result(catalog_query(
		"DELETE FROM tandem.destination d"
		" WHERE stream_id = $1::bigint AND coalesce(target = $2, true)"
		" RETURNING " DESTINATION_COLUMNS,
		2, int_text(stream_id), target));
}

/*
 * Increment the generation of one destination of a stream, or of all if "id" is zero.  When the
 * worker sees that, it starts a new session for the destination, and so reads its settings, its
 * rules and its apply progress again.
 */
void
destination_advance_generation(int64 stream_id, int64 id)
{
	(void) catalog_query("UPDATE tandem.destination SET generation = generation + 1"
						 " WHERE stream_id = $1::bigint AND $2::bigint IN (destination_id, 0)",
						 2, int_text(stream_id), int_text(id));
}

/*
 * Return the id of the destination's load if that has created tables on the target, and otherwise
 * zero.  Such a load must be resumed and not replaced, because no other job would build the indexes
 * and constraints of those tables.
 */
int64
destination_find_unfinished_load(int64 id)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT job_id FROM tandem.destination JOIN tandem.job_table USING (job_id)"
		" WHERE destination_id = $1::bigint AND created LIMIT 1",
		1, int_text(id)));

	return row != NULL ? row_int64(row, "job_id") : 0;
}

/*
 * Copy to tandem.destination_table each TableState in the list that is marked as unreported, and
 * clear that mark.  Nothing is written if the destination has been dropped.
 */
void
destination_save_table_states(int64 id, List *tables)
{
	ListCell *cell;

	catalog_begin();
	foreach(cell, tables)
	{
		TableState *table = lfirst(cell);
		List *counts = NIL;

		if (!table->unreported)
			continue;
		for (int i = 0; i < NUM_APPLY_COUNTERS; i++)
			counts = lappend(counts, int_text(table->counts[i]));
		(void) catalog_query(
			"INSERT INTO tandem.destination_table"
			" SELECT destination_id, $2, $3::oid, $4::bool, $5::bigint[]"
			" FROM tandem.destination WHERE destination_id = $1::bigint FOR KEY SHARE"
			" ON CONFLICT (destination_id, table_name) DO UPDATE"
			" SET epoch = excluded.epoch, joined = excluded.joined, counts = excluded.counts",
			5, int_text(id), table->name, int_text(table->publication_entry),
			bool_text(table->followed), array_of_texts(counts));
		table->unreported = false;
	}
	catalog_commit();
}

/* Return the source's names of all tables that the destination follows, or once did. */
List *
destination_list_table_names(int64 id)
{
	CatalogResult *result = catalog_query(
		"SELECT ARRAY(SELECT table_name FROM tandem.destination_table"
		" WHERE destination_id = $1::bigint) AS names",
		1, int_text(id));

	return row_text_list(catalog_first_row(result), "names");
}

/*
 * Return the name of one of a stream's target nodes for each node group among them.  If "target" is
 * not NULL, only that node is considered.
 */
List *
destination_list_one_target_per_group(int64 stream_id, const char *target)
{
	CatalogResult *result = catalog_query(
		"SELECT ARRAY(SELECT min(target) FROM tandem.destination"
		" WHERE stream_id = $1::bigint AND coalesce(target = $2, true)"
		" GROUP BY (SELECT o FROM pg_foreign_server, unnest(srvoptions) o"
		"  WHERE srvname = target AND starts_with(o, 'node_group='))) AS targets",
		2, int_text(stream_id), target);

	return row_text_list(catalog_first_row(result), "targets");
}

/*
 * Find out how a destination was added, from the record of the job that added it.  *existing gets
 * the names of the tables that the job found on the target and did not create, sorted for
 * sorted_has_text().
 *
 * If there is no such job, the destination was added without a copy, unless tandem.job has fewer
 * rows than there have been jobs.
 */
DestinationOrigin
destination_read_origin(int64 id, List **existing)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT j.options ->> 'if_exists' AS if_exists,"
		"  ARRAY(SELECT table_name FROM tandem.job_table t"
		"   WHERE t.job_id = j.job_id AND NOT created) AS existing,"
		"  (SELECT count(*) FROM tandem.job) <"
		"   (SELECT last_value - (NOT is_called)::int FROM tandem.job_job_id_seq) AS purged"
		" FROM (SELECT) one LEFT JOIN (SELECT j.* FROM tandem.destination d, tandem.job j"
		"  WHERE destination_id = $1::bigint AND j.target = d.target AND planned"
		"   AND options ->> 'stream' = stream_id::text AND options ->> 'purpose' = 'add'"
		"  ORDER BY j.job_id DESC LIMIT 1) j ON true",
		1, int_text(id)));
	const char *if_exists = row_text(row, "if_exists");

	*existing = sorted_texts(row_text_list(row, "existing"));
	if (if_exists == NULL)
		return row_bool(row, "purged") ? ORIGIN_PURGED : ORIGIN_NO_COPY;
	return strcmp(if_exists, if_exists_words[IF_EXISTS_APPEND]) == 0 ? ORIGIN_APPEND : ORIGIN_COPY;
}

/*
 * Return the names of the tables that the calling role's streams and copies have sent from a source
 * to the nodes of a group.  This is the routing_sent_tables_hook.
 */
List *
withholding_list_sent_tables(const char *source, const char *group)
{
	CatalogResult *result = catalog_query(
		"WITH nodes AS (SELECT srvname::text FROM pg_foreign_server"
		"  WHERE 'node_group=' || $3 = ANY (srvoptions))"
		" SELECT ARRAY(SELECT table_name FROM tandem.destination_table"
		"   JOIN tandem.destination USING (destination_id) JOIN tandem.stream USING (stream_id)"
		"  WHERE owner = $1::oid AND source = $2 AND target IN (TABLE nodes)"
		"  UNION SELECT table_name FROM tandem.job_table JOIN tandem.job USING (job_id)"
		"  WHERE owner = $1::oid AND source = $2 AND target IN (TABLE nodes) AND kind = 'copy')"
		"  AS names",
		3, catalog_owner(), source, group);

	return row_text_list(catalog_first_row(result), "names");
}
