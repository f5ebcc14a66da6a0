/*-------------------------------------------------------------------------
 * pairs.c
 *	  Find the tables that cannot be compared, because a node lacks them or a column.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"

#include "base/text.h"
#include "compare/compare.h"
#include "node/hash_tree.h"

static Finding *
find_lone_column(const TableInfo *table, const TableInfo *other, const Remote *other_node)
{
	for (int i = 0; i < table->ncolumns; i++)
		if (table_column(other, table->columns[i].name) == NULL)
			return finding_make(ERRCODE_UNDEFINED_COLUMN, table->name,
								psprintf("table %s on node \"%s\" has no column %s", table->name, other_node->node->name,
										 table->columns[i].sql),
								"Give both tables the same columns, or exclude the table.");
	return NULL;
}

static Finding *
lone_table(const TableInfo *table, const Remote *other_node)
{
	return finding_make(ERRCODE_UNDEFINED_TABLE, table->name,
						psprintf("table %s does not exist on node \"%s\"", table->name, other_node->node->name),
						"Create it there, or exclude it.");
}

/* Types of one family take the same values as equal. */
static Oid
equality_family(const TableColumn *column)
{
	if (column->base_type == INT2OID || column->base_type == INT4OID)
		return INT8OID;
	return column->base_type == VARCHAROID ? TEXTOID : column->base_type;
}

/* The built-in collations are deterministic, so for equality they are all one. */
static const char *
equality_collation(const TableColumn *column)
{
	static const char built_in[] = "pg_catalog.";

	return column->collation == NULL || strncmp(column->collation, built_in, strlen(built_in)) == 0 ? "" : column->collation;
}

/* Can rows be matched by key?  Not if two keys on one node may be one on the other. */
bool
compare_keys_match(const TablePair *pair)
{
	ListCell *cell;

	if (!pair_shares_key(pair))
		return false;
	foreach(cell, table_key_columns(pair->source))
	{
		const TableColumn *ours = lfirst(cell);
		const TableColumn *theirs = table_column(pair->target, ours->name);

		if (equality_family(ours) != equality_family(theirs) ||
			(!OidIsValid(ours->base_type) && strcmp(ours->type, theirs->type) != 0) ||
			strcmp(equality_collation(ours), equality_collation(theirs)) != 0)
			return false;
	}
	return true;
}

/* Replace the pairs of each hash tree's partitions with one for its root. */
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

/* Give a fault to each pair that cannot be compared, and warn of those that lose their key. */
void
compare_check_pairs(Preflight *preflight)
{
	ListCell *cell;

	foreach(cell, preflight->pairs)
	{
		TablePair *pair = lfirst(cell);

		if (pair->error == NULL && pair->target == NULL)
			pair->error = lone_table(pair->source, preflight->target);
		if (pair->error == NULL)
			pair->error = find_lone_column(pair->source, pair->target, preflight->target);
		if (pair->error == NULL)
			pair->error = find_lone_column(pair->target, pair->source, preflight->source);

		if (pair->error == NULL && pair->source->nkeys > 0 && !compare_keys_match(pair))
			preflight_add_warning(preflight, pair->source->name,
								  psprintf("table %s has another key on node \"%s\", or none", pair->source->name, preflight->target->node->name),
								  "It is compared without one, so a changed row counts as one missing and one extra.");
	}
}

/*
 * The positions of those of the target's tables $1 that no pair accounts for.  The targets $2
 * cover their partitions.  A table that is mapped to another name, $3, says nothing of its
 * namesake $4.  Nor does it of the other partitions beside the one that it is mapped to, which
 * hold other sources' rows, unless the source has that partitioned table too, among $5.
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

/* A Finding for each table that the patterns select on the target only. */
List *
compare_target_only_tables(Preflight *preflight)
{
	List *tables = preflight->target_selection->tables;
	List *findings = NIL;
	List *mapped = NIL;
	List *namesakes = NIL;
	List *parents = NIL;
	PGresult *result;
	ListCell *cell;

	foreach(cell, preflight->pairs)
		if (((TablePair *) lfirst(cell))->target_name != NULL)
			mapped = lappend(mapped, lfirst(cell));
	if (mapped != NIL)
	{
		namesakes = tables_describe_by_name(preflight->target, pairs_tables(mapped, false));
		parents = tables_describe_by_name(preflight->target,
										  tables_describe(preflight->source, preflight->selection->parents));
	}
	result = remote_query(preflight->target, target_only_sql, 5, tables_oid_array(tables),
						  tables_oid_array(pairs_tables(preflight->pairs, true)),
						  tables_oid_array(pairs_tables(mapped, true)), tables_oid_array(namesakes),
						  tables_oid_array(parents));
	for (int row = 0; row < PQntuples(result); row++)
		findings = lappend(findings, lone_table(list_nth(tables, remote_int(result, row, 0) - 1), preflight->source));
	return findings;
}
