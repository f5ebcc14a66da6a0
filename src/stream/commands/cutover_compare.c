/*-------------------------------------------------------------------------
 * cutover_compare.c
 *	  The compares and the repair that a cutover runs behind its fence.
 *
 * The tables that the stream carries are only verified.  Those that no publication can have are
 * repaired: unlogged ones, and the configuration tables of extensions.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/settings.h"
#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "compare/compare.h"
#include "job/job.h"
#include "stream/commands/cutover.h"

#define POLL_MS 20
#define KEPT_DIFFERENCES "1000"

/* Whether the compare $1 found $2 tables equal, whether they differ, and a sentence about it. */
static const char verdict_sql[] =
	"SELECT coalesce(equal AND (j.options ->> 'selected')::int >= $2::int, false),"
	"  equal IS FALSE, CASE WHEN c.state <> 'done'"
	"  THEN format('Compare job %s ended as \"%s\"%s.', job_id, c.state, ': ' || j.error)"
	"  ELSE format('Compare job %s found %s rows missing, %s extra and %s changed"
	" in %s of %s tables%s.', job_id, missing, extra, changed, differing, $2, '; ' || failure) END"
	" FROM tandem.comparisons c JOIN tandem.job j USING (job_id), LATERAL ("
	"  SELECT count(*) FILTER (WHERE t.missing + t.extra + t.changed > 0), min(t.error)"
	"  FROM tandem.job_table t WHERE t.job_id = c.job_id) t(differing, failure)"
	" WHERE job_id = $1::bigint";

/* The tables of the compare $1 that have extra rows, and those that failed. */
static const char with_extra_sql[] =
	"SELECT ARRAY(SELECT table_name FROM tandem.job_table WHERE job_id = $1::bigint AND extra > 0)";
static const char failed_sql[] =
	"SELECT ARRAY(SELECT table_name FROM tandem.job_table"
	" WHERE job_id = $1::bigint AND error IS NOT NULL)";

/* The tables among $2 that are below one of $1, and neither one of those nor above one. */
static const char unwanted_sql[] =
	"WITH RECURSIVE above(oid) AS (SELECT unnest($1::oid[])"
	"  UNION SELECT inhparent FROM pg_inherits JOIN above ON inhrelid = oid),"
	" below(oid) AS (SELECT unnest($1::oid[])"
	"  UNION SELECT inhrelid FROM pg_inherits JOIN below ON inhparent = oid)"
	" (TABLE below INTERSECT SELECT unnest($2::oid[])) EXCEPT TABLE above";

static List *
table_patterns(List *tables)
{
	List *patterns = NIL;
	ListCell *cell;

	foreach(cell, tables)
		patterns = lappend(patterns, ((TableInfo *) lfirst(cell))->sql);
	return patterns;
}

/* Run a job to its end, unless the fence falls first. */
static void
run_job(Cutover *cutover, const char *kind, List *options)
{
	/*
	 * It begins by making a slot, which outwaits every transaction.  Do that where we watch the
	 * fence.
	 */
	fence_run(&cutover->fence, cutover->sides.source,
			  "SELECT pg_drop_replication_slot(slot_name)"
			  " FROM pg_create_logical_replication_slot('pg_tandem_align_' || pg_backend_pid(), "
			  "'pgoutput', true)");
	options = options_add(options, "workers", int_text(tandem_workers));
	options = options_add(options, "mode", "rows");
	cutover->job_id = job_start(kind, cutover->stream->source, cutover->target, options, false);
	cutover->job_pid = text_to_int(
		store_row(catalog_query("SELECT pid FROM tandem.job WHERE job_id = $1::bigint", 1,
								int_text(cutover->job_id)),
				  "job")[0]);
	for (; job_is_alive(cutover->job_id); sleep_interruptibly(POLL_MS))
		fence_check(&cutover->fence);
	cutover->job_pid = 0;

	/* A writer that has got in would explain any difference. */
	fence_check(&cutover->fence);
}

/*
 * The tables are named, as the target may have others.  A name stands for its children too, so
 * those that are not wanted are excluded, unless that would exclude a child that is.
 */
static void
compare_tables(Cutover *cutover, List *tables)
{
	Preflight *sides = &cutover->sides;
	List *options = options_add_list(NIL, "tables", table_patterns(tables));
	List *known = list_concat(tables_oids(sides->selection->tables), sides->selection->excluded);
	PGresult *result = remote_query(sides->source, unwanted_sql, 2, tables_oid_array(tables),
									array_of_oids(known));
	List *excluded = NIL;

	for (int row = 0; row < PQntuples(result); row++)
		excluded = lappend_oid(excluded, remote_int(result, row, 0));
	excluded = list_difference_ptr(tables_describe(sides->source, excluded), list_make1(NULL));
	options = options_add_list(options, "exclude", table_patterns(excluded));
	options = options_add(options, "max_differences", KEPT_DIFFERENCES);
	options = options_add(options, "rechecks", "0");
	options = options_add(options, "recheck_delay", "0");
	run_job(cutover, "compare", options);
}

/* The row of verdict_sql for the last compare. */
static char **
read_verdict(Cutover *cutover, int tables)
{
	return store_row(catalog_query(verdict_sql, 2, int_text(cutover->job_id), int_text(tables)),
					 "job");
}

static void
refuse(Cutover *cutover, char **verdict, const char *cure)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_DATA_EXCEPTION),
		 errmsg("cannot cut over: node \"%s\" %s node \"%s\"", cutover->target,
				*verdict[1] == 't' ? "differs from" : "could not be compared with",
				cutover->stream->source),
		 errdetail_internal("%s", verdict[2]),
		 errhint(
			 "The views tandem.job_tables and tandem.differences show where. %s The "
			 "stream goes on.",
			 cure)));
}

/* The pairs of the tables of the last compare that a query names. */
static List *
pairs_of(Cutover *cutover, const char *sql)
{
	List *names = sorted_texts(array_parse(catalog_query(sql, 1, int_text(cutover->job_id))->values[0][0]));
	List *pairs = NIL;
	ListCell *cell;

	foreach(cell, cutover->sides.pairs)
		if (sorted_has_text(names, ((TablePair *) lfirst(cell))->source->name))
			pairs = lappend(pairs, lfirst(cell));
	return pairs;
}

static char *
cure_for_own_rows(const TablePair *pair)
{
	return psprintf(
		"Table %s also holds rows that are not the source's, so check the moved rows yourself, "
		"and pass verify => false.",
		pair->target->name);
}

/* Raise an error unless the tables are equal on both nodes. */
void
cutover_verify(Cutover *cutover, List *tables)
{
	List *shared;
	char **verdict;

	compare_tables(cutover, tables);
	verdict = read_verdict(cutover, list_length(tables));
	if (*verdict[0] == 't')
		return;
	shared = shared_tables_filter_pairs(cutover->sides.target, pairs_of(cutover, with_extra_sql));
	refuse(cutover, verdict,
		   shared != NIL ? cure_for_own_rows(linitial(shared)) : "tandem.resync() mends the rows.");
}

/*
 * The pairs whose extra rows are not ours to delete: they are shared, or the stream never loaded
 * them.
 */
static List *
pairs_with_own_rows(Cutover *cutover)
{
	List *with_extra = pairs_of(cutover, with_extra_sql);
	List *own = shared_tables_filter_pairs(cutover->sides.target, with_extra);
	ApplyProgress *ledger = apply_progress_read(cutover->sides.target, cutover->token);
	ListCell *cell;

	foreach(cell, with_extra)
		if (apply_progress_find_table(ledger, ((TablePair *) lfirst(cell))->source->name) == NULL)
			own = list_append_unique_ptr(own, lfirst(cell));
	return own;
}

/* Repair what the last compare found. */
static void
repair_tables(Cutover *cutover)
{
	char **outcome;

	run_job(cutover, "repair", options_add(NIL, "compare", int_text(cutover->job_id)));
	outcome = store_row(
		catalog_query("SELECT state, error FROM tandem.jobs WHERE job_id = $1::bigint", 1,
					  int_text(cutover->job_id)),
		"job");
	if (strcmp(outcome[0], "done") != 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_DATA_EXCEPTION),
			 errmsg(
				 "cannot cut over: the tables that no stream carries could not be repaired "
				 "on node \"%s\"",
				 cutover->target),
			 errdetail("Repair job " INT64_FORMAT " ended as \"%s\"%s%s.", cutover->job_id,
					   outcome[0], outcome[1] != NULL ? ": " : "",
					   outcome[1] != NULL ? outcome[1] : ""),
			 errhint("Remove the cause, and call again. The stream goes on.")));
}

/*
 * Give the target the rows of the tables that the stream does not carry.  One that cannot be
 * compared, or has rows that are not ours, refuses a cutover that verifies.  Otherwise it stays as
 * it is.
 */
void
cutover_repair_unstreamed(Cutover *cutover)
{
	List *tables = cutover->unstreamed;

	while (tables != NIL)
	{
		int count = list_length(tables);
		char **verdict;
		List *own;
		List *skipped;
		ListCell *cell;

		compare_tables(cutover, tables);
		verdict = read_verdict(cutover, count);
		if (*verdict[0] == 't')
			return;
		own = pairs_with_own_rows(cutover);
		skipped = list_concat_unique_ptr(pairs_of(cutover, failed_sql), own);
		if (skipped == NIL && *verdict[1] == 't')
		{
			repair_tables(cutover);
			return;
		}
		tables = list_difference_ptr(tables, pairs_tables(skipped, false));
		if (cutover->verify || list_length(tables) == count)
			refuse(cutover, verdict,
				   own != NIL ? cure_for_own_rows(linitial(own))
							  : "Remove the cause, and call again.");
		foreach(cell, pairs_tables(skipped, false))
			preflight_add_warning(
				&cutover->sides, ((TableInfo *) lfirst(cell))->name,
				psprintf(
					"the changes of table %s are left out: it has rows of its own on node \"%s\", "
					"or could not be compared",
					((TableInfo *) lfirst(cell))->name, cutover->target),
				"No stream carries it. tandem.compare() shows how it differs.");
	}
}
