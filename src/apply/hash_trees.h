/*-------------------------------------------------------------------------
 * hash_trees.h
 *	  Apply the changes of partitions whose rows are in others on the target.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_APPLY_HASH_TREES_H
#define TANDEM_APPLY_HASH_TREES_H

#include "apply/apply.h"

extern TableInfo *applier_written_table(Applier *applier, const ChangeTable *source,
										TableInfo *namesake);
extern bool applier_leave_truncated(Applier *applier, List *changes, const char *token);

#endif /* TANDEM_APPLY_HASH_TREES_H */
