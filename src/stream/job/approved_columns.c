/*-------------------------------------------------------------------------
 * approved_columns.c
 *	  Add to a target's tables the columns that are no longer withheld from it.
 *
 * With ddl => 'stop', a destination runs without a withheld column, so nothing has made the user
 * add it on the target.  Once the column is approved, the table must be loaded again.  Just before
 * the stream's worker starts that load, it calls this file to add the column, nullable and without
 * a default.
 *
 * Where that could be wrong, or if the target refuses, the table is left as it is.
 * The load's preflight then names the missing column.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/job/job.h"

/*
 * Return a TableInfo for each of the source's named tables that has had columns approved.  A NULL
 * routing gives NIL.
 */
List *
approved_columns_find_tables(const Routing *routing, Remote *source, List *names)
{
	List *oids = routing_tables_with_approved_columns(routing, names);
	List *tables = NIL;
	ListCell *cell;

	/* A table that has just been dropped is described as NULL. */
	foreach(cell, tables_describe(source, oids))
		if (lfirst(cell) != NULL)
			tables = lappend(tables, lfirst(cell));
	return tables;
}

/*
 * Return the clauses of ALTER TABLE that add the columns which the target's table lacks.
 *
 * Returns NIL if the target's table has a column that the source's has not, because that may be one
 * of the missing columns under its old name.  It also returns NIL if a missing column is generated,
 * because no change would carry its values.
 */
static List *
add_column_clauses(const TableRouting *routed, const TableInfo *source_table,
				   const TableInfo *target_table)
{
	List *clauses = NIL;
	ListCell *cell;

	for (int i = 0; i < target_table->ncolumns; i++)
		if (table_column(source_table, target_table->columns[i].name) == NULL)
			return NIL;
	foreach(cell, routing_sent_columns(routed, source_table))
	{
		TableColumn *column = lfirst(cell);

		if (table_column(target_table, column->name) != NULL)
			continue;
		if (column->generated)
			return NIL;
		clauses = lappend(clauses,
						  psprintf("ADD IF NOT EXISTS %s %s%s%s", column->sql, column->type,
								   column->collation != NULL ? " COLLATE " : "",
								   column->collation != NULL ? column->collation : ""));
	}
	return clauses;
}

/*
 * Add columns to a table of the target, or to its root if it is a partition.  The target's readers
 * queue behind us while we wait for the lock, so we wait only briefly.  A failure is raised only if
 * another attempt may succeed.
 */
static void
alter_table(Remote *target, const TableInfo *table, List *clauses)
{
	PGresult *root = remote_query(target, "SELECT pg_partition_root($1::oid)",
								  1, int_text(table->oid));
	const char *name = PQgetisnull(root, 0, 0) ? table->sql : PQgetvalue(root, 0, 0);
	PGresult *result = remote_try(
		target, psprintf("SET LOCAL lock_timeout = '500ms'; ALTER TABLE %s %s",
						 name, join_text(clauses, ", ")));

	if (!remote_failed(result))
		return;
	if (sqlstate_is_transient(remote_sqlstate(result)) ||
		remote_sqlstate(result) == ERRCODE_LOCK_NOT_AVAILABLE)
		remote_raise(target, result);
	ereport(LOG,
			(errcode(remote_sqlstate(result)),
			 errmsg("pg_tandem could not add the approved columns to table %s on node \"%s\": %s",
					table->name, target->node->name,
					sanitize_text(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY)))));
}

/*
 * Add the missing columns of some of the source's tables on the routing's node.  "tables" is from
 * approved_columns_find_tables().  A table that is mapped to one of another name is left alone,
 * because the user has defined that one.  An error is raised only if trying again may help.
 */
void
approved_columns_add(const Routing *routing, List *tables)
{
	Remote *target;
	List *target_tables;
	ListCell *source_cell;
	ListCell *target_cell;

	if (tables == NIL)
		return;
	target = remote_connect_writer(routing_node(routing));
	target_tables = tables_describe_by_name(target, tables);
	forboth(source_cell, tables, target_cell, target_tables)
	{
		TableInfo *source_table = lfirst(source_cell);
		TableInfo *target_table = lfirst(target_cell);
		TableRouting *routed = routing_for_table(routing, source_table->name);
		List *clauses;

		if (target_table == NULL || routed->withheld_reason != NULL ||
			(routed->mapping != NULL && routed->mapping->target_name != NULL))
			continue;
		if ((clauses = add_column_clauses(routed, source_table, target_table)) != NIL)
			alter_table(target, target_table, clauses);
	}
	remote_close(target);
}
