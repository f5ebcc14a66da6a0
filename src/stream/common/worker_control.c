/*-------------------------------------------------------------------------
 * worker_control.c
 *	  Start, signal and stop a stream's worker from another process.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/lock.h"
#include "storage/procarray.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/common/common.h"

PG_FUNCTION_INFO_V1(tandem_stream_is_running);

#define RESTART_SECONDS 1
#define POLL_MS 5
#define START_POLLS 3000

/* The field of an advisory lock's tag that follows those of job/liveness.c. */
#define CALL_LOCK 0x7466

/* The stream that this process runs, if any.  Its own lock would not show to it. */
static int64 claimed_id = PG_INT64_MAX;

/* A stream's worker shows that it is alive as a coordinator does (job/liveness.c), under the negative of the stream's id. */
bool
stream_try_lock_as_worker(int64 id)
{
	if (!job_try_lock(-id))
		return false;
	claimed_id = id;
	return true;
}

bool
stream_is_running(int64 id)
{
	return id == claimed_id || job_is_alive(-id);
}

Datum
tandem_stream_is_running(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(stream_is_running(PG_GETARG_INT64(0)));
}

/* For a worker that is ending: have another start now, and not after the postmaster's pause. */
void
stream_start_successor(int64 id)
{
	LockReleaseSession(USER_LOCKMETHOD);
	claimed_id = PG_INT64_MAX;
	(void) stream_launch_worker(id, GetUserId());
}

static LOCKTAG
call_lock(int64 id)
{
	int64 number = id;
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, (uint32) (number >> 32), (uint32) number, CALL_LOCK);
	return tag;
}

/* An errand that creates or drops a stream shows by this, until it ends, that it is at work. */
void
stream_lock_for_command(int64 id)
{
	LOCKTAG tag = call_lock(id);

	(void) LockAcquire(&tag, ShareLock, true, false);
}

/* Returns false if such an errand is at work.  Otherwise none begins until stream_unblock_commands(). */
bool
stream_try_block_commands(int64 id)
{
	LOCKTAG tag = call_lock(id);

	return LockAcquire(&tag, ExclusiveLock, true, true) != LOCKACQUIRE_NOT_AVAIL;
}

void
stream_unblock_commands(int64 id)
{
	LOCKTAG tag = call_lock(id);

	(void) LockRelease(&tag, ExclusiveLock, true);
}

/*
 * Have the postmaster start the stream's worker, and start it again whenever it dies, until it
 * leaves of its own accord.  Returns false if the server has no slot for it.
 */
bool
stream_launch_worker(int64 id, Oid owner)
{
	BackgroundWorker worker = {
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = RESTART_SECONDS,
		.bgw_type = "pg_tandem capture",
		.bgw_library_name = "pg_tandem",
		.bgw_function_name = "tandem_stream_main"};
	BackgroundWorkerHandle *handle;

	if (stream_is_running(id))
		return true;
	snprintf(worker.bgw_name, BGW_MAXLEN, "pg_tandem capture of stream %s", int_text(id));
	snprintf(worker.bgw_extra, BGW_EXTRALEN, "%u %u %s", MyDatabaseId, owner, int_text(id));
	return RegisterDynamicBackgroundWorker(&worker, &handle);
}

/* The same for the calling role's stream, with an error if there is no slot. */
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

/* Give a worker that was launched some time to claim its stream, or to find that it may not. */
void
stream_wait_for_worker(int64 id)
{
	for (int polls = 0; polls < START_POLLS && !stream_is_running(id); polls++)
	{
		if (catalog_query("SELECT FROM tandem.stream WHERE stream_id = $1::bigint"
						  " AND home = (TABLE tandem.home)",
						  1, int_text(id))
				->count == 0)
			return;
		sleep_interruptibly(POLL_MS);
	}
}

void
stream_start_worker_or_error(const Stream *stream)
{
	stream_launch_worker_or_error(stream);
	stream_wait_for_worker(stream->id);
	if (!stream_is_running(stream->id))
		(void) stream_lookup(stream->name, true);
}

/* Have the worker look at the store now, and report promptly for a while. */
void
stream_wake_worker(int64 id)
{
	CatalogResult *rows = catalog_query("SELECT pid FROM tandem.stream WHERE stream_id = $1::bigint", 1, int_text(id));
	int pid = rows->count > 0 ? text_to_int(rows->values[0][0]) : 0;

	if (pid > 0 && stream_is_running(id) && BackendPidGetProc(pid) != NULL)
		(void) kill(pid, SIGUSR2);
}

/* After a change to the stream's rows is committed: wait until the worker acts on it. */
void
stream_wake_worker_and_wait(int64 id)
{
	CatalogResult *raised = catalog_query("UPDATE tandem.stream SET version = version + 1 WHERE stream_id = $1::bigint RETURNING version", 1, int_text(id));

	while (raised->count > 0 && stream_is_running(id) &&
		   catalog_query("SELECT FROM tandem.stream WHERE stream_id = $1::bigint AND seen_version < $2::bigint",
						 2, int_text(id), raised->values[0][0])
				   ->count > 0)
	{
		stream_wake_worker(id);
		sleep_interruptibly(POLL_MS);
	}
}

/* A worker whose stream is not ready leaves. */
void
stream_stop(int64 id)
{
	(void) catalog_query("UPDATE tandem.stream SET ready = false WHERE stream_id = $1::bigint", 1, int_text(id));
	while (stream_is_running(id))
	{
		stream_wake_worker(id);
		sleep_interruptibly(POLL_MS);
	}
}
