/*-------------------------------------------------------------------------
 * steps.c
 *	  Run the steps of a plan on a target, each under the settings that it needs.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "base/text.h"
#include "node/default_settings.h"
#include "schema/repair.h"

/* The plan's statements must be parsed as they were printed, so these settings stay pinned. */
#define KEEP_FOR_DDL (KEEP_INPUT | KEEP_MONEY | KEEP_NAMES | KEEP_ROW_SECURITY)

/* Append a step that only changes settings, unless it would change none. */
static List *
append_setting(List *steps, char *sql)
{
	SchemaStep *step = palloc0(sizeof(SchemaStep));

	step->sql = sql;
	step->object = "the definitions";
	return strcmp(sql, "SELECT ") != 0 ? lappend(steps, step) : steps;
}

/*
 * Return the KEEP_ flags for a step.  A check or a conversion sees the node's own time zone, a
 * user's function also its search path, and a view's query all its settings.
 */
static int
settings_kept_for(const SchemaStep *step)
{
	if (step->is_refresh)
		return KEEP_NOTHING;
	return step->calls_functions ? KEEP_FOR_DDL & ~KEEP_NAMES : KEEP_FOR_DDL;
}

/* Return some steps with those that give them their settings, and pin the settings at the end. */
static List *
with_settings(const Remote *target, List *steps)
{
	List *all = append_setting(NIL, "SET LOCAL default_table_access_method = heap");
	int kept = KEEP_ALL;
	ListCell *cell;

	foreach(cell, steps)
	{
		int keep = settings_kept_for(lfirst(cell));

		if (keep & ~kept)
			all = append_setting(all, pinned_settings_sql(target));
		if (keep != kept)
			all = append_setting(all, default_settings_sql(target, keep));
		kept = keep;
		all = lappend(all, lfirst(cell));
	}
	if (list_length(all) > list_length(steps) + 1)
		all = append_setting(all, pinned_settings_sql(target));
	return all;
}

/* Return the statements of some steps, each with its semicolon. */
List *
steps_statements(List *steps)
{
	List *statements = NIL;
	ListCell *cell;

	foreach(cell, steps)
		statements = lappend(statements, psprintf("%s;", ((SchemaStep *) lfirst(cell))->sql));
	return statements;
}

/*
 * Return the statements that run some steps of a plan in a transaction on a writer's connection,
 * each with its semicolon.  They leave the settings pinned.
 */
List *
schema_steps_sql(const Remote *target, List *steps)
{
	return steps != NIL ? steps_statements(with_settings(target, steps)) : NIL;
}

/* Describe the failure of a step's statement, or raise it if it is no fault of the step. */
StepFailure *
schema_step_failure(Remote *target, const SchemaStep *step, const PGresult *result)
{
	StepFailure *failure = palloc(sizeof(StepFailure));

	*failure = (StepFailure) {
		.step = step,
		.sqlstate = remote_sqlstate(result),
		.message = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY)),
		.detail = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_DETAIL))};
	if (sqlstate_is_transient(failure->sqlstate) || failure->message == NULL)
		remote_raise(target, result);
	return failure;
}

/*
 * Return the step that the first result of a script is an error for.  The whole script is parsed
 * before any of it runs, so an older version may have refused a later step.
 */
static const SchemaStep *
step_at_error(List *steps, const PGresult *result)
{
	const char *position = PQresultErrorField(result, PG_DIAG_STATEMENT_POSITION);
	int64 left = position != NULL ? text_to_int(position) : 0;
	ListCell *cell;

	foreach(cell, steps)
		if ((left -= pg_mbstrlen(((SchemaStep *) lfirst(cell))->sql) + (int) strlen(";\n")) <= 0)
			return lfirst(cell);
	return llast(steps);
}

/*
 * Run some steps in the target's transaction, in one round trip.  Returns NULL, or the failure of
 * the first that the target refuses.  An error that is no fault of that step is raised.
 */
StepFailure *
schema_steps_run(Remote *target, List *steps)
{
	List *all = with_settings(target, steps);
	ListCell *cell;

	if (steps == NIL)
		return NULL;
	remote_send(target, join_text(steps_statements(all), "\n"));
	foreach(cell, all)
	{
		PGresult *result = remote_try_next(target);

		if (remote_failed(result))
			return schema_step_failure(
				target, cell == list_head(all) ? step_at_error(all, result) : lfirst(cell), result);
	}
	(void) remote_finish_all(target);
	return NULL;
}
