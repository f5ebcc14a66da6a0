/*-------------------------------------------------------------------------
 * remote.c
 *	  Send statements and COPY data to a node, and wait for its results.
 *
 * All waiting goes through wait_for_socket().  When a wait lasts, that function has the node
 * asked whether the session is still at work (silence.c), and who is blocking it (blockers.c).
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/string.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "node/blockers.h"
#include "node/remote_internal.h"
#include "node/silence.h"

#define MAX_PARAMS 16

/* A wait that lasts is looked into, first soon and then ever more rarely. */
#define FIRST_PROBE_MS 1500
#define LONGEST_PROBE_MS 20000

/* The state of one wait, which may take many calls of wait_for_socket().  It starts as zeroes. */
typedef struct RemoteWait
{
	TimestampTz next_probe; /* zero until we really have to wait */
	long interval_ms;		/* from the last probe to the next */
	Silence silence;
} RemoteWait;

/*
 * Wait for the socket once, and read what has arrived.  With "writing", room to write ends the
 * wait too.  Returns false if the connection is lost or has been given up as silent.
 */
static bool
wait_for_socket(Remote *remote, RemoteWait *wait, bool writing)
{
	TimestampTz now = GetCurrentTimestamp();
	int wanted = WL_SOCKET_READABLE | (writing ? WL_SOCKET_WRITEABLE : 0);
	int events;

	if (PQsocket(remote->conn) < 0)
		return false;
	if (wait->next_probe == 0)
	{
		wait->interval_ms = FIRST_PROBE_MS;
		silence_reset(&wait->silence);
		wait->next_probe = TimestampTzPlusMilliseconds(now, wait->interval_ms);
	}
	else if (now >= wait->next_probe)
	{
		if (silence_check_timeout(remote, &wait->silence, wanted))
			return false;

		/* Blockers may change, so keep looking often for as long as there are any. */
		if (blockers_report(remote))
			wait->interval_ms = FIRST_PROBE_MS;
		else
			wait->interval_ms = Min(wait->interval_ms * 2, LONGEST_PROBE_MS);
		now = GetCurrentTimestamp();
		wait->next_probe = TimestampTzPlusMilliseconds(now, wait->interval_ms);
	}

	events = wait_for_event(PQsocket(remote->conn), wanted,
							TimestampDifferenceMilliseconds(now, wait->next_probe));
	if (events != 0)
		silence_reset(&wait->silence);
	return !(events & WL_SOCKET_READABLE) || PQconsumeInput(remote->conn);
}

/* Wait until libpq has sent all that it has buffered.  Returns false if the connection is lost. */
static bool
try_flush(Remote *remote)
{
	RemoteWait wait = {0};
	int status;

	while ((status = PQflush(remote->conn)) == 1)
		if (!wait_for_socket(remote, &wait, true))
			return false;
	return status == 0;
}

/* Wait until libpq has sent all that it has buffered, or raise the connection's error. */
void
remote_flush(Remote *remote)
{
	if (!try_flush(remote))
		remote_raise_lost(remote);
}

/*
 * Wait for the next result, and return it, or NULL after the last.  This is PQgetResult() made
 * interruptible.  A lost connection gives a failed result, and may do so on every further call.
 */
PGresult *
remote_next_result(Remote *remote)
{
	RemoteWait wait = {0};

	while (PQisBusy(remote->conn))
		if (!wait_for_socket(remote, &wait, false))
			return remote_connection_failure(remote);
	return remote_take_result(remote);
}

/*
 * Wait for the rest of what was sent.  Returns the first failure, else the start of a COPY, else
 * the last result; never NULL.
 */
PGresult *
remote_try_finish(Remote *remote)
{
	PGresult *kept = NULL;
	PGresult *result;

	while ((result = remote_next_result(remote)) != NULL)
	{
		ExecStatusType status = PQresultStatus(result);

		if (kept == NULL || !remote_failed(kept))
			kept = result;

		/* No NULL would follow in a COPY, or after a failure of the connection itself. */
		if (status == PGRES_COPY_IN || status == PGRES_COPY_OUT || status == PGRES_COPY_BOTH ||
			(remote_failed(result) && PQresultErrorField(result, PG_DIAG_SQLSTATE) == NULL))
			break;
	}
	return kept != NULL ? kept : remote_connection_failure(remote);
}

/* Like remote_try_finish(), but a failure is raised. */
PGresult *
remote_finish(Remote *remote)
{
	PGresult *result = remote_try_finish(remote);

	if (remote_failed(result))
		remote_raise(remote, result);
	return result;
}

/*
 * Wait for the next statement's result, and return it, or NULL after the last.  A failure ends
 * the statements, so after one there is nothing left to read.
 */
PGresult *
remote_try_next(Remote *remote)
{
	PGresult *result = remote_next_result(remote);

	if (PQresultErrorField(result, PG_DIAG_SQLSTATE) != NULL)
		(void) remote_try_finish(remote);
	return result;
}

/* Like remote_try_next(), but a failure is raised. */
PGresult *
remote_next(Remote *remote)
{
	PGresult *result = remote_try_next(remote);

	if (result != NULL && remote_failed(result))
		remote_raise(remote, result);
	return result;
}

/* Wait for the remaining statements, and return the results of those that are queries. */
List *
remote_finish_all(Remote *remote)
{
	List *results = NIL;
	PGresult *result;

	while ((result = remote_next(remote)) != NULL)
		if (PQresultStatus(result) == PGRES_TUPLES_OK)
			results = lappend(results, result);
	return results;
}

/* Send statements that have no parameters.  Returns false if the connection is lost. */
static bool
try_send(Remote *remote, const char *sql)
{
	remote_begin_statement(remote, sql);
	return PQsendQuery(remote->conn, sql) && try_flush(remote);
}

/* Send one or more statements.  The caller must read all their results before it sends more. */
void
remote_send(Remote *remote, const char *sql)
{
	if (!try_send(remote, sql))
		remote_raise_lost(remote);
}

/* Send one statement with parameters in text form, of which NULL is a null. */
void
remote_send_query(Remote *remote, const char *sql, int nparams, const char *const *params)
{
	remote_begin_statement(remote, sql);
	if (!PQsendQueryParams(remote->conn, sql, nparams, NULL, params, NULL, NULL, 0) ||
		!try_flush(remote))
		remote_raise_lost(remote);
}

/* Run statements, and return the first failure or else the last result. */
PGresult *
remote_try(Remote *remote, const char *sql)
{
	return try_send(remote, sql) ? remote_try_finish(remote) : remote_connection_failure(remote);
}

/* Run statements, and return the last result or raise the first failure. */
PGresult *
remote_exec(Remote *remote, const char *sql)
{
	remote_send(remote, sql);
	return remote_finish(remote);
}

/* Like remote_query(), with the parameters in an array. */
PGresult *
remote_query_array(Remote *remote, const char *sql, int nparams, const char *const *params)
{
	remote_send_query(remote, sql, nparams, params);
	return remote_finish(remote);
}

/* Run one statement, whose parameters follow as C strings or NULL.  A failure is raised. */
PGresult *
remote_query(Remote *remote, const char *sql, int nparams, ...)
{
	const char *params[MAX_PARAMS];
	va_list args;

	Assert(nparams <= MAX_PARAMS);
	va_start(args, nparams);
	for (int i = 0; i < nparams; i++)
		params[i] = va_arg(args, const char *);
	va_end(args);
	return remote_query_array(remote, sql, nparams, params);
}

/*
 * Take the next row of a COPY TO without waiting.  Returns its length, or 0 if none has arrived,
 * or -1 after the last.  The row lasts until the next call.
 */
int
remote_copy_poll(Remote *remote, char **row)
{
	int length;

	PQfreemem(remote->copy_row);
	remote->copy_row = NULL;
	length = PQgetCopyData(remote->conn, &remote->copy_row, true);
	if (length == 0)
	{
		if (!PQconsumeInput(remote->conn))
			remote_raise_lost(remote);
		length = PQgetCopyData(remote->conn, &remote->copy_row, true);
	}
	if (length < -1)
		remote_raise_lost(remote);
	remote_longest_value = Max(remote_longest_value, length);
	*row = remote->copy_row;
	return length;
}

/* Like remote_copy_poll(), but it waits for a row, and so never returns 0. */
int
remote_copy_read(Remote *remote, char **row)
{
	RemoteWait wait = {0};
	int length;

	while ((length = remote_copy_poll(remote, row)) == 0)
		if (!wait_for_socket(remote, &wait, false))
			remote_raise_lost(remote);
	return length;
}

/*
 * Send data for a COPY FROM.  This waits until the socket has taken all of it, so that libpq's
 * buffer stays small.
 */
void
remote_copy_write(Remote *remote, const char *data, int length)
{
	CHECK_FOR_INTERRUPTS();
	if (PQputCopyData(remote->conn, data, length) != 1 || !try_flush(remote))
		remote_raise_lost(remote);
}

/* End the data of a COPY FROM. */
void
remote_copy_end(Remote *remote)
{
	if (PQputCopyEnd(remote->conn, NULL) != 1 || !try_flush(remote))
		remote_raise_lost(remote);
}

/*
 * Does the node's encoding have all the characters of the text?  This may find out by a statement
 * that fails, which it rolls back if the connection is in a transaction.
 */
bool
remote_can_encode(Remote *remote, const char *text)
{
	const char *encoding = PQparameterStatus(remote->conn, "server_encoding");
	bool in_transaction = PQtransactionStatus(remote->conn) == PQTRANS_INTRANS;
	PGresult *result;

	if (text == NULL || pg_is_ascii(text) || strcmp(encoding, "UTF8") == 0 ||
		strcmp(encoding, PQparameterStatus(remote->conn, "client_encoding")) == 0)
		return true;
	if (in_transaction)
		(void) remote_exec(remote, "SAVEPOINT encoding");
	result = remote_try(remote, psprintf("SELECT WHERE %s = ''", sql_literal(text)));
	if (in_transaction)
		(void) remote_exec(remote, "ROLLBACK TO encoding; RELEASE encoding");
	return remote_sqlstate(result) != ERRCODE_UNTRANSLATABLE_CHARACTER;
}

/*
 * Through a new connection, terminate the session of an earlier one that we have lost.  If only
 * the network failed, that session is still there and holds its locks.  Failure is ignored.
 */
void
remote_terminate_lost_session(Remote *remote, int lost_pid)
{
	(void) remote_try(remote, psprintf(TERMINATE_SESSION_SQL, lost_pid));
}
