/*-------------------------------------------------------------------------
 * plan_replace.c
 *	  Plan how the target gets the source's definitions, for if_exists => 'replace'.
 *
 * The first task of such a job empties the target's tables and changes the definitions, in one
 * transaction.  From there on it is a copy into empty tables that fit, which creates whatever is
 * still missing.
 *
 * Preflight "rehearses" that task: it runs the statements in a transaction that is rolled back when
 * the checks are over.  So a statement that would fail refuses the call, and the other checks see
 * the target as the job will find it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/check.h"
#include "copy/stages.h"
#include "node/ddl.h"
#include "node/lock_capacity.h"

/* For how long we try to get the locks on the target's tables. */
#define LOCK_PATIENCE_MS 30000

/* How many plans may be needed, one after the other, until no difference is left. */
#define MAX_PASSES 3

/*
 * Compare the nodes, and return the statements that remove the differences.  The source is read
 * under the job's snapshot, like its dump and its rows.
 */
static SchemaPlan *
make_plan(const CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	SchemaOptions scope = {.tables = array_parse(option_value(plan->options, "tables")),
						   .exclude = array_parse(option_value(plan->options, "exclude")),
						   .missing_ok = true,
						   .owners = plan->owners,
						   .without_positions = true,
						   .routing = preflight->routing,
						   .unsent_columns = true};
	PlanSchemaOptions how = {
		.drop = DROP_EXTRA_PARTS, .for_copy = true, .replace_enums = plan->replaces_enums};

	return schema_plan(schema_diff(preflight->source, preflight->target, &scope), &how);
}

/* Set plan->definitions, or raise an error if no statements can give the target the source's. */
void
copy_plan_definitions(CopyPlan *plan)
{
	plan->definitions = make_plan(plan);
	lock_capacity_require(plan->preflight->target, NIL, plan->definitions->locks,
						  "replace its definitions");
}

/* Return the hint for a statement that the target has refused. */
static const char *
failure_hint(int sqlstate)
{
	int category = ERRCODE_TO_CATEGORY(sqlstate);

	if (sqlstate == ERRCODE_INSUFFICIENT_PRIVILEGE)
		return "Make the node's user a member of the roles that own it on both nodes, or pass "
			   "if_exists => 'truncate' to keep the target's definitions.";
	if (sqlstate == ERRCODE_UNDEFINED_OBJECT)
		return "Create what is lacking on the target's server. If it is an owner or a grantee, you "
			   "can also pass owners => false.";
	if (category == ERRCODE_DATA_EXCEPTION || category == ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION)
		return "A table that is not copied has rows that do not fit. Copy it too, or change them.";
	return "Change or drop that object on the target, or exclude the table that it concerns.";
}

/* Return the finding for a step that has failed, or raise a transient error. */
static Finding *
failure_finding(Remote *target, const SchemaStep *step, const PGresult *result)
{
	int sqlstate = remote_sqlstate(result);
	const char *message = sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY));

	if (message == NULL ||
		(sqlstate_is_transient(sqlstate) && sqlstate != ERRCODE_LOCK_NOT_AVAILABLE))
		remote_raise(target, result);
	if (step->failure != NULL && sqlstate == ERRCODE_CHECK_VIOLATION)
		message = "values would be lost";
	return finding_make(
		sqlstate, step->object,
		psprintf("cannot replace %s on node \"%s\": %s", step->object, target->node->name, message),
		failure_hint(sqlstate));
}

/*
 * Run some steps in the rehearsal, in one round trip, and add their statements to plan->replacing.
 * Returns the finding for the first that fails, or NULL.
 */
static Finding *
rehearse_steps(CopyPlan *plan, List *steps)
{
	Remote *target = plan->preflight->target;
	List *statements = schema_steps_sql(target, steps);
	int next = 0;
	ListCell *cell;

	if (steps == NIL)
		return NULL;
	remote_send(target, join_text(statements, "\n"));
	foreach(cell, statements)
	{
		const SchemaStep *step = list_nth(steps, Min(next, list_length(steps) - 1));
		PGresult *result = remote_try_next(target);

		if (remote_failed(result))
			return failure_finding(target, step, result);

		/* Some of the statements only change settings, and belong to no step. */
		if (strncmp(lfirst(cell), step->sql, strlen(step->sql)) == 0)
			next++;
	}
	(void) remote_finish_all(target);
	plan->replacing = list_concat(plan->replacing, statements);
	return NULL;
}

/* Return the steps of a plan that precede the rows, and add the others to plan->refreshes. */
static List *
steps_before_rows(CopyPlan *plan, const SchemaPlan *definitions)
{
	List *steps = list_copy(definitions->label_steps);
	ListCell *cell;

	foreach(cell, definitions->steps)
	{
		List **list = ((SchemaStep *) lfirst(cell))->is_refresh ? &plan->refreshes : &steps;

		*list = lappend(*list, lfirst(cell));
	}
	return steps;
}

/*
 * Rehearse plan->definitions, and then whatever is left to do.  A statement can do less than we
 * expect: a GRANT by a role that may not grant only warns.  Returns a finding if that fails.
 */
static Finding *
rehearse_definitions(CopyPlan *plan)
{
	List *steps = steps_before_rows(plan, plan->definitions);

	for (int pass = 0; steps != NIL; pass++)
	{
		const char *object = ((SchemaStep *) linitial(steps))->object;
		Finding *failure;

		if (pass == MAX_PASSES)
			return finding_make(
				ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, object,
				psprintf("cannot replace %s on node \"%s\": it still differs after its statements",
						 object, plan->preflight->target->node->name),
				"Check that the node's user owns it, and that no event trigger changes it.");
		if ((failure = rehearse_steps(plan, steps)) != NULL)
			return failure;
		steps = steps_before_rows(plan, make_plan(plan));
	}
	return NULL;
}

/* Begin the rehearsal's transaction, and run the whole task.  Returns a finding if that fails. */
static Finding *
attempt_rehearsal(CopyPlan *plan)
{
	Remote *target = plan->preflight->target;
	PGresult *result = remote_try(target, psprintf("BEGIN; %s %s; %s %s", ddl_lock_timeout_sql,
												   default_settings_sql(target, KEEP_FOR_DUMP),
												   plan->empty_sql != NULL ? plan->empty_sql : "",
												   pinned_settings_sql(target)));
	Finding *failure;

	plan->replacing = plan->refreshes = NIL;
	if (remote_failed(result))
		return failure_finding(target, &(SchemaStep) {.object = "the rows"}, result);
	if ((failure = rehearse_definitions(plan)) != NULL)
		return failure;
	preflight_pair_tables(plan->preflight);
	return rehearse_steps(plan, copy_plan_suspensions(plan));
}

/*
 * Rehearse the task that replaces the definitions, fill in plan->replacing, and describe the
 * target's tables anew.  If there is anything to rehearse, this leaves the target's connection in a
 * transaction, which the caller must roll back.
 *
 * We wait for no lock long enough for the application to fail in a deadlock with us.
 */
void
copy_rehearse_replace(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	Remote *target = preflight->target;
	DdlAttempts attempts = {
		.purpose = psprintf("try the new definitions on node \"%s\"", target->node->name),
		.timeout_ms = LOCK_PATIENCE_MS};
	PGresult *kept_columns;
	Finding *failure;

	if (plan->definitions->steps == NIL && copy_plan_suspensions(plan) == NIL)
	{
		preflight->findings = list_concat(preflight->findings, plan->definitions->warnings);
		return;
	}
	kept_columns = copy_list_kept_columns(plan);
	while ((failure = attempt_rehearsal(plan)) != NULL)
	{
		(void) remote_exec(target, "ROLLBACK");
		if (failure->sqlstate == ERRCODE_LOCK_NOT_AVAILABLE)
			ddl_wait_before_retry(
				target,
				array_of_oids(list_concat(tables_oids(plan->emptied),
										  plan->definitions->locked_tables)),
				true, &attempts);
		else if (failure->sqlstate == ERRCODE_UNSAFE_NEW_ENUM_VALUE_USAGE && !plan->replaces_enums)
		{
			/* A transaction cannot use a label that it has added, except with a new type. */
			plan->replaces_enums = true;
			copy_plan_definitions(plan);
		}
		else
		{
			preflight->findings = lappend(preflight->findings, failure);
			return;
		}
	}
	preflight->findings = list_concat(preflight->findings, plan->definitions->warnings);
	copy_check_kept_columns(plan, kept_columns);
}
