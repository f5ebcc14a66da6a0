/*-------------------------------------------------------------------------
 * run_statements.c
 *	  Run a task that consists of SQL statements for the target.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/logging.h"
#include "base/text.h"
#include "copy/markers.h"
#include "copy/run.h"
#include "copy/stages.h"

/*
 * May an optional task be skipped after failing with this error?
 *
 * Errors that a later attempt may not meet, or that show a fault of the server, fail the job
 * instead.  So does a unique violation, which marker_is_new() must see.  But a statement that reads
 * a foreign table may find that its server or file is out of the target's reach for good.
 */
static bool
is_skippable_error(int sqlstate)
{
	int category = ERRCODE_TO_CATEGORY(sqlstate);

	if (sqlstate == ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION ||
		sqlstate == ERRCODE_UNDEFINED_FILE)
		return true;
	return !sqlstate_is_transient(sqlstate) && sqlstate != ERRCODE_UNIQUE_VIOLATION &&
		   category != ERRCODE_INSUFFICIENT_RESOURCES &&
		   category != ERRCODE_OPERATOR_INTERVENTION && category != ERRCODE_SYSTEM_ERROR &&
		   category != ERRCODE_INTERNAL_ERROR;
}

/* Tell the job's user, and the server log, that an optional task has failed and is skipped. */
static void
report_skipped(Worker *worker, const Task *task, const PGresult *failure)
{
	ErrorData error = {
		.sqlerrcode = remote_sqlstate(failure),
		.message = sanitize_text(PQresultErrorField(failure, PG_DIAG_MESSAGE_PRIMARY))};

	log_caught_error(&error, "job %s leaves out %s on node \"%s\"", worker->job->id_text,
					 task->label, worker->job->target->name);
	job_add_message(worker->job, WARNING,
					psprintf("%s is left out: %s", task->label, error.message), NULL);
}

/*
 * Run the task's statements in one transaction with its marker.
 *
 * A task with a label is optional.  If it fails, the job gets a warning, and the marker is
 * committed alone so that the task counts as done.
 */
void
copy_run_statements(Worker *worker, Task *task)
{
	/* A refresh runs the user's query, which needs all of the node's default settings. */
	int keep = strcmp(task->phase, PHASE_VIEWS) == 0 ? KEEP_NOTHING : KEEP_FOR_DUMP;
	PGresult *result;

	marker_begin(
		worker, task,
		psprintf("%s;\n%s;\nCOMMIT", default_settings_sql(worker_target(worker), keep), task->sql));
	result = remote_try_finish(worker->target);
	if (task->label != NULL && remote_failed(result) && is_skippable_error(remote_sqlstate(result)))
	{
		report_skipped(worker, task, result);
		(void) remote_exec(worker->target, "ROLLBACK");
		marker_begin(worker, task, "COMMIT");
		result = remote_try_finish(worker->target);
	}
	(void) marker_is_new(worker, task, result);
}
