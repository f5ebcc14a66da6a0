/*-------------------------------------------------------------------------
 * switchover_pause.c
 *	  The steps of a switchover from the pause up to the commit point.
 *
 * The application waits for all that is done here.  So nothing here opens a
 * connection or reads the rows of a streamed table, and a timer cancels whatever we
 * are doing when max_pause has passed.  After any error, the caller undoes it all.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "base/sorted.h"
#include "base/text.h"
#include "copy/copy.h"
#include "stream/cutover/switchover.h"

/* The pause between two looks at the writers in flight grows by a millisecond each time. */
#define LONGEST_POLL_MS 20

/* Before the pause we catch up at most so often, until that takes no longer than this. */
#define APPROACHES 10
#define NEAR_MS 50

static volatile sig_atomic_t timer_has_fired = false;

/* Return the sorted OIDs of the tables that a stream's patterns select on a node. */
static List *
select_oids(Remote *node, const Stream *stream)
{
	Selection *selection = tables_select_missing_ok(node, stream->tables, stream->exclude);

	return sorted_oids(list_concat(tables_oids(selection->tables), selection->parents));
}

/* Note a node's present definitions, so that the pause can tell whether they have changed. */
DefinitionWatch
definitions_watch(Remote *node, const Stream *stream)
{
	DefinitionWatch watch = {.node = node, .stream = stream, .look = look_take(node)};

	watch.tables = select_oids(node, stream);
	return watch;
}

/* Give up because something on a node is no longer as it was prepared. */
static void
raise_changed(const Remote *node, const char *what)
{
	ereport(ERROR,
			(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			 errmsg("cannot switch over: %s changed on node \"%s\" during the call", what,
					node->node->name),
			 errhint("Call again when that has ended.")));
}

/* Append the OIDs of the tables that one look has, and that another lacks or shows otherwise. */
static List *
append_changed(List *oids, const Look *look, const Look *other)
{
	for (int i = 0; i < look->ntables; i++)
		if (look->tables[i].version != look_version(other, look->tables[i].oid))
			oids = lappend_oid(oids, look->tables[i].oid);
	return oids;
}

/* Raise an error if a definition has changed, other than that of a table outside the stream. */
static void
require_same_definitions(const DefinitionWatch *watch)
{
	Look *look = look_take(watch->node);
	List *changed = append_changed(append_changed(NIL, look, watch->look), watch->look, look);
	List *tables = changed != NIL ? select_oids(watch->node, watch->stream) : NIL;
	ListCell *cell;

	foreach(cell, changed)
		if (!OidIsValid(lfirst_oid(cell)) || sorted_has_oid(tables, lfirst_oid(cell)) ||
			sorted_has_oid(watch->tables, lfirst_oid(cell)))
			raise_changed(watch->node, "a definition");
}

/* Raise an error if the publication has been edited, so that the slot may lack changes. */
static void
require_same_publication(const Switchover *switchover)
{
	Remote *source = switchover->cutover.preflight.source;
	List *published = publication_list_tables(source, switchover->record.stream);
	bool is_same = list_length(published) == list_length(switchover->published) &&
				   publication_find_problem(source, switchover->record.stream) == NULL;
	ListCell *now;
	ListCell *before;

	forboth(now, published, before, switchover->published)
		is_same &= ((TableState *) lfirst(now))->publication_entry ==
				   ((TableState *) lfirst(before))->publication_entry;
	if (!is_same)
		raise_changed(source, "the stream's publication");
}

/* Record the next step, which is one before the commit point or is that itself. */
static void
begin_step(Switchover *switchover, SwitchoverStep step)
{
	if (!switchover_begin_step(&switchover->record, step))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("stream \"%s\" was dropped during its switchover",
						switchover->record.stream->name)));
}

/* Leave as little as we can for the pause to drain. */
static void
approach_source(Switchover *switchover)
{
	for (int round = 0; round < APPROACHES; round++)
	{
		TimestampTz start = GetCurrentTimestamp();

		catch_up_advance(switchover->catch_up);
		catch_up_wait(switchover->catch_up, CATCH_UP_MS);
		if (!TimestampDifferenceExceeds(start, GetCurrentTimestamp(), NEAR_MS))
			return;
	}
}

/* Close the source's fence, and return when every transaction that got past it has ended. */
static void
close_source(Switchover *switchover)
{
	Remote *source = switchover->cutover.preflight.source;
	FenceWriters *writers;
	const char *writer;

	switchover->awaited = psprintf("Node \"%s\" was closing its fence.", source->node->name);
	fence_close(source, switchover->record.source_token);
	writers = fence_find_writers(source, switchover->record.source_token);
	for (long pause = 1; (writer = fence_remaining_writer(writers)) != NULL; pause++)
	{
		switchover->awaited = writer;
		sleep_interruptibly(Min(pause, LONGEST_POLL_MS));
	}
}

/*
 * Give the target the last changes and the sequences, and raise an error if anything else has
 * changed.  What needs only the source comes first, while the stream's worker is at work.
 */
static void
drain(Switchover *switchover)
{
	Preflight *nodes = &switchover->cutover.preflight;

	switchover->awaited = "The nodes were being checked, and the sequences set.";
	catch_up_advance(switchover->catch_up);
	fence_require_whole(nodes->source, switchover->record.source_token);
	switchover_check_source_is_live(switchover);
	require_same_definitions(&switchover->source_definitions);
	require_same_publication(switchover);
	switchover_check_unfenced(switchover);
	preflight_raise_if_errors(nodes);
	if (strcmp(switchover_digest_extension_rows(switchover), switchover->extension_rows) != 0)
		raise_changed(nodes->source, "a table of an extension");

	/* None may move back, since to allow that we would have to read the rows. */
	copy_sequences(nodes, switchover->sequences, TARGET_ROWS_UNVERIFIED);

	switchover->awaited = psprintf("Node \"%s\" was applying the last changes.",
								   switchover->record.target);
	catch_up_wait(switchover->catch_up, PG_INT32_MAX);
	switchover_check_nothing_skipped(switchover);
	fence_require_whole(nodes->target, switchover->record.target_token);
	require_same_definitions(&switchover->target_definitions);
}

/*
 * Begin STEP_RELOADING by pausing the destination, and choose the reverse stream's position.  What
 * no fence covers may still be written on the source, and must not reach the target after that.
 */
static void
stop_destination(Switchover *switchover)
{
	SwitchoverRecord *record = &switchover->record;
	Remote *target = switchover->cutover.preflight.target;

	catalog_begin();
	begin_step(switchover, STEP_RELOADING);
	if (!destination_transition(switchover->cutover.destination->id, DEST_EVENT_PAUSED, NULL, NULL))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot switch over: destination \"%s\" has stopped streaming",
						record->target),
				 errhint("The view tandem.destinations shows why.")));
	catalog_commit();
	stream_wake_worker(record->stream->id);
	apply_progress_await_unlock(target, record->target_token);
	record->reverse_lsn = source_emit_marker(target);
}

/* The timer's handler, which acts like a cancel request. */
static void
end_pause(void)
{
	timer_has_fired = true;
	QueryCancelPending = InterruptPending = true;
	SetLatch(MyLatch);
}

/* Take the steps that max_pause limits. */
static void
run_timed_steps(Switchover *switchover)
{
	const SwitchoverRecord *record = &switchover->record;

	if (record->pooler != NULL)
	{
		switchover->awaited = psprintf(
			"Pooler \"%s\" was waiting for the transactions of its clients to end. A client in "
			"session mode, or one that has made this call, keeps it waiting for good.",
			record->pooler);
		pgbouncer_pause(switchover->console, record->pooler_database);
	}
	begin_step(switchover, STEP_CLOSING);
	close_source(switchover);
	begin_step(switchover, STEP_DRAINING);
	drain(switchover);
	stop_destination(switchover);
	CHECK_FOR_INTERRUPTS();
}

/*
 * Pause the application, and return when STEP_OPENING is recorded.  If an error is due to
 * max_pause, "has_expired" is set.
 */
void
switchover_pause(Switchover *switchover)
{
	TimeoutId timer = RegisterTimeout(USER_TIMEOUT, end_pause);

	/* Do not disturb the application if it is clear already that we would give up. */
	approach_source(switchover);
	require_same_definitions(&switchover->source_definitions);

	begin_step(switchover, STEP_PAUSING);
	switchover->paused_at = GetCurrentTimestamp();
	enable_timeout_after(timer, switchover->max_pause_ms);
	PG_TRY();
	{
		run_timed_steps(switchover);
	}
	PG_CATCH();
	{
		disable_timeout(timer, false);
		switchover->has_expired = timer_has_fired && geterrcode() == ERRCODE_QUERY_CANCELED;
		PG_RE_THROW();
	}
	PG_END_TRY();

	/* After the RELOAD, going on gives the application its database back sooner than an undo. */
	disable_timeout(timer, false);
	if (timer_has_fired)
		QueryCancelPending = false;
	if (switchover->record.pooler != NULL)
		switchover_redirect_pooler(switchover);
	begin_step(switchover, STEP_OPENING);
}
