/*-------------------------------------------------------------------------
 * drops.c
 *	  Look at the commands that would drop or rename what a stream needs.
 *
 * The slot of a stream that was forgotten would stay, with nobody to move it on,
 * until the source's disk was full.  A caller who may not run the command is left
 * to PostgreSQL's refusal, and learns nothing here.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "commands/event_trigger.h"
#include "fmgr.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "nodes/parsenodes.h"
#include "utils/acl.h"

#include "base/catalog.h"
#include "base/text.h"
#include "guard/owners.h"

PG_FUNCTION_INFO_V1(tandem_guard_streams);

static Oid
extension_owner(void)
{
	return text_to_int(catalog_query_any_version("SELECT extowner FROM pg_extension WHERE extname = 'pg_tandem'", 0)->values[0][0]);
}

/* The slots of a stream that is not at home are the original's, if that still exists. */
static void
guard_extension(void)
{
	CatalogResult *streams = catalog_query_any_version(
		"SELECT name, owner, home = (TABLE tandem.home), source, 'pg_tandem_' || token"
		" FROM tandem.stream ORDER BY 3 DESC, 1",
		0);

	if (streams->count > 0 && *streams->values[0][2] == 't')
		ereport(ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("cannot drop extension pg_tandem while it has streams"),
				 errdetail("The slot of stream \"%s\" of role %s would stay, and fill its source's disk.", streams->values[0][0],
						   streams->values[0][1]),
				 errhint("Use tandem.drop_stream() first.")));
	for (int row = 0; row < streams->count; row++)
		ereport(WARNING,
				(errmsg("stream \"%s\" is only forgotten here", streams->values[row][0]),
				 errhint("If the database that this one is a copy of is gone, drop the slots on "
						 "node \"%s\" whose names start with %s, or they fill its disk.",
						 streams->values[row][3], streams->values[row][4])));
}

/* Without its nodes, a stream could neither move its slot on nor drop it. */
static void
guard_node(const char *name, const char *action)
{
	CatalogResult *streams = catalog_query_any_version(
		"SELECT name FROM tandem.stream s WHERE home = (TABLE tandem.home) AND $1 <> 'local'"
		" AND (source = $1 OR $1 IN (SELECT target FROM tandem.destination d"
		"  WHERE d.stream_id = s.stream_id)) ORDER BY 1 LIMIT 1",
		1, name);

	if (streams->count > 0)
		ereport(ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("cannot %s server \"%s\" while a stream uses it", action, name),
				 errdetail("The slot of stream \"%s\" would stay, and fill its source's disk.",
						   streams->values[0][0]),
				 errhint("Use tandem.drop_stream() or tandem.drop_destination() first.")));
}

static void
guard_dropped_nodes(void)
{
	CatalogResult *servers = catalog_query_any_version(
		"SELECT object_name FROM pg_event_trigger_dropped_objects() WHERE object_type = 'server'",
		0);

	for (int row = 0; row < servers->count; row++)
		guard_node(servers->values[row][0], "drop");
}

static void
guard_renamed_node(const RenameStmt *statement)
{
	ForeignServer *server = GetForeignServerByName(strVal(statement->object), true);

	if (server != NULL && has_privs_of_role(GetUserId(), server->owner))
		guard_node(server->servername, "rename");
}

/* Streams would stop, and our other event triggers would fail every ALTER TABLE, and the way back too. */
static void
guard_schema(const RenameStmt *statement)
{
	if (strcmp(statement->subname, "tandem") == 0 && has_privs_of_role(GetUserId(), extension_owner()))
		ereport(ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("cannot rename schema tandem while extension pg_tandem is installed"),
				 errdetail("The extension finds its tables by that name."),
				 errhint("Drop the extension first.")));
}

Datum
tandem_guard_streams(PG_FUNCTION_ARGS)
{
	Node *statement;
	ListCell *cell;

	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		elog(ERROR, "not called as an event trigger");
	statement = ((EventTriggerData *) fcinfo->context)->parsetree;

	if (IsBinaryUpgrade)
		PG_RETURN_VOID();
	if (strcmp(((EventTriggerData *) fcinfo->context)->event, "sql_drop") == 0)
	{
		guard_dropped_nodes();
		PG_RETURN_VOID();
	}
	if (IsA(statement, RenameStmt) &&
		((RenameStmt *) statement)->renameType == OBJECT_FOREIGN_SERVER)
		guard_renamed_node(castNode(RenameStmt, statement));
	else if (IsA(statement, RenameStmt))
		guard_schema(castNode(RenameStmt, statement));
	if (IsA(statement, DropStmt))
	{
		foreach(cell, castNode(DropStmt, statement)->objects)
			if (strcmp(strVal(lfirst(cell)), "pg_tandem") == 0 && has_privs_of_role(GetUserId(), extension_owner()))
				guard_extension();
	}
	foreach(cell, IsA(statement, DropOwnedStmt) ? castNode(DropOwnedStmt, statement)->roles : NIL)
	{
		Oid role = get_rolespec_oid(lfirst(cell), false);

		if (!has_privs_of_role(GetUserId(), role))
			continue;
		if (role == extension_owner())
			guard_extension();
		owner_release(role);
	}
	PG_RETURN_VOID();
}
