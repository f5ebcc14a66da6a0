/*-------------------------------------------------------------------------
 * hash_trees.c
 *	  Apply the changes of partitions whose rows are in others on the target.
 *
 * The changes of a partition of a hash tree (see node/hash_tree.h) are written
 * through the tree's root.  A TRUNCATE of only some partitions cannot be, as the
 * target cannot tell which rows those had.  They are resynced instead.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/applier.h"
#include "apply/hash_trees.h"
#include "base/text.h"
#include "node/hash_tree.h"

/* Does the source, at present, put each row of its table of this name where the target does? */
static bool
source_divides_alike(Applier *applier, TableInfo *root, const HashedTable *theirs)
{
	Remote *source = shared_remote_acquire(applier->options.source);
	List *namesake = tables_describe_by_name(source, list_make1(root));
	List *hashed = hash_trees_describe_ancestors(source, namesake);
	const HashedTable *ours = hashed != NIL ? llast(hashed) : NULL;

	shared_remote_release(applier->options.source);
	return ours != NULL && ours->oid == ((TableInfo *) linitial(namesake))->oid &&
		   strcmp(ours->signature, theirs->signature) == 0;
}

/*
 * Return the table that takes the changes of a source table: the root of the hash
 * tree that its namesake on the target is in, or else that namesake.
 */
TableInfo *
applier_written_table(Applier *applier, const ChangeTable *source, TableInfo *namesake)
{
	bool mapped = strcmp(canonical_name(source->schema, source->relname), source->name) != 0;
	ListCell *cell;

	if (!namesake->is_partition || mapped)
		return namesake;
	foreach(cell, hash_trees_describe_ancestors(applier->target, list_make1(namesake)))
	{
		const HashedTable *hashed = lfirst(cell);
		TableInfo *root = linitial(tables_describe(applier->target, list_make1_oid(hashed->oid)));

		/* Only then can no row of another partition be taken for the one that changed. */
		bool identifies = source->full_identity || change_identity_covers(source, hashed->key_columns);

		if (root == NULL || root->oid == namesake->oid)
			continue;

		/* Enums that agree today cease to with their next label, so the root is the safer way. */
		if (!(hashed->by_oid && identifies) && source_divides_alike(applier, root, hashed))
			continue;
		if (!identifies)
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("the replica identity of table %s does not include its partition key",
							source->name),
					 errdetail("On node \"%s\" its rows may be in any partition of table %s.",
							   applier->target->node->name, root->name),
					 errhint("Set REPLICA IDENTITY FULL on it, and call tandem.resync().")));
		root->hash_leaves = hashed->nleaves;
		return root;
	}
	return namesake;
}

/* The members that a truncate empties without the rest of their hash trees. */
static List *
partly_truncated(Applier *applier, const Change *change)
{
	List *partitions = NIL;
	List *members = NIL;
	ListCell *cell;
	ListCell *other;

	for (int i = 0; i < change->ntables; i++)
	{
		ApplyTable *table = applier_table(applier, change->tables[i]);

		if (table->member != NULL && table->target->hash_leaves > 0)
			partitions = lappend(partitions, table);
	}
	foreach(cell, partitions)
	{
		const ApplyTable *table = lfirst(cell);
		int leaves = 0;

		foreach(other, partitions)
			leaves += ((ApplyTable *) lfirst(other))->target->oid == table->target->oid;
		if (leaves < table->target->hash_leaves)
			members = lappend(members, table->member);
	}
	return members;
}

/*
 * If one of the changes truncates a part of a hash tree, roll back and record that
 * the target does not follow those partitions, which has the tree resynced.  Returns
 * whether that was so; the applier is then spent.
 */
bool
applier_leave_truncated(Applier *applier, List *changes, const char *token)
{
	ListCell *cell;

	foreach(cell, changes)
	{
		const Change *change = lfirst(cell);
		List *members = change->kind == CHANGE_TRUNCATE ? partly_truncated(applier, change) : NIL;

		if (members == NIL)
			continue;
		applier_rollback(applier);
		apply_progress_set_tables(applier->target, token, members, false);
		return true;
	}
	return false;
}
