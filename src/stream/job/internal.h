/*-------------------------------------------------------------------------
 * internal.h
 *	  What the files of stream/job share with each other only.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_JOB_INTERNAL_H
#define TANDEM_STREAM_JOB_INTERNAL_H

#include "stream/job/job.h"

/* How long a job waits for a destination that is retrying, or for a new slot, before it fails. */
#define STREAM_WAIT_TIMEOUT_MS 60000

/* The job option that is "true" once a load has given up a plan; see load_restart.c. */
#define OPTION_REPLANNED "replanned"

/* The state of an aligned job, which Job.alignment points to. */
typedef struct Alignment
{
	MemoryContext slot_context; /* has the connection that exports the snapshot */
	XLogRecPtr lsn;				/* where the snapshot is in the source's WAL */
	List *held;					/* a DestinationRow for each destination that the job holds */
	bool has_altered;			/* has the job's pass altered a target? */
	bool has_waited_for_loads;	/* it does that only once */

	/* The rest is set only for a load. */
	Stream *stream;
	DestinationRow *loaded; /* the destination, as it was before the job claimed it */
	bool whole;				/* are all tables loaded?  Then the destination is not held. */
	char *history;			/* the source_wal_history() that "lsn" belongs to */
	List *published;		/* a TableState for each table published before the snapshot */
	bool may_be_overlooked; /* see publication_ensure_noticed() */
	bool adds;				/* is its purpose LOAD_ADD? */
	bool has_new_baseline;	/* has this run of the job called load_baseline_take()? */
	List *baseline;			/* if so, the digests that it found */
} Alignment;

/* A destination as users see it, with the problems of its stream taken into account. */
typedef struct DestinationStatus
{
	DestinationState state;
	char *error;		 /* or NULL */
	XLogRecPtr position; /* invalid if it has none */
	int64 stop_job_id;	 /* the job that holds it, or zero */
} DestinationStatus;

/* The row of tandem.capture that a destination follows. */
typedef struct CaptureRow
{
	char *slot;
	char *history; /* the source_wal_history() of the slot; NULL before that is created */
	char *error;   /* or NULL */
} CaptureRow;

/* A load that has ended, and whose destination still waits for it. */
typedef struct EndedLoad
{
	int64 destination_id;
	bool has_position; /* does the destination have one? */
	bool planned;	   /* did the job pass preflight, and store its tasks? */
	bool adds;		   /* is it the LOAD_ADD of a job that has never given up a plan? */
} EndedLoad;

/* The exceptions that a replay deals with. */
typedef struct ExceptionRange
{
	int64 destination_id;
	XLogRecPtr before_lsn; /* only those whose transactions committed before this */
} ExceptionRange;

/* load.c, in the order in which a job calls them */
extern bool job_is_load(const Job *job);
extern void load_prepare(Job *job, Alignment *alignment);
extern void load_tune(Job *job);
extern void load_check_rows(Job *job);
extern void load_begin(Job *job);
extern void load_finish(Job *job);
extern void load_handle_failure(int64 job_id, const ErrorData *error, bool cancelled);
extern void raise_destination_dropped(const Job *job) __attribute__((noreturn));

/* align_shapes.c */
extern bool align_shapes(Job *job, const char *snapshot);

/* key_partners.c */
extern List *key_partners_find(Remote *target, const ApplyProgress *progress, List *names);

/* load_restart.c */
extern void load_note_versions(Job *job, const Look *look, List *tables);
extern void load_require_versions(Job *job, const Look *look);
extern List *load_find_newer_tables(const Job *job, Remote *source, List *tables);
extern bool load_holds_up_source(const Job *job);
extern bool load_was_overtaken(Job *job);
extern void load_give_up_outdated_plan(Job *job, const Alignment *alignment, const char *purpose);

/* load_shapes.c */
extern void load_shapes_record(Job *job);
extern void load_shapes_finish(Job *job);

/* load_baseline.c */
extern void load_baseline_take(Job *job);
extern void load_baseline_store(Job *job);
extern void load_baseline_settle(Job *job);

/* align_catalog.c */
extern bool destination_poll_status(int64 id, int64 job_id, DestinationStatus *status);
extern bool destination_try_hold(int64 id, int64 job_id, int64 previous_job_id);
extern void destination_set_stop_lsn(int64 id, int64 job_id, XLogRecPtr lsn, const char *snapshot);
extern void destinations_release(int64 job_id);
extern void destinations_note_verified(int64 job_id);

/* load_catalog.c */
extern void destination_begin_load(int64 id, int64 job_id, bool whole);
extern bool destination_end_load(int64 id, int64 job_id, XLogRecPtr position);
extern void destination_forget_load(int64 id);
extern CaptureRow *destination_read_capture(int64 id);
extern EndedLoad *ended_load_find(int64 job_id);

/* replay_catalog.c */
extern List *destination_list_followed_tables(int64 id);
extern List *exceptions_list_tables(int64 destination_id);
extern bool exceptions_all_have_keys(const ExceptionRange *range, const TableInfo *table);
extern List *exceptions_next_keys(const ExceptionRange *range, const TableInfo *table, int limit,
								  int64 *last_id);
extern int64 exceptions_delete_replayed(const ExceptionRange *range, int64 job_id);

#endif /* TANDEM_STREAM_JOB_INTERNAL_H */
