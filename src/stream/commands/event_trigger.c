/*-------------------------------------------------------------------------
 * event_trigger.c
 *	  Keep the user's DDL on a source from combining with a stream to make writes fail.
 *
 * UPDATE and DELETE fail on a published table that has no usable replica identity.
 * The stream's worker would notice that and unpublish the table, but only a moment
 * later.  If the source's database has the extension, the event triggers here do it
 * within the statement that takes the identity away.
 *
 * In the same way, a table loses the full identity that a stream gave it within the
 * statement that creates a conflicting publication; see
 * stream/common/full_identity.c.  We also object when somebody's publication comes
 * to include the extension's own tables.
 *
 * PostgreSQL refuses to make a published table unlogged, so we unpublish it at the
 * start of such a statement.  The worker publishes it anew once it is logged again,
 * and that has it resynced.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_publication_rel.h"
#include "commands/event_trigger.h"
#include "commands/tablecmds.h"
#include "executor/spi.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "nodes/parsenodes.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "base/published_catalog.h"
#include "base/version.h"
#include "stream/commands/event_trigger_catalog.h"
#include "stream/common/common.h"

PG_FUNCTION_INFO_V1(tandem_guard_identities);

/* The table that the latest SET UNLOGGED took out of a stream, or InvalidOid if it took none. */
static Oid unpublished_for_unlogged = InvalidOid;

/*
 * Raise an error if DROP INDEX CONCURRENTLY would take the replica identity from a streamed table.
 * That command commits the loss of the index and then waits for other transactions, long before our
 * trigger at its end could unpublish the table.  It must not have written anything before that
 * either, so we cannot unpublish the table first.
 */
static void
check_concurrent_drop(const DropStmt *statement)
{
	RangeVar *relation = makeRangeVarFromNameList(linitial(statement->objects));
	Oid index = RangeVarGetRelid(relation, NoLock, true);
	char *index_name;
	char *table_name;

	if (published_table_uses_index(index, &index_name, &table_name))
		ereport(ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg("cannot drop index %s concurrently while a stream has table %s",
						index_name, table_name),
				 errdetail("It is the table's replica identity, "
						   "without which updates and deletes would fail."),
				 errhint("Give the table another replica identity first, "
						 "or leave out CONCURRENTLY.")));
}

/*
 * Return the table that an ALTER TABLE names, if it can have changed only that table and those
 * below it.  Returns InvalidOid if it has a CASCADE, which may have reached others.
 */
static Oid
altered_table(const AlterTableStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->cmds)
		if (lfirst_node(AlterTableCmd, cell)->behavior == DROP_CASCADE)
			return InvalidOid;
	return RangeVarGetRelid(statement->relation, NoLock, true);
}

/*
 * Take a table out of every stream's publication.  We delete the entries directly, because ALTER
 * PUBLICATION would require the user to own the publication.  Returns false if no stream had it.
 */
static bool
unpublish_table(Oid table)
{
	List *entries = published_table_entries(table);
	ListCell *cell;

	foreach(cell, entries)
	{
		ObjectAddress entry = {PublicationRelRelationId, lfirst_oid(cell), 0};

		/* DROP PUBLICATION does not lock the table, so it may be deleting the entry right now. */
		LockDatabaseObject(entry.classId, entry.objectId, 0, AccessExclusiveLock);
		if (SearchSysCacheExists1(PUBLICATIONREL, ObjectIdGetDatum(entry.objectId)))
			performDeletion(&entry, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	}
	return entries != NIL;
}

static bool
sets_unlogged(const AlterTableStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->cmds)
		if (lfirst_node(AlterTableCmd, cell)->subtype == AT_SetUnLogged)
			return true;
	return false;
}

/*
 * Unpublish the table that a statement is about to make unlogged.  SET UNLOGGED never reaches
 * partitions or children.
 *
 * We find and lock the table by the call with which the statement itself begins.  So a user who may
 * not alter it gets the usual error, and nobody can publish it again in between.  If the statement
 * fails later, our deletion is rolled back with it.
 */
static void
unpublish_before_unlogged(AlterTableStmt *statement)
{
	Oid table = AlterTableLookupRelation(statement, AlterTableGetLockLevel(statement->cmds));

	unpublished_for_unlogged = unpublish_table(table) ? table : InvalidOid;
}

/* Tell the user what unpublish_before_unlogged() did, now that the statement has succeeded. */
static void
warn_of_unlogged(void)
{
	Oid table = unpublished_for_unlogged;

	unpublished_for_unlogged = InvalidOid;
	if (OidIsValid(table))
		ereport(WARNING,
				(errmsg("table %s is no longer streamed: it is unlogged",
						quote_qualified_identifier(get_namespace_name(get_rel_namespace(table)),
												   get_rel_name(table))),
				 errhint("After SET LOGGED, it is compared, repaired and followed again.")));
}

/*
 * Unpublish the tables that have lost their identity.  "root" is from altered_table(), or invalid.
 */
static void
unpublish_tables_without_identity(Oid root)
{
	ListCell *cell;

	foreach(cell, published_tables_without_identity(root))
	{
		PublishedTable *table = lfirst(cell);

		(void) unpublish_table(table->oid);
		ereport(WARNING,
				(errmsg("table %s is no longer streamed: it has no usable replica identity",
						table->name),
				 errhint("Once it has one, it is compared, repaired and followed again. "
						 "To avoid that, replace a key within one ALTER TABLE.")));
	}
}

/* Run a utility statement as the role whose DDL has fired the trigger. */
static void
run_statement(const char *sql)
{
	SPI_connect();
	if (SPI_execute(sql, false, 0) != SPI_OK_UTILITY)
		elog(ERROR, "could not run \"%s\"", sql);
	SPI_finish();
}

/*
 * Make a key the identity of each table whose full identity now conflicts with another publication.
 * The key may not be enough for the stream's routers, so the table is also unpublished, and the
 * worker publishes it again if it can.  "root" is from altered_table(), or invalid.
 */
static void
revert_full_identities(Oid root)
{
	ListCell *cell;

	foreach(cell, published_tables_with_identity_conflict(root))
	{
		PublishedTable *table = lfirst(cell);

		(void) unpublish_table(table->oid);
		run_statement(table->revert_sql);
		ereport(WARNING,
				(errmsg("table %s no longer has REPLICA IDENTITY FULL", table->name),
				 errdetail("With publication \"%s\", its updates would fail. "
						   "A stream whose routers need that identity leaves the table behind.",
						   table->other_publication),
				 errhint("Publish all of its columns there, or make a key its replica identity "
						 "that has the columns which its routers read.")));
	}
}

/* Is this an ALTER PUBLICATION ... ADD or SET of tables or schemas? */
static bool
adds_to_publication(const AlterPublicationStmt *statement)
{
#if PG_VERSION_NUM >= 150000
	return statement->options == NIL && statement->action != AP_DropObjects;
#else
	return statement->options == NIL && statement->tableAction != DEFELEM_DROP;
#endif
}

/*
 * Might a subscriber be reading a publication that includes our tables?  A new publication can have
 * a reader only if it replaces one of the same name, which some walsender is still asking for.
 */
static bool
may_have_subscriber(const char *name, bool is_new)
{
	return version_is_current() && stream_endangers_subscribers() &&
		   (!is_new || publication_has_walsender(name));
}

/*
 * React to a publication that somebody has created or altered.  If it now includes the extension's
 * tables, that is an error only while it may have a subscriber.  Otherwise it is a warning, or a
 * dump of such a database could not be restored.
 */
static void
check_publication(const char *name, bool is_new, bool adds_tables)
{
	char *offender;

	if (strncmp(name, "pg_tandem_", strlen("pg_tandem_")) == 0)
		return;
	revert_full_identities(InvalidOid);
	if (adds_tables && (offender = catalog_publication()) != NULL && strcmp(offender, name) == 0)
	{
		int level = may_have_subscriber(name, is_new) ? ERROR : WARNING;

		ereport(level,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("publication \"%s\" includes the tables of pg_tandem", name),
				 errdetail("A subscriber would stop at them. So pg_tandem starts no job here, "
						   "and its streams stop if the database has a subscriber."),
				 errhint(PUBLISHED_CATALOG_HINT)));
	}
}

/*
 * During pg_upgrade, make the streams' publications include generated columns.
 *
 * From version 18, a table with a full identity cannot be updated unless its publications have its
 * generated columns.  pg_upgrade restores ours without that option.  It restores our event triggers
 * later, so their first firing is our earliest chance to set it.
 */
static void
upgrade_publications(void)
{
	char *name;

	if (PG_VERSION_NUM < 180000)
		return;

	/* Each statement fires this trigger again, so we look for the next publication each time. */
	while ((name = publication_find_without_generated_columns()) != NULL)
		run_statement(
			psprintf("ALTER PUBLICATION %s SET (publish_generated_columns = stored)", name));
}

/* Is this a DROP that may have removed an index or a column of some table's replica identity? */
static bool
may_drop_identity(Node *statement)
{
	if (IsA(statement, DropStmt))
	{
		DropStmt *drop = (DropStmt *) statement;

		return drop->removeType == OBJECT_INDEX || drop->behavior == DROP_CASCADE;
	}
	return IsA(statement, DropOwnedStmt);
}

/* Prepare for a DROP INDEX or an ALTER TABLE that is about to be carried out. */
static void
handle_command_start(Node *statement)
{
	if (IsA(statement, DropStmt) && ((DropStmt *) statement)->concurrent)
		check_concurrent_drop((DropStmt *) statement);
	else if (IsA(statement, AlterTableStmt) && sets_unlogged((AlterTableStmt *) statement))
		unpublish_before_unlogged((AlterTableStmt *) statement);
}

/* React to a DDL statement that has just been carried out. */
static void
handle_command_end(Node *statement)
{
	if (IsA(statement, AlterTableStmt))
	{
		Oid root = altered_table((AlterTableStmt *) statement);

		if (sets_unlogged((AlterTableStmt *) statement))
			warn_of_unlogged();
		unpublish_tables_without_identity(root);
		revert_full_identities(root);
	}
	else if (IsA(statement, AlterObjectSchemaStmt))
	{
		/* The table may have moved into a schema that somebody publishes. */
		revert_full_identities(InvalidOid);
	}
	else if (IsA(statement, CreatePublicationStmt))
		check_publication(((CreatePublicationStmt *) statement)->pubname, true, true);
	else if (IsA(statement, AlterPublicationStmt))
	{
		AlterPublicationStmt *alter = (AlterPublicationStmt *) statement;

		check_publication(alter->pubname, false, adds_to_publication(alter));
	}
	else if (may_drop_identity(statement))
		unpublish_tables_without_identity(InvalidOid);
}

/* The function of all event triggers in event_trigger.sql. */
Datum
tandem_guard_identities(PG_FUNCTION_ARGS)
{
	EventTriggerData *event = (EventTriggerData *) fcinfo->context;

	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		elog(ERROR, "not called as an event trigger");

	if (IsBinaryUpgrade)
		upgrade_publications();
	else if (strcmp(event->event, "ddl_command_start") == 0)
		handle_command_start(event->parsetree);
	else
		handle_command_end(event->parsetree);
	PG_RETURN_VOID();
}
