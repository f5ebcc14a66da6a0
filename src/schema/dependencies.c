/*-------------------------------------------------------------------------
 * dependencies.c
 *	  Tie a node's objects to those that they depend on and inherit from.
 *
 * pg_depend also has rows for things that are not objects of ours, such as an array type, a view's
 * rule or an extension's function.  Each of those stands for the object that it is an internal part
 * of, or for its extension.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/dependency.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_publication_rel.h"
#include "miscadmin.h"
#include "utils/hsearch.h"

#include "base/sorted.h"
#include "base/text.h"
#include "schema/read.h"

/* No chain of internal parts is longer than this. */
#define MAX_INTERNAL_DEPTH 16

/* Dependencies on built-in objects do not matter, but schema "public" can be dropped. */
const char dependencies_sql[] =
	"SELECT classid, objid, objsubid, refclassid, refobjid, refobjsubid, deptype FROM pg_depend"
	" WHERE objid >= 16384 AND (refobjid >= 16384 OR refclassid = 'pg_namespace'::regclass)"
	"  AND deptype NOT IN ('P', 'S')";

enum
{
	FIELD_DEPENDENT = 0,
	FIELD_REFERENCED = 3,
	FIELD_TYPE = 6
};

/* Something that is an internal part of another thing, or a member of an extension. */
typedef struct InternalPart
{
	ObjectAddress address;
	ObjectAddress whole;
} InternalPart;

/* Return the address that is in three fields of a row. */
static ObjectAddress
address_at(const PGresult *result, int row, int field)
{
	return (ObjectAddress) {remote_int(result, row, field), remote_int(result, row, field + 1),
							remote_int(result, row, field + 2)};
}

/* Does a row say that something is a part of another thing, or of an extension? */
static bool
is_internal(const PGresult *result, int row)
{
	char type = *PQgetvalue(result, row, FIELD_TYPE);

	return type == DEPENDENCY_INTERNAL || type == DEPENDENCY_EXTENSION;
}

/* Return a hash table of InternalPart, and mark the columns that are in a partition key. */
static HTAB *
find_internal_parts(NodeSchema *node, const PGresult *result)
{
	HASHCTL control = {.keysize = sizeof(ObjectAddress),
					   .entrysize = sizeof(InternalPart),
					   .hcxt = CurrentMemoryContext};
	HTAB *parts = hash_create("pg_tandem internal parts", 1024, &control,
							  HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);

	for (int row = 0; row < PQntuples(result); row++)
	{
		ObjectAddress part;
		SchemaObject *column;
		InternalPart *entry;

		if (!is_internal(result, row))
			continue;
		part = address_at(result, row, FIELD_DEPENDENT);
		if (part.objectSubId == 0)
		{
			entry = hash_search(parts, &part, HASH_ENTER, NULL);
			entry->whole = address_at(result, row, FIELD_REFERENCED);
		}
		else if ((column = object_find(node, part.classId, part.objectId, part.objectSubId)) !=
				 NULL)
			column->in_partition_key = true;
	}
	return parts;
}

/* Return the object that an address stands for, or NULL.  It is never an implicit part. */
static SchemaObject *
resolve(const NodeSchema *node, HTAB *internal_parts, ObjectAddress address)
{
	for (int depth = 0; depth < MAX_INTERNAL_DEPTH; depth++)
	{
		SchemaObject *object =
			object_find(node, address.classId, address.objectId, address.objectSubId);
		const InternalPart *part;

		if (object != NULL && object->kind != KIND_MEMBER)
			return object_is_implicit(object) ? object->parent : object;
		if (address.objectSubId != 0)
			address.objectSubId = 0;
		else if ((part = hash_search(internal_parts, &address, HASH_FIND, NULL)) != NULL)
			address = part->whole;
		else
			break;
	}
	return NULL;
}

/* Record a dependency, unless it is one that the parent or the origins already tell. */
static void
add_dependency(SchemaObject *dependent, SchemaObject *referenced)
{
	if (dependent == referenced || dependent->parent == referenced ||
		referenced->parent == dependent || list_member_ptr(dependent->origins, referenced) ||
		list_member_ptr(dependent->dependencies, referenced))
		return;
	dependent->dependencies = lappend(dependent->dependencies, referenced);
	referenced->dependents = lappend(referenced->dependents, dependent);
}

/* Add the clause by which an object was made to depend on an extension. */
static void
add_depends_clause(SchemaObject *object, const SchemaObject *extension)
{
	List *clauses = lappend(array_parse(object_get(object, PROP_CLAUSES)),
							psprintf("DEPENDS ON EXTENSION %s", object_sql(extension)));

	property_set(&object->properties, PROP_CLAUSES, array_of_texts(clauses));
}

/* Record what one row of dependencies_sql says. */
static void
add_row(NodeSchema *node, HTAB *internal_parts, const PGresult *result, int row)
{
	ObjectAddress from = address_at(result, row, FIELD_DEPENDENT);
	SchemaObject *own = object_find(node, from.classId, from.objectId, from.objectSubId);
	SchemaObject *referenced =
		resolve(node, internal_parts, address_at(result, row, FIELD_REFERENCED));
	SchemaObject *dependent = own;

	if (referenced == NULL)
		return;
	if (from.classId == PublicationRelRelationId)
		referenced->published = true;
	if (own != NULL && *PQgetvalue(result, row, FIELD_TYPE) == DEPENDENCY_AUTO_EXTENSION)
		add_depends_clause(own, referenced);
	if (own == NULL || own->kind != KIND_MEMBER)
	{
		/* A foreign key does not need each partition of the table that it refers to. */
		if (is_internal(result, row) || (own == NULL && from.classId == ConstraintRelationId))
			return;
		dependent = resolve(node, internal_parts, from);
	}
	if (dependent != NULL)
		add_dependency(dependent, referenced);
}

/* Give a node's objects their dependencies, from the result of dependencies_sql. */
void
dependencies_add(NodeSchema *node, const PGresult *result)
{
	HTAB *internal_parts = find_internal_parts(node, result);

	for (int row = 0; row < PQntuples(result); row++)
	{
		CHECK_FOR_INTERRUPTS();
		add_row(node, internal_parts, result, row);
	}
	hash_destroy(internal_parts);
}

/* Record that an object inherits from another, unless that is NULL or an extension's. */
void
origins_add(SchemaObject *heir, SchemaObject *origin)
{
	if (origin == NULL || origin->kind != heir->kind)
		return;
	heir->origins = lappend(heir->origins, origin);
	origin->heirs = lappend(origin->heirs, heir);
}

/* Tie the inherited columns and checks of a parent table's children to the parent's. */
static void
find_heirs_of_parts(SchemaObject *table)
{
	List *parts = list_copy(table->parts);
	ListCell *child;
	ListCell *cell;

	list_sort(parts, object_name_cmp);
	foreach(child, table->heirs)
		foreach(cell, ((SchemaObject *) lfirst(child))->parts)
		{
			int at;

			if (!object_has(lfirst(cell), PROP_INHERITED))
				continue;
			at = sorted_position(parts, cell, object_name_cmp);
			if (at < list_length(parts) && object_name_cmp(list_nth_cell(parts, at), cell) == 0)
				origins_add(lfirst(cell), list_nth(parts, at));
		}
	list_free(parts);
}

/* Find the origins of columns and checks.  No catalog has them; they go by name. */
void
origins_find_by_name(NodeSchema *node)
{
	ListCell *cell;

	foreach(cell, node->objects)
	{
		SchemaObject *object = lfirst(cell);

		if (object->kind == KIND_TABLE && object->heirs != NIL)
			find_heirs_of_parts(object);
	}
}
