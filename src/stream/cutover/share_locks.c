/*-------------------------------------------------------------------------
 * share_locks.c
 *	  Make sure that nobody writes to some tables, without ever blocking a writer for long.
 *
 * The session that holds the SHARE locks runs a DO block, the "guard", which polls
 * pg_locks and raises an error when it sees a writer.  That aborts the transaction
 * and releases the locks.  The guard runs on the source, so the application is not
 * kept waiting whatever becomes of this backend or of the network in between.
 *
 * The guard never returns otherwise.  So the locks are held for as long as its
 * connection is busy.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/fiber.h"
#include "base/text.h"
#include "node/blockers.h"
#include "stream/cutover/share_locks.h"

#define POLL_MS 10
#define BLOCKERS_CHECK_MS 1500

/* The guard reads all of the server's locks, so it pauses longer for each so many tables. */
#define GUARD_PAUSE_MS 20
#define TABLES_PER_GUARD_PAUSE 1000

/* How long we wait for a transaction that is writing to end, while nobody queues behind us. */
#define WRITER_TIMEOUT_MS 1000

/* How long we wait for a vacuum.  Autovacuum is cancelled only after deadlock_timeout. */
#define VACUUM_TIMEOUT_MS 5000

/*
 * A format for the query that lists the locks which conflict with ours, the worst first.  Its
 * arguments are an array of table OIDs and a further condition.  The description of a lock's holder
 * leaves out its statement, which may contain a password.
 */
#define CONFLICTS_SQL                                                                       \
	"SELECT format('Table %%s is %%s by %%s.', relation::regclass,"                         \
	"   CASE WHEN NOT granted THEN 'about to be written'"                                   \
	"    WHEN writes THEN 'being written' ELSE 'locked' END,"                               \
	"   CASE WHEN pid IS NULL THEN (SELECT format('prepared transaction %%L', gid)"         \
	"     FROM pg_prepared_xacts JOIN pg_locks x ON transactionid = transaction"            \
	"     WHERE x.virtualtransaction = l.virtualtransaction)"                               \
	"    ELSE format('process %%s (%%s)', pid, (SELECT concat_ws(', ', 'role ' || usename," \
	"      nullif(application_name, ''), host(client_addr))"                                \
	"     FROM pg_stat_activity a WHERE a.pid = l.pid))"                                    \
	"   END) AS who, granted, writes, pid"                                                  \
	" FROM (SELECT *, mode <> 'ShareUpdateExclusiveLock' AS writes FROM pg_locks) l"        \
	" WHERE mode ~ 'Exclusive' AND locktype = 'relation'"                                   \
	"  AND relation = ANY ('%s'::oid[]) AND (%s)"                                           \
	"  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"     \
	" ORDER BY granted, writes DESC"

/* The columns of CONFLICTS_SQL. */
enum
{
	CONFLICT_DESCRIPTION,
	CONFLICT_GRANTED,
	CONFLICT_WRITES, /* false for a lock such as VACUUM's, under which no row changes */
	CONFLICT_PID
};

/*
 * A format for the guard.  Its arguments are the query for writers, and the pause.  It sends a
 * message when it starts and every few seconds, which fails if we have gone.  A server before
 * version 14 has no other way to notice that.
 */
#define GUARD_SQL                                                               \
	"DO $guard$ DECLARE writer record; turn bigint := 0; BEGIN LOOP"            \
	" FOR writer IN %s LOOP RAISE EXCEPTION '%%', writer.who; END LOOP;"        \
	" IF turn %% 250 = 0 THEN RAISE INFO 'guarding'; END IF; turn := turn + 1;" \
	" PERFORM pg_sleep(%d / 1000.0); END LOOP; END $guard$"

static char *
conflicts_sql(const ShareLocks *locks, const char *condition)
{
	return psprintf(CONFLICTS_SQL, tables_oid_array(locks->tables), condition);
}

/* Give up the cutover.  "detail" is a sentence that says who is in the way. */
static void
raise_tables_in_use(const ShareLocks *locks, const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_IN_USE),
			 errmsg("cannot cut over while the stream's tables on node \"%s\" are in use",
					locks->observer->node->name),
			 errdetail_internal("%s", detail),
			 errhint("Stop whatever writes to them, and call again. The stream goes on.")));
}

/* Is a statement still running on a connection?  This does not wait.  A lost one gives false. */
static bool
is_busy(const Remote *remote)
{
	return PQconsumeInput(remote->conn) && PQisBusy(remote->conn);
}

/* Does the node turn out to be the server that this backend runs on? */
static bool
is_this_server(const ShareLocks *locks)
{
	return remote_bool(remote_exec(locks->observer, psprintf("SELECT %s", this_server_sql())), 0,
					   0);
}

/*
 * Raise an error unless it is worth waiting longer for our locks, as we have been doing since
 * "since".  It is not if a writer has queued behind us, if a holder takes too long, or if the
 * holder is the caller's own transaction.
 */
static void
check_can_keep_waiting(const ShareLocks *locks, TimestampTz since)
{
	PGresult *held = remote_exec(locks->observer, conflicts_sql(locks, "granted OR writes"));

	for (int row = 0; row < PQntuples(held); row++)
	{
		bool writes = remote_bool(held, row, CONFLICT_WRITES);
		int timeout = writes ? WRITER_TIMEOUT_MS : VACUUM_TIMEOUT_MS;

		if (remote_int(held, row, CONFLICT_PID) == MyProcPid && is_this_server(locks))
			blockers_raise_self_deadlock("the cutover");
		if (!remote_bool(held, row, CONFLICT_GRANTED) ||
			TimestampDifferenceExceeds(since, GetCurrentTimestamp(), timeout))
			raise_tables_in_use(locks, sanitize_text(PQgetvalue(held, row, CONFLICT_DESCRIPTION)));
	}
}

/*
 * Lock the tables, and watch the wait through the other connection.  The lock_timeout is only a
 * backstop, for the case that this backend stops watching.
 */
static void
lock_tables(ShareLocks *locks)
{
	MemoryContext poll =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem poll", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(poll);
	TimestampTz since = GetCurrentTimestamp();
	List *names = NIL;
	ListCell *cell;

	foreach(cell, locks->tables)
		names = lappend(names, ((TableInfo *) lfirst(cell))->only);
	remote_send(locks->locker, psprintf("SET LOCAL lock_timeout = %d; LOCK TABLE %s IN SHARE MODE",
										2 * VACUUM_TIMEOUT_MS, join_text(names, ", ")));
	for (;; MemoryContextReset(poll))
	{
		(void) wait_for_event(PQsocket(locks->locker->conn), WL_SOCKET_READABLE, POLL_MS);
		if (!is_busy(locks->locker))
			break;
		check_can_keep_waiting(locks, since);
	}
	(void) remote_finish(locks->locker);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(poll);
}

/* Wait for the guard's first message.  A cancel request that came before it would be lost. */
static void
wait_for_guard(const ShareLocks *locks)
{
	TimestampTz since = GetCurrentTimestamp();

	while (wait_for_event(PQsocket(locks->locker->conn), WL_SOCKET_READABLE, POLL_MS) == 0)
		if (TimestampDifferenceExceeds(since, GetCurrentTimestamp(), WRITER_TIMEOUT_MS))
			return;
}

/*
 * Lock some tables of the observer's node and start the guard, or raise an error that says who is
 * in the way.  The caller must call share_locks_release() in either case.
 */
void
share_locks_acquire(ShareLocks *locks, Remote *observer, List *tables)
{
	int pause = GUARD_PAUSE_MS * Max(list_length(tables) / TABLES_PER_GUARD_PAUSE, 1);

	locks->observer = observer;
	locks->tables = tables;
	locks->locker = remote_connect(observer->node);
	(void) remote_exec(locks->locker, "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE");
	if (tables != NIL)
		lock_tables(locks);
	remote_send(locks->locker, psprintf(GUARD_SQL, conflicts_sql(locks, "writes"), pause));
	wait_for_guard(locks);
}

/*
 * Return a sentence that says why the locks are lost, or NULL if we have not heard that they are.
 * This consumes the guard's result, so the reason can be had only once.
 */
char *
share_locks_broken_reason(ShareLocks *locks)
{
	PGresult *result;
	const char *message;

	if (locks->locker == NULL || is_busy(locks->locker))
		return NULL;
	result = remote_try_finish(locks->locker);
	message = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY));
	if (remote_sqlstate(result) == ERRCODE_RAISE_EXCEPTION)
		return pstrdup(message);
	return psprintf("The session that kept writers out has ended: %s.",
					message != NULL ? message : "connection lost");
}

/* Raise an error if we have heard that the locks are lost.  This costs no round trip. */
void
share_locks_check(ShareLocks *locks)
{
	char *reason = share_locks_broken_reason(locks);

	if (reason != NULL)
		raise_tables_in_use(locks, reason);
}

/* Run SQL that may take long, on any node, and raise an error as soon as the locks are lost. */
void
share_locks_run(ShareLocks *locks, Remote *remote, const char *sql)
{
	TimestampTz checked_at = GetCurrentTimestamp();

	remote_send(remote, sql);
	while (is_busy(remote))
	{
		share_locks_check(locks);
		if (TimestampDifferenceExceeds(checked_at, GetCurrentTimestamp(), BLOCKERS_CHECK_MS))
		{
			(void) blockers_report(remote);
			checked_at = GetCurrentTimestamp();
		}
		(void) wait_for_event(PQsocket(remote->conn), WL_SOCKET_READABLE, POLL_MS);
	}
	(void) remote_finish(remote);
}

/*
 * Raise an error unless the node itself says that our locks are still held and that no writer
 * waits.  Use this before a step that cannot be undone.  share_locks_check() is not enough there,
 * because the guard's error may not have reached us.
 */
void
share_locks_confirm(ShareLocks *locks)
{
	PGresult *writers = remote_exec(locks->observer, conflicts_sql(locks, "writes"));
	PGresult *held = remote_query(
		locks->observer,
		"SELECT count(*) FROM pg_locks"
		" WHERE pid = $1::int AND mode = 'ShareLock' AND locktype = 'relation'",
		1, int_text(locks->locker->pid));

	if (PQntuples(writers) > 0)
		raise_tables_in_use(locks, sanitize_text(PQgetvalue(writers, 0, CONFLICT_DESCRIPTION)));
	share_locks_check(locks);
	if (remote_int(held, 0, 0) < list_length(locks->tables))
		raise_tables_in_use(locks, "The session that kept writers out has lost its locks.");
}

/*
 * Release the locks by closing their connection.  This may be called twice.
 */
void
share_locks_release(ShareLocks *locks)
{
	if (locks->locker != NULL)
		remote_close(locks->locker);
	locks->locker = NULL;
}
