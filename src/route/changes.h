/*-------------------------------------------------------------------------
 * changes.h
 *	  Turn a source's changes into those that one node is to get.
 *
 * A table whose routers read only the row is replayed: the old and the new row are
 * each tested, and a row that crosses the line becomes an insert or a delete.
 *
 * Any other table converges.  Its changes, and those of its parent and lookup
 * tables, only say which keys to look at; the rows are read from the source as they
 * are now, and the node is made to match.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_CHANGES_H
#define TANDEM_CHANGES_H

#include "node/change.h"
#include "route/route.h"

typedef struct ChangeRouter ChangeRouter;

/* Does the node follow this table, which is as the node gets it under the routing with this signature? */
typedef bool (*FollowsTable)(void *arg, const ChangeTable *table, Oid signature);

typedef struct ChangeRouterCallbacks
{
	FollowsTable follows;

	/* The source's catalog is no longer the routing's.  This must end the session. */
	void (*start_over)(void *arg);

	/* These tables need a resync.  This must end the session if the node follows any of them. */
	void (*give_up)(void *arg, List *oids);
	void *arg;
} ChangeRouterCallbacks;

extern ChangeRouter *change_router_create(Routing *routing, const NodeInfo *source, const ChangeRouterCallbacks *calls);
extern void change_router_reset_tables(ChangeRouter *router);
extern void change_router_idle(ChangeRouter *router);
extern bool change_router_needs_change(ChangeRouter *router, const Change *change);
extern void change_router_note_transaction(ChangeRouter *router, TransactionId xid);

/*
 * change_router_begin() gives the first of the node's changes for some of the source's,
 * and change_router_next() more, until it gives NIL.  The first last until the next
 * change_router_begin(); the others are in the current memory context.
 *
 * A row of the present may have a unique value that an outdated row still holds on
 * the node.  With "make_room", that row is deleted first; its own change, which is
 * yet to come, brings it back.  No foreign key may act on the node then.
 *
 * Given an exported snapshot that shows all the changes, rows are read as of that,
 * as long as it can be done, so that the node does not get ahead of it.
 */
extern List *change_router_begin(ChangeRouter *router, List *changes, bool make_room, const char *snapshot);
extern List *change_router_next(ChangeRouter *router);
extern bool change_router_has_more(const ChangeRouter *router); /* if not, change_router_next() would give NIL */
extern void change_router_end(ChangeRouter *router);

#endif /* TANDEM_CHANGES_H */
