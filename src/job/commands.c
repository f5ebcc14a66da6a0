/*-------------------------------------------------------------------------
 * commands.c
 *	  The SQL functions that wait for, cancel, resume, alter and purge jobs.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "miscadmin.h"
#include "storage/procarray.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "base/published_catalog.h"
#include "base/text.h"
#include "job/catalog.h"

PG_FUNCTION_INFO_V1(tandem_wait);
PG_FUNCTION_INFO_V1(tandem_cancel);
PG_FUNCTION_INFO_V1(tandem_resume);
PG_FUNCTION_INFO_V1(tandem_alter_job);
PG_FUNCTION_INFO_V1(tandem_purge);

/* Testing a job's lock is cheap, so that is done more often than reading its rows. */
#define POLL_MS 20
#define POLLS_PER_REPORT 10

/* How long resume() waits for a coordinator that has recorded its end to exit. */
#define COORDINATOR_EXIT_MS 1000

/*
 * Return argument n, which is a job's id.  Raises an error unless the current role has the
 * privileges of the job's owner.  Another role's job gets the same error as one that does not
 * exist.
 */
int64
arg_job_id(FunctionCallInfo fcinfo, int n)
{
	int64 id;

	arg_require(fcinfo, n, "job_id");
	id = PG_GETARG_INT64(n);
	if (!job_is_visible(id))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("job %s does not exist", int_text(id)),
				 errhint("The view tandem.jobs lists the jobs of the current role.")));
	return id;
}

/* Return the job's row of tandem.jobs as the call's result, or no row if it has been purged. */
static Datum
return_job(FunctionCallInfo fcinfo, int64 id)
{
	char **values = job_read_view_row(id);

	srf_begin(fcinfo);
	if (values != NULL)
		srf_add_row(fcinfo, values);
	return (Datum) 0;
}

/* Return the PID of the job's coordinator, or zero if the job is not running. */
static int
coordinator_pid(int64 id)
{
	int pid = job_read_running_pid(id);

	return pid != 0 && job_is_alive(id) ? pid : 0;
}

/* Wait until the job's coordinator has exited or the deadline has passed, reporting progress. */
static void
wait_for_coordinator(JobWait *wait, TimestampTz deadline)
{
	int pid = coordinator_pid(wait->job_id);

	for (uint64 polls = 1; job_is_alive(wait->job_id) && GetCurrentTimestamp() < deadline; polls++)
	{
		if (polls % POLLS_PER_REPORT == 0)
		{
			job_wait_check_deadlock(wait, pid);
			job_wait_report_progress(wait);
		}
		wait_for_latch(POLL_MS);
	}
	job_wait_relay_messages(wait);
}

/*
 * tandem.wait(job_id, timeout): wait for a job to end, and raise its error if it has failed.
 * Interrupting this call leaves the job running.
 */
Datum
tandem_wait(PG_FUNCTION_ARGS)
{
	TimestampTz deadline = DT_NOEND;
	JobWait wait;

	job_wait_init(&wait);
	wait.job_id = arg_job_id(fcinfo, 0);
	if (!PG_ARGISNULL(1))
		deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(),
											   arg_milliseconds(fcinfo, 1, "timeout"));
	wait_for_coordinator(&wait, deadline);
	job_wait_raise_failure(&wait, false);
	return return_job(fcinfo, wait.job_id);
}

/* tandem.cancel(job_id): send SIGINT to the job's coordinator, and wait for it to exit. */
Datum
tandem_cancel(PG_FUNCTION_ARGS)
{
	JobWait wait;
	int pid;

	job_wait_init(&wait);
	wait.job_id = arg_job_id(fcinfo, 0);
	pid = coordinator_pid(wait.job_id);
	if (pid > 0 && BackendPidGetProc(pid) != NULL && kill(pid, SIGINT) == 0)
		wait_for_coordinator(&wait, DT_NOEND);
	else
		ereport(NOTICE, (errmsg("job %s is not running", int_text(wait.job_id))));
	return return_job(fcinfo, wait.job_id);
}

/* tandem.resume(job_id, wait): start a new coordinator for a job that has ended early. */
Datum
tandem_resume(PG_FUNCTION_ARGS)
{
	int64 id = arg_job_id(fcinfo, 0);
	bool wait_for_end = arg_bool(fcinfo, 1, "wait");
	JobOwnership job = job_read_ownership(id);
	JobWait wait;

	if (job.recorded_state == JOB_DONE || coordinator_pid(id) > 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot resume job %s", int_text(id)),
				 errdetail("It is %s.", job_state_names[job.recorded_state]),
				 errhint("Only a failed, cancelled or interrupted job can be resumed.")));
	if (job.owner != GetUserId())
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("cannot resume job %s", int_text(id)),
				 errdetail("It runs with the credentials of its owner."),
				 errhint("Use SET ROLE %s first.", job.owner_name)));

	/* The last coordinator may have recorded its end and still hold the job's lock. */
	job_wait_init(&wait);
	wait.job_id = id;
	wait_for_coordinator(&wait,
						 TimestampTzPlusMilliseconds(GetCurrentTimestamp(), COORDINATOR_EXIT_MS));

	job_resume(id, wait_for_end);
	return return_job(fcinfo, id);
}

/*
 * tandem.alter_job(job_id, max_rate): change the rate of a job that is running or may be resumed.
 * The caller cannot know that a job will not end first, so that is no error.
 */
Datum
tandem_alter_job(PG_FUNCTION_ARGS)
{
	int64 id = arg_job_id(fcinfo, 0);
	int64 rate = arg_max_rate(fcinfo, 1);

	PreventCommandDuringRecovery("tandem.alter_job()");
	if (job_read_ownership(id).recorded_state == JOB_DONE)
		ereport(NOTICE, (errmsg("job %s is done, and is left as it is", int_text(id))));
	else
		job_set_max_rate(id, rate);
	return return_job(fcinfo, id);
}

/* tandem.purge(older_than): delete the current role's old jobs, and return how many. */
Datum
tandem_purge(PG_FUNCTION_ARGS)
{
	int64 age = arg_milliseconds(fcinfo, 0, "older_than");
	JobIdArray jobs;

	catalog_refuse_published();
	jobs = job_lock_older_than(age);
	job_cleanup_targets(&jobs);
	PG_RETURN_INT64(job_delete(&jobs));
}
