/*-------------------------------------------------------------------------
 * main.c
 *	  A stream's worker process, and its first fiber, which follows the store.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/lock.h"
#include "storage/pmsignal.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "base/compat.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/job.h"
#include "node/blockers.h"
#include "stream/worker/runtime.h"

PGDLLEXPORT void tandem_stream_main(Datum unused);

#define CONTROL_INTERVAL_MS 200
#define HURRY_MS 200
#define FIRST_DELAY_MS 100
#define LONGEST_DELAY_MS 3000

/* DROP DATABASE gives up on a process after five seconds. */
#define OUTLAST_DROP_MS 10000
#define OUTLAST_POLL_MS 20

Runtime runtime;

static volatile sig_atomic_t poked = false;

/* The columns of the query in follow_destinations(). */
enum
{
	ROW_ID,
	ROW_TARGET,
	ROW_TOKEN,
	ROW_CAPTURE,
	ROW_GENERATION,
	ROW_STATE,
	ROW_POSITION,
	ROW_MODE,
	ROW_MAX_CHANGES,
	ROW_MAX_BYTES,
	ROW_SPLIT_TRANSACTIONS,
	ROW_GATE_JOB,
	ROW_GATE,
	ROW_GATE_SNAPSHOT,
	ROW_JOB,
	ROW_ROUTING_VERSION,
	ROW_REQUEST,
	ROW_WAITING,
	ROW_MERGE_WITHIN,
	ROW_RESYNCS_ITSELF,
	ROW_BEHIND_SINCE
};

/*
 * Run a function in memory of its own, which takes its connections with it.
 * Returns its error, or NULL.
 */
ErrorData *
run_guarded(void (*function)(void *arg), void *arg, bool *interrupted)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext work = AllocSetContextCreate(caller, "pg_tandem work", ALLOCSET_DEFAULT_SIZES);
	ErrorData *volatile error = NULL;

	PG_TRY();
	{
		MemoryContextSwitchTo(work);
		function(arg);
	}
	PG_CATCH();
	{
		error = bgworker_catch_error(caller);
		shared_remote_release_after_error(runtime.source);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
	*interrupted = fiber_consume_interrupt();
	return error;
}

static void
sleep_for(void *milliseconds)
{
	sleep_interruptibly(*(long *) milliseconds);
}

/* Sleep outside run_guarded().  An interrupt cuts it short. */
void
rest(long milliseconds)
{
	bool interrupted;

	(void) run_guarded(sleep_for, &milliseconds, &interrupted);
}

long
next_delay(long delay)
{
	return Min(Max(2 * delay, FIRST_DELAY_MS), LONGEST_DELAY_MS);
}

/* Captures and destinations are freed by their fibers, with the context that this makes current. */
static void *
allocate_alone(Size size)
{
	MemoryContextSwitchTo(AllocSetContextCreate(TopMemoryContext, "pg_tandem runtime", ALLOCSET_SMALL_SIZES));
	return palloc0(size);
}

static List *
append_for_good(List *list, void *item)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	list = lappend(list, item);
	MemoryContextSwitchTo(caller);
	return list;
}

static bool
has_row(const CatalogResult *rows, const char *id)
{
	for (int row = 0; row < rows->count; row++)
		if (strcmp(rows->values[row][0], id) == 0)
			return true;
	return false;
}

static Capture *
find_capture(const char *id)
{
	ListCell *cell;

	foreach(cell, runtime.captures)
		if (strcmp(((Capture *) lfirst(cell))->id, id) == 0)
			return lfirst(cell);
	return NULL;
}

static CatalogResult *
start_captures(void)
{
	CatalogResult *rows = catalog_query("SELECT capture_id, slot, is_clone FROM tandem.capture c WHERE stream_id = $1::bigint"
										" AND (NOT is_clone OR EXISTS (SELECT FROM tandem.destination d WHERE d.capture_id = c.capture_id)) ORDER BY 1",
										1, runtime.stream_id);

	for (int row = 0; row < rows->count; row++)
	{
		MemoryContext caller = CurrentMemoryContext;
		Capture *capture;

		if (find_capture(rows->values[row][0]) != NULL)
			continue;
		capture = allocate_alone(sizeof(Capture));
		capture->id = pstrdup(rows->values[row][0]);
		capture->slot = pstrdup(rows->values[row][1]);
		capture->is_clone = *rows->values[row][2] == 't';
		capture->fiber = fiber_start(capture_main, capture);
		MemoryContextSwitchTo(caller);
		runtime.captures = append_for_good(runtime.captures, capture);
	}
	return rows;
}

static Destination *
find_or_start_destination(char **row)
{
	MemoryContext caller = CurrentMemoryContext;
	Destination *destination;
	ListCell *cell;

	foreach(cell, runtime.destinations)
		if (strcmp(((Destination *) lfirst(cell))->id, row[ROW_ID]) == 0)
			return lfirst(cell);

	destination = allocate_alone(sizeof(Destination));
	destination->id = pstrdup(row[ROW_ID]);
	destination->target = pstrdup(row[ROW_TARGET]);
	destination->token = pstrdup(row[ROW_TOKEN]);
	destination->behind_since = text_to_int(row[ROW_BEHIND_SINCE]);
	destination->cursor.fiber = destination->fiber = fiber_start(destination_main, destination);
	destination->cursor.parked = true;
	MemoryContextSwitchTo(caller);
	runtime.destinations = append_for_good(runtime.destinations, destination);
	return destination;
}

static void
follow_destination(Destination *destination, char **row)
{
	bool gated = row[ROW_GATE_JOB] != NULL && job_is_alive(text_to_int(row[ROW_GATE_JOB]));
	XLogRecPtr gate = text_to_lsn(row[ROW_GATE]);

	if (gated != destination->gated || gate != destination->gate)
		fiber_wake(destination->fiber);
	destination->gated = gated;
	destination->gate = gate;
	strlcpy(destination->gate_snapshot, row[ROW_GATE_SNAPSHOT], sizeof(destination->gate_snapshot));
	destination->job_id = text_to_int(row[ROW_JOB]);
	destination->request = row[ROW_REQUEST] == NULL ? MOVE_NONE : (strcmp(row[ROW_REQUEST], "split") == 0 ? MOVE_SPLIT : MOVE_MERGE);
	destination->waits_to_split = row[ROW_WAITING] != NULL;
	destination->merge_within_ms = text_to_int(row[ROW_MERGE_WITHIN]);
	destination->resyncs_itself = *row[ROW_RESYNCS_ITSELF] == 't';
	if (destination->cached.generation != 0 && strcmp(destination->routing_version, row[ROW_ROUTING_VERSION]) != 0)
	{
		destination_restart(destination);
		fiber_wake(runtime.lookout);
	}
	strlcpy(destination->routing_version, row[ROW_ROUTING_VERSION], sizeof(destination->routing_version));
	if (destination->cached.generation == text_to_int(row[ROW_GENERATION]))
		return;

	/* The store's position may lag behind ours, but it also says when ours is void. */
	destination->reported_position = text_to_lsn(row[ROW_POSITION]);
	destination->position = row[ROW_POSITION] == NULL ? InvalidXLogRecPtr : Max(destination->position, destination->reported_position);
	if (destination->cached.generation != 0)
		destination_restart(destination);
	destination->cached.generation = text_to_int(row[ROW_GENERATION]);
	destination->capture = find_capture(row[ROW_CAPTURE]);
	destination->cached.state = destination_state_parse(row[ROW_STATE], row[ROW_JOB] != NULL, row[ROW_POSITION] != NULL);
	destination->use_sets = strcmp(row[ROW_MODE], "set") == 0;
	destination->max_changes = text_to_int(row[ROW_MAX_CHANGES]);
	destination->max_bytes = text_to_int(row[ROW_MAX_BYTES]);
	destination->split_transactions = *row[ROW_SPLIT_TRANSACTIONS] == 't';
}

/* Bring the fibers in line with the store.  It does not wait. */
void
follow_destinations(void)
{
	CatalogResult *rows = catalog_query("SELECT destination_id, target, d.token, capture_id, generation, state, position,"
										"  coalesce(d.mode, s.mode), coalesce(d.max_changes, s.max_changes), coalesce(d.max_bytes, s.max_bytes),"
										"  coalesce(d.split_transactions, s.split_transactions), gate_job, gate, coalesce(gate_snapshot, ''), job_id, r.version,"
										"  request, waiting, coalesce((1000 * extract(epoch FROM d.merge_within))::bigint, -1), resyncs_itself,"
										"  (1000000 * extract(epoch FROM behind_since - timestamptz '2000-01-01 UTC'))::bigint"
										" FROM tandem.destination d JOIN tandem.stream s USING (stream_id)"
										" JOIN tandem.destination_routing r USING (destination_id) WHERE stream_id = $1::bigint",
										1, runtime.stream_id);
	CatalogResult *captures = start_captures();
	ListCell *cell;

	for (int row = 0; row < rows->count; row++)
		if (has_row(captures, rows->values[row][ROW_CAPTURE]))
			follow_destination(find_or_start_destination(rows->values[row]), rows->values[row]);
	foreach(cell, runtime.destinations)
	{
		Destination *destination = lfirst(cell);

		/* One that was dropped between the two queries must not outlast its clone. */
		if (has_row(rows, destination->id) && has_row(captures, destination->capture->id))
			continue;
		destination->retired = true;
		destination_restart(destination);
		runtime.retiring++;
		runtime.destinations = foreach_delete_current(runtime.destinations, cell);
	}
	foreach(cell, runtime.captures)
	{
		Capture *capture = lfirst(cell);

		if (has_row(captures, capture->id))
			continue;
		capture->retired = true;
		fiber_interrupt(capture->fiber);
		runtime.captures = foreach_delete_current(runtime.captures, cell);
	}
}

/*
 * A slot may move up to the lowest claim of its destinations.  One that is
 * not in the store yet will start beyond what has been received, as no fiber has
 * run since the store was read.
 */
static void
allow_confirmation(Capture *capture)
{
	XLogRecPtr lowest = capture->log != NULL ? capture->log->received : capture->confirm;
	ListCell *cell;

	foreach(cell, runtime.destinations)
	{
		Destination *destination = lfirst(cell);

		if (destination->capture == capture && !state_needs_resync(destination->cached.state))
			lowest = Min(lowest, destination_claim(destination));
	}
	capture->confirm = capture->held ? capture->confirmed : Max(lowest, capture->confirmed);
	if (capture->confirm > capture->confirmed || capture->log == NULL)
		fiber_wake(capture->fiber);
}

/* A call is told that its change is in force once every destination that it concerns has begun afresh. */
static void
acknowledge(int64 version)
{
	static int64 acknowledged = 0;
	ListCell *cell;

	foreach(cell, runtime.destinations)
		if (((Destination *) lfirst(cell))->restarts)
			return;
	if (version == acknowledged || runtime.retiring > 0)
		return;
	(void) catalog_query("UPDATE tandem.stream SET seen_version = $2::bigint WHERE stream_id = $1::bigint", 2, runtime.stream_id, int_text(version));
	acknowledged = version;
}

static void
hurry(void)
{
	ListCell *cell;

	fiber_wake(runtime.balancer);
	runtime.hurry_until = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), HURRY_MS);
	foreach(cell, runtime.destinations)
	{
		((Destination *) lfirst(cell))->position_wanted = true;
		fiber_wake(((Destination *) lfirst(cell))->fiber);
	}
}

/* The worker that the postmaster starts in our place waits until the danger is over. */
static void
leave_for_subscribers(void)
{
	static TimestampTz checked_at = 0;

	if (!TimestampDifferenceExceeds(checked_at, GetCurrentTimestamp(), CONTROL_INTERVAL_MS / 2))
		return;
	checked_at = GetCurrentTimestamp();
	if (!stream_endangers_subscribers())
		return;
	ereport(LOG,
			(errmsg("pg_tandem stream \"%s\" stops: a publication includes the tables of pg_tandem",
					runtime.stream->name)));
	proc_exit(1);
}

static void
control_main(void *arg)
{
	MemoryContext turns[] = {AllocSetContextCreate(CurrentMemoryContext, "pg_tandem control", ALLOCSET_DEFAULT_SIZES),
							 AllocSetContextCreate(CurrentMemoryContext, "pg_tandem control", ALLOCSET_DEFAULT_SIZES)};
	ListCell *cell;

	for (int turn = 0;; turn = !turn)
	{
		Stream *stream;

		MemoryContextReset(turns[turn]);
		MemoryContextSwitchTo(turns[turn]);
		stream = stream_find_by_id(text_to_int(runtime.stream_id));
		if (stream == NULL || !stream->ready)
			return;
		if (stream->version != runtime.stream->version)
			fiber_wake(runtime.lookout);
		runtime.stream = stream;
		leave_for_subscribers();

		follow_destinations();
		foreach(cell, runtime.captures)
			allow_confirmation(lfirst(cell));
		foreach(cell, runtime.destinations)
		{
			destination_report(lfirst(cell));
			witness_tend(lfirst(cell));
		}
		buffers_tend();
		acknowledge(stream->version);
		if (poked)
		{
			poked = false;
			hurry();
		}
		(void) wait_for_event(PGINVALID_SOCKET, 0, CONTROL_INTERVAL_MS);
	}
}

static void
handle_poke(SIGNAL_ARGS)
{
	poked = true;
	fibers_signal();
}

/* Were we to end with an error, the postmaster would start us for ever in a database or as a role that is gone. */
static void
leave_if_gone(ErrorData *error)
{
	if (error->elevel == FATAL && (error->sqlerrcode == ERRCODE_UNDEFINED_DATABASE || error->sqlerrcode == ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION))
		proc_exit(0);
}

/*
 * DROP DATABASE WITH (FORCE) ends us, and would leave the stream's slot on its source.  It fails
 * if we are still there when it has waited, so we stay for as long as it holds its lock.
 * A successor queues for that lock meanwhile, and so is there before the next attempt.
 */
static void
outlast_drop_database(int code, Datum arg)
{
	LOCKTAG tag;

	catalog_abort();
	SET_LOCKTAG_OBJECT(tag, InvalidOid, DatabaseRelationId, MyDatabaseId, 0);
	for (int waited = 0; code != 0 && waited < OUTLAST_DROP_MS && PostmasterIsAlive();
		 waited += OUTLAST_POLL_MS)
	{
		if (LockAcquire(&tag, AccessShareLock, true, true) != LOCKACQUIRE_NOT_AVAIL)
		{
			/* Nothing else would release a session lock of this kind. */
			(void) LockRelease(&tag, AccessShareLock, true);
			return;
		}
		if (waited == 0)
		{
			ereport(LOG,
					(errmsg("pg_tandem keeps its database from being dropped while it has streams"),
					 errhint("Use tandem.drop_stream() first.")));
			stream_start_successor(text_to_int(runtime.stream_id));
		}
		pg_usleep(OUTLAST_POLL_MS * 1000L);
	}
}

void
tandem_stream_main(Datum unused)
{
	emit_log_hook_type other_hook = emit_log_hook;
	char *more;
	Oid database = strtoul(MyBgworkerEntry->bgw_extra, &more, 10);
	Oid role = strtoul(more, &more, 10);

	pqsignal(SIGINT, die);
	pqsignal(SIGTERM, die);
	pqsignal(SIGUSR2, handle_poke);
	BackgroundWorkerUnblockSignals();
	emit_log_hook = leave_if_gone;
	bgworker_connect(database, role);
	emit_log_hook = other_hook;

	runtime.stream_id = int_text(text_to_int(more));
	before_shmem_exit(outlast_drop_database, 0);
	if (!startup_claim_stream(runtime.stream_id) ||
		(runtime.stream = stream_find_by_id(text_to_int(runtime.stream_id))) == NULL)
		return;

	/* The fibers' stacks are made for this depth, so no reload may raise it. */
	SetConfigOption("max_stack_depth", int_text(max_stack_depth), PGC_SUSET, PGC_S_OVERRIDE);

	/* The store only mirrors the targets.  What must last is followed by catalog_flush(). */
	SetConfigOption("synchronous_commit", "off", PGC_SUSET, PGC_S_OVERRIDE);
	(void) catalog_query("UPDATE tandem.stream SET pid = pg_backend_pid(), started_at = clock_timestamp() WHERE stream_id = $1::bigint",
						 1, runtime.stream_id);
	remote_application_name = stream_application_name(runtime.stream);
	SetConfigOption("application_name", remote_application_name, PGC_USERSET, PGC_S_OVERRIDE);
	blockers_hook = destination_note_blockers;

	runtime.source = shared_remote_create(runtime.stream->source);
	runtime.control = fiber_start(control_main, NULL);
	runtime.lookout = fiber_start(lookout_main, NULL);
	runtime.loader = fiber_start(loader_main, NULL);
	runtime.balancer = fiber_start(balancer_main, NULL);
	fiber_run_scheduler();
}
