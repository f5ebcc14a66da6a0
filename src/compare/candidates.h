/*-------------------------------------------------------------------------
 * candidates.h
 *	  Rows that may differ: how they are held in memory, and looked up on a node.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPARE_CANDIDATES_H
#define TANDEM_COMPARE_CANDIDATES_H

#include "compare/digest.h"
#include "plan/plan.h"

/* A row that may differ.  In count mode a table has one candidate, which stands for all of it. */
typedef struct Candidate
{
	char *identity; /* the key as an array literal; without a key, the row's hash */

	/* From the last Observation of it on each node. */
	int64 source_hash;
	int64 source_version;
	int64 target_version;

	int64 changes; /* how many rechecks found that it had changed */
} Candidate;

/* How many rows of a batch or a table differ, or cannot be judged. */
typedef struct DifferenceCounts
{
	int64 missing; /* on the source only */
	int64 extra;   /* on the target only */
	int64 changed; /* with the same key and other values */
	int64 unsettled;
} DifferenceCounts;

/*
 * Up to CANDIDATE_BATCH_SIZE candidates of one table, which are one row of the catalog.
 *
 * In a table without a key the candidates ascend by hash, within a batch and from each batch to
 * the next.  An Observer relies on that.
 */
typedef struct CandidateBatch
{
	int64 job_id;
	int table_no;
	int part;
	int batch_no; /* within the part, from 1 */
	int round;	  /* the last recheck that looked at it, or 0 */
	int64 shape;  /* digest_shape() at that time */
	int count;
	Candidate *candidates;
	DifferenceCounts counts; /* the verdict; only the last round fills it */
} CandidateBatch;

/* What one node has of a candidate.  It is all zeros if the node lacks the row. */
typedef struct Observation
{
	int64 copies;  /* 1 with a key; else the rows with this hash, or in count mode all rows */
	int64 hash;	   /* of the row's text; 0 in a table without a key */
	int64 version; /* changes whenever the row does; without a key, the same as "copies" */

	/* Where one copy is, as text. */
	char *tableoid;
	char *ctid;
} Observation;

/* A candidate that the last round has found to differ. */
typedef struct Difference
{
	const Observation *source;
	const Observation *target;
} Difference;

/* An Observer looks up the candidates of one table on one node, within a transaction there. */
typedef struct Observer Observer;

/* observer.c */
extern Observer *observer_open(const Comparison *comparison, Remote *remote, const TableInfo *table,
							   const GroupSet *groups);
extern void observer_close(Observer *observer);
extern const KeyOrder *observer_key(Observer *observer);
extern void observer_send_lookup(Observer *observer, const CandidateBatch *batch);
extern Observation *observer_finish_lookup(Observer *observer, const CandidateBatch *batch);
extern Observation *observer_fetch_keys(Observer *observer, List *listed, CandidateBatch *batch);
extern void observer_begin_fetch(Observer *observer, List *observations, const char *values);
extern PGresult *observer_next_row(Observer *observer);
extern void observer_end_fetch(Observer *observer);

/* differences.c */
extern void differences_save(const Job *job, const Comparison *comparison,
							 const CandidateBatch *batch, List *differences, Observer *source,
							 Observer *target);

#endif /* TANDEM_COMPARE_CANDIDATES_H */
