/*-------------------------------------------------------------------------
 * source_ddl.h
 *	  Run DDL on a source without making the application wait, or fail, on our account.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMON_SOURCE_DDL_H
#define TANDEM_STREAM_COMMON_SOURCE_DDL_H

#include "datatype/timestamp.h"

#include "node/remote.h"

/* The attempts at one piece of work.  The caller sets the first two fields, and zeroes the rest. */
typedef struct DdlAttempts
{
	const char *purpose; /* completes "could not ..." */
	int patience_ms;
	TimestampTz deadline; /* zero until one has failed */
	int vacuums;		  /* how often it has waited for autovacuum to give way */
} DdlAttempts;

#define PUBLISH_PATIENCE_MS 2000

extern bool source_ddl_try(Remote *source, const char *sql, const char *tables, DdlAttempts *attempts);
extern void source_ddl_begin_exclusive(Remote *source, const char *sql, Oid table, const char *purpose);

#endif /* TANDEM_STREAM_COMMON_SOURCE_DDL_H */
