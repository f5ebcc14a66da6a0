/*-------------------------------------------------------------------------
 * collision.c
 *	  Write one change, detect a collision, and carry out the rule for it.
 *
 * This is where tandem.on_collision() takes effect.  A collision means that the
 * target's row is not as the change expects it:
 *
 *	duplicate_insert	a row has the key already		error, overwrite or skip
 *	missing_update		the row is not there			error, insert or skip
 *	missing_delete		the row is not there			error or skip
 *
 * Batch apply never comes here.  A collision makes its batch fail, and the
 * transaction is then repeated by row apply, which calls this file for each
 * change, under the savepoint "change".  The exception is a lenient change, which
 * a router makes when it cannot know what the target has (see node/change.h).
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply_internal.h"
#include "base/text.h"

/* The change that is being written. */
typedef struct ChangeAttempt
{
	TargetTransaction *xact;
	ApplyTable *table;
	const Change *change;
	CollisionOutcome *outcome;
} ChangeAttempt;

/*
 * Run one statement and wait for it.  If it fails, all that was done for the change is rolled back,
 * so that further statements can be run.
 */
static ApplyFailure *
run_statement(ChangeAttempt *attempt, StatementKind kind, const RowMatch *match,
			  const RowValue *old_row, const RowValue *new_row)
{
	Applier *applier = attempt->xact->applier;
	ApplyFailure *failure;

	statement_send_row(attempt->xact, attempt->table, kind, match, old_row, new_row, ANY_COUNT);
	if ((failure = pipeline_sync(&applier->pipeline)) != NULL)
		(void) remote_exec(applier->target, "ROLLBACK TO change");
	return failure;
}

/* Did the last statement affect a row? */
static bool
found_row(const ChangeAttempt *attempt)
{
	return attempt->xact->applier->pipeline.last_count > 0;
}

/*
 * Note a collision, and look up its rule.  Returns NULL if the rule says to overwrite or to insert,
 * which the caller then does.  For "error" and "skip" it returns the failure, and outcome->skip
 * tells them apart.
 */
static ApplyFailure *
handle_collision(ChangeAttempt *attempt, Collision collision)
{
	static const char *const remedies[] = {[COLLISION_DUPLICATE_INSERT] = "overwrite",
										   [COLLISION_MISSING_UPDATE] = "insert",
										   [COLLISION_MISSING_DELETE] = "skip"};
	RuleAction action = rule_for_collision(attempt->xact->applier->options.rules,
										   attempt->table->source, collision);
	char *hint;

	attempt->outcome->collided[collision] = true;
	attempt->outcome->skip = action == ACTION_SKIP;
	if (action != ACTION_ERROR && action != ACTION_SKIP)
		return NULL;

	hint = psprintf("Call tandem.resync() for the table; or repair the row, or set"
					" tandem.on_collision(%s => '%s'), and call tandem.resume_stream().",
					collision_names[collision], remedies[collision]);
	if (collision == COLLISION_DUPLICATE_INSERT)
		return apply_failure_make(ERRCODE_UNIQUE_VIOLATION,
								  "the target already has a row with that key", hint);
	return apply_failure_make(ERRCODE_NO_DATA_FOUND, "the row is missing on the target", hint);
}

/* Did a write fail because another row has the key of "row", and not for another unique index? */
static bool
key_is_taken(ChangeAttempt *attempt, const ApplyFailure *failure, const RowValue *row)
{
	const RowMatch *key = &attempt->table->key;

	for (int n = 0; n < key->ncolumns; n++)
		if (!value_is_known(row[key->columns[n]]))
			return false;
	return failure->sqlstate == ERRCODE_UNIQUE_VIOLATION && key->unique &&
		   run_statement(attempt, STATEMENT_FIND, key, row, NULL) == NULL && found_row(attempt);
}

/* Insert a row.  If its key is taken, the rule for duplicate_insert decides. */
static ApplyFailure *
apply_insert(ChangeAttempt *attempt, const RowValue *row)
{
	ApplyFailure *failure = run_statement(attempt, STATEMENT_INSERT, NULL, NULL, row);

	if (failure == NULL && !found_row(attempt))
		return apply_failure_make(ERRCODE_TRIGGERED_ACTION_EXCEPTION,
								  "a trigger or rule on the target dropped the row", NULL);
	if (failure == NULL || !key_is_taken(attempt, failure, row))
		return failure;
	if ((failure = handle_collision(attempt, COLLISION_DUPLICATE_INSERT)) != NULL)
		return failure;

	/* Overwrite the row.  ON CONFLICT DO UPDATE could not set an identity column. */
	if (attempt->table->has_identity_column)
		return run_statement(attempt, STATEMENT_REPLACE, &attempt->table->key, row, row);
	return run_statement(attempt, STATEMENT_UPSERT, NULL, row, row);
}

/* Read some columns of the row that an update is for, as the source has it now. */
static PGresult *
fetch_source_columns(SharedRemote *shared, const ChangeTable *changed, const RowValue *row,
					 List *select_list)
{
	Remote *source = shared_remote_acquire(shared);
	TableInfo *table = linitial(tables_describe(source, list_make1_oid(changed->oid)));
	PGresult *result = NULL;

	if (table != NULL)
	{
		List *names = NIL;
		List *values = NIL;
		List *conditions = NIL;
		KeyOrder *order;

		for (int i = 0; i < changed->ncolumns; i++)
			if (value_is_known(row[i]) && changed->in_identity[i])
			{
				names = lappend(names, changed->columns[i]);
				values = lappend(values, unconstify(char *, row[i].text));
			}
		order = key_order_make(source, table, names, KEYS_PORTABLE);
		for (int n = 0; n < list_length(names); n++)
		{
			OrderColumn *column = &order->columns[n];

			conditions = lappend(conditions,
								 psprintf("%s %s %s", column->sql, column->operators[KEY_EQUAL],
										  key_value_sql(column, list_nth(values, n))));
		}
		result = remote_exec(source,
							 psprintf("SELECT %s FROM %s WHERE %s", join_text(select_list, ", "),
									  table->only, join_text(conditions, " AND ")));
	}
	shared_remote_release(shared);
	return result;
}

/*
 * Return the whole new row of an update, so that it can be inserted.  The change lacks the TOASTed
 * values that it left alone, so those are read from the source.  Returns NULL if the row or its
 * table is gone there.
 */
static RowValue *
complete_new_row(ChangeAttempt *attempt)
{
	const ChangeTable *changed = attempt->table->source;
	Size size = changed->ncolumns * sizeof(RowValue);
	RowValue *row = memcpy(palloc(size), attempt->change->new_row, size);
	List *missing = NIL;
	PGresult *result;

	for (int i = 0; i < changed->ncolumns; i++)
		if (!value_is_known(row[i]))
			missing = lappend(missing, sql_name(changed->columns[i]));
	if (missing == NIL)
		return row;

	result = fetch_source_columns(attempt->xact->applier->options.source, changed, row, missing);
	if (PQntuples(result) == 0)
		return NULL;
	for (int i = 0, n = 0; i < changed->ncolumns; i++)
		if (!value_is_known(row[i]))
			row[i] = row_value_at(result, 0, n++);
	return row;
}

/* Run the change's update.  One that changes an identity column finds no row, and is replaced. */
static ApplyFailure *
update_row(ChangeAttempt *attempt)
{
	const Change *change = attempt->change;
	const RowMatch *identity = &attempt->table->identity;
	ApplyFailure *failure = run_statement(attempt, STATEMENT_UPDATE, identity, change->old_row,
										  change->new_row);

	if (failure == NULL && !found_row(attempt) && attempt->table->has_identity_column)
		failure = run_statement(attempt, STATEMENT_REPLACE, identity, change->old_row,
								change->new_row);
	return failure;
}

/*
 * Update a row.  If the update gives it a key that another row has, the rule for duplicate_insert
 * decides.  If the row is not there, the rule for missing_update does.
 */
static ApplyFailure *
apply_update(ChangeAttempt *attempt)
{
	const Change *change = attempt->change;
	const RowMatch *key = &attempt->table->key;
	ApplyFailure *failure = update_row(attempt);
	RowValue *row;

	if (failure != NULL && row_match_differs(key, change->old_row, change->new_row) &&
		key_is_taken(attempt, failure, change->new_row))
	{
		/* To overwrite the other row, delete it and try again. */
		if ((failure = handle_collision(attempt, COLLISION_DUPLICATE_INSERT)) == NULL)
			failure = run_statement(attempt, STATEMENT_DELETE, key, change->new_row, NULL);
		if (failure == NULL)
			failure = update_row(attempt);
	}
	if (failure != NULL || found_row(attempt))
		return failure;
	if ((failure = handle_collision(attempt, COLLISION_MISSING_UPDATE)) != NULL)
		return failure;

	if ((row = complete_new_row(attempt)) != NULL)
		return apply_insert(attempt, row);
	attempt->outcome->skip = true;
	return apply_failure_make(ERRCODE_NO_DATA_FOUND,
							  "the row is missing on the target, and by now on the source too",
							  NULL);
}

/* Delete a row.  If it is not there, the rule for missing_delete decides. */
static ApplyFailure *
apply_delete(ChangeAttempt *attempt)
{
	ApplyFailure *failure = run_statement(attempt, STATEMENT_DELETE, &attempt->table->identity,
										  attempt->change->old_row, NULL);

	if (failure != NULL || found_row(attempt))
		return failure;
	return handle_collision(attempt, COLLISION_MISSING_DELETE);
}

/*
 * Write an insert, an update or a delete.  Returns NULL if it was applied, either as it was or as a
 * rule says.  The caller has set the savepoint "change" and zeroed *outcome.  After a failure it
 * rolls back to that savepoint.
 */
ApplyFailure *
apply_with_collision_rules(TargetTransaction *xact, ApplyTable *table, const Change *change,
						   CollisionOutcome *outcome)
{
	ChangeAttempt attempt = {xact, table, change, outcome};

	if (change->kind == CHANGE_INSERT)
		return apply_insert(&attempt, change->new_row);
	if (change->kind == CHANGE_UPDATE)
		return apply_update(&attempt);
	return apply_delete(&attempt);
}
