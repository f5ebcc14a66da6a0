/*-------------------------------------------------------------------------
 * command_catalog.c
 *	  The statements with which a user's session waits for, alters, resumes and purges jobs.
 *
 * Every statement takes a new snapshot, so it sees what the job's processes have committed,
 * whatever the session's isolation level.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/catalog.h"

/* Read the column "ids", which holds an array of job ids. */
static JobIdArray
row_job_ids(const CatalogRow *row)
{
	List *texts = row_text_list(row, "ids");
	JobIdArray jobs = {.count = list_length(texts)};

	jobs.ids = palloc(jobs.count * sizeof(int64));
	for (int i = 0; i < jobs.count; i++)
		jobs.ids[i] = text_to_int(list_nth(texts, i));
	return jobs;
}

/* Write a set of jobs as an array literal, such as {3,7}, for a parameter or a message. */
char *
job_ids_text(const JobIdArray *jobs)
{
	List *texts = NIL;

	for (int i = 0; i < jobs->count; i++)
		texts = lappend(texts, int_text(jobs->ids[i]));
	return psprintf("{%s}", join_text(texts, ","));
}

/* Does the job exist, and has the current role the privileges of its owner? */
bool
job_is_visible(int64 job_id)
{
	CatalogResult *result = catalog_query(
		"SELECT FROM tandem.job WHERE job_id = $1::bigint AND pg_has_role($2::oid, owner, 'USAGE')",
		2, int_text(job_id), catalog_owner());

	return result->rows != NIL;
}

/*
 * Return the job's row of tandem.jobs in the form that srf_add_row() takes, or NULL if it is gone.
 */
char **
job_read_view_row(int64 job_id)
{
	/* These must be all of the view's columns, in its order. */
	static const char *const columns[] = {
		"job_id", "kind", "source", "target", "state", "phase", "percent", "rows", "bytes",
		"bytes_per_second", "eta", "started_at", "finished_at", "error", "elapsed", "max_rate"};
	const CatalogRow *row = catalog_first_row(
		catalog_query("SELECT * FROM tandem.jobs WHERE job_id = $1::bigint", 1, int_text(job_id)));
	char **values;

	if (row == NULL)
		return NULL;
	values = palloc(lengthof(columns) * sizeof(char *));
	for (int i = 0; i < (int) lengthof(columns); i++)
		values[i] = row_text(row, columns[i]);
	return values;
}

/* Does the job's row say that it is running?  This works before ALTER EXTENSION UPDATE too. */
bool
job_is_recorded_running(int64 job_id)
{
	CatalogResult *result = catalog_query_any_version(
		"SELECT FROM tandem.job WHERE job_id = $1::bigint AND state = 'running'",
		1, int_text(job_id));

	return result->rows != NIL;
}

/* Return the coordinator's PID if the job's row says that it is running, or else zero. */
int
job_read_running_pid(int64 job_id)
{
	const CatalogRow *row = catalog_first_row(
		catalog_query("SELECT pid FROM tandem.job WHERE job_id = $1::bigint AND state = 'running'",
					  1, int_text(job_id)));

	return row != NULL ? (int) row_int64(row, "pid") : 0;
}

/*
 * Return the jobs that are recorded as running and use a node.  Each role has a "local" node of
 * its own, so for that one only the current role's jobs count.
 */
JobIdArray
job_list_recorded_running(const char *node)
{
	return row_job_ids(catalog_first_row(catalog_query(
		"SELECT ARRAY(SELECT job_id FROM tandem.job WHERE state = 'running'"
		" AND $1 IN (source, target) AND ($1 <> 'local' OR owner = $2::oid)) AS ids",
		2, node, catalog_owner())));
}

/* Return a job's owner and recorded state.  Raises an error if the job has been purged. */
JobOwnership
job_read_ownership(int64 job_id)
{
	CatalogResult *result = catalog_query(
		"SELECT state, owner::oid AS owner_oid, owner FROM tandem.job WHERE job_id = $1::bigint",
		1, int_text(job_id));
	const CatalogRow *row = catalog_require_row(result, "job");
	JobOwnership ownership;

	ownership.recorded_state = word_index(row_text(row, "state"), job_state_names);
	ownership.owner = row_oid(row, "owner_oid");
	ownership.owner_name = row_text(row, "owner");
	return ownership;
}

/* Store a job's max_rate, and have its time to go estimated from its progress after this moment. */
void
job_record_max_rate(int64 job_id, int64 rate)
{
	(void) catalog_query(
		"UPDATE tandem.job j"
		" SET options = options || jsonb_build_object('" OPTION_MAX_RATE "', $2),"
		"  altered_after = v.elapsed, altered_share = v.percent / 100"
		" FROM tandem.jobs v WHERE j.job_id = $1::bigint AND v.job_id = $1::bigint"
		"  AND coalesce(v.max_rate, 0) <> $2::bigint",
		2, int_text(job_id), int_text(rate));
}

/* Return a job's state and its error, or NULL if the job has been purged. */
JobOutcome *
job_read_outcome(int64 job_id)
{
	const CatalogRow *row = catalog_first_row(
		catalog_query("SELECT kind, tandem.job_state(job_id, state) AS state, planned,"
					  "  error, error_code, error_detail, error_hint"
					  " FROM tandem.job WHERE job_id = $1::bigint",
					  1, int_text(job_id)));
	JobOutcome *outcome;
	const char *code;

	if (row == NULL)
		return NULL;
	outcome = palloc0(sizeof(JobOutcome));
	outcome->kind = row_text(row, "kind");
	outcome->state = word_index(row_text(row, "state"), job_state_names);
	outcome->planned = row_bool(row, "planned");
	code = row_text(row, "error_code");
	if (code != NULL)
		outcome->sqlstate = MAKE_SQLSTATE(code[0], code[1], code[2], code[3], code[4]);
	outcome->message = row_text(row, "error");
	outcome->detail = row_text(row, "error_detail");
	outcome->hint = row_text(row, "error_hint");
	return outcome;
}

/* Return a line that describes the progress of a job, or NULL if it is not running. */
char *
job_read_progress_notice(int64 job_id)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"SELECT format('job %s: %s%% done (%s), %s rows, %s at %s/s', job_id, percent, phase, rows,"
		"  pg_size_pretty(bytes), pg_size_pretty(bytes_per_second))"
		"  || coalesce(', ' || eta || ' to go', '') AS notice"
		" FROM tandem.jobs WHERE job_id = $1::bigint AND state = 'running'",
		1, int_text(job_id)));

	return row != NULL ? row_text(row, "notice") : NULL;
}

/* Return the number of the latest message of any job, or zero if there has been none. */
int64
job_read_last_message_number(void)
{
	CatalogResult *result = catalog_query("SELECT last_value - (NOT is_called)::int AS number"
										  " FROM tandem.job_message_message_no_seq",
										  0);

	return row_int64(catalog_first_row(result), "number");
}

/* Return a JobMessage for each message of a job whose number is above "after", oldest first. */
List *
job_list_messages(int64 job_id, int64 after)
{
	CatalogResult *result = catalog_query(
		"SELECT message_no, level, message, hint FROM tandem.job_message"
		" WHERE job_id = $1::bigint AND message_no > $2::bigint ORDER BY message_no",
		2, int_text(job_id), int_text(after));
	List *messages = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		const CatalogRow *row = lfirst(cell);
		JobMessage *message = palloc(sizeof(JobMessage));

		message->number = row_int64(row, "message_no");
		message->level = strcmp(row_text(row, "level"), "warning") == 0 ? WARNING : NOTICE;
		message->message = row_text(row, "message");
		message->hint = row_text(row, "hint");
		messages = lappend(messages, message);
	}
	return messages;
}

/*
 * Is the job waiting for a lock of this session?  Either the coordinator itself is, or one of the
 * job's connections to this server has been seen waiting for it after "since".  "job_id" is zero
 * if the job has not been recorded yet, or to ask only about a process.
 */
bool
job_is_blocked_by_session(int64 job_id, int coordinator_pid, TimestampTz since)
{
	CatalogResult *result = catalog_query(
		"SELECT WHERE pg_backend_pid() = ANY (pg_blocking_pids($1::int))"
		" OR EXISTS (SELECT FROM tandem.job WHERE job_id = $2::bigint"
		"  AND pg_backend_pid() = ANY (blocker_pids) AND blocked_at > $3::timestamptz)",
		3, int_text(coordinator_pid), int_text(job_id), pstrdup(timestamptz_to_str(since)));

	return result->rows != NIL;
}

/*
 * Return the current role's jobs that are not running and ended at least this long ago.  For an
 * interrupted job, its start counts.  Their rows are locked, so that nobody can resume them before
 * the caller's transaction ends.
 */
JobIdArray
job_lock_older_than(int64 milliseconds)
{
	return row_job_ids(catalog_first_row(catalog_query(
		"SELECT ARRAY(SELECT job_id FROM tandem.job WHERE pg_has_role($1::oid, owner, 'USAGE')"
		" AND coalesce(finished_at, started_at)"
		"  <= clock_timestamp() - $2::bigint * interval '1 ms'"
		" AND tandem.job_state(job_id, state) <> 'running' FOR UPDATE) AS ids",
		2, catalog_owner(), int_text(milliseconds))));
}

/* Likewise lock and return the current role's jobs that have a given target and are not running. */
JobIdArray
job_lock_by_target(const char *node)
{
	return row_job_ids(catalog_first_row(catalog_query(
		"SELECT ARRAY(SELECT job_id FROM tandem.job"
		" WHERE target = $1 AND pg_has_role($2::oid, owner, 'USAGE')"
		" AND tandem.job_state(job_id, state) <> 'running' FOR UPDATE) AS ids",
		2, node, catalog_owner())));
}

/*
 * Pick the jobs that are of one of the named kinds, have stored a plan and are not done, and return
 * a TargetJobs for each of their targets.  A node that no longer exists is left out, because it was
 * cleaned up when it was dropped.
 */
List *
job_group_unfinished_by_target(const JobIdArray *jobs, const List *kinds)
{
	CatalogResult *result = catalog_query(
		"SELECT target, array_agg(job_id ORDER BY job_id) AS ids FROM tandem.job"
		" WHERE job_id = ANY ($1::bigint[]) AND kind = ANY ($2::text[])"
		"  AND planned AND state <> 'done'"
		"  AND (target = '" LOCAL_NODE "' OR target IN (SELECT srvname FROM pg_foreign_server))"
		" GROUP BY 1 ORDER BY 1",
		2, job_ids_text(jobs), array_of_texts(kinds));
	List *targets = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		TargetJobs *target = palloc(sizeof(TargetJobs));

		target->node = row_text(lfirst(cell), "target");
		target->jobs = row_job_ids(lfirst(cell));
		targets = lappend(targets, target);
	}
	return targets;
}

/* Return an AbandonedJob for each of some jobs, oldest first. */
List *
job_list_abandoned(const JobIdArray *jobs)
{
	CatalogResult *result = catalog_query(
		"SELECT job_id, kind, token FROM tandem.job WHERE job_id = ANY ($1::bigint[]) ORDER BY 1",
		1, job_ids_text(jobs));
	List *abandoned = NIL;
	ListCell *cell;

	foreach(cell, result->rows)
	{
		AbandonedJob *job = palloc(sizeof(AbandonedJob));

		job->id = row_int64(lfirst(cell), "job_id");
		job->kind = row_text(lfirst(cell), "kind");
		job->token = row_text(lfirst(cell), "token");
		abandoned = lappend(abandoned, job);
	}
	return abandoned;
}

/* Delete some jobs with all the rows that belong to them, and return how many jobs there were. */
int64
job_delete(const JobIdArray *jobs)
{
	CatalogResult *result = catalog_query(
		"DELETE FROM tandem.job WHERE job_id = ANY ($1::bigint[])", 1, job_ids_text(jobs));

	return (int64) result->processed;
}
