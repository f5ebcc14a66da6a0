/*-------------------------------------------------------------------------
 * state.h
 *	  The state machine of a destination.
 *
 * A destination's state has three parts, which change for different reasons:
 * its phase says how far the target's data can be trusted, its wish is what the
 * user has asked for, and its health says whether errors are in the way.  Users
 * see one word for all three (destination_state_name()), and that word is what
 * tandem.destination.state stores.
 *
 * Nobody assigns a state.  A process reports an event to
 * destination_transition(), which checks that the event is possible, works out
 * the next state, stores it, logs it and sends a NOTIFY.  docs/architecture.md
 * draws the machine.
 *
 * A destination also suffers from the bad health of its stream: the worker may
 * be dead, or unable to read the slot.  A dead worker cannot report an event, so
 * that is not stored with the destination.  The view tandem.destination_status
 * finds it out when it is read.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMON_STATE_H
#define TANDEM_STREAM_COMMON_STATE_H

typedef enum DestinationPhase
{
	DEST_PHASE_UNATTACHED,	 /* it has neither a position nor a job to give it one */
	DEST_PHASE_COPYING,		 /* a job is copying all of its tables, or some new ones */
	DEST_PHASE_STREAMING,	 /* it has a position, and all changes from there are at hand */
	DEST_PHASE_NEEDS_RESYNC, /* changes are missing for good; it retains no WAL */
	DEST_PHASE_RESYNCING	 /* a job is comparing and repairing its tables */
} DestinationPhase;

typedef enum DestinationWish
{
	DEST_WISH_RUN,
	DEST_WISH_PAUSE
} DestinationWish;

typedef enum DestinationHealth
{
	DEST_HEALTH_OK,
	DEST_HEALTH_RETRYING, /* the last attempt failed, and the worker will make another */
	DEST_HEALTH_STOPPED	  /* nothing more is attempted until the user resumes it */
} DestinationHealth;

typedef struct DestinationState
{
	DestinationPhase phase;
	DestinationWish wish;
	DestinationHealth health;
} DestinationState;

/* All that can happen to a destination, by the process that reports it. */
typedef enum DestinationEvent
{
	/* A command. */
	DEST_EVENT_ATTACHED, /* add_destination(copy => false) has given it a position */
	DEST_EVENT_PAUSED,	 /* pause_stream() */
	DEST_EVENT_RESUMED,	 /* resume_stream() */

	/* The coordinator of a job that loads its tables. */
	DEST_EVENT_COPY_STARTED,
	DEST_EVENT_RESYNC_STARTED,
	DEST_EVENT_LOAD_FINISHED,
	DEST_EVENT_LOAD_FAILED, /* for good, or the job was cancelled */

	/* The stream's worker. */
	DEST_EVENT_RETRYABLE_ERROR,
	DEST_EVENT_PERMANENT_ERROR,
	DEST_EVENT_RECOVERED,	 /* the target takes changes again */
	DEST_EVENT_POSITION_LOST /* the changes after its position can no longer be had */
} DestinationEvent;

/* Why an event happened.  It becomes the column "error" of tandem.destinations. */
typedef struct StateCause
{
	int sqlstate; /* zero if no error is behind the text */
	const char *text;
} StateCause;

/*
 * The worker's copy of a destination's state.  Every other process that changes a destination
 * raises its generation, which tells the worker that its copy is out of date.
 */
typedef struct CachedState
{
	DestinationState state;
	int64 generation;
} CachedState;

/* The states in which a destination is created: by a copy job, or to be attached without one. */
extern const DestinationState destination_state_to_copy;
extern const DestinationState destination_state_to_attach;

/* state.c */
extern bool destination_transition(int64 destination_id, DestinationEvent event,
								   const StateCause *cause, CachedState *cached);
extern const char *destination_state_name(DestinationState state);
extern DestinationState destination_state_parse(const char *name, bool has_job, bool has_position);

/* Is a job loading the destination's tables, or about to go on with that? */
static inline bool
state_is_loading(DestinationState state)
{
	return (state.phase == DEST_PHASE_COPYING || state.phase == DEST_PHASE_RESYNCING) &&
		   state.health != DEST_HEALTH_STOPPED;
}

/* Is the destination following the source, with nothing in its way? */
static inline bool
state_is_streaming(DestinationState state)
{
	return state.phase == DEST_PHASE_STREAMING && state.wish == DEST_WISH_RUN &&
		   state.health == DEST_HEALTH_OK;
}

/* Would it be following the source, but for an error that may go away? */
static inline bool
state_is_retrying(DestinationState state)
{
	return state.phase == DEST_PHASE_STREAMING && state.health == DEST_HEALTH_RETRYING;
}

static inline bool
state_needs_resync(DestinationState state)
{
	return state.phase == DEST_PHASE_NEEDS_RESYNC;
}

/* Is it paused, stopped or in need of a resync, so that it applies nothing? */
static inline bool
state_is_halted(DestinationState state)
{
	return state.wish == DEST_WISH_PAUSE || state.health == DEST_HEALTH_STOPPED ||
		   state_needs_resync(state);
}

/*
 * state_catalog.c.  Whoever changes something else that tandem.destination_status depends on, such
 * as a capture's error, does so between these two calls, so that listeners hear of it.
 */
typedef struct StateWatch StateWatch;

extern StateWatch *state_watch_begin(int64 stream_id, int64 destination_id);
extern void state_watch_commit(const StateWatch *watch);
extern void state_notify_worker_lost(int64 stream_id);

#endif /* TANDEM_STREAM_COMMON_STATE_H */
