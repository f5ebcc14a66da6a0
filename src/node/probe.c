/*-------------------------------------------------------------------------
 * probe.c
 *	  Ask a node about one of our connections, through a second one.
 *
 * A probe is a short-lived connection by which blockers.c and silence.c look into a wait that
 * lasts.  Its own waits are not looked into, but simply time out.  It is no error if the node
 * refuses a probe or does not answer it: we then know no more than before, and go on waiting.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "storage/latch.h"
#include "utils/timestamp.h"

#include "node/remote_internal.h"

#define PROBE_CONNECT_TIMEOUT_S 2
#define PROBE_ANSWER_TIMEOUT_MS 3000

/* A probe stays in one transaction, so that it leaves nothing on a pooled connection. */
#define PROBE_SETTINGS                                                       \
	"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0;" \
	"SET LOCAL idle_in_transaction_session_timeout = 0;"                     \
	" SET LOCAL search_path = pg_catalog, pg_temp"

/*
 * Send what libpq has buffered, and wait until the next result can be taken.  Returns false if
 * the connection is lost or the node takes too long.
 */
static bool
wait_for_answer(Remote *probe, int64 timeout_ms)
{
	TimestampTz end = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), timeout_ms);

	for (;;)
	{
		int unsent = PQflush(probe->conn);
		long left = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), end);
		int wanted = WL_SOCKET_READABLE | (unsent > 0 ? WL_SOCKET_WRITEABLE : 0);

		if (unsent == 0 && !PQisBusy(probe->conn))
			return true;
		if (unsent < 0 || left <= 0 || PQsocket(probe->conn) < 0)
			return false;
		if ((wait_for_event(PQsocket(probe->conn), wanted, left) & WL_SOCKET_READABLE) &&
			!PQconsumeInput(probe->conn))
			return false;
	}
}

/*
 * Run statements on a probe, and return the first failure or else the last result.  After a
 * failure the probe is good for nothing but to be closed.
 */
PGresult *
probe_try(Remote *probe, const char *sql)
{
	return probe_try_within(probe, sql, PROBE_ANSWER_TIMEOUT_MS);
}

/* Likewise, with another timeout.  This serves any connection whose waits cannot be looked into. */
PGresult *
probe_try_within(Remote *probe, const char *sql, int64 timeout_ms)
{
	PGresult *kept = NULL;

	remote_begin_statement(probe, sql);
	if (!PQsendQuery(probe->conn, sql))
		return remote_connection_failure(probe);
	while (wait_for_answer(probe, timeout_ms))
	{
		PGresult *result = remote_take_result(probe);

		if (result == NULL)
			return kept != NULL ? kept : remote_connection_failure(probe);
		if (kept == NULL || !remote_failed(kept))
			kept = result;
	}
	return kept != NULL && remote_failed(kept) ? kept : remote_connection_failure(probe);
}

/*
 * Open a probe to the server that "watched" leads to, or return NULL if that fails.  It waits for
 * two seconds, or for the node's connect_timeout if "patient".  "unanswered", if given, is set to
 * whether that time ran out.  Even a failed attempt is closed only with the current memory
 * context, so use a short-lived one.  This does raise an error if the process may open no more
 * files.  Run statements on a probe only by probe_try().
 */
Remote *
remote_connect_probe(const Remote *watched, bool patient, bool *unanswered)
{
	NodeInfo *node = node_at_endpoint(watched->node, watched->endpoint);
	int timeout_s = patient ? node_connect_timeout(watched->node) : PROBE_CONNECT_TIMEOUT_S;
	Remote *probe = connection_start(watched->began_as_replica ? node_as_replica(node) : node);
	const char *failure = connection_complete(probe, timeout_s);

	if (unanswered != NULL)
		*unanswered = probe->is_silent;
	if (failure != NULL)
	{
		ereport(DEBUG1,
				(errmsg_internal("could not probe node \"%s\"", node->name),
				 errdetail_internal("%s", failure)));
		return NULL;
	}
	if (watched->node->password_required && !PQconnectionUsedPassword(probe->conn))
		return NULL;
	return remote_failed(probe_try(probe, PROBE_SETTINGS)) ? NULL : probe;
}
