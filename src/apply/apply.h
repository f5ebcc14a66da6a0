/*-------------------------------------------------------------------------
 * apply.h
 *	  Write a stream's changes to a target, and record there how far it has got.
 *
 * Changes are applied in batches.  A Batch (batch.c) is one transaction on the
 * target, and knows nothing of how the target is written.  An Applier writes
 * batches to a PostgreSQL target, by one of two methods:
 *
 * Batch apply (batch_apply.c) expects that nothing goes wrong.  It sends many
 * changes in one round trip, and only finds out whether all of them succeeded.
 *
 * Row apply (row_apply.c) writes one change under a savepoint.  It is the only
 * place where the rules for collisions (collision.c) and the rule to skip a
 * change take effect.  The caller tries batch apply first.  If that fails, it
 * rolls back and passes the same changes to row apply.
 *
 * Users cannot choose between the two.  set_batching(mode => 'row') only keeps
 * batch apply from writing many rows in one statement.
 *
 * Both methods use these files:
 *
 *	applier.c			the session, and its cache of tables
 *	describe.c			how one table's changes are written (with hash_trees.c)
 *	truncate.c			a TRUNCATE, and when it must not be applied
 *	statement.c			chooses and sends a statement, which statement_sql.c builds
 *	transaction.c		begins the transaction, and switches settings for each table
 *	pipeline.c			sends statements without waiting, and reads their results
 *	commit.c			commits the batch, or rolls it back
 *	rules.c				finds the rule for a collision or an error
 *
 * A target keeps these records in its schema tandem_meta (meta.c):
 *
 *	progress.c			each destination's position and counters, committed with its rows
 *	fed_tables.c		which stream feeds each table
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_APPLY_H
#define TANDEM_APPLY_H

#include "datatype/timestamp.h"

#include "node/change.h"
#include "node/preflight.h"
#include "node/shared_remote.h"
#include "node/table.h"

/*
 * meta.c: the schema in which jobs and streams keep their records on a target.
 */
#define META_SCHEMA "tandem_meta"

/* Some of a destination's tables there.  Each is a format that takes the destination's token. */
#define FED_TABLE META_SCHEMA ".stream_%s_fed"			 /* see fed_tables.c */
#define OBJECTS_TABLE META_SCHEMA ".stream_%s_objects"	 /* the large objects that it was sent */
#define SHAPES_TABLE META_SCHEMA ".stream_%s_shapes"	 /* see stream/follow/record.c */
#define PAST_TABLE META_SCHEMA ".stream_%s_past"		 /* likewise */
#define BASELINE_TABLE META_SCHEMA ".stream_%s_baseline" /* see stream/common/baseline.c */

/* Likewise, the name of an index while the destination builds it.  It needs no quotes. */
#define BUILD_INDEX "pg_tandem_build_%.16s"

/* A lookup index is named by this, the source's OID of its table, and a hash of its columns. */
#define LOOKUP_INDEX_PREFIX "pg_tandem_key_%.16s_"

/*
 * A condition on pg_class "c", for a table of that schema that another role may have made.  It
 * holds if reading the table runs no code of that role's.
 */
#define META_IS_PLAIN_TABLE                                    \
	"c.relkind = 'r' AND NOT c.relhassubclass"                 \
	" AND NOT EXISTS (SELECT FROM pg_attribute JOIN pg_type t" \
	" ON t.oid = atttypid WHERE attrelid = c.oid"              \
	" AND typnamespace <> 'pg_catalog'::regnamespace)"

extern void meta_check_owner(Remote *target);
extern void meta_check_publications(Preflight *preflight);
extern void meta_begin(Remote *target);
extern void meta_provide_schema(Remote *target);
extern void meta_drop_schema(Remote *target);

/*
 * progress.c: a destination's position and tables, as its target records them.
 *
 * Each destination has a format number of its own, since hosts of different versions may write to
 * one target.  stream/common/upgrade.c brings the records of an earlier format up to this one.
 *
 * 1: version 0.1, which wrote no number.
 * 2: it is known which of the destination's tables are shared.
 */
#define APPLY_PROGRESS_FORMAT 2

/*
 * The counters of a table, in the order in which they are stored.  The first three are in the order
 * of ChangeKind, and the next three in that of Collision.
 */
typedef enum ApplyCounter
{
	COUNT_INSERTS,
	COUNT_UPDATES,
	COUNT_DELETES,
	COUNT_DUPLICATE_INSERTS,
	COUNT_MISSING_UPDATES,
	COUNT_MISSING_DELETES,
	COUNT_SKIPPED,
	NUM_APPLY_COUNTERS
} ApplyCounter;

/* A source table that a destination follows, or once did. */
typedef struct TableState
{
	char *name; /* qualified and quoted, as of the table's shape on the target */
	Oid source_oid;

	/*
	 * The OID of its row in pg_publication_rel.  A table that is published anew gets another, and
	 * has then missed the changes in between.  The stored column is called "epoch".
	 */
	Oid publication_entry;

	Oid routing;   /* the signature of the routers and mappings that it was loaded under */
	bool followed; /* are its changes applied?  The stored column is called "joined". */
	bool shared;   /* does the target's table also hold rows that are not the stream's? */

	int64 counts[NUM_APPLY_COUNTERS]; /* of committed batches */
	bool unreported;				  /* is the copy in the extension's catalog out of date? */
} TableState;

/* How far a target has applied the source's WAL. */
typedef struct ApplyPosition
{
	XLogRecPtr lsn; /* every transaction whose commit ends at or before this is applied */

	/* With split_transactions, the first changes of the transaction that commits here are too. */
	XLogRecPtr partial_commit;
	int64 partial_changes;

	/*
	 * The last transaction that was read before this position, by which a restored source is
	 * recognized (stream/worker/restore_check.c).  If the time is zero, no transaction was read
	 * between last_commit and the position.  The stored columns are "witness" and "witness_at".
	 */
	XLogRecPtr last_commit;
	TimestampTz last_commit_time;
} ApplyPosition;

/* All that a target records of one destination's progress. */
typedef struct ApplyProgress
{
	char *token; /* names the destination's tables in META_SCHEMA */
	int format;
	ApplyPosition position;
	List *tables; /* TableState, sorted by name */
	List *by_oid; /* the same, sorted by source_oid */
} ApplyProgress;

/* A source table's old name and its new one, which is NULL if the table is gone. */
typedef struct TableRename
{
	char *old_name;
	char *new_name;
	bool is_mapped; /* then the target's table keeps its name */
	Oid source_oid;
} TableRename;

extern void apply_progress_create(Remote *target, const char *token);
extern void apply_progress_drop(Remote *target, const char *token);
extern void apply_progress_lock(Remote *target, const char *token);
extern void apply_progress_await_unlock(Remote *target, const char *token);
extern void apply_progress_await_standby(Remote *target, const char *token);
extern ApplyProgress *apply_progress_read(Remote *target, const char *token);
extern TableState *apply_progress_find_table(const ApplyProgress *progress, const char *name);
extern int table_state_compare_oids(const ListCell *a, const ListCell *b);
extern TableState *apply_progress_followed_table(const ApplyProgress *progress, Oid source_oid);
extern void apply_progress_rename_tables(Remote *target, const char *token, List *renames);
extern void apply_progress_set_format(Remote *target, const char *token);
extern void apply_progress_set_tables(Remote *target, const char *token, List *tables,
									  bool followed);
extern void apply_progress_set_position(Remote *target, const char *token, XLogRecPtr lsn);

/*
 * fed_tables.c: the tables of a target that a destination feeds.
 */
typedef struct FedTable
{
	char *source_name;
	char *target_name;
} FedTable;

extern List *streamable_pairs(List *pairs);
extern void fed_tables_check_unclaimed(Preflight *preflight, List *own_tokens);
extern char *fed_tables_find_stream(Remote *target, char **list);
extern List *fed_tables_of_others(Remote *target, const char *token);
extern void fed_tables_check_loop(Preflight *preflight);
extern void fed_tables_add(const Preflight *preflight, const char *token, const char *stream,
						   const char *publication);
extern void fed_tables_remove(Remote *target, const char *token, List *names);
extern List *fed_tables_read(Remote *target, const char *token);
extern const char *fed_tables_target_name(const List *fed, const char *source_name);
extern List *fed_tables_except(Remote *target, const char *token, List *names);

/*
 * rules.c: what tandem.on_collision() and tandem.on_error() have set.
 */
typedef enum Collision
{
	COLLISION_DUPLICATE_INSERT,
	COLLISION_MISSING_UPDATE,
	COLLISION_MISSING_DELETE,
	NUM_COLLISIONS
} Collision;

typedef enum RuleAction
{
	/* For errors.  Row apply skips a change, and stream/worker/retry.c does the others. */
	ACTION_STOP,
	ACTION_RETRY,
	ACTION_SKIP_CHANGE,
	ACTION_SKIP_TRANSACTION,

	/* For collisions; see collision.c.  ACTION_ERROR leaves it to the rules for errors. */
	ACTION_ERROR,
	ACTION_OVERWRITE,
	ACTION_INSERT,
	ACTION_SKIP
} RuleAction;

typedef struct ApplyRule
{
	char *table_name; /* NULL for all tables */
	Oid table_oid;	  /* on the source, if we know it */
	char *event;	  /* a collision's name, an SQLSTATE or its class; empty for any error */
	RuleAction action;
	int max_retries; /* these two are for ACTION_RETRY */
	int64 delay_ms;
} ApplyRule;

/*
 * Why a target refused some changes.  It is returned and not raised, as the session can go on
 * after a rollback.  Whatever ends the session, such as a lost connection, is raised as an error.
 */
typedef struct ApplyFailure
{
	int sqlstate;
	char *message;
	char *hint;				  /* may be NULL */
	char *statement;		  /* the one that failed, without its parameters; may be NULL */
	const ChangeTable *table; /* NULL unless one change is known to be at fault */
} ApplyFailure;

/* The names of the enums' values in SQL.  Each array ends with NULL. */
extern const char *const change_kind_names[];
extern const char *const collision_names[];
extern const char *const rule_action_names[];

extern const ApplyRule *rule_for_error(List *rules, const ApplyFailure *failure);
extern bool sqlstate_is_size_limit(int sqlstate);
extern bool sqlstate_is_retryable(int sqlstate);

/*
 * batch.c: source transactions that a target commits together.
 *
 * Whoever calls batch_create() owns the batch, and frees it.  A batch lives like this:
 *
 *	batch_create()
 *	  -> any number of chunks: batch_add_change()..., an apply function, batch_clear_chunk()
 *	  -> applier_commit() or applier_rollback()
 *	  -> batch_free()
 *
 * All that is known only until the commit is in the batch, and not in the Applier or in the
 * ApplyProgress: the counters, the tables written, and the position that the commit expects to
 * find.  So a batch can be built on the end of another whose commit is not yet confirmed.
 */
typedef enum BatchState
{
	BATCH_OPEN,
	BATCH_COMMITTED,
	BATCH_ABORTED
} BatchState;

/* A batch keeps its tables locked on the target, so with this many it takes no more. */
#define BATCH_MAX_TABLES 200

/* A change that a rule has skipped.  The batch's owner must record it before the commit. */
typedef struct SkippedChange
{
	Change change;			 /* of one table, even if it is a truncate */
	const char *table_name;	 /* as in its TableState */
	const TableInfo *target; /* valid until the batch ends */
	ApplyFailure reason;
} SkippedChange;

typedef struct Batch
{
	MemoryContext context; /* holds the batch and all that it points to, but for the changes */
	BatchState state;

	ApplyPosition base; /* the commit fails unless the target's position is this ... */
	ApplyPosition end;	/* ... and moves it to this */

	/* What it has taken from the source so far. */
	int ntransactions;
	XLogRecPtr last_commit; /* of the last of them */
	int64 nchanges;
	int nsource_tables;
	Oid source_tables[BATCH_MAX_TABLES]; /* the first ones that those changes are of */

	/* A large batch is written a chunk at a time, so that its size costs no memory. */
	MemoryContext chunk_context; /* for all that is needed to write one */
	List *chunk;				 /* Change; those that are not written yet */
	List *skipped;				 /* SkippedChange; those of the chunk */
	bool has_skipped;			 /* has any chunk had some? */

	/* What it has done to the destination's tables; see batch.c. */
	List *tables;
	struct batch_tables_hash *table_index;

	/* The applier's own state for it.  NULL until something is sent to the target. */
	struct TargetTransaction *transaction;
} Batch;

extern Batch *batch_create(MemoryContext parent, ApplyPosition base);
extern void batch_add_change(Batch *batch, const Change *change);
extern void batch_clear_chunk(Batch *batch);
extern void batch_free(Batch *batch);

/*
 * The Applier: one session on a PostgreSQL target.
 */
typedef struct Applier Applier;

typedef struct ApplyOptions
{
	bool use_sets;		  /* may one statement write many rows? */
	List *rules;		  /* ApplyRule, the most specific first */
	SharedRemote *source; /* for the few things that the changes do not tell */

	/*
	 * This is called with "arg" if a table's changes can never be applied, because both nodes have
	 * since dropped the table or one of its columns.  "on_target" is NULL in the first case.  If it
	 * returns, an error is raised.
	 */
	void (*on_outdated_table)(void *arg, TableState *table, TableInfo *on_target);
	void *arg;
} ApplyOptions;

/* applier.c */
extern Applier *applier_create(Remote *target, ApplyProgress *progress,
							   const ApplyOptions *options);
extern TableState *applier_followed_table(Applier *applier, const ChangeTable *table);
extern int applier_cached_tables(const Applier *applier);
extern void applier_reset_tables(Applier *applier);

/* truncate.c */
extern List *applier_partly_truncated(Applier *applier, List *changes);

/*
 * batch_apply.c and row_apply.c.  The changes must be of tables that the target follows, and the
 * batch's chunk_context must be current.  After a failure, the caller rolls the batch back.
 */
extern ApplyFailure *apply_changes_in_batch(Applier *applier, Batch *batch, List *changes,
											bool commit_follows);
extern ApplyFailure *apply_change_by_row(Applier *applier, Batch *batch, const Change *change,
										 bool can_shrink);
extern void apply_skip_change(Applier *applier, Batch *batch, const Change *change,
							  const ApplyFailure *reason);

/* commit.c */
extern ApplyFailure *applier_commit(Applier *applier, Batch *batch);
extern void applier_rollback(Applier *applier, Batch *batch);

#endif /* TANDEM_APPLY_H */
