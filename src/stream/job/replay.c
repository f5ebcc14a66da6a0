/*-------------------------------------------------------------------------
 * replay.c
 *	  tandem.replay_exceptions(): bring the rows of skipped changes up to date.
 *
 * It is a job, so the destination is held at its snapshot of the source.  The keys
 * in the exceptions become its suspects, and are mended like those of a compare.  A
 * table with an exception that does not name its rows by key is levelled whole.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "base/call.h"
#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "compare/compare.h"
#include "job/job.h"
#include "node/hash_tree.h"
#include "node/snapshot.h"
#include "stream/common/common.h"

PG_FUNCTION_INFO_V1(tandem_replay_exceptions);

/* The exceptions of a destination from before a position. */
#define BEFORE_SNAPSHOT "destination_id = $1::bigint AND commit_lsn < $2::pg_lsn"

typedef struct Replay
{
	Job *job;
	const char *destination;
	const char *lsn; /* of the snapshot */
} Replay;

/* The names of the tables that a destination follows and has exceptions for. */
static List *
tables_with_exceptions(const char *destination)
{
	return array_parse(catalog_query("SELECT ARRAY(SELECT table_name FROM tandem.destination_table WHERE destination_id = $1::bigint AND joined"
									 " INTERSECT SELECT table_name FROM tandem.exception WHERE destination_id = $1::bigint)",
									 1, destination)
						   ->values[0][0]);
}

/* A partition of a hash tree is resynced together with the others that the destination follows. */
static List *
with_other_partitions(const Replay *replay, List *names)
{
	Remote *source = remote_connect(replay->job->source);
	CatalogResult *followed = catalog_query("SELECT array_agg(table_name) FROM tandem.destination_table"
											" WHERE destination_id = $1::bigint AND joined",
											1, replay->destination);

	names = hash_trees_add_partitions(source, replay->job->target, names,
									  array_parse(followed->values[0][0]), NIL);
	remote_close(source);
	return names;
}

static char *
held_at(const Job *job, const char *destination)
{
	CatalogResult *rows = catalog_query("SELECT gate FROM tandem.destination WHERE destination_id = $1::bigint AND gate_job = $2::bigint",
										2, destination, job->id_text);

	if (rows->count == 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot replay exceptions on node \"%s\"", job->target->name),
				 errdetail("It does not follow its stream at present."),
				 errhint("Use tandem.resync() to level it.")));
	return rows->values[0][0];
}

/* Choose and check the tables, and make them the job's. */
static void
enlist_tables(Job *job, List *names)
{
	Preflight *preflight = job->preflight;
	ListCell *cell;

	/* As a pattern, a parent's name has selected its children too. */
	names = sorted_texts(names);
	job->pairs = NIL;
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (!sorted_has_text(names, pair->source->name))
			continue;
		job->pairs = lappend(job->pairs, pair);
		if (pair->error != NULL)
			preflight->findings = lappend(preflight->findings, pair->error);
		else if (pair->target == NULL)
			preflight_add_error(preflight, ERRCODE_UNDEFINED_TABLE, pair->source->name,
								psprintf("table %s does not exist on node \"%s\"", pair->source->name, job->target->name),
								"Use tandem.resync() to copy it again.");
	}
	preflight->pairs = job->pairs;
	preflight_check_repair_privileges(preflight);

	/* A skipped change may have collided with a row of somebody else's, which has its key. */
	foreach(cell, shared_tables_filter_pairs(preflight->target, preflight->pairs))
		shared_tables_add_error(preflight, ((TablePair *) lfirst(cell))->target->name,
								"replay the exceptions of",
								"The view tandem.exceptions has the changes, to make by hand. To replay "
								"those of other tables, take it out of the stream first.");
	preflight_raise_if_errors(preflight);

	/* A job that is resumed has a new snapshot, and starts over. */
	catalog_begin();
	compare_resync_tables(job, NIL);
	(void) catalog_query("DELETE FROM tandem.job_table WHERE job_id = $1::bigint", 1, job->id_text);
	foreach(cell, job->pairs)
		job_add_table(job, foreach_current_index(cell) + 1, ((TablePair *) lfirst(cell))->source->name, false, false);
	job_set_planned(job);
	catalog_commit();
}

/* Do the table's exceptions all name their rows, by a key that means the same on both nodes? */
static bool
has_usable_keys(const Replay *replay, const TablePair *pair)
{
	ListCell *cell;

	if (!compare_keys_match(pair) || pair->tree != NULL)
		return false;

	/* Cast to a narrower type, one row's key could become another's. */
	foreach(cell, table_key_columns(pair->source))
	{
		const TableColumn *column = lfirst(cell);

		if (strcmp(column->type, table_column(pair->target, column->name)->type) != 0)
			return false;
	}
	return catalog_query("SELECT FROM tandem.exception WHERE " BEFORE_SNAPSHOT " AND table_name = $3 AND (operation = 'truncate'"
						 " OR EXISTS (SELECT FROM (VALUES (old_row), (new_row)) v(r), unnest($4::text[]) c WHERE r IS NOT NULL AND r ->> c IS NULL))"
						 " LIMIT 1",
						 4, replay->destination, replay->lsn, pair->source->name, array_of_texts(table_key_names(pair->source)))
			   ->count == 0;
}

/* Put the old and new keys of a table's exceptions into a temporary table on the target. */
static void
send_keys(const Replay *replay, const TablePair *pair, Remote *target)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem keys", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);

	(void) remote_exec(target, "CREATE TEMPORARY TABLE tandem_keys (identity text[]) ON COMMIT DROP");
	for (int64 last = 0;; MemoryContextReset(scratch))
	{
		char **page = catalog_query("SELECT max(exception_id), array_agg(ARRAY(SELECT r ->> c FROM unnest($4::text[]) WITH ORDINALITY k(c, n) ORDER BY n)::text)"
									" FROM (SELECT * FROM tandem.exception WHERE " BEFORE_SNAPSHOT " AND table_name = $3 AND exception_id > $5::bigint"
									"  ORDER BY exception_id LIMIT $6::int) e, LATERAL (VALUES (old_row), (new_row)) v(r) WHERE r IS NOT NULL",
									6, replay->destination, replay->lsn, pair->source->name, array_of_texts(table_key_names(pair->source)), int_text(last), int_text(CANDIDATE_BATCH_SIZE))
						  ->values[0];

		if (page[0] == NULL)
			break;
		last = text_to_int(page[0]);
		(void) remote_query(target, "INSERT INTO pg_temp.tandem_keys SELECT unnest($1::text[])::text[]", 1, page[1]);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/* A row must be a suspect only once, and it takes the key's own types to tell which spellings are one key. */
static void
save_suspects(const Replay *replay, int table_no, const TablePair *pair)
{
	Remote *target = job_target_connection(replay->job);
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem batch", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller;
	List *values = NIL;
	ListCell *cell;

	foreach(cell, table_key_columns(pair->source))
	{
		const TableColumn *column = table_column(pair->target, ((TableColumn *) lfirst(cell))->name);

		values = lappend(values, psprintf("identity[%d]::%s%s", foreach_current_index(cell) + 1, column->type,
										  column->collation != NULL ? psprintf(" COLLATE %s", column->collation) : ""));
	}
	(void) remote_exec(target, "BEGIN");
	send_keys(replay, pair, target);
	(void) remote_exec(target, psprintf("DECLARE keys NO SCROLL CURSOR FOR SELECT DISTINCT ON (%s) identity FROM pg_temp.tandem_keys",
										join_text(values, ", ")));

	caller = MemoryContextSwitchTo(scratch);
	for (int number = 1;; number++, MemoryContextReset(scratch))
	{
		PGresult *keys = remote_exec(target, "FETCH " CppAsString2(CANDIDATE_BATCH_SIZE) " FROM keys");
		List *identities = NIL;

		if (PQntuples(keys) == 0)
			break;
		for (int row = 0; row < PQntuples(keys); row++)
			identities = lappend(identities, PQgetvalue(keys, row, 0));
		repair_save_keys(replay->job, table_no, pair, number, identities);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	(void) remote_exec(target, "COMMIT");
}

static void
remove_exceptions(const Replay *replay)
{
	CatalogResult *removed;

	catalog_begin();
	removed = catalog_query("DELETE FROM tandem.exception WHERE " BEFORE_SNAPSHOT
							" AND table_name IN (SELECT table_name FROM tandem.job_table WHERE job_id = $3::bigint)",
							3, replay->destination, replay->lsn, replay->job->id_text);
	job_set_option(replay->job, "replayed", int_text(removed->processed));
	catalog_commit();
}

static void
run_replay(Job *job)
{
	Replay replay = {.job = job, .destination = option_value(job->options, "destination")};
	List *names = tables_with_exceptions(replay.destination);
	List *by_key = NIL;
	List *whole = NIL;
	Preflight *preflight;
	ListCell *cell;

	if (names == NIL)
		return;
	names = with_other_partitions(&replay, names);
	job->options = options_add_list(job->options, "tables", names);
	preflight = job_begin_preflight(job);
	replay.lsn = held_at(job, replay.destination);
	enlist_tables(job, names);
	snapshot_begin(preflight->target);
	compare_choose_digest(job);
	(void) remote_exec(preflight->target, "COMMIT");
	job_report_started();

	job_set_phase(job, PHASE_REPAIR);
	foreach(cell, job->pairs)
	{
		int table_no = foreach_current_index(cell) + 1;

		if (has_usable_keys(&replay, lfirst(cell)))
		{
			save_suspects(&replay, table_no, lfirst(cell));
			by_key = lappend_int(by_key, table_no);
		}
		else
			whole = lappend_int(whole, table_no);
	}
	if (by_key != NIL)
	{
		repair_add_tasks(job, by_key);
		job_run_tasks(job, STAGE_COMPARE, false);
	}
	compare_resync_tables(job, whole);
	remove_exceptions(&replay);
}

const JobKind replay_kind = {
	.name = "replay",
	.writes = true,
	.run = run_replay,
	.run_task = repair_run_task};

Datum
tandem_replay_exceptions(PG_FUNCTION_ARGS)
{
	Stream *stream = stream_lookup(arg_text(fcinfo, 0, "stream"), true);
	char *target = arg_text(fcinfo, 1, "target");
	char *destination = destination_lookup_id(stream, target);
	List *options = options_add(NIL, "destination", destination);
	int64 id;

	options = options_add(options, "lenient", "true");
	options = options_add(options, "workers",
						  store_row(catalog_query("SELECT workers FROM tandem.destination WHERE destination_id = $1::bigint", 1, destination), "destination")[0]);
	id = job_start(replay_kind.name, stream->source, target, options, true);
	PG_RETURN_INT64(text_to_int(store_row(catalog_query("SELECT options ->> 'replayed' FROM tandem.job WHERE job_id = $1::bigint", 1, int_text(id)), "job")[0]));
}
