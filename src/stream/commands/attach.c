/*-------------------------------------------------------------------------
 * attach.c
 *	  Add a destination without a copy.
 *
 * To "attach" a destination is to have it follow the source from some moment on,
 * when the caller vouches for the target's rows.  Its row is committed before its
 * position is chosen.  While it has none, the slot stays where it is, and so cannot
 * pass that position.  If the process dies, the row remains as a stopped destination
 * whose error says what to do.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/copy.h"
#include "stream/commands/internal.h"
#include "stream/job/job.h"

PGDLLEXPORT void tandem_autonomous_attach_destination(List *options);

/* Refuse to add a destination that exists. */
void
destination_raise_exists(const Stream *stream, const char *target)
{
	ereport(ERROR,
			(errcode(ERRCODE_DUPLICATE_OBJECT),
			 errmsg("node \"%s\" is already a destination of stream \"%s\"", target, stream->name),
			 errhint("Use tandem.resume_stream() or tandem.resync(), "
					 "or tandem.drop_destination() first.")));
	pg_unreachable();
}

/*
 * Add a finding for what keeps a target from being attached, but for a loop.  It must have the
 * stream's tables with their columns, and no other stream may feed them.  The stream need not exist
 * yet.  The result has connections to both nodes.
 */
Preflight *
attach_check(const Stream *stream, const char *target)
{
	Preflight *preflight =
		preflight_begin_extended(node_lookup_in_xact(stream->source), node_lookup_in_xact(target),
								 stream->tables, stream->exclude, true, NULL, true);

	routing_admit_named_tables(preflight,
							   options_add_list(NIL, OPTION_APPROVE_NEW, stream->tables));

	/* Nothing is copied, so we need neither the preflight's snapshot nor its locks. */
	(void) remote_exec(preflight->source, "COMMIT");
	preflight_check_target_privilege(preflight, "INSERT");
	copy_check_pairs(preflight, streamable_pairs(preflight->pairs));
	copy_check_generated_columns(preflight);
	fed_tables_check_unclaimed(preflight, NIL);
	meta_check_publications(preflight);
	return preflight;
}

/*
 * Record on the target all that a destination needs but its position: that it follows the published
 * tables, and their definitions as they are now.
 */
void
attach_prepare(const Stream *stream, const DestinationRow *destination, Preflight *preflight)
{
	const char *token = destination->token;
	Preflight report = {0};
	List *baseline = baseline_take(stream, destination, NULL, &report);
	List *published = publication_list_tables(preflight->source, stream);

	publication_ensure_noticed(preflight->source, stream);
	table_states_set_routing(published, preflight->routing);
	fed_tables_add(preflight, token, stream->name, stream->publication);
	follower_record_tables(follower_create(destination->id, preflight->source, preflight->target),
						   NIL);
	baseline_store(preflight->target, token, baseline, false);
	apply_progress_create(preflight->target, token);
	apply_progress_set_tables(preflight->target, token, published, true);
	preflight_print_warnings(&report);
}

/*
 * Give a prepared destination its position, which must be from after attach_prepare().  The target
 * is written first, and our catalog last, so this can be repeated after a failure.
 */
void
attach_at(const DestinationRow *destination, Remote *target, XLogRecPtr position)
{
	ApplyProgress *progress;

	apply_progress_set_position(target, destination->token, position);
	progress = apply_progress_read(target, destination->token);

	/* The row is visible already, so another session may have dropped it or begun a resync. */
	catalog_begin();
	if (!destination_transition(destination->id, DEST_EVENT_ATTACHED, NULL, NULL))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("destination \"%s\" was dropped or changed while it was being added",
						destination->target),
				 errhint("Add it again.")));
	destination_set_first_position(destination->id, position);
	destination_save_table_states(destination->id, progress->tables);
	catalog_commit();
}

/* The second half of add_destination(copy => false). */
void
tandem_autonomous_attach_destination(List *options)
{
	MemoryContext context = CurrentMemoryContext;
	Stream *stream = stream_lookup(option_value(options, "name"), true);
	DestinationRow values = {
		.stream_id = stream->id,
		.target = pstrdup(option_value(options, "target")),
		.owners = option_bool(options, "owners"),
		.workers = (int) text_to_int(option_value(options, "workers")),
		.state = destination_state_to_attach,
		.error = "It was never fully added. Drop it, and add it again."};
	Preflight *preflight = attach_check(stream, values.target);
	DestinationRow *destination;
	List *shared;

	fed_tables_check_loop(preflight);
	preflight_raise_if_errors(preflight);

	/* This may read whole tables, so it comes only after the other checks have passed. */
	shared = ownership_check_attach(preflight);
	preflight_raise_if_errors(preflight);

	routing_record_job_sending(preflight);
	(void) publication_sync(preflight->source, stream);
	shared_tables_add(preflight->target, shared);
	if ((destination = destination_insert(&values)) == NULL)
		destination_raise_exists(stream, values.target);
	PG_TRY();
	{
		attach_prepare(stream, destination, preflight);
		attach_at(destination, preflight->target, source_emit_marker(preflight->source));
	}
	PG_CATCH();
	{
		ErrorData *error = bgworker_catch_error(context);

		destination_delete(destination->id);
		remote_close(preflight->target);
		destination_clear_target(stream, destination->target, destination->token);
		ReThrowError(error);
	}
	PG_END_TRY();
	stream_wake_worker_and_wait(stream->id);
}
