/*-------------------------------------------------------------------------
 * simulation.c
 *	  Play a schedule through, as the workers would.
 *
 * An idle slot builds the indexes of a table whose load has ended, or else
 * takes the next bucket.  A table's indexes count as one task: only their
 * total size is known, so this is the case to be ready for.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "lib/binaryheap.h"
#include "miscadmin.h"

#include "plan/schedule.h"

/* Numbered things, such as slots, in the order in which they become ready. */
typedef struct Queue
{
	binaryheap *heap;
	double *ready_at;
} Queue;

/* The heap yields its greatest element, so the earliest counts as that. */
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

static Queue
queue_make(int capacity)
{
	Queue queue;

	queue.ready_at = palloc0(capacity * sizeof(double));
	queue.heap = binaryheap_allocate(capacity, compare_readiness, queue.ready_at);
	return queue;
}

static void
queue_free(Queue *queue)
{
	binaryheap_free(queue->heap);
	pfree(queue->ready_at);
}

static void
queue_add(Queue *queue, int number, double ready_at)
{
	queue->ready_at[number] = ready_at;
	binaryheap_add(queue->heap, Int32GetDatum(number));
}

static int
queue_take(Queue *queue)
{
	return DatumGetInt32(binaryheap_remove_first(queue->heap));
}

static bool
queue_is_ready(const Queue *queue, double now)
{
	return !binaryheap_empty(queue->heap) &&
		   queue->ready_at[DatumGetInt32(binaryheap_first(queue->heap))] <= now;
}

/* Run the bucket that starts at piece "next".  Returns the piece after it. */
static int
run_bucket(Schedule *schedule, int next, int slot, double *now, Queue *loaded)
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
			queue_add(loaded, piece->table, *loaded_at);
	}
	return next;
}

void
schedule_simulate(Schedule *schedule)
{
	Queue slots = queue_make(schedule->workers);
	Queue loaded = queue_make(schedule->ntables);
	int next = 0;

	schedule->index_runs = palloc0(schedule->ntables * sizeof(Placement));
	for (int slot = 0; slot < schedule->workers; slot++)
		queue_add(&slots, slot, 0);

	while (next < schedule->npieces || !binaryheap_empty(loaded.heap))
	{
		int slot = queue_take(&slots);
		double now = slots.ready_at[slot];

		CHECK_FOR_INTERRUPTS();
		if (next == schedule->npieces || queue_is_ready(&loaded, now))
		{
			int table = queue_take(&loaded);
			double start = Max(now, loaded.ready_at[table]);

			now = start + schedule->tables[table].indexes;
			schedule->index_runs[table] = (Placement) {slot, start, now};
		}
		else
			next = run_bucket(schedule, next, slot, &now, &loaded);
		queue_add(&slots, slot, now);
	}

	for (int idle = 0; idle < schedule->workers; idle++)
	{
		schedule->ends_at = slots.ready_at[queue_take(&slots)];
		if (idle == schedule->workers / 10)
			schedule->tail_starts_at = schedule->ends_at;
	}
	queue_free(&slots);
	queue_free(&loaded);
}
