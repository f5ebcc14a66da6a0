/*-------------------------------------------------------------------------
 * mend.h
 *	  Make some tables of the target match the source, wherever a compare found differences.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_MEND_H
#define TANDEM_MEND_H

#include "compare/suspects.h"

typedef struct MendTable
{
	int table_no; /* in the compare */
	Comparison *comparison;
	const KeyOrder *key; /* on the target; NULL for a table without one */

	/* Temporary tables on the target, which hold what is to be done. */
	char *gone;	   /* keys; without a key, fingerprints with a number of copies */
	char *changed; /* whole rows */
	char *fresh;   /* whole rows */

	int64 inserted;
	int64 updated;
	int64 deleted;
	int64 present; /* without a key: the copies that the target has of the rows to insert */
	int64 moved;   /* rows left alone, as a subscription is about to change them */
} MendTable;

/* Repairs one group of tables in one transaction, or writes the script that would. */
typedef struct Mender
{
	const char *compare_job;
	Remote *source;
	Remote *target;
	const char *snapshot; /* to read the source under, or NULL for now */
	bool is_repair;		  /* else a job levels its tables, and sees to foreign keys and sequences itself */
	List *tables;		  /* MendTable */

	/* Takes each statement for the target; NULL to run them. */
	void (*script)(void *arg, const char *sql);
	void *script_arg;

	Remote *present; /* sees the source's present, if the target subscribes to it */
	int culprit;	 /* after an error: the number of the table that caused it, or 0 */

	/* Temporary tables on the target, of (table_no, relation, place). */
	char *doomed;  /* the rows to delete from tables without a key */
	char *written; /* the rows that were inserted or updated */
} Mender;

#define mend_target(table) ((const TableInfo *) (table)->comparison->pair->target)

/* What identifies a row without a key to the statement that deletes it. */
#define FINGERPRINT "sha256(convert_to(ROW(%s)::text, getdatabaseencoding()))"

/* mend.c */
extern MendTable *mend_table_make(int table_no, const TablePair *pair, List *options);
extern List *mend_groups(Remote *target, List *table_numbers, List *pairs);
extern void mend(Mender *mender);
extern void mender_emit(Mender *mender, const char *sql);

/* mend_sql.c */
extern char *mend_staging_sql(const MendTable *table);
extern char *mend_prepare_changes(Mender *mender, List *tables);
extern char *mend_is_replaced_sql(const Mender *mender, const MendTable *table);
extern char *mend_raise_sql(const char *condition, const char *sqlstate, const TableInfo *table,
							const char *message, const char *hint);

/* mend_constraints.c */
extern char *mend_constraint_checks(Mender *mender, const MendTable *table);

/* mend_sequences.c */
extern char *mend_sequence_moves(Mender *mender, const MendTable *table);

/* repair.c */
extern const JobKind repair_kind;

extern List *differing_tables(const char *compare_id, List **names);

/* repair_task.c */
extern void repair_add_tasks(Job *job, List *numbers);
extern void repair_run_task(Worker *worker, Task *task);
extern void repair_fail_table(Job *job, int table_no, const ErrorData *error);
extern void repair_raise_failure(Job *job);

/* level.c */
extern void compare_resync_tables(Job *job, List *table_numbers);

#endif /* TANDEM_MEND_H */
