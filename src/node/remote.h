/*-------------------------------------------------------------------------
 * remote.h
 *	  Connect to nodes and run statements there, without ever blocking an interrupt.
 *
 * A connection belongs to the memory context that was current when it was opened, and a result
 * to the one that was current when it arrived.  Resetting the context releases them, so errors
 * leak nothing and PQclear() is never called; a loop of queries needs a context of its own.
 * Closing a connection cancels the statement that it is running.
 *
 * Every function that waits does so in wait_for_event(), so it may raise a cancel, and in a
 * fiber it lets the others run.
 *
 * The code is in layers.  Each file calls only those below it:
 *
 *	session.c			connects, checks the session and prepares it for use
 *	pinned_settings.c	gives it the settings that our statements rely on
 *	pooler.c			refuses a pooler that would share it with other clients
 *	remote.c			sends statements and waits for their results
 *	blockers.c			names the sessions that a long wait is for
 *	silence.c			gives up a connection that has gone silent
 *	probe.c				opens the second connection by which those two ask the node
 *	connection.c		opens and closes a libpq connection (with hosts.c and cancel.c)
 *	result.c			reads results, and raises their errors
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_REMOTE_H
#define TANDEM_REMOTE_H

#include "lib/ilist.h"
#include "libpq-fe.h"

#include "base/fiber.h"
#include "base/redact.h"
#include "node/node.h"

/* A connection to a node. */
typedef struct Remote
{
	PGconn *conn; /* NULL once closed */
	const NodeInfo *node;
	char *endpoint; /* the host, address and port that it leads to; see node_at_endpoint() */

	/* What we learned of the session on connecting. */
	int version;		   /* as server_version_num */
	int pid;			   /* of its server process, even behind a pooler */
	bool is_standby;	   /* was the server in recovery? */
	bool is_pooled;		   /* does it lead through a pooler in session mode, or a like proxy? */
	bool replica_role;	   /* is it a writer whose session_replication_role is "replica"? */
	bool began_as_replica; /* did it ask for that role on connecting?  Then so do its probes. */

	/* The settings that the session had before they were pinned; see default_settings.c. */
	char *default_schemas;	   /* the schemas of the search path, as an array */
	char *default_search_path; /* the search path as a setting, with pg_catalog first */
	List *default_settings;	   /* the other settings; NULL if one acts like the pinned value */

	bool is_reading_holder; /* is it a snapshot's holder that serves as a reader for now? */
	bool is_streaming;		/* is it streaming WAL?  Then closing it needs no cancel request. */
	bool is_console;		/* does it lead to a pooler's console?  Then it needs none either. */
	bool is_silent;			/* did we give up waiting for it? */
	int silent_seconds;		/* if so, after how long */
	char *copy_row;			/* the last COPY row that was read, which libpq allocated */

	/*
	 * The beginning of the statement in progress, or an empty string.  It has its constants, so
	 * show it only through sql_redact(), which needs one more byte to see that it was cut off.
	 */
	char statement[REDACT_MAX_BYTES + 2];

	MemoryContextCallback release; /* closes it with its memory context */
	dlist_node link;			   /* in the list of open connections */
} Remote;

/*
 * Take the replica role in a script.  A role that may not change this setting can still have been
 * given it as its default, so the statement looks before it sets.
 */
#define REPLICA_ROLE_SCRIPT_SQL                                                   \
	"DO $$BEGIN IF current_setting('session_replication_role') <> 'replica' THEN" \
	" SET LOCAL session_replication_role = replica; END IF; END$$"

/* This begins the line of an error's context that has the statement, as sql_redact() gives it. */
#define REMOTE_STATEMENT_CONTEXT "remote SQL command: "

/* session.c */
extern Remote *remote_connect(const NodeInfo *node);
extern Remote *remote_connect_target(const NodeInfo *node);
extern Remote *remote_connect_writer(const NodeInfo *node);
extern Remote *remote_connect_walsender(const NodeInfo *node);

/* pinned_settings.c: a script's SET statements for how values read and print. */
extern char *script_settings_sql(void);

/*
 * remote.c.  remote_exec() takes any number of statements and returns the last result;
 * remote_query() takes one, with C strings or NULL as parameters.  Both raise the node's error,
 * while the "try" forms return it as a result.
 */
extern PGresult *remote_exec(Remote *remote, const char *sql);
extern PGresult *remote_query(Remote *remote, const char *sql, int nparams, ...);
extern PGresult *remote_query_array(Remote *remote, const char *sql, int nparams,
									const char *const *params);
extern PGresult *remote_try(Remote *remote, const char *sql);

/* The same in two steps, so that several nodes can work at once. */
extern void remote_send(Remote *remote, const char *sql);
extern void remote_send_query(Remote *remote, const char *sql, int nparams,
							  const char *const *params);
extern PGresult *remote_finish(Remote *remote);
extern PGresult *remote_try_finish(Remote *remote);

/* For the results of several statements that were sent as one, to save round trips. */
extern PGresult *remote_try_next(Remote *remote);
extern PGresult *remote_next(Remote *remote);
extern List *remote_finish_all(Remote *remote);

/* For callers that send through libpq themselves, as in pipeline mode. */
extern void remote_flush(Remote *remote);
extern PGresult *remote_next_result(Remote *remote);

/* COPY.  After the last row, or after remote_copy_end(), call remote_finish(). */
extern int remote_copy_poll(Remote *remote, char **row);
extern int remote_copy_read(Remote *remote, char **row);
extern void remote_copy_write(Remote *remote, const char *data, int length);
extern void remote_copy_end(Remote *remote);

extern bool remote_can_encode(Remote *remote, const char *text);
extern void remote_terminate_lost_session(Remote *remote, int lost_pid);

/* probe.c */
extern Remote *remote_connect_probe(const Remote *watched, bool patient, bool *unanswered);

/* connection.c */
extern const char *remote_application_name;

extern bool remote_is_usable(Remote *remote);
extern void remote_close(Remote *remote);
extern void remote_close_all(void);
extern NodeInfo *node_with_option(const NodeInfo *node, const char *keyword, const char *value);

/* hosts.c */
extern NodeInfo *node_at_endpoint(const NodeInfo *node, const char *endpoint);
extern NodeInfo *node_without_host(const NodeInfo *node, PGconn *conn);

/* result.c */
extern char *remote_text(const PGresult *result, int row, int column);
extern int64 remote_int(const PGresult *result, int row, int column);
extern bool remote_bool(const PGresult *result, int row, int column);

extern bool remote_failed(const PGresult *result);
extern int remote_sqlstate(const PGresult *result);
extern bool sqlstate_is_transient(int sqlstate);
extern void remote_raise(Remote *remote, const PGresult *result) __attribute__((noreturn));
extern void remote_raise_lost(Remote *remote) __attribute__((noreturn));
extern char *remote_context_without_statement(const char *context);

/* These two are for statements that the caller has sent through libpq itself. */
extern void remote_log_statement(const Remote *remote, const char *sql);
extern void remote_raise_for_statement(Remote *remote, const PGresult *result, const char *sql)
	__attribute__((noreturn));

/*
 * The length of the longest value or COPY row that any connection has received since somebody
 * reset this.  libpq's buffers never shrink, so a long-lived process reconnects after a large one.
 */
extern int remote_longest_value;

#endif /* TANDEM_REMOTE_H */
