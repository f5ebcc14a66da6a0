/*-------------------------------------------------------------------------
 * silence.c
 *	  Tell a connection that has gone silent from one whose node is at work.
 *
 * TCP keepalives are not sent while data is unacknowledged, and a proxy answers
 * them whatever became of its other side.  So the node is asked, through a second
 * connection.  The first is silent if we wait for a session that has gone or is
 * itself waiting for us, or if the node does not answer the second either.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <sys/socket.h>

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/fiber.h"
#include "base/text.h"
#include "node/silence.h"

#define SESSION_WITH_PID " FROM pg_stat_activity WHERE pid = %d AND pid <> pg_backend_pid()"

static int64
positive_option(const NodeInfo *node, const char *keyword)
{
	return Max(Min(text_to_int(option_value(node->options, keyword)), SECS_PER_DAY), 0);
}

/* For how many seconds a connection may be silent: as long as keepalives would allow.  Zero is for ever. */
int64
silence_timeout_s(const NodeInfo *node)
{
	int64 idle = positive_option(node, "keepalives_idle");
	int64 probing = positive_option(node, "keepalives_interval") * positive_option(node, "keepalives_count");

	return positive_option(node, "keepalives") > 0 && idle > 0 && probing > 0 ? Min(idle + probing, SECS_PER_DAY) : 0;
}

/* End the session of a connection that we have lost.  If only the network failed, it is still there with its locks. */
void
remote_terminate_lost_session(Remote *remote, int lost_pid)
{
	/* A pid alone may have been given to somebody else since. */
	(void) remote_try(remote, psprintf("SELECT pg_terminate_backend(pid)" SESSION_WITH_PID
									   " AND application_name = current_setting('application_name')",
									   lost_pid));
}

/*
 * Does a connection that we are waiting for look silent?  If this is the "last"
 * look, the node gets all the time it may take to answer, and a silent session is
 * ended.  A node that refuses the second connection gives no reason to think so.
 */
static bool
looks_silent(Remote *remote, int events, bool last)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem probe", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	bool silent;
	Remote *probe = remote_connect_probe(remote, last, &silent);

	if (probe != NULL)
	{
		/* Its application_name is not asked for: a pooler or a function may have changed that. */
		PGresult *at_work = remote_try(probe, psprintf("SELECT" SESSION_WITH_PID " AND usename = session_user"
													   " AND coalesce(wait_event NOT IN ('ClientRead', 'ClientWrite'), true)",
													   remote->pid));

		silent = !remote_failed(at_work) && PQntuples(at_work) == 0;
	}

	/* The work may have ended while we were asking. */
	silent = silent && wait_for_event(PQsocket(remote->conn), events, 0) == 0;
	if (silent && last && probe != NULL)
		remote_terminate_lost_session(probe, remote->pid);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return silent;
}

/* Call this when a wait begins, and whenever its socket is ready. */
void
silence_reset(Silence *silence)
{
	*silence = (Silence) {.heard_at = GetCurrentTimestamp()};
}

/* Give up a connection that has looked silent twice running, and for as long as its node allows.  "events" would end the wait. */
bool
silence_check_timeout(Remote *remote, Silence *silence, int events)
{
	int limit_ms = (int) silence_timeout_s(remote->node) * 1000;
	TimestampTz now = GetCurrentTimestamp();
	bool last = silence->suspect && TimestampDifferenceExceeds(silence->heard_at, now, limit_ms);

	if (limit_ms == 0 || !TimestampDifferenceExceeds(silence->heard_at, now, limit_ms / 3))
		return false;
	silence->suspect = looks_silent(remote, events, last);
	if (!silence->suspect)
		silence->heard_at = now;
	if (!silence->suspect || !last)
		return false;

	/* libpq is to see the end, so that every later use of the connection fails too. */
	remote->is_silent = true;
	(void) shutdown(PQsocket(remote->conn), SHUT_RDWR);
	(void) remote_is_usable(remote);
	return true;
}
