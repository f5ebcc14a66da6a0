/*-------------------------------------------------------------------------
 * looks.c
 *	  The worker's latest look at the source's definitions, which all destinations share.
 *
 * The catalog watcher takes looks at its own pace.  Any other fiber that cannot wait for that takes
 * one itself.  stream/follow/follow.h defines the terms.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "stream/worker/runtime.h"

#define VISIBILITY_POLL_MS 20

/* Replace runtime.look by a new one, and wake the fibers that may have a use for it. */
void
runtime_take_look(void)
{
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem look", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	Look *look = look_take(shared_remote_acquire(runtime.source));
	ListCell *cell;

	if (runtime.look == NULL || !looks_are_equal(runtime.look, look))
		runtime.look_changes++;
	if (runtime.look != NULL)
		pfree(runtime.look);
	runtime.look = look_copy(look, TopMemoryContext);
	runtime.look_number++;
	shared_remote_release(runtime.source);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);

	foreach(cell, runtime.destinations)
		if (destination_has_session(lfirst(cell)))
			fiber_wake(((Destination *) lfirst(cell))->fiber);
}

/* Take looks until the latest shows a transaction that has been decoded. */
void
runtime_await_look(TransactionId xid)
{
	for (int looks = 0; runtime.look == NULL || !look_shows(runtime.look, xid); looks++)
	{
		if (looks > 0)
			sleep_interruptibly((long) Min(looks, 50) * VISIBILITY_POLL_MS);
		runtime_take_look();
	}
}

/* Have the catalog watcher take a look at once. */
void
runtime_request_look(void)
{
	runtime.look_is_wanted = true;
	fiber_wake(runtime.catalog_watcher);
}

/* Have a destination's background pass run soon, or again, if anything is owed. */
void
destination_hurry_background(Destination *destination)
{
	destination->follow.background_due = 0;
	destination->follow.background_delay = 0;
	fiber_wake(runtime.control);
}

/* Somebody is waiting for the stream.  Take a look, and try again whatever has failed. */
void
runtime_hurry_schema_changes(void)
{
	ListCell *cell;

	runtime_request_look();
	foreach(cell, runtime.destinations)
	{
		((Destination *) lfirst(cell))->follow.retry_at = 0;
		destination_hurry_background(lfirst(cell));
	}
}
