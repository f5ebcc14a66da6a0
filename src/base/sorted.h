/*-------------------------------------------------------------------------
 * sorted.h
 *	  Look things up in lists that may have an element for every table.
 *-------------------------------------------------------------------------
 */
#ifndef TANDEM_SORTED_H
#define TANDEM_SORTED_H

#include "nodes/pg_list.h"

/* Each gives a sorted copy, which only the function beside it can search.  No text is in it twice. */
extern List *sorted_oids(const List *oids);
extern bool sorted_has_oid(const List *sorted, Oid oid);

extern List *sorted_texts(const List *strings);
extern bool sorted_has_text(const List *sorted, const char *string);

/* Where a key belongs in a list that is sorted by "compare": the position of the first element that is not below it. */
extern int sorted_position(const List *sorted, const ListCell *key, list_sort_comparator compare);

#endif /* TANDEM_SORTED_H */
