/*-------------------------------------------------------------------------
 * wait.c
 *	  What a session does while it waits for a job.
 *
 * It prints the job's progress and messages, and in the end raises the job's error.  It also checks
 * that the job is not waiting for a lock of this very session.  PostgreSQL's deadlock detector
 * cannot see that cycle, because the session waits on its latch and not for a lock.
 *
 * The loops that call these functions are in launch.c and commands.c.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "job/catalog.h"
#include "node/blockers.h"

#define PROGRESS_NOTICE_INTERVAL_MS 2000
#define DEADLOCK_CHECK_INTERVAL_MS 1000

/*
 * Begin a wait.  The caller sets job_id as soon as it knows it.  Messages that were recorded before
 * now are not relayed, so call this before starting a coordinator.
 */
void
job_wait_init(JobWait *wait)
{
	TimestampTz now = GetCurrentTimestamp();

	wait->job_id = 0;
	wait->began_at = now;
	wait->last_message = job_read_last_message_number();
	wait->next_progress_notice = TimestampTzPlusMilliseconds(now, PROGRESS_NOTICE_INTERVAL_MS);
	wait->next_deadlock_check = TimestampTzPlusMilliseconds(now, DEADLOCK_CHECK_INTERVAL_MS);
}

/* If the time in *next has come, set it one interval from now and return true. */
static bool
is_due(TimestampTz *next, int interval_ms)
{
	TimestampTz now = GetCurrentTimestamp();

	if (now < *next)
		return false;
	*next = TimestampTzPlusMilliseconds(now, interval_ms);
	return true;
}

/*
 * Switch to a new memory context, and return the previous one for leave_temporary_context().  A
 * wait can last for days, so its polls must not leak.
 */
static MemoryContext
enter_temporary_context(void)
{
	return MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem wait", ALLOCSET_SMALL_SIZES));
}

static void
leave_temporary_context(MemoryContext caller)
{
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}

/*
 * Raise an error if the coordinator, or any of the job's connections to this server, is waiting for
 * a lock of this session.  The check is skipped if the last one was recent.
 */
void
job_wait_check_deadlock(JobWait *wait, int coordinator_pid)
{
	MemoryContext caller;

	if (!is_due(&wait->next_deadlock_check, DEADLOCK_CHECK_INTERVAL_MS))
		return;
	caller = enter_temporary_context();
	if (job_is_blocked_by_session(wait->job_id, coordinator_pid, wait->began_at))
		blockers_raise_self_deadlock(
			wait->job_id != 0 ? psprintf("job %s", int_text(wait->job_id)) : "the job");
	leave_temporary_context(caller);
}

/* Send the client the job's messages that it has not had yet. */
void
job_wait_relay_messages(JobWait *wait)
{
	MemoryContext caller = enter_temporary_context();
	List *messages = job_list_messages(wait->job_id, wait->last_message);
	ListCell *cell;

	foreach(cell, messages)
	{
		const JobMessage *message = lfirst(cell);

		wait->last_message = message->number;
		ereport(message->level,
				(errmsg_internal("%s", message->message),
				 message->hint ? errhint("%s", message->hint) : 0));
	}
	leave_temporary_context(caller);
}

/* Relay the job's new messages, and send a notice of its progress if one is due. */
void
job_wait_report_progress(JobWait *wait)
{
	MemoryContext caller;
	char *notice;

	job_wait_relay_messages(wait);
	if (!is_due(&wait->next_progress_notice, PROGRESS_NOTICE_INTERVAL_MS))
		return;
	caller = enter_temporary_context();
	notice = job_read_progress_notice(wait->job_id);
	if (notice != NULL)
		ereport(NOTICE, (errmsg_internal("%s", notice)));
	leave_temporary_context(caller);
}

/*
 * If the job has failed, raise its error.  In the call that started or resumed the job
 * ("started_here"), it is also an error if the job was cancelled or interrupted.  Otherwise a
 * script would go on as if the work were complete.
 */
void
job_wait_raise_failure(const JobWait *wait, bool started_here)
{
	JobOutcome *job = job_read_outcome(wait->job_id);
	const char *id = int_text(wait->job_id);
	const char *resume = psprintf("tandem.resume(%s) goes on with the job.", id);

	if (job == NULL)
		return;
	if (job->state == JOB_FAILED)
	{
		const char *hint = job->hint;

		if (hint == NULL && job->planned)
			hint = psprintf("Once the cause is removed, %s", resume);
		else if (hint == NULL)
			hint = "Remove the cause and call again.";
		ereport(ERROR,
				(errcode(job->sqlstate),
				 errmsg("%s job %s failed: %s", job->kind, id, job->message),
				 job->detail ? errdetail_internal("%s", job->detail) : 0,
				 errhint("%s", hint)));
	}
	if (started_here && (job->state == JOB_CANCELLED || job->state == JOB_INTERRUPTED))
		ereport(ERROR,
				(errcode(job->state == JOB_CANCELLED ? ERRCODE_QUERY_CANCELED
													 : ERRCODE_OPERATOR_INTERVENTION),
				 errmsg("%s job %s was %s", job->kind, id, job_state_names[job->state]),
				 errhint("%s", resume)));
}
