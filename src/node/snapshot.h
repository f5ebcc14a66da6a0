/*-------------------------------------------------------------------------
 * snapshot.h
 *	  Read a node as of one moment, from any number of connections.
 *
 * The "holder" is the connection whose open transaction keeps a snapshot alive, and keeps the
 * tables locked.  A "reader" is a connection that imports that snapshot to read a table.
 *
 * On most standbys a snapshot cannot safely be exported.  It is then "unshared", and the holder
 * itself has to serve as the only reader.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SNAPSHOT_H
#define TANDEM_SNAPSHOT_H

#include "node/table.h"

/* A holder begins, describes the tables, and then locks them.  It must stay open. */
extern void snapshot_begin(Remote *holder);
extern char *snapshot_export(Remote *holder);
extern char *snapshot_begin_exported(Remote *holder, const char *snapshot);
extern List *snapshot_find_locked(Remote *holder, List *tables);
extern void snapshot_lock_tables(Remote *holder, List *tables);

/* A reader begins and ends each transaction through these, and never by a COMMIT of its own. */
extern void snapshot_begin_read(Remote *reader, const char *snapshot, const TableInfo *table);
extern void snapshot_end_read(Remote *reader);
extern const char *snapshot_end_read_sql(const Remote *reader);

/* These do snapshot_begin_read() in two steps, and in one round trip with other statements. */
typedef struct PendingLocks PendingLocks;

extern PendingLocks *snapshot_send_begin_read(Remote *reader, const char *snapshot,
											  const TableInfo *table, const char *then);
extern void snapshot_await_locks(const PendingLocks *pending);

/* These are for unshared snapshots. */
extern bool snapshot_is_unshared(const char *snapshot);
extern Remote *snapshot_holder_begin_reading(Remote *holder);
extern void snapshot_holder_end_reading(Remote *holder);
extern void snapshot_check_definitions(Remote *holder, const Selection *selection);

extern void snapshot_raise_lost(const Remote *remote);

#endif /* TANDEM_SNAPSHOT_H */
