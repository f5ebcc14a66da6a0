/*-------------------------------------------------------------------------
 * stream.c
 *	  Create and alter streams.
 *
 * Each SQL function checks its arguments, and has an errand do the rest.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "mb/pg_wchar.h"
#include "miscadmin.h"

#include "apply/apply.h"
#include "base/call.h"
#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "copy/copy.h"
#include "job/job.h"
#include "node/lock_capacity.h"
#include "route/route.h"
#include "stream/common/common.h"

PG_FUNCTION_INFO_V1(tandem_create_stream);
PG_FUNCTION_INFO_V1(tandem_alter_stream);

PGDLLEXPORT void tandem_errand_create(List *options);
PGDLLEXPORT void tandem_errand_alter(List *options);

/* The three thresholds, from argument n on; those that are null are left out. */
static List *
add_thresholds(List *options, FunctionCallInfo fcinfo, int n)
{
	if (!PG_ARGISNULL(n))
		options = options_add(options, "split_after", int_text(arg_milliseconds(fcinfo, n, "split_after")));
	if (!PG_ARGISNULL(n + 1))
		options = options_add(options, "merge_within", int_text(arg_milliseconds(fcinfo, n + 1, "merge_within")));
	if (!PG_ARGISNULL(n + 2))
		options = options_add(options, "max_retained", int_text(arg_size(fcinfo, n + 2, "max_retained", 0, PG_INT64_MAX)));
	return options;
}

static void
store_thresholds(const char *id, List *options)
{
	(void) catalog_query("UPDATE tandem.stream SET split_after = nullif(coalesce($2::bigint * interval '1 ms', split_after), '0'),"
						 "  merge_within = nullif(coalesce($3::bigint * interval '1 ms', merge_within), '0'),"
						 "  max_retained = nullif(coalesce($4::bigint, max_retained), 0), full_identity = coalesce($5::bool, full_identity)"
						 " WHERE stream_id = $1::bigint",
						 5, id, option_value(options, "split_after"), option_value(options, "merge_within"),
						 option_value(options, "max_retained"), option_value(options, "full_identity"));
}

static void
preflight_stream(Preflight *preflight, List *options)
{
	List *to_widen;
	List *inputs;

	copy_kind.preflight(preflight, options);
	ownership_check_append(preflight, options);
	fed_tables_check_loop(preflight);
	prerequisites_check_source(preflight);
	prerequisites_warn_of_foreign_tables(preflight, preflight->selection);
	(void) prerequisites_check_tables(preflight, preflight->selection->tables, false, &to_widen, &inputs);
	if (!preflight->target->replica_role)
		preflight_add_warning(preflight, "session_replication_role",
							  psprintf("triggers, rules and foreign keys on node \"%s\" will act on the stream's changes", preflight->target->node->name),
							  "Let the role set session_replication_role.");
}

/* It is only a purpose of tandem.preflight(). */
const JobKind stream_preflight_kind = {.name = "stream", .writes = true, .preflight = preflight_stream};

Datum
tandem_create_stream(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 0, "stream");
	char *source = arg_text(fcinfo, 2, "source");
	List *options = options_add(options_add(NIL, "stream", name), "source", source);

	if (*name == '\0' || strlen(name) >= NAMEDATALEN)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_NAME),
				 errmsg("invalid stream name \"%.*s\"", pg_mbcliplen(name, strlen(name), NAMEDATALEN), name),
				 errhint("Choose a name of 1 to %d bytes.", NAMEDATALEN - 1)));
	options = options_add_list(options, "tables", arg_tables(fcinfo, 1));
	options = options_add_list(options, "exclude", arg_text_list(fcinfo, 3, "exclude"));
	options = add_thresholds(options, fcinfo, 4);
	options = options_add(options, "full_identity", bool_text(arg_bool(fcinfo, 7, "full_identity")));
	job_check_can_start(source, source);
	autonomous_run("tandem_errand_create", options);
	PG_RETURN_VOID();
}

/* The row comes first, so that whatever is made on the source can be found and dropped. */
static Stream *
record_stream(List *options)
{
	CatalogResult *rows;

	catalog_begin();
	rows = catalog_query("WITH s AS (INSERT INTO tandem.stream (owner, name, source, home, tables, exclude, full_identity)"
						 "  SELECT $1::oid, $2, $3, home, $4::text[], $5::text[], false FROM tandem.home ON CONFLICT DO NOTHING RETURNING stream_id, token)"
						 " INSERT INTO tandem.capture (stream_id, slot, is_clone) SELECT stream_id, 'pg_tandem_' || token, false FROM s RETURNING stream_id",
						 5, catalog_owner(), option_value(options, "stream"), option_value(options, "source"), option_value(options, "tables"),
						 option_value(options, "exclude"));
	if (rows->count == 0)
		ereport(ERROR,
				(errcode(ERRCODE_DUPLICATE_OBJECT),
				 errmsg("stream \"%s\" already exists", option_value(options, "stream")),
				 errhint("Use tandem.alter_stream() to change it, or tandem.drop_stream() first.")));
	stream_lock_for_command(text_to_int(rows->values[0][0]));
	store_thresholds(rows->values[0][0], options);
	catalog_commit();
	catalog_flush();
	return stream_find_by_id(text_to_int(rows->values[0][0]));
}

/*
 * The worker is launched first, and cleans up if this process dies.  The publication must be
 * committed before the slot is made, or decoding would not find it.
 */
static void
set_up_stream(const Stream *stream, Remote *source)
{
	stream_launch_worker_or_error(stream);
	publication_create(source, stream);
	preflight_raise_if_errors(publication_sync(source, stream));
	slot_create(source, stream->publication);
	(void) catalog_query("WITH c AS (UPDATE tandem.capture SET history = $2 WHERE stream_id = $1::bigint)"
						 " UPDATE tandem.stream SET ready = true WHERE stream_id = $1::bigint",
						 2, int_text(stream->id), source_wal_history(source));
	stream_wait_for_worker(stream->id);
}

void
tandem_errand_create(List *options)
{
	Preflight preflight = {.source = remote_connect(node_lookup_in_xact(option_value(options, "source")))};
	Selection *selection = tables_select(preflight.source, array_parse(option_value(options, "tables")), array_parse(option_value(options, "exclude")));
	MemoryContext context = CurrentMemoryContext;
	List *to_widen;
	List *inputs;
	List *tables;
	Stream *stream;

	prerequisites_check_source(&preflight);
	prerequisites_warn_of_foreign_tables(&preflight, selection);
	tables = prerequisites_check_tables(&preflight, selection->tables, option_bool(options, "full_identity"), &to_widen, &inputs);
	preflight_raise_if_errors(&preflight);
	lock_capacity_require(preflight.source, NIL, list_length(tables) + list_length(inputs),
						  psprintf("publish the tables of stream \"%s\"", option_value(options, "stream")));
	stream = record_stream(options);
	preflight_print_warnings(&preflight);

	PG_TRY();
	{
		set_up_stream(stream, preflight.source);
	}
	PG_CATCH();
	{
		ErrorData *error = bgworker_catch_error(context);

		/* The caller cancels us when it gives up, which must not stop this too. */
		pqsignal(SIGINT, SIG_IGN);
		QueryCancelPending = false;
		remote_close(preflight.source);
		stream_stop(stream->id);
		stream_remove(stream);
		ReThrowError(error);
	}
	PG_END_TRY();
}

Datum
tandem_alter_stream(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	List *options = add_thresholds(options_add(NIL, "stream", stream->name), fcinfo, 3);

	options = options_add_list(options, "add", arg_text_list(fcinfo, 1, "add_tables"));
	options = options_add_list(options, "drop", arg_text_list(fcinfo, 2, "drop_tables"));
	if (!PG_ARGISNULL(6))
		options = options_add(options, "full_identity", bool_text(PG_GETARG_BOOL(6)));
	if (!PG_ARGISNULL(1) && routing_has_uncommitted_changes())
		ereport(ERROR,
				(errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				 errmsg("cannot add tables to a stream in the transaction that changed a router "
						"or a mapping"),
				 errhint("COMMIT first.")));
	autonomous_run("tandem_errand_alter", options);
	PG_RETURN_VOID();
}

/* An exclusion that covers one of the added tables gives way to the names of its other ones. */
static List *
exclusions_without(Remote *source, List *exclude, List *added)
{
	List *names = NIL;
	List *kept = NIL;
	ListCell *pattern;
	ListCell *covered;
	ListCell *cell;

	foreach(cell, added)
		names = lappend(names, ((TableInfo *) lfirst(cell))->name);
	names = sorted_texts(names);
	forboth(pattern, exclude, covered, tables_of_each_pattern(source, exclude))
	{
		List *others = NIL;

		foreach(cell, lfirst(covered))
			if (!sorted_has_text(names, lfirst(cell)))
				others = lappend(others, lfirst(cell));
		kept = list_length(others) == list_length(lfirst(covered)) ? lappend(kept, lfirst(pattern)) : list_concat(kept, others);
	}
	return kept;
}

void
tandem_errand_alter(List *options)
{
	Stream *stream = stream_lookup(option_value(options, "stream"), true);
	List *add = array_parse(option_value(options, "add"));
	List *drop = array_parse(option_value(options, "drop"));
	char *old_tables = array_of_texts(stream->tables);
	char *old_exclude = array_of_texts(stream->exclude);
	Preflight preflight = {0};

	if (add != NIL || drop != NIL)
		preflight.source = remote_connect(node_lookup_in_xact(stream->source));
	if (drop != NIL)
	{
		List *dropped = tables_select(preflight.source, drop, NIL)->tables;

		lock_capacity_require(preflight.source, dropped, list_length(dropped), psprintf("drop %d tables from a stream", list_length(dropped)));
	}
	if (add != NIL)
	{
		List *added = tables_select(preflight.source, add, drop)->tables;
		bool full_identity = option_value(options, "full_identity") != NULL ? option_bool(options, "full_identity") : stream->full_identity;
		List *to_widen;
		List *inputs;

		lock_capacity_require(preflight.source, added, 0, psprintf("add %d tables to a stream", list_length(added)));
		(void) prerequisites_check_tables(&preflight, added, full_identity, &to_widen, &inputs);
		preflight_raise_if_errors(&preflight);
		preflight_print_warnings(&preflight);
		stream->exclude = exclusions_without(preflight.source, stream->exclude, added);
		if (stream->tables != NIL)
			stream->tables = list_concat(stream->tables, add);
	}

	catalog_begin();
	if (catalog_query("UPDATE tandem.stream SET tables = nullif($2::text[], '{}'), exclude = nullif($3::text[], '{}') WHERE stream_id = $1::bigint"
					  " AND coalesce(tables, '{}') = coalesce($4::text[], '{}') AND coalesce(exclude, '{}') = coalesce($5::text[], '{}')",
					  5, int_text(stream->id), array_of_texts(stream->tables), array_of_texts(list_concat(stream->exclude, drop)), old_tables, old_exclude)
			->processed == 0)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("stream \"%s\" was just altered by another session", stream->name),
				 errhint("Call again.")));
	store_thresholds(int_text(stream->id), options);
	catalog_commit();
	if (add != NIL)
		withholding_approve(preflight.source, int_text(stream->id), add);
	if (preflight.source != NULL)
		(void) publication_sync(preflight.source, stream);
	stream_wake_worker_and_wait(stream->id);
}
