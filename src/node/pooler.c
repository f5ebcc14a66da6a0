/*-------------------------------------------------------------------------
 * pooler.c
 *	  Refuse a pooler that would hand our session to other clients.
 *
 * Our settings, locks and snapshots outlast a transaction.  A pooler in transaction or
 * statement mode would leave them to the application, which might then write past its
 * foreign keys.  No pooler tells a client its mode, so we find out by asking for the
 * server process's pid, which leaves nothing behind.
 *
 * In session mode a client always gets the same process, and a second client never gets
 * that one.  In the other modes the two are served alike.  Then an idle pool gives both
 * the same process, and a busy one, or one that takes turns, soon gives the first another.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "storage/latch.h"
#include "utils/timestamp.h"

#include "node/remote_internal.h"

/*
 * The order in which our connection ("o") and the other one ("x") ask for their pids.  It has
 * no period, so a pool that hands out its processes in turn cannot fall in step with it.
 */
#define TURNS "oxooxxoxxxooxo"

/* How long the other connection may wait for a server process before we go on without it. */
#define OTHER_TIMEOUT_MS 1000

/* Linux gives out no higher pid, and other systems stay far below. */
#define MAX_PID (1 << 22)

/*
 * The isolation level is set because a default of SERIALIZABLE could wait, and fails on a
 * standby.
 */
#define PID_SQL "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT pg_catalog.pg_backend_pid()"

/* Did the node give a pid on connecting that only a pooler or a proxy would make up? */
bool
pooler_is_evident(const Remote *remote)
{
	return PQbackendPID(remote->conn) <= 0 || PQbackendPID(remote->conn) > MAX_PID;
}

/*
 * Return a statement that fails with a division by zero if there is a pooler in between, that
 * is, if the pid that we were given on connecting is not the server's.  It runs before the
 * search path is pinned, so every name in it is qualified.
 */
char *
pooler_guard_sql(const Remote *remote)
{
	return psprintf("SELECT 1 OPERATOR(pg_catalog./)"
					" (pg_catalog.pg_backend_pid() OPERATOR(pg_catalog.=) %d)::pg_catalog.int4",
					PQbackendPID(remote->conn));
}

/*
 * Wait for the connection's next result to arrive, and return whether it did in time.  A lost
 * connection counts as an answer.
 */
static bool
answers_within(Remote *remote, long milliseconds)
{
	TimestampTz end = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), milliseconds);

	while (PQconsumeInput(remote->conn) && PQisBusy(remote->conn))
	{
		long left = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), end);

		if (left <= 0)
			return false;
		(void) wait_for_event(PQsocket(remote->conn), WL_SOCKET_READABLE, left);
	}
	return true;
}

/*
 * Have both connections ask for their server process's pid, in turns.  Return false if ours
 * changes, or if the other ever gets ours.  This sets remote->pid, which must be zero at first.
 */
static bool
keeps_sessions_apart(Remote *remote, Remote *other)
{
	bool other_waits = false;

	for (const char *turn = TURNS; *turn != '\0'; turn++)
	{
		if (*turn == 'o')
		{
			int pid = remote_int(remote_exec(remote, PID_SQL), 0, 0);

			if (remote->pid != 0 && pid != remote->pid)
				return false;
			remote->pid = pid;
			continue;
		}

		/* If the pool is full and yet we are served, our process is kept for us. */
		if (!other_waits)
			remote_send(other, PID_SQL);
		other_waits = !answers_within(other, other_waits ? 0 : OTHER_TIMEOUT_MS);
		if (!other_waits && remote_int(remote_finish(other), 0, 0) == remote->pid)
			return false;
	}
	return true;
}

/*
 * Raise an error unless the pooler that "remote" leads to is in session mode.  "other" is a
 * second connection to the same endpoint, which this closes.  Both must be new.
 */
void
pooler_require_session_mode(Remote *remote, Remote *other)
{
	bool apart;

	remote->pid = 0;
	apart = keeps_sessions_apart(remote, other);
	remote_close(other);
	if (!apart)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("node \"%s\" leads to a pooler in transaction or statement mode",
						remote->node->name),
				 errdetail("The settings and locks of pg_tandem's sessions would pass"
						   " to the pooler's other clients."),
				 errhint("Use tandem.alter_node() to connect to the server directly,"
						 " or to a pool in session mode.")));
	remote->is_pooled = true;
}
