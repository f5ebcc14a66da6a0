/*-------------------------------------------------------------------------
 * log.c
 *	  Name the job and the task in the server log, when either fails or is interrupted.
 *
 * A coordinator or worker serves one job and runs one task at a time, and this file remembers
 * which.  The obvious alternative, an error context callback, would also change the errors that the
 * job stores and shows to its caller; see bgworker_catch_error().
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "storage/ipc.h"

#include "base/logging.h"
#include "job/internal.h"

/* The job and the process, as in "job 7" or "job 7 worker 2". */
static char process_name[64];

/*
 * The running task, as in " in task 12 (rows, table public.t)", or empty.  It is not palloc'd,
 * because it must outlive the task's memory when an error ends the task.
 */
static char task_suffix[8 * NAMEDATALEN];

/*
 * If the process is exiting abnormally, log what it was doing.  No PG_CATCH block sees a FATAL
 * error, such as that of pg_terminate_backend().  The server has just logged the error itself, but
 * without a word of the job.
 */
static void
log_abnormal_exit(int code, Datum arg)
{
	if (code != 0)
		ereport(LOG_SERVER_ONLY,
				(errmsg_internal("pg_tandem %s was interrupted%s", process_name, task_suffix)));
}

/*
 * Note the job that this process serves.  "worker" is zero for the coordinator.  Call this once,
 * and outside any PG_ENSURE_ERROR_CLEANUP block, because it registers an exit callback.
 */
void
job_log_begin(int64 job_id, int worker)
{
	if (worker == 0)
		snprintf(process_name, sizeof(process_name), "job " INT64_FORMAT, job_id);
	else
		snprintf(process_name, sizeof(process_name), "job " INT64_FORMAT " worker %d",
				 job_id, worker);
	before_shmem_exit(log_abnormal_exit, (Datum) 0);
	ereport(DEBUG1, (errmsg_internal("pg_tandem %s has started", process_name)));
}

/* Note the task that this process is about to run, or NULL when it has ended. */
void
job_log_set_task(const Task *task)
{
	char *text;

	task_suffix[0] = '\0';
	if (task == NULL)
		return;

	if (task->pair != NULL)
		text = psprintf(" in task %d (%s, table %s)",
						task->number, task->phase, task->pair->source->name);
	else
		text = psprintf(" in task %d (%s)", task->number, task->phase);
	strlcpy(task_suffix, text, pg_mbcliplen(text, strlen(text), sizeof(task_suffix) - 1) + 1);
	pfree(text);
	ereport(DEBUG2, (errmsg_internal("pg_tandem %s is%s", process_name, task_suffix)));
}

/*
 * Log an error that was caught, with its detail, hint and remote context.  "outcome" is a verb
 * phrase whose subject is this process.  For "failed", the line would read:
 *
 *		pg_tandem job 7 worker 2 failed in task 12 (rows, table public.t): <message>
 */
void
job_log_error(const ErrorData *error, const char *outcome)
{
	log_caught_error(error, "%s %s%s", process_name, outcome, task_suffix);
}
