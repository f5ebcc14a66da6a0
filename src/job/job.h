/*-------------------------------------------------------------------------
 * job.h
 *	  Jobs: work that a coordinator and its workers do in the background.
 *
 * A call starts a coordinator, which records the job and calls its kind's run().
 * That stores tasks and has them carried out by workers, which call run_task().
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_JOB_H
#define TANDEM_JOB_H

#include "datatype/timestamp.h"
#include "fmgr.h"

#include "node/preflight.h"

typedef struct Job Job;

/*
 * A task may start when all tasks of earlier stages are done, and all tasks of
 * its table and stage that have an earlier step.
 */
#define MAX_TASK_STEPS 4

typedef struct Task
{
	int number; /* from 1, in the order of job_add_task() */
	int stage;
	int step;
	bool chained; /* does it follow the task before it, on the same worker? */
	const char *phase;
	int bucket;			   /* of the plan, or 0 */
	int table_no;		   /* from 1, or 0 for none */
	const char *predicate; /* these four are the kind's to interpret */
	const char *sql;
	const char *label;
	bool flag;
	int64 work;			  /* its weight in the job's percentage */
	int64 expected_bytes; /* "bytes" when it is about done */

	/* While it runs. */
	TablePair *pair;
	int64 rows;
	int64 bytes;
	TimestampTz reported_at;
} Task;

/* Whoever carries out tasks: a worker process, or the coordinator as number 0. */
typedef struct Worker
{
	Job *job;
	int number;
	struct Queue *queue;
	MemoryContext connections;
	Remote *source;
	Remote *target;
	Remote *source_now; /* see worker_source_without_snapshot() */
	int source_pid;		/* of the sessions that it had last, or zero */
	int target_pid;
} Worker;

typedef struct JobKind
{
	const char *name;
	bool writes;					  /* to the target */
	bool continues_after_table_error; /* does the job go on when a task fails? */

	/* Add the kind's findings; NULL if it is no purpose of tandem.preflight(). */
	void (*preflight)(Preflight *preflight, List *options);
	void (*run)(Job *job);
	void (*run_task)(Worker *worker, Task *task);

	/* Clear the target of an unfinished job, of which only the id and token are given; NULL if there is no need. */
	void (*abandon)(const Job *job, Remote *target);
} JobKind;

struct Job
{
	int64 id;
	char *id_text;
	const JobKind *kind;
	NodeInfo *source;
	NodeInfo *target;
	List *options; /* DefElem; see option_value() */
	char *token;
	bool planned; /* were its tables and tasks stored, by an earlier run? */
	int ntasks;

	/* Set if its snapshot is lined up with a stream; the aligner's own. */
	void *alignment;

	/* What run() gives the workers. */
	Preflight *preflight;	  /* the coordinator's only */
	char *snapshot;			  /* NULL when there is none */
	char *target_snapshot;	  /* likewise */
	const char *source_place; /* see job_stay_at() */
	const char *target_place;
	List *pairs; /* by table_no - 1; the coordinator's only */

	/* What run() may ask the coordinator to call. */
	void (*relock_target)(Job *job);	 /* on a new connection to the target, for the locks of the lost one */
	void (*after_first_steps)(Job *job); /* when only tasks of later steps are left to run; it resets this */
};

/* How streams take part in the jobs between their nodes. */
typedef struct JobStreamHooks
{
	/* Returns the snapshot that the job must use, or NULL for any. */
	char *(*begin)(Job *job);

	/* Raise an error if the job would write tables that belong to a stream other than its own. */
	void (*check_feeders)(Job *job);

	/*
	 * These three are for jobs that have an alignment.  The first is called when the job has
	 * its snapshots; the others before a copy writes anything, and when it has written all.
	 */
	void (*snapshots_taken)(Job *job);
	void (*begin_load)(Job *job);
	void (*finish_load)(Job *job);

	/* Called for any job, in the transaction that records its end. */
	void (*job_ended)(const char *job_id, const ErrorData *error, bool cancelled);

	/* Does a stream of the calling role feed the one node from the other? */
	bool (*is_destination)(const char *source, const char *target);
} JobStreamHooks;

extern const JobStreamHooks *job_stream_hooks;

/* What a job that loads tables does with those that already hold rows. */
typedef enum IfExists
{
	IF_EXISTS_ERROR,
	IF_EXISTS_TRUNCATE,
	IF_EXISTS_APPEND
} IfExists;

/* record.c */
extern const char *const if_exists_words[];

extern void job_register_kind(const JobKind *kind);
extern List *job_kinds(void);
extern Job *job_load(int64 id);
extern void job_add_table(Job *job, int table_no, const char *name, bool created, bool open);
extern List *job_match_pairs(const char *job_id, List *pairs);
extern void job_add_task(Job *job, Task *task);
extern void job_set_planned(Job *job);
extern void job_set_option(Job *job, const char *name, const char *value);
extern void job_set_phase(Job *job, const char *phase);
extern void job_fail_table(Job *job, int table_no, const char *error);
extern void job_add_message(Job *job, int level, const char *message, const char *hint);
extern void job_add_preflight_warnings(Job *job, const Preflight *preflight);

/* liveness.c */
extern bool job_try_lock(int64 id);
extern bool job_is_alive(int64 id);
extern char *job_using_node(const char *node);

/* process.c */
extern char *job_application_name(const Job *job);

/* leftovers.c */
extern void job_cleanup_dropped_node(const char *node);

/* coordinator.c */
extern void job_stay_at(Job *job, const char *source_place, const char *target_place);
extern Preflight *job_begin_preflight(Job *job);
extern void job_report_started(void);
extern Remote *job_source_connection(Job *job);
extern Remote *job_target_connection(Job *job);
extern void job_release_snapshot(Job *job);

/* dispatch.c */
extern void job_run_tasks(Job *job, int last_stage, bool alone);

/* worker.c */
extern Remote *worker_source(Worker *worker);
extern Remote *worker_target(Worker *worker);
extern Remote *worker_source_without_snapshot(Worker *worker);
extern void worker_close_source(Worker *worker);
extern TablePair *worker_pair(const Worker *worker, int table_no);
extern void worker_report_progress(Worker *worker, Task *task);

/* launch.c */
extern int64 job_start(const char *kind, const char *source, const char *target, List *options, bool wait);
extern void job_resume(int64 id, bool wait);

/* control.c */
extern char *arg_job(FunctionCallInfo fcinfo, int n);

/*
 * The progress of a job (progress_catalog.c)
 */

/* A job's state.  JOB_INTERRUPTED is never stored; see liveness.c. */
typedef enum JobState
{
	JOB_RUNNING,
	JOB_DONE,
	JOB_FAILED,
	JOB_CANCELLED,
	JOB_INTERRUPTED
} JobState;

/* The states as the views spell them, by JobState.  The last element is NULL. */
extern const char *const job_state_names[];

/* Part of a job's row in the view tandem.jobs. */
typedef struct JobStatus
{
	JobState state;
	char *error; /* NULL unless it failed */
	int64 ntables;
	int64 rows;
	int64 bytes;
	char *elapsed; /* an interval, as text */
} JobStatus;

/* Enough of a job to find its coordinator, and what it keeps on the target. */
typedef struct JobReference
{
	int64 id;
	char *token;	 /* see Job.token */
	int pid;		 /* of its latest coordinator, which may have exited */
	bool is_running; /* was that coordinator alive when the list was made? */
} JobReference;

/* A table of a job. */
typedef struct JobTable
{
	int table_no; /* from 1 */
	char *name;	  /* on the source, qualified and quoted */
	bool created; /* does the job create it on the target? */
} JobTable;

/* Which of a job's tables are wanted. */
typedef enum JobTableFilter
{
	JOB_TABLES_ALL,
	JOB_TABLES_CREATED,			/* those that the job creates on the target */
	JOB_TABLES_WITH_EXTRA_ROWS, /* those that have rows on the target only */
	JOB_TABLES_FAILED			/* those that have an error */
} JobTableFilter;

/* A table of a job, with the state of its tasks in one phase. */
typedef struct JobTableProgress
{
	int table_no; /* these three are as in JobTable */
	char *name;
	bool created;
	bool all_done;
	List *done_tasks; /* their numbers, as an integer list */
} JobTableProgress;

/* The time that all workers together spent on a table. */
typedef struct JobTableDuration
{
	char *name;
	double seconds;
} JobTableDuration;

typedef struct TaskCounts
{
	int64 total;
	int64 started; /* those that a worker has ever begun, whatever their state is now */
	int64 done;
	int64 not_done;
} TaskCounts;

/* What a task that is done has handled. */
typedef struct TaskResult
{
	int number;
	int64 rows;
	int64 bytes;
} TaskResult;

extern JobStatus *job_read_status(int64 job_id);
extern char *job_read_option(int64 job_id, const char *name);
extern int job_read_pid(int64 job_id);
extern List *job_list_unfinished(const char *kind, const char *source, const char *target);
extern List *job_list_unfinished_for_stream(int64 stream_id, const char *target);
extern List *job_list_running_for_stream(int64 stream_id, const char *target, int64 other_job_id);

extern List *job_list_tables(int64 job_id, JobTableFilter filter);
extern List *job_list_table_names(int64 job_id, JobTableFilter filter);
extern List *job_list_tables_in_progress(const char *kind, const char *target);
extern List *job_list_tables_of_tasks(int64 job_id, const List *task_numbers);
extern List *job_list_table_progress(int64 job_id, const char *phase);
extern List *job_list_table_durations(int64 job_id, int stage);
extern void job_delete_tables(int64 job_id);

extern TaskCounts job_count_tasks(int64 job_id, const char *phase);
extern TaskCounts job_count_tasks_in_stages(int64 job_id, int first_stage, int last_stage);
extern List *job_list_done_tasks(int64 job_id, const char *phase);
extern void job_set_done_tasks(int64 job_id, const List *results);
extern void job_reset_tasks(int64 job_id, const List *task_numbers);
extern void job_clear_task_sql_and_flag(int64 job_id, const List *task_numbers);
extern void job_clear_task_flags(int64 job_id);

#include "job/process.h"
#include "job/report.h"
#include "job/shared_tables.h"

#endif /* TANDEM_JOB_H */
