/*-------------------------------------------------------------------------
 * coordinator.c
 *	  The process that owns a job from its first row to its last.
 *
 * SIGINT cancels the job.  SIGTERM or a crash leaves it recorded as running, which
 * then reads as interrupted.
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

#include "base/compat.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/format.h"
#include "job/internal.h"
#include "node/silence.h"
#include "route/route.h"

PGDLLEXPORT void tandem_coordinator_main(Datum segment_handle);

const JobStreamHooks *job_stream_hooks = NULL;

static volatile Request *request;
static volatile sig_atomic_t cancelled = false;

/* The preflight of the present run, once it has one. */
static Preflight *checked = NULL;

static void
handle_cancel(SIGNAL_ARGS)
{
	/* A second signal must not cut short the recording of the first. */
	if (cancelled)
		return;
	cancelled = true;
	StatementCancelHandler(postgres_signal_arg);
}

bool
job_was_cancelled(void)
{
	return cancelled;
}

static void
wake_caller(void)
{
	PGPROC *caller = BackendPidGetProc(request->caller_pid);

	pg_memory_barrier();
	if (caller != NULL)
		SetLatch(&caller->procLatch);
}

/* The job has passed preflight, so a call that does not wait may return. */
void
job_report_started(void)
{
	if (checked != NULL)
		routing_record_job_sending(checked);
	request->under_way = true;
	wake_caller();
}

/* Another host of a node has neither the run's snapshot nor, for certain, its commits. */
void
job_stay_at(Job *job, const char *source_place, const char *target_place)
{
	job->source_place = source_place;
	job->target_place = target_place;
	job->source = node_at_endpoint(job->source, source_place);
	job->target = node_at_endpoint(job->target, target_place);
}

/* Connect, and take the snapshot that the job's workers will read under. */
Preflight *
job_begin_preflight(Job *job)
{
	char *snapshot = job_stream_hooks->begin(job);

	job->preflight = preflight_begin_extended(job->source, job->target,
											  array_parse(option_value(job->options, "tables")),
											  array_parse(option_value(job->options, "exclude")),
											  job->kind->writes, snapshot, option_bool(job->options, "lenient"));
	checked = job->preflight;

	/* A job that is resumed must not approve what has been withheld since its call. */
	if (!job->planned)
		routing_admit_named_tables(job->preflight, job->options);
	job_stay_at(job, job->preflight->source->endpoint, job->preflight->target->endpoint);
	if (job->preflight->routing != NULL)
		routing_record_covered_tables(job->preflight->source);
	if (job->alignment != NULL)
		job_stream_hooks->snapshots_taken(job);
	job->snapshot = job->preflight->snapshot;
	job->target_snapshot = job->preflight->target_snapshot;
	return job->preflight;
}

/* Only a round trip shows that an idle connection has gone silent. */
static bool
still_answers(Remote *remote)
{
	return remote_is_usable(remote) && !remote_failed(remote_try(remote, ""));
}

/* The coordinator's connection to the target, made again if it was lost while idle. */
Remote *
job_target_connection(Job *job)
{
	Preflight *preflight = job->preflight;

	if (!still_answers(preflight->target))
	{
		MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(preflight));
		int lost_pid = preflight->target->pid;

		remote_close(preflight->target);
		preflight->target = job->kind->writes ? remote_connect_writer(job->target) : remote_connect_target(job->target);
		MemoryContextSwitchTo(caller);
		remote_terminate_lost_session(preflight->target, lost_pid);
		if (job->relock_target != NULL)
			job->relock_target(job);
	}
	return preflight->target;
}

/* The same for the source, once the snapshot is released. */
Remote *
job_source_connection(Job *job)
{
	Preflight *preflight = job->preflight;

	Assert(job->snapshot == NULL);
	if (!still_answers(preflight->source))
	{
		remote_close(preflight->source);
		preflight->source = remote_connect(job->source);
	}
	return preflight->source;
}

/* Stop holding back the nodes' VACUUM and DDL.  A connection that is lost has let go already. */
void
job_release_snapshot(Job *job)
{
	if (job->snapshot != NULL)
		(void) remote_try(job->preflight->source, "COMMIT");
	if (job->target_snapshot != NULL)
		(void) remote_try(job->preflight->target, "COMMIT");
	job->snapshot = job->target_snapshot = NULL;
}

static int64
record_new_job(void)
{
	const char *kind = (const char *) request->strings;
	const char *source = kind + strlen(kind) + 1;
	const char *target = source + strlen(source) + 1;
	const char *options = target + strlen(target) + 1;
	int64 id;

	id = text_to_int(catalog_query("INSERT INTO tandem.job (owner, kind, source, target, options, pid, phase)"
								   " VALUES ($1::oid, $2, $3, $4, jsonb_object($5::text[]), pg_backend_pid(), 'preflight')"
								   " RETURNING job_id",
								   5, catalog_owner(), kind, source, target, options)
						 ->values[0][0]);
	if (!job_try_lock(id))
		elog(ERROR, "new job " INT64_FORMAT " already has a coordinator", id);
	return id;
}

static void
record_resumption(int64 id)
{
	char *id_text = int_text(id);

	if (!job_try_lock(id) ||
		catalog_query("UPDATE tandem.job j SET state = 'running', pid = pg_backend_pid(), finished_at = NULL,"
					  "  paused = clock_timestamp() - started_at"
					  "   - (SELECT elapsed FROM tandem.jobs v WHERE v.job_id = j.job_id),"
					  "  error = NULL, error_code = NULL, error_detail = NULL, error_hint = NULL"
					  " WHERE job_id = $1::bigint AND state <> 'done'",
					  1, id_text)
				->processed == 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("job %s was just resumed by another session", id_text),
				 errhint("Use tandem.wait() to wait for it.")));
	(void) catalog_query("UPDATE tandem.job_table SET error = NULL WHERE job_id = $1::bigint", 1, id_text);
	(void) catalog_query("UPDATE tandem.job_task SET state = 'pending', rows = 0, bytes = 0, finished_at = NULL"
						 " WHERE job_id = $1::bigint AND state IN ('running', 'failed')",
						 1, id_text);
}

static void
record_end(int64 id, const ErrorData *error)
{
	char *id_text = int_text(id);
	bool failed = error != NULL && !cancelled;

	catalog_begin();
	(void) catalog_query("UPDATE tandem.job_task SET state = 'pending', rows = 0, bytes = 0"
						 " WHERE job_id = $1::bigint AND state = 'running'",
						 1, id_text);
	(void) catalog_query("WITH ended AS (UPDATE tandem.job SET state = $2, finished_at = clock_timestamp(),"
						 "  phase = CASE WHEN $2 <> 'done' THEN phase END,"
						 "  error = $3, error_code = $4, error_detail = $5, error_hint = $6"
						 "  WHERE job_id = $1::bigint RETURNING job_id, kind, state)"
						 " SELECT pg_notify('tandem', to_jsonb(ended)::text) FROM ended",
						 6, id_text, error == NULL ? "done" : (failed ? "failed" : "cancelled"),
						 failed ? error->message : NULL, failed ? unpack_sql_state(error->sqlerrcode) : NULL,
						 failed ? error->detail : NULL, failed ? error->hint : NULL);
	job_stream_hooks->job_ended(id_text, error, cancelled);
	catalog_commit();

	if (failed)
		ereport(LOG,
				(errmsg("pg_tandem job %s failed: %s", id_text, error->message),
				 error->detail ? errdetail_internal("%s", error->detail) : 0));
}

static void
coordinate(void)
{
	int64 id = request->job_id;
	Job *job;

	catalog_begin();
	if (id == 0)
		id = record_new_job();
	else
		record_resumption(id);
	catalog_commit();
	request->job_id = id;
	pg_write_barrier();
	request->recorded = true;
	wake_caller();

	job = job_load(id);
	job_upgrade(job);
	process_serve(job);
	dispatch_begin(job);
	job->kind->run(job);
}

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
		coordinate();
	}
	PG_CATCH();
	{
		error = bgworker_catch_error(outer);
	}
	PG_END_TRY();

	/* It is too late to cancel.  The nodes are left before the end is announced. */
	pqsignal(SIGINT, SIG_IGN);
	QueryCancelPending = false;
	MemoryContextSwitchTo(outer);
	MemoryContextDelete(work);
	remote_application_name = "pg_tandem";

	if (request->recorded)
		record_end(request->job_id, error);
	else
		shared_error_set(unvolatize(SharedError *, &request->error), error);
}
