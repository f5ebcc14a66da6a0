/*-------------------------------------------------------------------------
 * shared_remote.h
 *	  One connection that the fibers of a process take turns on.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_SHARED_REMOTE_H
#define TANDEM_NODE_SHARED_REMOTE_H

#include "datatype/timestamp.h"

#include "base/fiber.h"
#include "node/remote.h"

typedef struct SharedRemote
{
	char *node_name;
	MemoryContext context; /* of the connection */
	Remote *remote;		   /* NULL until it is needed */
	TimestampTz connected_at;
	Fiber *owner;
	List *waiters;
} SharedRemote;

extern SharedRemote *shared_remote_create(const char *node_name);
extern Remote *shared_remote_acquire(SharedRemote *shared);
extern void shared_remote_release(SharedRemote *shared);
extern void shared_remote_release_after_error(SharedRemote *shared);
extern NodeInfo *node_lookup_in_xact(const char *name);

#endif /* TANDEM_NODE_SHARED_REMOTE_H */
