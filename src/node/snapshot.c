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
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/blockers.h"
#include "node/locks.h"
#include "node/snapshot.h"

/* A lock that is only held for a moment, as by VACUUM's truncation, is tried again. */
#define LOCK_ATTEMPTS 10
#define LOCK_RETRY_MS 100

#define BEGIN_READING "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"

void
snapshot_begin(Remote *holder)
{
	(void) remote_exec(holder, BEGIN_READING "; SELECT 1");
}

char *
snapshot_export(Remote *holder)
{
	return remote_text(remote_exec(holder, "SELECT pg_export_snapshot()"), 0, 0);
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

/* Run statements that may import a snapshot, and lock with NOWAIT; "undo" makes it possible to run them again. */
static void
lock_or_name_blocker(Remote *remote, const char *sql, const char *undo, List *tables)
{
	PGresult *result;
	char *blocker;

	for (int attempt = 1;; attempt++)
	{
		result = remote_try(remote, sql);
		if (!remote_failed(result))
			return;
		if (snapshot_is_gone(remote_sqlstate(result)))
			snapshot_raise_lost(remote);
		if (remote_sqlstate(result) != ERRCODE_LOCK_NOT_AVAILABLE)
			remote_raise(remote, result);
		(void) remote_exec(remote, undo);
		if (attempt == LOCK_ATTEMPTS)
			break;
		sleep_interruptibly(LOCK_RETRY_MS);
	}

	blocker = blockers_of_tables(remote, tables_oid_array(tables));
	ereport(ERROR,
			(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			 errmsg("node \"%s\": %s", remote->node->name,
					valid_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY))),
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
	locks_require_room(holder, tables, 0, psprintf("read %d tables", list_length(tables)));
	initStringInfo(&names);
	foreach(cell, tables)
	{
		TableInfo *table = lfirst(cell);

		targets = lappend(targets, table->only);
		array_append_text(&names, table->sql);
	}
	lock_or_name_blocker(holder,
						 psprintf("SAVEPOINT locking; LOCK TABLE %s IN ACCESS SHARE MODE NOWAIT; RELEASE locking",
								  join_text(targets, ", ")),
						 "ROLLBACK TO locking; RELEASE locking", tables);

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
						((TableInfo *) list_nth(tables, remote_int(changed, 0, 0) - 1))->name, holder->node->name),
				 errdetail("It was truncated, rewritten or replaced, and would read as empty."),
				 errhint("Try again.")));
}

void
snapshot_read_table(Remote *reader, const char *snapshot, const TableInfo *table)
{
	StringInfoData sql;

	initStringInfo(&sql);
	appendStringInfoString(&sql, BEGIN_READING ";");
	if (snapshot != NULL)
		appendStringInfo(&sql, "SET TRANSACTION SNAPSHOT %s;", sql_literal(snapshot));
	if (table != NULL)
		appendStringInfo(&sql, "LOCK TABLE %s IN ACCESS SHARE MODE NOWAIT", table->only);
	lock_or_name_blocker(reader, sql.data, "ROLLBACK", table != NULL ? list_make1(unconstify(TableInfo *, table)) : NIL);
}
