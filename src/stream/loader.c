/*-------------------------------------------------------------------------
 * loader.c
 *	  The fiber that starts a load (load.c) for each destination that needs one.
 *
 * It is for tables that are published and not followed yet, for a load that was cut
 * short, and for a destination that has given up its WAL and is back.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/store.h"
#include "base/text.h"
#include "stream/runtime.h"

#define LOAD_INTERVAL_MS 1000

/* A job to start, or to go on with. */
typedef struct Load
{
	char *destination_id;
	char *target;
	int64 job_id;
	const char *purpose;
	List *tables;
} Load;

/* The published tables that a destination does not follow. */
static List *
unjoined_tables(const Destination *destination)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, runtime.published)
	{
		Member *published = lfirst(cell);
		Member *member = ledger_member(destination->ledger, published->name);

		if (member == NULL || !member->joined || member->epoch != published->epoch)
			names = lappend(names, pstrdup(published->name));
	}
	return names;
}

static bool
find_load(const Destination *destination, Load *load)
{
	*load = (Load) {.destination_id = pstrdup(destination->id), .target = pstrdup(destination->target), .purpose = "join"};
	if (destination->state == STATE_COPYING || destination->state == STATE_RESYNCING)
	{
		load->job_id = destination->job_id;
		return load->job_id != 0 && !job_is_alive(load->job_id);
	}
	if (destination->state == STATE_NEEDS_RESYNC)
	{
		load->purpose = "resync";
		if (!destination->resyncs_itself || !destination->is_back || destination->restarts ||
			(destination->job_id != 0 && job_is_alive(destination->job_id)))
			return false;
		load->job_id = destination_unfinished_job(destination->id);
		return true;
	}
	if (destination->state == STATE_STREAMING && destination->ledger != NULL && !destination->restarts)
		load->tables = unjoined_tables(destination);
	return load->tables != NIL;
}

static void
start_load(void *arg)
{
	Load *load = arg;
	Stream *stream = stream_load(runtime.stream_id);
	StoreRows *rows = store_query("SELECT owners, workers FROM tandem.destination WHERE destination_id = $1::bigint"
								  " AND (coalesce(job_id, 0) = $3::bigint OR (state = 'needs_resync' AND $3 = '0'))"
								  " AND CASE $2 WHEN 'resync' THEN state = 'needs_resync' ELSE state IN ('streaming', 'copying', 'resyncing') END",
								  3, load->destination_id, load->purpose, int_text(load->job_id));
	List *options;

	if (stream == NULL || rows->count == 0)
		return;
	if (load->job_id != 0)
	{
		job_restart(load->job_id, false);
		return;
	}
	options = load_options(stream, load->purpose, load->tables);
	options = options_add(options, "owners", bool_text(*rows->values[0][0] == 't'));
	options = options_add(options, "workers", rows->values[0][1]);
	(void) job_start("copy", stream->source, load->target, options, false);
}

/* One job at a time, as worker slots are few.  How it ends is for the job to record. */
void
loader_main(void *arg)
{
	for (int turn = 0;; turn++, MemoryContextReset(CurrentMemoryContext))
	{
		int count = list_length(runtime.destinations);
		bool busy = false;
		bool found = false;
		bool interrupted;
		ErrorData *error;
		Load load;

		for (int i = 0; i < count; i++)
		{
			Destination *destination = list_nth(runtime.destinations, (turn + i) % count);

			busy |= destination->job_id != 0 && !XLogRecPtrIsInvalid(destination->position) && job_is_alive(destination->job_id);
			found = found || find_load(destination, &load);
		}
		if (busy || !found)
			(void) wait_for_event(PGINVALID_SOCKET, 0, LOAD_INTERVAL_MS);
		else if ((error = run_guarded(start_load, &load, &interrupted)) != NULL)
		{
			(void) store_query("UPDATE tandem.destination SET error = $2 WHERE destination_id = $1::bigint AND error IS NULL",
							   2, load.destination_id, error_sentence(error->message, error->detail, error->hint));
			rest(2L * LOAD_INTERVAL_MS);
		}
		else
		{
			/* What we know of the destination is out of date until the store is read again. */
			fiber_wake(runtime.control);
			rest(LOAD_INTERVAL_MS / 20);
		}
	}
}
