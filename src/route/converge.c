/*-------------------------------------------------------------------------
 * converge.c
 *	  Read rows from the source as they are now, and have a node made to match.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/transam.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "plan/plan.h"
#include "route/router.h"

#define FETCH_ROWS 5000
#define FETCH_BYTES (4 * 1024 * 1024)
#define FIRST_POLL_MS 2
#define LONGEST_POLL_MS 50

/* A commit can be decoded before it shows in snapshots, for long if it waits for a standby. */
static const char invisible_sql[] =
	"SELECT FROM unnest($1::xid[]) x, pg_current_snapshot() s"
	" WHERE age(x) <= age(pg_snapshot_xmax(s)::xid) OR x = ANY (ARRAY(SELECT pg_snapshot_xip(s)::xid)) LIMIT 1";

/* A table that we have read, and that was rewritten or made after our snapshot, and so looked empty. */
static const char rewritten_sql[] =
	"SELECT FROM pg_locks LEFT JOIN pg_class c ON c.oid = relation WHERE pid = pg_backend_pid() AND relation >= " CppAsString2(FirstNormalObjectId) " AND pg_get_indexdef(relation) IS NULL AND relfilenode IS DISTINCT FROM coalesce(pg_relation_filenode(relation), 0)";

#define WAL_POSITION_SQL "SELECT pg_current_wal_insert_lsn()"

/* Run statements that end with WAL_POSITION_SQL, and return the results of the queries. */
static List *
run_and_note_position(ChangeRouter *router, const char *sql)
{
	List *results;

	remote_send(router->source, sql);
	results = remote_finish_all(router->source);
	router->read_through = text_to_lsn(PQgetvalue(llast(results), 0, 0));
	return results;
}

/* The router's own connection, made when it is first needed.  An earlier session may have read rows until now. */
Remote *
router_source(ChangeRouter *router)
{
	if (router->source == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(router->source_context);

		router->source = remote_connect(router->source_node);
		(void) run_and_note_position(router, "SET default_transaction_read_only = on; SET"
											 " cursor_tuple_fraction = 1; " WAL_POSITION_SQL);
		MemoryContextSwitchTo(caller);
	}
	return router->source;
}

/*
 * The same as given_rows_sql(), by literals.  It is slower to parse, but only a type's input
 * function reads a literal, whereas a user's cast would get to read a value of type text.
 */
static char *
literal_rows_sql(const TableInfo *table, List *names, List *rows, List *flags)
{
	List *columns = NIL;
	List *nulls = NIL;
	List *lists = NIL;
	ListCell *name;
	ListCell *row;

	foreach(name, names)
	{
		const TableColumn *column = route_column(table, lfirst(name));

		columns = lappend(columns, psprintf("column%d%s%s AS %s", foreach_current_index(name) + 1,
											column->collation ? " COLLATE " : "",
											column->collation ? column->collation : "",
											column->sql));

		/* This has the type, but escapes a domain's NOT NULL. */
		nulls = lappend(nulls, psprintf("CASE WHEN false THEN NULL::%s END", column->type));
	}
	foreach(row, rows)
	{
		List *values = list_copy(nulls);
		int position = foreach_current_index(row);

		foreach(name, names)
		{
			const char *text = ((const char **) lfirst(row))[foreach_current_index(name)];

			if (text != NULL)
				lfirst(list_nth_cell(values, foreach_current_index(name))) =
					psprintf("%s::%s", sql_literal(text), route_column(table, lfirst(name))->type);
		}
		if (flags != NIL)
			values = lappend(values, psprintf("%s, %d", bool_text(list_nth_int(flags, position)),
											  position));
		lists = lappend(lists, join_text(values, ", "));
	}
	if (flags != NIL)
		columns = lappend(columns, psprintf("column%d AS pg_tandem_flag, column%d AS"
											" pg_tandem_position",
											list_length(names) + 1, list_length(names) + 2));
	return psprintf("SELECT %s FROM (VALUES (%s)) literals", join_text(columns, ", "),
					join_text(lists, "), ("));
}

/*
 * A query that gives some rows, which are arrays of texts, as the named columns of
 * a table.  Given a flag for each, it adds pg_tandem_flag and pg_tandem_position.
 */
char *
given_rows_sql(const ChangeRouter *router, const TableInfo *table, List *names, List *rows, List *flags)
{
	List *arrays = NIL;
	List *columns = NIL;
	ListCell *name;
	ListCell *row;

	if (router->routing->catalog->has_text_casts)
		return literal_rows_sql(table, names, rows, flags);
	foreach(name, names)
	{
		const TableColumn *column = route_column(table, lfirst(name));
		StringInfoData array;

		initStringInfo(&array);
		foreach(row, rows)
			array_append_text(&array, ((const char **) lfirst(row))[foreach_current_index(name)]);
		arrays = lappend(arrays, psprintf("unnest(%s::text[]) AS %s", sql_literal(array_finish(&array)), column->sql));

		/* A value that a change leaves out is null, which a domain may refuse. */
		columns = lappend(columns, psprintf("CASE WHEN %s IS NOT NULL THEN %s::%s END%s%s AS %s", column->sql, column->sql, column->type,
											column->collation ? " COLLATE " : "", column->collation ? column->collation : "", column->sql));
		pfree(array.data);
	}
	if (flags != NIL)
	{
		StringInfoData array;

		initStringInfo(&array);
		foreach(row, flags)
			array_append_text(&array, lfirst_int(row) ? "t" : "f");
		arrays = lappend(arrays, psprintf("unnest(%s::bool[]) AS pg_tandem_flag", sql_literal(array_finish(&array))));
		arrays = lappend(arrays, psprintf("generate_series(1, %d) AS pg_tandem_position", list_length(rows)));
		columns = lappend(columns, "pg_tandem_flag, pg_tandem_position");
	}
	return psprintf("SELECT %s FROM (SELECT %s) texts", join_text(columns, ", "), join_text(arrays, ", "));
}

static List *
key_columns(const PresentTable *table)
{
	List *columns = NIL;
	ListCell *cell;

	if (table->key == NIL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("table %s has no key, which its router needs", table->info->name),
				 errhint("Give it a primary key, or name its key with tandem.map_table(); then call tandem.resume_stream().")));
	foreach(cell, table->key)
		columns = lappend(columns, unconstify(TableColumn *, route_column(table->info, lfirst(cell))));
	return columns;
}

/*
 * Both queries give whether the node gets a row, its key as the node has it, and
 * its values, which are only read if it does.
 */
static char *
keys_query(ChangeRouter *router, const Reading *reading)
{
	const PresentTable *table = reading->table;
	const TableRouting *routing = table->routing;
	List *columns = key_columns(table);
	KeyOrder *order = key_order_make(router_source(router), table->info, table->key, KEYS_PORTABLE);
	List *conditions = NIL;

	for (int n = 0; n < order->ncolumns; n++)
		conditions = lappend(conditions, psprintf("r.%s %s given.%s", order->columns[n].sql, order->columns[n].operators[KEY_EQUAL], order->columns[n].sql));
	if (routing->condition != NULL)
		conditions = lappend(conditions, routing->source_condition);

	return psprintf("SELECT found.pg_tandem_found IS NOT NULL, k.*, found.* FROM (%s) given"
					" CROSS JOIN LATERAL (SELECT %s FROM (SELECT given.*) r) k"
					" LEFT JOIN LATERAL (SELECT %s, true AS pg_tandem_found FROM %s r WHERE %s OFFSET 0) found ON true"
					" WHERE found.pg_tandem_found OR NOT given.pg_tandem_flag",
					given_rows_sql(router, table->info, table->key, reading->rows, reading->is_new),
					routed_values(routing, columns), routed_values(routing, table->sent), table->info->only, join_text(conditions, " AND "));
}

static char *
dependents_query(ChangeRouter *router, const Reading *reading)
{
	const PresentTable *table = reading->table;
	const TableRouting *routing = table->routing;
	const Route *first = linitial(reading->chain);
	char *affected = "true";

	if (reading->rows != NIL)
	{
		List *equalities = NIL;

		for (int i = 0; i < list_length(first->own_columns); i++)
			equalities = lappend(equalities, psprintf("given.%s %s r.%s", sql_name(list_nth(first->input_columns, i)),
													  (char *) list_nth(first->operators, i), sql_name(list_nth(first->own_columns, i))));
		affected = psprintf("EXISTS (SELECT FROM (%s) given WHERE %s)", given_rows_sql(router, reading->input, first->input_columns, reading->rows, NIL),
							join_text(equalities, " AND "));
		for (int i = 1; i < list_length(reading->chain); i++)
			affected = route_link(list_nth(reading->chain, i), affected);
	}
	return psprintf("SELECT found.pg_tandem_found IS NOT NULL, moved.*, found.* FROM (SELECT %s, r.ctid AS pg_tandem_place FROM %s r WHERE %s) moved"
					" LEFT JOIN LATERAL (SELECT %s, true AS pg_tandem_found FROM %s r WHERE r.ctid = moved.pg_tandem_place AND %s OFFSET 0) found ON true",
					routed_values(routing, key_columns(table)), table->info->only, affected,
					routed_values(routing, table->sent), table->info->only,
					routing->condition != NULL ? routing->source_condition : "true");
}

/* Wait until some committed transactions show in the source's snapshots. */
void
router_await_visibility(ChangeRouter *router, List *xids)
{
	Remote *source = router_source(router);
	char *array = array_of_oids(xids);
	MemoryContext poll = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem poll",
											   ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(poll);
	long pause = FIRST_POLL_MS;

	while (xids != NIL && PQntuples(remote_query(source, invisible_sql, 1, array)) > 0)
	{
		MemoryContextReset(poll);
		sleep_interruptibly(pause);
		pause = Min(pause + 1, LONGEST_POLL_MS);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(poll);
}

/* Returns false if the snapshot is gone, or cannot show the rows.  Only running the query locks all that it reads. */
static bool
declare_under_snapshot(ChangeRouter *router, const char *query)
{
	Remote *source = router->source;

	if (!remote_failed(remote_try(source, psprintf("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT %s;"
												   "DECLARE routed SCROLL CURSOR WITH HOLD FOR %s; MOVE ALL routed; MOVE ABSOLUTE 0 routed",
												   sql_literal(router->snapshot), query))) &&
		PQntuples(remote_exec(source, rewritten_sql)) == 0)
		return true;
	(void) remote_exec(source, "ROLLBACK");
	strlcpy(router->useless_snapshot, router->snapshot, sizeof(router->useless_snapshot));
	router->snapshot = NULL;
	return false;
}

/*
 * The source sets the rows aside and commits, so that a target that is blocked keeps no lock or
 * snapshot there.  The query goes by names, so the catalog is checked while it has its locks.  A
 * transaction with an imported snapshot would see the catalog of then, and is ended first.
 */
static void
open_reading(ChangeRouter *router, Reading *reading)
{
	char *query = reading->chain == NIL ? keys_query(router, reading) : dependents_query(router, reading);
	List *oids = shapes_to_check(router, reading->table->oid);
	char *recheck = catalog_recheck_sql(oids);
	char *sql;

	router->keeps_source = true;
	router_await_visibility(router, router->xids);
	list_free(router->xids);
	router->xids = NIL;
	if (router->snapshot != NULL && declare_under_snapshot(router, query))
		sql = psprintf("COMMIT; %s; " WAL_POSITION_SQL, recheck);
	else
		sql = psprintf("BEGIN READ ONLY; DECLARE routed NO SCROLL CURSOR WITH HOLD FOR %s; %s;"
					   " COMMIT; " WAL_POSITION_SQL,
					   query, recheck);
	if (!catalog_still_holds(router->routing->catalog, oids,
							 linitial(run_and_note_position(router, sql))))
		router->calls.start_over(router->calls.arg);
	router->open_reading = reading;
}

static Change *
change_of_row(const Reading *reading, const PGresult *result, int row, XLogRecPtr lsn)
{
	PresentTable *table = reading->table;
	const ChangeTable *outgoing = table->outgoing;
	int first_value = 1 + list_length(table->key) + (reading->chain != NIL);
	RowValue *values = palloc(outgoing->ncolumns * sizeof(RowValue));
	bool found = remote_bool(result, row, 0);
	Change *change;

	for (int i = 0; i < outgoing->ncolumns; i++)
	{
		values[i] = found ? row_value_at(result, row, first_value + i) : (RowValue) {NULL, VALUE_ABSENT};
		for (int n = 0; n < list_length(table->key) && !found && outgoing->in_identity[i]; n++)
			if (strcmp(list_nth(table->key, n), outgoing->columns[i]) == 0)
				values[i] = row_value_at(result, row, 1 + n);
	}
	change = change_make(found ? CHANGE_INSERT : CHANGE_DELETE, (const ChangeTable **) &table->outgoing, found ? NULL : values, found ? values : NULL, lsn);
	change->lenient = true;
	return change;
}

/* Add deletes for whatever rows hold the unique values of one that is to be inserted. */
static List *
make_room_for(const PresentTable *table, const Change *insert, List *deletes)
{
	ListCell *cell;

	foreach(cell, table->by_unique)
	{
		const ChangeTable *variant = lfirst(cell);
		bool has_null = false;
		Change *change = change_make(CHANGE_DELETE, (const ChangeTable **) &lfirst(cell), insert->new_row, NULL, insert->lsn);

		for (int i = 0; i < variant->ncolumns; i++)
			has_null |= variant->in_identity[i] && insert->new_row[i].text == NULL;
		change->lenient = true;
		if (!has_null)
			deletes = lappend(deletes, change);
	}
	return deletes;
}

/* One fetch of the open reading.  Rows go before any come, as one that goes may hold a unique value. */
static List *
fetch_changes(ChangeRouter *router)
{
	Reading *reading = router->open_reading;
	PresentTable *table = reading->table;
	int wanted = table->fetch_rows > 0 ? table->fetch_rows : 16;
	PGresult *result = remote_exec(router->source, psprintf("FETCH %d FROM routed", wanted));
	List *deletes = NIL;
	List *inserts = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		Change *change = change_of_row(reading, result, row, router->last_lsn);
		List **list = change->kind == CHANGE_DELETE ? &deletes : &inserts;

		*list = lappend(*list, change);
		if (router->makes_room && change->kind == CHANGE_INSERT)
			deletes = make_room_for(table, change, deletes);
	}

	/* Rows can be large, so their number grows only while they prove small. */
	if (PQntuples(result) == wanted)
		table->fetch_rows = (int) Max(Min(Min((Size) wanted * 16, (Size) wanted * FETCH_BYTES / PQresultMemorySize(result)), FETCH_ROWS), 1);
	else
		router_close_reading(router);
	return list_concat(deletes, inserts);
}

void
router_close_reading(ChangeRouter *router)
{
	if (router->open_reading != NULL)
		(void) remote_exec(router->source, "CLOSE routed");
	router->open_reading = NULL;
}

bool
change_router_has_more(const ChangeRouter *router)
{
	return router->open_reading != NULL || router->readings != NIL;
}

List *
change_router_next(ChangeRouter *router)
{
	List *changes = NIL;

	while (changes == NIL && change_router_has_more(router))
	{
		if (router->open_reading == NULL)
		{
			open_reading(router, linitial(router->readings));
			router->readings = list_delete_first(router->readings);
		}
		changes = fetch_changes(router);
	}
	return changes;
}
