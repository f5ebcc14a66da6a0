/*-------------------------------------------------------------------------
 * suspects.h
 *	  Rows that may differ: how they are kept, and looked at.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SUSPECTS_H
#define TANDEM_SUSPECTS_H

#include "compare/compare.h"
#include "plan/plan.h"

#define CANDIDATE_BATCH_SIZE 2000

typedef struct Suspect
{
	char *identity; /* the key as an array literal; without one, the row's hash */

	/* What was last seen of it. */
	int64 source_hash;
	int64 source_version;
	int64 target_version;
	int64 changes; /* how often it changed between two rechecks */
} Suspect;

/* Without a key, the suspects of a table's batches ascend by hash. */
typedef struct Batch
{
	const char *job_id;
	int table_no;
	int part;
	int number; /* from 1 */
	int round;
	int64 shape;
	int count;
	Suspect *suspects;

	/* The verdict, after the last round. */
	int64 missing;
	int64 extra;
	int64 changed;
	int64 unsettled;
} Batch;

/* What a node has of a suspect. */
typedef struct Sighting
{
	int64 copies;
	int64 hash;	   /* of its text; 0 if it is absent or has no key */
	int64 version; /* changes whenever the row does */
	char *relation;
	char *place;
} Sighting;

/* Looks at the suspects of one table on one node, within a transaction there. */
typedef struct Observer Observer;

/* suspects.c */
#define ANY_PART (-1)

extern Batch *batch_make(const char *job_id, int table_no, int part, int number);
extern Batch *batch_next(const char *job_id, int table_no, int only_part, int *part, int *number);
extern void batch_save(const Batch *batch);
extern GroupSet *batches_groups(const char *job_id, int table_no);

/* observe.c */
extern Observer *observer_open(const Comparison *comparison, Remote *remote, const TableInfo *table, const GroupSet *groups);
extern void observer_close(Observer *observer);
extern void observer_ask(Observer *observer, const Batch *batch);
extern Sighting *observer_answer(Observer *observer, const Batch *batch);
extern Sighting *observer_identify(Observer *observer, List *listed, Batch *batch);
extern void observer_fetch(Observer *observer, List *sightings, const char *values);
extern PGresult *observer_next_row(Observer *observer);
extern void observer_end_fetch(Observer *observer);
extern const KeyOrder *observer_key(Observer *observer);

/* differences.c */
typedef struct Difference
{
	const Sighting *source;
	const Sighting *target;
} Difference;

extern void differences_save(const Job *job, const Comparison *comparison, const Batch *batch, List *differences,
							 Observer *source, Observer *target);
extern void differences_trim(const Job *job);

#endif /* TANDEM_SUSPECTS_H */
