/*-------------------------------------------------------------------------
 * catalog.h
 *	  The statements on the extension's catalog that are private to src/job.
 *
 * Those for the report are in report.h, and those for other folders in job.h.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_JOB_CATALOG_H
#define TANDEM_JOB_CATALOG_H

#include "job/internal.h"

/* The values of tandem.job_task.state. */
typedef enum TaskState
{
	TASK_PENDING,
	TASK_RUNNING,
	TASK_DONE,
	TASK_FAILED
} TaskState;

/* What the queue needs to know of a task.  The fields are those of Task. */
typedef struct PendingTask
{
	int number;
	int stage;
	int step;
	int table_no;
	int chain; /* the same for all tasks that are chained together */
} PendingTask;

/* What decides whether a job may be resumed. */
typedef struct JobOwnership
{
	JobState recorded_state;
	Oid owner;
	char *owner_name; /* quoted if need be */
} JobOwnership;

/* How a job has ended, if it has. */
typedef struct JobOutcome
{
	char *kind;
	JobState state;
	bool planned;
	int sqlstate; /* this and the rest are set only if it failed */
	char *message;
	char *detail; /* may be NULL */
	char *hint;	  /* may be NULL */
} JobOutcome;

/* A row of tandem.job_message. */
typedef struct JobMessage
{
	int64 number;
	int level; /* NOTICE or WARNING */
	char *message;
	char *hint; /* may be NULL */
} JobMessage;

/* A node, and the unfinished jobs that may have left tables on it. */
typedef struct TargetJobs
{
	char *node;
	JobIdArray jobs;
} TargetJobs;

/* What JobKind.abandon needs to know of a job. */
typedef struct AbandonedJob
{
	int64 id;
	char *kind;
	char *token;
} AbandonedJob;

/* Some tables of a target, as rows of tandem.shared_table identify them. */
typedef struct SharedTableSet
{
	char *database; /* the target's system identifier and database OID */
	List *names;
	List *oids; /* an OID list */
} SharedTableSet;

/* job_catalog.c */
extern void job_upgrade(Job *job);

/* progress_catalog.c */
extern char *job_int_array_text(const List *numbers);

/* run_catalog.c */
extern const char *const task_state_names[];
extern int64 job_record_new(const char *kind, const char *source, const char *target,
							const char *options);
extern bool job_record_resumed(int64 job_id);
extern void job_record_end(int64 job_id, JobState state, const ErrorData *error);
extern void job_record_blockers(int64 job_id, const List *pids);
extern void job_record_current_phase(int64 job_id);
extern void job_analyze_catalog(void);
extern List *job_list_pending_tasks(int64 job_id, int last_stage);
extern Task *task_record_start(int64 job_id, int number, int worker);
extern void task_record_state(int64 job_id, const Task *task, TaskState state);

/* command_catalog.c */
extern bool job_is_visible(int64 job_id);
extern char **job_read_view_row(int64 job_id);
extern bool job_is_recorded_running(int64 job_id);
extern int job_read_running_pid(int64 job_id);
extern JobIdArray job_list_recorded_running(const char *node);
extern JobOwnership job_read_ownership(int64 job_id);
extern void job_record_max_rate(int64 job_id, int64 rate);
extern JobOutcome *job_read_outcome(int64 job_id);
extern char *job_read_progress_notice(int64 job_id);
extern int64 job_read_last_message_number(void);
extern List *job_list_messages(int64 job_id, int64 after);
extern bool job_is_blocked_by_session(int64 job_id, int coordinator_pid, TimestampTz since);
extern JobIdArray job_lock_older_than(int64 milliseconds);
extern JobIdArray job_lock_by_target(const char *node);
extern List *job_group_unfinished_by_target(const JobIdArray *jobs, const List *kinds);
extern List *job_list_abandoned(const JobIdArray *jobs);
extern int64 job_delete(const JobIdArray *jobs);
extern char *job_ids_text(const JobIdArray *jobs);

/* shared_tables_catalog.c */
extern void shared_tables_insert(const char *node, const SharedTableSet *tables);
extern void shared_tables_delete(const char *node, const SharedTableSet *tables);
extern SharedTableSet shared_tables_read(const char *node, char *database);
extern void shared_tables_forget_node(const char *node);
extern bool job_table_has_extra_rows(int64 job_id, const char *table_name);

#endif /* TANDEM_JOB_CATALOG_H */
