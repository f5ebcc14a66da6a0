/*-------------------------------------------------------------------------
 * preflight_internal.h
 *	  The steps of a preflight that are in other files than preflight.c.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_PREFLIGHT_INTERNAL_H
#define TANDEM_NODE_PREFLIGHT_INTERNAL_H

#include "node/preflight.h"

/* hash_tree.c */
extern void hash_trees_find(Preflight *preflight);

/* preflight_access.c */
extern void preflight_lock_tables(Preflight *preflight, bool on_target);

#endif /* TANDEM_NODE_PREFLIGHT_INTERNAL_H */
