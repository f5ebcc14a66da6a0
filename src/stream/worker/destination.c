/*-------------------------------------------------------------------------
 * destination.c
 *	  What any fiber may ask of a destination, or do to it.
 *
 * A destination's own fiber is in session.c.  Nothing here waits.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "base/catalog.h"
#include "stream/worker/runtime.h"
#include "stream/worker/worker_catalog.h"

/*
 * May the destination apply changes?  While all of its tables are being loaded it has no position,
 * and may not.  While only some are, it goes on up to the job's stop LSN.
 */
bool
destination_may_apply(const Destination *destination)
{
	return !XLogRecPtrIsInvalid(destination->position) &&
		   !state_is_halted(destination->cached.state);
}

/* Is the destination connected to its target and applying, or trying to? */
bool
destination_has_session(const Destination *destination)
{
	return destination->progress != NULL && !destination->restart_pending;
}

/* Is its position known to be one in the WAL that the source has now?  See restore_check.c. */
bool
destination_is_verified(const Destination *destination)
{
	return destination->verified_start_time != 0 &&
		   destination->verified_start_time == runtime.source_start_time;
}

/*
 * Return the oldest LSN that the destination needs.  Until its position has been verified against
 * the source, that is the slot's confirmed_flush_lsn, which was never advanced past its needs.
 */
XLogRecPtr
destination_oldest_needed_lsn(const Destination *destination)
{
	XLogRecPtr slot_lsn = destination->capture->confirmed_flush;

	return destination_is_verified(destination) ? Max(destination->position, slot_lsn) : slot_lsn;
}

/* Return the words by which the server log names a destination. */
char *
destination_log_name(const Destination *destination)
{
	return psprintf("stream \"%s\": destination \"%s\"", runtime.stream->name, destination->target);
}

/*
 * Tell the catalog how far the destination has followed the schema.  That moves with every look, so
 * it is done only while somebody is waiting.
 */
static void
report_definitions(Destination *destination)
{
	FollowState *follow = &destination->follow;
	XLogRecPtr definitions_lsn = follow->shapes_lsn;

	if (!XLogRecPtrIsInvalid(follow->owed_since) && runtime.stream->follows_ddl)
		definitions_lsn = Min(definitions_lsn, follow->owed_since);
	if (!destination_has_session(destination) || GetCurrentTimestamp() >= runtime.hurry_until ||
		(follow->shapes_lsn == follow->reported_shapes_lsn &&
		 definitions_lsn == follow->reported_definitions_lsn))
		return;
	record_destination_definitions(destination, definitions_lsn);
	follow->reported_shapes_lsn = follow->shapes_lsn;
	follow->reported_definitions_lsn = definitions_lsn;
}

/* Copy the destination's position and counters to the catalog, in one transaction. */
void
destination_report_progress(Destination *destination)
{
	TimestampTz behind_since = destination_behind_since(destination);

	report_definitions(destination);
	if (destination->position == destination->reported_position &&
		behind_since == destination->reported_behind_since &&
		!destination->must_report)
		return;
	catalog_begin();
	if (record_destination_position(destination) && destination->progress != NULL)
		destination_save_table_states(destination->id, destination->progress->tables);
	catalog_commit();
	destination->reported_position = destination->position;
	destination->reported_behind_since = behind_since;
	destination->must_report = false;
}

/*
 * Pass an event to the destination's state machine.  Its progress is reported in the same
 * transaction, so that whoever sees the new state also sees how far it had got.
 */
void
destination_report_event(Destination *destination, DestinationEvent event, const StateCause *cause)
{
	destination->shows_error = event == DEST_EVENT_RETRYABLE_ERROR;
	catalog_begin();
	destination_report_progress(destination);
	(void) destination_transition(destination->id, event, cause, &destination->cached);
	catalog_commit();
}

/*
 * Have the destination end its session, whatever it is doing, and start another.  Nothing is lost,
 * since the next session reads from the target how far this one got.
 */
void
destination_restart(Destination *destination)
{
	destination->restart_pending = true;
	if (destination->fiber != NULL && destination->fiber != fiber_current())
		fiber_interrupt(destination->fiber);
}

/* The same, from the destination's own fiber.  The error only unwinds it, and is not shown. */
void
destination_end_session(Destination *destination, const char *reason)
{
	destination_restart(destination);
	ereport(ERROR, (errcode(ERRCODE_QUERY_CANCELED), errmsg_internal("%s", reason)));
	pg_unreachable();
}

/*
 * Forget the LSNs up to which a destination has followed the schema, because the source's WAL may
 * go on from an earlier one.  "reason" is as for destination_lose_position().
 */
void
destination_forget_lsns(Destination *destination, const char *reason)
{
	FollowState *follow = &destination->follow;

	follow->shapes_lsn = follow->reported_shapes_lsn = InvalidXLogRecPtr;
	follow->owed_since = follow->reported_definitions_lsn = InvalidXLogRecPtr;
	follow->pending_is_passed = true;
	follow->retry_at = 0;
	clear_destination_definitions(destination, strcmp(reason, SOURCE_WAS_RESTORED) == 0);
}

/*
 * The changes that follow the destination's position can no longer be had, so it needs a resync.
 * From now on it retains no WAL.  "reason" is a sentence for the user, without its period.
 */
void
destination_lose_position(Destination *destination, const char *reason)
{
	StateCause cause = {
		.text = error_sentence(reason, NULL, "Changes are missing there: call tandem.resync().")};

	catalog_begin();
	destination_report_event(destination, DEST_EVENT_POSITION_LOST, &cause);
	destination_forget_lsns(destination, reason);
	catalog_commit();
	destination_restart(destination);
}

/* The same, from the destination's own fiber. */
void
destination_raise_position_lost(Destination *destination, const char *reason)
{
	destination_lose_position(destination, reason);
	destination_end_session(destination, "the destination needs a resync");
}
