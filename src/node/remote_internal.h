/*-------------------------------------------------------------------------
 * remote_internal.h
 *	  What the files behind remote.h share among themselves.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_REMOTE_INTERNAL_H
#define TANDEM_NODE_REMOTE_INTERNAL_H

#include "node/remote.h"

/* The FROM and WHERE clauses that find the session with a given pid, unless it is our own. */
#define SESSION_WITH_PID_SQL " FROM pg_stat_activity WHERE pid = %d AND pid <> pg_backend_pid()"

/* Terminates that session if it is ours.  The pid alone may have passed to somebody else. */
#define TERMINATE_SESSION_SQL                               \
	"SELECT pg_terminate_backend(pid)" SESSION_WITH_PID_SQL \
	" AND application_name = current_setting('application_name')"

/*
 * An expression that describes the process "p.pid" for a message.  Its statement is left out,
 * since that may hold a password.
 */
#define DESCRIBE_PROCESS_SQL                                                             \
	"CASE WHEN coalesce(p.pid, 0) = 0 THEN 'a prepared transaction'"                     \
	" ELSE format('process %s (%s)', p.pid, (SELECT concat_ws(', ', 'role ' || usename," \
	"  nullif(application_name, ''), state) FROM pg_stat_activity a WHERE a.pid = p.pid)) END"

/* session.c */
extern Remote *session_log_in(const NodeInfo *node, bool is_target);

/* pinned_settings.c */
extern bool pin_session_settings(Remote *remote, bool writes, bool check_for_pooler);
extern void pin_replica_role(Remote *remote);

/* default_settings.c */
extern char *default_settings_query(void);
extern void default_settings_remember(Remote *remote, const PGresult *result);

/* pooler.c */
extern bool pooler_is_evident(const Remote *remote);
extern char *pooler_guard_sql(const Remote *remote);
extern void pooler_require_session_mode(Remote *remote, Remote *other);

/* probe.c */
extern PGresult *probe_try(Remote *probe, const char *sql);
extern PGresult *probe_try_within(Remote *probe, const char *sql, int64 timeout_ms);

/* connection.c */
extern Remote *connection_start(const NodeInfo *node);
extern const char *connection_complete(Remote *remote, int timeout_s);
extern int node_connect_timeout(const NodeInfo *node);
extern NodeInfo *node_as_replica(const NodeInfo *node);

/* hosts.c */
extern char *connection_endpoint(const PGconn *conn);
extern List *conninfo_split_list(const char *list);

/* cancel.c */
extern void remote_cancel(Remote *remote);

/* result.c */
extern void remote_begin_statement(Remote *remote, const char *sql);
extern PGresult *remote_take_result(Remote *remote);
extern PGresult *remote_connection_failure(Remote *remote);

#endif /* TANDEM_NODE_REMOTE_INTERNAL_H */
