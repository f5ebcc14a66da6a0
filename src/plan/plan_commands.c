/*-------------------------------------------------------------------------
 * plan_commands.c
 *	  The SQL functions simulate(), plan() and explain_plan().
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "common/int.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/memutils.h"

#include "base/call.h"
#include "base/text.h"
#include "node/snapshot.h"
#include "plan/internal.h"

#define MAX_SIMULATED_TABLES 1000000

PG_FUNCTION_INFO_V1(tandem_simulate);
PG_FUNCTION_INFO_V1(tandem_plan);
PG_FUNCTION_INFO_V1(tandem_explain_plan);

/*
 * Add a row for a piece to the result.  simulate() has no column for the predicate, and ignores it.
 */
static void
add_piece_row(FunctionCallInfo fcinfo, const Piece *piece, char *name, int64 bytes,
			  int64 starts_at, int64 ends_at, char *predicate)
{
	char *values[] = {int_text(piece->bucket), int_text(piece->run.slot + 1), name,
					  int_text(piece->segment), int_text(piece->segments), int_text(bytes),
					  int_text(starts_at), int_text(ends_at), predicate};

	CHECK_FOR_INTERRUPTS();
	srf_add_row(fcinfo, values);
}

/* Return the number of elements of array argument n.  Raises an error if it is null or too long. */
static int
arg_array_length(FunctionCallInfo fcinfo, int n, const char *name)
{
	ArrayType *array;
	int length;

	arg_require(fcinfo, n, name);
	array = PG_GETARG_ARRAYTYPE_P(n);
	length = ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array));
	if (length > MAX_SIMULATED_TABLES)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("argument \"%s\" has too many elements: %d", name, length),
				 errhint("Simulate at most %d tables.", MAX_SIMULATED_TABLES)));
	return length;
}

/*
 * Return the elements of argument n, which is an array of sizes, after checking them.  "names" has
 * a name for each, for the error message.
 */
static int64 *
arg_sizes(FunctionCallInfo fcinfo, int n, List *names)
{
	Datum *elements;
	bool *nulls;
	int count;
	int64 *sizes;
	int64 total = 0;

	deconstruct_array(PG_GETARG_ARRAYTYPE_P(n), INT8OID, sizeof(int64), FLOAT8PASSBYVAL,
					  TYPALIGN_DOUBLE, &elements, &nulls, &count);
	sizes = palloc(count * sizeof(int64));
	for (int i = 0; i < count; i++)
	{
		if (nulls[i] || DatumGetInt64(elements[i]) < 0)
			ereport(ERROR,
					(errcode(nulls[i] ? ERRCODE_NULL_VALUE_NOT_ALLOWED
									  : ERRCODE_INVALID_PARAMETER_VALUE),
					 errmsg("size of table \"%s\" must not be null or negative",
							(char *) list_nth(names, i)),
					 errhint("Give element %d of \"sizes\" a number of bytes.", i + 1)));
		sizes[i] = DatumGetInt64(elements[i]);
		if (pg_add_s64_overflow(total, sizes[i], &total))
			ereport(ERROR,
					(errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
					 errmsg("argument \"sizes\" adds up to more than a bigint holds"),
					 errhint("Give the sizes in bytes.")));
	}
	return sizes;
}

/*
 * tandem.simulate(): plan the work on imaginary tables of given sizes, without connecting to any
 * node.
 */
Datum
tandem_simulate(PG_FUNCTION_ARGS)
{
	int count = arg_array_length(fcinfo, 0, "names");
	int nsizes = arg_array_length(fcinfo, 1, "sizes");
	int workers = arg_workers(fcinfo, 2);
	List *names = arg_text_list(fcinfo, 0, "names");
	Workload *workloads = palloc0(count * sizeof(Workload));
	int64 *done = palloc0(workers * sizeof(int64));
	int64 *sizes;
	Schedule *schedule;

	if (count != nsizes)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("arguments \"names\" and \"sizes\" differ in length: %d and %d",
						count, nsizes),
				 errhint("Give one size for each name.")));
	sizes = arg_sizes(fcinfo, 1, names);
	for (int i = 0; i < count; i++)
		workloads[i].load = (double) sizes[i];
	schedule = schedule_make(workloads, count, workers);

	/* Report the times in the caller's own bytes, without the overhead of the pieces. */
	srf_begin(fcinfo);
	for (int i = 0; i < schedule->npieces; i++)
	{
		const Piece *piece = &schedule->pieces[i];
		int64 bytes = piece_bytes(piece, sizes[piece->table]);
		int64 starts_at = done[piece->run.slot];

		done[piece->run.slot] += bytes;
		add_piece_row(fcinfo, piece, list_nth(names, piece->table), bytes, starts_at,
					  starts_at + bytes, NULL);
	}
	return (Datum) 0;
}

/*
 * Read the arguments that plan() and explain_plan() have in common, measure the tables on their
 * node, and make their schedule.  Sets *tables and *options, and *with_history as plan_schedule()
 * does.
 */
static Schedule *
schedule_for_call(FunctionCallInfo fcinfo, List **tables, PlanOptions *options, int *with_history)
{
	List *include = arg_tables(fcinfo, 0);
	NodeInfo *node = node_lookup(arg_text(fcinfo, 1, "source"));
	List *exclude = arg_text_list(fcinfo, 2, "exclude");
	Remote *remote;

	*options = (PlanOptions) {.workers = arg_workers(fcinfo, 3), .build_indexes = true};
	if (arg_bool(fcinfo, 4, "use_history"))
		options->history_node = node->name;

	remote = remote_connect(node);
	snapshot_begin(remote);
	*tables = tables_select(remote, include, exclude)->tables;
	snapshot_lock_tables(remote, *tables);
	tables_measure(remote, *tables);
	options->key_cuts = key_cuts_choose(remote, *tables, options->workers);
	remote_exec(remote, "COMMIT");
	remote_close(remote);

	return plan_schedule(*tables, options, with_history);
}

/* tandem.plan(): return a row for each piece in which the tables would be copied. */
Datum
tandem_plan(PG_FUNCTION_ARGS)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem plan",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	List *tables;
	PlanOptions options;
	int with_history;
	Schedule *schedule = schedule_for_call(fcinfo, &tables, &options, &with_history);

	srf_begin(fcinfo);
	for (int i = 0; i < schedule->npieces; i++)
	{
		const Piece *piece = &schedule->pieces[i];
		const TableInfo *table = list_nth(tables, piece->table);

		add_piece_row(fcinfo, piece, table->name,
					  piece_bytes(piece, table->heap_bytes + table->toast_bytes),
					  (int64) piece->run.starts_at, (int64) piece->run.ends_at,
					  piece_predicate(piece, table, &options));
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return (Datum) 0;
}

/* tandem.explain_plan(): return the same plan as lines of text, with a timeline. */
Datum
tandem_explain_plan(PG_FUNCTION_ARGS)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem plan",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	List *tables;
	PlanOptions options;
	int with_history;
	Schedule *schedule = schedule_for_call(fcinfo, &tables, &options, &with_history);
	List *lines = explain_schedule(schedule, tables, with_history);
	ListCell *cell;

	srf_begin(fcinfo);
	foreach(cell, lines)
	{
		char *line = lfirst(cell);

		srf_add_row(fcinfo, &line);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return (Datum) 0;
}
