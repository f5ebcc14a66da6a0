/*-------------------------------------------------------------------------
 * repair_checks.c
 *	  What tandem.repair() and tandem.repair_script() check before they begin.
 *
 * Time has passed since the compare, so its tables are described and checked again.  A table that
 * can no longer be repaired gets an error of its own, and does not hold up the others.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/call.h"
#include "base/text.h"
#include "compare/catalog.h"
#include "compare/definitions.h"
#include "compare/follower.h"
#include "compare/repair.h"
#include "compare/table_checks.h"
#include "node/fence_objects.h"
#include "node/snapshot.h"
#include "route/route.h"

/* Warn of the differences that a compare has found, and that no repair of rows removes. */
static void
warn_of_what_remains(const Job *compare)
{
	CompareFindings found = compare_get_findings(compare->id);

	if (found.nfailed_tables > 0)
		ereport(WARNING,
				(errmsg("job %s could not compare %s of its tables, which are not repaired",
						compare->id_text, int_text(found.nfailed_tables)),
				 errhint("The view tandem.job_tables says why.")));
	if (found.ndefinitions > 0 || found.nother_parents > 0)
		ereport(WARNING,
				(errmsg("job %s found definitions that differ, and only rows are repaired",
						compare->id_text),
				 errhint("Use %s for the definitions.", compare_repair_schema_call(compare))));
}

/*
 * Return the job that the n'th argument names.  It is an error unless that is a finished compare
 * of rows or keys, which the calling role may use.
 */
Job *
repair_arg_compare(FunctionCallInfo fcinfo, int n)
{
	int64 job_id = arg_job_id(fcinfo, n);
	RepairInput found = repair_get_input(job_id);
	const char *obstacle = NULL;
	Job *compare;

	if (strcmp(found.kind, JOB_KIND_COMPARE) != 0)
		obstacle = psprintf("It is a %s job.", found.kind);
	else if (strcmp(found.state, "done") != 0)
		obstacle = psprintf("It is %s.", found.state);
	else if (word_index(found.mode, compare_mode_words) == COMPARE_COUNT)
		obstacle = "It only counted rows.";
	if (obstacle != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot repair from job %s", int_text(job_id)),
				 errdetail_internal("%s", obstacle),
				 errhint("Name a finished compare of rows or keys.")));
	compare = job_load(job_id);
	warn_of_what_remains(compare);
	return compare;
}

/* Add a warning for each trigger on the target that will fire for the rows that we write. */
static void
warn_of_triggers(Preflight *preflight)
{
	Remote *target = preflight->target;
	const char *hint = target->replica_role ? "It is enabled for replicas too."
											: "The role may not set session_replication_role.";
	PGresult *result = remote_query(
		target,
		"SELECT tgrelid::regclass, quote_ident(tgname) FROM pg_trigger"
		" WHERE tgrelid = ANY ($1::oid[]) AND NOT tgisinternal AND NOT " IS_FENCE_TRIGGER_SQL
		" AND tgenabled IN ('A', CASE WHEN $2::bool THEN 'R' ELSE 'O' END::\"char\")",
		2, tables_oid_array(pairs_tables(preflight->pairs, true)), bool_text(target->replica_role));

	for (int row = 0; row < PQntuples(result); row++)
	{
		char *table = remote_text(result, row, 0);

		preflight_add_warning(
			preflight, table,
			psprintf("trigger %s of table %s on node \"%s\" fires for repaired rows",
					 PQgetvalue(result, row, 1), table, target->node->name),
			hint);
	}
}

/* Give an error to each table that the source subscribes to on the target, by the link given. */
static void
refuse_backward_subscriptions(Preflight *preflight, const FollowerLink *backward)
{
	ListCell *cell;

	if (backward == NULL || backward->is_standby)
		return;
	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		const TableInfo *table = pair->source;

		if (!follower_has_table(backward, table->oid))
			continue;
		pair->error = finding_make(
			ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, table->name,
			psprintf("source \"%s\" subscribes to table %s of target \"%s\"",
					 preflight->source->node->name, table->name, preflight->target->node->name),
			"The repaired rows would come back and stop the subscription."
			" Compare with the publisher as the source.");
	}
}

/* Add a warning for each table on the target that a subscription feeds, but not by this link. */
static void
warn_of_other_subscriptions(Preflight *preflight, const FollowerLink *forward)
{
	PGresult *subscribed = remote_query(
		preflight->target,
		"SELECT DISTINCT position FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position),"
		" pg_subscription_rel"
		" WHERE srrelid = w.oid OR srrelid IN (SELECT pg_partition_ancestors(w.oid))",
		1, tables_oid_array(pairs_tables(preflight->pairs, true)));

	for (int row = 0; row < PQntuples(subscribed); row++)
	{
		const TablePair *pair = list_nth(preflight->pairs, remote_int(subscribed, row, 0) - 1);
		const TableInfo *table = pair->target;

		if (follower_has_table(forward, table->oid))
			continue;
		preflight_add_warning(preflight, table->name,
							  psprintf("table %s on node \"%s\" has a subscription"
									   " whose slot is not on node \"%s\"",
									   table->name, preflight->target->node->name,
									   preflight->source->node->name),
							  "Its lag cannot be seen, and rows that are repaired ahead of it"
							  " would stop it.");
	}
}

/*
 * Look for subscriptions that a repair could stop.  repair_group.c can take care of just one kind,
 * that of the target to the source.
 */
static void
check_subscriptions(Preflight *preflight)
{
	FollowerLink *forward = follower_find_link(preflight->source, preflight->target);
	FollowerLink *backward = follower_find_link(preflight->target, preflight->source);

	refuse_backward_subscriptions(preflight, backward);
	warn_of_other_subscriptions(preflight, forward);
}

/* Is the source's table of this name now withheld from the target? */
static bool
is_withheld(const Preflight *preflight, const char *name)
{
	ListCell *cell;

	foreach(cell, routing_withheld_pairs(preflight))
		if (strcmp(((TablePair *) lfirst(cell))->source->name, name) == 0)
			return true;
	return false;
}

/*
 * Return a pair that stands in for a table of the compare which the source no longer has, or no
 * longer sends.  It has only a name and an error.
 */
static TablePair *
make_lost_pair(const Preflight *preflight, const Job *compare, char *name)
{
	TablePair *pair = palloc0(sizeof(TablePair));

	pair->source = palloc0(sizeof(TableInfo));
	pair->source->name = name;
	if (is_withheld(preflight, name))
		pair->error = finding_make(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, name,
								   psprintf("table %s is now withheld from node \"%s\"", name,
											compare->target->name),
								   "The view tandem.withheld says why. Route, map or approve it.");
	else
		pair->error = finding_make(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, name,
								   psprintf("table %s on node \"%s\" is gone,"
											" or is no longer compared as job %s did it",
											name, compare->source->name, compare->id_text),
								   "Compare again.");
	return pair;
}

/*
 * Reduce preflight->pairs to one pair for each of the compare's tables that have these numbers
 * and names.  Return a list that has each of those at the index of its number less one.
 */
static List *
match_pairs(Preflight *preflight, const Job *compare, List *table_numbers, List *names)
{
	List *pairs;
	ListCell *number;
	ListCell *name;

	compare_merge_hash_trees(preflight);
	pairs = job_order_pairs(compare->id, preflight->pairs);
	preflight->pairs = NIL;
	forboth(number, table_numbers, name, names)
	{
		ListCell *slot = list_nth_cell(pairs, lfirst_int(number) - 1);

		if (lfirst(slot) == NULL)
			lfirst(slot) = make_lost_pair(preflight, compare, lfirst(name));
		preflight->pairs = lappend(preflight->pairs, lfirst(slot));
	}
	return pairs;
}

static List *
pairs_without_error(List *pairs)
{
	List *repairable = NIL;
	ListCell *cell;

	foreach(cell, pairs)
		if (((TablePair *) lfirst(cell))->error == NULL)
			repairable = lappend(repairable, lfirst(cell));
	return repairable;
}

/*
 * Check that the compare's tables of these numbers and names can be repaired, and return their
 * pairs, each at the index of its number less one.  A pair that cannot be repaired has an error.
 * If all have one, or the repair cannot run at all, that is raised.  Warnings are left in the
 * preflight, whose source must be in a transaction and whose target must not.
 *
 * *method gets the digest method to use.  That is the compare's if the nodes still agree on it,
 * because the candidates of a table without a key are hashes that were made by it.
 */
List *
repair_check_tables(Preflight *preflight, const Job *compare, List *table_numbers, List *names,
					DigestMethod *method)
{
	List *pairs = match_pairs(preflight, compare, table_numbers, names);

	preflight_check_repair_privileges(preflight);
	compare_check_pairs(preflight);

	/* Drop the findings so far, whose warnings the compare has given.  Pairs keep their errors. */
	preflight->findings = NIL;
	shared_tables_check_repair(preflight, compare->id);
	check_subscriptions(preflight);
	if (pairs_without_error(preflight->pairs) == NIL)
		preflight_add_pair_errors(preflight);
	preflight_raise_if_errors(preflight);
	preflight->pairs = pairs_without_error(preflight->pairs);
	warn_of_triggers(preflight);

	snapshot_begin(preflight->target);
	*method = digest_choose_method(preflight->source, preflight->target,
								   digest_method_option(compare->options));
	(void) remote_exec(preflight->target, "COMMIT");
	return pairs;
}
