/*-------------------------------------------------------------------------
 * plan_truncate.c
 *	  Plan how to empty the target's existing tables, for 'truncate' and 'replace'.
 *
 * One TRUNCATE takes all the tables, so that foreign keys between them are no obstacle.  DELETE is
 * used where TRUNCATE would remove too much, or would be refused.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/check.h"
#include "route/route.h"

/* Does a table that is withheld from the target have a foreign key, there, to one of these? */
static bool
withheld_table_refers(Preflight *preflight, List *tables)
{
	List *withheld = routing_withheld_pairs(preflight);

	if (withheld == NIL)
		return false;
	withheld = tables_describe_by_name(preflight->target, pairs_tables(withheld, false));
	return PQntuples(remote_query(preflight->target,
								  "SELECT FROM pg_constraint WHERE contype = 'f'"
								  " AND conrelid = ANY ($1::oid[]) AND confrelid = ANY ($2::oid[])",
								  2, tables_oid_array(withheld), tables_oid_array(tables))) > 0;
}

/*
 * The other tables that a TRUNCATE of the tables $1 would have to name, each with a table that it
 * refers to, and whether it is a partitioned table whose leaves are all among them.
 */
static const char referring_tables_sql[] =
	"WITH RECURSIVE ours AS (SELECT coalesce(t.relid, w.oid) AS oid"
	"   FROM unnest($1::oid[]) w(oid) LEFT JOIN LATERAL pg_partition_tree(w.oid) t ON true),"
	" reached(oid, referenced, allowed) AS (SELECT oid, oid, true FROM ours UNION"
	"  SELECT k.conrelid, k.confrelid, c.relkind = 'p'"
	"   AND NOT EXISTS (SELECT FROM pg_partition_tree(c.oid)"
	"    WHERE isleaf AND relid NOT IN (TABLE ours))"
	"  FROM reached r JOIN pg_constraint k ON k.confrelid = r.oid AND k.contype = 'f'"
	"   JOIN pg_class c ON c.oid = k.conrelid WHERE r.allowed AND c.oid NOT IN (TABLE ours))"
	" SELECT DISTINCT ON (oid) oid::regclass, referenced::regclass, allowed FROM reached"
	" WHERE oid NOT IN (TABLE ours)";

/*
 * Set plan->empty_sql to the statements that empty the target tables of the "existing" pairs.
 *
 * TRUNCATE must also name every table that refers to one of its tables.  A partitioned table is
 * added if all its leaves are being emptied anyway; any other gets an error.
 */
void
copy_plan_truncate(CopyPlan *plan, List *existing)
{
	Preflight *preflight = plan->preflight;
	StringInfoData sql;
	List *tables = NIL;
	List *names = NIL;
	PGresult *result;
	ListCell *cell;

	/*
	 * A withheld table keeps its rows, and must not stop the copy.  Under the replica role, DELETE
	 * ignores its foreign keys.
	 */
	bool deletes = preflight->target->replica_role &&
				   withheld_table_refers(preflight, pairs_tables(existing, true));

	plan->emptied = pairs_tables(existing, true);
	initStringInfo(&sql);
	foreach(cell, existing)
	{
		TableInfo *table = ((TablePair *) lfirst(cell))->target;

		if (table->predicate != NULL || deletes)
			appendStringInfo(&sql, "DELETE FROM %s%s;", table->only, table_where_sql(table, NULL));
		else
		{
			tables = lappend(tables, table);
			names = lappend(names, table->only);
		}
	}

	copy_check_locks_for_truncate(preflight, tables);
	result = remote_query(preflight->target, referring_tables_sql, 1, tables_oid_array(tables));
	for (int row = 0; row < PQntuples(result); row++)
	{
		if (remote_bool(result, row, 2))
			names = lappend(names, remote_text(result, row, 0));
		else
			preflight_add_error(preflight, ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
								remote_text(result, row, 1),
								psprintf("table %s on node \"%s\" cannot be truncated: "
										 "table %s refers to it, and is not copied",
										 PQgetvalue(result, row, 1), preflight->target->node->name,
										 PQgetvalue(result, row, 0)),
								"Copy that table too, or drop its foreign key.");
	}
	if (names != NIL)
		appendStringInfo(&sql, "TRUNCATE %s;", join_text(names, ", "));
	plan->empty_sql = sql.data;
}
