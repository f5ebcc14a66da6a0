/*-------------------------------------------------------------------------
 * resync.c
 *	  tandem.resync() and tandem.replay_exceptions(), which repair a destination.
 *
 * Both only start a job, which commits on its own, so they need no autonomous
 * transaction.  The jobs are in stream/job/load.c and stream/job/replay.c.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/call.h"
#include "base/sorted.h"
#include "base/text.h"
#include "copy/copy.h"
#include "node/hash_tree.h"
#include "stream/commands/internal.h"
#include "stream/job/job.h"

PG_FUNCTION_INFO_V1(tandem_resync);
PG_FUNCTION_INFO_V1(tandem_replay_exceptions);

/*
 * Return the names of the stream's published tables that some patterns select, or raise an error if
 * there is none.  A partition of a hash tree brings the tree's other partitions with it.
 */
static List *
find_named_tables(const Stream *stream, const char *target, List *patterns)
{
	Remote *source = remote_connect(node_lookup(stream->source));
	List *selected = tables_select(source, patterns, NIL)->tables;
	List *names = NIL;
	ListCell *cell;

	foreach(cell, table_states_for_tables(publication_list_tables(source, stream), selected))
		names = lappend(names, ((TableState *) lfirst(cell))->name);
	if (names != NIL)
		names = hash_trees_add_partitions(source, node_lookup(target), names, stream->tables,
										  stream->exclude);
	remote_close(source);
	if (names == NIL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_TABLE),
				 errmsg("stream \"%s\" has none of the tables to resync", stream->name),
				 errhint("Use tandem.alter_stream() to add tables.")));
	return names;
}

/* Has the source had DDL that the job's pass is yet to give a destination? */
static bool
has_changes_to_follow(const Stream *stream, const DestinationRow *destination)
{
	Follower *follower;
	List *shapes;

	if (!stream->follows_ddl)
		return false;
	follower = follower_create(destination->id, remote_connect(node_lookup(stream->source)),
							   remote_connect_writer(node_lookup(destination->target)));
	shapes = record_read_shapes(follower->target, destination->token);
	return follower_lacks_changes(follower, shapes, look_take(follower->source));
}

/* The arguments of check_resync(). */
typedef struct ResyncCheck
{
	const Stream *stream;
	int64 destination_id;
	List *options;
} ResyncCheck;

/*
 * Raise the error, if any, that the preflight of a resync job with these options would raise.
 *
 * The job makes the destination stop following its tables before it can check them, so a refusal
 * there would leave the destination stopped.  Here nothing has changed yet.
 */
static void
check_resync(void *arg)
{
	const Stream *stream = ((ResyncCheck *) arg)->stream;
	int64 destination_id = ((ResyncCheck *) arg)->destination_id;
	List *options = list_copy(((ResyncCheck *) arg)->options);
	DestinationRow *destination = destination_read_or_error(destination_id);
	List *named = array_parse(option_value(options, "named"));
	List *tables = stream->tables;
	Preflight *preflight;
	List *resynced;
	ListCell *cell;

	if (!destination_needs_full_load(destination))
		tables = array_parse(option_value(options, "tables"));
	preflight =
		preflight_begin_extended(node_lookup(stream->source), node_lookup(destination->target),
								 tables, stream->exclude, true, NULL, true);
	routing_admit_named_tables(preflight, options);
	fed_tables_check_loop(preflight);
	fed_tables_check_unclaimed(preflight, list_make1(destination->token));
	resynced = ownership_choose_resynced(preflight, destination_id, named);
	preflight_raise_if_errors(preflight);

	/* The other checks would find the tables as they are before the job has altered them. */
	if (has_changes_to_follow(stream, destination))
		return;
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		pair->resync = pair->target != NULL && sorted_has_text(resynced, pair->source->name);
	}
	options = options_add(options, OPTION_FOLLOWS_DDL, bool_text(stream->follows_ddl));
	(void) copy_check(preflight, options_add(options, OPTION_RESYNC, array_of_texts(resynced)));
	preflight_raise_if_errors(preflight);
}

/* Call check_resync().  If DDL gets in its way, the checks are left to the job. */
static void
try_to_check_resync(ResyncCheck *check)
{
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem preflight", ALLOCSET_DEFAULT_SIZES);
	ErrorData *error = call_in_subtransaction(check_resync, check, work);

	/* This closes the connections, and so releases the snapshot and the locks. */
	MemoryContextDelete(work);
	if (error != NULL && error->sqlerrcode != ERRCODE_T_R_SERIALIZATION_FAILURE)
		ReThrowError(error);
}

/* tandem.resync(stream, target, tables, wait, max_rate) */
Datum
tandem_resync(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	char *target = arg_text(fcinfo, 1, "target");
	List *patterns = arg_tables(fcinfo, 2);
	bool wait = arg_bool(fcinfo, 3, "wait");
	DestinationRow *destination = destination_read_or_error(destination_lookup_id(stream, target));
	int64 unfinished = 0;
	List *names = NIL;
	List *options;

	stream_refuse_if_switching(stream);
	if (state_needs_resync(destination->state))
		unfinished = destination_find_unfinished_load(destination->id);
	if (patterns != NIL)
		names = find_named_tables(stream, target, patterns);
	options = load_job_options(stream, LOAD_RESYNC, names);
	options = options_add(options, "owners", bool_text(destination->owners));
	options = options_add(options, "workers", int_text(destination->workers));
	options = options_add_list(options, "named", names);
	options = options_add_list(options, OPTION_APPROVE, patterns);
	options = options_add_max_rate(options, fcinfo, 4);
	stream_start_worker_or_error(stream);

	/*
	 * A load that has created tables cannot be replaced, so we resume it.  It resyncs the tables
	 * that it has, and goes on to their indexes and keys.  The worker then loads any others.
	 */
	if (unfinished != 0 && !job_is_alive(unfinished))
	{
		if (!PG_ARGISNULL(4))
			job_set_max_rate(unfinished, arg_max_rate(fcinfo, 4));
		job_resume(unfinished, wait);
		if (wait)
			stream_catch_up(stream, target, false, PG_INT32_MAX, NULL, NULL);
		PG_RETURN_VOID();
	}

	job_check_can_start(stream->source, target);

	/* If another job has the destination, ours is refused for that before it changes anything. */
	if (destination_find_unfinished_load(destination->id) == 0 &&
		(destination->job_id == 0 || !job_is_alive(destination->job_id)))
		try_to_check_resync(&(ResyncCheck) {stream, destination->id, options});
	(void) job_start(copy_kind.name, stream->source, target, options, wait);
	PG_RETURN_VOID();
}

/* tandem.replay_exceptions(stream, target) returns how many exceptions were dealt with. */
Datum
tandem_replay_exceptions(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	char *target = arg_text(fcinfo, 1, "target");
	DestinationRow *destination = destination_read_or_error(destination_lookup_id(stream, target));
	List *options = options_add(NIL, "destination", int_text(destination->id));
	int64 job_id;

	options = options_add(options, "lenient", "true");
	options = options_add(options, "workers", int_text(destination->workers));
	job_id = job_start(replay_kind.name, stream->source, target, options, true);

	/* A job that found nothing to do has no such option, which gives zero. */
	PG_RETURN_INT64(text_to_int(job_read_option(job_id, "replayed")));
}
