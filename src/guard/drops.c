/*-------------------------------------------------------------------------
 * drops.c
 *	  The event trigger for commands that would drop or rename what a stream needs.
 *
 * If a stream were forgotten, its replication slot would stay with nobody to advance it, until the
 * source's disk was full.
 *
 * The trigger mostly fires before PostgreSQL has checked privileges.  If the role may not run the
 * command, we leave the refusal to PostgreSQL, so that the role learns nothing from our errors.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "commands/event_trigger.h"
#include "fmgr.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "nodes/parsenodes.h"
#include "utils/acl.h"

#include "guard/internal.h"

PG_FUNCTION_INFO_V1(tandem_guard_streams);

/*
 * Raise an error if dropping the extension would leave a stream's slot behind.  A stream that was
 * created elsewhere, and came here with a copy of the database, only gets a warning.  Its slots
 * belong to the original, if that still exists.
 */
static void
check_drop_extension(void)
{
	List *streams = guard_list_streams();
	ListCell *cell;

	/* Those that were created here come first, so no warning precedes the error. */
	foreach(cell, streams)
	{
		const GuardedStream *stream = lfirst(cell);

		if (stream->created_here)
			ereport(ERROR,
					(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
					 errmsg("cannot drop extension pg_tandem while it has streams"),
					 errdetail("The slot of stream \"%s\" of role %s would stay, "
							   "and fill its source's disk.",
							   stream->name, stream->owner_sql),
					 errhint("Use tandem.drop_stream() first.")));
		ereport(WARNING,
				(errmsg("stream \"%s\" is only forgotten here", stream->name),
				 errhint("If the database that this one is a copy of is gone, drop the slots on "
						 "node \"%s\" whose names start with %s, or they fill its disk.",
						 stream->source, stream->slot_prefix)));
	}
}

/*
 * Raise an error if a stream uses a node.  Without its nodes, a stream could neither advance its
 * slot nor drop it.  "action" is the verb for the message.
 */
static void
check_node_unused(const char *name, const char *action)
{
	GuardedStream *stream = guard_find_stream_using_node(name);

	if (stream != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("cannot %s server \"%s\" while a stream uses it", action, name),
				 errdetail("The slot of stream \"%s\" would stay, and fill its source's disk.",
						   stream->name),
				 errhint("Use tandem.drop_stream() or tandem.drop_destination() first.")));
}

/* Check the foreign servers that a command has just dropped.  An error rolls the command back. */
static void
check_dropped_nodes(void)
{
	List *servers = guard_list_dropped_servers();
	ListCell *cell;

	foreach(cell, servers)
		check_node_unused(lfirst(cell), "drop");
}

/* Check ALTER SERVER ... RENAME.  Streams refer to their nodes by name. */
static void
check_rename_node(const RenameStmt *statement)
{
	ForeignServer *server = GetForeignServerByName(strVal(statement->object), true);

	if (server != NULL && has_privs_of_role(GetUserId(), server->owner))
		check_node_unused(server->servername, "rename");
}

/*
 * Refuse to rename the schema tandem.  Streams would stop, and our other event triggers would fail
 * every ALTER TABLE, and even the command that renames the schema back.
 */
static void
check_rename_schema(const RenameStmt *statement)
{
	if (strcmp(statement->subname, "tandem") == 0 &&
		has_privs_of_role(GetUserId(), guard_read_extension_owner()))
		ereport(ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("cannot rename schema tandem while extension pg_tandem is installed"),
				 errdetail("The extension finds its tables by that name."),
				 errhint("Drop the extension first.")));
}

/* Check DROP EXTENSION, which may name several extensions. */
static void
check_drop_extensions(const DropStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->objects)
		if (strcmp(strVal(lfirst(cell)), "pg_tandem") == 0 &&
			has_privs_of_role(GetUserId(), guard_read_extension_owner()))
			check_drop_extension();
}

/* Check DROP OWNED, which may drop the extension itself, and delete the rows of its roles. */
static void
handle_drop_owned(const DropOwnedStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->roles)
	{
		Oid role = get_rolespec_oid(lfirst(cell), false);

		if (!has_privs_of_role(GetUserId(), role))
			continue;
		if (role == guard_read_extension_owner())
			check_drop_extension();
		guard_drop_owned(role);
	}
}

/* tandem.guard_streams(): the function of both event triggers in guard.sql. */
Datum
tandem_guard_streams(PG_FUNCTION_ARGS)
{
	EventTriggerData *trigger = (EventTriggerData *) fcinfo->context;
	Node *statement;

	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		elog(ERROR, "not called as an event trigger");
	statement = trigger->parsetree;

	if (IsBinaryUpgrade)
		PG_RETURN_VOID();

	/* The triggers' tags limit which kinds of object these statements can be about. */
	if (strcmp(trigger->event, "sql_drop") == 0)
		check_dropped_nodes();
	else if (IsA(statement, RenameStmt))
	{
		RenameStmt *rename = castNode(RenameStmt, statement);

		if (rename->renameType == OBJECT_FOREIGN_SERVER)
			check_rename_node(rename);
		else
			check_rename_schema(rename);
	}
	else if (IsA(statement, DropStmt))
		check_drop_extensions(castNode(DropStmt, statement));
	else if (IsA(statement, DropOwnedStmt))
		handle_drop_owned(castNode(DropOwnedStmt, statement));
	PG_RETURN_VOID();
}
