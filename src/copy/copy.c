/*-------------------------------------------------------------------------
 * copy.c
 *	  Start a copy job from SQL, and tell the job machinery how to run one.
 *
 * tandem.copy() only turns its arguments into job options.  The work is done by background
 * processes, which reach this folder through copy_kind.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/call.h"
#include "base/text.h"
#include "compare/compare.h"
#include "copy/copy.h"
#include "copy/markers.h"
#include "copy/options.h"
#include "copy/run.h"
#include "copy/stages.h"
#include "route/route.h"

PG_FUNCTION_INFO_V1(tandem_copy);

/* Add a job's row of type tandem.copy_result to the function's result. */
static void
add_result_row(FunctionCallInfo fcinfo, int64 job_id)
{
	const JobStatus *status = job_read_status(job_id);
	char *values[] = {int_text(job_id), pstrdup(job_state_names[status->state]),
					  int_text(status->ntables), int_text(status->rows),
					  int_text(status->bytes), status->elapsed};

	srf_add_row(fcinfo, values);
}

/* tandem.copy(): start a copy job, wait for it if asked to, and return its state and counts. */
Datum
tandem_copy(PG_FUNCTION_ARGS)
{
	char *target = arg_text(fcinfo, 0, "target");
	char *source = arg_text(fcinfo, 2, "source");
	List *options = options_add_list(NIL, "tables", arg_tables(fcinfo, 1));
	int64 id;

	options = options_add_list(options, OPTION_APPROVE, arg_tables(fcinfo, 1));
	options = options_add_list(options, "exclude", arg_text_list(fcinfo, 3, "exclude"));
	options = options_add(options, "workers", int_text(arg_workers(fcinfo, 4)));
	options = options_add(options, "if_exists",
						  if_exists_words[arg_word(fcinfo, 5, "if_exists", if_exists_words)]);
	options = options_add(options, "owners", bool_text(arg_bool(fcinfo, 6, "owners")));
	options = options_add_max_rate(options, fcinfo, 8);
	id = job_start(copy_kind.name, source, target, options, arg_bool(fcinfo, 7, "wait"));

	srf_begin(fcinfo);
	add_result_row(fcinfo, id);
	return (Datum) 0;
}

/*
 * Add the findings that a copy would have, without starting one.  A real job checks the streams
 * that feed the target's tables through job_stream_hooks instead, which knows its own destination.
 */
static void
preflight_copy(Preflight *preflight, List *options)
{
	/* A rehearsal would lock the tables that a stream feeds, so an error must come before it. */
	bool rehearses = copy_if_exists(options) == IF_EXISTS_REPLACE;

	if (rehearses)
		fed_tables_check_unclaimed(preflight, NIL);
	(void) copy_check(preflight, options);
	if (!rehearses)
		fed_tables_check_unclaimed(preflight, NIL);
}

/* Run one task.  Those of STAGE_COMPARE resync tables, and are the compare folder's. */
static void
run_copy_task(Worker *worker, Task *task)
{
	if (task->stage == STAGE_COMPARE)
		repair_run_task(worker, task);
	else if (strcmp(task->phase, PHASE_ROWS) == 0)
		copy_run_rows(worker, task);
	else if (strcmp(task->phase, PHASE_LARGE_OBJECTS) == 0)
		copy_run_large_objects(worker, task);
	else
		copy_run_statements(worker, task);
}

const JobKind copy_kind = {
	.name = "copy",
	.writes = true,
	.preflight = preflight_copy,
	.run = copy_run_job,
	.run_task = run_copy_task,
	.abandon = markers_abandon};
