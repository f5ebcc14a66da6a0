/*-------------------------------------------------------------------------
 * snapshot.c
 *	  Read a source as of one moment, from any number of connections.
 *
 * A table that is truncated or rewritten reads as empty under an older snapshot.
 * So the holder keeps every table locked, and checks that none changed between
 * the snapshot and the lock.
 *
 * Nobody waits for a lock.  A reader that queued behind an ALTER TABLE, which in
 * turn waits for the holder, would be in a deadlock that no server detects, and
 * the application would queue behind both.
 *
 * Most releases lose subtransactions from a snapshot that is exported on a standby.  A
 * session that imports it marks their rows as aborted there, for good.  So on such a
 * node nothing is exported.  The holder's connection is lent to each reader in turn,
 * whose transaction is a savepoint.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/text.h"
#include "node/blockers.h"
#include "node/lock_capacity.h"
#include "node/remote_internal.h"
#include "node/snapshot.h"

/* A lock that is only held for a moment, as by VACUUM's truncation, is tried again. */
#define LOCK_ATTEMPTS 10
#define LOCK_RETRY_MS 100

#define BEGIN_READING "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
#define LOCK_TABLES "LOCK TABLE %s IN ACCESS SHARE MODE NOWAIT"
#define EXPORT_SNAPSHOT "SELECT pg_export_snapshot()"

/* What stands for a snapshot that only its holder can read under. */
#define UNSHARED "unshared"
#define BEGIN_LENT "SAVEPOINT lent"
#define END_LENT "ROLLBACK TO lent; RELEASE lent"

/* The fix is known to be in 15.20.  Add other branches as their releases are known. */
static bool
can_share_snapshots(const Remote *remote)
{
	return !remote->is_standby || (remote->version >= 150020 && remote->version < 160000);
}

/* Is there a snapshot, which no connection but its holder's can use? */
bool
snapshot_is_unshared(const char *snapshot)
{
	return snapshot != NULL && strcmp(snapshot, UNSHARED) == 0;
}

void
snapshot_begin(Remote *holder)
{
	(void) remote_exec(holder, BEGIN_READING "; SELECT 1");
}

char *
snapshot_export(Remote *holder)
{
	if (!can_share_snapshots(holder))
		return pstrdup(UNSHARED);
	return remote_text(remote_exec(holder, EXPORT_SNAPSHOT), 0, 0);
}

/* Both in one round trip; under another's snapshot, unless that is NULL. */
char *
snapshot_begin_exported(Remote *holder, const char *snapshot)
{
	const char *export = can_share_snapshots(holder) ? EXPORT_SNAPSHOT : "SELECT '" UNSHARED "'";

	snapshot_await_locks(snapshot_send_begin_read(holder, snapshot, NULL, export));
	return remote_text(remote_finish(holder), 0, 0);
}

/* How SET TRANSACTION SNAPSHOT fails once the holder has gone, depending on the version and the moment. */
static bool
snapshot_is_gone(int sqlstate)
{
	return sqlstate == ERRCODE_INVALID_PARAMETER_VALUE || sqlstate == ERRCODE_UNDEFINED_OBJECT ||
		   sqlstate == ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
}

void
snapshot_raise_lost(const Remote *remote)
{
	ereport(ERROR,
			(errcode(ERRCODE_CONNECTION_FAILURE),
			 errmsg("lost the snapshot on node \"%s\"", remote->node->name),
			 errdetail("The connection that held it has ended.")));
}

/* Statements that may import a snapshot and lock with NOWAIT, and that others may follow in the same round trip. */
struct PendingLocks
{
	Remote *remote;
	List *tables;
	int statements;	  /* without those that follow */
	char *sql;		  /* with them */
	const char *undo; /* makes it possible to send them again */
};

static PendingLocks *
send_locking(Remote *remote, List *tables, List *statements, const char *then, const char *undo)
{
	PendingLocks *locking = palloc(sizeof(PendingLocks));

	*locking = (PendingLocks) {remote, tables, list_length(statements), psprintf("%s; %s", join_text(statements, "; "), then), undo};
	remote_send(remote, locking->sql);
	return locking;
}

/* Wait until the locks are held, or name their blocker.  The results of what follows are left to read. */
void
snapshot_await_locks(const PendingLocks *locking)
{
	Remote *remote = locking->remote;
	PGresult *result;
	char *blocker;

	for (int attempt = 1;; attempt++)
	{
		result = remote_try_next(remote);
		for (int done = 1; done < locking->statements && !remote_failed(result); done++)
			result = remote_try_next(remote);
		if (!remote_failed(result))
			return;
		if (snapshot_is_gone(remote_sqlstate(result)))
			snapshot_raise_lost(remote);
		if (remote_sqlstate(result) != ERRCODE_LOCK_NOT_AVAILABLE)
			remote_raise(remote, result);
		(void) remote_exec(remote, locking->undo);
		if (attempt == LOCK_ATTEMPTS)
			break;
		sleep_interruptibly(LOCK_RETRY_MS);
		remote_send(remote, locking->sql);
	}

	blocker = blockers_describe_exclusive_lock(remote, tables_oid_array(locking->tables));
	ereport(ERROR,
			(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			 errmsg("node \"%s\": %s", remote->node->name,
					sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY))),
			 blocker ? errdetail_internal("%s", blocker) : 0,
			 errhint("Try again when that transaction has ended. If it is the calling one, COMMIT first.")));
}

/* The OIDs of those tables that snapshot_lock_tables() would fail on. */
List *
snapshot_find_locked(Remote *holder, List *tables)
{
	List *locked = NIL;
	PGresult *result;

	for (int attempt = 1;; attempt++)
	{
		result = remote_query(holder,
							  "SELECT relation FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND relation = ANY ($1::oid[])"
							  " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
							  1, tables_oid_array(tables));
		if (PQntuples(result) == 0 || attempt == LOCK_ATTEMPTS)
			break;
		sleep_interruptibly(LOCK_RETRY_MS);
	}
	for (int row = 0; row < PQntuples(result); row++)
		locked = lappend_oid(locked, remote_int(result, row, 0));
	return locked;
}

void
snapshot_lock_tables(Remote *holder, List *tables)
{
	StringInfoData names;
	List *targets = NIL;
	PGresult *changed;
	ListCell *cell;

	if (tables == NIL)
		return;
	lock_capacity_require(holder, tables, 0, psprintf("read %d tables", list_length(tables)));
	initStringInfo(&names);
	foreach(cell, tables)
	{
		TableInfo *table = lfirst(cell);

		targets = lappend(targets, table->only);
		array_append_text(&names, table->sql);
	}
	snapshot_await_locks(send_locking(
		holder, tables,
		list_make2("SAVEPOINT locking", psprintf(LOCK_TABLES, join_text(targets, ", "))),
		"RELEASE locking", "ROLLBACK TO locking; RELEASE locking"));
	(void) remote_finish(holder);

	/* pg_class is read under the snapshot, while the functions see the present. */
	changed = remote_query(holder,
						   "SELECT t.position FROM unnest($1::oid[], $2::text[]) WITH ORDINALITY t(oid, name, position)"
						   " JOIN pg_class c USING (oid)"
						   " WHERE to_regclass(t.name) IS DISTINCT FROM c.oid"
						   "  OR coalesce(pg_relation_filenode(c.oid), 0) <> c.relfilenode LIMIT 1",
						   2, tables_oid_array(tables), array_finish(&names));
	if (PQntuples(changed) > 0)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("table %s on node \"%s\" changed after the snapshot was taken",
						((TableInfo *) list_nth(tables, remote_int(changed, 0, 0) - 1))->name,
						holder->node->name),
				 errdetail("It was truncated, rewritten or replaced, and would read as empty."),
				 errhint("Try again.")));
}

PendingLocks *
snapshot_send_begin_read(Remote *reader, const char *snapshot, const TableInfo *table,
						 const char *then)
{
	List *statements = list_make1(reader->is_reading_holder ? BEGIN_LENT : BEGIN_READING);

	if (reader->is_reading_holder != snapshot_is_unshared(snapshot) ||
		(snapshot != NULL && !reader->is_reading_holder && !can_share_snapshots(reader)))
		elog(ERROR, "cannot read under that snapshot on this connection to node \"%s\"",
			 reader->node->name);
	if (snapshot != NULL && !reader->is_reading_holder)
		statements = lappend(statements,
							 psprintf("SET TRANSACTION SNAPSHOT %s", sql_literal(snapshot)));
	if (table != NULL)
		statements = lappend(statements, psprintf(LOCK_TABLES, table->only));
	return send_locking(reader, table != NULL ? list_make1(unconstify(TableInfo *, table)) : NIL,
						statements, then,
						reader->is_reading_holder ? END_LENT : "ROLLBACK");
}

void
snapshot_begin_read(Remote *reader, const char *snapshot, const TableInfo *table)
{
	snapshot_await_locks(snapshot_send_begin_read(reader, snapshot, table, ""));
	(void) remote_finish_all(reader);
}

/* The statements that end what snapshot_send_begin_read() began.  None of them is a query. */
const char *
snapshot_end_read_sql(const Remote *reader)
{
	return reader->is_reading_holder ? END_LENT : "COMMIT";
}

void
snapshot_end_read(Remote *reader)
{
	(void) remote_exec(reader, snapshot_end_read_sql(reader));
}

/* Let the holder of an unshared snapshot serve as a reader, until snapshot_holder_end_reading(). */
Remote *
snapshot_holder_begin_reading(Remote *holder)
{
	if (!holder->is_reading_holder)
	{
		if (!remote_is_usable(holder) || PQtransactionStatus(holder->conn) != PQTRANS_INTRANS)
			snapshot_raise_lost(holder);
		(void) remote_exec(holder, "SAVEPOINT holder");
	}
	holder->is_reading_holder = true;
	return holder;
}

/* Stop the running statement, and read past whatever it has sent. */
static void
abandon_statement(Remote *remote)
{
	PGresult *result;
	char *row;

	remote_cancel(remote);
	do
	{
		result = remote_try_finish(remote);
		if (PQresultStatus(result) == PGRES_COPY_OUT)
			while (remote_copy_read(remote, &row) >= 0)
				CHECK_FOR_INTERRUPTS();
	} while (PQresultStatus(result) == PGRES_COPY_OUT);
}

/*
 * Bring the holder back to where it was lent, whatever the reader has left undone.  If that
 * fails it is closed, and the snapshot is lost.
 */
void
snapshot_holder_end_reading(Remote *holder)
{
	PGresult *result;

	holder->is_reading_holder = false;
	if (!remote_is_usable(holder))
		return;
	if (PQtransactionStatus(holder->conn) == PQTRANS_ACTIVE)
		abandon_statement(holder);

	/* The cancel request may arrive late. */
	do
		result = remote_try(holder, "ROLLBACK TO holder; RELEASE holder");
	while (remote_sqlstate(result) == ERRCODE_QUERY_CANCELED);
	if (remote_failed(result))
		remote_close(holder);
}

/*
 * pg_dump cannot read under an unshared snapshot, and takes a later one.  Call this when it has
 * ended.  The holder's locks keep out most DDL; this raises an error if there was any other that
 * the snapshot's rows might not fit.
 */
void
snapshot_check_definitions(Remote *holder, const Selection *selection)
{
	static const char sql[] =
		"WITH t AS (SELECT oid FROM pg_class WHERE relkind IN ('r', 'p', 'f')"
		" AND relpersistence <> 't'"
		"  AND ($2::bool OR oid = ANY ($1::oid[])))"
		" SELECT sum(hashtextextended(d, 0)) FROM (SELECT concat(oid) FROM t"
		"  UNION ALL SELECT concat_ws(' ', oid, convalidated) FROM pg_constraint"
		" WHERE conrelid IN (TABLE t)"
		"  UNION ALL SELECT concat_ws(' ', indexrelid, indisvalid) FROM pg_index"
		" WHERE indrelid IN (TABLE t)"
		"  UNION ALL SELECT concat_ws(' ', inhrelid, inhparent) FROM pg_inherits"
		" WHERE inhparent IN (TABLE t)"
		" ) definitions(d)";
	char *oids = array_of_oids(list_concat(tables_oids(selection->tables), selection->parents));
	Remote *present = remote_connect(node_at_endpoint(holder->node, holder->endpoint));
	PGresult *now = remote_query(present, sql, 2, oids, bool_text(selection->whole));
	PGresult *then = remote_query(holder, sql, 2, oids, bool_text(selection->whole));

	remote_close(present);
	if (strcmp(PQgetvalue(then, 0, 0), PQgetvalue(now, 0, 0)) != 0)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("the schema of node \"%s\" changed after the snapshot was taken",
						holder->node->name),
				 errhint("Try again.")));
}
