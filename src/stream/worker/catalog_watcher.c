/*-------------------------------------------------------------------------
 * catalog_watcher.c
 *	  The fiber that keeps the publication up with the source's catalog.
 *
 * It also notes how far the source's WAL and the stream's slots have got.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/worker/runtime.h"

#define LOOK_INTERVAL_MS 1000

/* Reading the catalog is work for the source, so it waits one more interval for each so many tables. */
#define TABLES_PER_INTERVAL 1000

/* While we wait for a table's lock the application may wait behind us, so we rarely try again. */
#define LOCK_RETRY_MS 10000

typedef struct Lookout
{
	MemoryContext memory; /* of runtime.published */
	char *fingerprint;	  /* at the last attempt to publish, in TopMemoryContext */
	TimestampTz retry_at; /* zero unless that attempt failed */
	int64 version;
	char *catalog; /* its part of the fingerprint, in TopMemoryContext */
	TimestampTz catalog_due;
} Lookout;

static void
set_problem(int sqlstate, const char *problem)
{
	(void) catalog_query("UPDATE tandem.stream SET problem = $2, problem_code = $3"
						 " WHERE stream_id = $1::bigint AND problem IS DISTINCT FROM $2",
						 3, runtime.stream_id, problem, sqlstate_text(sqlstate));
}

static void
measure_source(Remote *source)
{
	PGresult *result = remote_query(source,
									"SELECT pg_current_wal_lsn(), array_agg(slot_name), array_agg(restart_lsn) FROM pg_replication_slots"
									" WHERE starts_with(slot_name, $1)",
									1, runtime.stream->publication);

	runtime.source_lsn = text_to_lsn(PQgetvalue(result, 0, 0));
	(void) catalog_query("WITH slots AS (UPDATE tandem.capture c SET restart_lsn = s.lsn FROM unnest($3::text[], $4::pg_lsn[]) s(slot, lsn)"
						 "  WHERE stream_id = $1::bigint AND c.slot = s.slot AND restart_lsn IS DISTINCT FROM s.lsn)"
						 " UPDATE tandem.stream SET source_lsn = $2::pg_lsn WHERE stream_id = $1::bigint"
						 "  AND (source_lsn IS NULL OR abs($2::pg_lsn - source_lsn) > 4096)",
						 4, runtime.stream_id, PQgetvalue(result, 0, 0), remote_text(result, 0, 1), remote_text(result, 0, 2));
}

static void
sync_tables(Lookout *lookout, Remote *source)
{
	Stream *stream = stream_find_by_id(text_to_int(runtime.stream_id));
	const char *problem = NULL;
	int sqlstate = 0;
	MemoryContext memory;
	MemoryContext caller;
	List *published;
	ListCell *cell;

	if (stream == NULL)
		return;
	routing_record_covered_tables(source);
	foreach(cell, publication_sync(source, stream)->findings)
	{
		Finding *finding = lfirst(cell);

		if (finding->is_error && problem == NULL)
		{
			problem = error_sentence(psprintf("A table is left behind: %s", finding->problem), NULL, finding->hint);
			sqlstate = finding->sqlstate;
		}
	}
	set_problem(sqlstate, problem);

	memory = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem published", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(memory);
	published = publication_list_tables(source, stream);
	MemoryContextSwitchTo(caller);

	MemoryContextSetParent(memory, TopMemoryContext);
	if (lookout->memory != NULL)
		MemoryContextDelete(lookout->memory);
	lookout->memory = memory;
	runtime.published = published;
	fiber_wake(runtime.loader);
}

static void
read_catalog(Lookout *lookout, Remote *source)
{
	int tables;
	char *catalog = publication_fingerprint(source, &tables);

	if (lookout->catalog != NULL)
		pfree(lookout->catalog);
	lookout->catalog = MemoryContextStrdup(TopMemoryContext, catalog);
	lookout->catalog_due = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), (int64) (tables / TABLES_PER_INTERVAL) * LOOK_INTERVAL_MS);
}

static void
look(void *arg)
{
	Lookout *lookout = arg;
	Remote *source = shared_remote_acquire(runtime.source);
	int64 version = runtime.stream->version;
	char *fingerprint;

	measure_source(source);
	source_reject_synchronous_standby(source);
	if (GetCurrentTimestamp() >= lookout->catalog_due)
		read_catalog(lookout, source);
	fingerprint = catalog_query("SELECT concat($3, (SELECT version FROM tandem.routing_version WHERE owner = $1::oid AND source = $2))",
								3, catalog_owner(), source->node->name, lookout->catalog)
					  ->values[0][0];
	if (lookout->fingerprint == NULL || strcmp(fingerprint, lookout->fingerprint) != 0 ||
		version != lookout->version ||
		(lookout->retry_at != 0 && GetCurrentTimestamp() >= lookout->retry_at))
	{
		if (lookout->fingerprint != NULL)
			pfree(lookout->fingerprint);
		lookout->fingerprint = MemoryContextStrdup(TopMemoryContext, fingerprint);
		lookout->version = version;
		sync_tables(lookout, source);
		lookout->retry_at = 0;
	}
	shared_remote_release(runtime.source);
}

void
lookout_main(void *arg)
{
	Lookout lookout = {0};
	ListCell *cell;

	for (long delay = 0;; MemoryContextReset(CurrentMemoryContext))
	{
		bool interrupted;
		ErrorData *error = run_guarded(look, &lookout, &interrupted);

		if (error == NULL)
		{
			delay = 0;
			(void) wait_for_event(PGINVALID_SOCKET, 0, LOOK_INTERVAL_MS);
			continue;
		}
		set_problem(error->sqlerrcode, error_sentence(error->message, error->detail, error->hint));
		lookout.retry_at = TimestampTzPlusMilliseconds(
			GetCurrentTimestamp(),
			error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ? LOCK_RETRY_MS : 0);

		/*
		 * A capture that is reading is not told that its publication is gone or altered, or that
		 * it has become a synchronous standby.
		 */
		if (error->sqlerrcode == ERRCODE_UNDEFINED_OBJECT || error->sqlerrcode == ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE)
			foreach(cell, runtime.captures)
				((Capture *) lfirst(cell))->restart = true;

		/* A smart shutdown refuses new sessions and waits for the old ones, such as the routers'. */
		if (error->sqlerrcode == ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION && routing_exists_for_source(runtime.source->node_name))
			foreach(cell, runtime.destinations)
				if (((Destination *) lfirst(cell))->ledger != NULL)
					destination_restart(lfirst(cell));

		rest(delay = next_delay(delay));
	}
}
