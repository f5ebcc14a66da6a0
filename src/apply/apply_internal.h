/*-------------------------------------------------------------------------
 * apply_internal.h
 *	  What the files of this folder share.  apply.h gives the overview.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_APPLY_INTERNAL_H
#define TANDEM_APPLY_INTERNAL_H

#include "apply/apply.h"
#include "node/default_settings.h"
#include "node/deferrable.h"
#include "node/fence_objects.h"
#include "plan/plan.h"

/* Finds the publications that would send our records to the target's own subscribers. */
#define META_PUBLICATIONS_SQL                               \
	"SELECT pubname FROM pg_publication WHERE puballtables" \
	" AND (pubinsert OR pubupdate OR pubdelete)"

/* A text that changes with anything that the ApplyTable of a target's table depends on. */
#define TABLE_VERSION_SQL(table)                                                              \
	"concat((SELECT ROW(relnamespace, relname, row_security_active(oid)) FROM pg_class"       \
	"   WHERE oid = " table "),"                                                              \
	" ARRAY(SELECT xmin FROM pg_attribute WHERE attrelid = " table " ORDER BY attnum),"       \
	" ARRAY(SELECT (oid, tgenabled) FROM pg_trigger WHERE tgrelid = " table                   \
	"   AND NOT " IS_FENCE_TRIGGER_SQL " ORDER BY 1),"                                        \
	" ARRAY(SELECT (oid, ev_enabled) FROM pg_rewrite WHERE ev_class = " table " ORDER BY 1)," \
	" ARRAY(SELECT oid FROM pg_constraint WHERE conrelid = " table " ORDER BY 1),"            \
	" ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = " table " AND indisunique"       \
	"   ORDER BY 1),"                                                                         \
	" (SELECT max(oid) FROM pg_cast))"

/* The columns of a change by which a statement finds a row of the target. */
typedef struct RowMatch
{
	int ncolumns;
	int *columns;		   /* positions in the change */
	const KeyOrder *order; /* their equality operators; NULL to compare their text */
	bool unique;		   /* does the target's key guarantee that at most one row matches? */
} RowMatch;

/* How the changes of one version of a source table are written.  describe.c fills it in. */
typedef struct ApplyTable
{
	const ChangeTable *source; /* the hash key */
	TableState *state;		   /* NULL if the target does not follow the table */

	/* The rest is set only if the target follows the table. */
	TableInfo *target;
	char *version; /* of the target's table; see TABLE_VERSION_SQL */

	/* By position in the change. */
	const TableColumn **columns; /* the target's columns */
	char **types;				 /* the type that each value's text is cast to */
	const char **string_types;	 /* the string type that it has in a set; see describe.c */

	RowMatch key;	   /* the target's key; it has no columns if the changes lack any of them */
	RowMatch identity; /* finds the row of an update or a delete */

	bool has_identity_column; /* one that is GENERATED ALWAYS AS IDENTITY */
	bool has_rules;			  /* has it rewrite rules (CREATE RULE)? */
	bool fires_triggers;	  /* do those, triggers or foreign keys see each change? */
	bool collapsible;		  /* is it enough to write the net effect of a row's changes? */
	bool takes_sets;		  /* has every column a string type? */
	bool converts_money;	  /* do we parse money ourselves, so lc_monetary need not be pinned? */
	int kept_settings;		  /* KEEP_ flags: the pinned settings that its statements need */
	List *deferrable_keys;	  /* DeferrableKey */

	List *statements;			/* Statement; those that were built for it so far */
	struct NetChanges *pending; /* only within one call of apply_changes_in_batch() */
	int written_index;			/* its place in "written" of the last transaction that wrote it */
} ApplyTable;

typedef enum StatementKind
{
	STATEMENT_INSERT,
	STATEMENT_UPSERT,
	STATEMENT_UPDATE,
	STATEMENT_REPLACE, /* an update by delete and insert, which can set identity columns */
	STATEMENT_DELETE,
	STATEMENT_FIND /* only looks whether a row is there */
} StatementKind;

#define statement_writes(kind) ((kind) != STATEMENT_DELETE && (kind) != STATEMENT_FIND)

/* A statement that is prepared on the target when it is first sent. */
typedef struct Statement
{
	char name[16];
	char *sql;
	int nparams;
	bool prepared; /* or is about to be, by a message that is in the pipeline */

	/* For one on a table.  Its parameters are the columns in "mask", then those of "match". */
	StatementKind kind;
	bool is_set;		   /* is each parameter an array, with an element for each row? */
	bool checks_count;	   /* does it fail unless it finds each row (STATEMENT_FIND: none)? */
	bool returns_ctids;	   /* does it return the tableoid and ctid of each row that it wrote? */
	const RowMatch *match; /* NULL for an insert or an upsert */
	bool *mask;			   /* the columns that it writes, by position in the change */
} Statement;

/* For a statement that may affect any number of rows. */
#define ANY_COUNT (-1)

/* The statements that were sent to the target, and whose results are not read yet. */
typedef struct Pipeline
{
	Remote *target;
	List *pending;	 /* see pipeline.c */
	bool must_count; /* has any of them a row count that only we can check? */
	int nprepared;	 /* statements that the session holds prepared */

	/* From the last pipeline_sync(). */
	int64 last_count;		 /* the rows that its last statement affected */
	const Statement *failed; /* the statement that raised an error, if it was a prepared one */
} Pipeline;

struct Applier
{
	Remote *target;
	ApplyOptions options;
	ApplyProgress *progress;
	Pipeline pipeline;

	/* The ApplyTable of each ChangeTable that was seen. */
	MemoryContext tables_context;
	struct HTAB *tables;
	ApplyTable *last_table; /* the last that was looked up */
	int nstatements;		/* built for those tables */

	/* Statements that are not on a table. */
	Statement move_position;
	Statement check_versions;
	Statement pin;				   /* puts our pinned settings in effect */
	Statement unpin[KEEP_ALL + 1]; /* puts the target's own in effect, but for some KEEP_ flags */
	const Statement *unpinned;	   /* the one of those that is in effect, or NULL */
};

/* What a batch has done to one of the destination's tables. */
typedef struct BatchTable
{
	TableState *state;
	int64 counts[NUM_APPLY_COUNTERS];
	const ChangeTable *version; /* of its last change in batch apply, or NULL */
} BatchTable;

/* A table of the target that a batch has written. */
typedef struct WrittenTable
{
	ApplyTable *table;
	StringInfoData *ctids; /* for each deferrable key, the rows to check, as an unfinished array */
} WrittenTable;

/* With this many bytes of ctids, we stop collecting them and check the whole table. */
#define MAX_CTID_BYTES (4 * 1024 * 1024)

/* The transaction that a batch has on the target. */
typedef struct TargetTransaction
{
	Applier *applier;
	Batch *batch;
	List *written; /* WrittenTable */
} TargetTransaction;

/* applier.c */
extern ApplyTable *applier_table(Applier *applier, const ChangeTable *source);
extern void applier_trim_statements(Applier *applier);

/* batch.c */
extern BatchTable *batch_table(Batch *batch, TableState *state);
extern void batch_add_skipped(Batch *batch, TableState *state, const SkippedChange *skipped);
extern void batch_mark_committed(Batch *batch, ApplyProgress *progress);

/* collision.c */
typedef struct CollisionOutcome
{
	bool collided[NUM_COLLISIONS];
	bool skip; /* is the failure a collision whose rule is to skip the change? */
} CollisionOutcome;

extern ApplyFailure *apply_with_collision_rules(TargetTransaction *xact, ApplyTable *table,
												const Change *change, CollisionOutcome *outcome);

/* describe.c */
extern void apply_table_describe(Applier *applier, ApplyTable *table);

/* hash_trees.c */
extern TableInfo *hash_tree_write_target(Applier *applier, const ChangeTable *source,
										 TableInfo *same_name);

/* meta.c */
extern void meta_require_unpublished(Remote *target);

/* pipeline.c */
extern void pipeline_send_sql(Pipeline *pipeline, const char *sql);
extern void pipeline_send(Pipeline *pipeline, Statement *statement, const char *const *values);
extern void pipeline_send_write(Pipeline *pipeline, Statement *statement,
								const char *const *values, const int *lengths, int64 expected,
								WrittenTable *written);
extern ApplyFailure *pipeline_sync(Pipeline *pipeline);

/* progress.c */
extern Statement apply_progress_move_statement(const char *token);
extern const char **apply_progress_move_params(const Batch *batch);

/* rules.c */
extern RuleAction rule_for_collision(List *rules, const ChangeTable *table, Collision collision);
extern ApplyFailure *apply_failure_make(int sqlstate, const char *message, const char *hint);

/* statement.c */
extern bool row_match_differs(const RowMatch *match, const RowValue *a, const RowValue *b);
extern void statement_send_row(TargetTransaction *xact, ApplyTable *table, StatementKind kind,
							   const RowMatch *match, const RowValue *old_row,
							   const RowValue *new_row, int64 expected);
extern bool statement_send_set(TargetTransaction *xact, ApplyTable *table, StatementKind kind,
							   const RowMatch *match, List *rows, int64 expected);
extern void statement_send_change(TargetTransaction *xact, ApplyTable *table,
								  const Change *change);

/* statement_sql.c */
extern char *statement_build_sql(const ApplyTable *table, Statement *statement);

/* transaction.c */
extern TargetTransaction *transaction_for_batch(Applier *applier, Batch *batch);
extern WrittenTable *transaction_prepare_write(TargetTransaction *xact, ApplyTable *table);
extern void transaction_pin_settings(TargetTransaction *xact);
extern void transaction_unpin_settings(TargetTransaction *xact, int kept_settings);

/* truncate.c */
extern ApplyFailure *truncate_check_not_shared(Applier *applier, const Change *change);
extern void truncate_send(TargetTransaction *xact, const Change *change);
extern ApplyFailure *truncate_by_row(TargetTransaction *xact, const Change *change);

#endif /* TANDEM_APPLY_INTERNAL_H */
