/*-------------------------------------------------------------------------
 * suspects.c
 *	  Keep the suspects of a compare in the store, a batch to a row.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/compare.h"

#define HISTORY_NUMBERS 4

/* To find given hashes, a node lists about one innocent row in this many for each. */
#define SEARCH_GROUPS (1 << 20)

Batch *
batch_make(const char *job_id, int table_no, int part, int number)
{
	Batch *batch = palloc0(sizeof(Batch));

	batch->job_id = job_id;
	batch->table_no = table_no;
	batch->part = part;
	batch->number = number;
	batch->suspects = palloc0(CANDIDATE_BATCH_SIZE * sizeof(Suspect));
	return batch;
}

/* The batch after *part and *number, which start at zero and are moved on; NULL after the last. */
Batch *
batch_next(const char *job_id, int table_no, int only_part, int *part, int *number)
{
	CatalogResult *rows = catalog_query("SELECT part, batch_no, round, shape, identities, history FROM tandem.suspect_batch"
										" WHERE job_id = $1::bigint AND table_no = $2::int AND (part, batch_no) > ($3::int, $4::int)"
										" ORDER BY part, batch_no LIMIT 1",
										4, job_id, int_text(table_no), int_text(Max(*part, only_part)), int_text(*number));
	Batch *batch;
	List *history;
	ListCell *cell;

	if (rows->count == 0 || (only_part != ANY_PART && text_to_int(rows->values[0][0]) != only_part))
		return NULL;
	*part = text_to_int(rows->values[0][0]);
	*number = text_to_int(rows->values[0][1]);
	batch = batch_make(job_id, table_no, *part, *number);
	batch->round = text_to_int(rows->values[0][2]);
	batch->shape = text_to_int(rows->values[0][3]);

	history = array_parse(rows->values[0][5]);
	foreach(cell, array_parse(rows->values[0][4]))
	{
		int at = batch->count * HISTORY_NUMBERS;

		batch->suspects[batch->count++] = (Suspect) {lfirst(cell), text_to_int(list_nth(history, at)), text_to_int(list_nth(history, at + 1)),
													 text_to_int(list_nth(history, at + 2)), text_to_int(list_nth(history, at + 3))};
	}
	return batch;
}

/* A batch that has nothing left to tell is removed. */
void
batch_save(const Batch *batch)
{
	StringInfoData identities;
	StringInfoData history;

	initStringInfo(&identities);
	initStringInfo(&history);
	for (int i = 0; i < batch->count; i++)
	{
		const Suspect *suspect = &batch->suspects[i];
		int64 numbers[HISTORY_NUMBERS] = {suspect->source_hash, suspect->source_version, suspect->target_version, suspect->changes};

		array_append_text(&identities, suspect->identity);
		for (int n = 0; n < HISTORY_NUMBERS; n++)
			array_append_text(&history, int_text(numbers[n]));
	}

	catalog_begin();
	(void) catalog_query("DELETE FROM tandem.suspect_batch"
						 " WHERE job_id = $1::bigint AND table_no = $2::int AND part = $3::int AND batch_no = $4::int",
						 4, batch->job_id, int_text(batch->table_no), int_text(batch->part), int_text(batch->number));
	if (batch->count > 0 || batch->unsettled > 0)
		(void) catalog_query("INSERT INTO tandem.suspect_batch VALUES ($1::bigint, $2::int, $3::int, $4::int, $5::int, $6::bigint,"
							 " $7::text[], $8::bigint[], $9::bigint, $10::bigint, $11::bigint, $12::bigint)",
							 12, batch->job_id, int_text(batch->table_no), int_text(batch->part), int_text(batch->number),
							 int_text(batch->round), int_text(batch->shape), array_finish(&identities), array_finish(&history),
							 int_text(batch->missing), int_text(batch->extra), int_text(batch->changed), int_text(batch->unsettled));
	catalog_commit();
}

/* The groups that hold the suspects of a table without a key. */
GroupSet *
batches_groups(const char *job_id, int table_no)
{
	GroupSet *set = group_set_make(SEARCH_GROUPS);
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem groups", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller;
	int part = 0;
	int number = 0;

	caller = MemoryContextSwitchTo(scratch);
	for (Batch *batch; (batch = batch_next(job_id, table_no, ANY_PART, &part, &number)) != NULL; MemoryContextReset(scratch))
		for (int i = 0; i < batch->count; i++)
		{
			int64 hash = text_to_int(batch->suspects[i].identity);

			group_set_add(set, hash);
		}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return set;
}

/* Store some keys, each an array literal, as one batch of rows for a repair task to look at. */
void
repair_save_keys(const Job *job, int table_no, const TablePair *pair, int batch_no, List *keys)
{
	Batch *batch = batch_make(job->id_text, table_no, 0, batch_no);
	ListCell *cell;

	Assert(list_length(keys) <= CANDIDATE_BATCH_SIZE);
	batch->shape = comparison_shape(comparison_make(pair, job->options));
	foreach(cell, keys)
		batch->suspects[batch->count++].identity = lfirst(cell);
	batch_save(batch);
}
