/*-------------------------------------------------------------------------
 * startup.c
 *	  Decide whether, and when, a new worker may run its stream.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/published_catalog.h"
#include "base/catalog.h"
#include "base/text.h"
#include "base/version.h"
#include "job/job.h"
#include "stream/worker/runtime.h"

#define CALL_POLL_MS 20
#define HALTED_POLL_MS 500
#define DISCARD_RETRY_MS 5000

/*
 * A stream that is not ready, and that no call is working on, was cut short while it was being
 * created or dropped.  Nobody would move its slot on, so it is dropped.  Returns how long to wait
 * before the next look.
 */
static long
drop_if_abandoned(const char *id)
{
	MemoryContext context = CurrentMemoryContext;
	volatile long pause = 0;

	if (!stream_try_block_commands(text_to_int(id)))
		return CALL_POLL_MS;
	PG_TRY();
	{
		Stream *stream = stream_find_by_id(text_to_int(id));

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
		ErrorData *error = bgworker_catch_error(context);

		ereport(LOG, (errmsg("could not drop an unfinished pg_tandem stream: %s", error->message)));
		pause = DISCARD_RETRY_MS;
	}
	PG_END_TRY();
	stream_unblock_commands(text_to_int(id));
	return pause;
}

static bool
claim_stream(const char *id)
{
	StateWatch *before = state_watch_begin(text_to_int(id), 0);
	bool claimed = stream_try_lock_as_worker(text_to_int(id));

	if (claimed)
		state_watch_commit(before);
	else
		catalog_commit();
	return claimed;
}

/* Wait until the stream can run, and claim it.  Returns false if this process is not needed. */
bool
startup_claim_stream(const char *id)
{
	MemoryContext turn = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem turn",
											   ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(turn);
	bool claimed = false;

	version_wait_for_update();
	for (bool first = true; database_has_extension(); first = false, MemoryContextReset(turn))
	{
		Stream *stream = stream_find_by_id(text_to_int(id));

		if (stream == NULL || !stream->belongs_here || stream_is_running(text_to_int(id)))
			break;
		if (first)
			state_notify_worker_lost(text_to_int(id));
		if (!stream->ready)
			sleep_interruptibly(drop_if_abandoned(id));
		else if (stream_endangers_subscribers())
			sleep_interruptibly(HALTED_POLL_MS);
		else
		{
			claimed = !stream_disable_if_running_elsewhere(stream) && claim_stream(id);
			break;
		}
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(turn);
	return claimed;
}
