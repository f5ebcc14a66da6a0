/*-------------------------------------------------------------------------
 * run_large_objects.c
 *	  Run a task that copies a range of large objects.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "copy/large_objects.h"
#include "copy/markers.h"
#include "copy/options.h"
#include "copy/run.h"
#include "node/snapshot.h"

/*
 * Copy the objects that meet the task's predicate, in one transaction with its marker.
 *
 * The marker lists their OIDs, so that a resumed job can unlink them, and a destination's load can
 * record them as its own.
 */
void
copy_run_large_objects(Worker *worker, Task *task)
{
	List *options = worker->job->options;
	bool owners = option_bool(options, "owners");
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext scratch = AllocSetContextCreate(caller, "pg_tandem large objects",
												  ALLOCSET_DEFAULT_SIZES);
	PGresult *range;
	char *oids;

	marker_begin(worker, task, "");
	if (!marker_is_new(worker, task, remote_try_finish(worker->target)))
		return;
	snapshot_begin_read(worker_source(worker), worker->job->snapshot, NULL);
	range = large_objects_open(worker->source, task->predicate, owners);
	oids = remote_text(range, 0, 0);

	if (copy_empties(options))
		(void) remote_query(worker->target, UNLINK_SQL, 1, oids);
	large_objects_create(worker->target, oids, owners);
	(void) remote_query(worker->target,
						psprintf("UPDATE %s SET large_objects = $1::oid[] WHERE task_no = %d",
								 marker_table_name(worker->job), task->number),
						1, oids);

	MemoryContextSwitchTo(scratch);
	for (int64 bytes; (bytes = large_objects_copy_chunks(worker->source, worker->target)) > 0;
		 MemoryContextReset(scratch))
	{
		task->bytes += bytes;
		worker_report_progress(worker, task);
		(void) throttle_wait(bytes);
	}
	MemoryContextSwitchTo(caller);

	snapshot_end_read(worker->source);
	marker_commit(worker, task, PQgetvalue(range, 0, 1));
}
