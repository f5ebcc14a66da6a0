/*-------------------------------------------------------------------------
 * check_unlogged.c
 *	  Check the unlogged tables of a source that is a standby, which has none of their rows.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "copy/check.h"

/*
 * Take out of the job each unlogged table that the copy creates, and refuse any other.
 *
 * A new table simply stays empty, as it would after a restore.  An existing one would lose its
 * rows, or they would be mistaken for the source's.  The source must be a standby.
 */
void
copy_check_unlogged_tables(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	const char *node = preflight->source->node->name;
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		const TablePair *pair = lfirst(cell);
		const char *name = pair->source->name;
		const DumpEntry *entry = copy_plan_entry(plan, RelationRelationId, pair->source->oid);

		if (!pair->source->unlogged)
			continue;
		if (entry != NULL && entry->create && pair->tree == NULL)
		{
			preflight_add_warning(preflight, name,
								  psprintf("unlogged table %s is created without its rows: "
										   "node \"%s\" is a standby",
										   name, node),
								  "Copy it from the primary, if they matter.");
			preflight->pairs = foreach_delete_current(preflight->pairs, cell);
		}
		else
			preflight_add_error(
				preflight, ERRCODE_FEATURE_NOT_SUPPORTED, name,
				psprintf("unlogged table %s cannot be read: node \"%s\" is a standby", name, node),
				"Exclude it, or copy it from the primary.");
	}
	preflight->selection->tables = pairs_tables(preflight->pairs, false);
}
