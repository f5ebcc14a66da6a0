/*-------------------------------------------------------------------------
 * resume.c
 *	  Find out where an earlier run of a copy ended, and clear what cannot be kept.
 *
 * The earlier snapshot is gone, and page ranges mean nothing under another.  So a
 * table is kept only if all its rows had arrived, and is then compared and
 * repaired under the new snapshot.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "compare/compare.h"
#include "copy/append.h"
#include "copy/copy.h"
#include "copy/hash_trees.h"
#include "route/route.h"

#define START_ANEW "Drop the tables that the job created, and start a new copy."

/* Raise the error for a table of the job that preflight has not paired again. */
static void
refuse_lost_table(Job *job, int number)
{
	const Routing *routing = job->preflight->routing;
	const char *name = catalog_query("SELECT table_name FROM tandem.job_table"
									 " WHERE job_id = $1::bigint AND table_no = $2::int",
									 2, job->id_text, int_text(number))
						   ->values[0][0];
	ListCell *cell;

	foreach(cell, routing != NULL ? routing->withheld_pairs : NIL)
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

/* Put the job's tables back under their numbers. */
static void
match_tables(Job *job)
{
	Preflight *preflight = job->preflight;
	List *pairs = job_match_pairs(job->id_text, preflight->pairs);
	List *known;
	ListCell *cell;

	foreach(cell, pairs)
		if (lfirst(cell) == NULL)
			refuse_lost_table(job, foreach_current_index(cell) + 1);
	known = sorted_oids(tables_oids(pairs_tables(pairs, false)));
	foreach(cell, pairs_tables(preflight->pairs, false))
	{
		const TableInfo *table = lfirst(cell);

		if (!sorted_has_oid(known, table->oid) && !(table->unlogged && preflight->source->is_standby))
			preflight_add_warning(preflight, table->name, psprintf("table %s is left out: it is newer than the job", table->name),
								  "Copy it with a call of its own.");
	}
	preflight->pairs = pairs;
	preflight->selection->tables = pairs_tables(pairs, false);
}

/* The target's markers decide which tasks are done; our rows may lag behind them. */
static void
adopt_markers(Job *job, bool append)
{
	Remote *target = job_target_connection(job);
	PGresult *markers;

	if (!markers_exist(job, target))
	{
		/* A task that was begun may have committed unheard, and nothing else would tell appended rows. */
		if (catalog_query("SELECT FROM tandem.job_task WHERE job_id = $1::bigint"
						  " AND (state = 'done' OR ($2::bool AND phase = '" PHASE_ROWS "' AND started_at IS NOT NULL)) LIMIT 1",
						  2, job->id_text, bool_text(append))
				->count > 0)
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("node \"%s\" has no record of the job", job->target->name),
					 errdetail("Table %s is gone, or the node is another database now.", marker_table(job)),
					 errhint("%s", START_ANEW)));
		return;
	}

	/* The lock waits for what earlier workers may still have in flight. */
	markers = remote_exec(target, psprintf("BEGIN; LOCK %s; COMMIT;"
										   "SELECT array_agg(task_no), array_agg(rows), array_agg(bytes) FROM %s",
										   marker_table(job), marker_table(job)));
	(void) catalog_query("UPDATE tandem.job_task k SET state = CASE WHEN m.task_no IS NULL THEN 'pending' ELSE 'done' END,"
						 "  rows = coalesce(m.rows, 0), bytes = coalesce(m.bytes, 0)"
						 " FROM tandem.job_task t LEFT JOIN unnest($2::int[], $3::bigint[], $4::bigint[]) m(task_no, rows, bytes) USING (task_no)"
						 " WHERE t.job_id = $1::bigint AND (k.job_id, k.task_no) = (t.job_id, t.task_no)"
						 "  AND (k.state = 'done') = (m.task_no IS NULL)",
						 4, job->id_text, remote_text(markers, 0, 0), remote_text(markers, 0, 1), remote_text(markers, 0, 2));
}

/* Undo some tasks on the target, in one transaction with their markers. */
static void
undo_tasks(Job *job, const char *numbers, const char *undo_sql)
{
	(void) remote_exec(job_target_connection(job), psprintf("%s; DELETE FROM %s WHERE task_no = ANY (%s)",
															undo_sql, marker_table(job), sql_literal(numbers)));
	(void) catalog_query("UPDATE tandem.job_task SET state = 'pending', rows = 0, bytes = 0, finished_at = NULL"
						 " WHERE job_id = $1::bigint AND task_no = ANY ($2::int[])",
						 2, job->id_text, numbers);
}

static void
refuse_other_rows(Job *job, List *pairs)
{
	List *occupied = pairs_with_rows(job_target_connection(job), pairs);

	if (occupied != NIL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("table %s on node \"%s\" has rows that the job did not copy",
						((TablePair *) linitial(occupied))->target->name, job->target->name),
				 errhint("Empty it and resume again.")));
}

/* The rows of a hash tree's partitions are mixed, so none is kept unless all are. */
static void
restart_unfinished_hash_trees(Job *job)
{
	ListCell *cell;

	foreach(cell, job->preflight->hash_trees)
	{
		const HashTree *tree = lfirst(cell);
		char *tasks = hash_tree_tasks_to_undo(job, tree);

		if (tasks != NULL && tree->target != NULL)
			undo_tasks(job, tasks, psprintf("DELETE FROM %s", tree->target->sql));
	}
}

/* Empty the tables that were partly loaded.  Those not begun must still be empty. */
static void
restart_unfinished_tables(Job *job)
{
	CatalogResult *tables = catalog_query("SELECT table_no, created, array_agg(task_no) FILTER (WHERE state = 'done')"
										  " FROM tandem.job_task JOIN tandem.job_table USING (job_id, table_no)"
										  " WHERE job_id = $1::bigint AND phase = '" PHASE_ROWS "'"
										  " GROUP BY table_no, created HAVING bool_or(state <> 'done')",
										  1, job->id_text);
	List *untouched = NIL;

	for (int row = 0; row < tables->count; row++)
	{
		char **table = tables->values[row];
		TablePair *pair = list_nth(job->preflight->pairs, text_to_int(table[0]) - 1);

		/* A table that was there before may be referred to, which TRUNCATE would mind. */
		if (table[2] != NULL)
			undo_tasks(job, table[2], psprintf("%s %s%s", *table[1] == 't' ? "TRUNCATE" : "DELETE FROM", pair->target->only, table_where_sql(pair->target, NULL)));
		else
			untouched = lappend(untouched, pair);
	}
	refuse_other_rows(job, untouched);
}

/* While the schema is unfinished no table is begun.  Those that are there must be empty, or about to be. */
static void
check_tables_before_rows(Job *job)
{
	CatalogResult *tables = catalog_query("SELECT table_no FROM tandem.job_table WHERE job_id = $1::bigint"
										  " AND table_no IN (SELECT table_no FROM tandem.job_task WHERE job_id = $1::bigint) AND (created OR NOT EXISTS ("
										  " SELECT FROM tandem.job_task WHERE job_id = $1::bigint AND phase = 'truncate' AND state <> 'done'))",
										  1, job->id_text);
	List *existing = NIL;

	for (int row = 0; row < tables->count; row++)
	{
		TablePair *pair = list_nth(job->preflight->pairs, text_to_int(tables->values[row][0]) - 1);

		if (pair->target != NULL && pair->error == NULL)
			existing = lappend(existing, pair);
	}
	refuse_other_rows(job, existing);
}

/* Load again what a crash has emptied.  The indexes that came with the rows are still there. */
static void
restart_unlogged_tables(Job *job)
{
	CatalogResult *tables = catalog_query("SELECT table_no, array_agg(task_no) FROM tandem.job_task"
										  " WHERE job_id = $1::bigint AND phase = '" PHASE_ROWS "' AND state = 'done' GROUP BY table_no",
										  1, job->id_text);

	for (int row = 0; row < tables->count; row++)
	{
		TableInfo *table = ((TablePair *) list_nth(job->preflight->pairs, text_to_int(tables->values[row][0]) - 1))->target;

		if (!table->unlogged)
			continue;
		(void) catalog_query("UPDATE tandem.job_task SET sql = '', flag = false"
							 " WHERE job_id = $1::bigint AND task_no = ANY ($2::int[])",
							 2, job->id_text, tables->values[row][1]);
		undo_tasks(job, tables->values[row][1], psprintf("DELETE FROM %s%s", table->only, table_where_sql(table, NULL)));
	}
}

static void
restart_large_objects(Job *job)
{
	CatalogResult *tasks = catalog_query("SELECT task_no FROM tandem.job_task WHERE job_id = $1::bigint"
										 " AND phase = '" PHASE_LARGE_OBJECTS "' AND state = 'done'",
										 1, job->id_text);

	for (int row = 0; row < tasks->count; row++)
		undo_tasks(job, psprintf("{%s}", tasks->values[row][0]),
				   psprintf("SELECT count(lo_unlink(oid)) FROM pg_largeobject_metadata"
							" WHERE oid IN (SELECT unnest(large_objects) FROM %s WHERE task_no = %s)",
							marker_table(job), tasks->values[row][0]));
}

/* A table that an earlier run created would round the values of a column that was altered since, or keep a dropped one. */
void
copy_check_created_tables(Job *job)
{
	CatalogResult *created = catalog_query("SELECT table_no FROM tandem.job_table WHERE job_id = $1::bigint AND created", 1, job->id_text);

	for (int row = 0; row < created->count; row++)
	{
		TablePair *pair = list_nth(job->preflight->pairs, text_to_int(created->values[row][0]) - 1);

		for (int i = 0; pair->target != NULL && i < pair->target->ncolumns; i++)
		{
			const TableColumn *theirs = &pair->target->columns[i];
			const TableColumn *ours = table_column(pair->source, theirs->name);

			if (ours == NULL || strcmp(ours->type, theirs->type) != 0)
				preflight_add_error(job->preflight, ERRCODE_DATATYPE_MISMATCH, pair->source->name,
									psprintf("column %s of table %s was created as %s, and is now %s on node \"%s\"", theirs->sql,
											 pair->source->name, theirs->type, ours != NULL ? ours->type : "gone", job->source->name),
									"Make the same change on the target, and resume the job.");
		}
	}
}

/* The names of the tables that an unfinished job has added rows to, or is about to. */
static List *
tables_begun(Remote *target, const Job *job, bool running)
{
	const char *tasks = "{}";

	if (!running && markers_exist(job, target))
		tasks = remote_text(
			remote_exec(target, psprintf("SELECT ARRAY(SELECT task_no FROM %s WHERE rows > 0)",
										 marker_table(job))),
			0, 0);
	return sorted_texts(array_parse(
		catalog_query("SELECT ARRAY(SELECT table_name FROM tandem.job_task JOIN tandem.job_table"
					  " USING (job_id, table_no) WHERE job_id = $1::bigint"
					  "  AND ($2::bool OR task_no IN (SELECT unnest($3::int[]))))",
					  3, job->id_text, bool_text(running), tasks)
			->values[0][0]));
}

/*
 * An append that is called again, in place of one that has not finished, would add that one's rows
 * a second time.  Refuse the tables in which no key would stop it.
 */
void
copy_check_repeated_append(Preflight *preflight)
{
	CatalogResult *jobs = catalog_query(
		"SELECT job_id, token, tandem.job_state(job_id, state) = 'running'"
		" FROM tandem.job WHERE owner = $1::oid AND source = $2 AND target = $3"
		"  AND kind = 'copy' AND planned AND state <> 'done' ORDER BY job_id",
		3, catalog_owner(), preflight->source->node->name, preflight->target->node->name);

	for (int row = 0; row < jobs->count; row++)
	{
		Job job = {.id_text = jobs->values[row][0], .token = jobs->values[row][1]};
		bool running = *jobs->values[row][2] == 't';
		List *names = tables_begun(preflight->target, &job, running);
		List *begun = NIL;
		ListCell *cell;

		foreach(cell, preflight->pairs)
		{
			TablePair *pair = lfirst(cell);

			if (pair->target != NULL && !pair_shares_key(pair) &&
				sorted_has_text(names, pair->source->name))
				begun = lappend(begun, pair);
		}
		foreach(cell,
				pairs_tables(running ? begun : copy_pairs_maybe_with_rows(preflight->target, begun), true))
			preflight_add_error(
				preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
				((TableInfo *) lfirst(cell))->name,
				psprintf(
					"table %s on node \"%s\" would get rows twice: job %s has begun to load it",
					((TableInfo *) lfirst(cell))->name, preflight->target->node->name, job.id_text),
				running
					? "Wait for that job to end."
					: psprintf("Exclude the table if it is complete. Otherwise delete that job's "
							   "rows from it, and drop %s.",
							   marker_table(&job)));
	}
}

void
copy_resume(Job *job)
{
	Preflight *preflight = job->preflight;
	bool append = job_appends(job);
	char **progress;
	bool mixed;

	match_tables(job);
	compare_resync_tables(job, NIL);
	adopt_markers(job, append);
	progress = catalog_query("SELECT coalesce(bool_or(state = 'done') FILTER (WHERE carries), false),"
							 "  coalesce(bool_or(state <> 'done') FILTER (WHERE carries), false),"
							 "  coalesce(bool_or(state <> 'done') FILTER (WHERE stage <= $2::int), false)"
							 " FROM tandem.job_task, LATERAL (SELECT phase IN ('" PHASE_ROWS "', '" PHASE_LARGE_OBJECTS "') AS carries) c"
							 " WHERE job_id = $1::bigint",
							 2, job->id_text, int_text(STAGE_SCHEMA))
				   ->values[0];

	/* A table that the job created may have been given rows since, which FREEZE would truncate. */
	if (append)
		(void) catalog_query("UPDATE tandem.job_task SET flag = false WHERE job_id = $1::bigint AND flag", 1, job->id_text);
	if (*progress[1] == 't' || *progress[2] == 't' || job->alignment != NULL)
		large_objects_resume(job);
	if (*progress[2] == 't')
	{
		if (!append)
			check_tables_before_rows(job);
		return;
	}
	copy_check_pairs(preflight, preflight->pairs);
	preflight_raise_if_errors(preflight);

	/* A stream will go on from this run's snapshot, so all rows must be as of it. */
	mixed = *progress[0] == 't' && (*progress[1] == 't' || markers_show_crash(job));
	mixed |= job->alignment != NULL && (*progress[0] == 't' || !append);
	if (append && mixed)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("a copy with if_exists => 'append' cannot be resumed once it has added rows"),
				 errdetail("Its snapshot is gone, and its rows cannot be told from those that were there."),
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
