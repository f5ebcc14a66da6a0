/*-------------------------------------------------------------------------
 * apply_loop.h
 *	  A destination's batch, as apply_loop.c reads it and retry.c judges it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_APPLY_LOOP_H
#define TANDEM_STREAM_WORKER_APPLY_LOOP_H

#include "route/route.h"
#include "stream/worker/runtime.h"

/* A batch keeps its tables locked on the target, so it takes no further transaction once it has this many. */
#define BATCH_TABLES 200

/* Where the cursor is among the transactions. */
typedef struct Place
{
	ApplyPosition position; /* all before this is read */
	bool inside;			/* a transaction, which is: */
	Transaction transaction;
	int64 ordinal; /* how many of its changes are read */
} Place;

typedef struct Feed
{
	Destination *destination;
	Cursor *cursor;
	Pacing *pacing;
	Remote *target;
	Applier *applier;
	ChangeRouter *router; /* NULL if the target gets all */
	bool as_replica;	  /* so that the target's foreign keys do not act */
	List *rules;
	MemoryContext chunk_context;
	TimestampTz described_at;
	TimestampTz written_at;

	Place place;
	Place start; /* of the batch */

	/* The batch. */
	int64 changes; /* that concern the target */
	uint64 first_offset;
	int ntables;
	Oid tables[BATCH_TABLES]; /* the first that they are of */
	bool wrote;
	bool skipped;	 /* has it put anything into the exceptions? */
	bool rewindable; /* is its start still in the log? */
	List *chunk;
	uint64 chunk_offset;
} Feed;

/* retry.c */
extern List *pace_load_rules(const Destination *destination);
extern int64 pace_batch_limit(const Feed *feed);
extern void pace_after_success(Feed *feed);
extern void pace_after_failure(Feed *feed, const ApplyFailure *failure);
extern void pace_raise_failure(const Feed *feed, const ApplyFailure *failure, const char *detail);

#endif /* TANDEM_STREAM_WORKER_APPLY_LOOP_H */
