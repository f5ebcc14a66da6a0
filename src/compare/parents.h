/*-------------------------------------------------------------------------
 * parents.h
 *	  Find the tables that have other parents or partition bounds on the two nodes.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPARE_PARENTS_H
#define TANDEM_COMPARE_PARENTS_H

#include "compare/compare.h"

extern List *compare_find_other_parents(Preflight *preflight, List *target_only);

#endif /* TANDEM_COMPARE_PARENTS_H */
