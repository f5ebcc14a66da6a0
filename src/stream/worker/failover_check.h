/*-------------------------------------------------------------------------
 * failover_check.h
 *	  Decide whether a destination can go on after a failover of the source.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_FAILOVER_CHECK_H
#define TANDEM_STREAM_WORKER_FAILOVER_CHECK_H

#include "stream/worker/runtime.h"

extern char *failover_describe_loss(XLogRecPtr fork);
extern void failover_check(Destination *destination, Remote *target);

#endif /* TANDEM_STREAM_WORKER_FAILOVER_CHECK_H */
