/*-------------------------------------------------------------------------
 * withholding.h
 *	  What a stream does about tables that are withheld from its destinations.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMON_WITHHOLDING_H
#define TANDEM_STREAM_COMMON_WITHHOLDING_H

#include "route/route.h"
#include "stream/common/common.h"

extern List *withholding_filter_tables(const Routing *routing, List *names);
extern void withholding_excuse(Preflight *outcome, const char *stream_id, const char *target);
extern void withholding_approve(Remote *source, const char *stream_id, List *patterns);
extern void withholding_refuse_cutover(Remote *source, const NodeInfo *target, List *tables);
extern List *withholding_list_sent_tables(const char *source, const char *group);

#endif /* TANDEM_STREAM_COMMON_WITHHOLDING_H */
