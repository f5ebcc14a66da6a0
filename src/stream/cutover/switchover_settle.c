/*-------------------------------------------------------------------------
 * switchover_settle.c
 *	  Finish or undo a switchover, from whichever step its record has.
 *
 * Any step here may have been done already, wholly or in part, and is safe to repeat.
 * The application comes first: a fence is lifted and the pooler resumed before
 * anything is tidied up, and the pooler is resumed even if a node is away.
 *
 * While the host is down, a DBA may lift one of the fences by hand.  So an attempt
 * that is late looks at the fences before it lifts the other one.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "stream/cutover/switchover.h"

/* A step, or a part of one.  Its argument is the Settlement. */
typedef void (*SettleFunction)(void *arg);

static Remote *
source_of(Settlement *settlement)
{
	if (settlement->source == NULL)
		settlement->source =
			remote_connect_writer(node_lookup_in_xact(settlement->record->stream->source));
	return settlement->source;
}

static Remote *
target_of(Settlement *settlement)
{
	if (settlement->target == NULL)
		settlement->target = remote_connect_writer(node_lookup_in_xact(settlement->record->target));
	return settlement->target;
}

/* Call two functions, the second even if the first fails, and raise the first error. */
static void
call_both(SettleFunction first, SettleFunction second, Settlement *settlement)
{
	ErrorData *first_error = bgworker_try(first, settlement);
	ErrorData *second_error = bgworker_try(second, settlement);

	if (first_error != NULL || second_error != NULL)
		ReThrowError(first_error != NULL ? first_error : second_error);
}

static void
resume_pooler(void *arg)
{
	Settlement *settlement = arg;
	const SwitchoverRecord *record = settlement->record;

	if (record->pooler != NULL)
	{
		if (settlement->console == NULL)
			settlement->console = pgbouncer_connect(node_lookup_in_xact(record->pooler));
		pgbouncer_resume(settlement->console, record->pooler_database);
	}
	if (settlement->resumed_at == 0)
		settlement->resumed_at = GetCurrentTimestamp();
}

/* Record that the switchover is to be undone, and resume the destination if we have paused it. */
static void
begin_undo(SwitchoverRecord *record)
{
	bool has_paused = record->step >= STEP_RELOADING;
	ListCell *cell;

	catalog_begin();
	(void) switchover_begin_step(record,
								 record->step == STEP_PREPARING ? STEP_REMOVING : STEP_UNDOING);
	foreach(cell, has_paused ? destination_list(record->stream->id, record->target) : NIL)
	{
		const DestinationRow *destination = lfirst(cell);

		if (destination->state.wish == DEST_WISH_PAUSE)
			(void) destination_transition(destination->id, DEST_EVENT_RESUMED, NULL, NULL);
	}
	catalog_commit();
	stream_wake_worker(record->stream->id);
}

/* If the target's fence has been lifted by hand in the pause, the application is there now. */
static void
notice_opened_target(void *arg)
{
	Settlement *settlement = arg;
	SwitchoverRecord *record = settlement->record;

	if (fence_read_state(target_of(settlement), record->target_token) == FENCE_LIFTED &&
		fence_read_state(source_of(settlement), record->source_token) == FENCE_CLOSED)
		(void) switchover_begin_step(record, STEP_OPENING);
}

/* Lift the target's fence, unless the source's has been lifted by hand. */
static void
open_target(void *arg)
{
	Settlement *settlement = arg;
	SwitchoverRecord *record = settlement->record;

	if (settlement->is_late &&
		fence_read_state(target_of(settlement), record->target_token) == FENCE_CLOSED &&
		fence_read_state(source_of(settlement), record->source_token) != FENCE_CLOSED)
	{
		begin_undo(record);
		return;
	}
	fence_lift(target_of(settlement), record->target_token);
	(void) switchover_begin_step(record, STEP_RESUMING);
}

/* Take STEP_OPENING.  After a first failure the clients go on waiting, as a retry follows. */
static void
open_target_or_resume(Settlement *settlement)
{
	ErrorData *error = bgworker_try(open_target, settlement);

	if (error == NULL)
		return;
	if (settlement->is_late)
		(void) bgworker_try(resume_pooler, settlement);
	ReThrowError(error);
}

/* Dropping a destination only warns if its node is away, so a later attempt must clear the node. */
static void
clear_again(const Settlement *settlement, Remote *node, const char *token)
{
	if (settlement->is_late)
		apply_progress_drop(node, token);
}

static void
start_way_back(void *arg)
{
	Settlement *settlement = arg;
	const SwitchoverRecord *record = settlement->record;

	if (record->reverse_id == 0)
		return;
	if (!XLogRecPtrIsInvalid(record->reverse_lsn))
		reverse_start(record, source_of(settlement));
	else
	{
		reverse_drop(record);
		ereport(WARNING,
				(errmsg("stream \"%s\" has no way back: node \"%s\" was opened by hand",
						record->stream->name, record->target)));
	}
}

static void
remove_target_fence(void *arg)
{
	Settlement *settlement = arg;

	fence_remove(target_of(settlement), settlement->record->target_token);
}

/* Take STEP_FINISHING. */
static void
finish(Settlement *settlement)
{
	const SwitchoverRecord *record = settlement->record;
	const Stream *stream = record->stream;

	stream_remove_destinations(stream, record->target);
	clear_again(settlement, target_of(settlement), record->target_token);
	call_both(start_way_back, remove_target_fence, settlement);

	if (destination_list(stream->id, NULL) == NIL)
	{
		stream_lock_for_command(stream->id);
		stream_stop(stream->id);
		stream_remove(stream);
	}
	switchover_delete(record);
}

static void
reopen_source(void *arg)
{
	Settlement *settlement = arg;

	fence_lift(source_of(settlement), settlement->record->source_token);
}

static void
drop_way_back(void *arg)
{
	Settlement *settlement = arg;

	reverse_drop(settlement->record);
}

static void
remove_source_fence(void *arg)
{
	Settlement *settlement = arg;

	fence_remove(source_of(settlement), settlement->record->source_token);
}

/* Take STEP_REMOVING.  The target stays fenced, since the pooler may lead there. */
static void
remove_preparations(Settlement *settlement)
{
	call_both(drop_way_back, remove_source_fence, settlement);
	clear_again(settlement, source_of(settlement), settlement->record->source_token);
	switchover_delete(settlement->record);
}

/* Take all remaining steps. */
static void
settle(void *arg)
{
	Settlement *settlement = arg;
	SwitchoverRecord *record = settlement->record;

	/* A target that is away must not keep the source from taking writes again. */
	if (settlement->is_late && record->step > STEP_PREPARING && record->step < STEP_OPENING)
		(void) bgworker_try(notice_opened_target, settlement);
	if (record->step < STEP_OPENING)
		begin_undo(record);

	if (record->step == STEP_OPENING)
		open_target_or_resume(settlement);
	if (record->step == STEP_RESUMING)
	{
		resume_pooler(settlement);
		(void) switchover_begin_step(record, STEP_FINISHING);
	}
	if (record->step == STEP_FINISHING)
		finish(settlement);

	if (record->step == STEP_UNDOING)
	{
		call_both(reopen_source, resume_pooler, settlement);
		(void) switchover_begin_step(record, STEP_REMOVING);
	}
	if (record->step == STEP_REMOVING)
		remove_preparations(settlement);
}

/*
 * Try to settle a switchover, whose lock the caller holds.  Returns NULL if that has succeeded, and
 * the record's step then tells which way.  Otherwise it returns the error, which the view shows.
 */
ErrorData *
switchover_try_to_settle(Settlement *settlement)
{
	ErrorData *error = bgworker_try(settle, settlement);

	if (error != NULL)
		switchover_set_error(settlement->record, error);
	return error;
}
