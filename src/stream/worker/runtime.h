/*-------------------------------------------------------------------------
 * runtime.h
 *	  The data that the fibers of a stream's worker share.
 *
 * A fiber is never preempted, so none of this needs a lock.  But during any wait,
 * the other fibers can drop a destination or a capture.  Only its own fiber may
 * keep a pointer to one across a wait; the others keep its id.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_RUNTIME_H
#define TANDEM_STREAM_WORKER_RUNTIME_H

#include "stream/follow/follow.h"
#include "stream/worker/queue.h"

/* One replication slot of the stream, and its reader. */
typedef struct Capture
{
	int64 id;
	char *slot;
	bool is_clone; /* else it is the stream's first capture */
	Fiber *fiber;  /* NULL until the control fiber has started it */
	bool dropped;  /* its fiber is to end, and to free this struct */

	ChangeQueue *queue;			/* NULL while it is not reading */
	XLogRecPtr confirmed_flush; /* the slot's, as far as we know; invalid until we have seen it */
	XLogRecPtr may_confirm;		/* how far the slot may be advanced */
	bool hold_slot;				/* do not advance it, so that a destination can pass it and merge */
	bool must_reconnect;		/* for instance to read again what the queue no longer has */
	bool failed_while_reading;	/* then a new connection is not enough to clear its error */
	bool has_large_buffers;		/* see buffers.c */

	/* Nor is the slot advanced while standbys may still need it to synchronize its latest clone. */
	int64 held_for_clone;
	TimestampTz held_until;
} Capture;

/*
 * How a destination is to apply the next transactions, after failures; see retry.c.  Transactions
 * are known by their commit LSNs.  It outlasts a session, unless that is restarted on purpose.
 */
typedef struct RetryPolicy
{
	int64 max_changes;		   /* a lowered limit on a batch, or zero */
	int successes;			   /* batches since that was last changed */
	XLogRecPtr single_through; /* the transactions up to this one get a batch each */
	XLogRecPtr end_before;	   /* this one begins a batch, since it needs an in-order pass */
	XLogRecPtr by_row_commit;  /* this one goes by row apply */
	XLogRecPtr skip_commit;	   /* this one is skipped ... */
	int skip_sqlstate;		   /* ... for this reason */
	char skip_message[1024];
	XLogRecPtr retried_commit; /* a rule has had this one tried again ... */
	int retries;			   /* ... so many times */
} RetryPolicy;

/* What tandem.split() or tandem.merge() has asked for. */
typedef enum MoveRequest
{
	MOVE_NONE,
	MOVE_SPLIT,
	MOVE_MERGE
} MoveRequest;

/* What the balancer remembers of a destination. */
typedef struct BalancerState
{
	/* Since when a condition has held, or zero if it does not. */
	TimestampTz halted_since;
	TimestampTz blocking_since; /* it keeps the queue full */
	TimestampTz near_since;		/* it is within merge_within of the others */
	TimestampTz stalled_since;	/* it makes no progress */

	uint64 progress_mark;	/* any progress changes this */
	bool over_max_retained; /* does it retain more WAL than that? */
	TimestampTz merged_at;
	TimestampTz retry_at; /* no automatic split is attempted before this */
	int failed_merges;	  /* how many merges in a row were soon followed by a split */
	bool split_by_user;
} BalancerState;

/* How far a destination has followed the source's schema; see stream/follow/follow.h. */
typedef struct FollowState
{
	List *shapes;		   /* its session's, or NIL; not to be kept across a wait */
	XLogRecPtr shapes_lsn; /* the target has all shapes from before this */
	XLogRecPtr owed_since; /* if valid, it lacks other definitions from here on */

	/* A look that calls for an in-order pass, once the destination is at pending_lsn. */
	Look *pending;
	XLogRecPtr pending_lsn;
	bool pending_is_passed; /* has that pass been made? */
	TimestampTz retry_at;	/* when a look that shows nothing new calls for another */
	long retry_delay;

	/* Its fiber for the background; see background.c. */
	Fiber *background;		 /* NULL while it has none */
	Oid slow_relation;		 /* the target's relation that the fiber keeps locked, if any */
	int slow_pid;			 /* and then the target's process, which may lock others too */
	bool target_was_altered; /* are the session's descriptions of tables out of date? */
	bool has_replica_role;	 /* has the session? */
	TimestampTz background_due;
	long background_delay;
	XLogRecPtr background_position; /* the destination's, when the last fiber began */
	TimestampTz expired_at;			/* when it last looked for expired tables ... */
	int64 expired_keep_ms;			/* ... and under which keep_dropped */

	/* What the catalog was last told. */
	XLogRecPtr reported_shapes_lsn;
	XLogRecPtr reported_definitions_lsn;
} FollowState;

typedef struct Destination
{
	int64 id;
	char *target;
	char *token;
	Fiber *fiber;		  /* NULL until the control fiber has started it */
	bool dropped;		  /* its fiber is to end, and to free this struct */
	bool was_restarted;	  /* was its last session ended on purpose?  The next is due at once. */
	bool restart_pending; /* its session is to end, and its fiber has yet to notice */

	/* Its row in the catalog, as refresh.c last read it. */
	CachedState cached; /* only destination_transition() changes the state besides */
	Capture *capture;
	bool use_sets;
	int64 max_changes;
	int64 max_bytes;
	bool split_transactions;
	int64 job_id; /* the job that is loading its tables, or zero */
	char routing_version[NAMEDATALEN];
	MoveRequest request;
	bool waits_to_split;   /* does its row say why it could not be split off? */
	int64 merge_within_ms; /* negative for the stream's setting */
	bool resyncs_itself;   /* is it resynced without a call, once its target answers? */

	/*
	 * A job can hold the destination at its snapshot of the source; see stream/job/align.c.  Then
	 * nothing that commits from stop_lsn on is applied, and nothing at all while that is invalid.
	 */
	bool has_stop_lsn;
	XLogRecPtr stop_lsn;
	char stop_snapshot[NAMEDATALEN]; /* that snapshot, for the routers to read under */

	/* How far it has got. */
	XLogRecPtr position;			 /* as flushed on the target; invalid if it has none */
	ApplyPosition read_position;	 /* no change between its position and this concerns it ... */
	XLogRecPtr read_position_base;	 /* ... as long as its position is still this */
	TimestampTz verified_start_time; /* the run of the source that its position holds for */
	TimestampTz behind_since;		 /* zero if it has applied all that has arrived */
	QueueCursor cursor;
	XLogRecPtr awaited_lsn; /* it is waiting for a queue that has everything from here */
	bool flush_position;	/* somebody is waiting for its position to be written */

	/* An end of the source's WAL that it has yet to be seen to reach; see lag_check_source(). */
	XLogRecPtr goal_lsn;
	TimestampTz goal_set_at;
	TimestampTz overdue_since; /* zero if it reaches its goals promptly */

	/* Its session.  These outlast the session's memory, so that they survive its error. */
	MemoryContext fiber_context;
	ApplyProgress *progress; /* NULL without a session */
	Batch *batch;			 /* the one that it is working on, or NULL */

	RetryPolicy retry;
	bool failed_to_apply; /* if so, it has recovered only once a batch commits */
	bool shows_error;	  /* has its row an error that the next batch to commit will clear? */

	/* While it has no session; see wait_while_halted(). */
	bool target_is_away; /* it is being loaded past max_retained, and its target does not answer */
	bool target_is_back; /* it resyncs itself, and its target has answered */

	BalancerState balancer;
	FollowState follow;

	/* What the catalog was last told. */
	XLogRecPtr reported_position;
	TimestampTz reported_behind_since;
	bool must_report; /* is there more to tell, although those two have not changed? */
} Destination;

typedef struct Runtime
{
	int64 stream_id;
	Stream *stream;		  /* replaced at each turn of control, so not to be kept across a wait */
	SharedRemote *source; /* for short queries, by any fiber */

	List *captures;
	List *destinations;
	List *new_captures; /* these two lists have those that have no fiber yet */
	List *new_destinations;
	int ndropping; /* destinations that were dropped, and may still have a session */

	Fiber *control;
	Fiber *catalog_watcher;
	Fiber *loader;
	Fiber *balancer;
	TimestampTz hurry_until; /* until then, somebody is waiting to hear of positions */

	/* What was last seen of the source. */
	List *published;	/* a TableState for each published table; not to be kept across a wait */
	Look *look;			/* the latest, or NULL; likewise */
	int64 look_number;	/* how many looks there have been */
	int64 look_changes; /* how often a look, or the stream's settings, have changed */
	bool look_is_wanted;
	XLogRecPtr source_lsn;
	TimestampTz source_start_time;
	bool awaits_standby; /* does it send nothing, because one of its standbys is absent? */
} Runtime;

extern Runtime runtime;

/* Since when has a destination been behind the source?  Returns zero if it is not. */
static inline TimestampTz
destination_behind_since(const Destination *destination)
{
	return destination->behind_since != 0 ? destination->behind_since : destination->overdue_since;
}

/* runtime.c */
extern bool runtime_store_text(char **field, const char *text);
extern Capture *runtime_first_capture(void);
extern Capture *runtime_find_capture(int64 id);
extern Destination *runtime_find_destination(int64 id);
extern List *runtime_destinations_of(const Capture *capture);
extern ErrorData *run_guarded(void (*function)(void *arg), void *arg, bool *interrupted);
extern void sleep_guarded(long milliseconds);
extern long next_retry_delay(long delay);
extern long next_schema_retry_delay(long delay);
extern StateCause cause_from_error(const ErrorData *error);

/* destination.c */
#define SOURCE_WAS_RESTORED "The source was put back to an earlier state"

extern bool destination_may_apply(const Destination *destination);
extern bool destination_has_session(const Destination *destination);
extern bool destination_is_verified(const Destination *destination);
extern XLogRecPtr destination_oldest_needed_lsn(const Destination *destination);
extern char *destination_log_name(const Destination *destination);
extern void destination_report_progress(Destination *destination);
extern void destination_report_event(Destination *destination, DestinationEvent event,
									 const StateCause *cause);
extern void destination_restart(Destination *destination);
extern void destination_end_session(Destination *destination, const char *reason)
	__attribute__((noreturn));
extern void destination_forget_lsns(Destination *destination, const char *reason);
extern void destination_lose_position(Destination *destination, const char *reason);
extern void destination_raise_position_lost(Destination *destination, const char *reason)
	__attribute__((noreturn));

/* looks.c */
extern void runtime_take_look(void);
extern void runtime_await_look(TransactionId xid);
extern void runtime_request_look(void);
extern void runtime_hurry_schema_changes(void);
extern void destination_hurry_background(Destination *destination);

/* refresh.c */
extern void runtime_refresh(void);

#endif /* TANDEM_STREAM_WORKER_RUNTIME_H */
