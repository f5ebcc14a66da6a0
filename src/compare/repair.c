/*-------------------------------------------------------------------------
 * repair.c
 *	  tandem.repair() and tandem.repair_script(), and the course of a repair job.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "utils/memutils.h"

#include "base/call.h"
#include "base/catalog.h"
#include "base/text.h"
#include "compare/lag.h"
#include "compare/mend.h"
#include "job/job.h"
#include "node/snapshot.h"
#include "route/route.h"

PG_FUNCTION_INFO_V1(tandem_repair);
PG_FUNCTION_INFO_V1(tandem_repair_script);

#define DIFFERING "job_id = $1::bigint AND error IS NULL AND missing + extra + changed > 0"

/* The compare that an argument names, if it can be repaired from. */
static Job *
arg_compare(FunctionCallInfo fcinfo, int n)
{
	char *id = arg_job(fcinfo, n);
	char **found = store_row(catalog_query("SELECT kind, tandem.job_state(job_id, state), options ->> 'mode',"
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
	if (text_to_int(found[3]) > 0)
		ereport(WARNING,
				(errmsg("job %s could not compare %s of its tables, which are not repaired", id, found[3]),
				 errhint("The view tandem.job_tables says why.")));
	return job_load(text_to_int(id));
}

/* The numbers of a compare's tables that differ; and their names, which serve as patterns. */
List *
differing_tables(const char *compare_id, List **names)
{
	CatalogResult *rows = catalog_query("SELECT table_no, table_name FROM tandem.job_table WHERE " DIFFERING " ORDER BY table_no", 1, compare_id);
	List *numbers = NIL;

	*names = NIL;
	for (int row = 0; row < rows->count; row++)
	{
		numbers = lappend_int(numbers, text_to_int(rows->values[row][0]));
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
									2, tables_oid_array(pairs_tables(preflight->pairs, true)), bool_text(preflight->target->replica_role));

	for (int row = 0; row < PQntuples(result); row++)
		preflight_add_warning(preflight, remote_text(result, row, 0),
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
								 1, tables_oid_array(pairs_tables(preflight->pairs, true)));
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		TableInfo *table = pair->source;

		if (backward != NULL && !backward->is_standby && follower_has_table(backward, table->oid))
			pair->error = finding_make(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table->name,
									   psprintf("source \"%s\" subscribes to table %s of target \"%s\"", source, table->name, target),
									   "The repaired rows would come back and stop the subscription. Compare with the publisher as the source.");
	}
	for (int row = 0; row < PQntuples(fed); row++)
	{
		TableInfo *table = ((TablePair *) list_nth(preflight->pairs, remote_int(fed, row, 0) - 1))->target;

		if (!follower_has_table(forward, table->oid))
			preflight_add_warning(preflight, table->name,
								  psprintf("table %s on node \"%s\" has a subscription whose slot is not on node \"%s\"", table->name, target, source),
								  "Its lag cannot be seen, and rows that are repaired ahead of it would stop it.");
	}
}

/* What stands for a table of the compare that the source no longer has, or no longer sends. */
static TablePair *
lost_pair(const Preflight *preflight, const Job *compare, char *name)
{
	TablePair *pair = palloc0(sizeof(TablePair));
	ListCell *cell;

	pair->source = palloc0(sizeof(TableInfo));
	pair->source->name = name;
	pair->error = finding_make(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, name,
							   psprintf("table %s on node \"%s\" is gone, or is no longer compared as"
										" job %s did it",
										name, compare->source->name, compare->id_text),
							   "Compare again.");
	foreach(cell, preflight->routing != NULL ? preflight->routing->withheld_pairs : NIL)
		if (strcmp(((TablePair *) lfirst(cell))->source->name, name) == 0)
			pair->error = finding_make(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, name,
									   psprintf("table %s is now withheld from node \"%s\"", name,
												compare->target->name),
									   "The view tandem.withheld says why. Route, map or approve it.");
	return pair;
}

static List *
pairs_without_fault(List *pairs)
{
	List *sound = NIL;
	ListCell *cell;

	foreach(cell, pairs)
		if (((TablePair *) lfirst(cell))->error == NULL)
			sound = lappend(sound, lfirst(cell));
	return sound;
}

/*
 * Check the tables, and return their pairs by the compare's numbers.  Those that cannot be
 * repaired have a fault; if all do, that is an error.  Adds "digest" to the options.
 */
static List *
prepare_repair(Preflight *preflight, const Job *compare, List *numbers, List *names, List **options)
{
	DigestMethod used = word_index(option_value(compare->options, "digest"), digest_words);
	List *pairs;

	compare_merge_hash_trees(preflight);
	pairs = job_match_pairs(compare->id_text, preflight->pairs);
	preflight->pairs = NIL;
	for (int i = 0; i < list_length(numbers); i++)
	{
		ListCell *slot = list_nth_cell(pairs, list_nth_int(numbers, i) - 1);

		if (lfirst(slot) == NULL)
			lfirst(slot) = lost_pair(preflight, compare, list_nth(names, i));
		preflight->pairs = lappend(preflight->pairs, lfirst(slot));
	}

	preflight_check_repair_privileges(preflight);
	compare_check_pairs(preflight);
	preflight->findings = NIL;
	shared_tables_check_repair(preflight, compare->id_text);
	check_other_subscriptions(preflight);
	if (pairs_without_fault(preflight->pairs) == NIL)
		preflight_add_pair_errors(preflight);
	preflight_raise_if_errors(preflight);
	preflight->pairs = pairs_without_fault(preflight->pairs);
	warn_of_triggers(preflight);

	snapshot_begin(preflight->target);
	*options = options_add(*options, "digest", digest_words[digest_choose(preflight->source, preflight->target, used)]);
	(void) remote_exec(preflight->target, "COMMIT");
	return pairs;
}

/*
 * Record the tables, with the faults of those that have one, and add tasks for the others.
 * A job that is resumed leaves out those that it has repaired.
 */
static void
plan_repair(Job *job, List *numbers, List *names)
{
	List *sound = NIL;
	CatalogResult *left;

	catalog_begin();
	(void) catalog_query("DELETE FROM tandem.job_task WHERE job_id = $1::bigint AND state <> 'done'",
						 1, job->id_text);
	for (int i = 0; i < list_length(numbers) && !job->planned; i++)
		job_add_table(job, list_nth_int(numbers, i), list_nth(names, i), false, false);
	job_set_planned(job);
	left = catalog_query("SELECT table_no FROM tandem.job_table"
						 " WHERE job_id = $1::bigint AND missing IS NULL ORDER BY 1",
						 1, job->id_text);
	for (int row = 0; row < left->count; row++)
	{
		int table_no = text_to_int(left->values[row][0]);
		const Finding *fault = ((TablePair *) list_nth(job->pairs, table_no - 1))->error;

		if (fault == NULL)
			sound = lappend_int(sound, table_no);
		else
			repair_fail_table(job, table_no,
							  &(ErrorData) {.sqlerrcode = fault->sqlstate,
											.message = unconstify(char *, fault->problem),
											.hint = unconstify(char *, fault->hint)});
	}
	catalog_commit();
	repair_add_tasks(job, sound);
}

static void
run_repair(Job *job)
{
	Job *compare = job_load(text_to_int(option_value(job->options, "compare")));
	List *names;
	List *numbers = differing_tables(compare->id_text, &names);
	List *options = NIL;

	if (numbers == NIL)
		return;
	job->options = options_add(options_add_list(job->options, "tables", names), "lenient", "true");
	(void) job_begin_preflight(job);
	job_stream_hooks->check_feeders(job);
	job->pairs = prepare_repair(job->preflight, compare, numbers, names, &options);
	job_set_option(job, "digest", option_value(options, "digest"));
	job_add_preflight_warnings(job, job->preflight);

	/* A stream's destination is held at the snapshot, and must get the rows as of it. */
	if (job->alignment == NULL)
		job_release_snapshot(job);

	plan_repair(job, numbers, names);
	job_report_started();
	job_set_phase(job, PHASE_REPAIR);
	job_run_tasks(job, STAGE_COMPARE, false);
	repair_raise_failure(job);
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

	srf_begin(fcinfo);
	srf_add_row(fcinfo, store_row(catalog_query("SELECT * FROM tandem.repairs WHERE job_id = $1::bigint", 1, int_text(id)), "job"));
	return (Datum) 0;
}

static void
add_lines(void *fcinfo, const char *sql)
{
	for (const char *line = sql;; line++)
	{
		size_t length = strcspn(line, "\n");
		char *copy = pnstrdup(line, length);

		srf_add_row(fcinfo, &copy);
		pfree(copy);
		line += length;
		if (*line == '\0')
			break;
	}
}

static void
write_script(FunctionCallInfo fcinfo, Job *compare, List *numbers, List *names)
{
	Preflight *preflight = preflight_begin_extended(compare->source, compare->target, names, NIL, true, NULL, true);
	List *pairs = prepare_repair(preflight, compare, numbers, names, &compare->options);
	List *sound = NIL;
	ListCell *cell;
	ListCell *member;

	foreach(cell, numbers)
	{
		const TablePair *pair = list_nth(pairs, lfirst_int(cell) - 1);

		if (pair->error == NULL)
			sound = lappend_int(sound, lfirst_int(cell));
		else
			preflight_add_warning(preflight, pair->source->name,
								  psprintf("the script leaves out table %s: %s", pair->source->name,
										   pair->error->problem),
								  pair->error->hint);
	}
	preflight_print_warnings(preflight);
	(void) remote_exec(preflight->source, "COMMIT");

	/* The lines reach a file in the caller's encoding, and psql would read it in the target's. */
	add_lines(fcinfo, psprintf("SET client_encoding = '%s';",
							   pg_get_client_encoding() != PG_SQL_ASCII ? pg_get_client_encoding_name() : GetDatabaseEncodingName()));
	add_lines(fcinfo, remote_value_settings);
	add_lines(fcinfo, "BEGIN;");
	if (preflight->target->replica_role)
		add_lines(fcinfo, REPLICA_ROLE_SCRIPT_SQL ";");
	foreach(cell, mend_groups(preflight->target, sound, pairs))
	{
		Mender mender = {.compare_job = compare->id_text,
						 .source = preflight->source,
						 .target = preflight->target,
						 .is_repair = true,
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

	if (job_stream_hooks->is_destination(compare->source->name, compare->target->name))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot write a repair script for node \"%s\"", compare->target->name),
				 errdetail("It is the destination of a stream, which rows written out of turn would stop."),
				 errhint("Use tandem.repair(), which holds the stream meanwhile.")));
	srf_begin(fcinfo);
	add_lines(fcinfo, psprintf("-- pg_tandem: the repair of compare job %s, for its target", compare->id_text));
	if (numbers != NIL)
		write_script(fcinfo, compare, numbers, names);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
	return (Datum) 0;
}
