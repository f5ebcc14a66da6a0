/*-------------------------------------------------------------------------
 * cutover.c
 *	  tandem.cutover(), which makes a target equal to its source and detaches it.
 *
 * The user has stopped the application's writes, and a fence (fence.h) makes sure
 * of that.  Behind the fence, the destination catches up and is compared.  Then
 * the target gets what no stream carries: unlogged tables, the tables of
 * extensions, large objects, materialized views and sequences.
 *
 * This runs in the calling backend, and drops the destination only in its last
 * step, so after any error the stream goes on as it was.  We check all that could
 * refuse the cutover before we change the target.  After that, only a writer or a
 * failure can end it, or DDL: the fence stops only some of that, so the definitions
 * are compared both before the fence and at the end.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "storage/ipc.h"
#include "utils/memutils.h"

#include "base/call.h"
#include "base/sorted.h"
#include "base/text.h"
#include "copy/copy.h"
#include "node/default_settings.h"
#include "node/lock_capacity.h"
#include "stream/commands/cutover.h"
#include "stream/commands/internal.h"

PG_FUNCTION_INFO_V1(tandem_cutover);

#define CATCH_UP_MS (5 * 60 * 1000L)

/*
 * A transaction keeps the locks of each refresh, on the view, its indexes and all that it reads.
 * So we commit after this many, in order not to fill the target's lock table.
 */
#define VIEWS_PER_TRANSACTION 50

/*
 * The source's populated materialized views, each after those that it reads.  If $2 is false, only
 * those are listed that directly or indirectly read one of the tables in $1 or $3.
 */
static const char materialized_views_sql[] =
	"WITH RECURSIVE uses AS (SELECT DISTINCT ev_class AS reader, refobjid AS relid"
	"  FROM pg_rewrite r"
	"   JOIN pg_depend ON (classid, objid, refclassid) = (r.tableoid, r.oid, 'pg_class'::regclass)"
	"  WHERE refobjid <> ev_class AND ev_type = '1'),"
	" above(oid, depth, ours) AS (SELECT oid, 0, oid = ANY ($1::oid[] || $3::oid[])"
	"   FROM pg_class WHERE relkind IN ('r', 'p', 'm')"
	"  UNION SELECT reader, depth + 1, ours FROM uses JOIN above ON relid = oid WHERE depth < 100)"
	" SELECT oid::regclass FROM above JOIN pg_class USING (oid)"
	" WHERE relkind = 'm' AND relispopulated"
	" GROUP BY oid HAVING $2 OR bool_or(ours) ORDER BY max(depth), oid";

/*
 * A callback for long steps, which raises an error if the fence is broken.  "arg" is the Cutover.
 */
static void
check_fence(void *arg)
{
	fence_check(&((Cutover *) arg)->fence);
}

/* Raise the errors that have been found so far, or else print the warnings and forget them. */
static void
report_findings(Cutover *cutover)
{
	preflight_raise_if_errors(&cutover->preflight);
	preflight_print_warnings(&cutover->preflight);
	cutover->preflight.findings = NIL;
}

/* Return the tables that the stream's patterns select on the source at this moment. */
static Selection *
select_tables(Cutover *cutover)
{
	return tables_select_missing_ok(cutover->preflight.source, cutover->stream->tables,
									cutover->stream->exclude);
}

/*
 * Raise an error if any of the stream's tables, or of their columns, is withheld from the target.
 */
static void
check_nothing_withheld(Cutover *cutover)
{
	Preflight *preflight = &cutover->preflight;
	Routing *routing = routing_load_unchecked(preflight->source, preflight->target->node);
	List *names = tables_names(preflight->selection->tables);
	List *withheld;

	if ((withheld = withheld_list(routing, names)) != NIL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot cut over: %s", withheld_message(routing, linitial(withheld))),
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

/* Connect to both nodes and find out what there is to do.  Raises an error for what would fail. */
static void
prepare_cutover(Cutover *cutover)
{
	Preflight *preflight = &cutover->preflight;
	List *tables;

	preflight->source = remote_connect(node_lookup(cutover->stream->source));
	preflight->target = remote_connect_writer(node_lookup(cutover->target));
	preflight->selection = select_tables(cutover);
	check_nothing_withheld(cutover);
	preflight->routing = routing_load(preflight->source, preflight->target->node);
	pair_tables(preflight);
	classify_tables(cutover);
	if (!cutover->accept_definitions)
		cutover_check_definitions(cutover, false);

	tables = preflight->selection->tables;
	lock_capacity_require(preflight->source, tables, 0,
						  psprintf("keep writers out of %d tables", list_length(tables)));
	if (cutover->verify)
		lock_capacity_require(preflight->target, pairs_tables(preflight->pairs, true), 0,
							  psprintf("compare %d tables", list_length(preflight->pairs)));
	copy_check_sequences(preflight);
	report_findings(cutover);
}

/*
 * Return the tables that the fence must cover.  The role owns the streamed tables, or it could not
 * have published them.  Of the others, we leave out those on which it may not take a SHARE lock.
 */
static List *
tables_to_fence(Cutover *cutover)
{
	List *tables = list_copy(cutover->streamed);
	PGresult *allowed = remote_query(
		cutover->preflight.source,
		"SELECT position FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position)"
		" WHERE has_table_privilege(oid, 'UPDATE, DELETE, TRUNCATE')",
		1, tables_oid_array(cutover->unstreamed));

	for (int row = 0; row < PQntuples(allowed); row++)
		tables = lappend(tables, list_nth(cutover->unstreamed, remote_int(allowed, row, 0) - 1));
	return tables;
}

/*
 * Raise an error if the stream has gained a table since prepare_cutover().  The fence does not
 * cover such a table, and no lock could have prevented it, so we check before each long or final
 * step.
 */
static void
check_no_new_tables(Cutover *cutover)
{
	List *known = sorted_oids(tables_oids(cutover->preflight.selection->tables));
	ListCell *cell;

	foreach(cell, select_tables(cutover)->tables)
	{
		TableInfo *table = lfirst(cell);

		if (!sorted_has_oid(known, table->oid))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_IN_USE),
					 errmsg("table %s was created on node \"%s\" during the cutover",
							table->name, cutover->stream->source),
					 errhint("Stop whatever changes the source, and call again. "
							 "The stream goes on.")));
	}
}

/*
 * Refresh the target's materialized views that read the stream's tables, or all of them if the
 * stream has the whole database.  The target must be in a transaction.  That is committed and
 * chained on the way only if there are many views.
 */
static void
refresh_views(Cutover *cutover)
{
	Preflight *preflight = &cutover->preflight;
	Selection *selection = preflight->selection;
	Remote *target = preflight->target;
	PGresult *views = remote_query(preflight->source, materialized_views_sql,
								   3, tables_oid_array(selection->tables),
								   bool_text(selection->whole), array_of_oids(selection->parents));

	for (int row = 0; row < PQntuples(views); row++)
	{
		const char *name = PQgetvalue(views, row, 0);
		PGresult *found = remote_query(
			target,
			"SELECT oid::regclass FROM pg_class WHERE oid = to_regclass($1) AND relkind = 'm'",
			1, name);

		if (row > 0 && row % VIEWS_PER_TRANSACTION == 0)
			(void) remote_exec(target, "COMMIT AND CHAIN");

		/* The view's query is the user's, so it runs under the node's own settings. */
		if (PQntuples(found) > 0)
			fence_run(&cutover->fence, target,
					  psprintf("%s; REFRESH MATERIALIZED VIEW %s; ANALYZE %s; %s",
							   default_settings_sql(target, KEEP_NOTHING),
							   PQgetvalue(found, 0, 0), PQgetvalue(found, 0, 0),
							   pinned_settings_sql(target)));
	}
}

/* Give the target the unstreamed tables, the large objects and the materialized views. */
static void
copy_unstreamed_data(Cutover *cutover)
{
	Preflight *preflight = &cutover->preflight;
	LargeObjectSync objects = {.sides = preflight,
							   .token = cutover->destination->token,
							   .owners = cutover->destination->owners,
							   .between_steps = check_fence,
							   .arg = cutover};

	/* No router can say which node a large object is for, so a routed node gets none. */
	if (preflight->selection->whole && preflight->routing == NULL)
		large_object_sync_prepare(&objects);

	/* Materialized views may read any of the rest, so they come last. */
	cutover_repair_unstreamed(cutover);
	(void) remote_exec(preflight->target, "BEGIN");
	large_object_sync_apply(&objects);
	refresh_views(cutover);

	check_no_new_tables(cutover);
	check_nothing_withheld(cutover);
	cutover_check_definitions(cutover, true);
	fence_confirm(&cutover->fence);
	(void) remote_exec(preflight->target, "COMMIT");
}

/* Take all the steps of a cutover. */
static void
run_cutover(Cutover *cutover)
{
	const Stream *stream = cutover->stream;
	bool definitions = !cutover->accept_definitions;
	char *broken_reason;

	/* Catch up once without the fence, so that it is held for as short a time as possible. */
	stream_catch_up(stream, cutover->target, definitions, CATCH_UP_MS, NULL, NULL);
	prepare_cutover(cutover);
	fence_acquire(&cutover->fence, cutover->preflight.source, tables_to_fence(cutover));
	elog(DEBUG1, "pg_tandem cutover to node \"%s\" has locked %d tables of the source",
		 cutover->target, list_length(cutover->fence.tables));
	stream_catch_up(stream, cutover->target, definitions, CATCH_UP_MS, check_fence, cutover);
	check_no_new_tables(cutover);
	if (cutover->verify && cutover->streamed != NIL)
		cutover_verify_streamed(cutover);

	elog(DEBUG1, "pg_tandem cutover to node \"%s\" is copying what the stream does not carry",
		 cutover->target);
	copy_unstreamed_data(cutover);

	/* No lock stops a sequence and no rollback undoes setval(), so sequences come last of all. */
	copy_sequences(&cutover->preflight,
				   cutover->verify ? TARGET_ROWS_EQUAL : TARGET_ROWS_UNVERIFIED, "{}");
	report_findings(cutover);
	check_no_new_tables(cutover);
	fence_confirm(&cutover->fence);

	/* There is no way back from here, so a writer that comes now gets only a warning. */
	destination_drop(stream, cutover->target);
	if ((broken_reason = fence_broken_reason(&cutover->fence)) != NULL)
		ereport(WARNING,
				(errmsg("node \"%s\" may have been written to just after the cutover",
						stream->source),
				 errdetail_internal("%s", broken_reason),
				 errhint("That change does not reach node \"%s\". tandem.compare() finds it.",
						 cutover->target)));
}

/*
 * Release our locks on both nodes, and cancel our job, after an error.  The connections would be
 * closed with their memory context, but that may not be reset until the caller's transaction ends.
 */
static void
cleanup_after_error(int code, Datum arg)
{
	Cutover *cutover = (Cutover *) DatumGetPointer(arg);

	fence_release(&cutover->fence);
	if (cutover->preflight.target != NULL)
		remote_close(cutover->preflight.target);
	if (cutover->job_pid > 0 && job_is_alive(cutover->job_id))
		(void) kill(cutover->job_pid, SIGINT);
}

/* tandem.cutover(stream, target, verify, accept_definitions) */
Datum
tandem_cutover(PG_FUNCTION_ARGS)
{
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem cutover", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	Cutover *cutover = palloc0(sizeof(Cutover));

	/* This comes first, as it fails if the function is still declared as version 0.1 had it. */
	cutover->stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	cutover->target = arg_text(fcinfo, 1, "target");
	cutover->verify = arg_bool(fcinfo, 2, "verify");
	cutover->accept_definitions = arg_bool(fcinfo, 3, "accept_definitions");
	cutover->destination =
		destination_read_or_error(destination_lookup_id(cutover->stream, cutover->target));
	job_check_can_start(cutover->stream->source, cutover->target);

	PG_ENSURE_ERROR_CLEANUP(cleanup_after_error, PointerGetDatum(cutover));
	{
		run_cutover(cutover);
	}
	PG_END_ENSURE_ERROR_CLEANUP(cleanup_after_error, PointerGetDatum(cutover));

	/* This closes the connections, and so releases the fence. */
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
	PG_RETURN_VOID();
}
