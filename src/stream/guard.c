/*-------------------------------------------------------------------------
 * guard.c
 *	  Refuse to drop the extension while it has streams.
 *
 * Their slots would stay, with nobody to move them on, until the source's disk
 * was full.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "commands/event_trigger.h"
#include "fmgr.h"
#include "nodes/parsenodes.h"
#include "utils/acl.h"

#include "base/store.h"
#include "base/text.h"

PG_FUNCTION_INFO_V1(tandem_guard_streams);

static bool
drops_extension(Node *statement)
{
	ListCell *cell;

	if (IsA(statement, DropStmt))
	{
		foreach(cell, castNode(DropStmt, statement)->objects)
			if (strcmp(strVal(lfirst(cell)), "pg_tandem") == 0)
				return true;
		return false;
	}
	foreach(cell, castNode(DropOwnedStmt, statement)->roles)
		if (store_query("SELECT FROM pg_extension WHERE extname = 'pg_tandem' AND extowner = $1::oid",
						1, int_text(get_rolespec_oid(lfirst(cell), true)))
				->count > 0)
			return true;
	return false;
}

/* The streams of a restored dump have nothing to leave behind. */
Datum
tandem_guard_streams(PG_FUNCTION_ARGS)
{
	StoreRows *streams;

	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		elog(ERROR, "not called as an event trigger");
	if (!drops_extension(((EventTriggerData *) fcinfo->context)->parsetree))
		PG_RETURN_VOID();

	streams = store_query("SELECT name, owner FROM tandem.stream WHERE home = (TABLE tandem.home) ORDER BY 1 LIMIT 1", 0);
	if (streams->count > 0)
		ereport(ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("cannot drop extension pg_tandem while it has streams"),
				 errdetail("The slot of stream \"%s\" of role %s would stay, and fill its source's disk.", streams->values[0][0],
						   streams->values[0][1]),
				 errhint("Use tandem.drop_stream() first.")));
	PG_RETURN_VOID();
}
