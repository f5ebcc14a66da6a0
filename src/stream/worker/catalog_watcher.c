/*-------------------------------------------------------------------------
 * catalog_watcher.c
 *	  The fiber that keeps the publication up with the source's system catalogs.
 *
 * It polls a fingerprint of the source's tables, and synchronizes the publication
 * whenever that, the routing or the stream's settings have changed.  It also notes
 * how far the source's WAL and the stream's slots have got.
 *
 * And it takes the looks by which destinations learn of schema changes.  A look at thousands of
 * tables is too much work to repeat each second, so then it waits for a hint that DDL has run.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "stream/worker/clone.h"
#include "stream/worker/fibers.h"
#include "stream/worker/worker_catalog.h"

#define POLL_INTERVAL_MS 1000

/* The fingerprint is work for the source, so it is read one interval later for so many tables. */
#define TABLES_PER_INTERVAL 400

/* After a look we wait so many times as long as it took: without a hint, and with each kind. */
#define LOOK_PAUSE_FACTOR 400
#define ACTIVITY_PAUSE_FACTOR 25
#define TABLES_PAUSE_FACTOR 4

/* One that has taken longer than this has waited for something. */
#define LONGEST_LOOK_MICROSECONDS 500000

/* While we wait for a table's lock, the application may queue behind us.  So we rarely retry. */
#define LOCK_RETRY_MS 10000

/* The texts are in TopMemoryContext, and NULL at first. */
typedef struct CatalogWatcher
{
	char *fingerprint; /* of the source's tables, as it was last read */
	TimestampTz fingerprint_due;
	int64 fingerprint_changes; /* runtime.look_changes at that time */

	/* Its last look. */
	int64 hints[NUM_LOOK_HINTS]; /* as they were last read */
	TimestampTz looked_at;
	int64 look_microseconds;

	/* What the last attempt to synchronize the publication saw. */
	char *synced_fingerprint; /* with the routing's version appended */
	int64 synced_version;	  /* of the stream */
	TimestampTz retry_at;	  /* zero unless there was an error since the last success */

	MemoryContext published_context; /* holds runtime.published */
} CatalogWatcher;

/* Note the end of the source's WAL, and how much of it each of the stream's slots retains. */
static void
read_wal_positions(Remote *source)
{
	PGresult *result = remote_query(
		source,
		"SELECT pg_current_wal_lsn(), array_agg(slot_name), array_agg(restart_lsn)"
		" FROM pg_replication_slots WHERE starts_with(slot_name, $1)",
		1, runtime.stream->publication);

	runtime.source_lsn = text_to_lsn(PQgetvalue(result, 0, 0));
	lag_check_source(GetCurrentTimestamp());

	/* The control fiber is about to end the worker for this, and a write might come first. */
	if (stream_endangers_subscribers())
		return;
	record_wal_positions(runtime.source_lsn, array_parse(remote_text(result, 0, 1)),
						 array_parse(remote_text(result, 0, 2)));
}

/* Return the first of the findings that keeps a table out of the publication, if there is one. */
static StateCause
first_problem(const Preflight *outcome)
{
	ListCell *cell;

	foreach(cell, outcome->findings)
	{
		const Finding *finding = lfirst(cell);

		if (finding->is_error)
			return (StateCause) {
				finding->sqlstate,
				error_sentence(psprintf("A table is left behind: %s", finding->problem), NULL,
							   finding->hint)};
	}
	return (StateCause) {0};
}

/* Publish the tables that should be, and tell the loader which are. */
static void
sync_publication(CatalogWatcher *watcher, Remote *source)
{
	/* runtime.stream would not last across our waits. */
	Stream *stream = stream_find_by_id(runtime.stream_id);
	StateCause problem;
	MemoryContext context;
	MemoryContext caller;
	List *published;

	if (stream == NULL)
		return;
	routing_record_covered_tables(source);
	problem = first_problem(publication_sync(source, stream));
	record_stream_problem(&problem);

	/* The new list replaces the old one only once it is complete. */
	context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem published",
									ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(context);
	published = publication_list_tables(source, stream);
	MemoryContextSwitchTo(caller);
	MemoryContextSetParent(context, TopMemoryContext);
	if (watcher->published_context != NULL)
		MemoryContextDelete(watcher->published_context);
	watcher->published_context = context;
	runtime.published = published;
	fiber_wake(runtime.loader);

	ereport(DEBUG1,
			(errmsg_internal("pg_tandem stream \"%s\" has %d published tables", stream->name,
							 list_length(published))));
}

/* Has so many times the duration of the last look passed since it? */
static bool
has_paused(const CatalogWatcher *watcher, int factor)
{
	return GetCurrentTimestamp() >= watcher->looked_at + factor * watcher->look_microseconds;
}

/* Read a hint, and return whether it has changed. */
static bool
hint_has_changed(CatalogWatcher *watcher, LookHint hint)
{
	int64 before = watcher->hints[hint];

	watcher->hints[hint] = look_hint(shared_remote_acquire(runtime.source), hint);
	shared_remote_release(runtime.source);
	return watcher->hints[hint] != before;
}

/* Take a look if somebody wants one, or if one is due. */
static void
look_if_due(CatalogWatcher *watcher)
{
	bool is_due = runtime.look_is_wanted || has_paused(watcher, LOOK_PAUSE_FACTOR);
	TimestampTz start;

	/* This is also read before a look that is due anyway, or it would call for a second one. */
	if ((is_due || has_paused(watcher, TABLES_PAUSE_FACTOR)) &&
		hint_has_changed(watcher, HINT_COMMITS))
		is_due |= hint_has_changed(watcher, HINT_TABLES);
	if (!is_due && has_paused(watcher, ACTIVITY_PAUSE_FACTOR))
		is_due = hint_has_changed(watcher, HINT_ACTIVITY);
	if (!is_due)
		return;

	/* If the look fails, the next turn must take another. */
	watcher->looked_at = watcher->look_microseconds = 0;
	runtime.look_is_wanted = false;
	start = GetCurrentTimestamp();
	runtime_take_look();
	watcher->looked_at = GetCurrentTimestamp();
	watcher->look_microseconds = Min(watcher->looked_at - start, LONGEST_LOOK_MICROSECONDS);
}

/* Take one turn, under run_guarded(). */
static void
poll_source(void *arg)
{
	CatalogWatcher *watcher = arg;
	int64 version = runtime.stream->version;
	Remote *source;
	char *fingerprint;

	look_if_due(watcher);
	source = shared_remote_acquire(runtime.source);
	read_wal_positions(source);
	source_reject_synchronous_standby(source);
	if (GetCurrentTimestamp() >= watcher->fingerprint_due ||
		watcher->fingerprint_changes != runtime.look_changes)
	{
		int ntables;

		watcher->fingerprint_changes = runtime.look_changes;
		(void) runtime_store_text(&watcher->fingerprint, publication_fingerprint(source, &ntables));
		watcher->fingerprint_due = TimestampTzPlusMilliseconds(
			GetCurrentTimestamp(), (int64) (ntables / TABLES_PER_INTERVAL) * POLL_INTERVAL_MS);
	}

	fingerprint = psprintf("%s%s", watcher->fingerprint, fetch_routing_version());
	if (watcher->synced_fingerprint == NULL ||
		strcmp(fingerprint, watcher->synced_fingerprint) != 0 ||
		version != watcher->synced_version ||
		(watcher->retry_at != 0 && GetCurrentTimestamp() >= watcher->retry_at))
	{
		(void) runtime_store_text(&watcher->synced_fingerprint, fingerprint);
		watcher->synced_version = version;
		sync_publication(watcher, source);
		watcher->retry_at = 0;
	}
	shared_remote_release(runtime.source);
}

/* Show an error of the watcher's, and pass it on to the fibers that would not notice its cause. */
static void
handle_error(CatalogWatcher *watcher, const ErrorData *error)
{
	StateCause cause = cause_from_error(error);
	int sqlstate = error->sqlerrcode;
	ListCell *cell;

	log_recurring_error(error,
						psprintf("stream \"%s\" could not check its publication, and will retry",
								 runtime.stream->name));
	record_stream_problem(&cause);
	watcher->retry_at = TimestampTzPlusMilliseconds(
		GetCurrentTimestamp(), sqlstate == ERRCODE_LOCK_NOT_AVAILABLE ? LOCK_RETRY_MS : 0);

	/*
	 * A capture that is reading is not told that its publication is gone or altered, or that it
	 * has become a synchronous standby.  It checks those things when it connects.
	 */
	if (sqlstate == ERRCODE_UNDEFINED_OBJECT ||
		sqlstate == ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE)
		foreach(cell, runtime.captures)
			((Capture *) lfirst(cell))->must_reconnect = true;

	/* A smart shutdown refuses new sessions and waits for the old ones, such as the routers'. */
	if (sqlstate == ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION &&
		routing_exists_for_source(runtime.source->node_name))
		foreach(cell, runtime.destinations)
			if (((Destination *) lfirst(cell))->progress != NULL)
				destination_restart(lfirst(cell));
}

void
catalog_watcher_main(void *arg)
{
	CatalogWatcher watcher = {0};
	long delay = 0;

	for (;;)
	{
		bool interrupted;
		ErrorData *error = run_guarded(poll_source, &watcher, &interrupted);

		if (error == NULL)
		{
			delay = 0;
			(void) wait_for_event(PGINVALID_SOCKET, 0,
								  runtime.look_is_wanted ? 0 : POLL_INTERVAL_MS);
		}
		else
		{
			handle_error(&watcher, error);
			delay = next_retry_delay(delay);
			sleep_guarded(delay);
		}
		MemoryContextReset(CurrentMemoryContext);
	}
}
