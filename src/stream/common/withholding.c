/*-------------------------------------------------------------------------
 * withholding.c
 *	  What a stream does about tables that are withheld from its destinations.
 *
 * Such a table is published like any other, since another group may get it.  A destination
 * that it is withheld from does not follow it, and loads it once that ends.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "stream/common/withholding.h"

/* Return those of some names whose tables are withheld as a whole.  The routing may be NULL. */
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

/* Return the name of one destination of a stream for each group, or only of the given target. */
static CatalogResult *
one_of_each_group(const char *stream_id, const char *target)
{
	return catalog_query("SELECT min(target) FROM tandem.destination"
						 " WHERE stream_id = $1::bigint AND coalesce(target = $2, true)"
						 " GROUP BY (SELECT o FROM pg_foreign_server, unnest(srvoptions) o"
						 "  WHERE srvname = target AND starts_with(o, 'node_group='))",
						 2, stream_id, target);
}

static NodeInfo *
find_node(const char *name)
{
	NodeInfo *node;

	catalog_begin();
	node = node_lookup(name);
	catalog_commit();
	return node;
}

/*
 * A table that cannot be published, as for want of a key, is no error while it is withheld from
 * all of a stream's destinations, or from the given one.  Drop the findings about such tables.
 */
void
withholding_excuse(Preflight *outcome, const char *stream_id, const char *target)
{
	List *names = NIL;
	CatalogResult *targets;
	ListCell *cell;

	foreach(cell, outcome->findings)
		if (((Finding *) lfirst(cell))->is_error && ((Finding *) lfirst(cell))->object != NULL)
			names = lappend(names, unconstify(char *, ((Finding *) lfirst(cell))->object));
	if (names == NIL || (targets = one_of_each_group(stream_id, target))->count == 0)
		return;
	for (int row = 0; row < targets->count && names != NIL; row++)
	{
		Routing *routing = routing_load_unchecked(outcome->source, find_node(targets->values[row][0]));

		/* The changes of a parent or a lookup table are needed even if it is not sent. */
		names = withholding_filter_tables(routing, names);
		foreach(cell, names)
			if (routing_routes_with_input(routing, routing_table_and_ancestors(routing, lfirst(cell))) != NIL)
				names = foreach_delete_current(names, cell);
	}
	names = sorted_texts(names);
	foreach(cell, outcome->findings)
		if (((Finding *) lfirst(cell))->object != NULL &&
			sorted_has_text(names, ((Finding *) lfirst(cell))->object))
			outcome->findings = foreach_delete_current(outcome->findings, cell);
}

/* For a background process: approve the tables that patterns name exactly, for a stream's groups. */
void
withholding_approve(Remote *source, const char *stream_id, List *patterns)
{
	CatalogResult *targets = one_of_each_group(stream_id, NULL);

	for (int row = 0; row < targets->count && patterns != NIL; row++)
		routing_approve_named_tables(source, find_node(targets->values[row][0]), patterns);
}

/* Raise an error if any of a stream's tables, or of their columns, is withheld from the target. */
void
withholding_refuse_cutover(Remote *source, const NodeInfo *target, List *tables)
{
	Routing *routing = routing_load_unchecked(source, target);
	List *names = NIL;
	List *withheld;
	ListCell *cell;

	foreach(cell, tables)
		names = lappend(names, ((TableInfo *) lfirst(cell))->name);
	if ((withheld = withheld_list(routing, names)) != NIL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot cut over: %s", withheld_message(routing, linitial(withheld))),
				 errdetail("The view tandem.withheld lists all that is. The stream goes on."),
				 errhint("%s Or take the table out of the stream with tandem.alter_stream().",
						 ((WithheldItem *) linitial(withheld))->hint)));
}

/* The routing_sent_tables_hook: the tables of the streams and copies that went to a group's nodes. */
List *
withholding_list_sent_tables(const char *source, const char *group)
{
	return array_parse(
		catalog_query("WITH nodes AS (SELECT srvname::text FROM pg_foreign_server"
					  " WHERE 'node_group=' || $3 = ANY (srvoptions)) SELECT ARRAY(SELECT table_name"
					  " FROM tandem.destination_table JOIN tandem.destination USING (destination_id)"
					  " JOIN tandem.stream USING (stream_id) WHERE owner = $1::oid AND source = $2"
					  " AND target IN (TABLE nodes) UNION SELECT table_name FROM tandem.job_table"
					  " JOIN tandem.job USING (job_id) WHERE owner = $1::oid AND source = $2"
					  " AND target IN (TABLE nodes) AND kind = 'copy')",
					  3, catalog_owner(), source, group)
			->values[0][0]);
}
