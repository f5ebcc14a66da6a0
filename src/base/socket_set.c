/*-------------------------------------------------------------------------
 * socket_set.c
 *	  Wait for the latch and a changing set of sockets.
 *
 * No socket can be removed from a WaitEventSet, and building a new set takes a system call for
 * each socket.  Fibers go back and forth between waiting for a socket and waiting for each
 * other, so a socket stays in the set while nobody waits for it.  The set is rebuilt only when
 * a new socket is waited for, or when an idle one becomes ready.
 *
 * libpq closes and opens sockets without telling us.  The kernel drops a closed socket from the
 * set, and the next socket usually gets the same descriptor.  So each time a wait begins, we
 * check by the inode that the descriptor still means the socket that we know.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <sys/stat.h>

#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/latch.h"
#include "utils/memutils.h"
#include "utils/wait_event.h"

#include "base/compat.h"
#include "base/socket_set_internal.h"

/* The set has two events besides the sockets: the latch, and the death of the postmaster. */
#define FIXED_EVENTS 2

/* A socket that is in the set, or that the next rebuild will put there. */
typedef struct SetMember
{
	pgsocket socket;
	ino_t inode;  /* tells it from a later socket that has the same descriptor */
	int events;	  /* what the set watches it for */
	int position; /* in the set */
	int wanted;	  /* what the present waits want of it, or zero if it is idle */
	int occurred; /* what the last wait reported for it */
} SetMember;

static WaitEventSet *event_set = NULL;
static int event_set_size = 0;
static WaitEvent *event_buffer = NULL; /* has room for every event of the set */
static bool needs_rebuild = true;

/* The members by descriptor.  A slot whose "events" is zero is free. */
static SetMember *members = NULL;
static int member_slots = 0;

/* Return the slot for a descriptor.  This may move the other slots. */
static SetMember *
member_slot(pgsocket socket)
{
	if (socket >= member_slots)
	{
		int slots = 2 * (socket + 1);
		SetMember *larger = MemoryContextAllocZero(TopMemoryContext, slots * sizeof(SetMember));

		if (members != NULL)
		{
			memcpy(larger, members, member_slots * sizeof(SetMember));
			pfree(members);
		}
		members = larger;
		member_slots = slots;
	}
	return &members[socket];
}

/*
 * Make sure that the socket of a wait that has just begun is a member.  Returns false if the
 * socket is closed.
 */
static bool
admit_socket(const SocketWait *wait)
{
	struct stat status;
	SetMember *member;

	if (fstat(wait->socket, &status) != 0)
		return false;

	/* Some systems give every socket the inode zero.  There, each one has to count as new. */
	member = member_slot(wait->socket);
	if (member->events == 0 || member->inode != status.st_ino || status.st_ino == 0)
	{
		member->socket = wait->socket;
		member->inode = status.st_ino;
		member->events = wait->events;
		needs_rebuild = true;
	}
	return true;
}

/* Is the member's descriptor still open, and still the same socket? */
static bool
member_is_open(const SetMember *member)
{
	struct stat status;

	return fstat(member->socket, &status) == 0 && status.st_ino == member->inode;
}

/* Replace the WaitEventSet with one that has all members, less those that have been closed. */
static void
rebuild_event_set(void)
{
	int size = FIXED_EVENTS;

	for (int i = 0; i < member_slots; i++)
	{
		if (members[i].events != 0 && !member_is_open(&members[i]))
			members[i].events = 0;
		if (members[i].events != 0)
			size++;
	}

	/*
	 * The set's own descriptor counts against the same limit as our connections, which may use it
	 * up.  The server then goes one beyond the limit if it opens a WAL segment.  We keep a spare
	 * reservation for that case, since an error here would end every fiber.
	 */
	if (event_set != NULL)
	{
		FreeWaitEventSet(event_set);
		pfree(event_buffer);
		ReleaseExternalFD();
	}
	event_set = CreateSessionWaitEventSet(size);
	ReserveExternalFD();
	event_set_size = size;
	event_buffer = MemoryContextAlloc(TopMemoryContext, size * sizeof(WaitEvent));
	AddWaitEventToSet(event_set, WL_LATCH_SET, PGINVALID_SOCKET, MyLatch, NULL);
	AddWaitEventToSet(event_set, WL_EXIT_ON_PM_DEATH, PGINVALID_SOCKET, NULL, NULL);
	for (int i = 0; i < member_slots; i++)
		if (members[i].events != 0)
			members[i].position = AddWaitEventToSet(event_set, members[i].events, i, NULL, NULL);
	needs_rebuild = false;
}

/* Have the set watch each socket for just the events that are wanted of it. */
static void
update_event_set(List *waits)
{
	ListCell *cell;

	for (int i = 0; i < member_slots; i++)
		members[i].wanted = members[i].occurred = 0;
	foreach(cell, waits)
	{
		SocketWait *wait = lfirst(cell);

		wait->occurred = wait->is_new && !admit_socket(wait) ? wait->events : 0;
		wait->is_new = false;
		if (wait->occurred == 0)
			members[wait->socket].wanted |= wait->events;
	}

	for (int i = 0; i < member_slots; i++)
	{
		SetMember *member = &members[i];

		if (member->wanted == 0 || member->events == 0 || member->wanted == member->events)
			continue;
		member->events = member->wanted;
		if (needs_rebuild || !member_is_open(member))
			needs_rebuild = true;
		else
			ModifyWaitEvent(event_set, member->position, member->events, NULL);
	}
	if (needs_rebuild)
		rebuild_event_set();
}

/* Wait once, and note in the members what occurred.  Returns whether the latch was set. */
static bool
wait_once(long timeout_ms)
{
	int count = WaitEventSetWait(event_set, timeout_ms, event_buffer, event_set_size,
								 PG_WAIT_EXTENSION);
	bool latch_was_set = false;

	for (int i = 0; i < count; i++)
	{
		if (event_buffer[i].events & WL_LATCH_SET)
			latch_was_set = true;
		else
			members[event_buffer[i].fd].occurred |= event_buffer[i].events;
	}
	return latch_was_set;
}

/*
 * Sleep until the socket of one of the waits (a list of SocketWait) is ready, the latch is set
 * or the time is up, and set "occurred" in every wait.  A socket that is found closed counts as
 * ready, so that its user runs into the error.
 *
 * This resets the latch, so the caller must check for interrupts afterwards.  It exits the
 * process if the postmaster has died.
 */
void
socket_set_wait(List *waits, long timeout_ms)
{
	ListCell *cell;

	update_event_set(waits);
	foreach(cell, waits)
	{
		SocketWait *wait = lfirst(cell);

		if (wait->occurred != 0 || members[wait->socket].events == 0)
		{
			wait->occurred = wait->events;
			timeout_ms = 0;
		}
	}

	/*
	 * Older servers report a latch that is set without looking at the sockets.  Ask again, or a
	 * wait that has reached its deadline would take a socket that is ready for a silent one.
	 */
	while (wait_once(timeout_ms))
	{
		ResetLatch(MyLatch);
		timeout_ms = 0;
	}

	foreach(cell, waits)
	{
		SocketWait *wait = lfirst(cell);

		if (wait->occurred == 0)
			wait->occurred = members[wait->socket].occurred & wait->events;
	}

	/* An idle socket that is ready would end every further wait at once, so it has to go. */
	for (int i = 0; i < member_slots; i++)
	{
		if (members[i].wanted == 0 && members[i].occurred != 0)
		{
			members[i].events = 0;
			needs_rebuild = true;
		}
	}
}
