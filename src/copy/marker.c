/*-------------------------------------------------------------------------
 * marker.c
 *	  Make each task of a copy count once.
 *
 * A task commits a row in the job's table on the target together with its work,
 * so that table is the truth about what is done, whatever crashed.  The row is
 * inserted first: a repeat of the task then waits for an earlier attempt whose
 * commit is still in flight, and fails on the key if that succeeded.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/catalog.h"
#include "base/text.h"
#include "compare/compare.h"
#include "copy/copy.h"

/* The sessions of a run that has just ended may take this long to go. */
#define FAREWELL_LOOKS 50
#define FAREWELL_LOOK_MS 100

char *
marker_table(const Job *job)
{
	return psprintf(META_SCHEMA ".copy_%s", job->token);
}

/*
 * A crash of the target empties its unlogged tables but keeps their markers.
 * It also empties the witness, which is unlogged too.
 */
static char *
witness_table(const Job *job)
{
	return psprintf("%s_witness", marker_table(job));
}

void
markers_create(Job *job, bool has_unlogged)
{
	Remote *target = job_target_connection(job);
	StringInfoData sql;

	initStringInfo(&sql);
	meta_begin(target);
	appendStringInfo(&sql, "CREATE TABLE IF NOT EXISTS %s (task_no integer PRIMARY KEY,"
						   " rows bigint NOT NULL DEFAULT 0, bytes bigint NOT NULL DEFAULT 0, large_objects oid[], created oid[]);",
					 marker_table(job));

	/* These are for markers_check_unfinished(), which any role that may use the schema may run. */
	appendStringInfo(&sql, "COMMENT ON TABLE %s IS 'copy job %s'; GRANT SELECT (created) ON %s TO PUBLIC;",
					 marker_table(job), job->id_text, marker_table(job));
	if (has_unlogged)
		appendStringInfo(&sql, "CREATE UNLOGGED TABLE IF NOT EXISTS %s (); INSERT INTO %s DEFAULT VALUES;",
						 witness_table(job), witness_table(job));
	appendStringInfoString(&sql, "COMMIT");
	(void) remote_exec(target, sql.data);
}

/* The statement with which a task records the relations that it has created. */
char *
marker_created_sql(const Job *job, int task_number, List *names)
{
	return psprintf("UPDATE %s SET created = ARRAY(SELECT to_regclass(unnest(%s::text[]))::oid) WHERE task_no = %d;\n",
					marker_table(job), sql_literal(array_of_texts(names)), task_number);
}

/* The sequences that the job has created on the target, as an array of OIDs. */
char *
markers_created_sequences(Job *job)
{
	return remote_text(remote_exec(job_target_connection(job),
								   psprintf("SELECT ARRAY(SELECT seqrelid FROM %s, unnest(created) c(oid)"
											" JOIN pg_sequence ON seqrelid = c.oid)",
											marker_table(job))),
					   0, 0);
}

/* The job's tables are finished, and the next copy must not think otherwise should the job fail to drop its markers. */
void
copy_markers_forget_created(const Job *job, Remote *target)
{
	(void) remote_exec(target, psprintf("UPDATE %s SET created = NULL WHERE created IS NOT NULL", marker_table(job)));
}

/*
 * Keys, triggers, row security and grants come after the rows.  A new copy would
 * take the tables of an unfinished one as the user's, and leave them without.
 */
void
markers_check_unfinished(Preflight *preflight)
{
	const char *node = preflight->target->node->name;
	const char *tables = tables_oid_array(pairs_tables(preflight->pairs, true));
	PGresult *jobs = remote_exec(preflight->target,
								 "SELECT format('%I.%I', nspname, relname), obj_description(c.oid, 'pg_class')"
								 " FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_attribute ON attrelid = c.oid"
								 " WHERE nspname = '" META_SCHEMA "' AND relname ~ '^copy_[0-9a-f]+$' AND attname = 'created' AND " META_IS_PLAIN_TABLE
								 "  AND has_schema_privilege(n.oid, 'USAGE') AND has_column_privilege(c.oid, attnum, 'SELECT')");

	for (int row = 0; row < PQntuples(jobs); row++)
	{
		char *markers = remote_text(jobs, row, 0);
		const char *job = PQgetvalue(jobs, row, 1);
		PGresult *made;
		char *table;

		remote_send_query(preflight->target,
						  psprintf("SELECT min(c.oid::regclass::text), count(created) > 0"
								   " FROM %s LEFT JOIN unnest(created) m(oid) ON true LEFT JOIN pg_class c"
								   "  ON c.oid = m.oid AND c.oid IN (SELECT unnest($1::oid[]))",
								   markers),
						  1, &tables);
		made = remote_try_finish(preflight->target);

		/* The job may have finished just now. */
		if (remote_failed(made) && remote_sqlstate(made) == ERRCODE_UNDEFINED_TABLE)
			continue;
		if (remote_failed(made))
			remote_raise(preflight->target, made);
		table = remote_text(made, 0, 0);
		if (table != NULL)
			preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table,
								psprintf("table %s on node \"%s\" was created by %s, which has not finished it", table, node, job),
								psprintf("Go on with that job by tandem.resume(), or drop the tables that it created. "
										 "To use them without the keys, triggers and grants that they may lack, drop %s.",
										 markers));
		else if (preflight->selection->whole && remote_bool(made, 0, 1))
			preflight_add_warning(preflight, markers,
								  psprintf("%s is unfinished on node \"%s\": what remains of its objects may lack their grants", job, node),
								  psprintf("Drop those objects and %s, or copy into a new database.", markers));
	}
}

/* Has the target lost the rows of unlogged tables since markers_create()? */
bool
markers_show_crash(Job *job)
{
	Remote *target = job_target_connection(job);

	return remote_bool(remote_query(target, "SELECT to_regclass($1) IS NOT NULL", 1, witness_table(job)), 0, 0) &&
		   PQntuples(remote_exec(target, psprintf("SELECT FROM %s", witness_table(job)))) == 0;
}

/* A target that was restored, or replaced by a standby, may lack what it had confirmed. */
void
markers_check_kept(Job *job)
{
	int64 kept = remote_int(remote_exec(job_target_connection(job), psprintf("SELECT count(*) FROM %s", marker_table(job))), 0, 0);
	int64 done = text_to_int(catalog_query("SELECT count(*) FROM tandem.job_task WHERE job_id = $1::bigint AND state = 'done' AND stage <> $2::int",
										   2, job->id_text, int_text(STAGE_COMPARE))
								 ->values[0][0]);

	if (kept < done)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("node \"%s\" has lost " INT64_FORMAT " of the job's commits", job->target->name, done - kept),
				 errdetail("It may have been restored, or replaced by a standby that lagged."),
				 errhint("Resume the job to do that work again.")));
}

bool
markers_exist(const Job *job, Remote *target)
{
	return remote_bool(remote_query(target, "SELECT to_regclass($1) IS NOT NULL", 1, marker_table(job)), 0, 0);
}

static void
drop_from(const Job *job, Remote *target)
{
	(void) remote_exec(target, psprintf("DROP TABLE IF EXISTS %s, %s", marker_table(job), witness_table(job)));
	meta_drop_schema(target);
}

void
copy_markers_drop(Job *job)
{
	drop_from(job, job_target_connection(job));
}

/* In a restored dump or a backup of the host, a job looks interrupted while the original runs on. */
static bool
runs_elsewhere(const Job *job, Remote *target)
{
	for (int look = 0; look < FAREWELL_LOOKS; look++)
	{
		if (PQntuples(remote_query(target, "SELECT FROM pg_stat_activity WHERE application_name = $1", 1, job_application_name(job))) == 0)
			return false;
		sleep_interruptibly(FAREWELL_LOOK_MS);
	}
	return true;
}

/* The markers stay while they are all that tells a later copy of unfinished tables. */
void
markers_abandon(const Job *job, Remote *target)
{
	char *table;

	if (!markers_exist(job, target))
		return;
	if (runs_elsewhere(job, target))
	{
		ereport(WARNING,
				(errmsg("table %s is left on node \"%s\"", marker_table(job), target->node->name),
				 errdetail("Job %s still has sessions there. It may be running in the database that this one was copied from.", job->id_text)));
		return;
	}
	table = remote_text(remote_exec(target, psprintf("SELECT min(c.oid::regclass::text) FROM %s, unnest(created) m(oid)"
													 " JOIN pg_class c USING (oid) WHERE relkind IN ('r', 'p')",
													 marker_table(job))),
						0, 0);
	if (table == NULL)
		drop_from(job, target);
	else
		ereport(WARNING,
				(errmsg("table %s is left on node \"%s\"", marker_table(job), target->node->name),
				 errdetail("It tells later copies that job %s has not finished the tables that it created, such as %s.", job->id_text, table),
				 errhint("Drop it together with those tables.")));
}

/* Send the start of a task's transaction, and more SQL.  Pass its result to marker_is_new(). */
void
marker_begin(Worker *worker, const Task *task, const char *sql)
{
	remote_send(worker_target(worker),
				psprintf("BEGIN; INSERT INTO %s VALUES (%d);\n%s", marker_table(worker->job), task->number, sql));
}

/* Returns false, with the task's counts set, if it was done before. */
bool
marker_is_new(Worker *worker, Task *task, const PGresult *result)
{
	const char *schema = PQresultErrorField(result, PG_DIAG_SCHEMA_NAME);
	PGresult *marker;

	if (!remote_failed(result))
		return true;
	if (remote_sqlstate(result) != ERRCODE_UNIQUE_VIOLATION || schema == NULL || strcmp(schema, META_SCHEMA) != 0)
		remote_raise(worker->target, result);

	marker = remote_exec(worker->target, psprintf("ROLLBACK; SELECT rows, bytes FROM %s WHERE task_no = %d",
												  marker_table(worker->job), task->number));
	task->rows = remote_int(marker, 0, 0);
	task->bytes = remote_int(marker, 0, 1);
	return false;
}

/* Record the task's counts, run more SQL, and commit. */
void
marker_commit(Worker *worker, const Task *task, const char *sql)
{
	(void) remote_exec(worker->target,
					   psprintf("UPDATE %s SET rows = " INT64_FORMAT ", bytes = " INT64_FORMAT " WHERE task_no = %d;\n%s;\nCOMMIT",
								marker_table(worker->job), task->rows, task->bytes, task->number, sql));
}
