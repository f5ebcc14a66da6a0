/*-------------------------------------------------------------------------
 * control.c
 *	  The worker's first fiber, which follows the catalog and reports to it.
 *
 * It takes a turn five times a second, and at once when another process signals
 * the worker.  It never waits for a node, so commands are answered even while a
 * source or a target hangs.  When it returns, the worker exits.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "storage/ipc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "stream/worker/fibers.h"
#include "stream/worker/restore_check.h"
#include "stream/worker/worker_catalog.h"

#define CONTROL_INTERVAL_MS 200

/* For this long after a signal, each commit on a target is reported at once. */
#define HURRY_MS 200

static volatile sig_atomic_t got_signal = false;

/* The handler of SIGUSR2, which stream_wake_worker() sends. */
void
control_signal_handler(SIGNAL_ARGS)
{
	got_signal = true;
	fibers_signal();
}

/*
 * Start a fiber for each new capture and destination.  Even one that has been dropped since gets a
 * fiber, which then only frees it.
 */
static void
start_new_fibers(void)
{
	ListCell *cell;

	foreach(cell, runtime.new_captures)
	{
		Capture *capture = lfirst(cell);

		capture->fiber = fiber_start(capture_main, capture);
	}
	foreach(cell, runtime.new_destinations)
	{
		Destination *destination = lfirst(cell);

		destination->fiber = destination->cursor.fiber = fiber_start(session_main, destination);
	}
	list_free(runtime.new_captures);
	list_free(runtime.new_destinations);
	runtime.new_captures = runtime.new_destinations = NIL;
}

/*
 * Work out how far a capture's slot may be advanced: to the oldest LSN that any of its destinations
 * needs.  No other fiber may have run since the catalog was read.  Then a destination that is added
 * later starts beyond all that has been received, and loses nothing.
 */
static void
set_confirmable_lsn(Capture *capture)
{
	XLogRecPtr oldest = capture->queue != NULL ? capture->queue->received_lsn
											   : capture->may_confirm;
	ListCell *cell;

	foreach(cell, runtime_destinations_of(capture))
	{
		Destination *destination = lfirst(cell);

		if (!state_needs_resync(destination->cached.state))
			oldest = Min(oldest, destination_oldest_needed_lsn(destination));
	}
	if (capture->hold_slot || GetCurrentTimestamp() < capture->held_until)
		capture->may_confirm = capture->confirmed_flush;
	else
		capture->may_confirm = Max(oldest, capture->confirmed_flush);
	if (capture->may_confirm > capture->confirmed_flush || capture->queue == NULL)
		fiber_wake(capture->fiber);
}

/* Tell a waiting command that its change is in force, once all sessions that it ends have ended. */
static void
acknowledge_version(int64 version)
{
	static int64 acknowledged = 0;
	ListCell *cell;

	if (version == acknowledged || runtime.ndropping > 0)
		return;
	foreach(cell, runtime.destinations)
		if (((Destination *) lfirst(cell))->restart_pending)
			return;
	record_seen_version(version);
	acknowledged = version;
}

/* Somebody is waiting for the stream, so have every destination write its position now. */
static void
hurry(void)
{
	ListCell *cell;

	fiber_wake(runtime.balancer);
	runtime.hurry_until = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), HURRY_MS);
	foreach(cell, runtime.destinations)
	{
		Destination *destination = lfirst(cell);

		destination->flush_position = true;
		fiber_wake(destination->fiber);
	}
}

/*
 * Exit if our writes to the catalog would stop somebody's subscriber.  The postmaster starts
 * another worker, which waits in startup.c until the danger is over.
 */
static void
exit_if_catalog_is_published(void)
{
	static TimestampTz checked_at = 0;

	if (!TimestampDifferenceExceeds(checked_at, GetCurrentTimestamp(), CONTROL_INTERVAL_MS / 2))
		return;
	checked_at = GetCurrentTimestamp();
	if (!stream_endangers_subscribers())
		return;
	ereport(LOG,
			(errmsg("pg_tandem stream \"%s\" stops: a publication includes the tables of pg_tandem",
					runtime.stream->name)));
	proc_exit(1);
}

/* Take one turn, with the stream's row as it was just read. */
static void
control_turn(Stream *stream)
{
	ListCell *cell;

	if (stream->version != runtime.stream->version)
	{
		runtime.look_changes++;
		runtime_request_look();
	}
	runtime.stream = stream;
	exit_if_catalog_is_published();

	runtime_refresh();
	start_new_fibers();
	foreach(cell, runtime.captures)
		set_confirmable_lsn(lfirst(cell));
	foreach(cell, runtime.destinations)
	{
		destination_report_progress(lfirst(cell));
		restore_check_flush_first_commit(lfirst(cell));
		background_supervise(lfirst(cell));
	}
	buffers_shrink_if_idle();
	acknowledge_version(stream->version);
	if (got_signal)
	{
		got_signal = false;
		hurry();
	}
}

/* Take turns until the stream is dropped, or is about to be. */
void
control_main(void *arg)
{
	/* runtime.stream is in the memory of the last turn, so two contexts alternate. */
	MemoryContext contexts[2];

	for (int i = 0; i < 2; i++)
		contexts[i] = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem control",
											ALLOCSET_DEFAULT_SIZES);
	for (int turn = 0;; turn = !turn)
	{
		Stream *stream;

		MemoryContextReset(contexts[turn]);
		MemoryContextSwitchTo(contexts[turn]);
		stream = stream_find_by_id(runtime.stream_id);
		if (stream == NULL || !stream->ready)
			return;
		control_turn(stream);
		(void) wait_for_event(PGINVALID_SOCKET, 0, CONTROL_INTERVAL_MS);
	}
}
