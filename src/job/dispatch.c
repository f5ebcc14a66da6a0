/*-------------------------------------------------------------------------
 * dispatch.c
 *	  The coordinator's part in running tasks: start workers, and replace lost ones.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/ipc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/catalog.h"
#include "base/text.h"
#include "job/queue.h"
#include "node/blockers.h"
#include "node/snapshot.h"

#define SUPERVISE_INTERVAL_MS 500
#define PHASE_INTERVAL_MS 2000
#define TEND_INTERVAL_MS 1000

/* Beyond this, workers are not replaced, and the coordinator does what they leave. */
#define MAX_REPLACEMENTS 20

#define TASKS_WORTH_STATISTICS 200

typedef struct Crew
{
	Job *job;
	Queue *queue;
	int size;
	BackgroundWorkerHandle **handles; /* by worker number - 1; NULL where there is none */
	int replacements;
} Crew;

static Job *coordinated_job = NULL;

static bool
launch_worker(Crew *crew, int number)
{
	MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(crew->handles));

	crew->handles[number - 1] = bgworker_launch("tandem_worker_main", "pg_tandem worker",
												psprintf("pg_tandem worker %d of job %s", number, crew->job->id_text),
												queue_segment(crew->queue), number);
	MemoryContextSwitchTo(caller);
	return crew->handles[number - 1] != NULL;
}

static void
launch_crew(Crew *crew)
{
	int started = 0;

	while (started < crew->size && launch_worker(crew, started + 1))
		started++;
	if (started == crew->size)
		return;
	job_add_message(crew->job, NOTICE,
					started == 0 ? "no background worker slot is free, so the coordinator works alone"
								 : psprintf("using %d of %d workers, as no more background worker slots are free",
											started, crew->size),
					"Raise max_worker_processes for more.");
}

static void
stop_crew(int code, Datum arg)
{
	Crew *crew = (Crew *) DatumGetPointer(arg);

	for (int i = 0; i < crew->size; i++)
		if (crew->handles[i] != NULL)
			TerminateBackgroundWorker(crew->handles[i]);
	for (int i = 0; i < crew->size; i++)
		if (crew->handles[i] != NULL)
			bgworker_wait_for_stop(crew->handles[i]);
}

/* Deal with the workers that have ended, and return how many are at work. */
static int
tend_crew(Crew *crew)
{
	int alive = 0;

	for (int number = 1; number <= crew->size; number++)
	{
		BackgroundWorkerHandle **handle = &crew->handles[number - 1];

		if (*handle != NULL && bgworker_has_stopped(*handle))
		{
			*handle = NULL;
			queue_raise_failure(crew->queue);
			queue_release_runs(crew->queue, number);

			/* A worker ends by itself only when no run is free. */
			if (queue_free_runs(crew->queue) > 0 && crew->replacements++ < MAX_REPLACEMENTS)
			{
				job_add_message(crew->job, NOTICE, psprintf("worker %d was lost, and its work is done again", number), NULL);
				(void) launch_worker(crew, number);
			}
		}
		alive += *handle != NULL;
	}
	return alive;
}

static void
check_holder(const char *snapshot, Remote *holder)
{
	if (snapshot != NULL && !remote_is_usable(holder))
		snapshot_raise_lost(holder);
}

/* Only the coordinator can tell. */
void
dispatch_check_snapshots(Job *job)
{
	check_holder(job->snapshot, job->preflight->source);
	check_holder(job->target_snapshot, job->preflight->target);
}

/* DDL that waits for our locks makes the application queue behind it, so say who it is. */
static void
warn_of_victims(Job *job)
{
	Remote *source = job->preflight->source;
	char *victim;

	if (job->snapshot == NULL || PQtransactionStatus(source->conn) != PQTRANS_INTRANS || !remote_is_usable(source))
		return;
	victim = blockers_describe_waiter(source);
	if (victim != NULL)
		job_add_message(job, WARNING, psprintf("the job holds up node \"%s\": %s", job->source->name, victim),
						"Statements on that table queue behind it. Cancel that statement, or the job.");
}

/* Claims go with their connection.  A target that is away is left to the tasks, which wait for it. */
static void
renew_claims(Job *job)
{
	Remote *target = job->preflight->target;
	Remote *probe;

	if (job->relock_target == NULL || job->target_snapshot != NULL || target->conn == NULL ||
		PQtransactionStatus(target->conn) == PQTRANS_ACTIVE || remote_is_usable(target))
		return;
	probe = remote_connect_probe(target, false, NULL);
	if (probe == NULL)
		return;
	remote_close(probe);
	(void) job_target_connection(job);
}

/*
 * Look after the coordinator's own connections, if that is due.  This is called
 * wherever a coordinator spends time, even in a wait for one of those, which is
 * then left alone.  In a worker it does nothing.
 */
void
dispatch_tend_nodes(void)
{
	static TimestampTz tended_at = 0;
	MemoryContext caller;

	if (coordinated_job == NULL || coordinated_job->preflight == NULL ||
		!TimestampDifferenceExceeds(tended_at, GetCurrentTimestamp(), TEND_INTERVAL_MS))
		return;
	tended_at = GetCurrentTimestamp();
	caller = MemoryContextSwitchTo(AllocSetContextCreate(CurrentMemoryContext, "pg_tandem tend", ALLOCSET_SMALL_SIZES));
	warn_of_victims(coordinated_job);
	renew_claims(coordinated_job);
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}

void
dispatch_begin(Job *job)
{
	coordinated_job = job;
	long_wait_hook = dispatch_tend_nodes;
}

static void
show_phase(Job *job)
{
	(void) catalog_query("UPDATE tandem.job j SET phase = k.phase"
						 " FROM (SELECT phase FROM tandem.job_task WHERE job_id = $1::bigint AND state = 'running'"
						 "  ORDER BY stage, step, work DESC LIMIT 1) k"
						 " WHERE job_id = $1::bigint AND j.phase <> k.phase",
						 1, job->id_text);
}

static void
supervise(Crew *crew)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext scratch = AllocSetContextCreate(caller, "pg_tandem supervise", ALLOCSET_SMALL_SIZES);
	TimestampTz checked_at = GetCurrentTimestamp();

	MemoryContextSwitchTo(scratch);
	for (;;)
	{
		dispatch_check_snapshots(crew->job);
		if (crew->job->after_first_steps != NULL && queue_first_steps_are_done(crew->queue))
			crew->job->after_first_steps(crew->job);
		dispatch_tend_nodes();
		if (TimestampDifferenceExceeds(checked_at, GetCurrentTimestamp(), PHASE_INTERVAL_MS))
		{
			show_phase(crew->job);
			checked_at = GetCurrentTimestamp();
		}

		/* This comes last, as the above may have waited on the latch and taken a worker's farewell. */
		if (tend_crew(crew) == 0)
			break;
		MemoryContextReset(scratch);
		wait_for_latch(SUPERVISE_INTERVAL_MS);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/*
 * To the planner a new job has one row in each table, and joining them by that
 * takes the square of their number.  Autovacuum would come too late.
 */
static void
refresh_statistics(const Job *job)
{
	static int tasks_then = 0;

	if (job->ntasks < 2 * tasks_then + TASKS_WORTH_STATISTICS)
		return;
	(void) catalog_query("ANALYZE (SKIP_LOCKED) tandem.job_table (job_id, table_no, open, error), tandem.job_task (job_id, table_no, stage, phase, state)", 0);
	tasks_then = job->ntasks;
}

/* Run the pending tasks up to a stage.  "alone" saves starting workers for serial work. */
void
job_run_tasks(Job *job, int last_stage, bool alone)
{
	MemoryContext caller = MemoryContextSwitchTo(AllocSetContextCreate(CurrentMemoryContext, "pg_tandem dispatch",
																	   ALLOCSET_DEFAULT_SIZES));
	Crew *crew = palloc0(sizeof(Crew));

	alone |= snapshot_is_unshared(job->snapshot) || snapshot_is_unshared(job->target_snapshot);
	refresh_statistics(job);
	crew->job = job;
	crew->queue = queue_create(job, last_stage);
	if (crew->queue != NULL)
	{
		crew->size = alone ? 0 : Min(text_to_int(option_value(job->options, "workers")), queue_free_runs(crew->queue));
		crew->handles = palloc0(crew->size * sizeof(BackgroundWorkerHandle *));

		PG_ENSURE_ERROR_CLEANUP(stop_crew, PointerGetDatum(crew));
		{
			launch_crew(crew);
			supervise(crew);
		}
		PG_END_ENSURE_ERROR_CLEANUP(stop_crew, PointerGetDatum(crew));

		worker_run(job, crew->queue, 0);

		/* Tables that fail alone must not take the blame for a lost snapshot. */
		if (job->kind->continues_after_table_error)
			dispatch_check_snapshots(job);
		if (!queue_is_finished(crew->queue))
			elog(ERROR, "tasks of job %s were left undone", job->id_text);
		dsm_detach(queue_segment(crew->queue));
	}
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}
