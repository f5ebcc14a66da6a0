/*-------------------------------------------------------------------------
 * runtime.c
 *	  Look up the worker's captures and destinations, and let a fiber survive an error.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "stream/worker/runtime.h"

/* After an error a fiber waits this long, and twice as long after each further one. */
#define FIRST_RETRY_DELAY_MS 100
#define LONGEST_RETRY_DELAY_MS 3000
#define FIRST_SCHEMA_RETRY_DELAY_MS 1000
#define LONGEST_SCHEMA_RETRY_DELAY_MS 16000

Runtime runtime;

/* Return the capture that is not a clone.  It is NULL only until the catalog has been read. */
Capture *
runtime_first_capture(void)
{
	ListCell *cell;

	foreach(cell, runtime.captures)
		if (!((Capture *) lfirst(cell))->is_clone)
			return lfirst(cell);
	return NULL;
}

/* Returns NULL if there is no such capture. */
Capture *
runtime_find_capture(int64 id)
{
	ListCell *cell;

	foreach(cell, runtime.captures)
		if (((Capture *) lfirst(cell))->id == id)
			return lfirst(cell);
	return NULL;
}

/* Returns NULL if the destination has been dropped. */
Destination *
runtime_find_destination(int64 id)
{
	ListCell *cell;

	foreach(cell, runtime.destinations)
		if (((Destination *) lfirst(cell))->id == id)
			return lfirst(cell);
	return NULL;
}

/* Return a new list of the destinations that follow a capture. */
List *
runtime_destinations_of(const Capture *capture)
{
	List *destinations = NIL;
	ListCell *cell;

	foreach(cell, runtime.destinations)
		if (((Destination *) lfirst(cell))->capture == capture)
			destinations = lappend(destinations, lfirst(cell));
	return destinations;
}

/*
 * Run a function in a memory context of its own, and catch its error.  The context is then deleted,
 * which closes the function's connections.  Returns the error, in the caller's context, or NULL.
 * *interrupted says whether another fiber has called fiber_interrupt() on this one meanwhile.
 *
 * A fiber does all that can fail in here, since an error that it does not catch ends the worker.
 */
ErrorData *
run_guarded(void (*function)(void *arg), void *arg, bool *interrupted)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext work = AllocSetContextCreate(caller, "pg_tandem work", ALLOCSET_DEFAULT_SIZES);
	ErrorData *volatile error = NULL;

	PG_TRY();
	{
		MemoryContextSwitchTo(work);
		function(arg);
	}
	PG_CATCH();
	{
		error = bgworker_catch_error(caller);
		shared_remote_release_after_error(runtime.source);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
	*interrupted = fiber_consume_interrupt();
	return error;
}

static void
sleep_callback(void *milliseconds)
{
	sleep_interruptibly(*(long *) milliseconds);
}

/* Sleep outside run_guarded().  An interrupt cuts the sleep short, and raises no error. */
void
sleep_guarded(long milliseconds)
{
	bool interrupted;

	(void) run_guarded(sleep_callback, &milliseconds, &interrupted);
}

/* Return how long to wait before the next attempt, given the last wait or zero. */
long
next_retry_delay(long delay)
{
	return Min(Max(2 * delay, FIRST_RETRY_DELAY_MS), LONGEST_RETRY_DELAY_MS);
}

/* Likewise for a schema change that could not be made, since each attempt reads both nodes. */
long
next_schema_retry_delay(long delay)
{
	return Min(Max(2 * delay, FIRST_SCHEMA_RETRY_DELAY_MS), LONGEST_SCHEMA_RETRY_DELAY_MS);
}

/* Return an error in the form in which the views show it. */
StateCause
cause_from_error(const ErrorData *error)
{
	return (StateCause) {error->sqlerrcode,
						 error_sentence(error->message, error->detail, error->hint)};
}

/* Keep a text in TopMemoryContext, in place of another or of NULL.  Returns whether it differs. */
bool
runtime_store_text(char **field, const char *text)
{
	if (*field != NULL && strcmp(*field, text) == 0)
		return false;
	if (*field != NULL)
		pfree(*field);
	*field = MemoryContextStrdup(TopMemoryContext, text);
	return true;
}
