/*-------------------------------------------------------------------------
 * align_shapes.c
 *	  Make a target's tables have the shapes of an aligned job's snapshot.
 *
 * A job matches tables and columns by their names under its snapshot.  A destination that is held
 * there has all earlier rows, but may not have made the pass for the DDL among them.  So the job
 * makes that pass itself, under its snapshot and before its preflight.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/sorted.h"
#include "base/text.h"
#include "node/snapshot.h"
#include "stream/job/internal.h"

/* We wait for this long for a load to begin, before we go on without it. */
#define LOAD_START_TIMEOUT_MS 5000
#define LOAD_POLL_MS 100

/* The source under the job's snapshot. */
typedef struct Moment
{
	const char *snapshot;
	Remote *source; /* in no transaction */
	Look *look;
	List *tables;	/* a TableInfo for each that the job selects */
	List *left_out; /* the names of those that have been taken out of that list */
} Moment;

/* Has the target been given all that the rows of the job's tables depend on? */
static bool
has_selected_shapes(const Follower *follower, List *shapes, const Moment *moment)
{
	ListCell *cell;

	foreach(cell, lappend_oid(tables_oids(moment->tables), InvalidOid))
	{
		const Shape *shape = shape_find(shapes, lfirst_oid(cell));

		if (shape == NULL || shape->is_held ||
			shape->applied != look_version(moment->look, shape->oid))
			return false;
	}
	return moment->tables != NIL && follower_keeps_premises(follower, shapes);
}

/*
 * Make the pass, unless the job can do without it, and return the shapes that the target then has.
 * A load of some tables leaves the changes of all others to the worker.
 */
static List *
make_pass(Job *job, Follower *follower, const Moment *moment, InOrderPass *pass)
{
	const Alignment *alignment = job->alignment;
	const DestinationRow *destination = follower->destination;
	List *shapes = record_read_shapes(follower->target, destination->token);

	if (!follower_lacks_changes(follower, shapes, moment->look) ||
		(alignment->loaded != NULL && !alignment->whole &&
		 has_selected_shapes(follower, shapes, moment)))
		return shapes;

	/* The worker's next session waits for the lock, so it starts from what we commit. */
	record_lock(follower->target);
	destination_advance_generation(destination->stream_id, destination->id);
	stream_wake_worker_and_wait(destination->stream_id);
	follow_in_order(follower, pass);
	shapes = record_read_shapes(follower->target, destination->token);
	if (pass->has_altered)
		destination_save_table_states(
			destination->id, apply_progress_read(follower->target, destination->token)->tables);
	record_unlock(follower->target);
	return shapes;
}

/* Take the tables with some sorted OIDs out of a load.  The loader starts another if need be. */
static void
leave_out(Moment *moment, List *oids)
{
	ListCell *cell;

	foreach(cell, moment->tables)
	{
		TableInfo *table = lfirst(cell);

		if (!sorted_has_oid(oids, table->oid))
			continue;
		moment->left_out = lappend(moment->left_out, table->name);
		moment->tables = foreach_delete_current(moment->tables, cell);
	}
}

/* Return the failure that has kept a pass from a table.  It may be that of a parent or a type. */
static const SchemaChange *
find_failure(const InOrderPass *pass, Oid table)
{
	ListCell *cell;

	foreach(cell, pass->failures)
		if (((SchemaChange *) lfirst(cell))->table == table)
			return lfirst(cell);
	return linitial(pass->failures);
}

/*
 * Keep a job from writing to a table whose shape the pass has failed to give the target.  A load
 * goes on without it, and any other job fails.
 */
static void
avoid_held_tables(Job *job, Moment *moment, const InOrderPass *pass, List *shapes)
{
	List *held = NIL;
	ListCell *cell;

	foreach(cell, job->kind->writes && pass->failures != NIL ? moment->tables : NIL)
	{
		TableInfo *table = lfirst(cell);
		const Shape *shape = shape_find(shapes, table->oid);

		if (shape == NULL || !shape->is_held || shape->applied == shape->version)
			continue;
		if (!job_is_load(job))
			follow_raise_failure(find_failure(pass, table->oid));
		job_add_message(job, WARNING,
						psprintf("table %s is left out: its change could not be followed",
								 table->name),
						find_failure(pass, table->oid)->error);
		held = lappend_oid(held, table->oid);
	}
	leave_out(moment, sorted_oids(held));
}

/*
 * Likewise leave out of a load the tables that have been dropped since its snapshot.  They cannot
 * be read, and a source that keeps dropping tables would otherwise keep the others from loading.
 */
static void
avoid_dropped_tables(Moment *moment)
{
	PGresult *result = remote_query(
		moment->source, "SELECT unnest($1::oid[]) EXCEPT SELECT oid FROM pg_class ORDER BY 1", 1,
		tables_oid_array(moment->tables));
	List *dropped = NIL;

	for (int row = 0; row < PQntuples(result); row++)
		dropped = lappend_oid(dropped, remote_int(result, row, 0));
	leave_out(moment, dropped);
}

/* Return those of some OIDs whose tables the target has, and that are waiting for their rows. */
static List *
find_unloaded(const Follower *follower, List *oids)
{
	const char *token = follower->destination->token;
	List *shapes = record_read_shapes(follower->target, token);
	ApplyProgress *progress = apply_progress_read(follower->target, token);
	List *known = NIL;
	List *unloaded = NIL;
	ListCell *cell;

	foreach(cell, progress->tables)
		known = lappend_oid(known, ((TableState *) lfirst(cell))->source_oid);
	known = sorted_oids(known);
	foreach(cell, oids)
	{
		Oid oid = lfirst_oid(cell);
		const Shape *shape = shape_find(shapes, oid);

		/* A table that is new may not be published yet.  Any other has left the stream if not. */
		if (shape != NULL && shape->applied != 0 && !shape->is_held && !shape->unlogged &&
			apply_progress_followed_table(progress, oid) == NULL &&
			(!sorted_has_oid(known, oid) ||
			 OidIsValid(publication_find_entry(follower->source, follower->stream, oid))))
			unloaded = lappend_oid(unloaded, oid);
	}
	return unloaded;
}

/*
 * If some of a job's tables are waiting for a load, let the destinations go, give that load its
 * time, and return true.  A compare would report such a table as different, and a repair would put
 * rows into a new one that its load takes for somebody else's.
 */
static bool
wait_for_loads(Job *job, const Follower *follower, const Moment *moment)
{
	Alignment *alignment = job->alignment;
	List *oids = find_unloaded(follower, tables_oids(moment->tables));
	TimestampTz since = GetCurrentTimestamp();
	TimestampTz idle_since = since;
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext poll;

	if (oids == NIL)
		return false;
	MemoryContextReset(alignment->slot_context);
	destinations_release(job->id);
	stream_wake_worker(follower->stream->id);

	poll = AllocSetContextCreate(caller, "pg_tandem poll", ALLOCSET_DEFAULT_SIZES);
	MemoryContextSwitchTo(poll);
	for (;; MemoryContextReset(poll))
	{
		DestinationRow *destination = destination_read(follower->destination->id);
		TimestampTz now = GetCurrentTimestamp();

		if (destination == NULL || state_is_halted(destination->state) ||
			TimestampDifferenceExceeds(since, now, STREAM_WAIT_TIMEOUT_MS) ||
			TimestampDifferenceExceeds(idle_since, now, LOAD_START_TIMEOUT_MS) ||
			find_unloaded(follower, oids) == NIL)
			break;
		if (state_is_loading(destination->state))
			idle_since = now;
		sleep_interruptibly(LOAD_POLL_MS);
	}
	MemoryContextSwitchTo(caller);
	return true;
}

/* Make the passes of align_shapes(), and return its result. */
static bool
align_destinations(Job *job, Moment *moment)
{
	Alignment *alignment = job->alignment;
	List *destinations = alignment->loaded ? list_make1(alignment->loaded) : alignment->held;
	ListCell *cell;

	foreach(cell, alignment->adds ? NIL : destinations)
	{
		Follower *follower = follower_create(((DestinationRow *) lfirst(cell))->id, moment->source,
											 remote_connect_writer(job->target));
		InOrderPass pass = {.position = alignment->lsn, .snapshot = moment->snapshot};
		List *shapes = make_pass(job, follower, moment, &pass);

		alignment->has_altered |= pass.has_altered;
		if (pass.is_outdated)
			return false;
		avoid_held_tables(job, moment, &pass, shapes);
		if (alignment->loaded == NULL && !alignment->has_waited_for_loads &&
			wait_for_loads(job, follower, moment))
		{
			alignment->has_waited_for_loads = true;
			return false;
		}
	}
	if (alignment->loaded != NULL)
		avoid_dropped_tables(moment);
	return true;
}

/*
 * Give the targets of a job's destinations the shapes of its snapshot, at which those are held.
 * Returns false if the job needs another snapshot, as when a target has been given later shapes.
 */
bool
align_shapes(Job *job, const char *snapshot)
{
	const Alignment *alignment = job->alignment;
	List *exclude = array_parse(option_value(job->options, "exclude"));
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext work = AllocSetContextCreate(caller, "pg_tandem pass", ALLOCSET_DEFAULT_SIZES);
	Moment moment = {.snapshot = snapshot};
	bool is_aligned;

	MemoryContextSwitchTo(work);
	moment.source = remote_connect(job->source);
	snapshot_begin_read(moment.source, snapshot, NULL);
	moment.look = look_take(moment.source);
	moment.tables = tables_select_missing_ok(
						moment.source, array_parse(option_value(job->options, "tables")), exclude)
						->tables;
	if (alignment->whole)
		leave_out(&moment, load_find_newer_tables(job, moment.source, moment.tables));
	snapshot_end_read(moment.source);

	/* No pass may alter the tables of a plan that is outdated, which may have statements left. */
	MemoryContextSwitchTo(caller);
	if (alignment->loaded != NULL && job->planned)
		load_require_versions(job, moment.look);
	MemoryContextSwitchTo(work);
	is_aligned = align_destinations(job, &moment);

	MemoryContextSwitchTo(caller);
	if (is_aligned && alignment->loaded != NULL && !job->planned)
		load_note_versions(job, moment.look, moment.tables);
	if (is_aligned && moment.left_out != NIL)
		job->options =
			options_add_list(job->options, "exclude", list_concat(exclude, moment.left_out));
	MemoryContextDelete(work);
	return is_aligned;
}
