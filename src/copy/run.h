/*-------------------------------------------------------------------------
 * run.h
 *	  The steps of a running copy job.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_RUN_H
#define TANDEM_COPY_RUN_H

#include "job/job.h"

/* run_job.c */
extern void copy_run_job(Job *job);

/* run_resume.c */
extern void copy_adopt_markers(Job *job, bool append);
extern void copy_prepare_resume(Job *job);

/* run_shared_tables.c */
extern void copy_record_shared_tables(Job *job);
extern void copy_record_unshared_tables(Job *job);

/* run_foreign_keys.c */
extern void copy_verify_foreign_keys(Job *job, List *keys);

/* run_rows.c */
extern void copy_run_rows(Worker *worker, Task *task);

/* run_large_objects.c */
extern void copy_run_large_objects(Worker *worker, Task *task);

/* run_statements.c */
extern void copy_run_statements(Worker *worker, Task *task);

#endif /* TANDEM_COPY_RUN_H */
