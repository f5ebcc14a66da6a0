/*-------------------------------------------------------------------------
 * batch_apply.c
 *	  Write many changes in one round trip, and many rows in one statement.
 *
 * The changes to one key collapse to their net effect.  Each table then gets one
 * statement for each kind of change, whose parameters are arrays; we call its rows
 * a set.  That changes the order of the writes, so it is done only for tables on
 * which nothing could notice (see describe.c).  The other changes get a statement
 * each, in the source's order.
 *
 * Collapsing hides no collision.  The first change to a key says whether the row
 * must be on the target, and the statements' row counts check that.  No rule is
 * carried out here: any collision or error fails the batch.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"

#include "apply/apply_internal.h"
#include "base/text.h"

/* A single row is cheaper to send as it is. */
#define SMALLEST_SET 2

/* What must become of the row that the target has under a key, before anything is written. */
typedef enum NetRemoval
{
	REMOVE_NOTHING,
	REMOVE_EXISTING, /* it must be there, and is deleted */
	REMOVE_ANY,		 /* it is deleted if it is there */
	REQUIRE_ABSENT	 /* the key was inserted and deleted again, so there must be none */
} NetRemoval;

/* What is then written under that key. */
typedef enum NetWrite
{
	WRITE_NOTHING,
	WRITE_INSERT,
	WRITE_UPSERT,
	WRITE_UPDATE
} NetWrite;

/* The net effect of all changes to one key. */
typedef struct NetChange
{
	RowValue *row; /* the latest version, which has at least the key */
	NetRemoval removal;
	NetWrite write;
} NetChange;

typedef struct IndexEntry
{
	const RowValue *row;
	NetChange *net;
	uint32 hash;
	char status;
} IndexEntry;

static inline uint32
hash_key(const RowMatch *key, const RowValue *row)
{
	uint32 hash = 0;

	for (int n = 0; n < key->ncolumns; n++)
	{
		const RowValue *value = &row[key->columns[n]];

		hash = hash_combine(hash,
							hash_bytes((const unsigned char *) value->text, Max(value->length, 0)));
	}
	return hash;
}

/* Finds a NetChange by the text of its key.  private_data is the table's RowMatch. */
#define SH_PREFIX net_index
#define SH_ELEMENT_TYPE IndexEntry
#define SH_KEY_TYPE const RowValue *
#define SH_KEY row
#define SH_HASH_KEY(index, row) hash_key((index)->private_data, row)
#define SH_EQUAL(index, a, b) (!row_match_differs((index)->private_data, a, b))
#define SH_STORE_HASH
#define SH_GET_HASH(index, entry) ((entry)->hash)
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

/* The changes of one table that are not sent yet. */
typedef struct NetChanges
{
	List *changes;		   /* NetChange, in the order of the first change to each key */
	net_index_hash *index; /* NULL while there are only inserts, which need no lookup */
} NetChanges;

/* Send some rows as a set if possible, and otherwise one by one.  "expected" holds for each. */
static void
send_rows(TargetTransaction *xact, ApplyTable *table, StatementKind kind, List *rows,
		  int64 expected)
{
	const RowMatch *match =
		kind == STATEMENT_INSERT || kind == STATEMENT_UPSERT ? NULL : &table->identity;
	ListCell *cell;

	if (list_length(rows) >= SMALLEST_SET && table->takes_sets &&
		statement_send_set(xact, table, kind, match, rows, expected))
		return;
	foreach(cell, rows)
		statement_send_row(xact, table, kind, match, lfirst(cell),
						   statement_writes(kind) ? lfirst(cell) : NULL, expected);
}

static bool
same_columns_known(const RowValue *a, const RowValue *b, int ncolumns)
{
	for (int i = 0; i < ncolumns; i++)
		if (value_is_known(a[i]) != value_is_known(b[i]))
			return false;
	return true;
}

/* Send updates in groups, since those that lack different TOASTed values need different SQL. */
static void
send_updates(TargetTransaction *xact, ApplyTable *table, List *rows)
{
	while (rows != NIL)
	{
		List *alike = NIL;
		List *others = NIL;
		ListCell *cell;

		foreach(cell, rows)
		{
			if (same_columns_known(lfirst(cell), linitial(rows), table->source->ncolumns))
				alike = lappend(alike, lfirst(cell));
			else
				others = lappend(others, lfirst(cell));
		}
		send_rows(xact, table, STATEMENT_UPDATE, alike, 1);
		list_free(rows);
		rows = others;
	}
}

/* Send a table's pending changes, if it has any. */
static void
flush_table(TargetTransaction *xact, ApplyTable *table)
{
	List *removals[REQUIRE_ABSENT + 1] = {NIL};
	List *writes[WRITE_UPDATE + 1] = {NIL};
	ListCell *cell;

	if (table->pending == NULL)
		return;
	foreach(cell, table->pending->changes)
	{
		NetChange *net = lfirst(cell);

		if (net->removal != REMOVE_NOTHING)
			removals[net->removal] = lappend(removals[net->removal], net->row);
		if (net->write != WRITE_NOTHING)
			writes[net->write] = lappend(writes[net->write], net->row);
	}
	table->pending = NULL;

	/* Two keys can be equal and have different texts, so all deletes precede all inserts. */
	send_rows(xact, table, STATEMENT_DELETE, removals[REMOVE_EXISTING], 1);
	send_rows(xact, table, STATEMENT_DELETE, removals[REMOVE_ANY], ANY_COUNT);
	send_rows(xact, table, STATEMENT_FIND, removals[REQUIRE_ABSENT], 0);
	send_updates(xact, table, writes[WRITE_UPDATE]);
	send_rows(xact, table, STATEMENT_UPSERT, writes[WRITE_UPSERT], ANY_COUNT);
	send_rows(xact, table, STATEMENT_INSERT, writes[WRITE_INSERT], 1);
}

/* Send the pending changes of a list of tables, and empty the list. */
static void
flush_tables(TargetTransaction *xact, List **pending_tables)
{
	ListCell *cell;

	foreach(cell, *pending_tables)
		flush_table(xact, lfirst(cell));
	*pending_tables = NIL;
}

static NetChange *
add_net_change(NetChanges *pending, RowValue *row)
{
	NetChange *net = palloc(sizeof(NetChange));

	*net = (NetChange) {row, REMOVE_NOTHING, WRITE_NOTHING};
	pending->changes = lappend(pending->changes, net);
	return net;
}

/* Return the net change of a row's key.  A new one has neither a removal nor a write. */
static NetChange *
find_net_change(ApplyTable *table, RowValue *row)
{
	NetChanges *pending = table->pending;
	IndexEntry *entry;
	ListCell *cell;
	bool found;

	if (pending->index == NULL)
	{
		pending->index = net_index_create(CurrentMemoryContext, 64, &table->identity);
		foreach(cell, pending->changes)
		{
			NetChange *insert = lfirst(cell);

			net_index_insert(pending->index, insert->row, &found)->net = insert;
		}
	}
	entry = net_index_insert(pending->index, row, &found);
	if (!found)
		entry->net = add_net_change(pending, row);
	return entry->net;
}

/*
 * Return a later version of a row, with the values that it lacks taken from an earlier one.  Other
 * destinations read both, so neither is modified.
 */
static RowValue *
merge_rows(RowValue *earlier, RowValue *later, int ncolumns)
{
	Size size = ncolumns * sizeof(RowValue);
	RowValue *merged = later;

	for (int i = 0; i < ncolumns; i++)
	{
		if (value_is_known(later[i]) || !value_is_known(earlier[i]))
			continue;
		if (merged == later)
			merged = memcpy(palloc(size), later, size);
		merged[i] = earlier[i];
	}
	return merged;
}

/*
 * Fold a change into the net change of its key.  Returns false if it contradicts the earlier
 * changes, as a second insert does.  Those must then be written first, so that the target decides.
 */
static bool
collapse_change(ApplyTable *table, const Change *change)
{
	NetChange *net =
		find_net_change(table, change->kind == CHANGE_DELETE ? change->old_row : change->new_row);
	bool is_first = net->removal == REMOVE_NOTHING && net->write == WRITE_NOTHING;
	bool row_exists = net->write != WRITE_NOTHING; /* after the earlier changes */

	if (change->kind == CHANGE_INSERT)
	{
		if (row_exists && !change->lenient)
			return false;
		net->row = change->new_row;
		if (!row_exists)
			net->write = is_first && change->lenient ? WRITE_UPSERT : WRITE_INSERT;
	}
	else if (!row_exists && !is_first)
	{
		/* The row was deleted already, which only a lenient change does not mind. */
		return change->lenient;
	}
	else if (change->kind == CHANGE_UPDATE)
	{
		net->row = merge_rows(net->row, change->new_row, table->source->ncolumns);
		if (is_first)
			net->write = WRITE_UPDATE;
	}
	else
	{
		/* What a delete expects of the target depends on the first change to the key. */
		bool may_be_absent = net->write == WRITE_UPSERT || (is_first && change->lenient);

		if (net->removal == REMOVE_NOTHING && net->write == WRITE_INSERT)
			net->removal = REQUIRE_ABSENT;
		else if (net->removal == REMOVE_NOTHING)
			net->removal = may_be_absent ? REMOVE_ANY : REMOVE_EXISTING;
		net->write = WRITE_NOTHING;
	}
	return true;
}

/*
 * Add a change to its table's pending changes, and the table to *pending_tables.  Returns false if
 * the change needs a statement of its own.  Plain inserts keep their order within a set, so they
 * can go into one even on a table whose changes must not be collapsed.
 */
static bool
add_to_set(Applier *applier, ApplyTable *table, const Change *change, List **pending_tables)
{
	bool plain_insert = change->kind == CHANGE_INSERT && !change->lenient;
	bool changes_key = change->kind == CHANGE_UPDATE &&
					   row_match_differs(&table->identity, change->old_row, change->new_row);

	if (!applier->options.use_sets || table->fires_triggers ||
		(!table->collapsible && !plain_insert) || changes_key)
		return false;
	if (table->pending == NULL)
	{
		table->pending = palloc0(sizeof(NetChanges));
		*pending_tables = lappend(*pending_tables, table);
	}
	if (!plain_insert || table->pending->index != NULL)
		return collapse_change(table, change);
	add_net_change(table->pending, change->new_row)->write = WRITE_INSERT;
	return true;
}

/* Count an insert, update or delete, and send it now or leave it pending. */
static void
add_row_change(TargetTransaction *xact, const Change *change, List **pending_tables)
{
	ApplyTable *table = applier_table(xact->applier, change->tables[0]);
	BatchTable *in_batch = batch_table(xact->batch, table->state);

	in_batch->counts[change->kind]++;

	/* The change must not overtake those that were made before the source's table was altered. */
	if (in_batch->version != NULL && in_batch->version != table->source)
		flush_tables(xact, pending_tables);
	in_batch->version = table->source;

	if (add_to_set(xact->applier, table, change, pending_tables))
		return;

	/* A trigger may read any table, so it must find all earlier changes written. */
	if (table->fires_triggers)
		flush_tables(xact, pending_tables);
	flush_table(xact, table);
	statement_send_change(xact, table, change);
}

/*
 * Write some changes of a batch, and return the first failure or NULL.
 *
 * With "commit_follows" the statements may be left in the pipeline, so that they share a round trip
 * with the commit, which then returns their failure.  applier_commit() must be the next call, and
 * the chunk must not be cleared before it.
 */
ApplyFailure *
apply_changes_in_batch(Applier *applier, Batch *batch, List *changes, bool commit_follows)
{
	List *pending_tables = NIL;
	TargetTransaction *xact;
	ListCell *cell;

	Assert(changes != NIL);

	/* Describing a table takes queries of its own, which cannot run in the pipeline. */
	foreach(cell, changes)
		for (int i = 0; i < ((Change *) lfirst(cell))->ntables; i++)
			(void) applier_table(applier, ((Change *) lfirst(cell))->tables[i]);
	xact = transaction_for_batch(applier, batch);

	foreach(cell, changes)
	{
		const Change *change = lfirst(cell);
		ApplyFailure *failure;

		if (change->kind != CHANGE_TRUNCATE)
		{
			add_row_change(xact, change, &pending_tables);
			continue;
		}
		flush_tables(xact, &pending_tables);
		if ((failure = truncate_check_not_shared(applier, change)) != NULL)
		{
			(void) pipeline_sync(&applier->pipeline);
			return failure;
		}
		truncate_send(xact, change);
	}
	flush_tables(xact, &pending_tables);

	if (commit_follows && !applier->pipeline.must_count)
		return NULL;
	return pipeline_sync(&applier->pipeline);
}
