/*-------------------------------------------------------------------------
 * catch_up.c
 *	  Wait until a stream has applied all that is committed on its source.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "apply/apply.h"
#include "base/call.h"
#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "node/blockers.h"
#include "stream/common/common.h"

PG_FUNCTION_INFO_V1(tandem_catch_up);

#define FIRST_POLL_MS 2
#define LONGEST_POLL_MS 50

/* While a table is awaited, the catalog is looked at this often, and a millisecond later for each of its tables. */
#define LOOK_AGAIN_MS 2000

/* A poll goes through all tables, so for each so many the pauses are longer. */
#define TABLES_PER_POLL 500

enum
{
	ROW_TARGET,
	ROW_STATE,
	ROW_ERROR,
	ROW_BYTES_TO_GO,
	ROW_UNJOINED,
	ROW_WAITS_FOR_US,
	ROW_HALTED
};

/* The tables that the destinations must have joined. */
typedef struct Awaited
{
	List *tables; /* TableInfo, as the stream's patterns select them */
	List *oids;	  /* sorted, of those that were published at the first look */
	List *names;
	char *epochs_array;
	char *names_array;
	char *withheld_targets; /* two arrays: a destination need not join what is withheld from it */
	char *withheld_names;
	char *fingerprint;
	int source_tables; /* how many that covers */
	TimestampTz looked_at;
} Awaited;

static void
find_withheld(const Stream *stream, const char *target, Remote *source, Awaited *awaited)
{
	CatalogResult *rows = catalog_query("SELECT target FROM tandem.destination"
										" WHERE stream_id = $1::bigint AND coalesce(target = $2, true)"
										" ORDER BY 1",
										2, int_text(stream->id), target);
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem withheld",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller;
	StringInfoData targets;
	StringInfoData names;
	ListCell *cell;

	initStringInfo(&targets);
	initStringInfo(&names);
	caller = MemoryContextSwitchTo(scratch);
	for (int row = 0; row < rows->count; row++, MemoryContextReset(scratch))
	{
		Routing *routing = routing_load_unchecked(source, node_lookup(rows->values[row][0]));

		foreach(cell, withholding_filter_tables(routing, awaited->names))
		{
			array_append_text(&targets, rows->values[row][0]);
			array_append_text(&names, lfirst(cell));
		}
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	awaited->withheld_targets = array_finish(&targets);
	awaited->withheld_names = array_finish(&names);
}

/* Bring the publication up to date, and note its tables.  A later look adds none, but follows those that have changed. */
static void
look_at_tables(const Stream *stream, const char *target, Remote *source, Awaited *awaited)
{
	bool first = awaited->fingerprint == NULL;
	Preflight *outcome;
	List *epochs = NIL;
	List *oids = NIL;
	ListCell *cell;

	awaited->fingerprint = publication_fingerprint(source, &awaited->source_tables);
	outcome = publication_sync(source, stream);
	withholding_excuse(outcome, int_text(stream->id), target);
	preflight_raise_if_errors(outcome);
	awaited->tables = outcome->selection->tables;
	awaited->names = NIL;
	foreach(cell, publication_list_tables(source, stream))
	{
		TableState *member = lfirst(cell);

		if (!first && !sorted_has_oid(awaited->oids, member->source_oid))
			continue;
		oids = lappend_oid(oids, member->source_oid);
		epochs = lappend_oid(epochs, member->publication_entry);
		awaited->names = lappend(awaited->names, member->name);
	}
	awaited->oids = sorted_oids(oids);
	awaited->epochs_array = array_of_oids(epochs);
	awaited->names_array = array_of_texts(awaited->names);
	find_withheld(stream, target, source, awaited);
	awaited->looked_at = GetCurrentTimestamp();
}

/* A table that has been dropped, published anew or withheld will never be joined as it was. */
static bool
is_out_of_date(const Stream *stream, const char *target, Awaited *awaited, Remote *source)
{
	Awaited present;

	if (!TimestampDifferenceExceeds(awaited->looked_at, GetCurrentTimestamp(), LOOK_AGAIN_MS + awaited->source_tables) || !remote_is_usable(source))
		return false;
	awaited->looked_at = GetCurrentTimestamp();
	present = *awaited;
	find_withheld(stream, target, source, &present);
	return strcmp(present.withheld_names, awaited->withheld_names) != 0 ||
		   strcmp(publication_fingerprint(source, &awaited->source_tables),
				  awaited->fingerprint) != 0;
}

/* A column that no change has shown yet would be left behind. */
static void
check_columns(const Routing *routing, Remote *target, List *tables)
{
	TableRouting whole = {0};
	ListCell *ours;
	ListCell *theirs;
	ListCell *cell;

	forboth(ours, tables, theirs, tables_describe_by_name(target, tables))
	{
		TableInfo *table = lfirst(ours);
		TableRouting *routed = routing != NULL ? routing_for_table(routing, table->name) : &whole;

		if (lfirst(theirs) == NULL || table->unlogged || routed->withheld_reason != NULL ||
			(routed->mapping != NULL && routed->mapping->target_name != NULL))
			continue;
		foreach(cell, routing_sent_columns(routed, table))
		{
			TableColumn *column = lfirst(cell);

			if (table_column(lfirst(theirs), column->name) == NULL)
				ereport(ERROR,
						(errcode(ERRCODE_UNDEFINED_COLUMN),
						 errmsg("table %s on node \"%s\" has no column %s", table->name,
								target->node->name, column->sql),
						 errhint("Add the column there as the source has it, and call tandem.resume_stream().")));
		}
	}
}

/* A table that had left the stream has had its last change by now, and is free for another, unless it is back. */
static void
release_tables(const Stream *stream, Remote *source, Remote *target, const char *token, List *published)
{
	ListCell *cell;

	if (fed_tables_except(target, token, published) == NIL)
		return;
	published = list_copy(published);
	foreach(cell, publication_list_tables(source, stream))
		published = lappend(published, ((TableState *) lfirst(cell))->name);
	fed_tables_remove(target, token, fed_tables_except(target, token, published));
}

/* The destinations have caught up with the published tables, which are given by name. */
static void
visit_targets(const Stream *stream, const char *target, Remote *source, List *tables, List *published)
{
	CatalogResult *nodes = catalog_query("SELECT target, token FROM tandem.destination WHERE stream_id = $1::bigint AND coalesce(target = $2, true)"
										 " AND state = 'streaming'",
										 2, int_text(stream->id), target);
	List *names = NIL;
	List *warned = NIL;
	ListCell *cell;

	foreach(cell, tables)
		names = lappend(names, ((TableInfo *) lfirst(cell))->name);
	for (int row = 0; row < nodes->count; row++)
	{
		Remote *remote = remote_connect_target(node_lookup(nodes->values[row][0]));
		Routing *routing = routing_load(source, remote->node);

		check_columns(routing, remote, tables);
		if (routing != NULL && !list_has_text(warned, remote->node->node_group))
		{
			withheld_warn(routing, withheld_list(routing, names));
			warned = lappend(warned, remote->node->node_group);
		}
		release_tables(stream, source, remote, nodes->values[row][1], published);
		remote_close(remote);
	}
}

/* The first destination that has yet to get there, or NULL. */
static char **
find_straggler(const Stream *stream, const char *target, XLogRecPtr goal, const Awaited *awaited, const char *since)
{
	CatalogResult *rows = catalog_query(
		"SELECT * FROM (SELECT d.target, t.state, t.error, $3::pg_lsn - position AS to_go,"
		"   (SELECT min(name) FROM (SELECT * FROM unnest($4::oid[], $5::text[])"
		"     EXCEPT SELECT epoch, table_name FROM tandem.destination_table m"
		"      WHERE m.destination_id = d.destination_id AND joined) p(epoch, name)"
		"    WHERE (d.target, name) NOT IN (SELECT * FROM unnest($7::text[], $8::text[])))"
		"    AS unjoined,"
		"   (pg_backend_pid() = ANY (d.blocker_pids) AND d.blocked_at > $6::timestamptz)"
		"    OR (pg_backend_pid() = ANY (j.blocker_pids) AND j.blocked_at > $6::timestamptz)"
		"    AS waits_for_us,"
		"   t.state IN ('paused', 'stopped', 'needs_resync') AS halted,"
		"   d.routing_version <> (SELECT version FROM tandem.destination_routing r"
		"    WHERE r.destination_id = d.destination_id) AS rerouted"
		"  FROM tandem.destination d JOIN tandem.destination_status t USING (destination_id)"
		"   LEFT JOIN tandem.job j USING (job_id)"
		"  WHERE stream_id = $1::bigint AND coalesce(d.target = $2, true)) s"
		" WHERE state <> 'streaming' OR to_go > 0 OR unjoined IS NOT NULL OR rerouted"
		" ORDER BY halted DESC, waits_for_us DESC NULLS LAST, target LIMIT 1",
		8, int_text(stream->id), target, lsn_text(goal), awaited->epochs_array, awaited->names_array, since,
		awaited->withheld_targets, awaited->withheld_names);

	return rows->count > 0 ? rows->values[0] : NULL;
}

static void
raise_straggler(const Stream *stream, char **row)
{
	bool halted = *row[ROW_HALTED] == 't';
	const char *detail = row[ROW_ERROR];

	if (detail == NULL && !halted)
		detail = row[ROW_UNJOINED] != NULL ? psprintf("It does not have table %s yet.", row[ROW_UNJOINED])
										   : psprintf("It has %s of WAL to go.", size_text(text_to_int(row[ROW_BYTES_TO_GO])));
	ereport(ERROR,
			(errcode(halted ? ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE : ERRCODE_QUERY_CANCELED),
			 halted ? errmsg("destination \"%s\" of stream \"%s\" cannot catch up: its state is \"%s\"", row[ROW_TARGET], stream->name, row[ROW_STATE])
					: errmsg("timed out waiting for destination \"%s\" of stream \"%s\", whose state is \"%s\"", row[ROW_TARGET], stream->name, row[ROW_STATE]),
			 detail ? errdetail_internal("%s", detail) : 0,
			 errhint("%s", halted ? "Use tandem.resume_stream(), or tandem.resync() if it needs that." : "Wait longer; the view tandem.destinations shows its lag.")));
}

/* "meanwhile" is called at every poll, unless it is NULL, and may raise an error. */
void
stream_catch_up(const Stream *stream, const char *target, int64 timeout_ms, void (*meanwhile)(void *arg), void *arg)
{
	TimestampTz deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), timeout_ms);
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem catch up", ALLOCSET_DEFAULT_SIZES);
	MemoryContext poll = AllocSetContextCreate(work, "pg_tandem poll", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	char *since = catalog_query("SELECT clock_timestamp()", 0)->values[0][0];
	Remote *source = remote_connect(node_lookup(stream->source));
	XLogRecPtr goal = source_emit_marker(source);
	Awaited awaited = {0};
	char **straggler;

	if (routing_has_uncommitted_changes())
		ereport(ERROR,
				(errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				 errmsg("cannot wait for a stream in the transaction that changed a router or a mapping"),
				 errhint("COMMIT first.")));

	/* Look first: a table that is not published yet has changes that no position covers. */
	stream_wake_worker(stream->id);
	look_at_tables(stream, target, source, &awaited);

	MemoryContextSwitchTo(poll);
	for (long pause = FIRST_POLL_MS; (straggler = find_straggler(stream, target, goal, &awaited, since)) != NULL;
		 pause = Min(pause + 1, LONGEST_POLL_MS))
	{
		if (straggler[ROW_WAITS_FOR_US] != NULL && *straggler[ROW_WAITS_FOR_US] == 't')
			blockers_raise_self_deadlock(psprintf("destination \"%s\"", straggler[ROW_TARGET]));
		if (*straggler[ROW_HALTED] == 't' || GetCurrentTimestamp() >= deadline)
			raise_straggler(stream, straggler);
		if (meanwhile != NULL)
			meanwhile(arg);
		if (straggler[ROW_UNJOINED] != NULL && is_out_of_date(stream, target, &awaited, source))
		{
			MemoryContextSwitchTo(work);
			look_at_tables(stream, target, source, &awaited);
			MemoryContextSwitchTo(poll);
		}
		stream_wake_worker(stream->id);
		sleep_interruptibly(pause * (1 + list_length(awaited.names) / TABLES_PER_POLL));
		MemoryContextReset(poll);
	}
	visit_targets(stream, target, source, awaited.tables, awaited.names);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}

Datum
tandem_catch_up(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	char *target = arg_text_or_null(fcinfo, 1);

	(void) destination_lookup_id(stream, target);
	stream_catch_up(stream, target, arg_milliseconds(fcinfo, 2, "timeout"), NULL, NULL);
	PG_RETURN_VOID();
}
