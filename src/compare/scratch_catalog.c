/*-------------------------------------------------------------------------
 * scratch_catalog.c
 *	  What the rounds under the snapshots leave for each other, in tandem.compare_scratch.
 *
 * A row of that table is a chunk of bytes that one task has written.  Its column "part" says
 * what the chunk holds:
 *
 *	  NULL       from a digest task: by how much the two nodes' digests of a range differ
 *	  0 or more  from a narrow task: an array of ListedHash that belong to this part
 *	  -1         from an examine task: its share of the table's match checksum
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/catalog.h"

#define CHECKSUM_PART "-1"

/* Store a chunk for the task's table.  "part" is a number as text, or NULL. */
static void
save_chunk(int64 job_id, const Task *task, const char *part, const void *data, Size size)
{
	(void) catalog_query("INSERT INTO tandem.compare_scratch"
						 " VALUES ($1::bigint, $2::int, $3::int, $4::int, decode($5, 'hex'))",
						 5, int_text(job_id), int_text(task->table_no), int_text(task->number),
						 part, hex_text(data, size));
}

/* Return the bytes of a chunk.  It is an error if the job has been removed meanwhile. */
static void *
load_chunk(const char *chunk_id, Size *size)
{
	CatalogResult *result = catalog_query("SELECT encode(data, 'hex') AS data"
										  " FROM tandem.compare_scratch"
										  " WHERE chunk_id = uuid_in(textout($1))",
										  1, chunk_id);

	return hex_to_bytes(row_text(catalog_require_row(result, "job"), "data"), size);
}

/* Delete the chunks that an earlier attempt at the task may have left. */
void
scratch_clear_task(int64 job_id, const Task *task)
{
	(void) catalog_query("DELETE FROM tandem.compare_scratch"
						 " WHERE job_id = $1::bigint AND table_no = $2::int AND task_no = $3::int",
						 3, int_text(job_id), int_text(task->table_no), int_text(task->number));
}

/* Make this the task's only chunk, in one transaction. */
static void
replace_chunk(int64 job_id, const Task *task, const char *part, const void *data, Size size)
{
	catalog_begin();
	scratch_clear_task(job_id, task);
	save_chunk(job_id, task, part, data, size);
	catalog_commit();
}

/*
 * Store the outcome of a digest task whose range differs.  Each of the "count" numbers is the
 * source's less the target's: first the count of rows, and then the sum of each hash group.
 */
void
scratch_save_sums(int64 job_id, const Task *task, const uint64 *sums, int count)
{
	replace_chunk(job_id, task, NULL, sums, count * sizeof(uint64));
}

/* Return a DifferingRange for each range of the table that has sums stored, in task order. */
List *
scratch_differing_ranges(int64 job_id, int table_no)
{
	CatalogResult *result = catalog_query("SELECT chunk_id, predicate, label, work, rows, sql"
										  " FROM tandem.compare_scratch s"
										  " JOIN tandem.job_task USING (job_id, task_no)"
										  " WHERE job_id = $1::bigint AND s.table_no = $2::int"
										  " AND part IS NULL ORDER BY task_no",
										  2, int_text(job_id), int_text(table_no));
	List *ranges = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		const CatalogRow *row = lfirst(cell);
		DifferingRange *range = palloc(sizeof(DifferingRange));

		range->chunk_id = row_text(row, "chunk_id");
		range->predicate = row_text(row, "predicate");
		range->conditions = row_text_list(row, "sql");
		range->group_bits = row_int64(row, "label");
		range->work = row_int64(row, "work");
		range->source_rows = row_int64(row, "rows");
		ranges = lappend(ranges, range);
	}
	return ranges;
}

/* Return the numbers that scratch_save_sums() stored.  They may take half a megabyte. */
uint64 *
scratch_load_sums(const char *chunk_id)
{
	Size size;

	return load_chunk(chunk_id, &size);
}

/* Add some listed hashes to a part.  A task may call this any number of times. */
void
scratch_save_hashes(int64 job_id, const Task *task, int part, const ListedHash *entries, int count)
{
	save_chunk(job_id, task, int_text(part), entries, count * sizeof(ListedHash));
}

/*
 * Return, in order, a TablePart for each part with listed hashes of an open table that has not
 * failed.  Call it before the examine round, whose checksums would appear as one more part.
 */
List *
scratch_parts(int64 job_id)
{
	return compare_tables_parts(job_id, "SELECT DISTINCT table_no, part"
										" FROM tandem.compare_scratch"
										" JOIN tandem.job_table USING (job_id, table_no)"
										" WHERE job_id = $1::bigint AND open AND error IS NULL"
										" AND part IS NOT NULL ORDER BY 1, 2");
}

/* Return all the hashes that a table's ranges have listed for one part, in no particular order. */
ListedHash *
scratch_load_hashes(int64 job_id, int table_no, int part, int *count)
{
	CatalogResult *chunks = catalog_query("SELECT chunk_id, sum(length(data)) OVER () AS total"
										  " FROM tandem.compare_scratch WHERE job_id = $1::bigint"
										  " AND table_no = $2::int AND part = $3::int",
										  3, int_text(job_id), int_text(table_no), int_text(part));
	char *entries = palloc(chunks->rows != NIL ? row_int64(linitial(chunks->rows), "total") : 0);
	MemoryContext chunk_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem part",
														ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(chunk_context);
	Size used = 0;
	ListCell *cell;

	/* The chunks are read one at a time, as each passes through text of twice its size. */
	foreach(cell, chunks->rows)
	{
		Size size;
		void *chunk = load_chunk(row_text(lfirst(cell), "chunk_id"), &size);

		memcpy(entries + used, chunk, size);
		used += size;
		MemoryContextReset(chunk_context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(chunk_context);
	*count = used / sizeof(ListedHash);
	return (ListedHash *) entries;
}

/* Store an examine task's share of the match checksum; see record_match() in examine.c. */
void
scratch_save_match_checksum(int64 job_id, const Task *task, uint64 checksum)
{
	if (checksum != 0)
		replace_chunk(job_id, task, CHECKSUM_PART, &checksum, sizeof(checksum));
}

/* Return the numbers of the tables whose shares of the match checksum do not cancel out. */
List *
scratch_tables_with_bad_checksum(int64 job_id)
{
	CatalogResult *result = catalog_query(
		"SELECT table_no FROM tandem.compare_scratch"
		" WHERE job_id = $1::bigint AND part = " CHECKSUM_PART
		" GROUP BY table_no HAVING bit_xor(('x' || encode(data, 'hex'))::bit(64)::bigint) <> 0",
		1, int_text(job_id));
	List *numbers = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
		numbers = lappend_int(numbers, row_int64(lfirst(cell), "table_no"));
	return numbers;
}

/* Delete the job's listed hashes and checksums, but not its sums. */
void
scratch_delete_parts(int64 job_id)
{
	(void) catalog_query("DELETE FROM tandem.compare_scratch"
						 " WHERE job_id = $1::bigint AND part IS NOT NULL",
						 1, int_text(job_id));
}
