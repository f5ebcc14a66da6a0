/*-------------------------------------------------------------------------
 * plan.h
 *	  Plan the work on a node's tables.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PLAN_H
#define TANDEM_PLAN_H

#include "node/table.h"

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

/* Remember how long a table took, for the calling role's later plans. */
extern void durations_save(const char *node, const char *table_name, double seconds);

#endif /* TANDEM_PLAN_H */
