/*-------------------------------------------------------------------------
 * internal.h
 *	  Declarations that are private to src/guard.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_GUARD_INTERNAL_H
#define TANDEM_GUARD_INTERNAL_H

#include "nodes/pg_list.h"

#include "guard/guard.h"

/* What the guards' messages say about a stream. */
typedef struct GuardedStream
{
	char *name;
	char *owner_name;
	char *owner_sql; /* the same, quoted if need be */
	char *source;
	char *slot_prefix; /* the names of its slots start with this */
	bool created_here; /* false if it came with a copy of the database, and was not adopted */
} GuardedStream;

/* The "owner" column of one of the extension's tables. */
typedef struct OwnerColumn
{
	Oid table;
	int attnum;
} OwnerColumn;

/* catalog.c */
extern Oid guard_read_extension_owner(void);
extern List *guard_list_streams(void);
extern GuardedStream *guard_find_any_stream(void);
extern GuardedStream *guard_find_stream_using_node(const char *node);
extern GuardedStream *guard_find_stream_of_role(Oid role);
extern int64 guard_find_running_job_of_role(Oid role);
extern List *guard_list_dropped_servers(void);
extern List *guard_list_owner_columns(void);
extern void guard_delete_rows_of_role(Oid role);

/* owners.c */
extern void guard_drop_owned(Oid role);

#endif /* TANDEM_GUARD_INTERNAL_H */
