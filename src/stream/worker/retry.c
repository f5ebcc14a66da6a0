/*-------------------------------------------------------------------------
 * retry.c
 *	  Decide how a batch that has failed is tried again, and when to give up.
 *
 * A batch that fails does not tell which change is at fault.  So each attempt
 * narrows that down:
 *
 *	1. If the batch was too large for the target, it is halved.
 *	2. Otherwise its transactions get a batch each.
 *	3. A transaction that fails alone is repeated by row apply, which carries out
 *	   the rules for collisions and skip_change.
 *	4. If a change still fails, the other rules for errors decide: skip the
 *	   transaction, try again after a delay, or stop the destination.
 *
 * An error that is no fault of the changes, such as a lost connection, takes none
 * of these steps.  It ends the session, and the next one tries the same again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "base/redact.h"
#include "base/text.h"
#include "stream/worker/retry.h"

/* A lowered limit is doubled after this many batches have committed. */
#define SUCCESSES_TO_GROW 64

/* Return the method for the transaction that commits at the given LSN. */
ApplyMethod
retry_method_for(const Destination *destination, XLogRecPtr commit_lsn)
{
	if (commit_lsn == destination->retry.skip_commit)
		return APPLY_SKIP;
	return commit_lsn == destination->retry.by_row_commit ? APPLY_BY_ROW : APPLY_IN_BATCH;
}

/* May a transaction go into the same batch as the one before it? */
bool
retry_may_share_batch(const Destination *destination, XLogRecPtr last_commit,
					  XLogRecPtr next_commit)
{
	return last_commit > destination->retry.single_through &&
		   next_commit != destination->retry.end_before &&
		   retry_method_for(destination, last_commit) == APPLY_IN_BATCH &&
		   retry_method_for(destination, next_commit) == APPLY_IN_BATCH;
}

/* Return how many changes a batch may have at present. */
int64
retry_max_changes(const Destination *destination)
{
	return destination->retry.max_changes > 0 ? destination->retry.max_changes
											  : destination->max_changes;
}

/* A batch has committed, so go back towards the normal settings, and clear any error. */
void
retry_after_success(Destination *destination)
{
	RetryPolicy *retry = &destination->retry;

	retry->by_row_commit = InvalidXLogRecPtr;
	destination->failed_to_apply = false;
	if (retry->max_changes > 0 && ++retry->successes >= SUCCESSES_TO_GROW)
	{
		int64 doubled = 2 * retry->max_changes;

		retry->max_changes = doubled < destination->max_changes ? doubled : 0;
		retry->successes = 0;
	}
	if (state_is_retrying(destination->cached.state) || destination->shows_error)
		destination_report_event(destination, DEST_EVENT_RECOVERED, NULL);
}

/* Within ereport(), add the statement that failed, as remote_raise() does for any other error. */
static int
errcontext_statement(const ApplyFailure *failure)
{
	if (failure->statement != NULL)
		errcontext(REMOTE_STATEMENT_CONTEXT "%s", sql_redact(failure->statement));
	return 0;
}

/* Log a failure after which the session goes on.  "outcome" says how, as in "skips it". */
static void
log_failure(int elevel, const Destination *destination, const Batch *batch,
			const ApplyFailure *failure, const char *outcome)
{
	ereport(elevel,
			(errcode(failure->sqlstate),
			 errmsg_internal("pg_tandem %s %s: %s", destination_log_name(destination), outcome,
							 failure->message),
			 errdetail_internal("The batch ended with the transaction that commits at %s.",
								lsn_text(batch->last_commit)),
			 errcontext_statement(failure)));
}

/* Return what the user can do about a failure, or NULL if there is nothing to do but wait. */
static const char *
hint_for_failure(const Destination *destination, const Batch *batch, const ApplyFailure *failure)
{
	if (sqlstate_is_size_limit(failure->sqlstate) && !destination->split_transactions)
		return "If the transaction is too large for the target, allow"
			   " tandem.set_batching(split_transactions => true) and call tandem.resume_stream().";
	if (sqlstate_is_retryable(failure->sqlstate))
		return failure->hint;
	if (failure->table == NULL && batch->nchanges > 0)
		return "The target refused the commit. Remove the cause or set"
			   " tandem.on_error(action => 'skip_transaction') without tables,"
			   " and call tandem.resume_stream().";
	if (failure->hint != NULL)
		return failure->hint;
	return "Remove the cause or set a rule with tandem.on_error(),"
		   " and call tandem.resume_stream().";
}

/* End the session with a failure as its error.  retry_after_error() then sees it. */
void
retry_raise_failure(const Destination *destination, const Batch *batch,
					const ApplyFailure *failure, const char *detail)
{
	const char *hint = hint_for_failure(destination, batch, failure);

	ereport(ERROR,
			(errcode(failure->sqlstate),
			 errmsg_internal("%s (SQLSTATE %s)", failure->message,
							 unpack_sql_state(failure->sqlstate)),
			 detail != NULL ? errdetail_internal("%s", detail) : 0,
			 hint != NULL ? errhint("%s", hint) : 0,
			 errcontext_statement(failure)));
	pg_unreachable();
}

/* A transaction has failed under row apply too, so carry out the rule for its error. */
static void
apply_error_rule(Destination *destination, const Batch *batch, const ApplyRule *rule,
				 const ApplyFailure *failure)
{
	RetryPolicy *retry = &destination->retry;
	StateCause cause = {failure->sqlstate, error_sentence(failure->message, NULL, NULL)};

	retry->by_row_commit = InvalidXLogRecPtr;
	if (rule->action == ACTION_SKIP_TRANSACTION)
	{
		int length = pg_mbcliplen(failure->message, strlen(failure->message),
								  sizeof(retry->skip_message) - 1);

		log_failure(LOG, destination, batch, failure, "skips a transaction");
		retry->skip_commit = batch->last_commit;
		retry->skip_sqlstate = failure->sqlstate;
		strlcpy(retry->skip_message, failure->message, length + 1);
		return;
	}

	retry->retries = retry->retried_commit == batch->last_commit ? retry->retries + 1 : 1;
	retry->retried_commit = batch->last_commit;
	if (rule->action != ACTION_RETRY)
		retry_raise_failure(destination, batch, failure, NULL);
	if (retry->retries > rule->max_retries)
		retry_raise_failure(destination, batch, failure,
							psprintf("It was tried again %d times.", rule->max_retries));

	log_failure(LOG, destination, batch, failure, "will retry a transaction");
	retry->by_row_commit = batch->last_commit;
	destination_report_event(destination, DEST_EVENT_RETRYABLE_ERROR, &cause);

	/* While it sleeps, it must not hold up the other destinations. */
	destination->cursor.evictable = true;
	sleep_interruptibly(rule->delay_ms);
	destination->cursor.evictable = false;
}

/*
 * A batch has failed and was rolled back.  Set the policy for the next attempt, as the top of this
 * file describes, or raise an error that ends the session.  This may sleep, and the destination's
 * cursor may be evicted meanwhile.
 */
void
retry_after_failure(Destination *destination, const Batch *batch, List *rules,
					const ApplyFailure *failure)
{
	RetryPolicy *retry = &destination->retry;
	bool has_several = batch->ntransactions > 1;

	destination->failed_to_apply = sqlstate_is_retryable(failure->sqlstate);
	if (destination->failed_to_apply)
		retry_raise_failure(destination, batch, failure, NULL);

	/* Steps 2 and 3 are how any collision is found, so they are logged only for tracing. */
	if (sqlstate_is_size_limit(failure->sqlstate) && batch->nchanges > 1 &&
		(has_several || destination->split_transactions))
	{
		log_failure(LOG, destination, batch, failure, "will retry with smaller batches");
		retry->max_changes = batch->nchanges / 2;
		retry->successes = 0;
	}
	else if (has_several)
	{
		log_failure(DEBUG1, destination, batch, failure, "will retry each transaction alone");
		retry->single_through = batch->last_commit;
	}
	else if (retry->by_row_commit != batch->last_commit)
	{
		log_failure(DEBUG1, destination, batch, failure, "will retry each change alone");
		retry->by_row_commit = batch->last_commit;
	}
	else
		apply_error_rule(destination, batch, rule_for_error(rules, failure), failure);
}

/*
 * An error has ended the destination's session.  Log it, and report it to the state machine.
 * Returns true if the next session should start only after a delay.
 */
bool
retry_after_error(Destination *destination, const ErrorData *error)
{
	const Batch *batch = destination->batch;
	StateCause cause = cause_from_error(error);

	/* Our own changes in the background can make the target repeat a batch, which is no trouble. */
	if (error->sqlerrcode == ERRCODE_T_R_SERIALIZATION_FAILURE && batch != NULL &&
		batch->nchanges > 0 &&
		(destination->follow.target_was_altered || destination->follow.background != NULL))
		return false;

	/* After a failover, the target may be read-only for a moment. */
	if (sqlstate_is_retryable(error->sqlerrcode) ||
		error->sqlerrcode == ERRCODE_READ_ONLY_SQL_TRANSACTION)
	{
		log_recurring_error(error,
							psprintf("%s will retry", destination_log_name(destination)));
		destination_report_event(destination, DEST_EVENT_RETRYABLE_ERROR, &cause);
		return true;
	}

	/* Before it stops, it is to apply all transactions that precede the one at fault. */
	if (batch != NULL && batch->state == BATCH_OPEN && batch->ntransactions > 1)
	{
		log_caught_error(error, "%s will retry each transaction alone",
						 destination_log_name(destination));
		destination->retry.single_through = batch->last_commit;
	}
	else
	{
		log_caught_error(error, "%s stops", destination_log_name(destination));
		destination_report_event(destination, DEST_EVENT_PERMANENT_ERROR, &cause);
	}
	return false;
}
