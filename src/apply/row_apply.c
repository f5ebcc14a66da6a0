/*-------------------------------------------------------------------------
 * row_apply.c
 *	  Write one change under a savepoint, by the rules for collisions and errors.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "apply/applier.h"
#include "base/text.h"

#define SHOWN_VALUE_BYTES 60
#define SHOWN_COLUMNS 8

/* One change on its way. */
typedef struct Attempt
{
	Applier *applier;
	ApplyTable *table;
	const Change *change;
	bool collided[NUM_COLLISIONS];
	bool skip; /* is its failure a collision that a rule skips? */
} Attempt;

/* Run one statement.  After a failure, the whole change is undone. */
static ApplyFailure *
run(Attempt *attempt, StatementKind kind, const Match *match, const RowValue *old_row, const RowValue *new_row)
{
	Applier *applier = attempt->applier;
	ApplyFailure *failure;

	send_row(applier, attempt->table, kind, match, old_row, new_row, ANY_COUNT);
	if ((failure = pipeline_sync(applier)) != NULL)
		(void) remote_exec(applier->target, "ROLLBACK TO change");
	return failure;
}

#define found(attempt) ((attempt)->applier->last_count > 0)

static ApplyFailure *
refusal(int sqlstate, const char *message, const char *hint)
{
	ApplyFailure *failure = palloc0(sizeof(ApplyFailure));

	*failure = (ApplyFailure) {sqlstate, pstrdup(message), hint ? pstrdup(hint) : NULL, NULL};
	return failure;
}

/* Returns NULL if the rule says to go on, by overwriting or inserting. */
static ApplyFailure *
collide(Attempt *attempt, Collision collision)
{
	static const char *const remedies[] = {"'overwrite'", "'insert'", "'skip'"};
	RuleAction action = rule_for_collision(attempt->applier->options.rules, attempt->table->source, collision);

	attempt->collided[collision] = true;
	attempt->skip = action == ACTION_SKIP;
	if (action != ACTION_ERROR && action != ACTION_SKIP)
		return NULL;
	return refusal(collision == COLLISION_DUPLICATE_INSERT ? ERRCODE_UNIQUE_VIOLATION : ERRCODE_NO_DATA_FOUND,
				   collision == COLLISION_DUPLICATE_INSERT ? "the target already has a row with that key" : "the row is missing on the target",
				   psprintf("Call tandem.resync() for the table; or mend the row, or set tandem.on_collision(%s => %s),"
							" and call tandem.resume_stream().",
							collision_names[collision], remedies[collision]));
}

static ApplyFailure *
update_row(Attempt *attempt, const Match *match, const RowValue *old_row, const RowValue *new_row)
{
	ApplyFailure *failure = run(attempt, STATEMENT_UPDATE, match, old_row, new_row);

	if (failure == NULL && !found(attempt) && attempt->table->has_identity_column)
		failure = run(attempt, STATEMENT_REPLACE, match, old_row, new_row);
	return failure;
}

/* Is a failure due to a row that has this key, and not to some other unique index? */
static bool
key_is_taken(Attempt *attempt, const ApplyFailure *failure, const RowValue *row)
{
	const Match *key = &attempt->table->key;

	for (int n = 0; n < key->ncolumns; n++)
		if (!value_is_known(row[key->columns[n]]))
			return false;
	return failure->sqlstate == ERRCODE_UNIQUE_VIOLATION && key->unique &&
		   run(attempt, STATEMENT_FIND, key, row, NULL) == NULL && found(attempt);
}

static ApplyFailure *
insert_row(Attempt *attempt, const RowValue *row)
{
	ApplyFailure *failure = run(attempt, STATEMENT_INSERT, NULL, NULL, row);

	if (failure == NULL && !found(attempt))
		return refusal(ERRCODE_TRIGGERED_ACTION_EXCEPTION, "a trigger or rule on the target dropped the row", NULL);
	if (failure == NULL || !key_is_taken(attempt, failure, row))
		return failure;
	if ((failure = collide(attempt, COLLISION_DUPLICATE_INSERT)) != NULL)
		return failure;
	return run(attempt, attempt->table->has_identity_column ? STATEMENT_REPLACE : STATEMENT_UPSERT,
			   attempt->table->has_identity_column ? &attempt->table->key : NULL, row, row);
}

/* The new row of an update, with what it leaves out read from the source; NULL if it is gone there. */
static RowValue *
complete_row(Attempt *attempt)
{
	const ChangeTable *source = attempt->table->source;
	RowValue *row = memcpy(palloc(source->ncolumns * sizeof(RowValue)), attempt->change->new_row, source->ncolumns * sizeof(RowValue));
	List *wanted = NIL;
	List *names = NIL;
	List *conditions = NIL;
	Remote *remote;
	TableInfo *table;
	PGresult *result = NULL;

	for (int i = 0; i < source->ncolumns; i++)
		if (!value_is_known(row[i]))
			wanted = lappend(wanted, sql_name(source->columns[i]));
		else if (source->in_identity[i])
			names = lappend(names, source->columns[i]);
	if (wanted == NIL)
		return row;

	remote = shared_remote_acquire(attempt->applier->options.source);
	if ((table = linitial(tables_describe(remote, list_make1_oid(source->oid)))) != NULL)
	{
		KeyOrder *order = key_order_make(remote, table, names, KEYS_PORTABLE);

		for (int i = 0, n = 0; i < source->ncolumns; i++)
			if (value_is_known(row[i]) && source->in_identity[i])
			{
				OrderColumn *column = &order->columns[n++];

				conditions = lappend(conditions, psprintf("%s %s %s", column->sql, column->operators[KEY_EQUAL], key_value_sql(column, row[i].text)));
			}
		result = remote_exec(remote, psprintf("SELECT %s FROM %s WHERE %s", join_text(wanted, ", "), table->only, join_text(conditions, " AND ")));
	}
	shared_remote_release(attempt->applier->options.source);
	if (PQntuples(result) == 0)
		return NULL;

	for (int i = 0, n = 0; i < source->ncolumns; i++)
		if (!value_is_known(row[i]))
			row[i] = row_value_at(result, 0, n++);
	return row;
}

static ApplyFailure *
apply_update(Attempt *attempt)
{
	const Change *change = attempt->change;
	const ApplyTable *table = attempt->table;
	ApplyFailure *failure = update_row(attempt, &table->identity, change->old_row, change->new_row);
	RowValue *row;

	if (failure != NULL && match_differs(&table->key, change->old_row, change->new_row) && key_is_taken(attempt, failure, change->new_row))
	{
		if ((failure = collide(attempt, COLLISION_DUPLICATE_INSERT)) == NULL)
			failure = run(attempt, STATEMENT_DELETE, &table->key, change->new_row, NULL);
		if (failure == NULL)
			failure = update_row(attempt, &table->identity, change->old_row, change->new_row);
	}
	if (failure != NULL || found(attempt) || (failure = collide(attempt, COLLISION_MISSING_UPDATE)) != NULL)
		return failure;

	if ((row = complete_row(attempt)) != NULL)
		return insert_row(attempt, row);
	attempt->skip = true;
	return refusal(ERRCODE_NO_DATA_FOUND, "the row is missing on the target, and by now on the source too", NULL);
}

static ApplyFailure *
apply_change(Attempt *attempt)
{
	const Change *change = attempt->change;
	ApplyFailure *failure;

	if (change->kind == CHANGE_TRUNCATE)
		return truncate_carefully(attempt->applier, change);
	if (change->lenient)
	{
		send_change(attempt->applier, attempt->table, change);
		return pipeline_sync(attempt->applier);
	}
	if (change->kind == CHANGE_INSERT)
		return insert_row(attempt, change->new_row);
	if (change->kind == CHANGE_UPDATE)
		return apply_update(attempt);
	failure = run(attempt, STATEMENT_DELETE, &attempt->table->identity, change->old_row, NULL);
	return failure != NULL || found(attempt) ? failure : collide(attempt, COLLISION_MISSING_DELETE);
}

/* As "update of table t, key (id)=(5)". */
static char *
describe_change(const ApplyTable *table, const Change *change)
{
	const Match *match = change->kind == CHANGE_INSERT && table->key.unique ? &table->key : &table->identity;
	const RowValue *row = change->kind == CHANGE_INSERT ? change->new_row : change->old_row;
	List *names = NIL;
	List *values = NIL;

	if (change->kind == CHANGE_TRUNCATE)
		return psprintf("truncate of table %s", table->source->name);
	for (int n = 0; n < Min(match->ncolumns, SHOWN_COLUMNS); n++)
	{
		const RowValue *value = &row[match->columns[n]];

		names = lappend(names, table->source->columns[match->columns[n]]);
		values = lappend(values, value->text == NULL ? "null" : pnstrdup(value->text, pg_mbcliplen(value->text, value->length, SHOWN_VALUE_BYTES)));
	}
	return psprintf("%s of table %s, key (%s)=(%s)", change_kind_names[change->kind], table->source->name,
					join_text(names, ", "), join_text(values, ", "));
}

/* Count a change as skipped, and have it kept: a truncate once for each of the target's tables. */
void
apply_skip(Applier *applier, const Change *change, const ApplyFailure *why)
{
	for (int i = 0; i < change->ntables; i++)
	{
		ApplyTable *table = applier_table(applier, change->tables[i]);
		Change part = *change;

		if (table->member == NULL)
			continue;
		part.ntables = 1;
		part.tables = &change->tables[i];
		applier_count(applier, table, COUNT_SKIPPED);
		applier->options.skipped(applier->options.arg, &part, table->member->name, table->target, why);
	}
}

/*
 * Skip a truncate for each shared table that a rule lets it pass over, and leave the other tables
 * in "change".  Returns the refusal of a shared table that has no such rule.
 */
static ApplyFailure *
pass_over_shared_tables(Applier *applier, Change *change)
{
	const ChangeTable **tables = change->tables;
	int ntables = change->ntables;

	change->tables = palloc(ntables * sizeof(ChangeTable *));
	change->ntables = 0;
	for (int i = 0; i < ntables; i++)
	{
		Change part = *change;
		ApplyFailure *failure;

		part.ntables = 1;
		part.tables = &tables[i];
		if ((failure = truncate_refusal(applier, &part)) == NULL)
		{
			if (applier_follows(applier, tables[i]))
				change->tables[change->ntables++] = tables[i];
		}
		else if (rule_for_error(applier->options.rules, failure)->action == ACTION_SKIP_CHANGE)
			apply_skip(applier, &part, failure);
		else
			return failure;
	}
	return NULL;
}

/*
 * Returns NULL if the change was applied, or skipped by a rule.  Any other rule is the
 * caller's.  If the caller can shrink the transaction, nothing is skipped for its size.
 */
ApplyFailure *
apply_carefully(Applier *applier, const Change *change, bool can_shrink)
{
	Change rest = *change;
	Attempt attempt;
	ApplyFailure *failure;

	if (change->kind == CHANGE_TRUNCATE)
	{
		if ((failure = pass_over_shared_tables(applier, &rest)) != NULL || rest.ntables == 0)
			return failure;
		change = &rest;
	}
	attempt = (Attempt) {.applier = applier,
						 .table = applier_table(applier, change->tables[0]),
						 .change = change};
	applier_begin(applier);
	applier_begin_writing(applier, attempt.table);
	pipeline_sql(applier, "SAVEPOINT change");
	failure = apply_change(&attempt);
	(void) remote_exec(applier->target, failure != NULL ? "ROLLBACK TO change; RELEASE change" : "RELEASE change");

	if (failure != NULL)
	{
		failure->table = attempt.table->source;
		failure->message = psprintf("%s: %s", describe_change(attempt.table, change), failure->message);
		if (!attempt.skip && (sqlstate_is_retryable(failure->sqlstate) || (can_shrink && sqlstate_is_size_limit(failure->sqlstate)) ||
							  rule_for_error(applier->options.rules, failure)->action != ACTION_SKIP_CHANGE))
			return failure;
		apply_skip(applier, change, failure);
	}
	else if (change->kind != CHANGE_TRUNCATE)
		applier_count(applier, attempt.table, (ApplyCounter) change->kind);

	for (int collision = 0; collision < NUM_COLLISIONS; collision++)
		if (attempt.collided[collision])
			applier_count(applier, attempt.table, COUNT_DUPLICATE_INSERTS + collision);
	return NULL;
}
