/*-------------------------------------------------------------------------
 * balancer.c
 *	  The fiber that decides when a destination is split off, merged back, or given up.
 *
 * A destination's lag here is not behind the source but behind the others: the time
 * since the foremost of the first capture's destinations passed its position.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/worker/clone.h"

#define TURN_MS 200

/* A split that has failed, or has found no slot, is tried again after this. */
#define RETRY_MS 1000

/* One that is paused, stopped or being loaded is split off after this, so that a moment of it costs no slot. */
#define HALTED_MS 1500

/* It must stay within merge_within this long, and twice as long after each merge that did not last. */
#define CALM_MS 1000
#define MAX_DOUBLINGS 8
#define LASTING_MERGE_MS 60000

/* Past max_retained, it may make no progress for this long; a connected one may be in one slow statement. */
#define STALLED_MS 2000
#define STALLED_LIVE_MS 60000

#define MAX_SAMPLES 512

typedef struct Sample
{
	XLogRecPtr front;
	TimestampTz at;
	bool of_source; /* which stands in while no destination is at the front */
} Sample;

static Sample samples[MAX_SAMPLES];
static int nsamples = 0;

/* How far it has got, counting what it has passed over and not yet written down. */
static XLogRecPtr
progress_of(const Destination *destination)
{
	return destination->reached_from == destination->position ? Max(destination->position, destination->reached.lsn) : destination->position;
}

static bool
keeps_up_first_capture(const Destination *destination)
{
	return !destination->capture->is_clone && state_is_streaming(destination->cached.state) && destination_is_live(destination);
}

static void
sample_front(TimestampTz now)
{
	XLogRecPtr front = InvalidXLogRecPtr;
	bool of_source;
	ListCell *cell;

	foreach(cell, runtime.destinations)
		if (keeps_up_first_capture(lfirst(cell)))
			front = Max(front, progress_of(lfirst(cell)));
	if ((of_source = XLogRecPtrIsInvalid(front)))
		front = runtime.source_lsn;
	else
	{
		/* A backlog that all have in common puts none behind the others. */
		while (nsamples > 0 && samples[nsamples - 1].of_source)
			nsamples--;
	}
	if (nsamples > 0 && front <= samples[nsamples - 1].front)
		return;

	/* The older half is thinned out, which can only understate a long lag a little. */
	if (nsamples == MAX_SAMPLES)
	{
		nsamples = 0;
		for (int i = 0; i < MAX_SAMPLES; i += i < MAX_SAMPLES / 2 ? 2 : 1)
			samples[nsamples++] = samples[i];
	}
	samples[nsamples++] = (Sample) {front, now, of_source};
}

static int64
lag_of(const Destination *destination, TimestampTz now)
{
	for (int i = 0; i < nsamples; i++)
		if (samples[i].front > progress_of(destination))
			return TimestampDifferenceMilliseconds(samples[i].at, now);
	return 0;
}

/* For how long a condition has held, given when it began to. */
static int64
held_for(TimestampTz *since, bool holds, TimestampTz now)
{
	if (!holds || *since == 0)
		*since = holds ? now : 0;
	return holds ? TimestampDifferenceMilliseconds(*since, now) : -1;
}

/* Is the log full on its account, while another has applied nearly all of it?  It is then never far behind, only slow. */
static bool
holds_others_back(const Destination *destination)
{
	const Log *log = destination->capture->log;
	ListCell *cell;

	if (log == NULL || destination->cursor.log != log || destination->cursor.parked ||
		log->appended - destination->cursor.anchor->offset < log->limit / 4 * 3)
		return false;
	foreach(cell, runtime.destinations)
	{
		const Destination *other = lfirst(cell);

		if (other != destination && other->cursor.log == log && !other->cursor.parked &&
			other->cursor.last->offset > destination->cursor.last->offset + log->limit / 2)
			return true;
	}
	return false;
}

static bool
should_split(Destination *destination, Reason *reason, TimestampTz now)
{
	Balance *balance = &destination->balance;
	bool halted = !destination_may_apply(destination);
	int64 halted_ms = held_for(&balance->halted_since, halted, now);
	int64 holding_ms = held_for(&balance->holding_since, holds_others_back(destination), now);
	bool others = false;
	ListCell *cell;

	foreach(cell, runtime.destinations)
		others |= lfirst(cell) != destination && keeps_up_first_capture(lfirst(cell));
	*reason = (Reason) {true, halted ? 0 : lag_of(destination, now), runtime.stream->split_after_ms};
	reason->lag_ms = Max(reason->lag_ms, holding_ms);
	return others && reason->threshold_ms > 0 && (halted_ms >= HALTED_MS || reason->lag_ms >= reason->threshold_ms);
}

/* A merge threshold near the split threshold would have it go back and forth. */
static bool
should_merge(Destination *destination, Reason *reason, TimestampTz now)
{
	Balance *balance = &destination->balance;
	int64 split_after = runtime.stream->split_after_ms;
	int64 threshold = destination->merge_within_ms >= 0 ? destination->merge_within_ms : runtime.stream->merge_within_ms;
	bool near;

	*reason = (Reason) {true, lag_of(destination, now), threshold};
	near = state_is_streaming(destination->cached.state) && destination_is_live(destination) && !destination->was_blocked && threshold > 0 &&
		   reason->lag_ms <= (split_after > 0 ? Min(threshold, split_after / 2) : threshold);
	return held_for(&balance->near_since, near, now) >= Max((int64) CALM_MS << balance->relapses, balance->by_hand ? threshold : 0);
}

/* A job that cannot reach its target is started again and again, so to be alive is not enough. */
static bool
is_being_loaded(const Destination *destination)
{
	return destination->job_id != 0 && job_is_alive(destination->job_id) &&
		   (destination_may_apply(destination) ? destination_is_live(destination) : !destination->is_away);
}

/* Returns true if it has given up the destination's WAL. */
static bool
limit_retention(Destination *destination, TimestampTz now)
{
	Balance *balance = &destination->balance;
	uint64 sign = progress_of(destination) + (destination->cursor.log != NULL ? destination->cursor.last->offset : 0);
	bool working = sign != balance->sign || is_being_loaded(destination);
	int64 stalled_ms = held_for(&balance->stalled_since, !working, now);
	XLogRecPtr claim = destination_claim(destination);
	int64 limit = runtime.stream->max_retained;
	bool by_itself = !state_is_halted(destination->cached.state);

	balance->sign = sign;
	balance->over_limit = limit > 0 && !XLogRecPtrIsInvalid(claim) && runtime.source_lsn > claim && runtime.source_lsn - claim > (uint64) limit;
	if (!balance->over_limit || stalled_ms < (destination_is_live(destination) && !destination->was_blocked ? STALLED_LIVE_MS : STALLED_MS))
		return false;

	catalog_begin();
	(void) catalog_query("UPDATE tandem.destination SET resyncs_itself = $3::bool WHERE destination_id = $1::bigint AND generation = $2::bigint",
						 3, destination->id, int_text(destination->cached.generation), bool_text(by_itself));
	destination_note_event(destination, DEST_EVENT_POSITION_LOST,
						   &(StateCause) {0, error_sentence(psprintf("It held more than max_retained, %s, of the source's WAL, and has given that up", size_text(limit)), NULL,
															by_itself ? "It is resynced when it can be reached." : "Call tandem.resync().")});
	catalog_commit();
	catalog_flush();
	destination_restart(destination);
	return true;
}

/* One that is not moved keeps its record, or it would never count as halted or stalled for long. */
static void
split_destination(Destination *destination, const Reason *reason, TimestampTz now)
{
	Balance *balance = &destination->balance;
	char *id = pstrdup(destination->id);
	bool relapse = reason->automatic && destination_is_live(destination) && balance->merged_at != 0 &&
				   !TimestampDifferenceExceeds(balance->merged_at, now, LASTING_MERGE_MS);

	balance->retry_at = TimestampTzPlusMilliseconds(now, RETRY_MS);
	if (clone_split(id, reason) && (destination = destination_by_id(id)) != NULL)
		destination->balance = (Balance) {.relapses = relapse ? Min(destination->balance.relapses + 1, MAX_DOUBLINGS) : 0, .by_hand = !reason->automatic};
}

/* Returns whether the first capture's slot must wait for the destination to pass it. */
static bool
merge_destination(Destination *destination, const Reason *reason, TimestampTz now)
{
	char *id = pstrdup(destination->id);

	if (!reason->automatic && !destination_may_apply(destination) && first_capture()->confirmed > destination_claim(destination))
	{
		clone_record(destination, "merge", destination->capture->slot, reason, "failed",
					 psprintf("It is %s, behind the first capture's slot.", destination_state_name(destination->cached.state)));
		return false;
	}
	destination->position_wanted = true;
	if (!clone_merge(destination, reason))
		return true;
	if ((destination = destination_by_id(id)) != NULL)
		destination->balance = (Balance) {.relapses = destination->balance.relapses, .merged_at = now};
	return false;
}

/* Clear its note of a split that it was waiting for, and any request to merge. */
static void
stop_waiting(const Destination *destination)
{
	(void) catalog_query("UPDATE tandem.destination SET waiting = NULL, request = nullif(request, 'merge') WHERE destination_id = $1::bigint",
						 1, destination->id);
}

typedef struct Attempt
{
	Destination *destination;
	const Reason *reason;
} Attempt;

static void
attempt_split(void *arg)
{
	Attempt *attempt = arg;

	split_destination(attempt->destination, attempt->reason, GetCurrentTimestamp());
}

/* A failure must not keep the turn from the other destinations, nor from the clones that are to be dropped. */
static void
split_or_record(Destination *destination, const Reason *reason)
{
	char *id = pstrdup(destination->id);
	bool interrupted;
	ErrorData *error = run_guarded(attempt_split, &(Attempt) {destination, reason}, &interrupted);

	if (error != NULL && (destination = destination_by_id(id)) != NULL)
		clone_record(destination, "split", NULL, reason, "failed", error_sentence(error->message, error->detail, error->hint));
}

static void
balance(void *arg)
{
	bool hold = false;

	if (first_capture() == NULL)
		return;
	sample_front(GetCurrentTimestamp());

	/* A split waits, and the list may change meanwhile. */
	for (int i = 0; i < list_length(runtime.destinations); i++)
	{
		Destination *destination = list_nth(runtime.destinations, i);
		TimestampTz now = GetCurrentTimestamp();
		Move request = destination->request;
		Reason reason = {false, lag_of(destination, now), 0};

		if (state_needs_resync(destination->cached.state) || limit_retention(destination, now))
		{
			if (request != MOVE_NONE)
				clone_record(destination, request == MOVE_SPLIT ? "split" : "merge", NULL, &reason, "failed", "It needs a resync.");
			else if (destination->waits_to_split)
				stop_waiting(destination);
		}
		else if (destination->capture->is_clone && request != MOVE_SPLIT)
			hold |= (request == MOVE_MERGE || should_merge(destination, &reason, now)) && merge_destination(destination, &reason, now);
		else if (request == MOVE_SPLIT || (request == MOVE_NONE && should_split(destination, &reason, now)))
		{
			if (request == MOVE_SPLIT || now >= destination->balance.retry_at)
				split_or_record(destination, &reason);
		}
		else if (request == MOVE_MERGE || destination->waits_to_split)
			stop_waiting(destination);
	}
	first_capture()->held = hold;
	clones_tend();
}

void
balancer_main(void *arg)
{
	for (long delay = 0;; MemoryContextReset(CurrentMemoryContext))
	{
		bool interrupted;

		if (run_guarded(balance, NULL, &interrupted) == NULL)
		{
			delay = 0;
			(void) wait_for_event(PGINVALID_SOCKET, 0, TURN_MS);
			continue;
		}
		rest(delay = next_delay(delay));
	}
}
