/*-------------------------------------------------------------------------
 * preflight.h
 *	  What a job finds out about its two nodes before it writes anything.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PREFLIGHT_H
#define TANDEM_PREFLIGHT_H

#include "node/table.h"

typedef struct Finding
{
	bool is_error; /* else a warning */
	int sqlstate;
	const char *object;
	const char *problem;
	const char *hint;
} Finding;

/* A source table and the relation of the same name on the target. */
typedef struct TablePair
{
	TableInfo *source;
	TableInfo *target; /* NULL if there is none */
	bool resync;	   /* is a copy to compare and repair it, and not load it? */
	Finding *error;	   /* why it cannot be worked on, or NULL */

	struct HashTree *tree; /* set if its rows are in other partitions on the target */

	/* From a mapping. */
	char *target_schema; /* NULL for the source's name */
	char *target_name;
	List *named_key;
	List *left_out; /* the names of columns that neither description has */
} TablePair;

/* A foreign key that the rows which the target gets need not satisfy. */
typedef struct BrokenKey
{
	Oid constraint;
	char *table_name;
	char *problem;
} BrokenKey;

typedef struct Preflight
{
	Remote *source; /* holds the snapshot, and locks on the readable tables */
	Remote *target;
	bool writes; /* will the job write to the target? */
	char *snapshot;
	Selection *selection;
	List *pairs;	  /* a TablePair for each table of the selection */
	List *hash_trees; /* a HashTree for each that some pairs are in */
	List *findings;

	/* A job that only reads holds a snapshot of the target too. */
	char *target_snapshot;
	Selection *target_selection;

	/* Set if the target gets only a part of the source. */
	struct Routing *routing;
	List *broken_keys;
} Preflight;

/* Narrows the source's tables to what the target gets. */
extern void (*preflight_routing_hook)(Preflight *preflight);

extern Preflight *preflight_begin(const NodeInfo *source, const NodeInfo *target, List *include, List *exclude,
								  bool writes);
extern Preflight *preflight_begin_extended(const NodeInfo *source, const NodeInfo *target, List *include, List *exclude,
										   bool writes, const char *snapshot, bool lenient);
extern void preflight_pair_tables(Preflight *preflight);
extern void preflight_lock_tables(Preflight *preflight, bool on_target);
extern void preflight_check_target_privilege(Preflight *preflight, const char *privilege);
extern void preflight_check_repair_privileges(Preflight *preflight);
extern void preflight_require_temporary(Remote *remote, const char *purpose);

extern Finding *finding_make(int sqlstate, const char *object, const char *problem, const char *hint);
extern void preflight_add_error(Preflight *preflight, int sqlstate, const char *object, const char *problem, const char *hint);
extern void preflight_add_warning(Preflight *preflight, const char *object, const char *problem, const char *hint);
extern bool preflight_check_encoding(Preflight *preflight, const char *object, const char *text);
extern void preflight_add_pair_errors(Preflight *preflight);
extern void preflight_print_warnings(const Preflight *preflight);
extern void preflight_raise_if_errors(const Preflight *preflight);

extern List *pairs_tables(List *pairs, bool target);
extern List *pair_written_columns(const TablePair *pair);
extern bool pair_shares_key(const TablePair *pair);
extern bool pair_allows_binary(const TablePair *pair);
extern char *column_list_sql(List *columns);

#endif /* TANDEM_PREFLIGHT_H */
