/*-------------------------------------------------------------------------
 * remote.c
 *	  Run statements and COPY on a node without ever blocking an interrupt.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/string.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/timestamp.h"

#include "base/fiber.h"
#include "base/text.h"
#include "node/blockers.h"
#include "node/remote.h"
#include "node/silence.h"

#define MAX_PARAMS 16

/* A wait that lasts is looked into, first soon and then ever more rarely. */
#define FIRST_PROBE_MS 1500
#define LONGEST_PROBE_MS 20000
#define PROBE_ANSWER_MS 3000

/* A smaller result has no value worth noting in remote_longest_value. */
#define LARGE_RESULT_BYTES ((size_t) 4 * 1024 * 1024)

int remote_longest_value = 0;

typedef struct Wait
{
	TimestampTz next_probe; /* zero until we really wait */
	long interval;
	Silence silence;
} Wait;

/* Wait for the socket and read what arrived.  Returns false if the connection is lost. */
static bool
wait_for_socket(Remote *remote, Wait *wait, bool writing)
{
	TimestampTz now = GetCurrentTimestamp();
	int wanted = WL_SOCKET_READABLE | (writing ? WL_SOCKET_WRITEABLE : 0);
	int events;

	if (PQsocket(remote->conn) < 0)
		return false;
	if (wait->next_probe == 0)
	{
		wait->interval = remote->is_probe ? PROBE_ANSWER_MS : FIRST_PROBE_MS;
		silence_reset(&wait->silence);
		wait->next_probe = TimestampTzPlusMilliseconds(now, wait->interval);
	}
	else if (now >= wait->next_probe)
	{
		if (remote->is_probe || silence_check_timeout(remote, &wait->silence, wanted))
			return false;
		wait->interval = blockers_report(remote) ? FIRST_PROBE_MS : Min(wait->interval * 2, LONGEST_PROBE_MS);
		now = GetCurrentTimestamp();
		wait->next_probe = TimestampTzPlusMilliseconds(now, wait->interval);
	}

	events = wait_for_event(PQsocket(remote->conn), wanted, TimestampDifferenceMilliseconds(now, wait->next_probe));
	if (events != 0)
		silence_reset(&wait->silence);
	return !(events & WL_SOCKET_READABLE) || PQconsumeInput(remote->conn);
}

static bool
flush(Remote *remote)
{
	Wait wait = {0};
	int status;

	while ((status = PQflush(remote->conn)) == 1)
		if (!wait_for_socket(remote, &wait, true))
			return false;
	return status == 0;
}

static void
release_result(void *result)
{
	PQclear(result);
}

/* Hand a result to the current memory context. */
static PGresult *
adopt(PGresult *result)
{
	MemoryContextCallback *callback;

	if (result == NULL)
		return NULL;
	if (PQresultMemorySize(result) > LARGE_RESULT_BYTES)
		for (int row = 0; row < PQntuples(result); row++)
			for (int column = 0; column < PQnfields(result); column++)
				remote_longest_value = Max(remote_longest_value, PQgetlength(result, row, column));
	callback = palloc(sizeof(MemoryContextCallback));
	callback->func = release_result;
	callback->arg = result;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, callback);
	return result;
}

/* The connection's own error, in the form of a result. */
static PGresult *
connection_failure(Remote *remote)
{
	return adopt(PQmakeEmptyPGresult(remote->conn, PGRES_FATAL_ERROR));
}

bool
remote_failed(const PGresult *result)
{
	ExecStatusType status = PQresultStatus(result);

	return status == PGRES_FATAL_ERROR || status == PGRES_BAD_RESPONSE;
}

int
remote_sqlstate(const PGresult *result)
{
	const char *code = PQresultErrorField(result, PG_DIAG_SQLSTATE);

	if (code == NULL || strlen(code) != 5)
		return ERRCODE_CONNECTION_FAILURE;
	return MAKE_SQLSTATE(code[0], code[1], code[2], code[3], code[4]);
}

/* Might the same work succeed if it is simply done again? */
bool
sqlstate_is_transient(int sqlstate)
{
	switch (sqlstate)
	{
		case ERRCODE_ADMIN_SHUTDOWN:
		case ERRCODE_CRASH_SHUTDOWN:
		case ERRCODE_CANNOT_CONNECT_NOW:
		case ERRCODE_TOO_MANY_CONNECTIONS:
		case ERRCODE_T_R_SERIALIZATION_FAILURE:
		case ERRCODE_T_R_DEADLOCK_DETECTED:
			return true;
		case ERRCODE_PROTOCOL_VIOLATION: /* as bad binary COPY data is reported */
			return false;
		default:
			return ERRCODE_TO_CATEGORY(sqlstate) == ERRCODE_CONNECTION_EXCEPTION;
	}
}

/* Raise a node's error as ours, with its SQLSTATE, detail and hint. */
void
remote_raise(Remote *remote, const PGresult *result)
{
	char *message = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY));
	char *detail = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_DETAIL));
	char *hint = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_HINT));
	char *context = sanitize_text(PQresultErrorField(result, PG_DIAG_CONTEXT));

	if (message == NULL)
	{
		message = "connection lost";
		detail = remote->is_silent ? psprintf("It was silent for more than " INT64_FORMAT " seconds.", silence_timeout_s(remote->node))
								   : sanitize_text(pchomp(PQerrorMessage(remote->conn)));
	}
	ereport(ERROR,
			(errcode(remote_sqlstate(result)),
			 errmsg("node \"%s\": %s", remote->node->name, message),
			 detail ? errdetail_internal("%s", detail) : 0,
			 hint ? errhint("%s", hint) : 0,
			 context ? errcontext("%s", context) : 0));
	pg_unreachable();
}

/* Raise the error of a libpq call that has just failed. */
void
remote_raise_lost(Remote *remote)
{
	remote_raise(remote, connection_failure(remote));
}

/* Send what libpq has buffered. */
void
remote_flush(Remote *remote)
{
	if (!flush(remote))
		remote_raise_lost(remote);
}

/* The next result, or NULL after the last.  A lost connection gives a failed one. */
PGresult *
remote_next_result(Remote *remote)
{
	Wait wait = {0};

	while (PQisBusy(remote->conn))
		if (!wait_for_socket(remote, &wait, false))
			return connection_failure(remote);
	return adopt(PQgetResult(remote->conn));
}

/* The first failure, else the start of a COPY, else the last result. */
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
		if (status == PGRES_COPY_IN || status == PGRES_COPY_OUT || status == PGRES_COPY_BOTH ||
			(remote_failed(result) && PQresultErrorField(result, PG_DIAG_SQLSTATE) == NULL))
			break;
	}
	return kept != NULL ? kept : connection_failure(remote);
}

PGresult *
remote_finish(Remote *remote)
{
	PGresult *result = remote_try_finish(remote);

	if (remote_failed(result))
		remote_raise(remote, result);
	return result;
}

/* The next statement's result, or NULL after the last.  A failure leaves nothing more to read. */
PGresult *
remote_try_next(Remote *remote)
{
	PGresult *result = remote_next_result(remote);

	if (PQresultErrorField(result, PG_DIAG_SQLSTATE) != NULL)
		(void) remote_try_finish(remote);
	return result;
}

PGresult *
remote_next(Remote *remote)
{
	PGresult *result = remote_try_next(remote);

	if (result != NULL && remote_failed(result))
		remote_raise(remote, result);
	return result;
}

/* Await the remaining statements, and return the results of those that are queries. */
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

void
remote_send(Remote *remote, const char *sql)
{
	if (!PQsendQuery(remote->conn, sql) || !flush(remote))
		remote_raise_lost(remote);
}

void
remote_send_query(Remote *remote, const char *sql, int nparams, const char *const *params)
{
	if (!PQsendQueryParams(remote->conn, sql, nparams, NULL, params, NULL, NULL, 0) || !flush(remote))
		remote_raise_lost(remote);
}

PGresult *
remote_try(Remote *remote, const char *sql)
{
	if (!PQsendQuery(remote->conn, sql) || !flush(remote))
		return connection_failure(remote);
	return remote_try_finish(remote);
}

PGresult *
remote_exec(Remote *remote, const char *sql)
{
	remote_send(remote, sql);
	return remote_finish(remote);
}

PGresult *
remote_query_array(Remote *remote, const char *sql, int nparams, const char *const *params)
{
	remote_send_query(remote, sql, nparams, params);
	return remote_finish(remote);
}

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
 * The length of the next row; 0 if none has arrived, and -1 after the last.  The
 * row lasts until the next call.
 */
int
remote_copy_poll(Remote *remote, char **row)
{
	int length;

	PQfreemem(remote->copy_row);
	remote->copy_row = NULL;
	length = PQgetCopyData(remote->conn, &remote->copy_row, true);
	if (length == 0)
		length = PQconsumeInput(remote->conn) ? PQgetCopyData(remote->conn, &remote->copy_row, true) : -2;
	if (length < -1)
		remote_raise_lost(remote);
	remote_longest_value = Max(remote_longest_value, length);
	*row = remote->copy_row;
	return length;
}

/* The same, waiting for a row. */
int
remote_copy_read(Remote *remote, char **row)
{
	Wait wait = {0};
	int length;

	while ((length = remote_copy_poll(remote, row)) == 0)
		if (!wait_for_socket(remote, &wait, false))
			remote_raise_lost(remote);
	return length;
}

/* Returns when the socket has taken all of it, so that libpq's buffer stays small. */
void
remote_copy_write(Remote *remote, const char *data, int length)
{
	CHECK_FOR_INTERRUPTS();
	if (PQputCopyData(remote->conn, data, length) != 1 || !flush(remote))
		remote_raise_lost(remote);
}

void
remote_copy_end(Remote *remote)
{
	if (PQputCopyEnd(remote->conn, NULL) != 1 || !flush(remote))
		remote_raise_lost(remote);
}

/* Does the node's encoding have all these characters?  Not for use in a transaction. */
bool
remote_can_encode(Remote *remote, const char *text)
{
	const char *encoding = PQparameterStatus(remote->conn, "server_encoding");

	if (text == NULL || pg_is_ascii(text) || strcmp(encoding, "UTF8") == 0 ||
		strcmp(encoding, PQparameterStatus(remote->conn, "client_encoding")) == 0)
		return true;
	return remote_sqlstate(remote_try(remote, psprintf("SELECT WHERE %s = ''", sql_literal(text)))) !=
		   ERRCODE_UNTRANSLATABLE_CHARACTER;
}

char *
remote_text(const PGresult *result, int row, int column)
{
	return PQgetisnull(result, row, column) ? NULL : pstrdup(PQgetvalue(result, row, column));
}

int64
remote_int(const PGresult *result, int row, int column)
{
	return text_to_int(PQgetvalue(result, row, column));
}

bool
remote_bool(const PGresult *result, int row, int column)
{
	return *PQgetvalue(result, row, column) == 't';
}

void
sleep_interruptibly(long milliseconds)
{
	TimestampTz end = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), milliseconds);
	long left;

	while ((left = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), end)) > 0)
		(void) wait_for_event(PGINVALID_SOCKET, 0, left);
}
