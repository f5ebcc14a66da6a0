/*-------------------------------------------------------------------------
 * batch.c
 *	  Source transactions that a target commits together.
 *
 * Nothing here depends on the kind of target.  apply.h describes a batch's life.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "utils/memutils.h"

#include "apply/apply_internal.h"

/* One large transaction can touch thousands of tables, and each change looks its table up. */
typedef struct BatchTableEntry
{
	TableState *state;
	BatchTable *table;
	char status;
} BatchTableEntry;

#define SH_PREFIX batch_tables
#define SH_ELEMENT_TYPE BatchTableEntry
#define SH_KEY_TYPE TableState *
#define SH_KEY state
#define SH_HASH_KEY(index, state) murmurhash32((state)->source_oid)
#define SH_EQUAL(index, a, b) ((a) == (b))
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

/* Make an empty batch, which is to follow on the target's position "base". */
Batch *
batch_create(MemoryContext parent, ApplyPosition base)
{
	MemoryContext context = AllocSetContextCreate(parent, "pg_tandem batch",
												  ALLOCSET_DEFAULT_SIZES);
	Batch *batch = MemoryContextAllocZero(context, sizeof(Batch));

	batch->context = context;
	batch->chunk_context = AllocSetContextCreate(context, "pg_tandem chunk",
												 ALLOCSET_DEFAULT_SIZES);
	batch->state = BATCH_OPEN;
	batch->base = batch->end = base;
	batch->table_index = batch_tables_create(context, 8, NULL);
	return batch;
}

/*
 * Free a batch.  If it is still open and has sent anything, the caller must also close the
 * connection, which rolls the batch back.
 */
void
batch_free(Batch *batch)
{
	MemoryContextDelete(batch->context);
}

static void
note_source_table(Batch *batch, Oid table)
{
	for (int i = 0; i < batch->nsource_tables; i++)
		if (batch->source_tables[i] == table)
			return;
	batch->source_tables[batch->nsource_tables++] = table;
}

/* Add a change to the chunk.  It is not copied, and must stay valid until the chunk is written. */
void
batch_add_change(Batch *batch, const Change *change)
{
	MemoryContext caller = MemoryContextSwitchTo(batch->chunk_context);

	Assert(batch->state == BATCH_OPEN);
	batch->chunk = lappend(batch->chunk, unconstify(Change *, change));
	MemoryContextSwitchTo(caller);

	batch->nchanges++;
	for (int i = 0; i < change->ntables && batch->nsource_tables < BATCH_MAX_TABLES; i++)
		note_source_table(batch, change->tables[i]->oid);
}

/* Free all memory of the chunk.  The results of its statements must have been read. */
void
batch_clear_chunk(Batch *batch)
{
	batch->chunk = batch->skipped = NIL;
	MemoryContextReset(batch->chunk_context);
}

/* Return the batch's record of one of the destination's tables, which is made if need be. */
BatchTable *
batch_table(Batch *batch, TableState *state)
{
	bool found;
	BatchTableEntry *entry = batch_tables_insert(batch->table_index, state, &found);

	if (!found)
	{
		MemoryContext caller = MemoryContextSwitchTo(batch->context);

		entry->table = palloc0(sizeof(BatchTable));
		entry->table->state = state;
		batch->tables = lappend(batch->tables, entry->table);
		MemoryContextSwitchTo(caller);
	}
	return entry->table;
}

/* Count a change as skipped, and leave it for the batch's owner to record. */
void
batch_add_skipped(Batch *batch, TableState *state, const SkippedChange *skipped)
{
	MemoryContext caller = MemoryContextSwitchTo(batch->chunk_context);
	SkippedChange *copy = palloc(sizeof(SkippedChange));

	*copy = *skipped;
	batch->skipped = lappend(batch->skipped, copy);
	MemoryContextSwitchTo(caller);

	batch->has_skipped = true;
	batch_table(batch, state)->counts[COUNT_SKIPPED]++;
}

/* The target has committed the batch, so bring our copy of the target's records up to date. */
void
batch_mark_committed(Batch *batch, ApplyProgress *progress)
{
	ListCell *cell;

	foreach(cell, batch->tables)
	{
		BatchTable *table = lfirst(cell);

		for (int i = 0; i < NUM_APPLY_COUNTERS; i++)
			table->state->counts[i] += table->counts[i];
		table->state->unreported = true;
	}
	progress->position = batch->end;
	batch->state = BATCH_COMMITTED;
}
