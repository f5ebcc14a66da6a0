/*-------------------------------------------------------------------------
 * advisory_lock.h
 *	  The advisory locks that the extension takes on its own server.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_BASE_ADVISORY_LOCK_H
#define TANDEM_BASE_ADVISORY_LOCK_H

#include "miscadmin.h"
#include "storage/lock.h"

/* These go in a lock tag's last field.  SQL's advisory locks use 1 and 2, so they cannot clash. */
typedef enum AdvisoryLockKind
{
	OWNERSHIP_LOCK = 0x7464, /* job/liveness.c */
	LIVENESS_LOCK,
	COMMAND_LOCK, /* stream/common/worker_control.c */
	MARKER_LOCK,
	SWITCHOVER_LOCK, /* stream/cutover/switchover_settler.c */
	SETTLER_LOCK,
	RECORDS_LOCK /* route/groups.c */
} AdvisoryLockKind;

/* Return the tag of a lock in the current database. */
static inline LOCKTAG
advisory_lock_tag(int64 key, AdvisoryLockKind kind)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, (uint32) (key >> 32), (uint32) key, kind);
	return tag;
}

#endif /* TANDEM_BASE_ADVISORY_LOCK_H */
