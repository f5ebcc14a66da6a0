/*-------------------------------------------------------------------------
 * databases.c
 *	  Refuse to drop a database that has streams.
 *
 * Their replication slots would stay on their sources.  DROP DATABASE fires no event trigger, so
 * this is a ProcessUtility hook, which needs the library to be preloaded.  The command runs in
 * another database, so a short-lived background worker looks for streams in the one to be dropped.
 *
 * Without preloading, a stream's worker holds up the command for as long as it runs; see
 * stream/worker/main.c.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "miscadmin.h"
#include "tcop/tcopprot.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/syscache.h"

#include "guard/internal.h"
#include "job/job.h"
#include "stream/common/common.h"

PGDLLEXPORT void tandem_database_probe_main(Datum segment_handle);

/* The question to the background worker and its answer, in shared memory. */
typedef struct Probe
{
	Oid database;
	char stream[NAMEDATALEN]; /* the name of one of its streams, or empty if it has none */
	char owner[NAMEDATALEN];  /* that stream's owner */
} Probe;

static ProcessUtility_hook_type prev_process_utility = NULL;

/* The entry point of the background worker.  The segment holds a Probe. */
void
tandem_database_probe_main(Datum segment_handle)
{
	dsm_segment *segment;
	Probe *probe;
	GuardedStream *stream;

	pqsignal(SIGTERM, die);
	if ((segment = bgworker_attach_segment(segment_handle)) == NULL)
		return;
	probe = dsm_segment_address(segment);
	BackgroundWorkerInitializeConnectionByOid(probe->database, InvalidOid,
											  BGWORKER_BYPASS_ALLOWCONN);
	if (!database_has_extension())
		return;
	stream = guard_find_any_stream();
	if (stream == NULL)
		return;
	strlcpy(probe->owner, stream->owner_name, NAMEDATALEN);
	strlcpy(probe->stream, stream->name, NAMEDATALEN);
}

/*
 * Would PostgreSQL let the current role drop this database?  If not, we leave the refusal to
 * PostgreSQL, so that the role learns nothing about the streams.
 */
static bool
may_drop(Oid database)
{
	HeapTuple tuple = SearchSysCache1(DATABASEOID, ObjectIdGetDatum(database));
	Oid owner;

	if (!HeapTupleIsValid(tuple))
		return false;
	owner = ((Form_pg_database) GETSTRUCT(tuple))->datdba;
	ReleaseSysCache(tuple);
	return database != MyDatabaseId && has_privs_of_role(GetUserId(), owner);
}

/*
 * Raise an error if a database has streams.  If the worker cannot be started or cannot connect, the
 * command goes ahead, because a database that is damaged or half dropped must stay droppable.
 */
static void
check_drop_database(const char *name)
{
	Probe probe = {.database = get_database_oid(name, true)};
	BackgroundWorkerHandle *handle;
	dsm_segment *segment;

	if (!may_drop(probe.database))
		return;
	segment = dsm_create(sizeof(Probe), 0);
	*(Probe *) dsm_segment_address(segment) = probe;
	handle = bgworker_launch("tandem_database_probe_main", "pg_tandem call", "pg_tandem call",
							 segment, 0);
	if (handle != NULL)
		(void) WaitForBackgroundWorkerShutdown(handle);
	probe = *(Probe *) dsm_segment_address(segment);
	dsm_detach(segment);

	if (*probe.stream != '\0')
		ereport(ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("cannot drop database \"%s\" while it has pg_tandem streams", name),
				 errdetail("The slot of stream \"%s\" of role \"%s\" would stay, "
						   "and fill its source's disk.",
						   probe.stream, probe.owner),
				 errhint("Use tandem.drop_stream() in that database first.")));
}

/*
 * The ProcessUtility hook.  It skips the cases in which DROP DATABASE would fail anyway, or no
 * background worker can run.
 */
static void
guard_process_utility(PlannedStmt *statement, const char *text, bool read_only_tree,
					  ProcessUtilityContext context, ParamListInfo params,
					  QueryEnvironment *environment, DestReceiver *receiver,
					  QueryCompletion *completion)
{
	if (IsA(statement->utilityStmt, DropdbStmt) && context == PROCESS_UTILITY_TOPLEVEL &&
		!IsTransactionBlock() && IsUnderPostmaster && !RecoveryInProgress())
		check_drop_database(castNode(DropdbStmt, statement->utilityStmt)->dbname);
	(prev_process_utility != NULL ? prev_process_utility : standard_ProcessUtility)(
		statement, text, read_only_tree, context, params, environment, receiver, completion);
}

/* Install the hook, if the library is being preloaded.  _PG_init() calls this. */
void
guard_install_drop_database_hook(void)
{
	if (!process_shared_preload_libraries_in_progress || IsBinaryUpgrade)
		return;
	prev_process_utility = ProcessUtility_hook;
	ProcessUtility_hook = guard_process_utility;
}
