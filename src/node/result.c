/*-------------------------------------------------------------------------
 * result.c
 *	  Own and read a node's results, and raise their errors as ours.
 *
 * An error's context names the statement that failed, as in postgres_fdw.  Errors are logged,
 * and a statement may hold rows or secrets, so it is shown only through sql_redact().
 * Parameters and COPY data are never shown.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/remote_internal.h"

/* A smaller result has no value worth noting in remote_longest_value. */
#define LARGE_RESULT_BYTES ((size_t) 4 * 1024 * 1024)

/* A result that a memory context owns. */
typedef struct OwnedResult
{
	PGresult *result;
	MemoryContextCallback release;

	/* These are set only if the result is the failure of a known statement. */
	char *statement; /* as Remote.statement had it */
	dlist_node link; /* in failed_results */
} OwnedResult;

int remote_longest_value = 0;

/*
 * The results that have a "statement".  A caller may run other statements, such as ROLLBACK,
 * before it raises a failure, so the statement has to be kept with the result.
 */
static dlist_head failed_results = DLIST_STATIC_INIT(failed_results);

/* Log a statement that is being sent, without its constants, if DEBUG3 is on. */
void
remote_log_statement(const Remote *remote, const char *sql)
{
	char *redacted;

	if (!message_level_is_interesting(DEBUG3))
		return;
	redacted = sql_redact(sql);
	ereport(DEBUG3,
			(errmsg_internal("sending to node \"%s\": %s", remote->node->name, redacted)));
	pfree(redacted);
}

/*
 * Note a statement that is about to be sent, for the context of its error.  The caller's string
 * may be gone by then, so we copy as much of it as would be shown.
 */
void
remote_begin_statement(Remote *remote, const char *sql)
{
	size_t length = strnlen(sql, sizeof(remote->statement) - 1);

	memcpy(remote->statement, sql, length);
	remote->statement[length] = '\0';
	remote_log_statement(remote, sql);
}

/* This is the reset callback of the memory context that owns a result. */
static void
release_result(void *arg)
{
	OwnedResult *owned = arg;

	if (owned->statement != NULL)
		dlist_delete(&owned->link);
	PQclear(owned->result);
}

/* Hand a result to the current memory context, which will clear it.  NULL is passed through. */
static PGresult *
adopt_result(const Remote *remote, PGresult *result)
{
	OwnedResult *owned;

	if (result == NULL)
		return NULL;
	if (PQresultMemorySize(result) > LARGE_RESULT_BYTES)
		for (int row = 0; row < PQntuples(result); row++)
			for (int column = 0; column < PQnfields(result); column++)
				remote_longest_value = Max(remote_longest_value, PQgetlength(result, row, column));

	owned = palloc0(sizeof(OwnedResult));
	owned->result = result;
	owned->release.func = release_result;
	owned->release.arg = owned;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &owned->release);
	if (remote_failed(result) && remote->statement[0] != '\0')
	{
		owned->statement = pstrdup(remote->statement);
		dlist_push_head(&failed_results, &owned->link);
	}
	return result;
}

/*
 * Return the connection's next result, owned by the current memory context, or NULL after the
 * last.  The caller must have waited until PQisBusy() is false.
 */
PGresult *
remote_take_result(Remote *remote)
{
	PGresult *result = adopt_result(remote, PQgetResult(remote->conn));

	if (result == NULL)
		remote->statement[0] = '\0';
	return result;
}

/* Return the connection's own error in the form of a failed result, which has no SQLSTATE. */
PGresult *
remote_connection_failure(Remote *remote)
{
	return adopt_result(remote, PQmakeEmptyPGresult(remote->conn, PGRES_FATAL_ERROR));
}

/* Return a copy of a field, or NULL if it is null. */
char *
remote_text(const PGresult *result, int row, int column)
{
	return PQgetisnull(result, row, column) ? NULL : pstrdup(PQgetvalue(result, row, column));
}

/* Return an integer field.  Null counts as zero. */
int64
remote_int(const PGresult *result, int row, int column)
{
	return text_to_int(PQgetvalue(result, row, column));
}

/* Return a boolean field.  Null counts as false. */
bool
remote_bool(const PGresult *result, int row, int column)
{
	return *PQgetvalue(result, row, column) == 't';
}

/* Is the result an error?  NULL counts as one. */
bool
remote_failed(const PGresult *result)
{
	ExecStatusType status = PQresultStatus(result);

	return status == PGRES_FATAL_ERROR || status == PGRES_BAD_RESPONSE;
}

/*
 * Return a result's SQLSTATE.  One that has none gives ERRCODE_CONNECTION_FAILURE, whether it is
 * an error of libpq's own or no error at all.
 */
int
remote_sqlstate(const PGresult *result)
{
	const char *code = PQresultErrorField(result, PG_DIAG_SQLSTATE);

	if (code == NULL || strlen(code) != 5)
		return ERRCODE_CONNECTION_FAILURE;
	return MAKE_SQLSTATE(code[0], code[1], code[2], code[3], code[4]);
}

/* Might work that failed with this SQLSTATE succeed if it is simply done again? */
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
		case ERRCODE_PROTOCOL_VIOLATION: /* this is how bad binary COPY data is reported */
			return false;
		default:
			return ERRCODE_TO_CATEGORY(sqlstate) == ERRCODE_CONNECTION_EXCEPTION;
	}
}

/*
 * Raise a node's error as our own, with its SQLSTATE, detail, hint and context.  "sql" is the
 * statement that failed, or NULL if that is not known.  It is added to the context without its
 * constants.
 */
void
remote_raise_for_statement(Remote *remote, const PGresult *result, const char *sql)
{
	char *message = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY));
	char *detail = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_DETAIL));
	char *hint = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_HINT));
	char *context = sanitize_text(PQresultErrorField(result, PG_DIAG_CONTEXT));
	char *statement = sql != NULL ? sql_redact(sql) : NULL;

	if (message == NULL)
	{
		message = "connection lost";
		if (remote->is_silent)
			detail = psprintf("It was silent for more than %d seconds.", remote->silent_seconds);
		else
			detail = sanitize_text(pchomp(PQerrorMessage(remote->conn)));
	}
	ereport(ERROR,
			(errcode(remote_sqlstate(result)),
			 errmsg("node \"%s\": %s", remote->node->name, message),
			 detail ? errdetail_internal("%s", detail) : 0,
			 hint ? errhint("%s", hint) : 0,
			 context ? errcontext("%s", context) : 0,
			 statement ? errcontext(REMOTE_STATEMENT_CONTEXT "%s", statement) : 0));
	pg_unreachable();
}

/* Raise the error of a failed result, with the statement that was in progress when it came. */
void
remote_raise(Remote *remote, const PGresult *result)
{
	dlist_iter iter;

	dlist_foreach(iter, &failed_results)
	{
		const OwnedResult *owned = dlist_container(OwnedResult, link, iter.cur);

		if (owned->result == result)
			remote_raise_for_statement(remote, result, owned->statement);
	}
	remote_raise_for_statement(remote, result, NULL);
}

/* Raise the error of a libpq call that has just failed. */
void
remote_raise_lost(Remote *remote)
{
	remote_raise(remote, remote_connection_failure(remote));
}

/*
 * Return a caught error's context without the line that remote_raise() added, or NULL if that
 * leaves nothing.  This is for text that is shown to users; the statement is for the log.
 */
char *
remote_context_without_statement(const char *context)
{
	List *lines = NIL;

	while (context != NULL && *context != '\0')
	{
		size_t length = strcspn(context, "\n");

		if (strncmp(context, REMOTE_STATEMENT_CONTEXT, strlen(REMOTE_STATEMENT_CONTEXT)) != 0)
			lines = lappend(lines, pnstrdup(context, length));
		context += length + (context[length] == '\n');
	}
	return lines != NIL ? join_text(lines, "\n") : NULL;
}
