/*-------------------------------------------------------------------------
 * drop.c
 *	  tandem.drop_destination() and tandem.drop_stream().
 *
 * stream/common/removal.c does the work.  These commands must first make sure that
 * the stream belongs here, because a copy of the database would otherwise drop the
 * slots and the records that the original is using.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/text.h"
#include "stream/commands/internal.h"

PG_FUNCTION_INFO_V1(tandem_drop_stream);
PG_FUNCTION_INFO_V1(tandem_drop_destination);

PGDLLEXPORT void tandem_autonomous_drop_stream(List *options);
PGDLLEXPORT void tandem_autonomous_drop_destination(List *options);

/* Drop a destination in an autonomous transaction.  The target keeps its rows. */
void
destination_drop(const Stream *stream, const char *target)
{
	List *options = options_add(options_add(NIL, "stream", stream->name), "target", target);

	autonomous_run("tandem_autonomous_drop_destination", options);
}

/* tandem.drop_destination(stream, target) */
Datum
tandem_drop_destination(PG_FUNCTION_ARGS)
{
	char *target = arg_text(fcinfo, 1, "target");

	destination_drop(stream_lookup(arg_text(fcinfo, 0, "stream"), true), target);
	PG_RETURN_VOID();
}

/* The second half of drop_destination(). */
void
tandem_autonomous_drop_destination(List *options)
{
	Stream *stream = command_stream(options);
	const char *target = option_value(options, "target");

	stream_refuse_if_switching(stream);

	/* Both lookups are made only for the errors that they raise. */
	(void) destination_lookup_id(stream, target);
	if (stream_disable_if_running_elsewhere(stream))
		(void) stream_lookup(stream->name, true);
	stream_remove_destinations(stream, target);
	stream_wait_for_clone_cleanup(stream);
}

/* tandem.drop_stream(stream, force) */
Datum
tandem_drop_stream(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), false);
	List *options = options_add(NIL, "stream", stream->name);

	options = options_add(options, "force", bool_text(arg_bool(fcinfo, 1, "force")));
	autonomous_run("tandem_autonomous_drop_stream", options);
	PG_RETURN_VOID();
}

/* An error context callback. */
static void
suggest_force(void *arg)
{
	errcontext("dropping the stream's slot and publication; "
			   "if its source is gone for good, pass force => true");
}

/* Raise an error, which mentions "force", if the stream's source cannot be reached. */
static void
check_source_reachable(const Stream *stream)
{
	ErrorContextCallback context = {.previous = error_context_stack, .callback = suggest_force};

	error_context_stack = &context;
	remote_close(remote_connect(node_lookup_in_xact(stream->source)));
	error_context_stack = context.previous;
}

/* Like stream_clear_source(), but any failure other than a cancel is only a warning. */
static void
try_to_clear_source(const Stream *stream)
{
	MemoryContext context = CurrentMemoryContext;

	PG_TRY();
	{
		stream_clear_source(stream);
	}
	PG_CATCH();
	{
		ErrorData *error = bgworker_catch_error(context);

		if (error->sqlerrcode == ERRCODE_QUERY_CANCELED)
			ReThrowError(error);
		log_caught_error(error, "stream \"%s\" is dropped without clearing its source",
						 stream->name);
		ereport(WARNING,
				(errmsg("the slots and the publication of stream \"%s\" may stay "
						"on node \"%s\": %s",
						stream->name, stream->source, error->message),
				 errhint("Their names start with %s. "
						 "A slot that is not dropped fills the source's disk.",
						 stream->publication)));
	}
	PG_END_TRY();
}

/* The second half of drop_stream(). */
void
tandem_autonomous_drop_stream(List *options)
{
	Stream *stream = stream_lookup(option_value(options, "stream"), false);

	stream_lock_for_command(stream->id);
	if (!stream->belongs_here || stream_disable_if_running_elsewhere(stream))
	{
		ereport(WARNING,
				(errmsg("stream \"%s\" is only forgotten here", stream->name),
				 errdetail("Its slots, its publication and its targets belong to the database "
						   "that this one is a copy of."),
				 errhint("If that is gone, drop the slots on node \"%s\" whose names start "
						 "with %s, or they fill its disk.",
						 stream->source, stream->publication)));
		stream_delete(stream->id);
	}
	else if (option_bool(options, "force"))
	{
		stream_warn_if_switching(stream);
		stream_stop(stream->id);
		try_to_clear_source(stream);
		stream_remove_destinations(stream, NULL);
		stream_delete(stream->id);
	}
	else
	{
		stream_refuse_if_switching(stream);

		/* If the source is down, fail before we have stopped the stream. */
		check_source_reachable(stream);
		stream_stop(stream->id);
		stream_remove(stream);
	}
}
