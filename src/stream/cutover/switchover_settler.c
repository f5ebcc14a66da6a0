/*-------------------------------------------------------------------------
 * switchover_settler.c
 *	  The background worker that settles a switchover whose call could not.
 *
 * The call holds a session lock for its stream, and launches the settler before it
 * changes the source.  The settler waits for that lock, so it takes over at once,
 * however the call's process ends.  The postmaster starts it again after a crash, and
 * the stream's worker does after a restart of the server.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"

#include "base/advisory_lock.h"
#include "stream/cutover/cutover.h"
#include "stream/cutover/switchover.h"

PGDLLEXPORT void tandem_settler_main(Datum unused);

#define RETRY_MS 500

/* The call waits for so many polls for the lock, and again for a free background worker slot. */
#define POLLS 100
#define POLL_MS 20

/*
 * Become the one process that switches a stream over, until it exits, or raise an error.  The
 * settler of an earlier call may have the lock for a moment, to see that nothing is left.
 */
void
switchover_lock(const Stream *stream)
{
	LOCKTAG tag = advisory_lock_tag(stream->id, SWITCHOVER_LOCK);

	for (int polls = 0; polls < POLLS; polls++)
	{
		bool is_ours = LockAcquire(&tag, ExclusiveLock, true, true) != LOCKACQUIRE_NOT_AVAIL;

		stream_refuse_if_switching(stream);
		if (is_ours)
			return;
		sleep_interruptibly(POLL_MS);
	}
	ereport(ERROR,
			(errcode(ERRCODE_OBJECT_IN_USE),
			 errmsg("stream \"%s\" is in use by a switchover", stream->name),
			 errhint("Wait for the other call to end.")));
}

/* Return how many background workers could start, if no query were running in parallel. */
static int
count_free_slots(void)
{
	int count = max_worker_processes;

	for (uint32 i = 0; i < ProcGlobal->allProcCount; i++)
	{
		int pid = ProcGlobal->allProcs[i].pid;
		const char *type = pid > 0 ? GetBackgroundWorkerTypeByPid(pid) : NULL;

		if (type != NULL && strcmp(type, "parallel worker") != 0)
			count--;
	}
	return count;
}

static void
raise_too_few_slots(int needed)
{
	ereport(ERROR,
			(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			 errmsg("too few background worker slots are free for a switchover"),
			 errdetail("It needs %d more, and the server has %d in all.", needed,
					   max_worker_processes),
			 errhint("Wait for jobs to end, or raise max_worker_processes.")));
}

/* Raise an error unless so many background workers can start.  Others may be about to exit. */
void
switchover_require_worker_slots(int needed)
{
	for (int polls = 0; polls < POLLS; polls++)
	{
		if (count_free_slots() >= needed)
			return;
		sleep_interruptibly(POLL_MS);
	}
	raise_too_few_slots(needed);
}

/* Launch the settler, or raise an error.  The slot of a job may be about to come free. */
void
switchover_launch_settler(const Stream *stream)
{
	for (int polls = 0; polls < POLLS; polls++)
	{
		if (stream_process_launch("tandem_settler_main", "pg_tandem switchover", stream->id,
								  GetUserId()))
			return;
		sleep_interruptibly(POLL_MS);
	}
	raise_too_few_slots(1);
}

/* Launch a settler if a stream has a switchover that is not settled.  The stream's owner calls. */
void
switchover_launch_settler_if_needed(int64 stream_id)
{
	Stream *stream = stream_find_by_id(stream_id);
	SwitchoverRecord record;

	if (stream != NULL && switchover_read(stream, &record))
		switchover_launch_settler(stream);
}

/* Log how a switchover was settled.  Its caller has not been told. */
static void
log_outcome(const Settlement *settlement)
{
	const SwitchoverRecord *record = settlement->record;
	const char *warning = NULL;

	ereport(LOG,
			(errmsg("pg_tandem has %s the switchover of stream \"%s\" to node \"%s\"",
					record->step == STEP_FINISHING ? "finished" : "undone", record->stream->name,
					record->target)));
	if (record->step != STEP_FINISHING && record->pooler != NULL)
		warning = switchover_describe_pooler(
			record, server_address_read(settlement->source),
			server_address_read(remote_connect(node_lookup_in_xact(record->target))));
	if (warning != NULL)
		ereport(WARNING,
				(errmsg("pooler \"%s\" does not lead to node \"%s\"", record->pooler,
						record->stream->source),
				 errdetail_internal("%s", warning)));
}

/* Make one attempt, if there is anything to settle.  Returns false if another must follow. */
static bool
take_turn(int64 stream_id)
{
	Stream *stream = database_has_extension() ? stream_find_by_id(stream_id) : NULL;
	SwitchoverRecord record;
	Settlement settlement = {.record = &record, .is_late = true};
	ErrorData *error;

	if (stream == NULL || !stream->belongs_here || !switchover_read(stream, &record))
		return true;
	if ((error = switchover_try_to_settle(&settlement)) == NULL)
		log_outcome(&settlement);
	else
		log_recurring_error(error, psprintf("could not settle the switchover of stream \"%s\", "
											"and will retry",
											stream->name));
	return error == NULL;
}

/* The settler's entry point. */
void
tandem_settler_main(Datum unused)
{
	MemoryContext turn;
	int64 stream_id;
	LOCKTAG settler;
	LOCKTAG switchover;

	pqsignal(SIGINT, die);
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	stream_id = stream_process_connect();
	settler = advisory_lock_tag(stream_id, SETTLER_LOCK);
	switchover = advisory_lock_tag(stream_id, SWITCHOVER_LOCK);
	if (LockAcquire(&settler, ExclusiveLock, true, true) == LOCKACQUIRE_NOT_AVAIL)
		return;
	(void) LockAcquire(&switchover, ExclusiveLock, true, false);

	turn = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem turn", ALLOCSET_DEFAULT_SIZES);
	MemoryContextSwitchTo(turn);
	while (!take_turn(stream_id))
	{
		MemoryContextReset(turn);
		sleep_interruptibly(RETRY_MS);
	}

	/* This goes first, or the settler of the next call could take us for its stand-in, and exit. */
	(void) LockRelease(&settler, ExclusiveLock, true);
}
