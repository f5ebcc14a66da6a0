/*-------------------------------------------------------------------------
 * candidate_catalog.c
 *	  The candidates of a compare, and the differences that it keeps for users to read.
 *
 * tandem.suspect_batch has a row for each batch of candidates.  After the last round it holds
 * the identity of every row that differs, and a repair works from it.  tandem.difference holds
 * the values of some of those rows, up to the option max_differences for each table.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/catalog.h"

/* The array "history" has these numbers for the first candidate, then for the second, and so on. */
enum
{
	HISTORY_SOURCE_HASH,
	HISTORY_SOURCE_VERSION,
	HISTORY_TARGET_VERSION,
	HISTORY_CHANGES,
	HISTORY_NUMBERS
};

/*
 * To find the rows with given hashes, a node lists every row in the groups of those hashes.  With
 * this many groups, each hash has it list about one row in a million needlessly.
 */
#define SEARCH_GROUPS (1 << 20)

/* Return an empty batch, with room for CANDIDATE_BATCH_SIZE candidates.  It is not stored yet. */
CandidateBatch *
candidates_make_batch(int64 job_id, int table_no, int part, int batch_no)
{
	CandidateBatch *batch = palloc0(sizeof(CandidateBatch));

	batch->job_id = job_id;
	batch->table_no = table_no;
	batch->part = part;
	batch->batch_no = batch_no;
	batch->candidates = palloc0(CANDIDATE_BATCH_SIZE * sizeof(Candidate));
	return batch;
}

/* Fill an empty batch from the columns "identities" and "history" of its row. */
static void
read_candidates(CandidateBatch *batch, const CatalogRow *row)
{
	List *history = row_text_list(row, "history");
	ListCell *cell;

	foreach(cell, row_text_list(row, "identities"))
	{
		int first = batch->count * HISTORY_NUMBERS;
		Candidate *candidate = &batch->candidates[batch->count++];

		candidate->identity = lfirst(cell);
		candidate->source_hash = text_to_int(list_nth(history, first + HISTORY_SOURCE_HASH));
		candidate->source_version = text_to_int(list_nth(history, first + HISTORY_SOURCE_VERSION));
		candidate->target_version = text_to_int(list_nth(history, first + HISTORY_TARGET_VERSION));
		candidate->changes = text_to_int(list_nth(history, first + HISTORY_CHANGES));
	}
}

/*
 * Return the next batch of a table and advance the cursor, or return NULL after the last.  The
 * batch's counts are not loaded.  The caller may save a batch before it asks for the next.
 */
CandidateBatch *
candidates_next_batch(BatchCursor *cursor)
{
	const CatalogRow *row = catalog_first_row(
		catalog_query("SELECT part, batch_no, round, shape, identities, history"
					  " FROM tandem.suspect_batch"
					  " WHERE job_id = $1::bigint AND table_no = $2::int"
					  " AND (part, batch_no) > ($3::int, $4::int)"
					  " ORDER BY part, batch_no LIMIT 1",
					  4, int_text(cursor->job_id), int_text(cursor->table_no),
					  int_text(Max(cursor->part, cursor->only_part)), int_text(cursor->batch_no)));
	CandidateBatch *batch;

	if (row == NULL ||
		(cursor->only_part != ALL_PARTS && row_int64(row, "part") != cursor->only_part))
		return NULL;
	cursor->part = row_int64(row, "part");
	cursor->batch_no = row_int64(row, "batch_no");

	batch = candidates_make_batch(cursor->job_id, cursor->table_no, cursor->part, cursor->batch_no);
	batch->round = row_int64(row, "round");
	batch->shape = row_int64(row, "shape");
	read_candidates(batch, row);
	return batch;
}

/*
 * Store a batch in place of its earlier version, in one transaction.  A batch that has neither
 * candidates nor unsettled rows left is only deleted.
 */
void
candidates_save_batch(const CandidateBatch *batch)
{
	const DifferenceCounts *counts = &batch->counts;
	char *job_id = int_text(batch->job_id);
	char *table_no = int_text(batch->table_no);
	char *part = int_text(batch->part);
	char *batch_no = int_text(batch->batch_no);
	StringInfoData identities;
	StringInfoData history;

	initStringInfo(&identities);
	initStringInfo(&history);
	for (int i = 0; i < batch->count; i++)
	{
		const Candidate *candidate = &batch->candidates[i];
		int64 numbers[HISTORY_NUMBERS];

		numbers[HISTORY_SOURCE_HASH] = candidate->source_hash;
		numbers[HISTORY_SOURCE_VERSION] = candidate->source_version;
		numbers[HISTORY_TARGET_VERSION] = candidate->target_version;
		numbers[HISTORY_CHANGES] = candidate->changes;
		array_append_text(&identities, candidate->identity);
		for (int n = 0; n < HISTORY_NUMBERS; n++)
			array_append_text(&history, int_text(numbers[n]));
	}

	catalog_begin();
	(void) catalog_query("DELETE FROM tandem.suspect_batch"
						 " WHERE job_id = $1::bigint AND table_no = $2::int"
						 " AND part = $3::int AND batch_no = $4::int",
						 4, job_id, table_no, part, batch_no);
	if (batch->count > 0 || counts->unsettled > 0)
		(void) catalog_query("INSERT INTO tandem.suspect_batch"
							 " VALUES ($1::bigint, $2::int, $3::int, $4::int, $5::int, $6::bigint,"
							 " $7::text[], $8::bigint[],"
							 " $9::bigint, $10::bigint, $11::bigint, $12::bigint)",
							 12, job_id, table_no, part, batch_no,
							 int_text(batch->round), int_text(batch->shape),
							 array_finish(&identities), array_finish(&history),
							 int_text(counts->missing), int_text(counts->extra),
							 int_text(counts->changed), int_text(counts->unsettled));
	catalog_commit();
}

/* Return, in order, a TablePart for each part with batches of an open table that has not failed. */
List *
candidates_parts(int64 job_id)
{
	return compare_tables_parts(job_id, "SELECT DISTINCT table_no, part FROM tandem.suspect_batch"
										" JOIN tandem.job_table USING (job_id, table_no)"
										" WHERE job_id = $1::bigint AND open AND error IS NULL"
										" ORDER BY 1, 2");
}

/* Return the hash groups that hold the candidates of a table without a key, for observer_open(). */
GroupSet *
candidates_hash_groups(int64 job_id, int table_no)
{
	GroupSet *groups = group_set_make(SEARCH_GROUPS);
	BatchCursor cursor = {.job_id = job_id, .table_no = table_no, .only_part = ALL_PARTS};
	MemoryContext batch_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem groups",
														ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(batch_context);
	CandidateBatch *batch;

	while ((batch = candidates_next_batch(&cursor)) != NULL)
	{
		for (int i = 0; i < batch->count; i++)
			group_set_add(groups, text_to_int(batch->candidates[i].identity));
		MemoryContextReset(batch_context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(batch_context);
	return groups;
}

/*
 * Store some differences of a batch.  "json" is an array of objects whose members are named
 * after the columns of tandem.difference.  Each is stored as often as its member "copies" says.
 */
void
differences_insert(const CandidateBatch *batch, const char *json)
{
	(void) catalog_query("INSERT INTO tandem.difference"
						 " SELECT $1::bigint, $2::int, $3::int, $4::int,"
						 "  kind, key, columns, source_row, target_row"
						 " FROM jsonb_to_recordset($5::jsonb) d(copies int, kind text, key jsonb,"
						 "  columns text[], source_row jsonb, target_row jsonb),"
						 " generate_series(1, copies)",
						 5, int_text(batch->job_id), int_text(batch->table_no),
						 int_text(batch->part), int_text(batch->batch_no), json);
}

/* Delete the differences that an earlier attempt at the batch may have stored. */
void
differences_delete_of_batch(const CandidateBatch *batch)
{
	(void) catalog_query("DELETE FROM tandem.difference"
						 " WHERE job_id = $1::bigint AND table_no = $2::int"
						 " AND part = $3::int AND batch_no = $4::int",
						 4, int_text(batch->job_id), int_text(batch->table_no),
						 int_text(batch->part), int_text(batch->batch_no));
}

/* Return how many differences are stored for a table. */
int64
differences_count(int64 job_id, int table_no)
{
	CatalogResult *result = catalog_query("SELECT count(*) FROM tandem.difference"
										  " WHERE job_id = $1::bigint AND table_no = $2::int",
										  2, int_text(job_id), int_text(table_no));

	return row_int64(catalog_first_row(result), "count");
}

/*
 * Delete each table's differences beyond the first "max_differences".  There can be more because
 * workers that examine one table at the same time may each have filled the room that was left.
 */
void
differences_trim(int64 job_id, int64 max_differences)
{
	(void) catalog_query("DELETE FROM tandem.difference WHERE ctid = ANY (ARRAY("
						 "  SELECT ctid FROM (SELECT ctid, row_number()"
						 "    OVER (PARTITION BY table_no ORDER BY part, batch_no) AS position"
						 "   FROM tandem.difference WHERE job_id = $1::bigint) d"
						 "  WHERE position > $2::bigint))",
						 2, int_text(job_id), int_text(max_differences));
}
