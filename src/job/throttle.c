/*-------------------------------------------------------------------------
 * throttle.c
 *	  Keep all the processes of a job together within its max_rate.
 *
 * Whoever reads some bytes of the source books the time that they take at that rate, after the time
 * that is booked already, and sleeps until its booking ends.  So the workers take turns.  A change
 * of the rate cancels all bookings, which is why it takes effect at once.
 *
 * The rate is an option of the job.  Whichever process finds that it has not been read lately reads
 * it again, for all of them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "portability/instr_time.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "job/throttle.h"

/* So often is the job's option read. */
#define POLL_SECONDS 0.25

/* So much of the time in which nothing was booked may be made up for. */
#define CATCH_UP_SECONDS 0.5

/* The throttle of the queue whose tasks this process is running, or NULL. */
static Throttle *attached = NULL;

/* Read a clock that is the same in all processes, and is never set back. */
static double
clock_seconds(void)
{
	instr_time now;

	INSTR_TIME_SET_CURRENT(now);
	return INSTR_TIME_GET_DOUBLE(now);
}

/* Return the present max_rate of a job, or zero if it has none. */
int64
job_read_max_rate(int64 job_id)
{
	MemoryContext caller = MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem rate", ALLOCSET_SMALL_SIZES));
	int64 rate = text_to_int(job_read_option(job_id, OPTION_MAX_RATE));

	MemoryContextDelete(MemoryContextSwitchTo(caller));
	return rate;
}

/* Set up a throttle in shared memory. */
void
throttle_init(Throttle *throttle, int64 job_id)
{
	SpinLockInit(&throttle->mutex);
	throttle->job_id = job_id;
	throttle->rate = job_read_max_rate(job_id);
	throttle->polled_at = throttle->booked_until = clock_seconds();
}

/* Make the other functions of this file use a throttle.  With NULL, they limit nothing. */
void
throttle_attach(Throttle *throttle)
{
	attached = throttle;
}

/* Return the bytes a second that the job may read now, or zero if there is no limit. */
int64
throttle_rate(void)
{
	double now = clock_seconds();
	bool is_stale;
	int64 rate;

	if (attached == NULL)
		return 0;
	SpinLockAcquire(&attached->mutex);
	rate = attached->rate;
	is_stale = now >= attached->polled_at + POLL_SECONDS;
	if (is_stale)
		attached->polled_at = now;
	SpinLockRelease(&attached->mutex);
	if (!is_stale)
		return rate;

	rate = job_read_max_rate(attached->job_id);
	SpinLockAcquire(&attached->mutex);
	if (rate != attached->rate)
		attached->booked_until = now;
	attached->rate = rate;
	SpinLockRelease(&attached->mutex);
	return rate;
}

/*
 * Sleep for as long as some bytes take at the job's rate, either before or after reading them.
 * Returns false if the sleep was cut short because the rate has changed.
 */
bool
throttle_wait(int64 bytes)
{
	int64 rate = throttle_rate();
	double now;
	double until;

	if (rate == 0 || bytes <= 0)
		return true;
	now = clock_seconds();
	SpinLockAcquire(&attached->mutex);
	rate = attached->rate;
	until = Max(attached->booked_until, now - CATCH_UP_SECONDS);
	if (rate != 0)
		until = attached->booked_until = until + (double) bytes / (double) rate;
	SpinLockRelease(&attached->mutex);

	while ((now = clock_seconds()) < until)
	{
		wait_for_latch((long) ceil(Min(until - now, POLL_SECONDS) * 1000));
		job_check_connections();
		if (throttle_rate() != rate)
			return false;
	}
	return true;
}

/*
 * Return what must precede a query whose results may be left unread during throttle_wait().  Under
 * tcp_user_timeout, the node would take a socket that stays full for a dead one.
 */
const char *
throttle_settings_sql(void)
{
	return throttle_rate() != 0 ? "SET LOCAL tcp_user_timeout = 0;" : "";
}
