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
#include "node/shared.h"
#include "node/table.h"

/* In the order of the columns on the target and in the store.  The first three are as ChangeKind. */
typedef enum Counter
{
	COUNT_INSERTS,
	COUNT_UPDATES,
	COUNT_DELETES,
	COUNT_DUPLICATE_INSERTS,
	COUNT_MISSING_UPDATES,
	COUNT_MISSING_DELETES,
	COUNT_SKIPPED,
	COUNTERS
} Counter;

/* A table that the target follows, or once did. */
typedef struct Member
{
	char *name;
	Oid source_oid;
	Oid epoch;	 /* changes when the table is published anew, which leaves a gap */
	Oid routing; /* the signature of the routers and mappings that it was loaded by */
	bool joined;
	bool shared;				 /* does the target's table hold rows that are not ours? */
	int64 counts[COUNTERS];		 /* committed */
	int64 uncommitted[COUNTERS]; /* in the open transaction */
	bool touched;				 /* by the open transaction */
	const void *version;		 /* the description of it that was last written by */
	bool unreported;			 /* have "counts" changed since the store had them? */
} Member;

/* Every commit that ends at or before "lsn" is applied. */
typedef struct Position
{
	XLogRecPtr lsn;

	/* With split_transactions: so are this many changes of the one that commits here. */
	XLogRecPtr partial_commit;
	int64 partial_changes;

	/* The last transaction that was read for it.  Without a time: none was, from there on. */
	XLogRecPtr witness;
	TimestampTz witness_at;
} Position;

/* A destination's record on its target. */
typedef struct Ledger
{
	char *token;
	int format; /* see LEDGER_FORMAT in apply/meta.h */
	Position position;
	List *members; /* in name order */
} Ledger;

typedef enum Collision
{
	DUPLICATE_INSERT,
	MISSING_UPDATE,
	MISSING_DELETE,
	COLLISIONS
} Collision;

typedef enum Action
{
	ACTION_STOP,
	ACTION_RETRY,
	ACTION_SKIP_CHANGE,
	ACTION_SKIP_TRANSACTION,
	ACTION_ERROR, /* this and the rest are for collisions */
	ACTION_OVERWRITE,
	ACTION_INSERT,
	ACTION_SKIP
} Action;

typedef struct Rule
{
	char *table_name; /* NULL for all */
	char *event;	  /* a collision, an SQLSTATE or its class; empty for any error */
	Action action;
	int max_retries;
	int64 delay_ms;
} Rule;

/* Why changes were refused.  A lost connection is not a failure but an error. */
typedef struct Failure
{
	int sqlstate;
	char *message;
	char *hint;
	const ChangeTable *table; /* the careful way's only; may be NULL */
} Failure;

typedef struct ApplyOptions
{
	bool use_sets;
	List *rules; /* Rule, the most specific first */
	SharedRemote *source;

	/* Must keep a skipped change, of one table, for good.  It is called before the commit. */
	void (*skipped)(void *arg, const Change *change, const char *table_name, const TableInfo *target, const Failure *why);
	void *arg;
} ApplyOptions;

typedef struct Applier Applier;

/* applier.c */
extern Applier *applier_open(Remote *target, Ledger *ledger, const ApplyOptions *options);
extern Oid applier_routing(Applier *applier, const ChangeTable *table);
extern bool applier_follows(Applier *applier, const ChangeTable *table);
extern bool applier_leave_former_name(Applier *applier, const ChangeTable *table, const char *token);
extern void applier_forget_tables(Applier *applier);
extern int applier_tables_described(const Applier *applier);
extern Failure *applier_commit(Applier *applier, Position position);
extern void applier_rollback(Applier *applier);

/* fast.c and careful.c.  The changes must be of tables that the target follows. */
extern Failure *apply_fast(Applier *applier, List *changes, bool commit_follows);
extern Failure *apply_carefully(Applier *applier, const Change *change, bool can_shrink);
extern void apply_skip(Applier *applier, const Change *change, const Failure *why);

/* rules.c */
extern const char *const change_words[];
extern const char *const collision_words[];
extern const char *const action_words[];
extern Action rule_for_collision(List *rules, const ChangeTable *table, Collision collision);
extern const Rule *rule_for_error(List *rules, const Failure *failure);
extern bool sqlstate_is_about_size(int sqlstate);
extern bool sqlstate_passes(int sqlstate);

/* meta.c */
#define META_SCHEMA "tandem_meta"

/* A condition on pg_class "c", for a record that is another's: reading it runs nobody's code. */
#define META_IS_PLAIN_TABLE                                                                            \
	"c.relkind = 'r' AND NOT c.relhassubclass AND NOT EXISTS (SELECT FROM pg_attribute JOIN pg_type t" \
	" ON t.oid = atttypid WHERE attrelid = c.oid AND typnamespace <> 'pg_catalog'::regnamespace)"

extern void meta_check_owner(Remote *target);
extern void meta_begin(Remote *target);
extern void meta_drop_schema(Remote *target);

/* ledger.c */
extern void ledger_create(Remote *target, const char *token);
extern void ledger_claim(Remote *target, const char *token);
extern void ledger_settle(Remote *target, const char *token);
extern Ledger *ledger_read(Remote *target, const char *token);
extern Member *ledger_member(const Ledger *ledger, const char *name);
extern void ledger_set_members(Remote *target, const char *token, List *members, bool joined);
extern void ledger_set_position(Remote *target, const char *token, XLogRecPtr lsn);
extern void ledger_drop(Remote *target, const char *token);
extern char *ledger_commit_sql(const char *token);

#endif /* TANDEM_APPLY_H */
