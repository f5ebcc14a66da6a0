/*-------------------------------------------------------------------------
 * identity.c
 *	  Unpublish a table in the statement that takes away its replica identity.
 *
 * Its UPDATE and DELETE would otherwise fail until the stream's lookout saw it.
 * Publications are known by their names, so this serves a stream that another
 * database runs as well.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_publication_rel.h"
#include "commands/event_trigger.h"
#include "fmgr.h"
#include "nodes/parsenodes.h"

#include "base/store.h"
#include "base/text.h"
#include "stream/identity.h"
#include "stream/stream.h"

PG_FUNCTION_INFO_V1(tandem_guard_identities);

#define OUR_PUBLICATIONS "SELECT oid FROM pg_publication WHERE pubname ~ '^pg_tandem_[0-9a-f]{16}(" INPUTS_SUFFIX ")?$'"

/* It commits the index's loss, and waits, before anything else may be written. */
static void
refuse_concurrent_drop(const DropStmt *statement)
{
	Oid index = RangeVarGetRelid(makeRangeVarFromNameList(linitial(statement->objects)), NoLock, true);
	StoreRows *tables = store_query("SELECT indexrelid::regclass, indrelid::regclass FROM pg_index JOIN pg_class c ON c.oid = indrelid"
									" JOIN pg_publication_rel ON prrelid = indrelid WHERE indexrelid = $1::oid AND indisreplident"
									"  AND relreplident = 'i' AND prpubid IN (" OUR_PUBLICATIONS ")",
									1, int_text(index));

	if (tables->count > 0)
		ereport(ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("cannot drop index %s concurrently while a stream has table %s", tables->values[0][0], tables->values[0][1]),
				 errdetail("It is the table's replica identity, without which updates and deletes would fail."),
				 errhint("Give the table another replica identity first, or leave out CONCURRENTLY.")));
}

/* The table whose tree is all that a statement can have changed; invalid if it may have reached others. */
static Oid
altered_table(const AlterTableStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->cmds)
		if (lfirst_node(AlterTableCmd, cell)->behavior == DROP_CASCADE)
			return InvalidOid;
	return RangeVarGetRelid(statement->relation, NoLock, true);
}

/* Look at a table's tree.  Without one, look at all that the transaction has locked, which in a long migration is slow. */
static void
unpublish_tables(Oid root)
{
	StoreRows *tables = store_query("SELECT c.oid::regclass, array_agg(r.oid) FROM pg_publication_rel r JOIN pg_class c ON c.oid = prrelid"
									" WHERE EXISTS (" OUR_PUBLICATIONS ") AND prpubid IN (" OUR_PUBLICATIONS ")"
									"  AND prrelid = ANY (CASE WHEN $1::oid <> 0"
									"   THEN ARRAY(WITH RECURSIVE tree(oid) AS (SELECT $1::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = oid) TABLE tree)"
									"   ELSE ARRAY(SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode ~ 'Exclusive' AND mode !~ '^Row') END)"
									"  AND NOT " HAS_IDENTITY_SQL " GROUP BY c.oid ORDER BY c.oid",
									1, int_text(root));
	ListCell *cell;

	for (int row = 0; row < tables->count; row++)
	{
		foreach(cell, array_parse(tables->values[row][1]))
			performDeletion(&(ObjectAddress) {PublicationRelRelationId, (Oid) text_int(lfirst(cell)), 0}, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
		ereport(WARNING,
				(errmsg("table %s is no longer streamed: it has no usable replica identity", tables->values[row][0]),
				 errhint("Once it has one, it is compared, repaired and followed again. To avoid that, replace a key within one ALTER TABLE.")));
	}
}

Datum
tandem_guard_identities(PG_FUNCTION_ARGS)
{
	EventTriggerData *event = (EventTriggerData *) fcinfo->context;
	DropStmt *drop;

	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		elog(ERROR, "not called as an event trigger");
	drop = IsA(event->parsetree, DropStmt) ? (DropStmt *) event->parsetree : NULL;

	if (strcmp(event->event, "ddl_command_start") == 0)
	{
		if (drop != NULL && drop->concurrent)
			refuse_concurrent_drop(drop);
	}
	else if (IsA(event->parsetree, AlterTableStmt))
		unpublish_tables(altered_table((AlterTableStmt *) event->parsetree));
	else if (drop != NULL ? drop->removeType == OBJECT_INDEX || drop->behavior == DROP_CASCADE : IsA(event->parsetree, DropOwnedStmt))
		unpublish_tables(InvalidOid);
	PG_RETURN_VOID();
}
