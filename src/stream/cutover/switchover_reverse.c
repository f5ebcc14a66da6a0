/*-------------------------------------------------------------------------
 * switchover_reverse.c
 *	  The stream that carries the target's changes back to the source.
 *
 * All of it is made before the pause, but for its destination's position.  Without
 * that it applies nothing, and its slot stays where it is.  The position is chosen
 * in the pause, after the last forward batch, so no change comes back to where it
 * was made.  The destination gets it only when the forward one has been dropped.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"

#include "base/sorted.h"
#include "base/text.h"
#include "copy/copy.h"
#include "node/dialect.h"
#include "node/fence_objects.h"
#include "stream/cutover/switchover.h"

#define NAME_SUFFIX "_reverse"

/* Return a name that no stream has.  The way back from "s" is "s_reverse", and from that "s". */
static char *
choose_name(const char *forward)
{
	int length = strlen(forward);
	int stem = length - (int) strlen(NAME_SUFFIX);
	bool is_reverse = stem > 0 && strcmp(forward + stem, NAME_SUFFIX) == 0;

	for (int number = 1;; number++)
	{
		char *suffix = psprintf("%s%s", number > 1 ? psprintf("_%d", number) : "",
								is_reverse ? "" : NAME_SUFFIX);
		int kept = pg_mbcliplen(forward, is_reverse ? stem : length,
								NAMEDATALEN - 1 - (int) strlen(suffix));
		char *name = psprintf("%.*s%s", kept, forward, suffix);

		if (stream_find_by_name(name) == NULL)
			return name;
	}
}

/*
 * Return patterns for the target's own tables that the stream's patterns would select there.  A
 * partition or a child of one of the stream's tables is not its own, since the application would
 * write to it.
 */
static List *
list_own_tables(Switchover *switchover, List *exclude)
{
	Preflight *nodes = &switchover->cutover.preflight;
	const Stream *stream = switchover->record.stream;
	Selection *on_target = tables_select_missing_ok(nodes->target, stream->tables, exclude);
	List *moved = sorted_texts(tables_names(nodes->selection->tables));
	List *others = NIL;
	List *patterns = NIL;
	List *own = NIL;
	ListCell *cell;

	foreach(cell, on_target->tables)
		if (!sorted_has_text(moved, ((TableInfo *) lfirst(cell))->name))
			others = lappend(others, lfirst(cell));
	if (others == NIL)
		return NIL;

	/* A table that has just been dropped is described as NULL. */
	foreach(cell, list_concat(tables_describe(nodes->source, nodes->selection->parents),
							  nodes->selection->tables))
		if (lfirst(cell) != NULL)
			patterns = lappend(patterns, ((TableInfo *) lfirst(cell))->sql);
	if (patterns != NIL)
		moved = sorted_texts(
			tables_names(tables_select_missing_ok(nodes->target, patterns, NIL)->tables));
	foreach(cell, others)
		if (!sorted_has_text(moved, ((TableInfo *) lfirst(cell))->name))
			own = lappend(own, ((TableInfo *) lfirst(cell))->name);
	return own;
}

/*
 * Work out what the reverse stream is to be, unless it exists.  It has the stream's settings and
 * its tables.  The target's fence has those tables too, so this is needed even if there is to be no
 * way back.
 */
void
reverse_define(Switchover *switchover)
{
	const Stream *stream = switchover->record.stream;
	Stream *way_back = &switchover->way_back;
	List *exclude = NIL;
	ListCell *cell;

	if (switchover->record.reverse_id != 0)
		return;

	/* What an earlier switchover has excluded was the source's own, and not the user's wish. */
	foreach(cell, stream->exclude)
		if (!list_has_text(stream->own_tables, lfirst(cell)))
			exclude = lappend(exclude, lfirst(cell));
	*way_back = *stream;
	way_back->id = 0;
	way_back->publication = NULL;
	way_back->name = choose_name(stream->name);
	way_back->source = pstrdup(switchover->record.target);
	way_back->own_tables = list_own_tables(switchover, exclude);
	way_back->exclude = list_concat(exclude, way_back->own_tables);
}

/* An error context callback.  "arg" is the Switchover. */
static void
suggest_no_reverse(void *arg)
{
	const SwitchoverRecord *record = &((Switchover *) arg)->record;

	errcontext("checking the way back from node \"%s\" to node \"%s\"; "
			   "to do without one, pass reverse => false",
			   record->target, record->stream->source);
}

/* Add an error for each streamed table whose changes would not come back. */
static void
check_all_return(Switchover *switchover, Preflight *preflight)
{
	List *returning = sorted_texts(tables_names(pairs_tables(streamable_pairs(preflight->pairs),
															 false)));
	ListCell *cell;

	foreach(cell, switchover->cutover.streamed)
	{
		const char *name = ((TableInfo *) lfirst(cell))->name;

		if (!sorted_has_text(returning, name))
			preflight_add_error(
				preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, name,
				psprintf("the changes of table %s would not come back from node \"%s\"", name,
						 switchover->record.target),
				"It must be a logged table there, partitioned and inherited as on the source.");
	}
}

/*
 * Add a finding for each trigger and rule of the old source that would act on the changes which
 * come back.  Without the replica role all of them would do their work a second time, which is an
 * error.  One that is enabled for replicas is meant to act.  A foreign key's action has the same
 * result.
 */
static void
check_nothing_fires(Preflight *preflight)
{
	Remote *node = preflight->target;
	PGresult *acting = remote_query(
		node,
		"SELECT what, state = 'O' FROM ("
		"  SELECT format('trigger %I of table %s', tgname, tgrelid::regclass), tgenabled, tgrelid"
		"   FROM pg_trigger WHERE NOT tgisinternal AND NOT " IS_FENCE_TRIGGER_SQL
		"  UNION ALL SELECT format('rule %I of table %s', rulename, ev_class::regclass),"
		"   ev_enabled, ev_class FROM pg_rewrite) a(what, state, relid)"
		" WHERE relid = ANY ($1::oid[]) AND state IN ('A', $2::\"char\") ORDER BY 1",
		2, tables_oid_array(pairs_tables(preflight->pairs, true)), node->replica_role ? "R" : "O");

	for (int row = 0; row < PQntuples(acting); row++)
	{
		char *what = remote_text(acting, row, 0);

		if (remote_bool(acting, row, 1))
			preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, what,
								psprintf("%s on node \"%s\" would act again on the changes that "
										 "come back",
										 what, node->node->name),
								remote_replica_role_hint(node));
		else
			preflight_add_warning(
				preflight, what,
				psprintf("%s on node \"%s\" will act on the changes that come back", what,
						 node->node->name),
				"It is enabled for replicas. If it changes rows, the nodes will "
				"differ, and going back takes a resync.");
	}
}

/*
 * Raise an error unless the source can be the destination of the reverse stream, and with "is_new",
 * unless the target can have that stream.  The result's source is our target.
 */
static Preflight *
check_way_back(Switchover *switchover, bool is_new)
{
	ErrorContextCallback context = {error_context_stack, suggest_no_reverse, switchover};
	Preflight *preflight;

	error_context_stack = &context;
	preflight = attach_check(&switchover->way_back, switchover->record.stream->source);
	if (preflight->routing != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("node \"%s\" is in a group that has routers or mappings for node \"%s\"",
						preflight->target->node->name, preflight->source->node->name),
				 errhint("Take it out of the group with tandem.alter_node().")));
	check_all_return(switchover, preflight);
	if (is_new)
		stream_check_new(preflight, &switchover->way_back, preflight->selection);

	/* The caller has had all other warnings for the same tables on their way there. */
	preflight_raise_if_errors(preflight);
	preflight->findings = NIL;
	check_nothing_fires(preflight);
	preflight_raise_if_errors(preflight);
	error_context_stack = context.previous;
	return preflight;
}

/* Raise an error unless there can be a way back.  This writes nothing. */
void
reverse_check(Switchover *switchover)
{
	Preflight *preflight = check_way_back(switchover, true);
	const char *source = switchover->record.stream->source;

	preflight_print_warnings(preflight);
	if (!preflight->target->replica_role)
		preflight_add_warning(&switchover->cutover.preflight, "session_replication_role",
							  psprintf("the way back cannot follow a migration that gives a table "
									   "a trigger on node \"%s\"",
									   source),
							  remote_replica_role_hint(preflight->target));
	remote_close(preflight->source);
	remote_close(preflight->target);
}

/* Create the reverse stream, with no destination. */
void
reverse_create(Switchover *switchover)
{
	Stream *reverse = stream_record_like(&switchover->way_back);

	switchover_set_reverse_id(&switchover->record, reverse->id);
	stream_set_up(reverse, switchover->cutover.preflight.target);
	switchover->way_back = *reverse;
}

/*
 * Record that the old source has the unstreamed tables' rows from us, as a load does.  On the way
 * back, that allows a repair to delete rows there.
 */
static void
record_unstreamed_tables(Preflight *preflight, const char *token)
{
	List *states = NIL;
	ListCell *cell;

	foreach(cell, list_difference_ptr(preflight->pairs, streamable_pairs(preflight->pairs)))
	{
		const TableInfo *table = ((TablePair *) lfirst(cell))->source;
		TableState *state = palloc0(sizeof(TableState));

		state->name = table->name;
		state->source_oid = table->oid;
		states = lappend(states, state);
	}
	apply_progress_set_tables(preflight->target, token, states, false);
}

/* Give the reverse stream its destination, as of the target's present definitions. */
void
reverse_prepare(Switchover *switchover)
{
	const SwitchoverRecord *record = &switchover->record;
	const Stream *reverse = &switchover->way_back;
	DestinationRow values = {.stream_id = reverse->id,
							 .target = record->stream->source,
							 .token = pstrdup(record->source_token),
							 .owners = switchover->cutover.destination->owners,
							 .workers = switchover->cutover.destination->workers,
							 .state = destination_state_to_attach,
							 .error = "It starts when its switchover is finished."};
	Preflight *preflight = check_way_back(switchover, false);
	DestinationRow *destination;

	preflight_raise_if_errors(publication_sync(preflight->source, reverse));
	if ((destination = destination_insert(&values)) == NULL)
		elog(ERROR, "stream \"%s\" was changed during the switchover", reverse->name);
	attach_prepare(reverse, destination, preflight);
	record_unstreamed_tables(preflight, destination->token);
	large_object_sync_copy_record(preflight->source, record->target_token, preflight->target,
								  destination->token);
	remote_close(preflight->source);
	remote_close(preflight->target);
}

/* Let the reverse stream run, if there is one and it is not running yet. */
void
reverse_start(const SwitchoverRecord *record, Remote *source)
{
	ListCell *cell;

	foreach(cell, destination_list(record->reverse_id, record->stream->source))
	{
		const DestinationRow *destination = lfirst(cell);

		if (destination->state.phase == DEST_PHASE_UNATTACHED)
			attach_at(destination, source, record->reverse_lsn);
		(void) stream_launch_worker(record->reverse_id, GetUserId());
		stream_wake_worker_and_wait(record->reverse_id);
	}
}

/* Drop the reverse stream, if there is one. */
void
reverse_drop(const SwitchoverRecord *record)
{
	Stream *reverse = stream_find_by_id(record->reverse_id);

	if (reverse == NULL)
		return;
	stream_lock_for_command(reverse->id);
	stream_stop(reverse->id);
	stream_remove(reverse);
}
