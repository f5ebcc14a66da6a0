/*-------------------------------------------------------------------------
 * socket_set_internal.h
 *	  Wait for the latch and a changing set of sockets.  Only fiber.c uses this.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_BASE_SOCKET_SET_INTERNAL_H
#define TANDEM_BASE_SOCKET_SET_INTERNAL_H

#include "nodes/pg_list.h"

/* One fiber's wait for one socket. */
typedef struct SocketWait
{
	pgsocket socket;
	int events;	  /* the WL_SOCKET_ flags that it waits for */
	int occurred; /* those of them that socket_set_wait() found */
	bool is_new;  /* set by the caller when the wait begins, and cleared by socket_set_wait() */
} SocketWait;

extern void socket_set_wait(List *waits, long timeout_ms);

#endif /* TANDEM_BASE_SOCKET_SET_INTERNAL_H */
