/*-------------------------------------------------------------------------
 * approved_columns.c
 *	  Give a destination's tables the columns that are no longer withheld from it.
 *
 * A destination goes on without a withheld column, so nothing has made the user add it
 * there.  Before the table is loaded, the column is added as a copy would have created
 * it: nullable and without a default.  Where that could be wrong, or the target refuses,
 * the table is left as it is, and the load's preflight names the missing column.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "stream/job/job.h"

/* Describe those of the named tables that have had columns approved.  The routing may be NULL. */
List *
approved_columns_find_tables(const Routing *routing, Remote *source, List *names)
{
	List *oids = NIL;
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, routing != NULL ? names : NIL)
	{
		Admission *admission = admission_named(routing, lfirst(cell));

		if (admission != NULL && admission->approval != NULL && admission->approval->revision > 0)
			oids = lappend_oid(oids, admission->oid);
	}
	foreach(cell, tables_describe(source, oids))
		if (lfirst(cell) != NULL)
			tables = lappend(tables, lfirst(cell));
	return tables;
}

/*
 * Return the clauses of ALTER TABLE that add what the target's table lacks.  There are none if it
 * has a column that the source's has not, which may be a missing one under its old name, or if a
 * missing one is generated, as no change would carry its values.
 */
static List *
adding_clauses(const TableRouting *routed, const TableInfo *ours, const TableInfo *theirs)
{
	List *clauses = NIL;
	ListCell *cell;

	for (int i = 0; i < theirs->ncolumns; i++)
		if (table_column(ours, theirs->columns[i].name) == NULL)
			return NIL;
	foreach(cell, routing_sent_columns(routed, ours))
	{
		TableColumn *column = lfirst(cell);

		if (table_column(theirs, column->name) != NULL)
			continue;
		if (column->generated)
			return NIL;
		clauses = lappend(clauses, psprintf("ADD IF NOT EXISTS %s %s%s%s", column->sql, column->type,
											column->collation != NULL ? " COLLATE " : "",
											column->collation != NULL ? column->collation : ""));
	}
	return clauses;
}

/* A partition gets its columns from its root.  The target's readers queue behind us, so be brief. */
static void
alter_table(Remote *target, const TableInfo *table, List *clauses)
{
	char *root = remote_text(remote_query(target, "SELECT pg_partition_root($1::oid)", 1,
										  int_text(table->oid)),
							 0, 0);
	PGresult *result = remote_try(target, psprintf("SET LOCAL lock_timeout = '500ms';"
												   " ALTER TABLE %s %s",
												   root != NULL ? root : table->sql,
												   join_text(clauses, ", ")));

	if (remote_failed(result) && (sqlstate_is_transient(remote_sqlstate(result)) ||
								  remote_sqlstate(result) == ERRCODE_LOCK_NOT_AVAILABLE))
		remote_raise(target, result);
}

/*
 * Add the missing columns of some of the source's tables on the routing's node.  An error is
 * raised only if trying again may help.  A table that is mapped to another is the user's own.
 */
void
approved_columns_add(const Routing *routing, List *tables)
{
	Remote *target;
	ListCell *ours;
	ListCell *theirs;

	if (tables == NIL)
		return;
	target = remote_connect_writer(routing->node);
	forboth(ours, tables, theirs, tables_describe_by_name(target, tables))
	{
		TableRouting *routed = routing_for_table(routing, ((TableInfo *) lfirst(ours))->name);
		List *clauses;

		if (lfirst(theirs) == NULL || routed->withheld_reason != NULL ||
			(routed->mapping != NULL && routed->mapping->target_name != NULL))
			continue;
		if ((clauses = adding_clauses(routed, lfirst(ours), lfirst(theirs))) != NIL)
			alter_table(target, lfirst(theirs), clauses);
	}
	remote_close(target);
}
