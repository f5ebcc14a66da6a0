/*-------------------------------------------------------------------------
 * source_ddl.c
 *	  Run DDL on a source without making the application wait, or fail, on our account.
 *
 * A session looks for a deadlock once, deadlock_timeout after it began to wait, and is
 * the victim if it finds one.  It may be waiting for a lock of ours, or, in CREATE INDEX
 * CONCURRENTLY, only for our snapshot.  So we stop waiting well before that time, roll
 * back, and try again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "base/text.h"
#include "stream/common/source_ddl.h"

#define POLL_MS 50

/* Between two attempts at an exclusive lock, the writers that queued behind us get through. */
#define EXCLUSIVE_PAUSE_MS 250

#define MAX_VACUUM_WAITS 20

/* This sets lock_timeout to an expression of deadlock_timeout, "ms". */
#define LOCK_TIMEOUT_SQL(expression)                                  \
	"SELECT set_config('lock_timeout', (" expression ")::text, true)" \
	" FROM (SELECT setting::bigint FROM pg_settings WHERE name = 'deadlock_timeout') s(ms);"

/*
 * Return who holds a lock in our way: the table, the process, and whether that is autovacuum.
 * That is the one holder without a role, which unlike backend_type any role may see.
 */
static PGresult *
find_holder(Remote *source, const char *tables, bool exclusive)
{
	return remote_query(source,
						"SELECT relation::regclass, l.pid, a.pid IS NOT NULL AND usesysid IS NULL"
						" FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)"
						" WHERE granted AND relation = ANY ($1::oid[]) AND database ="
						"  (SELECT oid FROM pg_database WHERE datname = current_database())"
						"  AND ($2::bool OR mode !~ '^(AccessShare|Row)') AND mode <> 'SIReadLock'"
						" ORDER BY 3 DESC LIMIT 1",
						2, tables, bool_text(exclusive));
}

/*
 * Autovacuum gives way only to a session that has waited for deadlock_timeout.  This wait is
 * safe: we hold no lock, and keep out nobody whom autovacuum does not keep out already.
 * Returns false if the table stayed locked, as it does in a vacuum that prevents wraparound.
 */
static bool
outwait_autovacuum(Remote *source, const char *table)
{
	PGresult *result = remote_try(
		source, psprintf("BEGIN READ WRITE; %s LOCK TABLE ONLY %s IN SHARE UPDATE EXCLUSIVE MODE",
						 LOCK_TIMEOUT_SQL("least(ms * 3 / 2 + 100, 30000)"), table));

	(void) remote_exec(source, "ROLLBACK");
	return !remote_failed(result);
}

static void
give_up(const DdlAttempts *attempts, const PGresult *holder)
{
	const char *detail = "Another transaction has a lock that is needed.";

	if (PQntuples(holder) > 0)
		detail = psprintf("Table %s is locked by %s.", PQgetvalue(holder, 0, 0),
						  PQgetisnull(holder, 0, 1)
							  ? "a prepared transaction"
							  : psprintf("process %s", PQgetvalue(holder, 0, 1)));
	ereport(ERROR,
			(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			 errmsg("could not %s", attempts->purpose),
			 errdetail_internal("%s", detail),
			 errhint("Try again when that transaction has ended. "
					 "If it is the calling one, COMMIT first.")));
}

/* Wait, outside any transaction, until another attempt may succeed. */
static void
await_turn(Remote *source, const char *tables, bool exclusive, DdlAttempts *attempts)
{
	if (attempts->deadline == 0)
		attempts->deadline =
			TimestampTzPlusMilliseconds(GetCurrentTimestamp(), attempts->patience_ms);
	for (;;)
	{
		PGresult *holder = find_holder(source, tables, exclusive);
		bool held = PQntuples(holder) > 0;

		if (held && remote_bool(holder, 0, 2) && attempts->vacuums++ < MAX_VACUUM_WAITS &&
			outwait_autovacuum(source, PQgetvalue(holder, 0, 0)))
			return;
		if (GetCurrentTimestamp() >= attempts->deadline)
			give_up(attempts, holder);
		sleep_interruptibly(exclusive ? EXCLUSIVE_PAUSE_MS : POLL_MS);

		/* A busy table is never free of readers and writers. */
		if (exclusive || !held)
			return;
	}
}

static bool
attempt(Remote *source, const char *sql, const char *tables, bool exclusive, DdlAttempts *attempts)
{
	const char *timeout = exclusive ? LOCK_TIMEOUT_SQL("least(ms / 3 + 1, 500)")
									: "SET LOCAL lock_timeout = 1;";
	PGresult *result = remote_try(source, psprintf("%s%s", timeout, sql));

	if (!remote_failed(result))
		return true;

	/* A table that was dropped or renamed just now will not be in the next attempt's statements. */
	if (remote_sqlstate(result) != ERRCODE_LOCK_NOT_AVAILABLE &&
		(exclusive || remote_sqlstate(result) != ERRCODE_UNDEFINED_TABLE))
		remote_raise(source, result);
	(void) remote_exec(source, "ROLLBACK");
	await_turn(source, tables, exclusive, attempts);
	return false;
}

/*
 * Run statements on publications in the caller's transaction.  They may lock many tables, whose
 * OIDs are in the array "tables", and so they wait for none.
 *
 * Returns false if a lock was not free.  The transaction is then rolled back, and it is time to
 * begin anew.  When patience is at an end, it raises an error that names the holder instead.
 */
bool
source_ddl_try(Remote *source, const char *sql, const char *tables, DdlAttempts *attempts)
{
	return attempt(source, sql, tables, false, attempts);
}

/*
 * Begin a transaction with a statement that locks one table against everybody.  The caller must
 * end it at once, and lock no other table in it.
 */
void
source_ddl_begin_exclusive(Remote *source, const char *sql, Oid table, const char *purpose)
{
	DdlAttempts attempts = {
		.purpose = purpose,
		.patience_ms = PUBLISH_PATIENCE_MS};

	do
		(void) remote_exec(source, "BEGIN READ WRITE");
	while (!attempt(source, sql, array_of_oids(list_make1_oid(table)), true, &attempts));
}
