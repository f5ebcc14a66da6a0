/*-------------------------------------------------------------------------
 * level.c
 *	  Compare and repair some tables within another job, under its snapshot.
 *
 * A resumed copy, a resync and a replay use this for tables that hold older rows.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/mend.h"
#include "node/hash_tree.h"
#include "node/snapshot.h"

/* The rounds of a compare and a repair are no part of the job that asked for them. */
static void
forget_levelling(Job *job)
{
	(void) catalog_query("WITH scratch AS (DELETE FROM tandem.compare_scratch WHERE job_id = $1::bigint),"
						 " batches AS (DELETE FROM tandem.suspect_batch WHERE job_id = $1::bigint),"
						 " tables AS (UPDATE tandem.job_table SET open = false WHERE job_id = $1::bigint AND open)"
						 " DELETE FROM tandem.job_task WHERE job_id = $1::bigint AND stage = $2::int",
						 2, job->id_text, int_text(STAGE_COMPARE));
}

static void
raise_failed_table(Job *job)
{
	CatalogResult *failed = catalog_query("SELECT table_name, error FROM tandem.job_table WHERE job_id = $1::bigint AND open AND error IS NOT NULL",
										  1, job->id_text);

	if (failed->count > 0)
		ereport(ERROR,
				(errcode(ERRCODE_DATA_EXCEPTION),
				 errmsg("table %s: %s", failed->values[0][0], failed->values[0][1])));
}

/*
 * Give the number of each hash tree's first partition to the pair of its root, and
 * return the table numbers without those of its other partitions.  It is an error if
 * the target has lost one of the tables.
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
		lfirst(slot) = pair = hash_tree_pair(job->preflight, pair->tree);
		if (pair->error != NULL)
			preflight_raise_if_errors(&(Preflight) {.findings = list_make1(pair->error)});
	}
	return numbers;
}

/*
 * Make some tables of a job that writes hold exactly the rows of its snapshot.
 * Nothing else may be changing them.  The job's kind passes tasks of
 * STAGE_COMPARE to repair_run_task().  Called with NIL, it only clears away
 * what an interrupted call left.
 */
void
compare_resync_tables(Job *job, List *table_numbers)
{
	Preflight *preflight = job->preflight;
	List *pairs = job->pairs;
	List *targets = NIL;
	List *names;
	ListCell *cell;

	forget_levelling(job);
	if (table_numbers == NIL)
		return;

	/* The target's keys may be newer than its description. */
	job->target_snapshot = snapshot_begin_exported(job_target_connection(job), NULL);
	preflight_pair_tables(preflight);
	table_numbers = merge_hash_trees(job, table_numbers);
	catalog_begin();
	foreach(cell, table_numbers)
	{
		targets = lappend(targets, ((TablePair *) list_nth(job->pairs, lfirst_int(cell) - 1))->target);
		(void) catalog_query("UPDATE tandem.job_table SET open = true WHERE job_id = $1::bigint AND table_no = $2::int",
							 2, job->id_text, int_text(lfirst_int(cell)));
	}
	(void) catalog_query("UPDATE tandem.job_table SET missing = NULL, extra = NULL, changed = NULL WHERE job_id = $1::bigint", 1, job->id_text);
	catalog_commit();
	snapshot_lock_tables(preflight->target, targets);
	tables_measure(preflight->target, targets);
	job_set_option(job, "digest", digest_words[digest_choose(preflight->source, preflight->target, DIGEST_C)]);

	compare_under_snapshots(job, table_numbers);
	raise_failed_table(job);
	compare_tally(job);
	job->target_snapshot = NULL;
	(void) remote_exec(preflight->target, "COMMIT");

	repair_add_tasks(job, differing_tables(job->id_text, &names));
	job_set_phase(job, PHASE_REPAIR);
	job_run_tasks(job, STAGE_COMPARE, false);
	forget_levelling(job);
	job->pairs = pairs;
}
