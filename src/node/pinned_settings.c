/*-------------------------------------------------------------------------
 * pinned_settings.c
 *	  Give a new connection the settings that our statements rely on.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "node/default_settings.h"
#include "node/pooler.h"

/* Everything that changes how values read.  default_settings.c undoes it for the user's SQL. */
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

/* A probe stays in one transaction, so that it leaves nothing on a pooled connection. */
#define PROBE_SETTINGS                                                       \
	"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0;" \
	"SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL search_path = pg_catalog, pg_temp"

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
 * pg_upgrade starts its servers closed to all but their own account, so call this for a node
 * that is closed in that way.  What we wrote there would be lost, or corrupt the new cluster.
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
 * Pin the settings, and learn about the node, in one round trip.  With "guarded" it returns
 * false, and has changed nothing, if there is a pooler in between.
 */
bool
pin_session(Remote *remote, bool writes, bool guarded)
{
	StringInfoData sql;
	PGresult *result;
	List *results;

	initStringInfo(&sql);
	appendStringInfo(&sql, FIRST_SETTINGS "%s%s; %s; %s%s%s",
					 remote->version >= 170000 ? "SET transaction_timeout = 0;" : "",
					 guarded ? pooler_guard_sql(remote) : "SELECT", own_settings_query(),
					 remote_value_settings, pinned_settings, writes ? writer_settings : "");

	/* With no encoding of our own, text still needs one to get between two nodes. */
	if (GetDatabaseEncoding() == PG_SQL_ASCII)
		appendStringInfoString(&sql, "SELECT set_config('client_encoding', 'UTF8', false)"
									 " WHERE getdatabaseencoding() NOT IN ('SQL_ASCII', 'MULE_INTERNAL');");
	appendStringInfoString(&sql, "SELECT pg_backend_pid(), pg_is_in_recovery(),"
								 " current_setting('session_replication_role') = 'replica',"
								 " current_setting('unix_socket_permissions') = '0700'"
								 " AND current_setting('listen_addresses') = ''");

	remote_send(remote, sql.data);
	do
		result = remote_try_next(remote);
	while (PQresultStatus(result) == PGRES_COMMAND_OK);
	if (remote_failed(result) && remote_sqlstate(result) == ERRCODE_DIVISION_BY_ZERO)
		return false;
	if (remote_failed(result))
		remote_raise(remote, result);

	results = remote_finish_all(remote);
	own_settings_note(remote, linitial(results));
	remote->pid = remote_int(llast(results), 0, 0);
	remote->is_standby = remote_bool(llast(results), 0, 1);
	remote->replica_role = writes && remote_bool(llast(results), 0, 2);
	if (remote_bool(llast(results), 0, 3))
		refuse_binary_upgrade(remote);
	return true;
}

/* Some hosted services allow this by a SET statement alone, and not by set_config(). */
void
pin_replica_role(Remote *remote)
{
	PGresult *result = remote_try(remote, "SET session_replication_role = replica");

	if (remote_failed(result) && remote_sqlstate(result) != ERRCODE_INSUFFICIENT_PRIVILEGE)
		remote_raise(remote, result);
	remote->replica_role = !remote_failed(result);
}

/* Returns false if the probe cannot be used. */
bool
pin_probe(Remote *probe)
{
	return !remote_failed(remote_try(probe, PROBE_SETTINGS));
}
