/*-------------------------------------------------------------------------
 * share_locks.h
 *	  Make sure that nobody writes to some tables, without ever blocking a writer for long.
 *
 * A session takes a SHARE lock on each of the tables, and aborts as soon as a writer
 * queues for one of them.  While the locks are held, the tables have not changed.
 * Once they are lost, the work that relied on them must be given up.
 *
 * A zeroed ShareLocks has nothing to lose, so it passes every check but
 * share_locks_confirm().
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_CUTOVER_SHARE_LOCKS_H
#define TANDEM_STREAM_CUTOVER_SHARE_LOCKS_H

#include "node/table.h"

typedef struct ShareLocks
{
	Remote *locker;	  /* the connection that has the locks; NULL before share_locks_acquire() */
	Remote *observer; /* another connection to the node, through which we read pg_locks */
	List *tables;	  /* TableInfo */
} ShareLocks;

extern void share_locks_acquire(ShareLocks *locks, Remote *observer, List *tables);
extern char *share_locks_broken_reason(ShareLocks *locks);
extern void share_locks_check(ShareLocks *locks);
extern void share_locks_run(ShareLocks *locks, Remote *remote, const char *sql);
extern void share_locks_confirm(ShareLocks *locks);
extern void share_locks_release(ShareLocks *locks);

#endif /* TANDEM_STREAM_CUTOVER_SHARE_LOCKS_H */
