/*-------------------------------------------------------------------------
 * queue.h
 *	  The queue in shared memory from which a job's workers take their tasks.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_JOB_QUEUE_H
#define TANDEM_JOB_QUEUE_H

#include "job/throttle.h"

/* One process's view of a queue. */
typedef struct Queue Queue;

/* queue.c, for the coordinator */
extern Queue *queue_create(Job *job, int last_stage);
extern dsm_segment *queue_segment(const Queue *queue);
extern int queue_count_free_chains(const Queue *queue);
extern void queue_release_chains(Queue *queue, int worker);
extern bool queue_is_finished(const Queue *queue);
extern bool queue_first_steps_are_done(Queue *queue);
extern void queue_raise_failure(const Queue *queue);

/* queue.c, for a worker */
extern Queue *queue_attach(dsm_segment *segment);
extern int64 queue_job_id(const Queue *queue);
extern Job *queue_connect_and_load_job(Queue *queue);
extern int queue_next_task(Queue *queue, int worker);
extern void queue_finish_task(Queue *queue);
extern void queue_report_failure(Queue *queue, const ErrorData *error);
extern Throttle *queue_throttle(const Queue *queue);
extern TablePair *queue_pair(const Queue *queue, int table_no);

/* worker.c */
extern void worker_run(Job *job, Queue *queue, int number);

#endif /* TANDEM_JOB_QUEUE_H */
