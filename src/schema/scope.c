/*-------------------------------------------------------------------------
 * scope.c
 *	  Decide which objects are ignored, and which the target may lack.
 *
 * The scope is what a copy with the same arguments would create.  A copy leaves out whatever
 * depends on a table that the target will not have, such as a foreign key or a view.  So those are
 * optional.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_class.h"
#include "miscadmin.h"

#include "apply/apply.h"
#include "base/sorted.h"
#include "schema/plan.h"

/* Take one node's object and its parts into the scope or out of it. */
static void
set_ignored_on_node(SchemaObject *object, bool ignored)
{
	ListCell *cell;

	object->ignored = ignored;
	foreach(cell, object->parts)
		set_ignored_on_node(lfirst(cell), ignored);
}

/* Do that for an object and its match, and for the sequences that their columns own. */
void
scope_set_ignored(SchemaObject *object, bool ignored)
{
	SchemaObject *sides[] = {object, object->match};
	ListCell *cell;

	for (int i = 0; i < (int) lengthof(sides) && sides[i] != NULL; i++)
	{
		set_ignored_on_node(sides[i], ignored);
		foreach(cell, sides[i]->parts)
		{
			SchemaObject *sequence = column_owned_sequence(lfirst(cell));

			if (sequence != NULL && sequence->parent == NULL)
				scope_set_ignored(sequence, ignored);
		}
	}
}

/* Take one node's tables with these OIDs into the scope or out of it. */
static void
set_tables_ignored(const NodeSchema *node, List *oids, bool ignored)
{
	ListCell *cell;

	foreach(cell, oids)
	{
		SchemaObject *table = object_find(node, RelationRelationId, lfirst_oid(cell), 0);

		/* The patterns are about the source's name of a mapped table. */
		if (table != NULL && table->kind == KIND_TABLE &&
			(table->is_source || table->match == NULL || !table->match->mapped))
			scope_set_ignored(table, ignored);
	}
}

/* Take the ancestors of a source's table into the scope. */
static void
include_ancestors(const SchemaObject *table)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, table->origins)
	{
		SchemaObject *parent = lfirst(cell);

		if (parent->ignored)
			scope_set_ignored(parent, false);
		include_ancestors(parent);
	}
}

/*
 * Make the scope the tables that the patterns select on either node, or else all but the excluded.
 */
void
scope_select_tables(SchemaDiff *diff)
{
	ListCell *cell;

	if (diff->options.tables != NIL)
	{
		foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
			((SchemaObject *) lfirst(cell))->ignored = true;
		set_tables_ignored(diff->source, diff->source_tables.included, false);
		set_tables_ignored(diff->target, diff->target_tables.included, false);
		foreach(cell, diff->source->objects)
		{
			SchemaObject *object = lfirst(cell);

			if (object->kind == KIND_TABLE && !object->ignored)
				include_ancestors(object);
		}
	}
	set_tables_ignored(diff->source, diff->source_tables.excluded, true);
	set_tables_ignored(diff->target, diff->target_tables.excluded, true);
}

/* Is it an extension that no copy takes along? */
static bool
is_never_copied(const SchemaObject *object)
{
	return object->kind == KIND_EXTENSION &&
		   (strcmp(object->name, "pg_tandem") == 0 || strcmp(object->name, "pg_cron") == 0);
}

/* Is it the schema "public" or the extension "plpgsql" that its database was created with? */
static bool
comes_from_initdb(const SchemaObject *object)
{
	return object->address.objectId < FirstNormalObjectId &&
		   (object->kind == KIND_EXTENSION ||
			(object->kind == KIND_SCHEMA && strcmp(object->name, "public") == 0));
}

/* Has a target's schema a table that is not ours to drop, as it is mapped to or is ignored? */
static bool
holds_lasting_table(const SchemaObject *schema)
{
	ListCell *cell;

	foreach(cell, schema->dependents)
	{
		const SchemaObject *table = lfirst(cell);

		if (table->kind == KIND_TABLE &&
			(table->ignored || (table->match != NULL && table->match->mapped)))
			return true;
	}
	return false;
}

/* Is an object of either node ignored whatever the patterns say? */
static bool
is_always_ignored(const SchemaDiff *diff, const SchemaObject *object)
{
	ListCell *cell;

	if (object_is_only_privileges(object))
	{
		/* Those of an extra schema or extension go with that. */
		foreach(cell, object->dependencies)
			if (!object->is_source && ((SchemaObject *) lfirst(cell))->match == NULL)
				return true;
		return !diff->options.owners;
	}

	/* An index that is being built, or whose build has failed, is not dumped. */
	if (object->is_source && object->kind == KIND_INDEX && object_has(object, PROP_INVALID))
		return !object_is_implicit(object) && !table_is_partitioned(object->parent);

	/* Nor is the absence of what every new database has.  A schema stays with its tables. */
	if (!object->is_source && object->match == NULL &&
		(comes_from_initdb(object) || (object->kind == KIND_SCHEMA && holds_lasting_table(object))))
		return true;
	return is_never_copied(object);
}

static void mark_optional(SchemaObject *object);

/* The target need not have this object, and lacks it.  Make all optional that cannot do without. */
static void
spread_optional(const SchemaObject *absent)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, list_concat_copy(absent->parts, absent->heirs))
		mark_optional(lfirst(cell));
	foreach(cell, absent->dependents)
	{
		SchemaObject *dependent = lfirst(cell);

		/* A selected table has to be whole, and a sequence can do without its owner. */
		if (dependent->kind == KIND_TABLE ||
			(dependent->kind == KIND_COLUMN && absent->kind != KIND_COLUMN) ||
			(dependent->kind == KIND_SEQUENCE && absent->ignored))
			continue;
		mark_optional(dependent);
	}
}

/* Let the target lack an object, and all that needs it, unless the target has it. */
static void
mark_optional(SchemaObject *object)
{
	if (object->optional || object->match != NULL)
		return;
	object->optional = true;
	spread_optional(object);
}

/* Is it a source's table or column that the target lacks because it is not sent? */
static bool
is_absent_by_routing(const SchemaObject *object)
{
	const TableRouting *routing = object_root(object)->routing;

	if (routing == NULL || object->match != NULL)
		return false;
	return object->kind == KIND_COLUMN ? object->optional || routing->withheld_reason != NULL
									   : routing->withheld_reason != NULL;
}

/*
 * The target cannot have the source's definition of what needs such an object.  It keeps its own.
 */
static void
ignore_dependents(const SchemaObject *absent)
{
	ListCell *cell;

	check_stack_depth();
	foreach(cell, absent->dependents)
	{
		SchemaObject *dependent = lfirst(cell);

		if (dependent->ignored || dependent->kind == KIND_TABLE || dependent->kind == KIND_COLUMN ||
			dependent->kind == KIND_SEQUENCE)
			continue;
		scope_set_ignored(dependent, true);
		ignore_dependents(dependent);
	}
	foreach(cell, absent->parts)
		ignore_dependents(lfirst(cell));
}

/* Take what a source's object needs into the scope, apart from tables. */
static void
include_dependencies(const SchemaDiff *diff, const SchemaObject *object)
{
	ListCell *cell;

	check_stack_depth();
	if (object->ignored || (object->optional && object->match == NULL))
		return;
	foreach(cell, object->dependencies)
	{
		SchemaObject *needed = lfirst(cell);

		/*
		 * Of a schema we only ask that it exists.  Its owner and grants concern other tables too.
		 */
		if (!needed->ignored || object_root(needed)->kind == KIND_TABLE ||
			(needed->kind == KIND_SCHEMA && needed->match != NULL) || is_never_copied(needed))
			continue;
		scope_set_ignored(needed, false);
		include_dependencies(diff, needed);
	}
	foreach(cell, object->parts)
		include_dependencies(diff, lfirst(cell));
}

/* Finish the scope, once it is known which tables are in it and what the routing makes optional. */
void
scope_complete(SchemaDiff *diff)
{
	ListCell *cell;

	foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
		if (is_always_ignored(diff, lfirst(cell)))
			scope_set_ignored(lfirst(cell), true);
	foreach(cell, diff->source->objects)
	{
		SchemaObject *object = lfirst(cell);

		if (object->match == NULL && (object->optional || is_never_copied(object) ||
									  (object->ignored && object->kind == KIND_TABLE)))
			spread_optional(object);
		if (is_absent_by_routing(object))
			ignore_dependents(object);
	}
	foreach(cell, diff->source->objects)
		if (((SchemaObject *) lfirst(cell))->parent == NULL)
			include_dependencies(diff, lfirst(cell));
}

/* Is one of a node's objects outside the focus pending, or does the plan alter it? */
static bool
is_touched_outside(const NodeSchema *node, const NodeSubset *subset)
{
	ListCell *cell;

	foreach(cell, node->objects)
	{
		const SchemaObject *object = lfirst(cell);
		const SchemaObject *root = object_root(object);
		const Work *work = object->work;

		if ((object->pending || work->drop || work->create || work->unlink || work->untype ||
			 work->conversion != CONVERT_NOT) &&
			(root->address.classId != RelationRelationId ||
			 !sorted_has_oid(subset->focus, root->address.objectId)))
			return true;
	}
	return false;
}

/*
 * Is the result of schema_carry() what it would be if all relations had been read?  If not, it must
 * not be used.  A statement that fails may also be the fault of a relation that was not read.
 */
bool
schema_subset_suffices(const SchemaDiff *diff, const CarryPlan *carry)
{
	const SchemaSubset *subset = diff->options.subset;

	if (subset == NULL)
		return true;
	if (carry->refusal != NULL)
		return sqlstate_is_retryable(carry->refusal->sqlstate);
	return diff->routing == NULL && !is_touched_outside(diff->source, &subset->source) &&
		   !is_touched_outside(diff->target, &subset->target);
}
