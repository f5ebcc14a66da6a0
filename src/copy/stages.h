/*-------------------------------------------------------------------------
 * stages.h
 *	  The stages of a copy job, and the kinds of task in them.
 *
 * Unfinished jobs have these numbers and texts in their stored tasks, and must be able to resume
 * after an upgrade.  Never change one.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_STAGES_H
#define TANDEM_COPY_STAGES_H

#include "node/default_settings.h"

/*
 * A task starts only when all tasks of earlier stages are done.  The first two stages are used only
 * for a schema with many tables that are independent of each other, except that the task which
 * replaces definitions comes first in STAGE_HEAD.
 */
typedef enum CopyStage
{
	STAGE_HEAD = 1,		   /* the entries before the first independent table, in order */
	STAGE_TABLES = 2,	   /* the independent tables that need nothing more, in parallel */
	STAGE_SCHEMA = 3,	   /* all else that must be there before the rows, in order */
	STAGE_ROWS = 4,		   /* rows, large objects, and each table's indexes, in parallel */
	STAGE_CONSTRAINTS = 5, /* the rest of the schema up to its last foreign key, in order */
	STAGE_VALIDATE = 6,	   /* the validation of large tables' foreign keys, in parallel */
	STAGE_FINISH = 7,	   /* the rest of the schema, grants, materialized views, in order */
	STAGE_STATISTICS = 8   /* ANALYZE that depends on more than one table's rows, in parallel */
} CopyStage;

/*
 * The phase of a task says how it is run.
 *
 * Tasks of PHASE_ROWS and PHASE_LARGE_OBJECTS carry the data that meets their "predicate".  A task
 * of rows has "flag" set if it is the only one of a table that the job created, and runs its "sql"
 * after the rows.
 *
 * Any other task only runs its "sql" on the target.  If it has a "label", it may fail, and what the
 * label names is then reported as left out.
 */
#define PHASE_ROWS "rows"
#define PHASE_LARGE_OBJECTS "large objects"
#define PHASE_TRUNCATE "truncate"
#define PHASE_VIEWS "materialized views"

/* pg_dump's statements must be parsed as they were printed, so these settings stay pinned. */
#define KEEP_FOR_DUMP (KEEP_INPUT | KEEP_MONEY | KEEP_NAMES | KEEP_ROW_SECURITY)

#endif /* TANDEM_COPY_STAGES_H */
