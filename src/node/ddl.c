/*-------------------------------------------------------------------------
 * ddl.c
 *	  Run DDL on a node without making the application wait, or fail, because of us.
 *
 * A backend checks for a deadlock once, deadlock_timeout after it began to wait,
 * and is itself aborted if it finds one.  The application's backend may be waiting
 * for a lock of ours or, in CREATE INDEX CONCURRENTLY, only for our snapshot.  So
 * we stop waiting for a lock well before that time, roll back, and try again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "node/blockers.h"
#include "node/ddl.h"

#define POLL_MS 50

/* This pause between two attempts at an exclusive lock lets those who queued behind us through. */
#define EXCLUSIVE_PAUSE_MS 250

#define MAX_VACUUM_WAITS 20

/* Set lock_timeout for the transaction, to an expression in which "ms" is deadlock_timeout. */
#define LOCK_TIMEOUT_SQL(expression)                                  \
	"SELECT set_config('lock_timeout', (" expression ")::text, true)" \
	" FROM (SELECT setting::bigint FROM pg_settings WHERE name = 'deadlock_timeout') s(ms);"

const char ddl_lock_timeout_sql[] = LOCK_TIMEOUT_SQL("least(ms / 3 + 1, 500)");

/* Somebody who holds a lock that conflicts with the one that we need. */
typedef struct LockHolder
{
	char *table;
	char *pid; /* NULL for a prepared transaction */
	bool is_autovacuum;
	bool is_caller; /* is it the session that is waiting for us? */
} LockHolder;

/*
 * Find a holder of a conflicting lock on any table in an array of OIDs, preferring the caller and
 * then autovacuum.  Returns false if there is none.  We need ACCESS EXCLUSIVE locks if "exclusive"
 * is set, and otherwise SHARE UPDATE EXCLUSIVE ones.
 *
 * Autovacuum is recognized as the only holder that has no role, because any role may see usesysid
 * but not backend_type.
 */
static bool
find_lock_holder(Remote *remote, const char *tables, bool exclusive, LockHolder *holder)
{
	PGresult *result = remote_query(
		remote,
		psprintf("SELECT relation::regclass, l.pid, a.pid IS NOT NULL AND usesysid IS NULL,"
				 "  l.pid IS NOT DISTINCT FROM %d AND %s"
				 " FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)"
				 " WHERE granted AND relation = ANY ($1::oid[]) AND database ="
				 "  (SELECT oid FROM pg_database WHERE datname = current_database())"
				 "  AND ($2::bool OR mode !~ '^(AccessShare|Row)') AND mode <> 'SIReadLock'"
				 " ORDER BY 4 DESC, 3 DESC LIMIT 1",
				 blockers_caller_pid != 0 ? blockers_caller_pid : MyProcPid, this_server_sql()),
		2, tables, bool_text(exclusive));

	if (PQntuples(result) == 0)
		return false;
	holder->table = remote_text(result, 0, 0);
	holder->pid = remote_text(result, 0, 1);
	holder->is_autovacuum = remote_bool(result, 0, 2);
	holder->is_caller = remote_bool(result, 0, 3);
	return true;
}

/*
 * Make autovacuum release a table.  It is cancelled only for a backend that has waited for
 * deadlock_timeout, so we wait that long.  This is safe, because we hold no lock, and block nobody
 * whom autovacuum does not block already.
 *
 * Returns false if the table stayed locked, as it does in a vacuum that prevents wraparound.
 */
bool
ddl_wait_out_autovacuum(Remote *remote, const char *table)
{
	PGresult *result = remote_try(
		remote, psprintf("BEGIN READ WRITE; %s LOCK TABLE ONLY %s IN SHARE UPDATE EXCLUSIVE MODE",
						 LOCK_TIMEOUT_SQL("least(ms * 3 / 2 + 100, 30000)"), table));

	(void) remote_exec(remote, "ROLLBACK");
	return !remote_failed(result);
}

/* Give up on the DDL.  "holder" is NULL if we could not find out who has the lock. */
static void
raise_lock_timeout(const DdlAttempts *attempts, const LockHolder *holder)
{
	const char *detail = "Another transaction has a lock that is needed.";

	if (holder != NULL && holder->pid != NULL)
		detail = psprintf("Table %s is locked by process %s.", holder->table, holder->pid);
	else if (holder != NULL)
		detail = psprintf("Table %s is locked by a prepared transaction.", holder->table);
	ereport(ERROR,
			(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			 errmsg("could not %s", attempts->purpose),
			 errdetail_internal("%s", detail),
			 errhint("Try again when that transaction has ended. "
					 "If it is the calling one, COMMIT first.")));
}

/*
 * Wait until another attempt has a chance, or raise an error if the time for attempts is over.  The
 * connection must not be in a transaction, so that nobody waits for us meanwhile.  "tables" is an
 * array literal of the OIDs to be locked, in ACCESS EXCLUSIVE mode if "exclusive" is set.
 */
void
ddl_wait_before_retry(Remote *remote, const char *tables, bool exclusive, DdlAttempts *attempts)
{
	if (attempts->deadline == 0)
		attempts->deadline =
			TimestampTzPlusMilliseconds(GetCurrentTimestamp(), attempts->timeout_ms);
	for (;;)
	{
		LockHolder holder = {0};
		bool held = find_lock_holder(remote, tables, exclusive, &holder);

		if (held && holder.is_autovacuum && attempts->vacuum_waits++ < MAX_VACUUM_WAITS &&
			ddl_wait_out_autovacuum(remote, holder.table))
			return;
		if (holder.is_caller || GetCurrentTimestamp() >= attempts->deadline)
			raise_lock_timeout(attempts, held ? &holder : NULL);
		sleep_interruptibly(exclusive ? EXCLUSIVE_PAUSE_MS : POLL_MS);

		/* A busy table is never free of readers, so for an exclusive lock we must queue again. */
		if (exclusive || !held)
			return;
	}
}

/*
 * Run the statements once, in the connection's open transaction, under a short lock_timeout.  If a
 * lock is not free, roll back, wait for a better moment, and return false.
 */
static bool
attempt_ddl(Remote *remote, const char *sql, const char *tables, bool exclusive,
			DdlAttempts *attempts)
{
	const char *timeout = exclusive ? ddl_lock_timeout_sql : "SET LOCAL lock_timeout = 1;";
	PGresult *result = remote_try(remote, psprintf("%s%s", timeout, sql));

	if (!remote_failed(result))
		return true;

	/*
	 * A table may have been dropped or renamed just now.  The callers of ddl_try() build
	 * their statements again for each attempt, so for them that is worth a retry too.
	 */
	if (remote_sqlstate(result) != ERRCODE_LOCK_NOT_AVAILABLE &&
		(exclusive || remote_sqlstate(result) != ERRCODE_UNDEFINED_TABLE))
		remote_raise(remote, result);
	elog(DEBUG1, "pg_tandem could not %s yet, because a table was locked or gone",
		 attempts->purpose);
	(void) remote_exec(remote, "ROLLBACK");
	ddl_wait_before_retry(remote, tables, exclusive, attempts);
	return false;
}

/*
 * Run statements on publications in the connection's open transaction.  They may lock many tables,
 * whose OIDs are in the array literal "tables", and so they wait for none of those locks.
 *
 * Returns false if a lock was not free.  The transaction has then been rolled back, and the caller
 * is to start again.  Once the attempts have timed out, this raises an error that names the lock's
 * holder instead.
 */
bool
ddl_try(Remote *remote, const char *sql, const char *tables, DdlAttempts *attempts)
{
	return attempt_ddl(remote, sql, tables, false, attempts);
}

/*
 * Begin a transaction with a statement that takes an ACCESS EXCLUSIVE lock on one table, retrying
 * as needed.  If that times out, raise the error "could not" and the purpose.  The caller must end
 * the transaction at once, and lock no other table in it.
 */
void
ddl_begin_exclusive(Remote *remote, const char *sql, Oid table, const char *purpose)
{
	DdlAttempts attempts = {.purpose = purpose, .timeout_ms = DDL_TIMEOUT_MS};

	do
		(void) remote_exec(remote, "BEGIN READ WRITE");
	while (!attempt_ddl(remote, sql, array_of_oids(list_make1_oid(table)), true, &attempts));
}
