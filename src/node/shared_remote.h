/*-------------------------------------------------------------------------
 * shared_remote.h
 *	  Let the fibers of a process take turns on one connection.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_SHARED_REMOTE_H
#define TANDEM_NODE_SHARED_REMOTE_H

#include "datatype/timestamp.h"

#include "base/fiber.h"
#include "node/remote.h"

/* A connection, and a lock on it that one fiber holds at a time. */
typedef struct SharedRemote
{
	char *node_name;
	MemoryContext context; /* owns the connection */
	Remote *remote;		   /* NULL until it is needed */
	TimestampTz connected_at;
	Fiber *owner;  /* the fiber that has acquired it, or NULL */
	List *waiters; /* the fibers to wake when it is released */
} SharedRemote;

extern SharedRemote *shared_remote_create(const char *node_name);
extern Remote *shared_remote_acquire(SharedRemote *shared);
extern void shared_remote_release(SharedRemote *shared);
extern void shared_remote_release_after_error(SharedRemote *shared);

#endif /* TANDEM_NODE_SHARED_REMOTE_H */
