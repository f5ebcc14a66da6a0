/*-------------------------------------------------------------------------
 * job.h
 *	  Jobs: work that a coordinator and its workers do in the background.
 *
 * A job is one copy, compare, repair or replay.  Each of those is a JobKind, which a later folder
 * defines.  A SQL function calls job_start(), which starts a background worker, the coordinator.
 * The coordinator records the job and calls its kind's run().  That stores the job's tables and
 * tasks, which together are its plan, and calls job_run_tasks().  This starts further background
 * workers, which take the tasks from a queue in shared memory and pass each to the kind's
 * run_task().  The calling session only polls the job's rows.
 *
 * In the calling session:
 *	launch.c			  starts a coordinator
 *	wait.c				  relays a job's progress, messages and error
 *	commands.c			  tandem.wait(), cancel(), resume(), alter_job() and purge()
 *	alter.c				  reads and changes a job's max_rate
 *	autonomous.c		  runs part of a command in a transaction of its own
 *	preflight_command.c	  tandem.preflight()
 *	cleanup.c			  removes what unfinished jobs have left on their targets
 *	report*.c			  tandem.report()
 * In the background:
 *	coordinator.c		  the coordinator's main function
 *	connections.c		  the coordinator's connections, which hold the snapshots and locks
 *	dispatch.c			  starts and supervises the workers
 *	queue.c				  the task queue
 *	worker.c			  runs tasks, and retries them
 *	throttle.c			  keeps the job within its max_rate
 *	slices.c			  cuts a task's range into statements that can be paced
 *	log.c				  names the job and the task in the server log
 * In either:
 *	kinds.c				  the registered kinds of job
 *	bgworker.c			  what all background workers of the extension share
 *	liveness.c			  tells whether a coordinator is alive
 *	shared_tables.c		  remembers which tables of a target also hold other rows
 *	*_catalog.c			  the statements on the extension's catalog
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_JOB_H
#define TANDEM_JOB_H

#include "datatype/timestamp.h"
#include "fmgr.h"
#include "lib/stringinfo.h"
#include "postmaster/bgworker.h"
#include "storage/dsm.h"

#include "node/preflight.h"

typedef struct Job Job;

/* The job option that has the coordinator run all tasks itself.  It need not be stored. */
#define OPTION_ALONE "alone"

/* The job option for the bytes a second that it may read.  It is absent if it never had a limit. */
#define OPTION_MAX_RATE "max_rate"

/* Task.step must be less than this. */
#define MAX_TASK_STEPS 4

/*
 * A unit of work, which is stored as a row of tandem.job_task.
 *
 * Stages and steps order the tasks.  A task may start when all tasks of earlier stages are done,
 * and also all tasks of its own table and stage that have an earlier step.  A table may use steps
 * in one stage only.  The phase has no effect on the order.
 */
typedef struct Task
{
	int number; /* from 1, in the order of job_add_task() */
	int stage;
	int step;
	bool chained;	   /* does it follow the task before it, on the same worker? */
	const char *phase; /* the kind of work, as the views show it */
	int bucket;		   /* its TablePiece.bucket, or 0 */
	int table_no;	   /* from 1, or 0 if it has no table */

	/* These four are only stored, and the job's kind gives them their meaning. */
	const char *predicate;
	const char *sql;
	const char *label;
	bool flag;

	int64 work;			  /* its weight in the job's percentage */
	int64 expected_bytes; /* the value that "bytes" should have at the end */

	/* The rest is valid while the task runs.  run_task() counts the rows and bytes. */
	TablePair *pair; /* see worker_pair() */
	int64 rows;
	int64 bytes;
	double share;			 /* the part of its range that it has read, if it can tell */
	TimestampTz reported_at; /* when its row was last updated */
} Task;

/* A process that runs tasks.  Get its connections with worker_source() and worker_target(). */
typedef struct Worker
{
	Job *job;
	int number; /* from 1, or 0 for the coordinator */
	struct Queue *queue;
	MemoryContext connections; /* owns the connections that the worker has opened */
	Remote *source;			   /* each of these three is NULL until it is needed */
	Remote *target;
	Remote *source_without_snapshot;
	int source_pid; /* the remote PIDs of its latest connections, or zero */
	int target_pid;
} Worker;

/* A kind of job.  Register it from _PG_init() with job_register_kind(). */
typedef struct JobKind
{
	const char *name;				  /* as stored in tandem.job.kind */
	bool writes;					  /* does it write to the target? */
	bool continues_after_table_error; /* does a failed task fail only its own table? */

	/* Add the kind's findings for tandem.preflight().  If NULL, that does not accept the kind. */
	void (*preflight)(Preflight *preflight, List *options);

	/* Do the whole job, in the coordinator.  It is called again when the job is resumed. */
	void (*run)(Job *job);

	/* Do one task.  It must be safe to repeat, even if the last attempt has committed. */
	void (*run_task)(Worker *worker, Task *task);

	/*
	 * Remove what an unfinished job keeps on the target in order to be resumed.  Only the id,
	 * id_text and token of the Job are set.  May be NULL.
	 */
	void (*abandon)(const Job *job, Remote *target);
} JobKind;

/* A job, as job_load() returns it.  Each process has a copy of its own. */
struct Job
{
	int64 id;
	char *id_text; /* the same, for messages and parameters */
	const JobKind *kind;
	NodeInfo *source;
	NodeInfo *target;
	List *options; /* DefElem; see option_value() */
	char *token;   /* a random name for its objects on the target, where ids are not unique */
	bool planned;  /* did an earlier run store its tables and tasks? */
	int ntasks;	   /* the highest task number so far */

	/* Set if its snapshot is aligned with a stream's position.  JobStreamHooks owns it. */
	void *alignment;

	/* job_begin_preflight() sets these, and the workers inherit all but the first. */
	Preflight *preflight;
	char *snapshot;				 /* of the source; NULL if there is none, or it was released */
	char *target_snapshot;		 /* likewise; only a job that does not write has one */
	const char *source_endpoint; /* see job_pin_endpoints() */
	const char *target_endpoint;

	/* The TablePairs by table_no - 1.  run() sets this, and workers use worker_pair(). */
	List *pairs;

	/*
	 * run() may set these callbacks, which are called in the coordinator.  The first is called
	 * on a new connection to the target, to take the locks that went with the lost one.  The
	 * second is called once all queued tasks of step 0 are done, and must reset itself to NULL.
	 */
	void (*relock_target)(Job *job);
	void (*after_first_steps)(Job *job);
};

/* How streams, which are a later layer, take part in the jobs between their nodes. */
typedef struct JobStreamHooks
{
	/*
	 * Align the job with the streams between its nodes, if it needs that, and set Job.alignment.
	 * Returns the snapshot of the source that the job must use, or NULL if any will do.
	 */
	char *(*begin)(Job *job);

	/* Raise an error if the job would write tables that belong to a stream other than its own. */
	void (*check_fed_tables)(Job *job);

	/*
	 * These three are only for jobs that have an alignment.  The first is called when the job has
	 * its snapshots, the second before a copy writes anything, and the third when it has finished.
	 */
	void (*snapshots_taken)(Job *job);
	void (*begin_load)(Job *job);
	void (*finish_load)(Job *job);

	/*
	 * These two are for an aligned job that has failed.  The first says whether DDL on the source
	 * may be the cause, so that the job is to start over.  The second lets its destinations go on.
	 */
	bool (*was_overtaken)(Job *job, const ErrorData *error);
	void (*release)(Job *job);

	/* Called for any job, in the transaction that records its end.  "error" is NULL on success. */
	void (*job_ended)(int64 job_id, const ErrorData *error, bool cancelled);

	/* Does a stream of the calling role feed the target from the source? */
	bool (*is_destination)(const char *source, const char *target);

	/* Return the tokens of the calling role's destinations between two nodes, in any state. */
	List *(*destination_tokens)(const char *source, const char *target);
} JobStreamHooks;

/* What a job that loads tables does with those that already hold rows. */
typedef enum IfExists
{
	IF_EXISTS_ERROR,
	IF_EXISTS_TRUNCATE,
	IF_EXISTS_APPEND,
	IF_EXISTS_REPLACE /* like IF_EXISTS_TRUNCATE, and they get the source's definitions */
} IfExists;

/*
 * Defining and starting jobs
 */

/* kinds.c */
extern const JobStreamHooks *job_stream_hooks;
extern const char *const if_exists_words[];
extern void job_register_kind(const JobKind *kind);

/* launch.c */
extern void job_check_can_start(const char *source, const char *target);
extern int64 job_start(const char *kind, const char *source, const char *target, List *options,
					   bool wait);
extern void job_resume(int64 id, bool wait);

/* commands.c */
extern int64 arg_job_id(FunctionCallInfo fcinfo, int n);

/* alter.c */
extern int64 arg_max_rate(FunctionCallInfo fcinfo, int n);
extern List *options_add_max_rate(List *options, FunctionCallInfo fcinfo, int n);
extern void job_set_max_rate(int64 id, int64 rate);

/* liveness.c */
extern bool job_try_lock(int64 id);
extern bool job_is_alive(int64 id);
extern char *job_using_node(const char *node);

/* cleanup.c */
extern void job_cleanup_dropped_node(const char *node);

/*
 * For a kind's run() and run_task()
 */

/* coordinator.c */
extern Preflight *job_begin_preflight(Job *job);
extern void job_report_started(void);

/* connections.c */
extern char *job_application_name(const Job *job);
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

/* job_catalog.c */
extern Job *job_load(int64 id);
extern void job_add_table(Job *job, int table_no, const char *name, bool created, bool open);
extern void job_add_task(Job *job, Task *task);
extern void job_set_planned(Job *job);
extern void job_set_unplanned(Job *job);
extern void job_delete_tasks(Job *job);
extern List *job_order_pairs(int64 job_id, List *pairs);
extern void job_set_option(Job *job, const char *name, const char *value);
extern void job_set_phase(Job *job, const char *phase);
extern void job_fail_table(Job *job, int table_no, const char *error);
extern void job_add_message(Job *job, int level, const char *message, const char *hint);
extern void job_add_preflight_warnings(Job *job, const Preflight *preflight);

/*
 * Limiting the rate at which a task reads the source
 */

/* Cuts a range into slices.  A position is a page number, with a fraction for a row within it. */
typedef struct Slicer
{
	int64 min_bytes; /* the caller may set this, if each slice costs it something */

	/* These describe the present slice. */
	int count; /* its number, from 1 */
	bool is_last;
	const char *condition;
	int64 bytes;  /* how much the source reads for it */
	double share; /* the part of the range that is done after it */

	/* The rest is private to slices.c. */
	Remote *source;
	const TableInfo *table;
	const char *range;
	double page_bytes; /* what a page counts for */
	bool cuts_pages;   /* may a slice be less than a page? */
	double start;	   /* the positions of the range */
	double end;
	double position;	/* where the next slice starts */
	double wanted_step; /* of a filtered table: the pages for which the next two were chosen */
	double step;		/* the pages of a slice */
	double cost;		/* of the rest of the range, as the node estimated it then */
} Slicer;

/* slices.c */
extern Slicer *slicer_create(Remote *source, const TableInfo *table, const char *range,
							 int64 range_bytes, bool reads_toast);
extern const char *slicer_next(Slicer *slicer);
extern const char *slicer_await_next(Slicer *slicer);

/* throttle.c.  Outside a task, only the first of these knows of any limit. */
extern int64 job_read_max_rate(int64 job_id);
extern int64 throttle_rate(void);
extern bool throttle_wait(int64 bytes);
extern const char *throttle_settings_sql(void);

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
extern void job_convert_tasks(int64 job_id, const char *phase, const char *into, bool keep_sql);

/*
 * Shared tables: those of a target that also hold rows which are not from the source
 *
 * Tables are given by their names on the target, as canonical_name() writes them.
 */

/* shared_tables.c */
extern void shared_tables_add(Remote *target, List *names);
extern void shared_tables_remove(Remote *target, List *names);
extern List *shared_tables_among(Remote *target, List *names);
extern List *shared_tables_filter_pairs(Remote *target, List *pairs);
extern List *pairs_target_names(List *pairs);
extern void shared_tables_add_error(Preflight *preflight, const char *name, const char *action,
									const char *hint);
extern void shared_tables_check_repair(Preflight *preflight, int64 compare_id);

/* shared_tables_catalog.c */
extern bool shared_tables_exist(void);

/*
 * Background workers, of jobs and of the later folders (bgworker.c)
 */

extern BackgroundWorkerHandle *bgworker_launch(const char *function, const char *type,
											   const char *name, dsm_segment *segment, int number);
extern BackgroundWorkerHandle *bgworker_launch_or_error(const char *function, const char *type,
														dsm_segment *segment);
extern void bgworker_wait_for_stop(BackgroundWorkerHandle *handle);
extern void bgworker_cancel_callback(int code, Datum arg);
extern dsm_segment *bgworker_attach_segment(Datum handle);
extern void bgworker_connect(Oid database, Oid role);
extern ErrorData *bgworker_catch_error(MemoryContext context);
extern ErrorData *bgworker_try(void (*function)(void *arg), void *arg);
extern void wait_for_latch(long milliseconds);

/* autonomous.c */
extern void autonomous_return(const char *result);
extern void autonomous_run(const char *function, List *options);
extern char *autonomous_run_for_result(const char *function, List *options);
extern bool autonomous_try_run(const char *function, List *options);

/*
 * A kind's own section of the HTML report
 *
 * A page is pure ASCII, so that no client encoding can spoil it.  The functions below escape every
 * value.  Only constants may be appended to the page directly.
 */

/*
 * Append the section.  It is called after the job's summary, and the caller's right to see the job
 * has been checked.  It must limit the number of rows that it shows.
 */
typedef void (*ReportSection)(StringInfo page, int64 job_id);

/* How the cells of a column are shown.  Those of the last three are given as plain numbers. */
typedef enum ColumnStyle
{
	COLUMN_TEXT,
	COLUMN_NAME,   /* in a fixed-width font */
	COLUMN_COUNT,  /* as 1,234 */
	COLUMN_BYTES,  /* as 12 MB */
	COLUMN_SECONDS /* as 2 min 5 s */
} ColumnStyle;

typedef struct ReportColumn
{
	const char *title;
	ColumnStyle style;
} ReportColumn;

/* The rows of a table in a report. */
typedef struct ReportTable
{
	List *rows;	 /* each a char **, with a text or NULL for each column */
	int64 total; /* how many rows there would be without the list's limit */
} ReportTable;

/* report.c */
extern void report_register_section(const char *kind, ReportSection section);

/* report_html.c */
extern void html_element(StringInfo page, const char *tag, const char *class, const char *text);
extern void report_add_table(StringInfo page, const char *heading, const ReportColumn *columns,
							 int ncolumns, const ReportTable *table, const char *view);

#endif /* TANDEM_JOB_H */
