/*-------------------------------------------------------------------------
 * repair.c
 *	  Carry out a repair of definitions in one transaction, or write its script.
 *
 * Before it commits, the repair compares the nodes again.  A statement can do less or more than we
 * expect: a GRANT by a role that may not grant only warns, and an event trigger can run any DDL.
 * So whatever is left is repaired in turn, and the whole is rolled back if a statement has no
 * effect.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/sorted.h"
#include "base/text.h"
#include "job/job.h"
#include "node/ddl.h"
#include "node/fence_objects.h"
#include "node/lock_capacity.h"
#include "schema/repair.h"

/* For how long we try to get the locks on the target's tables. */
#define LOCK_PATIENCE_MS 30000

#define MAX_PASSES 3

#define COPY_HINT "or use tandem.copy() with if_exists => 'replace'."

/* The state of one call of schema_repair_run(). */
typedef struct RepairRun
{
	SchemaRepair *repair;
	Remote *target;
	List *done;			 /* the statements that have been committed, or are about to be */
	List *labels;		 /* those of them that added enum labels beforehand */
	List *locked_tables; /* of the last plan */
} RepairRun;

/* Return the hint for a statement that has failed. */
static const char *
failure_hint(const SchemaStep *step, int sqlstate)
{
	int category = ERRCODE_TO_CATEGORY(sqlstate);

	if (step->failure != NULL && sqlstate == ERRCODE_CHECK_VIOLATION)
		return "If what only the target has of those values may be lost, pass drop_extra => true "
			   "and do not leave the table out.";
	if (step->is_refresh && sqlstate != ERRCODE_INSUFFICIENT_PRIVILEGE)
		return "Its query may need rows. Repair the tables alone with tables => '{*.*}', then "
			   "their rows, and call again. Or create the view on the target WITH NO DATA.";
	if (step->restores_own && sqlstate != ERRCODE_INSUFFICIENT_PRIVILEGE)
		return "The target's own definition of it does not fit the other changes. Drop or change "
			   "it there, or pass drop_extra => true if the source lacks it.";
	if (sqlstate == ERRCODE_NOT_NULL_VIOLATION)
		return "Give the target's rows values for it first, adding the column without NOT NULL if "
			   "need be, " COPY_HINT;
	if (sqlstate == ERRCODE_FOREIGN_KEY_VIOLATION)
		return "Copy the referenced table, or repair the rows with tandem.compare() and "
			   "tandem.repair(), " COPY_HINT;
	if (category == ERRCODE_DATA_EXCEPTION || category == ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION)
		return "Repair the target's rows first with tandem.compare() and "
			   "tandem.repair(), " COPY_HINT;
	if (sqlstate == ERRCODE_INSUFFICIENT_PRIVILEGE)
		return "Make the node's user a member of the roles that own the objects, or have a "
			   "superuser run the script of dry_run => true.";
	if (sqlstate == ERRCODE_UNDEFINED_OBJECT)
		return "Create what is lacking on the target's server. If it is a role, you can also pass "
			   "owners => false.";
	return "Remove the cause on the target, or leave the table out with \"exclude\". "
		   "dry_run => true shows the statements.";
}

/* Return a sentence that says what a failed repair has left behind. */
static char *
outcome_text(const RepairRun *run)
{
	if (run->labels == NIL)
		return "Nothing was changed.";
	return psprintf("Nothing was changed, except by what had to be committed first: %s",
					join_text(run->labels, " "));
}

/* Raise the error for a step that the target has refused. */
static void
raise_step_failed(const RepairRun *run, const StepFailure *failure)
{
	const SchemaStep *step = failure->step;
	int sqlstate = failure->sqlstate;
	const char *message = failure->message;
	const char *detail = failure->detail;

	if (step->failure != NULL && sqlstate == ERRCODE_CHECK_VIOLATION)
	{
		message = "values would be lost";
		detail = step->failure;
	}
	ereport(ERROR,
			(errcode(sqlstate),
			 errmsg("cannot repair %s on node \"%s\": %s", step->object, run->target->node->name,
					message),
			 errdetail_internal("%s%s%s", detail ? detail : "", detail ? " " : "",
								outcome_text(run)),
			 errhint("%s", failure_hint(step, sqlstate)),
			 errcontext(REMOTE_STATEMENT_CONTEXT "%s", sql_redact(step->sql))));
}

/*
 * Run some steps in the target's transaction, in one round trip, and add their statements to a
 * list.  Returns false if a lock was not to be had, and raises an error for any other failure.
 */
static bool
run_steps(RepairRun *run, List *steps, List **statements)
{
	StepFailure *failure = schema_steps_run(run->target, steps);

	if (failure != NULL && failure->sqlstate == ERRCODE_LOCK_NOT_AVAILABLE)
		return false;
	if (failure != NULL)
		raise_step_failed(run, failure);
	*statements = list_concat(*statements, steps_statements(steps));
	return true;
}

/* Raise an error if a plan would drop a table that a stream from another source feeds. */
static void
check_dropped_tables(SchemaRepair *repair, const SchemaPlan *plan)
{
	Preflight dropped = {.target = repair->nodes.target};
	ListCell *cell;

	foreach(cell, plan->dropped_tables)
	{
		TablePair *pair = palloc0(sizeof(TablePair));

		pair->source = lfirst(cell);
		dropped.pairs = lappend(dropped.pairs, pair);
	}
	if (dropped.pairs != NIL)
		fed_tables_check_unclaimed(
			&dropped, job_stream_hooks->destination_tokens(repair->nodes.source->node->name,
														   dropped.target->node->name));
	foreach(cell, dropped.findings)
		((Finding *) lfirst(cell))->hint =
			"Leave it out with \"exclude\", so that it is not dropped.";
	preflight_raise_if_errors(&dropped);
}

/* Compare the nodes, and return the plan that repairs the target, or raise an error. */
static SchemaPlan *
make_plan(SchemaRepair *repair, const SchemaOptions *options)
{
	SchemaPlan *plan;

	repair->diff = schema_diff(repair->nodes.source, repair->nodes.target, options);
	plan = schema_plan(repair->diff, &repair->plan);
	check_dropped_tables(repair, plan);
	return plan;
}

/*
 * Raise an error if one of some steps is also among those of the pass before, and so does nothing.
 */
static void
require_progress(const RepairRun *run, List *steps, List *previous)
{
	List *done = sorted_texts(steps_statements(previous));
	ListCell *cell;

	foreach(cell, steps)
	{
		const SchemaStep *step = lfirst(cell);

		if (sorted_has_text(done, psprintf("%s;", step->sql)))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("cannot repair %s on node \"%s\": its statements leave it different",
							step->object, run->target->node->name),
					 errdetail_internal("%s", outcome_text(run)),
					 errhint("Check that the node's user owns it, and that no event trigger or "
							 "other session changes it. dry_run => true shows the statements."),
					 errcontext(REMOTE_STATEMENT_CONTEXT "%s", sql_redact(step->sql))));
	}
}

/*
 * Repair what the steps that have been run have left.  Returns false if a lock was not to be had.
 *
 * The source may go on changing, so we do not insist that the last pass finds nothing.  The
 * patterns may no longer match, if they named tables that have been dropped.
 */
static bool
repair_remainder(RepairRun *run, List **statements)
{
	SchemaOptions options = run->repair->compare;
	List *previous = NIL;

	options.missing_ok = options.without_positions = true;
	for (int pass = 1;; pass++)
	{
		SchemaPlan *plan = make_plan(run->repair, &options);
		List *steps = list_concat(plan->label_steps, plan->steps);

		if (steps == NIL || pass == MAX_PASSES)
		{
			require_progress(run, steps, previous);
			return true;
		}
		run->locked_tables = list_concat(run->locked_tables, plan->locked_tables);
		if (!run_steps(run, steps, statements))
			return false;
		previous = steps;
	}
}

/* Make one attempt at the repair.  Returns false, after a rollback, if a lock was not to be had. */
static bool
attempt_repair(RepairRun *run)
{
	SchemaPlan *plan = make_plan(run->repair, &run->repair->compare);
	char *begin = psprintf("BEGIN; %s", ddl_lock_timeout_sql);
	List *statements = NIL;
	bool locked = true;

	run->repair->nodes.findings = plan->warnings;
	run->locked_tables = plan->locked_tables;
	lock_capacity_require(run->target, NIL, plan->locks, "repair its definitions");
	if (plan->label_steps != NIL)
	{
		(void) remote_exec(run->target, begin);
		locked = run_steps(run, plan->label_steps, &run->labels);
		(void) remote_exec(run->target, locked ? "COMMIT" : "ROLLBACK");
	}
	if (locked && (plan->steps != NIL || plan->position_steps != NIL))
	{
		(void) remote_exec(run->target, begin);
		locked = run_steps(run, plan->steps, &statements) &&
				 (plan->steps == NIL || repair_remainder(run, &statements)) &&
				 run_steps(run, plan->position_steps, &statements);
		if (locked)
			(void) remote_exec(run->target,
							   psprintf("%sCOMMIT", fence_new_tables_sql(run->target)));
		else
			(void) remote_exec(run->target, "ROLLBACK");
	}
	run->done = list_concat_copy(run->labels, statements);
	return locked;
}

/*
 * Give the target the source's definitions, and return the statements that did it.  The target's
 * connection must be a writer's.  What had to be left is in repair->nodes.findings.
 *
 * We wait for no lock long enough for the application to fail in a deadlock with us.  We roll back
 * and start again instead.
 */
List *
schema_repair_run(SchemaRepair *repair)
{
	RepairRun run = {.repair = repair, .target = repair->nodes.target};
	DdlAttempts attempts = {
		.purpose = psprintf("repair the definitions of node \"%s\"", run.target->node->name),
		.timeout_ms = LOCK_PATIENCE_MS};

	/* Two repairs would each plan the statements that the other is about to run. */
	(void) remote_exec(run.target, "SELECT pg_advisory_lock(" DEFINITIONS_LOCK_KEY ")");
	while (!attempt_repair(&run))
		ddl_wait_before_retry(run.target, array_of_oids(run.locked_tables), true, &attempts);
	return run.done;
}

/* Append the statements of one transaction of a script. */
static List *
append_transaction(List *script, const Remote *target, List *steps, List *last_steps)
{
	if (steps == NIL && last_steps == NIL)
		return script;
	script = lappend(script, "BEGIN;");
	if (target->replica_role)
		script = lappend(script, REPLICA_ROLE_SCRIPT_SQL ";");
	script = list_concat(script, schema_steps_sql(target, steps));
	return lappend(list_concat(script, steps_statements(last_steps)), "COMMIT;");
}

/* Return the repair as a script for psql, which is empty if there is nothing to do. */
List *
schema_repair_script(SchemaRepair *repair)
{
	SchemaPlan *plan = make_plan(repair, &repair->compare);
	const Remote *target = repair->nodes.target;
	List *script = append_transaction(NIL, target, plan->label_steps, NIL);

	repair->nodes.findings = plan->warnings;
	script = append_transaction(script, target, plan->steps, plan->position_steps);
	if (script == NIL)
		return NIL;
	return list_concat(list_make2(script_settings_sql(), "SET check_function_bodies = off;"),
					   script);
}
