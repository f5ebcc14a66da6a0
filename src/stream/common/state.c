/*-------------------------------------------------------------------------
 * state.c
 *	  Make and check every transition of a destination's state.
 *
 * state.h describes the states and the events.  next_state() is the whole
 * machine, and does no I/O.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "stream/common/state.h"
#include "stream/common/state_catalog.h"

const DestinationState destination_state_to_copy = {.phase = DEST_PHASE_COPYING};

/* If the call that attaches it is cut short, it stays stopped. */
const DestinationState destination_state_to_attach = {.phase = DEST_PHASE_UNATTACHED,
													  .health = DEST_HEALTH_STOPPED};

static const char *const event_names[] = {
	[DEST_EVENT_ATTACHED] = "attached",
	[DEST_EVENT_PAUSED] = "paused",
	[DEST_EVENT_RESUMED] = "resumed",
	[DEST_EVENT_COPY_STARTED] = "copy started",
	[DEST_EVENT_RESYNC_STARTED] = "resync started",
	[DEST_EVENT_LOAD_FINISHED] = "load finished",
	[DEST_EVENT_LOAD_FAILED] = "load failed",
	[DEST_EVENT_RETRYABLE_ERROR] = "retryable error",
	[DEST_EVENT_PERMANENT_ERROR] = "permanent error",
	[DEST_EVENT_RECOVERED] = "recovered",
	[DEST_EVENT_POSITION_LOST] = "position lost"};

/* The state at the start of a phase: running and healthy. */
static DestinationState
start_of(DestinationPhase phase)
{
	return (DestinationState) {phase, DEST_WISH_RUN, DEST_HEALTH_OK};
}

/*
 * Work out the state that follows an event.  Returns false if the event is not possible in the
 * present state, and *next is then meaningless.
 */
static bool
next_state(DestinationState state, DestinationEvent event, DestinationState *next)
{
	*next = state;
	switch (event)
	{
		case DEST_EVENT_ATTACHED:
			*next = start_of(DEST_PHASE_STREAMING);
			return state.phase == DEST_PHASE_UNATTACHED;

		case DEST_EVENT_PAUSED:
			next->wish = DEST_WISH_PAUSE;
			next->health = DEST_HEALTH_OK;
			return state.phase == DEST_PHASE_STREAMING && !state_is_halted(state);

		case DEST_EVENT_RESUMED:
			/* If it stopped during a load, the worker goes on with the job. */
			*next = start_of(state.phase);
			return state.phase != DEST_PHASE_UNATTACHED &&
				   (state.wish == DEST_WISH_PAUSE || state.health != DEST_HEALTH_OK);

		case DEST_EVENT_COPY_STARTED:
			/* The job has made sure that no other is loading the destination. */
			*next = start_of(DEST_PHASE_COPYING);
			return true;

		case DEST_EVENT_RESYNC_STARTED:
			*next = start_of(DEST_PHASE_RESYNCING);
			return true;

		case DEST_EVENT_LOAD_FINISHED:
			*next = start_of(DEST_PHASE_STREAMING);
			return state_is_loading(state);

		case DEST_EVENT_LOAD_FAILED:
			next->health = DEST_HEALTH_STOPPED;
			return state_is_loading(state) || state.health == DEST_HEALTH_STOPPED;

		case DEST_EVENT_RETRYABLE_ERROR:
			next->health = DEST_HEALTH_RETRYING;
			return !state_is_halted(state);

		case DEST_EVENT_PERMANENT_ERROR:
			/* Above all not from needs_resync, or resume_stream() would go on across the gap. */
			next->health = DEST_HEALTH_STOPPED;
			return !state_is_halted(state);

		case DEST_EVENT_RECOVERED:
			next->health = DEST_HEALTH_OK;
			return !state_is_halted(state);

		case DEST_EVENT_POSITION_LOST:
			/* Only a load leads out of this phase. */
			*next = start_of(DEST_PHASE_NEEDS_RESYNC);
			return true;
	}
	pg_unreachable();
}

/*
 * Return the word for a state, which is stored and shown to users.  What halts the destination
 * comes first.  A load shows as such while the worker retries, and the error tells the rest.
 */
const char *
destination_state_name(DestinationState state)
{
	if (state.phase == DEST_PHASE_NEEDS_RESYNC)
		return "needs_resync";
	if (state.health == DEST_HEALTH_STOPPED)
		return "stopped";
	if (state.wish == DEST_WISH_PAUSE)
		return "paused";
	if (state.phase == DEST_PHASE_COPYING)
		return "copying";
	if (state.phase == DEST_PHASE_RESYNCING)
		return "resyncing";
	return state.health == DEST_HEALTH_RETRYING ? "retrying" : "streaming";
}

/*
 * The inverse of destination_state_name().  The word "stopped" does not tell the phase, so the
 * caller says whether the destination's row has a job_id and a position.  A stopped resync cannot
 * be told from a stopped copy, and so shows as "copying" once it is resumed.
 */
DestinationState
destination_state_parse(const char *name, bool has_job, bool has_position)
{
	DestinationState state = start_of(DEST_PHASE_STREAMING);

	if (strcmp(name, "copying") == 0)
		state.phase = DEST_PHASE_COPYING;
	else if (strcmp(name, "resyncing") == 0)
		state.phase = DEST_PHASE_RESYNCING;
	else if (strcmp(name, "needs_resync") == 0)
		state.phase = DEST_PHASE_NEEDS_RESYNC;
	else if (strcmp(name, "paused") == 0)
		state.wish = DEST_WISH_PAUSE;
	else if (strcmp(name, "retrying") == 0)
		state.health = DEST_HEALTH_RETRYING;
	else if (strcmp(name, "stopped") == 0)
	{
		state.health = DEST_HEALTH_STOPPED;
		if (has_job)
			state.phase = DEST_PHASE_COPYING;
		else if (!has_position)
			state.phase = DEST_PHASE_UNATTACHED;
	}
	else if (strcmp(name, "streaming") != 0)
		elog(ERROR, "unrecognized destination state \"%s\"", name);
	return state;
}

/* A change of state for which there is a cause goes to the log.  Any other is for tracing. */
static void
log_transition(const StoredState *stored, DestinationEvent event, const char *name,
			   const StateCause *cause)
{
	ereport(cause != NULL && strcmp(name, stored->name) != 0 ? LOG : DEBUG1,
			(errmsg("pg_tandem stream \"%s\": destination \"%s\" is %s",
					stored->stream, stored->target, name),
			 cause != NULL ? errdetail_internal("%s", cause->text) : 0,
			 errcontext("event \"%s\" in state \"%s\"", event_names[event], stored->name)));
}

/*
 * Report an event, and move the destination to the state that follows.  Returns false, and changes
 * nothing, if the event is not possible in the present state or the destination has been dropped.
 * "cause" replaces the destination's error; NULL clears that.
 *
 * The stream's worker passes its copy of the state as "cached", and the event is applied to that.
 * If another process has changed the destination since the copy was made, the catalog keeps that
 * process's state, which the worker reads at its next turn.  Everybody else passes NULL.  The event
 * is then applied to the stored state, and the generation is raised, so that the worker starts a
 * new session for the destination.
 *
 * This locks the destination's row.  It commits, unless the caller has a transaction open.
 */
bool
destination_transition(int64 destination_id, DestinationEvent event, const StateCause *cause,
					   CachedState *cached)
{
	StateWatch *watch = state_watch_begin(0, destination_id);
	StoredState stored;
	bool exists = stored_state_read(destination_id, &stored);
	DestinationState next;
	bool possible = false;

	if (cached != NULL)
		possible = next_state(cached->state, event, &next);
	else if (exists)
		possible = next_state(destination_state_parse(stored.name, stored.has_job,
													  stored.has_position),
							  event, &next);

	if (possible && cached != NULL)
		cached->state = next;
	if (possible && exists &&
		stored_state_write(destination_id, destination_state_name(next), cause, cached))
		log_transition(&stored, event, destination_state_name(next), cause);
	state_watch_commit(watch);
	return possible && exists;
}
