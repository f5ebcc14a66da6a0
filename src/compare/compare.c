/*-------------------------------------------------------------------------
 * compare.c
 *	  tandem.compare(), and the course of a compare job.
 *
 * The SQL function only starts the job and returns its verdict.  The job's coordinator runs
 * run_compare(), which records the tables and has rounds.c do the rest.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "compare/catalog.h"
#include "compare/definitions.h"
#include "compare/parents.h"
#include "compare/table_checks.h"
#include "node/hash_tree.h"

PG_FUNCTION_INFO_V1(tandem_compare);

/* The largest values of the arguments "rechecks" and "max_differences". */
#define MAX_RECHECKS 1000
#define MAX_KEPT_DIFFERENCES 1000000

/* No more failed tables than this get a warning each. */
#define MAX_TABLE_WARNINGS 10

/*
 * The job option that says whether the tables' parents count.  The compares of a cutover leave it
 * out, because that checks the definitions itself, and lets its user accept a difference in them.
 */
#define OPTION_PARENTS "parents"

/* Return a sentence or two on what to do about each kind of difference that a compare has found. */
static char *
difference_hint(int64 job_id)
{
	const Job *job = job_load(job_id);
	CompareFindings found = compare_get_findings(job_id);
	List *sentences = NIL;

	if (found.rows_differ && compare_mode_option(job->options) == COMPARE_COUNT)
		sentences = lappend(sentences, "The view tandem.job_tables shows the counts. To repair the"
									   " rows, compare them with mode => 'rows' first.");
	else if (found.rows_differ)
		sentences = lappend(sentences,
							psprintf("The views tandem.job_tables and tandem.differences show"
									 " where; tandem.repair(%s) repairs the rows.",
									 job->id_text));
	if (found.nfailed_tables > 0)
		sentences = lappend(sentences,
							"The view tandem.job_tables says why a table could not be compared."
							" Remove the cause or exclude the table, and compare again.");
	if (found.ndefinitions > 0)
		sentences = lappend(sentences,
							"The view tandem.definition_differences shows the definitions.");
	if (found.ndefinitions > 0 || found.nother_parents > 0)
		sentences = lappend(sentences,
							psprintf("%s repairs the definitions%s.",
									 compare_repair_schema_call(job),
									 found.has_extra_objects
										 ? ", and with drop_extra => true drops the extra objects"
										 : ""));
	return join_text(sentences, " ");
}

/* Raise the error of fail_on_difference, for a compare that did not end as equal. */
static void
raise_not_equal(int64 job_id, const char *source, const char *target, Equality equality)
{
	char *id = int_text(job_id);

	if (equality == EQUALITY_DIFFERENT)
		ereport(ERROR,
				(errcode(ERRCODE_DATA_EXCEPTION),
				 errmsg("compare job %s: node \"%s\" differs from node \"%s\"", id, target, source),
				 errdetail_internal("%s", compare_get_summary(job_id)),
				 errhint("%s", difference_hint(job_id))));
	ereport(ERROR,
			(errcode(ERRCODE_DATA_EXCEPTION),
			 errmsg("compare job %s: node \"%s\" may differ from node \"%s\"", id, target, source),
			 errdetail_internal("%s", compare_get_summary(job_id)),
			 errhint("The view tandem.job_tables shows where. See that replication is running,"
					 " and compare again with more rechecks or a longer recheck_delay.")));
}

/* Check the arguments of tandem.compare() that become options of the job, and return those. */
static List *
read_options(FunctionCallInfo fcinfo)
{
	List *options = options_add_list(NIL, "tables", arg_tables(fcinfo, 1));

	options = options_add_list(options, "exclude", arg_text_list(fcinfo, 3, "exclude"));
	options = options_add(options, "workers", int_text(arg_workers(fcinfo, 4)));
	options = options_add(options, "mode",
						  compare_mode_words[arg_word(fcinfo, 5, "mode", compare_mode_words)]);
	options = options_add(options, "max_differences",
						  int_text(arg_int(fcinfo, 6, "max_differences", 0, MAX_KEPT_DIFFERENCES)));
	options = options_add(options, "rechecks",
						  int_text(arg_int(fcinfo, 7, "rechecks", 0, MAX_RECHECKS)));
	options = options_add(options, "recheck_delay",
						  int_text(arg_milliseconds(fcinfo, 8, "recheck_delay")));
	options = options_add(options, "definitions", bool_text(arg_bool(fcinfo, 11, "definitions")));
	options = options_add(options, "owners", bool_text(arg_bool(fcinfo, 12, "owners")));
	options = options_add(options, "sequences", bool_text(arg_bool(fcinfo, 13, "sequences")));
	options = options_add_max_rate(options, fcinfo, 14);
	return options_add(options, OPTION_PARENTS, "true");
}

/* tandem.compare(): start a compare job, wait for it if asked to, and return its verdict. */
Datum
tandem_compare(PG_FUNCTION_ARGS)
{
	char *target = arg_text(fcinfo, 0, "target");
	char *source = arg_text(fcinfo, 2, "source");
	bool fail_on_difference = arg_bool(fcinfo, 9, "fail_on_difference");
	bool wait = arg_bool(fcinfo, 10, "wait");
	List *options = read_options(fcinfo);
	CompareResult result;
	int64 job_id;

	if (fail_on_difference && !wait)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("a compare that does not wait cannot fail on a difference"),
				 errhint("Leave out one of the two arguments."
						 " The view tandem.comparisons has the verdict later.")));

	job_id = job_start(JOB_KIND_COMPARE, source, target, options, wait);
	result = compare_get_result(job_id);
	if (fail_on_difference && result.equality != EQUALITY_EQUAL)
		raise_not_equal(job_id, source, target, result.equality);
	srf_begin(fcinfo);
	srf_add_row(fcinfo, result.columns);
	return (Datum) 0;
}

/* For tandem.preflight(): add a finding for each table that a compare would fail. */
static void
preflight_compare(Preflight *preflight, List *options)
{
	List *target_only;

	compare_merge_hash_trees(preflight);
	compare_check_pairs(preflight);
	preflight_add_pair_errors(preflight);
	target_only = compare_find_target_only_tables(preflight);
	preflight->findings = list_concat(preflight->findings,
									  compare_find_other_parents(preflight, target_only));
	preflight->findings = list_concat(preflight->findings, target_only);
}

/*
 * Add a table to the job, unless an earlier run did, and record "problem" as its error.  If
 * that is NULL, an error from the earlier run is cleared.
 *
 * Return the table's number if it is to be read.  Return 0 if it has a problem, or if the earlier
 * run has reached a verdict on it.
 */
static int
record_table(Job *job, const char *name, const Finding *problem)
{
	bool open = true;
	int table_no = job->planned ? compare_table_lookup(job->id, name, &open) : 0;

	if (table_no == 0)
	{
		table_no = list_length(job->pairs) + 1;
		job_add_table(job, table_no, name, false, true);
		job->pairs = lappend(job->pairs, NULL);
	}
	if (!open)
		return 0;
	compare_table_set_error(job->id, table_no, problem != NULL ? problem->problem : NULL);
	return problem == NULL ? table_no : 0;
}

/*
 * Remove a hash tree's open partitions from a resumed job.  An earlier run may have recorded
 * them one by one, while this run compares the tree as a whole, under the name of its root.
 */
static void
remove_partitions(Job *job, const HashTree *tree)
{
	compare_tables_delete_open(job->id, tables_names(pairs_tables(tree->pairs, false)));
}

/*
 * Record the job's tables in one transaction, and return the numbers of those that are to be
 * read.  job->pairs gets the pairs of those, and NULL in the place of every other table.
 * "target_only" has a Finding for each table that is selected on the target only.
 */
static List *
record_tables(Job *job, List *target_only)
{
	Preflight *preflight = job->preflight;
	List *numbers = NIL;
	ListCell *cell;

	catalog_begin();
	if (job->planned)
	{
		foreach(cell, preflight->hash_trees)
			remove_partitions(job, lfirst(cell));
	}
	job->pairs = job_order_pairs(job->id, NIL);

	/* A table that an earlier run left open keeps this error, unless it is found again below. */
	compare_tables_mark_open_as_dropped(job->id);
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		int table_no = record_table(job, pair->source->name, pair->error);

		if (table_no == 0)
			continue;
		lfirst(list_nth_cell(job->pairs, table_no - 1)) = pair;
		numbers = lappend_int(numbers, table_no);
	}
	foreach(cell, target_only)
	{
		const Finding *problem = lfirst(cell);

		(void) record_table(job, problem->object, problem);
	}
	job_set_planned(job);
	catalog_commit();
	return numbers;
}

/* Give the user a warning for each of the first few tables that have an error. */
static void
warn_of_failed_tables(Job *job)
{
	int64 total;
	List *failed = compare_tables_first_failed(job->id, MAX_TABLE_WARNINGS, &total);
	ListCell *cell;

	foreach(cell, failed)
	{
		const FailedTable *table = lfirst(cell);
		char *message = table->error;
		char *hint = NULL;

		if (table->open)
			message = psprintf("table %s could not be compared: %s", table->name, table->error);
		if (foreach_current_index(cell) == MAX_TABLE_WARNINGS - 1)
			hint = psprintf("The view tandem.job_tables has all %s of them.", int_text(total));
		job_add_message(job, WARNING, message, hint);
	}
}

/* Run a compare job, or resume one, in its coordinator. */
static void
run_compare(Job *job)
{
	Preflight *preflight = job_begin_preflight(job);
	List *other_parents = NIL;
	List *target_only;
	List *numbers;

	/* A stream's destination is held at the source's snapshot, so lag explains no difference. */
	if (job->alignment != NULL)
		job_set_option(job, "rechecks", "0");
	job_set_option(job, OPTION_SELECTED_TABLES, int_text(list_length(preflight->pairs)));
	compare_merge_hash_trees(preflight);
	compare_check_pairs(preflight);
	target_only = compare_find_target_only_tables(preflight);
	if (option_bool(job->options, OPTION_PARENTS))
		other_parents = compare_find_other_parents(preflight, target_only);
	job_add_preflight_warnings(job, preflight);
	if (job->planned)
		rounds_reset_for_resume(job);
	numbers = record_tables(job, target_only);
	if (job->pairs == NIL)
		job_add_message(job, WARNING, "neither node has a table to compare", NULL);
	compare_choose_digest(job);
	job_report_started();

	rounds_run_under_snapshots(job, numbers);
	job_release_snapshot(job);
	rounds_run_rechecks(job);
	rounds_finish(job);

	/* These tables get their errors only now, so that their rows are compared all the same. */
	compare_tables_add_errors(job->id, other_parents);
	warn_of_failed_tables(job);
	if (option_bool(job->options, "definitions"))
		compare_definitions(job);
}

const JobKind compare_kind = {
	.name = JOB_KIND_COMPARE,
	.continues_after_table_error = true,
	.preflight = preflight_compare,
	.run = run_compare,
	.run_task = rounds_run_task};
