/*-------------------------------------------------------------------------
 * alter_tables.c
 *	  Alter many tables that are in use, without making the application wait for long.
 *
 * Each table has a transaction of its own, so we never wait while we hold a lock on another.  That
 * takes one entry of the node's lock table, and cannot make a statement fail in a deadlock.  The
 * transactions are sent many at a time, and their commits wait for no disk.  So a lock is never
 * held across a round trip.  The caller's next ordinary commit makes them durable.
 *
 * A busy table may never be free, so we have to queue for it, and whoever comes later waits behind
 * us.  We therefore give up quickly, and do not queue at all behind a holder that is slow to leave.
 * Those who waited behind us go on together, and that leaves gaps for the next attempt.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "node/blockers.h"
#include "node/ddl.h"
#include "stream/fence/internal.h"

#define LOCK_TIMEOUT_MS 70
#define TABLES_PER_MESSAGE 100

/* The pause after a failed round varies up to this, so as not to keep step with the application. */
#define MIN_PAUSE_MS 20
#define MAX_PAUSE_MS 150

/* A transaction that has had its lock for this long is slow to leave. */
#define SLOW_HOLDER_MS 1000

/* After this long without progress, we make use of the Alteration's max_wait_ms. */
#define GENTLE_MS 3000

/*
 * A format for one round's look at the work and at the locks that conflict with ours.  Its
 * arguments are the Alteration's query, the calling session's PID, and a test for its server.  $1
 * is "exclusive".  $2 lists the slow holders, and is null if all count as slow.  The tables that
 * nobody holds come first.  Autovacuum is recognized as in node/ddl.c.
 */
#define ROUND_SQL                                                                                  \
	"WITH work(oid, statements) AS MATERIALIZED (%s),"                                             \
	" holders AS MATERIALIZED (SELECT relation, array_agg(virtualtransaction) AS transactions,"    \
	"   bool_or(pid IS NULL OR $2::text[] IS NULL OR virtualtransaction = ANY ($2)) AS is_slow,"   \
	"   bool_or(pid IN (SELECT pid FROM pg_stat_activity WHERE usesysid IS NULL)) AS is_vacuumed," \
	"   bool_or(pid = %d AND %s) AS is_callers"                                                    \
	"  FROM pg_locks WHERE " CONFLICTS_SQL " GROUP BY 1)"                                          \
	" SELECT oid, oid::regclass, statements, transactions, is_slow, is_vacuumed, is_callers"       \
	" FROM work LEFT JOIN holders ON relation = oid"                                               \
	" ORDER BY relation IS NOT NULL, CASE WHEN relation IS NULL THEN 0 ELSE random() END, 1"

#define CONFLICTS_SQL                                                    \
	"granted AND locktype = 'relation' AND mode <> 'SIReadLock'"         \
	" AND ($1::bool OR mode NOT IN ('AccessShareLock', 'RowShareLock'))" \
	" AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"

/* The columns of ROUND_SQL. */
enum
{
	WORK_OID,
	WORK_NAME,
	WORK_STATEMENTS,
	WORK_HOLDERS,
	WORK_HAS_SLOW_HOLDER,
	WORK_IS_VACUUMED,
	WORK_IS_HELD_BY_CALLER
};

/* The state of one call of fence_alter_tables(). */
typedef struct Rounds
{
	Remote *node;
	const Alteration *alteration;
	MemoryContext context; /* the caller's */
	int lock_timeout_ms;

	int fewest_left; /* tables */
	TimestampTz progress_at;

	/* Arrays of the holders' virtual transactions, as of the last two times that we noted them. */
	char *slow_holders;
	char *recent_holders;
	TimestampTz noted_at;
} Rounds;

/* Could a statement that failed like this succeed, or be needless, after another look? */
static bool
is_worth_another_round(int sqlstate)
{
	return sqlstate == ERRCODE_LOCK_NOT_AVAILABLE || sqlstate == ERRCODE_T_R_DEADLOCK_DETECTED ||
		   sqlstate == ERRCODE_UNDEFINED_TABLE || sqlstate == ERRCODE_UNDEFINED_SCHEMA ||
		   sqlstate == ERRCODE_UNDEFINED_OBJECT || sqlstate == ERRCODE_UNDEFINED_FUNCTION ||
		   sqlstate == ERRCODE_DUPLICATE_OBJECT;
}

/* Run the statements of some rows of the work, in order.  Returns false at the first that fails. */
static bool
run_rows(const Rounds *rounds, const PGresult *work, List *rows)
{
	for (int first = 0; first < list_length(rows); first += TABLES_PER_MESSAGE)
	{
		StringInfoData sql;
		PGresult *result;

		initStringInfo(&sql);
		for (int i = first; i < Min(first + TABLES_PER_MESSAGE, list_length(rows)); i++)
			appendStringInfo(&sql,
							 BEGIN_FENCING_SQL " SET LOCAL synchronous_commit = off;"
											   " SET LOCAL lock_timeout = %d; %s COMMIT;\n",
							 rounds->lock_timeout_ms,
							 PQgetvalue(work, list_nth_int(rows, i), WORK_STATEMENTS));
		result = remote_try(rounds->node, sql.data);
		if (!remote_failed(result))
			continue;
		if (remote_is_usable(rounds->node))
			(void) remote_try(rounds->node, "ROLLBACK");
		if (!is_worth_another_round(remote_sqlstate(result)))
			remote_raise(rounds->node, result);
		return false;
	}
	return true;
}

/* From time to time, note who holds locks.  Those who still do the next time are slow. */
static void
note_holders(Rounds *rounds, const PGresult *work)
{
	List *holders = NIL;

	if (!TimestampDifferenceExceeds(rounds->noted_at, GetCurrentTimestamp(),
									Max(SLOW_HOLDER_MS, rounds->lock_timeout_ms)))
		return;
	for (int row = 0; row < PQntuples(work); row++)
		holders = list_concat(holders, array_parse(remote_text(work, row, WORK_HOLDERS)));
	rounds->slow_holders = rounds->recent_holders;
	rounds->recent_holders = MemoryContextStrdup(rounds->context, array_of_texts(holders));
	if (rounds->slow_holders == NULL)
		rounds->slow_holders = rounds->recent_holders;
	rounds->noted_at = GetCurrentTimestamp();
}

/* Try each table that we may get soon, until one fails.  Returns true if all the work was done. */
static bool
run_round(const Rounds *rounds, const PGresult *work)
{
	List *rows = NIL;
	int vacuumed = -1;

	for (int row = 0; row < PQntuples(work); row++)
	{
		if (remote_bool(work, row, WORK_IS_VACUUMED))
			vacuumed = row;
		else if (!remote_bool(work, row, WORK_HAS_SLOW_HOLDER))
			rows = lappend_int(rows, row);
	}
	if (!run_rows(rounds, work, rows))
		return false;
	if (vacuumed >= 0 &&
		ddl_wait_out_autovacuum(rounds->node, PQgetvalue(work, vacuumed, WORK_NAME)))
		(void) run_rows(rounds, work, list_make1_int(vacuumed));
	return list_length(rows) == PQntuples(work);
}

/* Return a sentence that says why a row of the work is not done. */
static char *
describe_obstacle(const Rounds *rounds, const PGresult *work, int row)
{
	PGresult *holder = remote_query(
		rounds->node,
		"SELECT " LOCK_HOLDER_SQL " FROM pg_locks l WHERE " CONFLICTS_SQL " AND relation = $2::oid"
		" AND (pid IS NULL OR virtualtransaction = ANY ($3::text[])) LIMIT 1",
		3, bool_text(rounds->alteration->exclusive), PQgetvalue(work, row, WORK_OID),
		rounds->slow_holders);
	const char *table = PQgetvalue(work, row, WORK_NAME);

	if (remote_bool(work, row, WORK_IS_HELD_BY_CALLER))
		return psprintf("Table %s is locked by the calling transaction.", table);
	if (PQntuples(holder) > 0)
		return psprintf("Table %s is locked by %s.", table,
						sanitize_text(PQgetvalue(holder, 0, 0)));
	return psprintf("The transactions that use table %s did not all end within %d ms.", table,
					rounds->lock_timeout_ms);
}

/* Return the row of the work for which we must give up now, or -1 if we may go on. */
static int
find_hopeless_row(Rounds *rounds, const PGresult *work)
{
	TimestampTz now = GetCurrentTimestamp();

	for (int row = 0; row < PQntuples(work); row++)
		if (remote_bool(work, row, WORK_IS_HELD_BY_CALLER))
			return row;
	if (PQntuples(work) < rounds->fewest_left)
	{
		rounds->fewest_left = PQntuples(work);
		rounds->progress_at = now;
	}
	else if (TimestampDifferenceExceeds(rounds->progress_at, now, rounds->alteration->patience_ms))
		return PQntuples(work) - 1;
	if (TimestampDifferenceExceeds(rounds->progress_at, now, GENTLE_MS))
		rounds->lock_timeout_ms = Max(LOCK_TIMEOUT_MS, rounds->alteration->max_wait_ms);
	return -1;
}

/*
 * Run an Alteration until its query lists nothing more.  Returns NULL then, or else a sentence that
 * says which table could not be locked.  What has been done by then stays.
 */
char *
fence_alter_tables(Remote *node, const Alteration *alteration)
{
	Rounds rounds = {.node = node,
					 .alteration = alteration,
					 .context = CurrentMemoryContext,
					 .lock_timeout_ms = LOCK_TIMEOUT_MS,
					 .fewest_left = PG_INT32_MAX};
	char *sql = psprintf(ROUND_SQL, alteration->query,
						 blockers_caller_pid != 0 ? blockers_caller_pid : MyProcPid,
						 this_server_sql());
	MemoryContext round =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem round", ALLOCSET_DEFAULT_SIZES);
	char *obstacle = NULL;

	for (MemoryContextSwitchTo(round);; MemoryContextReset(round))
	{
		PGresult *work =
			remote_query(node, sql, 2, bool_text(alteration->exclusive), rounds.slow_holders);
		int hopeless;

		if (PQntuples(work) == 0)
			break;
		note_holders(&rounds, work);
		if ((hopeless = find_hopeless_row(&rounds, work)) >= 0)
		{
			obstacle =
				MemoryContextStrdup(rounds.context, describe_obstacle(&rounds, work, hopeless));
			break;
		}
		if (!run_round(&rounds, work))
			sleep_interruptibly(MIN_PAUSE_MS +
								GetCurrentTimestamp() % (MAX_PAUSE_MS - MIN_PAUSE_MS));
	}
	MemoryContextSwitchTo(rounds.context);
	MemoryContextDelete(round);
	return obstacle;
}
