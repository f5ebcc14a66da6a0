/*-------------------------------------------------------------------------
 * schedule.c
 *	  Cut work into pieces and order them, so that the workers end together.
 *
 * The tables are put in one order, which never changes afterwards.  Simulated
 * runs show which of them are still going while workers fall idle, and those
 * get a limit on the size of their segments.  Since estimates err, the pieces
 * also shrink towards the end of the list.  Small ones then share buckets.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "plan/schedule.h"

#define MIN_SEGMENT (8.0 * 1024 * 1024)
#define MAX_BUCKET (10.0 * 1024 * 1024 * 1024)

/* Fractions of the ideal duration. */
#define LAST_PIECES (1.0 / 25)
#define BUCKET (1.0 / 50)
#define NEGLIGIBLE_TAIL (1.0 / 50)

#define TAIL_ROUNDS 3

/* A remainder up to this part of a segment is not worth another cut. */
#define CUT_SLACK 0.25

typedef struct Planner
{
	Schedule *schedule;
	int *order;		/* the tables, as they are to start */
	double *limits; /* for each table, the size of its segments */
	int capacity;	/* of schedule->pieces */
} Planner;

static double
table_work(const Workload *table)
{
	return PIECE_OVERHEAD + table->load + table->indexes;
}

/* Would the table's indexes prolong the run, if it were loaded last? */
static bool
is_urgent(const Schedule *schedule, int table)
{
	return schedule->tables[table].indexes > schedule->ideal * LAST_PIECES;
}

/* Urgent tables by their indexes, then the others by their work; descending. */
static int
compare_tables(const void *a, const void *b, void *arg)
{
	const Schedule *schedule = arg;
	int left = *(const int *) a;
	int right = *(const int *) b;
	const Workload *tables = schedule->tables;
	double difference;

	if (is_urgent(schedule, left) || is_urgent(schedule, right))
		difference = tables[right].indexes - tables[left].indexes;
	else
		difference = table_work(&tables[right]) - table_work(&tables[left]);
	if (difference != 0)
		return difference > 0 ? 1 : -1;
	return left - right;
}

/* After the urgent tables, big and small ones alternate. */
static int *
order_tables(Schedule *schedule)
{
	int count = schedule->ntables;
	int *sorted = palloc(count * sizeof(int));
	int *order = palloc(count * sizeof(int));
	int big = 0;
	int small = count - 1;

	for (int i = 0; i < count; i++)
		sorted[i] = i;
	qsort_arg(sorted, count, sizeof(int), compare_tables, schedule);

	for (; big < count && is_urgent(schedule, sorted[big]); big++)
		order[big] = sorted[big];
	for (int i = big, turn = 0; i < count; i++, turn++)
		order[i] = sorted[turn % 2 == 0 ? big++ : small--];
	pfree(sorted);
	return order;
}

/*
 * An urgent table's load must end while there is still time for its indexes.
 * The best that cuts can do for that is to give every worker a segment.
 */
static double *
initial_limits(const Schedule *schedule, const int *order)
{
	double *limits = palloc(schedule->ntables * sizeof(double));
	double starts_at = 0;

	for (int i = 0; i < schedule->ntables; i++)
	{
		const Workload *table = &schedule->tables[order[i]];
		double spare = schedule->ideal - starts_at - table->indexes;

		limits[order[i]] = table->load;
		if (is_urgent(schedule, order[i]))
			limits[order[i]] = Max(spare / 2, table->load / schedule->workers);
		starts_at += table_work(table) / schedule->workers;
	}
	return limits;
}

/* Into how many equal segments of about "limit" the rest of a load is cut. */
static double
segment_count(const Workload *table, double rest, double limit)
{
	double most = floor(rest / Max(MIN_SEGMENT, table->grain));

	if (most < 2 || rest <= limit)
		return 1;
	return Min(most, ceil(rest / limit - CUT_SLACK));
}

/* Add a piece, in a bucket of its own. */
static void
add_piece(Planner *planner, Piece piece)
{
	Schedule *schedule = planner->schedule;

	if (schedule->npieces == planner->capacity)
	{
		planner->capacity += planner->capacity / 2 + 1;
		schedule->pieces = repalloc(schedule->pieces, planner->capacity * sizeof(Piece));
	}
	piece.bucket = schedule->npieces + 1;
	schedule->pieces[schedule->npieces++] = piece;
}

/* "later" is the work that follows this table's load, or negative for no taper. */
static void
cut_table(Planner *planner, int number, double later)
{
	Schedule *schedule = planner->schedule;
	const Workload *table = &schedule->tables[number];
	Piece piece = {.table = number};
	double rest = table->load;

	while (piece.to < 1)
	{
		double limit = planner->limits[number];
		double count;

		if (later >= 0)
			limit = Min(limit, Max((rest + later) / (2 * schedule->workers),
								   schedule->ideal * LAST_PIECES));
		count = schedule->workers == 1 ? 1 : segment_count(table, rest, limit);

		/* Whole bytes, so that rounding leaves no segment under the minimum. */
		rest -= floor(rest / count);
		piece.segment++;
		piece.from = piece.to;
		piece.to = count == 1 ? 1 : 1 - rest / table->load;
		add_piece(planner, piece);
	}
	for (int i = 1; i <= piece.segment; i++)
		schedule->pieces[schedule->npieces - i].segments = piece.segment;
}

static void
cut_tables(Planner *planner, bool taper)
{
	Schedule *schedule = planner->schedule;
	double left = schedule->ideal * schedule->workers;

	schedule->npieces = 0;
	for (int i = 0; i < schedule->ntables; i++)
	{
		const Workload *table = &schedule->tables[planner->order[i]];

		CHECK_FOR_INTERRUPTS();
		left = Max(left - table_work(table), 0);
		cut_table(planner, planner->order[i], taper ? left + table->indexes : -1);
	}
}

/*
 * Limit each table that reaches into the tail to what it gets done before the
 * tail starts, but to no less than "least".  Returns false if there is no tail
 * to speak of.
 */
static bool
split_tail(Planner *planner, double least)
{
	Schedule *schedule = planner->schedule;

	cut_tables(planner, false);
	schedule_simulate(schedule);
	if (schedule->ends_at - schedule->tail_starts_at <= schedule->ideal * NEGLIGIBLE_TAIL)
		return false;

	for (int i = 0; i < schedule->npieces; i++)
	{
		const Piece *piece = &schedule->pieces[i];
		double *limit = &planner->limits[piece->table];

		if (piece->run.ends_at > schedule->tail_starts_at)
			*limit = Min(*limit, Max(schedule->tail_starts_at - piece->run.starts_at, least));
	}
	return true;
}

/* A bucket takes pieces while it is below its size, but one segment of a table. */
static void
fill_buckets(Schedule *schedule)
{
	double filled = 0;

	schedule->bucket_size = Min(MAX_BUCKET, schedule->ideal * BUCKET);
	for (int i = 0; i < schedule->npieces; i++)
	{
		Piece *piece = &schedule->pieces[i];

		if (i == 0 || filled >= schedule->bucket_size || piece->segment > 1)
		{
			schedule->nbuckets++;
			filled = 0;
		}
		piece->bucket = schedule->nbuckets;
		filled += piece_work(schedule, piece);
	}
}

Schedule *
schedule_make(const Workload *tables, int ntables, int workers)
{
	Schedule *schedule = palloc0(sizeof(Schedule));
	Planner planner = {.schedule = schedule, .capacity = ntables};

	schedule->tables = tables;
	schedule->ntables = ntables;
	schedule->workers = workers;
	schedule->pieces = palloc(ntables * sizeof(Piece));
	schedule->index_runs = palloc0(ntables * sizeof(Placement));
	for (int i = 0; i < ntables; i++)
		schedule->ideal += table_work(&tables[i]) / workers;

	planner.order = order_tables(schedule);
	planner.limits = initial_limits(schedule, planner.order);
	for (int round = 1; round <= TAIL_ROUNDS; round++)
		if (!split_tail(&planner, ldexp(schedule->ideal, -round)))
			break;
	cut_tables(&planner, true);
	fill_buckets(schedule);
	schedule_simulate(schedule);

	pfree(planner.order);
	pfree(planner.limits);
	return schedule;
}

static int64
bytes_before(double fraction, int64 table_bytes)
{
	return fraction >= 1 ? table_bytes : (int64) rint(fraction * (double) table_bytes);
}

/* A piece's share of its table's bytes.  The shares add up exactly. */
int64
piece_bytes(const Piece *piece, int64 table_bytes)
{
	return bytes_before(piece->to, table_bytes) - bytes_before(piece->from, table_bytes);
}
