/*-------------------------------------------------------------------------
 * load.c
 *	  Load tables of a destination by a copy job, and have it follow them from there.
 *
 * The job's option "purpose" says which tables:
 * 	add		all, for a new destination
 * 	join	some that it does not follow yet
 * 	resync	all or some, levelling those that are there
 * The copy empties it once the destination is no longer the job's.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "apply/apply.h"
#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "copy/copy.h"
#include "node/hash_tree.h"
#include "route/route.h"
#include "stream/job/align.h"
#include "stream/common/common.h"
#include "stream/job/job.h"

#define SLOT_POLL_MS 100

const char *const load_purpose_names[] = {"add", "join", "resync", NULL};

/* The options of a copy job for some of a stream's tables, or for all. */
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

static bool
has_purpose(const Job *job, const char *purpose)
{
	return strcmp(option_value(job->options, "purpose"), purpose) == 0;
}

bool
job_is_load(const Job *job)
{
	return option_value(job->options, "purpose") != NULL && !has_purpose(job, "");
}

/* Make the job the one that loads its destination, adding that if it is new. */
static void
claim_destination(Job *job, Alignment *alignment)
{
	const Stream *stream = alignment->stream;
	char **row;

	if (has_purpose(job, "add") && !job->planned)
		(void) catalog_query("INSERT INTO tandem.destination (stream_id, target, capture_id, owners, workers, state, job_id)"
							 " SELECT stream_id, $2, capture_id, $3::bool, $4::int, $6, $5::bigint FROM tandem.capture"
							 " WHERE stream_id = $1::bigint AND NOT is_clone ON CONFLICT DO NOTHING",
							 6, int_text(stream->id), job->target->name, option_value(job->options, "owners"), option_value(job->options, "workers"), job->id_text,
							 destination_state_name(destination_state_to_copy));
	alignment->loaded = destination_lookup_id(stream, job->target->name);

	catalog_begin();
	row = destination_row(job, catalog_query("SELECT token, job_id, position IS NULL OR state = 'needs_resync', state,"
											 "  CASE WHEN position IS NOT NULL THEN gate_job END FROM tandem.destination"
											 " WHERE destination_id = $1::bigint FOR NO KEY UPDATE",
											 1, alignment->loaded));
	if (text_to_int(row[1]) != job->id &&
		(job->planned || has_purpose(job, "add") || (row[1] != NULL && job_is_alive(text_to_int(row[1]))) ||
		 (has_purpose(job, "join") && strcmp(row[3], "streaming") != 0)))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("destination \"%s\" of stream \"%s\" is in the hands of another job", job->target->name, stream->name),
				 errdetail("That job is loading it, or has loaded it since this one began."),
				 errhint("The view tandem.destinations shows its state and its job.")));

	/* It could not go on after us. */
	if (text_to_int(row[1]) != job->id && destination_find_unfinished_load(text_to_int(alignment->loaded)) != 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("job %s has not finished the tables that it created on node \"%s\"", row[1], job->target->name),
				 errhint("Use tandem.resume_stream() to go on with it first.")));

	alignment->token = row[0];
	alignment->whole = *row[2] == 't' || !option_bool(job->options, "some");
	if (!alignment->whole)
		alignment->destinations = list_make1(alignment->loaded);
	else if (row[4] != NULL && text_to_int(row[4]) != job->id && job_is_alive(text_to_int(row[4])))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_IN_USE),
				 errmsg("destination \"%s\" of stream \"%s\" is held by job %s", job->target->name, stream->name, row[4]),
				 errhint("Wait for that job, or cancel it.")));
	(void) catalog_query("UPDATE tandem.destination SET job_id = $2::bigint, resyncs_itself = false, position = CASE WHEN NOT $3::bool THEN position END"
						 " WHERE destination_id = $1::bigint",
						 3, alignment->loaded, job->id_text, bool_text(alignment->whole));
	(void) destination_transition(text_to_int(alignment->loaded), has_purpose(job, "resync") ? DEST_EVENT_RESYNC_STARTED : DEST_EVENT_COPY_STARTED, NULL, NULL);
	catalog_commit();
}

/* Those of some members that are for one of the source's tables. */
List *
table_states_for_tables(List *members, List *tables)
{
	List *selected = NIL;
	List *oids = sorted_oids(tables_oids(tables));
	ListCell *cell;

	foreach(cell, members)
		if (sorted_has_oid(oids, ((TableState *) lfirst(cell))->source_oid))
			selected = lappend(selected, lfirst(cell));
	return selected;
}

/* Have the destination pass over the tables that are to be loaded. */
static void
unjoin_tables(Job *job, Alignment *alignment, Remote *source)
{
	Remote *target = remote_connect_writer(job->target);
	List *tables = tables_select_missing_ok(source, array_parse(option_value(job->options, "tables")),
											array_parse(option_value(job->options, "exclude")))
					   ->tables;
	List *known = table_states_for_tables(apply_progress_read(target, alignment->token)->tables, tables);

	apply_progress_create(target, alignment->token);
	if (alignment->whole)
		apply_progress_set_position(target, alignment->token, InvalidXLogRecPtr);
	else
		apply_progress_set_tables(target, alignment->token, known, false);
	remote_close(target);

	/* The worker reads the ledger again. */
	(void) catalog_query("UPDATE tandem.destination SET generation = generation + 1 WHERE destination_id = $1::bigint", 1, alignment->loaded);
}

/* After a slot was lost, the worker makes a new one, which must be older than our snapshot. */
static void
await_slot(Job *job, Alignment *alignment, Remote *source)
{
	TimestampTz since = GetCurrentTimestamp();

	for (;; sleep_interruptibly(SLOT_POLL_MS))
	{
		char **row = destination_row(job, catalog_query("SELECT slot, history, c.error FROM tandem.destination JOIN tandem.capture c USING (capture_id)"
														" WHERE destination_id = $1::bigint",
														1, alignment->loaded));

		alignment->history = row[1];
		if (slot_get_state(source, row[0]).usable && row[1] != NULL && strcmp(row[1], source_wal_history(source)) == 0 &&
			publication_find_problem(source, alignment->stream) == NULL)
			return;
		if (TimestampDifferenceExceeds(since, GetCurrentTimestamp(), PATIENCE_MS))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("stream \"%s\" has no usable slot on node \"%s\"", alignment->stream->name, job->source->name),
					 row[2] ? errdetail_internal("%s", row[2]) : 0,
					 errhint("Its worker makes a new one; tandem.resume_stream() starts that.")));
	}
}

void
load_prepare(Job *job, Alignment *alignment)
{
	bool routed = routing_exists_for_source(job->source->name);
	Remote *source;

	alignment->stream = stream_find_by_id(text_to_int(option_value(job->options, "stream")));
	if (alignment->stream == NULL || !alignment->stream->ready || !alignment->stream->belongs_here)
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("the stream of job %s is gone", job->id_text)));
	claim_destination(job, alignment);

	/* A job that was refused may be started again after a table was taken out of the stream. */
	if (!job->planned)
		job_set_option(job, "exclude", array_of_texts(alignment->stream->exclude));

	/* Without a position, all must be loaded, whatever was asked for. */
	if (alignment->whole && (option_bool(job->options, "some") || !job->planned))
	{
		job_set_option(job, "some", "false");
		job_set_option(job, "tables", array_of_texts(alignment->stream->tables));
	}

	source = remote_connect(job->source);
	if (option_bool(job->options, "some") && !job->planned)
		job_set_option(job, "tables",
					   array_of_texts(hash_trees_add_partitions(source, job->target,
																array_parse(option_value(job->options, "tables")),
																alignment->stream->tables, alignment->stream->exclude)));
	if (!has_purpose(job, "add"))
		unjoin_tables(job, alignment, source);
	stream_wake_worker_and_wait(alignment->stream->id);
	await_slot(job, alignment, source);

	/* A table that routers depend on must be published before the snapshot too. */
	if (!has_purpose(job, "join") || routed)
	{
		Preflight *outcome = publication_sync(source, alignment->stream);

		if (has_purpose(job, "add") && routed)
			preflight_raise_if_errors(outcome);
	}
	alignment->members = publication_list_tables(source, alignment->stream);
	remote_close(source);
}

/* A resync that version 0.1 has planned did not look whether its tables are shared. */
static void
check_resumed_resync(Job *job)
{
	const Alignment *alignment = job->alignment;
	List *planned = array_parse(catalog_query("SELECT ARRAY(SELECT table_name FROM tandem.job_table"
											  " WHERE job_id = $1::bigint)",
											  1, job->id_text)
									->values[0][0]);
	Preflight theirs = *job->preflight;
	List *sorted = sorted_texts(planned);
	ListCell *cell;

	theirs.pairs = NIL;
	foreach(cell, job->preflight->pairs)
		if (sorted_has_text(sorted, ((TablePair *) lfirst(cell))->source->name))
			theirs.pairs = lappend(theirs.pairs, lfirst(cell));
	(void) ownership_choose_resynced(&theirs, alignment->loaded, planned);
	job->preflight->findings = theirs.findings;
}

/* Add the findings about the rows that the target has already, and decide what becomes of those. */
void
load_check_rows(Job *job)
{
	const Alignment *alignment = job->alignment;
	List *named = array_parse(option_value(job->options, "named"));

	if (has_purpose(job, "add"))
	{
		if (!job->planned)
			ownership_check_append(job->preflight, job->options);
	}
	else if (!job->planned)
		job_set_option(job, "level",
					   array_of_texts(ownership_choose_resynced(job->preflight, alignment->loaded, named)));
	else
		check_resumed_resync(job);
}

/* The job has passed preflight, so from here on its tables are the destination's. */
void
load_begin(Job *job)
{
	const Alignment *alignment = job->alignment;

	(void) job_target_connection(job);
	fed_tables_add(job->preflight, alignment->token, alignment->stream->name, alignment->stream->publication);
}

/* Indexes and keys are built without the source.  A failover meanwhile voids the snapshot's position, so the job must run again. */
static void
require_same_history(Job *job, const Alignment *alignment)
{
	Remote *source = remote_connect(node_lookup_in_xact(job->source->name));

	if (strcmp(source_wal_history(source), alignment->history) != 0 || source_wal_end(source) < alignment->lsn)
		ereport(ERROR,
				(errcode(ERRCODE_CONNECTION_FAILURE),
				 errmsg("node \"%s\" was replaced or put back during the load", job->source->name),
				 errhint("The stream goes on with the job, which levels the tables.")));
	remote_close(source);
}

/* The tables are loaded as of the snapshot: from there on the destination follows them. */
void
load_finish(Job *job)
{
	Alignment *alignment = job->alignment;
	List *tables = job->preflight->selection->tables;
	List *joined = table_states_for_tables(alignment->members, tables);
	List *copied = NIL;
	Remote *target;
	ListCell *cell;

	if (alignment->loaded == NULL)
		return;
	require_same_history(job, alignment);

	/* One that was published only since then has its rows now, and will be levelled. */
	foreach(cell, tables)
	{
		TableState *member = palloc0(sizeof(TableState));

		member->name = ((TableInfo *) lfirst(cell))->name;
		member->source_oid = ((TableInfo *) lfirst(cell))->oid;
		copied = lappend(copied, member);
	}
	foreach(cell, joined)
		((TableState *) lfirst(cell))->routing = routing_signature(job->preflight->routing, ((TableState *) lfirst(cell))->name);
	target = job_target_connection(job);
	apply_progress_create(target, alignment->token);
	(void) remote_exec(target, "BEGIN");
	apply_progress_set_tables(target, alignment->token, copied, false);
	apply_progress_set_tables(target, alignment->token, joined, true);
	if (alignment->whole)
		apply_progress_set_position(target, alignment->token, alignment->lsn);
	large_object_sync_record_load(job, target, alignment->token);
	copy_markers_forget_created(job, target);
	(void) remote_exec(target, "COMMIT");
	joined = apply_progress_read(target, alignment->token)->tables;

	catalog_begin();
	if (catalog_query("UPDATE tandem.destination SET job_id = NULL, gate_job = NULL, gate = NULL, position = $3::pg_lsn"
					  " WHERE destination_id = $1::bigint AND job_id = $2::bigint AND state IN ('copying', 'resyncing')",
					  3, alignment->loaded, job->id_text, lsn_text(alignment->lsn))
			->processed == 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("destination \"%s\" was dropped, or lost its slot, while it was being loaded", job->target->name)));
	destination_save_table_states(text_to_int(alignment->loaded), joined);
	(void) destination_transition(text_to_int(alignment->loaded), DEST_EVENT_LOAD_FINISHED, NULL, NULL);
	catalog_commit();
	stream_wake_worker_and_wait(alignment->stream->id);
}

/* In the transaction that records a job's end: if it was a load and has failed, decide what becomes of its destination. */
void
load_ended(const char *job_id, const ErrorData *error, bool cancelled)
{
	CatalogResult *rows;
	char **row;
	StateCause cause;

	rows = catalog_query("SELECT destination_id, planned, options ->> 'purpose', position IS NOT NULL"
						 " FROM tandem.destination d JOIN tandem.job USING (job_id) WHERE job_id = $1::bigint"
						 " AND d.state IN ('copying', 'resyncing', 'stopped')",
						 1, job_id);
	if (error == NULL || rows->count == 0)
		return;
	row = rows->values[0];

	/* A destination that preflight has refused never was one. */
	if (*row[1] == 'f' && strcmp(row[2], "add") == 0)
	{
		(void) catalog_query("DELETE FROM tandem.destination WHERE destination_id = $1::bigint", 1, row[0]);
		return;
	}

	/* The stream's worker goes on with a job that was only unlucky. */
	if (!cancelled && sqlstate_is_retryable(error->sqlerrcode))
		return;
	if (*row[1] == 'f' && *row[3] == 't')
		(void) catalog_query("UPDATE tandem.destination SET job_id = NULL WHERE destination_id = $1::bigint", 1, row[0]);
	cause.sqlstate = error->sqlerrcode;
	cause.text = error_sentence(cancelled ? psprintf("Job %s was cancelled", job_id) : psprintf("Job %s failed: %s", job_id, error->message),
								cancelled ? NULL : error->detail,
								psprintf("%s%standem.resume_stream() goes on with it.", error->hint ? error->hint : "", error->hint ? " " : ""));
	(void) destination_transition(text_to_int(row[0]), DEST_EVENT_LOAD_FAILED, &cause, NULL);
}
