/*-------------------------------------------------------------------------
 * notebook.h
 *	  Use the tables whose contents only make plans better.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_NOTEBOOK_H
#define TANDEM_NOTEBOOK_H

#include "storage/lockdefs.h"

/*
 * As catalog_begin(), and lock a table of ours.  If that would mean waiting, it
 * returns false and has begun nothing; otherwise end with catalog_commit().
 */
extern bool notebook_open(const char *table, LOCKMODE mode);

#endif /* TANDEM_NOTEBOOK_H */
