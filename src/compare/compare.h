/*-------------------------------------------------------------------------
 * compare.h
 *	  Compare two nodes' tables, in rounds of tasks.
 *
 * 1. digest: each range of a table is summed on both nodes.
 * 2. narrow: the rows of the groups that differ are listed, as hashes.
 * 3. examine: hashes without a twin are looked up, and become suspects.
 * 4. recheck: suspects are looked at again, any number of times.
 *
 * The first three read under one snapshot on each node.  What a round leaves for
 * the next is in the store, so no process holds more than a bounded part of it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPARE_H
#define TANDEM_COMPARE_H

#include "storage/itemptr.h"

#include "base/catalog.h"
#include "compare/digest.h"
#include "job/job.h"

/* These tasks also run within a copy, where they come before any of its own. */
#define STAGE_COMPARE 0

#define PHASE_DIGEST "digest"
#define PHASE_BOUNDARIES "boundaries"
#define PHASE_NARROW "narrow"
#define PHASE_EXAMINE "examine"
#define PHASE_RECHECK "recheck"
#define PHASE_REPAIR "repair"

/* The job option that says how many tables a compare has selected on the source. */
#define OPTION_SELECTED_TABLES "selected"

/* Rows with one hash that the two nodes do not have equally often. */
typedef struct Listed
{
	int64 hash;
	int64 surplus; /* copies on the source, less those on the target */
	Oid relation;  /* where one of them is, on the node that has more */
	ItemPointerData place;
} Listed;

/* The outcome of a compare.  If it ended without a verdict, both flags are false. */
typedef struct CompareVerdict
{
	bool equal;		   /* it covered the expected tables, and found them equal */
	bool differs;	   /* a row differs, or a table could not be compared */
	char *description; /* a sentence with the counts, or with the job's error */
} CompareVerdict;

extern const JobKind compare_kind;

extern CompareVerdict compare_get_verdict(int64 job_id, int ntables);
extern List *compare_tables_with_extra_rows(int64 job_id);
extern List *compare_failed_tables(int64 job_id);
extern void compare_choose_digest(Job *job);
extern void repair_save_keys(const Job *job, int table_no, const TablePair *pair, int batch_no,
							 List *keys);

/* rounds.c */
extern void compare_forget_rounds(Job *job);
extern void compare_under_snapshots(Job *job, List *table_numbers);
extern void compare_recheck(Job *job);
extern void compare_tally(Job *job);
extern void compare_run_task(Worker *worker, Task *task);

/* ranges.c */
extern void ranges_add_tasks(Job *job, List *table_numbers);
extern void ranges_refresh(Remote *source, const TableInfo *table);

/* scan.c */
extern void scan_begin(Worker *worker, const Task *task);
extern void scan_end(Worker *worker);
extern void scan_digest(Worker *worker, Task *task);
extern void scan_narrow(Worker *worker, Task *task);
extern void *scan_load_chunk(const char *chunk_id, Size *size);
extern Listed *scan_load_part(const Job *job, int table_no, int part, int *count);
extern void scan_save_balance(const Worker *worker, const Task *task, uint64 balance);
extern CatalogResult *scan_unbalanced_tables(const Job *job);

/* examine.c */
extern void examine_part(Worker *worker, Task *task);
extern void examine_again(Worker *worker, Task *task);

/* pairs.c */
extern bool compare_keys_match(const TablePair *pair);
extern void compare_merge_hash_trees(Preflight *preflight);
extern void compare_check_pairs(Preflight *preflight);
extern List *compare_target_only_tables(Preflight *preflight);

/* section.c */
extern char *compare_summary(const char *job_id);
extern void compare_report_section(StringInfo page, const char *job_id);

#include "compare/mend.h"

#endif /* TANDEM_COMPARE_H */
