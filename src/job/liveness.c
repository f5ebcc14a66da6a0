/*-------------------------------------------------------------------------
 * liveness.c
 *	  Tell whether a job's coordinator is alive.
 *
 * A coordinator holds two session locks on its job, which the server gives up
 * however the process ends.  The claim keeps out a second coordinator.  The pulse
 * is what others probe; it is separate so that a probe never spoils a claim.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/lock.h"
#include "utils/builtins.h"

#include "base/catalog.h"
#include "base/text.h"
#include "job/job.h"

PG_FUNCTION_INFO_V1(tandem_job_state);

/* SQL's advisory locks use 1 and 2 in this field, so users cannot take ours. */
#define CLAIM_LOCK 0x7464
#define PULSE_LOCK 0x7465

static LOCKTAG
job_lock(int64 id, uint16 which)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, (uint32) (id >> 32), (uint32) id, which);
	return tag;
}

/* Become the job's coordinator, unless it has one. */
bool
job_try_lock(int64 id)
{
	LOCKTAG claim = job_lock(id, CLAIM_LOCK);
	LOCKTAG pulse = job_lock(id, PULSE_LOCK);

	if (LockAcquire(&claim, ExclusiveLock, true, true) == LOCKACQUIRE_NOT_AVAIL)
		return false;
	(void) LockAcquire(&pulse, ExclusiveLock, true, false);
	return true;
}

bool
job_is_alive(int64 id)
{
	LOCKTAG pulse = job_lock(id, PULSE_LOCK);

	if (LockAcquire(&pulse, ShareLock, false, true) == LOCKACQUIRE_NOT_AVAIL)
		return true;
	LockRelease(&pulse, ShareLock, false);
	return false;
}

Datum
tandem_job_state(PG_FUNCTION_ARGS)
{
	int64 id = PG_GETARG_INT64(0);
	text *recorded = PG_GETARG_TEXT_PP(1);

	if (strcmp(text_to_cstring(recorded), "running") != 0 || job_is_alive(id))
		PG_RETURN_TEXT_P(recorded);

	/* It may have ended properly since the caller's snapshot, or been resumed just now. */
	if (catalog_query_any_version("SELECT FROM tandem.job WHERE job_id = $1::bigint AND state = 'running'", 1, int_text(id))->count == 0 ||
		job_is_alive(id))
		PG_RETURN_TEXT_P(recorded);
	PG_RETURN_TEXT_P(cstring_to_text("interrupted"));
}

/* A NodeUsageCallback. */
char *
job_using_node(const char *node)
{
	CatalogResult *jobs = catalog_query("SELECT job_id FROM tandem.job WHERE state = 'running' AND $1 IN (source, target)"
										" AND ($1 <> 'local' OR owner = $2::oid)",
										2, node, catalog_owner());

	for (int row = 0; row < jobs->count; row++)
		if (job_is_alive(text_to_int(jobs->values[row][0])))
			return psprintf("job %s", jobs->values[row][0]);
	return NULL;
}
