/*-------------------------------------------------------------------------
 * connections.c
 *	  Set up a job's connections to its nodes, and look after those of the coordinator.
 *
 * The coordinator's two connections are those of its Preflight.  They hold the job's snapshots and
 * locks, and are idle while the workers work.  A snapshot that is lost with its connection cannot
 * be regained, and fails the job.  A connection without one is made again when it is next needed.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/compat.h"
#include "job/catalog.h"
#include "node/blockers.h"
#include "node/silence.h"
#include "node/snapshot.h"

#define CONNECTION_CHECK_INTERVAL_MS 1000

/* The job that this coordinator or worker serves. */
static Job *attached_job = NULL;

/* The same job in a coordinator, and NULL in a worker. */
static Job *coordinated_job = NULL;

/*
 * Return the application_name of the job's processes and connections.  It has a part of the token,
 * because a node may also serve jobs of other databases, with the same ids.
 */
char *
job_application_name(const Job *job)
{
	return psprintf("pg_tandem job %s (%.8s)", job->id_text, job->token);
}

/*
 * The blockers_hook of a job's processes.  Record whom a connection is waiting for, so that a
 * session which waits for the job can print that, and can tell if it is itself in the way.
 */
static void
record_blockers(const Remote *remote, const char *who, List *local_pids)
{
	if (local_pids != NIL)
		job_record_blockers(attached_job->id, local_pids);
	job_add_message(attached_job, NOTICE,
					psprintf("waiting on node \"%s\" for %s", remote->node->name, who), NULL);
}

/*
 * Make this process, and the connections that it opens from now on, known as the job's.  The job
 * and the current memory context must last as long as it opens connections.
 */
void
job_attach_process(Job *job)
{
	attached_job = job;
	blockers_hook = record_blockers;
	remote_application_name = job_application_name(job);
	SetConfigOption("application_name", remote_application_name, PGC_USERSET, PGC_S_OVERRIDE);
}

/*
 * Make all later connections of this process go to the servers that the coordinator has reached.
 * A node may list several hosts.  Another of them would not have this run's snapshot, and might not
 * have its commits.
 */
void
job_pin_endpoints(Job *job, const char *source_endpoint, const char *target_endpoint)
{
	job->source_endpoint = source_endpoint;
	job->target_endpoint = target_endpoint;
	job->source = node_at_endpoint(job->source, source_endpoint);
	job->target = node_at_endpoint(job->target, target_endpoint);
}

/*
 * Does an idle connection still work?  It takes a round trip to find out, because a network may
 * have failed without closing the socket.
 */
static bool
connection_responds(Remote *remote)
{
	return remote_is_usable(remote) && !remote_failed(remote_try(remote, ""));
}

static void
log_reconnection(const Job *job, const NodeInfo *node)
{
	ereport(LOG_SERVER_ONLY,
			(errmsg_internal("pg_tandem job %s has no working connection to node \"%s\", "
							 "and reconnects",
							 job->id_text, node->name)));
}

/*
 * Return the coordinator's connection to the target, which is made again if it was lost while idle.
 * Each call costs a round trip, and may close the connection that an earlier call returned.
 */
Remote *
job_target_connection(Job *job)
{
	Preflight *preflight = job->preflight;

	if (!connection_responds(preflight->target))
	{
		/* The new connection must live as long as the old one would have. */
		MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(preflight));
		int lost_pid = preflight->target->pid;

		log_reconnection(job, job->target);
		remote_close(preflight->target);
		preflight->target = job->kind->writes ? remote_connect_writer(job->target)
											  : remote_connect_target(job->target);
		MemoryContextSwitchTo(caller);

		/* If only the network failed, the old session still holds the locks that we need. */
		remote_terminate_lost_session(preflight->target, lost_pid);
		if (job->relock_target != NULL)
			job->relock_target(job);
	}
	return preflight->target;
}

/*
 * Likewise return the coordinator's connection to the source.  The snapshot must have been
 * released.  A new connection belongs to the current memory context.
 */
Remote *
job_source_connection(Job *job)
{
	Preflight *preflight = job->preflight;

	Assert(job->snapshot == NULL);
	if (!connection_responds(preflight->source))
	{
		log_reconnection(job, job->source);
		remote_close(preflight->source);
		preflight->source = remote_connect(job->source);
	}
	return preflight->source;
}

/*
 * End the transactions that hold the job's snapshots and table locks, so that they no longer hold
 * up VACUUM and DDL on the nodes.  Failures are ignored, since a lost connection holds nothing.
 */
void
job_release_snapshot(Job *job)
{
	if (job->snapshot != NULL)
		(void) remote_try(job->preflight->source, "COMMIT");
	if (job->target_snapshot != NULL)
		(void) remote_try(job->preflight->target, "COMMIT");
	job->snapshot = job->target_snapshot = NULL;
	ereport(DEBUG1, (errmsg_internal("pg_tandem job %s has released its snapshots", job->id_text)));
}

/*
 * Raise an error if a connection that holds one of the job's snapshots has been lost.  Only the
 * coordinator may call this, because only it has those connections.
 */
void
job_check_snapshots(Job *job)
{
	if (job->snapshot != NULL && !remote_is_usable(job->preflight->source))
		snapshot_raise_lost(job->preflight->source);
	if (job->target_snapshot != NULL && !remote_is_usable(job->preflight->target))
		snapshot_raise_lost(job->preflight->target);
}

/*
 * Warn if a statement on the source is waiting for the job's table locks.  The application's
 * statements queue behind such DDL, so the user needs to know whom to cancel.
 */
static void
warn_of_blocked_sessions(Job *job)
{
	Remote *source = job->preflight->source;
	char *waiter;

	if (job->snapshot == NULL || PQtransactionStatus(source->conn) != PQTRANS_INTRANS ||
		!remote_is_usable(source))
		return;
	waiter = blockers_describe_waiter(source);
	if (waiter != NULL)
		job_add_message(
			job, WARNING, psprintf("the job holds up node \"%s\": %s", job->source->name, waiter),
			"Statements on that table queue behind it. Cancel that statement, or the job.");
}

/*
 * If the connection that held the job's locks on the target has been lost, connect and take them
 * again.  A target that is down is no error here.  The tasks retry for a while, and they decide
 * when to give up.
 */
static void
restore_target_locks(Job *job)
{
	Remote *target = job->preflight->target;
	Remote *probe;

	if (job->relock_target == NULL || job->target_snapshot != NULL || target->conn == NULL ||
		PQtransactionStatus(target->conn) == PQTRANS_ACTIVE || remote_is_usable(target))
		return;
	probe = remote_connect_probe(target, false, NULL);
	if (probe == NULL)
		return;
	remote_close(probe);
	(void) job_target_connection(job);
}

/*
 * Do the periodic checks of the coordinator's connections, unless they were done recently.  In a
 * worker this does nothing.
 *
 * This is called wherever a coordinator spends time, even while it waits for one of these very
 * connections.  Each check therefore skips a connection that is in the middle of a statement.
 */
void
job_check_connections(void)
{
	static TimestampTz checked_at = 0;
	MemoryContext caller;

	if (coordinated_job == NULL || coordinated_job->preflight == NULL)
		return;
	if (!TimestampDifferenceExceeds(checked_at, GetCurrentTimestamp(),
									CONNECTION_CHECK_INTERVAL_MS))
		return;
	checked_at = GetCurrentTimestamp();

	caller = MemoryContextSwitchTo(AllocSetContextCreate(
		CurrentMemoryContext, "pg_tandem connection checks", ALLOCSET_SMALL_SIZES));
	warn_of_blocked_sessions(coordinated_job);
	restore_target_locks(coordinated_job);
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}

/*
 * In a coordinator, turn on job_check_connections(), and have it called during long remote waits.
 * NULL turns it off.
 */
void
job_enable_connection_checks(Job *job)
{
	coordinated_job = job;
	long_wait_hook = job_check_connections;
}
