/*-------------------------------------------------------------------------
 * lock_capacity.c
 *	  Refuse work that would fill a server's lock table.
 *
 * All sessions of a server share one table of locks.  While it is full, any
 * statement may fail with "out of shared memory", the application's as well as
 * ours.  So whatever locks many objects at once asks here first.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "port/pg_bitutils.h"

#include "base/text.h"
#include "node/lock_capacity.h"

/*
 * A transaction may take this many locks without a check.  It is max_locks_per_transaction's
 * default.
 */
#define ORDINARY_LOCKS 64

/* How full we let the table get. */
#define USABLE_SHARE 0.75

/*
 * This returns how many entries of the lock table would be in use if we took $2 more locks,
 * including those on the tables $1; then max_locks_per_transaction; and the number of sessions
 * that the table is sized for.  An entry is for one object, and the server allows for two
 * holders to each entry, so either objects or holders may run out first.
 */
static const char usage_sql[] =
	"SELECT greatest((count(*) + $2::bigint) / 2,"
	" $2::bigint + count(*) FILTER (WHERE locktype <> 'relation')"
	"   + count(DISTINCT database::bigint << 32 | relation::bigint)"
	" FILTER (WHERE locktype = 'relation' AND NOT"
	"    (relation IN (SELECT unnest($1::oid[]))"
	" AND database = (SELECT oid FROM pg_database WHERE datname = current_database())))),"
	"  current_setting('max_locks_per_transaction'),"
	"  current_setting('max_connections')::int + current_setting('max_prepared_transactions')::int"
	" FROM pg_locks WHERE mode <> 'SIReadLock'";

/*
 * Raise an error unless the node has room for one more session to lock these tables and
 * "others" more objects.  "purpose" completes the message "has too few locks to".
 */
void
lock_capacity_require(Remote *remote, List *tables, int64 others, const char *purpose)
{
	int64 wanted = list_length(tables) + others;
	PGresult *usage;
	int64 used;
	int64 setting;
	int64 sessions;
	int64 needed_setting;

	if (wanted <= ORDINARY_LOCKS)
		return;
	usage = remote_query(remote, usage_sql, 2, tables_oid_array(tables), int_text(wanted));
	used = remote_int(usage, 0, 0);
	setting = remote_int(usage, 0, 1);
	sessions = remote_int(usage, 0, 2);
	needed_setting = (int64) ceil((double) used / USABLE_SHARE / (double) sessions);
	if (needed_setting > setting)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("node \"%s\" has too few locks to %s", remote->node->name, purpose),
				 errdetail("That takes %lld, and %lld of the server's %lld would be in use. "
						   "A quarter is left to other sessions.",
						   (long long) wanted, (long long) used, (long long) (setting * sessions)),
				 errhint("Raise max_locks_per_transaction there from %lld to %lld, "
						 "which takes a restart.",
						 (long long) setting,
						 (long long) pg_nextpower2_64(needed_setting + needed_setting / 4))));
}
