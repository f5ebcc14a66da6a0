/*-------------------------------------------------------------------------
 * snapshot.c
 *	  Read a node as of one moment, from any number of connections.
 *
 * A table that is truncated or rewritten reads as empty under an older snapshot.  So the holder
 * keeps every table locked, and checks that none changed between the snapshot and the lock.
 *
 * Nobody waits for a lock.  A reader that queued behind an ALTER TABLE, which in turn waits for
 * the holder, would be in a deadlock that no server detects, and the application would queue
 * behind both.
 *
 * Most releases lose subtransactions from a snapshot that is exported on a standby.  A session
 * that imports it marks their rows as aborted there, for good.  So on such a node nothing is
 * exported.  The holder does all the reading, with a savepoint in place of each reader's
 * transaction.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/text.h"
#include "node/blockers.h"
#include "node/lock_capacity.h"
#include "node/remote_internal.h"
#include "node/snapshot.h"

/* A conflicting lock may be held for just a moment, as when VACUUM truncates, so we try again. */
#define LOCK_ATTEMPTS 10
#define LOCK_RETRY_MS 100

#define BEGIN_READING "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
#define LOCK_TABLES "LOCK TABLE %s IN ACCESS SHARE MODE NOWAIT"
#define EXPORT_SNAPSHOT "SELECT pg_export_snapshot()"

/* This takes the place of the name of a snapshot that only its holder can read under. */
#define UNSHARED "unshared"

/* These take the place of BEGIN and COMMIT when the holder serves as a reader. */
#define BEGIN_HOLDER_READ "SAVEPOINT reader"
#define END_HOLDER_READ "ROLLBACK TO reader; RELEASE reader"

/*
 * Can a snapshot safely be exported and imported on this node?  The fix for standbys is known
 * to be in 15.20.  Add other branches as their releases become known.
 */
static bool
can_share_snapshots(const Remote *remote)
{
	return !remote->is_standby || (remote->version >= 150020 && remote->version < 160000);
}

/* Is this a snapshot that only its holder can use?  NULL, which stands for no snapshot, is not. */
bool
snapshot_is_unshared(const char *snapshot)
{
	return snapshot != NULL && strcmp(snapshot, UNSHARED) == 0;
}

/* Begin a read-only transaction, and take its snapshot at once. */
void
snapshot_begin(Remote *holder)
{
	(void) remote_exec(holder, BEGIN_READING "; SELECT 1");
}

/* Export the holder's snapshot, and return its name for readers.  It may be an unshared one. */
char *
snapshot_export(Remote *holder)
{
	if (!can_share_snapshots(holder))
		return pstrdup(UNSHARED);
	return remote_text(remote_exec(holder, EXPORT_SNAPSHOT), 0, 0);
}

/*
 * Do snapshot_begin() and snapshot_export() in one round trip.  If "snapshot" is not NULL, the
 * holder imports that one and does not take a new one.
 */
char *
snapshot_begin_exported(Remote *holder, const char *snapshot)
{
	const char *export = can_share_snapshots(holder) ? EXPORT_SNAPSHOT : "SELECT '" UNSHARED "'";

	snapshot_await_locks(snapshot_send_begin_read(holder, snapshot, NULL, export));
	return remote_text(remote_finish(holder), 0, 0);
}

/*
 * Is this how SET TRANSACTION SNAPSHOT fails once the holder has gone?  The SQLSTATE depends on
 * the version and on the moment.
 */
static bool
snapshot_is_gone(int sqlstate)
{
	return sqlstate == ERRCODE_INVALID_PARAMETER_VALUE || sqlstate == ERRCODE_UNDEFINED_OBJECT ||
		   sqlstate == ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
}

/* Raise the error for a snapshot whose holder has gone. */
void
snapshot_raise_lost(const Remote *remote)
{
	ereport(ERROR,
			(errcode(ERRCODE_CONNECTION_FAILURE),
			 errmsg("lost the snapshot on node \"%s\"", remote->node->name),
			 errdetail("The connection that held it has ended.")));
}

/*
 * Statements that have been sent, and that may import a snapshot and lock tables with NOWAIT.
 * The caller's own statements may follow them in the same round trip.
 */
struct PendingLocks
{
	Remote *remote;
	List *tables;	  /* the TableInfo of those that they lock */
	int statements;	  /* how many there are, without the caller's */
	char *sql;		  /* all that was sent, with the caller's */
	bool by_holder;	  /* are they the first locks on the tables since the snapshot was taken? */
	const char *undo; /* rolls back a failed attempt, so that "sql" can be sent again */
};

/* Send a list of statements and the statements "then", for snapshot_await_locks() to wait for. */
static PendingLocks *
send_lock_statements(Remote *remote, List *tables, List *statements, const char *then,
					 const char *undo)
{
	PendingLocks *pending = palloc0(sizeof(PendingLocks));

	pending->remote = remote;
	pending->tables = tables;
	pending->statements = list_length(statements);
	pending->sql = psprintf("%s; %s", join_text(statements, "; "), then);
	pending->undo = undo;
	remote_send(remote, pending->sql);
	return pending;
}

/*
 * Wait until the snapshot is imported and the locks are held.  If a lock is not available, this
 * tries again for about a second, and then raises an error that names the blocker.  The caller
 * must go on to read the results of its own statements.
 */
void
snapshot_await_locks(const PendingLocks *pending)
{
	Remote *remote = pending->remote;
	PGresult *result;
	char *blocker;

	for (int attempt = 1;; attempt++)
	{
		result = remote_try_next(remote);
		for (int done = 1; done < pending->statements && !remote_failed(result); done++)
			result = remote_try_next(remote);
		if (!remote_failed(result))
			return;
		if (snapshot_is_gone(remote_sqlstate(result)))
			snapshot_raise_lost(remote);
		if (pending->by_holder && (remote_sqlstate(result) == ERRCODE_UNDEFINED_TABLE ||
								   remote_sqlstate(result) == ERRCODE_UNDEFINED_SCHEMA))
			ereport(ERROR,
					(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					 errmsg("a table on node \"%s\" was dropped or renamed "
							"after the snapshot was taken",
							remote->node->name),
					 errdetail_internal("%s", sanitize_text(PQresultErrorField(
												  result, PG_DIAG_MESSAGE_PRIMARY))),
					 errhint("Try again.")));
		if (remote_sqlstate(result) != ERRCODE_LOCK_NOT_AVAILABLE)
			remote_raise(remote, result);
		(void) remote_exec(remote, pending->undo);
		if (attempt == LOCK_ATTEMPTS)
			break;
		sleep_interruptibly(LOCK_RETRY_MS);
		remote_send(remote, pending->sql);
	}

	blocker = blockers_describe_exclusive_lock(remote, tables_oid_array(pending->tables));
	ereport(ERROR,
			(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			 errmsg("node \"%s\": %s", remote->node->name,
					sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY))),
			 blocker ? errdetail_internal("%s", blocker) : 0,
			 errhint("Try again when that transaction has ended. "
					 "If it is the calling one, COMMIT first.")));
}

/*
 * Return the OIDs of the tables on which snapshot_lock_tables() would fail, because another
 * session holds or awaits an exclusive lock.  Like that function, this allows a second for such
 * locks to go.
 */
List *
snapshot_find_locked(Remote *holder, List *tables)
{
	List *locked = NIL;
	PGresult *result;

	for (int attempt = 1;; attempt++)
	{
		result = remote_query(
			holder,
			"SELECT relation FROM pg_locks WHERE mode = 'AccessExclusiveLock'"
			" AND relation = ANY ($1::oid[])"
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

/*
 * Lock the tables until the holder's transaction ends.  This raises an error if a lock is not
 * available.  It raises a serialization failure if a table was dropped, truncated, rewritten or
 * replaced after the snapshot was taken, or if a name of then means something else now.
 */
void
snapshot_lock_tables(Remote *holder, List *tables)
{
	StringInfoData names;
	List *targets = NIL;
	PendingLocks *pending;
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
	pending = send_lock_statements(
		holder, tables,
		list_make2("SAVEPOINT locking", psprintf(LOCK_TABLES, join_text(targets, ", "))),
		"RELEASE locking", "ROLLBACK TO locking; RELEASE locking");
	pending->by_holder = true;
	snapshot_await_locks(pending);
	(void) remote_finish(holder);

	/* The catalogs are read under the snapshot, while the functions see the present. */
	changed = remote_query(
		holder,
		"SELECT t.position FROM unnest($1::oid[], $2::text[])"
		" WITH ORDINALITY t(oid, name, position)"
		" JOIN pg_class c USING (oid)"
		" WHERE to_regclass(t.name) IS DISTINCT FROM c.oid"
		"  OR coalesce(pg_relation_filenode(c.oid), 0) <> c.relfilenode"
		"  OR (SELECT bool_or(attname::text IS DISTINCT FROM"
		"    (pg_identify_object_as_address(c.tableoid, c.oid, attnum)).object_names[3])"
		"   FROM pg_attribute a"
		"   WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND a.xmax <> 0) LIMIT 1",
		2, tables_oid_array(tables), array_finish(&names));
	if (PQntuples(changed) > 0)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("table %s on node \"%s\" changed after the snapshot was taken",
						((TableInfo *) list_nth(tables, remote_int(changed, 0, 0) - 1))->name,
						holder->node->name),
				 errdetail("It was truncated, rewritten or replaced, "
						   "or a column was renamed or dropped."),
				 errhint("Try again.")));
}

/*
 * Send the statements of snapshot_begin_read(), followed by the statements "then".  Pass the
 * result to snapshot_await_locks().
 */
PendingLocks *
snapshot_send_begin_read(Remote *reader, const char *snapshot, const TableInfo *table,
						 const char *then)
{
	List *statements = list_make1(reader->is_reading_holder ? BEGIN_HOLDER_READ : BEGIN_READING);

	if (reader->is_reading_holder != snapshot_is_unshared(snapshot) ||
		(snapshot != NULL && !reader->is_reading_holder && !can_share_snapshots(reader)))
		elog(ERROR, "cannot read under that snapshot on this connection to node \"%s\"",
			 reader->node->name);
	if (snapshot != NULL && !reader->is_reading_holder)
		statements = lappend(statements,
							 psprintf("SET TRANSACTION SNAPSHOT %s", sql_literal(snapshot)));
	if (table != NULL)
		statements = lappend(statements, psprintf(LOCK_TABLES, table->only));
	return send_lock_statements(
		reader, table != NULL ? list_make1(unconstify(TableInfo *, table)) : NIL, statements, then,
		reader->is_reading_holder ? END_HOLDER_READ : "ROLLBACK");
}

/*
 * Begin a read-only transaction under an exported snapshot, and lock a table.  With a NULL
 * snapshot, it takes a new one; with a NULL table, it locks nothing.  For an unshared snapshot,
 * the reader must come from snapshot_holder_begin_reading().
 */
void
snapshot_begin_read(Remote *reader, const char *snapshot, const TableInfo *table)
{
	snapshot_await_locks(snapshot_send_begin_read(reader, snapshot, table, ""));
	(void) remote_finish_all(reader);
}

/* Return the statements that end a reader's transaction.  None of them is a query. */
const char *
snapshot_end_read_sql(const Remote *reader)
{
	return reader->is_reading_holder ? END_HOLDER_READ : "COMMIT";
}

/* End the transaction that snapshot_begin_read() began. */
void
snapshot_end_read(Remote *reader)
{
	(void) remote_exec(reader, snapshot_end_read_sql(reader));
}

/*
 * Let the holder of an unshared snapshot serve as a reader until snapshot_holder_end_reading(),
 * and return it.  This raises an error if the holder has lost its transaction.
 */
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

/* Cancel the running statement, and discard whatever it has sent. */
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
 * Roll the holder back to where it began to serve as a reader, whatever the reader has left
 * undone.  If that fails, the holder is closed and the snapshot is lost.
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
 * Raise an error if tables, constraints, indexes or inheritance have changed since the holder's
 * snapshot.  Call this after pg_dump has ended: it cannot import an unshared snapshot and takes
 * a later one, so its schema might not fit the rows.  The holder's locks keep out most other
 * DDL.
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
