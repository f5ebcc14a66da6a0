/*-------------------------------------------------------------------------
 * past.c
 *	  Remember the source's objects as a target has been given them, and see what has changed since.
 *
 * The past is a set of objects like a node's, but most properties are only digests.  Each object
 * has the name under which the target has it.  A property whose change is yet to be carried has the
 * digest OWED, so it counts as changed whatever becomes of it.
 *
 * A record holds one object without a parent, and all of its parts, as an array of NUM_FIELDS texts
 * for each.  Records are stored on targets, so their format and the values of SchemaKind must stay.
 *-------------------------------------------------------------------------
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/hsearch.h"

#include "base/text.h"
#include "schema/carry.h"

#define OWED "?"

enum
{
	FIELD_DEPTH, /* how many ancestors it has; its parent is the last one before it with fewer */
	FIELD_KIND,
	FIELD_KEYWORD,
	FIELD_ADDRESS,
	FIELD_TARGET_ADDRESS,
	FIELD_SCHEMA,
	FIELD_NAME,
	FIELD_ARGUMENTS,
	FIELD_VERSION,
	FIELD_MAPPED,
	FIELD_OWNER,
	FIELD_ACL,
	FIELD_DIGESTS, /* "name=digest", separated by spaces */
	NUM_FIELDS
};

/* Return the name under which a property's digest is stored, or NULL if it has none. */
static const char *
digest_name(Property property)
{
	if (property == PROP_ORIGINS)
		return "origins";
	if (property < FIRST_COMPARED_PROPERTY || property > LAST_COMPARED_PROPERTY ||
		property == PROP_OWNER)
		return NULL;
	return property_info[property].column;
}

static char *
digest_of(const char *text)
{
	return int_text((int64) hash_bytes_extended((const unsigned char *) text, strlen(text), 0));
}

/* Return an object as it would be recorded now, without its parts. */
static SchemaObject *
remember(const SchemaObject *object)
{
	SchemaObject *seen = palloc0(sizeof(SchemaObject));
	List *origins = NIL;
	ListCell *cell;

	*seen = (SchemaObject) {.kind = object->kind,
							.address = object->address,
							.keyword = object->keyword,
							.schema = object->schema,
							.name = object->name,
							.arguments = object->arguments,
							.version = object->version};
	for (Property p = FIRST_COMPARED_PROPERTY; p <= LAST_COMPARED_PROPERTY; p++)
		if (digest_name(p) != NULL && object_has(object, p))
			property_set(&seen->properties, p, digest_of(object_get(object, p)));
	foreach(cell, object->kind == KIND_TABLE ? object->origins : NIL)
		origins = lappend_oid(origins, ((SchemaObject *) lfirst(cell))->address.objectId);
	if (origins != NIL)
		property_set(&seen->properties, PROP_ORIGINS, digest_of(array_of_oids(origins)));
	property_set(&seen->properties, PROP_OWNER, object_get(object, PROP_OWNER));
	property_set(&seen->properties, PROP_ACL, object_get(object, PROP_ACL));
	return seen;
}

static char *
address_text(ObjectAddress address)
{
	return psprintf("%u %u %d", address.classId, address.objectId, address.objectSubId);
}

static ObjectAddress
text_to_address(char *text)
{
	ObjectAddress address;

	address.classId = strtoul(text, &text, 10);
	address.objectId = strtoul(text, &text, 10);
	address.objectSubId = (int32) strtol(text, NULL, 10);
	return address;
}

/* Append one object's fields to a record. */
static void
write_object(StringInfo record, const SchemaObject *object, int depth)
{
	const char *fields[NUM_FIELDS] = {
		[FIELD_DEPTH] = int_text(depth),
		[FIELD_KIND] = int_text(object->kind),
		[FIELD_KEYWORD] = object->keyword,
		[FIELD_ADDRESS] = address_text(object->address),
		[FIELD_TARGET_ADDRESS] = address_text(object->target_address),
		[FIELD_SCHEMA] = object->schema,
		[FIELD_NAME] = object->name,
		[FIELD_ARGUMENTS] = object->arguments,
		[FIELD_VERSION] = int_text(object->version),
		[FIELD_MAPPED] = object->mapped ? "t" : NULL,
		[FIELD_OWNER] = object_get(object, PROP_OWNER),
		[FIELD_ACL] = object_get(object, PROP_ACL)};
	List *digests = NIL;

	for (Property p = 0; p <= LAST_COMPARED_PROPERTY; p++)
		if (digest_name(p) != NULL && object_has(object, p))
			digests = lappend(digests, psprintf("%s=%s", digest_name(p), object_get(object, p)));
	fields[FIELD_DIGESTS] = join_text(digests, " ");
	for (int i = 0; i < NUM_FIELDS; i++)
		array_append_text(record, fields[i]);
}

/* Append an object and its parts to a record. */
static void
write_tree(StringInfo record, const SchemaObject *object, int depth)
{
	ListCell *cell;

	write_object(record, object, depth);
	foreach(cell, object->parts)
		write_tree(record, lfirst(cell), depth + 1);
}

static char *
record_text(const SchemaObject *root)
{
	StringInfoData record;

	initStringInfo(&record);
	write_tree(&record, root, 0);
	return array_finish(&record);
}

/* Give an object the digests that write_object() has put into one text, which is overwritten. */
static void
read_digests(SchemaObject *object, char *text)
{
	char *rest;

	for (char *name = strtok_r(text, "=", &rest); name != NULL; name = strtok_r(NULL, "=", &rest))
	{
		char *digest = strtok_r(NULL, " ", &rest);

		for (Property p = 0; p <= LAST_COMPARED_PROPERTY; p++)
			if (texts_equal(digest_name(p), name))
				property_set(&object->properties, p, digest);
	}
}

/* Make an object from its fields. */
static SchemaObject *
read_object(char **fields)
{
	SchemaObject *object = palloc(sizeof(SchemaObject));

	if (fields[FIELD_KEYWORD] == NULL || fields[FIELD_ADDRESS] == NULL ||
		fields[FIELD_TARGET_ADDRESS] == NULL || fields[FIELD_DIGESTS] == NULL)
		elog(ERROR, "invalid record of past definitions");
	*object = (SchemaObject) {.kind = (SchemaKind) text_to_int(fields[FIELD_KIND]),
							  .address = text_to_address(fields[FIELD_ADDRESS]),
							  .target_address = text_to_address(fields[FIELD_TARGET_ADDRESS]),
							  .keyword = fields[FIELD_KEYWORD],
							  .schema = fields[FIELD_SCHEMA],
							  .name = fields[FIELD_NAME],
							  .arguments = fields[FIELD_ARGUMENTS],
							  .version = text_to_int(fields[FIELD_VERSION]),
							  .mapped = fields[FIELD_MAPPED] != NULL};
	property_set(&object->properties, PROP_OWNER, fields[FIELD_OWNER]);
	property_set(&object->properties, PROP_ACL, fields[FIELD_ACL]);
	read_digests(object, fields[FIELD_DIGESTS]);
	return object;
}

/* Add the objects of one record to the past, and return the first. */
static SchemaObject *
read_record(NodeSchema *past, const PastRecord *record)
{
	List *texts = array_parse(record->objects);
	List *ancestors = NIL;

	for (int at = 0; at + NUM_FIELDS <= list_length(texts); at += NUM_FIELDS)
	{
		char *fields[NUM_FIELDS];
		SchemaObject *object;
		AddressEntry *entry;

		for (int i = 0; i < NUM_FIELDS; i++)
			fields[i] = list_nth(texts, at + i);
		object = read_object(fields);
		ancestors = list_truncate(ancestors, (int) text_to_int(fields[FIELD_DEPTH]));
		if (ancestors != NIL)
		{
			object->parent = llast(ancestors);
			object->parent->parts = lappend(object->parent->parts, object);
		}
		ancestors = lappend(ancestors, object);
		past->objects = lappend(past->objects, object);
		entry = hash_search(past->by_address, &object->address, HASH_ENTER, NULL);
		entry->object = object;
	}
	if (ancestors == NIL)
		elog(ERROR, "invalid record of past definitions");
	list_free(texts);
	return linitial(ancestors);
}

/* Turn records into objects.  *roots gets the first object of each, in the same order. */
static NodeSchema *
read_records(List *records, List **roots)
{
	HASHCTL control = {.keysize = sizeof(ObjectAddress),
					   .entrysize = sizeof(AddressEntry),
					   .hcxt = CurrentMemoryContext};
	NodeSchema *past = palloc0(sizeof(NodeSchema));
	ListCell *cell;

	past->by_address =
		hash_create("pg_tandem past", 1024, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	*roots = NIL;
	foreach(cell, records)
	{
		CHECK_FOR_INTERRUPTS();
		*roots = lappend(*roots, read_record(past, lfirst(cell)));
	}
	return past;
}

/* Return the bits of the properties in which a source's object is no longer as it is recorded. */
static uint64
changed_properties(const SchemaObject *source)
{
	const SchemaObject *past = source->past;
	const SchemaObject *seen = source->seen;
	uint64 changed = UNRECORDED_PROPERTIES;

	/* Its SQL is also printed differently if something that it mentions has been renamed. */
	bool keeps_sql = past->address.objectId == seen->address.objectId &&
					 (source->unreadable || (seen->version != 0 && seen->version == past->version));

	if (!texts_equal(seen->name, past->name) || !texts_equal(seen->schema, past->schema))
		changed |= PROPERTY_BIT(PROP_NAME);

	/* SQL is printed as it is now, so what was recorded may be newer than what the target got. */
	if (past->address.objectId == seen->address.objectId && seen->version != past->version &&
		object_has(seen, PROP_DEFINITION))
		changed |= PROPERTY_BIT(PROP_DEFINITION);
	if (source->kind != KIND_TABLE)
		changed |= PROPERTY_BIT(PROP_ORIGINS);
	for (Property p = 0; p <= PROP_ACL; p++)
	{
		const char *recorded = object_get(past, p);

		if (!texts_equal(recorded, object_get(seen, p)) &&
			(!keeps_sql || property_info[p].form != FORM_SQL || texts_equal(recorded, OWED)))
			changed |= PROPERTY_BIT(p);
	}
	return changed;
}

/* Cut a source's object and its parts off from their past, so that they count as new. */
void
past_forget(SchemaObject *source)
{
	ListCell *cell;

	source->past = NULL;
	source->changed = ALL_PROPERTIES;
	foreach(cell, source->parts)
		past_forget(lfirst(cell));
}

/*
 * Has a table been renamed out of the scope?  The target's table is then no longer ours to change.
 * That does not hold for one that also leaves its parent, which must lose its rows.
 */
static bool
leaves_by_renaming(const SchemaDiff *diff, const SchemaObject *table)
{
	Oid oid = table->address.objectId;

	return table->kind == KIND_TABLE && table->heirs == NIL && table->past != NULL &&
		   object_has_changed(table, PROP_NAME) && !object_has_changed(table, PROP_ORIGINS) &&
		   (diff->options.tables != NIL ? !list_member_oid(diff->source_tables.included, oid)
										: list_member_oid(diff->source_tables.excluded, oid));
}

/*
 * Give each of the source's objects its "seen", its "past" and its "changed".  This must come
 * before anything edits them.  An object of the past keeps a "match" unless it is gone from the
 * source.
 */
void
past_attach(SchemaDiff *diff)
{
	ListCell *cell;

	diff->past = read_records(diff->options.past->records, &diff->past_roots);
	match_with_past(diff->source, diff->past, diff->options.past->has_source_oids);
	foreach(cell, diff->source->objects)
	{
		SchemaObject *source = lfirst(cell);

		CHECK_FOR_INTERRUPTS();
		source->seen = remember(source);
		source->past = source->match;
		source->match = NULL;
		source->changed = source->past != NULL ? changed_properties(source) : ALL_PROPERTIES;
	}
	foreach(cell, diff->source->objects)
		if (leaves_by_renaming(diff, lfirst(cell)))
			past_forget(lfirst(cell));
}

/* Note which object of the target stands for a remembered one, and in which schema that is. */
static SchemaObject *
locate(SchemaObject *entry, const SchemaObject *target)
{
	if (target != NULL && !object_is_only_privileges(target))
	{
		entry->target_address = target->address;
		if (!entry->mapped)
			entry->schema = target->schema;
	}
	return entry;
}

/* Return what is to be remembered of an object that is gone from the source, or NULL. */
static SchemaObject *
entry_of_gone(SchemaObject *past)
{
	const SchemaObject *target = past->past;

	/* Its parts may have been matched before it was cut off. */
	if (target == NULL || target->past != past)
		return NULL;
	if (!target->held && (target->ignored || object_is_only_privileges(target) ||
						  (target->work != NULL && !target->work->exists)))
		return NULL;
	if (target->arguments != NULL)
		past->arguments = target->arguments;
	return locate(past, target);
}

/* Return a source's object as it is to be remembered after a plan that has dealt with it. */
static SchemaObject *
entry_of_carried(const SchemaObject *source)
{
	SchemaObject *entry = source->seen;
	const SchemaObject *past = source->past;

	for (Property p = 0; p <= LAST_COMPARED_PROPERTY; p++)
	{
		if ((source->owed & PROPERTY_BIT(p)) != 0 && digest_name(p) != NULL)
			property_set(&entry->properties, p, OWED);
		else if (source->unreadable && property_info[p].form == FORM_SQL)
			property_set(&entry->properties, p, past != NULL ? object_get(past, p) : OWED);
	}

	/* The grants are relative to the owner, so these two stay together. */
	if ((source->owed & (PROPERTY_BIT(PROP_OWNER) | PROPERTY_BIT(PROP_ACL))) != 0)
	{
		property_set(&entry->properties, PROP_OWNER, past ? object_get(past, PROP_OWNER) : NULL);
		property_set(&entry->properties, PROP_ACL, past ? object_get(past, PROP_ACL) : NULL);
	}
	if ((source->owed & PROPERTY_BIT(PROP_NAME)) != 0 && past != NULL)
		entry->name = past->name;
	entry->mapped = source->mapped;
	return source->work != NULL && source->work->is_new ? entry : locate(entry, source->match);
}

/* Return a copy of a remembered object, without its parts. */
static SchemaObject *
entry_as_it_was(const SchemaObject *source)
{
	SchemaObject *entry = palloc(sizeof(SchemaObject));

	*entry = *source->past;
	entry->address = source->address;
	entry->parts = NIL;

	/* It has been made again, which its address is about to show no more. */
	if (source->address.objectId != source->past->address.objectId)
		entry->version = 0;
	return locate(entry, source->match);
}

/*
 * Return what is to be remembered of a source's object and its parts, or NULL for nothing.  Without
 * a plan, the target is taken to have all that is in the scope.
 */
static SchemaObject *
entry_of(const SchemaObject *source)
{
	const Work *work = source->work;
	bool was_dropped = work != NULL && work->before != NULL && !work->exists;
	SchemaObject *entry;
	ListCell *cell;

	if (source->seen == NULL || was_dropped)
		return NULL;
	if (work != NULL ? work->exists && (!source->ignored || work->is_new)
					 : source->past == NULL && !source->ignored &&
						   (!source->optional || source->kind == KIND_COLUMN))
		entry = entry_of_carried(source);
	else if (source->past != NULL)
		entry = entry_as_it_was(source);
	else
		return NULL;

	foreach(cell, source->parts)
	{
		SchemaObject *part = entry_of(lfirst(cell));

		if (part != NULL)
			entry->parts = lappend(entry->parts, part);
	}
	foreach(cell, source->past != NULL ? source->past->parts : NIL)
	{
		SchemaObject *part = lfirst(cell);

		if (part->match == NULL && (work == NULL || source->ignored || entry_of_gone(part) != NULL))
			entry->parts = lappend(entry->parts, part);
	}
	return entry;
}

/* Return the OIDs of the source's tables that are in the scope of a comparison. */
List *
schema_tables_in_scope(const SchemaDiff *diff)
{
	List *oids = NIL;
	ListCell *cell;

	foreach(cell, diff->source->objects)
	{
		const SchemaObject *object = lfirst(cell);

		if (object_is_streamed_table(object) && !object->ignored)
			oids = lappend_oid(oids, object->address.objectId);
	}
	return oids;
}

/* Append the record of an object to a list.  "objects" is NULL to remove that record. */
static List *
append_record(List *records, const SchemaObject *root, char *objects)
{
	PastRecord *record = palloc(sizeof(PastRecord));

	*record = (PastRecord) {root->address.classId, root->address.objectId, objects, NULL};
	if (record->catalog == RelationRelationId && root->name != NULL)
		record->name = array_of_texts(
			list_make2(unconstify(char *, root->schema), unconstify(char *, root->name)));
	return lappend(records, record);
}

/*
 * Return the PastRecords that bring the past up to date.  Those that remove a record come first.
 *
 * After schema_carry(), they are for a target that has run the plan.  Before it, they only add the
 * objects in the scope that are not remembered yet, as for a target that is being copied.
 */
List *
schema_past_changes(const SchemaDiff *diff)
{
	List *removed = NIL;
	List *written = NIL;
	ListCell *root;
	ListCell *cell;

	foreach(cell, diff->source->objects)
	{
		SchemaObject *source = lfirst(cell);
		SchemaObject *entry = source->parent == NULL ? entry_of(source) : NULL;

		CHECK_FOR_INTERRUPTS();
		if (entry != NULL && source->past != NULL &&
			source->past->address.objectId == source->address.objectId)
			source->past->seen = entry;
		else if (entry != NULL)
			written = append_record(written, entry, record_text(entry));
	}
	forboth(root, diff->past_roots, cell, diff->options.past->records)
	{
		SchemaObject *past = lfirst(root);
		SchemaObject *entry = past->seen;
		char *text;

		if (past->match == NULL)
			entry = diff->is_planned ? entry_of_gone(past) : past;
		if (entry == NULL)
			removed = append_record(removed, past, NULL);
		else if (strcmp(text = record_text(entry), ((PastRecord *) lfirst(cell))->objects) != 0)
			written = append_record(written, entry, text);
	}
	return list_concat(removed, written);
}

/*
 * Return the PastRecords that note which of a target's objects the remembered ones are.  A copy has
 * just created those, under the remembered names.  Returns NIL if DDL keeps us from reading them.
 */
List *
schema_past_locate(Remote *target, List *records)
{
	NodeSchema node = {.remote = target};
	SchemaReader reader = {.node = &node};
	List *roots;
	NodeSchema *past = read_records(records, &roots);
	List *written = NIL;
	ListCell *root;
	ListCell *cell;

	reader_send_begin(&reader);
	reader_receive_begin(&reader);
	reader_send_queries(&reader);
	readers_receive_objects(&reader, NULL);
	reader_end(&reader);
	if (reader.failure != NULL)
		return NIL;

	match_with_past(&node, past, false);
	foreach(cell, past->objects)
	{
		SchemaObject *entry = lfirst(cell);

		if (!OidIsValid(entry->target_address.objectId))
			(void) locate(entry, entry->match);
	}
	forboth(root, roots, cell, records)
	{
		char *text = record_text(lfirst(root));

		if (strcmp(text, ((PastRecord *) lfirst(cell))->objects) != 0)
			written = append_record(written, lfirst(root), text);
	}
	return written;
}
