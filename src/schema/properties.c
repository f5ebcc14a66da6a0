/*-------------------------------------------------------------------------
 * properties.c
 *	  Find the properties in which the objects of a pair differ.
 *
 * Privileges are compared where they are shown or repaired, and the positions of sequences in
 * positions.c.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "base/sorted.h"
#include "base/text.h"
#include "schema/diff.h"
#include "schema/sql_text.h"

/* Do two texts of a property mean the same, as far as we can tell without a node? */
bool
property_texts_agree(Property property, const char *a, const char *b)
{
	if (a == NULL || b == NULL || strcmp(a, b) == 0)
		return texts_equal(a, b);
	switch (property_info[property].form)
	{
		case FORM_SQL:
			return strcmp(sql_normal_form(a), sql_normal_form(b)) == 0;
		case FORM_SET:
			return text_lists_equal(sorted_texts(array_parse(a)), sorted_texts(array_parse(b)));
		default:
			return false;
	}
}

/*
 * Are two names of a column's NOT NULL as good as each other?  If the usual name is taken, a number
 * is added to it, and which table gets which number depends on the order of their creation.
 */
bool
not_null_names_agree(const SchemaObject *column, const char *a, const char *b)
{
	char *usual;
	size_t length;

	if (a == NULL || b == NULL || strcmp(a, b) == 0)
		return true;
	usual = psprintf("%s_%s_not_null", column->parent->name, column->name);
	length = strlen(usual);
	return strncmp(a, usual, length) == 0 && a[length + strspn(a + length, "0123456789")] == '\0' &&
		   strncmp(b, usual, length) == 0 && b[length + strspn(b + length, "0123456789")] == '\0';
}

/* Is it an inherited part of an inheritance child, which the child may have declared too? */
static bool
locality_counts(const SchemaObject *part)
{
	return object_has(part, PROP_INHERITED) && !object_has(part->parent, PROP_BOUND) &&
		   !part->parent->mapped;
}

/* Does a pair agree in a property that has a text? */
static bool
property_agrees(const SchemaDiff *diff, const SchemaObject *source, Property property)
{
	const SchemaObject *target = source->match;
	const char *ours = object_get(source, property);
	const char *theirs = object_get(target, property);

	if (texts_equal(ours, theirs) || (property == PROP_OWNER && source->keeps_owner))
		return true;
	if (property == PROP_NOT_NULL_NAME)
		return not_null_names_agree(source, ours, theirs);
	if (property == PROP_ALSO_LOCAL)
		return !locality_counts(source) || !locality_counts(target);
	if (property_info[property].form == FORM_SQL)
	{
		/* What is unreadable is reported as that. */
		if (source->unreadable || target->unreadable)
			return true;
		if (source->past != NULL && (source->changed & PROPERTY_BIT(property)) == 0)
			return true;
		if (diff->options.by_oid && source->version != 0 && source->version == target->version &&
			source->address.objectId == target->address.objectId)
			return true;
	}
	return property_texts_agree(property, ours, theirs);
}

/* Are the objects of one list matched with those of another, in the same order? */
static bool
lists_match(List *sources, List *targets)
{
	ListCell *source;
	ListCell *target;

	forboth(source, sources, target, targets)
	{
		if (((SchemaObject *) lfirst(source))->match != lfirst(target))
			return false;
	}
	return list_length(sources) == list_length(targets);
}

/*
 * Does the order of a table's columns count?  A dump cannot keep that of an inheritance child, and
 * the target of a mapping is the user's own.
 */
bool
table_order_counts(const SchemaObject *table)
{
	return !table->mapped && (table->origins == NIL || object_has(table, PROP_BOUND));
}

/* Are the columns that both tables of a pair have in the same order? */
static bool
column_order_agrees(const SchemaObject *table)
{
	int position = 0;
	ListCell *cell;

	if (!table_order_counts(table) || !table_order_counts(table->match))
		return true;
	foreach(cell, table->parts)
	{
		const SchemaObject *column = lfirst(cell);

		if (column->kind != KIND_COLUMN || column->match == NULL || column->optional)
			continue;
		if (column->match->position < position)
			return false;
		position = column->match->position;
	}
	return true;
}

/* Do the labels of an enum, or the attributes of a composite type, agree in all but comments? */
static bool
parts_agree(const SchemaDiff *diff, const SchemaObject *type, SchemaKind kind)
{
	List *parts = object_parts(type, kind);
	ListCell *cell;

	if (!lists_match(parts, object_parts(type->match, kind)))
		return false;
	foreach(cell, parts)
	{
		const SchemaObject *part = lfirst(cell);

		if (strcmp(part->name, part->match->name) != 0 || !property_agrees(diff, part, PROP_TYPE) ||
			!property_agrees(diff, part, PROP_COLLATION))
			return false;
	}
	return true;
}

/* Is a pair of sequences owned by the same column?  One that is ignored need not own it. */
static bool
owning_columns_agree(const SchemaObject *sequence)
{
	const SchemaObject *ours = sequence_owning_column(sequence);
	const SchemaObject *theirs = sequence_owning_column(sequence->match);

	if (ours == NULL)
		return theirs == NULL;
	return ours->ignored || (theirs != NULL && ours->match == theirs) ||
		   (theirs == NULL && (ours->optional || ours->parent->mapped));
}

/* Does a pair inherit from the same objects?  For most parts that follows from their tables. */
static bool
origins_agree(const SchemaObject *source)
{
	const SchemaObject *table = object_root(source);

	if (table->mapped)
		return true;
	if (source->kind == KIND_TABLE)
		return lists_match(source->origins, source->match->origins);
	if ((source->kind != KIND_INDEX && source->kind != KIND_TRIGGER) ||
		object_differs(table, PROP_ORIGINS))
		return true;
	return lists_match(source->origins, source->match->origins);
}

/* Return the bits of the properties without a text in which a pair differs. */
static uint64
compare_structure(const SchemaDiff *diff, const SchemaObject *source)
{
	const SchemaObject *target = source->match;
	uint64 differing = 0;

	if (!texts_equal(source->name, target->name) || !texts_equal(source->schema, target->schema))
		differing |= PROPERTY_BIT(PROP_NAME);
	if (!origins_agree(source))
		differing |= PROPERTY_BIT(PROP_ORIGINS);
	if (source->kind == KIND_SEQUENCE && !owning_columns_agree(source))
		differing |= PROPERTY_BIT(PROP_OWNED_BY);
	if (source->kind == KIND_TABLE && !column_order_agrees(source))
		differing |= PROPERTY_BIT(PROP_COLUMN_ORDER);
	if ((source->kind == KIND_ENUM && !parts_agree(diff, source, KIND_ENUM_LABEL)) ||
		(source->kind == KIND_COMPOSITE && !parts_agree(diff, source, KIND_ATTRIBUTE)))
		differing |= PROPERTY_BIT(PROP_PARTS);
	return differing;
}

/* Set "differing" in each pair that is not ignored. */
void
properties_compare_all(SchemaDiff *diff)
{
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem pair", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	ListCell *cell;

	foreach(cell, diff->source->objects)
	{
		SchemaObject *source = lfirst(cell);

		if (source->match == NULL || source->ignored || object_is_only_privileges(source))
			continue;
		CHECK_FOR_INTERRUPTS();
		source->differing = compare_structure(diff, source);
		for (Property p = FIRST_COMPARED_PROPERTY; p <= LAST_COMPARED_PROPERTY; p++)
			if (!property_agrees(diff, source, p))
				source->differing |= PROPERTY_BIT(p);
		source->match->differing = source->differing;
		MemoryContextReset(scratch);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/*
 * Mark each column and domain whose default is missing, extra or changed.  Users see it that way.
 */
void
properties_fold_defaults(SchemaDiff *diff)
{
	ListCell *cell;

	foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
	{
		const SchemaObject *object = lfirst(cell);
		SchemaObject *parent = object->parent;

		if (object->kind != KIND_DEFAULT || parent->match == NULL ||
			(object->differing == 0 && !object_is_one_sided(object)))
			continue;
		parent->differing |= PROPERTY_BIT(PROP_DEFAULT);
		parent->match->differing = parent->differing;
	}
}
