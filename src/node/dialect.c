/*-------------------------------------------------------------------------
 * dialect.c
 *	  The faults of PostgreSQL that matter to us, and the minor releases that fixed them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "node/dialect.h"

/*
 * Is a node older than the release that fixed a fault?  "releases" has that release for each major
 * version that had the fault, and ends with zero.
 */
static bool
predates(const Remote *remote, const int *releases)
{
	for (; *releases != 0; releases++)
		if (remote->version / 10000 == *releases / 10000)
			return remote->version < *releases;
	return false;
}

/* Does its WAL sender refuse several statements in one message? */
bool
remote_walsender_refuses_scripts(const Remote *remote)
{
	return predates(remote, (const int[]) {120010, 130006, 140002, 0});
}

/* Does it send an update without the row's key, if that is unchanged and stored out of line? */
bool
remote_omits_toasted_keys(const Remote *remote)
{
	return predates(remote, (const int[]) {120010, 130006, 140002, 0});
}

/*
 * Can its WAL sender go on taking a table for unpublished, after it has been published?  That
 * happens if a transaction was writing to the table at the time.  Version 12 was never fixed.
 */
bool
remote_overlooks_publishing(const Remote *remote)
{
	return predates(remote, (const int[]) {129999, 130021, 140018, 150013, 160009, 170005, 0});
}

/* Return the sentence that says how a connection's role can get the replica role. */
char *
remote_replica_role_hint(const Remote *remote)
{
	if (remote->version >= 150000)
		return "Let the role set session_replication_role.";
	return psprintf("Before PostgreSQL 15, a superuser must run ALTER ROLE %s IN DATABASE %s "
					"SET session_replication_role = replica there.",
					quote_identifier(PQuser(remote->conn)), quote_identifier(PQdb(remote->conn)));
}
