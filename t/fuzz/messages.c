/*-------------------------------------------------------------------------
 * messages.c
 *	  Fuzz the reader of pgoutput's messages.
 *
 * An input is a series of messages, each after a byte with its length.  The queue
 * here gives each entry an allocation of its own, and checks it as it comes.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "fuzz.h"
#include "stream/worker/pgoutput.h"

QueueEntry *
change_queue_reserve(ChangeQueue *queue, QueueEntryKind kind, Size extra)
{
	QueueEntry *entry = fuzz_alloc(sizeof(QueueEntry) + extra);

	*entry = (QueueEntry) {.offset = queue->appended, .kind = kind};
	queue->appended += sizeof(QueueEntry) + extra;
	return entry;
}

static void
check_row(const RowValue *row, int ncolumns)
{
	for (int i = 0; row != NULL && i < ncolumns; i++)
	{
		if (row[i].text == NULL)
			require(row[i].length == VALUE_NULL || row[i].length == VALUE_ABSENT);
		else
			require(row[i].length >= 0 && row[i].text[row[i].length] == '\0');
	}
}

static void
check_change(const Change *change)
{
	require(change->ntables == 1 || (change->kind == CHANGE_TRUNCATE && change->ntables > 1));
	for (int i = 0; i < change->ntables; i++)
		require(change->tables[i]->name != NULL);
	require((change->old_row != NULL) ==
			(change->kind == CHANGE_UPDATE || change->kind == CHANGE_DELETE));
	require((change->new_row != NULL) ==
			(change->kind == CHANGE_UPDATE || change->kind == CHANGE_INSERT));
	check_row(change->old_row, change->tables[0]->ncolumns);
	check_row(change->new_row, change->tables[0]->ncolumns);
}

/* Whatever the source sends, a destination must see whole transactions, none of them empty. */
void
change_queue_append(ChangeQueue *queue, QueueEntry *entry)
{
	require((entry->kind == ENTRY_BEGIN) == (queue->tail->kind == ENTRY_COMMIT));
	require(entry->kind != ENTRY_COMMIT || queue->tail->kind == ENTRY_CHANGE);
	if (entry->kind == ENTRY_CHANGE)
		check_change(&entry->change);
	queue->tail = entry;
}

static void
describe(ChangeTable *table)
{
	table->self_and_ancestors = list_make1(table->name);
}

void
fuzz_pgoutput(const char *input, int size)
{
	ChangeQueue queue = {.context = CurrentMemoryContext};
	Decoder *decoder = decoder_create(&queue, describe, "\377 no seed has this prefix");

	queue.head = queue.tail = change_queue_reserve(&queue, ENTRY_COMMIT, 0);
	for (int at = 0, length; at < size; at += length)
	{
		length = (unsigned char) input[at++];
		length = Min(length, size - at);

		/* libpq ends each message with a zero. */
		decoder_read_message(decoder, at, memcpy(palloc0(length + 1), input + at, length), length);
	}
}
