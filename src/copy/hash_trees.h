/*-------------------------------------------------------------------------
 * hash_trees.h
 *	  Copy partitions whose rows go to others on the target.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_HASH_TREES_H
#define TANDEM_COPY_HASH_TREES_H

#include "copy/copy.h"
#include "node/hash_tree.h"

extern void hash_trees_check(Preflight *preflight, bool streamed);
extern List *hash_trees_early_entries(const CopyPlan *plan);
extern char *hash_tree_tasks_to_undo(const Job *job, const HashTree *tree);

#endif /* TANDEM_COPY_HASH_TREES_H */
