/*-------------------------------------------------------------------------
 * schedule.h
 *	  Cut work into pieces and order them, so that the workers end together.
 *
 * Work is counted in bytes.  Nothing here does I/O.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SCHEDULE_H
#define TANDEM_SCHEDULE_H

/* What a piece costs before its first byte: locks, round trips, a commit. */
#define PIECE_OVERHEAD (256.0 * 1024)

/* No segment has less work than this, or fewer bytes of its table. */
#define MIN_SEGMENT (8.0 * 1024 * 1024)

typedef struct Workload
{
	double load;	/* work that may be cut */
	double indexes; /* work that waits for all of the load */
	double grain;	/* the least part of the load that a cut can separate */
} Workload;

/* Who does something, and when. */
typedef struct Placement
{
	int slot; /* from 0 */
	double starts_at;
	double ends_at;
} Placement;

typedef struct Piece
{
	int table;	 /* position among the workloads */
	int bucket;	 /* from 1 */
	int segment; /* from 1 */
	int segments;
	double from; /* its part of the load, between 0 and 1 */
	double to;
	Placement run;
} Piece;

typedef struct Schedule
{
	const Workload *tables;
	int ntables;
	int workers;
	double ideal; /* all work, divided by the workers */

	Piece *pieces; /* in bucket order; a table's segments are adjacent */
	int npieces;
	int capacity;
	int nbuckets;
	double bucket_size;

	/* Set by schedule_simulate(), as is each piece's "run". */
	Placement *index_runs; /* for each table; zeros if it has no indexes */
	double tail_starts_at; /* from then on, under 90% of the slots are busy */
	double ends_at;
} Schedule;

/* schedule.c */
extern Schedule *schedule_make(const Workload *tables, int ntables, int workers);
extern int64 piece_bytes(const Piece *piece, int64 table_bytes);

/* simulation.c */
extern void schedule_simulate(Schedule *schedule);

static inline double
piece_work(const Schedule *schedule, const Piece *piece)
{
	return PIECE_OVERHEAD + (piece->to - piece->from) * schedule->tables[piece->table].load;
}

#endif /* TANDEM_SCHEDULE_H */
