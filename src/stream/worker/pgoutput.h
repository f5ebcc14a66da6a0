/*-------------------------------------------------------------------------
 * pgoutput.h
 *	  Turn the messages of the pgoutput plugin into entries of a queue.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_PGOUTPUT_H
#define TANDEM_STREAM_WORKER_PGOUTPUT_H

#include "stream/worker/queue.h"

typedef struct Decoder Decoder;

/* Called for each Relation message, to fill in what comes from the source's system catalogs. */
typedef void (*DescribeTableCallback)(ChangeTable *table);

/* Was the empty transaction with this xid made by source_emit_marker()? */
typedef bool (*IsMarkerCallback)(TransactionId xid);

extern Decoder *decoder_create(ChangeQueue *queue, DescribeTableCallback describe,
							   const char *message_prefix);
extern void decoder_expect_no_messages(Decoder *decoder, IsMarkerCallback is_marker);
extern void decoder_read_message(Decoder *decoder, XLogRecPtr lsn, char *message, int length);
extern bool decoder_take_marker(Decoder *decoder);
extern bool decoder_in_transaction(const Decoder *decoder);

#endif /* TANDEM_STREAM_WORKER_PGOUTPUT_H */
