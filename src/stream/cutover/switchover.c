/*-------------------------------------------------------------------------
 * switchover.c
 *	  tandem.switchover(), which moves a running application to a destination.
 *
 * switchover.h has the overview.  This file has the steps before the pause.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "base/call.h"
#include "base/text.h"
#include "copy/copy.h"
#include "stream/cutover/switchover.h"

PG_FUNCTION_INFO_V1(tandem_switchover);

PGDLLEXPORT void tandem_autonomous_switchover(List *options);

/* Add the words of the argument "accept" to a call's options. */
static List *
add_accepted(List *options, List *words)
{
	ListCell *cell;

	foreach(cell, words)
	{
		int kind = word_index(lfirst(cell), unfenced_words);

		if (kind < 0)
			ereport(ERROR,
					(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					 errmsg("invalid value for argument \"accept\": \"%s\"", (char *) lfirst(cell)),
					 errhint("Valid values are \"%s\", \"%s\", \"%s\".", unfenced_words[0],
							 unfenced_words[1], unfenced_words[2])));
		options = options_add(options, unfenced_words[kind], "true");
	}
	return options;
}

/* Add the arguments "pooler" and "pooler_database", of which either may be NULL. */
static List *
add_pooler(List *options, const char *pooler, const char *database)
{
	if (pooler == NULL && database != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("argument \"pooler_database\" needs the argument \"pooler\""),
				 errhint("Pass the node that leads to PgBouncer's admin console.")));
	if (pooler != NULL)
	{
		job_check_can_start(pooler, pooler);
		options = options_add(options, "pooler", pooler);
	}
	return database != NULL ? options_add(options, "pooler_database", database) : options;
}

/*
 * tandem.switchover(stream, target, pooler, pooler_database, reverse, max_pause, verify, accept,
 *					 dry_run)
 */
Datum
tandem_switchover(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	char *target = arg_text(fcinfo, 1, "target");
	int64 max_pause_ms = arg_milliseconds(fcinfo, 5, "max_pause");
	List *options = options_add(options_add(NIL, "stream", stream->name), "target", target);
	List *result;
	char *values[2];

	if (max_pause_ms < 1 || max_pause_ms > SECS_PER_DAY * 1000L)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("argument \"max_pause\" must be from a millisecond to a day"),
				 errhint("Give an interval such as '5 s'.")));
	options = add_pooler(options, arg_text_or_null(fcinfo, 2), arg_text_or_null(fcinfo, 3));
	options = options_add(options, "reverse", bool_text(arg_bool(fcinfo, 4, "reverse")));
	options = options_add(options, "max_pause", int_text(max_pause_ms));
	options = options_add(options, "verify", bool_text(arg_bool(fcinfo, 6, "verify")));
	options = add_accepted(options, arg_text_list(fcinfo, 7, "accept"));
	options = options_add(options, "dry_run", bool_text(arg_bool(fcinfo, 8, "dry_run")));
	job_check_can_start(stream->source, target);
	srf_begin(fcinfo);

	/* The worker also sees to an earlier switchover that a restart has cut short. */
	stream_start_worker_or_error(stream);
	result = array_parse(autonomous_run_for_result("tandem_autonomous_switchover", options));
	for (int i = 0; i < (int) lengthof(values); i++)
		values[i] = *(char *) list_nth(result, i) != '\0' ? list_nth(result, i) : NULL;
	srf_add_row(fcinfo, values);
	return (Datum) 0;
}

/* Give the caller its row, in which an empty string is a null.  A dry run has no pause. */
static void
return_result(const Switchover *switchover)
{
	TimestampTz resumed_at = switchover->resumed_at;
	char *pause = resumed_at != 0
					  ? psprintf(INT64_FORMAT " microseconds", resumed_at - switchover->paused_at)
					  : "";

	autonomous_return(
		array_of_texts(list_make2(pause, switchover->reverse ? switchover->way_back.name : "")));
}

/* Lock the stream, and return the state of a call with these options. */
static Switchover *
begin_call(List *options)
{
	Switchover *switchover = palloc0(sizeof(Switchover));
	Cutover *cutover = &switchover->cutover;

	switchover_lock(command_stream(options));
	*cutover = (Cutover) {.verb = "switch over",
						  .is_live = true,
						  .stream = command_stream(options),
						  .target = option_value(options, "target"),
						  .verify = option_bool(options, "verify")};
	cutover->destination =
		destination_read_or_error(destination_lookup_id(cutover->stream, cutover->target));
	switchover->record =
		(SwitchoverRecord) {.stream = cutover->stream,
							.target = cutover->target,
							.target_token = cutover->destination->token,
							.source_token = "",
							.pooler = option_value(options, "pooler"),
							.pooler_database = option_value(options, "pooler_database")};
	switchover->reverse = option_bool(options, "reverse");
	switchover->max_pause_ms = (int) text_to_int(option_value(options, "max_pause"));
	for (int kind = 0; kind < NUM_UNFENCED; kind++)
		switchover->accepts[kind] = option_bool(options, unfenced_words[kind]);
	return switchover;
}

/* Raise an error for all that refuses the switchover but the rows, and print the warnings. */
static void
check_all(Switchover *switchover)
{
	Cutover *cutover = &switchover->cutover;
	const Stream *stream = cutover->stream;

	stream_catch_up(stream, cutover->target, true, CATCH_UP_MS, NULL, NULL);

	/* A compare has a coordinator and a worker.  Later come the settler and the reverse stream. */
	switchover_require_worker_slots(cutover->verify || switchover->reverse ? 2 : 1);
	switchover_check(switchover);
	if (switchover->record.pooler != NULL)
		switchover_check_pooler(switchover);
	switchover_warn_of_other_tables(switchover);
	if (switchover->reverse)
		reverse_check(switchover);
	else if (list_length(destination_list(stream->id, NULL)) > 1)
		preflight_add_warning(&cutover->preflight, stream->name,
							  psprintf("the other destinations of stream \"%s\" get no changes "
									   "after a switchover without a way back",
									   stream->name),
							  "Give them a stream from the target.");
	cutover_report_findings(cutover);
}

static void
verify_rows(Cutover *cutover)
{
	if (cutover->verify && cutover->streamed != NIL)
		cutover_verify_streamed(cutover);
}

/* Fence the target, so that what we compare stays so, and give it what no stream carries. */
static void
prepare_target(Switchover *switchover)
{
	Cutover *cutover = &switchover->cutover;
	Fence fence = switchover_target_fence(switchover);

	fence_install(cutover->preflight.target, &fence, FENCE_CLOSED);
	verify_rows(cutover);

	/* A migration may have been deployed during the compare. */
	stream_catch_up(cutover->stream, cutover->target, true, CATCH_UP_MS, NULL, NULL);
	cutover_find_tables(cutover);
	cutover->preflight.findings = NIL;
	switchover->extension_rows = switchover_digest_extension_rows(switchover);
	cutover_copy_unstreamed(cutover);
	(void) remote_exec(cutover->preflight.target, "COMMIT");
	cutover_report_findings(cutover);
	reverse_define(switchover);
}

/*
 * Make the reverse stream and the source's fence.  The definitions are noted first, and all is then
 * checked and prepared as they are, so the pause has only to see that they are still the same.
 */
static void
prepare_pause(Switchover *switchover)
{
	Cutover *cutover = &switchover->cutover;
	Preflight *nodes = &cutover->preflight;
	Fence source_fence = switchover_source_fence(switchover);
	Fence target_fence = switchover_target_fence(switchover);
	List *sequences;

	if (switchover->reverse)
		reverse_create(switchover);
	switchover->source_definitions = definitions_watch(nodes->source, cutover->stream);
	switchover->catch_up = catch_up_begin(cutover->stream, cutover->target, true);
	switchover->published = publication_list_tables(nodes->source, cutover->stream);
	catch_up_wait(switchover->catch_up, CATCH_UP_MS);
	switchover->target_definitions = definitions_watch(nodes->target, &switchover->way_back);

	switchover_check(switchover);
	nodes->findings = NIL;
	fence_install(nodes->target, &target_fence, FENCE_CLOSED);
	fence_take_over(nodes->target, target_fence.token);
	if (switchover->reverse)
		reverse_prepare(switchover);
	fence_remove_lifted(nodes->source);
	fence_install(nodes->source, &source_fence, FENCE_OPEN);

	sequences = sequences_list(nodes, "{}");
	switchover->sequences = list_concat(sequences_list_unowned(nodes, sequences), sequences);
	copy_sequences(nodes, switchover->sequences,
				   cutover->verify ? TARGET_ROWS_EQUAL : TARGET_ROWS_UNVERIFIED);
	cutover_report_findings(cutover);
	if (switchover->record.pooler != NULL)
		switchover_check_pooler(switchover);
}

static void
run_up_to_record(void *arg)
{
	Switchover *switchover = arg;

	prepare_target(switchover);
	switchover_launch_settler(switchover->record.stream);
	switchover_insert(&switchover->record);
}

static void
run_up_to_commit_point(void *switchover)
{
	prepare_pause(switchover);
	switchover_pause(switchover);
}

/* The second half of switchover(). */
void
tandem_autonomous_switchover(List *options)
{
	Switchover *switchover = begin_call(options);
	Preflight *nodes = &switchover->cutover.preflight;
	Settlement settlement = {.record = &switchover->record};
	ErrorData *error;
	bool was_fenced;

	check_all(switchover);
	if (option_bool(options, "dry_run"))
	{
		verify_rows(&switchover->cutover);
		return_result(switchover);
		return;
	}

	was_fenced = fence_read_state(nodes->target, switchover->record.target_token) == FENCE_CLOSED;
	if ((error = bgworker_try(run_up_to_record, switchover)) != NULL)
		switchover_give_up_early(switchover, error, was_fenced);

	if ((error = bgworker_try(run_up_to_commit_point, switchover)) == NULL)
	{
		settlement.target = nodes->target;
		settlement.console = switchover->console;
		error = switchover_try_to_settle(&settlement);
		switchover->resumed_at = settlement.resumed_at;
	}
	if (error != NULL)
		switchover_recover(switchover, error);
	return_result(switchover);
}
