/*-------------------------------------------------------------------------
 * progress.c
 *	  A destination's records on its target: its position, its tables and their counters.
 *
 * They are committed with the rows, so they are right after any crash.  The
 * extension's catalog only has a copy of them, which may lag behind.
 *
 * Each destination has its own tables in tandem_meta, named by its token.  The
 * position is moved by compare-and-set, so a former worker that still has a
 * session cannot commit a batch a second time.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply_internal.h"
#include "base/sorted.h"
#include "base/text.h"
#include "base/version.h"

/* Each is a format that takes the token. */
#define POSITION_TABLE META_SCHEMA ".stream_%s"
#define STATES_TABLE META_SCHEMA ".stream_%s_tables"
#define FORMAT_TABLE META_SCHEMA ".stream_%s_format"

/* In the order of ApplyCounter. */
#define COUNTER_COLUMNS \
	"inserts, updates, deletes, duplicate_inserts, missing_updates, missing_deletes, skipped"

/* The advisory lock of the session that applies a destination's changes.  $1 is the token. */
#define LOCK_KEY "hashtext('pg_tandem stream') & 2147483647, hashtext($1) & 2147483647"

/* The parameters of apply_progress_move_statement(). */
enum
{
	PARAM_BASE_LSN,
	PARAM_BASE_PARTIAL_CHANGES,
	PARAM_LSN,
	PARAM_PARTIAL_COMMIT,
	PARAM_PARTIAL_CHANGES,
	PARAM_LAST_COMMIT,
	PARAM_LAST_COMMIT_TIME,
	PARAM_TABLE_NAMES,
	PARAM_FIRST_COUNTER, /* an array of increments for each counter */
	NUM_PARAMS = PARAM_FIRST_COUNTER + NUM_APPLY_COUNTERS
};

static void
write_format(Remote *target, const char *token)
{
	(void) remote_exec(target,
					   psprintf("CREATE TABLE IF NOT EXISTS " FORMAT_TABLE
								" (format integer PRIMARY KEY);"
								"DELETE FROM " FORMAT_TABLE ";"
								" INSERT INTO " FORMAT_TABLE " VALUES (%d)",
								token, token, token, APPLY_PROGRESS_FORMAT));
}

/* Record, and commit, that a destination's records have been brought up to the present format. */
void
apply_progress_set_format(Remote *target, const char *token)
{
	meta_begin(target);
	write_format(target, token);
	(void) remote_exec(target, "COMMIT");
}

/* Create a destination's tables, and commit.  If they exist, they keep their rows and format. */
void
apply_progress_create(Remote *target, const char *token)
{
	PGresult *is_new;

	meta_begin(target);
	is_new = remote_query(target, "SELECT to_regclass($1) IS NULL", 1,
						  psprintf(POSITION_TABLE, token));
	if (remote_bool(is_new, 0, 0))
		write_format(target, token);
	(void) remote_exec(
		target,
		psprintf("CREATE TABLE IF NOT EXISTS " POSITION_TABLE
				 " (only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),"
				 " position pg_lsn NOT NULL, partial_commit pg_lsn NOT NULL DEFAULT '0/0',"
				 " partial_changes bigint NOT NULL DEFAULT 0,"
				 " witness pg_lsn NOT NULL, witness_at bigint NOT NULL DEFAULT 0);"
				 "CREATE TABLE IF NOT EXISTS " STATES_TABLE
				 " (table_name text COLLATE \"C\" PRIMARY KEY, source_oid oid NOT NULL,"
				 " epoch oid NOT NULL, routing oid NOT NULL, joined boolean NOT NULL,"
				 " inserts bigint NOT NULL DEFAULT 0, updates bigint NOT NULL DEFAULT 0,"
				 " deletes bigint NOT NULL DEFAULT 0, duplicate_inserts bigint NOT NULL DEFAULT 0,"
				 " missing_updates bigint NOT NULL DEFAULT 0,"
				 " missing_deletes bigint NOT NULL DEFAULT 0, skipped bigint NOT NULL DEFAULT 0)"
				 " WITH (fillfactor = 50);"
				 "COMMIT",
				 token, token));
}

/*
 * Make this the one session that applies a destination's changes, until it is closed.  An earlier
 * session that lingers is terminated, and waited for, because its last commit may still succeed.
 */
void
apply_progress_lock(Remote *target, const char *token)
{
	(void) remote_query(target,
						"SELECT pg_terminate_backend(pid)"
						" FROM pg_locks JOIN pg_stat_activity USING (pid)"
						" WHERE locktype = 'advisory' AND granted"
						"  AND (classid::bigint, objid::bigint) = (" LOCK_KEY ")"
						"  AND usename = current_user AND datname = current_database()"
						"  AND pid <> pg_backend_pid()",
						1, token);
	(void) remote_query(target, "SELECT pg_advisory_lock(" LOCK_KEY ")", 1, token);
}

/* Wait until the session that applies a destination's changes has ended, if there is one. */
void
apply_progress_await_unlock(Remote *target, const char *token)
{
	(void) remote_query(target, "SELECT pg_advisory_xact_lock(" LOCK_KEY ")", 1, token);
}

/*
 * Wait until the target's synchronous standby has the position that we have read.  A commit becomes
 * visible when its session ends, even if that was still waiting for the standby.  So make another
 * commit, which waits until the standby has both.
 */
void
apply_progress_await_standby(Remote *target, const char *token)
{
	(void) remote_exec(target,
					   psprintf("UPDATE " POSITION_TABLE " SET position = position", token));
}

static int
compare_table_names(const ListCell *a, const ListCell *b)
{
	return strcmp(((TableState *) lfirst(a))->name, ((TableState *) lfirst(b))->name);
}

/* Order TableStates by the source's OIDs. */
int
table_state_compare_oids(const ListCell *a, const ListCell *b)
{
	Oid left = ((TableState *) lfirst(a))->source_oid;
	Oid right = ((TableState *) lfirst(b))->source_oid;

	return (left > right) - (left < right);
}

/* The position is all zeros if the table has no row. */
static ApplyPosition
read_position(Remote *target, const char *token)
{
	PGresult *result = remote_exec(target,
								   psprintf("SELECT position, partial_commit, partial_changes,"
											" witness, witness_at FROM " POSITION_TABLE,
											token));

	if (PQntuples(result) == 0)
		return (ApplyPosition) {0};
	return (ApplyPosition) {.lsn = text_to_lsn(PQgetvalue(result, 0, 0)),
							.partial_commit = text_to_lsn(PQgetvalue(result, 0, 1)),
							.partial_changes = remote_int(result, 0, 2),
							.last_commit = text_to_lsn(PQgetvalue(result, 0, 3)),
							.last_commit_time = remote_int(result, 0, 4)};
}

static List *
read_table_states(Remote *target, const char *token)
{
	PGresult *result = remote_exec(target,
								   psprintf("SELECT table_name, source_oid, epoch, routing, joined,"
											" " COUNTER_COLUMNS " FROM " STATES_TABLE,
											token));
	List *states = NIL;

	for (int row = 0; row < PQntuples(result); row++)
	{
		TableState *state = palloc0(sizeof(TableState));

		state->name = remote_text(result, row, 0);
		state->source_oid = remote_int(result, row, 1);
		state->publication_entry = remote_int(result, row, 2);
		state->routing = remote_int(result, row, 3);
		state->followed = remote_bool(result, row, 4);
		for (int i = 0; i < NUM_APPLY_COUNTERS; i++)
			state->counts[i] = remote_int(result, row, 5 + i);
		state->unreported = true;
		states = lappend(states, state);
	}
	list_sort(states, compare_table_names);
	return states;
}

/*
 * Read a destination's records.  If the target has none, the position is invalid and there are no
 * tables.  Raises an error if we could not write them: their format is of a later version, or a
 * publication would send them to the target's subscribers.
 */
ApplyProgress *
apply_progress_read(Remote *target, const char *token)
{
	ApplyProgress *progress = palloc0(sizeof(ApplyProgress));
	PGresult *found = remote_query(
		target,
		"SELECT to_regclass($1) IS NOT NULL AND to_regclass($2) IS NOT NULL,"
		" to_regclass($3) IS NOT NULL, EXISTS (" META_PUBLICATIONS_SQL ")",
		3, psprintf(POSITION_TABLE, token), psprintf(STATES_TABLE, token),
		psprintf(FORMAT_TABLE, token));
	bool exists = remote_bool(found, 0, 0);
	bool has_format = remote_bool(found, 0, 1);
	bool is_published = remote_bool(found, 0, 2);

	progress->token = pstrdup(token);
	progress->format = exists ? FORMAT_OF_0_1 : APPLY_PROGRESS_FORMAT;
	if (has_format)
		progress->format = remote_int(
			remote_exec(target, psprintf("SELECT max(format) FROM " FORMAT_TABLE, token)), 0, 0);
	version_require_format(progress->format, APPLY_PROGRESS_FORMAT,
						   psprintf("the destination's record in schema %s on node \"%s\"",
									META_SCHEMA, target->node->name));
	if (is_published)
		meta_require_unpublished(target);
	if (exists)
	{
		progress->position = read_position(target, token);
		progress->tables = read_table_states(target, token);
		progress->by_oid = list_copy(progress->tables);
		list_sort(progress->by_oid, table_state_compare_oids);
	}
	return progress;
}

/* Return the state of the table with the given name, followed or not; or NULL. */
TableState *
apply_progress_find_table(const ApplyProgress *progress, const char *name)
{
	ListCell key = {.ptr_value = &(TableState) {.name = unconstify(char *, name)}};
	int n = sorted_position(progress->tables, &key, compare_table_names);
	TableState *state = n < list_length(progress->tables) ? list_nth(progress->tables, n) : NULL;

	return state != NULL && strcmp(state->name, name) == 0 ? state : NULL;
}

/* Return the state under which a table of the source is followed, whatever its name; or NULL. */
TableState *
apply_progress_followed_table(const ApplyProgress *progress, Oid source_oid)
{
	ListCell key = {.ptr_value = &(TableState) {.source_oid = source_oid}};
	int first = sorted_position(progress->by_oid, &key, table_state_compare_oids);
	ListCell *cell;

	for_each_from(cell, progress->by_oid, first)
	{
		TableState *state = lfirst(cell);

		if (state->source_oid != source_oid)
			break;
		if (state->followed)
			return state;
	}
	return NULL;
}

/*
 * Follow some TableRenames in a destination's states and in its list of fed tables.  Names may be
 * traded, so each statement deletes all rows that it is about before it inserts any.
 */
void
apply_progress_rename_tables(Remote *target, const char *token, List *renames)
{
	const char *statements[] = {
		psprintf("old AS (DELETE FROM " STATES_TABLE
				 "  WHERE table_name IN (TABLE names) RETURNING *)"
				 " INSERT INTO " STATES_TABLE
				 " SELECT new_name, source_oid, epoch, routing, joined, " COUNTER_COLUMNS
				 " FROM old JOIN renames ON old_name = table_name",
				 token, token),
		psprintf("old AS (DELETE FROM " FED_TABLE
				 "  WHERE source_table IN (TABLE names) RETURNING *)"
				 " INSERT INTO " FED_TABLE " SELECT new_name,"
				 "  CASE WHEN is_mapped THEN target_table ELSE new_name END, publications"
				 " FROM old JOIN renames ON old_name = source_table",
				 token, token)};
	List *old_names = NIL;
	List *new_names = NIL;
	List *mapped = NIL;
	ListCell *cell;

	foreach(cell, renames)
	{
		const TableRename *rename = lfirst(cell);

		old_names = lappend(old_names, rename->old_name);
		new_names = lappend(new_names, rename->new_name);
		mapped = lappend(mapped, bool_text(rename->is_mapped));
	}
	for (int i = 0; i < (int) lengthof(statements) && renames != NIL; i++)
		(void) remote_query(target,
							psprintf("WITH renames(old_name, new_name, is_mapped) AS"
									 " (SELECT * FROM unnest($1::text[], $2::text[], $3::bool[])),"
									 " names AS (SELECT unnest($1 || $2)), %s"
									 " WHERE new_name IS NOT NULL"
									 " ORDER BY (SELECT count(*) FROM old), 1",
									 statements[i]),
							3, array_of_texts(old_names), array_of_texts(new_names),
							array_of_texts(mapped));
}

/* Record some TableStates as followed or not.  Their counters stay as the target has them. */
void
apply_progress_set_tables(Remote *target, const char *token, List *tables, bool followed)
{
	List *names = NIL;
	List *oids = NIL;
	List *entries = NIL;
	List *routings = NIL;
	ListCell *cell;

	foreach(cell, tables)
	{
		TableState *state = lfirst(cell);

		names = lappend(names, state->name);
		oids = lappend_oid(oids, state->source_oid);
		entries = lappend_oid(entries, state->publication_entry);
		routings = lappend_oid(routings, state->routing);
	}
	(void) remote_query(target,
						psprintf("INSERT INTO " STATES_TABLE " SELECT *, $5::bool"
								 " FROM unnest($1::text[], $2::oid[], $3::oid[], $4::oid[])"
								 " ON CONFLICT (table_name) DO UPDATE"
								 " SET source_oid = excluded.source_oid, epoch = excluded.epoch,"
								 " routing = excluded.routing, joined = excluded.joined",
								 token),
						5, array_of_texts(names), array_of_oids(oids), array_of_oids(entries),
						array_of_oids(routings), bool_text(followed));
}

/*
 * Set a destination's position after a load.  An invalid LSN removes the position before one.  Then
 * no batch can commit, and no table is followed.
 */
void
apply_progress_set_position(Remote *target, const char *token, XLogRecPtr lsn)
{
	char *then;

	if (XLogRecPtrIsInvalid(lsn))
		then = psprintf("UPDATE " STATES_TABLE " SET joined = false", token);
	else
		then = psprintf("INSERT INTO " POSITION_TABLE " (position, witness) VALUES ('%s', '%s')",
						token, lsn_text(lsn), lsn_text(lsn));
	(void) remote_exec(target, psprintf("DELETE FROM " POSITION_TABLE "; %s", token, then));
}

/* Drop the indexes that were not meant to stay.  They would slow writers down, or refuse rows. */
static void
drop_passing_indexes(Remote *target, const char *token)
{
	PGresult *indexes = remote_query(
		target,
		"SELECT oid::regclass FROM pg_class WHERE (relname = $1 OR starts_with(relname, $2))"
		" AND relkind = 'i' AND pg_has_role(relowner, 'USAGE')",
		2, psprintf(BUILD_INDEX, token), psprintf(LOOKUP_INDEX_PREFIX, token));

	for (int row = 0; row < PQntuples(indexes); row++)
		(void) remote_exec(
			target, psprintf("DROP INDEX CONCURRENTLY IF EXISTS %s", PQgetvalue(indexes, row, 0)));
}

/* Drop all of a destination's records, and the schema too if nothing else is in it. */
void
apply_progress_drop(Remote *target, const char *token)
{
	apply_progress_lock(target, token);
	(void) remote_exec(target,
					   psprintf("DROP TABLE IF EXISTS " POSITION_TABLE ", " STATES_TABLE
								", " FORMAT_TABLE ", " FED_TABLE ", " OBJECTS_TABLE
								", " BASELINE_TABLE ", " SHAPES_TABLE ", " PAST_TABLE,
								token, token, token, token, token, token, token, token));
	meta_drop_schema(target);
	drop_passing_indexes(target, token);
}

/*
 * Return the statement that moves the position and adds to the counters, at the end of a batch.  It
 * fails with a division by zero if the position is not the one that the batch began at, or would be
 * published.  apply_progress_read() then finds out which.
 */
Statement
apply_progress_move_statement(const char *token)
{
	char *sql = psprintf(
		"WITH moved AS (UPDATE " POSITION_TABLE
		" SET position = $3, partial_commit = $4, partial_changes = $5,"
		"  witness = $6, witness_at = $7"
		"  WHERE position = $1 AND partial_changes = $2 AND NOT EXISTS (" META_PUBLICATIONS_SQL ")"
		"  RETURNING 1),"
		" counted AS (UPDATE " STATES_TABLE " t SET (" COUNTER_COLUMNS ") ="
		" (t.inserts + c.inserts, t.updates + c.updates, t.deletes + c.deletes,"
		"  t.duplicate_inserts + c.duplicate_inserts, t.missing_updates + c.missing_updates,"
		"  t.missing_deletes + c.missing_deletes, t.skipped + c.skipped)"
		"  FROM unnest($8::text[], $9::bigint[], $10::bigint[], $11::bigint[], $12::bigint[],"
		"   $13::bigint[], $14::bigint[], $15::bigint[]) c(table_name, " COUNTER_COLUMNS ")"
		"  WHERE t.table_name = c.table_name)"
		" SELECT 1 / count(*) FROM moved",
		token, token);

	return (Statement) {.name = "commit", .sql = sql, .nparams = NUM_PARAMS};
}

/* Return that statement's parameters for a batch. */
const char **
apply_progress_move_params(const Batch *batch)
{
	const char **params = palloc(NUM_PARAMS * sizeof(char *));
	List *names = NIL;
	ListCell *cell;

	params[PARAM_BASE_LSN] = lsn_text(batch->base.lsn);
	params[PARAM_BASE_PARTIAL_CHANGES] = int_text(batch->base.partial_changes);
	params[PARAM_LSN] = lsn_text(batch->end.lsn);
	params[PARAM_PARTIAL_COMMIT] = lsn_text(batch->end.partial_commit);
	params[PARAM_PARTIAL_CHANGES] = int_text(batch->end.partial_changes);
	params[PARAM_LAST_COMMIT] = lsn_text(batch->end.last_commit);
	params[PARAM_LAST_COMMIT_TIME] = int_text(batch->end.last_commit_time);

	foreach(cell, batch->tables)
		names = lappend(names, ((BatchTable *) lfirst(cell))->state->name);
	params[PARAM_TABLE_NAMES] = array_of_texts(names);
	for (int counter = 0; counter < NUM_APPLY_COUNTERS; counter++)
	{
		List *increments = NIL;

		foreach(cell, batch->tables)
			increments = lappend(increments,
								 int_text(((BatchTable *) lfirst(cell))->counts[counter]));
		params[PARAM_FIRST_COUNTER + counter] = array_of_texts(increments);
	}
	return params;
}
