/*-------------------------------------------------------------------------
 * dispatch.c
 *	  The coordinator's part in running tasks: start the workers, and replace those that are lost.
 *
 * Each call of job_run_tasks() has a queue and workers of its own.  The coordinator does not hand
 * out tasks, as the workers take them from the queue.  When the last worker has exited, the
 * coordinator runs any tasks that are left, so a job finishes even if no worker can be started.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/ipc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "job/catalog.h"
#include "job/queue.h"
#include "node/snapshot.h"

#define SUPERVISE_INTERVAL_MS 500
#define PHASE_INTERVAL_MS 2000

/* After this many, lost workers are not replaced, and the coordinator does what they leave. */
#define MAX_REPLACEMENTS 20

/* A job with fewer tasks than this is not worth an ANALYZE of the catalog. */
#define MIN_TASKS_TO_ANALYZE 200

/* The workers of one call of job_run_tasks(). */
typedef struct WorkerPool
{
	Job *job;
	Queue *queue;
	int size;						  /* how many workers are wanted */
	BackgroundWorkerHandle **handles; /* by worker number - 1; NULL where there is none */
	int replacements;				  /* how often a lost worker has needed one */
} WorkerPool;

/* Start the worker with a given number.  Returns false if the server has no slot free. */
static bool
launch_worker(WorkerPool *pool, int number)
{
	/* The caller's context may be reset while the handle is still in use. */
	MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(pool->handles));
	char *name = psprintf("pg_tandem worker %d of job %s", number, pool->job->id_text);

	pool->handles[number - 1] = bgworker_launch("tandem_worker_main", "pg_tandem worker", name,
												queue_segment(pool->queue), number);
	MemoryContextSwitchTo(caller);
	return pool->handles[number - 1] != NULL;
}

/*
 * Start as many of the pool's workers as there are slots for, and tell the user if that is fewer.
 */
static void
launch_workers(WorkerPool *pool)
{
	int started = 0;
	const char *message;

	while (started < pool->size && launch_worker(pool, started + 1))
		started++;
	if (started == pool->size)
		return;

	if (started == 0)
		message = "no background worker slot is free, so the coordinator works alone";
	else
		message = psprintf("using %d of %d workers, as no more background worker slots are free",
						   started, pool->size);
	job_add_message(pool->job, NOTICE, message, "Raise max_worker_processes for more.");
}

/*
 * A PG_ENSURE_ERROR_CLEANUP callback for a coordinator that fails or exits.  Terminate all workers
 * of the WorkerPool in "arg", and wait briefly for them to go.
 */
static void
terminate_workers(int code, Datum arg)
{
	WorkerPool *pool = (WorkerPool *) DatumGetPointer(arg);

	for (int i = 0; i < pool->size; i++)
		if (pool->handles[i] != NULL)
			TerminateBackgroundWorker(pool->handles[i]);
	for (int i = 0; i < pool->size; i++)
		if (pool->handles[i] != NULL)
			bgworker_wait_for_stop(pool->handles[i]);
}

/*
 * Deal with the workers that have exited, and return how many are still running.  If a worker has
 * reported an error, raise it.  The unfinished tasks of any other go back to the queue.
 */
static int
reap_workers(WorkerPool *pool)
{
	int running = 0;

	for (int number = 1; number <= pool->size; number++)
	{
		BackgroundWorkerHandle **handle = &pool->handles[number - 1];

		if (*handle != NULL && bgworker_has_stopped(*handle))
		{
			*handle = NULL;
			queue_raise_failure(pool->queue);
			queue_release_chains(pool->queue, number);

			/* A worker exits by itself only when no chain is free, so this one was lost. */
			if (queue_count_free_chains(pool->queue) > 0 && pool->replacements++ < MAX_REPLACEMENTS)
			{
				ereport(LOG_SERVER_ONLY,
						(errmsg_internal("pg_tandem job %s has lost worker %d, and replaces it",
										 pool->job->id_text, number)));
				job_add_message(pool->job, NOTICE,
								psprintf("worker %d was lost, and its work is done again", number),
								NULL);
				(void) launch_worker(pool, number);
			}
		}
		if (*handle != NULL)
			running++;
	}
	return running;
}

/* Wait until all workers have exited.  Meanwhile, watch the snapshots and show the job's phase. */
static void
supervise_workers(WorkerPool *pool)
{
	Job *job = pool->job;
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext per_round =
		AllocSetContextCreate(caller, "pg_tandem supervise", ALLOCSET_SMALL_SIZES);
	TimestampTz phase_shown_at = GetCurrentTimestamp();

	MemoryContextSwitchTo(per_round);
	for (;;)
	{
		job_check_snapshots(job);
		if (job->after_first_steps != NULL && queue_first_steps_are_done(pool->queue))
			job->after_first_steps(job);
		job_check_connections();
		if (TimestampDifferenceExceeds(phase_shown_at, GetCurrentTimestamp(), PHASE_INTERVAL_MS))
		{
			job_record_current_phase(job->id);
			phase_shown_at = GetCurrentTimestamp();
		}

		/*
		 * Do this last.  The calls above may wait on the latch and reset it, which would lose the
		 * wakeup from a worker that exited meanwhile.
		 */
		if (reap_workers(pool) == 0)
			break;
		MemoryContextReset(per_round);
		wait_for_latch(SUPERVISE_INTERVAL_MS);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(per_round);
}

/*
 * Analyze the catalog if the job has many tasks, and again whenever their number has doubled.
 * Otherwise the planner expects one row of a new job in each table, and chooses joins that take
 * quadratic time.  Autovacuum would come too late.
 */
static void
refresh_statistics(const Job *job)
{
	static int tasks_when_analyzed = 0;

	if (job->ntasks < 2 * tasks_when_analyzed + MIN_TASKS_TO_ANALYZE)
		return;
	job_analyze_catalog();
	tasks_when_analyzed = job->ntasks;
}

/* Run all tasks of a queue, with this many workers or, if that is zero, in the coordinator. */
static void
run_queue(Job *job, Queue *queue, int nworkers)
{
	WorkerPool *pool = palloc0(sizeof(WorkerPool));

	pool->job = job;
	pool->queue = queue;
	pool->size = nworkers;
	pool->handles = palloc0(nworkers * sizeof(BackgroundWorkerHandle *));

	PG_ENSURE_ERROR_CLEANUP(terminate_workers, PointerGetDatum(pool));
	{
		launch_workers(pool);
		supervise_workers(pool);
	}
	PG_END_ENSURE_ERROR_CLEANUP(terminate_workers, PointerGetDatum(pool));

	/* Do whatever the workers have left. */
	worker_run(job, queue, 0);

	/* If tables have failed because the snapshot was lost, the whole job must fail for that. */
	if (job->kind->continues_after_table_error)
		job_check_snapshots(job);
	if (!queue_is_finished(queue))
		elog(ERROR, "tasks of job %s were left undone", job->id_text);
}

/*
 * Run the job's pending tasks up to and including a stage, and return when all have ended.  Raises
 * the error of the first task that fails, unless the job's kind continues after a table's error.
 *
 * With "alone" the coordinator runs the tasks itself, which saves starting workers for serial work.
 * It must also do so under a snapshot that no other connection can import.
 */
void
job_run_tasks(Job *job, int last_stage, bool alone)
{
	MemoryContext caller = MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem dispatch", ALLOCSET_DEFAULT_SIZES));
	Queue *queue;

	refresh_statistics(job);
	queue = queue_create(job, last_stage);
	if (queue != NULL)
	{
		int nworkers = 0;

		if (!alone && !option_bool(job->options, OPTION_ALONE) &&
			!snapshot_is_unshared(job->snapshot) && !snapshot_is_unshared(job->target_snapshot))
			nworkers = Min(text_to_int(option_value(job->options, "workers")),
						   queue_count_free_chains(queue));
		ereport(DEBUG1,
				(errmsg_internal("pg_tandem job %s runs its tasks up to stage %d with %d workers",
								 job->id_text, last_stage, nworkers)));
		run_queue(job, queue, nworkers);
		dsm_detach(queue_segment(queue));
	}
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}
