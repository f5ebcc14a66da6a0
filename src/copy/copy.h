/*-------------------------------------------------------------------------
 * copy.h
 *	  Copy the schema, rows, large objects and sequences of one node to another.
 *
 * A copy is checked, then planned as tasks, then run, and the name of a file says which of these it
 * is for.  Start with preflight.c, plan_tasks.c and run_job.c, which call the others in order.
 *
 *	copy.c              tandem.copy(), and the JobKind
 *	preflight.c         calls the checks and builds the CopyPlan
 *	check_*.c           check one subject each, add findings, and commit nothing
 *	plan_*.c            decide what to create and to empty; plan_*tasks.c make the tasks
 *	run_*.c             write to the target, in the coordinator or in a worker
 *
 * The other files serve more than one of these phases:
 *
 *	dump*.c             run pg_dump and pg_restore, and parse the script into entries
 *	markers.c           the record, on the target, of the tasks that are done
 *	options.c           what the job's options mean
 *	target_tables.c     what the target's tables hold
 *	foreign_keys.c      the foreign keys that a load may break
 *	sequences.c         which sequence of the target stands for which of the source
 *	large_objects.c     the transfer of large objects
 *
 * An "entry" is one item of pg_dump's table of contents, such as a table, an index or a grant
 * (dump.h).  A "marker" is the row that a task commits on the target together with its work.  To
 * "resync" a table is to compare and repair it in place of loading it.  A session has the "replica
 * role" if its session_replication_role is "replica", under which ordinary triggers do not fire and
 * foreign keys are not checked.  In code that looks at both nodes, a variable "ours" is about the
 * source and "theirs" about the target.  A "rehearsal" is a transaction of preflight on the target,
 * in which the definitions are replaced for the time of the checks (plan_replace.c).
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_H
#define TANDEM_COPY_H

#include "job/job.h"

/*
 * The job option that names, in an array literal, the tables to resync.  Unfinished jobs of earlier
 * versions have it stored, so its text must not change.
 */
#define OPTION_RESYNC "level"

/*
 * These two options of a stream's load are not stored.  The first says that the stream's passes
 * create the definitions.  The second names the tables that wait for a later load, which is to
 * verify their foreign keys.
 */
#define OPTION_FOLLOWS_DDL "follows_ddl"
#define OPTION_AWAITED "awaited"

/* A condition on the table "c" of pg_class: does no other object depend on it or on its parts? */
#define TABLE_IS_UNNEEDED_SQL                                                              \
	"NOT c.relhassubclass AND NOT EXISTS (SELECT FROM pg_depend d WHERE deptype = 'n'"     \
	" AND refclassid IN (c.tableoid, 'pg_type'::regclass) AND refobjid = ANY (ARRAY("      \
	"  SELECT objid FROM pg_depend WHERE (refclassid, refobjid) = (c.tableoid, c.oid)"     \
	"  UNION SELECT typarray FROM pg_type WHERE oid = c.reltype) || c.oid)"                \
	" AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid) = (d.classid, d.objid)" \
	"  AND refobjid = c.oid AND deptype IN ('a', 'i')))"

/* What preflight works out for a new copy.  It is opaque outside this folder. */
typedef struct CopyPlan CopyPlan;

/* What is known of the target's rows, which decides whether its sequences may move back. */
typedef enum TargetRows
{
	TARGET_ROWS_APPENDED,	/* the source's rows were added to others, so none may */
	TARGET_ROWS_UNVERIFIED, /* they should be the source's; a cycling sequence may wrap around */
	TARGET_ROWS_EQUAL		/* they are the source's */
} TargetRows;

/* The state of bringing a destination's large objects up to date.  Zero it before use. */
typedef struct LargeObjectSync
{
	/* Given by the caller. */
	Preflight *sides;  /* the connections to both nodes, and the tables */
	const char *token; /* the destination's */
	bool owners;	   /* are owners and grants copied too? */

	/* This is called with "arg" between batches, and may raise an error to stop the work. */
	void (*between_steps)(void *arg);
	void *arg;

	/* Set by large_object_sync_prepare(). */
	char *record;	 /* the target's table that lists the objects which we copied, or NULL */
	List *to_copy;	 /* the OIDs of those that are missing or differ on the target */
	List *to_unlink; /* the OIDs of recorded ones that the source no longer has */
} LargeObjectSync;

/* copy.c */
extern const JobKind copy_kind;

/* preflight.c */
extern CopyPlan *copy_check(Preflight *preflight, List *options);

/* check_columns.c */
extern void copy_check_pairs(Preflight *preflight, List *pairs);

/* check_generated.c */
extern void copy_check_generated_columns(Preflight *preflight);

/* check_other_jobs.c */
extern void copy_check_not_appended_to(Job *job);

/* check_sequences.c */
extern void copy_check_sequences(Preflight *preflight);

/* markers.c */
extern void copy_markers_forget_created(const Job *job, Remote *target);
extern void copy_markers_drop(Job *job);

/* run_large_object_sync.c */
extern void large_object_sync_record_load(const Job *job, Remote *target, const char *token);
extern void large_object_sync_copy_record(Remote *from, const char *from_token, Remote *to,
										  const char *to_token);
extern void large_object_sync_prepare(LargeObjectSync *sync);
extern void large_object_sync_apply(LargeObjectSync *sync);

/* run_sequences.c */
extern void copy_sequences(Preflight *preflight, List *sequences, TargetRows rows);

/* run_wind_up.c */
extern void copy_wind_up(Job *job, const char *token);
extern void copy_discard_plan(Job *job);

/* sequences.c */
extern List *sequences_list(Preflight *preflight, const char *created);
extern List *sequences_list_unowned(const Preflight *preflight, List *listed);

/* target_tables.c */
extern List *copy_pairs_maybe_with_rows(Remote *target, List *pairs);

#endif /* TANDEM_COPY_H */
