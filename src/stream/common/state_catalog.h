/*-------------------------------------------------------------------------
 * state_catalog.h
 *	  Read and write a destination's stored state.  Only state.c may include this.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_COMMON_STATE_CATALOG_H
#define TANDEM_STREAM_COMMON_STATE_CATALOG_H

#include "stream/common/state.h"

/* What tandem.destination says of a destination's state, and its names for the log. */
typedef struct StoredState
{
	char *stream;
	char *target;
	char *name;
	bool has_job;
	bool has_position;
} StoredState;

extern bool stored_state_read(int64 destination_id, StoredState *stored);
extern bool stored_state_write(int64 destination_id, const char *name, const StateCause *cause,
							   const CachedState *cached);

#endif /* TANDEM_STREAM_COMMON_STATE_CATALOG_H */
