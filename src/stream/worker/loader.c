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
#include "utils/timestamp.h"

#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "stream/job/job.h"
#include "stream/worker/runtime.h"
#include "stream/common/common.h"

#define LOAD_INTERVAL_MS 1000

/* Unless somebody is waiting, we look this rarely whether a table is still withheld. */
#define WITHHELD_INTERVAL_MS 5000

/*
 * The tables that were found withheld from a destination.  It only spares the source a look at
 * its catalog on every turn: whether a table is sent is decided by the job that would load it.
 */
typedef struct Withholding
{
	MemoryContext memory;
	char *destination_id;
	char *routing_version;
	List *tables; /* sorted */
	TimestampTz found_at;
} Withholding;

static List *withholdings = NIL;

/* A job to start, or to go on with. */
typedef struct Load
{
	char *destination_id;
	char *target;
	char *routing_version;
	int64 job_id;
	LoadPurpose purpose;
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
		TableState *published = lfirst(cell);
		TableState *member = apply_progress_find_table(destination->ledger, published->name);

		if (member == NULL || !member->followed || member->publication_entry != published->publication_entry)
			names = lappend(names, pstrdup(published->name));
	}
	return names;
}

/* Return what was found for a destination, or NULL, and forget those that were dropped. */
static Withholding *
find_withholding(const char *destination_id)
{
	Withholding *found = NULL;
	ListCell *cell;
	ListCell *other;

	foreach(cell, withholdings)
	{
		Withholding *withholding = lfirst(cell);
		bool exists = false;

		foreach(other, runtime.destinations)
			exists |= strcmp(((Destination *) lfirst(other))->id, withholding->destination_id) == 0;
		if (!exists)
		{
			withholdings = foreach_delete_current(withholdings, cell);
			MemoryContextDelete(withholding->memory);
		}
		else if (strcmp(withholding->destination_id, destination_id) == 0)
			found = withholding;
	}
	return found;
}

/* Were all of a load's tables withheld a moment ago?  A large catalog is looked at more rarely. */
static bool
was_withheld(const Load *load)
{
	Withholding *withholding = find_withholding(load->destination_id);
	TimestampTz now = GetCurrentTimestamp();
	int interval = (now < runtime.hurry_until ? LOAD_INTERVAL_MS : WITHHELD_INTERVAL_MS) +
				   list_length(runtime.published) * list_length(withholdings);
	ListCell *cell;

	if (withholding == NULL || strcmp(withholding->routing_version, load->routing_version) != 0 ||
		TimestampDifferenceExceeds(withholding->found_at, now, interval))
		return false;
	foreach(cell, load->tables)
		if (!sorted_has_text(withholding->tables, lfirst(cell)))
			return false;
	return true;
}

static void
note_withheld(const Load *load, List *tables)
{
	Withholding *withholding = find_withholding(load->destination_id);
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	MemoryContext memory;
	ListCell *cell;

	if (withholding != NULL)
	{
		withholdings = list_delete_ptr(withholdings, withholding);
		MemoryContextDelete(withholding->memory);
	}
	memory = AllocSetContextCreate(TopMemoryContext, "pg_tandem withheld", ALLOCSET_SMALL_SIZES);
	withholding = MemoryContextAlloc(memory, sizeof(Withholding));
	withholdings = lappend(withholdings, withholding);
	MemoryContextSwitchTo(memory);
	*withholding = (Withholding) {memory, pstrdup(load->destination_id),
								  pstrdup(load->routing_version), NIL, GetCurrentTimestamp()};
	foreach(cell, tables)
		withholding->tables = lappend(withholding->tables, pstrdup(lfirst(cell)));
	MemoryContextSwitchTo(caller);
}

/* Take the withheld tables out of a load, and log each when it is first found so. */
static void
leave_out_withheld(Load *load, const Routing *routing)
{
	Withholding *earlier = find_withholding(load->destination_id);
	List *withheld = sorted_texts(withholding_filter_tables(routing, load->tables));
	ListCell *cell;

	foreach(cell, withheld)
		if (earlier == NULL || !sorted_has_text(earlier->tables, lfirst(cell)))
			withheld_warn(routing, withheld_list(routing, list_make1(lfirst(cell))));
	note_withheld(load, withheld);
	foreach(cell, load->tables)
		if (sorted_has_text(withheld, lfirst(cell)))
			load->tables = foreach_delete_current(load->tables, cell);
}

/* Cut a load down to what its destination may get, and add the columns that were approved. */
static void
prepare_routed_load(Load *load)
{
	NodeInfo *target = node_lookup_in_xact(load->target);
	Remote *source = shared_remote_acquire(runtime.source);
	Routing *routing = routing_load_unchecked(source, target);
	List *widened;

	leave_out_withheld(load, routing);
	widened = approved_columns_find_tables(routing, source, load->tables);
	shared_remote_release(runtime.source);
	approved_columns_add(routing, widened);
}

static bool
find_load(const Destination *destination, Load *load)
{
	*load = (Load) {.destination_id = pstrdup(destination->id), .target = pstrdup(destination->target), .purpose = LOAD_JOIN};
	load->routing_version = pstrdup(destination->routing_version);
	if (state_is_loading(destination->cached.state))
	{
		load->job_id = destination->job_id;
		return load->job_id != 0 && !job_is_alive(load->job_id);
	}
	if (state_needs_resync(destination->cached.state))
	{
		load->purpose = LOAD_RESYNC;
		if (!destination->resyncs_itself || !destination->is_back || destination->restarts ||
			(destination->job_id != 0 && job_is_alive(destination->job_id)))
			return false;
		load->job_id = destination_find_unfinished_load(text_to_int(destination->id));
		return true;
	}
	if (state_is_streaming(destination->cached.state) && destination->ledger != NULL && !destination->restarts)
		load->tables = unjoined_tables(destination);
	return load->tables != NIL && !was_withheld(load);
}

static void
start_load(void *arg)
{
	Load *load = arg;
	Stream *stream = stream_find_by_id(text_to_int(runtime.stream_id));
	CatalogResult *rows = catalog_query("SELECT owners, workers FROM tandem.destination WHERE destination_id = $1::bigint"
										" AND (coalesce(job_id, 0) = $3::bigint OR (state = 'needs_resync' AND $3 = '0'))"
										" AND CASE $2 WHEN 'resync' THEN state = 'needs_resync' ELSE state IN ('streaming', 'copying', 'resyncing') END",
										3, load->destination_id, load_purpose_names[load->purpose], int_text(load->job_id));
	List *options;

	if (stream == NULL || rows->count == 0)
		return;
	if (load->job_id != 0)
	{
		job_resume(load->job_id, false);
		return;
	}
	if (load->tables != NIL && routing_exists_for_source(stream->source))
	{
		prepare_routed_load(load);
		if (load->tables == NIL)
			return;
	}
	options = load_job_options(stream, load->purpose, load->tables);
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
			(void) catalog_query("UPDATE tandem.destination SET error = $2, error_code = $3"
								 " WHERE destination_id = $1::bigint AND error IS NULL",
								 3, load.destination_id, error_sentence(error->message, error->detail, error->hint),
								 sqlstate_text(error->sqlerrcode));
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
