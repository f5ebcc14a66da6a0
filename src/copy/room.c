/*-------------------------------------------------------------------------
 * room.c
 *	  Count the locks of those steps of a copy that take many at once.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "base/text.h"
#include "copy/copy.h"
#include "node/lock_capacity.h"

/* The tables and partitions under each of $1, with their indexes and, if $2, their TOAST tables; the largest $3 in all. */
static const char relations_sql[] =
	"WITH RECURSIVE tree(root, oid) AS (SELECT oid, oid FROM unnest($1::oid[]) w(oid)"
	"  UNION SELECT root, inhrelid FROM tree JOIN pg_class c USING (oid) JOIN pg_inherits ON inhparent = c.oid WHERE relkind = 'p')"
	" SELECT sum(relations) FROM ("
	"  SELECT sum(1 + (SELECT count(*) FROM pg_index WHERE indrelid = c.oid) + 2 * ($2 AND reltoastrelid <> 0)::int) AS relations"
	"  FROM tree JOIN pg_class c USING (oid) GROUP BY root ORDER BY 1 DESC LIMIT $3::int) largest";

static int64
count_relations(Remote *remote, const char *oids, bool toast, int largest)
{
	return remote_int(remote_query(remote, relations_sql, 3, oids, bool_text(toast), int_text(largest)), 0, 0);
}

/* pg_dump locks every table of the database, selected or not. */
void
room_for_dump(Preflight *preflight)
{
	List *tables = preflight->selection->tables;
	PGresult *all = remote_exec(preflight->source,
								"SELECT count(*) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
								" WHERE relkind IN ('r', 'p') AND nspname !~ '^(pg_|information_schema$)'");

	lock_capacity_require(preflight->source, tables, remote_int(all, 0, 0) - list_length(tables),
						  psprintf("read the schema of its %s tables", PQgetvalue(all, 0, 0)));
}

/* The target's tables are emptied by one statement. */
void
room_for_truncation(Preflight *preflight, List *tables)
{
	lock_capacity_require(preflight->target, NIL,
						  count_relations(preflight->target, tables_oid_array(tables), true, list_length(tables)),
						  psprintf("truncate %d tables", list_length(tables)));
}

/* A partitioned table gets its indexes, keys and statistics as a whole, and each worker may have one in hand. */
void
room_for_partitions(CopyPlan *plan, int workers)
{
	Preflight *preflight = plan->preflight;
	List *roots = NIL;
	PGresult *result;

	if (preflight->selection->parents == NIL)
		return;
	result = remote_query(preflight->source, "SELECT DISTINCT pg_partition_root(unnest($1::oid[]))::oid",
						  1, array_of_oids(preflight->selection->parents));
	for (int row = 0; row < PQntuples(result); row++)
	{
		DumpEntry *entry = schema_entry(plan, RelationRelationId, remote_int(result, row, 0));

		if (entry != NULL && entry->create)
			roots = lappend_oid(roots, entry->oid);
	}
	lock_capacity_require(preflight->target, NIL, count_relations(preflight->source, array_of_oids(roots), false, workers),
						  "create the partitioned tables");
}
