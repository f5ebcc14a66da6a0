/*-------------------------------------------------------------------------
 * lag.c
 *	  Wait for a node that follows another by PostgreSQL's own replication.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "compare/lag.h"

#define POLL_MS 50

#define THIS_DATABASE "(SELECT oid FROM pg_database WHERE datname = current_database())"

static char *
lineage(Remote *remote)
{
	return remote_text(remote_exec(remote, "SELECT system_identifier || '/' || " THIS_DATABASE " FROM pg_control_system()"), 0, 0);
}

/* NULL unless one node is the other's standby, or subscribes to it. */
Follower *
follower_find(Remote *leader, Remote *follower)
{
	Follower *link = palloc0(sizeof(Follower));
	PGresult *result = remote_exec(follower, "SELECT pg_is_in_recovery(), ARRAY(SELECT subslotname FROM pg_subscription"
											 " WHERE subdbid = " THIS_DATABASE " AND subslotname IS NOT NULL)");

	link->is_standby = remote_bool(result, 0, 0);
	if (link->is_standby)
		return strcmp(lineage(leader), lineage(follower)) == 0 ? link : NULL;
	if (array_parse(PQgetvalue(result, 0, 1)) == NIL)
		return NULL;

	link->slots = remote_text(remote_query(leader, "SELECT array_agg(slot_name) FROM pg_replication_slots"
												   " WHERE database = current_database() AND slot_name = ANY ($1::name[])",
										   1, PQgetvalue(result, 0, 1)),
							  0, 0);
	if (link->slots == NULL)
		return NULL;
	result = remote_query(follower, "SELECT srrelid FROM pg_subscription_rel JOIN pg_subscription s ON s.oid = srsubid"
									" WHERE subslotname = ANY ($1::name[])"
									" UNION SELECT relid FROM pg_subscription_rel JOIN pg_subscription s ON s.oid = srsubid,"
									"  LATERAL (SELECT relid FROM pg_partition_tree(srrelid)"
									"   UNION SELECT relid FROM pg_partition_ancestors(srrelid)) tree"
									" WHERE subslotname = ANY ($1::name[])",
						  1, link->slots);
	for (int row = 0; row < PQntuples(result); row++)
		link->tables = lappend_oid(link->tables, remote_int(result, row, 0));
	return link;
}

bool
follower_has_table(const Follower *link, Oid table)
{
	return link != NULL && (link->is_standby || list_member_oid(link->tables, table));
}

/*
 * A position after every commit so far, as a number.  Commits may be
 * asynchronous, so one of our own makes sure that the WAL is flushed and sent
 * beyond it.
 */
static int64
leader_position(Remote *leader)
{
	return remote_int(remote_exec(leader, "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()"
										  " WHEN pg_current_xact_id() IS NOT NULL THEN pg_current_wal_insert_lsn() END - '0/0'"),
					  0, 0);
}

/* How far the follower has applied; and in *sign, a number that grows while it works, or -1 if it is switched off. */
static int64
follower_position(const Follower *link, Remote *leader, Remote *follower, int64 *sign)
{
	PGresult *state;
	int64 position;

	if (link->is_standby)
		return *sign = remote_int(remote_exec(follower, "SELECT pg_last_wal_replay_lsn() - '0/0'"), 0, 0);

	state = remote_query(follower,
						 "SELECT bool_and(subenabled), max(received_lsn - '0/0'),"
						 "  bool_or(EXISTS (SELECT FROM pg_subscription_rel WHERE srsubid = s.oid AND srsubstate <> 'r'))"
						 " FROM pg_subscription s LEFT JOIN pg_stat_subscription ON subid = s.oid AND relid IS NULL"
						 " WHERE subdbid = " THIS_DATABASE " AND subslotname = ANY ($1::name[])",
						 1, link->slots);
	position = remote_int(remote_query(leader, "SELECT min(confirmed_flush_lsn) - '0/0' FROM pg_replication_slots"
											   " WHERE slot_name = ANY ($1::name[])",
									   1, link->slots),
						  0, 0);

	/* While a table is still being copied, the slot says nothing of it. */
	if (remote_bool(state, 0, 2))
		position = 0;
	*sign = !remote_bool(state, 0, 0) ? -1 : (position > 0 ? Max(position, remote_int(state, 0, 1)) : 0);
	return position;
}

/* Returns false if the follower stops short of what the leader has committed by now. */
bool
follower_catch_up(const Follower *link, Remote *leader, Remote *follower, long patience_ms)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem lag", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	int64 goal = leader_position(leader);
	TimestampTz moved_at = GetCurrentTimestamp();
	int64 furthest = 0;
	int64 sign;
	bool arrived;

	while (!(arrived = follower_position(link, leader, follower, &sign) >= goal) && sign >= 0)
	{
		if (sign > furthest)
		{
			furthest = sign;
			moved_at = GetCurrentTimestamp();
		}
		if (TimestampDifferenceExceeds(moved_at, GetCurrentTimestamp(), patience_ms))
			break;
		MemoryContextReset(scratch);
		sleep_interruptibly(POLL_MS);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return arrived;
}
