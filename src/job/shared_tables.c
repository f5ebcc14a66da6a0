/*-------------------------------------------------------------------------
 * shared_tables.c
 *	  Know which tables of a target hold rows that are not ours.
 *
 * A table is shared if it had rows when a copy appended to it, or rows outside its routers
 * when a destination began to follow it without a copy.  A compare cannot tell those from
 * rows that the source has deleted, so whatever deletes extra rows must refuse the table.
 *
 * The record outlasts the job, the destination and the node that made it.  It ends when
 * a copy has found the table empty or has emptied it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/shared_tables.h"

/* Each name of an array that is a table, with its OID. */
#define NAMED_SQL(array)                                                              \
	"SELECT name, c.oid FROM unnest(" array "::text[]) name, parse_ident(name) part," \
	" pg_class c JOIN pg_namespace n ON n.oid = relnamespace"                         \
	" WHERE (nspname, relname) = (part[1]::name, part[2]::name)"

/* What a database is known by under any node name.  Its physical copies share it. */
#define DATABASE_SQL                                                        \
	"(SELECT concat(system_identifier, '/', oid) FROM pg_control_system()," \
	" pg_database WHERE datname = current_database())"

/*
 * Partitions hold the rows of one table, and the others' next row may go to any of them.  So one
 * that is shared makes its whole tree so, with the partitions that are empty or are made later.
 */
/* clang-format off */
static const char among_sql[] =
	"WITH asked AS (" NAMED_SQL("$1") "),"
	" recorded AS (SELECT oid FROM (" NAMED_SQL("$2") ") named UNION SELECT unnest($3::oid[]))"
	" SELECT ARRAY(SELECT name FROM asked WHERE coalesce(pg_partition_root(oid), oid) IN"
	"  (SELECT coalesce(pg_partition_root(oid), oid) FROM recorded))";
/* clang-format on */

/*
 * Returns those of the names that are tables on the target, their OIDs, and the database.  The root
 * of a partition comes along, as it outlasts the partition; with "whole_trees", only if all of its
 * partitions are named.
 */
static PGresult *
resolve_names(Remote *target, List *names, bool whole_trees)
{
	/* clang-format off */
	static const char sql[] =
		"WITH RECURSIVE named AS (" NAMED_SQL("$1") "),"
		" roots(oid) AS (SELECT DISTINCT pg_partition_root(oid)::oid FROM named),"
		" tree(root, oid) AS (SELECT oid, oid FROM roots"
		"  UNION SELECT root, inhrelid FROM tree JOIN pg_inherits ON inhparent = oid),"
		" partly(oid) AS (SELECT root FROM tree JOIN pg_class USING (oid)"
		"  WHERE $2::bool AND relkind <> 'p' AND oid NOT IN (SELECT oid FROM named))"
		" SELECT array_agg(name), array_agg(oid), " DATABASE_SQL " FROM (TABLE named"
		"  UNION SELECT format('%I.%I', nspname, relname), c.oid FROM pg_class c"
		"   JOIN pg_namespace n ON n.oid = relnamespace"
		"   WHERE c.oid IN (TABLE roots EXCEPT TABLE partly EXCEPT SELECT oid FROM named)) t";
	/* clang-format on */

	return remote_query(target, sql, 2, array_of_texts(names), bool_text(whole_trees));
}

/* The record is flushed, since the caller is about to mix our rows with the others. */
void
shared_tables_add(Remote *target, List *names)
{
	PGresult *tables;

	if (names == NIL)
		return;
	tables = resolve_names(target, names, false);
	(void) catalog_query("INSERT INTO tandem.shared_table (target, database, table_name, relid)"
						 " SELECT DISTINCT $1, $4, * FROM unnest($2::text[], $3::oid[]) t"
						 " ON CONFLICT (target, table_name) DO UPDATE"
						 " SET (database, relid) = (excluded.database, excluded.relid)",
						 4, target->node->name, remote_text(tables, 0, 0), remote_text(tables, 0, 1),
						 remote_text(tables, 0, 2));
	catalog_flush();
}

/* If this is false, no table of any node is shared. */
bool
shared_tables_exist(void)
{
	return catalog_query("SELECT FROM tandem.shared_table LIMIT 1", 0)->count > 0;
}

/* Another node's record stays, as that node may be a physical copy which still has the rows. */
void
shared_tables_remove(Remote *target, List *names)
{
	PGresult *tables;

	if (names == NIL || !shared_tables_exist())
		return;
	tables = resolve_names(target, names, true);
	(void) catalog_query("DELETE FROM tandem.shared_table WHERE coalesce(target, $1) = $1"
						 " AND (target = $1 AND table_name IN (SELECT unnest($2::text[]))"
						 "  OR database = $4 AND relid IN (SELECT unnest($3::oid[])))",
						 4, target->node->name, remote_text(tables, 0, 0), remote_text(tables, 0, 1),
						 remote_text(tables, 0, 2));
}

/* Those of the names that are of shared tables, for sorted_has_text(). */
List *
shared_tables_among(Remote *target, List *names)
{
	char *database;
	char **record;

	if (names == NIL || !shared_tables_exist())
		return NIL;
	database = remote_text(remote_exec(target, "SELECT " DATABASE_SQL), 0, 0);
	record = catalog_query("SELECT array_agg(table_name) FILTER (WHERE target = $1),"
						   "  array_agg(relid) FILTER (WHERE database = $2)"
						   " FROM tandem.shared_table WHERE target = $1 OR database = $2",
						   2, target->node->name, database)
				 ->values[0];
	if (record[0] == NULL && record[1] == NULL)
		return NIL;
	return sorted_texts(array_parse(PQgetvalue(
		remote_query(target, among_sql, 3, array_of_texts(names), record[0], record[1]), 0, 0)));
}

/* The name may come to mean another database, and this one may come back under another name. */
void
shared_tables_forget_node(const char *node)
{
	(void) catalog_query("WITH unknown AS (DELETE FROM tandem.shared_table"
						 "  WHERE target = $1 AND database IS NULL)"
						 " UPDATE tandem.shared_table SET target = NULL"
						 " WHERE target = $1 AND database IS NOT NULL",
						 1, node);
}

/* The names of those tables that the target has. */
List *
pairs_target_names(List *pairs)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, pairs)
		if (((TablePair *) lfirst(cell))->target != NULL)
			names = lappend(names, ((TablePair *) lfirst(cell))->target->name);
	return names;
}

List *
shared_tables_filter_pairs(Remote *target, List *pairs)
{
	List *names = shared_tables_among(target, pairs_target_names(pairs));
	List *shared = NIL;
	ListCell *cell;

	foreach(cell, pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->target != NULL && sorted_has_text(names, pair->target->name))
			shared = lappend(shared, pair);
	}
	return shared;
}

/* Add the finding for a shared table.  "action" completes "cannot", as in "resync". */
void
shared_tables_add_error(Preflight *preflight, const char *name, const char *action, const char *hint)
{
	preflight_add_error(preflight, ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST, name,
						psprintf("cannot %s table %s on node \"%s\": it also holds rows that are not "
								 "from node \"%s\", which could be lost",
								 action, name, preflight->target->node->name,
								 preflight->source->node->name),
						hint);
}

/* Add a finding for each shared table in which a compare has found extra rows. */
void
shared_tables_check_repair(Preflight *preflight, const char *compare_id)
{
	ListCell *cell;

	foreach(cell, shared_tables_filter_pairs(preflight->target, preflight->pairs))
	{
		TablePair *pair = lfirst(cell);

		if (catalog_query("SELECT FROM tandem.job_table"
						  " WHERE job_id = $1::bigint AND table_name = $2 AND extra > 0",
						  2, compare_id, pair->source->name)
				->count > 0)
			shared_tables_add_error(preflight, pair->target->name, "repair",
									"Compare again with that table in \"exclude\", and repair the "
									"others. If its extra rows are not wanted, delete them there first.");
	}
}
