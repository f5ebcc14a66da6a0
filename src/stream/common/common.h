/*-------------------------------------------------------------------------
 * common.h
 *	  What every process that works on a stream uses.
 *
 * A stream reads the changes of a source through a publication and a logical
 * replication slot, and applies them to its destinations.  Four kinds of process
 * take part, and each has a folder beside this one: the coordinator of a job
 * (job/), the stream's worker (worker/), the launcher (launcher/), and the backend
 * that runs a command (commands/).  They talk to each other through the
 * extension's catalog (catalog.sql).
 *
 *	stream.c				look up a stream or a destination, and check that it can be used
 *	stream_catalog.c		read and write tandem.stream
 *	destination_catalog.c	read and write tandem.destination and its tables
 *	state.c					the state machine of a destination; see state.h
 *	state_catalog.c			store a destination's state, and send a NOTIFY for it
 *	worker_control.c		start, wake and stop a stream's worker
 *	server_copy.c			notice that this server is a copy of the one that runs a stream
 *	removal.c				remove what a stream keeps on its nodes
 *	slot.c					replication slots, and positions in the source's WAL
 *	prerequisites.c			check that a source and its tables can be streamed
 *	publication.c			create, check and drop a stream's publications
 *	publication_sync.c		keep the right tables in them
 *	full_identity.c			set REPLICA IDENTITY FULL, and revert it
 *	withholding.c			tables that are withheld from a destination
 *	ownership.c				keep a stream from deleting rows that are not its own
 *	routed_rows.c			test a target's rows against their routers
 *	baseline.c				the differences in definitions that a destination was added with
 *	upgrade.c				upgrade the format of a destination's records on its target
 *
 * Terms:
 *
 * A destination's "position" is the LSN up to which it has applied every commit.
 *
 * A "load" is a copy job that fills or resyncs tables of a destination.  The
 * destination then "follows" those tables, which means that it applies their
 * changes.
 *
 * A job "holds" a destination by giving it a "stop LSN", beyond which the worker
 * applies nothing.  The catalog's columns for that are named gate*.
 *
 * A "publication entry" is a table's row in pg_publication_rel.  A table that is
 * published anew gets another entry.  That tells a destination that changes may
 * be missing, and the table is resynced.
 *
 * "Input tables" are the parent and lookup tables that routers read.  Those that
 * are not in the stream themselves are in a second publication.
 *
 * A "token" is a random string that names what a stream keeps on its source, or
 * what a destination keeps on its target.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMON_COMMON_H
#define TANDEM_STREAM_COMMON_COMMON_H

#include "apply/apply.h"
#include "base/catalog.h"
#include "base/logging.h"
#include "job/job.h"
#include "route/route.h"
#include "schema/schema.h"
#include "stream/common/state.h"

/* A row of tandem.stream. */
typedef struct Stream
{
	int64 id;
	char *name;
	char *source;		/* the source node's name */
	char *publication;	/* its name, which is also the name of the stream's first slot */
	List *tables;		/* the patterns that select its tables; NIL for all */
	List *exclude;		/* the patterns that take tables out */
	List *own_tables;	/* those of them that a switchover has added, for the source's own tables */
	bool full_identity; /* may it set REPLICA IDENTITY FULL on the source? */
	bool ready;			/* false while it is being created or dropped */
	bool belongs_here;	/* false in a restored dump or a promoted standby, where it does not run */
	int64 version;		/* see stream_wake_worker_and_wait() */

	/* The thresholds of create_stream().  Zero means off. */
	int64 split_after_ms;
	int64 merge_within_ms;
	int64 max_retained; /* in bytes */

	/* What it does about schema changes. */
	bool follows_ddl;	   /* if not, a destination stops at a shape that its target lacks */
	int64 keep_dropped_ms; /* how long a target keeps a dropped table; zero drops it at once */
	bool trust_owners;	   /* may a change make a superuser run a lesser role's function? */
} Stream;

/* A row of tandem.destination, without the columns that only the worker needs. */
typedef struct DestinationRow
{
	int64 id;
	int64 stream_id;
	char *target; /* the target node's name */
	char *token;
	bool owners; /* the arguments of add_destination(), which later loads use too */
	int workers;
	DestinationState state;
	char *error; /* or NULL */
	bool has_position;
	XLogRecPtr position; /* as last reported by the worker; the target may be further */
	int64 job_id;		 /* the job that is loading it, or zero */
	int64 stop_job_id;	 /* the job that holds it, or zero; that job may have died */
	XLogRecPtr stop_lsn; /* if a job holds it and this is invalid, it applies nothing */
} DestinationRow;

/* What the source knows of a replication slot.  All fields are zero if there is no such slot. */
typedef struct SlotState
{
	bool usable;		  /* is it fully created, and does the source still have its WAL? */
	bool failover;		  /* is it a failover slot, which standbys can synchronize? */
	XLogRecPtr confirmed; /* confirmed_flush_lsn */
	XLogRecPtr restart;	  /* restart_lsn */
} SlotState;

/* The publication of input tables has the name of the stream's publication, followed by this. */
#define INPUTS_PUBLICATION_SUFFIX "_inputs"

/* A condition on "pubname": is it a stream's?  That stream may be run by another database. */
#define IS_OUR_PUBLICATION_SQL "pubname ~ '^pg_tandem_[0-9a-f]{16}(_inputs)?$'"

/* A condition on the pg_class row "c": does the table have a virtual generated column? */
#define HAS_VIRTUAL_COLUMN_SQL         \
	"EXISTS (SELECT FROM pg_attribute" \
	" WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped)"

/*
 * A condition on the pg_class row "c": does the table have a usable replica identity?  Without one,
 * publishing the table makes its updates and deletes fail.  A deferrable key is not usable.  Nor is
 * an identity with a column that is not sent: a virtual one, or before version 18 any generated
 * one.
 */
#define HAS_IDENTITY_SQL                                                                        \
	"CASE c.relreplident WHEN 'f' THEN NOT " HAS_VIRTUAL_COLUMN_SQL                             \
	" ELSE EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate" \
	"  AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END"     \
	"  AND (current_setting('server_version_num')::int >= 180000"                               \
	"   OR NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid"                         \
	"    AND attnum = ANY (indkey[0:indnkeyatts - 1]) AND attgenerated <> ''))) END"

/* stream.c */
extern Stream *stream_lookup(const char *name, bool must_work);
extern char *stream_application_name(const Stream *stream);
extern int64 destination_lookup_id(const Stream *stream, const char *target);
extern bool destination_needs_full_load(const DestinationRow *destination);
extern bool database_has_extension(void);

/* stream_catalog.c */
extern Stream *stream_find_by_id(int64 id);
extern Stream *stream_find_by_name(const char *name);
extern void stream_delete(int64 id);
extern bool stream_endangers_subscribers(void);
extern char *stream_using_node(const char *node);
extern char *switchover_using_node(const char *node);
extern void stream_refuse_if_switching(const Stream *stream);
extern void stream_warn_if_switching(const Stream *stream);

/* destination_catalog.c */
extern DestinationRow *destination_read(int64 id);
extern DestinationRow *destination_read_or_error(int64 id);
extern List *destination_list(int64 stream_id, const char *target);
extern List *destination_list_between(const char *source, const char *target, bool only_ready);
extern List *destination_list_for_update(int64 stream_id, int64 id);
extern DestinationRow *destination_insert(const DestinationRow *values);
extern void destination_delete(int64 id);
extern void destination_advance_generation(int64 stream_id, int64 id);
extern int64 destination_find_unfinished_load(int64 id);
extern void destination_save_table_states(int64 id, List *tables);
extern List *withholding_list_sent_tables(const char *source, const char *group);

/* worker_control.c */
extern bool stream_try_lock_as_worker(int64 id);
extern bool stream_is_running(int64 id);
extern void stream_start_successor(int64 id);
extern void stream_lock_for_command(int64 id);
extern bool stream_try_block_commands(int64 id);
extern void stream_unblock_commands(int64 id);
extern bool stream_process_launch(const char *function, const char *type, int64 id, Oid owner);
extern int64 stream_process_connect(void);
extern bool stream_launch_worker(int64 id, Oid owner);
extern void stream_launch_worker_or_error(const Stream *stream);
extern void stream_wait_for_worker(int64 id);
extern void stream_start_worker_or_error(const Stream *stream);
extern void stream_wake_worker(int64 id);
extern void stream_announce_marker(TransactionId xid);
extern bool stream_marker_is_announced(TransactionId xid);
extern void stream_wake_worker_and_wait(int64 id);
extern void stream_stop(int64 id);

/* server_copy.c */
extern Remote *stream_try_connect(const Stream *stream, const char *node);
extern bool stream_disable_if_running_elsewhere(const Stream *stream);

/* removal.c */
extern void stream_clear_source(const Stream *stream);
extern void destination_clear_target(const Stream *stream, const char *target, const char *token);
extern void stream_remove_destinations(const Stream *stream, const char *target);
extern void stream_remove(const Stream *stream);

/* slot.c */
#define source_has_failover_slots(source) ((source)->version >= 170000)

extern SlotState slot_get_state(Remote *source, const char *slot);
extern void slot_create(Remote *source, const char *slot);
extern void slot_enable_failover(Remote *source, const char *slot);
extern void slot_terminate_holder(Remote *source, const char *slot);
extern void slot_drop(Remote *source, const char *slot);
extern char *source_wal_history(Remote *source);
extern XLogRecPtr source_find_fork(Remote *source, const char *earlier);
extern List *source_list_standby_slots(Remote *source, bool absent_only);
extern XLogRecPtr source_wal_end(Remote *source);
extern TimestampTz source_start_time(Remote *source);
extern XLogRecPtr source_emit_marker(Remote *source);
extern XLogRecPtr source_emit_empty_transaction(Remote *source, const char *publication);
extern void source_reject_synchronous_standby(Remote *source);

/* prerequisites.c */
extern void prerequisites_check_source(Preflight *preflight);
extern void prerequisites_warn_of_foreign_tables(Preflight *preflight, const Selection *selection);
extern List *prerequisites_check_tables(Preflight *preflight, List *tables, bool full_identity,
										List **need_full_identity, List **inputs);

/* publication.c */
extern void publication_create(Remote *source, const Stream *stream);
extern void publication_ensure_noticed(Remote *source, const Stream *stream);
extern void publication_drop(Remote *source, const Stream *stream);
extern const char *publication_find_problem(Remote *source, const Stream *stream);
extern void publication_record_version(Remote *source, const Stream *stream);
extern List *publication_list_tables(Remote *source, const Stream *stream);
extern Oid publication_find_entry(Remote *source, const Stream *stream, Oid table);

/* publication_sync.c */
extern Preflight *publication_sync(Remote *source, const Stream *stream);
extern char *publication_fingerprint(Remote *source, int *tables);

/* full_identity.c */
extern char *full_identity_conflicts_sql(int version, const char *condition);

/* withholding.c */
extern List *withholding_filter_tables(const Routing *routing, List *names);
extern void withholding_drop_findings(Preflight *outcome, int64 stream_id, const char *target);
extern void withholding_approve(Remote *source, int64 stream_id, List *patterns);

/* ownership.c */
extern List *ownership_choose_resynced(Preflight *preflight, int64 destination_id, List *named);
extern void ownership_check_append(Preflight *preflight, List *options);
extern List *ownership_check_attach(Preflight *preflight);
extern void ownership_mark_shared_tables(Remote *target, int64 destination_id,
										 ApplyProgress *progress, const Routing *routing);

/* baseline.c */
extern List *stream_compare_definitions(const Stream *stream, bool owners, Remote *source,
										Remote *target);
extern bool baseline_has(const List *baseline, const SchemaDifference *difference);
extern List *baseline_read(Remote *target, const char *token, bool pending);
extern void baseline_store(Remote *target, const char *token, List *digests, bool before_load);
extern List *baseline_take(const Stream *stream, const DestinationRow *destination,
						   const char *snapshot, Preflight *report);
extern char *source_catalog_version(Remote *source);
extern void baseline_settle(const Stream *stream, const DestinationRow *destination,
							const char *source_version, Preflight *report);
extern void baseline_extend(const Stream *stream, List *add, List *exclude, Preflight *report);
extern void baseline_forget_repaired(const Stream *stream, const DestinationRow *destination,
									 Preflight *report);

/* upgrade.c */
extern void destination_upgrade_format(Remote *target, int64 destination_id,
									   const ApplyProgress *progress, const Routing *routing);

#endif /* TANDEM_STREAM_COMMON_COMMON_H */
