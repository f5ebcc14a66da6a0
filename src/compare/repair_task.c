/*-------------------------------------------------------------------------
 * repair_task.c
 *	  A repair task: repair a group of tables, or as many of them as can be repaired.
 *
 * Tables that foreign keys tie together are first tried in one transaction.  In a repair job, a
 * table that makes it fail is set aside, and the rest are tried without it.  Every attempt checks
 * the foreign keys, so no table's repair is committed that would need another's.
 *
 * In a job of any other kind, such as a resync, the first error fails the task.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/logging.h"
#include "base/text.h"
#include "compare/catalog.h"
#include "compare/repair.h"

/*
 * Store some keys of one of the job's tables as candidates, for a repair task to bring their rows
 * up to date.  This is for a job that knows the keys without a compare.
 *
 * compare_keys_match() must be true of the pair.  "keys" has up to CANDIDATE_BATCH_SIZE array
 * literals, with the values in the order of the source's key.  No key may be given twice for a
 * table, in any spelling.  "batch_no" counts the calls for the table, from 1.
 */
void
repair_save_keys(const Job *job, int table_no, const TablePair *pair, int batch_no, List *keys)
{
	CandidateBatch *batch = candidates_make_batch(job->id, table_no, 0, batch_no);
	ListCell *cell;

	Assert(list_length(keys) <= CANDIDATE_BATCH_SIZE);
	batch->shape = digest_shape(comparison_make(pair, job->options));
	foreach(cell, keys)
		batch->candidates[batch->count++].identity = lfirst(cell);
	candidates_save_batch(batch);
}

/*
 * Add the tasks that repair some of job->pairs, one for each group that the target's foreign keys
 * tie together.  The caller runs them with job_run_tasks(job, STAGE_COMPARE, ...).
 */
void
repair_add_tasks(Job *job, List *table_numbers)
{
	List *groups = repair_group_by_foreign_keys(job_target_connection(job), table_numbers,
												job->pairs);
	ListCell *cell;

	ereport(DEBUG1,
			(errmsg_internal("pg_tandem job %s repairs %d tables in %d groups", job->id_text,
							 list_length(table_numbers), list_length(groups))));
	catalog_begin();
	foreach(cell, groups)
	{
		List *numbers = lfirst(cell);

		job_add_task(job, &(Task) {.stage = STAGE_COMPARE,
								   .phase = PHASE_REPAIR,
								   .table_no = linitial_int(numbers),
								   .sql = table_numbers_array(numbers),
								   .work = list_length(numbers)});
	}
	catalog_commit();
}

/* Record that a List of RepairTable is repaired, and warn of any rows that were left alone. */
static void
record_counts(Job *job, Task *task, List *tables)
{
	ListCell *cell;

	catalog_begin();
	foreach(cell, tables)
	{
		const RepairTable *table = lfirst(cell);

		task->rows += repair_staged_count(table);
		repair_save_counts(job->id, table->table_no,
						   &(DifferenceCounts) {.missing = table->inserted,
												.extra = table->deleted,
												.changed = table->updated,
												.unsettled = table->skipped});
		ereport(DEBUG2,
				(errmsg_internal("pg_tandem job %s has repaired " INT64_FORMAT " rows of table %s",
								 job->id_text, repair_staged_count(table), table->source->name)));
		if (table->skipped > 0)
			job_add_message(job, WARNING,
							psprintf(INT64_FORMAT " rows of table %s were changing,"
												  " and are left to the subscription",
									 table->skipped, table->source->name),
							"Compare again.");
	}
	catalog_commit();
}

/*
 * Repair some tables in one transaction, and record their counts.  "group" must be all zeros.  It
 * belongs to the caller so that, after an error, the caller can see which table caused it.
 */
static void
repair_tables(Worker *worker, Task *task, List *table_numbers, RepairGroup *group)
{
	Job *job = worker->job;
	const char *compare_id = option_value(job->options, "compare");
	ListCell *cell;

	/* A job that names no compare has stored the candidates itself. */
	group->is_resync = compare_id == NULL;
	group->compare_id = group->is_resync ? job->id : text_to_int(compare_id);
	group->snapshot = job->snapshot;
	group->source = worker_source(worker);
	group->target = worker_target(worker);
	foreach(cell, table_numbers)
		repair_group_add_table(group, lfirst_int(cell), worker_pair(worker, lfirst_int(cell)),
							   job->options);
	repair_group_run(group);
	record_counts(job, task, group->tables);
}

/*
 * Try to repair some tables in one transaction, and return NULL if that succeeds.
 *
 * An error that lies with the tables is logged and returned.  *failed_table_no then has the table
 * that caused it, or 0 if that is not known.  A cancel is raised again, and so is an error that
 * may pass, such as a lost connection, for which the whole task is to be tried again.
 */
static ErrorData *
try_repair_tables(Worker *worker, Task *task, List *table_numbers, int *failed_table_no)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext attempt = AllocSetContextCreate(caller, "pg_tandem repair",
												  ALLOCSET_DEFAULT_SIZES);
	RepairGroup *group = MemoryContextAllocZero(attempt, sizeof(RepairGroup));
	ErrorData *volatile error = NULL;
	int named_table_no;

	/* Connect outside the PG_TRY, because a node that cannot be reached is no table's fault. */
	(void) worker_source(worker);
	(void) worker_target(worker);
	PG_TRY();
	{
		MemoryContextSwitchTo(attempt);
		repair_tables(worker, task, table_numbers, group);
	}
	PG_CATCH();
	{
		error = bgworker_catch_error(caller);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	*failed_table_no = group->failed_table_no;
	MemoryContextDelete(attempt);
	if (error == NULL)
		return NULL;
	if (sqlstate_is_transient(error->sqlerrcode) || error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		ReThrowError(error);

	named_table_no = *failed_table_no != 0 ? *failed_table_no : linitial_int(table_numbers);
	log_caught_error(error, "job %s could not repair table %s%s", worker->job->id_text,
					 worker_pair(worker, named_table_no)->source->name,
					 list_length(table_numbers) > 1 ? " together with those tied to it" : "");

	/* Either connection may be in the middle of a result, so the next attempt gets new ones. */
	worker_close_source(worker);
	remote_close(worker->target);
	worker->target = NULL;
	return error;
}

/*
 * Repair each table in a transaction of its own, and record the errors of those that fail.  They
 * are tried again for as long as another succeeds, whose rows may have been what they lacked.
 */
static void
repair_one_by_one(Worker *worker, Task *task, List *table_numbers)
{
	List *failed = table_numbers;
	List *tried;
	List *errors;
	ListCell *cell;

	do
	{
		tried = failed;
		failed = errors = NIL;
		foreach(cell, tried)
		{
			int table_no = lfirst_int(cell);
			int ignored;
			ErrorData *error = try_repair_tables(worker, task, list_make1_int(table_no), &ignored);

			if (error == NULL)
				continue;
			failed = lappend_int(failed, table_no);
			errors = lappend(errors, error);
		}
	} while (failed != NIL && list_length(failed) < list_length(tried));

	/*
	 * The error that is recorded last becomes the job's.  Go backwards, because the first table's
	 * failure may have caused the others.
	 */
	for (int i = list_length(failed) - 1; i >= 0; i--)
		repair_save_failure(worker->job, list_nth_int(failed, i), list_nth(errors, i));
}

/*
 * Repair as many tables of a group as possible.  They are tried together, without each table that
 * has made an attempt fail.  Those that were set aside are then tried one by one, and so are all
 * that remain after an error which cannot be traced to one table.
 */
static void
repair_as_many_as_possible(Worker *worker, Task *task, List *table_numbers)
{
	List *set_aside = NIL;
	int failed_table_no;

	while (list_length(table_numbers) > 1)
	{
		if (try_repair_tables(worker, task, table_numbers, &failed_table_no) == NULL)
			table_numbers = NIL;
		else if (failed_table_no == 0)
			break;
		else
		{
			table_numbers = list_delete_int(table_numbers, failed_table_no);
			set_aside = lappend_int(set_aside, failed_table_no);
		}
	}
	repair_one_by_one(worker, task, list_concat(set_aside, table_numbers));
}

/*
 * Run any task of STAGE_COMPARE for a job that writes: one of a repair, or one of the compare
 * with which compare_resync_tables() begins.  Each is safe to repeat.
 */
void
repair_run_task(Worker *worker, Task *task)
{
	List *numbers;

	if (strcmp(task->phase, PHASE_REPAIR) != 0)
	{
		rounds_run_task(worker, task);
		return;
	}
	numbers = table_numbers_parse(task->sql);
	if (strcmp(worker->job->kind->name, JOB_KIND_REPAIR) != 0)
	{
		repair_tables(worker, task, numbers, &(RepairGroup) {0});
		return;
	}

	/* An earlier attempt at the task may have dealt with some of the tables. */
	repair_as_many_as_possible(worker, task, repair_tables_to_try(worker->job->id, numbers));
}
