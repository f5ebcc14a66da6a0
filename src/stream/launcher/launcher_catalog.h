/*-------------------------------------------------------------------------
 * launcher_catalog.h
 *	  Find the databases and the streams that the launcher must start.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_LAUNCHER_LAUNCHER_CATALOG_H
#define TANDEM_STREAM_LAUNCHER_LAUNCHER_CATALOG_H

#include "nodes/pg_list.h"

/* As much of a stream as it takes to launch its worker. */
typedef struct StreamToLaunch
{
	int64 id;
	Oid owner;
	char *name;
} StreamToLaunch;

extern List *launcher_list_databases(void);
extern List *launcher_list_streams(void);

#endif /* TANDEM_STREAM_LAUNCHER_LAUNCHER_CATALOG_H */
