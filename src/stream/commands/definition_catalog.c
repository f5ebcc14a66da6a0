/*-------------------------------------------------------------------------
 * definition_catalog.c
 *	  Store what commands define: streams, their settings and their rules.
 *
 * A function that takes an id does not check who owns the stream.  Commands get
 * the id from stream_lookup(), which does.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/catalog.h"
#include "base/text.h"
#include "stream/commands/internal.h"

/* The SET clause of batching_update(), which is the same for a stream and a destination. */
#define SET_BATCHING_SQL                                                            \
	" SET mode = coalesce($3, mode), max_changes = coalesce($4::int, max_changes)," \
	"  max_bytes = coalesce($5::bigint, max_bytes),"                                \
	"  split_transactions = coalesce($6::bool, split_transactions)"

/* These two give a setting as a parameter, which is null if it is NOT_GIVEN. */
static const char *
int_setting_text(int64 value)
{
	return value != NOT_GIVEN ? int_text(value) : NULL;
}

static const char *
bool_setting_text(int value)
{
	return value != NOT_GIVEN ? bool_text(value) : NULL;
}

/*
 * Add a stream of the calling role that is not ready yet, with the row for its first slot, and
 * return its id.  Returns zero if the role has a stream of that name already.
 */
int64
stream_insert(const Stream *values)
{
	const CatalogRow *row = catalog_first_row(catalog_query(
		"WITH s AS (INSERT INTO tandem.stream"
		"   (owner, name, source, home, tables, exclude, own_tables, full_identity)"
		"  SELECT $1::oid, $2, $3, home, nullif($4::text[], '{}'), nullif($5::text[], '{}'),"
		"   nullif($6::text[], '{}'), false"
		"  FROM tandem.home ON CONFLICT DO NOTHING RETURNING stream_id, token)"
		" INSERT INTO tandem.capture (stream_id, slot, is_clone)"
		" SELECT stream_id, 'pg_tandem_' || token, false FROM s RETURNING stream_id",
		6, catalog_owner(), values->name, values->source, array_of_texts(values->tables),
		array_of_texts(values->exclude), array_of_texts(values->own_tables)));

	return row != NULL ? row_int64(row, "stream_id") : 0;
}

/*
 * Change those of a stream's settings that are given.  A threshold that is off is stored as null.
 */
void
stream_update_settings(int64 id, const StreamSettings *settings)
{
	(void) catalog_query(
		"UPDATE tandem.stream"
		" SET split_after = nullif(coalesce($2::bigint * interval '1 ms', split_after), '0'),"
		"  merge_within = nullif(coalesce($3::bigint * interval '1 ms', merge_within), '0'),"
		"  max_retained = nullif(coalesce($4::bigint, max_retained), 0),"
		"  full_identity = coalesce($5::bool, full_identity), ddl = coalesce($6, ddl),"
		"  keep_dropped = coalesce(justify_hours($7::bigint * interval '1 ms'), keep_dropped),"
		"  trust_owners = coalesce($8::bool, trust_owners)"
		" WHERE stream_id = $1::bigint",
		8, int_text(id), int_setting_text(settings->split_after_ms),
		int_setting_text(settings->merge_within_ms), int_setting_text(settings->max_retained),
		bool_setting_text(settings->full_identity), settings->ddl,
		int_setting_text(settings->keep_dropped_ms), bool_setting_text(settings->trust_owners));
}

/*
 * Replace the patterns that select a stream's tables.  Returns false, and changes nothing, if they
 * are no longer those in "old", because another session has altered the stream since that was read.
 */
bool
stream_update_patterns(const Stream *old, List *tables, List *exclude)
{
	CatalogResult *result = catalog_query(
		"UPDATE tandem.stream"
		" SET tables = nullif($2::text[], '{}'), exclude = nullif($3::text[], '{}')"
		" WHERE stream_id = $1::bigint AND coalesce(tables, '{}') = coalesce($4::text[], '{}')"
		"  AND coalesce(exclude, '{}') = coalesce($5::text[], '{}')",
		5, int_text(old->id), array_of_texts(tables), array_of_texts(exclude),
		array_of_texts(old->tables), array_of_texts(old->exclude));

	return result->processed > 0;
}

/* Let a new stream run.  "history" is the source_wal_history() in which its slot was created. */
void
stream_set_ready(int64 id, const char *history)
{
	(void) catalog_query(
		"WITH c AS (UPDATE tandem.capture SET history = $2 WHERE stream_id = $1::bigint)"
		" UPDATE tandem.stream SET ready = true WHERE stream_id = $1::bigint",
		2, int_text(id), history);
}

/* Record that a stream belongs to this database, on this server and timeline. */
void
stream_mark_as_adopted(int64 id)
{
	(void) catalog_query(
		"UPDATE tandem.stream SET home = (TABLE tandem.home) WHERE stream_id = $1::bigint",
		1, int_text(id));
}

/* Record the position from which a destination that was added without a copy starts. */
void
destination_set_first_position(int64 id, XLogRecPtr position)
{
	(void) catalog_query(
		"UPDATE tandem.destination SET position = $2::pg_lsn WHERE destination_id = $1::bigint",
		2, int_text(id), lsn_text(position));
}

/* Store rules, in place of any that are for the same destination, table and event. */
void
rules_replace(const RuleSet *rules)
{
	List *schemas = NIL;
	List *names = NIL;
	List *depths = NIL;
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, rules->tables)
	{
		RuleTable *table = lfirst(cell);

		schemas = lappend(schemas, table->schema);
		names = lappend(names, table->name);
		depths = lappend(depths, int_text(table->depth));
		oids = lappend_oid(oids, table->oid);
	}

	/* unnest() pads the shorter arrays with nulls, so this gives one row without a table's name. */
	if (rules->all_tables)
		depths = list_make1(int_text(0));

	/* "IS TRUE" makes the IN a hashed subplan, and not a join whose plan could be quadratic. */
	(void) catalog_query(
		"WITH given AS (SELECT quote_ident(schema) || '.' || quote_ident(name) AS table_name,"
		"   depth, oid, event, action"
		"  FROM unnest($3::text[], $4::text[], $5::int[], $10::oid[]) t(schema, name, depth, oid),"
		"   unnest($6::text[], $7::text[]) e(event, action)),"
		" replaced AS (DELETE FROM tandem.stream_rule"
		"  WHERE stream_id = $1::bigint AND destination_id IS NOT DISTINCT FROM $2::bigint"
		"   AND ((event, coalesce(table_name, ''))"
		"    IN (SELECT event, coalesce(table_name, '') FROM given)) IS TRUE)"
		" INSERT INTO tandem.stream_rule"
		" SELECT $1::bigint, $2::bigint, table_name, depth, event, action,"
		"  CASE action WHEN 'retry' THEN $8::int END,"
		"  CASE action WHEN 'retry' THEN $9::bigint * interval '1 ms' END, oid"
		" FROM given",
		10, int_text(rules->stream_id),
		rules->destination_id != 0 ? int_text(rules->destination_id) : NULL,
		array_of_texts(schemas), array_of_texts(names), array_of_texts(depths),
		array_of_texts(rules->events), array_of_texts(rules->actions),
		int_text(rules->max_retries), int_text(rules->delay_ms), array_of_oids(oids));
}

/*
 * Change the given batch settings of one destination.  If "destination_id" is zero, change them for
 * all of the stream's destinations, and for the stream itself, from which later ones inherit.
 */
void
batching_update(int64 stream_id, int64 destination_id, const BatchSettings *settings)
{
	(void) catalog_query(
		"WITH s AS (UPDATE tandem.stream" SET_BATCHING_SQL
		"  WHERE stream_id = $1::bigint AND $2::bigint = 0)"
		" UPDATE tandem.destination" SET_BATCHING_SQL
		" WHERE stream_id = $1::bigint AND $2::bigint IN (destination_id, 0)",
		6, int_text(stream_id), int_text(destination_id), settings->mode,
		int_setting_text(settings->max_changes), int_setting_text(settings->max_bytes),
		bool_setting_text(settings->split_transactions));
}
