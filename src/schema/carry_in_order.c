/*-------------------------------------------------------------------------
 * carry_in_order.c
 *	  Narrow a plan down to the changes that rows may need.
 *
 * Those are names, columns, types, parents, and all that no longer refuses a row.  The rows wait
 * while such a plan runs, and stop if it fails, so whatever can wait is left to the background.
 *
 * The destination may still have older rows to apply.  So nothing here may refuse a row that the
 * target took before, and a table is created, attached or dropped only once it is "settled".
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_constraint.h"
#include "miscadmin.h"

#include "base/sorted.h"
#include "schema/carry.h"

#define LINK_PROPERTIES (PROPERTY_BIT(PROP_ORIGINS) | PROPERTY_BIT(PROP_BOUND))
#define TYPE_PROPERTIES (PROPERTY_BIT(PROP_TYPE) | PROPERTY_BIT(PROP_COLLATION))
#define GENERATION_PROPERTIES (PROPERTY_BIT(PROP_GENERATED) | PROPERTY_BIT(PROP_GENERATION))

static bool
is_settled(const Carrier *carrier, const SchemaObject *object)
{
	return sorted_has_oid(carrier->options->settled, object_source_table(object));
}

/* Can an object make its table or domain refuse a row? */
static bool
refuses_rows(const SchemaObject *object)
{
	return object->kind == KIND_CONSTRAINT || object_has(object, PROP_UNIQUE);
}

/* Is a routine called when a row is written, by a check, an index or a generated column? */
static bool
is_called_for_rows(const SchemaObject *routine, List **visited)
{
	ListCell *cell;

	check_stack_depth();
	*visited = lappend(*visited, unconstify(SchemaObject *, routine));
	foreach(cell, routine->dependents)
	{
		const SchemaObject *caller = lfirst(cell);

		if (caller->kind == KIND_ROUTINE
				? !list_member_ptr(*visited, caller) && is_called_for_rows(caller, visited)
				: caller->match != NULL &&
					  (caller->kind == KIND_CONSTRAINT || caller->kind == KIND_INDEX ||
					   caller->kind == KIND_COLUMN))
			return true;
	}
	return false;
}

/* Is a matched table given other parents by this plan? */
static bool
is_being_linked(const SchemaObject *table)
{
	return table->origins != NIL && (table->differing & LINK_PROPERTIES) != 0;
}

/* Does a column need its NOT NULL at once, for a new parent of its table or of an ancestor? */
static bool
needs_not_null(const SchemaObject *column)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, column->origins)
		if (object_has(lfirst(cell), PROP_NOT_NULL) && needs_not_null(lfirst(cell)))
			return true;
	return is_being_linked(column->parent);
}

/* Return the bits of the properties of a matched object that rows may need. */
static uint64
needed_properties(const Carrier *carrier, const SchemaObject *source)
{
	const SchemaObject *root = object_root(source);
	uint64 name = PROPERTY_BIT(PROP_NAME);
	uint64 other_name = carrier->options->shapes_only ? 0 : name;
	uint64 not_null = object_has(source, PROP_NOT_NULL) ? 0 : PROPERTY_BIT(PROP_NOT_NULL);
	List *visited = NIL;

	if (root->kind == KIND_TABLE && !object_is_streamed_table(root))
		return other_name;
	switch (source->kind)
	{
		case KIND_SCHEMA:
		case KIND_ENUM_LABEL:
			return name;
		case KIND_TABLE:
			return name | LINK_PROPERTIES | PROPERTY_BIT(PROP_OF_TYPE) |
				   (carrier->options->shapes_only ? 0 : PROPERTY_BIT(PROP_UNLOGGED));
		case KIND_COLUMN:
			return name | TYPE_PROPERTIES | GENERATION_PROPERTIES |
				   (needs_not_null(source) ? PROPERTY_BIT(PROP_NOT_NULL) : not_null) |
				   (carrier->options->shapes_only ? 0 : PROPERTY_BIT(PROP_ALSO_LOCAL));
		case KIND_ENUM:
		case KIND_COMPOSITE:
			return other_name | PROPERTY_BIT(PROP_PARTS);
		case KIND_ATTRIBUTE:
			return root->kind == KIND_COMPOSITE ? name | TYPE_PROPERTIES : other_name;
		case KIND_DOMAIN:
			return other_name | TYPE_PROPERTIES | not_null;
		case KIND_TYPE:
			return other_name | PROPERTY_BIT(PROP_DEFINITION);
		case KIND_ROUTINE:
			if (!carrier->options->shapes_only && object_differs(source, PROP_DEFINITION) &&
				is_called_for_rows(source, &visited))
				return name | PROPERTY_BIT(PROP_DEFINITION);
			return other_name;
		case KIND_SEQUENCE:
			/* A load sets its tables' sequences, so they must reach as far as the source's. */
			return carrier->options->shapes_only
					   ? 0
					   : name | PROPERTY_BIT(PROP_TYPE) | PROPERTY_BIT(PROP_DEFINITION);
		case KIND_INDEX:
			/* The columns of a replica identity cannot lose their NOT NULL. */
			if (!carrier->options->shapes_only && !object_has(source, PROP_IS_REPLICA_IDENTITY))
				return name | PROPERTY_BIT(PROP_IS_REPLICA_IDENTITY);
			return other_name;
		default:
			return other_name;
	}
}

/* Has a matched table the right rows for its new parents, and are those ready for it? */
static bool
can_be_linked(const Carrier *carrier, const SchemaObject *table)
{
	ListCell *cell;

	foreach(cell, table->origins)
		if (((SchemaObject *) lfirst(cell))->match == NULL && !is_settled(carrier, lfirst(cell)))
			return false;
	return is_settled(carrier, table) && !carry_default_is_unfilled(carrier, table) &&
		   sorted_has_oid(carrier->options->filled, table->address.objectId);
}

/* Cut a table off from its parents for now, if it has any.  It gets the wanted ones later. */
static void
put_off_linking(SchemaObject *table)
{
	table->owed |= LINK_PROPERTIES;
	implied_forget_origins(table);
	property_set(&table->properties, PROP_BOUND, NULL);
	if (table->match != NULL && table->match->origins == NIL)
		table->match->differing = table->differing &= ~LINK_PROPERTIES;
}

/* Does a constraint or a view need a key, an index or a view that is yet to be made? */
static bool
needs_what_is_missing(const SchemaObject *source)
{
	ListCell *cell;

	if (source->kind != KIND_CONSTRAINT && source->kind != KIND_VIEW)
		return false;
	foreach(cell, source->dependencies)
	{
		const SchemaObject *needed = lfirst(cell);

		if (needed->match == NULL &&
			(needed->kind == KIND_CONSTRAINT || needed->kind == KIND_INDEX ||
			 object_root(needed)->kind == KIND_VIEW))
			return true;
	}
	return false;
}

/* Is it a constraint or an index on a column that is yet to be added, and so to get its values? */
static bool
is_on_new_column(const SchemaObject *source)
{
	ListCell *cell;

	if ((source->kind != KIND_CONSTRAINT && source->kind != KIND_INDEX) ||
		object_is_implicit(source))
		return false;
	foreach(cell, source->dependencies)
		if (((SchemaObject *) lfirst(cell))->kind == KIND_COLUMN &&
			((SchemaObject *) lfirst(cell))->match == NULL)
			return true;
	return false;
}

/* Is an object that would have to be created anew better dropped, or left, until the background? */
static bool
is_redefined(const SchemaObject *source)
{
	if (!source->pending || object_is_implicit(source))
		return false;
	switch (source->kind)
	{
		case KIND_CONSTRAINT:
			if (object_differs(source, PROP_INVALID) && object_has(source, PROP_INVALID))
				return true;
			break;
		case KIND_INDEX:
		case KIND_VIEW:
		case KIND_TRIGGER:
		case KIND_RULE:
		case KIND_STATISTICS:
		case KIND_DEFAULT:
			break;
		default:
			return false;
	}
	return source->unreadable || object_differs(source, PROP_DEFINITION) ||
		   object_differs(source, PROP_UNIQUE) ||
		   (source->kind == KIND_CONSTRAINT && object_differs(source, PROP_ENABLED));
}

/* Unpair all that is redefined, and all that rests on what this takes away. */
static void
unpair_redefined(const Carrier *carrier)
{
	for (bool again = true; again;)
	{
		ListCell *cell;

		again = false;
		foreach(cell, carrier->diff->source->objects)
		{
			SchemaObject *source = lfirst(cell);

			if (source->match == NULL || source->ignored ||
				sorted_has_oid(carrier->options->shared, object_source_table(source)) ||
				!(is_redefined(source) || is_on_new_column(source) ||
				  needs_what_is_missing(source)))
				continue;
			carry_unpair(source);
			again = true;
		}
	}
}

/* Must a table that is created or attached have one of its parts at once? */
static bool
is_needed_part(const SchemaObject *part)
{
	const SchemaObject *table = object_root(part);

	if (part->kind == KIND_COLUMN || object_is_implicit(part))
		return true;

	/* A new column with a value for the old rows needs a statement on its default anyway. */
	if (part->kind == KIND_DEFAULT)
		return part->parent->initial_value != NULL && part->parent->heirs == NIL &&
			   part->parent->origins == NIL && part->dependencies == NIL;
	if (part->origins != NIL)
	{
		const SchemaObject *origin = linitial(part->origins);

		return (table->match == NULL || is_being_linked(table)) &&
			   (origin->match != NULL || is_needed_part(origin));
	}
	return table->match == NULL && (object_is_constraint(part, CONSTRAINT_PRIMARY) ||
									object_has(part, PROP_IS_REPLICA_IDENTITY));
}

/* Take from a new object the properties that can wait.  Until then nobody else may use it. */
static void
strip_new_object(SchemaObject *source)
{
	static const Property later[] = {PROP_COMMENT, PROP_FORCE_ROW_SECURITY, PROP_IDENTITY};
	const SchemaObject *root = object_root(source);

	for (int i = 0; i < (int) lengthof(later); i++)
		if (object_has(source, later[i]))
		{
			source->owed |= PROPERTY_BIT(later[i]);
			property_set(&source->properties, later[i], NULL);
		}

	/* A routine or a view acts with its owner's privileges, so it must never be ours. */
	if (root->kind != KIND_ROUTINE && root->kind != KIND_VIEW &&
		(object_has(source, PROP_OWNER) || object_has(source, PROP_ACL)))
		source->owed |= PROPERTY_BIT(PROP_OWNER) | PROPERTY_BIT(PROP_ACL);

	if (source->kind == KIND_COLUMN && root->match != NULL && object_has(source, PROP_NOT_NULL) &&
		!needs_not_null(source))
	{
		source->owed |= PROPERTY_BIT(PROP_NOT_NULL) | PROPERTY_BIT(PROP_NOT_NULL_NAME);
		property_set(&source->properties, PROP_NOT_NULL, NULL);
		property_set(&source->properties, PROP_NOT_NULL_NAME, NULL);
	}
}

/* Decide whether an object that the target lacks is created now. */
static void
narrow_missing(const Carrier *carrier, SchemaObject *source)
{
	const SchemaObject *root = object_root(source);

	strip_new_object(source);
	if (!object_is_streamed_table(root))
		source->postponed = !(object_is_implicit(source) && object_is_type(root));
	else if (source != root)
		source->postponed |= !is_needed_part(source) || source->parent->postponed;
	else if (carrier->options->shapes_only)
		scope_set_ignored(source, true);
	else if (!is_settled(carrier, source))
		carry_hold(source);
	else if (carry_default_is_unfilled(carrier, source))
		put_off_linking(source);
}

/* Could a gone object, which is no streamed table, be in the way of rows or act on them? */
static bool
is_dropped_in_order(const SchemaObject *target, bool shapes_only)
{
	const SchemaObject *root = object_root(target);

	if (root->kind == KIND_TABLE && !object_is_streamed_table(root))
		return false;
	if (target->kind == KIND_COLUMN || refuses_rows(target) ||
		(object_is_implicit(target) && object_is_type(root)))
		return true;
	return !shapes_only && object_is_streamed_table(root) &&
		   (target->kind == KIND_TRIGGER || target->kind == KIND_RULE ||
			target->kind == KIND_SEQUENCE);
}

/* Decide whether an object that the source has dropped is dropped now. */
static void
narrow_gone(const Carrier *carrier, SchemaObject *target)
{
	bool shapes_only = carrier->options->shapes_only;

	if (target->parent != NULL && target->parent->match == NULL)
		return;
	if (object_is_streamed_table(target))
	{
		if (shapes_only && target->origins == NIL)
			carry_disown(target);
		else if (!carrier->options->drops_early && !is_settled(carrier, target))
			carry_hold(target);
	}
	else if (!is_dropped_in_order(target, shapes_only))
		carry_postpone(target);
}

/* Edit the objects, whose "pending" is set, so that the plan has only what rows may need. */
void
carry_narrow_to_rows(Carrier *carrier)
{
	const SchemaDiff *diff = carrier->diff;
	ListCell *cell;

	unpair_redefined(carrier);

	/* This comes first, so that no table is held for the sake of a parent that is yet to come. */
	foreach(cell, diff->source->objects)
	{
		SchemaObject *table = lfirst(cell);

		if (object_is_streamed_table(table) && !table->ignored && table->match != NULL &&
			is_being_linked(table) && !can_be_linked(carrier, table))
			put_off_linking(table);
	}
	foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
	{
		SchemaObject *object = lfirst(cell);

		if (object->ignored)
			continue;
		if (object_is_only_privileges(object))
			carry_hold(object);
		else if (object->is_source && object->match != NULL)
			carry_undo(object, ~needed_properties(carrier, object));
		else if (object->is_source)
			narrow_missing(carrier, object);
		else if (object->match == NULL)
			narrow_gone(carrier, object);
	}
}
