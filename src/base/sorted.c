/*-------------------------------------------------------------------------
 * sorted.c
 *	  Look things up in lists that may have an element for every table.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"

int
sorted_position(const List *sorted, const ListCell *key, list_sort_comparator compare)
{
	int low = 0;
	int high = list_length(sorted);

	while (low < high)
	{
		int middle = low + (high - low) / 2;

		if (compare(list_nth_cell(sorted, middle), key) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static List *
sorted_copy(const List *list, list_sort_comparator compare)
{
	List *copy = list_copy(list);

	list_sort(copy, compare);
	return copy;
}

static bool
sorted_has(const List *sorted, ListCell key, list_sort_comparator compare)
{
	int position = sorted_position(sorted, &key, compare);

	return position < list_length(sorted) && compare(list_nth_cell(sorted, position), &key) == 0;
}

List *
sorted_oids(const List *oids)
{
	return sorted_copy(oids, list_oid_cmp);
}

bool
sorted_has_oid(const List *sorted, Oid oid)
{
	return sorted_has(sorted, (ListCell) {.oid_value = oid}, list_oid_cmp);
}

static int
compare_texts(const ListCell *a, const ListCell *b)
{
	return strcmp(lfirst(a), lfirst(b));
}

List *
sorted_texts(const List *strings)
{
	List *distinct = NIL;
	ListCell *cell;

	foreach(cell, sorted_copy(strings, compare_texts))
		if (distinct == NIL || strcmp(llast(distinct), lfirst(cell)) != 0)
			distinct = lappend(distinct, lfirst(cell));
	return distinct;
}

bool
sorted_has_text(const List *sorted, const char *string)
{
	return sorted_has(sorted, (ListCell) {.ptr_value = unconstify(char *, string)}, compare_texts);
}
