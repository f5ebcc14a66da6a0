/*-------------------------------------------------------------------------
 * steer.c
 *	  The calls that add, pause, resume and resync destinations.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "apply/feeders.h"
#include "apply/meta.h"
#include "base/call.h"
#include "base/sorted.h"
#include "base/store.h"
#include "base/text.h"
#include "copy/copy.h"
#include "job/process.h"
#include "job/shared_tables.h"
#include "node/hash_tree.h"
#include "stream/ownership.h"

/* One process has up to three connections for each, and may open about 330 with a stock max_files_per_process. */
#define MAX_DESTINATIONS 100

PG_FUNCTION_INFO_V1(tandem_add_destination);
PG_FUNCTION_INFO_V1(tandem_pause_stream);
PG_FUNCTION_INFO_V1(tandem_resume_stream);
PG_FUNCTION_INFO_V1(tandem_resync);

PGDLLEXPORT void tandem_errand_attach(List *options);
PGDLLEXPORT void tandem_errand_pause(List *options);
PGDLLEXPORT void tandem_errand_resume(List *options);

static void
refuse_existing(const Stream *stream, const char *target)
{
	ereport(ERROR,
			(errcode(ERRCODE_DUPLICATE_OBJECT),
			 errmsg("node \"%s\" is already a destination of stream \"%s\"", target, stream->name),
			 errhint("Use tandem.resume_stream() or tandem.resync(), or tandem.drop_destination() first.")));
}

Datum
tandem_add_destination(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_find(arg_text(fcinfo, 0, "stream"), true);
	char *target = arg_text(fcinfo, 1, "target");
	List *options = load_options(stream, "add", NIL);
	bool copy = arg_bool(fcinfo, 2, "copy");
	bool wait = arg_bool(fcinfo, 6, "wait");

	options = options_add_list(options, OPTION_APPROVE_NEW, stream->tables);
	options = options_add(options, "if_exists", if_exists_words[arg_word(fcinfo, 3, "if_exists", if_exists_words)]);
	options = options_add(options, "owners", bool_text(arg_bool(fcinfo, 4, "owners")));
	options = options_add(options, "workers", int_text(arg_workers(fcinfo, 5)));
	if (store_query("SELECT FROM tandem.destination WHERE stream_id = $1::bigint AND target = $2", 2, stream->id, target)->count > 0)
		refuse_existing(stream, target);
	if (store_query("SELECT FROM tandem.destination WHERE stream_id = $1::bigint", 1, stream->id)->count >= MAX_DESTINATIONS)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("stream \"%s\" cannot have more than %d destinations", stream->name, MAX_DESTINATIONS),
				 errhint("Create another stream for the further nodes.")));
	process_check_can_start(stream->source, target);
	stream_start_surely(stream);

	if (copy)
		(void) job_start(copy_kind.name, stream->source, target, options, wait);
	else
		errand_run("tandem_errand_attach", options_add(options_add(options, "name", stream->name), "target", target));
	PG_RETURN_VOID();
}

/* The target must have the published tables, with their columns. */
static List *
check_target(const Stream *stream, const char *target, Preflight **checked)
{
	Preflight *preflight = preflight_begin_at(node_lookup_now(stream->source), node_lookup_now(target), stream->tables, stream->exclude,
											  true, NULL, true);
	List *shared;

	route_admit_named(preflight, options_add_list(NIL, OPTION_APPROVE_NEW, stream->tables));
	(void) remote_exec(preflight->source, "COMMIT");
	preflight_check_target_tables(preflight, "INSERT");
	copy_check_pairs(preflight, pairs_streamed(preflight->pairs));
	feeders_check_loop(preflight);
	feeders_check(preflight, NIL);
	meta_check_publications(preflight);
	preflight_raise(preflight);
	shared = ownership_check_attach(preflight);
	preflight_raise(preflight);

	route_note_sent(preflight);
	(void) publication_sync(preflight->source, stream);
	shared_tables_add(preflight->target, shared);
	*checked = preflight;
	return publication_members(preflight->source, stream);
}

static void
start_from_now(const Stream *stream, Preflight *preflight, List *members, const char *id, const char *token)
{
	XLogRecPtr position = source_mark(preflight->source);

	feeders_enter(preflight, token, stream->name, stream->publication);
	ledger_create(preflight->target, token);
	ledger_set_members(preflight->target, token, members, true);
	ledger_set_position(preflight->target, token, position);
	members = ledger_read(preflight->target, token)->members;

	store_begin();
	if (!destination_transition(text_int(id), DEST_EVENT_ATTACHED, NULL, NULL))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("destination \"%s\" was dropped or changed while it was being added",
						preflight->target->node->name),
				 errhint("Add it again.")));
	(void) store_query("UPDATE tandem.destination SET position = $2::pg_lsn WHERE destination_id = $1::bigint", 2, id, lsn_text(position));
	destination_save_members(id, members);
	store_commit();
}

/* add_destination(copy => false).  Until it has a position, the new row holds the slot. */
void
tandem_errand_attach(List *options)
{
	Stream *stream = stream_find(option_value(options, "name"), true);
	const char *target = option_value(options, "target");
	Preflight *preflight;
	List *members = check_target(stream, target, &preflight);
	StoreRows *added = store_query("INSERT INTO tandem.destination (stream_id, target, capture_id, owners, workers, state, error)"
								   " SELECT stream_id, $2, capture_id, $3::bool, $4::int, $5, 'It was never fully added. Drop it, and add it again.'"
								   " FROM tandem.capture WHERE stream_id = $1::bigint AND NOT is_clone ON CONFLICT DO NOTHING RETURNING destination_id, token",
								   5, stream->id, target, option_value(options, "owners"), option_value(options, "workers"),
								   destination_state_name(destination_state_to_attach));
	MemoryContext context = CurrentMemoryContext;
	ListCell *cell;

	if (added->count == 0)
		refuse_existing(stream, target);
	foreach(cell, members)
		((Member *) lfirst(cell))->routing = routing_signature(preflight->routing, ((Member *) lfirst(cell))->name);
	PG_TRY();
	{
		start_from_now(stream, preflight, members, added->values[0][0], added->values[0][1]);
	}
	PG_CATCH();
	{
		ErrorData *error = process_catch(context);

		(void) store_query("DELETE FROM tandem.destination WHERE destination_id = $1::bigint", 1, added->values[0][0]);
		remote_close(preflight->target);
		destination_clear_target(stream, target, added->values[0][1]);
		ReThrowError(error);
	}
	PG_END_TRY();
	stream_tell(stream->id);
}

/* The options for an errand about the stream that the first argument names, and the target if one is given. */
List *
destination_options(FunctionCallInfo fcinfo, int target_argument)
{
	Stream *stream = stream_find(arg_text(fcinfo, 0, "stream"), true);
	char *destination = destination_find(stream, arg_text_or_null(fcinfo, target_argument));
	List *options = options_add(NIL, "stream", stream->name);

	return destination != NULL ? options_add(options, "destination", destination) : options;
}

/* In a transaction: (id, state, target, has a position, job) of the destinations that the options mean. */
static StoreRows *
lock_destinations(const Stream *stream, List *options)
{
	return store_query("SELECT destination_id, state, target, position IS NOT NULL, job_id FROM tandem.destination"
					   " WHERE stream_id = $1::bigint AND coalesce(destination_id = $2::bigint, true) ORDER BY 1 FOR NO KEY UPDATE",
					   2, stream->id, option_value(options, "destination"));
}

Datum
tandem_pause_stream(PG_FUNCTION_ARGS)
{
	errand_run("tandem_errand_pause", destination_options(fcinfo, 1));
	PG_RETURN_VOID();
}

void
tandem_errand_pause(List *options)
{
	Stream *stream = stream_find(option_value(options, "stream"), true);
	StoreRows *rows;

	store_begin();
	rows = lock_destinations(stream, options);
	for (int i = 0; i < rows->count; i++)
	{
		char **row = rows->values[i];
		DestinationState state = destination_state_parse(row[1], row[4] != NULL, *row[3] == 't');

		/* One that is halted already stays as it is. */
		if (!destination_transition(text_int(row[0]), DEST_EVENT_PAUSED, NULL, NULL) && state_is_loading(state))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_IN_USE),
					 errmsg("cannot pause destination \"%s\" while job %s loads it", row[2], row[4]),
					 errhint("Wait for that job, or cancel it.")));
	}
	store_commit();
	stream_tell(stream->id);
}

Datum
tandem_resume_stream(PG_FUNCTION_ARGS)
{
	errand_run("tandem_errand_resume", destination_options(fcinfo, 1));
	PG_RETURN_VOID();
}

void
tandem_errand_resume(List *options)
{
	Stream *stream = stream_find(option_value(options, "stream"), true);
	StoreRows *rows;

	store_begin();
	rows = lock_destinations(stream, options);
	for (int i = 0; i < rows->count; i++)
	{
		char **row = rows->values[i];
		DestinationState state = destination_state_parse(row[1], row[4] != NULL, *row[3] == 't');

		/* One that is running already stays as it is. */
		if (!destination_transition(text_int(row[0]), DEST_EVENT_RESUMED, NULL, NULL) && state_is_halted(state))
			ereport(WARNING,
					(errmsg("destination \"%s\" cannot go on from where it is", row[2]),
					 errhint("Call tandem.resync() for it.")));
	}
	store_commit();
	stream_start_surely(stream);
	stream_tell(stream->id);
}

/*
 * A resync takes its tables from the destination before its job can check them, so that a refusal
 * there would leave the destination stopped.  Make the same checks first, while nothing has changed.
 */
static void
check_resync(const Stream *stream, const char *target, const char *id, List *options)
{
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem preflight", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	char **row = store_row(store_query("SELECT token, position IS NULL OR state = 'needs_resync'"
									   " FROM tandem.destination WHERE destination_id = $1::bigint",
									   1, id),
						   "destination");
	List *tables = *row[1] == 't' ? stream->tables : array_parse(option_value(options, "tables"));
	Preflight *preflight = preflight_begin_at(node_lookup(stream->source), node_lookup(target), tables,
											  stream->exclude, true, NULL, true);
	List *resynced;
	ListCell *cell;

	route_admit_named(preflight, options);
	feeders_check_loop(preflight);
	feeders_check(preflight, list_make1(row[0]));
	resynced = ownership_choose_resynced(preflight, id, array_parse(option_value(options, "named")));
	preflight_raise(preflight);
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		pair->levelled = pair->target != NULL && sorted_has_text(resynced, pair->source->name);
	}
	(void) copy_check(preflight, options_add(list_copy(options), "level", array_text(resynced)));
	preflight_raise(preflight);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}

Datum
tandem_resync(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_find(arg_text(fcinfo, 0, "stream"), true);
	char *target = arg_text(fcinfo, 1, "target");
	List *patterns = arg_tables(fcinfo, 2);
	bool wait = arg_bool(fcinfo, 3, "wait");
	char *id = destination_find(stream, target);
	char **row = store_row(store_query("SELECT owners, workers, state, job_id FROM tandem.destination WHERE destination_id = $1::bigint", 1, id), "destination");
	int64 unfinished = strcmp(row[2], "needs_resync") == 0 ? destination_unfinished_job(id) : 0;
	List *names = NIL;
	List *options;

	if (patterns != NIL)
	{
		Remote *source = remote_connect(node_lookup(stream->source));
		ListCell *cell;

		foreach(cell, members_among(publication_members(source, stream), tables_select(source, patterns, NIL)->tables))
			names = lappend(names, ((Member *) lfirst(cell))->name);
		if (names != NIL)
			names = hash_trees_widen(source, node_lookup(target), names, stream->tables, stream->exclude);
		remote_close(source);
		if (names == NIL)
			ereport(ERROR,
					(errcode(ERRCODE_UNDEFINED_TABLE),
					 errmsg("stream \"%s\" has none of the tables to resync", stream->name),
					 errhint("Use tandem.alter_stream() to add tables.")));
	}
	options = options_add(load_options(stream, "resync", names), "owners", bool_text(*row[0] == 't'));
	options = options_add_list(options_add(options, "workers", row[1]), "named", names);
	options = options_add_list(options, OPTION_APPROVE, patterns);
	stream_start_surely(stream);

	/* A load that is resumed levels the tables that it has, and goes on to their indexes and keys.  The loader sees to any others. */
	if (unfinished != 0 && !job_is_alive(unfinished))
	{
		job_restart(unfinished, wait);
		if (wait)
			stream_catch_up(stream, target, PG_INT32_MAX, NULL, NULL);
	}
	else
	{
		process_check_can_start(stream->source, target);

		/* If another job has the destination, ours is refused for that before it changes anything. */
		if (destination_unfinished_job(id) == 0 && (row[3] == NULL || !job_is_alive(text_int(row[3]))))
			check_resync(stream, target, id, options);
		(void) job_start(copy_kind.name, stream->source, target, options, wait);
	}
	PG_RETURN_VOID();
}
