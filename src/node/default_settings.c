/*-------------------------------------------------------------------------
 * default_settings.c
 *	  Run the user's SQL under the settings that it has on its node.
 *
 * A connection is pinned to settings under which values print exactly, and alike on every node.
 * But checks, defaults, triggers, views, filters and masks were written for the settings that
 * the node gives its sessions, which we call its default settings.  So we switch to those while
 * such SQL runs, and never for longer than a transaction.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "node/default_settings.h"
#include "node/remote_internal.h"

#define PINNED_SEARCH_PATH "pg_catalog, pg_temp"
#define MAX_EQUIVALENTS 4

/* A pinned setting that the user's SQL may depend on.  The search path is handled apart. */
typedef struct PinnedSetting
{
	const char *name;
	const char *value; /* as pinned_settings.c has it */
	int kept_by;	   /* the KEEP_ flag that keeps it pinned, if any */

	/* Other values that have the same effect.  A node that has one of them needs no switch. */
	const char *equivalents[MAX_EQUIVALENTS];
} PinnedSetting;

/* Remote.default_settings is in this order. */
static const PinnedSetting switched_settings[] = {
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

#define NUM_SETTINGS ((int) lengthof(switched_settings))

/*
 * Return the query that reads a session's settings before they are pinned.  Pass its result to
 * default_settings_remember().
 */
char *
default_settings_query(void)
{
	StringInfoData sql;

	initStringInfo(&sql);
	appendStringInfoString(&sql, "SELECT ");
	for (int i = 0; i < NUM_SETTINGS; i++)
		appendStringInfo(&sql, "pg_catalog.current_setting('%s'), ", switched_settings[i].name);
	appendStringInfoString(&sql, "pg_catalog.current_setting('search_path'),"
								 " pg_catalog.current_schemas(false)");
	return sql.data;
}

/* Does this value of the setting have the same effect as the pinned one? */
static bool
acts_as_pinned(const PinnedSetting *setting, const char *value)
{
	for (int i = 0; i < MAX_EQUIVALENTS && setting->equivalents[i] != NULL; i++)
		if (strcmp(value, setting->equivalents[i]) == 0)
			return true;
	return strcmp(value, setting->value) == 0;
}

/* Keep the result of default_settings_query() in the Remote. */
void
default_settings_remember(Remote *remote, const PGresult *result)
{
	const char *path = PQgetvalue(result, 0, NUM_SETTINGS);

	for (int i = 0; i < NUM_SETTINGS; i++)
		if (!acts_as_pinned(&switched_settings[i], PQgetvalue(result, 0, i)))
			remote->default_settings = lappend(remote->default_settings, remote_text(result, 0, i));
		else
			remote->default_settings = lappend(remote->default_settings, NULL);

	/* The names of built-in types and collations keep their meaning, whatever the node says. */
	remote->default_search_path = path[strspn(path, " ")] == '\0'
									  ? PINNED_SEARCH_PATH
									  : psprintf("pg_catalog, %s, pg_temp", path);
	remote->default_schemas = remote_text(result, 0, NUM_SETTINGS + 1);
}

/* Return a call that changes a setting until the end of the transaction. */
static char *
set_locally(const char *name, const char *value_sql)
{
	return psprintf("pg_catalog.set_config('%s', %s, true)", name, value_sql);
}

/*
 * Return the calls that switch the settings to the node's defaults, or back to the pinned
 * values.  Settings that "keep" covers are left out, and so are those whose default acts like
 * the pinned value, except for the search path.
 */
static List *
switching_calls(const Remote *remote, int keep, bool to_defaults)
{
	const char *path = to_defaults ? remote->default_search_path : PINNED_SEARCH_PATH;
	List *calls = NIL;

	for (int i = 0; i < NUM_SETTINGS; i++)
	{
		const PinnedSetting *setting = &switched_settings[i];
		const char *node_value = list_nth(remote->default_settings, i);
		const char *value = to_defaults ? node_value : setting->value;

		if (node_value != NULL && !(setting->kept_by & keep))
			calls = lappend(calls, set_locally(setting->name, sql_literal(value)));
	}
	if (!(keep & KEEP_NAMES))
		calls = lappend(calls, set_locally("search_path", sql_literal(path)));
	return calls;
}

/*
 * Return one query, without a semicolon, that switches to the node's default settings until the
 * end of the transaction.  The settings that the KEEP_ flags in "keep" cover stay pinned.
 *
 * What follows the query must print no value that we read.  Without KEEP_NAMES it must also
 * give every function and operator its schema, since a user's that fits the arguments better
 * would be chosen.
 */
char *
default_settings_sql(const Remote *remote, int keep)
{
	return psprintf("SELECT %s", join_text(switching_calls(remote, keep, true), ", "));
}

/*
 * Return one query that undoes default_settings_sql(), for a transaction that goes on with
 * other work.
 */
char *
pinned_settings_sql(const Remote *remote)
{
	return psprintf("SELECT %s", join_text(switching_calls(remote, KEEP_NOTHING, false), ", "));
}

/* Would keeping the settings in "keep" pinned make any difference on this node? */
bool
default_settings_differ(const Remote *remote, int keep)
{
	return list_length(switching_calls(remote, keep, true)) <
		   list_length(switching_calls(remote, KEEP_NOTHING, true));
}

/*
 * Could the column's values contain money?  Any type that has no portable binary form might,
 * since we do not know what it is made of.
 */
bool
column_may_hold_money(const TableColumn *column)
{
	return column->binary == NULL || strncmp(column->binary, "money", strlen("money")) == 0;
}

/*
 * Return KEEP_MONEY if the table's rows may contain money, whose text is read according to
 * lc_monetary, and otherwise KEEP_NOTHING.
 */
int
table_keeps_money(const TableInfo *table)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (column_may_hold_money(&table->columns[i]))
			return KEEP_MONEY;
	return KEEP_NOTHING;
}

/*
 * Wrap a user's expression so that it runs under the node's default settings, inside a
 * statement that goes on to print or hash rows under the pinned ones.  The result has the same
 * type and value.  It switches there and back each time that it is evaluated, and no index can
 * serve it, so the expression is returned as it is if no setting differs.  The search path
 * counts only with "calls_functions", which says that the expression calls functions that are
 * not built in.
 *
 * Row security stays off, so that a policy makes the statement fail rather than miss rows.
 */
char *
default_settings_expression(const Remote *remote, const char *sql, bool calls_functions)
{
	int keep = KEEP_ROW_SECURITY | (calls_functions ? 0 : KEEP_NAMES);
	List *to_defaults = switching_calls(remote, keep, true);

	if (to_defaults == NIL)
		return pstrdup(sql);

	/* OFFSET 0 keeps the three steps apart, and in this order. */
	return psprintf("(SELECT pg_tandem_own FROM (SELECT %s AS pg_tandem_own"
					" FROM (SELECT pg_catalog.num_nulls(%s) OFFSET 0) pg_tandem_set(pg_tandem_set)"
					" OFFSET 0) pg_tandem_own WHERE pg_catalog.num_nulls(%s) = 0)",
					sql, join_text(to_defaults, ", "),
					join_text(switching_calls(remote, keep, false), ", "));
}
