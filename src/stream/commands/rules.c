/*-------------------------------------------------------------------------
 * rules.c
 *	  The calls that set a stream's rules and its batching.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "stream/common/common.h"

PG_FUNCTION_INFO_V1(tandem_on_collision);
PG_FUNCTION_INFO_V1(tandem_on_error);
PG_FUNCTION_INFO_V1(tandem_set_batching);

PGDLLEXPORT void tandem_errand_rules(List *options);
PGDLLEXPORT void tandem_errand_batching(List *options);

#define MAX_BATCH_CHANGES 1000000
#define MIN_BATCH_BYTES 1024
#define MAX_BATCH_BYTES (INT64CONST(1024) * 1024 * 1024)
#define MAX_RETRIES 1000000

/* The destinations that a call concerns begin afresh, under what it has set. */
static void
put_in_force(const Stream *stream, List *options)
{
	(void) catalog_query("UPDATE tandem.destination SET generation = generation + 1"
						 " WHERE stream_id = $1::bigint AND coalesce(destination_id = $2::bigint, true)",
						 2, int_text(stream->id), option_value(options, "destination"));
	catalog_commit();
	stream_wake_worker_and_wait(stream->id);
}

Datum
tandem_on_collision(PG_FUNCTION_ARGS)
{
	static const char *const choices[NUM_COLLISIONS][4] = {{"error", "overwrite", "skip"}, {"error", "insert", "skip"}, {"error", "skip"}};
	List *options = options_add_list(destination_options(fcinfo, 1), "tables", arg_tables(fcinfo, 2));
	List *events = NIL;
	List *actions = NIL;

	for (int i = 0; i < NUM_COLLISIONS; i++)
	{
		if (PG_ARGISNULL(3 + i))
			continue;
		events = lappend(events, pstrdup(collision_names[i]));
		actions = lappend(actions, pstrdup(choices[i][arg_word(fcinfo, 3 + i, collision_names[i], choices[i])]));
	}
	if (events == NIL)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("no rule for a collision was given"),
				 errhint("Pass duplicate_insert, missing_update or missing_delete.")));
	autonomous_run("tandem_errand_rules", options_add_list(options_add_list(options, "events", events), "actions", actions));
	PG_RETURN_VOID();
}

/* A code or a class in capitals; empty for any error. */
static char *
arg_sqlstate(FunctionCallInfo fcinfo, int n)
{
	char *code = arg_text_or_null(fcinfo, n);
	size_t length = code != NULL ? strlen(code) : 0;

	if (code == NULL)
		return "";
	for (char *c = code; *c != '\0'; c++)
		*c = (char) pg_ascii_toupper((unsigned char) *c);
	if ((length != 2 && length != 5) || strspn(code, "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ") != length)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("invalid value for argument \"sqlstate\": \"%s\"", code),
				 errhint("Give a code such as '23514', or a class such as '23'.")));
	return code;
}

Datum
tandem_on_error(PG_FUNCTION_ARGS)
{
	static const char *const choices[] = {"stop", "retry", "skip_change", "skip_transaction", NULL};
	List *options = options_add_list(destination_options(fcinfo, 3), "tables", arg_tables(fcinfo, 4));

	options = options_add_list(options, "actions", list_make1(pstrdup(choices[arg_word(fcinfo, 1, "action", choices)])));
	options = options_add_list(options, "events", list_make1(arg_sqlstate(fcinfo, 2)));
	options = options_add(options, "max_retries", int_text(arg_int(fcinfo, 5, "max_retries", 0, MAX_RETRIES)));
	options = options_add(options, "delay", int_text(arg_milliseconds(fcinfo, 6, "delay")));
	autonomous_run("tandem_errand_rules", options);
	PG_RETURN_VOID();
}

/* Arrays of the names and depths of the topmost tables that the patterns select, so that a rule covers partitions to come. */
static PGresult *
rule_tables(const Stream *stream, List *patterns)
{
	Remote *source = remote_connect(node_lookup_in_xact(stream->source));
	Selection *selection = tables_select(source, patterns, NIL);

	return remote_query(source,
						"WITH RECURSIVE chosen AS (SELECT unnest($1::oid[] || $2::oid[]) AS oid),"
						" up(oid, ancestor) AS (SELECT oid, oid FROM chosen"
						"   WHERE oid NOT IN (SELECT inhrelid FROM pg_inherits WHERE inhparent IN (TABLE chosen))"
						"  UNION SELECT oid, inhparent FROM up JOIN pg_inherits ON inhrelid = ancestor)"
						" SELECT array_agg(nspname), array_agg(relname), array_agg(depth)"
						" FROM (SELECT oid, count(*) AS depth FROM up GROUP BY oid) t JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace",
						2, tables_oid_array(selection->tables), array_of_oids(selection->parents));
}

void
tandem_errand_rules(List *options)
{
	Stream *stream = stream_lookup(option_value(options, "stream"), true);
	List *patterns = array_parse(option_value(options, "tables"));
	PGresult *tables = patterns != NIL ? rule_tables(stream, patterns) : NULL;

	/* "IS TRUE" makes that a lookup in a hash table, and not a join whose plan could be quadratic. */
	catalog_begin();
	(void) catalog_query("WITH given AS (SELECT quote_ident(schema) || '.' || quote_ident(name) AS table_name, depth, event, action"
						 "  FROM unnest($3::text[], $4::text[], $5::int[]) t(schema, name, depth), unnest($6::text[], $7::text[]) e(event, action)),"
						 " replaced AS (DELETE FROM tandem.stream_rule WHERE stream_id = $1::bigint AND destination_id IS NOT DISTINCT FROM $2::bigint"
						 "  AND ((event, coalesce(table_name, '')) IN (SELECT event, coalesce(table_name, '') FROM given)) IS TRUE)"
						 " INSERT INTO tandem.stream_rule SELECT $1::bigint, $2::bigint, table_name, depth, event, action,"
						 "  CASE action WHEN 'retry' THEN $8::int END, CASE action WHEN 'retry' THEN $9::bigint * interval '1 ms' END FROM given",
						 9, int_text(stream->id), option_value(options, "destination"), tables ? remote_text(tables, 0, 0) : NULL,
						 tables ? remote_text(tables, 0, 1) : NULL, tables ? remote_text(tables, 0, 2) : "{0}", option_value(options, "events"),
						 option_value(options, "actions"), option_value(options, "max_retries"), option_value(options, "delay"));
	put_in_force(stream, options);
}

Datum
tandem_set_batching(PG_FUNCTION_ARGS)
{
	static const char *const modes[] = {"set", "row", NULL};
	List *options = destination_options(fcinfo, 1);

	if (!PG_ARGISNULL(2))
		options = options_add(options, "mode", modes[arg_word(fcinfo, 2, "mode", modes)]);
	if (!PG_ARGISNULL(3))
		options = options_add(options, "max_changes", int_text(arg_int(fcinfo, 3, "max_changes", 1, MAX_BATCH_CHANGES)));
	if (!PG_ARGISNULL(4))
		options = options_add(options, "max_bytes", int_text(arg_size(fcinfo, 4, "max_bytes", MIN_BATCH_BYTES, MAX_BATCH_BYTES)));
	if (!PG_ARGISNULL(5))
		options = options_add(options, "split_transactions", bool_text(PG_GETARG_BOOL(5)));
	autonomous_run("tandem_errand_batching", options);
	PG_RETURN_VOID();
}

/* What is set for the stream holds for all its destinations, those to come too. */
void
tandem_errand_batching(List *options)
{
	Stream *stream = stream_lookup(option_value(options, "stream"), true);

	catalog_begin();
	(void) catalog_query("WITH s AS (UPDATE tandem.stream SET mode = coalesce($3, mode), max_changes = coalesce($4::int, max_changes),"
						 "   max_bytes = coalesce($5::bigint, max_bytes), split_transactions = coalesce($6::bool, split_transactions)"
						 "  WHERE stream_id = $1::bigint AND $2 IS NULL)"
						 " UPDATE tandem.destination SET mode = coalesce($3, mode), max_changes = coalesce($4::int, max_changes),"
						 "  max_bytes = coalesce($5::bigint, max_bytes), split_transactions = coalesce($6::bool, split_transactions)"
						 " WHERE stream_id = $1::bigint AND coalesce(destination_id = $2::bigint, true)",
						 6, int_text(stream->id), option_value(options, "destination"), option_value(options, "mode"), option_value(options, "max_changes"),
						 option_value(options, "max_bytes"), option_value(options, "split_transactions"));
	put_in_force(stream, options);
}
