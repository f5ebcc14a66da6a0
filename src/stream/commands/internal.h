/*-------------------------------------------------------------------------
 * internal.h
 *	  What the files of stream/commands share with each other only.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMANDS_INTERNAL_H
#define TANDEM_STREAM_COMMANDS_INTERNAL_H

#include "datatype/timestamp.h"

#include "stream/commands/commands.h"
#include "stream/follow/follow.h"

/* A numeric or boolean setting that a command was not given, and so leaves as it is. */
#define NOT_GIVEN (-1)

/* The settings of create_stream() and alter_stream().  Any field may be NOT_GIVEN, or NULL. */
typedef struct StreamSettings
{
	int64 split_after_ms; /* for these three, zero means off */
	int64 merge_within_ms;
	int64 max_retained;
	int full_identity; /* a boolean */
	const char *ddl;
	int64 keep_dropped_ms;
	int trust_owners; /* a boolean */
} StreamSettings;

/* The settings of set_batching().  Any field may be NOT_GIVEN, or NULL. */
typedef struct BatchSettings
{
	const char *mode;
	int64 max_changes;
	int64 max_bytes;
	int split_transactions; /* a boolean */
} BatchSettings;

/* A table of the source that a rule is for, together with all tables below it. */
typedef struct RuleTable
{
	Oid oid;
	char *schema;
	char *name;
	int depth; /* one more than the number of its ancestors; the deeper table's rule wins */
} RuleTable;

/* The rules that one command sets: one for each combination of a table and an event. */
typedef struct RuleSet
{
	int64 stream_id;
	int64 destination_id; /* zero for all destinations */
	bool all_tables;
	List *tables;	 /* RuleTable, unless all_tables is set */
	List *events;	 /* each a kind of collision, an SQLSTATE or its class, or "" for any error */
	List *actions;	 /* the name of the action for each of those */
	int max_retries; /* these two are used only with the action "retry" */
	int64 delay_ms;
} RuleSet;

/* What a destination must have reached in order to have caught up. */
typedef struct CatchUpGoal
{
	XLogRecPtr lsn;
	bool definitions; /* must it have all schema changes, and not only the shapes? */
	List *names;	  /* the tables that it must follow */
	List *entries;	  /* the OID of the publication entry of each of those */

	/* Pairs of a target and a table that is withheld from it, and that it need not follow. */
	List *withheld_targets;
	List *withheld_names;
} CatchUpGoal;

/* A destination that has not reached a CatchUpGoal. */
typedef struct LaggingDestination
{
	char *target;
	char *state; /* these two are as tandem.destinations shows them */
	char *error;
	int64 bytes_to_go;
	char *missing_table; /* one that it does not follow yet, or NULL */
	bool blocked_by_us;	 /* is it, or its load, waiting for a lock of this backend? */
	bool halted;		 /* is it paused, stopped or in need of a resync? */
} LaggingDestination;

/* The slot that a destination follows. */
typedef struct DestinationSlot
{
	char *slot;
	bool is_clone;
	bool has_others;   /* do other destinations follow it too? */
	char *first_slot;  /* the stream's slot that is not a clone */
	bool needs_resync; /* does the destination need a resync? */
} DestinationSlot;

/* A destination for which the worker has yet to carry out a split or a merge. */
typedef struct PendingMove
{
	bool retrying;
	char *error;			/* the destination's, or NULL */
	bool blocked_by_caller; /* is it waiting for a lock of the session that ran the command? */
} PendingMove;

/* attach.c */
extern void destination_raise_exists(const Stream *stream, const char *target)
	__attribute__((noreturn));

/* options.c */
extern int64 command_int_setting(List *options, const char *name);
extern int command_bool_setting(List *options, const char *name);

/* split.c */
extern void stream_wait_for_clone_cleanup(const Stream *stream);

/* definition_catalog.c */
extern int64 stream_insert(const Stream *values);
extern void stream_update_settings(int64 id, const StreamSettings *settings);
extern bool stream_update_patterns(const Stream *old, List *tables, List *exclude);
extern void stream_set_ready(int64 id, const char *history);
extern void stream_mark_as_adopted(int64 id);
extern void destination_set_first_position(int64 id, XLogRecPtr position);
extern void rules_replace(const RuleSet *rules);
extern void batching_update(int64 stream_id, int64 destination_id, const BatchSettings *settings);

/* wait_catalog.c */
extern LaggingDestination *destination_find_lagging(int64 stream_id, const char *target,
													const CatchUpGoal *goal, TimestampTz since);
extern DestinationSlot destination_read_slot(int64 id);
extern void move_request_submit(int64 destination_id, const char *action, int64 merge_within_ms);
extern bool move_request_withdraw(int64 destination_id);
extern PendingMove *move_request_poll(int64 destination_id, int caller_pid, TimestampTz since);
extern int64 split_event_last_id(void);
extern char *split_event_find_failure(int64 stream_id, const char *target, int64 after_id);
extern bool stream_has_unused_clone(int64 id);

#endif /* TANDEM_STREAM_COMMANDS_INTERNAL_H */
