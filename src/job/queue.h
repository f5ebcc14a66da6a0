/*-------------------------------------------------------------------------
 * queue.h
 *	  The tasks of a job in shared memory, from which workers help themselves.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_QUEUE_H
#define TANDEM_QUEUE_H

#include "job/internal.h"

typedef struct Queue Queue;

/* The coordinator's side.  queue_create() returns NULL if no task is left to do. */
extern Queue *queue_create(Job *job, int last_stage);
extern dsm_segment *queue_segment(const Queue *queue);
extern int queue_free_runs(const Queue *queue);
extern void queue_release_runs(Queue *queue, int worker);
extern bool queue_is_finished(const Queue *queue);
extern bool queue_first_steps_are_done(Queue *queue);
extern void queue_raise_failure(const Queue *queue);

/* A worker's side. */
extern Queue *queue_attach(dsm_segment *segment);
extern Job *queue_join(Queue *queue);
extern int queue_next_task(Queue *queue, int worker);
extern void queue_finish_task(Queue *queue);
extern void queue_fail(Queue *queue, const ErrorData *error);
extern TablePair *queue_pair(const Queue *queue, int table_no);

/* worker.c */
extern void worker_run(Job *job, Queue *queue, int number);

#endif /* TANDEM_QUEUE_H */
