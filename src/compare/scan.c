/*-------------------------------------------------------------------------
 * scan.c
 *	  The two rounds of a compare that read whole ranges: digest and narrow.
 *
 * Sums add up, so the ranges of the two nodes need not hold the same rows.  Each
 * need only divide its own table, under its own snapshot.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/compare.h"
#include "node/snapshot.h"
#include "plan/plan.h"

#define BUFFER_ENTRIES (256 * 1024)

/* The part under which the store has the balances of examined parts. */
#define BALANCE_PART "-1"

/* Of binary COPY: the header, and a row of (bigint, oid, tid). */
#define COPY_HEADER_BYTES 19
#define COPY_ROW_BYTES (2 + 3 * 4 + 8 + 4 + 6)

#define ST_SORT sort_listed
#define ST_ELEMENT_TYPE Listed
#define ST_COMPARE(a, b) (((a)->hash > (b)->hash) - ((a)->hash < (b)->hash))
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

typedef struct Lister
{
	Worker *worker;
	const Task *task;
	int part_bits;
	Listed *entries;
	int count;
} Lister;

/* Begin to read the task's table on both nodes, under the job's snapshots while it has them, and start a query on each. */
static void
start_queries(Worker *worker, const Task *task, const char *source_sql, const char *target_sql)
{
	Remote *target = worker_target(worker);
	PendingLocks *on_source = snapshot_send_begin_read(worker_source(worker), worker->job->snapshot, task->pair->source, source_sql);

	snapshot_await_locks(snapshot_send_begin_read(target, worker->job->target_snapshot, task->pair->target, target_sql));
	snapshot_await_locks(on_source);
}

void
scan_begin(Worker *worker, const Task *task)
{
	start_queries(worker, task, "", "");
	(void) remote_finish_all(worker->source);
	(void) remote_finish_all(worker->target);
}

void
scan_end(Worker *worker)
{
	remote_send(worker->target, snapshot_end_read_sql(worker->target));
	snapshot_end_read(worker->source);
	(void) remote_finish(worker->target);
}

static void
save_scratch(const Worker *worker, const Task *task, const char *part, const void *data, Size size)
{
	(void) catalog_query("INSERT INTO tandem.compare_scratch VALUES ($1::bigint, $2::int, $3::int, $4::int, decode($5, 'hex'))",
						 5, worker->job->id_text, int_text(task->table_no), int_text(task->number), part, hex_text(data, size));
}

void *
scan_load_chunk(const char *chunk_id, Size *size)
{
	CatalogResult *chunk = catalog_query("SELECT encode(data, 'hex') FROM tandem.compare_scratch"
										 " WHERE chunk_id = uuid_in(textout($1))",
										 1, chunk_id);

	return hex_to_bytes(store_row(chunk, "job")[0], size);
}

/* An earlier attempt at the task may have left some. */
static void
clear_scratch(const Worker *worker, const Task *task)
{
	(void) catalog_query("DELETE FROM tandem.compare_scratch WHERE job_id = $1::bigint AND table_no = $2::int AND task_no = $3::int",
						 3, worker->job->id_text, int_text(task->table_no), int_text(task->number));
}

/*
 * The task's sql is an array of the source's range and the target's, and its label
 * the number of group bits.  If the nodes differ, it leaves the difference of their
 * counts, followed by the differences of their sums.  Its flag has it refresh the
 * table's boundary keys too.  All this takes one round trip.
 */
void
scan_digest(Worker *worker, Task *task)
{
	Comparison *comparison = comparison_make(task->pair, worker->job->options);
	List *ranges = array_parse(task->sql);
	int bits = text_to_int(task->label);
	int length = 1 + (1 << bits);
	uint64 *numbers = palloc0(length * sizeof(uint64));
	uint64 any = 0;
	const char *node = worker->job->source->name;
	int wanted = 0;
	KeyOrder *order = task->flag ? key_order_from_names(task->pair->source, boundaries_stored_columns(node, task->pair->source, &wanted)) : NULL;
	List *ours;

	start_queries(worker, task,
				  psprintf("%s; %s; %s", digest_sums_sql(comparison, task->pair->source, linitial(ranges), bits),
						   order != NULL ? boundaries_exact_sql(order, wanted) : "",
						   snapshot_end_read_sql(worker_source(worker))),
				  psprintf("%s; %s", digest_sums_sql(comparison, task->pair->target, lsecond(ranges), bits),
						   snapshot_end_read_sql(worker_target(worker))));
	ours = remote_finish_all(worker->source);
	task->rows = digest_add_sums(comparison, linitial(ours), numbers + 1, bits, 1);
	numbers[0] = task->rows - digest_add_sums(comparison, linitial(remote_finish_all(worker->target)), numbers + 1, bits, -1);
	task->bytes = task->expected_bytes;
	if (order != NULL)
		(void) boundaries_save(node, order, boundaries_from_result(order, lsecond(ours)), wanted);

	for (int i = 0; i < length; i++)
		any |= numbers[i];
	if (any != 0)
	{
		catalog_begin();
		clear_scratch(worker, task);
		save_scratch(worker, task, NULL, numbers, length * sizeof(uint64));
		catalog_commit();
	}
}

/* Sort, merge the entries of each hash, and drop those that cancel.  Returns how many remain. */
static int
cancel_twins(Listed *entries, int count)
{
	int kept = 0;

	sort_listed(entries, count);
	for (int first = 0, end; first < count; first = end)
	{
		int64 surplus = 0;

		for (end = first; end < count && entries[end].hash == entries[first].hash; end++)
			surplus += entries[end].surplus;
		if (surplus == 0)
			continue;
		while ((entries[first].surplus > 0) != (surplus > 0))
			first++;
		entries[kept] = entries[first];
		entries[kept++].surplus = surplus;
	}
	return kept;
}

/* Parts follow the order of the hashes. */
static int
part_of(int64 hash, int part_bits)
{
	return part_bits == 0 ? 0 : (int) (((uint64) hash ^ UINT64CONST(1) << 63) >> (64 - part_bits));
}

static void
spill(Lister *lister)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem spill", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	int count = cancel_twins(lister->entries, lister->count);

	for (int first = 0, end; first < count; first = end)
	{
		int part = part_of(lister->entries[first].hash, lister->part_bits);

		for (end = first; end < Min(count, first + BUFFER_ENTRIES / 8); end++)
			if (part_of(lister->entries[end].hash, lister->part_bits) != part)
				break;
		save_scratch(lister->worker, lister->task, int_text(part), &lister->entries[first], (end - first) * sizeof(Listed));
		MemoryContextReset(scratch);
	}
	lister->count = 0;
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

static void
read_listing(Lister *lister, Remote *remote, int sign)
{
	StringInfoData row = {.cursor = COPY_HEADER_BYTES};

	(void) remote_finish(remote);
	for (; (row.len = remote_copy_read(remote, &row.data)) >= 0; row.cursor = 0)
	{
		Listed *entry = &lister->entries[lister->count];
		BlockNumber page;

		/* Only the trailer is shorter. */
		if (row.len - row.cursor < COPY_ROW_BYTES)
			continue;
		memset(entry, 0, sizeof(Listed));
		row.cursor += 2 + 4;
		entry->hash = pq_getmsgint64(&row);
		row.cursor += 4;
		entry->relation = pq_getmsgint(&row, 4);
		row.cursor += 4;
		page = pq_getmsgint(&row, 4);
		ItemPointerSet(&entry->place, page, pq_getmsgint(&row, 2));
		entry->surplus = sign;
		if (++lister->count == BUFFER_ENTRIES)
			spill(lister);
	}
	(void) remote_finish(remote);
}

/* The task's sql has the groups to list after the two ranges.  Its label is the number of bits that pick a part. */
void
scan_narrow(Worker *worker, Task *task)
{
	static const char copy[] = "SET LOCAL work_mem = '32MB'; COPY (%s) TO STDOUT (FORMAT binary); %s";
	Comparison *comparison = comparison_make(task->pair, worker->job->options);
	Lister lister = {worker, task, text_to_int(task->label), palloc(BUFFER_ENTRIES * sizeof(Listed)), 0};
	List *ranges = array_parse(task->sql);
	GroupSet set;
	Size size;

	set.bits = hex_to_bytes(lthird(ranges), &size);
	set.groups = size * 8;
	clear_scratch(worker, task);

	start_queries(worker, task,
				  psprintf(copy, digest_rows_sql(comparison, task->pair->source, linitial(ranges), &set),
						   snapshot_end_read_sql(worker_source(worker))),
				  psprintf(copy, digest_rows_sql(comparison, task->pair->target, lsecond(ranges), &set),
						   snapshot_end_read_sql(worker_target(worker))));
	read_listing(&lister, worker->source, 1);
	read_listing(&lister, worker->target, -1);
	spill(&lister);
}

/* What all the ranges of a table listed for one part, less what cancels; in order of hash. */
Listed *
scan_load_part(const Job *job, int table_no, int part, int *count)
{
	CatalogResult *chunks = catalog_query("SELECT chunk_id, sum(length(data)) OVER () FROM tandem.compare_scratch"
										  " WHERE job_id = $1::bigint AND table_no = $2::int AND part = $3::int",
										  3, job->id_text, int_text(table_no), int_text(part));
	char *entries = palloc(chunks->count > 0 ? text_to_int(chunks->values[0][1]) : 0);
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem part", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	Size used = 0;

	for (int row = 0; row < chunks->count; row++)
	{
		Size size;
		void *chunk = scan_load_chunk(chunks->values[row][0], &size);

		memcpy(entries + used, chunk, size);
		used += size;
		MemoryContextReset(scratch);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	*count = cancel_twins((Listed *) entries, used / sizeof(Listed));
	return (Listed *) entries;
}

/* A part's share of the check that matches are mutual; see note_match() in examine.c. */
void
scan_save_balance(const Worker *worker, const Task *task, uint64 balance)
{
	if (balance == 0)
		return;
	catalog_begin();
	clear_scratch(worker, task);
	save_scratch(worker, task, BALANCE_PART, &balance, sizeof(balance));
	catalog_commit();
}

/* The numbers of the tables whose balances do not cancel. */
CatalogResult *
scan_unbalanced_tables(const Job *job)
{
	return catalog_query("SELECT table_no FROM tandem.compare_scratch WHERE job_id = $1::bigint AND part = " BALANCE_PART
						 " GROUP BY table_no HAVING bit_xor(('x' || encode(data, 'hex'))::bit(64)::bigint) <> 0",
						 1, job->id_text);
}
