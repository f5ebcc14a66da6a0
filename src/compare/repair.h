/*-------------------------------------------------------------------------
 * repair.h
 *	  Make tables of the target match the source, wherever a compare found differences.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPARE_REPAIR_H
#define TANDEM_COMPARE_REPAIR_H

#include "compare/candidates.h"

#define JOB_KIND_REPAIR "repair"

/*
 * A format for the fingerprint of a row, given its columns.  It identifies the rows to delete
 * from a table without a key.  Unlike a ctid, it still holds when a script is run later.
 */
#define FINGERPRINT "sha256(convert_to(ROW(%s)::text, getdatabaseencoding()))"

/* The repair of one table. */
typedef struct RepairTable
{
	int table_no; /* its number in the compare */
	Comparison *comparison;
	const TableInfo *source; /* these two are those of comparison->pair */
	const TableInfo *target;
	const KeyOrder *key; /* on the target, set by staging; NULL for a table without a key */

	/* The names of the staging tables: temporary tables on the target that hold the changes. */
	char *staged_deletes; /* keys; without a key, fingerprints with a number of copies */
	char *staged_updates; /* whole rows */
	char *staged_inserts; /* whole rows */

	/* How many rows have been staged. */
	int64 inserted;
	int64 updated;
	int64 deleted;

	int64 existing_copies; /* without a key: the copies that the target has of rows to insert */
	int64 skipped;		   /* rows left alone because a subscription is about to change them */
} RepairTable;

/*
 * The repair of some tables in one transaction, or the writing of a script that would do it.
 * The caller sets the fields down to "script_arg", and zeroes the rest; "tables" is filled by
 * repair_group_add_table().
 */
typedef struct RepairGroup
{
	int64 compare_id; /* the job whose candidates are repaired */
	Remote *source;
	Remote *target;
	const char *snapshot; /* an exported snapshot to read the source under, or NULL for a new one */
	List *tables;		  /* RepairTable */

	/* Is this part of a job of another kind, which sees to foreign keys and sequences itself? */
	bool is_resync;

	/* If this is set, it is given each statement that would change the target, and none is run. */
	void (*script)(void *arg, const char *sql);
	void *script_arg;

	/* If the target subscribes to any of the tables: a second connection to the source. */
	Remote *source_now;

	/* After an error: the number of the table that caused it, or 0 if that is not known. */
	int failed_table_no;

	/* The names of temporary tables on the target, with the columns (table_no, relation, place). */
	char *keyless_deletes; /* the rows to delete from tables without a key */
	char *written_rows;	   /* the rows that were inserted or updated */
} RepairGroup;

/* Return how many changes of the table are staged. */
static inline int64
repair_staged_count(const RepairTable *table)
{
	return table->inserted + table->updated + table->deleted;
}

/* repair_checks.c */
extern Job *repair_arg_compare(FunctionCallInfo fcinfo, int n);
extern List *repair_check_tables(Preflight *preflight, const Job *compare, List *table_numbers,
								 List *names, DigestMethod *method);

/* repair_group.c */
extern List *repair_group_by_foreign_keys(Remote *target, List *table_numbers, List *pairs);
extern void repair_group_add_table(RepairGroup *group, int table_no, const TablePair *pair,
								   List *options);
extern void repair_group_run(RepairGroup *group);

/* repair_stage.c */
extern void repair_stage_table(RepairGroup *group, RepairTable *table);
extern int64 repair_count_rows_changed_since(RepairGroup *group, RepairTable *table);

/* repair_statement.c */
extern char *repair_prepare_statement(RepairGroup *group, List *tables);

/* repair_constraints.c */
extern char *repair_prepare_constraint_checks(RepairGroup *group, const RepairTable *table);

/* repair_sequences.c */
extern char *repair_sequence_moves_sql(RepairGroup *group, const RepairTable *table);

/* repair_sql.c */
extern void repair_emit(RepairGroup *group, const char *sql);
extern char *repair_all_columns_sql(const RepairTable *table);
extern char *repair_key_columns_sql(const RepairTable *table);
extern char *repair_same_key_sql(const RepairTable *table);
extern char *repair_raise_if_sql(const char *condition, const char *sqlstate,
								 const TableInfo *table, const char *message, const char *hint);

#endif /* TANDEM_COMPARE_REPAIR_H */
