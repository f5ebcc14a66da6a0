/*-------------------------------------------------------------------------
 * recheck.c
 *	  Make sure, before a commit, of what the statements themselves could not.
 *
 * How a table's changes are written depends on its triggers, rules and constraints, and
 * those may change at any time.  So the commit is preceded by a statement that fails if
 * a table is no longer as it was described.  By then we hold locks that keep such DDL out.
 *
 * Deferrable keys are not in force for a replica.  Statements on a table that has any
 * return where they put their rows, and those rows are checked.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/applier.h"
#include "base/text.h"

/* With more ctids than this, the whole table is checked instead. */
#define MAX_PLACES_BYTES (4 * 1024 * 1024)

/* The parameters are the tables and their versions.  It fails with a division by zero. */
const char recheck_versions_sql[] =
	"SELECT 1 / (count(*) = 0)::int AS tables_are_as_described"
	" FROM unnest($1::oid[], $2::text[]) w(oid, version)"
	" WHERE " TABLE_VERSION_SQL("w.oid") " <> w.version";

void
recheck_send_versions(Applier *applier)
{
	List *oids = NIL;
	List *versions = NIL;
	ListCell *cell;

	if (applier->written == NIL)
		return;
	foreach(cell, applier->written)
	{
		const ApplyTable *table = lfirst(cell);

		oids = lappend_oid(oids, table->target->oid);
		versions = lappend(versions, table->version);
	}
	pipeline_send(applier, &applier->recheck,
				  (const char *[]) {array_of_oids(oids), array_of_texts(versions)},
				  NULL, ANY_COUNT);
}

/* Take the result of a statement that returns the tableoid and ctid of each row that it wrote. */
void
recheck_note_places(Applier *applier, ApplyTable *table, const PGresult *result)
{
	MemoryContext caller = MemoryContextSwitchTo(applier->transaction_context);
	ListCell *cell;

	if (table->places == NULL)
		table->places = palloc0(list_length(table->deferrable_keys) * sizeof(StringInfoData));
	foreach(cell, table->deferrable_keys)
	{
		StringInfo places = &table->places[foreach_current_index(cell)];

		for (int row = 0; row < PQntuples(result) && places->len < MAX_PLACES_BYTES; row++)
		{
			if (remote_int(result, row, 0) != ((DeferrableKey *) lfirst(cell))->table)
				continue;
			if (places->data == NULL)
				initStringInfo(places);
			array_append_text(places, PQgetvalue(result, row, 1));
		}
	}
	MemoryContextSwitchTo(caller);
}

/* "places" is NULL if it is not known which rows were written. */
static ApplyFailure *
check_key(Applier *applier, const DeferrableKey *key, StringInfo places)
{
	ApplyFailure *failure;
	PGresult *result;

	if (places == NULL || places->len >= MAX_PLACES_BYTES)
		result = remote_exec(applier->target, key->among_all_sql);
	else if (places->len > 0)
		result = remote_query(applier->target, key->among_some_sql, 1, array_finish(places));
	else
		return NULL;
	if (PQntuples(result) == 0)
		return NULL;

	failure = palloc0(sizeof(ApplyFailure));
	failure->sqlstate = key->sqlstate;
	failure->message = psprintf("%s (Two rows conflict at key %s.)", key->message,
								sanitize_text(PQgetvalue(result, 0, 0)));
	return failure;
}

/*
 * Returns the first violation of a deferrable key, or the failure of a statement that was still
 * in the pipeline.  The settings must be pinned.  Tables without such keys cost no round trip.
 */
ApplyFailure *
recheck_deferrable_keys(Applier *applier)
{
	ApplyFailure *failure;
	ListCell *cell;
	ListCell *key;

	foreach(cell, applier->written)
	{
		ApplyTable *table = lfirst(cell);

		if (table->deferrable_keys == NIL)
			continue;
		if ((failure = pipeline_sync(applier)) != NULL)
			return failure;
		if (table->places == NULL && !table->has_rules)
			continue;
		foreach(key, table->deferrable_keys)
		{
			StringInfo places =
				table->has_rules ? NULL : &table->places[foreach_current_index(key)];

			if ((failure = check_key(applier, lfirst(key), places)) != NULL)
				return failure;
		}
	}
	return NULL;
}
