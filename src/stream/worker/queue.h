/*-------------------------------------------------------------------------
 * queue.h
 *	  The changes that a capture has read and some destination has yet to apply.
 *
 * A capture appends entries, and each destination reads them through a cursor.
 * An entry is freed once no cursor needs it.  The queue's size is bounded: when it
 * is full, the capture stops reading until the slowest cursor has moved on.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_QUEUE_H
#define TANDEM_STREAM_WORKER_QUEUE_H

#include "datatype/timestamp.h"

#include "base/fiber.h"
#include "node/change.h"

/* Transactions come whole and in commit order: a begin, its changes and a commit. */
typedef enum QueueEntryKind
{
	ENTRY_BEGIN,
	ENTRY_CHANGE,
	ENTRY_COMMIT
} QueueEntryKind;

typedef struct SourceTransaction
{
	XLogRecPtr commit_lsn; /* where its commit record starts */
	TransactionId xid;
	TimestampTz commit_time; /* by the source's clock */

	/* These are zero until all of it is in the queue. */
	int64 nchanges;
	uint64 end_offset;
} SourceTransaction;

typedef struct QueueEntry
{
	struct QueueEntry *next; /* NULL until another is appended */
	uint64 offset;			 /* all bytes that were ever appended before it */
	QueueEntryKind kind;
	union
	{
		SourceTransaction begin;
		Change change;
		XLogRecPtr end_lsn; /* of a commit: where its record ends */
	};
} QueueEntry;

typedef struct ChangeQueue
{
	MemoryContext context; /* also holds the decoder, and so the ChangeTables */
	List *blocks;		   /* the memory of the entries, oldest first */
	char *free_space;	   /* in the last block */
	Size free_bytes;
	uint64 appended; /* all bytes that were ever appended */
	Size max_bytes;	 /* the capture sets this */

	QueueEntry *head; /* no cursor needs this entry or any before it */
	QueueEntry *tail;
	XLogRecPtr start_lsn;	 /* it has every transaction that commits from here ... */
	XLogRecPtr received_lsn; /* ... up to here */
	bool closed;			 /* nothing more will be appended */

	TimestampTz source_start_time;	  /* of the source's postmaster that sent these changes */
	char source_history[NAMEDATALEN]; /* and its source_wal_history() */

	List *cursors;
	Fiber *producer; /* the capture's; NULL once it is closed */
} ChangeQueue;

typedef struct QueueCursor
{
	ChangeQueue *queue;		   /* NULL while it is detached */
	Fiber *fiber;			   /* the destination's, which is woken when there is more */
	QueueEntry *last_read;	   /* the next entry to read follows this one */
	QueueEntry *last_released; /* it may have to read again all that follows this one */

	/*
	 * A destination that is not reading sets "evictable", so that it does not hold up the others.
	 * Its cursor is then detached when the queue gets full or is closed.  "evicted" tells it so,
	 * even if the capture has attached the cursor to a new queue since.  The destination clears it.
	 */
	bool evictable;
	bool evicted;
} QueueCursor;

/* For the capture. */
extern ChangeQueue *change_queue_create(XLogRecPtr start_lsn);
extern QueueEntry *change_queue_reserve(ChangeQueue *queue, QueueEntryKind kind, Size extra);
extern void change_queue_append(ChangeQueue *queue, QueueEntry *entry);
extern void change_queue_wake_readers(ChangeQueue *queue);
extern bool change_queue_is_full(ChangeQueue *queue);
extern void change_queue_close(ChangeQueue *queue);

/* For a destination. */
extern void cursor_attach(QueueCursor *cursor, ChangeQueue *queue);
extern void cursor_release(QueueCursor *cursor);
extern void cursor_detach(QueueCursor *cursor);

#endif /* TANDEM_STREAM_WORKER_QUEUE_H */
