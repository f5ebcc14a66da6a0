/*-------------------------------------------------------------------------
 * default_settings.c
 *	  Run the user's SQL under the settings that it has on its node.
 *
 * A connection is pinned to settings under which values print exactly, and alike on
 * every node.  Checks, defaults, triggers, views, filters and masks were written for
 * the settings that the node gives its sessions.  So those are put back while such SQL
 * runs, and never for longer than a transaction.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/default_settings.h"

#define PINNED_SEARCH_PATH "pg_catalog, pg_temp"
#define MAX_EQUIVALENTS 4

typedef struct PinnedSetting
{
	const char *name;
	const char *value; /* as pinned_settings.c has it */
	int kept_by;	   /* the KEEP_ flag that keeps it pinned, if any */

	/* Other values that have the same effect.  A node that has one needs no switching. */
	const char *equivalents[MAX_EQUIVALENTS];
} PinnedSetting;

/* Remote.own_settings is in this order. */
static const PinnedSetting settings[] = {
	{"TimeZone", "UTC", 0, {"Etc/UTC"}},
	{"DateStyle", "ISO", KEEP_OUTPUT, {"ISO, MDY", "ISO, DMY", "ISO, YMD"}},
	{"IntervalStyle", "postgres", 0, {NULL}},
	{"extra_float_digits", "3", KEEP_OUTPUT, {"1", "2"}},
	{"bytea_output", "hex", 0, {NULL}},
	{"quote_all_identifiers", "off", 0, {NULL}},
	{"lc_monetary", "C", KEEP_MONEY, {"POSIX", "C.UTF-8", "C.utf8"}},
	{"array_nulls", "on", KEEP_INPUT, {NULL}},
	{"xmloption", "content", KEEP_INPUT, {NULL}},
	{"standard_conforming_strings", "on", KEEP_INPUT, {NULL}},
	{"transform_null_equals", "off", KEEP_INPUT, {NULL}},
	{"row_security", "off", KEEP_ROW_SECURITY, {NULL}}};

#define SETTINGS ((int) lengthof(settings))

char *
own_settings_query(void)
{
	StringInfoData sql;

	initStringInfo(&sql);
	appendStringInfoString(&sql, "SELECT ");
	for (int i = 0; i < SETTINGS; i++)
		appendStringInfo(&sql, "pg_catalog.current_setting('%s'), ", settings[i].name);
	appendStringInfoString(&sql, "pg_catalog.current_setting('search_path'),"
								 " pg_catalog.current_schemas(false)");
	return sql.data;
}

static bool
acts_as_pinned(const PinnedSetting *setting, const char *value)
{
	for (int i = 0; i < MAX_EQUIVALENTS && setting->equivalents[i] != NULL; i++)
		if (strcmp(value, setting->equivalents[i]) == 0)
			return true;
	return strcmp(value, setting->value) == 0;
}

void
own_settings_note(Remote *remote, const PGresult *result)
{
	const char *path = PQgetvalue(result, 0, SETTINGS);

	for (int i = 0; i < SETTINGS; i++)
		if (!acts_as_pinned(&settings[i], PQgetvalue(result, 0, i)))
			remote->own_settings = lappend(remote->own_settings, remote_text(result, 0, i));
		else
			remote->own_settings = lappend(remote->own_settings, NULL);

	/* The names of built-in types and collations keep their meaning, whatever the node says. */
	remote->own_search_path = path[strspn(path, " ")] == '\0'
								  ? PINNED_SEARCH_PATH
								  : psprintf("pg_catalog, %s, pg_temp", path);
	remote->default_schemas = remote_text(result, 0, SETTINGS + 1);
}

static char *
set_locally(const char *name, const char *value_sql)
{
	return psprintf("pg_catalog.set_config('%s', %s, true)", name, value_sql);
}

/* The calls that switch what is not kept to the node's own values, or back to the pinned ones. */
static List *
switching_calls(const Remote *remote, int keep, bool to_own)
{
	const char *path = to_own ? remote->own_search_path : PINNED_SEARCH_PATH;
	List *calls = NIL;

	for (int i = 0; i < SETTINGS; i++)
	{
		const char *own = list_nth(remote->own_settings, i);

		if (own != NULL && !(settings[i].kept_by & keep))
			calls = lappend(calls, set_locally(settings[i].name,
											   sql_literal(to_own ? own : settings[i].value)));
	}
	if (!(keep & KEEP_NAMES))
		calls = lappend(calls, set_locally("search_path", sql_literal(path)));
	return calls;
}

/*
 * One query, without a semicolon, that puts the node's own settings back until the end of the
 * transaction, but for those that "keep" names.  What follows it must print no value that we
 * read.  Without KEEP_NAMES it must also give every function and operator its schema, since a
 * user's that fits the arguments better would be chosen.
 */
char *
default_settings_sql(const Remote *remote, int keep)
{
	return psprintf("SELECT %s", join_text(switching_calls(remote, keep, true), ", "));
}

/* One query that undoes default_settings_sql(), for a transaction that goes on with other work. */
char *
pinned_settings_sql(const Remote *remote)
{
	return psprintf("SELECT %s", join_text(switching_calls(remote, KEEP_NOTHING, false), ", "));
}

/* Would keeping these pinned make any difference on this node? */
bool
default_settings_differ(const Remote *remote, int keep)
{
	return list_length(switching_calls(remote, keep, true)) <
		   list_length(switching_calls(remote, KEEP_NOTHING, true));
}

bool
column_may_hold_money(const TableColumn *column)
{
	return column->binary == NULL || strncmp(column->binary, "money", strlen("money")) == 0;
}

/* KEEP_MONEY if the text of the table's rows may hold money, which reads by lc_monetary. */
int
table_keeps_money(const TableInfo *table)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (column_may_hold_money(&table->columns[i]))
			return KEEP_MONEY;
	return KEEP_NOTHING;
}

/*
 * An expression of the same type and value as the user's, for a statement that goes on to print
 * or hash rows.  It switches to the node's settings and back each time that it is evaluated, and
 * no index can serve it.  So it is returned as it is if no setting differs.  The search path only
 * counts if it calls functions that are not built in.
 *
 * Row security stays off, so that a policy makes the statement fail rather than miss rows.
 */
char *
default_settings_expression(const Remote *remote, const char *sql, bool calls_functions)
{
	int keep = KEEP_ROW_SECURITY | (calls_functions ? 0 : KEEP_NAMES);
	List *to_own = switching_calls(remote, keep, true);

	if (to_own == NIL)
		return pstrdup(sql);

	/* OFFSET 0 keeps the three steps apart, and in this order. */
	return psprintf("(SELECT pg_tandem_own FROM (SELECT %s AS pg_tandem_own"
					" FROM (SELECT pg_catalog.num_nulls(%s) OFFSET 0) pg_tandem_set(pg_tandem_set)"
					" OFFSET 0) pg_tandem_own WHERE pg_catalog.num_nulls(%s) = 0)",
					sql, join_text(to_own, ", "),
					join_text(switching_calls(remote, keep, false), ", "));
}
