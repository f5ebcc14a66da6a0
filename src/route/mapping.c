/*-------------------------------------------------------------------------
 * mapping.c
 *	  Combine the mappings that hold for a table, and answer questions about the result.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/text.h"
#include "route/routing.h"

/*
 * Merge the mappings of a table and its ancestors, given as routing_table_and_ancestors() returns
 * them.  Returns NULL if none of them has a mapping.
 *
 * A table's own mapping must not reveal what an ancestor's hides.  So a column is sent only if
 * every mapping sends it, and the masks and exclusions add up.  The nearest mask of a column and
 * the nearest named key win.  Only the table's own mapping can rename it, or that of its former
 * name if no other table has had that.
 */
Mapping *
mapping_merge_inherited(const Routing *routing, List *ancestors)
{
	Mapping *merged = NULL;
	ListCell *name;
	ListCell *cell;

	foreach(name, ancestors)
	{
		List *mappings = routing_own_mappings(routing, lfirst(name));
		Mapping *mapping = mappings != NIL ? linitial(mappings) : NULL;
		List *sent = NIL;

		if (mapping == NULL)
			continue;
		if (merged == NULL)
		{
			merged = palloc(sizeof(Mapping));
			*merged = *mapping;
			if (foreach_current_index(name) > 0 &&
				!routing_table_was_renamed_from(routing, linitial(ancestors), lfirst(name)))
				merged->target_name = merged->target_schema = NULL;
			continue;
		}
		foreach(cell, mapping->sent_columns)
			if (!merged->limits_columns || list_has_text(merged->sent_columns, lfirst(cell)))
				sent = lappend(sent, lfirst(cell));
		merged->sent_columns = mapping->limits_columns ? sent : merged->sent_columns;
		merged->limits_columns |= mapping->limits_columns;
		merged->masks = list_concat_copy(merged->masks, mapping->masks);
		merged->excluded = list_concat_copy(merged->excluded, mapping->excluded);
		if (merged->key_columns == NIL)
			merged->key_columns = mapping->key_columns;
	}
	return merged;
}

/* Return whether a mapping, which may be NULL, masks or excludes any column. */
bool
mapping_hides_columns(const Mapping *mapping)
{
	return mapping != NULL && (mapping->masks != NIL || mapping->excluded != NIL);
}

/* Return whether a mapping, which may be NULL, sends a column, with or without a mask. */
bool
mapping_sends_column(const Mapping *mapping, const char *column)
{
	return mapping == NULL || !mapping->limits_columns ||
		   list_has_text(mapping->sent_columns, column);
}

/* Return a column's mask, or NULL if it has none.  The mapping may be NULL. */
const Mask *
mapping_find_mask(const Mapping *mapping, const char *column)
{
	ListCell *cell;

	if (mapping == NULL)
		return NULL;
	foreach(cell, mapping->masks)
		if (strcmp(((Mask *) lfirst(cell))->column, column) == 0)
			return lfirst(cell);
	return NULL;
}
