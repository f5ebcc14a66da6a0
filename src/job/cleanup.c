/*-------------------------------------------------------------------------
 * cleanup.c
 *	  Remove what unfinished jobs have left on their targets, once nobody will resume them.
 *
 * That is when a job is purged, or its target is dropped.  This is best effort.  A target that
 * cannot be cleaned up gets a warning, and does not keep the user from forgetting the job or the
 * node.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/call.h"
#include "base/logging.h"
#include "base/text.h"
#include "job/catalog.h"

#define LOCK_TIMEOUT "5s"

/* Connect to one target, and call JobKind.abandon for each of its jobs.  "arg" is a TargetJobs. */
static void
abandon_jobs(void *arg)
{
	const TargetJobs *target = arg;
	Remote *remote = remote_connect_writer(node_lookup(target->node));
	List *jobs = job_list_abandoned(&target->jobs);
	ListCell *cell;

	(void) remote_exec(remote, "SET lock_timeout = '" LOCK_TIMEOUT "'");
	foreach(cell, jobs)
	{
		const AbandonedJob *abandoned = lfirst(cell);
		Job job = {0};

		job.id = abandoned->id;
		job.id_text = int_text(abandoned->id);
		job.token = abandoned->token;
		job_find_kind(abandoned->kind)->abandon(&job, remote);
	}
}

/* Clean up one target in a subtransaction, and turn any error but a cancel into a warning. */
static void
try_to_abandon_jobs(TargetJobs *target)
{
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem cleanup", ALLOCSET_DEFAULT_SIZES);
	ErrorData *error = call_in_subtransaction(abandon_jobs, target, work);

	if (error != NULL)
	{
		char *ids = job_ids_text(&target->jobs);

		log_caught_error(error, "could not clean up after jobs %s on node \"%s\"",
						 ids, target->node);
		ereport(WARNING,
				(errcode(error->sqlerrcode),
				 errmsg("unfinished jobs %s may have left tables in schema tandem_meta "
						"on node \"%s\"",
						ids, target->node),
				 errdetail_internal("%s", error->message),
				 errhint("Drop them there. The comment on each names its job.")));
	}

	/* This closes the connection. */
	MemoryContextDelete(work);
}

/*
 * Clean up the targets of those of the jobs that are unfinished.  The jobs must not be running, and
 * the caller must have locked their rows so that nobody resumes them.
 */
void
job_cleanup_targets(const JobIdArray *jobs)
{
	List *kinds = NIL;
	List *targets;
	ListCell *cell;

	foreach(cell, job_kinds())
	{
		const JobKind *kind = lfirst(cell);

		if (kind->abandon != NULL)
			kinds = lappend(kinds, pstrdup(kind->name));
	}

	targets = job_group_unfinished_by_target(jobs, kinds);
	foreach(cell, targets)
		try_to_abandon_jobs(lfirst(cell));
}

/*
 * The node_drop_hook.  Clean up a node while it can still be reached, and unlink its shared tables
 * from its name.  The node "local" still exists after it is dropped, so it is left as it is.
 */
void
job_cleanup_dropped_node(const char *node)
{
	JobIdArray jobs;

	if (strcmp(node, LOCAL_NODE) == 0)
		return;
	jobs = job_lock_by_target(node);
	job_cleanup_targets(&jobs);
	shared_tables_forget_node(node);
}
