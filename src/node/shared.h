/*-------------------------------------------------------------------------
 * shared.h
 *	  One connection that the fibers of a process take turns on.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SHARED_H
#define TANDEM_SHARED_H

#include "datatype/timestamp.h"

#include "base/fiber.h"
#include "node/remote.h"

typedef struct SharedRemote
{
	char *node_name;
	MemoryContext context; /* of the connection */
	Remote *remote;		   /* NULL until it is needed */
	TimestampTz connected_at;
	Fiber *holder;
	List *waiters;
} SharedRemote;

extern SharedRemote *shared_make(const char *node_name);
extern Remote *shared_borrow(SharedRemote *shared);
extern void shared_return(SharedRemote *shared);
extern void shared_abandon(SharedRemote *shared);
extern NodeInfo *node_lookup_now(const char *name);

#endif /* TANDEM_SHARED_H */
