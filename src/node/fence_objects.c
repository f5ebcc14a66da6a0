/*-------------------------------------------------------------------------
 * fence_objects.c
 *	  What our own DDL must do on a fenced node.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "node/fence_objects.h"
#include "node/remote_internal.h"

/* The functions that extend fences.  We run none that another role could have written. */
#define COVER_FUNCTIONS_SQL                                                            \
	"SELECT p.oid::regproc FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace" \
	" WHERE proname > '" FENCE_PREFIX "' AND proname < '" FENCE_PREFIX "g'"            \
	"  AND right(proname, 6) = '_cover' AND nspname = 'tandem_meta'"                   \
	"  AND pg_get_userbyid(proowner) = current_user AND has_schema_privilege(n.oid, 'USAGE')"

/*
 * Return the statement that fences the tables which its transaction has created or altered, with
 * its semicolon, or "" if the target has no fence of ours.  The search path must begin with
 * pg_catalog.  The statement does nothing if the fences have been removed by then.
 */
const char *
fence_new_tables_sql(Remote *target)
{
	if (PQntuples(remote_exec(target, COVER_FUNCTIONS_SQL)) == 0)
		return "";
	return "DO $$DECLARE cover text; BEGIN FOR cover IN " COVER_FUNCTIONS_SQL " LOOP"
		   " EXECUTE format('SELECT %s($1)', cover) USING ARRAY(SELECT relation FROM pg_locks"
		   "  WHERE pid = pg_backend_pid() AND locktype = 'relation'"
		   "   AND mode IN ('AccessExclusiveLock', 'ShareRowExclusiveLock'));"
		   " END LOOP; END$$;\n";
}

/*
 * Call this before running DDL of our own on a stream's source.  If that is fenced, an event
 * trigger of the user's would fail our statement by writing to a table.  So for the rest of the
 * session it does not fire or, if we may not have the replica role, its writes are admitted.
 */
void
fence_allow_own_ddl(Remote *source)
{
	if (source->replica_role || PQntuples(remote_exec(source, COVER_FUNCTIONS_SQL)) == 0)
		return;
	(void) remote_exec(source, "SET " WRITER_SETTING " = on");
	pin_replica_role(source);
}
