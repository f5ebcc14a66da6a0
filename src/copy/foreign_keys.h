/*-------------------------------------------------------------------------
 * foreign_keys.h
 *	  Find the target's foreign keys that a load may break.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_FOREIGN_KEYS_H
#define TANDEM_COPY_FOREIGN_KEYS_H

#include "node/preflight.h"

/* The OIDs of the tables that hold the rows of table "w.oid": itself, or its leaf partitions. */
#define LEAVES_SQL                                        \
	"SELECT w.oid WHERE pg_partition_root(w.oid) IS NULL" \
	" UNION ALL SELECT relid FROM pg_partition_tree(w.oid) WHERE isleaf"

/* A foreign key of the target that need not hold after the load. */
typedef struct KeyAtRisk
{
	Oid oid;
	char *table;	  /* the name of the referencing table */
	char *referenced; /* the name of the referenced table */
	char *label;	  /* names the key, its table and the node, for messages */
	bool readable;	  /* may the role read both tables in full, to verify it? */
	bool alterable;	  /* may the role make it NOT VALID? */
} KeyAtRisk;

extern List *foreign_keys_at_risk(Preflight *preflight, bool deletes);

#endif /* TANDEM_COPY_FOREIGN_KEYS_H */
