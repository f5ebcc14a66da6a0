/*-------------------------------------------------------------------------
 * rules.c
 *	  tandem.on_collision(), tandem.on_error() and tandem.set_batching().
 *
 * These commands only store what they are given, in tandem.stream_rule or in the
 * rows of the stream and its destinations.  The worker reads that whenever it
 * starts a session for a destination, and the folder "apply" acts on the rules.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/text.h"
#include "stream/commands/internal.h"

PG_FUNCTION_INFO_V1(tandem_on_collision);
PG_FUNCTION_INFO_V1(tandem_on_error);
PG_FUNCTION_INFO_V1(tandem_set_batching);

PGDLLEXPORT void tandem_autonomous_set_rules(List *options);
PGDLLEXPORT void tandem_autonomous_set_batching(List *options);

#define MAX_BATCH_CHANGES 1000000
#define MIN_BATCH_BYTES 1024
#define MAX_BATCH_BYTES (INT64CONST(1024) * 1024 * 1024)
#define MAX_RETRIES 1000000

/*
 * Commit the caller's transaction, and wait until the worker has restarted one destination, or all
 * if "destination_id" is zero, under what the transaction has stored.
 */
static void
commit_and_restart(const Stream *stream, int64 destination_id)
{
	destination_advance_generation(stream->id, destination_id);
	catalog_commit();
	stream_wake_worker_and_wait(stream->id);
}

/* tandem.on_collision(stream, target, tables, duplicate_insert, missing_update, missing_delete) */
Datum
tandem_on_collision(PG_FUNCTION_ARGS)
{
	static const char *const choices[NUM_COLLISIONS][4] = {
		[COLLISION_DUPLICATE_INSERT] = {"error", "overwrite", "skip", NULL},
		[COLLISION_MISSING_UPDATE] = {"error", "insert", "skip", NULL},
		[COLLISION_MISSING_DELETE] = {"error", "skip", NULL}};
	List *patterns = arg_tables(fcinfo, 2);
	List *options = options_add_list(command_options(fcinfo, 1), "tables", patterns);
	List *events = NIL;
	List *actions = NIL;

	/* The last three arguments are in the order of the kinds of collision. */
	for (int i = 0; i < NUM_COLLISIONS; i++)
	{
		int choice;

		if (PG_ARGISNULL(3 + i))
			continue;
		choice = arg_word(fcinfo, 3 + i, collision_names[i], choices[i]);
		events = lappend(events, pstrdup(collision_names[i]));
		actions = lappend(actions, pstrdup(choices[i][choice]));
	}
	if (events == NIL)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("no rule for a collision was given"),
				 errhint("Pass duplicate_insert, missing_update or missing_delete.")));
	options = options_add_list(options, "events", events);
	options = options_add_list(options, "actions", actions);
	autonomous_run("tandem_autonomous_set_rules", options);
	PG_RETURN_VOID();
}

/* Return an argument that is an SQLSTATE or its class, in upper case.  Null gives "", for any. */
static char *
arg_sqlstate(FunctionCallInfo fcinfo, int n)
{
	char *code = arg_text_or_null(fcinfo, n);
	size_t length;

	if (code == NULL)
		return "";
	for (char *c = code; *c != '\0'; c++)
		*c = (char) pg_ascii_toupper((unsigned char) *c);
	length = strlen(code);
	if ((length != 2 && length != 5) ||
		strspn(code, "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ") != length)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("invalid value for argument \"sqlstate\": \"%s\"", code),
				 errhint("Give a code such as '23514', or a class such as '23'.")));
	return code;
}

/* tandem.on_error(stream, action, sqlstate, target, tables, max_retries, delay) */
Datum
tandem_on_error(PG_FUNCTION_ARGS)
{
	static const char *const choices[] = {"stop", "retry", "skip_change", "skip_transaction", NULL};
	List *patterns = arg_tables(fcinfo, 4);
	List *options = options_add_list(command_options(fcinfo, 3), "tables", patterns);
	char *action = pstrdup(choices[arg_word(fcinfo, 1, "action", choices)]);

	options = options_add_list(options, "actions", list_make1(action));
	options = options_add_list(options, "events", list_make1(arg_sqlstate(fcinfo, 2)));
	options = options_add(options, "max_retries",
						  int_text(arg_int(fcinfo, 5, "max_retries", 0, MAX_RETRIES)));
	options = options_add(options, "delay", int_text(arg_milliseconds(fcinfo, 6, "delay")));
	autonomous_run("tandem_autonomous_set_rules", options);
	PG_RETURN_VOID();
}

/*
 * Return a RuleTable for each of the topmost tables that some patterns select on the source.  A
 * rule is stored for a parent and not for each of its children, so that it covers future partitions
 * too.
 */
static List *
find_rule_tables(const Stream *stream, List *patterns)
{
	Remote *source = remote_connect(node_lookup_in_xact(stream->source));
	Selection *selection = tables_select(source, patterns, NIL);
	PGresult *result = remote_query(
		source,
		"WITH RECURSIVE chosen AS (SELECT unnest($1::oid[] || $2::oid[]) AS oid),"
		" up(oid, ancestor) AS (SELECT oid, oid FROM chosen"
		"   WHERE oid NOT IN (SELECT inhrelid FROM pg_inherits WHERE inhparent IN (TABLE chosen))"
		"  UNION SELECT oid, inhparent FROM up JOIN pg_inherits ON inhrelid = ancestor)"
		" SELECT nspname, relname, depth, c.oid"
		" FROM (SELECT oid, count(*) AS depth FROM up GROUP BY oid) t"
		"  JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace",
		2, tables_oid_array(selection->tables), array_of_oids(selection->parents));
	List *tables = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		RuleTable *table = palloc(sizeof(RuleTable));

		table->schema = remote_text(result, row, 0);
		table->name = remote_text(result, row, 1);
		table->depth = (int) remote_int(result, row, 2);
		table->oid = remote_int(result, row, 3);
		tables = lappend(tables, table);
	}
	return tables;
}

/* The second half of on_collision() and of on_error(). */
void
tandem_autonomous_set_rules(List *options)
{
	Stream *stream = command_stream(options);
	List *patterns = array_parse(option_value(options, "tables"));
	RuleSet rules = {
		.stream_id = stream->id,
		.destination_id = command_destination_id(options),
		.all_tables = patterns == NIL,
		.tables = patterns != NIL ? find_rule_tables(stream, patterns) : NIL,
		.events = array_parse(option_value(options, "events")),
		.actions = array_parse(option_value(options, "actions")),
		.max_retries = (int) text_to_int(option_value(options, "max_retries")),
		.delay_ms = text_to_int(option_value(options, "delay"))};

	catalog_begin();
	rules_replace(&rules);
	commit_and_restart(stream, rules.destination_id);
}

/* tandem.set_batching(stream, target, mode, max_changes, max_bytes, split_transactions) */
Datum
tandem_set_batching(PG_FUNCTION_ARGS)
{
	static const char *const modes[] = {"set", "row", NULL};
	List *options = command_options(fcinfo, 1);

	if (!PG_ARGISNULL(2))
		options = options_add(options, "mode", modes[arg_word(fcinfo, 2, "mode", modes)]);
	if (!PG_ARGISNULL(3))
		options = options_add(options, "max_changes",
							  int_text(arg_int(fcinfo, 3, "max_changes", 1, MAX_BATCH_CHANGES)));
	if (!PG_ARGISNULL(4))
		options = options_add(
			options, "max_bytes",
			int_text(arg_size(fcinfo, 4, "max_bytes", MIN_BATCH_BYTES, MAX_BATCH_BYTES)));
	if (!PG_ARGISNULL(5))
		options = options_add(options, "split_transactions", bool_text(PG_GETARG_BOOL(5)));
	autonomous_run("tandem_autonomous_set_batching", options);
	PG_RETURN_VOID();
}

/* The second half of set_batching(). */
void
tandem_autonomous_set_batching(List *options)
{
	Stream *stream = command_stream(options);
	int64 destination_id = command_destination_id(options);
	BatchSettings settings = {
		.mode = option_value(options, "mode"),
		.max_changes = command_int_setting(options, "max_changes"),
		.max_bytes = command_int_setting(options, "max_bytes"),
		.split_transactions = command_bool_setting(options, "split_transactions")};

	catalog_begin();
	batching_update(stream->id, destination_id, &settings);
	commit_and_restart(stream, destination_id);
}
