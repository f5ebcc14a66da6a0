/*-------------------------------------------------------------------------
 * resync.c
 *	  Compare and repair some tables within another job, under that job's snapshot.
 *
 * A resumed copy, the resync of a stream's destination and a replay of exceptions use this for
 * tables that already hold older rows.  Only the rows that differ are written.
 *
 * The compare and the repair borrow the job's rows in the extension's catalog, and run as its
 * tasks of STAGE_COMPARE.  Those are deleted afterwards, as they are no part of the job's plan.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "compare/catalog.h"
#include "node/hash_tree.h"
#include "node/snapshot.h"

/*
 * Make each hash tree count as one table.  Its first partition's place in job->pairs gets the pair
 * of its root, and the table numbers are returned without those of its other partitions.
 * job->pairs is replaced by a copy for that.
 *
 * It is an error if the target has lost one of the tables, or if a tree cannot be taken whole.
 */
static List *
merge_hash_trees(Job *job, List *table_numbers)
{
	List *numbers = NIL;
	List *merged = NIL;
	ListCell *cell;

	job->pairs = list_copy(job->pairs);
	foreach(cell, table_numbers)
	{
		ListCell *slot = list_nth_cell(job->pairs, lfirst_int(cell) - 1);
		TablePair *pair = lfirst(slot);
		TablePair *root;

		if (pair->target == NULL)
			ereport(ERROR,
					(errcode(ERRCODE_UNDEFINED_TABLE),
					 errmsg("table %s was dropped from node \"%s\"", pair->source->name,
							job->target->name),
					 errhint("Create it there again.")));
		if (pair->tree != NULL && list_member_ptr(merged, pair->tree))
			continue;
		numbers = lappend_int(numbers, lfirst_int(cell));
		if (pair->tree == NULL)
			continue;

		merged = lappend(merged, pair->tree);
		root = hash_tree_pair(job->preflight, pair->tree);
		lfirst(slot) = root;
		if (root->error != NULL)
			preflight_raise_if_errors(&(Preflight) {.findings = list_make1(root->error)});
	}
	return numbers;
}

/* Open these tables for the compare, and clear the counts that an earlier resync has left. */
static void
open_tables(Job *job, List *table_numbers)
{
	ListCell *cell;

	catalog_begin();
	foreach(cell, table_numbers)
		compare_table_reopen(job->id, lfirst_int(cell));
	compare_tables_clear_counts(job->id);
	catalog_commit();
}

/* Lock and measure the target's tables under its snapshot, as a compare's preflight would have. */
static void
prepare_target_tables(Job *job, List *table_numbers)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, table_numbers)
	{
		const TablePair *pair = list_nth(job->pairs, lfirst_int(cell) - 1);

		tables = lappend(tables, pair->target);
	}
	snapshot_lock_tables(job->preflight->target, tables);
	tables_measure(job->preflight->target, tables);
}

/* Unlike a compare, a resync cannot go on without a table.  If one has failed, raise its error. */
static void
raise_if_table_failed(Job *job)
{
	FailedTable *failed = compare_tables_find_open_failed(job->id);

	if (failed != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_DATA_EXCEPTION),
				 errmsg("table %s: %s", failed->name, failed->error)));
}

/*
 * Make some of job->pairs hold, on the target, exactly the rows of the job's snapshot.  Any
 * failure is raised.  With NIL, this only clears away what an interrupted call has left.
 *
 * The coordinator calls this while it holds the source's snapshot, and is in no transaction on
 * the target.  Nothing else may be changing the target's tables, as there are no rechecks.  The
 * job's kind must pass its tasks of STAGE_COMPARE to repair_run_task().  Foreign keys are not
 * checked under the replica role, and sequences are not moved; that is left to the job.
 */
void
compare_resync_tables(Job *job, List *table_numbers)
{
	Preflight *preflight = job->preflight;
	List *original_pairs = job->pairs;

	compare_tables_discard_resync(job->id);
	if (table_numbers == NIL)
		return;
	ereport(DEBUG1,
			(errmsg_internal("pg_tandem job %s resyncs %d tables", job->id_text,
							 list_length(table_numbers))));

	/* Describe the target's tables again under a snapshot, as the job may have added their keys. */
	job->target_snapshot = snapshot_begin_exported(job_target_connection(job), NULL);
	preflight_pair_tables(preflight);
	table_numbers = merge_hash_trees(job, table_numbers);
	open_tables(job, table_numbers);
	prepare_target_tables(job, table_numbers);
	compare_choose_digest(job);

	rounds_run_under_snapshots(job, table_numbers);
	raise_if_table_failed(job);
	rounds_finish(job);
	job->target_snapshot = NULL;
	(void) remote_exec(preflight->target, "COMMIT");

	repair_add_tasks(job, compare_tables_differing(job->id, NULL));
	job_set_phase(job, PHASE_REPAIR);
	job_run_tasks(job, STAGE_COMPARE, false);
	compare_tables_discard_resync(job->id);
	job->pairs = original_pairs;
}
