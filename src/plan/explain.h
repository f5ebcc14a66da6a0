/*-------------------------------------------------------------------------
 * explain.h
 *	  Describe a schedule to a person.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_EXPLAIN_H
#define TANDEM_EXPLAIN_H

#include "plan/plan.h"

/* Lines of text, for what plan_schedule() made of the tables. */
extern List *explain_schedule(const Schedule *schedule, List *tables, int with_history);

#endif /* TANDEM_EXPLAIN_H */
