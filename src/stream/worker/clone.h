/*-------------------------------------------------------------------------
 * clone.h
 *	  Move destinations between a stream's first capture and its clones.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_CLONE_H
#define TANDEM_STREAM_WORKER_CLONE_H

#include "stream/worker/runtime.h"

/* Why a destination is moved, for the history. */
typedef struct Reason
{
	bool automatic;
	int64 lag_ms;
	int64 threshold_ms; /* zero for none */
} Reason;

extern Capture *first_capture(void);
extern Destination *destination_by_id(const char *id);
extern bool destination_is_live(const Destination *destination);

extern bool clone_split(const char *destination_id, const Reason *reason);
extern bool clone_merge(Destination *destination, const Reason *reason);
extern void clone_record(Destination *destination, const char *action, const char *clone, const Reason *reason,
						 const char *status, const char *error);
extern void clones_tend(void);

#endif /* TANDEM_STREAM_WORKER_CLONE_H */
