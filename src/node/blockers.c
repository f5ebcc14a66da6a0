/*-------------------------------------------------------------------------
 * blockers.c
 *	  Name the sessions that a connection is waiting for.
 *
 * No server can see a deadlock that passes through one of our connections, as when a worker
 * waits for a lock of the session that is waiting for the job.  So we look into a wait that
 * lasts, through a probe.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "node/blockers.h"
#include "node/remote_internal.h"

static void report_to_session(const Remote *remote, const char *who, List *local_pids);

BlockersHook blockers_hook = report_to_session;
int blockers_caller_pid = 0;
void (*long_wait_hook)(void) = NULL;

/*
 * Raise the error for work that is blocked by the very transaction that waits for it.  "what" is
 * the subject of the message, such as "job 7".
 */
void
blockers_raise_self_deadlock(const char *what)
{
	ereport(ERROR,
			(errcode(ERRCODE_T_R_DEADLOCK_DETECTED),
			 errmsg("%s is waiting for a lock that the calling transaction holds", what),
			 errdetail("pg_tandem works through connections of its own, which cannot share this "
					   "transaction's locks."),
			 errhint("COMMIT before the call.")));
	pg_unreachable();
}

/* This is the default blockers_hook, for a process whose messages reach the user's session. */
static void
report_to_session(const Remote *remote, const char *who, List *local_pids)
{
	if (list_member_int(local_pids, blockers_caller_pid != 0 ? blockers_caller_pid : MyProcPid))
		blockers_raise_self_deadlock(psprintf("node \"%s\"", remote->node->name));
	ereport(NOTICE, (errmsg("waiting on node \"%s\" for %s", remote->node->name, who)));
}

/*
 * Return an SQL condition that is true only on the server that we run in, which it knows by its
 * start time.  Where it is true, a node's pids are those of our own processes.
 */
char *
this_server_sql(void)
{
	int64 epoch_offset = (int64) (POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE) * USECS_PER_DAY;

	return psprintf("extract(epoch FROM pg_postmaster_start_time()) * 1000000 = " INT64_FORMAT,
					PgStartTime + epoch_offset);
}

/*
 * Find the sessions that block the connection, directly or through others, and pass them to
 * blockers_hook, which may raise an error.  Sessions of our own job or stream, which have our
 * application_name, do not count.  Returns whether there are any; false if the probe fails.
 */
bool
blockers_report(Remote *remote)
{
	char pid[16];

	snprintf(pid, sizeof(pid), "%d", remote->pid);
	return blockers_report_for_pid(remote, pid);
}

/* Like blockers_report(), for the process of the same server whose pid an SQL expression gives. */
bool
blockers_report_for_pid(Remote *remote, const char *pid_sql)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem probe",
												  ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Remote *probe = remote_connect_probe(remote, false, NULL);
	PGresult *result = NULL;
	List *names = NIL;
	List *local_pids = NIL;

	if (probe != NULL)
		result = probe_try(
			probe,
			psprintf("WITH RECURSIVE p(pid) AS (SELECT unnest(pg_blocking_pids(%s))"
					 "  UNION SELECT unnest(pg_blocking_pids(pid)) FROM p)"
					 " SELECT pid, %s, %s"
					 " FROM p WHERE pid NOT IN (SELECT pid FROM pg_stat_activity"
					 "  WHERE application_name = current_setting('application_name')) ORDER BY pid",
					 pid_sql, DESCRIBE_PROCESS_SQL, this_server_sql()));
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
