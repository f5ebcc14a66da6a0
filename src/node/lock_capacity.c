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

/* Any transaction may take this many without asking. */
#define ORDINARY_LOCKS 64

/* How full we let the table get. */
#define USABLE_SHARE 0.75

/*
 * How many places would be in use with the tables $1 and $2 locks in all.  A
 * place is for one object, and there are two holders to each place.
 */
static const char usage_sql[] =
	"SELECT greatest((count(*) + $2::bigint) / 2, $2::bigint + count(*) FILTER (WHERE locktype <> 'relation')"
	"   + count(DISTINCT database::bigint << 32 | relation::bigint) FILTER (WHERE locktype = 'relation' AND NOT"
	"    (relation IN (SELECT unnest($1::oid[])) AND database = (SELECT oid FROM pg_database WHERE datname = current_database())))),"
	"  current_setting('max_locks_per_transaction'),"
	"  current_setting('max_connections')::int + current_setting('max_prepared_transactions')::int"
	" FROM pg_locks WHERE mode <> 'SIReadLock'";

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
				 errdetail("That takes %lld, and %lld of the server's %lld would be in use. A quarter is left to other sessions.",
						   (long long) wanted, (long long) used, (long long) (setting * sessions)),
				 errhint("Raise max_locks_per_transaction there from %lld to %lld, which takes a restart.",
						 (long long) setting, (long long) pg_nextpower2_64(needed_setting + needed_setting / 4))));
}
