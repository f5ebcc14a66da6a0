/*-------------------------------------------------------------------------
 * compare.c
 *	  The compare and repair jobs that a cutover or a switchover runs.
 *
 * The tables that the stream carries are only compared: a difference there refuses
 * the cutover.  The tables that the stream cannot carry are expected to differ, and
 * are repaired.  Those are the unlogged tables and the configuration tables of
 * extensions.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/settings.h"
#include "base/sorted.h"
#include "base/text.h"
#include "compare/compare.h"
#include "stream/cutover/internal.h"

#define POLL_MS 20

/* The max_differences of our compares. */
#define KEPT_DIFFERENCES "1000"

/* Those of the tables $2 that are below one of $1, and are neither one of $1 nor above one. */
static const char unwanted_children_sql[] =
	"WITH RECURSIVE above(oid) AS (SELECT unnest($1::oid[])"
	"  UNION SELECT inhparent FROM pg_inherits JOIN above ON inhrelid = oid),"
	" below(oid) AS (SELECT unnest($1::oid[])"
	"  UNION SELECT inhrelid FROM pg_inherits JOIN below ON inhparent = oid)"
	" (TABLE below INTERSECT SELECT unnest($2::oid[])) EXCEPT TABLE above";

/*
 * Run a job from the source to the target, and wait for its end.  Raises an error if the cutover's
 * locks are lost meanwhile, but not if the job fails.  The job's id is left in cutover->job_id.
 */
static void
run_job(Cutover *cutover, const char *kind, List *options)
{
	/*
	 * The job begins by creating a slot, which waits for every open transaction that has written,
	 * and job_start() waits with it.  Do that waiting here first, where we watch the locks.
	 */
	share_locks_run(&cutover->locks, cutover->preflight.source,
					"SELECT pg_drop_replication_slot(slot_name)"
					" FROM pg_create_logical_replication_slot("
					"  'pg_tandem_align_' || pg_backend_pid(), 'pgoutput', true)");
	options = options_add(options, "workers", int_text(tandem_workers));
	options = options_add(options, "mode", "rows");
	cutover->job_id = job_start(kind, cutover->stream->source, cutover->target, options, false);
	cutover->job_pid = job_read_pid(cutover->job_id);
	for (; job_is_alive(cutover->job_id); sleep_interruptibly(POLL_MS))
		share_locks_check(&cutover->locks);
	cutover->job_pid = 0;

	/* If a writer has got in, report that and not the differences that it caused. */
	share_locks_check(&cutover->locks);
}

/*
 * Compare some of the source's tables with the target's, and return the verdict.
 *
 * We name the tables, because the target may have others.  A name selects the table's children too,
 * so we exclude the children that are not wanted, unless that would exclude a grandchild that is.
 * The job holds the destination at its snapshot, so there is no need for rechecks.
 */
static CompareVerdict
compare_tables(Cutover *cutover, List *tables)
{
	Preflight *preflight = &cutover->preflight;
	Selection *selection = preflight->selection;
	List *options = options_add_list(NIL, "tables", tables_names(tables));
	List *known = list_concat(tables_oids(selection->tables), selection->excluded);
	PGresult *result = remote_query(preflight->source, unwanted_children_sql,
									2, tables_oid_array(tables), array_of_oids(known));
	List *oids = NIL;
	List *excluded;

	for (int row = 0; row < PQntuples(result); row++)
		oids = lappend_oid(oids, remote_int(result, row, 0));

	/* A table that has just been dropped is described as NULL. */
	excluded = list_difference_ptr(tables_describe(preflight->source, oids), list_make1(NULL));
	options = options_add_list(options, "exclude", tables_names(excluded));
	options = options_add(options, "max_differences", KEPT_DIFFERENCES);
	options = options_add(options, "rechecks", "0");
	options = options_add(options, "recheck_delay", "0");
	run_job(cutover, "compare", options);
	return compare_get_verdict(cutover->job_id, list_length(tables));
}

/* Refuse the cutover because of a compare.  "remedy" is a sentence that says what to do. */
static void
raise_not_equal(Cutover *cutover, const CompareVerdict *verdict, const char *remedy)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_EXCEPTION),
			 errmsg("cannot %s: node \"%s\" %s node \"%s\"", cutover->verb, cutover->target,
					verdict->differs ? "differs from" : "could not be compared with",
					cutover->stream->source),
			 errdetail_internal("%s", verdict->description),
			 errhint("The views tandem.job_tables and tandem.differences show where. "
					 "%s The stream goes on.",
					 remedy)));
}

/* Return those of the cutover's pairs whose source tables have the given names. */
static List *
pairs_named(Cutover *cutover, List *names)
{
	List *sorted = sorted_texts(names);
	List *pairs = NIL;
	ListCell *cell;

	foreach(cell, cutover->preflight.pairs)
		if (sorted_has_text(sorted, ((TablePair *) lfirst(cell))->source->name))
			pairs = lappend(pairs, lfirst(cell));
	return pairs;
}

/* Return the pairs in which the last compare found rows that only the target has. */
static List *
pairs_with_extra_rows(Cutover *cutover)
{
	return pairs_named(cutover, compare_tables_with_extra_rows(cutover->job_id));
}

/* A table with rows from elsewhere can never be equal to the source's, and must not be repaired. */
static char *
remedy_for_other_rows(const TablePair *pair)
{
	return psprintf("Table %s also holds rows that are not the source's, "
					"so check the moved rows yourself, and pass verify => false.",
					pair->target->name);
}

/* Raise an error unless the streamed tables are equal on both nodes. */
void
cutover_verify_streamed(Cutover *cutover)
{
	CompareVerdict verdict = compare_tables(cutover, cutover->streamed);
	List *shared;

	if (verdict.equal)
		return;
	if (!verdict.differs)
		raise_not_equal(cutover, &verdict, "Remove the cause, and call again.");
	shared = shared_tables_filter_pairs(cutover->preflight.target, pairs_with_extra_rows(cutover));
	raise_not_equal(cutover, &verdict,
					shared != NIL ? remedy_for_other_rows(linitial(shared))
								  : "tandem.resync() repairs the rows.");
}

/*
 * Return the pairs in which the last compare found extra rows that are not ours to delete, because
 * the table is shared or the stream has never loaded it.
 */
static List *
pairs_with_other_rows(Cutover *cutover)
{
	Remote *target = cutover->preflight.target;
	List *with_extra = pairs_with_extra_rows(cutover);
	List *pairs = shared_tables_filter_pairs(target, with_extra);
	ApplyProgress *progress = apply_progress_read(target, cutover->destination->token);
	ListCell *cell;

	foreach(cell, with_extra)
	{
		TablePair *pair = lfirst(cell);

		if (apply_progress_find_table(progress, pair->source->name) == NULL)
			pairs = list_append_unique_ptr(pairs, pair);
	}
	return pairs;
}

/* Repair what the last compare found, or raise an error. */
static void
repair_tables(Cutover *cutover)
{
	JobStatus *status;

	run_job(cutover, "repair", options_add(NIL, "compare", int_text(cutover->job_id)));
	status = job_read_status(cutover->job_id);
	if (status->state != JOB_DONE)
		ereport(ERROR,
				(errcode(ERRCODE_DATA_EXCEPTION),
				 errmsg("cannot %s: the tables that no stream carries could not be repaired "
						"on node \"%s\"",
						cutover->verb, cutover->target),
				 errdetail("Repair job %s ended as \"%s\"%s%s.",
						   int_text(cutover->job_id), job_state_names[status->state],
						   status->error ? ": " : "", status->error ? status->error : ""),
				 errhint("Remove the cause, and call again. The stream goes on.")));
}

/* Add a warning for each unstreamed table that we leave as it is on the target. */
static void
warn_of_skipped_tables(Cutover *cutover, List *tables)
{
	ListCell *cell;

	foreach(cell, tables)
	{
		TableInfo *table = lfirst(cell);

		preflight_add_warning(&cutover->preflight, table->name,
							  psprintf("the changes of table %s are left out: it has rows of its "
									   "own on node \"%s\", or could not be compared",
									   table->name, cutover->target),
							  "No stream carries it. tandem.compare() shows how it differs.");
	}
}

/*
 * Give the target the rows of the tables that the stream does not carry.
 *
 * A table cannot be repaired if it could not be compared, or if it has rows that are not ours.
 * With verify => true, that is an error.  Otherwise the table is left as it is, with a warning.  A
 * repair covers all tables of its compare, so the rest must then be compared again without it.
 */
void
cutover_repair_unstreamed(Cutover *cutover)
{
	List *tables = cutover->unstreamed;

	while (tables != NIL)
	{
		int count = list_length(tables);
		CompareVerdict verdict = compare_tables(cutover, tables);
		List *with_other_rows;
		List *failed;
		List *skipped;

		if (verdict.equal)
			return;
		with_other_rows = pairs_with_other_rows(cutover);
		failed = pairs_named(cutover, compare_failed_tables(cutover->job_id));
		skipped = pairs_tables(list_concat_unique_ptr(failed, with_other_rows), false);
		if (skipped == NIL && verdict.differs)
		{
			repair_tables(cutover);
			return;
		}

		/* If there is no table to leave out, another compare would end the same way. */
		tables = list_difference_ptr(tables, skipped);
		if (cutover->verify || list_length(tables) == count)
			raise_not_equal(cutover, &verdict,
							with_other_rows != NIL
								? remedy_for_other_rows(linitial(with_other_rows))
								: "Remove the cause, and call again.");
		warn_of_skipped_tables(cutover, skipped);
	}
}
