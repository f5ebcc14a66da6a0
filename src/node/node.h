/*-------------------------------------------------------------------------
 * node.h
 *	  A node: a named database, and the calling role's way into it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_H
#define TANDEM_NODE_H

#include "nodes/pg_list.h"

#define LOCAL_NODE "local"

typedef struct NodeInfo
{
	char *name;
	char *external_id;
	char *node_group;		/* or NULL */
	List *options;			/* libpq's options as DefElem, secrets included */
	bool password_required; /* may the server's own credentials not be used? */
	bool uncommitted;		/* did the current transaction change it? */
} NodeInfo;

/* Needs a transaction.  Raises an error unless the calling role may use the node. */
extern NodeInfo *node_lookup(const char *name);
extern char *node_server_name(const char *name);

/* Higher layers say what is using a node, such as "job 7", or return NULL. */
typedef char *(*NodeUserCallback)(const char *name);
extern void node_register_user(NodeUserCallback callback);

#endif /* TANDEM_NODE_H */
