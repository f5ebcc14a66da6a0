/*-------------------------------------------------------------------------
 * markers.c
 *	  Make each task of a copy count exactly once.
 *
 * A job has a marker table in schema tandem_meta on the target.  A task commits a row there, its
 * marker, together with its work, so that table is the truth about what is done, whatever crashed.
 * The row is inserted first: a repeat of the task then waits for an earlier attempt whose commit is
 * still in flight, and fails on the primary key if that succeeded.
 *
 * Besides the task's counts, a marker lists the large objects and the relations that the task
 * created.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/text.h"
#include "compare/compare.h"
#include "copy/copy.h"
#include "copy/markers.h"

/* How often, and how far apart, to look for the sessions of a run that has just ended. */
#define SESSION_POLLS 50
#define SESSION_POLL_MS 100

/* Return the qualified name of the job's marker table. */
char *
marker_table_name(const Job *job)
{
	return psprintf(META_SCHEMA ".copy_%s", job->token);
}

/*
 * Return the name of the job's crash sentinel.
 *
 * A crash of the target empties its unlogged tables, but keeps their markers.  The sentinel is an
 * unlogged table with a row in it, so it is empty after a crash.
 */
static char *
sentinel_table_name(const Job *job)
{
	/* Unfinished jobs have a table of this name, so it must not change. */
	return psprintf("%s_witness", marker_table_name(job));
}

static bool
table_exists(Remote *target, const char *name)
{
	return remote_bool(remote_query(target, "SELECT to_regclass($1) IS NOT NULL", 1, name), 0, 0);
}

/*
 * Create the job's marker table, unless an earlier run did.  If the job has unlogged tables, also
 * create the crash sentinel, or fill it again.
 */
void
markers_create(Job *job, bool has_unlogged)
{
	Remote *target = job_target_connection(job);
	StringInfoData sql;

	initStringInfo(&sql);
	meta_begin(target);
	appendStringInfo(&sql,
					 "CREATE TABLE IF NOT EXISTS %s (task_no integer PRIMARY KEY,"
					 " rows bigint NOT NULL DEFAULT 0, bytes bigint NOT NULL DEFAULT 0,"
					 " large_objects oid[], created oid[]);",
					 marker_table_name(job));

	/* The comment and the grant are for copy_check_unfinished_tables() in other roles' jobs. */
	appendStringInfo(&sql,
					 "COMMENT ON TABLE %s IS 'copy job %s';"
					 " GRANT SELECT (created) ON %s TO PUBLIC;",
					 marker_table_name(job), job->id_text, marker_table_name(job));
	if (has_unlogged)
		appendStringInfo(&sql,
						 "CREATE UNLOGGED TABLE IF NOT EXISTS %s ();"
						 " INSERT INTO %s DEFAULT VALUES;",
						 sentinel_table_name(job), sentinel_table_name(job));
	appendStringInfoString(&sql, "COMMIT");
	(void) remote_exec(target, sql.data);
}

/* Return the statement with which a task records the relations that it has created. */
char *
marker_created_sql(const Job *job, int task_number, List *names)
{
	return psprintf("UPDATE %s SET created = ARRAY(SELECT to_regclass(unnest(%s::text[]))::oid)"
					" WHERE task_no = %d;\n",
					marker_table_name(job), sql_literal(array_of_texts(names)), task_number);
}

/* Return the sequences that the job has created on the target, as an array literal of OIDs. */
char *
markers_created_sequences(Job *job)
{
	char *sql = psprintf("SELECT ARRAY(SELECT seqrelid FROM %s, unnest(created) c(oid)"
						 " JOIN pg_sequence ON seqrelid = c.oid)",
						 marker_table_name(job));

	return remote_text(remote_exec(job_target_connection(job), sql), 0, 0);
}

/*
 * Clear the lists of created relations, in the transaction that "target" may have open.  The job's
 * tables are finished, and a later copy must not think otherwise if the job fails to drop its
 * markers.
 */
void
copy_markers_forget_created(const Job *job, Remote *target)
{
	(void) remote_exec(target, psprintf("UPDATE %s SET created = NULL WHERE created IS NOT NULL",
										marker_table_name(job)));
}

/* Return a TaskResult for each task that is done.  The marker table must exist. */
List *
markers_read(const Job *job, Remote *target)
{
	List *markers = NIL;
	PGresult *result;
	ListCell *task_no;
	ListCell *rows;
	ListCell *bytes;

	/* The lock waits for commits that earlier workers may still have in flight. */
	result = remote_exec(target,
						 psprintf("BEGIN; LOCK %s; COMMIT;"
								  "SELECT array_agg(task_no), array_agg(rows), array_agg(bytes)"
								  " FROM %s",
								  marker_table_name(job), marker_table_name(job)));
	forthree(task_no, array_parse(remote_text(result, 0, 0)),
			 rows, array_parse(remote_text(result, 0, 1)),
			 bytes, array_parse(remote_text(result, 0, 2)))
	{
		TaskResult *marker = palloc(sizeof(TaskResult));

		marker->number = text_to_int(lfirst(task_no));
		marker->rows = text_to_int(lfirst(rows));
		marker->bytes = text_to_int(lfirst(bytes));
		markers = lappend(markers, marker);
	}
	return markers;
}

/* Return the numbers of the tasks that have added rows.  The marker table must exist. */
List *
markers_tasks_with_rows(const Job *job, Remote *target)
{
	PGresult *result = remote_exec(target, psprintf("SELECT task_no FROM %s WHERE rows > 0",
													marker_table_name(job)));
	List *tasks = NIL;

	for (int row = 0; row < PQntuples(result); row++)
		tasks = lappend_int(tasks, remote_int(result, row, 0));
	return tasks;
}

/* Remove the markers of the tasks with these numbers, in one transaction with "undo_sql". */
void
markers_remove(Job *job, List *tasks, const char *undo_sql)
{
	List *numbers = NIL;
	ListCell *cell;

	foreach(cell, tasks)
		numbers = lappend(numbers, int_text(lfirst_int(cell)));
	(void) remote_exec(job_target_connection(job),
					   psprintf("%s; DELETE FROM %s WHERE task_no = ANY (%s)", undo_sql,
								marker_table_name(job), sql_literal(array_of_texts(numbers))));
}

/* Has the target lost the rows of unlogged tables since markers_create()? */
bool
markers_show_crash(Job *job)
{
	Remote *target = job_target_connection(job);
	const char *sentinel = sentinel_table_name(job);

	return table_exists(target, sentinel) &&
		   PQntuples(remote_exec(target, psprintf("SELECT FROM %s", sentinel))) == 0;
}

/*
 * Raise an error if the target has fewer markers than the job has finished tasks.  A target that
 * was restored, or replaced by a standby, may lack commits that it had confirmed.  Tasks of
 * STAGE_COMPARE have no markers, and do not count.
 */
void
markers_require_complete(Job *job)
{
	char *sql = psprintf("SELECT count(*) FROM %s", marker_table_name(job));
	int64 kept = remote_int(remote_exec(job_target_connection(job), sql), 0, 0);
	int64 done = job_count_tasks(job->id, NULL).done -
				 job_count_tasks_in_stages(job->id, STAGE_COMPARE, STAGE_COMPARE).done;

	if (kept < done)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("node \"%s\" has lost " INT64_FORMAT " of the job's commits",
						job->target->name, done - kept),
				 errdetail("It may have been restored, or replaced by a standby that lagged."),
				 errhint("Resume the job to do that work again.")));
}

/* Does the target have the job's marker table? */
bool
markers_exist(const Job *job, Remote *target)
{
	return table_exists(target, marker_table_name(job));
}

/*
 * Drop the job's marker table and crash sentinel, and schema tandem_meta if nothing else is in it.
 */
static void
drop_marker_tables(const Job *job, Remote *target)
{
	(void) remote_exec(target, psprintf("DROP TABLE IF EXISTS %s, %s",
										marker_table_name(job), sentinel_table_name(job)));
	meta_drop_schema(target);
}

/*
 * Drop what the job keeps on its target.  It cannot be resumed after that, unless it is complete.
 */
void
copy_markers_drop(Job *job)
{
	drop_marker_tables(job, job_target_connection(job));
}

/*
 * Does the job still have sessions on the target, after we have waited a few seconds for them to
 * go?  In a restored dump or backup of the local database, a job looks interrupted while the
 * original runs on.
 */
static bool
runs_elsewhere(const Job *job, Remote *target)
{
	for (int attempt = 0; attempt < SESSION_POLLS; attempt++)
	{
		if (PQntuples(remote_query(target,
								   "SELECT FROM pg_stat_activity WHERE application_name = $1",
								   1, job_application_name(job))) == 0)
			return false;
		sleep_interruptibly(SESSION_POLL_MS);
	}
	return true;
}

/*
 * Drop the markers of an unfinished job that will never be resumed.  This is copy_kind's "abandon",
 * so only the id and token of "job" are set.
 *
 * The markers stay, with a warning, if the job may be running elsewhere, or while they are all that
 * tells a later copy of unfinished tables.
 */
void
markers_abandon(const Job *job, Remote *target)
{
	char *sql;
	char *table;

	if (!markers_exist(job, target))
		return;
	if (runs_elsewhere(job, target))
	{
		ereport(WARNING,
				(errmsg("table %s is left on node \"%s\"",
						marker_table_name(job), target->node->name),
				 errdetail("Job %s still has sessions there. "
						   "It may be running in the database that this one was copied from.",
						   job->id_text)));
		return;
	}
	sql = psprintf("SELECT min(c.oid::regclass::text) FROM %s, unnest(created) m(oid)"
				   " JOIN pg_class c USING (oid) WHERE relkind IN ('r', 'p')",
				   marker_table_name(job));
	table = remote_text(remote_exec(target, sql), 0, 0);
	if (table == NULL)
		drop_marker_tables(job, target);
	else
		ereport(WARNING,
				(errmsg("table %s is left on node \"%s\"",
						marker_table_name(job), target->node->name),
				 errdetail("It tells later copies that job %s has not finished the tables that it "
						   "created, such as %s.",
						   job->id_text, table),
				 errhint("Drop it together with those tables.")));
}

/*
 * Send the start of a task's transaction, the insertion of its marker, and "sql", without waiting.
 * The caller must pass the result to marker_is_new().
 */
void
marker_begin(Worker *worker, const Task *task, const char *sql)
{
	remote_send(worker_target(worker),
				psprintf("BEGIN; INSERT INTO %s VALUES (%d);\n%s",
						 marker_table_name(worker->job), task->number, sql));
}

/*
 * Judge the result of marker_begin().  Return true if it succeeded.  If the task was done before,
 * roll back, set the task's counts from its marker, and return false.  Raise any other error.
 */
bool
marker_is_new(Worker *worker, Task *task, const PGresult *result)
{
	const char *schema = PQresultErrorField(result, PG_DIAG_SCHEMA_NAME);
	PGresult *marker;

	if (!remote_failed(result))
		return true;
	if (remote_sqlstate(result) != ERRCODE_UNIQUE_VIOLATION || schema == NULL ||
		strcmp(schema, META_SCHEMA) != 0)
		remote_raise(worker->target, result);

	marker = remote_exec(worker->target,
						 psprintf("ROLLBACK; SELECT rows, bytes FROM %s WHERE task_no = %d",
								  marker_table_name(worker->job), task->number));
	task->rows = remote_int(marker, 0, 0);
	task->bytes = remote_int(marker, 0, 1);
	ereport(DEBUG2,
			(errmsg_internal("pg_tandem job %s, task %d was done before",
							 worker->job->id_text, task->number)));
	return false;
}

/* Record the task's counts in its marker, run "sql", and commit. */
void
marker_commit(Worker *worker, const Task *task, const char *sql)
{
	(void) remote_exec(worker->target,
					   psprintf("UPDATE %s SET rows = " INT64_FORMAT ", bytes = " INT64_FORMAT
								" WHERE task_no = %d;\n%s;\nCOMMIT",
								marker_table_name(worker->job), task->rows, task->bytes,
								task->number, sql));
}
