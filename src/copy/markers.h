/*-------------------------------------------------------------------------
 * markers.h
 *	  The record, on the target, of which tasks of a copy are done.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_MARKERS_H
#define TANDEM_COPY_MARKERS_H

#include "job/job.h"

extern char *marker_table_name(const Job *job);
extern void markers_create(Job *job, bool has_unlogged);
extern char *marker_created_sql(const Job *job, int task_number, List *names);
extern char *markers_created_sequences(Job *job);
extern List *markers_read(const Job *job, Remote *target);
extern List *markers_tasks_with_rows(const Job *job, Remote *target);
extern void markers_remove(Job *job, List *tasks, const char *undo_sql);
extern bool markers_show_crash(Job *job);
extern void markers_require_complete(Job *job);
extern bool markers_exist(const Job *job, Remote *target);
extern void markers_abandon(const Job *job, Remote *target);
extern void marker_begin(Worker *worker, const Task *task, const char *sql);
extern bool marker_is_new(Worker *worker, Task *task, const PGresult *result);
extern void marker_commit(Worker *worker, const Task *task, const char *sql);

#endif /* TANDEM_COPY_MARKERS_H */
