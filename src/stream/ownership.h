/*-------------------------------------------------------------------------
 * ownership.h
 *	  Keep a stream from deleting rows of a target that are not its own.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_OWNERSHIP_H
#define TANDEM_OWNERSHIP_H

#include "route/route.h"
#include "stream/stream.h"

/* ownership.c */
extern List *ownership_choose_resynced(Preflight *preflight, const char *destination_id,
									   List *named);
extern void ownership_check_append(Preflight *preflight, List *options);
extern List *ownership_check_attach(Preflight *preflight);
extern void ownership_mark_members(Remote *target, const char *destination_id, Ledger *ledger,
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
extern void destination_upgrade(Remote *target, const char *destination_id, const Ledger *ledger,
								const Routing *routing);

#endif /* TANDEM_OWNERSHIP_H */
