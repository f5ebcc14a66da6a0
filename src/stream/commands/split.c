/*-------------------------------------------------------------------------
 * split.c
 *	  tandem.split() and tandem.merge().
 *
 * A split moves a destination to a clone of the stream's slot, and a merge moves it
 * back.  Only the stream's worker can do either.  So these commands store a request
 * in the destination's row and wait until the worker has cleared it.  The outcome
 * is then in tandem.split_event.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "base/text.h"
#include "node/blockers.h"
#include "stream/commands/internal.h"

PG_FUNCTION_INFO_V1(tandem_split);
PG_FUNCTION_INFO_V1(tandem_merge);

PGDLLEXPORT void tandem_autonomous_move(List *options);

#define POLL_MS 20

static void
raise_cannot_move(const char *action, const char *target, const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("cannot %s destination \"%s\"", action, target),
			 errdetail_internal("%s", detail),
			 errhint("The views tandem.destinations and tandem.split_merge "
					 "show its capture and its history.")));
}

/* Read which slot a destination follows, and raise an error if it cannot be moved at all. */
static DestinationSlot
check_can_move(const char *action, const char *target, List *options)
{
	DestinationSlot slot = destination_read_slot(command_destination_id(options));

	if (slot.needs_resync)
		raise_cannot_move(action, target, "It needs a resync.");
	return slot;
}

static void
run_move(const char *action, const char *target, List *options)
{
	options = options_add(options_add(options, "action", action), "target", target);
	autonomous_run("tandem_autonomous_move", options);
}

/*
 * Add a row to the command's result.  The steps of a move are written as SQL comments, so that the
 * result of a dry run, which ends with the call that would take those steps, is a script.
 */
static void
add_line(FunctionCallInfo fcinfo, char *text)
{
	srf_add_row(fcinfo, &text);
}

/* tandem.split(stream, target, merge_within, dry_run) returns its steps. */
Datum
tandem_split(PG_FUNCTION_ARGS)
{
	List *options = command_options(fcinfo, 1);
	char *within = PG_ARGISNULL(2) ? NULL : int_text(arg_milliseconds(fcinfo, 2, "merge_within"));
	bool dry_run = arg_bool(fcinfo, 3, "dry_run");
	char *target = arg_text(fcinfo, 1, "target");
	DestinationSlot before = check_can_move("split", target, options);

	if (before.is_clone && !before.has_others)
		raise_cannot_move("split", target, "It has a capture of its own already.");
	if (within != NULL)
		options = options_add(options, "merge_within", within);

	srf_begin(fcinfo);
	if (dry_run)
		add_line(fcinfo, psprintf("-- 1. Copy slot %s.", before.slot));
	else
	{
		run_move("split", target, options);
		add_line(fcinfo, psprintf("-- 1. Copy slot %s to %s.", before.slot,
								  destination_read_slot(command_destination_id(options)).slot));
	}
	add_line(fcinfo, "-- 2. Have the destination follow the copy, from its own position.");
	add_line(fcinfo, psprintf("-- 3. Let slot %s move on without it.", before.slot));
	if (dry_run)
		add_line(fcinfo,
				 psprintf("SELECT tandem.split(%s, %s%s);",
						  sql_literal(option_value(options, "stream")), sql_literal(target),
						  within != NULL ? psprintf(", merge_within => '%s ms'", within) : ""));
	return (Datum) 0;
}

/* tandem.merge(stream, target, dry_run) returns its steps. */
Datum
tandem_merge(PG_FUNCTION_ARGS)
{
	bool dry_run = arg_bool(fcinfo, 2, "dry_run");
	List *options = command_options(fcinfo, 1);
	char *target = arg_text(fcinfo, 1, "target");
	DestinationSlot before = check_can_move("merge", target, options);

	if (!before.is_clone)
		raise_cannot_move("merge", target, "It is not split off.");

	srf_begin(fcinfo);
	if (!dry_run)
		run_move("merge", target, options);
	add_line(fcinfo, psprintf("-- 1. Hold slot %s until the destination has passed it.",
							  before.first_slot));
	add_line(fcinfo, "-- 2. Have the destination follow that slot, from its own position.");
	add_line(fcinfo,
			 psprintf("-- 3. Drop slot %s, unless another destination follows it.", before.slot));
	if (dry_run)
		add_line(fcinfo, psprintf("SELECT tandem.merge(%s, %s);",
								  sql_literal(option_value(options, "stream")),
								  sql_literal(target)));
	return (Datum) 0;
}

/*
 * Wait until the worker has dropped the cloned slots that no destination follows any more, so that
 * a command does not return while they still retain WAL.  We do not wait if the worker is not
 * running, or may be unable to reach the source.
 */
void
stream_wait_for_clone_cleanup(const Stream *stream)
{
	while (stream_is_running(stream->id) && stream_has_unused_clone(stream->id))
		sleep_interruptibly(POLL_MS);
}

/*
 * Wait until the worker has dealt with a request.
 *
 * A merge has to wait for its destination to catch up, and holds the stream's first slot meanwhile.
 * So we withdraw it and raise an error if the destination is retrying, which may go on for long, or
 * if it is blocked by the caller's own transaction.
 */
static void
wait_for_request(const Stream *stream, int64 id, const char *action, const char *target)
{
	MemoryContext poll =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem poll", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(poll);
	TimestampTz since = GetCurrentTimestamp();
	const char *reported = "";

	for (;; sleep_interruptibly(POLL_MS), MemoryContextReset(poll))
	{
		PendingMove *move = move_request_poll(id, blockers_caller_pid, since);

		if (move == NULL)
			break;
		if (strcmp(action, "merge") != 0)
			continue;
		if (move->retrying && stream_is_running(stream->id) && move_request_withdraw(id))
			raise_cannot_move(action, target, move->error ? move->error : "It is retrying.");
		if (move->blocked_by_caller && move_request_withdraw(id))
			blockers_raise_self_deadlock(psprintf("destination \"%s\"", target));
		if (move->error != NULL && strcmp(move->error, reported) != 0)
		{
			reported = MemoryContextStrdup(caller, move->error);
			ereport(NOTICE,
					(errmsg("the merge is waiting for destination \"%s\"", target),
					 errdetail_internal("%s", move->error)));
		}
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(poll);
}

/*
 * The second half of split() and of merge().  The request is committed, so it is carried out even
 * if this process is cancelled or the worker is restarted.
 */
void
tandem_autonomous_move(List *options)
{
	Stream *stream = command_stream(options);
	int64 id = command_destination_id(options);
	const char *action = option_value(options, "action");
	const char *target = option_value(options, "target");
	int64 last_event = split_event_last_id();
	const char *failure;

	stream_start_worker_or_error(stream);
	move_request_submit(id, action, command_int_setting(options, "merge_within"));
	stream_wake_worker(stream->id);
	wait_for_request(stream, id, action, target);

	if ((failure = split_event_find_failure(stream->id, target, last_event)) != NULL)
		raise_cannot_move(action, target, failure);
	stream_wait_for_clone_cleanup(stream);
}
