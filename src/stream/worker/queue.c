/*-------------------------------------------------------------------------
 * queue.c
 *	  The changes that a capture has read and some destination has yet to apply.
 *
 * Entries are carved from large blocks, and a block is freed as a whole.  All
 * users are fibers of one process, so nothing here needs a lock.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "stream/worker/queue.h"

#define BLOCK_BYTES (256 * 1024)

typedef struct QueueBlock
{
	uint64 end_offset; /* where its last entry ends */
	char data[FLEXIBLE_ARRAY_MEMBER];
} QueueBlock;

/*
 * Make a queue for the transactions that commit from start_lsn on, with the current fiber as its
 * producer.  The queue frees itself once it is closed and has no cursor.
 */
ChangeQueue *
change_queue_create(XLogRecPtr start_lsn)
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "pg_tandem queue",
												  ALLOCSET_DEFAULT_SIZES);
	ChangeQueue *queue = MemoryContextAllocZero(context, sizeof(ChangeQueue));

	queue->context = context;
	queue->start_lsn = queue->received_lsn = start_lsn;
	queue->producer = fiber_current();

	/* A dummy entry gives the cursors something to point to. */
	queue->head = queue->tail = change_queue_reserve(queue, ENTRY_COMMIT, 0);
	return queue;
}

/* Allocate the next entry, with "extra" bytes after it.  Cursors see it once it is appended. */
QueueEntry *
change_queue_reserve(ChangeQueue *queue, QueueEntryKind kind, Size extra)
{
	Size size = MAXALIGN(sizeof(QueueEntry) + extra);
	QueueEntry *entry;

	if (size > queue->free_bytes)
	{
		MemoryContext caller = MemoryContextSwitchTo(queue->context);
		QueueBlock *block;

		queue->free_bytes = Max(size, BLOCK_BYTES);
		block = MemoryContextAllocHuge(queue->context,
									   offsetof(QueueBlock, data) + queue->free_bytes);
		queue->free_space = block->data;
		queue->blocks = lappend(queue->blocks, block);
		MemoryContextSwitchTo(caller);
	}
	entry = (QueueEntry *) queue->free_space;
	*entry = (QueueEntry) {.offset = queue->appended, .kind = kind};
	queue->free_space += size;
	queue->free_bytes -= size;
	queue->appended += size;
	((QueueBlock *) llast(queue->blocks))->end_offset = queue->appended;
	return entry;
}

void
change_queue_append(ChangeQueue *queue, QueueEntry *entry)
{
	queue->tail->next = entry;
	queue->tail = entry;
}

/* Wake the destinations that may be waiting for more entries. */
void
change_queue_wake_readers(ChangeQueue *queue)
{
	ListCell *cell;

	foreach(cell, queue->cursors)
	{
		QueueCursor *cursor = lfirst(cell);

		if (!cursor->evictable)
			fiber_wake(cursor->fiber);
	}
}

/* Free the entries that no cursor needs, or the whole queue if it is closed and has no cursor. */
static void
trim_queue(ChangeQueue *queue)
{
	uint64 released = queue->tail->offset;
	ListCell *cell;

	if (queue->closed && queue->cursors == NIL)
	{
		MemoryContextDelete(queue->context);
		return;
	}
	foreach(cell, queue->cursors)
		released = Min(released, ((QueueCursor *) lfirst(cell))->last_released->offset);
	while (queue->head->offset < released)
	{
		queue->head = queue->head->next;

		/* Without its begin entry, a transaction can no longer be read from this queue. */
		if (queue->head->kind == ENTRY_BEGIN)
			queue->start_lsn = Max(queue->start_lsn, queue->head->begin.commit_lsn + 1);
	}
	while (((QueueBlock *) linitial(queue->blocks))->end_offset <= queue->head->offset)
	{
		pfree(linitial(queue->blocks));
		queue->blocks = list_delete_first(queue->blocks);
	}
}

static bool
is_over_limit(const ChangeQueue *queue)
{
	return queue->head->next != NULL &&
		   queue->appended - queue->head->next->offset > queue->max_bytes;
}

/* Must the capture stop reading?  To avoid that, this first detaches evictable cursors. */
bool
change_queue_is_full(ChangeQueue *queue)
{
	trim_queue(queue);
	for (int i = list_length(queue->cursors) - 1; i >= 0 && is_over_limit(queue); i--)
	{
		QueueCursor *cursor = list_nth(queue->cursors, i);

		if (cursor->evictable)
			cursor_detach(cursor);
	}
	return is_over_limit(queue);
}

/*
 * Say that nothing more will be appended.  The destinations that are reading may finish what is
 * there.  The queue may be freed at once, so the capture must not use it again.
 */
void
change_queue_close(ChangeQueue *queue)
{
	for (int i = list_length(queue->cursors) - 1; i >= 0; i--)
	{
		QueueCursor *cursor = list_nth(queue->cursors, i);

		if (cursor->evictable)
			cursor_detach(cursor);
	}
	change_queue_wake_readers(queue);
	queue->closed = true;
	queue->producer = NULL;
	trim_queue(queue);
}

/* Put a cursor before the oldest entry of a queue, and take it from any other queue. */
void
cursor_attach(QueueCursor *cursor, ChangeQueue *queue)
{
	if (cursor->queue != queue)
	{
		MemoryContext caller = MemoryContextSwitchTo(queue->context);

		cursor_detach(cursor);
		queue->cursors = lappend(queue->cursors, cursor);
		MemoryContextSwitchTo(caller);
	}
	cursor->queue = queue;
	cursor->last_read = cursor->last_released = queue->head;
}

/* Say that the cursor will not need again what it has read.  Those entries may be freed at once. */
void
cursor_release(QueueCursor *cursor)
{
	bool was_full = is_over_limit(cursor->queue);

	cursor->last_released = cursor->last_read;
	trim_queue(cursor->queue);
	if (was_full)
		fiber_wake(cursor->queue->producer);
}

/* Take a cursor from its queue, if it has one.  Its pointers to entries are then invalid. */
void
cursor_detach(QueueCursor *cursor)
{
	ChangeQueue *queue = cursor->queue;

	if (queue == NULL)
		return;
	cursor->queue = NULL;
	cursor->evicted = true;
	queue->cursors = list_delete_ptr(queue->cursors, cursor);
	fiber_wake(queue->producer);
	trim_queue(queue);
}
