/*-------------------------------------------------------------------------
 * implied.c
 *	  Remove the differences that routers, mappings, streams and versions imply.
 *
 * We edit the source's objects into what the target ought to have.  Where either of two states is
 * right, the source's object "adopts" the target's property.  So a repair needs no rules of its own
 * to leave these things alone.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_constraint.h"

#include "base/sorted.h"
#include "base/text.h"
#include "schema/diff.h"
#include "schema/sql_text.h"

/* Give a source's object the property of its match.  If it has no match, remove the property. */
static void
adopt(SchemaObject *source, Property property)
{
	property_set(&source->properties, property,
				 source->match != NULL ? object_get(source->match, property) : NULL);
}

/* Do that unless the target has the property, which must then be the source's. */
static void
adopt_absence(SchemaObject *source, Property property)
{
	if (source->match == NULL || !object_has(source->match, property))
		adopt(source, property);
}

/* Give a source's object the name of its match. */
static void
adopt_name(SchemaObject *source)
{
	source->schema = source->match->schema;
	source->name = source->match->name;
}

/* Replace a table's name in the SQL of an object, and of all that belongs to it. */
static void
replace_table_name(SchemaObject *object, const char *old, const char *new)
{
	ListCell *cell;

	for (Property property = FIRST_COMPARED_PROPERTY; property <= LAST_COMPARED_PROPERTY;
		 property++)
		if (property_info[property].form == FORM_SQL && object_has(object, property))
			property_set(&object->properties, property,
						 sql_replace(object_get(object, property), old, new, false));
	foreach(cell, object->parts)
		replace_table_name(lfirst(cell), old, new);
}

/* Cut an object and its parts off from what they inherit from. */
void
implied_forget_origins(SchemaObject *object)
{
	ListCell *cell;

	foreach(cell, object->origins)
	{
		SchemaObject *origin = lfirst(cell);

		origin->heirs = list_delete_ptr(origin->heirs, object);
	}
	object->origins = NIL;
	foreach(cell, object->parts)
		implied_forget_origins(lfirst(cell));
}

/*
 * Give a source's table the name that its mapping has.  The user has made that table, and a copy
 * creates nothing that refers to it.
 */
static void
rename_mapped_table(SchemaObject *table, const Mapping *mapping)
{
	char *old = object_sql(table);
	List *dependents = list_copy(table->dependents);
	ListCell *cell;

	table->mapped = true;
	table->schema = mapping->target_schema;
	table->name = mapping->target_name;
	replace_table_name(table, old, object_sql(table));
	implied_forget_origins(table);
	foreach(cell, table->parts)
		dependents = list_concat(dependents, ((SchemaObject *) lfirst(cell))->dependents);
	foreach(cell, dependents)
	{
		SchemaObject *dependent = lfirst(cell);

		if (object_root(dependent) == table || dependent->optional ||
			dependent->kind == KIND_COLUMN)
			continue;
		dependent->optional = true;
		replace_table_name(dependent, old, object_sql(table));
	}
}

/*
 * Look up the routing of the source's tables, and give them the names that they have on the target.
 */
void
implied_rename_mapped_tables(SchemaDiff *diff)
{
	ListCell *cell;

	if (diff->routing == NULL)
		return;
	foreach(cell, diff->source->objects)
	{
		SchemaObject *table = lfirst(cell);

		if (table->kind != KIND_TABLE || !object_is(table, "TABLE"))
			continue;
		table->routed_name = canonical_name(table->schema, table->name);
		table->routing = routing_for_table(diff->routing, table->routed_name);
		if (table->routing->mapping != NULL && table->routing->mapping->target_name != NULL)
		{
			diff->mapped_names = lappend(diff->mapped_names, object_sql(table));
			rename_mapped_table(table, table->routing->mapping);
		}
	}
}

/* Ignore a target's table and all its descendants, except those that the source has. */
static void
ignore_target_tree(SchemaObject *table)
{
	ListCell *cell;

	if (table->match == NULL)
		scope_set_ignored(table, true);
	foreach(cell, table->heirs)
		ignore_target_tree(lfirst(cell));
}

/* Let a column of a mapped table take its numbers from a sequence of another name. */
static void
adopt_sequence(SchemaDiff *diff, SchemaObject *column)
{
	SchemaObject *ours = column_owned_sequence(column);
	SchemaObject *theirs = column_owned_sequence(column->match);
	SchemaObject *default_value = object_part(column, KIND_DEFAULT);

	if (ours == NULL || theirs == NULL)
		return;
	if (ours->match == NULL && theirs->match == NULL && !ours->parent == !theirs->parent)
		match_pair(diff, ours, theirs);
	if (ours->match == theirs)
		adopt_name(ours);
	else if (ours->match != NULL && theirs->match == NULL)
	{
		/* The target also has a table of the source's own name, whose sequence this one matches. */
		scope_set_ignored(ours, true);
		scope_set_ignored(theirs, true);
	}
	if (default_value != NULL && default_value->match != NULL)
		adopt(default_value, PROP_DEFINITION);
}

/*
 * A table that is the target of a mapping may be a partition or be partitioned, and its parts have
 * names of their own.  It also has the key that the mapping names, if any.
 */
static void
adopt_mapped_table(SchemaDiff *diff, SchemaObject *table)
{
	SchemaObject *target = table->match;
	bool names_key = table->routing->mapping->key_columns != NIL;
	ListCell *cell;

	adopt(table, PROP_BOUND);
	adopt(table, PROP_PARTITION_KEY);
	if (target == NULL)
		return;
	while (target->origins != NIL)
		target = linitial(target->origins);
	ignore_target_tree(target);

	foreach(cell, table->parts)
	{
		SchemaObject *part = lfirst(cell);

		if (part->match != NULL)
			adopt_name(part);
		if (part->match != NULL && part->kind == KIND_COLUMN)
			adopt_sequence(diff, part);
		if (names_key && object_is_constraint(part, CONSTRAINT_PRIMARY))
			scope_set_ignored(part, true);
	}
	foreach(cell, table->match->parts)
	{
		SchemaObject *part = lfirst(cell);
		bool is_key = object_is_constraint(part, CONSTRAINT_PRIMARY) ||
					  object_is_constraint(part, CONSTRAINT_UNIQUE) ||
					  object_has(part, PROP_UNIQUE);

		if (part->match == NULL && ((part->origins != NIL && part->kind != KIND_COLUMN) ||
									(names_key && is_key)))
			scope_set_ignored(part, true);
	}
}

/* Might a column's type refuse the nulls that it holds if it is excluded? */
static bool
may_refuse_nulls(const SchemaObject *column)
{
	ListCell *cell;

	foreach(cell, column->dependencies)
		if (((SchemaObject *) lfirst(cell))->kind == KIND_DOMAIN)
			return !object_has(column, PROP_GENERATED);
	return false;
}

/*
 * A column that is not sent may be absent.  If it is there it holds nulls, so it may lack its NOT
 * NULL and the constraints that nulls would break.  The ancestors' columns must then allow nulls
 * too.
 */
static void
relax_unsent_column(const SchemaDiff *diff, SchemaObject *column, bool withheld)
{
	SchemaObject *default_value = object_part(column, KIND_DEFAULT);
	SchemaObject *identity = object_part(column, KIND_SEQUENCE);
	bool is_wanted = diff->options.unsent_columns ||
					 (diff->options.new_unsent_columns && column->past == NULL &&
					  (withheld || !may_refuse_nulls(column)));
	ListCell *cell;

	column->optional = column->parent->match != NULL && (column->parent->mapped || !is_wanted);
	if (withheld && default_value != NULL)
		default_value->optional = true;
	if (withheld && identity != NULL)
	{
		identity->optional = true;
		adopt_absence(column, PROP_IDENTITY);
	}
	if (!object_has(column, PROP_IDENTITY))
		adopt_absence(column, PROP_NOT_NULL);

	/* What is not remembered counts as a change once the column is sent. */
	if (column->seen != NULL && !object_has(column, PROP_IDENTITY))
		property_set(&column->seen->properties, PROP_IDENTITY, NULL);
	if (column->seen != NULL && !object_has(column, PROP_NOT_NULL))
		property_set(&column->seen->properties, PROP_NOT_NULL, NULL);
	foreach(cell, column->dependents)
	{
		SchemaObject *dependent = lfirst(cell);

		if (object_is_constraint(dependent, CONSTRAINT_PRIMARY) ||
			(withheld &&
			 (dependent->kind == KIND_CONSTRAINT || object_has(dependent, PROP_UNIQUE))))
			dependent->optional = true;
		if (dependent->optional && dependent->match == NULL && dependent->parent != NULL)
			adopt(dependent->parent, PROP_REPLICA_IDENTITY);
	}
	foreach(cell, column->origins)
		relax_unsent_column(diff, lfirst(cell), withheld);
}

/* Edit the columns of a table as its mapping and its withheld columns require. */
static void
apply_mapping_to_columns(const SchemaDiff *diff, SchemaObject *table)
{
	const TableRouting *routing = table->routing;
	ListCell *cell;

	foreach(cell, object_parts(table, KIND_COLUMN))
	{
		SchemaObject *column = lfirst(cell);
		const Mask *mask = mapping_find_mask(routing->mapping, column->name);

		if (!mapping_sends_column(routing->mapping, column->name))
			relax_unsent_column(diff, column,
								list_has_text(routing->withheld_columns, column->name));
		else if (mask != NULL && sql_find_keyword(mask->sql, "NULL") != NULL)
			adopt_absence(column, PROP_NOT_NULL);
	}
}

/*
 * A foreign key that the node's rows need not satisfy may be NOT VALID.  A partitioned table then
 * lacks it, and each of its leaves has one of its own.
 */
static void
relax_foreign_key(SchemaObject *key)
{
	ListCell *cell;

	if (key->match != NULL)
		adopt(key, PROP_INVALID);
	else if (!table_is_partitioned(key->parent))
		property_set(&key->properties, PROP_INVALID, "t");
	else
	{
		key->ignored = true;
		foreach(cell, list_copy(key->heirs))
		{
			implied_forget_origins(lfirst(cell));
			relax_foreign_key(lfirst(cell));
		}
	}
}

/* Return the sorted names of the source's tables that have a match, or of those that have none. */
static List *
source_table_names(const SchemaDiff *diff, bool matched)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, diff->source->objects)
	{
		const SchemaObject *table = lfirst(cell);

		if (table->kind == KIND_TABLE && (table->match != NULL) == matched)
			names = lappend(names, object_sql(table));
	}
	return sorted_texts(names);
}

/*
 * Ignore the target's tables that have the source's own names of mapped tables.  Ignore as well the
 * tables that share one on the target, since that cannot have the definitions of them all.
 */
static void
ignore_namesakes(SchemaDiff *diff)
{
	List *own_names = sorted_texts(diff->mapped_names);
	List *matched = source_table_names(diff, true);
	List *unmatched = source_table_names(diff, false);
	ListCell *cell;

	foreach(cell, list_concat_copy(diff->source->objects, diff->target->objects))
	{
		SchemaObject *table = lfirst(cell);
		const char *name = table->kind == KIND_TABLE ? object_sql(table) : NULL;

		if (name != NULL && ((sorted_has_text(matched, name) && sorted_has_text(unmatched, name)) ||
							 (!table->is_source && table->match == NULL &&
							  sorted_has_text(own_names, name))))
			scope_set_ignored(table, true);
	}
}

/* Edit the source's objects into those that the target's routers and mappings call for. */
static void
apply_routing(SchemaDiff *diff)
{
	List *oids = NIL;
	ListCell *cell;

	if (diff->mapped_names != NIL)
		ignore_namesakes(diff);
	foreach(cell, diff->source->objects)
	{
		SchemaObject *table = lfirst(cell);

		if (table->routing == NULL || table->ignored)
			continue;
		diff->withheld = list_concat(
			diff->withheld,
			withheld_list(diff->routing, list_make1(table->routed_name)));
		if (table->routing->withheld_reason != NULL)
		{
			table->withheld = true;
			scope_set_ignored(table, true);
			continue;
		}
		oids = lappend_oid(oids, table->address.objectId);
		if (table->mapped)
			adopt_mapped_table(diff, table);
		apply_mapping_to_columns(diff, table);
	}
	foreach(cell, routing_find_broken_keys(diff->routing, diff->source->remote, oids))
	{
		SchemaObject *key = object_find(diff->source, ConstraintRelationId,
										((BrokenKey *) lfirst(cell))->constraint, 0);

		if (key != NULL)
			relax_foreign_key(key);
	}
}

/* Did a stream perhaps give a source's table its REPLICA IDENTITY FULL? */
static bool
stream_needs_full_identity(const SchemaDiff *diff, const SchemaObject *table)
{
	ListCell *cell;

	if (!diff->streaming || !texts_equal(object_get(table, PROP_REPLICA_IDENTITY), "FULL"))
		return false;
	foreach(cell, table->parts)
		if (object_is_constraint(lfirst(cell), CONSTRAINT_PRIMARY) &&
			strstr(object_get(lfirst(cell), PROP_DEFINITION), "DEFERRABLE") == NULL)
			return routing_exists_for_source(diff->source->remote->node->name);
	return true;
}

/*
 * A dump leaves the comment that initdb gave to schema "public", and version 15 changed its owner.
 */
static void
adopt_public_schema(const SchemaDiff *diff, SchemaObject *schema)
{
	if (!object_has(schema, PROP_COMMENT) && diff->source->remote->version < 150000 &&
		texts_equal(object_get(schema->match, PROP_COMMENT), "standard public schema"))
		adopt(schema, PROP_COMMENT);
	schema->keeps_owner = diff_spans_version(diff, 150000) &&
						  object_has(schema, PROP_INITIAL_OWNER) &&
						  object_has(schema->match, PROP_INITIAL_OWNER);
}

/* Has an extension the comment that its node's control file gives it, or none? */
static bool
has_default_comment(const SchemaObject *extension)
{
	const char *comment = object_get(extension, PROP_COMMENT);

	return comment == NULL || texts_equal(comment, object_get(extension, PROP_DEFAULT_COMMENT));
}

/* A dump creates an extension in the target's default version, and with the comment of that. */
static void
adopt_extension(SchemaObject *extension)
{
	if (texts_equal(object_get(extension->match, PROP_EXTENSION_VERSION),
					object_get(extension->match, PROP_DEFAULT_VERSION)))
		adopt(extension, PROP_EXTENSION_VERSION);
	if (has_default_comment(extension) && has_default_comment(extension->match))
		adopt(extension, PROP_COMMENT);
}

/* Does a source's column allow nulls, although a parent's does not?  A dump cannot say that. */
static bool
lacks_inherited_not_null(const SchemaObject *column)
{
	ListCell *cell;

	if (object_has(column, PROP_NOT_NULL))
		return false;
	foreach(cell, column->origins)
		if (texts_equal(object_get(lfirst(cell), PROP_NOT_NULL), "NOT NULL") ||
			lacks_inherited_not_null(lfirst(cell)))
			return true;
	return false;
}

/*
 * What a child has from its parent is validated as it is created.  A dump does not mention such a
 * check or foreign key, so that also loses its comment and its own name.
 */
static void
adopt_inherited_constraint(SchemaObject *constraint)
{
	bool is_foreign_key = object_is_constraint(constraint, CONSTRAINT_FOREIGN);

	adopt(constraint, PROP_INVALID);
	if (is_foreign_key)
		adopt_name(constraint);
	if (is_foreign_key || object_is_constraint(constraint, CONSTRAINT_CHECK))
		adopt_absence(constraint, PROP_COMMENT);
}

/* Have a source's object adopt those properties of its match that no copy would carry over. */
static void
adopt_uncopied(const SchemaDiff *diff, SchemaObject *object)
{
	bool inherited = object->origins != NIL && object->match->origins != NIL;

	switch (object->kind)
	{
		case KIND_SCHEMA:
			if (strcmp(object->name, "public") == 0)
				adopt_public_schema(diff, object);
			break;
		case KIND_EXTENSION:
			adopt_extension(object);
			break;
		case KIND_TABLE:
			if (!object_has(object->match, PROP_REPLICA_IDENTITY) &&
				stream_needs_full_identity(diff, object))
				adopt(object, PROP_REPLICA_IDENTITY);
			if (table_is_partitioned(object) && diff_spans_version(diff, 170000))
				adopt(object, PROP_ACCESS_METHOD);
			break;
		case KIND_COLUMN:
			if (inherited && lacks_inherited_not_null(object))
				adopt(object, PROP_NOT_NULL);
			if (inherited || diff_spans_version(diff, 180000) || object->parent->mapped)
				adopt(object, PROP_NOT_NULL_NAME);
			break;
		case KIND_SEQUENCE:
			if (diff_spans_version(diff, 150000))
				adopt(object, PROP_UNLOGGED);
			break;
		case KIND_CONSTRAINT:
			if (inherited && !object_has(object, PROP_ALSO_LOCAL))
				adopt_inherited_constraint(object);
			if (object_has(object, PROP_ENABLED))
				adopt(object, PROP_ENABLED);
			break;
		case KIND_TRIGGER:
			if (inherited)
				adopt_absence(object, PROP_COMMENT);
			break;
		case KIND_INDEX:
			if (object_has(object, PROP_INVALID))
				adopt(object, PROP_INVALID);
			break;
		default:
			break;
	}
}

/* Take the name of the multirange out of the range types among some objects. */
static void
omit_multiranges(List *objects)
{
	ListCell *cell;

	foreach(cell, objects)
	{
		SchemaObject *type = lfirst(cell);
		const char *sql = type->kind == KIND_TYPE ? object_get(type, PROP_DEFINITION) : NULL;
		const char *option = sql != NULL ? sql_find_keyword(sql, "MULTIRANGE_TYPE_NAME") : NULL;

		if (option != NULL)
			property_set(&type->properties, PROP_DEFINITION,
						 psprintf("%.*s)", (int) (option - sql - strlen(", ")), sql));
	}
}

/* Edit the source's objects.  They must have been matched, and the tables selected. */
void
implied_apply(SchemaDiff *diff)
{
	ListCell *cell;

	if (diff->routing != NULL)
		apply_routing(diff);
	if (diff_spans_version(diff, 140000))
		omit_multiranges(list_concat_copy(diff->source->objects, diff->target->objects));
	foreach(cell, diff->source->objects)
	{
		SchemaObject *object = lfirst(cell);

		if (object->match != NULL)
			adopt_uncopied(diff, object);
		if (object->kind == KIND_COLUMN && diff_spans_version(diff, 140000))
			adopt(object, PROP_COMPRESSION);
		if (!diff->options.owners)
		{
			adopt(object, PROP_OWNER);
			adopt(object, PROP_ACL);
		}
	}
}
