/*-------------------------------------------------------------------------
 * commit.c
 *	  Commit a batch on the target, or roll it back.
 *
 * Two things are checked before the commit, which the batch's statements could
 * not make sure of.
 *
 * How a table's changes are written depends on its triggers, rules and
 * constraints, and those may change at any time.  So one statement fails if a
 * table is no longer as it was described.  By then the transaction holds locks
 * that keep such DDL out.
 *
 * Deferrable keys are not enforced under session_replication_role = replica.
 * Statements on a table that has any return the rows that they wrote, and those
 * rows are checked here.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply_internal.h"
#include "base/text.h"

/* Look for a violation of a key among some rows.  "ctids" is NULL if they are not known. */
static ApplyFailure *
check_deferrable_key(Remote *target, const DeferrableKey *key, StringInfo ctids)
{
	PGresult *result;

	if (ctids == NULL || ctids->len >= MAX_CTID_BYTES)
		result = remote_exec(target, key->among_all_sql);
	else if (ctids->len > 0)
		result = remote_query(target, key->among_some_sql, 1, array_finish(ctids));
	else
		return NULL;
	if (PQntuples(result) == 0)
		return NULL;
	return apply_failure_make(key->sqlstate,
							  psprintf("%s (Two rows conflict at key %s.)", key->message,
									   sanitize_text(PQgetvalue(result, 0, 0))),
							  NULL);
}

/*
 * Return the first violation of a deferrable key, or the failure of a statement that was still in
 * the pipeline.  The settings must be pinned.  Tables without such keys cost no round trip.
 */
static ApplyFailure *
check_deferrable_keys(TargetTransaction *xact)
{
	ApplyFailure *failure;
	ListCell *cell;
	ListCell *key;

	foreach(cell, xact->written)
	{
		WrittenTable *written = lfirst(cell);

		if (written->table->deferrable_keys == NIL)
			continue;
		if ((failure = pipeline_sync(&xact->applier->pipeline)) != NULL)
			return failure;
		foreach(key, written->table->deferrable_keys)
		{
			/* A statement that a rule rewrites cannot return its rows. */
			StringInfo ctids =
				written->table->has_rules ? NULL : &written->ctids[foreach_current_index(key)];

			if ((failure = check_deferrable_key(xact->applier->target, lfirst(key), ctids)) != NULL)
				return failure;
		}
	}
	return NULL;
}

/* Send the statement that fails if a table that we wrote has been altered since we described it. */
static void
send_version_check(TargetTransaction *xact)
{
	List *oids = NIL;
	List *versions = NIL;
	ListCell *cell;

	if (xact->written == NIL)
		return;
	foreach(cell, xact->written)
	{
		const ApplyTable *table = ((WrittenTable *) lfirst(cell))->table;

		oids = lappend_oid(oids, table->target->oid);
		versions = lappend(versions, table->version);
	}
	pipeline_send(&xact->applier->pipeline, &xact->applier->check_versions,
				  (const char *[]) {array_of_oids(oids), array_of_texts(versions)});
}

static bool
may_fire_deferred_triggers(const TargetTransaction *xact)
{
	ListCell *cell;

	foreach(cell, xact->written)
		if (((WrittenTable *) lfirst(cell))->table->fires_triggers)
			return true;
	return false;
}

/*
 * Raise an error if it was one of our own statements that failed.  No change is to blame then, so
 * no rule may skip one.  A new session describes the tables and reads the position again.
 */
static void
raise_if_own_statement_failed(const Applier *applier, const ApplyFailure *failure)
{
	const char *node = applier->target->node->name;
	bool check_failed = failure->sqlstate == ERRCODE_DIVISION_BY_ZERO;

	if (applier->pipeline.failed == &applier->check_versions)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("the batch is repeated on node \"%s\": %s", node,
						check_failed ? "a table was altered" : failure->message)));
	if (applier->pipeline.failed == &applier->move_position &&
		!sqlstate_is_size_limit(failure->sqlstate))
		ereport(ERROR,
				(errcode(failure->sqlstate == ERRCODE_INSUFFICIENT_PRIVILEGE
							 ? failure->sqlstate
							 : ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("could not move the position on node \"%s\": %s", node,
						check_failed ? "it is not where it was" : failure->message)));
}

/* The end of the transaction has put the pinned settings back in effect. */
static void
after_transaction(Applier *applier)
{
	applier->unpinned = NULL;
	applier_trim_statements(applier);
}

/*
 * Commit a batch, together with its counters and its position batch->end.  An empty batch only
 * moves the position.  Statements of the last chunk may still be in the pipeline, and then share
 * the commit's round trip.  The batch's chunk_context must be current.
 *
 * Returns NULL once the target has committed.  After a failure the caller rolls the batch back.
 */
ApplyFailure *
applier_commit(Applier *applier, Batch *batch)
{
	TargetTransaction *xact = transaction_for_batch(applier, batch);
	Pipeline *pipeline = &applier->pipeline;
	ApplyFailure *failure;

	/* COMMIT must not follow a statement whose count we have yet to see. */
	Assert(!pipeline->must_count);

	transaction_pin_settings(xact);
	if ((failure = check_deferrable_keys(xact)) != NULL)
		return failure;
	send_version_check(xact);
	pipeline_send(pipeline, &applier->move_position, apply_progress_move_params(batch));
	if (may_fire_deferred_triggers(xact))
		transaction_unpin_settings(xact, KEEP_NOTHING);
	pipeline_send_sql(pipeline, "COMMIT");

	if ((failure = pipeline_sync(pipeline)) != NULL)
	{
		raise_if_own_statement_failed(applier, failure);
		return failure;
	}
	batch_mark_committed(batch, applier->progress);
	after_transaction(applier);
	return NULL;
}

/* Roll a batch back, whether or not it has sent anything.  The pipeline must be empty. */
void
applier_rollback(Applier *applier, Batch *batch)
{
	Assert(batch->state == BATCH_OPEN);
	if (PQtransactionStatus(applier->target->conn) != PQTRANS_IDLE)
		(void) remote_exec(applier->target, "ROLLBACK");
	batch->state = BATCH_ABORTED;
	after_transaction(applier);
}
