/*-------------------------------------------------------------------------
 * stream.h
 *	  Streams: what the calls, the jobs and the worker of a stream share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_H
#define TANDEM_STREAM_H

#include "apply/apply.h"
#include "base/logging.h"
#include "base/store.h"
#include "job/job.h"
#include "stream/common/state.h"

/* A stream's row in the store. */
typedef struct Stream
{
	char *id;
	char *name;
	char *source;
	char *publication;
	List *tables; /* patterns; NIL for all */
	List *exclude;
	bool full_identity;
	bool ready;
	bool at_home; /* else this is a restored dump or a promoted standby, where it is inert */
	int64 version;
	int64 split_after_ms; /* these three are zero for off */
	int64 merge_within_ms;
	int64 max_retained;
} Stream;

/* record.c.  With "must_work", a stream that is not ready or not at home is an error. */
extern Stream *stream_load(const char *id);
extern Stream *stream_find(const char *name, bool must_work);
extern char *stream_application_name(const Stream *stream);
extern char *destination_find(const Stream *stream, const char *target);
extern int64 destination_unfinished_job(const char *id);
extern void destination_save_members(const char *id, List *members);
extern char *stream_using_node(const char *node);

/* adopt.c */
extern bool stream_disown_if_copy(const Stream *stream);

/* startup.c */
extern bool stream_endangers_subscribers(void);
extern bool startup_claim_stream(const char *id);

/* control.c */
extern bool stream_claim(const char *id);
extern bool stream_is_running(const char *id);
extern void stream_start_successor(const char *id);
extern void stream_enter_call(const char *id);
extern bool stream_lock_out_calls(const char *id);
extern void stream_admit_calls(const char *id);
extern void stream_launch(const Stream *stream);
extern void stream_await_worker(const char *id);
extern bool stream_start(const char *id, Oid owner);
extern void stream_start_surely(const Stream *stream);
extern void stream_poke(const char *id);
extern void stream_tell(const char *id);
extern void stream_stop(const char *id);

/* fitness.c */
extern void fitness_check_source(Preflight *preflight);
extern void fitness_warn_of_foreign_tables(Preflight *preflight, const Selection *selection);
extern List *fitness_check_tables(Preflight *preflight, List *tables, bool full_identity, List **to_widen, List **inputs);

/* publication.c */
#define INPUTS_SUFFIX "_inputs"

extern void publication_create(Remote *source, const Stream *stream);
extern void publication_drop(Remote *source, const Stream *stream);
extern const char *publication_fault(Remote *source, const Stream *stream);
extern void publication_record_version(Remote *source, const Stream *stream);
extern List *publication_members(Remote *source, const Stream *stream);
extern Oid publication_epoch(Remote *source, const Stream *stream, const ChangeTable *table);

/* publish.c */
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

extern SlotState slot_state(Remote *source, const char *slot);
extern void slot_create(Remote *source, const char *slot);
extern void slot_free(Remote *source, const char *slot);
extern void slot_drop(Remote *source, const char *slot);
extern char *source_history(Remote *source);
extern XLogRecPtr source_wal_end(Remote *source);
extern TimestampTz source_start_time(Remote *source);
extern XLogRecPtr source_mark(Remote *source);
extern void source_emit_witness(Remote *source, const char *publication);
extern void refuse_synchronous_standby(Remote *source);

/* errand.c */
typedef void (*Errand)(List *options);

extern void errand_run(const char *errand, List *options);

/* align.c */
extern const Aligner stream_aligner;

/* load.c */
extern List *load_options(const Stream *stream, const char *purpose, List *tables);
extern List *members_among(List *members, List *tables);

/* steer.c */
extern List *destination_options(FunctionCallInfo fcinfo, int target_argument);

/* catch_up.c */
extern void stream_catch_up(const Stream *stream, const char *target, int64 timeout_ms, void (*meanwhile)(void *arg), void *arg);

/* define.c */
extern const JobKind stream_kind;
extern void destination_clear_target(const Stream *stream, const char *target, const char *token);

/* drop.c */
extern void destination_drop(const Stream *stream, const char *target);
extern void stream_remove(const Stream *stream);

/* replay.c */
extern const JobKind replay_kind;

/* split.c */
extern void stream_await_tidy(const Stream *stream);

/* launcher.c.  The hook is called in each database at the server's start, and on adoption. */
extern void (*database_found_hook)(void);

extern void launcher_register(void);
extern bool database_has_extension(void);

#endif /* TANDEM_STREAM_H */
