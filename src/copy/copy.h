/*-------------------------------------------------------------------------
 * copy.h
 *	  The copy job.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_H
#define TANDEM_COPY_H

#include "copy/dump.h"
#include "job/job.h"

typedef enum CopyStage
{
	STAGE_HEAD = 1,	   /* in a schema of many tables: what comes before the first, in order */
	STAGE_TABLES,	   /* those of them that need nothing more */
	STAGE_SCHEMA,	   /* all else that must be there before the rows, in order */
	STAGE_ROWS,		   /* rows, large objects, and each table's indexes */
	STAGE_CONSTRAINTS, /* the rest of the schema up to its last foreign key, in order */
	STAGE_VALIDATE,	   /* foreign keys of big tables */
	STAGE_FINISH,	   /* the rest of the schema, grants, materialized views, in order */
	STAGE_STATISTICS   /* those that depend on more than their own table */
} CopyStage;

/*
 * Tasks of these phases carry data.  A task of rows has "flag" set if it is the
 * only one of a table that the job created, and runs its "sql" after the rows.
 *
 * Any other task only runs its "sql" on the target.  If it has a "label", it
 * may fail, and what the label names is then reported as left out.
 */
#define PHASE_ROWS "rows"
#define PHASE_LARGE_OBJECTS "large objects"

/* Below this, a table with its indexes and statistics is one task and one commit. */
#define SMALL_TABLE_BYTES (INT64CONST(8) * 1024 * 1024)

/* Job options that one run leaves for the next. */
#define OPTION_MIXED "mixed"	   /* the target holds rows of more than one snapshot */
#define OPTION_COMPLETE "complete" /* only the markers are left to drop */

/* What preflight works out for a new copy. */
typedef struct CopyPlan
{
	Preflight *preflight;
	IfExists if_exists;
	bool owners;
	bool without_large_objects;
	List *entries;		 /* DumpEntry; NIL if the schema is not copied */
	struct HTAB *by_oid; /* see schema_entry() */
	char *empty_sql;	 /* empties the target's tables, or NULL */
	List *object_ranges; /* predicates that divide the large objects */
	int64 object_bytes;
	bool left_out_ours; /* does the source have pg_tandem? */
} CopyPlan;

extern const JobKind copy_kind;

/* check.c */
extern CopyPlan *copy_check(Preflight *preflight, List *options);
extern void copy_check_pairs(Preflight *preflight, List *pairs);

/* existing.c */
extern void existing_check(CopyPlan *plan);
extern List *pairs_with_rows(Remote *target, List *pairs);

/* database.c */
extern void database_check(Preflight *preflight);
extern void database_report(Job *job, bool grants);

/* schema.c */
extern void schema_read(CopyPlan *plan);
extern DumpEntry *schema_entry(const CopyPlan *plan, Oid catalog, Oid oid);

/* choose.c */
extern void schema_choose(CopyPlan *plan);

/* needs.c */
extern void schema_check_needs(CopyPlan *plan);

/* room.c */
extern void room_for_dump(Preflight *preflight);
extern void room_for_truncation(Preflight *preflight, List *tables);
extern void room_for_partitions(CopyPlan *plan, int workers);

/* tasks.c */
extern void copy_store_tasks(Job *job, CopyPlan *plan);

/* marker.c */
extern char *marker_table(const Job *job);
extern void markers_create(Job *job, bool has_unlogged);
extern char *marker_created_sql(const Job *job, int task_number, List *names);
extern char *markers_created_sequences(Job *job);
extern void markers_forget_created(const Job *job, Remote *target);
extern void markers_check_unfinished(Preflight *preflight);
extern bool markers_show_crash(Job *job);
extern void markers_check_kept(Job *job);
extern bool markers_exist(const Job *job, Remote *target);
extern void markers_drop(Job *job);
extern void markers_abandon(const Job *job, Remote *target);
extern void marker_begin(Worker *worker, const Task *task, const char *sql);
extern bool marker_is_new(Worker *worker, Task *task, const PGresult *result);
extern void marker_commit(Worker *worker, const Task *task, const char *sql);

/* rows.c */
extern void copy_rows(Worker *worker, Task *task);

/* largeobjects.c */
extern void large_objects_check(CopyPlan *plan);
extern void copy_large_objects(Worker *worker, Task *task);
extern void large_objects_level(Preflight *sides, bool owners, void (*meanwhile)(void *arg), void *arg);

/* sequences.c */
extern void sequences_check(Preflight *preflight, bool append);
extern void sequences_copy(Preflight *preflight, bool append, const char *created);

/* resume.c */
extern void copy_resume(Job *job);
extern void copy_check_created_tables(Job *job);

#endif /* TANDEM_COPY_H */
