/*-------------------------------------------------------------------------
 * ddl.h
 *	  Run DDL on a node without making the application wait, or fail, because of us.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NODE_DDL_H
#define TANDEM_NODE_DDL_H

#include "datatype/timestamp.h"

#include "node/remote.h"

/* How long we keep trying to lock tables in order to publish them or to set their identity. */
#define DDL_TIMEOUT_MS 2000

/* The attempts at one piece of DDL.  The caller sets the first two fields, and zeroes the rest. */
typedef struct DdlAttempts
{
	const char *purpose;  /* completes the message "could not ..." */
	int timeout_ms;		  /* counted from the first failure */
	TimestampTz deadline; /* zero until an attempt has failed */
	int vacuum_waits;	  /* how often we have waited for autovacuum to cancel itself */
} DdlAttempts;

extern bool ddl_try(Remote *remote, const char *sql, const char *tables, DdlAttempts *attempts);
extern void ddl_begin_exclusive(Remote *remote, const char *sql, Oid table, const char *purpose);
extern bool ddl_wait_out_autovacuum(Remote *remote, const char *table);

/*
 * A caller that runs the statements itself begins each attempt's transaction with the first of
 * these.  If a lock times out, it rolls back and calls the second.
 */
extern const char ddl_lock_timeout_sql[];
extern void ddl_wait_before_retry(Remote *remote, const char *tables, bool exclusive,
								  DdlAttempts *attempts);

#endif /* TANDEM_NODE_DDL_H */
