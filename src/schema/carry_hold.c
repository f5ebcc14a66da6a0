/*-------------------------------------------------------------------------
 * carry_hold.c
 *	  Find the objects that have a change to be carried, and keep a plan away from the others.
 *
 * carry.h defines the terms.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/sorted.h"
#include "schema/acl.h"
#include "schema/carry.h"

/* A change of one of these makes an object another one, which the user has not chosen to drop. */
#define DEFINING_PROPERTIES                                                                 \
	(PROPERTY_BIT(PROP_UNIQUE) | PROPERTY_BIT(PROP_DEFINITION) | PROPERTY_BIT(PROP_USING) | \
	 PROPERTY_BIT(PROP_WITH_CHECK))

/* Make a source's object like its match in one property, which differs. */
static void
undo_property(SchemaObject *source, Property property)
{
	const SchemaObject *target = source->match;

	if (property == PROP_NAME)
	{
		source->schema = target->schema;
		source->name = target->name;
	}
	else if (property == PROP_ORIGINS && source->kind == KIND_TABLE && target->origins == NIL)
		implied_forget_origins(source);
	else if (property >= FIRST_COMPARED_PROPERTY &&
			 (property_info[property].form != FORM_SQL || property == PROP_OF_TYPE))
	{
		/* Other SQL stays the source's: the target's may have names that are about to change. */
		property_set(&source->properties, property, object_get(target, property));
	}
}

/* Leave some properties of a matched object as the target has them.  Changes of those are owed. */
void
carry_undo(SchemaObject *source, uint64 properties)
{
	uint64 undone = source->differing & properties & ~DERIVED_PROPERTIES;

	/* How the values of the old type were stored may not suit the new one. */
	if ((source->differing & ~undone & PROPERTY_BIT(PROP_TYPE)) != 0)
		undone &= ~(PROPERTY_BIT(PROP_STORAGE) | PROPERTY_BIT(PROP_COMPRESSION));
	for (Property property = 0; property < NUM_PROPERTIES; property++)
		if ((undone & PROPERTY_BIT(property)) != 0)
			undo_property(source, property);
	source->owed |= undone & source->changed;
	source->differing &= ~undone;
	source->match->differing = source->differing;
}

/* Make two objects of a pair, and their parts, into one that is new and one that is gone. */
void
carry_unpair(SchemaObject *source)
{
	SchemaObject *target = source->match;
	ListCell *cell;

	foreach(cell, source->parts)
		if (((SchemaObject *) lfirst(cell))->match != NULL)
			carry_unpair(lfirst(cell));

	/* If the target had it before we knew of it, it has to make way all the same. */
	target->past = source->past != NULL ? source->past : source->seen;
	target->past->match = NULL;
	target->past->past = target;
	source->match = target->match = NULL;
	source->differing = target->differing = 0;
	source->pending = target->pending = true;
	past_forget(source);
}

/* Make an object that only the target has, and its parts, the target's own. */
void
carry_disown(SchemaObject *target)
{
	ListCell *cell;

	target->past = NULL;
	target->ignored = true;
	target->pending = false;
	foreach(cell, target->parts)
		carry_disown(lfirst(cell));
}

/* Postpone a missing or gone object, with its parts. */
void
carry_postpone(SchemaObject *object)
{
	ListCell *cell;

	object->postponed = true;
	foreach(cell, object->parts)
		carry_postpone(lfirst(cell));
}

/* Hold those of some objects that are pending; with "only_gone", not those that are to stay. */
static void
hold_if_pending(List *objects, bool only_gone)
{
	ListCell *cell;

	foreach(cell, objects)
	{
		SchemaObject *object = lfirst(cell);

		if (object->pending && !(only_gone && object->match != NULL))
			carry_hold(object);
	}
}

/* Keep the plan away from an object, and from all changes that cannot be made without its own. */
void
carry_hold(SchemaObject *object)
{
	ListCell *cell;

	check_stack_depth();
	if (!object->is_source && object->match != NULL)
		object = object->match;
	if (object->ignored)
		return;
	object->held = object->ignored = true;
	if (object->match != NULL)
		object->match->held = object->match->ignored = true;

	foreach(cell, list_concat_copy(object->parts, object->match ? object->match->parts : NIL))
		carry_hold(lfirst(cell));
	if (!object->pending)
		return;

	/* A statement on a parent reaches its children, unless either is yet to come or go. */
	if (object->parent == NULL || !object_is_gone(object_root(object)))
		hold_if_pending(object->heirs, !object->is_source);
	if (object->kind != KIND_TABLE && object_root(object)->match != NULL)
		hold_if_pending(object->origins, !object->is_source);
	hold_if_pending(object->is_source ? object->dependents : object->dependencies,
					!object->is_source);

	/* A table or a type changes as a whole, though it can keep a column that is not needed. */
	if (object->parent != NULL &&
		(object_is_implicit(object) ||
		 (object->is_source ? object->kind == KIND_COLUMN : object_is_gone(object->parent))))
		carry_hold(object->parent);
}

/* Has the target a table, or a descendant of it, whose rows are waiting for a load? */
static bool
has_unfilled_rows(const Carrier *carrier, const SchemaObject *table)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, table->heirs)
		if (has_unfilled_rows(carrier, lfirst(cell)))
			return true;
	return table->match != NULL && (table->held || !table->ignored) && table_holds_rows(table) &&
		   !sorted_has_oid(carrier->options->filled, table->address.objectId);
}

/* Could the target's default partition still have rows that now belong in another partition? */
bool
carry_default_is_unfilled(const Carrier *carrier, const SchemaObject *partition)
{
	const SchemaObject *parent = partition->origins != NIL ? linitial(partition->origins) : NULL;
	ListCell *cell;

	foreach(cell, parent != NULL && parent->match != NULL ? parent->match->heirs : NIL)
	{
		const SchemaObject *sibling = lfirst(cell);

		if (texts_equal(object_get(sibling, PROP_BOUND), "DEFAULT") && sibling->match != NULL)
			return has_unfilled_rows(carrier, sibling->match);
	}
	return false;
}

/* Does a type's list of labels or attributes differ because of a change on the source? */
static bool
members_have_changed(const SchemaObject *type)
{
	ListCell *cell;

	foreach(cell, list_concat_copy(type->parts, type->match->parts))
	{
		const SchemaObject *member = lfirst(cell);

		if (!object_is_implicit(member))
			continue;
		if (member->is_source ? member->match == NULL || (member->differing & member->changed) != 0
							  : object_is_gone(member))
			return true;
	}
	return type->past == NULL || type->past->address.objectId != type->address.objectId;
}

/*
 * Has an object been defined anew, so that the same names in its SQL now mean other objects?  The
 * planner would make one that has lost what it needs again at once, which is too early for some.
 */
static bool
has_other_dependencies(const SchemaObject *source)
{
	const SchemaObject *past = source->past;
	ListCell *cell;

	/* A column that is no longer generated has fewer dependencies, but no other type. */
	if (source->kind == KIND_COLUMN && object_differs(source, PROP_GENERATED))
		return false;
	if (past == NULL || source->unreadable || object_root(source)->mapped ||
		(past->address.objectId == source->address.objectId && past->version == source->version))
		return false;
	foreach(cell, source->match->dependencies)
	{
		const SchemaObject *needed = lfirst(cell);

		if (needed->match == NULL)
		{
			if ((source->kind == KIND_CONSTRAINT || source->kind == KIND_INDEX ||
				 source->kind == KIND_VIEW) &&
				(object_is_gone(needed) || object_is_gone(object_root(needed))))
				return true;
		}
		else if (needed->kind != KIND_SCHEMA && !object_root(needed->match)->mapped &&
				 !list_member_ptr(source->dependencies, needed->match))
			return true;
	}
	return false;
}

/* Have an object count as redefined, in the first of its properties that can name others. */
static void
mark_redefined(SchemaObject *source)
{
	static const Property naming[] = {PROP_DEFINITION, PROP_USING, PROP_WITH_CHECK, PROP_GENERATED,
									  PROP_TYPE};

	for (int i = 0; i < (int) lengthof(naming); i++)
		if (object_has(source, naming[i]))
		{
			source->changed |= PROPERTY_BIT(naming[i]);
			source->differing |= PROPERTY_BIT(naming[i]);
			return;
		}
}

/* Narrow the differences of a pair down to those that a change on the source has made. */
static void
examine_pair(const Carrier *carrier, SchemaObject *source)
{
	if (carrier->diff->options.past->has_source_oids && source->kind != KIND_SEQUENCE &&
		!object_is_implicit(source) && has_other_dependencies(source))
		mark_redefined(source);
	if (!acl_texts_equal(source, source->match))
		source->differing |= PROPERTY_BIT(PROP_ACL);
	if (object_has(source, PROP_POPULATED) && !object_has(source->match, PROP_POPULATED))
		source->differing |= PROPERTY_BIT(PROP_POPULATED);
	if (object_differs(source, PROP_PARTS) && !members_have_changed(source))
		source->changed &= ~PROPERTY_BIT(PROP_PARTS);
	carry_undo(source, ~source->changed);
	source->pending = (source->differing & ~DERIVED_PROPERTIES) != 0 ||
					  (source->unreadable && (source->changed & DEFINING_PROPERTIES) != 0);
}

/*
 * Decide about an object that the target lacks.  If it has had that, the user has dropped it there,
 * and it stays away until it is redefined.  Rows cannot do without a column or a label, though.
 */
static void
examine_missing(SchemaObject *source)
{
	const SchemaObject *parent = source->parent;

	if (source->optional)
		return;
	if (parent != NULL && parent->match == NULL)
		source->pending = parent->pending;
	else
		source->pending = source->past == NULL || (source->changed & DEFINING_PROPERTIES) != 0 ||
						  source->kind == KIND_COLUMN || object_is_implicit(source);
	if (!source->pending && parent == NULL && object_is_streamed_table(source))
		scope_set_ignored(source, true);
	else if (!source->pending)
		source->postponed = true;
}

/* Decide about an object that only the target has. */
static void
examine_extra(const Carrier *carrier, SchemaObject *target)
{
	const SchemaObject *parent = target->parent;

	if (parent != NULL && parent->match == NULL)
		target->pending = parent->pending;
	else if (target->past == NULL || target->past->mapped ||
			 sorted_has_oid(carrier->options->shared, object_source_table(target)))
		carry_disown(target);
	else
		target->pending = true;
}

/* Is it a table that has the name of one of the source's, but that we have never been given? */
static bool
is_namesake(const SchemaObject *source)
{
	return object_is_streamed_table(source) && source->past == NULL &&
		   (source->mapped || (source->match != NULL && table_holds_rows(source)));
}

/*
 * A withheld table stays as it is on the target, but must take its new name there.  The source may
 * have given the old one to another table.
 */
static void
carry_name_alone(SchemaObject *table)
{
	SchemaObject *target = table->match;

	table->ignored = target->ignored = false;
	table->properties = properties_copy(&target->properties);
	table->owed = table->changed & ~PROPERTY_BIT(PROP_NAME) & ~UNRECORDED_PROPERTIES;
	table->changed = PROPERTY_BIT(PROP_NAME);
	if (target->origins == NIL)
		implied_forget_origins(table);
	if (strcmp(object_sql(table), object_sql(target)) != 0)
		table->differing = target->differing = PROPERTY_BIT(PROP_NAME);
}

/* Let a withheld table lose what the source has dropped of it, where that is in the way. */
static void
release_gone_parts(SchemaObject *target, bool is_gone)
{
	ListCell *cell;

	if (is_gone)
	{
		target->ignored = false;
		target->postponed = true;
	}
	foreach(cell, target->parts)
		release_gone_parts(lfirst(cell), is_gone || object_is_gone(lfirst(cell)));
}

/* Set "pending" in all objects, and have the plan leave every other difference as it is. */
void
carry_find_pending(Carrier *carrier)
{
	const SchemaDiff *diff = carrier->diff;
	ListCell *cell;

	/* Whether such a table may take the source's rows is for a load to find out. */
	foreach(cell, diff->source->objects)
		if (is_namesake(lfirst(cell)) || (object_is_only_privileges(lfirst(cell)) &&
										  ((SchemaObject *) lfirst(cell))->past == NULL &&
										  ((SchemaObject *) lfirst(cell))->seen == NULL))
			scope_set_ignored(lfirst(cell), true);

	foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
	{
		SchemaObject *object = lfirst(cell);

		CHECK_FOR_INTERRUPTS();
		if (object->withheld && object->match != NULL && object->past != NULL && !object->mapped)
		{
			release_gone_parts(object->match, false);
			if (carrier->options->in_order && object_has_changed(object, PROP_NAME))
				carry_name_alone(object);
		}
		if (object->ignored)
			continue;
		if (object->is_source && object->match != NULL)
			examine_pair(carrier, object);
		else if (object->is_source)
			examine_missing(object);
		else if (object->match == NULL)
			examine_extra(carrier, object);
	}
}
