/*-------------------------------------------------------------------------
 * deferrable.h
 *	  Enforce the deferrable constraints that the replica role switches off.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_DEFERRABLE_H
#define TANDEM_DEFERRABLE_H

#include "node/remote.h"

/*
 * A deferrable primary key, unique constraint or exclusion constraint of a plain table or a
 * leaf partition.
 */
typedef struct DeferrableKey
{
	Oid table;

	/* The error that a violation should get. */
	int sqlstate;
	char *message;

	/*
	 * These queries return the key of a row that conflicts with another, or no row.  The first
	 * looks at all rows, and the second at those whose ctids are in the array $1.
	 */
	char *among_all_sql;
	char *among_some_sql;
} DeferrableKey;

extern List *deferrable_keys(Remote *target, List *oids);
extern char *deferrable_keys_check_sql(List *keys);

#endif /* TANDEM_DEFERRABLE_H */
