/*-------------------------------------------------------------------------
 * databases.c
 *	  Refuse to drop a database that has streams.
 *
 * Their slots would stay on their sources.  DROP DATABASE fires no event trigger and
 * runs in another database, so this is a hook, which needs the library preloaded, and
 * a short-lived process looks inside.  Without preloading, a stream's worker holds the
 * command up for as long as it runs; see stream/worker/main.c.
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

#include "base/catalog.h"
#include "guard/databases.h"
#include "job/job.h"
#include "stream/common/common.h"

PGDLLEXPORT void tandem_database_probe_main(Datum segment_handle);

typedef struct Probe
{
	Oid database;
	char stream[NAMEDATALEN]; /* empty if it has none */
	char owner[NAMEDATALEN];
} Probe;

static ProcessUtility_hook_type next_hook = NULL;

void
tandem_database_probe_main(Datum segment_handle)
{
	dsm_segment *segment;
	Probe *probe;
	CatalogResult *streams;

	pqsignal(SIGTERM, die);
	if ((segment = bgworker_attach_segment(segment_handle)) == NULL)
		return;
	probe = dsm_segment_address(segment);
	BackgroundWorkerInitializeConnectionByOid(probe->database, InvalidOid,
											  BGWORKER_BYPASS_ALLOWCONN);
	if (!database_has_extension())
		return;
	streams = catalog_query_any_version("SELECT name, pg_get_userbyid(owner) FROM tandem.stream"
										" WHERE home = (TABLE tandem.home) ORDER BY 1 LIMIT 1",
										0);
	if (streams->count == 0)
		return;
	strlcpy(probe->owner, streams->values[0][1], NAMEDATALEN);
	strlcpy(probe->stream, streams->values[0][0], NAMEDATALEN);
}

/* A caller who may not drop the database is left to PostgreSQL's refusal, and learns nothing. */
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

/* A database that cannot be looked into, such as one that is half dropped, must stay droppable. */
static void
guard_database(const char *name)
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

static void
process_utility(PlannedStmt *statement, const char *text, bool read_only_tree,
				ProcessUtilityContext context, ParamListInfo params, QueryEnvironment *environment,
				DestReceiver *receiver, QueryCompletion *completion)
{
	if (IsA(statement->utilityStmt, DropdbStmt) && context == PROCESS_UTILITY_TOPLEVEL &&
		!IsTransactionBlock() && IsUnderPostmaster && !RecoveryInProgress())
		guard_database(castNode(DropdbStmt, statement->utilityStmt)->dbname);
	(next_hook != NULL ? next_hook : standard_ProcessUtility)(
		statement, text, read_only_tree, context, params, environment, receiver, completion);
}

void
databases_install_guard(void)
{
	if (!process_shared_preload_libraries_in_progress || IsBinaryUpgrade)
		return;
	next_hook = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
}
