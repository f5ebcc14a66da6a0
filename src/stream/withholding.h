/*-------------------------------------------------------------------------
 * withholding.h
 *	  What a stream does about tables that are withheld from its destinations.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_WITHHOLDING_H
#define TANDEM_WITHHOLDING_H

#include "route/withheld.h"
#include "stream/stream.h"

extern List *withheld_tables(const Routing *routing, List *names);
extern void withholding_excuse(Preflight *outcome, const char *stream_id, const char *target);
extern void withholding_approve(Remote *source, const char *stream_id, List *patterns);
extern void withholding_refuse_cutover(Remote *source, const NodeInfo *target, List *tables);
extern List *withholding_history(const char *source, const char *group);

#endif /* TANDEM_WITHHOLDING_H */
