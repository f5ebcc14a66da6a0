/*-------------------------------------------------------------------------
 * match.c
 *	  Pair each object of the source with the one that stands for it on the target.
 *
 * Objects are paired by kind and name, and parts only under parents that are a pair.  Those that
 * are left over get a second chance if they have a place that only one object can have: a table's
 * primary key, a column's identity, a partition's share of its parent's index, or a position in an
 * enum or a composite type.  Such a pair differs in its name.
 *
 * A node's past and present are paired by OID first.  What was dropped and created again is then
 * paired by name, unless it held rows.
 *
 * If the source's objects have a remembered past (carry.h), the target's are first looked for under
 * their past names.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_constraint.h"
#include "miscadmin.h"

#include "base/sorted.h"
#include "schema/diff.h"
#include "schema/sql_text.h"

static void match_lists(SchemaDiff *diff, List *sources, List *targets, List *pasts);

/* Has an object no match, and is it not a target's object that the source has dropped either? */
static bool
is_free(const SchemaObject *object)
{
	return object->match == NULL && (object->is_source || object->past == NULL);
}

/* Return those of some objects that have no match yet, in the order of object_name_cmp(). */
static List *
unmatched_by_name(List *objects)
{
	List *unmatched = NIL;
	ListCell *cell;

	foreach(cell, objects)
		if (is_free(lfirst(cell)))
			unmatched = lappend(unmatched, lfirst(cell));
	list_sort(unmatched, object_name_cmp);
	return unmatched;
}

/* Return how many objects from a position on have no match. */
static int
count_unmatched(List *objects, int first)
{
	int end = first;

	while (end < list_length(objects) && ((SchemaObject *) list_nth(objects, end))->match == NULL)
		end++;
	return end - first;
}

/* Make a pair of two objects, and pair their parts. */
void
match_pair(SchemaDiff *diff, SchemaObject *source, SchemaObject *target)
{
	source->match = target;
	target->match = source;
	match_lists(diff, source->parts, target->parts,
				source->past != NULL ? source->past->parts : NIL);
}

/* Can an object be the same as one with its OID that has another name? */
static bool
can_be_renamed(const SchemaObject *object)
{
	/* REINDEX CONCURRENTLY renames the old index, and gives its name to the new one. */
	if (object->kind == KIND_INDEX && object_has(object, PROP_INVALID) && object->heirs == NIL)
		return false;
	return object->name != NULL && object->kind != KIND_DEFAULT_PRIVILEGES &&
		   object->kind != KIND_SECURITY_LABEL;
}

/* Pair the objects of a list with those of the target that have their addresses. */
static void
match_by_oid(SchemaDiff *diff, List *sources)
{
	ListCell *cell;

	foreach(cell, sources)
	{
		SchemaObject *source = lfirst(cell);
		SchemaObject *target = object_find(diff->target, source->address.classId,
										   source->address.objectId, source->address.objectSubId);

		if (target != NULL && target->match == NULL && can_be_renamed(source) &&
			target->kind == source->kind && object_is(target, source->keyword) &&
			target->parent == (source->parent != NULL ? source->parent->match : NULL))
			match_pair(diff, source, target);
	}
}

/* Is an object that has another OID in the past a different one, whatever its name? */
static bool
needs_same_oid(const SchemaObject *object)
{
	return object->kind == KIND_TABLE || object->kind == KIND_COLUMN ||
		   (object->kind == KIND_ATTRIBUTE && object->parent->kind == KIND_COMPOSITE &&
			object->parent->address.objectId == object->parent->match->address.objectId);
}

/* Return the free object of a sorted list that has the kind and the name of another, or NULL. */
static SchemaObject *
find_namesake(List *sorted, SchemaObject *object)
{
	ListCell key = {.ptr_value = object};
	int at = sorted_position(sorted, &key, object_name_cmp);

	if (at == list_length(sorted) || object_name_cmp(list_nth_cell(sorted, at), &key) != 0)
		return NULL;
	return is_free(list_nth(sorted, at)) ? list_nth(sorted, at) : NULL;
}

/* The ways to find the target's object for one that has a past, from the surest to the least. */
typedef enum Clue
{
	CLUE_ADDRESS,	   /* it has the new name, and is where the target had the object */
	CLUE_PRESENT_NAME, /* it has the new name, and none has the old one */
	CLUE_PAST_NAME
} Clue;

/* Pair a source's object that has a past with one of some sorted targets, if a clue fits. */
static void
match_by_clue(SchemaDiff *diff, SchemaObject *source, List *targets, Clue clue)
{
	SchemaObject *old = source->mapped ? NULL : find_namesake(targets, source->past);
	SchemaObject *target = clue == CLUE_PAST_NAME ? old : find_namesake(targets, source);

	if (target == NULL || (clue == CLUE_PRESENT_NAME && old != NULL) ||
		(clue == CLUE_ADDRESS &&
		 memcmp(&target->address, &source->past->target_address, sizeof(ObjectAddress)) != 0))
		return;
	match_pair(diff, source, target);
}

/* Has the user dropped a table or a column and made another of its name, on both nodes alike? */
static bool
is_made_anew(const SchemaDiff *diff, SchemaObject *target, const SchemaObject *past, List *sources)
{
	const ObjectAddress *was = &past->target_address;
	bool is_other = target->kind == KIND_COLUMN
						? target->address.objectId == was->objectId &&
							  target->address.objectSubId != was->objectSubId
						: target->kind == KIND_TABLE && diff->options.past->is_followed_by_hand &&
							  OidIsValid(was->objectId) &&
							  target->address.objectId != was->objectId;

	return is_other && find_namesake(unmatched_by_name(sources), target) != NULL;
}

/*
 * Has the source replaced a child's column while the child was apart from its parent?  The target
 * cannot drop an inherited column, so it has to stand for the new one.
 */
static bool
is_still_inherited(SchemaObject *target, List *sources)
{
	const SchemaObject *source = target->kind == KIND_COLUMN && target->origins != NIL
									 ? find_namesake(unmatched_by_name(sources), target)
									 : NULL;
	const SchemaObject *origin = source;

	if (source == NULL || source->past != NULL)
		return false;
	while (origin->past == NULL && origin->origins != NIL)
		origin = linitial(origin->origins);
	return origin->past != NULL && strcmp(origin->past->name, target->name) == 0;
}

/*
 * Pair the objects that have a past, and mark those of the target that the source has dropped.  The
 * user may have made a change on the target first, even one that makes objects trade their names.
 */
static void
match_by_past(SchemaDiff *diff, List *sources, List *targets, List *pasts)
{
	ListCell *cell;

	targets = unmatched_by_name(targets);
	for (Clue clue = CLUE_ADDRESS; clue <= CLUE_PAST_NAME; clue++)
		foreach(cell, sources)
		{
			SchemaObject *source = lfirst(cell);

			if (source->past != NULL && source->match == NULL)
				match_by_clue(diff, source, targets, clue);
		}
	foreach(cell, pasts)
	{
		SchemaObject *past = lfirst(cell);
		SchemaObject *target = past->match == NULL ? find_namesake(targets, past) : NULL;

		if (target == NULL || is_made_anew(diff, target, past, sources) ||
			is_still_inherited(target, sources))
			continue;
		target->past = past;
		past->past = target;
	}
	list_free(targets);
}

/*
 * Pair the objects of two lists, which are the parts of a pair or else have no parents.  "pasts"
 * has their remembered counterparts, if there are any.
 */
static void
match_lists(SchemaDiff *diff, List *sources, List *targets, List *pasts)
{
	int s = 0;
	int t = 0;

	if (targets == NIL)
		return;
	CHECK_FOR_INTERRUPTS();
	if (pasts != NIL)
		match_by_past(diff, sources, targets, pasts);
	if (diff->options.by_oid)
		match_by_oid(diff, sources);
	sources = unmatched_by_name(sources);
	targets = unmatched_by_name(targets);
	while (s < list_length(sources) && t < list_length(targets))
	{
		SchemaObject *source = list_nth(sources, s);
		int order = object_name_cmp(list_nth_cell(sources, s), list_nth_cell(targets, t));

		if (order == 0 && !(diff->options.by_oid && needs_same_oid(source)))
			match_pair(diff, source, list_nth(targets, t));
		s += order <= 0;
		t += order >= 0;
	}
	list_free(sources);
	list_free(targets);
}

/*
 * Pair the labels of an enum, or the attributes of a composite type, that were evidently renamed.
 * Between two that have matches, both nodes then have equally many that do not.
 */
static void
match_by_position(SchemaDiff *diff, const SchemaObject *type, SchemaKind kind)
{
	List *sources = object_parts(type, kind);
	List *targets = object_parts(type->match, kind);

	for (int s = 0, t = 0; s < list_length(sources) && t < list_length(targets); s++, t++)
	{
		int ours = count_unmatched(sources, s);
		int theirs = count_unmatched(targets, t);

		for (int i = 0; i < ours && ours == theirs; i++)
		{
			SchemaObject *source = list_nth(sources, s + i);
			SchemaObject *target = list_nth(targets, t + i);

			if (texts_equal(object_get(source, PROP_TYPE), object_get(target, PROP_TYPE)))
				match_pair(diff, source, target);
		}
		s += ours;
		t += theirs;
	}
}

/* Do two keys, checks or indexes differ in nothing but their names? */
static bool
same_but_for_name(const SchemaObject *source, const SchemaObject *target)
{
	return (source->kind == KIND_CONSTRAINT || source->kind == KIND_INDEX) &&
		   object_has(source, PROP_UNIQUE) == object_has(target, PROP_UNIQUE) &&
		   strcmp(sql_normal_form(object_get(source, PROP_DEFINITION)),
				  sql_normal_form(object_get(target, PROP_DEFINITION))) == 0;
}

/* Do two parts of the same kind, whose parents are a pair, have the same place there? */
static bool
have_same_place(const SchemaObject *source, const SchemaObject *target)
{
	if (source->kind == KIND_SEQUENCE || (object_is_constraint(source, CONSTRAINT_PRIMARY) &&
										  object_is_constraint(target, CONSTRAINT_PRIMARY)))
		return true;
	if (source->origins != NIL && target->origins != NIL)
		return ((SchemaObject *) linitial(source->origins))->match == linitial(target->origins);
	return source->parent->mapped && same_but_for_name(source, target);
}

/* Give a part that has no match its second chance, after those that it inherits from. */
static void
match_by_place(SchemaDiff *diff, SchemaObject *source)
{
	ListCell *cell;

	if (source->match != NULL || source->parent == NULL || source->parent->match == NULL ||
		object_is_implicit(source) || source->kind == KIND_COLUMN)
		return;
	if (source->origins != NIL)
		match_by_place(diff, linitial(source->origins));
	foreach(cell, source->parent->match->parts)
	{
		SchemaObject *target = lfirst(cell);

		if (is_free(target) && target->kind == source->kind &&
			have_same_place(source, target))
		{
			match_pair(diff, source, target);
			return;
		}
	}
}

/* Give a node the initial privileges as its match for an object that only the other one has. */
static void
add_initial_privileges(NodeSchema *node, SchemaObject *object)
{
	SchemaObject *initial = palloc(sizeof(SchemaObject));

	*initial = *object;
	initial->is_source = !object->is_source;
	initial->dependencies = NIL;
	initial->changed = PG_UINT64_MAX;
	initial->properties = properties_copy(&object->properties);
	property_set(&initial->properties, PROP_ACL, object_get(object, PROP_INITIAL_ACL));
	initial->match = object;
	object->match = initial;
	node->objects = lappend(node->objects, initial);
}

/* Return a node's objects that have no parent. */
static List *
list_roots(const NodeSchema *node)
{
	List *roots = NIL;
	ListCell *cell;

	foreach(cell, node->objects)
		if (((SchemaObject *) lfirst(cell))->parent == NULL)
			roots = lappend(roots, lfirst(cell));
	return roots;
}

/* Set "match" in a node's objects and in those of a past, by their names or first by their OIDs. */
void
match_with_past(NodeSchema *node, NodeSchema *past, bool by_oid)
{
	SchemaDiff diff = {.options.by_oid = by_oid, .source = node, .target = past};

	match_lists(&diff, list_roots(node), list_roots(past), NIL);
}

/* Set "match" in all objects that have one, and "is_source". */
void
match_objects(SchemaDiff *diff)
{
	ListCell *cell;

	foreach(cell, diff->source->objects)
		((SchemaObject *) lfirst(cell))->is_source = true;
	match_lists(diff, list_roots(diff->source), list_roots(diff->target), diff->past_roots);
	foreach(cell, diff->source->objects)
	{
		SchemaObject *source = lfirst(cell);

		if (source->match == NULL && object_is_only_privileges(source))
			add_initial_privileges(diff->target, source);
		else if (source->match == NULL)
			match_by_place(diff, source);
		else if (source->kind == KIND_ENUM && !diff->options.by_oid && source->past == NULL)
			match_by_position(diff, source, KIND_ENUM_LABEL);
		else if (source->kind == KIND_COMPOSITE && !diff->options.by_oid && source->past == NULL)
			match_by_position(diff, source, KIND_ATTRIBUTE);
	}
	foreach(cell, diff->target->objects)
	{
		SchemaObject *target = lfirst(cell);

		if (target->match == NULL && object_is_only_privileges(target))
			add_initial_privileges(diff->source, target);
	}
}
