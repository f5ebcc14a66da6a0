/*-------------------------------------------------------------------------
 * control.c
 *	  The SQL functions that wait for, cancel, resume and forget jobs.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "miscadmin.h"
#include "storage/procarray.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "base/published_catalog.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/internal.h"

PG_FUNCTION_INFO_V1(tandem_wait);
PG_FUNCTION_INFO_V1(tandem_cancel);
PG_FUNCTION_INFO_V1(tandem_resume);
PG_FUNCTION_INFO_V1(tandem_purge);

#define POLL_MS 20
#define POLLS_PER_LOOK 10

/* A job_id argument, as text.  Another role's job is as good as none. */
char *
arg_job(FunctionCallInfo fcinfo, int n)
{
	char *id;

	arg_require(fcinfo, n, "job_id");
	id = int_text(PG_GETARG_INT64(n));
	if (catalog_query("SELECT FROM tandem.job WHERE job_id = $1::bigint AND pg_has_role($2::oid, owner, 'USAGE')",
					  2, id, catalog_owner())
			->count == 0)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("job %s does not exist", id),
				 errhint("The view tandem.jobs lists the jobs of the current role.")));
	return id;
}

static Datum
return_job(FunctionCallInfo fcinfo, const char *id)
{
	CatalogResult *rows = catalog_query("SELECT * FROM tandem.jobs WHERE job_id = $1::bigint", 1, id);

	srf_begin(fcinfo);
	if (rows->count > 0)
		srf_add_row(fcinfo, rows->values[0]);
	return (Datum) 0;
}

/* Zero unless the job is running. */
static int
coordinator_pid(const char *id)
{
	CatalogResult *rows = catalog_query("SELECT pid FROM tandem.job WHERE job_id = $1::bigint AND state = 'running'", 1, id);

	return rows->count > 0 && job_is_alive(text_to_int(id)) ? text_to_int(rows->values[0][0]) : 0;
}

static void
await_end(Watch *watch, TimestampTz deadline)
{
	int pid = coordinator_pid(watch->job_id);

	for (uint64 polls = 1; job_is_alive(text_to_int(watch->job_id)) && GetCurrentTimestamp() < deadline; polls++)
	{
		if (polls % POLLS_PER_LOOK == 0)
		{
			watch_own_locks(watch, pid);
			watch_job(watch);
		}
		wait_for_latch(POLL_MS);
	}
	watch_relay_messages(watch);
}

Datum
tandem_wait(PG_FUNCTION_ARGS)
{
	TimestampTz deadline = DT_NOEND;
	Watch watch;

	watch_begin(&watch);
	watch.job_id = arg_job(fcinfo, 0);
	if (!PG_ARGISNULL(1))
		deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), arg_milliseconds(fcinfo, 1, "timeout"));
	await_end(&watch, deadline);
	watch_raise_failure(&watch, false);
	return return_job(fcinfo, watch.job_id);
}

Datum
tandem_cancel(PG_FUNCTION_ARGS)
{
	Watch watch;
	int pid;

	watch_begin(&watch);
	watch.job_id = arg_job(fcinfo, 0);
	pid = coordinator_pid(watch.job_id);
	if (pid > 0 && BackendPidGetProc(pid) != NULL && kill(pid, SIGINT) == 0)
		await_end(&watch, DT_NOEND);
	else
		ereport(NOTICE, (errmsg("job %s is not running", watch.job_id)));
	return return_job(fcinfo, watch.job_id);
}

Datum
tandem_resume(PG_FUNCTION_ARGS)
{
	char *id = arg_job(fcinfo, 0);
	bool wait = arg_bool(fcinfo, 1, "wait");
	char **job = store_row(catalog_query("SELECT state, owner::oid, owner FROM tandem.job WHERE job_id = $1::bigint", 1, id), "job");
	Watch watch;

	if (strcmp(job[0], "done") == 0 || coordinator_pid(id) > 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot resume job %s", id),
				 errdetail("It is %s.", job[0]),
				 errhint("Only a failed, cancelled or interrupted job can be resumed.")));
	if (text_to_int(job[1]) != GetUserId())
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("cannot resume job %s", id),
				 errdetail("It runs with the credentials of its owner."),
				 errhint("Use SET ROLE %s first.", job[2])));

	/* The last coordinator may have recorded its end and not be gone yet. */
	watch_begin(&watch);
	watch.job_id = id;
	await_end(&watch, TimestampTzPlusMilliseconds(GetCurrentTimestamp(), 1000));

	job_resume(text_to_int(id), wait);
	return return_job(fcinfo, id);
}

Datum
tandem_purge(PG_FUNCTION_ARGS)
{
	int64 age = arg_milliseconds(fcinfo, 0, "older_than");
	char *ids;

	catalog_refuse_published();
	ids = catalog_query("SELECT ARRAY(SELECT job_id FROM tandem.job WHERE pg_has_role($1::oid, owner, 'USAGE')"
						" AND coalesce(finished_at, started_at) <= clock_timestamp() - $2::bigint * interval '1 ms'"
						" AND tandem.job_state(job_id, state) <> 'running' FOR UPDATE)",
						2, catalog_owner(), int_text(age))
			  ->values[0][0];
	leftovers_clear(ids);
	PG_RETURN_INT64(catalog_query("DELETE FROM tandem.job WHERE job_id = ANY ($1::bigint[])", 1, ids)->processed);
}
