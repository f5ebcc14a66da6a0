/*-------------------------------------------------------------------------
 * plan_tasks.c
 *	  Turn a copy's plan into the stored tasks of its job.
 *
 * plan_table_work.c first gathers what each table needs after its rows.  plan_schema_tasks.c then
 * makes the tasks that run the dump's statements, and plan_row_tasks.c those that carry rows, build
 * indexes and analyze.  An entry goes into the first task that takes it, so the order of the calls
 * here matters.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "copy/plan_tasks.h"
#include "node/fence_objects.h"
#include "plan/plan.h"

/*
 * Store the job's tables and all its tasks, and mark it as planned, in one local transaction.  The
 * plan must come from a copy_check() that found no error.
 */
void
copy_store_tasks(Job *job, CopyPlan *plan)
{
	TaskBuilder builder = {.job = job, .plan = plan};
	PlanOptions options = {.workers = text_to_int(option_value(job->options, "workers")),
						   .build_indexes = true,
						   .history_node = job->source->name};
	List *tables = plan->preflight->selection->tables;
	List *pieces;

	options.key_cuts = key_cuts_choose(plan->preflight->source, tables, options.workers);
	pieces = plan_tables(tables, &options);
	initStringInfo(&builder.sql);
	builder.fencing_sql = fence_new_tables_sql(plan->preflight->target);
	table_work_gather(&builder);
	pieces = tasks_pieces_to_load(&builder, pieces);

	catalog_begin();
	for (int i = 0; i < builder.ntables; i++)
		job_add_table(job, i + 1, builder.tables[i].table->name, builder.tables[i].created, false);
	tasks_add_schema(&builder, options.workers);
	tasks_add_rows(&builder, pieces);
	tasks_add_constraints(&builder);
	tasks_add_finish(&builder);
	tasks_add_statistics(&builder);
	job_set_planned(job);
	catalog_commit();

	ereport(DEBUG1,
			(errmsg_internal("pg_tandem job %s has planned %d tasks for %d tables",
							 job->id_text, job->ntasks, builder.ntables)));
}
