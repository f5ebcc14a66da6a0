/*-------------------------------------------------------------------------
 * prepare.c
 *	  Find out which tables a cutover or a switchover moves, and check what both need.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "copy/copy.h"
#include "node/lock_capacity.h"
#include "stream/cutover/internal.h"

/* Raise the errors that have been found so far, or else print the warnings and forget them. */
void
cutover_report_findings(Cutover *cutover)
{
	preflight_raise_if_errors(&cutover->preflight);
	preflight_print_warnings(&cutover->preflight);
	cutover->preflight.findings = NIL;
}

/* Return the tables that the stream's patterns select on the source at this moment. */
Selection *
cutover_select_tables(Cutover *cutover)
{
	return tables_select_missing_ok(cutover->preflight.source, cutover->stream->tables,
									cutover->stream->exclude);
}

/*
 * Raise an error if any of the stream's tables, or of their columns, is withheld from the target.
 */
void
cutover_check_nothing_withheld(Cutover *cutover)
{
	Preflight *preflight = &cutover->preflight;
	Routing *routing = routing_load_unchecked(preflight->source, preflight->target->node);
	List *names = tables_names(preflight->selection->tables);
	List *withheld;

	if ((withheld = withheld_list(routing, names)) != NIL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot %s: %s", cutover->verb,
						withheld_message(routing, linitial(withheld))),
				 errdetail("The view tandem.withheld lists all that is withheld. "
						   "The stream goes on."),
				 errhint("%s Or take the table out of the stream with tandem.alter_stream().",
						 ((WithheldItem *) linitial(withheld))->hint)));
}

/* Pair the stream's tables with the target's, under the names that mappings give them. */
static void
pair_tables(Preflight *preflight)
{
	ListCell *cell;

	foreach(cell, preflight->selection->tables)
	{
		TablePair *pair = palloc0(sizeof(TablePair));
		const Mapping *mapping = NULL;

		pair->source = lfirst(cell);
		if (preflight->routing != NULL)
			mapping = routing_for_table(preflight->routing, pair->source->name)->mapping;
		if (mapping != NULL)
		{
			pair->target_schema = mapping->target_schema;
			pair->target_name = mapping->target_name;
		}
		preflight->pairs = lappend(preflight->pairs, pair);
	}
	preflight_pair_tables(preflight);
}

/*
 * Sort the tables into streamed and unstreamed ones, and remove the pairs that have no table on the
 * target.  A logged table that the target lacks counts as streamed, so that the compare reports it.
 */
static void
classify_tables(Cutover *cutover)
{
	Preflight *preflight = &cutover->preflight;
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		TableInfo *table = pair->source;

		if (pair->target != NULL && (table->unlogged || table->of_extension))
			cutover->unstreamed = lappend(cutover->unstreamed, table);
		else if (!table->unlogged)
			cutover->streamed = lappend(cutover->streamed, table);
		else
			preflight_add_warning(
				preflight, table->name,
				psprintf("unlogged table %s is left out: node \"%s\" has no such table",
						 table->name, cutover->target),
				"No stream carries it. Use tandem.copy() if it matters.");
		if (pair->target == NULL)
			preflight->pairs = foreach_delete_current(preflight->pairs, cell);
	}
}

/*
 * Connect to both nodes, and list and pair the stream's tables as they are now.  This writes
 * nothing, and may be repeated.
 */
void
cutover_find_tables(Cutover *cutover)
{
	Preflight *preflight = &cutover->preflight;

	if (preflight->source == NULL)
	{
		preflight->source = remote_connect(node_lookup_in_xact(cutover->stream->source));
		preflight->target = remote_connect_writer(node_lookup_in_xact(cutover->target));
	}
	preflight->pairs = cutover->streamed = cutover->unstreamed = NIL;
	preflight->selection = cutover_select_tables(cutover);
	cutover_check_nothing_withheld(cutover);
	preflight->routing = routing_load(preflight->source, preflight->target->node);
	pair_tables(preflight);
	classify_tables(cutover);
}

/* Check that the target can take the place of the source, as far as that reads no rows. */
void
cutover_check_target(Cutover *cutover)
{
	Preflight *preflight = &cutover->preflight;

	if (!cutover->accept_definitions)
		cutover_check_definitions(cutover, false);
	if (cutover->verify)
		lock_capacity_require(preflight->target, pairs_tables(preflight->pairs, true), 0,
							  psprintf("compare %d tables", list_length(preflight->pairs)));
	copy_check_sequences(preflight);
}
