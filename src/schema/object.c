/*-------------------------------------------------------------------------
 * object.c
 *	  Store the properties of objects, and answer simple questions about objects.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/formatting.h"
#include "utils/hsearch.h"

#include "base/text.h"
#include "schema/object.h"
#include "schema/sql_text.h"

StaticAssertDecl(LAST_COMPARED_PROPERTY < 64, "SchemaObject.differing has too few bits");

/* The array of an object's properties grows by this many. */
#define PROPERTIES_PER_CHUNK 4

typedef struct PropertyValue
{
	Property property;
	const char *text; /* NULL if it has been removed */
} PropertyValue;

const PropertyInfo property_info[NUM_PROPERTIES] = {
	[PROP_UNIQUE] = {"is_unique", FORM_FLAG, "UNIQUE", NULL, NULL},
	[PROP_TYPE] = {"type", FORM_SQL, NULL, NULL, NULL},
	[PROP_COLLATION] = {"collation", FORM_SQL, "COLLATE ", NULL, NULL},
	[PROP_DEFINITION] = {"definition", FORM_SQL, NULL, NULL, NULL},
	[PROP_CLAUSES] = {"clauses", FORM_SET, NULL, NULL, NULL},
	[PROP_USING] = {"using", FORM_SQL, "USING (", ")", NULL},
	[PROP_WITH_CHECK] = {"with_check", FORM_SQL, "WITH CHECK (", ")", NULL},
	[PROP_GENERATED] = {"generated", FORM_SQL, "GENERATED ALWAYS AS (", ")", NULL},
	[PROP_GENERATION] = {"generation", FORM_TEXT, NULL, NULL, NULL},
	[PROP_IDENTITY] = {"identity", FORM_TEXT, "GENERATED ", " AS IDENTITY", NULL},
	[PROP_NOT_NULL_NAME] = {"not_null_name", FORM_TEXT, "CONSTRAINT ", NULL, NULL},
	[PROP_NOT_NULL] = {"not_null", FORM_TEXT, NULL, NULL, NULL},
	[PROP_INVALID] = {"invalid", FORM_FLAG, "NOT VALID", NULL, NULL},
	[PROP_ALSO_LOCAL] = {"also_local", FORM_FLAG, "(inherited and declared)", NULL,
						 "(only inherited)"},
	[PROP_BOUND] = {"bound", FORM_SQL, NULL, NULL, NULL},
	[PROP_PARTITION_KEY] = {"partition_key", FORM_SQL, "PARTITION BY ", NULL, "not partitioned"},
	[PROP_OF_TYPE] = {"of_type", FORM_SQL, "OF ", NULL, "NOT OF"},
	[PROP_UNLOGGED] = {"unlogged", FORM_FLAG, "UNLOGGED", NULL, "LOGGED"},
	[PROP_ACCESS_METHOD] = {"access_method", FORM_SQL, "ACCESS METHOD ", NULL,
							"ACCESS METHOD heap"},
	[PROP_OPTIONS] = {"options", FORM_SET, "WITH (", ")", NULL},
	[PROP_FDW_OPTIONS] = {"fdw_options", FORM_SET, "OPTIONS (", ")", NULL},
	[PROP_ROW_SECURITY] = {"row_security", FORM_FLAG, "ENABLE ROW LEVEL SECURITY", NULL,
						   "DISABLE ROW LEVEL SECURITY"},
	[PROP_FORCE_ROW_SECURITY] = {"force_row_security", FORM_FLAG, "FORCE ROW LEVEL SECURITY", NULL,
								 "NO FORCE ROW LEVEL SECURITY"},
	[PROP_REPLICA_IDENTITY] = {"replica_identity", FORM_TEXT, "REPLICA IDENTITY ", NULL,
							   "REPLICA IDENTITY DEFAULT"},
	[PROP_IS_REPLICA_IDENTITY] = {"is_replica_identity", FORM_FLAG, "REPLICA IDENTITY", NULL, NULL},
	[PROP_CLUSTERED] = {"clustered", FORM_FLAG, "CLUSTER", NULL, NULL},
	[PROP_ENABLED] = {"enabled", FORM_TEXT, NULL, NULL, "ENABLE"},
	[PROP_STATISTICS] = {"statistics", FORM_TEXT, "STATISTICS ", NULL, "STATISTICS -1"},
	[PROP_STORAGE] = {"storage", FORM_TEXT, "STORAGE ", NULL, NULL},
	[PROP_COMPRESSION] = {"compression", FORM_TEXT, "COMPRESSION ", NULL, "COMPRESSION DEFAULT"},
	[PROP_EXTENSION_SCHEMA] = {"extension_schema", FORM_SQL, "SCHEMA ", NULL, NULL},
	[PROP_EXTENSION_VERSION] = {"extension_version", FORM_TEXT, "VERSION ", NULL, NULL},
	[PROP_OWNER] = {"owner", FORM_TEXT, "OWNER TO ", NULL, NULL},
	[PROP_COMMENT] = {"comment", FORM_TEXT, "COMMENT IS ", NULL, "COMMENT IS NULL"},
	[PROP_ACL] = {.column = "acl"},
	[PROP_INITIAL_ACL] = {.column = "initial_acl"},
	[PROP_INITIAL_OWNER] = {.column = "initial_owner", .form = FORM_FLAG},
	[PROP_DEFAULT_VERSION] = {.column = "default_version"},
	[PROP_DEFAULT_COMMENT] = {.column = "default_comment"},
	[PROP_PLAIN_TYPE] = {.column = "plain_type", .form = FORM_SQL},
	[PROP_TYPE_CATEGORY] = {.column = "type_category"},
	[PROP_TYPE_STORAGE] = {.column = "type_storage"},
	[PROP_INHERITED] = {.column = "inherited", .form = FORM_FLAG},
	[PROP_NOT_NULL_IS_LOCAL] = {.column = "not_null_is_local", .form = FORM_FLAG},
	[PROP_CONSTRAINT_TYPE] = {.column = "constraint_type"},
	[PROP_SIGNATURE] = {.column = "signature", .form = FORM_SQL},
	[PROP_POPULATED] = {.column = "populated", .form = FORM_FLAG},
	[PROP_MISSING_VALUE] = {.column = "missing_value"},
	[PROP_MANUAL] = {.column = "manual", .form = FORM_FLAG},
	[PROP_OWN_NAME] = {.column = "own_name"},
	[PROP_MAY_READ_POSITION] = {.column = "may_read_position", .form = FORM_FLAG},
	[PROP_HAS_NO_POSITION] = {.column = "has_no_position", .form = FORM_FLAG}};

/* Return a property's text, or NULL if it is absent. */
const char *
property_get(const Properties *properties, Property property)
{
	for (int i = 0; i < properties->count; i++)
		if (properties->values[i].property == property)
			return properties->values[i].text;
	return NULL;
}

/* Set a property, or remove it if "text" is NULL.  The text is not copied. */
void
property_set(Properties *properties, Property property, const char *text)
{
	Size size = (properties->count + PROPERTIES_PER_CHUNK) * sizeof(PropertyValue);

	for (int i = 0; i < properties->count; i++)
		if (properties->values[i].property == property)
		{
			properties->values[i].text = text;
			return;
		}
	if (text == NULL)
		return;
	if (properties->count == 0)
		properties->values = palloc(size);
	else if (properties->count % PROPERTIES_PER_CHUNK == 0)
		properties->values = repalloc(properties->values, size);
	properties->values[properties->count++] = (PropertyValue) {property, text};
}

/* Return a copy that can be changed by itself. */
Properties
properties_copy(const Properties *properties)
{
	Properties copy = {0};

	for (int i = 0; i < properties->count; i++)
		property_set(&copy, properties->values[i].property, properties->values[i].text);
	return copy;
}

/* Are two texts the same, or both NULL? */
bool
texts_equal(const char *a, const char *b)
{
	return a == NULL || b == NULL ? a == b : strcmp(a, b) == 0;
}

/*
 * Return a list of "name=value" as SQL, without parentheses.  The options of a foreign object have
 * no equals sign, and those of others may have a namespace, as in "toast.autovacuum_enabled".
 */
char *
option_list_sql(List *options, bool is_fdw)
{
	List *clauses = NIL;
	ListCell *cell;

	foreach(cell, options)
	{
		const char *option = lfirst(cell);
		size_t length = strcspn(option, "=");
		const char *space = !is_fdw && strncmp(option, "toast.", 6) == 0 ? "toast." : "";
		char *name = sql_quote_name(pnstrdup(option + strlen(space), length - strlen(space)));

		if (option[length] == '\0')
			clauses = lappend(clauses, psprintf("%s%s", space, name));
		else
			clauses = lappend(clauses, psprintf("%s%s%s%s", space, name, is_fdw ? " " : " = ",
												sql_literal(option + length + 1)));
	}
	return join_text(clauses, ", ");
}

/* Return the clause that gives a property this text, or NULL if it is absent and needs none. */
char *
property_clause(Property property, const char *text)
{
	const PropertyInfo *info = &property_info[property];

	if (text == NULL)
		return info->absent != NULL ? pstrdup(info->absent) : NULL;
	if (info->form == FORM_FLAG)
		text = "";
	else if (property == PROP_OWNER || property == PROP_NOT_NULL_NAME)
		text = sql_quote_name(text);
	else if (property == PROP_COMMENT || property == PROP_EXTENSION_VERSION)
		text = sql_literal(text);
	else if (property == PROP_CLAUSES)
		text = join_text(array_parse(text), "; ");
	else if (info->form == FORM_SET)
		text = option_list_sql(array_parse(text), property == PROP_FDW_OPTIONS);
	return psprintf("%s%s%s", info->prefix ? info->prefix : "", text,
					info->suffix ? info->suffix : "");
}

/* Does the object have this keyword? */
bool
object_is(const SchemaObject *object, const char *keyword)
{
	return strcmp(object->keyword, keyword) == 0;
}

/* Is it a constraint with this contype? */
bool
object_is_constraint(const SchemaObject *object, char type)
{
	return object->kind == KIND_CONSTRAINT && *object_get(object, PROP_CONSTRAINT_TYPE) == type;
}

/* Is it a type of any kind, or a domain? */
bool
object_is_type(const SchemaObject *object)
{
	return object->kind != KIND_MEMBER && object->address.classId == TypeRelationId;
}

/* Is it a part that comes and goes with its parent's definition, and has no statement for that? */
bool
object_is_implicit(const SchemaObject *object)
{
	return object->kind == KIND_ATTRIBUTE || object->kind == KIND_ENUM_LABEL ||
		   (object->kind == KIND_INDEX && object->parent->kind == KIND_CONSTRAINT);
}

/* Is it only an ACL?  A node that has no such object has PROP_INITIAL_ACL in its place. */
bool
object_is_only_privileges(const SchemaObject *object)
{
	return object->kind == KIND_MEMBER || object->kind == KIND_DEFAULT_PRIVILEGES;
}

bool
table_is_partitioned(const SchemaObject *table)
{
	return object_has(table, PROP_PARTITION_KEY);
}

/* Is it a table whose rows would be lost with it? */
bool
table_holds_rows(const SchemaObject *table)
{
	return table->kind == KIND_TABLE && object_is(table, "TABLE") && !table_is_partitioned(table);
}

/* Return the object that has an address, or NULL. */
SchemaObject *
object_find(const NodeSchema *node, Oid catalog, Oid oid, int subid)
{
	ObjectAddress address = {catalog, oid, subid};
	AddressEntry *entry = hash_search(node->by_address, &address, HASH_FIND, NULL);

	return entry != NULL ? entry->object : NULL;
}

/* Return the object that a part belongs to in the end, or else the object itself. */
SchemaObject *
object_root(const SchemaObject *object)
{
	while (object->parent != NULL)
		object = object->parent;
	return unconstify(SchemaObject *, object);
}

/* Return an object's parts of one kind, in a new list. */
List *
object_parts(const SchemaObject *object, SchemaKind kind)
{
	List *parts = NIL;
	ListCell *cell;

	foreach(cell, object->parts)
		if (((SchemaObject *) lfirst(cell))->kind == kind)
			parts = lappend(parts, lfirst(cell));
	return parts;
}

/* Return the first of an object's parts of one kind, or NULL. */
SchemaObject *
object_part(const SchemaObject *object, SchemaKind kind)
{
	ListCell *cell;

	foreach(cell, object->parts)
		if (((SchemaObject *) lfirst(cell))->kind == kind)
			return lfirst(cell);
	return NULL;
}

/* Return the column that OWNED BY has tied a sequence to, or NULL. */
SchemaObject *
sequence_owning_column(const SchemaObject *sequence)
{
	ListCell *cell;

	if (sequence->kind == KIND_SEQUENCE)
		foreach(cell, sequence->dependencies)
			if (((SchemaObject *) lfirst(cell))->kind == KIND_COLUMN)
				return lfirst(cell);
	return NULL;
}

/* Return the sequence of an identity column, or else one that the column owns, or else NULL. */
SchemaObject *
column_owned_sequence(const SchemaObject *column)
{
	SchemaObject *identity = object_part(column, KIND_SEQUENCE);
	ListCell *cell;

	if (identity == NULL)
		foreach(cell, column->dependents)
			if (((SchemaObject *) lfirst(cell))->kind == KIND_SEQUENCE)
				return lfirst(cell);
	return identity;
}

/*
 * Return an object's qualified name.  A part that has no schema of its own is named after its
 * parent, as in "public.orders.total".  Only for a column is that SQL; see object_designation().
 */
char *
object_sql(const SchemaObject *object)
{
	const char *name = object->name != NULL ? sql_quote_name(object->name) : "";
	const char *arguments = object->arguments != NULL ? object->arguments : "";

	if (object->kind == KIND_DEFAULT || object->kind == KIND_SECURITY_LABEL)
		return object_sql(object->parent);
	if (object->kind == KIND_DEFAULT_PRIVILEGES)
		return psprintf("%s%s%s of %s", object->schema ? sql_quote_name(object->schema) : "",
						object->schema ? "." : "", asc_tolower(arguments, strlen(arguments)), name);

	/* These are always in the schema of their table, and an index has its constraint's name. */
	if (object->kind == KIND_INDEX && object_is_implicit(object))
		name = sql_quote_name(object->parent->name);
	if (object->kind == KIND_INDEX || (object->kind == KIND_SEQUENCE && object->parent != NULL))
		return psprintf("%s.%s", sql_quote_name(object_root(object)->schema), name);

	if (object->schema != NULL)
		return psprintf("%s.%s%s", sql_quote_name(object->schema), name, arguments);
	if (object->parent != NULL)
		return psprintf("%s.%s", object_sql(object->parent), name);
	return psprintf("%s%s", name, arguments);
}

/* Return the words by which COMMENT ON names an object.  For most kinds, so do ALTER and DROP. */
char *
object_designation(const SchemaObject *object)
{
	switch (object->kind)
	{
		case KIND_CONSTRAINT:
		case KIND_TRIGGER:
		case KIND_RULE:
		case KIND_POLICY:
			return psprintf("%s %s ON %s%s", object->keyword, sql_quote_name(object->name),
							object->parent->kind == KIND_DOMAIN ? "DOMAIN " : "",
							object_sql(object->parent));
		default:
			/* AGGREGATE has a syntax of its own for the arguments. */
			return psprintf("%s %s", object_is(object, "AGGREGATE") ? "ROUTINE" : object->keyword,
							object_sql(object));
	}
}

/* Return what kind of object it is, in lower case. */
char *
object_type_word(const SchemaObject *object)
{
	return asc_tolower(object->keyword, strlen(object->keyword));
}

/* Return the kind and the name, for a message. */
char *
object_label(const SchemaObject *object)
{
	if (object->kind == KIND_DEFAULT || object->kind == KIND_ENUM_LABEL)
		object = object->parent;
	return psprintf("%s %s", object_type_word(object), object_sql(object));
}

/* Like strcmp(), but NULL counts as an empty string. */
static int
nullable_text_cmp(const char *a, const char *b)
{
	return strcmp(a != NULL ? a : "", b != NULL ? b : "");
}

/* Order objects so that those are equal which, under equal parents, are the same by name. */
int
object_name_cmp(const ListCell *a, const ListCell *b)
{
	const SchemaObject *left = lfirst(a);
	const SchemaObject *right = lfirst(b);
	int order = (int) left->kind - (int) right->kind;

	if (order == 0)
		order = nullable_text_cmp(left->schema, right->schema);
	if (order == 0)
		order = nullable_text_cmp(left->name, right->name);
	if (order == 0)
		order = nullable_text_cmp(left->arguments, right->arguments);
	return order != 0 ? order : strcmp(left->keyword, right->keyword);
}
