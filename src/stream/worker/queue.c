/*-------------------------------------------------------------------------
 * queue.c
 *	  The changes that a capture has read and some destination has yet to apply.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "stream/worker/queue.h"

#define BLOCK_BYTES (256 * 1024)

typedef struct Block
{
	uint64 end_offset; /* of its last entry */
	char data[FLEXIBLE_ARRAY_MEMBER];
} Block;

/* The current fiber becomes its reader. */
Log *
log_create(XLogRecPtr floor)
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "pg_tandem log", ALLOCSET_DEFAULT_SIZES);
	Log *log = MemoryContextAllocZero(context, sizeof(Log));

	log->context = context;
	log->floor = log->received = floor;
	log->reader = fiber_current();
	log->head = log->tail = log_reserve(log, ENTRY_COMMIT, 0);
	return log;
}

/* Room for the next entry, and "extra" bytes after it. */
Entry *
log_reserve(Log *log, EntryKind kind, Size extra)
{
	Size size = MAXALIGN(sizeof(Entry) + extra);
	Entry *entry;

	if (size > log->free_bytes)
	{
		MemoryContext caller = MemoryContextSwitchTo(log->context);
		Block *block;

		log->free_bytes = Max(size, BLOCK_BYTES);
		block = MemoryContextAllocHuge(log->context, offsetof(Block, data) + log->free_bytes);
		log->free_space = block->data;
		log->blocks = lappend(log->blocks, block);
		MemoryContextSwitchTo(caller);
	}
	entry = (Entry *) log->free_space;
	*entry = (Entry) {.offset = log->appended, .kind = kind};
	log->free_space += size;
	log->free_bytes -= size;
	log->appended += size;
	((Block *) llast(log->blocks))->end_offset = log->appended;
	return entry;
}

void
log_append(Log *log, Entry *entry)
{
	log->tail->next = entry;
	log->tail = entry;
}

/* Wake those who may be waiting for more. */
void
log_announce(Log *log)
{
	ListCell *cell;

	foreach(cell, log->cursors)
		if (!((Cursor *) lfirst(cell))->parked)
			fiber_wake(((Cursor *) lfirst(cell))->fiber);
}

/* Let go of what no cursor needs; a closed log goes altogether with its last cursor. */
static void
trim(Log *log)
{
	uint64 needed = log->tail->offset;
	ListCell *cell;

	if (log->closed && log->cursors == NIL)
	{
		MemoryContextDelete(log->context);
		return;
	}
	foreach(cell, log->cursors)
		needed = Min(needed, ((Cursor *) lfirst(cell))->anchor->offset);
	while (log->head->offset < needed)
	{
		log->head = log->head->next;
		if (log->head->kind == ENTRY_BEGIN)
			log->floor = Max(log->floor, log->head->begin.commit_lsn + 1);
	}
	while (((Block *) linitial(log->blocks))->end_offset <= log->head->offset)
	{
		pfree(linitial(log->blocks));
		log->blocks = list_delete_first(log->blocks);
	}
}

static bool
over_limit(const Log *log)
{
	return log->head->next != NULL && log->appended - log->head->next->offset > log->limit;
}

/* Parked cursors give way before the log counts as full. */
bool
log_is_full(Log *log)
{
	trim(log);
	for (int i = list_length(log->cursors) - 1; i >= 0 && over_limit(log); i--)
	{
		Cursor *cursor = list_nth(log->cursors, i);

		if (cursor->parked)
			cursor_detach(cursor);
	}
	return over_limit(log);
}

/* The reader must not use it afterwards. */
void
log_close(Log *log)
{
	for (int i = list_length(log->cursors) - 1; i >= 0; i--)
		if (((Cursor *) list_nth(log->cursors, i))->parked)
			cursor_detach(list_nth(log->cursors, i));
	log_announce(log);
	log->closed = true;
	log->reader = NULL;
	trim(log);
}

/* Put a cursor before all that a log has. */
void
cursor_attach(Cursor *cursor, Log *log)
{
	if (cursor->log != log)
	{
		MemoryContext caller = MemoryContextSwitchTo(log->context);

		cursor_detach(cursor);
		log->cursors = lappend(log->cursors, cursor);
		MemoryContextSwitchTo(caller);
	}
	cursor->log = log;
	cursor->last = cursor->anchor = log->head;
}

/* Say that nothing that the cursor has read is needed again. */
void
cursor_move_anchor(Cursor *cursor)
{
	bool was_full = over_limit(cursor->log);

	cursor->anchor = cursor->last;
	trim(cursor->log);
	if (was_full)
		fiber_wake(cursor->log->reader);
}

void
cursor_detach(Cursor *cursor)
{
	Log *log = cursor->log;

	if (log == NULL)
		return;
	cursor->log = NULL;
	cursor->displaced = true;
	log->cursors = list_delete_ptr(log->cursors, cursor);
	fiber_wake(log->reader);
	trim(log);
}
