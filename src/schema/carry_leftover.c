/*-------------------------------------------------------------------------
 * carry_leftover.c
 *	  Take the copies of tables that have left a stream out of the way.
 *
 * A table that is renamed out of the scope leaves its copy behind, under the old name.  That has to
 * make way for a table that takes the name, and for its own table if that comes back.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "apply/apply.h"
#include "base/sorted.h"
#include "base/text.h"
#include "schema/carry.h"

/* Does a pair differ in anything, or has the target's object a column that the source's lacks? */
static bool
pair_differs(const SchemaObject *source)
{
	ListCell *cell;

	if (source->match == NULL || (source->differing & ~DERIVED_PROPERTIES) != 0)
		return true;
	foreach(cell, source->parts)
		if (!((SchemaObject *) lfirst(cell))->ignored && pair_differs(lfirst(cell)))
			return true;
	return list_length(object_parts(source, KIND_COLUMN)) !=
		   list_length(object_parts(source->match, KIND_COLUMN));
}

/* Return the target's table that has the name of a TableState, if we do not remember it. */
static SchemaObject *
find_forgotten_table(const SchemaDiff *diff, const TableState *state)
{
	ListCell *cell;

	foreach(cell, diff->target->objects)
	{
		SchemaObject *target = lfirst(cell);

		if (table_holds_rows(target) && target->past == NULL &&
			(target->match == NULL || (target->match->past == NULL && !target->match->mapped)) &&
			strcmp(canonical_name(target->schema, target->name), state->name) == 0)
			return target;
	}
	return NULL;
}

/* Treat the copy that a TableState is about as if its table had been dropped. */
static void
displace_leftover(const Carrier *carrier, const TableState *state, const SchemaObject *source)
{
	SchemaObject *target = find_forgotten_table(carrier->diff, state);

	if (target == NULL || sorted_has_oid(carrier->options->shared, state->source_oid))
		return;
	if (target->match == source && state->source_oid == source->address.objectId &&
		(state->followed || !pair_differs(source)))
		return;
	if (target->match != NULL)
		carry_unpair(target->match);
	scope_set_ignored(target, false);
	target->past = palloc(sizeof(SchemaObject));
	*target->past = *source->seen;
	target->past->address.objectId = state->source_oid;
	target->past->past = target;
}

/* Displace the copies that are in the way of a table that has a new name, or is new. */
static void
displace_leftovers(const Carrier *carrier, const SchemaObject *source)
{
	char *name = canonical_name(source->schema, source->name);
	bool may_be_back = source->past == NULL && carrier->diff->options.past->has_source_oids;
	ListCell *cell;

	foreach(cell, carrier->options->progress->tables)
	{
		const TableState *state = lfirst(cell);

		if ((may_be_back && state->source_oid == source->address.objectId) ||
			strcmp(state->name, name) == 0)
			displace_leftover(carrier, state, source);
	}
}

/* Make each such copy an object that is gone.  This must precede carry_find_pending(). */
void
carry_displace_leftovers(Carrier *carrier)
{
	ListCell *cell;

	foreach(cell, carrier->diff->source->objects)
	{
		const SchemaObject *source = lfirst(cell);

		if (object_is_streamed_table(source) && !source->ignored && !source->mapped &&
			object_has_changed(source, PROP_NAME))
			displace_leftovers(carrier, source);
	}
}
