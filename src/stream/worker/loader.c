/*-------------------------------------------------------------------------
 * loader.c
 *	  The fiber that starts a load for each destination that needs one.
 *
 * A load is a copy job that gives a destination tables (stream/job/load.c).  The
 * loader starts one for published tables that a destination does not follow, and
 * for a destination that has given up its WAL and whose target is back.  It also
 * resumes a load that was cut short.  The job itself records how it ends.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/options.h"
#include "base/text.h"
#include "stream/job/job.h"
#include "stream/worker/fibers.h"
#include "stream/worker/withheld_cache.h"
#include "stream/worker/worker_catalog.h"

#define POLL_INTERVAL_MS 1000
#define AFTER_ERROR_MS 2000
#define AFTER_START_MS 50

/*
 * After a load, the destinations get this long to stream before the next one holds them.  So a
 * source that keeps creating tables cannot keep them from making passes, and from catching up.
 */
#define BETWEEN_LOADS_MS 200

/* A job to start or to resume.  It has copies of all it needs, as starting it waits. */
typedef struct Load
{
	int64 destination_id;
	char *target;
	char *routing_version;
	LoadPurpose purpose;
	int64 job_id; /* the job to resume, or zero for a new one */
	List *tables; /* the names of the tables to load; NIL for all */
} Load;

/*
 * Return the names of the published tables that a destination with a session does not follow.  A
 * table has to wait until an in-order pass has dealt with it.
 */
static List *
unfollowed_tables(const Destination *destination)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, runtime.published)
	{
		const TableState *published = lfirst(cell);
		const TableState *state =
			apply_progress_followed_table(destination->progress, published->source_oid);
		const Shape *shape;

		if (state != NULL && state->publication_entry == published->publication_entry)
			continue;
		shape = shape_find(destination->follow.shapes, published->source_oid);
		if (shape != NULL && !shape->is_held &&
			(runtime.look == NULL || look_find(runtime.look, published->source_oid) != NULL))
			names = lappend(names, pstrdup(published->name));
	}
	return names;
}

static bool
job_is_running_for(const Destination *destination)
{
	return destination->job_id != 0 && job_is_alive(destination->job_id);
}

/* Does a destination need a load now?  If so, *load describes it. */
static bool
find_load(const Destination *destination, Load *load)
{
	DestinationState state = destination->cached.state;

	*load = (Load) {.destination_id = destination->id,
					.target = pstrdup(destination->target),
					.routing_version = pstrdup(destination->routing_version),
					.purpose = LOAD_JOIN};
	if (state_is_loading(state))
	{
		load->job_id = destination->job_id;
		return load->job_id != 0 && !job_is_alive(load->job_id);
	}
	if (state_needs_resync(state))
	{
		if (!destination->resyncs_itself || !destination->target_is_back ||
			destination->restart_pending || job_is_running_for(destination))
			return false;
		load->purpose = LOAD_RESYNC;
		load->job_id = destination_find_unfinished_load(destination->id);
		return true;
	}
	if (state_is_streaming(state) && destination_has_session(destination))
		load->tables = unfollowed_tables(destination);
	return load->tables != NIL &&
		   !withheld_cache_has_all(load->destination_id, load->routing_version, load->tables);
}

/* Is a load still called for?  A command may have changed the destination since we last read it. */
static bool
load_is_still_needed(const Load *load, const DestinationRow *row)
{
	if (load->purpose == LOAD_RESYNC)
		return state_needs_resync(row->state) && (load->job_id == 0 || load->job_id == row->job_id);
	return (state_is_streaming(row->state) || state_is_loading(row->state)) &&
		   load->job_id == row->job_id;
}

/*
 * Take the withheld tables out of a load, and add the columns that were approved to the others.  If
 * the stream follows DDL, the load's pass adds those: a name that the target lacks may be that of a
 * column which is yet to be renamed.
 */
static void
prepare_routed_load(Load *load)
{
	NodeInfo *target = node_lookup_in_xact(load->target);
	Remote *source = shared_remote_acquire(runtime.source);
	Routing *routing = routing_load_unchecked(source, target);
	List *with_new_columns = NIL;

	load->tables = withheld_cache_filter(load->destination_id, load->routing_version, routing,
										 load->tables);
	if (!runtime.stream->follows_ddl)
		with_new_columns = approved_columns_find_tables(routing, source, load->tables);
	shared_remote_release(runtime.source);
	approved_columns_add(routing, with_new_columns);
}

/* Start or resume a load's job, under run_guarded().  This does not wait for the job to end. */
static void
start_load(void *arg)
{
	Load *load = arg;
	Stream *stream = stream_find_by_id(runtime.stream_id);
	DestinationRow *row = destination_read(load->destination_id);
	List *options;
	int64 job_id;

	if (stream == NULL || row == NULL || !load_is_still_needed(load, row))
		return;
	if (load->job_id != 0)
	{
		ereport(LOG,
				(errmsg("pg_tandem stream \"%s\": destination \"%s\" resumes job " INT64_FORMAT,
						stream->name, load->target, load->job_id)));
		job_resume(load->job_id, false);
		return;
	}
	if (load->tables != NIL && routing_exists_for_source(stream->source))
	{
		prepare_routed_load(load);
		if (load->tables == NIL)
			return;
	}
	options = load_job_options(stream, load->purpose, load->tables);
	options = options_add(options, "owners", bool_text(row->owners));
	options = options_add(options, "workers", int_text(row->workers));
	job_id = job_start("copy", stream->source, load->target, options, false);
	ereport(DEBUG1,
			(errmsg_internal("pg_tandem stream \"%s\": destination \"%s\" starts job " INT64_FORMAT,
							 stream->name, load->target, job_id)));
}

/*
 * Find the next load to start, and begin the search at another destination each turn.  Worker slots
 * are few, so none is started while a job loads some tables of any destination.  A load of all
 * tables does not count, since it can take hours.  *is_busy says whether that was the reason.
 */
static bool
choose_load(unsigned turn, Load *load, bool *is_busy)
{
	int count = list_length(runtime.destinations);
	bool found = false;

	*is_busy = false;
	for (int i = 0; i < count; i++)
	{
		Destination *destination = list_nth(runtime.destinations, (turn + i) % count);

		if (!XLogRecPtrIsInvalid(destination->position) && job_is_running_for(destination))
		{
			*is_busy = true;
			return false;
		}
		found = found || find_load(destination, load);
	}
	return found;
}

void
loader_main(void *arg)
{
	bool was_busy = false;
	TimestampTz next_load_at = 0;

	for (unsigned turn = 0;; turn++)
	{
		TimestampTz now = GetCurrentTimestamp();
		bool interrupted;
		ErrorData *error;
		Load load;
		bool is_busy;
		bool found = choose_load(turn, &load, &is_busy);

		if (was_busy && !is_busy)
			next_load_at = TimestampTzPlusMilliseconds(now, BETWEEN_LOADS_MS);
		was_busy = is_busy || (found && now >= next_load_at);

		if (!found)
			(void) wait_for_event(PGINVALID_SOCKET, 0, POLL_INTERVAL_MS);
		else if (now < next_load_at)
			sleep_guarded(TimestampDifferenceMilliseconds(now, next_load_at));
		else if ((error = run_guarded(start_load, &load, &interrupted)) != NULL)
		{
			StateCause cause = cause_from_error(error);

			log_recurring_error(
				error,
				psprintf("stream \"%s\": destination \"%s\" could not start a job to load its"
						 " tables, and will retry",
						 runtime.stream->name, load.target));
			record_load_not_started(load.destination_id, &cause);
			sleep_guarded(AFTER_ERROR_MS);
		}
		else
		{
			/* What we know of the destination is out of date until the catalog is read again. */
			fiber_wake(runtime.control);
			sleep_guarded(AFTER_START_MS);
		}
		MemoryContextReset(CurrentMemoryContext);
	}
}
