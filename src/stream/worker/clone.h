/*-------------------------------------------------------------------------
 * clone.h
 *	  The lag of destinations, and their moves between captures.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_CLONE_H
#define TANDEM_STREAM_WORKER_CLONE_H

#include "stream/worker/worker_catalog.h"

/* lag.c */
extern XLogRecPtr lag_read_lsn(const Destination *destination);
extern bool lag_is_reference(const Destination *destination);
extern void lag_take_sample(TimestampTz now);
extern void lag_check_source(TimestampTz now);
extern int64 lag_behind_others_ms(const Destination *destination, TimestampTz now);

/* clone.c */
extern bool clone_split(int64 destination_id, const MoveReason *reason);
extern bool clone_merge(Destination *destination, const MoveReason *reason);
extern void clones_drop_unused(void);

#endif /* TANDEM_STREAM_WORKER_CLONE_H */
