/*-------------------------------------------------------------------------
 * launcher.c
 *	  Start the streams of every database when the server starts.
 *
 * A process can only ever connect to one database.  So the launcher starts a
 * short-lived "starter" for each database in turn, which launches the workers of
 * the streams there.  The launcher exits when it has been through all databases.
 * It is not needed after a crash, because the postmaster restarts the streams'
 * workers itself.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "tcop/tcopprot.h"

#include "stream/common/common.h"
#include "stream/launcher/launcher.h"
#include "stream/launcher/launcher_catalog.h"

PG_FUNCTION_INFO_V1(tandem_is_preloaded);

PGDLLEXPORT void tandem_launcher_main(Datum unused);
PGDLLEXPORT void tandem_starter_main(Datum database);

/* How long the launcher waits when there is no background worker slot for a starter. */
#define RETRY_MS 1000

void (*database_found_hook)(void) = NULL;

static bool preloaded = false;

/* SQL function tandem.is_preloaded(): is the library in shared_preload_libraries? */
Datum
tandem_is_preloaded(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(preloaded);
}

/* Describe the launcher or a starter, given its entry point. */
static BackgroundWorker
make_worker(const char *function, Datum argument)
{
	BackgroundWorker worker = {
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = BGW_NEVER_RESTART,
		.bgw_name = "pg_tandem launcher",
		.bgw_type = "pg_tandem launcher",
		.bgw_library_name = "pg_tandem",
		.bgw_main_arg = argument};

	strlcpy(worker.bgw_function_name, function, BGW_MAXLEN);
	return worker;
}

/* Register the launcher if the library is being preloaded.  _PG_init() calls this. */
void
launcher_register(void)
{
	BackgroundWorker launcher = make_worker("tandem_launcher_main", (Datum) 0);

	if (!process_shared_preload_libraries_in_progress)
		return;
	preloaded = true;

	/* Whatever we committed during pg_upgrade would be lost, or would corrupt the new cluster. */
	if (IsBinaryUpgrade)
		return;

	/* It is started again only if it fails before it is done. */
	launcher.bgw_restart_time = 1;
	RegisterBackgroundWorker(&launcher);
}

/* Entry point of the launcher.  It runs one starter at a time, so as to need few worker slots. */
void
tandem_launcher_main(Datum unused)
{
	ListCell *cell;

	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);
	foreach(cell, launcher_list_databases())
	{
		Oid database = lfirst_oid(cell);
		BackgroundWorker starter = make_worker("tandem_starter_main", ObjectIdGetDatum(database));
		BackgroundWorkerHandle *handle;

		elog(DEBUG1, "pg_tandem launcher is looking for streams in database %u", database);
		starter.bgw_notify_pid = MyProcPid;
		while (!RegisterDynamicBackgroundWorker(&starter, &handle))
			sleep_interruptibly(RETRY_MS);
		(void) WaitForBackgroundWorkerShutdown(handle);
	}
}

/* Entry point of a starter, which launches the worker of each stream in one database. */
void
tandem_starter_main(Datum database)
{
	ListCell *cell;

	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	bgworker_connect(DatumGetObjectId(database), InvalidOid);
	if (!database_has_extension())
		return;

	foreach(cell, launcher_list_streams())
	{
		StreamToLaunch *stream = lfirst(cell);

		if (!stream_launch_worker(stream->id, stream->owner))
			ereport(WARNING,
					(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
					 errmsg("no background worker slot is free for pg_tandem stream \"%s\"",
							stream->name),
					 errhint("Raise max_worker_processes, "
							 "or call tandem.resume_stream() when one is.")));
	}
	database_found_hook();
}
