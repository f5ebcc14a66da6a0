/*-------------------------------------------------------------------------
 * preflight.c
 *	  Check and plan a new copy, before anything is written.
 *
 * copy_check() calls the check_*.c and plan_*.c files in turn.  The two kinds alternate, because
 * most checks of the schema need to know what the copy will create, and some of them change that.
 * A problem is normally added to the findings and not raised, so that the user learns of all
 * problems at once.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "apply/apply.h"
#include "base/settings.h"
#include "base/text.h"
#include "copy/check.h"
#include "copy/options.h"
#include "node/dialect.h"

/* Has any check found an error so far? */
static bool
has_errors(const Preflight *preflight)
{
	ListCell *cell;

	foreach(cell, preflight->findings)
		if (((Finding *) lfirst(cell))->is_error)
			return true;
	return false;
}

/*
 * Dump the source's schema, if the copy may have to create anything.
 *
 * Without a usable pg_dump, plan->entries stays NIL.  That is an error only if the target lacks one
 * of the tables.
 */
static void
read_schema(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	bool lacks_tables = list_member_ptr(pairs_tables(preflight->pairs, true), NULL);
	char *obstacle;

	/* pg_dump locks many tables, so we do without it if a stream's passes create the objects. */
	if (!lacks_tables && (option_bool(plan->options, OPTION_FOLLOWS_DDL) ||
						  (!preflight->selection->whole && preflight->selection->parents == NIL)))
		return;

	obstacle = dump_unusable_reason(preflight->source, preflight->target);
	if (obstacle == NULL)
	{
		copy_check_locks_for_dump(preflight);
		copy_plan_read_schema(plan);
	}
	else if (lacks_tables)
		preflight_add_error(preflight, ERRCODE_FEATURE_NOT_SUPPORTED, "pg_dump", obstacle,
							remote_is_old(preflight->target)
								? "Create the tables on the target, as tandem.repair_schema() does."
								: "Set tandem.bindir to programs of a version between the source's "
								  "and the target's, or create the tables on the target.");
	else if (preflight->selection->whole)
		preflight_add_warning(preflight, "pg_dump",
							  psprintf("the schema is left out: %s", obstacle),
							  "Only rows, sequences and large objects are copied.");
}

/*
 * Return the pairs whose target table the copy will not create, and which must therefore exist and
 * fit already.  An extension's configuration table is created with its extension.
 */
static List *
pairs_not_created(const CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	List *pairs = NIL;
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);
		DumpEntry *entry = copy_plan_entry(plan, RelationRelationId, pair->source->oid);
		bool with_extension =
			pair->source->of_extension && preflight->selection->whole && plan->entries != NIL;

		if (pair->target != NULL || !(with_extension || (entry != NULL && entry->create)))
			pairs = lappend(pairs, pair);
	}
	return pairs;
}

/*
 * Check the tables that the target has, for if_exists => 'replace', and go on in a rehearsal.
 * Returns false if that has not come about, so that further checks would see the wrong definitions.
 */
static bool
begin_replace(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;

	copy_plan_definitions(plan);
	copy_check_target_tables(plan);
	preflight_add_pair_errors(preflight);
	if (has_errors(preflight))
		return false;

	/* The rehearsal locks the target's tables, so it must not last while pg_dump runs. */
	read_schema(plan);
	if (!has_errors(preflight))
		copy_rehearse_replace(plan);
	if (has_errors(preflight))
		return false;
	copy_check_replaced_tables(plan);
	return true;
}

/* Run the checks and fill in the plan.  This may leave the target in a rehearsal. */
static void
check_and_plan(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	List *options = plan->options;
	const char *workers = option_value(options, "workers");
	bool for_stream = option_value(options, "stream") != NULL;
	bool replaces = plan->if_exists == IF_EXISTS_REPLACE;

	/* Check the nodes, and what the target has already. */
	if (option_value(options, OPTION_RESYNC) != NULL)
		preflight_require_temporary(preflight->target, "repair rows");
	meta_check_owner(preflight->target);
	meta_check_publications(preflight);
	copy_check_unfinished_tables(preflight);
	if (replaces && !begin_replace(plan))
		return;
	copy_check_hash_trees(preflight, for_stream);
	if (!replaces)
		copy_check_target_tables(plan);
	if (plan->if_exists == IF_EXISTS_APPEND)
		copy_check_repeated_append(preflight);
	copy_check_database_locale(preflight);
	copy_check_may_create_markers(plan);
	copy_check_sequences(preflight);
	copy_check_large_objects(plan);

	/* Work out what to create, and check that the target can take it. */
	if (!replaces)
		read_schema(plan);
	if (plan->by_oid != NULL)
	{
		copy_plan_find_existing(plan);
		copy_plan_choose_entries(plan);
	}
	copy_plan_excluded_columns(plan);
	copy_check_schema(plan);
	copy_check_foreign_keys(plan, options);
	if (plan->owners)
	{
		if (!option_bool(options, OPTION_FOLLOWS_DDL))
			copy_check_lacking_privileges(plan);
		copy_plan_default_privileges(plan);
	}
	copy_check_locks_for_partitions(plan, workers != NULL ? text_to_int(workers) : tandem_workers);
	copy_plan_broken_keys(plan);
	if (for_stream && preflight->routing != NULL && !preflight->target->replica_role)
		copy_check_enforced_keys(preflight);

	copy_check_pairs(preflight, pairs_not_created(plan));
	if (for_stream)
		copy_check_generated_columns(preflight);
	if (preflight->source->is_standby)
		copy_check_unlogged_tables(plan);

	/* These rely on all other checks having passed. */
	if (!has_errors(preflight))
		copy_check_values(preflight);
	if (!has_errors(preflight))
		copy_check_by_trial(plan);
	if (!has_errors(preflight))
		copy_plan_key_checks(plan);
}

/*
 * Run the preflight of a copy with the given job options, and return its plan.
 *
 * Problems are added to preflight->findings, and the plan may be used only if none of them is an
 * error.  A few problems, such as a lock table that is too small, are raised at once.  The source's
 * connection must be in the transaction that holds the snapshot, and the target's in none.  Nothing
 * is committed on either node.  With if_exists => 'replace', the pairs end up describing the
 * target's tables as they are going to be.
 */
CopyPlan *
copy_check(Preflight *preflight, List *options)
{
	CopyPlan *plan = palloc0(sizeof(CopyPlan));

	plan->preflight = preflight;
	plan->options = options;
	plan->if_exists = copy_if_exists(options);
	plan->owners = option_bool(options, "owners");
	plan->without_large_objects = copy_skips_large_objects(preflight, options);

	/* Stop here if a table cannot be read, since pg_dump would only fail on it too. */
	preflight_add_pair_errors(preflight);
	if (has_errors(preflight))
		return plan;

	check_and_plan(plan);
	if (PQtransactionStatus(preflight->target->conn) != PQTRANS_IDLE)
		(void) remote_exec(preflight->target, "ROLLBACK");
	return plan;
}
