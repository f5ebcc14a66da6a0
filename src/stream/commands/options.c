/*-------------------------------------------------------------------------
 * options.c
 *	  The options that a command's first half passes to its autonomous transaction.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/text.h"
#include "stream/commands/internal.h"

/*
 * Start the options for a command whose first argument is a stream's name, and whose argument
 * number "target_argument" is one of its targets, or null for all.  Raises an error if either is
 * unknown.  The second half reads them with command_stream() and command_destination_id().
 */
List *
command_options(FunctionCallInfo fcinfo, int target_argument)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	int64 id = destination_lookup_id(stream, arg_text_or_null(fcinfo, target_argument));
	List *options = options_add(NIL, "stream", stream->name);

	return id != 0 ? options_add(options, "destination", int_text(id)) : options;
}

/* Look up the stream that the option "stream" names, and raise an error if it cannot run. */
Stream *
command_stream(List *options)
{
	return stream_lookup(option_value(options, "stream"), true);
}

/* Return the id of the destination that a command is for, or zero if it is for all. */
int64
command_destination_id(List *options)
{
	return text_to_int(option_value(options, "destination"));
}

/* Return the value of a numeric option, or NOT_GIVEN if it is missing. */
int64
command_int_setting(List *options, const char *name)
{
	const char *value = option_value(options, name);

	return value != NULL ? text_to_int(value) : NOT_GIVEN;
}

/* Return the value of a boolean option, or NOT_GIVEN if it is missing. */
int
command_bool_setting(List *options, const char *name)
{
	return option_value(options, name) != NULL ? option_bool(options, name) : NOT_GIVEN;
}
