/*-------------------------------------------------------------------------
 * standby_watcher.c
 *	  The fiber that finds out whether the stream would survive a failover of its source.
 *
 * A slot is ready for that if a standby has a persistent and valid copy of it, and
 * the source lists that standby in synchronized_standby_slots.  The source knows
 * nothing of the copies, so the standbys have to be asked.  We look for them among
 * the hosts of the node's connection string.  The addresses that the source has
 * for them are not used, since the node's password must go only where its owner
 * has said.  If a listed standby is not found, we may be unable to tell.
 *
 * The source sends a failover slot's changes only when all listed standbys have
 * them.  So while one is absent the stream waits, and this fiber says why.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "stream/worker/fibers.h"
#include "stream/worker/worker_catalog.h"

#define POLL_INTERVAL_MS 1000

/* Asking takes a new connection.  So while nothing changes, the pause is doubled up to this. */
#define LONGEST_PAUSE_MS 8000

typedef struct StandbyWatcher
{
	/* The texts are in TopMemoryContext, and NULL at first. */
	char *question; /* which standbys were last asked for which slots */
	char *answer;	/* and which slots were ready */
	long pause_ms;
	TimestampTz ask_at;
} StandbyWatcher;

/* One round of questions to the standbys.  Its lists are in "context". */
typedef struct Inquiry
{
	MemoryContext context;
	const char *history; /* the source's */
	List *unasked;		 /* the listed slots whose standbys are connected, and have not answered */
	List *ready;		 /* the names of the stream's slots that one of those standbys has */
} Inquiry;

static List *
without_text(List *texts, const char *text)
{
	ListCell *cell;

	foreach(cell, texts)
		if (strcmp(lfirst(cell), text) == 0)
			texts = foreach_delete_current(texts, cell);
	return texts;
}

/* Ask one standby for the stream's slots.  It counts only if it is one that the source lists. */
static void
ask_standby(Inquiry *inquiry, Remote *standby)
{
	PGresult *result;
	MemoryContext caller;

	if (!source_has_failover_slots(standby))
		return;
	result = remote_query(
		standby,
		"SELECT current_setting('primary_slot_name'), ARRAY(SELECT slot_name"
		"  FROM pg_replication_slots WHERE starts_with(slot_name, $1)"
		"   AND synced AND NOT temporary AND invalidation_reason IS NULL ORDER BY 1)"
		" FROM pg_control_system() WHERE starts_with($2, system_identifier || '/')",
		2, runtime.stream->publication, inquiry->history);
	if (PQntuples(result) == 0 || !list_has_text(inquiry->unasked, PQgetvalue(result, 0, 0)))
		return;

	caller = MemoryContextSwitchTo(inquiry->context);
	inquiry->unasked = without_text(inquiry->unasked, PQgetvalue(result, 0, 0));
	inquiry->ready = list_concat(inquiry->ready, array_parse(remote_text(result, 0, 1)));
	MemoryContextSwitchTo(caller);
}

/* Ask each standby among the node's hosts, under run_guarded().  This fails if none is left. */
static void
ask_standbys(void *arg)
{
	Inquiry *inquiry = arg;
	NodeInfo *hosts = node_with_option(node_lookup_in_xact(runtime.source->node_name),
									   "target_session_attrs", "standby");

	while (hosts != NULL && inquiry->unasked != NIL)
	{
		Remote *standby = remote_connect(hosts);

		ask_standby(inquiry, standby);
		hosts = node_without_host(hosts, standby->conn);
		remote_close(standby);
	}
}

/* Let each slot be advanced again whose clone a standby now has; see clone.c. */
static void
release_held_slots(List *ready)
{
	ListCell *cell;

	foreach(cell, runtime.captures)
	{
		Capture *capture = lfirst(cell);
		const Capture *clone = runtime_find_capture(capture->held_for_clone);

		if (clone != NULL && list_has_text(ready, clone->slot))
			capture->held_until = 0;
	}
}

/* Record which slots are ready, if it is time to.  "connected" is for Inquiry.unasked. */
static void
check_readiness(StandbyWatcher *watcher, const char *history, List *connected)
{
	Inquiry inquiry = {.context = CurrentMemoryContext, .history = history, .unasked = connected};
	List *question = lcons(pstrdup(history), list_copy(connected));
	bool has_changed;
	bool interrupted;
	ErrorData *error;
	ListCell *cell;

	foreach(cell, runtime.captures)
		question = lappend(question, ((Capture *) lfirst(cell))->slot);
	has_changed = runtime_store_text(&watcher->question, join_text(question, " "));
	if (!has_changed && GetCurrentTimestamp() < watcher->ask_at)
		return;

	if (connected != NIL && (error = run_guarded(ask_standbys, &inquiry, &interrupted)) != NULL)
		elog(DEBUG1, "pg_tandem stream \"%s\" did not find all standbys of its source: %s",
			 runtime.stream->name, error->detail != NULL ? error->detail : error->message);
	record_failover_ready(inquiry.ready, inquiry.unasked == NIL);

	/* A standby that was not found may still be without a clone. */
	if (inquiry.unasked == NIL)
		release_held_slots(inquiry.ready);

	has_changed |= runtime_store_text(&watcher->answer, join_text(inquiry.ready, " "));
	watcher->pause_ms =
		has_changed ? POLL_INTERVAL_MS : Min(2 * watcher->pause_ms, LONGEST_PAUSE_MS);
	watcher->ask_at = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), watcher->pause_ms);
}

/* Give the captures that are reading an error for as long as a listed standby is absent. */
static void
report_absent_standbys(List *absent)
{
	StateCause cause = {0};
	ListCell *cell;

	runtime.awaits_standby = absent != NIL;
	if (absent != NIL)
		cause = (StateCause) {
			ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
			error_sentence(psprintf("Node \"%s\" sends no changes until a standby uses slot \"%s\"",
									runtime.source->node_name, (char *) linitial(absent)),
						   NULL,
						   "Start that standby, or take the slot out of "
						   "synchronized_standby_slots there.")};
	foreach(cell, runtime.captures)
	{
		const Capture *capture = lfirst(cell);

		if (capture->queue != NULL && !capture->failed_while_reading)
			record_capture_error(capture, &cause);
	}
}

/* After a failover the former source may still be running, and its walsenders with it. */
static void
leave_former_source(const char *history)
{
	ListCell *cell;

	foreach(cell, runtime.captures)
	{
		Capture *capture = lfirst(cell);

		if (capture->queue != NULL && strcmp(capture->queue->source_history, history) != 0)
			capture->must_reconnect = true;
	}
}

/* Take one turn, under run_guarded(). */
static void
watch_standbys(void *arg)
{
	Remote *source = shared_remote_acquire(runtime.source);
	const char *history = source_has_failover_slots(source) ? source_wal_history(source) : NULL;
	List *connected = source_list_standby_slots(source, false);
	List *absent = connected != NIL ? source_list_standby_slots(source, true) : NIL;
	ListCell *cell;

	shared_remote_release(runtime.source);
	if (history != NULL)
	{
		leave_former_source(history);
		report_absent_standbys(absent);
	}
	foreach(cell, absent)
		connected = without_text(connected, lfirst(cell));
	check_readiness(arg, history != NULL ? history : "", connected);
}

void
standby_watcher_main(void *arg)
{
	StandbyWatcher watcher = {0};

	/* What an earlier worker has recorded may be out of date. */
	record_failover_ready(NIL, false);
	for (;;)
	{
		bool interrupted;
		ErrorData *error = run_guarded(watch_standbys, &watcher, &interrupted);

		/* The catalog watcher reports a source that cannot be reached. */
		if (error != NULL)
		{
			record_failover_ready(NIL, false);
			watcher.ask_at = 0;
		}
		sleep_guarded(POLL_INTERVAL_MS);
		MemoryContextReset(CurrentMemoryContext);
	}
}
