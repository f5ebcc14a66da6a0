/*-------------------------------------------------------------------------
 * format.h
 *	  The format of what a job stores in order to be resumed.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_JOB_FORMAT_H
#define TANDEM_JOB_FORMAT_H

#include "job/job.h"

/*
 * This covers a job's options, the stages, phases and statements of its tasks, a compare's
 * scratch rows, and a copy's markers on the target.  Raise it when the meaning of any of
 * those changes, and have job_upgrade() bring a job of an earlier format up to it.
 */
#define JOB_FORMAT 2

/* The option that holds it.  Jobs of version 0.1 have none. */
#define OPTION_FORMAT "format"

extern void job_upgrade(Job *job);

#endif /* TANDEM_JOB_FORMAT_H */
