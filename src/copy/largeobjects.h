/*-------------------------------------------------------------------------
 * largeobjects.h
 *	  What a copy and a cutover share of moving large objects.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_LARGEOBJECTS_H
#define TANDEM_LARGEOBJECTS_H

#include "node/preflight.h"

/* A transaction holds a lock on each object that it unlinks or gives an owner. */
#define OBJECTS_PER_TRANSACTION 500

#define UNLINK_SQL \
	"SELECT count(lo_unlink(oid)) FROM pg_largeobject_metadata WHERE oid = ANY ($1::oid[])"

/* largeobjects.c */
extern char *large_objects_digest_sql(void);
extern PGresult *large_objects_open(Remote *source, const char *predicate, bool owners);
extern void large_objects_create(Remote *target, const char *oids, bool owners);
extern int64 large_objects_copy_chunks(Remote *source, Remote *target);
extern void large_objects_warn_of_own(Preflight *preflight, int64 count);

/* large_object_sync.c */
typedef struct LargeObjectSync
{
	/* Given by the caller.  "meanwhile" is called between the steps, and may raise an error. */
	Preflight *sides;
	const char *token; /* the destination's */
	bool owners;
	void (*between_steps)(void *arg);
	void *arg;

	/* Set by large_object_sync_prepare(). */
	char *record;  /* the table that lists the objects that are ours; NULL if there is none */
	List *to_copy; /* OIDs */
	List *to_unlink;
} LargeObjectSync;

extern void large_object_sync_prepare(LargeObjectSync *sync);
extern void large_object_sync_apply(LargeObjectSync *sync);

#endif /* TANDEM_LARGEOBJECTS_H */
