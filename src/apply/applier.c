/*-------------------------------------------------------------------------
 * applier.c
 *	  A session that applies changes: its tables, and its transactions.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "apply/applier.h"
#include "base/sorted.h"
#include "base/text.h"

/* Prepared statements take memory on the target, and tables can be many. */
#define MAX_STATEMENTS 2000

/* Their texts take ours.  A table has more than this only if its updates leave out ever other columns. */
#define STATEMENTS_PER_TABLE 16

#define POSITION_PARAMS 7
#define COMMIT_PARAMS (POSITION_PARAMS + 1 + NUM_APPLY_COUNTERS)

static void
make_table_cache(Applier *applier)
{
	HASHCTL control = {.keysize = sizeof(ChangeTable *), .entrysize = sizeof(ApplyTable), .hcxt = applier->tables_context};

	applier->tables = hash_create("pg_tandem apply tables", 64, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	applier->last_table = NULL;
	applier->statements_made = 0;
}

static int
compare_source_oids(const ListCell *a, const ListCell *b)
{
	Oid left = ((TableState *) lfirst(a))->source_oid;
	Oid right = ((TableState *) lfirst(b))->source_oid;

	return (left > right) - (left < right);
}

Applier *
applier_open(Remote *target, ApplyProgress *ledger, const ApplyOptions *options)
{
	Applier *applier = palloc0(sizeof(Applier));

	applier->target = target;
	applier->ledger = ledger;
	applier->by_oid = list_copy(ledger->tables);
	list_sort(applier->by_oid, compare_source_oids);
	applier->options = *options;
	applier->commit = (Statement) {.name = "commit", .sql = apply_progress_commit_sql(ledger->token), .nparams = COMMIT_PARAMS};
	applier->recheck = (Statement) {.name = "recheck",
									.sql = pstrdup(recheck_versions_sql),
									.nparams = 2};
	applier->pin = (Statement) {.name = "pin", .sql = pinned_settings_sql(target)};
	applier->transaction_context =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem apply transaction",
							  ALLOCSET_SMALL_SIZES);
	applier->tables_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem apply tables", ALLOCSET_DEFAULT_SIZES);
	make_table_cache(applier);

	/* Each row is found through its key, whatever the statistics said when the statement was planned. */
	(void) remote_exec(target, "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off;"
							   "SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_bitmapscan = off");
	return applier;
}

/* The descriptions stay, as they cost far more to make again. */
static void
deallocate_statements(Applier *applier)
{
	HASH_SEQ_STATUS scan;
	ApplyTable *table;
	ListCell *cell;

	hash_seq_init(&scan, applier->tables);
	while ((table = hash_seq_search(&scan)) != NULL)
		foreach(cell, table->statements)
			((Statement *) lfirst(cell))->prepared = false;
	applier->commit.prepared = applier->recheck.prepared = applier->pin.prepared = false;
	for (int keeps = 0; keeps <= KEEP_ALL; keeps++)
		applier->unpin[keeps].prepared = false;
	applier->statements_prepared = 0;
	(void) remote_exec(applier->target, "DEALLOCATE ALL");
}

int
applier_tables_described(const Applier *applier)
{
	return (int) hash_get_num_entries(applier->tables);
}

/*
 * Between transactions: describe each table anew when it is next needed.  It
 * must be called before any ChangeTable that was seen is freed.
 */
void
applier_forget_tables(Applier *applier)
{
	if (applier_tables_described(applier) == 0)
		return;
	MemoryContextReset(applier->tables_context);
	make_table_cache(applier);
	deallocate_statements(applier);
}

/* A table that had another name for a while is known by its present one. */
static TableState *
find_member(const ApplyProgress *ledger, const ChangeTable *source)
{
	ListCell *cell;

	foreach(cell, source->self_and_ancestors)
	{
		TableState *member = apply_progress_find_table(ledger, lfirst(cell));

		if (member != NULL && member->followed && member->source_oid == source->oid)
			return member;
	}
	return NULL;
}

/* The same table under a name that it has left, which misses this change and those after it. */
static TableState *
find_former_member(const Applier *applier, const ChangeTable *source)
{
	ListCell key = {.ptr_value = &(TableState) {.source_oid = source->oid}};
	ListCell *cell;

	for_each_from(cell, applier->by_oid, sorted_position(applier->by_oid, &key, compare_source_oids))
	{
		TableState *member = lfirst(cell);

		if (member->source_oid != source->oid)
			break;
		if (member->followed && !list_has_text(source->self_and_ancestors, member->name))
			return member;
	}
	return NULL;
}

ApplyTable *
applier_table(Applier *applier, const ChangeTable *source)
{
	ApplyTable *table = applier->last_table;
	bool known;

	if (table != NULL && table->source == source)
		return table;
	table = hash_search(applier->tables, &source, HASH_ENTER, &known);
	if (!known)
	{
		*table = (ApplyTable) {.source = source, .member = find_member(applier->ledger, source), .former = find_former_member(applier, source)};
		if (table->member != NULL)
		{
			MemoryContext caller = MemoryContextSwitchTo(applier->tables_context);

			if (applier->unpinned != NULL)
				(void) remote_exec(applier->target, applier->pin.sql);
			applier->unpinned = NULL;
			apply_table_describe(applier, table);
			MemoryContextSwitchTo(caller);
		}
	}
	return applier->last_table = table;
}

/* The signature of the routing that a followed table was loaded under. */
Oid
applier_routing(Applier *applier, const ChangeTable *table)
{
	return applier_table(applier, table)->member->routing;
}

bool
applier_follows(Applier *applier, const ChangeTable *table)
{
	return applier_table(applier, table)->member != NULL;
}

/*
 * If the table is still followed under a former name, roll back and record that it is not, so that
 * it is levelled should it take that name again.  Returns whether it was; the applier is then spent.
 */
bool
applier_leave_former_name(Applier *applier, const ChangeTable *table, const char *token)
{
	TableState *former = applier_table(applier, table)->former;

	if (former == NULL)
		return false;
	applier_rollback(applier);
	apply_progress_set_tables(applier->target, token, list_make1(former), false);
	return true;
}

/* Puts BEGIN into the pipeline if need be. */
void
applier_begin(Applier *applier)
{
	if (!applier->in_transaction)
		pipeline_sql(applier, "BEGIN");
	applier->in_transaction = true;
}

static void
pin_settings(Applier *applier)
{
	if (applier->unpinned != NULL)
		pipeline_send(applier, &applier->pin, NULL, NULL, ANY_COUNT);
	applier->unpinned = NULL;
}

/* Put the target's own settings in effect, but for those that "keeps" names. */
static void
unpin_settings(Applier *applier, int keeps)
{
	Statement *unpin = &applier->unpin[keeps];

	if (unpin->sql == NULL)
	{
		unpin->sql = MemoryContextStrdup(GetMemoryChunkContext(applier),
										 default_settings_sql(applier->target, keeps));
		snprintf(unpin->name, sizeof(unpin->name), "unpin%d", keeps);
	}
	if (applier->unpinned == unpin ||
		(applier->unpinned != NULL && strcmp(applier->unpinned->sql, unpin->sql) == 0))
		return;
	pin_settings(applier);
	pipeline_send(applier, unpin, NULL, NULL, ANY_COUNT);
	applier->unpinned = unpin;
}

/*
 * Call this before each statement on a table, and outside any savepoint first.  The table's checks,
 * defaults and triggers then run under the target's own settings, its search path among them.
 */
void
applier_begin_writing(Applier *applier, ApplyTable *table)
{
	unpin_settings(applier, table->keeps);
	if (!table->written)
	{
		MemoryContext caller = MemoryContextSwitchTo(applier->transaction_context);

		applier->written = lappend(applier->written, table);
		MemoryContextSwitchTo(caller);
	}
	table->written = true;
}

void
applier_count(Applier *applier, const ApplyTable *table, ApplyCounter counter)
{
	TableState *member = table->member;

	if (!member->touched)
	{
		MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(applier));

		applier->touched = lappend(applier->touched, member);
		MemoryContextSwitchTo(caller);
	}
	member->touched = true;
	member->uncommitted[counter]++;
}

static void
end_transaction(Applier *applier, bool committed)
{
	ListCell *cell;

	foreach(cell, applier->touched)
	{
		TableState *member = lfirst(cell);

		for (int i = 0; committed && i < NUM_APPLY_COUNTERS; i++)
			member->counts[i] += member->uncommitted[i];
		memset(member->uncommitted, 0, sizeof(member->uncommitted));
		member->unreported |= committed;
		member->touched = false;
	}
	list_free(applier->touched);
	applier->touched = NIL;
	foreach(cell, applier->written)
	{
		((ApplyTable *) lfirst(cell))->written = false;
		((ApplyTable *) lfirst(cell))->places = NULL;
	}
	applier->written = NIL;
	applier->unpinned = NULL;
	MemoryContextReset(applier->transaction_context);
	applier->in_transaction = false;
	if (applier->statements_made > MAX_STATEMENTS + STATEMENTS_PER_TABLE * applier_tables_described(applier))
		applier_forget_tables(applier);
	else if (applier->statements_prepared > MAX_STATEMENTS)
		deallocate_statements(applier);
}

static void
send_position(Applier *applier, ApplyPosition position)
{
	ApplyPosition old = applier->ledger->position;
	const char *params[COMMIT_PARAMS] = {lsn_text(old.lsn), int_text(old.partial_changes), lsn_text(position.lsn),
										 lsn_text(position.partial_commit), int_text(position.partial_changes),
										 lsn_text(position.last_commit), int_text(position.last_commit_time)};
	ListCell *cell;

	for (int column = -1; column < NUM_APPLY_COUNTERS; column++)
	{
		List *values = NIL;

		foreach(cell, applier->touched)
		{
			TableState *member = lfirst(cell);

			values = lappend(values, column < 0 ? member->name : int_text(member->uncommitted[column]));
		}
		params[POSITION_PARAMS + 1 + column] = array_of_texts(values);
	}
	pipeline_send(applier, &applier->commit, params, NULL, ANY_COUNT);
}

/* Could a deferred trigger fire at the commit? */
static bool
wrote_watched_table(const Applier *applier)
{
	ListCell *cell;

	foreach(cell, applier->written)
		if (((ApplyTable *) lfirst(cell))->watched)
			return true;
	return false;
}

/* Commit what was applied, if anything, with a new position.  After a failure, roll back. */
ApplyFailure *
applier_commit(Applier *applier, ApplyPosition position)
{
	ApplyFailure *failure;

	applier_begin(applier);
	Assert(!applier->must_count);
	pin_settings(applier);
	if ((failure = recheck_deferrable_keys(applier)) != NULL)
		return failure;
	recheck_send_versions(applier);
	send_position(applier, position);
	if (wrote_watched_table(applier))
		unpin_settings(applier, KEEP_NOTHING);
	pipeline_sql(applier, "COMMIT");
	if ((failure = pipeline_sync(applier)) == NULL)
	{
		applier->ledger->position = position;
		end_transaction(applier, true);
	}
	else if (applier->failed == &applier->recheck)
	{
		/* No change is to blame.  A new session describes the tables anew. */
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("the batch is repeated on node \"%s\": %s", applier->target->node->name,
						failure->sqlstate == ERRCODE_DIVISION_BY_ZERO ? "a table was altered"
																	  : failure->message)));
	}
	else if (applier->failed == &applier->commit && !sqlstate_is_size_limit(failure->sqlstate))
	{
		/* It is the ledger that failed.  A new session reads it, and finds out why. */
		ereport(ERROR,
				(errcode(failure->sqlstate == ERRCODE_INSUFFICIENT_PRIVILEGE ? failure->sqlstate : ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("could not move the position on node \"%s\": %s", applier->target->node->name,
						failure->sqlstate == ERRCODE_DIVISION_BY_ZERO ? "it is not where it was" : failure->message)));
	}
	return failure;
}

void
applier_rollback(Applier *applier)
{
	if (PQtransactionStatus(applier->target->conn) != PQTRANS_IDLE)
		(void) remote_exec(applier->target, "ROLLBACK");
	end_transaction(applier, false);
}
