/*-------------------------------------------------------------------------
 * process.c
 *	  What coordinators and workers have in common as background processes.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_namespace.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "postmaster/interrupt.h"
#include "storage/latch.h"
#include "storage/lwlock.h"
#include "storage/condition_variable.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "base/fiber.h"
#include "base/published_catalog.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/internal.h"
#include "node/blockers.h"
#include "route/route.h"

/* The slot of a worker that has just ended may take a moment to come free. */
#define LAUNCH_ATTEMPTS 10
#define LAUNCH_RETRY_MS 100

#define STOP_TIMEOUT_MS 3000

static Job *served_job = NULL;

/* Returns NULL if the server has no slot free. */
BackgroundWorkerHandle *
bgworker_launch(const char *function, const char *type, const char *name, dsm_segment *segment, int number)
{
	BackgroundWorker process = {
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = BGW_NEVER_RESTART,
		.bgw_library_name = "pg_tandem",
		.bgw_main_arg = UInt32GetDatum(dsm_segment_handle(segment)),
		.bgw_notify_pid = MyProcPid};
	BackgroundWorkerHandle *handle;

	strlcpy(process.bgw_function_name, function, BGW_MAXLEN);
	strlcpy(process.bgw_type, type, BGW_MAXLEN);
	strlcpy(process.bgw_name, name, BGW_MAXLEN);
	memcpy(process.bgw_extra, &number, sizeof(number));
	return RegisterDynamicBackgroundWorker(&process, &handle) ? handle : NULL;
}

bool
bgworker_has_stopped(BackgroundWorkerHandle *handle)
{
	pid_t pid;

	return GetBackgroundWorkerPid(handle, &pid) == BGWH_STOPPED;
}

/* For cleanup paths: it neither raises an error nor waits for ever. */
void
bgworker_wait_for_stop(BackgroundWorkerHandle *handle)
{
	for (int waited = 0; waited < STOP_TIMEOUT_MS && !bgworker_has_stopped(handle); waited += 2)
		pg_usleep(2000);
}

/* Returns NULL if whoever started this process has gone away since. */
dsm_segment *
bgworker_attach_segment(Datum handle)
{
	BackgroundWorkerUnblockSignals();
	return dsm_attach(DatumGetUInt32(handle));
}

void
bgworker_connect(Oid database, Oid role)
{
	/* The role's and the database's defaults are meant for sessions, not for us. */
	static const char *const settings[][2] = {
		{"role", "none"},
		{"search_path", "pg_catalog, pg_temp"},
		{"default_transaction_isolation", "read committed"},
		{"default_transaction_read_only", "off"},
		{"lock_timeout", "0"},
		{"transaction_timeout", "0"},
		{"synchronous_commit", "local"},
		{"quote_all_identifiers", "off"}};

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	BackgroundWorkerInitializeConnectionByOid(database, role, 0);
	for (int i = 0; i < (int) lengthof(settings); i++)
		if (GetConfigOption(settings[i][0], true, false) != NULL)
			SetConfigOption(settings[i][0], settings[i][1], PGC_SUSET, PGC_S_OVERRIDE);
	MemoryContextSwitchTo(AllocSetContextCreate(TopMemoryContext, "pg_tandem job", ALLOCSET_DEFAULT_SIZES));
}

/* Whoever waits for the job reads this, and knows whether the blocker is itself. */
static void
record_blockers(const Remote *remote, const char *who, List *local_pids)
{
	StringInfoData pids;
	ListCell *cell;

	initStringInfo(&pids);
	foreach(cell, local_pids)
		array_append_text(&pids, int_text(lfirst_int(cell)));
	if (local_pids != NIL)
		(void) catalog_query("UPDATE tandem.job SET blocker_pids = $2::int[], blocked_at = clock_timestamp()"
							 " WHERE job_id = $1::bigint",
							 2, served_job->id_text, array_finish(&pids));
	job_add_message(served_job, NOTICE, psprintf("waiting on node \"%s\" for %s", remote->node->name, who), NULL);
}

char *
job_application_name(const Job *job)
{
	return psprintf("pg_tandem job %s (%.8s)", job->id_text, job->token);
}

/* From now on this process works for a job, here and on the nodes. */
void
process_serve(Job *job)
{
	served_job = job;
	blockers_hook = record_blockers;
	remote_application_name = job_application_name(job);
	SetConfigOption("application_name", remote_application_name, PGC_USERSET, PGC_S_OVERRIDE);
}

/* In PG_CATCH: take the error, and clean up so that the process can go on. */
ErrorData *
bgworker_catch_error(MemoryContext context)
{
	ErrorData *error;

	MemoryContextSwitchTo(context);
	error = CopyErrorData();
	FlushErrorState();
	LWLockReleaseAll();
	ConditionVariableCancelSleep();
	catalog_abort();

	/* The context says where on the node it happened, as "COPY t, line 7". */
	if (error->context != NULL && error->detail == NULL)
		error->detail = error->context;
	return error;
}

static void
copy_clipped(char *to, int size, const char *from)
{
	if (from == NULL)
		from = "";
	strlcpy(to, from, pg_mbcliplen(from, strlen(from), size - 1) + 1);
}

void
shared_error_set(SharedError *shared, const ErrorData *error)
{
	copy_clipped(shared->message, sizeof(shared->message), error->message);
	copy_clipped(shared->detail, sizeof(shared->detail), error->detail);
	copy_clipped(shared->hint, sizeof(shared->hint), error->hint);
	pg_write_barrier();
	shared->sqlstate = error->sqlerrcode;
}

void
shared_error_raise(const SharedError *shared)
{
	pg_read_barrier();
	ereport(ERROR,
			(errcode(shared->sqlstate),
			 errmsg_internal("%s", shared->message),
			 *shared->detail ? errdetail_internal("%s", shared->detail) : 0,
			 *shared->hint ? errhint("%s", shared->hint) : 0));
	pg_unreachable();
}

void
wait_for_latch(long milliseconds)
{
	(void) wait_for_event(PGINVALID_SOCKET, 0, milliseconds);
}

static void
refuse_uncommitted(const char *what)
{
	ereport(ERROR,
			(errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
			 errmsg("cannot start a job in the transaction that changed %s", what),
			 errdetail("Jobs run in background workers, which see only what is committed."),
			 errhint("COMMIT first. Several statements in one \"psql -c\" are one transaction.")));
}

/* Refuse what a background process could only fail on, obscurely. */
void
job_check_can_start(const char *source, const char *target)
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
	catalog_refuse_published();

	catalog_begin();
	tuple = SearchSysCacheCopy1(NAMESPACENAME, CStringGetDatum("tandem"));
	just_created = HeapTupleIsValid(tuple) &&
				   TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(tuple->t_data));
	if (just_created)
		refuse_uncommitted("the extension");
	if (routing_has_uncommitted_changes())
		refuse_uncommitted("a router or a mapping");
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
	catalog_commit();
}

BackgroundWorkerHandle *
bgworker_launch_or_error(const char *function, const char *type, dsm_segment *segment)
{
	for (int attempt = 0; attempt < LAUNCH_ATTEMPTS; attempt++)
	{
		BackgroundWorkerHandle *handle = bgworker_launch(function, type, type, segment, 0);

		if (handle != NULL)
			return handle;
		sleep_interruptibly(LAUNCH_RETRY_MS);
	}
	ereport(ERROR,
			(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			 errmsg("could not start a %s", type),
			 errdetail("All %d background worker slots are in use.", max_worker_processes),
			 errhint("Wait for other jobs to end, or raise max_worker_processes.")));
	pg_unreachable();
}

/* The call was interrupted: cancel its process, and see it gone. */
void
bgworker_cancel_callback(int code, Datum arg)
{
	BackgroundWorkerHandle *handle = (BackgroundWorkerHandle *) DatumGetPointer(arg);
	pid_t pid;

	if (GetBackgroundWorkerPid(handle, &pid) == BGWH_STARTED)
		kill(pid, SIGINT);
	else
		TerminateBackgroundWorker(handle);
	bgworker_wait_for_stop(handle);
}
