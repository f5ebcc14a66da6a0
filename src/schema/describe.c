/*-------------------------------------------------------------------------
 * describe.c
 *	  Turn the outcome of a comparison into rows for users.
 *
 * A row shows the whole definition of its object on each node.  What is not commonly thought of as
 * a part of that, such as the owner, is shown only if it differs.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/text.h"
#include "schema/acl.h"
#include "schema/sql_text.h"

const char *const difference_kind_words[] = {"missing", "extra", "changed", "behind", "unreadable"};

#define SHOWN_IF_DIFFERENT                                                                      \
	(PROPERTY_BIT(PROP_OWNER) | PROPERTY_BIT(PROP_COMMENT) | PROPERTY_BIT(PROP_NOT_NULL_NAME) | \
	 PROPERTY_BIT(PROP_ALSO_LOCAL))

/* The attributes of a view or a type are described with that, unless they differ in more. */
#define SHOWN_WITH_PARENT \
	(PROPERTY_BIT(PROP_NAME) | PROPERTY_BIT(PROP_TYPE) | PROPERTY_BIT(PROP_COLLATION))

static char *describe_object(const SchemaObject *object);

/* Return the labels of an enum, or the columns of a table or a type, in parentheses. */
static char *
describe_parts(const SchemaObject *object, SchemaKind kind, bool only_names)
{
	List *items = NIL;
	ListCell *cell;

	foreach(cell, object_parts(object, kind))
	{
		const SchemaObject *part = lfirst(cell);

		if (kind == KIND_ENUM_LABEL)
			items = lappend(items, sql_literal(part->name));
		else if (only_names)
			items = lappend(items, sql_quote_name(part->name));
		else
			items = lappend(items,
							psprintf("%s %s", sql_quote_name(part->name), describe_object(part)));
	}
	return psprintf("(%s)", join_text(items, ", "));
}

/* Return a clause that says what an object inherits from, or NULL if that needs no mention. */
static char *
describe_origins(const SchemaObject *object)
{
	bool differs = object_differs(object, PROP_ORIGINS);
	List *names = NIL;
	ListCell *cell;

	if (object->origins == NIL || (object->kind != KIND_TABLE && !differs))
		return differs ? "without a parent" : NULL;
	foreach(cell, object->origins)
		names = lappend(names, object_sql(lfirst(cell)));
	if (object->kind == KIND_TABLE && !object_has(object, PROP_BOUND))
		return psprintf("INHERITS (%s)", join_text(names, ", "));
	return psprintf("PARTITION OF %s", join_text(names, ", "));
}

/* Return the clause for a property of an object, or NULL if there is none to show. */
static char *
describe_property(const SchemaObject *object, Property property)
{
	const char *text = object_get(object, property);
	const SchemaObject *other;

	switch (property)
	{
		case PROP_BOUND:
			if (text == NULL || object->origins == NIL)
				return describe_origins(object);
			return psprintf("%s %s", describe_origins(object), text);
		case PROP_GENERATED:
			if ((other = object_part(object, KIND_DEFAULT)) != NULL)
				return psprintf("DEFAULT %s", object_get(other, PROP_DEFINITION));
			break;
		case PROP_OF_TYPE:
			if ((other = sequence_owning_column(object)) != NULL)
				return psprintf("OWNED BY %s", object_sql(other));
			break;
		case PROP_INVALID:
			if (text != NULL && object->kind == KIND_INDEX)
				return "INVALID";
			break;
		default:
			break;
	}
	if (!object_differs(object, property) &&
		(text == NULL || (PROPERTY_BIT(property) & SHOWN_IF_DIFFERENT)))
		return NULL;
	return property_clause(property, text);
}

/* Return an object's definition on its node. */
static char *
describe_object(const SchemaObject *object)
{
	List *clauses = NIL;

	if (object_differs(object, PROP_NAME) && object->kind != KIND_ATTRIBUTE)
		clauses = lappend(clauses, psprintf("NAME %s", object_sql(object)));
	if (object->kind == KIND_ENUM)
		clauses = lappend(clauses,
						  psprintf("AS ENUM %s", describe_parts(object, KIND_ENUM_LABEL, true)));
	else if (object->kind == KIND_COMPOSITE)
		clauses = lappend(clauses,
						  psprintf("AS %s", describe_parts(object, KIND_ATTRIBUTE, false)));
	else if (object->kind == KIND_TABLE &&
			 (object->match == NULL || object_differs(object, PROP_COLUMN_ORDER)))
		clauses = lappend(clauses, describe_parts(object, KIND_COLUMN, object->match != NULL));

	for (Property property = FIRST_COMPARED_PROPERTY; property <= LAST_COMPARED_PROPERTY;
		 property++)
	{
		char *clause = describe_property(object, property);

		if (clause != NULL && *clause != '\0')
			clauses = lappend(clauses, clause);
	}
	if (clauses == NIL)
		return object->match == NULL ? object_designation(object) : "(the defaults)";
	return join_text(clauses, " ");
}

/* Append a row about an object, and return it for its definitions to be filled in. */
static SchemaDifference *
add_row(List **rows, DifferenceKind kind, const SchemaObject *object)
{
	SchemaDifference *row = palloc0(sizeof(SchemaDifference));

	row->kind = kind;
	row->object_type = object_type_word(object);
	row->object = object_sql(object);
	*rows = lappend(*rows, row);
	return row;
}

/* Add the row of an object that only one node has, unless another row accounts for it. */
static void
add_one_sided(List **rows, const SchemaObject *object)
{
	SchemaDifference *row;

	if ((object->parent != NULL && object->parent->match == NULL) || object_is_implicit(object) ||
		object->kind == KIND_DEFAULT ||
		(object->parent != NULL && object->origins != NIL &&
		 object_is_one_sided(linitial(object->origins))))
		return;
	row = add_row(rows, object->is_source ? DIFFERENCE_MISSING : DIFFERENCE_EXTRA, object);
	*(object->is_source ? &row->source_definition : &row->target_definition) =
		describe_object(object);
	row->is_plain_index = object->kind == KIND_INDEX && !object_has(object, PROP_UNIQUE);
}

/* Return the privileges of an item of an ACL, in the words of GRANT. */
static char *
describe_grant(const Grant *grant)
{
	List *clauses = NIL;

	if ((grant->privileges & ~grant->options) != 0)
		clauses = lappend(clauses, privileges_sql(grant->privileges & ~grant->options, NULL));
	if (grant->options != 0)
		clauses = lappend(clauses,
						  psprintf("%s WITH GRANT OPTION", privileges_sql(grant->options, NULL)));
	return psprintf("%s%s%s", join_text(clauses, ", "), grant->grantor ? " GRANTED BY " : "",
					grant->grantor ? sql_quote_name(grant->grantor) : "");
}

/* Add a row for each role that has privileges on an object which it lacks on the object's match. */
static void
add_grants(const SchemaDiff *diff, List **rows, const SchemaObject *object)
{
	const SchemaObject *source = object->is_source ? object : object->match;
	ListCell *cell;

	foreach(cell,
			acl_subtract(acl_of(diff, object, PROP_ACL), acl_of(diff, object->match, PROP_ACL)))
	{
		const Grant *grant = lfirst(cell);
		SchemaDifference *row =
			add_row(rows, object->is_source ? DIFFERENCE_MISSING : DIFFERENCE_EXTRA, source);

		if (object->kind != KIND_DEFAULT_PRIVILEGES)
			row->object_type = "grant";
		row->object =
			psprintf("%s to %s", row->object, grant_role_sql(grant->grantee, acl_owner(object)));
		*(object->is_source ? &row->source_definition : &row->target_definition) =
			describe_grant(grant);
	}
}

/* Return a sequence's position, or why we do not know it. */
static char *
describe_position(const SchemaObject *sequence)
{
	if (!object_has(sequence, PROP_LAST_VALUE))
		return "(the node's user may not read its position)";
	return psprintf("%s value %s", object_has(sequence, PROP_IS_CALLED) ? "last" : "next",
					object_get(sequence, PROP_LAST_VALUE));
}

/* Should we know where a pair of sequences stands, although a node's user may not tell us? */
static bool
position_is_denied(const SchemaDiff *diff, const SchemaObject *source)
{
	return source->kind == KIND_SEQUENCE && !diff->streaming && !diff->options.without_positions &&
		   !(object_has(source, PROP_MAY_READ_POSITION) &&
			 object_has(source->match, PROP_MAY_READ_POSITION));
}

/* Return an object's definition, or why we do not know it. */
static char *
describe_if_readable(const SchemaObject *object)
{
	return object->unreadable ? "(it is locked, or is being dropped)" : describe_object(object);
}

/* Add a row for a pair, with what a function says about each side. */
static void
add_pair_row(List **rows, DifferenceKind kind, const SchemaObject *source,
			 char *(*describe)(const SchemaObject *object))
{
	SchemaDifference *row = add_row(rows, kind, source);

	row->source_definition = describe(source);
	row->target_definition = describe(source->match);
}

/* Add the rows of a pair. */
static void
add_pair(const SchemaDiff *diff, List **rows, const SchemaObject *source)
{
	uint64 differing = source->differing & ~PROPERTY_BIT(PROP_BEHIND);

	/* A view's definition shows the names and types of its columns. */
	if (source->kind == KIND_ATTRIBUTE &&
		!(diff->options.by_oid && source->parent->kind == KIND_VIEW))
		differing &= ~SHOWN_WITH_PARENT;
	if (source->unreadable || source->match->unreadable)
		add_pair_row(rows, DIFFERENCE_UNREADABLE, source, describe_if_readable);
	else if (differing != 0 && source->kind != KIND_DEFAULT && source->kind != KIND_ENUM_LABEL)
		add_pair_row(rows, DIFFERENCE_CHANGED, source, describe_object);

	if (object_differs(source, PROP_BEHIND))
		add_pair_row(rows, DIFFERENCE_BEHIND, source, describe_position);
	else if (position_is_denied(diff, source))
		add_pair_row(rows, DIFFERENCE_UNREADABLE, source, describe_position);
	if (!acl_texts_equal(source, source->match))
	{
		add_grants(diff, rows, source);
		add_grants(diff, rows, source->match);
	}
}

/* Order rows by object, type and kind. */
static int
row_cmp(const ListCell *a, const ListCell *b)
{
	const SchemaDifference *left = lfirst(a);
	const SchemaDifference *right = lfirst(b);
	int order = strcmp(left->object, right->object);

	if (order == 0)
		order = strcmp(left->object_type, right->object_type);
	return order != 0 ? order : (int) left->kind - (int) right->kind;
}

/*
 * Return a SchemaDifference for each way in which the nodes differ, ordered by object.  Call this
 * before schema_plan(), which edits the objects.
 */
List *
schema_differences(const SchemaDiff *diff)
{
	List *rows = NIL;
	ListCell *cell;

	foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
	{
		const SchemaObject *object = lfirst(cell);

		CHECK_FOR_INTERRUPTS();
		if (object_is_one_sided(object))
			add_one_sided(&rows, object);
		else if (object->is_source && object->match != NULL && !object->ignored)
			add_pair(diff, &rows, object);
	}
	list_sort(rows, row_cmp);
	return rows;
}
