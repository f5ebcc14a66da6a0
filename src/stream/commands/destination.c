/*-------------------------------------------------------------------------
 * destination.c
 *	  The calls that add, pause, resume and resync destinations.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "apply/apply.h"
#include "base/call.h"
#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "copy/copy.h"
#include "job/job.h"
#include "node/hash_tree.h"
#include "stream/job/job.h"
#include "stream/common/common.h"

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
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	char *target = arg_text(fcinfo, 1, "target");
	List *options = load_job_options(stream, LOAD_ADD, NIL);
	bool copy = arg_bool(fcinfo, 2, "copy");
	bool wait = arg_bool(fcinfo, 6, "wait");

	options = options_add_list(options, OPTION_APPROVE_NEW, stream->tables);
	options = options_add(options, "if_exists", if_exists_words[arg_word(fcinfo, 3, "if_exists", if_exists_words)]);
	options = options_add(options, "owners", bool_text(arg_bool(fcinfo, 4, "owners")));
	options = options_add(options, "workers", int_text(arg_workers(fcinfo, 5)));
	if (catalog_query("SELECT FROM tandem.destination WHERE stream_id = $1::bigint AND target = $2", 2, int_text(stream->id), target)->count > 0)
		refuse_existing(stream, target);
	if (catalog_query("SELECT FROM tandem.destination WHERE stream_id = $1::bigint", 1, int_text(stream->id))->count >= MAX_DESTINATIONS)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("stream \"%s\" cannot have more than %d destinations", stream->name, MAX_DESTINATIONS),
				 errhint("Create another stream for the further nodes.")));
	job_check_can_start(stream->source, target);
	stream_start_worker_or_error(stream);

	if (copy)
		(void) job_start(copy_kind.name, stream->source, target, options, wait);
	else
		autonomous_run("tandem_errand_attach", options_add(options_add(options, "name", stream->name), "target", target));
	PG_RETURN_VOID();
}

/* The target must have the published tables, with their columns. */
static List *
check_target(const Stream *stream, const char *target, Preflight **checked)
{
	Preflight *preflight = preflight_begin_extended(node_lookup_in_xact(stream->source), node_lookup_in_xact(target), stream->tables, stream->exclude,
													true, NULL, true);
	List *shared;

	routing_admit_named_tables(preflight, options_add_list(NIL, OPTION_APPROVE_NEW, stream->tables));
	(void) remote_exec(preflight->source, "COMMIT");
	preflight_check_target_privilege(preflight, "INSERT");
	copy_check_pairs(preflight, streamable_pairs(preflight->pairs));
	fed_tables_check_loop(preflight);
	fed_tables_check_unclaimed(preflight, NIL);
	meta_check_publications(preflight);
	preflight_raise_if_errors(preflight);
	shared = ownership_check_attach(preflight);
	preflight_raise_if_errors(preflight);

	routing_record_job_sending(preflight);
	(void) publication_sync(preflight->source, stream);
	shared_tables_add(preflight->target, shared);
	*checked = preflight;
	return publication_list_tables(preflight->source, stream);
}

static void
start_from_now(const Stream *stream, Preflight *preflight, List *members, const char *id, const char *token)
{
	XLogRecPtr position = source_emit_marker(preflight->source);

	fed_tables_add(preflight, token, stream->name, stream->publication);
	apply_progress_create(preflight->target, token);
	apply_progress_set_tables(preflight->target, token, members, true);
	apply_progress_set_position(preflight->target, token, position);
	members = apply_progress_read(preflight->target, token)->tables;

	catalog_begin();
	if (!destination_transition(text_to_int(id), DEST_EVENT_ATTACHED, NULL, NULL))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("destination \"%s\" was dropped or changed while it was being added",
						preflight->target->node->name),
				 errhint("Add it again.")));
	(void) catalog_query("UPDATE tandem.destination SET position = $2::pg_lsn WHERE destination_id = $1::bigint", 2, id, lsn_text(position));
	destination_save_table_states(text_to_int(id), members);
	catalog_commit();
}

/* add_destination(copy => false).  Until it has a position, the new row holds the slot. */
void
tandem_errand_attach(List *options)
{
	Stream *stream = stream_lookup(option_value(options, "name"), true);
	const char *target = option_value(options, "target");
	Preflight *preflight;
	List *members = check_target(stream, target, &preflight);
	CatalogResult *added = catalog_query("INSERT INTO tandem.destination (stream_id, target, capture_id, owners, workers, state, error)"
										 " SELECT stream_id, $2, capture_id, $3::bool, $4::int, $5, 'It was never fully added. Drop it, and add it again.'"
										 " FROM tandem.capture WHERE stream_id = $1::bigint AND NOT is_clone ON CONFLICT DO NOTHING RETURNING destination_id, token",
										 5, int_text(stream->id), target, option_value(options, "owners"), option_value(options, "workers"),
										 destination_state_name(destination_state_to_attach));
	MemoryContext context = CurrentMemoryContext;
	ListCell *cell;

	if (added->count == 0)
		refuse_existing(stream, target);
	foreach(cell, members)
		((TableState *) lfirst(cell))->routing = routing_signature(preflight->routing, ((TableState *) lfirst(cell))->name);
	PG_TRY();
	{
		start_from_now(stream, preflight, members, added->values[0][0], added->values[0][1]);
	}
	PG_CATCH();
	{
		ErrorData *error = bgworker_catch_error(context);

		(void) catalog_query("DELETE FROM tandem.destination WHERE destination_id = $1::bigint", 1, added->values[0][0]);
		remote_close(preflight->target);
		destination_clear_target(stream, target, added->values[0][1]);
		ReThrowError(error);
	}
	PG_END_TRY();
	stream_wake_worker_and_wait(stream->id);
}

/* The options for an errand about the stream that the first argument names, and the target if one is given. */
List *
destination_options(FunctionCallInfo fcinfo, int target_argument)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	char *destination = destination_lookup_id(stream, arg_text_or_null(fcinfo, target_argument));
	List *options = options_add(NIL, "stream", stream->name);

	return destination != NULL ? options_add(options, "destination", destination) : options;
}

/* In a transaction: (id, state, target, has a position, job) of the destinations that the options mean. */
static CatalogResult *
lock_destinations(const Stream *stream, List *options)
{
	return catalog_query("SELECT destination_id, state, target, position IS NOT NULL, job_id FROM tandem.destination"
						 " WHERE stream_id = $1::bigint AND coalesce(destination_id = $2::bigint, true) ORDER BY 1 FOR NO KEY UPDATE",
						 2, int_text(stream->id), option_value(options, "destination"));
}

Datum
tandem_pause_stream(PG_FUNCTION_ARGS)
{
	autonomous_run("tandem_errand_pause", destination_options(fcinfo, 1));
	PG_RETURN_VOID();
}

void
tandem_errand_pause(List *options)
{
	Stream *stream = stream_lookup(option_value(options, "stream"), true);
	CatalogResult *rows;

	catalog_begin();
	rows = lock_destinations(stream, options);
	for (int i = 0; i < rows->count; i++)
	{
		char **row = rows->values[i];
		DestinationState state = destination_state_parse(row[1], row[4] != NULL, *row[3] == 't');

		/* One that is halted already stays as it is. */
		if (!destination_transition(text_to_int(row[0]), DEST_EVENT_PAUSED, NULL, NULL) && state_is_loading(state))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_IN_USE),
					 errmsg("cannot pause destination \"%s\" while job %s loads it", row[2], row[4]),
					 errhint("Wait for that job, or cancel it.")));
	}
	catalog_commit();
	stream_wake_worker_and_wait(stream->id);
}

Datum
tandem_resume_stream(PG_FUNCTION_ARGS)
{
	autonomous_run("tandem_errand_resume", destination_options(fcinfo, 1));
	PG_RETURN_VOID();
}

void
tandem_errand_resume(List *options)
{
	Stream *stream = stream_lookup(option_value(options, "stream"), true);
	CatalogResult *rows;

	catalog_begin();
	rows = lock_destinations(stream, options);
	for (int i = 0; i < rows->count; i++)
	{
		char **row = rows->values[i];
		DestinationState state = destination_state_parse(row[1], row[4] != NULL, *row[3] == 't');

		/* One that is running already stays as it is. */
		if (!destination_transition(text_to_int(row[0]), DEST_EVENT_RESUMED, NULL, NULL) && state_is_halted(state))
			ereport(WARNING,
					(errmsg("destination \"%s\" cannot go on from where it is", row[2]),
					 errhint("Call tandem.resync() for it.")));
	}
	catalog_commit();
	stream_start_worker_or_error(stream);
	stream_wake_worker_and_wait(stream->id);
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
	char **row = store_row(catalog_query("SELECT token, position IS NULL OR state = 'needs_resync'"
										 " FROM tandem.destination WHERE destination_id = $1::bigint",
										 1, id),
						   "destination");
	List *tables = *row[1] == 't' ? stream->tables : array_parse(option_value(options, "tables"));
	Preflight *preflight = preflight_begin_extended(node_lookup(stream->source), node_lookup(target), tables,
													stream->exclude, true, NULL, true);
	List *resynced;
	ListCell *cell;

	routing_admit_named_tables(preflight, options);
	fed_tables_check_loop(preflight);
	fed_tables_check_unclaimed(preflight, list_make1(row[0]));
	resynced = ownership_choose_resynced(preflight, id, array_parse(option_value(options, "named")));
	preflight_raise_if_errors(preflight);
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		pair->resync = pair->target != NULL && sorted_has_text(resynced, pair->source->name);
	}
	(void) copy_check(preflight, options_add(list_copy(options), "level", array_of_texts(resynced)));
	preflight_raise_if_errors(preflight);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}

Datum
tandem_resync(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	char *target = arg_text(fcinfo, 1, "target");
	List *patterns = arg_tables(fcinfo, 2);
	bool wait = arg_bool(fcinfo, 3, "wait");
	char *id = destination_lookup_id(stream, target);
	char **row = store_row(catalog_query("SELECT owners, workers, state, job_id FROM tandem.destination WHERE destination_id = $1::bigint", 1, id), "destination");
	int64 unfinished = strcmp(row[2], "needs_resync") == 0 ? destination_find_unfinished_load(text_to_int(id)) : 0;
	List *names = NIL;
	List *options;

	if (patterns != NIL)
	{
		Remote *source = remote_connect(node_lookup(stream->source));
		ListCell *cell;

		foreach(cell, table_states_for_tables(publication_list_tables(source, stream), tables_select(source, patterns, NIL)->tables))
			names = lappend(names, ((TableState *) lfirst(cell))->name);
		if (names != NIL)
			names = hash_trees_add_partitions(source, node_lookup(target), names, stream->tables, stream->exclude);
		remote_close(source);
		if (names == NIL)
			ereport(ERROR,
					(errcode(ERRCODE_UNDEFINED_TABLE),
					 errmsg("stream \"%s\" has none of the tables to resync", stream->name),
					 errhint("Use tandem.alter_stream() to add tables.")));
	}
	options = options_add(load_job_options(stream, LOAD_RESYNC, names), "owners", bool_text(*row[0] == 't'));
	options = options_add_list(options_add(options, "workers", row[1]), "named", names);
	options = options_add_list(options, OPTION_APPROVE, patterns);
	stream_start_worker_or_error(stream);

	/* A load that is resumed levels the tables that it has, and goes on to their indexes and keys.  The loader sees to any others. */
	if (unfinished != 0 && !job_is_alive(unfinished))
	{
		job_resume(unfinished, wait);
		if (wait)
			stream_catch_up(stream, target, PG_INT32_MAX, NULL, NULL);
	}
	else
	{
		job_check_can_start(stream->source, target);

		/* If another job has the destination, ours is refused for that before it changes anything. */
		if (destination_find_unfinished_load(text_to_int(id)) == 0 && (row[3] == NULL || !job_is_alive(text_to_int(row[3]))))
			check_resync(stream, target, id, options);
		(void) job_start(copy_kind.name, stream->source, target, options, wait);
	}
	PG_RETURN_VOID();
}
