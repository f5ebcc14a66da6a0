/*-------------------------------------------------------------------------
 * repair.c
 *	  tandem.repair() and tandem.repair_script(), and the course of a repair job.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "utils/memutils.h"

#include "base/call.h"
#include "base/store.h"
#include "base/text.h"
#include "compare/lag.h"
#include "compare/mend.h"
#include "job/shared_tables.h"
#include "node/snapshot.h"

PG_FUNCTION_INFO_V1(tandem_repair);
PG_FUNCTION_INFO_V1(tandem_repair_script);

#define DIFFERING "job_id = $1::bigint AND error IS NULL AND missing + extra + changed > 0"

/* The compare that an argument names, if it can be repaired from. */
static Job *
arg_compare(FunctionCallInfo fcinfo, int n)
{
	char *id = arg_job(fcinfo, n);
	char **found = store_row(store_query("SELECT kind, tandem.job_state(job_id, state), options ->> 'mode',"
										 "  (SELECT count(error) FROM tandem.job_table t WHERE t.job_id = j.job_id)"
										 " FROM tandem.job j WHERE job_id = $1::bigint",
										 1, id),
							 "job");
	const char *obstacle = NULL;

	if (strcmp(found[0], compare_kind.name) != 0)
		obstacle = psprintf("It is a %s job.", found[0]);
	else if (strcmp(found[1], "done") != 0)
		obstacle = psprintf("It is %s.", found[1]);
	else if (word_index(found[2], mode_words) == MODE_COUNT)
		obstacle = "It only counted rows.";
	if (obstacle != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot repair from job %s", id),
				 errdetail_internal("%s", obstacle),
				 errhint("Name a finished compare of rows or keys.")));
	if (text_int(found[3]) > 0)
		ereport(WARNING,
				(errmsg("job %s could not compare %s of its tables, which are not repaired", id, found[3]),
				 errhint("The view tandem.job_tables says why.")));
	return job_load(text_int(id));
}

/* The numbers of a compare's tables that differ; and their names, which serve as patterns. */
List *
differing_tables(const char *compare_id, List **names)
{
	StoreRows *rows = store_query("SELECT table_no, table_name FROM tandem.job_table WHERE " DIFFERING " ORDER BY table_no", 1, compare_id);
	List *numbers = NIL;

	*names = NIL;
	for (int row = 0; row < rows->count; row++)
	{
		numbers = lappend_int(numbers, text_int(rows->values[row][0]));
		*names = lappend(*names, rows->values[row][1]);
	}
	return numbers;
}

static void
warn_of_triggers(Preflight *preflight)
{
	PGresult *result = remote_query(preflight->target,
									"SELECT tgrelid::regclass, quote_ident(tgname) FROM pg_trigger WHERE tgrelid = ANY ($1::oid[])"
									" AND NOT tgisinternal AND tgenabled IN ('A', CASE WHEN $2::bool THEN 'R' ELSE 'O' END::\"char\")",
									2, tables_oid_array(pairs_side(preflight->pairs, true)), bool_text(preflight->target->replica_role));

	for (int row = 0; row < PQntuples(result); row++)
		preflight_warning(preflight, remote_text(result, row, 0),
						  psprintf("trigger %s of table %s on node \"%s\" fires for repaired rows",
								   PQgetvalue(result, row, 1), PQgetvalue(result, row, 0), preflight->target->node->name),
						  preflight->target->replica_role ? "It is enabled for replicas too."
														  : "The role may not set session_replication_role.");
}

/* mend() can only look after a subscription of the target to the source. */
static void
check_other_subscriptions(Preflight *preflight)
{
	const char *source = preflight->source->node->name;
	const char *target = preflight->target->node->name;
	Follower *forward = follower_find(preflight->source, preflight->target);
	Follower *backward = follower_find(preflight->target, preflight->source);
	PGresult *fed = remote_query(preflight->target,
								 "SELECT DISTINCT position FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position), pg_subscription_rel"
								 " WHERE srrelid = w.oid OR srrelid IN (SELECT pg_partition_ancestors(w.oid))",
								 1, tables_oid_array(pairs_side(preflight->pairs, true)));
	ListCell *cell;

	foreach(cell, pairs_side(preflight->pairs, false))
	{
		TableInfo *table = lfirst(cell);

		if (backward != NULL && !backward->is_standby && follower_has_table(backward, table->oid))
			preflight_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table->name,
							psprintf("source \"%s\" subscribes to table %s of target \"%s\"", source, table->name, target),
							"The repaired rows would come back and stop the subscription. Compare with the publisher as the source.");
	}
	for (int row = 0; row < PQntuples(fed); row++)
	{
		TableInfo *table = ((TablePair *) list_nth(preflight->pairs, remote_int(fed, row, 0) - 1))->target;

		if (!follower_has_table(forward, table->oid))
			preflight_warning(preflight, table->name,
							  psprintf("table %s on node \"%s\" has a subscription whose slot is not on node \"%s\"", table->name, target, source),
							  "Its lag cannot be seen, and rows that are repaired ahead of it would stop it.");
	}
}

/* Check the tables, and return their pairs by the compare's numbers.  Adds "digest" to the options. */
static List *
prepare_repair(Preflight *preflight, const Job *compare, List *numbers, List **options)
{
	DigestMethod used = word_index(option_value(compare->options, "digest"), digest_words);
	List *pairs;
	ListCell *cell;

	compare_merge_hash_trees(preflight);
	pairs = job_match_pairs(compare->id_text, preflight->pairs);
	preflight->pairs = NIL;
	foreach(cell, numbers)
		preflight->pairs = lappend(preflight->pairs, list_nth(pairs, lfirst_int(cell) - 1));
	if (list_member_ptr(preflight->pairs, NULL))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("a table that job %s compared has been replaced on node \"%s\"", compare->id_text, compare->source->name),
				 errhint("Compare again.")));

	preflight_check_mending(preflight);
	compare_check_pairs(preflight);
	preflight->findings = NIL;
	preflight_add_faults(preflight);
	preflight_raise(preflight);
	shared_tables_check_repair(preflight, compare->id_text);
	check_other_subscriptions(preflight);
	preflight_raise(preflight);
	warn_of_triggers(preflight);

	snapshot_begin(preflight->target);
	*options = options_add(*options, "digest", digest_words[digest_choose(preflight->source, preflight->target, used)]);
	(void) remote_exec(preflight->target, "COMMIT");
	return pairs;
}

/* A task's sql is the numbers of its tables. */
void
repair_add_tasks(Job *job, List *numbers)
{
	List *groups = mend_groups(job_target(job), numbers, job->pairs);
	ListCell *cell;
	ListCell *member;

	store_begin();
	foreach(cell, groups)
	{
		List *texts = NIL;

		foreach(member, lfirst(cell))
			texts = lappend(texts, int_text(lfirst_int(member)));
		job_add_task(job, &(Task) {.stage = STAGE_COMPARE,
								   .phase = PHASE_REPAIR,
								   .table_no = linitial_int(lfirst(cell)),
								   .sql = array_text(texts),
								   .work = list_length(texts)});
	}
	store_commit();
}

/* Besides those of repair, this runs the tasks of level_tables(). */
void
repair_run_task(Worker *worker, Task *task)
{
	Job *job = worker->job;
	const char *compare_id = option_value(job->options, "compare");
	Mender mender = {.compare_job = compare_id != NULL ? compare_id : job->id_text, .snapshot = job->snapshot};
	ListCell *cell;

	if (strcmp(task->phase, PHASE_REPAIR) != 0)
	{
		compare_run_task(worker, task);
		return;
	}

	mender.source = worker_source(worker);
	mender.target = worker_target(worker);
	mender.check_foreign_keys = compare_id != NULL;
	foreach(cell, array_parse(task->sql))
		mender.tables = lappend(mender.tables, mend_table_make(text_int(lfirst(cell)), worker_pair(worker, text_int(lfirst(cell))), job->options));
	mend(&mender);

	store_begin();
	foreach(cell, mender.tables)
	{
		MendTable *table = lfirst(cell);

		task->rows += table->inserted + table->updated + table->deleted;
		(void) store_query("UPDATE tandem.job_table SET missing = $3::bigint, changed = $4::bigint, extra = $5::bigint, unsettled = $6::bigint"
						   " WHERE job_id = $1::bigint AND table_no = $2::int",
						   6, job->id_text, int_text(table->table_no), int_text(table->inserted), int_text(table->updated),
						   int_text(table->deleted), int_text(table->moved));
		if (table->moved > 0)
			job_say(job, WARNING,
					psprintf(INT64_FORMAT " rows of table %s were changing, and are left to the subscription",
							 table->moved, table->comparison->pair->source->name),
					"Compare again.");
	}
	store_commit();
}

static void
run_repair(Job *job)
{
	Job *compare = job_load(text_int(option_value(job->options, "compare")));
	List *names;
	List *numbers = differing_tables(compare->id_text, &names);
	List *options = NIL;

	if (numbers == NIL)
		return;
	job->options = options_add_list(job->options, "tables", names);
	(void) job_preflight(job);
	job_aligner->check_feeders(job);
	job->pairs = prepare_repair(job->preflight, compare, numbers, &options);
	job_set_option(job, "digest", option_value(options, "digest"));
	job_say_warnings(job, job->preflight);

	/* A stream's destination is held at the snapshot, and must get the rows as of it. */
	if (job->alignment == NULL)
		job_release_snapshot(job);

	if (!job->planned)
	{
		(void) store_query("DELETE FROM tandem.job_task WHERE job_id = $1::bigint", 1, job->id_text);
		repair_add_tasks(job, numbers);
		store_begin();
		for (int i = 0; i < list_length(numbers); i++)
			job_add_table(job, list_nth_int(numbers, i), list_nth(names, i), false, false);
		job_set_planned(job);
		store_commit();
	}
	job_under_way();
	job_set_phase(job, PHASE_REPAIR);
	job_run_tasks(job, STAGE_COMPARE, false);
}

const JobKind repair_kind = {
	.name = "repair",
	.writes = true,
	.run = run_repair,
	.run_task = repair_run_task};

Datum
tandem_repair(PG_FUNCTION_ARGS)
{
	bool wait = arg_bool(fcinfo, 1, "wait");
	Job *compare = arg_compare(fcinfo, 0);
	List *options = options_add(NIL, "compare", compare->id_text);
	int64 id;

	options = options_add(options, "mode", option_value(compare->options, "mode"));
	options = options_add(options, "workers", option_value(compare->options, "workers"));
	id = job_start(repair_kind.name, compare->source->name, compare->target->name, options, wait);

	result_begin(fcinfo);
	result_add(fcinfo, store_row(store_query("SELECT * FROM tandem.repairs WHERE job_id = $1::bigint", 1, int_text(id)), "job"));
	return (Datum) 0;
}

static void
add_lines(void *fcinfo, const char *sql)
{
	for (const char *line = sql;; line++)
	{
		size_t length = strcspn(line, "\n");
		char *copy = pnstrdup(line, length);

		result_add(fcinfo, &copy);
		pfree(copy);
		line += length;
		if (*line == '\0')
			break;
	}
}

static void
write_script(FunctionCallInfo fcinfo, Job *compare, List *numbers, List *names)
{
	Preflight *preflight = preflight_begin(compare->source, compare->target, names, NIL, true);
	List *pairs = prepare_repair(preflight, compare, numbers, &compare->options);
	ListCell *cell;
	ListCell *member;

	preflight_print_warnings(preflight);
	(void) remote_exec(preflight->source, "COMMIT");

	/* The lines reach a file in the caller's encoding, and psql would read it in the target's. */
	add_lines(fcinfo, psprintf("SET client_encoding = '%s';",
							   pg_get_client_encoding() != PG_SQL_ASCII ? pg_get_client_encoding_name() : GetDatabaseEncodingName()));
	add_lines(fcinfo, remote_value_settings);
	add_lines(fcinfo, "BEGIN;");
	if (preflight->target->replica_role)
		add_lines(fcinfo, BECOME_REPLICA_SQL(true) ";");
	foreach(cell, mend_groups(preflight->target, numbers, pairs))
	{
		Mender mender = {.compare_job = compare->id_text,
						 .source = preflight->source,
						 .target = preflight->target,
						 .check_foreign_keys = true,
						 .script = add_lines,
						 .script_arg = fcinfo};

		foreach(member, lfirst(cell))
			mender.tables = lappend(mender.tables, mend_table_make(lfirst_int(member), list_nth(pairs, lfirst_int(member) - 1), compare->options));
		mend(&mender);
		if (mender.present == NULL)
			continue;
		remote_close(mender.present);
		ereport(WARNING,
				(errmsg("node \"%s\" subscribes to table %s", compare->target->name,
						((MendTable *) linitial(mender.tables))->comparison->pair->source->name),
				 errhint("The script holds only while these rows do not change; tandem.repair() is safe under writes.")));
	}
	add_lines(fcinfo, "COMMIT;");
}

Datum
tandem_repair_script(PG_FUNCTION_ARGS)
{
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "pg_tandem script", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	Job *compare = arg_compare(fcinfo, 0);
	List *names;
	List *numbers = differing_tables(compare->id_text, &names);

	if (job_aligner->is_destination(compare->source->name, compare->target->name))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot write a repair script for node \"%s\"", compare->target->name),
				 errdetail("It is the destination of a stream, which rows written out of turn would stop."),
				 errhint("Use tandem.repair(), which holds the stream meanwhile.")));
	result_begin(fcinfo);
	add_lines(fcinfo, psprintf("-- pg_tandem: the repair of compare job %s, for its target", compare->id_text));
	if (numbers != NIL)
		write_script(fcinfo, compare, numbers, names);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
	return (Datum) 0;
}
