/*-------------------------------------------------------------------------
 * compare.h
 *	  Find the rows in which two nodes' tables differ, and repair them on the target.
 *
 * A compare is a job that works in rounds of tasks:
 *
 * 1. digest: both nodes hash every row of a range, and return only the count of the rows
 *    and the sums of their hashes.  A table whose counts and sums agree is equal.
 * 2. narrow: where the sums differ, the nodes list the rows' hashes.  Those that both nodes
 *    have equally often are dropped.
 * 3. examine: the rows behind the remaining hashes are looked up on both nodes.  Those that
 *    differ are stored as candidates.
 * 4. recheck: the candidates are looked up again, any number of times, to tell a lasting
 *    difference from replication lag.
 *
 * The first three rounds read under one snapshot on each node.  What a round leaves for the
 * next is in the extension's catalog, so no process holds more than a bounded part of it.
 *
 * The coordinator also compares the tables' parents, and at the end, if asked to, all definitions.
 *
 * A repair looks up the candidates that a compare has left, copies what must change into
 * temporary tables on the target, and applies it from there.  A resync is a compare followed
 * by a repair, both run inside another job and under that job's snapshot.
 *
 * Terms:
 *
 *	  range       some of a table's pages, which one task reads
 *	  digest      the count of some rows, and the sums of their hashes by hash group
 *	  hash group  the rows whose hashes end in the same bits; it is the unit that is listed
 *	  part        the listed hashes that begin with the same bits; one task examines them
 *	  surplus     how many copies of a row the source has, less those that the target has
 *	  candidate   a row that may differ, known by its key or, without a key, by its hash
 *	  unsettled   a candidate that cannot be judged, as it keeps changing or a node lags
 *	  open table  a table of the job that has no verdict yet
 *	  follower    a node that is a standby of the other one, or subscribes to it
 *	  hash tree   a partitioned table that is compared as a whole; see node/hash_tree.h
 *
 * The files of a compare:
 *
 *	  compare.c             tandem.compare(), and the course of its job
 *	  table_checks.c        the tables that cannot be compared
 *	  parents.c             the tables that have other parents or bounds on the two nodes
 *	  definitions.c         comparing definitions, with the differ of schema/
 *	  comparison.c          how one pair of tables is compared
 *	  rounds.c              the coordinator: from one round's outcome to the next one's tasks
 *	  ranges.c              dividing tables into ranges
 *	  scan.c                the tasks of rounds 1 and 2
 *	  examine.c             the tasks of rounds 3 and 4
 *	  observer.c            looking up candidates on one node
 *	  differences.c         the rows that are kept for the view tandem.differences
 *	  follower.c            waiting for a follower to catch up
 *	  digest_method.c       choosing how rows are hashed
 *	  digest_sql.c          the queries that hash them
 *	  digest_native.c       the C functions that those queries call, where a node has them
 *	  report_section.c      a compare's part of the HTML report
 *
 * The files of a repair:
 *
 *	  repair.c              tandem.repair(), and the course of its job
 *	  repair_script.c       tandem.repair_script()
 *	  repair_checks.c       what both check beforehand
 *	  resync.c              a compare and a repair inside another job
 *	  repair_task.c         a task, which repairs as many tables of a group as it can
 *	  repair_group.c        one transaction, for tables that foreign keys tie together
 *	  repair_stage.c        filling the temporary tables
 *	  repair_statement.c    the statement that applies them, with the parts that come from
 *	                        repair_constraints.c, repair_sequences.c and repair_sql.c
 *
 * The files named *_catalog.c read and write the extension's tables; see catalog.h.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPARE_COMPARE_H
#define TANDEM_COMPARE_COMPARE_H

#include "lib/stringinfo.h"

#include "job/job.h"

/*
 * The stage of all tasks of a compare or a repair.  Such tasks also run within a copy, where
 * this puts them before any of the copy's own.
 */
#define STAGE_COMPARE 0

/* The phase of a job while it repairs, and of the tasks that do it. */
#define PHASE_REPAIR "repair"

/* The most candidates that are stored in one row of the catalog, and looked up by one query. */
#define CANDIDATE_BATCH_SIZE 2000

/*
 * The outcome of a compare.  Both flags are false if it ended without a verdict, and also if it
 * found no difference but covered too few tables.
 */
typedef struct CompareVerdict
{
	bool equal;		   /* it covered the expected tables, and found them equal */
	bool differs;	   /* a row differs, or a table could not be compared */
	char *description; /* a sentence with the counts, or with the job's error */
} CompareVerdict;

/* The kinds of job, and the section of the report, for _PG_init() to register. */
extern const JobKind compare_kind;
extern const JobKind repair_kind;
extern void compare_report_section(StringInfo page, int64 job_id);

/* The results of a compare job. */
extern CompareVerdict compare_get_verdict(int64 job_id, int ntables);
extern List *compare_tables_with_extra_rows(int64 job_id);
extern List *compare_failed_tables(int64 job_id);

/* For other kinds of job: resync whole tables. */
extern void compare_resync_tables(Job *job, List *table_numbers);

/* For other kinds of job: repair the rows that have given keys.  Call these in this order. */
extern void compare_choose_digest(Job *job);
extern bool compare_keys_match(const TablePair *pair);
extern void repair_save_keys(const Job *job, int table_no, const TablePair *pair, int batch_no,
							 List *keys);
extern void repair_add_tasks(Job *job, List *table_numbers);

/* A job that does either must pass its tasks of STAGE_COMPARE to this. */
extern void repair_run_task(Worker *worker, Task *task);

#endif /* TANDEM_COMPARE_COMPARE_H */
