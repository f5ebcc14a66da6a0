/*-------------------------------------------------------------------------
 * hash_tree.h
 *	  Find the partition trees that divide their rows differently on two nodes.
 *
 * The hash of an enum is that of its OID, and the hash of a text depends on the
 * encoding.  Under a table that is partitioned by such a hash, a row is in one
 * partition on the source and in another on the target.  We call that table and
 * all below it a hash tree.  Its rows are written through its root, and are
 * compared and repaired as those of one table.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_HASH_TREE_H
#define TANDEM_HASH_TREE_H

#include "node/preflight.h"

/* A partitioned table of one node whose hash depends on that database's OIDs or encoding. */
typedef struct HashedTable
{
	Oid oid;
	char *signature;   /* equal on two nodes that put every row in the same partition */
	bool by_oid;	   /* does it depend on OIDs, and not only on the encoding? */
	bool complete;	   /* is there a partition for every remainder? */
	List *relations;   /* the OIDs of the table and of all below it */
	int nleaves;	   /* how many of those are not partitioned */
	List *key_columns; /* the names of the columns in the partition keys of any of them */
	List *members;	   /* the positions, from 0, of the given tables that are among them */
} HashedTable;

/* A hash tree of the source, with its counterpart on the target. */
typedef struct HashTree
{
	TableInfo *source; /* the root */
	TableInfo *target; /* its root there; NULL if a copy has yet to create it */
	const HashedTable *on_source;
	bool complete; /* will the target have a partition for every remainder? */
	List *pairs;   /* the TablePair of each partition that is selected */
} HashTree;

extern List *hash_trees_describe_ancestors(Remote *remote, List *tables);
extern List *hash_trees_add_partitions(Remote *source, const NodeInfo *target, List *tables,
									   List *include, List *exclude);
extern TablePair *hash_tree_pair(Preflight *preflight, HashTree *tree);

#endif /* TANDEM_HASH_TREE_H */
