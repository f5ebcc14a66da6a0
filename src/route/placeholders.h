/*-------------------------------------------------------------------------
 * placeholders.h
 *	  Placeholders, by which a router's SQL refers to the node that a row may go to.
 *
 * The user writes :external_id, :name or :node_group.  In a stored condition, each has become a
 * call of current_setting(), which the source can parse and print.  No such setting exists: load.c
 * replaces the call by the node's property before the condition is run.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_ROUTE_PLACEHOLDERS_H
#define TANDEM_ROUTE_PLACEHOLDERS_H

#include "nodes/pg_list.h"

/* A placeholder as the source prints it in a stored condition. */
#define PLACEHOLDER_START "current_setting('tandem."
#define PLACEHOLDER_END "'::text)"
#define PLACEHOLDER(name) PLACEHOLDER_START name PLACEHOLDER_END

/* The names of the placeholders, followed by NULL. */
extern const char *const placeholder_names[];

extern List *placeholders_split(const char *what, const char *text);
extern char *placeholders_as_parameters(List *parts);

#endif /* TANDEM_ROUTE_PLACEHOLDERS_H */
