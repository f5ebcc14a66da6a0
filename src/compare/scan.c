/*-------------------------------------------------------------------------
 * scan.c
 *	  The tasks of the two rounds that read whole ranges: digest and narrow.
 *
 * The two nodes' ranges need not hold the same rows.  Sums add up over a table's ranges, and so
 * do the surpluses of listed hashes, so it is enough that each node's ranges divide its own table.
 *
 * Either task takes one round trip.  Both nodes are sent the snapshot, the lock, the query and the
 * end of the transaction at once, and work at the same time.  Only if the range is large, or the
 * job has a max_rate, does the source read it in several slices (job/slices.c), a trip for each.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "compare/catalog.h"
#include "node/snapshot.h"
#include "plan/plan.h"

/* The most hashes that a narrow task holds in memory, and the most that it stores in one chunk. */
#define BUFFER_ENTRIES (256 * 1024)
#define CHUNK_ENTRIES (BUFFER_ENTRIES / 8)

/* A slice is at least this large for each hash group, so that its sums are much smaller than it. */
#define SLICE_BYTES_PER_GROUP 64

/* Sizes in a binary COPY: its header, what precedes a row and a field, and (bigint, oid, tid). */
#define COPY_HEADER_BYTES 19
#define COPY_FIELD_COUNT_BYTES 2
#define COPY_FIELD_LENGTH_BYTES 4
#define COPY_ROW_BYTES (COPY_FIELD_COUNT_BYTES + 3 * COPY_FIELD_LENGTH_BYTES + 8 + 4 + 6)

/* Define sort_by_hash(entries, count). */
#define ST_SORT sort_by_hash
#define ST_ELEMENT_TYPE ListedHash
#define ST_COMPARE(a, b) (((a)->hash > (b)->hash) - ((a)->hash < (b)->hash))
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

/* The hashes that a narrow task has received and not yet stored. */
typedef struct HashBuffer
{
	int64 job_id;
	const Task *task;
	int part_bits;		 /* how many of a hash's highest bits give its part */
	ListedHash *entries; /* with room for BUFFER_ENTRIES */
	int count;
} HashBuffer;

/*
 * On each node begin a transaction, lock the task's table and start some SQL, whose results the
 * caller must read.  The transactions use the job's snapshots, for as long as it has them.
 */
static void
start_queries(Worker *worker, const Task *task, const char *source_sql, const char *target_sql)
{
	const Job *job = worker->job;
	Remote *target = worker_target(worker);
	Remote *source = worker_source(worker);
	PendingLocks *on_source = snapshot_send_begin_read(source, job->snapshot, task->pair->source,
													   source_sql);

	snapshot_await_locks(
		snapshot_send_begin_read(target, job->target_snapshot, task->pair->target, target_sql));
	snapshot_await_locks(on_source);
}

/* Begin such transactions for a task that sends its own queries, and wait for the locks. */
void
scan_begin_reading(Worker *worker, const Task *task)
{
	start_queries(worker, task, "", "");
	(void) remote_finish_all(worker->source);
	(void) remote_finish_all(worker->target);
}

/* End the transactions of scan_begin_reading(), on both nodes at once. */
void
scan_end_reading(Worker *worker)
{
	remote_send(worker->target, snapshot_end_read_sql(worker->target));
	snapshot_end_read(worker->source);
	(void) remote_finish(worker->target);
}

/*
 * Start the source's SQL for the slice that a Slicer has just moved on to.  The first slice begins
 * the transactions and starts the target's SQL too, and the last ends the source's transaction.
 */
static void
start_slice(Worker *worker, const Task *task, const Slicer *slicer, const char *source_sql,
			const char *target_sql)
{
	List *ranges = array_parse(task->sql);
	Remote *source = worker->source;
	Remote *target;

	source_sql = psprintf("%s%s; %s", range_settings_sql(source, linitial(ranges)), source_sql,
						  slicer->is_last ? snapshot_end_read_sql(source) : "");
	if (slicer->count > 1)
	{
		remote_send(source, source_sql);
		return;
	}
	target = worker_target(worker);
	start_queries(worker, task, source_sql,
				  psprintf("%s%s%s; %s", throttle_settings_sql(),
						   range_settings_sql(target, lsecond(ranges)), target_sql,
						   snapshot_end_read_sql(target)));
}

/*
 * Run a digest task: get both nodes' digests of a range, and store their difference unless it is
 * all zeros.  If the task's flag is set the table is small, and its boundary keys are refreshed
 * in the same round trip.
 */
void
scan_run_digest_task(Worker *worker, Task *task)
{
	Comparison *comparison = comparison_make(task->pair, worker->job->options);
	const TableInfo *table = task->pair->source;
	const char *node = worker->job->source->name;
	List *ranges = array_parse(task->sql);
	int group_bits = text_to_int(task->label);
	int length = 1 + (1 << group_bits);
	uint64 *difference = palloc0(length * sizeof(uint64)); /* as for scratch_save_sums() */
	uint64 any_bits = 0;
	KeyOrder *order = NULL;
	int wanted_keys = 0;
	char *target_sql = digest_sums_sql(comparison, task->pair->target, lsecond(ranges), group_bits);
	Slicer *slicer = comparison_slicer(comparison, worker_source(worker), linitial(ranges),
									   task->expected_bytes);
	MemoryContext per_slice =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem slice", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller;
	List *source_results;
	List *target_results;
	int64 target_rows;

	if (task->flag)
		order = key_order_from_names(table, boundaries_stored_columns(node, table, &wanted_keys));
	slicer->min_bytes = (int64) SLICE_BYTES_PER_GROUP << group_bits;
	caller = MemoryContextSwitchTo(per_slice);
	do
	{
		char *sql;

		MemoryContextReset(per_slice);
		sql = digest_sums_sql(comparison, table, slicer_await_next(slicer), group_bits);
		if (order != NULL && slicer->is_last)
			sql = psprintf("%s; %s", sql, boundaries_exact_sql(order, wanted_keys));
		start_slice(worker, task, slicer, sql, target_sql);
		source_results = remote_finish_all(worker->source);
		task->rows += digest_add_sums(comparison, linitial(source_results), difference + 1,
									  group_bits, 1);
		task->bytes = (int64) ((double) task->expected_bytes * slicer->share);
		worker_report_progress(worker, task);
	} while (!slicer->is_last);
	MemoryContextSwitchTo(caller);

	target_results = remote_finish_all(worker->target);
	target_rows = digest_add_sums(comparison, linitial(target_results), difference + 1, group_bits,
								  -1);
	difference[0] = task->rows - target_rows;
	if (order != NULL)
		(void) boundaries_save(node, order, boundaries_from_result(order, lsecond(source_results)),
							   wanted_keys);

	for (int i = 0; i < length; i++)
		any_bits |= difference[i];
	if (any_bits != 0)
		scratch_save_sums(worker->job->id, task, difference, length);
	ereport(DEBUG2,
			(errmsg_internal("pg_tandem job %s, task %d: the digests of a range of table %s %s",
							 worker->job->id_text, task->number, table->name,
							 any_bits != 0 ? "differ" : "agree")));
}

/*
 * Sort entries by hash, merge those of each hash into one with their total surplus, and drop it
 * if that is zero.  Return how many entries remain.
 */
int
scan_cancel_matching_hashes(ListedHash *entries, int count)
{
	int kept = 0;

	sort_by_hash(entries, count);
	for (int first = 0, end; first < count; first = end)
	{
		int64 surplus = 0;

		for (end = first; end < count && entries[end].hash == entries[first].hash; end++)
			surplus += entries[end].surplus;
		if (surplus == 0)
			continue;

		/* The entry that is kept must point to a row on the node that has more of them. */
		while ((entries[first].surplus > 0) != (surplus > 0))
			first++;
		entries[kept] = entries[first];
		entries[kept++].surplus = surplus;
	}
	return kept;
}

/* Return the part of a hash.  The sign bit is flipped, so that parts ascend as the hashes do. */
static int
part_of_hash(int64 hash, int part_bits)
{
	if (part_bits == 0)
		return 0;
	return (int) (((uint64) hash ^ UINT64CONST(1) << 63) >> (64 - part_bits));
}

/*
 * Empty the buffer: cancel the hashes that match within it, and store the rest by part.  Those
 * that match one from another buffer or range cancel later, when their part is examined.
 */
static void
flush_buffer(HashBuffer *buffer)
{
	MemoryContext chunk_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem spill",
														ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(chunk_context);
	ListedHash *entries = buffer->entries;
	int count = scan_cancel_matching_hashes(entries, buffer->count);

	for (int first = 0, end; first < count; first = end)
	{
		int part = part_of_hash(entries[first].hash, buffer->part_bits);

		for (end = first; end < Min(count, first + CHUNK_ENTRIES); end++)
			if (part_of_hash(entries[end].hash, buffer->part_bits) != part)
				break;
		scratch_save_hashes(buffer->job_id, buffer->task, part, &entries[first], end - first);
		MemoryContextReset(chunk_context);
	}
	buffer->count = 0;
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(chunk_context);
}

/*
 * Read one node's binary COPY of (hash, tableoid, ctid) into the buffer, and then the rest of its
 * results.  "surplus" is what each row counts for: 1 on the source, and -1 on the target.
 */
static void
receive_hashes(HashBuffer *buffer, Remote *remote, int surplus)
{
	/* The header arrives together with the first row. */
	StringInfoData row = {.cursor = COPY_HEADER_BYTES};

	(void) remote_finish(remote);
	for (; (row.len = remote_copy_read(remote, &row.data)) >= 0; row.cursor = 0)
	{
		ListedHash *entry = &buffer->entries[buffer->count];
		BlockNumber block;

		/* Only the trailer is shorter than a row. */
		if (row.len - row.cursor < COPY_ROW_BYTES)
			continue;

		/* The entry is stored byte for byte, so its padding must be defined. */
		memset(entry, 0, sizeof(ListedHash));
		row.cursor += COPY_FIELD_COUNT_BYTES + COPY_FIELD_LENGTH_BYTES;
		entry->hash = pq_getmsgint64(&row);
		row.cursor += COPY_FIELD_LENGTH_BYTES;
		entry->tableoid = pq_getmsgint(&row, 4);
		row.cursor += COPY_FIELD_LENGTH_BYTES;
		block = pq_getmsgint(&row, 4);
		ItemPointerSet(&entry->ctid, block, pq_getmsgint(&row, 2));
		entry->surplus = surplus;
		if (++buffer->count == BUFFER_ENTRIES)
			flush_buffer(buffer);
	}
	(void) remote_finish(remote);
}

/* Return the SQL that has a node send what receive_hashes() reads. */
static char *
copy_hashes_sql(const Comparison *comparison, const TableInfo *table, const char *range,
				const GroupSet *groups)
{
	return psprintf("SET LOCAL work_mem = '32MB'; COPY (%s) TO STDOUT (FORMAT binary)",
					digest_rows_sql(comparison, table, range, groups));
}

/* Run a narrow task: have both nodes list some hash groups of a range, and store the hashes. */
void
scan_run_narrow_task(Worker *worker, Task *task)
{
	Comparison *comparison = comparison_make(task->pair, worker->job->options);
	HashBuffer buffer = {.job_id = worker->job->id,
						 .task = task,
						 .part_bits = text_to_int(task->label),
						 .entries = palloc(BUFFER_ENTRIES * sizeof(ListedHash))};
	List *arguments = array_parse(task->sql);
	Slicer *slicer = comparison_slicer(comparison, worker_source(worker), linitial(arguments),
									   task->expected_bytes);
	MemoryContext per_slice =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem slice", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller;
	GroupSet groups;
	Size size;
	char *target_sql;

	groups.bits = hex_to_bytes(lthird(arguments), &size);
	groups.ngroups = size * 8;
	scratch_clear_task(worker->job->id, task);

	target_sql = copy_hashes_sql(comparison, task->pair->target, lsecond(arguments), &groups);
	caller = MemoryContextSwitchTo(per_slice);
	do
	{
		char *sql = copy_hashes_sql(comparison, task->pair->source, slicer_await_next(slicer),
									&groups);

		start_slice(worker, task, slicer, sql, target_sql);
		receive_hashes(&buffer, worker->source, 1);
		task->share = slicer->share;
		worker_report_progress(worker, task);
		MemoryContextReset(per_slice);
	} while (!slicer->is_last);
	MemoryContextSwitchTo(caller);
	receive_hashes(&buffer, worker->target, -1);
	flush_buffer(&buffer);
}
