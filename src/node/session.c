/*-------------------------------------------------------------------------
 * session.c
 *	  Connect to a node, check the session, and prepare it for our statements.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "node/dialect.h"
#include "node/remote_internal.h"

/* For how long a node that refused the replica role on connecting is not asked for it again. */
#define REMEMBER_REFUSAL_MS 60000

/* Return the usual hint for a failure to connect to the node. */
static const char *
connection_hint(const NodeInfo *node)
{
	if (strcmp(node->name, LOCAL_NODE) == 0)
		return "Give the calling role's password with tandem.alter_node('local', 'password=...'), "
			   "and check pg_hba.conf.";
	return "Check the node's host, database, user and password; tandem.alter_node() changes them.";
}

/*
 * Return the hint for this failure.  libpq gives no SQLSTATE for a refused connection, so a
 * missing database is recognized only by its English message.
 */
static const char *
hint_for_failure(const Remote *remote, const char *failure)
{
	const char *database = PQdb(remote->conn);

	if (database != NULL &&
		strstr(failure, psprintf("database \"%s\" does not exist", database)) != NULL)
		return "Create the database there, or correct its name with tandem.alter_node().";
	return connection_hint(remote->node);
}

static void
raise_password_required(const NodeInfo *node, const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_S_R_E_PROHIBITED_SQL_STATEMENT_ATTEMPTED),
			 errmsg("a password is required to connect to node \"%s\"", node->name),
			 errdetail_internal("%s", detail),
			 errhint("%s", connection_hint(node))));
}

/* Did the node or a pooler refuse what node_as_replica() added?  There is no SQLSTATE to go by. */
static bool
replica_role_was_refused(const char *failure)
{
	return strstr(failure, "session_replication_role") != NULL ||
		   strstr(failure, "options") != NULL;
}

/*
 * Connect to the first of the node's hosts that answers, or raise an error.  With "as_replica" it
 * asks for the replica role, and returns NULL if that is refused.
 */
static Remote *
connect_to_any_host(const NodeInfo *node, bool as_replica)
{
	const NodeInfo *untried = as_replica ? node_as_replica(node) : node;
	List *failures = NIL;

	for (;;)
	{
		Remote *remote = connection_start(untried);
		const char *failure = connection_complete(remote, node_connect_timeout(node));

		remote->node = node;
		remote->began_as_replica = as_replica;
		if (failure == NULL)
			return remote;
		ereport(DEBUG1,
				(errmsg_internal("an attempt to connect to node \"%s\" failed", node->name),
				 errdetail_internal("%s", failure)));
		if (as_replica && replica_role_was_refused(failure))
		{
			remote_close(remote);
			return NULL;
		}

		/* libpq has tried the other hosts itself, unless this one was silent. */
		failures = lappend(failures, pstrdup(failure));
		untried = remote->is_silent ? node_without_host(untried, remote->conn) : NULL;
		if (untried == NULL)
			ereport(ERROR,
					(errcode(ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION),
					 errmsg("could not connect to node \"%s\"", node->name),
					 errdetail_internal("%s", join_text(failures, "\n")),
					 errhint("%s", hint_for_failure(remote, failure))));
		remote_close(remote);
	}
}

/*
 * Connect with the replica role if the node allows that, and otherwise without.
 *
 * A login trigger that was copied to a target would write rows there that the source lacks.  It
 * fires before our first statement, so the role has to be asked for on connecting.  Each refusal
 * is a line in the node's log, so the process does not ask the same node again for a while.
 */
static Remote *
connect_preferring_replica_role(const NodeInfo *node)
{
	static uint32 refused_hash = 0;
	static TimestampTz refused_at = 0;
	const char *user = option_value(node->options, "user");
	uint32 hash = hash_combine(string_hash(node->name, NAMEDATALEN),
							   string_hash(user != NULL ? user : "", NAMEDATALEN));
	Remote *remote;

	if (hash == refused_hash &&
		!TimestampDifferenceExceeds(refused_at, GetCurrentTimestamp(), REMEMBER_REFUSAL_MS))
		return connect_to_any_host(node, false);
	if ((remote = connect_to_any_host(node, true)) != NULL)
		return remote;
	refused_hash = hash;
	refused_at = GetCurrentTimestamp();
	return connect_to_any_host(node, false);
}

/*
 * Pin a new session's settings.  If a pooler turns out to be in between, first make sure that it
 * will not hand the session, with those settings, to other clients.
 */
static void
prepare_session(Remote *remote, bool writes)
{
	const NodeInfo *node = remote->node;

	/* No pooler shares a WAL sender. */
	if (option_value(node->options, "replication") != NULL)
		(void) pin_session_settings(remote, writes, false);
	else if (pooler_is_evident(remote) || !pin_session_settings(remote, writes, true))
	{
		Remote *other = connect_to_any_host(node_at_endpoint(node, remote->endpoint),
											remote->began_as_replica);

		pooler_require_session_mode(remote, other);
		(void) pin_session_settings(remote, writes, false);
	}
	if (writes && !remote->replica_role)
		pin_replica_role(remote);
}

/*
 * Connect to a node, and check that we may use the session.  As in postgres_fdw, a role that is not
 * a superuser must log in by a password of its own, so that it cannot act with the identity of the
 * server's operating system account.
 */
Remote *
session_log_in(const NodeInfo *node, bool is_target)
{
	const char *password = option_value(node->options, "password");
	Remote *remote;

	/* Without one, libpq would look in the .pgpass of the server's account. */
	if (node->password_required && (password == NULL || *password == '\0'))
		raise_password_required(node,
								"A role that is not a superuser must give the node a password.");

	remote = is_target ? connect_preferring_replica_role(node) : connect_to_any_host(node, false);
	if (node->password_required && !PQconnectionUsedPassword(remote->conn))
		raise_password_required(node, "The node did not ask for one, and only a superuser may use "
									  "a trusted connection.");
	return remote;
}

/* Log in to a node, check that we can use the session, and prepare it. */
static Remote *
open_session(const NodeInfo *node, bool is_target, bool writes)
{
	Remote *remote = session_log_in(node, is_target);

	remote->version = PQserverVersion(remote->conn);
	if (remote->version < OLDEST_NODE_VERSION)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("node \"%s\" runs PostgreSQL %d", node->name, remote->version / 10000),
				 errhint("pg_tandem needs PostgreSQL 12 or later on every node.")));

	prepare_session(remote, writes);
	ereport(DEBUG1,
			(errmsg_internal("connected to node \"%s\" at host \"%s\", port %s, as process %d",
							 node->name, PQhost(remote->conn), PQport(remote->conn), remote->pid)));
	return remote;
}

/*
 * Connect to a node, or raise an error.  The connection belongs to the current memory context,
 * and "node" must last as long.  The same holds for the variants below.
 */
Remote *
remote_connect(const NodeInfo *node)
{
	return open_session(node, false, false);
}

/* Connect in order to read a target.  If the node allows it, no ordinary login trigger fires. */
Remote *
remote_connect_target(const NodeInfo *node)
{
	return open_session(node, true, false);
}

/*
 * Connect in order to write to a target.  Commits are flushed to the target's disk.  If the node
 * allows it, the session has the replica role, under which no ordinary trigger fires.
 */
Remote *
remote_connect_writer(const NodeInfo *node)
{
	return open_session(node, true, true);
}

/* Connect to a WAL sender, which takes replication commands, and SQL without parameters. */
Remote *
remote_connect_walsender(const NodeInfo *node)
{
	Remote *remote = remote_connect(node_with_option(node, "replication", "database"));

	/* Further connections that are made from this one, such as probes, are ordinary ones. */
	remote->node = node;
	return remote;
}
