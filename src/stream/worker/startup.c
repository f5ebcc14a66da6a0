/*-------------------------------------------------------------------------
 * startup.c
 *	  Decide whether, and when, a new worker may run its stream.
 *
 * Several workers can be started for one stream: by commands, by the launcher and
 * by the postmaster.  The one that gets the stream's lock runs it, and the others
 * exit.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/version.h"
#include "stream/worker/fibers.h"

/* How long to wait before the next look, for each reason to wait. */
#define COMMAND_POLL_MS 20
#define PUBLISHED_POLL_MS 500
#define DROP_RETRY_MS 5000

/*
 * Deal with a stream that is not ready.  If no command is working on it, one was cut short while it
 * was creating or dropping the stream.  Nobody would advance its slot, so we drop it.  Returns how
 * long to wait before the next look.
 */
static long
drop_if_abandoned(int64 stream_id)
{
	MemoryContext context = CurrentMemoryContext;
	volatile long delay = 0;

	if (!stream_try_block_commands(stream_id))
		return COMMAND_POLL_MS;
	PG_TRY();
	{
		Stream *stream = stream_find_by_id(stream_id);

		if (stream != NULL && !stream->ready)
		{
			stream_remove(stream);
			ereport(LOG,
					(errmsg("pg_tandem stream \"%s\" is dropped, as the call that was creating or "
							"dropping it was cut short",
							stream->name)));
		}
	}
	PG_CATCH();
	{
		log_recurring_error(bgworker_catch_error(context),
							psprintf("could not drop the unfinished stream " INT64_FORMAT
									 ", and will retry",
									 stream_id));
		delay = DROP_RETRY_MS;
	}
	PG_END_TRY();
	stream_unblock_commands(stream_id);
	return delay;
}

/* Try to get the stream's lock.  Its destinations then no longer show that the worker is down. */
static bool
try_lock_stream(int64 stream_id)
{
	StateWatch *watch = state_watch_begin(stream_id, 0);
	bool locked = stream_try_lock_as_worker(stream_id);

	/* Otherwise it is for the worker that has the lock to notify. */
	if (locked)
		state_watch_commit(watch);
	else
		catalog_commit();
	return locked;
}

/* Wait until the stream can run, and lock it.  Returns false if this process is not needed. */
bool
startup_claim_stream(int64 stream_id)
{
	MemoryContext turn = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem turn",
											   ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(turn);
	bool claimed = false;

	version_wait_for_update();
	for (bool first = true; database_has_extension(); first = false)
	{
		Stream *stream = stream_find_by_id(stream_id);

		if (stream == NULL || !stream->belongs_here || stream_is_running(stream_id))
			break;
		if (first)
			state_notify_worker_lost(stream_id);
		if (!stream->ready)
			sleep_interruptibly(drop_if_abandoned(stream_id));
		else if (stream_endangers_subscribers())
			sleep_interruptibly(PUBLISHED_POLL_MS);
		else
		{
			claimed = !stream_disable_if_running_elsewhere(stream) && try_lock_stream(stream_id);
			break;
		}
		MemoryContextReset(turn);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(turn);
	return claimed;
}
