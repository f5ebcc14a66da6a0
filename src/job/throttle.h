/*-------------------------------------------------------------------------
 * throttle.h
 *	  The shared memory through which a job's processes keep to its max_rate.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_JOB_THROTTLE_H
#define TANDEM_JOB_THROTTLE_H

#include "storage/spin.h"

#include "job/internal.h"

/* The times are in seconds, on a monotonic clock. */
typedef struct Throttle
{
	int64 job_id;
	slock_t mutex;		 /* guards the rest */
	int64 rate;			 /* bytes a second, or zero for no limit */
	double polled_at;	 /* when the rate was last read from the catalog */
	double booked_until; /* when all that has been read so far is within the rate */
} Throttle;

/* throttle.c */
extern void throttle_init(Throttle *throttle, int64 job_id);
extern void throttle_attach(Throttle *throttle);

#endif /* TANDEM_JOB_THROTTLE_H */
