/*-------------------------------------------------------------------------
 * node.h
 *	  A node: a named database, and the calling role's way into it.
 *
 * This folder is the library through which everything else reaches other databases.  Each of
 * its modules has a public header:
 *
 *	node.h				look up a node (node.c); add, alter and drop one (node_commands.c)
 *	remote.h			connect, and run statements
 *	pgbouncer.h			pause and redirect a PgBouncer through its admin console
 *	shared_remote.h		share one connection among fibers
 *	blockers.h			name the sessions that block a connection
 *	silence.h			give up a connection that has gone silent
 *	default_settings.h	run the user's SQL under the node's own settings
 *	table.h				describe tables (table.c), and select them by patterns (selection.c)
 *	pattern.h			parse those patterns
 *	snapshot.h			read a node as of one moment
 *	types.h				notice a type that was altered after a snapshot
 *	lock_capacity.h		refuse work that would fill a server's lock table
 *	ddl.h				run DDL without making the application wait or fail
 *	preflight.h			the checks that every job makes, and the pairs of tables it works on
 *	hash_tree.h			partitioned tables that divide their rows differently on two nodes
 *	deferrable.h		enforce deferrable constraints under the replica role
 *	fence_objects.h		recognize the triggers of fences, and add them to new tables
 *	change.h			a change to a row
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_H
#define TANDEM_NODE_H

#include "foreign/foreign.h"
#include "lib/stringinfo.h"

#include "base/options.h"

/* This node always exists.  It is the database that holds the extension. */
#define LOCAL_NODE "local"

/* The name of our foreign-data wrapper. */
#define WRAPPER_NAME "tandem"

#define DEFAULT_CONNECT_TIMEOUT_S 10

/* All that it takes to connect to a node as the role that looked it up. */
typedef struct NodeInfo
{
	char *name;
	char *external_id;		/* what routers know it by; its name, unless one was given */
	char *node_group;		/* the group whose routers and mappings it obeys, or NULL */
	List *options;			/* libpq's options as DefElem, secrets included */
	bool password_required; /* must the role log in by a password of its own? */
	bool uncommitted;		/* did the current transaction change it? */
} NodeInfo;

extern NodeInfo *node_lookup(const char *name);
extern NodeInfo *node_lookup_in_xact(const char *name);

extern bool libpq_option_is_secret(const char *keyword);
extern void conninfo_append(StringInfo conninfo, const char *keyword, const char *value);

/*
 * drop_node() asks each of these callbacks whether the node is in use.  One returns what is
 * using it, such as "job 7", or NULL.
 */
typedef char *(*NodeUsageCallback)(const char *name);
extern void node_register_usage_callback(NodeUsageCallback callback);

/* drop_node() calls this for a node that is about to be dropped, while it can still be reached. */
extern void (*node_drop_hook)(const char *name);

#endif /* TANDEM_NODE_H */
