/*-------------------------------------------------------------------------
 * locks.h
 *	  Refuse work that would fill a server's lock table.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_LOCKS_H
#define TANDEM_LOCKS_H

#include "node/table.h"

/*
 * Raise an error unless the node has room for one more session to lock these
 * tables, and so many other objects.  "purpose" follows "too few locks to".
 */
extern void locks_require_room(Remote *remote, List *tables, int64 others, const char *purpose);

#endif /* TANDEM_LOCKS_H */
