/*-------------------------------------------------------------------------
 * plan_type.c
 *	  Write the statements that create and alter enums, domains and composite types.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/text.h"
#include "schema/plan.h"
#include "schema/sql_text.h"

/* Return the kind of the parts that make up an enum or a composite type. */
static SchemaKind
member_kind(const SchemaObject *type)
{
	return type->kind == KIND_ENUM ? KIND_ENUM_LABEL : KIND_ATTRIBUTE;
}

/*
 * Can ALTER give a type its wanted definition?  It can rename and add labels and attributes, and
 * drop attributes.  It cannot reorder them, add an attribute in the middle, or change a type while
 * any table stores values of it.
 */
bool
type_can_be_altered(const Planner *planner, const Work *type)
{
	const SchemaObject *object = type->wanted;
	bool has_added = false;
	int position = 0;
	ListCell *cell;

	if (object->kind != KIND_DOMAIN && !work_differs(type, PROP_PARTS))
		return true;
	if (object->kind == KIND_DOMAIN)
		return !work_differs(type, PROP_TYPE) && !work_differs(type, PROP_COLLATION);
	foreach(cell, object_parts(type->before, KIND_ENUM_LABEL))
		if (((SchemaObject *) lfirst(cell))->match == NULL &&
			!((SchemaObject *) lfirst(cell))->ignored)
			return false;
	foreach(cell, object_parts(object, member_kind(object)))
	{
		const SchemaObject *member = lfirst(cell);

		if (member->match == NULL)
		{
			if (object->kind == KIND_ENUM && planner->options.replace_enums)
				return false;
			has_added = object->kind == KIND_COMPOSITE;
			continue;
		}
		if (has_added || member->match->position < position || object_differs(member, PROP_TYPE) ||
			object_differs(member, PROP_COLLATION))
			return false;
		position = member->match->position;
	}
	return true;
}

/* Return the label of an enum that has this text on the target at this point, or NULL. */
static const SchemaObject *
find_label(const Work *type, const char *text)
{
	ListCell *cell;

	foreach(cell, object_parts(type->before, KIND_ENUM_LABEL))
		if (strcmp(((SchemaObject *) lfirst(cell))->name, text) == 0)
			return lfirst(cell);
	return NULL;
}

/* Return the clause that puts a new label in its place among those that exist at this point. */
static char *
label_place_sql(List *labels, int position)
{
	const Work *neighbor = NULL;
	const char *word = "AFTER";

	for (int i = position - 1; i >= 0 && neighbor == NULL; i--)
		neighbor = ((Work *) list_nth(labels, i))->exists ? list_nth(labels, i) : NULL;
	for (int i = position + 1; i < list_length(labels) && neighbor == NULL; i++)
	{
		neighbor = ((Work *) list_nth(labels, i))->exists ? list_nth(labels, i) : NULL;
		word = "BEFORE";
	}
	if (neighbor == NULL)
		return "";
	return psprintf(" %s %s", word,
					sql_literal((neighbor->before ? neighbor->before : neighbor->wanted)->name));
}

/*
 * Add the labels that the target's enums lack.  One whose text is still that of a label which is to
 * be renamed is left for a later call.
 */
void
plan_new_labels(Planner *planner)
{
	ListCell *type_cell;
	ListCell *cell;

	foreach(type_cell, planner->works)
	{
		Work *type = lfirst(type_cell);
		List *labels;

		if (!work_differs(type, PROP_PARTS) || type->wanted->kind != KIND_ENUM || type->drop)
			continue;
		labels = work_parts(type, KIND_ENUM_LABEL);
		foreach(cell, labels)
		{
			Work *label = lfirst(cell);

			if (label->exists || find_label(type, label->wanted->name) != NULL)
				continue;
			plan_add(planner, label, "%s ADD VALUE IF NOT EXISTS %s%s", alter_sql(type->before),
					 sql_literal(label->wanted->name),
					 label_place_sql(labels, foreach_current_index(cell)));
			work_mark_created(planner, label);
			planner->new_labels = lappend(planner->new_labels, label->wanted);
		}
	}
}

/* Have the target check that no column has a label, within a type at any depth. */
static void
check_label_unused(Planner *planner, const SchemaObject *type, const char *label)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, type->dependents)
	{
		const SchemaObject *user = lfirst(cell);
		const SchemaObject *root = object_root(user);

		if (user->kind == KIND_COLUMN && user->work->wanted != NULL)
			plan_check_rows(
				planner, user->work,
				psprintf("NOT jsonb_path_exists(to_jsonb(%s), '$.** ? (@ == $label)',"
						 " jsonb_build_object('label', %s))",
						 sql_quote_name(user->name), label),
				psprintf("Some rows have the label %s, which would be renamed.", label));
		if (root != type && (object_is_type(root) || user->kind == KIND_COLUMN))
			check_label_unused(planner, root, label);
	}
}

/*
 * Check the rows for the labels that are to be renamed.  A label that was matched by its place may
 * not have been renamed on the source, but replaced by one with another meaning.
 */
void
plan_check_renamed_labels(Planner *planner)
{
	ListCell *cell;

	foreach(cell,
			planner->diff->options.by_oid || planner->diff->past != NULL ? NIL : planner->works)
	{
		const Work *work = lfirst(cell);

		if (work_differs(work, PROP_NAME) && work->wanted->kind == KIND_ENUM_LABEL)
			check_label_unused(planner, work->before->parent, sql_literal(work->before->name));
	}
}

/* Create an enum, a domain or a composite type.  A domain's other parts come by themselves. */
void
plan_create_type(Planner *planner, Work *type)
{
	const SchemaObject *object = type->wanted;
	List *members = NIL;
	ListCell *cell;

	foreach(cell, object_parts(object, member_kind(object)))
	{
		const SchemaObject *member = lfirst(cell);

		members = lappend(members, object->kind == KIND_ENUM
									   ? sql_literal(member->name)
									   : psprintf("%s %s", sql_quote_name(member->name),
												  typed_sql(member)));
	}
	if (object->kind == KIND_DOMAIN)
		plan_add(planner, type, "CREATE DOMAIN %s AS %s%s", object_sql(object), typed_sql(object),
				 object_has(object, PROP_NOT_NULL) ? " NOT NULL" : "");
	else
		plan_add(planner, type, "CREATE TYPE %s AS %s(%s)", object_sql(object),
				 object->kind == KIND_ENUM ? "ENUM " : "", join_text(members, ", "));
	work_mark_created(planner, type);
}

/* Alter a domain's NOT NULL, or add the attributes that a composite type lacks. */
void
plan_alter_type(Planner *planner, Work *type)
{
	const SchemaObject *object = type->wanted;
	ListCell *cell;

	if (work_differs(type, PROP_NOT_NULL))
		plan_add(planner, type, "%s %s NOT NULL", alter_sql(object),
				 object_has(object, PROP_NOT_NULL) ? "SET" : "DROP");
	foreach(cell, work_parts(type, KIND_ATTRIBUTE))
	{
		Work *attribute = lfirst(cell);

		if (attribute->exists)
			continue;
		plan_add(planner, attribute, "%s ADD ATTRIBUTE %s %s", alter_sql(object),
				 sql_quote_name(attribute->wanted->name), typed_sql(attribute->wanted));
		work_mark_created(planner, attribute);
	}
}

/* Would the text of a type's present values mean something else once the type is replaced? */
static bool
changes_text_form(const Work *type)
{
	List *present;
	List *wanted;
	ListCell *cell;

	if (!type->drop || !work_differs(type, PROP_PARTS))
		return false;
	present = object_parts(type->before, member_kind(type->before));
	wanted = object_parts(type->wanted, member_kind(type->before));
	if (type->before->kind == KIND_COMPOSITE && list_length(present) != list_length(wanted))
		return true;
	foreach(cell, present)
	{
		const SchemaObject *member = lfirst(cell);

		if (member->kind == KIND_ENUM_LABEL
				? object_differs(member, PROP_NAME)
				: member->match != list_nth(wanted, foreach_current_index(cell)))
			return true;
	}
	return false;
}

/* Return a type that an object is made of, at any depth, whose text form changes; or NULL. */
static const Work *
find_changing_type(const SchemaObject *object)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, object->dependencies)
	{
		const SchemaObject *type = lfirst(cell);
		const Work *found = NULL;

		if (object_is_type(type))
			found = changes_text_form(type->work) ? type->work : find_changing_type(type);
		if (found != NULL)
			return found;
	}
	return NULL;
}

/* Return an expression for the text that a value of an enum has under its labels' new names. */
static char *
relabel_sql(const Work *type, const char *value)
{
	List *cases = NIL;
	ListCell *cell;

	foreach(cell, object_parts(type->before, KIND_ENUM_LABEL))
	{
		const SchemaObject *label = lfirst(cell);

		if (object_differs(label, PROP_NAME))
			cases = lappend(cases, psprintf("WHEN %s THEN %s", sql_literal(label->name),
											sql_literal(label->match->name)));
	}
	return psprintf("CASE %s::text %s ELSE %s::text END", value, join_text(cases, " "), value);
}

/* Return an expression for the text of a composite value with the wanted attributes. */
static char *
rearrange_sql(const Planner *planner, const Work *type, const char *value)
{
	List *fields = NIL;
	ListCell *cell;

	foreach(cell, object_parts(type->before, KIND_ATTRIBUTE))
		if (((SchemaObject *) lfirst(cell))->work->wanted == lfirst(cell))
			plan_refuse(planner, type->before, ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
						psprintf("It has to be created anew, and would lose the values of %s.",
								 object_sql(lfirst(cell))),
						"Pass drop_extra => true if they may be lost.");
	foreach(cell, object_parts(type->wanted, KIND_ATTRIBUTE))
	{
		const SchemaObject *present = ((SchemaObject *) lfirst(cell))->match;

		fields = lappend(fields, present != NULL
									 ? psprintf("(%s).%s", value, sql_quote_name(present->name))
									 : "NULL");
	}
	return psprintf("CASE WHEN num_nulls(%s) = 0 THEN ROW(%s)::text END", value,
					join_text(fields, ", "));
}

/*
 * Return an expression for a column's value as a text, from which its wanted type can read the same
 * value.  Raises an error if we cannot write one.
 */
char *
type_to_text_sql(const Planner *planner, const Work *column)
{
	char *name = sql_quote_name(column->before->name);
	const Work *type = find_changing_type(column->before);

	if (type == NULL || column->wanted->discards_values ||
		(planner->options.for_copy && work_is_repaired(column)))
		return psprintf("%s::text", name);
	if (strcmp(object_get(column->before, PROP_PLAIN_TYPE), object_sql(type->before)) != 0 ||
		find_changing_type(type->before) != NULL)
		plan_refuse(planner, type->before, ERRCODE_FEATURE_NOT_SUPPORTED,
					psprintf("It has to be created anew, and its values within %s cannot be "
							 "converted.",
							 object_label(column->before)),
					"Use tandem.copy() with if_exists => 'replace' for that table.");
	return type->before->kind == KIND_ENUM ? relabel_sql(type, name)
										   : rearrange_sql(planner, type, name);
}
