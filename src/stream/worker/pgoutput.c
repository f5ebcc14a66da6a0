/*-------------------------------------------------------------------------
 * pgoutput.c
 *	  Turn the messages of the pgoutput plugin into entries of a log.
 *
 * This is version 1 of the protocol, with values as text: transactions come whole,
 * and in the order of their commits.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_class.h"
#include "libpq/pqformat.h"
#include "replication/logicalproto.h"
#include "utils/hsearch.h"

#include "base/text.h"
#include "stream/worker/pgoutput.h"

typedef struct TableSlot
{
	Oid oid;
	ChangeTable *table;
} TableSlot;

struct Decoder
{
	Log *log;
	HTAB *tables;
	DescribeTable describe;
	void *arg;
	char *kept_prefix; /* see decoder_keep_messages() */

	bool in_transaction;
	Transaction transaction;
	Entry *begin; /* NULL until it has a change, or a message that is kept */
	uint64 begin_offset;
	int64 changes;
};

static void
refuse(const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_PROTOCOL_VIOLATION),
			 errmsg("invalid message from pgoutput"),
			 errdetail_internal("%s", detail)));
}

/* It lives as long as the log. */
Decoder *
decoder_create(Log *log, DescribeTable describe, void *arg)
{
	Decoder *decoder = MemoryContextAllocZero(log->context, sizeof(Decoder));
	HASHCTL control = {.keysize = sizeof(Oid), .entrysize = sizeof(TableSlot), .hcxt = log->context};

	decoder->log = log;
	decoder->describe = describe;
	decoder->arg = arg;
	decoder->tables = hash_create("pg_tandem source tables", 64, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	return decoder;
}

/* A transaction with a message of this prefix goes into the log, even if it has no change. */
void
decoder_keep_messages(Decoder *decoder, const char *prefix)
{
	decoder->kept_prefix = MemoryContextStrdup(decoder->log->context, prefix);
}

bool
decoder_in_transaction(const Decoder *decoder)
{
	return decoder->in_transaction;
}

static List *
copy_strings(List *strings)
{
	List *copy = NIL;
	ListCell *cell;

	foreach(cell, strings)
		copy = lappend(copy, pstrdup(lfirst(cell)));
	return copy;
}

static bool
same_table(const ChangeTable *a, const ChangeTable *b)
{
	if (strcmp(a->name, b->name) != 0 || a->full_identity != b->full_identity || a->ncolumns != b->ncolumns)
		return false;
	for (int i = 0; i < a->ncolumns; i++)
		if (strcmp(a->columns[i], b->columns[i]) != 0 || a->in_identity[i] != b->in_identity[i])
			return false;
	return text_lists_equal(a->self_and_ancestors, b->self_and_ancestors) && text_lists_equal(a->checks, b->checks);
}

static ChangeTable *
keep_table(Decoder *decoder, const ChangeTable *read)
{
	MemoryContext caller = MemoryContextSwitchTo(decoder->log->context);
	ChangeTable *table = palloc(sizeof(ChangeTable));

	*table = (ChangeTable) {read->oid, pstrdup(read->schema), pstrdup(read->relname), pstrdup(read->name), read->full_identity,
							read->ncolumns, palloc(read->ncolumns * sizeof(char *)), palloc(read->ncolumns * sizeof(bool)),
							copy_strings(read->self_and_ancestors), copy_strings(read->checks), InvalidTransactionId};
	for (int i = 0; i < read->ncolumns; i++)
	{
		table->columns[i] = pstrdup(read->columns[i]);
		table->in_identity[i] = read->in_identity[i];
	}
	MemoryContextSwitchTo(caller);
	return table;
}

/* The source repeats a table after any change to its catalog rows, most of which change nothing. */
static void
read_table(Decoder *decoder, StringInfo in)
{
	ChangeTable table = {.oid = pq_getmsgint(in, 4)};
	TableSlot *slot;

	table.schema = unconstify(char *, pq_getmsgrawstring(in));
	table.relname = unconstify(char *, pq_getmsgrawstring(in));
	table.name = canonical_name(table.schema, table.relname);
	table.full_identity = pq_getmsgbyte(in) == REPLICA_IDENTITY_FULL;
	if ((table.ncolumns = pq_getmsgint(in, 2)) > MaxHeapAttributeNumber)
		refuse("A table has too many columns.");
	table.columns = palloc(table.ncolumns * sizeof(char *));
	table.in_identity = palloc(table.ncolumns * sizeof(bool));
	for (int i = 0; i < table.ncolumns; i++)
	{
		table.in_identity[i] = pq_getmsgbyte(in) & 1;
		table.columns[i] = unconstify(char *, pq_getmsgrawstring(in));
		(void) pq_getmsgbytes(in, 2 * sizeof(int32)); /* the type and its modifier */
	}
	decoder->describe(decoder->arg, &table);

	slot = hash_search(decoder->tables, &table.oid, HASH_FIND, NULL);
	if (slot == NULL || !same_table(slot->table, &table))
	{
		ChangeTable *kept = keep_table(decoder, &table);

		slot = hash_search(decoder->tables, &table.oid, HASH_ENTER, NULL);
		slot->table = kept;
	}
	slot->table->described_in = decoder->transaction.xid;
}

static const ChangeTable *
find_table(Decoder *decoder, StringInfo in)
{
	Oid oid = pq_getmsgint(in, 4);
	TableSlot *slot = hash_search(decoder->tables, &oid, HASH_FIND, NULL);

	if (slot == NULL)
		refuse("A change is for a table that was not described.");
	return slot->table;
}

static void
log_transaction(Decoder *decoder)
{
	if (decoder->begin != NULL)
		return;
	decoder->begin = log_reserve(decoder->log, ENTRY_BEGIN, 0);
	decoder->begin->begin = decoder->transaction;
	decoder->begin_offset = decoder->begin->offset;
	log_append(decoder->log, decoder->begin);
}

/* An entry for a change, with room for its tables and "extra" more bytes, which *space points to. */
static Entry *
begin_change(Decoder *decoder, ChangeKind kind, XLogRecPtr lsn, int ntables, Size extra, char **space)
{
	Entry *entry;

	if (!decoder->in_transaction)
		refuse("A change is outside any transaction.");
	log_transaction(decoder);
	decoder->changes++;

	entry = log_reserve(decoder->log, ENTRY_CHANGE, ntables * sizeof(ChangeTable *) + extra);
	entry->change = (Change) {.kind = kind, .ntables = ntables, .tables = (const ChangeTable **) (entry + 1), .lsn = lsn};
	*space = (char *) (entry->change.tables + ntables);
	return entry;
}

/* Each value is copied to *texts with a terminator, which is shorter than its header in the message. */
static void
read_row(StringInfo in, const ChangeTable *table, RowValue *row, char **texts)
{
	if ((int) pq_getmsgint(in, 2) != table->ncolumns)
		refuse("A row does not have the columns of its table.");
	for (int i = 0; i < table->ncolumns; i++)
	{
		int kind = pq_getmsgbyte(in);

		if (kind == LOGICALREP_COLUMN_TEXT)
		{
			int length = pq_getmsgint(in, 4);
			const char *text = pq_getmsgbytes(in, length);

			row[i] = (RowValue) {memcpy(*texts, text, length), length};
			*texts += length;
			*(*texts)++ = '\0';
		}
		else if (kind == LOGICALREP_COLUMN_NULL || kind == LOGICALREP_COLUMN_UNCHANGED)
			row[i] = (RowValue) {NULL, kind == LOGICALREP_COLUMN_NULL ? VALUE_NULL : VALUE_ABSENT};
		else
			refuse("A value is of an unknown kind.");
	}
}

static void
read_change(Decoder *decoder, ChangeKind kind, XLogRecPtr lsn, StringInfo in)
{
	const ChangeTable *table = find_table(decoder, in);
	int ncolumns = table->ncolumns;
	int marker = pq_getmsgbyte(in);
	bool has_old = marker == 'K' || marker == 'O';
	int rows = has_old + (kind != CHANGE_DELETE);
	char *texts;
	Entry *entry = begin_change(decoder, kind, lsn, 1, rows * ncolumns * sizeof(RowValue) + in->len, &texts);
	Change *change = &entry->change;
	RowValue *values = (RowValue *) texts;

	if (kind != CHANGE_UPDATE && has_old != (kind == CHANGE_DELETE))
		refuse("A change has the wrong rows.");
	change->tables[0] = table;
	texts += rows * ncolumns * sizeof(RowValue);
	if (has_old)
	{
		read_row(in, table, change->old_row = values, &texts);
		for (int i = 0; i < ncolumns && marker == 'K'; i++)
			if (!table->in_identity[i])
				change->old_row[i] = (RowValue) {NULL, VALUE_ABSENT};
	}
	if (kind != CHANGE_DELETE)
	{
		if ((has_old ? pq_getmsgbyte(in) : marker) != 'N')
			refuse("A change lacks its new row.");
		read_row(in, table, change->new_row = values + has_old * ncolumns, &texts);
	}

	/* What the new row leaves out is unchanged, and the old row may have it. */
	for (int i = 0; i < ncolumns && kind == CHANGE_UPDATE && has_old; i++)
		if (!value_is_known(change->new_row[i]))
			change->new_row[i] = change->old_row[i];
	if (kind == CHANGE_UPDATE && !has_old)
		change->old_row = change->new_row;
	log_append(decoder->log, entry);
}

static void
read_truncate(Decoder *decoder, XLogRecPtr lsn, StringInfo in)
{
	int count = pq_getmsgint(in, 4);
	Entry *entry;
	char *unused;

	if (count <= 0 || count > in->len / (int) sizeof(Oid))
		refuse("A truncate has a wrong number of tables.");
	(void) pq_getmsgbyte(in); /* the tables are listed, so CASCADE is no matter */
	entry = begin_change(decoder, CHANGE_TRUNCATE, lsn, count, 0, &unused);
	for (int i = 0; i < count; i++)
		entry->change.tables[i] = find_table(decoder, in);
	log_append(decoder->log, entry);
}

static void
read_message(Decoder *decoder, StringInfo in)
{
	const char *prefix;

	(void) pq_getmsgbytes(in, 1 + sizeof(int64)); /* its flags and its position */
	prefix = pq_getmsgrawstring(in);
	if (decoder->in_transaction && decoder->kept_prefix != NULL &&
		strcmp(prefix, decoder->kept_prefix) == 0)
		log_transaction(decoder);
}

static void
read_begin(Decoder *decoder, StringInfo in)
{
	if (decoder->in_transaction)
		refuse("A transaction begins inside another.");
	decoder->transaction.commit_lsn = pq_getmsgint64(in);
	decoder->transaction.committed_at = pq_getmsgint64(in);
	decoder->transaction.xid = pq_getmsgint(in, 4);
	decoder->in_transaction = true;
	decoder->begin = NULL;
	decoder->changes = 0;
}

static void
read_commit(Decoder *decoder, StringInfo in)
{
	Log *log = decoder->log;
	XLogRecPtr end_lsn;

	(void) pq_getmsgbyte(in); /* flags */
	if (!decoder->in_transaction || (XLogRecPtr) pq_getmsgint64(in) != decoder->transaction.commit_lsn)
		refuse("A commit is not that of the open transaction.");
	end_lsn = pq_getmsgint64(in);
	decoder->in_transaction = false;
	log->received = Max(log->received, end_lsn);
	if (decoder->begin == NULL)
		return;

	log_append(log, log_reserve(log, ENTRY_COMMIT, 0));
	log->tail->end_lsn = end_lsn;

	/* The start of a large transaction is gone by now. */
	if (decoder->begin_offset > log->head->offset)
	{
		decoder->begin->begin.changes = decoder->changes;
		decoder->begin->begin.end_offset = log->appended;
	}
}

void
decoder_take(Decoder *decoder, XLogRecPtr lsn, char *message, int length)
{
	StringInfoData in = {.data = message, .len = length};

	switch (pq_getmsgbyte(&in))
	{
		case LOGICAL_REP_MSG_BEGIN:
			read_begin(decoder, &in);
			break;
		case LOGICAL_REP_MSG_COMMIT:
			read_commit(decoder, &in);
			break;
		case LOGICAL_REP_MSG_RELATION:
			read_table(decoder, &in);
			break;
		case LOGICAL_REP_MSG_INSERT:
			read_change(decoder, CHANGE_INSERT, lsn, &in);
			break;
		case LOGICAL_REP_MSG_UPDATE:
			read_change(decoder, CHANGE_UPDATE, lsn, &in);
			break;
		case LOGICAL_REP_MSG_DELETE:
			read_change(decoder, CHANGE_DELETE, lsn, &in);
			break;
		case LOGICAL_REP_MSG_TRUNCATE:
			read_truncate(decoder, lsn, &in);
			break;
		case LOGICAL_REP_MSG_MESSAGE:
			read_message(decoder, &in);
			break;
		case LOGICAL_REP_MSG_TYPE:
		case LOGICAL_REP_MSG_ORIGIN:
			break;
		default:
			refuse("It is of an unknown kind.");
	}
}
