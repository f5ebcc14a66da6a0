/*-------------------------------------------------------------------------
 * pipeline.c
 *	  Send many statements to the target, and only then wait for their results.
 *
 * This uses libpq's pipeline mode.  The connection enters it with the first
 * statement and leaves it at pipeline_sync(), so that ordinary queries can be run
 * in between.  What is pending is allocated in the current memory context, which
 * the caller must not reset before that call.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "apply/apply_internal.h"
#include "base/text.h"

/* A message that was sent, and what to do with its result. */
typedef struct PendingResult
{
	const char *sql;
	Statement *statement;  /* NULL for plain SQL */
	bool is_prepare;	   /* does it prepare the statement, rather than execute it? */
	int64 expected;		   /* the rows that it should affect, or ANY_COUNT */
	WrittenTable *written; /* takes the ctids, if the statement returns them */
} PendingResult;

static PGconn *
enter_pipeline_mode(Pipeline *pipeline)
{
	if (pipeline->pending == NIL && !PQenterPipelineMode(pipeline->target->conn))
		remote_raise_lost(pipeline->target);
	return pipeline->target->conn;
}

/* Note a message.  "sent" is what the libpq function that sent it has returned. */
static void
add_pending(Pipeline *pipeline, bool sent, PendingResult result)
{
	PendingResult *pending = palloc(sizeof(PendingResult));

	if (!sent)
		remote_raise_lost(pipeline->target);
	if (!result.is_prepare)
		remote_log_statement(pipeline->target, result.sql);
	*pending = result;
	pipeline->must_count |= result.expected != ANY_COUNT;
	pipeline->pending = lappend(pipeline->pending, pending);
}

/* Send one statement that has no parameters, without preparing it. */
void
pipeline_send_sql(Pipeline *pipeline, const char *sql)
{
	PGconn *conn = enter_pipeline_mode(pipeline);

	add_pending(pipeline, PQsendQueryParams(conn, sql, 0, NULL, NULL, NULL, NULL, 0),
				(PendingResult) {.sql = sql, .expected = ANY_COUNT});
}

/*
 * Send a statement on a table, and prepare it first if need be.  With "lengths", the values are in
 * binary form.  The statement should affect "expected" rows, unless that is ANY_COUNT.
 */
void
pipeline_send_write(Pipeline *pipeline, Statement *statement, const char *const *values,
					const int *lengths, int64 expected, WrittenTable *written)
{
	PGconn *conn = enter_pipeline_mode(pipeline);
	int *formats = NULL;
	bool sent;

	if (!statement->prepared)
	{
		add_pending(pipeline, PQsendPrepare(conn, statement->name, statement->sql, 0, NULL),
					(PendingResult) {statement->sql, statement, true, ANY_COUNT, NULL});
		pipeline->nprepared++;
		statement->prepared = true;
	}

	if (lengths != NULL)
	{
		formats = palloc(statement->nparams * sizeof(int));
		for (int i = 0; i < statement->nparams; i++)
			formats[i] = 1;
	}
	sent = PQsendQueryPrepared(conn, statement->name, statement->nparams, values, lengths,
							   formats, 0);
	add_pending(pipeline, sent,
				(PendingResult) {statement->sql, statement, false,
								 statement->checks_count ? ANY_COUNT : expected,
								 statement->returns_ctids ? written : NULL});
}

/* Send a statement whose result does not matter unless it is an error.  Its values are text. */
void
pipeline_send(Pipeline *pipeline, Statement *statement, const char *const *values)
{
	pipeline_send_write(pipeline, statement, values, NULL, ANY_COUNT, NULL);
}

/* Turn the target's error into a failure, or raise it if it has ended the session. */
static ApplyFailure *
failure_from_result(Remote *target, const PGresult *result, const char *sql)
{
	const char *message = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY));
	const char *detail = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_DETAIL));
	const char *severity = PQresultErrorField(result, PG_DIAG_SEVERITY_NONLOCALIZED);

	/* The errors of libpq and of a pooler have no such severity. */
	if (message == NULL || severity == NULL || strcmp(severity, "ERROR") != 0)
		remote_raise_for_statement(target, result, sql);
	return apply_failure_make(remote_sqlstate(result),
							  detail != NULL ? psprintf("%s (%s)", message, detail) : message,
							  NULL);
}

/* Keep the ctids that a statement has returned, under each key of the partition that has them. */
static void
collect_ctids(WrittenTable *written, const PGresult *result)
{
	MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(written));
	ListCell *cell;

	foreach(cell, written->table->deferrable_keys)
	{
		StringInfo ctids = &written->ctids[foreach_current_index(cell)];

		for (int row = 0; row < PQntuples(result) && ctids->len < MAX_CTID_BYTES; row++)
		{
			if (remote_int(result, row, 0) != ((DeferrableKey *) lfirst(cell))->table)
				continue;
			if (ctids->data == NULL)
				initStringInfo(ctids);
			array_append_text(ctids, PQgetvalue(result, row, 1));
		}
	}
	MemoryContextSwitchTo(caller);
}

/* Read the result of one message.  Returns NULL if it succeeded, or was not run after an error. */
static ApplyFailure *
read_result(Pipeline *pipeline, const PendingResult *pending)
{
	PGresult *result = remote_next_result(pipeline->target);
	bool ran = !remote_failed(result) && PQresultStatus(result) != PGRES_PIPELINE_ABORTED;
	ApplyFailure *failure = NULL;

	if (remote_failed(result))
	{
		failure = failure_from_result(pipeline->target, result, pending->sql);
		pipeline->failed = pending->statement;
	}
	if (pending->is_prepare)
		pending->statement->prepared = ran;
	else if (ran && *PQcmdTuples(result) != '\0')
		pipeline->last_count = text_to_int(PQcmdTuples(result));
	if (pending->written != NULL && PQresultStatus(result) == PGRES_TUPLES_OK)
		collect_ctids(pending->written, result);

	if (ran && pending->expected != ANY_COUNT && pending->expected != pipeline->last_count)
		failure = apply_failure_make(ERRCODE_NO_DATA_FOUND,
									 "a statement did not find the rows that it should", NULL);
	if (failure != NULL)
		failure->statement = pstrdup(pending->sql);

	/* libpq ends the results of each message with a NULL. */
	if (remote_next_result(pipeline->target) != NULL)
		remote_raise_lost(pipeline->target);
	return failure;
}

/*
 * Wait for the results of all that was sent, and return the first failure or NULL.  After an error
 * the target runs none of the later statements.  A wrong row count is a failure too, but the target
 * does not know of it, so the later statements do run.
 */
ApplyFailure *
pipeline_sync(Pipeline *pipeline)
{
	Remote *target = pipeline->target;
	List *awaited = pipeline->pending;
	ApplyFailure *first_failure = NULL;
	ListCell *cell;

	if (awaited == NIL)
		return NULL;
	pipeline->pending = NIL;
	pipeline->must_count = false;
	pipeline->failed = NULL;
	if (!PQpipelineSync(target->conn))
		remote_raise_lost(target);
	remote_flush(target);

	foreach(cell, awaited)
	{
		ApplyFailure *failure = read_result(pipeline, lfirst(cell));

		if (first_failure == NULL)
			first_failure = failure;
	}
	if (PQresultStatus(remote_next_result(target)) != PGRES_PIPELINE_SYNC ||
		!PQexitPipelineMode(target->conn))
		remote_raise_lost(target);
	return first_failure;
}
