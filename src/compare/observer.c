/*-------------------------------------------------------------------------
 * observer.c
 *	  Look up what one node has of some candidates, and fetch their rows if they are needed.
 *
 * A lookup returns an Observation for each candidate of a batch, without the row's values.  It
 * works in one of three ways:
 *
 * - With a key, each batch is one query that finds the rows by their types' own equality.
 * - Without a key, the table is read once, by a cursor over the hashes of the candidates' hash
 *   groups.  The cursor is sorted, and is merged with the batches, which must come in order.
 * - In count mode the one candidate is the table itself, and its rows are counted.
 *
 * Rows are fetched by the tableoid and ctid that a lookup has found, so both must happen under
 * the same snapshot.  So only the lookup counts towards the job's max_rate: the fetch finds the
 * same pages in memory.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/text.h"
#include "compare/candidates.h"

/*
 * The alias of the keys or ctids that a query is given.  It is only ever used to qualify a name,
 * so no column of the table can hide it.
 */
#define GIVEN "\"pg_tandem given\""

/* The rows of a table that has TOAST and no statistics are taken to be this long in its heap. */
#define SHORT_ROW_BYTES 64

#define CURSOR_NAME "candidates"
#define FETCH_HASHES "FETCH 5000 FROM " CURSOR_NAME

/* The fields of a row that was found by its key or its ctid; see observation_sql(). */
enum
{
	FIELD_POSITION, /* among those that were given, from 1 */
	FIELD_TABLEOID,
	FIELD_CTID,
	FIELD_XMIN,
	FIELD_TEXT_HASH,
	FIELD_FIRST_KEY /* in observer_fetch_keys() only */
};

/* The fields of the cursor. */
enum
{
	CURSOR_HASH,
	CURSOR_COPIES,
	CURSOR_TABLEOID,
	CURSOR_CTID
};

struct Observer
{
	const Comparison *comparison;
	Remote *remote;
	const TableInfo *table; /* as this node has it */
	MemoryContext context;	/* that the Observer is in */
	KeyOrder *key;			/* made when it is first needed */

	/* The cursor of a table without a key. */
	const GroupSet *groups;
	MemoryContext fetch_context;
	PGresult *fetched; /* the rows of the last FETCH; NULL until the cursor is open */
	int next_row;	   /* the first of those that the merge has not passed */
};

/*
 * Return an Observer of one node's table, in the current memory context.  This sends nothing to
 * the node.  "groups" is the result of candidates_hash_groups() if the candidates of a table
 * without a key are to be looked up; otherwise it may be NULL.
 */
Observer *
observer_open(const Comparison *comparison, Remote *remote, const TableInfo *table,
			  const GroupSet *groups)
{
	Observer *observer = palloc0(sizeof(Observer));

	observer->comparison = comparison;
	observer->remote = remote;
	observer->table = table;
	observer->groups = groups;
	observer->context = CurrentMemoryContext;
	observer->fetch_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem cursor",
													ALLOCSET_SMALL_SIZES);
	return observer;
}

/* Close the Observer's cursor, if any.  This is needed only if the remote transaction goes on. */
void
observer_close(Observer *observer)
{
	if (observer->fetched != NULL)
		(void) remote_exec(observer->remote, "CLOSE " CURSOR_NAME);
	MemoryContextDelete(observer->fetch_context);
}

/*
 * Return the key as this node has it, with its columns in the order of the source's.  The first
 * call queries the node, so the connection must be idle.
 */
const KeyOrder *
observer_key(Observer *observer)
{
	if (observer->key == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(observer->context);
		List *names = table_key_names(observer->comparison->pair->source);

		observer->key = key_order_make(observer->remote, observer->table, names, KEYS_PORTABLE);
		MemoryContextSwitchTo(caller);
	}
	return observer->key;
}

/*
 * Return the select list for FIELD_TABLEOID to FIELD_TEXT_HASH.  When only keys are compared, all
 * rows get the same hash.
 */
static char *
observation_sql(const Observer *observer)
{
	const Comparison *comparison = observer->comparison;
	const char *hash = "1";

	if (comparison->mode != COMPARE_KEYS)
		hash = digest_text_hash_sql(comparison->method, column_list_sql(comparison->columns));
	return psprintf("tableoid, ctid, xmin, %s", hash);
}

/*
 * Make an Observation of a row that has those fields; it points into the result.  The version
 * includes xmin, so that it also shows an update that has left the values as they were.
 */
static Observation
read_observation(const PGresult *result, int row)
{
	int64 hash = remote_int(result, row, FIELD_TEXT_HASH);

	return (Observation) {.copies = 1,
						  .hash = hash,
						  .version = hash ^ remote_int(result, row, FIELD_XMIN),
						  .tableoid = PQgetvalue(result, row, FIELD_TABLEOID),
						  .ctid = PQgetvalue(result, row, FIELD_CTID)};
}

/*
 * Return the rows of a VALUES list that has each candidate's position and key.  The values are
 * written as literals, because a cast from text may be a user's, which could give anything.
 */
static char *
key_values_sql(const KeyOrder *key, const CandidateBatch *batch)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	for (int i = 0; i < batch->count; i++)
	{
		appendStringInfo(&sql, "%s(%d", i > 0 ? ", " : "", i + 1);
		foreach(cell, array_parse(batch->candidates[i].identity))
		{
			const OrderColumn *column = &key->columns[foreach_current_index(cell)];

			/* The key may have come from the other node, whose integers may be wider. */
			appendStringInfo(&sql, ", %s::%s", sql_literal(lfirst(cell)),
							 column->is_integer ? "bigint" : column->type);
		}
		appendStringInfoChar(&sql, ')');
	}
	return sql.data;
}

/* Return the query that finds a batch's candidates by their keys. */
static char *
lookup_by_key_sql(Observer *observer, const CandidateBatch *batch)
{
	const KeyOrder *key = observer_key(observer);
	List *aliases = NIL;
	List *conditions = NIL;

	/* A batch that has only a count of unsettled rows left has no keys. */
	if (batch->count == 0)
		return "SELECT WHERE false";

	for (int n = 0; n < key->ncolumns; n++)
	{
		aliases = lappend(aliases, psprintf("k%d", n));
		conditions = lappend(conditions, psprintf("%s %s " GIVEN ".k%d", key->columns[n].sql,
												  key->columns[n].operators[KEY_EQUAL], n));
	}

	/* OFFSET 0 keeps the planner from making a join of it, so each key is looked up by itself. */
	return psprintf("SELECT " GIVEN ".position, r.* FROM (VALUES %s) " GIVEN "(position, %s),"
					" LATERAL (SELECT %s FROM %s%s OFFSET 0) r",
					key_values_sql(key, batch), join_text(aliases, ", "), observation_sql(observer),
					table_from_sql(observer->table),
					table_where_sql(observer->table, join_text(conditions, " AND ")));
}

static bool
observes_source(const Observer *observer)
{
	return observer->table == observer->comparison->pair->source;
}

/* Return the query that counts the rows which meet a condition, or all for NULL. */
static char *
count_sql(const TableInfo *table, const char *condition)
{
	return psprintf("SELECT count(*) FROM %s%s", table_from_sql(table),
					table_where_sql(table, condition));
}

/* Count the source's rows.  This is done a slice at a time, so it cannot be sent ahead. */
static int64
count_source_rows(const Observer *observer)
{
	Slicer *slicer = comparison_slicer(observer->comparison, observer->remote, NULL, 0);
	int64 count = 0;

	while (!slicer->is_last)
	{
		char *sql = count_sql(observer->table, slicer_await_next(slicer));

		count += remote_int(remote_exec(observer->remote, sql), 0, 0);
	}
	return count;
}

/* Open the cursor, and ask for its first rows.  It sorts, so it reads the whole table at once. */
static void
send_declare_cursor(const Observer *observer)
{
	const Comparison *comparison = observer->comparison;
	const TableInfo *table = observer->table;

	for (bool may_read = !observes_source(observer); !may_read;)
		may_read = throttle_wait(table->heap_bytes + table->toast_bytes);
	remote_send(observer->remote,
				psprintf("DECLARE " CURSOR_NAME " NO SCROLL CURSOR FOR"
						 " SELECT DISTINCT ON (hash) hash, count(*) OVER (PARTITION BY hash),"
						 " relation, place FROM (%s) r ORDER BY hash;" FETCH_HASHES,
						 digest_rows_sql(comparison, table, NULL, observer->groups)));
}

/*
 * Start the lookup of a batch, without waiting for it, so that both nodes can work at once.  The
 * connection is busy until observer_finish_lookup().
 */
void
observer_send_lookup(Observer *observer, const CandidateBatch *batch)
{
	const Comparison *comparison = observer->comparison;

	if (comparison->keyed)
		remote_send(observer->remote, lookup_by_key_sql(observer, batch));
	else if (comparison->mode != COMPARE_COUNT && observer->fetched == NULL)
		send_declare_cursor(observer);
	else if (comparison->mode == COMPARE_COUNT && !observes_source(observer))
		remote_send(observer->remote, count_sql(observer->table, NULL));
}

/* Get the cursor's next rows.  The first FETCH has been sent together with its declaration. */
static void
fetch_from_cursor(Observer *observer)
{
	MemoryContext caller = MemoryContextSwitchTo(observer->fetch_context);

	if (observer->fetched != NULL)
	{
		MemoryContextReset(observer->fetch_context);
		remote_send(observer->remote, FETCH_HASHES);
	}
	observer->fetched = remote_finish(observer->remote);
	observer->next_row = 0;
	MemoryContextSwitchTo(caller);
}

/* Advance the cursor to a hash, and return what the node has of it.  Hashes must ascend. */
static Observation
seek_hash(Observer *observer, int64 hash)
{
	for (; PQntuples(observer->fetched) > 0; observer->next_row++)
	{
		const PGresult *result;
		int row;

		if (observer->next_row == PQntuples(observer->fetched))
			fetch_from_cursor(observer);
		result = observer->fetched;
		row = observer->next_row;
		if (PQntuples(result) == 0 || remote_int(result, row, CURSOR_HASH) > hash)
			break;
		if (remote_int(result, row, CURSOR_HASH) == hash)
			return (Observation) {.copies = remote_int(result, row, CURSOR_COPIES),
								  .version = remote_int(result, row, CURSOR_COPIES),
								  .tableoid = remote_text(result, row, CURSOR_TABLEOID),
								  .ctid = remote_text(result, row, CURSOR_CTID)};
	}
	return (Observation) {0};
}

/*
 * Keep to the job's max_rate after the source has found some rows by their keys.  They count with
 * their pages, of which neighbours share one, and with an average row's part of the TOAST.
 */
static void
pace_lookup(const Observer *observer, const PGresult *result)
{
	const TableInfo *table = observer->table;
	double rows = table->tuples > 0 ? table->tuples : (double) table->heap_bytes / SHORT_ROW_BYTES;
	double bytes = 0;
	int64 previous = -1;

	for (int row = 0; row < PQntuples(result); row++)
	{
		int64 page = strtoll(PQgetvalue(result, row, FIELD_CTID) + strlen("("), NULL, 10);

		if (page != previous)
			bytes += BLCKSZ;
		previous = page;
	}
	if (comparison_reads_toast(observer->comparison))
		bytes += (double) table->toast_bytes * Min(PQntuples(result) / Max(rows, 1), 1);
	(void) throttle_wait((int64) bytes);
}

/* Wait for the lookup of a batch, and return an array with an Observation for each candidate. */
Observation *
observer_finish_lookup(Observer *observer, const CandidateBatch *batch)
{
	Observation *found = palloc0(batch->count * sizeof(Observation));

	if (observer->comparison->keyed)
	{
		PGresult *result = remote_finish(observer->remote);

		for (int row = 0; row < PQntuples(result); row++)
			found[remote_int(result, row, FIELD_POSITION) - 1] = read_observation(result, row);
		if (observes_source(observer))
			pace_lookup(observer, result);
	}
	else if (observer->comparison->mode == COMPARE_COUNT)
		found->copies = found->version = observes_source(observer)
											 ? count_source_rows(observer)
											 : remote_int(remote_finish(observer->remote), 0, 0);
	else
	{
		if (observer->fetched == NULL)
			fetch_from_cursor(observer);
		for (int i = 0; i < batch->count; i++)
			found[i] = seek_hash(observer, text_to_int(batch->candidates[i].identity));
	}
	return found;
}

/*
 * Send a query for some values of the rows that a List of Observation points to.  Its rows come in
 * the order of the list, and have their position in it before the values.
 */
static void
send_fetch_by_ctid(Observer *observer, List *observations, const char *values)
{
	StringInfoData tableoids;
	StringInfoData ctids;
	char *sql;
	ListCell *cell;

	initStringInfo(&tableoids);
	initStringInfo(&ctids);
	foreach(cell, observations)
	{
		const Observation *observation = lfirst(cell);

		array_append_text(&tableoids, observation->tableoid);
		array_append_text(&ctids, observation->ctid);
	}
	sql = psprintf("SELECT " GIVEN ".position, r.* FROM unnest($1::oid[], $2::tid[])"
				   " WITH ORDINALITY " GIVEN "(relation, place, position),"
				   " LATERAL (SELECT %s FROM %s%s OFFSET 0) r ORDER BY 1",
				   values, table_from_sql(observer->table),
				   table_where_sql(observer->table,
								   "ctid = " GIVEN ".place AND tableoid = " GIVEN ".relation"));
	remote_send_query(observer->remote, sql, 2,
					  (const char *[]) {array_finish(&tableoids), array_finish(&ctids)});
}

/* Raise the error for a ctid that finds no row, which should not happen under one snapshot. */
static void
raise_row_lost(const Observer *observer)
{
	elog(ERROR, "a row of table %s on node \"%s\" is no longer where its snapshot had it",
		 observer->table->name, observer->remote->node->name);
}

/*
 * Fetch the keys of some rows that this node has listed, and add them to an empty batch as its
 * candidates.  "listed" holds an Observation for each, of which only the tableoid and ctid are
 * used.  Return an array of complete ones, as observer_finish_lookup() would.
 */
Observation *
observer_fetch_keys(Observer *observer, List *listed, CandidateBatch *batch)
{
	List *key = table_key_columns(observer->comparison->pair->source);
	Observation *found = palloc0(list_length(listed) * sizeof(Observation));
	PGresult *result;

	send_fetch_by_ctid(observer, listed,
					   psprintf("%s, %s", observation_sql(observer), column_list_sql(key)));
	result = remote_finish(observer->remote);
	if (PQntuples(result) != list_length(listed))
		raise_row_lost(observer);
	for (int row = 0; row < PQntuples(result); row++)
	{
		List *values = NIL;

		for (int n = 0; n < list_length(key); n++)
			values = lappend(values, PQgetvalue(result, row, FIELD_FIRST_KEY + n));
		batch->candidates[batch->count++].identity = array_of_texts(values);
		found[row] = read_observation(result, row);
	}
	return found;
}

/*
 * Begin to fetch the select list "values" of the rows that a List of Observation points to.  Call
 * observer_next_row() once for each, and then observer_end_fetch(); the connection is busy until
 * then.  The rows arrive one at a time, because they may be large.
 */
void
observer_begin_fetch(Observer *observer, List *observations, const char *values)
{
	if (observations == NIL)
		return;
	send_fetch_by_ctid(observer, observations, values);
	PQsetSingleRowMode(observer->remote->conn);
}

/* Wait for the next row of a fetch, and return it as a result.  Its values begin at field 1. */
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

/* Read the end of a fetch.  There is none to read if the fetch was of no rows. */
void
observer_end_fetch(Observer *observer)
{
	if (PQtransactionStatus(observer->remote->conn) == PQTRANS_ACTIVE)
		(void) remote_finish(observer->remote);
}
