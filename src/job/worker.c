/*-------------------------------------------------------------------------
 * worker.c
 *	  Run a job's tasks, and retry those that fail for a transient reason.
 *
 * This code runs in the job's workers, and in the coordinator when that runs tasks itself, as
 * worker number 0.  A worker keeps its connections from one task to the next.  After an error it
 * closes them, which rolls back whatever the task had begun on the nodes.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "miscadmin.h"
#include "pgstat.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/catalog.h"
#include "base/compat.h"
#include "base/fiber.h"
#include "job/catalog.h"
#include "job/queue.h"
#include "node/silence.h"
#include "node/snapshot.h"

PGDLLEXPORT void tandem_worker_main(Datum segment_handle);

/* The delay doubles up to its limit, so a task survives an outage of about a minute. */
#define MAX_ATTEMPTS 18
#define FIRST_DELAY_MS 100
#define LONGEST_DELAY_MS 5000

#define PROGRESS_INTERVAL_MS 500

/* Set just before fail_task() raises an error that it has already logged. */
static bool failure_is_logged = false;

/*
 * Open one of a worker's connections.  *pid is the remote PID of its predecessor, or zero, and is
 * set to that of the new one.  The earlier session is terminated: if only the network has failed,
 * it still holds locks that the next attempt would wait for.
 */
static Remote *
connect_worker(Worker *worker, Remote *(*connect)(const NodeInfo *), const NodeInfo *node, int *pid)
{
	MemoryContext caller = MemoryContextSwitchTo(worker->connections);
	Remote *remote = connect(node);

	if (*pid != 0)
		remote_terminate_lost_session(remote, *pid);
	*pid = remote->pid;
	MemoryContextSwitchTo(caller);
	return remote;
}

/*
 * Return the worker's connection to the source, connecting if need be.  The caller must not keep it
 * beyond the present call of run_task(), nor close it except with worker_close_source().
 *
 * If the job's snapshot cannot be exported, the coordinator is the only worker, and this returns
 * the very connection that holds the snapshot.
 */
Remote *
worker_source(Worker *worker)
{
	Job *job = worker->job;

	if (snapshot_is_unshared(job->snapshot))
		worker->source = snapshot_holder_begin_reading(job->preflight->source);
	else if (worker->source == NULL)
		worker->source = connect_worker(worker, remote_connect, job->source, &worker->source_pid);
	return worker->source;
}

/* Likewise return the worker's connection to the target, which is a writer's if the job writes. */
Remote *
worker_target(Worker *worker)
{
	Job *job = worker->job;

	if (snapshot_is_unshared(job->target_snapshot))
		worker->target = snapshot_holder_begin_reading(job->preflight->target);
	else if (worker->target == NULL)
		worker->target = connect_worker(
			worker, job->kind->writes ? remote_connect_writer : remote_connect_target,
			job->target, &worker->target_pid);
	return worker->target;
}

/*
 * Return a connection that sees the source as it is now, and not under the job's snapshot.  It is
 * usually that of worker_source(), so the task must have ended its reading transaction.
 */
Remote *
worker_source_without_snapshot(Worker *worker)
{
	if (!snapshot_is_unshared(worker->job->snapshot))
		return worker_source(worker);
	if (worker->source_without_snapshot == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(worker->connections);

		worker->source_without_snapshot = remote_connect(worker->job->source);
		MemoryContextSwitchTo(caller);
	}
	return worker->source_without_snapshot;
}

/* If *remote is the coordinator's connection that holds a snapshot, stop using it as a reader. */
static void
release_snapshot_holder(Remote **remote)
{
	if (*remote == NULL || !(*remote)->is_reading_holder)
		return;
	snapshot_holder_end_reading(*remote);
	*remote = NULL;
}

/*
 * Abandon whatever the task is reading from the source, and release its locks there.  The next call
 * of worker_source() starts afresh.
 */
void
worker_close_source(Worker *worker)
{
	release_snapshot_holder(&worker->source);
	if (worker->source != NULL)
		remote_close(worker->source);
	worker->source = NULL;
}

/*
 * Return a table of the job, in the current memory context.  Only the pair's source and target are
 * set.  Returns NULL for table number 0, and for a table that the target did not have when the
 * coordinator called job_run_tasks().
 */
TablePair *
worker_pair(const Worker *worker, int table_no)
{
	return queue_pair(worker->queue, table_no);
}

/* Update the task's row, and note when that was done. */
static void
record_task(Worker *worker, Task *task, TaskState state)
{
	task_record_state(worker->job->id, task, state);
	task->reported_at = GetCurrentTimestamp();
}

/*
 * Show the task's rows and bytes in the views, unless that was done recently.  This is cheap enough
 * to call for every buffer.
 */
void
worker_report_progress(Worker *worker, Task *task)
{
	MemoryContext caller;

	if (!TimestampDifferenceExceeds(task->reported_at, GetCurrentTimestamp(), PROGRESS_INTERVAL_MS))
		return;
	caller = MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem progress", ALLOCSET_SMALL_SIZES));
	record_task(worker, task, TASK_RUNNING);
	job_check_connections();
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}

/* Load a task, and show it as running in the catalog and in pg_stat_activity. */
static Task *
begin_task(Worker *worker, int number)
{
	Task *task = task_record_start(worker->job->id, number, worker->number);
	const char *table_name;

	task->pair = worker_pair(worker, task->table_no);
	task->reported_at = GetCurrentTimestamp();
	job_log_set_task(task);
	table_name = task->pair != NULL ? task->pair->source->name : "";
	pgstat_report_activity(STATE_RUNNING, psprintf("%s %s", task->phase, table_name));
	return task;
}

/*
 * Call the kind's run_task() once, in a memory context of its own.  Returns NULL on success.
 * Otherwise it closes the worker's connections and returns the error, unless the job has been
 * cancelled, in which case it raises the error again.
 */
static ErrorData *
attempt_task(Worker *worker, Task *task)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext attempt =
		AllocSetContextCreate(caller, "pg_tandem attempt", ALLOCSET_DEFAULT_SIZES);
	ErrorData *volatile error = NULL;

	task->rows = task->bytes = 0;
	task->share = 0;
	throttle_attach(queue_throttle(worker->queue));
	PG_TRY();
	{
		MemoryContextSwitchTo(attempt);
		worker->job->kind->run_task(worker, task);
	}
	PG_CATCH();
	{
		error = bgworker_catch_error(caller);
	}
	PG_END_TRY();
	throttle_attach(NULL);
	if (error != NULL && job_was_cancelled())
		ReThrowError(error);

	MemoryContextSwitchTo(attempt);
	release_snapshot_holder(&worker->source);
	release_snapshot_holder(&worker->target);
	if (error != NULL)
	{
		MemoryContextReset(worker->connections);
		worker->source = worker->source_without_snapshot = worker->target = NULL;
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(attempt);
	return error;
}

/*
 * Log and record that a task has failed for good.  If the job goes on without the task's table,
 * return.  Otherwise raise the error again, with the table or the phase before its message.
 */
static void
fail_task(Worker *worker, Task *task, ErrorData *error)
{
	Job *job = worker->job;
	bool job_continues = job->kind->continues_after_table_error && task->pair != NULL;

	job_log_error(error, job_continues ? "gives up a table" : "failed");

	task->rows = task->bytes = 0;
	catalog_begin();
	record_task(worker, task, TASK_FAILED);
	job_fail_table(job, task->table_no, error->message);
	catalog_commit();
	if (job_continues)
		return;

	if (task->pair != NULL)
		error->message = psprintf("table %s: %s", task->pair->source->name, error->message);
	else
		error->message = psprintf("%s: %s", task->phase, error->message);
	job_log_set_task(NULL);
	failure_is_logged = true;
	ReThrowError(error);
}

/* Run a task until it succeeds, fails for a lasting reason, or has used up its attempts. */
static void
run_task(Worker *worker, Task *task)
{
	Job *job = worker->job;
	long delay = FIRST_DELAY_MS;
	ErrorData *error;

	for (int attempt = 1; (error = attempt_task(worker, task)) != NULL; attempt++)
	{
		if (!sqlstate_is_transient(error->sqlerrcode) || attempt == MAX_ATTEMPTS)
		{
			fail_task(worker, task, error);
			return;
		}
		job_log_error(error, psprintf("will retry after attempt %d of %d", attempt, MAX_ATTEMPTS));

		/* Retrying is useless once the snapshot is gone.  For other workers, dispatch.c checks. */
		if (worker->number == 0)
			job_check_snapshots(job);
		job_add_message(job, NOTICE,
						psprintf("trying again after an error: %s", error->message), NULL);
		sleep_interruptibly(delay);
		delay = Min(delay * 2, LONGEST_DELAY_MS);
	}
	record_task(worker, task, TASK_DONE);
}

/*
 * Run tasks as the worker with a given number, until the queue has none left for it.  Raises the
 * error of a task that fails the job.
 */
void
worker_run(Job *job, Queue *queue, int number)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext per_task =
		AllocSetContextCreate(caller, "pg_tandem task", ALLOCSET_DEFAULT_SIZES);
	Worker worker = {.job = job, .number = number, .queue = queue};
	int task_number;

	worker.connections =
		AllocSetContextCreate(caller, "pg_tandem connections", ALLOCSET_SMALL_SIZES);
	while ((task_number = queue_next_task(queue, number)) != 0)
	{
		MemoryContextSwitchTo(per_task);
		run_task(&worker, begin_task(&worker, task_number));
		job_log_set_task(NULL);
		queue_finish_task(queue);

		/* These are the coordinator's duties, and do nothing in any other process. */
		if (job->after_first_steps != NULL && queue_first_steps_are_done(queue))
			job->after_first_steps(job);
		job_check_connections();

		pgstat_report_activity(STATE_IDLE, NULL);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(per_task);
	}
	MemoryContextDelete(per_task);
	MemoryContextDelete(worker.connections);
}

/* The entry point of a worker.  The segment holds the queue, and bgw_extra the worker's number. */
void
tandem_worker_main(Datum segment_handle)
{
	dsm_segment *segment;
	MemoryContext context;
	Queue *queue;
	Job *job;
	int number;

	/* A worker that is cancelled simply exits, and the coordinator gives its work to another. */
	pqsignal(SIGINT, die);
	pqsignal(SIGTERM, die);
	segment = bgworker_attach_segment(segment_handle);
	if (segment == NULL)
		return;
	memcpy(&number, MyBgworkerEntry->bgw_extra, sizeof(number));
	queue = queue_attach(segment);
	job_log_begin(queue_job_id(queue), number);
	job = queue_connect_and_load_job(queue);
	job_attach_process(job);

	/* A task's row only shows progress, so it can wait for the coordinator's next WAL flush. */
	SetConfigOption("synchronous_commit", "off", PGC_SUSET, PGC_S_OVERRIDE);

	context = CurrentMemoryContext;
	PG_TRY();
	{
		worker_run(job, queue, number);
	}
	PG_CATCH();
	{
		ErrorData *error = bgworker_catch_error(context);

		if (!failure_is_logged)
			job_log_error(error, "failed");
		queue_report_failure(queue, error);
	}
	PG_END_TRY();
}
