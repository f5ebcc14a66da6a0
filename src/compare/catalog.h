/*-------------------------------------------------------------------------
 * catalog.h
 *	  What compares and repairs keep in the extension's catalog.
 *
 * None of these functions checks who owns the job; that is for the caller to have done.  In a
 * background worker each is a transaction of its own, unless the caller puts it between
 * catalog_begin() and catalog_commit().  Results are in the caller's memory context.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPARE_CATALOG_H
#define TANDEM_COMPARE_CATALOG_H

#include "base/catalog.h"
#include "compare/candidates.h"
#include "compare/rounds.h"

/* A table of a job that has an error. */
typedef struct FailedTable
{
	char *name;
	char *error;
	bool open; /* if not, its rows were compared, and the error is about its parents */
} FailedTable;

/* One part of one table. */
typedef struct TablePart
{
	int table_no;
	int part;
} TablePart;

/* A range whose digests differ between the nodes, as its digest task describes it. */
typedef struct DifferingRange
{
	char *chunk_id;	  /* for scratch_load_sums() */
	char *predicate;  /* only tells the user which rows the range covers */
	List *conditions; /* that of the range on the source, and that on the target */
	int group_bits;
	int64 work;
	int64 source_rows;
} DifferingRange;

/* A position in the batches of a table, for candidates_next_batch(). */
typedef struct BatchCursor
{
	int64 job_id;
	int table_no;
	int only_part; /* or ALL_PARTS */

	/* The batch that was returned last.  Both start at zero. */
	int part;
	int batch_no;
} BatchCursor;

#define ALL_PARTS (-1)

/* The column "equal" of the view tandem.comparisons. */
typedef enum Equality
{
	EQUALITY_UNKNOWN,
	EQUALITY_EQUAL,
	EQUALITY_DIFFERENT
} Equality;

/* A row of the view tandem.comparisons. */
typedef struct CompareResult
{
	Equality equality;
	bool done;		/* did the job run to its end? */
	char **columns; /* the whole row as text, for tandem.compare() to return */
} CompareResult;

/* The kinds of difference that a compare has found, each of which has a cure of its own. */
typedef struct CompareFindings
{
	bool rows_differ;
	int64 nfailed_tables;	/* those that could not be compared */
	int64 nother_parents;	/* the tables that have other parents or bounds */
	int64 ndefinitions;		/* those that differ */
	bool has_extra_objects; /* is one of them on the target only? */
} CompareFindings;

/* The facts about the job named to tandem.repair() that decide whether it can be repaired from. */
typedef struct RepairInput
{
	char *kind;
	char *state;
	char *mode; /* the option; NULL if the job has none */
} RepairInput;

/* The tables that a repair job could not repair. */
typedef struct RepairFailure
{
	int64 ntables;
	List *names;	 /* of the first few, beginning with the table that "error" is of */
	ErrorData error; /* only its SQLSTATE, message, detail and hint are set */
} RepairFailure;

/* table_catalog.c: a compare's rows of tandem.job_table */
extern int compare_table_lookup(int64 job_id, const char *name, bool *open);
extern void compare_table_set_error(int64 job_id, int table_no, const char *error);
extern void compare_table_reopen(int64 job_id, int table_no);
extern void compare_table_close_as_equal(int64 job_id, int table_no);
extern List *compare_tables_open(int64 job_id);
extern List *compare_tables_digested(int64 job_id);
extern List *compare_tables_differing(int64 job_id, List **names);
extern List *compare_tables_first_failed(int64 job_id, int limit, int64 *total);
extern FailedTable *compare_tables_find_open_failed(int64 job_id);
extern List *compare_tables_parts(int64 job_id, const char *sql);
extern void compare_tables_delete_open(int64 job_id, List *names);
extern void compare_tables_add_errors(int64 job_id, List *findings);
extern void compare_tables_mark_open_as_dropped(int64 job_id);
extern void compare_tables_clear_counts(int64 job_id);
extern void compare_tables_reset_open(int64 job_id);
extern void compare_tables_close(int64 job_id);
extern void compare_tables_discard_resync(int64 job_id);

/* scratch_catalog.c: tandem.compare_scratch */
extern void scratch_clear_task(int64 job_id, const Task *task);
extern void scratch_save_sums(int64 job_id, const Task *task, const uint64 *sums, int count);
extern List *scratch_differing_ranges(int64 job_id, int table_no);
extern uint64 *scratch_load_sums(const char *chunk_id);
extern void scratch_save_hashes(int64 job_id, const Task *task, int part, const ListedHash *entries,
								int count);
extern List *scratch_parts(int64 job_id);
extern ListedHash *scratch_load_hashes(int64 job_id, int table_no, int part, int *count);
extern void scratch_save_match_checksum(int64 job_id, const Task *task, uint64 checksum);
extern List *scratch_tables_with_bad_checksum(int64 job_id);
extern void scratch_delete_parts(int64 job_id);

/* candidate_catalog.c: tandem.suspect_batch and tandem.difference */
extern CandidateBatch *candidates_make_batch(int64 job_id, int table_no, int part, int batch_no);
extern CandidateBatch *candidates_next_batch(BatchCursor *cursor);
extern void candidates_save_batch(const CandidateBatch *batch);
extern List *candidates_parts(int64 job_id);
extern GroupSet *candidates_hash_groups(int64 job_id, int table_no);
extern void differences_insert(const CandidateBatch *batch, const char *json);
extern void differences_delete_of_batch(const CandidateBatch *batch);
extern int64 differences_count(int64 job_id, int table_no);
extern void differences_trim(int64 job_id, int64 max_differences);

/* definition_catalog.c: tandem.definition_difference */
extern void definitions_save(int64 job_id, List *differences);

/* result_catalog.c: the outcome of a compare or a repair */
extern CompareResult compare_get_result(int64 job_id);
extern CompareFindings compare_get_findings(int64 job_id);
extern char *compare_get_summary(int64 job_id);
extern ReportTable compare_report_tables(int64 job_id);
extern ReportTable compare_report_differences(int64 job_id);
extern ReportTable compare_report_definitions(int64 job_id);
extern char **repair_get_result(int64 job_id);

/* repair_catalog.c: the progress and the failures of a repair */
extern RepairInput repair_get_input(int64 job_id);
extern void repair_delete_unfinished_tasks(int64 job_id);
extern List *repair_tables_not_repaired(int64 job_id);
extern List *repair_tables_to_try(int64 job_id, List *table_numbers);
extern char *table_numbers_array(List *table_numbers);
extern List *table_numbers_parse(const char *array);
extern void repair_save_counts(int64 job_id, int table_no, const DifferenceCounts *counts);
extern void repair_save_failure(Job *job, int table_no, const ErrorData *error);
extern RepairFailure *repair_get_failure(int64 job_id);

#endif /* TANDEM_COMPARE_CATALOG_H */
