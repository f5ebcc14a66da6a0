/*-------------------------------------------------------------------------
 * withheld_cache.c
 *	  Remember for a while which tables were found withheld from each destination.
 *
 * A withheld table is published but not followed, so the loader would otherwise
 * read the source's system catalogs for it at every turn.  The cache only spares
 * that.  Whether a table is sent is decided by the job that would load it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/sorted.h"
#include "stream/worker/runtime.h"
#include "stream/worker/withheld_cache.h"

/* How long an entry is good for, and how long while somebody is waiting for the stream. */
#define LIFETIME_MS 5000
#define HURRIED_LIFETIME_MS 1000

typedef struct CacheEntry
{
	MemoryContext context; /* holds the entry */
	int64 destination_id;
	char *routing_version;
	List *tables; /* their names, sorted */
	TimestampTz found_at;
} CacheEntry;

static List *entries = NIL;

/* Return a destination's entry, or NULL.  On the way, free those of dropped destinations. */
static CacheEntry *
find_entry(int64 destination_id)
{
	CacheEntry *found = NULL;
	ListCell *cell;

	foreach(cell, entries)
	{
		CacheEntry *entry = lfirst(cell);

		if (runtime_find_destination(entry->destination_id) == NULL)
		{
			entries = foreach_delete_current(entries, cell);
			MemoryContextDelete(entry->context);
		}
		else if (entry->destination_id == destination_id)
			found = entry;
	}
	return found;
}

/* Add an entry for a destination, in place of "old" unless that is NULL. */
static void
replace_entry(CacheEntry *old, int64 destination_id, const char *routing_version, List *tables)
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "pg_tandem withheld",
												  ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	CacheEntry *entry = palloc(sizeof(CacheEntry));
	ListCell *cell;

	*entry = (CacheEntry) {context, destination_id, pstrdup(routing_version), NIL,
						   GetCurrentTimestamp()};
	foreach(cell, tables)
		entry->tables = lappend(entry->tables, pstrdup(lfirst(cell)));

	MemoryContextSwitchTo(TopMemoryContext);
	entries = lappend(list_delete_ptr(entries, old), entry);
	MemoryContextSwitchTo(caller);
	if (old != NULL)
		MemoryContextDelete(old->context);
}

/*
 * Were all of some tables found withheld from a destination a moment ago, under the same routing?
 * An entry lasts a millisecond longer for each table and entry, as a new look costs that much more.
 */
bool
withheld_cache_has_all(int64 destination_id, const char *routing_version, List *tables)
{
	CacheEntry *entry = find_entry(destination_id);
	TimestampTz now = GetCurrentTimestamp();
	int lifetime_ms = (now < runtime.hurry_until ? HURRIED_LIFETIME_MS : LIFETIME_MS) +
					  list_length(runtime.published) * list_length(entries);
	ListCell *cell;

	if (entry == NULL || strcmp(entry->routing_version, routing_version) != 0 ||
		TimestampDifferenceExceeds(entry->found_at, now, lifetime_ms))
		return false;
	foreach(cell, tables)
		if (!sorted_has_text(entry->tables, lfirst(cell)))
			return false;
	return true;
}

/*
 * Return those of some tables that a routing does not withhold, and remember the others.  Each of
 * those gets a warning in the server log when it is first found withheld.
 */
List *
withheld_cache_filter(int64 destination_id, const char *routing_version, const Routing *routing,
					  List *tables)
{
	CacheEntry *old = find_entry(destination_id);
	List *withheld = sorted_texts(withholding_filter_tables(routing, tables));
	List *allowed = NIL;
	ListCell *cell;

	foreach(cell, withheld)
		if (old == NULL || !sorted_has_text(old->tables, lfirst(cell)))
			withheld_warn(routing, withheld_list(routing, list_make1(lfirst(cell))));
	replace_entry(old, destination_id, routing_version, withheld);

	foreach(cell, tables)
		if (!sorted_has_text(withheld, lfirst(cell)))
			allowed = lappend(allowed, lfirst(cell));
	return allowed;
}
