/*-------------------------------------------------------------------------
 * cutover.c
 *	  tandem.cutover(): make a destination the source's equal, and let it go.
 *
 * It runs in the calling session, and writes nothing to the store before its last
 * step.  So after any error the stream goes on as it was.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/call.h"
#include "base/fiber.h"
#include "base/settings.h"
#include "base/sorted.h"
#include "base/store.h"
#include "base/text.h"
#include "copy/copy.h"
#include "job/process.h"
#include "node/blockers.h"
#include "node/locks.h"
#include "route/route.h"
#include "stream/fence.h"
#include "stream/stream.h"

PG_FUNCTION_INFO_V1(tandem_cutover);

#define CATCH_UP_MS (5 * 60 * 1000L)
#define POLL_MS 20
#define BLOCKERS_LOOK_MS 1500
#define KEPT_DIFFERENCES "1000"

typedef struct Cutover
{
	Stream *stream;
	const char *target;
	bool verify;
	bool owners;
	Preflight sides; /* its pairs are the published tables that the target has by the same name */
	List *published; /* TableInfo */
	Fence fence;
	int64 job_id; /* of the compare */
	int job_pid;  /* zero unless that may be running */
} Cutover;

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
	preflight_raise(&cutover->sides);
	preflight_print_warnings(&cutover->sides);
	cutover->sides.findings = NIL;
}

/* Find out what there is to do, and what would fail, before anything is locked. */
static void
survey(Cutover *cutover)
{
	Preflight *sides = &cutover->sides;
	ListCell *cell;
	ListCell *namesake;

	sides->source = remote_connect(node_lookup(cutover->stream->source));
	sides->target = remote_connect_writer(node_lookup(cutover->target));
	sides->selection = tables_select_leniently(sides->source, cutover->stream->tables, cutover->stream->exclude);
	forboth(cell, sides->selection->tables, namesake, tables_describe_namesakes(sides->target, sides->selection->tables))
	{
		TableInfo *table = lfirst(cell);
		TablePair *pair = palloc0(sizeof(TablePair));

		if (table->unlogged)
		{
			preflight_warning(sides, table->name, psprintf("unlogged table %s is not brought level", table->name),
							  "No stream carries it. Use tandem.copy() if its rows matter.");
			continue;
		}
		cutover->published = lappend(cutover->published, table);
		*pair = (TablePair) {.source = table, .target = lfirst(namesake)};
		if (pair->target != NULL)
			sides->pairs = lappend(sides->pairs, pair);
	}
	locks_require_room(sides->source, cutover->published, 0, psprintf("keep writers out of %d tables", list_length(cutover->published)));
	if (cutover->verify)
		locks_require_room(sides->target, pairs_side(sides->pairs, true), 0, psprintf("compare %d tables", list_length(sides->pairs)));
	sequences_check(sides, false);
	print_findings(cutover);
}

/* A table that has appeared since the survey is not behind the fence.  It is looked for before the compare too, which is long. */
static void
refuse_new_tables(Cutover *cutover)
{
	List *known = sorted_oids(tables_oids(cutover->published));
	ListCell *cell;

	foreach(cell, tables_select_leniently(cutover->sides.source, cutover->stream->tables, cutover->stream->exclude)->tables)
	{
		TableInfo *table = lfirst(cell);

		if (!table->unlogged && !sorted_has_oid(known, table->oid))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_IN_USE),
					 errmsg("table %s was created on node \"%s\" during the cutover", table->name, cutover->stream->source),
					 errhint("Stop whatever changes the source, and call again. The stream goes on.")));
	}
}

/* Run SQL that may take long. */
static void
run_fenced(Cutover *cutover, Remote *remote, const char *sql)
{
	TimestampTz looked_at = GetCurrentTimestamp();

	remote_send(remote, sql);
	while (PQconsumeInput(remote->conn) && PQisBusy(remote->conn))
	{
		fence_check(&cutover->fence);
		if (TimestampDifferenceExceeds(looked_at, GetCurrentTimestamp(), BLOCKERS_LOOK_MS))
		{
			(void) blockers_look(remote);
			looked_at = GetCurrentTimestamp();
		}
		(void) wait_for_event(PQsocket(remote->conn), WL_SOCKET_READABLE, POLL_MS);
	}
	(void) remote_finish(remote);
}

static void
refresh_views(Cutover *cutover)
{
	Preflight *sides = &cutover->sides;
	PGresult *views = remote_query(sides->source, views_sql, 3, tables_oid_array(cutover->published), bool_text(sides->selection->whole),
								   array_of_oids(sides->selection->parents));

	for (int row = 0; row < PQntuples(views); row++)
	{
		const char *name = PQgetvalue(views, row, 0);

		/* A view's functions may rely on the search path that its users have. */
		if (PQntuples(remote_query(sides->target, "SELECT FROM pg_class WHERE oid = to_regclass($1) AND relkind = 'm'", 1, name)) > 0)
			run_fenced(cutover, sides->target, psprintf("SET LOCAL search_path TO DEFAULT; REFRESH MATERIALIZED VIEW %s; ANALYZE %s", name, name));
		else if (sides->selection->whole)
			preflight_warning(sides, name, psprintf("node \"%s\" has no materialized view %s", cutover->target, name),
							  "A stream carries no definitions but those of tables. Create it there.");
	}
}

static List *
table_patterns(List *tables, bool only_unlogged)
{
	List *patterns = NIL;
	ListCell *cell;

	foreach(cell, tables)
		if (!only_unlogged || ((TableInfo *) lfirst(cell))->unlogged)
			patterns = lappend(patterns, ((TableInfo *) lfirst(cell))->sql);
	return patterns;
}

/* By name, as the target may have tables of its own.  A name stands for its children too, which may not be published. */
static void
start_compare(Cutover *cutover)
{
	Selection *selection = cutover->sides.selection;
	List *options = options_add_list(NIL, "tables", table_patterns(cutover->published, false));

	options = options_add_list(options, "exclude",
							   list_concat(table_patterns(tables_describe(cutover->sides.source, selection->excluded), false),
										   table_patterns(selection->tables, true)));
	options = options_add(options, "workers", int_text(tandem_workers));
	options = options_add(options, "mode", "rows");
	options = options_add(options, "max_differences", KEPT_DIFFERENCES);
	options = options_add(options, "rechecks", "0");
	options = options_add(options, "recheck_delay", "0");
	cutover->job_id = job_start("compare", cutover->stream->source, cutover->target, options, false);
	cutover->job_pid = text_int(store_row(store_query("SELECT pid FROM tandem.job WHERE job_id = $1::bigint", 1, int_text(cutover->job_id)), "job")[0]);
}

static void
require_equal(Cutover *cutover)
{
	StoreRows *verdict;

	/* A compare begins by making a slot, which outwaits every transaction.  Do that waiting where we can watch the fence. */
	run_fenced(cutover, cutover->sides.source,
			   "SELECT pg_drop_replication_slot(slot_name)"
			   " FROM pg_create_logical_replication_slot('pg_tandem_align_' || pg_backend_pid(), 'pgoutput', true)");
	start_compare(cutover);
	for (; job_is_alive(cutover->job_id); sleep_interruptibly(POLL_MS))
		fence_check(&cutover->fence);
	cutover->job_pid = 0;

	/* A writer that has got in would explain any difference. */
	fence_check(&cutover->fence);
	verdict = store_query("SELECT equal AND c.tables >= $2::int, equal IS FALSE,"
						  "  CASE WHEN c.state <> 'done' THEN format('Compare job %s ended as \"%s\"%s.', job_id, c.state, ': ' || j.error)"
						  "   ELSE format('Compare job %s found %s rows missing, %s extra and %s changed in %s of %s tables%s.', job_id,"
						  "    missing, extra, changed, c.tables, $2, (SELECT '; ' || min(error) FROM tandem.job_table t WHERE t.job_id = c.job_id)) END"
						  " FROM tandem.comparisons c JOIN tandem.job j USING (job_id) WHERE job_id = $1::bigint",
						  2, int_text(cutover->job_id), int_text(list_length(cutover->published)));
	if (verdict->count == 0)
		elog(ERROR, "the compare job was purged");
	if (verdict->values[0][0] == NULL || *verdict->values[0][0] != 't')
		ereport(ERROR,
				(errcode(ERRCODE_DATA_EXCEPTION),
				 errmsg("cannot cut over: node \"%s\" %s node \"%s\"", cutover->target,
						*verdict->values[0][1] == 't' ? "differs from" : "could not be compared with", cutover->stream->source),
				 errdetail_internal("%s", verdict->values[0][2]),
				 errhint("The views tandem.job_tables and tandem.differences show where; tandem.resync() mends the rows. The stream goes on.")));
}

static void
cut_over(Cutover *cutover)
{
	char *breach;

	stream_catch_up(cutover->stream, cutover->target, CATCH_UP_MS, NULL, NULL);
	survey(cutover);
	fence_raise(&cutover->fence, cutover->sides.source, cutover->published);
	stream_catch_up(cutover->stream, cutover->target, CATCH_UP_MS, check_fence, cutover);

	/* No router can say whose a large object is, so a routed node gets none. */
	if (cutover->sides.selection->whole && routing_load(cutover->sides.source, cutover->sides.target->node) == NULL)
		large_objects_level(&cutover->sides, cutover->owners, check_fence, cutover);
	refresh_views(cutover);
	refuse_new_tables(cutover);
	if (cutover->verify && cutover->published != NIL)
		require_equal(cutover);

	/* No lock stops a sequence, so they are read as late as can be. */
	sequences_copy(&cutover->sides, false, "{}");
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
	if (cutover->job_pid > 0 && job_is_alive(cutover->job_id))
		(void) kill(cutover->job_pid, SIGINT);
}

Datum
tandem_cutover(PG_FUNCTION_ARGS)
{
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem cutover", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	Cutover *cutover = palloc0(sizeof(Cutover));

	cutover->stream = stream_find(arg_text(fcinfo, 0, "stream"), true);
	cutover->target = arg_text(fcinfo, 1, "target");
	cutover->verify = arg_bool(fcinfo, 2, "verify");
	cutover->owners = store_query("SELECT FROM tandem.destination WHERE destination_id = $1::bigint AND owners",
								  1, destination_find(cutover->stream, cutover->target))
						  ->count > 0;
	process_check_can_start(cutover->stream->source, cutover->target);

	PG_ENSURE_ERROR_CLEANUP(clean_up, PointerGetDatum(cutover));
	{
		cut_over(cutover);
	}
	PG_END_ENSURE_ERROR_CLEANUP(clean_up, PointerGetDatum(cutover));
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
	PG_RETURN_VOID();
}
