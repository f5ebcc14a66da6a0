/*-------------------------------------------------------------------------
 * compare.c
 *	  tandem.compare(), and the course of a compare job.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "compare/compare.h"
#include "node/hash_tree.h"

PG_FUNCTION_INFO_V1(tandem_compare);

#define MAX_RECHECKS 1000
#define MAX_KEPT_DIFFERENCES 1000000

/* The column of the view "comparisons" that fail_on_difference reads. */
#define RESULT_EQUAL 2

/* "equal" is the verdict: false, or NULL for none. */
static void
raise_not_equal(const char *id, const char *source, const char *target, const char *equal)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_EXCEPTION),
			 equal != NULL
				 ? errmsg("compare job %s: node \"%s\" differs from node \"%s\"", id, target, source)
				 : errmsg("compare job %s: node \"%s\" may differ from node \"%s\"", id, target, source),
			 errdetail_internal("%s", compare_summary(id)),
			 equal != NULL
				 ? errhint("The views tandem.job_tables and tandem.differences show where;"
						   " tandem.repair(%s) mends the rows.",
						   id)
				 : errhint("The view tandem.job_tables shows where. See that replication is running,"
						   " and compare again with more rechecks or a longer recheck_delay.")));
}

Datum
tandem_compare(PG_FUNCTION_ARGS)
{
	char *target = arg_text(fcinfo, 0, "target");
	char *source = arg_text(fcinfo, 2, "source");
	bool fail_on_difference = arg_bool(fcinfo, 9, "fail_on_difference");
	bool wait = arg_bool(fcinfo, 10, "wait");
	List *options = options_add_list(NIL, "tables", arg_tables(fcinfo, 1));
	char **result;
	char *id;

	options = options_add_list(options, "exclude", arg_text_list(fcinfo, 3, "exclude"));
	options = options_add(options, "workers", int_text(arg_workers(fcinfo, 4)));
	options = options_add(options, "mode", mode_words[arg_word(fcinfo, 5, "mode", mode_words)]);
	options = options_add(options, "max_differences", int_text(arg_int(fcinfo, 6, "max_differences", 0, MAX_KEPT_DIFFERENCES)));
	options = options_add(options, "rechecks", int_text(arg_int(fcinfo, 7, "rechecks", 0, MAX_RECHECKS)));
	options = options_add(options, "recheck_delay", int_text(arg_milliseconds(fcinfo, 8, "recheck_delay")));
	if (fail_on_difference && !wait)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("a compare that does not wait cannot fail on a difference"),
				 errhint("Leave out one of the two arguments. The view tandem.comparisons has the verdict later.")));

	id = int_text(job_start(compare_kind.name, source, target, options, wait));
	result = store_row(catalog_query("SELECT * FROM tandem.comparisons WHERE job_id = $1::bigint", 1, id), "job");
	if (fail_on_difference && (result[RESULT_EQUAL] == NULL || *result[RESULT_EQUAL] != 't'))
		raise_not_equal(id, source, target, result[RESULT_EQUAL]);
	srf_begin(fcinfo);
	srf_add_row(fcinfo, result);
	return (Datum) 0;
}

static void
preflight_compare(Preflight *preflight, List *options)
{
	compare_merge_hash_trees(preflight);
	compare_check_pairs(preflight);
	preflight_add_pair_errors(preflight);
	preflight->findings = list_concat(preflight->findings, compare_target_only_tables(preflight));
}

/* The table's number, and whether it still wants a verdict.  It is added if the job does not have it yet. */
static int
enlist_table(Job *job, const char *name, const Finding *fault, bool *open)
{
	CatalogResult *found = !job->planned ? NULL
										 : catalog_query("SELECT table_no, open FROM tandem.job_table WHERE job_id = $1::bigint AND table_name = $2",
														 2, job->id_text, name);
	bool is_new = found == NULL || found->count == 0;
	int table_no = is_new ? list_length(job->pairs) + 1 : text_to_int(found->values[0][0]);

	*open = is_new || *found->values[0][1] == 't';
	if (is_new)
	{
		job_add_table(job, table_no, name, false, true);
		job->pairs = lappend(job->pairs, NULL);
	}
	if (*open)
		(void) catalog_query("UPDATE tandem.job_table SET error = $3 WHERE job_id = $1::bigint AND table_no = $2::int"
							 " AND error IS DISTINCT FROM $3",
							 3, job->id_text, int_text(table_no), fault != NULL ? fault->problem : NULL);
	*open &= fault == NULL;
	return table_no;
}

/* An earlier run may have had the partitions of a hash tree, for which its root stands now. */
static void
forget_partitions(Job *job, const HashTree *tree)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, pairs_tables(tree->pairs, false))
		names = lappend(names, ((TableInfo *) lfirst(cell))->name);
	(void) catalog_query("WITH gone AS (DELETE FROM tandem.job_table WHERE job_id = $1::bigint"
						 "  AND table_name = ANY ($2::text[]) AND open RETURNING table_no)"
						 " DELETE FROM tandem.job_task"
						 " WHERE job_id = $1::bigint AND table_no IN (TABLE gone)",
						 2, job->id_text, array_of_texts(names));
}

/* Record the tables, fill job->pairs, and return the numbers of those to read. */
static List *
enlist_tables(Job *job)
{
	Preflight *preflight = job->preflight;
	List *lone = compare_target_only_tables(preflight);
	List *numbers = NIL;
	ListCell *cell;
	bool open;

	catalog_begin();
	foreach(cell, job->planned ? preflight->hash_trees : NIL)
		forget_partitions(job, lfirst(cell));
	job->pairs = job_match_pairs(job->id_text, NIL);

	/* Whatever an earlier run left open and is not found again keeps this error. */
	(void) catalog_query("UPDATE tandem.job_table SET error = format('table %s no longer exists', table_name)"
						 " WHERE job_id = $1::bigint AND open",
						 1, job->id_text);
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		int table_no = enlist_table(job, pair->source->name, pair->error, &open);

		if (!open)
			continue;
		lfirst(list_nth_cell(job->pairs, table_no - 1)) = pair;
		numbers = lappend_int(numbers, table_no);
	}
	foreach(cell, lone)
		(void) enlist_table(job, ((Finding *) lfirst(cell))->object, lfirst(cell), &open);
	job_set_planned(job);
	catalog_commit();
	return numbers;
}

static void
warn_of_failed_tables(Job *job)
{
	CatalogResult *failed = catalog_query("SELECT table_name, error, count(*) OVER () FROM tandem.job_table"
										  " WHERE job_id = $1::bigint AND error IS NOT NULL ORDER BY table_no LIMIT 10",
										  1, job->id_text);

	for (int row = 0; row < failed->count; row++)
		job_add_message(job, WARNING, psprintf("table %s could not be compared: %s", failed->values[row][0], failed->values[row][1]),
						row == 9 ? psprintf("The view tandem.job_tables has all %s of them.", failed->values[row][2]) : NULL);
}

static void
run_compare(Job *job)
{
	Preflight *preflight = job_begin_preflight(job);
	List *numbers;

	/* A stream's destination is seen at the very moment of the source's snapshot. */
	if (job->alignment != NULL)
		job_set_option(job, "rechecks", "0");
	job_set_option(job, OPTION_SELECTED_TABLES, int_text(list_length(preflight->pairs)));
	compare_merge_hash_trees(preflight);
	compare_check_pairs(preflight);
	job_add_preflight_warnings(job, preflight);
	if (job->planned)
		compare_forget_rounds(job);
	numbers = enlist_tables(job);
	if (job->pairs == NIL)
		job_add_message(job, WARNING, "neither node has a table to compare", NULL);
	job_set_option(job, "digest", digest_words[digest_choose(preflight->source, preflight->target, DIGEST_C)]);
	job_report_started();

	compare_under_snapshots(job, numbers);
	job_release_snapshot(job);
	compare_recheck(job);
	compare_tally(job);
	warn_of_failed_tables(job);
}

const JobKind compare_kind = {
	.name = "compare",
	.continues_after_table_error = true,
	.preflight = preflight_compare,
	.run = run_compare,
	.run_task = compare_run_task};
