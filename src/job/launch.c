/*-------------------------------------------------------------------------
 * launch.c
 *	  Start a job's coordinator from the calling process, and wait for it.
 *
 * The caller writes no row itself.  It hands a JobRequest to the coordinator, which records the job
 * in a transaction of its own, so the job does not depend on the caller's commit.  The caller is a
 * user's session, or a background worker of a stream.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_authid.h"
#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/ipc.h"
#include "utils/syscache.h"

#include "base/catalog.h"
#include "base/compat.h"
#include "base/fiber.h"
#include "base/published_catalog.h"
#include "base/settings.h"
#include "base/text.h"
#include "job/internal.h"
#include "route/route.h"

/* The coordinator's start, answers and exit all set our latch, so this only paces the reports. */
#define POLL_MS 250

/* Raise the error for an object that the caller's transaction has created or changed. */
static void
refuse_uncommitted(const char *what)
{
	ereport(ERROR,
			(errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
			 errmsg("cannot start a job in the transaction that changed %s", what),
			 errdetail("Jobs run in background workers, which see only what is committed."),
			 errhint("COMMIT first. Several statements in one \"psql -c\" are one transaction.")));
}

/* Did the current transaction create or alter the extension's schema? */
static bool
extension_is_uncommitted(void)
{
	HeapTuple tuple = SearchSysCacheCopy1(NAMESPACENAME, CStringGetDatum("tandem"));

	return HeapTupleIsValid(tuple) &&
		   TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(tuple->t_data));
}

/* May the role log in?  A background worker can run as no other. */
bool
role_can_login(Oid role)
{
	HeapTuple tuple = SearchSysCacheCopy1(AUTHOID, ObjectIdGetDatum(role));

	return HeapTupleIsValid(tuple) && ((Form_pg_authid) GETSTRUCT(tuple))->rolcanlogin;
}

/*
 * Raise an error unless a background worker could work between two nodes for the current role.
 * Without these checks it would fail with an obscure message, or act on outdated definitions.
 */
void
job_check_can_start(const char *source, const char *target)
{
	const char *nodes[] = {target, source};

	if (RecoveryInProgress())
		ereport(ERROR,
				(errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
				 errmsg("cannot start a job on a standby"),
				 errhint("Start it in a database that can be written, "
						 "with the standby as a node.")));
	catalog_refuse_published();

	catalog_begin();
	if (extension_is_uncommitted())
		refuse_uncommitted("the extension");
	if (routing_has_uncommitted_changes())
		refuse_uncommitted("a router or a mapping");
	for (int i = 0; i < (int) lengthof(nodes); i++)
		if (node_lookup(nodes[i])->uncommitted)
			refuse_uncommitted(psprintf("node \"%s\"", nodes[i]));
	if (!role_can_login(GetUserId()))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION),
				 errmsg("role \"%s\" cannot run jobs", GetUserNameFromId(GetUserId(), false)),
				 errdetail("A job's workers run as its owner, and this role may not log in."),
				 errhint("Use a role that has LOGIN.")));
	catalog_commit();
}

/*
 * Wait until the coordinator has exited or, unless "wait_for_end", until the job has passed
 * preflight.  Sets wait->job_id once the coordinator has recorded the job.
 */
static void
wait_for_answer(BackgroundWorkerHandle *handle, volatile JobRequest *request, JobWait *wait,
				bool wait_for_end)
{
	for (;;)
	{
		/* Test this before reading the request, so as not to miss the coordinator's last write. */
		pid_t pid = 0;
		bool stopped = GetBackgroundWorkerPid(handle, &pid) == BGWH_STOPPED;

		if (request->recorded && wait->job_id == 0)
		{
			pg_read_barrier();
			wait->job_id = request->job_id;
		}
		if (stopped || (request->started && wait->job_id != 0 && !wait_for_end))
			return;
		if (pid > 0)
			job_wait_check_deadlock(wait, pid);
		if (wait->job_id != 0)
			job_wait_report_progress(wait);
		wait_for_latch(POLL_MS);
	}
}

/* Fill in the request in a segment, start a coordinator for it, and return the job's id. */
static int64
send_request(dsm_segment *segment, int64 job_id, const StringInfoData *strings, bool wait_for_end)
{
	JobRequest *request = dsm_segment_address(segment);
	BackgroundWorkerHandle *handle;
	JobWait wait;

	memset(request, 0, offsetof(JobRequest, strings));
	request->database = MyDatabaseId;
	request->role = GetUserId();
	request->caller_pid = MyProcPid;
	request->job_id = job_id;
	strlcpy(request->bindir, tandem_bindir, MAXPGPATH);
	memcpy(request->strings, strings->data, strings->len);

	job_wait_init(&wait);
	handle = bgworker_launch_or_error("tandem_coordinator_main", "pg_tandem coordinator", segment);

	/*
	 * If a user's call is interrupted, cancel its job too.  A fiber belongs to a stream's worker,
	 * whose jobs should go on even if it is shut down.
	 */
	if (fiber_current() != NULL)
		wait_for_answer(handle, request, &wait, wait_for_end);
	else
	{
		PG_ENSURE_ERROR_CLEANUP(bgworker_cancel_callback, PointerGetDatum(handle));
		{
			wait_for_answer(handle, request, &wait, wait_for_end);
		}
		PG_END_ENSURE_ERROR_CLEANUP(bgworker_cancel_callback, PointerGetDatum(handle));
	}

	if (request->error.sqlstate != 0)
		shared_error_raise(&request->error);
	if (wait.job_id == 0)
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_RESOURCES),
				 errmsg("the job's coordinator ended before it began"),
				 errhint("The server log has the cause.")));
	job_wait_relay_messages(&wait);

	/* A caller that does not wait is still told if the job has failed its preflight. */
	if (wait_for_end || !request->started)
		job_wait_raise_failure(&wait, true);
	return wait.job_id;
}

/*
 * Call send_request() with a new segment, and detach from that whatever happens.  A stream's worker
 * calls this outside any transaction, so no resource owner would do it after an error.
 */
static int64
run_request(int64 job_id, const StringInfoData *strings, bool wait_for_end)
{
	dsm_segment *segment = dsm_create(offsetof(JobRequest, strings) + strings->len, 0);
	volatile int64 id = 0;

	PG_TRY();
	{
		id = send_request(segment, job_id, strings, wait_for_end);
	}
	PG_FINALLY();
	{
		dsm_detach(segment);
	}
	PG_END_TRY();
	return id;
}

/*
 * Start a job as the current role, and return its id.  With "wait" this returns when the job is
 * done, and otherwise when it has passed preflight.  If the job ends in any other way before then,
 * this raises an error.
 */
int64
job_start(const char *kind, const char *source, const char *target, List *options, bool wait)
{
	const char *parts[] = {kind, source, target, NULL};
	StringInfoData strings;

	job_check_can_start(source, target);

	parts[3] = options_text(options_add(options, OPTION_FORMAT, int_text(JOB_FORMAT)));
	initStringInfo(&strings);
	for (int i = 0; i < (int) lengthof(parts); i++)
		appendBinaryStringInfo(&strings, parts[i], strlen(parts[i]) + 1);
	return run_request(0, &strings, wait);
}

/*
 * Start a new coordinator for a job that has ended early, and wait as job_start() does.  The caller
 * must have made sure that the current role is the job's owner.
 */
void
job_resume(int64 id, bool wait)
{
	Job *job = job_load(id);
	StringInfoData no_strings;

	job_check_can_start(job->source->name, job->target->name);
	initStringInfo(&no_strings);
	(void) run_request(id, &no_strings, wait);
}
