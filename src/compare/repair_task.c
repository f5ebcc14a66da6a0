/*-------------------------------------------------------------------------
 * repair_task.c
 *	  Repair a group of tables, or as many of them as can be repaired.
 *
 * Tables that foreign keys tie together are tried in one transaction.  In a repair
 * job, a table that makes it fail is put aside, and the rest are tried without it.
 * Each attempt checks the keys, so no part of a group is committed that needs another.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/catalog.h"
#include "base/text.h"
#include "compare/mend.h"
#include "job/job.h"

/* The job option that has the SQLSTATE, message, detail and hint of a table that failed. */
#define OPTION_FAILURE "failure"

/* A task's sql is the numbers of its tables. */
void
repair_add_tasks(Job *job, List *numbers)
{
	List *groups = mend_groups(job_target_connection(job), numbers, job->pairs);
	ListCell *cell;
	ListCell *member;

	catalog_begin();
	foreach(cell, groups)
	{
		List *texts = NIL;

		foreach(member, lfirst(cell))
			texts = lappend(texts, int_text(lfirst_int(member)));
		job_add_task(job, &(Task) {.stage = STAGE_COMPARE,
								   .phase = PHASE_REPAIR,
								   .table_no = linitial_int(lfirst(cell)),
								   .sql = array_of_texts(texts),
								   .work = list_length(texts)});
	}
	catalog_commit();
}

/* Record why a table is not repaired.  The job goes on, and repair_raise_failure() ends it. */
void
repair_fail_table(Job *job, int table_no, const ErrorData *error)
{
	catalog_begin();
	job_fail_table(job, table_no, error->message);
	job_set_option(job, OPTION_FAILURE,
				   array_of_texts(list_make5(int_text(table_no), int_text(error->sqlerrcode),
											 error->message, error->detail, error->hint)));
	catalog_commit();
}

/* If any table was not repaired, raise the error of one, and name the others. */
void
repair_raise_failure(Job *job)
{
	CatalogResult *failed = catalog_query("SELECT table_name, count(*) OVER (), f FROM tandem.job_table"
										  " JOIN tandem.job j USING (job_id),"
										  " LATERAL (SELECT (options ->> $2)::text[]) o(f)"
										  " WHERE job_id = $1::bigint AND job_table.error IS NOT NULL"
										  " ORDER BY table_no <> f[1]::int, table_no LIMIT 10",
										  2, job->id_text, OPTION_FAILURE);
	List *names = NIL;
	List *failure;
	char *detail;
	int64 count;

	if (failed->count == 0)
		return;
	count = text_to_int(failed->values[0][1]);
	failure = array_parse(failed->values[0][2]);
	detail = lfourth(failure);
	for (int row = 0; row < failed->count; row++)
		names = lappend(names, failed->values[row][0]);
	if (count > failed->count)
		names = lappend(names, psprintf("and " INT64_FORMAT " more", count - failed->count));
	ereport(ERROR,
			(errcode(text_to_int(lsecond(failure))),
			 errmsg("table %s: %s", failed->values[0][0], (char *) lthird(failure)),
			 errdetail("%s%sEvery table is repaired but %s. The view tandem.job_tables says why.",
					   detail ? detail : "", detail ? "\n" : "", join_text(names, ", ")),
			 llast(failure) ? errhint("%s", (char *) llast(failure)) : 0));
}

static void
record_counts(Job *job, Task *task, List *tables)
{
	ListCell *cell;

	catalog_begin();
	foreach(cell, tables)
	{
		MendTable *table = lfirst(cell);

		task->rows += table->inserted + table->updated + table->deleted;
		(void) catalog_query("UPDATE tandem.job_table SET missing = $3::bigint, changed = $4::bigint,"
							 " extra = $5::bigint, unsettled = $6::bigint"
							 " WHERE job_id = $1::bigint AND table_no = $2::int",
							 6, job->id_text, int_text(table->table_no), int_text(table->inserted),
							 int_text(table->updated), int_text(table->deleted),
							 int_text(table->moved));
		if (table->moved > 0)
			job_add_message(job, WARNING,
							psprintf(INT64_FORMAT " rows of table %s were changing, and are left to the"
												  " subscription",
									 table->moved, table->comparison->pair->source->name),
							"Compare again.");
	}
	catalog_commit();
}

/* Repair some tables in one transaction.  After an error, the mender may say whose it was. */
static void
mend_tables(Worker *worker, Task *task, List *numbers, Mender *mender)
{
	Job *job = worker->job;
	const char *compare_id = option_value(job->options, "compare");
	ListCell *cell;

	mender->compare_job = compare_id != NULL ? compare_id : job->id_text;
	mender->is_repair = compare_id != NULL;
	mender->snapshot = job->snapshot;
	mender->source = worker_source(worker);
	mender->target = worker_target(worker);
	foreach(cell, numbers)
		mender->tables = lappend(mender->tables,
								 mend_table_make(lfirst_int(cell),
												 worker_pair(worker, lfirst_int(cell)),
												 job->options));
	mend(mender);
	record_counts(job, task, mender->tables);
}

/*
 * The same, but an error that is the tables' own is returned, with the number of the table
 * that caused it in *culprit, or 0 if that is not known.  A lost node or a cancel is raised.
 */
static ErrorData *
try_tables(Worker *worker, Task *task, List *numbers, int *culprit)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext attempt = AllocSetContextCreate(caller, "pg_tandem repair",
												  ALLOCSET_DEFAULT_SIZES);
	Mender *mender = MemoryContextAllocZero(attempt, sizeof(Mender));
	ErrorData *volatile error = NULL;

	/* A node that cannot be reached is no fault of a table. */
	(void) worker_source(worker);
	(void) worker_target(worker);
	PG_TRY();
	{
		MemoryContextSwitchTo(attempt);
		mend_tables(worker, task, numbers, mender);
	}
	PG_CATCH();
	{
		error = bgworker_catch_error(caller);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	*culprit = mender->culprit;
	MemoryContextDelete(attempt);
	if (error == NULL)
		return NULL;
	if (sqlstate_is_transient(error->sqlerrcode) || error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		ReThrowError(error);

	/* Either may be in the middle of a result. */
	worker_close_source(worker);
	remote_close(worker->target);
	worker->target = NULL;
	return error;
}

/* Try each table alone, and again for as long as another's repair may have made way for it. */
static void
repair_one_by_one(Worker *worker, Task *task, List *numbers)
{
	List *errors;
	List *failed = numbers;
	ListCell *cell;
	int culprit;

	do
	{
		numbers = failed;
		failed = errors = NIL;
		foreach(cell, numbers)
		{
			ErrorData *error = try_tables(worker, task, list_make1_int(lfirst_int(cell)), &culprit);

			if (error == NULL)
				continue;
			failed = lappend_int(failed, lfirst_int(cell));
			errors = lappend(errors, error);
		}
	} while (failed != NIL && list_length(failed) < list_length(numbers));

	/* The last to be recorded becomes the job's error, and the first may have caused the others. */
	for (int i = list_length(failed) - 1; i >= 0; i--)
		repair_fail_table(worker->job, list_nth_int(failed, i), list_nth(errors, i));
}

static void
repair_what_can_be(Worker *worker, Task *task, List *numbers)
{
	List *aside = NIL;
	int culprit;

	while (list_length(numbers) > 1)
	{
		if (try_tables(worker, task, numbers, &culprit) == NULL)
			numbers = NIL;
		else if (culprit == 0)
			break;
		else
		{
			numbers = list_delete_int(numbers, culprit);
			aside = lappend_int(aside, culprit);
		}
	}
	repair_one_by_one(worker, task, list_concat(aside, numbers));
}

/* Besides those of repair, this runs the tasks of compare_resync_tables(), which fail at any error. */
void
repair_run_task(Worker *worker, Task *task)
{
	Job *job = worker->job;
	List *numbers = NIL;
	CatalogResult *left;
	ListCell *cell;

	if (strcmp(task->phase, PHASE_REPAIR) != 0)
	{
		compare_run_task(worker, task);
		return;
	}
	if (job->kind != &repair_kind)
	{
		foreach(cell, array_parse(task->sql))
			numbers = lappend_int(numbers, text_to_int(lfirst(cell)));
		mend_tables(worker, task, numbers, &(Mender) {0});
		return;
	}

	/* An earlier attempt at the task may have repaired some. */
	left = catalog_query("SELECT table_no FROM tandem.job_table WHERE job_id = $1::bigint"
						 " AND table_no = ANY ($2::int[]) AND missing IS NULL AND error IS NULL"
						 " ORDER BY 1",
						 2, job->id_text, task->sql);
	for (int row = 0; row < left->count; row++)
		numbers = lappend_int(numbers, text_to_int(left->values[row][0]));
	repair_what_can_be(worker, task, numbers);
}
