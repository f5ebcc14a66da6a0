/*-------------------------------------------------------------------------
 * plan_tasks.h
 *	  What the files that turn a plan into tasks share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_PLAN_TASKS_H
#define TANDEM_COPY_PLAN_TASKS_H

#include "copy/plan.h"
#include "copy/stages.h"

/* Below this size, a table with its indexes and statistics is one task and one commit. */
#define SMALL_TABLE_BYTES (INT64CONST(8) * 1024 * 1024)

/* In the job's percentage, a statement weighs as much as this many bytes. */
#define STATEMENT_WORK 100000

/* What follows the rows of one table. */
typedef struct TableWork
{
	TableInfo *table;		/* the source's */
	const char *target_sql; /* its quoted name on the target, which a mapping may change */
	bool created;			/* does the copy create it? */
	List *indexes;			/* DumpEntry: its indexes, and the constraints that have one */
	const char *key_check;	/* statements that check its deferrable keys, or NULL */
	List *validations;		/* statements that validate its foreign keys */

	/* Unless one of these is set, the table is analyzed right after its indexes. */
	bool analyze_last; /* it has children or extended statistics, or is in a hash tree */
	DumpEntry *root;   /* a new partitioned table whose ANALYZE covers it */
	bool has_foreign;  /* there is a foreign table below it, so it is never analyzed */
} TableWork;

/* The state of copy_store_tasks(). */
typedef struct TaskBuilder
{
	Job *job;
	CopyPlan *plan;
	const char *fencing_sql; /* see fence_new_tables_sql() */
	int ntables;
	TableWork *tables; /* by table_no - 1 */

	/* The task of statements that plan_schema_tasks.c is filling. */
	CopyStage stage;
	StringInfoData sql;
	int entries;		 /* how many it has so far */
	List *relations;	 /* the names of those that it creates */
	bool stage_has_task; /* is there an earlier task of this stage to chain it to? */
} TaskBuilder;

/* plan_table_work.c */
extern bool table_work_is_small(const TableWork *work);
extern TableWork *table_work_of(const DumpEntry *entry);
extern void table_work_gather(TaskBuilder *builder);

/* plan_schema_tasks.c */
extern void tasks_add_schema(TaskBuilder *builder, int workers);
extern void tasks_add_constraints(TaskBuilder *builder);
extern void tasks_add_finish(TaskBuilder *builder);

/* plan_row_tasks.c */
extern List *tasks_pieces_to_load(const TaskBuilder *builder, List *planned);
extern void tasks_add_rows(TaskBuilder *builder, List *pieces);
extern void tasks_add_statistics(TaskBuilder *builder);

#endif /* TANDEM_COPY_PLAN_TASKS_H */
