/*-------------------------------------------------------------------------
 * notebook.c
 *	  Use the tables whose contents only make plans better.
 *
 * Durations and boundary keys are never worth a wait: the transaction in the
 * way may be that of the job's own caller.  So their tables have no unique
 * index.  A writer deletes the old rows that nobody has locked and adds its
 * own, and readers take the newest.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "storage/lmgr.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"

#include "base/catalog.h"
#include "plan/notebook.h"

static void
set_local(const char *name, const char *value)
{
	(void) set_config_option(name, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0, false);
}

bool
notebook_open(const char *table, LOCKMODE mode)
{
	bool own_transaction = !IsTransactionState();

	catalog_begin();
	if (own_transaction)
	{
		/* A concurrent change must not be a serialization failure. */
		XactIsoLevel = XACT_READ_COMMITTED;

		/* There is one commit for each table of a job, and none is precious. */
		set_local("synchronous_commit", "off");
	}
	if (ConditionalLockRelationOid(get_relname_relid(table, get_namespace_oid("tandem", false)), mode))
		return true;
	catalog_commit();
	return false;
}
