/*-------------------------------------------------------------------------
 * upgrade.c
 *	  Bring a destination's records on its target up to the present format.
 *
 * The extension's update script cannot reach a target, so the first process that
 * opens the records does this.  Each step must be safe to repeat, because the new
 * format number is written last.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "stream/common/internal.h"

/*
 * Does a table of the target have rows that were written before the destination was added?
 *
 * The first object that was created for the destination is its list of fed tables.  The pg_type row
 * of a table keeps the xmin of the transaction that created it, so that tells us the time.  A table
 * that is newer than that, or that we may not read, is not scanned.
 */
static bool
has_earlier_rows(Remote *target, const char *token, const char *name)
{
	char *fed_table = psprintf(FED_TABLE, token);
	PGresult *result = remote_query(
		target,
		"SELECT age(f.xmin) FROM pg_type f, pg_type t"
		" WHERE f.typrelid = to_regclass($1) AND t.typrelid = to_regclass($2)"
		"  AND age(t.xmin) > age(f.xmin) AND has_table_privilege(t.typrelid, 'SELECT')",
		2, fed_table, name);

	if (PQntuples(result) == 0)
		return false;
	result = remote_query(target,
						  psprintf("SELECT FROM %s WHERE age(xmin) > (SELECT age(xmin) FROM pg_type"
								   " WHERE typrelid = to_regclass($1)) LIMIT 1",
								   name),
						  1, fed_table);
	return PQntuples(result) > 0;
}

/*
 * Decide whether a table that version 0.1 has fed is shared.  There are two signs of that: it was
 * appended to, or it has rows outside its routers.  "routed" is NULL if the node gets everything.
 */
static bool
looks_shared(Remote *target, const char *name, const TableRouting *routed,
			 DestinationOrigin origin, bool appended)
{
	if (routed == NULL || routed->condition == NULL)
		return appended;

	/*
	 * A table that converges cannot be followed if it is shared, so we want both signs.  Its own
	 * rows may fail its routers on the target, if those read tables that are not the same there.
	 */
	if (!routed->row_only)
		return appended && routed_rows_find_outside(target, name, routed) != OUTSIDE_NONE;

	return appended || (origin != ORIGIN_APPEND &&
						routed_rows_find_outside(target, name, routed) == OUTSIDE_SOME);
}

/*
 * Upgrade from format 1 to 2, by recording which of the destination's tables are shared.  Version
 * 0.1 did not note that, so we go by how the destination was added and by what the tables hold now.
 */
static void
record_shared_tables(Remote *target, int64 destination_id, const char *token,
					 const Routing *routing)
{
	List *existing;
	DestinationOrigin origin = destination_read_origin(destination_id, &existing);
	List *shared = NIL;
	List *own = NIL;
	ListCell *cell;

	foreach(cell, origin != ORIGIN_COPY ? fed_tables_read(target, token) : NIL)
	{
		FedTable *table = lfirst(cell);
		TableRouting *routed = NULL;
		bool appended = false;

		if (routing != NULL)
			routed = routing_for_table(routing, table->source_name);
		if (origin == ORIGIN_APPEND)
			appended = sorted_has_text(existing, table->source_name);
		else if (origin == ORIGIN_PURGED)
			appended = has_earlier_rows(target, token, table->target_name);

		if (looks_shared(target, table->target_name, routed, origin, appended))
			shared = lappend(shared, table->target_name);
		else if (appended)
			own = lappend(own, table->target_name);
	}
	shared_tables_remove(target, own);
	shared_tables_add(target, shared);
}

/*
 * Upgrade a destination's records if "progress", which was read from them, is of an earlier format.
 * "routing" is the target's, or NULL if it gets everything.  The connection must not be in a
 * transaction.
 */
void
destination_upgrade_format(Remote *target, int64 destination_id, const ApplyProgress *progress,
						   const Routing *routing)
{
	if (progress->format == APPLY_PROGRESS_FORMAT)
		return;
	elog(DEBUG1, "pg_tandem is upgrading the records of destination \"%s\" from format %d",
		 target->node->name, progress->format);
	record_shared_tables(target, destination_id, progress->token, routing);
	apply_progress_set_format(target, progress->token);
}
