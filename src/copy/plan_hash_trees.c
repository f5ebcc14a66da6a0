/*-------------------------------------------------------------------------
 * plan_hash_trees.c
 *	  Order the schema for partitions whose rows go to other partitions on the target.
 *
 * Each partition of a hash tree (see node/hash_tree.h) has its own tasks, which write through the
 * tree's root, and so to any partition.  Hence all partitions are attached before the first row,
 * none builds its indexes as soon as its own tasks are done, and a tree is resynced or loaded again
 * only as a whole.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "copy/plan.h"
#include "node/hash_tree.h"

/* Is it a relation of the tree that the copy creates?  "entry" may be NULL. */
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

/* Is it an index of a new relation of the tree, or a constraint that has such an index? */
static bool
is_new_index(const DumpEntry *entry, const HashTree *tree)
{
	return is_new_relation(entry->owner, tree) && entry_is_index(entry);
}

/* Does it attach an index to its parent index, where both belong to new relations of the tree? */
static bool
attaches_new_indexes(const DumpEntry *entry, const HashTree *tree)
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
 * Return the entries that would normally follow the rows, but must precede them: those that attach
 * new partitions of hash trees to existing parents.  The partitions' indexes come first in the
 * list, or they would get the parent's indexes under other names.
 */
List *
copy_plan_early_attachments(const CopyPlan *plan)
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
			if (is_new_index(lfirst(entry), tree) || attaches_new_indexes(lfirst(entry), tree))
				early = lappend(early, lfirst(entry));
		early = list_concat(early, attachments);
	}
	return early;
}
