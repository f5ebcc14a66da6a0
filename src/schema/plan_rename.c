/*-------------------------------------------------------------------------
 * plan_rename.c
 *	  Write the statements that give objects their wanted names and schemas.
 *
 * The target's objects are edited as we go, so that each statement uses the names that hold when it
 * runs.  Names may be swapped, so an object whose name another one wants first gets a temporary
 * one.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "base/sorted.h"
#include "base/text.h"
#include "schema/plan.h"
#include "schema/sql_text.h"

/* Is it a part that is renamed by the statement that renames its origin? */
static bool
follows_origin(const SchemaObject *object)
{
	return object->origins != NIL && object_root(object)->work->linked &&
		   (object_has(object, PROP_INHERITED) || object->kind == KIND_TRIGGER);
}

/* Return the beginning of the statement that renames an object, up to the new name. */
static char *
rename_sql(const SchemaObject *object)
{
	const SchemaObject *parent = object->parent;
	char *name = sql_quote_name(object->name);

	switch (object->kind)
	{
		case KIND_ENUM_LABEL:
			return psprintf("%s RENAME VALUE %s", alter_sql(parent), sql_literal(object->name));
		case KIND_COLUMN:
			return psprintf("ALTER TABLE %s RENAME COLUMN %s", object_sql(parent), name);
		case KIND_ATTRIBUTE:
			return psprintf("%s RENAME %s %s", alter_sql(parent),
							parent->kind == KIND_VIEW ? "COLUMN" : "ATTRIBUTE", name);
		case KIND_CONSTRAINT:
			return psprintf("ALTER %s %s RENAME CONSTRAINT %s",
							parent->kind == KIND_DOMAIN ? "DOMAIN" : "TABLE", object_sql(parent),
							name);
		default:
			return psprintf("ALTER %s RENAME", object_designation(object));
	}
}

/* Give an object another name, and note that in all that has it. */
static void
set_name(Planner *planner, Work *work, const char *name)
{
	SchemaObject *object = work->before;
	ListCell *cell;

	if (!follows_origin(object))
		plan_add(planner, work, "%s TO %s", rename_sql(object),
				 object->kind == KIND_ENUM_LABEL ? sql_literal(name) : sql_quote_name(name));
	foreach(cell, object->kind == KIND_SCHEMA ? planner->diff->target->objects : NIL)
		if (texts_equal(((SchemaObject *) lfirst(cell))->schema, object->name))
			((SchemaObject *) lfirst(cell))->schema = name;
	object->name = name;
}

/* Move an object to its wanted schema.  A table takes its sequences along. */
static void
set_schema(Planner *planner, Work *work)
{
	ListCell *cell;

	plan_add(planner, work, "ALTER %s SET SCHEMA %s", object_designation(work->before),
			 sql_quote_name(work->wanted->schema));
	work->before->schema = work->wanted->schema;
	foreach(cell, object_parts(work->before, KIND_COLUMN))
	{
		SchemaObject *sequence = column_owned_sequence(lfirst(cell));

		if (sequence != NULL && sequence->parent == NULL && sequence->work->linked)
			sequence->schema = work->wanted->schema;
	}
}

static bool
changes_schema(const Work *work)
{
	return !texts_equal(work->before->schema, work->wanted->schema);
}

/* Rename and move some objects. */
static void
rename_objects(Planner *planner, List *works)
{
	List *new_names = NIL;
	ListCell *cell;

	foreach(cell, works)
		new_names = lappend(new_names, unconstify(char *, ((Work *) lfirst(cell))->wanted->name));
	new_names = sorted_texts(new_names);

	/* On its way to another schema, an object could meet either of its names. */
	foreach(cell, works)
	{
		Work *work = lfirst(cell);

		work->before->arguments = work->wanted->arguments;
		if (strcmp(work->before->name, work->wanted->name) != 0 &&
			(changes_schema(work) || sorted_has_text(new_names, work->before->name)))
		{
			/* No schema's name may begin with "pg_". */
			size_t skipped = work->before->kind == KIND_SCHEMA ? strlen("pg_") : 0;

			set_name(planner, work, plan_temporary_name(planner) + skipped);
		}
	}
	foreach(cell, works)
	{
		Work *work = lfirst(cell);

		if (changes_schema(work))
			set_schema(planner, work);
		if (strcmp(work->before->name, work->wanted->name) != 0)
			set_name(planner, work, work->wanted->name);
	}
}

/*
 * Rename the schemas, or else all other objects.  A routine is named with the types of its
 * arguments, so it is renamed only when those have their wanted names.
 */
void
plan_renames(Planner *planner, bool of_schemas)
{
	List *others = NIL;
	List *routines = NIL;
	ListCell *cell;

	foreach(cell, planner->works)
	{
		Work *work = lfirst(cell);
		List **list = work_object(work)->kind == KIND_ROUTINE ? &routines : &others;

		if (work_differs(work, PROP_NAME) && work->exists && !work->is_new &&
			(work->wanted->kind == KIND_SCHEMA) == of_schemas)
			*list = lappend(*list, work);
	}
	rename_objects(planner, others);
	rename_objects(planner, routines);
}
