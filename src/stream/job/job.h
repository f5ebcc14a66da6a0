/*-------------------------------------------------------------------------
 * job.h
 *	  Give a destination's tables the columns that are no longer withheld from it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_JOB_JOB_H
#define TANDEM_STREAM_JOB_JOB_H

#include "route/route.h"

extern List *approved_columns_find_tables(const Routing *routing, Remote *source, List *names);
extern void approved_columns_add(const Routing *routing, List *tables);

#endif /* TANDEM_STREAM_JOB_JOB_H */
