/*-------------------------------------------------------------------------
 * sorted.c
 *	  Search lists by bisection.
 *
 * Some lists have an element for every table, and searching them with list_member() once for
 * each table would take quadratic time.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"

/*
 * Return the position of the first element that is not below the key, or the list's length if
 * there is none.  The list must be sorted by "compare".
 */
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

/* Does a list that is sorted by "compare" have an element that equals the key? */
static bool
sorted_has(const List *sorted, ListCell key, list_sort_comparator compare)
{
	int position = sorted_position(sorted, &key, compare);

	return position < list_length(sorted) && compare(list_nth_cell(sorted, position), &key) == 0;
}

/* Return a sorted copy of a list of OIDs, for sorted_has_oid(). */
List *
sorted_oids(const List *oids)
{
	return sorted_copy(oids, list_oid_cmp);
}

/* Is the OID in a list that sorted_oids() returned? */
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

/*
 * Return a list of the distinct strings in byte order, for sorted_has_text().  The strings
 * themselves are not copied.
 */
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

/* Is the string in a list that sorted_texts() returned? */
bool
sorted_has_text(const List *sorted, const char *string)
{
	return sorted_has(sorted, (ListCell) {.ptr_value = unconstify(char *, string)}, compare_texts);
}
