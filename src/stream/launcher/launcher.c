/*-------------------------------------------------------------------------
 * launcher.c
 *	  Start the streams of every database when the server starts.
 *
 * This needs the library in shared_preload_libraries.  A process can only ever
 * connect to one database, so the launcher has a short-lived one look into each.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_database.h"
#include "commands/extension.h"
#include "miscadmin.h"
#include "tcop/tcopprot.h"

#include "base/catalog.h"
#include "base/text.h"
#include "job/job.h"
#include "stream/common/common.h"

PG_FUNCTION_INFO_V1(tandem_is_preloaded);

PGDLLEXPORT void tandem_launcher_main(Datum unused);
PGDLLEXPORT void tandem_starter_main(Datum database);

#define RETRY_MS 1000

void (*database_found_hook)(void) = NULL;

static bool preloaded = false;

Datum
tandem_is_preloaded(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(preloaded);
}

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

/* For _PG_init().  The launcher leaves when it is done; after a crash the streams' workers come back by themselves. */
void
launcher_register(void)
{
	BackgroundWorker launcher = make_worker("tandem_launcher_main", (Datum) 0);

	if (!process_shared_preload_libraries_in_progress)
		return;
	preloaded = true;

	/* What we committed inside pg_upgrade would be lost, or corrupt the new cluster. */
	if (IsBinaryUpgrade)
		return;
	launcher.bgw_restart_time = 1;
	RegisterBackgroundWorker(&launcher);
}

static List *
list_databases(void)
{
	List *databases = NIL;
	Relation catalog;
	SysScanDesc scan;
	HeapTuple tuple;

	catalog_begin();
	catalog = table_open(DatabaseRelationId, AccessShareLock);
	scan = systable_beginscan(catalog, InvalidOid, false, NULL, 0, NULL);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_database database = (Form_pg_database) GETSTRUCT(tuple);

		if (database->datallowconn && !database->datistemplate)
			databases = lappend_oid(databases, database->oid);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	catalog_commit();
	return databases;
}

void
tandem_launcher_main(Datum unused)
{
	ListCell *cell;

	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);
	foreach(cell, list_databases())
	{
		BackgroundWorker starter = make_worker("tandem_starter_main", ObjectIdGetDatum(lfirst_oid(cell)));
		BackgroundWorkerHandle *handle;

		starter.bgw_notify_pid = MyProcPid;
		while (!RegisterDynamicBackgroundWorker(&starter, &handle))
			sleep_interruptibly(RETRY_MS);
		(void) WaitForBackgroundWorkerShutdown(handle);
	}
}

bool
database_has_extension(void)
{
	bool has;

	catalog_begin();
	has = OidIsValid(get_extension_oid("pg_tandem", true));
	catalog_commit();
	return has;
}

void
tandem_starter_main(Datum database)
{
	CatalogResult *streams;

	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	bgworker_connect(DatumGetObjectId(database), InvalidOid);
	if (!database_has_extension())
		return;

	streams = catalog_query_any_version("SELECT stream_id, owner::oid, name FROM tandem.stream"
										" WHERE home = (TABLE tandem.home)",
										0);
	for (int row = 0; row < streams->count; row++)
		if (!stream_launch_worker(text_to_int(streams->values[row][0]), text_to_int(streams->values[row][1])))
			ereport(WARNING,
					(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
					 errmsg("no background worker slot is free for pg_tandem stream \"%s\"", streams->values[row][2]),
					 errhint("Raise max_worker_processes, or call tandem.resume_stream() when one is.")));
	database_found_hook();
}
