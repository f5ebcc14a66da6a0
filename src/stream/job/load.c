/*-------------------------------------------------------------------------
 * load.c
 *	  Load tables of a destination by a copy job, and have it follow them from there.
 *
 * A load is an ordinary copy job with some more options:
 *
 *	stream		the stream's id
 *	purpose		a LoadPurpose; empty if a job is resumed after its load was finished
 *	some		whether only the tables in the option "tables" are loaded
 *	named		the tables that the user has named in tandem.resync()
 *
 * load_check_rows() adds OPTION_RESYNC, which lists the tables to compare and
 * repair rather than copy.
 *
 * If all tables are loaded, the destination gives up its position and gets that
 * of the job's snapshot at the end.  If only some are, it is held at the snapshot
 * until they are loaded, and then goes on with all of its tables.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "base/sorted.h"
#include "base/text.h"
#include "copy/copy.h"
#include "node/ddl.h"
#include "node/dialect.h"
#include "node/hash_tree.h"
#include "stream/job/internal.h"

#define SLOT_POLL_MS 100

/* Starting workers takes longer than loading tables of no more than this size. */
#define SMALL_LOAD_BYTES (1024 * 1024)

/* In the order of LoadPurpose. */
const char *const load_purpose_names[] = {"add", "join", "resync", NULL};

/*
 * Return the options for a copy job that loads the named tables of a stream, or all of them if
 * "tables" is NIL.  The caller must add the destination's "owners" and "workers".
 */
List *
load_job_options(const Stream *stream, LoadPurpose purpose, List *tables)
{
	List *options = options_add(NIL, "stream", int_text(stream->id));

	options = options_add(options, "purpose", load_purpose_names[purpose]);
	options = options_add(options, "some", bool_text(tables != NIL));
	options = options_add_list(options, "tables", tables != NIL ? tables : stream->tables);
	options = options_add_list(options, "exclude", stream->exclude);
	options = options_add(options, "lenient", "true");
	return options_add(options, "if_exists", if_exists_words[IF_EXISTS_ERROR]);
}

/* Return those elements of a list of TableState whose source table is in a list of TableInfo. */
List *
table_states_for_tables(List *states, List *tables)
{
	List *selected = NIL;
	List *oids = sorted_oids(tables_oids(tables));
	ListCell *cell;

	foreach(cell, states)
		if (sorted_has_oid(oids, ((TableState *) lfirst(cell))->source_oid))
			selected = lappend(selected, lfirst(cell));
	return selected;
}

/*
 * Note in each TableState the signature of the routing under which the target got the table's rows.
 * The worker stops following a table whose signature changes.  "routing" may be NULL.
 */
void
table_states_set_routing(List *states, const Routing *routing)
{
	ListCell *cell;

	foreach(cell, states)
	{
		TableState *state = lfirst(cell);

		state->routing = routing_signature(routing, state->name);
	}
}

/* Fail a job whose destination is gone.  A destination can be dropped at any moment of a job. */
void
raise_destination_dropped(const Job *job)
{
	ereport(ERROR,
			(errcode(ERRCODE_UNDEFINED_OBJECT),
			 errmsg("node \"%s\" was dropped from its stream", job->target->name)));
	pg_unreachable();
}

/* Is this a copy job that still has a destination to load? */
bool
job_is_load(const Job *job)
{
	const char *purpose = option_value(job->options, "purpose");

	return purpose != NULL && *purpose != '\0';
}

/* The job must be a load. */
static bool
has_purpose(const Job *job, LoadPurpose purpose)
{
	return strcmp(option_value(job->options, "purpose"), load_purpose_names[purpose]) == 0;
}

/* Return the patterns or names in one of a job's options. */
static List *
option_list(const Job *job, const char *name)
{
	return array_parse(option_value(job->options, name));
}

/* Create the destination that a job is to add.  If it exists, check_can_replace_load() objects. */
static void
insert_destination(const Job *job, const Stream *stream)
{
	DestinationRow values = {
		.stream_id = stream->id,
		.target = job->target->name,
		.owners = option_bool(job->options, "owners"),
		.workers = (int) text_to_int(option_value(job->options, "workers")),
		.state = destination_state_to_copy,
		.job_id = job->id};

	(void) destination_insert(&values);
}

/* Raise an error unless a job may take over a destination that is not recorded as its own. */
static void
check_can_replace_load(const Job *job, const Stream *stream, const DestinationRow *destination)
{
	/*
	 * A job that is resumed, or that adds the destination, has already been stored in the
	 * destination's row.  If it is not there now, another job has come in between.  Any other job
	 * may replace a load that has died, except that LOAD_JOIN needs a streaming destination.
	 */
	if (job->planned || has_purpose(job, LOAD_ADD) ||
		(destination->job_id != 0 && job_is_alive(destination->job_id)) ||
		(has_purpose(job, LOAD_JOIN) && !state_is_streaming(destination->state)))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("destination \"%s\" of stream \"%s\" is in the hands of another job",
						job->target->name, stream->name),
				 errdetail("That job is loading it, or has loaded it since this one began."),
				 errhint("The view tandem.destinations shows its state and its job.")));

	/*
	 * An earlier load may have created tables and not built their indexes.  If we replaced it, it
	 * could never be resumed, so refuse.
	 */
	if (destination_find_unfinished_load(destination->id) != 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("job %s has not finished the tables that it created on node \"%s\"",
						int_text(destination->job_id), job->target->name),
				 errhint("Use tandem.resume_stream() to go on with it first.")));
}

/*
 * Raise an error if another live job holds a destination that we are about to take the position
 * from.  That job relies on the target staying as it is.
 */
static void
check_not_held(const Job *job, const Stream *stream, const DestinationRow *destination)
{
	int64 holder = destination->stop_job_id;

	if (destination->has_position && holder != 0 && holder != job->id && job_is_alive(holder))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("destination \"%s\" of stream \"%s\" is held by job %s",
						job->target->name, stream->name, int_text(holder)),
				 errhint("Wait for that job, or cancel it.")));
}

/*
 * Make the job the one that loads its destination, creating that if it is new, and decide whether
 * all tables are loaded.  The destination's row is locked meanwhile, so only one of two jobs wins.
 */
static void
claim_destination(Job *job, Alignment *alignment)
{
	const Stream *stream = alignment->stream;
	DestinationEvent event =
		has_purpose(job, LOAD_RESYNC) ? DEST_EVENT_RESYNC_STARTED : DEST_EVENT_COPY_STARTED;
	DestinationRow *destination;
	List *locked;
	int64 id;

	if (has_purpose(job, LOAD_ADD) && !job->planned)
		insert_destination(job, stream);
	id = destination_lookup_id(stream, job->target->name);

	catalog_begin();
	locked = destination_list_for_update(stream->id, id);
	if (locked == NIL)
		raise_destination_dropped(job);
	destination = linitial(locked);
	if (destination->job_id != job->id)
		check_can_replace_load(job, stream, destination);

	alignment->loaded = destination;
	alignment->whole =
		destination_needs_full_load(destination) || !option_bool(job->options, "some");
	if (alignment->whole)
		check_not_held(job, stream, destination);
	else
		alignment->held = list_make1(destination);
	destination_begin_load(id, job->id, alignment->whole);
	(void) destination_transition(id, event, NULL, NULL);
	catalog_commit();
}

/* Add to a new load of some tables those that must be resynced with them; see key_partners.c. */
static void
add_key_partners(Job *job, Remote *source, Remote *target, const char *token)
{
	List *tables = option_list(job, "tables");
	List *partners = NIL;
	ListCell *cell;

	if (target->replica_role || routing_load_unchecked(source, job->target) != NULL)
		return;
	foreach(cell, key_partners_find(target, apply_progress_read(target, token), tables))
		partners = lappend(partners, ((TableState *) lfirst(cell))->name);
	job_set_option(job, "tables", array_of_texts(sorted_texts(list_concat(tables, partners))));
}

/*
 * Record on the target that the destination does not follow the tables that are to be loaded, so
 * that the worker skips their changes.  If that is all tables, the position is removed instead.
 */
static void
stop_following_tables(Job *job, Alignment *alignment, Remote *source)
{
	const char *token = alignment->loaded->token;
	Remote *target = remote_connect_writer(job->target);
	Selection *selection;
	List *followed = NIL;
	ListCell *cell;

	apply_progress_create(target, token);

	/* The states are stored by name, so no pass may rename them meanwhile. */
	record_lock(target);
	if (!alignment->whole && !job->planned)
		add_key_partners(job, source, target, token);
	selection =
		tables_select_missing_ok(source, option_list(job, "tables"), option_list(job, "exclude"));
	foreach(cell,
			table_states_for_tables(apply_progress_read(target, token)->tables, selection->tables))
		if (((TableState *) lfirst(cell))->followed)
			followed = lappend(followed, lfirst(cell));
	if (alignment->whole)
		apply_progress_set_position(target, token, InvalidXLogRecPtr);
	else if (followed != NIL)
		apply_progress_set_tables(target, token, followed, false);
	remote_close(target);

	/* Have the worker read the apply progress again. */
	if (alignment->whole || followed != NIL)
		destination_advance_generation(alignment->stream->id, alignment->loaded->id);
}

/*
 * Wait until the destination's slot and the stream's publications are usable, and note the WAL
 * history that the slot belongs to.  After a slot was lost, the worker creates a new one.  That
 * must be older than our snapshot, or it would lack the changes in between.
 */
static void
wait_for_slot(Job *job, Alignment *alignment, Remote *source)
{
	TimestampTz since = GetCurrentTimestamp();

	for (;; sleep_interruptibly(SLOT_POLL_MS))
	{
		CaptureRow *capture = destination_read_capture(alignment->loaded->id);

		if (capture == NULL)
			raise_destination_dropped(job);
		alignment->history = capture->history;
		if (slot_get_state(source, capture->slot).usable && capture->history != NULL &&
			strcmp(capture->history, source_wal_history(source)) == 0 &&
			publication_find_problem(source, alignment->stream) == NULL)
			return;
		if (TimestampDifferenceExceeds(since, GetCurrentTimestamp(), STREAM_WAIT_TIMEOUT_MS))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("stream \"%s\" has no usable slot on node \"%s\"",
							alignment->stream->name, job->source->name),
					 capture->error ? errdetail_internal("%s", capture->error) : 0,
					 errhint("Its worker makes a new one; tandem.resume_stream() starts that.")));
	}
}

/*
 * Do all that a load must do before its snapshot is taken: claim the destination, settle which
 * tables are loaded, and make sure that the slot will have all of their later changes.  This fills
 * in the load's part of "alignment".
 */
void
load_prepare(Job *job, Alignment *alignment)
{
	bool routed = routing_exists_for_source(job->source->name);
	Stream *stream = stream_find_by_id(text_to_int(option_value(job->options, "stream")));
	Remote *source;

	if (stream == NULL || !stream->ready || !stream->belongs_here)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("the stream of job %s is gone", int_text(job->id))));
	alignment->stream = stream;
	claim_destination(job, alignment);
	elog(DEBUG1, "pg_tandem job " INT64_FORMAT " loads %s tables of stream \"%s\" to node \"%s\"",
		 job->id, alignment->whole ? "all" : "some", stream->name, job->target->name);
	alignment->adds = has_purpose(job, LOAD_ADD);
	load_give_up_outdated_plan(
		job, alignment, load_purpose_names[has_purpose(job, LOAD_JOIN) ? LOAD_JOIN : LOAD_RESYNC]);
	alignment->adds = has_purpose(job, LOAD_ADD);
	if (stream->follows_ddl && !alignment->adds)
		job->options = options_add(job->options, OPTION_FOLLOWS_DDL, "true");

	/* A job that preflight refused may be started again after a table has left the stream. */
	if (!job->planned)
		job_set_option(job, "exclude", array_of_texts(stream->exclude));

	/* A destination without a position needs all tables, whichever were asked for. */
	if (alignment->whole && (option_bool(job->options, "some") || !job->planned))
	{
		job_set_option(job, "some", "false");
		job_set_option(job, "tables", array_of_texts(stream->tables));
	}

	/* The partitions of a hash tree can only be loaded together. */
	source = remote_connect(job->source);
	if (option_bool(job->options, "some") && !job->planned)
	{
		List *tables = hash_trees_add_partitions(source, job->target, option_list(job, "tables"),
												 stream->tables, stream->exclude);

		job_set_option(job, "tables", array_of_texts(tables));
	}

	if (!has_purpose(job, LOAD_ADD))
		stop_following_tables(job, alignment, source);
	stream_wake_worker_and_wait(stream->id);
	wait_for_slot(job, alignment, source);

	/*
	 * The tables must be published before the snapshot.  Those of a LOAD_JOIN are, but the input
	 * tables of their routers may not be.
	 */
	if (!has_purpose(job, LOAD_JOIN) || routed)
	{
		Preflight *outcome = publication_sync(source, stream);

		if (has_purpose(job, LOAD_ADD) && routed)
			preflight_raise_if_errors(outcome);
	}
	alignment->published = publication_list_tables(source, stream);
	alignment->may_be_overlooked = remote_overlooks_publishing(source);
	remote_close(source);
}

/*
 * Adapt a load of some tables to those, once it has locked them.  It runs while the application
 * migrates, and its destination is held until it ends.
 */
void
load_tune(Job *job)
{
	const Alignment *alignment = job->alignment;
	int64 bytes = 0;
	ListCell *cell;

	if (alignment->whole)
		return;

	/* A migration that waits for our locks may hold one that we need.  We must fail first. */
	(void) remote_exec(job->preflight->source, ddl_lock_timeout_sql);

	foreach(cell, job->preflight->selection->tables)
	{
		const TableInfo *table = lfirst(cell);

		bytes += table->heap_bytes + table->toast_bytes;
	}
	if (bytes <= SMALL_LOAD_BYTES)
		job->options = options_add(job->options, OPTION_ALONE, "true");
}

/*
 * Check that none of the tables of a resumed resync is shared.  The job may have been planned by
 * pg_tandem 0.1, which did not check that.
 */
static void
check_resumed_resync(Job *job)
{
	const Alignment *alignment = job->alignment;
	List *planned = job_list_table_names(job->id, JOB_TABLES_ALL);
	List *sorted = sorted_texts(planned);
	Preflight planned_only = *job->preflight;
	ListCell *cell;

	planned_only.pairs = NIL;
	foreach(cell, job->preflight->pairs)
		if (sorted_has_text(sorted, ((TablePair *) lfirst(cell))->source->name))
			planned_only.pairs = lappend(planned_only.pairs, lfirst(cell));
	(void) ownership_choose_resynced(&planned_only, alignment->loaded->id, planned);
	job->preflight->findings = planned_only.findings;
}

/*
 * Return those of some sorted names whose tables have rows on the target.  The others can be
 * copied, which is faster, unless the target would check their foreign keys meanwhile.
 */
static List *
keep_tables_with_rows(Preflight *preflight, List *names)
{
	List *kept = NIL;
	ListCell *cell;

	if (!preflight->target->replica_role || preflight->hash_trees != NIL)
		return names;
	foreach(cell, copy_pairs_maybe_with_rows(preflight->target, preflight->pairs))
		if (sorted_has_text(names, ((TablePair *) lfirst(cell))->source->name))
			kept = lappend(kept, ((TablePair *) lfirst(cell))->source->name);
	return kept;
}

/*
 * Add findings to the job's preflight about the rows that the target has already.  For a new job
 * that adds its destination, also note how the definitions differ.  For any other new job, decide
 * which tables are resynced rather than copied.
 */
void
load_check_rows(Job *job)
{
	const Alignment *alignment = job->alignment;

	if (has_purpose(job, LOAD_ADD))
	{
		if (job->planned)
			return;
		ownership_check_append(job->preflight, job->options);
		load_baseline_take(job);
	}
	else if (job->planned)
		check_resumed_resync(job);
	else
	{
		List *resynced = ownership_choose_resynced(job->preflight, alignment->loaded->id,
												   option_list(job, "named"));

		if (option_bool(job->options, OPTION_REPLANNED))
			resynced = keep_tables_with_rows(job->preflight, resynced);
		job_set_option(job, OPTION_RESYNC, array_of_texts(resynced));
	}
}

/* Return the names of the published tables that wait for another load, and so are behind. */
static List *
find_awaited_tables(Job *job)
{
	const Alignment *alignment = job->alignment;
	ApplyProgress *progress = apply_progress_read(job->preflight->target, alignment->loaded->token);
	List *own = sorted_oids(tables_oids(job->preflight->selection->tables));
	List *published = NIL;
	List *names = NIL;
	ListCell *cell;

	foreach(cell, alignment->published)
		published = lappend_oid(published, ((TableState *) lfirst(cell))->source_oid);
	published = sorted_oids(published);
	foreach(cell, progress->tables)
	{
		const TableState *state = lfirst(cell);

		if (!state->followed && sorted_has_oid(published, state->source_oid) &&
			!sorted_has_oid(own, state->source_oid))
			names = lappend(names, state->name);
	}
	return names;
}

/*
 * Record on the target that the destination feeds the job's tables, which keeps other jobs and
 * streams off them.  The copy calls this after preflight, before it writes anything.
 */
void
load_begin(Job *job)
{
	const Alignment *alignment = job->alignment;

	/* This connects again if the preflight's connection has been lost. */
	(void) job_target_connection(job);
	fed_tables_add(job->preflight, alignment->loaded->token, alignment->stream->name,
				   alignment->stream->publication);
	load_baseline_store(job);
	load_shapes_record(job);
	if (!alignment->adds && job->preflight->routing == NULL)
		job->options = options_add_list(job->options, OPTION_AWAITED, find_awaited_tables(job));
}

/*
 * Raise an error if the source has failed over, or was restored, since the snapshot was taken.  The
 * job may not have noticed, because it builds indexes and keys without the source.  The snapshot's
 * LSN then means nothing, so the SQLSTATE is one for which the worker runs the job again.
 */
static void
require_same_history(Job *job, const Alignment *alignment)
{
	Remote *source = remote_connect(node_lookup_in_xact(job->source->name));

	if (strcmp(source_wal_history(source), alignment->history) != 0 ||
		source_wal_end(source) < alignment->lsn)
		ereport(ERROR,
				(errcode(ERRCODE_CONNECTION_FAILURE),
				 errmsg("node \"%s\" was replaced or restored from a backup during the load",
						job->source->name),
				 errhint("The stream goes on with the job, which resyncs the tables.")));
	remote_close(source);
}

/*
 * Record on the target, in one transaction, that the destination follows the loaded tables from the
 * snapshot on.  Returns the TableStates that the target then has.
 */
static List *
record_load_on_target(Job *job, const Alignment *alignment)
{
	const char *token = alignment->loaded->token;
	List *tables = job->preflight->selection->tables;
	List *published = list_copy(alignment->published);
	List *followed = NIL;
	List *copied = NIL;
	Remote *target;
	ListCell *cell;

	/*
	 * A table that was not published before the snapshot cannot be followed.  We record it all the
	 * same, so that its next load knows that the rows are ours, and resyncs it.  One that was
	 * may have had another name then.
	 */
	list_sort(published, table_state_compare_oids);
	foreach(cell, tables)
	{
		TableInfo *table = lfirst(cell);
		TableState *state = palloc0(sizeof(TableState));
		const TableState *entry;
		int at;

		state->name = table->name;
		state->source_oid = table->oid;
		at = sorted_position(published, &(ListCell) {.ptr_value = state}, table_state_compare_oids);
		entry = at < list_length(published) ? list_nth(published, at) : NULL;
		if (entry != NULL && entry->source_oid == table->oid)
		{
			state->publication_entry = entry->publication_entry;
			followed = lappend(followed, state);
		}
		else
			copied = lappend(copied, state);
	}
	table_states_set_routing(followed, job->preflight->routing);

	target = job_target_connection(job);
	apply_progress_create(target, token);
	(void) remote_exec(target, "BEGIN");
	apply_progress_set_tables(target, token, copied, false);
	apply_progress_set_tables(target, token, followed, true);
	if (alignment->whole)
		apply_progress_set_position(target, token, alignment->lsn);
	large_object_sync_record_load(job, target, token);
	copy_markers_forget_created(job, target);
	(void) remote_exec(target, "COMMIT");
	return apply_progress_read(target, token)->tables;
}

/* Drop the markers of the loads that this one has replaced.  They can no longer be resumed. */
static void
clear_replaced_loads(Job *job, const Alignment *alignment)
{
	ListCell *cell;

	foreach(cell, job_list_unfinished_for_stream(alignment->stream->id, job->target->name))
	{
		const JobReference *other = lfirst(cell);

		if (other->id != job->id && !other->is_running)
			copy_markers_drop(&(Job) {.id = other->id,
									  .id_text = int_text(other->id),
									  .token = other->token,
									  .kind = job->kind,
									  .target = job->target,
									  .preflight = job->preflight});
	}
}

/*
 * Hand the destination back to the stream's worker.  The copy calls this when it has written all
 * tables as of the snapshot.
 */
void
load_finish(Job *job)
{
	Alignment *alignment = job->alignment;
	List *states;
	int64 id;

	if (alignment->loaded == NULL)
		return;
	id = alignment->loaded->id;
	if (alignment->whole)
		load_baseline_settle(job);
	require_same_history(job, alignment);
	load_shapes_finish(job);
	clear_replaced_loads(job, alignment);
	states = record_load_on_target(job, alignment);

	catalog_begin();
	if (!destination_end_load(id, job->id, alignment->lsn))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("destination \"%s\" was dropped, or lost its slot, "
						"while it was being loaded",
						job->target->name)));
	destination_save_table_states(id, states);
	(void) destination_transition(id, DEST_EVENT_LOAD_FINISHED, NULL, NULL);
	catalog_commit();
	stream_wake_worker_and_wait(alignment->stream->id);
}

/* Return the text that tandem.destinations shows for a destination whose load has failed. */
static char *
describe_failure(int64 job_id, const ErrorData *error, bool cancelled)
{
	char *hint = psprintf("%s%standem.resume_stream() goes on with it.",
						  error->hint ? error->hint : "", error->hint ? " " : "");

	if (cancelled)
		return error_sentence(psprintf("Job " INT64_FORMAT " was cancelled", job_id), NULL, hint);
	return error_sentence(psprintf("Job " INT64_FORMAT " failed: %s", job_id, error->message),
						  error->detail, hint);
}

/*
 * If a job that has failed or was cancelled is a load, decide what becomes of its destination.
 * This runs in the transaction that records the job's end.
 */
void
load_handle_failure(int64 job_id, const ErrorData *error, bool cancelled)
{
	EndedLoad *load = ended_load_find(job_id);
	StateCause cause;

	if (load == NULL)
		return;

	/* If a new destination did not get through preflight, leave no trace of it. */
	if (load->adds && !load->planned)
	{
		destination_delete(load->destination_id);
		return;
	}

	/* After an error that may go away, the stream's worker resumes the job by itself. */
	if (!cancelled && sqlstate_is_retryable(error->sqlerrcode))
		return;

	/* If the job has written nothing and the destination has kept its position, it needs no job. */
	if (!load->planned && load->has_position)
		destination_forget_load(load->destination_id);
	cause.sqlstate = error->sqlerrcode;
	cause.text = describe_failure(job_id, error, cancelled);
	(void) destination_transition(load->destination_id, DEST_EVENT_LOAD_FAILED, &cause, NULL);
}
