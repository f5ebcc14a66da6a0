/*-------------------------------------------------------------------------
 * shared_tables.c
 *	  Remember which tables of a target also hold rows that are not from the source.
 *
 * A table is shared if it had rows when a copy appended to it, or had rows outside its routers when
 * a destination began to follow it without a copy.  A compare cannot tell those rows from rows that
 * the source has deleted, so whatever deletes extra rows must refuse the table.
 *
 * The record outlasts the job, the destination and the node that made it.  It is removed when a
 * copy has found the table empty or has emptied it.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/catalog.h"
#include "base/text.h"
#include "job/catalog.h"

/* A query for the name and OID of each table in an array of names that the node has. */
#define NAMED_SQL(array) "SELECT name, c.oid FROM unnest(" array "::text[]) name," TABLE_BY_NAME_SQL

/*
 * An expression that identifies a database under any node name.  Its physical copies have the same
 * value.
 */
#define DATABASE_SQL                                                        \
	"(SELECT concat(system_identifier, '/', oid) FROM pg_control_system()," \
	" pg_database WHERE datname = current_database())"

/*
 * Which of the names in $1 are of shared tables, given the recorded names $2 and OIDs $3?
 *
 * The partitions of a table hold its rows together, and the next row that others insert may go to
 * any of them.  One shared partition therefore makes its whole tree shared, including partitions
 * that are empty or are created later.
 */
/* clang-format off */
static const char shared_among_sql[] =
	"WITH asked AS (" NAMED_SQL("$1") "),"
	" recorded AS (SELECT oid FROM (" NAMED_SQL("$2") ") named UNION SELECT unnest($3::oid[]))"
	" SELECT ARRAY(SELECT name FROM asked WHERE coalesce(pg_partition_root(oid), oid) IN"
	"  (SELECT coalesce(pg_partition_root(oid), oid) FROM recorded))";
/* clang-format on */

/*
 * Look up tables on the target by name, and leave out those that it lacks.  The root of each
 * partition is added, because it outlasts the partition.  With "whole_trees", a root is added only
 * if all of its partitions are named.
 */
static SharedTableSet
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
	PGresult *result = remote_query(target, sql, 2, array_of_texts(names), bool_text(whole_trees));
	List *oids = array_parse(remote_text(result, 0, 1));
	SharedTableSet tables = {0};
	ListCell *cell;

	tables.names = array_parse(remote_text(result, 0, 0));
	foreach(cell, oids)
		tables.oids = lappend_oid(tables.oids, (Oid) text_to_int(lfirst(cell)));
	tables.database = remote_text(result, 0, 2);
	return tables;
}

/*
 * Record tables of the target as shared.  The record is flushed to disk, because the caller is
 * about to mix our rows with the others, and a crash must not forget that.
 */
void
shared_tables_add(Remote *target, List *names)
{
	SharedTableSet tables;

	if (names == NIL)
		return;
	tables = resolve_names(target, names, false);
	shared_tables_insert(target->node->name, &tables);
	catalog_flush();
}

/*
 * Record that tables of the target are no longer shared.  The caller must know that they are empty,
 * or have emptied them.
 */
void
shared_tables_remove(Remote *target, List *names)
{
	SharedTableSet tables;

	if (names == NIL || !shared_tables_exist())
		return;
	tables = resolve_names(target, names, true);
	shared_tables_delete(target->node->name, &tables);
}

/* Return those of the names that are of shared tables, sorted for sorted_has_text(). */
List *
shared_tables_among(Remote *target, List *names)
{
	char *database;
	SharedTableSet recorded;
	PGresult *result;

	if (names == NIL || !shared_tables_exist())
		return NIL;
	database = remote_text(remote_exec(target, "SELECT " DATABASE_SQL), 0, 0);
	recorded = shared_tables_read(target->node->name, database);
	if (recorded.names == NIL && recorded.oids == NIL)
		return NIL;
	result = remote_query(target, shared_among_sql, 3, array_of_texts(names),
						  array_of_texts(recorded.names), array_of_oids(recorded.oids));
	return sorted_texts(array_parse(PQgetvalue(result, 0, 0)));
}

/* Return the names on the target of a list of TablePair, leaving out the tables that it lacks. */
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

/* Return those of some TablePairs whose table on the target is shared. */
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

/*
 * Add the finding that refuses a shared table to a preflight.  "action" is the verb that follows
 * "cannot" in its message, such as "resync".
 */
void
shared_tables_add_error(Preflight *preflight, const char *name, const char *action,
						const char *hint)
{
	preflight_add_error(
		preflight, ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST, name,
		psprintf("cannot %s table %s on node \"%s\": it also holds rows that are not "
				 "from node \"%s\", which could be lost",
				 action, name, preflight->target->node->name, preflight->source->node->name),
		hint);
}

/*
 * Refuse to repair each shared table in which a compare has found extra rows, since the repair
 * would delete them.  "compare_id" is the id of that compare's job.
 */
void
shared_tables_check_repair(Preflight *preflight, int64 compare_id)
{
	List *shared = shared_tables_filter_pairs(preflight->target, preflight->pairs);
	ListCell *cell;

	foreach(cell, shared)
	{
		TablePair *pair = lfirst(cell);

		if (job_table_has_extra_rows(compare_id, pair->source->name))
			shared_tables_add_error(
				preflight, pair->target->name, "repair",
				"Compare again with that table in \"exclude\", and repair the others. "
				"If its extra rows are not wanted, delete them there first.");
	}
}
