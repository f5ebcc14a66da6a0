/*-------------------------------------------------------------------------
 * watch.c
 *	  What a session does while it waits for a job.
 *
 * It prints progress and the job's messages, and makes sure that the job is not
 * waiting for this very session, which nothing else could notice.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/catalog.h"
#include "base/text.h"
#include "job/internal.h"
#include "node/blockers.h"

#define NOTICE_INTERVAL_MS 2000
#define LOCK_CHECK_INTERVAL_MS 1000

void
watch_begin(Watch *watch)
{
	CatalogResult *now = catalog_query("SELECT clock_timestamp(),"
									   " (SELECT last_value - (NOT is_called)::int FROM tandem.job_message_message_no_seq)",
									   0);

	watch->job_id = NULL;
	watch->started_at = now->values[0][0];
	watch->last_message = text_to_int(now->values[0][1]);
	watch->next_notice = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), NOTICE_INTERVAL_MS);
	watch->next_lock_check = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), LOCK_CHECK_INTERVAL_MS);
}

static bool
is_due(TimestampTz *next, int interval_ms)
{
	TimestampTz now = GetCurrentTimestamp();

	if (now < *next)
		return false;
	*next = TimestampTzPlusMilliseconds(now, interval_ms);
	return true;
}

/* A wait can last for days, so each look has memory of its own. */
static MemoryContext
enter_scratch(void)
{
	return MemoryContextSwitchTo(AllocSetContextCreate(CurrentMemoryContext, "pg_tandem watch", ALLOCSET_SMALL_SIZES));
}

static void
leave_scratch(MemoryContext caller)
{
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}

/* Fail if the coordinator waits for us here, or any of the job's connections does on a node. */
void
watch_own_locks(Watch *watch, int pid)
{
	MemoryContext caller;

	if (!is_due(&watch->next_lock_check, LOCK_CHECK_INTERVAL_MS))
		return;
	caller = enter_scratch();
	if (catalog_query("SELECT WHERE pg_backend_pid() = ANY (pg_blocking_pids($1::int))"
					  " OR EXISTS (SELECT FROM tandem.job WHERE job_id = $2::bigint"
					  "  AND pg_backend_pid() = ANY (blocker_pids) AND blocked_at > $3::timestamptz)",
					  3, int_text(pid), watch->job_id, watch->started_at)
			->count > 0)
		blockers_raise_self_deadlock(watch->job_id ? psprintf("job %s", watch->job_id) : "the job");
	leave_scratch(caller);
}

void
watch_relay_messages(Watch *watch)
{
	MemoryContext caller = enter_scratch();
	CatalogResult *messages = catalog_query("SELECT message_no, level, message, hint FROM tandem.job_message"
											" WHERE job_id = $1::bigint AND message_no > $2::bigint ORDER BY message_no",
											2, watch->job_id, int_text(watch->last_message));

	for (int row = 0; row < messages->count; row++)
	{
		char **message = messages->values[row];

		watch->last_message = text_to_int(message[0]);
		ereport(strcmp(message[1], "warning") == 0 ? WARNING : NOTICE,
				(errmsg_internal("%s", message[2]),
				 message[3] ? errhint("%s", message[3]) : 0));
	}
	leave_scratch(caller);
}

void
watch_job(Watch *watch)
{
	MemoryContext caller;
	CatalogResult *progress;

	watch_relay_messages(watch);
	if (!is_due(&watch->next_notice, NOTICE_INTERVAL_MS))
		return;
	caller = enter_scratch();
	progress = catalog_query("SELECT format('job %s: %s%% done (%s), %s rows, %s at %s/s', job_id, percent, phase, rows,"
							 "  pg_size_pretty(bytes), pg_size_pretty(bytes_per_second)) || coalesce(', ' || eta || ' to go', '')"
							 " FROM tandem.jobs WHERE job_id = $1::bigint AND state = 'running'",
							 1, watch->job_id);
	if (progress->count > 0)
		ereport(NOTICE, (errmsg_internal("%s", progress->values[0][0])));
	leave_scratch(caller);
}

/*
 * Raise the error of a job that has failed.  For the call that started it, any
 * end but "done" is one, lest a script go on as if the work were complete.
 */
void
watch_raise_failure(const Watch *watch, bool own_job)
{
	CatalogResult *rows = catalog_query("SELECT kind, tandem.job_state(job_id, state), planned,"
										"  error, error_code, error_detail, error_hint"
										" FROM tandem.job WHERE job_id = $1::bigint",
										1, watch->job_id);
	char **job = rows->count > 0 ? rows->values[0] : NULL;
	const char *resume = psprintf("tandem.resume(%s) goes on with the job.", watch->job_id);

	if (job != NULL && strcmp(job[1], "failed") == 0)
	{
		const char *code = job[4];
		const char *hint = job[6];

		if (hint == NULL)
			hint = *job[2] == 't' ? psprintf("Once the cause is removed, %s", resume) : "Remove the cause and call again.";
		ereport(ERROR,
				(errcode(MAKE_SQLSTATE(code[0], code[1], code[2], code[3], code[4])),
				 errmsg("%s job %s failed: %s", job[0], watch->job_id, job[3]),
				 job[5] ? errdetail_internal("%s", job[5]) : 0,
				 errhint("%s", hint)));
	}
	if (job != NULL && own_job && (strcmp(job[1], "cancelled") == 0 || strcmp(job[1], "interrupted") == 0))
		ereport(ERROR,
				(errcode(*job[1] == 'c' ? ERRCODE_QUERY_CANCELED : ERRCODE_OPERATOR_INTERVENTION),
				 errmsg("%s job %s was %s", job[0], watch->job_id, job[1]),
				 errhint("%s", resume)));
}
