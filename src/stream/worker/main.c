/*-------------------------------------------------------------------------
 * main.c
 *	  The start and the end of a stream's worker process.
 *
 * The postmaster starts the worker again whenever it exits with an error.  It
 * exits with code 0 only when it is no longer needed.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/ipc.h"
#include "storage/lock.h"
#include "storage/pmsignal.h"
#include "tcop/tcopprot.h"

#include "base/catalog.h"
#include "base/compat.h"
#include "base/text.h"
#include "node/blockers.h"
#include "stream/worker/fibers.h"
#include "stream/worker/worker.h"
#include "stream/worker/worker_catalog.h"

/* DROP DATABASE gives up on a process after five seconds. */
#define OUTLAST_DROP_MS 10000
#define OUTLAST_POLL_MS 20

void (*stream_worker_started_hook)(int64 stream_id) = NULL;

/*
 * An exit callback that makes DROP DATABASE WITH (FORCE) fail, since that would leave the stream's
 * slot on its source.  The command terminates us, and fails if we are still there when it has
 * waited.  So we stay for as long as it holds its lock on the database.  A successor queues for
 * that lock meanwhile, and so is connected before the next attempt.
 */
static void
outlast_drop_database(int code, Datum arg)
{
	LOCKTAG tag;

	catalog_abort();
	SET_LOCKTAG_OBJECT(tag, InvalidOid, DatabaseRelationId, MyDatabaseId, 0);
	for (int waited = 0; code != 0 && waited < OUTLAST_DROP_MS && PostmasterIsAlive();
		 waited += OUTLAST_POLL_MS)
	{
		if (LockAcquire(&tag, AccessShareLock, true, true) != LOCKACQUIRE_NOT_AVAIL)
		{
			/* Nothing else would release a session lock of this kind. */
			(void) LockRelease(&tag, AccessShareLock, true);
			return;
		}
		if (waited == 0)
		{
			ereport(LOG,
					(errmsg("pg_tandem keeps its database from being dropped while it has streams"),
					 errhint("Use tandem.drop_stream() first.")));
			stream_start_successor(runtime.stream_id);
		}
		pg_usleep(OUTLAST_POLL_MS * 1000L);
	}
}

/* The entry point that stream_launch_worker() registers. */
void
tandem_stream_main(Datum unused)
{
	pqsignal(SIGINT, die);
	pqsignal(SIGTERM, die);
	pqsignal(SIGUSR2, control_signal_handler);
	BackgroundWorkerUnblockSignals();
	runtime.stream_id = stream_process_connect();

	before_shmem_exit(outlast_drop_database, 0);
	if (!startup_claim_stream(runtime.stream_id) ||
		(runtime.stream = stream_find_by_id(runtime.stream_id)) == NULL)
		return;

	/* The fibers' stacks are made for this depth, so no reload may raise it. */
	SetConfigOption("max_stack_depth", int_text(max_stack_depth), PGC_SUSET, PGC_S_OVERRIDE);

	/* The catalog mostly mirrors the targets.  What must last is followed by catalog_flush(). */
	SetConfigOption("synchronous_commit", "off", PGC_SUSET, PGC_S_OVERRIDE);

	stream_worker_started_hook(runtime.stream_id);
	record_worker_started();
	remote_application_name = stream_application_name(runtime.stream);
	SetConfigOption("application_name", remote_application_name, PGC_USERSET, PGC_S_OVERRIDE);
	blockers_hook = session_report_blockers;
	long_wait_hook = background_give_way;
	ereport(DEBUG1,
			(errmsg_internal("pg_tandem stream \"%s\": worker started", runtime.stream->name)));

	runtime.source = shared_remote_create(runtime.stream->source);
	runtime.control = fiber_start(control_main, NULL);
	runtime.catalog_watcher = fiber_start(catalog_watcher_main, NULL);
	runtime.loader = fiber_start(loader_main, NULL);
	runtime.balancer = fiber_start(balancer_main, NULL);
	(void) fiber_start(fence_keeper_main, NULL);
	(void) fiber_start(standby_watcher_main, NULL);
	fiber_run_scheduler();
}
