/*-------------------------------------------------------------------------
 * groups.c
 *	  Bring a group's records up to date, on each occasion that calls for it.
 *
 * Whoever writes the records of a role's source first takes a lock, and holds it until the
 * transaction ends.  A user's transaction may last long, and a stream's worker must not block, so
 * background processes only try for the lock.  They read the source before they take it.
 *
 * A SQL function that changes what a group gets calls group_begin_change(), makes its change, calls
 * group_reload() to see the effect, and passes the result to group_end_change().
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "base/advisory_lock.h"
#include "base/call.h"
#include "base/catalog.h"
#include "base/published_catalog.h"
#include "node/pattern.h"
#include "route/expression.h"
#include "route/route_catalog.h"

#define LOCK_POLL_MS 50

/*
 * Lock the current role's records of a source until the end of the transaction.  Without "wait",
 * returns false if somebody else has the lock.
 */
static bool
lock_records(const char *source, bool wait)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, GetUserId(),
						 hash_bytes((const unsigned char *) source, (int) strlen(source)),
						 RECORDS_LOCK);
	return LockAcquire(&tag, ExclusiveLock, false, !wait) != LOCKACQUIRE_NOT_AVAIL;
}

/*
 * Begin a transaction that has the lock, in a background process.  A fiber must not wait inside a
 * transaction, so this polls, and sleeps between transactions.
 */
static void
begin_locked(const char *source)
{
	for (catalog_begin(); !lock_records(source, false); catalog_begin())
	{
		catalog_commit();
		sleep_interruptibly(LOCK_POLL_MS);
	}
}

/*
 * Connect to the source of a SQL function that changes what a group gets.  Its first argument must
 * be the group.  Raises an error for a group that cannot have definitions, or if the extension's
 * catalog is published.  The connection lasts as long as the current memory context.
 */
Remote *
group_connect_source(FunctionCallInfo fcinfo, int source_argument)
{
	char *group = arg_text(fcinfo, 0, "node_group");

	if (*group == '\0' || strcmp(group, EVERYTHING_GROUP) == 0)
		ereport(ERROR,
				(errcode(ERRCODE_RESERVED_NAME),
				 errmsg("node group \"%s\" cannot have routers or mappings", group),
				 errhint("Choose another name. The nodes of group \"%s\" get all rows.",
						 EVERYTHING_GROUP)));
	catalog_refuse_published();
	return remote_connect(node_lookup(arg_text(fcinfo, source_argument, "source")));
}

/* Load a routing's group again, with the same schema, as routing_load_group() does. */
Routing *
group_reload(const Routing *routing)
{
	return routing_load_group(routing->source, routing->node->node_group, routing->schema);
}

/*
 * Begin to change what a group gets, in a user's session: wait for the lock, and return the group's
 * routing.
 *
 * The records are saved first, as they stand before the change.  That way the columns that exist
 * when a group gets its first mask, for example, do not count as new.
 */
Routing *
group_begin_change(Remote *source, const char *group)
{
	Routing *routing;

	(void) lock_records(source->node->name, true);
	routing = routing_load_group(source->node->name, group, source_schema_read(source));
	approvals_save(routing);
	return routing;
}

/* Save the records as they stand after a change, and raise the version so that streams notice. */
void
group_end_change(Routing *routing)
{
	approvals_save(routing);
	group_catalog_raise_version(routing->group.id);
}

/*
 * Store an input record for each ExpressionInput of a new definition.  They have only names so far;
 * the next approvals_save() of a reloaded routing binds them to their tables.
 */
void
group_record_inputs(const Routing *routing, int64 definition, List *inputs)
{
	ListCell *cell;

	foreach(cell, inputs)
	{
		ExpressionInput *input = lfirst(cell);

		known_catalog_insert_input(routing->group.id, definition, input->table_name,
								   input->columns);
	}
}

/*
 * Wait for the lock, and make sure that each group of a source will remember its definitions.  Call
 * this before removing one.
 *
 * It takes the place of group_begin_change(), because removal must work while the source is
 * unreachable.  A group of version 0.1 may have no records yet, and without one its table would go
 * out whole once the definition is gone.
 */
void
groups_prepare_removal(const char *source)
{
	catalog_refuse_published();
	(void) lock_records(source, true);
	group_catalog_insert_missing(source);
}

/*
 * Save what the source's schema shows now, such as new partitions and new names, for each of its
 * groups.  This approves nothing new, so a group is skipped if somebody else has the lock.
 */
void
groups_record_schema(Remote *source)
{
	const char *name = source->node->name;
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem group",
												  ALLOCSET_DEFAULT_SIZES);
	List *groups = group_catalog_list_of_source(name);
	SourceSchema *schema = groups != NIL ? source_schema_read(source) : NULL;
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	ListCell *cell;

	foreach(cell, groups)
	{
		RoutedGroup *group = lfirst(cell);

		catalog_begin();
		if (lock_records(name, false))
			approvals_save(routing_load_group(name, group->name, schema));
		catalog_commit();
		MemoryContextReset(scratch);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/*
 * Record that a background process is about to send rows under a routing, which may be NULL.
 *
 * If they are the group's first, every table of the routing's schema is approved.  Otherwise only
 * its named_tables are.  This may wait for the lock, and commits a transaction of its own.  The
 * given routing is not updated.
 */
void
group_record_sending(const Routing *routing)
{
	Routing *present;

	if (routing == NULL ||
		(routing->group.sent && routing->group.lineage != NULL && routing->named_tables == NIL))
		return;
	begin_locked(routing->source);
	present = group_reload(routing);
	if (present->group.sent)
		approvals_grant(present, routing->named_tables, routing->named_approvals);
	else
		approvals_grant_all(present);
	if (routing->named_tables != NIL)
		group_end_change(present);
	else
		approvals_save(present);
	catalog_commit();
}

/*
 * routing_load() for a destination that is about to be sent changes.  It first records that the
 * group is being sent something, if that is news; see group_record_sending().
 */
Routing *
routing_load_for_sending(Remote *source, const NodeInfo *node)
{
	Routing *routing = routing_load(source, node);

	if (routing == NULL || (routing->group.sent && routing->group.lineage != NULL))
		return routing;
	group_record_sending(routing);
	return routing_load(source, node);
}

/*
 * Return the OIDs of the tables that patterns without wildcards name, and of their descendants.
 * Naming a table in that way counts as approving it.
 */
List *
group_tables_named_exactly(Remote *source, List *patterns)
{
	List *exact = NIL;
	Selection *selection;
	ListCell *cell;

	foreach(cell, patterns)
	{
		Pattern *pattern = pattern_parse(lfirst(cell), true);

		if (pattern->name.literal != NULL &&
			(!pattern->qualified || pattern->schema.literal != NULL))
			exact = lappend(exact, lfirst(cell));
	}
	if (exact == NIL)
		return NIL;
	selection = tables_select_missing_ok(source, exact, NIL);
	return list_concat(tables_oids(selection->tables), selection->parents);
}

/*
 * Approve, for a node's group, the tables that a call has named without wildcards.  Only background
 * processes may call this; see group_record_sending().
 */
void
routing_approve_named_tables(Remote *source, const NodeInfo *node, List *patterns)
{
	Routing *routing = routing_load_unchecked(source, node);

	if (routing == NULL || !routing->group.sent)
		return;
	routing->named_tables = group_tables_named_exactly(source, patterns);
	routing->named_approvals = APPROVE_TABLE;
	group_record_sending(routing);
}
