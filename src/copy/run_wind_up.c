/*-------------------------------------------------------------------------
 * run_wind_up.c
 *	  Give up the plan of a stream's load, because the source no longer has its definitions.
 *
 * No more rows can be read for such a plan.  But its statements need only the target, so we run
 * those that are left.  The target then has all definitions of the plan's snapshot, just as the
 * destination's records say, and the job can be planned anew like any resync.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/catalog.h"
#include "compare/compare.h"
#include "copy/markers.h"
#include "copy/options.h"
#include "copy/run.h"
#include "copy/stages.h"

/*
 * Empty the tables that are partly loaded, since a copy is faster than a repair.  If foreign keys
 * are yet to be added, and the rows need not satisfy them, empty all that the job has defined.
 * "fed" has a FedTable for each table of the job that a stream can carry.
 */
static void
empty_unfit_tables(Job *job, List *fed)
{
	Remote *target = job_target_connection(job);
	TaskCounts keys = job_count_tasks_in_stages(job->id, STAGE_CONSTRAINTS, STAGE_VALIDATE);
	bool replaces = copy_if_exists(job->options) == IF_EXISTS_REPLACE;
	bool empties_all = (keys.not_done > 0 || replaces) &&
					   (option_bool(job->options, OPTION_MIXED) ||
						job_count_tasks(job->id, PHASE_ROWS).not_done > 0);
	ListCell *cell;

	foreach(cell, job_list_table_progress(job->id, PHASE_ROWS))
	{
		const JobTableProgress *table = lfirst(cell);
		const char *name = table->created ? table->name : fed_tables_target_name(fed, table->name);

		if ((table->all_done && !empties_all) || name == NULL || !(table->created || replaces))
			continue;

		/* A foreign key that refers to the table stops TRUNCATE. */
		(void) remote_exec(
			target, psprintf("%s ONLY %s",
							 table->created && keys.done == 0 ? "TRUNCATE" : "DELETE FROM", name));
	}
}

/*
 * Run the statements that are left of a load for the destination with this token, but read nothing
 * from the source.  job->preflight needs only a connection to the target.  This can be repeated.
 */
void
copy_wind_up(Job *job, const char *token)
{
	job->pairs = job_order_pairs(job->id, NIL);
	compare_resync_tables(job, NIL);
	copy_adopt_markers(job, false);
	markers_create(job, false);
	job_run_tasks(job, STAGE_SCHEMA, true);
	empty_unfit_tables(job, fed_tables_read(job_target_connection(job), token));

	/* A task of rows also builds a small table's indexes.  No view is filled from partial rows. */
	catalog_begin();
	job_convert_tasks(job->id, PHASE_ROWS, "indexes", true);
	job_convert_tasks(job->id, PHASE_LARGE_OBJECTS, "schema", false);
	job_convert_tasks(job->id, PHASE_VIEWS, "schema", false);
	catalog_commit();
	job_run_tasks(job, STAGE_STATISTICS, false);
	large_object_sync_record_load(job, job_target_connection(job), token);
}

/*
 * Make a job whose tasks have been deleted one that has no plan.  The markers go first, so that no
 * crash can leave one to a new task of the same number.
 */
void
copy_discard_plan(Job *job)
{
	compare_resync_tables(job, NIL);
	copy_markers_drop(job);
	job_set_option(job, OPTION_MIXED, "false");
	job_set_unplanned(job);
}
