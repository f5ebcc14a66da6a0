/*-------------------------------------------------------------------------
 * run_resume.c
 *	  Find out where an earlier run of a copy ended, and undo what cannot be kept.
 *
 * The earlier snapshot is gone, and page ranges mean nothing under another one.  So a table is kept
 * only if all its rows had arrived, and is later resynced under the new snapshot.  Any other is
 * emptied, and its tasks run again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "compare/compare.h"
#include "copy/copy.h"
#include "copy/markers.h"
#include "copy/options.h"
#include "copy/run.h"
#include "copy/stages.h"
#include "copy/target_tables.h"
#include "node/hash_tree.h"
#include "route/route.h"

#define START_ANEW "Drop the tables that the job created, and start a new copy."

/* How far the earlier runs have come.  "Data" means rows and large objects. */
typedef struct CopyProgress
{
	bool schema_pending; /* is a task of the stages before the rows not done? */
	bool data_loaded;	 /* is a task that carries data done? */
	bool data_pending;	 /* is one not done? */
} CopyProgress;

/* Raise the error for a table of the job that this run's preflight has not found. */
static void
refuse_lost_table(Job *job, int number)
{
	const char *name = list_nth(job_list_table_names(job->id, JOB_TABLES_ALL), number - 1);
	ListCell *cell;

	foreach(cell, routing_withheld_pairs(job->preflight))
		if (strcmp(((TablePair *) lfirst(cell))->source->name, name) == 0)
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("table %s is now withheld from node \"%s\"", name, job->target->name),
					 errhint("The view tandem.withheld says why. Route, map or approve it.")));
	ereport(ERROR,
			(errcode(ERRCODE_UNDEFINED_TABLE),
			 errmsg("table %s no longer exists on node \"%s\"", name, job->source->name),
			 errhint("%s", START_ANEW)));
}

/*
 * Put the preflight's pairs in the order of the job's table numbers.  A table that has gone is an
 * error, and one that has appeared since is left out with a warning.
 */
static void
match_tables(Job *job)
{
	Preflight *preflight = job->preflight;
	List *pairs = job_order_pairs(job->id, preflight->pairs);
	List *known;
	ListCell *cell;

	foreach(cell, pairs)
		if (lfirst(cell) == NULL)
			refuse_lost_table(job, foreach_current_index(cell) + 1);
	known = sorted_oids(tables_oids(pairs_tables(pairs, false)));
	foreach(cell, pairs_tables(preflight->pairs, false))
	{
		const TableInfo *table = lfirst(cell);

		if (!sorted_has_oid(known, table->oid) &&
			!(table->unlogged && preflight->source->is_standby))
			preflight_add_warning(preflight, table->name,
								  psprintf("table %s is left out: it is newer than the job",
										   table->name),
								  "Copy it with a call of its own.");
	}
	preflight->pairs = pairs;
	preflight->selection->tables = pairs_tables(pairs, false);
}

/*
 * Set the state of each task from the target's markers, which are the truth; our own rows may lag
 * behind them.  Raise an error if the marker table is gone although work was done.
 */
void
copy_adopt_markers(Job *job, bool append)
{
	Remote *target = job_target_connection(job);

	if (!markers_exist(job, target))
	{
		/*
		 * A task that was begun may have committed without our hearing of it.  After an append,
		 * nothing but its marker would show that.
		 */
		if (job_count_tasks(job->id, NULL).done > 0 ||
			(append && job_count_tasks(job->id, PHASE_ROWS).started > 0))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("node \"%s\" has no record of the job", job->target->name),
					 errdetail("Table %s is gone, or the node is another database now.",
							   marker_table_name(job)),
					 errhint("%s", START_ANEW)));
		return;
	}

	job_set_done_tasks(job->id, markers_read(job, target));
}

/*
 * Undo some tasks, given as a list of their numbers, and make them pending again.  "undo_sql" runs
 * on the target, in one transaction with the removal of their markers.
 */
static void
undo_tasks(Job *job, List *tasks, const char *undo_sql)
{
	ereport(DEBUG2,
			(errmsg_internal("pg_tandem job %s is undoing %d tasks",
							 job->id_text, list_length(tasks))));
	markers_remove(job, tasks, undo_sql);
	job_reset_tasks(job->id, tasks);
}

/* Raise an error if one of these tables, to which the job has not written yet, has rows. */
static void
refuse_other_rows(Job *job, List *pairs)
{
	List *occupied = copy_pairs_with_rows(job_target_connection(job), pairs);

	if (occupied != NIL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("table %s on node \"%s\" has rows that the job did not copy",
						((TablePair *) linitial(occupied))->target->name, job->target->name),
				 errhint("Empty it and resume again.")));
}

/*
 * If only a part of a hash tree was loaded, return the numbers of the tasks that did; else NIL.
 * "progress" has the JobTableProgress of the rows of all the job's tables.
 */
static List *
tasks_of_partial_load(const HashTree *tree, List *progress)
{
	List *names = NIL;
	List *tasks = NIL;
	bool all_done = true;
	ListCell *cell;

	foreach(cell, tree->pairs)
		names = lappend(names, ((TablePair *) lfirst(cell))->source->name);
	names = sorted_texts(names);
	foreach(cell, progress)
	{
		const JobTableProgress *table = lfirst(cell);

		if (!sorted_has_text(names, table->name))
			continue;
		all_done &= table->all_done;
		tasks = list_concat(tasks, table->done_tasks);
	}
	return all_done ? NIL : tasks;
}

/*
 * Empty each hash tree that was only partly loaded.  A task's rows may be in any of the tree's
 * partitions, so none can be kept unless all are.
 */
static void
restart_unfinished_hash_trees(Job *job)
{
	List *progress;
	ListCell *cell;

	if (job->preflight->hash_trees == NIL)
		return;
	progress = job_list_table_progress(job->id, PHASE_ROWS);
	foreach(cell, job->preflight->hash_trees)
	{
		const HashTree *tree = lfirst(cell);
		List *tasks = tasks_of_partial_load(tree, progress);

		if (tasks != NIL && tree->target != NULL)
			undo_tasks(job, tasks, psprintf("DELETE FROM %s", tree->target->sql));
	}
}

/* Empty the tables that were partly loaded.  Those that were not begun must still be empty. */
static void
restart_unfinished_tables(Job *job)
{
	List *untouched = NIL;
	ListCell *cell;

	foreach(cell, job_list_table_progress(job->id, PHASE_ROWS))
	{
		const JobTableProgress *table = lfirst(cell);
		TablePair *pair = list_nth(job->preflight->pairs, table->table_no - 1);

		if (table->all_done)
			continue;

		/* A table that existed before may be referenced by a foreign key, which stops TRUNCATE. */
		if (table->done_tasks != NIL)
			undo_tasks(job, table->done_tasks,
					   psprintf("%s %s%s", table->created ? "TRUNCATE" : "DELETE FROM",
								pair->target->only, table_where_sql(pair->target, NULL)));
		else
			untouched = lappend(untouched, pair);
	}
	refuse_other_rows(job, untouched);
}

/*
 * For a job that has not finished the stages before the rows, raise an error if a table has rows
 * that the job is not about to truncate.
 */
static void
check_tables_before_rows(Job *job)
{
	bool will_truncate = job_count_tasks(job->id, PHASE_TRUNCATE).not_done > 0;
	List *existing = NIL;
	ListCell *cell;

	foreach(cell, job_list_table_progress(job->id, NULL))
	{
		const JobTableProgress *table = lfirst(cell);
		TablePair *pair = list_nth(job->preflight->pairs, table->table_no - 1);

		if ((table->created || !will_truncate) && pair->target != NULL && pair->error == NULL)
			existing = lappend(existing, pair);
	}
	refuse_other_rows(job, existing);
}

/*
 * Have the unlogged tables loaded again, after a crash of the target has emptied them.  The indexes
 * that were built with their rows are still there, so the tasks lose their statements.
 */
static void
restart_unlogged_tables(Job *job)
{
	ListCell *cell;

	foreach(cell, job_list_table_progress(job->id, PHASE_ROWS))
	{
		const JobTableProgress *table = lfirst(cell);
		const TablePair *pair = list_nth(job->preflight->pairs, table->table_no - 1);

		if (table->done_tasks == NIL || !pair->target->unlogged)
			continue;
		job_clear_task_sql_and_flag(job->id, table->done_tasks);
		undo_tasks(job, table->done_tasks,
				   psprintf("DELETE FROM %s%s", pair->target->only,
							table_where_sql(pair->target, NULL)));
	}
}

/*
 * Unlink the large objects that earlier runs copied, so that they are copied again under the new
 * snapshot.  Each task is undone in its own transaction, to limit the locks.
 */
static void
restart_large_objects(Job *job)
{
	ListCell *cell;

	foreach(cell, job_list_done_tasks(job->id, PHASE_LARGE_OBJECTS))
		undo_tasks(job, list_make1_int(lfirst_int(cell)),
				   psprintf("SELECT count(lo_unlink(oid)) FROM pg_largeobject_metadata"
							" WHERE oid IN (SELECT unnest(large_objects) FROM %s"
							" WHERE task_no = %d)",
							marker_table_name(job), lfirst_int(cell)));
}

/*
 * Add a task for large objects if the job has none, and the source has got its first since the job
 * was planned.  This is for a run that will read rows under a new snapshot.
 */
static void
add_missing_large_object_task(Job *job)
{
	Preflight *preflight = job->preflight;

	if (preflight->selection->whole && !copy_skips_large_objects(preflight, job->options) &&
		job_count_tasks(job->id, PHASE_LARGE_OBJECTS).total == 0 &&
		PQntuples(remote_exec(preflight->source,
							  "SELECT FROM pg_largeobject_metadata LIMIT 1")) > 0)
		job_add_task(
			job, &(Task) {.stage = STAGE_ROWS, .phase = PHASE_LARGE_OBJECTS, .predicate = "true"});
}

/* Sum up the states of the job's tasks, which copy_adopt_markers() must have corrected. */
static CopyProgress
read_progress(const Job *job)
{
	TaskCounts schema = job_count_tasks_in_stages(job->id, 0, STAGE_SCHEMA);
	TaskCounts rows = job_count_tasks(job->id, PHASE_ROWS);
	TaskCounts objects = job_count_tasks(job->id, PHASE_LARGE_OBJECTS);

	return (CopyProgress) {.schema_pending = schema.not_done > 0,
						   .data_loaded = rows.done + objects.done > 0,
						   .data_pending = rows.not_done + objects.not_done > 0};
}

/*
 * Prepare a job that an earlier run planned, so that running its pending tasks completes it.
 *
 * If rows of an earlier snapshot stay on the target, this sets OPTION_MIXED, and the caller must
 * resync their tables.  It raises an error if the job cannot go on.
 */
void
copy_prepare_resume(Job *job)
{
	Preflight *preflight = job->preflight;
	bool append = copy_appends(job->options);
	CopyProgress progress;
	bool mixed;

	match_tables(job);

	/* With no tables, this only clears what an interrupted resync has left. */
	compare_resync_tables(job, NIL);
	copy_adopt_markers(job, append);
	progress = read_progress(job);
	ereport(DEBUG1, (errmsg_internal("pg_tandem job %s is resuming", job->id_text)));

	/* A table that the job created may have been given rows since, which FREEZE would truncate. */
	if (append)
		job_clear_task_flags(job->id);
	if (progress.data_pending || progress.schema_pending || job->alignment != NULL)
		add_missing_large_object_task(job);
	if (progress.schema_pending)
	{
		if (!append)
			check_tables_before_rows(job);
		return;
	}
	copy_check_pairs(preflight, preflight->pairs);
	if (option_value(job->options, "stream") != NULL)
		copy_check_generated_columns(preflight);
	preflight_raise_if_errors(preflight);

	/*
	 * Rows that are kept are out of date if others are still to be read.  A stream will go on from
	 * this run's snapshot, so for its load they always are.
	 */
	mixed = progress.data_loaded && (progress.data_pending || markers_show_crash(job));
	mixed |= job->alignment != NULL && (progress.data_loaded || !append);
	if (append && mixed)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("a copy with if_exists => 'append' cannot be resumed "
						"once it has added rows"),
				 errdetail("Its snapshot is gone, "
						   "and its rows cannot be told from those that were there."),
				 errhint("The view tandem.job_tasks shows what was added.")));
	if (mixed)
		job_set_option(job, OPTION_MIXED, "true");
	if (option_bool(job->options, OPTION_MIXED))
		restart_large_objects(job);
	if (markers_show_crash(job))
		restart_unlogged_tables(job);
	if (!append)
	{
		restart_unfinished_hash_trees(job);
		restart_unfinished_tables(job);
	}
}
