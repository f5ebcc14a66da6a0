/*-------------------------------------------------------------------------
 * check_locks.c
 *	  Check that the servers' lock tables have room for the steps that take many locks at once.
 *
 * A full lock table would fail the application's statements too.  Unlike most checks, these raise
 * their error at once; see lock_capacity_require().
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/text.h"
#include "copy/check.h"
#include "node/lock_capacity.h"

/*
 * The number of relations in the $3 largest partition trees among those of the tables $1.  It
 * counts tables and indexes and, if $2, TOAST tables with their indexes.
 */
static const char relations_sql[] =
	"WITH RECURSIVE tree(root, oid) AS (SELECT oid, oid FROM unnest($1::oid[]) w(oid)"
	"  UNION SELECT root, inhrelid FROM tree JOIN pg_class c USING (oid)"
	"   JOIN pg_inherits ON inhparent = c.oid WHERE relkind = 'p')"
	" SELECT sum(relations) FROM ("
	"  SELECT sum(1 + (SELECT count(*) FROM pg_index WHERE indrelid = c.oid)"
	"   + 2 * ($2 AND reltoastrelid <> 0)::int) AS relations"
	"  FROM tree JOIN pg_class c USING (oid) GROUP BY root ORDER BY 1 DESC LIMIT $3::int) largest";

/* Run relations_sql.  "oids" is an array literal. */
static int64
count_relations(Remote *remote, const char *oids, bool toast, int largest)
{
	return remote_int(
		remote_query(remote, relations_sql, 3, oids, bool_text(toast), int_text(largest)), 0, 0);
}

/* Check the source for pg_dump, which locks every table of the database, selected or not. */
void
copy_check_locks_for_dump(Preflight *preflight)
{
	List *tables = preflight->selection->tables;
	PGresult *all = remote_exec(preflight->source,
								"SELECT count(*) FROM pg_class c"
								" JOIN pg_namespace n ON n.oid = relnamespace"
								" WHERE relkind IN ('r', 'p')"
								"  AND nspname !~ '^(pg_|information_schema$)'");

	lock_capacity_require(preflight->source, tables, remote_int(all, 0, 0) - list_length(tables),
						  psprintf("read the schema of its %s tables", PQgetvalue(all, 0, 0)));
}

/* Check the target for the one TRUNCATE that empties all the given tables. */
void
copy_check_locks_for_truncate(Preflight *preflight, List *tables)
{
	lock_capacity_require(
		preflight->target, NIL,
		count_relations(preflight->target, tables_oid_array(tables), true, list_length(tables)),
		psprintf("truncate %d tables", list_length(tables)));
}

/*
 * Check the target for the partitioned tables that the copy creates.  Each gets its indexes, keys
 * and statistics as a whole, and every worker may be doing that to one at the same time.
 */
void
copy_check_locks_for_partitions(CopyPlan *plan, int workers)
{
	Preflight *preflight = plan->preflight;
	List *roots = NIL;
	PGresult *result;

	if (preflight->selection->parents == NIL)
		return;
	result = remote_query(preflight->source,
						  "SELECT DISTINCT pg_partition_root(unnest($1::oid[]))::oid",
						  1, array_of_oids(preflight->selection->parents));
	for (int row = 0; row < PQntuples(result); row++)
	{
		DumpEntry *entry = copy_plan_entry(plan, RelationRelationId, remote_int(result, row, 0));

		if (entry != NULL && entry->create)
			roots = lappend_oid(roots, entry->oid);
	}
	lock_capacity_require(preflight->target, NIL,
						  count_relations(preflight->source, array_of_oids(roots), false, workers),
						  "create the partitioned tables");
}
