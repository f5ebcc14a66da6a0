/*-------------------------------------------------------------------------
 * autonomous.c
 *	  Run part of a call in a process of its own, so that it commits on its own.
 *
 * A slot or a publication stays whatever becomes of the caller's transaction, and
 * so must the rows that record them.  The process's notices and error come
 * back through a queue, as a parallel worker's do.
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
#include "base/catalog.h"
#include "base/text.h"
#include "job/job.h"
#include "node/blockers.h"
#include "stream/common/common.h"

PGDLLEXPORT void tandem_errand_main(Datum segment_handle);

#define QUEUE_BYTES 16384
#define LOCK_CHECK_MS 1000

#define MESSAGE_DONE 'Z'

/* It follows the queue in the segment. */
typedef struct Order
{
	Oid database;
	Oid role;
	int caller_pid;
	char errand[NAMEDATALEN]; /* the name of an exported function */
	char options[FLEXIBLE_ARRAY_MEMBER];
} Order;

void
tandem_errand_main(Datum segment_handle)
{
	dsm_segment *segment;
	shm_mq *queue;
	Order *order;
	List *pairs;
	List *options = NIL;

	pqsignal(SIGTERM, die);
	if ((segment = bgworker_attach_segment(segment_handle)) == NULL)
		return;
	queue = dsm_segment_address(segment);
	order = (Order *) ((char *) queue + QUEUE_BYTES);
	shm_mq_set_sender(queue, MyProc);
	pq_redirect_to_shm_mq(segment, shm_mq_attach(queue, segment, NULL));

	bgworker_connect(order->database, order->role);
	SetConfigOption("client_min_messages", "notice", PGC_USERSET, PGC_S_OVERRIDE);
	SetConfigOption("client_encoding", GetDatabaseEncodingName(), PGC_USERSET, PGC_S_OVERRIDE);
	blockers_caller_pid = order->caller_pid;

	pairs = array_parse(order->options);
	for (int i = 0; i < list_length(pairs); i += 2)
		options = options_add(options, list_nth(pairs, i), list_nth(pairs, i + 1));
	((AutonomousFunction) load_external_function("pg_tandem", order->errand, true, NULL))(options);
	pq_putemptymessage(MESSAGE_DONE);
}

/* Returns false after the last. */
static bool
relay_message(const char *data, Size length)
{
	StringInfoData message;
	ErrorData report;

	initStringInfo(&message);
	appendBinaryStringInfo(&message, data + 1, length - 1);
	if (*data == 'E' || *data == 'N')
	{
		pq_parse_errornotice(&message, &report);
		report.elevel = Min(report.elevel, ERROR);
		ThrowErrorData(&report);
	}
	return *data != MESSAGE_DONE;
}

static void
follow_errand(shm_mq_handle *queue, BackgroundWorkerHandle *handle)
{
	for (;;)
	{
		Size length;
		void *data;
		pid_t pid;
		shm_mq_result result = shm_mq_receive(queue, &length, &data, true);

		if (result == SHM_MQ_SUCCESS && !relay_message(data, length))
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
			catalog_query("SELECT WHERE pg_backend_pid() = ANY (pg_blocking_pids($1::int))", 1, int_text(pid))->count > 0)
			blockers_raise_self_deadlock("the call");
	}
}

/* "errand" names an exported function of type Errand.  This returns when that has, or raises its error. */
void
autonomous_run(const char *errand, List *options)
{
	char *text = options_text(options);
	dsm_segment *segment = dsm_create(QUEUE_BYTES + sizeof(Order) + strlen(text) + 1, 0);
	shm_mq *queue = shm_mq_create(dsm_segment_address(segment), QUEUE_BYTES);
	Order *order = (Order *) ((char *) queue + QUEUE_BYTES);
	BackgroundWorkerHandle *handle;

	*order = (Order) {.database = MyDatabaseId, .role = GetUserId(), .caller_pid = MyProcPid};
	strlcpy(order->errand, errand, sizeof(order->errand));
	memcpy(order->options, text, strlen(text) + 1);
	shm_mq_set_receiver(queue, MyProc);

	handle = bgworker_launch_or_error("tandem_errand_main", "pg_tandem call", segment);
	PG_ENSURE_ERROR_CLEANUP(bgworker_cancel_callback, PointerGetDatum(handle));
	{
		follow_errand(shm_mq_attach(queue, segment, handle), handle);
	}
	PG_END_ENSURE_ERROR_CLEANUP(bgworker_cancel_callback, PointerGetDatum(handle));
	bgworker_wait_for_stop(handle);
	dsm_detach(segment);
}
