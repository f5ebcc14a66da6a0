/*-------------------------------------------------------------------------
 * commands.c
 *	  tandem.compare_schema() and tandem.repair_schema().
 *
 * These run in the calling backend and store nothing, so they also work on a standby.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/call.h"
#include "node/snapshot.h"
#include "schema/diff.h"
#include "schema/repair.h"

PG_FUNCTION_INFO_V1(tandem_compare_schema);
PG_FUNCTION_INFO_V1(tandem_repair_schema);
PG_FUNCTION_INFO_V1(tandem_schema_history);
PG_FUNCTION_INFO_V1(tandem_schema_history_script);

void (*schema_repaired_hook)(Remote *source, Remote *target);

/* A call of one of the functions. */
typedef struct SchemaCall
{
	FunctionCallInfo fcinfo;
	const char *source;
	const char *target;
	SchemaRepair repair;
	bool writes;
	bool is_script;
} SchemaCall;

/* Connect to both nodes, and raise an error if they are not fit for the call. */
static void
connect_to_nodes(SchemaCall *call)
{
	Preflight *nodes = &call->repair.nodes;
	const NodeInfo *source = node_lookup(call->source);
	const NodeInfo *target = node_lookup(call->target);

	nodes->writes = call->writes;
	nodes->source = remote_connect(source);
	nodes->target = call->writes || call->is_script ? remote_connect_writer(target)
													: remote_connect_target(target);
	snapshot_begin(nodes->source);
	preflight_refuse_same_database(nodes);
	(void) remote_exec(nodes->source, "COMMIT");
	if (call->writes)
		preflight_refuse_read_only_target(nodes);
}

/* Add a row to the call's result for each difference. */
static void
return_differences(SchemaCall *call)
{
	Preflight *nodes = &call->repair.nodes;
	SchemaDiff *diff = schema_diff(nodes->source, nodes->target, &call->repair.compare);
	ListCell *cell;

	withheld_warn(diff->routing, diff->withheld);
	foreach(cell, schema_differences(diff))
	{
		SchemaDifference *difference = lfirst(cell);
		char *values[] = {unconstify(char *, difference_kind_words[difference->kind]),
						  difference->object_type, difference->object,
						  difference->source_definition, difference->target_definition};

		srf_add_row(call->fcinfo, values);
	}
}

/* Repair the target or write the script, and add a row to the call's result for each statement. */
static void
return_statements(SchemaCall *call)
{
	SchemaRepair *repair = &call->repair;
	ListCell *cell;

	foreach(cell, call->writes ? schema_repair_run(repair) : schema_repair_script(repair))
		srf_add_row(call->fcinfo, (char **) &lfirst(cell));
	withheld_warn(repair->diff->routing, repair->diff->withheld);
	preflight_print_warnings(&repair->nodes);
	if (call->writes && schema_repaired_hook != NULL)
		schema_repaired_hook(repair->nodes.source, repair->nodes.target);
}

/*
 * Carry out a call in a memory context of its own.  That is deleted after an error too, which
 * closes the connections at once: they may hold locks, and the caller may catch the error and go
 * on.
 */
static Datum
run_call(SchemaCall *call)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem schema", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);

	PG_TRY();
	{
		srf_begin(call->fcinfo);
		connect_to_nodes(call);
		if (call->writes || call->is_script)
			return_statements(call);
		else
			return_differences(call);
	}
	PG_FINALLY();
	{
		MemoryContextSwitchTo(caller);
		MemoryContextDelete(context);
	}
	PG_END_TRY();
	return (Datum) 0;
}

/* Read the arguments that compare_schema() and repair_schema() have in common. */
static SchemaCall
read_arguments(FunctionCallInfo fcinfo)
{
	SchemaCall call = {.fcinfo = fcinfo};

	call.target = arg_text(fcinfo, 0, "target");
	call.repair.compare.tables = arg_tables(fcinfo, 1);
	call.source = arg_text(fcinfo, 2, "source");
	call.repair.compare.exclude = arg_text_list(fcinfo, 3, "exclude");
	call.repair.compare.owners = arg_bool(fcinfo, 4, "owners");
	return call;
}

/* tandem.compare_schema(target, tables, source, exclude, owners) */
Datum
tandem_compare_schema(PG_FUNCTION_ARGS)
{
	SchemaCall call = read_arguments(fcinfo);

	return run_call(&call);
}

/* tandem.repair_schema(target, tables, source, exclude, owners, drop_extra, dry_run) */
Datum
tandem_repair_schema(PG_FUNCTION_ARGS)
{
	SchemaCall call = read_arguments(fcinfo);

	call.repair.plan.drop = arg_bool(fcinfo, 5, "drop_extra") ? DROP_ALL_EXTRAS : DROP_NO_EXTRAS;
	call.is_script = arg_bool(fcinfo, 6, "dry_run");
	call.writes = !call.is_script;
	return run_call(&call);
}

/* Read the arguments (past, present) of the two functions that match by OID. */
static SchemaCall
read_history_arguments(FunctionCallInfo fcinfo)
{
	SchemaCall call = {.fcinfo = fcinfo, .repair.compare = {.owners = true, .by_oid = true}};

	call.target = arg_text(fcinfo, 0, "past");
	call.source = arg_text(fcinfo, 1, "present");
	return call;
}

/* tandem.schema_history(past, present): what has changed since a physical copy was made. */
Datum
tandem_schema_history(PG_FUNCTION_ARGS)
{
	SchemaCall call = read_history_arguments(fcinfo);

	return run_call(&call);
}

/* tandem.schema_history_script(past, present): the script that makes those changes. */
Datum
tandem_schema_history_script(PG_FUNCTION_ARGS)
{
	SchemaCall call = read_history_arguments(fcinfo);

	call.repair.plan.drop = DROP_ALL_EXTRAS;
	call.is_script = true;
	return run_call(&call);
}
