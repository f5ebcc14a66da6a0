/*-------------------------------------------------------------------------
 * pipeline.c
 *	  Send many statements to the target, and only then wait for their results.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/applier.h"
#include "base/text.h"

typedef struct Expected
{
	Statement *statement; /* NULL for plain SQL */
	bool preparing;		  /* else it is an execution ... */
	int64 count;		  /* ... that should find this many rows */
} Expected;

static void
expect(Applier *applier, bool sent, Statement *statement, bool preparing, int64 count)
{
	Expected *expected = palloc(sizeof(Expected));

	if (!sent)
		remote_raise_lost(applier->target);
	*expected = (Expected) {statement, preparing, count};
	applier->must_count |= count != ANY_COUNT;
	applier->expected = lappend(applier->expected, expected);
}

static PGconn *
enter_pipeline(Applier *applier)
{
	if (applier->expected == NIL && !PQenterPipelineMode(applier->target->conn))
		remote_raise_lost(applier->target);
	return applier->target->conn;
}

/* One statement, without parameters. */
void
pipeline_sql(Applier *applier, const char *sql)
{
	expect(applier, PQsendQueryParams(enter_pipeline(applier), sql, 0, NULL, NULL, NULL, NULL, 0), NULL, false, ANY_COUNT);
}

/* With "lengths", the values are in binary form. */
void
pipeline_send(Applier *applier, Statement *statement, const char *const *values, const int *lengths, int64 expected)
{
	PGconn *conn = enter_pipeline(applier);
	int *formats = NULL;

	if (!statement->prepared)
	{
		expect(applier, PQsendPrepare(conn, statement->name, statement->sql, 0, NULL), statement, true, ANY_COUNT);
		applier->statements_prepared++;
	}
	statement->prepared = true;

	if (lengths != NULL)
	{
		formats = palloc(statement->nparams * sizeof(int));
		for (int i = 0; i < statement->nparams; i++)
			formats[i] = 1;
	}
	expect(applier, PQsendQueryPrepared(conn, statement->name, statement->nparams, values, lengths, formats, 0), statement, false,
		   statement->insists ? ANY_COUNT : expected);
}

static ApplyFailure *
failure_of(Applier *applier, const PGresult *result)
{
	const char *message = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY));
	const char *detail = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_DETAIL));
	const char *severity = PQresultErrorField(result, PG_DIAG_SEVERITY_NONLOCALIZED);
	ApplyFailure *failure = palloc0(sizeof(ApplyFailure));

	/* A pooler's own errors have no such severity. */
	if (message == NULL || severity == NULL || strcmp(severity, "ERROR") != 0)
		remote_raise(applier->target, result);
	failure->sqlstate = remote_sqlstate(result);
	failure->message = detail != NULL ? psprintf("%s (%s)", message, detail) : pstrdup(message);
	return failure;
}

/*
 * Wait for all that was sent, and return the first failure or NULL.  A count
 * that was not as expected is one, but does not keep later statements from
 * running.  The last count that a statement gave is left in the applier.
 */
ApplyFailure *
pipeline_sync(Applier *applier)
{
	Remote *target = applier->target;
	List *awaited = applier->expected;
	ApplyFailure *failure = NULL;
	ListCell *cell;

	if (awaited == NIL)
		return NULL;
	applier->expected = NIL;
	applier->must_count = false;
	applier->failed = NULL;
	if (!PQpipelineSync(target->conn))
		remote_raise_lost(target);
	remote_flush(target);

	foreach(cell, awaited)
	{
		Expected *expected = lfirst(cell);
		PGresult *result = remote_next_result(target);
		bool ran = !remote_failed(result) && PQresultStatus(result) != PGRES_PIPELINE_ABORTED;

		if (remote_failed(result))
		{
			ApplyFailure *this = failure_of(applier, result);

			failure = failure != NULL ? failure : this;
			applier->failed = expected->statement;
		}
		if (expected->preparing)
			expected->statement->prepared = ran;
		else if (ran && *PQcmdTuples(result) != '\0')
			applier->last_count = text_to_int(PQcmdTuples(result));
		if (PQresultStatus(result) == PGRES_TUPLES_OK && expected->statement != NULL &&
			expected->statement->places_of != NULL)
			recheck_note_places(applier, expected->statement->places_of, result);

		if (ran && failure == NULL && expected->count != ANY_COUNT && expected->count != applier->last_count)
		{
			failure = palloc0(sizeof(ApplyFailure));
			*failure = (ApplyFailure) {.sqlstate = ERRCODE_NO_DATA_FOUND, .message = "a statement did not find the rows that it should"};
		}
		if (remote_next_result(target) != NULL)
			remote_raise_lost(target);
	}
	if (PQresultStatus(remote_next_result(target)) != PGRES_PIPELINE_SYNC || !PQexitPipelineMode(target->conn))
		remote_raise_lost(target);
	return failure;
}
