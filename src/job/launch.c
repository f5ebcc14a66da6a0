/*-------------------------------------------------------------------------
 * launch.c
 *	  Start a job's coordinator from the calling session, and wait for it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_namespace.h"
#include "commands/defrem.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "base/settings.h"
#include "base/store.h"
#include "base/text.h"
#include "job/internal.h"

/* The slot of a worker that has just ended may take a moment to come free. */
#define LAUNCH_ATTEMPTS 10
#define LAUNCH_RETRY_MS 100
#define POLL_MS 250

static void
refuse_uncommitted(const char *what)
{
	ereport(ERROR,
			(errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
			 errmsg("cannot start a job in the transaction that changed %s", what),
			 errdetail("Jobs run in background workers, which see only what is committed."),
			 errhint("COMMIT first. Several statements in one \"psql -c\" are one transaction.")));
}

/* Refuse what the coordinator could only fail on, obscurely. */
static void
check_can_start(const char *source, const char *target)
{
	const char *nodes[] = {target, source};
	HeapTuple tuple;
	bool can_login;
	bool just_created;

	if (RecoveryInProgress())
		ereport(ERROR,
				(errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
				 errmsg("cannot start a job on a standby"),
				 errhint("Start it in a database that can be written, with the standby as a node.")));

	tuple = SearchSysCacheCopy1(NAMESPACENAME, CStringGetDatum("tandem"));
	just_created = HeapTupleIsValid(tuple) &&
				   TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(tuple->t_data));
	if (just_created)
		refuse_uncommitted("the extension");
	for (int i = 0; i < (int) lengthof(nodes); i++)
		if (node_lookup(nodes[i])->uncommitted)
			refuse_uncommitted(psprintf("node \"%s\"", nodes[i]));

	tuple = SearchSysCacheCopy1(AUTHOID, ObjectIdGetDatum(GetUserId()));
	can_login = HeapTupleIsValid(tuple) && ((Form_pg_authid) GETSTRUCT(tuple))->rolcanlogin;
	if (!can_login)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION),
				 errmsg("role \"%s\" cannot run jobs", GetUserNameFromId(GetUserId(), false)),
				 errdetail("A job's workers run as its owner, and this role may not log in."),
				 errhint("Use a role that has LOGIN.")));
}

static BackgroundWorkerHandle *
launch_coordinator(dsm_segment *segment)
{
	for (int attempt = 0; attempt < LAUNCH_ATTEMPTS; attempt++)
	{
		BackgroundWorkerHandle *handle = process_launch("tandem_coordinator_main", "pg_tandem coordinator",
														"pg_tandem coordinator", segment, 0);

		if (handle != NULL)
			return handle;
		sleep_interruptibly(LAUNCH_RETRY_MS);
	}
	ereport(ERROR,
			(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			 errmsg("could not start a job"),
			 errdetail("All %d background worker slots are in use.", max_worker_processes),
			 errhint("Wait for other jobs to end, or raise max_worker_processes.")));
	pg_unreachable();
}

/* The call was interrupted: cancel the job, and leave no process behind. */
static void
cancel_coordinator(int code, Datum arg)
{
	BackgroundWorkerHandle *handle = (BackgroundWorkerHandle *) DatumGetPointer(arg);
	pid_t pid;

	if (GetBackgroundWorkerPid(handle, &pid) == BGWH_STARTED)
		kill(pid, SIGINT);
	else
		TerminateBackgroundWorker(handle);
	process_await_stop(handle);
}

/* Until the coordinator has gone or, if we are not to wait, has passed preflight. */
static void
follow_coordinator(BackgroundWorkerHandle *handle, volatile Request *request, Watch *watch, bool wait)
{
	for (;;)
	{
		pid_t pid = 0;
		bool stopped = GetBackgroundWorkerPid(handle, &pid) == BGWH_STOPPED;

		if (request->recorded && watch->job_id == NULL)
		{
			pg_read_barrier();
			watch->job_id = int_text(request->job_id);
		}
		if (stopped || (request->under_way && watch->job_id != NULL && !wait))
			return;
		if (pid > 0)
			watch_own_locks(watch, pid);
		if (watch->job_id != NULL)
			watch_job(watch);
		wait_for_latch(POLL_MS);
	}
}

static int64
run_request(int64 job_id, const StringInfoData *strings, bool wait)
{
	dsm_segment *segment = dsm_create(offsetof(Request, strings) + strings->len, 0);
	Request *request = dsm_segment_address(segment);
	BackgroundWorkerHandle *handle;
	Watch watch;

	memset(request, 0, offsetof(Request, strings));
	request->database = MyDatabaseId;
	request->role = GetUserId();
	request->caller_pid = MyProcPid;
	request->job_id = job_id;
	strlcpy(request->bindir, tandem_bindir, MAXPGPATH);
	memcpy(request->strings, strings->data, strings->len);

	watch_begin(&watch);
	handle = launch_coordinator(segment);
	PG_ENSURE_ERROR_CLEANUP(cancel_coordinator, PointerGetDatum(handle));
	{
		follow_coordinator(handle, request, &watch, wait);
	}
	PG_END_ENSURE_ERROR_CLEANUP(cancel_coordinator, PointerGetDatum(handle));

	if (request->error.sqlstate != 0)
		shared_error_raise(&request->error);
	if (watch.job_id == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_RESOURCES),
				 errmsg("the job's coordinator ended before it began"),
				 errhint("The server log has the cause.")));
	watch_relay_messages(&watch);
	if (wait || !request->under_way)
		watch_raise_failure(&watch, true);
	dsm_detach(segment);
	return text_int(watch.job_id);
}

/* Returns the new job's id: when it is done, or when it has passed preflight. */
int64
job_start(const char *kind, const char *source, const char *target, List *options, bool wait)
{
	StringInfoData pairs;
	StringInfoData strings;
	ListCell *cell;

	check_can_start(source, target);

	initStringInfo(&pairs);
	foreach(cell, options)
	{
		array_append_text(&pairs, lfirst_node(DefElem, cell)->defname);
		array_append_text(&pairs, defGetString(lfirst(cell)));
	}
	initStringInfo(&strings);
	foreach(cell, list_make4(pstrdup(kind), pstrdup(source), pstrdup(target), array_finish(&pairs)))
		appendBinaryStringInfo(&strings, lfirst(cell), strlen(lfirst(cell)) + 1);
	return run_request(0, &strings, wait);
}

void
job_restart(int64 id, bool wait)
{
	Job *job = job_load(id);
	StringInfoData none;

	check_can_start(job->source->name, job->target->name);
	initStringInfo(&none);
	(void) run_request(id, &none, wait);
}
