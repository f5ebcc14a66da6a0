/*-------------------------------------------------------------------------
 * background.c
 *	  The fibers that carry the schema changes which rows do not need.
 *
 * The control fiber starts one for a destination that has such changes left.  It makes one
 * background pass (stream/follow/background.c) on connections of its own, and ends.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "stream/worker/fibers.h"

/* So often do we look in a target's schema for dropped tables that have been kept long enough. */
#define EXPIRY_INTERVAL_MS 60000

/* Return the state of the destination that a follower is for, or raise an error if that is gone. */
static FollowState *
state_of(const Follower *follower)
{
	Destination *destination = runtime_find_destination(follower->destination->id);

	if (destination == NULL)
		elog(ERROR, "the destination was dropped");
	return &destination->follow;
}

static void
note_slow_change(Follower *follower, Oid relation)
{
	state_of(follower)->slow_relation = relation;
	state_of(follower)->slow_pid = follower->target->pid;
	state_of(follower)->target_was_altered = true;
}

static void
note_owed(Follower *follower, XLogRecPtr since)
{
	state_of(follower)->owed_since = since;
	state_of(follower)->target_was_altered = true;
	fiber_wake(runtime.control);
}

/* Is it time to look for dropped tables that have expired?  A keep_dropped of zero adds none. */
static bool
expiry_is_due(const FollowState *follow)
{
	int64 keep_ms = runtime.stream->keep_dropped_ms;
	int64 interval_ms = keep_ms > 0 ? Max(keep_ms, next_schema_retry_delay(0)) : PG_INT64_MAX;

	return keep_ms != follow->expired_keep_ms ||
		   TimestampDifferenceExceeds(follow->expired_at, GetCurrentTimestamp(),
									  Min(interval_ms, EXPIRY_INTERVAL_MS));
}

/* Make one pass for the destination with an id, under run_guarded(). */
static void
run_background(void *arg)
{
	int64 id = *(int64 *) arg;
	Destination *destination = runtime_find_destination(id);
	int64 keep_ms = runtime.stream->keep_dropped_ms;
	bool expires;
	char *token;
	Remote *target;
	Follower *follower;

	if (destination == NULL)
		return;
	if ((expires = expiry_is_due(&destination->follow)))
	{
		destination->follow.expired_at = GetCurrentTimestamp();
		destination->follow.expired_keep_ms = keep_ms;
	}
	token = pstrdup(destination->token);
	target = remote_connect_writer(node_lookup_in_xact(destination->target));
	if (expires)
		dropped_tables_expire(target, token, keep_ms);

	destination = runtime_find_destination(id);
	if (destination == NULL || XLogRecPtrIsInvalid(destination->follow.owed_since))
		return;

	/* If the user has just been given that role, a new trigger would fire for the session. */
	if (target->replica_role && !destination->follow.has_replica_role)
		destination_restart(destination);
	follower =
		follower_create(id, remote_connect(node_lookup_in_xact(runtime.source->node_name)), target);
	follower->on_slow_change = note_slow_change;
	follower->on_owed = note_owed;
	follow_in_background(follower);
}

/* Stop a destination whose target cannot parse a change; see changes_require_parsed(). */
static void
stop_destination(Destination *destination, const ErrorData *error)
{
	StateCause cause = cause_from_error(error);

	log_caught_error(error, "%s stops", destination_log_name(destination));
	destination_report_event(destination, DEST_EVENT_PERMANENT_ERROR, &cause);
	destination_restart(destination);
}

/* The main function of a fiber.  Its argument is the destination's id, which it frees. */
static void
background_main(void *arg)
{
	int64 id = *(int64 *) arg;
	bool interrupted;
	ErrorData *error = run_guarded(run_background, arg, &interrupted);
	Destination *destination = runtime_find_destination(id);
	FollowState *follow;

	pfree(arg);
	fiber_wake(runtime.control);
	if (destination == NULL)
		return;
	if (error != NULL && error->sqlerrcode == ERRCODE_SYNTAX_ERROR)
		stop_destination(destination, error);
	else if (error != NULL && !interrupted)
		log_recurring_error(error, psprintf("%s could not follow a schema change, and will retry",
											destination_log_name(destination)));
	follow = &destination->follow;
	follow->background = NULL;
	follow->slow_relation = InvalidOid;
	if (follow->background_due == DT_NOEND)
	{
		follow->background_delay = next_schema_retry_delay(follow->background_delay);
		follow->background_due =
			TimestampTzPlusMilliseconds(GetCurrentTimestamp(), follow->background_delay);
	}
}

/*
 * The worker's long_wait_hook.  End a slow change that its destination's rows are waiting for, as a
 * TRUNCATE does.  The background starts it again later.
 */
void
background_give_way(void)
{
	Destination *destination = fiber_arg(fiber_current());
	PGresult *result;

	if (!list_member_ptr(runtime.destinations, destination) ||
		!OidIsValid(destination->follow.slow_relation))
		return;
	result = remote_query(remote_connect_target(node_lookup_in_xact(destination->target)),
						  "SELECT FROM pg_stat_activity WHERE $1::int = ANY (pg_blocking_pids(pid))"
						  " AND application_name = current_setting('application_name')",
						  1, int_text(destination->follow.slow_pid));
	if (PQntuples(result) > 0 && OidIsValid(destination->follow.slow_relation))
		fiber_interrupt(destination->follow.background);
}

/* Has a destination passed the window of any table that is owed something? */
static bool
has_passed_window(Destination *destination)
{
	bool is_waiting = false;
	bool has_passed = false;
	ListCell *cell;

	foreach(cell, destination->follow.shapes)
	{
		const Shape *shape = lfirst(cell);

		if (shape->until > destination->position)
			is_waiting = true;
		else if (shape->until > destination->follow.background_position)
			has_passed = true;
	}
	destination->flush_position |= is_waiting;
	return has_passed;
}

/* Start or end a destination's fiber for the background, as needed.  This does not wait. */
void
background_supervise(Destination *destination)
{
	FollowState *follow = &destination->follow;
	bool is_wanted = runtime.stream->follows_ddl && destination_may_apply(destination);
	bool is_owed = !XLogRecPtrIsInvalid(follow->owed_since);
	TimestampTz now = GetCurrentTimestamp();
	int64 *id;

	if (follow->background != NULL && !is_wanted)
		fiber_interrupt(follow->background);
	if (follow->background != NULL || !is_wanted || !destination_has_session(destination))
		return;
	if (!expiry_is_due(follow) &&
		!(is_owed && (has_passed_window(destination) || now >= follow->background_due)))
		return;

	id = MemoryContextAlloc(TopMemoryContext, sizeof(int64));
	*id = destination->id;
	follow->background_due = DT_NOEND;
	follow->background_position = destination->position;
	follow->background = fiber_start(background_main, id);
}
