/*-------------------------------------------------------------------------
 * shape_keeper.h
 *	  Keep a destination's target in the shape that its changes need.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_SHAPE_KEEPER_H
#define TANDEM_STREAM_WORKER_SHAPE_KEEPER_H

#include "utils/hsearch.h"

#include "stream/worker/runtime.h"

/* It serves one session of a destination. */
typedef struct ShapeKeeper
{
	Destination *destination;
	Remote *target;
	ApplyProgress *progress;
	bool is_routed;
	bool is_current; /* has a routed one been compared with a look newer than its routing? */

	MemoryContext shapes_context;
	List *shapes;
	int64 shapes_look; /* the number of the last look before they were read */
	int64 checked_look;
	int64 checked_changes; /* runtime.look_changes when they were last found to agree */

	/* What translate.c knows of the ChangeTables that it has seen. */
	MemoryContext tables_context;
	HTAB *tables; /* KnownTable */
	struct KnownTable *last_table;

	/* The statement for an index that a change is waiting for, and the last that was tried. */
	char *wanted_index;
	char *tried_index;
} ShapeKeeper;

typedef enum ShapeVerdict
{
	SHAPE_FITS,		  /* the change can be applied, as it has been translated */
	SHAPE_NEEDS_PASS, /* call shape_keeper_pass_early(), and read the change again */
	SHAPE_IS_LOST	  /* the table's changes cannot be applied, so it needs a resync */
} ShapeVerdict;

/* shape_keeper.c */
extern ShapeKeeper *shape_keeper_create(Destination *destination, Remote *target,
										ApplyProgress *progress);
extern void shape_keeper_keep_current(ShapeKeeper *keeper);
extern bool shape_keeper_needs_pass(const ShapeKeeper *keeper, Oid table);
extern Oid shape_keeper_find_outdated(const ShapeKeeper *keeper);

/* No batch may have written anything.  If these return true, the caller must reset its tables. */
extern bool shape_keeper_between_batches(ShapeKeeper *keeper);
extern void shape_keeper_pass_early(ShapeKeeper *keeper, Oid table);
extern bool shape_keeper_after_refusal(ShapeKeeper *keeper, const Batch *batch, TransactionId xid,
									   const ApplyFailure *failure);

extern List *shape_keeper_loosened_tables(const ShapeKeeper *keeper, const Batch *batch,
										  const ApplyFailure *failure);

/* translate.c.  The tables must be reset before the first change. */
extern void shape_keeper_reset_tables(ShapeKeeper *keeper);
extern ShapeVerdict shape_keeper_translate(ShapeKeeper *keeper, const Change **change,
										   XLogRecPtr commit_lsn, Oid *table);

#endif /* TANDEM_STREAM_WORKER_SHAPE_KEEPER_H */
