/*-------------------------------------------------------------------------
 * cutover.c
 *	  tandem.cutover(), which makes a target equal to its source and detaches it.
 *
 * The user has stopped the application's writes, and SHARE locks (share_locks.h)
 * make sure of that.  Under those, the destination catches up and is compared.  Then
 * the target gets what no stream carries: unlogged tables, the tables of
 * extensions, large objects, materialized views and sequences.
 *
 * This runs in the calling backend, and drops the destination only in its last
 * step, so after any error the stream goes on as it was.  We check all that could
 * refuse the cutover before we change the target.  After that, only a writer or a
 * failure can end it, or DDL: the locks stop only some of that, so the definitions
 * are compared both before the locks and at the end.
 *
 * The source's fence is installed before the locks are taken, since its triggers
 * need stronger ones, and is closed while they are still held.  So no write comes
 * in between.  Only then is the target let out of any fence of its own, and from
 * there on an error leaves the source fenced.  Until the destination is dropped,
 * the call can be repeated.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "storage/ipc.h"
#include "utils/memutils.h"

#include "base/call.h"
#include "base/sorted.h"
#include "base/text.h"
#include "copy/copy.h"
#include "node/lock_capacity.h"
#include "stream/commands/commands.h"
#include "stream/cutover/cutover_fence.h"

PG_FUNCTION_INFO_V1(tandem_cutover);

/* What an error must do about the source's fence. */
typedef enum FenceStage
{
	FENCE_NOT_MADE,
	FENCE_TO_REMOVE,
	FENCE_TO_KEEP /* it is closed, and the target may be taking writes */
} FenceStage;

typedef struct CutoverCall
{
	Cutover cutover;
	FenceWish wish;
	FenceStage stage;
	char *unfenced_reason; /* why the source gets no fence, if that deserves a warning */
} CutoverCall;

/* Connect to both nodes and find out what there is to do.  Raises an error for what would fail. */
static void
prepare_cutover(Cutover *cutover)
{
	List *tables;

	cutover_find_tables(cutover);
	cutover_check_target(cutover);
	tables = cutover->preflight.selection->tables;
	lock_capacity_require(cutover->preflight.source, tables, 0,
						  psprintf("keep writers out of %d tables", list_length(tables)));
	cutover_report_findings(cutover);
}

/*
 * Return the tables that the locks must cover.  The role owns the streamed tables, or it could not
 * have published them.  Of the others, we leave out those on which it may not take a SHARE lock.
 */
static List *
tables_to_lock(Cutover *cutover)
{
	List *tables = list_copy(cutover->streamed);
	PGresult *allowed = remote_query(
		cutover->preflight.source,
		"SELECT position FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position)"
		" WHERE has_table_privilege(oid, 'UPDATE, DELETE, TRUNCATE')",
		1, tables_oid_array(cutover->unstreamed));

	for (int row = 0; row < PQntuples(allowed); row++)
		tables = lappend(tables, list_nth(cutover->unstreamed, remote_int(allowed, row, 0) - 1));
	return tables;
}

/*
 * Raise an error if the stream has gained a table since prepare_cutover().  The locks do not
 * cover such a table, and no lock could have prevented it, so we check before each long or final
 * step.
 */
static void
check_no_new_tables(Cutover *cutover)
{
	List *known = sorted_oids(tables_oids(cutover->preflight.selection->tables));
	ListCell *cell;

	foreach(cell, cutover_select_tables(cutover)->tables)
	{
		TableInfo *table = lfirst(cell);

		if (!sorted_has_oid(known, table->oid))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_IN_USE),
					 errmsg("table %s was created on node \"%s\" during the cutover",
							table->name, cutover->stream->source),
					 errhint("Stop whatever changes the source, and call again. "
							 "The stream goes on.")));
	}
}

/* Give the target the unstreamed tables, the large objects and the materialized views. */
static void
copy_unstreamed_data(Cutover *cutover)
{
	cutover_copy_unstreamed(cutover);
	check_no_new_tables(cutover);
	cutover_check_nothing_withheld(cutover);
	cutover_check_definitions(cutover, true);
	share_locks_confirm(&cutover->locks);
	(void) remote_exec(cutover->preflight.target, "COMMIT");
}

/* Give the source its fence, open, if it is to have one. */
static void
prepare_fence(CutoverCall *call)
{
	Cutover *cutover = &call->cutover;

	if (call->wish == FENCE_NEVER ||
		(call->unfenced_reason = cutover_reason_not_to_fence(cutover, call->wish)) != NULL)
		return;

	/* If the application has not been stopped, say so before we alter its tables. */
	share_locks_acquire(&cutover->locks, cutover->preflight.source, tables_to_lock(cutover));
	share_locks_release(&cutover->locks);

	call->stage = cutover_source_is_fenced(cutover) ? FENCE_TO_KEEP : FENCE_TO_REMOVE;
	cutover_install_fence(cutover);
}

/* Close the source's fence, open the target and drop the destination. */
static void
finish_with_fence(CutoverCall *call)
{
	Cutover *cutover = &call->cutover;

	cutover_close_fence(cutover);
	check_no_new_tables(cutover);
	share_locks_confirm(&cutover->locks);
	share_locks_release(&cutover->locks);
	call->stage = FENCE_TO_KEEP;
	cutover_open_target(cutover);
	destination_drop(cutover->stream, cutover->target);
}

/* The same without a fence.  There is no way back, so a writer that comes now gets a warning. */
static void
finish_without_fence(CutoverCall *call)
{
	Cutover *cutover = &call->cutover;
	const char *source = cutover->stream->source;
	char *broken_reason;

	share_locks_confirm(&cutover->locks);
	cutover_open_target(cutover);
	destination_drop(cutover->stream, cutover->target);
	if ((broken_reason = share_locks_broken_reason(&cutover->locks)) != NULL)
		ereport(WARNING,
				(errmsg("node \"%s\" may have been written to just after the cutover", source),
				 errdetail_internal("%s", broken_reason),
				 errhint("That change does not reach node \"%s\". tandem.compare() finds it.",
						 cutover->target)));
	if (call->unfenced_reason != NULL)
		ereport(WARNING,
				(errmsg("node \"%s\" is not fenced, and a write to it will not reach node \"%s\"",
						source, cutover->target),
				 errdetail_internal("%s", call->unfenced_reason),
				 errhint("Pass fence => true or fence => false to decide that yourself.")));
}

/* Take all the steps of a cutover. */
static void
run_cutover(CutoverCall *call)
{
	Cutover *cutover = &call->cutover;
	const Stream *stream = cutover->stream;
	bool definitions = !cutover->accept_definitions;

	/* Catch up once without the locks, so that they are held for as short a time as possible. */
	stream_catch_up(stream, cutover->target, definitions, CATCH_UP_MS, NULL, NULL);
	prepare_cutover(cutover);
	prepare_fence(call);
	share_locks_acquire(&cutover->locks, cutover->preflight.source, tables_to_lock(cutover));
	elog(DEBUG1, "pg_tandem cutover to node \"%s\" has locked %d tables of the source",
		 cutover->target, list_length(cutover->locks.tables));
	stream_catch_up(stream, cutover->target, definitions, CATCH_UP_MS, cutover_check_locks,
					cutover);
	check_no_new_tables(cutover);
	if (cutover->verify && cutover->streamed != NIL)
		cutover_verify_streamed(cutover);

	elog(DEBUG1, "pg_tandem cutover to node \"%s\" is copying what the stream does not carry",
		 cutover->target);
	copy_unstreamed_data(cutover);

	/* No lock stops a sequence and no rollback undoes setval(), so sequences come last of all. */
	copy_sequences(&cutover->preflight, sequences_list(&cutover->preflight, "{}"),
				   cutover->verify ? TARGET_ROWS_EQUAL : TARGET_ROWS_UNVERIFIED);
	cutover_report_findings(cutover);
	check_no_new_tables(cutover);
	if (call->stage != FENCE_NOT_MADE)
		finish_with_fence(call);
	else
		finish_without_fence(call);
}

/*
 * Release our locks on both nodes, and cancel our job, after an error.  The connections would be
 * closed with their memory context, but that may not be reset until the caller's transaction ends.
 */
static void
cleanup_after_error(int code, Datum arg)
{
	Cutover *cutover = (Cutover *) DatumGetPointer(arg);

	share_locks_release(&cutover->locks);
	if (cutover->preflight.target != NULL)
		remote_close(cutover->preflight.target);
	if (cutover->job_pid > 0 && job_is_alive(cutover->job_id))
		(void) kill(cutover->job_pid, SIGINT);
}

static void
run_with_cleanup(void *arg)
{
	CutoverCall *call = arg;

	PG_ENSURE_ERROR_CLEANUP(cleanup_after_error, PointerGetDatum(&call->cutover));
	{
		run_cutover(call);
	}
	PG_END_ENSURE_ERROR_CLEANUP(cleanup_after_error, PointerGetDatum(&call->cutover));
}

static void
remove_fence(void *cutover)
{
	cutover_remove_fence(cutover);
}

/* The cutover has failed.  Remove the source's fence, or else tell the user that it is there. */
static void
settle_fence(CutoverCall *call)
{
	const char *source = call->cutover.stream->source;
	ErrorData *error;

	if (call->stage == FENCE_TO_KEEP)
		ereport(WARNING,
				(errmsg("node \"%s\" stays fenced", source),
				 errhint("Call again to finish the cutover. To go back to that node instead, "
						 "use tandem.unfence().")));
	else if (call->stage == FENCE_TO_REMOVE &&
			 (error = catch_in_subtransaction(remove_fence, &call->cutover, CurrentMemoryContext)))
		ereport(WARNING,
				(errmsg("a fence may stay on node \"%s\": %s", source, error->message),
				 errhint("The view tandem.fences shows it if it refuses writes. "
						 "tandem.unfence() removes it.")));
}

/* tandem.cutover(stream, target, verify, accept_definitions, fence) */
Datum
tandem_cutover(PG_FUNCTION_ARGS)
{
	MemoryContext work =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem cutover", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	CutoverCall *call = palloc0(sizeof(CutoverCall));
	Cutover *cutover = &call->cutover;
	ErrorData *error;

	/* This comes first, as it fails if the function is still declared as version 0.1 had it. */
	cutover->stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	cutover->verb = "cut over";
	cutover->target = arg_text(fcinfo, 1, "target");
	cutover->verify = arg_bool(fcinfo, 2, "verify");
	cutover->accept_definitions = arg_bool(fcinfo, 3, "accept_definitions");
	if (!PG_ARGISNULL(4))
		call->wish = PG_GETARG_BOOL(4) ? FENCE_ALWAYS : FENCE_NEVER;
	cutover->destination =
		destination_read_or_error(destination_lookup_id(cutover->stream, cutover->target));
	stream_refuse_if_switching(cutover->stream);
	job_check_can_start(cutover->stream->source, cutover->target);

	if ((error = catch_in_subtransaction(run_with_cleanup, call, work)) != NULL)
	{
		settle_fence(call);
		ReThrowError(error);
	}

	/* This closes the connections, and so releases the locks. */
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
	PG_RETURN_VOID();
}
