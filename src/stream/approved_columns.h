/*-------------------------------------------------------------------------
 * approved_columns.h
 *	  Give a destination's tables the columns that are no longer withheld from it.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_APPROVED_COLUMNS_H
#define TANDEM_APPROVED_COLUMNS_H

#include "route/withheld.h"

extern List *approved_columns_tables(const Routing *routing, Remote *source, List *names);
extern void approved_columns_add(const Routing *routing, List *tables);

#endif /* TANDEM_APPROVED_COLUMNS_H */
