/*-------------------------------------------------------------------------
 * node_internal.h
 *	  How nodes map to foreign servers, which node.c reads and node_commands.c writes.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_NODE_INTERNAL_H
#define TANDEM_NODE_NODE_INTERNAL_H

#include "node/node.h"

/* Each role keeps its options for the local node in a server named by this and the role's name. */
#define LOCAL_SERVER_PREFIX "local:"

extern char *node_server_name(const char *name);
extern ForeignServer *node_server(const char *name, bool missing_ok);
extern bool node_name_is_reserved(const char *name);
extern bool node_name_looks_like_conninfo(const char *name);
extern bool server_is_ours(const ForeignServer *server);
extern bool libpq_option_exists(const char *keyword);

#endif /* TANDEM_NODE_NODE_INTERNAL_H */
