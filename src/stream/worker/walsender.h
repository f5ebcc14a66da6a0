/*-------------------------------------------------------------------------
 * walsender.h
 *	  Receive a slot's changes from the source's walsender.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_WALSENDER_H
#define TANDEM_STREAM_WORKER_WALSENDER_H

#include "node/silence.h"
#include "stream/worker/pgoutput.h"
#include "stream/worker/runtime.h"

/* A capture's replication connection. */
typedef struct WalSender
{
	Capture *capture;
	Remote *remote;
	Decoder *decoder;		 /* the capture sets this, once it has a queue */
	XLogRecPtr reported_lsn; /* the furthest that the source has mentioned */
	int timeout_ms;			 /* its wal_sender_timeout */
	Silence silence;
	TimestampTz status_sent_at;
	bool status_requested;	 /* has the source asked for a reply? */
	TimestampTz received_at; /* when the last messages were received */
	int64 burst;			 /* how many have come without a gap */
} WalSender;

extern void walsender_start_replication(WalSender *sender, XLogRecPtr start_lsn);
extern bool walsender_receive(WalSender *sender);
extern void walsender_send_feedback(WalSender *sender);
extern void walsender_wait(WalSender *sender, long timeout_ms);

#endif /* TANDEM_STREAM_WORKER_WALSENDER_H */
