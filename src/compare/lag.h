/*-------------------------------------------------------------------------
 * lag.h
 *	  Wait for a node that follows another by PostgreSQL's own replication.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_LAG_H
#define TANDEM_LAG_H

#include "node/remote.h"

/* How long a follower may make no headway before we give up on it. */
#define LAG_PATIENCE_MS 30000

typedef struct Follower
{
	bool is_standby;
	char *slots;  /* else those of its subscriptions, as an array ... */
	List *tables; /* ... and the OIDs that their tables have on it */
} Follower;

extern Follower *follower_find(Remote *leader, Remote *follower);
extern bool follower_has_table(const Follower *link, Oid table);

/* Neither connection may be in a transaction. */
extern bool follower_catch_up(const Follower *link, Remote *leader, Remote *follower, long patience_ms);

#endif /* TANDEM_LAG_H */
