/*-------------------------------------------------------------------------
 * groups.c
 *	  Bring a group's records up to date, at each occasion that calls for it.
 *
 * All who write the records of a role's source first take a lock, until their transaction
 * ends.  A user's transaction may last, and a stream's worker must not block, so background
 * processes only try for it.  They read the source before they take it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "storage/lock.h"
#include "utils/memutils.h"

#include "base/published_catalog.h"
#include "base/catalog.h"
#include "base/text.h"
#include "node/pattern.h"
#include "route/withheld.h"

/* SQL's advisory locks use 1 and 2 in this field, so users cannot take ours. */
#define RECORDS_LOCK 0x7472
#define LOCK_POLL_MS 50

List *(*routing_sent_tables_hook)(const char *source, const char *group) = NULL;

static bool
lock_records(const char *source, bool wait)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, GetUserId(),
						 hash_bytes((const unsigned char *) source, (int) strlen(source)),
						 RECORDS_LOCK);
	return LockAcquire(&tag, ExclusiveLock, false, !wait) != LOCKACQUIRE_NOT_AVAIL;
}

/* For a background process: catalog_begin(), once the lock can be had. */
static void
begin_locked(const char *source)
{
	for (catalog_begin(); !lock_records(source, false); catalog_begin())
	{
		catalog_commit();
		sleep_interruptibly(LOCK_POLL_MS);
	}
}

/* Load the group's routing again, with the same catalog. */
Routing *
group_reread(const Routing *routing)
{
	return routing_of_group(routing->source, routing->node->node_group, routing->catalog);
}

/*
 * For a call that changes what a group gets: take the lock, and save what holds before the
 * change.  The columns that there are when a group gets its first mask, for one, are not new.
 */
Routing *
group_begin_change(Remote *source, const char *group)
{
	Routing *routing;

	(void) lock_records(source->node->name, true);
	routing = routing_of_group(source->node->name, group, catalog_read(source));
	known_save(routing);
	return routing;
}

/* Save what holds after it, and have streams notice. */
void
group_end_change(Routing *routing)
{
	known_save(routing);
	(void) catalog_query("UPDATE tandem.route_group SET version = version + 1"
						 " WHERE group_id = $1::bigint",
						 1, routing->group_id);
}

/* Note the ExpressionInputs of a new definition.  The next save finds their attnums. */
void
group_note_inputs(const Routing *routing, int64 definition, List *inputs)
{
	ListCell *cell;

	foreach(cell, inputs)
		(void) catalog_query("INSERT INTO tandem.known_table (group_id, definition, table_name,"
							 " inputs) VALUES ($1::bigint, $2::bigint, $3, $4::text[])",
							 4, routing->group_id, int_text(definition),
							 ((ExpressionInput *) lfirst(cell))->table_name,
							 array_of_texts(((ExpressionInput *) lfirst(cell))->columns));
}

/*
 * Call this before removing a definition, which must work while the source is away.  A group of
 * version 0.1 may have no records yet, and nothing else would remember that it had one.
 */
void
groups_keep_definitions(const char *source)
{
	catalog_refuse_published();
	(void) lock_records(source, true);
	(void) catalog_query(
		"WITH defined AS (SELECT node_group, table_name, true AS routed, false AS masked"
		" FROM tandem.router JOIN tandem.router_table USING (router_id) WHERE owner = $1::oid"
		" AND source = $2 UNION ALL SELECT node_group, table_name, false,"
		" exclude_columns IS NOT NULL OR masks <> '{}' FROM tandem.mapping WHERE owner = $1::oid"
		" AND source = $2), groups AS (INSERT INTO tandem.route_group (owner, source, node_group,"
		" sent, guards_columns) SELECT $1::oid, $2, node_group, true, bool_or(masked) FROM defined"
		" GROUP BY node_group ON CONFLICT DO NOTHING"
		" RETURNING group_id, node_group) INSERT INTO tandem.known_table (group_id, table_name,"
		" had_router, had_mask) SELECT group_id, table_name, bool_or(routed), bool_or(masked)"
		" FROM defined JOIN groups USING (node_group) GROUP BY group_id, table_name",
		2, catalog_owner(), source);
}

/*
 * Save what the source's catalog shows, such as new partitions and new names, for every group.
 * This decides nothing, so it is skipped while somebody else has the lock.
 */
void
groups_note_catalog(Remote *source)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem group",
												  ALLOCSET_DEFAULT_SIZES);
	CatalogResult *groups = catalog_query("SELECT node_group FROM tandem.routed_group"
										  " WHERE owner = $1::oid AND source = $2",
										  2, catalog_owner(), source->node->name);
	Catalog *catalog = groups->count > 0 ? catalog_read(source) : NULL;
	MemoryContext caller = MemoryContextSwitchTo(scratch);

	for (int row = 0; row < groups->count; row++, MemoryContextReset(scratch))
	{
		catalog_begin();
		if (lock_records(source->node->name, false))
			known_save(routing_of_group(source->node->name, groups->values[row][0], catalog));
		catalog_commit();
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/*
 * A background process is about to send rows under a routing.  If they are the group's first,
 * the tables of its catalog become the group's.  The tables that its call named do in any case.
 */
void
group_note_sent(const Routing *routing)
{
	Routing *present;

	if (routing == NULL || (routing->sent && routing->lineage != NULL && routing->named == NIL))
		return;
	begin_locked(routing->source);
	present = group_reread(routing);
	if (present->sent)
		known_approve(present, routing->named, routing->named_approvals);
	else
		known_approve_all(present);
	if (routing->named != NIL)
		group_end_change(present);
	else
		known_save(present);
	catalog_commit();
}

/* Return the OIDs of the tables that patterns without wildcards name, and of their descendants. */
List *
tables_named_exactly(Remote *source, List *patterns)
{
	List *exact = NIL;
	Selection *selection;
	ListCell *cell;

	foreach(cell, patterns)
	{
		Pattern *pattern = pattern_parse(lfirst(cell), true);

		if (pattern->name.literal != NULL && (!pattern->qualified ||
											  pattern->schema.literal != NULL))
			exact = lappend(exact, lfirst(cell));
	}
	if (exact == NIL)
		return NIL;
	selection = tables_select_missing_ok(source, exact, NIL);
	return list_concat(tables_oids(selection->tables), selection->parents);
}

/* For a background process: approve the tables that a call has named exactly. */
void
routing_approve_named_tables(Remote *source, const NodeInfo *node, List *patterns)
{
	Routing *routing = routing_load_unchecked(source, node);

	if (routing == NULL || !routing->sent)
		return;
	routing->named = tables_named_exactly(source, patterns);
	routing->named_approvals = APPROVE_TABLE;
	group_note_sent(routing);
}
