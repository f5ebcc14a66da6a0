/*-------------------------------------------------------------------------
 * coordinator.c
 *	  The process that runs a job, from recording its start to recording its end.
 *
 * SIGINT cancels the job.  SIGTERM or a crash leaves it recorded as running, which the views then
 * show as interrupted.  Either way, the job can be resumed by a new coordinator.
 *
 * A job that DDL has made fail starts over in the same coordinator, as if it had been resumed.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/compat.h"
#include "base/logging.h"
#include "base/text.h"
#include "job/catalog.h"
#include "route/route.h"

/* So often does a job run before DDL makes it fail.  The pause grows with the square. */
#define MAX_RUNS 10
#define RUN_PAUSE_MS 50

PGDLLEXPORT void tandem_coordinator_main(Datum segment_handle);

/* What the caller has asked for, in shared memory. */
static volatile JobRequest *request;

static volatile sig_atomic_t cancelled = false;

/* The latest result of job_begin_preflight(), or NULL. */
static Preflight *current_preflight = NULL;

/* Has the present run called job_report_started()? */
static bool run_has_started = false;

/* The handler of SIGINT. */
static void
handle_cancel(SIGNAL_ARGS)
{
	/* A second signal must not interrupt the cleanup after the first. */
	if (cancelled)
		return;
	cancelled = true;
	StatementCancelHandler(postgres_signal_arg);
}

/*
 * Has this process been told to cancel its job?  The SQLSTATE of an error cannot tell, because a
 * statement that was cancelled on a node has the same one.  In a worker this is always false.
 */
bool
job_was_cancelled(void)
{
	return cancelled;
}

/* Tell the caller, if it still exists, that the request has changed. */
static void
wake_caller(void)
{
	PGPROC *caller = BackendPidGetProc(request->caller_pid);

	pg_memory_barrier();
	if (caller != NULL)
		SetLatch(&caller->procLatch);
}

/*
 * Connect to the job's nodes, select its tables, and take the snapshots that its workers will read
 * under.  A kind's run() calls this first, and then adds its own checks to the result, which is
 * also in job->preflight.  The connections belong to the current memory context.
 */
Preflight *
job_begin_preflight(Job *job)
{
	char *snapshot = job_stream_hooks->begin(job);
	Preflight *preflight;

	preflight = preflight_begin_extended(job->source, job->target,
										 array_parse(option_value(job->options, "tables")),
										 array_parse(option_value(job->options, "exclude")),
										 job->kind->writes, snapshot,
										 option_bool(job->options, "lenient"));
	job->preflight = current_preflight = preflight;

	/*
	 * Naming a table in the call approves it for the target.  A job that is resumed must not
	 * approve what has been withheld since that call.
	 */
	if (!job->planned)
		routing_admit_named_tables(preflight, job->options);
	job_pin_endpoints(job, preflight->source->endpoint, preflight->target->endpoint);
	if (preflight->routing != NULL)
		routing_record_covered_tables(preflight->source);
	if (job->alignment != NULL)
		job_stream_hooks->snapshots_taken(job);
	job->snapshot = preflight->snapshot;
	job->target_snapshot = preflight->target_snapshot;
	return preflight;
}

/*
 * Report that the job has passed preflight, so that a call which does not wait may return.  This
 * also records which routed tables the target's group is about to be sent.
 */
void
job_report_started(void)
{
	if (current_preflight != NULL)
		routing_record_job_sending(current_preflight);
	ereport(DEBUG1,
			(errmsg_internal("pg_tandem job " INT64_FORMAT " has passed preflight",
							 request->job_id)));
	request->started = run_has_started = true;
	wake_caller();
}

/* Insert and lock the job that the request describes, and return its id. */
static int64
create_job(void)
{
	const char *kind = (const char *) request->strings;
	const char *source = kind + strlen(kind) + 1;
	const char *target = source + strlen(source) + 1;
	const char *options = target + strlen(target) + 1;
	int64 id = job_record_new(kind, source, target, options);

	if (!job_try_lock(id))
		elog(ERROR, "new job " INT64_FORMAT " already has a coordinator", id);
	return id;
}

/* Lock an existing job and record it as running.  Raises an error if another process was faster. */
static void
take_over_job(int64 id)
{
	if (!job_try_lock(id) || !job_record_resumed(id))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("job %s was just resumed by another session", int_text(id)),
				 errhint("Use tandem.wait() to wait for it.")));
}

/* Should a job start over after an error?  If we cannot find that out, the error stands. */
static bool
should_start_over(Job *job, const ErrorData *error)
{
	MemoryContext context = CurrentMemoryContext;
	volatile bool was_overtaken = false;

	if (cancelled)
		return false;

	/* This is how a preflight fails if a table has changed between its snapshot and its lock. */
	if (error->sqlerrcode == ERRCODE_T_R_SERIALIZATION_FAILURE && !run_has_started)
		return true;
	if (job->alignment == NULL)
		return false;
	PG_TRY();
	{
		was_overtaken = job_stream_hooks->was_overtaken(job, error);
	}
	PG_CATCH();
	{
		log_caught_error(bgworker_catch_error(context),
						 "job %s could not look for schema changes", job->id_text);
	}
	PG_END_TRY();
	return was_overtaken && !cancelled;
}

/* Run a job once.  Returns NULL if it is done, and the error if it should start over. */
static ErrorData *
run_once(int64 id)
{
	MemoryContext context = CurrentMemoryContext;
	Job *job = job_load(id);
	ErrorData *volatile error = NULL;

	current_preflight = NULL;
	run_has_started = false;
	job_upgrade(job);
	job_attach_process(job);
	job_enable_connection_checks(job);
	PG_TRY();
	{
		job->kind->run(job);
	}
	PG_CATCH();
	{
		error = bgworker_catch_error(context);
	}
	PG_END_TRY();
	if (error == NULL)
		return NULL;

	/* Its connections may be in any state, and must no longer be checked. */
	job->preflight = NULL;
	job_log_set_task(NULL);
	if (!should_start_over(job, error))
		ReThrowError(error);
	if (job->alignment != NULL)
		job_stream_hooks->release(job);
	return error;
}

/* Run a job to its end.  Each run has its own memory context, and so its own connections. */
static void
run_until_done(int64 id)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext context = AllocSetContextCreate(caller, "pg_tandem job", ALLOCSET_DEFAULT_SIZES);

	for (int run = 1;; run++)
	{
		ErrorData *error;

		MemoryContextSwitchTo(context);
		if ((error = run_once(id)) == NULL)
			return;

		/* For this SQLSTATE, a stream's worker resumes a load later. */
		if (run == MAX_RUNS)
		{
			error->sqlerrcode = ERRCODE_T_R_SERIALIZATION_FAILURE;
			error->hint = pstrdup("The definitions kept changing. Try again when less DDL runs.");
			ReThrowError(error);
		}
		job_log_error(error, "starts over");

		MemoryContextSwitchTo(caller);
		remote_application_name = pstrdup(remote_application_name);
		job_enable_connection_checks(NULL);
		MemoryContextReset(context);
		sleep_interruptibly((long) run * run * RUN_PAUSE_MS);
		catalog_begin();
		(void) job_record_resumed(id);
		catalog_commit();
	}
}

/* Record the job as running, tell the caller its id, and run it to its end. */
static void
run_job(void)
{
	int64 id = request->job_id;

	/* Commit before any work is done, so that a crash leaves a job that can be resumed. */
	catalog_begin();
	if (id == 0)
		id = create_job();
	else
		take_over_job(id);
	catalog_commit();
	request->job_id = id;
	pg_write_barrier();
	request->recorded = true;
	wake_caller();
	job_log_begin(id, 0);
	run_until_done(id);
}

/* Log and record the end of the job.  "error" is what ended it, or NULL if it is done. */
static void
finish_job(int64 id, const ErrorData *error)
{
	JobState state = JOB_DONE;

	/* Log first, so that the error is not lost if it cannot be stored. */
	if (error != NULL)
	{
		state = cancelled ? JOB_CANCELLED : JOB_FAILED;
		job_log_error(error, cancelled ? "was cancelled" : "failed");
	}
	else
		ereport(DEBUG1, (errmsg_internal("pg_tandem job " INT64_FORMAT " is done", id)));

	catalog_begin();
	job_record_end(id, state, error);
	job_stream_hooks->job_ended(id, error, cancelled);
	catalog_commit();
}

/* Hand the caller the error that kept the job from being recorded. */
static void
reject_request(const ErrorData *error)
{
	if (request->job_id != 0)
		log_caught_error(error, "could not resume job " INT64_FORMAT, request->job_id);
	else
		log_caught_error(error, "could not record a new job");
	shared_error_set(unvolatize(SharedError *, &request->error), error);
}

/* The entry point of a coordinator.  The segment holds a JobRequest. */
void
tandem_coordinator_main(Datum segment_handle)
{
	ErrorData *volatile error = NULL;
	dsm_segment *segment;
	MemoryContext outer;
	MemoryContext work;

	pqsignal(SIGINT, handle_cancel);
	pqsignal(SIGTERM, die);
	segment = bgworker_attach_segment(segment_handle);
	if (segment == NULL)
		return;
	request = dsm_segment_address(segment);
	bgworker_connect(request->database, request->role);
	SetConfigOption("tandem.bindir", (const char *) request->bindir, PGC_SUSET, PGC_S_OVERRIDE);

	outer = CurrentMemoryContext;
	work = AllocSetContextCreate(outer, "pg_tandem run", ALLOCSET_DEFAULT_SIZES);
	PG_TRY();
	{
		MemoryContextSwitchTo(work);
		run_job();
	}
	PG_CATCH();
	{
		error = bgworker_catch_error(outer);
	}
	PG_END_TRY();

	/* It is too late to cancel. */
	pqsignal(SIGINT, SIG_IGN);
	QueryCancelPending = false;

	/*
	 * Close the connections, which belong to "work", before the end is announced.  The job's
	 * application name is in that context too.
	 */
	MemoryContextSwitchTo(outer);
	MemoryContextDelete(work);
	remote_application_name = "pg_tandem";

	if (request->recorded)
		finish_job(request->job_id, error);
	else
		reject_request(error);
}
