/*-------------------------------------------------------------------------
 * balancer.c
 *	  The fiber that decides when a destination is split off, merged back, or gives up its WAL.
 *
 * The destinations of one capture share its queue, so the slowest sets the speed
 * of all.  One that lags by split_after, or applies nothing, is therefore moved to
 * a clone of the slot.  It is moved back once it has stayed within merge_within
 * for a while.  One that retains more than max_retained without making progress
 * gives up its position, so that the source's disk does not fill.
 *
 * This file only decides.  lag.c measures, and clone.c makes the moves.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/worker/clone.h"
#include "stream/worker/fibers.h"

#define TURN_MS 200

/* An automatic split that has failed, or has found no slot, is tried again after this. */
#define SPLIT_RETRY_MS 1000

/* A destination that may not apply is split off after this, so that a short pause costs no slot. */
#define HALTED_MS 1500

/*
 * To be merged, it must stay within merge_within for this long.  The time is doubled for each merge
 * in a row that was followed by a split within LASTING_MERGE_MS.
 */
#define NEAR_MS 1000
#define MAX_DOUBLINGS 8
#define LASTING_MERGE_MS 60000

/*
 * Past max_retained, it may make no progress for this long.  One that has a session and no error
 * gets longer, as it may be in one slow statement.
 */
#define STALLED_MS 2000
#define STALLED_IN_SESSION_MS 60000

typedef struct SplitAttempt
{
	Destination *destination;
	const MoveReason *reason;
} SplitAttempt;

/* Return for how many milliseconds a condition has held, or -1.  *since keeps when it began to. */
static int64
time_condition(TimestampTz *since, bool holds, TimestampTz now)
{
	if (!holds)
	{
		*since = 0;
		return -1;
	}
	if (*since == 0)
		*since = now;
	return TimestampDifferenceMilliseconds(*since, now);
}

/*
 * Does a destination keep the queue nearly full, while another has read most of it?  The lag does
 * not show such a one, because the others can never get more than a queue ahead of it.
 */
static bool
blocks_other_destinations(const Destination *destination)
{
	const ChangeQueue *queue = destination->capture->queue;
	const QueueCursor *cursor = &destination->cursor;
	ListCell *cell;

	if (queue == NULL || cursor->queue != queue || cursor->evictable ||
		queue->appended - cursor->last_released->offset < queue->max_bytes / 4 * 3)
		return false;
	foreach(cell, runtime.destinations)
	{
		const QueueCursor *other = &((Destination *) lfirst(cell))->cursor;

		if (other != cursor && other->queue == queue && !other->evictable &&
			other->last_read->offset > cursor->last_read->offset + queue->max_bytes / 2)
			return true;
	}
	return false;
}

/* Should a destination of the first capture be split off?  This fills in *reason either way. */
static bool
should_split(Destination *destination, MoveReason *reason, TimestampTz now)
{
	BalancerState *state = &destination->balancer;
	bool halted = !destination_may_apply(destination);
	int64 halted_ms = time_condition(&state->halted_since, halted, now);
	int64 blocking_ms =
		time_condition(&state->blocking_since, blocks_other_destinations(destination), now);
	int64 lag_ms = halted ? 0 : lag_behind_others_ms(destination, now);
	bool others_gain = false;
	ListCell *cell;

	foreach(cell, runtime.destinations)
		others_gain |= lfirst(cell) != destination && lag_is_reference(lfirst(cell));
	*reason = (MoveReason) {true, Max(lag_ms, blocking_ms), runtime.stream->split_after_ms};
	return others_gain && reason->threshold_ms > 0 &&
		   (halted_ms >= HALTED_MS || reason->lag_ms >= reason->threshold_ms);
}

/* Should a destination of a clone be merged back?  This fills in *reason either way. */
static bool
should_merge(Destination *destination, MoveReason *reason, TimestampTz now)
{
	BalancerState *state = &destination->balancer;
	int64 split_after = runtime.stream->split_after_ms;
	int64 threshold = destination->merge_within_ms >= 0 ? destination->merge_within_ms
														: runtime.stream->merge_within_ms;

	/* With a threshold close to that of a split, it would go back and forth. */
	int64 max_lag = split_after > 0 ? Min(threshold, split_after / 2) : threshold;
	int64 required_ms = Max((int64) NEAR_MS << state->failed_merges,
							state->split_by_user ? threshold : 0);
	bool is_near;

	*reason = (MoveReason) {true, lag_behind_others_ms(destination, now), threshold};
	is_near = state_is_streaming(destination->cached.state) &&
			  destination_has_session(destination) && !destination->shows_error && threshold > 0 &&
			  reason->lag_ms <= max_lag;
	return time_condition(&state->near_since, is_near, now) >= required_ms;
}

/*
 * Is a job at work on the destination's tables?  A job that cannot reach its target is resumed
 * again and again, so it is not enough that one is running.
 */
static bool
load_is_progressing(const Destination *destination)
{
	if (destination->job_id == 0 || !job_is_alive(destination->job_id))
		return false;
	return destination_may_apply(destination) ? destination_has_session(destination)
											  : !destination->target_is_away;
}

/*
 * Have a destination give up its position, and with it the WAL that it retains.  Unless it is
 * paused or stopped, which are for the user to end, it is resynced when its target answers.
 */
static void
give_up_wal(Destination *destination)
{
	bool resyncs_itself = !state_is_halted(destination->cached.state);
	StateCause cause = {
		.text = error_sentence(
			psprintf(
				"It held more than max_retained, %s, of the source's WAL, and has given that up",
				size_text(runtime.stream->max_retained)),
			NULL,
			resyncs_itself ? "It is resynced when it can be reached." : "Call tandem.resync().")};

	catalog_begin();
	record_destination_resyncs_itself(destination, resyncs_itself);
	destination_report_event(destination, DEST_EVENT_POSITION_LOST, &cause);
	catalog_commit();

	/* That must be durable before the slot is advanced. */
	catalog_flush();
	destination_restart(destination);
}

/* Enforce max_retained on a destination.  Returns true if it has given up its WAL. */
static bool
enforce_max_retained(Destination *destination, TimestampTz now)
{
	BalancerState *state = &destination->balancer;
	const QueueCursor *cursor = &destination->cursor;
	XLogRecPtr oldest_needed = destination_oldest_needed_lsn(destination);
	int64 limit = runtime.stream->max_retained;

	/* Inside a large transaction, only the cursor moves. */
	uint64 mark = lag_read_lsn(destination) +
				  (cursor->queue != NULL ? cursor->last_read->offset : 0);

	/* While the source waits for a standby, no resync would let the slot advance. */
	bool progressing = mark != state->progress_mark || load_is_progressing(destination) ||
					   (runtime.awaits_standby && destination_has_session(destination));
	int64 stalled_ms = time_condition(&state->stalled_since, !progressing, now);
	bool may_be_busy = destination_has_session(destination) && !destination->shows_error;

	state->progress_mark = mark;
	state->over_max_retained = limit > 0 && !XLogRecPtrIsInvalid(oldest_needed) &&
							   runtime.source_lsn > oldest_needed &&
							   runtime.source_lsn - oldest_needed > (uint64) limit;
	if (!state->over_max_retained ||
		stalled_ms < (may_be_busy ? STALLED_IN_SESSION_MS : STALLED_MS))
		return false;
	give_up_wal(destination);
	return true;
}

/*
 * Attempt a split, under run_guarded().  Reset the timers only if it succeeds.  Otherwise each
 * failed attempt would restart them, and the destination would never count as stalled for long.
 */
static void
attempt_split(void *arg)
{
	Destination *destination = ((SplitAttempt *) arg)->destination;
	const MoveReason *reason = ((SplitAttempt *) arg)->reason;
	BalancerState *state = &destination->balancer;
	TimestampTz now = GetCurrentTimestamp();
	int64 id = destination->id;
	bool merge_failed = reason->automatic && destination_has_session(destination) &&
						state->merged_at != 0 &&
						!TimestampDifferenceExceeds(state->merged_at, now, LASTING_MERGE_MS);

	state->retry_at = TimestampTzPlusMilliseconds(now, SPLIT_RETRY_MS);
	if (!clone_split(id, reason) || (destination = runtime_find_destination(id)) == NULL)
		return;
	state = &destination->balancer;
	*state = (BalancerState) {
		.failed_merges = merge_failed ? Min(state->failed_merges + 1, MAX_DOUBLINGS) : 0,
		.split_by_user = !reason->automatic};
}

/* Split a destination off.  An error is only recorded, so that the rest of the turn goes on. */
static void
split_destination(Destination *destination, const MoveReason *reason)
{
	int64 id = destination->id;
	bool interrupted;
	ErrorData *error = run_guarded(attempt_split, &(SplitAttempt) {destination, reason},
								   &interrupted);

	if (error == NULL || (destination = runtime_find_destination(id)) == NULL)
		return;
	log_caught_error(error, "%s could not be split off", destination_log_name(destination));
	record_move(destination, MOVE_SPLIT, NULL, reason, MOVE_FAILED, cause_from_error(error).text);
}

/* Try to merge a destination.  Returns true if the first slot must wait for it to pass. */
static bool
merge_destination(Destination *destination, const MoveReason *reason, TimestampTz now)
{
	int64 id = destination->id;

	/* It would never pass that slot, and the command would wait for ever. */
	if (!reason->automatic && !destination_may_apply(destination) &&
		runtime_first_capture()->confirmed_flush > destination_oldest_needed_lsn(destination))
	{
		record_move(destination, MOVE_MERGE, destination->capture->slot, reason, MOVE_FAILED,
					psprintf("It is %s, behind the first capture's slot.",
							 destination_state_name(destination->cached.state)));
		return false;
	}
	destination->flush_position = true;
	if (!clone_merge(destination, reason))
		return true;
	if ((destination = runtime_find_destination(id)) != NULL)
		destination->balancer = (BalancerState) {
			.failed_merges = destination->balancer.failed_merges, .merged_at = now};
	return false;
}

/*
 * Do for one destination what a command has asked for, or else what is due.  Returns true if the
 * first capture's slot must be held for a merge.  This may wait.
 */
static bool
balance_destination(Destination *destination)
{
	TimestampTz now = GetCurrentTimestamp();
	MoveRequest request = destination->request;
	MoveReason reason = {.automatic = false, .lag_ms = lag_behind_others_ms(destination, now)};

	if (state_needs_resync(destination->cached.state) || enforce_max_retained(destination, now))
	{
		if (request != MOVE_NONE)
			record_move(destination, request, NULL, &reason, MOVE_FAILED, "It needs a resync.");
		else if (destination->waits_to_split)
			clear_move_wait(destination);
	}
	else if (request == MOVE_SPLIT)
		split_destination(destination, &reason);
	else if (destination->capture->is_clone)
	{
		if (request == MOVE_MERGE || should_merge(destination, &reason, now))
			return merge_destination(destination, &reason, now);
	}
	else if (request == MOVE_NONE && should_split(destination, &reason, now))
	{
		if (now >= destination->balancer.retry_at)
			split_destination(destination, &reason);
	}
	else if (request == MOVE_MERGE || destination->waits_to_split)
		clear_move_wait(destination);
	return false;
}

/* Take one turn, under run_guarded(). */
static void
balance_all(void *arg)
{
	bool hold_slot = false;

	if (runtime_first_capture() == NULL)
		return;
	lag_take_sample(GetCurrentTimestamp());

	/* The list can change while a split waits, so go through it by index. */
	for (int i = 0; i < list_length(runtime.destinations); i++)
		hold_slot |= balance_destination(list_nth(runtime.destinations, i));
	runtime_first_capture()->hold_slot = hold_slot;
	clones_drop_unused();
}

void
balancer_main(void *arg)
{
	long delay = 0;

	for (;;)
	{
		bool interrupted;
		ErrorData *error = run_guarded(balance_all, NULL, &interrupted);

		if (error == NULL)
		{
			delay = 0;
			(void) wait_for_event(PGINVALID_SOCKET, 0, TURN_MS);
		}
		else
		{
			log_recurring_error(error,
								psprintf("stream \"%s\" could not check its slots, and will retry",
										 runtime.stream->name));
			delay = next_retry_delay(delay);
			sleep_guarded(delay);
		}
		MemoryContextReset(CurrentMemoryContext);
	}
}
