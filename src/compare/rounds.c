/*-------------------------------------------------------------------------
 * rounds.c
 *	  The coordinator's part in a compare: from each round's outcome to the next one's tasks.
 *
 * A table is "open" until its verdict is in.  Only a complete set of ranges whose
 * sums cancel, or the last round, can close it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "port/pg_bitutils.h"
#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/lag.h"
#include "compare/compare.h"
#include "node/snapshot.h"
#include "node/types.h"

/* One task examines about this many listed rows, which it holds in memory. */
#define PART_ENTRIES 200000

/* So few tasks are done sooner than workers start. */
#define TASKS_WORTH_WORKERS 2

/* A follower that has stalled once gets this long in each later round. */
#define SECOND_PATIENCE_MS 2000

#define LATER_ROUND_WORK 100000

/* The sums by which a range differs, as scan_digest() left them. */
static uint64 *
load_sums(const char *chunk_id)
{
	Size size;

	return scan_load_chunk(chunk_id, &size);
}

/* The ranges of a table that differ: (chunk, predicate, bits, work, rows on the source, sql). */
static CatalogResult *
differing_ranges(const Job *job, int table_no)
{
	return catalog_query("SELECT chunk_id, predicate, label, work, rows, sql FROM tandem.compare_scratch s"
						 " JOIN tandem.job_task USING (job_id, task_no)"
						 " WHERE job_id = $1::bigint AND s.table_no = $2::int AND part IS NULL ORDER BY task_no",
						 2, job->id_text, int_text(table_no));
}

/* Add up the ranges' differences. */
static uint64 *
total_sums(const CatalogResult *ranges, uint64 groups)
{
	uint64 *total = palloc0((1 + groups) * sizeof(uint64));
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem sums", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);

	for (int row = 0; row < ranges->count; row++)
	{
		uint64 *sums = load_sums(ranges->values[row][0]);

		for (uint64 i = 0; i <= groups; i++)
			total[i] += sums[i];
		MemoryContextReset(scratch);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return total;
}

/* Have each range list the groups that differ both in it and in the whole table. */
static void
add_narrow_tasks(Job *job, int table_no, const CatalogResult *ranges, const uint64 *total, uint64 groups)
{
	GroupSet **sets = palloc0(ranges->count * sizeof(GroupSet *));
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem sums", ALLOCSET_DEFAULT_SIZES);
	double listed = 0;

	for (int row = 0; row < ranges->count; row++)
	{
		MemoryContext caller = MemoryContextSwitchTo(scratch);
		uint64 *sums = load_sums(ranges->values[row][0]);
		int64 rows_on_both = 2 * text_to_int(ranges->values[row][4]) - (int64) sums[0];

		MemoryContextSwitchTo(caller);
		for (uint64 group = 0; group < groups; group++)
		{
			if (total[1 + group] == 0 || sums[1 + group] == 0)
				continue;
			if (sets[row] == NULL)
				sets[row] = group_set_make(groups);
			group_set_add(sets[row], group);
			listed += (double) rows_on_both / (double) groups;
		}
		MemoryContextReset(scratch);
	}
	MemoryContextDelete(scratch);

	for (int row = 0; row < ranges->count; row++)
		if (sets[row] != NULL)
			job_add_task(job, &(Task) {.stage = STAGE_COMPARE,
									   .phase = PHASE_NARROW,
									   .table_no = table_no,
									   .predicate = ranges->values[row][1],
									   .sql = array_of_texts(lappend(array_parse(ranges->values[row][5]), hex_text(sets[row]->bits, groups / 8))),
									   .label = int_text(pg_ceil_log2_64((uint64) (listed / PART_ENTRIES) + 1)),
									   .work = text_to_int(ranges->values[row][3]) / 8});
}

static void
add_examine_task(Job *job, int table_no, const char *part)
{
	job_add_task(job, &(Task) {.stage = STAGE_COMPARE, .phase = PHASE_EXAMINE, .table_no = table_no, .label = part, .work = LATER_ROUND_WORK});
}

/* Returns whether the table is equal.  If not, it gets its next tasks, provided "go_on". */
static bool
weigh_sums(Job *job, int table_no, bool go_on)
{
	CatalogResult *ranges = differing_ranges(job, table_no);
	uint64 groups = ranges->count > 0 ? UINT64CONST(1) << text_to_int(ranges->values[0][2]) : 0;
	uint64 differing = 0;
	uint64 *total = total_sums(ranges, groups);

	for (uint64 group = 0; group < groups; group++)
		differing += total[1 + group] != 0;
	if (differing == 0 && total[0] == 0)
		return true;

	if (!go_on)
		return false;
	if (differing > 0)
		add_narrow_tasks(job, table_no, ranges, total, groups);
	else if (comparison_make(list_nth(job->pairs, table_no - 1), job->options)->mode == MODE_COUNT)
		add_examine_task(job, table_no, "0");
	else
		job_fail_table(job, table_no, "the row counts differ although the sums of the hashes agree");
	return false;
}

/* Close the tables whose digests are complete and agree. */
static void
weigh_digests(Job *job, bool go_on)
{
	CatalogResult *tables = catalog_query("SELECT table_no FROM tandem.job_table JOIN tandem.job_task USING (job_id, table_no)"
										  " WHERE job_id = $1::bigint AND open AND error IS NULL AND phase = '" PHASE_DIGEST "'"
										  " GROUP BY table_no HAVING bool_and(state = 'done') ORDER BY table_no",
										  1, job->id_text);
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem table", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);

	catalog_begin();
	for (int row = 0; row < tables->count; row++)
	{
		if (weigh_sums(job, text_to_int(tables->values[row][0]), go_on))
			(void) catalog_query("UPDATE tandem.job_table SET open = false, missing = 0, extra = 0, changed = 0, unsettled = 0"
								 " WHERE job_id = $1::bigint AND table_no = $2::int",
								 2, job->id_text, tables->values[row][0]);
		MemoryContextReset(scratch);
	}
	catalog_commit();
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/* The snapshots of an earlier run are gone, so only the tables that it found equal can be kept. */
void
compare_forget_rounds(Job *job)
{
	catalog_begin();
	weigh_digests(job, false);
	(void) catalog_query("DELETE FROM tandem.compare_scratch WHERE job_id = $1::bigint", 1, job->id_text);
	(void) catalog_query("WITH open AS (SELECT table_no FROM tandem.job_table WHERE job_id = $1::bigint AND open),"
						 " batches AS (DELETE FROM tandem.suspect_batch WHERE job_id = $1::bigint AND table_no IN (TABLE open)),"
						 " differences AS (DELETE FROM tandem.difference WHERE job_id = $1::bigint AND table_no IN (TABLE open))"
						 " DELETE FROM tandem.job_task WHERE job_id = $1::bigint AND stage = $2::int"
						 "  AND (table_no IN (TABLE open) OR state <> 'done')",
						 2, job->id_text, int_text(STAGE_COMPARE));
	catalog_commit();
}

static void
run_round(Job *job, const char *phase, int tasks_before)
{
	if (job->ntasks == tasks_before)
		return;
	job_set_phase(job, phase);
	job_run_tasks(job, STAGE_COMPARE, job->ntasks - tasks_before < TASKS_WORTH_WORKERS);
}

/* Rows whose values read otherwise than in the first round are not found again, and would pass for equal. */
static void
fail_tables_of_altered_types(Job *job, bool on_target)
{
	MemoryContext caller = MemoryContextSwitchTo(AllocSetContextCreate(CurrentMemoryContext, "pg_tandem types", ALLOCSET_DEFAULT_SIZES));
	CatalogResult *open = catalog_query("SELECT table_no FROM tandem.job_table WHERE job_id = $1::bigint AND open AND error IS NULL", 1, job->id_text);
	Remote *holder = on_target ? job->preflight->target : job->preflight->source;
	Remote *present = NULL;

	for (int row = 0; row < open->count; row++)
	{
		int table_no = text_to_int(open->values[row][0]);
		TablePair *pair = list_nth(job->pairs, table_no - 1);
		TableInfo *table = on_target ? pair->target : pair->source;
		char *version = types_fetch_version(holder, table);
		char *altered;

		if (version != NULL && present == NULL)
			present = on_target ? remote_connect_target(job->target) : remote_connect(job->source);
		altered = types_find_altered(present, table, version);
		if (altered != NULL)
			job_fail_table(job, table_no, altered);
	}
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}

/* The parts of sound tables that have rows in the store: (table, part). */
#define PARTS_IN(relation)                                                                            \
	"SELECT DISTINCT table_no, part FROM " relation " JOIN tandem.job_table USING (job_id, table_no)" \
	" WHERE job_id = $1::bigint AND open AND error IS NULL AND part IS NOT NULL ORDER BY 1, 2"

/*
 * The first three rounds, for some of job->pairs.  The preflight's two
 * connections must hold the job's snapshots, and locks on those tables.
 */
void
compare_under_snapshots(Job *job, List *table_numbers)
{
	CatalogResult *parts;
	CatalogResult *unbalanced;
	int before = job->ntasks;

	ranges_add_tasks(job, table_numbers);
	run_round(job, PHASE_DIGEST, before);

	before = job->ntasks;
	weigh_digests(job, true);
	run_round(job, PHASE_NARROW, before);

	before = job->ntasks;
	catalog_begin();
	parts = catalog_query(PARTS_IN("tandem.compare_scratch"), 1, job->id_text);
	for (int row = 0; row < parts->count; row++)
		add_examine_task(job, text_to_int(parts->values[row][0]), parts->values[row][1]);
	catalog_commit();
	run_round(job, PHASE_EXAMINE, before);

	fail_tables_of_altered_types(job, false);
	fail_tables_of_altered_types(job, true);
	unbalanced = scan_unbalanced_tables(job);
	for (int row = 0; row < unbalanced->count; row++)
		job_fail_table(job, text_to_int(unbalanced->values[row][0]),
					   "its rows cannot be matched, as a node has a key twice or an index is corrupt");

	/* The sums stay while their table is open: without them it would pass for equal on resuming. */
	(void) catalog_query("DELETE FROM tandem.compare_scratch WHERE job_id = $1::bigint AND part IS NOT NULL", 1, job->id_text);
}

/* Returns the link if its follower lags still, else NULL. */
static const Follower *
await_follower(Job *job, const Follower *link, Remote *leader, Remote *follower, bool stalled_before, bool last)
{
	if (link == NULL || follower_catch_up(link, leader, follower, stalled_before ? SECOND_PATIENCE_MS : LAG_PATIENCE_MS))
		return NULL;
	if (last)
		job_add_message(job, WARNING,
						psprintf("node \"%s\" is not catching up with node \"%s\", so rows that differ count as unsettled",
								 follower->node->name, leader->node->name),
						"See to its replication, or pass rechecks => 0 to take the differences as they are.");
	return link;
}

static void
add_recheck_tasks(Job *job, const CatalogResult *parts, int round, const Follower *slow_target, const Follower *slow_source)
{
	catalog_begin();
	for (int row = 0; row < parts->count; row++)
	{
		int table_no = text_to_int(parts->values[row][0]);
		TablePair *pair = list_nth(job->pairs, table_no - 1);
		bool keyed = comparison_make(pair, job->options)->keyed;

		/* A table without a key is read whole, so one task takes all its parts. */
		if (!keyed && row > 0 && text_to_int(parts->values[row - 1][0]) == table_no)
			continue;
		job_add_task(job, &(Task) {.stage = STAGE_COMPARE,
								   .phase = PHASE_RECHECK,
								   .table_no = table_no,
								   .sql = keyed ? parts->values[row][1] : NULL,
								   .label = int_text(round),
								   .flag = follower_has_table(slow_target, pair->target->oid) ||
										   follower_has_table(slow_source, pair->source->oid),
								   .work = LATER_ROUND_WORK});
	}
	catalog_commit();
}

/* Call it once the snapshots are released.  Either node may be the one that follows. */
void
compare_recheck(Job *job)
{
	int rounds = text_to_int(option_value(job->options, "rechecks"));
	const Follower *slow_target = NULL;
	const Follower *slow_source = NULL;

	for (int round = 1; round <= rounds; round++)
	{
		CatalogResult *parts = catalog_query(PARTS_IN("tandem.suspect_batch"), 1, job->id_text);
		int before = job->ntasks;
		Remote *source;
		Remote *target;

		if (parts->count == 0)
			break;
		job_set_phase(job, PHASE_RECHECK);
		sleep_interruptibly(text_to_int(option_value(job->options, "recheck_delay")));

		source = job_source_connection(job);
		target = job_target_connection(job);
		slow_target = await_follower(job, follower_find(source, target), source, target, slow_target != NULL, round == rounds);
		slow_source = await_follower(job, follower_find(target, source), target, source, slow_source != NULL, round == rounds);
		add_recheck_tasks(job, parts, round, slow_target, slow_source);
		run_round(job, PHASE_RECHECK, before);
	}
}

/* Close every table that is left, with the counts of its last round. */
void
compare_tally(Job *job)
{
	catalog_begin();
	differences_trim(job);
	(void) catalog_query("WITH failed AS (SELECT table_no FROM tandem.job_table WHERE job_id = $1::bigint AND error IS NOT NULL),"
						 " scratch AS (DELETE FROM tandem.compare_scratch WHERE job_id = $1::bigint AND table_no NOT IN (TABLE failed)),"
						 " batches AS (DELETE FROM tandem.suspect_batch WHERE job_id = $1::bigint AND table_no IN (TABLE failed))"
						 " DELETE FROM tandem.difference WHERE job_id = $1::bigint AND table_no IN (TABLE failed)",
						 1, job->id_text);
	(void) catalog_query("UPDATE tandem.job_table t SET open = false, (missing, extra, changed, unsettled) = ("
						 "  SELECT coalesce(sum(missing), 0), coalesce(sum(extra), 0), coalesce(sum(changed), 0), coalesce(sum(unsettled), 0)"
						 "  FROM tandem.suspect_batch b WHERE (b.job_id, b.table_no) = (t.job_id, t.table_no))"
						 " WHERE job_id = $1::bigint AND open AND error IS NULL",
						 1, job->id_text);
	catalog_commit();
}

void
compare_run_task(Worker *worker, Task *task)
{
	if (strcmp(task->phase, PHASE_DIGEST) == 0)
		scan_digest(worker, task);
	else if (strcmp(task->phase, PHASE_NARROW) == 0)
		scan_narrow(worker, task);
	else if (strcmp(task->phase, PHASE_EXAMINE) == 0)
		examine_part(worker, task);
	else if (strcmp(task->phase, PHASE_RECHECK) == 0)
		examine_again(worker, task);
	else
	{
		snapshot_begin_read(worker_source(worker), worker->job->snapshot, task->pair->source);
		ranges_refresh(worker->source, task->pair->source);
		snapshot_end_read(worker->source);
	}
}
