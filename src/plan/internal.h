/*-------------------------------------------------------------------------
 * internal.h
 *	  Declarations that are private to src/plan.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PLAN_INTERNAL_H
#define TANDEM_PLAN_INTERNAL_H

#include "plan/plan.h"
#include "plan/schedule.h"

/* catalog.c */
extern double *durations_load(const char *node, List *tables);
extern List *boundaries_read_columns(const char *node, const TableInfo *table, int *wanted);
extern List *boundaries_read_keys(const char *node, const KeyOrder *order);

/* explain.c */
extern List *explain_schedule(const Schedule *schedule, List *tables, int with_history);

/* key_order.c */
extern char *key_order_names_text(const KeyOrder *order);
extern char *key_array_text(const KeyOrder *order, char *const *key);

/* plan.c */
extern Schedule *plan_schedule(List *tables, const PlanOptions *options, int *with_history);
extern char *piece_predicate(const Piece *piece, const TableInfo *table,
							 const PlanOptions *options);

#endif /* TANDEM_PLAN_INTERNAL_H */
