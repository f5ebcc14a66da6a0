/*-------------------------------------------------------------------------
 * retry.h
 *	  Decide how a batch that has failed is tried again, and when to give up.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_RETRY_H
#define TANDEM_STREAM_WORKER_RETRY_H

#include "stream/worker/runtime.h"

/* How the changes of a source transaction are written. */
typedef enum ApplyMethod
{
	APPLY_IN_BATCH,
	APPLY_BY_ROW,
	APPLY_SKIP
} ApplyMethod;

/* What the policy says about the next batch. */
extern ApplyMethod retry_method_for(const Destination *destination, XLogRecPtr commit_lsn);
extern bool retry_may_share_batch(const Destination *destination, XLogRecPtr last_commit,
								  XLogRecPtr next_commit);
extern int64 retry_max_changes(const Destination *destination);

/* These update the policy when a batch or a session has ended. */
extern void retry_after_success(Destination *destination);
extern void retry_after_failure(Destination *destination, const Batch *batch, List *rules,
								const ApplyFailure *failure);
extern bool retry_after_error(Destination *destination, const ErrorData *error);
extern void retry_raise_failure(const Destination *destination, const Batch *batch,
								const ApplyFailure *failure, const char *detail)
	__attribute__((noreturn));

#endif /* TANDEM_STREAM_WORKER_RETRY_H */
