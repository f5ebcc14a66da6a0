/*-------------------------------------------------------------------------
 * internal.h
 *	  What the files of this folder share, and no kind of job needs.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_INTERNAL_H
#define TANDEM_INTERNAL_H

#include "job/process.h"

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

/* coordinator.c */
extern bool job_was_cancelled(void);

/* dispatch.c */
extern void dispatch_begin(Job *job);
extern void dispatch_check_snapshots(Job *job);
extern void dispatch_tend_nodes(void);

/* leftovers.c */
extern void leftovers_clear(const char *ids);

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
