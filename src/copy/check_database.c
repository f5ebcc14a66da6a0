/*-------------------------------------------------------------------------
 * check_database.c
 *	  Report how the two databases themselves differ.
 *
 * A copy changes neither the locale of the target database, nor its settings, nor the grants on it,
 * so the user is told what to expect and what to do by hand.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/check.h"

/*
 * The encoding, collation and character classification of the current database.  The column that
 * holds an ICU locale differs between versions, and 14 has none.
 */
static const char locale_sql[] =
	"SELECT pg_encoding_to_char(encoding),"
	"  coalesce(j ->> 'datlocale', j ->> 'daticulocale', datcollate::text), datctype"
	" FROM pg_database d, to_jsonb(d) j WHERE datname = current_database()";

/*
 * The settings that are stored for the database.  Each row has a name to show and a text to
 * compare, because a setting's value may be a secret.
 */
static const char settings_sql[] =
	"SELECT name, name || setting"
	" FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) setting,"
	"  concat(split_part(setting, '=', 1), ' for ' || nullif(setrole, 0)::regrole) name"
	" WHERE datname = current_database() ORDER BY 1";

/* The grants on the database, in the same two columns. */
static const char grants_sql[] =
	"SELECT DISTINCT name, name"
	" FROM pg_database, aclexplode(coalesce(datacl, acldefault('d', datdba))),"
	"  format('%s for %s', privilege_type,"
	"   coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')) name"
	" WHERE datname = current_database() AND grantee <> datdba ORDER BY 1";

/* Add a warning for each part of the locale in which the databases differ. */
void
copy_check_database_locale(Preflight *preflight)
{
	static const char *const properties[][2] = {
		{"encoding", "Text is converted, and a character that the target lacks fails the copy."},
		{"collation", "Text may sort differently there."},
		{"character classification", "Upper and lower case may differ there."}};
	PGresult *ours = remote_exec(preflight->source, locale_sql);
	PGresult *theirs = remote_exec(preflight->target, locale_sql);
	const char *node = preflight->target->node->name;

	for (int i = 0; i < (int) lengthof(properties); i++)
		if (strcmp(PQgetvalue(ours, 0, i), PQgetvalue(theirs, 0, i)) != 0)
			preflight_add_warning(preflight, node,
								  psprintf("the %s is %s on the source but %s on node \"%s\"",
										   properties[i][0], PQgetvalue(ours, 0, i),
										   PQgetvalue(theirs, 0, i), node),
								  properties[i][1]);
}

/*
 * Run settings_sql or grants_sql on both nodes, and give the job a notice that names the rows which
 * "remote" has and "other" lacks.
 */
static void
report_surplus(Job *job, Remote *remote, Remote *other, const char *sql, const char *what,
			   const char *hint)
{
	PGresult *has = remote_exec(remote, sql);
	PGresult *others = remote_exec(other, sql);
	List *known = NIL;
	List *surplus = NIL;

	for (int row = 0; row < PQntuples(others); row++)
		known = lappend(known, PQgetvalue(others, row, 1));
	for (int row = 0; row < PQntuples(has); row++)
		if (!list_has_text(known, PQgetvalue(has, row, 1)))
			surplus = lappend(surplus, PQgetvalue(has, row, 0));
	if (surplus != NIL)
		job_add_message(job, NOTICE, psprintf("%s: %s", what, join_text(surplus, ", ")), hint);
}

/*
 * Give the job notices of the database's settings that the target lacks and, if "grants" is set, of
 * the grants that only one of the databases has.
 */
void
copy_report_database_settings(Job *job, bool grants)
{
	Remote *source = job->preflight->source;
	Remote *target = job_target_connection(job);

	report_surplus(job, source, target, settings_sql, "settings of the database are left out",
				   "Set them on the target with ALTER DATABASE or ALTER ROLE.");
	if (!grants)
		return;
	report_surplus(job, source, target, grants_sql, "grants on the database are left out",
				   "GRANT them on the target.");
	report_surplus(job, target, source, grants_sql,
				   "the target database has grants that the source has not",
				   "REVOKE them there, if they are not wanted.");
}
