/*-------------------------------------------------------------------------
 * apply.h
 *	  Write changes to a target.
 *
 * There are two ways.  The fast one expects all to go well, and merely finds out
 * whether it did.  The careful one takes a change at a time, and applies the rules
 * for collisions and errors.  A caller tries the first, and after a failure rolls
 * back and feeds the same changes to the second.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_APPLY_H
#define TANDEM_APPLY_H

#include "datatype/timestamp.h"

#include "node/change.h"
#include "node/shared_remote.h"
#include "node/table.h"

/* In the order of the columns on the target and in the store.  The first three are as ChangeKind. */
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

/* A table that the target follows, or once did. */
typedef struct TableState
{
	char *name;
	Oid source_oid;
	Oid publication_entry; /* changes when the table is published anew, which leaves a gap */
	Oid routing;		   /* the signature of the routers and mappings that it was loaded by */
	bool followed;
	bool shared;						   /* does the target's table hold rows that are not ours? */
	int64 counts[NUM_APPLY_COUNTERS];	   /* committed */
	int64 uncommitted[NUM_APPLY_COUNTERS]; /* in the open transaction */
	bool touched;						   /* by the open transaction */
	const void *version;				   /* the description of it that was last written by */
	bool unreported;					   /* have "counts" changed since the store had them? */
} TableState;

/* Every commit that ends at or before "lsn" is applied. */
typedef struct ApplyPosition
{
	XLogRecPtr lsn;

	/* With split_transactions: so are this many changes of the one that commits here. */
	XLogRecPtr partial_commit;
	int64 partial_changes;

	/* The last transaction that was read for it.  Without a time: none was, from there on. */
	XLogRecPtr last_commit;
	TimestampTz last_commit_time;
} ApplyPosition;

/* A destination's record on its target. */
typedef struct ApplyProgress
{
	char *token;
	int format; /* see APPLY_PROGRESS_FORMAT in apply/meta.h */
	ApplyPosition position;
	List *tables; /* in name order */
} ApplyProgress;

typedef enum Collision
{
	COLLISION_DUPLICATE_INSERT,
	COLLISION_MISSING_UPDATE,
	COLLISION_MISSING_DELETE,
	NUM_COLLISIONS
} Collision;

typedef enum RuleAction
{
	ACTION_STOP,
	ACTION_RETRY,
	ACTION_SKIP_CHANGE,
	ACTION_SKIP_TRANSACTION,
	ACTION_ERROR, /* this and the rest are for collisions */
	ACTION_OVERWRITE,
	ACTION_INSERT,
	ACTION_SKIP
} RuleAction;

typedef struct ApplyRule
{
	char *table_name; /* NULL for all */
	char *event;	  /* a collision, an SQLSTATE or its class; empty for any error */
	RuleAction action;
	int max_retries;
	int64 delay_ms;
} ApplyRule;

/* Why changes were refused.  A lost connection is not a failure but an error. */
typedef struct ApplyFailure
{
	int sqlstate;
	char *message;
	char *hint;
	const ChangeTable *table; /* the careful way's only; may be NULL */
} ApplyFailure;

typedef struct ApplyOptions
{
	bool use_sets;
	List *rules; /* Rule, the most specific first */
	SharedRemote *source;

	/* Must keep a skipped change, of one table, for good.  It is called before the commit. */
	void (*skipped)(void *arg, const Change *change, const char *table_name, const TableInfo *target, const ApplyFailure *why);
	void *arg;
} ApplyOptions;

typedef struct Applier Applier;

/* applier.c */
extern Applier *applier_open(Remote *target, ApplyProgress *ledger, const ApplyOptions *options);
extern Oid applier_routing(Applier *applier, const ChangeTable *table);
extern bool applier_follows(Applier *applier, const ChangeTable *table);
extern bool applier_leave_former_name(Applier *applier, const ChangeTable *table, const char *token);
extern void applier_forget_tables(Applier *applier);
extern int applier_tables_described(const Applier *applier);
extern ApplyFailure *applier_commit(Applier *applier, ApplyPosition position);
extern void applier_rollback(Applier *applier);

/* batch_apply.c and row_apply.c.  The changes must be of tables that the target follows. */
extern ApplyFailure *apply_fast(Applier *applier, List *changes, bool commit_follows);
extern ApplyFailure *apply_carefully(Applier *applier, const Change *change, bool can_shrink);
extern void apply_skip(Applier *applier, const Change *change, const ApplyFailure *why);

/* rules.c */
extern const char *const change_kind_names[];
extern const char *const collision_names[];
extern const char *const rule_action_names[];
extern RuleAction rule_for_collision(List *rules, const ChangeTable *table, Collision collision);
extern const ApplyRule *rule_for_error(List *rules, const ApplyFailure *failure);
extern bool sqlstate_is_size_limit(int sqlstate);
extern bool sqlstate_is_retryable(int sqlstate);

/* meta.c */
#define META_SCHEMA "tandem_meta"

/* A condition on pg_class "c", for a record that is another's: reading it runs nobody's code. */
#define META_IS_PLAIN_TABLE                                                                            \
	"c.relkind = 'r' AND NOT c.relhassubclass AND NOT EXISTS (SELECT FROM pg_attribute JOIN pg_type t" \
	" ON t.oid = atttypid WHERE attrelid = c.oid AND typnamespace <> 'pg_catalog'::regnamespace)"

extern void meta_check_owner(Remote *target);
extern void meta_begin(Remote *target);
extern void meta_drop_schema(Remote *target);

/* progress.c */
extern void apply_progress_create(Remote *target, const char *token);
extern void apply_progress_lock(Remote *target, const char *token);
extern void apply_progress_await_standby(Remote *target, const char *token);
extern ApplyProgress *apply_progress_read(Remote *target, const char *token);
extern TableState *apply_progress_find_table(const ApplyProgress *ledger, const char *name);
extern void apply_progress_set_tables(Remote *target, const char *token, List *tables, bool followed);
extern void apply_progress_set_position(Remote *target, const char *token, XLogRecPtr lsn);
extern void apply_progress_drop(Remote *target, const char *token);
extern char *apply_progress_commit_sql(const char *token);

#include "apply/fed_tables.h"
#include "apply/hash_trees.h"
#include "apply/meta.h"

#endif /* TANDEM_APPLY_H */
