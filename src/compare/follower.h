/*-------------------------------------------------------------------------
 * follower.h
 *	  Wait for a node that follows another by PostgreSQL's own replication.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COMPARE_FOLLOWER_H
#define TANDEM_COMPARE_FOLLOWER_H

#include "compare/compare.h"

/* How long a follower may make no progress before we give up on it. */
#define FOLLOWER_TIMEOUT_MS 30000

/* How one node, the follower, replicates from another, the leader. */
typedef struct FollowerLink
{
	bool is_standby; /* if not, it subscribes to the leader */
	char *slots;	 /* the leader's slots of those subscriptions, as an array literal */
	List *tables;	 /* the OIDs, on the follower, of the tables that they feed */
} FollowerLink;

extern FollowerLink *follower_find_link(Remote *leader, Remote *follower);
extern bool follower_has_table(const FollowerLink *link, Oid table);
extern bool follower_wait_for_catch_up(const FollowerLink *link, Remote *leader, Remote *follower,
									   long timeout_ms);

#endif /* TANDEM_COMPARE_FOLLOWER_H */
