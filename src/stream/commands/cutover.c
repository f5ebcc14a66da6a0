/*-------------------------------------------------------------------------
 * cutover.c
 *	  tandem.cutover(): make a destination the source's equal, and let it go.
 *
 * It runs in the calling session, and drops the destination only in its last step.  So after any
 * error the stream goes on as it was.  All that could refuse it is looked at before the target is
 * changed, and only a writer or a failure can end it later.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "storage/ipc.h"
#include "utils/memutils.h"

#include "base/call.h"
#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "copy/copy.h"
#include "job/job.h"
#include "node/lock_capacity.h"
#include "route/route.h"
#include "stream/commands/cutover.h"
#include "stream/common/common.h"

PG_FUNCTION_INFO_V1(tandem_cutover);

#define CATCH_UP_MS (5 * 60 * 1000L)

/* A transaction keeps the locks of each refresh: the view, its indexes and all that it reads. */
#define VIEWS_PER_TRANSACTION 50

/* The source's filled materialized views, all ($2) or those that read some tables, each after those that it reads. */
static const char views_sql[] =
	"WITH RECURSIVE uses AS (SELECT DISTINCT ev_class AS reader, refobjid AS relid FROM pg_rewrite r"
	"   JOIN pg_depend ON (classid, objid, refclassid) = (r.tableoid, r.oid, 'pg_class'::regclass)"
	"  WHERE refobjid <> ev_class AND ev_type = '1'),"
	" above(oid, depth, ours) AS (SELECT oid, 0, oid = ANY ($1::oid[] || $3::oid[]) FROM pg_class WHERE relkind IN ('r', 'p', 'm')"
	"  UNION SELECT reader, depth + 1, ours FROM uses JOIN above ON relid = oid WHERE depth < 100)"
	" SELECT oid::regclass FROM above JOIN pg_class USING (oid) WHERE relkind = 'm' AND relispopulated"
	" GROUP BY oid HAVING $2 OR bool_or(ours) ORDER BY max(depth), oid";

static void
check_fence(void *arg)
{
	fence_check(&((Cutover *) arg)->fence);
}

static void
print_findings(Cutover *cutover)
{
	preflight_raise_if_errors(&cutover->sides);
	preflight_print_warnings(&cutover->sides);
	cutover->sides.findings = NIL;
}

/* Pair the stream's tables with the target's, under the names that mappings give them. */
static void
pair_tables(Cutover *cutover)
{
	Preflight *sides = &cutover->sides;
	ListCell *cell;

	foreach(cell, sides->selection->tables)
	{
		TablePair *pair = palloc0(sizeof(TablePair));
		const Mapping *mapping = NULL;

		pair->source = lfirst(cell);
		if (sides->routing != NULL)
			mapping = routing_for_table(sides->routing, pair->source->name)->mapping;
		if (mapping != NULL)
		{
			pair->target_schema = mapping->target_schema;
			pair->target_name = mapping->target_name;
		}
		sides->pairs = lappend(sides->pairs, pair);
	}
	preflight_pair_tables(sides);

	foreach(cell, sides->pairs)
	{
		TablePair *pair = lfirst(cell);
		TableInfo *table = pair->source;

		if (pair->target != NULL && (table->unlogged || table->of_extension))
			cutover->unstreamed = lappend(cutover->unstreamed, table);
		else if (!table->unlogged)
			cutover->streamed = lappend(cutover->streamed, table);
		else
			preflight_add_warning(
				sides, table->name,
				psprintf("unlogged table %s is left out: node \"%s\" has no such table",
						 table->name, cutover->target),
				"No stream carries it. Use tandem.copy() if it matters.");
		if (pair->target == NULL)
			sides->pairs = foreach_delete_current(sides->pairs, cell);
	}
}

/* The tables to keep writers out of.  The role need not own those that are not streamed. */
static List *
tables_to_fence(Cutover *cutover)
{
	List *tables = list_copy(cutover->streamed);
	PGresult *allowed = remote_query(cutover->sides.source,
									 "SELECT position FROM unnest($1::oid[]) WITH ORDINALITY "
									 "w(oid, position)"
									 " WHERE has_table_privilege(oid, 'UPDATE, DELETE, TRUNCATE')",
									 1, tables_oid_array(cutover->unstreamed));

	for (int row = 0; row < PQntuples(allowed); row++)
		tables = lappend(tables, list_nth(cutover->unstreamed, remote_int(allowed, row, 0) - 1));
	return tables;
}

/* Find out what there is to do, and what would fail, before anything is locked. */
static void
survey(Cutover *cutover)
{
	Preflight *sides = &cutover->sides;

	sides->source = remote_connect(node_lookup(cutover->stream->source));
	sides->target = remote_connect_writer(node_lookup(cutover->target));
	sides->selection = tables_select_missing_ok(sides->source, cutover->stream->tables, cutover->stream->exclude);
	withholding_refuse_cutover(sides->source, sides->target->node, sides->selection->tables);
	sides->routing = routing_load(sides->source, sides->target->node);
	pair_tables(cutover);
	lock_capacity_require(
		sides->source, sides->selection->tables, 0,
		psprintf("keep writers out of %d tables", list_length(sides->selection->tables)));
	if (cutover->verify)
		lock_capacity_require(sides->target, pairs_tables(sides->pairs, true), 0, psprintf("compare %d tables", list_length(sides->pairs)));
	copy_check_sequences(sides);
	print_findings(cutover);
}

/* A table that has appeared since the survey is not behind the fence.  It is looked for before the compare too, which is long. */
static void
refuse_new_tables(Cutover *cutover)
{
	List *known = sorted_oids(tables_oids(cutover->sides.selection->tables));
	ListCell *cell;

	foreach(cell, tables_select_missing_ok(cutover->sides.source, cutover->stream->tables, cutover->stream->exclude)->tables)
	{
		TableInfo *table = lfirst(cell);

		if (!sorted_has_oid(known, table->oid))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_IN_USE),
					 errmsg("table %s was created on node \"%s\" during the cutover", table->name, cutover->stream->source),
					 errhint("Stop whatever changes the source, and call again. The stream goes on.")));
	}
}

/* The target must be in a transaction, which is committed on the way only if the views are many. */
static void
refresh_views(Cutover *cutover)
{
	Preflight *sides = &cutover->sides;
	PGresult *views = remote_query(
		sides->source, views_sql, 3, tables_oid_array(sides->selection->tables),
		bool_text(sides->selection->whole), array_of_oids(sides->selection->parents));

	for (int row = 0; row < PQntuples(views); row++)
	{
		const char *name = PQgetvalue(views, row, 0);
		PGresult *theirs = remote_query(sides->target,
										"SELECT oid::regclass FROM pg_class"
										" WHERE oid = to_regclass($1) AND relkind = 'm'",
										1, name);

		if (row > 0 && row % VIEWS_PER_TRANSACTION == 0)
			(void) remote_exec(sides->target, "COMMIT AND CHAIN");
		if (PQntuples(theirs) > 0)
			fence_run(&cutover->fence, sides->target,
					  psprintf("%s; REFRESH MATERIALIZED VIEW %s; ANALYZE %s; %s",
							   default_settings_sql(sides->target, KEEP_NOTHING),
							   PQgetvalue(theirs, 0, 0), PQgetvalue(theirs, 0, 0),
							   pinned_settings_sql(sides->target)));
		else if (sides->selection->whole)
			preflight_add_warning(sides, name, psprintf("node \"%s\" has no materialized view %s", cutover->target, name),
								  "A stream carries no definitions but those of tables. Create it there.");
	}
}

static void
cut_over(Cutover *cutover)
{
	Preflight *sides = &cutover->sides;
	LargeObjectSync objects = {.sides = sides,
							   .token = cutover->token,
							   .owners = cutover->owners,
							   .between_steps = check_fence,
							   .arg = cutover};
	char *breach;

	stream_catch_up(cutover->stream, cutover->target, CATCH_UP_MS, NULL, NULL);
	survey(cutover);
	fence_raise(&cutover->fence, sides->source, tables_to_fence(cutover));
	stream_catch_up(cutover->stream, cutover->target, CATCH_UP_MS, check_fence, cutover);
	refuse_new_tables(cutover);
	if (cutover->verify && cutover->streamed != NIL)
		cutover_verify(cutover, cutover->streamed);

	/* No router can say whose a large object is, so a routed node gets none. */
	if (sides->selection->whole && sides->routing == NULL)
		large_object_sync_prepare(&objects);

	/* Materialized views may read any of the rest, so they come last. */
	cutover_repair_unstreamed(cutover);
	(void) remote_exec(sides->target, "BEGIN");
	large_object_sync_apply(&objects);
	refresh_views(cutover);
	refuse_new_tables(cutover);
	withholding_refuse_cutover(sides->source, sides->target->node, sides->selection->tables);
	fence_confirm(&cutover->fence);
	(void) remote_exec(sides->target, "COMMIT");

	/*
	 * No lock stops a sequence and no rollback undoes setval(), so they are read as late as can
	 * be.
	 */
	copy_sequences(sides, cutover->verify ? TARGET_ROWS_EQUAL : TARGET_ROWS_UNVERIFIED, "{}");
	print_findings(cutover);
	refuse_new_tables(cutover);
	fence_confirm(&cutover->fence);

	destination_drop(cutover->stream, cutover->target);
	if ((breach = fence_breach(&cutover->fence)) != NULL)
		ereport(WARNING,
				(errmsg("node \"%s\" may have been written to just after the cutover", cutover->stream->source),
				 errdetail_internal("%s", breach),
				 errhint("That change does not reach node \"%s\". tandem.compare() finds it.", cutover->target)));
}

/* The locks must not wait for the caller's transaction to end. */
static void
clean_up(int code, Datum arg)
{
	Cutover *cutover = (Cutover *) DatumGetPointer(arg);

	fence_lower(&cutover->fence);
	if (cutover->sides.target != NULL)
		remote_close(cutover->sides.target);
	if (cutover->job_pid > 0 && job_is_alive(cutover->job_id))
		(void) kill(cutover->job_pid, SIGINT);
}

Datum
tandem_cutover(PG_FUNCTION_ARGS)
{
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem cutover", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	Cutover *cutover = palloc0(sizeof(Cutover));
	char **destination;

	cutover->stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	cutover->target = arg_text(fcinfo, 1, "target");
	cutover->verify = arg_bool(fcinfo, 2, "verify");
	destination = store_row(catalog_query("SELECT owners, token FROM tandem.destination"
										  " WHERE destination_id = $1::bigint",
										  1, destination_lookup_id(cutover->stream, cutover->target)),
							"destination");
	cutover->owners = *destination[0] == 't';
	cutover->token = destination[1];
	job_check_can_start(cutover->stream->source, cutover->target);

	PG_ENSURE_ERROR_CLEANUP(clean_up, PointerGetDatum(cutover));
	{
		cut_over(cutover);
	}
	PG_END_ENSURE_ERROR_CLEANUP(clean_up, PointerGetDatum(cutover));
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
	PG_RETURN_VOID();
}
