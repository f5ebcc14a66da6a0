/*-------------------------------------------------------------------------
 * stream.c
 *	  tandem.create_stream() and tandem.alter_stream().
 *
 * A slot that nobody reads fills the source's disk, so creating a stream must never
 * leave one behind.  The stream's row is therefore made durable first, marked as
 * not ready, and its worker is launched before anything is created on the source.
 * If the command fails, it removes the stream itself.  If its process dies, the
 * worker does.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "mb/pg_wchar.h"
#include "miscadmin.h"

#include "base/call.h"
#include "base/sorted.h"
#include "base/text.h"
#include "node/lock_capacity.h"
#include "stream/commands/internal.h"

PG_FUNCTION_INFO_V1(tandem_create_stream);
PG_FUNCTION_INFO_V1(tandem_alter_stream);

PGDLLEXPORT void tandem_autonomous_create_stream(List *options);
PGDLLEXPORT void tandem_autonomous_alter_stream(List *options);

/*
 * Add the arguments split_after, merge_within and max_retained to a command's options, unless they
 * are null.  The first of them is argument number n.
 */
static List *
add_thresholds(List *options, FunctionCallInfo fcinfo, int n)
{
	if (!PG_ARGISNULL(n))
		options = options_add(options, "split_after",
							  int_text(arg_milliseconds(fcinfo, n, "split_after")));
	if (!PG_ARGISNULL(n + 1))
		options = options_add(options, "merge_within",
							  int_text(arg_milliseconds(fcinfo, n + 1, "merge_within")));
	if (!PG_ARGISNULL(n + 2))
		options = options_add(options, "max_retained",
							  int_text(arg_size(fcinfo, n + 2, "max_retained", 0, PG_INT64_MAX)));
	return options;
}

/* The same for ddl, keep_dropped and trust_owners. */
static List *
add_ddl_settings(List *options, FunctionCallInfo fcinfo, int n)
{
	static const char *const modes[] = {"follow", "stop", NULL};

	if (!PG_ARGISNULL(n))
		options = options_add(options, "ddl", modes[arg_word(fcinfo, n, "ddl", modes)]);
	if (!PG_ARGISNULL(n + 1))
		options = options_add(options, "keep_dropped",
							  int_text(arg_milliseconds(fcinfo, n + 1, "keep_dropped")));
	if (!PG_ARGISNULL(n + 2))
		options = options_add(options, "trust_owners", bool_text(PG_GETARG_BOOL(n + 2)));
	return options;
}

/* Return those of a stream's settings that are among a command's options. */
static StreamSettings
given_settings(List *options)
{
	return (StreamSettings) {.split_after_ms = command_int_setting(options, "split_after"),
							 .merge_within_ms = command_int_setting(options, "merge_within"),
							 .max_retained = command_int_setting(options, "max_retained"),
							 .full_identity = command_bool_setting(options, "full_identity"),
							 .ddl = option_value(options, "ddl"),
							 .keep_dropped_ms = command_int_setting(options, "keep_dropped"),
							 .trust_owners = command_bool_setting(options, "trust_owners")};
}

/*
 * tandem.create_stream(stream, tables, source, exclude, split_after, merge_within, max_retained,
 *						full_identity, ddl, keep_dropped, trust_owners)
 */
Datum
tandem_create_stream(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 0, "stream");
	char *source = arg_text(fcinfo, 2, "source");
	List *options = options_add(options_add(NIL, "stream", name), "source", source);

	if (*name == '\0' || strlen(name) >= NAMEDATALEN)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_NAME),
				 errmsg("invalid stream name \"%.*s\"",
						pg_mbcliplen(name, strlen(name), NAMEDATALEN), name),
				 errhint("Choose a name of 1 to %d bytes.", NAMEDATALEN - 1)));
	options = options_add_list(options, "tables", arg_tables(fcinfo, 1));
	options = options_add_list(options, "exclude", arg_text_list(fcinfo, 3, "exclude"));
	options = add_thresholds(options, fcinfo, 4);
	options = options_add(options, "full_identity",
						  bool_text(arg_bool(fcinfo, 7, "full_identity")));
	arg_require(fcinfo, 8, "ddl");
	arg_require(fcinfo, 9, "keep_dropped");
	arg_require(fcinfo, 10, "trust_owners");
	options = add_ddl_settings(options, fcinfo, 8);
	job_check_can_start(source, source);
	autonomous_run("tandem_autonomous_create_stream", options);
	PG_RETURN_VOID();
}

/* Raise an error unless the source can have a stream of the selected tables. */
void
stream_check_new(Preflight *preflight, const Stream *values, const Selection *selection)
{
	List *need_full_identity;
	List *inputs;
	List *tables;

	prerequisites_check_source(preflight);
	prerequisites_warn_of_foreign_tables(preflight, selection);
	tables = prerequisites_check_tables(preflight, selection->tables, values->full_identity,
										&need_full_identity, &inputs);
	preflight_raise_if_errors(preflight);
	lock_capacity_require(
		preflight->source, NIL, list_length(tables) + list_length(inputs),
		psprintf("publish the tables of stream \"%s\"", values->name));
}

/*
 * Commit and flush the row of a new stream, so that whatever we then create on the source can be
 * found and dropped.  We take the command lock before the row becomes visible, or a worker could
 * take the stream for an abandoned one.
 */
static Stream *
record_stream(const Stream *values, const StreamSettings *settings)
{
	int64 id;

	catalog_begin();
	id = stream_insert(values);
	if (id == 0)
		ereport(ERROR,
				(errcode(ERRCODE_DUPLICATE_OBJECT),
				 errmsg("stream \"%s\" already exists", values->name),
				 errhint("Use tandem.alter_stream() to change it, "
						 "or tandem.drop_stream() first.")));
	stream_lock_for_command(id);
	stream_update_settings(id, settings);
	catalog_commit();
	catalog_flush();
	return stream_find_by_id(id);
}

/* Likewise for a stream that has the settings of "values" too. */
Stream *
stream_record_like(const Stream *values)
{
	return record_stream(values, &(StreamSettings) {.split_after_ms = values->split_after_ms,
													.merge_within_ms = values->merge_within_ms,
													.max_retained = values->max_retained,
													.full_identity = values->full_identity,
													.ddl = values->follows_ddl ? "follow" : "stop",
													.keep_dropped_ms = values->keep_dropped_ms,
													.trust_owners = values->trust_owners});
}

/*
 * Create a recorded stream's publications and its slot, and let its worker run.  The publications
 * must be committed before the slot is created, or decoding would not find them.
 */
void
stream_set_up(const Stream *stream, Remote *source)
{
	stream_launch_worker_or_error(stream);
	publication_create(source, stream);
	preflight_raise_if_errors(publication_sync(source, stream));
	slot_create(source, stream->publication);
	stream_set_ready(stream->id, source_wal_history(source));
	stream_wait_for_worker(stream->id);
}

/* The second half of create_stream(). */
void
tandem_autonomous_create_stream(List *options)
{
	MemoryContext context = CurrentMemoryContext;
	Stream values = {.name = pstrdup(option_value(options, "stream")),
					 .source = pstrdup(option_value(options, "source")),
					 .tables = array_parse(option_value(options, "tables")),
					 .exclude = array_parse(option_value(options, "exclude")),
					 .full_identity = option_bool(options, "full_identity")};
	StreamSettings settings = given_settings(options);
	Remote *source = remote_connect(node_lookup_in_xact(values.source));
	Preflight preflight = {.source = source};
	Stream *stream;

	stream_check_new(&preflight, &values, tables_select(source, values.tables, values.exclude));
	stream = record_stream(&values, &settings);
	preflight_print_warnings(&preflight);

	PG_TRY();
	{
		stream_set_up(stream, source);
	}
	PG_CATCH();
	{
		ErrorData *error = bgworker_catch_error(context);

		/* The caller cancels us when it gives up, and that must not interrupt the cleanup too. */
		pqsignal(SIGINT, SIG_IGN);
		QueryCancelPending = false;
		remote_close(source);
		stream_stop(stream->id);
		stream_remove(stream);
		ReThrowError(error);
	}
	PG_END_TRY();
}

/*
 * tandem.alter_stream(stream, add_tables, drop_tables, split_after, merge_within, max_retained,
 *					   full_identity, ddl, keep_dropped, trust_owners)
 */
Datum
tandem_alter_stream(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	List *options = add_thresholds(options_add(NIL, "stream", stream->name), fcinfo, 3);

	options = options_add_list(options, "add", arg_text_list(fcinfo, 1, "add_tables"));
	options = options_add_list(options, "drop", arg_text_list(fcinfo, 2, "drop_tables"));
	if (!PG_ARGISNULL(6))
		options = options_add(options, "full_identity", bool_text(PG_GETARG_BOOL(6)));
	options = add_ddl_settings(options, fcinfo, 7);

	/* The added tables would be loaded under the old routers, which is all that others can see. */
	if (!PG_ARGISNULL(1) && routing_has_uncommitted_changes())
		ereport(ERROR,
				(errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				 errmsg("cannot add tables to a stream in the transaction that changed a router "
						"or a mapping"),
				 errhint("COMMIT first.")));
	autonomous_run("tandem_autonomous_alter_stream", options);
	PG_RETURN_VOID();
}

/* Raise an error unless the patterns match tables, and the source has the locks to drop those. */
static void
check_dropped_tables(Remote *source, List *drop)
{
	List *dropped = tables_select(source, drop, NIL)->tables;

	lock_capacity_require(source, dropped, list_length(dropped),
						  psprintf("drop %d tables from a stream", list_length(dropped)));
}

/* Return the tables that "add" selects and "drop" does not, or raise an error if one is unfit. */
static List *
check_added_tables(Remote *source, List *add, List *drop, bool full_identity)
{
	Preflight preflight = {.source = source};
	List *added = tables_select(source, add, drop)->tables;
	List *need_full_identity;
	List *inputs;

	lock_capacity_require(source, added, 0,
						  psprintf("add %d tables to a stream", list_length(added)));
	(void) prerequisites_check_tables(&preflight, added, full_identity, &need_full_identity,
									  &inputs);
	preflight_raise_if_errors(&preflight);
	preflight_print_warnings(&preflight);
	return added;
}

/*
 * Return a stream's exclusions, changed so that they no longer cover the added tables.  A pattern
 * that covers one of those is replaced by the names of the other tables that it covers.
 */
static List *
exclusions_without(Remote *source, List *exclude, List *added)
{
	List *names = sorted_texts(tables_names(added));
	List *kept = NIL;
	ListCell *pattern;
	ListCell *covered;
	ListCell *cell;

	forboth(pattern, exclude, covered, tables_of_each_pattern(source, exclude))
	{
		List *others = NIL;

		foreach(cell, lfirst(covered))
			if (!sorted_has_text(names, lfirst(cell)))
				others = lappend(others, lfirst(cell));
		if (list_length(others) == list_length(lfirst(covered)))
			kept = lappend(kept, lfirst(pattern));
		else
			kept = list_concat(kept, others);
	}
	return kept;
}

/*
 * The second half of alter_stream().  Tables are dropped by excluding them.  We only publish the
 * added ones; the worker notices that its destinations lack them, and has them loaded.
 */
void
tandem_autonomous_alter_stream(List *options)
{
	Stream *stream = command_stream(options);
	List *add = array_parse(option_value(options, "add"));
	List *drop = array_parse(option_value(options, "drop"));
	List *tables = stream->tables;
	List *exclude = stream->exclude;
	StreamSettings settings = given_settings(options);
	Remote *source = NULL;

	stream_refuse_if_switching(stream);
	if (add != NIL || drop != NIL)
		source = remote_connect(node_lookup_in_xact(stream->source));
	if (drop != NIL)
		check_dropped_tables(source, drop);
	if (add != NIL)
	{
		int given = command_bool_setting(options, "full_identity");
		bool full_identity = given != NOT_GIVEN ? given : stream->full_identity;
		List *added = check_added_tables(source, add, drop, full_identity);
		Preflight report = {0};

		exclude = exclusions_without(source, exclude, added);
		baseline_extend(stream, add, list_concat_copy(exclude, drop), &report);
		preflight_print_warnings(&report);

		/* A stream without patterns has all tables already, and must keep them. */
		if (tables != NIL)
			tables = list_concat_copy(tables, add);
	}

	catalog_begin();
	if (!stream_update_patterns(stream, tables, list_concat_copy(exclude, drop)))
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("stream \"%s\" was just altered by another session", stream->name),
				 errhint("Call again.")));
	stream_update_settings(stream->id, &settings);
	catalog_commit();

	withholding_approve(source, stream->id, add);
	if (source != NULL)
		(void) publication_sync(source, stream);
	stream_wake_worker_and_wait(stream->id);
}
