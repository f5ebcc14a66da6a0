/*-------------------------------------------------------------------------
 * check_target_tables.c
 *	  Check the selected tables that the target has already.
 *
 * The option "if_exists" says whether the rows of such a table stop the copy, are removed, or are
 * added to.  Unless it is 'replace', the table keeps its definition, triggers and keys.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "apply/apply.h"
#include "base/sorted.h"
#include "base/text.h"
#include "copy/check.h"
#include "copy/options.h"
#include "copy/target_tables.h"
#include "node/dialect.h"
#include "node/fence_objects.h"
#include "route/route.h"

/*
 * What would act on rows that are inserted into the tables $1, in a session that has the replica
 * role if $2: the table, a name, and whether that is a foreign key and not a trigger.
 */
static const char acting_triggers_sql[] =
	"SELECT conrelid::regclass, quote_ident(conname), true FROM pg_constraint"
	"  WHERE contype = 'f' AND conrelid = ANY ($1::oid[]) AND confrelid = ANY ($1::oid[])"
	"   AND NOT $2::bool"
	" UNION ALL SELECT tgrelid::regclass, quote_ident(tgname), false FROM pg_trigger"
	"  WHERE tgrelid = ANY ($1::oid[]) AND NOT tgisinternal AND tgtype & 4 <> 0"
	"   AND NOT " IS_FENCE_TRIGGER_SQL
	"   AND tgenabled IN ('A', CASE WHEN $2::bool THEN 'R' ELSE 'O' END::\"char\")";

/*
 * Report the triggers and foreign keys that would act during the load.
 *
 * Without the replica role, a foreign key between two loaded tables is an error, because their rows
 * arrive in no particular order.  A trigger that fires is only worth a warning.
 */
static void
check_triggers(Preflight *preflight, List *existing)
{
	char *hint = psprintf("%s Or have the role own the tables, and pass if_exists => 'replace'.",
						  remote_replica_role_hint(preflight->target));
	PGresult *result = remote_query(preflight->target, acting_triggers_sql, 2,
									tables_oid_array(pairs_tables(existing, true)),
									bool_text(preflight->target->replica_role));

	for (int row = 0; row < PQntuples(result); row++)
	{
		char *table = remote_text(result, row, 0);

		if (remote_bool(result, row, 2))
			preflight_add_error(preflight, ERRCODE_INSUFFICIENT_PRIVILEGE, table,
								psprintf("foreign key %s of table %s on node \"%s\" would refuse "
										 "rows that are loaded in parallel",
										 PQgetvalue(result, row, 1), table,
										 preflight->target->node->name),
								hint);
		else
			preflight_add_warning(preflight, table,
								  psprintf("trigger %s of table %s on node \"%s\" will fire for "
										   "the copied rows",
										   PQgetvalue(result, row, 1), table,
										   preflight->target->node->name),
								  preflight->target->replica_role
									  ? "It is enabled for replicas too."
									  : hint);
	}
}

/* The columns of the tables $1 that refuse a null and have no default. */
static const char required_columns_sql[] =
	"SELECT position, attname FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position)"
	" JOIN pg_attribute ON attrelid = w.oid JOIN pg_type t ON t.oid = atttypid"
	" WHERE attnum > 0 AND (attnotnull OR typnotnull) AND NOT atthasdef AND attidentity = ''"
	"  AND typdefaultbin IS NULL ORDER BY position, attnum";

/*
 * Add an error for each NOT NULL column that the source does not send.  It does no harm if a
 * trigger may fill the column in, or if there are no rows to copy.
 */
static void
check_required_columns(Preflight *preflight, List *existing)
{
	PGresult *result = remote_query(preflight->target, required_columns_sql, 1,
									tables_oid_array(pairs_tables(existing, true)));

	for (int row = 0; row < PQntuples(result); row++)
	{
		const TablePair *pair = list_nth(existing, remote_int(result, row, 0) - 1);
		const char *column = PQgetvalue(result, row, 1);

		if (table_column(pair->source, column) != NULL ||
			copy_trigger_may_fill(preflight->target, pair->target) ||
			PQntuples(remote_exec(preflight->source,
								  psprintf("SELECT FROM %s%s LIMIT 1", table_from_sql(pair->source),
										   table_where_sql(pair->source, NULL)))) == 0)
			continue;
		preflight_add_error(
			preflight, ERRCODE_NOT_NULL_VIOLATION, pair->target->name,
			psprintf("column %s of table %s on node \"%s\" is NOT NULL, and gets no values",
					 sql_name(column), pair->target->name, preflight->target->node->name),
			"Give it a default there, or drop its NOT NULL. "
			"If the source has dropped it, copy with if_exists => 'replace'.");
	}
}

/*
 * Return the OIDs of the target's tables whose children must be looked at: those that stand for the
 * selected partitioned tables, and the plain tables among "existing".  A query on one of them reads
 * its children too, but emptying it leaves their rows.
 */
static List *
target_parents(Preflight *preflight, List *existing)
{
	List *parents = tables_describe_by_name(
		preflight->target, tables_describe(preflight->source, preflight->selection->parents));
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, parents)
		if (lfirst(cell) != NULL)
			oids = lappend_oid(oids, ((TableInfo *) lfirst(cell))->oid);
	foreach(cell, pairs_tables(existing, true))
		if (((TableInfo *) lfirst(cell))->relkind == RELKIND_RELATION)
			oids = lappend_oid(oids, ((TableInfo *) lfirst(cell))->oid);
	return oids;
}

/* Pair a table of the target with itself, so that it is checked and emptied like a selected one. */
static TablePair *
pair_with_itself(TableInfo *table)
{
	TablePair *pair = palloc0(sizeof(TablePair));

	pair->source = pair->target = table;
	return pair;
}

/* An array of the partitions and children of the tables $1, except the tables $2. */
static const char children_sql[] =
	"SELECT ARRAY(SELECT inhrelid FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid"
	" WHERE inhparent IN (SELECT unnest($1::oid[])) AND relpersistence <> 't'"
	" EXCEPT SELECT unnest($2::oid[]) ORDER BY 1)";

/*
 * Return the partitions and inheritance children that only the target has under the selected
 * tables, at any depth.  Their rows would be mistaken for the source's.
 *
 * Each is returned as a pair with itself.  A foreign table only gets a warning.  The tables whose
 * sorted OIDs are in "dropped" are left out.
 */
static List *
find_extra_children(Preflight *preflight, List *existing, const List *dropped)
{
	List *parents = target_parents(preflight, existing);
	List *seen = list_copy(parents);
	List *extra = NIL;

	while (parents != NIL)
	{
		PGresult *result = remote_query(preflight->target, children_sql, 2, array_of_oids(parents),
										array_of_oids(seen));
		List *oids = NIL;
		List *children;
		List *namesakes;
		ListCell *cell;

		foreach(cell, array_parse(remote_text(result, 0, 0)))
			oids = lappend_oid(oids, text_to_int(lfirst(cell)));
		seen = list_concat(seen, oids);
		children = tables_describe(preflight->target, oids);
		namesakes = tables_describe_by_name(preflight->source, children);
		parents = NIL;
		foreach(cell, children)
		{
			TableInfo *child = lfirst(cell);

			if (child == NULL || list_nth(namesakes, foreach_current_index(cell)) != NULL)
				continue;
			parents = lappend_oid(parents, child->oid);
			if (sorted_has_oid(dropped, child->oid))
				continue;
			if (child->relkind == RELKIND_FOREIGN_TABLE)
				preflight_add_warning(preflight, child->name,
									  psprintf("foreign table %s on node \"%s\" keeps its rows, "
											   "which show in a copied table",
											   child->name, preflight->target->node->name),
									  "Detach it, if they are not wanted there.");
			if (child->relkind == RELKIND_RELATION)
				extra = lappend(extra, pair_with_itself(child));
		}
	}
	return extra;
}

/*
 * Check the role's privileges on the children that only the target has, and return those that it
 * may read or truncate, as "if_exists" requires.  Each other one gets an error.
 */
static List *
check_extra_children(CopyPlan *plan, List *existing)
{
	Preflight *preflight = plan->preflight;
	List *dropped = plan->definitions != NULL ? plan->definitions->dropped_tables : NIL;
	Preflight children = {
		.target = preflight->target,
		.pairs = find_extra_children(preflight, existing, sorted_oids(tables_oids(dropped)))};
	bool truncate = copy_empties(plan->options);
	List *usable = NIL;
	ListCell *cell;

	preflight_check_target_privilege(&children, truncate ? "TRUNCATE" : "SELECT");
	foreach(cell, children.pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->error != NULL)
			preflight->findings = lappend(preflight->findings, pair->error);
		else
			usable = lappend(usable, pair);
		if (truncate)
			preflight_add_warning(preflight, pair->target->name,
								  psprintf("table %s, which only node \"%s\" has, "
										   "is emptied with its parent",
										   pair->target->name, preflight->target->node->name),
								  "Detach it from its parent to keep its rows.");
	}
	return usable;
}

/*
 * Check the target's tables that have no pair and that if_exists => 'replace' does away with, and
 * return those that hold rows as pairs with themselves.  These are the partitions and children that
 * only the target has, and the plain tables that are partitioned on the source.
 */
static List *
check_vanishing_tables(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	Preflight vanishing = {.target = preflight->target};
	List *tables =
		tables_describe(preflight->target, tables_oids(plan->definitions->dropped_tables));
	List *parents = tables_describe_by_name(
		preflight->target, tables_describe(preflight->source, preflight->selection->parents));
	ListCell *cell;

	foreach(cell, plan->definitions->dropped_tables)
	{
		const char *name = ((TableInfo *) lfirst(cell))->name;

		preflight_add_warning(preflight, name,
							  psprintf("table %s, which only node \"%s\" has, is dropped", name,
									   preflight->target->node->name),
							  "Detach it from its parent to keep it.");
	}
	foreach(cell, list_concat(tables, parents))
		if (lfirst(cell) != NULL && ((TableInfo *) lfirst(cell))->relkind == RELKIND_RELATION)
			vanishing.pairs = lappend(vanishing.pairs, pair_with_itself(lfirst(cell)));
	if (vanishing.pairs != NIL)
		fed_tables_check_unclaimed(&vanishing, NIL);
	preflight->findings = list_concat(preflight->findings, vanishing.findings);
	return vanishing.pairs;
}

/* Return the pairs whose rows are to be loaded into a table that the target has. */
static List *
existing_pairs(const Preflight *preflight)
{
	List *existing = NIL;
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->target != NULL && pair->error == NULL && !pair->resync)
			existing = lappend(existing, pair);
	}
	return existing;
}

/*
 * Check the target's existing tables.  If they are to be truncated, also set plan->empty_sql.
 *
 * Of a table that is to be resynced, only the role's privileges are checked.
 */
void
copy_check_target_tables(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	bool replaces = plan->if_exists == IF_EXISTS_REPLACE;
	List *existing;
	ListCell *cell;

	preflight_check_target_privilege(preflight, "INSERT");
	if (plan->if_exists != IF_EXISTS_APPEND)
		preflight_check_target_privilege(
			preflight, plan->if_exists == IF_EXISTS_ERROR ? "SELECT" : "TRUNCATE");
	existing = existing_pairs(preflight);
	if (existing != NIL && !replaces)
	{
		check_triggers(preflight, existing);
		check_required_columns(preflight, existing);

		/* A stream gives a new table the rest of its definition once that has its rows. */
		if (!option_bool(plan->options, OPTION_FOLLOWS_DDL))
			copy_check_lacking_parts(preflight, existing, plan->owners);
	}
	if (plan->if_exists != IF_EXISTS_APPEND)
		existing = list_concat(existing, check_extra_children(plan, existing));
	if (replaces)
		existing = list_concat(existing, check_vanishing_tables(plan));
	if (existing == NIL)
		return;

	if (copy_empties(plan->options))
		copy_plan_truncate(plan, existing);
	else if (plan->if_exists == IF_EXISTS_ERROR)
		foreach(cell, copy_pairs_with_rows(preflight->target, existing))
		{
			const char *name = ((TablePair *) lfirst(cell))->target->name;

			preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, name,
								psprintf("table %s on node \"%s\" already has rows",
										 name, preflight->target->node->name),
								"Pass if_exists => 'truncate' to replace them, 'replace' to "
								"replace the definitions too, or 'append' to add to them.");
		}
}

/* For if_exists => 'replace', check that the tables can be loaded under their new definitions. */
void
copy_check_replaced_tables(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	List *existing;

	if (plan->replacing != NIL)
	{
		preflight_check_target_privilege(preflight, "INSERT");
		routing_check_masks(preflight);
	}
	existing = existing_pairs(preflight);
	if (existing == NIL)
		return;
	check_triggers(preflight, existing);
	check_required_columns(preflight, existing);
}
