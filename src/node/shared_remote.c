/*-------------------------------------------------------------------------
 * shared_remote.c
 *	  One connection that the fibers of a process take turns on.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/catalog.h"
#include "node/shared_remote.h"

#define WAIT_MS 1000

/* A smart shutdown waits for every session to end, and tells none of them. */
#define LIFETIME_MS 10000

/* For a background process, between transactions.  It sees what alter_node() has changed. */
NodeInfo *
node_lookup_in_xact(const char *name)
{
	NodeInfo *node;

	catalog_begin();
	node = node_lookup(name);
	catalog_commit();
	return node;
}

SharedRemote *
shared_remote_create(const char *node_name)
{
	SharedRemote *shared = palloc0(sizeof(SharedRemote));

	shared->node_name = pstrdup(node_name);
	shared->context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem shared connection", ALLOCSET_SMALL_SIZES);
	return shared;
}

/* Wait for our turn, and connect if need be.  Return it outside any transaction. */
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

	if (!remote_is_usable(shared->remote) || TimestampDifferenceExceeds(shared->connected_at, GetCurrentTimestamp(), LIFETIME_MS))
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

void
shared_remote_release(SharedRemote *shared)
{
	ListCell *cell;

	shared->owner = NULL;
	foreach(cell, shared->waiters)
		fiber_wake(lfirst(cell));
}

/* A fiber that has caught an error calls this, whether or not it had the connection. */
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
