/*-------------------------------------------------------------------------
 * internal.h
 *	  What the files of this folder share, and no kind of job needs.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_INTERNAL_H
#define TANDEM_INTERNAL_H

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

/* From the caller to a new coordinator, and its answer. */
typedef struct Request
{
	Oid database;
	Oid role;
	int caller_pid;
	int64 job_id;	   /* given to resume a job, else set when it is recorded */
	bool recorded;	   /* is the job's row ours, and committed? */
	bool under_way;	   /* has it passed preflight? */
	SharedError error; /* why it was not recorded */
	char bindir[MAXPGPATH];
	char strings[FLEXIBLE_ARRAY_MEMBER]; /* kind, source, target, options */
} Request;

/* process.c */
extern BackgroundWorkerHandle *process_launch(const char *function, const char *type, const char *name,
											  dsm_segment *segment, int number);
extern bool process_has_stopped(BackgroundWorkerHandle *handle);
extern void process_await_stop(BackgroundWorkerHandle *handle);
extern dsm_segment *process_attach(Datum handle);
extern void process_connect(Oid database, Oid role);
extern void process_serve(Job *job);
extern ErrorData *process_catch(MemoryContext context);
extern void shared_error_set(SharedError *shared, const ErrorData *error);
extern void shared_error_raise(const SharedError *shared) __attribute__((noreturn));
extern void wait_for_latch(long milliseconds);

/* coordinator.c */
extern bool job_was_cancelled(void);

/* dispatch.c */
extern void dispatch_begin(Job *job);
extern void dispatch_tend_nodes(void);

/* launch.c */
extern void job_restart(int64 id, bool wait);

/* watch.c */
typedef struct Watch
{
	char *job_id;
	char *started_at;
	int64 last_message;
	TimestampTz next_notice;
	TimestampTz next_lock_check;
} Watch;

extern void watch_begin(Watch *watch);
extern void watch_own_locks(Watch *watch, int pid);
extern void watch_job(Watch *watch);
extern void watch_relay_messages(Watch *watch);
extern void watch_raise_failure(const Watch *watch, bool own_job);

#endif /* TANDEM_INTERNAL_H */
