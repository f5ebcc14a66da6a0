/*-------------------------------------------------------------------------
 * fence.h
 *	  Keep writers out of some tables, but give way as soon as one comes.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMANDS_FENCE_H
#define TANDEM_STREAM_COMMANDS_FENCE_H

#include "node/table.h"

typedef struct Fence
{
	Remote *holder;	 /* has the locks; NULL before that */
	Remote *watcher; /* any other connection to the node */
	List *tables;
} Fence;

extern void fence_raise(Fence *fence, Remote *watcher, List *tables);
extern char *fence_breach(Fence *fence);
extern void fence_check(Fence *fence);
extern void fence_run(Fence *fence, Remote *remote, const char *sql);
extern void fence_confirm(Fence *fence);
extern void fence_lower(Fence *fence);

#endif /* TANDEM_STREAM_COMMANDS_FENCE_H */
