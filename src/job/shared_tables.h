/*-------------------------------------------------------------------------
 * shared_tables.h
 *	  Know which tables of a target hold rows that are not ours.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SHARED_TABLES_H
#define TANDEM_SHARED_TABLES_H

#include "node/preflight.h"

/* Tables are given by their names on the target, as canonical_name() writes them. */
extern void shared_tables_add(Remote *target, List *names);
extern void shared_tables_remove(Remote *target, List *names);
extern bool shared_tables_exist(void);
extern List *shared_tables_among(Remote *target, List *names);
extern void shared_tables_forget_node(const char *node);

/* Those of some pairs whose table on the target is shared. */
extern List *shared_tables_filter_pairs(Remote *target, List *pairs);
extern List *pairs_target_names(List *pairs);

extern void shared_tables_add_error(Preflight *preflight, const char *name, const char *action,
									const char *hint);
extern void shared_tables_check_repair(Preflight *preflight, const char *compare_id);

#endif /* TANDEM_SHARED_TABLES_H */
