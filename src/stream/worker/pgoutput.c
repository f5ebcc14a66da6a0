/*-------------------------------------------------------------------------
 * pgoutput.c
 *	  Turn the messages of the pgoutput plugin into entries of a queue.
 *
 * This is version 1 of the protocol, with values as text.  Transactions come
 * whole, and in the order of their commits.  PostgreSQL's manual has the formats,
 * under "Logical Replication Message Formats".
 *
 * The messages come from another server, so nothing in them is trusted.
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

typedef struct RelationEntry
{
	Oid oid;			/* the hash key */
	ChangeTable *table; /* its latest version; entries in the queue may point to earlier ones */
} RelationEntry;

struct Decoder
{
	ChangeQueue *queue;
	HTAB *relations; /* RelationEntry */
	DescribeTableCallback describe;
	char *message_prefix;
	bool has_marker;			/* see decoder_take_marker() */
	IsMarkerCallback is_marker; /* NULL if the source sends messages */

	/* The transaction that is being read. */
	bool in_transaction;
	SourceTransaction transaction;
	QueueEntry *begin;	 /* NULL until it is in the queue; see queue_transaction() */
	uint64 begin_offset; /* tells whether "begin" has been freed */
	int64 nchanges;
};

static void
report_invalid_message(const char *detail)
{
	ereport(ERROR,
			(errcode(ERRCODE_PROTOCOL_VIOLATION),
			 errmsg("invalid message from pgoutput"),
			 errdetail_internal("%s", detail)));
}

/*
 * Make a decoder, which lives as long as its queue.  A transaction without changes is left out of
 * the queue, unless it has a logical decoding message with the given prefix.
 */
Decoder *
decoder_create(ChangeQueue *queue, DescribeTableCallback describe, const char *message_prefix)
{
	Decoder *decoder = MemoryContextAllocZero(queue->context, sizeof(Decoder));
	HASHCTL control = {.keysize = sizeof(Oid),
					   .entrysize = sizeof(RelationEntry),
					   .hcxt = queue->context};

	decoder->queue = queue;
	decoder->describe = describe;
	decoder->message_prefix = MemoryContextStrdup(queue->context, message_prefix);
	decoder->relations = hash_create("pg_tandem source tables", 64, &control,
									 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	return decoder;
}

/*
 * Tell a decoder that its source sends no logical decoding messages, but only the transactions that
 * they were in.  Any empty transaction may then be one of ours, so all of them are queued.  The
 * callback says which of them are markers.
 */
void
decoder_expect_no_messages(Decoder *decoder, IsMarkerCallback is_marker)
{
	decoder->is_marker = is_marker;
}

bool
decoder_in_transaction(const Decoder *decoder)
{
	return decoder->in_transaction;
}

/* Has a message of source_emit_marker() been read since the last call? */
bool
decoder_take_marker(Decoder *decoder)
{
	bool has_marker = decoder->has_marker;

	decoder->has_marker = false;
	return has_marker;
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
tables_are_equal(const ChangeTable *a, const ChangeTable *b)
{
	if (strcmp(a->name, b->name) != 0 || a->full_identity != b->full_identity ||
		a->ncolumns != b->ncolumns || a->columns_version != b->columns_version)
		return false;
	for (int i = 0; i < a->ncolumns; i++)
		if (strcmp(a->columns[i], b->columns[i]) != 0 || a->in_identity[i] != b->in_identity[i] ||
			a->types[i] != b->types[i] || a->modifiers[i] != b->modifiers[i])
			return false;
	return text_lists_equal(a->self_and_ancestors, b->self_and_ancestors) &&
		   equal(a->tree_oids, b->tree_oids) &&
		   text_lists_equal(a->checks, b->checks);
}

/* Copy a table, which points into a message, to the queue's memory. */
static ChangeTable *
copy_table(Decoder *decoder, const ChangeTable *table)
{
	MemoryContext caller = MemoryContextSwitchTo(decoder->queue->context);
	ChangeTable *copy = palloc(sizeof(ChangeTable));

	*copy = *table;
	copy->schema = pstrdup(table->schema);
	copy->relname = pstrdup(table->relname);
	copy->name = pstrdup(table->name);
	copy->columns = palloc(table->ncolumns * sizeof(char *));
	copy->in_identity = palloc(table->ncolumns * sizeof(bool));
	copy->types = palloc(table->ncolumns * sizeof(Oid));
	copy->modifiers = palloc(table->ncolumns * sizeof(int32));
	for (int i = 0; i < table->ncolumns; i++)
	{
		copy->columns[i] = pstrdup(table->columns[i]);
		copy->in_identity[i] = table->in_identity[i];
		copy->types[i] = table->types[i];
		copy->modifiers[i] = table->modifiers[i];
	}
	copy->live_columns = pstrdup(table->live_columns);
	copy->self_and_ancestors = copy_strings(table->self_and_ancestors);
	copy->tree_oids = list_copy(table->tree_oids);
	copy->checks = copy_strings(table->checks);
	MemoryContextSwitchTo(caller);
	return copy;
}

/*
 * Read a Relation message.  The source sends one after any invalidation of the table, and most of
 * those change nothing.  The ChangeTable is then kept, as the appliers cache by its address.
 */
static void
read_relation(Decoder *decoder, StringInfo in)
{
	ChangeTable table = {
		.oid = pq_getmsgint(in, 4), .live_columns = "", .described_in = decoder->transaction.xid};
	RelationEntry *entry;

	table.schema = unconstify(char *, pq_getmsgrawstring(in));
	table.relname = unconstify(char *, pq_getmsgrawstring(in));
	table.name = canonical_name(table.schema, table.relname);
	table.full_identity = pq_getmsgbyte(in) == REPLICA_IDENTITY_FULL;
	if ((table.ncolumns = pq_getmsgint(in, 2)) > MaxHeapAttributeNumber)
		report_invalid_message("A table has too many columns.");
	table.columns = palloc(table.ncolumns * sizeof(char *));
	table.in_identity = palloc(table.ncolumns * sizeof(bool));
	table.types = palloc(table.ncolumns * sizeof(Oid));
	table.modifiers = palloc(table.ncolumns * sizeof(int32));
	for (int i = 0; i < table.ncolumns; i++)
	{
		table.in_identity[i] = pq_getmsgbyte(in) & 1;
		table.columns[i] = unconstify(char *, pq_getmsgrawstring(in));
		table.types[i] = pq_getmsgint(in, 4);
		table.modifiers[i] = (int32) pq_getmsgint(in, 4);
	}
	decoder->describe(&table);

	entry = hash_search(decoder->relations, &table.oid, HASH_FIND, NULL);
	if (entry == NULL || !tables_are_equal(entry->table, &table))
	{
		ChangeTable *copy = copy_table(decoder, &table);

		entry = hash_search(decoder->relations, &table.oid, HASH_ENTER, NULL);
		entry->table = copy;
	}
	entry->table->described_in = decoder->transaction.xid;
}

/* Read a table's OID, and return the table as its last Relation message described it. */
static const ChangeTable *
read_table_reference(Decoder *decoder, StringInfo in)
{
	Oid oid = pq_getmsgint(in, 4);
	RelationEntry *entry = hash_search(decoder->relations, &oid, HASH_FIND, NULL);

	if (entry == NULL)
		report_invalid_message("A change is for a table that was not described.");
	return entry->table;
}

/*
 * Append the transaction's begin entry, unless that was done.  It is put off until the first change
 * or message, so that an empty transaction takes no room in the queue.
 */
static void
queue_transaction(Decoder *decoder)
{
	if (decoder->begin != NULL)
		return;
	decoder->begin = change_queue_reserve(decoder->queue, ENTRY_BEGIN, 0);
	decoder->begin->begin = decoder->transaction;
	decoder->begin_offset = decoder->begin->offset;
	change_queue_append(decoder->queue, decoder->begin);
}

/*
 * Reserve an entry for a change, with room for the pointers to its tables and for "extra" more
 * bytes, which *space is set to.  The caller fills it in and appends it.
 */
static QueueEntry *
reserve_change(Decoder *decoder, ChangeKind kind, XLogRecPtr lsn, int ntables, Size extra,
			   char **space)
{
	QueueEntry *entry;

	if (!decoder->in_transaction)
		report_invalid_message("A change is outside any transaction.");
	queue_transaction(decoder);
	decoder->nchanges++;

	entry = change_queue_reserve(decoder->queue, ENTRY_CHANGE,
								 ntables * sizeof(ChangeTable *) + extra);
	entry->change = (Change) {.kind = kind,
							  .ntables = ntables,
							  .tables = (const ChangeTable **) (entry + 1),
							  .lsn = lsn};
	*space = (char *) (entry->change.tables + ntables);
	return entry;
}

/*
 * Read a TupleData.  Each value is copied to *texts, which is advanced.  A value's terminator is
 * shorter than its header in the message, so the message's length is room enough for all of them.
 */
static void
read_tuple(StringInfo in, const ChangeTable *table, RowValue *row, char **texts)
{
	if ((int) pq_getmsgint(in, 2) != table->ncolumns)
		report_invalid_message("A row does not have the columns of its table.");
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
		else if (kind == LOGICALREP_COLUMN_NULL)
			row[i] = (RowValue) {NULL, VALUE_NULL};
		else if (kind == LOGICALREP_COLUMN_UNCHANGED)
			row[i] = (RowValue) {NULL, VALUE_ABSENT};
		else
			report_invalid_message("A value is of an unknown kind.");
	}
}

/*
 * Read an Insert, Update or Delete message.  Its tuples are marked 'K' for the old key, 'O' for the
 * whole old row, and 'N' for the new row.  An update that leaves the key alone has only the last.
 */
static void
read_row_change(Decoder *decoder, ChangeKind kind, XLogRecPtr lsn, StringInfo in)
{
	const ChangeTable *table = read_table_reference(decoder, in);
	int ncolumns = table->ncolumns;
	int marker = pq_getmsgbyte(in);
	bool has_old = marker == 'K' || marker == 'O';
	Size rows_size = (has_old + (kind != CHANGE_DELETE)) * ncolumns * sizeof(RowValue);
	char *texts;
	QueueEntry *entry = reserve_change(decoder, kind, lsn, 1, rows_size + in->len, &texts);
	Change *change = &entry->change;
	RowValue *values = (RowValue *) texts;

	if (kind != CHANGE_UPDATE && has_old != (kind == CHANGE_DELETE))
		report_invalid_message("A change has the wrong rows.");
	change->tables[0] = table;
	texts += rows_size;
	if (has_old)
	{
		change->old_row = values;
		read_tuple(in, table, change->old_row, &texts);

		/* In a key, the other columns are sent as nulls, though their values are not known. */
		for (int i = 0; i < ncolumns && marker == 'K'; i++)
			if (!table->in_identity[i])
				change->old_row[i] = (RowValue) {NULL, VALUE_ABSENT};
	}
	if (kind != CHANGE_DELETE)
	{
		if ((has_old ? pq_getmsgbyte(in) : marker) != 'N')
			report_invalid_message("A change lacks its new row.");
		change->new_row = values + has_old * ncolumns;
		read_tuple(in, table, change->new_row, &texts);
	}

	/* The new row lacks unchanged TOASTed values, but the old row may have them. */
	for (int i = 0; i < ncolumns && kind == CHANGE_UPDATE && has_old; i++)
		if (!value_is_known(change->new_row[i]))
			change->new_row[i] = change->old_row[i];
	if (kind == CHANGE_UPDATE && !has_old)
		change->old_row = change->new_row;
	change_queue_append(decoder->queue, entry);
}

static void
read_truncate(Decoder *decoder, XLogRecPtr lsn, StringInfo in)
{
	int ntables = pq_getmsgint(in, 4);
	QueueEntry *entry;
	char *unused;

	if (ntables <= 0 || ntables > in->len / (int) sizeof(Oid))
		report_invalid_message("A truncate has a wrong number of tables.");

	/* Skip the options.  All tables that CASCADE has reached are listed anyway. */
	(void) pq_getmsgbyte(in);
	entry = reserve_change(decoder, CHANGE_TRUNCATE, lsn, ntables, 0, &unused);
	for (int i = 0; i < ntables; i++)
		entry->change.tables[i] = read_table_reference(decoder, in);
	change_queue_append(decoder->queue, entry);
}

/* Read what pg_logical_emit_message() has written.  restore_check.c says what ours are for. */
static void
read_logical_message(Decoder *decoder, StringInfo in)
{
	const char *prefix;

	(void) pq_getmsgbytes(in, 1 + sizeof(int64)); /* its flags and its LSN */
	prefix = pq_getmsgrawstring(in);
	if (decoder->in_transaction && strcmp(prefix, decoder->message_prefix) == 0)
		queue_transaction(decoder);
	decoder->has_marker |= strcmp(prefix, MARKER_PREFIX) == 0;
}

static void
read_begin(Decoder *decoder, StringInfo in)
{
	if (decoder->in_transaction)
		report_invalid_message("A transaction begins inside another.");
	decoder->transaction.commit_lsn = pq_getmsgint64(in);
	decoder->transaction.commit_time = pq_getmsgint64(in);
	decoder->transaction.xid = pq_getmsgint(in, 4);
	decoder->in_transaction = true;
	decoder->begin = NULL;
	decoder->nchanges = 0;
}

/* Read a Commit message, and note the transaction's size in its begin entry. */
static void
read_commit(Decoder *decoder, StringInfo in)
{
	ChangeQueue *queue = decoder->queue;
	XLogRecPtr end_lsn;

	(void) pq_getmsgbyte(in); /* flags */
	if (!decoder->in_transaction ||
		(XLogRecPtr) pq_getmsgint64(in) != decoder->transaction.commit_lsn)
		report_invalid_message("A commit is not that of the open transaction.");
	end_lsn = pq_getmsgint64(in);
	decoder->in_transaction = false;
	queue->received_lsn = Max(queue->received_lsn, end_lsn);
	if (decoder->begin == NULL && decoder->is_marker != NULL)
	{
		queue_transaction(decoder);
		decoder->has_marker |= decoder->is_marker(decoder->transaction.xid);
	}
	if (decoder->begin == NULL)
		return;

	change_queue_append(queue, change_queue_reserve(queue, ENTRY_COMMIT, 0));
	queue->tail->end_lsn = end_lsn;

	/* If the transaction did not fit into the queue, its begin entry is freed by now. */
	if (decoder->begin_offset > queue->head->offset)
	{
		decoder->begin->begin.nchanges = decoder->nchanges;
		decoder->begin->begin.end_offset = queue->appended;
	}
}

/* Decode one message, which the source has sent for the WAL at "lsn".  All of it is copied. */
void
decoder_read_message(Decoder *decoder, XLogRecPtr lsn, char *message, int length)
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
			read_relation(decoder, &in);
			break;
		case LOGICAL_REP_MSG_INSERT:
			read_row_change(decoder, CHANGE_INSERT, lsn, &in);
			break;
		case LOGICAL_REP_MSG_UPDATE:
			read_row_change(decoder, CHANGE_UPDATE, lsn, &in);
			break;
		case LOGICAL_REP_MSG_DELETE:
			read_row_change(decoder, CHANGE_DELETE, lsn, &in);
			break;
		case LOGICAL_REP_MSG_TRUNCATE:
			read_truncate(decoder, lsn, &in);
			break;
		case LOGICAL_REP_MSG_MESSAGE:
			read_logical_message(decoder, &in);
			break;
		case LOGICAL_REP_MSG_TYPE:
		case LOGICAL_REP_MSG_ORIGIN:
			break;
		default:
			report_invalid_message("It is of an unknown kind.");
	}
}
