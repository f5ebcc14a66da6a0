/*-------------------------------------------------------------------------
 * table_checks.c
 *	  Find the tables that cannot be compared, because one node lacks them or a column.
 *
 * Such a table does not stop a job.  It is recorded as failed, which makes the verdict false,
 * and the other tables are compared.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "compare/table_checks.h"
#include "node/hash_tree.h"

/* Return a finding for the first column of "table" that "other" lacks, or NULL if it has all. */
static Finding *
find_missing_column(const TableInfo *table, const TableInfo *other, const Remote *other_node)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (table_column(other, table->columns[i].name) == NULL)
			return finding_make(ERRCODE_UNDEFINED_COLUMN, table->name,
								psprintf("table %s on node \"%s\" has no column %s", table->name,
										 other_node->node->name, table->columns[i].sql),
								"Give both tables the same columns, or exclude the table.");
	return NULL;
}

/* Return the finding that the other node lacks a table. */
static Finding *
missing_table_finding(const TableInfo *table, const Remote *other_node)
{
	return finding_make(ERRCODE_UNDEFINED_TABLE, table->name,
						psprintf("table %s does not exist on node \"%s\"", table->name,
								 other_node->node->name),
						"Create it there, or exclude it.");
}

/*
 * Replace the pairs of each hash tree's partitions with one pair for its root.  The two nodes
 * keep the same row in different partitions of such a tree, so only the whole can be compared.
 */
void
compare_merge_hash_trees(Preflight *preflight)
{
	List *pairs = NIL;
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->tree == NULL || pair->tree->target == NULL)
			pairs = lappend(pairs, pair);
		else if (pair == linitial(pair->tree->pairs))
			pairs = lappend(pairs, hash_tree_pair(preflight, pair->tree));
	}
	preflight->pairs = pairs;
}

/*
 * Give an error to each pair that cannot be compared, unless it has one already.  Add a warning
 * for each that has a key on the source, but must be compared without it.
 */
void
compare_check_pairs(Preflight *preflight)
{
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->error == NULL && pair->target == NULL)
			pair->error = missing_table_finding(pair->source, preflight->target);
		if (pair->error == NULL)
			pair->error = find_missing_column(pair->source, pair->target, preflight->target);
		if (pair->error == NULL)
			pair->error = find_missing_column(pair->target, pair->source, preflight->source);

		if (pair->error == NULL && pair->source->nkeys > 0 && !compare_keys_match(pair))
			preflight_add_warning(preflight, pair->source->name,
								  psprintf("table %s has another key on node \"%s\", or none",
										   pair->source->name, preflight->target->node->name),
								  "It is compared without one, so a changed row counts as one"
								  " missing and one extra.");
	}
}

/*
 * Return the positions in $1 of the target's tables that the source does not account for.  All
 * parameters are arrays of OIDs on the target:
 *
 *	  $1  the selected tables
 *	  $2  the tables that are paired with one of the source
 *	  $3  those of $2 that are paired by a mapping to another name
 *	  $4  the tables that have the source's own names of those
 *	  $5  the tables that have the names of the source's selected partitioned tables
 *
 * A paired table accounts for its partitions ("covered").  A mapping also excuses two kinds of
 * table ("others").  One is the table of the same name, $4, which the source's does not go to.
 * The other is the partitions beside the one that it is mapped to, which hold the rows of other
 * sources; but not if the source has their parent too.
 */
static const char target_only_sql[] =
	"WITH RECURSIVE partitions AS (SELECT inhrelid, inhparent FROM pg_inherits"
	"  JOIN pg_class c ON c.oid = inhparent WHERE relkind = 'p'),"
	" covered(oid) AS (SELECT unnest($2::oid[])"
	"  UNION SELECT inhrelid FROM covered JOIN partitions ON inhparent = oid),"
	" above(oid) AS (SELECT unnest($3::oid[])"
	"  UNION SELECT inhparent FROM above JOIN partitions ON inhrelid = oid"
	"   WHERE inhparent <> ALL ($5::oid[])),"
	" others(oid) AS (SELECT * FROM (TABLE above UNION SELECT unnest($4::oid[])) t"
	"  UNION SELECT inhrelid FROM others JOIN pg_inherits ON inhparent = oid"
	"   WHERE oid <> ALL ($2::oid[]))"
	" SELECT position FROM unnest($1::oid[]) WITH ORDINALITY w(oid, position)"
	" WHERE oid NOT IN (TABLE covered UNION TABLE others) ORDER BY position";

/* Return a Finding for each table that the job's patterns select on the target only. */
List *
compare_find_target_only_tables(Preflight *preflight)
{
	List *tables = preflight->target_selection->tables;
	List *findings = NIL;
	List *mapped = NIL;
	List *same_named = NIL;
	List *parents = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, preflight->pairs)
		if (((TablePair *) lfirst(cell))->target_name != NULL)
			mapped = lappend(mapped, lfirst(cell));
	if (mapped != NIL)
	{
		same_named = tables_describe_by_name(preflight->target, pairs_tables(mapped, false));
		parents = tables_describe(preflight->source, preflight->selection->parents);
		parents = tables_describe_by_name(preflight->target, parents);
	}
	result = remote_query(preflight->target, target_only_sql, 5,
						  tables_oid_array(tables),
						  tables_oid_array(pairs_tables(preflight->pairs, true)),
						  tables_oid_array(pairs_tables(mapped, true)),
						  tables_oid_array(same_named),
						  tables_oid_array(parents));
	for (int row = 0; row < PQntuples(result); row++)
	{
		const TableInfo *table = list_nth(tables, remote_int(result, row, 0) - 1);

		findings = lappend(findings, missing_table_finding(table, preflight->source));
	}
	return findings;
}
