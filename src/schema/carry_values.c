/*-------------------------------------------------------------------------
 * carry_values.c
 *	  Work out what the changes of definitions do to the values in the tables.
 *
 * No change of a row is streamed when DDL gives it other values.  We can give the target the same
 * ones only for a new column whose old rows all have one value, which the source keeps in
 * pg_attribute.attmissingval.  In any other case the table must be resynced.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_constraint.h"
#include "miscadmin.h"

#include "base/sorted.h"
#include "base/text.h"
#include "schema/carry.h"
#include "schema/sql_text.h"

/* Add to a list the OIDs of the tables whose columns or checks use an object, at any depth. */
static void
add_users(const SchemaObject *used, List **tables, List **visited)
{
	ListCell *cell;

	check_stack_depth();
	if (list_member_ptr(*visited, used))
		return;
	*visited = lappend(*visited, unconstify(SchemaObject *, used));
	foreach(cell, used->dependents)
	{
		const SchemaObject *user = lfirst(cell);
		const SchemaObject *root = object_root(user);

		if (object_is_streamed_table(root) && user->kind != KIND_COLUMN &&
			(used->kind != KIND_ROUTINE ||
			 (user->kind != KIND_CONSTRAINT && user->kind != KIND_INDEX)))
			continue;
		if (object_is_streamed_table(root))
			*tables = lappend_oid(*tables, root->address.objectId);
		if (root->kind != KIND_VIEW)
			add_users(root, tables, visited);
	}
}

/* Has a part been added, dropped or changed, so that its type's values are printed differently? */
static bool
changes_text_of_values(const SchemaObject *part)
{
	if (part->kind == KIND_ENUM_LABEL)
		return part->is_source ? part->past != NULL && part->version != part->past->version
							   : object_is_gone(part);
	if (part->kind != KIND_COLUMN && part->kind != KIND_ATTRIBUTE)
		return false;
	if (!part->is_source)
		return object_is_gone(part);
	return part->past == NULL ? part->parent->past != NULL : object_has_changed(part, PROP_TYPE);
}

/* Has something that can refuse rows been dropped or redefined, if only for a while? */
static bool
was_loosened(const SchemaObject *object)
{
	/* Nothing shows whether these have had other attributes, or have allowed nulls. */
	if (object->kind == KIND_COMPOSITE ||
		(object->kind == KIND_DOMAIN && object_has(object, PROP_NOT_NULL)))
		return true;
	if (object->kind != KIND_CONSTRAINT && object->kind != KIND_ROUTINE &&
		object->kind != KIND_DOMAIN && !object_has(object, PROP_UNIQUE))
		return false;
	if (!object->is_source)
		return object_is_gone(object);
	return object->past != NULL && (object->past->address.objectId != object->address.objectId ||
									object_has_changed(object, PROP_DEFINITION) ||
									object_has_changed(object, PROP_NOT_NULL));
}

/* Find the tables that the changes of other objects affect.  No object may have been edited yet. */
void
carry_find_affected_tables(Carrier *carrier)
{
	const SchemaDiff *diff = carrier->diff;
	CarryPlan *result = carrier->result;
	List *retyped = NIL;
	List *loosened = NIL;
	ListCell *cell;

	foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
	{
		const SchemaObject *object = lfirst(cell);
		const SchemaObject *root = object_root(object);

		if (!root->is_source)
			root = root->match;
		if (root == NULL || object->ignored)
			continue;
		if (changes_text_of_values(object))
			add_users(root, &result->rewritten, &retyped);
		if (was_loosened(object) && object_is_streamed_table(root))
			result->loosened = lappend_oid(result->loosened, root->address.objectId);
		else if (was_loosened(object))
			add_users(root, &result->loosened, &loosened);
	}
}

/* Return the value that a new column has in the old rows of its table or of its first child. */
static const char *
find_initial_value(const SchemaObject *column)
{
	ListCell *cell;

	check_stack_depth();
	if (column->ignored || column->parent->match == NULL || !column_is_sent_as_it_is(column))
		return NULL;
	if (table_holds_rows(column->parent))
		return object_get(column, PROP_MISSING_VALUE);
	foreach(cell, column->heirs)
	{
		const char *value = find_initial_value(lfirst(cell));

		if (value != NULL)
			return value;
	}
	return NULL;
}

/* Say what a new column is to have in the old rows.  A domain's default would fill it unasked. */
static void
prepare_new_column(const Carrier *carrier, SchemaObject *column)
{
	ListCell *cell;

	column->initial_value = find_initial_value(column);
	if (column->initial_value != NULL || object_has(column, PROP_GENERATED) ||
		sorted_has_oid(carrier->options->nulled, column->parent->address.objectId))
		return;
	foreach(cell, column->dependencies)
		column->starts_null |= ((SchemaObject *) lfirst(cell))->kind == KIND_DOMAIN;
}

/* Take down the foreign keys on a column.  The background adds them again, after the resync. */
static void
unpair_foreign_keys(const SchemaObject *column)
{
	ListCell *cell;

	foreach(cell, column->dependents)
	{
		SchemaObject *key = lfirst(cell);

		if (object_is_constraint(key, CONSTRAINT_FOREIGN) && key->match != NULL && !key->ignored)
			carry_unpair(key);
	}
}

/* May this plan convert a column?  One whose type is replaced shows no difference itself. */
static bool
may_be_converted(const SchemaObject *column)
{
	ListCell *cell;

	foreach(cell, column->dependencies)
		if (object_is_type(lfirst(cell)) && ((SchemaObject *) lfirst(cell))->pending)
			return true;
	return object_differs(column, PROP_TYPE) || object_differs(column, PROP_COLLATION);
}

/* Is it a column whose NOT NULL cannot be dropped? */
static bool
must_stay_not_null(const SchemaObject *column)
{
	ListCell *cell;

	foreach(cell, list_concat_copy(column->dependents, column->match->dependents))
		if (object_is_constraint(lfirst(cell), CONSTRAINT_PRIMARY) ||
			object_has(lfirst(cell), PROP_IS_REPLICA_IDENTITY))
			return object_has(column, PROP_NOT_NULL);
	return object_has(column, PROP_IDENTITY);
}

/* Prepare a matched column of a table that is to be resynced, whose values need not be kept. */
static void
prepare_resynced_column(const Carrier *carrier, SchemaObject *column)
{
	Oid table = column->parent->address.objectId;

	if (!may_be_converted(column))
		return;
	unpair_foreign_keys(column);
	if (!sorted_has_oid(carrier->options->nulled, table))
		return;

	/* A key is converted for as long as there are rows. */
	if (must_stay_not_null(column))
	{
		column->discards_values = sorted_has_oid(carrier->options->emptied, table);
		return;
	}
	column->discards_values = true;
	if (object_has(column, PROP_NOT_NULL))
		column->owed |= PROPERTY_BIT(PROP_NOT_NULL);
	property_set(&column->properties, PROP_NOT_NULL, NULL);
}

/* Say what values the plan is to give the columns that it adds or converts. */
void
carry_prepare_values(Carrier *carrier)
{
	const CarryOptions *options = carrier->options;
	ListCell *cell;

	foreach(cell, carrier->diff->source->objects)
	{
		SchemaObject *object = lfirst(cell);
		const SchemaObject *root = object_root(object);
		Oid table = root->address.objectId;

		if (object->ignored || !object_is_streamed_table(root) || root->match == NULL)
			continue;
		if (object == root)
			object->discards_values = sorted_has_oid(options->emptied, table);
		else if (object->kind == KIND_COLUMN && object->match == NULL)
			prepare_new_column(carrier, object);
		else if (object->kind == KIND_COLUMN && sorted_has_oid(options->resynced, table))
			prepare_resynced_column(carrier, object);
	}
}

/* Return the value that the plan gives a column which it adds, perhaps through a parent's. */
static const char *
given_value(const SchemaObject *column)
{
	ListCell *cell;

	foreach(cell, work_link_is_kept(column) ? column->origins : NIL)
		if (((SchemaObject *) lfirst(cell))->work->is_new)
			return given_value(lfirst(cell));
	return column->initial_value;
}

/* Have the target look for a row in which a column that it had already lacks the source's value. */
static void
add_value_check(CarryPlan *result, const SchemaObject *column)
{
	const char *value = object_get(column, PROP_MISSING_VALUE);
	ValueCheck *check = palloc(sizeof(ValueCheck));

	check->table = column->parent->address.objectId;
	check->sql = psprintf("SELECT FROM ONLY %s WHERE %s::text IS DISTINCT FROM %s LIMIT 1",
						  object_sql(column->parent), sql_quote_name(column->name),
						  value != NULL ? psprintf("%s::%s::text", sql_literal(value),
												   object_get(column, PROP_TYPE))
										: "NULL");
	result->value_checks = lappend(result->value_checks, check);
}

/* After planning, find the tables whose new columns do not get the source's values. */
void
carry_check_new_columns(Carrier *carrier)
{
	CarryPlan *result = carrier->result;
	ListCell *cell;

	foreach(cell, carrier->diff->source->objects)
	{
		const SchemaObject *column = lfirst(cell);
		const SchemaObject *table = column->parent;
		bool is_added = column->match == NULL;

		if (column->kind != KIND_COLUMN || column->ignored || column->optional ||
			table->match == NULL || !table_holds_rows(table) ||
			object_has(column, PROP_GENERATED) || (column->past != NULL && !is_added) ||
			(table->routing != NULL &&
			 !mapping_sends_column(table->routing->mapping, column->name)))
			continue;
		if (column->past != NULL || !column_is_sent_as_it_is(column) ||
			(is_added && !texts_equal(given_value(column), object_get(column, PROP_MISSING_VALUE))))
			result->rewritten = lappend_oid(result->rewritten, table->address.objectId);
		else if (!is_added && !sorted_has_oid(carrier->options->shared, table->address.objectId))
			add_value_check(result, column);
	}
}
