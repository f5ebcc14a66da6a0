/*-------------------------------------------------------------------------
 * table_checks.h
 *	  Find the tables that cannot be compared.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPARE_TABLE_CHECKS_H
#define TANDEM_COMPARE_TABLE_CHECKS_H

#include "compare/compare.h"

extern void compare_merge_hash_trees(Preflight *preflight);
extern void compare_check_pairs(Preflight *preflight);
extern List *compare_find_target_only_tables(Preflight *preflight);

#endif /* TANDEM_COMPARE_TABLE_CHECKS_H */
