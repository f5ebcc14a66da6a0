/*-------------------------------------------------------------------------
 * pgoutput.h
 *	  Turn the messages of the pgoutput plugin into entries of a log.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_PGOUTPUT_H
#define TANDEM_STREAM_WORKER_PGOUTPUT_H

#include "stream/worker/queue.h"

typedef struct Decoder Decoder;

/* Called for a table that is new or has changed, to fill in its "family" and "checks". */
typedef void (*DescribeTable)(void *arg, ChangeTable *table);

extern Decoder *decoder_create(Log *log, DescribeTable describe, void *arg);
extern void decoder_keep_messages(Decoder *decoder, const char *prefix);
extern void decoder_take(Decoder *decoder, XLogRecPtr lsn, char *message, int length);
extern bool decoder_in_transaction(const Decoder *decoder);

#endif /* TANDEM_STREAM_WORKER_PGOUTPUT_H */
