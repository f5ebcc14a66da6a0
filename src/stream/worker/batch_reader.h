/*-------------------------------------------------------------------------
 * batch_reader.h
 *	  Read a destination's changes from its capture's queue, a batch at a time.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_BATCH_READER_H
#define TANDEM_STREAM_WORKER_BATCH_READER_H

#include "stream/worker/runtime.h"

/* A place in the source's sequence of transactions and changes. */
typedef struct ReadPlace
{
	ApplyPosition position;		   /* all before this has been read */
	bool in_transaction;		   /* is it inside "transaction"? */
	SourceTransaction transaction; /* the one that was last entered */
	int64 ordinal;				   /* how many of its changes have been read */
} ReadPlace;

typedef struct BatchReader
{
	Destination *destination;
	QueueCursor *cursor;  /* the destination's */
	ReadPlace place;	  /* where the cursor is */
	ReadPlace start;	  /* where it goes back to if the batch is rolled back */
	bool start_is_queued; /* else the slot must be read again to get there */
	uint64 batch_offset;  /* where the batch and its chunk begin, for their sizes in bytes */
	uint64 chunk_offset;
} BatchReader;

typedef enum ReadResult
{
	READ_CHANGE,	   /* here is a change, which the caller may add to the batch */
	READ_END_OF_BATCH, /* the batch is complete, and its "end" is set */
	READ_QUEUE_FULL,   /* write the chunk, and then call batch_reader_release_chunk() */
	READ_QUEUE_CLOSED  /* the source's connection ended inside a transaction; roll back */
} ReadResult;

extern void batch_reader_init(BatchReader *reader, Destination *destination);
extern void batch_reader_attach(BatchReader *reader);
extern void batch_reader_begin_batch(BatchReader *reader, Batch *batch);
extern ReadResult batch_reader_next(BatchReader *reader, Batch *batch, const Change **change);
extern bool batch_reader_chunk_is_full(const BatchReader *reader, const Batch *batch);
extern void batch_reader_begin_chunk(BatchReader *reader);
extern void batch_reader_release_chunk(BatchReader *reader);
extern bool batch_reader_rewind(BatchReader *reader);
extern bool batch_reader_wait(BatchReader *reader);

#endif /* TANDEM_STREAM_WORKER_BATCH_READER_H */
