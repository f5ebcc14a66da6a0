/*-------------------------------------------------------------------------
 * lag.c
 *	  Measure how far a destination is behind the others, and behind the source.
 *
 * The balancer does not go by the lag behind the source, since a backlog that all
 * destinations have in common is no reason to split one off.  Its lag is the
 * time since the foremost destination of the first capture passed the same LSN.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "stream/worker/clone.h"

#define MAX_SAMPLES 512

/* A destination that reaches the end of the source's WAL within this time is not behind. */
#define GOAL_INTERVAL_MS 1000

/* How far the foremost destination had got at some time. */
typedef struct LagSample
{
	XLogRecPtr lsn;
	TimestampTz time;
	bool of_source; /* there was no such destination, so it is the end of the source's WAL */
} LagSample;

/* In ascending order of LSN. */
static LagSample samples[MAX_SAMPLES];
static int nsamples = 0;

/* Return how far a destination has got, including what it has read and had no reason to write. */
XLogRecPtr
lag_read_lsn(const Destination *destination)
{
	if (destination->read_position_base != destination->position)
		return destination->position;
	return Max(destination->position, destination->read_position.lsn);
}

/* Are the others measured against this destination?  It must be streaming from the first slot. */
bool
lag_is_reference(const Destination *destination)
{
	return !destination->capture->is_clone && state_is_streaming(destination->cached.state) &&
		   destination_has_session(destination);
}

/* Note how far the foremost destination has got.  The balancer calls this at every turn. */
void
lag_take_sample(TimestampTz now)
{
	XLogRecPtr foremost = InvalidXLogRecPtr;
	bool of_source;
	ListCell *cell;

	foreach(cell, runtime.destinations)
		if (lag_is_reference(lfirst(cell)))
			foremost = Max(foremost, lag_read_lsn(lfirst(cell)));
	of_source = XLogRecPtrIsInvalid(foremost);
	if (of_source)
		foremost = runtime.source_lsn;
	else
	{
		/* The source's samples would make a common backlog count as lag. */
		while (nsamples > 0 && samples[nsamples - 1].of_source)
			nsamples--;
	}
	if (nsamples > 0 && foremost <= samples[nsamples - 1].lsn)
		return;

	/* Make room by dropping every other sample of the older half.  A long lag reads a bit short. */
	if (nsamples == MAX_SAMPLES)
	{
		nsamples = 0;
		for (int i = 0; i < MAX_SAMPLES; i += i < MAX_SAMPLES / 2 ? 2 : 1)
			samples[nsamples++] = samples[i];
	}
	samples[nsamples++] = (LagSample) {foremost, now, of_source};
}

/* Return the time since the first sample that is ahead of a destination, or zero if none is. */
int64
lag_behind_others_ms(const Destination *destination, TimestampTz now)
{
	for (int i = 0; i < nsamples; i++)
		if (samples[i].lsn > lag_read_lsn(destination))
			return TimestampDifferenceMilliseconds(samples[i].time, now);
	return 0;
}

/*
 * Find the destinations that are behind the source although they know of no change to apply.  The
 * changes may be held up on their way: the walsender is slow or silent, or another destination
 * keeps the queue full.  The catalog watcher calls this once it has read the end of the WAL.
 *
 * Each destination gets that LSN as a goal, and no other until it is there.  If that takes longer
 * than one interval, it is overdue from the last time of which it is known to have every commit.
 */
void
lag_check_source(TimestampTz now)
{
	static TimestampTz checked_at = 0;
	ListCell *cell;

	if (!TimestampDifferenceExceeds(checked_at, now, GOAL_INTERVAL_MS))
		return;
	foreach(cell, runtime.destinations)
	{
		Destination *destination = lfirst(cell);
		XLogRecPtr lsn = lag_read_lsn(destination);

		/* A goal beyond the end of the WAL is of a source that has been restored since. */
		if (lsn >= destination->goal_lsn || destination->goal_lsn > runtime.source_lsn)
		{
			bool is_prompt = destination->goal_set_at == checked_at || lsn >= runtime.source_lsn;

			destination->overdue_since = is_prompt ? 0 : destination->goal_set_at;
			destination->goal_lsn = runtime.source_lsn;
			destination->goal_set_at = now;
		}
		else if (destination->overdue_since == 0)
			destination->overdue_since = destination->goal_set_at;

		if (destination->overdue_since != 0)
			destination->overdue_since =
				Max(destination->overdue_since, destination->read_position.last_commit_time);
	}
	checked_at = now;
}
