/*-------------------------------------------------------------------------
 * deferrable.h
 *	  Enforce the keys that the replica role switches off.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_DEFERRABLE_H
#define TANDEM_DEFERRABLE_H

#include "node/remote.h"

/* A deferrable primary key, unique constraint or exclusion constraint, of a table with rows. */
typedef struct DeferrableKey
{
	Oid table;
	int sqlstate; /* these two are of a violation */
	char *message;

	/* Queries for the key of a row that conflicts with another: any, or one at the ctids $1. */
	char *among_all_sql;
	char *among_some_sql;
} DeferrableKey;

extern List *deferrable_keys(Remote *target, List *oids);
extern char *deferrable_keys_check_sql(List *keys);

#endif /* TANDEM_DEFERRABLE_H */
