/*-------------------------------------------------------------------------
 * schedule.c
 *	  Cut work into pieces and order them, so that the workers finish together.
 *
 * The tables are put in one order, and each idle worker takes the next bucket.  The run then
 * exceeds its ideal duration by no more than the last bucket to finish, less one worker's share of
 * the work that was left when that bucket started.  So no bucket may be much larger than half a
 * worker's share of the work that is left.  Pieces therefore start large, and taper down to
 * LAST_PIECES.  This splits any table that would reach into the tail of the run, with about seven
 * cuts per worker at most, and leaves room for wrong estimates.
 *
 * A table's indexes cannot be built until all of its rows are loaded.  A table whose indexes would
 * prolong the run if it came last is called urgent, and is loaded first.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "plan/schedule.h"

#define MAX_BUCKET (10.0 * 1024 * 1024 * 1024)

/* The size that pieces taper down to, and that of a bucket, as fractions of the ideal duration. */
#define LAST_PIECES (1.0 / 30)
#define BUCKET (1.0 / 50)

/* A remainder of up to this fraction of a segment is not worth another cut. */
#define CUT_SLACK 0.25

/* Return all the work on a table, if it is not cut. */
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

/*
 * A qsort_arg() comparator for indexes into Schedule.tables.  Urgent tables come first, by the size
 * of their indexes, and then the others by their work.  Both orders are descending.
 */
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

/*
 * Return the indexes of the tables in the order in which they are to be loaded.  After the urgent
 * tables, big and small ones alternate.
 */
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

/* Return the largest size for a piece or bucket that starts when "left" work remains. */
static double
tapered_size(const Schedule *schedule, double left)
{
	return Max(left / (2 * schedule->workers), schedule->ideal * LAST_PIECES);
}

/*
 * Return the largest size for a segment of an urgent table, whose load must end while there is
 * still time for its indexes.  Cuts cannot speed up the load beyond giving every worker a segment.
 */
static double
urgent_size(const Schedule *schedule, const Workload *table, double left)
{
	double spare = left / schedule->workers - table->indexes;

	return Max(spare / 2, table->load / schedule->workers);
}

/*
 * Return into how many equal segments of about "limit" the rest of a load should be cut.  No
 * segment may be smaller than MIN_SEGMENT or the table's grain.
 */
static double
segment_count(const Workload *table, double rest, double limit)
{
	double most = floor(rest / Max(MIN_SEGMENT, table->grain));

	if (most < 2 || rest <= limit)
		return 1;
	return Min(most, ceil(rest / limit - CUT_SLACK));
}

/* Append a piece to the schedule, enlarging the array if need be. */
static void
add_piece(Schedule *schedule, Piece piece)
{
	if (schedule->npieces == schedule->capacity)
	{
		schedule->capacity += schedule->capacity / 2 + 1;
		schedule->pieces = repalloc(schedule->pieces, schedule->capacity * sizeof(Piece));
	}
	schedule->pieces[schedule->npieces++] = piece;
}

/*
 * Append the pieces of one table.  "left" is the work of this table and of all that follow it.  The
 * size is worked out again for each segment, so that they taper.
 */
static void
cut_table(Schedule *schedule, int number, double left)
{
	const Workload *table = &schedule->tables[number];
	double largest = is_urgent(schedule, number) ? urgent_size(schedule, table, left) : table->load;
	Piece piece = {.table = number};
	double rest = table->load;

	while (piece.to < 1)
	{
		double size = Min(largest, tapered_size(schedule, left - (table->load - rest)));
		double count = schedule->workers == 1 ? 1 : segment_count(table, rest, size);

		/* Take whole bytes, so that rounding leaves no segment under the minimum. */
		rest -= floor(rest / count);
		piece.segment++;
		piece.from = piece.to;
		piece.to = count == 1 ? 1 : 1 - rest / table->load;
		add_piece(schedule, piece);
	}
	for (int i = 1; i <= piece.segment; i++)
		schedule->pieces[schedule->npieces - i].segments = piece.segment;
}

/*
 * Group consecutive pieces into buckets.  "left" is the total work.  A bucket takes pieces until it
 * has reached the bucket size.  It never takes two segments of one table, or a piece that would
 * make it larger than tapered_size().
 */
static void
fill_buckets(Schedule *schedule, double left)
{
	double filled = 0;

	schedule->bucket_size = Min(MAX_BUCKET, schedule->ideal * BUCKET);
	for (int i = 0; i < schedule->npieces; i++)
	{
		Piece *piece = &schedule->pieces[i];
		double work = piece_work(schedule, piece);

		if (i == 0 || filled >= schedule->bucket_size || piece->segment > 1 ||
			filled + work > tapered_size(schedule, left))
		{
			schedule->nbuckets++;
			filled = 0;
		}
		piece->bucket = schedule->nbuckets;
		filled += work;
		left -= work;
		if (piece->segment == piece->segments)
			left -= schedule->tables[piece->table].indexes;
	}
}

/*
 * Make and simulate a schedule.  It points to the array of workloads, which the caller must keep.
 */
Schedule *
schedule_make(const Workload *tables, int ntables, int workers)
{
	Schedule *schedule = palloc0(sizeof(Schedule));
	double total = 0;
	double left;
	int *order;

	for (int i = 0; i < ntables; i++)
		total += table_work(&tables[i]);
	schedule->tables = tables;
	schedule->ntables = ntables;
	schedule->workers = workers;
	schedule->ideal = total / workers;
	schedule->capacity = ntables;
	schedule->pieces = palloc(ntables * sizeof(Piece));

	order = order_tables(schedule);
	left = total;
	for (int i = 0; i < ntables; i++)
	{
		CHECK_FOR_INTERRUPTS();
		cut_table(schedule, order[i], left);
		left -= table_work(&tables[order[i]]);
	}
	pfree(order);

	fill_buckets(schedule, total);
	schedule_simulate(schedule);
	return schedule;
}

/*
 * Convert a fraction of a table to bytes.  The end is exact, even where a double could not hold it.
 */
static int64
bytes_before(double fraction, int64 table_bytes)
{
	return fraction >= 1 ? table_bytes : (int64) rint(fraction * (double) table_bytes);
}

/* Return a piece's share of its table's bytes.  The shares of a table add up exactly. */
int64
piece_bytes(const Piece *piece, int64 table_bytes)
{
	return bytes_before(piece->to, table_bytes) - bytes_before(piece->from, table_bytes);
}
