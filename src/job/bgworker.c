/*-------------------------------------------------------------------------
 * bgworker.c
 *	  Start, stop and set up the extension's dynamic background workers.
 *
 * Coordinators and job workers use these functions, and so do the processes of streams and guards.
 * A process gets its input through a DSM segment that its parent has created, and is never
 * restarted by the postmaster.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "port/atomics.h"
#include "postmaster/interrupt.h"
#include "storage/condition_variable.h"
#include "storage/lwlock.h"
#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/compat.h"
#include "base/fiber.h"
#include "job/internal.h"

/* The slot of a worker that has just exited may take a moment to come free. */
#define LAUNCH_ATTEMPTS 10
#define LAUNCH_RETRY_MS 100

#define STOP_TIMEOUT_MS 3000
#define STOP_POLL_MS 2

/*
 * Register a background worker that runs "function" of this library.  The function's argument is
 * the segment's handle, and "number" is in bgw_extra.  The postmaster sets our latch when the
 * process starts and when it exits.  Returns NULL if the server has no slot free.
 */
BackgroundWorkerHandle *
bgworker_launch(const char *function, const char *type, const char *name, dsm_segment *segment,
				int number)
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

/* Like bgworker_launch(), but wait about a second for a free slot, and then raise an error. */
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

/* Has the process exited?  One that has yet to start has not. */
bool
bgworker_has_stopped(BackgroundWorkerHandle *handle)
{
	pid_t pid;

	return GetBackgroundWorkerPid(handle, &pid) == BGWH_STOPPED;
}

/*
 * Wait a few seconds at most for a process to exit.  Unlike WaitForBackgroundWorkerShutdown(),
 * this neither raises an error nor waits forever, so it is safe during error cleanup.
 */
void
bgworker_wait_for_stop(BackgroundWorkerHandle *handle)
{
	for (int waited = 0; waited < STOP_TIMEOUT_MS && !bgworker_has_stopped(handle);
		 waited += STOP_POLL_MS)
		pg_usleep(STOP_POLL_MS * 1000L);
}

/*
 * A PG_ENSURE_ERROR_CLEANUP callback for a call that is interrupted while its background worker
 * runs.  Cancel the process, or keep it from starting, and wait for it to exit.  "arg" is its
 * BackgroundWorkerHandle.
 */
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

/*
 * In a new process, unblock signals and attach to the parent's segment.  The caller must have set
 * its signal handlers.  Returns NULL if the parent has given up and destroyed the segment.
 */
dsm_segment *
bgworker_attach_segment(Datum handle)
{
	BackgroundWorkerUnblockSignals();
	return dsm_attach(DatumGetUInt32(handle));
}

/*
 * Connect a new process to a database as a role, and switch to a memory context that lasts until
 * the process exits.
 */
void
bgworker_connect(Oid database, Oid role)
{
	/* Override the defaults of the role and the database, which are meant for users' sessions. */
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

	/* Older servers lack transaction_timeout. */
	for (int i = 0; i < (int) lengthof(settings); i++)
		if (GetConfigOption(settings[i][0], true, false) != NULL)
			SetConfigOption(settings[i][0], settings[i][1], PGC_SUSET, PGC_S_OVERRIDE);
	MemoryContextSwitchTo(
		AllocSetContextCreate(TopMemoryContext, "pg_tandem job", ALLOCSET_DEFAULT_SIZES));
}

/*
 * In a PG_CATCH block of a background worker, return a copy of the error and clean up so that the
 * process can go on.  This aborts any local transaction, and switches to "context", where the copy
 * is made.  The error has not been logged; the caller must log it or raise it again.
 */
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

	/*
	 * The context says where on the node it happened, as in "COPY t, line 7".  Our tables have no
	 * column for it, so let it stand in for a missing detail.  The remote statement is only for the
	 * server log.
	 */
	if (error->detail == NULL)
		error->detail = remote_context_without_statement(error->context);
	return error;
}

/* In a background worker, call a function, and return the error that it has raised, or NULL. */
ErrorData *
bgworker_try(void (*function)(void *arg), void *arg)
{
	MemoryContext context = CurrentMemoryContext;
	ErrorData *volatile error = NULL;

	PG_TRY();
	{
		function(arg);
	}
	PG_CATCH();
	{
		error = bgworker_catch_error(context);
	}
	PG_END_TRY();
	return error;
}

/* Copy a string into a buffer, cutting it at a character boundary.  NULL counts as empty. */
static void
copy_clipped(char *to, int size, const char *from)
{
	if (from == NULL)
		from = "";
	strlcpy(to, from, pg_mbcliplen(from, strlen(from), size - 1) + 1);
}

/* Publish an error to another process.  The caller must make sure that it is the only writer. */
void
shared_error_set(SharedError *shared, const ErrorData *error)
{
	copy_clipped(shared->message, sizeof(shared->message), error->message);
	copy_clipped(shared->detail, sizeof(shared->detail), error->detail);
	copy_clipped(shared->hint, sizeof(shared->hint), error->hint);

	/* A reader that sees the SQLSTATE must see the texts too. */
	pg_write_barrier();
	shared->sqlstate = error->sqlerrcode;
}

/* Raise another process's error here.  The caller must have seen a nonzero SQLSTATE. */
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

/*
 * Sleep until the latch is set or the time is up, and then service interrupts.  In a fiber, the
 * other fibers run meanwhile.
 */
void
wait_for_latch(long milliseconds)
{
	(void) wait_for_event(PGINVALID_SOCKET, 0, milliseconds);
}
