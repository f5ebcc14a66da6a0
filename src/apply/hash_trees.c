/*-------------------------------------------------------------------------
 * hash_trees.c
 *	  Choose the table to write, for a partition whose rows are in others on the target.
 *
 * In a hash tree (see node/hash_tree.h) the same row belongs to different
 * partitions on the two nodes.  So the changes of its partitions are written
 * through the tree's root.  truncate.c deals with a TRUNCATE of a part of one.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply_internal.h"
#include "base/text.h"
#include "node/hash_tree.h"

/* Does the source, at present, divide its table of the name of "root" as the target does? */
static bool
source_partitions_alike(Applier *applier, TableInfo *root, const HashedTable *on_target)
{
	Remote *source = shared_remote_acquire(applier->options.source);
	List *same_name = tables_describe_by_name(source, list_make1(root));
	List *hashed = hash_trees_describe_ancestors(source, same_name);
	const HashedTable *on_source = hashed != NIL ? llast(hashed) : NULL;

	shared_remote_release(applier->options.source);
	return on_source != NULL && on_source->oid == ((TableInfo *) linitial(same_name))->oid &&
		   strcmp(on_source->signature, on_target->signature) == 0;
}

/*
 * Return the target's table that takes the changes of a source table.  That is "same_name", the
 * target's table of the same name, unless it is a partition of a hash tree.  Then it is the root of
 * that tree, with hash_leaves set.
 */
TableInfo *
hash_tree_write_target(Applier *applier, const ChangeTable *source, TableInfo *same_name)
{
	bool mapped = strcmp(canonical_name(source->schema, source->relname), source->name) != 0;
	ListCell *cell;

	if (!same_name->is_partition || mapped)
		return same_name;
	foreach(cell, hash_trees_describe_ancestors(applier->target, list_make1(same_name)))
	{
		const HashedTable *hashed = lfirst(cell);
		TableInfo *root = linitial(tables_describe(applier->target, list_make1_oid(hashed->oid)));

		/* Without this, a row of another partition could be taken for the one that changed. */
		bool identity_has_key =
			source->full_identity || change_identity_covers(source, hashed->key_columns);

		if (root == NULL || root->oid == same_name->oid)
			continue;

		/* Enums that hash alike today will not with their next label, so use the root if we can. */
		if (!(hashed->by_oid && identity_has_key) && source_partitions_alike(applier, root, hashed))
			continue;
		if (!identity_has_key)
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
	return same_name;
}
