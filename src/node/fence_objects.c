/*-------------------------------------------------------------------------
 * fence_objects.c
 *	  Fence the tables that one of our transactions creates on a fenced node.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "node/fence_objects.h"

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
