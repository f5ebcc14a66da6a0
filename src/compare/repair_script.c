/*-------------------------------------------------------------------------
 * repair_script.c
 *	  tandem.repair_script(): the statements of a repair, for the user to run on the target.
 *
 * This is no job, and runs in the calling session.  It goes through the same steps as a repair
 * task, but each statement that would change the target is returned instead of being run.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/call.h"
#include "compare/catalog.h"
#include "compare/repair.h"

PG_FUNCTION_INFO_V1(tandem_repair_script);

/* Add a row to the function's result for each line of some SQL.  This is RepairGroup's callback. */
static void
add_lines(void *fcinfo, const char *sql)
{
	for (const char *line = sql;; line++)
	{
		size_t length = strcspn(line, "\n");
		char *copy = pnstrdup(line, length);

		srf_add_row(fcinfo, &copy);
		pfree(copy);
		line += length;
		if (*line == '\0')
			break;
	}
}

/* Return those of some table numbers whose pairs have no error, and add a warning for the rest. */
static List *
leave_out_failed_tables(Preflight *preflight, List *table_numbers, List *pairs)
{
	List *repairable = NIL;
	ListCell *cell;

	foreach(cell, table_numbers)
	{
		const TablePair *pair = list_nth(pairs, lfirst_int(cell) - 1);

		if (pair->error == NULL)
			repairable = lappend_int(repairable, lfirst_int(cell));
		else
			preflight_add_warning(preflight, pair->source->name,
								  psprintf("the script leaves out table %s: %s", pair->source->name,
										   pair->error->problem),
								  pair->error->hint);
	}
	return repairable;
}

/* Write the lines that give the script's session the settings of ours, and begin a transaction. */
static void
write_preamble(FunctionCallInfo fcinfo, const Remote *target)
{
	add_lines(fcinfo, script_settings_sql());
	add_lines(fcinfo, "BEGIN;");
	if (target->replica_role)
		add_lines(fcinfo, REPLICA_ROLE_SCRIPT_SQL ";");
}

/* Write the statements for one group of tables.  "pairs" is indexed by table number less one. */
static void
write_group(FunctionCallInfo fcinfo, const Preflight *preflight, const Job *compare,
			List *table_numbers, List *pairs)
{
	RepairGroup group = {.compare_id = compare->id,
						 .source = preflight->source,
						 .target = preflight->target,
						 .script = add_lines,
						 .script_arg = fcinfo};
	ListCell *cell;

	foreach(cell, table_numbers)
		repair_group_add_table(&group, lfirst_int(cell), list_nth(pairs, lfirst_int(cell) - 1),
							   compare->options);
	repair_group_run(&group);

	/* A script cannot check, as a job does, that it stays behind the target's subscription. */
	if (group.source_now != NULL)
	{
		const RepairTable *first = linitial(group.tables);

		remote_close(group.source_now);
		ereport(WARNING,
				(errmsg("node \"%s\" subscribes to table %s", compare->target->name,
						first->source->name),
				 errhint("The script holds only while these rows do not change;"
						 " tandem.repair() is safe under writes.")));
	}
}

/* Write one transaction that repairs the compare's tables of these numbers and names. */
static void
write_script(FunctionCallInfo fcinfo, Job *compare, List *table_numbers, List *names)
{
	Preflight *preflight = preflight_begin_extended(compare->source, compare->target, names, NIL,
													true, NULL, true);
	DigestMethod method;
	List *pairs = repair_check_tables(preflight, compare, table_numbers, names, &method);
	List *repairable = leave_out_failed_tables(preflight, table_numbers, pairs);
	ListCell *cell;

	compare->options = options_add(compare->options, "digest", digest_method_words[method]);
	preflight_print_warnings(preflight);

	/* End the preflight's snapshot.  Each group reads the source under one of its own. */
	(void) remote_exec(preflight->source, "COMMIT");

	write_preamble(fcinfo, preflight->target);
	foreach(cell, repair_group_by_foreign_keys(preflight->target, repairable, pairs))
		write_group(fcinfo, preflight, compare, lfirst(cell), pairs);
	add_lines(fcinfo, "COMMIT;");
}

/* tandem.repair_script(): return the repair of a compare as lines of SQL, and change nothing. */
Datum
tandem_repair_script(PG_FUNCTION_ARGS)
{
	/* Deleting this context closes the connections to the nodes. */
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem script",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Job *compare = repair_arg_compare(fcinfo, 0);
	List *names;
	List *numbers = compare_tables_differing(compare->id, &names);

	if (job_stream_hooks->is_destination(compare->source->name, compare->target->name))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot write a repair script for node \"%s\"", compare->target->name),
				 errdetail("It is the destination of a stream,"
						   " which rows written out of turn would stop."),
				 errhint("Use tandem.repair(), which holds the stream meanwhile.")));
	srf_begin(fcinfo);
	add_lines(fcinfo, psprintf("-- pg_tandem: the repair of compare job %s, for its target",
							   compare->id_text));
	if (numbers != NIL)
		write_script(fcinfo, compare, numbers, names);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return (Datum) 0;
}
