/*-------------------------------------------------------------------------
 * preflight.h
 *	  What a job finds out about its two nodes before it writes anything.
 *
 * A preflight connects to the source and the target, takes a snapshot, and pairs each selected
 * table with its counterpart.  Each kind of job then adds its own checks.  Problems are
 * collected as findings and not raised at once, so that the user learns of all of them
 * together.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PREFLIGHT_H
#define TANDEM_PREFLIGHT_H

#include "node/table.h"

/* A problem that a check has found.  It becomes an error or a warning, or a row of preflight(). */
typedef struct Finding
{
	bool is_error; /* else a warning */
	int sqlstate;
	const char *object;	 /* the name of what it is about */
	const char *problem; /* the primary message */
	const char *hint;	 /* or NULL */
} Finding;

/* A source table, and the relation on the target that has its name or that it is mapped to. */
typedef struct TablePair
{
	TableInfo *source;
	TableInfo *target; /* NULL if there is none */
	bool resync;	   /* is a copy to compare and repair it, instead of loading it? */
	Finding *error;	   /* why it cannot be worked on, or NULL */

	struct HashTree *tree; /* set if its rows are in other partitions on the target */

	/* These come from the table's mapping, if it has one. */
	char *target_schema; /* these two are NULL if it keeps the source's name */
	char *target_name;
	List *named_key; /* the names of the columns to use as its key, or NIL */
	List *left_out;	 /* the names of columns that are removed from both descriptions */
} TablePair;

/* A foreign key that the target's rows may violate, because it gets only a part of the source. */
typedef struct BrokenKey
{
	Oid constraint; /* on the source */
	char *table_name;
	char *problem; /* a message that says why */
} BrokenKey;

/* A job's two connections, and all that has been found out through them. */
typedef struct Preflight
{
	Remote *source; /* holds the snapshot, and locks on the readable tables */
	Remote *target;
	bool writes;		  /* will the job write to the target? */
	char *snapshot;		  /* the name of the source's snapshot */
	Selection *selection; /* on the source */
	List *pairs;		  /* a TablePair for each table of the selection */
	List *hash_trees;	  /* the HashTree of each pair that is in one, without repeats */
	List *findings;		  /* Finding; a pair's error is not in here until somebody adds it */

	/* A job that only reads holds a snapshot of the target too. */
	char *target_snapshot;
	Selection *target_selection;

	/* These are set if the target gets only a part of the source. */
	struct Routing *routing;
	List *broken_keys; /* BrokenKey */
} Preflight;

/*
 * This applies the target's routers and mappings to the pairs, before their targets are looked
 * up.
 */
extern void (*preflight_routing_hook)(Preflight *preflight);

/* preflight.c */
extern Preflight *preflight_begin(const NodeInfo *source, const NodeInfo *target, List *include,
								  List *exclude, bool writes);
extern Preflight *preflight_begin_extended(const NodeInfo *source, const NodeInfo *target,
										   List *include, List *exclude, bool writes,
										   const char *snapshot, bool missing_ok);
extern void preflight_refuse_same_database(Preflight *preflight);
extern void preflight_refuse_read_only_target(Preflight *preflight);
extern void preflight_pair_tables(Preflight *preflight);
extern bool preflight_check_encoding(Preflight *preflight, const char *object, const char *text);

/* preflight_access.c */
extern void preflight_check_target_privilege(Preflight *preflight, const char *privilege);
extern void preflight_check_repair_privileges(Preflight *preflight);
extern void preflight_require_temporary(Remote *remote, const char *purpose);

/* findings.c */
extern Finding *finding_make(int sqlstate, const char *object, const char *problem,
							 const char *hint);
extern void preflight_add_error(Preflight *preflight, int sqlstate, const char *object,
								const char *problem, const char *hint);
extern void preflight_add_warning(Preflight *preflight, const char *object, const char *problem,
								  const char *hint);
extern void preflight_add_pair_errors(Preflight *preflight);
extern void preflight_print_warnings(const Preflight *preflight);
extern void preflight_raise_if_errors(const Preflight *preflight);

/* table_pair.c */
extern List *pairs_tables(List *pairs, bool target);
extern List *pair_written_columns(const TablePair *pair);
extern bool pair_shares_key(const TablePair *pair);
extern bool pair_allows_binary(const TablePair *pair);

#endif /* TANDEM_PREFLIGHT_H */
