/*-------------------------------------------------------------------------
 * check_hash_trees.c
 *	  Check the partition trees that divide their rows differently on the two nodes.
 *
 * node/hash_tree.h explains what a hash tree is, and plan_hash_trees.c how one is copied.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "copy/check.h"
#include "node/hash_tree.h"

/* Those of the tables $1 whose replica identity is an index that lacks one of the columns $2. */
static const char partial_identities_sql[] =
	"SELECT c.oid::regclass FROM pg_class c JOIN pg_index ON indrelid = c.oid"
	" WHERE c.oid = ANY ($1::oid[])"
	"  AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END"
	"  AND NOT $2::name[] <@ ARRAY(SELECT attname FROM pg_attribute"
	"   WHERE attrelid = c.oid AND attnum = ANY (indkey[0:indnkeyatts - 1]))"
	" ORDER BY relname";

/*
 * Add an error for each partition whose replica identity does not include the partition key.  A
 * stream changes rows through the root, where a key that is unique only within one partition could
 * find the row of another.
 */
static void
check_identities(Preflight *preflight, const HashTree *tree)
{
	PGresult *tables = remote_query(preflight->source, partial_identities_sql, 2,
									tables_oid_array(pairs_tables(tree->pairs, false)),
									array_of_texts(tree->on_source->key_columns));

	for (int row = 0; row < PQntuples(tables); row++)
		preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
							remote_text(tables, row, 0),
							psprintf("the replica identity of table %s does not include its "
									 "partition key, and on node \"%s\" its rows may be in any "
									 "partition of %s",
									 PQgetvalue(tables, row, 0), preflight->target->node->name,
									 tree->source->name),
							"Set REPLICA IDENTITY FULL on it.");
}

/*
 * Add an error for each hash tree that cannot be copied or, if "streamed" is set, cannot be
 * followed by a stream afterwards.
 *
 * A tree is resynced as a whole.  So if one partition is marked to be resynced, this marks the
 * others too, even those that the copy has yet to create.
 */
void
copy_check_hash_trees(Preflight *preflight, bool streamed)
{
	ListCell *cell;
	ListCell *partition;

	foreach(cell, preflight->hash_trees)
	{
		const HashTree *tree = lfirst(cell);
		bool resync = false;
		bool has_pages = false;

		foreach(partition, tree->pairs)
		{
			resync |= ((TablePair *) lfirst(partition))->resync;
			has_pages |= ((TablePair *) lfirst(partition))->source->pages > 0;
		}
		foreach(partition, tree->pairs)
			((TablePair *) lfirst(partition))->resync = resync;

		if (has_pages && !tree->complete)
			preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
								tree->source->name,
								psprintf("table %s lacks the partition for a remainder, "
										 "which its rows may have on node \"%s\"",
										 tree->source->name, preflight->target->node->name),
								"Create a partition for every remainder, or exclude the table.");
		if (streamed)
			check_identities(preflight, tree);
	}
}
