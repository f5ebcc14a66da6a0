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
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/timestamp.h"

#include "base/fiber.h"
#include "base/text.h"
#include "node/own_settings.h"

#define PROBE_CONNECT_TIMEOUT_S 2
#define CANCEL_TIMEOUT_MS 300

const char *remote_application_name = "pg_tandem";

static dlist_head open_remotes = DLIST_STATIC_INIT(open_remotes);

/* Everything that changes how values read.  own_settings.c undoes it for the user's SQL. */
const char remote_value_settings[] =
	"SET search_path = pg_catalog, pg_temp;\n"
	"SET DateStyle = ISO;\n"
	"SET IntervalStyle = postgres;\n"
	"SET TimeZone = 'UTC';\n"
	"SET extra_float_digits = 3;\n"
	"SET bytea_output = hex;\n"
	"SET lc_monetary = 'C';\n"
	"SET array_nulls = on;\n"
	"SET xmloption = content;\n"
	"SET standard_conforming_strings = on;\n"
	"SET row_security = off;";

/* A snapshot under a serializable default may wait for any writer, and fails on a standby. */
#define FIRST_SETTINGS \
	"SET statement_timeout = 0; SET transaction_isolation = 'read committed'; SET default_transaction_isolation = 'read committed';"

/* Whatever else would change a result, or cut work short. */
static const char pinned_settings[] =
	"SET lock_timeout = 0;"
	"SET idle_in_transaction_session_timeout = 0;"
	"SET idle_session_timeout = 0;"
	"SET quote_all_identifiers = off;"
	"SET transform_null_equals = off;"
	"SET gin_fuzzy_search_limit = 0;"
	"SET client_min_messages = error;"
	/* The parallelism is ours, and a range of pages must cost only its pages. */
	"SET max_parallel_workers_per_gather = 0;"
	"SET synchronize_seqscans = off;"
	"SET enable_tidscan = on;"
	"SET jit = off;"
	/* If we vanish, the node must notice and give up our locks. */
	"SET tcp_keepalives_idle = 30;"
	"SET tcp_keepalives_interval = 10;"
	"SET tcp_keepalives_count = 3;"
	"SELECT set_config('client_connection_check_interval', '1s', false) WHERE version() ~ 'linux';";

static const char writer_settings[] =
	"SET check_function_bodies = off;"
	"SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off';";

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
	int64 timeout = text_int(option_value(node->options, "connect_timeout"));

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
			return valid_text(pchomp(PQerrorMessage(remote->conn)));
		place = connection_place(remote->conn);
		if (remote->place == NULL || strcmp(place, remote->place) != 0)
			deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), timeout_s * 1000L);
		remote->place = place;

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

static void
pin_settings(Remote *remote, bool writes)
{
	StringInfoData sql;
	PGresult *result;

	initStringInfo(&sql);
	appendStringInfo(&sql, FIRST_SETTINGS "%s%s; SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery();%s%s",
					 remote->version >= 170000 ? "SET transaction_timeout = 0;" : "",
					 own_settings_query(), remote_value_settings, pinned_settings);

	/* With no encoding of our own, text still needs one to get between two nodes. */
	if (GetDatabaseEncoding() == PG_SQL_ASCII)
		appendStringInfoString(&sql, "SELECT set_config('client_encoding', 'UTF8', false)"
									 " WHERE getdatabaseencoding() NOT IN ('SQL_ASCII', 'MULE_INTERNAL');");

	/* The role may be refused, which must not undo the rest. */
	appendStringInfo(&sql, "%sBEGIN; COMMIT;%s", writes ? writer_settings : "", writes ? BECOME_REPLICA_SQL(false) : "");

	remote_send(remote, sql.data);
	do
		result = remote_next(remote);
	while (PQresultStatus(result) != PGRES_TUPLES_OK);
	own_settings_note(remote, result);
	result = remote_next(remote);
	remote->pid = remote_int(result, 0, 0);
	remote->is_standby = remote_bool(result, 0, 1);
	while (strcmp(PQcmdStatus(result), "COMMIT") != 0)
		result = remote_next(remote);

	result = remote_try_next(remote);
	if (writes && remote_failed(result) && remote_sqlstate(result) != ERRCODE_INSUFFICIENT_PRIVILEGE)
		remote_raise(remote, result);
	remote->replica_role = writes && !remote_failed(result);
	(void) remote_finish_all(remote);
}

static Remote *
connect_to_any_host(const NodeInfo *node)
{
	const NodeInfo *untried = node;
	List *failures = NIL;

	for (;;)
	{
		Remote *remote = start_connection(untried);
		const char *failure = complete_connection(remote, connect_timeout(node));

		remote->node = node;
		if (failure == NULL)
			return remote;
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

static Remote *
connect_pinned(const NodeInfo *node, bool writes)
{
	const char *password = option_value(node->options, "password");
	Remote *remote;

	/* Without one, libpq would look in the .pgpass of the server's account. */
	if (node->password_required && (password == NULL || *password == '\0'))
		refuse_without_password(node, "A role that is not a superuser must give the node a password.");

	remote = connect_to_any_host(node);
	if (node->password_required && !PQconnectionUsedPassword(remote->conn))
		refuse_without_password(node, "The node did not ask for one, and only a superuser may use a trusted connection.");

	remote->version = PQserverVersion(remote->conn);
	if (remote->version < 140000)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("node \"%s\" runs PostgreSQL %d", node->name, remote->version / 10000),
				 errhint("pg_tandem needs PostgreSQL 14 or later on every node.")));
	pin_settings(remote, writes);
	return remote;
}

Remote *
remote_connect(const NodeInfo *node)
{
	return connect_pinned(node, false);
}

/* A connection whose commits are flushed, and that fires no ordinary trigger if it may. */
Remote *
remote_connect_writer(const NodeInfo *node)
{
	return connect_pinned(node, true);
}

/* A connection for replication commands, and for SQL without parameters. */
Remote *
remote_connect_walsender(const NodeInfo *node)
{
	NodeInfo *copy = palloc(sizeof(NodeInfo));
	Remote *remote;

	*copy = *node;
	copy->options = options_add(list_copy(node->options), "replication", "database");
	remote = remote_connect(copy);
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
	Remote *probe = start_connection(node_at(watched->node, watched->place));
	const char *failure = complete_connection(probe, patient ? connect_timeout(watched->node) : PROBE_CONNECT_TIMEOUT_S);

	probe->is_probe = true;
	if (unanswered != NULL)
		*unanswered = probe->is_silent;
	if (failure != NULL ||
		(watched->node->password_required && !PQconnectionUsedPassword(probe->conn)))
		return NULL;
	return remote_failed(remote_try(probe, FIRST_SETTINGS "SET search_path = pg_catalog, pg_temp")) ? NULL : probe;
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
