/*-------------------------------------------------------------------------
 * slot.c
 *	  Replication slots, and positions in the source's WAL.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/common/common.h"

#define FREE_ATTEMPTS 100
#define FREE_RETRY_MS 50

/* It is ours in any database, as after alter_node() has named another one of the same server. */
#define THE_SLOT "FROM pg_replication_slots s WHERE slot_name = $1"

SlotState
slot_get_state(Remote *source, const char *slot)
{
	PGresult *result = remote_query(source, "SELECT confirmed_flush_lsn, restart_lsn, wal_status <> 'lost'"
											" AND to_jsonb(s) ->> 'invalidation_reason' IS NULL " THE_SLOT " AND database = current_database()",
									1, slot);

	if (PQntuples(result) == 0)
		return (SlotState) {0};
	return (SlotState) {remote_bool(result, 0, 2) && !PQgetisnull(result, 0, 0), text_to_lsn(remote_text(result, 0, 0)),
						text_to_lsn(remote_text(result, 0, 1))};
}

/* It waits for the transactions that are writing on the source's server. */
void
slot_create(Remote *source, const char *slot)
{
	(void) remote_query(source, "SELECT pg_create_logical_replication_slot($1, 'pgoutput')", 1, slot);
}

/* A walsender may not have noticed yet that its client is gone. */
void
slot_terminate_holder(Remote *source, const char *slot)
{
	for (int attempt = 0; attempt < FREE_ATTEMPTS; attempt++)
	{
		if (PQntuples(remote_query(source, "SELECT pg_terminate_backend(active_pid) " THE_SLOT " AND active", 1, slot)) == 0)
			return;
		sleep_interruptibly(FREE_RETRY_MS);
	}
}

void
slot_drop(Remote *source, const char *slot)
{
	slot_terminate_holder(source, slot);
	(void) remote_query(source, "SELECT pg_drop_replication_slot(slot_name) " THE_SLOT, 1, slot);
}

/* Positions mean the same only while this does. */
char *
source_wal_history(Remote *source)
{
	return remote_text(remote_exec(source, "SELECT system_identifier || '/' || left(pg_walfile_name(pg_current_wal_lsn()), 8) FROM pg_control_system()"), 0, 0);
}

XLogRecPtr
source_wal_end(Remote *source)
{
	return text_to_lsn(remote_text(remote_exec(source, "SELECT pg_current_wal_insert_lsn()"), 0, 0));
}

TimestampTz
source_start_time(Remote *source)
{
	return remote_int(remote_exec(source, "SELECT (1000000 * extract(epoch FROM pg_postmaster_start_time() - '2000-01-01 UTC'))::bigint"), 0, 0);
}

/* Commit a message, and return its position.  It is flushed, so no crash can take it back. */
static XLogRecPtr
emit_message(Remote *source, const char *prefix)
{
	PGresult *emitted = remote_exec(
		source, psprintf("BEGIN READ WRITE; SET LOCAL synchronous_commit = local;"
						 "SELECT pg_logical_emit_message(true, '%s', '')",
						 prefix));

	(void) remote_exec(source, "COMMIT");
	return text_to_lsn(remote_text(emitted, 0, 0));
}

/* A position after every commit so far, asynchronous ones too.  It is sent at once. */
XLogRecPtr
source_emit_marker(Remote *source)
{
	return emit_message(source, "pg_tandem");
}

/* Commit a transaction that changes nothing, but that the stream of this publication reads. */
void
source_emit_empty_transaction(Remote *source, const char *publication)
{
	(void) emit_message(source, publication);
}

/* Commits on the source would wait for our slowest destination, and be taken as safe on a standby. */
void
source_reject_synchronous_standby(Remote *source)
{
	if (remote_bool(remote_exec(source, "SELECT " SYNCHRONOUS_STANDBY_SQL), 0, 0))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("node \"%s\" would take a stream for a synchronous standby", source->node->name),
				 errdetail("Its synchronous_standby_names has \"*\", or names pg_tandem."),
				 errhint("List the real standbys there by name.")));
}
