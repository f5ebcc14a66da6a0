/*-------------------------------------------------------------------------
 * shared_remote.c
 *	  Let the fibers of a process take turns on one connection.
 *
 * This spares the node a session for each fiber that only has a question now and then.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "node/shared_remote.h"

/* A waiter is woken when the connection is released, but also looks again after this long. */
#define WAIT_MS 1000

/*
 * A connection is replaced when it is acquired at this age.  A smart shutdown of the node waits
 * for every session to end and tells none of them, so a lasting connection would hold it up for
 * ever.
 */
#define LIFETIME_MS 10000

/* Make a SharedRemote in the current memory context.  This does not connect yet. */
SharedRemote *
shared_remote_create(const char *node_name)
{
	SharedRemote *shared = palloc0(sizeof(SharedRemote));

	shared->node_name = pstrdup(node_name);
	shared->context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem shared connection",
											ALLOCSET_SMALL_SIZES);
	return shared;
}

/*
 * Wait until no other fiber has the connection, and return it, after connecting if need be.
 * The caller must release it with no remote transaction open, and must not keep the pointer.
 */
Remote *
shared_remote_acquire(SharedRemote *shared)
{
	MemoryContext caller = CurrentMemoryContext;

	while (shared->owner != NULL)
	{
		MemoryContextSwitchTo(GetMemoryChunkContext(shared));
		shared->waiters = list_append_unique_ptr(shared->waiters, fiber_current());
		MemoryContextSwitchTo(caller);
		(void) wait_for_event(PGINVALID_SOCKET, 0, WAIT_MS);
	}
	shared->waiters = list_delete_ptr(shared->waiters, fiber_current());
	shared->owner = fiber_current();

	if (!remote_is_usable(shared->remote) ||
		TimestampDifferenceExceeds(shared->connected_at, GetCurrentTimestamp(), LIFETIME_MS))
	{
		shared->remote = NULL;
		MemoryContextReset(shared->context);
		MemoryContextSwitchTo(shared->context);
		shared->remote = remote_connect(node_lookup_in_xact(shared->node_name));
		shared->connected_at = GetCurrentTimestamp();
		MemoryContextSwitchTo(caller);
	}
	return shared->remote;
}

/* Let the next fiber have the connection. */
void
shared_remote_release(SharedRemote *shared)
{
	ListCell *cell;

	shared->owner = NULL;
	foreach(cell, shared->waiters)
		fiber_wake(lfirst(cell));
}

/*
 * A fiber that has caught an error must call this, whether or not it had the connection.  If it
 * had, the connection's state is unknown, so it is closed.
 */
void
shared_remote_release_after_error(SharedRemote *shared)
{
	shared->waiters = list_delete_ptr(shared->waiters, fiber_current());
	if (shared->owner != fiber_current())
		return;
	shared->remote = NULL;
	MemoryContextReset(shared->context);
	shared_remote_release(shared);
}
