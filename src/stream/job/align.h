/*-------------------------------------------------------------------------
 * align.h
 *	  What align.c and load.c share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_JOB_ALIGN_H
#define TANDEM_STREAM_JOB_ALIGN_H

#include "base/catalog.h"
#include "stream/common/common.h"

/* How long a destination may be retrying before a job gives up waiting for it. */
#define PATIENCE_MS 60000

typedef struct Alignment
{
	MemoryContext slot_context; /* holds the snapshot until the job has taken it */
	XLogRecPtr lsn;
	List *destinations; /* the ids of those that are held */

	/* Of a job that loads tables. */
	Stream *stream;
	char *loaded; /* the destination */
	char *token;
	bool whole;	   /* is it loaded afresh, and not held? */
	char *history; /* of the source */
	List *members; /* what was published before the snapshot */
} Alignment;

/* align.c */
extern char **destination_row(const Job *job, const CatalogResult *rows);

/* load.c, in the order of a job's course. */
extern bool job_is_load(const Job *job);
extern void load_prepare(Job *job, Alignment *alignment);
extern void load_check_rows(Job *job);
extern void load_begin(Job *job);
extern void load_finish(Job *job);
extern void load_ended(const char *job_id, const ErrorData *error, bool cancelled);

#endif /* TANDEM_STREAM_JOB_ALIGN_H */
