/*-------------------------------------------------------------------------
 * applier.h
 *	  What the files of this folder share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_APPLIER_H
#define TANDEM_APPLIER_H

#include "apply/apply.h"
#include "plan/boundaries.h"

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
	Member *member; /* NULL if the target does not follow it */
	Member *former; /* the same table under a name that it has left, or NULL */
	TableInfo *target;
	const TableColumn **columns; /* the target's, by position in the change */
	char **types;				 /* what their text is cast to */
	Match key;					 /* the target's; no columns if it cannot be used */
	Match identity;				 /* what finds the row of an update or a delete */
	bool has_identity_column;	 /* GENERATED ALWAYS AS IDENTITY */
	bool has_rules;				 /* that rewrite its statements */
	bool watched;				 /* do rules, triggers or foreign keys see each change? */
	bool collapsible;			 /* would nothing show if only net changes were written? */
	List *statements;
	struct NetChanges *pending; /* the fast way's */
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

	char name[16];
	char *sql;
	bool prepared; /* or about to be */
} Statement;

#define ANY_COUNT (-1)

struct Applier
{
	Remote *target;
	Ledger *ledger;
	List *by_oid; /* its members, sorted by their source tables */
	ApplyOptions options;
	MemoryContext tables_context;
	struct HTAB *tables;
	ApplyTable *last_table;
	int statements_made;
	int statements_prepared;
	Statement commit;

	bool in_transaction;
	List *touched; /* Member */

	List *expected;	 /* what the statements in the pipeline should give */
	bool must_count; /* has any of them a count that only we check? */
	int64 last_count;
	const Statement *failed; /* at the last sync, if it was a prepared one */
};

/* applier.c */
extern ApplyTable *applier_table(Applier *applier, const ChangeTable *source);
extern void applier_begin(Applier *applier);
extern void applier_count(Applier *applier, const ApplyTable *table, Counter counter);

/* describe.c */
extern void apply_table_describe(Applier *applier, ApplyTable *table);

/* statement.c */
extern void send_row(Applier *applier, ApplyTable *table, StatementKind kind, const Match *match, const RowValue *old_row,
					 const RowValue *new_row, int64 expected);
extern bool send_set(Applier *applier, ApplyTable *table, StatementKind kind, const Match *match, List *rows, int64 expected);
extern bool match_differs(const Match *match, const RowValue *a, const RowValue *b);
extern char *truncate_list(Applier *applier, const Change *change);

/* fast.c */
extern void send_change(Applier *applier, ApplyTable *table, const Change *change);

/* pipeline.c */
extern void pipeline_sql(Applier *applier, const char *sql);
extern void pipeline_send(Applier *applier, Statement *statement, const char *const *values, const int *lengths, int64 expected);
extern Failure *pipeline_sync(Applier *applier);

#endif /* TANDEM_APPLIER_H */
