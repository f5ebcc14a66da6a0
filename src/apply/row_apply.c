/*-------------------------------------------------------------------------
 * row_apply.c
 *	  Write one change under a savepoint, and skip it if a rule says so.
 *
 * Each change takes several round trips, so this method is only used for a
 * transaction that batch apply has failed on.  It tells which change is at fault.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "apply/apply_internal.h"
#include "base/text.h"

/* How much of a row's key an error shows. */
#define SHOWN_VALUE_BYTES 60
#define SHOWN_COLUMNS 8

/* Name a change for an error, as in "update of table t, key (id)=(5)". */
static char *
describe_change(const ApplyTable *table, const Change *change)
{
	bool is_insert = change->kind == CHANGE_INSERT;
	const RowMatch *match = is_insert && table->key.unique ? &table->key : &table->identity;
	const RowValue *row = is_insert ? change->new_row : change->old_row;
	List *names = NIL;
	List *values = NIL;

	if (change->kind == CHANGE_TRUNCATE)
		return psprintf("truncate of table %s", table->source->name);
	for (int n = 0; n < Min(match->ncolumns, SHOWN_COLUMNS); n++)
	{
		const RowValue *value = &row[match->columns[n]];
		char *shown = "null";

		if (value->text != NULL)
			shown = pnstrdup(value->text,
							 pg_mbcliplen(value->text, value->length, SHOWN_VALUE_BYTES));
		names = lappend(names, table->source->columns[match->columns[n]]);
		values = lappend(values, shown);
	}
	return psprintf("%s of table %s, key (%s)=(%s)", change_kind_names[change->kind],
					table->source->name, join_text(names, ", "), join_text(values, ", "));
}

/* Return a change that is like the given one, but only for one of its tables. */
static Change
change_for_table(const Change *change, int n)
{
	Change part = *change;

	part.ntables = 1;
	part.tables = &change->tables[n];
	return part;
}

/*
 * Skip a change: send nothing, and add it to batch->skipped.  A truncate is added once for each of
 * its tables that the target follows.  The texts of "reason" must last as long as the chunk.
 */
void
apply_skip_change(Applier *applier, Batch *batch, const Change *change, const ApplyFailure *reason)
{
	for (int i = 0; i < change->ntables; i++)
	{
		ApplyTable *table = applier_table(applier, change->tables[i]);

		if (table->state != NULL)
			batch_add_skipped(batch, table->state,
							  &(SkippedChange) {change_for_table(change, i), table->state->name,
												table->target, *reason});
	}
}

/*
 * A truncate must not empty a shared table.  Skip it for each such table whose rule says so, and
 * leave in *truncate the other tables that the target follows.  Returns the failure of the first
 * shared table that has no such rule, or NULL.
 */
static ApplyFailure *
skip_shared_tables(Applier *applier, Batch *batch, Change *truncate)
{
	Change whole = *truncate;

	truncate->tables = palloc(whole.ntables * sizeof(ChangeTable *));
	truncate->ntables = 0;
	for (int i = 0; i < whole.ntables; i++)
	{
		Change part = change_for_table(&whole, i);
		ApplyFailure *failure = truncate_check_not_shared(applier, &part);

		if (failure == NULL)
		{
			if (applier_followed_table(applier, whole.tables[i]) != NULL)
				truncate->tables[truncate->ntables++] = whole.tables[i];
		}
		else if (rule_for_error(applier->options.rules, failure)->action == ACTION_SKIP_CHANGE)
			apply_skip_change(applier, batch, &part, failure);
		else
			return failure;
	}
	return NULL;
}

/* Write a change, and leave nothing of it on the target if that fails. */
static ApplyFailure *
write_under_savepoint(TargetTransaction *xact, ApplyTable *table, const Change *change,
					  CollisionOutcome *outcome)
{
	Applier *applier = xact->applier;
	ApplyFailure *failure;

	(void) transaction_prepare_write(xact, table);
	pipeline_send_sql(&applier->pipeline, "SAVEPOINT change");
	if (change->kind == CHANGE_TRUNCATE)
		failure = truncate_by_row(xact, change);
	else if (change->lenient)
	{
		/* No rule for collisions applies.  If an update's new key is taken, that is an error. */
		statement_send_change(xact, table, change);
		failure = pipeline_sync(&applier->pipeline);
	}
	else
		failure = apply_with_collision_rules(xact, table, change, outcome);
	(void) remote_exec(applier->target,
					   failure != NULL ? "ROLLBACK TO change; RELEASE change" : "RELEASE change");
	return failure;
}

/* Does a rule for errors skip the change?  Never for an error that a retry could overcome. */
static bool
error_rule_skips(const Applier *applier, const ApplyFailure *failure, bool can_shrink)
{
	if (sqlstate_is_retryable(failure->sqlstate) ||
		(can_shrink && sqlstate_is_size_limit(failure->sqlstate)))
		return false;
	return rule_for_error(applier->options.rules, failure)->action == ACTION_SKIP_CHANGE;
}

/*
 * Apply one change.  Returns NULL if it was applied, or was skipped by a rule and added to
 * batch->skipped.  Otherwise the failure names the change, and the caller carries out the rule for
 * it.  "can_shrink" says that the caller could try a smaller batch if the target runs out of room.
 */
ApplyFailure *
apply_change_by_row(Applier *applier, Batch *batch, const Change *change, bool can_shrink)
{
	Change truncate = *change;
	CollisionOutcome outcome = {0};
	ApplyTable *table;
	ApplyFailure *failure;

	if (change->kind == CHANGE_TRUNCATE)
	{
		failure = skip_shared_tables(applier, batch, &truncate);
		if (failure != NULL || truncate.ntables == 0)
			return failure;
		change = &truncate;
	}
	table = applier_table(applier, change->tables[0]);
	failure = write_under_savepoint(transaction_for_batch(applier, batch), table, change, &outcome);

	if (failure != NULL)
	{
		failure->table = table->source;
		failure->message = psprintf("%s: %s", describe_change(table, change), failure->message);
		if (!outcome.skip && !error_rule_skips(applier, failure, can_shrink))
			return failure;
		apply_skip_change(applier, batch, change, failure);
	}
	else if (change->kind != CHANGE_TRUNCATE)
		batch_table(batch, table->state)->counts[change->kind]++;

	for (int collision = 0; collision < NUM_COLLISIONS; collision++)
		if (outcome.collided[collision])
			batch_table(batch, table->state)->counts[COUNT_DUPLICATE_INSERTS + collision]++;
	return NULL;
}
