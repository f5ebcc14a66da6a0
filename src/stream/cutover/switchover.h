/*-------------------------------------------------------------------------
 * switchover.h
 *	  What the files of tandem.switchover() share.
 *
 * At most one side ever takes writes.  The target is fenced first.  The source's
 * fence is closed in the "pause", and the target's is lifted only when the target
 * has all that the source has acknowledged.  That is the commit point: a failure
 * before it is undone, and after it we only go forward.
 *
 * All that takes time for each row is done before the pause, under load.  The pause
 * only makes sure that nothing has changed which that work relied on.
 *
 * The call runs in an autonomous transaction, and records each step in
 * tandem.switchover_state before it takes it.  To "settle" a switchover is to finish it or
 * to undo it, as that record says.  The call does so itself if it can.  Otherwise the
 * "settler" does, a background worker that outlasts the call and a crash.
 *
 *	switchover.c			the SQL function, and the steps before the pause
 *	switchover_checks.c		what is refused
 *	switchover_pooler.c		where the pooler must lead
 *	switchover_reverse.c	the stream that leads back
 *	switchover_pause.c		the steps from the pause up to the commit point
 *	switchover_settle.c		the steps from the commit point on, and those that undo
 *	switchover_failure.c	what the call does after an error
 *	switchover_settler.c	the settler, and the lock that it shares with the call
 *	switchover_catalog.c	the record
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_CUTOVER_SWITCHOVER_H
#define TANDEM_STREAM_CUTOVER_SWITCHOVER_H

#include "node/pgbouncer.h"
#include "stream/commands/commands.h"
#include "stream/cutover/internal.h"
#include "stream/fence/fence.h"
#include "stream/follow/follow.h"

/* The steps, in their order.  The last two take the place of those from STEP_OPENING on. */
typedef enum SwitchoverStep
{
	STEP_PREPARING, /* make the reverse stream, and the source's fence, open */
	STEP_PAUSING,	/* pause the pooler */
	STEP_CLOSING,	/* close the source's fence, and wait for the writers in flight */
	STEP_DRAINING,	/* catch up, check that nothing has changed, and set the sequences */
	STEP_RELOADING, /* stop the destination, and have the pooler lead to the target */
	STEP_OPENING,	/* lift the target's fence */
	STEP_RESUMING,	/* resume the pooler */
	STEP_FINISHING, /* put the reverse stream in the place of the destination */

	STEP_UNDOING, /* lift the source's fence, and resume the pooler */
	STEP_REMOVING /* remove what STEP_PREPARING has made */
} SwitchoverStep;

/* A row of tandem.switchover_state. */
typedef struct SwitchoverRecord
{
	const Stream *stream;
	const char *target;
	const char *target_token;
	const char *source_token;
	const char *pooler; /* a node's name, or NULL */
	const char *pooler_database;
	SwitchoverStep step;
	int64 reverse_id;		/* zero if there is no reverse stream */
	XLogRecPtr reverse_lsn; /* valid from STEP_OPENING on */
} SwitchoverRecord;

/* What no fence covers, and the argument "accept" can name. */
typedef enum Unfenced
{
	UNFENCED_LARGE_OBJECTS,
	UNFENCED_UNLOGGED_TABLES,
	UNFENCED_SUBSCRIPTIONS,
	NUM_UNFENCED
} Unfenced;

/* The definitions of a node at one moment. */
typedef struct DefinitionWatch
{
	Remote *node;
	const Stream *stream; /* its patterns select the tables that count */
	Look *look;
	List *tables; /* their sorted OIDs, with those of their parents */
} DefinitionWatch;

/* The state of one call of tandem.switchover(). */
typedef struct Switchover
{
	Cutover cutover;
	SwitchoverRecord record; /* it is stored from STEP_PREPARING on */
	bool reverse;
	int max_pause_ms;
	bool accepts[NUM_UNFENCED];

	/* What the reverse stream is to be.  Its patterns also select what is fenced on the target. */
	Stream way_back;

	/* These are set if there is a pooler. */
	ServerAddress *source_address;
	ServerAddress *target_address;
	Remote *console;

	/* What was prepared, and must still be so in the pause. */
	CatchUp *catch_up;
	DefinitionWatch source_definitions;
	DefinitionWatch target_definitions;
	List *published;	  /* the stream's TableStates */
	char *extension_rows; /* a digest of the rows in the tables of extensions */
	List *sequences;	  /* from sequences_list() */

	TimestampTz paused_at;
	TimestampTz resumed_at; /* zero until the application runs on the target */
	const char *awaited;	/* a sentence that says what the pause is waiting for */
	bool has_expired;		/* has the pause been ended by max_pause? */
} Switchover;

/* One attempt to settle a switchover.  The caller sets the first fields, and zeroes the rest. */
typedef struct Settlement
{
	SwitchoverRecord *record;
	bool is_late;	/* may somebody have settled it by hand since the step was recorded? */
	Remote *source; /* these three are opened when they are needed, unless they are given */
	Remote *target;
	Remote *console;

	TimestampTz resumed_at; /* when this attempt let the application go on, or zero */
} Settlement;

/* switchover_checks.c */
extern const char *const unfenced_words[];

extern void switchover_check(Switchover *switchover);
extern void switchover_check_unfenced(Switchover *switchover);
extern void switchover_check_source_is_live(Switchover *switchover);
extern void switchover_warn_of_other_tables(Switchover *switchover);
extern void switchover_check_nothing_skipped(Switchover *switchover);
extern char *switchover_digest_extension_rows(Switchover *switchover);
extern Fence switchover_source_fence(const Switchover *switchover);
extern Fence switchover_target_fence(const Switchover *switchover);

/* switchover_pooler.c */
extern void switchover_check_pooler(Switchover *switchover);
extern void switchover_redirect_pooler(Switchover *switchover);
extern char *switchover_describe_pooler(const SwitchoverRecord *record, const ServerAddress *source,
										const ServerAddress *target);

/* switchover_reverse.c */
extern void reverse_define(Switchover *switchover);
extern void reverse_check(Switchover *switchover);
extern void reverse_create(Switchover *switchover);
extern void reverse_prepare(Switchover *switchover);
extern void reverse_start(const SwitchoverRecord *record, Remote *source);
extern void reverse_drop(const SwitchoverRecord *record);

/* switchover_pause.c */
extern DefinitionWatch definitions_watch(Remote *node, const Stream *stream);
extern void switchover_pause(Switchover *switchover);

/* switchover_settle.c */
extern ErrorData *switchover_try_to_settle(Settlement *settlement);

/* switchover_failure.c */
extern void switchover_give_up_early(Switchover *switchover, ErrorData *error, bool was_fenced);
extern void switchover_recover(Switchover *switchover, ErrorData *error);

/* switchover_settler.c */
extern void switchover_lock(const Stream *stream);
extern void switchover_require_worker_slots(int needed);
extern void switchover_launch_settler(const Stream *stream);

/* switchover_catalog.c */
extern void switchover_insert(SwitchoverRecord *record);
extern bool switchover_read(const Stream *stream, SwitchoverRecord *record);
extern bool switchover_begin_step(SwitchoverRecord *record, SwitchoverStep step);
extern void switchover_set_reverse_id(SwitchoverRecord *record, int64 id);
extern void switchover_set_error(const SwitchoverRecord *record, const ErrorData *error);
extern void switchover_delete(const SwitchoverRecord *record);
extern int64 destination_count_exceptions(int64 destination_id);

#endif /* TANDEM_STREAM_CUTOVER_SWITCHOVER_H */
