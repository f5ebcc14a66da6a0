/*-------------------------------------------------------------------------
 * pinned_settings.c
 *	  Give a new connection the settings that our statements rely on.
 *
 * A node's defaults could change how a value prints, what a statement of ours means, or for how
 * long it may run.  So every session sets these settings itself, which we call pinning them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "node/dialect.h"
#include "node/fence_objects.h"
#include "node/remote_internal.h"

/*
 * These settings change how values read and print.  default_settings.c undoes them for the
 * user's SQL, and has to list the same values.
 */
static const char value_settings[] =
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

/*
 * Return the statements with which a script for psql gets those settings.  Its lines reach a file
 * in the caller's encoding, but psql would read that in the target's.
 */
char *
script_settings_sql(void)
{
	const char *encoding = pg_get_client_encoding() != PG_SQL_ASCII ? pg_get_client_encoding_name()
																	: GetDatabaseEncodingName();

	return psprintf("SET client_encoding = '%s';\n%s", encoding, value_settings);
}

/*
 * These come before the first query.  A snapshot under a serializable default may wait for any
 * writer, and fails on a standby.
 */
#define FIRST_SETTINGS                                                         \
	"SET statement_timeout = 0; SET transaction_isolation = 'read committed';" \
	" SET default_transaction_isolation = 'read committed';"

/* These would change a result in other ways, cut work short, or slow it down. */
static const char pinned_settings[] =
	"SET lock_timeout = 0;"
	"SET idle_in_transaction_session_timeout = 0;"
	"SET quote_all_identifiers = off;"
	"SET transform_null_equals = off;"
	"SET gin_fuzzy_search_limit = 0;"
	"SET client_min_messages = error;"
	/* We run our own workers in parallel, and reading a range of pages must read no others. */
	"SET max_parallel_workers_per_gather = 0;"
	"SET synchronize_seqscans = off;"
	"SET enable_tidscan = on;"
	"SET jit = off;"
	/* If we vanish, the node must notice and give up our locks. */
	"SET tcp_keepalives_idle = 30;"
	"SET tcp_keepalives_interval = 10;"
	"SET tcp_keepalives_count = 3;";

/* The same, for a node that has these. */
static const char watch_settings[] =
	"SET idle_session_timeout = 0;"
	"SELECT set_config('client_connection_check_interval', '1s', false) WHERE version() ~ 'linux';";

/*
 * A writer creates functions before the objects that they use, as pg_dump's scripts do.  Its
 * commits must be on the node's disk before we count them as done.  A fence lets it pass.
 */
static const char writer_settings[] =
	"SET check_function_bodies = off;"
	"SET " WRITER_SETTING " = on;"
	"SELECT set_config('synchronous_commit', 'local', false)"
	" WHERE current_setting('synchronous_commit') = 'off';";

/*
 * Raise an error if the node is being upgraded by pg_upgrade, since what we wrote there would
 * be lost or would corrupt the new cluster.  The test leaves an error in the log of any other
 * node.  So call this only for one that is closed to all but its own account, as pg_upgrade's
 * servers are.
 */
static void
refuse_binary_upgrade(Remote *remote)
{
	/* This changes nothing, and fails outside pg_upgrade. */
	if (remote_failed(remote_try(remote, "SELECT binary_upgrade_set_record_init_privs(false)")))
		return;
	remote_close(remote);
	ereport(ERROR,
			(errcode(ERRCODE_CANNOT_CONNECT_NOW),
			 errmsg("node \"%s\" is being upgraded by pg_upgrade", remote->node->name),
			 errhint("Try again when it has been started normally.")));
}

/*
 * Run statements that have no semicolon inside, each in a round trip of its own, and return the
 * results of those that are queries.
 */
static List *
run_one_by_one(Remote *remote, char *statements)
{
	List *results = NIL;
	char *rest;

	for (char *sql = strtok_r(statements, ";", &rest); sql; sql = strtok_r(NULL, ";", &rest))
	{
		remote_send(remote, sql);
		results = list_concat(results, remote_finish_all(remote));
	}
	return results;
}

/*
 * Run the statements that pin the settings, and return the results of the queries among them.  The
 * first query is the test for a pooler, and has no result here.  If that fails, which rolls back
 * the SETs before it, this returns NIL.
 */
static List *
run_pinning(Remote *remote, char *statements)
{
	PGresult *result;

	if (option_value(remote->node->options, "replication") != NULL &&
		remote_walsender_refuses_scripts(remote))
		return list_delete_first(run_one_by_one(remote, statements));

	remote_send(remote, statements);
	do
		result = remote_try_next(remote);
	while (PQresultStatus(result) == PGRES_COMMAND_OK);
	if (remote_failed(result) && remote_sqlstate(result) == ERRCODE_DIVISION_BY_ZERO)
		return NIL;
	if (remote_failed(result))
		remote_raise(remote, result);
	return remote_finish_all(remote);
}

/*
 * Pin a new connection's settings, and fill in what the Remote knows of its session, all in one
 * round trip.  With "check_for_pooler", it returns false and has changed nothing if there is a
 * pooler in between.  Otherwise it returns true.
 */
bool
pin_session_settings(Remote *remote, bool writes, bool check_for_pooler)
{
	StringInfoData sql;
	List *results;

	initStringInfo(&sql);
	appendStringInfo(&sql, FIRST_SETTINGS "%s%s; %s; %s%s%s%s",
					 remote->version >= 170000 ? "SET transaction_timeout = 0;" : "",
					 check_for_pooler ? pooler_guard_sql(remote) : "SELECT",
					 default_settings_query(), value_settings, pinned_settings,
					 remote_watches_sessions(remote) ? watch_settings : "",
					 writes ? writer_settings : "");

	/* With no encoding of our own, text still needs one to get between two nodes. */
	if (GetDatabaseEncoding() == PG_SQL_ASCII)
		appendStringInfoString(&sql,
							   "SELECT set_config('client_encoding', 'UTF8', false)"
							   " WHERE getdatabaseencoding()"
							   " NOT IN ('SQL_ASCII', 'MULE_INTERNAL');");
	appendStringInfoString(&sql, "SELECT pg_backend_pid(), pg_is_in_recovery(),"
								 " current_setting('session_replication_role') = 'replica',"
								 " current_setting('unix_socket_permissions') = '0700'"
								 " AND current_setting('listen_addresses') = ''");

	if ((results = run_pinning(remote, sql.data)) == NIL)
		return false;
	default_settings_remember(remote, linitial(results));
	remote->pid = remote_int(llast(results), 0, 0);
	remote->is_standby = remote_bool(llast(results), 0, 1);
	remote->replica_role = writes && remote_bool(llast(results), 0, 2);
	if (remote_bool(llast(results), 0, 3))
		refuse_binary_upgrade(remote);
	return true;
}

/*
 * Take the replica role if the node permits it, and note in the Remote whether it did.  Some
 * hosted services allow this by a SET statement alone, and not by set_config().
 */
void
pin_replica_role(Remote *remote)
{
	PGresult *result = remote_try(remote, "SET session_replication_role = replica");

	if (remote_failed(result) && remote_sqlstate(result) != ERRCODE_INSUFFICIENT_PRIVILEGE)
		remote_raise(remote, result);
	remote->replica_role = !remote_failed(result);
}
