/*-------------------------------------------------------------------------
 * lock_conflicts.c
 *	  Describe conflicts over a node's table locks, for messages.
 *
 * Unlike blockers.c, this asks on the caller's own connection, which must not be busy.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "node/blockers.h"
#include "node/dialect.h"
#include "node/remote_internal.h"

/*
 * Return a sentence that says who holds or awaits an exclusive lock on one of some tables, and so
 * keeps readers out; or NULL if nobody does.  "oids" is an array literal, or NULL for any
 * permanent or unlogged table of the database.
 */
char *
blockers_describe_exclusive_lock(Remote *remote, const char *oids)
{
	PGresult *result = remote_query(
		remote,
		"SELECT format('An exclusive lock on %s is %s by %s.', relation::regclass,"
		"  CASE WHEN granted THEN 'held' ELSE 'awaited' END, " DESCRIBE_PROCESS_SQL ")"
		" FROM pg_locks p WHERE mode = 'AccessExclusiveLock' AND locktype = 'relation'"
		"  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
		"  AND coalesce(relation = ANY ($1::oid[]),"
		"   relation IN (SELECT oid FROM pg_class WHERE relkind IN ('r', 'p')"
		" AND relpersistence <> 't'))"
		" ORDER BY granted DESC LIMIT 1",
		1, oids);

	return PQntuples(result) == 0 ? NULL : remote_text(result, 0, 0);
}

/*
 * Return a clause that says who has waited longest for one of this connection's table locks, or
 * NULL if nobody is waiting.
 */
char *
blockers_describe_waiter(Remote *remote)
{
	/* The connection is in a long transaction, in which pg_stat_activity would stand still. */
	PGresult *result = remote_exec(
		remote,
		"SELECT pg_stat_clear_snapshot();"
		"SELECT format('%s is waiting to lock %s', " DESCRIBE_PROCESS_SQL ", relation::regclass)"
		" FROM pg_locks p WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))"
		" AND relation IS NOT NULL ORDER BY " NEWER_COLUMN("p", "waitstart", "0") " LIMIT 1");

	return PQntuples(result) == 0 ? NULL : remote_text(result, 0, 0);
}
