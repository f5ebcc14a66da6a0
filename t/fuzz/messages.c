/*-------------------------------------------------------------------------
 * messages.c
 *	  Fuzz the reader of pgoutput's messages.
 *
 * An input is a series of messages, each after a byte with its length.  The log
 * here gives each entry an allocation of its own, and checks it as it comes.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "fuzz.h"
#include "stream/worker/pgoutput.h"

Entry *
log_reserve(Log *log, EntryKind kind, Size extra)
{
	Entry *entry = fuzz_alloc(sizeof(Entry) + extra);

	*entry = (Entry) {.offset = log->appended, .kind = kind};
	log->appended += sizeof(Entry) + extra;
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
	require((change->old_row != NULL) == (change->kind == CHANGE_UPDATE || change->kind == CHANGE_DELETE));
	require((change->new_row != NULL) == (change->kind == CHANGE_UPDATE || change->kind == CHANGE_INSERT));
	check_row(change->old_row, change->tables[0]->ncolumns);
	check_row(change->new_row, change->tables[0]->ncolumns);
}

/* Whatever the source sends, a destination must see whole transactions, none of them empty. */
void
log_append(Log *log, Entry *entry)
{
	require((entry->kind == ENTRY_BEGIN) == (log->tail->kind == ENTRY_COMMIT));
	require(entry->kind != ENTRY_COMMIT || log->tail->kind == ENTRY_CHANGE);
	if (entry->kind == ENTRY_CHANGE)
		check_change(&entry->change);
	log->tail = entry;
}

static void
describe(void *arg, ChangeTable *table)
{
	table->self_and_ancestors = list_make1(table->name);
}

void
fuzz_pgoutput(const char *input, int size)
{
	Log log = {.context = CurrentMemoryContext};
	Decoder *decoder = decoder_create(&log, describe, NULL);

	log.head = log.tail = log_reserve(&log, ENTRY_COMMIT, 0);
	for (int at = 0, length; at < size; at += length)
	{
		length = (unsigned char) input[at++];
		length = Min(length, size - at);

		/* libpq ends each message with a zero. */
		decoder_take(decoder, at, memcpy(palloc0(length + 1), input + at, length), length);
	}
}
