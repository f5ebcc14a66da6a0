/*-------------------------------------------------------------------------
 * check.h
 *	  The checks of a copy's preflight.
 *
 * Unless its comment says otherwise, a check adds findings to the Preflight and does not raise
 * them.  copy.h declares those that other folders call.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_CHECK_H
#define TANDEM_COPY_CHECK_H

#include "copy/plan.h"

/* check_by_trial.c */
extern void copy_check_by_trial(CopyPlan *plan);

/* check_columns.c */
extern void copy_check_created_tables(Job *job);

/* check_database.c */
extern void copy_check_database_locale(Preflight *preflight);
extern void copy_report_database_settings(Job *job, bool grants);

/* check_foreign_keys.c */
extern void copy_check_foreign_keys(CopyPlan *plan, List *options);
extern void copy_check_enforced_keys(Preflight *preflight);

/* check_hash_trees.c */
extern void copy_check_hash_trees(Preflight *preflight, bool streamed);

/* check_kept_definitions.c */
extern void copy_check_lacking_parts(Preflight *preflight, List *existing, bool grants);
extern void copy_check_lacking_privileges(CopyPlan *plan);

/* check_kept_rows.c */
extern PGresult *copy_list_kept_columns(const CopyPlan *plan);
extern void copy_check_kept_columns(CopyPlan *plan, const PGresult *noted);

/* check_large_objects.c */
extern void copy_check_large_objects(CopyPlan *plan);

/* check_locks.c */
extern void copy_check_locks_for_dump(Preflight *preflight);
extern void copy_check_locks_for_truncate(Preflight *preflight, List *tables);
extern void copy_check_locks_for_partitions(CopyPlan *plan, int workers);

/* check_other_jobs.c */
extern void copy_check_unfinished_tables(Preflight *preflight);
extern void copy_check_repeated_append(Preflight *preflight);

/* check_privileges.c */
extern void copy_check_may_create_markers(CopyPlan *plan);
extern void copy_check_roles(CopyPlan *plan);
extern void copy_check_schema_privileges(CopyPlan *plan);
extern void copy_check_may_create_schemas(CopyPlan *plan);

/* check_schema.c */
extern void copy_check_schema(CopyPlan *plan);

/* check_target_tables.c */
extern void copy_check_target_tables(CopyPlan *plan);
extern void copy_check_replaced_tables(CopyPlan *plan);

/* check_unlogged.c */
extern void copy_check_unlogged_tables(CopyPlan *plan);

/* check_values.c */
extern void copy_check_values(Preflight *preflight);

#endif /* TANDEM_COPY_CHECK_H */
