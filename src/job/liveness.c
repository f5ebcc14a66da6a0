/*-------------------------------------------------------------------------
 * liveness.c
 *	  Tell whether a job's coordinator is alive.
 *
 * A coordinator that crashes cannot update its job's row, so the row alone proves nothing.  A
 * coordinator therefore holds two session-level locks on its job, which the server releases however
 * the process ends.  The ownership lock keeps out a second coordinator.  The liveness lock is the
 * one that other processes test, by taking it briefly in share mode.  They are separate so that
 * such a test can never make a new coordinator believe that the job is taken.
 *
 * The worker of a stream uses the same locks, with the negative of the stream's id.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"

#include "base/advisory_lock.h"
#include "job/catalog.h"

PG_FUNCTION_INFO_V1(tandem_job_state);

/* Become the job's coordinator until this process exits.  Returns false if it has one already. */
bool
job_try_lock(int64 id)
{
	LOCKTAG ownership = advisory_lock_tag(id, OWNERSHIP_LOCK);
	LOCKTAG liveness = advisory_lock_tag(id, LIVENESS_LOCK);

	if (LockAcquire(&ownership, ExclusiveLock, true, true) == LOCKACQUIRE_NOT_AVAIL)
		return false;
	(void) LockAcquire(&liveness, ExclusiveLock, true, false);
	return true;
}

/* Is another process the job's coordinator?  This never waits. */
bool
job_is_alive(int64 id)
{
	LOCKTAG liveness = advisory_lock_tag(id, LIVENESS_LOCK);

	if (LockAcquire(&liveness, ShareLock, false, true) == LOCKACQUIRE_NOT_AVAIL)
		return true;
	LockRelease(&liveness, ShareLock, false);
	return false;
}

/*
 * tandem.job_state(job_id, recorded): return the recorded state, or "interrupted" for a job that is
 * recorded as running and has no coordinator.
 */
Datum
tandem_job_state(PG_FUNCTION_ARGS)
{
	int64 id = PG_GETARG_INT64(0);
	text *recorded = PG_GETARG_TEXT_PP(1);

	if (strcmp(text_to_cstring(recorded), job_state_names[JOB_RUNNING]) != 0 || job_is_alive(id))
		PG_RETURN_TEXT_P(recorded);

	/* The job may have ended properly since the caller's snapshot, or been resumed just now. */
	if (!job_is_recorded_running(id) || job_is_alive(id))
		PG_RETURN_TEXT_P(recorded);
	PG_RETURN_TEXT_P(cstring_to_text(job_state_names[JOB_INTERRUPTED]));
}

/* A NodeUsageCallback.  Name a running job that uses the node, or return NULL if none does. */
char *
job_using_node(const char *node)
{
	JobIdArray jobs = job_list_recorded_running(node);

	for (int i = 0; i < jobs.count; i++)
		if (job_is_alive(jobs.ids[i]))
			return psprintf("job " INT64_FORMAT, jobs.ids[i]);
	return NULL;
}
