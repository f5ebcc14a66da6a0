/*-------------------------------------------------------------------------
 * launch.c
 *	  Start a job's coordinator from the calling session, and wait for it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/ipc.h"

#include "base/compat.h"
#include "base/fiber.h"
#include "base/settings.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/format.h"
#include "job/internal.h"

#define POLL_MS 250

/* Until the coordinator has gone or, if we are not to wait, has passed preflight. */
static void
follow_coordinator(BackgroundWorkerHandle *handle, volatile Request *request, Watch *watch, bool wait)
{
	for (;;)
	{
		pid_t pid = 0;
		bool stopped = GetBackgroundWorkerPid(handle, &pid) == BGWH_STOPPED;

		if (request->recorded && watch->job_id == NULL)
		{
			pg_read_barrier();
			watch->job_id = int_text(request->job_id);
		}
		if (stopped || (request->under_way && watch->job_id != NULL && !wait))
			return;
		if (pid > 0)
			watch_own_locks(watch, pid);
		if (watch->job_id != NULL)
			watch_job(watch);
		wait_for_latch(POLL_MS);
	}
}

static int64
send_request(dsm_segment *segment, int64 job_id, const StringInfoData *strings, bool wait)
{
	Request *request = dsm_segment_address(segment);
	BackgroundWorkerHandle *handle;
	Watch watch;

	memset(request, 0, offsetof(Request, strings));
	request->database = MyDatabaseId;
	request->role = GetUserId();
	request->caller_pid = MyProcPid;
	request->job_id = job_id;
	strlcpy(request->bindir, tandem_bindir, MAXPGPATH);
	memcpy(request->strings, strings->data, strings->len);

	watch_begin(&watch);
	handle = bgworker_launch_or_error("tandem_coordinator_main", "pg_tandem coordinator", segment);

	/* A call that is interrupted cancels its job.  A stream's worker that goes down has no such wish. */
	if (fiber_current() != NULL)
		follow_coordinator(handle, request, &watch, wait);
	else
	{
		PG_ENSURE_ERROR_CLEANUP(bgworker_cancel_callback, PointerGetDatum(handle));
		{
			follow_coordinator(handle, request, &watch, wait);
		}
		PG_END_ENSURE_ERROR_CLEANUP(bgworker_cancel_callback, PointerGetDatum(handle));
	}

	if (request->error.sqlstate != 0)
		shared_error_raise(&request->error);
	if (watch.job_id == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_RESOURCES),
				 errmsg("the job's coordinator ended before it began"),
				 errhint("The server log has the cause.")));
	watch_relay_messages(&watch);
	if (wait || !request->under_way)
		watch_raise_failure(&watch, true);
	return text_to_int(watch.job_id);
}

/* A stream's worker calls this outside any transaction that could clean up after an error. */
static int64
run_request(int64 job_id, const StringInfoData *strings, bool wait)
{
	dsm_segment *segment = dsm_create(offsetof(Request, strings) + strings->len, 0);
	volatile int64 id = 0;

	PG_TRY();
	{
		id = send_request(segment, job_id, strings, wait);
	}
	PG_FINALLY();
	{
		dsm_detach(segment);
	}
	PG_END_TRY();
	return id;
}

/* Returns the new job's id: when it is done, or when it has passed preflight. */
int64
job_start(const char *kind, const char *source, const char *target, List *options, bool wait)
{
	StringInfoData strings;
	ListCell *cell;

	job_check_can_start(source, target);

	options = options_add(options, OPTION_FORMAT, int_text(JOB_FORMAT));
	initStringInfo(&strings);
	foreach(cell, list_make4(pstrdup(kind), pstrdup(source), pstrdup(target), options_text(options)))
		appendBinaryStringInfo(&strings, lfirst(cell), strlen(lfirst(cell)) + 1);
	return run_request(0, &strings, wait);
}

void
job_resume(int64 id, bool wait)
{
	Job *job = job_load(id);
	StringInfoData none;

	job_check_can_start(job->source->name, job->target->name);
	initStringInfo(&none);
	(void) run_request(id, &none, wait);
}
