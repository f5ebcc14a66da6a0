/*-------------------------------------------------------------------------
 * fence.h
 *	  Make sure that nobody writes to some tables, without ever blocking a writer for long.
 *
 * A "fence" is a SHARE lock on each of the tables, held by a session that aborts as
 * soon as a writer queues for one of them.  While the fence holds, the tables have
 * not changed.  Once it is broken, the work that relied on it must be given up.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMANDS_FENCE_H
#define TANDEM_STREAM_COMMANDS_FENCE_H

#include "node/table.h"

typedef struct Fence
{
	Remote *locker;	  /* the connection that has the locks; NULL before fence_acquire() */
	Remote *observer; /* another connection to the node, through which we read pg_locks */
	List *tables;	  /* TableInfo */
} Fence;

extern void fence_acquire(Fence *fence, Remote *observer, List *tables);
extern char *fence_broken_reason(Fence *fence);
extern void fence_check(Fence *fence);
extern void fence_run(Fence *fence, Remote *remote, const char *sql);
extern void fence_confirm(Fence *fence);
extern void fence_release(Fence *fence);

#endif /* TANDEM_STREAM_COMMANDS_FENCE_H */
