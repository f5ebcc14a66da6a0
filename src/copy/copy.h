/*-------------------------------------------------------------------------
 * copy.h
 *	  The copy job.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_H
#define TANDEM_COPY_H

#include "copy/dump.h"
#include "job/job.h"
#include "node/default_settings.h"

/* Unfinished jobs hold these numbers, and must resume after an upgrade: never change one. */
typedef enum CopyStage
{
	STAGE_HEAD = 1,		   /* in a schema of many tables: what comes before the first, in order */
	STAGE_TABLES = 2,	   /* those of them that need nothing more */
	STAGE_SCHEMA = 3,	   /* all else that must be there before the rows, in order */
	STAGE_ROWS = 4,		   /* rows, large objects, and each table's indexes */
	STAGE_CONSTRAINTS = 5, /* the rest of the schema up to its last foreign key, in order */
	STAGE_VALIDATE = 6,	   /* foreign keys of big tables */
	STAGE_FINISH = 7,	   /* the rest of the schema, grants, materialized views, in order */
	STAGE_STATISTICS = 8   /* those that depend on more than their own table */
} CopyStage;

/*
 * Tasks of these phases carry data.  A task of rows has "flag" set if it is the
 * only one of a table that the job created, and runs its "sql" after the rows.
 *
 * Any other task only runs its "sql" on the target.  If it has a "label", it
 * may fail, and what the label names is then reported as left out.
 *
 * Phases are stored too, so their texts must not change either.
 */
#define PHASE_ROWS "rows"
#define PHASE_LARGE_OBJECTS "large objects"
#define PHASE_VIEWS "materialized views"

/* pg_dump's statements must be parsed as they were printed, so they keep this much pinned. */
#define KEEP_FOR_DUMP (KEEP_INPUT | KEEP_MONEY | KEEP_NAMES | KEEP_ROW_SECURITY)

/* A transaction holds a lock on each object that it creates, so it creates no more than this. */
#define ENTRIES_PER_TASK 200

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
	List *relaxing;		 /* statements that let created tables do without their excluded columns */
	List *object_ranges; /* predicates that divide the large objects */
	int64 object_bytes;
	bool left_out_ours; /* does the source have pg_tandem? */
} CopyPlan;

extern const JobKind copy_kind;

/* check.c */
extern CopyPlan *copy_check(Preflight *preflight, List *options);
extern bool copy_may_delete(List *options);
extern void copy_check_pairs(Preflight *preflight, List *pairs);

/* existing.c */
extern bool target_has_other_rows(Preflight *preflight);
extern bool labels_include(const List *labels, const char *label);
extern void existing_check(CopyPlan *plan);
extern List *pairs_with_rows(Remote *target, List *pairs);
extern bool trigger_may_fill(Remote *target, const TableInfo *table);

/* values.c */
extern void values_check(Preflight *preflight);

/* database.c */
extern void database_check(Preflight *preflight);
extern void database_report(Job *job, bool grants);

/* schema.c */
extern void schema_read(CopyPlan *plan);
extern DumpEntry *schema_entry(const CopyPlan *plan, Oid catalog, Oid oid);
extern PGresult *query_quoting_all(Remote *source, const char *sql, int nparams,
								   const char *const *params);

/* choose.c */
extern void schema_choose(CopyPlan *plan);

/* needs.c */
extern void schema_check_needs(CopyPlan *plan);

/* rehearse.c */
extern void schema_rehearse(CopyPlan *plan);

/* grants.c */
extern void grants_check_existing(CopyPlan *plan);
extern void grants_undo_defaults(CopyPlan *plan);

/* excluded.c */
extern void excluded_columns_relax(CopyPlan *plan);

/* keys.c */
extern void keys_check(CopyPlan *plan, List *options);
extern List *keys_in_doubt(Preflight *preflight, bool deletes);
extern List *keys_deferrable_checks(Preflight *preflight);
extern void keys_verify(Job *job, List *keys);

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
extern void copy_markers_forget_created(const Job *job, Remote *target);
extern void markers_check_unfinished(Preflight *preflight);
extern bool markers_show_crash(Job *job);
extern void markers_check_kept(Job *job);
extern bool markers_exist(const Job *job, Remote *target);
extern void copy_markers_drop(Job *job);
extern void markers_abandon(const Job *job, Remote *target);
extern void marker_begin(Worker *worker, const Task *task, const char *sql);
extern bool marker_is_new(Worker *worker, Task *task, const PGresult *result);
extern void marker_commit(Worker *worker, const Task *task, const char *sql);

/* rows.c */
extern void copy_rows(Worker *worker, Task *task);

/* largeobjects.c */
extern bool large_objects_are_skipped(const Preflight *preflight, List *options);
extern void large_objects_check(CopyPlan *plan);
extern void copy_large_objects(Worker *worker, Task *task);
extern void large_objects_resume(Job *job);

/* large_object_sync.c */
extern void large_object_sync_record_load(const Job *job, Remote *target, const char *token);

/* sequences.c.  What is known of the target's rows decides which sequences may move back. */
typedef enum TargetRows
{
	TARGET_ROWS_APPENDED,	/* the source's were added to others, so none may */
	TARGET_ROWS_UNVERIFIED, /* they should be the source's, so one that cycles may follow it round */
	TARGET_ROWS_EQUAL		/* they are the source's */
} TargetRows;

extern void copy_check_sequences(Preflight *preflight);
extern void copy_sequences(Preflight *preflight, TargetRows rows, const char *created);

/* resume.c */
extern void copy_check_repeated_append(Preflight *preflight);
extern void copy_resume(Job *job);
extern void copy_check_created_tables(Job *job);

#include "copy/append.h"
#include "copy/largeobjects.h"

#endif /* TANDEM_COPY_H */
