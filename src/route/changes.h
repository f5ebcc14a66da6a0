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

typedef struct Router Router;

/* Does the node follow this table, which is as the node gets it under the routing with this signature? */
typedef bool (*FollowsTable)(void *arg, const ChangeTable *table, Oid signature);

typedef struct RouterCalls
{
	FollowsTable follows;

	/* The source's catalog is no longer the routing's.  This must end the session. */
	void (*start_over)(void *arg);

	/* These tables need a resync.  This must end the session if the node follows any of them. */
	void (*give_up)(void *arg, List *oids);
	void *arg;
} RouterCalls;

extern Router *router_open(Routing *routing, const NodeInfo *source, const RouterCalls *calls);
extern void router_forget_tables(Router *router);
extern void router_rest(Router *router);
extern bool router_concerns(Router *router, const Change *change);
extern void router_note_transaction(Router *router, TransactionId xid);

/*
 * router_begin() gives the first of the node's changes for some of the source's,
 * and router_next() more, until it gives NIL.  The first last until the next
 * router_begin(); the others are in the current memory context.
 *
 * A row of the present may have a unique value that an outdated row still holds on
 * the node.  With "make_room", that row is deleted first; its own change, which is
 * yet to come, brings it back.  No foreign key may act on the node then.
 *
 * Given an exported snapshot that shows all the changes, rows are read as of that,
 * as long as it can be done, so that the node does not get ahead of it.
 */
extern List *router_begin(Router *router, List *changes, bool make_room, const char *snapshot);
extern List *router_next(Router *router);
extern bool router_has_more(const Router *router); /* if not, router_next() would give NIL */
extern void router_abandon(Router *router);

#endif /* TANDEM_CHANGES_H */
