/*-------------------------------------------------------------------------
 * shape_keeper.h
 *	  Keep a destination's target in the shape that its changes need.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_SHAPE_KEEPER_H
#define TANDEM_STREAM_WORKER_SHAPE_KEEPER_H

#include "stream/worker/runtime.h"

/* It serves one session of a destination. */
typedef struct ShapeKeeper ShapeKeeper;

typedef enum ShapeVerdict
{
	SHAPE_FITS,		  /* the change can be applied, as it has been translated */
	SHAPE_NEEDS_PASS, /* call shape_keeper_pass_early(), and read the change again */
	SHAPE_IS_LOST	  /* the table's changes cannot be applied, so it needs a resync */
} ShapeVerdict;

extern ShapeKeeper *shape_keeper_create(Destination *destination, Remote *target,
										ApplyProgress *progress);
extern void shape_keeper_keep_current(ShapeKeeper *keeper);
extern void shape_keeper_reset_tables(ShapeKeeper *keeper);
extern ShapeVerdict shape_keeper_translate(ShapeKeeper *keeper, const Change **change,
										   XLogRecPtr commit_lsn, Oid *table);

/* No batch may have written anything.  If these return true, the caller must reset its tables. */
extern bool shape_keeper_between_batches(ShapeKeeper *keeper);
extern void shape_keeper_pass_early(ShapeKeeper *keeper, Oid table);
extern bool shape_keeper_after_refusal(ShapeKeeper *keeper, const Batch *batch, TransactionId xid,
									   const ApplyFailure *failure);

extern List *shape_keeper_loosened_tables(const ShapeKeeper *keeper, const Batch *batch,
										  const ApplyFailure *failure);

#endif /* TANDEM_STREAM_WORKER_SHAPE_KEEPER_H */
