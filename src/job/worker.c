/*-------------------------------------------------------------------------
 * worker.c
 *	  Carry out a job's tasks, and repeat those that lose their connection.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "miscadmin.h"
#include "pgstat.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/compat.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/queue.h"
#include "node/silence.h"
#include "node/snapshot.h"

PGDLLEXPORT void tandem_worker_main(Datum segment_handle);

/* With the delay doubling up to its limit, a node may be away for about a minute. */
#define MAX_ATTEMPTS 18
#define FIRST_DELAY_MS 100
#define LONGEST_DELAY_MS 5000

#define PROGRESS_INTERVAL_MS 500

/* A session that a failed attempt left behind would keep the next one waiting. */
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

/* Under an unshared snapshot there is no worker but the coordinator, which holds it. */
Remote *
worker_source(Worker *worker)
{
	if (snapshot_is_unshared(worker->job->snapshot))
		worker->source = snapshot_holder_begin_reading(worker->job->preflight->source);
	else if (worker->source == NULL)
		worker->source = connect_worker(worker, remote_connect, worker->job->source,
										&worker->source_pid);
	return worker->source;
}

Remote *
worker_target(Worker *worker)
{
	bool writes = worker->job->kind->writes;

	if (snapshot_is_unshared(worker->job->target_snapshot))
		worker->target = snapshot_holder_begin_reading(worker->job->preflight->target);
	else if (worker->target == NULL)
		worker->target =
			connect_worker(worker, writes ? remote_connect_writer : remote_connect_target,
						   worker->job->target, &worker->target_pid);
	return worker->target;
}

/* A connection that sees the source as it is now, once the task has ended its reading. */
Remote *
worker_source_without_snapshot(Worker *worker)
{
	if (!snapshot_is_unshared(worker->job->snapshot))
		return worker_source(worker);
	if (worker->source_now == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(worker->connections);

		worker->source_now = remote_connect(worker->job->source);
		MemoryContextSwitchTo(caller);
	}
	return worker->source_now;
}

static void
return_if_lent(Remote **remote)
{
	if (*remote == NULL || !(*remote)->is_reading_holder)
		return;
	snapshot_holder_end_reading(*remote);
	*remote = NULL;
}

/* Give up what the task is reading from the source. */
void
worker_close_source(Worker *worker)
{
	return_if_lent(&worker->source);
	if (worker->source != NULL)
		remote_close(worker->source);
	worker->source = NULL;
}

TablePair *
worker_pair(const Worker *worker, int table_no)
{
	return queue_pair(worker->queue, table_no);
}

static void
record_task(Worker *worker, Task *task, const char *state)
{
	(void) catalog_query("UPDATE tandem.job_task SET state = $3, rows = $4::bigint, bytes = $5::bigint,"
						 "  finished_at = CASE WHEN $3 <> 'running' THEN clock_timestamp() END"
						 " WHERE job_id = $1::bigint AND task_no = $2::int",
						 5, worker->job->id_text, int_text(task->number), state, int_text(task->rows),
						 int_text(task->bytes));
	task->reported_at = GetCurrentTimestamp();
}

/* Cheap enough to call for every buffer. */
void
worker_report_progress(Worker *worker, Task *task)
{
	MemoryContext caller;

	if (!TimestampDifferenceExceeds(task->reported_at, GetCurrentTimestamp(), PROGRESS_INTERVAL_MS))
		return;
	caller = MemoryContextSwitchTo(AllocSetContextCreate(CurrentMemoryContext, "pg_tandem progress", ALLOCSET_SMALL_SIZES));
	record_task(worker, task, "running");
	dispatch_tend_nodes();
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}

static Task *
begin_task(Worker *worker, int number)
{
	Task *task = palloc0(sizeof(Task));
	char **row = catalog_query("UPDATE tandem.job_task SET state = 'running', worker = $3::int,"
							   "  started_at = clock_timestamp(), finished_at = NULL, rows = 0, bytes = 0"
							   " WHERE job_id = $1::bigint AND task_no = $2::int"
							   " RETURNING stage, step, phase, table_no, predicate, sql, label, flag, expected_bytes",
							   3, worker->job->id_text, int_text(number), int_text(worker->number))
					 ->values[0];

	task->number = number;
	task->stage = text_to_int(row[0]);
	task->step = text_to_int(row[1]);
	task->phase = row[2];
	task->table_no = text_to_int(row[3]);
	task->predicate = row[4];
	task->sql = row[5];
	task->label = row[6];
	task->flag = *row[7] == 't';
	task->expected_bytes = text_to_int(row[8]);
	task->pair = worker_pair(worker, task->table_no);
	task->reported_at = GetCurrentTimestamp();
	pgstat_report_activity(STATE_RUNNING, psprintf("%s %s", task->phase, task->pair ? task->pair->source->name : ""));
	return task;
}

/* Returns the error, or NULL.  After one the nodes are left, which rolls back the task. */
static ErrorData *
attempt_task(Worker *worker, Task *task)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext attempt = AllocSetContextCreate(caller, "pg_tandem attempt", ALLOCSET_DEFAULT_SIZES);
	ErrorData *volatile error = NULL;

	task->rows = task->bytes = 0;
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
	if (error != NULL && job_was_cancelled())
		ReThrowError(error);

	MemoryContextSwitchTo(attempt);
	return_if_lent(&worker->source);
	return_if_lent(&worker->target);
	if (error != NULL)
	{
		MemoryContextReset(worker->connections);
		worker->source = worker->source_now = worker->target = NULL;
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(attempt);
	return error;
}

static void
run_task(Worker *worker, Task *task)
{
	Job *job = worker->job;
	long delay = FIRST_DELAY_MS;
	ErrorData *error;

	for (int attempt = 1; (error = attempt_task(worker, task)) != NULL; attempt++)
	{
		if (!sqlstate_is_transient(error->sqlerrcode) || attempt == MAX_ATTEMPTS)
			break;
		if (worker->number == 0)
			dispatch_check_snapshots(job);
		job_add_message(job, NOTICE, psprintf("trying again after an error: %s", error->message), NULL);
		sleep_interruptibly(delay);
		delay = Min(delay * 2, LONGEST_DELAY_MS);
	}
	if (error == NULL)
	{
		record_task(worker, task, "done");
		return;
	}

	task->rows = task->bytes = 0;
	catalog_begin();
	record_task(worker, task, "failed");
	job_fail_table(job, task->table_no, error->message);
	catalog_commit();
	if (job->kind->continues_after_table_error && task->pair != NULL)
		return;

	error->message = task->pair ? psprintf("table %s: %s", task->pair->source->name, error->message)
								: psprintf("%s: %s", task->phase, error->message);
	ReThrowError(error);
}

/* Work until the queue has nothing left for us.  A task that fails for good raises its error. */
void
worker_run(Job *job, Queue *queue, int number)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext per_task = AllocSetContextCreate(caller, "pg_tandem task", ALLOCSET_DEFAULT_SIZES);
	Worker worker = {.job = job, .number = number, .queue = queue};
	int task_number;

	worker.connections = AllocSetContextCreate(caller, "pg_tandem connections", ALLOCSET_SMALL_SIZES);
	while ((task_number = queue_next_task(queue, number)) != 0)
	{
		MemoryContextSwitchTo(per_task);
		run_task(&worker, begin_task(&worker, task_number));
		queue_finish_task(queue);
		if (job->after_first_steps != NULL && queue_first_steps_are_done(queue))
			job->after_first_steps(job);
		dispatch_tend_nodes();
		pgstat_report_activity(STATE_IDLE, NULL);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(per_task);
	}
	MemoryContextDelete(per_task);
	MemoryContextDelete(worker.connections);
}

void
tandem_worker_main(Datum segment_handle)
{
	dsm_segment *segment;
	MemoryContext context;
	Queue *queue;
	Job *job;
	int number;

	/* A worker that is told to stop just goes; the coordinator gives its work to another. */
	pqsignal(SIGINT, die);
	pqsignal(SIGTERM, die);
	segment = bgworker_attach_segment(segment_handle);
	if (segment == NULL)
		return;
	memcpy(&number, MyBgworkerEntry->bgw_extra, sizeof(number));
	queue = queue_attach(segment);
	job = queue_join(queue);
	process_serve(job);

	/* A task's row only shows progress.  The coordinator's next commit flushes it. */
	SetConfigOption("synchronous_commit", "off", PGC_SUSET, PGC_S_OVERRIDE);

	context = CurrentMemoryContext;
	PG_TRY();
	{
		worker_run(job, queue, number);
	}
	PG_CATCH();
	{
		queue_fail(queue, bgworker_catch_error(context));
	}
	PG_END_TRY();
}
