/*-------------------------------------------------------------------------
 * relations.c
 *	  Remember which tables have been under a router or a mapping.
 *
 * A table that is detached or renamed shows no trace of its past.  So that it can keep
 * its routers and masks, the tables under each routed name are noted at every opportunity.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "commands/event_trigger.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "nodes/parsenodes.h"

#include "base/published_catalog.h"
#include "base/catalog.h"
#include "route/withheld.h"

PG_FUNCTION_INFO_V1(tandem_keep_routed);

/* Makes "tree": each of an array of names, with the OID of its table and of every descendant. */
#define TREES_OF(names)                                                                                          \
	"WITH RECURSIVE tree AS (SELECT name, c.oid FROM unnest(" names ") name, parse_ident(name) part, pg_class c" \
	"  JOIN pg_namespace n ON n.oid = relnamespace WHERE (nspname, relname) = (part[1]::name, part[2]::name)"    \
	" UNION SELECT name, inhrelid FROM tree JOIN pg_inherits ON inhparent = oid)"

/* After pg_upgrade a role can be dropped from under its routers, which must not make anybody's DDL fail. */
#define LOCAL_NAMES "tandem.routed_name WHERE source = 'local' AND owner::oid IN (SELECT oid FROM pg_roles)"
#define LOCAL_TREES TREES_OF("ARRAY(SELECT table_name FROM " LOCAL_NAMES ")")

static const char keep_local_sql[] =
	LOCAL_TREES " INSERT INTO tandem.routed_relation SELECT owner, source, name, oid FROM tree, " LOCAL_NAMES
				" AND table_name = name EXCEPT TABLE tandem.routed_relation";

/* Note what the source has now, and which tables its routers and mappings cover. */
void
routing_record_covered_tables(Remote *source)
{
	char *names = catalog_query("SELECT array_agg(table_name) FROM tandem.routed_name WHERE owner = $1::oid AND source = $2",
								2, catalog_owner(), source->node->name)
					  ->values[0][0];
	PGresult *tables;

	groups_note_catalog(source);
	if (names == NULL)
		return;
	tables = remote_query(source, TREES_OF("$1::text[]") " SELECT array_agg(name), array_agg(oid) FROM tree", 1, names);
	(void) catalog_query("INSERT INTO tandem.routed_relation SELECT $1::oid::regrole, $2, * FROM unnest($3::text[], $4::oid[]) seen"
						 " EXCEPT TABLE tandem.routed_relation",
						 4, catalog_owner(), source->node->name, remote_text(tables, 0, 0), remote_text(tables, 0, 1));
}

/* Forget those of the names that no longer have a router or a mapping. */
void
routing_drop_relations(void)
{
	(void) catalog_query("DELETE FROM tandem.routed_relation WHERE owner = $1::oid AND (owner, source, table_name) NOT IN (TABLE tandem.routed_name)",
						 1, catalog_owner());
}

/* Can the statement take a table out from under a name? */
static bool
moves_tables(Node *statement)
{
	ListCell *cell;

	if (IsA(statement, RenameStmt) || IsA(statement, AlterObjectSchemaStmt))
		return true;
	foreach(cell, IsA(statement, AlterTableStmt) ? ((AlterTableStmt *) statement)->cmds : NIL)
	{
		AlterTableType type = lfirst_node(AlterTableCmd, cell)->subtype;

		if (type == AT_DetachPartition || type == AT_DetachPartitionFinalize || type == AT_DropInherit)
			return true;
	}
	return false;
}

/*
 * Where the source is this database, no table slips by: each is noted, for every role, before it
 * moves.  That holds before ALTER EXTENSION UPDATE too, since version 0.1 has the same tables.
 */
Datum
tandem_keep_routed(PG_FUNCTION_ARGS)
{
	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		elog(ERROR, "not called as an event trigger");
	if (!IsBinaryUpgrade && moves_tables(((EventTriggerData *) fcinfo->context)->parsetree) &&
		catalog_publication() == NULL)
		(void) catalog_query_any_version(keep_local_sql, 0);
	PG_RETURN_VOID();
}
