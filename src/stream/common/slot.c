/*-------------------------------------------------------------------------
 * slot.c
 *	  Manage replication slots on a source, and read positions in its WAL.
 *
 * Every function here takes an ordinary connection.  Those that need a replication
 * command open a replication connection to the same server for a moment.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/dialect.h"
#include "stream/common/internal.h"

#define TERMINATE_ATTEMPTS 100
#define TERMINATE_RETRY_MS 50

/*
 * This finds the slot named $1 in any database of the server.  A slot of that name is ours to drop
 * even if alter_node() has since pointed the node at another database.
 */
#define FROM_SLOT_SQL "FROM pg_replication_slots s WHERE slot_name = $1"

/* Look up a slot.  One that belongs to another database cannot be read, and counts as missing. */
SlotState
slot_get_state(Remote *source, const char *slot)
{
	/* Older servers lack some of the columns, so those are read through to_jsonb(). */
	PGresult *result = remote_query(
		source,
		"SELECT confirmed_flush_lsn, restart_lsn, NOT temporary"
		" AND to_jsonb(s) ->> 'wal_status' IS DISTINCT FROM 'lost'"
		" AND to_jsonb(s) ->> 'invalidation_reason' IS NULL,"
		" to_jsonb(s) @> '{\"failover\": true}' " FROM_SLOT_SQL
		" AND database = current_database()",
		1, slot);
	SlotState state = {0};

	if (PQntuples(result) == 0)
		return state;
	state.usable =
		remote_bool(result, 0, 2) && !PQgetisnull(result, 0, 0) && !PQgetisnull(result, 0, 1);
	state.failover = remote_bool(result, 0, 3);
	state.confirmed = text_to_lsn(remote_text(result, 0, 0));
	state.restart = text_to_lsn(remote_text(result, 0, 1));
	return state;
}

/*
 * Create a logical slot, which is a failover slot if the server has those.  This waits for every
 * transaction that is writing on the server.
 */
void
slot_create(Remote *source, const char *slot)
{
	elog(DEBUG1, "pg_tandem is creating slot %s on node \"%s\"", slot, source->node->name);
	(void) remote_query(source,
						psprintf("SELECT pg_create_logical_replication_slot($1, 'pgoutput'%s)",
								 source_has_failover_slots(source) ? ", failover => true" : ""),
						1, slot);
}

/* Run a replication command on the server that "source" leads to. */
static PGresult *
run_replication_command(Remote *source, const char *command)
{
	Remote *walsender = remote_connect_walsender(node_at_endpoint(source->node, source->endpoint));
	PGresult *result = remote_exec(walsender, command);

	remote_close(walsender);
	return result;
}

/* Make a slot a failover slot.  This waits until nobody is using it. */
void
slot_enable_failover(Remote *source, const char *slot)
{
	elog(DEBUG1, "pg_tandem makes %s a failover slot on node \"%s\"", slot, source->node->name);
	(void) run_replication_command(source, psprintf("ALTER_REPLICATION_SLOT %s (FAILOVER)", slot));
}

/*
 * Terminate the process that is using a slot, such as a walsender that has not yet noticed that its
 * client is gone.  This waits up to five seconds for the slot to be released, and then returns
 * anyway.  On a standby that process would be the one that synchronizes slots, so it is spared.
 */
void
slot_terminate_holder(Remote *source, const char *slot)
{
	for (int attempt = 0; attempt < TERMINATE_ATTEMPTS; attempt++)
	{
		PGresult *active = remote_query(
			source,
			"SELECT pg_terminate_backend(active_pid) " FROM_SLOT_SQL
			" AND active AND NOT pg_is_in_recovery()",
			1, slot);

		if (PQntuples(active) == 0)
			return;
		sleep_interruptibly(TERMINATE_RETRY_MS);
	}
}

/* Drop a slot if it exists, terminating the process that is using it. */
void
slot_drop(Remote *source, const char *slot)
{
	elog(DEBUG1, "pg_tandem is dropping slot %s on node \"%s\"", slot, source->node->name);
	slot_terminate_holder(source, slot);
	(void) remote_query(source, "SELECT pg_drop_replication_slot(slot_name) " FROM_SLOT_SQL,
						1, slot);
}

/*
 * Return the source's system identifier and timeline as one string.  Two LSNs can be compared only
 * if this was the same when each was read, or as far as source_find_fork() allows.
 */
char *
source_wal_history(Remote *source)
{
	PGresult *result = remote_exec(
		source,
		"SELECT system_identifier || '/' || left(pg_walfile_name(pg_current_wal_lsn()), 8)"
		" FROM pg_control_system()");

	return remote_text(result, 0, 0);
}

/*
 * Return the LSN up to which the source's WAL is also that of an earlier source_wal_history().
 * That is where its timeline, or an ancestor of that, branched off.  The result is invalid if the
 * source does not descend from that history.
 */
XLogRecPtr
source_find_fork(Remote *source, const char *earlier)
{
	const char *present = source_wal_history(source);
	size_t system_length = strcspn(present, "/") + 1;
	TimeLineID present_timeline = strtoul(present + system_length, NULL, 16);
	TimeLineID earlier_timeline;
	PGresult *file;

	if (strncmp(present, earlier, system_length) != 0)
		return InvalidXLogRecPtr;
	earlier_timeline = strtoul(earlier + system_length, NULL, 16);
	if (earlier_timeline >= present_timeline)
		return InvalidXLogRecPtr;

	/* The file has a line for each ancestor, with its number and the LSN at which it was left. */
	file = run_replication_command(source, psprintf("TIMELINE_HISTORY %u", present_timeline));
	for (const char *line = PQgetvalue(file, 0, 1); line != NULL; line = strchr(line + 1, '\n'))
	{
		char *rest;

		if (strtoul(line, &rest, 10) == earlier_timeline)
		{
			rest += strspn(rest, " \t");
			return text_to_lsn(pnstrdup(rest, strcspn(rest, " \t\n")));
		}
	}
	return InvalidXLogRecPtr;
}

/*
 * Return the names in the source's synchronized_standby_slots.  A failover slot sends nothing that
 * one of those standbys lacks.  With "absent_only", return only those that no standby is using.
 */
List *
source_list_standby_slots(Remote *source, bool absent_only)
{
	PGresult *result;

	if (!source_has_failover_slots(source))
		return NIL;
	result = remote_query(
		source,
		"SELECT array_agg(m[1])"
		" FROM regexp_matches(lower(current_setting('synchronized_standby_slots')), '\\w+', 'g') m"
		" WHERE NOT $1::bool OR NOT EXISTS (SELECT FROM pg_replication_slots"
		"  WHERE slot_name = m[1] AND slot_type = 'physical' AND active)",
		1, bool_text(absent_only));
	return array_parse(remote_text(result, 0, 0));
}

/* Return the source's WAL insert position.  The WAL before it may not be flushed yet. */
XLogRecPtr
source_wal_end(Remote *source)
{
	PGresult *result = remote_exec(source, "SELECT pg_current_wal_insert_lsn()");

	return text_to_lsn(remote_text(result, 0, 0));
}

/* Return the time at which the source's postmaster started. */
TimestampTz
source_start_time(Remote *source)
{
	PGresult *result = remote_exec(
		source,
		"SELECT (1000000 * extract(epoch FROM pg_postmaster_start_time() - '2000-01-01 UTC'))"
		"::bigint");

	return remote_int(result, 0, 0);
}

/*
 * Commit an empty logical decoding message, and return its LSN.  The commit is flushed, so a crash
 * of the source cannot undo it.  The connection must not be in a transaction.
 */
static XLogRecPtr
emit_message(Remote *source, const char *prefix)
{
	PGresult *emitted = remote_exec(
		source, psprintf("BEGIN READ WRITE; SET LOCAL synchronous_commit = local;"
						 "SELECT pg_logical_emit_message(true, '%s', ''), %s",
						 prefix, XID_SQL("txid_current()")));

	if (!remote_sends_messages(source) && strcmp(prefix, MARKER_PREFIX) == 0)
		stream_announce_marker(remote_int(emitted, 0, 1));
	(void) remote_exec(source, "COMMIT");
	return text_to_lsn(remote_text(emitted, 0, 0));
}

/*
 * Return an LSN that is after every commit so far, including asynchronous ones.  The WAL is flushed
 * past it, so a walsender gets there at once, even on an idle source.
 */
XLogRecPtr
source_emit_marker(Remote *source)
{
	return emit_message(source, MARKER_PREFIX);
}

/*
 * Commit a transaction that changes no row, but that the stream with this publication reads like
 * any other.  Its destinations can then record it as their last applied commit.
 */
XLogRecPtr
source_emit_empty_transaction(Remote *source, const char *publication)
{
	return emit_message(source, publication);
}

/*
 * Raise an error if synchronous_standby_names on the source would match our walsender.  Commits
 * there would wait for our slowest destination, and would wrongly be taken as safe on a standby.
 */
void
source_reject_synchronous_standby(Remote *source)
{
	if (remote_bool(remote_exec(source, "SELECT " SYNCHRONOUS_STANDBY_SQL), 0, 0))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("node \"%s\" would take a stream for a synchronous standby",
						source->node->name),
				 errdetail("Its synchronous_standby_names has \"*\", or names pg_tandem."),
				 errhint("List the real standbys there by name.")));
}
