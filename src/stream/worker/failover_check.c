/*-------------------------------------------------------------------------
 * failover_check.c
 *	  Decide whether a destination can go on after a failover of the source.
 *
 * A promoted standby shares the former source's WAL up to the "fork", where its
 * timeline begins.  A destination can go on if its target has nothing from beyond
 * that.  Only the target can tell, since the catalog may lag behind it.
 *
 * The target's shapes name the history that they and its position belong to.  So a
 * destination notices a failover however long it was paused, and however many have
 * followed.  Once it has passed the check, its shapes get the new history.  Their
 * OIDs thereby stay in use, and the schema changes in its backlog are followed as
 * if nothing had happened.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/worker/failover_check.h"

/* Return the reason for destination_lose_position().  "fork" is invalid if there is none. */
char *
failover_describe_loss(XLogRecPtr fork)
{
	if (XLogRecPtrIsInvalid(fork))
		return "The source is another cluster now, or on another timeline";
	return psprintf("The source is on another timeline from %s on, "
					"and the destination has got beyond that",
					lsn_text(fork));
}

/* Return the LSN before which the source committed all that the target has been given. */
static XLogRecPtr
furthest_lsn_seen(const Destination *destination)
{
	const ApplyPosition *position = &destination->progress->position;
	XLogRecPtr furthest = position->lsn;
	ListCell *cell;

	if (position->partial_changes > 0)
		furthest = Max(furthest, position->partial_commit + 1);

	/* A pass gives the target the source's present shapes, which may be ahead of its rows. */
	foreach(cell, destination->follow.shapes)
		furthest = Max(furthest, ((Shape *) lfirst(cell))->until);
	return furthest;
}

/* Return where the history of the destination's queue has left that of its target. */
static XLogRecPtr
find_fork(Destination *destination)
{
	Remote *source = shared_remote_acquire(runtime.source);
	XLogRecPtr fork;

	if (strcmp(source_wal_history(source), destination->cursor.queue->source_history) != 0)
	{
		destination->capture->must_reconnect = true;
		ereport(ERROR,
				(errcode(ERRCODE_CONNECTION_FAILURE),
				 errmsg("node \"%s\" leads to another server now", runtime.source->node_name)));
	}
	fork = source_find_fork(source, shapes_history(destination->follow.shapes));
	shared_remote_release(runtime.source);
	return fork;
}

/*
 * Stop following the routed tables, which the loader then has resynced.  A router may read a row
 * as the source has it at present, so the target can have rows from beyond the fork although its
 * position is before it.  A shared table cannot be resynced, and has no router that converges.
 */
static void
unfollow_routed_tables(const Destination *destination, Remote *target)
{
	List *routed = NIL;
	ListCell *cell;

	foreach(cell, destination->progress->tables)
	{
		TableState *state = lfirst(cell);

		if (state->followed && !state->shared && OidIsValid(state->routing))
			routed = lappend(routed, state);
	}
	if (routed != NIL)
		apply_progress_set_tables(target, destination->token, routed, false);
}

/*
 * A session calls this whenever it has attached to a queue, before it applies anything.  It returns
 * only if the queue continues the history that the target has.  Otherwise the session ends, and the
 * destination either needs a resync or goes on in the next.
 */
void
failover_check(Destination *destination, Remote *target)
{
	TimestampTz verified_start_time = destination->verified_start_time;
	char *history = destination->cursor.queue->source_history;
	XLogRecPtr fork;

	if (strcmp(shapes_history(destination->follow.shapes), history) == 0)
		return;

	/* Until we are done, the slot must not be advanced to a position that may be past the fork. */
	destination->verified_start_time = 0;
	fork = find_fork(destination);
	if (furthest_lsn_seen(destination) > fork)
		destination_raise_position_lost(destination, failover_describe_loss(fork));

	/* The latest look may have been taken beyond the fork too. */
	runtime_take_look();
	destination_forget_lsns(destination, "The source has failed over");
	unfollow_routed_tables(destination, target);
	follower_record_history(target, destination->token, history);
	destination->verified_start_time = verified_start_time;
	destination_end_session(destination, "the source has failed over");
}
