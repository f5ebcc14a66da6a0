/*-------------------------------------------------------------------------
 * lock_capacity.h
 *	  Refuse work that would fill a server's lock table.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_LOCK_CAPACITY_H
#define TANDEM_NODE_LOCK_CAPACITY_H

#include "node/table.h"

extern void lock_capacity_require(Remote *remote, List *tables, int64 others, const char *purpose);

#endif /* TANDEM_NODE_LOCK_CAPACITY_H */
