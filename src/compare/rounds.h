/*-------------------------------------------------------------------------
 * rounds.h
 *	  The rounds of a compare, and their tasks.
 *
 * A Task has the fields "sql", "label" and "flag" for its kind of job to interpret.  They are
 * stored with the job, and mean this:
 *
 *	  phase       sql                          label          flag
 *	  boundaries  -                            -              -
 *	  digest      {source range,target range}  group bits     refresh the boundary keys too
 *	  narrow      the same, then a GroupSet    part bits      -
 *	  examine     -                            the part       -
 *	  recheck     the part, or NULL for all    round, from 1  a follower has not caught up
 *	  repair      {table numbers}              -              -
 *
 * A range is an SQL condition on the table's rows.  A GroupSet is given as its bitmap, in hex.
 * "Group bits" and "part bits" are how many bits of a hash give its hash group and its part.  A
 * task's "predicate" only tells the user which rows it covers.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPARE_ROUNDS_H
#define TANDEM_COMPARE_ROUNDS_H

#include "storage/itemptr.h"

#include "compare/compare.h"

#define JOB_KIND_COMPARE "compare"

#define PHASE_BOUNDARIES "boundaries"
#define PHASE_DIGEST "digest"
#define PHASE_NARROW "narrow"
#define PHASE_EXAMINE "examine"
#define PHASE_RECHECK "recheck"

/* The job option that says how many tables a compare has selected on the source. */
#define OPTION_SELECTED_TABLES "selected"

/*
 * A hash that the narrow round has listed, which stands for all the rows that have it.  Arrays
 * of these are stored in tandem.compare_scratch byte for byte.
 */
typedef struct ListedHash
{
	int64 hash;
	int64 surplus; /* copies on the source, less those on the target */

	/* Where one of the rows is, on the node that has more of them. */
	Oid tableoid;
	ItemPointerData ctid;
} ListedHash;

/* rounds.c: what the coordinator does, in this order */
extern void rounds_reset_for_resume(Job *job);
extern void rounds_run_under_snapshots(Job *job, List *table_numbers);
extern void rounds_run_rechecks(Job *job);
extern void rounds_finish(Job *job);

extern void rounds_run_task(Worker *worker, Task *task);

/* ranges.c */
extern void ranges_add_digest_tasks(Job *job, List *table_numbers);
extern void ranges_run_boundaries_task(Worker *worker, Task *task);

/* scan.c */
extern void scan_begin_reading(Worker *worker, const Task *task);
extern void scan_end_reading(Worker *worker);
extern void scan_run_digest_task(Worker *worker, Task *task);
extern void scan_run_narrow_task(Worker *worker, Task *task);
extern int scan_cancel_matching_hashes(ListedHash *entries, int count);

/* examine.c */
extern void examine_run_task(Worker *worker, Task *task);
extern void examine_run_recheck_task(Worker *worker, Task *task);

#endif /* TANDEM_COMPARE_ROUNDS_H */
