/*-------------------------------------------------------------------------
 * remote.h
 *	  The interruptible layer over libpq.
 *
 * A connection belongs to the memory context that was current when it was
 * opened, and a result to the one that was current when it arrived.  Resetting
 * the context releases them, so errors leak nothing and PQclear() is never
 * called; a loop of queries needs a context of its own.  Closing a connection
 * cancels what it is running.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_REMOTE_H
#define TANDEM_REMOTE_H

#include "lib/ilist.h"
#include "libpq-fe.h"

#include "node/node.h"

typedef struct Remote
{
	PGconn *conn; /* NULL once closed */
	const NodeInfo *node;
	char *endpoint;			/* which of the node's hosts it leads to; see node_at_endpoint() */
	int version;			/* as server_version_num */
	int pid;				/* of its server process */
	char *default_schemas;	/* the search path before it was pinned, as an array */
	char *own_search_path;	/* the same as a setting, with pg_catalog first */
	List *own_settings;		/* others before they were pinned; NULL for one that was as good */
	bool replica_role;		/* is session_replication_role "replica"? */
	bool began_as_replica;	/* did it ask for that on connecting?  Then so do its probes. */
	bool is_pooled;			/* does it lead through a pooler in session mode, or a like proxy? */
	bool is_standby;		/* was it one when we connected? */
	bool is_reading_holder; /* does it read for a task within the snapshot that it holds? */
	bool is_streaming;		/* then closing it is enough to end its work */
	bool is_probe;			/* does it only watch another connection? */
	bool is_silent;			/* did we give up waiting for it? */
	char *copy_row;			/* the last that was read */
	MemoryContextCallback release;
	dlist_node link;
} Remote;

/* For a script.  A role that may not change this setting can have been given it as its default. */
#define REPLICA_ROLE_SCRIPT_SQL                                                   \
	"DO $$BEGIN IF current_setting('session_replication_role') <> 'replica' THEN" \
	" SET LOCAL session_replication_role = replica; END IF; END$$"

/* connect.c */
extern const char *remote_application_name;

extern Remote *remote_connect(const NodeInfo *node);
extern Remote *remote_connect_target(const NodeInfo *node);
extern Remote *remote_connect_writer(const NodeInfo *node);
extern Remote *remote_connect_walsender(const NodeInfo *node);
extern Remote *remote_connect_probe(const Remote *watched, bool patient, bool *unanswered);
extern bool remote_is_usable(Remote *remote);
extern void remote_cancel(Remote *remote);
extern void remote_close(Remote *remote);

/* pinned_settings.c.  Its functions are for connect.c. */
extern const char remote_value_settings[];

extern bool pin_session(Remote *remote, bool writes, bool guarded);
extern bool pin_probe(Remote *probe);
extern void pin_replica_role(Remote *remote);

/* hosts.c */
extern char *connection_place(const PGconn *conn);
extern NodeInfo *node_at_endpoint(const NodeInfo *node, const char *endpoint);
extern NodeInfo *node_without_host(const NodeInfo *node, PGconn *conn);

/*
 * remote.c.  remote_exec() takes any number of statements and returns the last
 * result; remote_query() takes one, with C strings or NULL as parameters.  Both
 * raise the remote error, while the "try" forms return it.
 */
extern PGresult *remote_exec(Remote *remote, const char *sql);
extern PGresult *remote_query(Remote *remote, const char *sql, int nparams, ...);
extern PGresult *remote_query_array(Remote *remote, const char *sql, int nparams, const char *const *params);
extern PGresult *remote_try(Remote *remote, const char *sql);

/* The same in two steps, so that several nodes can work at once. */
extern void remote_send(Remote *remote, const char *sql);
extern void remote_send_query(Remote *remote, const char *sql, int nparams, const char *const *params);
extern void remote_flush(Remote *remote);
extern PGresult *remote_finish(Remote *remote);
extern PGresult *remote_try_finish(Remote *remote);
extern PGresult *remote_next_result(Remote *remote);

/* For the results of several statements that were sent as one, to save round trips. */
extern PGresult *remote_try_next(Remote *remote);
extern PGresult *remote_next(Remote *remote);
extern List *remote_finish_all(Remote *remote);

/* COPY.  After the last row, or remote_copy_end(), call remote_finish(). */
extern int remote_copy_poll(Remote *remote, char **row);
extern int remote_copy_read(Remote *remote, char **row);
extern void remote_copy_write(Remote *remote, const char *data, int length);
extern void remote_copy_end(Remote *remote);

/*
 * The longest value or COPY row that any connection has received since somebody reset this.
 * libpq's buffers never shrink, so a process that lives long reconnects after a large one.
 */
extern int remote_longest_value;

extern bool remote_failed(const PGresult *result);
extern int remote_sqlstate(const PGresult *result);
extern void remote_raise(Remote *remote, const PGresult *result) __attribute__((noreturn));
extern void remote_raise_lost(Remote *remote) __attribute__((noreturn));
extern bool sqlstate_is_transient(int sqlstate);

/* Fields of a result.  remote_text() makes a copy, and gives NULL for null. */
extern char *remote_text(const PGresult *result, int row, int column);
extern int64 remote_int(const PGresult *result, int row, int column);
extern bool remote_bool(const PGresult *result, int row, int column);

extern bool remote_can_encode(Remote *remote, const char *text);
extern void sleep_interruptibly(long milliseconds);

#endif /* TANDEM_REMOTE_H */
