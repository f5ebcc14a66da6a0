/*-------------------------------------------------------------------------
 * batch_apply.c
 *	  Write changes in one round trip, as sets wherever that cannot show.
 *
 * The changes to one key collapse to their net effect.  The first of them says
 * whether the row must be on the target, and that is checked by the statements'
 * counts, so collapsing hides no collision.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"

#include "apply/applier.h"
#include "base/text.h"

/* A single row is cheaper to send as it is. */
#define SMALLEST_SET 2

typedef enum NetRemoval
{
	REMOVE_NOTHING,
	REMOVE_EXISTING, /* the row must be there, and goes first */
	REMOVE_ANY,		 /* it may be there */
	REQUIRE_ABSENT	 /* it came and went, so it must not be there */
} NetRemoval;

typedef enum NetWrite
{
	WRITE_NOTHING,
	WRITE_INSERT,
	WRITE_UPSERT,
	WRITE_UPDATE
} NetWrite;

typedef struct NetChange
{
	RowValue *row; /* the latest; it has the key at least */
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
hash_key(const Match *key, const RowValue *row)
{
	uint32 hash = 0;

	for (int n = 0; n < key->ncolumns; n++)
		hash = hash_combine(hash, hash_bytes((const unsigned char *) row[key->columns[n]].text, Max(row[key->columns[n]].length, 0)));
	return hash;
}

#define SH_PREFIX net_index
#define SH_ELEMENT_TYPE IndexEntry
#define SH_KEY_TYPE const RowValue *
#define SH_KEY row
#define SH_HASH_KEY(index, row) hash_key((index)->private_data, row)
#define SH_EQUAL(index, a, b) (!match_differs((index)->private_data, a, b))
#define SH_STORE_HASH
#define SH_GET_HASH(index, entry) ((entry)->hash)
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

typedef struct NetChanges
{
	List *changes;		   /* NetChange, in the order of their first changes */
	net_index_hash *index; /* NULL while there are only inserts */
} NetChanges;

static void
send_rows(Applier *applier, ApplyTable *table, StatementKind kind, List *rows, int64 expected)
{
	const Match *match = kind == STATEMENT_INSERT || kind == STATEMENT_UPSERT ? NULL : &table->identity;
	ListCell *cell;

	if (list_length(rows) >= SMALLEST_SET && table->takes_sets &&
		send_set(applier, table, kind, match, rows, expected))
		return;
	foreach(cell, rows)
		send_row(applier, table, kind, match, lfirst(cell), statement_writes(kind) ? lfirst(cell) : NULL, expected);
}

static bool
same_columns_known(const RowValue *a, const RowValue *b, int ncolumns)
{
	for (int i = 0; i < ncolumns; i++)
		if (value_is_known(a[i]) != value_is_known(b[i]))
			return false;
	return true;
}

/* Updates that leave out different large values need different statements. */
static void
send_updates(Applier *applier, ApplyTable *table, List *rows)
{
	while (rows != NIL)
	{
		List *alike = NIL;
		List *others = NIL;
		ListCell *cell;

		foreach(cell, rows)
		{
			List **list = same_columns_known(lfirst(cell), linitial(rows), table->source->ncolumns) ? &alike : &others;

			*list = lappend(*list, lfirst(cell));
		}
		send_rows(applier, table, STATEMENT_UPDATE, alike, 1);
		list_free(rows);
		rows = others;
	}
}

static void
flush_table(Applier *applier, ApplyTable *table)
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

	/* Keys can be equal and spelled differently, so rows go before any come. */
	send_rows(applier, table, STATEMENT_DELETE, removals[REMOVE_EXISTING], 1);
	send_rows(applier, table, STATEMENT_DELETE, removals[REMOVE_ANY], ANY_COUNT);
	send_rows(applier, table, STATEMENT_FIND, removals[REQUIRE_ABSENT], 0);
	send_updates(applier, table, writes[WRITE_UPDATE]);
	send_rows(applier, table, STATEMENT_UPSERT, writes[WRITE_UPSERT], ANY_COUNT);
	send_rows(applier, table, STATEMENT_INSERT, writes[WRITE_INSERT], 1);
}

static NetChange *
new_net_change(NetChanges *pending, RowValue *row)
{
	NetChange *net = palloc(sizeof(NetChange));

	*net = (NetChange) {row, REMOVE_NOTHING, WRITE_NOTHING};
	pending->changes = lappend(pending->changes, net);
	return net;
}

/* The net change of a row's key; a new one has neither a removal nor a write. */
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
			net_index_insert(pending->index, ((NetChange *) lfirst(cell))->row, &found)->net = lfirst(cell);
	}
	entry = net_index_insert(pending->index, row, &found);
	if (!found)
		entry->net = new_net_change(pending, row);
	return entry->net;
}

/* A later row, with what it leaves out taken from an earlier one.  Other destinations read both. */
static RowValue *
overlay(RowValue *earlier, RowValue *later, int ncolumns)
{
	RowValue *merged = later;

	for (int i = 0; i < ncolumns; i++)
	{
		if (value_is_known(later[i]) || !value_is_known(earlier[i]))
			continue;
		if (merged == later)
			merged = memcpy(palloc(ncolumns * sizeof(RowValue)), later, ncolumns * sizeof(RowValue));
		merged[i] = earlier[i];
	}
	return merged;
}

/* Returns false if the change does not follow from the earlier ones, and must see them written first. */
static bool
collapse(ApplyTable *table, const Change *change)
{
	NetChange *net = find_net_change(table, change->kind == CHANGE_DELETE ? change->old_row : change->new_row);
	bool is_new = net->removal == REMOVE_NOTHING && net->write == WRITE_NOTHING;
	bool exists = net->write != WRITE_NOTHING;

	if (change->kind == CHANGE_INSERT)
	{
		if (exists && !change->lenient)
			return false;
		net->row = change->new_row;
		if (!exists)
			net->write = is_new && change->lenient ? WRITE_UPSERT : WRITE_INSERT;
	}
	else if (!exists && !is_new)
		return change->lenient;
	else if (change->kind == CHANGE_UPDATE)
	{
		net->row = overlay(net->row, change->new_row, table->source->ncolumns);
		if (is_new)
			net->write = WRITE_UPDATE;
	}
	else
	{
		if (net->removal == REMOVE_NOTHING && net->write == WRITE_INSERT)
			net->removal = REQUIRE_ABSENT;
		else if (net->removal == REMOVE_NOTHING)
			net->removal = net->write == WRITE_UPSERT || (is_new && change->lenient) ? REMOVE_ANY : REMOVE_EXISTING;
		net->write = WRITE_NOTHING;
	}
	return true;
}

/* Returns false if the change needs a statement of its own. */
static bool
add_to_set(Applier *applier, ApplyTable *table, const Change *change, List **waiting)
{
	bool plain_insert = change->kind == CHANGE_INSERT && !change->lenient;

	if (!applier->options.use_sets || table->watched || (!table->collapsible && !plain_insert) ||
		(change->kind == CHANGE_UPDATE && match_differs(&table->identity, change->old_row, change->new_row)))
		return false;
	if (table->pending == NULL)
	{
		table->pending = palloc0(sizeof(NetChanges));
		*waiting = lappend(*waiting, table);
	}
	if (!plain_insert || table->pending->index != NULL)
		return collapse(table, change);
	new_net_change(table->pending, change->new_row)->write = WRITE_INSERT;
	return true;
}

static void
flush_tables(Applier *applier, List **waiting)
{
	ListCell *cell;

	foreach(cell, *waiting)
		flush_table(applier, lfirst(cell));
	*waiting = NIL;
}

/* Send a change as one statement, expecting it to find its row unless it is lenient. */
void
send_change(Applier *applier, ApplyTable *table, const Change *change)
{
	int64 expected = change->lenient ? ANY_COUNT : 1;

	if (change->kind == CHANGE_INSERT && change->lenient && !table->identity.unique)
	{
		/* There is no index for ON CONFLICT to go by. */
		send_row(applier, table, STATEMENT_DELETE, &table->identity, change->new_row, NULL, ANY_COUNT);
		send_row(applier, table, STATEMENT_INSERT, NULL, NULL, change->new_row, ANY_COUNT);
	}
	else if (change->kind == CHANGE_INSERT)
		send_row(applier, table, change->lenient ? STATEMENT_UPSERT : STATEMENT_INSERT, NULL, NULL, change->new_row, expected);
	else if (change->kind == CHANGE_UPDATE)
		send_row(applier, table, STATEMENT_UPDATE, &table->identity, change->old_row, change->new_row, expected);
	else
		send_row(applier, table, STATEMENT_DELETE, &table->identity, change->old_row, NULL, expected);
}

/*
 * It uses the current memory context freely.  With "commit_follows", the outcome may be left
 * to applier_commit(), which must then be the next call, with that context not reset.
 */
ApplyFailure *
apply_fast(Applier *applier, List *changes, bool commit_follows)
{
	List *waiting = NIL;
	ApplyFailure *refusal;
	ListCell *cell;

	/* Describing a table takes queries of its own, which must come before the pipeline. */
	foreach(cell, changes)
		for (int i = 0; i < ((Change *) lfirst(cell))->ntables; i++)
			(void) applier_table(applier, ((Change *) lfirst(cell))->tables[i]);
	if (changes != NIL)
		applier_begin(applier);

	foreach(cell, changes)
	{
		const Change *change = lfirst(cell);
		ApplyTable *table = applier_table(applier, change->tables[0]);

		if (change->kind == CHANGE_TRUNCATE)
		{
			flush_tables(applier, &waiting);
			if ((refusal = truncate_refusal(applier, change)) != NULL)
			{
				(void) pipeline_sync(applier);
				return refusal;
			}
			truncate_send(applier, change);
			continue;
		}

		/* Changes to another version of the same table must not be overtaken. */
		if (table->member->version != table)
			flush_tables(applier, &waiting);
		table->member->version = table;

		applier_count(applier, table, (ApplyCounter) change->kind);
		if (add_to_set(applier, table, change, &waiting))
			continue;
		if (table->watched)
			flush_tables(applier, &waiting);
		flush_table(applier, table);
		send_change(applier, table, change);
	}
	flush_tables(applier, &waiting);
	return commit_follows && !applier->must_count ? NULL : pipeline_sync(applier);
}
