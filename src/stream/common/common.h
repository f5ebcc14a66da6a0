/*-------------------------------------------------------------------------
 * common.h
 *	  Streams: what the calls, the jobs and the worker of a stream share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMON_COMMON_H
#define TANDEM_STREAM_COMMON_COMMON_H

#include "apply/apply.h"
#include "base/logging.h"
#include "base/catalog.h"
#include "job/job.h"
#include "stream/common/state.h"

/* A stream's row in the store. */
typedef struct Stream
{
	int64 id;
	char *name;
	char *source;
	char *publication;
	List *tables; /* patterns; NIL for all */
	List *exclude;
	bool full_identity;
	bool ready;
	bool belongs_here; /* else this is a restored dump or a promoted standby, where it is inert */
	int64 version;
	int64 split_after_ms; /* these three are zero for off */
	int64 merge_within_ms;
	int64 max_retained;
} Stream;

/* stream.c.  With "must_work", a stream that is not ready or not at home is an error. */
extern Stream *stream_find_by_id(int64 id);
extern Stream *stream_lookup(const char *name, bool must_work);
extern char *stream_application_name(const Stream *stream);
extern char *destination_lookup_id(const Stream *stream, const char *target);
extern int64 destination_find_unfinished_load(int64 id);
extern void destination_save_table_states(int64 id, List *members);
extern bool stream_endangers_subscribers(void);
extern char *stream_using_node(const char *node);

/* adopt.c */
extern bool stream_disable_if_running_elsewhere(const Stream *stream);

/* worker_control.c */
extern bool stream_try_lock_as_worker(int64 id);
extern bool stream_is_running(int64 id);
extern void stream_start_successor(int64 id);
extern void stream_lock_for_command(int64 id);
extern bool stream_try_block_commands(int64 id);
extern void stream_unblock_commands(int64 id);
extern void stream_launch_worker_or_error(const Stream *stream);
extern void stream_wait_for_worker(int64 id);
extern bool stream_launch_worker(int64 id, Oid owner);
extern void stream_start_worker_or_error(const Stream *stream);
extern void stream_wake_worker(int64 id);
extern void stream_wake_worker_and_wait(int64 id);
extern void stream_stop(int64 id);

/* prerequisites.c */
extern void prerequisites_check_source(Preflight *preflight);
extern void prerequisites_warn_of_foreign_tables(Preflight *preflight, const Selection *selection);
extern List *prerequisites_check_tables(Preflight *preflight, List *tables, bool full_identity, List **to_widen, List **inputs);

/* publication.c */
#define INPUTS_PUBLICATION_SUFFIX "_inputs"

extern void publication_create(Remote *source, const Stream *stream);
extern void publication_drop(Remote *source, const Stream *stream);
extern const char *publication_find_problem(Remote *source, const Stream *stream);
extern void publication_record_version(Remote *source, const Stream *stream);
extern List *publication_list_tables(Remote *source, const Stream *stream);
extern Oid publication_find_entry(Remote *source, const Stream *stream, const ChangeTable *table);

/* publication_sync.c */
extern Preflight *publication_sync(Remote *source, const Stream *stream);
extern char *publication_fingerprint(Remote *source, int *tables);

/* slot.c.  The condition holds on a source that would take a stream for a synchronous standby. */
#define SYNCHRONOUS_STANDBY_SQL "current_setting('synchronous_standby_names') ~* '\\*|pg_tandem'"

typedef struct SlotState
{
	bool usable; /* it exists, and its WAL does */
	XLogRecPtr confirmed;
	XLogRecPtr restart;
} SlotState;

extern SlotState slot_get_state(Remote *source, const char *slot);
extern void slot_create(Remote *source, const char *slot);
extern void slot_terminate_holder(Remote *source, const char *slot);
extern void slot_drop(Remote *source, const char *slot);
extern char *source_wal_history(Remote *source);
extern XLogRecPtr source_wal_end(Remote *source);
extern TimestampTz source_start_time(Remote *source);
extern XLogRecPtr source_emit_marker(Remote *source);
extern void source_emit_empty_transaction(Remote *source, const char *publication);
extern void source_reject_synchronous_standby(Remote *source);

/* autonomous.c */
typedef void (*AutonomousFunction)(List *options);

extern void autonomous_run(const char *errand, List *options);

/* align.c */
extern const JobStreamHooks stream_aligner;

/* load.c */
extern List *table_states_for_tables(List *members, List *tables);

/* destination.c */
extern List *destination_options(FunctionCallInfo fcinfo, int target_argument);

/* catch_up.c */
extern void stream_catch_up(const Stream *stream, const char *target, int64 timeout_ms, void (*meanwhile)(void *arg), void *arg);

/* stream.c */
extern const JobKind stream_preflight_kind;
extern void destination_clear_target(const Stream *stream, const char *target, const char *token);

/* drop.c */
extern void destination_drop(const Stream *stream, const char *target);
extern void stream_remove(const Stream *stream);

/* replay.c */
extern const JobKind replay_kind;

/* split.c */
extern void stream_wait_for_clone_cleanup(const Stream *stream);

/* launcher.c.  The hook is called in each database at the server's start, and on adoption. */
extern void (*database_found_hook)(void);

extern void launcher_register(void);
extern bool database_has_extension(void);

#include "stream/common/identity.h"
#include "stream/common/ownership.h"
#include "stream/common/withholding.h"

#endif /* TANDEM_STREAM_COMMON_COMMON_H */
