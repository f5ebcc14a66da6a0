/*-------------------------------------------------------------------------
 * fence.c
 *	  Install a fence on a node, keep it whole, and remove it.
 *
 * The host's record is written before anything is put on the node, and deleted after all is gone
 * from there.  Every step can be repeated.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "base/text.h"
#include "node/ddl.h"
#include "stream/fence/internal.h"

#define TOKEN_BYTES 16
#define WRITER_POLL_MS 20

/* Return a token that no fence has had. */
char *
fence_new_token(void)
{
	char bytes[TOKEN_BYTES];

	if (!pg_strong_random(bytes, sizeof(bytes)))
		elog(ERROR, "could not generate a random token");
	return hex_text(bytes, sizeof(bytes));
}

/* Add an error for each table that needs a trigger, and that the role may not give one. */
static void
check_ownership(Preflight *findings, Remote *node, const char *token, const char *rules)
{
	char *missing = fence_missing_triggers_sql(token, rules, NULL);
	PGresult *tables = remote_exec(
		node, psprintf("SELECT DISTINCT name FROM (%s) m WHERE NOT may_alter ORDER BY 1", missing));

	for (int row = 0; row < PQntuples(tables); row++)
		preflight_add_error(
			findings, ERRCODE_INSUFFICIENT_PRIVILEGE, remote_text(tables, row, 0),
			psprintf("role \"%s\" may not fence table %s on node \"%s\"", PQuser(node->conn),
					 PQgetvalue(tables, row, 0), node->node->name),
			"Make it a member of the table's owner, with USAGE on the table's schema.");
}

/* Add an error for each thing that would make fence_install() fail.  This writes nothing. */
void
fence_check(Preflight *findings, Remote *node, const Fence *fence)
{
	const char *name = node->node->name;
	PGresult *may = remote_exec(
		node, "SELECT coalesce((SELECT has_schema_privilege(oid, 'USAGE')"
			  "   AND has_schema_privilege(oid, 'CREATE')"
			  "  FROM pg_namespace WHERE nspname = '" META_SCHEMA "'),"
			  "  has_database_privilege(current_database(), 'CREATE')),"
			  " (SELECT has_language_privilege(oid, 'USAGE') FROM pg_language"
			  "  WHERE lanname = 'plpgsql')");

	meta_check_owner(node);
	if (!remote_bool(may, 0, 0))
		preflight_add_error(
			findings, ERRCODE_INSUFFICIENT_PRIVILEGE, META_SCHEMA,
			psprintf("role \"%s\" may not create a fence in schema " META_SCHEMA " on node \"%s\"",
					 PQuser(node->conn), name),
			"Grant it USAGE and CREATE on that schema or, if there is none, CREATE on the "
			"database.");
	if (!remote_bool(may, 0, 1))
		preflight_add_error(findings, ERRCODE_INSUFFICIENT_PRIVILEGE, "plpgsql",
							psprintf("role \"%s\" may not use language plpgsql on node \"%s\", "
									 "which a fence needs",
									 PQuser(node->conn), name),
							"Create the extension plpgsql there, and grant USAGE on the language.");
	check_ownership(findings, node, fence->token,
					fence_rules(node, fence->token, fence->tables, fence->exclude));
}

/*
 * Create a fence's flag, in the connection's transaction.  Every writer must be able to read it,
 * and no default privilege may let one change it.
 */
static void
create_flag(Remote *node, const char *token, FenceState state)
{
	char *name = psprintf(FENCE_NAME, token);
	PGresult *grantees = remote_exec(
		node, psprintf("CREATE SEQUENCE %s MAXVALUE %d; SELECT setval('%s', %d);"
					   " SELECT concat_ws(', ', 'PUBLIC',"
					   "  string_agg(DISTINCT grantee::regrole::text, ', '))"
					   " FROM pg_class c, aclexplode(relacl)"
					   " WHERE c.oid = '%s'::regclass AND grantee NOT IN (0, relowner)",
					   name, FENCE_LIFTED, name, state, name));

	(void) remote_exec(node, psprintf("REVOKE ALL ON SEQUENCE %s FROM %s;"
									  " GRANT SELECT ON SEQUENCE %s TO PUBLIC",
									  name, PQgetvalue(grantees, 0, 0), name));
}

/* Create or replace all of a fence but its triggers.  A flag that exists keeps its state. */
static void
create_objects(Remote *node, const Fence *fence, FenceState state)
{
	char *rules = fence_rules(node, fence->token, fence->tables, fence->exclude);
	PGresult *session;

	(void) remote_exec(node, BEGIN_FENCING_SQL);
	meta_provide_schema(node);
	session = remote_exec(
		node, psprintf("SELECT session_user, current_setting('is_superuser')::bool,"
					   " EXISTS (SELECT" FROM_FLAG_SQL ")",
					   fence->token));
	if (!remote_bool(session, 0, 2))
		create_flag(node, fence->token, state);
	(void) remote_exec(node, fence_functions_sql(fence, rules, PQgetvalue(session, 0, 0)));
	if (remote_bool(session, 0, 1))
		(void) remote_exec(node, fence_event_trigger_sql(fence, PQgetvalue(session, 0, 0)));
	(void) remote_exec(node, "COMMIT");
}

/* Return the query for the triggers that an installed fence lacks. */
static char *
missing_triggers_sql(const char *token)
{
	return fence_missing_triggers_sql(token, psprintf(FENCE_RULES, token), NULL);
}

static void
raise_cannot_fence(const Remote *node, const char *obstacle)
{
	ereport(ERROR,
			(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			 errmsg("could not fence the tables of node \"%s\"", node->node->name),
			 errdetail_internal("%s", obstacle),
			 errhint("Try again when they have no long transactions. "
					 "If it is the calling one, COMMIT first.")));
}

/*
 * Add the triggers that one of our fences lacks, on the tables that the role may alter, or raise an
 * error.  Each transaction reads the flag, which locks it against being dropped meanwhile.
 */
void
fence_add_triggers(Remote *node, const char *token, int max_wait_ms)
{
	Alteration alteration = {
		.query = psprintf("SELECT oid, 'SELECT pg_sequence_last_value(''" FENCE_NAME "'');'"
						  "  || string_agg(concat(creation, enabling), '')"
						  " FROM (%s) m WHERE may_alter"
						  "  AND pg_sequence_last_value('" FENCE_NAME "') < %d GROUP BY oid",
						  token, missing_triggers_sql(token), token, FENCE_LIFTED),
		.patience_ms = FENCE_PATIENCE_MS,
		.max_wait_ms = max_wait_ms};
	char *obstacle = fence_alter_tables(node, &alteration);

	if (obstacle != NULL)
		raise_cannot_fence(node, obstacle);
}

/*
 * Drop a fence that has been lifted.  Returns NULL, or else a sentence that says why some of it is
 * left.  The triggers on tables that the role may no longer alter go with their function.
 */
static char *
drop_lifted_fence(Remote *node, const char *token, int patience_ms)
{
	Alteration triggers = {
		.query = psprintf("SELECT tgrelid, " DROP_TRIGGERS_SQL
						  " FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid"
						  " WHERE tgfoid = " FENCE_FUNCTION_SQL " AND " MAY_ALTER_SQL " GROUP BY 1",
						  token),
		.exclusive = true,
		.patience_ms = patience_ms};
	Alteration rest = {
		.query = psprintf("SELECT oid, format('DROP SEQUENCE %%1$s CASCADE; DROP FUNCTION IF EXISTS"
						  " %%1$s(), %%1$s_rules(), %%1$s_cover(oid[]), %%1$s_event() CASCADE;',"
						  " oid::regclass)" FROM_FLAG_SQL,
						  token),
		.exclusive = true,
		.patience_ms = patience_ms};
	char *obstacle;

	/* This goes first, so that no command of the application is still in it when the rest does. */
	(void) remote_exec(
		node, psprintf(BEGIN_FENCING_SQL "DROP EVENT TRIGGER IF EXISTS " FENCE_PREFIX "%s; COMMIT",
					   token));
	if ((obstacle = fence_alter_tables(node, &triggers)) != NULL ||
		(obstacle = fence_alter_tables(node, &rest)) != NULL)
		return obstacle;
	meta_drop_schema(node);
	fence_record_delete(token, node->node->name);
	return NULL;
}

/* Wait for those who were writing when a fence was closed, or raise an error. */
static void
wait_for_writers(Remote *node, const char *token)
{
	FenceWriters *writers = fence_find_writers(node, token);
	TimestampTz since = GetCurrentTimestamp();
	char *writer;

	while ((writer = fence_remaining_writer(writers)) != NULL)
	{
		if (TimestampDifferenceExceeds(since, GetCurrentTimestamp(), FENCE_PATIENCE_MS))
			raise_cannot_fence(node, writer);
		sleep_interruptibly(WRITER_POLL_MS);
	}
}

/*
 * Install a fence in the state FENCE_OPEN or FENCE_CLOSED, or raise an error, after which a part of
 * it may be there.  This may be repeated, and then covers the tables that are new.  A fence that is
 * closed stays so, and one that was lifted starts over.
 *
 * A closed fence has no writers left on return.  Adding a trigger waits for those of its table.
 */
void
fence_install(Remote *node, const Fence *fence, FenceState state)
{
	const char *token = fence->token;
	FenceState was = fence_read_state(node, token);
	Preflight findings = {0};

	Assert(state == FENCE_OPEN || state == FENCE_CLOSED);
	fence_check(&findings, node, fence);
	preflight_raise_if_errors(&findings);
	if (was == FENCE_CLOSED)
		state = FENCE_CLOSED;

	fence_record_insert(node->node->name, fence);
	fence_record_closed(token, node->node->name, state == FENCE_CLOSED);
	create_objects(node, fence, state);
	if (was != FENCE_ABSENT && was != state)
		fence_reset_flag(node, token, state);
	fence_add_triggers(node, token, fence->max_wait_ms);
	fence_flush_commits(node, token);
	if (was != FENCE_ABSENT && state == FENCE_CLOSED)
		wait_for_writers(node, token);
}

/* Raise an error unless a fence is closed, and each of its tables has its triggers. */
void
fence_require_whole(Remote *node, const char *token)
{
	const char *detail = "Somebody has lifted or removed it.";

	if (fence_read_state(node, token) == FENCE_CLOSED)
	{
		PGresult *missing = remote_exec(
			node, psprintf("SELECT name FROM (%s) m LIMIT 1", missing_triggers_sql(token)));

		if (PQntuples(missing) == 0)
			return;
		detail = psprintf("Table %s is new, or its trigger was dropped or disabled.",
						  PQgetvalue(missing, 0, 0));
	}
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("the fence on node \"%s\" does not keep all writers out", node->node->name),
			 errdetail_internal("%s", detail),
			 errhint("Stop whatever changes the node's tables, and call again.")));
}

/*
 * Extend the role's fences on a node to the tables that others have made since.  This raises an
 * error for one that it cannot fence, once it has done the rest.  It may run in a fiber.
 */
void
fence_extend_all(Remote *node)
{
	Preflight findings = {0};
	ListCell *cell;

	foreach(cell, fence_list_installed(node))
	{
		const InstalledFence *fence = lfirst(cell);

		if (!fence->is_ours || fence_read_state(node, fence->token) == FENCE_LIFTED ||
			PQntuples(remote_exec(node, missing_triggers_sql(fence->token))) == 0)
			continue;
		fence_add_triggers(node, fence->token, 0);
		check_ownership(&findings, node, fence->token, psprintf(FENCE_RULES, fence->token));
	}
	preflight_raise_if_errors(&findings);
}

/* Drop a fence that has been lifted, or else warn of what is left. */
static void
drop_or_warn(Remote *node, const char *token, int patience_ms)
{
	char *obstacle = drop_lifted_fence(node, token, patience_ms);

	if (obstacle != NULL)
		ereport(WARNING,
				(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				 errmsg("the fence on node \"%s\" is lifted, but some of its triggers are left",
						node->node->name),
				 errdetail_internal("%s", obstacle),
				 errhint("They let every write through. tandem.unfence() removes them.")));
}

/* Lift a fence, and drop as much of it as can be locked soon.  It need not exist. */
void
fence_remove(Remote *node, const char *token)
{
	fence_lift(node, token);
	drop_or_warn(node, token, DDL_TIMEOUT_MS);
}

/* Drop what earlier calls had to leave of the role's lifted fences, in the same way. */
void
fence_remove_lifted(Remote *node)
{
	ListCell *cell;

	foreach(cell, fence_list_installed(node))
	{
		const InstalledFence *fence = lfirst(cell);

		if (fence->is_ours && fence_read_state(node, fence->token) == FENCE_LIFTED)
			fence_remove(node, fence->token);
	}
}

/* Lift and drop all fences of a node, whether or not the host has a record of them. */
void
fence_remove_all(Remote *node)
{
	List *fences = fence_list_installed(node);
	ListCell *cell;

	foreach(cell, fences)
		fence_lift(node, ((InstalledFence *) lfirst(cell))->token);
	fence_record_delete(NULL, node->node->name);
	foreach(cell, fences)
		drop_or_warn(node, ((InstalledFence *) lfirst(cell))->token, FENCE_PATIENCE_MS);
}
