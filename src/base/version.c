/*-------------------------------------------------------------------------
 * version.c
 *	  Check that the library and the extension's SQL objects are of one version.
 *
 * Installing a new version replaces the library at once, while each database keeps
 * its tables and function signatures until ALTER EXTENSION UPDATE.  In between, calls
 * are refused, workers wait, and event triggers keep off the extension's tables.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/indexing.h"
#include "catalog/pg_extension.h"
#include "commands/extension.h"
#include "executor/spi.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "base/catalog.h"
#include "base/fiber.h"
#include "base/version.h"

PG_FUNCTION_INFO_V1(tandem_library_version);
PG_FUNCTION_INFO_V1(tandem_run_outside_script);

#define UPDATE_POLL_MS 250

/* SQL function: return the version of the library that this session has loaded. */
Datum
tandem_library_version(PG_FUNCTION_ARGS)
{
	PG_RETURN_TEXT_P(cstring_to_text(TANDEM_VERSION));
}

/*
 * SQL function for update scripts: run a statement as if the user had run it.  Within the
 * script, a GRANT would be recorded as an initial privilege, which pg_dump leaves out.
 */
Datum
tandem_run_outside_script(PG_FUNCTION_ARGS)
{
	bool was_creating = creating_extension;

	PG_TRY();
	{
		creating_extension = false;
		SPI_connect();
		if (SPI_execute(text_to_cstring(PG_GETARG_TEXT_PP(0)), false, 0) < 0)
			elog(ERROR, "could not run a statement of the update script");
		SPI_finish();
	}
	PG_FINALLY();
	{
		creating_extension = was_creating;
	}
	PG_END_TRY();
	PG_RETURN_VOID();
}

/*
 * Return the extension's version in this database if the library cannot work with it,
 * and NULL if it can or there is no extension.
 */
static char *
mismatched_version(void)
{
	char *other = NULL;
	Relation catalog;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	catalog_begin();
	catalog = table_open(ExtensionRelationId, AccessShareLock);
	ScanKeyInit(&key, Anum_pg_extension_extname, BTEqualStrategyNumber, F_NAMEEQ,
				CStringGetDatum("pg_tandem"));
	scan = systable_beginscan(catalog, ExtensionNameIndexId, true, NULL, 1, &key);
	if (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		bool is_null;
		char *version = TextDatumGetCString(heap_getattr(tuple, Anum_pg_extension_extversion,
														 RelationGetDescr(catalog), &is_null));

		if (strcmp(version, TANDEM_VERSION) != 0)
			other = version;
		else
			pfree(version);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	catalog_commit();
	return other;
}

/*
 * Can the library work with the extension's objects now?  This is for event triggers, which
 * must not fail a user's statement on that account.  The answer is no while one of our scripts
 * runs, since pg_extension then already shows the version that the objects have yet to reach.
 */
bool
version_is_current(void)
{
	return mismatched_version() == NULL &&
		   !(creating_extension && CurrentExtensionObject == get_extension_oid("pg_tandem", true));
}

/* Report, at the given level, that the extension is at another version than the library. */
static void
report_mismatch(int level, const char *version)
{
	bool is_newer = strtod(version, NULL) > strtod(TANDEM_VERSION, NULL);

	ereport(level,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("extension pg_tandem is at version %s, but its library is version %s",
					version, TANDEM_VERSION),
			 is_newer ? errhint("Install version %s and reconnect. If the library is preloaded, "
								"restart the server.",
								version)
					  : errhint("Run ALTER EXTENSION pg_tandem UPDATE in this database.")));
}

/*
 * Raise an error unless the extension is at the library's version.  catalog_query() and the
 * functions that read text arguments call this, so every SQL function does.
 */
void
version_require(void)
{
	char *version = mismatched_version();

	if (version != NULL)
		report_mismatch(ERROR, version);
}

/*
 * Wait until the extension is at the library's version.  This is for a background worker that
 * is connected to its database and is not in a transaction.  It holds no lock while it waits,
 * so that ALTER EXTENSION UPDATE can run.
 */
void
version_wait_for_update(void)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem version",
												  ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	char *version = mismatched_version();

	if (version != NULL)
		report_mismatch(LOG, version);
	for (; !version_is_current(); MemoryContextReset(scratch))
		(void) wait_for_event(PGINVALID_SOCKET, 0, UPDATE_POLL_MS);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/*
 * Raise an error if a stored record has a later format than this library supports.  "what"
 * names the record, as in "job 7".
 */
void
version_require_format(int64 found, int supported, const char *what)
{
	if (found > supported)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("%s was written by a newer version of pg_tandem", what),
				 errdetail("It has format " INT64_FORMAT ", and version %s reads formats up to %d.",
						   found, TANDEM_VERSION, supported),
				 errhint("Install the version that wrote it, or a later one.")));
}
