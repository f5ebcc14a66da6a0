/*-------------------------------------------------------------------------
 * buffers.c
 *	  Give back the memory that a large value has taken in a stream's worker.
 *
 * libpq never shrinks a connection's buffers.  So once large values have stopped
 * coming, and a capture's destinations have applied all that it has read, they all
 * connect anew.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "utils/timestamp.h"

#include "stream/worker/clone.h"

#define LARGE_VALUE_BYTES (4 * 1024 * 1024)

/* While large values keep coming, the buffers are worth keeping. */
#define CALM_MS 2000

/* The fibers have this long to close their connections, before the heap is trimmed. */
#define TRIM_DELAY_MS 500

/* Would no work be lost, and nothing have to be read again? */
static bool
is_at_rest(const Capture *capture)
{
	const Log *log = capture->log;
	ListCell *cell;

	if (log != NULL && log->tail->kind != ENTRY_COMMIT)
		return false;
	foreach(cell, runtime.destinations)
	{
		const Destination *destination = lfirst(cell);

		if (destination->capture == capture && destination_is_live(destination) &&
			(log == NULL || destination->cursor.log != log ||
			 destination->cursor.anchor != log->tail))
			return false;
	}
	return true;
}

static void
reconnect(Capture *capture)
{
	ListCell *cell;

	capture->has_large_buffers = false;
	capture->restart |= capture->log != NULL;
	fiber_wake(capture->fiber);
	foreach(cell, runtime.destinations)
		if (((Destination *) lfirst(cell))->capture == capture && destination_is_live(lfirst(cell)))
			destination_restart(lfirst(cell));
}

/* The control fiber calls this at every turn.  It does not wait. */
void
buffers_tend(void)
{
	static TimestampTz calm_at = 0;
	static TimestampTz trim_at = 0;
	TimestampTz now = GetCurrentTimestamp();
	bool saw_large = remote_longest_value >= LARGE_VALUE_BYTES;
	ListCell *cell;

	remote_longest_value = 0;
	if (saw_large)
		calm_at = TimestampTzPlusMilliseconds(now, CALM_MS);
	foreach(cell, runtime.captures)
	{
		Capture *capture = lfirst(cell);

		capture->has_large_buffers |= saw_large;
		if (capture->has_large_buffers && now >= calm_at && is_at_rest(capture))
		{
			reconnect(capture);
			trim_at = TimestampTzPlusMilliseconds(now, TRIM_DELAY_MS);
		}
	}

	/* Once it has seen large blocks freed, glibc keeps such blocks in its heap. */
	if (trim_at != 0 && now >= trim_at)
	{
#ifdef __GLIBC__
		(void) malloc_trim(0);
#endif
		trim_at = 0;
	}
}
