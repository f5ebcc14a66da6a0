/*-------------------------------------------------------------------------
 * rounds.c
 *	  The coordinator's part in a compare: from each round's outcome to the next one's tasks.
 *
 * compare.h describes the rounds.  A table is open until it has a verdict, and only two things
 * close it: a complete set of ranges whose digests agree in total, or the end of the last round.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "port/pg_bitutils.h"
#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/catalog.h"
#include "compare/follower.h"
#include "node/types.h"

/* A part is meant to have about this many listed hashes, as its task holds them in memory. */
#define PART_ENTRIES 200000

/* The coordinator runs a round with fewer tasks than this itself, as starting workers is slower. */
#define TASKS_WORTH_WORKERS 2

/* A follower that did not catch up before the previous recheck gets only this long to move on. */
#define STALLED_FOLLOWER_TIMEOUT_MS 2000

/* The weight of an examine or recheck task in the job's percentage. */
#define LOOKUP_TASK_WORK 100000

/* Record that a table cannot be compared, for a reason that the coordinator has found. */
static void
fail_table(Job *job, int table_no, const char *reason)
{
	const TablePair *pair = list_nth(job->pairs, table_no - 1);

	ereport(LOG_SERVER_ONLY,
			(errmsg_internal("pg_tandem job %s gives up on table %s: %s", job->id_text,
							 pair->source->name, reason)));
	job_fail_table(job, table_no, reason);
}

/*
 * Add up the sums of a table's differing ranges.  The result is laid out as they are: the table's
 * surplus of rows, and then the difference of the nodes' sums in each hash group.
 */
static uint64 *
add_up_sums(List *ranges, uint64 ngroups)
{
	uint64 *total = palloc0((1 + ngroups) * sizeof(uint64));
	MemoryContext range_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem sums",
														ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(range_context);
	ListCell *cell;

	foreach(cell, ranges)
	{
		uint64 *sums = scratch_load_sums(((DifferingRange *) lfirst(cell))->chunk_id);

		for (uint64 i = 0; i <= ngroups; i++)
			total[i] += sums[i];
		MemoryContextReset(range_context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(range_context);
	return total;
}

/*
 * Return the hash groups that a range must list, or NULL if there are none, and add to
 * *expected_rows how many rows the two nodes are likely to list for them.
 *
 * Those are the groups that differ both in the range and in the table's "total".  One that agrees
 * in total only has rows that the two nodes keep in different ranges.
 */
static GroupSet *
choose_groups(const DifferingRange *range, const uint64 *total, uint64 ngroups,
			  double *expected_rows)
{
	MemoryContext sums_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem sums",
													   ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(sums_context);
	uint64 *sums = scratch_load_sums(range->chunk_id);
	int64 rows_on_both = 2 * range->source_rows - (int64) sums[0];
	GroupSet *groups = NULL;

	MemoryContextSwitchTo(caller);
	for (uint64 group = 0; group < ngroups; group++)
	{
		if (total[1 + group] == 0 || sums[1 + group] == 0)
			continue;
		if (groups == NULL)
			groups = group_set_make(ngroups);
		group_set_add(groups, group);
		*expected_rows += (double) rows_on_both / (double) ngroups;
	}
	MemoryContextDelete(sums_context);
	return groups;
}

/* Add a narrow task for each range of a table that has hash groups to list. */
static void
add_narrow_tasks(Job *job, int table_no, List *ranges, const uint64 *total, uint64 ngroups)
{
	List *group_sets = NIL;
	double expected_rows = 0;
	int part_bits;
	ListCell *range_cell;
	ListCell *groups_cell;

	foreach(range_cell, ranges)
		group_sets = lappend(group_sets,
							 choose_groups(lfirst(range_cell), total, ngroups, &expected_rows));

	/* All ranges must divide the hashes alike, so that equal hashes meet in one part. */
	part_bits = pg_ceil_log2_64((uint64) (expected_rows / PART_ENTRIES) + 1);

	forboth(range_cell, ranges, groups_cell, group_sets)
	{
		const DifferingRange *range = lfirst(range_cell);
		const GroupSet *groups = lfirst(groups_cell);
		List *arguments;

		if (groups == NULL)
			continue;
		arguments = lappend(list_copy(range->conditions), hex_text(groups->bits, ngroups / 8));
		job_add_task(job, &(Task) {.stage = STAGE_COMPARE,
								   .phase = PHASE_NARROW,
								   .table_no = table_no,
								   .predicate = range->predicate,
								   .sql = array_of_texts(arguments),
								   .label = int_text(part_bits),
								   .work = range->work / 8,
								   .expected_bytes = range->work});
	}
}

static void
add_examine_task(Job *job, int table_no, int part)
{
	job_add_task(job, &(Task) {.stage = STAGE_COMPARE,
							   .phase = PHASE_EXAMINE,
							   .table_no = table_no,
							   .label = int_text(part),
							   .work = LOOKUP_TASK_WORK});
}

/*
 * Return whether a table whose digest tasks are all done is equal.  If it is not, and "add_tasks"
 * is set, add the tasks that find out where it differs.
 */
static bool
evaluate_digests(Job *job, int table_no, bool add_tasks)
{
	List *ranges = scratch_differing_ranges(job->id, table_no);
	uint64 ngroups = 0;
	bool sums_differ = false;
	uint64 *total;

	if (ranges != NIL)
		ngroups = UINT64CONST(1) << ((DifferingRange *) linitial(ranges))->group_bits;
	total = add_up_sums(ranges, ngroups);
	for (uint64 group = 0; group < ngroups; group++)
		sums_differ |= total[1 + group] != 0;
	if (!sums_differ && total[0] == 0)
		return true;
	if (!add_tasks)
		return false;

	/* In count mode all sums are zero, and there are no hashes to list. */
	if (sums_differ)
		add_narrow_tasks(job, table_no, ranges, total, ngroups);
	else if (compare_mode_option(job->options) == COMPARE_COUNT)
		add_examine_task(job, table_no, 0);
	else
		fail_table(job, table_no, "the row counts differ although the sums of the hashes agree");
	return false;
}

/*
 * Close the tables whose digests are complete and agree, in one transaction.  If "add_tasks" is
 * set, those whose digests disagree get their next tasks.
 */
static void
close_equal_tables(Job *job, bool add_tasks)
{
	List *numbers = compare_tables_digested(job->id);
	MemoryContext table_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem table",
														ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(table_context);
	ListCell *cell;

	catalog_begin();
	foreach(cell, numbers)
	{
		if (evaluate_digests(job, lfirst_int(cell), add_tasks))
			compare_table_close_as_equal(job->id, lfirst_int(cell));
		MemoryContextReset(table_context);
	}
	catalog_commit();
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(table_context);
}

/*
 * Prepare a resumed compare.  The snapshots of the earlier run are gone, so only the verdicts
 * that it reached can be kept, including those that follow from its finished digests.  Every
 * other table starts over.
 */
void
rounds_reset_for_resume(Job *job)
{
	catalog_begin();
	close_equal_tables(job, false);
	compare_tables_reset_open(job->id);
	catalog_commit();
}

/* Run the tasks that were added since the job had "tasks_before", if any, and wait for them. */
static void
run_round(Job *job, const char *phase, int tasks_before)
{
	int ntasks = job->ntasks - tasks_before;

	if (ntasks == 0)
		return;
	ereport(DEBUG1,
			(errmsg_internal("pg_tandem job %s starts a %s round of %d tasks", job->id_text, phase,
							 ntasks)));
	job_set_phase(job, phase);
	job_run_tasks(job, STAGE_COMPARE, ntasks < TASKS_WORTH_WORKERS);
}

/*
 * Fail the open tables that use an enum or a composite type which was altered on one node since
 * its snapshot was taken.  Their values may print otherwise than in the first round.  A row would
 * then not be found again by its hash, and the table would pass for equal.
 */
static void
fail_tables_of_altered_types(Job *job, bool on_target)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem types",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Remote *under_snapshot = on_target ? job->preflight->target : job->preflight->source;
	Remote *now = NULL;
	ListCell *cell;

	foreach(cell, compare_tables_open(job->id))
	{
		TablePair *pair = list_nth(job->pairs, lfirst_int(cell) - 1);
		TableInfo *table = on_target ? pair->target : pair->source;
		char *version = types_fetch_version(under_snapshot, table);
		char *reason;

		/* Most tables have only built-in types, so connect only when one needs it. */
		if (version != NULL && now == NULL)
			now = on_target ? remote_connect_target(job->target) : remote_connect(job->source);
		reason = types_find_altered(now, table, version);
		if (reason != NULL)
			fail_table(job, lfirst_int(cell), reason);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

/*
 * Run the digest, narrow and examine rounds for some of job->pairs.  The two connections of
 * job->preflight must hold the job's snapshots, and locks on those tables.
 *
 * Afterwards each table is closed as equal, or has failed, or is still open, with any candidates
 * stored.
 */
void
rounds_run_under_snapshots(Job *job, List *table_numbers)
{
	int before = job->ntasks;
	ListCell *cell;

	ranges_add_digest_tasks(job, table_numbers);
	run_round(job, PHASE_DIGEST, before);

	before = job->ntasks;
	close_equal_tables(job, true);
	run_round(job, PHASE_NARROW, before);

	before = job->ntasks;
	catalog_begin();
	foreach(cell, scratch_parts(job->id))
	{
		const TablePart *part = lfirst(cell);

		add_examine_task(job, part->table_no, part->part);
	}
	catalog_commit();
	run_round(job, PHASE_EXAMINE, before);

	fail_tables_of_altered_types(job, false);
	fail_tables_of_altered_types(job, true);
	foreach(cell, scratch_tables_with_bad_checksum(job->id))
		fail_table(job, lfirst_int(cell),
				   "its rows cannot be matched, as a node has a key twice or an index is corrupt");

	/* The sums stay while their table is open.  Without them, a resumed job would call it equal. */
	scratch_delete_parts(job->id);
}

/*
 * If one node follows the other, wait for it to catch up.  Return the link if it did not, and
 * else NULL.  "stalled" is what this returned before the previous recheck.  Before the last
 * recheck, a follower that does not catch up is worth a warning.
 */
static const FollowerLink *
wait_for_follower(Job *job, Remote *leader, Remote *follower, const FollowerLink *stalled,
				  bool is_last_round)
{
	const FollowerLink *link = follower_find_link(leader, follower);
	long timeout_ms = stalled != NULL ? STALLED_FOLLOWER_TIMEOUT_MS : FOLLOWER_TIMEOUT_MS;

	if (link == NULL || follower_wait_for_catch_up(link, leader, follower, timeout_ms))
		return NULL;
	if (is_last_round)
		job_add_message(job, WARNING,
						psprintf("node \"%s\" is not catching up with node \"%s\","
								 " so rows that differ count as unsettled",
								 follower->node->name, leader->node->name),
						"See to its replication, or pass rechecks => 0 to take the differences"
						" as they are.");
	return link;
}

/*
 * Add the tasks of one recheck, for a List of TablePart in the order of the tables.  The links
 * are those by which a node follows the other but has not caught up; either may be NULL.
 */
static void
add_recheck_tasks(Job *job, List *parts, int round, const FollowerLink *stalled_target,
				  const FollowerLink *stalled_source)
{
	int previous_table_no = 0;
	ListCell *cell;

	catalog_begin();
	foreach(cell, parts)
	{
		const TablePart *part = lfirst(cell);
		TablePair *pair = list_nth(job->pairs, part->table_no - 1);
		bool keyed = comparison_make(pair, job->options)->keyed;

		/* A table without a key is read whole, so one task takes all its parts. */
		if (!keyed && part->table_no == previous_table_no)
			continue;
		previous_table_no = part->table_no;
		job_add_task(job, &(Task) {.stage = STAGE_COMPARE,
								   .phase = PHASE_RECHECK,
								   .table_no = part->table_no,
								   .sql = keyed ? int_text(part->part) : NULL,
								   .label = int_text(round),
								   .flag = follower_has_table(stalled_target, pair->target->oid) ||
										   follower_has_table(stalled_source, pair->source->oid),
								   .work = LOOKUP_TASK_WORK});
	}
	catalog_commit();
}

/*
 * Run as many rechecks as the job asks for, or until no candidate is left.  The caller must have
 * released the job's snapshots, so that each task sees the nodes as they are then.
 */
void
rounds_run_rechecks(Job *job)
{
	int rounds = text_to_int(option_value(job->options, "rechecks"));
	const FollowerLink *stalled_target = NULL;
	const FollowerLink *stalled_source = NULL;

	for (int round = 1; round <= rounds; round++)
	{
		List *parts = candidates_parts(job->id);
		int before = job->ntasks;
		Remote *source;
		Remote *target;

		if (parts == NIL)
			break;
		job_set_phase(job, PHASE_RECHECK);
		sleep_interruptibly(text_to_int(option_value(job->options, "recheck_delay")));

		/* Either node may be the one that follows the other. */
		source = job_source_connection(job);
		target = job_target_connection(job);
		stalled_target = wait_for_follower(job, source, target, stalled_target, round == rounds);
		stalled_source = wait_for_follower(job, target, source, stalled_source, round == rounds);
		add_recheck_tasks(job, parts, round, stalled_target, stalled_source);
		run_round(job, PHASE_RECHECK, before);
	}
}

/* After the last round, close every table that has not failed, with the counts of that round. */
void
rounds_finish(Job *job)
{
	catalog_begin();
	differences_trim(job->id, text_to_int(option_value(job->options, "max_differences")));
	compare_tables_close(job->id);
	catalog_commit();
}

/* Run a task of any round, in a worker or in the coordinator.  Each is safe to repeat. */
void
rounds_run_task(Worker *worker, Task *task)
{
	if (strcmp(task->phase, PHASE_DIGEST) == 0)
		scan_run_digest_task(worker, task);
	else if (strcmp(task->phase, PHASE_NARROW) == 0)
		scan_run_narrow_task(worker, task);
	else if (strcmp(task->phase, PHASE_EXAMINE) == 0)
		examine_run_task(worker, task);
	else if (strcmp(task->phase, PHASE_RECHECK) == 0)
		examine_run_recheck_task(worker, task);
	else
		ranges_run_boundaries_task(worker, task);
}
