/*-------------------------------------------------------------------------
 * observe.c
 *	  See what a node has of some suspects, without fetching their rows.
 *
 * With a key, each batch is looked up by it, with the type's own equality.
 * Without, the table is read once, and a cursor over its suspect hashes is merged
 * with the batches.  In count mode the one suspect is the table itself.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/text.h"
#include "compare/compare.h"

/* An alias that no column of the table can hide, as it only ever qualifies. */
#define GIVEN "\"pg_tandem given\""

#define FETCH_HASHES "FETCH 5000 FROM suspects"

struct Observer
{
	const Comparison *comparison;
	Remote *remote;
	const TableInfo *table;
	MemoryContext context;
	KeyOrder *key; /* made when it is first needed */

	/* The cursor of a table without a key. */
	const GroupSet *groups;
	MemoryContext page_context;
	PGresult *page; /* NULL until the cursor is open */
	int row;
};

/* "groups" is for observer_ask() on a table without a key; else it may be NULL. */
Observer *
observer_open(const Comparison *comparison, Remote *remote, const TableInfo *table, const GroupSet *groups)
{
	Observer *observer = palloc0(sizeof(Observer));

	observer->comparison = comparison;
	observer->remote = remote;
	observer->table = table;
	observer->groups = groups;
	observer->context = CurrentMemoryContext;
	observer->page_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem cursor", ALLOCSET_SMALL_SIZES);
	return observer;
}

/* Only needed if the transaction goes on. */
void
observer_close(Observer *observer)
{
	if (observer->page != NULL)
		(void) remote_exec(observer->remote, "CLOSE suspects");
	MemoryContextDelete(observer->page_context);
}

/* The key on this node, with its columns in the order of the source's. */
const KeyOrder *
observer_key(Observer *observer)
{
	if (observer->key == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(observer->context);

		observer->key = key_order_make(observer->remote, observer->table, table_key_names(observer->comparison->pair->source), KEYS_PORTABLE);
		MemoryContextSwitchTo(caller);
	}
	return observer->key;
}

/* The select list that read_sighting() reads, after a position. */
static char *
sighting_sql(const Observer *observer)
{
	return psprintf("tableoid, ctid, xmin, %s",
					observer->comparison->mode == MODE_KEYS ? "1" : digest_text_hash(observer->comparison));
}

static Sighting
read_sighting(const PGresult *result, int row)
{
	int64 hash = remote_int(result, row, 4);

	return (Sighting) {1, hash, hash ^ remote_int(result, row, 3), PQgetvalue(result, row, 1), PQgetvalue(result, row, 2)};
}

/* The keys are sent as literals, since a cast from text may be a user's, which can give anything. */
static void
ask_by_key(Observer *observer, const Batch *batch)
{
	const KeyOrder *key = observer_key(observer);
	List *aliases = NIL;
	List *conditions = NIL;
	StringInfoData keys;
	ListCell *cell;

	initStringInfo(&keys);
	for (int i = 0; i < batch->count; i++)
	{
		appendStringInfo(&keys, "%s(%d", i > 0 ? ", " : "", i + 1);
		foreach(cell, array_parse(batch->suspects[i].identity))
		{
			const OrderColumn *column = &key->columns[foreach_current_index(cell)];

			/* The other node's integers may be wider. */
			appendStringInfo(&keys, ", %s::%s", sql_literal(lfirst(cell)),
							 column->is_integer ? "bigint" : column->type);
		}
		appendStringInfoChar(&keys, ')');
	}
	for (int n = 0; n < key->ncolumns; n++)
	{
		aliases = lappend(aliases, psprintf("k%d", n));
		conditions = lappend(conditions, psprintf("%s %s " GIVEN ".k%d", key->columns[n].sql,
												  key->columns[n].operators[KEY_EQUAL], n));
	}

	/* A batch that has only unsettled rows left has no keys. */
	if (batch->count == 0)
		remote_send(observer->remote, "SELECT WHERE false");
	else
		remote_send(observer->remote,
					psprintf("SELECT " GIVEN ".position, r.* FROM (VALUES %s) " GIVEN "(position, %s),"
							 " LATERAL (SELECT %s FROM %s%s OFFSET 0) r",
							 keys.data, join_text(aliases, ", "), sighting_sql(observer),
							 table_from_sql(observer->table),
							 table_where_sql(observer->table, join_text(conditions, " AND "))));
}

/* Both nodes can be asked before either answers. */
void
observer_ask(Observer *observer, const Batch *batch)
{
	const TableInfo *table = observer->table;

	if (observer->comparison->keyed)
		ask_by_key(observer, batch);
	else if (observer->comparison->mode == MODE_COUNT)
		remote_send(observer->remote, psprintf("SELECT count(*) FROM %s%s", table_from_sql(table), table_where_sql(table, NULL)));
	else if (observer->page == NULL)
		remote_send(observer->remote,
					psprintf("DECLARE suspects NO SCROLL CURSOR FOR"
							 " SELECT DISTINCT ON (hash) hash, count(*) OVER (PARTITION BY hash), relation, place"
							 " FROM (%s) r ORDER BY hash;" FETCH_HASHES,
							 digest_rows_sql(observer->comparison, table, NULL, observer->groups)));
}

static void
turn_page(Observer *observer)
{
	MemoryContext caller = MemoryContextSwitchTo(observer->page_context);

	if (observer->page != NULL)
	{
		MemoryContextReset(observer->page_context);
		remote_send(observer->remote, FETCH_HASHES);
	}
	observer->page = remote_finish(observer->remote);
	observer->row = 0;
	MemoryContextSwitchTo(caller);
}

static Sighting
seek_hash(Observer *observer, int64 hash)
{
	for (; PQntuples(observer->page) > 0; observer->row++)
	{
		PGresult *page;

		if (observer->row == PQntuples(observer->page))
			turn_page(observer);
		page = observer->page;
		if (PQntuples(page) == 0 || remote_int(page, observer->row, 0) > hash)
			break;
		if (remote_int(page, observer->row, 0) == hash)
			return (Sighting) {remote_int(page, observer->row, 1), 0, remote_int(page, observer->row, 1),
							   remote_text(page, observer->row, 2), remote_text(page, observer->row, 3)};
	}
	return (Sighting) {0};
}

/* A sighting for each suspect of the batch that was asked about. */
Sighting *
observer_answer(Observer *observer, const Batch *batch)
{
	Sighting *sightings = palloc0(batch->count * sizeof(Sighting));

	if (observer->comparison->keyed)
	{
		PGresult *result = remote_finish(observer->remote);

		for (int row = 0; row < PQntuples(result); row++)
			sightings[remote_int(result, row, 0) - 1] = read_sighting(result, row);
	}
	else if (observer->comparison->mode == MODE_COUNT)
		sightings->copies = sightings->version = remote_int(remote_finish(observer->remote), 0, 0);
	else
	{
		if (observer->page == NULL)
			turn_page(observer);
		for (int i = 0; i < batch->count; i++)
			sightings[i] = seek_hash(observer, text_to_int(batch->suspects[i].identity));
	}
	return sightings;
}

/* Ask for some values of the rows at the sightings' places: after a position, and in order. */
static void
ask_by_place(Observer *observer, List *sightings, const char *values)
{
	StringInfoData relations;
	StringInfoData places;
	ListCell *cell;

	initStringInfo(&relations);
	initStringInfo(&places);
	foreach(cell, sightings)
	{
		array_append_text(&relations, ((Sighting *) lfirst(cell))->relation);
		array_append_text(&places, ((Sighting *) lfirst(cell))->place);
	}
	remote_send_query(observer->remote,
					  psprintf("SELECT " GIVEN ".position, r.*"
							   " FROM unnest($1::oid[], $2::tid[]) WITH ORDINALITY " GIVEN "(relation, place, position),"
							   " LATERAL (SELECT %s FROM %s%s OFFSET 0) r ORDER BY 1",
							   values, table_from_sql(observer->table),
							   table_where_sql(observer->table, "ctid = " GIVEN ".place AND tableoid = " GIVEN ".relation")),
					  2, (const char *[]) {array_finish(&relations), array_finish(&places)});
}

static void
raise_row_lost(const Observer *observer)
{
	elog(ERROR, "a row of table %s on node \"%s\" is no longer where its snapshot had it",
		 observer->table->name, observer->remote->node->name);
}

/* Fill an empty batch with the keys of some listed rows of this node, and return its sightings. */
Sighting *
observer_identify(Observer *observer, List *listed, Batch *batch)
{
	List *key = table_key_columns(observer->comparison->pair->source);
	Sighting *sightings = palloc0(list_length(listed) * sizeof(Sighting));
	PGresult *result;

	ask_by_place(observer, listed, psprintf("%s, %s", sighting_sql(observer), column_list_sql(key)));
	result = remote_finish(observer->remote);
	if (PQntuples(result) != list_length(listed))
		raise_row_lost(observer);
	for (int row = 0; row < PQntuples(result); row++)
	{
		List *values = NIL;

		for (int n = 0; n < list_length(key); n++)
			values = lappend(values, PQgetvalue(result, row, 5 + n));
		batch->suspects[batch->count++].identity = array_of_texts(values);
		sightings[row] = read_sighting(result, row);
	}
	return sightings;
}

/*
 * Fetch rows one at a time, as they may be large.  Call observer_next_row() for
 * each sighting, and then observer_end_fetch().  The values start at column 1.
 */
void
observer_fetch(Observer *observer, List *sightings, const char *values)
{
	if (sightings == NIL)
		return;
	ask_by_place(observer, sightings, values);
	PQsetSingleRowMode(observer->remote->conn);
}

PGresult *
observer_next_row(Observer *observer)
{
	PGresult *result = remote_next_result(observer->remote);

	if (result != NULL && remote_failed(result))
		remote_raise(observer->remote, result);
	if (PQresultStatus(result) != PGRES_SINGLE_TUPLE)
		raise_row_lost(observer);
	return result;
}

void
observer_end_fetch(Observer *observer)
{
	if (PQtransactionStatus(observer->remote->conn) == PQTRANS_ACTIVE)
		(void) remote_finish(observer->remote);
}
