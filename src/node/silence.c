/*-------------------------------------------------------------------------
 * silence.c
 *	  Tell a connection that has gone silent from one whose node is at work.
 *
 * TCP keepalives are not sent while data is unacknowledged, and a proxy answers them whatever
 * became of its other side.  So we ask the node, through a probe.  The connection is silent if
 * its session has gone or is itself waiting for us, or if the node does not answer the probe
 * either.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <sys/socket.h>

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "node/remote_internal.h"
#include "node/silence.h"

/*
 * Returns a row if the session exists and is not waiting for its client.  Its application_name
 * is not tested, because a pooler or a function may have changed that.
 */
#define SESSION_AT_WORK_SQL                                     \
	"SELECT" SESSION_WITH_PID_SQL " AND usename = session_user" \
	" AND coalesce(wait_event NOT IN ('ClientRead', 'ClientWrite'), true)"

/* Return one of the node's keepalive options, kept within a range in which nothing overflows. */
static int64
keepalive_option(const NodeInfo *node, const char *keyword)
{
	return Max(Min(text_to_int(option_value(node->options, keyword)), SECS_PER_DAY), 0);
}

/*
 * Return for how many seconds a connection to the node may be silent, or zero if for ever.  That
 * is as long as its TCP keepalives would take to find a dead peer.
 */
int64
silence_timeout_s(const NodeInfo *node)
{
	int64 idle = keepalive_option(node, "keepalives_idle");
	int64 probing = keepalive_option(node, "keepalives_interval") *
					keepalive_option(node, "keepalives_count");

	if (keepalive_option(node, "keepalives") == 0 || idle == 0 || probing == 0)
		return 0;
	return Min(idle + probing, SECS_PER_DAY);
}

/*
 * Ask the node whether a connection that we are waiting for is silent.  If this is the "last"
 * check before we give up, the node gets its whole connect_timeout to answer, and a silent
 * session is terminated.  A node that refuses the probe gives no reason to think it silent.
 */
static bool
looks_silent(Remote *remote, int events, bool last)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem probe",
												  ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	bool silent;
	Remote *probe = remote_connect_probe(remote, last, &silent);

	if (probe != NULL)
	{
		PGresult *at_work = probe_try(probe, psprintf(SESSION_AT_WORK_SQL, remote->pid));

		silent = !remote_failed(at_work) && PQntuples(at_work) == 0;
	}

	/* The work may have ended while we were asking. */
	silent = silent && wait_for_event(PQsocket(remote->conn), events, 0) == 0;
	if (silent && last && probe != NULL)
		(void) probe_try(probe, psprintf(TERMINATE_SESSION_SQL, remote->pid));
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return silent;
}

/*
 * Note that the connection is alive.  Call this when a wait begins, and whenever its socket is
 * ready.
 */
void
silence_reset(Silence *silence)
{
	*silence = (Silence) {.heard_at = GetCurrentTimestamp()};
}

/*
 * Call this from time to time during a wait for the socket events "events".  Once a third of the
 * node's timeout has passed, it probes the node, which takes time.  It returns true, and breaks
 * the connection, if that has looked silent twice running and for the whole timeout.
 */
bool
silence_check_timeout(Remote *remote, Silence *silence, int events)
{
	int timeout_ms = (int) silence_timeout_s(remote->node) * 1000;
	TimestampTz now = GetCurrentTimestamp();
	bool last = silence->looked_silent &&
				TimestampDifferenceExceeds(silence->heard_at, now, timeout_ms);

	if (timeout_ms == 0 || !TimestampDifferenceExceeds(silence->heard_at, now, timeout_ms / 3))
		return false;
	silence->looked_silent = looks_silent(remote, events, last);
	if (!silence->looked_silent)
		silence->heard_at = now;
	if (!silence->looked_silent || !last)
		return false;

	/* Let libpq read the end of the data, so that every later use of the connection fails too. */
	remote->is_silent = true;
	remote->silent_seconds = timeout_ms / 1000;
	(void) shutdown(PQsocket(remote->conn), SHUT_RDWR);
	(void) remote_is_usable(remote);
	return true;
}
