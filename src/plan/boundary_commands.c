/*-------------------------------------------------------------------------
 * boundary_commands.c
 *	  The SQL functions create_boundaries() and predicates().
 *
 * Each call works in a memory context of its own, and deleting that closes its connection.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "base/call.h"
#include "base/published_catalog.h"
#include "base/text.h"
#include "node/snapshot.h"
#include "plan/internal.h"

/* If each part has at least this many runs, it hardly matters that some have one more. */
#define RUNS_PER_PART 8

PG_FUNCTION_INFO_V1(tandem_create_boundaries);
PG_FUNCTION_INFO_V1(tandem_predicates);

/*
 * Connect to a node, describe a table into *table, and lock it.  Returns the connection, whose
 * transaction is still open.
 */
static Remote *
open_table(const char *source, const char *table_name, TableInfo **table)
{
	Remote *remote = remote_connect(node_lookup(source));

	snapshot_begin(remote);
	*table = table_find(remote, table_name);
	snapshot_lock_tables(remote, list_make1(*table));
	return remote;
}

/* tandem.create_boundaries(): sample boundary keys for a table, store them and return them. */
Datum
tandem_create_boundaries(PG_FUNCTION_ARGS)
{
	char *table_name = arg_text(fcinfo, 0, "table_name");
	int count = arg_int(fcinfo, 1, "keys", 1, MAX_BOUNDARY_KEYS);
	List *columns = arg_text_list(fcinfo, 2, "key_columns");
	char *source = arg_text(fcinfo, 3, "source");
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem boundaries",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Remote *remote;
	TableInfo *table;
	KeyOrder *order;
	List *keys;
	ListCell *cell;

	PreventCommandIfReadOnly("create_boundaries()");
	catalog_refuse_published();
	if (!PG_ARGISNULL(2) && columns == NIL)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("argument \"key_columns\" must not be empty"),
				 errhint("Name a column, or leave the argument out to use the table's key.")));

	remote = open_table(source, table_name, &table);
	order = key_order_make(remote, table, columns, KEYS_PORTABLE);
	keys = boundaries_sample(remote, order, count);
	remote_exec(remote, "COMMIT");
	if (!boundaries_save(remote->node->name, order, keys, count))
		ereport(ERROR,
				(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				 errmsg("could not store the boundary keys of table %s", table->name),
				 errdetail("Another transaction has locked tandem.boundary_sets."),
				 errhint("Try again when it has ended.")));

	srf_begin(fcinfo);
	foreach(cell, keys)
	{
		char *values[] = {int_text(foreach_current_index(cell) + 1),
						  key_array_text(order, lfirst(cell))};

		srf_add_row(fcinfo, values);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return (Datum) 0;
}

/*
 * Return how many keys to sample for a number of parts.  The default will do for a few parts.  For
 * more, the number of runs must be a multiple of the parts, or their sizes would differ too much.
 */
static int
keys_for_parts(int parts)
{
	if (parts * RUNS_PER_PART <= DEFAULT_BOUNDARY_KEYS + 1)
		return DEFAULT_BOUNDARY_KEYS;
	return (DEFAULT_BOUNDARY_KEYS / parts + 1) * parts - 1;
}

/*
 * Add a row to the result for each part, giving each about the same number of runs.  There must be
 * at least as many runs as parts.
 */
static void
add_predicates(FunctionCallInfo fcinfo, const KeyOrder *order, List *keys, int parts)
{
	int runs = list_length(keys) + 1;
	char **low = NULL;

	for (int part = 1; part <= parts; part++)
	{
		int runs_so_far = (part * runs + parts / 2) / parts;
		char **high = part == parts ? NULL : list_nth(keys, runs_so_far - 1);
		char *values[] = {int_text(part), key_range_predicate(order, low, high)};

		CHECK_FOR_INTERRUPTS();
		srf_add_row(fcinfo, values);
		low = high;
	}
}

/*
 * tandem.predicates(): return conditions that cut a table into parts.  It uses the stored keys if
 * they are valid.  Otherwise it samples new ones, and stores them if the extension's catalog may be
 * written.
 */
Datum
tandem_predicates(PG_FUNCTION_ARGS)
{
	char *table_name = arg_text(fcinfo, 0, "table_name");
	int parts = arg_int(fcinfo, 1, "partitions", 1, MAX_BOUNDARY_KEYS + 1);
	char *source = arg_text(fcinfo, 2, "source");
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem boundaries",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	TableInfo *table;
	Remote *remote = open_table(source, table_name, &table);
	int wanted;
	List *columns = boundaries_stored_columns(remote->node->name, table, &wanted);
	KeyOrder *order = key_order_make(remote, table, columns, KEYS_READABLE);
	List *keys = boundaries_load(remote, order);

	if (keys == NIL)
	{
		keys = boundaries_sample(remote, order, keys_for_parts(parts));
		if (!XactReadOnly && catalog_publication() == NULL)
			(void) boundaries_save(remote->node->name, order, keys, keys_for_parts(parts));
	}
	remote_exec(remote, "COMMIT");

	if (parts > list_length(keys) + 1)
	{
		ereport(NOTICE,
				(errmsg("table %s has boundary keys for only %d of %d parts",
						table->name, list_length(keys) + 1, parts),
				 errhint("If it has enough distinct keys, create_boundaries() can store more.")));
		parts = list_length(keys) + 1;
	}
	srf_begin(fcinfo);
	add_predicates(fcinfo, order, keys, parts);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return (Datum) 0;
}
