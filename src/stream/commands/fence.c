/*-------------------------------------------------------------------------
 * fence.c
 *	  Keep writers out of some tables, but give way as soon as one comes.
 *
 * The fence is a SHARE lock on each table.  The session that holds them looks out
 * for writers by itself and aborts when it sees one, so the application is not
 * kept waiting whatever becomes of us, or of our way to the source.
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
#include "stream/commands/fence.h"

#define POLL_MS 10
#define BLOCKERS_LOOK_MS 1500

/* The guard reads all of the server's locks, so it rests for longer where they are many. */
#define GUARD_PAUSE_MS 20
#define TABLES_PER_GUARD_PAUSE 1000

/* How long a transaction that is writing may take to end, while nobody else waits. */
#define WRITER_PATIENCE_MS 1000

/* Autovacuum gives way only after deadlock_timeout. */
#define VACUUM_PATIENCE_MS 5000

/* The locks that conflict with ours, worst first.  A statement is left out: it may hold a password. */
#define RIVALS_SQL                                                                                            \
	"SELECT format('Table %%s is %%s by %%s.', relation::regclass,"                                           \
	"   CASE WHEN NOT granted THEN 'about to be written' WHEN writes THEN 'being written' ELSE 'locked' END," \
	"   CASE WHEN pid IS NULL THEN (SELECT format('prepared transaction %%L', gid) FROM pg_prepared_xacts"    \
	"     JOIN pg_locks x ON transactionid = transaction WHERE x.virtualtransaction = l.virtualtransaction)"  \
	"    ELSE format('process %%s (%%s)', pid, (SELECT concat_ws(', ', 'role ' || usename,"                   \
	"     nullif(application_name, ''), host(client_addr)) FROM pg_stat_activity a WHERE a.pid = l.pid))"     \
	"   END) AS who, granted, writes, pid"                                                                    \
	" FROM (SELECT *, mode <> 'ShareUpdateExclusiveLock' AS writes FROM pg_locks) l"                          \
	" WHERE mode ~ 'Exclusive' AND locktype = 'relation' AND relation = ANY ('%s'::oid[]) AND (%s)"           \
	"  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"                       \
	" ORDER BY granted, writes DESC"

#define GUARD_SQL                                                      \
	"DO $guard$ DECLARE rival record; BEGIN LOOP"                      \
	" FOR rival IN %s LOOP RAISE EXCEPTION '%%', rival.who; END LOOP;" \
	" PERFORM pg_sleep(%d / 1000.0); END LOOP; END $guard$"

enum
{
	RIVAL_WHO,
	RIVAL_GRANTED,
	RIVAL_WRITES,
	RIVAL_PID
};

static void
refuse(const Fence *fence, const char *who)
{
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_IN_USE),
			 errmsg("cannot cut over while the stream's tables on node \"%s\" are in use", fence->watcher->node->name),
			 errdetail_internal("%s", who),
			 errhint("Stop whatever writes to them, and call again. The stream goes on.")));
}

static bool
holder_is_busy(const Fence *fence)
{
	return PQconsumeInput(fence->holder->conn) && PQisBusy(fence->holder->conn);
}

/* Raise an error unless the locks are worth waiting for some more. */
static void
judge_rivals(const Fence *fence, TimestampTz since)
{
	PGresult *rivals = remote_exec(fence->watcher, psprintf(RIVALS_SQL, tables_oid_array(fence->tables), "granted OR writes"));

	for (int row = 0; row < PQntuples(rivals); row++)
	{
		int patience = remote_bool(rivals, row, RIVAL_WRITES) ? WRITER_PATIENCE_MS : VACUUM_PATIENCE_MS;

		if (remote_int(rivals, row, RIVAL_PID) == MyProcPid && remote_bool(remote_exec(fence->watcher, psprintf("SELECT %s", this_server_sql())), 0, 0))
			blockers_raise_self_deadlock("the cutover");
		if (!remote_bool(rivals, row, RIVAL_GRANTED) || TimestampDifferenceExceeds(since, GetCurrentTimestamp(), patience))
			refuse(fence, sanitize_text(PQgetvalue(rivals, row, RIVAL_WHO)));
	}
}

static void
lock_tables(Fence *fence)
{
	MemoryContext poll = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem poll", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(poll);
	TimestampTz since = GetCurrentTimestamp();
	List *names = NIL;
	ListCell *cell;

	foreach(cell, fence->tables)
		names = lappend(names, ((TableInfo *) lfirst(cell))->only);
	remote_send(fence->holder, psprintf("SET LOCAL lock_timeout = %d; LOCK TABLE %s IN SHARE MODE", 2 * VACUUM_PATIENCE_MS, join_text(names, ", ")));
	for (;; MemoryContextReset(poll))
	{
		(void) wait_for_event(PQsocket(fence->holder->conn), WL_SOCKET_READABLE, POLL_MS);
		if (!holder_is_busy(fence))
			break;
		judge_rivals(fence, since);
	}
	(void) remote_finish(fence->holder);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(poll);
}

/* Take the locks, or raise an error that names who is in the way.  Call fence_lower() in either case. */
void
fence_raise(Fence *fence, Remote *watcher, List *tables)
{
	fence->watcher = watcher;
	fence->tables = tables;
	fence->holder = remote_connect(watcher->node);

	/* The guard is to end if we crash.  Not every system has this setting. */
	(void) remote_try(fence->holder, "SET client_connection_check_interval = '1s'");
	(void) remote_exec(fence->holder, "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE");
	if (tables != NIL)
		lock_tables(fence);
	remote_send(fence->holder, psprintf(GUARD_SQL, psprintf(RIVALS_SQL, tables_oid_array(tables), "writes"),
										GUARD_PAUSE_MS * Max(list_length(tables) / TABLES_PER_GUARD_PAUSE, 1)));
}

/* NULL while the fence stands, as far as we have heard.  Else why it fell, which is said only once. */
char *
fence_breach(Fence *fence)
{
	PGresult *result;
	const char *message;

	if (holder_is_busy(fence))
		return NULL;
	result = remote_try_finish(fence->holder);
	message = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY));
	if (remote_sqlstate(result) == ERRCODE_RAISE_EXCEPTION)
		return pstrdup(message);
	return psprintf("The session that kept writers out has ended: %s.", message != NULL ? message : "connection lost");
}

/* This costs no round trip. */
void
fence_check(Fence *fence)
{
	char *breach = fence_breach(fence);

	if (breach != NULL)
		refuse(fence, breach);
}

/* Run SQL that may take long on any node, and give up as soon as the fence falls. */
void
fence_run(Fence *fence, Remote *remote, const char *sql)
{
	TimestampTz looked_at = GetCurrentTimestamp();

	remote_send(remote, sql);
	while (PQconsumeInput(remote->conn) && PQisBusy(remote->conn))
	{
		fence_check(fence);
		if (TimestampDifferenceExceeds(looked_at, GetCurrentTimestamp(), BLOCKERS_LOOK_MS))
		{
			(void) blockers_report(remote);
			looked_at = GetCurrentTimestamp();
		}
		(void) wait_for_event(PQsocket(remote->conn), WL_SOCKET_READABLE, POLL_MS);
	}
	(void) remote_finish(remote);
}

/* Ask the node itself: silence may also mean that the news has not reached us. */
void
fence_confirm(Fence *fence)
{
	PGresult *rivals = remote_exec(fence->watcher, psprintf(RIVALS_SQL, tables_oid_array(fence->tables), "writes"));
	PGresult *held = remote_query(fence->watcher, "SELECT count(*) FROM pg_locks WHERE pid = $1::int AND mode = 'ShareLock' AND locktype = 'relation'",
								  1, int_text(fence->holder->pid));

	if (PQntuples(rivals) > 0)
		refuse(fence, sanitize_text(PQgetvalue(rivals, 0, RIVAL_WHO)));
	fence_check(fence);
	if (remote_int(held, 0, 0) < list_length(fence->tables))
		refuse(fence, "The session that kept writers out has lost its locks.");
}

void
fence_lower(Fence *fence)
{
	if (fence->holder != NULL)
		remote_close(fence->holder);
	fence->holder = NULL;
}
