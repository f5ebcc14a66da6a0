/*-------------------------------------------------------------------------
 * load_shapes.c
 *	  Make the target's tables have the shapes of a load's snapshot, and record that they do.
 *
 * A load matches tables and columns by their names under its snapshot.  The destination is at that
 * very moment, so the job makes an in-order pass under the snapshot before its preflight.  Whatever
 * the job then creates, or finds on the target, is recorded before it writes anything.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "stream/job/internal.h"

/*
 * Make the pass for a load that does not add its destination.  Returns false if the destination has
 * been given later shapes than the snapshot's, so that the job needs another.
 */
bool
load_shapes_align(Job *job, const char *snapshot)
{
	const Alignment *alignment = job->alignment;
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem pass", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	Follower *follower = follower_create(alignment->loaded->id, remote_connect(job->source),
										 remote_connect_writer(job->target));
	InOrderPass pass = {.position = alignment->lsn, .snapshot = snapshot};
	ListCell *cell;

	/* The worker's next session waits for the lock, so it starts from what we commit. */
	record_lock(follower->target);
	destination_advance_generation(alignment->stream->id, alignment->loaded->id);
	stream_wake_worker_and_wait(alignment->stream->id);
	follow_in_order(follower, &pass);

	foreach(cell, pass.failures)
		if (list_member_oid(alignment->oids, ((SchemaChange *) lfirst(cell))->table))
			follow_raise_failure(lfirst(cell));
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
	return !pass.is_outdated;
}

/* Record the definitions of the job's tables.  It must have its snapshot, and have written nothing. */
void
load_shapes_record(Job *job)
{
	const Alignment *alignment = job->alignment;
	Preflight *preflight = job->preflight;
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem record", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	Follower *follower = follower_create(alignment->loaded->id, preflight->source, preflight->target);

	follower->routing = preflight->routing;
	follower_record_tables(follower, preflight->selection->tables);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}

/* Complete the records, once the job has created all that it was to. */
void
load_shapes_finish(Job *job)
{
	const Alignment *alignment = job->alignment;
	Remote *target = job_target_connection(job);
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem record", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);

	if (alignment->whole || !alignment->stream->follows_ddl)
		follower_locate_objects(target, alignment->loaded->token);
	schema_changes_finish_resyncs(alignment->loaded->id,
								  tables_oids(job->preflight->selection->tables));
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}
