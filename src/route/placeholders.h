/*-------------------------------------------------------------------------
 * placeholders.h
 *	  Find :external_id, :name and :node_group in a user's SQL.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_PLACEHOLDERS_H
#define TANDEM_PLACEHOLDERS_H

#include "nodes/pg_list.h"

extern List *placeholders_split(const char *what, const char *text);
extern char *placeholders_as_parameters(List *parts);

#endif /* TANDEM_PLACEHOLDERS_H */
