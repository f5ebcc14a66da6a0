/*-------------------------------------------------------------------------
 * blockers.c
 *	  Name the sessions that a connection is waiting for.
 *
 * No server can see a deadlock that passes through one of our connections, such
 * as a worker that waits for a lock of the session that waits for the job.  So a
 * wait that lasts is looked into from a second connection.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "node/blockers.h"

/* Describes the process "p.pid".  Its statement is left out: it may hold a password. */
#define WHO                                                                                \
	"CASE WHEN coalesce(p.pid, 0) = 0 THEN 'a prepared transaction'"                       \
	" ELSE format('process %%s (%%s)', p.pid, (SELECT concat_ws(', ', 'role ' || usename," \
	"  nullif(application_name, ''), state) FROM pg_stat_activity a WHERE a.pid = p.pid)) END"

static void tell_session(const Remote *remote, const char *who, List *local_pids);

BlockersHook blockers_hook = tell_session;
int blockers_caller_pid = 0;
void (*long_wait_hook)(void) = NULL;

void
blockers_raise_self_deadlock(const char *what)
{
	ereport(ERROR,
			(errcode(ERRCODE_T_R_DEADLOCK_DETECTED),
			 errmsg("%s is waiting for a lock that the calling transaction holds", what),
			 errdetail("pg_tandem works through connections of its own, which cannot share this transaction's locks."),
			 errhint("COMMIT before the call.")));
	pg_unreachable();
}

static void
tell_session(const Remote *remote, const char *who, List *local_pids)
{
	if (list_member_int(local_pids, blockers_caller_pid != 0 ? blockers_caller_pid : MyProcPid))
		blockers_raise_self_deadlock(psprintf("node \"%s\"", remote->node->name));
	ereport(NOTICE, (errmsg("waiting on node \"%s\" for %s", remote->node->name, who)));
}

/* A condition that holds only on this server, whose pids then are those of our processes. */
char *
this_server_sql(void)
{
	return psprintf("extract(epoch FROM pg_postmaster_start_time()) * 1000000 = " INT64_FORMAT,
					PgStartTime + (int64) (POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE) * USECS_PER_DAY);
}

/* Tell the hook if the connection waits for anybody but its own job.  Returns whether it does. */
bool
blockers_report(Remote *remote)
{
	char pid[16];

	snprintf(pid, sizeof(pid), "%d", remote->pid);
	return blockers_report_for_pid(remote, pid);
}

/* The same for another process of the connection's node, whose pid an SQL expression gives. */
bool
blockers_report_for_pid(Remote *remote, const char *pid_sql)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem probe", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Remote *probe = remote_connect_probe(remote, false, NULL);
	PGresult *result = NULL;
	List *names = NIL;
	List *local_pids = NIL;

	if (probe != NULL)
		result = remote_try(
			probe,
			psprintf("WITH RECURSIVE p(pid) AS (SELECT unnest(pg_blocking_pids(%s))"
					 "  UNION SELECT unnest(pg_blocking_pids(pid)) FROM p)"
					 " SELECT pid, " WHO ", %s"
					 " FROM p WHERE pid NOT IN (SELECT pid FROM pg_stat_activity"
					 "  WHERE application_name = current_setting('application_name')) ORDER BY pid",
					 pid_sql, this_server_sql()));
	for (int row = 0; row < PQntuples(result); row++)
	{
		names = lappend(names, sanitize_text(PQgetvalue(result, row, 1)));
		if (remote_bool(result, row, 2))
			local_pids = lappend_int(local_pids, remote_int(result, row, 0));
	}
	if (names != NIL)
		blockers_hook(remote, join_text(names, " and "), local_pids);
	if (long_wait_hook != NULL)
		long_wait_hook();

	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return names != NIL;
}

/*
 * Who keeps readers out of some tables, as a sentence; NULL if nobody does.
 * "oids" is an array, or NULL for any table of the database.
 */
char *
blockers_describe_exclusive_lock(Remote *remote, const char *oids)
{
	PGresult *result = remote_query(
		remote,
		psprintf("SELECT format('An exclusive lock on %%s is %%s by %%s.', relation::regclass,"
				 "  CASE WHEN granted THEN 'held' ELSE 'awaited' END, " WHO ")"
				 " FROM pg_locks p WHERE mode = 'AccessExclusiveLock' AND locktype = 'relation'"
				 "  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
				 "  AND coalesce(relation = ANY ($1::oid[]),"
				 "   relation IN (SELECT oid FROM pg_class WHERE relkind IN ('r', 'p') AND relpersistence <> 't'))"
				 " ORDER BY granted DESC LIMIT 1"),
		1, oids);

	return PQntuples(result) == 0 ? NULL : remote_text(result, 0, 0);
}

/* Who is waiting for this connection's locks; NULL if nobody is. */
char *
blockers_describe_waiter(Remote *remote)
{
	PGresult *result = remote_exec(
		remote,
		psprintf("SELECT pg_stat_clear_snapshot();"
				 "SELECT format('%%s is waiting to lock %%s', " WHO ", relation::regclass) FROM pg_locks p"
				 " WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid)) AND relation IS NOT NULL"
				 " ORDER BY waitstart LIMIT 1"));

	return PQntuples(result) == 0 ? NULL : remote_text(result, 0, 0);
}
