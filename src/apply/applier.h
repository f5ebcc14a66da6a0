/*-------------------------------------------------------------------------
 * applier.h
 *	  What the files of this folder share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_APPLIER_H
#define TANDEM_APPLIER_H

#include "apply/apply.h"
#include "node/deferrable.h"
#include "node/default_settings.h"
#include "plan/plan.h"

/* A text that changes with anything that a table's description depends on. */
#define TABLE_VERSION_SQL(table)                                                              \
	"concat((SELECT ROW(relnamespace, relname, row_security_active(oid)) FROM pg_class"       \
	"   WHERE oid = " table "),"                                                              \
	" ARRAY(SELECT xmin FROM pg_attribute WHERE attrelid = " table " ORDER BY attnum),"       \
	" ARRAY(SELECT (oid, tgenabled) FROM pg_trigger WHERE tgrelid = " table " ORDER BY 1),"   \
	" ARRAY(SELECT (oid, ev_enabled) FROM pg_rewrite WHERE ev_class = " table " ORDER BY 1)," \
	" ARRAY(SELECT oid FROM pg_constraint WHERE conrelid = " table " ORDER BY 1),"            \
	" ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = " table " AND indisunique"       \
	"   ORDER BY 1),"                                                                         \
	" (SELECT max(oid) FROM pg_cast))"

/* Some columns of a change that pick one row of the target. */
typedef struct Match
{
	int ncolumns;
	int *columns;		   /* positions in the change */
	const KeyOrder *order; /* their operators; NULL to go by their text */
	bool unique;		   /* does the target's key guarantee one row? */
} Match;

/* How the changes of one version of a source table are written. */
typedef struct ApplyTable
{
	const ChangeTable *source;
	TableState *member; /* NULL if the target does not follow it */
	TableState *former; /* the same table under a name that it has left, or NULL */
	TableInfo *target;
	const TableColumn **columns; /* the target's, by position in the change */
	char **types;				 /* what their text is cast to */
	const char **carriers;		 /* the string type that it has in a set */
	Match key;					 /* the target's; no columns if it cannot be used */
	Match identity;				 /* what finds the row of an update or a delete */
	bool has_identity_column;	 /* GENERATED ALWAYS AS IDENTITY */
	bool has_rules;				 /* that rewrite its statements */
	bool watched;				 /* do rules, triggers or foreign keys see each change? */
	bool collapsible;			 /* would nothing show if only net changes were written? */
	bool takes_sets;			 /* has every column a carrier? */
	bool converts_money;		 /* is money's text read by us, as lc_monetary is not pinned? */
	int keeps;					 /* the pinned settings that its statements need */
	char *version;				 /* see TABLE_VERSION_SQL */
	List *deferrable_keys;		 /* DeferrableKey */
	List *statements;
	struct NetChanges *pending; /* the fast way's */

	/* In the open transaction. */
	bool written;
	StringInfoData *places; /* for each deferrable key, the ctids to check; or NULL */
} ApplyTable;

typedef enum StatementKind
{
	STATEMENT_INSERT,
	STATEMENT_UPSERT,
	STATEMENT_UPDATE,
	STATEMENT_REPLACE, /* an update by delete and insert, which can set identity columns */
	STATEMENT_DELETE,
	STATEMENT_FIND
} StatementKind;

#define statement_writes(kind) ((kind) != STATEMENT_DELETE && (kind) != STATEMENT_FIND)

/* Its parameters are the values of the columns in "mask", then those of "match". */
typedef struct Statement
{
	StatementKind kind;
	bool is_set;  /* is each parameter an array, with an element per row? */
	bool insists; /* does it fail unless it finds each row, or as STATEMENT_FIND none? */
	const Match *match;
	bool *mask;
	int nparams;
	ApplyTable *places_of; /* set if it returns where it has put rows of this table */

	char name[16];
	char *sql;
	bool prepared; /* or about to be */
} Statement;

#define ANY_COUNT (-1)

struct Applier
{
	Remote *target;
	ApplyProgress *ledger;
	List *by_oid; /* its members, sorted by their source tables */
	ApplyOptions options;
	MemoryContext tables_context;
	struct HTAB *tables;
	ApplyTable *last_table;
	int statements_made;
	int statements_prepared;
	Statement commit;
	Statement recheck;
	Statement pin;
	Statement unpin[KEEP_ALL + 1]; /* by what they keep pinned; made when first needed */

	bool in_transaction;
	MemoryContext transaction_context;
	List *touched;			   /* Member */
	List *written;			   /* ApplyTable */
	const Statement *unpinned; /* the one of "unpin" that is in effect, or NULL */

	List *expected;	 /* what the statements in the pipeline should give */
	bool must_count; /* has any of them a count that only we check? */
	int64 last_count;
	const Statement *failed; /* at the last sync, if it was a prepared one */
};

/* applier.c */
extern ApplyTable *applier_table(Applier *applier, const ChangeTable *source);
extern void applier_begin(Applier *applier);
extern void applier_begin_writing(Applier *applier, ApplyTable *table);
extern void applier_count(Applier *applier, const ApplyTable *table, ApplyCounter counter);

/* describe.c */
extern void apply_table_describe(Applier *applier, ApplyTable *table);

/* statement.c */
extern void send_row(Applier *applier, ApplyTable *table, StatementKind kind, const Match *match, const RowValue *old_row,
					 const RowValue *new_row, int64 expected);
extern bool send_set(Applier *applier, ApplyTable *table, StatementKind kind, const Match *match, List *rows, int64 expected);
extern bool match_differs(const Match *match, const RowValue *a, const RowValue *b);

/* batch_apply.c */
extern void send_change(Applier *applier, ApplyTable *table, const Change *change);

/* recheck.c */
extern const char recheck_versions_sql[];
extern void recheck_send_versions(Applier *applier);
extern void recheck_note_places(Applier *applier, ApplyTable *table, const PGresult *result);
extern ApplyFailure *recheck_deferrable_keys(Applier *applier);

/* truncate.c */
extern ApplyFailure *truncate_refusal(Applier *applier, const Change *change);
extern void truncate_send(Applier *applier, const Change *change);
extern ApplyFailure *truncate_carefully(Applier *applier, const Change *change);

/* pipeline.c */
extern void pipeline_sql(Applier *applier, const char *sql);
extern void pipeline_send(Applier *applier, Statement *statement, const char *const *values, const int *lengths, int64 expected);
extern ApplyFailure *pipeline_sync(Applier *applier);

#endif /* TANDEM_APPLIER_H */
