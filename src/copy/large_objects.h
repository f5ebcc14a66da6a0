/*-------------------------------------------------------------------------
 * large_objects.h
 *	  The steps of transferring large objects, which a copy and a cutover share.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_COPY_LARGE_OBJECTS_H
#define TANDEM_COPY_LARGE_OBJECTS_H

#include "node/preflight.h"

/* A transaction holds a lock on each object that it unlinks or gives an owner. */
#define OBJECTS_PER_TRANSACTION 500

/* Unlink those of the objects $1 that exist. */
#define UNLINK_SQL \
	"SELECT count(lo_unlink(oid)) FROM pg_largeobject_metadata WHERE oid = ANY ($1::oid[])"

extern void large_objects_warn_of_extra(Preflight *preflight, int64 count);
extern char *large_objects_digest_sql(void);
extern PGresult *large_objects_open(Remote *source, const char *predicate, bool owners);
extern void large_objects_create(Remote *target, const char *oids, bool owners);
extern int64 large_objects_copy_chunks(Remote *source, Remote *target);

#endif /* TANDEM_COPY_LARGE_OBJECTS_H */
