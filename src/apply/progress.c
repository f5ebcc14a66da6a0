/*-------------------------------------------------------------------------
 * progress.c
 *	  A destination's record on its target: its position, its tables and their counters.
 *
 * They are committed with the rows, so they are right whatever crashes.  The
 * position moves by compare-and-set, which fences off a writer that should no
 * longer be one.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/fed_tables.h"
#include "apply/meta.h"
#include "base/sorted.h"
#include "base/text.h"
#include "base/version.h"

#define POSITION_TABLE META_SCHEMA ".stream_%s"
#define MEMBERS_TABLE META_SCHEMA ".stream_%s_tables"
#define FORMAT_TABLE META_SCHEMA ".stream_%s_format"
#define COUNTER_COLUMNS "inserts, updates, deletes, duplicate_inserts, missing_updates, missing_deletes, skipped"

#define CLAIM_KEY "hashtext('pg_tandem stream') & 2147483647, hashtext($1) & 2147483647"

static void
write_format(Remote *target, const char *token)
{
	(void) remote_exec(target, psprintf("CREATE TABLE IF NOT EXISTS " FORMAT_TABLE " (format integer PRIMARY KEY);"
										"DELETE FROM " FORMAT_TABLE "; INSERT INTO " FORMAT_TABLE " VALUES (%d)",
										token, token, token, APPLY_PROGRESS_FORMAT));
}

/* Record that the destination's records have been brought up to the present format. */
void
apply_progress_set_format(Remote *target, const char *token)
{
	meta_begin(target);
	write_format(target, token);
	(void) remote_exec(target, "COMMIT");
}

/* A ledger that exists keeps its contents and its format. */
void
apply_progress_create(Remote *target, const char *token)
{
	meta_begin(target);
	if (remote_bool(remote_query(target, "SELECT to_regclass($1) IS NULL", 1, psprintf(POSITION_TABLE, token)), 0, 0))
		write_format(target, token);
	(void) remote_exec(target,
					   psprintf("CREATE TABLE IF NOT EXISTS " POSITION_TABLE " (only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),"
								" position pg_lsn NOT NULL, partial_commit pg_lsn NOT NULL DEFAULT '0/0', partial_changes bigint NOT NULL DEFAULT 0,"
								" witness pg_lsn NOT NULL, witness_at bigint NOT NULL DEFAULT 0);"
								"CREATE TABLE IF NOT EXISTS " MEMBERS_TABLE " (table_name text COLLATE \"C\" PRIMARY KEY,"
								" source_oid oid NOT NULL, epoch oid NOT NULL, routing oid NOT NULL, joined boolean NOT NULL,"
								" inserts bigint NOT NULL DEFAULT 0, updates bigint NOT NULL DEFAULT 0, deletes bigint NOT NULL DEFAULT 0,"
								" duplicate_inserts bigint NOT NULL DEFAULT 0, missing_updates bigint NOT NULL DEFAULT 0,"
								" missing_deletes bigint NOT NULL DEFAULT 0, skipped bigint NOT NULL DEFAULT 0) WITH (fillfactor = 50);"
								"COMMIT",
								token, token));
}

/*
 * Become the one session that applies changes.  An earlier one that lingers is
 * ended, and waited for: its last commit may still succeed.
 */
void
apply_progress_lock(Remote *target, const char *token)
{
	(void) remote_query(target,
						"SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)"
						" WHERE locktype = 'advisory' AND granted AND (classid::bigint, objid::bigint) = (" CLAIM_KEY ")"
						"  AND usename = current_user AND datname = current_database() AND pid <> pg_backend_pid()",
						1, token);
	(void) remote_query(target, "SELECT pg_advisory_lock(" CLAIM_KEY ")", 1, token);
}

/*
 * A commit shows once its session has ended, though that was still waiting for a synchronous
 * standby.  Another commit waits until the standby has both.
 */
void
apply_progress_await_standby(Remote *target, const char *token)
{
	(void) remote_exec(target, psprintf("UPDATE " POSITION_TABLE " SET position = position", token));
}

static int
compare_members(const ListCell *a, const ListCell *b)
{
	return strcmp(((TableState *) lfirst(a))->name, ((TableState *) lfirst(b))->name);
}

/* The position is invalid if the target has none.  Raises an error if we may not write the ledger. */
ApplyProgress *
apply_progress_read(Remote *target, const char *token)
{
	ApplyProgress *ledger = palloc0(sizeof(ApplyProgress));
	PGresult *result = remote_query(target,
									"SELECT to_regclass($1) IS NOT NULL AND to_regclass($2) IS NOT NULL,"
									" to_regclass($3) IS NOT NULL, EXISTS (" META_PUBLICATIONS_SQL ")",
									3, psprintf(POSITION_TABLE, token), psprintf(MEMBERS_TABLE, token),
									psprintf(FORMAT_TABLE, token));

	ledger->token = pstrdup(token);
	ledger->format = remote_bool(result, 0, 0) ? FORMAT_OF_0_1 : APPLY_PROGRESS_FORMAT;
	if (remote_bool(result, 0, 1))
		ledger->format = remote_int(remote_exec(target, psprintf("SELECT max(format) FROM " FORMAT_TABLE, token)), 0, 0);
	version_require_format(ledger->format, APPLY_PROGRESS_FORMAT,
						   psprintf("the destination's record in schema %s on node \"%s\"", META_SCHEMA, target->node->name));
	if (remote_bool(result, 0, 2))
		meta_require_unpublished(target);
	if (!remote_bool(result, 0, 0))
		return ledger;

	result = remote_exec(target, psprintf("SELECT position, partial_commit, partial_changes, witness, witness_at FROM " POSITION_TABLE, token));
	if (PQntuples(result) > 0)
		ledger->position = (ApplyPosition) {text_to_lsn(PQgetvalue(result, 0, 0)), text_to_lsn(PQgetvalue(result, 0, 1)), remote_int(result, 0, 2),
											text_to_lsn(PQgetvalue(result, 0, 3)), remote_int(result, 0, 4)};

	result = remote_exec(target, psprintf("SELECT table_name, source_oid, epoch, routing, joined, " COUNTER_COLUMNS " FROM " MEMBERS_TABLE, token));
	for (int row = 0; row < PQntuples(result); row++)
	{
		TableState *member = palloc0(sizeof(TableState));

		member->name = remote_text(result, row, 0);
		member->source_oid = remote_int(result, row, 1);
		member->publication_entry = remote_int(result, row, 2);
		member->routing = remote_int(result, row, 3);
		member->followed = remote_bool(result, row, 4);
		for (int i = 0; i < NUM_APPLY_COUNTERS; i++)
			member->counts[i] = remote_int(result, row, 5 + i);
		member->unreported = true;
		ledger->tables = lappend(ledger->tables, member);
	}
	list_sort(ledger->tables, compare_members);
	return ledger;
}

TableState *
apply_progress_find_table(const ApplyProgress *ledger, const char *name)
{
	ListCell key = {.ptr_value = &(TableState) {.name = unconstify(char *, name)}};
	int position = sorted_position(ledger->tables, &key, compare_members);
	TableState *member = position < list_length(ledger->tables) ? list_nth(ledger->tables, position) : NULL;

	return member != NULL && strcmp(member->name, name) == 0 ? member : NULL;
}

/* Their counters stay as the target has them. */
void
apply_progress_set_tables(Remote *target, const char *token, List *members, bool joined)
{
	List *names = NIL;
	List *oids = NIL;
	List *epochs = NIL;
	List *routings = NIL;
	ListCell *cell;

	foreach(cell, members)
	{
		TableState *member = lfirst(cell);

		names = lappend(names, member->name);
		oids = lappend_oid(oids, member->source_oid);
		epochs = lappend_oid(epochs, member->publication_entry);
		routings = lappend_oid(routings, member->routing);
	}
	(void) remote_query(target,
						psprintf("INSERT INTO " MEMBERS_TABLE " SELECT *, $5::bool FROM unnest($1::text[], $2::oid[], $3::oid[], $4::oid[])"
								 " ON CONFLICT (table_name) DO UPDATE"
								 " SET source_oid = excluded.source_oid, epoch = excluded.epoch, routing = excluded.routing, joined = excluded.joined",
								 token),
						5, array_of_texts(names), array_of_oids(oids), array_of_oids(epochs), array_of_oids(routings), bool_text(joined));
}

/* An invalid position removes it, after which nothing can be applied, and no table is joined. */
void
apply_progress_set_position(Remote *target, const char *token, XLogRecPtr lsn)
{
	(void) remote_exec(target, psprintf("DELETE FROM " POSITION_TABLE "; %s", token,
										XLogRecPtrIsInvalid(lsn)
											? psprintf("UPDATE " MEMBERS_TABLE " SET joined = false", token)
											: psprintf("INSERT INTO " POSITION_TABLE " (position, witness) VALUES ('%s', '%s')", token, lsn_text(lsn), lsn_text(lsn))));
}

void
apply_progress_drop(Remote *target, const char *token)
{
	apply_progress_lock(target, token);
	(void) remote_exec(target, psprintf("DROP TABLE IF EXISTS " POSITION_TABLE ", " MEMBERS_TABLE ", " FORMAT_TABLE ", " FED_TABLE ", " OBJECTS_TABLE,
										token, token, token, token, token));
	meta_drop_schema(target);
}

/*
 * Parameters: the old position and its partial changes, the five parts of the
 * new one, the tables' names, and an array of increments for each counter.  If
 * the position is not the old one, or would be published, it fails with a division by
 * zero, and apply_progress_read() finds out why.
 */
char *
apply_progress_commit_sql(const char *token)
{
	return psprintf("WITH moved AS (UPDATE " POSITION_TABLE " SET position = $3, partial_commit = $4, partial_changes = $5,"
					"  witness = $6, witness_at = $7"
					"  WHERE position = $1 AND partial_changes = $2 AND NOT EXISTS (" META_PUBLICATIONS_SQL ")"
					"  RETURNING 1),"
					" counted AS (UPDATE " MEMBERS_TABLE " t SET (" COUNTER_COLUMNS ") = (t.inserts + c.inserts, t.updates + c.updates,"
					"  t.deletes + c.deletes, t.duplicate_inserts + c.duplicate_inserts, t.missing_updates + c.missing_updates,"
					"  t.missing_deletes + c.missing_deletes, t.skipped + c.skipped)"
					"  FROM unnest($8::text[], $9::bigint[], $10::bigint[], $11::bigint[], $12::bigint[], $13::bigint[], $14::bigint[],"
					"   $15::bigint[]) c(table_name, " COUNTER_COLUMNS ") WHERE t.table_name = c.table_name)"
					" SELECT 1 / count(*) FROM moved",
					token, token);
}
