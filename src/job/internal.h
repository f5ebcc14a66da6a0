/*-------------------------------------------------------------------------
 * internal.h
 *	  Declarations that are private to src/job.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_JOB_INTERNAL_H
#define TANDEM_JOB_INTERNAL_H

#include "job/job.h"

/*
 * The version of what a job stores in order to be resumed.  It covers a job's options, the stages,
 * phases and statements of its tasks, a compare's scratch rows, and a copy's markers on the target.
 * Raise it when the meaning of any of those changes, and have job_upgrade() convert older jobs.
 */
#define JOB_FORMAT 2

/* The option that holds a job's format.  Jobs of version 0.1 have none. */
#define OPTION_FORMAT "format"

/* An error, in a form that fits in shared memory.  Longer texts are clipped. */
typedef struct SharedError
{
	int sqlstate; /* zero if there is no error; written last */
	char message[2048];
	char detail[4096];
	char hint[1024];
} SharedError;

/*
 * The shared memory through which a caller (launch.c) gives a job to a new coordinator
 * (coordinator.c).  There is no lock: once the coordinator has started, only it writes here.
 */
typedef struct JobRequest
{
	/* The caller fills in these. */
	Oid database;
	Oid role;
	int caller_pid;
	char bindir[MAXPGPATH]; /* the caller's tandem.bindir */
	int64 job_id;			/* the job to resume; if zero, the coordinator sets the new job's id */

	/* The coordinator answers in these. */
	bool recorded;	   /* has it locked the job and committed its row?  Then job_id is valid. */
	bool started;	   /* has the job passed preflight? */
	SharedError error; /* why the job could not be recorded */

	/* For a new job, four consecutive C strings: its kind, source, target and options. */
	char strings[FLEXIBLE_ARRAY_MEMBER];
} JobRequest;

/* The state of a session that waits for a job. */
typedef struct JobWait
{
	int64 job_id; /* zero until a new job has been recorded */
	TimestampTz began_at;
	int64 last_message; /* only messages with a higher number are relayed */
	TimestampTz next_progress_notice;
	TimestampTz next_deadlock_check;
} JobWait;

/* A set of jobs. */
typedef struct JobIdArray
{
	int count;
	int64 *ids;
} JobIdArray;

/* bgworker.c */
extern bool bgworker_has_stopped(BackgroundWorkerHandle *handle);
extern void shared_error_set(SharedError *shared, const ErrorData *error);
extern void shared_error_raise(const SharedError *shared) __attribute__((noreturn));

/* cleanup.c */
extern void job_cleanup_targets(const JobIdArray *jobs);

/* connections.c */
extern void job_attach_process(Job *job);
extern void job_pin_endpoints(Job *job, const char *source_endpoint, const char *target_endpoint);
extern void job_check_snapshots(Job *job);
extern void job_enable_connection_checks(Job *job);
extern void job_check_connections(void);

/* coordinator.c */
extern bool job_was_cancelled(void);

/* kinds.c */
extern List *job_kinds(void);
extern const JobKind *job_find_kind(const char *name);

/* launch.c */
extern bool role_can_login(Oid role);

/* log.c */
extern void job_log_begin(int64 job_id, int worker);
extern void job_log_set_task(const Task *task);
extern void job_log_error(const ErrorData *error, const char *outcome);

/* wait.c */
extern void job_wait_init(JobWait *wait);
extern void job_wait_check_deadlock(JobWait *wait, int coordinator_pid);
extern void job_wait_relay_messages(JobWait *wait);
extern void job_wait_report_progress(JobWait *wait);
extern void job_wait_raise_failure(const JobWait *wait, bool started_here);

#endif /* TANDEM_JOB_INTERNAL_H */
