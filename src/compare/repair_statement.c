/*-------------------------------------------------------------------------
 * repair_statement.c
 *	  Build the statement that applies a repair from its staging tables.
 *
 * All changes to a group of tables are made by one statement, with a data-modifying CTE for each
 * table and kind of change.  Foreign keys are checked at the end of a statement, so the tables
 * need no order, and cycles among them do not matter.  A DO block runs it, and checks the outcome:
 *
 *	  LOOP
 *	    switch to the target's default settings
 *	    the statement
 *	    fire deferred triggers, and switch back to the pinned settings
 *	    on a unique violation: turn that table's updates into deletes and inserts, and loop
 *	  END LOOP
 *	  fail unless every staged row was applied
 *	  fail if a foreign key has cascaded
 *	  fail if a constraint is violated that the replica role skips (repair_constraints.c)
 *	  move the sequences (repair_sequences.c)
 *
 * Under the replica role no foreign key acts.  Where we cannot set that role, or a key's triggers
 * are enabled for replicas, one could cascade to rows that we did not mean to change.  That shows
 * in the transaction's statistics, and undoes the repair.
 *
 * The statement runs under the target's default settings for the sake of the table's checks,
 * defaults and triggers.  It must therefore print no value, and its functions and operators must
 * either be qualified or match their arguments exactly.  All else runs under the pinned settings.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/text.h"
#include "compare/repair.h"
#include "node/default_settings.h"

/* A format for a temporary table of rows' tableoids and ctids, given its name. */
#define CREATE_ROW_LIST \
	"CREATE TEMPORARY TABLE %s (table_no int, relation oid, place tid) ON COMMIT DROP;"

/*
 * Return an array of the tables whose statistics would show a cascade from the tables $1: those
 * themselves, the ones that a foreign key's action would change, and the partitions of both.
 * Return null if no key has such an action.  $2 says whether we have the replica role.
 */
static const char cascade_tables_sql[] =
	"WITH ours AS (SELECT coalesce(relid::oid, w.oid) AS oid FROM unnest($1::oid[]) w(oid)"
	" LEFT JOIN pg_partition_tree(w.oid) ON true),"
	" children AS (SELECT conrelid AS oid FROM pg_constraint k"
	" WHERE contype = 'f' AND confrelid IN (TABLE ours)"
	"  AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))"
	"  AND (NOT $2::bool OR EXISTS (SELECT FROM pg_trigger"
	" WHERE tgconstraint = k.oid AND tgenabled IN ('A', 'R'))))"
	" SELECT array_agg(DISTINCT coalesce(relid, t.oid::regclass))"
	" FROM (TABLE ours UNION TABLE children) t"
	"  LEFT JOIN LATERAL pg_partition_tree(t.oid) ON true WHERE EXISTS (TABLE children)";

/* The parts of the one statement, as Lists of SQL that grow with each table. */
typedef struct StatementParts
{
	List *ctes;
	List *checks;  /* conditions that a CTE has changed as many rows as were staged for it */
	List *touched; /* counts of the rows that a CTE has deleted or updated */
	List *written; /* queries for (table_no, tableoid, ctid) of the rows that a CTE has written */
} StatementParts;

/* Return a DO statement.  Its body is dollar-quoted, which keeps a script readable. */
static char *
do_block_sql(const char *body)
{
	char *tag = "$repair$";

	for (int n = 1; strstr(body, tag) != NULL; n++)
		tag = psprintf("$repair%d$", n);
	return psprintf("DO %s\n%s%s;", tag, body, tag);
}

/*
 * Return a statement that turns some staged updates into staged deletes and inserts.  "clauses"
 * has the USING and WHERE that choose among the staged rows "s", or is empty for all of them.
 */
static char *
updates_to_replacements_sql(const RepairTable *table, const char *clauses)
{
	return psprintf("WITH moved AS (DELETE FROM %s s%s RETURNING s.*),"
					" keys AS (INSERT INTO %s SELECT %s FROM moved)"
					" INSERT INTO %s TABLE moved;",
					table->staged_updates, clauses, table->staged_deletes,
					repair_key_columns_sql(table), table->staged_inserts);
}

/*
 * Have the rows deleted and inserted whose value differs in a column that is GENERATED ALWAYS AS
 * IDENTITY, because no UPDATE can set such a column.
 */
static void
replace_changed_identities(RepairGroup *group, const RepairTable *table)
{
	List *differs = NIL;
	char *clauses;
	ListCell *cell;

	foreach(cell, table_all_columns(table->target))
	{
		const TableColumn *column = lfirst(cell);

		if (column->identity_always && table_column(table->source, column->name) != NULL)
			differs = lappend(differs, psprintf("t.%s <> s.%s", column->sql, column->sql));
	}
	if (differs == NIL || table->updated == 0)
		return;
	clauses = psprintf(" USING %s t WHERE %s AND (%s)", table->target->only,
					   repair_same_key_sql(table), join_text(differs, " OR "));
	repair_emit(group, updates_to_replacements_sql(table, clauses));
}

/*
 * For a table without a key, put the rows to delete into group->keyless_deletes: of each staged
 * fingerprint, as many as its number of copies.  A fingerprint is made from a row's text, which
 * needs the pinned settings, so this cannot be part of the one statement.
 */
static void
find_keyless_deletes(RepairGroup *group, const RepairTable *table)
{
	if (table->key != NULL || table->deleted == 0)
		return;
	repair_emit(group,
				psprintf("INSERT INTO %s SELECT %d, relation, place FROM (SELECT relation, place,"
						 " copies, row_number() OVER (PARTITION BY fingerprint) AS copy"
						 " FROM (SELECT tableoid, ctid, " FINGERPRINT " FROM %s%s)"
						 " r(relation, place, fingerprint) JOIN %s USING (fingerprint)) s"
						 " WHERE copy <= copies; ANALYZE %s;",
						 group->keyless_deletes, table->table_no, repair_all_columns_sql(table),
						 table->target->only, table_where_sql(table->target, NULL),
						 table->staged_deletes, group->keyless_deletes));
}

/*
 * Make a script fail if it is run a second time.  In a table without a key, nothing would refuse
 * the rows that it inserts.  So it counts the table's copies of those rows, and fails if there are
 * more than there are now.
 */
static void
refuse_second_run(RepairGroup *group, const RepairTable *table)
{
	const TableInfo *target = table->target;
	char *fingerprint;
	char *is_staged;
	char *has_more;
	char *check;

	if (group->script == NULL || table->key != NULL || table->inserted == 0)
		return;
	fingerprint = psprintf(FINGERPRINT, repair_all_columns_sql(table));
	is_staged = psprintf("%s IN (SELECT %s FROM %s)", fingerprint, fingerprint,
						 table->staged_inserts);
	has_more = psprintf("(SELECT count(*) FROM %s%s) > " INT64_FORMAT, target->only,
						table_where_sql(target, is_staged), table->existing_copies);
	check = repair_raise_if_sql(has_more, "55000", target,
								psprintf("table %s already has rows that the repair would insert",
										 target->name),
								"The script may have been run before. Compare again.");
	repair_emit(group, do_block_sql(psprintf("BEGIN\n%sEND ", check)));
}

/* Return the DELETE of a table's staged rows, which returns a row for each. */
static char *
delete_sql(const RepairGroup *group, const RepairTable *table)
{
	if (table->key != NULL)
		return psprintf("DELETE FROM %s t USING %s s WHERE %s RETURNING 1", table->target->only,
						table->staged_deletes, repair_same_key_sql(table));
	return psprintf("DELETE FROM %s t USING %s s WHERE s.table_no = %d"
					" AND t.ctid = s.place AND t.tableoid = s.relation RETURNING 1",
					table->target->only, group->keyless_deletes, table->table_no);
}

/*
 * Return the UPDATE of a table's staged rows, or NULL if it has none or no column can be set.
 * "after" is a condition that is always true; see add_table_parts().
 */
static char *
update_sql(const RepairTable *table, const char *after)
{
	List *assignments = NIL;
	ListCell *cell;

	foreach(cell, pair_written_columns(table->comparison->pair))
	{
		const char *name = ((TableColumn *) lfirst(cell))->name;
		const TableColumn *column = table_column(table->target, name);

		if (!column->identity_always)
			assignments = lappend(assignments, psprintf("%s = s.%s", column->sql, column->sql));
	}
	if (assignments == NIL || table->updated == 0)
		return NULL;
	return psprintf("UPDATE %s t SET %s FROM %s s WHERE %s AND %s RETURNING t.tableoid, t.ctid",
					table->target->only, join_text(assignments, ", "), table->staged_updates,
					repair_same_key_sql(table), after);
}

/* Return the INSERT of a table's staged rows.  "after" is as for update_sql(). */
static char *
insert_sql(const RepairTable *table, const char *after)
{
	List *columns = pair_written_columns(table->comparison->pair);

	return psprintf("INSERT INTO %s%s OVERRIDING SYSTEM VALUE SELECT %s FROM %s WHERE %s"
					" RETURNING tableoid, ctid",
					table->target->sql,
					columns != NIL ? psprintf(" (%s)", column_list_sql(columns)) : "",
					column_list_sql(columns), table->staged_inserts, after);
}

/*
 * Add the CTEs that change one table, and what goes with them.
 *
 * Deletes must come first and inserts last, or a unique value would be taken before it is freed.
 * PostgreSQL runs CTEs in no given order, so each has a condition that counts the rows of those
 * before it, and makes them run to their end first.
 */
static void
add_table_parts(StatementParts *parts, const RepairGroup *group, const RepairTable *table)
{
	int n = table->table_no;
	char *deleted = psprintf("(SELECT count(*) FROM deleted_%d)", n);
	char *updated = psprintf("(SELECT count(*) FROM updated_%d)", n);
	char *inserted = psprintf("(SELECT count(*) FROM inserted_%d)", n);
	char *update = update_sql(table, psprintf("%s >= 0", deleted));
	char *insert = insert_sql(
		table, psprintf("%s + %s >= 0", deleted, update != NULL ? updated : deleted));
	const char *to_delete = table->key != NULL ? "count(*)" : "coalesce(sum(copies), 0)::bigint";

	parts->ctes = lappend(parts->ctes, psprintf("deleted_%d AS (%s)", n, delete_sql(group, table)));
	parts->checks = lappend(parts->checks, psprintf("%s = (SELECT %s FROM %s)", deleted, to_delete,
													table->staged_deletes));
	parts->touched = lappend(parts->touched, deleted);

	if (update != NULL)
	{
		parts->ctes = lappend(parts->ctes, psprintf("updated_%d AS (%s)", n, update));
		parts->checks = lappend(parts->checks, psprintf("%s = (SELECT count(*) FROM %s)", updated,
														table->staged_updates));
		parts->touched = lappend(parts->touched, updated);
		parts->written = lappend(parts->written, psprintf("SELECT %d, * FROM updated_%d", n, n));
	}

	parts->ctes = lappend(parts->ctes, psprintf("inserted_%d AS (%s)", n, insert));
	parts->checks = lappend(parts->checks, psprintf("%s = (SELECT count(*) FROM %s)", inserted,
													table->staged_inserts));
	parts->written = lappend(parts->written, psprintf("SELECT %d, * FROM inserted_%d", n, n));
}

/*
 * Return the one statement that changes all the tables.  It sets the block's variable "complete"
 * if every staged row was applied, and "touched" to the number of rows that it deleted or updated.
 * It notes the rows that it writes in group->written_rows.
 */
static char *
changes_sql(const RepairGroup *group, List *tables)
{
	StatementParts parts = {0};
	ListCell *cell;

	foreach(cell, tables)
		add_table_parts(&parts, group, lfirst(cell));
	parts.ctes = lappend(parts.ctes, psprintf("written AS (INSERT INTO %s %s)", group->written_rows,
											  join_text(parts.written, "\n     UNION ALL ")));
	return psprintf("WITH\n    %s\n   SELECT %s,\n    %s INTO complete, touched;",
					join_text(parts.ctes, ",\n    "), join_text(parts.checks, "\n    AND "),
					join_text(parts.touched, " + "));
}

/*
 * Return an expression for how many rows the transaction has deleted or updated so far, in all
 * the tables where a cascade would show.  Return NULL if no foreign key can cascade.
 */
static char *
cascade_counter_sql(RepairGroup *group, List *tables)
{
	List *targets = NIL;
	PGresult *result;
	char *watched;
	ListCell *cell;

	foreach(cell, tables)
		targets = lappend(targets, unconstify(TableInfo *, ((RepairTable *) lfirst(cell))->target));
	result = remote_query(group->target, cascade_tables_sql, 2, tables_oid_array(targets),
						  bool_text(group->target->replica_role));
	watched = remote_text(result, 0, 0);
	if (watched == NULL)
		return NULL;
	return psprintf("(SELECT sum(pg_stat_get_xact_tuples_deleted(t)"
					" + pg_stat_get_xact_tuples_updated(t)) FROM unnest(%s::regclass[]) t)",
					sql_literal(watched));
}

/*
 * Append the exception handler of the block's loop.
 *
 * Rows that exchange unique values cannot be updated in any order.  So a table that reports such
 * a violation has its updates turned into deletes and inserts, and the statement is tried again.
 * If the table had no updates left, the error is raised.
 */
static void
append_violation_handler(StringInfo block, List *tables)
{
	ListCell *cell;

	appendStringInfoString(block, "  EXCEPTION WHEN unique_violation OR exclusion_violation THEN\n"
								  "   GET STACKED DIAGNOSTICS refusing = TABLE_NAME;\n");
	foreach(cell, tables)
	{
		const RepairTable *table = lfirst(cell);
		const char *name;

		if (table->updated == 0)
			continue;

		/* The error of a partitioned table names a partition, so there any name is to match. */
		if (table->target->relkind == RELKIND_RELATION)
			name = sql_literal(table->target->relname);
		else
			name = "refusing";
		appendStringInfo(block,
						 "   IF refusing = %s THEN\n    %s\n    CONTINUE WHEN FOUND;\n   END IF;\n",
						 name, updates_to_replacements_sql(table, ""));
	}
	appendStringInfoString(block, "   RAISE;\n");
}

/* Append the block's loop, which ends once the one statement has succeeded. */
static void
append_loop(StringInfo block, const RepairGroup *group, List *tables, const char *cascade_counter)
{
	char *default_settings = default_settings_sql(group->target, KEEP_INPUT | KEEP_ROW_SECURITY);

	appendStringInfoString(block, " LOOP\n  BEGIN\n");
	if (cascade_counter != NULL)
		appendStringInfo(block, "   earlier := %s;\n", cascade_counter);

	/*
	 * Deferred triggers are made to fire while the default settings still hold.  The handler need
	 * not switch back, because an exception undoes the settings too.
	 */
	appendStringInfo(block, "   EXECUTE %s;\n   %s\n   SET CONSTRAINTS ALL IMMEDIATE;\n",
					 sql_literal(default_settings), changes_sql(group, tables));
	appendStringInfo(block, "   EXECUTE %s;\n   EXIT;\n",
					 sql_literal(pinned_settings_sql(group->target)));
	append_violation_handler(block, tables);
	appendStringInfoString(block, "  END;\n END LOOP;\n");
}

/*
 * Append the checks that the statement has changed all the staged rows, and no others.  They
 * cannot tell which table is at fault, so their messages name the one given, the group's first.
 */
static void
append_count_checks(StringInfo block, const char *name, const char *cascade_counter)
{
	char *message = psprintf("rows of table %s, or of one tied to it,"
							 " did not change as the repair meant them to",
							 name);

	appendStringInfoString(block,
						   repair_raise_if_sql("NOT complete", "55000", NULL, message,
											   "They changed since the repair was made,"
											   " or a trigger skipped them. Compare again."));
	if (cascade_counter == NULL)
		return;
	message = psprintf("the repair of table %s, or of one tied to it, would cascade to other rows",
					   name);
	appendStringInfoString(block,
						   repair_raise_if_sql(psprintf("%s <> earlier + touched", cascade_counter),
											   "2BP01", NULL, message,
											   "Repair the referring tables along with it,"
											   " or let the role set session_replication_role."));
}

/*
 * Emit the statements that must precede the changes of a List of RepairTable, and return the DO
 * block that makes those changes.  Each of the tables must have some staged.
 */
char *
repair_prepare_statement(RepairGroup *group, List *tables)
{
	char *cascade_counter = cascade_counter_sql(group, tables);
	const RepairTable *first = linitial(tables);
	List *constraint_checks = NIL;
	List *sequence_moves = NIL;
	StringInfoData block;
	ListCell *cell;

	/* A script has all groups in one transaction, so each group needs names of its own. */
	group->keyless_deletes = psprintf("pg_temp.tandem_doomed_%d", first->table_no);
	group->written_rows = psprintf("pg_temp.tandem_written_%d", first->table_no);
	repair_emit(group, psprintf(CREATE_ROW_LIST "\n" CREATE_ROW_LIST, group->keyless_deletes,
								group->written_rows));
	foreach(cell, tables)
	{
		const RepairTable *table = lfirst(cell);

		group->failed_table_no = table->table_no;
		replace_changed_identities(group, table);
		repair_emit(group, psprintf("ANALYZE %s, %s, %s;", table->staged_deletes,
									table->staged_updates, table->staged_inserts));
		find_keyless_deletes(group, table);
		refuse_second_run(group, table);
		constraint_checks = lappend(constraint_checks,
									repair_prepare_constraint_checks(group, table));
		if (!group->is_resync)
			sequence_moves = lappend(sequence_moves, repair_sequence_moves_sql(group, table));
	}
	group->failed_table_no = 0;

	/* The table's columns may have the names of the variables. */
	initStringInfo(&block);
	appendStringInfoString(&block,
						   "#variable_conflict use_column\n"
						   "DECLARE complete boolean; touched numeric; earlier numeric;"
						   " refusing text;\n"
						   " conflict text; steps numeric; goal numeric;\n"
						   "BEGIN\n");
	append_loop(&block, group, tables, cascade_counter);
	append_count_checks(&block, first->target->name, cascade_counter);
	appendStringInfo(&block, " ANALYZE %s;\n%s%sEND ", group->written_rows,
					 join_text(constraint_checks, ""), join_text(sequence_moves, ""));
	return do_block_sql(block.data);
}
