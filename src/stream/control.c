/*-------------------------------------------------------------------------
 * control.c
 *	  Start, signal and stop a stream's worker from another process.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/procarray.h"

#include "base/store.h"
#include "base/text.h"
#include "stream/stream.h"

PG_FUNCTION_INFO_V1(tandem_stream_is_running);

#define RESTART_SECONDS 1
#define POLL_MS 5
#define START_POLLS 2000

/* A stream's worker shows that it is alive as a coordinator does (job/liveness.c), under the negative of the stream's id. */
bool
stream_claim(const char *id)
{
	return job_claim(-text_int(id));
}

bool
stream_is_running(const char *id)
{
	return job_is_alive(-text_int(id));
}

Datum
tandem_stream_is_running(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(stream_is_running(int_text(PG_GETARG_INT64(0))));
}

/*
 * Returns false if the server has no slot for it.  The postmaster starts it
 * again whenever it dies, until it leaves of its own accord.
 */
bool
stream_start(const char *id, Oid owner)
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
	snprintf(worker.bgw_name, BGW_MAXLEN, "pg_tandem capture of stream %s", id);
	snprintf(worker.bgw_extra, BGW_EXTRALEN, "%u %u %s", MyDatabaseId, owner, id);
	if (!RegisterDynamicBackgroundWorker(&worker, &handle))
		return false;
	for (int polls = 0; polls < START_POLLS && !stream_is_running(id); polls++)
		sleep_interruptibly(POLL_MS);
	return true;
}

void
stream_start_surely(const Stream *stream)
{
	if (!stream_start(stream->id, GetUserId()))
		ereport(ERROR,
				(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
				 errmsg("could not start the worker of stream \"%s\"", stream->name),
				 errdetail("All %d background worker slots are in use.", max_worker_processes),
				 errhint("Wait for jobs to end, or raise max_worker_processes.")));
}

/* Have the worker look at the store now, and report promptly for a while. */
void
stream_poke(const char *id)
{
	StoreRows *rows = store_query("SELECT pid FROM tandem.stream WHERE stream_id = $1::bigint", 1, id);
	int pid = rows->count > 0 ? text_int(rows->values[0][0]) : 0;

	if (pid > 0 && stream_is_running(id) && BackendPidGetProc(pid) != NULL)
		(void) kill(pid, SIGUSR2);
}

/* After a change to the stream's rows is committed: wait until the worker acts on it. */
void
stream_tell(const char *id)
{
	StoreRows *raised = store_query("UPDATE tandem.stream SET version = version + 1 WHERE stream_id = $1::bigint RETURNING version", 1, id);

	while (raised->count > 0 && stream_is_running(id) &&
		   store_query("SELECT FROM tandem.stream WHERE stream_id = $1::bigint AND seen_version < $2::bigint",
					   2, id, raised->values[0][0])
				   ->count > 0)
	{
		stream_poke(id);
		sleep_interruptibly(POLL_MS);
	}
}

/* A worker whose stream is not ready leaves. */
void
stream_stop(const char *id)
{
	(void) store_query("UPDATE tandem.stream SET ready = false WHERE stream_id = $1::bigint", 1, id);
	while (stream_is_running(id))
	{
		stream_poke(id);
		sleep_interruptibly(POLL_MS);
	}
}
