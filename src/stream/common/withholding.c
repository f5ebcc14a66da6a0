/*-------------------------------------------------------------------------
 * withholding.c
 *	  What a stream does about tables that are withheld from its destinations.
 *
 * A withheld table is published like any other, because another node group may
 * get it.  A destination from which it is withheld does not follow it, and loads
 * it once it is approved.  The folder "route" decides what is withheld.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "stream/common/internal.h"

/*
 * Return those of the given table names that are withheld as a whole, and not just in some columns.
 * A NULL routing withholds nothing.
 */
List *
withholding_filter_tables(const Routing *routing, List *names)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, withheld_list(routing, names))
	{
		WithheldItem *withheld = lfirst(cell);

		if (withheld->column == NULL)
			tables = lappend(tables, unconstify(char *, withheld->table_name));
	}
	return tables;
}

/* Return the names of the objects that the errors among some findings are about. */
static List *
objects_with_errors(List *findings)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, findings)
	{
		Finding *finding = lfirst(cell);

		if (finding->is_error && finding->object != NULL)
			names = lappend(names, unconstify(char *, finding->object));
	}
	return names;
}

/*
 * Remove from "outcome" the findings about tables that cannot be published but that no destination
 * needs.  A table without a key, for example, is no error while it is withheld from all of the
 * stream's destinations.  If "target" is not NULL, only that destination is considered.
 */
void
withholding_drop_findings(Preflight *outcome, int64 stream_id, const char *target)
{
	List *names = objects_with_errors(outcome->findings);
	List *targets;
	ListCell *target_cell;
	ListCell *cell;

	if (names == NIL)
		return;
	targets = destination_list_one_target_per_group(stream_id, target);
	if (targets == NIL)
		return;

	/* Keep the names that are withheld from every group. */
	foreach(target_cell, targets)
	{
		Routing *routing = routing_load_unchecked(outcome->source,
												  node_lookup_in_xact(lfirst(target_cell)));

		/* The changes of an input table are needed even if the table itself is not sent. */
		names = withholding_filter_tables(routing, names);
		foreach(cell, names)
		{
			List *with_ancestors = routing_table_and_ancestors(routing, lfirst(cell));

			if (routing_routes_with_input(routing, with_ancestors) != NIL)
				names = foreach_delete_current(names, cell);
		}
		if (names == NIL)
			return;
	}

	names = sorted_texts(names);
	foreach(cell, outcome->findings)
	{
		Finding *finding = lfirst(cell);

		if (finding->object != NULL && sorted_has_text(names, finding->object))
			outcome->findings = foreach_delete_current(outcome->findings, cell);
	}
}

/*
 * Approve the tables that some patterns name exactly, for each node group among the stream's
 * targets.  The caller must be a background process.
 */
void
withholding_approve(Remote *source, int64 stream_id, List *patterns)
{
	ListCell *cell;

	if (patterns == NIL)
		return;
	foreach(cell, destination_list_one_target_per_group(stream_id, NULL))
		routing_approve_named_tables(source, node_lookup_in_xact(lfirst(cell)), patterns);
}
