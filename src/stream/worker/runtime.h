/*-------------------------------------------------------------------------
 * runtime.h
 *	  What the fibers of a stream's worker share.
 *
 * One process runs a whole stream.  It has a fiber for each capture, which reads a
 * slot into a log; one for each destination, which applies from that log; one that
 * looks after the source; one that has new tables loaded; one that splits and
 * merges; and the first, which follows the store and reports to it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_RUNTIME_H
#define TANDEM_STREAM_WORKER_RUNTIME_H

#include "route/route.h"
#include "stream/worker/queue.h"
#include "stream/common/common.h"
#include "stream/job/job.h"

typedef struct Capture
{
	char *id;
	char *slot;
	bool is_clone;
	Fiber *fiber;
	bool retired; /* its fiber is to end, and free it */

	Log *log;			  /* NULL while it is not reading */
	XLogRecPtr confirmed; /* the slot's, as far as we know; invalid until it was seen */
	XLogRecPtr confirm;	  /* what it may be moved on to */
	bool restart;		  /* somebody needs what the log no longer has */
	bool held;			  /* its slot is to stay, so that a destination can pass it and merge */
	bool in_doubt;		  /* it failed while reading, so to be connected does not clear its error */
	bool has_large_buffers;
} Capture;

/* How the next changes are to be applied, after a failure.  It outlasts a session. */
typedef struct Pacing
{
	int64 limit;			   /* changes to a batch; zero for the setting */
	int successes;			   /* since it was lowered */
	XLogRecPtr single_through; /* transactions up to this commit go one by one */
	XLogRecPtr careful_commit; /* this one goes a change at a time */
	XLogRecPtr skipped_commit; /* this one is skipped ... */
	int skipped_sqlstate;	   /* ... for this reason */
	char skipped_message[1024];
	XLogRecPtr retried_commit;
	int retries;

	/* The batch in hand, for when an error ends it. */
	int transactions;
	XLogRecPtr last_commit;
} Pacing;

/* What a call has asked for. */
typedef enum Move
{
	MOVE_NONE,
	MOVE_SPLIT,
	MOVE_MERGE
} Move;

/* What the balancer remembers of a destination.  A time is zero while its condition does not hold. */
typedef struct Balance
{
	TimestampTz halted_since;
	TimestampTz holding_since; /* the others back */
	TimestampTz near_since;	   /* them */
	TimestampTz stalled_since;
	bool over_limit; /* does it hold more than max_retained? */
	uint64 sign;	 /* changes with any progress */
	TimestampTz merged_at;
	TimestampTz retry_at; /* no automatic split before this */
	int relapses;		  /* merges in a row that did not last */
	bool by_hand;		  /* was it split off by a call? */
} Balance;

typedef struct Destination
{
	char *id;
	char *target;
	char *token;
	Fiber *fiber;
	bool retired;  /* its fiber is to end, and free it */
	bool restarts; /* it was interrupted, and has yet to notice */

	/* From the store. */
	Capture *capture;
	CachedState cached;
	bool use_sets;
	int64 max_changes;
	int64 max_bytes;
	bool split_transactions;
	bool gated;
	XLogRecPtr gate; /* invalid: nothing may pass */
	char gate_snapshot[NAMEDATALEN];
	int64 job_id;
	Move request;
	bool waits_to_split;
	int64 merge_within_ms; /* negative for the stream's */
	bool resyncs_itself;
	char routing_version[NAMEDATALEN];

	XLogRecPtr position;		/* flushed on the target; invalid if it has none */
	XLogRecPtr wanted;			/* it is waiting for a log that has all from here */
	ApplyPosition reached;		/* nothing between its position and this concerns it ... */
	XLogRecPtr reached_from;	/* ... provided that position is this */
	TimestampTz source_started; /* the run of the source that its position is known to hold for */
	Cursor cursor;
	Pacing pacing;
	Balance balance;
	bool is_away;		   /* it is being loaded past max_retained, and its target has not answered */
	bool is_back;		   /* it resyncs itself, and its target has answered */
	ApplyProgress *ledger; /* NULL without a session */
	MemoryContext ledger_context;
	TimestampTz behind_since; /* zero if it has applied all that it was given */
	bool position_wanted;	  /* somebody is waiting for it to be written */
	bool failed_to_apply;	  /* then it is retrying until a batch gets through, and not just a connection */
	bool was_blocked;		  /* does its error say that it waits for a lock? */

	/* What the store has. */
	bool has_news; /* in its ledger, though its position has not moved */
	XLogRecPtr reported_position;
	TimestampTz reported_behind_since;
} Destination;

typedef struct Runtime
{
	Stream *stream; /* replaced on each look at the store, so not to be kept over a wait */
	char *stream_id;
	SharedRemote *source;
	List *captures;
	List *destinations;
	Fiber *control;
	Fiber *lookout;
	Fiber *loader;
	Fiber *balancer;
	TimestampTz hurry_until; /* somebody is waiting for positions to be reported */
	List *published;		 /* Member; likewise not to be kept */
	XLogRecPtr source_lsn;
	TimestampTz source_started; /* as a capture last saw it */
	int retiring;				/* destinations that were dropped, and have yet to leave their targets */
} Runtime;

extern Runtime runtime;

/* main.c */
extern ErrorData *run_guarded(void (*function)(void *arg), void *arg, bool *interrupted);
extern void follow_destinations(void);
extern void rest(long milliseconds);
extern long next_delay(long delay);

/* startup.c */
extern bool startup_claim_stream(const char *id);

/* capture.c */
extern void capture_main(void *arg);

/* destination.c */
extern void destination_main(void *arg);
extern bool destination_may_apply(const Destination *destination);
extern XLogRecPtr destination_claim(const Destination *destination);
extern void destination_note_event(Destination *destination, DestinationEvent event, const StateCause *cause);
extern void destination_lose_place(Destination *destination, const char *why);
extern void destination_raise_lost(Destination *destination, const char *why) __attribute__((noreturn));
extern void destination_restart(Destination *destination);
extern void destinations_note_epoch(const ChangeTable *table, Oid epoch);
extern void destination_report(Destination *destination);
extern void destination_note_blockers(const Remote *remote, const char *who, List *local_pids);

/* apply_loop.c */
extern void feed_destination(Destination *destination, Remote *target, Routing *routing);

/* restore_check.c */
#define SOURCE_PUT_BACK "The source was put back to an earlier state"

extern bool witness_is_heard(const Destination *destination);
extern XLogRecPtr witness_needs_from(const Destination *destination, const ApplyPosition *position);
extern void witness_provide(const ApplyPosition *position);
extern void witness_tend(Destination *destination);
extern bool witness_hear(Destination *destination, const ApplyPosition *position, XLogRecPtr from);

/* exception_catalog.c */
extern void exception_save(const char *destination_id, XLogRecPtr commit_lsn, int64 ordinal, const Change *change,
						   const char *table_name, const TableInfo *target, const ApplyFailure *why);
extern void exceptions_forget_uncommitted(const char *destination_id, ApplyPosition position);

/* balancer.c */
extern void balancer_main(void *arg);

/* buffers.c */
extern void buffers_tend(void);

/* catalog_watcher.c */
extern void lookout_main(void *arg);

/* loader.c */
extern void loader_main(void *arg);

#endif /* TANDEM_STREAM_WORKER_RUNTIME_H */
