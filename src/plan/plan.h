/*-------------------------------------------------------------------------
 * plan.h
 *	  Plan the work on a node's tables.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PLAN_H
#define TANDEM_PLAN_H

#include "node/table.h"
#include "plan/schedule.h"

/* A whole table, or a range of its pages. */
typedef struct TablePiece
{
	int table;		 /* position in the list that was planned */
	int bucket;		 /* from 1; an idle worker takes the next bucket */
	int segment;	 /* from 1 */
	int segments;	 /* how many pieces its table has */
	double share;	 /* its part of the table's rows, between 0 and 1 */
	char *predicate; /* on ctid; NULL for a whole table */
} TablePiece;

typedef struct PlanOptions
{
	int workers;
	bool build_indexes;		  /* does each table's work include its indexes? */
	const char *history_node; /* whose measured durations replace sizes, or NULL */
} PlanOptions;

/*
 * The pieces of measured tables, in bucket order.  A table's predicates are
 * disjoint and cover every possible ctid.
 */
extern List *plan_tables(List *tables, const PlanOptions *options);

/* The same in two steps, for callers that want the simulated run as well. */
extern Schedule *plan_schedule(List *tables, const PlanOptions *options, int *with_history);
extern char *piece_predicate(const Piece *piece, const TableInfo *table);

/*
 * Remember how long a table took, for the calling role's later plans: the time
 * of all workers on its rows and indexes, added up.  It waits for nobody.
 */
extern void durations_save(const char *node, const char *table_name, double seconds);

/* The seconds for each table of a list; negative where none are known. */
extern double *durations_load(const char *node, List *tables);

#include "plan/boundaries.h"

#endif /* TANDEM_PLAN_H */
