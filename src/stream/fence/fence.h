/*-------------------------------------------------------------------------
 * fence.h
 *	  Make writes to a node's tables fail, because they belong on another node.
 *
 * A fence is a trigger on each of its tables, and a "flag" that those read.  The flag is a
 * sequence, so that a change is seen at once by every session, whatever its snapshot, and takes no
 * lock on any table.  Putting the triggers in place is slow, and is done beforehand.  From then on
 * the flag only moves forward, from OPEN to CLOSED to LIFTED, so a late statement does no harm.
 *
 * A fence needs nothing of the host once it is installed.  Its objects are in tandem_meta, and are
 * named by its token; see node/fence_objects.h.  A node may have several fences.
 *
 *	fence.c				install and remove a fence
 *	take_over.c			take tables out of a fence
 *	functions.c			the functions that a fence has on its node
 *	triggers.c			which tables need which triggers
 *	alter_tables.c		alter many tables, without making the application wait for long
 *	flag.c				read and change the flag
 *	writers.c			wait for those who wrote before it was closed
 *	fence_catalog.c		the host's record of each fence, in tandem.fence
 *
 * A connection that is passed in must not be in a transaction.  The functions that change a fence
 * also change its record, so their caller must be a background process outside any transaction.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_STREAM_FENCE_FENCE_H
#define TANDEM_STREAM_FENCE_FENCE_H

#include "node/preflight.h"

/* What a fence is to be. */
typedef struct Fence
{
	const char *token;	  /* 32 hex digits */
	const char *stream;	  /* these two are only shown, in its error and in tandem.fences */
	const char *moved_to; /* the node on which the writes belong */

	/*
	 * Patterns, as a Stream has them.  One without a schema is looked up in the default_schemas of
	 * the connection.  Unlogged tables are never fenced, and an extension's configuration table
	 * only if the role may alter it.
	 */
	List *tables;
	List *exclude;

	/*
	 * Installing it makes no statement wait for as much as 100 ms.  A table whose writers always
	 * overlap for longer than that cannot be fenced so.  If this is not zero, statements on such a
	 * table may be made to wait for so long instead.
	 */
	int max_wait_ms;
} Fence;

/* The last three are the values of the flag, which the manual gives too. */
typedef enum FenceState
{
	FENCE_ABSENT = 0,
	FENCE_OPEN = 1,
	FENCE_CLOSED = 2,
	FENCE_LIFTED = 3
} FenceState;

/* The transactions that were writing when a fence was closed. */
typedef struct FenceWriters FenceWriters;

/* fence.c */
extern char *fence_new_token(void);
extern void fence_check(Preflight *findings, Remote *node, const Fence *fence);
extern void fence_install(Remote *node, const Fence *fence, FenceState state);
extern void fence_require_whole(Remote *node, const char *token);
extern void fence_extend_all(Remote *node);
extern void fence_remove(Remote *node, const char *token);
extern void fence_remove_lifted(Remote *node);
extern void fence_remove_all(Remote *node);

/* take_over.c */
extern void fence_take_over(Remote *node, const char *token);
extern void fence_release_tables(Remote *node, List *tables, List *exclude);

/* flag.c */
extern FenceState fence_read_state(Remote *node, const char *token);
extern bool fence_exists(Remote *node);
extern char *fence_find_closed_table(Remote *node, List *oids, const char *ignored_token);
extern void fence_close(Remote *node, const char *token);
extern void fence_lift(Remote *node, const char *token);

/* writers.c */
extern FenceWriters *fence_find_writers(Remote *node, const char *token);
extern char *fence_remaining_writer(FenceWriters *writers);

/* fence_catalog.c */
extern List *fence_list_fed_nodes(int64 stream_id);
extern char *fence_find_feeding_stream(const char *node);
extern void fence_forget_node(const char *node);

#endif /* TANDEM_STREAM_FENCE_FENCE_H */
