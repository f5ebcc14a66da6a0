/*-------------------------------------------------------------------------
 * schedule.c
 *	  Cut work into pieces and order them, so that the workers end together.
 *
 * The tables are put in one order, and idle workers take the next bucket of it.
 * A run then exceeds the ideal by no more than what the last worker took, less
 * its share of the work that was left at that moment.  So no bucket may be much
 * above half a worker's share of what is left: pieces start large and taper to
 * LAST_PIECES.  That splits whatever would reach into the tail, with about
 * seven cuts per worker at most, and leaves room for estimates that err.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "plan/schedule.h"

#define MAX_BUCKET (10.0 * 1024 * 1024 * 1024)

/* Fractions of the ideal duration. */
#define LAST_PIECES (1.0 / 30)
#define BUCKET (1.0 / 50)

/* A remainder up to this part of a segment is not worth another cut. */
#define CUT_SLACK 0.25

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

/* The size for a piece or bucket that starts when this much work is left. */
static double
tapered_size(const Schedule *schedule, double left)
{
	return Max(left / (2 * schedule->workers), schedule->ideal * LAST_PIECES);
}

/*
 * An urgent table's load must end while there is still time for its indexes.
 * The most that cuts can do for that is to give every worker a segment.
 */
static double
urgent_size(const Schedule *schedule, const Workload *table, double left)
{
	double spare = left / schedule->workers - table->indexes;

	return Max(spare / 2, table->load / schedule->workers);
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

/* "left" is the work of this table and of all that follow it. */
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

		/* Whole bytes, so that rounding leaves no segment under the minimum. */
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
 * A bucket takes pieces while it is below the bucket size, but only one segment
 * of a table, and nothing that would undo the taper.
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
