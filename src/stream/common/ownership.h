/*-------------------------------------------------------------------------
 * ownership.h
 *	  Keep a stream from deleting rows of a target that are not its own.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMON_OWNERSHIP_H
#define TANDEM_STREAM_COMMON_OWNERSHIP_H

#include "route/route.h"
#include "stream/common/common.h"

/* ownership.c */
extern List *ownership_choose_resynced(Preflight *preflight, const char *destination_id,
									   List *named);
extern void ownership_check_append(Preflight *preflight, List *options);
extern List *ownership_check_attach(Preflight *preflight);
extern void ownership_mark_shared_tables(Remote *target, int64 destination_id, ApplyProgress *ledger,
										 const Routing *routing);

/* What a target's own reading of a table's routers says of its rows. */
typedef enum RowsOutside
{
	OUTSIDE_NONE,
	OUTSIDE_SOME,
	OUTSIDE_UNKNOWN /* the target cannot evaluate them */
} RowsOutside;

extern RowsOutside rows_outside_routers(Remote *target, const char *name,
										const TableRouting *routing);

/* upgrade.c */
extern void destination_upgrade_format(Remote *target, const char *destination_id, const ApplyProgress *ledger,
									   const Routing *routing);

#endif /* TANDEM_STREAM_COMMON_OWNERSHIP_H */
