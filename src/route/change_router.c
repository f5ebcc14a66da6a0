/*-------------------------------------------------------------------------
 * change_router.c
 *	  Turn a list of a source's changes into those that one node gets.
 *
 * change_router_begin() goes over the changes twice.  The first pass collects the rows that the
 * source must test and mask, so that each table takes one query.  The second replays each change
 * that it can, and notes which rows must be read instead. converge.c then reads those.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "route/change_router.h"

/*
 * Create a ChangeRouter for a node's routing, which must outlive it.  It lives in the current
 * memory context, and is freed with that, together with its connection to the source.
 */
ChangeRouter *
change_router_create(Routing *routing, const NodeInfo *source,
					 const ChangeRouterCallbacks *callbacks)
{
	ChangeRouter *router = palloc0(sizeof(ChangeRouter));

	router->routing = routing;
	router->source_node = source;
	router->callbacks = *callbacks;
	router->context = CurrentMemoryContext;
	router->source_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem routing source",
												   ALLOCSET_SMALL_SIZES);
	router->tables_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem routed tables",
												   ALLOCSET_DEFAULT_SIZES);
	router->work_context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem routing",
												 ALLOCSET_DEFAULT_SIZES);
	change_router_reset_tables(router);
	return router;
}

/*
 * Forget all descriptions of tables.  Call this only between batches, since it frees the
 * ChangeTables that routed changes point to.
 */
void
change_router_reset_tables(ChangeRouter *router)
{
	const int flags = HASH_ELEM | HASH_BLOBS | HASH_CONTEXT;
	HASHCTL current = {
		.keysize = sizeof(Oid),
		.entrysize = sizeof(CurrentTable),
		.hcxt = router->tables_context,
	};
	HASHCTL routed = {
		.keysize = sizeof(ChangeTable *),
		.entrysize = sizeof(RoutedTable),
		.hcxt = router->tables_context,
	};

	MemoryContextReset(router->tables_context);
	router->current_tables = hash_create("pg_tandem current tables", 16, &current, flags);
	router->routed_tables = hash_create("pg_tandem routed tables", 16, &routed, flags);
	router->last_table = NULL;
}

/*
 * The destination has nothing to do.  Close the connection to the source if it is broken, or was
 * needed only to describe tables.  There can be many nodes, so one whose routers need no queries
 * should not keep a connection.
 */
void
change_router_idle(ChangeRouter *router)
{
	if (router->source == NULL || (router->keeps_source && remote_is_usable(router->source)))
		return;
	router->source = NULL;
	MemoryContextReset(router->source_context);
}

/*
 * Return whether a change can matter to the node: whether the node follows one of its tables, or
 * one of them can move rows that it follows.  This may ask the source; see change_table_lookup().
 */
bool
change_router_needs_change(ChangeRouter *router, const Change *change)
{
	for (int i = 0; i < change->ntables; i++)
	{
		const RoutedTable *table = change_table_lookup(router, change->tables[i]);

		if (table->followed || table->dependencies != NIL)
			return true;
	}
	return false;
}

/*
 * Note the transaction of a change that the next change_router_begin() will get.  No row is read
 * for those changes until their transactions are visible on the source.
 */
void
change_router_note_transaction(ChangeRouter *router, TransactionId xid)
{
	MemoryContext caller = MemoryContextSwitchTo(router->context);

	if (router->xids == NIL || llast_oid(router->xids) != xid)
		router->xids = lappend_oid(router->xids, xid);
	MemoryContextSwitchTo(caller);
}

/*
 * Return an array with the text of each named column of a row.  If the change leaves one out,
 * return NULL, or with "missing_ok" give it as a null.
 */
static const char **
column_texts(const ChangeTable *table, const RowValue *row, List *columns, bool missing_ok)
{
	const char **texts = palloc(list_length(columns) * sizeof(char *));
	ListCell *cell;

	foreach(cell, columns)
	{
		int position = change_column_position(table, lfirst(cell));

		if (!missing_ok && (position == NOT_SENT || !value_is_known(row[position])))
			return NULL;
		texts[foreach_current_index(cell)] = position != NOT_SENT ? row[position].text : NULL;
	}
	return texts;
}

/* Return whether a change is an update that is known to leave some columns as they were. */
static bool
columns_are_unchanged(const Change *change, List *columns)
{
	const ChangeTable *table = change->tables[0];
	ListCell *cell;

	if (change->old_row == NULL || change->new_row == NULL ||
		!change_identity_covers(table, columns))
		return false;
	foreach(cell, columns)
	{
		int position = change_column_position(table, lfirst(cell));

		if (!values_are_equal(change->old_row[position], change->new_row[position]))
			return false;
	}
	return true;
}

/* column_texts() for a change's old or new row.  Raises an error if a column is left out. */
static const char **
column_texts_or_error(const Change *change, const RowValue *row, List *columns)
{
	const char **texts = column_texts(change->tables[0], row, columns, false);

	if (texts == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("a change to table %s lacks the old values that its routing needs",
						change->tables[0]->name),
				 errhint("Allow full_identity with tandem.alter_stream(), and call "
						 "tandem.resync().")));
	return texts;
}

/* Request that the rows under a change's old and new key be read. */
static void
request_changed_keys(RoutedTable *table, const Change *change)
{
	ReadRequest *request = table->keys;
	List *key = table->current->key;

	if (change->old_row != NULL && !columns_are_unchanged(change, key))
	{
		request->rows = lappend(request->rows, column_texts_or_error(change, change->old_row, key));
		request->is_new = lappend_int(request->is_new, false);
	}
	if (change->new_row != NULL)
	{
		request->rows = lappend(request->rows, column_texts_or_error(change, change->new_row, key));
		request->is_new = lappend_int(request->is_new, change->kind == CHANGE_INSERT);
	}
}

/*
 * Return whether a change to a parent row is certain to move no child.  An update moves none if it
 * keeps both the columns that children refer to and those that the parent is routed by.  An insert
 * moves none if foreign keys have kept children from existing before it.
 */
static bool
moves_no_children(const RoutedTable *table, const Dependency *dependency, const Change *change,
				  bool same_key)
{
	if (change->kind == CHANGE_UPDATE)
		return same_key && columns_are_unchanged(change, table->current->routing->reads);
	return change->kind == CHANGE_INSERT && dependency->enforced;
}

/*
 * Note the old and new values by which other rows depend on a changed parent or lookup row, so that
 * those rows will be read.
 */
static void
note_dependents(RoutedTable *table, const Change *change)
{
	ListCell *cell;

	foreach(cell, table->dependencies)
	{
		const Dependency *dependency = lfirst(cell);
		const Route *route = linitial(dependency->chain);
		List *columns = route->input_columns;
		List **rows = &table->input_rows[foreach_current_index(cell)];
		bool same_key = columns_are_unchanged(change, columns);

		if (route_follows_parent(route) && moves_no_children(table, dependency, change, same_key))
			continue;
		if (change->old_row != NULL && !same_key)
			*rows = lappend(*rows, column_texts_or_error(change, change->old_row, columns));
		if (change->new_row != NULL)
			*rows = lappend(*rows, column_texts_or_error(change, change->new_row, columns));
	}
}

/*
 * Return whether a change under ROUTE_QUERY leaves out a TOASTed value that the query needs.  Its
 * row must then be read instead.
 */
static bool
lacks_query_input(const RoutedTable *table, const Change *change)
{
	return table->method == ROUTE_QUERY && change->new_row != NULL && table->may_omit_toast &&
		   column_texts(table->source, change->new_row, table->reads, false) == NULL;
}

/*
 * Have the source test and mask a table's query_rows.  Each row of the result has whether the node
 * gets the row, and then the value of each masked outgoing column, in their order.
 */
static void
run_table_query(ChangeRouter *router, RoutedTable *table)
{
	const TableRouting *routing = table->current->routing;
	char *condition = routing->source_condition != NULL ? routing->source_condition : "true";
	List *values = list_make1(condition);
	char *rows_sql;

	/*
	 * A mask may fail on a row that is not the node's, or on the nulls of an old row, so it is
	 * computed only where it is needed.
	 */
	for (int i = 0; i < table->outgoing->ncolumns; i++)
	{
		const Mask *mask = mapping_find_mask(routing->mapping, table->outgoing->columns[i]);
		const char *if_wanted = table->outgoing->in_identity[i] ? "" : "pg_tandem_flag AND ";

		if (mask != NULL)
			values = lappend(values, psprintf("CASE WHEN %s%s THEN %s END",
											  if_wanted, condition, mask->source_sql));
	}
	rows_sql = change_source_rows_sql(router, table->current->info, table->reads,
									  table->query_rows, table->wants_all_masks);
	router->keeps_source = true;
	table->query_result = remote_exec(change_source_connection(router),
									  psprintf("SELECT %s FROM (%s) r ORDER BY pg_tandem_position",
											   join_text(values, ", "), rows_sql));
}

/* Return whether the node gets a row under ROUTE_MEMORY, in which every route is plain. */
static bool
plain_routes_select(const RoutedTable *table, const RowValue *row)
{
	const TableRouting *routing = table->current->routing;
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

/*
 * Return the old or new row of a change as the node gets it, or NULL if it does not get the row.
 * An old row keeps only the values that identify it.
 *
 * Under ROUTE_QUERY each call consumes one row of the result, so the calls must come in the order
 * in which collect_query_rows() added the rows.
 */
static RowValue *
outgoing_row(RoutedTable *table, RowValue *row, bool is_old)
{
	const ChangeTable *outgoing = table->outgoing;
	const Mapping *mapping = table->current->routing->mapping;
	int result_row = 0;
	int result_column = 0;
	RowValue *values;

	if (table->method == ROUTE_QUERY)
	{
		result_row = table->next_result_row++;
		if (!remote_bool(table->query_result, result_row, 0))
			return NULL;
	}
	else if (!plain_routes_select(table, row))
		return NULL;
	if (mapping == NULL)
		return row;

	values = palloc(outgoing->ncolumns * sizeof(RowValue));
	for (int i = 0; i < outgoing->ncolumns; i++)
	{
		if (mapping_find_mask(mapping, outgoing->columns[i]) != NULL)
			values[i] = row_value_at(table->query_result, result_row, ++result_column);
		else
			values[i] = row[table->origins[i]];
		if (is_old && !outgoing->in_identity[i])
			values[i] = (RowValue) {NULL, VALUE_ABSENT};
	}
	return values;
}

/* Return whether a row has a value, or a null, for every column. */
static bool
is_complete(const ChangeTable *table, const RowValue *row)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (!value_is_known(row[i]))
			return false;
	return true;
}

/*
 * Return the node's change for one of the source's, under ROUTE_MEMORY or ROUTE_QUERY.  A row
 * that enters the node's set becomes an insert, and one that leaves it a delete.  Returns NULL if
 * there is nothing to write, or nothing until the row has been read.
 */
static Change *
replay_change(const ChangeRouter *router, RoutedTable *table, const Change *change)
{
	bool one_row = change->old_row == change->new_row;
	RowValue *old_row = NULL;
	RowValue *new_row = NULL;
	ChangeKind kind = CHANGE_UPDATE;
	Change *routed;

	if (change->old_row != NULL)
		old_row = outgoing_row(table, change->old_row, !one_row);
	if (one_row)
		new_row = old_row;
	else if (change->new_row != NULL)
		new_row = outgoing_row(table, change->new_row, false);

	/*
	 * A row that comes to the node, or to a new key there, needs the values that its change leaves
	 * out.  Delete any old row, and have the new one read.
	 */
	if (new_row != NULL && !one_row && change->kind == CHANGE_UPDATE && table->may_omit_toast &&
		!is_complete(table->outgoing, new_row))
	{
		request_changed_keys(table, change);
		new_row = NULL;
	}

	if (old_row == NULL && new_row == NULL)
		return NULL;
	if (old_row == NULL)
		kind = CHANGE_INSERT;
	else if (new_row == NULL)
		kind = CHANGE_DELETE;
	routed = change_make(kind, &table->outgoing, old_row, new_row, change->lsn);

	/* The row of a plain insert can be on the node only if it was read ahead of its change. */
	routed->lenient = table->may_omit_toast &&
					  (change->kind != CHANGE_INSERT || change->lsn <= router->read_through);
	return routed;
}

/*
 * Return a truncate of those of a truncate's tables that the node follows, or NULL if there are
 * none.  All rows that depend on any of its tables will be read.
 */
static Change *
route_truncate(ChangeRouter *router, const Change *change)
{
	const ChangeTable **tables = palloc(change->ntables * sizeof(ChangeTable *));
	Change *routed = change_make(CHANGE_TRUNCATE, tables, NULL, NULL, change->lsn);

	routed->ntables = 0;
	for (int i = 0; i < change->ntables; i++)
	{
		RoutedTable *table = change_table_lookup(router, change->tables[i]);

		table->truncated = true;
		if (table->followed)
			routed->tables[routed->ntables++] =
				table->method == ROUTE_CONVERGE ? table->current->outgoing : table->outgoing;
	}
	return routed->ntables > 0 ? routed : NULL;
}

/*
 * Route one change, and request the rows that must be read because of it.  Returns the change that
 * the node gets at once, or NULL.
 */
static Change *
route_change(ChangeRouter *router, Change *change)
{
	RoutedTable *table = change_table_lookup(router, change->tables[0]);

	router->last_lsn = change->lsn;
	if (change->kind == CHANGE_TRUNCATE)
		return route_truncate(router, change);

	note_dependents(table, change);
	if (!table->followed)
		return NULL;
	if (table->method == ROUTE_PASS)
		return change;
	if (table->method == ROUTE_CONVERGE || lacks_query_input(table, change))
	{
		request_changed_keys(table, change);
		return NULL;
	}
	return replay_change(router, table, change);
}

/* Add a row to those that run_table_query() will send to the source. */
static void
add_query_row(RoutedTable *table, const RowValue *row, bool wants_all_masks)
{
	table->query_rows = lappend(table->query_rows,
								column_texts(table->source, row, table->reads, true));
	table->wants_all_masks = lappend_int(table->wants_all_masks, wants_all_masks);
}

/* Add the rows of a change to its table's query, if replay_change() will need their results. */
static void
collect_query_rows(RoutedTable *table, const Change *change)
{
	if (table->method != ROUTE_QUERY || !table->followed || lacks_query_input(table, change))
		return;
	if (change->old_row != NULL)
		add_query_row(table, change->old_row, change->old_row == change->new_row);
	if (change->new_row != NULL && change->new_row != change->old_row)
		add_query_row(table, change->new_row, true);
}

/* Clear what a table holds of an earlier list of changes. */
static void
begin_table_batch(RoutedTable *table, int64 batch_number)
{
	table->batch_number = batch_number;
	table->keys = palloc0(sizeof(ReadRequest));
	table->keys->table = table->current;
	table->input_rows = palloc0(list_length(table->dependencies) * sizeof(List *));
	table->truncated = false;
	table->query_rows = NIL;
	table->wants_all_masks = NIL;
	table->next_result_row = 0;
}

/*
 * Make the first pass over some changes, and return their RoutedTables, each once.  The source is
 * asked once for each table that needs a query.
 */
static List *
prepare_tables(ChangeRouter *router, List *changes)
{
	static int64 last_batch_number = 0;
	int64 batch_number = ++last_batch_number;
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, changes)
	{
		const Change *change = lfirst(cell);
		RoutedTable *table = NULL;

		for (int i = 0; i < change->ntables; i++)
		{
			table = change_table_lookup(router, change->tables[i]);
			if (table->batch_number == batch_number)
				continue;
			begin_table_batch(table, batch_number);
			tables = lappend(tables, table);
		}

		/* Only a truncate has several tables, and it has no rows. */
		if (table != NULL)
			collect_query_rows(table, change);
	}
	foreach(cell, tables)
		if (((RoutedTable *) lfirst(cell))->query_rows != NIL)
			run_table_query(router, lfirst(cell));
	return tables;
}

/* Queue the ReadRequests that a table's changes call for: its own rows, then dependent ones. */
static void
queue_requests(ChangeRouter *router, const RoutedTable *table)
{
	ListCell *cell;
	ListCell *leaf;

	if (table->keys->rows != NIL)
		router->requests = lappend(router->requests, table->keys);
	foreach(cell, table->dependencies)
	{
		const Dependency *dependency = lfirst(cell);
		List *rows = table->input_rows[foreach_current_index(cell)];

		if (rows == NIL && !table->truncated)
			continue;
		foreach(leaf, dependency->leaves)
		{
			ReadRequest *request = palloc0(sizeof(ReadRequest));

			request->table = lfirst(leaf);
			request->chain = dependency->chain;
			request->input = table->current->info;
			request->rows = table->truncated ? NIL : rows;
			router->requests = lappend(router->requests, request);
		}
	}
}

/*
 * Begin to route a list of the source's changes, and return the first of the node's, or NIL if it
 * gets none. change_router_next() returns the rest.  The result is valid until change_router_end(),
 * unless the current memory context is reset first.
 *
 * A row that is read may have a unique value that an outdated row still holds on the node.  With
 * "delete_conflicting", that row is deleted first; its own change, which is yet to come, brings it
 * back.  The caller must then make sure that no foreign key acts on the node.
 *
 * "snapshot" is NULL, or names an exported snapshot that shows all of the changes.  Rows are then
 * read as of that, for as long as this is possible, so that the node does not get ahead of it.
 */
List *
change_router_begin(ChangeRouter *router, List *changes, bool delete_conflicting,
					const char *snapshot)
{
	MemoryContext caller;
	List *routed = NIL;
	List *tables;
	ListCell *cell;

	change_router_end(router);
	caller = MemoryContextSwitchTo(router->work_context);
	router->deletes_conflicting = delete_conflicting;
	router->snapshot = NULL;
	if (snapshot != NULL && strcmp(snapshot, router->unusable_snapshot) != 0)
		router->snapshot = pstrdup(snapshot);

	tables = prepare_tables(router, changes);
	foreach(cell, changes)
	{
		Change *change = route_change(router, lfirst(cell));

		if (change != NULL)
			routed = lappend(routed, change);
	}
	foreach(cell, tables)
		queue_requests(router, lfirst(cell));
	MemoryContextSwitchTo(caller);

	ereport(DEBUG2,
			(errmsg_internal("routed %d changes to node \"%s\": %d to write, %d reads to make",
							 list_length(changes), router->routing->node->name,
							 list_length(routed), list_length(router->requests))));

	/* If nothing is to be read, we need not wait for these transactions to become visible. */
	if (router->requests == NIL)
	{
		list_free(router->xids);
		router->xids = NIL;
	}
	return routed != NIL ? routed : change_router_next(router);
}

/* Finish with the last list of changes, and discard whatever has not been returned of it. */
void
change_router_end(ChangeRouter *router)
{
	converge_close_cursor(router);
	router->requests = NIL;
	MemoryContextReset(router->work_context);
}
