/*-------------------------------------------------------------------------
 * retry.c
 *	  Decide how a batch that has failed is tried again, and when to give up.
 *
 * It goes by halves if it was too large, else a transaction at a time, and the one
 * that fails then a change at a time.  Only for that do the rules for errors decide.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "stream/worker/apply_loop.h"

/* After so many batches, a lowered limit is doubled. */
#define SUCCESSES_TO_GROW 64

List *
pace_load_rules(const Destination *destination)
{
	CatalogResult *rows = catalog_query("SELECT table_name, event, action, max_retries, (1000 * extract(epoch FROM delay))::bigint"
										" FROM tandem.stream_rule WHERE stream_id = $1::bigint AND coalesce(destination_id = $2::bigint, true)"
										" ORDER BY table_depth DESC, destination_id NULLS LAST, length(event) DESC",
										2, runtime.stream_id, destination->id);
	List *rules = NIL;

	for (int i = 0; i < rows->count; i++)
	{
		char **row = rows->values[i];
		ApplyRule *rule = palloc(sizeof(ApplyRule));

		*rule = (ApplyRule) {row[0], row[1], word_index(row[2], rule_action_names), text_to_int(row[3]), text_to_int(row[4])};
		rules = lappend(rules, rule);
	}
	return rules;
}

int64
pace_batch_limit(const Feed *feed)
{
	return feed->pacing->limit > 0 ? feed->pacing->limit : feed->destination->max_changes;
}

void
pace_after_success(Feed *feed)
{
	Pacing *pacing = feed->pacing;

	pacing->careful_commit = InvalidXLogRecPtr;
	feed->destination->failed_to_apply = false;
	if (pacing->limit > 0 && ++pacing->successes >= SUCCESSES_TO_GROW)
	{
		pacing->limit = pacing->limit * 2 < feed->destination->max_changes ? pacing->limit * 2 : 0;
		pacing->successes = 0;
	}
	if (state_is_retrying(feed->destination->cached.state) || feed->destination->was_blocked)
		destination_note_event(feed->destination, DEST_EVENT_RECOVERED, NULL);
}

void
pace_raise_failure(const Feed *feed, const ApplyFailure *failure, const char *detail)
{
	const char *hint = failure->hint;

	if (sqlstate_is_size_limit(failure->sqlstate) && !feed->destination->split_transactions)
		hint = "If the transaction is too large for the target, allow tandem.set_batching(split_transactions => true) and call tandem.resume_stream().";
	else if (failure->table == NULL && feed->wrote && !sqlstate_is_retryable(failure->sqlstate))
		hint = "The target refused the commit. Remove the cause or set tandem.on_error(action => 'skip_transaction') without tables,"
			   " and call tandem.resume_stream().";
	else if (hint == NULL && !sqlstate_is_retryable(failure->sqlstate))
		hint = "Remove the cause or set a rule with tandem.on_error(), and call tandem.resume_stream().";
	ereport(ERROR,
			(errcode(failure->sqlstate),
			 errmsg_internal("%s (SQLSTATE %s)", failure->message, unpack_sql_state(failure->sqlstate)),
			 detail ? errdetail_internal("%s", detail) : 0,
			 hint ? errhint("%s", hint) : 0));
}

/* A change has failed by itself, so the rules for errors decide. */
static void
follow_rule(Feed *feed, const ApplyFailure *failure)
{
	Destination *destination = feed->destination;
	Pacing *pacing = feed->pacing;
	const ApplyRule *rule = rule_for_error(feed->rules, failure);

	pacing->careful_commit = InvalidXLogRecPtr;
	if (rule->action == ACTION_SKIP_TRANSACTION)
	{
		pacing->skipped_commit = pacing->last_commit;
		pacing->skipped_sqlstate = failure->sqlstate;
		strlcpy(pacing->skipped_message, failure->message,
				pg_mbcliplen(failure->message, strlen(failure->message), sizeof(pacing->skipped_message) - 1) + 1);
		return;
	}

	pacing->retries = pacing->retried_commit == pacing->last_commit ? pacing->retries + 1 : 1;
	pacing->retried_commit = pacing->last_commit;
	if (rule->action != ACTION_RETRY || pacing->retries > rule->max_retries)
		pace_raise_failure(feed, failure, rule->action == ACTION_RETRY ? psprintf("It was tried again %d times.", rule->max_retries) : NULL);
	pacing->careful_commit = pacing->last_commit;

	/* One that a job is loading keeps the state that says so.  While it waits, it must not hold up the others. */
	destination_note_event(destination, DEST_EVENT_RETRYABLE_ERROR,
						   &(StateCause) {failure->sqlstate, error_sentence(failure->message, NULL, NULL)});
	destination->was_blocked = true;
	feed->cursor->parked = true;
	sleep_interruptibly(rule->delay_ms);
	feed->cursor->parked = false;
}

/* Decide how the batch that has failed is to be tried next. */
void
pace_after_failure(Feed *feed, const ApplyFailure *failure)
{
	Pacing *pacing = feed->pacing;
	bool several = pacing->transactions > 1;

	pacing->transactions = 0;
	feed->destination->failed_to_apply = sqlstate_is_retryable(failure->sqlstate);
	if (feed->destination->failed_to_apply)
		pace_raise_failure(feed, failure, NULL);
	if (sqlstate_is_size_limit(failure->sqlstate) && feed->changes > 1 && (several || feed->destination->split_transactions))
	{
		pacing->limit = feed->changes / 2;
		pacing->successes = 0;
	}
	else if (several)
		pacing->single_through = pacing->last_commit;
	else if (pacing->careful_commit != pacing->last_commit)
		pacing->careful_commit = pacing->last_commit;
	else
		follow_rule(feed, failure);
}
