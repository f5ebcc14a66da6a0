/*-------------------------------------------------------------------------
 * simulation.c
 *	  Predict which worker would run each piece of a schedule, and when.
 *
 * An idle worker builds the indexes of a table whose load has ended, or else takes the next bucket.
 * All indexes of a table count as one task.  Only their total size is known, so we assume the worst
 * case.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "lib/binaryheap.h"
#include "miscadmin.h"

#include "plan/schedule.h"

/* A priority queue of numbers, of workers or of tables, ordered by when they become ready. */
typedef struct ReadyQueue
{
	binaryheap *heap;
	double *ready_at; /* by number; also kept for numbers that are not in the heap */
} ReadyQueue;

/*
 * The comparator of the heap.  A binaryheap returns its greatest element first, so the earliest
 * counts as the greatest.  Of two that are ready together, the lower number comes first.
 */
static int
compare_readiness(Datum a, Datum b, void *arg)
{
	const double *ready_at = arg;
	int left = DatumGetInt32(a);
	int right = DatumGetInt32(b);

	if (ready_at[left] != ready_at[right])
		return ready_at[left] < ready_at[right] ? 1 : -1;
	return right - left;
}

/* Make an empty queue for the numbers from 0 to capacity - 1. */
static ReadyQueue
ready_queue_make(int capacity)
{
	ReadyQueue queue;

	queue.ready_at = palloc0(capacity * sizeof(double));
	queue.heap = binaryheap_allocate(capacity, compare_readiness, queue.ready_at);
	return queue;
}

static void
ready_queue_free(ReadyQueue *queue)
{
	binaryheap_free(queue->heap);
	pfree(queue->ready_at);
}

static void
ready_queue_add(ReadyQueue *queue, int number, double ready_at)
{
	queue->ready_at[number] = ready_at;
	binaryheap_add(queue->heap, Int32GetDatum(number));
}

/* Remove and return the number that is ready first.  The queue must not be empty. */
static int
ready_queue_take(ReadyQueue *queue)
{
	return DatumGetInt32(binaryheap_remove_first(queue->heap));
}

/* Is any number in the queue ready by a given time? */
static bool
ready_queue_has_ready(const ReadyQueue *queue, double now)
{
	return !binaryheap_empty(queue->heap) &&
		   queue->ready_at[DatumGetInt32(binaryheap_first(queue->heap))] <= now;
}

/*
 * Have a worker run the bucket that starts at piece "next", and return the piece after it.  *now
 * advances to the end of the bucket.  Each table that has indexes joins "loaded" with its last
 * segment, and is ready when the latest of its segments ends.
 */
static int
run_bucket(Schedule *schedule, int next, int slot, double *now, ReadyQueue *loaded)
{
	int bucket = schedule->pieces[next].bucket;

	for (; next < schedule->npieces && schedule->pieces[next].bucket == bucket; next++)
	{
		Piece *piece = &schedule->pieces[next];
		double *loaded_at = &loaded->ready_at[piece->table];

		piece->run = (Placement) {slot, *now, *now + piece_work(schedule, piece)};
		*now = piece->run.ends_at;
		*loaded_at = Max(*loaded_at, *now);
		if (piece->segment == piece->segments && schedule->tables[piece->table].indexes > 0)
			ready_queue_add(loaded, piece->table, *loaded_at);
	}
	return next;
}

/* Set the placement of each piece and of each table's indexes, and the schedule's times. */
void
schedule_simulate(Schedule *schedule)
{
	ReadyQueue slots = ready_queue_make(schedule->workers);
	ReadyQueue loaded = ready_queue_make(schedule->ntables);
	int next = 0;

	schedule->index_runs = palloc0(schedule->ntables * sizeof(Placement));
	for (int slot = 0; slot < schedule->workers; slot++)
		ready_queue_add(&slots, slot, 0);

	while (next < schedule->npieces || !binaryheap_empty(loaded.heap))
	{
		int slot = ready_queue_take(&slots);
		double now = slots.ready_at[slot];

		CHECK_FOR_INTERRUPTS();
		if (next == schedule->npieces || ready_queue_has_ready(&loaded, now))
		{
			int table = ready_queue_take(&loaded);
			double start = Max(now, loaded.ready_at[table]);

			now = start + schedule->tables[table].indexes;
			schedule->index_runs[table] = (Placement) {slot, start, now};
		}
		else
			next = run_bucket(schedule, next, slot, &now, &loaded);
		ready_queue_add(&slots, slot, now);
	}

	/* Take the workers in the order in which they finish. */
	for (int idle = 0; idle < schedule->workers; idle++)
	{
		schedule->ends_at = slots.ready_at[ready_queue_take(&slots)];
		if (idle == schedule->workers / 10)
			schedule->tail_starts_at = schedule->ends_at;
	}
	ready_queue_free(&slots);
	ready_queue_free(&loaded);
}
