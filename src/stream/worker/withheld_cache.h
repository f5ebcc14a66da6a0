/*-------------------------------------------------------------------------
 * withheld_cache.h
 *	  Remember for a while which tables were found withheld from each destination.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_WORKER_WITHHELD_CACHE_H
#define TANDEM_STREAM_WORKER_WITHHELD_CACHE_H

#include "route/route.h"

extern bool withheld_cache_has_all(int64 destination_id, const char *routing_version, List *tables);
extern List *withheld_cache_filter(int64 destination_id, const char *routing_version,
								   const Routing *routing, List *tables);

#endif /* TANDEM_STREAM_WORKER_WITHHELD_CACHE_H */
