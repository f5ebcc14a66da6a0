/*-------------------------------------------------------------------------
 * repair_group.c
 *	  Repair a group of tables in one transaction on the target.
 *
 * The changes of each table are staged first (repair_stage.c), and then all are applied by one
 * statement (repair_statement.c).
 *
 * A target that subscribes to the source needs care.  If we inserted a row ahead of the
 * subscription, its own insert of that row would fail and stop it.  So the source is read under a
 * snapshot that the subscription has passed, and a row that has changed since then is left to the
 * subscription.  That is checked again after our statement and before the commit.  Whatever the
 * subscription applies later has to wait for our row locks.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "compare/follower.h"
#include "compare/repair.h"
#include "node/lock_capacity.h"
#include "node/snapshot.h"

/*
 * About how many locks the repair of a table takes on the target: on the table, on its indexes,
 * and on three staging tables with their types.
 */
#define LOCKS_PER_TABLE 16

/*
 * Return pairs of indexes, from zero, into the tables $1.  Each ties a table to the first one that
 * the same foreign key concerns, be it on the table itself, an ancestor or a partition.
 */
static const char foreign_key_ties_sql[] =
	"SELECT DISTINCT position - 1, min(position) OVER (PARTITION BY k.oid) - 1"
	" FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position),"
	"  LATERAL (SELECT w.oid UNION SELECT relid FROM pg_partition_ancestors(w.oid)"
	"   UNION SELECT relid FROM pg_partition_tree(w.oid)) a(oid)"
	"  JOIN (SELECT oid, unnest(ARRAY[conrelid, confrelid]) AS relid"
	" FROM pg_constraint WHERE contype = 'f') k"
	"   ON k.relid = a.oid";

/* In a union-find forest, return the root of element i, and shorten the path to it. */
static int
find_root(int *parents, int i)
{
	while (parents[i] != i)
	{
		parents[i] = parents[parents[i]];
		i = parents[i];
	}
	return i;
}

/*
 * Divide table numbers into the groups that the target's foreign keys tie together, and return a
 * List of integer Lists.  "pairs" is indexed by table number less one.  It is an error if the
 * largest group would need more locks than the target has room for.
 */
List *
repair_group_by_foreign_keys(Remote *target, List *table_numbers, List *pairs)
{
	int count = list_length(table_numbers);
	int *parents = palloc(count * sizeof(int));
	List **members = palloc0(count * sizeof(List *));
	List *tables = NIL;
	List *groups = NIL;
	int largest = 0;
	PGresult *ties;

	for (int i = 0; i < count; i++)
	{
		const TablePair *pair = list_nth(pairs, list_nth_int(table_numbers, i) - 1);

		parents[i] = i;
		tables = lappend(tables, pair->target);
	}

	ties = remote_query(target, foreign_key_ties_sql, 1, tables_oid_array(tables));
	for (int row = 0; row < PQntuples(ties); row++)
	{
		int root = find_root(parents, remote_int(ties, row, 0));

		parents[root] = find_root(parents, remote_int(ties, row, 1));
	}

	for (int i = 0; i < count; i++)
	{
		int root = find_root(parents, i);

		members[root] = lappend_int(members[root], list_nth_int(table_numbers, i));
	}
	for (int i = 0; i < count; i++)
	{
		if (members[i] != NIL)
			groups = lappend(groups, members[i]);
		largest = Max(largest, list_length(members[i]));
	}
	lock_capacity_require(target, NIL, (int64) largest * LOCKS_PER_TABLE,
						  psprintf("repair %d tables that foreign keys tie together", largest));
	return groups;
}

/* Add a table to a group.  The options must give the compare's mode, and a digest method. */
void
repair_group_add_table(RepairGroup *group, int table_no, const TablePair *pair, List *options)
{
	RepairTable *table = palloc0(sizeof(RepairTable));

	table->table_no = table_no;
	table->comparison = comparison_make(pair, options);
	table->source = pair->source;
	table->target = pair->target;
	table->staged_deletes = psprintf("pg_temp.tandem_gone_%d", table_no);
	table->staged_updates = psprintf("pg_temp.tandem_changed_%d", table_no);
	table->staged_inserts = psprintf("pg_temp.tandem_fresh_%d", table_no);
	group->tables = lappend(group->tables, table);
}

/*
 * If the target subscribes to any of the tables on the source, wait until it has passed the
 * snapshot that we hold there, and set group->source_now.  It is an error if it does not catch up.
 */
static void
wait_for_subscription(RepairGroup *group)
{
	Remote *source_now;
	FollowerLink *link;
	bool subscribes = false;
	ListCell *cell;

	/* Most targets have no subscription at all, and can do without a second connection. */
	if (PQntuples(remote_exec(group->target, "SELECT FROM pg_subscription LIMIT 1")) == 0)
		return;
	source_now = remote_connect(group->source->node);
	link = follower_find_link(source_now, group->target);
	foreach(cell, group->tables)
		subscribes |= follower_has_table(link, ((RepairTable *) lfirst(cell))->target->oid);
	if (!subscribes)
		return;

	if (!follower_wait_for_catch_up(link, source_now, group->target, FOLLOWER_TIMEOUT_MS))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("the subscription on node \"%s\" is not catching up",
						group->target->node->name),
				 errdetail("Rows that a repair wrote ahead of it would make it fail."),
				 errhint("Enable it, or remove what stops it, and repair again.")));
	group->source_now = source_now;
}

/* Return the TableInfo of each of the group's tables, on the target or on the source. */
static List *
tables_on_node(const RepairGroup *group, bool on_target)
{
	List *pairs = NIL;
	ListCell *cell;

	foreach(cell, group->tables)
	{
		const RepairTable *table = lfirst(cell);

		pairs = lappend(pairs, unconstify(TablePair *, table->comparison->pair));
	}
	return pairs_tables(pairs, on_target);
}

/*
 * Begin a transaction on a connection to the source, and lock the group's tables.  It uses the
 * exported snapshot, or a new one if that is NULL.
 */
static void
begin_reading_source(const RepairGroup *group, Remote *remote, const char *snapshot)
{
	snapshot_begin_read(remote, snapshot, NULL);
	snapshot_lock_tables(remote, tables_on_node(group, false));
}

/*
 * Count again how many candidates of each table have changed on the source.  Unless that is as many
 * as staging has skipped, raise a serialization failure, after which the task is tried again.  The
 * subscription is about to change such a row too, and we may have got ahead of it.
 */
static void
check_source_unchanged(RepairGroup *group, List *tables)
{
	ListCell *cell;

	(void) remote_exec(group->source_now, "COMMIT");
	begin_reading_source(group, group->source_now, NULL);
	foreach(cell, tables)
	{
		RepairTable *table = lfirst(cell);

		if (repair_count_rows_changed_since(group, table) != table->skipped)
			ereport(ERROR,
					(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					 errmsg("rows of table %s changed on node \"%s\""
							" while they were being repaired",
							table->source->name, group->source->node->name)));
	}
}

/* Return the number of the group's table that an error of the target names, or 0. */
static int
find_table_of_error(const RepairGroup *group, const PGresult *error)
{
	const char *schema = PQresultErrorField(error, PG_DIAG_SCHEMA_NAME);
	const char *name = PQresultErrorField(error, PG_DIAG_TABLE_NAME);
	ListCell *cell;

	if (schema == NULL || name == NULL)
		return 0;
	foreach(cell, group->tables)
	{
		const RepairTable *table = lfirst(cell);

		if (strcmp(table->target->schema, schema) == 0 && strcmp(table->target->relname, name) == 0)
			return table->table_no;
	}
	return 0;
}

/* Apply the staged changes of a List of RepairTable, or add the statements to the script. */
static void
apply_changes(RepairGroup *group, List *tables)
{
	char *sql = repair_prepare_statement(group, tables);
	PGresult *result;

	if (group->script != NULL)
	{
		repair_emit(group, sql);
		return;
	}

	/*
	 * Look at the source before we raise any error of the statement.  If it failed because the
	 * subscription got to a row first, that is only a reason to try again.
	 */
	result = remote_try(group->target, sql);
	if (group->source_now != NULL)
		check_source_unchanged(group, tables);
	if (remote_failed(result))
	{
		group->failed_table_no = find_table_of_error(group, result);
		remote_raise(group->target, result);
	}
}

/*
 * Repair the group's tables and commit, or write the script that would.  Each RepairTable gets its
 * counts.  Neither connection may be in a transaction.  After an error either may be in the middle
 * of a result, and must not be used again.
 */
void
repair_group_run(RepairGroup *group)
{
	List *with_changes = NIL;
	ListCell *cell;

	begin_reading_source(group, group->source, group->snapshot);
	wait_for_subscription(group);

	/*
	 * Under REPEATABLE READ, a row that somebody changes after we have seen it makes our statement
	 * fail with a serialization error, and the task is tried again.  SELECT 1 takes the snapshot
	 * now, before we see which rows have changed on the source.
	 */
	(void) remote_exec(group->target, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
	snapshot_lock_tables(group->target, tables_on_node(group, true));
	if (group->source_now != NULL)
		begin_reading_source(group, group->source_now, NULL);

	foreach(cell, group->tables)
	{
		RepairTable *table = lfirst(cell);

		group->failed_table_no = table->table_no;
		repair_stage_table(group, table);
		if (repair_staged_count(table) > 0)
			with_changes = lappend(with_changes, table);
	}
	group->failed_table_no = 0;
	if (with_changes != NIL)
		apply_changes(group, with_changes);

	(void) remote_exec(group->target, "COMMIT");
	snapshot_end_read(group->source);
}
