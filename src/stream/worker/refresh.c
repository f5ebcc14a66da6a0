/*-------------------------------------------------------------------------
 * refresh.c
 *	  Bring the worker's captures and destinations in line with the catalog.
 *
 * Commands and jobs tell the worker things only by changing its rows in the
 * catalog.  The control fiber reads those at every turn, and another fiber does
 * when it cannot wait for that.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "stream/worker/runtime.h"
#include "stream/worker/worker_catalog.h"

/* Each capture and destination is in a memory context of its own, which its fiber deletes. */
static MemoryContext
create_object_context(void)
{
	return AllocSetContextCreate(TopMemoryContext, "pg_tandem runtime", ALLOCSET_SMALL_SIZES);
}

/* Add a new object to the runtime's list, and have the control fiber start a fiber for it. */
static void
register_object(void *object, List **all, List **without_fiber)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	*all = lappend(*all, object);
	*without_fiber = lappend(*without_fiber, object);
	MemoryContextSwitchTo(caller);
	fiber_wake(runtime.control);
}

static void
add_capture(const CaptureRow *row)
{
	MemoryContext context = create_object_context();
	Capture *capture = MemoryContextAllocZero(context, sizeof(Capture));

	capture->id = row->id;
	capture->slot = MemoryContextStrdup(context, row->slot);
	capture->is_clone = row->is_clone;
	register_object(capture, &runtime.captures, &runtime.new_captures);
}

static Destination *
add_destination(const DestinationSettings *settings)
{
	MemoryContext context = create_object_context();
	Destination *destination = MemoryContextAllocZero(context, sizeof(Destination));

	destination->id = settings->id;
	destination->target = MemoryContextStrdup(context, settings->target);
	destination->token = MemoryContextStrdup(context, settings->token);
	destination->behind_since = settings->behind_since;
	destination->cursor.evictable = true;
	register_object(destination, &runtime.destinations, &runtime.new_destinations);
	return destination;
}

/* Take over what can change without a new generation. */
static void
refresh_live_settings(Destination *destination, const DestinationSettings *settings)
{
	bool is_new = destination->cached.generation == 0;

	/* A stop LSN ends with its job, even if the job could not clear it. */
	bool has_stop_lsn = settings->stop_job_id != 0 && job_is_alive(settings->stop_job_id);

	if (has_stop_lsn != destination->has_stop_lsn || settings->stop_lsn != destination->stop_lsn)
		fiber_wake(destination->fiber);
	destination->has_stop_lsn = has_stop_lsn;
	destination->stop_lsn = settings->stop_lsn;
	strlcpy(destination->stop_snapshot, settings->stop_snapshot, NAMEDATALEN);

	destination->job_id = settings->job_id;
	destination->request = settings->request;
	destination->waits_to_split = settings->waits_to_split;
	destination->merge_within_ms = settings->merge_within_ms;
	destination->resyncs_itself = settings->resyncs_itself;

	/* A session keeps the routing that it began with, and new routers may need more published. */
	if (!is_new && strcmp(destination->routing_version, settings->routing_version) != 0)
	{
		destination_restart(destination);
		fiber_wake(runtime.catalog_watcher);
	}
	strlcpy(destination->routing_version, settings->routing_version, NAMEDATALEN);
}

/* Another process has changed the destination, so take over its state and start a new session. */
static void
refresh_generation(Destination *destination, const DestinationSettings *settings)
{
	if (destination->cached.generation != 0)
		destination_restart(destination);
	destination->cached = settings->cached;

	/* The catalog's position may lag behind ours, but a load clears it to say that ours is void. */
	destination->reported_position = settings->position;
	if (XLogRecPtrIsInvalid(settings->position))
		destination->position = InvalidXLogRecPtr;
	else
		destination->position = Max(destination->position, settings->position);

	destination->capture = runtime_find_capture(settings->capture_id);
	destination->use_sets = settings->use_sets;
	destination->max_changes = settings->max_changes;
	destination->max_bytes = settings->max_bytes;
	destination->split_transactions = settings->split_transactions;
}

static bool
has_capture(List *rows, int64 id)
{
	ListCell *cell;

	foreach(cell, rows)
		if (((CaptureRow *) lfirst(cell))->id == id)
			return true;
	return false;
}

static bool
has_destination(List *rows, int64 id)
{
	ListCell *cell;

	foreach(cell, rows)
		if (((DestinationSettings *) lfirst(cell))->id == id)
			return true;
	return false;
}

/* Take what the catalog no longer has out of the runtime's lists, and have its fiber end. */
static void
remove_dropped(List *destination_rows, List *capture_rows)
{
	ListCell *cell;

	foreach(cell, runtime.destinations)
	{
		Destination *destination = lfirst(cell);

		/* If it was dropped between the two queries, it must not outlast its clone. */
		if (has_destination(destination_rows, destination->id) &&
			has_capture(capture_rows, destination->capture->id))
			continue;
		destination->dropped = true;
		destination_restart(destination);
		runtime.ndropping++;
		if (destination->follow.background != NULL)
			fiber_interrupt(destination->follow.background);
		runtime.destinations = foreach_delete_current(runtime.destinations, cell);
	}
	foreach(cell, runtime.captures)
	{
		Capture *capture = lfirst(cell);

		if (has_capture(capture_rows, capture->id))
			continue;
		capture->dropped = true;
		if (capture->fiber != NULL)
			fiber_interrupt(capture->fiber);
		runtime.captures = foreach_delete_current(runtime.captures, cell);
	}
}

/* Read the catalog, and add, update and remove captures and destinations.  This does not wait. */
void
runtime_refresh(void)
{
	List *destination_rows = fetch_destination_settings();
	List *capture_rows = fetch_captures(true);
	ListCell *cell;

	foreach(cell, capture_rows)
		if (runtime_find_capture(((CaptureRow *) lfirst(cell))->id) == NULL)
			add_capture(lfirst(cell));

	foreach(cell, destination_rows)
	{
		const DestinationSettings *settings = lfirst(cell);
		Destination *destination = runtime_find_destination(settings->id);

		if (!has_capture(capture_rows, settings->capture_id))
			continue;
		if (destination == NULL)
			destination = add_destination(settings);
		refresh_live_settings(destination, settings);
		if (destination->cached.generation != settings->cached.generation)
			refresh_generation(destination, settings);
	}
	remove_dropped(destination_rows, capture_rows);
}
