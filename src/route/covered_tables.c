/*-------------------------------------------------------------------------
 * covered_tables.c
 *	  Remember which tables have been under a name that has a router or a mapping.
 *
 * A table that is detached or renamed shows no trace of its past, but must keep its routers and
 * masks.  So the OIDs of the tables under each such name are recorded at every opportunity: when a
 * definition is made, by each job, by a stream's catalog watcher, and by an event trigger if the
 * source is this database. inheritance.c reads them.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "commands/event_trigger.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "nodes/parsenodes.h"

#include "base/published_catalog.h"
#include "base/text.h"
#include "route/route_catalog.h"

PG_FUNCTION_INFO_V1(tandem_keep_routed);

/*
 * Record which of a source's tables the current role's definitions cover now, and bring the records
 * of its groups up to date with the source's schema.
 */
void
routing_record_covered_tables(Remote *source)
{
	List *names = covered_catalog_defined_names(source->node->name);
	List *covering_names = NIL;
	List *oids = NIL;
	PGresult *tables;

	groups_record_schema(source);
	if (names == NIL)
		return;
	tables = remote_query(source, TREES_OF("$1::text[]") " SELECT name, oid FROM tree",
						  1, array_of_texts(names));
	for (int row = 0; row < PQntuples(tables); row++)
	{
		covering_names = lappend(covering_names, PQgetvalue(tables, row, 0));
		oids = lappend_oid(oids, remote_int(tables, row, 1));
	}
	covered_catalog_add(source->node->name, covering_names, oids);
}

/* Return whether a statement can take a table out from under a name. */
static bool
moves_tables(Node *statement)
{
	ListCell *cell;

	if (IsA(statement, RenameStmt) || IsA(statement, AlterObjectSchemaStmt))
		return true;
	if (!IsA(statement, AlterTableStmt))
		return false;
	foreach(cell, ((AlterTableStmt *) statement)->cmds)
	{
		AlterTableType type = lfirst_node(AlterTableCmd, cell)->subtype;

		if (type == AT_DetachPartition || type == AT_DetachPartitionFinalize ||
			type == AT_DropInherit)
			return true;
	}
	return false;
}

/*
 * The event trigger on ddl_command_start.  Where the source is this database, it records the
 * covered tables of every role before any can be moved, so none is missed.  It works before ALTER
 * EXTENSION UPDATE too, since version 0.1 has the same tables.
 */
Datum
tandem_keep_routed(PG_FUNCTION_ARGS)
{
	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		elog(ERROR, "not called as an event trigger");
	if (!IsBinaryUpgrade && moves_tables(((EventTriggerData *) fcinfo->context)->parsetree) &&
		catalog_publication() == NULL)
		covered_catalog_add_local();
	PG_RETURN_VOID();
}
