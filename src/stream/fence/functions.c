/*-------------------------------------------------------------------------
 * functions.c
 *	  Write the functions that a fence has on its node.
 *
 * Their names are the fence's, with these endings:
 *
 *	(none)		the function of its triggers, which refuses a write
 *	_rules		returns its rules.  Unlike a table's rows, those do not depend on a snapshot.
 *	_cover		adds the triggers that some tables lack, in the caller's transaction
 *	_event		the function of its event trigger, which calls that for the tables of a command
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/fence/internal.h"

/* Return the statement that creates or replaces one of the functions. */
static char *
function_sql(const char *token, const char *declaration, const char *body)
{
	return psprintf("CREATE OR REPLACE FUNCTION " FENCE_NAME "%s"
					" SET search_path = pg_catalog, pg_temp AS %s;",
					token, declaration, sql_literal(body));
}

/*
 * Return the condition under which a function that runs as its owner is in one of our sessions.  It
 * admits that owner too, so that the fence survives a rename of the role, and REASSIGN OWNED.
 */
static char *
is_admitted_sql(const char *login_role)
{
	return psprintf("(current_setting('" WRITER_SETTING "', true) IS NOT DISTINCT FROM 'on'"
					" AND session_user IN (%s, current_user))",
					sql_literal(login_role));
}

/* Return the statement that raises a closed fence's error, given an expression for the table. */
static char *
refusal_sql(const Fence *fence, const char *table)
{
	return psprintf(
		"RAISE read_only_sql_transaction USING"
		" MESSAGE = format('cannot write to table %%s: its writes belong on node \"%%s\"', %s, %s),"
		" DETAIL = format('pg_tandem has fenced this copy of it, for stream \"%%s\".', %s),"
		" HINT = 'Connect to that node. tandem.unfence() removes the fence.';",
		table, sql_literal(fence->moved_to), sql_literal(fence->stream));
}

/* Return the statement that gives a fence other rules.  "rules" is a constant expression. */
char *
fence_rules_function_sql(const char *token, const char *rules)
{
	return function_sql(token, "_rules() RETURNS jsonb LANGUAGE sql STABLE",
						psprintf("SELECT %s", rules));
}

static char *
trigger_function_sql(const Fence *fence, const char *login_role)
{
	return function_sql(
		fence->token, "() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER",
		psprintf("BEGIN\n"
				 "IF NOT %s THEN\n"
				 " IF pg_sequence_last_value('" FENCE_NAME "') = %d THEN %s END IF;\n"
				 "END IF;\n"
				 "RETURN NULL;\n"
				 "END",
				 is_admitted_sql(login_role), fence->token, FENCE_CLOSED,
				 refusal_sql(fence, "TG_RELID::regclass")));
}

/*
 * Reading the flag locks it, which keeps the fence from being dropped under the new triggers.  A
 * trigger may exist although the caller's snapshot does not show it.
 */
static char *
cover_function_sql(const char *token)
{
	return function_sql(
		token, "_cover(oid[]) RETURNS void LANGUAGE plpgsql SET jit = off",
		psprintf("DECLARE item record; BEGIN\n"
				 "IF coalesce(pg_sequence_last_value('" FENCE_NAME "'), %d) = %d THEN\n"
				 " RETURN;\n"
				 "END IF;\n"
				 "PERFORM set_config('" FENCING_SETTING "', 'on', true);\n"
				 "FOR item IN SELECT * FROM (%s) m WHERE may_alter LOOP\n"
				 " IF item.creation IS NOT NULL THEN\n"
				 "  BEGIN EXECUTE item.creation; EXCEPTION WHEN duplicate_object THEN END;\n"
				 " END IF;\n"
				 " EXECUTE item.enabling;\n"
				 "END LOOP;\n"
				 "PERFORM set_config('" FENCING_SETTING "', 'off', true);\n"
				 "END",
				 token, FENCE_LIFTED, FENCE_LIFTED,
				 fence_missing_triggers_sql(token, psprintf(FENCE_RULES, token), "$1")));
}

/* Return the statements that create or replace the functions which every fence has. */
char *
fence_functions_sql(const Fence *fence, const char *rules, const char *login_role)
{
	return psprintf("%s%s%s", fence_rules_function_sql(fence->token, rules),
					trigger_function_sql(fence, login_role), cover_function_sql(fence->token));
}

/*
 * Return the statements that create or replace the event trigger, which takes a superuser.  It
 * leaves our own sessions alone, as those fence their tables once, just before they commit.  CREATE
 * TABLE AS has written its rows before any trigger could be there, so that is refused here.
 */
char *
fence_event_trigger_sql(const Fence *fence, const char *login_role)
{
	const char *token = fence->token;
	char *body = psprintf(
		"DECLARE touched oid[]; filled regclass; BEGIN\n"
		"IF current_setting('" FENCING_SETTING "', true) = 'on' OR %s THEN RETURN; END IF;\n"
		"touched := ARRAY(SELECT objid FROM pg_event_trigger_ddl_commands()\n"
		"  WHERE object_type IN ('table', 'table column') AND schema_name <> 'pg_temp'\n"
		" UNION SELECT c.oid FROM pg_event_trigger_ddl_commands() e\n"
		"  JOIN pg_class c ON relnamespace = objid\n"
		"  WHERE command_tag = 'ALTER SCHEMA' AND relkind IN ('r', 'p'));\n"
		"IF touched = '{}' THEN RETURN; END IF;\n"
		"PERFORM " FENCE_NAME "_cover(touched);\n"
		"IF TG_TAG IN ('CREATE TABLE AS', 'SELECT INTO')\n"
		" AND pg_sequence_last_value('" FENCE_NAME "') = %d THEN\n"
		" SELECT tgrelid INTO filled FROM pg_trigger WHERE tgrelid = touched[1]\n"
		"  AND tgname = '" FENCE_PREFIX "%s' AND pg_relation_size(touched[1]) > 0;\n"
		" IF FOUND THEN %s END IF;\n"
		"END IF;\n"
		"END",
		is_admitted_sql(login_role), token, token, FENCE_CLOSED, token,
		refusal_sql(fence, "filled"));

	return psprintf(
		"%s DROP EVENT TRIGGER IF EXISTS " FENCE_PREFIX "%s;"
		" CREATE EVENT TRIGGER " FENCE_PREFIX "%s ON ddl_command_end WHEN TAG IN ('CREATE TABLE',"
		"  'CREATE TABLE AS', 'SELECT INTO', 'ALTER TABLE', 'CREATE SCHEMA', 'ALTER SCHEMA')"
		"  EXECUTE FUNCTION " FENCE_NAME "_event();"
		" ALTER EVENT TRIGGER " FENCE_PREFIX "%s ENABLE ALWAYS;",
		function_sql(token, "_event() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER",
					 body),
		token, token, token, token);
}
