/*-------------------------------------------------------------------------
 * read.c
 *	  Run the queries on a node's system catalogs, and build objects from their rows.
 *
 * All queries are sent at once, and run under one snapshot.  They need no privilege on the objects,
 * and write nothing.
 *
 * The functions that print SQL lock the relations that it refers to.  We never wait for such a
 * lock, because a migration that in turn waited for us could be the one to fail in the deadlock.
 * An object that is known to be locked is marked as unreadable, and a lock that is taken meanwhile
 * fails the attempt.  So can an object that is dropped meanwhile, as the functions ignore the
 * snapshot.  The caller then tries again.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "base/text.h"
#include "schema/queries.h"
#include "schema/read.h"
#include "schema/sql_text.h"

/* One statement keeps about this many relations locked, so as not to fill the node's lock table. */
#define RELATIONS_PER_SLICE "500"

/* Texts shorter than this are stored once.  Most are the names of types, schemas and roles. */
#define SHARED_TEXT_SIZE 64

/* This tells about the session, and sets LOCKED_SETTING. */
static const char begin_sql[] =
	" SET LOCAL work_mem = '64MB';"
	" WITH locked AS (SELECT relation FROM pg_locks"
	"  WHERE mode = 'AccessExclusiveLock' AND locktype = 'relation'"
	"   AND pid IS DISTINCT FROM pg_backend_pid()"
	"   AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))"
	" SELECT current_user, current_setting('is_superuser')::bool,"
	"  NOT pg_is_in_recovery() AND has_database_privilege(current_database(), 'TEMPORARY'),"
	"  (SELECT count(DISTINCT refobjid) / " RELATIONS_PER_SLICE " + 1 FROM pg_depend"
	"   WHERE classid = ANY ('{pg_rewrite, pg_policy, pg_proc}'::regclass[]::oid[])"
	"    AND objid >= 16384 AND refclassid = 'pg_class'::regclass),"
	"  set_config('" LOCKED_SETTING "', ARRAY(TABLE locked UNION SELECT objid FROM pg_depend"
	"   WHERE refclassid = 'pg_class'::regclass AND refobjid = ANY (ARRAY(TABLE locked))"
	"    AND (classid <> refclassid OR objid IN (SELECT indexrelid FROM pg_index)))::text, true)";

static const char comments_sql[] =
	"SELECT classoid, objoid, objsubid, description FROM pg_description"
	" WHERE (objoid >= 16384 OR classoid = 'pg_namespace'::regclass)";

/* clang-format off */
#define PARTS_IN(catalog, column) \
	" UNION ALL SELECT oid FROM " catalog " WHERE " column IS_IN_SUBSET

/* A condition on an address: does it belong to no relation, or to one of the subset? */
#define BELONGS_TO_SUBSET(catalog, oid) \
	"(" catalog " <> ALL ('{pg_class, pg_type, pg_attrdef, pg_constraint, pg_policy, pg_rewrite," \
	"  pg_publication_rel, pg_statistic_ext, pg_trigger}'::regclass[]::oid[])" \
	" OR " oid " IN (SELECT indexrelid FROM pg_index WHERE indrelid" IS_IN_SUBSET \
	"  UNION ALL SELECT unnest(ARRAY[oid, typarray]) FROM pg_type" \
	"   WHERE oid >= 16384 AND (typarray <> 0 OR typelem = 0) AND typrelid" IS_IN_SUBSET \
	PARTS_IN("pg_class", "oid") PARTS_IN("pg_attrdef", "adrelid") \
	PARTS_IN("pg_constraint", "conrelid") PARTS_IN("pg_policy", "polrelid") \
	PARTS_IN("pg_rewrite", "ev_class") PARTS_IN("pg_publication_rel", "prrelid") \
	PARTS_IN("pg_statistic_ext", "stxrelid") PARTS_IN("pg_trigger", "tgrelid") "))"
/* clang-format on */

static const ObjectQuery *const query_groups[] = {type_queries, other_queries, relation_queries};

/* The columns of a query that are not properties; see queries.h. */
typedef enum Field
{
	FIELD_CATALOG,
	FIELD_OID,
	FIELD_SUBID,
	FIELD_PARENT_CATALOG,
	FIELD_PARENT,
	FIELD_PARENT_SUBID,
	FIELD_KEYWORD,
	FIELD_SCHEMA,
	FIELD_NAME,
	FIELD_ARGUMENTS,
	FIELD_POSITION,
	FIELD_VERSION,
	FIELD_ORIGINS,
	NUM_FIELDS
} Field;

static const char *const field_names[NUM_FIELDS] = {
	"catalog", "oid", "subid", "parent_catalog", "parent", "parent_subid", "keyword",
	"schema", "name", "arguments", "position", "version", "origins"};

/* The state of turning one node's results into objects. */
typedef struct Builder
{
	SchemaReader *reader;
	NodeSchema *node;
	HTAB *texts;		   /* SharedText */
	MemoryContext results; /* owns the result at hand */

	/* The objects that have origins, and for each the array of their OIDs. */
	List *heirs;
	List *origin_oids;

	/* The result at hand, and the numbers of its columns; -1 for those that it lacks. */
	const ObjectQuery *query;
	const PGresult *result;
	int fields[NUM_FIELDS];
	int properties[NUM_PROPERTIES];
} Builder;

typedef struct SharedText
{
	char text[SHARED_TEXT_SIZE];
	const char *as_sql; /* with fewer quotes; NULL until it is needed */
} SharedText;

/*
 * Return statements that begin a transaction of the given modes, or a subtransaction if there is a
 * transaction already.  In it, no lock is waited for, and all names are printed in quotes.
 */
char *
reader_begin_sql(SchemaReader *reader, const char *modes)
{
	reader->nested = PQtransactionStatus(reader->node->remote->conn) != PQTRANS_IDLE;
	return psprintf("%s; SET LOCAL lock_timeout = 10; SET LOCAL quote_all_identifiers = on;",
					reader->nested ? "SAVEPOINT definitions" : psprintf("BEGIN %s", modes));
}

/* Take the snapshot, and ask about the session. */
void
reader_send_begin(SchemaReader *reader)
{
	remote_send(reader->node->remote,
				psprintf("%s%s",
						 reader_begin_sql(reader, "ISOLATION LEVEL REPEATABLE READ READ ONLY"),
						 begin_sql));
}

/* Receive what reader_send_begin() has asked for. */
void
reader_receive_begin(SchemaReader *reader)
{
	NodeSchema *node = reader->node;
	PGresult *result = remote_finish(node->remote);

	node->user = remote_text(result, 0, 0);
	node->is_superuser = remote_bool(result, 0, 1);
	node->may_create_temporary = remote_bool(result, 0, 2);
	reader->slices = remote_int(result, 0, 3);
}

/* Return how many statements a query is run as. */
static int
count_slices(const SchemaReader *reader, const ObjectQuery *query)
{
	return query->keeps_locks ? reader->slices : 1;
}

/* Return a copy of some queries that reads only a subset's relations. */
static char *
narrow_queries(const char *sql, const NodeSubset *subset)
{
	char *oids = array_of_oids(lappend_oid(list_copy(subset->relations), InvalidOid));
	StringInfoData narrowed;

	initStringInfo(&narrowed);
	for (const char *at; (at = strstr(sql, IS_IN_SUBSET)) != NULL; sql = at + strlen(IS_IN_SUBSET))
		appendStringInfo(&narrowed, "%.*s = ANY ('%s'::oid[])", (int) (at - sql), sql, oids);
	appendStringInfoString(&narrowed, sql);
	return narrowed.data;
}

/* Send all the queries.  A rollback to a savepoint releases the locks of each slice. */
void
reader_send_queries(SchemaReader *reader)
{
	StringInfoData sql;

	initStringInfo(&sql);
	appendStringInfoString(&sql, "SAVEPOINT slice;");
	for (int group = 0; group < (int) lengthof(query_groups); group++)
		for (const ObjectQuery *query = query_groups[group]; query->sql != NULL; query++)
			for (int slice = 0; slice < count_slices(reader, query); slice++)
			{
				appendStringInfoString(&sql, query->sql);
				if (query->keeps_locks)
					appendStringInfo(&sql, " AND abs(hashoid(x.oid) %% %d) = %d; ROLLBACK TO slice",
									 reader->slices, slice);
				appendStringInfoString(&sql, ";\n");
			}
	if (reader->subset == NULL)
		appendStringInfo(&sql, "%s; %s", comments_sql, dependencies_sql);
	else
		appendStringInfo(&sql, "%s AND %s; %s AND %s", comments_sql,
						 BELONGS_TO_SUBSET("classoid", "objoid"), dependencies_sql,
						 BELONGS_TO_SUBSET("classid", "objid"));
	remote_send(reader->node->remote,
				reader->subset != NULL ? narrow_queries(sql.data, reader->subset) : sql.data);
	pfree(sql.data);
}

/*
 * Has a statement succeeded?  If it has failed in a way that DDL beside us explains, remember that
 * and return false.  Any other failure is raised.
 */
bool
reader_accepts(SchemaReader *reader, PGresult *result)
{
	if (!remote_failed(result))
		return true;
	switch (remote_sqlstate(result))
	{
		case ERRCODE_LOCK_NOT_AVAILABLE:
		case ERRCODE_INTERNAL_ERROR:
		case ERRCODE_UNDEFINED_TABLE:
		case ERRCODE_UNDEFINED_COLUMN:
		case ERRCODE_UNDEFINED_OBJECT:
		case ERRCODE_UNDEFINED_SCHEMA:
		case ERRCODE_INVALID_BINARY_REPRESENTATION:
		case ERRCODE_T_R_SERIALIZATION_FAILURE: /* these two are conflicts with recovery */
		case ERRCODE_T_R_DEADLOCK_DETECTED:
			reader->failure = result;
			return false;
		default:
			remote_raise(reader->node->remote, result);
	}
}

/* Wait for the next query's result, and free the last.  Returns NULL if the attempt has failed. */
static PGresult *
next_rows(Builder *builder)
{
	MemoryContext caller;
	PGresult *result;

	if (builder->reader->failure != NULL)
		return NULL;
	MemoryContextReset(builder->results);
	caller = MemoryContextSwitchTo(builder->results);
	do
		result = remote_try_next(builder->node->remote);
	while (PQresultStatus(result) == PGRES_COMMAND_OK);
	MemoryContextSwitchTo(caller);
	return reader_accepts(builder->reader, result) ? result : NULL;
}

/* Return a copy of a text that lasts.  If it is printed SQL, needless quotes are removed. */
static const char *
keep_text(Builder *builder, const char *text, bool is_sql)
{
	SharedText *shared;
	bool found;

	if (text == NULL)
		return NULL;
	if (strlen(text) >= SHARED_TEXT_SIZE)
		return is_sql ? sql_reduce_quotes(text) : pstrdup(text);
	shared = hash_search(builder->texts, text, HASH_ENTER, &found);
	if (!found)
		shared->as_sql = NULL;
	if (is_sql && shared->as_sql == NULL)
		shared->as_sql = sql_reduce_quotes(text);
	return is_sql ? shared->as_sql : shared->text;
}

/* Return a value of the result at hand, or NULL if it is null or has no such column. */
static const char *
value_at(const Builder *builder, int row, int column)
{
	if (column < 0 || PQgetisnull(builder->result, row, column))
		return NULL;
	return PQgetvalue(builder->result, row, column);
}

/* Likewise, for a column that is not a property. */
static const char *
field_text(const Builder *builder, int row, Field field)
{
	return value_at(builder, row, builder->fields[field]);
}

/* Return a field as a number, or "otherwise" if it is null or is not there. */
static int64
field_int(const Builder *builder, int row, Field field, int64 otherwise)
{
	const char *text = field_text(builder, row, field);

	return text != NULL ? text_to_int(text) : otherwise;
}

/* Return an array of printed SQL with needless quotes removed. */
static const char *
keep_clauses(const char *array)
{
	List *clauses = array_parse(array);
	ListCell *cell;

	foreach(cell, clauses)
		lfirst(cell) = sql_reduce_quotes(lfirst(cell));
	return array_of_texts(clauses);
}

/* Give an object a property from a query's value, unless that value stands for an absent one. */
static void
read_property(Builder *builder, SchemaObject *object, Property property, const char *text)
{
	PropertyForm form = property_info[property].form;

	if (text == NULL || (form == FORM_FLAG && *text == 'f') ||
		(form == FORM_SET && strcmp(text, "{}") == 0))
		return;

	/* format_type() prints question marks for a type that is gone. */
	if (form == FORM_SQL && (*text == '\0' || *text == '?'))
		object->unreadable = true;
	else if (property == PROP_DEFINITION && object->kind == KIND_INDEX)
		text = sql_find_keyword(text, "USING");
	property_set(&object->properties, property,
				 property == PROP_CLAUSES ? keep_clauses(text)
										  : keep_text(builder, text, form == FORM_SQL));
}

/* Make an object from a row of the result at hand, unless it is a part of one that we lack. */
static void
build_object(Builder *builder, int row)
{
	const ObjectQuery *query = builder->query;
	NodeSchema *node = builder->node;
	const char *origins = field_text(builder, row, FIELD_ORIGINS);
	const char *keyword = field_text(builder, row, FIELD_KEYWORD);
	Oid parent_oid = field_int(builder, row, FIELD_PARENT, InvalidOid);
	SchemaObject *parent = NULL;
	SchemaObject *object;
	AddressEntry *entry;

	if (OidIsValid(parent_oid))
	{
		parent = object_find(node,
							 field_int(builder, row, FIELD_PARENT_CATALOG, query->parent_catalog),
							 parent_oid, field_int(builder, row, FIELD_PARENT_SUBID, 0));
		if (parent == NULL || parent->kind == KIND_MEMBER)
			return;
	}

	object = palloc0(sizeof(SchemaObject));
	object->kind = query->kind;
	object->address.classId = field_int(builder, row, FIELD_CATALOG, query->catalog);
	object->address.objectId = field_int(builder, row, FIELD_OID, InvalidOid);
	object->address.objectSubId = field_int(builder, row, FIELD_SUBID, 0);
	object->keyword = keyword != NULL ? keep_text(builder, keyword, false) : query->keyword;
	object->schema = keep_text(builder, field_text(builder, row, FIELD_SCHEMA), false);
	object->name = keep_text(builder, field_text(builder, row, FIELD_NAME), false);
	object->arguments = keep_text(builder, field_text(builder, row, FIELD_ARGUMENTS), true);
	object->position = field_int(builder, row, FIELD_POSITION, 0);
	object->version = field_int(builder, row, FIELD_VERSION, 0);
	for (Property property = 0; property < NUM_PROPERTIES; property++)
		if (builder->properties[property] >= 0)
			read_property(builder, object, property,
						  value_at(builder, row, builder->properties[property]));

	if ((object->parent = parent) != NULL)
		parent->parts = lappend(parent->parts, object);
	if (origins != NULL && strcmp(origins, "{}") != 0)
	{
		builder->heirs = lappend(builder->heirs, object);
		builder->origin_oids = lappend(builder->origin_oids, pstrdup(origins));
	}
	node->objects = lappend(node->objects, object);
	entry = hash_search(node->by_address, &object->address, HASH_ENTER, NULL);
	entry->object = object;
}

/* Make the objects of one result. */
static void
build_objects(Builder *builder, const ObjectQuery *query, const PGresult *result)
{
	builder->query = query;
	builder->result = result;
	for (Field field = 0; field < NUM_FIELDS; field++)
		builder->fields[field] = PQfnumber(result, field_names[field]);
	for (Property property = 0; property < NUM_PROPERTIES; property++)
		builder->properties[property] = PQfnumber(result, property_info[property].column);
	for (int row = 0; row < PQntuples(result); row++)
	{
		CHECK_FOR_INTERRUPTS();
		build_object(builder, row);
	}
}

/* Give the objects their comments, from the result of comments_sql. */
static void
add_comments(NodeSchema *node, const PGresult *result)
{
	for (int row = 0; row < PQntuples(result); row++)
	{
		SchemaObject *object = object_find(node, remote_int(result, row, 0),
										   remote_int(result, row, 1), remote_int(result, row, 2));

		if (object != NULL && object->kind != KIND_MEMBER)
			property_set(&object->properties, PROP_COMMENT, remote_text(result, row, 3));
	}
}

/* Tie each object to the origins that its query has named. */
static void
add_origins(Builder *builder)
{
	ListCell *heir_cell;
	ListCell *oids_cell;
	ListCell *cell;

	forboth(heir_cell, builder->heirs, oids_cell, builder->origin_oids)
	{
		SchemaObject *heir = lfirst(heir_cell);

		foreach(cell, array_parse(lfirst(oids_cell)))
			origins_add(heir, object_find(builder->node, heir->address.classId,
										  text_to_int(lfirst(cell)), 0));
	}
}

/* Order parts as SchemaObject.parts has them. */
static int
part_cmp(const ListCell *a, const ListCell *b)
{
	const SchemaObject *left = lfirst(a);
	const SchemaObject *right = lfirst(b);

	if (left->kind == right->kind && left->position != right->position)
		return left->position - right->position;
	return object_name_cmp(a, b);
}

/* Append an object and all its parts to a list, in an order that does not depend on the node. */
static List *
append_in_order(List *objects, SchemaObject *object)
{
	ListCell *cell;

	objects = lappend(objects, object);
	list_sort(object->parts, part_cmp);
	foreach(cell, object->parts)
		objects = append_in_order(objects, lfirst(cell));
	return objects;
}

/* Sort a node's objects by kind and name, with the parts of each right after it. */
static void
sort_objects(NodeSchema *node)
{
	List *roots = NIL;
	ListCell *cell;

	foreach(cell, node->objects)
		if (((SchemaObject *) lfirst(cell))->parent == NULL)
			roots = lappend(roots, lfirst(cell));
	list_sort(roots, object_name_cmp);
	list_free(node->objects);
	node->objects = NIL;
	foreach(cell, roots)
		node->objects = append_in_order(node->objects, lfirst(cell));
}

/* Create a hash table in the current memory context. */
static HTAB *
create_hash(const char *name, Size key_size, Size entry_size, int key_type)
{
	HASHCTL control = {.keysize = key_size, .entrysize = entry_size, .hcxt = CurrentMemoryContext};

	return hash_create(name, 1024, &control, HASH_ELEM | HASH_CONTEXT | key_type);
}

/* Receive the results of one query, unless an earlier one has failed. */
static void
receive_query(Builder *builder, const ObjectQuery *query)
{
	for (int slice = 0; slice < count_slices(builder->reader, query); slice++)
	{
		PGresult *result = next_rows(builder);

		if (result != NULL)
			build_objects(builder, query, result);
	}
}

/* Receive what follows the objects, and tie those together. */
static void
receive_rest(Builder *builder)
{
	NodeSchema *node = builder->node;
	PGresult *result;

	if ((result = next_rows(builder)) == NULL)
		return;
	sort_objects(node);
	add_origins(builder);
	origins_find_by_name(node);
	add_comments(node, result);
	if ((result = next_rows(builder)) == NULL)
		return;
	dependencies_add(node, result);
	(void) remote_finish_all(node->remote);
	MemoryContextDelete(builder->results);
}

/* Prepare to receive a node's results. */
static Builder *
begin_builder(SchemaReader *reader)
{
	Builder *builder = palloc0(sizeof(Builder));

	builder->reader = reader;
	builder->node = reader->node;
	builder->results =
		AllocSetContextCreate(CurrentMemoryContext, "pg_tandem catalog rows", ALLOCSET_SMALL_SIZES);
	builder->texts =
		create_hash("pg_tandem texts", SHARED_TEXT_SIZE, sizeof(SharedText), HASH_STRINGS);
	reader->node->by_address =
		create_hash("pg_tandem objects", sizeof(ObjectAddress), sizeof(AddressEntry), HASH_BLOBS);
	return builder;
}

/*
 * Wait for two nodes' results, and fill in each node unless its reader gets a failure.  We take
 * turns, so that neither server stands idle for long because its output is not being read.  The
 * second reader may be NULL.
 */
void
readers_receive_objects(SchemaReader *first, SchemaReader *second)
{
	List *builders = list_make1(begin_builder(first));
	ListCell *cell;

	if (second != NULL)
		builders = lappend(builders, begin_builder(second));
	for (int group = 0; group < (int) lengthof(query_groups); group++)
		for (const ObjectQuery *query = query_groups[group]; query->sql != NULL; query++)
			foreach(cell, builders)
				receive_query(lfirst(cell), query);
	foreach(cell, builders)
		receive_rest(lfirst(cell));
}

/* Leave the connection as reader_begin_sql() found it, also after a failure. */
void
reader_end(SchemaReader *reader)
{
	(void) remote_exec(reader->node->remote, reader->nested
												 ? "ROLLBACK TO definitions; RELEASE definitions"
												 : "ROLLBACK");
}
