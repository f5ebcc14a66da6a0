/*-------------------------------------------------------------------------
 * job.h
 *	  Give a destination's tables the columns that are no longer withheld from it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_JOB_JOB_H
#define TANDEM_STREAM_JOB_JOB_H

#include "stream/common/common.h"

typedef enum LoadPurpose
{
	LOAD_ADD,
	LOAD_JOIN,
	LOAD_RESYNC
} LoadPurpose;

extern const char *const load_purpose_names[];

extern List *load_job_options(const Stream *stream, LoadPurpose purpose, List *tables);
extern List *approved_columns_find_tables(const Routing *routing, Remote *source, List *names);
extern void approved_columns_add(const Routing *routing, List *tables);

#endif /* TANDEM_STREAM_JOB_JOB_H */
