/*-------------------------------------------------------------------------
 * load_shapes.c
 *	  Record on the target which of the source's definitions a load gives it.
 *
 * Whatever the job creates, or finds on the target, is recorded before it writes anything.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/text.h"
#include "stream/job/internal.h"

/*
 * Record the definitions of the job's tables.  It must have its snapshot, and have written nothing
 * in this run.  A first load that is resumed goes on creating what its first run has recorded.
 */
void
load_shapes_record(Job *job)
{
	const Alignment *alignment = job->alignment;
	Preflight *preflight = job->preflight;
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem record", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	List *shapes = record_read_shapes(preflight->target, alignment->loaded->token);
	bool lacks_records = shapes == NIL;
	ListCell *cell;

	/* The pass has recorded the tables that it has carried, which are usually all. */
	foreach(cell, alignment->adds ? NIL : preflight->selection->tables)
	{
		const Shape *shape = shape_find(shapes, ((TableInfo *) lfirst(cell))->oid);

		lacks_records |= shape == NULL || shape->applied != shape->version;
	}
	if (lacks_records)
	{
		Follower *follower =
			follower_create(alignment->loaded->id, preflight->source, preflight->target);

		/* The job may have left out tables, which must not be taken for given. */
		follower->stream->exclude = array_parse(option_value(job->options, "exclude"));
		follower->routing = preflight->routing;
		follower_record_tables(follower, preflight->selection->tables);
	}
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

	if (alignment->whole || job_list_tables(job->id, JOB_TABLES_CREATED) != NIL ||
		!alignment->stream->follows_ddl)
		follower_locate_objects(target, alignment->loaded->token);

	/* A first load that is resumed after a failover still has the records of its first run. */
	if (alignment->whole)
		follower_record_history(target, alignment->loaded->token, alignment->history);
	schema_changes_finish_resyncs(alignment->loaded->id,
								  tables_oids(job->preflight->selection->tables));
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}
