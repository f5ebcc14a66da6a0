/*-------------------------------------------------------------------------
 * converge.c
 *	  Read rows from the source as they are now, and turn them into changes that make a node
 *	  match.
 *
 * Each ReadRequest becomes one query, whose rows are fetched through a cursor, a part at a time.  A
 * row that the node gets becomes an insert that replaces whatever is there.  Any other becomes a
 * delete, which may find nothing.
 *
 * Both kinds of query return, for each row: whether the node gets it, its key as the node has it,
 * and its values, which are read only if the node gets it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/transam.h"

#include "base/text.h"
#include "plan/plan.h"
#include "route/change_router.h"

/* A table's first fetch takes few rows.  Later ones grow, up to both of these limits. */
#define FIRST_FETCH_ROWS 16
#define FETCH_GROWTH 16
#define MAX_FETCH_ROWS 5000
#define MAX_FETCH_BYTES (4 * 1024 * 1024)

#define FIRST_NORMAL_OID_TEXT CppAsString2(FirstNormalObjectId)

/*
 * This returns a row if a table that we have read was rewritten or created after our snapshot, and
 * so has looked empty.
 */
static const char rewritten_sql[] =
	"SELECT FROM pg_locks LEFT JOIN pg_class c ON c.oid = relation WHERE pid = pg_backend_pid()"
	" AND relation >= " FIRST_NORMAL_OID_TEXT " AND pg_get_indexdef(relation) IS NULL"
	" AND relfilenode IS DISTINCT FROM coalesce(pg_relation_filenode(relation), 0)";

/* Return the TableColumns of a table's key.  Raises an error if it has none. */
static List *
key_columns(const CurrentTable *table)
{
	List *columns = NIL;
	ListCell *cell;

	if (table->key == NIL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("table %s has no key, which its router needs", table->info->name),
				 errhint("Give it a primary key, or name its key with tandem.map_table(); then "
						 "call tandem.resume_stream().")));
	foreach(cell, table->key)
	{
		const TableColumn *column = source_column_or_error(table->info, lfirst(cell));

		columns = lappend(columns, unconstify(TableColumn *, column));
	}
	return columns;
}

/*
 * Return the query for rows that are given by their keys.  It omits a row that was just inserted
 * and is not the node's, since the node has nothing to delete.
 */
static char *
keys_query(ChangeRouter *router, const ReadRequest *request)
{
	const CurrentTable *table = request->table;
	const TableRouting *routing = table->routing;
	List *columns = key_columns(table);
	KeyOrder *order = key_order_make(change_source_connection(router), table->info, table->key,
									 KEYS_PORTABLE);
	List *conditions = NIL;
	char *given;

	for (int n = 0; n < order->ncolumns; n++)
		conditions = lappend(conditions, psprintf("r.%s %s given.%s", order->columns[n].sql,
												  order->columns[n].operators[KEY_EQUAL],
												  order->columns[n].sql));
	if (routing->condition != NULL)
		conditions = lappend(conditions, routing->source_condition);

	given = change_source_rows_sql(router, table->info, table->key, request->rows, request->is_new);
	return psprintf("SELECT found.pg_tandem_found IS NOT NULL, k.*, found.* FROM (%s) given"
					" CROSS JOIN LATERAL (SELECT %s FROM (SELECT given.*) r) k"
					" LEFT JOIN LATERAL (SELECT %s, true AS pg_tandem_found"
					" FROM %s r WHERE %s OFFSET 0) found ON true"
					" WHERE found.pg_tandem_found OR NOT given.pg_tandem_flag",
					given, routing_select_list(routing, columns),
					routing_select_list(routing, table->sent), table->info->only,
					join_text(conditions, " AND "));
}

/*
 * Return the condition that the row "r" depends on one of a request's parent or lookup rows.  The
 * first route joins to those rows, and each later one to the table before it.
 */
static char *
depends_on_rows_sql(const ChangeRouter *router, const ReadRequest *request)
{
	const Route *first = linitial(request->chain);
	List *equalities = NIL;
	char *given;
	char *condition;

	for (int i = 0; i < list_length(first->own_columns); i++)
		equalities = lappend(equalities, psprintf("given.%s %s r.%s",
												  sql_name(list_nth(first->input_columns, i)),
												  (char *) list_nth(first->operators, i),
												  sql_name(list_nth(first->own_columns, i))));
	given = change_source_rows_sql(router, request->input, first->input_columns, request->rows,
								   NIL);
	condition = psprintf("EXISTS (SELECT FROM (%s) given WHERE %s)",
						 given, join_text(equalities, " AND "));
	for (int i = 1; i < list_length(request->chain); i++)
		condition = route_link_sql(list_nth(request->chain, i), condition);
	return condition;
}

/* Return the query for rows that depend on others.  It has a ctid between key and values. */
static char *
dependents_query(const ChangeRouter *router, const ReadRequest *request)
{
	const CurrentTable *table = request->table;
	const TableRouting *routing = table->routing;
	const char *affected = request->rows != NIL ? depends_on_rows_sql(router, request) : "true";

	return psprintf("SELECT found.pg_tandem_found IS NOT NULL, moved.*, found.*"
					" FROM (SELECT %s, r.ctid AS pg_tandem_place FROM %s r WHERE %s) moved"
					" LEFT JOIN LATERAL (SELECT %s, true AS pg_tandem_found FROM %s r"
					" WHERE r.ctid = moved.pg_tandem_place AND %s OFFSET 0) found ON true",
					routing_select_list(routing, key_columns(table)), table->info->only, affected,
					routing_select_list(routing, table->sent), table->info->only,
					routing->condition != NULL ? routing->source_condition : "true");
}

/*
 * Declare the cursor under the router's snapshot, and leave its transaction open.  The cursor is
 * run to its end and rewound, because only running the query locks all that it reads, and
 * rewritten_sql goes by those locks.
 *
 * Returns false, after rolling back, if the snapshot is gone or cannot show the rows.  It is not
 * tried again.
 */
static bool
declare_under_snapshot(ChangeRouter *router, const char *query)
{
	Remote *source = router->source;
	char *sql = psprintf("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;"
						 " SET TRANSACTION SNAPSHOT %s;"
						 "DECLARE routed SCROLL CURSOR WITH HOLD FOR %s;"
						 " MOVE ALL routed; MOVE ABSOLUTE 0 routed",
						 sql_literal(router->snapshot), query);

	if (!remote_failed(remote_try(source, sql)) &&
		PQntuples(remote_exec(source, rewritten_sql)) == 0)
		return true;

	(void) remote_exec(source, "ROLLBACK");
	ereport(DEBUG1,
			(errmsg_internal("cannot read rows for node \"%s\" under snapshot %s, so reading the "
							 "latest",
							 router->routing->node->name, router->snapshot)));
	strlcpy(router->unusable_snapshot, router->snapshot, sizeof(router->unusable_snapshot));
	router->snapshot = NULL;
	return false;
}

/*
 * Run a request's query into the cursor "routed", once the changes' transactions are visible.
 *
 * The cursor is WITH HOLD and its transaction commits at once, so a target that is blocked keeps no
 * lock or snapshot on the source.  The query goes by names, so the schema is rechecked while the
 * query has its locks.  A transaction with an imported snapshot would see the schema as it was
 * then, so that one is ended first.
 */
static void
open_cursor(ChangeRouter *router, ReadRequest *request)
{
	char *query = request->chain == NIL ? keys_query(router, request)
										: dependents_query(router, request);
	List *oids = change_schema_relevant_tables(router, request->table->oid);
	char *recheck = source_schema_recheck_sql(oids);
	char *sql;
	List *results;

	router->keeps_source = true;
	change_source_wait_visible(router, router->xids);
	list_free(router->xids);
	router->xids = NIL;

	if (router->snapshot != NULL && declare_under_snapshot(router, query))
		sql = psprintf("COMMIT; %s", recheck);
	else
		sql = psprintf("BEGIN READ ONLY; DECLARE routed NO SCROLL CURSOR WITH HOLD FOR %s; %s;"
					   " COMMIT",
					   query, recheck);
	results = change_source_run(router, sql);
	if (!source_schema_is_unchanged(router->routing->schema, oids, linitial(results)))
		router->callbacks.restart_session(router->callbacks.arg);
	router->open_request = request;
}

/* Return the change for a row of the cursor: an insert if the node gets it, else a delete. */
static Change *
change_of_row(const ReadRequest *request, const PGresult *result, int row, XLogRecPtr lsn)
{
	CurrentTable *table = request->table;
	const ChangeTable *outgoing = table->outgoing;
	int first_value = 1 + list_length(table->key) + (request->chain != NIL);
	RowValue *values = palloc(outgoing->ncolumns * sizeof(RowValue));
	bool found = remote_bool(result, row, 0);
	Change *change;

	for (int i = 0; i < outgoing->ncolumns; i++)
	{
		if (found)
		{
			values[i] = row_value_at(result, row, first_value + i);
			continue;
		}

		/* A delete has only the key. */
		values[i] = (RowValue) {NULL, VALUE_ABSENT};
		for (int n = 0; n < list_length(table->key) && outgoing->in_identity[i]; n++)
			if (strcmp(list_nth(table->key, n), outgoing->columns[i]) == 0)
				values[i] = row_value_at(result, row, 1 + n);
	}
	change = change_make(found ? CHANGE_INSERT : CHANGE_DELETE,
						 (const ChangeTable **) &table->outgoing,
						 found ? NULL : values, found ? values : NULL, lsn);
	change->lenient = true;
	return change;
}

/*
 * Append to "deletes" a delete of whichever row holds each unique value of a row that is to be
 * inserted.  A value with a null in it is skipped.
 */
static List *
add_conflicting_deletes(const CurrentTable *table, const Change *insert, List *deletes)
{
	ListCell *cell;

	foreach(cell, table->by_unique)
	{
		const ChangeTable *variant = lfirst(cell);
		bool has_null = false;
		Change *change = change_make(CHANGE_DELETE, (const ChangeTable **) &lfirst(cell),
									 insert->new_row, NULL, insert->lsn);

		for (int i = 0; i < variant->ncolumns; i++)
			has_null |= variant->in_identity[i] && insert->new_row[i].text == NULL;
		change->lenient = true;
		if (!has_null)
			deletes = lappend(deletes, change);
	}
	return deletes;
}

/*
 * Return how many rows to fetch next, after a full fetch.  Rows can be large, so their number grows
 * only while they prove small.
 */
static int
next_fetch_rows(const PGresult *result)
{
	Size rows = PQntuples(result);
	Size fitting = rows * MAX_FETCH_BYTES / PQresultMemorySize(result);

	return (int) Max(Min(Min(rows * FETCH_GROWTH, fitting), MAX_FETCH_ROWS), 1);
}

/*
 * Fetch once from the open cursor, and close it if that was the end.  The deletes come before the
 * inserts, because a row that leaves may hold a unique value that another needs.
 */
static List *
fetch_changes(ChangeRouter *router)
{
	ReadRequest *request = router->open_request;
	CurrentTable *table = request->table;
	int wanted = table->fetch_rows > 0 ? table->fetch_rows : FIRST_FETCH_ROWS;
	PGresult *result = remote_exec(router->source, psprintf("FETCH %d FROM routed", wanted));
	List *deletes = NIL;
	List *inserts = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		Change *change = change_of_row(request, result, row, router->last_lsn);
		List **list = change->kind == CHANGE_DELETE ? &deletes : &inserts;

		*list = lappend(*list, change);
		if (router->deletes_conflicting && change->kind == CHANGE_INSERT)
			deletes = add_conflicting_deletes(table, change, deletes);
	}

	if (PQntuples(result) == wanted)
		table->fetch_rows = next_fetch_rows(result);
	else
		converge_close_cursor(router);
	return list_concat(deletes, inserts);
}

/* Close the cursor, if one is open. */
void
converge_close_cursor(ChangeRouter *router)
{
	if (router->open_request != NULL)
		(void) remote_exec(router->source, "CLOSE routed");
	router->open_request = NULL;
}

/* Return false if change_router_next() would return NIL.  It may do so even after true. */
bool
change_router_has_more(const ChangeRouter *router)
{
	return router->open_request != NULL || router->requests != NIL;
}

/*
 * Return more of the node's changes for the list that change_router_begin() got, or NIL if there
 * are no more.  One change of a parent can move any number of rows, so they come a part at a time.
 * They are allocated in the current memory context.
 */
List *
change_router_next(ChangeRouter *router)
{
	List *changes = NIL;

	while (changes == NIL && change_router_has_more(router))
	{
		if (router->open_request == NULL)
		{
			open_cursor(router, linitial(router->requests));
			router->requests = list_delete_first(router->requests);
		}
		changes = fetch_changes(router);
	}
	return changes;
}
