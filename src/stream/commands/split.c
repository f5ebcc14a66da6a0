/*-------------------------------------------------------------------------
 * split.c
 *	  tandem.split() and tandem.merge(), which ask the stream's worker and wait for it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "node/blockers.h"
#include "stream/common/common.h"

PG_FUNCTION_INFO_V1(tandem_split);
PG_FUNCTION_INFO_V1(tandem_merge);

PGDLLEXPORT void tandem_errand_move(List *options);

#define POLL_MS 20

enum
{
	ROW_SLOT,
	ROW_IS_CLONE,
	ROW_SHARES,
	ROW_FIRST_SLOT,
	ROW_STATE
};

static char **
capture_of(const char *destination_id)
{
	CatalogResult *rows = catalog_query("SELECT c.slot, c.is_clone, EXISTS (SELECT FROM tandem.destination o WHERE o.capture_id = d.capture_id"
										"   AND o.destination_id <> d.destination_id), f.slot, d.state"
										" FROM tandem.destination d JOIN tandem.capture c USING (capture_id)"
										"  JOIN tandem.capture f ON f.stream_id = d.stream_id AND NOT f.is_clone WHERE destination_id = $1::bigint",
										1, destination_id);

	return store_row(rows, "destination");
}

static void
add_row(FunctionCallInfo fcinfo, char *text)
{
	srf_add_row(fcinfo, &text);
}

static void
refuse(const char *action, const char *target, const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("cannot %s destination \"%s\"", action, target),
			 errdetail_internal("%s", detail),
			 errhint("The views tandem.destinations and tandem.split_merge show its capture and its history.")));
}

/* The steps are comments, so that those of a dry run, with the call that takes them, are a script. */
static Datum
move(FunctionCallInfo fcinfo, bool splits, List *options, bool dry_run, const char *more_arguments)
{
	const char *action = splits ? "split" : "merge";
	char *target = arg_text(fcinfo, 1, "target");
	char **before = capture_of(option_value(options, "destination"));

	if (strcmp(before[ROW_STATE], "needs_resync") == 0)
		refuse(action, target, "It needs a resync.");
	if (splits && *before[ROW_IS_CLONE] == 't' && *before[ROW_SHARES] == 'f')
		refuse(action, target, "It has a capture of its own already.");
	if (!splits && *before[ROW_IS_CLONE] == 'f')
		refuse(action, target, "It is not split off.");

	srf_begin(fcinfo);
	if (!dry_run)
		autonomous_run("tandem_errand_move", options_add(options_add(options, "action", action), "target", target));
	if (splits)
	{
		add_row(fcinfo, psprintf("-- 1. Copy slot %s%s%s.", before[ROW_SLOT], dry_run ? "" : " to ",
								 dry_run ? "" : capture_of(option_value(options, "destination"))[ROW_SLOT]));
		add_row(fcinfo, "-- 2. Have the destination follow the copy, from its own position.");
		add_row(fcinfo, psprintf("-- 3. Let slot %s move on without it.", before[ROW_SLOT]));
	}
	else
	{
		add_row(fcinfo, psprintf("-- 1. Hold slot %s until the destination has passed it.", before[ROW_FIRST_SLOT]));
		add_row(fcinfo, "-- 2. Have the destination follow that slot, from its own position.");
		add_row(fcinfo, psprintf("-- 3. Drop slot %s, unless another destination follows it.", before[ROW_SLOT]));
	}
	if (dry_run)
		add_row(fcinfo, psprintf("SELECT tandem.%s(%s, %s%s);", action, sql_literal(option_value(options, "stream")), sql_literal(target), more_arguments));
	return (Datum) 0;
}

Datum
tandem_split(PG_FUNCTION_ARGS)
{
	List *options = destination_options(fcinfo, 1);
	char *within = PG_ARGISNULL(2) ? NULL : int_text(arg_milliseconds(fcinfo, 2, "merge_within"));

	return move(fcinfo, true, within != NULL ? options_add(options, "merge_within", within) : options, arg_bool(fcinfo, 3, "dry_run"),
				within != NULL ? psprintf(", merge_within => '%s ms'", within) : "");
}

Datum
tandem_merge(PG_FUNCTION_ARGS)
{
	return move(fcinfo, false, destination_options(fcinfo, 1), arg_bool(fcinfo, 2, "dry_run"), "");
}

/* Wait until the worker has dropped the clones that nobody follows, or cannot reach the source to. */
void
stream_wait_for_clone_cleanup(const Stream *stream)
{
	while (stream_is_running(stream->id) &&
		   catalog_query("SELECT FROM tandem.capture c JOIN tandem.stream USING (stream_id) WHERE stream_id = $1::bigint AND is_clone AND problem IS NULL"
						 " AND NOT EXISTS (SELECT FROM tandem.destination d WHERE d.capture_id = c.capture_id)",
						 1, int_text(stream->id))
				   ->count > 0)
		sleep_interruptibly(POLL_MS);
}

static bool
withdraw_request(const char *id)
{
	return catalog_query("UPDATE tandem.destination SET request = NULL WHERE destination_id = $1::bigint AND request IS NOT NULL", 1, id)->processed > 0;
}

/* Until the worker has dealt with it.  A merge waits for its destination, and so for whoever blocks that. */
static void
await_request(const Stream *stream, const char *id, const char *action, const char *target)
{
	MemoryContext poll = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem poll", ALLOCSET_SMALL_SIZES);
	char *since = catalog_query("SELECT clock_timestamp()", 0)->values[0][0];
	MemoryContext caller = MemoryContextSwitchTo(poll);
	const char *said = "";

	for (;; sleep_interruptibly(POLL_MS), MemoryContextReset(poll))
	{
		CatalogResult *rows = catalog_query("SELECT d.state = 'retrying', d.error, coalesce($2::int = ANY (blocker_pids) AND blocked_at > $3::timestamptz, false)"
											" FROM tandem.destination d WHERE destination_id = $1::bigint AND request IS NOT NULL",
											3, id, int_text(blockers_caller_pid), since);
		const char *error;

		if (rows->count == 0)
			break;
		if (strcmp(action, "merge") != 0)
			continue;
		error = rows->values[0][1];

		/* A merge would hold the first slot for as long as the destination is away. */
		if (*rows->values[0][0] == 't' && stream_is_running(stream->id) && withdraw_request(id))
			refuse(action, target, error != NULL ? error : "It is retrying.");
		if (*rows->values[0][2] == 't' && withdraw_request(id))
			blockers_raise_self_deadlock(psprintf("destination \"%s\"", target));
		if (error != NULL && strcmp(error, said) != 0)
		{
			said = MemoryContextStrdup(caller, error);
			ereport(NOTICE, (errmsg("the merge is waiting for destination \"%s\"", target), errdetail_internal("%s", error)));
		}
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(poll);
}

/* The request outlasts this process, and the worker's. */
void
tandem_errand_move(List *options)
{
	Stream *stream = stream_lookup(option_value(options, "stream"), true);
	const char *id = option_value(options, "destination");
	const char *action = option_value(options, "action");
	const char *target = option_value(options, "target");
	char *last_event = catalog_query("SELECT coalesce(max(event_id), 0) FROM tandem.split_event", 0)->values[0][0];
	CatalogResult *rows;

	stream_start_worker_or_error(stream);
	(void) catalog_query("UPDATE tandem.destination SET request = $2, merge_within = CASE $2 WHEN 'split' THEN $3::bigint * interval '1 ms' ELSE merge_within END"
						 " WHERE destination_id = $1::bigint",
						 3, id, action, option_value(options, "merge_within"));
	stream_wake_worker(stream->id);
	await_request(stream, id, action, target);

	rows = catalog_query("SELECT status, error FROM tandem.split_event WHERE stream_id = $1::bigint AND target = $2 AND event_id > $3::bigint"
						 " AND NOT automatic ORDER BY event_id DESC LIMIT 1",
						 3, int_text(stream->id), target, last_event);
	if (rows->count > 0 && strcmp(rows->values[0][0], "done") != 0)
		refuse(action, target, rows->values[0][1]);
	stream_wait_for_clone_cleanup(stream);
}
