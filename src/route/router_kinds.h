/*-------------------------------------------------------------------------
 * router_kinds.h
 *	  The kinds of router. route.h gives the steps for adding one.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_ROUTE_ROUTER_KINDS_H
#define TANDEM_ROUTE_ROUTER_KINDS_H

/* Each kind is made by the SQL function tandem.route_by_KIND().  A row goes ... */
typedef enum RouterKind
{
	ROUTER_COLUMN,	 /* to the node that one of its columns names */
	ROUTER_FILTER,	 /* to every node for which a condition holds */
	ROUTER_LOOKUP,	 /* to the nodes that another table lists for one of its values */
	ROUTER_PARENT,	 /* wherever its parent row goes */
	ROUTER_QUERY,	 /* to the ids that a query returns */
	ROUTER_FUNCTION, /* to the ids that a function of the source returns */
	NUM_ROUTER_KINDS
} RouterKind;

/* How the rest of this folder must treat a kind of router. */
typedef struct RouterKindInfo
{
	/* The value of tandem.router.kind.  It is stored, so it must never change. */
	const char *name;

	/*
	 * Is part of the condition the user's own SQL?  That must run under the source's own settings,
	 * unless its value cannot depend on them.
	 */
	bool has_user_sql;

	/*
	 * Does it store no condition, and send a row wherever its row of the input table goes?  The
	 * condition is then built from that table's each time that it is needed (routing.c).
	 */
	bool follows_parent;
} RouterKindInfo;

extern const RouterKindInfo router_kinds[];

extern RouterKind router_kind_by_name(const char *name);

#endif /* TANDEM_ROUTE_ROUTER_KINDS_H */
