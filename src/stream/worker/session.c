/*-------------------------------------------------------------------------
 * session.c
 *	  The fiber of one destination, which runs one session on its target after another.
 *
 * A session connects, reads from the target how far the destination has got, and
 * applies changes (apply_loop.c) until an error ends it.  It never adapts to a new
 * setting, rule or router.  Whoever changes one has the session restarted, and the
 * next begins from what the target has committed.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "stream/job/job.h"
#include "stream/worker/fibers.h"
#include "stream/worker/restore_check.h"
#include "stream/worker/retry.h"
#include "stream/worker/worker_catalog.h"

#define HALTED_WAIT_MS 1000

/* The worker's BlockersHook.  If a destination's fiber waits for a lock, its row shows for whom. */
void
session_report_blockers(const Remote *remote, const char *who, List *local_pids)
{
	Destination *destination = fiber_arg(fiber_current());

	if (!list_member_ptr(runtime.destinations, destination))
		return;
	record_destination_blockers(
		destination, psprintf("It is waiting on node \"%s\" for %s.", remote->node->name, who),
		local_pids);
	destination->shows_error = true;
}

static void
probe_target(void *arg)
{
	Destination *destination = arg;

	(void) remote_connect_writer(node_lookup_in_xact(destination->target));
}

/*
 * Wait for a while, as the destination may not apply.  Two other fibers may need to know meanwhile
 * whether its target answers.  The loader does if the destination is to resync itself, and the
 * balancer does if its load retains more WAL than max_retained.
 */
static void
wait_while_halted(Destination *destination)
{
	bool needs_resync = state_needs_resync(destination->cached.state);
	bool for_loader = needs_resync && destination->resyncs_itself;
	bool for_balancer =
		!needs_resync && destination->job_id != 0 && destination->balancer.over_max_retained;
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem turn",
												  ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	bool interrupted = false;
	bool answers;

	cursor_detach(&destination->cursor);
	answers = (for_loader || for_balancer) &&
			  run_guarded(probe_target, destination, &interrupted) == NULL;
	destination->target_is_back = for_loader && answers;
	destination->target_is_away = for_balancer && !answers && !interrupted;
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);

	/* run_guarded() has consumed an interrupt that was meant for the session. */
	if (interrupted)
		fiber_interrupt(destination->fiber);
	(void) wait_for_event(PGINVALID_SOCKET, 0, HALTED_WAIT_MS);
}

/*
 * The target's position is not the one that we last knew.  Either a commit was in flight when the
 * last session ended, or one of the nodes was restored.  So it must be verified again.
 */
static void
accept_other_position(Destination *destination, Remote *target, XLogRecPtr position)
{
	XLogRecPtr wal_end = source_wal_end(shared_remote_acquire(runtime.source));

	shared_remote_release(runtime.source);
	if (position > wal_end)
		destination_raise_position_lost(destination, SOURCE_WAS_RESTORED);
	apply_progress_await_standby(target, destination->token);
	destination->verified_start_time = 0;
	destination->failed_to_apply = false;
}

/*
 * Become the destination's only session on the target, and read its progress there.  That outlasts
 * the session's memory, so that the last counters can be reported however the session ends.
 *
 * This also takes record_lock(), because a job may be renaming the tables in an in-order pass.
 */
static ApplyProgress *
take_over_progress(Destination *destination, Remote *target)
{
	MemoryContext session_context = CurrentMemoryContext;
	ApplyProgress *progress;

	apply_progress_lock(target, destination->token);
	record_lock(target);
	MemoryContextSwitchTo(destination->fiber_context);
	progress = apply_progress_read(target, destination->token);
	MemoryContextSwitchTo(session_context);

	if (XLogRecPtrIsInvalid(progress->position.lsn))
		destination_raise_position_lost(destination, "The target has no position in tandem_meta");
	if (progress->position.lsn != destination->position)
		accept_other_position(destination, target, progress->position.lsn);
	else if (state_is_retrying(destination->cached.state) && !destination->failed_to_apply)
	{
		/* The target has not recovered until it takes a write. */
		apply_progress_await_standby(target, destination->token);
	}
	delete_uncommitted_exceptions(destination, progress->position);
	return progress;
}

/*
 * Load the target's routing, and stop following the tables that were loaded under another.  The
 * loader has those resynced.  Returns NULL if the target gets every row as it is.
 */
static Routing *
load_routing(Destination *destination, Remote *target, ApplyProgress *progress, ShapeKeeper *keeper)
{
	Routing *routing = routing_load_for_sending(shared_remote_acquire(runtime.source),
												target->node);
	List *outdated = NIL;
	ListCell *cell;

	shared_remote_release(runtime.source);
	if (routing != NULL)
		shape_keeper_keep_current(keeper);
	foreach(cell, progress->tables)
	{
		TableState *state = lfirst(cell);

		if (state->followed && !routing_signature_is_current(routing, state->name, state->routing))
		{
			state->followed = false;
			outdated = lappend(outdated, state);
		}
	}
	if (outdated != NIL)
		apply_progress_set_tables(target, destination->token, outdated, false);
	return routing;
}

/*
 * Stop following the tables that were out of the publication for a while, and so have missed
 * changes.  The loader has those resynced.  Returns a TableState for each published table.
 */
static List *
unfollow_republished_tables(ApplyProgress *progress)
{
	Remote *source = shared_remote_acquire(runtime.source);
	List *published = publication_list_tables(source, runtime.stream);
	ListCell *cell;

	shared_remote_release(runtime.source);
	foreach(cell, published)
	{
		const TableState *now = lfirst(cell);
		TableState *state = apply_progress_followed_table(progress, now->source_oid);

		if (state != NULL && state->publication_entry != now->publication_entry)
			state->followed = false;
	}
	return published;
}

/* Run one session, under run_guarded().  It ends only by an error or an interrupt. */
static void
run_session(void *arg)
{
	Destination *destination = arg;
	Remote *target;
	ApplyProgress *progress;
	ShapeKeeper *keeper;
	Routing *routing;
	List *published;

	while (!destination_may_apply(destination))
		wait_while_halted(destination);

	target = remote_connect_writer(node_lookup_in_xact(destination->target));
	progress = take_over_progress(destination, target);
	keeper = shape_keeper_create(destination, target, progress);
	record_unlock(target);
	routing = load_routing(destination, target, progress, keeper);
	published = unfollow_republished_tables(progress);
	if (routing == NULL)
		key_partners_unfollow(target, progress, destination->follow.shapes, published);
	ownership_mark_shared_tables(target, destination->id, progress, routing);
	restore_check_provide_commit(&progress->position);

	/* From here on the other fibers see that it has a session, and which tables it follows. */
	destination->progress = progress;
	destination->follow.has_replica_role = target->replica_role;
	destination->position = progress->position.lsn;
	destination->must_report = true;
	destination_report_progress(destination);
	record_destination_routing(destination);
	fiber_wake(runtime.loader);

	ereport(DEBUG1,
			(errmsg_internal("pg_tandem %s starts a session at %s",
							 destination_log_name(destination), lsn_text(destination->position))));
	apply_loop_run(destination, target, routing, keeper);
}

/* Report the last counters of a session that has ended, and stop holding up the capture. */
static void
clean_up_session(Destination *destination)
{
	destination->must_report |= destination->progress != NULL;
	destination_report_progress(destination);
	destination->progress = NULL;
	destination->follow.shapes = NIL;

	destination->awaited_lsn = InvalidXLogRecPtr;
	destination->cursor.evictable = true;
	if (destination->cursor.queue != NULL && destination->cursor.queue->closed)
		cursor_detach(&destination->cursor);
	if (destination->behind_since == 0)
		destination->behind_since = GetCurrentTimestamp();
	fiber_wake(runtime.control);
}

/* The main function of a destination's fiber.  It frees the destination once that is dropped. */
void
session_main(void *arg)
{
	Destination *destination = arg;
	long delay = 0;

	destination->fiber_context = CurrentMemoryContext;
	while (!destination->dropped)
	{
		XLogRecPtr start_position = destination->position;
		bool must_wait = false;
		bool interrupted;
		ErrorData *error;

		/* After a restart on purpose, the rules that the policy came from may have changed. */
		if (destination->restart_pending)
			destination->retry = (RetryPolicy) {0};
		destination->restart_pending = false;

		error = run_guarded(run_session, destination, &interrupted);
		destination->was_restarted = destination->restart_pending;
		clean_up_session(destination);
		if (destination->restart_pending)
			ereport(DEBUG1,
					(errmsg_internal("pg_tandem %s ends its session: %s",
									 destination_log_name(destination), error->message)));
		else
			must_wait = retry_after_error(destination, error);

		if (destination->batch != NULL)
			batch_free(destination->batch);
		destination->batch = NULL;
		if (must_wait)
		{
			delay = next_retry_delay(destination->position > start_position ? 0 : delay);
			sleep_guarded(delay);
		}
		MemoryContextReset(destination->fiber_context);
	}
	cursor_detach(&destination->cursor);
	runtime.ndropping--;
	MemoryContextDelete(GetMemoryChunkContext(destination));
}
