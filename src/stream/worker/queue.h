/*-------------------------------------------------------------------------
 * queue.h
 *	  The changes that a capture has read and some destination has yet to apply.
 *
 * One reader appends, and each destination has a cursor.  The log's size is
 * bounded: when it is full the reader waits for the slowest cursor.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_QUEUE_H
#define TANDEM_STREAM_WORKER_QUEUE_H

#include "datatype/timestamp.h"

#include "base/fiber.h"
#include "node/change.h"

typedef enum EntryKind
{
	ENTRY_BEGIN,
	ENTRY_CHANGE,
	ENTRY_COMMIT
} EntryKind;

typedef struct Transaction
{
	XLogRecPtr commit_lsn; /* where its commit record starts */
	TransactionId xid;
	TimestampTz committed_at; /* by the source's clock */

	/* Zero until it is all in the log. */
	int64 changes;
	uint64 end_offset;
} Transaction;

typedef struct Entry
{
	struct Entry *next;
	uint64 offset; /* bytes appended before it, ever */
	EntryKind kind;
	union
	{
		Transaction begin;
		Change change;
		XLogRecPtr end_lsn; /* of a commit */
	};
} Entry;

typedef struct Log
{
	MemoryContext context;
	List *blocks;
	char *free_space; /* in the last block */
	Size free_bytes;
	uint64 appended; /* bytes, ever */
	Size limit;

	Entry *head; /* nobody needs this one or any before it */
	Entry *tail;
	XLogRecPtr floor;	 /* it has every transaction that commits from here ... */
	XLogRecPtr received; /* ... up to here */
	bool closed;		 /* nothing more will come */

	TimestampTz source_started; /* tells one run of the source's server from another */

	List *cursors;
	Fiber *reader;
} Log;

typedef struct Cursor
{
	Log *log; /* NULL if it has none */
	Fiber *fiber;
	Entry *last;	/* that it has read */
	Entry *anchor;	/* it may yet need all after this one */
	bool parked;	/* then it only keeps its place while the log has room */
	bool displaced; /* it has lost its place since its fiber cleared this, even if it has a log again */
} Cursor;

extern Log *log_create(XLogRecPtr floor);
extern Entry *log_reserve(Log *log, EntryKind kind, Size extra);
extern void log_append(Log *log, Entry *entry);
extern void log_announce(Log *log);
extern bool log_is_full(Log *log);
extern void log_close(Log *log);

extern void cursor_attach(Cursor *cursor, Log *log);
extern void cursor_move_anchor(Cursor *cursor);
extern void cursor_detach(Cursor *cursor);

#endif /* TANDEM_STREAM_WORKER_QUEUE_H */
