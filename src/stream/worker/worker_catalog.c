/*-------------------------------------------------------------------------
 * worker_catalog.c
 *	  The worker's statements on tandem.stream and tandem.destination.
 *
 * A write that names the destination's generation has no effect if a command or a
 * job has changed the destination since the worker last read it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "stream/worker/worker_catalog.h"

/* Record this process's id, by which other processes wake it. */
void
record_worker_started(void)
{
	(void) catalog_query("UPDATE tandem.stream"
						 " SET pid = pg_backend_pid(), started_at = clock_timestamp()"
						 " WHERE stream_id = $1::bigint",
						 1, int_text(runtime.stream_id));
}

/* Tell those who wait in stream_wake_worker_and_wait() that this version is in force. */
void
record_seen_version(int64 version)
{
	(void) catalog_query("UPDATE tandem.stream SET seen_version = $2::bigint"
						 " WHERE stream_id = $1::bigint",
						 2, int_text(runtime.stream_id), int_text(version));
}

/* Record why the publication is not as it should be.  A NULL text says that it is. */
void
record_stream_problem(const StateCause *problem)
{
	(void) catalog_query("UPDATE tandem.stream SET problem = $2, problem_code = $3"
						 " WHERE stream_id = $1::bigint AND problem IS DISTINCT FROM $2",
						 3, int_text(runtime.stream_id), problem->text,
						 sqlstate_text(problem->sqlstate));
}

/*
 * Record the end of the source's WAL and the slots' restart_lsn, from which the views work out the
 * lag.  The first is written only once it has moved by some kilobytes.  If the source is this
 * server, each write would otherwise cause the next.  The time of the report is written every few
 * seconds in any case, so that tandem.capture_status can tell an idle stream from a stuck one.
 */
void
record_wal_positions(XLogRecPtr source_lsn, List *slots, List *restart_lsns)
{
	(void) catalog_query(
		"WITH slots AS (UPDATE tandem.capture c SET restart_lsn = s.lsn"
		"  FROM unnest($3::text[], $4::pg_lsn[]) s(slot, lsn)"
		"  WHERE stream_id = $1::bigint AND c.slot = s.slot AND restart_lsn IS DISTINCT FROM s.lsn)"
		" UPDATE tandem.stream SET reported_at = clock_timestamp(), source_lsn ="
		"  CASE WHEN abs($2::pg_lsn - source_lsn) <= 4096 THEN source_lsn ELSE $2::pg_lsn END"
		" WHERE stream_id = $1::bigint AND (abs($2::pg_lsn - source_lsn) <= 4096"
		"  AND reported_at BETWEEN greatest(started_at, now() - interval '2 s') AND now())"
		"  IS NOT TRUE",
		4, int_text(runtime.stream_id), lsn_text(source_lsn), array_of_texts(slots),
		array_of_texts(restart_lsns));
}

/* Return a text that changes with the source's routers and mappings.  It is empty without any. */
char *
fetch_routing_version(void)
{
	const CatalogRow *row = catalog_first_row(
		catalog_query("SELECT version FROM tandem.routing_version"
					  " WHERE owner = $1::oid AND source = $2",
					  2, catalog_owner(), runtime.source->node_name));

	return row != NULL ? row_text(row, "version") : "";
}

static DestinationSettings *
settings_from_row(const CatalogRow *row)
{
	DestinationSettings *settings = palloc0(sizeof(DestinationSettings));
	const char *request = row_text(row, "request");

	settings->id = row_int64(row, "destination_id");
	settings->target = row_text(row, "target");
	settings->token = row_text(row, "token");
	settings->capture_id = row_int64(row, "capture_id");
	settings->cached.generation = row_int64(row, "generation");
	settings->cached.state = destination_state_parse(row_text(row, "state"),
													 !row_is_null(row, "job_id"),
													 !row_is_null(row, "position"));
	settings->position = row_lsn(row, "position");
	settings->behind_since = row_int64(row, "behind_since");
	settings->use_sets = strcmp(row_text(row, "mode"), "set") == 0;
	settings->max_changes = row_int64(row, "max_changes");
	settings->max_bytes = row_int64(row, "max_bytes");
	settings->split_transactions = row_bool(row, "split_transactions");
	settings->job_id = row_int64(row, "job_id");
	settings->routing_version = row_text(row, "routing_version");
	if (request != NULL)
		settings->request = strcmp(request, "split") == 0 ? MOVE_SPLIT : MOVE_MERGE;
	settings->waits_to_split = !row_is_null(row, "waiting");
	settings->merge_within_ms = row_int64(row, "merge_within_ms");
	settings->resyncs_itself = row_bool(row, "resyncs_itself");
	settings->stop_job_id = row_int64(row, "gate_job");
	settings->stop_lsn = row_lsn(row, "gate");
	settings->stop_snapshot = row_text(row, "gate_snapshot");
	return settings;
}

/* Return the DestinationSettings of each of the stream's destinations. */
List *
fetch_destination_settings(void)
{
	CatalogResult *result = catalog_query(
		"SELECT destination_id, target, d.token, capture_id, generation, state, position,"
		"  (1000000 * extract(epoch FROM behind_since - timestamptz '2000-01-01 UTC'))::bigint"
		"   AS behind_since,"
		"  coalesce(d.mode, s.mode) AS mode, coalesce(d.max_changes, s.max_changes) AS max_changes,"
		"  coalesce(d.max_bytes, s.max_bytes) AS max_bytes,"
		"  coalesce(d.split_transactions, s.split_transactions) AS split_transactions,"
		"  job_id, r.version AS routing_version, request, waiting,"
		"  coalesce((1000 * extract(epoch FROM d.merge_within))::bigint, -1) AS merge_within_ms,"
		"  resyncs_itself, gate_job, gate, coalesce(gate_snapshot, '') AS gate_snapshot"
		" FROM tandem.destination d JOIN tandem.stream s USING (stream_id)"
		"  JOIN tandem.destination_routing r USING (destination_id)"
		" WHERE stream_id = $1::bigint",
		1, int_text(runtime.stream_id));
	List *settings = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
		settings = lappend(settings, settings_from_row(lfirst(cell)));
	return settings;
}

/*
 * Return the ApplyRules that hold for a destination, the most specific first: by table, then by
 * destination, and then by the length of the SQLSTATE.
 */
List *
fetch_rules(const Destination *destination)
{
	CatalogResult *result = catalog_query(
		"SELECT table_name, coalesce(source_oid, 0) AS source_oid, event, action, max_retries,"
		"  (1000 * extract(epoch FROM delay))::bigint AS delay_ms"
		" FROM tandem.stream_rule"
		" WHERE stream_id = $1::bigint AND coalesce(destination_id = $2::bigint, true)"
		" ORDER BY table_depth DESC, destination_id NULLS LAST, length(event) DESC",
		2, int_text(runtime.stream_id), int_text(destination->id));
	List *rules = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		const CatalogRow *row = lfirst(cell);
		ApplyRule *rule = palloc(sizeof(ApplyRule));

		rule->table_name = row_text(row, "table_name");
		rule->table_oid = row_int64(row, "source_oid");
		if (shape_find(destination->follow.shapes, rule->table_oid) == NULL)
			rule->table_oid = InvalidOid;
		rule->event = row_text(row, "event");
		rule->action = word_index(row_text(row, "action"), rule_action_names);
		rule->max_retries = row_int64(row, "max_retries");
		rule->delay_ms = row_int64(row, "delay_ms");
		rules = lappend(rules, rule);
	}
	return rules;
}

/* Has anything that decides which rows the destination gets changed since refresh.c looked? */
bool
destination_routing_has_changed(const Destination *destination)
{
	CatalogResult *result = catalog_query("SELECT FROM tandem.destination_routing"
										  " WHERE destination_id = $1::bigint AND version <> $2",
										  2, int_text(destination->id),
										  destination->routing_version);

	return result->rows != NIL;
}

/* Record that the destination's tables were checked against its routing; catch_up waits for it. */
void
record_destination_routing(const Destination *destination)
{
	(void) catalog_query("UPDATE tandem.destination SET routing_version = $2"
						 " WHERE destination_id = $1::bigint AND routing_version <> $2",
						 2, int_text(destination->id), destination->routing_version);
}

/* Record the destination's position and lag.  Returns false if its generation has moved on. */
bool
record_destination_position(const Destination *destination)
{
	CatalogResult *result = catalog_query(
		"UPDATE tandem.destination SET position = nullif($3::pg_lsn, '0/0'),"
		"  behind_since = timestamptz '2000-01-01 UTC'"
		"   + nullif($4::bigint, 0) * interval '1 microsecond'"
		" WHERE destination_id = $1::bigint AND generation = $2::bigint",
		4, int_text(destination->id), int_text(destination->cached.generation),
		lsn_text(destination->position), int_text(destination_behind_since(destination)));

	return result->processed > 0;
}

/*
 * Show that the destination is waiting for a lock, which does not change its state.  "pids" are the
 * processes of this server that are in its way, as integers.  A command that waits for the
 * destination looks for its own among them.
 */
void
record_destination_blockers(const Destination *destination, const char *message, List *pids)
{
	List *texts = NIL;
	ListCell *cell;

	foreach(cell, pids)
		texts = lappend(texts, int_text(lfirst_int(cell)));
	(void) catalog_query("UPDATE tandem.destination SET error = $3, error_code = '55P03',"
						 "  blocker_pids = $4::int[], blocked_at = clock_timestamp()"
						 " WHERE destination_id = $1::bigint AND generation = $2::bigint",
						 4, int_text(destination->id), int_text(destination->cached.generation),
						 message, array_of_texts(texts));
}

void
record_destination_resyncs_itself(const Destination *destination, bool resyncs_itself)
{
	(void) catalog_query("UPDATE tandem.destination SET resyncs_itself = $3::bool"
						 " WHERE destination_id = $1::bigint AND generation = $2::bigint",
						 3, int_text(destination->id), int_text(destination->cached.generation),
						 bool_text(resyncs_itself));
}

/* Show why the loader could not start a job, unless the destination shows another error. */
void
record_load_not_started(int64 destination_id, const StateCause *cause)
{
	(void) catalog_query("UPDATE tandem.destination SET error = $2, error_code = $3"
						 " WHERE destination_id = $1::bigint AND error IS NULL",
						 3, int_text(destination_id), cause->text, sqlstate_text(cause->sqlstate));
}

/* Forget how far a destination has followed the schema, and note if the source was restored. */
void
clear_destination_definitions(const Destination *destination, bool was_restored)
{
	(void) catalog_query(
		"UPDATE tandem.destination SET shapes_lsn = NULL, definitions_lsn = NULL,"
		"  restored_at = CASE WHEN $2::bool THEN clock_timestamp() ELSE restored_at END"
		" WHERE destination_id = $1::bigint",
		2, int_text(destination->id), bool_text(was_restored));
}

/* Record before which LSNs a destination's target has all shapes, and all definitions. */
void
record_destination_definitions(const Destination *destination, XLogRecPtr definitions_lsn)
{
	(void) catalog_query(
		"UPDATE tandem.destination SET shapes_lsn = $2::pg_lsn, definitions_lsn = $3::pg_lsn"
		" WHERE destination_id = $1::bigint",
		3, int_text(destination->id), lsn_text(destination->follow.shapes_lsn),
		lsn_text(definitions_lsn));
}
