/*-------------------------------------------------------------------------
 * destination.c
 *	  tandem.add_destination(), tandem.pause_stream() and tandem.resume_stream().
 *
 * A destination is usually added by a load (stream/job/load.c), which creates its
 * row itself.  With copy => false it is attached instead (attach.c).
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/text.h"
#include "copy/copy.h"
#include "stream/commands/commands.h"
#include "stream/commands/internal.h"
#include "stream/job/job.h"

/*
 * The stream's worker has up to three connections for each destination, and may open about 330 with
 * the default max_files_per_process.
 */
#define MAX_DESTINATIONS 100

PG_FUNCTION_INFO_V1(tandem_add_destination);
PG_FUNCTION_INFO_V1(tandem_pause_stream);
PG_FUNCTION_INFO_V1(tandem_resume_stream);

PGDLLEXPORT void tandem_autonomous_pause_stream(List *options);
PGDLLEXPORT void tandem_autonomous_resume_stream(List *options);

/* tandem.add_destination(stream, target, copy, if_exists, owners, workers, wait, max_rate) */
Datum
tandem_add_destination(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	char *target = arg_text(fcinfo, 1, "target");
	bool copy = arg_bool(fcinfo, 2, "copy");
	bool wait = arg_bool(fcinfo, 6, "wait");
	int if_exists = arg_word(fcinfo, 3, "if_exists", if_exists_words);
	List *options = load_job_options(stream, LOAD_ADD, NIL);

	options = options_add_list(options, OPTION_APPROVE_NEW, stream->tables);
	options = options_add(options, "if_exists", if_exists_words[if_exists]);
	options = options_add(options, "owners", bool_text(arg_bool(fcinfo, 4, "owners")));
	options = options_add(options, "workers", int_text(arg_workers(fcinfo, 5)));
	options = options_add_max_rate(options, fcinfo, 7);
	if (destination_list(stream->id, target) != NIL)
		destination_raise_exists(stream, target);
	if (list_length(destination_list(stream->id, NULL)) >= MAX_DESTINATIONS)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("stream \"%s\" cannot have more than %d destinations",
						stream->name, MAX_DESTINATIONS),
				 errhint("Create another stream for the further nodes.")));
	job_check_can_start(stream->source, target);
	stream_start_worker_or_error(stream);

	if (copy)
		(void) job_start(copy_kind.name, stream->source, target, options, wait);
	else
	{
		/* Among a load's options, "stream" is the id, so the name needs an option of its own. */
		options = options_add(options_add(options, "name", stream->name), "target", target);
		autonomous_run("tandem_autonomous_attach_destination", options);
	}
	PG_RETURN_VOID();
}

/* tandem.pause_stream(stream, target) */
Datum
tandem_pause_stream(PG_FUNCTION_ARGS)
{
	autonomous_run("tandem_autonomous_pause_stream", command_options(fcinfo, 1));
	PG_RETURN_VOID();
}

/*
 * The second half of pause_stream().  A destination that is halted already stays as it is.  If one
 * is being loaded, this raises an error and pauses none.
 */
void
tandem_autonomous_pause_stream(List *options)
{
	Stream *stream = command_stream(options);
	ListCell *cell;

	catalog_begin();
	foreach(cell, destination_list_for_update(stream->id, command_destination_id(options)))
	{
		DestinationRow *destination = lfirst(cell);

		if (!destination_transition(destination->id, DEST_EVENT_PAUSED, NULL, NULL) &&
			state_is_loading(destination->state))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_IN_USE),
					 errmsg("cannot pause destination \"%s\" while job %s loads it",
							destination->target, int_text(destination->job_id)),
					 errhint("Wait for that job, or cancel it.")));
	}
	catalog_commit();
	stream_wake_worker_and_wait(stream->id);
}

/* tandem.resume_stream(stream, target) */
Datum
tandem_resume_stream(PG_FUNCTION_ARGS)
{
	autonomous_run("tandem_autonomous_resume_stream", command_options(fcinfo, 1));
	PG_RETURN_VOID();
}

/*
 * The second half of resume_stream().  A destination that is running already stays as it is, and
 * one that only a resync can help gets a warning.  This also starts the worker if it is not
 * running.
 */
void
tandem_autonomous_resume_stream(List *options)
{
	Stream *stream = command_stream(options);
	ListCell *cell;

	catalog_begin();
	foreach(cell, destination_list_for_update(stream->id, command_destination_id(options)))
	{
		DestinationRow *destination = lfirst(cell);

		if (!destination_transition(destination->id, DEST_EVENT_RESUMED, NULL, NULL) &&
			state_is_halted(destination->state))
			ereport(WARNING,
					(errmsg("destination \"%s\" cannot go on from where it is",
							destination->target),
					 errhint("Call tandem.resync() for it.")));
	}
	catalog_commit();
	stream_start_worker_or_error(stream);
	stream_wake_worker_and_wait(stream->id);
}

/* Call the second half of resume_stream().  "arg" is its options. */
static void
run_resume_stream(void *arg)
{
	autonomous_run("tandem_autonomous_resume_stream", arg);
}

/* Resume a destination that an error has stopped.  A failure only adds a warning to "report". */
static void
try_resume(const Stream *stream, const DestinationRow *destination, Preflight *report)
{
	List *options = options_add(NIL, "stream", stream->name);
	ErrorData *error;

	options = options_add(options, "destination", int_text(destination->id));
	error = call_in_subtransaction(run_resume_stream, options, CurrentMemoryContext);
	if (error != NULL)
		preflight_add_warning(report, destination->target,
							  psprintf("could not resume destination \"%s\" of stream \"%s\": %s",
									   destination->target, stream->name, error->message),
							  "Call tandem.resume_stream().");
	else
		ereport(NOTICE,
				(errmsg("destination \"%s\" of stream \"%s\" had stopped, and is resumed",
						destination->target, stream->name)));
}

/*
 * Update the calling role's destinations between two nodes after tandem.repair_schema(), which may
 * have removed a difference of their baseline, or the cause of a stop.  This is the
 * schema_repaired_hook.  The repair has been committed, so a failure here is only a warning.
 */
void
destinations_after_schema_repair(Remote *source, Remote *target)
{
	Preflight report = {0};
	ListCell *cell;

	foreach(cell, destination_list_between(source->node->name, target->node->name, true))
	{
		DestinationRow *destination = lfirst(cell);
		Stream *stream = stream_find_by_id(destination->stream_id);

		if (stream == NULL)
			continue;
		baseline_forget_repaired(stream, destination, &report);

		/* One that still has its load may have been stopped on purpose, by cancelling that. */
		if (destination->state.health == DEST_HEALTH_STOPPED && destination->has_position &&
			destination->job_id == 0)
			try_resume(stream, destination, &report);
	}
	preflight_print_warnings(&report);
}
