/*-------------------------------------------------------------------------
 * node.h
 *	  A node: a named database, and the calling role's way into it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_H
#define TANDEM_NODE_H

#include "foreign/foreign.h"
#include "lib/stringinfo.h"

#include "base/options.h"

#define LOCAL_NODE "local"
#define WRAPPER_NAME "tandem"

#define DEFAULT_CONNECT_TIMEOUT_S 10

/* Each role keeps its settings for the local node in a server of its own. */
#define LOCAL_SERVER_PREFIX "local:"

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

/* For node_commands.c, which writes what node.c reads. */
extern char *node_server_name(const char *name);
extern ForeignServer *node_server(const char *name, bool missing_ok);
extern bool server_is_ours(const ForeignServer *server);
extern bool libpq_option_exists(const char *keyword);
extern bool libpq_option_is_secret(const char *keyword);
extern void conninfo_append(StringInfo conninfo, const char *keyword, const char *value);

/* Higher layers say what is using a node, such as "job 7", or return NULL. */
typedef char *(*NodeUsageCallback)(const char *name);
extern void node_register_usage_callback(NodeUsageCallback callback);

/* Called for a node that is about to be dropped, while it can still be reached. */
extern void (*node_drop_hook)(const char *name);

#endif /* TANDEM_NODE_H */
