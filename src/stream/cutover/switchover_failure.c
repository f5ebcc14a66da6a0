/*-------------------------------------------------------------------------
 * switchover_failure.c
 *	  Clean up after an error in tandem.switchover(), and tell the caller where it stands.
 *
 * Whatever the error was, the caller must learn which node takes the writes, and
 * whether the pooler leads there.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <signal.h>

#include "miscadmin.h"

#include "base/text.h"
#include "stream/cutover/switchover.h"

/*
 * After an error, stop all that the call is doing on the nodes, and keep further cancel requests
 * from the cleanup.  The caller sends one when it gives up.
 */
static void
begin_cleanup(Switchover *switchover)
{
	Cutover *cutover = &switchover->cutover;

	pqsignal(SIGINT, SIG_IGN);
	QueryCancelPending = false;
	if (cutover->job_pid > 0 && job_is_alive(cutover->job_id))
		(void) kill(cutover->job_pid, SIGINT);

	/* Any of them may be in a transaction, with locks that the cleanup needs. */
	remote_close_all();
}

/* Return what the caller must be told of the pooler while the source takes the writes, or NULL. */
static const char *
describe_pooler(const Switchover *switchover)
{
	MemoryContext context = CurrentMemoryContext;
	const char *volatile description = NULL;

	if (switchover->record.pooler == NULL)
		return NULL;
	PG_TRY();
	{
		description = switchover_describe_pooler(&switchover->record, switchover->source_address,
												 switchover->target_address);
	}
	PG_CATCH();
	{
		log_caught_error(bgworker_catch_error(context),
						 "could not ask pooler \"%s\" where it leads",
						 switchover->record.pooler);
		description = psprintf("Pooler \"%s\" does not answer. If it has read its file again, it "
							   "now leads to the fenced target.",
							   switchover->record.pooler);
	}
	PG_END_TRY();
	return description;
}

/* Raise an error again, with one or two more sentences in its detail.  "more" may be NULL. */
static void
raise_with_outcome(ErrorData *error, const char *outcome, const char *more)
{
	error->detail = psprintf("%s%s%s%s%s", error->detail ? error->detail : "",
							 error->detail ? "\n" : "", outcome, more ? " " : "", more ? more : "");
	ReThrowError(error);
}

/*
 * Raise an error that came before the switchover was recorded.  If it refuses the call, we leave
 * the target as we have found it.  After a failure or a cancel, another call is likely, and the
 * target stays fenced.  So it does if the pooler may lead there.
 */
void
switchover_give_up_early(Switchover *switchover, ErrorData *error, bool was_fenced)
{
	const SwitchoverRecord *record = &switchover->record;
	Preflight *nodes = &switchover->cutover.preflight;
	bool is_refusal = error->sqlerrcode != ERRCODE_QUERY_CANCELED &&
					  remote_is_usable(nodes->source) && remote_is_usable(nodes->target);
	const char *pooler;

	begin_cleanup(switchover);
	pooler = describe_pooler(switchover);
	if (was_fenced || !is_refusal || pooler != NULL)
		raise_with_outcome(error,
						   psprintf("Node \"%s\" takes the writes, and node \"%s\" stays fenced.",
									record->stream->source, record->target),
						   pooler);
	fence_remove(remote_connect_writer(nodes->target->node), record->target_token);
	ReThrowError(error);
}

/*
 * Return a sentence, after a space, that names the source's oldest transaction if that began before
 * the pause.  Otherwise, or if the node's user may not see it, return an empty string.
 */
static char *
describe_old_transaction(const Switchover *switchover, Remote *source)
{
	PGresult *found;

	if (source == NULL || !remote_is_usable(source))
		return "";
	found = remote_try(
		source,
		psprintf("SELECT pid,"
				 " concat_ws(', ', 'role ' || usename, nullif(application_name, ''), state)"
				 " FROM pg_stat_activity WHERE datname = current_database()"
				 " AND backend_type = 'client backend'"
				 " AND xact_start < now() - interval '%d ms' ORDER BY xact_start LIMIT 1",
				 switchover->max_pause_ms));
	if (PQntuples(found) == 0)
		return "";
	return psprintf(" The oldest transaction on node \"%s\" is that of process %s (%s).",
					source->node->name, PQgetvalue(found, 0, 0),
					sanitize_text(PQgetvalue(found, 0, 1)));
}

/*
 * Turn the cancel by which max_pause has ended the pause into an error that says so.  The pooler
 * does not tell whom it has waited for, so then the caller passes a connection to the source.
 */
static void
explain_expiry(const Switchover *switchover, ErrorData *error, Remote *source)
{
	error->sqlerrcode = ERRCODE_OBJECT_IN_USE;
	error->message = psprintf("cannot switch over to node \"%s\" within max_pause of %d ms",
							  switchover->record.target, switchover->max_pause_ms);
	error->detail =
		psprintf("%s%s", switchover->awaited, describe_old_transaction(switchover, source));
	error->hint = pstrdup("Call again when that is no longer in the way, or allow a longer pause.");
	error->context = NULL;
}

/*
 * Settle a recorded switchover after an error, over new connections.  If the application is on the
 * target then, the call has succeeded, and this returns.  Otherwise it raises the error.  What we
 * cannot do at once is left to the settler.
 */
void
switchover_recover(Switchover *switchover, ErrorData *error)
{
	SwitchoverRecord *record = &switchover->record;
	Settlement settlement = {.record = record};
	bool was_pausing = record->step == STEP_PAUSING;
	ErrorData *failure;

	begin_cleanup(switchover);

	/* Our copy of the step is ahead of the stored one if the error came in its transaction. */
	(void) switchover_read(record->stream, record);
	settlement.is_late = record->step >= STEP_OPENING;
	failure = switchover_try_to_settle(&settlement);
	if (switchover->has_expired)
		explain_expiry(switchover, error, was_pausing ? settlement.source : NULL);

	if (record->step == STEP_FINISHING)
	{
		log_caught_error(error, "the switchover of stream \"%s\" goes on", record->stream->name);
		if (failure != NULL)
			ereport(WARNING,
					(errmsg("the application is on node \"%s\", but the switchover is not "
							"finished: %s",
							record->target, failure->message),
					 errhint("That is tried again. The view tandem.switchovers shows it.")));
		if (switchover->resumed_at == 0)
			switchover->resumed_at = settlement.resumed_at;
	}
	else if (record->step == STEP_OPENING || record->step == STEP_RESUMING)
		raise_with_outcome(error,
						   psprintf("The switchover to node \"%s\" is past its commit point, and "
									"is finished as soon as it can be.",
									record->target),
						   "The view tandem.switchovers shows it.");
	else
		raise_with_outcome(error,
						   psprintf(record->step == STEP_REMOVING
										? "The switchover is undone: node \"%s\" takes the writes, "
										  "and node \"%s\" stays fenced."
										: "The switchover is undone as soon as it can be: node "
										  "\"%s\" is to take the writes, and node \"%s\" stays "
										  "fenced.",
									record->stream->source, record->target),
						   describe_pooler(switchover));
}
