/*-------------------------------------------------------------------------
 * carry_later.c
 *	  Prepare a plan for the background, which runs while rows are being applied.
 *
 * A statement that reads a whole table must not keep that table from being written.  So indexes are
 * built concurrently, and constraints are added as NOT VALID and validated afterwards.  Each such
 * change is taken out of the plan, with all that needs it, and becomes a SlowChange.  The next plan
 * finds it done, and goes on from there.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_constraint.h"
#include "miscadmin.h"

#include "base/sorted.h"
#include "schema/carry.h"
#include "schema/sql_text.h"

/* Hold the pending foreign keys and materialized views that read a relation, even through views. */
static void
hold_readers(const SchemaObject *relation)
{
	List *dependents = list_copy(relation->dependents);
	ListCell *cell;

	check_stack_depth();
	foreach(cell, relation->parts)
		dependents =
			list_concat_unique_ptr(dependents, ((SchemaObject *) lfirst(cell))->dependents);
	foreach(cell, dependents)
	{
		SchemaObject *reader = lfirst(cell);

		if (reader->pending && (object_is_constraint(reader, CONSTRAINT_FOREIGN) ||
								object_is(reader, "MATERIALIZED VIEW")))
			carry_hold(reader);
		else if (reader->kind == KIND_VIEW &&
				 relation->address.objectId != reader->address.objectId)
			hold_readers(reader);
	}
	foreach(cell, relation->kind == KIND_TABLE ? relation->origins : NIL)
		hold_readers(lfirst(cell));
}

/* Hold the pending constraints of the domains that a table's columns have. */
static void
hold_domains(const SchemaObject *object)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, object->dependencies)
	{
		SchemaObject *type = lfirst(cell);

		if (!object_is_type(type))
			continue;
		if (type->kind == KIND_DOMAIN)
			carry_hold(type);
		hold_domains(type);
	}
	foreach(cell, object_parts(object, KIND_COLUMN))
		hold_domains(lfirst(cell));
}

/* Hold all that would meet the wrong shape or the wrong rows on the target. */
void
carry_hold_unready(Carrier *carrier)
{
	const SchemaDiff *diff = carrier->diff;
	const CarryOptions *options = carrier->options;
	ListCell *cell;

	foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
	{
		SchemaObject *object = lfirst(cell);
		Oid table = object_source_table(object);

		if (object->kind == KIND_COLUMN && OidIsValid(table) && object->is_source &&
			object->match == NULL)
			object->postponed = true;
		if (object->parent != NULL || (object->ignored && !object->held))
			continue;
		if (!sorted_has_oid(options->settled, table) ||
			(object_is_streamed_table(object) &&
			 (object->match == NULL ||
			  (object->is_source && object_differs(object, PROP_ORIGINS) &&
			   carry_default_is_unfilled(carrier, object)))))
			carry_hold(object);
		if (object->is_source && object_is_streamed_table(object) &&
			(object->held || !sorted_has_oid(options->filled, table)))
		{
			carry_hold(object);
			hold_readers(object);
			hold_domains(object);
		}
	}
}

/* Is it a key that can be made from an index which was built beforehand? */
static bool
is_plain_key(const SchemaObject *object)
{
	return (object_is_constraint(object, CONSTRAINT_PRIMARY) ||
			object_is_constraint(object, CONSTRAINT_UNIQUE)) &&
		   sql_find_keyword(object_get(object, PROP_DEFINITION), "DEFERRABLE") == NULL &&
		   strstr(object_get(object, PROP_DEFINITION), " WITHOUT OVERLAPS") == NULL;
}

/* Has a source's object a change that reads all rows, and that need not lock out writers? */
static bool
is_slow(const SchemaObject *object)
{
	const SchemaObject *holder = object->parent;

	if (!object->pending || object->ignored || object->unreadable)
		return false;
	if (object->match != NULL && object->kind == KIND_VIEW)
		return object_differs(object, PROP_POPULATED) && !object_differs(object, PROP_NAME) &&
			   !object_differs(object, PROP_DEFINITION);
	if (holder == NULL || holder->match == NULL || object_is_implicit(object) ||
		object_differs(holder, PROP_NAME) || object_differs(holder, PROP_DEFINITION) ||
		!(table_holds_rows(holder) || holder->kind == KIND_VIEW))
		return false;
	if (object->match != NULL)
		return object->kind == KIND_CONSTRAINT && object->origins == NIL &&
			   object_differs(object, PROP_INVALID) && !object_has(object, PROP_INVALID) &&
			   !object_differs(object, PROP_DEFINITION) && !object_differs(object, PROP_NAME);
	return object->kind == KIND_INDEX || is_plain_key(object);
}

/* Can a new constraint be added without a look at the rows, to be validated by a later plan? */
static bool
can_be_validated_later(const SchemaObject *object)
{
	return object->match == NULL && object->pending && !object->ignored &&
		   (object_is_constraint(object, CONSTRAINT_CHECK) ||
			object_is_constraint(object, CONSTRAINT_FOREIGN)) &&
		   !object_has(object, PROP_INVALID) && object->origins == NIL && object->heirs == NIL &&
		   table_holds_rows(object->parent);
}

/* Return what follows the table's name in the CREATE INDEX for a key. */
static char *
key_index_sql(const SchemaObject *key)
{
	char *definition = exact_sql(key, PROP_DEFINITION);
	char *columns = strchr(definition, '(');

	return psprintf("%s%s", columns,
					strstr(pnstrdup(definition, columns - definition), "NULLS NOT DISTINCT")
						? " NULLS NOT DISTINCT"
						: "");
}

/* Fill in the statements that build an index or a key.  It has its name only once it is valid. */
static void
describe_build(const Carrier *carrier, const SchemaObject *object, SlowChange *change)
{
	const char *temporary = carrier->options->build_name;
	char *table = object_sql(object->parent);
	char *name = sql_quote_name(object->name);
	bool is_key = object->kind == KIND_CONSTRAINT;
	const char *unique = is_key || object_has(object, PROP_UNIQUE) ? "UNIQUE " : "";
	char *definition = is_key ? key_index_sql(object) : exact_sql(object, PROP_DEFINITION);

	change->build_sql =
		psprintf("CREATE %sINDEX CONCURRENTLY %s ON %s %s", unique, temporary, table, definition);
	if (is_key)
	{
		change->shown_sql = psprintf("ALTER TABLE %s ADD CONSTRAINT %s %s", table, name,
									 exact_sql(object, PROP_DEFINITION));
		change->step.sql = psprintf(
			"ALTER TABLE ONLY %s ADD CONSTRAINT %s %s USING INDEX %s", table, name,
			object_is_constraint(object, CONSTRAINT_PRIMARY) ? "PRIMARY KEY" : "UNIQUE", temporary);
		return;
	}
	change->shown_sql =
		psprintf("CREATE %sINDEX CONCURRENTLY %s ON %s %s", unique, name, table, definition);
	change->step.sql = psprintf("ALTER INDEX %s.%s RENAME TO %s",
								sql_quote_name(object->parent->schema), temporary, name);
}

static SlowChange *
make_slow_change(const Carrier *carrier, const SchemaObject *object)
{
	SlowChange *change = palloc0(sizeof(SlowChange));

	change->step = *plan_step_for(object, NULL);
	change->step.is_refresh = object->kind == KIND_VIEW;
	change->step.calls_functions = object_calls_functions(object);
	change->relation = object_root(object)->match->address.objectId;
	if (object->match == NULL)
		describe_build(carrier, object, change);
	else if (object->kind == KIND_VIEW)
		change->shown_sql = change->step.sql =
			psprintf("REFRESH MATERIALIZED VIEW %s", object_sql(object));
	else
		change->shown_sql = change->step.sql =
			psprintf("ALTER TABLE %s VALIDATE CONSTRAINT %s", object_sql(object->parent),
					 sql_quote_name(object->name));
	return change;
}

/* Does a view read a materialized one that is yet to be refreshed, even indirectly? */
static bool
reads_unpopulated_view(const SchemaObject *object, List **visited)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, object->dependencies)
	{
		SchemaObject *needed = object_root(lfirst(cell));

		if (needed->kind != KIND_VIEW || list_member_ptr(*visited, needed))
			continue;
		*visited = lappend(*visited, needed);
		if (object_differs(needed, PROP_POPULATED) || reads_unpopulated_view(needed, visited))
			return true;
	}
	return false;
}

/* Make the plan's SlowChanges, and hold their objects. */
void
carry_take_out_slow_steps(Carrier *carrier)
{
	CarryPlan *result = carrier->result;
	List *slow = NIL;
	ListCell *cell;

	foreach(cell, carrier->diff->source->objects)
	{
		SchemaObject *object = lfirst(cell);
		List *visited = NIL;

		if (object->kind == KIND_INDEX && object->match != NULL && !object->ignored &&
			!object_is_implicit(object) && object->origins == NIL && object->heirs == NIL &&
			object_differs(object, PROP_DEFINITION))
			carry_unpair(object);

		if (can_be_validated_later(object))
		{
			property_set(&object->properties, PROP_INVALID, "t");
			object->owed |= PROPERTY_BIT(PROP_INVALID);
			result->has_more = true;
		}
		else if (is_slow(object))
		{
			slow = lappend(slow, object);
			if (object->kind != KIND_VIEW || !reads_unpopulated_view(object, &visited))
				result->slow_changes = lappend(result->slow_changes,
											   make_slow_change(carrier, object));
		}
	}
	foreach(cell, slow)
		carry_hold(lfirst(cell));
	result->has_more |= slow != NIL;
}
