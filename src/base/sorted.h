/*-------------------------------------------------------------------------
 * sorted.h
 *	  Search lists by bisection.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SORTED_H
#define TANDEM_SORTED_H

#include "nodes/pg_list.h"

/* The first function of each pair makes a sorted copy of a list, which the second searches. */
extern List *sorted_oids(const List *oids);
extern bool sorted_has_oid(const List *sorted, Oid oid);

extern List *sorted_texts(const List *strings);
extern bool sorted_has_text(const List *sorted, const char *string);

/* This is for lists that the caller has sorted itself. */
extern int sorted_position(const List *sorted, const ListCell *key, list_sort_comparator compare);

#endif /* TANDEM_SORTED_H */
