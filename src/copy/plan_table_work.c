/*-------------------------------------------------------------------------
 * plan_table_work.c
 *	  Work out what must follow the rows of each table: indexes, statistics and key checks.
 *
 * The result is a TableWork for each table, from which both kinds of task are made.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/sorted.h"
#include "base/text.h"
#include "copy/plan_tasks.h"
#include "node/deferrable.h"
#include "node/hash_tree.h"

/* Is the table too small for its indexes and foreign keys to be worth tasks of their own? */
bool
table_work_is_small(const TableWork *work)
{
	return work->table->heap_bytes + work->table->toast_bytes < SMALL_TABLE_BYTES;
}

/*
 * Return the work of the table that an entry is part of.  The result is NULL if it is part of none
 * whose rows are copied, or of a partition of a hash tree.
 */
TableWork *
table_work_of(const DumpEntry *entry)
{
	return entry->owner != NULL ? entry->owner->work : NULL;
}

/*
 * Return the sorted OIDs of the tables that have a foreign table somewhere below them.  ANALYZE
 * would read that too, and no copy brings the user mapping that it would need.
 */
static List *
ancestors_of_foreign_tables(Remote *remote)
{
	PGresult *result = remote_exec(remote,
								   "WITH RECURSIVE above(oid) AS ("
								   "  SELECT ftrelid FROM pg_foreign_table"
								   "  UNION SELECT inhparent"
								   "   FROM pg_inherits JOIN above ON inhrelid = oid)"
								   " TABLE above");
	List *oids = NIL;

	for (int row = 0; row < PQntuples(result); row++)
		oids = lappend_oid(oids, remote_int(result, row, 0));
	return sorted_oids(oids);
}

/*
 * Return the deferrable keys of a pair's target table, or of the hash tree that takes its rows.
 * "all" has those of all the pairs' tables.
 */
static List *
deferrable_keys_of(Remote *target, const TablePair *pair, List *all)
{
	const TableInfo *table = pair->tree != NULL ? pair->tree->target : pair->target;
	List *keys = NIL;
	ListCell *cell;

	if (table == NULL || all == NIL)
		return NIL;
	if (table->relkind == RELKIND_PARTITIONED_TABLE)
		return deferrable_keys(target, list_make1_oid(table->oid));
	foreach(cell, all)
		if (((DeferrableKey *) lfirst(cell))->table == table->oid)
			keys = lappend(keys, lfirst(cell));
	return keys;
}

/*
 * Fill in plan->key_checks, with the statements that must end the transaction which loads a table.
 *
 * The replica role does not check deferrable unique keys, and unlike a foreign key, such a key
 * cannot be made NOT VALID afterwards.  So these statements read the whole table, and fail if it
 * has duplicates.  An advisory lock makes loads take turns at them, so that each sees the rows of
 * those before it.
 */
void
copy_plan_key_checks(CopyPlan *plan)
{
	Preflight *preflight = plan->preflight;
	Remote *target = preflight->target;
	List *all = deferrable_keys(target, tables_oids(pairs_tables(preflight->pairs, true)));
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		List *keys = deferrable_keys_of(target, lfirst(cell), all);
		char *check = NULL;

		if (keys != NIL)
			check = psprintf(
				"%s;\nSELECT pg_advisory_xact_lock(hashtext('pg_tandem keys'), 0);\n%s;\n",
				pinned_settings_sql(target), deferrable_keys_check_sql(keys));
		plan->key_checks = lappend(plan->key_checks, check);
	}
}

/* For each of the tables $1: has it children or extended statistics, and what is its root? */
static const char statistics_scope_sql[] =
	"SELECT relhassubclass OR c.oid IN (SELECT stxrelid FROM pg_statistic_ext),"
	"  pg_partition_root(c.oid)::oid"
	" FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position) JOIN pg_class c USING (oid)"
	" ORDER BY position";

/* Fill in builder->tables, and link each table's entry to its TableWork. */
void
table_work_gather(TaskBuilder *builder)
{
	CopyPlan *plan = builder->plan;
	List *tables = plan->preflight->selection->tables;
	PGresult *result = remote_query(plan->preflight->source, statistics_scope_sql, 1,
									tables_oid_array(tables));
	List *foreign_on_source = ancestors_of_foreign_tables(plan->preflight->source);
	List *foreign_on_target = ancestors_of_foreign_tables(plan->preflight->target);
	ListCell *cell;

	builder->ntables = list_length(tables);
	builder->tables = palloc0(builder->ntables * sizeof(TableWork));
	for (int i = 0; i < builder->ntables; i++)
	{
		TableWork *work = &builder->tables[i];
		const TablePair *pair = list_nth(plan->preflight->pairs, i);
		DumpEntry *entry;

		work->table = list_nth(tables, i);
		work->target_sql = pair->target_name != NULL
							   ? sql_qualified_name(pair->target_schema, pair->target_name)
							   : work->table->sql;
		entry = copy_plan_entry(plan, RelationRelationId, work->table->oid);
		work->created = entry != NULL && entry->create;
		work->key_check = list_nth(plan->key_checks, i);
		work->analyze_last = remote_bool(result, i, 0) || pair->tree != NULL;
		work->root = copy_plan_entry(plan, RelationRelationId, remote_int(result, i, 1));
		if (work->root != NULL &&
			(!work->root->create || sorted_has_oid(foreign_on_source, work->root->oid)))
			work->root = NULL;
		work->has_foreign = sorted_has_oid(foreign_on_source, work->table->oid) ||
							(pair->target != NULL &&
							 sorted_has_oid(foreign_on_target, pair->target->oid));

		/* Other tasks write to a partition of a hash tree too, so its indexes wait for them all. */
		if (entry != NULL && pair->tree == NULL)
			entry->work = work;
	}

	/* Give each table the indexes that can be built as soon as its rows are in. */
	foreach(cell, plan->entries)
	{
		DumpEntry *entry = lfirst(cell);

		if (entry->create && entry_is_index(entry) && table_work_of(entry) != NULL &&
			!entry_needs_post_data(entry))
			table_work_of(entry)->indexes = lappend(table_work_of(entry)->indexes, entry);
	}
}
