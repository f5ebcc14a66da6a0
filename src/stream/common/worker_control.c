/*-------------------------------------------------------------------------
 * worker_control.c
 *	  Start, wake and stop a stream's worker from another process.
 *
 * Two kinds of session lock are involved, which the server releases however a
 * process ends.  The worker holds the locks that a job's coordinator would
 * (job_try_lock()), under the negative of the stream's id, and others probe those
 * to see whether it is alive.  A command that creates or drops the stream holds
 * the command lock, so that the worker can tell a command in progress from one
 * that has died.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/ipc.h"
#include "storage/procarray.h"

#include "base/advisory_lock.h"
#include "base/text.h"
#include "stream/common/internal.h"

PG_FUNCTION_INFO_V1(tandem_stream_is_running);

#define RESTART_SECONDS 1
#define POLL_MS 5
#define START_POLLS 3000

/* The stream that this process is the worker of, if any.  A probe would not find our own lock. */
static int64 own_stream_id = PG_INT64_MAX;

/* Make this process the stream's worker until it exits.  Returns false if the stream has one. */
bool
stream_try_lock_as_worker(int64 id)
{
	if (!job_try_lock(-id))
		return false;
	own_stream_id = id;
	return true;
}

/* Is some process, possibly this one, the stream's worker? */
bool
stream_is_running(int64 id)
{
	return id == own_stream_id || job_is_alive(-id);
}

/* SQL function tandem.stream_is_running(), for the view tandem.stream_status. */
Datum
tandem_stream_is_running(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(stream_is_running(PG_GETARG_INT64(0)));
}

/*
 * Give up the worker's locks and launch another worker.  A worker that is about to exit calls this,
 * so that the stream goes on at once and not after the postmaster's restart delay.
 */
void
stream_start_successor(int64 id)
{
	LockReleaseSession(USER_LOCKMETHOD);
	own_stream_id = PG_INT64_MAX;
	(void) stream_launch_worker(id, GetUserId());
}

/*
 * Show that this process is creating or dropping the stream.  The lock is held until the process
 * exits, so the caller must be an autonomous transaction and not a user's backend.
 */
void
stream_lock_for_command(int64 id)
{
	LOCKTAG tag = advisory_lock_tag(id, COMMAND_LOCK);

	(void) LockAcquire(&tag, ShareLock, true, false);
}

/*
 * Keep any command from starting to drop the stream until stream_unblock_commands() is called.
 * Returns false, without waiting, if a command is creating or dropping it already.
 */
bool
stream_try_block_commands(int64 id)
{
	LOCKTAG tag = advisory_lock_tag(id, COMMAND_LOCK);

	return LockAcquire(&tag, ExclusiveLock, true, true) != LOCKACQUIRE_NOT_AVAIL;
}

/* Undo a successful stream_try_block_commands(). */
void
stream_unblock_commands(int64 id)
{
	LOCKTAG tag = advisory_lock_tag(id, COMMAND_LOCK);

	(void) LockRelease(&tag, ExclusiveLock, true);
}

/*
 * Ask the postmaster to start a process for a stream, as the role "owner", which runs "function" of
 * this library.  The postmaster starts it again whenever it dies, until it exits with status zero.
 * This does not wait.  Returns false if the server has no background worker slot free.
 */
bool
stream_process_launch(const char *function, const char *type, int64 id, Oid owner)
{
	BackgroundWorker worker = {
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = RESTART_SECONDS,
		.bgw_library_name = "pg_tandem"};
	BackgroundWorkerHandle *handle;

	elog(DEBUG1, "pg_tandem is launching a process \"%s\" for stream " INT64_FORMAT, type, id);
	strlcpy(worker.bgw_function_name, function, BGW_MAXLEN);
	strlcpy(worker.bgw_type, type, BGW_MAXLEN);
	snprintf(worker.bgw_name, BGW_MAXLEN, "%s of stream " INT64_FORMAT, type, id);
	snprintf(worker.bgw_extra, BGW_EXTRALEN, "%u %u " INT64_FORMAT, MyDatabaseId, owner, id);
	return RegisterDynamicBackgroundWorker(&worker, &handle);
}

/*
 * An emit_log_hook for the time that we connect.  If the database or the role is gone, exit with
 * code 0, or the postmaster would start us again for ever.
 */
static void
exit_if_database_is_gone(ErrorData *error)
{
	if (error->elevel == FATAL &&
		(error->sqlerrcode == ERRCODE_UNDEFINED_DATABASE ||
		 error->sqlerrcode == ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION))
		proc_exit(0);
}

/* In a process that stream_process_launch() has started, connect, and return the stream's id. */
int64
stream_process_connect(void)
{
	emit_log_hook_type previous_hook = emit_log_hook;
	char *rest;
	Oid database = strtoul(MyBgworkerEntry->bgw_extra, &rest, 10);
	Oid role = strtoul(rest, &rest, 10);

	emit_log_hook = exit_if_database_is_gone;
	bgworker_connect(database, role);
	emit_log_hook = previous_hook;
	return text_to_int(rest);
}

/* Launch the stream's worker, unless one is running.  Returns false if no slot is free. */
bool
stream_launch_worker(int64 id, Oid owner)
{
	return stream_is_running(id) ||
		   stream_process_launch("tandem_stream_main", "pg_tandem capture", id, owner);
}

/* Launch the worker of one of the calling role's streams, and raise an error if no slot is free. */
void
stream_launch_worker_or_error(const Stream *stream)
{
	if (!stream_launch_worker(stream->id, GetUserId()))
		ereport(ERROR,
				(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
				 errmsg("could not start the worker of stream \"%s\"", stream->name),
				 errdetail("All %d background worker slots are in use.", max_worker_processes),
				 errhint("Wait for jobs to end, or raise max_worker_processes.")));
}

/*
 * Wait until a worker that was launched is running the stream, or has found that the stream belongs
 * to another server.  After about 15 seconds this returns anyway, without an error.
 */
void
stream_wait_for_worker(int64 id)
{
	for (int polls = 0; polls < START_POLLS && !stream_is_running(id); polls++)
	{
		if (!stream_belongs_here(id))
			return;
		sleep_interruptibly(POLL_MS);
	}
}

/*
 * Launch the stream's worker if it is not running, and wait for it to start.  Raises an error if no
 * slot is free, or if it turns out that the stream cannot run here.
 */
void
stream_start_worker_or_error(const Stream *stream)
{
	stream_launch_worker_or_error(stream);
	stream_wait_for_worker(stream->id);

	/* The lookup raises the error that explains why the worker did not start. */
	if (!stream_is_running(stream->id))
		(void) stream_lookup(stream->name, true);
}

/*
 * Signal the stream's worker, if there is one.  It then reads the extension's catalog at once, and
 * for a while reports the positions of its destinations promptly.
 */
void
stream_wake_worker(int64 id)
{
	int pid = stream_get_worker_pid(id);

	if (pid > 0 && stream_is_running(id) && BackendPidGetProc(pid) != NULL)
		(void) kill(pid, SIGUSR2);
}

/*
 * Let the workers know, until our own transaction ends, that a source's transaction is a marker.
 * This is for a source that does not send the message in it, and must precede the commit there.  If
 * another source has an empty transaction with that xid, its worker merely takes a needless look.
 */
void
stream_announce_marker(TransactionId xid)
{
	LOCKTAG tag = advisory_lock_tag(xid, MARKER_LOCK);

	(void) LockAcquire(&tag, RowExclusiveLock, false, false);
}

/* Has some process announced this xid?  The lock that asks does not conflict with itself. */
bool
stream_marker_is_announced(TransactionId xid)
{
	LOCKTAG tag = advisory_lock_tag(xid, MARKER_LOCK);

	if (LockAcquire(&tag, ShareLock, true, true) == LOCKACQUIRE_NOT_AVAIL)
		return true;
	(void) LockRelease(&tag, ShareLock, true);
	return false;
}

/*
 * Wait until the worker has acted on a change to the stream's rows, or is not running.  We
 * increment the stream's version, and the worker copies that to seen_version when it has caught up.
 *
 * The caller must be a background process that has committed its change and is outside any
 * transaction.  Otherwise the worker would never see the new version.
 */
void
stream_wake_worker_and_wait(int64 id)
{
	int64 version = stream_advance_version(id);

	while (version != 0 && stream_is_running(id) && stream_version_is_pending(id, version))
	{
		stream_wake_worker(id);
		sleep_interruptibly(POLL_MS);
	}
}

/*
 * Mark the stream as not ready, which makes its worker exit, and wait for that.  This is the first
 * step of dropping a stream.  The caller must be outside any transaction.
 */
void
stream_stop(int64 id)
{
	elog(DEBUG1, "pg_tandem is stopping the worker of stream " INT64_FORMAT, id);
	stream_set_not_ready(id);
	while (stream_is_running(id))
	{
		stream_wake_worker(id);
		sleep_interruptibly(POLL_MS);
	}
}
