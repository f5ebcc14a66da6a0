/*-------------------------------------------------------------------------
 * replay.c
 *	  The job behind tandem.replay_exceptions(), which brings the rows of skipped
 *	  changes up to date.
 *
 * The skipped changes themselves are not applied again, because later ones may have
 * overtaken them.  Instead, the keys in the exceptions are handed to the repair
 * code as if a compare had found them, and those rows get the source's present
 * values.  A table with an exception that does not name its rows by key is
 * resynced as a whole.  Like any job that writes, this one holds the destination at
 * its snapshot of the source.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/sorted.h"
#include "base/text.h"
#include "compare/compare.h"
#include "node/hash_tree.h"
#include "node/snapshot.h"
#include "stream/job/internal.h"

/*
 * For each partition of a hash tree among some table names, add the tree's other partitions that
 * the destination follows.  They can only be resynced together.
 */
static List *
add_other_partitions(const Job *job, int64 destination_id, List *names)
{
	Remote *source = remote_connect(job->source);
	List *followed = destination_list_followed_tables(destination_id);

	names = hash_trees_add_partitions(source, job->target, names, followed, NIL);
	remote_close(source);
	return names;
}

/*
 * Return the LSN at which the job holds the destination.  Raises an error if it does not hold it,
 * as when the destination needs a resync.
 */
static XLogRecPtr
require_stop_lsn(const Job *job, int64 destination_id)
{
	DestinationRow *destination = destination_read(destination_id);

	if (destination == NULL || destination->stop_job_id != job->id)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot replay exceptions on node \"%s\"", job->target->name),
				 errdetail("It does not follow its stream at present."),
				 errhint("Use tandem.resync() to repair it.")));
	return destination->stop_lsn;
}

/* Set job->pairs to the named tables, and raise an error if one of them cannot be repaired. */
static void
choose_tables(Job *job, List *names)
{
	Preflight *preflight = job->preflight;
	ListCell *cell;

	/* Preflight took the names as patterns, so it has selected a parent's children too. */
	names = sorted_texts(names);
	job->pairs = NIL;
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (!sorted_has_text(names, pair->source->name))
			continue;
		job->pairs = lappend(job->pairs, pair);
		if (pair->error != NULL)
			preflight->findings = lappend(preflight->findings, pair->error);
		else if (pair->target == NULL)
			preflight_add_error(preflight, ERRCODE_UNDEFINED_TABLE, pair->source->name,
								psprintf("table %s does not exist on node \"%s\"",
										 pair->source->name, job->target->name),
								"Use tandem.resync() to copy it again.");
	}
	preflight->pairs = job->pairs;
	preflight_check_repair_privileges(preflight);

	/* In a shared table, a change may have been skipped because somebody else's row has its key. */
	foreach(cell, shared_tables_filter_pairs(preflight->target, preflight->pairs))
		shared_tables_add_error(
			preflight, ((TablePair *) lfirst(cell))->target->name, "replay the exceptions of",
			"The view tandem.exceptions has the changes, to make by hand. To replay "
			"those of other tables, take it out of the stream first.");
	preflight_raise_if_errors(preflight);
}

/*
 * Store job->pairs as the job's tables.  A job that is resumed has a new snapshot and starts over,
 * so whatever an earlier run has stored is discarded.
 */
static void
store_tables(Job *job)
{
	ListCell *cell;

	catalog_begin();
	compare_resync_tables(job, NIL);
	job_delete_tables(job->id);
	foreach(cell, job->pairs)
	{
		TablePair *pair = lfirst(cell);

		job_add_table(job, foreach_current_index(cell) + 1, pair->source->name, false, false);
	}
	job_set_planned(job);
	catalog_commit();
}

/* Do all of a table's exceptions name their rows, by a key that means the same on both nodes? */
static bool
has_usable_keys(const ExceptionRange *range, const TablePair *pair)
{
	ListCell *cell;

	if (!compare_keys_match(pair) || pair->tree != NULL)
		return false;

	/* If it were cast to a narrower type, one row's key could become another's. */
	foreach(cell, table_key_columns(pair->source))
	{
		const TableColumn *column = lfirst(cell);

		if (strcmp(column->type, table_column(pair->target, column->name)->type) != 0)
			return false;
	}
	return exceptions_all_have_keys(range, pair->source);
}

/*
 * Put the old and new keys of a table's exceptions into the temporary table tandem_keys on the
 * target.  The connection must be in a transaction, at whose end that table is dropped.
 */
static void
send_keys(const ExceptionRange *range, const TablePair *pair, Remote *target)
{
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem keys", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	int64 last_id = 0;

	(void) remote_exec(target,
					   "CREATE TEMPORARY TABLE tandem_keys (identity text[]) ON COMMIT DROP");
	for (;; MemoryContextReset(scratch))
	{
		List *keys = exceptions_next_keys(range, pair->source, CANDIDATE_BATCH_SIZE, &last_id);

		if (keys == NIL)
			break;
		(void) remote_query(target,
							"INSERT INTO pg_temp.tandem_keys SELECT unnest($1::text[])::text[]",
							1, array_of_texts(keys));
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/* Return an SQL list that casts the elements of tandem_keys.identity to the target's key types. */
static char *
typed_key_sql(const TablePair *pair)
{
	List *values = NIL;
	ListCell *cell;

	foreach(cell, table_key_columns(pair->source))
	{
		const char *name = ((TableColumn *) lfirst(cell))->name;
		const TableColumn *column = table_column(pair->target, name);
		char *value = psprintf("identity[%d]::%s", foreach_current_index(cell) + 1, column->type);

		if (column->collation != NULL)
			value = psprintf("%s COLLATE %s", value, column->collation);
		values = lappend(values, value);
	}
	return join_text(values, ", ");
}

/*
 * Store the keys of a table's exceptions as the rows that the repair is to look at.  Each row must
 * be listed only once.  Different texts can be the same key, as 1.0 and 1.00 are, so we have the
 * target remove the duplicates under the key's own types.
 */
static void
save_keys(Job *job, const ExceptionRange *range, int table_no, const TablePair *pair)
{
	Remote *target = job_target_connection(job);
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem batch", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller;

	(void) remote_exec(target, "BEGIN");
	send_keys(range, pair, target);
	(void) remote_exec(target, psprintf("DECLARE keys NO SCROLL CURSOR FOR SELECT DISTINCT ON (%s)"
										" identity FROM pg_temp.tandem_keys",
										typed_key_sql(pair)));

	caller = MemoryContextSwitchTo(scratch);
	for (int batch_no = 1;; batch_no++, MemoryContextReset(scratch))
	{
		PGresult *result = remote_exec(target,
									   psprintf("FETCH %d FROM keys", CANDIDATE_BATCH_SIZE));
		List *keys = NIL;

		if (PQntuples(result) == 0)
			break;
		for (int row = 0; row < PQntuples(result); row++)
			keys = lappend(keys, PQgetvalue(result, row, 0));
		repair_save_keys(job, table_no, pair, batch_no, keys);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	(void) remote_exec(target, "COMMIT");
}

/* Repair the job's tables: by key where that is possible, and otherwise as a whole. */
static void
repair_tables(Job *job, const ExceptionRange *range)
{
	List *by_key = NIL;
	List *whole = NIL;
	ListCell *cell;

	job_set_phase(job, PHASE_REPAIR);
	foreach(cell, job->pairs)
	{
		int table_no = foreach_current_index(cell) + 1;

		if (has_usable_keys(range, lfirst(cell)))
		{
			save_keys(job, range, table_no, lfirst(cell));
			by_key = lappend_int(by_key, table_no);
		}
		else
			whole = lappend_int(whole, table_no);
	}
	elog(DEBUG1, "pg_tandem job " INT64_FORMAT " repairs %d tables by key and resyncs %d",
		 job->id, list_length(by_key), list_length(whole));
	if (by_key != NIL)
	{
		repair_add_tasks(job, by_key);
		job_run_tasks(job, STAGE_COMPARE, false);
	}
	compare_resync_tables(job, whole);
}

/*
 * Run a replay in its coordinator.  The job's option "destination" has the destination's id, and at
 * the end its option "replayed" gets the number of exceptions that were dealt with.
 */
static void
run_replay(Job *job)
{
	int64 destination_id = text_to_int(option_value(job->options, "destination"));
	ExceptionRange range = {.destination_id = destination_id};
	List *listed = exceptions_list_tables(destination_id);
	List *names;
	Preflight *preflight;

	if (listed == NIL)
		return;
	names = add_other_partitions(job, destination_id, list_copy(listed));
	job->options = options_add_list(job->options, "tables", names);
	preflight = job_begin_preflight(job);
	range.before_lsn = require_stop_lsn(job, destination_id);

	/* The job's pass may have renamed the tables, and their exceptions with them. */
	if (((Alignment *) job->alignment)->has_altered &&
		!text_lists_equal(sorted_texts(listed),
						  sorted_texts(exceptions_list_tables(destination_id))))
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("the tables of job %s have changed on node \"%s\"", job->id_text,
						job->source->name),
				 errhint("Try again.")));
	choose_tables(job, names);
	store_tables(job);

	snapshot_begin(preflight->target);
	compare_choose_digest(job);
	(void) remote_exec(preflight->target, "COMMIT");
	job_report_started();

	repair_tables(job, &range);

	catalog_begin();
	job_set_option(job, "replayed", int_text(exceptions_delete_replayed(&range, job->id)));
	catalog_commit();
}

const JobKind replay_kind = {
	.name = "replay",
	.writes = true,
	.run = run_replay,
	.run_task = repair_run_task};
