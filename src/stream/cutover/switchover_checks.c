/*-------------------------------------------------------------------------
 * switchover_checks.c
 *	  Refuse a switchover that could lose a write, or that would fail half way.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "stream/cutover/switchover.h"

/* If a table is never free of writers, its trigger may hold them up for so long. */
#define LONGEST_FENCING_WAIT_MS 1000

/* In the order of Unfenced. */
const char *const unfenced_words[] = {"large_objects", "unlogged_tables", "subscriptions", NULL};

/*
 * Has the source large objects that the tables $1 may use, as any does in a whole database ($2)?
 * And which subscription feeds one of those tables?  Its worker fires no statement trigger.
 */
static const char unfenced_sql[] =
	"SELECT EXISTS (SELECT FROM pg_largeobject_metadata) AND ($2 OR EXISTS ("
	"  SELECT FROM pg_attribute JOIN pg_type t ON t.oid = atttypid"
	"  WHERE attrelid = ANY ($1::oid[]) AND attnum > 0"
	"   AND 'oid'::regtype IN (t.oid, typbasetype, typelem))),"
	" (SELECT min(subname) FROM pg_subscription_rel JOIN pg_subscription s ON s.oid = srsubid"
	"  WHERE srrelid = ANY ($1::oid[]))";

/* Return the fence of the source.  Its token is known only once the switchover is recorded. */
Fence
switchover_source_fence(const Switchover *switchover)
{
	const Stream *stream = switchover->record.stream;

	return (Fence) {.token = switchover->record.source_token,
					.stream = stream->name,
					.moved_to = switchover->record.target,
					.tables = stream->tables,
					.exclude = stream->exclude,
					.max_wait_ms = Min(switchover->max_pause_ms, LONGEST_FENCING_WAIT_MS)};
}

/* Return the fence of the target, which sends writers to the source. */
Fence
switchover_target_fence(const Switchover *switchover)
{
	const Stream *stream = switchover->record.stream;

	return (Fence) {.token = switchover->record.target_token,
					.stream = stream->name,
					.moved_to = stream->source,
					.tables = switchover->way_back.tables,
					.exclude = switchover->way_back.exclude};
}

/* Add an error for something that no fence covers, unless the user has accepted that. */
static void
refuse_unfenced(Switchover *switchover, Unfenced kind, const char *object, const char *problem,
				const char *cure)
{
	if (!switchover->accepts[kind])
		preflight_add_error(
			&switchover->cutover.preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, object,
			psprintf("cannot switch over: %s", problem),
			psprintf("%s If such changes may be lost, pass accept => '{%s}'.", cure,
					 unfenced_words[kind]));
}

/* Add an error for the large objects and the subscriptions of the source.  This is quick. */
void
switchover_check_unfenced(Switchover *switchover)
{
	Preflight *preflight = &switchover->cutover.preflight;
	const Selection *selection = preflight->selection;
	const char *source = preflight->source->node->name;
	PGresult *found = remote_query(
		preflight->source, unfenced_sql, 2,
		array_of_oids(list_concat(tables_oids(selection->tables), selection->parents)),
		bool_text(selection->whole));

	if (remote_bool(found, 0, 0))
		refuse_unfenced(switchover, UNFENCED_LARGE_OBJECTS, source,
						psprintf("node \"%s\" has large objects, which no fence covers", source),
						"Stop the application, and use tandem.cutover().");
	if (!PQgetisnull(found, 0, 1))
		refuse_unfenced(switchover, UNFENCED_SUBSCRIPTIONS, PQgetvalue(found, 0, 1),
						psprintf("subscription \"%s\" feeds node \"%s\", and no fence stops it",
								 PQgetvalue(found, 0, 1), source),
						"Drop it first, and create it on the target afterwards.");
}

/* Add an error for each table that is unlogged, or that another stream feeds on the source. */
static void
check_unfenced_tables(Switchover *switchover)
{
	Preflight *preflight = &switchover->cutover.preflight;
	List *fed = sorted_texts(fed_tables_of_others(preflight->source, ""));
	ListCell *cell;

	foreach(cell, preflight->selection->tables)
	{
		const TableInfo *table = lfirst(cell);

		if (table->unlogged)
			refuse_unfenced(switchover, UNFENCED_UNLOGGED_TABLES, table->name,
							psprintf("table %s is unlogged, so no stream carries it", table->name),
							"Use ALTER TABLE ... SET LOGGED, or take it out of the stream.");
		else if (sorted_has_text(fed, table->name))
			refuse_unfenced(switchover, UNFENCED_SUBSCRIPTIONS, table->name,
							psprintf("another stream feeds table %s on node \"%s\", and no fence "
									 "stops it",
									 table->name, preflight->source->node->name),
							"Drop that destination first, and add the target afterwards.");
	}
}

/*
 * Raise an error if another fence has closed the source.  The application is elsewhere then, and
 * the target would be a second node that takes writes.  Of two calls at once, each closes its own
 * fence before it looks for the last time, so one at least sees the other.
 */
void
switchover_check_source_is_live(Switchover *switchover)
{
	Preflight *preflight = &switchover->cutover.preflight;
	char *table = fence_find_closed_table(preflight->source,
										  tables_oids(preflight->selection->tables),
										  switchover->record.source_token);

	if (table != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot switch over: node \"%s\" takes no writes to table %s",
						switchover->record.stream->source, table),
				 errdetail("It is fenced, so the application is on another node."),
				 errhint("The view tandem.fences shows which. Switch over from that one.")));
}

/* Raise an error if a rule has skipped changes, which the source has acknowledged. */
void
switchover_check_nothing_skipped(Switchover *switchover)
{
	int64 count = destination_count_exceptions(switchover->cutover.destination->id);

	if (count > 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot switch over: destination \"%s\" has skipped changes",
						switchover->record.target),
				 errdetail("The view tandem.exceptions has %s of them.", int_text(count)),
				 errhint("Remove their cause, and call tandem.replay_exceptions().")));
}

/*
 * Return a text that changes with the rows of the source's tables that belong to extensions.  No
 * stream carries those, so they must stay as they were when we repaired them.
 */
char *
switchover_digest_extension_rows(Switchover *switchover)
{
	List *parts = list_make1("NULL");
	ListCell *cell;

	foreach(cell, switchover->cutover.unstreamed)
	{
		const TableInfo *table = lfirst(cell);

		if (!table->unlogged)
			parts = lappend(parts, psprintf("(SELECT count(*) || '/' || sum(xmin::text::bigint)"
											" FROM %s%s)",
											table->only, table_where_sql(table, NULL)));
	}
	return remote_text(remote_exec(switchover->cutover.preflight.source,
								   psprintf("SELECT ARRAY[%s]::text", join_text(parts, ", "))),
					   0, 0);
}

/* Raise an error unless the target's tables are to hold all of the source's rows, and no others. */
static void
check_whole_tables(Switchover *switchover)
{
	Preflight *preflight = &switchover->cutover.preflight;
	List *shared = shared_tables_filter_pairs(preflight->target, preflight->pairs);

	if (preflight->routing != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("cannot switch over to node \"%s\", which is routed, masked or mapped",
						switchover->record.target),
				 errdetail("Its group \"%s\" does not get the source's tables as they are.",
						   preflight->target->node->node_group),
				 errhint("Stop the application, and use tandem.cutover().")));
	if (shared != NIL)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("cannot switch over: table %s on node \"%s\" also holds rows that are not "
						"the source's",
						((TablePair *) linitial(shared))->target->name, switchover->record.target),
				 errdetail("A fence would stop their writers."),
				 errhint("Stop the application, and use tandem.cutover().")));
}

/* Return the words for some tables, given by their names, as in "table public.a and 2 more". */
static char *
name_tables(List *names)
{
	if (list_length(names) == 1)
		return psprintf("table %s", (char *) linitial(names));
	return psprintf("table %s and %d more", (char *) linitial(names), list_length(names) - 1);
}

/*
 * Add warnings for the tables outside the stream that the application may take to have moved.
 * Those are the target's own, and the source's if a pooler sends all clients away from them, or if
 * it was we who left them out.
 */
void
switchover_warn_of_other_tables(Switchover *switchover)
{
	Preflight *preflight = &switchover->cutover.preflight;
	const SwitchoverRecord *record = &switchover->record;
	List *moved = sorted_oids(tables_oids(preflight->selection->tables));
	List *patterns = record->pooler != NULL ? NIL : record->stream->own_tables;
	List *left = NIL;
	ListCell *cell;

	if (record->pooler != NULL || patterns != NIL)
		foreach(cell, tables_select_missing_ok(preflight->source, patterns, NIL)->tables)
			if (!sorted_has_oid(moved, ((TableInfo *) lfirst(cell))->oid))
				left = lappend(left, ((TableInfo *) lfirst(cell))->name);
	if (left != NIL)
		preflight_add_warning(
			preflight, linitial(left),
			psprintf("the switchover does not move %s, which node \"%s\" keeps unfenced",
					 name_tables(left), record->stream->source),
			"What the application needs must be added with tandem.alter_stream() beforehand.");
	if (switchover->reverse && (left = switchover->way_back.own_tables) != NIL)
		preflight_add_warning(
			preflight, linitial(left),
			psprintf("the way back leaves out %s, which node \"%s\" has as its own",
					 name_tables(left), record->target),
			"tandem.alter_stream() can add such tables to the reverse stream.");
}

/*
 * Find the stream's tables as they are now, and raise an error for all that refuses the switchover,
 * short of the pooler, the way back and the rows.  The destination must have caught up.  This
 * writes nothing, and leaves its warnings among the findings.
 */
void
switchover_check(Switchover *switchover)
{
	Cutover *cutover = &switchover->cutover;
	Preflight *preflight = &cutover->preflight;
	Fence source_fence;
	Fence target_fence;

	cutover_find_tables(cutover);
	check_whole_tables(switchover);
	switchover_check_source_is_live(switchover);
	switchover_check_nothing_skipped(switchover);
	switchover_check_unfenced(switchover);
	check_unfenced_tables(switchover);
	preflight_raise_if_errors(preflight);

	cutover_check_target(cutover);

	/* A pattern without a schema is to select the same tables on both nodes. */
	preflight->target->default_schemas = preflight->source->default_schemas;
	reverse_define(switchover);
	source_fence = switchover_source_fence(switchover);
	target_fence = switchover_target_fence(switchover);
	fence_check(preflight, preflight->source, &source_fence);
	fence_check(preflight, preflight->target, &target_fence);
	preflight_raise_if_errors(preflight);
}
