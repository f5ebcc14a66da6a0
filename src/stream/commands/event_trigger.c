/*-------------------------------------------------------------------------
 * event_trigger.c
 *	  Unpublish a table in the statement that takes away its replica identity.
 *
 * Its UPDATE and DELETE would otherwise fail until the stream's lookout saw it.
 * Publications are known by their names, so this serves a stream that another
 * database runs as well.
 *
 * Likewise, a table loses its full identity in the statement that gives it another
 * publication which cannot bear that; see full_identity.c.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_publication_rel.h"
#include "commands/event_trigger.h"
#include "executor/spi.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "nodes/parsenodes.h"
#include "utils/memutils.h"

#include "base/published_catalog.h"
#include "base/catalog.h"
#include "base/text.h"
#include "base/version.h"
#include "stream/common/common.h"

PG_FUNCTION_INFO_V1(tandem_guard_identities);

#define OUR_PUBLICATIONS "SELECT oid FROM pg_publication WHERE " IS_OUR_PUBLICATION_SQL

#define TREE_OF_TABLE_SQL                               \
	"ARRAY(WITH RECURSIVE tree(oid) AS (SELECT $1::oid" \
	" UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = oid) TABLE tree)"

/* It commits the index's loss, and waits, before anything else may be written. */
static void
refuse_concurrent_drop(const DropStmt *statement)
{
	Oid index = RangeVarGetRelid(makeRangeVarFromNameList(linitial(statement->objects)), NoLock, true);
	CatalogResult *tables = catalog_query_any_version("SELECT indexrelid::regclass, indrelid::regclass FROM pg_index JOIN pg_class c ON c.oid = indrelid"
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

/* Take a table out of every stream's publication, whoever owns that. */
static void
unpublish_table(const char *oid)
{
	CatalogResult *entries = catalog_query_any_version(
		"SELECT oid FROM pg_publication_rel"
		" WHERE prrelid = $1::oid AND prpubid IN (" OUR_PUBLICATIONS ")",
		1, oid);

	for (int row = 0; row < entries->count; row++)
	{
		ObjectAddress entry = {PublicationRelRelationId, text_to_int(entries->values[row][0]), 0};

		performDeletion(&entry, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	}
}

/* Look at a table's tree.  Without one, look at all that the transaction has locked, which in a long migration is slow. */
static void
unpublish_tables(Oid root)
{
	CatalogResult *tables = catalog_query_any_version("SELECT c.oid, c.oid::regclass FROM pg_publication_rel r JOIN pg_class c ON c.oid = prrelid"
													  " WHERE EXISTS (" OUR_PUBLICATIONS ") AND prpubid IN (" OUR_PUBLICATIONS ")"
													  "  AND prrelid = ANY (CASE WHEN $1::oid <> 0"
													  "   THEN " TREE_OF_TABLE_SQL
													  "   ELSE ARRAY(SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode ~ 'Exclusive' AND mode !~ '^Row') END)"
													  "  AND NOT " HAS_IDENTITY_SQL " GROUP BY c.oid ORDER BY c.oid",
													  1, int_text(root));

	for (int row = 0; row < tables->count; row++)
	{
		unpublish_table(tables->values[row][0]);
		ereport(WARNING,
				(errmsg("table %s is no longer streamed: it has no usable replica identity", tables->values[row][1]),
				 errhint("Once it has one, it is compared, repaired and followed again. To avoid that, replace a key within one ALTER TABLE.")));
	}
}

/* It runs as the role whose statement we are in. */
static void
run_statement(const char *sql)
{
	SPI_connect();
	if (SPI_execute(sql, false, 0) != SPI_OK_UTILITY)
		elog(ERROR, "could not run \"%s\"", sql);
	SPI_finish();
}

/*
 * Look at a table's tree, or else at all streamed tables.  An identity is left alone if a stream
 * of this database has the table and was not allowed to set one.
 */
static void
take_back_full_identities(Oid root)
{
	static char *sql = NULL; /* the store keeps its plan by this address */
	CatalogResult *tables;

	if (PG_VERSION_NUM < 150000)
		return;
	if (sql == NULL)
		sql = MemoryContextStrdup(
			TopMemoryContext,
			full_identity_harm_sql(
				PG_VERSION_NUM,
				"c.oid = ANY (CASE WHEN $1::oid <> 0 THEN " TREE_OF_TABLE_SQL
				"  ELSE ARRAY(SELECT prrelid FROM pg_publication_rel) END)"
				" AND EXISTS (SELECT FROM pg_publication_rel, pg_publication p"
				"  WHERE p.oid = prpubid AND prrelid = c.oid"
				"  AND " IS_OUR_PUBLICATION_SQL " AND NOT EXISTS (SELECT"
				"   FROM tandem.stream WHERE starts_with(pubname, 'pg_tandem_' || token)"
				"    AND NOT full_identity))"));
	tables = catalog_query_any_version(sql, 1, int_text(root));
	for (int row = 0; row < tables->count; row++)
	{
		char **table = tables->values[row];

		unpublish_table(table[0]);
		run_statement(table[3]);
		ereport(WARNING,
				(errmsg("table %s no longer has REPLICA IDENTITY FULL", table[1]),
				 errdetail("With publication \"%s\", its updates would fail. "
						   "A stream whose routers need that identity leaves the table behind.",
						   table[2]),
				 errhint("Publish all of its columns there, or make a key its replica identity "
						 "that has the columns which its routers read.")));
	}
}

static bool
adds_to_publication(const AlterPublicationStmt *statement)
{
#if PG_VERSION_NUM >= 150000
	return statement->options == NIL && statement->action != AP_DropObjects;
#else
	return statement->options == NIL && statement->tableAction != DEFELEM_DROP;
#endif
}

/* May somebody be reading this publication?  A new one can only replace one of the same name. */
static bool
may_be_read(const char *name, bool is_new)
{
	return version_is_current() && stream_endangers_subscribers() &&
		   (!is_new || catalog_query("SELECT FROM pg_stat_activity WHERE backend_type = 'walsender'"
									 " AND datname = current_database()"
									 " AND strpos(query, '\"' || $1 || '\"') > 0",
									 1, name)
							   ->count > 0);
}

/*
 * Somebody has created or altered a publication.  That it has our tables is only a warning while
 * nobody reads it, or a dump of such a database could not be restored.
 */
static void
check_publication(const char *name, bool is_new, bool adds_tables)
{
	char *offender;

	if (strncmp(name, "pg_tandem_", strlen("pg_tandem_")) == 0)
		return;
	take_back_full_identities(InvalidOid);
	if (adds_tables && (offender = catalog_publication()) != NULL && strcmp(offender, name) == 0)
	{
		int level = may_be_read(name, is_new) ? ERROR : WARNING;

		ereport(level,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("publication \"%s\" includes the tables of pg_tandem", name),
				 errdetail("A subscriber would stop at them. So pg_tandem starts no job here, "
						   "and its streams stop if the database has a subscriber."),
				 errhint(PUBLISHED_CATALOG_HINT)));
	}
}

/*
 * From version 18, a table with a full identity cannot be updated unless its publications have
 * its generated columns.  pg_upgrade restores ours without that option, and then our event
 * triggers, so this is the first chance to set it.
 */
static void
upgrade_publications(void)
{
	while (PG_VERSION_NUM >= 180000)
	{
		CatalogResult *old = catalog_query_any_version(
			"SELECT pubname FROM pg_publication WHERE pubgencols <> 's' AND " IS_OUR_PUBLICATION_SQL,
			0);

		/* The statement fires this trigger again, so the list is read anew each time. */
		if (old->count == 0)
			return;
		run_statement(psprintf("ALTER PUBLICATION %s SET (publish_generated_columns = stored)",
							   old->values[0][0]));
	}
}

Datum
tandem_guard_identities(PG_FUNCTION_ARGS)
{
	EventTriggerData *event = (EventTriggerData *) fcinfo->context;
	Node *statement;
	DropStmt *drop;

	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		elog(ERROR, "not called as an event trigger");
	statement = event->parsetree;
	drop = IsA(statement, DropStmt) ? (DropStmt *) statement : NULL;

	if (IsBinaryUpgrade)
		upgrade_publications();
	else if (strcmp(event->event, "ddl_command_start") == 0)
	{
		if (drop != NULL && drop->concurrent)
			refuse_concurrent_drop(drop);
	}
	else if (IsA(statement, AlterTableStmt))
	{
		Oid root = altered_table((AlterTableStmt *) statement);

		unpublish_tables(root);
		take_back_full_identities(root);
	}
	else if (IsA(statement, AlterObjectSchemaStmt))
		take_back_full_identities(InvalidOid);
	else if (IsA(statement, CreatePublicationStmt))
		check_publication(((CreatePublicationStmt *) statement)->pubname, true, true);
	else if (IsA(statement, AlterPublicationStmt))
		check_publication(((AlterPublicationStmt *) statement)->pubname, false,
						  adds_to_publication((AlterPublicationStmt *) statement));
	else if (drop != NULL ? drop->removeType == OBJECT_INDEX || drop->behavior == DROP_CASCADE : IsA(statement, DropOwnedStmt))
		unpublish_tables(InvalidOid);
	PG_RETURN_VOID();
}
