/*-------------------------------------------------------------------------
 * hash_trees.c
 *	  Copy partitions whose rows go to others on the target.
 *
 * Each partition of a hash tree (see node/hash_tree.h) has its own tasks, which write
 * through the tree's root.  Any of them may so write to any partition.  Hence all are
 * attached before the first row, none gets its indexes beside the rows, and the tree
 * is resynced or loaded again as a whole.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"

#include "base/catalog.h"
#include "base/text.h"
#include "copy/hash_trees.h"

/* Those of the tables $1 whose replica identity is an index without one of the columns $2. */
static const char narrow_identities_sql[] =
	"SELECT c.oid::regclass FROM pg_class c JOIN pg_index ON indrelid = c.oid"
	" WHERE c.oid = ANY ($1::oid[])"
	"  AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END"
	"  AND NOT $2::name[] <@ ARRAY(SELECT attname FROM pg_attribute"
	"   WHERE attrelid = c.oid AND attnum = ANY (indkey[0:indnkeyatts - 1]))"
	" ORDER BY relname";

/* Through the root, a key that is unique only in one partition could find the row of another. */
static void
check_identities(Preflight *preflight, const HashTree *tree)
{
	PGresult *narrow = remote_query(preflight->source, narrow_identities_sql, 2,
									tables_oid_array(pairs_tables(tree->pairs, false)),
									array_of_texts(tree->on_source->key_columns));

	for (int row = 0; row < PQntuples(narrow); row++)
		preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
							remote_text(narrow, row, 0),
							psprintf("the replica identity of table %s does not include its partition"
									 " key, and on node \"%s\" its rows may be in any partition of %s",
									 PQgetvalue(narrow, row, 0), preflight->target->node->name,
									 tree->source->name),
							"Set REPLICA IDENTITY FULL on it.");
}

/*
 * Add a finding for each tree that cannot be copied, or be followed by a stream
 * afterwards.  If one partition is to be resynced, mark the others too, even those
 * that the copy has yet to create.
 */
void
hash_trees_check(Preflight *preflight, bool streamed)
{
	ListCell *cell;
	ListCell *member;

	foreach(cell, preflight->hash_trees)
	{
		const HashTree *tree = lfirst(cell);
		bool levelled = false;
		bool has_pages = false;

		foreach(member, tree->pairs)
		{
			levelled |= ((TablePair *) lfirst(member))->resync;
			has_pages |= ((TablePair *) lfirst(member))->source->pages > 0;
		}
		foreach(member, tree->pairs)
			((TablePair *) lfirst(member))->resync = levelled;

		if (has_pages && !tree->complete)
			preflight_add_error(preflight, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, tree->source->name,
								psprintf("table %s lacks the partition for a remainder, which its rows"
										 " may have on node \"%s\"",
										 tree->source->name, preflight->target->node->name),
								"Create a partition for every remainder, or exclude the table.");
		if (streamed)
			check_identities(preflight, tree);
	}
}

static bool
is_new_relation(const DumpEntry *entry, const HashTree *tree)
{
	return entry != NULL && entry->create && entry->catalog == RelationRelationId &&
		   list_member_oid(tree->on_source->relations, entry->oid);
}

/* Does it attach a new relation of the tree to a parent that the target has already? */
static bool
attaches_to_existing(const DumpEntry *entry, const HashTree *tree)
{
	bool has_parent = false;
	bool has_child = false;
	ListCell *cell;

	if (OidIsValid(entry->catalog) || entry->after_data)
		return false;
	foreach(cell, entry->dependencies)
	{
		const DumpEntry *dependency = lfirst(cell);

		has_parent |= dependency->kind == RELKIND_PARTITIONED_TABLE && dependency->exists;
		has_child |= is_new_relation(dependency, tree);
	}
	return has_parent && has_child;
}

/* Is it an index of a new relation of the tree, or the constraint that has one? */
static bool
is_new_index(const DumpEntry *entry, const HashTree *tree)
{
	if (!is_new_relation(entry->owner, tree))
		return false;
	if (entry->catalog == ConstraintRelationId)
		return entry->kind == CONSTRAINT_PRIMARY || entry->kind == CONSTRAINT_UNIQUE ||
			   entry->kind == CONSTRAINT_EXCLUSION;
	return entry->kind == RELKIND_INDEX || entry->kind == RELKIND_PARTITIONED_INDEX;
}

/* Does it attach an index to its parent, where both are of new relations of the tree? */
static bool
joins_new_indexes(const DumpEntry *entry, const HashTree *tree)
{
	bool any = false;
	ListCell *cell;

	if (OidIsValid(entry->catalog) || !entry_starts_with(entry, "ALTER INDEX "))
		return false;
	foreach(cell, entry->dependencies)
	{
		const DumpEntry *dependency = lfirst(cell);

		if (dependency->owner != NULL)
			continue;
		if (dependency->catalog == RelationRelationId && !is_new_relation(dependency, tree))
			return false;
		any |= dependency->catalog == RelationRelationId;
	}
	return any;
}

/*
 * Return the entries that would follow the rows, and must precede them: those that
 * attach new partitions of hash trees to existing parents.  Their indexes come first,
 * or they would get the parent's under other names.
 */
List *
hash_trees_early_entries(const CopyPlan *plan)
{
	List *early = NIL;
	ListCell *cell;
	ListCell *entry;

	foreach(cell, plan->preflight->hash_trees)
	{
		const HashTree *tree = lfirst(cell);
		List *attachments = NIL;

		foreach(entry, plan->entries)
			if (attaches_to_existing(lfirst(entry), tree))
				attachments = lappend(attachments, lfirst(entry));
		if (attachments == NIL)
			continue;
		foreach(entry, plan->entries)
			if (is_new_index(lfirst(entry), tree) || joins_new_indexes(lfirst(entry), tree))
				early = lappend(early, lfirst(entry));
		early = list_concat(early, attachments);
	}
	return early;
}

/*
 * If an earlier run of the job loaded only a part of the tree, return the numbers of
 * the tasks that did, as an array; else NULL.  The caller must empty the whole tree.
 */
char *
hash_tree_tasks_to_undo(const Job *job, const HashTree *tree)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, pairs_tables(tree->pairs, false))
		names = lappend(names, ((TableInfo *) lfirst(cell))->name);
	return catalog_query("SELECT CASE WHEN bool_or(state <> 'done')"
						 "  THEN array_agg(task_no) FILTER (WHERE state = 'done') END"
						 " FROM tandem.job_task JOIN tandem.job_table USING (job_id, table_no)"
						 " WHERE job_id = $1::bigint AND phase = '" PHASE_ROWS "'"
						 "  AND table_name = ANY ($2::text[])",
						 2, job->id_text, array_of_texts(names))
		->values[0][0];
}
