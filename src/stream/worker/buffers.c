/*-------------------------------------------------------------------------
 * buffers.c
 *	  Give back the memory that a large value has taken in a stream's worker.
 *
 * libpq never shrinks a connection's buffers.  So once large values have stopped
 * coming, and a capture's destinations have applied all that it has read, the
 * capture and those destinations connect again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "utils/timestamp.h"

#include "stream/worker/fibers.h"

#define LARGE_VALUE_BYTES (4 * 1024 * 1024)

/* The buffers are kept until no large value has come for this long. */
#define QUIET_MS 2000

/* The fibers have this long to close their connections, before the heap is trimmed. */
#define TRIM_DELAY_MS 500

/* Could the capture and its destinations reconnect without anything having to be read again? */
static bool
capture_is_idle(const Capture *capture)
{
	const ChangeQueue *queue = capture->queue;
	ListCell *cell;

	if (queue != NULL && queue->tail->kind != ENTRY_COMMIT)
		return false;
	foreach(cell, runtime_destinations_of(capture))
	{
		const Destination *destination = lfirst(cell);

		if (destination_has_session(destination) &&
			(queue == NULL || destination->cursor.queue != queue ||
			 destination->cursor.last_released != queue->tail))
			return false;
	}
	return true;
}

static void
reconnect_all(Capture *capture)
{
	ListCell *cell;

	capture->has_large_buffers = false;
	capture->must_reconnect |= capture->queue != NULL;
	fiber_wake(capture->fiber);
	foreach(cell, runtime_destinations_of(capture))
		if (destination_has_session(lfirst(cell)))
			destination_restart(lfirst(cell));
}

/* The control fiber calls this at every turn.  It does not wait. */
void
buffers_shrink_if_idle(void)
{
	static TimestampTz quiet_at = 0;
	static TimestampTz trim_at = 0;
	TimestampTz now = GetCurrentTimestamp();
	bool saw_large = remote_longest_value >= LARGE_VALUE_BYTES;
	ListCell *cell;

	/* We do not know which connection has received the value, so all count. */
	remote_longest_value = 0;
	if (saw_large)
		quiet_at = TimestampTzPlusMilliseconds(now, QUIET_MS);
	foreach(cell, runtime.captures)
	{
		Capture *capture = lfirst(cell);

		capture->has_large_buffers |= saw_large;
		if (capture->has_large_buffers && now >= quiet_at && capture_is_idle(capture))
		{
			reconnect_all(capture);
			trim_at = TimestampTzPlusMilliseconds(now, TRIM_DELAY_MS);
		}
	}

	/* Once glibc has seen large blocks freed, it keeps such blocks in its heap. */
	if (trim_at != 0 && now >= trim_at)
	{
#ifdef __GLIBC__
		(void) malloc_trim(0);
#endif
		trim_at = 0;
	}
}
