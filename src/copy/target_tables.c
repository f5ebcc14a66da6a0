/*-------------------------------------------------------------------------
 * target_tables.c
 *	  Ask the target what its tables hold.
 *
 * The answers are needed by preflight, by a running job and by streams alike.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/copy.h"
#include "copy/target_tables.h"

/* Each table that is probed stays locked to the end of the statement, so probe only this many. */
#define TABLES_PER_QUERY 100

/*
 * Return those of the pairs whose target table has a row.  Each pair must have a target table that
 * the role may read.
 */
List *
copy_pairs_with_rows(Remote *target, List *pairs)
{
	List *occupied = NIL;

	for (int first = 0; first < list_length(pairs); first += TABLES_PER_QUERY)
	{
		List *probes = NIL;
		PGresult *result;

		for (int i = first; i < Min(first + TABLES_PER_QUERY, list_length(pairs)); i++)
		{
			TableInfo *table = ((TablePair *) list_nth(pairs, i))->target;

			probes = lappend(probes, psprintf("EXISTS (SELECT FROM %s%s)", table->only,
											  table_where_sql(table, NULL)));
		}
		result = remote_exec(target, psprintf("SELECT %s", join_text(probes, ", ")));
		for (int i = 0; i < list_length(probes); i++)
			if (remote_bool(result, 0, i))
				occupied = lappend(occupied, list_nth(pairs, first + i));
	}
	return occupied;
}

/*
 * Return those of the pairs whose target table has a row, or might have one because the role may
 * not read it.  Pairs without a target table are ignored.
 */
List *
copy_pairs_maybe_with_rows(Remote *target, List *pairs)
{
	List *existing = NIL;
	List *readable = NIL;
	List *unreadable = NIL;
	PGresult *may_read;
	ListCell *cell;

	foreach(cell, pairs)
		if (((TablePair *) lfirst(cell))->target != NULL)
			existing = lappend(existing, lfirst(cell));
	if (existing == NIL)
		return NIL;

	may_read = remote_query(target,
							"SELECT has_table_privilege(oid, 'SELECT') IS TRUE"
							" FROM unnest($1::oid[]) WITH ORDINALITY t(oid, n) ORDER BY n",
							1, tables_oid_array(pairs_tables(existing, true)));
	foreach(cell, existing)
	{
		if (remote_bool(may_read, foreach_current_index(cell), 0))
			readable = lappend(readable, lfirst(cell));
		else
			unreadable = lappend(unreadable, lfirst(cell));
	}
	return list_concat(copy_pairs_with_rows(target, readable), unreadable);
}

/*
 * Does the target have a user table outside the pairs, or a shared one among them?  The rows of
 * such a table may use any sequence or large object, in ways that no system catalog shows.
 */
bool
copy_target_has_other_rows(Preflight *preflight)
{
	return shared_tables_filter_pairs(preflight->target, preflight->pairs) != NIL ||
		   PQntuples(remote_query(
			   preflight->target,
			   "SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
			   "  WHERE relkind = 'r'"
			   "   AND nspname !~ '^(pg_|information_schema$|tandem_meta$|tandem_dropped$)'"
			   " EXCEPT SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass"
			   "  AND deptype = 'e'"
			   " EXCEPT SELECT coalesce(relid, oid) FROM unnest($1::oid[]) oid"
			   "  LEFT JOIN pg_partition_tree(oid) ON true LIMIT 1",
			   1, tables_oid_array(pairs_tables(preflight->pairs, true)))) > 0;
}

/*
 * The BEFORE INSERT row triggers that fire on table $1 or its partitions, in a session that has the
 * replica role if $2.
 */
static const char filling_triggers_sql[] =
	"SELECT FROM pg_trigger WHERE tgtype & 7 = 7"
	" AND tgrelid IN (SELECT $1::oid UNION SELECT relid FROM pg_partition_tree($1::oid))"
	" AND tgenabled IN ('A', CASE WHEN $2::bool THEN 'R' ELSE 'O' END::\"char\")";

/* Could a trigger on the target's table fill in a column while its rows are loaded? */
bool
copy_trigger_may_fill(Remote *target, const TableInfo *table)
{
	return PQntuples(remote_query(target, filling_triggers_sql, 2, int_text(table->oid),
								  bool_text(target->replica_role))) > 0;
}
