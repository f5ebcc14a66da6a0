/*-------------------------------------------------------------------------
 * target_tables.h
 *	  Ask the target what its tables hold.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_TARGET_TABLES_H
#define TANDEM_COPY_TARGET_TABLES_H

#include "node/preflight.h"

extern List *copy_pairs_with_rows(Remote *target, List *pairs);
extern bool copy_target_has_other_rows(Preflight *preflight);
extern bool copy_trigger_may_fill(Remote *target, const TableInfo *table);

#endif /* TANDEM_COPY_TARGET_TABLES_H */
