/*-------------------------------------------------------------------------
 * drops.c
 *	  Look at DROP EXTENSION, DROP OWNED and ALTER SCHEMA before they run.
 *
 * The slot of a stream that was forgotten would stay, with nobody to move it on,
 * until the source's disk was full.  A caller who may not run the command is left
 * to PostgreSQL's refusal, and learns nothing here.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "commands/event_trigger.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "nodes/parsenodes.h"
#include "utils/acl.h"

#include "base/store.h"
#include "base/text.h"
#include "guard/owners.h"

PG_FUNCTION_INFO_V1(tandem_guard_streams);

static Oid
extension_owner(void)
{
	return text_int(store_query("SELECT extowner FROM pg_extension WHERE extname = 'pg_tandem'", 0)->values[0][0]);
}

/* The streams of a restored dump have nothing to leave behind. */
static void
guard_extension(void)
{
	StoreRows *streams = store_query("SELECT name, owner FROM tandem.stream WHERE home = (TABLE tandem.home) ORDER BY 1 LIMIT 1", 0);

	if (streams->count > 0)
		ereport(ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("cannot drop extension pg_tandem while it has streams"),
				 errdetail("The slot of stream \"%s\" of role %s would stay, and fill its source's disk.", streams->values[0][0],
						   streams->values[0][1]),
				 errhint("Use tandem.drop_stream() first.")));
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

	if (IsA(statement, RenameStmt))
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
