/*-------------------------------------------------------------------------
 * snapshot.h
 *	  Read a source as of one moment, from any number of connections.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SNAPSHOT_H
#define TANDEM_SNAPSHOT_H

#include "node/table.h"

/* The holder: begin, describe the tables, then lock them.  It must stay open. */
extern void snapshot_begin(Remote *holder);
extern char *snapshot_export(Remote *holder);
extern char *snapshot_begin_exported(Remote *holder, const char *snapshot);
extern List *snapshot_find_locked(Remote *holder, List *tables);
extern void snapshot_lock_tables(Remote *holder, List *tables);

/* A reader: begin a transaction under an exported snapshot, and lock.  Either may be NULL. */
extern void snapshot_begin_read(Remote *reader, const char *snapshot, const TableInfo *table);

/* A reader ends its transaction by one of these, and never by a COMMIT of its own. */
extern void snapshot_end_read(Remote *reader);
extern const char *snapshot_end_read_sql(const Remote *reader);

/* On most standbys a snapshot cannot be exported, and the holder must be the only reader. */
extern bool snapshot_is_unshared(const char *snapshot);
extern Remote *snapshot_holder_begin_reading(Remote *holder);
extern void snapshot_holder_end_reading(Remote *holder);
extern void snapshot_check_definitions(Remote *holder, const Selection *selection);

/* The error for a snapshot whose holder has gone. */
extern void snapshot_raise_lost(const Remote *remote);

/* The same in two steps, and in one round trip with the statements "then", whose results the caller reads afterwards. */
typedef struct PendingLocks PendingLocks;

extern PendingLocks *snapshot_send_begin_read(Remote *reader, const char *snapshot, const TableInfo *table, const char *then);
extern void snapshot_await_locks(const PendingLocks *locking);

#endif /* TANDEM_SNAPSHOT_H */
