/*-------------------------------------------------------------------------
 * catch_up.c
 *	  tandem.catch_up(), which waits until all that is committed on the source is applied.
 *
 * We note the source's present LSN, and poll the extension's catalog until each
 * destination has passed it.  That alone is not enough, because the position says
 * nothing about a table that is not published, or that a destination does not
 * follow yet.  So we first bring the publication up to date, and then also wait
 * until each destination follows every table in it.  Nor does it tell of DDL.  The
 * marker that we write at that LSN makes the worker look for that, and report.
 *
 * This runs in the calling backend, and writes nothing to the extension's catalog.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "base/sorted.h"
#include "base/text.h"
#include "node/blockers.h"
#include "stream/commands/internal.h"

PG_FUNCTION_INFO_V1(tandem_catch_up);

/* The pause between polls grows by a millisecond each time. */
#define FIRST_POLL_MS 2
#define LONGEST_POLL_MS 50

/* A poll goes through all tables, so the pause is added once more for each so many of them. */
#define TABLES_PER_POLL 500

/*
 * While we wait for a table, we check this often whether the source's tables have changed.  The
 * interval is a millisecond longer for each table in the source's database.
 */
#define RECHECK_TABLES_MS 2000

/* The state of one wait. */
struct CatchUp
{
	MemoryContext context;
	const Stream *stream;
	const char *target; /* NULL for all destinations */
	Remote *source;
	CatchUpGoal goal;

	/* These are from the last read_goal_tables(). */
	List *selected;	   /* a TableInfo for each table that the stream's patterns select */
	List *oids;		   /* the sorted OIDs of the goal's tables */
	char *fingerprint; /* see publication_fingerprint(); NULL before the first time */

	int source_tables;		/* how many tables the source's database has */
	TimestampTz checked_at; /* when we last looked at them */
};

/* Work out which of a goal's tables are withheld from which destination. */
static void
find_withheld(const CatchUp *wait, CatchUpGoal *goal)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext scratch =
		AllocSetContextCreate(caller, "pg_tandem withheld", ALLOCSET_DEFAULT_SIZES);
	ListCell *destination_cell;
	ListCell *cell;

	goal->withheld_targets = NIL;
	goal->withheld_names = NIL;
	foreach(destination_cell, destination_list(wait->stream->id, wait->target))
	{
		char *target = ((DestinationRow *) lfirst(destination_cell))->target;
		Routing *routing;
		List *names;

		/* A routing is large if there are many tables, so keep only one at a time. */
		MemoryContextSwitchTo(scratch);
		routing = routing_load_unchecked(wait->source, node_lookup_in_xact(target));
		names = withholding_filter_tables(routing, goal->names);
		MemoryContextSwitchTo(caller);
		foreach(cell, names)
		{
			goal->withheld_targets = lappend(goal->withheld_targets, target);
			goal->withheld_names = lappend(goal->withheld_names, pstrdup(lfirst(cell)));
		}
		MemoryContextReset(scratch);
	}
	MemoryContextDelete(scratch);
}

/*
 * Bring the publication up to date, and make its tables the ones that we wait for.  Raises an error
 * if a table that a destination should get cannot be published.
 *
 * A later call only follows the tables of the first as they are renamed, published anew or dropped.
 * It adds none, or a source that keeps creating tables would keep us waiting for ever.
 */
static void
read_goal_tables(CatchUp *wait)
{
	CatchUpGoal *goal = &wait->goal;
	bool first = wait->fingerprint == NULL;
	Preflight *outcome;
	List *oids = NIL;
	ListCell *cell;

	wait->fingerprint = publication_fingerprint(wait->source, &wait->source_tables);
	outcome = publication_sync(wait->source, wait->stream);
	withholding_drop_findings(outcome, wait->stream->id, wait->target);
	preflight_raise_if_errors(outcome);
	wait->selected = outcome->selection->tables;

	goal->names = NIL;
	goal->entries = NIL;
	foreach(cell, publication_list_tables(wait->source, wait->stream))
	{
		TableState *table = lfirst(cell);

		if (!first && !sorted_has_oid(wait->oids, table->source_oid))
			continue;
		oids = lappend_oid(oids, table->source_oid);
		goal->entries = lappend_oid(goal->entries, table->publication_entry);
		goal->names = lappend(goal->names, table->name);
	}
	wait->oids = sorted_oids(oids);
	find_withheld(wait, goal);
	wait->checked_at = GetCurrentTimestamp();
}

/*
 * May we be waiting for a table that will never be followed as the goal has it, because it has been
 * dropped, published anew or withheld?  This looks only now and then, and otherwise returns false.
 */
static bool
goal_is_out_of_date(CatchUp *wait)
{
	CatchUpGoal present = wait->goal;

	if (!TimestampDifferenceExceeds(wait->checked_at, GetCurrentTimestamp(),
									RECHECK_TABLES_MS + wait->source_tables) ||
		!remote_is_usable(wait->source))
		return false;
	wait->checked_at = GetCurrentTimestamp();
	find_withheld(wait, &present);
	if (!text_lists_equal(present.withheld_names, wait->goal.withheld_names))
		return true;
	return strcmp(publication_fingerprint(wait->source, &wait->source_tables),
				  wait->fingerprint) != 0;
}

/*
 * Has a target been given a column of a source's table, and does it lack it all the same?  Else DDL
 * has followed the moment that we waited for.  No pass may come between the two things that we ask.
 */
static bool
column_was_removed(Remote *target, const char *token, TableInfo *table, const char *column)
{
	const Shape *shape;
	const TableInfo *present;
	bool was_given = false;

	record_lock(target);
	shape = shape_find(record_read_shapes(target, token), table->oid);
	present = linitial(tables_describe_by_name(target, list_make1(table)));
	record_unlock(target);

	if (shape == NULL || shape->applied == 0 || strcmp(shape_name(shape), table->name) != 0)
		return false;
	for (int i = 0; i < shape->ncolumns; i++)
		was_given |= shape->columns[i].name != NULL && strcmp(shape->columns[i].name, column) == 0;
	return was_given && present != NULL && table_column(present, column) == NULL;
}

/*
 * Raise an error if a table of the target lacks a column that it should get.  The worker finds that
 * out only when a row of the table changes, so a destination can seem to have caught up without it.
 * "routing" may be NULL.
 */
static void
check_columns(const Routing *routing, Remote *target, const char *token, List *tables)
{
	TableRouting unrouted = {0};
	List *target_tables = tables_describe_by_name(target, tables);
	ListCell *source_cell;
	ListCell *target_cell;
	ListCell *cell;

	forboth(source_cell, tables, target_cell, target_tables)
	{
		TableInfo *table = lfirst(source_cell);
		TableInfo *target_table = lfirst(target_cell);
		TableRouting *routed = routing ? routing_for_table(routing, table->name) : &unrouted;

		if (target_table == NULL || table->unlogged || routed->withheld_reason != NULL ||
			(routed->mapping != NULL && routed->mapping->target_name != NULL))
			continue;
		foreach(cell, routing_sent_columns(routed, table))
		{
			TableColumn *column = lfirst(cell);

			if (table_column(target_table, column->name) == NULL &&
				column_was_removed(target, token, table, column->name))
				ereport(ERROR,
						(errcode(ERRCODE_UNDEFINED_COLUMN),
						 errmsg("table %s on node \"%s\" has no column %s", table->name,
								target->node->name, column->sql),
						 errhint("If it was renamed there, give it its name back and call "
								 "tandem.resume_stream(). Otherwise call tandem.repair_schema(), "
								 "and then tandem.resync() for the table.")));
		}
	}
}

/* Warn of those among some tables that have left the stream because they were renamed. */
static void
warn_of_renamed_tables(const CatchUp *wait, Remote *target, const char *token, List *names)
{
	ApplyProgress *progress = apply_progress_read(target, token);
	ListCell *cell;

	foreach(cell, names)
	{
		const TableState *state = apply_progress_find_table(progress, lfirst(cell));
		const TableInfo *table =
			state != NULL
				? linitial(tables_describe(wait->source, list_make1_oid(state->source_oid)))
				: NULL;

		if (table != NULL && strcmp(table->name, state->name) != 0)
			ereport(WARNING,
					(errmsg("table %s has left stream \"%s\"", state->name, wait->stream->name),
					 errdetail("It is now %s, which the stream does not select. Its copy on node "
							   "\"%s\" gets no more changes.",
							   table->name, target->node->name),
					 errhint("To stream it under its new name, call "
							 "tandem.alter_stream(add_tables => ...).")));
	}
}

/*
 * Remove from a destination's list of fed tables those that have left the stream, so that other
 * jobs and streams may write to them.  The destination has caught up, so it has applied their last
 * changes.  A table that has come back into the stream during our wait is kept.
 */
static void
release_dropped_tables(const CatchUp *wait, Remote *target, const char *token)
{
	List *published;
	List *left;
	ListCell *cell;

	if (fed_tables_except(target, token, wait->goal.names) == NIL)
		return;
	published = list_copy(wait->goal.names);
	foreach(cell, publication_list_tables(wait->source, wait->stream))
		published = lappend(published, ((TableState *) lfirst(cell))->name);
	left = fed_tables_except(target, token, published);
	warn_of_renamed_tables(wait, target, token, left);
	fed_tables_remove(target, token, left);
}

/*
 * Connect to each target that has caught up, check its columns, and release the tables that it no
 * longer gets.  Also warn of what is withheld, once for each node group.
 */
static void
finish_targets(const CatchUp *wait)
{
	List *names = tables_names(wait->selected);
	List *warned_groups = NIL;
	ListCell *cell;

	foreach(cell, destination_list(wait->stream->id, wait->target))
	{
		DestinationRow *destination = lfirst(cell);
		Remote *target;
		Routing *routing;

		if (!state_is_streaming(destination->state))
			continue;
		target = remote_connect_target(node_lookup_in_xact(destination->target));
		routing = routing_load(wait->source, target->node);
		check_columns(routing, target, destination->token, wait->selected);
		if (routing != NULL && !list_has_text(warned_groups, target->node->node_group))
		{
			withheld_warn(routing, withheld_list(routing, names));
			warned_groups = lappend(warned_groups, target->node->node_group);
		}
		release_dropped_tables(wait, target, destination->token);
		remote_close(target);
	}
}

/* End the wait for a destination that will not catch up unless the user acts. */
static void
raise_halted(const Stream *stream, const LaggingDestination *lagging)
{
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("destination \"%s\" of stream \"%s\" cannot catch up: its state is \"%s\"",
					lagging->target, stream->name, lagging->state),
			 lagging->error ? errdetail_internal("%s", lagging->error) : 0,
			 strcmp(lagging->state, "needs_resync") == 0
				 ? errhint("Use tandem.resync().")
				 : errhint("Use tandem.resume_stream(), once any cause has been removed.")));
}

/* End the wait if a schema change has been tried again since it began, and has failed. */
static void
require_no_failed_change(const CatchUp *wait, TimestampTz since)
{
	char *target;
	const SchemaChange *failure = schema_changes_find_failure(
		wait->stream->id, wait->target, wait->goal.definitions, since, &target);

	if (failure != NULL)
		ereport(ERROR,
				(errcode(failure->sqlstate),
				 errmsg("destination \"%s\" of stream \"%s\" could not follow a change of %s",
						target, wait->stream->name, failure->object),
				 errdetail_internal("%s", failure->error),
				 errhint("The view tandem.schema_changes shows all that is not done.")));
}

/* End the wait because its time is up, and say what the destination still lacks. */
static void
raise_timeout(const Stream *stream, const LaggingDestination *lagging)
{
	const char *detail;

	if (lagging->error != NULL)
		detail = lagging->error;
	else if (lagging->missing_table != NULL)
		detail = psprintf("It does not have table %s yet.", lagging->missing_table);
	else if (lagging->bytes_to_go <= 0)
		detail = "It is following a schema change; see the view tandem.schema_changes.";
	else
		detail = psprintf("It has %s of WAL to go.", size_text(lagging->bytes_to_go));
	ereport(ERROR,
			(errcode(ERRCODE_QUERY_CANCELED),
			 errmsg("timed out waiting for destination \"%s\" of stream \"%s\", "
					"whose state is \"%s\"",
					lagging->target, stream->name, lagging->state),
			 errdetail_internal("%s", detail),
			 errhint("Wait longer; the view tandem.destinations shows its lag.")));
}

/*
 * Make it the goal of a stream's destination on "target", or of all if that is NULL, to apply all
 * that is now committed on the source.  Without "definitions", the schema changes that are made in
 * the background do not count.  The result belongs to the current memory context.
 */
CatchUp *
catch_up_begin(const Stream *stream, const char *target, bool definitions)
{
	CatchUp *wait = palloc(sizeof(CatchUp));

	*wait = (CatchUp) {.context = CurrentMemoryContext,
					   .stream = stream,
					   .target = target,
					   .goal.definitions = definitions};
	wait->source = remote_connect(node_lookup_in_xact(stream->source));
	if (routing_has_uncommitted_changes())
		ereport(ERROR,
				(errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				 errmsg("cannot wait for a stream in the transaction that changed a router "
						"or a mapping"),
				 errhint("COMMIT first.")));
	catch_up_advance(wait);
	read_goal_tables(wait);
	return wait;
}

/* Move the goal on to the present.  This is quick, as it leaves out tables that are new since. */
void
catch_up_advance(CatchUp *wait)
{
	wait->goal.lsn = source_emit_marker(wait->source);
	elog(DEBUG1, "pg_tandem is waiting for stream \"%s\" to reach %s",
		 wait->stream->name, lsn_text(wait->goal.lsn));
	stream_wake_worker(wait->stream->id);
}

/*
 * Wait until the goal is reached.  Raises an error if a destination is halted or is blocked by the
 * caller's transaction, if a schema change fails, or after the timeout.
 *
 * Unless "on_poll" is NULL, it is called with "arg" at every poll, and may raise an error.
 */
static void
await_goal(CatchUp *wait, TimestampTz since, int64 timeout_ms, void (*on_poll)(void *arg),
		   void *arg)
{
	const Stream *stream = wait->stream;
	TimestampTz deadline = TimestampTzPlusMilliseconds(since, timeout_ms);
	MemoryContext poll =
		AllocSetContextCreate(wait->context, "pg_tandem poll", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(poll);
	LaggingDestination *lagging;
	long pause = FIRST_POLL_MS;

	while ((lagging = destination_find_lagging(stream->id, wait->target, &wait->goal, since)))
	{
		if (lagging->blocked_by_us)
			blockers_raise_self_deadlock(psprintf("destination \"%s\"", lagging->target));
		if (lagging->halted)
			raise_halted(stream, lagging);
		require_no_failed_change(wait, since);
		if (GetCurrentTimestamp() >= deadline)
			raise_timeout(stream, lagging);
		if (on_poll != NULL)
			on_poll(arg);
		if (lagging->missing_table != NULL && goal_is_out_of_date(wait))
		{
			MemoryContextSwitchTo(wait->context);
			read_goal_tables(wait);
			MemoryContextSwitchTo(poll);
		}
		stream_wake_worker(stream->id);
		sleep_interruptibly(pause * (1 + list_length(wait->goal.names) / TABLES_PER_POLL));
		pause = Min(pause + 1, LONGEST_POLL_MS);
		MemoryContextReset(poll);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(poll);
}

/* Wait until the goal is reached, or raise an error as await_goal() does. */
void
catch_up_wait(CatchUp *wait, int64 timeout_ms)
{
	await_goal(wait, GetCurrentTimestamp(), timeout_ms, NULL, NULL);
}

/* Do all that tandem.catch_up() does.  The arguments are catch_up_begin()'s and await_goal()'s. */
void
stream_catch_up(const Stream *stream, const char *target, bool definitions, int64 timeout_ms,
				void (*on_poll)(void *arg), void *arg)
{
	TimestampTz since = GetCurrentTimestamp();
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem catch up", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	CatchUp *wait = catch_up_begin(stream, target, definitions);

	await_goal(wait, since, timeout_ms, on_poll, arg);
	finish_targets(wait);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}

/* tandem.catch_up(stream, target, timeout, definitions) */
Datum
tandem_catch_up(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	char *target = arg_text_or_null(fcinfo, 1);

	/* An unknown target must be an error, and not a wait for nothing. */
	(void) destination_lookup_id(stream, target);
	stream_catch_up(stream, target, arg_bool(fcinfo, 3, "definitions"),
					arg_milliseconds(fcinfo, 2, "timeout"), NULL, NULL);
	PG_RETURN_VOID();
}
