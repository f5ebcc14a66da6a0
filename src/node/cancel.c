/*-------------------------------------------------------------------------
 * cancel.c
 *	  Cancel a node's running statement, without hanging if the node is silent.
 *
 * This runs when a memory context is reset, while a transaction aborts, and at process exit.
 * So it must not raise an error, allocate in a memory context, serve interrupts or let another
 * fiber run.  It blocks the process instead, for a short time at most.
 *
 * We send the protocol's cancel request and not pg_cancel_backend(), because it needs no free
 * connection slot and no login, and a pooler passes it on.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>
#include <unistd.h>

#include "utils/timeout.h"

#include "node/remote_internal.h"

/* How long we wait for a node that does not answer. */
#define CANCEL_TIMEOUT_MS 300

#ifdef LIBPQ_HAS_ASYNC_CANCEL

/* An encrypted request takes several round trips.  This bounds all of them together. */
#define CANCEL_TOTAL_TIMEOUT_MS 2000

/* Wait for the request's socket until "end".  Returns false if it did not become ready. */
static bool
wait_for_cancel_socket(PGcancelConn *request, bool reading, pg_usec_time_t end)
{
	int ready;

	do
		ready = PQsocketPoll(PQcancelSocket(request), reading, !reading, end);
	while (ready < 0 && errno == EINTR);
	return ready > 0;
}

/* Send the request by the nonblocking functions of libpq 17 and later. */
static void
send_cancel_request(PGconn *conn)
{
	PGcancelConn *request = PQcancelCreate(conn);
	pg_usec_time_t last = PQgetCurrentTimeUSec() + CANCEL_TOTAL_TIMEOUT_MS * 1000;
	PostgresPollingStatusType status;

	if (request == NULL)
		return;
	status = PQcancelStart(request) ? PGRES_POLLING_WRITING : PGRES_POLLING_FAILED;
	while (status == PGRES_POLLING_READING || status == PGRES_POLLING_WRITING)
	{
		pg_usec_time_t now = PQgetCurrentTimeUSec();

		if (now >= last || !wait_for_cancel_socket(request, status == PGRES_POLLING_READING,
												   Min(now + CANCEL_TIMEOUT_MS * 1000, last)))
			break;
		status = PQcancelPoll(request);
	}
	PQcancelFinish(request);
}

#else /* !LIBPQ_HAS_ASYNC_CANCEL */

/* Registered on first use. */
static TimeoutId cancel_timeout = MAX_TIMEOUTS;

/* The descriptor that PQcancel() is using, or is about to get. */
static volatile sig_atomic_t cancel_socket = -1;

/*
 * Make PQcancel() return, from the timer's signal handler.  It retries a system call that a
 * signal has interrupted, but not one that fails because the socket is closed.  It then closes
 * the descriptor again, which is harmless, as nothing can have been opened in between.
 */
static void
abort_cancel_request(void)
{
	int save_errno = errno;

	/* If this process was kept from running, the socket may not exist yet. */
	if (close(cancel_socket) != 0)
		enable_timeout_after(cancel_timeout, CANCEL_TIMEOUT_MS);
	errno = save_errno;
}

/*
 * Send the request by PQcancel(), which is all that libpq has before version 17.  It can block
 * for ever, and nothing but libpq knows the key that the request needs.  So we set a timer that
 * closes its socket.  That socket is the only thing it opens, and so gets the lowest free
 * descriptor, which we can learn beforehand.
 */
static void
send_cancel_request(PGconn *conn)
{
	PGcancel *request = PQgetCancel(conn);
	char message[256];

	if (request == NULL)
		return;
	if (cancel_timeout == MAX_TIMEOUTS)
		cancel_timeout = RegisterTimeout(USER_TIMEOUT, abort_cancel_request);

	/* If no descriptor is free, PQcancel() would fail too. */
	cancel_socket = dup(PQsocket(conn));
	if (cancel_socket >= 0)
	{
		close(cancel_socket);
		enable_timeout_after(cancel_timeout, CANCEL_TIMEOUT_MS);
		(void) PQcancel(request, message, sizeof(message));
		disable_timeout(cancel_timeout, false);
	}
	PQfreeCancel(request);
}

#endif /* LIBPQ_HAS_ASYNC_CANCEL */

/*
 * Ask the node to stop the connection's running statement, and wait briefly for it to take the
 * request.  Failure is not reported.  The statement may also have ended by itself, and a late
 * request may hit the next one, so a caller that keeps the connection must be ready for both.
 */
void
remote_cancel(Remote *remote)
{
	send_cancel_request(remote->conn);
}
