/*-------------------------------------------------------------------------
 * repair.c
 *	  tandem.repair(), and the course of a repair job.
 *
 * The job's option "compare" names the compare whose candidates it repairs.  It has one task for
 * each group of tables that foreign keys tie together.  A table that cannot be repaired does not
 * stop the others; the job fails at its end, and a resume tries that table again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/logging.h"
#include "base/text.h"
#include "compare/catalog.h"
#include "compare/repair.h"

PG_FUNCTION_INFO_V1(tandem_repair);

/* Record that a table is not repaired, because the checks have found a problem with it. */
static void
fail_unrepairable_table(Job *job, int table_no, const Finding *finding)
{
	ErrorData error = {.sqlerrcode = finding->sqlstate,
					   .message = unconstify(char *, finding->problem),
					   .hint = unconstify(char *, finding->hint)};
	const TablePair *pair = list_nth(job->pairs, table_no - 1);

	log_caught_error(&error, "job %s goes on without table %s", job->id_text, pair->source->name);
	repair_save_failure(job, table_no, &error);
}

/*
 * Record the tables of these numbers and names, with the errors of those that have one, and add
 * tasks for the others.  A resumed job leaves out the tables that it has repaired.
 */
static void
plan_repair(Job *job, List *table_numbers, List *names)
{
	List *repairable = NIL;
	ListCell *number;
	ListCell *name;

	catalog_begin();
	repair_delete_unfinished_tasks(job->id);
	if (!job->planned)
	{
		forboth(number, table_numbers, name, names)
			job_add_table(job, lfirst_int(number), lfirst(name), false, false);
	}
	job_set_planned(job);
	foreach(number, repair_tables_not_repaired(job->id))
	{
		int table_no = lfirst_int(number);
		const TablePair *pair = list_nth(job->pairs, table_no - 1);

		if (pair->error == NULL)
			repairable = lappend_int(repairable, table_no);
		else
			fail_unrepairable_table(job, table_no, pair->error);
	}
	catalog_commit();
	repair_add_tasks(job, repairable);
}

/* If any table was not repaired, raise the error of one of them, and name the others. */
static void
raise_if_tables_failed(Job *job)
{
	RepairFailure *failure = repair_get_failure(job->id);
	const ErrorData *error;
	List *names;

	if (failure == NULL)
		return;
	error = &failure->error;
	names = failure->names;
	if (failure->ntables > list_length(names))
		names = lappend(names, psprintf("and " INT64_FORMAT " more",
										failure->ntables - list_length(names)));
	ereport(ERROR,
			(errcode(error->sqlerrcode),
			 errmsg("table %s: %s", (char *) linitial(names), error->message),
			 errdetail("%s%sEvery table is repaired but %s. The view tandem.job_tables says why.",
					   error->detail != NULL ? error->detail : "",
					   error->detail != NULL ? "\n" : "", join_text(names, ", ")),
			 error->hint != NULL ? errhint("%s", error->hint) : 0));
}

/* Run a repair job, or resume one, in its coordinator. */
static void
run_repair(Job *job)
{
	Job *compare = job_load(text_to_int(option_value(job->options, "compare")));
	List *names;
	List *numbers = compare_tables_differing(compare->id, &names);
	DigestMethod method;

	if (numbers == NIL)
		return;

	/* Select just those tables.  If one of them is gone by now, only that one is to fail. */
	job->options = options_add_list(job->options, "tables", names);
	job->options = options_add(job->options, "lenient", "true");
	(void) job_begin_preflight(job);
	job_stream_hooks->check_fed_tables(job);
	job->pairs = repair_check_tables(job->preflight, compare, numbers, names, &method);
	job_set_option(job, "digest", digest_method_words[method]);
	job_add_preflight_warnings(job, job->preflight);

	/*
	 * A stream's destination is held at the snapshot, and must get the rows as of it.  For any
	 * other target, each task reads the source as it is by then.
	 */
	if (job->alignment == NULL)
		job_release_snapshot(job);

	plan_repair(job, numbers, names);
	job_report_started();
	job_set_phase(job, PHASE_REPAIR);
	job_run_tasks(job, STAGE_COMPARE, false);
	raise_if_tables_failed(job);
}

const JobKind repair_kind = {
	.name = JOB_KIND_REPAIR,
	.writes = true,
	.run = run_repair,
	.run_task = repair_run_task};

/* tandem.repair(): start a repair job, wait for it if asked to, and return its counts. */
Datum
tandem_repair(PG_FUNCTION_ARGS)
{
	bool wait = arg_bool(fcinfo, 1, "wait");
	Job *compare = repair_arg_compare(fcinfo, 0);
	List *options = options_add(NIL, "compare", compare->id_text);
	int64 id;

	options = options_add(options, "mode", option_value(compare->options, "mode"));
	options = options_add(options, "workers", option_value(compare->options, "workers"));
	id = job_start(JOB_KIND_REPAIR, compare->source->name, compare->target->name, options, wait);

	srf_begin(fcinfo);
	srf_add_row(fcinfo, repair_get_result(id));
	return (Datum) 0;
}
