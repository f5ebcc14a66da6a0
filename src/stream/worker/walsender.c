/*-------------------------------------------------------------------------
 * walsender.c
 *	  Receive a slot's changes from the source's walsender.
 *
 * This is the client's side of the streaming replication protocol, as PostgreSQL's
 * manual describes it.  The changes inside its messages go to pgoutput.c.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "storage/latch.h"
#include "utils/timestamp.h"

#include "base/text.h"
#include "node/dialect.h"
#include "stream/worker/walsender.h"

/* The walsender's wal_sender_timeout, unless the node's options set a limit on silence. */
#define DEFAULT_TIMEOUT_S 60
#define STATUSES_PER_TIMEOUT 12

/* After receiving this much, the fiber lets the others have a turn. */
#define TURN_BYTES (256 * 1024)

/*
 * Much of a walsender's time goes to waking its client for each message.  So once this many have
 * come in a row, we sleep and let the next ones gather.  The sleep is short, because a Unix socket
 * holds only a few hundred.
 */
#define BURST_MESSAGES 64
#define BURST_GAP_US 1000
#define GATHER_US 200

/* Start to stream from the capture's slot.  sender->remote is a new replication connection. */
void
walsender_start_replication(WalSender *sender, XLogRecPtr start_lsn)
{
	int64 timeout_s = silence_timeout_s(sender->remote->node);

	sender->timeout_ms = (int) (timeout_s > 0 ? timeout_s : DEFAULT_TIMEOUT_S) * 1000;
	(void) remote_exec(sender->remote, psprintf("SET wal_sender_timeout = %d", sender->timeout_ms));
	(void) remote_exec(sender->remote,
					   psprintf("START_REPLICATION SLOT %s LOGICAL %s"
								" (proto_version '1',%s"
								" publication_names '%s,%s" INPUTS_PUBLICATION_SUFFIX "')",
								sender->capture->slot, lsn_text(start_lsn),
								remote_sends_messages(sender->remote) ? " messages 'true'," : "",
								runtime.stream->publication, runtime.stream->publication));
	sender->remote->is_streaming = true;
	silence_reset(&sender->silence);
}

/* Process an XLogData message or a keepalive. */
static void
process_message(WalSender *sender, char *data, int length)
{
	StringInfoData in = {.data = data, .len = length};
	int kind = pq_getmsgbyte(&in);
	XLogRecPtr lsn = pq_getmsgint64(&in);
	ChangeQueue *queue = sender->capture->queue;

	sender->reported_lsn = Max(sender->reported_lsn, lsn);
	if (kind == 'w')
	{
		(void) pq_getmsgbytes(&in, 2 * sizeof(int64)); /* the end of the WAL, and the time */
		decoder_read_message(sender->decoder, lsn, data + in.cursor, length - in.cursor);
		return;
	}

	/* A keepalive says that everything that commits before its LSN has been sent. */
	(void) pq_getmsgint64(&in); /* the time */
	sender->status_requested |= pq_getmsgbyte(&in);
	if (!decoder_in_transaction(sender->decoder))
		queue->received_lsn = Max(queue->received_lsn, lsn);
}

/*
 * Put the messages that have arrived into the capture's queue, and wake its destinations.  Returns
 * true if it has stopped early to give them a turn, and there may be more.
 */
bool
walsender_receive(WalSender *sender)
{
	Size received = 0;
	char *data;
	int length;

	while (received < TURN_BYTES && (length = remote_copy_poll(sender->remote, &data)) != 0)
	{
		if (length < 0)
		{
			(void) remote_finish(sender->remote);
			ereport(ERROR,
					(errcode(ERRCODE_ADMIN_SHUTDOWN),
					 errmsg("node \"%s\" has stopped sending changes",
							sender->remote->node->name)));
		}
		process_message(sender, data, length);
		received += length;
		sender->burst++;
	}
	if (received > 0)
	{
		sender->received_at = GetCurrentTimestamp();
		silence_reset(&sender->silence);
		change_queue_wake_readers(sender->capture->queue);
	}
	return received >= TURN_BYTES;
}

/* Send a standby status update. */
static void
send_status(WalSender *sender, XLogRecPtr flushed, bool wants_reply)
{
	StringInfoData message;

	initStringInfo(&message);
	pq_sendbyte(&message, 'r');
	pq_sendint64(&message, sender->reported_lsn); /* written */
	pq_sendint64(&message, flushed);
	pq_sendint64(&message, flushed); /* applied */
	pq_sendint64(&message, GetCurrentTimestamp());
	pq_sendbyte(&message, wants_reply);
	remote_copy_write(sender->remote, message.data, message.len);
}

/*
 * Advance the slot if the control fiber allows that, and keep the connection alive.  Raises an
 * error if the connection has gone silent.
 *
 * A source that shuts down waits until its client has flushed all that it has sent, which a paused
 * destination would never allow.  But if the client reports no flushed LSN, the source only waits
 * for it all to be received.  So each update that advances the slot is followed by one without.
 */
void
walsender_send_feedback(WalSender *sender)
{
	Capture *capture = sender->capture;
	bool is_periodic = TimestampDifferenceExceeds(sender->status_sent_at, GetCurrentTimestamp(),
												  sender->timeout_ms / STATUSES_PER_TIMEOUT);

	if (capture->may_confirm > capture->confirmed_flush)
	{
		capture->confirmed_flush = capture->may_confirm;
		send_status(sender, capture->confirmed_flush, false);
	}
	else if (!sender->status_requested && !is_periodic)
		return;
	send_status(sender, InvalidXLogRecPtr, is_periodic);
	sender->status_sent_at = GetCurrentTimestamp();
	sender->status_requested = false;

	/* A walsender that decodes a large transaction may not reply for long; this allows for that. */
	if (is_periodic && silence_check_timeout(sender->remote, &sender->silence, WL_SOCKET_READABLE))
		remote_raise_lost(sender->remote);
}

/* Wait for more messages.  With a timeout of zero, this only lets the other fibers run. */
void
walsender_wait(WalSender *sender, long timeout_ms)
{
	(void) wait_for_event(PQsocket(sender->remote->conn), WL_SOCKET_READABLE, timeout_ms);
	if (timeout_ms == 0)
		return;
	if (GetCurrentTimestamp() - sender->received_at > BURST_GAP_US)
		sender->burst = 0;
	else if (sender->burst >= BURST_MESSAGES)
		pg_usleep(GATHER_US);
}
