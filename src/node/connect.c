/*-------------------------------------------------------------------------
 * connect.c
 *	  Open and close connections to nodes.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "commands/defrem.h"
#include "common/hashfn.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/timestamp.h"

#include "base/fiber.h"
#include "base/text.h"
#include "node/pooler.h"

#define PROBE_CONNECT_TIMEOUT_S 2
#define CANCEL_TIMEOUT_MS 300

/* What a target is asked for on connecting, and for how long its refusal is remembered. */
#define REPLICA_OPTION "-c session_replication_role=replica"
#define REFUSAL_MS 60000

const char *remote_application_name = "pg_tandem";

static dlist_head open_remotes = DLIST_STATIC_INIT(open_remotes);

/*
 * Ask the node to stop the running statement.  PQcancel() can block for as long
 * as TCP likes, so it runs in a child process that we stop waiting for.
 */
void
remote_cancel(Remote *remote)
{
	PGcancel *cancel = PQgetCancel(remote->conn);
	pid_t child = cancel == NULL ? -1 : fork();

	if (child == 0)
	{
		char message[256];

		_exit(!PQcancel(cancel, message, sizeof(message)));
	}
	for (int waited = 0; child > 0 && waitpid(child, NULL, WNOHANG) == 0; waited++)
	{
		if (waited == CANCEL_TIMEOUT_MS)
			kill(child, SIGKILL);
		pg_usleep(1000);
	}
	if (cancel != NULL)
		PQfreeCancel(cancel);
}

void
remote_close(Remote *remote)
{
	if (remote->conn == NULL)
		return;
	if (PQtransactionStatus(remote->conn) == PQTRANS_ACTIVE && !remote->is_streaming)
		remote_cancel(remote);
	if (remote->is_pooled)
		pooler_leave(remote);
	PQfreemem(remote->copy_row);
	PQfinish(remote->conn);
	remote->conn = NULL;
	dlist_delete(&remote->link);
	ReleaseExternalFD();
}

static void
release_remote(void *remote)
{
	remote_close(remote);
}

static void
close_all(int code, Datum arg)
{
	while (!dlist_is_empty(&open_remotes))
		remote_close(dlist_head_element(Remote, link, &open_remotes));
}

static void
ignore_notice(void *arg, const char *message)
{
}

static Remote *
start_connection(const NodeInfo *node)
{
	static bool exit_hook_set = false;
	int room = list_length(node->options) + 3;
	const char **keywords = palloc0(room * sizeof(char *));
	const char **values = palloc0(room * sizeof(char *));
	Remote *remote = palloc0(sizeof(Remote));
	int count = 0;
	ListCell *cell;

	foreach(cell, node->options)
	{
		keywords[count] = lfirst_node(DefElem, cell)->defname;
		values[count++] = defGetString(lfirst(cell));
	}
	keywords[count] = "application_name";
	values[count++] = remote_application_name;
	keywords[count] = "client_encoding";
	values[count++] = GetDatabaseEncodingName();

	if (!exit_hook_set)
		on_proc_exit(close_all, 0);
	exit_hook_set = true;
	if (!AcquireExternalFD())
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_RESOURCES),
				 errmsg("could not connect to node \"%s\"", node->name),
				 errdetail("There are too many open files on the local server."),
				 errhint("Raise max_files_per_process.")));
	remote->conn = PQconnectStartParams(keywords, values, false);
	if (remote->conn == NULL)
	{
		ReleaseExternalFD();
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory")));
	}
	remote->node = node;
	remote->release.func = release_remote;
	remote->release.arg = remote;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &remote->release);
	dlist_push_head(&open_remotes, &remote->link);
	PQsetNoticeProcessor(remote->conn, ignore_notice, NULL);
	return remote;
}

static int
connect_timeout(const NodeInfo *node)
{
	int64 timeout = text_to_int(option_value(node->options, "connect_timeout"));

	return timeout > 0 ? Min(timeout, SECS_PER_DAY) : DEFAULT_CONNECT_TIMEOUT_S;
}

/* Drive the connection until it is made, giving each host the timeout.  Returns why it was not, or NULL. */
static const char *
complete_connection(Remote *remote, int timeout_s)
{
	PostgresPollingStatusType status = PGRES_POLLING_WRITING;
	TimestampTz deadline = 0;

	while (status != PGRES_POLLING_OK)
	{
		int wanted = status == PGRES_POLLING_READING ? WL_SOCKET_READABLE : WL_SOCKET_WRITEABLE;
		char *place;
		long left;

		if (status == PGRES_POLLING_FAILED || PQstatus(remote->conn) == CONNECTION_BAD)
			return sanitize_text(pchomp(PQerrorMessage(remote->conn)));
		place = connection_place(remote->conn);
		if (remote->endpoint == NULL || strcmp(place, remote->endpoint) != 0)
			deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), timeout_s * 1000L);
		remote->endpoint = place;

		left = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);
		if (wait_for_event(PQsocket(remote->conn), wanted, left) & wanted)
			status = PQconnectPoll(remote->conn);
		else if (left <= 0)
		{
			remote->is_silent = true;
			return psprintf("Host \"%s\" did not answer within %d seconds.", PQhost(remote->conn), timeout_s);
		}
	}
	remote->pid = PQbackendPID(remote->conn);
	PQsetnonblocking(remote->conn, 1);
	return NULL;
}

static const char *
cure_for(const NodeInfo *node)
{
	if (strcmp(node->name, LOCAL_NODE) == 0)
		return "Give the calling role's password with tandem.alter_node('local', 'password=...'), and check pg_hba.conf.";
	return "Check the node's host, database, user and password; tandem.alter_node() changes them.";
}

/* libpq gives no SQLSTATE for a refused connection, so only the English message is known. */
static const char *
cure_for_failure(const Remote *remote, const char *failure)
{
	const char *database = PQdb(remote->conn);

	if (database != NULL && strstr(failure, psprintf("database \"%s\" does not exist", database)) != NULL)
		return "Create the database there, or correct its name with tandem.alter_node().";
	return cure_for(remote->node);
}

static void
refuse_without_password(const NodeInfo *node, const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_S_R_E_PROHIBITED_SQL_STATEMENT_ATTEMPTED),
			 errmsg("a password is required to connect to node \"%s\"", node->name),
			 errdetail_internal("%s", detail),
			 errhint("%s", cure_for(node))));
}

static NodeInfo *
node_with_option(const NodeInfo *node, const char *keyword, const char *value)
{
	NodeInfo *copy = palloc(sizeof(NodeInfo));

	*copy = *node;
	copy->options = options_add(list_copy(node->options), keyword, value);
	return copy;
}

/* The node, with the replica role added to the options that libpq would send. */
static NodeInfo *
node_as_replica(const NodeInfo *node)
{
	const char *options = option_value(node->options, "options");

	if (options == NULL && option_value(node->options, "service") != NULL)
	{
		/* libpq reads a service file only on connecting. */
		Remote *reader = start_connection(node);

		options = PQoptions(reader->conn) != NULL ? pstrdup(PQoptions(reader->conn)) : NULL;
		remote_close(reader);
	}
	else if (options == NULL)
		options = getenv("PGOPTIONS");
	return node_with_option(node, "options",
							psprintf("%s " REPLICA_OPTION, options ? options : ""));
}

/* Did the node or a pooler refuse REPLICA_OPTION?  There is no SQLSTATE to go by. */
static bool
option_was_refused(const char *failure)
{
	return strstr(failure, "session_replication_role") != NULL ||
		   strstr(failure, "options") != NULL;
}

/* With "as_replica" it returns NULL if the node refuses that. */
static Remote *
connect_to_any_host(const NodeInfo *node, bool as_replica)
{
	const NodeInfo *untried = as_replica ? node_as_replica(node) : node;
	List *failures = NIL;

	for (;;)
	{
		Remote *remote = start_connection(untried);
		const char *failure = complete_connection(remote, connect_timeout(node));

		remote->node = node;
		remote->began_as_replica = as_replica;
		if (failure == NULL)
			return remote;
		if (as_replica && option_was_refused(failure))
		{
			remote_close(remote);
			return NULL;
		}
		failures = lappend(failures, pstrdup(failure));
		untried = remote->is_silent ? node_without_host(untried, remote->conn) : NULL;
		if (untried == NULL)
			ereport(ERROR,
					(errcode(ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION),
					 errmsg("could not connect to node \"%s\"", node->name),
					 errdetail_internal("%s", join_text(failures, "\n")),
					 errhint("%s", cure_for_failure(remote, failure))));
		remote_close(remote);
	}
}

/*
 * A login trigger that was copied to a target would write rows there that the source lacks.  It
 * fires before our first statement, so the replica role is asked for on connecting.  Each refusal
 * is a line in the node's log, so the process does not ask the same node again for a while.
 */
static Remote *
connect_as_replica(const NodeInfo *node)
{
	static uint32 refuser = 0;
	static TimestampTz refused_at = 0;
	const char *user = option_value(node->options, "user");
	uint32 hash = hash_combine(string_hash(node->name, NAMEDATALEN),
							   string_hash(user != NULL ? user : "", NAMEDATALEN));
	Remote *remote;

	if (hash == refuser &&
		!TimestampDifferenceExceeds(refused_at, GetCurrentTimestamp(), REFUSAL_MS))
		return connect_to_any_host(node, false);
	if ((remote = connect_to_any_host(node, true)) != NULL)
		return remote;
	refuser = hash;
	refused_at = GetCurrentTimestamp();
	return connect_to_any_host(node, false);
}

static Remote *
connect_pinned(const NodeInfo *node, bool is_target, bool writes)
{
	const char *password = option_value(node->options, "password");
	Remote *remote;

	/* Without one, libpq would look in the .pgpass of the server's account. */
	if (node->password_required && (password == NULL || *password == '\0'))
		refuse_without_password(node, "A role that is not a superuser must give the node a password.");

	remote = is_target ? connect_as_replica(node) : connect_to_any_host(node, false);
	if (node->password_required && !PQconnectionUsedPassword(remote->conn))
		refuse_without_password(node, "The node did not ask for one, and only a superuser may use a trusted connection.");

	remote->version = PQserverVersion(remote->conn);
	if (remote->version < 140000)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("node \"%s\" runs PostgreSQL %d", node->name, remote->version / 10000),
				 errhint("pg_tandem needs PostgreSQL 14 or later on every node.")));

	if (pooler_is_evident(remote) || !pin_session(remote, writes, true))
	{
		/* No pooler shares a WAL sender. */
		if (option_value(node->options, "replication") == NULL)
			pooler_require_sessions(remote, connect_to_any_host(node_at_endpoint(node, remote->endpoint),
																remote->began_as_replica));
		(void) pin_session(remote, writes, false);
	}
	if (writes && !remote->replica_role)
		pin_replica_role(remote);
	return remote;
}

Remote *
remote_connect(const NodeInfo *node)
{
	return connect_pinned(node, false, false);
}

/* A connection that only reads a target, and fires no ordinary login trigger if it may. */
Remote *
remote_connect_target(const NodeInfo *node)
{
	return connect_pinned(node, true, false);
}

/* A connection whose commits are flushed, and that fires no ordinary trigger if it may. */
Remote *
remote_connect_writer(const NodeInfo *node)
{
	return connect_pinned(node, true, true);
}

/* A connection for replication commands, and for SQL without parameters. */
Remote *
remote_connect_walsender(const NodeInfo *node)
{
	Remote *remote = remote_connect(node_with_option(node, "replication", "database"));

	remote->node = node;
	return remote;
}

/*
 * A second connection to the same server, with little pinned; NULL if there is
 * none to be had.  "unanswered", if given, is set to whether it ran out of time,
 * which is short unless "patient".
 */
Remote *
remote_connect_probe(const Remote *watched, bool patient, bool *unanswered)
{
	NodeInfo *node = node_at_endpoint(watched->node, watched->endpoint);
	Remote *probe = start_connection(watched->began_as_replica ? node_as_replica(node) : node);
	const char *failure = complete_connection(probe, patient ? connect_timeout(watched->node) : PROBE_CONNECT_TIMEOUT_S);

	probe->is_probe = true;
	if (unanswered != NULL)
		*unanswered = probe->is_silent;
	if (failure != NULL ||
		(watched->node->password_required && !PQconnectionUsedPassword(probe->conn)))
		return NULL;
	return pin_probe(probe) ? probe : NULL;
}

/* Is an idle connection still there?  The second read finds the end after a last message. */
bool
remote_is_usable(Remote *remote)
{
	for (int reads = 0; reads < 2; reads++)
		if (remote == NULL || remote->conn == NULL || !PQconsumeInput(remote->conn))
			return false;
	return PQstatus(remote->conn) == CONNECTION_OK;
}
