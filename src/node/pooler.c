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

#include "base/fiber.h"
#include "node/pooler.h"

/* The order in which our connection and the other ask.  It has no period that a pool could have. */
#define TURNS "oxooxxoxxxooxo"

/* How long the other connection may wait for a server process before we go on without it. */
#define OTHER_PATIENCE_MS 1000

/* Linux gives out no higher pid, and other systems stay far below. */
#define MAX_PID (1 << 22)

/* A default of SERIALIZABLE could wait, and fails on a standby. */
#define PID_SQL "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT pg_catalog.pg_backend_pid()"

/* Did the node give a pid on connecting that only a pooler or a proxy would make up? */
bool
pooler_is_evident(const Remote *remote)
{
	return PQbackendPID(remote->conn) <= 0 || PQbackendPID(remote->conn) > MAX_PID;
}

/* A statement that fails with a division by zero if there is a pooler in between. */
char *
pooler_guard_sql(const Remote *remote)
{
	return psprintf("SELECT 1 OPERATOR(pg_catalog./)"
					" (pg_catalog.pg_backend_pid() OPERATOR(pg_catalog.=) %d)::pg_catalog.int4",
					PQbackendPID(remote->conn));
}

/* Does an answer begin to arrive in time?  A lost connection counts as one. */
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
		other_waits = !answers_within(other, other_waits ? 0 : OTHER_PATIENCE_MS);
		if (!other_waits && remote_int(remote_finish(other), 0, 0) == remote->pid)
			return false;
	}
	return true;
}

/* Both connections are new, and lead to the same place.  This closes the other. */
void
pooler_require_sessions(Remote *remote, Remote *other)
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

/*
 * Call this just before closing a connection to a pooler, which may have no reset query.  The
 * answer is not awaited: a pooler closes a server connection that is left busy or in a transaction.
 */
void
pooler_leave(Remote *remote)
{
	if (PQtransactionStatus(remote->conn) == PQTRANS_IDLE)
		(void) PQsendQueryParams(remote->conn, "DISCARD ALL", 0, NULL, NULL, NULL, NULL, 0);
}
