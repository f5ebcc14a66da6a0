/*-------------------------------------------------------------------------
 * plan.h
 *	  The plan of a new copy: what to create, to empty and to load.
 *
 * The plan lives only in memory.  copy_store_tasks() turns it into tasks, which are all that a
 * resumed job has of it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_PLAN_H
#define TANDEM_COPY_PLAN_H

#include "copy/copy.h"
#include "copy/dump.h"
#include "schema/schema.h"

/* A transaction holds a lock on each object that it creates, so it creates no more than this. */
#define ENTRIES_PER_TASK 200

struct CopyPlan
{
	Preflight *preflight;

	/* The job's options, and what follows from them. */
	List *options;
	IfExists if_exists;
	bool owners; /* are ownership and grants copied? */
	bool without_large_objects;

	/* The schema. */
	List *entries;		 /* DumpEntry, in the dump's order; NIL if the schema is not copied */
	struct HTAB *by_oid; /* see copy_plan_entry() */
	List *relaxing;		 /* statements that let new tables do without their excluded columns */
	bool left_out_self;	 /* must the user be told that pg_tandem itself is not copied? */

	/* For IF_EXISTS_REPLACE; see plan_replace.c. */
	SchemaPlan *definitions; /* how the target's existing objects change */
	bool replaces_enums;	 /* is an enum that gains a label created anew? */
	List *replacing;		 /* statements that follow empty_sql in its transaction */
	List *restoring;		 /* statements that bring back what is suspended during the load */
	List *refreshes;		 /* a SchemaStep for each materialized view to be filled again */

	/* The data. */
	List *emptied;		 /* the TableInfo of each table of the target that empty_sql is for */
	List *key_checks;	 /* for each pair, statements that check its deferrable keys, or NULL */
	char *empty_sql;	 /* empties the target's existing tables, or NULL */
	List *object_ranges; /* a condition for each task of large objects */
	int64 object_bytes;	 /* about how much space the large objects take */
};

/* plan_dump.c */
extern PGresult *copy_query_quoting_all(Remote *source, const char *sql, int nparams,
										const char *const *params);
extern DumpEntry *copy_plan_entry(const CopyPlan *plan, Oid catalog, Oid oid);
extern void copy_plan_created_objects(const CopyPlan *plan, char **catalog_array, char **oid_array);
extern void copy_plan_read_schema(CopyPlan *plan);
extern void copy_plan_find_existing(CopyPlan *plan);

/* plan_choose.c */
extern void copy_plan_choose_entries(CopyPlan *plan);

/* plan_excluded_columns.c */
extern void copy_plan_excluded_columns(CopyPlan *plan);

/* plan_default_privileges.c */
extern void copy_plan_default_privileges(CopyPlan *plan);

/* plan_broken_keys.c */
extern void copy_plan_broken_keys(CopyPlan *plan);

/* plan_truncate.c */
extern void copy_plan_truncate(CopyPlan *plan, List *existing);

/* plan_replace.c */
extern void copy_plan_definitions(CopyPlan *plan);
extern void copy_rehearse_replace(CopyPlan *plan);

/* plan_suspensions.c */
extern List *copy_plan_suspensions(CopyPlan *plan);

/* plan_table_work.c */
extern void copy_plan_key_checks(CopyPlan *plan);

/* plan_hash_trees.c */
extern List *copy_plan_early_attachments(const CopyPlan *plan);

/* plan_tasks.c */
extern void copy_store_tasks(Job *job, CopyPlan *plan);

#endif /* TANDEM_COPY_PLAN_H */
