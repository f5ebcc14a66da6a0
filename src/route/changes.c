/*-------------------------------------------------------------------------
 * changes.c
 *	  Route a source's changes for one node: replay what can be, and note what must be read.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "route/router.h"

ChangeRouter *
change_router_create(Routing *routing, const NodeInfo *source, const ChangeRouterCallbacks *calls)
{
	ChangeRouter *router = palloc0(sizeof(ChangeRouter));

	router->routing = routing;
	router->source_node = source;
	router->calls = *calls;
	router->context = CurrentMemoryContext;
	router->source_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem routing source", ALLOCSET_SMALL_SIZES);
	router->tables_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem routed tables", ALLOCSET_DEFAULT_SIZES);
	router->work_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem routing", ALLOCSET_DEFAULT_SIZES);
	change_router_reset_tables(router);
	return router;
}

/* Between batches; the tables that it has given out are gone. */
void
change_router_reset_tables(ChangeRouter *router)
{
	HASHCTL present = {.keysize = sizeof(Oid), .entrysize = sizeof(PresentTable), .hcxt = router->tables_context};
	HASHCTL routed = {.keysize = sizeof(ChangeTable *), .entrysize = sizeof(RoutedTable), .hcxt = router->tables_context};

	MemoryContextReset(router->tables_context);
	router->present_tables = hash_create("pg_tandem present tables", 16, &present, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	router->routed_tables = hash_create("pg_tandem routed tables", 16, &routed, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	router->last_table = NULL;
}

/* There is nothing to do.  Nodes can be many, so one whose routers need no queries keeps no connection. */
void
change_router_idle(ChangeRouter *router)
{
	if (router->source == NULL || (router->keeps_source && remote_is_usable(router->source)))
		return;
	router->source = NULL;
	MemoryContextReset(router->source_context);
}

bool
change_router_needs_change(ChangeRouter *router, const Change *change)
{
	for (int i = 0; i < change->ntables; i++)
		if (routed_table(router, change->tables[i])->followed || routed_table(router, change->tables[i])->dependences != NIL)
			return true;
	return false;
}

/* Nothing is read for a transaction's changes until it is visible. */
void
change_router_note_transaction(ChangeRouter *router, TransactionId xid)
{
	MemoryContext caller = MemoryContextSwitchTo(router->context);

	if (router->xids == NIL || llast_oid(router->xids) != xid)
		router->xids = lappend_oid(router->xids, xid);
	MemoryContextSwitchTo(caller);
}

/* The texts of some columns of a row; NULL if it leaves one out, unless "loosely". */
static const char **
texts_of(const ChangeTable *table, const RowValue *row, List *columns, bool loosely)
{
	const char **texts = palloc(list_length(columns) * sizeof(char *));
	ListCell *cell;

	foreach(cell, columns)
	{
		int position = change_column_position(table, lfirst(cell));

		if (!loosely && (position == NOT_SENT || !value_is_known(row[position])))
			return NULL;
		texts[foreach_current_index(cell)] = position != NOT_SENT ? row[position].text : NULL;
	}
	return texts;
}

static bool
columns_stay(const Change *change, List *columns)
{
	const ChangeTable *table = change->tables[0];
	ListCell *cell;

	if (change->old_row == NULL || change->new_row == NULL || !change_identity_covers(table, columns))
		return false;
	foreach(cell, columns)
		if (!values_are_equal(change->old_row[change_column_position(table, lfirst(cell))], change->new_row[change_column_position(table, lfirst(cell))]))
			return false;
	return true;
}

static const char **
require_texts(const Change *change, const RowValue *row, List *columns)
{
	const char **texts = texts_of(change->tables[0], row, columns, false);

	if (texts == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("a change to table %s lacks the old values that its routing needs", change->tables[0]->name),
				 errhint("Allow full_identity with tandem.alter_stream(), and call tandem.resync().")));
	return texts;
}

/* Have the rows under a change's old and new key read. */
static void
note_keys(RoutedTable *table, const Change *change)
{
	Reading *reading = table->keys;

	if (change->old_row != NULL && !columns_stay(change, table->present->key))
	{
		reading->rows = lappend(reading->rows, require_texts(change, change->old_row, table->present->key));
		reading->is_new = lappend_int(reading->is_new, false);
	}
	if (change->new_row != NULL)
	{
		reading->rows = lappend(reading->rows, require_texts(change, change->new_row, table->present->key));
		reading->is_new = lappend_int(reading->is_new, change->kind == CHANGE_INSERT);
	}
}

/* Have the rows read that a change to a parent or a lookup row may move, for its old and its new values. */
static void
note_dependents(RoutedTable *table, const Change *change)
{
	const TableRouting *routing = table->present->routing;
	ListCell *cell;

	foreach(cell, table->dependences)
	{
		const Dependence *dependence = lfirst(cell);
		const Route *route = linitial(dependence->chain);
		List **rows = &table->moved[foreach_current_index(cell)];
		bool same_key = columns_stay(change, route->input_columns);

		if (route->condition == NULL && (change->kind == CHANGE_UPDATE ? same_key && columns_stay(change, routing->reads) : dependence->enforced && change->kind == CHANGE_INSERT))
			continue;
		if (change->old_row != NULL && !same_key)
			*rows = lappend(*rows, require_texts(change, change->old_row, route->input_columns));
		if (change->new_row != NULL)
			*rows = lappend(*rows, require_texts(change, change->new_row, route->input_columns));
	}
}

/* Must the row be read after all, because its change leaves out a large value? */
static bool
lacks_mask_input(const RoutedTable *table, const Change *change)
{
	return table->method == METHOD_QUERY && change->new_row != NULL && table->tolerant &&
		   texts_of(table->source, change->new_row, table->reads, false) == NULL;
}

static void
ask_source(ChangeRouter *router, RoutedTable *table)
{
	const TableRouting *routing = table->present->routing;
	char *condition = routing->source_condition != NULL ? routing->source_condition : "true";
	List *values = list_make1(condition);

	/* A mask may fail on a row that is not the node's, or on the nulls of an old row. */
	for (int i = 0; i < table->outgoing->ncolumns; i++)
	{
		const Mask *mask = mapping_find_mask(routing->mapping, table->outgoing->columns[i]);

		if (mask != NULL)
			values = lappend(values, psprintf("CASE WHEN %s%s THEN %s END", table->outgoing->in_identity[i] ? "" : "pg_tandem_flag AND ",
											  condition, mask->source_sql));
	}
	router->keeps_source = true;
	table->answers = remote_exec(router_source(router),
								 psprintf("SELECT %s FROM (%s) r ORDER BY pg_tandem_position", join_text(values, ", "),
										  given_rows_sql(router, table->present->info,
														 table->reads, table->images,
														 table->is_whole)));
}

static bool
columns_select(const RoutedTable *table, const RowValue *row)
{
	const TableRouting *routing = table->present->routing;
	ListCell *cell;

	foreach(cell, routing->routes)
	{
		const Route *route = lfirst(cell);
		const char *text = row[change_column_position(table->source, route->plain_column)].text;

		if (text != NULL && list_has_text(route->plain_values, text))
			return true;
	}
	return routing->routes == NIL;
}

/* A row of a change as the node gets it; NULL if it does not. */
static RowValue *
outgoing_row(RoutedTable *table, RowValue *row, bool is_old)
{
	const ChangeTable *outgoing = table->outgoing;
	const Mapping *mapping = table->present->routing->mapping;
	int answer = table->method == METHOD_QUERY ? table->next_answer++ : 0;
	RowValue *values;

	if (table->method == METHOD_QUERY ? !remote_bool(table->answers, answer, 0) : !columns_select(table, row))
		return NULL;
	if (mapping == NULL)
		return row;

	values = palloc(outgoing->ncolumns * sizeof(RowValue));
	for (int i = 0, masks = 0; i < outgoing->ncolumns; i++)
	{
		values[i] = mapping_find_mask(mapping, outgoing->columns[i]) != NULL ? row_value_at(table->answers, answer, ++masks) : row[table->origins[i]];
		if (is_old && !outgoing->in_identity[i])
			values[i] = (RowValue) {NULL, VALUE_ABSENT};
	}
	return values;
}

static bool
is_complete(const ChangeTable *table, const RowValue *row)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (!value_is_known(row[i]))
			return false;
	return true;
}

/* The node's change for one of the source's; NULL if it has none, or the row must be read. */
static Change *
replay(const ChangeRouter *router, RoutedTable *table, const Change *change)
{
	bool one_row = change->old_row == change->new_row;
	RowValue *old_row = change->old_row != NULL ? outgoing_row(table, change->old_row, !one_row) : NULL;
	RowValue *new_row = one_row ? old_row : (change->new_row != NULL ? outgoing_row(table, change->new_row, false) : NULL);
	Change *routed;

	if (old_row == NULL && new_row == NULL)
		return NULL;

	/* A row that comes to the node, or to a new key there, needs the values that its change leaves out. */
	if (new_row != NULL && !one_row && change->kind == CHANGE_UPDATE && table->tolerant && !is_complete(table->outgoing, new_row))
	{
		note_keys(table, change);
		new_row = NULL;
		if (old_row == NULL)
			return NULL;
	}
	routed = change_make(old_row == NULL ? CHANGE_INSERT : (new_row == NULL ? CHANGE_DELETE : CHANGE_UPDATE), &table->outgoing, old_row, new_row, change->lsn);

	/* The row of a plain insert can be there only if it was read ahead of its change. */
	routed->lenient = table->tolerant && (change->kind != CHANGE_INSERT || change->lsn <= router->read_through);
	return routed;
}

static Change *
route_truncate(ChangeRouter *router, const Change *change)
{
	Change *routed = change_make(CHANGE_TRUNCATE, palloc(change->ntables * sizeof(ChangeTable *)), NULL, NULL, change->lsn);

	routed->ntables = 0;
	for (int i = 0; i < change->ntables; i++)
	{
		RoutedTable *table = routed_table(router, change->tables[i]);

		table->truncated = true;
		if (table->followed)
			routed->tables[routed->ntables++] = table->method == METHOD_CONVERGE ? table->present->outgoing : table->outgoing;
	}
	return routed->ntables > 0 ? routed : NULL;
}

static void
add_image(RoutedTable *table, const RowValue *row, bool is_whole)
{
	table->images = lappend(table->images, texts_of(table->source, row, table->reads, true));
	table->is_whole = lappend_int(table->is_whole, is_whole);
}

/* Ready the tables of some changes, and return them.  The source is asked once for each that needs it. */
static List *
prepare_tables(ChangeRouter *router, List *changes)
{
	static int64 turns = 0;
	int64 turn = ++turns;
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, changes)
	{
		const Change *change = lfirst(cell);
		RoutedTable *table = NULL;

		for (int i = 0; i < change->ntables; i++)
		{
			if ((table = routed_table(router, change->tables[i]))->turn == turn)
				continue;
			table->turn = turn;
			table->keys = palloc0(sizeof(Reading));
			table->keys->table = table->present;
			table->moved = palloc0(list_length(table->dependences) * sizeof(List *));
			table->truncated = false;
			table->images = table->is_whole = NIL;
			table->next_answer = 0;
			tables = lappend(tables, table);
		}
		if (table == NULL || table->method != METHOD_QUERY || !table->followed || lacks_mask_input(table, change))
			continue;
		if (change->old_row != NULL)
			add_image(table, change->old_row, change->old_row == change->new_row);
		if (change->new_row != NULL && change->new_row != change->old_row)
			add_image(table, change->new_row, true);
	}
	foreach(cell, tables)
		if (((RoutedTable *) lfirst(cell))->images != NIL)
			ask_source(router, lfirst(cell));
	return tables;
}

static void
queue_readings(ChangeRouter *router, const RoutedTable *table)
{
	ListCell *cell;
	ListCell *leaf;

	if (table->keys->rows != NIL)
		router->readings = lappend(router->readings, table->keys);
	foreach(cell, table->dependences)
	{
		List *rows = table->moved[foreach_current_index(cell)];

		foreach(leaf, rows != NIL || table->truncated ? ((Dependence *) lfirst(cell))->leaves : NIL)
		{
			Reading *reading = palloc0(sizeof(Reading));

			reading->table = lfirst(leaf);
			reading->chain = ((Dependence *) lfirst(cell))->chain;
			reading->input = table->present->info;
			reading->rows = table->truncated ? NIL : rows;
			router->readings = lappend(router->readings, reading);
		}
	}
}

/* Drop what is left of the last changes. */
void
change_router_end(ChangeRouter *router)
{
	router_close_reading(router);
	router->readings = NIL;
	MemoryContextReset(router->work_context);
}

List *
change_router_begin(ChangeRouter *router, List *changes, bool make_room, const char *snapshot)
{
	MemoryContext caller;
	List *routed = NIL;
	List *tables;
	ListCell *cell;

	change_router_end(router);
	router->makes_room = make_room;
	caller = MemoryContextSwitchTo(router->work_context);
	router->snapshot = snapshot != NULL && strcmp(snapshot, router->useless_snapshot) != 0 ? pstrdup(snapshot) : NULL;
	tables = prepare_tables(router, changes);
	foreach(cell, changes)
	{
		Change *change = lfirst(cell);
		RoutedTable *table = routed_table(router, change->tables[0]);

		router->last_lsn = change->lsn;
		if (change->kind != CHANGE_TRUNCATE)
			note_dependents(table, change);

		if (change->kind == CHANGE_TRUNCATE)
			change = route_truncate(router, change);
		else if (table->followed && (table->method == METHOD_CONVERGE || lacks_mask_input(table, change)))
		{
			note_keys(table, change);
			continue;
		}
		else if (!table->followed || table->method != METHOD_PASS)
			change = table->followed ? replay(router, table, change) : NULL;
		if (change != NULL)
			routed = lappend(routed, change);
	}
	foreach(cell, tables)
		queue_readings(router, lfirst(cell));
	MemoryContextSwitchTo(caller);

	if (router->readings == NIL)
	{
		list_free(router->xids);
		router->xids = NIL;
	}
	return routed != NIL ? routed : change_router_next(router);
}
