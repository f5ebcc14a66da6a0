/*-------------------------------------------------------------------------
 * connection.c
 *	  Open and close libpq connections, and tie them to memory contexts.
 *
 * Nothing here waits for a statement.  session.c and probe.c turn these connections into ones
 * that can be used.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "commands/defrem.h"
#include "mb/pg_wchar.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "node/remote_internal.h"

/* The application_name of new connections.  A process that serves a job or a stream changes it. */
const char *remote_application_name = "pg_tandem";

static dlist_head open_remotes = DLIST_STATIC_INIT(open_remotes);

/*
 * Reset the session behind a pooler before we leave it, since the pooler may have no reset query.
 * The answer is not awaited: a pooler closes a server connection that is left busy or in a
 * transaction.
 */
static void
reset_pooled_session(Remote *remote)
{
	if (PQtransactionStatus(remote->conn) == PQTRANS_IDLE)
		(void) PQsendQueryParams(remote->conn, "DISCARD ALL", 0, NULL, NULL, NULL, NULL, 0);
}

/*
 * Close a connection, and cancel its running statement.  This raises no error, and does nothing
 * if the connection is closed already.  The Remote lasts as long as its memory context.
 */
void
remote_close(Remote *remote)
{
	if (remote->conn == NULL)
		return;
	if (PQtransactionStatus(remote->conn) == PQTRANS_ACTIVE && !remote->is_streaming &&
		!remote->is_console)
		remote_cancel(remote);
	if (remote->is_pooled)
		reset_pooled_session(remote);
	PQfreemem(remote->copy_row);
	PQfinish(remote->conn);
	remote->conn = NULL;
	dlist_delete(&remote->link);
	ReleaseExternalFD();
}

static void
close_on_context_reset(void *remote)
{
	remote_close(remote);
}

/* Close every connection of this process, whoever has opened it. */
void
remote_close_all(void)
{
	while (!dlist_is_empty(&open_remotes))
		remote_close(dlist_head_element(Remote, link, &open_remotes));
}

/* Memory contexts are not reset when a process exits, but our statements must still stop. */
static void
close_all_at_exit(int code, Datum arg)
{
	remote_close_all();
}

/* Without this, libpq would print the node's notices to the server's standard error. */
static void
ignore_notice(void *arg, const char *message)
{
}

/*
 * Begin to connect to a node.  The connection belongs to the current memory context, and "node"
 * must last as long.  Call connection_complete() next.
 */
Remote *
connection_start(const NodeInfo *node)
{
	static bool exit_hook_set = false;
	int size = list_length(node->options) + 3;
	const char **keywords = palloc0(size * sizeof(char *));
	const char **values = palloc0(size * sizeof(char *));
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

	ereport(DEBUG1, (errmsg_internal("connecting to node \"%s\"", node->name)));
	if (!exit_hook_set)
		on_proc_exit(close_all_at_exit, 0);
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
	remote->release.func = close_on_context_reset;
	remote->release.arg = remote;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &remote->release);
	dlist_push_head(&open_remotes, &remote->link);
	PQsetNoticeProcessor(remote->conn, ignore_notice, NULL);
	return remote;
}

/*
 * Wait until the connection is made, giving each host that libpq tries the whole timeout.
 * Returns NULL on success, and otherwise the reason.  After a timeout, is_silent is set.
 */
const char *
connection_complete(Remote *remote, int timeout_s)
{
	PostgresPollingStatusType status = PGRES_POLLING_WRITING;
	TimestampTz deadline = 0;

	while (status != PGRES_POLLING_OK)
	{
		int wanted = status == PGRES_POLLING_READING ? WL_SOCKET_READABLE : WL_SOCKET_WRITEABLE;
		char *endpoint;
		long left;

		if (status == PGRES_POLLING_FAILED || PQstatus(remote->conn) == CONNECTION_BAD)
			return sanitize_text(pchomp(PQerrorMessage(remote->conn)));
		endpoint = connection_endpoint(remote->conn);
		if (remote->endpoint == NULL || strcmp(endpoint, remote->endpoint) != 0)
			deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), timeout_s * 1000L);
		remote->endpoint = endpoint;

		left = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);
		if (wait_for_event(PQsocket(remote->conn), wanted, left) & wanted)
			status = PQconnectPoll(remote->conn);
		else if (left <= 0)
		{
			remote->is_silent = true;
			remote->silent_seconds = timeout_s;
			return psprintf("Host \"%s\" did not answer within %d seconds.", PQhost(remote->conn),
							timeout_s);
		}
	}
	remote->pid = PQbackendPID(remote->conn);
	PQsetnonblocking(remote->conn, 1);
	return NULL;
}

/*
 * Is an idle connection still open at both ends?  NULL is not.  This does not wait, so it cannot
 * notice a peer that has vanished without closing.
 */
bool
remote_is_usable(Remote *remote)
{
	/* A server sends a last message before it closes, so it takes a second read to see the end. */
	for (int reads = 0; reads < 2; reads++)
		if (remote == NULL || remote->conn == NULL || !PQconsumeInput(remote->conn))
			return false;
	return PQstatus(remote->conn) == CONNECTION_OK;
}

/* Return the node's connect_timeout in seconds.  Unlike in libpq, zero does not mean for ever. */
int
node_connect_timeout(const NodeInfo *node)
{
	int64 timeout = text_to_int(option_value(node->options, "connect_timeout"));

	return timeout > 0 ? Min(timeout, SECS_PER_DAY) : DEFAULT_CONNECT_TIMEOUT_S;
}

/* Return a copy of the node in which one of libpq's options has another value. */
NodeInfo *
node_with_option(const NodeInfo *node, const char *keyword, const char *value)
{
	NodeInfo *copy = palloc(sizeof(NodeInfo));

	*copy = *node;
	copy->options = options_add(list_copy(node->options), keyword, value);
	return copy;
}

/*
 * Return a copy of the node that asks for the replica role on connecting.  The request goes in
 * the "options" parameter, so we must keep what libpq would otherwise have sent there.
 */
NodeInfo *
node_as_replica(const NodeInfo *node)
{
	const char *options = option_value(node->options, "options");

	if (options == NULL && option_value(node->options, "service") != NULL)
	{
		/* libpq reads a service file only on connecting. */
		Remote *reader = connection_start(node);

		options = PQoptions(reader->conn) != NULL ? pstrdup(PQoptions(reader->conn)) : NULL;
		remote_close(reader);
	}
	else if (options == NULL)
		options = getenv("PGOPTIONS");
	return node_with_option(node, "options",
							psprintf("%s -c session_replication_role=replica",
									 options ? options : ""));
}
