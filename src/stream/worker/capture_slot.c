/*-------------------------------------------------------------------------
 * capture_slot.c
 *	  Check that a capture's slot can still serve its destinations, and replace it if not.
 *
 * A new slot starts at the source's present, so the changes in between are lost.
 * Every destination of the old slot then needs a resync.
 *
 * A promoted standby may have a synchronized copy of the slot, which serves as
 * well as the original.  Whether each destination can go on from there is decided
 * in failover_check.c.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/worker/failover_check.h"
#include "stream/worker/fibers.h"
#include "stream/worker/worker_catalog.h"

/* Return why a capture's slot cannot serve, as a sentence without its period; or NULL if it can. */
static const char *
find_problem(const Capture *capture, Remote *source)
{
	XLogRecPtr furthest = InvalidXLogRecPtr;
	ListCell *cell;

	if (strcmp(fetch_capture_history(capture), source_wal_history(source)) != 0)
		return psprintf("The source is another cluster now, or on another timeline, "
						"and has no synchronized copy of the slot; "
						"if the former one still runs, drop slot %s there",
						capture->slot);

	foreach(cell, runtime_destinations_of(capture))
	{
		const Destination *destination = lfirst(cell);

		if (!state_needs_resync(destination->cached.state))
			furthest = Max(furthest, destination->position);
	}

	/* A backup may lack the slot, so this comes first. */
	if (furthest > source_wal_end(source))
		return SOURCE_WAS_RESTORED;
	if (!slot_get_state(source, capture->slot).usable)
		return psprintf("Slot %s was dropped or has lost its WAL", capture->slot);
	return publication_find_problem(source, runtime.stream);
}

/* Is there anything for capture_slot_prepare() to put right? */
bool
capture_slot_needs_preparing(const Capture *capture, Remote *source)
{
	return find_problem(capture, source) != NULL ||
		   (source_has_failover_slots(source) && !slot_get_state(source, capture->slot).failover);
}

/*
 * If the source is a promoted standby with a usable copy of the capture's slot, record that the
 * slot belongs to its history now.  A destination that is known to be past the fork needs a resync
 * at once, even if it is paused or its target is away.
 */
static void
accept_failover(Capture *capture, Remote *source)
{
	const char *former = fetch_capture_history(capture);
	const char *present = source_wal_history(source);
	SlotState slot;
	XLogRecPtr fork;
	ListCell *cell;

	if (strcmp(former, present) == 0)
		return;
	slot = slot_get_state(source, capture->slot);
	if (!slot.usable || !slot.failover)
		return;

	/* This also rejects a source that is no descendant, for which the fork is invalid. */
	fork = source_find_fork(source, former);
	if (slot.confirmed > fork)
		return;

	/* While we were waiting, the first capture may have found the publication lost. */
	if (strcmp(former, fetch_capture_history(capture)) != 0)
		return;
	ereport(LOG,
			(errmsg("pg_tandem stream \"%s\" goes on with slot %s after a failover of node \"%s\"",
					runtime.stream->name, capture->slot, source->node->name),
			 errdetail("The new timeline begins at %s.", lsn_text(fork))));
	catalog_begin();
	foreach(cell, runtime_destinations_of(capture))
	{
		Destination *destination = lfirst(cell);

		if (destination->position > fork && !state_needs_resync(destination->cached.state))
			destination_lose_position(destination, failover_describe_loss(fork));

		/* Its session may have read beyond the fork, without finding anything to apply. */
		destination->read_position = (ApplyPosition) {0};
		destination_restart(destination);
	}
	record_capture_history(capture, present);
	catalog_commit();
	catalog_flush();
}

/*
 * Record, durably, that a capture's slot is lost, or with "whole_stream" that all of them are.  The
 * captures lose their history, so that no job takes the old slot for the new one.
 */
static void
record_gap(const Capture *capture, bool whole_stream, const char *problem)
{
	ListCell *cell;

	catalog_begin();
	clear_capture_history(capture, whole_stream);
	foreach(cell, whole_stream ? runtime.destinations : runtime_destinations_of(capture))
	{
		Destination *destination = lfirst(cell);

		/* Without a position it is being loaded, and its job notices the new slot. */
		if (!XLogRecPtrIsInvalid(destination->position) &&
			!state_needs_resync(destination->cached.state))
			destination_lose_position(destination, problem);
		else
			destination_forget_lsns(destination, problem);
	}
	catalog_commit();
	catalog_flush();
}

/* Drop a slot that cannot serve, and create a new one.  So too the publication, if that is why. */
static void
replace_slot(Capture *capture, Remote *source, const char *problem)
{
	bool publication_is_lost = publication_find_problem(source, runtime.stream) != NULL;

	/* That leaves a gap in every slot, and the first capture deals with it for all of them. */
	if (publication_is_lost && capture->is_clone)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("the stream's publication was dropped or altered")));

	ereport(LOG,
			(errmsg("pg_tandem stream \"%s\" replaces slot %s", runtime.stream->name,
					capture->slot),
			 errdetail_internal("%s.", problem)));
	record_gap(capture, publication_is_lost, problem);
	capture->confirmed_flush = capture->may_confirm = InvalidXLogRecPtr;
	slot_drop(source, capture->slot);

	/* The catalog watcher adds the tables to the new publication. */
	if (publication_is_lost)
	{
		publication_drop(source, runtime.stream);
		publication_create(source, runtime.stream);
	}
	slot_create(source, capture->slot);
	record_capture_history(capture, source_wal_history(source));
}

/*
 * Make sure that a capture has a usable slot that nobody is reading, and note where that is.
 * Creating a slot can take long, so "source" must not be the connection that the fibers share.
 */
void
capture_slot_prepare(Capture *capture, Remote *source)
{
	const char *problem;
	SlotState slot;

	/* Until our last walsender is gone, it may still advance the slot. */
	slot_terminate_holder(source, capture->slot);

	accept_failover(capture, source);
	if ((problem = find_problem(capture, source)) != NULL)
		replace_slot(capture, source, problem);
	else
		publication_record_version(source, runtime.stream);

	/* A copy of a failover slot is not one, and neither is a slot that version 0.1 created. */
	slot = slot_get_state(source, capture->slot);
	if (source_has_failover_slots(source) && !slot.failover)
		slot_enable_failover(source, capture->slot);
	capture->confirmed_flush = capture->may_confirm = slot.confirmed;
}
