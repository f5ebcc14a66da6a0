/*-------------------------------------------------------------------------
 * schedule.h
 *	  Cut work into pieces and order them, so that the workers finish together.
 *
 * Work is counted in bytes, and so is time: a worker does one byte of work in one unit of time.
 * Nothing here does I/O.  See plan.h for the terms piece, segment and bucket.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PLAN_SCHEDULE_H
#define TANDEM_PLAN_SCHEDULE_H

/* What a piece costs before its first byte: locks, round trips and a commit. */
#define PIECE_OVERHEAD (256.0 * 1024)

/* No segment has less work than this, or fewer bytes of its table. */
#define MIN_SEGMENT (8.0 * 1024 * 1024)

/* The work on one table. */
typedef struct Workload
{
	double load;	/* copying its rows, which may be cut into segments */
	double indexes; /* building its indexes, which must wait for all of the load */
	double grain;	/* the smallest part of the load that a cut can separate */
} Workload;

/* Which worker does something in the simulation, and when. */
typedef struct Placement
{
	int slot; /* the worker, from 0 */
	double starts_at;
	double ends_at;
} Placement;

/* A table's load, or a segment of it. */
typedef struct Piece
{
	int table;	  /* index into Schedule.tables */
	int bucket;	  /* from 1 */
	int segment;  /* its number among its table's pieces, from 1 */
	int segments; /* how many pieces its table has */
	double from;  /* where it starts and ends, as fractions of the load */
	double to;
	Placement run;
} Piece;

typedef struct Schedule
{
	const Workload *tables;
	int ntables;
	int workers;
	double ideal; /* the duration if all work were spread evenly */

	Piece *pieces; /* in bucket order; a table's segments are adjacent */
	int npieces;
	int capacity; /* the allocated length of "pieces" */
	int nbuckets;
	double bucket_size; /* a bucket is closed once it has this much work */

	/* schedule_simulate() sets these, and each piece's "run". */
	Placement *index_runs; /* for each table; zeros if it has no indexes */
	double tail_starts_at; /* from then on, fewer than 90% of the workers are busy */
	double ends_at;
} Schedule;

/* schedule.c */
extern Schedule *schedule_make(const Workload *tables, int ntables, int workers);
extern int64 piece_bytes(const Piece *piece, int64 table_bytes);

/* simulation.c */
extern void schedule_simulate(Schedule *schedule);

/* Return the work of a piece, including its overhead. */
static inline double
piece_work(const Schedule *schedule, const Piece *piece)
{
	return PIECE_OVERHEAD + (piece->to - piece->from) * schedule->tables[piece->table].load;
}

#endif /* TANDEM_PLAN_SCHEDULE_H */
