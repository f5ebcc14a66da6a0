/*-------------------------------------------------------------------------
 * autonomous.c
 *	  Run part of a command in a process of its own, so that it commits on its own.
 *
 * The calling backend puts the name of a function and its arguments in a dynamic
 * shared memory segment, and starts a background worker that calls the function as
 * the same role.  The worker's notices and its error come back through a message
 * queue in that segment, as a parallel worker's do, and the backend raises them
 * again.
 *
 * The function runs outside any transaction, so each statement on the extension's
 * catalog commits at once unless it uses catalog_begin().  It does not see what the
 * caller's transaction has not committed.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "libpq/pqformat.h"
#include "libpq/pqmq.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"

#include "base/compat.h"
#include "base/text.h"
#include "job/catalog.h"
#include "node/blockers.h"

PGDLLEXPORT void tandem_autonomous_main(Datum segment_handle);

#define ENTRY_POINT "tandem_autonomous_main"
#define PROCESS_TYPE "pg_tandem call"

#define QUEUE_BYTES 16384
#define LOCK_CHECK_MS 1000

/* The type of the message that has the function's result. */
#define MESSAGE_RESULT 'D'

/* The type of the last message, which says that the function has returned. */
#define MESSAGE_DONE 'Z'

/* The second half of a command.  Its arguments are a list as options_add() makes it. */
typedef void (*AutonomousFunction)(List *options);

/* What the background process is to do.  This follows the queue in the segment. */
typedef struct AutonomousRequest
{
	Oid database;
	Oid role;
	int caller_pid;
	char function[NAMEDATALEN];			 /* the name of an exported AutonomousFunction */
	char options[FLEXIBLE_ARRAY_MEMBER]; /* as options_text() writes them */
} AutonomousRequest;

static AutonomousRequest *
segment_request(dsm_segment *segment)
{
	return (AutonomousRequest *) ((char *) dsm_segment_address(segment) + QUEUE_BYTES);
}

/* Entry point of the background process. */
void
tandem_autonomous_main(Datum segment_handle)
{
	dsm_segment *segment;
	shm_mq *queue;
	AutonomousRequest *request;
	AutonomousFunction function;
	List *pairs;
	List *options = NIL;

	pqsignal(SIGTERM, die);
	if ((segment = bgworker_attach_segment(segment_handle)) == NULL)
		return;
	queue = dsm_segment_address(segment);
	request = segment_request(segment);
	shm_mq_set_sender(queue, MyProc);
	pq_redirect_to_shm_mq(segment, shm_mq_attach(queue, segment, NULL));

	/* The caller filters our messages by its own settings, and converts them for its client. */
	bgworker_connect(request->database, request->role);
	SetConfigOption("client_min_messages", "notice", PGC_USERSET, PGC_S_OVERRIDE);
	SetConfigOption("client_encoding", GetDatabaseEncodingName(), PGC_USERSET, PGC_S_OVERRIDE);
	blockers_caller_pid = request->caller_pid;

	pairs = array_parse(request->options);
	for (int i = 0; i < list_length(pairs); i += 2)
		options = options_add(options, list_nth(pairs, i), list_nth(pairs, i + 1));
	elog(DEBUG1, "pg_tandem is running %s() for process %d", request->function,
		 request->caller_pid);
	function =
		(AutonomousFunction) load_external_function("pg_tandem", request->function, true, NULL);
	function(options);
	pq_putemptymessage(MESSAGE_DONE);
}

/* In the background process, give autonomous_run_for_result() a string to return. */
void
autonomous_return(const char *result)
{
	pq_puttextmessage(MESSAGE_RESULT, result);
}

/*
 * Raise a notice or an error of the background process in this backend, or store its result.
 * Returns false if the message is the last one.
 */
static bool
relay_message(const char *data, Size length, char **returned)
{
	StringInfoData message;
	ErrorData report;

	initStringInfo(&message);
	appendBinaryStringInfo(&message, data + 1, length - 1);
	if (*data == 'E' || *data == 'N')
	{
		/* A FATAL error of that process must not end the caller's session. */
		pq_parse_errornotice(&message, &report);
		report.elevel = Min(report.elevel, ERROR);
		ThrowErrorData(&report);
	}
	else if (*data == MESSAGE_RESULT)
		*returned = message.data;
	return *data != MESSAGE_DONE;
}

/*
 * Relay the messages of the background process until it is done.  If it waits for a lock that our
 * own transaction holds, the server sees no deadlock, so we check for that and raise an error.
 */
static void
wait_for_completion(shm_mq_handle *queue, BackgroundWorkerHandle *handle, char **returned)
{
	for (;;)
	{
		Size length;
		void *data;
		pid_t pid;
		shm_mq_result result = shm_mq_receive(queue, &length, &data, true);

		if (result == SHM_MQ_SUCCESS && !relay_message(data, length, returned))
			return;
		if (result == SHM_MQ_DETACHED)
			ereport(ERROR,
					(errcode(ERRCODE_OPERATOR_INTERVENTION),
					 errmsg("the background process of the call ended before it was done"),
					 errhint("The server log has the cause. Call again.")));
		if (result != SHM_MQ_WOULD_BLOCK)
			continue;
		wait_for_latch(LOCK_CHECK_MS);
		if (GetBackgroundWorkerPid(handle, &pid) == BGWH_STARTED &&
			job_is_blocked_by_session(0, pid, DT_NOEND))
			blockers_raise_self_deadlock("the call");
	}
}

/* Do what autonomous_run() does.  If "needs_slot" is not set, return false if none is free. */
static bool
run_in_background(const char *function, List *options, bool needs_slot, char **returned)
{
	char *text = options_text(options);
	Size text_size = strlen(text) + 1;
	dsm_segment *segment = dsm_create(QUEUE_BYTES + sizeof(AutonomousRequest) + text_size, 0);
	shm_mq *queue = shm_mq_create(dsm_segment_address(segment), QUEUE_BYTES);
	AutonomousRequest *request = segment_request(segment);
	BackgroundWorkerHandle *handle;

	request->database = MyDatabaseId;
	request->role = GetUserId();
	request->caller_pid = MyProcPid;
	strlcpy(request->function, function, sizeof(request->function));
	memcpy(request->options, text, text_size);
	shm_mq_set_receiver(queue, MyProc);

	handle = needs_slot ? bgworker_launch_or_error(ENTRY_POINT, PROCESS_TYPE, segment)
						: bgworker_launch(ENTRY_POINT, PROCESS_TYPE, PROCESS_TYPE, segment, 0);
	if (handle == NULL)
	{
		dsm_detach(segment);
		return false;
	}
	PG_ENSURE_ERROR_CLEANUP(bgworker_cancel_callback, PointerGetDatum(handle));
	{
		wait_for_completion(shm_mq_attach(queue, segment, handle), handle, returned);
	}
	PG_END_ENSURE_ERROR_CLEANUP(bgworker_cancel_callback, PointerGetDatum(handle));
	bgworker_wait_for_stop(handle);
	dsm_detach(segment);
	return true;
}

/*
 * Call the exported AutonomousFunction of this name in a background process, and wait for it.  Its
 * error, if any, is raised here.  If this backend is cancelled or fails meanwhile, that process is
 * cancelled too, but whatever it has committed stays.
 */
void
autonomous_run(const char *function, List *options)
{
	(void) autonomous_run_for_result(function, options);
}

/* Likewise, and return what the function has given to autonomous_return(), or NULL. */
char *
autonomous_run_for_result(const char *function, List *options)
{
	char *returned = NULL;

	(void) run_in_background(function, options, true, &returned);
	return returned;
}

/* Like autonomous_run(), but return false if the server has no background worker slot free. */
bool
autonomous_try_run(const char *function, List *options)
{
	char *returned;

	return run_in_background(function, options, false, &returned);
}
