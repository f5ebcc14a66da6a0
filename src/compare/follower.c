/*-------------------------------------------------------------------------
 * follower.c
 *	  Wait for a node that follows another by PostgreSQL's own replication.
 *
 * A follower is a physical standby of its leader, or has logical subscriptions to it.  A recheck
 * waits for it so that lag is not taken for a difference.  A repair waits so that it does not
 * write a row that the subscription has yet to deliver.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "compare/follower.h"

#define POLL_MS 50

#define THIS_DATABASE "(SELECT oid FROM pg_database WHERE datname = current_database())"

/* The tables of the subscriptions with the slots $1, with their partitions and ancestors. */
static const char subscribed_tables_sql[] =
	"SELECT srrelid FROM pg_subscription_rel JOIN pg_subscription s ON s.oid = srsubid"
	" WHERE subslotname = ANY ($1::name[])"
	" UNION SELECT relid FROM pg_subscription_rel JOIN pg_subscription s ON s.oid = srsubid,"
	"  LATERAL (SELECT relid FROM pg_partition_tree(srrelid)"
	"   UNION SELECT relid FROM pg_partition_ancestors(srrelid)) tree"
	" WHERE subslotname = ANY ($1::name[])";

/* The state of those subscriptions, in one row with the fields below. */
static const char subscription_state_sql[] =
	"SELECT bool_and(subenabled), max(received_lsn - '0/0'),"
	"  bool_or(EXISTS (SELECT FROM pg_subscription_rel"
	" WHERE srsubid = s.oid AND srsubstate <> 'r'))"
	" FROM pg_subscription s LEFT JOIN pg_stat_subscription ON subid = s.oid AND relid IS NULL"
	" WHERE subdbid = " THIS_DATABASE " AND subslotname = ANY ($1::name[])";

enum
{
	FIELD_ALL_ENABLED,
	FIELD_RECEIVED,
	FIELD_IS_COPYING
};

/* Return a text that is the same for a database and its physical copies, and for no other. */
static char *
fetch_database_identity(Remote *remote)
{
	PGresult *result = remote_exec(remote, "SELECT system_identifier || '/' || " THIS_DATABASE
										   " FROM pg_control_system()");

	return remote_text(result, 0, 0);
}

/*
 * Return how one node follows the other, or NULL if it does not.  A subscription is taken to be
 * to the leader if the leader's database has a slot of the name that it uses.
 */
FollowerLink *
follower_find_link(Remote *leader, Remote *follower)
{
	FollowerLink *link = palloc0(sizeof(FollowerLink));
	PGresult *result = remote_exec(follower,
								   "SELECT pg_is_in_recovery(),"
								   " ARRAY(SELECT subslotname FROM pg_subscription WHERE subdbid"
								   " = " THIS_DATABASE " AND subslotname IS NOT NULL)");
	const char *slots = PQgetvalue(result, 0, 1);

	link->is_standby = remote_bool(result, 0, 0);
	if (link->is_standby)
	{
		if (strcmp(fetch_database_identity(leader), fetch_database_identity(follower)) != 0)
			return NULL;
		return link;
	}
	if (array_parse(slots) == NIL)
		return NULL;

	result = remote_query(leader,
						  "SELECT array_agg(slot_name) FROM pg_replication_slots"
						  " WHERE database = current_database() AND slot_name = ANY ($1::name[])",
						  1, slots);
	link->slots = remote_text(result, 0, 0);
	if (link->slots == NULL)
		return NULL;

	result = remote_query(follower, subscribed_tables_sql, 1, link->slots);
	for (int row = 0; row < PQntuples(result); row++)
		link->tables = lappend_oid(link->tables, remote_int(result, row, 0));
	return link;
}

/* Does the link replicate the table that has this OID on the follower?  "link" may be NULL. */
bool
follower_has_table(const FollowerLink *link, Oid table)
{
	return link != NULL && (link->is_standby || list_member_oid(link->tables, table));
}

/*
 * Return a WAL position of the leader that is after every commit so far.
 *
 * Commits may be asynchronous, and WAL is sent only once it is flushed.  So the query takes an
 * XID, and its own commit makes sure that the WAL is flushed and sent beyond that position.
 */
static int64
fetch_leader_position(Remote *leader)
{
	PGresult *result = remote_exec(leader,
								   "SELECT CASE WHEN pg_is_in_recovery()"
								   " THEN pg_last_wal_replay_lsn()"
								   " WHEN txid_current() IS NOT NULL"
								   " THEN pg_current_wal_insert_lsn() END - '0/0'");

	return remote_int(result, 0, 0);
}

/*
 * Return the leader's WAL position up to which the follower has applied everything.
 *
 * *progress gets a number that grows while the follower works, even within a long transaction,
 * or -1 if one of its subscriptions is disabled.
 */
static int64
fetch_follower_position(const FollowerLink *link, Remote *leader, Remote *follower, int64 *progress)
{
	PGresult *state;
	PGresult *slots;
	int64 position;

	if (link->is_standby)
	{
		state = remote_exec(follower, "SELECT pg_last_wal_replay_lsn() - '0/0'");
		*progress = remote_int(state, 0, 0);
		return *progress;
	}

	state = remote_query(follower, subscription_state_sql, 1, link->slots);
	slots = remote_query(leader,
						 "SELECT min(confirmed_flush_lsn - '0/0') FROM pg_replication_slots"
						 " WHERE slot_name = ANY ($1::name[])",
						 1, link->slots);

	/* While a table is still being copied, the slot's position says nothing about it. */
	position = remote_bool(state, 0, FIELD_IS_COPYING) ? 0 : remote_int(slots, 0, 0);
	if (!remote_bool(state, 0, FIELD_ALL_ENABLED))
		*progress = -1;
	else
		*progress = position > 0 ? Max(position, remote_int(state, 0, FIELD_RECEIVED)) : 0;
	return position;
}

/*
 * Wait until the follower has applied all that the leader has committed by now, and return true.
 * Return false if a subscription is disabled, or once the follower has made no progress for
 * timeout_ms.  Neither connection may be in a transaction.
 */
bool
follower_wait_for_catch_up(const FollowerLink *link, Remote *leader, Remote *follower,
						   long timeout_ms)
{
	MemoryContext poll_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem lag",
													   ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(poll_context);
	int64 goal = fetch_leader_position(leader);
	TimestampTz progressed_at = GetCurrentTimestamp();
	int64 furthest = 0;
	bool caught_up;

	for (;;)
	{
		int64 progress;

		caught_up = fetch_follower_position(link, leader, follower, &progress) >= goal;
		if (caught_up || progress < 0)
			break;
		if (progress > furthest)
		{
			furthest = progress;
			progressed_at = GetCurrentTimestamp();
		}
		if (TimestampDifferenceExceeds(progressed_at, GetCurrentTimestamp(), timeout_ms))
			break;
		MemoryContextReset(poll_context);
		sleep_interruptibly(POLL_MS);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(poll_context);
	ereport(DEBUG1,
			(errmsg_internal("pg_tandem node \"%s\" has %s with node \"%s\"", follower->node->name,
							 caught_up ? "caught up" : "not caught up", leader->node->name)));
	return caught_up;
}
