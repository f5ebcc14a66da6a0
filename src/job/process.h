/*-------------------------------------------------------------------------
 * process.h
 *	  What all of the extension's background processes have in common.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PROCESS_H
#define TANDEM_PROCESS_H

#include "port/atomics.h"
#include "postmaster/bgworker.h"
#include "storage/dsm.h"

#include "job/job.h"

/* An error, in a form that fits in shared memory.  Longer texts are clipped. */
typedef struct SharedError
{
	int sqlstate; /* zero if there is none */
	char message[2048];
	char detail[4096];
	char hint[1024];
} SharedError;

extern void job_check_can_start(const char *source, const char *target);
extern BackgroundWorkerHandle *bgworker_launch_or_error(const char *function, const char *type, dsm_segment *segment);
extern void bgworker_cancel_callback(int code, Datum handle);
extern BackgroundWorkerHandle *bgworker_launch(const char *function, const char *type, const char *name,
											   dsm_segment *segment, int number);
extern bool bgworker_has_stopped(BackgroundWorkerHandle *handle);
extern void bgworker_wait_for_stop(BackgroundWorkerHandle *handle);
extern dsm_segment *bgworker_attach_segment(Datum handle);
extern void bgworker_connect(Oid database, Oid role);
extern void process_serve(Job *job);
extern ErrorData *bgworker_catch_error(MemoryContext context);
extern void shared_error_set(SharedError *shared, const ErrorData *error);
extern void shared_error_raise(const SharedError *shared) __attribute__((noreturn));
extern void wait_for_latch(long milliseconds);

#endif /* TANDEM_PROCESS_H */
